"""A clean stop writes all that it can, whenever the disk has failed, and says what it could not."""

import pytest

from support import CHUNK, prompt

LONG = prompt(32 * CHUNK)

# Each case defines `fails`, which is asked before every write.
FAULTY_DISK = """
import itertools, threading, time
from kvloom.store import backlog, store
from kvloom.store.tiers.disk import DiskTier

backlog.FIRST_RETRY_SECONDS = 600  # so that only the stop tries again
stopping = threading.Event()
calls = itertools.count()
write = DiskTier.write
freeze = store.Store.freeze

def write_or_fail(*arguments):
    if fails():
        raise OSError("Input/output error")
    return write(*arguments)

DiskTier.write = write_or_fail
store.Store.freeze = lambda self: (stopping.set(), freeze(self))
"""
FAULTS = {
    "until_the_stop": "def fails(): return not stopping.is_set()",
    "first_write_of_the_stop": "def fails(): return stopping.wait() and next(calls) == 0",
    "now_and_then": "def fails(): return stopping.wait() and next(calls) % 8 == 5",
    "again_within_the_pause": """
def fails():
    number = next(calls)
    if number == 1:
        stopping.wait()
    return number < 2
""",
}


@pytest.fixture
def store_and_stop(start_daemon, open_cache, engine, tmp_path):
    """Returns how many tokens the next start finds."""

    def store_and_stop(fault):
        daemon = start_daemon("--disk", tmp_path, first=FAULTY_DISK + fault)
        cache = open_cache(address=daemon.address)
        engine.store(cache, LONG)
        assert cache.stats()["entries"] == 32
        daemon.process.terminate()
        assert daemon.process.wait() == 0
        return engine.load(open_cache(disk=tmp_path), LONG)

    return store_and_stop


@pytest.mark.parametrize("fault", FAULTS)
def test_a_clean_stop_writes_what_is_queued_and_what_had_failed(store_and_stop, fault, capfd):
    assert store_and_stop(FAULTS[fault]) == len(LONG)
    assert "writes undone" not in capfd.readouterr().err


def test_a_stop_gives_up_on_a_broken_disk_before_its_deadline_and_says_so(store_and_stop, capfd):
    no_deadline = "from kvloom.daemon import server\nserver.DRAIN_SECONDS = 3600\n"
    assert store_and_stop(no_deadline + "def fails(): return True") == 0
    assert "stopped with writes undone" in capfd.readouterr().err
