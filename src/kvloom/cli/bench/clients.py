"""Several client processes on one daemon. They take each step together, and a step lasts until all are done."""

import contextlib
import json
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

from kvloom.cli.bench.core import MODEL, TOKEN_BYTES, Engine, against_limit, check_size, time_lookup
from kvloom.cli.bench.harness import random_tokens, served_cache
from kvloom.cli.bench.limits import Limits
from kvloom.client.cache import Cache

LAYOUT = "token-major"
LOOKUPS = 200  # of each client
LIMIT_BYTES = 1 << 30  # that memcpy moves; its time is scaled


class Crowd:
    """Each process reads a step's name and a prompt's seed as a line, and answers with a list of seconds in JSON."""

    def __init__(self, stack: contextlib.ExitStack, command: list[str], count: int) -> None:
        self._workers = [
            stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True))
            for _ in range(count)
        ]

    def step(self, name: str, prompt: int = 0) -> tuple[float, list[float]]:
        started, results = time.perf_counter(), []
        for number, worker in enumerate(self._workers):
            print(name, prompt * len(self._workers) + number, file=worker.stdin, flush=True)
        for worker in self._workers:
            if not (line := worker.stdout and worker.stdout.readline()):
                raise OSError("a client of the benchmark failed")
            results += json.loads(line)
        return time.perf_counter() - started, results


def measure(clients: int, tokens: int, held: int, repeats: int, say: Callable[[str], object]) -> dict[str, Any]:
    check_size(tokens, LAYOUT, clients * (held + 2) + 2)
    size, seconds = clients * tokens * TOKEN_BYTES, defaultdict[str, list[float]](list)
    with served_cache(MODEL, held * size, "--eviction", "lru") as cache, contextlib.ExitStack() as stack:
        limits = Limits(1, copied := min(size, LIMIT_BYTES), cache.settings.threads or 1, Path())
        command = [sys.executable, "-m", __name__, cache.address, str(tokens)]
        step = Crowd(stack, command, clients).step
        say("filling the daemon")
        for prompt in range(held):
            step("store", prompt)
        for run in range(repeats):
            say(f"run {run + 1} of {repeats}")
            seconds["memcpy"].append(limits.memcpy() * size / copied)
            seconds["store"].append(step("store", held + run)[0])
            step("wipe")
            seconds["load"].append(step("load", held + run)[0])
            step("check")
        lookups = sorted(step("look", held + repeats - 1)[1])
    return {
        f"{name}_{figure}": value
        for name in ("load", "store")
        for figure, value in against_limit(size, seconds[name], seconds["memcpy"]).items()
    } | {"lookup_ms": 1e3 * statistics.median(lookups), "lookup_p99_ms": 1e3 * lookups[len(lookups) * 99 // 100]}


def _work(address: str, tokens: int) -> None:
    engine = Engine(tokens, LAYOUT)
    with Cache(MODEL, address=address, timeout=60) as cache:
        for name, seed in map(str.split, sys.stdin):
            ids, lookups = random_tokens(tokens, int(seed)), []
            match name:
                case "store":
                    engine.store(cache, ids, ["memory"])
                case "wipe":
                    engine.wipe()
                case "load":
                    engine.retrieve(cache, ids, "memory")
                case "check":
                    engine.check()
                case "look":
                    lookups = [time_lookup(cache, ids) for _ in range(LOOKUPS)]
            print(json.dumps(lookups), flush=True)


if __name__ == "__main__":
    _work(sys.argv[1], int(sys.argv[2]))
