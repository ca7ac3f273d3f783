"""Blending in a real engine, with its own prefix cache on."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from kvloom.config import BLEND_SELECTORS
from kvloom.engines.transformers import CachedModel

from support import records, wait_until
from vllm_engine import COLD, connector, same, tokens

PASSAGES = [tokens(length, seed) for seed, length in enumerate((208, 288, 160), 1)]
REUSED = 656
EXACT = {"kvloom.exact": True}


def mixed(seed, **params):
    """Those of different seeds share only their passages."""
    first, second, third = PASSAGES
    prompt = [*tokens(20, 100 + seed), *third, *tokens(5, 200 + seed), *first, *second, *tokens(20, 300 + seed)]
    return {"tokens": prompt, "params": {f"kvloom.{name}": value for name, value in params.items()}}


def start(starter, model, address, **options):
    vllm = starter(model, connector(address=address, blend=True, blend_step=64, timeout=30), **options)
    vllm.generate(*({"tokens": passage, "params": EXACT} for passage in PASSAGES))
    return vllm


@pytest.fixture(scope="module")
def model(saved):
    return saved(num_hidden_layers=4)


@pytest.fixture(scope="module")
def vllm(start_for_module, model, daemon):
    return start(start_for_module, model, daemon.address)


def counts(answer):
    return tuple(answer["kvloom"][f"{kind}_tokens"] for kind in ("exact", "blended", "recomputed"))


def test_a_ratio_of_1_is_a_full_prefill_and_the_reply_and_metrics_give_the_counts(vllm):
    (whole,), (cold,), (part,) = map(vllm.generate, (mixed(0, blend_ratio=1), mixed(0) | {"params": COLD}, mixed(1)))
    assert same(whole, cold) and (counts(whole), counts(part)) == ((0, REUSED, REUSED), (0, REUSED, 98))
    assert not same(part, vllm.generate(mixed(1) | {"params": COLD})[0])
    assert vllm.metric("vllm:kvloom_blended_tokens", kind="recomputed") == REUSED + 98


def as_transformers_blends(model, daemon, request, selector):
    settings = {"address": daemon.address, "blend": True, "blend_selector": selector}
    with CachedModel(AutoModelForCausalLM.from_pretrained(model), **settings) as cached:
        asked = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True, "skip_save": True}
        output = cached.generate(torch.tensor([request["tokens"]]), **asked)
        assert cached.last.blended_tokens == REUSED
    best = torch.cat(output.logits).log_softmax(-1).topk(5).values.flip(-1)
    return {"tokens": output.sequences[0, -4:].tolist(), "logprobs": best.tolist()}


@pytest.mark.parametrize("selector", BLEND_SELECTORS)
def test_transformers_blends_to_the_same_logits(vllm, model, daemon, selector):
    (answer,) = vllm.generate(request := mixed(2, blend_selector=selector, skip_save=True))
    assert same(answer, as_transformers_blends(model, daemon, request, selector))


LEAKS = {
    "none": "",
    "vllm": "approximate.make_blocks_private = lambda *_: None",
    "kvloom": "messages.SaveSpec = lambda approximate_from, **more: spec(**more)",
}


@pytest.mark.parametrize("leak", LEAKS)
def test_after_a_blend_an_exact_request_gives_the_cold_answer_from_either_cache(vllm, leak):
    request = mixed(10 + len(leak) + (leak == "vllm")) | {"sampling": {"max_tokens": 80}}
    modules = "from kvloom.engines.vllm import messages\nfrom kvloom.engines.vllm.features import approximate\n"
    vllm.run(f"{modules}spec, _ = driver.kept = messages.SaveSpec, approximate.make_blocks_private\n{LEAKS[leak]}")
    (blended,) = vllm.generate(request)
    vllm.run(f"{modules}messages.SaveSpec, approximate.make_blocks_private = driver.kept")
    again = {"tokens": request["tokens"] + blended["tokens"]}
    (from_vllm,) = vllm.generate(again | {"params": COLD}, forget=False)
    (from_kvloom,), (cold,) = (vllm.generate(again | {"params": params}) for params in (EXACT, COLD))
    assert counts(blended)[1] == REUSED
    assert (same(from_vllm, cold), same(from_kvloom, cold)) == (leak != "vllm", leak != "kvloom")


def test_other_requests_decode_in_every_step_of_a_blend_and_no_step_does_more_than_its_share(vllm):
    steps = vllm.run(f"""
from kvloom.blend.passes import BlendPass
engine, run, passes, result = llm.llm_engine, BlendPass.run, [], []
BlendPass.run = lambda one, forward, ids: passes.append(len(ids)) or run(one, forward, ids)
engine.add_request("decoding", *driver._request({{"tokens": [5] * 9, "sampling": {{"max_tokens": 500}}}})[:2])
for name, request in { ({"a": mixed(3, blend_ratio=0.5), "b": mixed(4, blend_ratio=0.5)}) }.items():
    engine.add_request(name, *driver._request(request)[:2])
decoding = next(iter(driver.scheduler.requests.values()))
while len(driver.scheduler.requests) > 1:
    before = decoding.num_tokens
    passes.clear(), engine.step()
    result.append((sum(passes), decoding.num_tokens - before))
engine.abort_request([decoding.request_id], internal=True)
BlendPass.run = run""")
    assert max(work for work, _ in steps) <= 64 < REUSED < sum(work for work, _ in steps)
    assert all(decoded == 1 for work, decoded in steps if work)


def test_a_start_that_ends_within_a_stored_chunk_is_exact_and_loads_in_the_background(vllm):
    assert vllm.check({"tokens": PASSAGES[1][:200] + tokens(90, 40)}) == [200]


def test_another_salt_blends_nothing(vllm):
    (answer,) = vllm.generate(mixed(5) | {"cache_salt": "B"})
    assert counts(answer) == (0, 0, 0)


def test_a_blend_that_fails_midway_is_recomputed_and_aborts_leave_nothing(vllm, daemon, open_cache):
    vllm.run("from kvloom.blend.rope import Rotation\ndriver.apply, Rotation.apply = Rotation.apply, None")
    (answer,) = vllm.generate(mixed(6))
    (cold,) = vllm.generate(mixed(6) | {"params": COLD})
    vllm.run("from kvloom.blend.rope import Rotation\nRotation.apply = driver.apply")
    assert same(answer, cold) and counts(answer) == (0, 0, 0) and answer["kvloom"]["reason"].startswith("short_load")
    vllm.abort_at_every_stage(*(mixed(20 + seed) for seed in range(15)))
    observer = open_cache(address=daemon.address)
    wait_until(lambda: not observer.stats()["leases"])
    assert vllm.run("result = driver.scheduler.kv_cache_manager.usage") == 0


def test_two_ranks_blend_as_one_does(start_vllm, vllm, model, daemon):
    two = start(start_vllm, model, daemon.address, tensor_parallel_size=2)
    requests = [mixed(7 + at, blend_selector=selector, skip_save=True) for at, selector in enumerate(BLEND_SELECTORS)]
    for answer, wanted in zip(two.generate(*requests), vllm.generate(*requests), strict=True):
        assert same(answer, wanted) and counts(answer)[1] == REUSED


def test_a_recurrent_model_starts_and_says_why_it_does_not_blend(start_vllm, saved):
    sizes = {"conv_dim": 128, "block_dim": 128, "block_ff_dim": 48, "block_auto_adjust_ff_dim": False}
    model = saved("lfm2", layer_types=["conv", "full_attention"], **sizes)
    options = {"enable_prefix_caching": True, "disable_hybrid_kv_cache_manager": False}
    vllm = start_vllm(model, connector(blend=True, memory="128MiB"), **options)
    (answer,) = vllm.generate({"tokens": tokens(300), "sampling": {"max_tokens": 1}})
    assert answer["kvloom"]["not_blended"].startswith("engine")


def test_a_model_that_fails_the_self_test_reuses_prefixes_and_says_why(start_vllm, saved, daemon):
    vllm = start(start_vllm, saved("gpt2"), daemon.address)
    assert [vllm.check(mixed(0) | {"params": {}}) for _ in range(2)] == [[0], [688]]
    assert vllm.generate(mixed(0))[0]["kvloom"]["not_blended"].startswith("positions")


@pytest.mark.hub
def test_the_example_blends_its_reordered_passages(tmp_path):
    command = [sys.executable, Path(__file__).parents[3] / "examples/vllm_blend.py", "--disk", tmp_path]
    printed = subprocess.run([*command, "--separator= # # "], check=True, stdout=subprocess.PIPE, text=True).stdout
    first, second = map(ast.literal_eval, re.findall(r"(?m)^kvloom: (.*)", printed))
    assert first["blended_tokens"] == 0 and second["blended_tokens"] > 0.8 * second["prompt_tokens"]
    assert records(tmp_path)
