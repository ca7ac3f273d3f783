"""A blend is planned only if it costs less than the prefill that it saves."""

from types import SimpleNamespace

import pytest

from kvloom.blend.plan import NotBlended, plan_blend
from kvloom.config import load_settings
from kvloom.core.protocol import MatchedSegment

QUESTION_TOKENS = 32


def plan_passage(num_tokens, device_type):
    segment = MatchedSegment(start=0, end=num_tokens, key=b"k", parent=b"p", offset=0, position=0, tokens=num_tokens)
    matches = SimpleNamespace(pieces=[segment], prefetch=lambda: None)
    return plan_blend(matches, 0, num_tokens + QUESTION_TOKENS, 32, device_type, load_settings({}))


def test_on_a_gpu_only_a_long_match_is_worth_a_blend():
    # On an H100, a blend of 8,192 tokens is only just faster than their prefill.
    assert plan_passage(8192, "cuda").blended_tokens == 8192
    with pytest.raises(NotBlended, match="would save"):
        plan_passage(4096, "cuda")
    assert plan_passage(4096, "cpu").blended_tokens == 4096
