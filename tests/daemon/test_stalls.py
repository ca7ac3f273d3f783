"""No command does work in one turn of the event loop that grows with the cache. `kvloom bench stalls` times that."""

import asyncio
import gc
import json
import signal
import socket
import sys
import threading
import time
from collections import Counter

import pytest
import torch
from aiohttp.http import StreamWriter

import kvloom
from kvloom.cli.bench.layouts import make_pages
from kvloom.client.rpc import read_hello
from kvloom.core import protocol
from kvloom.daemon import answers, interpreter, server
from kvloom.daemon.admin import quota_commands
from kvloom.store import listing
from kvloom.store.index import Index
from kvloom.store.tiers.disk import DiskTier

import services
from support import Api, kvloom_command, prompt, records, wait_until

TINY_MODEL = kvloom.Model("tiny", layers=1, kv_heads=1, head_dim=1, dtype=torch.float16)
CHUNK = 16
NUM_ENTRIES = 4096
STORED = prompt(NUM_ENTRIES * CHUNK, salt="a")
COMMANDS = {
    "clear": lambda admin: admin.clear(salt="a"),
    "clear RAM": lambda admin: admin.clear(tier="memory"),
    "clear by prompt": lambda admin: admin.clear(STORED.head(CHUNK)),
    "quota": lambda admin: admin.quota("a", memory=0),
}


def fill(cache):
    pages, _ = make_pages(TINY_MODEL, "token-major", NUM_ENTRIES, CHUNK)
    assert cache.store(STORED, pages, range(NUM_ENTRIES)) == len(STORED)
    assert cache.stats()["entries"] == NUM_ENTRIES
    return cache


@pytest.fixture
def full_cache(open_cache):
    return fill(open_cache(TINY_MODEL, chunk_size=CHUNK))


@pytest.fixture
def removals_by_turn(monkeypatch):
    """Count the entries that leave RAM in each turn of the daemon's loop."""
    counts = Counter()
    turns = []
    remove = Index.remove

    def count_and_remove(index, *arguments):
        if not counts[len(turns)]:
            asyncio.get_running_loop().call_soon(turns.append, None)
        counts[len(turns)] += 1
        remove(index, *arguments)

    monkeypatch.setattr(Index, "remove", count_and_remove)
    return counts


@pytest.mark.parametrize("name", COMMANDS)
@pytest.mark.parametrize("is_control", [False, True])
def test_a_command_removes_few_entries_in_one_turn(name, is_control, full_cache, removals_by_turn, monkeypatch):
    if is_control:
        monkeypatch.setattr(listing, "KEYS_PER_BATCH", NUM_ENTRIES)
        monkeypatch.setattr(quota_commands, "QUOTA_STEPS", 1)
    COMMANDS[name](kvloom.Admin(full_cache.address))
    assert full_cache.stats()["entries"] == 0
    assert (max(removals_by_turn.values()) > NUM_ENTRIES // 8) == is_control


def test_a_store_while_a_quota_is_being_lowered_evicts_only_for_itself(full_cache, removals_by_turn, monkeypatch):
    enforce_quota = Index.enforce_quota

    def enforce_as_a_store_would_first(index, tenant):
        enforce_quota(index, tenant, 1)
        return enforce_quota(index, tenant)

    monkeypatch.setattr(Index, "enforce_quota", enforce_as_a_store_would_first)
    assert kvloom.Admin(full_cache.address).quota("a", memory=4096)["memory_bytes"] <= 4096
    assert max(removals_by_turn.values()) <= NUM_ENTRIES // 8


def test_a_long_list_names_each_entry_once(full_cache):
    entries = kvloom.Admin(full_cache.address).list(limit=1000)["entries"]
    assert len({entry["key"] for entry in entries}) == len(entries) == 1000


def test_the_first_match_does_not_go_through_the_disks_records_on_the_loop(open_cache, tmp_path, monkeypatch):
    threads = []
    monkeypatch.setattr(DiskTier, "watch", lambda *_: threads.append(threading.current_thread().name))
    open_cache(disk=tmp_path, blend=True).match(prompt(100))
    wait_until(lambda: threads)
    assert threads == ["kvloom-matcher"]


def test_a_daemon_of_its_own_hides_imports_from_the_collector_and_nothing_later(start_daemon, tmp_path):
    report = tmp_path / "report"
    reporter = f"""
import gc, signal, sys
def report(*_):
    with open("{report}", "a") as file:
        print(gc.get_freeze_count(), len(gc.get_objects()), sys.getswitchinterval(), file=file)
    global later
    later = [[] for _ in range(50_000)]
signal.signal(signal.SIGUSR1, report)
"""
    daemon = start_daemon(first=reporter)

    def ask():
        report.write_text("")
        time.sleep(2 * server.TICK_SECONDS)
        kvloom.Admin(daemon.address).status()
        daemon.process.send_signal(signal.SIGUSR1)
        wait_until(lambda: report.read_text().endswith("\n"))
        return [float(word) for word in report.read_text().split()]

    num_frozen, num_visited, switch_seconds = ask()
    assert num_visited < num_frozen / 10
    assert switch_seconds == pytest.approx(interpreter.SWITCH_SECONDS)
    wait_until(lambda: ask()[1] > 50_000)  # the objects that the last report made


@pytest.mark.parametrize("is_control", [False, True])
def test_a_full_collection_does_not_walk_the_entries(is_control, start_daemon, open_cache, fleet, tmp_path):
    report = tmp_path / "report"
    reporter = f"""
import collections, gc, signal
from kvloom.store import eviction
def report(*_):
    gc.collect()
    with open("{report}", "w") as file:
        print(len(gc.get_referents(*gc.get_objects())), file=file)
signal.signal(signal.SIGUSR1, report)
if {is_control}:
    eviction.LruPolicy.__init__ = lambda self: vars(self).update(_oldest={{}}, _younger=collections.OrderedDict())
"""
    daemon = start_daemon("--fleet", fleet, first=reporter)
    cache = open_cache(TINY_MODEL, address=daemon.address, chunk_size=CHUNK, ttl=3600)
    pages, _ = make_pages(TINY_MODEL, "token-major", NUM_ENTRIES, CHUNK)

    def count_references_after_storing(stored):
        cache.note_request(stored, {})
        assert cache.store(stored, pages, range(NUM_ENTRIES)) == len(stored)
        assert cache.flush()
        report.write_text("")
        daemon.process.send_signal(signal.SIGUSR1)
        wait_until(lambda: report.read_text().endswith("\n"))
        return int(report.read_text())

    before = count_references_after_storing(prompt(CHUNK, salt="b"))
    after = count_references_after_storing(STORED)
    assert (after - before > NUM_ENTRIES * 3 // 4) == is_control


def test_a_reply_waits_behind_a_long_answer_that_is_sent_in_pieces(full_cache):
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(full_cache.address)
        with read_hello(connection):
            pass
        channel = protocol.Channel(connection, protocol.Reply)
        for request_id in (1, 2):
            channel.send(protocol.Command(request_id, "list", json.dumps({"limit": NUM_ENTRIES}).encode()))
        connection.recv(1, socket.MSG_PEEK)  # the first has begun, and is longer than the socket's buffer
        channel.send(protocol.Contains(3, [b"key"]))
        replies = {reply.id: reply for reply in (channel.receive() for _ in range(3))}
    assert len(replies[1].body) > 2 * answers.PIECE_BYTES
    assert [len(json.loads(replies[request_id].body)["entries"]) for request_id in (1, 2)] == [NUM_ENTRIES] * 2
    assert replies[3].tiers == [None]


def test_a_long_answer_over_http_is_sent_in_pieces(open_cache, monkeypatch):
    sizes = []
    write = StreamWriter.write

    async def measure_and_write(writer, chunk, **options):
        sizes.append(len(chunk))
        await write(writer, chunk, **options)

    monkeypatch.setattr(StreamWriter, "write", measure_and_write)
    api = Api()
    fill(open_cache(TINY_MODEL, chunk_size=CHUNK, http=api.endpoint))
    status, result = api.send("GET", f"/list?limit={NUM_ENTRIES}")
    assert (status, len(result["entries"])) == (200, NUM_ENTRIES)
    assert max(sizes) <= answers.PIECE_BYTES < sum(sizes)


def test_an_embedded_daemon_leaves_its_engines_interpreter_alone(open_cache):
    num_frozen = gc.get_freeze_count()
    switch_seconds = sys.getswitchinterval()
    open_cache().stats()
    assert gc.get_freeze_count() <= num_frozen
    assert sys.getswitchinterval() == switch_seconds != interpreter.SWITCH_SECONDS


def test_the_benchmark_runs_every_step_and_leaves_its_records_as_they_were(tmp_path, monkeypatch):
    services.find_program("valkey-server", "redis-server")
    monkeypatch.setenv("PATH", services.PATH)
    done = kvloom_command("bench", "stalls", "--entries=4096", "--records=16384", "--dir", tmp_path, "--json")
    assert done.returncode == 0, done.stderr
    results = json.loads(done.stdout)
    assert {"start:_has_written", "expiry_wave", "fleet_announcement", "clear_all"} <= results.keys()
    assert all(0 < row["cpu_ms"] <= row["clock_ms"] for row in results.values())
    assert len(records(tmp_path)) >= 16384
