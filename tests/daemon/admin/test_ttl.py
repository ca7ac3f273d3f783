"""KV expires at the latest time that any store or claim has asked for, and not before."""

import json
import math
import time

import pytest

import kvloom
from kvloom.store.breaker import heartbeat
from kvloom.store.index import Index
from kvloom.store.tiers.disk import DiskTier

from support import CHUNK, ENTRY, Engine, hit, prompt, record_of, records, wait_until

PREFIX = prompt(2 * CHUNK)
LONG = prompt(4 * CHUNK)
HOUR = 3600


@pytest.fixture
def tiers(tmp_path):
    (tmp_path / "remote").mkdir()
    return {"disk": tmp_path / "disk", "remote": f"file://{tmp_path}/remote", "timeout": 60}


def hours_left(admin):
    """Return, by tier, each entry's lifetime in whole hours. None has no end."""
    left = {}
    for entry in admin.list(limit=100)["entries"]:
        hours = entry["expires"] and round((entry["expires"] - time.time()) / HOUR)
        left.setdefault(entry["tier"], []).append(hours)
    return {tier: sorted(hours, key=str) for tier, hours in left.items()}


def with_hours(cache, hours):
    """Return the cache with a `ttl` of so many hours, or with None unchanged."""
    return cache if hours is None else cache.with_settings(ttl=hours * HOUR)


@pytest.mark.parametrize("longer", [None, 9])
@pytest.mark.parametrize("order", ["short first", "long first"])
@pytest.mark.parametrize("between", ["nothing", "restart", "another daemon"])
def test_a_prefix_gets_the_later_expiry_on_every_tier(open_cache, engine, tiers, admin_of, between, order, longer):
    stores = [(LONG, 1), (PREFIX, longer)]
    if order == "long first":
        stores.reverse()
    (first_prompt, first_hours), (second_prompt, second_hours) = stores
    cache = open_cache(**tiers)
    engine.store(with_hours(cache, first_hours), first_prompt)
    if between == "restart":
        cache.close()
    else:
        cache.flush()
    if between != "nothing":
        cache = open_cache(**tiers)
    engine.store(with_hours(cache, second_hours), second_prompt)
    assert cache.flush()
    left = hours_left(admin_of(cache))
    assert left["disk"] == left["remote"] == [1, 1, longer, longer]
    assert left["memory"].count(longer) == 2


@pytest.mark.parametrize("only_on", ["memory", "disk", "remote"])
@pytest.mark.parametrize("call", ["claim", "store"])
def test_a_request_that_only_hits_claims_what_it_hit(open_cache, engine, tiers, admin_of, only_on, call):
    cache = open_cache(**tiers)
    engine.store(with_hours(cache, 1), LONG, tiers=[only_on])
    cache.flush()
    if call == "claim":
        cache.claim(PREFIX)
    else:
        engine.store(cache, PREFIX, skip=2 * CHUNK)
    wait_until(lambda: hours_left(admin_of(cache))[only_on] == [1, 1, None, None])


def test_a_lookup_a_load_and_a_move_claim_nothing(open_cache, engine, tiers, admin_of):
    cache = open_cache(**tiers)
    engine.store(with_hours(cache, 1), PREFIX, tiers=["disk"])
    assert cache.flush()
    assert hit(cache, PREFIX) == engine.load(cache, PREFIX) == 2 * CHUNK
    admin_of(cache).move(PREFIX, to="remote", keep=True)
    assert hours_left(admin_of(cache)) == {"memory": [1, 1], "disk": [1, 1], "remote": [1, 1]}


def test_a_rank_without_a_ttl_keeps_the_entry_that_another_began(cache, engine, admin_of):
    engine.compute(PREFIX)
    for first, hours in ((0, 1), (2, None)):
        two_heads = ([view[:, :, first : first + 2] for view in side] for side in engine.pages.sides)
        rank_pages = kvloom.Pages(*two_heads, first)
        with_hours(cache, hours).store(PREFIX, rank_pages, engine.blocks)
    assert hours_left(admin_of(cache)) == {"memory": [None, None]}


def test_what_has_only_a_ttl_leaves_every_daemon_and_the_rest_stays(open_cache, engine, tiers, tmp_path):
    first = open_cache(**tiers, blend=True)
    second = open_cache(**tiers | {"disk": tmp_path / "second"}, blend=True)
    for cache in (first, second):
        cache.match(LONG)  # this starts its text matcher
    engine.store(first.with_settings(ttl=4), LONG)
    first.flush()
    assert engine.load(second, LONG) == 4 * CHUNK
    second.claim(PREFIX)
    second.flush()

    def kept(cache):
        return cache.stats()["entries"], cache.stats()["matcher_chunks"]

    wait_until(lambda: (kept(first), kept(second)) == ((0, 0), (2, 2)) and len(records(tmp_path)) == 4)
    assert engine.load(first, LONG) == 2 * CHUNK


def test_a_record_is_not_written_again_for_every_request_but_before_its_time(open_cache, engine, tmp_path):
    def expiry():
        return int(json.loads(record_of(tmp_path, PREFIX, 0).read_bytes()[8:4096])["__metadata__"]["expires"])

    cache = open_cache(disk=tmp_path)
    engine.store(cache.with_settings(ttl=1000), PREFIX)
    cache.flush()
    before = expiry()
    for ttl in range(1100, 1900, 100):
        engine.store(cache.with_settings(ttl=ttl), PREFIX)
    engine.store(cache, prompt(CHUNK, seed=1))
    wait_until(lambda: len(records(tmp_path)) == 3)
    assert (cache.stats()["disk_writes"], expiry()) == (3, before)
    engine.store(cache.with_settings(ttl=2001), PREFIX)  # the record now has less than half of this left
    wait_until(lambda: cache.stats()["disk_writes"] == 5)
    assert expiry() > before + 1000


def test_a_claim_that_waits_is_written_when_the_daemon_stops(open_cache, engine, tmp_path, admin_of):
    with open_cache(disk=tmp_path) as cache:
        engine.store(with_hours(cache, 4), PREFIX)
        cache.flush()
        with_hours(cache, 6).claim(PREFIX)
    assert hours_left(admin_of(open_cache(disk=tmp_path))) == {"disk": [6, 6]}


@pytest.mark.parametrize(("flags", "variables"), [(["--ttl", "2h"], {}), ([], {"KVLOOM_TTL": "2h"})])
def test_a_servers_ttl_is_for_the_clients_that_have_none(start_daemon, open_cache, admin_of, flags, variables):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(name, value)
        daemon = start_daemon(*flags)
    cache = open_cache(address=daemon.address, timeout=60)
    Engine().store(cache, PREFIX)
    Engine().store(with_hours(cache, 1), prompt(CHUNK, seed=1))
    assert hours_left(admin_of(cache)) == {"memory": [1, 2, 2]}


@pytest.fixture
def no_sweep(monkeypatch):
    """Stop the sweep of RAM, which is as far behind when many entries expire at once."""
    monkeypatch.setattr(Index, "expire", lambda self: None)


def test_no_request_gets_or_revives_what_has_expired_before_the_sweep_comes(cache, engine, no_sweep):
    looked_up, loaded, claimed, stored = (prompt(2 * CHUNK, seed) for seed in range(1, 5))
    engine.store(with_hours(cache, 1), PREFIX)
    for each in (looked_up, loaded, claimed, stored):
        engine.store(cache.with_settings(ttl=1), each)
    expired_at = math.ceil(time.time() + 1)
    wait_until(lambda: time.time() >= expired_at)
    before = cache.stats()
    assert before["entries"] == 10

    assert hit(cache, looked_up) == 0
    assert engine.load(cache, loaded) == 0
    cache.claim(claimed)
    assert hit(cache, claimed) == 0
    engine.store(cache, stored)
    assert cache.stats()["stored_bytes"] == before["stored_bytes"] + 2 * ENTRY
    assert cache.stats()["expired_entries"] == 8
    assert engine.load(cache, PREFIX) == engine.load(cache, stored) == 2 * CHUNK


def test_a_record_that_expires_while_it_is_read_is_a_miss(open_cache, engine, tmp_path, monkeypatch, no_sweep):
    def slow_read(tier, header, into):
        found = read(tier, header, into)
        while header.expires and not header.is_expired:
            heartbeat()  # or the request would give the disk up as stalled
            time.sleep(0.01)
        return found

    read = DiskTier.read
    monkeypatch.setattr(DiskTier, "read", slow_read)
    cache = open_cache(disk=tmp_path, timeout=60)
    lasting = prompt(2 * CHUNK, seed=1)
    engine.store(cache, lasting, tiers=["disk"])
    engine.store(cache.with_settings(ttl=2), PREFIX, tiers=["disk"])
    assert cache.flush()
    assert engine.load(cache, lasting) == 2 * CHUNK
    assert engine.load(cache, PREFIX) == 0
