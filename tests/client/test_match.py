"""`Cache.match`, and what an engine does with it."""

import contextlib
import dataclasses
import errno
import time

import pytest
import torch

import kvloom
from kvloom.store.matching.matcher import Matcher
from kvloom.store.tiers.disk import DiskTier

from support import CHUNK, ENTRY, MODEL, Engine, hit, prompt, record_of, records, true_kv, wait_until

A, B, C = (prompt(length, seed).tokens for seed, length in enumerate((112, 80, 96), 1))
NEW = prompt(100, seed=9).tokens


def joined(*parts, **extras):
    return kvloom.Prompt([token for part in parts for token in part], **extras)


def spans(cache, *parts, **extras):
    return [(span.start, span.end) for span in cache.match(joined(*parts, **extras))]


@pytest.fixture
def open_cache(open_cache):
    return lambda *model, **settings: open_cache(*model, **{"blend": True, "timeout": 60} | settings)


def keep(cache, *passages, **extras):
    for passage in passages:
        Engine(cache.model).store(cache, joined(passage, **extras))
    assert cache.flush()


@pytest.mark.gpu
def test_passages_are_found_anywhere_and_load_as_they_were_stored(route, cache, engine):
    keep(cache, A, B, C)
    query = joined(A, NEW[:5], C, B[3:70], NEW)
    assert cache.match(query) == [
        kvloom.Span(0, 112, True),
        kvloom.Span(117, 213, False, 117),
        kvloom.Span(213, 280, False, 210),
    ]
    engine.wipe()
    with cache.find(query) as found:
        held = cache.hold_pieces(query, found.pieces, engine.pages)
        assert len(list(held.copy_layers(engine.pages, engine.blocks))) == MODEL.layers
        held.close()
    wanted = torch.full_like(engine.read(), -1)
    for at, kv in ((0, true_kv(joined(A))), (117, true_kv(joined(C))), (213, true_kv(joined(B))[:, :, 3:70])):
        wanted[:, :, at : at + kv.shape[2]] = kv
    assert torch.equal(engine.read(), wanted) and not cache.stats()["leases"]


@pytest.mark.parametrize("owner", [{"salt": "A"}, {"adapter": "x"}, {"tags": {"team": "a"}}])
def test_tenants_adapters_and_models_never_match_each_other(cache, owner):
    keep(cache, A, **owner)
    other = {name: {"team": "b"} if name == "tags" else "B" for name in owner}
    assert [spans(cache, NEW, A, **who) for who in (owner, other, {})] == [[(100, 212)], [], []]
    assert not spans(cache.for_model(dataclasses.replace(MODEL, fingerprint="other")), NEW, A, **owner)


def test_without_its_scope_another_tenant_would_match(cache, monkeypatch):
    keep(cache, A, salt="A")
    theirs = cache._chain(joined(A, salt="A")).parent(0)
    monkeypatch.setattr("kvloom.client.matches.root_key", lambda *_: theirs)
    assert spans(cache, NEW, A, salt="B") == [(100, 212)]


def test_media_and_all_after_it_stay_with_their_prompt(cache):
    keep(cache, A + B + C, media=[kvloom.Media("image", 100, 92)])
    assert spans(cache, NEW, A, B, C) == [(100, 200)]
    assert spans(cache, NEW, A, media=[kvloom.Media("other", 150, 10)])[0] == (100, 150)


def test_a_span_is_exact_only_if_all_before_it_is_the_same(cache):
    keep(cache, A + B)
    assert cache.match(joined(A[:75], NEW)) == [kvloom.Span(0, 75, True)]
    assert cache.match(joined(A[:70], [7], A[71:], B)) == [kvloom.Span(0, 70, True), kvloom.Span(71, 192, False)]
    with_image = cache.match(joined(A, B, media=[kvloom.Media("image", 66, 2)]))
    assert with_image == [kvloom.Span(0, 66, True), kvloom.Span(68, 192, False)]


def test_among_hundreds_of_prompts_with_one_start_an_old_one_is_still_exact(open_cache):
    prompts = [A + B[:26] + prompt(102, seed).tokens for seed in range(20, 120)]
    keep(cache := open_cache(chunk_size=128, memory="64MiB"), *prompts)
    assert cache.match(joined(prompts[0], NEW)) == [kvloom.Span(0, 240, True)]
    assert spans(cache, NEW, prompts[0])[-1][1] == 340


def test_when_a_middle_chunk_is_lost_what_follows_is_still_exact(open_cache, tmp_path):
    with open_cache(disk=tmp_path) as cache:
        keep(cache, A + B)
    record_of(tmp_path, joined(A, B), 2).unlink()
    assert open_cache(disk=tmp_path).match(joined(A, B)) == [kvloom.Span(0, 64, True), kvloom.Span(96, 192, True)]


def test_approximate_kv_answers_no_exact_lookup_and_is_matched_last(cache, engine):
    engine.compute(blended := joined(NEW[:40], A, B))
    assert cache.store(blended, engine.pages, engine.blocks, approximate_from=40) == 32 == hit(cache, blended)
    keep(cache, A)
    assert cache.match(blended) == [kvloom.Span(0, 32, True), kvloom.Span(40, 152, False, 40), kvloom.Span(152, 224)]


def test_the_index_survives_a_restart_and_only_matched_chunks_are_read(open_cache, tmp_path):
    with open_cache(disk=tmp_path) as cache:
        keep(cache, A, B, C)
    cache = open_cache(disk=tmp_path)
    assert spans(cache, NEW, C) == [(100, 196)] and not cache.stats()["disk_reads"]
    with cache.find(joined(NEW, C[:64])):
        assert cache.stats()["disk_reads"] == 2 and cache.stats()["leases"]
    assert not cache.stats()["leases"]


@pytest.mark.parametrize("at", [-1, -128, 4096])
def test_a_record_with_damaged_tokens_or_kv_is_not_used(open_cache, tmp_path, at):
    with open_cache(disk=tmp_path) as cache:
        keep(cache, C)
    damaged = bytearray((path := record_of(tmp_path, joined(C), 2)).read_bytes())
    damaged[at] ^= 1
    path.write_bytes(damaged)
    with (cache := open_cache(disk=tmp_path)).find(joined(NEW, C)) as found:
        assert found.spans == [kvloom.Span(100, 164, False, 100)] and cache.stats()["corrupt_records"] == 1


def test_tokens_are_stored_only_with_blend_and_are_added_to_older_entries(open_cache, tmp_path):
    from safetensors.numpy import load_file

    keep(plain := open_cache(disk=tmp_path, blend=False), C)
    assert all(list(load_file(path)) == ["kv"] for path in records(tmp_path))
    with pytest.raises(ValueError, match="blend"):
        plain.match(joined(C))
    cache = open_cache(address=plain.address)
    assert not spans(cache, NEW, C)
    keep(cache, C), keep(plain, C)
    assert spans(cache, NEW, C) == [(100, 196)]
    assert load_file(record_of(tmp_path, joined(C), 1))["tokens"].tolist() == C[CHUNK : 2 * CHUNK]


@pytest.mark.parametrize("disk", [False, True])
def test_evicted_chunks_leave_the_index_however_late_it_runs(open_cache, tmp_path, monkeypatch, disk):
    run = Matcher._run
    monkeypatch.setattr(Matcher, "_run", lambda *args: time.sleep(0.03) or run(*args))
    cache = open_cache(memory=8 * ENTRY, **{"disk": tmp_path, "disk_size": 16 * ENTRY} if disk else {})
    for seed in range(60):
        Engine().store(cache, last := prompt(3 * CHUNK, seed))
    cache.flush()

    def held():
        in_memory = kvloom.Admin(cache.address).list(tier="memory", limit=100)["entries"]
        return {path.stem for path in records(tmp_path)} | {entry["key"] for entry in in_memory}

    wait_until(lambda: cache.stats()["matcher_chunks"] == len(held()))
    assert spans(cache, NEW, last.tokens) == [(100, 196)]


def test_a_chunk_that_leaves_ram_for_the_disk_before_it_is_registered_matches(open_cache, tmp_path, monkeypatch):
    restore, seen_on_disk = Matcher._restore, set()

    async def _follow(matcher):
        """It is behind."""

    async def _restore(matcher):
        arrived = list(matcher._arrived)
        await restore(matcher)
        seen_on_disk.update(arrived)

    with monkeypatch.context() as patch:
        patch.setattr(Matcher, "_follow", _follow), patch.setattr(Matcher, "_restore", _restore)
        Engine().store(cache := open_cache(disk=tmp_path, memory=8 * ENTRY), joined(C[:CHUNK]))
        wait_until(lambda: seen_on_disk)
        Engine().store(cache, prompt(8 * CHUNK))
    assert cache.stats()["evictions"] == 1 and spans(cache, NEW, C) == [(100, 100 + CHUNK)]


def test_what_went_to_the_disk_alone_matches_right_after_a_flush(open_cache, tmp_path, monkeypatch):
    monkeypatch.setattr(Matcher, "tick", lambda _: None)
    assert Engine().store(cache := open_cache(disk=tmp_path), joined(C), tiers=["disk"]) and cache.flush()
    assert not cache.stats()["entries"] and spans(cache, NEW, C) == [(100, 196)]


def test_a_record_that_the_disk_failed_to_give_is_read_again(open_cache, tmp_path, monkeypatch):
    with open_cache(disk=tmp_path) as cache:
        keep(cache, C)
    describe, failures = DiskTier.describe, [OSError(errno.EMFILE, "too many open files")] * 4

    def failing(disk, key):
        with contextlib.suppress(IndexError):
            raise failures.pop()
        return describe(disk, key)

    monkeypatch.setattr(DiskTier, "describe", failing)
    cache = open_cache(disk=tmp_path)
    wait_until(lambda: spans(cache, NEW, C) == [(100, 196)])
    assert cache.stats()["disk_probe_errors"] == 4


def test_a_failing_matcher_fails_no_store(cache, engine, monkeypatch):
    monkeypatch.setattr("kvloom.store.matching.index.TextIndex.add", lambda *_: 1 / 0)
    keep(cache, C)
    assert engine.load(cache, joined(C)) == 96 and cache.stats()["matcher_errors"]
    assert (spans(cache, NEW, C), spans(cache, C)) == ([], [(0, 96)])


def test_with_no_daemon_nothing_matches(open_cache, start_daemon):
    keep(cache := open_cache(address=(daemon := start_daemon()).address), A)
    assert spans(cache, NEW, A)
    daemon.stop()
    assert not spans(cache, NEW, A) and cache.stats()["faults"]


def test_a_matcher_that_cannot_start_shows_in_health_and_costs_no_exact_hit(open_cache, engine, monkeypatch):
    cache, stored = open_cache(blend=True), prompt(4 * CHUNK)
    with monkeypatch.context() as patch:
        patch.setattr("kvloom.store.matching.index.TextIndex", None)
        engine.store(cache, stored), cache.flush()
        assert "restart the daemon" in cache.stats()["trouble"]["matcher"]
        assert engine.load(cache, stored) == 4 * CHUNK
    cache.match(prompt(4 * CHUNK, seed=1))
    assert cache.stats()["healthy"]
