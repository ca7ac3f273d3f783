"""Keeps a bucket or a shared directory within its URL's `size` and `ttl`, and leaves some room on its volume.

A *sweep* lists the store and deletes the least recently used records. Between sweeps, this node adds up its own writes
and extrapolates the other nodes', so the next sweep comes when it is needed.
"""

import contextlib
import logging
import math
import threading
import time
from collections.abc import Iterator, Sequence

from cachetools import FIFOCache

from kvloom.core.parsing import parse_size, parse_ttl
from kvloom.store.tiers.backend import Backend, Listed, is_note_key
from kvloom.store.tiers.markers import Marker, Markers
from kvloom.store.tiers.tier import as_os_errors, batches

log = logging.getLogger("kvloom")

TICK_SECONDS = 1.0  # between the checks of whether a sweep is due
LISTING_PAUSE_FACTOR = 20  # times a listing's duration, so that a store within its limit is listed for 5% of the time
MAX_BACKOFF_SECONDS = 60.0  # after a failed sweep

# A bucket charges for each listing, so one that does not change is listed ever less often. The pause is at least this
# share of the time since the last change, up to so many seconds.
IDLE_PAUSE_SHARE = 0.05
MAX_IDLE_PAUSE_SECONDS = 60.0

SWEEP_FACTOR = 1.05  # at this multiple of the limit, a sweep starts at once
BLOCK_FACTOR = 1.1  # at this multiple of `size`, this node's writes wait for the sweep
MAX_BLOCK_SECONDS = 10.0  # after which such a write fails
VOLUME_SHARE = 0.9  # records may take this share of the room that they have on their volume

DELETE_BATCH_KEYS = 1000  # as many as S3 takes in one request
MAX_LAST_USES = 1 << 16  # keys whose last use is remembered, as a bucket knows only when a record was written
TOUCH_STEP_SECONDS = 1e-6  # between the times that one `touch` gives its records, to keep their order
PRUNE_SECONDS = 600.0  # between searches for the expiry markers of records that have gone


class SizeLimiter:
    """Counts one remote store's bytes, sweeps it on a background thread, and blocks writes while it is overfull."""

    def __init__(self, name: str, backend: Backend, markers: Markers | None) -> None:
        self.capacity = backend.url.option("size", parse_size)  # in bytes
        self.last_error: str | None = None  # of the last sweep
        self._ttl_seconds = backend.url.option("ttl", parse_ttl)
        self._url_has_limit = bool(self.capacity or self._ttl_seconds)
        self._name = name
        self._backend = backend
        self._markers = markers
        self._is_closed = False
        self._wake_sweeper = threading.Event()

        # This condition guards the fields below, and wakes the writes that are blocked.
        self._usage_changed = threading.Condition()
        self._used_bytes: int | None = None  # None until the first listing
        self._bytes_in_flight = 0  # of the writes that are running
        self._bytes_blocked = 0  # of the writes that wait for room
        self._written_during_listing: dict[bytes, int] | None = None  # sizes by key; None between listings
        self._last_uses: FIFOCache[bytes, float] = FIFOCache(MAX_LAST_USES)
        self._changed_at = time.monotonic()  # when this node last wrote, or saw that another had

        # Only the sweeper's thread uses these.
        self._others_bytes_per_second = 0.0
        self._listed_at = self._changed_at
        self._next_listing_at = 0.0
        self._next_pruning_at = time.monotonic() + PRUNE_SECONDS
        self._foreign_files: set[tuple[bytes, int]] = set()  # keys and sizes of files that only have a record's name
        self._orphaned_markers: set[Marker] = set()  # those that had no record at the last pruning

        threading.Thread(target=self._sweep_until_closed, name=f"kvloom-{name}-bound", daemon=True).start()

    @property
    def used(self) -> int | None:
        """The records' bytes: those of the last listing, with what this node has written and swept since."""
        return self._used_bytes if self._url_has_limit else None

    @contextlib.contextmanager
    def writing(self, key: bytes, size: int) -> Iterator[None]:
        """Wait for room for the write in the block, and count it. Raise OSError if no sweep makes room in time."""
        self._reserve_room(size)
        try:
            yield
            self._count_write(key, size)
        finally:
            with self._usage_changed:
                self._bytes_in_flight -= size
                self._usage_changed.notify_all()
            self._wake_sweeper.set()

    def touch(self, keys: Sequence[bytes]) -> None:
        """Mark records as used, the first key most recently."""
        now = time.time()
        with self._usage_changed:
            for age in reversed(range(len(keys))):
                self._last_uses[keys[age]] = now - age * TOUCH_STEP_SECONDS

    def close(self) -> None:
        """Let the sweeper's thread end, without waiting for it."""
        self._is_closed = True
        self._wake_sweeper.set()

    def _reserve_room(self, size: int) -> None:
        deadline = time.monotonic() + MAX_BLOCK_SECONDS
        while True:
            free_bytes = self._backend.free_bytes()
            with self._usage_changed:
                is_overfull = (self._used_bytes or 0) > BLOCK_FACTOR * (self.capacity or math.inf)
                if not is_overfull and free_bytes >= self._bytes_in_flight + size:
                    self._bytes_in_flight += size
                    return
                has_nothing_to_delete = self._used_bytes == 0 and not self._bytes_in_flight
                if self.last_error or has_nothing_to_delete or time.monotonic() > deadline:
                    raise OSError("it is over its size, and deletes lag" if is_overfull else "its volume is full")
                self._bytes_blocked += size
                self._wake_sweeper.set()
                self._usage_changed.wait(TICK_SECONDS)
                self._bytes_blocked -= size

    def _count_write(self, key: bytes, size: int) -> None:
        with self._usage_changed:
            self._last_uses[key] = time.time()
            self._changed_at = time.monotonic()
            if self._used_bytes is not None:
                self._used_bytes += size
            if self._written_during_listing is not None:
                self._written_during_listing[key] = size

    # The remaining methods run on the sweeper's thread.

    def _sweep_until_closed(self) -> None:
        while not self._is_closed:
            started = time.monotonic()
            try:
                with as_os_errors(self._backend.url):
                    if self._is_sweep_due():
                        records = self._list_oldest_first()
                        if records is None:  # the store limits its own size
                            return
                        self._sweep(records)
                        self.last_error = None
            except OSError as error:
                if not self.last_error and not self._is_closed:
                    log.warning("%s cannot be kept within its bound: %s", self._name, error)
                self.last_error = str(error)
                backoff = min(LISTING_PAUSE_FACTOR * (time.monotonic() - started), MAX_BACKOFF_SECONDS)
                time.sleep(backoff + TICK_SECONDS)
            self._wake_sweeper.wait(TICK_SECONDS)
            self._wake_sweeper.clear()

    def _is_sweep_due(self) -> bool:
        """Return whether to sweep now: to retry, by the schedule, or because the store is probably over its limit."""
        now = time.monotonic()
        if self.last_error:
            return True
        idle_pause = min(IDLE_PAUSE_SHARE * (self._listed_at - self._changed_at), MAX_IDLE_PAUSE_SECONDS)
        if self._url_has_limit and now >= max(self._next_listing_at, self._listed_at + idle_pause):
            return True
        if self._used_bytes is None:  # without a limit in the URL, only a full volume calls for the first listing
            return self._bytes_blocked > 0
        estimated_bytes = self._used_bytes + self._others_bytes_per_second * (now - self._listed_at)
        return estimated_bytes > SWEEP_FACTOR * self._limit_bytes(self._used_bytes)

    def _limit_bytes(self, used_bytes: int) -> float:
        """Return the bytes that the records may take, by `size` and by the volume, given what they take now."""
        volume_limit = VOLUME_SHARE * (used_bytes + self._backend.free_bytes()) - self._bytes_blocked
        return max(min(self.capacity or math.inf, volume_limit), 0)

    def _list_oldest_first(self) -> list[Listed] | None:
        """Return the records by their last use, and correct the count of bytes. Return None if there is no listing."""
        started = time.monotonic()
        written_meanwhile: dict[bytes, int] = {}
        self._written_during_listing = written_meanwhile
        try:
            listing = self._backend.listing()
            if listing is None:
                return None
            records = {
                listed.key: listed for listed in listing if not self._is_foreign(listed) and not is_note_key(listed.key)
            }
            listed_bytes = sum(listed.size for listed in records.values())
            with self._usage_changed:
                missed_bytes = sum(size for key, size in written_meanwhile.items() if key not in records)
                self._record_listing(listed_bytes + missed_bytes, started)
                last_uses = dict(self._last_uses)
                self._usage_changed.notify_all()
        finally:
            self._written_during_listing = None
        return sorted(
            listed._replace(used_at=max(listed.used_at, last_uses.get(key, 0))) for key, listed in records.items()
        )

    def _record_listing(self, total_bytes: int, started: float) -> None:
        """Take over a listing's total, infer the other nodes' rate of writing, and schedule the next listing."""
        now = time.monotonic()
        if self._used_bytes is not None:
            others_bytes = max(total_bytes - self._used_bytes, 0)
            self._others_bytes_per_second = others_bytes / max(now - self._listed_at, TICK_SECONDS)
        if total_bytes != self._used_bytes:
            self._changed_at = now
        self._used_bytes = total_bytes
        self._listed_at = now
        self._next_listing_at = now + max(LISTING_PAUSE_FACTOR * (now - started), TICK_SECONDS)

    def _sweep(self, oldest_first: Sequence[Listed]) -> None:
        """Delete the records that are past the `ttl`, and as many more as the limit demands."""
        used_bytes = self._used_bytes or 0
        excess_bytes = used_bytes - self._limit_bytes(used_bytes)
        oldest_allowed = time.time() - (self._ttl_seconds or math.inf)
        victims = []
        for listed in oldest_first:
            if excess_bytes <= 0 and listed.used_at > oldest_allowed:
                break
            victims.append(listed)
            excess_bytes -= listed.size
        for batch in batches(victims, DELETE_BATCH_KEYS):
            self._delete(batch)
        if self._markers is not None and time.monotonic() > self._next_pruning_at:
            self._prune_markers(self._markers, {listed.key for listed in oldest_first})

    def _delete(self, victims: Sequence[Listed]) -> None:
        """Delete those victims that kvloom wrote. The others are left alone, and are no longer counted."""
        # A key that this node has used is a record's. Any other must show a record's header.
        unverified = [victim for victim in victims if victim.key not in self._last_uses]
        if unverified:
            heads = self._backend.heads([victim.key for victim in unverified])
            for victim, head in zip(unverified, heads, strict=True):
                if head and not head.is_record(victim.key):
                    self._foreign_files.add((victim.key, victim.size))
        keys = [victim.key for victim in victims if not self._is_foreign(victim)]
        if keys:
            self._backend.delete(keys)
        with self._usage_changed:
            self._used_bytes = (self._used_bytes or 0) - sum(victim.size for victim in victims)
            self._usage_changed.notify_all()

    def _is_foreign(self, listed: Listed) -> bool:
        return (listed.key, listed.size) in self._foreign_files

    def _prune_markers(self, markers: Markers, record_keys: set[bytes]) -> None:
        """Remove the markers that had no record twice in a row. Once is no proof, as a marker is written first."""
        self._next_pruning_at = time.monotonic() + PRUNE_SECONDS
        orphans = {marker for marker in markers if marker.key not in record_keys}
        markers.remove(list(orphans & self._orphaned_markers))
        self._orphaned_markers = orphans - self._orphaned_markers
