"""Prompts that are larger than RAM, slow and failing disks, and bursts. They count and gate; nothing is timed."""

import asyncio
import contextlib
import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import kvloom
from kvloom.cli.simulate.replay import SimulatedCache, make_header
from kvloom.client.copy.copier import Copier
from kvloom.core.record import Header
from kvloom.store import backlog, breaker, index, reader, writer
from kvloom.store.loader import Loader, ReadOptions
from kvloom.store.store import Store
from kvloom.store.tiers.disk import DiskTier

from support import CHUNK, ENTRY, Engine, hit, prompt, wait_until

LONG = prompt(32 * CHUNK, salt="long")
SHORT = prompt(2 * CHUNK, seed=1, salt="short")
STEP = 2 * CHUNK


class Gate:
    """Stands before one method of the disk. While it is shut, each call needs a permit, and shows progress."""

    def __init__(self, monkeypatch, cleanup, method):
        self.headers = []  # of the calls that have arrived
        self.delay = 0
        self.is_shut = False
        self.is_silent = False
        self._permits = threading.Semaphore(0)
        call = getattr(DiskTier, method)

        def gated(disk, header, *rest):
            self.headers.append(header)
            time.sleep(self.delay)
            while self.is_shut and not self._permits.acquire(timeout=0.005):
                if not self.is_silent:
                    breaker.heartbeat()
            return call(disk, header, *rest)

        monkeypatch.setattr(DiskTier, method, gated)
        self._cleanup = cleanup

    def shut(self):
        self.is_shut = True
        self._cleanup.callback(self.open)

    def open(self):
        self.is_shut = False

    def let_one_pass(self):
        num_arrived = len(self.headers)
        self._permits.release()
        wait_until(lambda: len(self.headers) > num_arrived)


@pytest.fixture
def reads(monkeypatch, cleanup):
    return Gate(monkeypatch, cleanup, "read")


@pytest.fixture
def writes(monkeypatch, cleanup):
    return Gate(monkeypatch, cleanup, "write")


@pytest.fixture
def background(cleanup):
    threads = ThreadPoolExecutor()
    cleanup.callback(threads.shutdown, wait=False)
    return threads.submit


@pytest.fixture
def disk(tmp_path, open_cache, engine):
    """Return a directory that contains LONG and SHORT, and that no daemon has open."""
    with open_cache(disk=tmp_path) as cache:
        engine.store(cache, LONG)
        engine.store(cache, SHORT)
    return tmp_path


def steps(request=LONG):
    """Yield the prompt so far, and where the step began, as a chunked prefill has them."""
    for end in range(STEP, len(request) + 1, STEP):
        yield request.head(end), end - STEP


def on_disk(cache, request):
    return hit(cache, request, tiers=["disk"])


# A prompt that is larger than RAM


@pytest.mark.many_copies
@pytest.mark.parametrize("in_steps", [False, True])
def test_a_prompt_larger_than_ram_is_cached_whole_and_loads_whole(route, in_steps, writes, open_cache, tmp_path):
    writes.delay = 0.01
    cache = open_cache(memory=6 * ENTRY, disk=tmp_path)
    engine = Engine()
    engine.compute(LONG)
    for so_far, start in steps() if in_steps else [(LONG, 0)]:
        assert cache.store(so_far, engine.pages, engine.blocks, skip=start) == len(so_far)
    assert engine.load(cache, LONG) == len(LONG)
    assert cache.flush()
    assert [cache.stats()[name] for name in ("disk_writes", "unstored_entries", "leases")] == [32, 0, 0]


def test_a_store_that_may_not_wait_ends_where_ram_does(writes, open_cache, engine, tmp_path):
    cache = open_cache(memory=6 * ENTRY, disk=tmp_path)
    writes.shut()
    assert engine.store(cache, LONG, max_wait=0) == 6 * CHUNK
    assert cache.stats()["unstored_entries"] == 26
    with pytest.raises(ValueError, match="max_wait"):
        engine.store(cache, LONG, max_wait=-1)


@pytest.mark.many_copies
@pytest.mark.parametrize(("keeps_pages", "tokens"), [(True, len(LONG)), (False, 6 * CHUNK)])
def test_queued_stores_never_wait_and_finish_stores_the_rest(runtime, keeps_pages, tokens, open_cache, tmp_path):
    cache = open_cache(memory=6 * ENTRY, disk=tmp_path)
    engine = Engine()
    engine.compute(LONG)
    stores = [
        cache.queue_store(so_far, engine.pages, engine.blocks, skip=start, keeps_pages=keeps_pages)
        for so_far, start in steps()
    ]
    assert hit(cache, LONG) == 0
    for store in stores:
        store.finish(commit=True)
    assert engine.load(cache, LONG) == tokens
    assert not cache.faults


def test_a_remote_tier_alone_takes_a_prompt_larger_than_ram(open_cache, engine, tmp_path):
    cache = open_cache(memory=6 * ENTRY, remote=f"file://{tmp_path}")
    engine.store(cache, LONG)
    assert engine.load(cache, LONG) == len(LONG)


def test_other_stores_neither_wait_for_a_long_prompt_nor_leave_a_hole_in_it(writes, open_cache, background, tmp_path):
    cache = open_cache(memory=16 * ENTRY, disk=tmp_path, timeout=60)
    writes.shut()
    long_store = background(Engine().store, cache, LONG)
    wait_until(lambda: cache.stats()["entries"] >= 12)
    engine = Engine()
    for seed in range(2, 10):
        request = prompt(2 * CHUNK, seed)
        assert engine.store(cache, request, tiers=["memory"]) == engine.load(cache, request) == 2 * CHUNK
    writes.open()
    assert long_store.result() == engine.load(cache, LONG) == len(LONG)


def test_a_hung_disk_ends_the_wait_and_ram_caches_on(writes, open_cache, engine, tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "STALL_SECONDS", 0.2)
    cache = open_cache(memory=6 * ENTRY, disk=tmp_path, timeout=600)
    writes.is_silent = True
    writes.shut()
    assert engine.store(cache, LONG) == 6 * CHUNK
    requests = [prompt(CHUNK, seed) for seed in range(2, 4)]  # the hung writes lease four entries
    assert [engine.store(cache, request) for request in requests] == [CHUNK] * 2
    assert [engine.load(cache, request) for request in requests] == [CHUNK] * 2


# Deadlines


def test_a_load_outlasts_the_timeout_while_the_disk_gets_on(disk, reads, open_cache, background):
    cache = open_cache(disk=disk, timeout=1)
    reads.shut()
    load = background(Engine().load, cache, LONG)
    prefetch = cache.lookup_async(SHORT)
    time.sleep(1.5)
    reads.open()
    assert (load.result(), prefetch.result().tokens) == (len(LONG), len(SHORT))
    assert (cache.stats()["disk_timeouts"], dict(cache.faults)) == (0, {})


def test_a_load_gives_up_if_room_in_ram_only_trickles_in(disk, open_cache, engine, monkeypatch):
    cache = open_cache(disk=disk, timeout=1)
    start_load = Loader.start_load
    room_at = 0

    def start_one_load_now_and_then(*arguments):
        nonlocal room_at
        if time.monotonic() < room_at:
            return None
        room_at = time.monotonic() + 0.2
        return start_load(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Loader, "start_load", start_one_load_now_and_then)
        patch.setattr(Loader, "expects_room", lambda *_: True)
        assert 0 < engine.load(cache, LONG) < len(LONG)
    assert engine.load(cache, LONG) == len(LONG)


def test_a_hold_keeps_to_the_timeout_as_an_engines_step_waits_for_it(disk, reads, open_cache, engine):
    cache = open_cache(disk=disk, timeout=1)
    reads.shut()
    assert cache.hold(LONG, engine.pages).end == 0
    assert cache.stats()["disk_timeouts"] == 1


def test_a_load_ends_when_the_disk_falls_silent(disk, reads, open_cache, engine):
    cache = open_cache(disk=disk, timeout=1)
    reads.is_silent = True
    reads.shut()
    assert engine.load(cache, LONG) == 0
    assert (cache.stats()["disk_timeouts"], dict(cache.faults)) == (1, {"short_load": 1})


# Loads beside each other


def test_a_load_copies_what_has_arrived_while_the_disk_reads_on(disk, open_cache, engine, monkeypatch):
    has_copied = threading.Event()
    read = DiskTier.read
    run = Copier.run

    def read_the_tail_after_a_copy(tier, header, into):
        assert header.position < 16 * CHUNK or has_copied.wait(3)
        return read(tier, header, into)

    monkeypatch.setattr(DiskTier, "read", read_the_tail_after_a_copy)
    monkeypatch.setattr(Copier, "run", lambda *args: (run(*args), has_copied.set()))
    assert engine.load(open_cache(disk=disk), LONG) == len(LONG)


@pytest.mark.parametrize("is_fair", [True, False])
def test_a_tenant_waits_one_round_however_many_loads_another_has(is_fair, reads, open_cache, tmp_path, monkeypatch):
    monkeypatch.setattr(reader, "READS_PER_DIRECTORY", 1)
    acquire = reader.FairTurns.acquire
    waiting = []

    def note_and_acquire(turns, tenant):
        waiting.append(tenant)
        return acquire(turns, tenant if is_fair else "")

    monkeypatch.setattr(reader.FairTurns, "acquire", note_and_acquire)
    cache = open_cache(disk=tmp_path, timeout=60)
    many = [prompt(8 * CHUNK, seed, salt="long") for seed in range(6)]
    for request in [*many, SHORT]:
        Engine().store(cache, request, tiers=["disk"])
    cache.flush()
    reads.shut()
    lookups = [cache.lookup_async(request) for request in many]
    wait_until(lambda: len(waiting) == 7)
    lookups.append(cache.lookup_async(SHORT))
    wait_until(lambda: len(waiting) == 8)
    for _ in range(2):
        reads.let_one_pass()
    assert (reads.headers[2].tenant != reads.headers[0].tenant) == is_fair
    reads.open()
    assert [lookup.result().tokens for lookup in lookups] == [*map(len, many), len(SHORT)]


def test_a_load_larger_than_ram_leaves_room_for_others(disk, reads, open_cache, background):
    cache = open_cache(disk=disk, memory=8 * ENTRY, timeout=60)
    reads.shut()
    load = background(Engine().load, cache, LONG)
    wait_until(lambda: len(reads.headers) == 4)  # a batch, and as much of the next
    assert Engine().store(cache, prompt(4 * CHUNK, seed=2), tiers=["memory"]) == 4 * CHUNK
    reads.open()
    assert load.result() == len(LONG)
    assert cache.stats()["disk_reads"] == 32


@pytest.mark.parametrize("is_cancelled", [True, False])
def test_reads_stop_when_their_client_gives_up(is_cancelled, disk, reads, open_cache):
    cache = open_cache(disk=disk)
    reads.shut()
    lookup = cache.lookup_async(LONG)
    wait_until(lambda: len(reads.headers) == reader.READS_PER_DIRECTORY)
    if is_cancelled:
        lookup.cancel()
        wait_until(lambda: not cache.stats()["leases"])
    reads.open()
    num_reads = reader.READS_PER_DIRECTORY if is_cancelled else 32
    wait_until(lambda: cache.stats()["disk_reads"] >= num_reads)
    assert cache.flush()
    assert len(reads.headers) == num_reads


def test_reads_stop_when_their_client_is_killed(disk, reads, open_cache, start_python):
    cache = open_cache(disk=disk)
    reads.shut()
    client = start_python(f"""
        cache = kvloom.Cache(MODEL, address={cache.address!r})
        Engine().load(cache, prompt(32 * CHUNK, salt="long"))
    """)
    wait_until(lambda: len(reads.headers) == reader.READS_PER_DIRECTORY, seconds=120)
    client.kill()
    wait_until(lambda: not cache.stats()["leases"])
    reads.open()
    wait_until(lambda: cache.stats()["disk_reads"] == reader.READS_PER_DIRECTORY)
    assert cache.flush()
    assert len(reads.headers) == reader.READS_PER_DIRECTORY


# Pins


@pytest.mark.parametrize(("tiers", "tokens"), [(None, 2 * CHUNK), (["memory"], 0)])
def test_pins_give_way_only_if_a_lower_tier_has_their_entries(tiers, tokens, open_cache, engine, tmp_path):
    cache = open_cache(memory=32 * ENTRY, disk=tmp_path)
    engine.store(cache, LONG, tiers=tiers)
    cache.flush()
    with cache.lookup(LONG):
        requests = [prompt(2 * CHUNK, seed) for seed in range(2, 6)]
        for request in requests:
            engine.store(cache, request, tiers=["memory"])
        assert [hit(cache, request) for request in requests] == [tokens] * 4
        assert engine.load(cache, LONG) == len(LONG)


@pytest.mark.parametrize("eviction", ["lru", "adaptive"])
@pytest.mark.parametrize("num_unpinned", [0, 1])
def test_an_eviction_does_not_search_all_that_is_pinned(eviction, num_unpinned, monkeypatch):

    monkeypatch.setattr(index, "MAX_REFUSALS", 64)
    cache = SimulatedCache(2000 + num_unpinned, eviction)
    keys = [number.to_bytes(8) for number in range(2200)]
    cache.store(keys[:2000], [make_header(key, 1) for key in keys[:2000]])
    cache.index.pin(keys[:2000])
    policy = cache.index.ledger.policy
    victim = policy.victim
    asked = []
    monkeypatch.setattr(policy, "victim", lambda may_go: victim(lambda key: asked.append(key) or may_go(key)))
    for key in keys[2000:]:
        cache.store([key], [make_header(key, 1)])
        assert cache.lookup([key]) == num_unpinned
    assert cache.lookup(keys) == 2000
    assert len(asked) < 200 * 2 * index.REFUSALS_PER_EVICTION  # a whole search would ask 2000 times for each


# Writes


def fail_writes(monkeypatch, should_fail):
    write = DiskTier.write

    def write_or_fail(disk, header, *rest):
        if should_fail(header):
            raise OSError("Input/output error")
        return write(disk, header, *rest)

    monkeypatch.setattr(DiskTier, "write", write_or_fail)
    monkeypatch.setattr(breaker, "RETRY_SECONDS", 0.02)
    monkeypatch.setattr(backlog, "FIRST_RETRY_SECONDS", 0.02)
    monkeypatch.setattr(writer, "UPKEEP_SECONDS", 0.02)


def test_what_a_failed_write_left_out_is_written_later_unasked(open_cache, engine, tmp_path, monkeypatch):
    calls = itertools.count()
    fail_writes(monkeypatch, lambda _: next(calls) == 3)
    cache = open_cache(disk=tmp_path)
    engine.store(cache, LONG)
    wait_until(lambda: cache.stats()["disk_writes"] == 32)
    stats = cache.stats()
    assert stats["disk_late_writes"] == stats["disk_dropped_writes"] > 0
    assert on_disk(cache, LONG) == len(LONG)


def test_a_failed_write_of_what_is_then_cleared_is_never_done(open_cache, engine, tmp_path, monkeypatch):
    is_broken = True
    fail_writes(monkeypatch, lambda _: is_broken)
    cache = open_cache(disk=tmp_path)
    engine.store(cache, LONG)
    engine.store(cache, SHORT)
    assert not cache.flush()
    kvloom.Admin(cache.address).clear(salt="long")
    is_broken = False
    wait_until(lambda: on_disk(cache, SHORT) == len(SHORT))
    cache.flush()
    assert (cache.stats()["disk_writes"], hit(cache, LONG)) == (2, 0)


def test_an_entry_that_a_working_disk_never_takes_is_given_up(open_cache, engine, tmp_path, monkeypatch):
    (bad_key,) = open_cache().entry_keys(prompt(CHUNK))
    fail_writes(monkeypatch, lambda header: header.key == bad_key)
    cache = open_cache(disk=tmp_path)
    engine.store(cache, prompt(CHUNK))
    seeds = itertools.count(1)

    def works_without_errors():
        errors_before = cache.stats()["disk_write_errors"]
        time.sleep(0.03)
        engine.store(cache, prompt(CHUNK, next(seeds)))
        return cache.flush() and cache.flush() and cache.stats()["disk_write_errors"] == errors_before

    wait_until(works_without_errors)
    assert cache.stats()["disk_write_errors"] >= backlog.MAX_FAILURES


def test_small_stores_keep_several_writes_running(writes, open_cache, engine, tmp_path):
    cache = open_cache(disk=tmp_path)
    writes.shut()
    for seed in range(8):
        engine.store(cache, prompt(CHUNK, seed))
    wait_until(lambda: len(writes.headers) == writer.WRITES_PER_DIRECTORY)


def test_a_long_prefill_costs_the_queue_and_the_disk_only_its_new_chunks(writes, open_cache, tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "MAX_QUEUED_KEYS", 512)  # the chains of its 256 steps add up to 32,896
    touched = []
    touch = DiskTier.touch
    monkeypatch.setattr(DiskTier, "touch", lambda disk, keys: (touched.extend(keys), touch(disk, keys)))
    monkeypatch.setattr(backlog, "FEW_KEYS", 4)
    monkeypatch.setattr(writer, "UPKEEP_SECONDS", 600)
    cache = open_cache(disk=tmp_path, chunk_size=1)
    request = prompt(256)
    engine = Engine()
    engine.compute(request)
    writes.shut()
    for end in range(1, 257):
        cache.store(request.head(end), engine.pages, engine.blocks, skip=end - 1)
    writes.open()
    assert cache.flush()
    assert on_disk(cache, request) == 256
    assert len(touched) < 16 * 256


@pytest.mark.parametrize("is_behind", [True, False])
def test_a_disk_that_is_behind_writes_conversations_first(is_behind, writes, open_cache, engine, tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "BEHIND_SECONDS", 0 if is_behind else 600)
    cache = open_cache(disk=tmp_path)
    engine.store(cache, SHORT)
    cache.flush()
    writes.shut()
    engine.store(cache, prompt(8 * CHUNK, seed=2))  # which takes every thread
    wait_until(lambda: len(writes.headers) == 2 + writer.WRITES_PER_DIRECTORY)
    next_turn = prompt(3 * CHUNK, seed=1, salt="short")
    for request in (LONG, next_turn):
        hit(cache, request)
        engine.store(cache, request)
    writes.open()
    wait_until(lambda: on_disk(cache, LONG) == len(LONG) and on_disk(cache, next_turn) == len(next_turn))
    keys = [header.key for header in writes.headers]
    assert (keys.index(cache.entry_keys(next_turn)[-1]) < keys.index(cache.entry_keys(LONG)[16])) == is_behind


def test_a_skipped_write_is_counted_once_its_entry_is_evicted(writes, open_cache, engine, tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "BEHIND_SECONDS", 0)
    cache = open_cache(memory=24 * ENTRY, disk=tmp_path)
    engine.store(cache, prompt(8 * CHUNK, salt="chat"))
    cache.flush()
    writes.shut()
    engine.store(cache, prompt(5 * CHUNK, seed=2))
    wait_until(lambda: len(writes.headers) == 8 + writer.WRITES_PER_DIRECTORY)
    next_turn = prompt(16 * CHUNK, salt="chat")
    for request in (SHORT, next_turn):
        hit(cache, request)
        engine.store(cache, request)
    for _ in range(2):
        writes.let_one_pass()
    engine.store(cache, prompt(20 * CHUNK, seed=3), tiers=["memory"])
    writes.open()
    assert not cache.flush()
    assert cache.stats()["disk_skipped_writes"] == 2


def test_a_long_load_from_ram_alone_stops_at_an_entry_that_has_gone():
    keys = [bytes([number]) * 32 for number in range(9)]

    async def read():
        with contextlib.closing(Store(16 * 4096, None, [], "", "lru")) as store:
            for key in keys[:-1]:
                entry = store.index.allocate(Header(key, key, 0, 16, "m", "t", heads=1, layers=1, part_bytes=4096))
                store.index.publish(entry)
                store.index.release(entry)
            return await store.read_with(ReadOptions(1, batch_multiple=1), store.open_lease(), keys)

    assert 0 < len(asyncio.run(read()).slots) < len(keys)
