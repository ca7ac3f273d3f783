"""What holds for every tier beyond this machine, a third party's included."""

import contextlib
import signal
import threading
import time
from types import SimpleNamespace
from unittest import mock

import pytest

import kvloom
from kvloom.store import reader
from kvloom.store.tiers.remote import RemoteTier

from services import backend_of
from support import CHUNK, ENTRY, MODEL, Engine, hit, prompt, record_of, wait_until

FOUR = prompt(4 * CHUNK)
PLUGIN = """
import io
from kvloom.store.tiers.backend import Backend, Head

RECORDS = {}

class Shelf(Backend):
    def heads(self, keys):
        found = (RECORDS.get((self.url.place, key)) for key in keys)
        return [None if one is None else Head(one[:4096], len(one)) for one in found]

    def open(self, key):
        if (self.url.place, key) not in RECORDS:
            raise FileNotFoundError
        return io.BytesIO(RECORDS[self.url.place, key])

    def put(self, key, pieces):
        RECORDS[self.url.place, key] = b"".join(pieces)

    def delete(self, keys):
        for key in keys:
            RECORDS.pop((self.url.place, key), None)
"""


@pytest.fixture(params=["redis", "tls", "cluster", "sentinel", "s3", "directory", "plugin", "peer"])
def tier(request, service, open_cache, tmp_path, monkeypatch, start_daemon):
    """`fill` stores through another daemon, `open` is a new one that has the tier, and `change` edits a record."""
    if request.param == "peer":
        fleet = service("redis").fresh_url()
        daemon = start_daemon("--fleet", fleet, "--disk", tmp_path)
        settings, kind, place = {"fleet": fleet}, "peer", "disk"
        writer = open_cache(address=daemon.address, blend=True, timeout=60)
        pause, resume = (lambda how=how: daemon.process.send_signal(how) for how in (signal.SIGSTOP, signal.SIGCONT))

        def change(chunk, edit):
            (path := record_of(tmp_path, FOUR, chunk)).write_bytes(edit(path.read_bytes()))
    else:
        pause = resume = None
        if request.param == "plugin":
            (tmp_path / "shelf_tier.py").write_text(PLUGIN)
            (about := tmp_path / "shelf_tier-1.dist-info").mkdir()
            (about / "METADATA").write_text("Name: shelf-tier\nVersion: 1\n")
            (about / "entry_points.txt").write_text("[kvloom.tiers]\nshelf = shelf_tier:Shelf\n")
            monkeypatch.syspath_prepend(tmp_path)
            url = f"shelf://{tmp_path.name}?"
        elif request.param == "directory":
            url = f"file://{tmp_path}/shared?"
        else:
            url, pause, resume = (server := service(request.param)).fresh_url(), server.pause, server.resume
        settings, kind, place = {"remote": f"{url}&timeout=30"}, "remote", "remote"
        writer = open_cache(**settings, blend=True, timeout=60)

        def change(chunk, edit):
            with contextlib.closing(backend_of(url)) as backend:
                (head,) = backend.heads([key := kvloom.chunk_keys(FOUR, MODEL, CHUNK)[chunk]])
                rest = memoryview(data := bytearray(head.size))
                with backend.open(key) as stream:
                    while rest:
                        rest = rest[stream.readinto(rest) :]
                edited = memoryview(edit(bytes(data)))
                backend.put(key, [edited[:4096], edited[4096:]])

    def fill(of=FOUR):
        Engine().store(writer, of, tiers=[place])
        assert writer.flush()

    def open_reader(**options):
        return open_cache(**settings | {"timeout": 60} | options)

    return SimpleNamespace(
        kind=kind, writer=writer, fill=fill, open=open_reader, change=change, pause=pause, resume=resume
    )


def test_what_one_daemon_stored_another_loads_with_its_tokens(tier, engine):
    cache, longer = tier.open(blend=True), prompt(4 * CHUNK + 20)
    assert hit(cache, longer) == 0
    tier.fill(longer)
    assert cache.lookup(longer).tiers == {tier.kind: 4 * CHUNK + 16}
    assert engine.load(cache, longer) == 4 * CHUNK + 16
    assert cache.lookup(longer).tiers == {"memory": 4 * CHUNK + 16}
    assert cache.flush() and cache.stats()["healthy"]
    assert [(span.start, span.end) for span in cache.match(kvloom.Prompt([7, *longer.tokens]))] == [(1, 145)]


def test_a_hit_larger_than_ram_streams_through_it(tier, engine):
    tier.fill(long := prompt(12 * CHUNK))
    assert engine.load(tier.open(memory=5 * ENTRY), long) == 12 * CHUNK


def test_other_tenants_miss_and_the_owner_hits(tier, engine):
    tier.fill(own := prompt(4 * CHUNK, salt="a"))
    cache = tier.open(blend=True, **{"fleet_blend": True} if tier.kind == "peer" else {})
    for other in (FOUR, prompt(4 * CHUNK, salt="b"), prompt(4 * CHUNK, salt="a", adapter="x")):
        assert (hit(cache, other), engine.load(cache, other), cache.match(other)) == (0, 0, [])
    assert engine.load(cache, own) == 4 * CHUNK


def flip(at):
    return lambda data: data[:at] + bytes([data[at] ^ 1]) + data[at:][1:]


def test_a_damaged_record_is_a_counted_miss_and_is_removed_and_repaired(tier, engine):
    for edit in (flip(9000), flip(20), flip(-1), lambda data: data[:9000], lambda data: b""):
        tier.fill()
        with tier.open() as cache:
            counter = cache if tier.kind == "remote" else tier.writer
            before = counter.stats()["corrupt_records"]
            tier.change(2, edit)
            assert engine.load(cache, FOUR) == 2 * CHUNK
            assert counter.stats()["corrupt_records"] > before and cache.stats()["healthy"]
            assert hit(cache, FOUR, tiers=[tier.kind]) == 2 * CHUNK
        if tier.kind == "peer":  # it now has the good ones in RAM, so the next round would not read its disk
            for seed in range(1, 13):
                Engine().store(tier.writer, prompt(32 * CHUNK, seed), tiers=["memory"])
    tier.fill()
    assert engine.load(tier.open(), FOUR) == 4 * CHUNK


def test_a_tier_that_falls_silent_in_a_read_costs_a_bounded_wait_and_its_late_answer_no_byte(tier, engine):
    tier.fill()
    cache, read, awake = tier.open(memory=6 * ENTRY, timeout=1), RemoteTier.read, threading.Event()
    other = prompt(2 * CHUNK, seed=1)

    def silent(*args):
        if not awake.is_set():
            tier.pause() if tier.pause else awake.wait()
        return read(*args)

    with mock.patch.object(RemoteTier, "read", silent):
        try:
            wait_until(lambda: engine.load(cache, FOUR) == 0 and cache.stats().get(f"{tier.kind}_timeouts"))
            wait_until(lambda: engine.store(cache, other, tiers=["memory"]) == 2 * CHUNK)
        finally:
            awake.set()
            tier.resume and tier.resume()
        wait_until(lambda: engine.load(cache, other) == 2 * CHUNK and hit(cache, FOUR) == 4 * CHUNK)
        wait_until(lambda: engine.load(cache, FOUR) == 4 * CHUNK)
    assert engine.load(cache, other) == 2 * CHUNK
    wait_until(lambda: cache.stats()["healthy"])


def test_a_tier_slower_than_prefill_is_passed_over_and_counted_until_it_is_fast_again(tier, engine, monkeypatch):
    first, second = prompt(8 * CHUNK, 1), prompt(24 * CHUNK, 2)
    tier.fill(first), tier.fill(second)
    cache, read = tier.open(), RemoteTier.read
    cache.note_prefill(1000, 0.3)
    monkeypatch.setattr(reader, "PROBE_SECONDS", 600)
    with mock.patch.object(RemoteTier, "read", lambda *args: time.sleep(0.6) or read(*args)):
        wait_until(lambda: hit(cache, first) == 8 * CHUNK)
        assert engine.load(cache, first) == 8 * CHUNK
    wait_until(lambda: cache.lookup(second).too_slow)
    assert (cache.stats()[f"{tier.kind}_too_slow"], hit(cache, second)) == (1, 0)
    assert hit(cache.with_settings(always_load=True), second) == 24 * CHUNK
    monkeypatch.setattr(reader, "PROBE_SECONDS", 0)
    monkeypatch.setattr(reader, "HALF_LIFE_SECONDS", 0.01)
    wait_until(lambda: hit(cache, second) == 24 * CHUNK)


def test_an_expired_record_is_a_miss_for_every_node(tier, engine):
    cache = tier.open()
    Engine().store(tier.writer.with_settings(ttl=1), FOUR, tiers=["disk" if tier.kind == "peer" else "remote"])
    tier.writer.flush()
    wait_until(lambda: hit(cache, FOUR) == 0)
    assert engine.load(cache, FOUR) == 0 and cache.stats()["corrupt_records"] == 0
    tier.fill()
    assert engine.load(cache, FOUR) == 4 * CHUNK


def test_any_node_lists_a_shared_tier_and_clears_one_tenant_of_it(tier, engine, request):
    cache, salted = tier.open(), prompt(2 * CHUNK, salt="leaving")
    tier.fill(), tier.fill(salted)
    admin = kvloom.Admin(cache.address)
    assert [row["error"] for row in admin.call("probe")["tiers"]] == [None]
    listed = admin.list()
    if "plugin" in request.node.name:  # it has only the methods that it must have
        assert "cannot list" in listed["failed"]["remote"]
        assert "cannot list" in admin.clear(salted, model=MODEL)["failed"]["remote"]  # so an answer's chunks stay
    else:
        assert [group["tokens"] for group in listed["groups"]] == [4 * CHUNK, 2 * CHUNK] * (tier.kind != "peer")
        assert not admin.clear(salt="leaving")["failed"]
    assert (engine.load(cache, FOUR), engine.load(cache, salted)) == (4 * CHUNK, 0)
