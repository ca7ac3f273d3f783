"""What is special to server-driven transfer. Its contract is tested with the engine-driven one's, by `route`."""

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
def on_device(request, monkeypatch):
    monkeypatch.setattr(Engine, "device", request.config.option.device)
    monkeypatch.setattr(process, "RESTART_SECONDS", 0)


@pytest.fixture
def cache(open_cache, engine):
    (cache := open_cache(transfer="server", timeout=1)).prepare(engine.pages)
    return cache


def copier():
    return psutil.Process(process.current()[0].pid)


def test_a_copier_that_dies_under_a_store_commits_nothing_and_is_replaced(cache, engine):
    engine.store(cache, first := prompt(2 * CHUNK))
    engine.compute(second := prompt(2 * CHUNK, seed=1))
    next(steps := cache.store_layers(second, engine.pages, engine.blocks))
    copier().kill()
    assert list(steps) == [(1, 0), (2, 0)] and cache.stats()["faults"] == {"copier": 1}
    wait_until(lambda: not cache.stats()["leases"])
    wait_until(lambda: engine.load(cache, first) == 2 * CHUNK, 120)
    assert hit(cache, second) == 0


def test_a_paused_copier_is_killed_so_that_it_cannot_write_late(cache, engine):
    engine.store(cache, prompt(CHUNK))
    (paused := copier()).send_signal(signal.SIGSTOP)
    assert engine.load(cache, prompt(CHUNK)) == 0 and not paused.is_running()


def test_a_copier_that_shows_life_and_never_finishes_is_killed(cache, engine, monkeypatch):
    monkeypatch.setattr(process, "STUCK_SECONDS", 1)
    engine.store(cache, prompt(CHUNK))
    stuck, send = copier(), Channel.send
    monkeypatch.setattr(
        Channel, "send", lambda channel, order: isinstance(order, LoadCommand | StoreCommand) or send(channel, order)
    )
    assert engine.load(cache, prompt(CHUNK)) == 0 and not stuck.is_running()


def test_an_engine_that_dies_under_a_copy_leaves_no_copier_and_no_lease(open_cache, engine, start_python):
    cache = open_cache()
    victim = start_python(f"""
        Engine.device = {Engine.device!r}
        cache, engine = kvloom.Cache(MODEL, address={cache.address!r}, transfer="server"), Engine()
        engine.store(cache, prompt(CHUNK))
        next(steps := cache.store_layers(prompt(CHUNK, seed=1), engine.pages, engine.blocks))
        print("copying")
        input()
    """)
    assert victim.stdout.readline() == "copying\n" and cache.stats()["leases"]
    (theirs,) = (
        child for child in psutil.Process(victim.pid).children() if "kvloom.client.copy_process" in child.cmdline()
    )
    victim.kill()
    wait_until(lambda: not cache.stats()["leases"] and (not theirs.is_running() or theirs.status() == "zombie"))
    assert (engine.load(cache, prompt(CHUNK)), hit(cache, prompt(CHUNK, seed=1))) == (CHUNK, 0)


def test_the_copier_finds_a_restarted_daemon_which_has_no_torch(open_cache, engine, start_daemon):
    daemon = start_daemon()
    (cache := open_cache(address=daemon.address, transfer="server")).prepare(engine.pages)
    assert engine.store(cache, prompt(CHUNK)) == CHUNK
    assert not any("libtorch" in mapping.path for mapping in psutil.Process(daemon.process.pid).memory_maps())
    daemon.stop()
    assert engine.load(cache, prompt(CHUNK)) == 0
    daemon.start()
    wait_until(lambda: engine.store(cache, prompt(CHUNK)) == engine.load(cache, prompt(CHUNK)) == CHUNK)


def test_prepare_starts_the_copier_while_the_daemon_is_away(open_cache, engine, start_daemon, socket_path, monkeypatch):
    """Or else the first request would wait for a new process to import torch."""
    monkeypatch.setattr(process, "_current", started := [])
    (cache := open_cache(address=socket_path, transfer="server")).prepare(engine.pages)
    assert started and started[0].is_ready(wait=False)
    start_daemon()
    wait_until(lambda: engine.store(cache, prompt(CHUNK)) == engine.load(cache, prompt(CHUNK)) == CHUNK)
    started[0].kill()


def test_a_closed_cache_starts_no_copier(open_cache, engine, monkeypatch):
    monkeypatch.setattr(process, "_current", started := [])
    (cache := open_cache(transfer="server")).close()
    cache.prepare(engine.pages)
    assert engine.store(cache, prompt(CHUNK)) == 0 and not started


def test_any_prompt_gets_the_keys_that_the_engine_would_give_it(open_cache, engine):
    media = [kvloom.Media(name, at, 2) for at, name in enumerate([b"\xff", "\ud800", 1 << 200, "1", 1])]
    request = prompt(CHUNK + 16, media=media, salt="\udc80", adapter="é", tags={"a": "\0"})
    engine.store(ours := open_cache(tail=True), request)
    (theirs := open_cache(address=ours.address, tail=True, transfer="server")).prepare(engine.pages)
    assert engine.load(theirs, request) == CHUNK + 16


def test_pages_are_shared_once_and_let_go_with_their_cache(open_cache, engine, monkeypatch):
    shared, share = [], transfers.share
    monkeypatch.setattr(transfers, "share", lambda pages: shared.append(pages) or share(pages))
    with open_cache(transfer="server") as cache:
        cache.prepare(engine.pages)
        assert engine.store(cache, prompt(CHUNK)) == engine.load(cache, prompt(CHUNK)) == CHUNK and len(shared) == 1
    wait_until(lambda: not any("/torch_" in one.path and "shm" in one.path for one in copier().memory_maps()))


@pytest.mark.parametrize(("mode", "stored"), [("server", 0), ("auto", CHUNK)])
def test_pages_that_cannot_be_shared_miss_or_with_auto_stay_with_the_engine(open_cache, monkeypatch, mode, stored):
    def refuse(pages):
        raise RuntimeError("no room")

    (engine := Engine()).pools[0].share_memory_()
    monkeypatch.setattr(transfers, "share", refuse)
    (cache := open_cache(transfer=mode)).prepare(engine.pages)
    assert engine.store(cache, prompt(CHUNK)) == stored and cache.stats()["faults"] == {"unshared": 2}


def test_auto_leaves_pages_that_were_never_prepared_with_the_engine(open_cache, engine, monkeypatch):
    monkeypatch.setattr(process, "current", None)
    engine.pools[0].share_memory_()
    assert engine.store(open_cache(transfer="auto"), prompt(CHUNK)) == CHUNK


def test_auto_moves_no_memory(open_cache, engine, monkeypatch):
    cache, address = open_cache(transfer="auto"), engine.pools[0].data_ptr()
    cache.prepare(engine.pages)
    assert engine.store(cache, prompt(CHUNK)) == CHUNK and engine.pools[0].data_ptr() == address
    engine.pools[0].share_memory_(), cache.prepare(engine.pages)
    forbid_local_copies(monkeypatch.setattr)
    assert engine.load(cache, prompt(CHUNK)) == CHUNK


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_leaves_its_parents_copier_alone(cache, engine):
    engine.store(cache, prompt(CHUNK))
    if not (child := os.fork()):
        cache.close()
        os._exit(0)
    os.waitpid(child, 0)
    assert engine.load(cache, prompt(CHUNK)) == CHUNK and not cache.stats()["faults"]
