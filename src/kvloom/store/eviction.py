"""Which key goes next. `Lru` takes the least recently used, and of one chain, the tail first.

A chunk is useless without those before it. Touching a chain from its tail to its head keeps every parent
younger than its children, so no tree is needed.
"""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Protocol

from kvloom.store.adaptive import Adaptive


class Policy(Protocol):
    def add(self, key: bytes) -> None:
        """It may be there already."""

    def discard(self, key: bytes) -> None:
        """It follows `victim`, and any other removal. The key may be unknown."""

    def touch(self, chain: Sequence[bytes]) -> None:
        """A lease on the chain has ended. One request has several."""

    def requested(self, chain: Sequence[bytes], hit: int) -> None:
        """Once for each request, before its store. Its first `hit` keys were on some tier, or in the engine."""

    def victim(self, evictable: Callable[[bytes], bool]) -> bytes | None: ...


def make_policy(name: str) -> Policy:
    return Adaptive() if name == "adaptive" else Lru()


class Lru:
    def __init__(self) -> None:
        self._order: OrderedDict[bytes, None] = OrderedDict()  # oldest first

    def add(self, key: bytes) -> None:
        self._order[key] = None

    def discard(self, key: bytes) -> None:
        self._order.pop(key, None)

    def touch(self, chain: Sequence[bytes]) -> None:
        order = self._order
        for key in reversed(chain):
            if key in order:
                order.move_to_end(key)

    def requested(self, chain: Sequence[bytes], hit: int) -> None:
        pass

    def victim(self, evictable: Callable[[bytes], bool]) -> bytes | None:
        """The oldest evictable key. Those passed over are in use, so they count as young from now on."""
        for _ in range(len(self._order)):
            key = next(iter(self._order))
            if evictable(key):
                return key
            self._order.move_to_end(key)
        return None
