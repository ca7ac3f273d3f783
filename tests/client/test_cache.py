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

from support import CHUNK, ENTRY, MODEL, UNTOUCHED, Engine, hit, prompt, record_of, true_kv

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("route")]


@pytest.mark.parametrize(("tail", "cached"), [(False, 768), (True, 992)])
def test_a_thousand_tokens_give_their_whole_chunks_or_a_tail_too(engine, tail, cached):
    with kvloom.Cache(MODEL, memory="8MiB", tail=tail) as cache:
        assert hit(cache, prompt(1000)) == engine.load(cache, prompt(1000)) == 0
        assert (
            engine.store(cache, prompt(1000)) == hit(cache, prompt(1000)) == engine.load(cache, prompt(1000)) == cached
        )
        assert engine.load(cache, prompt(1024)) == cached
        assert engine.load(cache, prompt(700)) == 512


def test_a_hit_ends_at_the_chunk_where_prompts_part(cache, engine):
    engine.store(cache, first := prompt(5 * CHUNK))
    second = kvloom.Prompt(first.tokens[: 3 * CHUNK - 1] + prompt(100, seed=1).tokens)
    assert hit(cache, second) == engine.load(cache, second) == 2 * CHUNK


@pytest.mark.parametrize("length", [0, 1, CHUNK - 1])
def test_a_prompt_shorter_than_a_chunk_is_a_plain_miss(cache, engine, length):
    assert engine.store(cache, prompt(length)) == hit(cache, prompt(length)) == engine.load(cache, prompt(length)) == 0
    assert not cache.stats()["faults"]


def test_skip_and_limit_cut_a_load_at_any_token(cache, engine):
    engine.store(cache, request := prompt(4 * CHUNK))
    engine.wipe()
    mask = cache.retrieve(request, engine.pages, engine.blocks, skip=37, limit=101)
    assert (engine.check(request, mask), mask[37:101].all()) == (64, True)


def test_a_store_leaves_skipped_tokens_alone_even_in_part_of_a_chunk(cache, engine):
    request = prompt(4 * CHUNK)
    assert engine.store(cache, request, skip=CHUNK + 1) == 0
    assert engine.load(cache, request, skip=CHUNK) == 0
    assert engine.load(cache, request, skip=2 * CHUNK) == 2 * CHUNK
    assert engine.store(cache, prompt(2 * CHUNK)) == 2 * CHUNK
    assert engine.load(cache, request) == 4 * CHUNK


def test_layers_arrive_one_a_step(cache, engine, route):
    engine.store(cache, request := prompt(2 * CHUNK))
    engine.wipe()
    for layer, mask in cache.retrieve_layers(request, engine.pages, engine.blocks):
        got = engine.read()
        assert torch.equal(got[: layer + 1, :, : len(request)], true_kv(request)[: layer + 1])
        assert mask.all() and (route == "staged" or engine.device != "cpu" or (got[layer + 1 :] == UNTOUCHED).all())
    assert (layer, cache.stats()["leases"]) == (2, 0)


def test_a_layer_may_be_reused_once_its_step_of_a_store_is_done(cache, engine):
    engine.compute(request := prompt(2 * CHUNK))
    seen = []
    for layer, tokens in cache.store_layers(request, engine.pages, engine.blocks):
        engine.pools[layer].zero_()
        seen.append((layer, tokens, hit(cache, request)))
    assert seen == [(0, 0, 0), (1, 0, 0), (2, 2 * CHUNK, 2 * CHUNK)]
    assert engine.load(cache, request) == 2 * CHUNK


def test_a_store_that_is_dropped_half_way_leaves_nothing_and_blocks_no_other(cache, engine):
    steps = cache.store_layers(request := prompt(CHUNK), Engine().pages, range(4))
    next(steps)
    assert engine.store(cache, request) == CHUNK
    del steps
    assert engine.load(cache, request) == CHUNK
    assert (cache.stats()["memory_bytes"], cache.stats()["leases"]) == (ENTRY, 0)


ENTRY_POINTS = {
    "lookup": lambda cache, engine, of: hit(cache, of),
    "lookup_async": lambda cache, engine, of: cache.lookup_async(of).result().tokens,
    "retrieve": lambda cache, engine, of: int(cache.retrieve(of, engine.pages, engine.blocks).sum()),
    "layers": lambda cache, engine, of: int(
        list(cache.retrieve_layers(of, engine.pages, engine.blocks))[-1].mask.sum()
    ),
}


@pytest.mark.parametrize("tier", ["memory", "disk"])
@pytest.mark.parametrize("ask", ENTRY_POINTS.values(), ids=ENTRY_POINTS)
def test_only_the_same_tenant_adapter_image_and_model_hit(open_cache, engine, tmp_path, tier, ask):
    own = {"salt": "A", "adapter": "x", "tags": {"team": "a"}, "media": [kvloom.Media("0x1234", 3, 40)]}
    cache = open_cache(disk=tmp_path, tail=True)
    engine.store(cache, prompt(48, **own), tiers=[tier])
    cache.flush()
    others = [{"salt": "B"}, {"salt": None}, {"adapter": "y"}, {"adapter": None}, {"tags": {}}, {"media": []}]
    for other in [*others, {"media": [kvloom.Media("0x11234", 3, 40)]}]:
        assert ask(cache, engine, prompt(48, **own | other)) == 0
    assert ask(cache.for_model(dataclasses.replace(MODEL, fingerprint="new")), engine, prompt(48, **own)) == 0
    assert ask(cache, engine, prompt(48, **own)) == 48


def test_the_tests_engine_would_notice_another_tenants_kv(cache, engine):
    engine.compute(prompt(CHUNK, salt="A"))
    cache.store(prompt(CHUNK, salt="B"), engine.pages, engine.blocks)
    with pytest.raises(AssertionError):
        engine.load(cache, prompt(CHUNK, salt="B"))


def test_a_record_reveals_no_salt(open_cache, engine, tmp_path):
    with open_cache(disk=tmp_path) as cache:
        engine.store(cache, request := prompt(CHUNK, salt="a-secret-salt"))
    assert b"a-secret-salt" not in (path := record_of(tmp_path, request, 0)).read_bytes()
    assert path.stat().st_mode & 0o077 == 0


def test_a_sliding_layer_needs_only_its_window(open_cache, tmp_path):
    model = dataclasses.replace(MODEL, windows=[None, 40, None])
    engine, request = Engine(model), prompt(6 * CHUNK)
    with open_cache(model, disk=tmp_path) as cache:
        engine.store(cache, request)

    def lose_window(chunk):
        (full := record_of(tmp_path, request, chunk, model)).with_stem(f"{full.stem}01").unlink()

    lose_window(3)
    with open_cache(model, disk=tmp_path) as cache:
        assert engine.load(cache, request) == 3 * CHUNK  # unless asked otherwise, true means every layer
    with open_cache(disk=tmp_path).for_model(model, window_only=True) as cache:
        engine.wipe()
        assert cache.retrieve(request, engine.pages, engine.blocks).all()
        wanted = true_kv(request, model)
        wanted[1, :, : 4 * CHUNK] = UNTOUCHED
        assert torch.equal(engine.read()[:, :, : len(request)], wanted)
    lose_window(5)
    cache = open_cache(disk=tmp_path).for_model(model, window_only=True)
    assert hit(cache, request) == 3 * CHUNK  # the last place where every kind is whole


def test_a_request_logs_one_line_with_its_tiers(open_cache, engine, tmp_path, caplog):
    cache, request = open_cache(disk=tmp_path), prompt(100)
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

    def work(worker):
        engine, loaded = Engine(tokens=4 * CHUNK), 0
        for turn in range(50):
            engine.store(cache, prompt(4 * CHUNK, (worker + turn) % 7))
            loaded += engine.load(cache, prompt(4 * CHUNK, (worker * turn) % 7))
        return loaded

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(4)))
    assert cache.stats()["leases"] == 0
    assert set(cache.stats()["faults"]) <= {"short_load"}


def test_a_bug_in_a_copy_is_a_counted_miss(cache, engine, monkeypatch):
    engine.store(cache, prompt(CHUNK))
    monkeypatch.setattr(Copier, "run", lambda *_: 1 / 0)
    encode = EncodedRequest.of
    monkeypatch.setattr(EncodedRequest, "of", lambda *args: replace(encode(*args), prompt_and_model="not JSON"))
    assert engine.load(cache, prompt(CHUNK)) == engine.store(cache, prompt(CHUNK, seed=1)) == 0
    assert (cache.stats()["faults"]["error"], cache.stats()["leases"], hit(cache, prompt(CHUNK, seed=1))) == (2, 0, 0)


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
    assert engine.store(cache, prompt(CHUNK)) == CHUNK and not cache.faults


def test_a_queued_store_of_a_cpus_pages_is_refused(monkeypatch):
    monkeypatch.delitem(streams.RUNTIMES, "cpu", raising=False)
    pages, _ = make_pages(MODEL, "packed", 8, 16)
    with kvloom.Cache(MODEL, memory="8MiB") as cache, pytest.raises(ValueError, match="needs pages on a GPU"):
        cache.queue_store(prompt(16), pages, [0])


def test_a_fault_while_a_layered_copy_is_given_up_is_counted(cache, engine, monkeypatch):
    def fails_as_it_ends(*_):
        try:
            yield
        finally:
            raise CacheFault("copier", "it died")

    monkeypatch.setattr("kvloom.client.transfer.LocalTransfers.store_layers", fails_as_it_ends)
    monkeypatch.setattr("kvloom.client.copy_process.transfers.CopyProcessTransfers.store_layers", fails_as_it_ends)
    next(steps := cache.store_layers(prompt(CHUNK), engine.pages, engine.blocks))
    steps.close()
    assert cache.faults == {"copier": 1}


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
    engine.store(cache, request := prompt(2 * CHUNK))
    pages = kvloom.Pages(*([side[0]] * 3 for side in engine.pages.sides), groups=[1, 0, 2])
    tables = torch.tensor(engine.blocks[:24]).view(3, 8)
    assert cache.retrieve(request, pages, tables).all()
    got = [[side[0][tables[group]].flatten(0, 1).cpu() for side in pages.sides] for group in pages.groups]
    assert torch.equal(torch.stack([torch.stack(sides) for sides in got]), true_kv(request))
    assert cache.store(other := prompt(2 * CHUNK, seed=1), pages, tables) == 2 * CHUNK
    engine.wipe()
    assert engine.check(request, cache.retrieve(other, engine.pages, engine.blocks)) == 2 * CHUNK
    with pytest.raises(ValueError, match="given twice"):
        cache.retrieve(request, pages, tables[[0, 1, 0]])
    with pytest.raises(ValueError, match="a table for each of the 3 groups"):
        cache.retrieve(request, pages, tables[:2])
