"""Writes from the arena to one lower tier, behind the stores that asked for them.

A queued write holds no RAM: an entry that is evicted before its turn is dropped, and counted. So a slow, full
or hung tier costs its own records, and never stops caching in RAM.
"""

import asyncio
import contextlib
import itertools
import time
from collections import ChainMap, Counter, deque
from collections.abc import Awaitable, Callable, Container, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from kvloom.core import host, threads
from kvloom.core.record import BadRecord, Header
from kvloom.store import codecs
from kvloom.store.breaker import STALL_SECONDS, Guard
from kvloom.store.expiries import outlasts
from kvloom.store.index import Entry, Index
from kvloom.store.reader import Reader

MAX_QUEUED_KEYS = 1 << 18  # in jobs, and again in touches
TOUCH_SECONDS = 1.0  # how often hits in RAM refresh the tier's records
REMOTE_PATIENCE = 60.0  # seconds; a library's write of a large record shows no progress


@dataclass(frozen=True, slots=True)
class Job:
    ticket: int
    chain: Sequence[bytes] = ()  # a job with no chain tidies the tier
    writes: Sequence[bytes] = ()
    renews: bool = False  # it is there to give records their entries' expiry


class Writer:
    def __init__(
        self,
        reader: Reader,
        index: Index,
        views: Callable[[Entry], list[memoryview]],
        counters: Counter[str],
        codec: str,
    ) -> None:
        """The tier's `reader` knows its health, and closes it. `codec` is for entries that name none."""
        self.tier, self.bit, self._reader, self._codec = reader.tier, reader.bit, reader, codec
        most, patience = (4, STALL_SECONDS) if reader.local else (8, REMOTE_PATIENCE)
        self.guard = Guard(f"{self.tier.name}_write", min(host.cores(), most), counters, patience)
        reader.on_recovery = self.guard.forgive
        self.progress = 0
        self.tidy_failed = False  # the last time, so a disk may have records that it does not know
        self.writing: dict[bytes, Entry] = {}
        self.renewed_later: Container[bytes] = ()  # keys whose records need not get their entries' expiry yet
        self.before_write: Callable[[], Awaitable[None]] | None = None  # applies other daemons' clears
        self._index = index
        self._views = views
        self._counters = counters
        self._jobs: deque[Job] = deque()
        self._queued_keys = 0
        self._touched: dict[bytes, None] = {}  # oldest first
        self._finished = -1  # the ticket of the last job done
        self._next_expiry = 0.0
        self._changed = asyncio.Event()
        self._arrived = asyncio.Event()
        self.put(Job(0))  # the first scan: no write may come before the accounting
        self._task = threads.critical_task(self._run())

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

    async def _run(self) -> None:
        while True:
            self._arrived.clear()
            if not self._jobs:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(TOUCH_SECONDS):
                        await self._arrived.wait()
            if (pause := self.guard.retry_at - time.monotonic()) > 0:
                await asyncio.sleep(pause)
            if not self._reader.down and (touched := list(reversed(self._touched))):
                self._touched = {}
                await self.guard.run(lambda: self.tier.touch(touched))
            if not self._reader.down and time.monotonic() > self._next_expiry:
                self._next_expiry = time.monotonic() + TOUCH_SECONDS
                await self.guard.run(self.tier.expire)
            if self._jobs and not self._reader.down:
                await self._do(self._next_job())
            # These would fail too. Later ones are the retry.
            while self._jobs and (self._reader.down or not self.guard.available):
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
        keep = ChainMap(self._index.pins, self._index.kept, dict.fromkeys(job.chain, 1))
        self.tidy_failed = not await self.guard.run(lambda: self._tidy(job, keep))
        if job.writes:
            done = await self._already_written(job)
            for key in done:
                self._leave_memory(key)
            beyond = self._beyond_capacity(job).intersection(job.writes) - done
            self._drop(list(beyond))
            keys = (key for key in job.writes if key not in beyond and key not in done)
            await asyncio.gather(*(self._write_each(keys, keep) for _ in range(self.guard.threads)))
            self.touch(job.chain)
        self._finished = job.ticket

    def _tidy(self, job: Job, keep: Container[bytes]) -> bool:
        self.tier.tidy(not job.chain, keep)
        return True

    async def _already_written(self, job: Job) -> set[bytes]:
        """Return the keys whose records can stay as they are. An entry takes over its record's later expiry."""
        entries = self._index.entries

        def is_replaced(entry: Entry) -> bool:
            # On a disk, fresh KV replaces any record of its key, as that one may be damaged. A network is spared that.
            return self._reader.local and not entry.backed & self.bit

        present = [entries[key] for key in job.writes if key in entries]
        asked = [entry.header.key for entry in present if entry.header.expires or not is_replaced(entry)]
        records = await self.guard.run(lambda: self.tier.describe_all(asked)) if asked else None
        done = set()
        for key, record in zip(asked, records or (), strict=False):
            if isinstance(record, BadRecord):
                self.guard.count(record)
            elif record and (entry := entries.get(key)):
                self._index.extend(entry, record.expires)
                can_wait = key in self.renewed_later and not job.renews
                ends_early = outlasts(entry.header.expires, record.expires) and not can_wait
                if not (ends_early or is_replaced(entry)):
                    done.add(key)
        return done

    def _beyond_capacity(self, job: Job) -> set[bytes]:
        """Writes race for room, so a tail that cannot fit beside its head must not even try."""
        headers = [entry.header if (entry := self._index.entries.get(key)) else None for key in job.chain]
        capacity = self.tier.capacity_for(next((one.tenant for one in headers if one), ""))
        sizes = (one.record_bytes if one and (one.codec or self._codec) in ("", "none") else 0 for one in headers)
        totals = zip(job.chain, itertools.accumulate(sizes), strict=True)
        return {key for key, total in totals if total > capacity}

    async def _write_each(self, keys: Iterator[bytes], keep: Container[bytes]) -> None:
        for key in keys:
            if self.before_write and self._is_usable():
                await self.before_write()
            entry = self._index.entries.get(key)
            if entry and self._is_usable() and await self._write(entry, keep):
                self._counters[f"{self.tier.name}_writes"] += 1
                self._leave_memory(key)
            else:
                self._drop([key])
            self.progress += 1

    def _is_usable(self) -> bool:
        return time.monotonic() >= self.guard.retry_at and not self._reader.down

    async def _write(self, entry: Entry, keep: Container[bytes]) -> bool:
        key = entry.header.key
        entry.holds += 1
        self.writing[key] = entry
        try:
            written = await self.guard.run(partial(self._encode_and_write, entry.header, self._views(entry), keep))
            if entry.cleared:
                await self.guard.run(lambda: self.tier.delete([key], "cleared"))
        finally:
            self.writing.pop(key, None)
            self._index.release(entry)
        if written:
            entry.backed |= self.bit
            self._counters[f"{self.tier.name}_written_bytes"] += written
            self.guard.succeeded()
        return bool(written)

    def _encode_and_write(self, header: Header, views: Sequence[memoryview], keep: Container[bytes]) -> int:
        """The record's bytes, or 0 if there is no room."""
        header, payload = codecs.encode(header, views, self._codec)
        return header.record_bytes * self.tier.write(header, payload, keep)

    def _drop(self, keys: Sequence[bytes]) -> None:
        fates = self._index.past.fates
        self._counters[f"{self.tier.name}_dropped_writes"] += sum(fates.get(key) != "cleared" for key in keys)
        for key in keys:
            self._leave_memory(key)

    def _leave_memory(self, key: bytes) -> None:
        if entry := self._index.entries.get(key):
            entry.due &= ~self.bit
            if entry.transient and not entry.due:
                self._index.remove(key)
