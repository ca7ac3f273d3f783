"""Containers for a daemon that keeps millions of keys, and whose event loop must never wait long for the GIL."""

import functools
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any, TypeVar

K = TypeVar("K")
V = TypeVar("V")

NUM_SHARDS = 251  # a prime, since each dict goes by the low bits of the same hash
MAX_INTERNED_NAMES = 4096

# Returns one object for equal names that were seen lately, so that millions of entries share a few strings. With
# `sys.intern`, Python 3.12 would keep every tenant's name for ever.
intern_name: Callable[[str], str] = functools.lru_cache(MAX_INTERNED_NAMES)(str)


class ShardedDict(MutableMapping[K, V]):
    """A dict in shards, in no order. One dict of millions keeps the GIL for all the time that it takes to grow.

    It may be changed during an iteration, which then yields each key that was there throughout.
    """

    def __init__(self) -> None:
        self._shards: list[dict[K, V]] = [{} for _ in range(NUM_SHARDS)]

    def __getitem__(self, key: K) -> V:
        return self._shards[hash(key) % NUM_SHARDS][key]

    def __setitem__(self, key: K, value: V) -> None:
        self._shards[hash(key) % NUM_SHARDS][key] = value

    def __delitem__(self, key: K) -> None:
        del self._shards[hash(key) % NUM_SHARDS][key]

    def __contains__(self, key: object) -> bool:
        return key in self._shards[hash(key) % NUM_SHARDS]

    def __iter__(self) -> Iterator[K]:
        for shard in self._shards:
            yield from list(shard)

    def __len__(self) -> int:
        return sum(map(len, self._shards))

    def get(self, key: K, default: Any = None) -> Any:
        """Return a key's value, or `default`."""
        return self._shards[hash(key) % NUM_SHARDS].get(key, default)

    def discard(self, key: K) -> None:
        """Remove a key, if it is there."""
        self._shards[hash(key) % NUM_SHARDS].pop(key, None)
