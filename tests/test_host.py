import os

import pytest

import kvloom
from kvloom import host, shared_memory

from support import MODEL, prompt

V1 = "5:memory:/pod/app", "memory/pod", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"
V2 = "0::/pod/app", "pod", "memory.max", "memory.current", "inactive_file"


@pytest.mark.parametrize(("line", "folder", "limit", "used", "reclaimable"), [V1, V2])
def test_free_memory_is_what_the_tightest_cgroup_has_left(tmp_path, line, folder, limit, used, reclaimable):
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text(f"{line}\n")
    (pod := tmp_path / "sys/fs/cgroup" / folder).joinpath("app").mkdir(parents=True)
    for group, most in ((pod, "1000000"), (pod / "app", "max")):
        (group / limit).write_text(most)
        (group / used).write_text("400000")
        (group / "memory.stat").write_text(f"{reclaimable} 50000\n")
    assert host.available_memory(tmp_path) == 650_000


def test_more_ram_than_the_container_allows_is_refused_before_any_allocation(monkeypatch):
    monkeypatch.setattr(host, "available_memory", lambda: 1 << 30)
    monkeypatch.setattr(shared_memory, "create", lambda size: pytest.fail("it allocated"))
    with pytest.raises(ValueError, match=r"'memory' is 4 GiB .* only 1 GiB"):
        kvloom.Cache(MODEL, memory="4GiB")


def test_the_arena_works_where_there_is_no_memfd(monkeypatch, open_cache, engine):
    monkeypatch.delattr(os, "memfd_create")
    cache = open_cache()
    assert engine.store(cache, prompt(64)) == engine.load(cache, prompt(64)) == 64
