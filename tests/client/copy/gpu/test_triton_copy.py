"""The Triton kernels: their bytes against the CPU kernels', their calls, and their builds for each GPU."""

import dataclasses
import itertools
from collections import Counter

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import kvloom
from kvloom.client.copy import streams
from kvloom.client.copy.gpu.driver import CallList, Target
from kvloom.client.copy.gpu.triton_copy import MOVE_ALIGNED, MOVE_BYTES
from kvloom.engines.vllm.weight_samples import COMPARE

from stand_in import StandIn
from support import CHUNK, MODEL, Engine, prompt, wait_until

TARGETS = [Target("cuda", 80, 32), Target("cuda", 90, 32), Target("cuda", 100, 32), Target("hip", "gfx942", 64)]
names = (f"model {n}" for n in itertools.count())


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: str(target.architecture))
@pytest.mark.parametrize("spec", [MOVE_ALIGNED, MOVE_BYTES, COMPARE], ids=["aligned", "bytes", "compare"])
def test_a_kernel_compiles(spec, target):
    from kvloom.client.copy.gpu.triton_kernels import compile_kernel

    binary = compile_kernel(spec, target)
    assert binary.image.startswith(b"\x7fELF")
    assert binary.symbol.encode() in binary.image
    assert binary.shared_bytes <= 48 << 10  # more would need an attribute that the driver is not given


@st.composite
def layouts(draw, model, with_values, tokens):
    """Return a function from flat pools of bytes to pages, and the pools' sizes. Each layer has its own strides."""
    block_size = draw(st.sampled_from([1, 3, 16, 80]))
    aligned = draw(st.booleans())
    views = []
    for dim in (model.head_dim, model.value_dim)[: 1 + with_values]:
        shape = tokens // block_size + 2, block_size, model.kv_heads, dim
        for _ in range(model.layers):
            strides, reach = [0] * 4, 1
            for axis in [3, *draw(st.permutations(range(3)))] if aligned else draw(st.permutations(range(4))):
                strides[axis] = reach + (0 if aligned else draw(st.sampled_from([0, 0, 1])))
                reach = strides[axis] * shape[axis]
            offset = 16 if aligned else draw(st.integers(0, 9))
            views.append((shape, strides, offset, (offset + reach + 9) * model.dtype.itemsize))

    def as_pages(pools):
        tensors = [pool.view(model.dtype).as_strided(*view[:3]) for pool, view in zip(pools, views, strict=True)]
        return kvloom.Pages(tensors[: model.layers], tensors[model.layers :] or None)

    return as_pages, [size for *_, size in views]


@pytest.mark.gpu
@settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.data())
def test_the_kernel_moves_the_bytes_that_the_cpu_kernels_move_and_no_others(cache, runtime, monkeypatch, data):
    draw, dims = data.draw, st.sampled_from([5, 16, 48, 144])
    dtype = draw(st.sampled_from([torch.float8_e4m3fn, torch.bfloat16, torch.float32]))
    model = kvloom.Model(next(names), 2, draw(st.sampled_from([1, 2])), draw(dims), dtype, draw(dims))
    chunk_size, with_values = draw(st.sampled_from([7, 32, 80])), draw(st.booleans())
    request = prompt(2 * chunk_size + draw(st.sampled_from([0, 17])))
    span = {"skip": draw(st.integers(0, 9)), "limit": len(request) - draw(st.integers(0, 3))}
    dice = torch.Generator().manual_seed(0)
    ends = []
    for as_pages, sizes in (draw(layouts(model, with_values, len(request))) for _ in range(2)):
        pools = [torch.randint(256, (size,), dtype=torch.uint8, generator=dice) for size in sizes]
        ends.append((as_pages, pools, torch.randperm(as_pages(pools).block_count, generator=dice)))

    def copy(step, end, on_gpu, **options):
        as_pages, pools, blocks = end
        pools = [pool.to(Engine.device if on_gpu else "cpu", copy=True) for pool in pools]
        with monkeypatch.context() as patch:
            if not on_gpu:
                patch.delitem(streams.RUNTIMES, "cpu", raising=False)
            step(request, as_pages(pools), blocks, **options)
        return torch.cat(pools).cpu()

    results = []
    for stored_on_gpu, loaded_on_gpu in ((False, False), (True, False), (False, True)):
        own = cache.for_model(dataclasses.replace(model, fingerprint=next(names)), chunk_size=chunk_size)
        own = own.with_settings(tail=True)
        copy(own.store, ends[0], stored_on_gpu)
        results.append(copy(own.retrieve, ends[1], loaded_on_gpu, **span))
    assert not torch.equal(results[0], torch.cat(ends[1][1]))
    assert torch.equal(results[1], results[0])
    assert torch.equal(results[2], results[0])
    assert all(staging.uses_triton for staging in cache.client.copier._stagings.values())


@pytest.mark.gpu
def test_a_store_leaves_the_parts_of_other_ranks_alone(cache, runtime):
    engine, request = Engine(), prompt(3 * CHUNK)
    engine.compute(request)
    first_heads = kvloom.Pages(*([view[:, :, :3] for view in side] for side in engine.pages.sides))
    cache.store(request, first_heads, engine.blocks)
    for side in first_heads.sides:
        for view in side:
            view.zero_()
    assert cache.store(request, engine.pages, engine.blocks) == engine.load(cache, request) == len(request)


@pytest.mark.gpu
@pytest.mark.parametrize("layers", [2, 12])
def test_the_calls_of_a_copy_do_not_depend_on_its_layers_or_runs(open_cache, runtime, monkeypatch, layers):
    engine = Engine(model := dataclasses.replace(MODEL, layers=layers, windows=None))
    engine.store(cache := open_cache(model), request := prompt(4 * CHUNK))
    wait_until(lambda: cache.stats()["page_locked_bytes"])
    one_head = kvloom.Pages(*([view[:, :, 1:2].clone() for view in side] for side in engine.pages.sides), first_head=1)
    counts = []
    run = CallList.run
    monkeypatch.setattr(CallList, "run", lambda calls: counts.append(len(calls)) or run(calls))
    assert cache.retrieve(request, one_head, engine.blocks).all()
    assert counts == [3]  # the tables, the four runs, and the kernel


def test_a_driver_without_batched_copies_takes_a_call_for_each_run(open_cache, monkeypatch):
    runtime = StandIn(batches=False).install(monkeypatch)
    engine, cache, request = Engine(), open_cache(), prompt(4 * CHUNK)
    cache.prepare(engine.pages)
    wait_until(lambda: cache.stats()["page_locked_bytes"])
    engine.compute(request)
    runtime.launches.clear()
    for head in range(MODEL.kv_heads):
        views = ([view[:, :, head : head + 1] for view in side] for side in engine.pages.sides)
        cache.store(request, kvloom.Pages(*views, first_head=head), engine.blocks)
    assert runtime.launches == Counter(kernel=4, dma=4 * (1 + 4))
    assert engine.load(cache, request) == len(request)


@pytest.mark.gpu
def test_a_batch_with_too_many_runs_takes_several_calls(cache, runtime, monkeypatch):
    monkeypatch.setattr("kvloom.client.copy.gpu.driver.MAX_BATCH_RUNS", 3)
    engine, request = Engine(), prompt(4 * CHUNK)
    cache.prepare(engine.pages)
    wait_until(lambda: cache.stats()["page_locked_bytes"])
    engine.compute(request)
    for head in range(MODEL.kv_heads):  # each has a run in every entry
        views = ([view[:, :, head : head + 1] for view in side] for side in engine.pages.sides)
        cache.store(request, kvloom.Pages(*views, first_head=head), engine.blocks)
    assert engine.load(cache, request) == len(request)
