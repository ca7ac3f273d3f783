"""A thread pool that never holds up the process.

`ThreadPoolExecutor` joins its threads at exit, so one read stuck on a dead disk would keep an engine alive,
and it refuses work during exit, when a cache still has writes to flush.

Work that a daemon cannot do without. If it fails the daemon stops, so that a new one can take its place.

That is better than one which looks healthy and writes nothing, or whose index was left half changed.
"""

import asyncio
import os
import queue
import threading
import weakref
from collections.abc import Callable, Coroutine
from concurrent.futures import Executor, Future
from typing import Any, ParamSpec, Self, TypeVar

P = ParamSpec("P")
T = TypeVar("T")
Job = tuple[Future[Any], Callable[[], Any]]


class ThreadPool(Executor):
    """The threads start with the first job, and end at `shutdown` or when the pool is dropped."""

    _pid: int
    _stop: Callable[[], object] | None

    def __init__(self, name: str, count: int) -> None:
        self.count = count
        self._name = f"kvloom-{name}"
        self._reset()

    def start(self) -> Self:
        """Now, for a daemon: if a later start found no memory, `Thread.start` would hold up its loop for ever."""
        with self._lock:
            if self._stop is None:
                self._jobs: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
                for _ in range(self.count):
                    threading.Thread(target=_serve, args=(self._jobs,), name=self._name, daemon=True).start()
                stop = weakref.finalize(self, self._jobs.put, None)
                self._stop, stop.atexit = stop, False
        return self

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        if self._pid != os.getpid():  # threads do not survive a fork
            self._reset()
        future: Future[T] = Future()
        with self._lock:
            self.start()._jobs.put((future, lambda: fn(*args, **kwargs)))
        return future

    def shutdown(self, wait: bool = False, *, cancel_futures: bool = False) -> None:
        """Queued jobs still run, and a later one starts new threads. So no job is left with nobody to run it."""
        if self._pid == os.getpid():
            with self._lock:
                if self._stop:
                    self._stop()
                self._stop = None

    def _reset(self) -> None:
        self._lock = threading.RLock()  # a finaliser may submit a job in the middle of `submit`
        self._stop = None
        self._pid = os.getpid()


def wait_uninterruptibly(wait: Callable[[], object]) -> None:
    """For work that must have ended before its caller goes on: Ctrl-C, too, has to wait."""
    try:
        wait()
    except Exception:
        raise
    except BaseException:
        wait_uninterruptibly(wait)
        raise


def _serve(jobs: queue.SimpleQueue[Job | None]) -> None:
    while (job := jobs.get()) is not None:
        _run(*job)
        del job  # it may hold an arena
    jobs.put(None)  # for the next thread


def _run(future: Future[T], work: Callable[[], T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(work())
        except BaseException as error:  # noqa: BLE001 (the future's owner gets it)
            future.set_exception(error)


def critical_task(work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
    (task := asyncio.create_task(work)).add_done_callback(_ended)
    return task


def stop_daemon(error: BaseException) -> None:
    asyncio.get_running_loop().call_exception_handler({"message": "the daemon stops", "exception": error, "vital": 1})


def on_critical_failure(stop: Callable[[BaseException], object]) -> None:
    """No memory is such a failure, wherever on the loop it goes uncaught."""

    def handle(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        if context.pop("vital", None) or isinstance(context.get("exception"), MemoryError):
            stop(context["exception"])
        loop.default_exception_handler(context)

    asyncio.get_running_loop().set_exception_handler(handle)


def _ended(task: asyncio.Task[None]) -> None:
    if not task.cancelled() and (error := task.exception()):
        stop_daemon(error)
