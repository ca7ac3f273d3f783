"""A clear removes every entry of a prompt, from every daemon that shares it, or says what is left."""

import asyncio
import contextlib
import dataclasses
import itertools
import shutil
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import msgspec
import numpy as np
import pytest
import torch
from typer.testing import CliRunner

import kvloom
from kvloom.cli.main import app
from kvloom.core.keys import tenant_digest
from kvloom.core.lineage import PromptDigests
from kvloom.core.record import Header
from kvloom.daemon.admin import tier_ops
from kvloom.daemon.admin.clear import broadcast, coordinator, follower
from kvloom.daemon.admin.clear import log as clear_log
from kvloom.daemon.admin.clear.sweeper import TierSweeper
from kvloom.store.matching.index import TextIndex
from kvloom.store.store import Store
from kvloom.store.tiers.disk import DiskTier
from kvloom.store.tiers.folder import Folder
from kvloom.store.tiers.remote import RemoteTier
from kvloom.store.writer import WRITES_PER_DIRECTORY

import services
from support import CHUNK, MODEL, Engine, hit, prompt, records, wait_until

SECRET = prompt(2 * CHUNK + 20, seed=1, salt="a")
ANSWERED = prompt(5 * CHUNK + 16, seed=1, salt="a")  # SECRET, and an answer to it
OTHER = prompt(2 * CHUNK, seed=2, salt="a")
SLIDING = dataclasses.replace(MODEL, fingerprint="sliding", windows=(None, 16, 16))
STORED = Path(__file__).parents[2] / "stored"


@pytest.fixture(autouse=True)
def quick_logs(monkeypatch):
    monkeypatch.setattr(follower, "POLL_SECONDS", 0.05)
    monkeypatch.setattr(broadcast, "POLL_SECONDS", 0.02)


@pytest.fixture(scope="module")
def valkey(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        yield services.Valkey(stack, tmp_path_factory.mktemp("valkey"))


@pytest.fixture
def shared(tmp_path):
    """Return the URL of a remote tier that is a shared directory."""
    (tmp_path / "shared").mkdir()
    return f"file://{tmp_path}/shared"


@pytest.fixture
def join(open_cache, admin_of):
    """Return a function that opens a daemon, stores prompts, and waits until the daemon is on all of its boards."""

    def join(*prompts, **settings):
        cache = open_cache(**settings)
        for each in prompts:
            Engine().store(cache, each)
        assert cache.flush()
        admin_of(cache).clear(salt="nobody")  # it removes nothing, and writes every board
        return cache

    return join


@contextlib.contextmanager
def stuck(monkeypatch, tier_class, method, *, after=False):
    """Block each call of a tier's method, before or `after` its work. Yield an event that is set once one blocks."""
    waiting = threading.Event()
    may_go = threading.Event()
    original = getattr(tier_class, method)

    def blocking(*arguments):
        result = original(*arguments) if after else None
        waiting.set()
        may_go.wait()
        return result if after else original(*arguments)

    monkeypatch.setattr(tier_class, method, blocking)
    try:
        yield waiting
    finally:
        may_go.set()


def clear_secret(admin, by):
    """Clear SECRET by its tokens, or as the last request."""
    return admin.clear(SECRET) if by == "tokens" else admin.clear(request="last")


def count_entries(admin):
    """Return the number of entries on each tier."""
    counts = {}
    for group in admin.list()["groups"]:
        counts[group["tier"]] = counts.get(group["tier"], 0) + group["entries"]
    return counts


# What a prompt stands for


@pytest.mark.parametrize("by", ["tokens", "request"])
@pytest.mark.parametrize(
    "store",
    [
        lambda cache: Engine().store(cache, ANSWERED),
        lambda cache: [Engine().store(cache.with_settings(tail=True), ANSWERED.head(n)) for n in (16, 48, 80, 176)],
        lambda cache: Engine(SLIDING).store(cache.for_model(SLIDING), ANSWERED),
        lambda cache: Engine().store(cache, ANSWERED, approximate_from=CHUNK),
        lambda cache: Engine().store(cache, ANSWERED, approximate_from=3 * CHUNK),
        lambda cache: Engine().store(cache.with_settings(codec="int8"), ANSWERED),
    ],
    ids=["answer", "tails", "layer kinds", "blended", "blended answer", "lossy"],
)
def test_every_entry_of_a_prompt_goes_and_other_prompts_stay(open_cache, tmp_path, shared, admin_of, store, by):
    cache = open_cache(disk=tmp_path / "disk", remote=shared)
    other_tenant = prompt(2 * CHUNK, seed=1, salt="b")
    for kept in (OTHER, other_tenant, prompt(16, seed=3, salt="a")):
        Engine().store(cache.with_settings(tail=True), kept)
    store(cache)
    hit(cache, SECRET)
    admin = admin_of(cache)
    assert min(count_entries(admin).values()) >= 10
    assert not clear_secret(admin, by)["failed"]
    assert count_entries(admin) == {"memory": 5, "disk": 5, "remote": 5}
    assert hit(cache, OTHER) == hit(cache, other_tenant) == 2 * CHUNK


def test_a_prompt_that_is_shorter_than_a_chunk_takes_its_answer_with_it(cache, engine, admin_of):
    engine.store(cache, ANSWERED)
    engine.store(cache, OTHER)
    assert not admin_of(cache).clear(ANSWERED.head(20))["failed"]
    assert (cache.stats()["entries"], hit(cache, OTHER)) == (2, 2 * CHUNK)


def test_a_prompt_that_is_too_short_to_find_is_an_error(cache, engine, admin_of):
    engine.store(cache, ANSWERED)
    assert "under 16 tokens" in admin_of(cache).clear(ANSWERED.head(10))["failed"]["search"]


def test_an_answer_is_followed_from_tier_to_tier(open_cache, engine, tmp_path, shared, admin_of):
    cache = open_cache(disk=tmp_path / "disk", remote=shared)
    for end, tier in ((3, "disk"), (4, "remote"), (5, "memory")):
        engine.store(cache, ANSWERED.head(end * CHUNK), skip=(end - 1) * CHUNK, tiers=[tier])
    assert count_entries(admin_of(cache)) == {"memory": 1, "disk": 1, "remote": 1}
    assert not admin_of(cache).clear(SECRET)["failed"]
    assert not count_entries(admin_of(cache))


@pytest.mark.parametrize("by", ["tokens", "request"])
@pytest.mark.parametrize("has_lineage", [True, False])
def test_an_answer_goes_although_one_of_its_chunks_was_lost(
    open_cache, engine, tmp_path, shared, admin_of, monkeypatch, has_lineage, by
):
    if not has_lineage:
        monkeypatch.setattr("kvloom.core.lineage.Lineage.pack", lambda _: b"")
    cache = open_cache(disk=tmp_path / "disk", remote=shared, blend=True)
    admin = admin_of(cache)
    answered = prompt(6 * CHUNK, seed=1, salt="a")
    sibling = kvloom.Prompt([*SECRET.tokens[:CHUNK], *prompt(5 * CHUNK, seed=2).tokens], salt="a")
    engine.store(cache, answered)
    engine.store(cache, sibling)
    assert cache.flush()
    admin.clear(keys=[key.hex() for key in kvloom.chunk_keys(answered, MODEL, CHUNK)[2:4]])
    assert count_entries(admin) == {"memory": 9, "disk": 9, "remote": 9}
    hit(cache, SECRET)
    assert not clear_secret(admin, by)["failed"]
    left = {bytes.fromhex(entry["key"]) for entry in admin.list(limit=100)["entries"]}
    assert left == set(kvloom.chunk_keys(sibling, MODEL, CHUNK)[1:])
    assert count_entries(admin) == {"memory": 5, "disk": 5, "remote": 5}
    assert cache.stats()["matcher_chunks"] == 5


def test_a_gap_costs_another_prompt_only_the_copies_that_cannot_be_told_from_the_answer(
    open_cache, engine, shared, admin_of
):
    cache = open_cache(remote=shared)
    sibling = kvloom.Prompt([*SECRET.tokens[:20], *prompt(5 * CHUNK, seed=2).tokens], salt="a")
    stranger = prompt(5 * CHUNK, seed=3, salt="a")
    for each in (sibling, stranger):
        engine.store(cache, each, tiers=["remote"])
        assert cache.flush()
        engine.store(cache, each, skip=4 * CHUNK)
    assert count_entries(admin_of(cache)) == {"memory": 2, "remote": 10}
    assert not admin_of(cache).clear(SECRET)["failed"]
    assert count_entries(admin_of(cache)) == {"memory": 1, "remote": 10}


@pytest.mark.parametrize("is_follower", [False, True])
@pytest.mark.parametrize("places", ["dddddmmm", "ddddmdmd", "dddmdmdm", "ddd-dmdm"])
def test_a_prompt_that_ram_and_the_disk_have_between_them_is_told_from_the_answer(
    join, engine, tmp_path, shared, admin_of, places, is_follower
):
    cache = join(disk=tmp_path / "disk", remote=shared)
    leader = join(remote=shared) if is_follower else cache
    answered = prompt(8 * CHUNK, seed=1, salt="a")
    sibling = kvloom.Prompt([*SECRET.tokens[:20], *prompt(8 * CHUNK, seed=2).tokens], salt="a")
    for each, (chunk, place) in itertools.product((answered, sibling), enumerate(places)):
        if tier := {"d": "disk", "m": "memory"}.get(place):
            engine.store(cache, each.head((chunk + 1) * CHUNK), skip=chunk * CHUNK, tiers=[tier])
    assert cache.flush()
    assert not admin_of(leader).clear(SECRET)["failed"]
    left = {bytes.fromhex(entry["key"]) for entry in admin_of(cache).list(limit=100)["entries"]}
    before_any_gap, _, _ = places.partition("-")
    assert left == set(kvloom.chunk_keys(sibling, MODEL, CHUNK)[: len(before_any_gap)])


def test_a_prompt_that_is_whole_in_ram_keeps_the_rest_of_it_on_other_tiers(open_cache, engine, shared, admin_of):
    cache = open_cache(remote=shared)
    sibling = kvloom.Prompt([*SECRET.tokens[:20], *prompt(8 * CHUNK, seed=2).tokens], salt="a")
    engine.store(cache, sibling.head(5 * CHUNK), tiers=["memory"])
    engine.store(cache, sibling, skip=5 * CHUNK, tiers=["remote"])
    assert count_entries(admin_of(cache)) == {"memory": 5, "remote": 3}
    assert not admin_of(cache).clear(SECRET)["failed"]
    assert hit(cache, sibling) == 8 * CHUNK


@pytest.mark.parametrize("shortest", [40, 10])
def test_a_request_with_several_prompts_spares_a_sibling_and_names_a_prompt_that_is_too_short(
    open_cache, engine, tmp_path, admin_of, shortest
):
    cache = open_cache(disk=tmp_path)
    sibling = kvloom.Prompt([*ANSWERED.tokens[: 3 * CHUNK], *prompt(5 * CHUNK, seed=2).tokens], salt="a")
    engine.store(cache, sibling)
    for number, each in enumerate([ANSWERED, OTHER.head(shortest)]):
        engine.store(cache, each)
        cache.notes.report_request(cache._chain(each), 0, {}, name=f"job-{number}")
    assert cache.flush()
    assert ("search" in admin_of(cache).clear(request="job")["failed"]) == (shortest < 16)
    assert count_entries(admin_of(cache)) == {"memory": 5, "disk": 5}


def test_it_works_after_a_restart_when_the_engine_has_not_rejoined(open_cache, engine, tmp_path, admin_of):
    with open_cache(disk=tmp_path) as cache:
        engine.store(cache, ANSWERED)
        engine.store(cache, OTHER)
    admin = admin_of(open_cache(SLIDING, disk=tmp_path, chunk_size=64))
    assert not admin.clear(SECRET)["failed"]
    assert len(records(tmp_path)) == 2


def test_records_of_the_first_release_are_an_error_until_their_engine_joins(open_cache, tmp_path, admin_of):
    disk = tmp_path / "kv"
    shutil.copytree(STORED / "records-1-state-1", disk)
    cache = open_cache(disk=disk)
    asked = kvloom.Prompt(range(48), salt="lossless")
    before = len(records(disk))
    assert "1 entries of this tenant are left" in admin_of(cache).clear(asked)["failed"]["search"]
    cache.for_model(kvloom.Model("stored", layers=2, kv_heads=1, head_dim=16, dtype=torch.float16)).introduce()
    cache.flush()
    wait_until(lambda: len(admin_of(cache).status()["models"]) == 2)
    assert not admin_of(cache).clear(asked)["failed"]
    assert len(records(disk)) == before - 1


def test_the_answer_and_tails_of_entries_without_a_lineage_go_too(open_cache, engine, admin_of, monkeypatch):
    cache = open_cache(tail=True)
    monkeypatch.setattr("kvloom.core.lineage.Lineage.pack", lambda _: b"")
    for each in (ANSWERED, ANSWERED.head(16), ANSWERED.head(48), OTHER):
        engine.store(cache, each)
    assert not admin_of(cache).clear(SECRET)["failed"]
    assert cache.stats()["entries"] == 2


def test_the_daemon_forgets_what_could_confirm_the_prompt(cache, engine, admin_of):
    engine.store(cache, SECRET)
    hit(cache, SECRET)
    admin = admin_of(cache)
    guess = kvloom.Prompt(SECRET.tokens, salt="someone else")
    assert admin.explain(guess)["reason"] == "other_salt"
    admin.clear(request="last")
    assert admin.explain(guess)["reason"] == "never_stored"
    engine.store(cache, SECRET)
    assert not admin_of(cache).list(request="last")["groups"]  # it no longer has that request's keys


def test_the_matchers_tokens_and_the_fleets_anchors_go_also_from_before_a_restart(valkey, join, tmp_path, admin_of):
    valkey.call("FLUSHALL")
    settings = {"fleet": valkey.url, "fleet_blend": True, "blend": True, "disk": tmp_path, "timeout": 60}
    long = prompt(8 * CHUNK, salt="a")
    join(long, **settings).close()
    cache = join(**settings)
    wait_until(lambda: cache.match(kvloom.Prompt([7, *long.tokens], salt="a")) and cache.flush())
    assert cache.stats()["matcher_chunks"] == 8
    assert valkey.call("KEYS", "kvloom:fleet:a*")
    assert not admin_of(cache).clear(long.head(2 * CHUNK))["failed"]
    assert cache.stats()["matcher_chunks"] == 0
    assert not valkey.call("KEYS", "kvloom:fleet:[ae]*")


def test_an_engines_invalidation_is_logged_without_its_salt_or_name(cache, engine, caplog):
    engine.store(cache, SECRET)
    cache.retain("a session", SECRET, 60)
    cache.client.invalidate("a session", "a")
    wait_until(lambda: cache.stats()["entries"] == 0)
    (line,) = [record.getMessage() for record in caplog.records if record.name == "kvloom.changes"]
    assert line == f"an engine's cpu.invalidate asked to clear 2 entries of the tenant {tenant_digest('a')!r}"


def test_the_text_index_wipes_the_tokens_that_leave_it():
    index = TextIndex()
    tokens = np.arange(1, 65, dtype="<u4")
    for key in (b"a" * 32, b"b" * 32):  # twins, which share their text
        index.add(Header(key, bytes(32), 0, 64, "", "", 1, 1, 1, bytes(32), tokens.tobytes()))
    index.remove(b"a" * 32)
    assert index._tables.text.tobytes().count(tokens.tobytes()) == 1
    index.remove(b"b" * 32)
    assert tokens.tobytes() not in index._tables.text.tobytes()


# What is under way


@pytest.mark.parametrize("method", ["list_entries", "write_note"])
def test_ram_and_disk_do_not_wait_for_a_remote_tier(join, tmp_path, shared, admin_of, monkeypatch, method):
    cache = join(SECRET, disk=tmp_path / "disk", remote=shared)
    with ThreadPoolExecutor() as pool:
        with stuck(monkeypatch, RemoteTier, method) as waiting:
            clearing = pool.submit(admin_of(cache).clear, salt="a")
            assert waiting.wait(30)
            wait_until(lambda: cache.stats()["entries"] == 0 and not records(tmp_path / "disk"))
            assert records(tmp_path / "shared")
            assert Engine().load(cache, SECRET) == 0
        assert not clearing.result()["failed"]
        assert not records(tmp_path)


def test_the_writes_for_a_tier_that_has_gone_down_do_not_wait_for_its_log(join, shared, monkeypatch):
    refreshes = []

    async def refresh(_):
        refreshes.append(None)

    def write(*_):
        raise OSError("it is down")

    monkeypatch.setattr(follower.ClearFollower, "refresh", refresh)
    monkeypatch.setattr(RemoteTier, "write", write)
    monkeypatch.setattr("kvloom.store.breaker.RETRY_SECONDS", 3)
    cache = join(remote=shared)
    Engine().store(cache, prompt(20 * CHUNK))
    wait_until(lambda: cache.stats()["remote_dropped_writes"] == 20)
    assert 0 < len(refreshes) <= 8  # one for each write that was tried


def test_a_disk_that_cannot_be_scanned_is_named_and_keeps_the_clears_that_it_missed(
    join, open_cache, shared, tmp_path, admin_of, monkeypatch
):
    settings = {"disk": tmp_path / "own", "remote": shared}
    join(SECRET, OTHER, **settings).close()
    admin_of(open_cache(remote=shared)).clear(OTHER)
    monkeypatch.setattr(coordinator, "RETRY_SECONDS", 0.1)

    def record_files(_):
        raise OSError("Input/output error")

    with monkeypatch.context() as patch:
        patch.setattr(Folder, "record_files", record_files)
        admin = admin_of(open_cache(**settings))
        assert "Input/output error" in admin.clear(SECRET, tier="disk")["failed"]["disk"]
    assert not admin.clear(SECRET)["failed"]
    assert not records(tmp_path)


def test_a_write_that_fails_does_not_cost_a_clear_its_scan(join, engine, tmp_path, admin_of, monkeypatch):
    cache = join(disk=tmp_path / "disk")
    join(SECRET, disk=tmp_path / "elsewhere").close()
    is_scan_queued = threading.Event()
    start_scan = Store.start_scan
    running_writes = []

    def fail_to_write(tier, header, payload, keep):
        running_writes.append(header)
        is_scan_queued.wait(30)
        raise OSError("Input/output error")

    def start_scan_and_signal(store, **options):
        ticket = start_scan(store, **options)
        is_scan_queued.set()
        return ticket

    monkeypatch.setattr(DiskTier, "write", fail_to_write)
    monkeypatch.setattr(Store, "start_scan", start_scan_and_signal)
    engine.store(cache, prompt(CHUNK, seed=5))
    engine.store(cache, prompt(16 * CHUNK, seed=6))  # it takes every thread, so that the scan has to queue
    wait_until(lambda: len(running_writes) == WRITES_PER_DIRECTORY)
    # As if another daemon had used the disk in the meantime.
    shutil.copytree(
        tmp_path / "elsewhere", tmp_path / "disk", ignore=shutil.ignore_patterns("notes"), dirs_exist_ok=True
    )
    assert len(records(tmp_path / "disk")) == 2
    assert not admin_of(cache).clear(salt="a", tier="disk")["failed"]
    assert not records(tmp_path / "disk")


def test_a_remote_tier_that_is_down_is_named(open_cache, engine, admin_of):
    cache = open_cache(remote=f"redis://127.0.0.1:{services.free_port()}")
    engine.store(cache, SECRET)
    assert admin_of(cache).clear(SECRET)["failed"].keys() == {"remote", "daemons of remote"}
    assert cache.stats()["entries"] == 0


def test_another_daemons_queued_and_running_writes_leave_nothing(join, shared, tmp_path, admin_of, monkeypatch):
    writer = join(remote=shared)
    clearer = join(remote=shared)
    with ThreadPoolExecutor() as pool:
        with stuck(monkeypatch, RemoteTier, "write") as waiting:
            Engine().store(writer, prompt(12 * CHUNK, salt="a"))
            assert waiting.wait(30)
            clearing = pool.submit(admin_of(clearer).clear, salt="a")
            wait_until(lambda: writer.stats()["entries"] == 0)
            assert not wait([clearing], timeout=1).done  # as a write may still land
        assert not clearing.result()["failed"]
    assert writer.flush()
    assert not records(tmp_path)


def test_a_claim_that_falls_due_during_a_clear_writes_no_answer_back(join, shared, tmp_path, admin_of, monkeypatch):
    join(ANSWERED, remote=shared, ttl=1000).close()
    clearer = join(remote=shared)
    claimant = join(OTHER, remote=shared, ttl=1500, timeout=60)
    claimant.claim(ANSWERED)
    sweep_remote = TierSweeper.sweep_remote
    with ThreadPoolExecutor() as pool:

        async def sweep_while_the_claim_is_written(*arguments):
            with stuck(monkeypatch, RemoteTier, "write") as waiting:
                flushing = pool.submit(claimant.flush)
                await asyncio.to_thread(waiting.wait, 1)
                await sweep_remote(*arguments)
            await asyncio.to_thread(wait, [flushing], 1)

        monkeypatch.setattr(TierSweeper, "sweep_remote", sweep_while_the_claim_is_written)
        assert not admin_of(clearer).clear(SECRET)["failed"]
    assert claimant.flush()
    assert len(records(tmp_path)) == 2


def test_a_read_in_flight_brings_nothing_back(join, tmp_path, admin_of, monkeypatch):
    cache = join(SECRET.head(CHUNK), disk=tmp_path, timeout=60)
    admin = admin_of(cache)
    admin.clear(tier="memory")
    with ThreadPoolExecutor() as pool:
        with stuck(monkeypatch, DiskTier, "read", after=True) as waiting:
            loading = pool.submit(Engine().load, cache, SECRET)
            assert waiting.wait(30)
            assert not admin.clear(salt="a")["failed"]
        assert loading.result() == 0
    wait_until(lambda: cache.stats()["memory_bytes"] == 0)


def test_a_clear_starts_no_thread_as_that_hangs_a_daemon_that_is_short_of_memory(
    open_cache, engine, shared, tmp_path, admin_of, monkeypatch
):
    caches = [open_cache(disk=tmp_path / name, remote=shared) for name in "ab"]
    engine.store(caches[1], SECRET)
    assert all(cache.flush() for cache in caches)
    admin = admin_of(caches[0])
    started = []
    start = threading.Thread.start

    def record_and_start(thread):
        started.append(thread.name)
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", record_and_start)
    assert admin.list(SECRET)["groups"]
    assert not admin.clear(SECRET)["failed"]
    assert not records(tmp_path)
    assert [name for name in started if not name.endswith(("-survey", "-reaper"))] == []  # those start once, at first


def test_a_half_finished_store_is_dropped(join, engine, tmp_path, admin_of):
    cache = join(disk=tmp_path)
    engine.compute(SECRET)
    layers = cache.store_layers(SECRET, engine.pages, engine.blocks)
    next(layers)
    assert not admin_of(cache).clear(SECRET)["failed"]
    assert list(layers)[-1].tokens == 0
    assert cache.flush()
    assert not count_entries(admin_of(cache))


# Other daemons


@pytest.fixture(params=["disk", "directory", "redis", "fleet"])
def sharing(request, tmp_path, shared):
    """Return the settings by which daemons share one place."""
    if request.param == "disk":
        return {"disk": tmp_path / "disk"}
    if request.param == "directory":
        return {"remote": shared}
    url = request.getfixturevalue("valkey").fresh_url()
    return {"remote": url} if request.param == "redis" else {"fleet": url}


def test_every_daemon_loses_its_copies_and_caches_the_prompt_anew(join, sharing, engine, admin_of):
    first = join(ANSWERED, OTHER, **sharing)
    second = join(**sharing, timeout=60)
    assert engine.load(second, ANSWERED) == 5 * CHUNK
    assert not admin_of(second).clear(SECRET)["failed"]
    assert (first.stats()["entries"], second.stats()["entries"]) == (2, 0)
    assert (hit(first, SECRET), hit(second, SECRET), hit(second, OTHER)) == (0, 0, 2 * CHUNK)
    engine.store(first, SECRET)
    first.flush()
    assert engine.load(second, SECRET) == engine.load(join(**sharing, timeout=60), SECRET) == 2 * CHUNK


def test_a_conversation_is_followed_from_daemon_to_daemon(join, shared, engine, admin_of):
    daemons = [join(remote=shared) for _ in range(3)]
    for chunk in range(2, 8):
        turn = prompt((chunk + 1) * CHUNK, seed=1, salt="a")
        engine.store(daemons[1 + chunk % 2], turn, skip=chunk * CHUNK, tiers=["memory"])
    assert [daemon.stats()["entries"] for daemon in daemons] == [0, 3, 3]
    assert not admin_of(daemons[0]).clear(SECRET)["failed"]
    assert [daemon.stats()["entries"] for daemon in daemons] == [0, 0, 0]


def test_a_clear_is_passed_on_to_the_tiers_that_only_other_daemons_share(join, valkey, shared, tmp_path, admin_of):
    fleet = valkey.fresh_url()
    clearer = join(fleet=fleet)
    join(fleet=fleet, remote=shared)  # the only link between the other two
    last = join(SECRET, remote=shared)
    assert not admin_of(clearer).clear(salt="a")["failed"]
    assert last.stats()["entries"] == 0
    assert not records(tmp_path)


@pytest.mark.parametrize("skew", [0, -3 * 86_400, 3 * 86_400])
def test_a_stopped_daemon_is_named_and_clears_its_disk_when_it_is_back(
    join, open_cache, engine, shared, tmp_path, admin_of, monkeypatch, skew
):
    settings = {"disk": tmp_path / "own", "remote": shared, "timeout": 60}
    join(ANSWERED, OTHER, **settings).close()
    admin = admin_of(open_cache(remote=shared))
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda now=time.time: now() + skew)
        ((place, reason),) = admin.clear(SECRET)["failed"].items()
    assert place.endswith(str(tmp_path / "own"))
    assert "stopped" in reason
    with open_cache(**settings) as back:
        assert (hit(back, SECRET), hit(back, OTHER), len(records(tmp_path))) == (0, 2 * CHUNK, 4)
        engine.store(back, SECRET)
    assert hit(open_cache(**settings), SECRET, tiers=["disk"]) == 2 * CHUNK  # it applies a clear only once
    assert not admin.clear(SECRET)["failed"]


@pytest.mark.parametrize("log_is_late", [False, True])
def test_a_disk_with_a_long_scan_still_gets_the_clears_that_it_missed(
    join, open_cache, shared, tmp_path, admin_of, monkeypatch, log_is_late
):
    settings = {"disk": tmp_path / "own", "remote": shared, "timeout": 60}
    join(SECRET, OTHER, **settings).close()
    admin_of(open_cache(remote=shared)).clear(SECRET)
    monkeypatch.setattr(tier_ops, "TIER_TIMEOUT_SECONDS", 0.1)
    monkeypatch.setattr(coordinator, "EMPTY_SCAN_SECONDS", 0.1)
    has_found_the_clear = threading.Event()
    read_notice = clear_log.ClearLog.read_notice

    def signal_and_read_notice(log, clear_id):
        has_found_the_clear.set()
        return read_notice(log, clear_id)

    monkeypatch.setattr(clear_log.ClearLog, "read_notice", signal_and_read_notice)
    with stuck(monkeypatch, DiskTier, "tidy"):
        if log_is_late:
            monkeypatch.setattr(follower, "LOG_TIMEOUT_SECONDS", 0.1)
            with stuck(monkeypatch, RemoteTier, "read_note"):
                back = open_cache(**settings)
                time.sleep(5 * follower.LOG_TIMEOUT_SECONDS)  # the daemon starts without the log
        else:
            back = open_cache(**settings)
        assert has_found_the_clear.wait(30)
        time.sleep(5 * tier_ops.TIER_TIMEOUT_SECONDS)  # the scan outlasts any wait that has a limit
    wait_until(lambda: len(records(tmp_path / "own")) == 2)
    assert (hit(back, SECRET), hit(back, OTHER, tiers=["disk"])) == (0, 2 * CHUNK)


def test_a_disk_that_waits_for_its_scan_delays_no_other_tier(join, open_cache, shared, tmp_path, admin_of, monkeypatch):
    settings = {"disk": tmp_path / "own", "remote": shared, "timeout": 600}
    join(SECRET, OTHER, **settings).close()
    admin_of(open_cache(remote=shared)).clear(SECRET)
    monkeypatch.setattr("kvloom.store.reader.OPENING_SECONDS", 0.1)
    monkeypatch.setattr(follower, "LOG_TIMEOUT_SECONDS", 600)
    with ThreadPoolExecutor() as pool, stuck(monkeypatch, DiskTier, "tidy"):
        back = open_cache(**settings)
        assert pool.submit(lambda: (hit(back, SECRET), hit(back, OTHER))).result(20) == (0, 2 * CHUNK)
        Engine().store(back, prompt(CHUNK, seed=5))
        wait_until(lambda: len(records(tmp_path / "shared")) == 3)


def test_a_disk_that_is_gone_for_good_can_be_forgotten(join, shared, tmp_path, admin_of):
    join(SECRET, disk=tmp_path / "own", remote=shared).close()
    admin = admin_of(join(remote=shared))
    assert admin.clear(salt="a")["failed"]
    assert not admin.clear(salt="a", forget_stopped=True)["failed"]
    assert not admin.clear(salt="a")["failed"]


def test_a_disk_that_missed_more_than_the_log_keeps_is_emptied(join, shared, tmp_path, admin_of, monkeypatch):
    monkeypatch.setattr(clear_log, "MAX_CLEARS", 2)
    settings = {"disk": tmp_path / "own", "remote": shared, "timeout": 60}
    join(SECRET, **settings).close()
    admin = admin_of(join(remote=shared))
    for salt in "abcd":
        admin.clear(salt=salt)
    assert len(list(tmp_path.glob("shared/v1/notes/clear-*"))) == 2
    assert records(tmp_path / "own")
    assert hit(join(**settings), SECRET) == 0
    assert not records(tmp_path)


def test_the_log_outlives_a_server_that_loses_it(join, valkey, admin_of):
    first = join(SECRET, remote=valkey.url)
    second = join(remote=valkey.url)
    valkey.call("FLUSHALL")
    assert not admin_of(second).clear(salt="a")["failed"]
    assert first.stats()["entries"] == 0


@pytest.fixture
def delayed_daemons(monkeypatch):
    """A set of the daemons that do not get to read a remote tier's log. They are numbered as they start, from 0."""
    delayed = set()
    daemon_ids = []
    sync = clear_log.ClearLog.sync

    async def delayed_sync(log, edit=None):
        if log._daemon_id not in daemon_ids:
            daemon_ids.append(log._daemon_id)
        while log.name != "disk" and daemon_ids.index(log._daemon_id) in delayed:
            await asyncio.sleep(0.01)
        return await sync(log, edit)

    monkeypatch.setattr(clear_log.ClearLog, "sync", delayed_sync)
    return delayed


@pytest.fixture
def add_newcomer(open_cache, valkey, delayed_daemons):
    """Return a function that starts one more daemon. Valkey loses all its data before the others have seen that one."""

    def add_newcomer(num_others, **settings):
        def read_board():
            (name,) = valkey.call("KEYS", f"{prefix}:notes:clears")
            return msgspec.msgpack.decode(valkey.call("GET", name), type=clear_log.ClearBoard)

        prefix = settings["remote"].partition("prefix=")[2]
        delayed_daemons.update(range(num_others))
        time.sleep(0.2)  # for the reads that are under way
        newcomer = open_cache(**settings)
        wait_until(lambda: len(read_board().daemons) > num_others)
        delayed_daemons.add(num_others)
        time.sleep(0.2)
        valkey.call("FLUSHALL")
        return newcomer

    return add_newcomer


@pytest.mark.parametrize("first_to_notice", [0, 1], ids=["the leader", "another daemon"])
def test_a_clear_waits_for_a_daemon_that_a_lost_log_no_longer_lists(
    join, valkey, admin_of, add_newcomer, delayed_daemons, monkeypatch, first_to_notice
):
    url = valkey.fresh_url()
    leader, _ = join(remote=url), join(remote=url)
    newcomer = add_newcomer(2, remote=url)
    Engine().store(newcomer, SECRET, tiers=["memory"])
    delayed_daemons.remove(first_to_notice)
    wait_until(lambda: valkey.call("KEYS", "*:clears"))
    delayed_daemons.intersection_update({2})
    with ThreadPoolExecutor() as pool:
        clearing = pool.submit(admin_of(leader).clear, SECRET)
        has_ended_early = bool(wait([clearing], timeout=0.7).done)
        delayed_daemons.clear()
        assert (clearing.result()["failed"], has_ended_early) == ({}, False)
    assert newcomer.stats()["entries"] == 0


@pytest.mark.parametrize("max_rounds", [1, 2])
def test_a_daemon_that_shows_up_late_in_a_clear_leaves_nothing_that_it_wrote_meanwhile(
    join, valkey, tmp_path, admin_of, add_newcomer, delayed_daemons, monkeypatch, max_rounds
):
    monkeypatch.setattr(coordinator, "MAX_ROUNDS", max_rounds)
    monkeypatch.setattr(clear_log, "REJOIN_SECONDS", 0)
    monkeypatch.setattr(follower, "FRESH_SECONDS", 600)
    url = valkey.fresh_url()
    leader = join(remote=url)
    newcomer = add_newcomer(1, remote=url, disk=tmp_path)
    sweep_remote = TierSweeper.sweep_remote
    has_swept = threading.Event()
    may_go_on = threading.Event()

    async def sweep_and_wait(*arguments):
        await sweep_remote(*arguments)
        has_swept.set()
        await asyncio.to_thread(may_go_on.wait, 30)

    monkeypatch.setattr(TierSweeper, "sweep_remote", sweep_and_wait)
    with ThreadPoolExecutor() as pool:
        with stuck(monkeypatch, RemoteTier, "write") as waiting:
            Engine().store(newcomer, ANSWERED)
            assert waiting.wait(30)
            delayed_daemons.remove(0)
            clearing = pool.submit(admin_of(leader).clear, SECRET)
            assert has_swept.wait(30)
        wait_until(lambda: newcomer.stats()["remote_writes"] == 5)
        delayed_daemons.clear()
        wait_until(lambda: newcomer.stats()["entries"] == 0)
        may_go_on.set()
        failed = clearing.result()["failed"]
    if max_rounds == 1:
        assert hit(leader, ANSWERED) == 5 * CHUNK
        assert "joined during the clear" in str(failed)
    else:
        assert (failed, hit(leader, ANSWERED), hit(newcomer, ANSWERED)) == ({}, 0, 0)


def test_a_daemon_that_hangs_is_named_and_one_that_was_killed_is_not(
    start_daemon, join, open_cache, shared, tmp_path, admin_of, monkeypatch
):
    daemon = start_daemon("--remote", shared)
    client = open_cache(address=daemon.address, timeout=60)
    Engine().store(client, SECRET)
    client.flush()
    admin = admin_of(join(remote=shared))
    daemon.process.send_signal(signal.SIGSTOP)
    with monkeypatch.context() as patch:
        patch.setattr(broadcast, "START_SECONDS", 0.2)
        ((place, reason),) = admin.clear(SECRET)["failed"].items()
    daemon.process.send_signal(signal.SIGCONT)
    assert f"pid {daemon.process.pid}" in place
    assert "does not answer" in reason
    wait_until(lambda: client.stats().get("entries") == 0)
    daemon.stop()
    assert not admin.clear(SECRET)["failed"]
    assert not records(tmp_path)


def test_a_daemon_that_has_long_been_silent_is_named_until_it_is_forgotten(
    start_daemon, join, open_cache, shared, admin_of, monkeypatch
):
    daemon = start_daemon("--remote", shared)
    admin_of(open_cache(address=daemon.address, timeout=60)).clear(salt="nobody")
    admin = admin_of(join(remote=shared))
    monkeypatch.setattr(clear_log, "SILENT_SECONDS", 0)
    monkeypatch.setattr(broadcast, "SILENT_START_SECONDS", 0)
    monkeypatch.setattr(broadcast, "START_SECONDS", 0.5)
    daemon.process.send_signal(signal.SIGSTOP)
    try:
        assert "does not answer" in str(admin.clear(SECRET, forget_stopped=True)["failed"])  # it is seen to run
        monkeypatch.setattr(clear_log, "_machine_id", lambda: "another")
        for _ in range(2):
            ((place, reason),) = admin.clear(SECRET)["failed"].items()
            assert f"pid {daemon.process.pid}" in place
            assert "--forget-stopped" in reason
        assert not admin.clear(SECRET, forget_stopped=True)["failed"]
        assert not admin.clear(SECRET)["failed"]
    finally:
        daemon.process.send_signal(signal.SIGCONT)


def test_a_daemon_that_was_killed_before_a_reboot_can_be_forgotten_from_another_node(
    join, shared, tmp_path, admin_of, monkeypatch
):
    monkeypatch.setattr(broadcast, "SILENT_START_SECONDS", 0.1)
    settings = {"disk": tmp_path / "own", "remote": shared}
    join(**settings).close()
    notes = tmp_path / "own/v1/notes"
    report = clear_log.DaemonReport(name="node (pid 1)", machine="an earlier boot", pid=1, seen=time.time() - 600)
    (notes / f"daemon-{bytes(clear_log.ID_BYTES).hex()}").write_bytes(msgspec.msgpack.encode(report))
    add_daemons_to_board(tmp_path / "own", 1)
    join(**settings)
    admin = admin_of(join(remote=shared))
    assert "node (pid 1)" in str(admin.clear(SECRET)["failed"])
    assert not admin.clear(SECRET, forget_stopped=True)["failed"]
    assert not admin.clear(SECRET)["failed"]


def test_daemons_that_stop_at_the_same_moment_do_not_fail_the_next_clear(
    join, open_cache, shared, admin_of, monkeypatch
):
    stopping = [join(remote=shared) for _ in range(2)]
    both_have_read = threading.Barrier(2)
    write_note = RemoteTier.write_note

    def write_together(tier, name, data):
        if name == clear_log.BOARD_NOTE:
            both_have_read.wait(30)
        write_note(tier, name, data)

    with monkeypatch.context() as patch, ThreadPoolExecutor() as pool:
        patch.setattr(RemoteTier, "write_note", write_together)
        patch.setattr(coordinator, "LEAVE_SECONDS", 30)
        list(pool.map(kvloom.Cache.close, stopping))
    monkeypatch.setattr(broadcast, "SILENT_START_SECONDS", 0.1)
    assert not admin_of(open_cache(remote=shared)).clear(salt="a")["failed"]


def test_a_daemon_that_was_cut_off_reads_the_log_before_it_writes(join, shared, tmp_path, admin_of, monkeypatch):
    monkeypatch.setattr(follower, "POLL_SECONDS", 600)
    monkeypatch.setattr(follower, "FRESH_SECONDS", 0.01)
    monkeypatch.setattr(broadcast, "START_SECONDS", 0.1)
    absent = join(SECRET, remote=shared)
    time.sleep(0.3)  # for the poll that its own clear has asked for; the next is in 600 s
    clearer = join(remote=shared)
    assert admin_of(clearer).clear(salt="a")["failed"]
    assert absent.stats()["entries"] == 2
    admin_of(absent).move(SECRET, to="remote")
    assert not records(tmp_path)


@pytest.mark.parametrize("pinned_by", ["own", "another"])
def test_pinned_entries_are_an_error_unless_it_is_forced(join, shared, tmp_path, admin_of, pinned_by):
    pinning = join(SECRET, remote=shared)
    admin_of(pinning).pin(SECRET)
    clearer = pinning if pinned_by == "own" else join(remote=shared)
    command = ["clear", "--address", clearer.address, "--salt", "a"]
    assert "2 pinned entries are left" in str(CliRunner().invoke(app, command).exception)
    assert hit(pinning, SECRET) == 2 * CHUNK
    assert CliRunner().invoke(app, [*command, "--force"]).exit_code == 0
    assert hit(pinning, SECRET) == 0
    assert not records(tmp_path)


def add_daemons_to_board(folder, count):
    """Put `count` made-up daemons on the board of a tier's directory."""
    path = folder / "v1/notes/clears"
    board = msgspec.msgpack.decode(path.read_bytes(), type=clear_log.ClearBoard)
    board.daemons |= {number.to_bytes(clear_log.ID_BYTES) for number in range(count)}
    path.write_bytes(msgspec.msgpack.encode(board))


def test_a_clear_reads_the_reports_of_many_daemons_at_once(join, shared, tmp_path, admin_of, monkeypatch):
    admin = admin_of(join(remote=shared))
    add_daemons_to_board(tmp_path / "shared", 8)
    all_are_read = threading.Barrier(8)
    read_note = RemoteTier.read_note

    def read_together(tier, name):
        if name.startswith("daemon-"):
            all_are_read.wait(10)
        return read_note(tier, name)

    monkeypatch.setattr(RemoteTier, "read_note", read_together)
    monkeypatch.setattr(broadcast, "SILENT_START_SECONDS", -1)
    assert not admin.clear(salt="a")["failed"]


@pytest.mark.parametrize(("daemons", "reads_per_second"), [(2, 20), (50, 100), (1000, 1000)])
def test_a_large_fleet_reads_the_log_no_more_often_during_a_clear(monkeypatch, daemons, reads_per_second):
    monkeypatch.setattr(follower, "POLL_SECONDS", 1.0)
    board = clear_log.ClearBoard(id=bytes(8), daemons={number.to_bytes(8) for number in range(daemons)})
    assert follower.poll_seconds(board) == 1
    board.clears[bytes(8)] = clear_log.LoggedClear(1, 0, clear_log.ClearStage.BEGUN)
    assert daemons / follower.poll_seconds(board) == pytest.approx(reads_per_second)


def test_the_log_has_no_token_key_or_salt(join, shared, tmp_path, admin_of):
    asked = prompt(2 * CHUNK, salt="a secret salt")
    admin = admin_of(join(asked, remote=shared))
    keys = kvloom.chunk_keys(asked, MODEL, CHUNK)
    admin.clear(asked)
    admin.clear(keys=[key.hex() for key in keys])
    notes = b"".join(path.read_bytes() for path in tmp_path.glob("shared/v1/notes/clear*"))
    unsalted = PromptDigests(kvloom.Prompt(asked.tokens), CHUNK).pack()
    assert PromptDigests(asked, CHUNK).pack()[:8] in notes
    assert not any(secret in notes for secret in (b"secret", bytes(asked.token_bytes[:8]), keys[0][:16], unsalted[:8]))
