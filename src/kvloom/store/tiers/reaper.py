"""Removes a remote store's records when their headers expire, whichever node wrote them."""

import contextlib
import logging
import random
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager

from kvloom.core import record
from kvloom.core.record import BadRecord
from kvloom.store.tiers.backend import Backend, Head, is_note_key
from kvloom.store.tiers.base import batches
from kvloom.store.tiers.markers import Marker, Markers, MemoryMarkers

log = logging.getLogger("kvloom")

POLL_SECONDS = 1.5  # on average; nodes that look at different times seldom repeat each other's work
MAX_PAUSE = 60.0  # after failures
# A bucket charges for each listing, so a store without markers is searched ever less often.
QUIET_SHARE = 0.05  # of the time since a marker was last seen is the pause,
QUIET_PAUSE = 30.0  # up to this many seconds
BATCH = 256
SURVEYED = "expiries-surveyed"  # the note that says that every record which expires has a marker
# A store that is cheap to survey gets no such note, so each start finds what an earlier release has added.
SMALL_STORE = 1024  # records
QUICK_SURVEY = 10.0  # seconds


class ExpiryReaper:
    def __init__(
        self,
        name: str,
        backend: Backend,
        markers: Markers | None,
        calling: Callable[[], AbstractContextManager[None]],
        on_expired: Callable[[bytes], object],
    ) -> None:
        self.has_written = False  # a record that expires; a node that has not may be allowed only to read
        self._name = name
        self._backend = backend
        self._markers = markers
        self._calling = calling
        self._on_expired = on_expired
        self._error: str | None = None
        self._closed = threading.Event()
        self._started = False
        self._searched_at = time.monotonic()
        self._marker_seen_at = self._searched_at

    @property
    def last_error(self) -> str | None:
        return self._error if self.has_written else None

    def start(self) -> None:
        if self._started:
            return
        self._started = True
        threading.Thread(target=self._keep_surveying, name=f"kvloom-{self._name}-survey", daemon=True).start()
        if self._markers:
            threading.Thread(target=self._keep_reaping, name=f"kvloom-{self._name}-reaper", daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def _keep_reaping(self) -> None:
        pause = POLL_SECONDS
        while True:
            try:
                with self._calling():
                    if self._should_search():
                        self._reap()
            except OSError as error:
                if not (self._error or self._closed.is_set()):
                    log.warning("%s: cannot remove expired records: %s", self._name, error)
                self._error = f"cannot remove expired records: {error}"
                pause = POLL_SECONDS if self.has_written else min(2 * pause, MAX_PAUSE)
            else:
                self._error = None
                pause = POLL_SECONDS
            if self._closed.wait(pause * random.uniform(0.7, 1.3)):
                return

    def _should_search(self) -> bool:
        if self.has_written or self._error or isinstance(self._markers, MemoryMarkers):
            return True
        quiet_for = self._searched_at - self._marker_seen_at
        return time.monotonic() >= self._searched_at + min(QUIET_SHARE * quiet_for, QUIET_PAUSE)

    def _due_markers(self, markers: Markers) -> Iterator[Marker]:
        self._searched_at = time.monotonic()
        for marker in markers:
            self._marker_seen_at = self._searched_at
            if marker.expires > time.time():
                return
            yield marker

    def _reap(self) -> None:
        assert self._markers
        failure = None
        for batch in batches(self._due_markers(self._markers), BATCH):
            if self._closed.is_set():
                return
            try:
                self._remove_expired(batch)
                self._markers.remove(batch)
            except Exception as error:
                if failure or not self.has_written:
                    raise
                failure = error  # one record that cannot be removed must not keep all later ones
        if failure:
            raise failure

    def _remove_expired(self, markers: Sequence[Marker]) -> None:
        keys = list({marker.key for marker in markers})
        heads = self._backend.heads(keys)
        expired = [key for key, head in zip(keys, heads, strict=True) if head and _must_go(key, head)]
        if expired:
            self._backend.delete(expired)
        for key in expired:
            self._on_expired(key)

    def _keep_surveying(self) -> None:
        """Find the records that have no marker: an earlier release's, or all in a store that keeps no markers."""
        pause = POLL_SECONDS
        while True:
            started = time.monotonic()
            with contextlib.suppress(OSError), self._calling():  # `check` speaks for the tier's health
                self._survey()
                return
            pause = min(2 * pause, MAX_PAUSE)
            if self._closed.wait(pause + 20 * (time.monotonic() - started)):
                return

    def _survey(self) -> None:
        lasting = not isinstance(self._markers, MemoryMarkers)
        if lasting and self._backend.read_note(SURVEYED) is not None:
            return
        started = time.monotonic()
        count = 0
        for keys in batches((key for key in self._backend.keys() if not is_note_key(key)), BATCH):  # noqa: SIM118
            if self._closed.is_set():
                return
            self._backend.schedule_expiry(keys, self._markers)
            count += len(keys)
        if lasting and (count > SMALL_STORE or time.monotonic() - started > QUICK_SURVEY):
            with contextlib.suppress(OSError), self._calling():  # this node may be allowed only to read
                self._backend.write_note(SURVEYED, b"")


def _must_go(key: bytes, head: Head) -> bool:
    """Whether a marked record has expired. It may have been rewritten for longer; a damaged one cannot say."""
    try:
        return record.outline(head.start, key)[0].expired
    except BadRecord:
        return True
