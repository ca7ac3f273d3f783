"""Checks of copies between the arena and vLLM's layouts: their start, their cost to the host, and their speed."""

import contextlib
import functools
import statistics
import time
from collections import defaultdict
from unittest import mock

import torch

from kvloom.cli.bench.harness import expect, timed
from kvloom.client.copy import streams
from kvloom.client.copy.copier import Copier
from kvloom.client.copy.gpu.driver import CallList
from kvloom.client.copy.gpu.page_lock import PAGE_TABLE_FRACTION
from kvloom.client.copy.plan import CopyPlan
from kvloom.engines.vllm.startup.gpu_memory import COPIER_CONTEXT_BYTES

from gpu_check.pools import LAYOUTS, SMALL_LAYOUTS, Pool
from gpu_check.rig import busy_python_thread

GIB = 1 << 30
MIB = 1 << 20


def layouts_for(rig):
    return LAYOUTS if rig.full_size else SMALL_LAYOUTS


def make_pool(rig, cache, layout_name):
    layout = layouts_for(rig)[layout_name]
    layers, tensors = layout.build(rig.tokens, rig.device)
    pool = Pool(cache, layers, tensors, layout.ranks, rig.tokens)
    if rig.mode != "counting":
        pool.randomise()
    return pool


def free_gpu_bytes(rig):
    return torch.cuda.mem_get_info()[0] if rig.mode == "gpu" else 0


def check_start(rig):
    """Measure what `prepare` takes, and how the engine and a store fare while the arena is being page-locked."""
    counter = torch.zeros(1, device=rig.device).add_(1)
    rig.runtime.Stream()  # torch's first stream makes a pool of them, which vLLM has made before kvloom starts
    launch_seconds = []

    def time_launches():
        for _ in range(100):
            launch_seconds.append(timed(lambda: counter.add_(1).item()))

    with rig.open_client() as cache:
        pool = make_pool(rig, cache, "dense")
        free_at_first = free_gpu_bytes(rig)
        prepare_seconds = timed(pool.prepare)
        free_when_prepared = free_gpu_bytes(rig)
        page_lock_seconds = timed(rig.wait_until_locked, cache, time_launches)
        free_when_locked = free_gpu_bytes(rig)
        with rig.open_client() as new_cache:
            pool = make_pool(rig, new_cache, "dense")
            pool.prepare()
            early_store_seconds = timed(pool.store, pool.new_prompt())

    reserved_bytes = cache.settings.staging + rig.arena_bytes * PAGE_TABLE_FRACTION
    return {
        "ok": free_at_first - free_when_locked - reserved_bytes <= 32 * MIB,
        "target": "at most 32 MiB of GPU memory besides what is taken before vLLM sizes its KV cache",
        "gpu_mib": {
            "prepare": (free_at_first - free_when_prepared) / MIB,
            "page_tables": (free_when_prepared - free_when_locked) / MIB,
        },
        "prepare_s": prepare_seconds,
        "page_lock_s_per_gib": page_lock_seconds / rig.arena_bytes * GIB,
        "longest_launch_meanwhile_ms": 1e3 * max(launch_seconds),
        "store_meanwhile_gb_per_s": pool.size / early_store_seconds / 1e9,
    }


def measure_one_copy(copy, prompt):
    """Run a load or a store, and return its driver calls and CPU time as `measure_host_cost` names them."""
    cost = {"calls": 0, "copy_ms": 0.0, "cpu_ms": 0.0}
    run_calls = CallList.run

    def count_and_run(call_list):
        cost["calls"] += len(call_list)
        run_calls(call_list)

    def with_cpu_timer(figure, function):
        def timed_function(*arguments, **options):
            started = time.thread_time()
            result = function(*arguments, **options)
            cost[figure] += 1e3 * (time.thread_time() - started)
            return result

        return timed_function

    with (
        mock.patch.object(CallList, "run", count_and_run),
        mock.patch.object(CopyPlan, "for_chain", with_cpu_timer("copy_ms", CopyPlan.for_chain)),
        mock.patch.object(Copier, "run", with_cpu_timer("copy_ms", Copier.run)),
    ):
        with_cpu_timer("cpu_ms", copy)(prompt)
    expect("use of the Triton kernel", cost["calls"] > 0, True)
    return cost


def measure_host_cost(pool, repeats):
    """Return the driver calls and the CPU time for each GiB of a store and of a load.

    `copy_ms` is for planning and queueing the copy. `cpu_ms` is for the whole call of `Cache`, so it adds the keys, the
    checks of the arguments and the messages to the daemon.
    """
    costs = defaultdict(list)
    for _ in range(1 + repeats):
        prompt = pool.new_prompt()
        costs["store"].append(measure_one_copy(pool.store, prompt))
        costs["load"].append(measure_one_copy(pool.load, prompt))

    gibs = pool.size / GIB
    results = {}
    for direction, (_warm_up, *runs) in costs.items():
        results[direction] = {
            "calls": max(run["calls"] for run in runs) / gibs,
            "copy_ms": statistics.median(run["copy_ms"] for run in runs) / gibs,
            "cpu_ms": statistics.median(run["cpu_ms"] for run in runs) / gibs,
        }
    return results


def check_host_cost(rig):
    """Measure the driver calls and the CPU time of each layout's copies."""
    results = {name: measure_host_cost(make_pool(rig, rig.cache, name), rig.repeats) for name in layouts_for(rig)}
    costs = [cost for by_direction in results.values() for cost in by_direction.values()]
    is_met = all(cost["calls"] <= 32 and cost["cpu_ms"] <= 2 for cost in costs)
    return {"ok": rig.meets(is_met), "target": "32 calls and 2 ms of CPU for each GiB", **results}


@functools.lru_cache(1)
def plain_buffers(device, size):
    """Return a buffer on the device and a page-locked one on the host. A copy between them is the limit of speed."""
    on_device = torch.ones(size, dtype=torch.uint8, device=device)
    on_host = torch.ones(size, dtype=torch.uint8, pin_memory=on_device.is_cuda)
    return on_device, on_host


def measure_speed(rig, pool, background=contextlib.nullcontext):
    """Time stores and loads in turn with plain copies of their size, and compare the medians. It checks each load."""
    on_device, on_host = (buffer[: pool.size] for buffer in plain_buffers(rig.device, rig.arena_bytes // 3))
    expected_kv = pool.read()
    seconds = defaultdict(list)

    def time_copy(name, copy, argument):
        streams.wait_for_current_stream(rig.device)
        with background():
            seconds[name].append(timed(copy, argument))

    for _ in range(1 + rig.repeats):
        prompt = pool.new_prompt()
        time_copy("store", pool.store, prompt)
        pool.wipe()
        time_copy("load", pool.load, prompt)
        expect("load", all(map(torch.equal, pool.read(), expected_kv)), True)
        time_copy("plain store", on_host.copy_, on_device)
        time_copy("plain load", on_device.copy_, on_host)

    median = {name: statistics.median(runs[1:]) for name, runs in seconds.items()}  # the first is a warm-up
    return {
        "store": {"gb_per_s": pool.size / median["store"] / 1e9, "of_limit": median["plain store"] / median["store"]},
        "load": {"gb_per_s": pool.size / median["load"] / 1e9, "of_limit": median["plain load"] / median["load"]},
    }


def check_copies(rig):
    """Measure the speed of each layout's copies, alone and beside a thread that keeps the GIL busy."""
    results = {}
    for name in layouts_for(rig):
        pool = make_pool(rig, rig.cache, name)
        results[name] = measure_speed(rig, pool)
        results[f"{name}, beside a busy thread"] = measure_speed(rig, pool, busy_python_thread)
    worst = min(speed["of_limit"] for by_direction in results.values() for speed in by_direction.values())
    return {"ok": rig.meets(worst >= 0.95), "target": "0.95 of a pinned copy", **results}


def check_copy_process(rig):
    """Measure `transfer: server`. It has no target of speed, but must fit in the memory that vLLM leaves for it."""
    with rig.open_client(transfer="server") as cache, rig.open_client() as local_cache:
        pool = make_pool(rig, cache, "dense")
        free_at_first = free_gpu_bytes(rig)
        pool.prepare()
        context_bytes = free_at_first - free_gpu_bytes(rig) - cache.settings.staging

        # The copy process does not report its page-locking. That of this cache starts later, so it ends later.
        local_cache.prepare_device(rig.device)
        rig.wait_until_locked(local_cache)
        results = {
            "alone": measure_speed(rig, pool),
            "beside a busy thread": measure_speed(rig, pool, busy_python_thread),
        }
    return {"ok": context_bytes <= COPIER_CONTEXT_BYTES, "gpu_mib_besides_staging": context_bytes / MIB, **results}


CHECKS = {"start": check_start, "host_cost": check_host_cost, "copies": check_copies, "copier": check_copy_process}
