"""A GPU's streams and events, as far as kvloom needs them.

A copy runs after all that the calling thread has queued on its current stream. Events are the only ordering: nothing
waits for the whole device.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any, Protocol, TypeVar, cast

import torch

T = TypeVar("T")


class GpuStream(Protocol):
    """What kvloom uses of a `torch.cuda.Stream`."""

    cuda_stream: int  # the driver's handle

    def wait_event(self, event: "GpuEvent") -> None: ...

    def synchronize(self) -> None: ...


class GpuEvent(Protocol):
    """What kvloom uses of a `torch.cuda.Event`."""

    def record(self, stream: GpuStream | None = None) -> None: ...

    def synchronize(self) -> None: ...


class GpuRuntime(Protocol):
    """What kvloom uses of the module `torch.cuda`."""

    def Stream(self, device: torch.device, priority: int = 0) -> GpuStream: ...

    def Event(self, *, blocking: bool) -> GpuEvent: ...

    def device(self, device: torch.device) -> contextlib.AbstractContextManager[object]: ...

    def stream(self, stream: GpuStream) -> contextlib.AbstractContextManager[object]: ...

    def mem_get_info(self, device: torch.device) -> tuple[int, int]: ...

    def empty_cache(self) -> None: ...

    def cudart(self) -> Any: ...


# By device type. Tests add a stand-in for "cpu", which sends CPU tensors down the GPU's path.
RUNTIMES: dict[str, GpuRuntime] = {"cuda": cast(GpuRuntime, torch.cuda)}


class _ThreadStreams(threading.local):
    """The streams on which one thread runs the jobs that other threads have wrapped for it."""

    def __init__(self) -> None:
        self.by_device: dict[tuple[GpuRuntime, torch.device], GpuStream] = {}


_thread_streams = _ThreadStreams()


def has_streams(device: torch.device) -> bool:
    """Return whether the device is a GPU, whose work is queued on streams."""
    return device.type in RUNTIMES


def record_event(device: torch.device) -> GpuEvent:
    """Return an event behind all that is queued on the current stream. A thread that waits for it does not spin."""
    runtime = RUNTIMES[device.type]
    with runtime.device(device):
        event = runtime.Event(blocking=True)
        event.record()
    return event


def wait_for_current_stream(device: torch.device) -> None:
    """Wait for all that is queued on the current stream. On a CPU, it does nothing."""
    if has_streams(device):
        record_event(device).synchronize()


@contextlib.contextmanager
def use_stream(device: torch.device, stream: GpuStream) -> Iterator[None]:
    """Make `stream` the current stream within the block."""
    runtime = RUNTIMES[device.type]
    # The device is set too. A new thread's current device is GPU 0, and leaving the stream would start a context there.
    with runtime.device(device), runtime.stream(stream):
        yield


def wrap_for_other_thread(device: torch.device, job: Callable[[], T], after: GpuEvent | None = None) -> Callable[[], T]:
    """Wrap a job for another thread, so that the job's GPU work runs after the event `after`.

    By default, it runs after all that the calling thread has queued so far. On a CPU, the job is returned as it is.
    """
    if not has_streams(device):
        return job
    runtime = RUNTIMES[device.type]
    event = after or record_event(device)

    def run_after_event() -> T:
        stream = _thread_streams.by_device.get((runtime, device))
        if stream is None:
            stream = runtime.Stream(device)
            _thread_streams.by_device[runtime, device] = stream
        with use_stream(device, stream):
            stream.wait_event(event)
            return job()

    return run_after_event


class Lane:
    """A stream with a buffer of its own in GPU memory. The stream keeps the uses of the buffer in order."""

    def __init__(self, device: torch.device, size: int, priority: int) -> None:
        """Allocate `size` bytes. As in CUDA, a lower `priority` goes first."""
        self._device = device
        self.stream = RUNTIMES[device.type].Stream(device, priority)
        self._allocate(size)

    def ensure_size(self, size: int) -> None:
        """Make the buffer at least `size` bytes long. Its contents may be lost."""
        if self.size < size:
            self.stream.synchronize()
            self._allocate(size)

    def _allocate(self, size: int) -> None:
        # torch reuses freed memory in the order of the stream that allocated it, so that must be this stream.
        with use_stream(self._device, self.stream):
            self.buffer = torch.empty(size, dtype=torch.uint8, device=self._device)
        self.address: int = self.buffer.data_ptr()
        self.size: int = size
