"""One forward pass of a model over some of a prompt's tokens. The engine runs it, and its attention calls back here.

Keys and values are [token, head, dim] throughout. A mask has a row for each token of the pass, and never one for each
token of the prompt.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch

from kvloom.client.pages import Pages

Pair = tuple[torch.Tensor, torch.Tensor]
WEIGHTS = 1 << 24  # attention weights that are worked out at once


class Finished(Exception):
    """Ends a forward pass whose remaining layers nobody needs."""


class Forward(Protocol):
    def __call__(self, tokens: torch.Tensor, attention: "Pass") -> None:
        """Run the model on `tokens` at `attention.positions`."""


class PagedKV:
    """One request's KV in an engine's pages."""

    def __init__(self, pages: Pages, blocks: Sequence[int]) -> None:
        self.pages, self.device, self.layers = pages, pages.device, len(pages.keys)
        self._blocks, self._first = torch.tensor(blocks, device=pages.device), blocks[0]

    def places(self, positions: torch.Tensor) -> Pair:
        return self._blocks[positions // self.pages.block_size], positions % self.pages.block_size

    def sides(self, layer: int) -> list[torch.Tensor]:
        return [views[layer] for views in self.pages.sides]

    def read(self, layer: int, end: int) -> list[torch.Tensor]:
        count = -(-end // self.pages.block_size)
        return [
            side[self._first, :end] if count == 1 else side.index_select(0, self._blocks[:count]).flatten(0, 1)[:end]
            for side in self.sides(layer)
        ]


class Pass:
    """As it is, each token sees itself and those before it in the pass, and nothing is kept."""

    watching = False  # the engine is to show it each layer's attention
    asking = slice(None)  # of these tokens

    def __init__(self, positions: torch.Tensor) -> None:
        self.positions = self.key_positions = positions
        self.seen: dict[int, Pair] = {}

    def run(self, forward: Forward, tokens: torch.Tensor) -> None:
        with contextlib.suppress(Finished):
            forward(tokens, self)

    def update(self, layer: int, keys: torch.Tensor, values: torch.Tensor) -> Pair:
        """From the pass's own keys and values, those that it attends to."""
        self.seen[layer] = keys.clone(), values.clone()
        return keys, values

    def mask(self, window: int | None = None) -> torch.Tensor:
        """[token, key]: true where the token may look."""
        rows, columns = self.positions[:, None], self.key_positions
        return (columns <= rows) & (columns > rows - window) if window else columns <= rows

    def note_weights(self, weights: torch.Tensor) -> None:
        """[head, token, key], for some of the heads and some of the `asking` tokens."""

    def note_queries(self, queries: torch.Tensor, keys: torch.Tensor, scale: float, mask: torch.Tensor) -> None:
        """For an engine whose attention does not show its weights. `mask` is added to the scores."""
        queries, mask, shared = queries[self.asking], mask[self.asking], queries.shape[1] // keys.shape[1]
        rows = max(WEIGHTS // (shared * len(keys)), 1)
        heads = max(rows // len(queries), 1)
        for row, head in itertools.product(range(0, len(queries), rows), range(0, keys.shape[1], heads)):
            some = queries.unflatten(1, (-1, shared))[row : row + rows, head : head + heads].permute(1, 2, 0, 3)
            scores = (some.float() * scale).flatten(1, 2) @ keys[:, head : head + heads].permute(1, 2, 0).float()
            self.note_weights(scores.view(-1, some.shape[2], len(keys)).add_(mask[row : row + rows]).softmax(-1))


class Recompute(Pass):
    """Tokens before `end` replace their KV in the pages. Later ones see those, but leave nothing behind.

    `ready` returns when a layer's reused KV is in place. `known` hides positions that have no KV yet.
    """

    def __init__(
        self,
        positions: torch.Tensor,
        kv: PagedKV,
        end: int,
        ready: Callable[[int], object],
        last_layer: int | None = None,
        known: torch.Tensor | None = None,
    ) -> None:
        super().__init__(positions.to(kv.device))
        self._kv, self._ready, self._known = kv, ready, known
        self._kept, self._end = int((positions < end).sum()), min(int(positions[-1]) + 1, end)
        self._places = kv.places(self.positions[: self._kept])
        self._last_layer = kv.layers - 1 if last_layer is None else last_layer
        self.key_positions = torch.cat([torch.arange(self._end, device=kv.device), self.positions[self._kept :]])

    def update(self, layer: int, keys: torch.Tensor, values: torch.Tensor) -> Pair:
        if layer > self._last_layer:
            raise Finished
        self._ready(layer)
        self.compare(layer, keys, self._kv.sides(layer)[0], self._places)
        for side, new in zip(self._kv.sides(layer), (keys, values), strict=True):
            side[self._places] = new[: self._kept].to(side.dtype)
        if layer == self._last_layer and not self.watching:
            raise Finished
        old_keys, old_values = self._kv.read(layer, self._end)
        if self._kept == len(keys):
            return old_keys, old_values
        return _appended(old_keys, keys[self._kept :]), _appended(old_values, values[self._kept :])

    def compare(self, layer: int, keys: torch.Tensor, stored: torch.Tensor, places: Pair) -> None:
        """Before `keys` replace what is `stored` at their places."""

    def mask(self, window: int | None = None) -> torch.Tensor:
        mask = super().mask(window)
        if self._known is not None:
            mask[:, : self._end] &= self._known[: self._end]
        return mask


@dataclass(slots=True)
class PassRunner:
    """One blend's passes. Before each, they pause and give its tokens."""

    forward: Forward
    tokens: torch.Tensor
    kv: PagedKV
    end: int
    ready: Callable[[int], object]
    rows: int  # the most in a pass
    new: torch.Tensor  # bool a position: it has no KV yet
    moved: torch.Tensor  # its KV was computed after other text

    def run(self, one: Pass) -> Iterator[int]:
        yield len(one.positions)
        one.run(self.forward, self.tokens[one.positions])

    def split(self, positions: torch.Tensor) -> Sequence[torch.Tensor]:
        return positions.tensor_split(-(-len(positions) // self.rows)) if len(positions) else ()

    def recompute(self, positions: torch.Tensor) -> Iterator[int]:
        for some in self.split(positions):
            yield from self.run(Recompute(some, self.kv, self.end, self.ready))


def where(mask: torch.Tensor) -> torch.Tensor:
    return mask.nonzero().flatten()


def _appended(old: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
    """Head by head in memory, as attention reads it."""
    return torch.cat([old.transpose(0, 1), new.transpose(0, 1).to(old.dtype)], 1).transpose(0, 1)


def additive(mask: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return torch.zeros_like(mask, dtype=dtype).masked_fill_(~mask, torch.finfo(dtype).min)
