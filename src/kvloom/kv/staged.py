"""Copies between a GPU's pages and the arena. DMA moves whole parts to or from staging, and kernels do the paging.

Each direction has two lanes, each a stream with a staging buffer of its own. A lane's stream keeps its buffer's uses in
order, and one lane's DMA runs beside the other's kernels.

Invariant: nothing of a transfer is still queued when `run` ends, as its lease is about to end.
"""

import itertools
import threading
import weakref
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from kvloom.kv import streams
from kvloom.kv.pages import Pages
from kvloom.kv.pinning import pinned
from kvloom.kv.stacks import Stacks
from kvloom.kv.transfer import KindPlan, Transfer
from kvloom.workers import outlast

LANES = 2  # in each direction


@dataclass(eq=False, slots=True)
class _Lane:
    stream: Any
    buffer: torch.Tensor
    lock: threading.Lock = field(default_factory=threading.Lock)


@dataclass(frozen=True, slots=True)
class _Batch:
    """Entries of one length, and the same tokens of each, at some of their layers."""

    layers: list[int]
    parts: NDArray[np.int64]  # [entry, head, layer]: addresses
    firsts: NDArray[np.int64]  # each entry's first position
    length: int
    tokens: range  # within an entry


class Staged:
    """For one device. Threads may share it."""

    def __init__(self, device: torch.device, staging: int) -> None:
        self._device, self._size = device, staging // (2 * LANES)
        # A request waits for a load, so its kernels go before those of a forward pass.
        self._loading, self._saving = (itertools.cycle([self._lane(rank) for _ in range(LANES)]) for rank in (-1, 0))
        self._stacks: weakref.WeakKeyDictionary[Pages, Stacks] = weakref.WeakKeyDictionary()

    def run(self, transfer: Transfer, groups: Sequence[Sequence[int]]) -> Generator[Sequence[int], None, None]:
        """Yields each group of layers once it is copied. A load is then already at the next."""
        ends: dict[_Lane, Any] = {}  # an event behind this transfer's work on each lane
        ahead, after, queued = 0 if transfer.storing else 1, None, list[list[Any]]()
        try:
            for at, group in enumerate(groups):
                if transfer.storing or after is None:  # the caller computes a store's layers between the steps
                    after = streams.mark(self._device)
                for layers in groups[len(queued) : at + 1 + ahead]:
                    for batch in (batch for plan in transfer.kinds for batch in self._batches(transfer, plan, layers)):
                        self._queue(transfer, batch, after, ends)
                    queued.append(list(ends.values()))
                for event in queued[at]:
                    event.synchronize()
                yield group
        finally:
            outlast(lambda: [event.synchronize() for event in ends.values()])

    def _lane(self, priority: int) -> _Lane:
        stream = streams.RUNTIMES[self._device.type].Stream(self._device, priority)
        with streams.on(self._device, stream):  # torch reuses freed memory in the order of the stream that got it
            return _Lane(stream, torch.empty(self._size, dtype=torch.uint8, device=self._device))

    def _batches(self, transfer: Transfer, plan: KindPlan, layers: Sequence[int]) -> Iterator[_Batch]:
        chosen = [at for at, layer in enumerate(plan.layers) if layer in layers]
        shapes = [(length, range(start - first, stop - first)) for first, length, start, stop in plan.spans.tolist()]
        for (length, tokens), alike in itertools.groupby(range(len(shapes)) if chosen else (), shapes.__getitem__):
            entries = list(alike)
            fit = max(self._size // (length * transfer.pages.heads * transfer.pages.token_bytes), 1)  # layers
            for some in _split(entries, max(fit // len(chosen), 1)):
                for columns in _split(chosen, fit):
                    parts = plan.parts[some][:, columns].transpose(0, 2, 1)
                    yield _Batch([plan.layers[at] for at in columns], parts, plan.spans[some, 0], length, tokens)

    def _queue(self, transfer: Transfer, batch: _Batch, after: Any, ends: dict[_Lane, Any]) -> None:
        part_bytes = batch.length * transfer.pages.token_bytes
        runs = list(self._runs(transfer, batch.parts.ravel(), part_bytes))
        lane, size = next(self._saving if transfer.storing else self._loading), batch.parts.size * part_bytes
        with lane.lock, streams.on(self._device, lane.stream), torch.inference_mode():
            try:
                lane.stream.wait_event(after)
                if len(lane.buffer) < size:  # one layer of one chunk does not fit
                    lane.buffer = lane.buffer.new_empty(size)
                staging = lane.buffer[:size]
                if transfer.storing:
                    self._page(transfer, batch, staging)
                for at, host in runs:
                    staged = staging[at : at + len(host)]
                    target, source = (host, staged) if transfer.storing else (staged, host)
                    target.copy_(source, non_blocking=True)
                if not transfer.storing:
                    self._page(transfer, batch, staging)
            finally:
                ends[lane] = streams.mark(self._device)

    def _runs(
        self, transfer: Transfer, parts: NDArray[np.int64], part_bytes: int
    ) -> Iterator[tuple[int, torch.Tensor]]:
        """Parts that lie in a row in the arena, each run with its offset in the staging buffer."""
        arena = pinned(transfer.arena, self._device)
        starts = np.flatnonzero((np.diff(parts, prepend=0) != part_bytes) | (parts == 0)).tolist()
        for start, stop in itertools.pairwise([*starts, len(parts)]):
            at = start * part_bytes
            for host in arena.runs(int(parts[start]), (stop - start) * part_bytes) if parts[start] else ():
                yield at, host
                at += len(host)

    def _page(self, transfer: Transfer, batch: _Batch, staging: torch.Tensor) -> None:
        """Gather the pages into `staging`, or scatter it to them."""
        pages, tokens = transfer.pages, batch.tokens
        stacks = self._stacks.get(pages) or self._stacks.setdefault(pages, Stacks(pages))
        block, within = np.divmod(batch.firsts[:, None] + np.arange(tokens.start, tokens.stop), pages.block_size)
        places = torch.from_numpy(np.stack([transfer.blocks[block], within])).to(self._device, non_blocking=True)
        index = [None, *places]
        sizes = [
            batch.length * side[0].shape[3] * side[0].element_size() // stacks.word.itemsize for side in pages.sides
        ]
        for side, staged in enumerate(staging.view(stacks.word).view(*batch.parts.shape, -1).split(sizes, -1)):
            # From [entry, head, layer, token, word] to the order that indexing a stack gives.
            staged = staged.unflatten(-1, (batch.length, -1))[:, :, :, tokens.start : tokens.stop].permute(
                2, 0, 3, 1, 4
            )
            for layers, stack in stacks.of(side, batch.layers):
                if transfer.storing:
                    torch.ops.aten.index.Tensor_out(stack, index, out=staged[layers])
                elif torch.are_deterministic_algorithms_enabled():
                    _put_by_block(stack, transfer.blocks[block], within, staged[layers])
                else:
                    torch.ops.aten.index_put_.default(stack, index, staged[layers])


def _put_by_block(stack: torch.Tensor, blocks: NDArray[Any], within: NDArray[Any], staged: torch.Tensor) -> None:
    """CUDA's deterministic `index_put_` rewrites all of a strided tensor, over what other streams have put there."""
    for entry, (ids, places) in enumerate(zip(blocks, within, strict=True)):
        for start, stop in itertools.pairwise(sorted({0, *np.flatnonzero(places == 0).tolist(), len(places)})):
            first = int(places[start])
            stack[:, int(ids[start]), first : first + stop - start].copy_(staged[:, entry, start:stop])


def _split(items: list[int], most: int) -> Iterator[list[int]]:
    return (items[at : at + most] for at in range(0, len(items), most))
