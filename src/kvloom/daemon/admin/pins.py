"""The pins in force: those of `kvloom pin`, which are in the state file, and those that engines ask for, which are not.

Invariant: each key of each pin here is counted once in the index, in `Index.pins` or `Index.disk_pins`.
"""

import asyncio
import time
from collections.abc import Mapping

import numpy as np

from kvloom.core import protocol
from kvloom.daemon.admin.state import PinRecord, PinTier
from kvloom.store.index import Index
from kvloom.store.listing import Listing, Mask

MAX_RETAINED_SHARE = 0.5  # of RAM; past it, engines' requests to retain are refused
MAX_RETAINED_PINS = 4096
EXPIRY_CHECK_SECONDS = 0.1  # between checks, while some pin has an expiry


class PinTable:
    """Keeps the named pins, counts their keys in the index, and ends each pin at its expiry."""

    def __init__(self, index: Index) -> None:
        self.pins: dict[str, PinRecord] = {}  # those of `kvloom pin`, by name
        self.retained: dict[str, PinRecord] = {}  # those of engines, by name
        self.pinned_bytes: dict[PinTier, int] = {"memory": 0, "disk": 0}  # a key that pins share counts once
        self._index = index
        self._expiry_timer: asyncio.TimerHandle | None = None
        # For each pinned key: how many pins have it, and the size with which it entered `pinned_bytes`.
        self._pinned_keys: dict[PinTier, dict[bytes, tuple[int, int]]] = {"memory": {}, "disk": {}}

    def all_pins(self) -> list[PinRecord]:
        """Return the pins of both kinds."""
        return [*self.pins.values(), *self.retained.values()]

    def is_pinned(self, key: bytes, tier: str) -> bool:
        """Return whether a key is pinned on a tier. A pin applies to its own tier, and to those below it."""
        if key in self._pinned_keys["memory"]:
            return True
        return tier != protocol.MEMORY and key in self._pinned_keys["disk"]

    def pinned_rows(self, listing: Listing, tier: str, *, among: Mask) -> Mask:
        """Return those of a listing's rows `among` that are pinned on a tier. Any thread may call this."""
        if not any(self._pinned_keys.values()):
            return np.zeros_like(among)
        return listing.where_key(lambda key: self.is_pinned(key, tier), among)

    def pinned_bytes_with(self, pin: PinRecord) -> int:
        """Return how many bytes of its tier would be pinned if `pin` were added."""
        pinned_keys = self._pinned_keys[pin.tier]
        num_new_keys = sum(1 for key in pin.keys if key not in pinned_keys)
        return self.pinned_bytes[pin.tier] + num_new_keys * pin.entry_bytes

    def set_pins(self, pins: Mapping[str, PinRecord]) -> None:
        """Replace the pins of `kvloom pin`."""
        for name in self.pins.keys() | pins.keys():
            self._replace(self.pins, name, pins.get(name))

    def retain(self, request: protocol.Retain) -> bool:
        """Pin keys in RAM for an engine, or with 0 seconds end that pin. Return False if there is no room.

        A second request with the same name adds its keys, and never shortens the time.
        """
        if not request.seconds:
            self._replace(self.retained, request.name, None)
            return True
        keys = request.keys
        expires = time.time() + request.seconds
        old = self.retained.get(request.name)
        if old:
            keys = [*keys, *old.keys]
            expires = max(expires, old.expires)
        elif len(self.retained) >= MAX_RETAINED_PINS:
            return False
        unique_keys = list(dict.fromkeys(keys))
        pin = PinRecord(unique_keys, request.entry_bytes, expires=expires)
        if self.pinned_bytes_with(pin) > MAX_RETAINED_SHARE * self._index.allocator.capacity:
            return False
        self._replace(self.retained, request.name, pin)
        return True

    def close(self) -> None:
        """Stop checking for expired pins."""
        if self._expiry_timer:
            self._expiry_timer.cancel()

    def _replace(self, pins: dict[str, PinRecord], name: str, new: PinRecord | None) -> None:
        """Replace the pin called `name` in `pins` or `retained`. None removes it."""
        old = pins.pop(name, None)
        if new != old:
            if new:
                self._add_keys(new)
            if old:
                self._remove_keys(old)
        if new:
            pins[name] = new
            if new.expires:
                self._schedule_expiry_check()

    def _add_keys(self, pin: PinRecord) -> None:
        pinned_keys = self._pinned_keys[pin.tier]
        index_counts = self._index_counts(pin.tier)
        for key in pin.keys:
            num_pins, size = pinned_keys.get(key, (0, pin.entry_bytes))
            if num_pins == 0:
                self.pinned_bytes[pin.tier] += size
            pinned_keys[key] = (num_pins + 1, size)
            index_counts[key] = index_counts.get(key, 0) + 1

    def _remove_keys(self, pin: PinRecord) -> None:
        pinned_keys = self._pinned_keys[pin.tier]
        index_counts = self._index_counts(pin.tier)
        for key in pin.keys:
            num_pins, size = pinned_keys[key]
            if num_pins == 1:
                self.pinned_bytes[pin.tier] -= size
                del pinned_keys[key]
            else:
                pinned_keys[key] = (num_pins - 1, size)
            index_counts[key] -= 1
            if not index_counts[key]:
                del index_counts[key]

    def _index_counts(self, tier: PinTier) -> dict[bytes, int]:
        """Return the index's pin counts for a tier."""
        return self._index.pins if tier == protocol.MEMORY else self._index.disk_pins

    def _schedule_expiry_check(self) -> None:
        if self._expiry_timer is None:
            self._expiry_timer = asyncio.get_running_loop().call_later(EXPIRY_CHECK_SECONDS, self._remove_expired)

    def _remove_expired(self) -> None:
        self._expiry_timer = None
        for pins in (self.pins, self.retained):
            expired_names = [name for name, pin in pins.items() if pin.is_expired]
            for name in expired_names:
                self._replace(pins, name, None)
        if any(pin.expires for pin in self.all_pins()):
            self._schedule_expiry_check()
