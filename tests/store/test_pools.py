"""Full RAM drops first what an engine's pool has cached, and takes it back in a late save."""

import time

import pytest

import kvloom
from kvloom.core import protocol

from support import BLOCK, CHUNK, ENTRY, MODEL, RECORD, Engine, hit, prompt, wait_until

LENGTH = 2 * CHUNK
OLD, CACHED, NEW, NEWER = (prompt(LENGTH, seed) for seed in range(4))


class PooledEngine(Engine):
    """It tells the daemon of its pool, as a connector does."""

    def __init__(self, cache):
        super().__init__()
        self.cache = cache
        self.tell()

    def tell(self, *, cached=(), released=(), serves_others=False, is_empty=False):
        connection = self.cache.client.link.connection()
        keys = [[key for of in prompts for key in self.cache.entry_keys(of)] for prompts in (released, cached)]
        update = protocol.PoolUpdate(connection.next_id(), MODEL.fingerprint, ENTRY, serves_others, is_empty, *keys)
        return connection.call(update, protocol.PoolStatus).wants_late_saves

    def keep(self, of, **settings):
        self.tell(cached=[of])
        self.store(self.cache.with_settings(**settings).kept_in_pool(), of)

    def evict(self, of):
        self.compute(of)
        self.cache.store_late(self.cache.entry_keys(of), self.pages, self.blocks[: len(of) // BLOCK])
        self.tell(released=[of])


@pytest.fixture
def cache(open_cache):
    """Room for two prompts, of which the first is there."""
    cache = open_cache(memory=4 * ENTRY, eviction="lru")
    Engine().store(cache, OLD)
    return cache


@pytest.fixture
def join(cache, open_cache):
    return lambda: PooledEngine(open_cache(address=cache.address))


def test_what_a_pool_has_cached_is_dropped_first_and_comes_back(route, open_cache, engine):
    cache = open_cache(memory=4 * ENTRY, eviction="lru")
    engine.store(cache, OLD)
    pooled = PooledEngine(cache)
    assert not pooled.tell()
    pooled.keep(CACHED)
    assert (hit(cache, CACHED), pooled.tell()) == (LENGTH, True)
    engine.store(cache, NEW)
    assert (hit(cache, CACHED), hit(cache, OLD)) == (0, LENGTH)
    pooled.evict(CACHED)
    assert engine.load(cache, CACHED) == LENGTH
    assert cache.stats()["late_saves"] == 2


def test_once_a_pool_overflows_its_new_kv_evicts_nothing_that_only_ram_has(cache, join):
    pooled = join()
    pooled.keep(CACHED)
    pooled.evict(CACHED)
    pooled.keep(NEW)
    assert [hit(cache, of) for of in (OLD, CACHED, NEW)] == [LENGTH, LENGTH, 0]
    pooled.evict(NEW)
    assert hit(cache, NEW) == LENGTH
    pooled.tell(is_empty=True)
    pooled.keep(NEWER)
    assert hit(cache, NEWER) == LENGTH


def test_a_lower_tier_gets_new_kv_at_once_and_only_once(open_cache, engine, tmp_path):
    cache = open_cache(memory=4 * ENTRY, disk=tmp_path)
    pooled = PooledEngine(cache)
    for of in (OLD, CACHED, NEW, NEWER):
        pooled.keep(of)
        assert cache.flush()
        if of is OLD:
            pooled.evict(of)
    assert hit(cache, CACHED, tiers=["memory"]) == 0
    pooled.evict(CACHED)
    assert cache.flush()
    assert hit(cache, CACHED, tiers=["memory"]) == LENGTH
    assert cache.stats()["disk_writes"] == 8


@pytest.mark.parametrize("end", ["control", "clear", "other tenant's clear", "ttl", "never stored"])
def test_a_late_save_brings_back_nothing_that_is_to_be_gone(cache, join, engine, monkeypatch, end):
    pooled = join()
    secret = prompt(LENGTH, seed=9, salt="a")
    if end == "never stored":
        pooled.tell(cached=[secret])
    else:
        pooled.keep(secret, ttl=100)
    engine.store(cache, NEW)
    if "clear" in end:
        kvloom.Admin(cache.address).clear(salt="a" if end == "clear" else "b")
    if end == "ttl":
        now = time.time
        monkeypatch.setattr(time, "time", lambda: now() + 200)
    pooled.evict(secret)
    assert hit(cache, secret) == (LENGTH if end in ("control", "other tenant's clear") else 0)


def test_a_late_save_keeps_the_expiry(cache, join, engine, monkeypatch):
    pooled = join()
    pooled.keep(CACHED, ttl=100)
    engine.store(cache, NEW)
    pooled.evict(CACHED)
    assert hit(cache, CACHED) == LENGTH
    now = time.time
    monkeypatch.setattr(time, "time", lambda: now() + 200)
    assert hit(cache, CACHED) == 0


@pytest.mark.parametrize("why", ["control", "left", "hand-off", "second engine", "asked for"])
def test_ram_keeps_its_copy_if_the_engine_is_gone_or_others_need_it(cache, join, engine, why):
    pooled = join()
    pooled.keep(CACHED)
    if why == "left":
        pooled.cache.close()
        wait_until(lambda: cache.stats()["clients"] == 1)
    elif why == "hand-off":
        pooled.tell(serves_others=True)
    elif why == "second engine":
        second = join()
        assert not second.tell()
    elif why == "asked for":
        cache.note_request(CACHED, {"memory": LENGTH})
    engine.store(cache, NEW)
    assert hit(cache, CACHED, tiers=["memory"]) == (0 if why == "control" else LENGTH)


def test_engines_that_never_ask_for_each_others_prompts_each_add_their_pool(cache, join, engine):
    pooled, second = join(), join()
    pooled.tell(cached=[prompt(1024 * CHUNK, seed=50)])
    pooled.keep(CACHED)
    engine.store(cache, NEW)
    assert (hit(cache, CACHED), hit(cache, OLD), second.tell()) == (0, LENGTH, False)


@pytest.mark.parametrize("tier", ["memory", "disk"])
@pytest.mark.parametrize(("salt", "comes_back"), [("a", False), ("b", True)])
def test_a_late_save_does_not_undo_the_clear_of_one_tier(open_cache, engine, tmp_path, tier, salt, comes_back):
    cache = open_cache(memory=4 * ENTRY, eviction="lru", disk=tmp_path)
    engine.store(cache, OLD)
    pooled = PooledEngine(cache)
    salted = prompt(LENGTH, seed=9, salt="a")
    pooled.keep(salted)
    assert cache.flush()
    engine.store(cache, NEW)
    assert not kvloom.Admin(cache.address).clear(tier=tier, salt=salt)["failed"]
    pooled.evict(salted)
    assert hit(cache, salted, tiers=["memory"]) == (LENGTH if comes_back else 0)


def test_a_pin_that_lacks_its_entries_gets_them_although_the_pool_has_them(open_cache, engine):
    cache = open_cache(memory=6 * ENTRY, eviction="lru")
    admin = kvloom.Admin(cache.address)
    pooled = PooledEngine(cache)
    engine.store(cache, NEW)
    admin.pin(NEW, name="system prompt")
    admin.clear(all=True, force=True)
    engine.store(cache, OLD)
    engine.store(cache, NEWER)
    pooled.keep(CACHED)
    pooled.evict(CACHED)
    pooled.keep(NEW)
    assert hit(cache, NEW) == LENGTH


@pytest.mark.parametrize("is_claimed", [False, True])
def test_a_later_claim_reaches_an_entry_that_only_the_pool_has(cache, join, engine, monkeypatch, is_claimed):
    pooled = join()
    pooled.keep(CACHED, ttl=100)
    engine.store(cache, NEW)
    if is_claimed:
        cache.client.link.notify(protocol.Claim(0, cache.entry_keys(CACHED), int(time.time()) + 10_000))
        cache.stats()  # behind the claim
    now = time.time
    monkeypatch.setattr(time, "time", lambda: now() + 200)
    pooled.evict(CACHED)
    assert hit(cache, CACHED) == (LENGTH if is_claimed else 0)


@pytest.mark.parametrize("was_written", [False, True])
@pytest.mark.parametrize("is_in_pool", [True, False])
def test_a_full_disk_gets_what_a_pool_has_cached_only_with_its_late_save(
    is_in_pool, was_written, open_cache, engine, tmp_path
):
    cache = open_cache(memory=64 * ENTRY, disk=tmp_path, disk_size=64 * RECORD, eviction="lru")
    for seed in range(100, 200):
        engine.store(cache, prompt(LENGTH, seed))
    pooled = PooledEngine(cache)
    pooled.keep(CACHED)
    if not is_in_pool:
        pooled.tell(released=[CACHED])
    assert not was_written or cache.flush()
    for seed in range(200, 210):
        engine.store(cache, prompt(LENGTH, seed))
    assert cache.flush()
    assert hit(cache, CACHED) == (0 if is_in_pool else LENGTH)
    pooled.evict(CACHED)
    for seed in range(210, 250):
        engine.store(cache, prompt(LENGTH, seed))
    assert hit(cache, CACHED, tiers=["memory"]) == 0
    assert engine.load(cache, CACHED) == LENGTH
    assert cache.stats()["disk_dropped_writes"] == 0
