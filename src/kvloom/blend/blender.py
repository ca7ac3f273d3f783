"""A blend from start to end: load and rotate each layer, choose tokens, and recompute those with the new ones.

Invariant: when `steps` ends, however it does, nothing is still writing to the pages.
"""

from collections.abc import Callable, Generator, Sequence
from concurrent import futures

import torch

from kvloom.blend import rope, select
from kvloom.blend.loading import Loading
from kvloom.blend.passes import Forward, PagedKV, PassRunner, where
from kvloom.blend.plan import BlendPlan
from kvloom.client.leased import LeasedSegments
from kvloom.client.pages import Pages
from kvloom.core.threads import ThreadPool

MASK_CELLS = 1 << 24  # tokens of a pass times the keys that they see; at 128k tokens, a pass has 128


class Blender:
    """For one model. With several ranks, each has one, `total` sums over them, and all take their steps together."""

    def __init__(
        self,
        forward: Forward,
        rotations: rope.Rotations,
        total: Callable[[torch.Tensor], torch.Tensor] = lambda scores: scores,
    ) -> None:
        self._forward, self._rotations, self._total = forward, rotations, total
        self._loader = ThreadPool("blend", 1)

    def steps(
        self,
        recipe: BlendPlan,
        tokens: Sequence[int],
        held: LeasedSegments,
        pages: Pages,
        blocks: Sequence[int],
        most: int = MASK_CELLS,
        on_start: Callable[[futures.Future[None]], object] = lambda loaded: None,
    ) -> Generator[int, None, None]:
        """Before each forward pass, it pauses and gives its tokens: at most `most`, or the question's.

        The first pause is for none. The layers have then begun to load, and `on_start` has had the end of that.
        """
        kv, ids = PagedKV(pages, blocks), torch.tensor(tokens, device=pages.device)
        new, moved = torch.arange(recipe.end) >= recipe.start, torch.zeros(recipe.end, dtype=torch.bool)
        for piece in recipe.pieces:
            new[piece.start : piece.end], moved[piece.start : piece.end] = False, not piece.exact
        rows = max(min(most, MASK_CELLS // recipe.end), 1)
        with Loading(recipe, held, kv, blocks, where(new), self._rotations, self._loader) as loading:
            on_start(loading.loaded)
            yield 0
            work = PassRunner(self._forward, ids, kv, recipe.end, loading.ready, rows, new, moved)
            scores = torch.zeros(recipe.end)
            if recipe.must_choose:
                scores = self._total((yield from select.SELECTORS[recipe.selector](recipe, work)))
            ranked = where(moved)[scores[moved].argsort(descending=True, stable=True)]
            yield from work.recompute(where(work.new.index_fill(0, ranked[: recipe.recomputed_tokens], True)))

    def close(self) -> None:
        self._loader.shutdown()
