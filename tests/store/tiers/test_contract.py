"""The contract of every tier beyond this machine, a third party's included."""

import contextlib
import functools
import signal
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from unittest import mock

import pytest

import kvloom
from kvloom.core.urls import BUILT_IN_SCHEMES
from kvloom.store import reader
from kvloom.store.tiers import schemes
from kvloom.store.tiers.remote import RemoteTier

from services import backend_of
from support import CHUNK, ENTRY, MODEL, Engine, hit, prompt, record_of, wait_until

FOUR_CHUNKS = prompt(4 * CHUNK)
PLUGIN = """
import io
from kvloom.store.tiers.backend import Backend, Head

RECORDS = {}

class Shelf(Backend):
    def heads(self, keys):
        records = [RECORDS.get((self.url.place, key)) for key in keys]
        return [None if data is None else Head(data[:4096], len(data)) for data in records]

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


@dataclass
class TierUnderTest:
    """One tier that other daemons share, with the means to fill it, damage it and silence it."""

    kind: str  # as hits name it
    writer: kvloom.Cache  # a client of the daemon that stores
    writer_tier: str  # where that daemon stores, so that the others find it
    open: Callable  # returns a client of a new daemon that has the tier
    edit_record: Callable  # takes the number of a chunk of FOUR_CHUNKS, and a function from old bytes to new
    pause: Callable | None = None  # None if the tier has no process
    resume: Callable | None = None

    def fill(self, request=FOUR_CHUNKS):
        Engine().store(self.writer, request, tiers=[self.writer_tier])
        assert self.writer.flush()


def install_plugin(folder, monkeypatch):
    (folder / "shelf_tier.py").write_text(PLUGIN)
    dist_info = folder / "shelf_tier-1.dist-info"
    dist_info.mkdir()
    (dist_info / "METADATA").write_text("Name: shelf-tier\nVersion: 1\n")
    (dist_info / "entry_points.txt").write_text("[kvloom.tiers]\nshelf = shelf_tier:Shelf\n")
    monkeypatch.syspath_prepend(folder)


def remote_tier(url, open_cache, pause=None, resume=None):
    def edit_record(chunk, edit):
        key = kvloom.chunk_keys(FOUR_CHUNKS, MODEL, CHUNK)[chunk]
        with contextlib.closing(backend_of(url)) as backend:
            (head,) = backend.heads([key])
            data = bytearray(head.size)
            unfilled = memoryview(data)
            with backend.open(key) as stream:
                while unfilled:
                    unfilled = unfilled[stream.readinto(unfilled) :]
            edited = memoryview(edit(bytes(data)))
            backend.put(key, [edited[:4096], edited[4096:]])

    open_node = functools.partial(open_cache, remote=f"{url}&timeout=30", timeout=60)
    return TierUnderTest(
        kind="remote",
        writer=open_node(blend=True),
        writer_tier="remote",
        open=open_node,
        edit_record=edit_record,
        pause=pause,
        resume=resume,
    )


def peer_tier(fleet, disk, open_cache, start_daemon):
    def edit_record(chunk, edit):
        path = record_of(disk, FOUR_CHUNKS, chunk)
        path.write_bytes(edit(path.read_bytes()))

    daemon = start_daemon("--fleet", fleet, "--disk", disk)
    return TierUnderTest(
        kind="peer",
        writer=open_cache(address=daemon.address, blend=True, timeout=60),
        writer_tier="disk",
        open=functools.partial(open_cache, fleet=fleet, timeout=60),
        edit_record=edit_record,
        pause=lambda: daemon.process.send_signal(signal.SIGSTOP),
        resume=lambda: daemon.process.send_signal(signal.SIGCONT),
    )


@pytest.fixture(params=["redis", "tls", "cluster", "sentinel", "s3", "directory", "plugin", "peer"])
def tier(request, service, open_cache, tmp_path, monkeypatch, start_daemon):
    """Each kind of tier. Tests append options to its URL, which must therefore have a `?` already."""
    if request.param == "peer":
        return peer_tier(service("redis").fresh_url(), tmp_path, open_cache, start_daemon)
    if request.param == "plugin":
        install_plugin(tmp_path, monkeypatch)
        return remote_tier(f"shelf://{tmp_path.name}?", open_cache)
    if request.param == "directory":
        return remote_tier(f"file://{tmp_path}/shared?", open_cache)
    server = service(request.param)
    return remote_tier(server.fresh_url(), open_cache, pause=server.pause, resume=server.resume)


def test_the_settings_know_the_scheme_of_every_built_in_backend():
    assert set(BUILT_IN_SCHEMES) == schemes._BUILT_IN_BACKENDS.keys()


def test_what_one_daemon_stored_another_loads_with_its_tokens(tier, engine):
    cache = tier.open(blend=True)
    longer = prompt(4 * CHUNK + 20)
    assert hit(cache, longer) == 0
    tier.fill(longer)
    assert cache.lookup(longer).tiers == {tier.kind: 4 * CHUNK + 16}
    assert engine.load(cache, longer) == 4 * CHUNK + 16
    assert cache.lookup(longer).tiers == {"memory": 4 * CHUNK + 16}
    assert cache.flush()
    assert cache.stats()["healthy"]
    assert [(span.start, span.end) for span in cache.match(kvloom.Prompt([7, *longer.tokens]))] == [(1, 145)]


def test_a_hit_larger_than_ram_streams_through_it(tier, engine):
    long = prompt(12 * CHUNK)
    tier.fill(long)
    assert engine.load(tier.open(memory=5 * ENTRY), long) == 12 * CHUNK


def test_other_tenants_miss_and_the_owner_hits(tier, engine):
    own = prompt(4 * CHUNK, salt="a")
    tier.fill(own)
    options = {"fleet_blend": True} if tier.kind == "peer" else {}
    cache = tier.open(blend=True, **options)
    for other in (FOUR_CHUNKS, prompt(4 * CHUNK, salt="b"), prompt(4 * CHUNK, salt="a", adapter="x")):
        assert (hit(cache, other), engine.load(cache, other), cache.match(other)) == (0, 0, [])
    assert engine.load(cache, own) == 4 * CHUNK


def flip_bit(offset):
    def edit(data):
        flipped = bytearray(data)
        flipped[offset] ^= 1
        return bytes(flipped)

    return edit


def test_a_damaged_record_is_a_counted_miss_and_is_removed_and_repaired(tier, engine):
    for edit in (flip_bit(9000), flip_bit(20), flip_bit(-1), lambda data: data[:9000], lambda data: b""):
        tier.fill()
        with tier.open() as cache:
            verifier = cache if tier.kind == "remote" else tier.writer  # a peer verifies its own disk
            before = verifier.stats()["corrupt_records"]
            tier.edit_record(2, edit)
            assert engine.load(cache, FOUR_CHUNKS) == 2 * CHUNK
            assert verifier.stats()["corrupt_records"] > before
            assert cache.stats()["healthy"]
            assert hit(cache, FOUR_CHUNKS, tiers=[tier.kind]) == 2 * CHUNK
        if tier.kind == "peer":  # it now has the good ones in RAM, so the next round would not read its disk
            for seed in range(1, 13):
                Engine().store(tier.writer, prompt(32 * CHUNK, seed), tiers=["memory"])
    tier.fill()
    assert engine.load(tier.open(), FOUR_CHUNKS) == 4 * CHUNK


def test_a_tier_that_falls_silent_in_a_read_costs_a_bounded_wait_and_its_late_answer_no_byte(tier, engine):
    tier.fill()
    cache = tier.open(memory=6 * ENTRY, timeout=1)
    read = RemoteTier.read
    awake = threading.Event()
    other = prompt(2 * CHUNK, seed=1)

    def read_after_silence(*args):
        if not awake.is_set():
            if tier.pause:
                tier.pause()
            else:
                awake.wait()
        return read(*args)

    with mock.patch.object(RemoteTier, "read", read_after_silence):
        try:
            wait_until(lambda: engine.load(cache, FOUR_CHUNKS) == 0 and cache.stats().get(f"{tier.kind}_timeouts"))
            wait_until(lambda: engine.store(cache, other, tiers=["memory"]) == 2 * CHUNK)
        finally:
            awake.set()
            if tier.resume:
                tier.resume()
        wait_until(lambda: engine.load(cache, other) == 2 * CHUNK and hit(cache, FOUR_CHUNKS) == 4 * CHUNK)
        wait_until(lambda: engine.load(cache, FOUR_CHUNKS) == 4 * CHUNK)
    assert engine.load(cache, other) == 2 * CHUNK
    wait_until(lambda: cache.stats()["healthy"])


def test_a_tier_slower_than_prefill_is_passed_over_and_counted_until_it_is_fast_again(tier, engine, monkeypatch):
    first = prompt(8 * CHUNK, 1)
    second = prompt(24 * CHUNK, 2)
    tier.fill(first)
    tier.fill(second)
    monkeypatch.setattr(reader, "MAX_READ_THREADS", 2)  # so that the tier's speed is the same on every machine
    cache = tier.open()
    read = RemoteTier.read
    cache.note_prefill(1000, 0.3)
    monkeypatch.setattr(reader, "PROBE_SECONDS", 600)

    def read_slowly(*args):
        time.sleep(0.1)  # 24 chunks would take 1.2 s, and their prefill takes 0.23 s
        return read(*args)

    with mock.patch.object(RemoteTier, "read", read_slowly):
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
    Engine().store(tier.writer.with_settings(ttl=1), FOUR_CHUNKS, tiers=[tier.writer_tier])
    tier.writer.flush()
    wait_until(lambda: hit(cache, FOUR_CHUNKS) == 0)
    assert engine.load(cache, FOUR_CHUNKS) == 0
    assert cache.stats()["corrupt_records"] == 0
    tier.fill()
    assert engine.load(cache, FOUR_CHUNKS) == 4 * CHUNK


def test_any_node_lists_a_shared_tier_and_clears_one_tenant_of_it(tier, engine, request):
    cache = tier.open()
    salted = prompt(2 * CHUNK, salt="leaving")
    tier.fill()
    tier.fill(salted)
    admin = kvloom.Admin(cache.address)
    assert [row["error"] for row in admin.call("probe")["tiers"]] == [None]
    listed = admin.list()
    if "plugin" in request.node.name:  # it has only the methods that it must have
        assert "cannot list" in listed["failed"]["remote"]
        assert "cannot list" in admin.clear(salted, model=MODEL)["failed"]["remote"]  # so an answer's chunks stay
    else:
        expected_tokens = [] if tier.kind == "peer" else [4 * CHUNK, 2 * CHUNK]  # a peer's entries are its own to list
        assert [group["tokens"] for group in listed["groups"]] == expected_tokens
        assert not admin.clear(salt="leaving")["failed"]
    assert (engine.load(cache, FOUR_CHUNKS), engine.load(cache, salted)) == (4 * CHUNK, 0)
