"""The GPU's path. Without `--device cuda`, it runs on CPU tensors under streams that delay and reorder."""

import contextlib
import dataclasses
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import kvloom
from kvloom.cli.bench.layouts import LAYOUTS
from kvloom.client.copy import streams
from kvloom.client.copy.gpu import driver
from kvloom.client.copy.gpu.staging import QueuedCopy, Staging
from kvloom.client.copy.gpu.triton_copy import TritonCopy

from support import BLOCK, CHUNK, ENTRY, MODEL, UNTOUCHED, Engine, hit, prompt, true_kv, wait_until

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("runtime")]
LATE = 10**9  # cycles of a GPU


@pytest.fixture(params=["triton", "torch"])
def path(request, runtime, monkeypatch, open_cache):
    """Each way to queue a copy."""

    def fail(*_):
        raise ModuleNotFoundError("No module named 'triton'")

    if request.param == "torch":
        monkeypatch.setattr(TritonCopy, "__init__", fail)
    monkeypatch.setattr("kvloom.client.copy.gpu.staging._stagings", {})
    return request.param


def staging_of(cache):
    (staging,) = cache.client.copier._stagings.values()
    return staging


@pytest.mark.parametrize("staging", [4096, 4 * ENTRY // 2, 4 * 2 * ENTRY], ids=["too small", "a layer", "two chunks"])
@pytest.mark.parametrize(("stored_as", "loaded_as"), list(itertools.pairwise([*LAYOUTS, "token-major"])))
def test_what_one_layout_stores_another_loads(open_cache, path, stored_as, loaded_as, staging):
    cache, request = open_cache(staging=staging, tail=True), prompt(4 * CHUNK + 16)
    assert Engine(layout=stored_as).store(cache, request) == len(request)
    assert Engine(layout=loaded_as).load(cache, request, skip=5, limit=len(request) - 3) == len(request) - 8
    assert staging_of(cache).uses_triton == (path == "triton")


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float8_e4m3fn, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("order", list(itertools.permutations(range(5)))[::7])
def test_any_order_of_axes_and_any_type_gives_the_bytes_that_a_cpu_reads(open_cache, path, monkeypatch, order, dtype):
    """Latent pages, with the layers' axis anywhere, and rows that are no whole number of words."""
    cache = open_cache(kvloom.Model("odd", layers=3, kv_heads=2, head_dim=3 + order[0], dtype=dtype))
    shape, word = (3, 2 * CHUNK // BLOCK, BLOCK, 2, 3 + order[0]), {1: torch.uint8, 2: torch.int16, 8: torch.int64}
    true = torch.randint(100, shape, generator=torch.Generator().manual_seed(0), dtype=word[dtype.itemsize])
    pool = true.permute(order).contiguous().to(Engine.device).permute(torch.tensor(order).argsort().tolist())
    assert cache.store(prompt(2 * CHUNK), kvloom.Pages(pool.view(dtype)), range(8)) == 2 * CHUNK
    assert cache.retrieve(prompt(2 * CHUNK), kvloom.Pages(pool.zero_().view(dtype)), range(8)).all()
    monkeypatch.delitem(streams.RUNTIMES, "cpu", raising=False)
    cache.retrieve(prompt(2 * CHUNK), kvloom.Pages((plain := torch.zeros_like(true)).view(dtype)), range(8))
    assert torch.equal(pool.cpu(), true) and torch.equal(plain, true)


def test_under_torchs_deterministic_mode_a_load_writes_only_its_own_blocks(open_cache, path, runtime, cleanup):
    engine, request = Engine(layout="head-major"), prompt(7 * CHUNK + 16)
    engine.store(cache := open_cache(staging=8 * ENTRY, tail=True), request)
    cleanup.callback(torch.use_deterministic_algorithms, False)
    torch.use_deterministic_algorithms(True)
    assert engine.load(cache, request, skip=5, limit=len(request) - 3) == len(request) - 8
    assert "index_put_" not in getattr(runtime, "launches", ())


def test_layers_in_allocations_of_their_own_and_of_two_kinds(open_cache, path):
    engine = Engine(model := dataclasses.replace(MODEL, windows=[None, 40, None]))
    engine.pools = [view.clone() for side in engine.pages.sides for view in side]
    engine.pages = kvloom.Pages(engine.pools[:3], engine.pools[3:])
    assert engine.store(cache := open_cache(model), prompt(100)) == engine.load(cache, prompt(100)) == 96


@pytest.fixture(params=[True, False], ids=["ordered", "control"])
def ordering(request, monkeypatch, runtime, path, cache, engine):
    """What a race must raise. In the control, copies wait for nothing."""
    engine.store(cache, prompt(CHUNK, seed=9)), engine.load(cache, prompt(CHUNK, seed=9))  # loads the kernels
    if request.param:
        return contextlib.nullcontext()
    queue, nothing = Staging.queue, streams.mark(engine.pages.device)
    monkeypatch.setattr(Staging, "queue", lambda self, transfer, layers, _: queue(self, transfer, layers, nothing))
    return pytest.raises(AssertionError)


@pytest.mark.parametrize("how", ["at once", "by layer", "on another thread"])
def test_a_store_waits_for_the_kernels_that_compute_its_kv(cache, engine, runtime, ordering, how):
    engine.compute(request := prompt(4 * CHUNK))
    computed = [pool.clone() for pool in engine.pools]
    engine.wipe(shuffle=False), runtime.synchronize()
    steps = cache.store_layers(request, engine.pages, engine.blocks)
    with runtime.stream(runtime.Stream()), ThreadPoolExecutor(1) as thread:
        for pool, kv in zip(engine.pools, computed, strict=True):
            runtime._sleep(LATE // 3), pool.copy_(kv)
            if how == "by layer":
                next(steps)
        if how == "at once":
            cache.store(request, engine.pages, engine.blocks)
        elif how == "on another thread":
            job = streams.carry(engine.pages.device, lambda: cache.store(request, engine.pages, engine.blocks))
            thread.submit(job).result()
    runtime.synchronize()
    with ordering:
        assert engine.load(cache, request) == len(request)


def test_a_load_waits_for_the_kernels_that_still_read_its_blocks(cache, engine, runtime, ordering):
    engine.store(cache, request := prompt(4 * CHUNK))
    engine.wipe()
    read = [torch.zeros_like(pool) for pool in engine.pools]
    runtime.synchronize()
    with runtime.stream(runtime.Stream()):
        runtime._sleep(LATE)
        for copy, pool in zip(read, engine.pools, strict=True):
            copy.copy_(pool)
        mask = cache.retrieve(request, engine.pages, engine.blocks)
    assert engine.check(request, mask) == len(request)  # before anything else has waited
    runtime.synchronize()
    with ordering:
        assert all((copy == UNTOUCHED).all() for copy in read)


def test_a_load_by_layer_runs_beside_the_forward_pass_and_a_dropped_one_stops_writing(open_cache, runtime):
    engine = Engine(model := dataclasses.replace(MODEL, layers=16, windows=None))
    engine.store(cache := open_cache(model), request := prompt(2 * CHUNK))
    busy, done = runtime.Stream(), torch.zeros(1, device=engine.device).add_(0)
    engine.load(cache, request), engine.wipe(), runtime.synchronize()  # a kernel's first launch waits for the device
    steps = cache.retrieve_layers(request, engine.pages, engine.blocks)
    for layer in range(6):
        with runtime.stream(busy):
            next(steps)
            runtime._sleep(LATE)
            for _ in range(100):
                done.add_(1)
        assert torch.equal(engine.read()[layer, :, : len(request)], true_kv(request, model)[layer])
    assert done.item() < 100  # no step has waited for even the first layer's kernels
    steps.close()
    engine.wipe(), runtime.synchronize()
    assert (engine.read() == UNTOUCHED).all() and not cache.stats()["leases"]


@pytest.mark.many_copies
def test_a_daemon_that_is_killed_under_copies_costs_no_wrong_byte(open_cache, start_daemon):
    daemon, stop = start_daemon(), threading.Event()
    cache = open_cache(address=daemon.address, staging=4 * ENTRY)

    def traffic(seed):
        engine = Engine(tokens=8 * CHUNK)
        while not stop.is_set():
            engine.store(cache, request := prompt(8 * CHUNK, seed := seed + 2))
            loads.append(engine.load(cache, request))

    with ThreadPoolExecutor(2) as pool:
        loads = []
        threads = [pool.submit(traffic, seed) for seed in range(2)]
        try:
            for _ in range(3):
                daemon.stop(), daemon.start(), loads.clear()
                wait_until(lambda: 8 * CHUNK in loads or any(thread.done() for thread in threads))
        finally:
            stop.set()
    assert [thread.result() for thread in threads] == [None, None] and "error" not in cache.stats()["faults"]


@pytest.mark.parametrize("waits", [True, False], ids=["ordered", "control"])
def test_a_stream_that_waits_for_a_queued_store_may_overwrite_its_pages(cache, engine, runtime, path, waits):
    engine.store(cache, prompt(CHUNK, seed=9))  # loads the kernels
    wait_until(lambda: cache.stats()["page_locked_bytes"])
    engine.compute(request := prompt(4 * CHUNK))
    runtime.synchronize()
    with runtime.stream(runtime.Stream()):
        runtime._sleep(LATE)
        pending = cache.queue_store(request, engine.pages, engine.blocks)
    with runtime.stream(runtime.Stream()):
        for event in pending.events if waits else []:
            runtime.current_stream().wait_event(event)
        engine.wipe(shuffle=False)
        streams.settle(engine.pages.device)
    assert hit(cache, request) == 0
    pending.finish(commit=True)
    with contextlib.nullcontext() if waits else pytest.raises(AssertionError):
        assert engine.load(cache, request) == len(request)


def test_a_queued_store_that_is_not_committed_leaves_nothing(cache, engine):
    engine.compute(request := prompt(2 * CHUNK))
    cache.queue_store(request, engine.pages, engine.blocks).finish(commit=False)
    assert hit(cache, request) == 0
    assert [cache.stats()[name] for name in ("leases", "memory_bytes", "faults")] == [0, 0, {}]


def test_a_queued_store_that_is_dropped_ends_before_its_slots_are_freed(cache, engine, monkeypatch):
    engine.compute(request := prompt(2 * CHUNK))
    pending = cache.queue_store(request, engine.pages, engine.blocks)
    leases_at_wait = []
    wait = QueuedCopy.wait

    def note_and_wait(queued):
        leases_at_wait.append(cache.stats()["leases"])
        wait(queued)

    monkeypatch.setattr(QueuedCopy, "wait", note_and_wait)
    del pending
    assert leases_at_wait == [1]
    assert (hit(cache, request), cache.stats()["leases"]) == (0, 0)


def test_a_device_given_by_name_is_the_one_that_the_pages_use(cache, engine):
    cache.prepare_device(Engine.device)
    prepared = staging_of(cache)
    assert engine.store(cache, prompt(CHUNK)) == CHUNK
    assert staging_of(cache) is prepared
    assert not cache.faults


def test_staging_stays_within_its_setting_and_caches_share_it(open_cache, engine, path):
    caches = [open_cache(staging=8 * ENTRY) for _ in range(2)]
    for cache in caches:
        assert engine.store(cache, prompt(5 * CHUNK)) == engine.load(cache, prompt(5 * CHUNK)) == 5 * CHUNK
    (staging,) = set(map(staging_of, caches))
    assert sum(len(lane.buffer) for lane in staging._loads.lanes + staging._stores.lanes) == 8 * ENTRY


def test_a_kernel_that_fails_its_self_test_is_not_used(cache, engine, monkeypatch, caplog):
    launch = driver.CallList.launch

    def launch_too_few(calls, stream, kernel, grid, arguments):
        launch(calls, stream, kernel, (grid[0] - 1, grid[1]), arguments)

    monkeypatch.setattr("kvloom.client.copy.gpu.staging._stagings", {})
    monkeypatch.setattr(driver.CallList, "launch", launch_too_few)
    assert engine.store(cache, prompt(CHUNK)) == engine.load(cache, prompt(CHUNK)) == CHUNK
    assert "self-test gave wrong bytes" in caplog.text


def test_a_call_that_the_driver_refuses_is_a_counted_miss(cache, engine, monkeypatch):
    engine.store(cache, prompt(CHUNK))
    copy = driver.CallList.copy

    def copy_from_nowhere(calls, stream, runs, chosen, **how):
        runs.table[1] = 0
        copy(calls, stream, runs, chosen, **how)

    with monkeypatch.context() as patch:
        patch.setattr(driver.CallList, "copy", copy_from_nowhere)
        assert engine.store(cache, prompt(CHUNK, seed=1)) == engine.load(cache, prompt(CHUNK)) == 0
    assert cache.stats()["faults"]["error"] == 2
    assert (hit(cache, prompt(CHUNK, seed=1)), engine.load(cache, prompt(CHUNK))) == (0, CHUNK)
