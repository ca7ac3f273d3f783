"""Decides what to do with a prompt's matches: blend them, leave them to an ordinary load, or to a prefill.

Costs are counted in tokens of prefill, so no timing is needed.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import msgspec

from kvloom.client.matches import Matches, Span, join_segments
from kvloom.config import Settings
from kvloom.core.protocol import MatchedSegment, MissReason

log = logging.getLogger("kvloom")

# A prompt's last tokens stand for its question.
MIN_QUESTION_TOKENS = 8  # a blend never reuses these
MAX_QUESTION_TOKENS = 64

# What one more forward pass costs, by the type of device. On a GPU, a pass is bound by the host's kernel launches,
# and the figure is that of Llama-3.1-8B's shape on an H100.
PASS_COST_TOKENS = {"cpu": 16, "cuda": 2300}
MASK_COST_PER_TOKEN = 0.15  # a token costs this much more under an explicit attention mask


class NotBlended(Exception):
    """Only the prompt's exact prefix is reused. `miss_reason` says why."""

    def __init__(self, name: str, detail: str) -> None:
        self.miss_reason = MissReason.of(name, detail)
        super().__init__(str(self.miss_reason))


@dataclass(frozen=True)
class BlendPlan:
    """A blend that takes an engine from `start` tokens of KV to `end`. The engine computes the rest as usual."""

    segments: list[MatchedSegment]  # to reuse; sorted and disjoint
    start: int
    prompt_length: int
    ratio: float  # the recompute ratio: the share of the blended tokens that is computed again
    selector: str  # how those are chosen; see select.py
    check_layer: int  # in which the selector "deviation" compares keys

    @property
    def reused_end(self) -> int:
        """The position at which the last segment ends."""
        return self.segments[-1].end

    @property
    def end(self) -> int:
        """The position up to which the pages have KV after the blend."""
        is_question_short = self.prompt_length - self.reused_end <= MAX_QUESTION_TOKENS
        if is_question_short and self.recomputed_tokens:
            # The question costs less in a pass that runs anyway. The engine needs the last token, for its logits.
            return self.prompt_length - 1
        return self.reused_end

    @cached_property
    def blended_spans(self) -> list[Span]:
        """The spans of blended tokens, whose KV was computed after other text."""
        return [span for span in join_segments(self.segments) if not span.exact]

    @property
    def approximate_from(self) -> int | None:
        """The position of the first blended token, from which on all KV is approximate. None if there is none."""
        return self.blended_spans[0].start if self.blended_spans else None

    @property
    def exact_tokens(self) -> int:
        """How many reused tokens have the KV that a prefill would give."""
        return sum(segment.end - segment.start for segment in self.segments if segment.exact)

    @property
    def blended_tokens(self) -> int:
        """How many reused tokens have KV that was computed after other text."""
        return sum(span.end - span.start for span in self.blended_spans)

    @property
    def recomputed_tokens(self) -> int:
        """How many of the blended tokens are computed again."""
        return round(self.ratio * self.blended_tokens)

    @property
    def new_tokens(self) -> int:
        """How many tokens between `start` and `end` are in no segment."""
        return self.end - self.start - self.exact_tokens - self.blended_tokens

    @property
    def question(self) -> range:
        """The positions of the prompt's last tokens, after all that is reused."""
        return range(max(self.reused_end, self.prompt_length - MAX_QUESTION_TOKENS), self.prompt_length)

    @property
    def needs_scores(self) -> bool:
        """Whether a selector has to run, because some blended tokens are recomputed and some are not."""
        return 0 < self.recomputed_tokens < self.blended_tokens

    def log_request(self) -> None:
        """Write the request's log line."""
        log.info(
            "request: %d tokens, %d exact, %d blended, %d of those recomputed",
            self.prompt_length,
            self.exact_tokens,
            self.blended_tokens,
            self.recomputed_tokens,
        )


def plan_blend(
    matches: Matches, start: int, prompt_length: int, num_layers: int, device_type: str, settings: Settings
) -> BlendPlan | None:
    """Plan the blend of a prompt whose first `start` tokens the engine has, and bring its segments into RAM.

    Return None if an ordinary load gets as much. Raise `NotBlended` if a prefill would cost less.
    """
    plan = BlendPlan(
        list(matches.pieces),
        start=start,
        prompt_length=prompt_length,
        ratio=settings.blend_ratio,
        selector=settings.blend_selector,
        check_layer=min(settings.blend_check_layer, num_layers - 1),
    )
    if _decide(plan, num_layers, device_type) is None:
        return None
    # Only segments that will be used are worth fetching. Some may not arrive, so the decision is made again.
    matches.prefetch()
    return _decide(replace(plan, segments=list(matches.pieces)), num_layers, device_type)


def _decide(plan: BlendPlan, num_layers: int, device_type: str) -> BlendPlan | None:
    """Return the plan to carry out, or None if an ordinary load gets as much. Raise `NotBlended` if it does not pay."""
    if plan.blended_spans:
        plan = replace(plan, segments=_cut_at(plan.segments, plan.prompt_length - MIN_QUESTION_TOKENS))
    if not plan.segments:
        return None
    is_exact_prefix = not plan.blended_spans and not plan.new_tokens
    if is_exact_prefix:
        # No pass is needed. But an ordinary load cannot stop within a chunk whose later tokens differ.
        return None if _ends_with_whole_chunk(plan) else plan

    saved_tokens = plan.end - _exact_prefix_end(plan) - plan.new_tokens - plan.recomputed_tokens
    cost_tokens = _overhead_tokens(plan, num_layers, device_type)
    # A ratio of 1 saves nothing. It is allowed so that a blend can be checked against a prefill.
    if saved_tokens <= cost_tokens and plan.ratio < 1:
        detail = f"blending would save {saved_tokens} tokens of prefill, and add work worth {cost_tokens:.0f}"
        raise NotBlended("cost", detail)
    return plan


def _cut_at(segments: Sequence[MatchedSegment], end: int) -> list[MatchedSegment]:
    """Return the parts of the segments that lie before `end`."""
    return [msgspec.structs.replace(segment, end=min(segment.end, end)) for segment in segments if segment.start < end]


def _ends_with_whole_chunk(plan: BlendPlan) -> bool:
    """Return whether the plan uses all of its last chunk, or all of it but the prompt's last token."""
    last_segment = plan.segments[-1]
    chunk_end = last_segment.position + last_segment.tokens
    return chunk_end == plan.end or chunk_end == plan.end + 1 == plan.prompt_length


def _exact_prefix_end(plan: BlendPlan) -> int:
    """Return the position up to which the prompt is reused without a blend."""
    end = plan.start
    for segment in plan.segments:
        if segment.exact and segment.start == end:
            end = segment.end
    return end


def _overhead_tokens(plan: BlendPlan, num_layers: int, device_type: str) -> float:
    """Return the work that the blend adds, beside computing its new and its chosen tokens."""
    pass_cost = PASS_COST_TOKENS.get(device_type, PASS_COST_TOKENS["cuda"])
    recompute_cost = pass_cost + MASK_COST_PER_TOKEN * plan.new_tokens
    if not plan.needs_scores:
        return recompute_cost
    cost_by_selector = {
        "question": pass_cost + len(plan.question),
        "deviation": pass_cost + (plan.end - _exact_prefix_end(plan)) * plan.check_layer / num_layers,
        "first": 0,
    }
    return recompute_cost + cost_by_selector[plan.selector]
