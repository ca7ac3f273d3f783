"""The file of pins and quotas, among other programs' files."""

import pytest

from kvloom.daemon.admin import state

from support import wait_until

FOREIGN_CONTENTS = ['{"trainer_step": 7}', "{}", '{"version": 1}', '{"pins": {}, "board": "a"}', "[1, 2]"]


def tenants(admin):
    return [row["tenant"] for row in admin.quotas()["tenants"]]


@pytest.mark.parametrize("content", FOREIGN_CONTENTS)
def test_another_programs_files_are_left_alone_and_quotas_still_last(open_cache, admin_of, tmp_path, content):
    theirs = [tmp_path / name for name in ("state.json", "state.json.new", "state.json.lock")]
    for file in theirs:
        file.write_text(content)
    with open_cache(disk=tmp_path) as cache:
        admin_of(cache).quota(tenant="default", memory="1MiB")
        assert cache.stats()["healthy"]
    assert [file.read_text() for file in theirs] == [content] * 3
    assert "default" in tenants(admin_of(open_cache(disk=tmp_path)))
    theirs[0].unlink()
    assert "default" in tenants(admin_of(open_cache(disk=tmp_path)))


def test_a_file_that_another_program_writes_later_is_left_alone_too(open_cache, admin_of, tmp_path, monkeypatch):
    monkeypatch.setattr(state, "POLL_SECONDS", 0.05)
    admin_of(open_cache(disk=tmp_path)).quota(tenant="default", memory="1MiB")
    file = tmp_path / "state.json"
    assert "quotas" in file.read_text()
    (tmp_path / "theirs").write_text(FOREIGN_CONTENTS[0])
    (tmp_path / "theirs").replace(file)
    wait_until((tmp_path / "v1/state.json").exists)
    assert "default" in tenants(admin_of(open_cache(disk=tmp_path)))
    assert file.read_text() == FOREIGN_CONTENTS[0]


def test_a_state_setting_that_names_another_programs_file_is_an_error(open_cache, admin_of, tmp_path):
    file = tmp_path / "theirs.json"
    file.write_text(FOREIGN_CONTENTS[0])
    with pytest.raises(OSError, match="not a file of kvloom's"):
        admin_of(open_cache(state=file)).quota(tenant="default", memory="1MiB")
    assert file.read_text() == FOREIGN_CONTENTS[0]
