"""Copies between the arena and vLLM's layouts: their speed, their cost to the host, and the start."""

import contextlib
import functools
import statistics
import time
from unittest import mock

import numpy as np
import torch

from kvloom.cli.bench.harness import expect, timed
from kvloom.client.copy import streams
from kvloom.client.copy.copier import Copier
from kvloom.client.copy.gpu.driver import CallList
from kvloom.client.copy.gpu.page_lock import PAGE_TABLE_SHARE
from kvloom.client.copy.plan import CopyPlan
from kvloom.engines.vllm.gpu_memory import COPIER_CONTEXT_BYTES

from gpu_check.pools import LAYOUTS, SMALL_LAYOUTS, Pool
from gpu_check.rig import busy_python

GIB = 1 << 30
MIB = 1 << 20


def layouts(rig):
    return LAYOUTS if rig.full_size else SMALL_LAYOUTS


def make_pool(rig, cache, name):
    layout = layouts(rig)[name]
    pool = Pool(cache, *layout.build(rig.tokens, rig.device), layout.ranks, rig.tokens)
    if rig.mode != "counting":
        pool.randomise()
    return pool


def free_memory(rig):
    return torch.cuda.mem_get_info()[0] if rig.mode == "gpu" else 0


def start(rig):
    """What `prepare` takes, and how the engine and a copy fare while the arena is being page-locked."""
    counter = torch.zeros(1, device=rig.device).add_(1)
    launches = []

    def launch():
        launches.extend(timed(lambda: counter.add_(1).item()) for _ in range(100))

    with rig.join() as cache:
        pool = make_pool(rig, cache, "dense")
        free = free_memory(rig)
        prepare_seconds = timed(pool.prepare)
        prepared = free_memory(rig)
        lock_seconds = timed(rig.wait_until_locked, cache, launch)
        locked = free_memory(rig)
        with rig.join() as other:
            pool = make_pool(rig, other, "dense")
            pool.prepare()
            early_store = timed(pool.store, pool.new_prompt())
    unreserved = free - locked - cache.settings.staging - rig.memory * PAGE_TABLE_SHARE
    return {
        "ok": unreserved <= 32 * MIB,
        "target": "at most 32 MiB of GPU memory besides what is taken before vLLM sizes its KV cache",
        "gpu_mib": {"prepare": (free - prepared) / MIB, "page_tables": (prepared - locked) / MIB},
        "prepare_s": prepare_seconds,
        "page_lock_s_per_gib": lock_seconds / rig.memory * GIB,
        "longest_launch_meanwhile_ms": 1e3 * max(launches),
        "store_meanwhile_gb_per_s": pool.size / early_store / 1e9,
    }


def measure_host_cost(pool, repeats):
    """Return the driver calls and the CPU time for each GiB of a load and of a store.

    `copy_ms` is for planning and queueing the copy. `cpu_ms` is for the whole call of `Cache`, so it adds the keys, the
    checks of the arguments and the messages to the daemon.
    """
    calls = []
    copy_seconds = []
    run = CallList.run

    def count_and_run(call_list):
        calls.append(len(call_list))
        run(call_list)

    def with_timer(function):
        return lambda *arguments, **options: copy_seconds.append(cpu_time(function, *arguments, **options))

    runs = {"store": [], "load": []}
    with (
        mock.patch.object(CallList, "run", count_and_run),
        mock.patch.object(CopyPlan, "for_chain", with_timer(CopyPlan.for_chain)),
        mock.patch.object(Copier, "run", with_timer(Copier.run)),
    ):
        for _ in range(1 + repeats):
            prompt = pool.new_prompt()
            for way, copy in (("store", pool.store), ("load", pool.load)):
                calls.clear()
                copy_seconds.clear()
                seconds = cpu_time(copy, prompt)
                runs[way].append((sum(calls), 1e3 * sum(copy_seconds), 1e3 * seconds))
                expect("use of the Triton kernel", bool(calls), True)
    results = {}
    for way, figures in runs.items():
        counts, copy_ms, cpu_ms = np.array(figures[1:]).T / (pool.size / GIB)
        results[way] = {"calls": max(counts), "copy_ms": np.median(copy_ms), "cpu_ms": np.median(cpu_ms)}
    return results


def cpu_time(function, *arguments, **options):
    started = time.thread_time()
    function(*arguments, **options)
    return time.thread_time() - started


def host_cost(rig):
    results = {name: measure_host_cost(make_pool(rig, rig.cache, name), rig.repeats) for name in layouts(rig)}
    met = all(way["calls"] <= 32 and way["cpu_ms"] <= 2 for result in results.values() for way in result.values())
    return {"ok": rig.meets(met), "target": "32 calls and 2 ms of CPU for each GiB", **results}


@functools.lru_cache(1)
def plain_buffers(device, size):
    on_device = torch.ones(size, dtype=torch.uint8, device=device)
    return on_device, torch.ones(size, dtype=torch.uint8, pin_memory=on_device.is_cuda)


def measure_speed(rig, pool, beside=contextlib.nullcontext):
    """Median against median, in turn with one copy of as many bytes to or from pinned memory. Checks every load."""
    on_device, on_host = (buffer[: pool.size] for buffer in plain_buffers(rig.device, rig.memory // 3))
    true = pool.read()

    def seconds(work, *arguments):
        streams.settle(rig.device)
        with beside():
            return timed(work, *arguments)

    runs = []
    for _ in range(1 + rig.repeats):
        prompt = pool.new_prompt()
        store = seconds(pool.store, prompt)
        pool.wipe()
        load = seconds(pool.load, prompt)
        expect("load", all(map(torch.equal, pool.read(), true)), True)
        runs.append((store, seconds(on_host.copy_, on_device), load, seconds(on_device.copy_, on_host)))
    store, store_limit, load, load_limit = map(statistics.median, zip(*runs[1:], strict=True))
    return {
        "store": {"gb_per_s": pool.size / store / 1e9, "of_limit": store_limit / store},
        "load": {"gb_per_s": pool.size / load / 1e9, "of_limit": load_limit / load},
    }


def copies(rig):
    results = {}
    for name in layouts(rig):
        pool = make_pool(rig, rig.cache, name)
        results[name] = measure_speed(rig, pool)
        results[f"{name}, beside a busy thread"] = measure_speed(rig, pool, busy_python)
    worst = min(way["of_limit"] for result in results.values() for way in result.values())
    return {"ok": rig.meets(worst >= 0.95), "target": "0.95 of a pinned copy", **results}


def copier(rig):
    """`transfer: server`. It has no target of speed, but must fit in the memory that vLLM is made to leave it."""
    with rig.join(transfer="server") as cache, rig.join() as clock:
        pool = make_pool(rig, cache, "dense")
        free = free_memory(rig)
        pool.prepare()
        context = free - free_memory(rig) - cache.settings.staging
        clock.prepare_device(rig.device)
        rig.wait_until_locked(clock)  # it starts later than the copier's own locking, so it ends later
        results = {"alone": measure_speed(rig, pool), "beside a busy thread": measure_speed(rig, pool, busy_python)}
    return {"ok": context <= COPIER_CONTEXT_BYTES, "gpu_mib_besides_staging": context / MIB, **results}


CHECKS = {"start": start, "host_cost": host_cost, "copies": copies, "copier": copier}
