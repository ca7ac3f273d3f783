import json
import os
import shutil
import time

import pytest

from kvloom import digest_memo
from kvloom.checkpoint import Unidentified, checkpoint_fingerprint


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "model").mkdir()
    (folder / "config.json").write_text(json.dumps({"rope_theta": 1e4, "_name_or_path": "a"}))
    (folder / "model.safetensors").write_bytes(b"old")
    time.sleep(2 * digest_memo.SETTLE_NS / 1e9)
    return folder


def test_the_path_and_the_name_play_no_part_but_the_configuration_does(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy")
    (copy / "README.md").write_text("notes")
    (copy / "config.json").write_text("\ufeff" + json.dumps({"_name_or_path": "b", "rope_theta": 1e4}))
    assert checkpoint_fingerprint(copy) == checkpoint_fingerprint(folder)
    (copy / "config.json").write_text(json.dumps({"rope_theta": 5e5}))
    assert checkpoint_fingerprint(copy) != checkpoint_fingerprint(folder)


def test_a_file_is_digested_once_but_new_bytes_of_the_same_size_and_date_are_seen(folder, monkeypatch):
    old, weights = checkpoint_fingerprint(folder), folder / "model.safetensors"
    with monkeypatch.context() as patch:
        patch.delattr("hashlib.file_digest")
        assert checkpoint_fingerprint(folder) == old
    before = weights.stat()
    weights.write_bytes(b"new")
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert checkpoint_fingerprint(folder) != old


def test_files_that_changed_since_loading_began_identify_nothing(folder):
    began = time.time_ns() - digest_memo.SETTLE_NS
    assert checkpoint_fingerprint(folder, loaded_after_ns=began)
    (folder / "model.safetensors").write_bytes(b"new")
    with pytest.raises(Unidentified, match="changed while"):
        checkpoint_fingerprint(folder, loaded_after_ns=began)
