"""The disk's index: what it costs, the order in which it evicts, and a tier that works while it is being scanned."""

import contextlib
import gc
import os
import random
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256
from pathlib import Path

import pytest

from kvloom.core import record
from kvloom.core.record import Header
from kvloom.store.eviction import EntryInfo
from kvloom.store.tiers.disk import DiskTier, record_table
from kvloom.store.tiers.disk import eviction as disk_eviction
from kvloom.store.tiers.disk import scan as disk_scan
from kvloom.store.tiers.disk.directory import DiskDirectory
from kvloom.store.tiers.disk.eviction import DiskEviction
from kvloom.store.tiers.disk.index import DiskIndex, IndexedRecord
from kvloom.store.tiers.folder import record_path

from support import records, wait_until

PAYLOAD = [memoryview(b"some KV.")]
RECORD_BYTES = record.HEADER_BYTES + 8


def key_of(name):
    return sha256(repr(name).encode()).digest()


def header_of(name, tenant="", expires=0):
    return Header(key_of(name), bytes(32), 0, 1, "model", tenant, 1, 1, 8, expires=expires)


def leave_records(directory, headers):
    """Write records as an earlier daemon would have, the first one least recently used."""
    for age, header in enumerate(headers, 1):
        path = Path(directory, record_path(header.key))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(b"".join(record.build_record(header, PAYLOAD)))
        os.utime(path, (age, age))


@pytest.fixture
def open_tier(tmp_path, cleanup):
    def open_tier(num_records):
        return cleanup.enter_context(contextlib.closing(DiskTier(str(tmp_path), num_records * RECORD_BYTES)))

    return open_tier


def test_the_index_agrees_with_a_dict_for_records_of_any_shape(monkeypatch):
    monkeypatch.setattr(record_table, "NUM_BUCKETS", 7)
    monkeypatch.setattr(record_table, "BLOCK_ROWS", 16)
    monkeypatch.setattr("kvloom.store.tiers.disk.index.SEARCH_ROWS", 50)
    rng = random.Random(0)
    keys = [key_of(number)[:size] + bytes(padding) for number in range(60) for size, padding in ((5, 0), (32, 0))]
    keys += [key + bytes(padding) for key in keys[:40] for padding in (1, 2, 32)]
    index = DiskIndex()
    expected = {}
    for used_at in range(1, 4000):
        key = rng.choice(keys)
        if rng.random() < 0.4:
            assert index.remove(key) == expected.pop(key, None)
            continue
        numbers = [rng.choice([1, 7, 4096, 2**32 - 1] * 9 + [2**40]) for _ in range(4)]
        lineage = rng.randbytes(rng.choice([0, 28, 28, 64]))
        info = EntryInfo(rng.choice("ab"), rng.choice(["", "a", "t"]), *numbers, rng.choice(keys), lineage)
        expected[key] = IndexedRecord(key, info, rng.randrange(2), used_at)
        index.put(expected[key])
    assert dict(index.entries()) == {key: indexed.info for key, indexed in expected.items()}
    assert index.used == sum(index.used_by_tenant().values()) == sum(each.info.size for each in expected.values())
    by_age = sorted(expected.values(), key=lambda indexed: indexed.used_at)
    assert list(index.oldest(20)) == by_age[:20]
    assert (
        list(index.oldest(9, "", 1)) == [each for each in by_age if (each.info.tenant, each.directory) == ("", 1)][:9]
    )


def test_a_record_costs_no_object_and_few_bytes_and_a_salt_goes_with_its_records():
    index = DiskIndex()
    count = 10_000

    def fill_and_measure(first):
        for number in range(first, first + count):
            info = EntryInfo("model", f"tenant {number // 100}", 256, 1 << 25, 0, number, key_of(0), bytes(28))
            index.put(IndexedRecord(key_of(number), info, 0, number + 1))
        return tracemalloc.get_traced_memory()[0]

    gc.collect()
    num_objects = len(gc.get_objects())
    tracemalloc.start()
    try:
        filled_bytes = fill_and_measure(0)
        for number in range(count):
            index.remove(key_of(number))
        assert (index.used_by_tenant(), index._table.names.numbers) == ({}, {})
        assert fill_and_measure(count) < 1.02 * filled_bytes < 160 * count
    finally:
        tracemalloc.stop()
    assert len(gc.get_objects()) < num_objects + count / 10


def test_uses_cost_no_call_until_they_are_saved_and_their_order_outlasts_a_restart(open_tier, tmp_path, monkeypatch):
    leave_records(tmp_path, map(header_of, range(8)))
    calls = []
    utime = os.utime
    monkeypatch.setattr(os, "utime", lambda *args, **options: calls.append(utime(*args, **options)))
    tier = open_tier(8)
    tier.tidy(True, ())
    for _ in range(100):
        tier.touch([key_of(number) for number in (2, 0, 1)])
        tier.expire()
    assert not calls
    tier.close()
    assert len(calls) == 3

    monkeypatch.setattr("kvloom.store.tiers.disk.tier.SAVE_SECONDS", 0)
    tier = open_tier(2)
    tier.tidy(True, ())
    assert dict(tier.list_entries(None)).keys() == {key_of(2), key_of(0)}
    tier.touch([key_of(0)])
    wait_until(lambda: tier.expire() or len(calls) == 4)  # so a daemon that is killed loses only its last uses


@contextlib.contextmanager
def half_scanned(tier, monkeypatch):
    """Run the first scan, and hold it at the middle shard until the block ends."""
    may_go_on = threading.Event()
    held_threads = []
    inspect = DiskDirectory.inspect

    def inspect_the_first_half(directory, key):
        if key[0] >= 128 and not may_go_on.is_set():
            held_threads.append(key)
            may_go_on.wait()
        return inspect(directory, key)

    monkeypatch.setattr(DiskDirectory, "inspect", inspect_the_first_half)
    monkeypatch.setattr(disk_scan, "BATCH_KEYS", 1)
    monkeypatch.setattr(disk_scan, "MIN_SAMPLE_RECORDS", 50)
    with ThreadPoolExecutor(1) as pool:
        scan = pool.submit(tier.tidy, True, ())
        try:
            wait_until(lambda: len(held_threads) == disk_scan.SCAN_THREADS)
            yield
        finally:
            may_go_on.set()
        scan.result()


@pytest.mark.parametrize(("capacity", "during", "after"), [(300, 400, 300), (1000, 440, 440)])
def test_during_the_scan_a_disk_is_read_and_written_and_grows_only_if_it_has_room(
    capacity, during, after, open_tier, tmp_path, monkeypatch
):
    leave_records(tmp_path, map(header_of, range(400)))
    tier = open_tier(capacity)
    unscanned = next(header_of(number) for number in range(400) if key_of(number)[0] > 200)
    with half_scanned(tier, monkeypatch):
        assert not tier.is_indexed(unscanned.key)
        assert tier.read(tier.describe(unscanned.key), [memoryview(bytearray(8))])
        for number in range(400, 440):
            assert tier.write(header_of(number), PAYLOAD, ())
        assert len(records(tmp_path)) == during
    assert len(records(tmp_path)) == tier.used / RECORD_BYTES == after
    assert all(tier.contains([unscanned.key, *map(key_of, range(399, 440))]))


def test_expiry_deletes_and_quotas_hold_for_records_that_the_scan_has_not_reached(open_tier, tmp_path, monkeypatch):
    now = int(time.time())
    expired = [header_of(number, "expired", expires=now - 1) for number in range(20)]
    deleted = [header_of(number, "deleted") for number in range(20, 40)]
    limited = [header_of(number, "limited") for number in range(40, 80)]
    leave_records(tmp_path, expired + deleted + limited)
    tier = open_tier(1000)
    tier.set_quotas({"limited": 10 * RECORD_BYTES})
    with half_scanned(tier, monkeypatch):
        assert not any(tier.contains([header.key for header in expired]))
        tier.delete([header.key for header in deleted], "cleared")
    assert dict(tier.list_entries(None)).keys() == {header.key for header in limited[-10:]}
    assert len(records(tmp_path)) == 10


def count_hits(policy_name):
    """Replay chats that go on, between documents that are read once, and return the keys that hit."""
    index = DiskIndex()
    eviction = DiskEviction(index, policy_name)
    eviction.catch_up()
    rng = random.Random(0)
    num_hits = 0
    for turn in range(600):
        is_chat = turn % 2
        name = rng.randrange(40) if is_chat else ("document", turn)
        chain = [key_of((name, depth)) for depth in range(4 if is_chat else 16)]
        hits = next((depth for depth, key in enumerate(chain) if index.get(key) is None), len(chain))
        num_hits += hits
        eviction.record_request(chain, hits)
        for parent, key in list(zip([b"root", *chain], chain, strict=False))[hits:]:
            if len(index) == 256:
                index.remove(eviction.victim(chain))
            index.put(IndexedRecord(key, EntryInfo("model", "", 1, 1, 0, 0, parent), 0, index.now()))
            eviction.add(key)
        eviction.touch(chain)
        eviction.update()
    return num_hits


def test_the_adaptive_policy_beats_lru_until_the_records_are_too_many_for_it(monkeypatch):
    lru_hits = count_hits("lru")
    assert count_hits("adaptive") > 1.3 * lru_hits
    monkeypatch.setattr(disk_eviction, "MAX_ADAPTIVE_RECORDS", 100)
    assert count_hits("adaptive") == lru_hits
