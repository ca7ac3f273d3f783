"""The contract of `Cache`. Each test runs on every route that KV can take."""

import dataclasses
import logging
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from msgspec.structs import replace

import kvloom
from kvloom.cli.bench.layouts import make_pages
from kvloom.client.copy import streams
from kvloom.client.copy.copier import Copier
from kvloom.client.copy_process.messages import EncodedRequest
from kvloom.client.rpc import CacheFault
from kvloom.client.transfer import LoadResult

from support import CHUNK, ENTRY, MODEL, UNTOUCHED, Engine, hit, prompt, record_of, true_kv

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("route")]


@pytest.mark.parametrize(("tail", "cached"), [(False, 768), (True, 992)])
def test_a_thousand_tokens_give_their_whole_chunks_or_a_tail_too(engine, tail, cached):
    request = prompt(1000)
    with kvloom.Cache(MODEL, memory="8MiB", tail=tail) as cache:
        assert hit(cache, request) == engine.load(cache, request) == 0
        assert engine.store(cache, request) == hit(cache, request) == engine.load(cache, request) == cached
        assert engine.load(cache, prompt(1024)) == cached
        assert engine.load(cache, prompt(700)) == 512


def test_a_hit_ends_at_the_chunk_where_prompts_diverge(cache, engine):
    first = prompt(5 * CHUNK)
    engine.store(cache, first)
    second = kvloom.Prompt(first.tokens[: 3 * CHUNK - 1] + prompt(100, seed=1).tokens)
    assert hit(cache, second) == engine.load(cache, second) == 2 * CHUNK


@pytest.mark.parametrize("length", [0, 1, CHUNK - 1])
def test_a_prompt_shorter_than_a_chunk_is_a_plain_miss(cache, engine, length):
    assert engine.store(cache, prompt(length)) == hit(cache, prompt(length)) == engine.load(cache, prompt(length)) == 0
    assert not cache.stats()["faults"]


def test_skip_and_limit_cut_a_load_at_any_token(cache, engine):
    request = prompt(4 * CHUNK)
    engine.store(cache, request)
    engine.wipe()
    mask = cache.retrieve(request, engine.pages, engine.blocks, skip=37, limit=101)
    assert engine.check(request, mask) == 64
    assert mask[37:101].all()


def test_a_store_leaves_skipped_tokens_alone_even_in_part_of_a_chunk(cache, engine):
    request = prompt(4 * CHUNK)
    assert engine.store(cache, request, skip=CHUNK + 1) == 0
    assert engine.load(cache, request, skip=CHUNK) == 0
    assert engine.load(cache, request, skip=2 * CHUNK) == 2 * CHUNK
    assert engine.store(cache, prompt(2 * CHUNK)) == 2 * CHUNK
    assert engine.load(cache, request) == 4 * CHUNK


def test_layers_arrive_one_a_step(cache, engine, route):
    request = prompt(2 * CHUNK)
    engine.store(cache, request)
    engine.wipe()
    loads_ahead = route == "staged" or engine.device != "cpu"  # a GPU's load runs ahead of its steps
    for layer, mask in cache.retrieve_layers(request, engine.pages, engine.blocks):
        kv = engine.read()
        assert torch.equal(kv[: layer + 1, :, : len(request)], true_kv(request)[: layer + 1])
        assert mask.all()
        assert loads_ahead or (kv[layer + 1 :] == UNTOUCHED).all()
    assert layer == 2
    assert cache.stats()["leases"] == 0


def test_a_layer_may_be_reused_once_its_step_of_a_store_is_done(cache, engine):
    request = prompt(2 * CHUNK)
    engine.compute(request)
    seen = []
    for layer, tokens in cache.store_layers(request, engine.pages, engine.blocks):
        engine.pools[layer].zero_()
        seen.append((layer, tokens, hit(cache, request)))
    assert seen == [(0, 0, 0), (1, 0, 0), (2, 2 * CHUNK, 2 * CHUNK)]
    assert engine.load(cache, request) == 2 * CHUNK


def test_a_store_that_is_dropped_half_way_leaves_nothing_and_blocks_no_other(cache, engine):
    request = prompt(CHUNK)
    steps = cache.store_layers(request, Engine().pages, range(4))
    next(steps)
    assert engine.store(cache, request) == CHUNK
    del steps
    assert engine.load(cache, request) == CHUNK
    assert cache.stats()["memory_bytes"] == ENTRY
    assert cache.stats()["leases"] == 0


def count_hit_tokens(method, cache, engine, request):
    """Return the tokens that hit through one of the methods of `Cache`."""
    match method:
        case "lookup":
            return hit(cache, request)
        case "lookup_async":
            return cache.lookup_async(request).result().tokens
        case "retrieve":
            return int(cache.retrieve(request, engine.pages, engine.blocks).sum())
        case "retrieve_layers":
            *_, last_step = cache.retrieve_layers(request, engine.pages, engine.blocks)
            return int(last_step.mask.sum())


@pytest.mark.parametrize("tier", ["memory", "disk"])
@pytest.mark.parametrize("method", ["lookup", "lookup_async", "retrieve", "retrieve_layers"])
def test_only_the_same_tenant_adapter_image_and_model_hit(open_cache, engine, tmp_path, tier, method):
    identity = {"salt": "A", "adapter": "x", "tags": {"team": "a"}, "media": [kvloom.Media("0x1234", 3, 40)]}
    changes = [
        {"salt": "B"},
        {"salt": None},
        {"adapter": "y"},
        {"adapter": None},
        {"tags": {}},
        {"media": []},
        {"media": [kvloom.Media("0x11234", 3, 40)]},
    ]
    cache = open_cache(disk=tmp_path, tail=True)
    engine.store(cache, prompt(48, **identity), tiers=[tier])
    cache.flush()
    for change in changes:
        assert count_hit_tokens(method, cache, engine, prompt(48, **identity | change)) == 0
    other_model_cache = cache.for_model(dataclasses.replace(MODEL, fingerprint="new"))
    assert count_hit_tokens(method, other_model_cache, engine, prompt(48, **identity)) == 0
    assert count_hit_tokens(method, cache, engine, prompt(48, **identity)) == 48


def test_the_tests_engine_would_notice_another_tenants_kv(cache, engine):
    engine.compute(prompt(CHUNK, salt="A"))
    cache.store(prompt(CHUNK, salt="B"), engine.pages, engine.blocks)
    with pytest.raises(AssertionError):
        engine.load(cache, prompt(CHUNK, salt="B"))


def test_a_record_reveals_no_salt(open_cache, engine, tmp_path):
    request = prompt(CHUNK, salt="a-secret-salt")
    with open_cache(disk=tmp_path) as cache:
        engine.store(cache, request)
    path = record_of(tmp_path, request, 0)
    assert b"a-secret-salt" not in path.read_bytes()
    assert path.stat().st_mode & 0o077 == 0


def test_a_sliding_layer_needs_only_its_window(open_cache, tmp_path):
    model = dataclasses.replace(MODEL, windows=[None, 40, None])
    engine = Engine(model)
    request = prompt(6 * CHUNK)
    with open_cache(model, disk=tmp_path) as cache:
        engine.store(cache, request)

    def delete_window_record(chunk):
        full_attention_record = record_of(tmp_path, request, chunk, model)
        full_attention_record.with_stem(f"{full_attention_record.stem}01").unlink()

    delete_window_record(3)
    with open_cache(model, disk=tmp_path) as cache:
        assert engine.load(cache, request) == 3 * CHUNK  # without `window_only`, a hit needs every entry
    with open_cache(disk=tmp_path).for_model(model, window_only=True) as cache:
        engine.wipe()
        assert cache.retrieve(request, engine.pages, engine.blocks).all()
        expected = true_kv(request, model)
        expected[1, :, : 4 * CHUNK] = UNTOUCHED
        assert torch.equal(engine.read()[:, :, : len(request)], expected)
    delete_window_record(5)
    cache = open_cache(disk=tmp_path).for_model(model, window_only=True)
    assert hit(cache, request) == 3 * CHUNK  # the last position at which every kind has what it needs


def test_a_request_logs_one_line_with_its_tiers(open_cache, engine, tmp_path, caplog):
    cache = open_cache(disk=tmp_path)
    request = prompt(100)
    engine.store(cache, prompt(CHUNK))
    engine.store(cache, request, skip=CHUNK, tiers=["disk"])
    cache.flush()
    with caplog.at_level(logging.INFO, "kvloom"):
        with cache.lookup(request):
            engine.load(cache, request)
        hit(cache, prompt(50, seed=1))
    assert caplog.messages == [
        "request: 100 tokens, 96 hit, 96 loaded (32 from memory, 64 from disk)",
        "request: 50 tokens, 0 hit, 0 loaded",
    ]


@pytest.mark.many_copies
def test_threads_share_a_cache_that_is_too_small_for_them_and_get_no_wrong_byte(open_cache, tmp_path):
    cache = open_cache(memory=10 * ENTRY, disk=tmp_path, disk_size=20 * ENTRY)

    def store_and_load(worker):
        engine = Engine(tokens=4 * CHUNK)
        loaded = 0
        for turn in range(50):
            engine.store(cache, prompt(4 * CHUNK, (worker + turn) % 7))
            loaded += engine.load(cache, prompt(4 * CHUNK, (worker * turn) % 7))
        return loaded

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(store_and_load, range(4)))
    assert cache.stats()["leases"] == 0
    assert set(cache.stats()["faults"]) <= {"short_load"}


def test_a_bug_in_a_copy_is_a_counted_miss(cache, engine, monkeypatch):
    engine.store(cache, prompt(CHUNK))
    encode = EncodedRequest.of
    # The first bug is for a copy in this process, and the second for one in the copy process.
    monkeypatch.setattr(Copier, "run", lambda *_: 1 / 0)
    monkeypatch.setattr(EncodedRequest, "of", lambda *args: replace(encode(*args), prompt_and_model="not JSON"))
    assert engine.load(cache, prompt(CHUNK)) == engine.store(cache, prompt(CHUNK, seed=1)) == 0
    assert cache.stats()["faults"]["error"] == 2
    assert cache.stats()["leases"] == 0
    assert hit(cache, prompt(CHUNK, seed=1)) == 0


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda cache: cache.retain("a", prompt(CHUNK), float("nan")), "seconds"),
        (lambda cache: cache.retain("a", prompt(CHUNK), "1h"), "seconds"),
        (lambda cache: cache.holds([b""]), "entry_keys"),
        (lambda cache: cache.for_model(MODEL, chunk_size=100_000), "at most 65536"),
    ],
)
def test_a_bad_argument_is_refused_before_the_daemon_sees_it(cache, engine, call, cause):
    with pytest.raises(ValueError, match=cause):
        call(cache)
    assert engine.store(cache, prompt(CHUNK)) == CHUNK
    assert not cache.faults


def test_a_queued_store_of_a_cpus_pages_is_refused(monkeypatch):
    monkeypatch.delitem(streams.RUNTIMES, "cpu", raising=False)
    pages, _ = make_pages(MODEL, "packed", 8, 16)
    with kvloom.Cache(MODEL, memory="8MiB") as cache, pytest.raises(ValueError, match="needs pages on a GPU"):
        cache.queue_store(prompt(16), pages, [0])


def test_a_fault_while_a_copy_by_layer_is_given_up_is_counted(cache, engine, monkeypatch):
    def fails_as_it_ends(*_):
        try:
            yield
        finally:
            raise CacheFault("copier", "it died")

    monkeypatch.setattr("kvloom.client.transfer.LocalTransfers.store_layers", fails_as_it_ends)
    monkeypatch.setattr("kvloom.client.copy_process.transfers.CopyProcessTransfers.store_layers", fails_as_it_ends)
    steps = cache.store_layers(prompt(CHUNK), engine.pages, engine.blocks)
    next(steps)
    steps.close()
    assert cache.faults == {"copier": 1}


def test_a_fault_between_two_layers_of_a_load_is_a_short_load(cache, engine, monkeypatch):
    def fails_after_one_layer(_, request):
        yield LoadResult(end=CHUNK, hit_end=CHUNK, tiers={"memory": CHUNK})
        raise CacheFault("copier", "it died")

    monkeypatch.setattr("kvloom.client.transfer.LocalTransfers.load_layers", fails_after_one_layer)
    monkeypatch.setattr("kvloom.client.copy_process.transfers.CopyProcessTransfers.load_layers", fails_after_one_layer)
    steps = cache.retrieve_layers(prompt(CHUNK), engine.pages, engine.blocks)
    assert [int(step.mask.sum()) for step in steps] == [CHUNK, 0, 0]
    assert cache.faults == {"copier": 1, "short_load": 1}


def test_a_closed_cache_misses(cache, engine):
    engine.store(cache, prompt(CHUNK))
    cache.close()
    assert engine.load(cache, prompt(CHUNK)) == engine.store(cache, prompt(CHUNK)) == 0
    assert not cache.stats()["healthy"]


def test_a_cache_for_another_model_outlives_the_one_it_came_from(engine):
    with kvloom.Cache(MODEL, memory="1MiB", chunk_size=CHUNK).for_model(MODEL) as cache:
        assert engine.store(cache, prompt(CHUNK)) == CHUNK


@pytest.mark.parametrize(
    ("options", "cause"), [({"tiers": ["dsk"]}, "did you mean 'disk'"), ({"skip": -1}, "skip"), ({"skip": 33}, "skip")]
)
def test_bad_options_are_refused_with_their_cause(cache, options, cause):
    for lookup in (cache.lookup, cache.lookup_async):
        with pytest.raises(ValueError, match=cause):
            lookup(prompt(32), **options)


def test_layers_that_share_memory_follow_block_tables_of_their_own(cache, engine):
    """As vLLM's KV cache groups do. All three layers are one pool here, so another layer's table gives wrong KV."""
    request = prompt(2 * CHUNK)
    engine.store(cache, request)
    keys = engine.pages.keys[0]
    values = engine.pages.values[0]
    pages = kvloom.Pages([keys] * 3, [values] * 3, groups=[1, 0, 2])
    tables = torch.tensor(engine.blocks[:24]).view(3, 8)
    assert cache.retrieve(request, pages, tables).all()
    for group, (expected_keys, expected_values) in zip(pages.groups, true_kv(request), strict=True):
        assert torch.equal(keys[tables[group]].flatten(0, 1).cpu(), expected_keys)
        assert torch.equal(values[tables[group]].flatten(0, 1).cpu(), expected_values)

    # Store the same KV from those pages under another prompt, and load it into plain ones.
    other = prompt(2 * CHUNK, seed=1)
    assert cache.store(other, pages, tables) == 2 * CHUNK
    engine.wipe()
    assert engine.check(request, cache.retrieve(other, engine.pages, engine.blocks)) == 2 * CHUNK

    with pytest.raises(ValueError, match="given twice"):
        cache.retrieve(request, pages, tables[[0, 1, 0]])
    with pytest.raises(ValueError, match="a table for each of the 3 groups"):
        cache.retrieve(request, pages, tables[:2])
