"""`torch.cuda` and CUDA's driver for CPU tensors, as unkind as CUDA may be.

What a stream is given runs only when something waits for it, and in a random order with all that no event orders.
Outside any stream, operations run at once. Kernels run in Triton's interpreter.
"""

import contextlib
import ctypes
import functools
import random
import threading
from collections import Counter, deque
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from kvloom.client.copy import streams
from kvloom.client.copy.gpu import driver
from kvloom.client.copy.gpu.triton_copy import TritonCopy


class Stream:
    def __init__(self, runtime):
        self.runtime, self.queue, self.given, self.done = runtime, deque(), 0, 0
        self.cuda_stream = len(runtime.streams)

    def put(self, work):
        with self.runtime.lock:
            self.queue.append(work)
            self.given += 1

    def wait_event(self, event):
        self.put((event.stream, event.count))

    def synchronize(self):
        self.runtime.reach(self, self.given)


class Event:
    def __init__(self, runtime):
        self.runtime, self.stream, self.count = runtime, None, 0

    def record(self, stream=None):
        self.stream = stream or getattr(self.runtime.current, "stream", None)
        self.count = self.stream.given if self.stream else 0

    def synchronize(self):
        self.runtime.reach(self.stream, self.count)


class Deferred(TorchDispatchMode):
    def __init__(self, runtime):
        super().__init__()
        self.runtime = runtime

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs, stream, name = kwargs or {}, self.runtime.current.stream, operation.overloadpacket.__name__
        if not operation._schema.is_mutable or name == "set_":
            if not (operation.is_view or name == "set_" or "empty" in name):
                stream.synchronize()  # it reads, and its result is needed now
            return operation(*args, **kwargs)
        self.runtime.launches[name] += 1
        for tensor in args[:2] if name == "copy_" else ():
            assert self.runtime.is_one_dma(tensor.data_ptr(), tensor.nbytes), "a copy spans two registrations"
        stream.put(lambda: operation(*args, **kwargs))
        return kwargs.get("out", args[0])


def words_at(address, count):
    return list((ctypes.c_int64 * count).from_address(address))


def c_function(method, arguments):
    return ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_int64] * arguments)(method)


class Driver(driver.Driver):
    """The driver's functions, with their C signatures. They put their work on the stand-in's streams."""

    def __init__(self, runtime, batches):
        self.runtime = runtime
        self.kernels = []
        library = SimpleNamespace(
            cuLaunchKernel=c_function(self._launch, 11),
            cuMemcpyHtoDAsync_v2=c_function(self._copy, 4),
            cuMemcpyDtoHAsync_v2=c_function(self._copy, 4),
            cuThreadExchangeStreamCaptureMode=lambda mode: 0,
        )
        if batches:
            library.cuMemcpyBatchAsync = c_function(self._copy_batch, 9)
        super().__init__(library, driver.CUDA, None)

    def load(self, spec):
        from triton.runtime.interpreter import InterpretedFunction

        from kvloom.client.copy.gpu.triton_kernels import KERNELS

        function = KERNELS[spec.name]
        arguments = len(function.arg_names) - len(spec.constants)
        self.kernels.append((InterpretedFunction(function.fn), arguments, spec.constants))
        return driver.Kernel(len(self.kernels) - 1, 128, 0)

    def _launch(self, handle, x, y, z, _threads_x, _threads_y, _threads_z, _shared, stream, parameters, _extra):
        kernel, count, constants = self.kernels[handle]
        arguments = [words_at(address, 1)[0] for address in words_at(parameters, count)]
        return self._put("kernel", stream, lambda: kernel[x, y, z](*arguments, **constants))

    def _copy(self, target, source, size, stream):
        return self._put_copies(stream, [(target, source, size)])

    def _copy_batch(self, targets, sources, sizes, count, _attributes, _firsts, _attribute_count, _failed, stream):
        runs = zip(*(words_at(array, count) for array in (targets, sources, sizes)), strict=True)
        return self._put_copies(stream, list(runs))

    def _put_copies(self, stream, runs):
        if not all(end and self.runtime.is_one_dma(end, size) for *ends, size in runs for end in ends):
            return 1
        return self._put("dma", stream, lambda: [ctypes.memmove(*run) for run in runs])

    def _put(self, kind, stream, work):
        self.runtime.launches[kind] += 1
        self.runtime.streams[stream].put(work)
        return 0


class StandIn:
    """Without `triton` it is a machine that lacks it, and without `batches` one whose driver is before CUDA 12.8."""

    def __init__(self, triton=True, batches=True):
        self.driver = Driver(self, batches)
        if not triton:
            self.driver.load = functools.partial(_no_module, "triton")
        self.lock, self.current, self.streams = threading.RLock(), threading.local(), []
        self.launches, self.pinned, self.pin_error = Counter(), {}, 0
        self.free_bytes = 1 << 30
        self.eagerness = 0.1  # the chance that a stream which nobody waits for gets a turn
        self._dice = random.Random(0)

    def install(self, monkeypatch):
        """Send CPU tensors down the GPU's path."""
        monkeypatch.setitem(streams.RUNTIMES, "cpu", self)
        monkeypatch.setitem(driver.DRIVERS, "cpu", lambda device: self.driver)
        return self

    def Stream(self, device=None, priority=0):
        with self.lock:
            self.streams.append(stream := Stream(self))
        return stream

    def current_stream(self, device=None):
        """Outside any stream, the caller itself waits."""
        return getattr(self.current, "stream", None) or SimpleNamespace(wait_event=Event.synchronize)

    def Event(self, blocking=False):
        return Event(self)

    def device(self, device):
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def stream(self, stream):
        before, self.current.stream = getattr(self.current, "stream", None), stream
        try:
            with contextlib.nullcontext() if before else Deferred(self):
                yield
        finally:
            self.current.stream = before

    def synchronize(self):
        for stream in self.streams:
            stream.synchronize()

    def mem_get_info(self, device=None):
        return self.free_bytes, 80 << 30

    def empty_cache(self):
        """Host memory goes back by itself."""

    def _sleep(self, cycles):
        """All work is late here."""

    def cudart(self):
        def register(address, size, flags):
            return self.pin_error or self.pinned.update({address: size}) or 0

        return SimpleNamespace(cudaHostRegister=register, cudaHostUnregister=self.pinned.pop)

    def is_one_dma(self, start, size):
        edges = [edge for address, length in list(self.pinned.items()) for edge in (address, address + length)]
        return not any(start < edge < start + size for edge in edges)

    def reach(self, stream, count):
        with self.lock, _disable_current_modes(), torch.inference_mode():
            while stream and stream.done < count:
                # Mostly what is waited for, so that the rest stays late.
                self._advance(stream if self._dice.random() >= self.eagerness else self._dice.choice(self.streams))

    def _advance(self, stream):
        if not stream.queue:
            return
        if callable(work := stream.queue[0]):
            work()
        elif work[0] and work[0].done < work[1]:
            self._advance(work[0])
            return
        stream.queue.popleft()
        stream.done += 1


def _no_module(name, *_):
    raise ModuleNotFoundError(f"No module named {name!r}")


class CountingRuntime(StandIn):
    """It takes the calls and runs nothing, so it serves at any size."""

    def __init__(self):
        super().__init__()
        self.driver = _CountingDriver(self, batches=True)

    def install(self, monkeypatch):
        monkeypatch.setattr(TritonCopy, "check", lambda *_: None)
        return super().install(monkeypatch)

    def reach(self, stream, count):
        """There is nothing to wait for."""


class _CountingDriver(Driver):
    def _launch(self, *_):
        self.runtime.launches["kernel"] += 1
        return 0

    def _copy(self, *_):
        self.runtime.launches["dma"] += 1
        return 0

    _copy_batch = _copy
