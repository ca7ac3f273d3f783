"""Queues a copy with torch's own indexing, for a machine without Triton.

Layers that lie at even steps in one allocation make one stack, which one kernel gathers or scatters. Layers in
allocations of their own, as vLLM's are, take a kernel each.
"""

import itertools
import math
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from kvloom.client.copy import streams
from kvloom.client.copy.gpu.page_lock import LockedRange
from kvloom.client.copy.plan import KindPlan
from kvloom.client.copy.streams import Lane
from kvloom.client.pages import Pages
from kvloom.core.shared_memory import bytes_at

_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass(frozen=True, slots=True)
class _Batch:
    """Entries of one length, and the same tokens of each, at some of their layers."""

    layers: list[int]
    parts: NDArray[np.int64]  # [entry, head, layer]: addresses
    firsts: NDArray[np.int64]  # each entry's first position
    length: int
    tokens: range  # within an entry


class TorchCopy:
    def __init__(self) -> None:
        self._stacks: weakref.WeakKeyDictionary[Pages, Stacks] = weakref.WeakKeyDictionary()

    def queue(
        self,
        lanes: Sequence[Lane],
        pages: Pages,
        blocks: NDArray[np.int64],
        plan: KindPlan,
        locked: LockedRange,
        keep: list[object],
        *,
        storing: bool,
    ) -> None:
        """As `TritonCopy.queue`."""
        capacity = min(lane.size for lane in lanes)
        next_lane = itertools.cycle(lanes)
        for group, table in enumerate(blocks):
            own = plan.only({layer for layer in plan.layers if pages.group_of(layer) == group})
            for batch in _batches(pages, own, capacity) if own.layers else ():
                self._queue_batch(next(next_lane), pages, table, batch, locked, storing=storing)

    def _queue_batch(
        self, lane: Lane, pages: Pages, blocks: NDArray[np.int64], batch: _Batch, locked: LockedRange, *, storing: bool
    ) -> None:
        part_bytes = batch.length * pages.token_bytes
        lane.grow(batch.parts.size * part_bytes)  # one layer of one chunk may not fit
        staging = lane.buffer[: batch.parts.size * part_bytes]
        with streams.on(pages.device, lane.stream), torch.inference_mode():
            if storing:
                self._move(pages, blocks, batch, staging, storing=True)
            for offset, host in _runs(batch.parts.ravel(), part_bytes, locked):
                staged = staging[offset : offset + len(host)]
                target, source = (host, staged) if storing else (staged, host)
                target.copy_(source, non_blocking=True)
            if not storing:
                self._move(pages, blocks, batch, staging, storing=False)

    def _move(
        self, pages: Pages, blocks: NDArray[np.int64], batch: _Batch, staging: torch.Tensor, *, storing: bool
    ) -> None:
        """Gather the pages into `staging`, or scatter it to them."""
        stacks = self._stacks.get(pages) or self._stacks.setdefault(pages, Stacks(pages))
        tokens = slice(batch.tokens.start, batch.tokens.stop)
        block, within = np.divmod(batch.firsts[:, None] + np.array(batch.tokens), pages.block_size)
        places = torch.from_numpy(np.stack([blocks[block], within])).to(pages.device, non_blocking=True)
        index = [None, *places]
        row_words = [side[0].shape[3] * side[0].element_size() // stacks.word.itemsize for side in pages.sides]
        parts = staging.view(stacks.word).view(*batch.parts.shape, -1)
        for side, staged in enumerate(parts.split([batch.length * words for words in row_words], -1)):
            # From [entry, head, layer, token, word] to the order that indexing a stack gives.
            staged = staged.unflatten(-1, (batch.length, -1))[:, :, :, tokens].permute(2, 0, 3, 1, 4)
            for layers, stack in stacks.of(side, batch.layers):
                if storing:
                    torch.ops.aten.index.Tensor_out(stack, index, out=staged[layers])
                elif torch.are_deterministic_algorithms_enabled():
                    _put_by_block(stack, blocks[block], within, staged[layers])
                else:
                    torch.ops.aten.index_put_.default(stack, index, staged[layers])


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


def _batches(pages: Pages, plan: KindPlan, capacity: int) -> Iterator[_Batch]:
    all_columns = list(range(len(plan.layers)))
    shapes = [(length, range(start - first, stop - first)) for first, length, start, stop in plan.spans.tolist()]
    for (length, tokens), alike in itertools.groupby(range(len(shapes)), shapes.__getitem__):
        layers_that_fit = max(capacity // (length * pages.heads * pages.token_bytes), 1)
        for entries in _split(list(alike), max(layers_that_fit // len(all_columns), 1)):
            for columns in _split(all_columns, layers_that_fit):
                parts = plan.parts[entries][:, columns].transpose(0, 2, 1)
                yield _Batch([plan.layers[at] for at in columns], parts, plan.spans[entries, 0], length, tokens)


def _runs(parts: NDArray[np.int64], part_bytes: int, locked: LockedRange) -> Iterator[tuple[int, torch.Tensor]]:
    """Yield the bytes of parts that are adjacent within one piece of the arena, with their offset in the buffer."""
    starts = np.flatnonzero((np.diff(parts, prepend=0) != part_bytes) | (parts == 0)).tolist()
    for start, stop in itertools.pairwise([*starts, len(parts)]):
        address = int(parts[start])
        offset = start * part_bytes
        while address and offset < stop * part_bytes:
            size = min(stop * part_bytes - offset, locked.piece_bytes - (address - locked.start) % locked.piece_bytes)
            yield offset, torch.frombuffer(bytes_at(address, size), dtype=torch.uint8)
            address += size
            offset += size


def _put_by_block(stack: torch.Tensor, blocks: NDArray[Any], within: NDArray[Any], staged: torch.Tensor) -> None:
    """CUDA's deterministic `index_put_` rewrites all of a strided tensor, over what other streams have put there."""
    for entry, (ids, places) in enumerate(zip(blocks, within, strict=True)):
        for start, stop in itertools.pairwise(sorted({0, *np.flatnonzero(places == 0).tolist(), len(places)})):
            first = int(places[start])
            stack[:, int(ids[start]), first : first + stop - start].copy_(staged[:, entry, start:stop])


def _split(items: list[int], most: int) -> Iterator[list[int]]:
    return (items[at : at + most] for at in range(0, len(items), most))
