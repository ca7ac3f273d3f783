"""Works out what a cache of another size would hit.

`SimulatedHierarchy` is a cache with keys and no KV. `kvloom simulate` replays whole traces through it.

`SizeCurve` estimates from live traffic what half, twice and four times the RAM and disk would hit. It runs a miniature
hierarchy for each of those sizes, on a sample of the keys. An estimate is the real hits, plus the difference between a
miniature and the real cache on the sampled keys. A key that all the miniatures hit, or that all miss, does not depend
on the size, and counts as it did in the real cache.

Invariant: the curve's memory, and its work for one request, have bounds that neither the cache nor the traffic moves.
"""

import time
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from kvloom.core.protocol import DISK, MEMORY, RequestReport
from kvloom.store.adaptive import AdaptivePolicy
from kvloom.store.eviction import EvictionPolicy, LruPolicy
from kvloom.store.spill import DISK_FULL, FREE_SHARE, MIN_MEMORY_SHARE
from kvloom.store.store import Store

SCALES = (0.5, 1.0, 2.0, 4.0)  # of the present size
SIMULATED_SCALES = tuple(scale for scale in SCALES if scale != 1)

# The sample has this share of the entries that fit in the present size, within these bounds.
SAMPLED_SHARE = 1 / 4
MIN_SAMPLED_ENTRIES = 128
MAX_SAMPLED_ENTRIES = 512
MAX_SAMPLED_POOL_ENTRIES = 4096
MAX_RATE_DRIFT = 1.5  # the miniatures start again if the right sampling rate differs from theirs by this factor
MAX_SAMPLED_KEYS = 256  # of one request
MAX_SHRINK_ENTRIES = 16  # by which one request lowers a miniature's capacity
SAMPLED_GHOSTS = 1024
MEAN_SIZE_ENTRIES = 4096  # about so many of the latest entries make up the mean size
_BOUND_BYTES = 8
_MAX_INT = 2**63 - 1  # in a message

SizedKeys = dict[bytes, int]  # the size of each key's entry, in the unit of the capacities


def combined_capacity(memory: float, disk: float, pool: float = 0) -> float:
    """Return how much RAM and a disk add to an engine's pool. A much larger disk has copies of all that is above it."""
    if memory < MIN_MEMORY_SHARE * disk:
        return max(memory, disk - pool)
    return max(memory, (1 - FREE_SHARE) * memory + DISK_FULL * disk)  # each keeps a little room free


class SimulatedLevel:
    """An engine's pool, RAM or a disk: a capacity, and the policy that keeps it."""

    def __init__(self, capacity: int, policy: EvictionPolicy) -> None:
        self.capacity = capacity
        self.policy = policy
        self.sizes: SizedKeys = {}
        self.used = 0

    def admit(self, arrivals: SizedKeys, chain: Sequence[bytes]) -> SizedKeys:
        """Add entries as a store does, with `chain` pinned. Return those that were evicted, and that found no room."""
        displaced: SizedKeys = {}
        pinned = set(chain)
        is_full = False
        for key, size in arrivals.items():
            if key in self.sizes:
                continue
            while not is_full and self.used + size > self.capacity:
                victim = self.policy.victim(lambda candidate: candidate not in pinned)
                if victim is None:
                    is_full = True
                else:
                    displaced[victim] = self._remove(victim)
            if is_full:
                displaced[key] = size
            else:
                self.sizes[key] = size
                self.used += size
                self.policy.add(key)
        self.policy.touch(chain)
        return displaced

    def discard(self, keys: Iterable[bytes]) -> None:
        """Remove those of the keys that are here."""
        for key in keys:
            if key in self.sizes:
                self._remove(key)

    def shrink(self, max_used: float, chain: Sequence[bytes]) -> None:
        """Evict until no more than `max_used` is in use: first other entries, and then the tail of `chain`."""
        pinned = set(chain)
        while self.used > max_used and (victim := self.policy.victim(lambda candidate: candidate not in pinned)):
            self._remove(victim)
        self.discard(key for key in reversed(chain) if self.used > max_used)

    def _remove(self, key: bytes) -> int:
        size = self.sizes.pop(key)
        self.used -= size
        self.policy.discard(key)
        return size


class SimulatedHierarchy:
    """Levels whose sizes add up, from the engine down.

    Under pressure, a real level first drops what the level above it has, and gets it again when that level evicts
    it. So here each key is on one level only, and moves down as it is evicted.
    """

    def __init__(self, levels: Sequence[SimulatedLevel]) -> None:
        self.levels = levels

    def look_up(self, chain: Sequence[bytes]) -> list[int]:
        """Return the index of the level that has each key, up to the first key that none has."""
        found = []
        for key in chain:
            for index, level in enumerate(self.levels):
                if key in level.sizes:
                    found.append(index)
                    break
            else:
                break
        return found

    def contains(self, key: bytes) -> bool:
        """Return whether any level has the key."""
        return any(key in level.sizes for level in self.levels)

    def store(self, entries: SizedKeys) -> None:
        """Put a chain's entries in the pool, and move down what that displaces."""
        pool, *lower_levels = self.levels
        chain = list(entries)
        displaced = pool.admit(entries, chain)
        for level in lower_levels:
            level.discard(key for key in chain if key not in displaced and key not in pool.sizes)
            displaced = level.admit(displaced, chain)
        # An engine saves what it evicts before it loads a hit, so the hit gives up its room only now.
        for level in lower_levels:
            level.discard(key for key in chain if key in pool.sizes)

    def write_through(self, entries: SizedKeys, disk_capacity: float) -> None:
        """Evict what a stored chain displaces if it is larger than RAM, as the disk then has all of it."""
        pool, *lower_levels = self.levels
        copied = sum(size for key, size in entries.items() if key in pool.sizes)
        excess = copied + sum(level.used for level in lower_levels) - disk_capacity
        lowest = lower_levels[-1]
        lowest.shrink(lowest.used - excess, list(entries))


class _Sizes(NamedTuple):
    """Capacities, in entries of the mean size."""

    pool: float
    memory: float
    disk: float

    @property
    def cache(self) -> float:
        """What RAM and disk add to the pool."""
        return combined_capacity(self.memory, self.disk, self.pool)

    @property
    def sampling_rate(self) -> float:
        num_sampled = min(max(SAMPLED_SHARE * self.cache, MIN_SAMPLED_ENTRIES), MAX_SAMPLED_ENTRIES)
        return min(1.0, num_sampled / self.cache, MAX_SAMPLED_POOL_ENTRIES / max(self.pool, 1))


class _Miniature(SimulatedHierarchy):
    """The engines' pools, and below them RAM and disk as one level. Each entry has the size 1."""

    def __init__(self, eviction: str) -> None:
        self._adaptive = AdaptivePolicy(SAMPLED_GHOSTS) if eviction == "adaptive" else None
        policy: EvictionPolicy = LruPolicy() if self._adaptive is None else self._adaptive
        self._sizes = _Sizes(pool=0, memory=0, disk=0)
        self._rate = 0.0
        super().__init__([SimulatedLevel(0, LruPolicy()), SimulatedLevel(0, policy)])

    def resize(self, sizes: _Sizes, rate: float) -> None:
        """Take this share of these capacities. A level shrinks in steps, so that no request has to evict much."""
        self._sizes = sizes
        self._rate = rate
        for level, size in zip(self.levels, (sizes.pool, sizes.cache), strict=True):
            level.capacity = max(round(rate * size), level.used - MAX_SHRINK_ENTRIES)

    def serve(self, chain: list[bytes], num_hits: int, *, num_keys: int, num_new_keys: int) -> None:
        """Serve the sample of a request that has `num_keys` in all."""
        if self._adaptive is not None:
            self._adaptive.record_request(chain, num_hits, time.monotonic(), num_new_keys=num_new_keys)
        entries = dict.fromkeys(chain, 1)
        self.store(entries)
        if self._sizes.disk and num_keys > self._sizes.memory:
            self.write_through(entries, self._rate * self._sizes.disk)


class SizeCurve:
    """The prompt tokens that RAM and disk would have supplied since the daemon started, at each of `SCALES`."""

    def __init__(self, store: Store, eviction: str) -> None:
        self.mean_entry_bytes = 0.0  # until an entry has arrived
        self._store = store
        self._eviction = eviction
        self._num_measured_entries = 0
        self._rate = 0.0
        self._key_bound = b""  # keys are hashes, so those below this are a fair sample
        self._miniatures: dict[float, _Miniature] = {}  # by scale
        self._num_real_hit_tokens = 0
        # Of the whole chunks that neither the engine, nor RAM, nor the disk had: their tokens, and the sample's count.
        self._num_missed_tokens = 0.0
        self._sampled_missed_tokens = 0.0
        self._extra_hit_tokens = dict.fromkeys(SCALES, 0.0)  # by the sample's count; negative for a smaller size
        self._hit_tokens = dict.fromkeys(SCALES, 0)
        store.index.watchers.append(self._on_entry_changed)

    def record_request(self, request: RequestReport, *, may_gain: bool) -> None:
        """Replay a request at each size. `may_gain` is false if it missed for a reason that no size would mend."""
        self._num_real_hit_tokens += _local_hit_tokens(request)
        if self.mean_entry_bytes:
            self._follow_sizes()
            self._replay(request, may_gain=may_gain)
        for scale, hit_tokens in self._hit_tokens.items():
            # These are Prometheus counters, which the noise of a sample must never make fall.
            self._hit_tokens[scale] = max(hit_tokens, self._num_real_hit_tokens + round(self._estimate_gain(scale)))

    def to_json(self) -> list[dict[str, Any]]:
        """Return each size in bytes, with its hits."""
        size = self._store.index.allocator.capacity + self._disk_bytes()
        return [
            {"scale": scale, "bytes": min(int(scale * size), _MAX_INT), "hit_tokens": hit_tokens & _MAX_INT}
            for scale, hit_tokens in self._hit_tokens.items()
        ]

    def _estimate_gain(self, scale: float) -> float:
        """Return how many more tokens this size would have supplied."""
        extra_tokens = self._extra_hit_tokens[scale]
        if scale < 1:
            return min(extra_tokens, 0)
        # A larger size gains a share of the real misses. As a share, it matters less if the sample has too many keys.
        return self._num_missed_tokens * min(max(extra_tokens / max(self._sampled_missed_tokens, 1), 0), 1)

    def _replay(self, request: RequestReport, *, may_gain: bool) -> None:
        """Serve a request's sampled keys at each size, and count what hits beyond the engine's own hit."""
        tokens_per_key = request.chunk_size / request.entries_per_chunk
        engine_end = request.num_computed_tokens / tokens_per_key  # in keys
        hit_end = engine_end + _local_hit_tokens(request) / tokens_per_key
        self._num_missed_tokens += max(len(request.keys) - hit_end, 0) * tokens_per_key

        bound = self._key_bound
        positions = [position for position, key in enumerate(request.keys) if key < bound][:MAX_SAMPLED_KEYS]
        if not positions:
            return
        chain = [request.keys[position] for position in positions]
        num_hits = {scale: len(miniature.look_up(chain)) for scale, miniature in self._miniatures.items()}

        # The policy goes by how much of a request is new, which the real hit shows more exactly than the sample.
        most_hits = max(num_hits.values())
        known_end = max(int(hit_end), positions[most_hits - 1] + 1 if most_hits else 0)
        num_new_keys = max(len(request.keys) - known_end, 0)
        for scale, miniature in self._miniatures.items():
            miniature.serve(chain, num_hits[scale], num_keys=len(request.keys), num_new_keys=num_new_keys)

        weight = tokens_per_key / self._rate
        num_real_hits = bisect_left(positions, hit_end)
        self._sampled_missed_tokens += weight * (len(positions) - num_real_hits)
        if may_gain:
            num_in_engine = bisect_left(positions, engine_end)
            num_hits = {scale: max(hits, num_in_engine) for scale, hits in num_hits.items()}
            baseline = min(max(num_real_hits, min(num_hits.values())), max(num_hits.values()))
            for scale, hits in num_hits.items():
                self._extra_hit_tokens[scale] += weight * (hits - baseline)

    def _on_entry_changed(self, key: bytes) -> None:
        """Measure an entry that has arrived. If no request has shown it, as with an answer, store it at each size."""
        entry = self._store.index.entries.get(key)
        if entry is None:
            return
        self._num_measured_entries = min(self._num_measured_entries + 1, MEAN_SIZE_ENTRIES)
        self.mean_entry_bytes += (entry.header.kv_bytes - self.mean_entry_bytes) / self._num_measured_entries
        if not self._miniatures:
            self._follow_sizes()
        if key < self._key_bound and not self._miniatures[SCALES[-1]].contains(key):
            for miniature in self._miniatures.values():
                miniature.store({key: 1})

    def _follow_sizes(self) -> None:
        """Keep the miniatures in proportion, as engines come and go and the size of an entry changes."""
        sizes = self._measure_sizes()
        if not self._rate / MAX_RATE_DRIFT <= sizes.sampling_rate <= self._rate * MAX_RATE_DRIFT:
            self._rate = sizes.sampling_rate
            key_space = 1 << 8 * _BOUND_BYTES
            self._key_bound = min(int(self._rate * key_space), key_space - 1).to_bytes(_BOUND_BYTES)
            self._miniatures = {scale: _Miniature(self._eviction) for scale in SIMULATED_SCALES}
        for scale, miniature in self._miniatures.items():
            miniature.resize(_Sizes(sizes.pool, scale * sizes.memory, scale * sizes.disk), self._rate)

    def _measure_sizes(self) -> _Sizes:
        store = self._store
        record_bytes = self.mean_entry_bytes
        if store.counters["disk_writes"]:  # a record has a header, and may be compressed
            record_bytes = store.counters["disk_written_bytes"] / store.counters["disk_writes"]
        return _Sizes(
            pool=store.pools.adding_bytes / self.mean_entry_bytes,
            memory=store.index.allocator.capacity / self.mean_entry_bytes,
            disk=self._disk_bytes() / record_bytes,
        )

    def _disk_bytes(self) -> int:
        disk = self._store.disk
        return (disk.capacity or 0) if disk else 0


def _local_hit_tokens(request: RequestReport) -> int:
    return request.exact.get(MEMORY, 0) + request.exact.get(DISK, 0)
