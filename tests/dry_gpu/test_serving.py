"""Traffic as a server gets it, on one model of each kind.

A test runs twice. With "vllm" there is no connector, which shows that the harness is right and that the hit that it
asks for can be had. With "kvloom", vLLM's own cache is reset and its pages are spoilt wherever a hit must follow.
"""

import math

import pytest

from dry_gpu.context import continuation, make_prompt, with_images
from dry_gpu.engine import image
from dry_gpu.models import CASES
from dry_gpu.repeat import CHUNK_SIZE, least_hit

KINDS = {
    "dense": CASES["qwen3-moe"],
    "sliding window": CASES["gpt-oss"],
    "MLA and indexer": CASES["deepseek-v3.2"],
    "hybrid": CASES["qwen3-next"],
    "hybrid with MTP": CASES["qwen3-next-mtp"],
}
each_kind = pytest.mark.parametrize("case", KINDS.values(), ids=KINDS)
each_drafter = pytest.mark.parametrize("name", ["deepseek-v3-mtp", "qwen3-next-mtp"])


@pytest.fixture(params=[False, True], ids=["vllm", "kvloom"])
def connector(request):
    return request.param


def leave_to_the_cache_under_test(engine):
    if engine.config.kv_transfer_config:
        engine.forget()


def assert_hits(engine, completion, own_hit):
    assert own_hit > 0
    assert engine.hits(completion)[0] >= least_hit(own_hit, engine.core.scheduler.block_size), completion.reply


def before_a_boundary(engine, num_tokens):
    """Return a prompt length of about `num_tokens` from which decoding soon needs new blocks and ends a chunk."""
    unit = max(engine.core.scheduler.block_size, CHUNK_SIZE)
    return num_tokens // unit * unit - 8


def take_free_blocks(engine):
    """Take all free blocks, as other requests would, which evicts them from vLLM's own cache."""
    pool = engine.core.scheduler.kv_cache_manager.block_pool
    return pool.get_new_blocks(pool.get_num_free_blocks())


def give_back(engine, blocks):
    engine.core.scheduler.kv_cache_manager.block_pool.free_blocks(blocks)


def resume_after_eviction(engine):
    """Preempt a decoding request, evict its KV, and let it finish. Return it, and vLLM's own hit before eviction."""
    prompt = make_prompt(before_a_boundary(engine, 3000))
    completion = engine.add(prompt, max_tokens=30)
    while not completion.tokens:
        engine.step()
    own_hit = engine.own_hit(prompt)
    request = engine.core.scheduler.requests[completion.req_id]
    taken = []
    engine.core.collective_rpc("finish_transfers")
    while not request.num_preemptions:
        assert not request.is_finished()
        taken += take_free_blocks(engine)
        engine.step()
    pool = engine.core.scheduler.kv_cache_manager.block_pool
    while len(taken) < pool.num_gpu_blocks - 1:  # all but the null block
        taken += take_free_blocks(engine)
        engine.step()
    engine.core.collective_rpc("spoil_pages")
    give_back(engine, taken)
    engine.finish()
    assert completion.tokens == continuation(prompt, 30)
    return completion, own_hit


def share_a_system_prompt(engine, between_requests):
    """Return the hits of six requests that differ after a system prompt, and the most that they can hit."""
    system_prompt = make_prompt(5000)
    hits = []
    for seed in range(1, 7):
        between_requests(engine)
        completion = engine.generate(system_prompt + make_prompt(700 + 50 * seed, seed), max_tokens=2)
        hits += engine.hits(completion)
    return hits, len(system_prompt) - len(system_prompt) % engine.core.scheduler.block_size


@each_kind
def test_requests_that_load_decode_beside_those_that_prefill(serve, case, connector):
    engine = serve(case, connector, max_num_batched_tokens=2048)
    length = before_a_boundary(engine, 1800)
    known = [make_prompt(length + 300 * seed, seed) for seed in range(3)]
    new = [make_prompt(length, seed) for seed in range(3, 5)]
    for prompt in known:
        engine.add(prompt, max_tokens=12)
    engine.finish()
    own_hits = [engine.own_hit(prompt) for prompt in known]
    leave_to_the_cache_under_test(engine)
    prompts = [*known, known[0], *new, new[0]]
    completions = []
    for prompt in prompts:
        completions.append(engine.add(prompt, max_tokens=12))
        engine.step()
    engine.finish()
    assert not engine.wrong_layers()
    assert [completion.tokens for completion in completions] == [continuation(prompt, 12) for prompt in prompts]
    for completion, own_hit in zip(completions[: len(known)], own_hits, strict=True):
        assert_hits(engine, completion, own_hit)


@each_kind
def test_requests_that_preempt_each_other_leave_the_right_kv(serve, case, connector):
    engine = serve(case, connector)
    prompts = [make_prompt(before_a_boundary(engine, 1800), seed) for seed in range(4)]
    completions = [engine.add(prompt, max_tokens=24) for prompt in prompts]
    while not all(completion.tokens for completion in completions):
        engine.step()
    requests = list(engine.core.scheduler.requests.values())
    taken = []
    while not any(request.num_preemptions for request in requests):
        assert engine.core.scheduler.has_unfinished_requests()
        taken += take_free_blocks(engine)
        engine.step()
    while not any(request.is_finished() for request in requests):
        engine.step()
    give_back(engine, taken)
    engine.finish()
    assert [completion.tokens for completion in completions] == [continuation(prompt, 24) for prompt in prompts]
    assert any(len(engine.hits(completion)) > 1 for completion in completions)
    leave_to_the_cache_under_test(engine)
    repeats = [engine.generate(prompt) for prompt in prompts]
    assert any(engine.hits(completion)[0] for completion in repeats)
    assert not engine.wrong_layers()


@each_kind
def test_a_preempted_request_resumes_from_kvloom(serve, case):
    engine = serve(case)
    completion, own_hit = resume_after_eviction(engine)
    cold, resumed = engine.hits(completion)
    assert cold == 0 < own_hit
    assert resumed >= least_hit(own_hit, engine.core.scheduler.block_size), completion.reply
    assert not engine.wrong_layers()


@pytest.mark.parametrize("kind", ["sliding window", "hybrid with MTP"])
def test_control_without_the_connector_a_preempted_request_starts_again(serve, kind):
    engine = serve(KINDS[kind], connector=False)
    completion, _ = resume_after_eviction(engine)
    assert engine.hits(completion) == [0, 0]
    assert not engine.wrong_layers()


@each_kind
def test_a_chats_next_turns_hit(serve, case, connector):
    engine = serve(case, connector)
    prompt = make_prompt(before_a_boundary(engine, 2400))
    completion = engine.generate(prompt, max_tokens=20)
    for turn in range(1, 3):
        own_hit = engine.own_hit(prompt)
        leave_to_the_cache_under_test(engine)
        prompt = prompt + completion.tokens + make_prompt(1300, turn)
        completion = engine.generate(prompt, max_tokens=20)
        assert_hits(engine, completion, own_hit)
        assert not engine.wrong_layers()


@each_kind
def test_a_hit_goes_on_from_where_vllms_own_cache_ends(serve, case, connector):
    engine = serve(case, connector)
    prompt = make_prompt(4000)
    engine.generate(prompt)
    own_hit = engine.own_hit(prompt)
    leave_to_the_cache_under_test(engine)
    engine.generate(prompt[:1400])
    assert engine.own_hit(prompt) > 0
    assert_hits(engine, engine.generate(prompt, max_tokens=3), own_hit)
    assert not engine.wrong_layers()


@pytest.mark.parametrize("kind", ["hybrid", "hybrid with MTP"])
def test_hits_within_a_block_leave_the_right_state(serve, kind, connector):
    engine = serve(KINDS[kind], connector, prefix_match_unit=64)
    prompt = make_prompt(2000)
    for seed in range(1, 5):
        own_hit = engine.own_hit(prompt)
        if seed % 2 == 0:
            leave_to_the_cache_under_test(engine)
        completion = engine.generate(prompt, max_tokens=5)
        prompt = prompt + make_prompt(400, seed)
        assert not engine.wrong_layers()
    assert own_hit % engine.core.scheduler.block_size
    assert_hits(engine, completion, own_hit)


@each_kind
def test_a_shared_system_prompt_hits_by_the_third_request(serve, case, connector):
    engine = serve(case, connector)
    hits, shared = share_a_system_prompt(engine, leave_to_the_cache_under_test)
    assert not engine.wrong_layers()
    # One request may be needed to find where prompts part, if a window or a state must be kept there.
    first_to_hit = 1 if len(engine.core.scheduler.kv_cache_config.kv_cache_groups) == 1 else 2
    assert min(hits[first_to_hit:]) >= least_hit(shared, engine.core.scheduler.block_size), hits


def test_control_without_the_connector_a_system_prompt_does_not_outlast_the_resets(serve):
    engine = serve(KINDS["hybrid"], connector=False)
    hits, _ = share_a_system_prompt(engine, lambda engine: engine.forget())
    assert not any(hits)


@each_drafter
def test_accepted_and_rejected_drafts_leave_the_right_kv(serve, name, connector):
    engine = serve(CASES[name], connector)
    prompts = [make_prompt(before_a_boundary(engine, 1800), seed) for seed in range(4)]
    completions = [engine.add(prompt, max_tokens=40) for prompt in prompts]
    engine.finish()
    assert [completion.tokens for completion in completions] == [continuation(prompt, 40) for prompt in prompts]
    assert {count for completion in completions for count in completion.tokens_per_step} == {1, 2, 3}
    own_hits = [engine.own_hit(prompt) for prompt in prompts]
    leave_to_the_cache_under_test(engine)
    for prompt, completion, own_hit in zip(prompts, completions, own_hits, strict=True):
        assert_hits(engine, engine.generate(prompt + completion.tokens, max_tokens=10), own_hit)
    assert not engine.wrong_layers()


@each_drafter
def test_prompts_that_part_at_a_boundary_do_not_share_the_draft_kv_before_it(serve, name, connector):
    engine = serve(CASES[name], connector)
    shared = make_prompt(math.lcm(engine.core.scheduler.block_size, CHUNK_SIZE, 768))
    prompts = [shared + make_prompt(20, seed) for seed in range(1, 4)]
    assert len({prompt[len(shared)] for prompt in prompts}) == len(prompts)
    for prompt in prompts:
        engine.generate(prompt, max_tokens=5)
        own_hit = engine.own_hit(prompt)
        leave_to_the_cache_under_test(engine)
    assert_hits(engine, engine.generate(prompts[-1], max_tokens=5), own_hit)
    assert not engine.wrong_layers()


@pytest.mark.parametrize("name", ["gemma3", "gemma4"])
def test_a_prompt_hits_only_with_the_same_images(serve, name, connector):
    engine = serve(CASES[name], connector, max_num_batched_tokens=1024)
    prompt = make_prompt(2100)
    images = [image("cat", 900, 256), image("dog", 1830, 256)]  # a step would end in one, and a hit does in the other
    engine.generate(prompt, mm_features=images)
    own_hit = engine.own_hit(prompt, mm_features=images)
    leave_to_the_cache_under_test(engine)
    same = engine.generate(prompt, max_tokens=3, mm_features=images)
    assert same.tokens == continuation(with_images(prompt, images), 3)
    assert_hits(engine, same, own_hit)
    leave_to_the_cache_under_test(engine)
    other = engine.generate(prompt, mm_features=[images[0], image("owl", 1830, 256)])
    assert engine.hits(other)[0] <= 1830
    assert not engine.wrong_layers()
