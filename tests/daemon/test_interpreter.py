"""A daemon gives back the memory that it has freed."""

import signal
import time

import psutil
import pytest

import kvloom

from support import wait_until

BURST_MIB = 128
TRIM_SECONDS = 0.1


@pytest.mark.parametrize("is_control", [False, True])
def test_the_heap_of_a_burst_is_given_back(is_control, start_daemon, tmp_path):
    ended = tmp_path / "ended"
    # The pieces that are kept lie all over the heap, so glibc cannot shrink it from its end.
    burst = f"""
import pathlib, signal
from kvloom.daemon import interpreter
interpreter.TRIM_SECONDS = {1e9 if is_control else TRIM_SECONDS}
def burst(*_):
    global kept
    kept = [bytearray(b"x" * 4096) for _ in range({BURST_MIB} << 8)][::256]
    pathlib.Path("{ended}").touch()
signal.signal(signal.SIGUSR1, burst)
"""
    daemon = start_daemon(first=burst)
    process = psutil.Process(daemon.process.pid)
    kvloom.Admin(daemon.address).status()
    time.sleep(5 * TRIM_SECONDS)  # for the trim at the start
    limit = process.memory_info().rss + (BURST_MIB << 20) // 2

    process.send_signal(signal.SIGUSR1)
    wait_until(ended.exists)
    if is_control:
        time.sleep(5 * TRIM_SECONDS)
        assert process.memory_info().rss > limit
    else:
        wait_until(lambda: process.memory_info().rss < limit)
