"""What all the benchmarks share: a daemon in another process, random prompts, and timing."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from kvloom.client.cache import Cache
from kvloom.core.model import Model
from kvloom.daemon.server import is_listening

VOCAB_SIZE = 128_256  # Llama 3's
CALL_TIMEOUT_SECONDS = 60  # so long that a slow call is measured, and does not become a miss
WAIT_TIMEOUT_SECONDS = 120
POLL_SECONDS = 0.02


@contextlib.contextmanager
def served_cache(model: Model, memory: int, *daemon_flags: str, **settings: Any) -> Iterator[Cache]:
    """Start a `kvloom server` with `memory` bytes of RAM, and yield a cache on it once its arena is prefaulted."""
    with tempfile.TemporaryDirectory() as folder:
        address = os.path.join(folder, "bench.sock")
        command = [sys.executable, "-m", "kvloom", "server", "--listen", address, "--http", "off"]
        command += ["--memory", str(memory), *daemon_flags]
        daemon = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
        try:
            wait_for(lambda: is_listening(address) or daemon.poll() is not None)
            if daemon.returncode is not None:
                _, log = daemon.communicate()
                raise ValueError(f"the benchmark's daemon did not start: {log.strip()}")
            with Cache(model, address=address, timeout=CALL_TIMEOUT_SECONDS, **settings) as cache:
                wait_for(lambda: cache.stats()["arena_warm"])
                yield cache
        finally:
            daemon.terminate()
            daemon.communicate()


def wait_for(condition: Callable[[], object], seconds: float = WAIT_TIMEOUT_SECONDS) -> None:
    """Poll until the condition is true, or raise TimeoutError."""
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError("a server of the benchmark is not ready")
        time.sleep(POLL_SECONDS)


def random_tokens(count: int, seed: int) -> list[int]:
    """Return the token ids of a random prompt."""
    tokens: list[int] = np.random.default_rng(seed).integers(0, VOCAB_SIZE, count).tolist()
    return tokens


def timed(function: Callable[..., object], *arguments: Any) -> float:
    """Call the function, and return the seconds that it took."""
    started = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - started


def p99(values: Sequence[float]) -> float:
    """Return the 99th percentile, without interpolation."""
    return sorted(values)[len(values) * 99 // 100]


def expect(operation: str, actual: object, expected: object) -> None:
    """Raise RuntimeError unless a timed operation had the expected result."""
    if actual != expected:
        raise RuntimeError(f"the benchmark's {operation} gave {actual} instead of {expected}; its timing means nothing")
