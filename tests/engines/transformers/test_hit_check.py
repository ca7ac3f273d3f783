"""Changes that no fingerprint shows, which are found by comparing the model's real KV with what was recorded."""

import contextlib
from unittest import mock

import pytest
import torch

from kvloom.client.copy.copier import Copier
from kvloom.engines.transformers import model_checks
from kvloom.engines.transformers.forward_pass import CACHE_ARGUMENT
from kvloom.engines.transformers.inspection import patches

from tiny import MIXED, check, ids, left_padded, run, tiny

PROMPT = ids(70)


@contextlib.contextmanager
def other_operator():
    """Make an operator compute something else without being seen as a patch, as in a faulty release of torch."""
    with (
        mock.patch.object(torch, "rsqrt", torch.reciprocal),
        mock.patch.object(patches, "_is_other_operator", return_value=False),
    ):
        yield


@pytest.fixture
def run_at_disk(wrap, tmp_path):
    """Return a function that runs calls on a new model at a shared disk, and returns their hits and its bypasses."""

    def run_at_disk(is_altered, *calls, make_model=tiny):
        calls = calls or [{"input_ids": PROMPT}, {"input_ids": PROMPT}]
        operator = other_operator() if is_altered else contextlib.nullcontext()
        with operator, wrap(make_model(), disk=tmp_path) as cached:
            hits = [check(cached, **call) for call in calls]
            return hits, cached.stats()["bypasses"]

    return run_at_disk


@pytest.mark.parametrize("is_first_altered", [True, False])
def test_the_second_model_at_a_disk_rejects_the_first_ones_kv_and_then_hits_its_own(run_at_disk, is_first_altered):
    assert run_at_disk(is_first_altered) == ([0, 64], {})
    assert run_at_disk(not is_first_altered) == ([0, 64], {"other_kv": 1})
    assert run_at_disk(is_first_altered) == run_at_disk(not is_first_altered) == ([64, 64], {})


def test_without_the_check_the_answer_would_be_wrong(run_at_disk, unchecked_hits):
    run_at_disk(is_altered=True)
    with pytest.raises(AssertionError, match="not close"):
        run_at_disk(is_altered=False)


def test_a_sliding_model_and_every_row_of_a_batch_are_checked(run_at_disk):
    def make_model():
        return tiny("gemma2", **MIXED)

    run_at_disk(False, {"input_ids": ids(300)}, make_model=make_model)
    run_at_disk(True, {"input_ids": ids(200, seed=1)}, make_model=make_model)
    batch = left_padded(ids(300), ids(250, seed=1))
    assert run_at_disk(False, batch, make_model=make_model) == ([0], {"other_kv": 1})


def test_the_exact_prefix_of_a_blend_is_checked(wrap, tmp_path):
    settings = {"disk": tmp_path, "blend": True, "blend_ratio": 1, "timeout": 60}
    with other_operator(), wrap(tiny(), **settings) as altered:
        altered.warm(ids(64))
    cached = wrap(tiny(), **settings)
    cached.warm(ids(96, seed=1))
    assert check(cached, torch.cat([ids(64), ids(96, seed=1), ids(12, seed=2)], 1)) == 0
    assert cached.last.reason.startswith("other_kv")


@pytest.mark.parametrize("is_probed", [True, False])
def test_a_model_that_no_longer_gives_its_recorded_kv_for_the_probe_stores_nothing(cached, is_probed, monkeypatch):
    if not is_probed:
        monkeypatch.setattr(model_checks, "is_same_kv", lambda *_: True)
    with other_operator():
        check(cached, PROMPT)
    assert cached.stats()["entries"] == (0 if is_probed else 4)
    assert cached.stats()["bypasses"] == ({"patched": 1} if is_probed else {})


@pytest.mark.parametrize(
    ("dtype", "error", "reused"),
    [(torch.float32, 0.002, 64), (torch.float32, 0.02, 0), (torch.bfloat16, 0.02, 64), (torch.bfloat16, 0.3, 0)],
)
def test_kv_that_other_hardware_rounded_is_used_as_it_was_stored(wrap, monkeypatch, dtype, error, reused):
    cached = wrap(tiny().to(dtype))
    cached.warm(PROMPT)
    copy_exactly = Copier.run
    loaded = []

    def copy_with_error(self, plan):
        copy_exactly(self, plan)
        loaded.append(plan.pages.values[1][0, :64].mul_(1 + error).clone())

    monkeypatch.setattr(Copier, "run", copy_with_error)
    result = run(cached, PROMPT, skip_save=True)
    values = getattr(result, CACHE_ARGUMENT).layers[1].values[0, :, :64].transpose(0, 1)
    assert (cached.last.exact_tokens, torch.equal(values, loaded[0])) == (reused, bool(reused))


@pytest.mark.parametrize(("tokens", "reused"), [(1, 64), (5, 0)])
def test_one_token_that_differs_does_not_reject_a_hit(cached, monkeypatch, tokens, reused):
    cached.warm(PROMPT)
    copy_exactly = Copier.run

    def copy_with_error(self, plan):
        copy_exactly(self, plan)
        plan.pages.values[1][0, 64 - tokens : 64].mul_(1.5)

    monkeypatch.setattr(Copier, "run", copy_with_error)
    run(cached, PROMPT, skip_save=True)
    assert cached.last.exact_tokens == reused


def test_the_checks_add_no_entry_and_no_request(cached):
    assert [check(cached, PROMPT) for _ in range(2)] == [0, 64]
    assert (cached.stats()["entries"], cached.stats()["traffic"]["requests"]) == (4, 2)
