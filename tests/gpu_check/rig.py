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
from kvloom.config import unset_settings_variables
from kvloom.core.model import UNIDENTIFIED_MODEL

from stand_in import CountingRuntime, StandIn

STALL_SECONDS = 10
STAND_INS = {"counting": CountingRuntime, "rehearsal": StandIn}  # by mode


class Rig:
    """The setting of one run of the checks. `mode` is one of:

    gpu         full sizes, on a real GPU
    counting    full sizes, on a driver that only counts its calls and copies nothing
    rehearsal   small sizes, on the stand-in for CUDA; no target of speed applies
    """

    def __init__(self, mode):
        unset_settings_variables()
        self.mode = mode
        self.full_size = mode != "rehearsal"
        self.device = torch.device("cuda:0" if mode == "gpu" else "cpu")
        self.tokens = 32_768 if self.full_size else 128
        self.repeats = 7 if self.full_size else 1
        self.arena_bytes = 12 << 30 if self.full_size else 8 << 20
        self.settings = {} if self.full_size else {"chunk_size": 64}
        self._cleanup = contextlib.ExitStack()
        self.runtime = torch.cuda
        if mode != "gpu":
            monkeypatch = self._cleanup.enter_context(pytest.MonkeyPatch.context())
            self.runtime = STAND_INS[mode]().install(monkeypatch)

    @functools.cached_property
    def daemon(self):
        """A cache that has not touched the device. Others join its daemon."""
        return self._cleanup.enter_context(served_cache(UNIDENTIFIED_MODEL, self.arena_bytes, **self.settings))

    @functools.cached_property
    def cache(self):
        """A cache whose arena is page-locked."""
        self.daemon.notes.leave_to_adapter()  # as in an engine, whose scheduler reports the requests
        self.daemon.prepare_device(self.device)
        self.wait_until_locked(self.daemon)
        return self.daemon

    def wait_until_locked(self, cache, between_polls=lambda: time.sleep(0.02)):
        """Return once the cache has page-locked its arena. Raise TimeoutError if that stops making progress."""
        locked_bytes = 0
        last_progress = time.monotonic()
        while locked_bytes < self.arena_bytes:
            between_polls()
            locked_now = cache.stats()["page_locked_bytes"]
            if locked_now > locked_bytes:
                locked_bytes = locked_now
                last_progress = time.monotonic()
            elif time.monotonic() - last_progress > STALL_SECONDS:
                raise TimeoutError(f"page-locking stopped after {locked_bytes} bytes")

    def open_client(self, **settings):
        """Return a new cache on the shared daemon. It has its own mapping of the arena, not yet page-locked."""
        return kvloom.Cache(UNIDENTIFIED_MODEL, address=self.daemon.address, timeout=60, **self.settings, **settings)

    def meets(self, target_is_met):
        """Return whether a target of speed passes. In a rehearsal, every one does."""
        return bool(target_is_met) or not self.full_size

    def describe_machine(self):
        installed = {distribution.name: distribution.version for distribution in metadata.distributions()}
        device = torch.cuda.get_device_name() if self.mode == "gpu" else f"none: {self.mode}"
        versions = {name: installed.get(name) for name in ("torch", "triton", "transformers")}
        return {"device": device, "python": platform.python_version(), **versions}

    def close(self):
        self._cleanup.close()


@contextlib.contextmanager
def repeating(work):
    """Run `work` again and again on another thread. Yield a list that gets the seconds of each run."""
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


def busy_python_thread():
    """Run a thread that never gives up the GIL by itself, like an engine's scheduler."""
    return repeating(lambda: sum(number for number in range(10_000)))
