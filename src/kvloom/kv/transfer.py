"""What one copy moves: parts in slots of the arena, and their places in an engine's pages."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from kvloom.chain import Chain
from kvloom.client import CacheFault
from kvloom.kv.pages import Pages
from kvloom.model import LayerKind, Model
from kvloom.shared_memory import SharedMemory
from kvloom.wire import Slot


@dataclass(frozen=True, slots=True)
class KindPlan:
    """The entries of one layer kind."""

    layers: list[int]
    parts: NDArray[np.int64]  # [entry, layer, head]: addresses, or 0 for a part that a store is to leave alone
    spans: NDArray[np.int64]  # [entry, 4]: its first position and token count, and the positions to copy from and to


Place = tuple[int, int, int, int]  # a row of `KindPlan.spans`
Placed = Sequence[Sequence[tuple[Slot, Place]]]  # the entries of each layer kind


class Transfer:
    """Some tokens of some entries, between their slots and the pages."""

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
        """Each entry at its own position, as far as it lies in `tokens`."""
        entries: list[list[tuple[Slot, Place]]] = [[] for _ in chain.model.kinds]
        for entry, slot in slots.items():
            first, last = chain.span(entry)
            place = first, last - first, max(first, tokens.start), min(last, tokens.stop)
            entries[entry % chain.width].append((slot, place))
        self._plan(chain.model, entries, arena, pages, blocks, storing)

    @classmethod
    def to_places(
        cls, model: Model, entries: Placed, arena: SharedMemory, pages: Pages, blocks: NDArray[np.int64]
    ) -> Self:
        """A load of entries to any positions."""
        (transfer := cls.__new__(cls))._plan(model, entries, arena, pages, blocks, storing=False)
        return transfer

    def _plan(
        self, model: Model, entries: Placed, arena: SharedMemory, pages: Pages, blocks: NDArray[np.int64], storing: bool
    ) -> None:
        self.pages, self.blocks, self.storing = pages, blocks, storing
        self.kinds: list[KindPlan] = []
        self.pid = os.getpid()
        self.arena = arena  # keeps it mapped
        heads = slice(pages.first_head, pages.first_head + pages.heads)
        for kind, placed in zip(model.kinds, entries, strict=True):
            local = [at for at, layer in enumerate(kind.layers) if layer in pages.layers]
            if placed and local:
                slots, places = zip(*placed, strict=True)
                addresses = part_addresses(slots, arena, storing)
                parts = addresses.reshape(len(slots), -1, len(kind.layers))[:, heads, local].transpose(0, 2, 1)
                self.kinds.append(KindPlan([kind.layers[at] for at in local], parts, np.array(places, np.int64)))


def parts_of(pages: Pages, kind: LayerKind) -> int:
    """A bitmap of the parts of an entry that these pages hold."""
    layers = sum(1 << at for at, layer in enumerate(kind.layers) if layer in pages.layers)
    return sum(layers << (head * len(kind.layers)) for head in range(pages.first_head, pages.first_head + pages.heads))


def part_addresses(slots: Sequence[Slot], arena: SharedMemory, storing: bool) -> NDArray[np.int64]:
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
