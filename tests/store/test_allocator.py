"""The arena's allocator: no overlap, and little fragmentation when models of different shapes share it."""

import itertools
import random
import statistics
from collections import Counter

import pytest

from kvloom.core.record import Header
from kvloom.store.allocator import Allocator, spans
from kvloom.store.index import Index

LLAMA_8B = {"heads": 8, "layers": 32, "part_bytes": 128 << 10}
DEEPSEEK_V3 = {"heads": 1, "layers": 61, "part_bytes": 288 << 10}
TINY = {"heads": 1, "layers": 1, "part_bytes": 128 << 10}
keys = (number.to_bytes(8) for number in itertools.count())


def add_entry(index, shape):
    entry = index.allocate(Header(next(keys), b"root", 0, 256, "model", "tenant", **shape))
    index.publish(entry)
    index.release(entry)
    return entry


def test_mixed_sizes_never_overlap_and_freeing_all_leaves_one_hole():
    arena = Allocator(1 << 20)
    allocations = []
    rng = random.Random(0)
    for _ in range(3000):
        parts = rng.randint(1, 40)
        part_bytes = rng.choice([40, 64, 1000, 4096])
        while (extents := arena.allocate(parts, part_bytes)) is None:
            arena.free(*allocations.pop(rng.randrange(len(allocations))))
        assert sum(extents[1::2]) == parts
        allocations.append((extents, part_bytes))
        taken = sorted(span for allocation in allocations for span in spans(*allocation))
        starts = [offset for offset, _ in taken[1:]] + [arena.capacity]
        assert all(offset + length <= start for (offset, length), start in zip(taken, starts, strict=True))
    for allocation in allocations:
        arena.free(*allocation)
    assert arena.allocate(1, 1 << 20) == (0, 1)


def test_a_large_entry_fits_in_the_scattered_holes_of_small_ones():
    arena = Allocator(256 * 4096)
    small = [arena.allocate(4, 1024) for _ in range(256)]
    for extents in small[::2]:
        arena.free(extents, 1024)
    assert arena.allocate(128, 4096) is not None
    assert arena.used == arena.capacity


@pytest.mark.parametrize("control", [False, True])
def test_entries_stay_in_few_extents_when_models_of_different_shapes_share_the_arena(monkeypatch, control):
    if control:  # with no spare room, the same load must fragment the arena
        monkeypatch.setattr("kvloom.store.allocator.SPARE_SHARE", 0)
    index = Index(8 << 30, Counter())
    rng = random.Random(0)
    for _ in range(2000):  # about 64 times the arena
        shape = rng.choice([LLAMA_8B, DEEPSEEK_V3])
        for _ in range(rng.randint(1, 20)):
            add_entry(index, shape)
        resident = list(index.entries)
        index.touch(resident[rng.randrange(len(resident)) :][:10])
    extents = statistics.mean(len(entry.extents) // 2 for entry in index.entries.values())
    if control:
        assert extents > 10
    else:
        assert extents <= 4
    assert index.allocator.used > 0.96 * index.allocator.capacity


def test_avoiding_fragments_frees_only_a_bounded_share_of_the_arena():
    index = Index(1 << 30, Counter())
    small = [add_entry(index, TINY).header.key for _ in range(8192)]
    index.touch(small[::2])  # so no two holes will be neighbours
    assert len(add_entry(index, LLAMA_8B).extents) // 2 == 256
    assert index.allocator.used == index.allocator.capacity * 31 // 32
