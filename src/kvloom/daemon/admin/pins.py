"""The pins in force: an operator's, which are in the state file, and those that engines ask for, which are not.

Invariant: each key of each pin here is counted once in the index, among its `pins` or its `kept`.
"""

import time
from collections.abc import Iterator, Mapping

from kvloom.core import protocol
from kvloom.daemon.admin.state import Pinned, Place
from kvloom.store.index import Index

RETAINED_SHARE = 0.5  # of RAM, past which engines' requests to retain are refused
MAX_RETAINED = 4096


class PinTable:
    def __init__(self, index: Index) -> None:
        self.pins: dict[str, Pinned] = {}
        self.retained: dict[str, Pinned] = {}
        self.bytes: dict[Place, int] = {"memory": 0, "disk": 0}
        self._index = index
        self._keys: dict[Place, dict[bytes, tuple[int, int]]] = {"memory": {}, "disk": {}}  # its pins, and its size

    def __iter__(self) -> Iterator[Pinned]:
        return iter([*self.pins.values(), *self.retained.values()])

    def keeps(self, key: bytes, tier: str) -> bool:
        """A pin holds on its own tier, and on those below it."""
        return key in self._keys["memory"] or (tier != protocol.MEMORY and key in self._keys["disk"])

    def bytes_with(self, pin: Pinned) -> int:
        return self.bytes[pin.tier] + pin.entry_bytes * sum(key not in self._keys[pin.tier] for key in pin.keys)

    def set_pins(self, pins: Mapping[str, Pinned]) -> None:
        for name in self.pins.keys() | pins.keys():
            self._put(self.pins, name, pins.get(name))

    def retain(self, request: protocol.Retain) -> bool:
        """A second request of one name adds its keys, and never shortens the time. False if it is refused."""
        if not request.seconds:
            self._put(self.retained, request.name, None)
            return True
        old = self.retained.get(request.name)
        keys = list(dict.fromkeys([*request.keys, *(old.keys if old else ())]))
        pin = Pinned(keys, request.entry_bytes, expires=max(time.time() + request.seconds, old.expires if old else 0))
        fits = self.bytes_with(pin) <= RETAINED_SHARE * self._index.space.capacity
        if granted := fits and (old is not None or len(self.retained) < MAX_RETAINED):
            self._put(self.retained, request.name, pin)
        return granted

    def expire(self) -> None:
        for pins in (self.pins, self.retained):
            for name in [name for name, pin in pins.items() if pin.expired]:
                self._put(pins, name, None)

    def _put(self, pins: dict[str, Pinned], name: str, new: Pinned | None) -> None:
        if new != (old := pins.pop(name, None)):
            for pin, step in ((new, 1), (old, -1)):
                if pin:
                    self._count(pin, step)
        if new:
            pins[name] = new

    def _count(self, pin: Pinned, step: int) -> None:
        known, counts = self._keys[pin.tier], self._index.pins if pin.tier == "memory" else self._index.kept
        for key in pin.keys:
            before, size = known.get(key, (0, pin.entry_bytes))
            known[key], counts[key] = (before + step, size), counts.get(key, 0) + step
            self.bytes[pin.tier] += size * (bool(before + step) - bool(before))
            if not before + step:
                del known[key]
            if not counts[key]:
                del counts[key]
