"""Pages as few tensors as can be, so that one kernel gathers or scatters many layers.

Layers that lie at even steps in one allocation, as engines have them, make one stack.
"""

import itertools
import math
from collections.abc import Iterator, Sequence

import torch

from kvloom.kv.pages import Pages

_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Stacks:
    """Each is [layer, block, token, head, word]. Words are integers, as wide as the layout allows."""

    def __init__(self, pages: Pages) -> None:
        views = [view for side in pages.sides for view in side]
        item = views[0].element_size()
        steps = [n * item for view in views for n in (view.storage_offset(), view.shape[3], *view.stride()[:3])]
        in_rows = all(view.stride(3) == 1 for view in views)
        width = math.gcd(8, *steps, *(view.data_ptr() for view in views)) if in_rows else item
        self.word = _WORDS.get(width, views[0].dtype)
        self._places = [dict(zip(pages.layers, self._stack(side), strict=True)) for side in pages.sides]

    def of(self, side: int, layers: Sequence[int]) -> Iterator[tuple[slice, torch.Tensor]]:
        """Stacks that together are `layers`, each with its place among them."""
        places = [(at, *self._places[side][layer]) for at, layer in enumerate(layers)]
        for _, run in itertools.groupby(places, lambda place: (id(place[1]), place[2] - place[0])):
            (at, stack, first), *rest = run
            yield slice(at, at + 1 + len(rest)), stack[first : first + 1 + len(rest)]

    def _stack(self, views: Sequence[torch.Tensor]) -> Iterator[tuple[torch.Tensor, int]]:
        while views:
            first, count = views[0], 1
            step = int(views[1].storage_offset() - first.storage_offset()) if len(views) > 1 else 0
            while count < len(views) and step > 0 and _is_shifted(views[count], first, count * step):
                count += 1
            offset, dim, *strides = (
                n * first.element_size() // self.word.itemsize
                for n in (first.storage_offset(), first.shape[3], step * (count > 1), *first.stride()[:3])
            )
            stack = torch.empty(0, dtype=self.word, device=first.device)
            stack.set_(first.untyped_storage(), offset, (count, *first.shape[:3], dim), (*strides, first.stride(3)))
            yield from ((stack, at) for at in range(count))
            views = views[count:]


def _is_shifted(view: torch.Tensor, first: torch.Tensor, by: int) -> bool:
    alike = view.untyped_storage() is first.untyped_storage() and view.stride() == first.stride()
    return alike and view.storage_offset() == first.storage_offset() + by
