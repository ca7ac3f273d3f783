"""What the checks share: a device, their sizes, and one daemon."""

import contextlib
import functools
import platform
import threading
import time
from importlib import metadata

import pytest
import torch

import kvloom
from kvloom.cli.bench.harness import served_cache
from kvloom.config import ignore_users_settings
from kvloom.core.model import UNIDENTIFIED

from stand_in import CountingRuntime, StandIn

STALL_SECONDS = 10


class Rig:
    """`mode` is "gpu", "counting" (full sizes, and nothing is copied) or "rehearsal" (which judges no speed)."""

    def __init__(self, mode):
        ignore_users_settings()
        self.mode = mode
        self.full_size = mode != "rehearsal"
        self.device = torch.device("cuda:0" if mode == "gpu" else "cpu")
        self.tokens = 32_768 if self.full_size else 128
        self.repeats = 7 if self.full_size else 1
        self.memory = 12 << 30 if self.full_size else 8 << 20
        self.settings = {} if self.full_size else {"chunk_size": 64}
        self._stack = contextlib.ExitStack()
        self.runtime = torch.cuda
        if mode != "gpu":
            patch = self._stack.enter_context(pytest.MonkeyPatch.context())
            self.runtime = (CountingRuntime() if mode == "counting" else StandIn()).install(patch)

    @functools.cached_property
    def daemon(self):
        """A cache that has not touched the device. Others join its daemon."""
        return self._stack.enter_context(served_cache(UNIDENTIFIED, self.memory, **self.settings))

    @functools.cached_property
    def cache(self):
        """A cache whose arena is page-locked."""
        self.daemon.notes.leave_to_adapter()  # as in an engine, whose scheduler reports the requests
        self.daemon.prepare_device(self.device)
        self.wait_until_locked(self.daemon)
        return self.daemon

    def wait_until_locked(self, cache, meanwhile=lambda: time.sleep(0.02)):
        """Return once the cache has page-locked its arena. It raises if that stops making progress."""
        locked, progressed = 0, time.monotonic()
        while locked < self.memory:
            meanwhile()
            if (now := cache.stats()["page_locked_bytes"]) > locked:
                locked, progressed = now, time.monotonic()
            elif time.monotonic() - progressed > STALL_SECONDS:
                raise TimeoutError(f"page-locking stopped after {locked} bytes")

    def join(self, **settings):
        return kvloom.Cache(UNIDENTIFIED, address=self.daemon.address, timeout=60, **self.settings, **settings)

    def meets(self, target_is_met):
        return bool(target_is_met) or not self.full_size

    def describe(self):
        installed = {one.name: one.version for one in metadata.distributions()}
        device = torch.cuda.get_device_name() if self.mode == "gpu" else f"none: {self.mode}"
        versions = {name: installed.get(name) for name in ("torch", "triton", "transformers")}
        return {"device": device, "python": platform.python_version(), **versions}

    def close(self):
        self._stack.close()


@contextlib.contextmanager
def repeating(work):
    """Run `work` again and again on another thread. The list that it yields gets the seconds of each run."""
    stop = threading.Event()
    seconds = []

    def repeat():
        while not stop.is_set():
            started = time.perf_counter()
            work()
            seconds.append(time.perf_counter() - started)

    thread = threading.Thread(target=repeat)
    thread.start()
    try:
        yield seconds
        assert thread.is_alive(), "the work beside the benchmark failed"
    finally:
        stop.set()
        thread.join()


def busy_python():
    """A thread that never gives up the GIL by itself, as an engine's scheduler does not."""
    return repeating(lambda: sum(number for number in range(10_000)))
