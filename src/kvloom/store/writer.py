"""Write-behind: copies entries from the arena to one lower tier, after the stores that asked for that.

One task takes the jobs in order, and starts each write as a thread becomes free. It goes on to the next job while the
last writes of one are running, so that small jobs keep a disk busy too.

Two kinds of write are put off, and done later if their entries are still in RAM: those that failed, and, while the
disk is behind, those that are unlikely ever to be read.

Invariant: a queued write keeps nothing in RAM. An entry that is evicted before its turn is dropped, and counted. So a
slow, full or hung tier costs its own records, and never stops caching in RAM.
"""

import asyncio
import contextlib
import itertools
import math
import time
from collections import ChainMap, Counter, deque
from collections.abc import Awaitable, Callable, Container, Coroutine, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial

from kvloom.core import host, threads
from kvloom.core.record import BadRecord, Header
from kvloom.store import codecs
from kvloom.store.backlog import BATCH_KEYS, LATE_BATCH_KEYS, LateWrites, Touches
from kvloom.store.breaker import RETRY_SECONDS, STALL_SECONDS, CircuitBreaker
from kvloom.store.eviction import expires_later
from kvloom.store.index import Entry, Index
from kvloom.store.pacer import Pacer
from kvloom.store.reader import TierReader
from kvloom.store.tiers.tier import LocalTier, batches

FIRST_SCAN_TICKET = 0
MAX_QUEUED_KEYS = 1 << 18  # to write, and again in the jobs' chains
UPKEEP_SECONDS = 1.0  # how often expired records are removed, and touches that are due are passed on
REMOTE_STALL_SECONDS = 60.0  # long, as a library's write of a large record shows no progress
REMOTE_TOUCH_SECONDS = 10.0  # for which the touches of a remote tier may wait
WRITES_PER_DIRECTORY = 4  # that run at once
MAX_REMOTE_WRITES = 8
UPKEEP_THREADS = 2  # beside those that write
SCAN_BEFORE_WRITES_SECONDS = 1.0  # after the start, for which writes wait for the first scan
SCAN_BEFORE_FLUSH_SECONDS = 3.0  # and for which a flush does
MAX_FAILED_ROUNDS = 3  # of late writes in a row, after which a stop gives up on the tier

BEHIND_SECONDS = 1.0  # a disk is the limit if a job has been queued for so long


@dataclass(eq=False, slots=True)
class WriteJob:
    """The writes of one store. A job without a chain ends all earlier writes, and then has the disk scanned."""

    ticket: float  # later jobs have higher ones
    chain: Sequence[bytes] = ()
    keys_to_write: Sequence[bytes] = ()
    is_renewal: bool = False  # its purpose is to give records their entries' later expiry
    is_likely_read: bool = True  # if not, it gives way to other jobs while the disk is behind
    needs_first_scan: bool = True  # for a job without a chain: it waits for that, however long it takes
    queued_at: float = field(default_factory=time.monotonic)


class TierWriter:
    """The write side of one lower tier: a queue of jobs, and a task that starts them in order."""

    def __init__(
        self,
        reader: TierReader,
        disk: LocalTier | None,
        index: Index,
        views_of: Callable[[Entry], list[memoryview]],
        counters: Counter[str],
        default_codec: str,
        pacer: Pacer,
    ) -> None:
        """The tier's `reader` knows its health, and closes it. `disk` is that same tier, if it is this machine's."""
        self.tier = reader.tier
        self.tier_bit = reader.tier_bit
        max_writes = min(host.available_cores(), MAX_REMOTE_WRITES)
        if disk:
            max_writes = WRITES_PER_DIRECTORY * disk.num_directories
        self.breaker = CircuitBreaker(
            f"{self.tier.name}_write",
            num_threads=max_writes + UPKEEP_THREADS,
            counters=counters,
            stall_seconds=STALL_SECONDS if disk else REMOTE_STALL_SECONDS,
        )
        reader.on_recovery = self.breaker.reset
        self.progress = 0  # grows with each write that is done or dropped
        self.num_lost_writes = 0  # that were dropped for good
        self.last_scan_failed = False  # if so, the disk may have records that it does not know of
        self.in_flight: dict[bytes, Entry] = {}
        self.scheduled_renewals: Container[bytes] = ()  # keys whose records need not get their entries' expiry yet
        self.before_write: Callable[[], Awaitable[None]] | None = None  # applies other daemons' clears
        self.make_room: Callable[[int], Awaitable[None]] | None = None  # for so many bytes, before the tier evicts
        self.late_writes = LateWrites()  # any job does those of its chain
        self.is_late_for_any_tier: Callable[[bytes], bool] = self.late_writes.__contains__
        self._reader = reader
        self._disk = disk
        self._index = index
        self._views_of = views_of
        self._counters = counters
        self._default_codec = default_codec
        self._pacer = pacer

        self._jobs: deque[WriteJob] = deque()
        self._num_queued_keys = 0
        self._num_chain_keys = 0
        self._num_likely_jobs = 0
        self._num_failed_rounds = 0
        self._started_jobs: set[WriteJob] = set()  # that have left the queue, and have not finished
        self._writes: dict[bytes, asyncio.Task[None]] = {}  # that are running, by key
        self._free_threads = asyncio.Semaphore(max_writes)
        self._tasks: set[asyncio.Task[None]] = set()
        self._has_news = asyncio.Event()
        self._job_finished = asyncio.Event()

        index.watchers.append(self._forget_if_gone)
        self._touches = Touches(UPKEEP_SECONDS if disk else REMOTE_TOUCH_SECONDS)
        self._touching = asyncio.Lock()
        self._next_expiry_at = 0.0
        self._started_at = time.monotonic()
        self._first_scan = self._start_task(self._tidy_disk(force_scan=True))
        self._start_task(self._run_forever())

    @property
    def is_working(self) -> bool:
        """Whether the tier takes writes: it is not down, has not just failed, and does not hang."""
        return not (self.breaker.is_open or self._is_tier_down())

    @property
    def is_idle(self) -> bool:
        """Whether no job is queued or running."""
        return not self._jobs and not self._started_jobs

    def mark_queued(self, keys: Sequence[bytes]) -> list[bytes]:
        """Note that some entries in RAM are to go to the tier. Return the keys that a new job has to write."""
        keys_to_write = []
        for key in keys:
            entry = self._index.entries[key]
            if entry.is_transient and (entry.pending_tiers & self.tier_bit or key in self.late_writes):
                continue  # it leaves RAM after the write that is planned, so a second would count as dropped
            entry.pending_tiers |= self.tier_bit
            keys_to_write.append(key)
        return keys_to_write

    def submit(self, job: WriteJob) -> None:
        """Queue a job, or put off its writes if the queue is full."""
        if job.chain and self._num_queued_keys + len(job.keys_to_write) > MAX_QUEUED_KEYS:
            self._drop_for_now(job.keys_to_write)
            return
        if not job.chain and self._jobs and not self._jobs[-1].chain:  # one scan serves both
            self._jobs[-1].needs_first_scan |= job.needs_first_scan
            return
        if job.keys_to_write and self._num_chain_keys + len(job.chain) > MAX_QUEUED_KEYS:
            job.chain = job.keys_to_write  # which bounds the queue's memory, and only matters to a tiny tier
        self._jobs.append(job)
        self._count_queued(job, 1)
        self._has_news.set()

    def touch(self, chain: Sequence[bytes]) -> None:
        """Have a chain's records marked as used, with a later batch."""
        self._touches.add(chain)

    async def write_evicted(self, evict: Callable[[], Entry | None], on_done: Callable[[Entry], object]) -> None:
        """Once a thread is free, call `evict`, and start to write the leased entry that it returns, if any."""
        await self._free_threads.acquire()
        await self._apply_clears()
        entry = evict()
        if entry is None or entry.header.key in self._writes:
            self._free_threads.release()
            if entry:
                on_done(entry)
            return

        async def write(entry: Entry) -> None:
            if not await self._write_entry(entry, self._keys_to_keep(())):
                self._count_unless_cleared("dropped_writes", entry.header.key)
                self._count_lost(entry.header.key)
            on_done(entry)

        self.in_flight[entry.header.key] = entry  # already now, as no clear can find it in the index
        job = WriteJob(math.inf)
        self._started_jobs.add(job)
        self._start_task(self._finish_writes(job, [self._start_write(entry.header.key, write(entry))]))

    async def wait_for_ticket(self, ticket: int, deadline: float) -> bool:
        """Wait until the job with `ticket`, and all before it, are done. Return False if that is late."""
        if ticket == FIRST_SCAN_TICKET:
            return await self._wait_for_first_scan(deadline)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(deadline - time.monotonic()):
                while not self._has_finished(ticket):
                    self._job_finished.clear()
                    await self._job_finished.wait()
        return self._has_finished(ticket)

    async def retry_late_writes(self) -> None:
        """Try the late writes until none is left, or the tier has taken none of them several times in a row."""
        while self.late_writes and self._num_failed_rounds < MAX_FAILED_ROUNDS:
            num_left = len(self.late_writes)
            if self._is_tier_down():
                await asyncio.sleep(RETRY_SECONDS)  # for its next health check
            await self._wait_for_retry_time()
            await self._run_all_late_writes()
            if self._writes:
                await asyncio.wait(self._writes.values())
            has_failed = len(self.late_writes) >= num_left
            self._num_failed_rounds = self._num_failed_rounds + 1 if has_failed else 0

    def close(self) -> None:
        """Stop, and abandon the queued jobs."""
        for task in self._tasks:
            task.cancel()
        self.breaker.close()

    # The queue

    async def _run_forever(self) -> None:
        await self._wait_for_first_scan(self._started_at + SCAN_BEFORE_WRITES_SECONDS)
        while True:
            await self._wait_for_work()
            await self._do_upkeep()
            if self._is_tier_down():
                await self._drop_queue()
                continue
            if late_keys := self.late_writes.due_batch(self._writes, is_idle=not self._jobs):
                await self._run_late_writes(late_keys)
            if self._jobs:
                job = self._pop_job()
                await (self._run_job(job) if job.chain else self._run_scan(job))

    async def _wait_for_work(self) -> None:
        """Wait for a job or the time for upkeep, and then for the end of any pause after a failure."""
        self._has_news.clear()
        if not self._jobs:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(UPKEEP_SECONDS):
                    await self._has_news.wait()
        await self._pacer.pause()
        await self._wait_for_retry_time()

    async def _wait_for_retry_time(self) -> None:
        """Wait for the end of the pause after a failure. A running write that fails meanwhile makes it longer."""
        while (pause := self.breaker.retry_at - time.monotonic()) > 0:
            await asyncio.sleep(pause)

    def _pop_job(self) -> WriteJob:
        job = self._jobs.popleft()
        self._count_queued(job, -1)
        self._started_jobs.add(job)
        return job

    def _count_queued(self, job: WriteJob, sign: int) -> None:
        self._num_queued_keys += sign * max(len(job.keys_to_write), 1)
        self._num_chain_keys += sign * len(job.chain)
        if job.keys_to_write and job.is_likely_read:
            self._num_likely_jobs += sign

    def _has_finished(self, ticket: int) -> bool:
        unfinished = itertools.chain(self._started_jobs, itertools.islice(self._jobs, 1))
        return all(job.ticket > ticket for job in unfinished)

    def _finish_job(self, job: WriteJob) -> None:
        self._started_jobs.discard(job)
        self._job_finished.set()

    async def _drop_queue(self) -> None:
        """After a failure, the queued jobs would fail too. Later jobs, and the late writes, are the retry."""
        while self._jobs and not self._can_write():
            job = self._pop_job()
            if self._disk and not job.chain:  # a clear relies on its scan, and on the end of the writes before it
                await self._run_scan(job)
            else:
                self._drop_for_now(job.keys_to_write)
                self._finish_job(job)
            await self._pacer.pause()

    def _start_task(self, work: Coroutine[None, None, None]) -> asyncio.Task[None]:
        task = threads.critical_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    # Upkeep and scans

    async def _do_upkeep(self) -> None:
        """Pass on the touches that are due, and have expired records removed."""
        if self._touches.are_due and not self._touching.locked():
            if len(self._touches) <= BATCH_KEYS:
                await self._pass_on_touches()
            else:
                self._start_task(self._pass_on_touches())  # as writes must not wait for so many
        if time.monotonic() > self._next_expiry_at and not self._is_tier_down():
            self._next_expiry_at = time.monotonic() + UPKEEP_SECONDS
            await self.breaker.run(self.tier.expire)

    async def _pass_on_touches(self) -> None:
        async with self._touching:
            for _ in range(math.ceil(len(self._touches) / BATCH_KEYS)):
                if not self._is_tier_down():
                    await self.breaker.run(partial(self.tier.touch, self._touches.take_batch()))

    async def _run_scan(self, job: WriteJob) -> None:
        """Start the writes that were put off, and leave the rest of the job to a task."""
        await self._run_all_late_writes()
        self._start_task(self._finish_scan(job, earlier_jobs=self._started_jobs - {job}))

    async def _finish_scan(self, job: WriteJob, earlier_jobs: set[WriteJob]) -> None:
        while not earlier_jobs.isdisjoint(self._started_jobs):
            self._job_finished.clear()
            await self._job_finished.wait()
        await self._pass_on_touches()
        deadline = math.inf if job.needs_first_scan else self._started_at + SCAN_BEFORE_FLUSH_SECONDS
        if await self._wait_for_first_scan(deadline):
            await self._tidy_disk(force_scan=True)
        self._finish_job(job)

    async def _wait_for_first_scan(self, deadline: float) -> bool:
        if not self._first_scan.done():
            await asyncio.wait([self._first_scan], timeout=max(deadline - time.monotonic(), 0))
        return self._first_scan.done()

    async def _tidy_disk(self, *, force_scan: bool, chain: Sequence[bytes] = ()) -> None:
        def tidy(disk: LocalTier, keep: Container[bytes]) -> bool:
            disk.tidy(force_scan, keep)
            return True

        if self._disk:
            has_failed = not await self.breaker.run(partial(tidy, self._disk, self._keys_to_keep(chain)))
            if force_scan or has_failed:
                self.last_scan_failed = has_failed

    def _keys_to_keep(self, chain: Sequence[bytes]) -> Container[bytes]:
        """Return what a write must not evict. With its own chain, a tail that does not fit leaves its head alone."""
        index = self._index
        return ChainMap(index.lease_pins, index.pins, index.disk_pins, dict.fromkeys(chain, 1))

    # Jobs

    async def _run_job(self, job: WriteJob) -> None:
        """Start a job's writes, with those of its chain that were put off, or else put it off too."""
        is_behind = self._disk and self._num_likely_jobs and time.monotonic() > job.queued_at + BEHIND_SECONDS
        if is_behind and not job.is_likely_read:
            self._skip(job.keys_to_write)
            self._finish_job(job)
            return
        keys = job.keys_to_write
        if self.late_writes.includes_any(job.chain):
            keys = list(dict.fromkeys([*(key for key in job.chain if key in self.late_writes), *keys]))
        await self._start_writes(job, keys, is_one_prompt=True)

    async def _run_all_late_writes(self) -> None:
        """Start every write that was put off, until one fails."""
        for keys in batches([*self.late_writes.failed, *self.late_writes.skipped], LATE_BATCH_KEYS):
            if self._can_write():
                await self._run_late_writes(keys)

    async def _run_late_writes(self, keys: Sequence[bytes]) -> None:
        job = WriteJob(math.inf, chain=keys)
        self._started_jobs.add(job)
        await self._start_writes(job, [key for key in keys if key in self.late_writes], is_one_prompt=False)

    async def _start_writes(self, job: WriteJob, keys: Sequence[bytes], *, is_one_prompt: bool) -> None:
        """Start to write those of `keys` that need it. The job is finished once they have ended."""
        if earlier_writes := [self._writes[key] for key in keys if key in self._writes]:
            await asyncio.wait(earlier_writes)
        if self._first_scan.done():
            await self._tidy_disk(force_scan=False, chain=job.chain)
        up_to_date = await self._find_up_to_date(keys, is_renewal=job.is_renewal)
        too_large = self._find_beyond_capacity(job.chain) if is_one_prompt else set()
        if self.make_room:
            entries = filter(None, (self._index.entries.get(key) for key in keys if key not in up_to_date))
            await self.make_room(sum(entry.header.record_bytes for entry in entries))
        keep = self._keys_to_keep(job.chain)
        queued_keys = set(job.keys_to_write)
        writes = []
        for key in dict.fromkeys(keys):
            await self._pacer.pause(len(keys))
            if key not in queued_keys and key not in self.late_writes:  # another job has done it meanwhile
                continue
            if key in up_to_date:
                self._mark_done(key)
            elif key in too_large or key not in self._index.entries:
                self._drop(key, is_counted=key in queued_keys)
            else:
                await self._free_threads.acquire()
                while key in self._writes:  # it has been evicted and stored again meanwhile
                    await asyncio.wait([self._writes[key]])
                writes.append(self._start_write(key, self._write_key(key, keep, is_late=key not in queued_keys)))
        self._start_task(self._finish_writes(job, writes))

    async def _finish_writes(self, job: WriteJob, writes: Sequence[asyncio.Task[None]]) -> None:
        if running := [write for write in writes if not write.done()]:
            await asyncio.wait(running)
        self.touch(job.chain)
        self._finish_job(job)
        await self._drop_queue()
        if writes and self.late_writes:
            self._has_news.set()

    async def _find_up_to_date(self, keys: Sequence[bytes], *, is_renewal: bool) -> set[bytes]:
        """Return the keys whose records can stay as they are. An entry takes over its record's later expiry."""
        entries = self._index.entries
        resident = [entries[key] for key in keys if key in entries]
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
            if needs_renewal and (is_renewal or key not in self.scheduled_renewals):
                continue
            if not self._must_replace(entry):
                self._index.mark_backed(entry, self.tier_bit)
                up_to_date.add(key)
        return up_to_date

    def _must_replace(self, entry: Entry) -> bool:
        """On a disk, fresh KV replaces any record of its key, as that one may be damaged. A network is spared that."""
        return self._disk is not None and not entry.backed_by & self.tier_bit

    def _find_beyond_capacity(self, chain: Sequence[bytes]) -> set[bytes]:
        """Return the tail of a chain that cannot fit beside its head. Writes race for room, so it must not try."""
        room: dict[str, float] = {}  # by tenant, as a job may have the keys of several prompts
        beyond = set()
        for entry in filter(None, map(self._index.entries.get, chain)):
            header = entry.header
            if header.tenant not in room:
                room[header.tenant] = self.tier.capacity_for(header.tenant)
            if not self._uses_codec(header):  # the size of an encoded record is not known yet
                room[header.tenant] -= header.record_bytes
            if room[header.tenant] < 0:
                beyond.add(header.key)
        return beyond

    # One write

    def _start_write(self, key: bytes, write: Coroutine[None, None, None]) -> asyncio.Task[None]:
        """Run a write, for which a thread has been taken."""

        def end(_: object) -> None:
            self.progress += 1
            del self._writes[key]
            self._free_threads.release()

        task = self._start_task(write)
        task.add_done_callback(end)
        self._writes[key] = task
        return task

    async def _apply_clears(self) -> None:
        if self.before_write and self._can_write():
            await self._reader.ready.wait()
            await self.before_write()

    async def _write_key(self, key: bytes, keep: Container[bytes], *, is_late: bool) -> None:
        """Write a key's entry, if it is still in RAM. A late write does not count as dropped again."""
        await self._apply_clears()
        if is_late and key not in self.late_writes:
            return
        entry = self._index.entries.get(key)
        if entry is None or not self._can_write():
            self._drop_for_now([key], is_counted=not is_late)
            return
        was_working = self.breaker.last_error is None
        written_bytes = await self._write_entry(entry, keep)
        if written_bytes is None:
            self._drop_for_now([key], is_counted=not is_late, is_own_failure=was_working)
            self.late_writes.move_to_end(key)
        elif not written_bytes:  # the tier has no room
            self._drop(key, is_counted=not is_late)
        else:
            self._counters[f"{self.tier.name}_late_writes"] += is_late
            self._mark_done(key)

    async def _write_entry(self, entry: Entry, keep: Container[bytes]) -> int | None:
        """Write one entry under a lease. Return the record's size, 0 if there is no room, or None after a failure."""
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
        if written_bytes:
            self._index.mark_backed(entry, self.tier_bit)
            self._counters[f"{self.tier.name}_writes"] += 1
            self._counters[f"{self.tier.name}_written_bytes"] += written_bytes
            self._touches.num_writes += 1
            self.late_writes.note_success()
            self.breaker.record_success()
        return written_bytes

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

    # Writes that are not done now

    def _drop_for_now(self, keys: Iterable[bytes], *, is_counted: bool = True, is_own_failure: bool = False) -> None:
        """Drop writes, and try them again after a pause if their entries stay in RAM."""
        for key in keys:
            if key in self._index.entries and self.late_writes.add_failed(key, is_own_failure=is_own_failure):
                if is_counted:
                    self._count_unless_cleared("dropped_writes", key)
                self._mark_unqueued(key)
            else:
                self._drop(key, is_counted=is_counted)

    def _skip(self, keys: Iterable[bytes]) -> None:
        """Leave writes until the queue is empty, or their prompt is used again."""
        for key in keys:
            self.late_writes.discard(key)
            self.late_writes.skipped[key] = None
            self._mark_unqueued(key)
            self._forget_if_gone(key)

    def _forget_if_gone(self, key: bytes) -> None:
        """Forget a write that was put off, if its entry has left RAM. Only now does a skipped one count."""
        if key in self.late_writes and key not in self._index.entries:
            if key in self.late_writes.skipped:
                self._count_unless_cleared("skipped_writes", key)
            self._drop(key, is_counted=False)

    def _drop(self, key: bytes, *, is_counted: bool) -> None:
        """Give up on a write."""
        if is_counted:
            self._count_unless_cleared("dropped_writes", key)
        self._count_lost(key)
        self._mark_done(key)

    def _count_lost(self, key: bytes) -> None:
        if not self._was_cleared(key):
            self.num_lost_writes += 1

    def _count_unless_cleared(self, counter: str, key: bytes) -> None:
        if not self._was_cleared(key):
            self._counters[f"{self.tier.name}_{counter}"] += 1

    def _was_cleared(self, key: bytes) -> bool:
        return self._index.history.removal_reason(key) == "cleared"

    def _mark_done(self, key: bytes) -> None:
        """Note that this tier is done with a key."""
        self.late_writes.discard(key)
        self._mark_unqueued(key)

    def _mark_unqueued(self, key: bytes) -> None:
        """Note that a key has left the queue. A transient entry leaves RAM once every tier is done with it."""
        entry = self._index.entries.get(key)
        if entry is None:
            return
        entry.pending_tiers &= ~self.tier_bit
        if entry.is_transient and not entry.pending_tiers and not self.is_late_for_any_tier(key):
            self._index.remove(key)
