"""Chooses which record leaves a disk tier next.

LRU needs only the index's times of use, so it costs no memory. The adaptive policy keeps about 1 KiB for each record,
with the keys that it remembers, so a disk follows it only while it has at most `MAX_ADAPTIVE_RECORDS`. A tenant at its
quota, and a directory whose volume is full, always lose their least recently used.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Container, Sequence
from functools import partial

from cachetools import LRUCache

from kvloom.store.breaker import heartbeat
from kvloom.store.eviction import EvictionPolicy, make_policy
from kvloom.store.tiers.disk.index import DiskIndex, IndexedRecord

MAX_ADAPTIVE_RECORDS = 1 << 17  # 4 TiB in entries of 32 MiB
MAX_QUEUED_KEYS = 1 << 18  # of the uses that the policy is still to be told of
# One search of the index finds this share of its records as candidates, within these bounds.
CANDIDATE_SHARE = 1 / 256
MAX_CANDIDATES = 1024
MAX_CANDIDATE_QUEUES = 32


class DiskEviction:
    """The order of eviction. Any thread may use it, and only `victim`, `update` and `catch_up` take any time."""

    def __init__(self, index: DiskIndex, policy_name: str) -> None:
        self._index = index
        self._policy_name = policy_name
        self._policy: EvictionPolicy | None = None  # None is LRU
        self._is_catching_up = False
        # The policy is told of events later and in their order, so that nobody waits for it.
        self._events: deque[Callable[[], object]] = deque()
        self._num_queued_keys = 0
        self._candidates: LRUCache[tuple[str | None, int | None], deque[IndexedRecord]] = LRUCache(MAX_CANDIDATE_QUEUES)
        self._lock = threading.Lock()
        index.watch(self._on_change)

    def add(self, key: bytes) -> None:
        """Note that a record has been written or read."""
        policy = self._policy
        if policy is not None:
            self._events.append(partial(policy.add, key))

    def touch(self, keys: Sequence[bytes]) -> None:
        """Mark records as used, the first key most recently."""
        self._index.touch(keys)
        policy = self._policy
        if policy is not None and self._has_room_for(keys):
            for chain in reversed(self._split_into_chains(keys)):
                self._events.append(partial(policy.touch, chain))

    def record_request(self, chain: Sequence[bytes], num_hits: int) -> None:
        """Have the policy learn from one request."""
        policy = self._policy
        if policy is not None and self._has_room_for(chain):
            self._events.append(partial(policy.record_request, chain, num_hits, time.monotonic()))

    def record_matches(self, keys: Sequence[bytes]) -> None:
        """Have the policy learn from a blend's matches."""
        policy = self._policy
        if policy is not None and self._has_room_for(keys):
            self._events.append(partial(policy.record_matches, keys))

    def update(self) -> None:
        """Tell the policy of all that has happened, or drop it if the records have become too many."""
        policy = self._policy  # so that it is freed outside the lock
        with self._lock:
            self._apply_events()
            if len(self._index) > MAX_ADAPTIVE_RECORDS:
                self._policy = None
        del policy

    def catch_up(self) -> None:
        """Take in the records that a scan has found, and start the policy if they are few enough."""
        with self._lock:
            self._candidates.clear()  # the scan may have found older ones
            if self._policy_name == "lru" or len(self._index) > MAX_ADAPTIVE_RECORDS:
                return
            if self._policy is None:
                self._policy = make_policy(self._policy_name)
            policy = self._policy
            self._is_catching_up = True
        try:
            for record in self._index.oldest(MAX_ADAPTIVE_RECORDS):
                policy.add(record.key)
                heartbeat()
        finally:
            self._is_catching_up = False

    def victim(self, keep: Container[bytes], tenant: str | None = None, directory: int | None = None) -> bytes | None:
        """Return the key to evict next, of one tenant or directory if that is given. It is never one in `keep`."""
        with self._lock:
            self._apply_events()
            policy = self._policy
            if policy is not None and tenant is None and directory is None and not self._is_catching_up:
                while key := policy.victim(lambda key: key not in keep):
                    if self._index.locate(key) is not None:
                        return key
                    policy.discard(key)  # it left before the policy was told that it had come
            return self._least_recently_used(keep, tenant, directory)

    def _least_recently_used(self, keep: Container[bytes], tenant: str | None, directory: int | None) -> bytes | None:
        """Return the oldest key that is not kept. Those that are passed over are in use, and become the youngest."""
        started_at = self._index.now()
        candidates = self._candidates.setdefault((tenant, directory), deque())
        while True:
            if not candidates:
                count = min(int(CANDIDATE_SHARE * len(self._index)) + 1, MAX_CANDIDATES)
                candidates.extend(self._index.oldest(count, tenant, directory))
                heartbeat()
            if not candidates:
                return None
            candidate = candidates.popleft()
            if self._index.get(candidate.key) != candidate:  # it has been used since the search, or has left
                continue
            if candidate.key not in keep:
                return candidate.key
            if candidate.used_at > started_at:
                return None
            self._index.touch([candidate.key])

    def _split_into_chains(self, keys: Sequence[bytes]) -> list[list[bytes]]:
        """Return the runs of records that follow each other. The policy takes the keys of one call to be one chain."""
        chains: list[list[bytes]] = []
        for record in filter(None, map(self._index.get, keys)):
            if chains and chains[-1][-1].startswith(record.info.parent):
                chains[-1].append(record.key)
            else:
                chains.append([record.key])
        return chains

    def _on_change(self, key: bytes, has_arrived: bool) -> None:
        policy = self._policy
        if policy is not None and not has_arrived:
            self._events.append(partial(policy.discard, key))

    def _has_room_for(self, keys: Sequence[bytes]) -> bool:
        self._num_queued_keys += len(keys)
        return self._num_queued_keys <= MAX_QUEUED_KEYS

    def _apply_events(self) -> None:
        if self._is_catching_up:
            return
        self._num_queued_keys = 0
        for _ in range(len(self._events)):
            self._events.popleft()()
            heartbeat()
