"""`Cache.match`, and what an engine does with it."""

import contextlib
import dataclasses
import errno
import time

import pytest
import torch

import kvloom
from kvloom.store.matching.matcher import TextMatcher
from kvloom.store.tiers.disk import DiskTier

from support import CHUNK, ENTRY, MODEL, UNTOUCHED, Engine, hit, prompt, record_of, records, true_kv, wait_until

# Passages that the tests store, and one that they never do.
A = prompt(112, seed=1).tokens
B = prompt(80, seed=2).tokens
C = prompt(96, seed=3).tokens
NEW = prompt(100, seed=9).tokens


def joined(*parts, **extras):
    """Return the prompt that has these lists of tokens, one after the other."""
    return kvloom.Prompt([token for part in parts for token in part], **extras)


def spans(cache, *parts, **extras):
    """Return the start and the end of each match in the joined prompt."""
    return [(span.start, span.end) for span in cache.match(joined(*parts, **extras))]


@pytest.fixture
def open_cache(open_cache):
    def open_blending_cache(**settings):
        return open_cache(**{"blend": True, "timeout": 60} | settings)

    return open_blending_cache


def store_passages(cache, *passages, **extras):
    """Store each passage as a prompt of its own, and wait until it can be matched."""
    for passage in passages:
        Engine(cache.model).store(cache, joined(passage, **extras))
    assert cache.flush()


@pytest.mark.gpu
def test_passages_are_found_anywhere_and_load_as_they_were_stored(route, cache, engine):
    store_passages(cache, A, B, C)
    query = joined(A, NEW[:5], C, B[3:70], NEW)
    assert cache.match(query) == [
        kvloom.Span(0, 112, True),
        kvloom.Span(117, 213, False, 117),
        kvloom.Span(213, 280, False, 210),
    ]
    engine.wipe()
    with cache.find(query) as matches:
        leased = cache.hold_pieces(query, matches.pieces, engine.pages)
        assert len(list(leased.copy_layers(engine.pages, engine.blocks))) == MODEL.layers
        leased.close()
    kv_by_position = {0: true_kv(joined(A)), 117: true_kv(joined(C)), 213: true_kv(joined(B))[:, :, 3:70]}
    expected = torch.full_like(engine.read(), UNTOUCHED)
    for position, kv in kv_by_position.items():
        expected[:, :, position : position + kv.shape[2]] = kv
    assert torch.equal(engine.read(), expected)
    assert not cache.stats()["leases"]


@pytest.mark.parametrize(
    ("owner", "other"),
    [
        ({"salt": "A"}, {"salt": "B"}),
        ({"adapter": "x"}, {"adapter": "B"}),
        ({"tags": {"team": "a"}}, {"tags": {"team": "b"}}),
    ],
    ids=["salt", "adapter", "tags"],
)
def test_tenants_adapters_and_models_never_match_each_other(cache, owner, other):
    store_passages(cache, A, **owner)
    assert spans(cache, NEW, A, **owner) == [(100, 212)]
    assert not spans(cache, NEW, A, **other)
    assert not spans(cache, NEW, A)
    assert not spans(cache.for_model(dataclasses.replace(MODEL, fingerprint="other")), NEW, A, **owner)


def test_without_its_scope_another_tenant_would_match(cache, monkeypatch):
    store_passages(cache, A, salt="A")
    scope_of_a = cache._chain(joined(A, salt="A")).parent_key(0)
    monkeypatch.setattr("kvloom.client.matches.root_key", lambda *_: scope_of_a)
    assert spans(cache, NEW, A, salt="B") == [(100, 212)]


def test_media_and_all_after_it_stay_with_their_prompt(cache):
    store_passages(cache, A + B + C, media=[kvloom.Media("image", 100, 92)])
    assert spans(cache, NEW, A, B, C) == [(100, 200)]
    assert spans(cache, NEW, A, media=[kvloom.Media("other", 150, 10)])[0] == (100, 150)


def test_a_span_is_exact_only_if_all_before_it_is_the_same(cache):
    store_passages(cache, A + B)
    assert cache.match(joined(A[:75], NEW)) == [kvloom.Span(0, 75, True)]
    assert cache.match(joined(A[:70], [7], A[71:], B)) == [kvloom.Span(0, 70, True), kvloom.Span(71, 192, False)]
    with_image = cache.match(joined(A, B, media=[kvloom.Media("image", 66, 2)]))
    assert with_image == [kvloom.Span(0, 66, True), kvloom.Span(68, 192, False)]


def test_among_hundreds_of_prompts_with_one_start_an_old_one_is_still_exact(open_cache):
    prompts = [A + B[:26] + prompt(102, seed).tokens for seed in range(20, 120)]
    cache = open_cache(chunk_size=128, memory="64MiB")
    store_passages(cache, *prompts)
    assert cache.match(joined(prompts[0], NEW)) == [kvloom.Span(0, 240, True)]
    assert spans(cache, NEW, prompts[0])[-1][1] == 340


def test_when_a_middle_chunk_is_lost_what_follows_is_still_exact(open_cache, tmp_path):
    with open_cache(disk=tmp_path) as cache:
        store_passages(cache, A + B)
    record_of(tmp_path, joined(A, B), 2).unlink()
    assert open_cache(disk=tmp_path).match(joined(A, B)) == [kvloom.Span(0, 64, True), kvloom.Span(96, 192, True)]


def test_approximate_kv_answers_no_exact_lookup_and_is_matched_last(cache, engine):
    blended = joined(NEW[:40], A, B)
    engine.compute(blended)
    assert cache.store(blended, engine.pages, engine.blocks, approximate_from=40) == 32 == hit(cache, blended)
    store_passages(cache, A)
    assert cache.match(blended) == [kvloom.Span(0, 32, True), kvloom.Span(40, 152, False, 40), kvloom.Span(152, 224)]


def test_the_index_survives_a_restart_and_only_matched_chunks_are_read(open_cache, tmp_path):
    with open_cache(disk=tmp_path) as cache:
        store_passages(cache, A, B, C)
    cache = open_cache(disk=tmp_path)
    assert spans(cache, NEW, C) == [(100, 196)]
    assert not cache.stats()["disk_reads"]
    with cache.find(joined(NEW, C[:64])):
        assert cache.stats()["disk_reads"] == 2
        assert cache.stats()["leases"]
    assert not cache.stats()["leases"]


@pytest.mark.parametrize("offset", [-1, -128, 4096])
def test_a_record_with_damaged_tokens_or_kv_is_not_used(open_cache, tmp_path, offset):
    with open_cache(disk=tmp_path) as cache:
        store_passages(cache, C)
    path = record_of(tmp_path, joined(C), 2)
    damaged = bytearray(path.read_bytes())
    damaged[offset] ^= 1
    path.write_bytes(damaged)
    cache = open_cache(disk=tmp_path)
    with cache.find(joined(NEW, C)) as matches:
        assert matches.spans == [kvloom.Span(100, 164, False, 100)]
        assert cache.stats()["corrupt_records"] == 1


def test_tokens_are_stored_only_with_blend_and_are_added_to_older_entries(open_cache, tmp_path):
    from safetensors.numpy import load_file

    plain = open_cache(disk=tmp_path, blend=False)
    store_passages(plain, C)
    assert all(list(load_file(path)) == ["kv"] for path in records(tmp_path))
    with pytest.raises(ValueError, match="blend"):
        plain.match(joined(C))
    cache = open_cache(address=plain.address)
    assert not spans(cache, NEW, C)
    store_passages(cache, C)
    store_passages(plain, C)
    assert spans(cache, NEW, C) == [(100, 196)]
    assert load_file(record_of(tmp_path, joined(C), 1))["tokens"].tolist() == C[CHUNK : 2 * CHUNK]


@pytest.mark.parametrize("has_disk", [False, True])
def test_evicted_chunks_leave_the_index_however_late_it_runs(open_cache, tmp_path, monkeypatch, has_disk):
    run = TextMatcher._run_on_index

    def run_late(*arguments):
        time.sleep(0.03)
        return run(*arguments)

    monkeypatch.setattr(TextMatcher, "_run_on_index", run_late)
    disk_settings = {"disk": tmp_path, "disk_size": 16 * ENTRY} if has_disk else {}
    cache = open_cache(memory=8 * ENTRY, **disk_settings)
    requests = [prompt(3 * CHUNK, seed) for seed in range(60)]
    for request in requests:
        Engine().store(cache, request)
    cache.flush()

    def cached_keys():
        in_memory = kvloom.Admin(cache.address).list(tier="memory", limit=100)["entries"]
        return {path.stem for path in records(tmp_path)} | {entry["key"] for entry in in_memory}

    wait_until(lambda: cache.stats()["matcher_chunks"] == len(cached_keys()))
    assert spans(cache, NEW, requests[-1].tokens) == [(100, 196)]


def test_a_chunk_that_leaves_ram_for_the_disk_before_it_is_registered_matches(open_cache, tmp_path, monkeypatch):
    restore = TextMatcher._index_disk_records
    seen_on_disk = set()

    async def _follow(matcher):
        """Register nothing, as a matcher that is behind."""

    async def _restore(matcher):
        num_arrived = len(matcher._arrived_on_disk)
        await restore(matcher)
        seen_on_disk.add(num_arrived)

    with monkeypatch.context() as patch:
        patch.setattr(TextMatcher, "_apply_changes", _follow)
        patch.setattr(TextMatcher, "_index_disk_records", _restore)
        cache = open_cache(disk=tmp_path, memory=8 * ENTRY)
        Engine().store(cache, joined(C[:CHUNK]))
        wait_until(lambda: seen_on_disk)
        Engine().store(cache, prompt(8 * CHUNK))
    assert cache.stats()["evictions"] == 1
    assert spans(cache, NEW, C) == [(100, 100 + CHUNK)]


def test_what_went_to_the_disk_alone_matches_right_after_a_flush(open_cache, tmp_path, monkeypatch):
    monkeypatch.setattr(TextMatcher, "tick", lambda _: None)
    cache = open_cache(disk=tmp_path)
    assert Engine().store(cache, joined(C), tiers=["disk"])
    assert cache.flush()
    assert not cache.stats()["entries"]
    assert spans(cache, NEW, C) == [(100, 196)]


def test_a_record_that_the_disk_failed_to_give_is_read_again(open_cache, tmp_path, monkeypatch):
    with open_cache(disk=tmp_path) as cache:
        store_passages(cache, C)
    describe = DiskTier.describe
    failures = [OSError(errno.EMFILE, "too many open files")] * 4

    def fail_then_describe(disk, key):
        with contextlib.suppress(IndexError):
            raise failures.pop()
        return describe(disk, key)

    monkeypatch.setattr(DiskTier, "describe", fail_then_describe)
    cache = open_cache(disk=tmp_path)
    wait_until(lambda: spans(cache, NEW, C) == [(100, 196)])
    assert cache.stats()["disk_probe_errors"] == 4


def test_a_failing_matcher_fails_no_store(cache, engine, monkeypatch):
    monkeypatch.setattr("kvloom.store.matching.index.TextIndex.add", lambda *_: 1 / 0)
    store_passages(cache, C)
    assert engine.load(cache, joined(C)) == 96
    assert cache.stats()["matcher_errors"]
    assert spans(cache, NEW, C) == []
    assert spans(cache, C) == [(0, 96)]


def test_with_no_daemon_nothing_matches(open_cache, start_daemon):
    daemon = start_daemon()
    cache = open_cache(address=daemon.address)
    store_passages(cache, A)
    assert spans(cache, NEW, A)
    daemon.stop()
    assert not spans(cache, NEW, A)
    assert cache.stats()["faults"]


def test_a_matcher_that_cannot_start_shows_in_health_and_costs_no_exact_hit(open_cache, engine, monkeypatch):
    cache = open_cache(blend=True)
    stored = prompt(4 * CHUNK)
    with monkeypatch.context() as patch:
        patch.setattr("kvloom.store.matching.index.TextIndex", None)
        engine.store(cache, stored)
        cache.flush()
        assert "restart the daemon" in cache.stats()["trouble"]["matcher"]
        assert engine.load(cache, stored) == 4 * CHUNK
    cache.match(prompt(4 * CHUNK, seed=1))
    assert cache.stats()["healthy"]
