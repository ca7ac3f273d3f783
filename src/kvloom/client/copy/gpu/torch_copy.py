"""Queues a GPU's copy with torch's own indexing, for a machine on which Triton cannot be used.

Layers that lie at even steps in one allocation make one stack, which one kernel gathers or scatters. Layers in
allocations of their own, as vLLM's are, take a kernel each.
"""

import itertools
import math
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from kvloom.client.copy import streams
from kvloom.client.copy.gpu.page_lock import LockedRange
from kvloom.client.copy.plan import KindPlan
from kvloom.client.copy.streams import Lane
from kvloom.client.pages import Pages
from kvloom.core.shared_memory import bytes_at

MAX_WORD_BYTES = 8
_WORD_TYPES = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # by their size


@dataclass(frozen=True, slots=True)
class _StagedBatch:
    """What passes through a staging buffer at once: the same tokens of entries of one length, at some layers."""

    layers: list[int]
    parts: NDArray[np.int64]  # [entry, head, layer]: addresses in the arena, in the order of the staging buffer
    entry_starts: NDArray[np.int64]  # each entry's first position
    entry_tokens: int
    tokens: range  # those that are copied, counted from the entry's start


class TorchCopy:
    """The fallback of `TritonCopy`, with the same `queue`."""

    def __init__(self) -> None:
        self._stacks: weakref.WeakKeyDictionary[Pages, _LayerStacks] = weakref.WeakKeyDictionary()

    def queue(
        self,
        lanes: Sequence[Lane],
        pages: Pages,
        blocks: NDArray[np.int64],
        kind: KindPlan,
        locked: LockedRange,
        keep_alive: list[object],
        *,
        storing: bool,
    ) -> None:
        """Queue the copy as batches that take the lanes in turn. It adds nothing to `keep_alive`."""
        capacity = min(lane.size for lane in lanes)
        lane_cycle = itertools.cycle(lanes)
        for group, block_table in enumerate(blocks):
            group_plan = kind.for_layers({layer for layer in kind.layers if pages.group_of(layer) == group})
            if not group_plan.layers:
                continue
            for batch in _cut_into_batches(pages, group_plan, capacity):
                self._queue_batch(next(lane_cycle), pages, block_table, batch, locked, storing=storing)

    def _queue_batch(
        self,
        lane: Lane,
        pages: Pages,
        block_table: NDArray[np.int64],
        batch: _StagedBatch,
        locked: LockedRange,
        *,
        storing: bool,
    ) -> None:
        part_bytes = batch.entry_tokens * pages.token_bytes
        batch_bytes = batch.parts.size * part_bytes
        lane.ensure_size(batch_bytes)  # the smallest batch, one layer of one entry, may not fit
        buffer = lane.buffer[:batch_bytes]
        arena_runs = _find_arena_runs(batch.parts.ravel(), part_bytes, locked)
        with streams.use_stream(pages.device, lane.stream), torch.inference_mode():
            if storing:
                self._gather_or_scatter(pages, block_table, batch, buffer, storing=True)
                for offset, run in arena_runs:
                    run.copy_(buffer[offset : offset + len(run)], non_blocking=True)
            else:
                for offset, run in arena_runs:
                    buffer[offset : offset + len(run)].copy_(run, non_blocking=True)
                self._gather_or_scatter(pages, block_table, batch, buffer, storing=False)

    def _gather_or_scatter(
        self, pages: Pages, block_table: NDArray[np.int64], batch: _StagedBatch, buffer: torch.Tensor, *, storing: bool
    ) -> None:
        """Gather the pages into the staging buffer for a store, or scatter the buffer to the pages for a load."""
        stacks = self._stacks_of(pages)
        positions = batch.entry_starts[:, None] + np.array(batch.tokens)  # [entry, token]
        block_indices, block_offsets = np.divmod(positions, pages.block_size)
        block_ids = block_table[block_indices]
        on_device = torch.from_numpy(np.stack([block_ids, block_offsets])).to(pages.device, non_blocking=True)
        stack_index = [None, *on_device]  # every layer, at these blocks and offsets

        row_words = [views[0].shape[3] * views[0].element_size() // stacks.word_type.itemsize for views in pages.sides]
        parts = buffer.view(stacks.word_type).view(*batch.parts.shape, -1)
        staged_sides = parts.split([batch.entry_tokens * num_words for num_words in row_words], -1)
        for side, staged_side in enumerate(staged_sides):
            rows = staged_side.unflatten(-1, (batch.entry_tokens, -1))  # [entry, head, layer, token, word]
            rows = rows[:, :, :, batch.tokens.start : batch.tokens.stop]
            staged = rows.permute(2, 0, 3, 1, 4)  # [layer, entry, token, head, word], as indexing a stack gives
            for layer_slice, stack in stacks.covering(side, batch.layers):
                if storing:
                    torch.ops.aten.index.Tensor_out(stack, stack_index, out=staged[layer_slice])
                elif torch.are_deterministic_algorithms_enabled():
                    _scatter_block_by_block(stack, block_ids, block_offsets, staged[layer_slice])
                else:
                    torch.ops.aten.index_put_.default(stack, stack_index, staged[layer_slice])

    def _stacks_of(self, pages: Pages) -> "_LayerStacks":
        stacks = self._stacks.get(pages)
        if stacks is None:
            stacks = self._stacks.setdefault(pages, _LayerStacks(pages))
        return stacks


class _StackedLayer(NamedTuple):
    """Where one layer's view is in its stack."""

    stack: torch.Tensor
    position: int


class _LayerStacks:
    """The pages' views, joined into stacks of [layer, block, token, head, word].

    A word is an integer, as wide as the layout allows.
    """

    def __init__(self, pages: Pages) -> None:
        self.word_type = _widest_word_type([view for views in pages.sides for view in views])
        self._layers_by_side = [dict(zip(pages.layers, self._stack(views), strict=True)) for views in pages.sides]

    def covering(self, side: int, layers: Sequence[int]) -> Iterator[tuple[slice, torch.Tensor]]:
        """Yield stacks that together are `layers` of K or V, each with the slice of `layers` that it is."""
        stacked_layers = [self._layers_by_side[side][layer] for layer in layers]
        start = 0
        while start < len(layers):
            stack, position = stacked_layers[start]
            count = 1
            for following in stacked_layers[start + 1 :]:
                if following.stack is not stack or following.position != position + count:
                    break
                count += 1
            yield slice(start, start + count), stack[position : position + count]
            start += count

    def _stack(self, views: Sequence[torch.Tensor]) -> list[_StackedLayer]:
        """Join the views of one side into as few stacks as their memory allows, and return where each view is."""
        stacked_layers: list[_StackedLayer] = []
        while views:
            num_layers, layer_stride = _count_evenly_spaced(views)
            stack = self._new_stack(views[0], num_layers, layer_stride)
            stacked_layers += [_StackedLayer(stack, position) for position in range(num_layers)]
            views = views[num_layers:]
        return stacked_layers

    def _new_stack(self, first: torch.Tensor, num_layers: int, layer_stride: int) -> torch.Tensor:
        def in_words(num_elements: int) -> int:
            return num_elements * first.element_size() // self.word_type.itemsize

        shape = (num_layers, *first.shape[:3], in_words(first.shape[3]))
        strides = (in_words(layer_stride), *map(in_words, first.stride()[:3]), first.stride(3))
        stack = torch.empty(0, dtype=self.word_type, device=first.device)
        stack.set_(first.untyped_storage(), in_words(int(first.storage_offset())), shape, strides)
        return stack


def _widest_word_type(views: Sequence[torch.Tensor]) -> torch.dtype:
    """Return the widest integer type to which every row of the views is aligned."""
    itemsize = views[0].element_size()
    word_bytes = itemsize
    if all(view.stride(3) == 1 for view in views):
        word_bytes = MAX_WORD_BYTES
        for view in views:
            in_elements = (int(view.storage_offset()), view.shape[3], *view.stride()[:3])
            word_bytes = math.gcd(word_bytes, view.data_ptr(), *(count * itemsize for count in in_elements))
    return _WORD_TYPES.get(word_bytes, views[0].dtype)


def _count_evenly_spaced(views: Sequence[torch.Tensor]) -> tuple[int, int]:
    """Return how many leading views lie at even steps in one allocation, and that step in elements (0 for one view)."""
    first = views[0]
    step = int(views[1].storage_offset() - first.storage_offset()) if len(views) > 1 else 0
    count = 1
    while step > 0 and count < len(views) and _is_shifted_by(views[count], first, count * step):
        count += 1
    return (count, step) if count > 1 else (1, 0)


def _is_shifted_by(view: torch.Tensor, first: torch.Tensor, num_elements: int) -> bool:
    has_same_layout = view.untyped_storage() is first.untyped_storage() and view.stride() == first.stride()
    return has_same_layout and view.storage_offset() == first.storage_offset() + num_elements


def _cut_into_batches(pages: Pages, kind: KindPlan, capacity: int) -> Iterator[_StagedBatch]:
    """Yield batches of at most `capacity` bytes, though never less than one layer of one entry."""
    shapes = []  # consecutive entries of one shape can share a batch
    for entry_start, entry_tokens, start, stop in kind.spans.tolist():
        shapes.append((entry_tokens, range(start - entry_start, stop - entry_start)))

    all_layer_indices = list(range(len(kind.layers)))
    for (entry_tokens, tokens), same_shape in itertools.groupby(range(len(shapes)), key=shapes.__getitem__):
        layer_bytes = entry_tokens * pages.num_heads * pages.token_bytes
        max_layers = max(capacity // layer_bytes, 1)
        max_entries = max(max_layers // len(kind.layers), 1)
        for entries in _split(list(same_shape), max_entries):
            for layer_indices in _split(all_layer_indices, max_layers):
                yield _StagedBatch(
                    layers=[kind.layers[index] for index in layer_indices],
                    parts=kind.parts[entries][:, layer_indices].transpose(0, 2, 1),
                    entry_starts=kind.spans[entries, 0],
                    entry_tokens=entry_tokens,
                    tokens=tokens,
                )


def _find_arena_runs(
    parts: NDArray[np.int64], part_bytes: int, locked: LockedRange
) -> Iterator[tuple[int, torch.Tensor]]:
    """Yield each range of the arena that one DMA can move, with its offset in the staging buffer.

    That is parts which are adjacent in the arena, up to the end of a page-locked piece. A part at 0 is left out.
    """
    starts_a_run = (np.diff(parts, prepend=0) != part_bytes) | (parts == 0)
    run_starts = np.flatnonzero(starts_a_run).tolist()
    for first_part, end_part in itertools.pairwise([*run_starts, len(parts)]):
        address = int(parts[first_part])
        if not address:
            continue
        offset = first_part * part_bytes
        end_offset = end_part * part_bytes
        while offset < end_offset:
            left_in_piece = locked.piece_bytes - (address - locked.start) % locked.piece_bytes
            size = min(end_offset - offset, left_in_piece)
            yield offset, torch.frombuffer(bytes_at(address, size), dtype=torch.uint8)
            address += size
            offset += size


def _scatter_block_by_block(
    stack: torch.Tensor, block_ids: NDArray[np.int64], block_offsets: NDArray[np.int64], staged: torch.Tensor
) -> None:
    """Scatter with one `copy_` for each block. `block_ids` and `block_offsets` are [entry, token].

    CUDA's deterministic `index_put_` rewrites all of a strided tensor, over what other streams have put there.
    """
    for entry, (ids, offsets) in enumerate(zip(block_ids, block_offsets, strict=True)):
        block_starts = np.flatnonzero(offsets == 0).tolist()
        for start, stop in itertools.pairwise(sorted({0, *block_starts, len(offsets)})):
            block_id = int(ids[start])
            offset = int(offsets[start])
            stack[:, block_id, offset : offset + stop - start].copy_(staged[:, entry, start:stop])


def _split(items: list[int], max_length: int) -> list[list[int]]:
    return [items[start : start + max_length] for start in range(0, len(items), max_length)]
