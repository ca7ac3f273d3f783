"""A record's bytes leave every tier when its header expires, whoever wrote it."""

import contextlib
import io
import time
from types import SimpleNamespace

import pytest

from kvloom.core import record
from kvloom.core.record import Header
from kvloom.core.urls import Url
from kvloom.store.tiers import reaper, size_limit
from kvloom.store.tiers.backend import Backend, Head, expiry_of
from kvloom.store.tiers.disk import DiskTier
from kvloom.store.tiers.folder import FolderMarkers
from kvloom.store.tiers.markers import Marker, MemoryMarkers
from kvloom.store.tiers.remote import RemoteTier
from kvloom.store.tiers.schemes import open_tiers
from kvloom.store.tiers.shared import SharedDirectory

from services import backend_of
from support import CHUNK, Engine, hit, prompt, wait_until

PAYLOAD = [memoryview(b"some KV.")]
NEVER = 0


def header(number, expires):
    return Header(number.to_bytes(32, "little"), bytes(32), 0, 1, "model", "", 1, 1, 8, expires=expires)


def in_seconds(seconds):
    return int(time.time()) + 1 + seconds


@pytest.fixture(params=["redis", "s3", "directory", "disk"])
def store(request, service, tmp_path, cleanup, monkeypatch):
    """`tier` opens it as one more daemon would, and `expiries` shows what it holds, by the records' numbers."""
    monkeypatch.setattr(reaper, "POLL_SECONDS", 0.1)
    kind = request.param
    url = service(kind).fresh_url() if kind in ("redis", "s3") else f"file://{tmp_path}"
    backend = cleanup.enter_context(contextlib.closing(backend_of(url)))

    def tier():
        opened = DiskTier(str(tmp_path), 1 << 30) if kind == "disk" else next(open_tiers(url))
        return cleanup.enter_context(contextlib.closing(opened))

    def expiries():
        keys = list(backend.keys())
        found = zip(keys, backend.heads(keys), strict=True)
        return {int.from_bytes(key, "little"): expiry_of(head.start, key) for key, head in found if head}

    settings = {"disk": tmp_path} if kind == "disk" else {"remote": url}
    return SimpleNamespace(kind=kind, backend=backend, tier=tier, expiries=expiries, settings=settings)


def test_an_idle_daemon_removes_what_a_daemon_that_is_gone_wrote_with_a_ttl(store, open_cache):
    idle = open_cache(**store.settings)
    assert idle.flush()
    lasting = prompt(2 * CHUNK, seed=1)
    with open_cache(**store.settings) as writer:
        Engine().store(writer, lasting)
        Engine().store(writer.with_settings(ttl=2), prompt(4 * CHUNK))
        assert writer.flush() and writer.stats()[f"{next(iter(store.settings))}_writes"] == 6
    wait_until(lambda: list(store.expiries().values()) == [NEVER] * 2)
    wait_until(lambda: not list(store.backend.expiry_markers() or ()))
    assert hit(idle, lasting) == 2 * CHUNK and idle.stats()["healthy"]


def test_a_record_stays_for_the_longest_claim_in_whichever_order_the_writes_come(store):
    first, second = store.tier(), store.tier()
    soon, later = in_seconds(1), in_seconds(3600)
    claims = {1: (soon, NEVER), 2: (NEVER, soon), 3: (soon, later), 4: (later, soon), 5: (soon, soon)}
    for number, (one, other) in claims.items():
        assert first.write(header(number, one), PAYLOAD, ())
        assert second.write(header(number, other), PAYLOAD, ())
    wait_until(lambda: time.time() > soon)
    assert first.contains([header(number, 0).key for number in (1, 2, 3, 4)]) == [True] * 4
    wait_until(lambda: first.expire() or second.expire() or 5 not in store.expiries())
    assert store.expiries() == {1: NEVER, 2: NEVER, 3: later, 4: later}


def test_records_that_the_first_release_left_with_an_expiry_are_removed(store, service, open_cache):
    later = in_seconds(3600)
    for number, expires in ((1, in_seconds(-10)), (2, in_seconds(1)), (3, later), (4, NEVER)):
        pieces = record.sealed(one := header(number, expires), PAYLOAD)
        if store.kind == "redis":  # it gave each key a day, and no field `expires`
            name = store.backend._name(one.key)
            service("redis").call("HSET", name, "size", one.record_bytes, "0", pieces[0], "1", pieces[1])
            service("redis").call("EXPIRE", name, 86_400)
        else:  # and wrote no marker
            store.backend.put(one.key, pieces)
    open_cache(**store.settings)
    wait_until(lambda: store.expiries() == {3: later, 4: NEVER})
    assert store.tier().read(header(4, NEVER), [memoryview(bytearray(8))])


def test_use_renews_a_key_in_redis_but_never_past_its_record(own_redis, cleanup):
    tier = cleanup.enter_context(contextlib.closing(next(open_tiers(f"{own_redis.url}ttl=1h"))))
    headers = [header(1, in_seconds(100)), header(2, in_seconds(7200)), header(3, NEVER)]
    names = [f"kvloom:v1:{one.key.hex()}" for one in headers]
    for one in headers:
        tier.write(one, PAYLOAD, ())
    assert [own_redis.call("TTL", name) for name in names] == pytest.approx([100, 3600, 3600], abs=20)
    for name in names:
        own_redis.call("EXPIRE", name, 50)
    tier.touch([one.key for one in headers])
    assert [own_redis.call("TTL", name) for name in names] == pytest.approx([100, 3600, 3600], abs=20)


def test_a_large_store_has_its_headers_read_once_and_then_only_those_that_are_due(tmp_path, monkeypatch, cleanup):
    monkeypatch.setattr(reaper, "SMALL_STORE", 10)
    monkeypatch.setattr(reaper, "POLL_SECONDS", 0.1)
    backend = backend_of(url := f"file://{tmp_path}")
    for number in range(20):
        backend.put((one := header(number, in_seconds(3600))).key, record.sealed(one, PAYLOAD))
    with contextlib.closing(next(open_tiers(url))) as first:
        first.expire()
        wait_until(lambda: backend.read_note(reaper.SURVEYED) is not None)
        first.write(due := header(99, in_seconds(2)), PAYLOAD, ())
    assert len(list(backend.expiry_markers())) == 21

    asked = []
    heads = type(backend).heads
    monkeypatch.setattr(type(backend), "heads", lambda self, keys: asked.extend(keys) or heads(self, keys))
    cleanup.enter_context(contextlib.closing(next(open_tiers(url)))).expire()
    wait_until(lambda: len(list(backend.expiry_markers())) == 20)
    assert set(asked) == {due.key} and len(list(backend.keys())) == 20


class Clock:
    """Stands in for a module's `time`. It advances only when the test says so."""

    time = staticmethod(time.time)

    def __init__(self):
        self.now = 0.0
        self.readings = 0

    def monotonic(self):
        self.readings += 1
        return self.now

    def advance(self, seconds):
        """Move on, and wait until the module's thread has had several turns."""
        self.now += seconds
        readings = self.readings
        wait_until(lambda: self.readings > readings + 20)


def count_calls(monkeypatch, owner, name):
    calls = []
    method = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda self: calls.append(self) or method(self))
    return calls


def test_a_store_without_markers_is_seldom_searched_for_them(tmp_path, monkeypatch, cleanup):
    monkeypatch.setattr(reaper, "POLL_SECONDS", 0.001)
    monkeypatch.setattr(reaper, "time", clock := Clock())
    searches = count_calls(monkeypatch, FolderMarkers, "__iter__")
    cleanup.enter_context(contextlib.closing(next(open_tiers(url := f"file://{tmp_path}")))).expire()
    clock.advance(3600)
    searches.clear()
    with contextlib.closing(next(open_tiers(url))) as other:
        other.write(header(1, in_seconds(1)), PAYLOAD, ())
    clock.advance(10)
    assert not searches
    clock.advance(reaper.QUIET_PAUSE)
    wait_until(lambda: not list(backend_of(url).keys()))


def test_a_bounded_store_is_seldom_listed_while_nothing_changes(tmp_path, monkeypatch, cleanup):
    monkeypatch.setattr(size_limit, "TICK_SECONDS", 0.001)
    monkeypatch.setattr(size_limit, "time", clock := Clock())
    listings = count_calls(monkeypatch, SharedDirectory, "listing")
    tier = cleanup.enter_context(contextlib.closing(next(open_tiers(f"file://{tmp_path}?size=1MiB"))))
    wait_until(lambda: tier.used == 0)
    clock.advance(3600)
    listings.clear()
    backend_of(f"file://{tmp_path}").put((one := header(1, NEVER)).key, record.sealed(one, PAYLOAD))
    clock.advance(10)
    assert not listings
    clock.advance(size_limit.QUIET_PAUSE)
    assert (len(listings), tier.used) == (1, one.record_bytes)
    clock.advance(1)  # it has seen a change
    assert len(listings) == 2


class Shelf(Backend):
    """A third party's store, with only the methods that it must have."""

    def __init__(self):
        super().__init__(Url.parse("shelf://"))
        self.records = {}

    def heads(self, keys):
        return [Head(one[:4096], len(one)) if (one := self.records.get(key)) else None for key in keys]

    def open(self, key):
        return io.BytesIO(self.records[key])

    def put(self, key, pieces):
        self.records[key] = b"".join(pieces)

    def delete(self, keys):
        for key in keys:
            self.records.pop(key, None)


def test_a_third_partys_store_loses_what_expires_and_keeps_notes(cleanup):
    tier = cleanup.enter_context(contextlib.closing(RemoteTier("remote", "remote", shelf := Shelf())))
    tier.write(header(1, in_seconds(1)), PAYLOAD, ())
    tier.write(kept := header(2, NEVER), PAYLOAD, ())
    tier.write_note("log", note := bytes(range(256)) * 40)
    tier.expire()
    wait_until(lambda: len(shelf.records) == 2)
    assert tier.read_note("log") == note and tier.read_note("other") is None
    assert [key for key, _ in tier.list_entries(list(shelf.records))] == [kept.key]


def test_a_record_that_expires_while_it_is_written_is_removed_at_once(cleanup):
    tier = cleanup.enter_context(contextlib.closing(RemoteTier("remote", "remote", shelf := Shelf())))
    tier.write(header(1, in_seconds(-1)), PAYLOAD, ())
    tier.write(kept := header(2, in_seconds(30)), PAYLOAD, ())
    assert list(shelf.records) == [kept.key]


def test_markers_in_memory_forget_none_however_many():
    markers = MemoryMarkers()
    for number in range(70_000):
        markers.add(Marker(1, number.to_bytes(4)))
    markers.add(Marker(in_seconds(3600), b"later"))
    assert len(list(markers)) == len(list(markers)) == 70_000


def test_a_writer_that_cannot_remove_an_expired_record_says_so_and_tries_again(cleanup, monkeypatch):
    monkeypatch.setattr(reaper, "POLL_SECONDS", 0.05)
    tier = cleanup.enter_context(contextlib.closing(RemoteTier("remote", "remote", shelf := Shelf())))
    shelf.delete = refuse
    tier.write(header(1, in_seconds(1)), PAYLOAD, ())
    tier.expire()
    wait_until(lambda: "cannot remove expired records" in (tier.last_error or ""))
    del shelf.delete
    wait_until(lambda: not shelf.records and not tier.last_error)


def refuse(*_):
    raise PermissionError("access denied")


@pytest.mark.parametrize("kind", ["directory", "disk"])
def test_the_markers_of_evicted_records_do_not_pile_up(kind, tmp_path, cleanup, monkeypatch):
    monkeypatch.setattr(size_limit, "PRUNE_SECONDS", 0)
    size = 3 * header(0, 0).record_bytes
    tier = DiskTier(str(tmp_path), size) if kind == "disk" else next(open_tiers(f"file://{tmp_path}?size={size}"))
    cleanup.callback(tier.close)
    for number in range(10):
        assert tier.write(header(number, in_seconds(86_400)), PAYLOAD, ())
    backend = backend_of(f"file://{tmp_path}")
    wait_until(lambda: len(list(backend.expiry_markers())) == 3)
    assert {marker.key for marker in backend.expiry_markers()} == set(backend.keys())


def test_notes_are_shared_replaced_and_never_listed(store):
    first, second = store.tier(), store.tier()
    assert first.read_note("log") is None
    first.write_note("log", b"old")
    second.write_note("log", b"new")
    if isinstance(second, DiskTier):
        second.tidy(force_scan=True, keep=())
    assert first.read_note("log") == b"new" and not list(second.list_entries(None)) and not second.used
    first.delete_note("log"), first.delete_note("log")
    assert second.read_note("log") is None
