"""Extends expiries, so that an entry stays until the `ttl` of the last request that relies on it has passed.

Each store asks for its whole chain to be kept for its `ttl`, or for ever. An entry in RAM takes the later expiry at
once. A record has the expiry in its header, so it has to be written again. That waits until the record has less than
half of the new `ttl` left, or a long prefix would be written again for every request.
"""

import asyncio
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple

from cachetools import TTLCache

from kvloom.core import threads
from kvloom.store.eviction import ExpiryQueue, expires_later
from kvloom.store.index import Index
from kvloom.store.reader import TierReader

# A gain below this share of the ttl is not worth a write, as when each step of one prefill extends the chain.
NEGLIGIBLE_GAIN = 0.05
QUERY_SECONDS = 10.0  # for a remote tier to answer; and before it is asked again about a key that needed nothing
MAX_UNLOCATED_KEYS = 1 << 16

TierKinds = tuple[str, ...] | None  # None is all of them


class _Renewal(NamedTuple):
    """The expiry that a request wants for one key."""

    expires: int  # 0 is never
    ttl: float
    tiers: TierKinds  # that the request stores to
    depth: int  # of the key in its chain


class _ScheduledRenewal(NamedTuple):
    renewal: _Renewal
    recorded_expiry: int  # what the key's records have now


class TtlRenewer:
    """Extends the expiries of entries at once, and has their records rewritten before those expire."""

    def __init__(
        self,
        index: Index,
        readers: Sequence[TierReader],
        rewrite: Callable[[dict[bytes, int], TierKinds], Awaitable[None]],
    ) -> None:
        """`rewrite` writes the records of some keys again, each with its new expiry."""
        self._index = index
        self._local_readers = [reader for reader in readers if reader.is_local]
        self._remote_readers = [reader for reader in readers if not reader.is_local]
        self._rewrite = rewrite
        self._scheduled: dict[bytes, _ScheduledRenewal] = {}
        self._due_times = ExpiryQueue()
        self._unlocated: dict[bytes, _Renewal] = {}  # keys that only a remote tier or a peer can have
        self._needed_nothing: TTLCache[bytes, None] = TTLCache(MAX_UNLOCATED_KEYS, QUERY_SECONDS)
        self._renew_all = False
        self._task: asyncio.Task[None] | None = None

    def __contains__(self, key: object) -> bool:
        """Return whether a key's records are scheduled to be rewritten in time."""
        return key in self._scheduled

    @property
    def has_renewals(self) -> bool:
        """Whether any renewal is running or planned."""
        return self._is_running() or bool(self._scheduled or self._unlocated)

    def extend(self, chain: Sequence[bytes], expires: int, tiers: Sequence[str] | None) -> None:
        """Keep what is cached of `chain` until at least `expires`."""
        renewal = _Renewal(expires, ttl=expires - time.time(), tiers=None if tiers is None else tuple(tiers), depth=0)
        absent_depths: dict[bytes, int] = {}
        for depth, key in enumerate(chain):
            if entry := self._index.entries.get(key):
                recorded_expiry = entry.header.expires
                if recorded_expiry:
                    self._index.extend_expiry(entry, expires)
                    self._schedule(key, renewal._replace(depth=depth), recorded_expiry)
            elif key in self._index.partial_entries:
                for partial_entry in self._index.partial_entries[key]:
                    self._index.extend_expiry(partial_entry.entry, expires)
            else:
                absent_depths[key] = depth

        for reader in self._local_readers:
            for key, info in reader.tier.list_entries(list(absent_depths)):
                self._schedule(key, renewal._replace(depth=absent_depths.pop(key)), info.expires)

        # A daemon that has never had an expiry in RAM spares its remote tiers the query.
        should_query = self._remote_readers and self._index.ledger.has_seen_expiry
        if should_query and len(self._unlocated) < MAX_UNLOCATED_KEYS:
            for key, depth in absent_depths.items():
                if key not in self._needed_nothing:
                    self._unlocated[key] = _later(renewal._replace(depth=depth), self._unlocated.get(key))

    def cancel(self, key: bytes) -> None:
        """Drop any renewal of a key."""
        self._scheduled.pop(key, None)
        self._unlocated.pop(key, None)
        self._due_times.set(key, 0)

    def tick(self) -> None:
        """Start on the renewals that are due, unless that work is running."""
        if (self._scheduled or self._unlocated) and not self._is_running():
            self._task = threads.critical_task(self._renew_due())

    def start_flush(self) -> None:
        """Start on every renewal, due or not, as a daemon that stops would lose them."""
        self._renew_all = self.has_renewals
        self.tick()

    async def wait_until_idle(self, deadline: float) -> bool:
        """Wait for the records that are being rewritten. Return False if that is late."""
        if self._task is None or self._task.done():
            return True
        done, _ = await asyncio.wait([self._task], timeout=max(deadline - time.monotonic(), 0))
        return bool(done)

    def close(self) -> None:
        """Abandon the running renewals."""
        if self._task:
            self._task.cancel()

    def _is_running(self) -> bool:
        return self._task is not None and not self._task.done()

    def _schedule(self, key: bytes, renewal: _Renewal, recorded_expiry: int) -> None:
        """Plan to rewrite a key's records, if they would expire too soon."""
        earlier = self._scheduled.get(key)
        if earlier:
            recorded_expiry = earlier.recorded_expiry
        has_lower_tiers = self._local_readers or self._remote_readers
        if not has_lower_tiers or not expires_later(renewal.expires, recorded_expiry):
            return
        if earlier:
            renewal = _later(renewal, earlier.renewal)
        self._scheduled[key] = _ScheduledRenewal(renewal, recorded_expiry)
        due_at = recorded_expiry - renewal.ttl / 2 if renewal.expires else 0
        self._due_times.set(key, max(int(due_at), 1))  # 1 is at once, where 0 would be never

    async def _renew_due(self) -> None:
        while True:
            await self._query_remote_tiers()
            keys = list(self._scheduled) if self._renew_all else self._due_times.pop_due()
            self._renew_all = False
            if not keys:
                return
            expiries_by_tiers = defaultdict[TierKinds, dict[bytes, int]](dict)
            for key in sorted(keys, key=lambda key: self._scheduled[key].renewal.depth):
                renewal, recorded_expiry = self._scheduled[key]
                self.cancel(key)
                if not renewal.expires or renewal.expires - recorded_expiry > NEGLIGIBLE_GAIN * renewal.ttl:
                    expiries_by_tiers[renewal.tiers][key] = renewal.expires
            for tiers, expiries in expiries_by_tiers.items():
                await self._rewrite(expiries, tiers)
            await asyncio.sleep(0)

    async def _query_remote_tiers(self) -> None:
        """Schedule the renewals of those unlocated keys that have an expiring record on a remote tier."""
        renewals = self._unlocated
        if not renewals:
            return
        self._unlocated = {}
        for reader in self._remote_readers:
            headers = await reader.describe(list(renewals), time.monotonic() + QUERY_SECONDS)
            for key, header in headers.items():
                if header.expires:
                    self._schedule(key, renewals.pop(key), header.expires)
        self._needed_nothing.update(dict.fromkeys(renewals))


def _later(renewal: _Renewal, other: _Renewal | None) -> _Renewal:
    """Return whichever renewal asks for the later expiry."""
    if other is None or expires_later(renewal.expires, other.expires):
        return renewal
    return other
