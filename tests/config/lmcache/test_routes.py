import base64

import pytest

from kvloom.config.lmcache.routes import directory_question

from support import CHUNK, ENTRY, Api, hit, prompt, wait_until

FOUR = prompt(4 * CHUNK, salt="a")


@pytest.fixture
def api():
    return Api()


@pytest.fixture
def cache(open_cache, engine, api, tmp_path):
    engine.store(cache := open_cache(http=api.endpoint, disk=tmp_path), FOUR)
    cache.introduce("org/model")
    cache.flush()
    return cache


def test_clear_empties_ram_alone_and_a_prefetch_fills_it_again(cache, api):
    assert api.send("POST", "/cache/clear") == (200, {"status": "ok", "cleared": {"tier": "l1"}})
    assert (hit(cache, FOUR, tiers=["memory"]), hit(cache, FOUR)) == (0, 4 * CHUNK)
    body = {"model_name": "org/model", "world_size": 1, "token_ids": FOUR.tokens, "cache_salt": "a"}
    status, job = api.send("POST", "/cache/prefetches", body)
    assert (status, job["chunks"], job["status"]) == (202, 4, "submitted")
    wait_until(lambda: api.send("GET", f"/cache/prefetches/{job['request_id']}")[1].get("found_keys") == 4)
    assert hit(cache, FOUR, tiers=["memory"]) == 4 * CHUNK
    assert api.send("POST", "/cache/prefetches", body | {"model_name": "other"})[0] == 400


def test_a_quota_is_set_read_listed_and_removed(cache, api):
    limit = 2.5 * ENTRY / 2**30
    assert api.send("PUT", "/quota/a", {"limit_gb": limit})[1]["status"] == "ok" and hit(cache, FOUR) == 2 * CHUNK
    share = api.send("GET", "/quota/a")[1]
    assert share["exists"] and 0 < share["current_usage_gb"] < share["limit_gb"] == limit
    assert [one["limit_gb"] for one in api.send("GET", "/quota")[1]["users"].values()] == [limit]
    assert [api.send("DELETE", "/quota/a")[1]["status"] for _ in range(2)] == ["removed", "not_found"]
    assert {api.send("PUT", "/quota/a", {"limit_gb": bad})[0] for bad in (-1, "lots", None, [], 10**400)} == {400}


def test_the_probes_and_the_state_answer(cache, api):
    assert [api.send("GET", path)[1]["status"] for path in ("/", "/healthcheck")] == ["ok", "healthy"]
    assert api.send("GET", "/config")[1]["chunk_size"] == CHUNK and api.send("GET", "/version")[1].count(".") == 2


def test_a_coordinators_question_may_be_in_lmcaches_words():
    theirs = {"model_name": "m", "world_size": 2, "cache_salt": "a"}
    packed = base64.b64encode(FOUR.packed).decode()
    for tokens in ({"token_ids": FOUR.tokens}, {"tokens_b64": packed}):
        assert directory_question(theirs | tokens) == {"tokens": FOUR.tokens, "salt": "a"}
    assert directory_question({"token_ids": [1], "cache_salt": ""}) == {"tokens": [1]}
    with pytest.raises(ValueError, match="base64"):
        directory_question({"tokens_b64": "abc="})
