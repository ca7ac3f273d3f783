"""Forward passes over some of a prompt's tokens, which need not be neighbours.

The engine runs its model, and each attention layer calls the pass back: it hands over the keys and values that it has
computed, and is given those to attend to. So a pass can write some tokens' KV into the pages and attend to all the
rest, which is CacheBlend's selective KV recompute.

On a CPU, the engine attends to a copy of a layer's KV, under a mask that has a row for each token of the pass. On a
GPU, the pass computes the attention itself, with kernels that read the pages in place.

Queries, keys and values are [token, head, dim] throughout.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import torch

from kvloom.blend.gpu.attention import Attended, BlendKernels, KeyList, LayerKeys, TokenRows
from kvloom.client.pages import Pages

KeysAndValues = tuple[torch.Tensor, torch.Tensor]  # keys and values
PageIndex = tuple[torch.Tensor, torch.Tensor]  # each token's block, and its offset in that block

MAX_ATTENTION_WEIGHTS = 1 << 24  # so many are computed at once


class _StopForward(Exception):
    """Ends a forward pass whose remaining layers nobody needs."""


class ModelForward(Protocol):
    """What a connector supplies: its model's forward pass, with every attention layer calling back."""

    def __call__(self, tokens: torch.Tensor, attention: "BlendPass", /) -> None:
        """Run the model on `tokens` at `attention.positions`, with the attention that the pass defines."""


class PagedKV:
    """One request's KV in an engine's pages, addressed by position."""

    def __init__(self, pages: Pages, blocks: Sequence[int], kernels: BlendKernels | None = None) -> None:
        """It keeps the `kernels` only if they can read these pages."""
        self.pages = pages
        self.kernels = kernels if kernels and kernels.can_read(pages.keys, pages.values or ()) else None
        self.device = pages.device
        self.num_layers = len(pages.keys)
        self._blocks = torch.tensor(blocks, device=pages.device)
        self._first_block = blocks[0]

    def page_index(self, positions: torch.Tensor) -> PageIndex:
        """Return the index of these positions in a layer's keys or values."""
        block_size = self.pages.block_size
        return self._blocks[positions // block_size], positions % block_size

    def keys_and_values(self, layer: int) -> list[torch.Tensor]:
        """Return the engine's keys and values of a layer, each as [block, token, head, dim]."""
        return [layer_views[layer] for layer_views in self.pages.sides]

    def read(self, layer: int, end: int) -> list[torch.Tensor]:
        """Return a layer's keys and values of the positions before `end`. Within one block, they are not copied."""
        num_blocks = -(-end // self.pages.block_size)
        if num_blocks == 1:
            return [side[self._first_block, :end] for side in self.keys_and_values(layer)]
        return [
            side.index_select(0, self._blocks[:num_blocks]).flatten(0, 1)[:end] for side in self.keys_and_values(layer)
        ]


class BlendPass:
    """One forward pass, as the model's attention layers see it.

    In this base class, each token attends to itself and to those before it in the pass, and nothing is kept.
    """

    reads_in_place = False  # whether the engine must call `attend` instead of `update` and `mask`
    watches_attention = False  # whether the engine must show the pass each layer's attention
    watched_tokens = slice(None)  # the tokens of the pass whose attention it wants to see

    def __init__(self, positions: torch.Tensor) -> None:
        self.positions = positions  # in the prompt, of the pass's own tokens
        self._key_positions = positions  # of the keys that they attend to

    def run(self, forward: ModelForward, tokens: torch.Tensor) -> None:
        """Run the model on the pass's tokens, for as many layers as the pass needs."""
        with contextlib.suppress(_StopForward):
            forward(tokens, self)

    def update(self, layer: int, keys: torch.Tensor, values: torch.Tensor) -> KeysAndValues:
        """Take the keys and values that a layer has computed for the pass's tokens, and return those to attend to."""
        return keys, values

    def mask(self, window: int | None = None) -> torch.Tensor:
        """Return [token, key], which is true where the token may attend to the key. `window` is a sliding layer's."""
        query_positions = self.positions[:, None]
        mask = self._key_positions <= query_positions
        if window:
            mask &= self._key_positions > query_positions - window
        return mask

    def attend(
        self, layer: int, queries: torch.Tensor, kv: KeysAndValues, scale: float, window: int | None = None
    ) -> torch.Tensor:
        """Take what a layer has computed for the pass's tokens, and return the output of its attention."""
        raise NotImplementedError

    def on_attention_weights(self, weights: torch.Tensor) -> None:
        """Take attention weights as [head, token, key], for some of the heads and some of the watched tokens."""

    def compute_attention_weights(
        self, queries: torch.Tensor, keys: torch.Tensor, scale: float, mask: torch.Tensor
    ) -> None:
        """Compute the watched tokens' attention weights, for an engine whose kernel does not show them.

        `mask` is added to the scores.
        """
        num_keys, num_kv_heads = keys.shape[:2]
        group_size = queries.shape[1] // num_kv_heads  # the query heads that share a KV head
        queries = queries[self.watched_tokens].unflatten(1, (num_kv_heads, group_size))
        mask = mask[self.watched_tokens]
        num_tokens = len(queries)

        tile_tokens = max(MAX_ATTENTION_WEIGHTS // (group_size * num_keys), 1)
        tile_heads = max(tile_tokens // num_tokens, 1)
        tiles = itertools.product(range(0, num_tokens, tile_tokens), range(0, num_kv_heads, tile_heads))
        for first_token, first_head in tiles:
            tokens = slice(first_token, first_token + tile_tokens)
            heads = slice(first_head, first_head + tile_heads)
            tile_queries = queries[tokens, heads].permute(1, 2, 0, 3)  # [KV head, group, token, dim]
            tile_keys = keys[:, heads].permute(1, 2, 0)  # [KV head, dim, key]
            scores = (tile_queries.float() * scale).flatten(1, 2) @ tile_keys.float()
            scores = scores.view(-1, tile_queries.shape[2], num_keys)  # [head, token, key]
            self.on_attention_weights(scores.add_(mask[tokens]).softmax(-1))


class RecomputePass(BlendPass):
    """A pass whose tokens attend to the KV in the pages, and replace their own there."""

    def __init__(
        self,
        positions: torch.Tensor,
        kv: PagedKV,
        end: int,
        wait_for_layer: Callable[[int], object],
        *,
        last_layer: int | None = None,
        has_kv: torch.Tensor | None = None,
    ) -> None:
        """`positions` ascend. Tokens from `end` on attend like the others, but write nothing to the pages.

        The callback returns when a layer's reused KV is in place. The pass stops after `last_layer`, and does not
        attend to a position for which the mask `has_kv` is false.
        """
        super().__init__(positions.to(kv.device))
        self.reads_in_place = kv.kernels is not None
        self._kv = kv
        self._wait_for_layer = wait_for_layer
        self._last_layer = kv.num_layers - 1 if last_layer is None else last_layer
        self._has_kv = has_kv
        self._num_written = int((positions < end).sum())  # of the pass's tokens; they come first
        self._written = kv.page_index(self.positions[: self._num_written])
        self._num_paged_keys = min(int(positions[-1]) + 1, end)  # the keys that it reads from the pages
        paged_positions = torch.arange(self._num_paged_keys, device=kv.device)
        self._key_positions = torch.cat([paged_positions, self.positions[self._num_written :]])

    def update(self, layer: int, keys: torch.Tensor, values: torch.Tensor) -> KeysAndValues:
        """Write the layer's new keys and values into the pages, and return all that the pass's tokens attend to."""
        self._write(layer, keys, values)
        paged_keys, paged_values = self._kv.read(layer, self._num_paged_keys)
        if self._num_written == len(keys):
            return paged_keys, paged_values
        unwritten = slice(self._num_written, None)
        return _append_tokens(paged_keys, keys[unwritten]), _append_tokens(paged_values, values[unwritten])

    def mask(self, window: int | None = None) -> torch.Tensor:
        """Return the causal mask, less the positions that have no KV yet."""
        mask = super().mask(window)
        if self._has_kv is not None:
            mask[:, : self._num_paged_keys] &= self._has_kv[: self._num_paged_keys]
        return mask

    def attend(
        self, layer: int, queries: torch.Tensor, kv: KeysAndValues, scale: float, window: int | None = None
    ) -> torch.Tensor:
        """Write the layer's new keys and values into the pages, and return the attention to them there."""
        kernels = self._kv.kernels
        assert kernels
        self._write(layer, *kv)
        sources = [LayerKeys(self._paged_keys, *self._kv.keys_and_values(layer))]
        if self._num_written < len(self.positions):
            sources.append(LayerKeys(self._unwritten_keys, *(kernels.as_aligned(side)[None] for side in kv)))
        attended = kernels.attend(queries, sources, scale, window)
        self._after_attend(attended, sources[0])
        return attended.output.to(queries.dtype)

    @cached_property
    def _paged_keys(self) -> KeyList:
        """The keys that the pass reads from the pages."""
        positions = self._key_positions[: self._num_paged_keys]
        if self._has_kv is not None:
            positions = true_positions(self._has_kv[: self._num_paged_keys])
        return KeyList(TokenRows(*self._kv.page_index(positions)), positions, self.positions)

    @cached_property
    def _unwritten_keys(self) -> KeyList:
        """The pass's own keys that are not in the pages. All its tokens together count as one block."""
        tokens = torch.arange(self._num_written, len(self.positions), device=self._kv.device)
        return KeyList(TokenRows(torch.zeros_like(tokens), tokens), self.positions[tokens], self.positions)

    def _write(self, layer: int, keys: torch.Tensor, values: torch.Tensor) -> None:
        """Write a layer's new keys and values into the pages. End the pass if nothing needs that layer's attention."""
        if layer > self._last_layer:
            raise _StopForward
        self._wait_for_layer(layer)
        self._before_write(layer, keys)
        if self._num_written:
            for side, computed in zip(self._kv.keys_and_values(layer), (keys, values), strict=True):
                side[self._written] = computed[: self._num_written].to(side.dtype)
        if layer == self._last_layer and not self.watches_attention:
            raise _StopForward  # the last layer's attention changes no KV

    def _before_write(self, layer: int, keys: torch.Tensor) -> None:
        """Let a subclass see a layer's new keys while the pages still have the reused ones."""

    def _after_attend(self, attended: Attended, paged: LayerKeys) -> None:
        """Let a subclass see the attention that `attend` has computed."""


@dataclass(slots=True)
class PassRunner:
    """Runs the passes of one blend. Before each pass, it yields the number of tokens in it."""

    forward: ModelForward
    token_ids: torch.Tensor  # of the whole prompt
    kv: PagedKV
    end: int  # the position at which the blend ends
    wait_for_layer: Callable[[int], object]  # returns when the layer's reused KV is in place
    max_pass_tokens: int
    is_new: torch.Tensor  # [position]: it has no KV yet
    is_blended: torch.Tensor  # [position]: its KV was computed after other text

    def run(self, forward_pass: BlendPass) -> Iterator[int]:
        """Run one pass."""
        yield len(forward_pass.positions)
        forward_pass.run(self.forward, self.token_ids[forward_pass.positions])

    def split_into_passes(self, positions: torch.Tensor) -> Sequence[torch.Tensor]:
        """Divide the positions evenly among as few passes as can take them."""
        if not len(positions):
            return ()
        num_passes = -(-len(positions) // self.max_pass_tokens)
        return positions.tensor_split(num_passes)

    def recompute(self, positions: torch.Tensor) -> Iterator[int]:
        """Compute the KV of these positions in every layer, and write it into the pages."""
        for pass_positions in self.split_into_passes(positions):
            yield from self.run(RecomputePass(pass_positions, self.kv, self.end, self.wait_for_layer))


def true_positions(mask: torch.Tensor) -> torch.Tensor:
    """Return the positions at which the mask is true, in ascending order."""
    return mask.nonzero().flatten()


def additive_mask(mask: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Return a boolean mask in the form that is added to attention scores: 0 where true, and else the lowest value."""
    return torch.zeros_like(mask, dtype=dtype).masked_fill_(~mask, torch.finfo(dtype).min)


def _append_tokens(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    """Join two runs of tokens. The result lies head by head in memory, as attention reads it."""
    by_head = torch.cat([first.transpose(0, 1), second.transpose(0, 1).to(first.dtype)], 1)
    return by_head.transpose(0, 1)
