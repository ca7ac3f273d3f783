"""`torch.cuda` for CPU tensors, as unkind as CUDA may be.

What a stream is given runs only when something waits for it, and in a random order with all that no event orders.
Outside any stream, operations run at once.
"""

import contextlib
import random
import threading
from collections import Counter, deque
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes


class Stream:
    def __init__(self, runtime):
        self.runtime, self.queue, self.given, self.done = runtime, deque(), 0, 0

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

    def record(self):
        self.stream = getattr(self.runtime.current, "stream", None)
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
            self.runtime.check_dma(tensor)
        stream.put(lambda: operation(*args, **kwargs))
        return kwargs.get("out", args[0])


class StandIn:
    def __init__(self):
        self.lock, self.current, self.streams = threading.RLock(), threading.local(), []
        self.launches, self.pinned, self.pin_error = Counter(), {}, 0
        self._dice = random.Random(0)

    def Stream(self, device=None, priority=0):
        self.streams.append(stream := Stream(self))
        return stream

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

    def _sleep(self, cycles):
        """All work is late here."""

    def cudart(self):
        def register(address, size, flags):
            return self.pin_error or self.pinned.update({address: size}) or 0

        return SimpleNamespace(cudaHostRegister=register, cudaHostUnregister=self.pinned.pop)

    def check_dma(self, tensor):
        start, end = tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes
        for address, size in list(self.pinned.items()):
            assert not (start < address < end or start < address + size < end), "a copy spans two registrations"

    def reach(self, stream, count):
        with self.lock, _disable_current_modes(), torch.inference_mode():
            while stream and stream.done < count:
                # Mostly what is waited for, so that the rest stays late.
                self._advance(stream if self._dice.random() < 0.9 else self._dice.choice(self.streams))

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
