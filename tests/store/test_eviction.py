"""What RAM evicts and what it must keep, and the eviction policies on their own."""

import dataclasses
import itertools
import random
import sys

import pytest

from kvloom.config import load_settings
from kvloom.store import adaptive, eviction
from kvloom.store.eviction import LruPolicy, make_policy

from support import CHUNK, ENTRY, MODEL, Engine, hit, prompt, wait_until


def test_a_chain_loses_its_tail_first(open_cache, engine):
    cache = open_cache(memory=6 * ENTRY)
    engine.store(cache, prompt(6 * CHUNK))
    engine.store(cache, prompt(2 * CHUNK, seed=1))
    assert engine.load(cache, prompt(6 * CHUNK)) == 4 * CHUNK
    assert cache.stats()["evictions"] == 2


def test_a_lookup_keeps_the_whole_chain_young_even_what_the_engine_has(open_cache, engine):
    cache = open_cache(memory=4 * ENTRY)
    old, young, new = (prompt(2 * CHUNK, seed) for seed in range(3))
    engine.store(cache, old)
    engine.store(cache, young)
    hit(cache, old, skip=2 * CHUNK)
    engine.store(cache, new)
    assert (hit(cache, old), hit(cache, young)) == (2 * CHUNK, 0)


def test_a_store_takes_what_fits_and_never_evicts_its_own_head(open_cache, engine):
    cache = open_cache(memory=3 * ENTRY)
    assert engine.store(cache, prompt(10 * CHUNK)) == engine.load(cache, prompt(10 * CHUNK)) == 3 * CHUNK
    assert cache.stats()["unstored_entries"] == 7


def test_a_pin_lasts_until_its_block_ends_and_a_store_does_not_wait_for_it(open_cache, engine):
    cache = open_cache(memory=2 * ENTRY)
    pinned = prompt(2 * CHUNK)
    other = prompt(2 * CHUNK, seed=1)
    engine.store(cache, pinned)
    with cache.lookup(pinned):
        assert engine.store(cache, other) == 0
        assert engine.load(cache, pinned) == 2 * CHUNK
    assert engine.store(cache, other) == 2 * CHUNK
    assert hit(cache, pinned) == 0


def test_a_lookup_pins_nothing_past_its_limit(open_cache, engine):
    cache = open_cache(memory=4 * ENTRY)
    engine.store(cache, prompt(4 * CHUNK))
    with cache.lookup(prompt(4 * CHUNK), limit=CHUNK):
        assert engine.store(cache, prompt(4 * CHUNK, seed=1)) == 3 * CHUNK


def test_a_forgotten_pin_expires_but_a_copys_lease_never_does(open_cache, engine):
    cache = open_cache(memory=ENTRY, pin_timeout=0.05)
    first = prompt(CHUNK)
    other = prompt(CHUNK, seed=1)
    engine.store(cache, first)
    engine.wipe()
    layers = cache.retrieve_layers(first, engine.pages, engine.blocks)
    next(layers)
    wait_until(lambda: cache.stats()["expired_pins"])
    assert Engine().store(cache, other) == 0
    assert engine.check(first, list(layers)[-1].mask) == CHUNK
    with cache.lookup(first):
        wait_until(lambda: not cache.stats()["leases"])
        assert engine.store(cache, other) == CHUNK


def test_models_of_different_entry_sizes_keep_the_arena_full(open_cache):
    first = open_cache(memory=40 * ENTRY)
    shapes = [(1, 1, 8), (3, 4, 8), (5, 2, 24), (7, 4, 16)]
    models = [
        dataclasses.replace(MODEL, layers=n, kv_heads=h, head_dim=d, value_dim=d, windows=None) for n, h, d in shapes
    ]
    users = [(first.for_model(model), Engine(model, 4 * CHUNK)) for model in models]
    for turn in range(200):
        cache, engine = users[turn * 7 % 11 % 4]
        request = prompt((turn % 4 + 1) * CHUNK, turn)
        assert engine.store(cache, request) == engine.load(cache, request) == len(request)
        if turn >= 40:  # the arena has filled
            assert cache.stats()["memory_bytes"] > 0.8 * 40 * ENTRY


def test_the_default_policy_is_adaptive_and_lru_stays():
    assert isinstance(make_policy(load_settings({}).eviction), adaptive.AdaptivePolicy)
    assert isinstance(make_policy("lru"), LruPolicy)


def churn(policy, steps, seed):
    """Call a policy at random, with busy keys, clears, and chains that contradict each other. Yield after each step."""
    rng = random.Random(seed)
    cached = set()
    for _ in range(steps):
        name = rng.randrange(rng.choice((5, 50, 5000)))
        chain = [b"%d %d" % (name, n) for n in range(rng.randrange(6))]
        if rng.random() < 0.05:
            chain = rng.choices([*chain, b"0 0", b"1 1"], k=4)
        if rng.random() < 0.8:
            policy.record_request(chain, rng.randrange(len(chain) + 1))
        busy = set(rng.sample(sorted(cached), rng.choice((0, 0, len(cached) // 2, len(cached)))))
        for key in chain:
            if key not in cached and len(cached) == 40:
                victim = policy.victim(lambda key, busy=busy: key not in busy)
                assert victim in (cached - busy or {None})
                if victim is None:
                    break
                policy.discard(victim)
                cached.remove(victim)
            policy.add(key)
            cached.add(key)
        policy.touch(chain)
        cleared = []
        if rng.random() < 0.1:
            cleared = [*chain[:2], b"unknown"]
        elif rng.random() < 0.002:
            cleared = sorted(cached)
        for key in cleared:
            policy.discard(key)
            cached.discard(key)
        yield cached


@pytest.mark.parametrize("seed", range(3))
def test_a_victim_is_found_whenever_there_is_one_and_the_history_stays_bounded(seed, monkeypatch):
    monkeypatch.setattr(adaptive, "GHOSTS", 20)
    policy = adaptive.AdaptivePolicy()
    assert all(len(policy) <= 20 + 3 * 40 + 6 for _ in churn(policy, 4000, seed))


def test_an_eviction_looks_at_a_sample_and_not_at_the_whole_cache():
    policy = adaptive.AdaptivePolicy()
    entries = 10_000
    calls = itertools.count()
    for n in range(entries + 200):
        if n == entries:  # the cache is full, so count function calls from here on
            sys.setprofile(lambda *_: next(calls))
        key = b"%d" % n
        policy.record_request([key], 0)
        if n >= entries:
            policy.discard(policy.victim(lambda _: True))
        policy.add(key)
    sys.setprofile(None)
    assert next(calls) / 200 < entries / 5


def test_a_policy_that_is_dropped_frees_its_keys():
    policy = adaptive.AdaptivePolicy()
    key = bytes(range(32))
    before = sys.getrefcount(key)
    chain = [b"head", key, b"tail"]
    policy.record_request(chain, 0)
    for link in chain:
        policy.add(link)
    assert sys.getrefcount(key) > before + 1
    del policy, chain
    assert sys.getrefcount(key) == before


def test_lru_keeps_one_order_across_its_two_dicts(monkeypatch):
    monkeypatch.setattr(eviction, "MAX_OLDEST_KEYS", 3)
    rng = random.Random(0)
    keys = [bytes([number]) for number in range(12)]
    policy = LruPolicy()
    order = []  # oldest first
    for _ in range(3000):
        added, discarded, touched, *in_use = rng.sample(keys, rng.randint(3, len(keys)))
        policy.add(added)
        policy.discard(discarded)
        policy.touch([touched])
        order = [key for key in dict.fromkeys([*order, added]) if key != discarded]
        order.sort(key=touched.__eq__)
        passed_over = list(itertools.takewhile(in_use.__contains__, order))
        order = order[len(passed_over) :] + passed_over
        assert policy.victim(set(keys).difference(in_use).__contains__) == (None if order[0] in in_use else order[0])
