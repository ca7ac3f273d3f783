"""Writes from the arena to one lower tier, behind the stores that asked for them.

A queued write holds no RAM: an entry that is evicted before its turn is dropped, and counted. So a slow, full
or hung tier costs its own records, and never stops caching in RAM.
"""

import asyncio
import contextlib
import itertools
import time
from collections import ChainMap, Counter, deque
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass

from kvloom import host
from kvloom.store.guard import Guard
from kvloom.store.index import Entry, Index
from kvloom.store.tiers.base import Tier

MAX_QUEUED_KEYS = 1 << 18  # in jobs, and again in touches
TOUCH_SECONDS = 1.0  # how often hits in RAM refresh the tier's records


@dataclass(frozen=True, slots=True)
class Job:
    ticket: int
    chain: Sequence[bytes] = ()  # a job with no chain tidies the tier
    writes: Sequence[bytes] = ()


class Writer:
    def __init__(
        self, tier: Tier, index: Index, views: Callable[[Entry], list[memoryview]], counters: Counter[str]
    ) -> None:
        self.tier = tier
        self.guard = Guard(f"{tier.name}_write", min(host.cores(), 4), counters)
        self.progress = 0
        self._index = index
        self._views = views
        self._counters = counters
        self._jobs: deque[Job] = deque()
        self._queued_keys = 0
        self._touched: dict[bytes, None] = {}  # oldest first
        self._finished = -1  # the ticket of the last job done
        self._changed = asyncio.Event()
        self._arrived = asyncio.Event()
        self.put(Job(0))  # the first scan: no write may come before the accounting
        self._task = asyncio.create_task(self._run())

    def put(self, job: Job) -> None:
        if job.chain and self._queued_keys + len(job.chain) > MAX_QUEUED_KEYS:
            self._drop(job.writes)
        elif not job.chain and self._jobs and not self._jobs[-1].chain:
            self._jobs[-1] = job  # one tidying serves both
        else:
            self._jobs.append(job)
            self._queued_keys += len(job.chain)
            self._arrived.set()

    def touch(self, chain: Sequence[bytes]) -> None:
        touched = self._touched
        if len(touched) < MAX_QUEUED_KEYS:
            for key in reversed(chain):
                touched.pop(key, None)
                touched[key] = None

    async def reach(self, ticket: int, deadline: float) -> bool:
        """Wait until the job with `ticket`, and all before it, are done."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(deadline - time.monotonic()):
                while self._finished < ticket:
                    self._changed.clear()
                    await self._changed.wait()
        return self._finished >= ticket

    def close(self) -> None:
        self._task.cancel()
        self.guard.close()
        self.tier.close()

    async def _run(self) -> None:
        while True:
            self._arrived.clear()
            if not self._jobs:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(TOUCH_SECONDS):
                        await self._arrived.wait()
            if (pause := self.guard.retry_at - time.monotonic()) > 0:
                await asyncio.sleep(pause)
            if touched := list(reversed(self._touched)):
                self._touched = {}
                await self.guard.run(lambda: self.tier.touch(touched))
            if self._jobs:
                await self._do(self._next_job())
            while self._jobs and not self.guard.available:  # they would fail too; later ones are the retry
                job = self._next_job()
                self._drop(job.writes)
                self._finished = job.ticket
            self._changed.set()

    def _next_job(self) -> Job:
        job = self._jobs.popleft()
        self._queued_keys -= len(job.chain)
        return job

    async def _do(self, job: Job) -> None:
        # The chain is kept too, so that a tail which does not fit is dropped, and not written over its head.
        keep = ChainMap(self._index.pins, dict.fromkeys(job.chain, 1))
        await self.guard.run(lambda: self.tier.tidy(not job.chain, keep))
        if job.writes:
            # Fresh KV replaces any record of its key, as that one may be damaged.
            known = [key for key in job.writes if (entry := self._index.entries.get(key)) and entry.backed]
            there = await self.guard.run(lambda: self.tier.contains(known)) if known else None
            done = {key for key, found in zip(known, there or (), strict=False) if found}
            beyond = self._beyond_capacity(job).intersection(job.writes) - done
            self._drop(list(beyond))
            keys = (key for key in job.writes if key not in beyond and key not in done)
            await asyncio.gather(*(self._write_each(keys, keep) for _ in range(self.guard.threads)))
            self.touch(job.chain)
        self._finished = job.ticket

    def _beyond_capacity(self, job: Job) -> set[bytes]:
        """Writes race for room, so a tail that cannot fit beside its head must not even try."""
        entries = self._index.entries
        sizes = (entry.header.record_bytes if (entry := entries.get(key)) else 0 for key in job.chain)
        totals = zip(job.chain, itertools.accumulate(sizes), strict=True)
        return {key for key, total in totals if total > self.tier.capacity}

    async def _write_each(self, keys: Iterator[bytes], keep: Container[bytes]) -> None:
        for key in keys:
            entry = self._index.entries.get(key)
            if entry and time.monotonic() >= self.guard.retry_at and await self._write(entry, keep):
                self._counters[f"{self.tier.name}_writes"] += 1
                self._leave_memory(key)
            else:
                self._drop([key])
            self.progress += 1

    async def _write(self, entry: Entry, keep: Container[bytes]) -> bool:
        entry.holds += 1
        try:
            views = self._views(entry)
            entry.backed = bool(await self.guard.run(lambda: self.tier.write(entry.header, views, keep)))
        finally:
            self._index.release(entry)
        if entry.backed:
            self.guard.succeeded()
        return entry.backed

    def _drop(self, keys: Sequence[bytes]) -> None:
        self._counters[f"{self.tier.name}_dropped_writes"] += len(keys)
        for key in keys:
            self._leave_memory(key)

    def _leave_memory(self, key: bytes) -> None:
        if (entry := self._index.entries.get(key)) and entry.transient:
            self._index.remove(key)
