"""Which of the reused tokens to recompute. Each selector gives every position a score, and the highest are chosen."""

from typing import Any

import torch

from kvloom.blend.passes import Pair, Recompute
from kvloom.blend.recipe import Recipe


class Question(Recompute):
    """Scores a token by how much the prompt's last tokens attend to it, over the heads and layers of the pass."""

    watching = True

    def __init__(self, scores: torch.Tensor, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._scores, self.asking = scores, slice(self._kept, None)

    def note_weights(self, weights: torch.Tensor) -> None:
        self._scores[: self._end] += weights[:, :, : self._end].sum((0, 1), dtype=torch.float32)


class Deviation(Recompute):
    """Scores a token by how far its K moves when the layers up to the last of this pass are computed in full."""

    def __init__(self, scores: torch.Tensor, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._scores = scores

    def compare(self, layer: int, keys: torch.Tensor, stored: torch.Tensor, places: Pair) -> None:
        if layer == self._last_layer:
            self._scores[self.positions] = (keys.float() - stored[places].float()).square().sum((1, 2))


def nearness_to_start(recipe: Recipe) -> torch.Tensor:
    """Scores that take the same share from the start of each span."""
    scores = torch.zeros(recipe.end)
    for span in recipe.moved:
        scores[span.start : span.end] = -torch.arange(span.end - span.start) / (span.end - span.start)
    return scores


def favour_starts(recipe: Recipe) -> torch.Tensor:
    """Weights for the question's scores. A span's first tokens were computed with the least of the right context."""
    weights = torch.zeros(recipe.end)
    for span in recipe.moved:
        weights[span.start : span.end] = (torch.arange(span.end - span.start) + 4).rsqrt()
    return weights
