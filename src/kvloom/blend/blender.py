"""A blend from start to end: load and rotate each layer, choose tokens, and recompute those with the new ones.

Invariant: when `steps` ends, however it does, nothing is still writing to the pages.
"""

import contextlib
import functools
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent import futures

import torch

from kvloom.blend import rope, select
from kvloom.blend.passes import Forward, PagedKV, Recompute
from kvloom.blend.recipe import MOST_QUESTION, Recipe
from kvloom.kv import streams
from kvloom.kv.held import HeldPieces
from kvloom.kv.pages import Pages
from kvloom.workers import Workers, outlast

MASK_CELLS = 1 << 24  # tokens of a pass times the keys that they see; at 128k tokens, a pass has 128
ROTATED = 8192  # tokens at once


class Blender:
    """For one model. With several ranks, each has one, `total` sums over them, and all take their steps together."""

    def __init__(
        self,
        forward: Forward,
        rotations: rope.Rotations,
        total: Callable[[torch.Tensor], torch.Tensor] = lambda scores: scores,
    ) -> None:
        self._forward, self._rotations, self._total = forward, rotations, total
        self._loader = Workers("blend", 1)

    def steps(
        self,
        recipe: Recipe,
        tokens: Sequence[int],
        held: HeldPieces,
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

        def run(make: Callable[[torch.Tensor], Recompute], positions: torch.Tensor, rows: int = rows) -> Iterator[int]:
            for some in positions.tensor_split(-(-len(positions) // rows)) if len(positions) else ():
                yield len(some)
                (one := make(some)).run(self._forward, ids[one.positions])

        with self._loading(recipe, held, kv, blocks, new) as loads:
            on_start(loads[-1])
            yield 0

            def ready(layer: int) -> None:
                loads[layer].exception()

            recompute = functools.partial(Recompute, kv=kv, end=recipe.end, ready=ready)
            scores, common = torch.zeros(recipe.end, device=kv.device), recompute.keywords
            if recipe.must_choose and recipe.selector == "question":
                # It sees the text before the first span, and not the later gaps. Half of the layers tell it enough.
                lead, question = _where(new[: recipe.approximate_from]), torch.tensor(recipe.question)
                split = len(lead) if len(lead) > min(MOST_QUESTION, rows - len(question)) else 0
                yield from run(recompute, lead[:split])
                known, new = (~new).index_fill(0, lead, True).to(kv.device), new.index_fill(0, lead[:split], False)
                ask = functools.partial(
                    select.Question,
                    scores,
                    kv=kv,
                    end=recipe.reused_end,
                    ready=ready,
                    last_layer=kv.layers // 2,
                    known=known,
                )
                yield from run(ask, asked := torch.cat([lead[split:], question]), len(asked))
                scores = scores.cpu() * select.favour_starts(recipe)
            elif recipe.must_choose and recipe.selector == "deviation":
                check = functools.partial(select.Deviation, scores, **common, last_layer=recipe.check_layer)
                yield from run(check, _where(new | moved))
            elif recipe.must_choose:
                scores = select.nearness_to_start(recipe)
            ranked = (self._total(scores.cpu()) if recipe.must_choose else scores.cpu())[moved].argsort(
                descending=True, stable=True
            )
            yield from run(
                recompute, _where(new.index_fill(0, _where(moved)[ranked[: recipe.recomputed_tokens]], True))
            )

    def close(self) -> None:
        self._loader.shutdown()

    @contextlib.contextmanager
    def _loading(
        self, recipe: Recipe, held: HeldPieces, kv: PagedKV, blocks: Sequence[int], new: torch.Tensor
    ) -> Iterator[list[futures.Future[None]]]:
        """Layers load on a thread, beside the first pass. A failure is raised at the end, so ranks stay in step."""
        spans = [span for span in recipe.moved if span.shift]
        shifts, which = torch.tensor([span.shift for span in spans]), torch.full((recipe.end,), -1)
        for number, span in enumerate(spans):
            which[span.start : span.end] = number
        batches = [(kv.places(at.to(kv.device)), which[at].to(kv.device)) for at in _where(which >= 0).split(ROTATED)]
        gaps, copies = kv.places(_where(new).to(kv.device)), held.copy_layers(kv.pages, blocks)

        @torch.inference_mode()
        def load(layer: int) -> None:
            next(copies)
            for side, rotation in zip(kv.sides(layer), self._rotations[layer], strict=True):
                side[gaps] = 0  # they may be masked, but a NaN would get through a weight of 0
                if rotation and spans:
                    tables = rotation.tables(shifts).to(kv.device)
                    for places, numbers in batches:
                        side[places] = rotation.apply(side[places], tables[:, numbers])
            streams.settle(kv.device)

        loads = [self._loader.submit(streams.carry(kv.device, functools.partial(load, n))) for n in range(kv.layers)]
        try:
            yield loads
            for one in loads:
                one.result()
        finally:
            outlast(lambda: futures.wait([one for one in reversed(loads) if not one.cancel()]))
            copies.close()


def _where(mask: torch.Tensor) -> torch.Tensor:
    return mask.nonzero().flatten()
