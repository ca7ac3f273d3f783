"""What each policy costs in a full index. A third of the requests repeat an earlier one, and the rest evict."""

import random
import time
from collections.abc import Callable
from typing import Any

from kvloom.cli.simulate.replay import Memory, serve
from kvloom.cli.simulate.trace import Request
from kvloom.config import EVICTIONS

CHUNKS, REQUESTS = 20, 5000


def measure(entries: int, say: Callable[[str], object]) -> dict[str, Any]:
    results = {}
    for policy in EVICTIONS:
        for size in (entries // 100, entries):
            say(name := f"{policy}, {size:,} entries")
            results[name] = _one(policy, size)
    return results


def _one(policy: str, entries: int) -> dict[str, float]:
    memory, dice, filling, seconds = Memory(entries, policy), random.Random(0), 2 * entries // CHUNKS, []
    for number in range(filling + REQUESTS):
        name = number - dice.randrange(filling // 2) * (dice.random() < 1 / 3)
        request = Request(CHUNKS, [b"%d:%d" % (name, chunk) for chunk in range(CHUNKS)], [1] * CHUNKS)
        start = time.perf_counter()
        serve(memory, request)
        seconds.append(time.perf_counter() - start)
    timed = sorted(seconds[filling:])
    return {"us_an_entry": 1e6 * sum(timed) / REQUESTS / CHUNKS, "p99_request_ms": 1e3 * timed[REQUESTS * 99 // 100]}
