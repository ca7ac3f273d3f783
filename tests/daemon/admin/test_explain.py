"""Each reason for a miss is caused, and read back: for the request, and where that makes sense, for the prompt."""

import dataclasses
import time

import pytest
import torch

import kvloom
from kvloom.core.lineage import PromptSignature
from kvloom.daemon.requests import MISS_REASON_MEANINGS
from kvloom.store import store
from kvloom.store.tiers.disk import DiskTier

from services import free_port
from support import CHUNK, ENTRY, MODEL, Engine, hit, prompt, record_of, wait_until

FOUR = prompt(4 * CHUNK)
OTHER_MODELS = {"other_weights": {"fingerprint": "retrained"}, "other_dtype": {"dtype": torch.float16}}
OTHER_PROMPTS = {"other_adapter": {"adapter": "a"}, "other_salt": {"salt": "s"}, "other_tags": {"tags": {"a": "b"}}}


@pytest.fixture
def hit_and_reason(admin_of):
    def hit_and_reason(cache, asked, **options):
        """Look a prompt up. Return the tokens that hit and the miss reason, on which both forms of `explain` agree."""
        tokens = hit(cache, asked, **options)
        admin = admin_of(cache)
        served = admin.explain(request="last")
        predicted = admin.explain(asked, model=cache.model)
        for outcome in (served, predicted):
            assert (outcome["reason"], outcome["missed_tokens"]) == (served["reason"], len(asked) - tokens)
        return tokens, served["reason"]

    return hit_and_reason


def changed(original, position):
    """Return a prompt with another token at `position`."""
    return kvloom.Prompt([*original.tokens[:position], 150_001, *original.tokens[position + 1 :]])


def test_a_whole_hit_has_no_reason_and_says_where_it_came_from(open_cache, engine, tmp_path, admin_of, hit_and_reason):
    cache = open_cache(disk=tmp_path)
    engine.store(cache, FOUR, tiers=["disk"])
    cache.flush()
    engine.load(cache, FOUR, limit=CHUNK)
    assert hit_and_reason(cache, FOUR) == (4 * CHUNK, None)
    assert admin_of(cache).explain(FOUR)["exact_tokens"] == {"memory": CHUNK, "disk": 3 * CHUNK}


def test_never_stored(cache, engine, hit_and_reason):
    assert hit_and_reason(cache, FOUR) == (0, "never_stored")
    engine.store(cache, FOUR)
    assert hit_and_reason(cache, prompt(4 * CHUNK, seed=1)) == (0, "never_stored")
    assert hit_and_reason(cache, prompt(6 * CHUNK)) == (4 * CHUNK, "never_stored")


def test_a_prompt_that_goes_on_past_a_stored_tail_has_not_diverged(open_cache, engine, hit_and_reason):
    cache = open_cache(tail=True)
    engine.store(cache, prompt(2 * CHUNK + 16))
    assert hit_and_reason(cache.with_settings(tail=False), FOUR) == (2 * CHUNK, "never_stored")


@pytest.mark.parametrize("position", [0, 20, CHUNK, 2 * CHUNK + 5])
def test_diverged(cache, engine, admin_of, hit_and_reason, position):
    engine.store(cache, FOUR)
    start = position // CHUNK * CHUNK
    assert hit_and_reason(cache, changed(FOUR, position)) == (start, "diverged")
    assert admin_of(cache).explain(request="last")["detail"].endswith(f"in the chunk at token {start}")


@pytest.mark.parametrize("offset", [3, CHUNK + 3])
def test_another_image_diverges(cache, engine, hit_and_reason, offset):
    first, second = (prompt(4 * CHUNK, media=[kvloom.Media(name, offset, 8)]) for name in (b"cat", 2**100))
    engine.store(cache, first)
    assert (hit_and_reason(cache, first), hit_and_reason(cache, second)) == (
        (4 * CHUNK, None),
        (offset - 3, "diverged"),
    )


def test_partial_chunk(cache, engine, hit_and_reason):
    longer = prompt(CHUNK + 9)
    engine.store(cache, longer)
    assert (hit_and_reason(cache, longer), hit_and_reason(cache, prompt(9))) == (
        (CHUNK, "partial_chunk"),
        (0, "partial_chunk"),
    )


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize("reason", [*OTHER_MODELS, *OTHER_PROMPTS, "other_chunk_size"])
def test_other_identity(open_cache, engine, tmp_path, hit_and_reason, reason, restart):
    cache = open_cache(disk=tmp_path)
    engine.store(cache, FOUR)
    if restart:
        cache.close()
        cache = open_cache(disk=tmp_path)
        cache.flush()
    size = 2 * CHUNK if reason == "other_chunk_size" else None
    other = cache.for_model(dataclasses.replace(MODEL, **OTHER_MODELS.get(reason, {})), chunk_size=size)
    assert hit(other, prompt(4 * CHUNK, **OTHER_PROMPTS.get(reason, {}))) == 0
    cache.stats()
    assert kvloom.Admin(cache.address).explain(request="last")["reason"] == reason
    assert hit_and_reason(cache, FOUR) == (4 * CHUNK, None)


@pytest.mark.parametrize("salt", [None, "tenant A"])
def test_a_salted_record_has_no_digest_that_a_guess_at_the_prompt_confirms(open_cache, engine, tmp_path, salt):
    secret = prompt(4 * CHUNK, salt=salt, adapter="a", tags={"user": "ann"})
    with open_cache(disk=tmp_path / "disk", remote=f"file://{tmp_path}/shared") as cache:
        engine.store(cache, secret)
    guess = PromptSignature.from_prompt(prompt(4 * CHUNK, adapter="a", tags={"user": "ann"}), "", CHUNK)
    for tier in ("disk", "shared"):
        stored = b"".join(path.read_bytes() for path in (tmp_path / tier).rglob("*.safetensors"))
        assert [digest.encode() in stored for digest in guess[:5]] == [salt is None] * 5


def test_a_tenants_miss_is_explained_after_a_restart(open_cache, engine, tmp_path, hit_and_reason):
    with open_cache(disk=tmp_path) as cache:
        engine.store(cache, prompt(4 * CHUNK, salt="A"))
        assert hit_and_reason(cache, prompt(4 * CHUNK, salt="B")) == (0, "other_salt")
    cache = open_cache(disk=tmp_path)
    cache.flush()
    assert hit_and_reason(cache, prompt(4 * CHUNK, salt="A", adapter="a")) == (0, "other_adapter")
    assert hit_and_reason(cache, kvloom.Prompt(changed(FOUR, 20).tokens, salt="A")) == (0, "diverged")
    assert hit_and_reason(cache, prompt(4 * CHUNK, salt="B")) == (0, "never_stored")


@pytest.mark.parametrize("disk", [False, True])
def test_evicted(open_cache, engine, tmp_path, hit_and_reason, disk):
    disk_settings = {"disk": tmp_path, "disk_size": 5 * ENTRY} if disk else {}
    cache = open_cache(memory=4 * ENTRY, eviction="lru", **disk_settings)
    for each in (FOUR, prompt(4 * CHUNK, seed=1)):
        engine.store(cache, each)
        cache.flush()
    assert hit_and_reason(cache, FOUR) == (0, "evicted")


def test_expired(cache, engine, hit_and_reason):
    engine.store(cache.with_settings(ttl=1), FOUR)
    wait_until(lambda: not cache.stats()["entries"])
    assert hit_and_reason(cache, FOUR) == (0, "expired")


def test_cleared(cache, engine, admin_of, hit_and_reason):
    engine.store(cache, FOUR)
    admin_of(cache).clear(all=True)
    assert hit_and_reason(cache, FOUR) == (0, "cleared")


def test_quota(cache, engine, admin_of, hit_and_reason):
    admin_of(cache).quota("small", memory=ENTRY)
    salted = prompt(4 * CHUNK, salt="small")
    engine.store(cache, salted)
    assert hit_and_reason(cache, salted) == (CHUNK, "quota")


def test_no_room(open_cache, engine, hit_and_reason):
    cache = open_cache(memory=2 * ENTRY)
    engine.store(cache, FOUR)
    assert hit_and_reason(cache, FOUR) == (2 * CHUNK, "no_room")


def test_incomplete(cache, engine, hit_and_reason, monkeypatch):
    monkeypatch.setattr(store, "PARTIAL_ENTRY_SECONDS", 0)
    cache.store(FOUR, kvloom.Pages(*(views[:1] for views in engine.pages.sides)), engine.blocks)
    wait_until(lambda: cache.stats()["expired_drafts"] == 4)
    assert hit_and_reason(cache, FOUR) == (0, "incomplete")


def test_damaged(open_cache, engine, tmp_path, hit_and_reason):
    cache = open_cache(disk=tmp_path)
    engine.store(cache, FOUR, tiers=["disk"])
    cache.flush()
    path = record_of(tmp_path, FOUR, 2)
    path.write_bytes(path.read_bytes()[:-1] + b"?")
    assert engine.load(cache, FOUR) == 2 * CHUNK
    assert hit_and_reason(cache, FOUR) == (2 * CHUNK, "damaged")


def test_tier_down(open_cache, admin_of, hit_and_reason):
    cache = open_cache(remote=f"redis://:hunter2@127.0.0.1:{free_port()}")
    wait_until(lambda: not cache.stats()["healthy"])
    assert hit_and_reason(cache, FOUR) == (0, "tier_down")
    detail = admin_of(cache).explain(FOUR)["detail"]
    assert "remote: redis://127.0.0.1" in detail
    assert "hunter2" not in detail


def test_too_slow(open_cache, engine, tmp_path, admin_of, monkeypatch):
    read = DiskTier.read

    def slow_read(*arguments):
        time.sleep(0.5)
        return read(*arguments)

    monkeypatch.setattr(DiskTier, "read", slow_read)
    cache = open_cache(disk=tmp_path)
    other = prompt(CHUNK, seed=1)
    for each in (other, FOUR):
        engine.store(cache, each, tiers=["disk"])
    cache.flush()
    Engine().load(cache, other)
    cache.note_prefill(1000, 0.001)
    assert hit(cache, FOUR) == 0
    assert admin_of(cache).explain(request="last")["reason"] == "too_slow"


def test_not_loaded(cache, engine, admin_of):
    engine.store(cache, FOUR)
    assert hit(cache, FOUR, limit=CHUNK) == CHUNK
    assert admin_of(cache).explain(request="last")["reason"] == "not_loaded"


def test_every_reason_has_its_test():
    assert all(f"test_{name}" in globals() or name.startswith("other_") for name in MISS_REASON_MEANINGS)
    assert {name for name in MISS_REASON_MEANINGS if "other_" in name} == {
        *OTHER_MODELS,
        *OTHER_PROMPTS,
        "other_chunk_size",
    }


def test_a_lookup_and_its_load_are_one_request_and_a_load_alone_is_one_too(cache, engine, admin_of):
    engine.store(cache, FOUR)
    with cache.lookup(FOUR):
        engine.load(cache, FOUR)
    engine.load(cache, FOUR, skip=CHUNK)
    found = [(row["engine_tokens"], row["exact_tokens"]) for row in admin_of(cache).requests()["requests"]]
    assert found == [(CHUNK, {"memory": 3 * CHUNK}), (0, {"memory": 4 * CHUNK})]


def test_explaining_a_prompt_does_not_change_the_eviction_order(open_cache, engine, admin_of):
    cache = open_cache(memory=2 * ENTRY, eviction="lru")
    old, young, new = (prompt(CHUNK, seed) for seed in range(3))
    engine.store(cache, old)
    engine.store(cache, young)
    admin_of(cache).explain(old)
    engine.store(cache, new)
    assert (hit(cache, old), hit(cache, young)) == (0, CHUNK)


def test_of_several_models_the_one_that_had_the_prompt_answers(cache, engine, admin_of):
    engine.store(cache, FOUR)
    cache.for_model(dataclasses.replace(MODEL, fingerprint="later")).introduce("org/later")
    admin = admin_of(cache)
    assert admin.explain(FOUR, model="org/later")["reason"] == "other_weights"
    admin.clear(all=True)
    assert admin.explain(FOUR)["reason"] == "cleared"
    with pytest.raises(ValueError, match="it knows org/later, tests"):
        admin.explain(FOUR, model="nobody's")
