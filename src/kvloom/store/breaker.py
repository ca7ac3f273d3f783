"""Runs a tier's blocking calls on threads, and stops asking a tier that fails or hangs."""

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
STALL_SECONDS = 2.0  # one call that has got nowhere for this long means that the tier hangs
_current = threading.local()


def alive() -> None:
    """For a long call to say that it is getting on."""
    if running := getattr(_current, "running", None):
        running[threading.get_ident()] = time.monotonic()


class Guard:
    """A breaker for one kind of call. Reads and writes have one each, as a full disk can still be read."""

    def __init__(self, name: str, threads: int, counters: Counter[str], patience: float = STALL_SECONDS) -> None:
        self._patience = patience
        self.name = name
        self.threads = threads
        self.retry_at = 0.0
        self._error: str | None = None  # of the last call
        self._workers = ThreadPool(name, threads).start()
        self._running: dict[int, float] = {}  # by thread
        self._counters = counters

    @property
    def stalled(self) -> bool:
        return bool(self._running) and any(
            time.monotonic() - started > self._patience for started in list(self._running.values())
        )

    @property
    def available(self) -> bool:
        return time.monotonic() >= self.retry_at and not self.stalled

    @property
    def trouble(self) -> str | None:
        return f"a call has taken over {self._patience:g} s" if self.stalled else self._error

    async def run(self, call: Callable[[], T]) -> T | None:
        """The call's result, or None if it failed, which is counted."""
        try:
            result = await asyncio.wrap_future(self._workers.submit(self._timed, call))
        except BadRecord as error:
            self.count(error)
            return None
        except ModuleNotFoundError as error:  # a record's codec needs a package; its tier is fine
            self._counters["undecodable_records"] += 1
            if self._counters["undecodable_records"] == 1:
                log.warning("%s: a lossless record needs `pip install 'kvloom[zstd]'` (%s)", self.name, error)
            return None
        except Exception as error:
            self._counters[f"{self.name}_errors"] += 1
            if self._error is None:
                log.warning(
                    "%s failed, and will be retried: %s", self.name, error, exc_info=not isinstance(error, OSError)
                )
            self._error, self.retry_at = str(error) or repr(error), time.monotonic() + RETRY_SECONDS
            return None
        return result

    def count(self, error: BadRecord) -> None:
        self._counters["corrupt_records"] += 1
        log.warning("%s: removed a bad record: %s", self.name, error)

    def forgive(self) -> None:
        self._error, self.retry_at = None, 0.0

    def succeeded(self) -> None:
        if self._error is not None and time.monotonic() >= self.retry_at:
            log.info("%s works again", self.name)
            self._error = None

    def close(self) -> None:
        self._workers.shutdown()

    def _timed(self, call: Callable[[], T]) -> T:
        token, _current.running = threading.get_ident(), self._running
        self._running[token] = time.monotonic()
        try:
            return call()
        finally:
            del self._running[token]
