"""Real processes, killed and paused."""

import random
import signal
import socket
import threading

import psutil
import pytest

import kvloom
from kvloom.core import protocol

from support import CHUNK, ENTRY, MODEL, Engine, hit, prompt, wait_until

FOUR = prompt(4 * CHUNK)


def test_a_daemon_killed_in_a_transfer_costs_misses_and_caching_resumes_unaided(start_daemon, open_cache, tmp_path):
    daemon = start_daemon("--disk", tmp_path)
    cache, reader, writer = open_cache(address=daemon.address), Engine(), Engine()
    writer.store(cache, FOUR)
    cache.flush()
    writer.compute(unfinished := prompt(CHUNK, seed=1))
    load = cache.retrieve_layers(FOUR, reader.pages, reader.blocks)
    save = cache.store_layers(unfinished, writer.pages, writer.blocks)
    next(load), next(save)
    daemon.stop()
    daemon.start()  # at once
    wait_until(lambda: cache.stats()["healthy"])
    assert reader.check(FOUR, list(load)[-1].mask) == 4 * CHUNK  # from the old arena, which is still mapped
    assert list(save)[-1].tokens == hit(cache, unfinished) == 0
    assert reader.load(cache, FOUR) == 4 * CHUNK


def test_a_daemon_that_stays_away_costs_misses_until_it_is_back(start_daemon, open_cache, engine):
    daemon = start_daemon()
    cache = open_cache(address=daemon.address)
    engine.store(cache, FOUR)
    arenas = lambda: sum("kvloom-arena" in m.path for m in psutil.Process().memory_maps(grouped=False))  # noqa: E731
    mapped = arenas()
    daemon.stop()
    assert engine.load(cache, FOUR) == engine.store(cache, FOUR) == hit(cache, FOUR) == 0
    assert not cache.flush() and not cache.stats()["healthy"]
    wait_until(lambda: arenas() < mapped)
    threading.Event().wait(2)  # well past the longest pause between attempts
    assert cache.stats()["faults"]["unavailable"] >= 3
    daemon.start()
    wait_until(lambda: cache.stats()["healthy"])
    assert engine.store(cache, FOUR) == engine.load(cache, FOUR) == 4 * CHUNK


def test_a_cache_may_start_before_its_daemon(start_daemon, socket_path, open_cache, engine):
    cache = open_cache(address=socket_path)
    assert engine.store(cache, FOUR) == 0
    start_daemon()
    wait_until(lambda: engine.store(cache, FOUR) == 4 * CHUNK)


def test_kills_under_load_never_give_a_wrong_byte(start_daemon, open_cache, engine, tmp_path):
    daemon, done = start_daemon("--disk", tmp_path), threading.Event()
    cache, loaded = open_cache(address=daemon.address), 0

    def kill_again_and_again():
        for _ in range(5):
            wait_until(lambda: cache.stats().get("entries", 0) > 32)
            daemon.stop()
            daemon.start()
        done.set()

    (killer := threading.Thread(target=kill_again_and_again)).start()
    dice = random.Random(0)
    while killer.is_alive():
        engine.store(cache, prompt(512, dice.randrange(9)))
        loaded += engine.load(cache, prompt(512, dice.randrange(9)))
    assert done.is_set() and loaded
    assert "error" not in cache.stats()["faults"]


def test_a_paused_daemon_costs_one_timeout_and_then_misses_without_waiting(start_daemon, open_cache, engine):
    daemon = start_daemon()
    cache = open_cache(address=daemon.address, timeout=0.5)
    engine.store(cache, FOUR)
    daemon.process.send_signal(signal.SIGSTOP)
    wait_until(lambda: psutil.Process(daemon.process.pid).status() == psutil.STATUS_STOPPED)
    assert [engine.load(cache, FOUR) for _ in range(20)] == [0] * 20
    assert cache.stats()["faults"] == {"timeout": 1, "unavailable": 19}
    daemon.process.send_signal(signal.SIGCONT)
    wait_until(lambda: engine.load(cache, FOUR) == 4 * CHUNK)
    assert cache.stats()["leases"] == 0


def test_a_killed_client_frees_its_leases_even_if_its_forked_child_lives(cache, engine, start_python):
    engine.store(cache, FOUR)
    client = start_python(f"""
        cache, engine = kvloom.Cache(MODEL, address={cache.address!r}), Engine()
        found = cache.lookup(prompt(128))
        load = cache.retrieve_layers(prompt(128), engine.pages, engine.blocks)
        save = cache.store_layers(prompt(128, seed=1), engine.pages, engine.blocks)
        next(load), next(save)
        if not os.fork():
            print("holding")
        sys.stdin.read()
        os._exit(0)
    """)
    assert client.stdout.readline() == "holding\n"
    assert cache.stats()["leases"] == 4
    client.kill()
    wait_until(lambda: not cache.stats()["leases"])
    assert (cache.stats()["memory_bytes"], hit(cache, prompt(128, seed=1))) == (4 * ENTRY, 0)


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
    assert (cache := open_cache(address=socket_path)).stats()["healthy"]
    print("joined", file=owner.stdin, flush=True)
    assert [owner.stdout.readline() for _ in range(2)] == ["joined\n", "forked\n"]
    owner.kill()
    owner.wait()
    assert engine.load(cache, prompt(512)) == 0 and "timeout" not in cache.stats()["faults"]


def test_a_thousand_cancelled_requests_leave_no_lease(open_cache, engine, tmp_path):
    cache = open_cache(memory=6 * ENTRY, disk=tmp_path)
    requests = [prompt(4 * CHUNK, seed) for seed in range(4)]
    for request in requests:
        engine.store(cache, request)
        cache.flush()
    stages = [
        lambda of: cache.lookup(of),  # never released
        lambda of: cache.lookup_async(of).cancel(),
        lambda of: cache.lookup_async(of),  # never collected
        lambda of: cache.lookup_async(of).result(),
        lambda of: cache.retrieve_layers(of, engine.pages, engine.blocks),  # never started
        lambda of: next(cache.retrieve_layers(of, engine.pages, engine.blocks)),
        lambda of: next(cache.store_layers(prompt(CHUNK, seed=9), engine.pages, engine.blocks)),
    ]
    for turn in range(1000):
        stages[turn % len(stages)](requests[turn % len(requests)])
    cache.lookup_async(requests[0]).result().release()  # behind all that were queued
    wait_until(lambda: not cache.stats()["leases"])
    assert cache.stats()["expired_pins"] == 0
    assert engine.store(cache, prompt(6 * CHUNK, seed=10)) == 6 * CHUNK


@pytest.mark.parametrize("junk", [b"\xff" * 64, b"\3\0\0\0abc", b"GET / HTTP/1.1\r\n\r\n"])
def test_a_client_that_talks_nonsense_is_dropped_and_harms_no_other(cache, engine, junk):
    engine.store(cache, FOUR)
    with socket.socket(socket.AF_UNIX) as stranger:
        stranger.connect(cache.address)
        stranger.sendall(junk)
        wait_until(lambda: cache.stats().get("dropped_clients") == 1)
    assert engine.load(cache, FOUR) == 4 * CHUNK


def test_a_daemon_of_another_protocol_is_a_miss_with_a_warning(start_daemon, open_cache, engine, monkeypatch, caplog):
    daemon = start_daemon()
    monkeypatch.setattr(protocol, "VERSION", protocol.VERSION + 1)
    assert engine.store(open_cache(address=daemon.address), FOUR) == 0
    assert "run one kvloom release" in caplog.text


@pytest.mark.parametrize("failing", ["writer.TierWriter._run_job", "index.Index.begin_write"])
def test_a_daemon_that_runs_out_of_memory_stops_and_its_clients_miss(start_python, socket_path, tmp_path, failing):
    daemon = start_python(f"""
        from kvloom.cli.main import main
        from kvloom.store import index, writer
        def no_memory(*_): raise MemoryError
        {failing} = no_memory
        sys.argv[1:] = ["server", "--listen={socket_path}", "--http=off", "--memory=8MiB", "--disk={tmp_path}"]
        print()
        main()
    """)
    daemon.stdout.readline()
    with kvloom.Cache(MODEL, address=socket_path) as cache:
        wait_until(lambda: Engine().store(cache, prompt(512)) == 0 and daemon.poll() is not None)
    assert daemon.returncode == 1
