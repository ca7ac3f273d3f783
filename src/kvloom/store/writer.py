"""Write-behind: copies entries from the arena to one lower tier, after the stores that asked for that.

Invariant: a queued write keeps nothing in RAM. An entry that is evicted before its turn is dropped, and counted. So a
slow, full or hung tier costs its own records, and never stops caching in RAM.
"""

import asyncio
import contextlib
import time
from collections import ChainMap, Counter, deque
from collections.abc import Awaitable, Callable, Container, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from kvloom.core import host, threads
from kvloom.core.record import BadRecord, Header
from kvloom.store import codecs
from kvloom.store.breaker import STALL_SECONDS, CircuitBreaker
from kvloom.store.eviction import expires_later
from kvloom.store.index import Entry, Index
from kvloom.store.reader import TierReader
from kvloom.store.tiers.tier import LocalTier

FIRST_SCAN_TICKET = 0
MAX_QUEUED_KEYS = 1 << 18  # in jobs, and again in touches
UPKEEP_SECONDS = 1.0  # how often hits in RAM refresh the tier's records, and expired records are removed
REMOTE_STALL_SECONDS = 60.0  # long, as a library's write of a large record shows no progress
MAX_DISK_THREADS = 4
MAX_REMOTE_THREADS = 8


@dataclass(frozen=True, slots=True)
class WriteJob:
    """The writes of one store. A job without a chain only has the disk scanned and brought within its bounds."""

    ticket: int  # later jobs have higher ones
    chain: Sequence[bytes] = ()
    keys_to_write: Sequence[bytes] = ()
    is_renewal: bool = False  # its purpose is to give records their entries' later expiry


class TierWriter:
    """The write side of one lower tier: a queue of jobs, and a task that does them in order."""

    def __init__(
        self,
        reader: TierReader,
        disk: LocalTier | None,
        index: Index,
        views_of: Callable[[Entry], list[memoryview]],
        counters: Counter[str],
        default_codec: str,
    ) -> None:
        """The tier's `reader` knows its health, and closes it. `disk` is that same tier, if it is this machine's."""
        self.tier = reader.tier
        self.tier_bit = reader.tier_bit
        self.breaker = CircuitBreaker(
            f"{self.tier.name}_write",
            num_threads=min(host.available_cores(), MAX_DISK_THREADS if disk else MAX_REMOTE_THREADS),
            counters=counters,
            stall_seconds=STALL_SECONDS if disk else REMOTE_STALL_SECONDS,
        )
        reader.on_recovery = self.breaker.reset
        self.progress = 0  # grows with each write that is done or dropped
        self.last_scan_failed = False  # if so, the disk may have records that it does not know of
        self.in_flight: dict[bytes, Entry] = {}
        self.scheduled_renewals: Container[bytes] = ()  # keys whose records need not get their entries' expiry yet
        self.before_write: Callable[[], Awaitable[None]] | None = None  # applies other daemons' clears
        self._reader = reader
        self._disk = disk
        self._index = index
        self._views_of = views_of
        self._counters = counters
        self._default_codec = default_codec
        self._jobs: deque[WriteJob] = deque()
        self._num_queued_keys = 0
        self._touched: dict[bytes, None] = {}  # oldest first
        self._finished_ticket = -1
        self._next_expiry_at = 0.0
        self._job_arrived = asyncio.Event()
        self._job_finished = asyncio.Event()
        self.submit(WriteJob(FIRST_SCAN_TICKET))  # no write may come before the disk knows what it contains
        self._task = threads.critical_task(self._run_forever())

    def submit(self, job: WriteJob) -> None:
        """Queue a job, or drop its writes if the queue is full."""
        if job.chain and self._num_queued_keys + len(job.chain) > MAX_QUEUED_KEYS:
            self._drop(job.keys_to_write)
        elif not job.chain and self._jobs and not self._jobs[-1].chain:
            self._jobs[-1] = job  # one scan serves both
        else:
            self._jobs.append(job)
            self._num_queued_keys += len(job.chain)
            self._job_arrived.set()

    def touch(self, chain: Sequence[bytes]) -> None:
        """Have a chain's records marked as used, with the next batch."""
        touched = self._touched
        if len(touched) < MAX_QUEUED_KEYS:
            for key in reversed(chain):
                touched.pop(key, None)
                touched[key] = None

    async def wait_for_ticket(self, ticket: int, deadline: float) -> bool:
        """Wait until the job with `ticket`, and all before it, are done. Return False if that is late."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(deadline - time.monotonic()):
                while self._finished_ticket < ticket:
                    self._job_finished.clear()
                    await self._job_finished.wait()
        return self._finished_ticket >= ticket

    def close(self) -> None:
        """Stop, and abandon the queued jobs."""
        self._task.cancel()
        self.breaker.close()

    async def _run_forever(self) -> None:
        while True:
            await self._wait_for_work()
            await self._do_upkeep()
            if self._jobs and not self._is_tier_down():
                await self._run_job(self._pop_job())
            # After a failure, the queued jobs would fail too. Later jobs are the retry.
            while self._jobs and (self._is_tier_down() or self.breaker.is_open):
                job = self._pop_job()
                self._drop(job.keys_to_write)
                self._finished_ticket = job.ticket
            self._job_finished.set()

    async def _wait_for_work(self) -> None:
        """Wait for a job or the time for upkeep, and then for the end of any pause after a failure."""
        self._job_arrived.clear()
        if not self._jobs:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(UPKEEP_SECONDS):
                    await self._job_arrived.wait()
        pause = self.breaker.retry_at - time.monotonic()
        if pause > 0:
            await asyncio.sleep(pause)

    async def _do_upkeep(self) -> None:
        """Pass on the touches, and have expired records removed."""
        if self._touched and not self._is_tier_down():
            youngest_first = list(reversed(self._touched))
            self._touched = {}
            await self.breaker.run(partial(self.tier.touch, youngest_first))
        if time.monotonic() > self._next_expiry_at and not self._is_tier_down():
            self._next_expiry_at = time.monotonic() + UPKEEP_SECONDS
            await self.breaker.run(self.tier.expire)

    def _pop_job(self) -> WriteJob:
        job = self._jobs.popleft()
        self._num_queued_keys -= len(job.chain)
        return job

    async def _run_job(self, job: WriteJob) -> None:
        # The job's chain is kept too, so that a tail which does not fit is dropped, and not written over its head.
        keep = ChainMap(self._index.pins, self._index.disk_pins, dict.fromkeys(job.chain, 1))
        if self._disk:
            await self._tidy_disk(self._disk, keep, force_scan=not job.chain)
        if job.keys_to_write:
            up_to_date = await self._find_up_to_date(job)
            for key in up_to_date:
                self._mark_done(key)
            too_large = self._find_beyond_capacity(job.chain).intersection(job.keys_to_write) - up_to_date
            self._drop(list(too_large))
            # The workers share one iterator, so each key is written once, and roughly in order.
            keys = (key for key in job.keys_to_write if key not in too_large and key not in up_to_date)
            await asyncio.gather(*(self._write_keys(keys, keep) for _ in range(self.breaker.num_threads)))
            self.touch(job.chain)
        self._finished_ticket = job.ticket

    async def _tidy_disk(self, disk: LocalTier, keep: Container[bytes], *, force_scan: bool) -> None:
        def tidy() -> bool:
            disk.tidy(force_scan, keep)
            return True

        self.last_scan_failed = not await self.breaker.run(tidy)

    async def _find_up_to_date(self, job: WriteJob) -> set[bytes]:
        """Return the keys whose records can stay as they are. An entry takes over its record's later expiry."""
        entries = self._index.entries
        resident = [entries[key] for key in job.keys_to_write if key in entries]
        keys = [entry.header.key for entry in resident if entry.header.expires or not self._must_replace(entry)]
        if not keys:
            return set()
        records = await self.breaker.run(partial(self.tier.describe_all, keys))
        up_to_date = set()
        for key, record in zip(keys, records or (), strict=False):
            if isinstance(record, BadRecord):
                self.breaker.count_bad_record(record)
                continue
            entry = entries.get(key)
            if record is None or entry is None:
                continue
            self._index.extend_expiry(entry, record.expires)
            needs_renewal = expires_later(entry.header.expires, record.expires)
            if needs_renewal and (job.is_renewal or key not in self.scheduled_renewals):
                continue
            if not self._must_replace(entry):
                up_to_date.add(key)
        return up_to_date

    def _must_replace(self, entry: Entry) -> bool:
        """On a disk, fresh KV replaces any record of its key, as that one may be damaged. A network is spared that."""
        return self._disk is not None and not entry.backed_by & self.tier_bit

    def _find_beyond_capacity(self, chain: Sequence[bytes]) -> set[bytes]:
        """Return the tail of a chain that cannot fit beside its head. Writes race for room, so it must not try."""
        entries = [self._index.entries.get(key) for key in chain]
        tenant = next((entry.header.tenant for entry in entries if entry), "")
        capacity = self.tier.capacity_for(tenant)
        beyond = set()
        total_bytes = 0
        for key, entry in zip(chain, entries, strict=True):
            if entry and not self._uses_codec(entry.header):  # the size of an encoded record is not known yet
                total_bytes += entry.header.record_bytes
            if total_bytes > capacity:
                beyond.add(key)
        return beyond

    async def _write_keys(self, keys: Iterator[bytes], keep: Container[bytes]) -> None:
        for key in keys:
            if self.before_write and self._can_write():
                await self._reader.ready.wait()
                await self.before_write()
            entry = self._index.entries.get(key)
            if entry and self._can_write() and await self._write_entry(entry, keep):
                self._counters[f"{self.tier.name}_writes"] += 1
                self._mark_done(key)
            else:
                self._drop([key])
            self.progress += 1

    async def _write_entry(self, entry: Entry, keep: Container[bytes]) -> bool:
        """Write one entry under a lease, and return whether that worked."""
        key = entry.header.key
        entry.lease_count += 1
        self.in_flight[key] = entry
        try:
            write = partial(self._write_record, entry.header, self._views_of(entry), keep)
            written_bytes = await self.breaker.run(write)
            if entry.is_cleared:  # while it was being written
                await self.breaker.run(partial(self.tier.delete, [key], "cleared"))
        finally:
            self.in_flight.pop(key, None)
            self._index.release(entry)
        if not written_bytes:
            return False
        entry.backed_by |= self.tier_bit
        self._counters[f"{self.tier.name}_written_bytes"] += written_bytes
        self.breaker.record_success()
        return True

    def _write_record(self, header: Header, payload: Sequence[memoryview], keep: Container[bytes]) -> int:
        """Encode and write a record, on a worker thread. Return its size, or 0 if there is no room."""
        if self._uses_codec(header):
            header, payload = codecs.encode(header, payload, self._default_codec)
        else:
            header = header.without_codec
        return header.record_bytes if self.tier.write(header, payload, keep) else 0

    def _uses_codec(self, header: Header) -> bool:
        return (header.codec or self._default_codec) not in ("", "none")

    def _is_tier_down(self) -> bool:
        """Return whether a remote tier is waiting for a health check. A disk is simply tried again."""
        return self._disk is None and self._reader.is_down

    def _can_write(self) -> bool:
        return time.monotonic() >= self.breaker.retry_at and not self._is_tier_down()

    def _drop(self, keys: Sequence[bytes]) -> None:
        """Give up on writes. They count as dropped, unless their entries were cleared."""
        for key in keys:
            if self._index.history.removal_reason(key) != "cleared":
                self._counters[f"{self.tier.name}_dropped_writes"] += 1
            self._mark_done(key)

    def _mark_done(self, key: bytes) -> None:
        """Note that this tier is done with a key. A transient entry leaves RAM once every tier is."""
        entry = self._index.entries.get(key)
        if entry is None:
            return
        entry.pending_tiers &= ~self.tier_bit
        if entry.is_transient and not entry.pending_tiers:
            self._index.remove(key)
