"""Containers for a daemon that keeps millions of keys, and whose event loop must never wait long for the GIL."""

import functools
import threading
from collections import deque
from collections.abc import Callable, Iterator, MutableMapping, MutableSet
from typing import Any, Generic, TypeVar

import msgspec

K = TypeVar("K")
V = TypeVar("V")

NUM_SHARDS = 251  # a prime, since each dict goes by the low bits of the same hash
NUM_PACKED_SHARDS = 4093  # so that one of a million members is found in about 4 KiB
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


class PackedSet(MutableSet[bytes]):
    """A set of short byte strings that takes little more than their bytes. Python's would take about 100 more for each.

    It may be changed during an iteration, which then yields each member that was there throughout.
    """

    def __init__(self) -> None:
        self._shards: dict[int, bytearray] = {}  # members of one length, end to end; none is empty
        self._num_members = 0

    def __contains__(self, member: object) -> bool:
        return isinstance(member, bytes) and _find_member(self._shards.get(_shard_number(member), b""), member) >= 0

    def __iter__(self) -> Iterator[bytes]:
        for number in list(self._shards):
            packed = bytes(self._shards.get(number, b""))
            length = number // NUM_PACKED_SHARDS
            for start in range(0, len(packed), length):
                yield packed[start : start + length]

    def __len__(self) -> int:
        return self._num_members

    def add(self, value: bytes) -> None:
        """Add a member, which must not be empty."""
        shard = self._shards.setdefault(_shard_number(value), bytearray())
        if _find_member(shard, value) < 0:
            shard += value
            self._num_members += 1

    def discard(self, value: bytes) -> None:
        """Remove a member, if it is there."""
        number = _shard_number(value)
        start = _find_member(self._shards.get(number, b""), value)
        if start < 0:
            return
        del self._shards[number][start : start + len(value)]
        self._num_members -= 1
        if not self._shards[number]:
            del self._shards[number]


def _shard_number(member: bytes) -> int:
    return len(member) * NUM_PACKED_SHARDS + hash(member) % NUM_PACKED_SHARDS


def _find_member(shard: bytes | bytearray, member: bytes) -> int:
    """Return where a member starts in a shard, or -1."""
    start = shard.find(member)
    while start > 0 and start % len(member):  # it is the end of one member and the start of the next
        start = shard.find(member, start + 1)
    return start


class PackedQueue(Generic[V]):
    """A queue that keeps each full batch as msgpack, which is small and no work for the garbage collector.

    Any thread may use it.
    """

    def __init__(self, batch_type: type[list[V]], batch_size: int) -> None:
        self._batch_type = batch_type
        self._batch_size = batch_size
        self._full_batches: deque[bytes] = deque()
        self._last_batch: list[V] = []
        self._lock = threading.Lock()

    def __len__(self) -> int:
        with self._lock:
            return len(self._full_batches) * self._batch_size + len(self._last_batch)

    def append(self, item: V) -> None:
        """Add an item at the end."""
        with self._lock:
            if len(self._last_batch) == self._batch_size:
                self._full_batches.append(msgspec.msgpack.encode(self._last_batch))
                self._last_batch = []
            self._last_batch.append(item)

    def take_batch(self) -> list[V]:
        """Remove and return the first items: `batch_size` of them, or all if there are fewer."""
        with self._lock:
            if self._full_batches:
                return msgspec.msgpack.decode(self._full_batches.popleft(), type=self._batch_type)
            batch = self._last_batch
            self._last_batch = []
            return batch
