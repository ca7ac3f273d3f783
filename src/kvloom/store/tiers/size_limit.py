"""Keeps a bucket or a shared directory within its URL's `size` and `ttl`, and leaves some room on its volume.

A sweep lists the store and deletes the least recently used records. Between sweeps, this node adds up its own writes
and extrapolates the other nodes', so the next sweep comes when it is needed.
"""

import contextlib
import logging
import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager

from cachetools import FIFOCache

from kvloom.core.parsing import parse_lifetime, parse_size
from kvloom.store.tiers.backend import Backend, Listed, is_note_key
from kvloom.store.tiers.markers import Marker, Markers

log = logging.getLogger("kvloom")

TICK_SECONDS = 1.0
LISTING_PAUSE = 20  # times a listing's duration, so that a store within its bound is listed for 5% of the time
QUIET_SHARE = 0.05  # of the time since the store last changed is the least pause between listings,
QUIET_PAUSE = 60.0  # up to this many seconds, as a bucket charges for each
SWEEP_AT = 1.05  # times the bound: a sweep starts at once
WAIT_AT = 1.1  # and this node's writes wait for it
WAIT_SECONDS = 10.0
VOLUME_SHARE = 0.9  # of the room that records could take on their volume is their bound
DELETE_BATCH = 1000  # as many as S3 takes in one request
MAX_LAST_USES = 1 << 16  # that are remembered, for a store that knows only when a record was written
PRUNE_SECONDS = 600.0  # between searches for the expiry markers of records that have gone


class SizeLimiter:
    def __init__(
        self, name: str, backend: Backend, markers: Markers | None, calling: Callable[[], AbstractContextManager[None]]
    ) -> None:
        self.size = backend.url.option("size", parse_size)
        self.last_error: str | None = None
        self._lifetime = backend.url.option("ttl", parse_lifetime)
        self._name = name
        self._backend = backend
        self._markers = markers
        self._calling = calling
        self._changed = threading.Condition()  # for the writes that wait
        self._wake = threading.Event()  # for the thread that sweeps
        self._closed = False
        self._used: int | None = None  # None until the first listing
        self._writing = 0  # bytes of the writes that are running
        self._waiting = 0  # and of those that wait for room
        self._written: dict[bytes, int] | None = None  # sizes of the records written during a listing
        self._last_uses: FIFOCache[bytes, float] = FIFOCache(MAX_LAST_USES)
        self._foreign: set[tuple[bytes, int]] = set()  # the keys and sizes of files that only look like records
        self._orphans: set[Marker] = set()
        self._others_rate = 0.0  # bytes a second
        self._listed_at = time.monotonic()
        self._active_at = self._listed_at  # when this node last wrote, or saw that another had
        self._next_listing = 0.0
        self._next_pruning = time.monotonic() + PRUNE_SECONDS
        threading.Thread(target=self._run, name=f"kvloom-{name}-bound", daemon=True).start()

    @property
    def used(self) -> int | None:
        """The records' bytes: those of the last listing, with what this node has written and swept since."""
        return self._used if self.size or self._lifetime else None

    @contextlib.contextmanager
    def writing(self, key: bytes, size: int) -> Iterator[None]:
        """Wait for room, and count the write. Raises OSError if no sweep makes room in time."""
        self._reserve(size)
        try:
            yield
            with self._changed:
                self._last_uses[key] = time.time()
                self._active_at = time.monotonic()
                if self._used is not None:
                    self._used += size
                if self._written is not None:
                    self._written[key] = size
        finally:
            with self._changed:
                self._writing -= size
                self._changed.notify_all()
            self._wake.set()

    def touch(self, keys: Sequence[bytes]) -> None:
        """Mark records as used, the first key most recently."""
        now = time.time()
        with self._changed:
            for age in reversed(range(len(keys))):
                self._last_uses[keys[age]] = now - age / 1e6

    def close(self) -> None:
        self._closed = True
        self._wake.set()

    def _reserve(self, size: int) -> None:
        deadline = time.monotonic() + WAIT_SECONDS
        while True:
            free = self._backend.free_bytes()
            with self._changed:
                over = (self._used or 0) > WAIT_AT * (self.size or math.inf)
                if not over and free >= self._writing + size:
                    self._writing += size
                    return
                nothing_to_delete = self._used == 0 and not self._writing
                if self.last_error or nothing_to_delete or time.monotonic() > deadline:
                    raise OSError("it is over its size, and deletes lag" if over else "its volume is full")
                self._waiting += size
                self._wake.set()
                self._changed.wait(TICK_SECONDS)
                self._waiting -= size

    def _run(self) -> None:
        while not self._closed:
            started = time.monotonic()
            try:
                with self._calling():
                    if self._is_due():
                        if not self._sweep():
                            return
                        self.last_error = None
            except OSError as error:
                if not (self.last_error or self._closed):
                    log.warning("%s cannot be kept within its bound: %s", self._name, error)
                self.last_error = str(error)
                time.sleep(min(LISTING_PAUSE * (time.monotonic() - started), 60) + TICK_SECONDS)
            self._wake.wait(TICK_SECONDS)
            self._wake.clear()

    def _limit(self, used: int) -> float:
        """Return the bytes that the records may take, given that they take `used` now."""
        on_volume = VOLUME_SHARE * (used + self._backend.free_bytes()) - self._waiting
        return max(min(self.size or math.inf, on_volume), 0)

    def _is_due(self) -> bool:
        now = time.monotonic()
        if self.last_error:
            return True
        quiet_until = self._listed_at + min(QUIET_SHARE * (self._listed_at - self._active_at), QUIET_PAUSE)
        if now >= max(self._next_listing, quiet_until) and (self.size or self._lifetime):
            return True
        if self._used is None:
            return self._waiting > 0
        likely = self._used + self._others_rate * (now - self._listed_at)
        return likely > SWEEP_AT * self._limit(self._used)

    def _sweep(self) -> bool:
        """Delete what is too old or too much. False if the store keeps its own bound."""
        records = self._list()
        if records is None:
            return False
        used = self._used or 0
        excess = used - self._limit(used)
        too_old = time.time() - (self._lifetime or math.inf)
        victims: list[Listed] = []
        for one in records:
            if excess <= 0 and one.used_at > too_old:
                break
            victims.append(one)
            excess -= one.size
        for start in range(0, len(victims), DELETE_BATCH):
            self._delete(victims[start : start + DELETE_BATCH])
        if self._markers and time.monotonic() > self._next_pruning:
            self._prune(self._markers, {one.key for one in records})
        return True

    def _list(self) -> list[Listed] | None:
        """Return the records, the least recently used first, and correct the count of their bytes."""
        started = time.monotonic()
        written: dict[bytes, int] = {}
        self._written = written
        try:
            listing = self._backend.listing()
            if listing is None:
                return None
            listed = {
                one.key: one for one in listing if (one.key, one.size) not in self._foreign and not is_note_key(one.key)
            }
            total = sum(one.size for one in listed.values())
            with self._changed:
                total += sum(size for key, size in written.items() if key not in listed)
                now = time.monotonic()
                if self._used is not None:
                    self._others_rate = max(total - self._used, 0) / max(now - self._listed_at, TICK_SECONDS)
                if total != self._used:
                    self._active_at = now
                self._used = total
                self._listed_at = now
                self._next_listing = now + max(LISTING_PAUSE * (now - started), TICK_SECONDS)
                last_uses = dict(self._last_uses)
                self._changed.notify_all()
        finally:
            self._written = None
        return sorted(one._replace(used_at=max(one.used_at, last_uses.get(key, 0))) for key, one in listed.items())

    def _delete(self, victims: Sequence[Listed]) -> None:
        # A key that this node has used is a record's. Any other must show a record's header.
        unknown = [one for one in victims if one.key not in self._last_uses]
        heads = self._backend.heads([one.key for one in unknown]) if unknown else []
        for one, head in zip(unknown, heads, strict=True):
            if head and not head.is_record(one.key):
                self._foreign.add((one.key, one.size))
        if keys := [one.key for one in victims if (one.key, one.size) not in self._foreign]:
            self._backend.delete(keys)
        with self._changed:
            self._used = (self._used or 0) - sum(one.size for one in victims)
            self._changed.notify_all()

    def _prune(self, markers: Markers, keys: set[bytes]) -> None:
        """Remove the markers that had no record twice in a row. Once is no proof, as a marker is written first."""
        self._next_pruning = time.monotonic() + PRUNE_SECONDS
        orphans = {marker for marker in markers if marker.key not in keys}
        markers.remove(list(orphans & self._orphans))
        self._orphans = orphans - self._orphans
