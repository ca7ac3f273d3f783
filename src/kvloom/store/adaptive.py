"""Evicts the key that is expected to bring the fewest hits, as far as it can afford to differ from LRU.

`AdaptivePolicy` chooses the victims, by the values that `ReuseModel` learns with the statistics in hazards.py.

Invariants:
- Only the end of a chain is chosen, so no tail outlives its head.
- It trails LRU by at most ALLOWANCE of the keys requested. It follows what LRU would contain (the shadow). To evict
  one of those keys can cost one hit, so that takes a credit, which comes back if LRU drops the key unused. A hit that
  LRU would have missed earns one. With no credit it evicts only what LRU has dropped, or would drop next.
- Only `record_request` and `record_matches` teach it. A chain that neither has shown stays just as long as under LRU.

The shadow counts entries, so the bound is exact only where they are of one size. It covers hits of prefixes: that a
blend would have matched an evicted key cannot be seen.
"""

import bisect
import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import msgspec
import numpy as np

from kvloom.store import hazards

ALLOWANCE = 0.0045
MAX_CREDIT_FILLS = 8  # of RAM, so that old winnings do not pay for a long run of losses
GHOSTS = 65_536  # it remembers this many keys that are not in RAM, and two more for each that is
SAMPLE_SIZE = 48  # candidates from each pool
GRADES = 6  # of a count: 0, 1, 2 to 3, 4 to 7, 8 to 15, and more
TABLE_SHARDS = 251  # a prime, since each dict goes by the low bits of the same hash

# The classes are three blocks: those of `_classify`, and then these two, with one class for each grade.
UNREQUESTED_CLASSES = GRADES * GRADES  # stored but in no request, as an answer or blended KV is; by novelty
MATCHED_CLASSES = UNREQUESTED_CLASSES + GRADES  # last used by a blend; by the number of uses
NUM_CLASSES = MATCHED_CLASSES + GRADES

KEYS_PER_SECOND = 8192  # the clock counts a second as so many requested keys
CLOCK_LAG_REQUESTS = 32  # over which a pause is spread, so that the requests of a burst are not all of one age

WATCHED_TICKS = 1024  # for which a key's return is waited for
TICKS_PER_FILL = 16  # in the time that it takes to request as many keys as RAM contains
MIN_TICK_KEYS = 64
REVALUE_TICKS = 4  # from one computation of the values to the next
EVIDENCE_DECAY = 0.5 ** (1 / 2048)  # in each tick
PRIOR_REQUESTS = 4  # a class's own evidence weighs as much as the others' once it has so many requests' returns


class _QueueLink(msgspec.Struct, eq=False, gc=False):
    """A place in a `_LinkedQueue`."""

    key: bytes = b""
    older: Any = None
    younger: Any = None


class _KeyNode(_QueueLink, eq=False, gc=False):
    """All that the policy knows of one key. It is queued among the residents or among the ghosts."""

    is_resident: bool = False
    shadow: _QueueLink | None = None  # its place in LRU's order, if LRU would contain it
    took_credit: bool = False  # it was evicted ahead of LRU, and has not been missed since
    num_requests: int = 0
    key_class: int | None = None  # as of its last use; a key that has one is being watched for its return
    tick: int = 0  # of that use
    parent: "_KeyNode | None" = None
    num_children: int = 0  # that are resident, or lead to one that is
    pool: "_SamplePool | None" = None
    pool_index: int = 0


def _classify(num_requests: int, num_new_keys: int) -> int:
    """Return a key's class, by how often it was requested before and by how many keys of its request are new.

    That tells a system prompt from a chat that goes on, and both from a long document that is read once.
    """
    return _grade(num_requests) * GRADES + _grade(num_new_keys // 2)


def _grade(count: int) -> int:
    return min(count.bit_length(), GRADES - 1)


class AdaptivePolicy:
    """An `EvictionPolicy` that learns which classes of keys are requested again, and how soon."""

    def __init__(self, ghosts: int | None = None) -> None:
        self._min_ghosts = GHOSTS if ghosts is None else ghosts
        self._nodes = _NodeTable()
        self._residents = _LinkedQueue()
        self._ghosts = _LinkedQueue()  # keys that are remembered, but not in RAM
        self._shadow = _LinkedQueue()  # keys that LRU would contain
        # The candidates for eviction are the ends of chains: those in the shadow, and those that LRU has dropped.
        self._early_candidates = _SamplePool()
        self._overdue_candidates = _SamplePool()
        self._reuse = ReuseModel(NUM_CLASSES)
        self._credit = 0.0
        self._victim: _KeyNode | None = None
        self._victim_parent: _KeyNode | None = None  # follows the victim, if it is worth no more than the sampled one
        self._sampled_value = 0.0

    def __len__(self) -> int:
        """Return the number of keys that it knows of."""
        return self._residents.size + self._ghosts.size

    def add(self, key: bytes) -> None:
        """Note that a key is in RAM."""
        node = self._nodes.get(key) or self._create_ghost(key)
        if node.is_resident:
            return
        self._ghosts.remove(node)
        self._residents.push(node)
        node.is_resident = True
        node.took_credit = False
        if node.shadow is None:
            self._enter_shadow(node)
        if not node.num_children:
            self._update_ancestors(node, 1)
        self._update_pool(node)
        self._trim(2)

    def discard(self, key: bytes) -> None:
        """Note that a key has left RAM, and charge a credit if it was evicted ahead of LRU."""
        node = self._nodes.get(key)
        if node is None:
            return
        if node is not self._victim:  # LRU would have lost it too
            self._leave_shadow(node)
        elif node.shadow:
            node.took_credit = True
            self._credit -= 1
        self._victim = None
        if node.is_resident:
            self._residents.remove(node)
            self._ghosts.push(node)
            node.is_resident = False
            self._update_pool(node)
            if not node.num_children:
                self._update_ancestors(node, -1)

    def touch(self, chain: Sequence[bytes]) -> None:
        """Mark a chain as used, without learning from that."""
        self._mark_used([node for key in chain if (node := self._nodes.get(key))])
        self._trim(len(chain))

    def record_request(
        self, chain: Sequence[bytes], num_hits: int, now: float | None = None, *, num_new_keys: int | None = None
    ) -> None:
        """Count the keys that have returned, and classify and link all of the chain. `now` is in seconds.

        If `chain` is only a sample of the request's keys, `num_new_keys` says how many of them all are new.
        """
        if not chain:
            return
        reuse = self._reuse
        reuse.advance(len(chain), self._residents.size, now)
        known = {key: self._nodes.get(key) for key in chain}
        self._mark_used([node for node in known.values() if node])
        nodes = [node or self._create_ghost(key) for key, node in known.items()]
        returns = Counter((node.key_class, node.tick) for node in nodes if node.key_class is not None)
        for (key_class, tick), num_keys in returns.items():
            reuse.stop_watching(key_class, tick, num_keys, has_returned=True)

        # A key that hit was requested before, even if only a lower tier remembers that.
        earlier_requests = [node.num_requests or int(depth < num_hits) for depth, node in enumerate(nodes)]
        if num_new_keys is None:
            num_new_keys = earlier_requests.count(0)
        classes = [_classify(count, num_new_keys) for count in earlier_requests]
        parent = None
        for node, count, key_class in zip(nodes, earlier_requests, classes, strict=True):
            node.num_requests = count + 1
            node.key_class = key_class
            node.tick = reuse.tick
            if node.parent is not parent:
                self._set_parent(node, parent)
            if node.is_resident:
                self._update_pool(node)
            elif count:
                self._ghosts.move_to_end(node)
            parent = node
        for key_class, num_keys in Counter(classes).items():
            reuse.watch(key_class, num_keys)

        self._credit = min(self._credit + ALLOWANCE * len(nodes), MAX_CREDIT_FILLS * self._residents.size)
        self._victim_parent = None
        self._trim(len(nodes))

    def record_matches(self, keys: Sequence[bytes]) -> None:
        """Count that a blend has found these keys' text in a prompt. Within one tick, a key counts once."""
        for key in keys:
            node = self._nodes.get(key)
            if node is None:
                continue
            if node.key_class is not None:
                if node.key_class >= MATCHED_CLASSES and node.tick == self._reuse.tick:
                    continue
                self._reuse.stop_watching(node.key_class, node.tick, 1, has_returned=True)
            self._watch(node, MATCHED_CLASSES + _grade(node.num_requests))
            node.num_requests += 1

    def victim(self, is_evictable: Callable[[bytes], bool]) -> bytes | None:
        """Return the least valuable candidate that the credit allows, or else the oldest evictable key."""
        self._victim = self._least_valuable(is_evictable) or self._oldest(is_evictable)
        return self._victim.key if self._victim else None

    def _least_valuable(self, is_evictable: Callable[[bytes], bool]) -> _KeyNode | None:
        """Go on up the last victim's chain if that is as good, and otherwise take the best of a new sample."""
        pools = [self._overdue_candidates]
        if self._credit >= 1:
            pools.append(self._early_candidates)
        node = self._victim_parent
        if not (node and node.pool in pools and self._value(node) <= self._sampled_value and is_evictable(node.key)):
            sample = [candidate for pool in pools for candidate in pool.sample(SAMPLE_SIZE)]
            sample.sort(key=lambda candidate: (self._value(candidate), candidate.tick))
            node = next((candidate for candidate in sample if is_evictable(candidate.key)), None)
            if node is None:
                return None
            self._sampled_value = self._value(node)
        self._victim_parent = node.parent
        return node

    def _value(self, node: _KeyNode) -> float:
        return -1.0 if node.key_class is None else self._reuse.value(node.key_class, node.tick)

    def _oldest(self, is_evictable: Callable[[bytes], bool]) -> _KeyNode | None:
        """Return the oldest evictable key. Keys that are passed over are in use, so they become the youngest."""
        for _ in range(self._residents.size):
            node: _KeyNode = self._residents.oldest
            if is_evictable(node.key):
                return node
            self._residents.move_to_end(node)
            if node.shadow:
                self._shadow.move_to_end(node.shadow)
        return None

    def _mark_used(self, chain: list[_KeyNode]) -> None:
        """Make a chain the youngest, and earn a credit for each hit that LRU would have missed. It is idempotent."""
        for parent, node in itertools.pairwise(chain):
            if node.key_class is None and parent.key_class is not None:
                self._set_parent(node, parent)
                self._watch(node, UNREQUESTED_CLASSES + parent.key_class % GRADES)
        for node in reversed(chain):
            if node.shadow:
                self._shadow.move_to_end(node.shadow)
                node.took_credit = False
            elif node.is_resident:
                self._credit += 1
                self._enter_shadow(node)
                self._update_pool(node)
            if node.is_resident:
                self._residents.move_to_end(node)

    def _watch(self, node: _KeyNode, key_class: int) -> None:
        node.key_class = key_class
        node.tick = self._reuse.tick
        self._reuse.watch(key_class, 1)
        self._update_pool(node)

    def _create_ghost(self, key: bytes) -> _KeyNode:
        node = self._nodes.create(key)
        self._ghosts.push(node)
        return node

    def _update_pool(self, node: _KeyNode) -> None:
        """Put a node in the pool of candidates where it belongs now, if any."""
        pool = None
        if node.is_resident and not node.num_children:
            if node.shadow is None:
                pool = self._overdue_candidates
            elif node.key_class is not None:
                pool = self._early_candidates
        if pool is node.pool:
            return
        if node.pool:
            node.pool.remove(node)
        if pool:
            pool.add(node)

    def _update_ancestors(self, node: _KeyNode, change: int) -> None:
        """Count that a node now leads to a resident key (1), or no longer does (-1), across any gap in its chain."""
        while parent := node.parent:
            parent.num_children += change
            if parent.is_resident or parent.num_children > max(change, 0):  # nothing changes further up
                self._update_pool(parent)
                return
            node = parent

    def _set_parent(self, node: _KeyNode, parent: _KeyNode | None) -> None:
        leads_to_resident = node.is_resident or node.num_children
        if leads_to_resident:
            self._update_ancestors(node, -1)
        node.parent = parent
        if leads_to_resident:
            self._update_ancestors(node, 1)

    def _enter_shadow(self, node: _KeyNode) -> None:
        node.shadow = _QueueLink(node.key)
        self._shadow.push(node.shadow)

    def _leave_shadow(self, node: _KeyNode) -> None:
        if node.shadow is None:
            return
        self._shadow.remove(node.shadow)
        if node.took_credit:  # LRU has dropped it unused, so evicting it early cost nothing
            self._credit += 1
        node.shadow = None
        node.took_credit = False
        self._update_pool(node)

    def _trim(self, limit: int) -> None:
        """Shrink the shadow and the ghosts by at most `limit` each, so that a call after a large clear is short too."""
        for _ in range(min(limit, self._shadow.size - self._residents.size)):
            self._leave_shadow(self._nodes[self._shadow.oldest.key])
        for _ in range(min(limit, self._ghosts.size - self._min_ghosts - 2 * self._residents.size)):
            node: _KeyNode = self._ghosts.oldest
            if node.key_class is not None:
                self._reuse.stop_watching(node.key_class, node.tick, 1, has_returned=False)
            node.took_credit = False  # whether LRU hits it can no longer be seen, so the credit stays spent
            self._leave_shadow(node)
            self._set_parent(node, None)
            self._ghosts.remove(node)
            self._nodes.remove(node.key)


class ReuseModel:
    """The value of keeping a key, by its class and its age.

    A key's age is the time since its last use, whether or not it is in RAM, so what is learnt does not depend on what
    was evicted. Time is mostly real time, because the pauses between turns last as long under any load. Requested keys
    move the clock too, so it works without real time. A tick lasts for a number of keys, and its work is fixed.
    """

    def __init__(self, num_classes: int) -> None:
        self.tick = 0
        self._now = 0.0
        self._seconds: float | None = None  # the real time that the clock has caught up with
        self._num_requests = 0
        self._num_keys = 0
        self._num_keys_in_tick = 0
        # These three have a row for each recent tick: its number modulo WATCHED_TICKS.
        self._tick_starts = np.zeros(WATCHED_TICKS)
        self._watched_keys = np.zeros((WATCHED_TICKS, num_classes))  # that were last requested in that tick
        self._age_bands = [0] * WATCHED_TICKS  # that those keys are in, at about the middle of this tick
        self._returns = np.zeros((hazards.NUM_BANDS, num_classes))
        self._exposure = np.zeros((hazards.NUM_BANDS, num_classes))  # the time that watched keys spent in each band
        self._relative_rates = np.ones(num_classes)  # each class's rate of return, as a multiple of the common one
        self._values = [[0.0] * hazards.NUM_BANDS] * num_classes

    def value(self, key_class: int, tick: int) -> float:
        """Return the hits that a key last requested in `tick` will bring for each unit of time in RAM."""
        if self.tick - tick >= WATCHED_TICKS:
            return 0.0
        return self._values[key_class][self._age_bands[tick % WATCHED_TICKS]]

    def watch(self, key_class: int, num_keys: int) -> None:
        """Start waiting for the return of keys that have just been requested."""
        self._watched_keys[self.tick % WATCHED_TICKS, key_class] += num_keys

    def stop_watching(self, key_class: int, tick: int, num_keys: int, *, has_returned: bool) -> None:
        """Stop waiting for keys last requested in `tick`, because they have returned or are being forgotten."""
        if self.tick - tick >= WATCHED_TICKS:
            return
        row = tick % WATCHED_TICKS
        self._watched_keys[row, key_class] -= num_keys
        if has_returned:
            band = bisect.bisect_right(hazards.BAND_STARTS, self._now - self._tick_starts[row]) - 1
            self._returns[band, key_class] += num_keys

    def advance(self, num_keys: int, num_resident: int, seconds: float | None) -> None:
        """Move the clock on to a request of `num_keys`, and start a new tick if this one is long enough."""
        self._num_requests += 1
        self._num_keys += num_keys
        self._now += num_keys + KEYS_PER_SECOND * self._catch_up(seconds, num_keys)
        self._num_keys_in_tick += num_keys
        if self._num_keys_in_tick < max(MIN_TICK_KEYS, num_resident / TICKS_PER_FILL):
            return
        self._num_keys_in_tick = 0
        elapsed = self._now - self._tick_starts[self.tick % WATCHED_TICKS]
        self._add_exposure(elapsed)
        self.tick += 1
        row = self.tick % WATCHED_TICKS
        self._tick_starts[row] = self._now
        self._watched_keys[row] = 0
        self._age_bands = hazards.find_bands(self._now - self._tick_starts + elapsed / 2)
        if self.tick % REVALUE_TICKS == 0:
            prior = PRIOR_REQUESTS * self._num_keys / self._num_requests
            rates, self._relative_rates = hazards.estimate(self._returns, self._exposure, self._relative_rates, prior)
            self._values = hazards.gittins_indices(rates.T).tolist()

    def _catch_up(self, seconds: float | None, num_keys: int) -> float:
        """Return the seconds by which this request moves the clock. It never goes back."""
        if seconds is None:
            return 0.0
        if self._seconds is None:
            self._seconds = seconds
        lag_keys = CLOCK_LAG_REQUESTS * self._num_keys / self._num_requests
        step = max(seconds - self._seconds, 0.0) * min(num_keys / lag_keys, 1.0)
        self._seconds += step
        return step

    def _add_exposure(self, elapsed: float) -> None:
        """Count this tick's waiting for every watched key, in each band that it passed through. All evidence decays."""
        rows = np.arange(self.tick, max(self.tick - WATCHED_TICKS, -1), -1) % WATCHED_TICKS  # the youngest first
        ages = self._now - self._tick_starts[rows]
        hazards.add_exposure(self._exposure, self._watched_keys[rows], ages, elapsed)
        self._exposure *= EVIDENCE_DECAY
        self._returns *= EVIDENCE_DECAY


# These containers never stop to copy or scan all that they contain. The garbage collector does not see their nodes,
# as its pass over millions would stop the daemon, so each container undoes its own cycles when it goes.


class _NodeTable:
    """Nodes by key, in shards. One dict of millions would stop the daemon each time that it was rebuilt."""

    def __init__(self) -> None:
        self._shards: list[dict[bytes, _KeyNode]] = [{} for _ in range(TABLE_SHARDS)]

    def __getitem__(self, key: bytes) -> _KeyNode:
        return self._shards[hash(key) % TABLE_SHARDS][key]

    def get(self, key: bytes) -> _KeyNode | None:
        return self._shards[hash(key) % TABLE_SHARDS].get(key)

    def create(self, key: bytes) -> _KeyNode:
        node = _KeyNode(key)
        self._shards[hash(key) % TABLE_SHARDS][key] = node
        return node

    def remove(self, key: bytes) -> None:
        del self._shards[hash(key) % TABLE_SHARDS][key]

    def __del__(self) -> None:
        for shard in self._shards:
            for node in shard.values():
                node.parent = None
                node.pool = None


class _LinkedQueue:
    """A circular, doubly linked list, from the oldest link to the youngest."""

    def __init__(self) -> None:
        self.size = 0
        self._sentinel = _QueueLink()
        self._sentinel.older = self._sentinel
        self._sentinel.younger = self._sentinel

    @property
    def oldest(self) -> Any:
        return self._sentinel.younger

    def push(self, link: _QueueLink) -> None:
        sentinel = self._sentinel
        link.older = sentinel.older
        link.younger = sentinel
        sentinel.older.younger = link
        sentinel.older = link
        self.size += 1

    def remove(self, link: _QueueLink) -> None:
        link.older.younger = link.younger
        link.younger.older = link.older
        link.older = None
        link.younger = None
        self.size -= 1

    def move_to_end(self, link: _QueueLink) -> None:
        self.remove(link)
        self.push(link)

    def __del__(self) -> None:
        while self.size:
            self.remove(self.oldest)
        self._sentinel.older = None
        self._sentinel.younger = None


class _SamplePool:
    """A set of nodes to sample from."""

    def __init__(self) -> None:
        self._nodes: list[_KeyNode] = []
        self._num_samples = 0

    def add(self, node: _KeyNode) -> None:
        node.pool = self
        node.pool_index = len(self._nodes)
        self._nodes.append(node)

    def remove(self, node: _KeyNode) -> None:
        last = self._nodes.pop()
        if last is not node:
            self._nodes[node.pool_index] = last
            last.pool_index = node.pool_index
        node.pool = None

    def sample(self, limit: int) -> list[_KeyNode]:
        """Return up to `limit` evenly spaced nodes, and others each time."""
        stride = len(self._nodes) // limit + 1
        self._num_samples += 1
        return self._nodes[self._num_samples % stride :: stride]
