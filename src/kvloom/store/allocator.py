"""Allocates space in the arena.

An entry consists of equal parts (one head of one layer) that need not lie together. Each run of adjacent parts is an
extent, and costs a GPU one DMA. If entries took whatever holes there are, models of different shapes would cut the
arena ever finer. So the index evicts until an entry fits in `MAX_EXTENTS` holes, which lets small holes join their
neighbours. It stops once `SPARE_SHARE` of the arena is free, so scattered small entries cannot cost more than that.
"""

import bisect
from collections.abc import Iterator, Sequence

ALIGNMENT = 64  # bytes in a cache line, which streaming stores write whole
PAGE_BYTES = 4096  # direct I/O needs addresses, offsets and lengths that are multiples of this
MIN_PAGE_ALIGNED_BYTES = 1 << 20
MAX_EXTENTS = 4
SPARE_SHARE = 1 / 32
PIECE_BYTES = 2 << 20  # small enough to be copied and hashed while it is in the CPU's cache

Extents = tuple[int, ...]  # an offset and a count of parts, then the next offset and count


class Allocator:
    """A best-fit allocator of offsets. It never touches the arena's bytes."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity - capacity % ALIGNMENT
        self.used = 0
        self._holes: list[tuple[int, int]] = []  # (size, offset), sorted
        self._hole_size_by_offset: dict[int, int] = {}
        self._hole_offset_by_end: dict[int, int] = {}
        self._add_hole(0, self.capacity)

    def would_fragment(self, parts: int, part_bytes: int) -> bool:
        """Return whether the parts need more than `MAX_EXTENTS` holes while the arena is nearly full."""
        if self.capacity - self.used >= parts * part_bytes + SPARE_SHARE * self.capacity:
            return False
        largest_holes = self._holes[-MAX_EXTENTS:]
        return sum(size // part_bytes for size, _ in largest_holes) < parts

    def allocate(self, parts: int, part_bytes: int) -> Extents | None:
        """Take the tightest hole that fits all parts, or else the largest holes. Return None if they do not fit."""
        if self.used + parts * part_bytes > self.capacity:
            return None
        extents: list[int] = []
        largest = len(self._holes) - 1  # of the holes that are not chosen yet
        while parts:
            if largest < 0 or self._holes[largest][0] < part_bytes:
                return None
            # This finds the largest hole if no smaller one fits all remaining parts.
            chosen = bisect.bisect_left(self._holes, (parts * part_bytes, 0), hi=largest)
            size, offset = self._holes[chosen]
            count = min(parts, size // part_bytes)
            extents += (offset, count)
            parts -= count
            largest -= 1
        for position in range(0, len(extents), 2):
            extents[position] = self._take(extents[position], _aligned(extents[position + 1] * part_bytes))
        return tuple(extents)

    def free(self, extents: Extents, part_bytes: int) -> None:
        """Give extents back, and join each with the holes beside it."""
        for offset, length in spans(extents, part_bytes):
            size = _aligned(length)
            self.used -= size
            if offset + size in self._hole_size_by_offset:
                size += self._remove_hole(offset + size)
            if offset in self._hole_offset_by_end:
                offset = self._hole_offset_by_end[offset]
                size += self._remove_hole(offset)
            self._add_hole(offset, size)

    def _take(self, hole_offset: int, size: int) -> int:
        """Take `size` bytes from the start of a hole, and return their offset.

        A large run of whole pages starts at a page if there is room for that, so that a disk can reach it directly.
        """
        spare = self._remove_hole(hole_offset) - size
        padding = -hole_offset % PAGE_BYTES
        if size < MIN_PAGE_ALIGNED_BYTES or size % PAGE_BYTES or padding > spare:
            padding = 0
        self._add_hole(hole_offset, padding)
        self._add_hole(hole_offset + padding + size, spare - padding)
        self.used += size
        return hole_offset + padding

    def _add_hole(self, offset: int, size: int) -> None:
        if size:
            bisect.insort(self._holes, (size, offset))
            self._hole_size_by_offset[offset] = size
            self._hole_offset_by_end[offset + size] = offset

    def _remove_hole(self, offset: int) -> int:
        """Remove the hole at `offset`, and return its size."""
        size = self._hole_size_by_offset.pop(offset)
        del self._hole_offset_by_end[offset + size]
        del self._holes[bisect.bisect_left(self._holes, (size, offset))]
        return size


def spans(extents: Extents, part_bytes: int) -> Iterator[tuple[int, int]]:
    """Yield each extent's offset and length in bytes."""
    for offset, count in zip(extents[::2], extents[1::2], strict=True):
        yield offset, count * part_bytes


def split_views(views: Sequence[memoryview], max_bytes: int = PIECE_BYTES) -> Iterator[memoryview]:
    """Yield the bytes of an entry's extents in pieces of at most `max_bytes`, without copying them."""
    for view in views:
        for start in range(0, len(view), max_bytes):
            yield view[start : start + max_bytes]


def _aligned(length: int) -> int:
    return length + -length % ALIGNMENT
