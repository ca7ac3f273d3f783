"""Reads from one lower tier into the arena.

Invariant: a load holds its entry until its thread is done, however long after the request gave up. So a late
read writes only into space that is still its own, and an entry becomes visible only once it is verified.
"""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, TypeVar

from kvloom import host
from kvloom.record import Header
from kvloom.store.guard import Guard
from kvloom.store.index import Entry, Index
from kvloom.store.tiers.base import Tier

T = TypeVar("T")
POLL_SECONDS = 0.1  # between checks, while a request waits, that the tier has not stalled


class Reader:
    def __init__(
        self, tier: Tier, index: Index, views: Callable[[Entry], list[memoryview]], counters: Counter[str]
    ) -> None:
        self.tier = tier
        self._index = index
        self._views = views
        self._counters = counters
        # Lookups have threads of their own, so they never queue behind a long load.
        self._probes = Guard(f"{tier.name}_probe", 2, counters)
        self._reads = Guard(f"{tier.name}_read", min(max(host.cores(), 2), 8), counters)

    @property
    def trouble(self) -> str | None:
        return self._probes.trouble or self._reads.trouble

    @property
    def resting(self) -> bool:
        """It has just failed, or hangs."""
        return not (self._probes.available and self._reads.available)

    async def contains(self, keys: Sequence[bytes], deadline: float) -> list[bool]:
        found = await self._probe([partial(self.tier.contains, keys)], deadline)
        return found[0] or [False] * len(keys)

    async def describe(self, keys: Sequence[bytes], deadline: float) -> dict[bytes, Header]:
        headers = await self._probe([partial(self.tier.describe, key) for key in keys], deadline)
        return {header.key: header for header in headers if header}

    async def load(self, entry: Entry) -> bool:
        """Fill and publish an entry from `Index.allocate`. The caller holds it until this returns."""
        if not await self._reads.run(partial(self.tier.read, entry.header, self._views(entry))):
            return False
        self._reads.succeeded()
        self._counters[f"{self.tier.name}_reads"] += 1
        entry.backed = True
        self._index.publish(entry)
        return True

    async def wait(self, tasks: Collection[asyncio.Task[Any]], deadline: float) -> None:
        """Until the tasks are done, the deadline has passed, or the tier has stalled."""
        while tasks := [task for task in tasks if not task.done()]:
            left = deadline - time.monotonic()
            if left <= 0 or self._probes.stalled or self._reads.stalled:
                self._counters[f"{self.tier.name}_timeouts"] += 1
                return
            await asyncio.wait(tasks, timeout=min(left, POLL_SECONDS))

    def close(self) -> None:
        self._probes.close()
        self._reads.close()

    async def _probe(self, calls: Sequence[Callable[[], T]], deadline: float) -> list[T | None]:
        if self.resting:
            self._counters[f"{self.tier.name}_skips"] += 1
            return [None] * len(calls)
        tasks = [asyncio.create_task(self._probes.run(call)) for call in calls]
        await self.wait(tasks, deadline)
        # Cancelling takes a call that has not started out of the queue.
        results = [None if task.cancel() else task.result() for task in tasks]
        if any(result is not None for result in results):
            self._probes.succeeded()
        return results
