"""The hit rate of prefix caching on a trace: under one of the daemon's eviction policies, or under the best possible.

Requests are served one at a time. Each is looked up, and then stored. Every capacity is in tokens.
"""

import heapq
from collections import Counter, deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from kvloom.cli.simulate.trace import Trace, TraceRequest
from kvloom.core.record import Header
from kvloom.store.allocator import ALIGNMENT
from kvloom.store.eviction import LruPolicy, make_policy
from kvloom.store.index import Index
from kvloom.store.sizing import SimulatedHierarchy, SimulatedLevel, combined_capacity

# As in the daemon, an entry has several parts that need not be adjacent, and a part's size follows its tokens.
PARTS_PER_ENTRY = 16
PART_BYTES_PER_TOKEN = ALIGNMENT  # so that the allocator rounds nothing up
_ENGINE_LEVEL = 0  # its index in `Capacities` and `HitRates`


class Capacities(NamedTuple):
    """The size of each level, from the top down."""

    engine_pool: int
    memory: int
    disk: int


class HitRates(NamedTuple):
    """The share of a trace's tokens that each level supplied."""

    engine: float
    memory: float
    disk: float

    @property
    def kvloom(self) -> float:
        """What kvloom adds to the engine's own hits."""
        return self.memory + self.disk


class SimulatedCache:
    """The daemon's index of RAM, with no arena behind it."""

    def __init__(self, capacity: int, policy: str) -> None:
        self.index = Index(capacity * PARTS_PER_ENTRY * PART_BYTES_PER_TOKEN, Counter(), policy)

    def serve(self, request: TraceRequest) -> int:
        """Look the request up, report it to the eviction policy, and store it. Return the tokens that hit."""
        num_hits = self.lookup(request.keys)
        self.index.record_request(request.keys, num_hits, request.time)
        self.store(request.keys, map(make_header, request.keys[num_hits:], request.entry_tokens[num_hits:]))
        if answer := request.answer_entries:
            self.store([*request.keys, *answer], map(make_header, answer, answer.values()))
        return sum(request.entry_tokens[:num_hits])

    def lookup(self, keys: Sequence[bytes]) -> int:
        """Return how many of the first keys are cached."""
        entries = self.index.entries
        for position, key in enumerate(keys):
            if key not in entries:
                return position
        return len(keys)

    def store(self, keys: Sequence[bytes], headers: Iterable[Header]) -> None:
        """Add the entries with these headers, until one does not fit. `keys` is the whole chain that they are in."""
        index = self.index
        index.pin(keys)
        for header in headers:
            if header.key in index.entries:
                continue
            entry = index.allocate(header)
            if entry is None:
                break
            index.publish(entry)
            index.release(entry)
        index.unpin(keys)
        index.touch(keys)


def make_header(
    key: bytes,
    num_tokens: int,
    *,
    parent: bytes = b"",
    position: int = 0,
    scope: bytes = b"",
    packed_tokens: bytes = b"",
) -> Header:
    """Return the header of a simulated entry. Only the text index needs the optional fields."""
    # Positional arguments, because `kvloom bench eviction` times this call, and keywords are slower.
    model = tenant = ""
    heads = PARTS_PER_ENTRY
    layers = 1
    part_bytes = num_tokens * PART_BYTES_PER_TOKEN
    return Header(key, parent, position, num_tokens, model, tenant, heads, layers, part_bytes, scope, packed_tokens)


def prefix_hit_rate(trace: Trace, capacity: int, policy: str) -> float:
    """Return the share of the trace's tokens that hit under this eviction policy."""
    cache = SimulatedCache(capacity, policy)
    return sum(cache.serve(request) for request in trace.requests) / trace.num_tokens


def hit_rates_by_level(trace: Trace, capacities: Capacities, policy: str) -> HitRates:
    """Return the hit rates of the engine's pool, which is LRU, and of the RAM and the disk below it."""
    if not capacities.engine_pool and not capacities.disk:
        return HitRates(engine=0, memory=prefix_hit_rate(trace, capacities.memory, policy), disk=0)

    policies = (LruPolicy(), make_policy(policy), make_policy(policy))
    pool, memory, disk = capacities
    added_by_pool = 0 if trace.copies_pool else pool
    added_by_disk = int(combined_capacity(memory, disk, added_by_pool)) - memory
    levels = list(map(SimulatedLevel, (added_by_pool, memory, added_by_disk), policies))
    hierarchy = SimulatedHierarchy(levels if disk else levels[:-1])
    hit_tokens = [0] * len(levels)
    copied_hits = count_engine_hits(trace) if trace.copies_pool else [0] * len(trace.requests)
    for request, num_copied in zip(trace.requests, copied_hits, strict=True):
        found = [_ENGINE_LEVEL] * num_copied + hierarchy.look_up(request.keys[num_copied:])
        for level_index, num_tokens in zip(found, request.entry_tokens, strict=False):
            hit_tokens[level_index] += num_tokens
        for level in hierarchy.levels:
            level.policy.record_request(request.keys, len(found), request.time)
        entries = request.stored_entries()
        hierarchy.store(entries)
        if disk and sum(entries.values()) > memory:
            hierarchy.write_through(entries, disk)
    return HitRates(*(num_tokens / trace.num_tokens for num_tokens in hit_tokens))


def count_engine_hits(trace: Trace) -> list[int]:
    """Return how many of each request's entries the engine's own pool has. That does not depend on kvloom."""
    pool = SimulatedHierarchy([SimulatedLevel(trace.engine_pool_tokens, LruPolicy())])
    counts = []
    for request in trace.requests:
        counts.append(len(pool.look_up(request.keys)))
        pool.store(request.stored_entries())
    return counts


def optimum_hit_rate(trace: Trace, capacity: int) -> float:
    """Return the hit rate under Belady's rule, which knows the future and evicts the entry that is needed last.

    No policy does better if all entries have one size. If their sizes differ, this is an estimate of the best.
    """
    # The cached entries' tokens, by the request that needs them next. In each queue, a child is before its parent.
    cached_by_next_use: dict[int, deque[int]] = {}
    negated_next_uses: list[int] = []  # a heap
    num_cached_tokens = 0
    num_hit_tokens = 0
    for index, (request, next_uses) in enumerate(zip(trace.requests, _find_next_uses(trace), strict=True)):
        num_tokens = sum(cached_by_next_use.pop(index, ()))
        num_hit_tokens += num_tokens
        num_cached_tokens -= num_tokens

        entry_tokens = [*request.entry_tokens, *request.answer_entries.values()]
        for num_tokens, next_use in zip(reversed(entry_tokens), reversed(next_uses), strict=True):
            if next_use is None:
                continue
            if next_use not in cached_by_next_use:
                cached_by_next_use[next_use] = deque()
                heapq.heappush(negated_next_uses, -next_use)
            cached_by_next_use[next_use].append(num_tokens)
            num_cached_tokens += num_tokens

        while num_cached_tokens > capacity:
            needed_last = cached_by_next_use[-negated_next_uses[0]]
            num_cached_tokens -= needed_last.popleft()
            if not needed_last:
                del cached_by_next_use[-heapq.heappop(negated_next_uses)]
    return num_hit_tokens / trace.num_tokens


def _find_next_uses(trace: Trace) -> list[list[int | None]]:
    """Return, for each entry that each request stores, the index of the next prompt that needs it, if there is one."""
    next_use_by_key: dict[bytes, int | None] = {}
    next_uses = []
    for index in reversed(range(len(trace.requests))):
        request = trace.requests[index]
        next_uses.append(list(map(next_use_by_key.get, [*request.keys, *request.answer_entries])))
        next_use_by_key.update(dict.fromkeys(request.keys, index))
        next_use_by_key.update(dict.fromkeys(request.answer_entries))  # it generates them, cached or not
    return next_uses[::-1]
