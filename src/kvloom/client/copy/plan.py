"""`CopyPlan`: what one copy moves, as the addresses of parts in the arena and their positions in the prompt.

The copy kernels check nothing. So the slots that the daemon sends are checked here, before they become addresses.
"""

import itertools
import os
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from kvloom.client.pages import Pages
from kvloom.client.rpc import CacheFault
from kvloom.core.jit import compiled_with_gil
from kvloom.core.keys import KeyChain
from kvloom.core.model import LayerKind, Model
from kvloom.core.protocol import Slot
from kvloom.core.shared_memory import SharedMemory

# Where an entry lies in the prompt: its first position, its length in tokens, and the start and the stop of the
# positions that are copied. It is a plain tuple, because a copy makes one for every entry.
EntrySpan = tuple[int, int, int, int]
SPAN_COLUMNS = 4


@dataclass(frozen=True, slots=True)
class KindPlan:
    """A copy's entries of one kind of layer, as the arrays that the kernels take."""

    layers: list[int]
    parts: NDArray[np.int64]  # [entry, layer, head]: each part's address, or 0 for one that a store must not write
    spans: NDArray[np.int64]  # [entry, 4]: each entry's `EntrySpan`

    @property
    def num_tokens(self) -> int:
        """The tokens that are copied, over all entries."""
        starts = self.spans[:, 2]
        stops = self.spans[:, 3]
        return int((stops - starts).sum())

    def for_layers(self, layers: Container[int]) -> "KindPlan":
        """Return the plan for those of its layers that are among `layers`."""
        indices = [index for index, layer in enumerate(self.layers) if layer in layers]
        if len(indices) == len(self.layers):
            return self
        return KindPlan([self.layers[index] for index in indices], self.parts.take(indices, axis=1), self.spans)


class CopyPlan:
    """A load or a store of some tokens of some entries, between their slots and the pages."""

    def __init__(
        self,
        model: Model,
        entries_by_kind: Sequence[Sequence[tuple[Slot, EntrySpan]]],
        arena: SharedMemory,
        pages: Pages,
        blocks: NDArray[np.int64],
        *,
        storing: bool,
    ) -> None:
        self.pages = pages
        self.blocks = np.atleast_2d(blocks)  # [group, block]
        self.storing = storing
        self.arena = arena  # the reference keeps it mapped
        self.pid = os.getpid()  # of the process whose lease covers the slots
        self.kinds: list[KindPlan] = []

        heads = range(pages.first_head, pages.first_head + pages.num_heads)
        for kind, entries in zip(model.kinds, entries_by_kind, strict=True):
            layer_indices = _indices_of_local_layers(pages, kind)
            if not entries or not layer_indices:
                continue
            slots, spans = zip(*entries, strict=True)
            part_numbers = [head * len(kind.layers) + index for index in layer_indices for head in heads]
            addresses = part_addresses(slots, arena, storing, wanted=np.array(part_numbers, np.int64))
            kind_plan = KindPlan(
                layers=[kind.layers[index] for index in layer_indices],
                parts=addresses.reshape(len(slots), len(layer_indices), len(heads)),
                spans=_as_table(spans, SPAN_COLUMNS),
            )
            self.kinds.append(kind_plan)

    @classmethod
    def for_chain(
        cls,
        chain: KeyChain,
        slots: dict[int, Slot],
        arena: SharedMemory,
        pages: Pages,
        blocks: NDArray[np.int64],
        tokens: range,
        *,
        storing: bool,
    ) -> Self:
        """Return the plan that copies each of the chain's entries in `slots` at its own position, within `tokens`."""
        num_kinds = chain.entries_per_chunk
        chunk_size = chain.chunk_size
        stop = min(tokens.stop, chain.num_tokens)
        entries_by_kind: list[list[tuple[Slot, EntrySpan]]] = [[] for _ in range(num_kinds)]
        for entry, slot in slots.items():
            chunk_start = entry // num_kinds * chunk_size
            chunk_end = chunk_start + chunk_size
            if tokens.start <= chunk_start and chunk_end <= stop:  # a shortcut for all chunks but the two at the ends
                span = (chunk_start, chunk_size, chunk_start, chunk_end)
            else:
                chunk_end = min(chunk_end, chain.num_tokens)
                span = (chunk_start, chunk_end - chunk_start, max(chunk_start, tokens.start), min(chunk_end, stop))
            if pages.is_opaque:
                span = (
                    pages.rows_for_tokens(span[0]),
                    pages.rows_for_tokens(span[1]),
                    pages.rows_for_tokens(span[2]),
                    pages.rows_for_tokens(span[3]),
                )
            entries_by_kind[entry % num_kinds].append((slot, span))
        return cls(chain.model, entries_by_kind, arena, pages, blocks, storing=storing)

    def kinds_for(self, layers: Iterable[int]) -> list[KindPlan]:
        """Return the plan of each kind that has some of `layers`, cut down to those."""
        wanted = set(layers)
        kinds = [kind.for_layers(wanted) for kind in self.kinds]
        return [kind for kind in kinds if kind.layers]


def bitmap_of_parts(pages: Pages, kind: LayerKind) -> int:
    """Return a bitmap of the parts that these pages have of an entry of this kind."""
    layer_bits = sum(1 << index for index in _indices_of_local_layers(pages, kind))
    heads = range(pages.first_head, pages.first_head + pages.num_heads)
    return sum(layer_bits << (head * len(kind.layers)) for head in heads)


def part_addresses(
    slots: Sequence[Slot], arena: SharedMemory, storing: bool, wanted: NDArray[np.int64]
) -> NDArray[np.int64]:
    """Return the addresses of the parts numbered `wanted` in each slot, as an array of [slot, wanted part].

    The last number in `wanted` must be the highest. In a store, a part that the daemon has not granted gets 0. Slots
    that are not sound raise a `CacheFault`.
    """
    num_parts = slots[0].parts
    granted = b"".join(slot.granted for slot in slots) if storing else b""
    bitmap_bytes = -(-num_parts // 8)
    have_wanted_parts = all(slot.parts == num_parts for slot in slots) and wanted[-1] < num_parts
    have_whole_bitmaps = not storing or len(granted) == len(slots) * bitmap_bytes
    if not (have_wanted_parts and have_whole_bitmaps):
        raise CacheFault("protocol", "the daemon's slots do not have the parts that were asked for")

    extents = np.array([number for slot in slots for number in slot.extents], np.int64)
    slot_sizes = _as_table([(len(slot.extents), slot.part_bytes) for slot in slots], 2)
    bitmaps = np.frombuffer(granted, np.uint8)
    part_offsets = np.empty(num_parts, np.int64)
    addresses = np.empty((len(slots), len(wanted)), np.int64)
    if not _fill_addresses(extents, slot_sizes, bitmaps, wanted, arena.address, arena.size, part_offsets, addresses):
        raise CacheFault("protocol", "the daemon's extents do not add up to its entries, or lie outside its arena")
    return addresses


def compile_part_addresses() -> None:
    """Compile the kernel of `part_addresses`, by running it on no slots."""
    row = np.zeros(0, np.int64)
    table = np.zeros((0, 2), np.int64)
    _fill_addresses(row, table, np.frombuffer(b"", np.uint8), row, 0, 0, row, table)


def _indices_of_local_layers(pages: Pages, kind: LayerKind) -> list[int]:
    """Return the indices in `kind.layers` of the layers that these pages have."""
    local_layers = set(pages.layers)
    return [index for index, layer in enumerate(kind.layers) if layer in local_layers]


def _as_table(rows: Sequence[Sequence[int]], num_columns: int) -> NDArray[np.int64]:
    """Return `np.array(rows)`, in a third of the time."""
    numbers = np.fromiter(itertools.chain.from_iterable(rows), np.int64, len(rows) * num_columns)
    return numbers.reshape(-1, num_columns)


@compiled_with_gil
def _fill_addresses(
    extents: NDArray[np.int64],
    slot_sizes: NDArray[np.int64],
    granted: NDArray[np.uint8],
    wanted: NDArray[np.int64],
    arena_address: int,
    arena_bytes: int,
    part_offsets: NDArray[np.int64],
    addresses: NDArray[np.int64],
) -> bool:
    """Fill `addresses`. Return False if a slot's extents lie outside the arena, or do not add up to its parts.

    extents: those of all slots, one after the other. Each is two numbers: an offset in the arena, and a count of parts.
    slot_sizes: [slot, 2], how many numbers the slot has in `extents`, and the bytes of one of its parts
    granted: the bitmaps of all slots, one after the other, or empty for a load
    part_offsets: scratch memory for the offsets of one slot's parts
    """
    num_parts = len(part_offsets)
    bitmap_bytes = (num_parts + 7) // 8
    extents_start = 0
    for slot in range(len(slot_sizes)):
        extents_end = extents_start + slot_sizes[slot, 0]
        part_bytes = slot_sizes[slot, 1]

        part = 0
        for extent in range(extents_start, extents_end - 1, 2):
            offset = extents[extent]
            count = extents[extent + 1]
            fits = 0 <= count <= num_parts - part and 0 <= offset <= arena_bytes - count * part_bytes
            if not (fits and 0 < part_bytes <= arena_bytes):
                return False
            for index in range(count):
                part_offsets[part + index] = offset + index * part_bytes
            part += count
        if part != num_parts:
            return False

        for column in range(len(wanted)):
            part = wanted[column]
            is_granted = not len(granted) or granted[slot * bitmap_bytes + (part >> 3)] >> (part & 7) & 1
            addresses[slot, column] = arena_address + part_offsets[part] if is_granted else 0
        extents_start = extents_end
    return True
