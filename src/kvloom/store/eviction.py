"""Decides what leaves RAM, and when: by eviction order, by a tenant's quota, or by expiry.

RAM's index keeps a `TierLedger`, which only chooses keys; the index removes them. The disk has its own order, in
`tiers/disk/eviction.py`.
"""

import heapq
import itertools
import math
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol, Self

from kvloom.core.containers import intern_name
from kvloom.core.record import Header
from kvloom.store.adaptive import AdaptivePolicy
from kvloom.store.miss_history import MissHistory

DEFAULT_TENANT = "default"  # among quotas, it stands for each salt that has no quota of its own
EXPIRY_BATCH = 512  # keys
MAX_OLDEST_KEYS = 512  # that LRU keeps apart as its next victims
MIN_STALE_SECONDS = 1024  # with no key left, that the expiry heap may always have

KeyFilter = Callable[[bytes], bool]


class EvictionPolicy(Protocol):
    """The order in which keys are evicted."""

    def add(self, key: bytes) -> None:
        """Start tracking a key, which may be tracked already."""

    def discard(self, key: bytes) -> None:
        """Stop tracking a key, after `victim` or any other removal. The key may be unknown."""

    def touch(self, chain: Sequence[bytes]) -> None:
        """Mark a chain as used. This is called at the end of each lease, so several times for one request."""

    def record_request(self, chain: Sequence[bytes], num_hits: int, now: float | None = None) -> None:
        """Learn from one request, before its store. Its first `num_hits` keys were on some tier, or in the engine.

        `now` is in seconds on any steady clock.
        """

    def record_matches(self, keys: Sequence[bytes]) -> None:
        """Learn that a blend has found these keys' text in a prompt, at another position."""

    def victim(self, is_evictable: KeyFilter) -> bytes | None:
        """Return the key to evict next, or None if no key is evictable.

        A key that `is_evictable` refuses is taken to be in use, and so becomes the most recently used.
        """


def make_policy(name: str) -> EvictionPolicy:
    """Return the policy that the setting `eviction` names."""
    return AdaptivePolicy() if name == "adaptive" else LruPolicy()


class LruPolicy:
    """An `EvictionPolicy` that evicts the least recently used key, and of one chain, the tail first.

    A chunk is useless without those before it. Touching a chain from its tail to its head keeps every parent
    younger than its children, so no tree is needed.

    The order is in plain dicts of bytes, which the garbage collector passes over. It would walk an `OrderedDict`.
    """

    def __init__(self) -> None:
        # A dict finds its first key only by skipping all that were removed before it. So victims come from a short one.
        self._oldest: dict[bytes, bool] = {}  # oldest first; each value is True
        self._younger: dict[bytes, bool] = {}  # the rest, likewise

    def add(self, key: bytes) -> None:
        """Add a new key as the youngest."""
        if key not in self._oldest:
            self._younger[key] = True

    def discard(self, key: bytes) -> None:
        """Remove a key, if it is tracked."""
        self._oldest.pop(key, None)
        self._younger.pop(key, None)

    def touch(self, chain: Sequence[bytes]) -> None:
        """Make a chain's keys the youngest, and its head the youngest of all."""
        oldest = self._oldest
        younger = self._younger
        for key in reversed(chain):
            if younger.pop(key, False) or oldest.pop(key, False):
                younger[key] = True

    def record_request(self, chain: Sequence[bytes], num_hits: int, now: float | None = None) -> None:
        """Do nothing, as LRU needs only `touch`."""

    def record_matches(self, keys: Sequence[bytes]) -> None:
        """Do nothing, as LRU needs only `touch`."""

    def victim(self, is_evictable: KeyFilter) -> bytes | None:
        """Return the oldest evictable key. Keys that are passed over are in use, so they become the youngest."""
        for _ in range(len(self._oldest) + len(self._younger)):
            if not self._oldest:
                keys = list(itertools.islice(self._younger, MAX_OLDEST_KEYS))
                self._oldest = {key: self._younger.pop(key) for key in keys}
            key = next(iter(self._oldest))
            if is_evictable(key):
                return key
            self._younger[key] = self._oldest.pop(key)
        return None


def expires_later(expires: int, other: int) -> bool:
    """Return whether `expires` is later than `other`. Both are in Unix time, and 0 means never."""
    if not other:
        return False
    return not expires or expires > other


class ExpiryQueue:
    """Keys, ordered by the second of Unix time at which each is due."""

    def __init__(self) -> None:
        self._expiries: dict[bytes, int] = {}
        self._keys_by_second: dict[int, dict[bytes, None]] = {}  # not sets, which the garbage collector would walk
        self._seconds: list[int] = []  # a heap, which also has seconds with no key left

    def __len__(self) -> int:
        return len(self._expiries)

    def set(self, key: bytes, expires: int) -> None:
        """Set when a key is due. 0 means never, and removes the key."""
        if old := self._expiries.pop(key, 0):
            del self._keys_by_second[old][key]
            if not self._keys_by_second[old]:
                del self._keys_by_second[old]
        if not expires:
            return
        self._expiries[key] = expires
        if expires not in self._keys_by_second:
            self._keys_by_second[expires] = {}
            heapq.heappush(self._seconds, expires)
            if len(self._seconds) > 2 * len(self._keys_by_second) + MIN_STALE_SECONDS:
                self._seconds = sorted(self._keys_by_second)
        self._keys_by_second[expires][key] = None

    @property
    def may_have_due(self) -> bool:
        """Whether some key may be due. A second that has no key left can make this true."""
        return bool(self._seconds) and self._seconds[0] <= time.time()

    def pop_due(self, limit: int = EXPIRY_BATCH) -> list[bytes]:
        """Remove and return up to `limit` keys that are due, the earliest first."""
        due: list[bytes] = []
        while len(due) < limit and self.may_have_due:
            keys = self._keys_by_second.get(self._seconds[0])
            if keys:
                key, _ = keys.popitem()
                del self._expiries[key]
                due.append(key)
            else:
                self._keys_by_second.pop(heapq.heappop(self._seconds), None)
        return due


def find_quota(quotas: Mapping[str, int], tenant: str) -> int | None:
    """Return a tenant's quota in bytes, or None if it has none. The default does not apply to unsalted prompts."""
    if tenant in quotas:
        return quotas[tenant]
    return quotas.get(DEFAULT_TENANT) if tenant else None


class EntryInfo(NamedTuple):
    """The part of a header that quotas, expiry, `kvloom list` and `kvloom clear` need. A disk keeps millions."""

    model: str
    tenant: str
    tokens: int
    size: int  # in bytes, on its tier
    expires: int
    position: int = 0
    parent: bytes = b""
    lineage: bytes = b""

    @classmethod
    def from_header(cls, header: Header, size: int) -> Self:
        """Summarise an entry that takes `size` bytes."""
        return cls(
            model=intern_name(header.model),
            tenant=intern_name(header.tenant),
            tokens=header.tokens,
            size=size,
            expires=header.expires,
            position=header.position,
            parent=header.parent,
            lineage=header.lineage,
        )


class TierLedger:
    """RAM's eviction order, tenants' usage and expiries, kept in step. It is not thread-safe.

    Bytes are charged apart from `add` and `remove`, as an entry takes room before it is visible and after it is not.
    """

    def __init__(self, policy: EvictionPolicy, history: MissHistory) -> None:
        self.policy = policy
        self.history = history
        self.expiries = ExpiryQueue()
        self.has_seen_expiry = False  # whether RAM has ever had an entry with a `ttl`
        self.quotas: Mapping[str, int] = {}  # in bytes, by tenant
        self.used_by_tenant: dict[str, int] = {}
        self._order_by_tenant: defaultdict[str, LruPolicy] = defaultdict(LruPolicy)

    def add(self, header: Header) -> None:
        """Record that an entry has arrived. Its bytes must be charged already."""
        self.policy.add(header.key)
        self._order_by_tenant[header.tenant].add(header.key)
        if header.expires:
            self.expiries.set(header.key, header.expires)
            self.has_seen_expiry = True
        self.history.record_insert(header)

    def remove(self, key: bytes, tenant: str | None, reason: str | None) -> None:
        """Record that a key has left. `tenant` is None if it was never added; `reason` explains later misses."""
        self.policy.discard(key)
        self.expiries.set(key, 0)
        if tenant is not None and tenant in self._order_by_tenant:
            self._order_by_tenant[tenant].discard(key)
        if reason:
            self.history.record_removal(key, reason)

    def touch(self, chain: Sequence[bytes], tenant: str | None) -> None:
        """Mark a chain as used. `tenant` is None if the tier contains none of it."""
        self.policy.touch(chain)
        if tenant is not None and tenant in self._order_by_tenant:
            self._order_by_tenant[tenant].touch(chain)

    def charge(self, tenant: str, size: int) -> None:
        """Add `size` bytes to a tenant's usage. A negative size gives them back."""
        used = self.used_by_tenant.get(tenant, 0) + size
        if used:
            self.used_by_tenant[tenant] = used
        else:
            self.used_by_tenant.pop(tenant, None)
            self._order_by_tenant.pop(tenant, None)

    def quota(self, tenant: str) -> float:
        """Return a tenant's quota in bytes, which is infinite if it has none."""
        quota = find_quota(self.quotas, tenant)
        return math.inf if quota is None else quota

    def fits_quota(self, tenant: str, size: int) -> bool:
        """Return whether a tenant may take `size` more bytes."""
        return self.used_by_tenant.get(tenant, 0) + size <= self.quota(tenant)

    def tenant_victim(self, tenant: str, is_evictable: KeyFilter) -> bytes | None:
        """Return a tenant's oldest evictable key. A tenant at its quota makes room among its own entries."""
        order = self._order_by_tenant.get(tenant)
        return order.victim(is_evictable) if order else None
