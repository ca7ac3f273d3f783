"""`kvloom bench clients`: several client processes on one daemon.

The clients take each step together, and a step lasts until all of them are done. Run as a module, this is one client.
"""

import contextlib
import json
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from typing import NamedTuple

from kvloom.cli.bench.fake_engine import KV_BYTES_PER_TOKEN, MODEL, FakeEngine, check_arguments, time_lookup
from kvloom.cli.bench.hardware_limits import MemcpyLimit, compare_with_limit
from kvloom.cli.bench.harness import CALL_TIMEOUT_SECONDS, p99, random_tokens, served_cache
from kvloom.cli.output import ReportProgress, Results
from kvloom.client.cache import Cache

LOOKUPS_PER_CLIENT = 200
MAX_MEMCPY_BYTES = 1 << 30  # the time for more is extrapolated


class StepTimes(NamedTuple):
    """How long a step of a `ClientGroup` took."""

    seconds: float  # until the last client had answered
    call_seconds: list[float]  # of the calls that the clients timed themselves


class ClientGroup:
    """Client processes that run in lockstep.

    Each reads a line with a step's name and a prompt's seed, and answers with a line of JSON: a list of seconds.
    """

    def __init__(self, stack: contextlib.ExitStack, command: list[str], num_clients: int) -> None:
        self._clients = [
            stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True))
            for _ in range(num_clients)
        ]

    def run_step(self, step: str, prompt_index: int = 0) -> StepTimes:
        """Have all the clients run a step, each on a prompt of its own."""
        started = time.perf_counter()
        for client_index, client in enumerate(self._clients):
            seed = prompt_index * len(self._clients) + client_index
            print(step, seed, file=client.stdin, flush=True)
        call_seconds = []
        for client in self._clients:
            assert client.stdout is not None
            answer = client.stdout.readline()
            if not answer:
                raise OSError("a client of the benchmark failed")
            call_seconds += json.loads(answer)
        return StepTimes(time.perf_counter() - started, call_seconds)


def measure(num_clients: int, num_tokens: int, cached_prompts: int, repeats: int, progress: ReportProgress) -> Results:
    """Run the benchmark on a full daemon, which has room for `cached_prompts` of each client."""
    check_arguments(num_tokens, num_copies=num_clients * (cached_prompts + 2) + 2)
    step_bytes = num_clients * num_tokens * KV_BYTES_PER_TOKEN
    memcpy_bytes = min(step_bytes, MAX_MEMCPY_BYTES)
    seconds: dict[str, list[float]] = defaultdict(list)
    with (
        served_cache(MODEL, cached_prompts * step_bytes, "--eviction", "lru") as cache,
        contextlib.ExitStack() as stack,
    ):
        memcpy = MemcpyLimit(memcpy_bytes, cache.settings.threads or 1)
        clients = ClientGroup(stack, [sys.executable, "-m", __name__, cache.address, str(num_tokens)], num_clients)
        progress("filling the daemon")
        for prompt_index in range(cached_prompts):
            clients.run_step("store", prompt_index)

        for run in range(repeats):
            progress(f"run {run + 1} of {repeats}")
            prompt_index = cached_prompts + run
            seconds["memcpy"].append(memcpy.time_copy() * step_bytes / memcpy_bytes)
            seconds["store"].append(clients.run_step("store", prompt_index).seconds)
            clients.run_step("wipe")
            seconds["load"].append(clients.run_step("load", prompt_index).seconds)
            clients.run_step("verify")
        lookup_seconds = clients.run_step("lookup", prompt_index).call_seconds

    results = {}
    for step in ("load", "store"):
        for name, value in compare_with_limit(step_bytes, seconds[step], seconds["memcpy"]).items():
            results[f"{step}_{name}"] = value
    results["lookup_ms"] = 1e3 * statistics.median(lookup_seconds)
    results["lookup_p99_ms"] = 1e3 * p99(lookup_seconds)
    return results


def _run_client(address: str, num_tokens: int) -> None:
    """Run the steps that a `ClientGroup` sends to stdin."""
    engine = FakeEngine(num_tokens)
    with Cache(MODEL, address=address, timeout=CALL_TIMEOUT_SECONDS) as cache:
        for line in sys.stdin:
            step, seed = line.split()
            tokens = random_tokens(num_tokens, int(seed))
            call_seconds = []
            match step:
                case "store":
                    engine.time_store(cache, tokens, "memory")
                case "wipe":
                    engine.wipe()
                case "load":
                    engine.load(cache, tokens, "memory")
                case "verify":
                    engine.verify()
                case "lookup":
                    call_seconds = [time_lookup(cache, tokens) for _ in range(LOOKUPS_PER_CLIENT)]
            print(json.dumps(call_seconds), flush=True)


if __name__ == "__main__":
    _run_client(sys.argv[1], int(sys.argv[2]))
