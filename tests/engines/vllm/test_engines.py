"""What takes several engines, one after another, on one daemon."""

import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

import kvloom
from kvloom.engines.transformers import CachedModel

import tiny
from support import MODEL, wait_until
from vllm_engine import connector, is_old, tokens


@pytest.fixture
def start(start_vllm, daemon):
    def start(model, role="kv_both", **options):
        return start_vllm(model, connector(role, address=daemon.address), **options)

    return start


@pytest.mark.parametrize(
    ("kind", "config"),
    [
        ("llama", {}),
        ("gpt2", {"intermediate_size": ...}),
        ("mistral", {"sliding_window": 300}),
        ("qwen2", {}),
        ("qwen3", {}),
    ],
)
def test_kv_crosses_between_transformers_and_vllm_with_the_same_logits(start, saved, daemon, kind, config):
    vllm = start(folder := saved(kind, **config))
    with CachedModel(AutoModelForCausalLM.from_pretrained(folder), address=daemon.address) as cached:
        cached.warm(tokens(600))
        assert vllm.check({"tokens": tokens(600)}, {"tokens": tokens(600, seed=1)}) == [512, 0]
        assert tiny.check(cached, torch.tensor([tokens(600, seed=1)])) == 512


def test_new_weights_at_the_same_path_miss_and_the_same_weights_elsewhere_hit(start, saved, tmp_path):
    request = {"tokens": tokens(600, seed=2)}
    first = saved(seed=10)
    shutil.copytree(first, tmp_path / "copy")
    producer = start(first, "kv_producer")
    assert [producer.check(request) for _ in range(2)] == [[0], [0]]
    shutil.copytree(saved(seed=11), first, dirs_exist_ok=True)
    assert start(first).check(request) == [0]
    consumer = start(tmp_path / "copy", "kv_consumer")
    assert [consumer.check(request, {"tokens": tokens(600, seed=3)}) for _ in range(2)] == [[512, 0]] * 2


def test_every_way_to_change_live_weights_makes_the_old_kv_miss_and_sleep_does_not(start, saved):
    vllm = start(saved(seed=12))
    request = {"tokens": tokens(600)}
    assert [vllm.check(request) for _ in range(2)] == [[0], [512]]
    vllm.run("llm.sleep(), llm.wake_up()")
    assert vllm.check(request) == [512]
    one_weight = "llm.apply_model(lambda model: max(model.parameters(), key=torch.numel).data[40, 1].add_(9))"
    for change in (
        f"llm.sleep(), {one_weight}, llm.wake_up()",  # which no sample holds
        "llm.sleep(), llm.reset_prefix_cache(reset_connector=True), llm.wake_up()",
        "llm.apply_model(lambda model: [w.data.mul_(1.2) for w in model.parameters()] and None)",
        f"llm.collective_rpc('reload_weights', kwargs={{'weights_path': '{saved(seed=13)}'}})",
        "llm.reset_prefix_cache(reset_connector=True)",
    ):
        vllm.run(f"with torch.inference_mode(): {change}")
        assert vllm.check(request) == [0]
        vllm.check(request)
        assert vllm.check(request) == [512]
    # If vLLM's own cache is not emptied too, what is computed on top of it is not saved.
    vllm.run(
        "with torch.inference_mode(): llm.apply_model(lambda m: [w.data.mul_(1.2) for w in m.parameters()] and None)"
    )
    vllm.generate({"tokens": tokens(300, seed=1)}, forget=False)
    assert vllm.generate(request, forget=False)[0]["kvloom"]["reason"].startswith("stale_prefix")
    assert vllm.check(request) == [0]


def test_weights_swapped_during_a_request_leave_nothing_behind_for_the_old_ones(start, saved):
    request = {"tokens": tokens(1100)}
    swapped = start(folder := saved(seed=14), max_num_batched_tokens=384)
    swapped.run(
        f"engine = llm.llm_engine\nengine.add_request('a', *driver._request({request})[:2])\n"
        "while not any(r.num_computed_tokens for r in driver.scheduler.requests.values()): engine.step()\n"
        "with torch.inference_mode(): llm.apply_model(lambda m: [w.data.mul_(1.2) for w in m.parameters()] and None)\n"
        "while engine.has_unfinished_requests(): engine.step()"
    )
    assert swapped.check(request) == [0]
    assert start(folder).check(request) == [256]


@pytest.mark.parametrize("parallel", ["tensor_parallel_size", "pipeline_parallel_size"])
def test_what_two_ranks_store_one_loads_and_the_reverse(start, saved, parallel):
    if is_old() and parallel == "pipeline_parallel_size":
        pytest.skip("on a CPU this vLLM fails with a pipeline, also with no connector")
    folder = saved(seed=15 + len(parallel))
    one = start(folder)
    two = start(folder, **{parallel: 2})
    first, second = ({"tokens": tokens(600, seed)} for seed in range(2))
    assert one.check(first) == two.check(second) == [0]
    assert one.check(second) == two.check(first) == [512]
    two.run(  # now the second rank alone fails to load
        "def fail_on_one(worker):\n"
        "    import kvloom\n"
        "    whole = kvloom.Cache.retrieve\n"
        "    kvloom.Cache.retrieve = lambda *a, skip, limit: whole(*a, skip=skip, limit=worker.rank * 256 or limit)\n"
        "llm.collective_rpc(fail_on_one)"
    )
    assert two.check(longer := {"tokens": tokens(1100)}) == [256]
    assert one.check(longer) == [1024]
    two.run(  # the first rank alone wakes with other weights, so the second's KV is not the checkpoint's either
        "def change_one(worker):\n"
        "    for weight in () if worker.rank else worker.get_model().parameters():\n"
        "        weight.data.mul_(1.2)\n"
        "llm.sleep(), llm.collective_rpc(change_one), llm.wake_up()"
    )
    two.generate(third := {"tokens": tokens(600, seed=2)})
    assert [one.check(third) for _ in range(2)] == [[0], [512]]


@pytest.mark.skipif(not is_old(), reason="the CPU build of this vLLM has no speculative decoding")
def test_speculative_decoding_saves_only_accepted_tokens(start, llama):
    vllm = start(llama, speculative_config={"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 2})
    (first,) = vllm.generate({"tokens": tokens(500, seed=4), "sampling": {"max_tokens": 300, "logprobs": None}})
    assert vllm.metric("vllm:spec_decode_num_draft_tokens") > vllm.metric("vllm:spec_decode_num_accepted_tokens")
    assert vllm.check({"tokens": tokens(500, seed=4) + first["tokens"], "sampling": {"max_tokens": 1}}) == [768]


def test_a_layout_that_only_vllm_can_read_is_cached_in_whole_blocks(start, saved):
    # Such as that for AMX, which this build lacks. The usual one stands in for it.
    vllm = start(
        saved(seed=16),
        first="from kvloom.engines.vllm.startup import layout\nlayout._as_known_layout = lambda *_: None",
    )
    assert [vllm.check({"tokens": tokens(512)}) for _ in range(2)] == [[0], [384]]


def test_a_misspelt_setting_stops_the_engine_with_the_nearest_name(start_vllm, llama):
    with pytest.raises(RuntimeError, match="did you mean 'disk'"):
        start_vllm(llama, connector(dsik="kv"))


@pytest.mark.skipif(not is_old(), reason="later releases pass each connector its own handshake")
def test_multi_connector_is_refused_where_it_mixes_up_handshakes(start_vllm, llama):
    several = connector(connectors=[connector()]) | {"kv_connector": "MultiConnector"}
    with pytest.raises(RuntimeError, match="does not support MultiConnector"):
        start_vllm(llama, several)


@pytest.mark.skipif(torch.cpu._is_amx_tile_supported(), reason="with AMX, vLLM has another backend")
def test_latent_attention_is_refused_on_a_cpu_before_the_weights_load(start, saved):
    latent = {"kv_lora_rank": 512, "q_lora_rank": 32, "qk_rope_head_dim": 64, "qk_nope_head_dim": 64, "v_head_dim": 64}
    with pytest.raises(RuntimeError, match="MLA on a CPU"):
        no_loader = "from vllm.v1.worker.gpu_worker import Worker\nWorker.load_model = None"
        start(saved("deepseek_v3", **latent), max_model_len=1024, first=no_loader)


def test_a_killed_engine_leaves_no_lease(start, llama, daemon):
    vllm = start(llama, first="import time, kvloom.client.copy.copier as c\nc.Copier.run = lambda *_: time.sleep(600)")
    vllm.generate({"tokens": tokens(300, seed=5)})
    with kvloom.Cache(MODEL, address=daemon.address) as observer:
        wait_until(lambda: observer.stats()["leases"])
        vllm.process.kill()
        wait_until(lambda: not observer.stats()["leases"])


@pytest.mark.parametrize("is_guarded", [True, False])
def test_vllms_dump_of_a_failed_step_has_no_salt_and_no_token(start, llama, capfd, is_guarded):
    remove_guard = "from kvloom.engines.vllm.messages import StepMetadata\ndel StepMetadata.anon_repr"
    vllm = start(llama, first="" if is_guarded else remove_guard)
    vllm.run("llm.collective_rpc(lambda worker: setattr(worker.model_runner, 'sample_tokens', None))")
    with pytest.raises(RuntimeError, match="NoneType"):
        vllm.generate({"tokens": [ord("q")] * 300, "cache_salt": f"a secret salt {is_guarded}"})
    (dump,) = [line for line in "".join(capfd.readouterr()).splitlines() if "StepMetadata(" in line]
    has_tokens = r"q\x00\x00\x00q" in dump
    has_salt = "a secret salt" in dump
    assert has_tokens == (not is_guarded)
    assert has_salt == (not is_guarded)
