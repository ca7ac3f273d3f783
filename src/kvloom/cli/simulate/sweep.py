"""A trace's hit rates at one capacity or over a range of them, and the capacity to recommend.

The results are dicts, as `kvloom simulate --json` prints them. Every capacity is in tokens.
"""

from kvloom.cli.output import ReportProgress, Results
from kvloom.cli.simulate.blend_replay import blend_hit_rate
from kvloom.cli.simulate.replay import Capacities, hit_rates_by_level, optimum_hit_rate
from kvloom.cli.simulate.trace import Trace
from kvloom.core.prompt import TOKEN_ID_BYTES
from kvloom.store.sizing import combined_capacity

MAX_CAPACITIES = 10  # in a sweep; each is twice the one before
ENOUGH_OF_HITS = 0.9
RECOMMENDATION_RULE = (
    f"the smallest size in the sweep that gets {ENOUGH_OF_HITS:.0%} of the hits of a cache that never evicts"
)
NO_BLEND_NOTE = (
    "Blend is not shown: this format's ids stand for whole prefixes, so text that moved cannot be recognised."
)


def measure_capacity(trace: Trace, capacity: int, policy: str, bytes_per_token: int | None, disk: int = 0) -> Results:
    """Return the hit rates with this much RAM and disk. All but the engine's are what kvloom adds to that."""
    capacities = Capacities(trace.engine_pool_tokens, capacity, disk)
    rates = hit_rates_by_level(trace, capacities, policy)
    return {
        "engine_hit_rate": rates.engine,
        "hit_rate": rates.kvloom,
        "disk_hit_rate": rates.disk,  # a part of `hit_rate`
        "blend_hit_rate": blend_hit_rate(trace, int(combined_capacity(capacity, disk)), policy)
        if trace.supports_blend
        else None,
        "optimum_hit_rate": max(optimum_hit_rate(trace, sum(capacities)) - rates.engine, 0),
        "capacity_tokens": capacity,
        "capacity_bytes": capacity * bytes_per_token if bytes_per_token else None,
    }


def sweep_capacities(
    trace: Trace, policy: str, bytes_per_token: int | None, disk: int, progress: ReportProgress
) -> Results:
    """Return a row of hit rates for each size of RAM, with LRU's for comparison, and the recommended rows."""
    rows = []
    for capacity in _choose_capacities(trace, bytes_per_token or 1):
        progress(f"replaying at {capacity:,} tokens")
        row = measure_capacity(trace, capacity, policy, bytes_per_token, disk)
        row["lru_hit_rate"] = row["hit_rate"]
        if policy != "lru":
            capacities = Capacities(trace.engine_pool_tokens, capacity, disk)
            row["lru_hit_rate"] = hit_rates_by_level(trace, capacities, "lru").kvloom
        rows.append(row)
    return {
        "rows": rows,
        "rule": RECOMMENDATION_RULE,
        "recommended": _recommend(rows, "hit_rate"),
        "recommended_for_blend": _recommend(rows, "blend_hit_rate"),
    }


def describe_run(trace: Trace, policy: str, bytes_per_token: int | None, disk: int) -> Results:
    """Return the fields that every report has."""
    return {
        "policy": policy,
        "format": trace.format,
        "requests": len(trace.requests),
        "tokens": trace.num_tokens,
        "bytes_per_token": bytes_per_token,
        "engine_pool_tokens": trace.engine_pool_tokens,
        "copies_pool": trace.copies_pool,
        "disk_tokens": disk,
        "order_note": trace.order_note,
        "note": None if trace.supports_blend else NO_BLEND_NOTE,
    }


def _choose_capacities(trace: Trace, bytes_per_token: int) -> list[int]:
    """Return capacities whose sizes in bytes are powers of two. The last has room for all that the trace stores."""
    # Blending stores each prompt's short last chunk too.
    tail_tokens = sum(
        (request.num_tokens + len(request.packed_answer) // TOKEN_ID_BYTES) % trace.chunk_size
        for request in trace.requests
        if request.packed_tokens
    )
    total_bytes = max(trace.working_set_tokens + tail_tokens, 1) * bytes_per_token
    largest_power = (total_bytes - 1).bit_length()
    smallest_power = max(largest_power - MAX_CAPACITIES + 1, 0)
    *smaller, largest = [2**power // bytes_per_token for power in range(smallest_power, largest_power + 1)]
    min_useful_capacity = max(trace.chunk_size, 1)
    return [capacity for capacity in smaller if capacity >= min_useful_capacity] + [largest]


def _recommend(rows: list[Results], rate_field: str) -> Results | None:
    """Return the first row that gets enough of the last row's hits, or None if no capacity gets a hit."""
    best_rate = rows[-1][rate_field]
    if not best_rate:
        return None
    return next(row for row in rows if row[rate_field] >= ENOUGH_OF_HITS * best_rate)
