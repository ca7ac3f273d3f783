"""A clean stop writes all that it can, whenever a tier has failed, and warns if that was not everything."""

import threading

import pytest

import kvloom
from kvloom.core import protocol
from kvloom.store import backlog
from kvloom.store.tiers.disk import DiskTier
from kvloom.store.tiers.remote import RemoteTier

from support import CHUNK, ENTRY, RECORD, hit, prompt, records, wait_until

LONG = prompt(32 * CHUNK)
WARNING = "stopped with writes undone"

# It runs in the daemon's process. Each case redefines `fails`, which is asked before every write to the disk.
FAULTY_DISK = """
import itertools, os, threading
from kvloom.daemon import server
from kvloom.store import backlog, store
from kvloom.store.tiers.disk import DiskTier

server.DRAIN_SECONDS = 3600  # so that a stop has to end by itself
backlog.FIRST_RETRY_SECONDS = 600  # so that only the stop tries again
stopping = threading.Event()
calls = itertools.count()
write = DiskTier.write
freeze = store.Store.freeze

def fails(header):
    return False

def write_or_fail(disk, header, *rest):
    if fails(header):
        raise OSError("Input/output error")
    return write(disk, header, *rest)

DiskTier.write = write_or_fail
store.Store.freeze = lambda self: (stopping.set(), freeze(self))
"""
PASSING_FAULTS = {
    "until_the_stop": "def fails(_): return not stopping.is_set()",
    "first_write_of_the_stop": "def fails(_): return stopping.wait() and next(calls) == 0",
    "now_and_then": "def fails(_): return stopping.wait() and next(calls) % 8 == 5",
    "before_and_during_the_stop": """
def fails(_):
    number = next(calls)
    if number == 1:
        stopping.wait()
    return number < 2
""",
}
LASTING_FAULTS = {
    "broken": "def fails(_): return True",
    "no_room": "DiskTier.write = lambda *_: not stopping.wait()",
    "given_up": "backlog.MAX_FAILURES = 0\ndef fails(_): return stopping.wait()",
}


@pytest.fixture
def stop(capfd):
    """Stops a daemon, and returns whether it has warned."""

    def stop(daemon):
        daemon.process.terminate()
        assert daemon.process.wait() == 0
        return WARNING in capfd.readouterr().err

    return stop


@pytest.fixture
def start_with_long_prompt(start_daemon, open_cache, engine, tmp_path):
    def start_with_long_prompt(fault, tiers=None, **options):
        daemon = start_daemon("--disk", tmp_path, first=FAULTY_DISK + fault)
        cache = open_cache(address=daemon.address, **options)
        engine.store(cache, LONG, tiers=tiers)
        cache.stats()  # so the daemon has seen the commit
        return daemon, cache

    return start_with_long_prompt


@pytest.fixture
def hang(cleanup):
    may_go_on = threading.Event()
    cleanup.callback(may_go_on.set)
    return lambda *_: may_go_on.wait()


# Failed writes


@pytest.mark.parametrize("tiers", [None, ["disk"]], ids=["all_tiers", "disk_only"])
@pytest.mark.parametrize("fault", PASSING_FAULTS)
def test_a_stop_writes_what_is_queued_and_what_has_failed(
    fault, tiers, start_with_long_prompt, stop, open_cache, engine, tmp_path
):
    daemon, _ = start_with_long_prompt(PASSING_FAULTS[fault], tiers)
    assert not stop(daemon)
    assert engine.load(open_cache(disk=tmp_path), LONG) == len(LONG)


def test_a_stop_writes_what_a_flush_could_not(start_with_long_prompt, stop, open_cache, engine, tmp_path):
    daemon, cache = start_with_long_prompt(PASSING_FAULTS["until_the_stop"])
    assert not cache.flush()
    assert not stop(daemon)
    assert engine.load(open_cache(disk=tmp_path), LONG) == len(LONG)


@pytest.mark.parametrize("fault", LASTING_FAULTS)
def test_a_stop_gives_up_on_a_disk_that_takes_nothing_and_warns(fault, start_with_long_prompt, stop, tmp_path):
    daemon, _ = start_with_long_prompt(LASTING_FAULTS[fault])
    assert stop(daemon)
    assert not records(tmp_path)


@pytest.mark.parametrize("tiers", [None, ["disk"]], ids=["all_tiers", "disk_only"])
def test_a_stop_and_the_usual_retry_write_nothing_twice(tiers, start_with_long_prompt, stop, tmp_path):
    slow_after_one_failure = """
import time
backlog.FIRST_RETRY_SECONDS = 0.6
written = set()

def fails(header):
    if stopping.wait() and next(calls) == 0:
        return True
    if header.key in written:
        os._exit(1)
    written.add(header.key)
    time.sleep(0.25)
"""
    daemon, _ = start_with_long_prompt(slow_after_one_failure, tiers)
    assert not stop(daemon)
    assert len(records(tmp_path)) == 32


def test_a_second_disk_only_store_of_what_is_queued_loses_nothing(start_with_long_prompt, stop, engine, tmp_path):
    daemon, cache = start_with_long_prompt("def fails(_): return not stopping.wait()", ["disk"])
    engine.store(cache, LONG, tiers=["disk"])
    cache.stats()
    assert not stop(daemon)
    assert len(records(tmp_path)) == 32


@pytest.mark.parametrize("has_failed", [True, False])
def test_a_clear_of_one_tier_says_if_failed_writes_may_still_land(has_failed, start_with_long_prompt):
    daemon, cache = start_with_long_prompt(f"def fails(_): return {has_failed}", ["disk"])
    cache.flush()
    result = kvloom.Admin(daemon.address).clear(all=True, tier="disk")
    assert ("disk" in result["failed"]) == has_failed


def test_entries_that_always_fail_keep_no_other_from_the_disk(start_with_long_prompt, stop, cache, tmp_path):
    bad_keys = list(cache.entry_keys(LONG)[:4])  # one for each thread that writes
    daemon, _ = start_with_long_prompt(f"def fails(header): return stopping.wait() and header.key in {bad_keys}")
    assert stop(daemon)
    assert len(records(tmp_path)) == 32 - len(bad_keys)


def test_a_stop_outlasts_one_failed_health_check(start_daemon, stop, open_cache, engine, tmp_path):
    down_until_the_stop = """
from kvloom.store.tiers.remote import RemoteTier

def check(_):
    if not stopping.is_set():
        raise OSError("Connection reset by peer")

RemoteTier.check = check
"""
    remote = f"file://{tmp_path}"
    daemon = start_daemon("--remote", remote, first=FAULTY_DISK + down_until_the_stop)
    cache = open_cache(address=daemon.address)
    wait_until(lambda: cache.stats()["trouble"])
    engine.store(cache, LONG)
    assert not cache.flush()
    assert not stop(daemon)
    assert engine.load(open_cache(remote=remote), LONG) == len(LONG)


def test_a_disk_only_entry_leaves_ram_once_its_late_write_is_done(start_with_long_prompt, tmp_path):
    _, cache = start_with_long_prompt("def fails(_): return next(calls) == 0", ["disk"])
    wait_until(lambda: cache.flush() and len(records(tmp_path)) == 32)
    assert cache.stats()["entries"] == 0


def test_a_close_warns_if_the_retry_of_a_failed_write_hangs(open_cache, engine, tmp_path, hang, monkeypatch, caplog):
    def fail(*_):
        raise OSError("Input/output error")

    monkeypatch.setattr(backlog, "FIRST_RETRY_SECONDS", 600)
    monkeypatch.setattr(DiskTier, "write", fail)
    cache = open_cache(disk=tmp_path)
    engine.store(cache, LONG)
    wait_until(lambda: cache.stats()["disk_dropped_writes"] == 32)
    monkeypatch.setattr(DiskTier, "write", hang)
    cache.close()
    assert WARNING in caplog.text


# What RAM owes to a full disk


@pytest.fixture
def open_small(open_cache, tmp_path):
    sizes = {"memory": 64 * ENTRY, "disk_size": 128 * RECORD}
    return lambda **options: open_cache(disk=tmp_path / "disk", eviction="lru", **sizes | options)


def fill(cache, engine):
    requests = [prompt(2 * CHUNK, seed) for seed in range(100)]
    for request in requests:
        engine.store(cache, request)
        cache.flush()
    return requests


def test_one_tenants_disk_quota_costs_no_other_what_ram_owes(open_small, engine):
    cache = open_small()
    kvloom.Admin(cache.address).quota(salt="small", disk=4 * RECORD)
    fill(cache, engine)
    engine.store(cache, prompt(2 * CHUNK, salt="small"))
    requests = [prompt(2 * CHUNK, seed) for seed in range(200, 220)]
    for request in requests:
        engine.store(cache, request)
    assert cache.stats()["owed_entries"] >= 2 + 2 * len(requests)
    cache.flush()
    assert all(hit(cache, request, tiers=["disk"]) == len(request) for request in requests)


def test_a_hung_remote_tier_costs_a_close_nothing_that_ram_owes(open_small, engine, tmp_path, hang, monkeypatch):
    (tmp_path / "remote").mkdir()
    cache = open_small(remote=f"file://{tmp_path}/remote")
    requests = fill(cache, engine)
    monkeypatch.setattr(RemoteTier, "write", hang)
    engine.store(cache, prompt(2 * CHUNK, seed=300))
    in_ram = [request for request in requests if hit(cache, request, tiers=["memory"]) == len(request)]
    assert cache.stats()["owed_entries"] > len(in_ram) > 16
    cache.close()
    successor = open_small()
    assert all(hit(successor, request) == len(request) for request in in_ram)


# Renewals


@pytest.mark.parametrize("tiers", [None, ["disk"]], ids=["in_ram", "on_disk_only"])
@pytest.mark.parametrize("num_failures", [0, 1])
def test_a_stop_renews_the_records_that_were_claimed(num_failures, tiers, start_with_long_prompt, stop, tmp_path):
    fault = f"def fails(_): return stopping.is_set() and next(calls) < {num_failures}"
    daemon, cache = start_with_long_prompt(fault, tiers, ttl=1000)
    assert cache.flush()
    before = {record: record.read_bytes() for record in records(tmp_path)}
    cache.with_settings(ttl=1500).claim(LONG)
    cache.stats()
    assert [record.read_bytes() == content for record, content in before.items()] == [True] * 32
    assert not stop(daemon)
    assert [record.read_bytes() == content for record, content in before.items()] == [False] * 32


def test_the_renewals_of_a_stop_wait_for_no_client_to_make_room(start_daemon, stop, open_cache, engine, tmp_path):
    no_limit = "store.BATCH_SECONDS = 3600"
    daemon = start_daemon("--disk", tmp_path, "--memory", 24 * ENTRY, first=FAULTY_DISK + no_limit)
    cache = open_cache(address=daemon.address, ttl=1000)
    claimed, loading = [prompt(16 * CHUNK, seed) for seed in range(2)]
    for request in (claimed, loading):
        engine.store(cache, request, tiers=["disk"])
        assert cache.flush()
    before = {record: record.read_bytes() for record in records(tmp_path)}
    connection = cache.client.link.connection()
    first_batch = protocol.Read(connection.next_id(), list(cache.entry_keys(loading)), wait=5, batch_multiple=1)
    connection.call(first_batch, protocol.Slots)
    cache.with_settings(ttl=1500).claim(claimed)
    cache.stats()
    stop(daemon)
    assert any(record.read_bytes() != content for record, content in before.items())


def test_a_stop_renews_what_a_remote_tier_is_just_being_asked_about(start_daemon, stop, open_cache, engine, tmp_path):
    is_asking = tmp_path / "is_asking"
    answer_at_the_stop = f"""
from kvloom.store.reader import TierReader
import asyncio
describe = TierReader.describe

async def describe_late(*arguments):
    open("{is_asking}", "w").close()
    await asyncio.to_thread(stopping.wait)
    await asyncio.sleep(0.1)
    return await describe(*arguments)

TierReader.describe = describe_late
"""
    folder = tmp_path / "remote"
    folder.mkdir()
    with open_cache(remote=f"file://{folder}", ttl=1000) as earlier:
        engine.store(earlier, LONG)
    before = {record: record.read_bytes() for record in records(folder)}
    daemon = start_daemon("--remote", f"file://{folder}", first=FAULTY_DISK + answer_at_the_stop)
    cache = open_cache(address=daemon.address, ttl=1500)
    engine.store(cache, LONG.head(CHUNK), tiers=["memory"])  # a daemon asks only once it has had an expiry
    cache.claim(LONG)
    wait_until(is_asking.exists)
    assert not stop(daemon)
    assert sum(record.read_bytes() != content for record, content in before.items()) >= 31


@pytest.mark.parametrize("keeps_leases", [True, False], ids=["as_it_is", "control"])
def test_the_renewals_of_a_stop_overwrite_nothing_that_a_client_has_leased(
    keeps_leases, start_daemon, stop, open_cache, engine, tmp_path
):
    end_leases = "from kvloom.daemon.session import Session\nSession.hang_up = lambda self: self.transport.abort()"
    daemon = start_daemon("--disk", tmp_path, "--memory", 24 * ENTRY, first="" if keeps_leases else end_leases)
    cache = open_cache(address=daemon.address, ttl=1000)
    claimed = [prompt(16 * CHUNK, seed) for seed in range(4)]
    for request in claimed:
        engine.store(cache, request, tiers=["disk"])
        assert cache.flush()
    in_use = prompt(4 * CHUNK, seed=9)
    engine.store(cache, in_use)
    leased = cache.hold(in_use, engine.pages)
    for request in claimed:
        cache.with_settings(ttl=1500).claim(request)
    cache.stats()
    computed = engine.read()

    stop(daemon)
    leased.copy(engine.pages, engine.blocks, range(len(in_use)))
    leased.release()
    assert engine.read().equal(computed) == keeps_leases
