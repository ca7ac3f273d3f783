"""`kvloom bench eviction`: the CPU time of each eviction policy, in a full index with no KV behind it.

A third of the requests repeat an earlier prompt. The others are new, and so evict.
"""

import random
import time

from kvloom.cli.output import ReportProgress, Results
from kvloom.cli.simulate.replay import SimulatedCache
from kvloom.cli.simulate.trace import TraceRequest
from kvloom.config import EVICTION_POLICIES

CHUNKS_PER_REQUEST = 20
NUM_TIMED_REQUESTS = 5000
REPEAT_PROBABILITY = 1 / 3


def measure(num_entries: int, progress: ReportProgress) -> Results:
    """Time each policy in an index of a hundredth of `num_entries`, and then in one of the whole size."""
    results = {}
    for policy in EVICTION_POLICIES:
        for size in (num_entries // 100, num_entries):
            name = f"{policy}, {size:,} entries"
            progress(name)
            results[name] = _measure_policy(policy, size)
    return results


def _measure_policy(policy: str, num_entries: int) -> dict[str, float]:
    cache = SimulatedCache(num_entries, policy)  # each entry has one token
    rng = random.Random(0)
    num_warmup_requests = 2 * num_entries // CHUNKS_PER_REQUEST
    request_seconds = []
    for index in range(num_warmup_requests + NUM_TIMED_REQUESTS):
        age = rng.randrange(num_warmup_requests // 2)
        prompt_id = index - age if rng.random() < REPEAT_PROBABILITY else index
        keys = [b"%d:%d" % (prompt_id, chunk) for chunk in range(CHUNKS_PER_REQUEST)]
        request = TraceRequest(CHUNKS_PER_REQUEST, keys, entry_tokens=[1] * CHUNKS_PER_REQUEST)
        started = time.perf_counter()
        cache.serve(request)
        request_seconds.append(time.perf_counter() - started)

    seconds = sorted(request_seconds[num_warmup_requests:])
    return {
        "us_an_entry": 1e6 * sum(seconds) / NUM_TIMED_REQUESTS / CHUNKS_PER_REQUEST,
        "p99_request_ms": 1e3 * seconds[NUM_TIMED_REQUESTS * 99 // 100],
    }
