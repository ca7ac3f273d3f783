"""Runs calls on a directory's own threads, so that their callers can give up on a directory that hangs."""

import contextlib
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Generic, TypeVar

from kvloom.core.threads import ThreadPool
from kvloom.store.breaker import heartbeat

T = TypeVar("T")

_current_thread = threading.local()


def report_progress() -> None:
    """Note that the call on this thread is getting on. Raise OSError if its caller has given up on it."""
    call: Call[Any] | None = getattr(_current_thread, "call", None)
    if call is None:
        heartbeat()
    elif call.is_abandoned:
        raise OSError("the call was given up")
    else:
        call.progress_at = time.monotonic()


class Call(Generic[T]):
    """One call that is queued or running."""

    def __init__(self, function: Callable[[], T]) -> None:
        self.future: Future[T] = Future()
        self.ended: Future[None] = Future()  # it never fails
        self.is_abandoned = False
        self.progress_at: float | None = None  # None until it starts
        self._function = function

    def run(self) -> None:
        """Make the call on this thread."""
        _current_thread.call = self
        try:
            report_progress()
            self.future.set_result(self._function())
        except BaseException as error:  # noqa: BLE001 (the future's owner gets it)
            self.future.set_exception(error)
        finally:
            _current_thread.call = None
            del self._function  # it may refer to the arena
            self.ended.set_result(None)

    def has_ended(self, wait_seconds: float) -> bool:
        """Return whether the call has ended, after waiting a while for that."""
        with contextlib.suppress(TimeoutError):
            self.ended.result(wait_seconds)
        return self.ended.done()


class DirectoryThreads:
    """The threads of one directory, which start with its first call."""

    def __init__(self, count: int) -> None:
        self._pool = ThreadPool("disk", count)
        self._calls: set[Call[Any]] = set()

    @property
    def is_idle(self) -> bool:
        """Whether every call has ended."""
        return not self._calls

    @property
    def silent_seconds(self) -> float:
        """The longest time for which a running call has made no progress."""
        now = time.monotonic()
        return max((now - call.progress_at for call in self._calls.copy() if call.progress_at), default=0.0)

    def start(self, function: Callable[[], T]) -> Call[T]:
        """Queue a call."""
        call = Call(function)
        self._calls.add(call)
        self._pool.submit(self._run, call)
        return call

    def abandon_all(self) -> None:
        """Have every call end as soon as it makes progress."""
        for call in self._calls.copy():
            call.is_abandoned = True

    def close(self) -> None:
        """Let the threads end once their calls have."""
        self._pool.shutdown()

    def _run(self, call: Call[Any]) -> None:
        call.run()
        self._calls.discard(call)
