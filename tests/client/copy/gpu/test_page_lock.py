"""Page-locking of the arena."""

import gc
import threading

import pytest
import torch

import kvloom
from kvloom.client.copy.gpu import page_lock
from kvloom.client.copy.gpu.page_lock import PageLock

from stand_in import INVALID_VALUE, StandIn
from support import CHUNK, ENTRY, MODEL, prompt, wait_until

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("runtime")]
ARENA_BYTES = 8 << 20


def wait_until_locked(cache):
    wait_until(lambda: cache.stats()["page_locked_bytes"] == ARENA_BYTES)


def test_copies_work_before_the_arena_is_locked_and_across_its_pieces(cache, engine, monkeypatch):
    piece_bytes = 1 << 16
    pieces_allowed = threading.Semaphore(0)
    call_cuda = PageLock._call_cuda

    def call_when_allowed(lock, name, *arguments):
        if name == "cudaHostRegister":
            pieces_allowed.acquire()
        return call_cuda(lock, name, *arguments)

    monkeypatch.setattr(page_lock, "PIECE_BYTES", piece_bytes)
    monkeypatch.setattr(PageLock, "_call_cuda", call_when_allowed)
    cache.prepare(engine.pages)
    request = prompt((piece_bytes // ENTRY + 2) * CHUNK)
    assert engine.store(cache, request) == engine.load(cache, request) == len(request)
    assert cache.stats()["page_locked_bytes"] == 0

    pieces_allowed.release()
    wait_until(lambda: cache.stats()["page_locked_bytes"] == piece_bytes)
    assert engine.load(cache, request) == len(request)

    pieces_allowed.release(ARENA_BYTES // piece_bytes)
    wait_until_locked(cache)
    other = prompt(len(request), seed=1)
    assert engine.store(cache, other) == engine.load(cache, other) == engine.load(cache, request) == len(request)


def test_a_restarted_daemons_arena_is_locked_without_a_request(open_cache, start_daemon, engine, monkeypatch):
    locks = []
    start = PageLock.__init__

    def start_and_record(lock, arena, device):
        start(lock, arena, device)
        locks.append(lock)

    monkeypatch.setattr(PageLock, "__init__", start_and_record)
    daemon = start_daemon()
    daemon.stop()
    open_cache(address=daemon.address).prepare(engine.pages)
    for count in (1, 2):
        daemon.start()
        wait_until(lambda count=count: [lock.locked_bytes for lock in locks] == [ARENA_BYTES] * count)
        daemon.stop()


def test_the_arena_is_unlocked_when_it_goes(runtime, engine):
    if not isinstance(runtime, StandIn):
        pytest.skip("it looks inside the stand-in")
    with kvloom.Cache(MODEL, memory=ARENA_BYTES) as cache:
        cache.prepare(engine.pages)
        wait_until_locked(cache)
        assert list(runtime.page_locked.values()) == [ARENA_BYTES]

    def is_unlocked():
        gc.collect()
        return not runtime.page_locked

    wait_until(is_unlocked)


def test_a_failure_to_lock_is_a_warning_and_harms_no_later_kernel(cache, engine, runtime, monkeypatch, caplog):
    monkeypatch.setattr(page_lock, "_HOST_REGISTER_PORTABLE", 1 << 20)  # a flag that CUDA refuses
    if isinstance(runtime, StandIn):
        runtime.page_lock_error = INVALID_VALUE
    cache.prepare(engine.pages)
    wait_until(lambda: "will be slower" in caplog.text)
    assert engine.store(cache, prompt(CHUNK)) == engine.load(cache, prompt(CHUNK)) == CHUNK
    assert cache.stats()["page_locked_bytes"] == 0


def test_locking_does_not_spoil_a_graph_that_is_being_captured(open_cache, engine, monkeypatch):
    if engine.device == "cpu":
        pytest.skip("it needs CUDA graphs")
    may_start = threading.Event()
    monkeypatch.setattr(PageLock, "_is_prefaulted", lambda *_: may_start.is_set())
    cache = open_cache()
    cache.prepare(engine.pages)
    counter = torch.zeros(1, device=engine.device).add_(0)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        may_start.set()
        wait_until_locked(cache)
        counter.add_(1)
    graph.replay()
    assert counter.item() == 1


def test_locking_waits_while_the_gpu_is_short_of_memory(cache, engine, monkeypatch, caplog):
    monkeypatch.setattr(page_lock, "FREE_MEMORY_POLL_SECONDS", 0.02)
    monkeypatch.setattr(page_lock, "MIN_FREE_GPU_BYTES", 1 << 50)
    cache.prepare(engine.pages)
    wait_until(lambda: "no memory left for page tables" in caplog.text)
    assert engine.store(cache, prompt(CHUNK)) == engine.load(cache, prompt(CHUNK)) == CHUNK
    assert cache.stats()["page_locked_bytes"] == 0

    monkeypatch.setattr(page_lock, "MIN_FREE_GPU_BYTES", 0)
    wait_until_locked(cache)
