"""Whatever goes wrong in the connector, or has changed in vLLM, every request ends with the right KV."""

import threading
from unittest import mock

import pytest
from vllm.lora.worker_manager import WorkerLoRAManager
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.engine.core import EngineCore
from vllm.v1.worker.gpu_worker import Worker

import kvloom
from kvloom.engines.vllm import worker

from dry_gpu.context import continuation, make_prompt
from dry_gpu.engine import DryWorker
from dry_gpu.models import CASES, case

DENSE = CASES["qwen3-moe"].with_config(num_hidden_layers=1)
HYBRID = CASES["qwen3-next"].with_config(num_hidden_layers=4)
PROMPT = make_prompt(1400)
VLLM = "kvloom.engines.vllm"
# Each is on the path of a request that loads and then saves. The caching of later ones must not suffer.
PASSING_FAULTS = [
    f"{VLLM}.request.parse_options",
    f"{VLLM}.request.parse_hints",
    f"{VLLM}.lookup.identify_prompt",
    f"{VLLM}.lookup.LookupRunner.poll",
    f"{VLLM}.lookup.HitRule.longest_hit",
    f"{VLLM}.messages.StepBuilder.add_load",
    f"{VLLM}.messages.StepBuilder.add_save",
    f"{VLLM}.request.RequestState.begin_load",
    f"{VLLM}.request.RequestPrompt.up_to",
    f"{VLLM}.scheduler.ConnectorScheduler.hit_tokens_by_tier",
    f"{VLLM}.weight_watch.EngineWatch.reason_not_to_save",
    f"{VLLM}.saves.SavePlanner._make_save",
    f"{VLLM}.pool.PoolKeeper.plan_step",
    f"{VLLM}.pool.CachedChunks.add",
    f"{VLLM}.reporting.Reporter.on_finished",
    f"{VLLM}.reporting.Reporter._summarize",
    f"{VLLM}.reporting.StatsCollector.collect",
    f"{VLLM}.worker.ConnectorWorker._add_tokens",
    f"{VLLM}.worker.ConnectorWorker._start_load",
    f"{VLLM}.copies.CopyThreads.start_save",
    f"{VLLM}.copies.CopyThreads._submit",
    f"{VLLM}.copies.RankPages.place",
    f"{VLLM}.weight_watch.WeightWatch.check_samples",
    "kvloom.Cache.lookup_chain",
    "kvloom.Cache.retrieve",
    "kvloom.Cache.store",
]
# After these, the connector may have missed a change of the weights or the adapters.
LASTING_FAULTS = [f"{VLLM}.weight_watch.EngineWatch.on_step", f"{VLLM}.reporting.Reporter.on_served"]


def faults(engine):
    sides = engine.core.scheduler.connector, engine.worker.model_runner.kv_connector.kv_connector
    return sum(side._client.faults.get("error", 0) for side in sides)


def hit_of_repeat(engine, prompt):
    engine.generate(prompt)
    engine.forget()
    return engine.generate(prompt).reply


def assert_all_is_well(engine):
    engine.forget()
    assert not engine.wrong_layers()
    assert engine.core.scheduler.kv_cache_manager.usage == 0


@pytest.mark.parametrize("model", [DENSE, HYBRID], ids=["dense", "hybrid"])
def test_a_fault_anywhere_is_a_counted_miss(serve, model):
    engine = serve(model)
    for seed, target in enumerate([*PASSING_FAULTS, LASTING_FAULTS[model is HYBRID]]):
        prompt = make_prompt(1400, seed)
        assert hit_of_repeat(engine, prompt)["exact_tokens"] >= 1152, f"before {target}"
        engine.forget()
        longer = prompt + make_prompt(1200, seed + 100)
        before = faults(engine)
        with mock.patch(target, side_effect=TypeError("planted")) as planted:
            if target.endswith("hit_tokens_by_tier"):  # which vLLM calls only when it keeps statistics
                assert engine.core.scheduler.connector.get_external_cache_hit_sources(None, 1) == {}
            completion = engine.generate(longer, max_tokens=3)
            engine.settle()
        assert planted.called and faults(engine) > before, target
        assert completion.tokens == continuation(longer, 3), target
        engine.forget()
        engine.generate(longer)
        assert_all_is_well(engine)
    assert hit_of_repeat(engine, PROMPT)["reason"].startswith("disabled")


@pytest.mark.parametrize(
    "target",
    [
        f"{VLLM}.startup.engine_planner.kv_differences",
        f"{VLLM}.startup.engine_planner.make_plan",
        f"{VLLM}.scheduler.BlockReferences",
        f"{VLLM}.worker.identify_rank_weights",
        f"{VLLM}.startup.layout.describe_layers",
        f"{VLLM}.weight_watch.WeightSamples",
    ],
)
def test_a_fault_at_the_start_leaves_an_engine_that_runs_uncached_and_says_so(serve, target):
    with mock.patch(target, side_effect=AttributeError("planted")):
        engine = serve(DENSE)
    reply = hit_of_repeat(engine, PROMPT)
    assert reply["exact_tokens"] == 0 and "a fault in kvloom" in reply["reason"]
    assert_all_is_well(engine)


def test_without_a_method_that_updates_weights_kv_is_kept_only_for_the_run(serve, monkeypatch, caplog):
    first = serve(DENSE)
    assert hit_of_repeat(first, PROMPT)["exact_tokens"]
    first.close()
    control = serve(DENSE)
    assert control.generate(PROMPT).reply["exact_tokens"]
    control.close()
    monkeypatch.delattr(Worker, "update_weights")
    engine = serve(DENSE)
    assert "update_weights is missing or has changed" in caplog.text
    assert not engine.generate(PROMPT).reply["exact_tokens"]
    assert hit_of_repeat(engine, PROMPT)["exact_tokens"]


@pytest.mark.parametrize("can_sleep", [True, False])
def test_without_the_method_that_unmaps_kv_an_engine_that_can_sleep_caches_nothing(serve, monkeypatch, can_sleep):
    monkeypatch.delattr(Worker, "discard")
    reply = hit_of_repeat(serve(DENSE, enable_sleep_mode=can_sleep, enable_extensible_kv_cache=True), PROMPT)
    assert bool(reply["exact_tokens"]) != can_sleep
    assert (reply["reason"] or "").startswith("disabled") == can_sleep


def test_if_adapters_cannot_be_watched_only_their_requests_run_uncached(serve, monkeypatch):
    monkeypatch.setattr(WorkerLoRAManager, "_load_adapter", lambda self, renamed: None)
    engine = serve(DENSE)
    assert hit_of_repeat(engine, PROMPT)["exact_tokens"]
    request = engine._make_request(PROMPT)
    request.lora_request = mock.Mock()
    connector = engine.core.scheduler.connector
    assert connector.get_num_new_matched_tokens(request, 0) == (0, False)
    assert "cannot be watched" in connector.request_finished(request, [])[1]["kvloom"]["reason"]


@pytest.mark.parametrize(
    ("owner", "name"),
    [(EngineCore, "sleep"), (EngineCore, "reset_encoder_cache"), (KVCacheManager, "reset_prefix_cache")],
)
def test_other_missing_methods_get_a_warning_and_cost_no_hit(serve, monkeypatch, caplog, owner, name):
    with monkeypatch.context() as patch:
        patch.delattr(owner, name)
        engine = serve(DENSE)
    assert f"{name} is missing or has changed" in caplog.text
    assert hit_of_repeat(engine, PROMPT)["exact_tokens"]


@pytest.mark.parametrize(
    ("model", "flags", "cause"),
    [
        (HYBRID, {"enable_prefix_caching": False}, "--enable-prefix-caching"),
        (case("HRM", "HrmTextForCausalLM", "hrm_text", 2), {}, "turns its own prefix caching off"),
        (DENSE, {"settings": {"dsik": "kv"}}, "did you mean 'disk'"),
        (DENSE, {"settings": {"codec": "int4"}, "kv_cache_dtype": "int8_per_token_head"}, "tell tokens from channels"),
    ],
    ids=["a hybrid that keeps no state", "KV that depends on later tokens", "a misspelt setting", "lossy packed KV"],
)
def test_what_cannot_be_right_is_refused_before_the_weights_load(serve, monkeypatch, model, flags, cause):
    monkeypatch.setattr(DryWorker, "load_model", None)
    with pytest.raises(ValueError, match=cause):
        serve(model, **flags)


def test_a_lossy_codec_is_refused_where_only_the_layers_show_opaque_pages(serve):
    with pytest.raises(ValueError, match="tell tokens from channels"):
        serve(CASES["deepseek-v3.2"], settings={"codec": "int4"})


@pytest.mark.parametrize(
    ("model", "is_off"),
    [(HYBRID, True), (CASES["deepseek-v3.2"], True), (DENSE, False)],
    ids=["several groups", "one group of two shapes", "plain KV"],
)
def test_layerwise_gives_way_to_whole_loads_where_the_layers_differ(serve, caplog, model, is_off):
    engine = serve(model, settings={"layerwise": True}, async_scheduling=False)
    assert ("'layerwise' is off" in caplog.text) == is_off
    if is_off:
        assert hit_of_repeat(engine, PROMPT)["exact_tokens"] > 1000
        assert_all_is_well(engine)


@pytest.mark.parametrize("name", ["gemma3-text", "deepseek-v3.2"])
def test_an_engine_whose_operator_turned_prefix_caching_off_hits(serve, name):
    engine = serve(CASES[name], enable_prefix_caching=False)
    assert hit_of_repeat(engine, PROMPT)["exact_tokens"] == 1280
    assert_all_is_well(engine)


def test_a_save_that_hangs_stops_new_ones_and_no_request(serve, monkeypatch):
    engine = serve(DENSE)
    may_store = threading.Event()
    store = kvloom.Cache.store
    monkeypatch.setattr(kvloom.Cache, "store", lambda *args, **more: may_store.wait() and store(*args, **more))
    monkeypatch.setattr(worker, "STALL_SECONDS", 0)

    def answer(prompt):
        completion = engine.add(prompt)
        while completion.reply is None:
            engine.step()
        return completion.reply

    try:
        answer(PROMPT)
        held = engine.core.scheduler.kv_cache_manager.usage
        assert answer(make_prompt(1400, seed=1))["reason"].startswith("stalled")
        assert engine.core.scheduler.kv_cache_manager.usage == held > 0
    finally:
        may_store.set()
    engine.settle()
    monkeypatch.setattr(worker, "STALL_SECONDS", 10)
    assert hit_of_repeat(engine, make_prompt(1400, seed=2))["exact_tokens"]
    assert_all_is_well(engine)


@pytest.mark.parametrize("told", [True, False], ids=["told", "control"])
def test_a_finished_requests_last_state_is_not_saved_from_pages_that_sleep_has_discarded(serve, told):
    engine = serve(HYBRID, async_scheduling=False)
    prompt = make_prompt(1140)
    completion = engine.add(prompt, max_tokens=100)
    while len(completion.tokens) < 30:
        engine.step()
    engine.worker.model_runner.kv_connector.kv_connector._worker.drain()
    engine.core.abort_requests([completion.req_id])
    if told:
        engine.core.collective_rpc("finish_transfers")
    engine.core.collective_rpc("spoil_pages")
    engine.forget()
    assert engine.generate(prompt + completion.tokens).reply["exact_tokens"] == (576 if told else 1152)
    assert bool(engine.wrong_layers()) != told
