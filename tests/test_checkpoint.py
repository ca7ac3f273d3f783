"""A checkpoint's fingerprint covers exactly the files that a loader reads, as they were while it read them."""

import hashlib
import json
import mmap
import multiprocessing
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import pytest

from kvloom import checkpoint
from kvloom.checkpoint import (
    Checkpoint,
    CheckpointIdentity,
    Unidentified,
    checkpoint_fingerprint,
    code_files,
    combine_identities,
    weight_files,
)
from kvloom.core import file_digests

# What the first release gave the folder below, alone and with each file that no engine loads.
FIRST_RELEASE_FINGERPRINTS = {
    "plain": "0f151b6bd71b41c04427f2278e1088d06faeddb1dcaf83a03c99792370694160",
    "training_args.bin": "ed7113482d91a1c1b9a4b515adc3d910ac769ddbc5c6dc0488549ca44d3f7a98",
    "convert.py": "b97e8e7039db1c0349f5c30e7ae4eb6f181138d12f9a4daaf2d80bc1110a39dd",
    "pytorch_model.bin": "515d829e949afa8919ae427edbc0a70bc9397f7730d34c7e7f16de3bbf885f3f",
}
LARGE = bytes(2 << 20)  # too large to be digested before the load


def wait_for_file_times_to_settle():
    """Wait until a write is certain to give a file new times, which the kernel keeps coarsely."""
    time.sleep(2 * file_digests.FILE_TIME_RESOLUTION_NS / 1e9)


def write_model(folder, weights=b"old"):
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps({"rope_theta": 1e4, "_name_or_path": "a"}))
    (folder / "model.safetensors").write_bytes(weights)
    wait_for_file_times_to_settle()
    return folder


def begin_load(folder, **options):
    return Checkpoint(folder, weight_files(folder), **options)


def rewrite_with_the_same_date(path, content):
    before = path.stat()
    path.write_bytes(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.fixture
def folder(tmp_path):
    return write_model(tmp_path / "model")


@pytest.fixture
def in_ram():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        yield Path(folder)


@pytest.fixture
def hashed_files(monkeypatch, tmp_path):
    """Return the names of the files that have been hashed, by this process or its forks."""
    log = tmp_path / "hashed_files"
    log.touch()
    file_digest = hashlib.file_digest

    def logged(file, name):
        with log.open("a") as lines:
            print(Path(file.name).name, file=lines)
        return file_digest(file, name)

    monkeypatch.setattr(hashlib, "file_digest", logged)
    return lambda: log.read_text().split()


def test_the_path_and_the_name_play_no_part_but_the_configuration_does(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy")
    (copy / "README.md").write_text("notes")
    (copy / "config.json").write_text("\ufeff" + json.dumps({"_name_or_path": "b", "rope_theta": 1e4}))
    assert checkpoint_fingerprint(copy) == checkpoint_fingerprint(folder)
    (copy / "config.json").write_text(json.dumps({"rope_theta": 5e5}))
    assert checkpoint_fingerprint(copy) != checkpoint_fingerprint(folder)


def test_a_plain_checkpoint_keeps_its_released_fingerprint(folder):
    assert begin_load(folder).identify() == CheckpointIdentity(FIRST_RELEASE_FINGERPRINTS["plain"])


@pytest.mark.parametrize("stray", ["training_args.bin", "convert.py", "pytorch_model.bin"])
def test_a_file_that_is_not_loaded_counts_only_in_the_legacy_fingerprint(folder, stray):
    (folder / stray).write_bytes(b"stray")
    assert begin_load(folder).identify() == CheckpointIdentity(
        FIRST_RELEASE_FINGERPRINTS["plain"], legacy_fingerprint=FIRST_RELEASE_FINGERPRINTS[stray]
    )


def test_a_legacy_fingerprint_that_did_not_say_what_was_loaded_is_not_used(folder):
    (folder / "pytorch_model.bin").write_bytes(b"other weights")
    assert begin_load(folder).identify().legacy_fingerprint
    assert Checkpoint(folder, [folder / "pytorch_model.bin"]).identify().legacy_fingerprint is None
    assert begin_load(folder).identify({"from_another_repository.py": bytes(32)}).legacy_fingerprint is None


def test_a_huge_file_that_is_not_loaded_is_not_read(folder, hashed_files):
    huge = folder / "optimizer.pt"
    with huge.open("wb") as file:
        file.truncate(2 << 30)
    assert begin_load(folder).identify() == CheckpointIdentity(FIRST_RELEASE_FINGERPRINTS["plain"])
    assert "optimizer.pt" not in hashed_files()
    status = huge.stat()  # the first release noted a digest under this name
    name = f"{status.st_dev}-{status.st_ino}-{status.st_size}-{status.st_mtime_ns}-{status.st_ctime_ns}"
    checkpoint.save_digest(name, bytes(32))
    assert begin_load(folder).identify().legacy_fingerprint


def test_shards_in_a_subfolder_count(folder):
    (folder / "shards").mkdir()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"w": "shards/1.safetensors"}}))
    found = set()
    for content in (b"one", b"two"):
        (folder / "shards/1.safetensors").write_bytes(content)
        found.add(begin_load(folder).identify())
    assert len(found) == 2
    assert not any(identity.legacy_fingerprint for identity in found)


def test_several_checkpoints_have_a_legacy_fingerprint_if_any_has():
    def join(*names):
        return "+".join(names)

    assert combine_identities(join, CheckpointIdentity("a"), CheckpointIdentity("b")) == CheckpointIdentity("a+b")
    assert combine_identities(join, CheckpointIdentity("a"), CheckpointIdentity("b", "old b")) == CheckpointIdentity(
        "a+b", "a+old b"
    )


def test_a_file_is_digested_once_but_new_bytes_of_the_same_size_and_date_are_seen(folder, hashed_files):
    old = checkpoint_fingerprint(folder)
    assert checkpoint_fingerprint(folder) == old
    assert hashed_files().count("model.safetensors") == 1
    rewrite_with_the_same_date(folder / "model.safetensors", b"new")
    assert checkpoint_fingerprint(folder) != old


@pytest.mark.parametrize("has_memo", [True, False], ids=["shared", "control"])
def test_the_ranks_of_a_node_hash_a_file_once(tmp_path, hashed_files, monkeypatch, has_memo):
    folder = write_model(tmp_path / "model", LARGE)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache" if has_memo else folder / "config.json"))
    forks = multiprocessing.get_context("fork")
    together = forks.Barrier(4)

    def run_rank():
        together.wait()
        begin_load(folder).identify()

    ranks = [forks.Process(target=run_rank) for _ in range(4)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    assert [rank.exitcode for rank in ranks] == [0] * 4
    assert hashed_files().count("model.safetensors") == (1 if has_memo else 4)


@pytest.mark.parametrize("edited", [False, True], ids=["as downloaded", "edited"])
def test_a_hub_blobs_name_is_its_digest_unless_it_was_edited(tmp_path, hashed_files, edited):
    snapshot = write_model(tmp_path / "models--team--model/snapshots" / ("1" * 40))
    blob = snapshot.parents[1] / "blobs" / hashlib.sha256(b"old").hexdigest()
    blob.parent.mkdir()
    (snapshot / "model.safetensors").rename(blob)
    (snapshot / "model.safetensors").symlink_to(f"../../blobs/{blob.name}")
    wait_for_file_times_to_settle()
    if edited:
        rewrite_with_the_same_date(blob, b"new")
    assert (checkpoint_fingerprint(snapshot) == FIRST_RELEASE_FINGERPRINTS["plain"]) != edited
    assert ("model.safetensors" in hashed_files()) == edited


@pytest.mark.parametrize("where", ["tmp_path", "in_ram"])
def test_an_edit_through_a_memory_map_is_seen_between_loads_and_during_one(request, where):
    folder = write_model(request.getfixturevalue(where) / "model")
    with (folder / "model.safetensors").open("r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:
        mapped[:] = b"old"  # only the first write to a clean page updates any time
        wait_for_file_times_to_settle()
        assert checkpoint_fingerprint(folder) == FIRST_RELEASE_FINGERPRINTS["plain"]
        mapped[:] = b"new"
        assert checkpoint_fingerprint(folder) != FIRST_RELEASE_FINGERPRINTS["plain"]
        wait_for_file_times_to_settle()
        loading = begin_load(folder)
        mapped[:] = b"old"
        with pytest.raises(Unidentified, match="changed while"):
            loading.identify()


@pytest.mark.parametrize("weights", [b"old", LARGE], ids=["small", "large"])
def test_a_new_mode_or_owner_during_the_load_keeps_the_identity(tmp_path, weights):
    folder = write_model(tmp_path / "model", weights)
    loading = begin_load(folder)
    for path in folder.iterdir():
        path.chmod(0o664)
        os.chown(path, -1, os.getgid())
    assert loading.identify() == begin_load(folder).identify()


def write_and_write_back(path):
    path.write_bytes(b"new")
    path.write_bytes(b"old")


@pytest.mark.parametrize(
    "change",
    [
        lambda path: path.write_bytes(b"new"),
        lambda path: rewrite_with_the_same_date(path, b"new"),
        write_and_write_back,
        lambda path: shutil.copy2(path.with_name("config.json"), path.with_name("next")).replace(path),
        lambda path: path.with_name("config.json").write_text("{}"),
    ],
    ids=["written", "with its old date", "and written back", "replaced", "its configuration"],
)
def test_new_content_during_the_load_loses_the_identity(folder, change):
    loading = begin_load(folder)
    change(folder / "model.safetensors")
    with pytest.raises(Unidentified, match="changed while"):
        loading.identify()


def test_files_that_changed_since_loading_began_identify_nothing(folder):
    load_began_ns = time.time_ns() - file_digests.FILE_TIME_RESOLUTION_NS
    assert checkpoint_fingerprint(folder, loaded_after_ns=load_began_ns)
    (folder / "model.safetensors").write_bytes(b"new")
    with pytest.raises(Unidentified, match="changed while"):
        checkpoint_fingerprint(folder, loaded_after_ns=load_began_ns)


def test_after_the_load_a_new_mode_is_told_from_new_content_by_an_earlier_digest(folder):
    checkpoint_fingerprint(folder)
    load_began_ns = time.time_ns()
    wait_for_file_times_to_settle()
    (folder / "model.safetensors").chmod(0o664)
    assert checkpoint_fingerprint(folder, loaded_after_ns=load_began_ns) == FIRST_RELEASE_FINGERPRINTS["plain"]
    rewrite_with_the_same_date(folder / "model.safetensors", b"new")
    with pytest.raises(Unidentified, match="changed while"):
        checkpoint_fingerprint(folder, loaded_after_ns=load_began_ns)


def test_a_folder_that_was_swapped_since_loading_began_identifies_nothing(folder, tmp_path):
    other = write_model(tmp_path / "next", b"new")
    load_began_ns = time.time_ns()
    wait_for_file_times_to_settle()
    folder.rename(tmp_path / "last")
    other.rename(folder)
    with pytest.raises(Unidentified, match="changed while"):
        checkpoint_fingerprint(folder, loaded_after_ns=load_began_ns)


def test_remote_code_counts_with_what_it_imports_wherever_it_lies(tmp_path, monkeypatch):
    from transformers import dynamic_module_utils

    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", sys.path[:])

    def digests(name, scale, script):
        code = tmp_path / name
        code.mkdir()
        (code / "modeling.py").write_text("from .layers import SCALE\nclass Model: pass\n")
        (code / "layers.py").write_text(f"SCALE = {scale}\n")
        (code / "convert.py").write_text(script)
        return code_files(dynamic_module_utils.get_class_from_dynamic_module("modeling.Model", str(code)))

    with mock.patch.dict(sys.modules):
        first = digests("first", 1, "")
        assert first.keys() == {"modeling.py", "layers.py"}
        assert first == digests("same", 1, "# never imported") != digests("other", 2, "")
