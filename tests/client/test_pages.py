"""`Pages`: ranks that each have a share of the KV, and the layouts and block tables that are refused."""

import pytest
import torch

import kvloom

from support import CHUNK, Engine, hit, prompt, wait_until

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("route")]


def views(*shape, layers=3, dtype=torch.float32, device="cpu"):
    """Return one tensor for each layer. By default, they fit the tests' model."""
    return [torch.zeros(shape or (16, 8, 4, 8), dtype=dtype, device=device) for _ in range(layers)]


def rank_pages(engine, heads=slice(0, 4), layers=slice(0, 3)):
    """Return the engine's pages as a rank with only these heads and layers has them."""
    keys = [view[:, :, heads] for view in engine.pages.keys[layers]]
    values = [view[:, :, heads] for view in engine.pages.values[layers]]
    return kvloom.Pages(keys, values, first_head=heads.start, first_layer=layers.start)


# The heads and layers of two ranks of tensor parallelism, times two of pipeline parallelism.
RANKS = [(heads, layers) for heads in (slice(0, 2), slice(2, 4)) for layers in (slice(0, 1), slice(1, 3))]


def test_ranks_write_their_shares_and_the_entry_shows_only_when_it_is_whole(cache, open_cache, engine):
    request = prompt(2 * CHUNK)
    engine.compute(request)
    stored = []
    for heads, layers in RANKS:
        rank_cache = open_cache(address=cache.address)
        stored.append(rank_cache.store(request, rank_pages(engine, heads, layers), engine.blocks))
    assert stored == [0, 0, 0, 2 * CHUNK]
    assert engine.load(cache, request) == 2 * CHUNK


def test_ranks_read_their_shares_of_what_one_process_wrote(cache, engine):
    request = prompt(2 * CHUNK)
    engine.store(cache, request)
    engine.wipe()
    masks = [cache.retrieve(request, rank_pages(engine, heads, layers), engine.blocks) for heads, layers in RANKS]
    assert [engine.check(request, mask) for mask in masks] == [2 * CHUNK] * 4


def test_the_first_commit_of_a_head_wins(cache, engine):
    request = prompt(CHUNK)
    engine.compute(request)
    cache.store(request, rank_pages(engine, heads=slice(0, 2)), engine.blocks)
    for view in engine.pages.keys:
        view[:, :, :2] = 5
    assert cache.store(request, engine.pages, engine.blocks) == CHUNK
    assert engine.load(cache, request) == CHUNK


def test_an_entry_whose_other_ranks_never_come_expires(cache, engine, monkeypatch):
    cache.store(prompt(CHUNK), rank_pages(engine, heads=slice(0, 2)), engine.blocks)
    assert cache.stats()["memory_bytes"]
    monkeypatch.setattr("kvloom.store.store.PARTIAL_ENTRY_SECONDS", 0)
    wait_until(lambda: not cache.stats()["memory_bytes"])


def test_what_was_stored_without_values_is_a_miss_for_pages_with_them(cache, engine):
    assert cache.store(prompt(CHUNK), kvloom.Pages(engine.pages.keys), engine.blocks) == CHUNK
    assert engine.load(cache, prompt(CHUNK)) == 0
    assert engine.store(cache, prompt(CHUNK)) == engine.load(cache, prompt(CHUNK)) == CHUNK


@pytest.mark.parametrize(
    ("keys", "values", "cause"),
    [
        ([], None, "one tensor for each layer"),
        (views(2, 16, 8, 4, 8), None, r"\[block, token, head, dim\]"),
        (views(), views(layers=2), "3 layers of keys but 2"),
        (views(), views(16, 4, 8, 8), "but the values are"),
        (views(layers=1) + views(8, 8, 4, 8), None, r"keys\[1\]"),
        ([torch.zeros(8).expand(16, 8, 4, 8)], None, "overlaps itself"),
        (views(device="meta"), None, "on the CPU"),
    ],
)
def test_an_unknown_layout_is_refused_at_the_start(keys, values, cause):
    with pytest.raises(ValueError, match=cause):
        kvloom.Pages(keys, values)


@pytest.mark.parametrize("call", ["store", "retrieve", "store_layers", "retrieve_layers"])
@pytest.mark.parametrize(
    ("pages", "blocks", "cause"),
    [
        (kvloom.Pages(views(dtype=torch.float16)), range(4), "dtype is float16"),
        (kvloom.Pages(views(16, 8, 4, 16)), range(4), "head_dim is 8"),
        (kvloom.Pages(views(), first_head=1), range(4), "kv_heads is 4"),
        (kvloom.Pages(views(layers=4)), range(4), "has 3 layers"),
        (kvloom.Pages(views()), [0, 1, 2, 16], "block id 16"),
        (kvloom.Pages(views()), [0, -1, 2, 3], "block id -1"),
        (kvloom.Pages(views()), [0, 1, 2], "need 4 blocks"),
        (kvloom.Pages(views()), [0.0, 1, 2, 3], "whole block ids"),
        (views(), range(4), "kvloom.Pages"),
    ],
)
def test_pages_and_blocks_that_do_not_fit_are_refused_before_any_byte_moves(cache, call, pages, blocks, cause):
    with pytest.raises(ValueError, match=cause):
        getattr(cache, call)(prompt(CHUNK), pages, blocks)
    assert cache.stats()["memory_bytes"] == hit(cache, prompt(CHUNK)) == 0


def test_a_load_into_one_block_twice_is_refused(cache):
    with pytest.raises(ValueError, match="given twice"):
        cache.retrieve(prompt(CHUNK), Engine().pages, [0, 1, 1, 2])
    keys = views()
    with pytest.raises(ValueError, match="same memory"):
        cache.retrieve(prompt(CHUNK), kvloom.Pages(keys, values=keys), range(4))
