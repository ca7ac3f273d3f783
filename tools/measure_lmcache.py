#!/usr/bin/env python3
"""LMCache's side of `kvloom bench`, `bench clients` and `bench fleet`: the same work, through its vLLM adapters.

Run it with the Python of a vLLM 0.32.0 environment that has LMCache. It prints JSON, with the best of the repeats.
"""

import argparse
import contextlib
import itertools
import json
import os
import statistics
import sys
import tempfile
import time
import urllib.request
from collections import defaultdict
from pathlib import Path

from compare_vllm import ENVIRONMENT, free_port, start

from kvloom.cli.bench.clients import LAYOUT, LOOKUPS, Crowd
from kvloom.cli.bench.core import BLOCK_SIZE, KEY_TOKENS, MODEL, TOKEN_BYTES, Engine
from kvloom.cli.bench.harness import expect, random_tokens, timed, wait_for
from kvloom.cli.bench.valkey import own_server
from kvloom.client.pages import Pages
from kvloom.core.keys import DEFAULT_CHUNK_SIZE

MODES = {
    "lmcache_driven": "",
    "engine_driven": f"--supported-transfer-mode engine_driven --no-l1-use-lazy --shm-name peer{os.getpid()}",
}
SHORT_POLL, LONG_POLL = 0.00005, 0.001  # seconds; during a copy, a short one would take a core from it


class Client(Engine):
    def __init__(self, port: int, tokens: int, mode: str) -> None:
        import zmq
        from lmcache.integration.vllm import vllm_multi_process_adapter as adapters
        from lmcache.v1.multiprocess.token_codec import pack_token_ids

        super().__init__(tokens, LAYOUT)
        self._tokens, self._pack, self._operation = tokens, pack_token_ids, adapters.LoadStoreOp
        self._names = (f"{os.getpid()}-{number}" for number in itertools.count())
        options = {
            "context": zmq.Context.instance(),
            "model_name": MODEL.fingerprint,
            "vllm_block_size": BLOCK_SIZE,
            "parallel_strategy": adapters.ParallelStrategy(False, 1, 0, 1, 1, 1),
            "extra_config": {"lmcache.mp.mp_transfer_mode": mode},
        }
        self.scheduler = adapters.LMCacheMPSchedulerAdapter([url := f"tcp://127.0.0.1:{port}"], **options)
        self.worker = adapters.LMCacheMPWorkerAdapter(url, **options)
        # Registering may move each tensor to shared memory, so the views are taken again after it.
        self._pools = [pool.view(2, -1, BLOCK_SIZE, MODEL.kv_heads, MODEL.head_dim).clone() for pool in self._pools]
        layers = {f"layer.{number}": pool for number, pool in enumerate(self._pools)}
        self.worker.register_kv_caches(layers, layout_hints={"kv_layout": "NHD"})
        self.pages = Pages(*zip(*self._pools, strict=True))

    def do(self, step: str, tokens: list[int]) -> list[float]:
        if step in ("wipe", "check"):
            getattr(self, step)()
            return []
        return [self._request(step, tokens) for _ in range(LOOKUPS if step == "look" else 1)]

    def _request(self, step: str, tokens: list[int]) -> float:
        started, name, text = time.perf_counter(), next(self._names), self._pack(tokens)
        if step != "store":
            self.scheduler.maybe_submit_lookup_request(name, text)
            while (hit := self.scheduler.check_lookup_result(name)) is None:
                time.sleep(SHORT_POLL if step == "look" else LONG_POLL)
            expect("lookup", hit, self._tokens)
        if step != "look":
            submit = self.worker.submit_store_request if step == "store" else self.worker.submit_retrieve_request
            submit(name, self._operation(text, [self.blocks], 0, self._tokens), self.worker.create_recorded_event())
            while not any(self.worker.get_finished({name} if step == "store" else set())):
                time.sleep(LONG_POLL)
        seconds = time.perf_counter() - started
        if step == "look":
            self.scheduler.free_lookup_locks(text, 0, self._tokens, name)
        self.scheduler.end_session(name)
        self.scheduler.cleanup_lookup_result(name)
        time.sleep(0.003 * (step == "look"))  # as `kvloom bench` rests
        return seconds


def work(port: int, tokens: int, mode: str) -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # LMCache logs to it
    client = Client(port, tokens, mode)
    for step, seed in map(str.split, sys.stdin):
        print(json.dumps(client.do(step, random_tokens(tokens, int(seed)))), file=answers, flush=True)
    client.worker.shutdown()
    client.scheduler.shutdown()


class Disk:
    def __init__(self, stack: contextlib.ExitStack) -> None:
        self._folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self.adapter = {"type": "fs_native", "base_path": str(self._folder)}

    def chunks(self) -> int:
        return len(list(self._folder.rglob("*.data")))

    def empty(self) -> None:
        for path in list(self._folder.rglob("*.data")):
            path.unlink()


class Redis:
    def __init__(self, stack: contextlib.ExitStack) -> None:
        import redis

        host, port = stack.enter_context(own_server()).hosts[0]
        self.adapter = {"type": "resp", "host": host, "port": port}
        server = stack.enter_context(redis.Redis(host, port))
        self.chunks, self.empty = server.dbsize, server.flushall


TIERS = {"memory": lambda _: None, "disk": Disk, "redis": Redis}


def time_keys() -> float:
    from lmcache.v1.multiprocess.token_codec import pack_token_ids
    from lmcache.v1.multiprocess.token_hasher import TokenHasher

    hasher, tokens = TokenHasher(DEFAULT_CHUNK_SIZE), random_tokens(KEY_TOKENS, 0)
    return min(timed(lambda: hasher.compute_packed_chunk_hashes(pack_token_ids(tokens))) for _ in range(50))


def measure(given: argparse.Namespace) -> dict[str, float]:
    size, seconds = given.clients * given.tokens * TOKEN_BYTES, defaultdict[str, list[float]](list)
    with contextlib.ExitStack() as stack:
        lower = TIERS[given.tier](stack)
        # It evicts in the background and drops a store that finds no room, so it gets room for every repeat.
        room = 1.3 * size * (1 if lower else given.held + given.repeats) / 2**30
        flags = f"--l1-size-gb {room} --eviction-policy LRU {MODES[given.mode]}"
        flags += f" --http-host 127.0.0.1 --http-port {(http := free_port())}"
        port = start(stack, f"lmcache server {flags}", *(["--l2-adapter", json.dumps(lower.adapter)] if lower else []))
        command = [sys.executable, __file__, f"--tokens={given.tokens}", f"--mode={given.mode}", f"--join={port}"]
        step = Crowd(stack, command, given.clients).step

        def empty_ram() -> None:
            time.sleep(0.5)  # its locks end in the background
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            opener.open(f"http://127.0.0.1:{http}/cache/clear", b"").close()

        for prompt in range(given.held + given.repeats):
            started, _ = time.perf_counter(), step("store", prompt)
            if lower:
                wait_for(lambda: lower.chunks() >= size // TOKEN_BYTES // DEFAULT_CHUNK_SIZE)
            if prompt >= given.held:
                seconds["store"].append(time.perf_counter() - started)
                step("wipe")
                if lower:
                    empty_ram()
                seconds["load"].append(step("load", prompt)[0])
                step("check")
            if lower:
                empty_ram()
                lower.empty()
        lookups = [] if lower else sorted(step("look", prompt)[1])
    figures = {f"{name}_gb_per_s": size / min(times) / 1e9 for name, times in seconds.items()}
    if lookups:
        figures |= {"lookup_ms": 1e3 * statistics.median(lookups), "keys_32k_ms": 1e3 * time_keys()}
        figures["lookup_p99_ms"] = 1e3 * lookups[len(lookups) * 99 // 100]
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tier", choices=TIERS, default="memory")
    parser.add_argument("--mode", choices=MODES, default="lmcache_driven")
    for name, default in {"clients": 1, "tokens": 8192, "held": 1, "repeats": 4}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--join", type=int, help=argparse.SUPPRESS)
    given = parser.parse_args()
    os.environ.update(ENVIRONMENT)
    if given.join:
        work(given.join, given.tokens, given.mode)
    else:
        figures = measure(given)
        print(json.dumps({name: round(figure, 2) for name, figure in figures.items()}))


if __name__ == "__main__":
    main()
