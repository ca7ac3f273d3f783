"""A daemon gives back the memory that it has freed."""

import signal
import time

import psutil
import pytest

import kvloom

from support import wait_until

BURST_MIB = 120
TRIM_SECONDS = 0.1

# The pieces that are kept lie all over the heap, so glibc cannot shrink it from its end.
SCATTERED_BURST = f"""
def burst():
    global kept
    kept = [bytearray(b"x" * 4096) for _ in range({BURST_MIB} << 8)][::256]
"""
# Once glibc has seen a block of 24 MiB freed, it takes smaller ones from the heaps, and keeps their room.
THREADED_BURST = f"""
import threading
def use_memory(barrier):
    block = b"x" * ({BURST_MIB // 6} << 20)
    barrier.wait()
def burst():
    bytearray(24 << 20)
    barrier = threading.Barrier(6)
    threads = [threading.Thread(target=use_memory, args=[barrier]) for _ in range(6)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
"""


@pytest.mark.parametrize("is_control", [False, True])
@pytest.mark.parametrize(
    ("burst", "remedy"),
    [(SCATTERED_BURST, "release_free_memory"), (THREADED_BURST, "use_one_heap")],
    ids=["scattered", "threaded"],
)
def test_the_heap_of_a_burst_is_given_back(burst, remedy, is_control, start_daemon, tmp_path):
    ended = tmp_path / "ended"
    code = f"""
import pathlib, signal
from kvloom.core import host
from kvloom.daemon import interpreter
interpreter.TRIM_SECONDS = {TRIM_SECONDS}
if {is_control}:
    host.{remedy} = lambda: None
{burst}
signal.signal(signal.SIGUSR1, lambda *_: (burst(), pathlib.Path("{ended}").touch()))
"""
    daemon = start_daemon(first=code)
    process = psutil.Process(daemon.process.pid)
    kvloom.Admin(daemon.address).status()
    limit = process.memory_info().rss + (BURST_MIB << 20) // 2

    process.send_signal(signal.SIGUSR1)
    wait_until(ended.exists)
    if is_control:
        time.sleep(5 * TRIM_SECONDS)
        assert process.memory_info().rss > limit
    else:
        wait_until(lambda: process.memory_info().rss < limit)
