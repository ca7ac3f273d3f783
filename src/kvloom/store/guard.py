"""Runs a tier's blocking calls on threads, and stops asking a tier that fails or hangs."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable
from typing import TypeVar

from kvloom.record import BadRecord
from kvloom.workers import Workers

log = logging.getLogger("kvloom")
T = TypeVar("T")

RETRY_SECONDS = 0.5  # the pause after a failure
STALL_SECONDS = 2.0  # one call that has run this long means that the tier hangs


class Guard:
    """A breaker for one kind of call. Reads and writes have one each, as a full disk can still be read."""

    def __init__(self, name: str, threads: int, counters: Counter[str]) -> None:
        self.name = name
        self.threads = threads
        self.retry_at = 0.0
        self._error: str | None = None  # of the last call
        self._workers = Workers(name, threads)
        self._running: dict[object, float] = {}
        self._counters = counters

    @property
    def stalled(self) -> bool:
        return bool(self._running) and any(
            time.monotonic() - started > STALL_SECONDS for started in list(self._running.values())
        )

    @property
    def available(self) -> bool:
        return time.monotonic() >= self.retry_at and not self.stalled

    @property
    def trouble(self) -> str | None:
        return f"a call has taken over {STALL_SECONDS:g} s" if self.stalled else self._error

    async def run(self, call: Callable[[], T]) -> T | None:
        """The call's result, or None if it failed, which is counted."""
        try:
            result = await asyncio.wrap_future(self._workers.submit(self._timed, call))
        except BadRecord as error:
            self._counters["corrupt_records"] += 1
            log.warning("%s: removed a bad record: %s", self.name, error)
            return None
        except OSError as error:
            self._counters[f"{self.name}_errors"] += 1
            if self._error is None:
                log.warning("%s failed, and will be retried: %s", self.name, error)
            self._error, self.retry_at = str(error), time.monotonic() + RETRY_SECONDS
            return None
        return result

    def succeeded(self) -> None:
        if self._error is not None and time.monotonic() >= self.retry_at:
            log.info("%s works again", self.name)
            self._error = None

    def close(self) -> None:
        self._workers.shutdown()

    def _timed(self, call: Callable[[], T]) -> T:
        token = object()
        self._running[token] = time.monotonic()
        try:
            return call()
        finally:
            del self._running[token]
