"""What the benchmarks share: a daemon in another process, prompts, and a clock."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from kvloom.client.cache import Cache
from kvloom.core.model import Model
from kvloom.daemon.server import is_listening

VOCABULARY = 128_256
START_SECONDS = 120


@contextlib.contextmanager
def served_cache(model: Model, memory: int, *flags: str, **settings: Any) -> Iterator[Cache]:
    """A cache on a new `kvloom server`, once its arena is warm."""
    with tempfile.TemporaryDirectory() as folder:
        address = os.path.join(folder, "bench.sock")
        command = [sys.executable, "-m", "kvloom", "server", "--listen", address, "--http", "off"]
        daemon = subprocess.Popen([*command, "--memory", str(memory), *flags], stderr=subprocess.PIPE, text=True)
        try:
            wait_for(lambda: is_listening(address) or daemon.poll() is not None)
            if daemon.returncode is not None:
                raise ValueError(f"the benchmark's daemon did not start: {daemon.communicate()[1].strip()}")
            with Cache(model, address=address, timeout=60, **settings) as cache:
                wait_for(lambda: cache.stats()["arena_warm"])
                yield cache
        finally:
            daemon.terminate()
            daemon.communicate()


def random_tokens(count: int, seed: int) -> list[int]:
    tokens: list[int] = np.random.default_rng(seed).integers(0, VOCABULARY, count).tolist()
    return tokens


def timed(work: Callable[..., object], *arguments: Any) -> float:
    start = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - start


def expect(what: str, got: object, wanted: object) -> None:
    if got != wanted:
        raise RuntimeError(f"the benchmark's {what} gave {got} instead of {wanted}; its timing means nothing")


def wait_for(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + START_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError("a server of the benchmark is not ready")
        time.sleep(0.02)
