"""Deleting and expiring blobs, whose keys no prompt leads to."""

import numpy as np
import pytest

from kvloom.client.admin import Admin
from kvloom.client.blobs import Blobs
from kvloom.config import load_settings
from kvloom.core.keys import tenant_digest

from stored import sglang_pages as stored
from support import kvloom_command, prompt, records, wait_until

PAGE = np.arange(64, dtype=np.uint8)
NAMES = ["first", "second"]
MODEL, OTHER_MODEL = "a" * 64, "b" * 64


def places(*arrays):
    return [[(array.ctypes.data, array.nbytes)] for array in arrays]


def write(blobs, space, salt=None, names=NAMES):
    assert blobs.store(space, names, places(*[PAGE] * len(names)), 64, tenant=tenant_digest(salt)) == len(names)


def read(blobs, space, **options):
    pages = np.zeros((len(NAMES), PAGE.size), np.uint8)
    count = blobs.load(space, NAMES, places(*pages), **options)
    assert (pages[:count] == PAGE).all() and not pages[count:].any()
    return count


@pytest.fixture
def daemon(start_daemon, tmp_path):
    return start_daemon("--disk", tmp_path / "disk", "--remote", f"file://{tmp_path}")


@pytest.fixture
def open_blobs(daemon, cleanup):
    def open_blobs(model=MODEL, **settings):
        blobs = Blobs(load_settings({"address": daemon.address, **settings}), None, model)
        cleanup.callback(blobs.close)
        return blobs

    return open_blobs


def test_clearing_a_tenant_deletes_its_blobs_and_those_of_nobody_known(daemon, open_blobs, tmp_path):
    blobs = open_blobs()
    for salt in ("A", "B", None):
        write(blobs, f"of {salt}", salt)
    blobs.store("unknown", NAMES, places(PAGE, PAGE), 64)
    wait_until(lambda: len(records(tmp_path)) == 16)
    assert not kvloom_command("clear", "--salt", "A", "--address", daemon.address).returncode
    assert len(records(tmp_path)) == 8
    assert [read(blobs, space) for space in ("of A", "unknown", "of B", "of None")] == [0, 0, 2, 2]


@pytest.mark.parametrize("tenant", [{"salt": "tenant A"}, {"tenant": "unsalted"}])
def test_the_first_releases_blobs_go_with_any_tenant(start_daemon, tmp_path, tenant):
    admin = Admin(start_daemon("--disk", disk := stored.copy_cache(tmp_path / "kv")).address)
    assert {group["tenant"] for group in admin.list()["groups"]} == {"unknown"}
    assert not admin.clear(**tenant)["failed"] and not records(disk)


def test_a_clear_by_prompt_or_request_says_that_blobs_are_left(daemon, open_blobs, open_cache, engine):
    admin = Admin(daemon.address)
    cache = open_cache(address=daemon.address)
    for salt in ("A", "B"):
        engine.store(cache, prompt(100, salt=salt))
    write(blobs := open_blobs(), "space", "A")
    assert not admin.clear(prompt(100, salt="B"))["failed"]
    assert "SGLang" in str(admin.clear(prompt(100, salt="A"))["failed"])
    assert blobs.lookup("space", NAMES, tokens=64) == [True, True]
    wait_until(lambda: admin.requests()["requests"])
    with pytest.raises(ValueError, match="--salt"):
        admin.clear(request="last")


def test_clearing_a_model_deletes_all_its_spaces_and_tenants_and_no_other_models(open_blobs, tmp_path):
    blobs, other = open_blobs(), open_blobs(OTHER_MODEL)
    write(blobs, "rank 0", "A")
    write(blobs, "rank 1", "B")
    write(other, "other")
    wait_until(lambda: len(records(tmp_path)) == 12)
    blobs.clear(["c" * 64])
    assert len(records(tmp_path)) == 4
    assert [read(blobs, "rank 0"), read(blobs, "rank 1"), read(other, "other")] == [0, 0, 2]


def test_the_first_releases_blobs_are_cleared_by_their_space(start_daemon, tmp_path, cleanup):
    address = start_daemon("--disk", disk := stored.copy_cache(tmp_path / "kv")).address
    own, other = (group["model"] for group in Admin(address).list()["groups"])
    cleanup.callback((blobs := Blobs(load_settings({"address": address}), None, MODEL)).close)
    blobs.clear([own])
    assert [group["model"] for group in Admin(address).list()["groups"]] == [other] and len(records(disk)) == 2


def test_blobs_go_when_the_last_claim_on_them_ends(open_blobs, tmp_path):
    brief, lasting = open_blobs(ttl=3), open_blobs()
    write(lasting, "stored without")
    for space in ("stored without", "read without", "brief"):
        write(brief, space)
    assert read(lasting, "read without") == 2
    wait_until(lambda: not any(brief.lookup("brief", NAMES)) and len(records(tmp_path)) == 8)
    assert [read(lasting, space) for space in ("stored without", "read without", "brief")] == [2, 2, 0]


def test_each_blob_is_read_from_whichever_space_has_it(open_blobs):
    blobs = open_blobs()
    write(blobs, "former", names=NAMES[:1])
    write(blobs, "current", names=NAMES[1:])
    assert blobs.lookup("current", NAMES) == [False, True]
    assert blobs.lookup("current", NAMES, former="former") == [True, True]
    assert read(blobs, "current", former="former") == 2
