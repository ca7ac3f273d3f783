import dataclasses
import gc
import json
import os
import signal
import socket
import threading
import urllib.error
import urllib.request
import uuid

import psutil
import pytest

import kvloom

from support import CHUNK, MODEL, Engine, kvloom_command, prompt, record_of, records, wait_until

FOUR = prompt(4 * CHUNK)


def gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_processes_and_models_share_one_server(start_daemon, open_cache, start_python, engine):
    daemon = start_daemon()
    writer = start_python(f"Engine().store(kvloom.Cache(MODEL, address={daemon.address!r}), prompt(128))")
    assert writer.wait() == 0
    other = dataclasses.replace(MODEL, fingerprint="other", kv_heads=2)
    theirs, ours = open_cache(other, address=daemon.address), open_cache(address=daemon.address)
    assert Engine(other).load(theirs, FOUR) == 0
    assert Engine(other).store(theirs, FOUR) == Engine(other).load(theirs, FOUR) == engine.load(ours, FOUR) == 128


def test_the_server_loads_no_torch_and_its_socket_is_its_owners_alone(start_daemon):
    daemon = start_daemon()
    libraries = [mapping.path for mapping in psutil.Process(daemon.process.pid).memory_maps()]
    assert any("msgspec" in path for path in libraries) and not any("torch" in path for path in libraries)
    assert os.stat(daemon.address).st_mode & 0o077 == 0


def test_a_second_server_leaves_a_live_socket_alone(start_daemon, open_cache):
    daemon = start_daemon()
    second = kvloom_command("server", "--listen", daemon.address, "--http", "off", "--memory", "1MiB")
    assert second.returncode == 2 and "another daemon is serving there" in second.stderr
    assert open_cache(address=daemon.address).stats()["pid"] == daemon.process.pid


def test_a_server_never_replaces_a_file_with_its_socket(socket_path, open_cache):
    open(socket_path, "w").close()
    with pytest.raises(ValueError, match="is not a socket"):
        open_cache(listen=socket_path)
    assert os.path.isfile(socket_path)


def test_health_tells_the_truth(start_daemon, open_cache, engine, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as spare:
        endpoint = f"127.0.0.1:{spare.getsockname()[1]}"
    cache = open_cache(address=start_daemon("--http", endpoint, "--disk", tmp_path).address)

    def get(path):
        return json.load(urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://{endpoint}{path}"))

    engine.store(cache, prompt(CHUNK, seed=1))
    cache.flush()
    assert get("/health")["healthy"] and get("/status")["disk_writes"] == 1
    record_of(tmp_path, FOUR, 0).parent.touch()  # a file in the place of a folder
    engine.store(cache, prompt(CHUNK))
    cache.flush()
    with pytest.raises(urllib.error.HTTPError, match="503") as refusal:
        get("/health")
    assert "disk" in json.load(refusal.value)["trouble"]


def test_an_engines_processes_meet_at_one_private_daemon_that_leaves_with_the_last(start_python, tmp_path):
    code = f"""
        cache = kvloom.Cache(MODEL, engine_id="{uuid.uuid4()}", memory="8MiB", chunk_size=CHUNK, disk="{tmp_path}")
        print(cache.stats()["pid"])
        input()
        print(Engine().load(cache, prompt(128)), Engine().store(cache, prompt(128)))
        input()
    """
    first, second = ranks = [start_python(code) for _ in range(2)]
    (pid,) = {int(rank.stdout.readline()) for rank in ranks}
    for rank, said in ((first, "0 128\n"), (second, "128 128\n")):
        assert not gone(pid)
        print(file=rank.stdin, flush=True)
        assert rank.stdout.readline() == said
        rank.kill()
    wait_until(lambda: gone(pid))
    assert len(records(tmp_path)) == 4


def test_a_killed_private_daemon_is_started_again(open_cache, engine):
    cache = open_cache(engine_id=str(uuid.uuid4()))
    os.kill(pid := cache.stats()["pid"], signal.SIGKILL)
    wait_until(lambda: cache.stats().get("pid", pid) != pid)
    assert engine.store(cache, FOUR) == engine.load(cache, FOUR) == 4 * CHUNK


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


def test_closed_caches_leave_no_thread_or_descriptor(engine, tmp_path):
    def use():
        with kvloom.Cache(MODEL, memory="8MiB", chunk_size=CHUNK, disk=tmp_path) as cache:
            engine.store(cache, FOUR)
            cache.lookup_async(FOUR).result()
        return cache

    def held():
        gc.collect()
        return threading.active_count(), psutil.Process().num_fds()

    before = held()
    closed = [use() for _ in range(5)]
    wait_until(lambda: all(now <= then for now, then in zip(held(), before, strict=True)))
    assert closed[0].lookup_async(FOUR).result().tokens == 0
