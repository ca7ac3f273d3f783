"""The pins in force: an operator's, which are in the state file, and those that engines ask for, which are not.

Invariant: each key of each pin here is counted once in the index, among its `pins` or its `disk_pins`.
"""

import asyncio
import time
from collections.abc import Iterator, Mapping

from kvloom.core import protocol
from kvloom.daemon.admin.state import PinRecord, PinTier
from kvloom.store.index import Index

RETAINED_SHARE = 0.5  # of RAM, past which engines' requests to retain are refused
MAX_RETAINED = 4096
EXPIRE_SECONDS = 0.1  # between checks, while some pin has an expiry


class PinTable:
    def __init__(self, index: Index) -> None:
        self.pins: dict[str, PinRecord] = {}
        self.retained: dict[str, PinRecord] = {}
        self.bytes: dict[PinTier, int] = {"memory": 0, "disk": 0}
        self._index = index
        self._expiry_timer: asyncio.TimerHandle | None = None
        self._keys: dict[PinTier, dict[bytes, tuple[int, int]]] = {"memory": {}, "disk": {}}  # its pins, and its size

    def __iter__(self) -> Iterator[PinRecord]:
        return iter([*self.pins.values(), *self.retained.values()])

    def is_pinned(self, key: bytes, tier: str) -> bool:
        """A pin holds on its own tier, and on those below it."""
        return key in self._keys["memory"] or (tier != protocol.MEMORY and key in self._keys["disk"])

    def bytes_with(self, pin: PinRecord) -> int:
        return self.bytes[pin.tier] + pin.entry_bytes * sum(key not in self._keys[pin.tier] for key in pin.keys)

    def set_pins(self, pins: Mapping[str, PinRecord]) -> None:
        for name in self.pins.keys() | pins.keys():
            self._put(self.pins, name, pins.get(name))

    def retain(self, request: protocol.Retain) -> bool:
        """A second request of one name adds its keys, and never shortens the time. False if it is refused."""
        if not request.seconds:
            self._put(self.retained, request.name, None)
            return True
        old = self.retained.get(request.name)
        keys = list(dict.fromkeys([*request.keys, *(old.keys if old else ())]))
        pin = PinRecord(
            keys, request.entry_bytes, expires=max(time.time() + request.seconds, old.expires if old else 0)
        )
        fits = self.bytes_with(pin) <= RETAINED_SHARE * self._index.allocator.capacity
        if granted := fits and (old is not None or len(self.retained) < MAX_RETAINED):
            self._put(self.retained, request.name, pin)
        return granted

    def close(self) -> None:
        if self._expiry_timer:
            self._expiry_timer.cancel()

    def _schedule_expiry(self) -> None:
        if self._expiry_timer is None:
            self._expiry_timer = asyncio.get_running_loop().call_later(EXPIRE_SECONDS, self._expire)

    def _expire(self) -> None:
        self._expiry_timer = None
        for pins in (self.pins, self.retained):
            for name in [name for name, pin in pins.items() if pin.expired]:
                self._put(pins, name, None)
        if any(pin.expires for pin in self):
            self._schedule_expiry()

    def _put(self, pins: dict[str, PinRecord], name: str, new: PinRecord | None) -> None:
        if new != (old := pins.pop(name, None)):
            for pin, step in ((new, 1), (old, -1)):
                if pin:
                    self._count(pin, step)
        if new:
            pins[name] = new
            if new.expires:
                self._schedule_expiry()

    def _count(self, pin: PinRecord, step: int) -> None:
        known, counts = self._keys[pin.tier], self._index.pins if pin.tier == "memory" else self._index.disk_pins
        for key in pin.keys:
            before, size = known.get(key, (0, pin.entry_bytes))
            known[key], counts[key] = (before + step, size), counts.get(key, 0) + step
            self.bytes[pin.tier] += size * (bool(before + step) - bool(before))
            if not before + step:
                del known[key]
            if not counts[key]:
                del counts[key]
