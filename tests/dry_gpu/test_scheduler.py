"""What the connector asks of vLLM's scheduler, and of the daemon's RAM, in amounts that need no clock."""

import pickle
import threading
from unittest import mock

import pytest
from vllm.config import KVTransferConfig

import kvloom
from kvloom.client.lookup import ChainLookup
from kvloom.core import keys
from kvloom.engines.vllm import lookup
from kvloom.engines.vllm.startup.support import device_kind

from dry_gpu.context import make_prompt
from dry_gpu.models import CASES
from support import wait_until

TINY = CASES["qwen3-moe"].with_config(num_hidden_layers=1, num_key_value_heads=1)
TOKEN_BYTES = 512
HYBRID = CASES["qwen3-next"].with_config(num_hidden_layers=4)


def record_messages(engine):
    """Return a list that gets the size of each step's message to the workers, or 0 if it has no save."""
    connector = engine.core.scheduler.connector
    build = connector.build_connector_meta
    sizes = []

    def build_and_measure(output):
        message = build(output)
        sizes.append(len(pickle.dumps(message)) if message.saves else 0)
        return message

    connector.build_connector_meta = build_and_measure
    return sizes


def test_a_long_prefill_sends_and_hashes_each_token_once(serve):
    engine = serve(TINY, max_model_len=40_000, max_num_batched_tokens=2048)
    engine.generate(make_prompt(10))  # whose step has the plan
    sizes = record_messages(engine)
    with mock.patch.object(keys, "_digest", wraps=keys._digest) as digest:
        engine.generate(make_prompt(32_768))
        engine.settle()
    saves = list(filter(None, sizes))
    assert len(saves) == 16 and max(saves) < 2048 * 4 + 1500
    assert digest.call_count == 2 * 128  # in the scheduler, and in the worker


def test_a_decoding_request_is_looked_at_only_when_it_ends_a_chunk(serve):
    engine = serve(TINY)
    completion = engine.add(make_prompt(4000), max_tokens=300)
    while len(completion.tokens) < 10:
        engine.step()
    planner = engine.core.scheduler.connector._scheduler._save_planner
    sizes = record_messages(engine)
    with mock.patch.object(planner, "saves_after_step", wraps=planner.saves_after_step) as after_step:
        engine.finish()
    assert 1 <= after_step.call_count <= 2
    assert 0 < sum(sizes) < 256 * 4 + 1500


def test_only_the_step_that_starts_a_lookup_waits_for_it(serve, monkeypatch):
    engine = serve(TINY)
    engine.generate(prompt := make_prompt(1000))
    engine.forget()
    may_prefetch = threading.Event()
    monkeypatch.setattr(ChainLookup, "prefetch", lambda *_: may_prefetch.wait())
    monkeypatch.setattr(lookup, "futures", mock.Mock(wraps=lookup.futures))
    completion = engine.add(prompt)
    for _ in range(20):
        engine.step()
    assert not completion.tokens
    may_prefetch.set()
    engine.finish()
    assert completion.reply["exact_tokens"] == 768
    assert lookup.futures.wait.call_count == 1


@pytest.mark.parametrize("bounded", [True, False], ids=["bounded", "control"])
def test_a_backlog_pins_a_bounded_share_of_ram_and_all_of_it_hits(start, start_daemon, monkeypatch, bounded):
    daemon = start_daemon("--memory", "16MiB", "--chunk-size", 256)
    if not bounded:
        monkeypatch.setattr(lookup, "MAX_PINNED_FRACTION", 100)
    engine = start(TINY.config, {"address": daemon.address})
    prompts = [make_prompt(2049, seed) for seed in range(14)]  # 1 MiB each
    for prompt in prompts:
        engine.generate(prompt)
    engine.forget()
    may_load = threading.Event()
    retrieve = kvloom.Cache.retrieve
    monkeypatch.setattr(kvloom.Cache, "retrieve", lambda *args, **more: may_load.wait() and retrieve(*args, **more))
    completions = [engine.add(prompt) for prompt in prompts]
    cold = engine.add(make_prompt(2049, seed=99), max_tokens=20)
    states = engine.core.scheduler.connector._scheduler._states
    try:
        while cold.reply is None or any(state.lookup and not state.lookup.done() for state in states.values()):
            engine.step()
        admin = kvloom.Admin(daemon.address)
        wait_until(lambda: engine.step() or admin.status()["leases"] == (8 if bounded else 14))
    finally:
        may_load.set()
    engine.finish()
    assert [completion.reply["exact_tokens"] for completion in completions] == [2048] * 14
    assert not engine.wrong_layers()


def test_no_step_of_a_hybrid_waits_for_a_save(serve, monkeypatch):
    engine = serve(HYBRID, max_num_batched_tokens=1200)
    may_store = threading.Event()
    store = kvloom.Cache.store
    monkeypatch.setattr(kvloom.Cache, "store", lambda *args, **more: may_store.wait() and store(*args, **more))
    prompts = [make_prompt(3000, seed) for seed in range(3)]
    try:
        for prompt in prompts:
            completion = engine.add(prompt, max_tokens=5)
            while completion.reply is None:
                engine.step()
        assert engine.core.reset_prefix_cache()  # which the saves' references must not prevent
        engine.add(make_prompt(3000, seed=9), kv_transfer_params={"kvloom.skip_save": True})
        while engine.core.scheduler.has_unfinished_requests():
            engine.step()
    finally:
        may_store.set()
    engine.forget()
    assert [engine.generate(prompt).reply["exact_tokens"] for prompt in prompts] == [2880] * 3
    assert not engine.wrong_layers()


def test_a_hybrid_stores_attention_kv_only_up_to_a_state_and_one_state_for_a_long_answer(serve, daemon):
    engine = serve(HYBRID)
    stored = engine.core.scheduler.connector._scheduler._finder.models
    (attention_bytes,), (state_bytes,) = (model.entry_bytes for model in stored)
    admin = kvloom.Admin(daemon.address)
    engine.generate(make_prompt(570, seed=1))  # less than a block, so vLLM keeps no state
    engine.settle()
    assert admin.status()["stored_bytes"] == 0
    prompt = make_prompt(1140)
    completion = engine.add(prompt, max_tokens=5000)
    while len(completion.tokens) < 600:
        engine.step()
    engine.core.collective_rpc("finish_transfers")
    assert admin.status()["stored_bytes"] == attention_bytes + state_bytes
    engine.step()
    engine.core.abort_requests([completion.req_id])
    engine.forget()
    assert admin.status()["stored_bytes"] == 3 * attention_bytes + 2 * state_bytes
    assert engine.generate(prompt + completion.tokens).reply["exact_tokens"] == 1728
    assert not engine.wrong_layers()


def test_a_miss_for_want_of_a_state_says_so(serve, daemon):
    engine = serve(HYBRID)
    admin = kvloom.Admin(daemon.address)
    replies = []
    for seed in range(1, 4):
        engine.forget()
        replies.append(engine.generate(make_prompt(1500) + make_prompt(1000, seed)).reply)
        wait_until(lambda seed=seed: admin.status()["traffic"]["requests"] == seed)
    assert [reply["exact_tokens"] for reply in replies] == [0, 0, 1152]
    assert [(reply["reason"] or "").partition(":")[0] for reply in replies] == ["", "no_state", ""]
    assert [request["reason"] for request in admin.requests()["requests"]] == ["diverged", "no_state", "never_stored"]


def test_a_decoding_request_holds_no_window_blocks_that_have_been_saved(serve):
    usage = []
    for connector in (False, True):
        engine = serve(CASES["gemma3-text"], connector)
        completion = engine.add(make_prompt(7000), max_tokens=100)
        while len(completion.tokens) < 10 or (connector and engine.core.scheduler.connector.has_pending_push_work()):
            engine.step()
            engine.core.collective_rpc("finish_transfers")
        pool = engine.core.scheduler.kv_cache_manager.block_pool
        usage.append(pool.num_gpu_blocks - pool.get_num_free_blocks())
        engine.close()
    assert usage[0] == usage[1]


def test_a_hybrid_with_a_limit_on_saving_saves_a_state_below_it(serve):
    engine = serve(HYBRID)
    prompt = make_prompt(5000)
    assert engine.generate(prompt, kv_transfer_params={"max_offload_tokens": 3000}).reply["reason"] is None
    engine.forget()
    assert engine.generate(prompt).reply["exact_tokens"] == 2880
    assert not engine.wrong_layers()


def test_vllms_own_hit_inside_a_block_is_not_taken_for_another_connectors_load(serve, daemon):
    child = {"kv_connector": "KVLoomConnector", "kv_role": "kv_both"}
    children = {"connectors": [child | {"kv_connector_extra_config": {"address": daemon.address}}]}
    transfer = KVTransferConfig(kv_connector="MultiConnector", kv_role="kv_both", kv_connector_extra_config=children)
    engine = serve(HYBRID, connector=False, kv_transfer_config=transfer, prefix_match_unit=64)
    engine.generate(make_prompt(2800))
    longer = engine.generate(make_prompt(2800) + make_prompt(1000, seed=1))
    assert (engine.hits(longer), longer.reply["reason"]) == ([2752], None)


@pytest.mark.parametrize("capability", [(9, 0), (10, 0)], ids=["control", "another"])
def test_opaque_pages_hit_only_on_the_generation_of_gpu_that_wrote_them(serve, capability):
    hits = []
    for own in ((9, 0), capability):
        with mock.patch("kvloom.engines.vllm.startup.layout.device_kind", return_value=("cuda", own)):
            engine = serve(CASES["llama3-nvfp4"])
        hits.append(engine.generate(make_prompt(600)).reply["exact_tokens"])
        engine.close()
    assert hits == [0, 512 if capability == (9, 0) else 0]
    assert device_kind() in (("cuda", (9, 0)), ("cuda", (10, 0)))
