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

from kvloom.cli.bench.clients import LOOKUPS_PER_CLIENT, ClientGroup
from kvloom.cli.bench.copies import HASHING_REPEATS, HASHING_TOKENS
from kvloom.cli.bench.fake_engine import BLOCK_SIZE, KV_BYTES_PER_TOKEN, MODEL, PAUSE_AFTER_LOOKUP_SECONDS, FakeEngine
from kvloom.cli.bench.fleet import private_redis
from kvloom.cli.bench.harness import expect, p99, random_tokens, timed, wait_for
from kvloom.client.pages import Pages
from kvloom.core.keys import DEFAULT_CHUNK_SIZE

SERVER_FLAGS_BY_MODE = {
    "lmcache_driven": "",
    "engine_driven": f"--supported-transfer-mode engine_driven --no-l1-use-lazy --shm-name peer{os.getpid()}",
}
LOOKUP_POLL_SECONDS = 0.00005
COPY_POLL_SECONDS = 0.001  # polling any faster would take a core from the copy
UNLOCK_SECONDS = 0.5  # LMCache releases its locks in the background


class LMCacheEngine(FakeEngine):
    """The benchmarks' fake engine, which loads and stores through LMCache."""

    def __init__(self, port: int, num_tokens: int, mode: str) -> None:
        import zmq
        from lmcache.integration.vllm import vllm_multi_process_adapter as adapters
        from lmcache.v1.multiprocess.token_codec import pack_token_ids

        super().__init__(num_tokens)
        self._num_tokens = num_tokens
        self._pack_token_ids = pack_token_ids
        self._make_operation = adapters.LoadStoreOp
        self._request_ids = (f"{os.getpid()}-{number}" for number in itertools.count())
        url = f"tcp://127.0.0.1:{port}"
        options = {
            "context": zmq.Context.instance(),
            "model_name": MODEL.fingerprint,
            "vllm_block_size": BLOCK_SIZE,
            "parallel_strategy": adapters.ParallelStrategy(False, 1, 0, 1, 1, 1),
            "extra_config": {"lmcache.mp.mp_transfer_mode": mode},
        }
        self._scheduler = adapters.LMCacheMPSchedulerAdapter([url], **options)
        self._worker = adapters.LMCacheMPWorkerAdapter(url, **options)

        layer_shape = (2, -1, BLOCK_SIZE, MODEL.kv_heads, MODEL.head_dim)
        self._layer_tensors = [tensor.view(layer_shape).clone() for tensor in self._layer_tensors]
        kv_caches = {f"layer.{index}": tensor for index, tensor in enumerate(self._layer_tensors)}
        self._worker.register_kv_caches(kv_caches, layout_hints={"kv_layout": "NHD"})
        # Registering may move each tensor to shared memory, so the views are taken after it.
        keys, values = zip(*self._layer_tensors, strict=True)
        self.pages = Pages(keys, values)

    def run_step(self, step: str, tokens: list[int]) -> list[float]:
        """Run a step of a `ClientGroup`, and return the seconds of each lookup that it timed."""
        match step:
            case "store":
                self._store(tokens)
            case "wipe":
                self.wipe()
            case "load":
                self._load(tokens)
            case "verify":
                self.verify()
            case "lookup":
                return [self._time_lookup(tokens) for _ in range(LOOKUPS_PER_CLIENT)]
        return []

    def close(self) -> None:
        self._worker.shutdown()
        self._scheduler.shutdown()

    def _store(self, tokens: list[int]) -> None:
        request_id = next(self._request_ids)
        self._copy(self._worker.submit_store_request, request_id, self._pack_token_ids(tokens), finished={request_id})
        self._end_request(request_id)

    def _load(self, tokens: list[int]) -> None:
        request_id = next(self._request_ids)
        packed_tokens = self._pack_token_ids(tokens)
        self._lookup(request_id, packed_tokens, COPY_POLL_SECONDS)
        self._copy(self._worker.submit_retrieve_request, request_id, packed_tokens, finished=set())
        self._end_request(request_id)

    def _time_lookup(self, tokens: list[int]) -> float:
        started = time.perf_counter()
        request_id = next(self._request_ids)
        packed_tokens = self._pack_token_ids(tokens)
        self._lookup(request_id, packed_tokens, LOOKUP_POLL_SECONDS)
        seconds = time.perf_counter() - started
        self._scheduler.free_lookup_locks(packed_tokens, 0, self._num_tokens, request_id)
        self._end_request(request_id)
        time.sleep(PAUSE_AFTER_LOOKUP_SECONDS)
        return seconds

    def _lookup(self, request_id: str, packed_tokens: bytes, poll_seconds: float) -> None:
        self._scheduler.maybe_submit_lookup_request(request_id, packed_tokens)
        while (num_hit_tokens := self._scheduler.check_lookup_result(request_id)) is None:
            time.sleep(poll_seconds)
        expect("lookup", num_hit_tokens, self._num_tokens)

    def _copy(self, submit, request_id: str, packed_tokens: bytes, *, finished: set[str]) -> None:
        """Submit a load or a store, and wait for it. `finished` has the requests that vLLM would report as finished."""
        operation = self._make_operation(packed_tokens, [self.blocks], 0, self._num_tokens)
        submit(request_id, operation, self._worker.create_recorded_event())
        while not any(self._worker.get_finished(set(finished))):
            time.sleep(COPY_POLL_SECONDS)

    def _end_request(self, request_id: str) -> None:
        self._scheduler.end_session(request_id)
        self._scheduler.cleanup_lookup_result(request_id)


class DiskL2:
    """LMCache's lower tier, in a temporary folder."""

    def __init__(self, stack: contextlib.ExitStack) -> None:
        self._folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self.adapter_config = {"type": "fs_native", "base_path": str(self._folder)}

    def count_chunks(self) -> int:
        return len(list(self._folder.rglob("*.data")))

    def clear(self) -> None:
        for path in list(self._folder.rglob("*.data")):
            path.unlink()


class RedisL2:
    """LMCache's lower tier, in a Redis server that this tool starts."""

    def __init__(self, stack: contextlib.ExitStack) -> None:
        import redis

        host, port = stack.enter_context(private_redis()).hosts[0]
        self.adapter_config = {"type": "resp", "host": host, "port": port}
        self._client = stack.enter_context(redis.Redis(host, port))

    def count_chunks(self) -> int:
        return self._client.dbsize()

    def clear(self) -> None:
        self._client.flushall()


L2_TIERS = {"disk": DiskL2, "redis": RedisL2}


class LMCacheServer:
    """An `lmcache server` on loopback, which runs until the stack closes."""

    def __init__(self, stack: contextlib.ExitStack, mode: str, kv_bytes: int, l2: DiskL2 | RedisL2 | None) -> None:
        self._http_port = free_port()
        # It evicts in the background and drops a store that finds no room, so it gets more than the KV needs.
        command = f"lmcache server --l1-size-gb {1.3 * kv_bytes / 2**30} --eviction-policy LRU"
        command += f" {SERVER_FLAGS_BY_MODE[mode]} --http-host 127.0.0.1 --http-port {self._http_port}"
        l2_flags = ["--l2-adapter", json.dumps(l2.adapter_config)] if l2 else []
        self.port = start(stack, command, *l2_flags)

    def clear_ram(self) -> None:
        time.sleep(UNLOCK_SECONDS)
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        opener.open(f"http://127.0.0.1:{self._http_port}/cache/clear", b"").close()


def measure(args: argparse.Namespace) -> dict[str, float]:
    """Time stores and loads. With no lower tier, time lookups and hashing too."""
    step_bytes = args.clients * args.tokens * KV_BYTES_PER_TOKEN
    step_chunks = args.clients * args.tokens // DEFAULT_CHUNK_SIZE
    num_prompts = args.held + args.repeats
    seconds = defaultdict(list)
    with contextlib.ExitStack() as stack:
        l2 = None if args.tier == "memory" else L2_TIERS[args.tier](stack)
        # With a lower tier, RAM is cleared after each prompt. Without one, it must have room for them all.
        server = LMCacheServer(stack, args.mode, step_bytes if l2 else num_prompts * step_bytes, l2)
        command = [sys.executable, __file__, f"--tokens={args.tokens}", f"--mode={args.mode}", f"--join={server.port}"]
        clients = ClientGroup(stack, command, args.clients)

        for prompt_index in range(num_prompts):
            started = time.perf_counter()
            clients.run_step("store", prompt_index)
            if l2:
                wait_for(lambda: l2.count_chunks() >= step_chunks)
            if prompt_index >= args.held:
                seconds["store"].append(time.perf_counter() - started)
                clients.run_step("wipe")
                if l2:
                    server.clear_ram()
                seconds["load"].append(clients.run_step("load", prompt_index).seconds)
                clients.run_step("verify")
            if l2:
                server.clear_ram()
                l2.clear()
        lookup_seconds = [] if l2 else clients.run_step("lookup", prompt_index).call_seconds

    results = {f"{step}_gb_per_s": step_bytes / min(runs) / 1e9 for step, runs in seconds.items()}
    if lookup_seconds:
        results["lookup_ms"] = 1e3 * statistics.median(lookup_seconds)
        results["keys_32k_ms"] = 1e3 * time_hashing()
        results["lookup_p99_ms"] = 1e3 * p99(lookup_seconds)
    return results


def time_hashing() -> float:
    """Return the best time, in seconds, from a long list of token ids to its keys."""
    from lmcache.v1.multiprocess.token_codec import pack_token_ids
    from lmcache.v1.multiprocess.token_hasher import TokenHasher

    hasher = TokenHasher(DEFAULT_CHUNK_SIZE)
    tokens = random_tokens(HASHING_TOKENS, seed=0)

    def hash_tokens() -> None:
        hasher.compute_packed_chunk_hashes(pack_token_ids(tokens))

    return min(timed(hash_tokens) for _ in range(HASHING_REPEATS))


def run_client(port: int, num_tokens: int, mode: str) -> None:
    """Run the steps that a `ClientGroup` sends to stdin."""
    # LMCache logs to stdout, so the answers take a duplicate of it, and stdout goes to stderr.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    engine = LMCacheEngine(port, num_tokens, mode)
    for line in sys.stdin:
        step, seed = line.split()
        call_seconds = engine.run_step(step, random_tokens(num_tokens, int(seed)))
        print(json.dumps(call_seconds), file=answers, flush=True)
    engine.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tier", choices=["memory", *L2_TIERS], default="memory")
    parser.add_argument("--mode", choices=SERVER_FLAGS_BY_MODE, default="lmcache_driven")
    parser.add_argument("--clients", type=int, default=1)
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--held", type=int, default=1, help="prompts that each client stores before the timed ones")
    parser.add_argument("--repeats", type=int, default=4)
    parser.add_argument("--join", type=int, help=argparse.SUPPRESS)  # be a client of the server on this port
    args = parser.parse_args()
    os.environ.update(ENVIRONMENT)
    if args.join:
        run_client(args.join, args.tokens, args.mode)
    else:
        print(json.dumps({name: round(value, 2) for name, value in measure(args).items()}))


if __name__ == "__main__":
    main()
