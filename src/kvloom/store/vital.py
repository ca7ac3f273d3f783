"""Work that a daemon cannot do without. If it fails the daemon stops, so that a new one can take its place.

That is better than one which looks healthy and writes nothing, or whose index was left half changed.
"""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any


def start(work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
    (task := asyncio.create_task(work)).add_done_callback(_ended)
    return task


def fail(error: BaseException) -> None:
    asyncio.get_running_loop().call_exception_handler({"message": "the daemon stops", "exception": error, "vital": 1})


def on_failure(stop: Callable[[BaseException], object]) -> None:
    """No memory is such a failure, wherever on the loop it goes uncaught."""

    def handle(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        if context.pop("vital", None) or isinstance(context.get("exception"), MemoryError):
            stop(context["exception"])
        loop.default_exception_handler(context)

    asyncio.get_running_loop().set_exception_handler(handle)


def _ended(task: asyncio.Task[None]) -> None:
    if not task.cancelled() and (error := task.exception()):
        fail(error)
