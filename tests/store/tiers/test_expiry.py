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
from kvloom.store.tiers.folder import Folder, FolderMarkers
from kvloom.store.tiers.markers import Marker, MemoryMarkers
from kvloom.store.tiers.remote import RemoteTier
from kvloom.store.tiers.schemes import open_tiers
from kvloom.store.tiers.shared_directory import SharedDirectory

from services import backend_of
from support import CHUNK, Engine, hit, prompt, wait_until

PAYLOAD = [memoryview(b"some KV.")]
NEVER = 0


def make_header(number, expires):
    return Header(number.to_bytes(32, "little"), bytes(32), 0, 1, "model", "", 1, 1, 8, expires=expires)


def in_seconds(seconds):
    """Return an expiry that is at least so many seconds away."""
    return int(time.time()) + 1 + seconds


def open_tier(url, cleanup):
    return cleanup.enter_context(contextlib.closing(next(open_tiers(url))))


@pytest.fixture(params=["redis", "s3", "directory", "disk"])
def store(request, service, tmp_path, cleanup, monkeypatch):
    """Return a store. `tier()` opens it as one more daemon would, and `expiries()` lists it by the records' numbers."""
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
        assert writer.flush()
        assert writer.stats()["disk_writes" if store.kind == "disk" else "remote_writes"] == 6
    wait_until(lambda: list(store.expiries().values()) == [NEVER] * 2)
    wait_until(lambda: not list(store.backend.expiry_markers() or ()))
    assert hit(idle, lasting) == 2 * CHUNK
    assert idle.stats()["healthy"]


def test_a_record_stays_for_the_latest_expiry_in_whichever_order_the_writes_come(store):
    first = store.tier()
    second = store.tier()
    soon = in_seconds(1)
    later = in_seconds(3600)
    expiries = {1: (soon, NEVER), 2: (NEVER, soon), 3: (soon, later), 4: (later, soon), 5: (soon, soon)}
    for number, (first_expiry, second_expiry) in expiries.items():
        assert first.write(make_header(number, first_expiry), PAYLOAD, ())
        assert second.write(make_header(number, second_expiry), PAYLOAD, ())
    wait_until(lambda: time.time() > soon)
    assert first.contains([make_header(number, 0).key for number in (1, 2, 3, 4)]) == [True] * 4

    def has_removed_the_expired_one():
        first.expire()
        second.expire()
        return 5 not in store.expiries()

    wait_until(has_removed_the_expired_one)
    assert store.expiries() == {1: NEVER, 2: NEVER, 3: later, 4: later}


def test_records_that_the_first_release_left_with_an_expiry_are_removed(store, service, open_cache):
    later = in_seconds(3600)
    for number, expires in ((1, in_seconds(-10)), (2, in_seconds(1)), (3, later), (4, NEVER)):
        header = make_header(number, expires)
        pieces = record.build_record(header, PAYLOAD)
        if store.kind == "redis":  # it gave each key a day, and no field `expires`
            name = store.backend._hash_name(header.key)
            service("redis").call("HSET", name, "size", header.record_bytes, "0", pieces[0], "1", pieces[1])
            service("redis").call("EXPIRE", name, 86_400)
        else:  # and wrote no marker
            store.backend.put(header.key, pieces)
    open_cache(**store.settings)
    wait_until(lambda: store.expiries() == {3: later, 4: NEVER})
    assert store.tier().read(make_header(4, NEVER), [memoryview(bytearray(8))])


def test_use_renews_a_key_in_redis_but_never_past_its_record(own_redis, cleanup):
    tier = open_tier(f"{own_redis.url}ttl=1h", cleanup)
    headers = [make_header(1, in_seconds(100)), make_header(2, in_seconds(7200)), make_header(3, NEVER)]
    names = [f"kvloom:v1:{header.key.hex()}" for header in headers]
    for header in headers:
        tier.write(header, PAYLOAD, ())
    assert [own_redis.call("TTL", name) for name in names] == pytest.approx([100, 3600, 3600], abs=20)
    for name in names:
        own_redis.call("EXPIRE", name, 50)
    tier.touch([header.key for header in headers])
    assert [own_redis.call("TTL", name) for name in names] == pytest.approx([100, 3600, 3600], abs=20)


def test_a_large_store_has_its_headers_read_once_and_then_only_those_that_are_due(tmp_path, monkeypatch, cleanup):
    monkeypatch.setattr(reaper, "SMALL_STORE_RECORDS", 10)
    monkeypatch.setattr(reaper, "POLL_SECONDS", 0.1)
    url = f"file://{tmp_path}"
    backend = backend_of(url)
    for number in range(20):
        header = make_header(number, in_seconds(3600))
        backend.put(header.key, record.build_record(header, PAYLOAD))
    with contextlib.closing(next(open_tiers(url))) as first:
        first.expire()
        wait_until(lambda: backend.read_note(reaper.SURVEYED_NOTE) is not None)
        due = make_header(99, in_seconds(2))
        first.write(due, PAYLOAD, ())
    assert len(list(backend.expiry_markers())) == 21

    asked = []
    heads = type(backend).heads

    def record_heads(self, keys):
        asked.extend(keys)
        return heads(self, keys)

    monkeypatch.setattr(type(backend), "heads", record_heads)
    open_tier(url, cleanup).expire()
    wait_until(lambda: len(list(backend.expiry_markers())) == 20)
    assert set(asked) == {due.key}
    assert len(list(backend.keys())) == 20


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
    """Return a list that grows with each call of a method."""
    calls = []
    method = getattr(owner, name)

    def counted(self):
        calls.append(self)
        return method(self)

    monkeypatch.setattr(owner, name, counted)
    return calls


def test_a_store_without_markers_is_seldom_searched_for_them(tmp_path, monkeypatch, cleanup):
    monkeypatch.setattr(reaper, "POLL_SECONDS", 0.001)
    clock = Clock()
    monkeypatch.setattr(reaper, "time", clock)
    searches = count_calls(monkeypatch, FolderMarkers, "__iter__")
    url = f"file://{tmp_path}"
    open_tier(url, cleanup).expire()
    clock.advance(3600)
    searches.clear()
    with contextlib.closing(next(open_tiers(url))) as other:
        other.write(make_header(1, in_seconds(1)), PAYLOAD, ())
    clock.advance(10)
    assert not searches
    clock.advance(reaper.MAX_IDLE_PAUSE_SECONDS)
    wait_until(lambda: not list(backend_of(url).keys()))


def test_a_bounded_store_is_seldom_listed_while_nothing_changes(tmp_path, monkeypatch, cleanup):
    monkeypatch.setattr(size_limit, "TICK_SECONDS", 0.001)
    clock = Clock()
    monkeypatch.setattr(size_limit, "time", clock)
    listings = count_calls(monkeypatch, SharedDirectory, "listing")
    tier = open_tier(f"file://{tmp_path}?size=1MiB", cleanup)
    wait_until(lambda: tier.used == 0)
    clock.advance(3600)
    listings.clear()
    header = make_header(1, NEVER)
    backend_of(f"file://{tmp_path}").put(header.key, record.build_record(header, PAYLOAD))
    clock.advance(10)
    assert not listings
    clock.advance(size_limit.MAX_IDLE_PAUSE_SECONDS)
    assert (len(listings), tier.used) == (1, header.record_bytes)
    clock.advance(1)  # it has seen a change
    assert len(listings) == 2


class Shelf(Backend):
    """A third party's store, with only the methods that it must have."""

    def __init__(self):
        super().__init__(Url.parse("shelf://"))
        self.records = {}

    def heads(self, keys):
        records = [self.records.get(key) for key in keys]
        return [Head(data[:4096], len(data)) if data else None for data in records]

    def open(self, key):
        return io.BytesIO(self.records[key])

    def put(self, key, pieces):
        self.records[key] = b"".join(pieces)

    def delete(self, keys):
        for key in keys:
            self.records.pop(key, None)


def test_a_third_partys_store_loses_what_expires_and_keeps_notes(cleanup):
    shelf = Shelf()
    tier = cleanup.enter_context(contextlib.closing(RemoteTier("remote", "remote", shelf)))
    tier.write(make_header(1, in_seconds(1)), PAYLOAD, ())
    kept = make_header(2, NEVER)
    tier.write(kept, PAYLOAD, ())
    note = bytes(range(256)) * 40
    tier.write_note("log", note)
    tier.expire()
    wait_until(lambda: len(shelf.records) == 2)
    assert tier.read_note("log") == note
    assert tier.read_note("other") is None
    assert [key for key, _ in tier.list_entries(list(shelf.records))] == [kept.key]


def test_a_record_that_expires_while_it_is_written_is_removed_at_once(cleanup):
    shelf = Shelf()
    tier = cleanup.enter_context(contextlib.closing(RemoteTier("remote", "remote", shelf)))
    tier.write(make_header(1, in_seconds(-1)), PAYLOAD, ())
    kept = make_header(2, in_seconds(30))
    tier.write(kept, PAYLOAD, ())
    assert list(shelf.records) == [kept.key]


def test_markers_in_a_folder_come_by_their_second_without_other_files(tmp_path):
    markers = Folder(str(tmp_path), private=True).markers
    added = [Marker(1_800_000_000 + number * 7 % 23, bytes([number])) for number in range(100)]
    for marker in added:
        markers.add(marker)
    first_folder = min(tmp_path.rglob("18*-*")).parent
    for name in ("notes.txt", Marker(1_900_000_000, b"elsewhere").name):
        (first_folder / name).touch()
    listed = list(markers)
    assert sorted(listed) == sorted(added)
    assert [marker.expires for marker in listed] == sorted(marker.expires for marker in added)


def test_markers_in_memory_forget_none_however_many():
    markers = MemoryMarkers()
    for number in range(70_000):
        markers.add(Marker(1, number.to_bytes(4)))
    markers.add(Marker(in_seconds(3600), b"later"))
    assert len(list(markers)) == len(list(markers)) == 70_000


def test_a_writer_that_cannot_remove_an_expired_record_says_so_and_tries_again(cleanup, monkeypatch):
    monkeypatch.setattr(reaper, "POLL_SECONDS", 0.05)
    shelf = Shelf()
    tier = cleanup.enter_context(contextlib.closing(RemoteTier("remote", "remote", shelf)))
    shelf.delete = refuse
    tier.write(make_header(1, in_seconds(1)), PAYLOAD, ())
    tier.expire()
    wait_until(lambda: "cannot remove expired records" in (tier.last_error or ""))
    del shelf.delete
    wait_until(lambda: not shelf.records and not tier.last_error)


def refuse(*_):
    raise PermissionError("access denied")


@pytest.mark.parametrize("kind", ["directory", "disk"])
def test_the_markers_of_evicted_records_do_not_pile_up(kind, tmp_path, cleanup, monkeypatch):
    monkeypatch.setattr(size_limit, "PRUNE_SECONDS", 0)
    size = 3 * make_header(0, 0).record_bytes
    tier = DiskTier(str(tmp_path), size) if kind == "disk" else next(open_tiers(f"file://{tmp_path}?size={size}"))
    cleanup.callback(tier.close)
    for number in range(10):
        assert tier.write(make_header(number, in_seconds(86_400)), PAYLOAD, ())
    backend = backend_of(f"file://{tmp_path}")
    wait_until(lambda: len(list(backend.expiry_markers())) == 3)
    assert {marker.key for marker in backend.expiry_markers()} == set(backend.keys())


def test_notes_are_shared_replaced_and_never_listed(store):
    first = store.tier()
    second = store.tier()
    assert first.read_note("log") is None
    first.write_note("log", b"old")
    second.write_note("log", b"new")
    if isinstance(second, DiskTier):
        second.tidy(force_scan=True, keep=())
    assert first.read_note("log") == b"new"
    assert not list(second.list_entries(None))
    assert not second.used
    first.delete_note("log")
    first.delete_note("log")
    assert second.read_note("log") is None
