"""Caches that earlier code wrote. Every later release must open them whole, so never write one again.

For a new format, `python tests/stored/test_stored.py NAME` adds a folder; name it in FOLDERS.
"""

import shutil
import sys
from pathlib import Path

import pytest
import torch

import kvloom

HERE = Path(__file__).parent
FULL = kvloom.Model("stored", layers=2, kv_heads=1, head_dim=16, dtype=torch.float16)
SLIDING = kvloom.Model("stored", layers=2, kv_heads=1, head_dim=16, dtype=torch.float16, windows=[None, 16])
KV = (torch.arange(2 * 2 * 48 * 16) * 37 % 101 / 64).half().view(2, 2, 3, 16, 1, 16)
WHOSE = {"salt": "a", "adapter": "x", "tags": {"team": "b"}, "media": [kvloom.Media("cat", 20, 4)]}
CASES = {  # a model, a prompt's extras, the settings, and the error that a load may have
    "plain": (FULL, {}, {}, 0),
    "identity": (FULL, WHOSE, {"tail": True}, 0),
    "sliding": (SLIDING, {}, {}, 0),
    "blend": (FULL, {"salt": "blend"}, {"blend": True}, 0),
    "expiring": (FULL, {"salt": "expiring"}, {"ttl": "36500d"}, 0),
    "lossless": (FULL, {"salt": "lossless"}, {"codec": "lossless"}, 0),
    **{codec: (FULL, {}, {"codec": codec}, most) for codec, most in (("int8", 0.01), ("fp8", 0.06), ("int4", 0.06))},
}
FOLDERS = {"records-1": ["plain", "identity", "sliding"], "records-1-state-1": list(CASES)}


def open_case(name, disk):
    model, extras, settings, _ = CASES[name]
    return kvloom.Cache(model, memory="1MiB", disk=disk, chunk_size=32, **settings), kvloom.Prompt(range(48), **extras)


def write(disk, names):
    for name in names:
        cache, prompt = open_case(name, disk)
        with cache:
            cache.store(prompt, kvloom.Pages(KV[0], KV[1]), range(3))
            if name == "blend":
                (admin := kvloom.Admin(cache.address)).pin(prompt, model=FULL, name="kept")
                admin.quota(salt="a", disk="1MiB")


@pytest.mark.parametrize(("folder", "name"), [(folder, name) for folder, names in FOLDERS.items() for name in names])
def test_what_was_stored_loads_whole(folder, name, tmp_path):
    cache, prompt = open_case(name, shutil.copytree(HERE / folder, tmp_path / "kv"))
    with cache:
        pool, blocks = torch.zeros_like(KV), 3 if cache.settings.tail else 2
        assert cache.retrieve(prompt, kvloom.Pages(pool[0], pool[1]), range(3)).sum() == 16 * blocks
        assert (pool - KV)[:, :, :blocks].abs().max() <= CASES[name][3]
        assert not cache.stats()["corrupt_records"]


def test_its_text_matches_and_its_pins_and_quotas_hold(tmp_path):
    cache, _ = open_case("blend", shutil.copytree(HERE / "records-1-state-1", tmp_path / "kv"))
    with cache:
        cache.flush()
        assert [(one.start, one.end) for one in cache.match(kvloom.Prompt([99, *range(48)], salt="blend"))] == [(1, 49)]
        admin = kvloom.Admin(cache.address)
        assert [pin["name"] for pin in admin.pins()["pins"]] == ["kept"]
        assert 1 << 20 in [tenant.get("disk_quota") for tenant in admin.quotas()["tenants"]]


if __name__ == "__main__":
    write(HERE / sys.argv[1], FOLDERS.get(sys.argv[1], CASES))
