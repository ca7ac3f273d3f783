"""kvloom removes and changes only what it made, whatever else a tier's directory, bucket or server contains."""

import os
import uuid

import obstore
import pytest

import kvloom
from kvloom.core.record import HEADER_BYTES
from kvloom.store.tiers.folder import record_path, temporary_name

from services import backend_of
from support import CHUNK, RECORD, Engine, hit, prompt, record_of, records, wait_until

LOOKALIKE = b"\x10\0\0\0\0\0\0\0{}" + b"weights, named by their digest. " * 2000


def fill(cache, seeds):
    for seed in seeds:
        Engine().store(cache, prompt(2 * CHUNK, seed))
        assert cache.flush()


def snapshot(paths):
    return [(path.lstat().st_mtime, path.lstat().st_mode, path.is_file() and path.read_bytes()) for path in paths]


@pytest.mark.parametrize("tier", ["disk", "remote"])
def test_a_directory_keeps_other_files_and_loses_what_killed_daemons_left(tier, tmp_path, open_cache):
    with open_cache(disk=tmp_path / "elsewhere") as cache:
        fill(cache, [0])
    real_record = record_of(tmp_path / "elsewhere", prompt(CHUNK), 0)
    directory = tmp_path / "kv"
    scratch = directory / ("v1/tmp" if tier == "disk" else "v1/incoming")

    def create_file(path, data=b"mine"):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
        return path

    def hex_name():
        return uuid.uuid4().hex

    foreign = [
        create_file(scratch / "notes.txt"),
        create_file(scratch / hex_name()),
        create_file(scratch / "project/data"),
        create_file(scratch / hex_name() / hex_name()),
        create_file(scratch / temporary_name() / "notes.txt"),
        create_file(directory / record_path(b"\xab" * 32), LOOKALIKE),
        create_file(directory / record_path(b"\xab" * 31 + b"\1") / "inside"),
        create_file(directory / "v1/00" / real_record.name, real_record.read_bytes()),
        create_file(directory / "v1/expires/000000/000/notes.txt"),
        create_file(tmp_path / "linked" / temporary_name()),
    ]
    for empty_folder in (scratch / "empty", scratch / hex_name()):
        empty_folder.mkdir()
        foreign.append(empty_folder)
    os.mkfifo(scratch / "pipe")
    foreign.append(scratch / "pipe")
    for link, target in (
        (scratch / temporary_name(), tmp_path / "linked"),
        (directory / record_path(b"\xab\2"), real_record),
    ):
        link.symlink_to(target)
        foreign.append(link)
    folders = (scratch / temporary_name(), scratch / hex_name()) if tier == "disk" else (scratch, scratch)
    unfinished = [
        create_file(folders[0] / temporary_name(), b""),
        create_file(folders[1] / hex_name(), real_record.read_bytes()[:5000]),
    ]
    for path in foreign + unfinished:
        os.utime(path, (0, 0), follow_symlinks=False)
    before = snapshot(foreign)

    if tier == "disk":
        settings = {"disk": directory, "disk_size": 4 * RECORD}
    else:
        settings = {"remote": f"file://{directory}?size={4 * RECORD}"}
    with open_cache(**settings) as cache:
        fill(cache, range(1, 5))
        wait_until(lambda: cache.stats()[f"{tier}_bytes"] == 4 * RECORD and not any(map(os.path.exists, unfinished)))
        assert hit(cache, prompt(2 * CHUNK, 4), tiers=[tier]) == 2 * CHUNK
        cleared = kvloom.Admin(cache.address).clear(all=True)
        assert (cleared["cleared"][tier]["entries"], cleared["failed"]) == (4, {})
    assert snapshot(foreign) == before
    assert real_record.exists()


def test_a_bucket_keeps_other_objects(service, open_cache):
    url = service("s3").fresh_url()
    store = backend_of(url)._client
    foreign = [record_path(b"\xab" * 32), "v1/ab/model.safetensors", "v1/expires/0-notes", "notes.txt"]
    for path in foreign:
        obstore.put(store, path, LOOKALIKE)
    cache = open_cache(remote=f"{url}&size={4 * RECORD}")
    fill(cache, range(4))
    wait_until(lambda: cache.stats()["remote_bytes"] == 4 * RECORD)
    cleared = kvloom.Admin(cache.address).clear(all=True)
    assert (cleared["cleared"]["remote"]["entries"], cleared["failed"]) == (4, {})
    assert [obstore.get(store, path).bytes() for path in foreign] == [LOOKALIKE] * 4


def test_redis_keeps_other_keys_and_their_lifetimes(own_redis, open_cache):
    own_redis.call("SET", "kvloom:v1:abcd", "a string")
    own_redis.call("HSET", "kvloom:v1:abce", "size", 7, "0", "a hash")
    own_redis.call("SET", "another:key", "value")
    cache = open_cache(remote=own_redis.url)
    fill(cache, [0])
    cleared = kvloom.Admin(cache.address).clear(all=True)
    assert (cleared["cleared"]["remote"]["entries"], cleared["failed"]) == (2, {})
    assert [own_redis.call("TTL", name) for name in ("kvloom:v1:abcd", "kvloom:v1:abce", "another:key")] == [-1] * 3


@pytest.mark.parametrize("tier", ["disk", "remote"])
def test_records_whose_headers_a_power_cut_lost_are_still_cleared(tier, tmp_path, open_cache):
    settings = {"disk": tmp_path} if tier == "disk" else {"remote": f"file://{tmp_path}"}
    with open_cache(**settings) as cache:
        fill(cache, [0])
    zeroed, emptied = records(tmp_path)
    with zeroed.open("r+b") as file:
        file.write(bytes(HEADER_BYTES))
    os.truncate(emptied, 0)
    cache = open_cache(**settings)
    assert not kvloom.Admin(cache.address).clear(all=True)["failed"]
    assert not records(tmp_path)
