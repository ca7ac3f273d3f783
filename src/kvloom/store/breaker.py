"""Runs a tier's blocking calls on threads, and notices when the tier fails or hangs."""

import asyncio
import logging
import threading
import time
from collections import Counter
from collections.abc import Callable
from typing import TypeVar

from kvloom.core.record import BadRecord
from kvloom.core.threads import ThreadPool

log = logging.getLogger("kvloom")
T = TypeVar("T")

RETRY_SECONDS = 0.5  # the pause after a failure
STALL_SECONDS = 4.0  # one call without progress for this long means that the tier hangs
_current_thread = threading.local()


def heartbeat() -> None:
    """Tell the breaker that the call on this thread is making progress. Elsewhere, do nothing."""
    if breaker := getattr(_current_thread, "breaker", None):
        breaker.note_progress()


class CircuitBreaker:
    """The threads and the health of one kind of call. Reads and writes have one each, as a full disk can be read.

    `run` never refuses a call: the caller checks `is_open` first.
    """

    def __init__(
        self, name: str, num_threads: int, counters: Counter[str], stall_seconds: float = STALL_SECONDS
    ) -> None:
        self.name = name
        self.num_threads = num_threads
        self.retry_at = 0.0  # by `time.monotonic`
        self.progress_at = 0.0  # when any call last had a heartbeat or a result
        self._stall_seconds = stall_seconds
        self._counters = counters
        self._error: str | None = None
        self._threads = ThreadPool(name, num_threads).start()
        self._last_progress: dict[int, float] = {}  # of each running call, by its thread

    @property
    def is_stalled(self) -> bool:
        """Whether a running call has made no progress for too long."""
        if not self._last_progress:
            return False
        now = time.monotonic()
        return any(now - progress_at > self._stall_seconds for progress_at in list(self._last_progress.values()))

    @property
    def is_open(self) -> bool:
        """Whether the tier should be left alone, because a call has just failed or is stalled."""
        return time.monotonic() < self.retry_at or self.is_stalled

    @property
    def last_error(self) -> str | None:
        """What is wrong, or None if a call has succeeded since the last failure."""
        if self.is_stalled:
            return f"a call has taken over {self._stall_seconds:g} s"
        return self._error

    async def run(self, call: Callable[[], T]) -> T | None:
        """Run `call` on a thread, and return its result. If it fails, count that and return None."""
        try:
            return await asyncio.wrap_future(self._threads.submit(self._run_watched, call))
        except BadRecord as error:
            self.count_bad_record(error)
        except ModuleNotFoundError as error:  # a record's codec needs a package; the tier itself is fine
            self._counters["undecodable_records"] += 1
            if self._counters["undecodable_records"] == 1:
                log.warning("%s: a lossless record needs `pip install 'kvloom[zstd]'` (%s)", self.name, error)
        except Exception as error:  # noqa: BLE001 (a tier's fault is a miss)
            self._record_failure(error)
        return None

    def note_progress(self) -> None:
        """Note that the call on this thread is getting on."""
        self.progress_at = time.monotonic()
        self._last_progress[threading.get_ident()] = self.progress_at

    def count_bad_record(self, error: BadRecord) -> None:
        """Count and log a damaged record. That is no fault of the tier."""
        self._counters["corrupt_records"] += 1
        log.warning("%s: removed a bad record: %s", self.name, error)

    def record_success(self) -> None:
        """Clear `last_error`, unless another call has just failed."""
        if self._error is not None and time.monotonic() >= self.retry_at:
            log.info("%s works again", self.name)
            self._error = None

    def reset(self) -> None:
        """Forget the last failure, and end the pause after it."""
        self._error = None
        self.retry_at = 0.0

    def close(self) -> None:
        """Let the threads end, without waiting for them."""
        self._threads.shutdown()

    def _record_failure(self, error: Exception) -> None:
        self._counters[f"{self.name}_errors"] += 1
        if self._error is None:
            traceback = None if isinstance(error, OSError) else error
            log.warning("%s failed, and will be retried: %s", self.name, error, exc_info=traceback)
        self._error = str(error) or repr(error)
        self.retry_at = time.monotonic() + RETRY_SECONDS

    def _run_watched(self, call: Callable[[], T]) -> T:
        """Run a call on this worker thread, where `is_stalled` and `heartbeat` can see it."""
        thread_id = threading.get_ident()
        _current_thread.breaker = self
        self._last_progress[thread_id] = time.monotonic()
        try:
            result = call()
            if result is not None:
                self.note_progress()
            return result
        finally:
            _current_thread.breaker = None
            del self._last_progress[thread_id]
