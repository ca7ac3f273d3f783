"""Redis and a peer, at the core's geometry and into pages, each run in turn with raw TCP on loopback."""

import socket
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np

from kvloom.cli.bench.core import MODEL, TOKEN_BYTES, Engine, against_limit, check_size
from kvloom.cli.bench.harness import random_tokens, served_cache, timed
from kvloom.cli.bench.valkey import own_server

STREAMS = 1, 2  # raw TCP counts with the better of these


class _Tcp:
    """Memory to memory, with nothing else done."""

    def __init__(self, size: int) -> None:
        self._source, self._target = np.ones(size, np.uint8), np.ones(size, np.uint8)

    def move(self, streams: int) -> float:
        def receive(end: socket.socket, rest: memoryview) -> None:
            while rest:
                rest = rest[end.recv_into(rest) :]

        with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(2 * streams) as pool:
            pairs = [(socket.create_connection(listener.getsockname()), listener.accept()[0]) for _ in range(streams)]
            shares = zip(pairs, *(np.array_split(side, streams) for side in (self._source, self._target)), strict=True)

            def run() -> None:
                jobs: list[Future[None]] = []
                for (sender, receiver), source, target in shares:
                    jobs += pool.submit(sender.sendall, source.data), pool.submit(receive, receiver, target.data)
                for job in jobs:
                    job.result()

            seconds = timed(run)
        for end in (end for pair in pairs for end in pair):
            end.close()
        return seconds


def measure(tokens: int, repeats: int, say: Callable[[str], object]) -> dict[str, Any]:
    check_size(tokens, "token-major")
    say("filling the pages")
    size, seconds = tokens * TOKEN_BYTES, defaultdict[str, list[float]](list)
    engine, tcp = Engine(tokens, "token-major"), _Tcp(size)
    with own_server() as server:
        url = server.url.shown()
        with served_cache(MODEL, size, "--remote", url) as cache:
            for run in range(repeats + 1):  # the first pays for first touches
                say(f"Redis, run {run} of {repeats}")
                seconds["tcp for Redis"].append(min(map(tcp.move, STREAMS)))
                seconds["pages_to_redis"].append(engine.store(cache, ids := random_tokens(tokens, run), ["remote"]))
                seconds["redis_to_pages"].append(engine.load(cache, ids, "remote"))
                server.batch(lambda batch: batch.flushall())
        with served_cache(MODEL, size, "--fleet", url) as one, served_cache(MODEL, size, "--fleet", url) as other:
            for run in range(repeats + 1):
                say(f"a peer, run {run} of {repeats}")
                engine.store(one, ids := random_tokens(tokens, run), ["memory"])
                one.flush()
                seconds["tcp for a peer"].append(min(map(tcp.move, STREAMS)))
                seconds["peer_to_pages"].append(engine.load(other, ids, "peer"))
                other.flush()
    limits = {"pages_to_redis": "tcp for Redis", "redis_to_pages": "tcp for Redis", "peer_to_pages": "tcp for a peer"}
    return {name: against_limit(size, seconds[name][1:], seconds[limit][1:]) for name, limit in limits.items()}
