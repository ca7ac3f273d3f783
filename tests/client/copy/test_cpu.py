"""The CPU's kernels, through the public calls and on random bits, against torch's own indexing."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import kvloom
from kvloom.cli.bench.layouts import LAYOUTS, make_pages

DTYPES = [torch.float8_e4m3fn, torch.bfloat16, torch.float32, torch.float64]
INTEGER_TYPES = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # by their size
fingerprints = (f"model {number}" for number in itertools.count())


@pytest.fixture(scope="module")
def address():
    """The address of a daemon that all tests here share."""
    with kvloom.Cache(kvloom.Model("none", 1, 1, 1, torch.float32), memory="64MiB") as cache:
        yield cache.address


def as_integers(tensor):
    """View the tensor as integers, which unlike NaNs compare equal when their bits are."""
    return tensor.view(INTEGER_TYPES[tensor.element_size()])


def randomise(pools):
    for pool in pools:
        pool.view(torch.uint8).random_(0, 256)


def make_random_pages(model, layout, num_blocks, block_size):
    """Return pages of random bits, and the pools that they lie in."""
    pages, pools = make_pages(model, layout, num_blocks, block_size)
    randomise(pools)
    return pages, pools


def check_round_trip(cache, source, target, target_pools, num_tokens, skip=0):
    """Store from `source` and load into `target`. Every byte of its pools must be what torch would have left there."""
    request = kvloom.Prompt(range(num_tokens))
    source_blocks = torch.randperm(source.num_blocks)
    target_blocks = torch.randperm(target.num_blocks)
    num_cached = cache.store(request, source, source_blocks)
    assert num_cached == num_tokens - num_tokens % cache.chunk_size

    # Copy with torch to learn what to expect, and then undo that.
    original_pools = [pool.clone() for pool in target_pools]
    positions = torch.arange(min(skip, num_cached), num_cached)
    in_source = (source_blocks[positions // source.block_size], positions % source.block_size)
    in_target = (target_blocks[positions // target.block_size], positions % target.block_size)
    for source_views, target_views in zip(source.sides, target.sides, strict=True):
        for source_view, target_view in zip(source_views, target_views, strict=True):
            as_integers(target_view)[in_target] = as_integers(source_view)[in_source]
    expected_pools = [pool.clone() for pool in target_pools]
    for pool, original in zip(target_pools, original_pools, strict=True):
        as_integers(pool).copy_(as_integers(original))

    mask = cache.retrieve(request, target, target_blocks, skip=skip)
    assert mask.nonzero()[:, 0].tolist() == positions.tolist()
    for pool, expected in zip(target_pools, expected_pools, strict=True):
        assert torch.equal(as_integers(pool), as_integers(expected))


@pytest.mark.parametrize(("stored_as", "loaded_as"), list(itertools.product(LAYOUTS, repeat=2)))
def test_what_one_layout_stores_another_loads_though_all_axes_have_one_size(address, stored_as, loaded_as):
    torch.manual_seed(0)
    model = kvloom.Model(next(fingerprints), layers=2, kv_heads=16, head_dim=16, dtype=torch.bfloat16)
    source, _ = make_random_pages(model, stored_as, num_blocks=16, block_size=16)
    target, target_pools = make_random_pages(model, loaded_as, num_blocks=16, block_size=16)
    with kvloom.Cache(model, address=address, chunk_size=64) as cache:
        check_round_trip(cache, source, target, target_pools, 200)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_copy_that_threads_share_is_exact(address, layout):
    torch.manual_seed(0)
    model = kvloom.Model(next(fingerprints), layers=5, kv_heads=3, head_dim=128, dtype=torch.bfloat16)
    source, _ = make_random_pages(model, layout, num_blocks=96, block_size=16)
    target, target_pools = make_random_pages(model, layout, num_blocks=6, block_size=256)
    with kvloom.Cache(model, address=address, threads=3) as cache:
        check_round_trip(cache, source, target, target_pools, 1400, skip=7)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("block_bytes", [16, 32, 64, 256])
def test_aligned_pages_copy_exactly_at_every_size_of_tile(address, layout, dtype, block_bytes):
    torch.manual_seed(0)
    model = kvloom.Model(next(fingerprints), layers=2, kv_heads=3, head_dim=64, dtype=dtype)
    block_size = block_bytes // dtype.itemsize
    source, _ = make_random_pages(model, layout, 512 // block_size, block_size)
    target, target_pools = make_random_pages(model, layout, 512 // block_size, block_size)
    with kvloom.Cache(model, address=address) as cache:
        check_round_trip(cache, source, target, target_pools, 512, skip=3)


@st.composite
def strided_pages(draw, model, with_values, num_tokens):
    """Draw pages and their pools: with the axes in any order, with gaps between them, and from any offset."""
    block_size = draw(st.sampled_from([1, 3, 16, 40, 200]))
    dims = [model.head_dim, model.value_dim] if with_values else [model.head_dim]
    sides = []
    all_pools = []
    for dim in dims:
        shape = (num_tokens // block_size + 2, block_size, model.kv_heads, dim)
        strides = [0] * 4
        num_elements = 1
        for axis in draw(st.permutations([3, 2, 1, 0])):  # from the innermost on
            gap = draw(st.sampled_from([0, 0, 0, 1]))
            strides[axis] = num_elements + gap
            num_elements = strides[axis] * shape[axis]
        offset = draw(st.integers(0, 9))
        pools = [torch.empty(offset + num_elements + 9, dtype=model.dtype) for _ in range(model.layers)]
        sides.append([pool.as_strided(shape, strides, offset) for pool in pools])
        all_pools += pools
    randomise(all_pools)
    return kvloom.Pages(*sides), all_pools


@settings(max_examples=300)
@given(st.data())
def test_any_strides_block_size_and_dtype_copy_exactly_and_touch_nothing_else(address, data):
    torch.manual_seed(0)
    draw = data.draw
    dims = st.sampled_from([1, 5, 16, 24, 64])
    model = kvloom.Model(
        next(fingerprints),
        layers=2,
        kv_heads=draw(st.sampled_from([1, 2, 9])),
        head_dim=draw(dims),
        dtype=draw(st.sampled_from(DTYPES)),
        value_dim=draw(dims),
    )
    num_tokens = draw(st.sampled_from([20, 75, 300]))
    with_values = draw(st.booleans())  # MLA has none
    source, _ = draw(strided_pages(model, with_values, num_tokens))
    target, target_pools = draw(strided_pages(model, with_values, num_tokens))
    with kvloom.Cache(model, address=address, chunk_size=draw(st.sampled_from([7, 16, 144]))) as cache:
        check_round_trip(cache, source, target, target_pools, num_tokens, skip=draw(st.integers(0, 20)))
