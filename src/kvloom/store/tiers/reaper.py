"""Removes a remote store's records when their headers expire, whichever node wrote them.

Two threads do that. The *reaper* polls the store's expiry markers, and removes the records whose markers are due. The
*survey* runs once: it reads every record's header, and gives a marker to each that expires. That finds the records of a
store that keeps no markers, and those that an earlier release wrote without one.
"""

import contextlib
import logging
import random
import threading
import time
from collections.abc import Callable, Iterator, Sequence

from kvloom.core import record
from kvloom.core.record import BadRecord
from kvloom.store.tiers.backend import Backend, Head, is_note_key
from kvloom.store.tiers.markers import Marker, Markers, MemoryMarkers
from kvloom.store.tiers.tier import as_os_errors, batches

log = logging.getLogger("kvloom")

BATCH_KEYS = 256
POLL_SECONDS = 1.5
POLL_JITTER = 0.3  # nodes that poll at different times seldom repeat each other's work
MAX_BACKOFF_SECONDS = 60.0  # after failures

# A bucket charges for each listing, so one that has no markers is polled ever less often. The pause is this share of
# the time since a marker was last seen, up to so many seconds.
IDLE_PAUSE_SHARE = 0.05
MAX_IDLE_PAUSE_SECONDS = 30.0

SURVEYED_NOTE = "expiries-surveyed"  # says that every record which expires has a marker, so no survey is needed
# A store that is cheap to survey gets no such note, so each start finds what an earlier release has added since.
SMALL_STORE_RECORDS = 1024
QUICK_SURVEY_SECONDS = 10.0
SURVEY_PAUSE_FACTOR = 20  # times a failed survey's duration, so that retries take 5% of a thread


class ExpiryReaper:
    """The background threads that remove one remote store's expired records."""

    def __init__(
        self, name: str, backend: Backend, markers: Markers | None, on_expired: Callable[[bytes], object]
    ) -> None:
        """`markers` is None for a store that removes expired records itself. `on_expired` gets each removed key."""
        # A node that has never written a record with an expiry may be allowed only to read. Its failures are no fault.
        self.has_written_marker = False
        self._name = name
        self._backend = backend
        self._markers = markers
        self._markers_are_in_memory = isinstance(markers, MemoryMarkers)
        self._on_expired = on_expired
        self._error: str | None = None
        self._closed = threading.Event()
        self._is_started = False
        self._polled_at = time.monotonic()
        self._marker_seen_at = self._polled_at

    @property
    def last_error(self) -> str | None:
        """Why expired records cannot be removed, if this node has written any that expire."""
        return self._error if self.has_written_marker else None

    def start(self) -> None:
        """Start the threads, unless they have been started."""
        if self._is_started:
            return
        self._is_started = True
        threading.Thread(target=self._survey_until_done, name=f"kvloom-{self._name}-survey", daemon=True).start()
        if self._markers is not None:
            name = f"kvloom-{self._name}-reaper"
            threading.Thread(target=self._reap_until_closed, args=[self._markers], name=name, daemon=True).start()

    def close(self) -> None:
        """Let the threads end, without waiting for them."""
        self._closed.set()

    # The reaper's thread

    def _reap_until_closed(self, markers: Markers) -> None:
        pause = POLL_SECONDS
        while True:
            try:
                with as_os_errors(self._backend.url):
                    if self._should_poll():
                        self._reap(markers)
            except OSError as error:
                if not self._error and not self._closed.is_set():
                    log.warning("%s: cannot remove expired records: %s", self._name, error)
                self._error = f"cannot remove expired records: {error}"
                pause = POLL_SECONDS if self.has_written_marker else min(2 * pause, MAX_BACKOFF_SECONDS)
            else:
                self._error = None
                pause = POLL_SECONDS
            if self._closed.wait(pause * random.uniform(1 - POLL_JITTER, 1 + POLL_JITTER)):
                return

    def _should_poll(self) -> bool:
        """Return whether to list the markers on this turn. Only an idle store's turns are skipped."""
        if self.has_written_marker or self._error or self._markers_are_in_memory:
            return True
        idle_seconds = self._polled_at - self._marker_seen_at
        pause = min(IDLE_PAUSE_SHARE * idle_seconds, MAX_IDLE_PAUSE_SECONDS)
        return time.monotonic() >= self._polled_at + pause

    def _reap(self, markers: Markers) -> None:
        """Remove the markers that are due, and those of their records that have expired."""
        first_error = None
        for batch in batches(self._due_markers(markers), BATCH_KEYS):
            if self._closed.is_set():
                return
            try:
                self._remove_expired_records(batch)
                markers.remove(batch)
            except Exception as error:
                # A node that writes goes on after one failure, or one stuck record would keep all the later ones.
                if first_error or not self.has_written_marker:
                    raise
                first_error = error
        if first_error:
            raise first_error

    def _due_markers(self, markers: Markers) -> Iterator[Marker]:
        self._polled_at = time.monotonic()
        for marker in markers:
            self._marker_seen_at = self._polled_at
            if marker.expires > time.time():
                return
            yield marker

    def _remove_expired_records(self, due_markers: Sequence[Marker]) -> None:
        keys = list({marker.key for marker in due_markers})
        heads = self._backend.heads(keys)
        expired = [key for key, head in zip(keys, heads, strict=True) if head and _is_expired_or_damaged(key, head)]
        if expired:
            self._backend.delete(expired)
        for key in expired:
            self._on_expired(key)

    # The survey's thread

    def _survey_until_done(self) -> None:
        backoff = POLL_SECONDS
        while True:
            started = time.monotonic()
            with contextlib.suppress(OSError), as_os_errors(self._backend.url):  # `check` reports a store that is down
                self._survey()
                return
            backoff = min(2 * backoff, MAX_BACKOFF_SECONDS)
            if self._closed.wait(backoff + SURVEY_PAUSE_FACTOR * (time.monotonic() - started)):
                return

    def _survey(self) -> None:
        """Schedule the expiry of every record, unless a note says that some node has done so."""
        result_outlives_daemon = not self._markers_are_in_memory
        if result_outlives_daemon and self._backend.read_note(SURVEYED_NOTE) is not None:
            return
        started = time.monotonic()
        num_records = 0
        all_keys = self._backend.keys()
        for batch in batches((key for key in all_keys if not is_note_key(key)), BATCH_KEYS):
            if self._closed.is_set():
                return
            self._backend.schedule_expiry(batch, self._markers)
            num_records += len(batch)
        was_costly = num_records > SMALL_STORE_RECORDS or time.monotonic() - started > QUICK_SURVEY_SECONDS
        if result_outlives_daemon and was_costly:
            with contextlib.suppress(OSError), as_os_errors(self._backend.url):  # this node may be allowed only to read
                self._backend.write_note(SURVEYED_NOTE, b"")


def _is_expired_or_damaged(key: bytes, head: Head) -> bool:
    """Return whether to remove a record whose marker is due. It may have been rewritten with a later expiry."""
    try:
        header, _ = record.parse_header_block(head.start, key)
    except BadRecord:
        return True
    return header.is_expired
