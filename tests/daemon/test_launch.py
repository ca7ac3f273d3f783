"""Starting and stopping each kind of daemon: a server, an embedded daemon and a private one."""

import dataclasses
import gc
import os
import signal
import threading
import uuid

import psutil
import pytest

import kvloom
from kvloom.config import load_settings
from kvloom.daemon.launch import EmbeddedDaemon
from kvloom.store.tiers.disk import DiskTier

from support import CHUNK, MODEL, Api, Engine, kvloom_command, prompt, record_of, records, wait_until

FOUR_CHUNKS = prompt(4 * CHUNK)


def has_exited(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_processes_and_models_share_one_server(start_daemon, open_cache, start_python, engine):
    daemon = start_daemon()
    writer = start_python(f"Engine().store(kvloom.Cache(MODEL, address={daemon.address!r}), prompt(128))")
    assert writer.wait() == 0
    other = dataclasses.replace(MODEL, fingerprint="other", kv_heads=2)
    theirs = open_cache(other, address=daemon.address)
    ours = open_cache(address=daemon.address)
    assert Engine(other).load(theirs, FOUR_CHUNKS) == 0
    assert (
        Engine(other).store(theirs, FOUR_CHUNKS)
        == Engine(other).load(theirs, FOUR_CHUNKS)
        == engine.load(ours, FOUR_CHUNKS)
        == 128
    )


def test_the_server_loads_no_torch_and_its_socket_is_its_owners_alone(start_daemon):
    daemon = start_daemon()
    libraries = [mapping.path for mapping in psutil.Process(daemon.process.pid).memory_maps()]
    assert any("msgspec" in path for path in libraries)
    assert not any("torch" in path for path in libraries)
    assert os.stat(daemon.address).st_mode & 0o077 == 0


def test_a_second_server_leaves_a_live_socket_alone(start_daemon, open_cache):
    daemon = start_daemon()
    second = kvloom_command("server", "--listen", daemon.address, "--http", "off", "--memory", "1MiB")
    assert second.returncode == 2
    assert "another daemon is serving there" in second.stderr
    assert open_cache(address=daemon.address).stats()["pid"] == daemon.process.pid


def test_a_server_never_replaces_a_file_with_its_socket(socket_path, open_cache):
    open(socket_path, "w").close()
    with pytest.raises(ValueError, match="is not a socket"):
        open_cache(listen=socket_path)
    assert os.path.isfile(socket_path)


def test_the_health_route_reports_a_failing_disk(start_daemon, open_cache, engine, tmp_path):
    api = Api()
    daemon = start_daemon("--http", api.endpoint, "--disk", tmp_path)
    cache = open_cache(address=daemon.address)
    engine.store(cache, prompt(CHUNK, seed=1))
    cache.flush()
    assert api.send("GET", "/health") == (200, {"healthy": True, "trouble": {}})
    _, stats = api.send("GET", "/status")
    assert stats["disk_writes"] == 1

    record_of(tmp_path, FOUR_CHUNKS, 0).parent.touch()  # a file in the place of a folder
    engine.store(cache, prompt(CHUNK))
    cache.flush()
    status, health = api.send("GET", "/health")
    assert status == 503
    assert "disk" in health["trouble"]


def test_an_engines_processes_share_one_private_daemon_that_stops_after_the_last(start_python, tmp_path):
    code = f"""
        cache = kvloom.Cache(MODEL, engine_id="{uuid.uuid4()}", memory="8MiB", chunk_size=CHUNK, disk="{tmp_path}")
        print(cache.stats()["pid"])
        input()
        print(Engine().load(cache, prompt(128)), Engine().store(cache, prompt(128)))
        input()
    """
    ranks = [start_python(code) for _ in range(2)]
    (pid,) = {int(rank.stdout.readline()) for rank in ranks}
    for rank, loaded_and_stored in zip(ranks, ("0 128\n", "128 128\n"), strict=True):
        assert not has_exited(pid)
        print(file=rank.stdin, flush=True)
        assert rank.stdout.readline() == loaded_and_stored
        rank.kill()
    wait_until(lambda: has_exited(pid))
    assert len(records(tmp_path)) == 4


def test_a_killed_private_daemon_is_started_again(open_cache, engine):
    cache = open_cache(engine_id=str(uuid.uuid4()))
    pid = cache.stats()["pid"]
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: cache.stats().get("pid", pid) != pid)
    assert engine.store(cache, FOUR_CHUNKS) == engine.load(cache, FOUR_CHUNKS) == 4 * CHUNK


def test_a_private_daemons_refusal_reaches_the_engine(open_cache):
    with pytest.raises(ValueError, match="'memory' is 1000 TiB"):
        open_cache(engine_id=str(uuid.uuid4()), memory="1000TiB")


def test_a_process_that_never_closes_its_cache_still_flushes_at_exit(start_python, tmp_path):
    code = f"""
        cache = kvloom.Cache(MODEL, memory="8MiB", chunk_size=CHUNK, disk="{tmp_path}")
        Engine().store(cache, prompt(1024))
    """
    assert start_python(code).wait() == 0
    assert len(records(tmp_path)) == 1024 // CHUNK


@pytest.mark.parametrize("has_queued_writes", [False, True])
def test_an_impatient_stop_warns_only_if_writes_are_undone(
    has_queued_writes, cleanup, open_cache, engine, tmp_path, monkeypatch, caplog
):
    disk_may_go_on = threading.Event()
    cleanup.callback(disk_may_go_on.set)
    for method in ("tidy", "write"):
        monkeypatch.setattr(DiskTier, method, lambda *_: disk_may_go_on.wait())
    daemon = EmbeddedDaemon(load_settings({"memory": "8MiB", "chunk_size": CHUNK, "disk": str(tmp_path)}))
    if has_queued_writes:
        cache = open_cache(address=daemon.address)
        engine.store(cache, FOUR_CHUNKS)
        assert engine.load(cache, FOUR_CHUNKS) == 4 * CHUNK  # so the daemon has seen the commit
    daemon.stop(patient=False)
    assert ("stopped with writes undone" in caplog.text) == has_queued_writes


def test_closed_caches_leave_no_thread_or_descriptor(engine, tmp_path):
    def use_and_close_a_cache():
        with kvloom.Cache(MODEL, memory="8MiB", chunk_size=CHUNK, disk=tmp_path) as cache:
            engine.store(cache, FOUR_CHUNKS)
            cache.lookup_async(FOUR_CHUNKS).result()
        return cache

    def count_threads_and_descriptors():
        gc.collect()
        return threading.active_count(), psutil.Process().num_fds()

    def are_all_freed():
        threads, descriptors = count_threads_and_descriptors()
        return threads <= threads_before and descriptors <= descriptors_before

    threads_before, descriptors_before = count_threads_and_descriptors()
    closed_caches = [use_and_close_a_cache() for _ in range(5)]
    wait_until(are_all_freed)
    assert closed_caches[0].lookup_async(FOUR_CHUNKS).result().tokens == 0
