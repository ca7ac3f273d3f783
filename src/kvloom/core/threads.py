"""Background work: a thread pool that never blocks the process's exit, and the daemon's critical asyncio tasks."""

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

_JobQueue = queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None]  # None tells the threads to exit.
_IS_CRITICAL = "critical"  # a key in the context that asyncio gives to an exception handler


class ThreadPool(Executor):
    """A fixed number of daemon threads, which start with the first job and exit at `shutdown` or with the pool.

    `ThreadPoolExecutor` will not do. It joins its threads at exit, so one read that is stuck on a dead disk would keep
    an engine alive. It also refuses work during exit, when a cache still has writes to flush.
    """

    _pid: int
    _jobs: _JobQueue
    _stop_threads: Callable[[], object] | None  # None while no threads are running

    def __init__(self, name: str, count: int) -> None:
        self.num_threads = count
        self._thread_name = f"kvloom-{name}"
        self._reset_for_this_process()

    def start(self) -> Self:
        """Start the threads unless they are running, and return the pool.

        The daemon calls this at startup. If memory ran short later, `Thread.start` would block its event loop for ever.
        """
        with self._lock:
            if self._stop_threads is None:
                self._jobs = queue.SimpleQueue()
                for _ in range(self.num_threads):
                    threading.Thread(target=_run_jobs, args=(self._jobs,), name=self._thread_name, daemon=True).start()
                finalizer = weakref.finalize(self, self._jobs.put, None)
                finalizer.atexit = False
                self._stop_threads = finalizer
        return self

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        """Queue a call, and return its future. This works after `shutdown`, after a fork and during exit."""
        if self._pid != os.getpid():  # Threads do not survive a fork.
            self._reset_for_this_process()
        future: Future[T] = Future()
        with self._lock:
            self.start()
            self._jobs.put((future, lambda: fn(*args, **kwargs)))
        return future

    def shutdown(self, wait: bool = False, *, cancel_futures: bool = False) -> None:
        """Let the threads exit once they have run the queued jobs. It never waits or cancels, whatever its arguments.

        A later job starts new threads, so every job that is submitted gets run.
        """
        if self._pid != os.getpid():
            return
        with self._lock:
            if self._stop_threads is not None:
                self._stop_threads()
            self._stop_threads = None

    def _reset_for_this_process(self) -> None:
        self._lock = threading.RLock()  # A finaliser may submit a job in the middle of `submit`.
        self._stop_threads = None
        self._pid = os.getpid()


def _run_jobs(jobs: _JobQueue) -> None:
    """Run a pool's jobs on this thread. It has no reference to the pool, so the pool can be garbage collected."""
    while (job := jobs.get()) is not None:
        _run_job(*job)
        del job  # An idle thread must not keep the job's arguments alive, as they may refer to an arena.
    jobs.put(None)  # Tell the next thread to exit too.


def _run_job(future: Future[T], call: Callable[[], T]) -> None:
    if not future.set_running_or_notify_cancel():
        return
    try:
        future.set_result(call())
    except BaseException as error:  # noqa: BLE001 (the future's owner gets it)
        future.set_exception(error)


def wait_uninterruptibly(wait: Callable[[], object]) -> None:
    """Call `wait` until it returns, and only then raise any KeyboardInterrupt or SystemExit that interrupted it.

    Use it for work that must have ended before its caller goes on, such as a copy into an engine's pages.
    """
    try:
        wait()
    except Exception:
        raise
    except BaseException:
        wait_uninterruptibly(wait)
        raise


def critical_task(work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
    """Start a task that the daemon cannot do without. If the task fails, the daemon stops.

    A new daemon can then take its place. That is better than one which looks healthy and writes nothing, or whose
    index was left half changed.
    """
    task = asyncio.create_task(work)
    task.add_done_callback(_stop_daemon_if_failed)
    return task


def stop_daemon(error: BaseException) -> None:
    """Report a critical failure, which stops the daemon that runs on this event loop."""
    context = {"message": "the daemon stops", "exception": error, _IS_CRITICAL: True}
    asyncio.get_running_loop().call_exception_handler(context)


def on_critical_failure(stop: Callable[[BaseException], object]) -> None:
    """Have this event loop call `stop` on a critical failure. Any uncaught MemoryError counts as one."""

    def handle_exception(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        is_critical = context.pop(_IS_CRITICAL, False)
        if is_critical or isinstance(context.get("exception"), MemoryError):
            stop(context["exception"])
        loop.default_exception_handler(context)

    asyncio.get_running_loop().set_exception_handler(handle_exception)


def _stop_daemon_if_failed(task: asyncio.Task[None]) -> None:
    if task.cancelled():
        return
    if error := task.exception():
        stop_daemon(error)
