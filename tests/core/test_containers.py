import random
import sys

from kvloom.core import containers
from kvloom.core.containers import MAX_INTERNED_NAMES, PackedQueue, PackedSet, ShardedDict, intern_name


def test_a_sharded_dict_may_change_while_it_is_iterated():
    squares = ShardedDict()
    squares.update((number, number**2) for number in range(2000))
    seen = []
    for number in squares:
        seen.append(number)
        if number % 2:
            del squares[number]
        squares[-1] = 1
    assert sorted(set(seen) - {-1}) == [*range(2000)]
    assert (len(squares), squares[4], squares.get(5), 5 in squares) == (1001, 16, None, False)


def test_equal_names_share_one_string_which_is_let_go_in_the_end():
    name = "tenant".upper()
    num_references = sys.getrefcount(name)
    assert intern_name(name) is intern_name("tenant".upper()) is name
    assert sys.getrefcount(name) > num_references
    for number in range(MAX_INTERNED_NAMES):
        intern_name(f"tenant {number}")
    assert sys.getrefcount(name) == num_references


def test_a_packed_set_behaves_as_a_set(monkeypatch):
    monkeypatch.setattr(containers, "NUM_PACKED_SHARDS", 2)
    rng = random.Random(0)
    packed = PackedSet()
    plain = set()
    for _ in range(5000):
        member = bytes(rng.choices(b"ab", k=rng.randint(1, 6)))  # so that it often lies across two others
        assert (member in packed) == (member in plain)
        method = rng.choice(["add", "discard"])
        getattr(packed, method)(member)
        getattr(plain, method)(member)
        assert len(packed) == len(plain)
    assert sorted(packed) == sorted(plain) != []


def test_a_packed_set_may_change_while_it_is_iterated():
    members = [number.to_bytes(4) for number in range(10_000)]
    packed = PackedSet()
    packed |= set(members)
    seen = []
    for member in packed:
        seen.append(member)
        packed.discard(member)
    assert (sorted(seen), len(packed)) == (members, 0)


def test_a_packed_queue_keeps_its_order():
    queue = PackedQueue(list[tuple[bytes, int]], batch_size=4)
    items = [(bytes(number), number) for number in range(11)]
    for item in items[:9]:
        queue.append(item)
    assert (len(queue), queue.take_batch()) == (9, items[:4])
    for item in items[9:]:
        queue.append(item)
    assert [queue.take_batch() for _ in range(3)] == [items[4:8], items[8:], []]
    assert not queue
