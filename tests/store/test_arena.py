import random

from kvloom.store.arena import Allocator, spans


def test_mixed_sizes_never_overlap_and_freeing_all_leaves_one_hole():
    arena, held, dice = Allocator(1 << 20), [], random.Random(0)
    for _ in range(3000):
        parts, part_bytes = dice.randint(1, 40), dice.choice([40, 64, 1000, 4096])
        while (extents := arena.allocate(parts, part_bytes)) is None:
            arena.free(*held.pop(dice.randrange(len(held))))
        assert sum(extents[1::2]) == parts
        held.append((extents, part_bytes))
        taken = sorted(span for entry in held for span in spans(*entry))
        starts = [offset for offset, _ in taken[1:]] + [arena.capacity]
        assert all(offset + length <= start for (offset, length), start in zip(taken, starts, strict=True))
    for entry in held:
        arena.free(*entry)
    assert arena.allocate(1, 1 << 20) == (0, 1)


def test_a_large_entry_fits_in_the_scattered_holes_of_small_ones():
    arena = Allocator(256 * 4096)
    small = [arena.allocate(4, 1024) for _ in range(256)]
    for extents in small[::2]:
        arena.free(extents, 1024)
    assert arena.allocate(128, 4096) is not None
    assert arena.used == arena.capacity
