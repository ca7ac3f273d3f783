"""The connector in vLLM's GPU worker: its memory, what it asks of the KV cache, and how loads are reported."""

import threading
from unittest import mock

import pytest
from vllm.distributed import kv_transfer

import kvloom
from kvloom.client.cache_client import CacheClient
from kvloom.client.copy.gpu.staging import Staging
from kvloom.client.transfer import PendingStore
from kvloom.config import DEFAULT_STAGING_BYTES
from kvloom.engines.vllm import lookup
from kvloom.engines.vllm.startup import gpu_memory

from dry_gpu.engine import AVAILABLE_BYTES, MODELS, DryWorker
from support import prompt, wait_until

SMALL = MODELS["dense"] | {"num_hidden_layers": 2, "num_key_value_heads": 1}
RESERVED = DEFAULT_STAGING_BYTES + (64 << 20) // 512  # and the page tables of the daemon's 64 MiB
BLOCK_BYTES = 2 * 64 * 256 * 2  # of SMALL: layers, tokens, K and V, bfloat16


pytestmark = pytest.mark.usefixtures("runtime")


@pytest.fixture
def settings(start_daemon):
    return {"address": start_daemon("--memory", "64MiB", "--chunk-size", 256).address}


def test_staging_is_taken_once_and_before_the_kv_cache_is_sized(start, settings, monkeypatch):
    order = []
    for owner, method in ((Staging, "__init__"), (DryWorker, "compile_or_warm_up_model")):
        real = getattr(owner, method)
        monkeypatch.setattr(owner, method, lambda *args, real=real: order.append(real.__qualname__) or real(*args))
    engine = start(SMALL, settings)
    assert order == ["Staging.__init__", "DryWorker.compile_or_warm_up_model"]  # at whose end vLLM measures
    assert engine.core.available_gpu_memory_for_kv_cache == AVAILABLE_BYTES - RESERVED
    assert not gpu_memory._page_table_placeholders
    assert engine.config.cache_config.enable_extensible_kv_cache


def test_an_engine_without_the_connector_keeps_all_its_memory(start):
    assert start(SMALL).core.available_gpu_memory_for_kv_cache == AVAILABLE_BYTES


def test_transfer_server_gets_a_cache_that_can_be_exported_and_room_for_the_copier(start, settings, monkeypatch):
    monkeypatch.setattr(CacheClient, "prepare", lambda *_: None)  # this cache is on the meta device
    monkeypatch.setattr("kvloom.engines.vllm.startup.layout.as_pages", lambda *_: None)
    engine = start(SMALL, settings | {"transfer": "server"})
    assert not engine.config.cache_config.enable_extensible_kv_cache
    left = AVAILABLE_BYTES - engine.core.available_gpu_memory_for_kv_cache
    assert left == RESERVED + gpu_memory.COPIER_CONTEXT_BYTES


@pytest.mark.parametrize(
    ("flag", "cause"), [("enable_sleep_mode", "sleep mode's allocator"), ("enable_extensible_kv_cache", "CUDA IPC")]
)
def test_transfer_server_is_refused_before_the_weights_load(start, settings, monkeypatch, flag, cause):
    monkeypatch.setattr(DryWorker, "load_model", None)
    with pytest.raises(ValueError, match=cause):
        start(SMALL, settings | {"transfer": "server"}, **{flag: True})


def test_a_load_that_ends_between_steps_is_reported_by_a_poll(start, settings, monkeypatch):
    engine = start(SMALL, settings)
    tokens = prompt(600).tokens
    engine.add(tokens)
    assert [reply["exact_tokens"] for reply in engine.finish()] == [0]
    engine.forget()
    started = threading.Event()
    may_load = threading.Event()
    retrieve = kvloom.Cache.retrieve

    def retrieve_late(*args, **options):
        started.set()
        may_load.wait()
        return retrieve(*args, **options)

    monkeypatch.setattr(kvloom.Cache, "retrieve", retrieve_late)
    engine.add(tokens)
    while not started.is_set():
        engine.step()
    runner = engine.worker.model_runner.kv_connector
    assert engine.worker.next_kv_transfer_poll_time() is not None
    with monkeypatch.context() as patch:
        patch.setattr("kvloom.engines.vllm.worker.futures.wait", None)  # a poll must not wait
        engine.worker.poll_kv_transfers()
        assert not runner._held_results and runner._poll_error is None
    may_load.set()
    wait_until(lambda: engine.worker.poll_kv_transfers() or runner._held_results)
    assert [reply["exact_tokens"] for reply in engine.finish()] == [512]
    assert not engine.worker.wrong_layers


def test_the_engine_notices_kv_that_was_not_loaded(start, settings, monkeypatch):
    engine = start(SMALL, settings)
    tokens = prompt(600).tokens
    for _ in range(2):
        engine.add(tokens)
        engine.finish()
        engine.forget()
        monkeypatch.setattr("kvloom.client.copy.copier.Copier.run", lambda *_: None)
    assert engine.worker.wrong_layers


@pytest.mark.parametrize("held", [True, False], ids=["held", "control"])
def test_no_request_gets_the_blocks_that_a_queued_save_has_yet_to_read(start, settings, runtime, monkeypatch, held):
    monkeypatch.setattr(DryWorker, "determine_available_memory", lambda _: RESERVED + 130 * BLOCK_BYTES)
    monkeypatch.setattr(runtime, "eagerness", 0)
    may_finish = threading.Event()
    finish = PendingStore.finish
    monkeypatch.setattr(PendingStore, "finish", lambda *args, **more: may_finish.wait() and finish(*args, **more))
    engine = start(SMALL, settings)
    if not held:
        engine.core.scheduler.connector._scheduler._references._block_pool = mock.Mock()
    wait_until(lambda: runtime.page_locked)
    first, *others = (prompt(4000, seed).tokens for seed in range(3))
    try:
        with runtime.stream(runtime.Stream()):
            for tokens in (first, *others):
                completion = engine.add(tokens, kv_transfer_params={"kvloom.skip_save": tokens is not first})
                while completion.reply is None:
                    engine.step()
            runtime.current_stream().synchronize()
    finally:
        may_finish.set()
    engine.forget()
    assert engine.generate(first).reply["exact_tokens"] == 3840
    assert bool(engine.worker.wrong_layers) != held


@pytest.mark.parametrize("changed", [True, False], ids=["changed", "control"])
def test_a_save_that_was_queued_after_the_weights_changed_is_dropped(start, settings, open_cache, changed):
    engine = start(SMALL, settings)
    next(engine.worker.get_model().parameters()).data.add_(int(changed))
    engine.add(prompt(600).tokens)
    engine.finish()
    engine.forget()
    observer = open_cache(**settings)
    wait_until(lambda: not observer.stats()["leases"])
    assert observer.stats()["entries"] == (0 if changed else 2)


@pytest.mark.parametrize("beside", [True, False], ids=["beside", "control"])
def test_a_load_runs_beside_the_forward_pass_of_its_step(start, settings, runtime, monkeypatch, beside):
    engine = start(SMALL, settings)
    tokens = prompt(600).tokens
    engine.add(tokens)
    engine.finish()
    engine.forget()
    engine.add([1, 2, 3])  # in whose steps the scheduler hears that the save has ended
    engine.finish()
    monkeypatch.setattr(runtime, "eagerness", 0)
    if not beside:
        monkeypatch.setattr("kvloom.engines.vllm.worker.record_event", lambda _: None)
    monkeypatch.setattr(lookup, "STEP_WAIT_SECONDS", 30)  # so that the next step has the load
    engine.add(prompt(100, seed=1).tokens)
    engine.add(tokens)
    with runtime.stream(compute := runtime.Stream()):
        engine.step()
    kv_transfer.get_kv_transfer_group().unregister_kv_caches()  # waits for the load
    assert bool(compute.queue) == beside
    compute.synchronize()
    assert sorted(reply["exact_tokens"] for reply in engine.finish())[-1] == 512
