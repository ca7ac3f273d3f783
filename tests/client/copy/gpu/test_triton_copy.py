"""The Triton kernels: their bytes against the CPU kernels', their calls, and their builds for each GPU."""

import dataclasses
import itertools
from collections import Counter
from typing import NamedTuple

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import kvloom
from kvloom.client.copy import streams
from kvloom.client.copy.gpu.driver import CallList, CompileTarget
from kvloom.client.copy.gpu.triton_copy import MOVE_ALIGNED, MOVE_BYTES
from kvloom.engines.vllm.weight_samples import COMPARE

from stand_in import StandIn
from support import CHUNK, MODEL, Engine, prompt, wait_until

TARGETS = [
    CompileTarget("cuda", 80, 32),
    CompileTarget("cuda", 90, 32),
    CompileTarget("cuda", 100, 32),
    CompileTarget("hip", "gfx942", 64),
]
fingerprints = (f"model {number}" for number in itertools.count())


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: str(target.architecture))
@pytest.mark.parametrize("spec", [MOVE_ALIGNED, MOVE_BYTES, COMPARE], ids=["aligned", "bytes", "compare"])
def test_a_kernel_compiles(spec, target):
    from kvloom.client.copy.gpu.triton_kernels import compile_kernel

    binary = compile_kernel(spec.name, spec.constants, *target)
    assert binary.image.startswith(b"\x7fELF")
    assert binary.symbol.encode() in binary.image
    assert binary.shared_memory_bytes <= 48 << 10  # more would need an attribute that the driver is not given


class StridedView(NamedTuple):
    """Where one layer's K or V lies in a flat pool of its own."""

    shape: tuple[int, ...]
    strides: list[int]
    offset: int
    pool_bytes: int


@st.composite
def strided_views(draw, model, with_values, num_tokens):
    """Draw a `StridedView` for each layer's K, and then for each layer's V. Each has strides of its own."""
    block_size = draw(st.sampled_from([1, 3, 16, 80]))
    is_aligned = draw(st.booleans())
    dims = [model.head_dim, model.value_dim] if with_values else [model.head_dim]
    views = []
    for dim in dims:
        shape = (num_tokens // block_size + 2, block_size, model.kv_heads, dim)
        for _ in range(model.layers):
            axes = [3, *draw(st.permutations(range(3)))] if is_aligned else draw(st.permutations(range(4)))
            strides = [0] * 4
            num_elements = 1
            for axis in axes:  # from the innermost on
                gap = 0 if is_aligned else draw(st.sampled_from([0, 0, 1]))
                strides[axis] = num_elements + gap
                num_elements = strides[axis] * shape[axis]
            offset = 16 if is_aligned else draw(st.integers(0, 9))
            views.append(StridedView(shape, strides, offset, (offset + num_elements + 9) * model.dtype.itemsize))
    return views


class RandomPages:
    """Pools of random bytes under some `StridedView`s, with a shuffled block table."""

    def __init__(self, model, views, generator):
        self._model = model
        self._views = views
        self.pools = [torch.randint(256, (view.pool_bytes,), dtype=torch.uint8, generator=generator) for view in views]
        self.blocks = torch.randperm(views[0].shape[0], generator=generator)

    def pages_over(self, pools):
        """Return pages with this layout over copies of the pools."""
        tensors = [
            pool.view(self._model.dtype).as_strided(view.shape, view.strides, view.offset)
            for pool, view in zip(pools, self._views, strict=True)
        ]
        return kvloom.Pages(tensors[: self._model.layers], tensors[self._model.layers :] or None)


@pytest.mark.gpu
@settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.data())
def test_the_kernel_moves_the_bytes_that_the_cpu_kernels_move_and_no_others(cache, runtime, monkeypatch, data):
    draw = data.draw
    dims = st.sampled_from([5, 16, 48, 144])
    model = kvloom.Model(
        next(fingerprints),
        layers=2,
        dtype=draw(st.sampled_from([torch.float8_e4m3fn, torch.bfloat16, torch.float32])),
        kv_heads=draw(st.sampled_from([1, 2])),
        head_dim=draw(dims),
        value_dim=draw(dims),
    )
    chunk_size = draw(st.sampled_from([7, 32, 80]))
    with_values = draw(st.booleans())
    request = prompt(2 * chunk_size + draw(st.sampled_from([0, 17])))
    skip = draw(st.integers(0, 9))
    limit = len(request) - draw(st.integers(0, 3))
    generator = torch.Generator().manual_seed(0)
    source = RandomPages(model, draw(strided_views(model, with_values, len(request))), generator)
    target = RandomPages(model, draw(strided_views(model, with_values, len(request))), generator)

    def run_copy(method, random_pages, on_gpu, **options):
        """Store or load with a copy of the pools, and return all of their bytes afterwards."""
        pools = [pool.to(Engine.device if on_gpu else "cpu", copy=True) for pool in random_pages.pools]
        with monkeypatch.context() as patch:
            if not on_gpu:
                patch.delitem(streams.RUNTIMES, "cpu", raising=False)
            method(request, random_pages.pages_over(pools), random_pages.blocks, **options)
        return torch.cat(pools).cpu()

    def round_trip(*, store_on_gpu, load_on_gpu):
        new_model = dataclasses.replace(model, fingerprint=next(fingerprints))
        view = cache.for_model(new_model, chunk_size=chunk_size).with_settings(tail=True)
        run_copy(view.store, source, store_on_gpu)
        return run_copy(view.retrieve, target, load_on_gpu, skip=skip, limit=limit)

    expected = round_trip(store_on_gpu=False, load_on_gpu=False)
    assert not torch.equal(expected, torch.cat(target.pools))
    assert torch.equal(round_trip(store_on_gpu=True, load_on_gpu=False), expected)
    assert torch.equal(round_trip(store_on_gpu=False, load_on_gpu=True), expected)
    assert all(staging.uses_triton for staging in cache.client.copier._stagings.values())


def pages_of_heads(engine, start, stop):
    """Return the engine's pages as a rank with only these heads has them."""
    keys = [view[:, :, start:stop] for view in engine.pages.keys]
    values = [view[:, :, start:stop] for view in engine.pages.values]
    return kvloom.Pages(keys, values, first_head=start)


def store_head_by_head(cache, engine, request):
    """Store as one rank for each head would. Each of those stores has one run in every entry."""
    for head in range(MODEL.kv_heads):
        cache.store(request, pages_of_heads(engine, head, head + 1), engine.blocks)


@pytest.mark.gpu
def test_a_store_leaves_the_parts_of_other_ranks_alone(cache, runtime):
    engine = Engine()
    request = prompt(3 * CHUNK)
    engine.compute(request)
    first_heads = pages_of_heads(engine, 0, 3)
    cache.store(request, first_heads, engine.blocks)
    for view in first_heads.keys + first_heads.values:
        view.zero_()
    assert cache.store(request, engine.pages, engine.blocks) == engine.load(cache, request) == len(request)


@pytest.mark.gpu
@pytest.mark.parametrize("layers", [2, 12])
def test_the_calls_of_a_copy_do_not_depend_on_its_layers_or_runs(open_cache, runtime, monkeypatch, layers):
    model = dataclasses.replace(MODEL, layers=layers, windows=None)
    cache = open_cache(model)
    engine = Engine(model)
    request = prompt(4 * CHUNK)
    engine.store(cache, request)
    wait_until(lambda: cache.stats()["page_locked_bytes"])
    keys = [view[:, :, 1:2].clone() for view in engine.pages.keys]
    values = [view[:, :, 1:2].clone() for view in engine.pages.values]
    call_counts = []
    run = CallList.run

    def count_and_run(calls):
        call_counts.append(len(calls))
        run(calls)

    monkeypatch.setattr(CallList, "run", count_and_run)
    assert cache.retrieve(request, kvloom.Pages(keys, values, first_head=1), engine.blocks).all()
    assert call_counts == [3]  # one for the tables, one for the four runs, and one for the kernel


def test_a_driver_without_batched_copies_takes_a_call_for_each_run(open_cache, monkeypatch):
    runtime = StandIn(batches=False).install(monkeypatch)
    cache = open_cache()
    engine = Engine()
    request = prompt(4 * CHUNK)
    cache.prepare(engine.pages)
    wait_until(lambda: cache.stats()["page_locked_bytes"])
    engine.compute(request)
    runtime.launches.clear()
    store_head_by_head(cache, engine, request)
    assert runtime.launches == Counter(kernel=4, dma=4 * (1 + 4))  # each store has its tables and four runs
    assert engine.load(cache, request) == len(request)


@pytest.mark.gpu
def test_a_batch_with_too_many_runs_takes_several_calls(cache, runtime, monkeypatch):
    monkeypatch.setattr("kvloom.client.copy.gpu.driver.MAX_BATCH_RUNS", 3)
    engine = Engine()
    request = prompt(4 * CHUNK)
    cache.prepare(engine.pages)
    wait_until(lambda: cache.stats()["page_locked_bytes"])
    engine.compute(request)
    store_head_by_head(cache, engine, request)
    assert engine.load(cache, request) == len(request)
