"""What happens when a daemon or a client is killed, paused or misbehaves, with real processes."""

import random
import signal
import socket
import threading
import time

import psutil
import pytest

import kvloom
from kvloom.client import rpc
from kvloom.core import protocol

from support import CHUNK, ENTRY, MODEL, Engine, hit, prompt, wait_until

FOUR_CHUNKS = prompt(4 * CHUNK)


def count_mapped_arenas():
    return sum("kvloom-arena" in mapping.path for mapping in psutil.Process().memory_maps(grouped=False))


def test_a_daemon_killed_in_a_transfer_costs_misses_and_caching_resumes_unaided(start_daemon, open_cache, tmp_path):
    daemon = start_daemon("--disk", tmp_path)
    cache = open_cache(address=daemon.address)
    reader = Engine()
    writer = Engine()
    writer.store(cache, FOUR_CHUNKS)
    cache.flush()
    unfinished = prompt(CHUNK, seed=1)
    writer.compute(unfinished)
    load = cache.retrieve_layers(FOUR_CHUNKS, reader.pages, reader.blocks)
    save = cache.store_layers(unfinished, writer.pages, writer.blocks)
    next(load)
    next(save)
    daemon.stop()
    daemon.start()  # at once
    wait_until(lambda: cache.stats()["healthy"])
    assert reader.check(FOUR_CHUNKS, list(load)[-1].mask) == 4 * CHUNK  # from the old arena, which is still mapped
    assert list(save)[-1].tokens == hit(cache, unfinished) == 0
    assert reader.load(cache, FOUR_CHUNKS) == 4 * CHUNK


def test_a_daemon_that_stays_away_costs_misses_until_it_is_back(start_daemon, open_cache, engine, monkeypatch):
    monkeypatch.setattr(rpc, "MAX_RETRY_SECONDS", rpc.FIRST_RETRY_SECONDS)
    daemon = start_daemon()
    cache = open_cache(address=daemon.address)
    engine.store(cache, FOUR_CHUNKS)
    arenas_before = count_mapped_arenas()
    daemon.stop()
    assert engine.load(cache, FOUR_CHUNKS) == engine.store(cache, FOUR_CHUNKS) == hit(cache, FOUR_CHUNKS) == 0
    assert not cache.flush() and not cache.stats()["healthy"]
    wait_until(lambda: count_mapped_arenas() < arenas_before)
    time.sleep(10 * rpc.MAX_RETRY_SECONDS)  # so that many attempts to reconnect fail
    assert cache.stats()["faults"]["unavailable"] >= 3
    daemon.start()
    wait_until(lambda: cache.stats()["healthy"])
    assert engine.store(cache, FOUR_CHUNKS) == engine.load(cache, FOUR_CHUNKS) == 4 * CHUNK


def test_a_cache_may_start_before_its_daemon(start_daemon, socket_path, open_cache, engine):
    cache = open_cache(address=socket_path)
    assert engine.store(cache, FOUR_CHUNKS) == 0
    start_daemon()
    wait_until(lambda: engine.store(cache, FOUR_CHUNKS) == 4 * CHUNK)


def test_kills_under_load_never_give_a_wrong_byte(start_daemon, open_cache, engine, tmp_path):
    daemon = start_daemon("--disk", tmp_path)
    cache = open_cache(address=daemon.address)
    all_kills_done = threading.Event()

    def kill_again_and_again():
        for _ in range(5):
            wait_until(lambda: cache.stats().get("entries", 0) > 32)
            daemon.stop()
            daemon.start()
        all_kills_done.set()

    killer = threading.Thread(target=kill_again_and_again)
    killer.start()
    rng = random.Random(0)
    loaded_tokens = 0
    while killer.is_alive():
        engine.store(cache, prompt(512, rng.randrange(9)))
        loaded_tokens += engine.load(cache, prompt(512, rng.randrange(9)))  # which checks every byte
    assert all_kills_done.is_set()
    assert loaded_tokens > 0
    assert "error" not in cache.stats()["faults"]


def test_a_paused_daemon_costs_one_timeout_and_then_misses_without_waiting(start_daemon, open_cache, engine):
    daemon = start_daemon()
    cache = open_cache(address=daemon.address, timeout=0.5)
    engine.store(cache, FOUR_CHUNKS)
    daemon.process.send_signal(signal.SIGSTOP)
    wait_until(lambda: psutil.Process(daemon.process.pid).status() == psutil.STATUS_STOPPED)
    assert [engine.load(cache, FOUR_CHUNKS) for _ in range(20)] == [0] * 20
    assert cache.stats()["faults"] == {"timeout": 1, "unavailable": 19}
    daemon.process.send_signal(signal.SIGCONT)
    wait_until(lambda: engine.load(cache, FOUR_CHUNKS) == 4 * CHUNK)
    assert cache.stats()["leases"] == 0


def test_a_killed_client_frees_its_leases_even_if_its_forked_child_lives(cache, engine, start_python):
    engine.store(cache, FOUR_CHUNKS)
    client = start_python(f"""
        cache = kvloom.Cache(MODEL, address={cache.address!r})
        engine = Engine()
        found = cache.lookup(prompt(128))
        load = cache.retrieve_layers(prompt(128), engine.pages, engine.blocks)
        save = cache.store_layers(prompt(128, seed=1), engine.pages, engine.blocks)
        next(load)
        next(save)
        if not os.fork():
            print("forked")
        sys.stdin.read()
        os._exit(0)
    """)
    assert client.stdout.readline() == "forked\n"
    assert cache.stats()["leases"] == 4
    client.kill()
    wait_until(lambda: not cache.stats()["leases"])
    assert cache.stats()["memory_bytes"] == 4 * ENTRY
    assert hit(cache, prompt(128, seed=1)) == 0


def test_a_forked_child_reconnects_and_leaves_its_parent_connected(start_python):
    process = start_python("""
        torch.set_num_threads(1)
        with kvloom.Cache(MODEL, memory="8MiB", chunk_size=CHUNK) as cache:
            Engine().store(cache, prompt(64))
            if not os.fork():
                print(Engine().load(cache, prompt(64)), Engine().store(cache, prompt(128)))
                sys.exit()
            os.wait()
            print(Engine().load(cache, prompt(128)), cache.stats()["faults"])
    """)
    assert process.stdout.read() == "64 128\n128 {}\n"


def test_an_embedded_daemons_forked_child_keeps_no_client_waiting(start_python, socket_path, open_cache, engine):
    owner = start_python(f"""
        cache = kvloom.Cache(MODEL, memory="8MiB", listen={socket_path!r})
        print(input())
        print(input())
        if not os.fork():
            print("forked")
        sys.stdin.read()
        os._exit(0)
    """)
    print("ready", file=owner.stdin, flush=True)
    owner.stdout.readline()
    cache = open_cache(address=socket_path)
    assert cache.stats()["healthy"]
    print("joined", file=owner.stdin, flush=True)
    assert [owner.stdout.readline() for _ in range(2)] == ["joined\n", "forked\n"]
    owner.kill()
    owner.wait()
    assert engine.load(cache, prompt(512)) == 0
    assert "timeout" not in cache.stats()["faults"]


def test_a_thousand_cancelled_requests_leave_no_lease(open_cache, engine, tmp_path):
    cache = open_cache(memory=6 * ENTRY, disk=tmp_path)
    requests = [prompt(4 * CHUNK, seed) for seed in range(4)]
    for request in requests:
        engine.store(cache, request)
        cache.flush()
    ways_to_abandon = [
        lambda request: cache.lookup(request),  # never released
        lambda request: cache.lookup_async(request).cancel(),
        lambda request: cache.lookup_async(request),  # never collected
        lambda request: cache.lookup_async(request).result(),
        lambda request: cache.retrieve_layers(request, engine.pages, engine.blocks),  # never started
        lambda request: next(cache.retrieve_layers(request, engine.pages, engine.blocks)),
        lambda request: next(cache.store_layers(prompt(CHUNK, seed=9), engine.pages, engine.blocks)),
    ]
    for turn in range(1000):
        ways_to_abandon[turn % len(ways_to_abandon)](requests[turn % len(requests)])
    cache.lookup_async(requests[0]).result().release()  # behind all that were queued
    wait_until(lambda: not cache.stats()["leases"])
    assert cache.stats()["expired_pins"] == 0
    assert engine.store(cache, prompt(6 * CHUNK, seed=10)) == 6 * CHUNK


@pytest.mark.parametrize("junk", [b"\xff" * 64, b"\3\0\0\0abc", b"GET / HTTP/1.1\r\n\r\n"])
def test_a_client_that_sends_junk_is_dropped_and_harms_no_other(cache, engine, junk):
    engine.store(cache, FOUR_CHUNKS)
    with socket.socket(socket.AF_UNIX) as bad_client:
        bad_client.connect(cache.address)
        bad_client.sendall(junk)
        wait_until(lambda: cache.stats().get("dropped_clients") == 1)
    assert engine.load(cache, FOUR_CHUNKS) == 4 * CHUNK


def test_a_daemon_of_another_protocol_is_a_miss_with_a_warning(start_daemon, open_cache, engine, monkeypatch, caplog):
    daemon = start_daemon()
    monkeypatch.setattr(protocol, "VERSION", protocol.VERSION + 1)
    assert engine.store(open_cache(address=daemon.address), FOUR_CHUNKS) == 0
    assert "run one kvloom release" in caplog.text


@pytest.mark.parametrize("failing_method", ["writer.TierWriter._run_job", "index.Index.begin_write"])
def test_a_daemon_that_runs_out_of_memory_stops_and_its_clients_miss(
    start_python, socket_path, tmp_path, failing_method
):
    daemon = start_python(f"""
        from kvloom.cli.main import main
        from kvloom.store import index, writer
        def no_memory(*_): raise MemoryError
        {failing_method} = no_memory
        sys.argv[1:] = ["server", "--listen={socket_path}", "--http=off", "--memory=8MiB", "--disk={tmp_path}"]
        print()
        main()
    """)
    daemon.stdout.readline()
    with kvloom.Cache(MODEL, address=socket_path) as cache:
        wait_until(lambda: Engine().store(cache, prompt(512)) == 0 and daemon.poll() is not None)
    assert daemon.returncode == 1
