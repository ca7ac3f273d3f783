import dataclasses

from support import CHUNK, ENTRY, MODEL, Engine, hit, prompt, wait_until


def test_a_chain_loses_its_tail_first(open_cache, engine):
    cache = open_cache(memory=6 * ENTRY)
    engine.store(cache, prompt(6 * CHUNK))
    engine.store(cache, prompt(2 * CHUNK, seed=1))
    assert engine.load(cache, prompt(6 * CHUNK)) == 4 * CHUNK
    assert cache.stats()["evictions"] == 2


def test_a_lookup_keeps_the_whole_chain_young_even_what_the_engine_holds(open_cache, engine):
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


def test_a_pin_holds_until_its_block_ends_and_a_store_does_not_wait_for_it(open_cache, engine):
    cache, pinned, other = open_cache(memory=2 * ENTRY), prompt(2 * CHUNK), prompt(2 * CHUNK, seed=1)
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
    cache, first, other = open_cache(memory=ENTRY, pin_timeout=0.05), prompt(CHUNK), prompt(CHUNK, seed=1)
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
        assert turn < 40 or cache.stats()["memory_bytes"] > 0.8 * 40 * ENTRY
