"""Blends through `CachedModel`: passages that were stored alone are reused in the middle of a prompt."""

import logging
from unittest import mock

import pytest
import torch

import kvloom
from kvloom.blend import blender, loading, passes, plan, rope
from kvloom.config import BLEND_SELECTORS

from support import wait_until
from tiny import ARCHITECTURES, check, ids, left_padded, run, tiny
from tiny_media import tokenizer

PASSAGES = [ids(length, seed) for seed, length in enumerate((96, 112, 128), 1)]
LEAD = ids(9, seed=7)
GAP = ids(5, seed=8)
QUESTION = ids(12, seed=9)
PROMPT = torch.cat([LEAD, PASSAGES[2], GAP, PASSAGES[0], PASSAGES[1], QUESTION], 1)
PASSAGE_TOKENS = 336
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 512}
OTHER_ROPE_VARIANTS = {
    "phi": {},
    "stablelm": {},
    "olmo2": {},
    "granite": {},
    "cohere": {},
    "starcoder2": {},
    "glm4": {"head_dim": 16},
    "smollm3": {"no_rope_layers": [1, 0]},
    "gptj": {"rotary_dim": 4},
    "mistral": {"rope_parameters": YARN},
}
WITHOUT_ROPE = ("gpt2", "opt", "bloom", "gpt_bigcode")
BLENDING = [
    (kind, config)
    for kind, config in (*ARCHITECTURES.items(), *OTHER_ROPE_VARIANTS.items())
    if kind not in WITHOUT_ROPE
]


@pytest.fixture
def warmed(wrap):
    """Return a function that makes a blending `CachedModel`, and stores each passage in it."""

    def warmed(model=None, passages=PASSAGES, **settings):
        cached = wrap(model or tiny(), **{"blend": True, "chunk_size": 64, "timeout": 60} | settings)
        for passage in passages:
            cached.warm(passage)
        assert cached.flush()
        return cached

    return warmed


def error(cached, prompt=PROMPT, **options):
    """Return the largest difference in the first token's logits between a cached call and a plain one."""
    actual = run(cached, prompt, **options).logits[0]
    expected = run(cached.model, prompt).logits[0]
    return float((actual - expected).abs().max())


@pytest.mark.parametrize(("kind", "config"), BLENDING, ids=[kind for kind, _ in BLENDING])
def test_an_architecture_blends_and_a_ratio_of_1_is_a_full_prefill(warmed, kind, config):
    cached = warmed(tiny(kind, **config), blend_ratio=1)
    assert error(cached) < 1e-4
    assert cached.last.blended_tokens == cached.last.recomputed_tokens == PASSAGE_TOKENS
    assert cached.last.not_blended is None
    for selector in BLEND_SELECTORS:
        cached = warmed(cached.model, blend_selector=selector)
        run(cached, PROMPT)
        assert (cached.last.blended_tokens, cached.last.recomputed_tokens) == (PASSAGE_TOKENS, 50)
        assert cached.last.reason is None


@pytest.mark.parametrize(("kind", "config"), BLENDING, ids=[kind for kind, _ in BLENDING])
def test_in_one_layer_rotation_alone_is_exact(warmed, kind, config):
    first_layer_only = {name: value[:1] for name, value in config.items() if isinstance(value, list)}
    model = tiny(kind, **config | first_layer_only, num_hidden_layers=1)
    cached = warmed(model, blend_ratio=0)
    assert error(cached) < 2e-3
    assert cached.last.blended_tokens == PASSAGE_TOKENS


def test_in_one_layer_a_blend_without_rotation_is_not_exact(warmed):
    cached = warmed(tiny(num_hidden_layers=1), blend_ratio=0)
    with mock.patch.object(rope.Rotation, "apply", lambda _, rows, tables: rows):
        assert error(cached) > 0.05


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_measured_angles_hold_over_the_whole_context(warmed, dtype):
    model = tiny(head_dim=64, max_position_embeddings=1 << 17).to(dtype)
    checker = warmed(model, [])._checker
    for rotation, on_values in checker.blender_for(checker.check(model))._rotations:
        drift = (rotation.angles[32:] - model.model.rotary_emb.inv_freq.double()) * (1 << 17)
        assert on_values is None
        assert drift.abs().max() < 0.05


@pytest.mark.parametrize("kind", WITHOUT_ROPE)
def test_a_model_that_fails_the_self_test_reuses_prefixes_and_says_why(warmed, kind):
    cached = warmed(tiny(kind, **ARCHITECTURES[kind]))
    assert [check(cached, PROMPT) for _ in range(2)] == [0, 352]
    assert cached.last.not_blended.startswith(("positions", "model"))
    assert cached.stats()["not_blended"]


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_the_question_chooses_the_tokens_that_it_attends_to(warmed, attention):
    model = tiny(num_hidden_layers=1)
    model.set_attn_implementation("eager")
    prompt = torch.cat([LEAD, *PASSAGES, QUESTION], 1)
    weights = model(prompt, output_attentions=True).attentions[0][0, :, -12:, 9:-12].square().sum((0, 1))
    weights /= torch.cat([torch.arange(passage.shape[1]) + 4 for passage in PASSAGES])
    model.set_attn_implementation(attention)
    cached = warmed(model)
    with mock.patch.object(passes.BlendPass, "run", autospec=True, side_effect=passes.BlendPass.run) as run_pass:
        run(cached, prompt)
    last_pass = run_pass.call_args.args[0]
    assert last_pass.positions[9:-11].tolist() == sorted((weights.topk(50).indices + 9).tolist())


def test_recomputing_more_comes_closer(warmed):
    errors = [error(warmed(blend_ratio=ratio)) for ratio in (0, 0.5, 1)]
    assert errors[0] > 2 * errors[1] > errors[2]


@pytest.mark.parametrize("selector", BLEND_SELECTORS)
def test_no_mask_is_square_and_smaller_passes_change_nothing(warmed, monkeypatch, selector):
    prompt = torch.cat([ids(100, 7), PROMPT], 1)
    whole = run(warmed(blend_selector=selector), prompt).logits
    cached = warmed(blend_selector=selector)
    make_mask = passes.RecomputePass.mask
    shapes = []

    def record_mask(*args):
        mask = make_mask(*args)
        shapes.append(mask.shape)
        return mask

    monkeypatch.setattr(blender, "MAX_MASK_ELEMENTS", 16 * 450)
    monkeypatch.setattr(passes.RecomputePass, "mask", record_mask)
    torch.testing.assert_close(run(cached, prompt).logits, whole, atol=1e-4, rtol=1e-4)
    assert cached.last.blended_tokens
    assert max(rows for rows, _ in shapes) <= 16


def test_after_a_blend_an_exact_request_gives_the_cold_answer(warmed, unchecked_hits):
    cached = warmed()
    run(cached, PROMPT)
    assert cached.last.blended_tokens
    assert error(cached, exact=True) <= 1e-2
    assert (check(cached, PROMPT), cached.last.blended_tokens) == (352, 0)


def test_if_a_blend_were_stored_as_exact_an_exact_request_would_be_wrong(warmed, unchecked_hits):
    cached = warmed()
    store = kvloom.Cache.store
    with mock.patch.object(kvloom.Cache, "store", lambda *args, approximate_from, **kwargs: store(*args, **kwargs)):
        run(cached, PROMPT)
    assert cached.last.blended_tokens
    assert error(cached, exact=True) > 1e-2


def test_a_passage_that_was_first_seen_in_a_blended_prompt_is_reused(warmed):
    cached = warmed()
    new = ids(150, seed=20)
    run(cached, torch.cat([LEAD, PASSAGES[0], new, QUESTION], 1))
    cached.flush()
    run(cached, torch.cat([GAP, new, LEAD], 1))
    assert cached.last.blended_tokens >= 150


def test_another_salt_blends_nothing(warmed):
    cached = warmed()
    assert check(cached, PROMPT, salt="B") == 0 == cached.last.blended_tokens


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_only_the_gap_of_a_lost_chunk_is_recomputed_and_the_answer_is_exact(warmed, tmp_path, kind):
    model = tiny(kind, **ARCHITECTURES[kind])
    warmed(model, [PROMPT], disk=tmp_path).close()
    cached = warmed(model, [], disk=tmp_path)
    next(path for path in tmp_path.rglob("*.safetensors") if b'"position":"64"' in path.read_bytes()).unlink()
    assert (check(cached, PROMPT), cached.last.blended_tokens) == (361 - 64, 0)
    assert check(cached, PROMPT) == 361


def test_a_warmed_passage_is_reused_to_its_last_token(warmed):
    passage = ids(203, seed=23)
    cached = warmed(passages=[passage])
    run(cached, torch.cat([LEAD, passage, QUESTION], 1))
    assert cached.last.blended_tokens == 203


def test_a_shared_start_is_exact_to_the_token(warmed):
    assert check(warmed(), torch.cat([PASSAGES[2][:, :45], QUESTION], 1)) == 45


def test_a_match_that_is_not_worth_it_is_left(warmed):
    cached = warmed()
    assert check(cached, torch.cat([ids(600, 21), PASSAGES[0], QUESTION], 1)) == 0
    assert cached.last.not_blended.startswith("cost")


def test_rows_of_a_batch_blend_on_their_own(warmed):
    cached = warmed(blend_ratio=1)
    rows = PROMPT, torch.cat([PASSAGES[0], GAP], 1), ids(40, 22), torch.cat([GAP, PASSAGES[1], QUESTION], 1)
    assert check(cached, **left_padded(*rows), num_beams=2) == 96
    assert cached.last.blended_tokens == PASSAGE_TOKENS + 112


def test_a_separator_is_never_reused_and_the_log_gives_the_counts(warmed, caplog):
    stored = torch.cat([PASSAGES[0], torch.tensor([[1, 2] * 8]), PASSAGES[1]], 1)
    cached = warmed(passages=[stored], blend_separator=" w1 w2 ", tokenizer=tokenizer([]))
    with caplog.at_level(logging.INFO, "kvloom"):
        run(cached, torch.cat([LEAD, stored, QUESTION], 1))
    assert "request: 245 tokens, 0 exact, 208 blended, 31 of those recomputed" in caplog.messages
    with pytest.raises(ValueError, match="tokenizer"):
        warmed(blend_separator=" # # ")


def test_a_fault_in_a_load_costs_only_a_recompute(warmed):
    cached = warmed()
    with mock.patch.object(rope.Rotation, "apply", side_effect=RuntimeError):
        assert error(cached) == 0
    assert cached.last.reason.startswith("error")
    assert not cached.stats()["leases"]


def compare_with_cpu(warmed, request, model, **settings):
    """Blend on a CPU and then on a GPU's path. Return the logits' largest difference, and the GPU's count of masks."""
    wanted = run(warmed(model, **settings), PROMPT).logits[0]
    request.getfixturevalue("runtime")
    device = request.config.option.device
    cached = warmed(model.to(device), **settings)
    make_mask = passes.RecomputePass.mask
    with (
        mock.patch.dict(plan.PASS_COST_TOKENS, cuda=plan.PASS_COST_TOKENS["cpu"]),  # or this short prompt would not pay
        mock.patch.object(passes.RecomputePass, "mask", autospec=True, side_effect=make_mask) as mask,
    ):
        actual = run(cached, PROMPT.to(device)).logits[0].cpu()
    assert cached.last.blended_tokens == PASSAGE_TOKENS
    return float((actual - wanted).abs().max()), mask.call_count


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "selector"), [("llama", "question"), ("llama", "deviation"), ("gemma3_text", "question"), ("phi", "first")]
)
def test_on_a_gpu_a_blend_gives_what_it_does_on_a_cpu_and_makes_no_mask(warmed, request, kind, selector):
    model = tiny(kind, **dict(BLENDING)[kind])
    difference, num_masks = compare_with_cpu(warmed, request, model, blend_selector=selector)
    assert difference < 1e-3
    assert num_masks == 0


@pytest.mark.gpu
@pytest.mark.skipif("config.option.device == 'cpu'", reason="too slow for Triton's interpreter")
@pytest.mark.parametrize(("kind", "config"), BLENDING, ids=[kind for kind, _ in BLENDING])
def test_on_a_gpu_an_architecture_blends_as_on_a_cpu(warmed, request, kind, config):
    difference, _ = compare_with_cpu(warmed, request, tiny(kind, **config))
    assert difference < 1e-3


@pytest.mark.gpu
def test_on_a_gpu_a_blend_that_rotates_nothing_differs(warmed, request):
    with mock.patch.object(loading._KernelRotator, "rotate"):
        difference, _ = compare_with_cpu(warmed, request, tiny(), blend_ratio=0)
    assert difference > 0.05


@pytest.mark.gpu
def test_on_a_gpu_a_model_with_eager_attention_blends_under_masks(warmed, request, caplog):
    model = tiny()
    model.set_attn_implementation("eager")
    difference, num_masks = compare_with_cpu(warmed, request, model)
    assert difference < 1e-3
    assert num_masks > 0
    assert "not plain SDPA" in caplog.text


@pytest.mark.parametrize("ttl", [None, 1])
def test_a_calls_ttl_covers_its_blended_kv_its_answer_and_its_tails(warmed, ttl):
    cached = warmed(tail=True)
    passages = cached.stats()["entries"]
    cached.generate(PROMPT, max_new_tokens=80, ttl=ttl)
    assert cached.last.blended_tokens
    cached.generate(ids(90, seed=10), max_new_tokens=80, ttl=ttl, exact=True)
    if ttl:
        wait_until(lambda: cached.stats()["entries"] == passages and cached.stats()["expired_entries"] == 12)
    else:
        assert cached.stats()["entries"] == passages + 12
