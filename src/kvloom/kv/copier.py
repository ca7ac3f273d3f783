"""Copies between an engine's pages and slots of the arena, on threads.

Invariant: no copy is still running when `run` returns or raises, as its lease is about to end.
"""

import os
from collections.abc import Sequence
from concurrent import futures
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvloom.chain import Chain
from kvloom.client import CacheFault
from kvloom.kv import kernels
from kvloom.kv.pages import Pages
from kvloom.model import LayerKind
from kvloom.shared_memory import SharedMemory
from kvloom.wire import Slot
from kvloom.workers import Workers

BYTES_PER_THREAD = 2 << 20  # less than this is copied sooner than a thread wakes


@dataclass(frozen=True, slots=True)
class _KindPlan:
    """The kernel's arguments for the entries of one layer kind."""

    layers: list[int]
    parts: NDArray[np.int64]
    spans: NDArray[np.int64]
    views: NDArray[np.int64]


class Transfer:
    """The tokens from `start` to `end` of some of a chain's entries, between their slots and the pages."""

    def __init__(
        self,
        chain: Chain,
        slots: dict[int, Slot],
        arena: SharedMemory,
        pages: Pages,
        blocks: NDArray[np.int64],
        tokens: range,
        storing: bool,
    ) -> None:
        self.pages, self.blocks, self.storing = pages, blocks, storing
        self.kinds: list[_KindPlan] = []
        self.pid = os.getpid()
        self._arena = arena  # keeps it mapped
        heads = slice(pages.first_head, pages.first_head + pages.heads)
        for number, kind in enumerate(chain.model.kinds):
            entries = [entry for entry in slots if entry % chain.width == number]
            local = [at for at, layer in enumerate(kind.layers) if layer in pages.layers]
            if not entries or not local:
                continue
            addresses = _part_addresses([slots[entry] for entry in entries], arena, storing)
            parts = addresses.reshape(len(entries), -1, len(kind.layers))[:, heads, local].transpose(0, 2, 1)
            spans = [(a, b - a, max(a, tokens.start), min(b, tokens.stop)) for a, b in map(chain.span, entries)]
            layers = [kind.layers[at] for at in local]
            self.kinds.append(_KindPlan(layers, parts, np.array(spans, np.int64), _views(pages, layers)))


class Copier:
    def __init__(self, threads: int) -> None:
        self._helpers = Workers("copy", threads - 1)
        # An empty copy compiles the kernel now, so that no request waits for it.
        table = np.zeros((1, 1, 6), np.int64)
        kernels.copy(table[:0], table[0], table + 1, table[0, 0], 1, 1, False, np.zeros(1, np.int64))

    def run(self, transfer: Transfer, layer: int | None = None) -> None:
        """Copy all layers, or just one."""
        if transfer.pid != os.getpid():
            raise CacheFault("forked", "the lease belongs to the parent process")
        pages = transfer.pages
        for plan in transfer.kinds:
            if layer is not None and layer not in plan.layers:
                continue
            chosen = slice(None) if layer is None else slice(at := plan.layers.index(layer), at + 1)
            parts, views = np.ascontiguousarray(plan.parts[:, chosen]), plan.views[chosen]
            tokens = int((plan.spans[:, 3] - plan.spans[:, 2]).sum())
            size = tokens * len(views) * pages.heads * pages.token_bytes
            item = pages.keys[0].element_size()
            arguments = (parts, plan.spans, views, transfer.blocks, pages.block_size, item, transfer.storing)
            self._share(arguments, len(parts) * len(views), size)

    def close(self) -> None:
        self._helpers.shutdown()

    def _share(self, arguments: tuple[Any, ...], jobs: int, size: int) -> None:
        """Threads take jobs as they get to them, so one that starts late or runs slowly delays nobody."""
        arguments += (np.zeros(1, np.int64),)  # the count of jobs taken
        running: list[futures.Future[None]] = []
        try:
            for _ in range(min(self._helpers.count, jobs - 1, size // BYTES_PER_THREAD - 1)):
                running.append(self._helpers.submit(kernels.copy, *arguments))
            kernels.copy(*arguments)
        finally:
            _outlast(running)
        for helper in running:
            helper.result()


def parts_of(pages: Pages, kind: LayerKind) -> int:
    """A bitmap of the parts of an entry that these pages hold."""
    layers = sum(1 << at for at, layer in enumerate(kind.layers) if layer in pages.layers)
    return sum(layers << (head * len(kind.layers)) for head in range(pages.first_head, pages.first_head + pages.heads))


def _outlast(running: list[futures.Future[None]]) -> None:
    try:
        futures.wait(running)
    except BaseException:  # Ctrl-C, too, has to wait
        _outlast(running)
        raise


def _views(pages: Pages, layers: list[int]) -> NDArray[np.int64]:
    sides = [[side[pages.layers.index(layer)] for side in pages.sides] for layer in layers]
    views = np.array([[(v.data_ptr(), *v.stride(), v.shape[3]) for v in pair] for pair in sides], np.int64)
    views[:, :, 1:5] *= pages.keys[0].element_size()
    return views


def _part_addresses(slots: Sequence[Slot], arena: SharedMemory, storing: bool) -> NDArray[np.int64]:
    """[slot, part]. When storing, a part that was not granted gets 0."""
    offsets, counts = np.array([n for slot in slots for n in slot.extents], np.int64).reshape(-1, 2).T
    sizes = np.repeat([slot.part_bytes for slot in slots], [slot.parts for slot in slots])
    if counts.sum() != len(sizes) or counts.min() < 0:
        raise CacheFault("protocol", "the daemon's extents do not add up to its entries")
    rank_in_extent = np.arange(len(sizes)) - np.repeat(counts.cumsum() - counts, counts)
    starts = np.repeat(offsets, counts) + rank_in_extent * sizes
    if starts.min() < 0 or (starts + sizes).max() > arena.size:
        raise CacheFault("protocol", "the daemon named a slot outside its arena")
    addresses: NDArray[np.int64] = (starts + arena.address).reshape(len(slots), -1)
    if storing:
        granted = np.frombuffer(b"".join(slot.granted for slot in slots), np.uint8).reshape(len(slots), -1)
        addresses *= np.unpackbits(granted, axis=1, count=addresses.shape[1], bitorder="little")
    return addresses
