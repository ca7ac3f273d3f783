"""A stand-in for `torch.cuda` and CUDA's driver, which sends CPU tensors down the GPU's path.

It is as unkind as CUDA may be. Work that is queued on a stream runs only when something waits for it, and in a random
order with all work that no event orders. Outside any stream, operations run at once. Kernels run in Triton's
interpreter.
"""

import contextlib
import ctypes
import dataclasses
import functools
import random
import threading
from collections import Counter, deque
from importlib.util import find_spec
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from kvloom.client.copy import streams
from kvloom.client.copy.gpu import driver
from kvloom.client.copy.gpu.triton_copy import TritonCopy

SUCCESS = 0
INVALID_VALUE = 1  # CUDA's error code


class WaitForStream(NamedTuple):
    """An item of a stream's queue that blocks it until another stream has done so many items."""

    stream: "FakeStream | None"
    num_items: int


class FakeStream:
    """A queue whose items are each a function to call or a `WaitForStream`."""

    def __init__(self, runtime):
        self.runtime = runtime
        self.cuda_stream = len(runtime.streams)  # the handle is its index there
        self.queue = deque()
        self.num_queued = 0
        self.num_done = 0

    def put(self, item):
        with self.runtime.mutex:
            self.queue.append(item)
            self.num_queued += 1

    def wait_event(self, event):
        self.put(WaitForStream(event.stream, event.num_items))

    def synchronize(self):
        self.runtime.run_until(self, self.num_queued)

    def step(self):
        """Do the next item. If that waits for another stream, do an item of that stream instead."""
        if not self.queue:
            return
        item = self.queue[0]
        if callable(item):
            item()
        elif item.stream and item.stream.num_done < item.num_items:
            item.stream.step()
            return
        self.queue.popleft()
        self.num_done += 1


class FakeEvent:
    """A place in a stream's queue. One that was recorded outside any stream has passed already."""

    def __init__(self, runtime):
        self.runtime = runtime
        self.stream = None
        self.num_items = 0

    def record(self, stream=None):
        self.stream = stream or self.runtime.thread.stream
        self.num_items = self.stream.num_queued if self.stream else 0

    def synchronize(self):
        self.runtime.run_until(self.stream, self.num_items)


class DeferWrites(TorchDispatchMode):
    """Queues torch's in-place operations on the current stream, instead of running them."""

    def __init__(self, runtime):
        super().__init__()
        self.runtime = runtime

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        stream = self.runtime.thread.stream
        name = operation.overloadpacket.__name__
        if not operation._schema.is_mutable or name == "set_":
            reads_memory = not (operation.is_view or name == "set_" or "empty" in name)
            if reads_memory:
                stream.synchronize()  # its result is needed now
            return operation(*args, **kwargs)

        self.runtime.launches[name] += 1
        if name == "copy_":
            for tensor in args[:2]:
                assert self.runtime.is_one_dma(tensor.data_ptr(), tensor.nbytes), "a copy spans two registrations"
        stream.put(lambda: operation(*args, **kwargs))
        return kwargs.get("out", args[0])


def read_words(address, count):
    return list((ctypes.c_int64 * count).from_address(address))


def widen_bfloat16(handle):
    """Return a tensor of Triton's interpreter, which keeps bfloat16 as bits, as numbers that numpy can multiply."""
    if not handle.dtype.is_bf16():
        return handle
    return dataclasses.replace(
        handle, data=(handle.data.astype(np.uint32) << 16).view(np.float32), dtype=handle.dtype.__class__("fp32")
    )


def as_c_function(function, num_arguments):
    return ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_int64] * num_arguments)(function)


class FakeDriver(driver.Driver):
    """The driver's functions, with their C signatures. They queue their work on the stand-in's streams."""

    def __init__(self, runtime, *, has_triton=True, has_batched_copies=True):
        self._runtime = runtime
        self._has_triton = has_triton
        self._kernels = []  # a kernel's handle is its index here
        library = SimpleNamespace(
            cuLaunchKernel=as_c_function(self._launch, 11),
            cuMemcpyHtoDAsync_v2=as_c_function(self._copy, 4),
            cuMemcpyDtoHAsync_v2=as_c_function(self._copy, 4),
            cuThreadExchangeStreamCaptureMode=lambda mode: SUCCESS,
        )
        if has_batched_copies:
            library.cuMemcpyBatchAsync = as_c_function(self._copy_batch, 9)
        super().__init__(library, driver.CUDA, target=None)

    def load(self, spec):
        if not self._has_triton:
            raise ModuleNotFoundError("No module named 'triton'")
        from triton.runtime.interpreter import InterpretedFunction

        from kvloom.client.copy.gpu.triton_kernels import KERNELS

        function = KERNELS[spec.name]
        num_arguments = len(function.arg_names) - len(spec.constants)
        self._kernels.append((InterpretedFunction(function.fn), num_arguments, spec.constants))
        return driver.LoadedKernel(handle=len(self._kernels) - 1, threads_per_block=128, shared_memory_bytes=0)

    def _launch(self, handle, x, y, z, _threads_x, _threads_y, _threads_z, _shared, stream, parameters, _extra):
        kernel, num_arguments, constants = self._kernels[handle]
        arguments = [read_words(address, 1)[0] for address in read_words(parameters, num_arguments)]
        return self._queue("kernel", stream, lambda: kernel[x, y, z](*arguments, **constants))

    def _copy(self, target, source, size, stream):
        return self._queue_copies(stream, [(target, source, size)])

    def _copy_batch(self, targets, sources, sizes, count, _attributes, _starts, _num_attributes, _failed, stream):
        runs = zip(read_words(targets, count), read_words(sources, count), read_words(sizes, count), strict=True)
        return self._queue_copies(stream, list(runs))

    def _queue_copies(self, stream, runs):
        for target, source, size in runs:
            for address in (target, source):
                if not address or not self._runtime.is_one_dma(address, size):
                    return INVALID_VALUE

        def copy():
            for target, source, size in runs:
                ctypes.memmove(target, source, size)

        return self._queue("dma", stream, copy)

    def _queue(self, kind, stream, work):
        self._runtime.launches[kind] += 1
        self._runtime.streams[stream].put(work)
        return SUCCESS


class _ThreadState(threading.local):
    stream = None  # the current one


class StandIn:
    """Stands in for the module `torch.cuda`.

    Without `triton`, it is a machine that lacks Triton. Without `batches`, its driver is older than CUDA 12.8.
    """

    def __init__(self, triton=True, batches=True):
        self.driver = FakeDriver(self, has_triton=triton, has_batched_copies=batches)
        self._has_triton = triton
        self.mutex = threading.RLock()
        self.thread = _ThreadState()
        self.streams = []
        self.launches = Counter()  # by "kernel", "dma", or the name of torch's operation or of a blend's kernel
        self.page_locked = {}  # the size of each page-locked range, by its address
        self.page_lock_error = SUCCESS  # what an attempt to page-lock returns
        self.free_bytes = 1 << 30
        self.eagerness = 0.1  # the chance that a stream which nobody waits for gets a turn
        self._random = random.Random(0)

    def install(self, monkeypatch):
        """Send CPU tensors down the GPU's path, and return this stand-in."""
        monkeypatch.setitem(streams.RUNTIMES, "cpu", self)
        monkeypatch.setitem(driver.DRIVERS, "cpu", lambda device: self.driver)
        if self._has_triton and find_spec("triton"):  # vLLM's CPU build comes without it
            self._interpret_launches(monkeypatch)
        return self

    def _interpret_launches(self, monkeypatch):
        """Send the kernels that go through Triton's own launcher, as a blend's do, to the interpreter."""
        from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder, _patch_lang
        from triton.runtime.jit import JITFunction

        interpreted = functools.cache(InterpretedFunction)

        def launch(kernel, *arguments, **options):
            self.launches[kernel.fn.__name__] += 1
            stream = self.thread.stream or FakeStream(self)
            stream.put(lambda: interpreted(kernel.fn).run(*arguments, **options))
            if not self.thread.stream:  # outside any stream, it runs at once
                stream.synchronize()

        def call_from_kernel(function, *arguments, **options):
            patches = _patch_lang(function.fn)
            try:
                return interpreted(function.fn).rewrite()(*arguments, **options)
            finally:
                patches.restore()  # or no later test could compile a kernel

        def dot(builder, a, b, *others, create_dot=InterpreterBuilder.create_dot):
            return create_dot(builder, widen_bfloat16(a), widen_bfloat16(b), *others)

        monkeypatch.setattr(JITFunction, "run", launch)
        monkeypatch.setattr(JITFunction, "__call__", call_from_kernel)
        monkeypatch.setattr(InterpreterBuilder, "create_dot", dot)

    def run_until(self, stream, num_items):
        """Run queued work until `stream` has done so many items. Other streams get few turns, so they stay late."""
        with self.mutex, _disable_current_modes(), torch.inference_mode():
            while stream and stream.num_done < num_items:
                if self._random.random() >= self.eagerness:
                    stream.step()
                else:
                    self._random.choice(self.streams).step()

    def is_one_dma(self, start, size):
        """Return whether these bytes cross no edge of a page-locked range, as CUDA requires of a copy."""
        end = start + size
        for address, length in list(self.page_locked.items()):
            if start < address < end or start < address + length < end:
                return False
        return True

    # The interface of `torch.cuda`

    def Stream(self, device=None, priority=0):
        with self.mutex:
            stream = FakeStream(self)
            self.streams.append(stream)
        return stream

    def Event(self, blocking=False):
        return FakeEvent(self)

    def current_stream(self, device=None):
        """Outside any stream, operations run at once, so it is the caller that waits for an event."""
        return self.thread.stream or SimpleNamespace(wait_event=FakeEvent.synchronize)

    def device(self, device):
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def stream(self, stream):
        outer_stream = self.thread.stream
        self.thread.stream = stream
        try:
            with contextlib.nullcontext() if outer_stream else DeferWrites(self):
                yield
        finally:
            self.thread.stream = outer_stream

    def synchronize(self):
        for stream in self.streams:
            stream.synchronize()

    def mem_get_info(self, device=None):
        return self.free_bytes, 80 << 30

    def empty_cache(self):
        """Do nothing: host memory is given back by itself."""

    def _sleep(self, cycles):
        """Do nothing: all work is late here."""

    def cudart(self):
        def register(address, size, flags):
            if not self.page_lock_error:
                self.page_locked[address] = size
            return self.page_lock_error

        return SimpleNamespace(cudaHostRegister=register, cudaHostUnregister=self.page_locked.pop)


class CountingRuntime(StandIn):
    """A stand-in that counts the driver's calls and runs none, so it serves at any size."""

    def __init__(self):
        super().__init__()
        self.driver = _CountingDriver(self)

    def install(self, monkeypatch):
        monkeypatch.setattr(TritonCopy, "run_self_test", lambda *_: None)
        return super().install(monkeypatch)

    def run_until(self, stream, num_items):
        """Do nothing: there is no work to wait for."""


class _CountingDriver(FakeDriver):
    def _launch(self, *_):
        self._runtime.launches["kernel"] += 1
        return SUCCESS

    def _copy(self, *_):
        self._runtime.launches["dma"] += 1
        return SUCCESS

    _copy_batch = _copy
