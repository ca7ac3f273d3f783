"""LMCache's HTTP routes, on a real daemon."""

import base64

import pytest

from kvloom.config.lmcache.http_routes import translate_coordinator_lookup

from support import CHUNK, ENTRY, Api, hit, prompt, wait_until

PROMPT = prompt(4 * CHUNK, salt="a")


@pytest.fixture
def api():
    return Api()


@pytest.fixture
def cache(open_cache, engine, api, tmp_path):
    cache = open_cache(http=api.endpoint, disk=tmp_path)
    engine.store(cache, PROMPT)
    cache.introduce("org/model")
    cache.flush()
    return cache


def test_clear_empties_ram_alone_and_a_prefetch_fills_it_again(cache, api):
    assert api.send("POST", "/cache/clear") == (200, {"status": "ok", "cleared": {"tier": "l1"}})
    assert (hit(cache, PROMPT, tiers=["memory"]), hit(cache, PROMPT)) == (0, 4 * CHUNK)
    body = {"model_name": "org/model", "world_size": 1, "token_ids": PROMPT.tokens, "cache_salt": "a"}
    status, job = api.send("POST", "/cache/prefetches", body)
    assert (status, job["chunks"], job["status"]) == (202, 4, "submitted")
    wait_until(lambda: api.send("GET", f"/cache/prefetches/{job['request_id']}")[1].get("found_keys") == 4)
    assert hit(cache, PROMPT, tiers=["memory"]) == 4 * CHUNK
    assert api.send("POST", "/cache/prefetches", body | {"model_name": "other"})[0] == 400


def test_a_quota_is_set_read_listed_and_removed(cache, api):
    limit = 2.5 * ENTRY / 2**30
    assert api.send("PUT", "/quota/a", {"limit_gb": limit})[1]["status"] == "ok"
    assert hit(cache, PROMPT) == 2 * CHUNK
    quota = api.send("GET", "/quota/a")[1]
    assert quota["exists"]
    assert 0 < quota["current_usage_gb"] < quota["limit_gb"] == limit
    assert [user["limit_gb"] for user in api.send("GET", "/quota")[1]["users"].values()] == [limit]
    assert [api.send("DELETE", "/quota/a")[1]["status"] for _ in range(2)] == ["removed", "not_found"]
    assert {api.send("PUT", "/quota/a", {"limit_gb": bad})[0] for bad in (-1, "lots", None, [], 10**400)} == {400}


def test_the_probes_and_the_state_answer(cache, api):
    assert [api.send("GET", path)[1]["status"] for path in ("/", "/healthcheck")] == ["ok", "healthy"]
    assert api.send("GET", "/config")[1]["chunk_size"] == CHUNK
    assert api.send("GET", "/version")[1].count(".") == 2


def test_a_coordinators_lookup_may_use_lmcaches_field_names():
    body = {"model_name": "m", "world_size": 2, "cache_salt": "a"}
    packed = base64.b64encode(PROMPT.token_bytes).decode()
    for tokens in ({"token_ids": PROMPT.tokens}, {"tokens_b64": packed}):
        assert translate_coordinator_lookup(body | tokens) == {"tokens": PROMPT.tokens, "salt": "a"}
    assert translate_coordinator_lookup({"token_ids": [1], "cache_salt": ""}) == {"tokens": [1]}
    with pytest.raises(ValueError, match="base64"):
        translate_coordinator_lookup({"tokens_b64": "abc="})
