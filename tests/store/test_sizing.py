"""The daemon's estimates for other sizes, against what caches of those sizes really hit."""

import itertools
import random
import tracemalloc
from hashlib import sha256
from types import SimpleNamespace
from unittest import mock

import pytest

from kvloom import Admin
from kvloom.cli.simulate.replay import PART_BYTES_PER_TOKEN, PARTS_PER_ENTRY, make_header
from kvloom.core import protocol
from kvloom.daemon.requests import RequestLog
from kvloom.store import sizing
from kvloom.store.sizing import SCALES
from kvloom.store.store import Store

from support import CHUNK, ENTRY, RECORD, hit, prompt

MAX_ERROR = 0.03
SMALL_ENTRY = PARTS_PER_ENTRY * PART_BYTES_PER_TOKEN  # bytes


def chats(num_requests, num_chats, chunks_per_turn):
    """Yield the name and the chunks of each request. A chat ends after six turns, and another takes its place."""
    rng = random.Random(0)
    names = itertools.count()
    active = [(next(names), rng.randint(1, 6)) for _ in range(num_chats)]
    for _ in range(num_requests):
        place = rng.randrange(num_chats)
        name, turn = active[place]
        yield name, turn * chunks_per_turn
        active[place] = (name, turn + 1) if turn < 6 else (next(names), 1)


def estimates(traffic):
    return [point["hit_tokens"] / traffic["prompt_tokens"] for point in traffic["size_curve"]]


def real_rate(traffic):
    return sum(traffic["exact_tokens"].values()) / traffic["prompt_tokens"]


def largest_error(estimated, real):
    return max(abs(estimate - rate) for estimate, rate in zip(estimated, real, strict=True))


class Node:
    """A daemon's store and log of requests, with no socket. Each entry has one token."""

    def __init__(self, cleanup, num_entries, eviction="adaptive"):
        self.store = Store(int(num_entries * SMALL_ENTRY), None, [], "", eviction)
        cleanup.callback(self.store.close)
        self.log = RequestLog(self.store, eviction)
        self._rng = random.Random(0)

    def serve(self, name, num_chunks, *, engine_chunks=0, answer_chunks=0):
        index = self.store.index
        keys = [sha256(b"%d %d" % (name, chunk)).digest() for chunk in range(num_chunks)]
        stored = keys + [self._rng.randbytes(32) for _ in range(answer_chunks)]
        num_hits = len(list(itertools.takewhile(index.entries.__contains__, keys[engine_chunks:])))
        index.record_request(keys, engine_chunks + num_hits)
        report = protocol.RequestReport(0, "", num_chunks, engine_chunks, {"memory": num_hits}, keys=keys)
        with mock.patch.object(sizing, "time", SimpleNamespace(monotonic=float)):  # no real time passes, as above
            self.log.record_request(report)
        index.pin(stored)
        for key in stored:
            if key not in index.entries and (entry := index.allocate(make_header(key, 1))):
                index.publish(entry)
                index.release(entry)
        index.unpin(stored)
        index.touch(stored)


def test_real_daemons_of_each_size_hit_what_one_of_them_estimates(open_cache, engine):
    def run(scale):
        cache = open_cache(memory=int(scale * 32 * ENTRY))
        for name, num_chunks in chats(150, num_chats=20, chunks_per_turn=1):
            request = prompt(num_chunks * CHUNK, name)
            cache.store(request, engine.pages, engine.blocks, skip=hit(cache, request))
        return cache.stats()["traffic"]

    runs = {scale: run(scale) for scale in SCALES}
    real = [real_rate(runs[scale]) for scale in SCALES]
    assert largest_error(estimates(runs[1]), real) < MAX_ERROR
    assert largest_error(estimates(runs[2]), real) > 3 * MAX_ERROR


@pytest.mark.parametrize(("prompt_chunks", "is_all_kept"), [(5, True), (20, False)])
def test_ram_adds_nothing_to_the_disk_for_prompts_that_are_larger(
    prompt_chunks, is_all_kept, open_cache, engine, tmp_path
):
    """RAM and disk have room for the 60 chunks together, and the disk alone has not."""
    cache = open_cache(memory=16 * ENTRY, disk=tmp_path / "a", disk_size=52 * RECORD, eviction="lru")
    half = open_cache(memory=8 * ENTRY, disk=tmp_path / "b", disk_size=26 * RECORD, eviction="lru")
    requests = [prompt(prompt_chunks * CHUNK, seed) for seed in range(60 // prompt_chunks)]
    for each in (cache, half):
        engine.store(each, prompt(CHUNK, seed=100))  # which shows the curve an entry's size
        for request in requests:
            hit(each, request)
            engine.store(each, request)
            assert is_all_kept or each.flush()
        hit(each, requests[0])
    real = real_rate(cache.stats()["traffic"])
    assert estimates(half.stats()["traffic"])[2] == pytest.approx(real, abs=MAX_ERROR)
    assert (hit(cache, requests[0]) == len(requests[0])) == is_all_kept


@pytest.mark.parametrize("eviction", ["adaptive", "lru"])
def test_a_sample_of_the_keys_is_enough(cleanup, eviction):
    def run(scale):
        node = Node(cleanup, scale * 1024, eviction)
        for name, num_chunks in chats(700, num_chats=60, chunks_per_turn=8):
            node.serve(name, num_chunks)
        return node.log.stats()

    runs = {scale: run(scale) for scale in SCALES}
    real = [real_rate(runs[scale]) for scale in SCALES]
    assert largest_error(estimates(runs[1]), real) < MAX_ERROR
    assert largest_error(estimates(runs[2]), real) > 3 * MAX_ERROR


def loop(node, num_prompts, **options):
    """Send so many prompts of two chunks four times over. Return the estimates."""
    for name in list(range(num_prompts)) * 4:
        node.serve(name, 2, **options)
    return estimates(node.log.stats())


def test_what_the_engine_hits_counts_for_no_size(cleanup):
    assert loop(Node(cleanup, 16, "lru"), 12) == [0, 0, 0.75, 0.75]
    assert loop(Node(cleanup, 16, "lru"), 12, engine_chunks=1) == [0, 0, 0.375, 0.375]


def test_answers_take_room_at_each_size(cleanup):
    assert loop(Node(cleanup, 16, "lru"), 12, answer_chunks=2) == [0, 0, 0, 0.75]


@pytest.mark.parametrize(("serves_others", "at_twice"), [(False, 0.75), (True, 0)])
def test_an_engines_pool_adds_to_each_size_unless_ram_must_keep_copies(cleanup, serves_others, at_twice):
    node = Node(cleanup, 16, "lru")
    node.store.pools.update("engine", protocol.PoolUpdate(0, "", 16 * SMALL_ENTRY, serves_others, True, [], []))
    assert loop(node, 20) == [0, 0, at_twice, 0.75]


def test_no_size_mends_a_miss_after_a_clear_or_under_another_salt(open_cache, engine):
    def hits_at_four_times(*, clear=False, salt="a"):
        cache = open_cache(memory=4 * ENTRY, eviction="lru")
        for seed in range(2):
            hit(cache, prompt(4 * CHUNK, seed, salt="a"))
            engine.store(cache, prompt(4 * CHUNK, seed, salt="a"))
            if clear:
                cache.flush()
                Admin(cache.address).clear(salt="a")
        assert hit(cache, prompt(4 * CHUNK, salt=salt)) == 0
        return cache.stats()["traffic"]["size_curve"][-1]["hit_tokens"]

    assert hits_at_four_times() == 4 * CHUNK
    assert hits_at_four_times(clear=True) == hits_at_four_times(salt="b") == 0


def test_its_counters_never_fall(cleanup):
    node = Node(cleanup, 1024)
    readings = []
    for name, num_chunks in chats(200, num_chats=30, chunks_per_turn=8):
        node.serve(name, num_chunks)
        readings.append([point["hit_tokens"] for point in node.log.stats()["size_curve"]])
    for counter in map(list, zip(*readings, strict=True)):
        assert counter == sorted(counter)
        assert counter[-1]


def test_it_takes_a_few_mib_beside_a_large_cache_that_has_filled_many_times(cleanup):
    node = Node(cleanup, 60_000)
    node.serve(0, 1)
    curve = sizing.SizeCurve(node.store, "adaptive")
    node.serve(1, 1)
    rng = random.Random(0)
    tracemalloc.start()
    cleanup.callback(tracemalloc.stop)
    for _ in range(40):  # keys that are all in the sample stand for a hundred times as many
        keys = [b"\0" + rng.randbytes(31) for _ in range(sizing.MAX_SAMPLED_KEYS)]
        curve.record_request(protocol.RequestReport(0, "", len(keys), keys=keys), may_gain=True)
    num_bytes, _ = tracemalloc.get_traced_memory()
    assert 1 << 20 < num_bytes < 6 << 20
