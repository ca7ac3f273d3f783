"""What to do with a prompt's matches: blend them, just load them, or leave them to a plain prefill."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import msgspec

from kvloom.client.matches import Matches, Span, join_segments
from kvloom.config import Settings
from kvloom.core.protocol import MatchedSegment, MissReason

log = logging.getLogger("kvloom")

# A prompt's last tokens stand for its question. The least are never reused, and at most the most are asked.
LEAST_QUESTION, MOST_QUESTION = 8, 64
# In tokens of prefill, by device: what one more forward pass costs. The figure for a GPU is an estimate.
PASS_TOKENS = {"cpu": 16, "cuda": 256}
MASK_COST = 0.15  # a token costs this much more under an explicit mask


class NotBlended(Exception):
    """Only the exact prefix is reused. `miss_reason` says why."""

    def __init__(self, name: str, detail: str) -> None:
        self.miss_reason = MissReason.of(name, detail)
        super().__init__(str(self.miss_reason))


@dataclass(frozen=True)
class BlendPlan:
    """It takes an engine from `start` tokens of KV to `end`. The engine computes the rest of the prompt as usual."""

    pieces: list[MatchedSegment]
    start: int
    length: int  # of the prompt
    ratio: float
    selector: str
    check_layer: int

    @property
    def reused_end(self) -> int:
        return self.pieces[-1].end

    @property
    def end(self) -> int:
        """A short question costs less in a pass that runs anyway. The last token is left, for its logits."""
        short = self.length - self.reused_end <= MOST_QUESTION
        return self.length - 1 if short and self.recomputed_tokens else self.reused_end

    @cached_property
    def moved(self) -> list[Span]:
        """The spans whose KV was computed after other text."""
        return [span for span in join_segments(self.pieces) if not span.exact]

    @property
    def approximate_from(self) -> int | None:
        return self.moved[0].start if self.moved else None

    @property
    def exact_tokens(self) -> int:
        return sum(piece.end - piece.start for piece in self.pieces if piece.exact)

    @property
    def blended_tokens(self) -> int:
        return sum(span.end - span.start for span in self.moved)

    @property
    def recomputed_tokens(self) -> int:
        return round(self.ratio * self.blended_tokens)

    @property
    def new_tokens(self) -> int:
        return self.end - self.start - self.exact_tokens - self.blended_tokens

    @property
    def question(self) -> range:
        return range(max(self.reused_end, self.length - MOST_QUESTION), self.length)

    @property
    def must_choose(self) -> bool:
        return 0 < self.recomputed_tokens < self.blended_tokens

    def report(self) -> None:
        counts = self.length, self.exact_tokens, self.blended_tokens, self.recomputed_tokens
        log.info("request: %d tokens, %d exact, %d blended, %d of those recomputed", *counts)


def prepare(
    matches: Matches, start: int, length: int, layers: int, device: str, settings: Settings
) -> BlendPlan | None:
    """`make_blend_plan`, with the matches brought into RAM only if they are to be used."""
    if not make_blend_plan(matches.pieces, start, length, layers, device, settings):
        return None
    matches.prefetch()
    return make_blend_plan(matches.pieces, start, length, layers, device, settings)


def make_blend_plan(
    pieces: Sequence[MatchedSegment], start: int, length: int, layers: int, device: str, settings: Settings
) -> BlendPlan | None:
    """None if a plain load gets as much. Raises `NotBlended` if a prefill would cost less."""
    check_layer = min(settings.blend_check_layer, layers - 1)
    recipe = BlendPlan(list(pieces), start, length, settings.blend_ratio, settings.blend_selector, check_layer)
    if recipe.moved:
        recipe = replace(recipe, pieces=_before(pieces, length - LEAST_QUESTION))
    if not recipe.pieces:
        return None
    if not (recipe.moved or recipe.new_tokens):
        entry_end = recipe.pieces[-1].position + recipe.pieces[-1].tokens
        return None if entry_end == recipe.end or entry_end == recipe.end + 1 == length else recipe
    prefix = start
    for piece in recipe.pieces:
        prefix = piece.end if piece.exact and piece.start == prefix else prefix
    saved = recipe.end - prefix - recipe.new_tokens - recipe.recomputed_tokens
    a_pass = PASS_TOKENS.get(device, PASS_TOKENS["cuda"])
    choosing = {
        "question": a_pass + len(recipe.question),
        "deviation": a_pass + (recipe.end - prefix) * check_layer / layers,
        "first": 0,
    }
    cost = a_pass + MASK_COST * recipe.new_tokens + recipe.must_choose * choosing[recipe.selector]
    if saved <= cost and recipe.ratio < 1:  # a ratio of 1 saves nothing, and is there to check the rest by
        raise NotBlended("cost", f"blending would save {saved} tokens of prefill, and add work worth {cost:.0f}")
    return recipe


def _before(pieces: Sequence[MatchedSegment], end: int) -> list[MatchedSegment]:
    return [msgspec.structs.replace(piece, end=min(piece.end, end)) for piece in pieces if piece.start < end]
