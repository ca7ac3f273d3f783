"""Claims keep an entry until the last request that relies on it has let go.

Each store claims its whole chain until its `ttl` has passed, or without an end. An entry in RAM takes the later time at
once. A record has the time in its header, so it has to be written again. That waits until the record has less than
half of the new `ttl` left, or a long prefix would be written again for every request.
"""

import asyncio
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple

from cachetools import TTLCache

from kvloom.core import threads
from kvloom.store.expiries import Expiries, outlasts
from kvloom.store.index import Index
from kvloom.store.reader import Reader

NEGLIGIBLE_GAIN = 0.05  # of a ttl. Less is not worth a write, as when the steps of one prefill each claim the chain.
ASK_SECONDS = 10.0  # for a remote tier to answer; and before it is asked again about a key that needed nothing
MAX_UNKNOWN_KEYS = 1 << 16

Tiers = tuple[str, ...] | None  # None is all of them


class Claim(NamedTuple):
    expires: int  # 0 is never
    ttl: float
    tiers: Tiers  # that its request stores to
    depth: int  # of the key in its chain


class Claims:
    def __init__(
        self, index: Index, readers: Sequence[Reader], rewrite: Callable[[dict[bytes, int], Tiers], Awaitable[None]]
    ) -> None:
        """`rewrite` writes the records of some keys again, each with its new expiry."""
        self._index = index
        self._local = [reader for reader in readers if reader.local]
        self._remote = [reader for reader in readers if not reader.local]
        self._rewrite = rewrite
        self._waiting: dict[bytes, tuple[Claim, int]] = {}  # each with the expiry that its records have
        self._due = Expiries()
        self._unknown: dict[bytes, Claim] = {}  # keys that only a remote tier or a peer can have
        self._needed_nothing: TTLCache[bytes, None] = TTLCache(MAX_UNKNOWN_KEYS, ASK_SECONDS)
        self._hurried = False
        self._task: asyncio.Task[None] | None = None

    def __contains__(self, key: object) -> bool:
        """Whether the key's records are to be written again in time."""
        return key in self._waiting

    def add(self, chain: Sequence[bytes], expires: int, tiers: Sequence[str] | None) -> None:
        """Keep what is cached of `chain` until at least `expires`."""
        claim = Claim(expires, expires - time.time(), None if tiers is None else tuple(tiers), depth=0)
        absent: dict[bytes, int] = {}
        for depth, key in enumerate(chain):
            if entry := self._index.entries.get(key):
                if recorded := entry.header.expires:
                    self._index.extend(entry, expires)
                    self._schedule(key, claim._replace(depth=depth), recorded)
            elif drafts := self._index.drafts.get(key):
                for draft in drafts:
                    self._index.extend(draft.entry, expires)
            else:
                absent[key] = depth
        for reader in self._local:
            for key, label in reader.tier.labels(list(absent)):
                self._schedule(key, claim._replace(depth=absent.pop(key)), label.expires)
        # A daemon that has never met an expiry spares its remote tiers the question.
        if self._remote and self._index.has_met_expiry and len(self._unknown) < MAX_UNKNOWN_KEYS:
            for key, depth in absent.items():
                if key not in self._needed_nothing:
                    self._unknown[key] = _later(claim._replace(depth=depth), self._unknown.get(key))

    def forget(self, key: bytes) -> None:
        self._waiting.pop(key, None)
        self._unknown.pop(key, None)
        self._due.set(key, 0)

    def hurry(self) -> None:
        """Write every waiting claim to its records now, as a daemon that stops would lose it."""
        self._hurried = bool(self._waiting or self._unknown)
        self.tick()

    def tick(self) -> None:
        if (self._waiting or self._unknown) and (self._task is None or self._task.done()):
            self._task = threads.critical_task(self._renew())

    async def settle(self, deadline: float) -> bool:
        """Wait for the records that are being written again."""
        if self._task is None or self._task.done():
            return True
        done, _ = await asyncio.wait([self._task], timeout=max(deadline - time.monotonic(), 0))
        return bool(done)

    def close(self) -> None:
        if self._task:
            self._task.cancel()

    def _schedule(self, key: bytes, claim: Claim, recorded: int) -> None:
        earlier, recorded = self._waiting.get(key, (None, recorded))
        if (self._local or self._remote) and outlasts(claim.expires, recorded):
            claim = _later(claim, earlier)
            self._waiting[key] = claim, recorded
            due = recorded - claim.ttl / 2 if claim.expires else 0
            self._due.set(key, max(int(due), 1))

    async def _renew(self) -> None:
        while True:
            await self._ask_remote_tiers()
            keys = list(self._waiting) if self._hurried else self._due.take_due()
            self._hurried = False
            if not keys:
                return
            claims = [(key, *self._waiting[key]) for key in keys]
            by_tiers = defaultdict[Tiers, dict[bytes, int]](dict)
            for key, claim, recorded in sorted(claims, key=lambda one: one[1].depth):
                self.forget(key)
                if not claim.expires or claim.expires - recorded > NEGLIGIBLE_GAIN * claim.ttl:
                    by_tiers[claim.tiers][key] = claim.expires
            for tiers, expiries in by_tiers.items():
                await self._rewrite(expiries, tiers)
            await asyncio.sleep(0)

    async def _ask_remote_tiers(self) -> None:
        claims, self._unknown = self._unknown, {}
        for reader in self._remote if claims else ():
            headers = await reader.describe(list(claims), time.monotonic() + ASK_SECONDS)
            for key, header in headers.items():
                if header.expires:
                    self._schedule(key, claims.pop(key), header.expires)
        self._needed_nothing.update(dict.fromkeys(claims))


def _later(claim: Claim, other: Claim | None) -> Claim:
    return other if other and not outlasts(claim.expires, other.expires) else claim
