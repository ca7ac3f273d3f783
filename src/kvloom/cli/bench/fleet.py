"""The two benchmarks that need Redis. Each starts a Valkey or Redis server of its own, on loopback.

`kvloom bench fleet` times KV transfers with Redis and with a peer. `kvloom bench directory` measures the load that many
nodes put on the fleet's directory.
"""

import contextlib
import random
import shutil
import socket
import statistics
import subprocess
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from concurrent import futures
from typing import NamedTuple

from kvloom.cli.bench.fake_engine import KV_BYTES_PER_TOKEN, MODEL, FakeEngine, check_arguments
from kvloom.cli.bench.hardware_limits import TcpLimit, compare_with_limit
from kvloom.cli.bench.harness import CALL_TIMEOUT_SECONDS, expect, p99, random_tokens, served_cache, timed, wait_for
from kvloom.cli.output import ReportProgress, Results
from kvloom.core.urls import Url
from kvloom.store.miss_history import MissHistory
from kvloom.store.tiers.schemes import explain_missing_package

with explain_missing_package("this benchmark"):
    from kvloom.daemon.fleet.announcer import Announcer
    from kvloom.daemon.fleet.directory import (
        DEFAULT_NODE_TTL_SECONDS,
        NODE_ID_BYTES,
        FleetDirectory,
        FleetNode,
        NodeFormat,
        entry_set_name,
    )
    from kvloom.daemon.fleet.peers import MAX_HOLDERS_PER_KEY
    from kvloom.store.tiers.redis_connection import RedisConnection

# The hardware limit that each transfer is compared with.
LIMIT_NAMES = {"pages_to_redis": "tcp_for_redis", "redis_to_pages": "tcp_for_redis", "peer_to_pages": "tcp_for_peer"}

KEY_BYTES = 32
NUM_LOOKUPS = 1000
CHUNKS_PER_LOOKUP = 32  # 8,192 tokens
SYSTEM_PROMPT_CHUNKS = 4  # the first of a lookup's chunks, which every node has


@contextlib.contextmanager
def private_redis() -> Iterator[RedisConnection]:
    """Start a Valkey or Redis server, and yield a client of it."""
    program = shutil.which("valkey-server") or shutil.which("redis-server")
    if not program:
        raise ValueError("this benchmark starts a server of its own, so it needs valkey-server or redis-server on PATH")
    with socket.create_server(("127.0.0.1", 0)) as placeholder:
        port = placeholder.getsockname()[1]
    client = RedisConnection(Url.parse(f"redis://127.0.0.1:{port}?timeout={CALL_TIMEOUT_SECONDS}"))

    def is_listening() -> bool:
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with tempfile.TemporaryDirectory() as folder, contextlib.closing(client):
        command = [program, "--bind", "127.0.0.1", "--port", str(port), "--save", "", "--dir", folder]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as server:
            try:
                wait_for(is_listening)
                yield client
            finally:
                server.kill()


# `kvloom bench fleet`


def measure_transfers(num_tokens: int, repeats: int, progress: ReportProgress) -> Results:
    """Time stores to Redis, and loads from Redis and from a peer, each in turn with raw TCP."""
    check_arguments(num_tokens)
    progress("filling the pages")
    num_bytes = num_tokens * KV_BYTES_PER_TOKEN
    engine = FakeEngine(num_tokens)
    tcp = TcpLimit(num_bytes)
    seconds: dict[str, list[float]] = defaultdict(list)
    with private_redis() as redis:
        url = redis.url.shown()
        with served_cache(MODEL, num_bytes, "--remote", url) as cache:
            for run in range(repeats + 1):
                progress(f"Redis, run {run} of {repeats}")
                seconds["tcp_for_redis"].append(tcp.time_transfer())
                tokens = random_tokens(num_tokens, seed=run)
                seconds["pages_to_redis"].append(engine.time_store(cache, tokens, "remote"))
                seconds["redis_to_pages"].append(engine.time_load(cache, tokens, "remote"))
                redis.batch(lambda batch: batch.flushall())

        with (
            served_cache(MODEL, num_bytes, "--fleet", url) as sender,
            served_cache(MODEL, num_bytes, "--fleet", url) as receiver,
        ):
            for run in range(repeats + 1):
                progress(f"a peer, run {run} of {repeats}")
                tokens = random_tokens(num_tokens, seed=run)
                engine.time_store(sender, tokens, "memory")
                sender.flush()
                seconds["tcp_for_peer"].append(tcp.time_transfer())
                seconds["peer_to_pages"].append(engine.time_load(receiver, tokens, "peer"))
                receiver.flush()

    # Run 0 does not count, because it takes the page faults of first touches.
    return {
        name: compare_with_limit(num_bytes, seconds[name][1:], seconds[limit_name][1:])
        for name, limit_name in LIMIT_NAMES.items()
    }


# `kvloom bench directory`


class _RedisUsage(NamedTuple):
    cpu_seconds: float
    memory_bytes: int


def measure_directory(num_nodes: int, entries_per_node: int, progress: ReportProgress) -> Results:
    """Measure the Redis server's CPU time and memory while simulated nodes idle, announce entries, and are looked up.

    A simulated node is a real `Announcer`, with keys and no KV.
    """
    rng = random.Random(0)
    num_own_keys = max(entries_per_node, CHUNKS_PER_LOOKUP) - SYSTEM_PROMPT_CHUNKS
    shared_keys = [rng.randbytes(KEY_BYTES) for _ in range(SYSTEM_PROMPT_CHUNKS)]
    keys_by_node = [[rng.randbytes(KEY_BYTES) for _ in range(num_own_keys)] for _ in range(num_nodes)]
    counters = Counter[str]()
    with private_redis() as redis, contextlib.ExitStack() as stack:
        announcers = []
        for index in range(num_nodes):
            announcer = _start_node(redis.url, rng.randbytes(NODE_ID_BYTES), f"node-{index}", counters)
            stack.callback(announcer.close)
            announcers.append(announcer)
        futures.wait([announcer.flush() for announcer in announcers])

        progress("idle")
        at_start = _read_usage(redis)
        time.sleep(DEFAULT_NODE_TTL_SECONDS)
        after_idling = _read_usage(redis)

        progress("announcing")
        for announcer, own_keys in zip(announcers, keys_by_node, strict=True):
            for key in shared_keys + own_keys:
                announcer.announce(key)
            announcer.flush().result()
        after_announcing = _read_usage(redis)

        progress("lookups")
        directory = stack.enter_context(contextlib.closing(FleetDirectory(redis.url)))
        queries = []
        for _ in range(NUM_LOOKUPS):
            keys = shared_keys + rng.choice(keys_by_node)[: CHUNKS_PER_LOOKUP - SYSTEM_PROMPT_CHUNKS]
            queries.append([entry_set_name(key) for key in keys])
        nodes_by_key = directory.find_holders(queries[0])[0]
        expect("lookup", (all(nodes_by_key), counters["fleet_errors"]), (True, 0))
        lookup_seconds = [timed(directory.find_holders, query, MAX_HOLDERS_PER_KEY) for query in queries]
        after_lookups = _read_usage(redis)

    num_entries = num_nodes * (SYSTEM_PROMPT_CHUNKS + num_own_keys)
    return {
        "nodes": num_nodes,
        "entries": num_entries,
        "bytes_an_entry": (after_announcing.memory_bytes - after_idling.memory_bytes) / num_entries,
        "server_us_an_entry": 1e6 * (after_announcing.cpu_seconds - after_idling.cpu_seconds) / num_entries,
        "server_us_a_lookup": 1e6 * (after_lookups.cpu_seconds - after_announcing.cpu_seconds) / NUM_LOOKUPS,
        "idle_share_of_a_core": (after_idling.cpu_seconds - at_start.cpu_seconds) / DEFAULT_NODE_TTL_SECONDS,
        "lookup_ms": 1e3 * statistics.median(lookup_seconds),
        "lookup_p99_ms": 1e3 * p99(lookup_seconds),
    }


def _start_node(url: Url, node_id: bytes, name: str, counters: Counter[str]) -> Announcer:
    """Start the announcer of a simulated node, which claims to contain every key."""
    node_format = NodeFormat(protocol=1, schema=1, chunk_size=256)
    node = FleetNode(node_id, name, "127.0.0.1", 0, "", node_format)
    announcer = Announcer(FleetDirectory(url), lambda: node, lambda key: True, counters, MissHistory())
    announcer.start()
    return announcer


def _read_usage(redis: RedisConnection) -> _RedisUsage:
    (info,) = redis.batch(lambda batch: batch.info())
    return _RedisUsage(info["used_cpu_sys"] + info["used_cpu_user"], info["used_memory"])
