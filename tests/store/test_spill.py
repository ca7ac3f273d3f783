"""The sizes of RAM and the disk add up once both are full."""

import itertools
import math
import threading

import pytest

import kvloom
from kvloom.store import spill, store
from kvloom.store.tiers.disk import DiskTier

from support import CHUNK, ENTRY, RECORD, Engine, hit, prompt, wait_until

SIZE = 64  # entries in RAM, and records on the disk
REQUESTS = [prompt(2 * CHUNK, seed, salt=f"tenant {seed % 2}") for seed in range(100)]


@pytest.fixture
def open_full_size(open_cache, tmp_path):
    return lambda: open_cache(memory=SIZE * ENTRY, disk=tmp_path, disk_size=SIZE * RECORD, eviction="lru")


def fill(cache, engine, requests=REQUESTS):
    for request in requests:
        assert engine.store(cache, request) == len(request)


def cached_entries(cache):
    return sum(sum(cache.holds(cache.entry_keys(request))) for request in REQUESTS)


@pytest.mark.parametrize("is_flushed", [False, True])
@pytest.mark.parametrize("adds_up", [True, False])
def test_full_ram_and_a_full_disk_keep_the_sum_of_their_sizes(adds_up, is_flushed, open_full_size, engine, monkeypatch):
    if not adds_up:
        monkeypatch.setattr(store, "MIN_MEMORY_SHARE", math.inf)
    cache = open_full_size()
    for request in REQUESTS:
        fill(cache, engine, [request])
        assert not is_flushed or cache.flush()
    if not adds_up:
        cache.flush()
        assert cached_entries(cache) < 1.1 * SIZE
        return
    wait_until(lambda: cached_entries(cache) >= 0.9 * 2 * SIZE)
    assert [engine.load(cache, request) for request in REQUESTS[:-51:-1]] == [2 * CHUNK] * 50
    assert cache.stats()["disk_dropped_writes"] == 0


def test_a_load_makes_room_on_the_disk_with_its_own_records(open_full_size):
    engine = Engine(tokens=SIZE * CHUNK)
    cache = open_full_size()
    long = prompt(40 * CHUNK, seed=100)
    others = REQUESTS[:36]
    fill(cache, engine, [*REQUESTS[60:], long, *others])
    assert hit(cache, long, tiers=["memory"]) == 0
    assert engine.load(cache, long) == len(long)
    wait_until(lambda: sum(hit(cache, request) for request in others) >= 32 * 2 * CHUNK)


def test_a_prompt_that_fills_ram_is_stored_whole_and_stays_owed(open_full_size):
    engine = Engine(tokens=SIZE * CHUNK)
    cache = open_full_size()
    long = prompt((SIZE - 1) * CHUNK, seed=100)
    fill(cache, engine)
    engine.store(cache, long)
    wait_until(lambda: all(cache.holds(cache.entry_keys(long))))
    assert cache.stats()["owed_entries"] >= (1 - spill.FREE_SHARE) * SIZE


def test_each_entry_is_written_about_once(open_full_size, engine):
    cache = open_full_size()
    fill(cache, engine)
    assert cache.stats()["disk_writes"] <= 2 * len(REQUESTS)


def test_while_the_disk_has_room_every_store_is_written_at_once(open_cache, engine, tmp_path):
    cache = open_cache(memory=SIZE * ENTRY, disk=tmp_path, disk_size=4 * SIZE * RECORD)
    fill(cache, engine, REQUESTS[:40])
    wait_until(lambda: cache.stats()["disk_writes"] == 80)
    assert cache.stats()["owed_entries"] == 0


def test_a_clean_stop_writes_what_ram_owes(open_full_size, engine):
    with open_full_size() as cache:
        fill(cache, engine)
        cache.flush()
        fill(cache, engine, [prompt(8 * CHUNK, seed=100)])
        assert cache.stats()["owed_entries"] > 8
    successor = open_full_size()
    assert engine.load(successor, prompt(8 * CHUNK, seed=100)) == 8 * CHUNK
    assert sum(hit(successor, request) for request in REQUESTS[-30:]) >= 24 * 2 * CHUNK


def test_what_is_owed_and_then_cleared_never_reaches_the_disk(open_full_size, engine):
    with open_full_size() as cache:
        fill(cache, engine)
        assert not kvloom.Admin(cache.address).clear(salt="tenant 0")["failed"]
    successor = open_full_size()
    assert not any(hit(successor, request) for request in REQUESTS[::2])
    assert all(hit(successor, request) for request in REQUESTS[-19::2])


def test_a_prompt_larger_than_ram_is_cached_whole_on_a_full_disk(open_cache, engine, tmp_path):
    cache = open_cache(memory=16 * ENTRY, disk=tmp_path, disk_size=48 * RECORD)
    fill(cache, engine, REQUESTS[:40])
    assert cache.stats()["owed_entries"]
    long = prompt(32 * CHUNK, seed=100)
    engine.compute(long)
    for end in range(2 * CHUNK, len(long) + 1, 2 * CHUNK):
        cache.store(long.head(end), engine.pages, engine.blocks, skip=end - 2 * CHUNK)
    assert engine.load(cache, long) == len(long)


def test_a_disk_that_cannot_keep_up_is_owed_nothing_more(open_full_size, engine, monkeypatch, cleanup):
    cache = open_full_size()
    fill(cache, engine, REQUESTS[:70])
    assert cache.stats()["owed_entries"]
    write = DiskTier.write
    is_awake = threading.Event()
    monkeypatch.setattr(DiskTier, "write", lambda *args: is_awake.wait() and write(*args))
    cleanup.callback(is_awake.set)
    for request in REQUESTS[70:85]:
        assert engine.store(cache, request, max_wait=0) == engine.load(cache, request) == len(request)
    stats = cache.stats()
    assert stats["owed_entries"] == 0
    assert stats["disk_dropped_writes"] > spill.MAX_LOSSES


def test_nothing_is_owed_to_a_full_disk_that_another_daemon_shares(open_full_size, engine):
    cache = open_full_size()
    fill(cache, engine)
    assert cache.stats()["owed_entries"]
    other = open_full_size()
    seeds = itertools.count(len(REQUESTS))

    def store_and_owe_nothing():
        fill(cache, engine, [prompt(2 * CHUNK, next(seeds))])
        return not cache.stats()["owed_entries"]

    wait_until(store_and_owe_nothing)
    fill(cache, engine, [handed_off := prompt(2 * CHUNK, next(seeds))])
    wait_until(lambda: hit(other, handed_off) == 2 * CHUNK)
