"""Copies through the public calls, on random bits, against torch's own indexing."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import kvloom
from kvloom.cli.bench.layouts import LAYOUTS, make_pages

DTYPES = [torch.float8_e4m3fn, torch.bfloat16, torch.float32, torch.float64]
BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
names = (f"model {n}" for n in itertools.count())


@pytest.fixture(scope="module")
def daemon():
    with kvloom.Cache(kvloom.Model("none", 1, 1, 1, torch.float32), memory="64MiB") as cache:
        yield cache.address


def bits(tensor):
    return tensor.view(BITS[tensor.element_size()])


def randomise(pools):
    for pool in pools:
        pool.view(torch.uint8).random_(0, 256)


def check_round_trip(cache, source, target, target_pools, tokens, skip=0):
    """Every byte of the target's pools must be what torch would have left there."""
    request = kvloom.Prompt(range(tokens))
    tables = [torch.randperm(pages.block_count) for pages in (source, target)]
    cached = cache.store(request, source, tables[0])
    assert cached == tokens - tokens % cache.chunk_size
    before, positions = [pool.clone() for pool in target_pools], torch.arange(min(skip, cached), cached)
    here, there = [
        (t[positions // p.block_size], positions % p.block_size) for t, p in zip(tables, (source, target), strict=True)
    ]
    for from_side, to_side in zip(source.sides, target.sides, strict=True):
        for from_view, to_view in zip(from_side, to_side, strict=True):
            bits(to_view)[there] = bits(from_view)[here]
    wanted = [pool.clone() for pool in target_pools]
    for pool, old in zip(target_pools, before, strict=True):
        bits(pool).copy_(bits(old))
    assert cache.retrieve(request, target, tables[1], skip=skip).nonzero()[:, 0].tolist() == positions.tolist()
    assert all(torch.equal(bits(got), bits(want)) for got, want in zip(target_pools, wanted, strict=True))


@pytest.mark.parametrize(("stored_as", "loaded_as"), list(itertools.product(LAYOUTS, repeat=2)))
def test_what_one_layout_stores_another_loads_though_all_axes_have_one_size(daemon, stored_as, loaded_as):
    torch.manual_seed(0)
    model = kvloom.Model(next(names), layers=2, kv_heads=16, head_dim=16, dtype=torch.bfloat16)
    (source, source_pools), (target, pools) = (make_pages(model, name, 16, 16) for name in (stored_as, loaded_as))
    randomise(source_pools + pools)
    with kvloom.Cache(model, address=daemon, chunk_size=64) as cache:
        check_round_trip(cache, source, target, pools, 200)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_copy_that_threads_share_is_exact(daemon, layout):
    torch.manual_seed(0)
    model = kvloom.Model(next(names), layers=5, kv_heads=3, head_dim=128, dtype=torch.bfloat16)
    (source, source_pools), (target, pools) = (make_pages(model, layout, 1536 // size, size) for size in (16, 256))
    randomise(source_pools + pools)
    with kvloom.Cache(model, address=daemon, threads=3) as cache:
        check_round_trip(cache, source, target, pools, 1400, skip=7)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("block_bytes", [16, 32, 64, 256])
def test_aligned_pages_copy_exactly_at_every_size_of_tile(daemon, layout, dtype, block_bytes):
    torch.manual_seed(0)
    model = kvloom.Model(next(names), layers=2, kv_heads=3, head_dim=64, dtype=dtype)
    block_size = block_bytes // dtype.itemsize
    (source, source_pools), (target, pools) = (make_pages(model, layout, 512 // block_size, block_size) for _ in "ab")
    randomise(source_pools + pools)
    with kvloom.Cache(model, address=daemon) as cache:
        check_round_trip(cache, source, target, pools, 512, skip=3)


@st.composite
def strided_pages(draw, model, with_values, tokens):
    """Axes in any order, with gaps between them, from any offset."""
    block_size, sides, pools = draw(st.sampled_from([1, 3, 16, 40, 200])), [], []
    for dim in (model.head_dim, model.value_dim)[: 1 + with_values]:
        shape, strides, reach = (tokens // block_size + 2, block_size, model.kv_heads, dim), [0] * 4, 1
        for axis in draw(st.permutations([3, 2, 1, 0])):
            strides[axis] = reach + draw(st.sampled_from([0, 0, 0, 1]))
            reach = strides[axis] * shape[axis]
        offset = draw(st.integers(0, 9))
        flats = [torch.empty(offset + reach + 9, dtype=model.dtype) for _ in range(model.layers)]
        sides.append([flat.as_strided(shape, strides, offset) for flat in flats])
        pools += flats
    randomise(pools)
    return kvloom.Pages(*sides), pools


@settings(max_examples=300)
@given(st.data())
def test_any_strides_block_size_and_dtype_copy_exactly_and_touch_nothing_else(daemon, data):
    torch.manual_seed(0)
    draw, dims = data.draw, st.sampled_from([1, 5, 16, 24, 64])
    model = kvloom.Model(
        next(names), 2, draw(st.sampled_from([1, 2, 9])), draw(dims), draw(st.sampled_from(DTYPES)), draw(dims)
    )
    tokens, with_values = draw(st.sampled_from([20, 75, 300])), draw(st.booleans())  # MLA has no values
    (source, _), (target, pools) = (draw(strided_pages(model, with_values, tokens)) for _ in range(2))
    with kvloom.Cache(model, address=daemon, chunk_size=draw(st.sampled_from([7, 16, 144]))) as cache:
        check_round_trip(cache, source, target, pools, tokens, draw(st.integers(0, 20)))
