"""What is special to the copy process. The tests that use the fixture `route` check its loads and stores."""

import os
import signal

import psutil
import pytest

import kvloom
from kvloom.client.copy_process import process, transfers
from kvloom.client.copy_process.messages import LoadCommand, StoreCommand
from kvloom.core.protocol import Channel

from support import CHUNK, Engine, forbid_local_copies, hit, prompt, wait_until

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def on_device_with_instant_restarts(request, monkeypatch):
    monkeypatch.setattr(Engine, "device", request.config.option.device)
    monkeypatch.setattr(process, "MIN_RESTART_SECONDS", 0)


@pytest.fixture
def cache(open_cache, engine):
    cache = open_cache(transfer="server", timeout=1)
    cache.prepare(engine.pages)
    return cache


@pytest.fixture
def started_processes(monkeypatch):
    """The copy processes that the test starts. It sees none that an earlier test left running."""
    started = []
    monkeypatch.setattr(process, "_copy_processes", started)
    return started


def running_copy_process():
    copy_process, _ = process.get_copy_process()
    return psutil.Process(copy_process.pid)


def test_a_copy_process_that_dies_under_a_store_commits_nothing_and_is_replaced(cache, engine):
    first = prompt(2 * CHUNK)
    second = prompt(2 * CHUNK, seed=1)
    engine.store(cache, first)
    engine.compute(second)
    steps = cache.store_layers(second, engine.pages, engine.blocks)
    next(steps)
    running_copy_process().kill()
    assert list(steps) == [(1, 0), (2, 0)]
    assert cache.stats()["faults"] == {"copier": 1}
    wait_until(lambda: not cache.stats()["leases"])
    wait_until(lambda: engine.load(cache, first) == 2 * CHUNK, 120)
    assert hit(cache, second) == 0


def test_a_paused_copy_process_is_killed_so_that_it_cannot_write_late(cache, engine):
    engine.store(cache, prompt(CHUNK))
    paused = running_copy_process()
    paused.send_signal(signal.SIGSTOP)
    assert engine.load(cache, prompt(CHUNK)) == 0
    assert not paused.is_running()


def test_a_copy_process_that_answers_pings_and_never_finishes_is_killed(cache, engine, monkeypatch):
    monkeypatch.setattr(process, "STUCK_SECONDS", 1)
    engine.store(cache, prompt(CHUNK))
    stuck = running_copy_process()
    send = Channel.send

    def send_all_but_copies(channel, command):
        if not isinstance(command, LoadCommand | StoreCommand):
            send(channel, command)

    monkeypatch.setattr(Channel, "send", send_all_but_copies)
    assert engine.load(cache, prompt(CHUNK)) == 0
    assert not stuck.is_running()


def test_an_engine_that_dies_under_a_copy_leaves_no_copy_process_and_no_lease(open_cache, engine, start_python):
    cache = open_cache()
    other_engine = start_python(f"""
        Engine.device = {Engine.device!r}
        cache = kvloom.Cache(MODEL, address={cache.address!r}, transfer="server")
        engine = Engine()
        engine.store(cache, prompt(CHUNK))
        steps = cache.store_layers(prompt(CHUNK, seed=1), engine.pages, engine.blocks)
        next(steps)
        print("copying")
        input()
    """)
    assert other_engine.stdout.readline() == "copying\n"
    assert cache.stats()["leases"]
    children = psutil.Process(other_engine.pid).children()
    (copy_process,) = (child for child in children if "kvloom.client.copy_process" in child.cmdline())

    other_engine.kill()
    wait_until(lambda: not cache.stats()["leases"])
    wait_until(lambda: not copy_process.is_running() or copy_process.status() == "zombie")
    assert engine.load(cache, prompt(CHUNK)) == CHUNK
    assert hit(cache, prompt(CHUNK, seed=1)) == 0


def test_the_copy_process_finds_a_restarted_daemon_which_has_no_torch(open_cache, engine, start_daemon):
    daemon = start_daemon()
    cache = open_cache(address=daemon.address, transfer="server")
    cache.prepare(engine.pages)
    assert engine.store(cache, prompt(CHUNK)) == CHUNK
    assert not any("libtorch" in mapping.path for mapping in psutil.Process(daemon.process.pid).memory_maps())
    daemon.stop()
    assert engine.load(cache, prompt(CHUNK)) == 0
    daemon.start()
    wait_until(lambda: engine.store(cache, prompt(CHUNK)) == engine.load(cache, prompt(CHUNK)) == CHUNK)


def test_prepare_starts_the_copy_process_while_the_daemon_is_away(
    started_processes, open_cache, engine, start_daemon, socket_path
):
    """Otherwise the first request would wait for a new process to import torch."""
    cache = open_cache(address=socket_path, transfer="server")
    cache.prepare(engine.pages)
    (copy_process,) = started_processes
    assert copy_process.is_ready(wait=False)
    start_daemon()
    wait_until(lambda: engine.store(cache, prompt(CHUNK)) == engine.load(cache, prompt(CHUNK)) == CHUNK)
    copy_process.kill()


def test_a_closed_cache_starts_no_copy_process(started_processes, open_cache, engine):
    cache = open_cache(transfer="server")
    cache.close()
    cache.prepare(engine.pages)
    assert engine.store(cache, prompt(CHUNK)) == 0
    assert not started_processes


def test_any_prompt_gets_the_keys_that_the_engine_would_give_it(open_cache, engine):
    media_ids = [b"\xff", "\ud800", 1 << 200, "1", 1]
    media = [kvloom.Media(media_id, offset, 2) for offset, media_id in enumerate(media_ids)]
    request = prompt(CHUNK + 16, media=media, salt="\udc80", adapter="é", tags={"a": "\0"})
    local_cache = open_cache(tail=True)
    engine.store(local_cache, request)
    cache = open_cache(address=local_cache.address, tail=True, transfer="server")
    cache.prepare(engine.pages)
    assert engine.load(cache, request) == CHUNK + 16


def test_pages_are_shared_once_and_let_go_with_their_cache(open_cache, engine, monkeypatch):
    shared_pages = []
    share = transfers.share_pages

    def record_and_share(pages):
        shared_pages.append(pages)
        return share(pages)

    def maps_shared_tensors():
        paths = [mapping.path for mapping in running_copy_process().memory_maps()]
        return any("/torch_" in path and "shm" in path for path in paths)

    monkeypatch.setattr(transfers, "share_pages", record_and_share)
    with open_cache(transfer="server") as cache:
        cache.prepare(engine.pages)
        assert engine.store(cache, prompt(CHUNK)) == engine.load(cache, prompt(CHUNK)) == CHUNK
        assert len(shared_pages) == 1
    wait_until(lambda: not maps_shared_tensors())


@pytest.mark.parametrize(("transfer", "stored"), [("server", 0), ("auto", CHUNK)])
def test_pages_that_cannot_be_shared_miss_or_with_auto_stay_with_the_engine(
    open_cache, engine, monkeypatch, transfer, stored
):
    def refuse(pages):
        raise RuntimeError("no room")

    engine.pools[0].share_memory_()
    monkeypatch.setattr(transfers, "share_pages", refuse)
    cache = open_cache(transfer=transfer)
    cache.prepare(engine.pages)
    assert engine.store(cache, prompt(CHUNK)) == stored
    assert cache.stats()["faults"] == {"unshared": 2}


def test_auto_leaves_pages_that_were_never_prepared_with_the_engine(open_cache, engine, monkeypatch):
    monkeypatch.setattr(process, "get_copy_process", None)
    engine.pools[0].share_memory_()
    assert engine.store(open_cache(transfer="auto"), prompt(CHUNK)) == CHUNK


def test_auto_moves_no_memory(open_cache, engine, monkeypatch):
    cache = open_cache(transfer="auto")
    pool_address = engine.pools[0].data_ptr()
    cache.prepare(engine.pages)
    assert engine.store(cache, prompt(CHUNK)) == CHUNK
    assert engine.pools[0].data_ptr() == pool_address

    engine.pools[0].share_memory_()
    cache.prepare(engine.pages)
    forbid_local_copies(monkeypatch.setattr)
    assert engine.load(cache, prompt(CHUNK)) == CHUNK


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_leaves_its_parents_copy_process_alone(cache, engine):
    engine.store(cache, prompt(CHUNK))
    child = os.fork()
    if child == 0:
        cache.close()
        os._exit(0)
    os.waitpid(child, 0)
    assert engine.load(cache, prompt(CHUNK)) == CHUNK
    assert not cache.stats()["faults"]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_that_is_forked_while_a_copy_process_starts_can_start_its_own():
    with process._copy_processes_mutex:
        child = os.fork()
        if child == 0:
            os._exit(process._copy_processes_mutex.locked())
    _, status = os.waitpid(child, 0)
    assert status == 0
