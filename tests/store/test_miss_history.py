"""The history of misses keeps its promised number of items, and no more than its bound."""

import gc
import sys

from kvloom.core.record import Header
from kvloom.store import miss_history
from kvloom.store.miss_history import MissHistory

MAX_ITEMS = 400


def key_of(number):
    return number.to_bytes(32, "little")


def store_and_evict(history, numbers):
    """Record a prompt of one entry, from a tenant of its own, for each number."""
    for number in numbers:
        signature = f"a{number}:b{number}:::::"
        header = Header(
            key_of(number), key_of(number + 10**9), 0, 32, "model", f"t{number}", 1, 1, 1, signature=signature
        )
        history.record_insert(header)
        history.record_removal(header.key, "evicted")


def test_it_remembers_the_latest_items_and_then_stops_growing(monkeypatch):
    monkeypatch.setattr(miss_history, "MAX_ITEMS", MAX_ITEMS)
    history = MissHistory()

    def count_new_objects(numbers):
        """Return how many more objects there are afterwards: in all, and of those that the collector visits."""
        gc.collect()
        num_blocks = sys.getallocatedblocks()
        num_tracked = len(gc.get_objects())
        store_and_evict(history, numbers)
        gc.collect()
        return sys.getallocatedblocks() - num_blocks, len(gc.get_objects()) - num_tracked

    num_blocks, num_tracked = count_new_objects(range(1000))
    assert num_blocks > 2 * MAX_ITEMS
    assert num_tracked < MAX_ITEMS // 4
    num_blocks, _ = count_new_objects(range(1000, 5000))
    assert num_blocks < MAX_ITEMS // 4

    assert {history.removal_reason(key_of(number)) for number in range(5000 - MAX_ITEMS, 5000)} == {"evicted"}
    assert history.removal_reason(key_of(5000 - 2 * MAX_ITEMS)) is None


def test_a_cleared_prompt_is_forgotten_however_old_it_is(monkeypatch):
    monkeypatch.setattr(miss_history, "MAX_ITEMS", MAX_ITEMS)
    history = MissHistory()
    store_and_evict(history, range(200))
    history.forget_prompts(lambda key, prompt: int(prompt.tenant[1:]) % 2)
    for digest in "ab":
        assert [number for number in range(200) if history.prompts_with(f"{digest}{number}")] == [*range(0, 200, 2)]
