"""The GPU's path. Without `--device cuda`, it runs on CPU tensors under streams that delay and reorder their work."""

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
from kvloom.client.copy.gpu.driver import CallList
from kvloom.client.copy.gpu.staging import QueuedCopy, Staging
from kvloom.client.copy.gpu.triton_copy import RUN_DEVICE, TritonCopy

from support import BLOCK, CHUNK, ENTRY, MODEL, UNTOUCHED, Engine, hit, prompt, true_kv, wait_until

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("runtime")]
DELAY_CYCLES = 10**9  # keeps a real GPU's stream busy for about a second
INTEGER_TYPES = {1: torch.uint8, 2: torch.int16, 8: torch.int64}  # by their size


def forget_stagings(monkeypatch):
    """Make the next copy open a new `Staging`, which chooses its backend anew."""
    monkeypatch.setattr("kvloom.client.copy.gpu.staging._stagings", {})


@pytest.fixture(params=["triton", "torch"])
def backend(request, runtime, monkeypatch, open_cache):
    """Each way to queue a copy."""

    def fail_to_import(*_):
        raise ModuleNotFoundError("No module named 'triton'")

    if request.param == "torch":
        monkeypatch.setattr(TritonCopy, "__init__", fail_to_import)
    forget_stagings(monkeypatch)
    return request.param


def staging_of(cache):
    (staging,) = cache.client.copier._stagings.values()
    return staging


@pytest.mark.parametrize("staging", [4096, 4 * ENTRY // 2, 4 * 2 * ENTRY], ids=["too small", "a layer", "two chunks"])
@pytest.mark.parametrize(("stored_as", "loaded_as"), list(itertools.pairwise([*LAYOUTS, "token-major"])))
def test_what_one_layout_stores_another_loads(open_cache, backend, stored_as, loaded_as, staging):
    cache = open_cache(staging=staging, tail=True)
    request = prompt(4 * CHUNK + 16)
    assert Engine(layout=stored_as).store(cache, request) == len(request)
    assert Engine(layout=loaded_as).load(cache, request, skip=5, limit=len(request) - 3) == len(request) - 8
    assert staging_of(cache).uses_triton == (backend == "triton")


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float8_e4m3fn, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("order", list(itertools.permutations(range(5)))[::7])
def test_any_order_of_axes_and_any_type_gives_the_bytes_that_a_cpu_reads(
    open_cache, backend, monkeypatch, order, dtype
):
    """MLA's pages, with the layers' axis anywhere, and rows that are no whole number of words."""
    head_dim = 3 + order[0]
    cache = open_cache(kvloom.Model("odd", layers=3, kv_heads=2, head_dim=head_dim, dtype=dtype))
    request = prompt(2 * CHUNK)
    shape = (3, len(request) // BLOCK, BLOCK, 2, head_dim)
    generator = torch.Generator().manual_seed(0)
    kv = torch.randint(100, shape, generator=generator, dtype=INTEGER_TYPES[dtype.itemsize])
    inverse_order = torch.tensor(order).argsort().tolist()
    pool = kv.permute(order).contiguous().to(Engine.device).permute(inverse_order)

    assert cache.store(request, kvloom.Pages(pool.view(dtype)), range(8)) == len(request)
    pool.zero_()
    assert cache.retrieve(request, kvloom.Pages(pool.view(dtype)), range(8)).all()
    assert torch.equal(pool.cpu(), kv)

    monkeypatch.delitem(streams.RUNTIMES, "cpu", raising=False)
    cpu_pool = torch.zeros_like(kv)
    cache.retrieve(request, kvloom.Pages(cpu_pool.view(dtype)), range(8))
    assert torch.equal(cpu_pool, kv)


def test_under_torchs_deterministic_mode_a_load_writes_only_its_own_blocks(open_cache, backend, runtime, cleanup):
    cache = open_cache(staging=8 * ENTRY, tail=True)
    engine = Engine(layout="head-major")
    request = prompt(7 * CHUNK + 16)
    engine.store(cache, request)
    cleanup.callback(torch.use_deterministic_algorithms, False)
    torch.use_deterministic_algorithms(True)
    assert engine.load(cache, request, skip=5, limit=len(request) - 3) == len(request) - 8
    assert "index_put_" not in getattr(runtime, "launches", ())


def test_layers_in_allocations_of_their_own_and_of_two_kinds(open_cache, backend):
    model = dataclasses.replace(MODEL, windows=[None, 40, None])
    cache = open_cache(model)
    engine = Engine(model)
    engine.pools = [view.clone() for views in engine.pages.sides for view in views]
    engine.pages = kvloom.Pages(engine.pools[:3], engine.pools[3:])
    assert engine.store(cache, prompt(100)) == engine.load(cache, prompt(100)) == 96


@pytest.fixture(params=[True, False], ids=["ordered", "control"])
def race_outcome(request, monkeypatch, runtime, backend, cache, engine):
    """A context for a race's last assertion. In the control, copies wait for nothing, so that assertion must fail."""
    warm_up = prompt(CHUNK, seed=9)  # loads the kernels
    engine.store(cache, warm_up)
    engine.load(cache, warm_up)
    if request.param:
        return contextlib.nullcontext()

    queue = Staging.queue
    past_event = streams.record_event(engine.pages.device)
    monkeypatch.setattr(Staging, "queue", lambda staging, plan, layers, _: queue(staging, plan, layers, past_event))
    return pytest.raises(AssertionError)


@pytest.mark.parametrize("mode", ["at once", "by layer", "on another thread"])
def test_a_store_waits_for_the_kernels_that_compute_its_kv(cache, engine, runtime, race_outcome, mode):
    request = prompt(4 * CHUNK)
    engine.compute(request)
    computed = [pool.clone() for pool in engine.pools]
    engine.wipe(shuffle=False)
    runtime.synchronize()

    steps = cache.store_layers(request, engine.pages, engine.blocks)
    with runtime.stream(runtime.Stream()), ThreadPoolExecutor(1) as thread:
        for pool, kv in zip(engine.pools, computed, strict=True):
            runtime._sleep(DELAY_CYCLES // 3)
            pool.copy_(kv)
            if mode == "by layer":
                next(steps)
        if mode == "at once":
            cache.store(request, engine.pages, engine.blocks)
        elif mode == "on another thread":
            job = streams.wrap_for_other_thread(
                engine.pages.device, lambda: cache.store(request, engine.pages, engine.blocks)
            )
            thread.submit(job).result()
    runtime.synchronize()
    with race_outcome:
        assert engine.load(cache, request) == len(request)


def test_a_load_waits_for_the_kernels_that_still_read_its_blocks(cache, engine, runtime, race_outcome):
    request = prompt(4 * CHUNK)
    engine.store(cache, request)
    engine.wipe()
    snapshots = [torch.zeros_like(pool) for pool in engine.pools]
    runtime.synchronize()

    with runtime.stream(runtime.Stream()):
        runtime._sleep(DELAY_CYCLES)
        for snapshot, pool in zip(snapshots, engine.pools, strict=True):
            snapshot.copy_(pool)
        mask = cache.retrieve(request, engine.pages, engine.blocks)
    assert engine.check(request, mask) == len(request)  # before anything else has waited
    runtime.synchronize()
    with race_outcome:
        assert all((snapshot == UNTOUCHED).all() for snapshot in snapshots)


def test_a_load_by_layer_runs_beside_the_forward_pass_and_a_dropped_one_stops_writing(open_cache, runtime):
    model = dataclasses.replace(MODEL, layers=16, windows=None)
    cache = open_cache(model)
    engine = Engine(model)
    request = prompt(2 * CHUNK)
    engine.store(cache, request)
    forward_stream = runtime.Stream()
    # A kernel's first launch waits for the device, so both the counter's and the load's are launched beforehand.
    kernels_done = torch.zeros(1, device=engine.device).add_(0)
    engine.load(cache, request)
    engine.wipe()
    runtime.synchronize()

    steps = cache.retrieve_layers(request, engine.pages, engine.blocks)
    for layer in range(6):
        with runtime.stream(forward_stream):
            next(steps)
            runtime._sleep(DELAY_CYCLES)
            for _ in range(100):
                kernels_done.add_(1)
        assert torch.equal(engine.read()[layer, :, : len(request)], true_kv(request, model)[layer])
    assert kernels_done.item() < 100  # no step has waited for even the first layer's kernels

    steps.close()
    engine.wipe()
    runtime.synchronize()
    assert (engine.read() == UNTOUCHED).all()
    assert not cache.stats()["leases"]


@pytest.mark.many_copies
def test_a_daemon_that_is_killed_under_copies_costs_no_wrong_byte(open_cache, start_daemon):
    daemon = start_daemon()
    cache = open_cache(address=daemon.address, staging=4 * ENTRY)
    stop = threading.Event()
    loaded_tokens = []

    def store_and_load(first_seed):
        engine = Engine(tokens=8 * CHUNK)
        seeds = itertools.count(first_seed, 2)
        while not stop.is_set():
            request = prompt(8 * CHUNK, next(seeds))
            engine.store(cache, request)
            loaded_tokens.append(engine.load(cache, request))

    with ThreadPoolExecutor(2) as pool:
        workers = [pool.submit(store_and_load, first_seed) for first_seed in range(2)]
        try:
            for _ in range(3):
                daemon.stop()
                daemon.start()
                loaded_tokens.clear()
                wait_until(lambda: 8 * CHUNK in loaded_tokens or any(worker.done() for worker in workers))
        finally:
            stop.set()
    assert [worker.result() for worker in workers] == [None, None]
    assert "error" not in cache.stats()["faults"]


@pytest.mark.parametrize("waits", [True, False], ids=["ordered", "control"])
def test_a_stream_that_waits_for_a_queued_store_may_overwrite_its_pages(cache, engine, runtime, backend, waits):
    engine.store(cache, prompt(CHUNK, seed=9))  # loads the kernels
    wait_until(lambda: cache.stats()["page_locked_bytes"])
    request = prompt(4 * CHUNK)
    engine.compute(request)
    runtime.synchronize()

    with runtime.stream(runtime.Stream()):
        runtime._sleep(DELAY_CYCLES)
        pending = cache.queue_store(request, engine.pages, engine.blocks)
    with runtime.stream(runtime.Stream()):
        if waits:
            for event in pending.events:
                runtime.current_stream().wait_event(event)
        engine.wipe(shuffle=False)
        streams.wait_for_current_stream(engine.pages.device)
    assert hit(cache, request) == 0
    pending.finish(commit=True)
    with contextlib.nullcontext() if waits else pytest.raises(AssertionError):
        assert engine.load(cache, request) == len(request)


def test_a_queued_store_that_is_not_committed_leaves_nothing(cache, engine):
    request = prompt(2 * CHUNK)
    engine.compute(request)
    cache.queue_store(request, engine.pages, engine.blocks).finish(commit=False)
    assert hit(cache, request) == 0
    stats = cache.stats()
    assert (stats["leases"], stats["memory_bytes"], stats["faults"]) == (0, 0, {})


def test_a_queued_store_that_is_dropped_ends_before_its_slots_are_freed(cache, engine, monkeypatch):
    request = prompt(2 * CHUNK)
    engine.compute(request)
    pending = cache.queue_store(request, engine.pages, engine.blocks)
    leases_at_wait = []
    wait = QueuedCopy.wait

    def record_leases_and_wait(queued):
        leases_at_wait.append(cache.stats()["leases"])
        wait(queued)

    monkeypatch.setattr(QueuedCopy, "wait", record_leases_and_wait)
    del pending
    assert leases_at_wait == [1]
    assert hit(cache, request) == 0
    assert cache.stats()["leases"] == 0


def test_a_device_given_by_name_is_the_one_that_the_pages_use(cache, engine):
    cache.prepare_device(Engine.device)
    prepared = staging_of(cache)
    assert engine.store(cache, prompt(CHUNK)) == CHUNK
    assert staging_of(cache) is prepared
    assert not cache.faults


def test_staging_stays_within_its_setting_and_caches_share_it(open_cache, engine, backend):
    caches = [open_cache(staging=8 * ENTRY) for _ in range(2)]
    for cache in caches:
        assert engine.store(cache, prompt(5 * CHUNK)) == engine.load(cache, prompt(5 * CHUNK)) == 5 * CHUNK
    (staging,) = set(map(staging_of, caches))
    lanes = staging._load_lanes.lanes + staging._store_lanes.lanes
    assert sum(len(lane.buffer) for lane in lanes) == 8 * ENTRY


def test_a_kernel_that_fails_its_self_test_is_not_used(cache, engine, monkeypatch, caplog):
    launch = CallList.launch

    def launch_too_few_programs(calls, stream, kernel, grid, arguments):
        launch(calls, stream, kernel, (grid[0] - 1, grid[1]), arguments)

    forget_stagings(monkeypatch)
    monkeypatch.setattr(CallList, "launch", launch_too_few_programs)
    assert engine.store(cache, prompt(CHUNK)) == engine.load(cache, prompt(CHUNK)) == CHUNK
    assert "self-test gave wrong bytes" in caplog.text


def test_a_call_that_the_driver_refuses_is_a_counted_miss(cache, engine, monkeypatch):
    stored = prompt(CHUNK)
    not_stored = prompt(CHUNK, seed=1)
    engine.store(cache, stored)
    copy = CallList.copy

    def copy_with_null_addresses(calls, stream, runs, indices, **options):
        runs.table[RUN_DEVICE] = 0
        copy(calls, stream, runs, indices, **options)

    with monkeypatch.context() as patch:
        patch.setattr(CallList, "copy", copy_with_null_addresses)
        assert engine.store(cache, not_stored) == 0
        assert engine.load(cache, stored) == 0
    assert cache.stats()["faults"]["error"] == 2
    assert hit(cache, not_stored) == 0
    assert engine.load(cache, stored) == CHUNK
