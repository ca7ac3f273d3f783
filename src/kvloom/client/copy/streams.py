"""A GPU's streams, as far as kvloom needs them.

A copy runs after all that the calling thread has queued on its current stream, and has ended when the call returns.
Events are the only ordering: nothing waits for the whole device.

A lane: a stream with a staging buffer of its own. The stream keeps the buffer's uses in order.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

T = TypeVar("T")

# By device type: `torch.cuda`, or something with its interface. Tests put a stand-in here for the CPU.
RUNTIMES: dict[str, Any] = {"cuda": torch.cuda}
_relays = threading.local()


def has_streams(device: torch.device) -> bool:
    return device.type in RUNTIMES


def mark(device: torch.device) -> Any:
    """An event behind all that the current stream has been given. A thread that waits for it sleeps."""
    runtime = RUNTIMES[device.type]
    with runtime.device(device):
        (event := runtime.Event(blocking=True)).record()
    return event


def settle(device: torch.device) -> None:
    """Wait for the current stream."""
    if has_streams(device):
        mark(device).synchronize()


@contextlib.contextmanager
def on(device: torch.device, stream: Any) -> Iterator[None]:
    # Without the first, leaving the second would start a context on GPU 0, the current one in a new thread.
    with RUNTIMES[device.type].device(device), RUNTIMES[device.type].stream(stream):
        yield


def carry(device: torch.device, job: Callable[[], T], after: Any = None) -> Callable[[], T]:
    """Wrap a job for another thread, whose current stream is then behind the event `after`.

    By default, that is behind all that this thread has queued.
    """
    if not has_streams(device):
        return job
    runtime = RUNTIMES[device.type]
    queued = after or mark(device)

    def carried() -> T:
        relays = vars(_relays).setdefault("streams", {})
        if (runtime, device) not in relays:
            relays[runtime, device] = runtime.Stream(device)
        with on(device, relay := relays[runtime, device]):
            relay.wait_event(queued)
            return job()

    return carried


class Lane:
    def __init__(self, device: torch.device, size: int, priority: int) -> None:
        self._device = device
        self.stream = RUNTIMES[device.type].Stream(device, priority)
        self._allocate(size)

    def grow(self, size: int) -> None:
        """Make the buffer hold at least `size` bytes. That may lose what it holds."""
        if self.size < size:
            self.stream.synchronize()
            self._allocate(size)

    def _allocate(self, size: int) -> None:
        with on(self._device, self.stream):  # torch reuses freed memory in the order of the stream that got it
            self.buffer = torch.empty(size, dtype=torch.uint8, device=self._device)
        self.address: int = self.buffer.data_ptr()
        self.size: int = size
