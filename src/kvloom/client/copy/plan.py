"""What one copy moves: parts in slots of the arena, and their places in an engine's pages."""

import itertools
import os
from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from kvloom.client.pages import Pages
from kvloom.client.rpc import CacheFault
from kvloom.core.jit import compiled_with_gil
from kvloom.core.keys import Chain
from kvloom.core.model import LayerKind, Model
from kvloom.core.protocol import Slot
from kvloom.core.shared_memory import SharedMemory


@dataclass(frozen=True, slots=True)
class KindPlan:
    """The entries of one layer kind."""

    layers: list[int]
    parts: NDArray[np.int64]  # [entry, layer, head]: addresses, or 0 for a part that a store is to leave alone
    spans: NDArray[np.int64]  # [entry, 4]: its first position and token count, and the positions to copy from and to

    def only(self, layers: Container[int]) -> "KindPlan":
        """Return the plan for those of its layers that are among `layers`."""
        chosen = [at for at, layer in enumerate(self.layers) if layer in layers]
        if len(chosen) == len(self.layers):
            return self
        return KindPlan([self.layers[at] for at in chosen], self.parts.take(chosen, axis=1), self.spans)


Place = tuple[int, int, int, int]  # a row of `KindPlan.spans`
Placed = Sequence[Sequence[tuple[Slot, Place]]]  # the entries of each layer kind


class CopyPlan:
    """Some tokens of some entries, between their slots and the pages."""

    def __init__(
        self,
        model: Model,
        entries: Placed,
        arena: SharedMemory,
        pages: Pages,
        blocks: NDArray[np.int64],
        *,
        storing: bool,
    ) -> None:
        self.pages = pages
        self.blocks = np.atleast_2d(blocks)  # [group, block]
        self.storing = storing
        self.kinds: list[KindPlan] = []
        self.pid = os.getpid()
        self.arena = arena  # keeps it mapped
        held = set(pages.layers)
        for kind, placed in zip(model.kinds, entries, strict=True):
            local = [at for at, layer in enumerate(kind.layers) if layer in held]
            if placed and local:
                slots, places = zip(*placed, strict=True)
                heads = range(pages.first_head, pages.first_head + pages.heads)
                wanted = np.array([head * len(kind.layers) + at for at in local for head in heads], np.int64)
                parts = part_addresses(slots, arena, storing, wanted).reshape(len(slots), len(local), len(heads))
                self.kinds.append(KindPlan([kind.layers[at] for at in local], parts, _as_table(places, 4)))

    @classmethod
    def for_chain(
        cls,
        chain: Chain,
        slots: dict[int, Slot],
        arena: SharedMemory,
        pages: Pages,
        blocks: NDArray[np.int64],
        tokens: range,
        *,
        storing: bool,
    ) -> Self:
        """Each entry at its own position, as far as it lies in `tokens`."""
        width = chain.width
        chunk_size = chain.chunk_size
        stop = min(tokens.stop, chain.tokens)
        entries: list[list[tuple[Slot, Place]]] = [[] for _ in range(width)]
        for entry, slot in slots.items():
            first = entry // width * chunk_size
            end = first + chunk_size
            if tokens.start <= first and end <= stop:  # as for all but the first and the last
                place = first, chunk_size, first, end
            else:
                end = min(end, chain.tokens)
                place = first, end - first, max(first, tokens.start), min(end, stop)
            if pages.opaque:
                place = pages.rows(place[0]), pages.rows(place[1]), pages.rows(place[2]), pages.rows(place[3])
            entries[entry % width].append((slot, place))
        return cls(chain.model, entries, arena, pages, blocks, storing=storing)

    def plans_for(self, layers: Sequence[int]) -> list[KindPlan]:
        """Return the plan of each kind that has some of `layers`, cut down to those."""
        plans = (plan.only(set(layers)) for plan in self.kinds)
        return [plan for plan in plans if plan.layers]


def parts_of(pages: Pages, kind: LayerKind) -> int:
    """A bitmap of the parts of an entry that these pages hold."""
    held = set(pages.layers)
    layers = sum(1 << at for at, layer in enumerate(kind.layers) if layer in held)
    return sum(layers << (head * len(kind.layers)) for head in range(pages.first_head, pages.first_head + pages.heads))


def part_addresses(
    slots: Sequence[Slot], arena: SharedMemory, storing: bool, wanted: NDArray[np.int64]
) -> NDArray[np.int64]:
    """[slot, part]: the addresses of the parts numbered `wanted`, of which the last is the highest.

    When storing, a part that was not granted gets 0.
    """
    extents = np.array([number for slot in slots for number in slot.extents], np.int64)
    shapes = _as_table([(len(slot.extents), slot.part_bytes) for slot in slots], 2)
    parts = slots[0].parts
    granted = b"".join(slot.granted for slot in slots) if storing else b""
    all_alike = all(slot.parts == parts for slot in slots) and wanted[-1] < parts
    if not all_alike or (storing and len(granted) != len(slots) * -(-parts // 8)):
        raise CacheFault("protocol", "the daemon's slots do not have the parts that were asked for")
    addresses = np.empty((len(slots), len(wanted)), np.int64)
    offsets = np.empty(parts, np.int64)
    bitmaps = np.frombuffer(granted, np.uint8)
    if not _fill_addresses(extents, shapes, bitmaps, wanted, arena.address, arena.size, offsets, addresses):
        raise CacheFault("protocol", "the daemon's extents do not add up to its entries, or lie outside its arena")
    return addresses


def _as_table(rows: Sequence[Sequence[int]], columns: int) -> NDArray[np.int64]:
    """`np.array(rows)`, in a third of the time."""
    return np.fromiter(itertools.chain.from_iterable(rows), np.int64, len(rows) * columns).reshape(-1, columns)


def compile_addressing() -> None:
    """Compile `part_addresses` now, so that no request waits for that."""
    row = np.zeros(0, np.int64)
    table = np.zeros((0, 2), np.int64)
    _fill_addresses(row, table, np.frombuffer(b"", np.uint8), row, 0, 0, row, table)


@compiled_with_gil
def _fill_addresses(
    extents: Any, shapes: Any, granted: Any, wanted: Any, arena: int, arena_bytes: int, offsets: Any, addresses: Any
) -> bool:
    """Fill `addresses`, or return False if a slot is not sound. `offsets` is room for those of one slot's parts."""
    first = 0
    bitmap_bytes = (len(offsets) + 7) // 8
    for slot in range(len(shapes)):
        end = first + shapes[slot, 0]
        part_bytes = shapes[slot, 1]
        part = 0
        for extent in range(first, end - 1, 2):
            offset = extents[extent]
            count = extents[extent + 1]
            fits = 0 <= count <= len(offsets) - part and 0 <= offset <= arena_bytes - count * part_bytes
            if not (fits and 0 < part_bytes <= arena_bytes):
                return False
            for number in range(count):
                offsets[part + number] = offset + number * part_bytes
            part += count
        if part != len(offsets):
            return False
        for column in range(len(wanted)):
            part = wanted[column]
            is_granted = not len(granted) or granted[slot * bitmap_bytes + (part >> 3)] >> (part & 7) & 1
            addresses[slot, column] = arena + offsets[part] if is_granted else 0
        first = end
    return True
