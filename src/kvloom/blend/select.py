"""Which of the reused tokens to recompute. Each selector gives every position a score, and the highest are chosen."""

from collections.abc import Generator
from typing import Any

import torch

from kvloom.blend.passes import Pair, PassRunner, Recompute, where
from kvloom.blend.plan import MOST_QUESTION, BlendPlan

Scoring = Generator[int, None, torch.Tensor]  # it pauses as `PassRunner` does, and returns the scores


class Question(Recompute):
    """Scores a token by the squares of the attention that the prompt's last tokens pay it, in all heads and layers.

    Squares put a token that one head reads closely above one that all heads glance at.
    """

    watching = True

    def __init__(self, scores: torch.Tensor, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._scores, self.asking = scores, slice(self._kept, None)

    def note_weights(self, weights: torch.Tensor) -> None:
        self._scores[: self._end] += weights[:, :, : self._end].float().square().sum((0, 1))


class Deviation(Recompute):
    """Scores a token by how far its K moves when the layers up to the last of this pass are computed in full."""

    def __init__(self, scores: torch.Tensor, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._scores = scores

    def compare(self, layer: int, keys: torch.Tensor, stored: torch.Tensor, places: Pair) -> None:
        if layer == self._last_layer:
            self._scores[self.positions] = (keys.float() - stored[places].float()).square().sum((1, 2))


def by_question(recipe: BlendPlan, work: PassRunner) -> Scoring:
    """The question sees the text before the first span, and not the later gaps."""
    lead, question = where(work.new[: recipe.approximate_from]), torch.tensor(recipe.question)
    known = (~work.new).index_fill(0, lead, True).to(work.kv.device)
    if len(lead) > min(MOST_QUESTION, work.rows - len(question)):  # too long to go along with the question
        yield from work.recompute(lead)
        work.new[lead], lead = False, lead[:0]
    scores, asked = torch.zeros(recipe.end, device=work.kv.device), torch.cat([lead, question])
    yield from work.run(Question(scores, asked, work.kv, recipe.reused_end, work.ready, known=known))
    # A span's first tokens were computed with the least of the right context.
    return scores.cpu() / (_offsets(recipe)[0] + 4)


def by_deviation(recipe: BlendPlan, work: PassRunner) -> Scoring:
    scores = torch.zeros(recipe.end, device=work.kv.device)
    for some in work.split(where(work.new | work.moved)):
        yield from work.run(Deviation(scores, some, work.kv, recipe.end, work.ready, recipe.check_layer))
    return scores.cpu()


def by_place(recipe: BlendPlan, work: PassRunner) -> Scoring:
    """The same share from the start of each span. It takes no pass."""
    yield from ()
    offsets, lengths = _offsets(recipe)
    return -offsets / lengths


def _offsets(recipe: BlendPlan) -> Pair:
    """By position: its offset in its span, and that span's length."""
    offsets, lengths = torch.zeros(recipe.end), torch.ones(recipe.end)
    for span in recipe.moved:
        offsets[span.start : span.end] = torch.arange(span.end - span.start)
        lengths[span.start : span.end] = span.end - span.start
    return offsets, lengths


SELECTORS = {"question": by_question, "deviation": by_deviation, "first": by_place}
