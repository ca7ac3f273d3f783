"""Deleting and expiring blobs, whose keys no prompt leads to."""

import numpy as np
import pytest

from kvloom.client.admin import Admin
from kvloom.client.blobs import Blobs
from kvloom.config import load_settings
from kvloom.core.keys import tenant_digest

from stored import sglang_pages
from support import kvloom_command, prompt, records, wait_until

PAGE = np.arange(64, dtype=np.uint8)
PAGE_TOKENS = 64
NAMES = ["first", "second"]
MODEL = "a" * 64
OTHER_MODEL = "b" * 64


def places_of(arrays):
    """Return each array as the one run of memory of a blob."""
    return [[(array.ctypes.data, array.nbytes)] for array in arrays]


def store(blobs, space, salt=None, names=NAMES):
    places = places_of([PAGE] * len(names))
    assert blobs.store(space, names, places, PAGE_TOKENS, tenant=tenant_digest(salt)) == len(names)


def load(blobs, space, **options):
    """Return the number of blobs loaded. It checks their bytes, and that no other place was written."""
    pages = np.zeros((len(NAMES), PAGE.size), np.uint8)
    num_loaded = blobs.load(space, NAMES, places_of(pages), **options)
    assert (pages[:num_loaded] == PAGE).all()
    assert not pages[num_loaded:].any()
    return num_loaded


def listed_models(address):
    return [group["model"] for group in Admin(address).list()["groups"]]


@pytest.fixture
def daemon(start_daemon, tmp_path):
    """A daemon that writes two records of each blob under `tmp_path`: one on its disk, and one on its remote tier."""
    return start_daemon("--disk", tmp_path / "disk", "--remote", f"file://{tmp_path}")


@pytest.fixture
def open_blobs(daemon, cleanup):
    def open_blobs(model=MODEL, **settings):
        blobs = Blobs(load_settings({"address": daemon.address, **settings}), None, model)
        cleanup.callback(blobs.close)
        return blobs

    return open_blobs


def test_clearing_a_tenant_deletes_its_blobs_and_those_of_unknown_tenants(daemon, open_blobs, tmp_path):
    blobs = open_blobs()
    for salt in ("A", "B", None):
        store(blobs, f"of {salt}", salt)
    blobs.store("unknown", NAMES, places_of([PAGE, PAGE]), PAGE_TOKENS)
    wait_until(lambda: len(records(tmp_path)) == 16)
    assert kvloom_command("clear", "--salt", "A", "--address", daemon.address).returncode == 0
    assert len(records(tmp_path)) == 8
    assert [load(blobs, space) for space in ("of A", "unknown", "of B", "of None")] == [0, 0, 2, 2]


@pytest.mark.parametrize("tenant", [{"salt": "tenant A"}, {"tenant": "unsalted"}])
def test_the_first_releases_blobs_go_with_any_tenant(start_daemon, tmp_path, tenant):
    disk = sglang_pages.copy_cache(tmp_path / "kv")
    admin = Admin(start_daemon("--disk", disk).address)
    assert {group["tenant"] for group in admin.list()["groups"]} == {"unknown"}
    assert not admin.clear(**tenant)["failed"]
    assert not records(disk)


def test_a_clear_by_prompt_or_request_says_that_blobs_are_left(daemon, open_blobs, open_cache, engine):
    admin = Admin(daemon.address)
    cache = open_cache(address=daemon.address)
    for salt in ("A", "B"):
        engine.store(cache, prompt(100, salt=salt))
    blobs = open_blobs()
    store(blobs, "space", "A")
    assert not admin.clear(prompt(100, salt="B"))["failed"]
    assert "SGLang" in str(admin.clear(prompt(100, salt="A"))["failed"])

    assert blobs.lookup("space", NAMES, tokens=PAGE_TOKENS) == [True, True]
    wait_until(lambda: admin.requests()["requests"])
    with pytest.raises(ValueError, match="--salt"):
        admin.clear(request="last")


def test_clearing_a_model_deletes_all_its_spaces_and_tenants_and_no_other_models(open_blobs, tmp_path):
    blobs = open_blobs()
    other_blobs = open_blobs(OTHER_MODEL)
    store(blobs, "rank 0", "A")
    store(blobs, "rank 1", "B")
    store(other_blobs, "other")
    wait_until(lambda: len(records(tmp_path)) == 12)
    blobs.clear(["c" * 64])
    assert len(records(tmp_path)) == 4
    assert [load(blobs, "rank 0"), load(blobs, "rank 1"), load(other_blobs, "other")] == [0, 0, 2]


def test_the_first_releases_blobs_are_cleared_by_their_space(start_daemon, tmp_path, cleanup):
    disk = sglang_pages.copy_cache(tmp_path / "kv")
    address = start_daemon("--disk", disk).address
    own_space, other_space = listed_models(address)
    blobs = Blobs(load_settings({"address": address}), None, MODEL)
    cleanup.callback(blobs.close)
    blobs.clear([own_space])
    assert listed_models(address) == [other_space]
    assert len(records(disk)) == 2


def test_blobs_go_when_the_last_claim_on_them_ends(open_blobs, tmp_path):
    with_ttl = open_blobs(ttl=3)
    without_ttl = open_blobs()
    spaces = ["stored without a ttl", "loaded without a ttl", "expiring"]
    store(without_ttl, "stored without a ttl")
    for space in spaces:
        store(with_ttl, space)
    assert load(without_ttl, "loaded without a ttl") == 2
    wait_until(lambda: not any(with_ttl.lookup("expiring", NAMES)) and len(records(tmp_path)) == 8)
    assert [load(without_ttl, space) for space in spaces] == [2, 2, 0]


def test_each_blob_is_read_from_whichever_space_has_it(open_blobs):
    blobs = open_blobs()
    store(blobs, "former", names=NAMES[:1])
    store(blobs, "current", names=NAMES[1:])
    assert blobs.lookup("current", NAMES) == [False, True]
    assert blobs.lookup("current", NAMES, former="former") == [True, True]
    assert load(blobs, "current", former="former") == 2
