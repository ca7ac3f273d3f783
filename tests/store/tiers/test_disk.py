"""The disk tier: hits after a restart, damaged records, its size limit, and a disk that is full or hangs."""

import os
import resource
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from support import CHUNK, ENTRY, RECORD, Engine, hit, prompt, record_of, records, wait_until

FOUR_CHUNKS = prompt(4 * CHUNK)


@pytest.fixture
def disk(tmp_path, open_cache, engine):
    """Return a directory that contains FOUR_CHUNKS, and that no daemon has open."""
    with open_cache(disk=tmp_path) as cache:
        engine.store(cache, FOUR_CHUNKS)
    return tmp_path


def bytes_on_disk(directory):
    return sum(path.stat().st_size for path in directory.rglob("*") if path.is_file() and path.parent.name != "notes")


def test_closing_flushes_and_a_new_daemon_hits_at_once(disk, open_cache, engine):
    cache = open_cache(disk=disk)
    with cache.lookup(FOUR_CHUNKS) as found:
        assert found.tiers == {"disk": 4 * CHUNK}
        assert cache.stats()["memory_bytes"] == 0  # a lookup moves no KV
    assert engine.load(cache, FOUR_CHUNKS) == 4 * CHUNK
    assert cache.lookup(FOUR_CHUNKS).tiers == {"memory": 4 * CHUNK}
    assert cache.stats()["disk_bytes"] == bytes_on_disk(disk) == 4 * RECORD


def test_a_lookup_that_does_not_block_brings_the_run_into_ram(disk, open_cache):
    cache = open_cache(disk=disk)
    with cache.lookup_async(FOUR_CHUNKS).result() as found:
        assert found.tokens == hit(cache, FOUR_CHUNKS, tiers=["memory"]) == 4 * CHUNK


def test_tiers_say_where_a_store_goes_and_where_a_lookup_looks(tmp_path, open_cache, engine):
    cache = open_cache(disk=tmp_path)
    other = prompt(CHUNK, seed=1)
    engine.store(cache, FOUR_CHUNKS, tiers=["memory"])
    engine.store(cache, other, tiers=["disk"])
    cache.flush()
    found = [hit(cache, request, tiers=[tier]) for request in (FOUR_CHUNKS, other) for tier in ("memory", "disk")]
    assert found == [4 * CHUNK, 0, 0, CHUNK]


def test_a_hit_larger_than_ram_streams_through_it(disk, open_cache, engine):
    cache = open_cache(disk=disk, memory=ENTRY)
    with cache.lookup(FOUR_CHUNKS):
        assert engine.load(cache, FOUR_CHUNKS) == 4 * CHUNK


def test_readers_of_one_key_share_one_load(disk, open_cache):
    cache = open_cache(disk=disk)
    with ThreadPoolExecutor(6) as pool:
        loaded = list(pool.map(lambda engine: engine.load(cache, FOUR_CHUNKS), [Engine() for _ in range(6)]))
    assert (loaded, cache.stats()["disk_reads"]) == ([4 * CHUNK] * 6, 4)


def flip_bit(offset):
    def damage(path):
        raw = bytearray(path.read_bytes())
        raw[offset] ^= 4
        path.write_bytes(raw)

    return damage


def replace_with_folder(path):
    path.unlink()
    path.mkdir()


DAMAGE = {
    "payload bit": flip_bit(-100),
    "header bit": flip_bit(150),
    "padding bit": flip_bit(4000),
    "cut": lambda path: os.truncate(path, RECORD - 1),
    "empty": lambda path: os.truncate(path, 0),
    "unreadable": replace_with_folder,
    "another key's": lambda path: shutil.copy(next(p for p in records(path.parents[2]) if p != path), path),
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_record_is_a_counted_miss_is_removed_and_is_repaired_by_a_store(disk, open_cache, engine, damage):
    third = record_of(disk, FOUR_CHUNKS, 2)
    damage(third)
    with open_cache(disk=disk) as cache:
        assert engine.load(cache, FOUR_CHUNKS) == 2 * CHUNK
        assert (cache.stats()["corrupt_records"], third.exists()) == (1, False)
        assert engine.store(cache, FOUR_CHUNKS) == 4 * CHUNK
    assert engine.load(open_cache(disk=disk), FOUR_CHUNKS) == 4 * CHUNK


def test_the_mask_shrinks_when_a_chunk_is_lost_after_the_lookup(disk, open_cache, engine):
    cache = open_cache(disk=disk)
    with cache.lookup(FOUR_CHUNKS) as found:
        record_of(disk, FOUR_CHUNKS, 2).unlink()
        assert (found.tokens, engine.load(cache, FOUR_CHUNKS)) == (4 * CHUNK, 2 * CHUNK)


def test_the_disk_keeps_its_bound_and_drops_tails_first_even_after_a_restart(disk, open_cache, engine):
    cache = open_cache(disk=disk, disk_size=5 * RECORD)
    engine.store(cache, prompt(3 * CHUNK, seed=1))
    cache.flush()
    assert (bytes_on_disk(disk), hit(cache, FOUR_CHUNKS)) == (5 * RECORD, 2 * CHUNK)
    long = prompt(9 * CHUNK, seed=2)
    engine.store(cache, long)
    cache.flush()
    assert (bytes_on_disk(disk), hit(cache, long, tiers=["disk"])) == (5 * RECORD, 5 * CHUNK)


def test_a_smaller_bound_shrinks_the_directory_and_spares_files_that_are_not_records(disk, open_cache):
    other_files = [disk / "notes.txt", record_of(disk, FOUR_CHUNKS, 0).with_name("model.safetensors")]
    for path in other_files:
        path.write_text("mine")
    cache = open_cache(disk=disk, disk_size=RECORD)
    cache.flush()
    assert hit(cache, FOUR_CHUNKS) == CHUNK
    assert all(path.exists() for path in other_files)


def test_daemons_that_share_a_directory_serve_each_other_and_keep_one_bound(tmp_path, open_cache, engine):
    caches = [open_cache(disk=tmp_path, disk_size=6 * RECORD) for _ in range(2)]
    for turn in range(8):
        request = prompt(2 * CHUNK, turn)
        engine.store(caches[turn % 2], request)
        caches[turn % 2].flush()
        assert bytes_on_disk(tmp_path) <= 6 * RECORD
        assert engine.load(caches[1 - turn % 2], request) == 2 * CHUNK


def test_a_kill_during_writes_leaves_whole_records_and_no_temporary_files(tmp_path, start_daemon, open_cache, engine):
    daemon = start_daemon("--disk", tmp_path)
    cache = open_cache(address=daemon.address)
    engine.store(cache, FOUR_CHUNKS)
    cache.flush()
    requests = [prompt(1024, seed) for seed in range(1, 6)]
    for request in requests:
        engine.store(cache, request)
    daemon.stop()
    (next((tmp_path / "v1/tmp").iterdir()) / "half").write_bytes(bytes(100))
    successor = open_cache(disk=tmp_path)
    assert engine.load(successor, FOUR_CHUNKS) == 4 * CHUNK
    assert all(engine.load(successor, request) == hit(successor, request) for request in requests)
    successor.flush()
    assert (successor.stats()["corrupt_records"], bytes_on_disk(tmp_path) % RECORD) == (0, 0)


def test_sigterm_finishes_the_queued_writes(tmp_path, start_daemon, open_cache, engine):
    daemon = start_daemon("--disk", tmp_path)
    engine.store(open_cache(address=daemon.address), prompt(1024))
    assert daemon.stop(signal.SIGTERM) == 0
    assert len(records(tmp_path)) == 1024 // CHUNK
    assert not os.path.exists(daemon.address)


def test_a_full_disk_never_stops_ram_and_is_used_again_once_freed(tmp_path, start_daemon, open_cache, engine):
    daemon = start_daemon("--disk", tmp_path, "--memory", 8 * ENTRY)
    cache = open_cache(address=daemon.address)
    process = psutil.Process(daemon.process.pid)
    usual_limit = process.rlimit(resource.RLIMIT_FSIZE)
    process.rlimit(resource.RLIMIT_FSIZE, (RECORD // 2, usual_limit[1]))  # every write now fails half-way
    for seed in range(20):
        request = prompt(4 * CHUNK, seed)
        assert engine.store(cache, request) == engine.load(cache, request) == 4 * CHUNK
    assert not cache.flush()
    stats = cache.stats()
    assert stats["disk_write_errors"]
    assert "disk" in stats["trouble"]
    assert not stats["healthy"]
    assert (stats["disk_bytes"], bytes_on_disk(tmp_path), stats["leases"]) == (0, 0, 0)
    process.rlimit(resource.RLIMIT_FSIZE, usual_limit)
    engine.store(cache, FOUR_CHUNKS)
    assert cache.flush()
    assert 4 <= len(records(tmp_path)) <= 12  # with what was still in RAM
    assert (hit(cache, FOUR_CHUNKS, tiers=["disk"]), cache.stats()["healthy"]) == (4 * CHUNK, True)


def test_a_directory_that_is_deleted_under_the_daemon_fills_again(disk, open_cache, engine):
    cache = open_cache(disk=disk)
    cache.flush()
    shutil.rmtree(disk.rename(disk.with_name(f"{disk.name}-deleted")))  # at once, as the daemon keeps writing notes
    assert engine.load(cache, FOUR_CHUNKS) == 0
    engine.store(cache, FOUR_CHUNKS)
    cache.flush()
    assert cache.stats()["disk_bytes"] == bytes_on_disk(disk) == 4 * RECORD


def test_a_read_that_hangs_is_a_miss_and_its_late_answer_writes_nowhere(disk, open_cache, engine):
    third = record_of(disk, FOUR_CHUNKS, 2)
    third.unlink()
    os.mkfifo(third)  # opening it blocks until there is a writer
    cache = open_cache(disk=disk, timeout=1)
    try:
        assert engine.load(cache, FOUR_CHUNKS) <= 2 * CHUNK
        assert cache.stats()["disk_timeouts"]
        assert Engine().store(cache, prompt(CHUNK, seed=1)) == CHUNK
        before = engine.read()
    finally:
        os.close(os.open(third, os.O_RDWR))
        third.unlink()
    wait_until(lambda: Engine().load(cache, FOUR_CHUNKS) == 2 * CHUNK)
    assert engine.read().equal(before)


def test_a_directory_that_cannot_be_used_is_refused_at_the_start(tmp_path, open_cache):
    (tmp_path / "file").touch()
    with pytest.raises(ValueError, match="for 'disk'"):
        open_cache(disk=tmp_path / "file")
