"""Real core dumps of the processes that map the arena."""

import os
import resource
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from kvloom.client.copy_process import process

from support import CHUNK, prompt, true_kv, wait_until

CORE_PATTERN = Path("/proc/sys/kernel/core_pattern")
pytestmark = pytest.mark.skipif(
    not CORE_PATTERN.exists()
    or not CORE_PATTERN.read_text().startswith("core")
    or resource.getrlimit(resource.RLIMIT_CORE)[1] != resource.RLIM_INFINITY,
    reason="it needs core dumps that go to the working directory",
)

SECRET = prompt(4 * CHUNK, salt="a tenant")
KV = true_kv(SECRET)[0, 0, 5, 0].numpy().tobytes()  # one head's K of one token, which every layout keeps together
CLIENT = """
import ctypes, mmap, sys
from kvloom.client.rpc import Connection

arena = Connection(sys.argv[1], 30).arena
if sys.argv[2] == "True":
    ctypes.CDLL(None).madvise(ctypes.c_void_p(arena.address), ctypes.c_size_t(arena.size), mmap.MADV_DODUMP)
print(flush=True)
sys.stdin.read()
"""


@pytest.fixture
def dump(tmp_path, monkeypatch):
    """Crash a process that was started after this fixture, and return its core dump."""
    monkeypatch.chdir(tmp_path)

    def has_ended(pid):
        try:
            return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    def dump(pid):
        resource.prlimit(pid, resource.RLIMIT_CORE, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))
        os.kill(pid, signal.SIGABRT)
        wait_until(lambda: has_ended(pid), 120)
        (core,) = tmp_path.glob("core*")
        content = core.read_bytes()
        core.unlink()
        assert content.startswith(b"\x7fELF")
        return content

    return dump


@pytest.mark.parametrize("dumps_the_arena", [False, True], ids=["as it is", "control"])
def test_a_clients_dump_has_no_kv_of_the_arena(dump, cache, engine, cleanup, dumps_the_arena):
    assert engine.store(cache, SECRET) == len(SECRET)
    command = [sys.executable, "-c", CLIENT, cache.address, str(dumps_the_arena)]
    client = cleanup.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
    client.stdout.readline()
    has_kv = KV in dump(client.pid)  # outside the assert, or pytest would print the dump
    assert has_kv == dumps_the_arena


def test_dumps_of_the_daemon_and_the_copy_process_have_no_kv_that_passed_through_them(
    dump, start_daemon, open_cache, engine, tmp_path, monkeypatch, cleanup
):
    monkeypatch.setattr(process, "_copy_processes", [])  # a copier of its own, in this directory
    cleanup.callback(lambda: [copier.kill() for copier in process._copy_processes])
    (tmp_path / "shared").mkdir()
    daemon = start_daemon("--remote", f"file://{tmp_path}/shared", "--codec", "lossless")
    cache = open_cache(address=daemon.address, transfer="server", timeout=60)
    assert engine.store(cache, SECRET) == engine.load(cache, SECRET) == len(SECRET)
    assert cache.flush()
    for pid in (process.get_copy_process()[0].pid, daemon.process.pid):
        core = dump(pid)
        has_kv = KV in core
        assert not has_kv
        assert len(core) < 8 << 20  # no heap, where a codec leaves KV in other forms
