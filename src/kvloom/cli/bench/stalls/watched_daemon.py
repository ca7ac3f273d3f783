"""A daemon in another process, with a watch on its event loop. Run as a module, this is that process.

The watch is a timer that is due every millisecond. A *stall* is the time from one of its calls to the next, so it
covers all that the loop ran in between, and all its waiting for the GIL.
"""

import asyncio
import contextlib
import json
import logging
import subprocess
import sys
import time
from collections.abc import Iterator
from typing import NamedTuple

import psutil

from kvloom.client.admin import Admin
from kvloom.config import load_settings
from kvloom.daemon.launch import READY, serve

WATCH_SECONDS = 0.001


class Stalls(NamedTuple):
    """The longest stall over some time, in milliseconds."""

    clock_ms: float
    cpu_ms: float  # without the time in which the daemon had no CPU, which other programs may cause


class WatchedDaemon:
    """The benchmark's handle on the daemon."""

    def __init__(self, process: subprocess.Popen[str], address: str) -> None:
        self.address = address
        self.admin = Admin(address)
        self._process = process

    def take_stalls(self) -> Stalls:
        """Return the longest stall since the last call."""
        assert self._process.stdin and self._process.stdout
        print(file=self._process.stdin, flush=True)
        answer = self._process.stdout.readline()
        if not answer:
            raise OSError("the benchmark's daemon has stopped")
        return Stalls(*json.loads(answer))

    def heap_mib(self) -> float:
        """Return the daemon's resident memory, without its arena and the files that it maps."""
        memory = psutil.Process(self._process.pid).memory_info()
        return float(memory.rss - memory.shared) / 2**20


@contextlib.contextmanager
def watched_daemon(address: str, **settings: object) -> Iterator[WatchedDaemon]:
    """Start a daemon with these settings, and yield it as soon as it serves."""
    command = [sys.executable, "-m", __name__, json.dumps(settings | {"listen": address})]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout
            if process.stdout.readline().strip() != READY:
                raise OSError("the benchmark's daemon did not start")
            yield WatchedDaemon(process, address)
        finally:
            process.terminate()
            process.wait()


class _LoopWatch:
    """Times the running event loop, and answers each line on stdin with the `Stalls` since the last."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._longest = Stalls(0, 0)
        self._last_clock = time.perf_counter()
        self._last_cpu = time.process_time()
        self._loop.add_reader(sys.stdin, self._answer)
        self._on_timer()
        print(READY, flush=True)

    def _on_timer(self) -> None:
        self._measure()
        self._loop.call_later(WATCH_SECONDS, self._on_timer)

    def _measure(self) -> None:
        clock = time.perf_counter()
        cpu = time.process_time()
        clock_ms = 1e3 * (clock - self._last_clock)
        cpu_ms = min(1e3 * (cpu - self._last_cpu), clock_ms)  # several threads may have run at once
        self._longest = Stalls(max(self._longest.clock_ms, clock_ms), max(self._longest.cpu_ms, cpu_ms))
        self._last_clock = clock
        self._last_cpu = cpu

    def _answer(self) -> None:
        if not sys.stdin.readline():  # the benchmark was killed
            sys.exit(1)
        self._measure()
        print(json.dumps(self._longest), flush=True)
        self._longest = Stalls(0, 0)


if __name__ == "__main__":
    logging.getLogger("kvloom.changes").setLevel(logging.ERROR)
    serve(load_settings(json.loads(sys.argv[1])), on_ready=_LoopWatch)
