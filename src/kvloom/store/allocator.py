"""Space in the arena.

An entry consists of equal parts (one head of one layer) that need not lie together. Each run of adjacent parts is an
extent, and costs a GPU one DMA. If entries took whatever holes there are, models of different shapes would cut the
arena ever finer. So the index evicts until an entry fits in `MAX_EXTENTS` holes, which lets small holes join their
neighbours. It gives that up once `SPARE_SHARE` of the arena is free, so scattered small entries cannot cost more.
"""

import bisect
from collections.abc import Iterator

ALIGNMENT = 64  # a cache line, which streaming stores write whole
MAX_EXTENTS = 4
SPARE_SHARE = 1 / 32

Extents = tuple[int, ...]  # an offset and a count of parts, then the next offset and count


class Allocator:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity - capacity % ALIGNMENT
        self.used = 0
        self._holes: list[tuple[int, int]] = []  # (size, offset), sorted
        self._size_at: dict[int, int] = {}
        self._ending_at: dict[int, int] = {}
        self._add(0, self.capacity)

    def would_fragment(self, parts: int, part_bytes: int) -> bool:
        """Whether the parts need more than `MAX_EXTENTS` holes while the arena is nearly full."""
        if self.capacity - self.used >= parts * part_bytes + SPARE_SHARE * self.capacity:
            return False
        return sum(size // part_bytes for size, _ in self._holes[-MAX_EXTENTS:]) < parts

    def allocate(self, parts: int, part_bytes: int) -> Extents | None:
        """The tightest hole that takes all the parts, or else the largest holes."""
        if self.used + parts * part_bytes > self.capacity:
            return None
        extents: list[int] = []
        unused = len(self._holes)
        while parts:
            fit = bisect.bisect_left(self._holes, (parts * part_bytes, 0), hi=unused)
            if not unused or self._holes[unused - 1][0] < part_bytes:
                return None
            unused -= 1
            size, offset = self._holes[min(fit, unused)]
            count = min(parts, size // part_bytes)
            extents += offset, count
            parts -= count
        for offset, length in spans(tuple(extents), part_bytes):
            taken = _aligned(length)
            self._add(offset + taken, self._remove(offset) - taken)
            self.used += taken
        return tuple(extents)

    def free(self, extents: Extents, part_bytes: int) -> None:
        for offset, length in spans(extents, part_bytes):
            size = _aligned(length)
            self.used -= size
            if offset + size in self._size_at:
                size += self._remove(offset + size)
            if offset in self._ending_at:
                offset = self._ending_at[offset]
                size += self._remove(offset)
            self._add(offset, size)

    def _add(self, offset: int, size: int) -> None:
        if size:
            bisect.insort(self._holes, (size, offset))
            self._size_at[offset] = size
            self._ending_at[offset + size] = offset

    def _remove(self, offset: int) -> int:
        size = self._size_at.pop(offset)
        del self._ending_at[offset + size]
        del self._holes[bisect.bisect_left(self._holes, (size, offset))]
        return size


def spans(extents: Extents, part_bytes: int) -> Iterator[tuple[int, int]]:
    """Each extent's offset and length in bytes."""
    for offset, count in zip(extents[::2], extents[1::2], strict=True):
        yield offset, count * part_bytes


def _aligned(length: int) -> int:
    return length + -length % ALIGNMENT
