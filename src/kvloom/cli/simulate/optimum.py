"""Prefix reuse under Belady's rule, which knows the future: the entry that is needed last goes first.

No policy does better where entries are of one size. Where they differ, it is an estimate of the best.
"""

import heapq

from kvloom.cli.simulate.trace import Trace


def optimum_hit_rate(trace: Trace, capacity: int) -> float:
    held: dict[bytes, tuple[int, int]] = {}  # its next request, and its size
    heap: list[tuple[int, int, bytes]] = []  # a parent is never needed later than its child, and wins a tie
    used = hits = 0
    for request, next_uses in zip(trace.requests, _next_uses(trace), strict=True):
        for depth, (key, size, next_use) in enumerate(zip(request.keys, request.sizes, next_uses, strict=True)):
            if key in held:
                hits += size
            else:
                used += size
            held[key] = next_use, size
            heapq.heappush(heap, (-next_use, -depth, key))
        while used > capacity:
            latest, _, key = heapq.heappop(heap)
            if key in held and held[key][0] == -latest:
                used -= held.pop(key)[1]
    return hits / trace.tokens


def _next_uses(trace: Trace) -> list[list[int]]:
    """For each key of each request, the number of the next request that has it."""
    never, uses = len(trace.requests), []
    seen: dict[bytes, int] = {}
    for number in reversed(range(never)):
        keys = trace.requests[number].keys
        uses.append([seen.get(key, never) for key in keys])
        seen.update(dict.fromkeys(keys, number))
    return uses[::-1]
