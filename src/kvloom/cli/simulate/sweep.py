"""Hit rates at one capacity or over a range, and the size that they recommend."""

from collections.abc import Callable
from typing import Any

from kvloom.cli.simulate.blend import blend_hit_rate
from kvloom.cli.simulate.optimum import optimum_hit_rate
from kvloom.cli.simulate.replay import prefix_hit_rate
from kvloom.cli.simulate.trace import Trace

POINTS = 10  # of a sweep, each twice the last
ENOUGH = 0.9
RULE = f"the smallest size in the sweep that gets {ENOUGH:.0%} of the hits of a cache that never evicts"
NO_BLEND = "Blend is not shown: this format's ids stand for whole prefixes, so text that moved cannot be recognised."

Row = dict[str, Any]


def describe(trace: Trace, policy: str, token_bytes: int | None) -> Row:
    return {
        "policy": policy,
        "format": trace.format,
        "requests": len(trace.requests),
        "tokens": trace.tokens,
        "bytes_per_token": token_bytes,
        "note": None if trace.shows_blend else NO_BLEND,
    }


def measure(trace: Trace, capacity: int, policy: str, token_bytes: int | None) -> Row:
    return {
        "hit_rate": prefix_hit_rate(trace, capacity, policy),
        "blend_hit_rate": blend_hit_rate(trace, capacity) if trace.shows_blend else None,
        "optimum_hit_rate": optimum_hit_rate(trace, capacity),
        "capacity_tokens": capacity,
        "capacity_bytes": token_bytes and capacity * token_bytes,
    }


def sweep(trace: Trace, policy: str, token_bytes: int | None, say: Callable[[str], object]) -> Row:
    rows = []
    for capacity in _capacities(trace, token_bytes or 1):
        say(f"replaying at {capacity:,} tokens")
        rows.append(row := measure(trace, capacity, policy, token_bytes))
        row["lru_hit_rate"] = row["hit_rate"] if policy == "lru" else prefix_hit_rate(trace, capacity, "lru")
    return {
        "rows": rows,
        "rule": RULE,
        "recommended": _recommend(rows, "hit_rate"),
        "recommended_for_blend": _recommend(rows, "blend_hit_rate"),
    }


def _capacities(trace: Trace, token_bytes: int) -> list[int]:
    """In bytes they are powers of two. The last holds all that the trace stores."""
    tails = sum(request.tokens - sum(request.sizes) for request in trace.requests if request.text)
    top = (max(trace.footprint + tails, 1) * token_bytes - 1).bit_length()
    *smaller, largest = ((1 << power) // token_bytes for power in range(max(top - POINTS + 1, 0), top + 1))
    return [*(capacity for capacity in smaller if capacity >= max(trace.chunk_size, 1)), largest]


def _recommend(rows: list[Row], rate: str) -> Row | None:
    """None if no size gets a hit."""
    return next(row for row in rows if row[rate] >= ENOUGH * rows[-1][rate]) if rows[-1][rate] else None
