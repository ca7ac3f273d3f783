"""A disk tier in several directories, of which one may be added, removed, fail, hang or come back."""

import contextlib
import errno
import hashlib
import mmap
import os
import shutil
import threading
import time
from pathlib import Path
from unittest import mock

import pytest

import kvloom
from kvloom.core.host import ResourceUnavailable
from kvloom.core.record import Header
from kvloom.daemon.admin.clear import follower
from kvloom.store import breaker
from kvloom.store.miss_history import MissHistory
from kvloom.store.tiers import mounts
from kvloom.store.tiers.disk import DiskTier, directory_set
from kvloom.store.tiers.disk.directory import DiskDirectory
from kvloom.store.tiers.disk.scan import SCAN_THREADS, DirectoryScanner
from kvloom.store.tiers.remote import RemoteTier

from support import CHUNK, ENTRY, RECORD, Engine, hit, prompt, records, wait_until

LENGTH = 16 * CHUNK
FIRST = prompt(LENGTH, seed=1, salt="first")
SECOND = prompt(LENGTH, seed=2, salt="second")


@pytest.fixture
def a(tmp_path):
    return tmp_path / "a"


@pytest.fixture
def b(tmp_path):
    return tmp_path / "b"


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(directory_set, "RETRY_SECONDS", 0.05)


def store(cache, request):
    Engine().store(cache, request, tiers=["disk"])
    assert cache.flush()


def trouble(cache):
    return cache.stats()["trouble"].get("disk", "")


@contextlib.contextmanager
def failed(directory):
    """Put a file in a directory's place, so that every call on it fails."""
    aside = directory.with_name("aside")
    directory.rename(aside)
    while not directory.is_file():  # the daemon may have made a new one meanwhile
        with contextlib.suppress(OSError):
            directory.rename(directory.with_name(f"remade-{os.urandom(4).hex()}"))
        directory.touch()
    yield aside
    with contextlib.suppress(FileNotFoundError):
        directory.unlink()
    while aside.exists():
        try:
            aside.rename(directory)
        except OSError:
            directory.rename(directory.with_name(f"remade-{os.urandom(4).hex()}"))


@contextlib.contextmanager
def hanging(monkeypatch, call_name, directory):
    """Hold each call of `os.readv` or `os.writev` on a record's KV in a directory, until the block ends."""
    may_go_on = threading.Event()
    real = getattr(os, call_name)

    def call(fd, buffers):
        if os.lseek(fd, 0, os.SEEK_CUR) and os.readlink(f"/proc/self/fd/{fd}").startswith(f"{directory}/"):
            may_go_on.wait()
        return real(fd, buffers)

    monkeypatch.setattr(os, call_name, call)
    monkeypatch.setattr(breaker, "STALL_SECONDS", 0.5)
    try:
        yield
    finally:
        may_go_on.set()


def test_a_prompt_is_spread_over_the_directories_which_keep_one_bound(a, b, open_cache, engine):
    cache = open_cache(disk=[a, b], disk_size=20 * RECORD)
    store(cache, FIRST)
    assert min(len(records(a)), len(records(b))) >= 4
    store(cache, SECOND)
    assert len(records(a)) + len(records(b)) == cache.stats()["disk_bytes"] / RECORD == 20
    assert (engine.load(cache, FIRST), engine.load(cache, SECOND)) == (4 * CHUNK, LENGTH)


def test_directories_open_whole_when_one_is_added_or_removed(a, b, tmp_path, open_cache, engine):
    for directory, request in ((a, FIRST), (b, SECOND)):
        with open_cache(disk=directory) as cache:
            admin = kvloom.Admin(cache.address)
            assert not admin.clear(all=True)["failed"]  # which must not be applied again
            store(cache, request)
            store(cache, prompt(CHUNK))
            if directory == b:
                admin.quota(salt="second", disk="1GiB")
    for _ in range(2):
        with open_cache(disk=[tmp_path / "new", a, b]) as cache:
            assert engine.load(cache, FIRST) == engine.load(cache, SECOND) == LENGTH
            assert cache.flush()
            assert len(records(tmp_path)) == 33  # one copy of what both had
            assert str(1 << 30) in str(kvloom.Admin(cache.address).quotas())
    assert engine.load(open_cache(disk=b), SECOND) == LENGTH


@pytest.mark.parametrize("is_cleared", [False, True])
def test_a_directory_that_fails_stops_no_other_and_comes_back_without_what_was_cleared(is_cleared, a, b, open_cache):
    cache = open_cache(disk=[a, b])
    store(cache, FIRST)
    with failed(b):
        store(cache, SECOND)
        assert str(b) in trouble(cache)
        assert hit(cache, SECOND, tiers=["disk"]) == LENGTH > hit(cache, FIRST)
        if is_cleared:
            assert str(b) in kvloom.Admin(cache.address).clear(salt="first")["failed"]["disk"]
    wait_until(lambda: cache.stats()["healthy"] and cache.flush())
    assert len(records(a)) + len(records(b)) == cache.stats()["disk_bytes"] / RECORD == (16 if is_cleared else 32)
    assert Engine().load(cache, FIRST) == (0 if is_cleared else LENGTH)
    assert Engine().load(cache, SECOND) == LENGTH
    num_in_b = len(records(b))
    store(cache, prompt(LENGTH, seed=3))
    assert len(records(b)) > num_in_b


@pytest.mark.parametrize("is_cleared", [False, True])
def test_a_directory_that_was_left_out_during_a_clear_is_emptied_once(is_cleared, a, b, open_cache):
    with open_cache(disk=[a, b]) as cache:
        store(cache, FIRST)
    with open_cache(disk=a) as cache:
        if is_cleared:
            assert not kvloom.Admin(cache.address).clear(salt="first")["failed"]
    (b / "v1/notes/mine.txt").write_text("mine")
    moved = b.rename(b.with_name("moved"))
    with open_cache(disk=[moved, a]) as cache:
        wait_until(lambda: cache.stats()["healthy"])
        assert (hit(cache, FIRST), bool(records(moved))) == ((0, False) if is_cleared else (LENGTH, True))
        store(cache, SECOND)
    assert (moved / "v1/notes/mine.txt").exists()
    assert hit(open_cache(disk=[moved, a]), SECOND) == LENGTH


def test_a_directory_that_missed_a_clear_of_a_shared_tier_applies_it_beside_one_that_did_not(
    a, b, tmp_path, open_cache
):
    remote = f"file://{tmp_path}/shared"
    with open_cache(disk=b, remote=remote) as cache:
        store(cache, FIRST)
        store(cache, SECOND)
        wait_until(lambda: len(list(b.glob("v1/notes/position-*"))) == 2)
    with open_cache(disk=a, remote=remote) as cache:
        kvloom.Admin(cache.address).clear(salt="first")
    cache = open_cache(disk=[a, b], remote=remote)
    wait_until(lambda: hit(cache, SECOND) == LENGTH)
    assert (hit(cache, FIRST), len(records(b))) == (0, 16)


def test_a_read_that_hangs_stops_no_other_directory_and_lands_in_no_other_entry(a, b, open_cache, engine, monkeypatch):
    cache = open_cache(disk=[a, b], memory=32 * ENTRY, timeout=30)
    store(cache, FIRST)
    with hanging(monkeypatch, "readv", b):
        assert engine.load(cache, FIRST) < LENGTH
        assert str(b) in trouble(cache)
        store(cache, SECOND)
        assert engine.load(cache, SECOND) == LENGTH
        others = [prompt(4 * CHUNK, seed) for seed in range(10, 20)]  # these take every slot that is free
        for other in others:
            engine.store(cache, other, tiers=["memory"])
    wait_until(lambda: cache.stats()["healthy"])
    assert sum(engine.load(cache, other) for other in others) >= LENGTH
    assert engine.load(cache, FIRST) == LENGTH


def test_a_write_that_hangs_goes_to_another_directory_and_leaves_no_record_of_reused_bytes(a, b, cleanup, monkeypatch):
    tier = cleanup.enter_context(contextlib.closing(DiskTier([str(a), str(b)], 1 << 30)))
    slot = memoryview(mmap.mmap(-1, 4 << 20))
    headers = [Header(bytes([number]) * 32, b"root", 0, 1, "model", "", 1, 1, len(slot)) for number in range(4)]
    with hanging(monkeypatch, "writev", b):
        assert all(tier.write(header, [slot], ()) for header in headers)
        assert tier.has_absent_directories
        slot[-6:] = b"reused"
    wait_until(lambda: not tier.has_absent_directories)
    assert (len(records(a)), [path for path in b.rglob("*") if path.is_file() and "notes" not in path.parts]) == (4, [])


def test_a_daemon_starts_without_a_volume_that_is_absent_but_not_without_all(a, b, tmp_path, open_cache, monkeypatch):
    fstab = tmp_path / "fstab"
    fstab.write_text(f"/dev/none {a} ext4 nofail 0 0\n")
    monkeypatch.setattr(mounts, "FSTAB", fstab)
    with pytest.raises(ResourceUnavailable, match="is not mounted"):
        open_cache(disk=[a / "1", a / "2"])
    cache = open_cache(disk=[a, b])
    store(cache, FIRST)
    assert ("is not mounted" in trouble(cache), a.exists(), len(records(b))) == (True, False, 16)
    fstab.write_text("")
    wait_until(lambda: cache.stats()["healthy"])
    store(cache, SECOND)
    assert records(a)


def test_a_directory_that_can_never_be_used_or_has_two_names_is_refused(a, b, open_cache):
    a.mkdir()
    b.symlink_to(a)
    with pytest.raises(ValueError, match="are the same directory"):
        open_cache(disk=[a, b])
    (a / "file").touch()
    with pytest.raises(ValueError, match=r"cannot use .*file for 'disk'"):
        open_cache(disk=[a, a / "file"])


@pytest.fixture
def unmounted(monkeypatch):
    """A set of the directories that cannot be opened."""
    directories = set()
    open_directory = DiskDirectory.open

    def open_if_mounted(directory):
        if Path(directory.path) in directories:
            raise ResourceUnavailable("not mounted")
        return open_directory(directory)

    monkeypatch.setattr(DiskDirectory, "open", open_if_mounted)
    return directories


@pytest.mark.parametrize("num_clears", [0, 1, 2])
def test_a_clear_counts_even_if_the_directory_that_remembers_it_is_mounted_late(
    a, b, open_cache, unmounted, num_clears
):
    with open_cache(disk=[a, b]) as cache:
        store(cache, FIRST)
    unmounted.add(b)
    with open_cache(disk=[a, b]) as cache:
        if num_clears:
            assert kvloom.Admin(cache.address).clear(salt="first")["failed"]
    unmounted.symmetric_difference_update({a, b})
    cache = open_cache(disk=[a, b])
    if num_clears == 2:  # now each has missed one
        assert kvloom.Admin(cache.address).clear(salt="second")["failed"]
    unmounted.clear()
    wait_until(lambda: not trouble(cache) and (not num_clears or not records(b)))
    assert cache.flush()
    assert len(records(a)) + len(records(b)) == (0 if num_clears else 16)


def test_a_clear_removes_a_second_copy_that_the_index_does_not_know(a, b, open_cache):
    cache = open_cache(disk=[a, b])
    store(cache, FIRST)
    store(cache, SECOND)
    for path in records(a):
        copy = b / path.relative_to(a)
        copy.parent.mkdir(exist_ok=True)
        shutil.copy(path, copy)
    assert not kvloom.Admin(cache.address).clear(salt="first")["failed"]
    assert len({path.name for path in records(a) + records(b)}) == 16
    assert (hit(cache, FIRST), hit(cache, SECOND)) == (0, LENGTH)


class Scans:
    """Lets a test hold up the scans of a directory, and see how far they are."""

    def __init__(self, monkeypatch):
        self.held_up = set()
        self.finished_threads = []  # the directory of each
        work = DirectoryScanner.work

        def watched_work(scanner):
            directory = Path(scanner._directory.path)
            wait_until(lambda: directory not in self.held_up)
            result = work(scanner)
            self.finished_threads.append(directory)
            return result

        monkeypatch.setattr(DirectoryScanner, "work", watched_work)
        monkeypatch.setattr(breaker, "STALL_SECONDS", 60)


def test_a_clear_reaches_a_directory_that_came_back_during_the_scan_of_another(a, b, open_cache, monkeypatch):
    with open_cache(disk=[a, b]) as cache:
        store(cache, FIRST)
    scans = Scans(monkeypatch)
    scans.held_up = {a}
    tiers = []
    tidy = DiskTier.tidy
    monkeypatch.setattr(DiskTier, "tidy", lambda tier, *arguments: (tiers.append(tier), tidy(tier, *arguments)))
    cache = open_cache(disk=[a, b])
    wait_until(lambda: scans.finished_threads.count(b) == SCAN_THREADS)
    fail_once(tiers[0], 1)
    wait_until(lambda: not trouble(cache))
    scans.held_up = set()
    assert not kvloom.Admin(cache.address).clear(salt="first")["failed"]
    assert not records(a) + records(b)


def test_a_missed_clear_reaches_a_directory_that_is_mounted_just_after_the_start(
    a, b, tmp_path, open_cache, unmounted, monkeypatch
):
    remote = f"file://{tmp_path}/shared"
    with open_cache(disk=[a, b], remote=remote) as cache:
        store(cache, FIRST)
        store(cache, SECOND)
    kvloom.Admin(open_cache(remote=remote).address).clear(salt="first")
    scans = Scans(monkeypatch)
    scans.held_up = {b}
    log_answers = threading.Event()
    read_note = RemoteTier.read_note
    monkeypatch.setattr(RemoteTier, "read_note", lambda *arguments: log_answers.wait(30) and read_note(*arguments))
    monkeypatch.setattr(follower, "LOG_TIMEOUT_SECONDS", 30)
    unmounted.add(b)
    cache = open_cache(disk=[a, b], remote=remote)
    wait_until(lambda: scans.finished_threads.count(a) == SCAN_THREADS)
    unmounted.clear()
    wait_until(lambda: not trouble(cache))
    log_answers.set()
    time.sleep(0.5)  # in which the clear must not end
    scans.held_up = set()
    wait_until(lambda: hit(cache, SECOND) == LENGTH)
    assert len(records(a) + records(b)) == 16


HEADERS = [
    Header(key, key, 0, 16, model="m", tenant="t", heads=1, layers=1, part_bytes=64)
    for key in (hashlib.sha256(bytes([number])).digest() for number in range(20))
]


@pytest.fixture
def open_filled(cleanup):
    def open_filled(*directories):
        tier = cleanup.enter_context(contextlib.closing(DiskTier([str(each) for each in directories], 1 << 30)))
        tier.tidy(True, ())
        for header in HEADERS:
            assert tier.write(header, [memoryview(bytes(64))], ())
        return tier

    return open_filled


def raising(error_number):
    return mock.Mock(side_effect=OSError(error_number, os.strerror(error_number)))


def fail_once(tier, number):
    tier._directories.call(tier._directories.members[number], raising(errno.EIO))


@pytest.mark.parametrize("is_clearing", [False, True])
def test_a_directory_that_is_away_for_a_moment_of_a_clear_is_emptied(a, b, open_filled, is_clearing):
    tier = open_filled(a, b)
    with tier.clearing() if is_clearing else contextlib.nullcontext():
        fail_once(tier, 1)
        wait_until(lambda: not tier.last_error)
    assert bool(records(b)) != is_clearing


def test_a_directory_that_is_away_for_a_moment_of_its_scan_is_scanned_again(a, b, cleanup, open_filled, monkeypatch):
    open_filled(a, b).close()
    tier = cleanup.enter_context(contextlib.closing(DiskTier([str(a), str(b)], 1 << 30)))
    begin = DirectoryScanner.begin
    with monkeypatch.context() as patch, contextlib.ExitStack() as outage:

        def begin_and_fail(scanner, *, force):
            has_begun = begin(scanner, force=force)
            if not outage_has_begun.is_set() and scanner._directory.path == str(b):
                outage_has_begun.set()
                outage.enter_context(failed(b))
            return has_begun

        outage_has_begun = threading.Event()
        patch.setattr(DirectoryScanner, "begin", begin_and_fail)
        tier.tidy(True, ())
    wait_until(lambda: not tier.has_absent_directories)
    tier.tidy(True, ())
    assert len(list(tier.list_entries(None))) == len(HEADERS)


def test_a_directory_that_goes_again_as_it_is_being_emptied_is_emptied_later(a, b, open_filled, monkeypatch):
    tier = open_filled(a, b)
    empty = DiskDirectory.empty
    outage = contextlib.ExitStack()

    def fail_and_empty(directory, should_stop):
        monkeypatch.setattr(DiskDirectory, "empty", empty)
        outage.enter_context(failed(b))
        empty(directory, should_stop)

    monkeypatch.setattr(DiskDirectory, "empty", fail_and_empty)
    with tier.clearing(), outage:
        fail_once(tier, 1)
        wait_until(lambda: "Not a directory" in tier.last_error)
    wait_until(lambda: not tier.last_error)
    assert not records(b)


def test_a_watcher_can_tell_at_once_that_a_record_was_cleared(a, b, open_filled):
    tier = open_filled(a, b)
    history = MissHistory()
    tier.set_history(history)
    reasons = []
    tier.watch(lambda key, has_arrived: has_arrived or reasons.append(history.removal_reason(key)))
    tier.delete([header.key for header in HEADERS], "cleared")
    assert reasons == ["cleared"] * len(HEADERS)


def test_a_directory_comes_back_while_the_last_working_one_is_dead(a, b, open_filled):
    tier = open_filled(a, b)
    tier._directories.members[0].directory.folder.read_note = raising(errno.EIO)
    fail_once(tier, 1)
    wait_until(lambda: [member.directory.path for member in tier._directories.working] == [str(b)])


def test_a_directory_comes_back_although_its_volume_is_full(a, b, open_filled):
    tier = open_filled(a, b)
    tier._directories.members[1].directory.folder.create_file = raising(errno.ENOSPC)
    fail_once(tier, 1)
    wait_until(lambda: all(tier.contains([header.key for header in HEADERS])))


def test_daemons_that_list_the_directories_in_other_orders_keep_each_record_once(a, b, cleanup, open_filled):
    unaware = cleanup.enter_context(contextlib.closing(DiskTier([str(b), str(a)], 1 << 30)))
    unaware.tidy(True, ())
    tier = open_filled(a, b)
    for header in HEADERS:
        assert unaware.write(header, [memoryview(bytes(64))], ())
    tier.tidy(True, ())
    unaware.tidy(True, ())
    assert len(records(a)) + len(records(b)) == len(HEADERS)


@pytest.mark.parametrize("error_number", [errno.ENOMEM, errno.EMFILE])
def test_a_shortage_in_the_process_makes_no_directory_absent(a, b, open_filled, error_number):
    tier = open_filled(a, b)
    with pytest.raises(OSError, match=os.strerror(error_number)):
        tier._directories.call(tier._directories.members[1], raising(error_number))
    assert not tier.has_absent_directories


def test_a_directory_comes_back_although_no_thread_can_start(a, b, open_filled, monkeypatch):
    tier = open_filled(a, b)
    monkeypatch.setattr(threading.Thread, "start", mock.Mock(side_effect=RuntimeError("can't start new thread")))
    fail_once(tier, 1)
    wait_until(lambda: not tier.has_absent_directories)
