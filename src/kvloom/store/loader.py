"""Brings the entries that a read finds missing from the lower tiers into RAM.

A read goes through its keys in order. It starts each load only when the tier has a thread free and it is the tenant's
turn. So no load is ever queued: a long read delays a short one by one round, and stops as soon as its client leaves.

Invariant: a key has at most one load under way, which all reads of that key share.
"""

import asyncio
import contextlib
import math
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kvloom.core.protocol import Slot
from kvloom.core.record import Header
from kvloom.store.index import Entry, Index, Lease, Purpose
from kvloom.store.pacer import Pacer
from kvloom.store.reader import POLL_SECONDS, TierReader
from kvloom.store.selection import Selection
from kvloom.store.spill import MAX_WAIT_SECONDS, DiskSpill

DESCRIBE_KEYS = 64  # whose headers a read asks for at once
BATCH_SHARE = 1 / 4  # of RAM, that one batch of a load may lease, beside its read-ahead
ROOM_POLL_SECONDS = 0.005
SPILL_SHARE_OF_WAIT = 1 / 2  # for which a load lets the disk write what it evicts; after that, those entries are lost
REPORTS_PER_WAIT = 4  # so that a client hears of a slow read well within its timeout


@dataclass(slots=True)
class RoomWait:
    """How long a load has waited for room in RAM, over all its batches."""

    seconds: float = 0

    @contextlib.contextmanager
    def counting(self) -> Iterator[None]:
        """Add the time that the block takes."""
        started = time.monotonic()
        try:
            yield
        finally:
            self.seconds += time.monotonic() - started


class ReadOptions(NamedTuple):
    """How a read is to go. `protocol.Read` explains the first three fields."""

    wait: float
    is_prefetch: bool = False
    batch_multiple: int = 0
    deadline: float = math.inf  # for all of it
    waited: float = 0  # of the first silence, before the read began
    report: Callable[[list[Slot]], object] | None = None  # gets the new slots now and then, even if there are none
    room_wait: RoomWait | None = None  # it is added to, and `wait` bounds it


class ReadResult(NamedTuple):
    """The leading run of a read's keys that is in RAM."""

    slots: list[Slot]
    is_next_lost: bool = False  # the key after the run is gone, and not just late or short of room
    is_next_late: bool = False  # it has been waited for in vain


class RunningLoad(NamedTuple):
    """One record on its way into RAM."""

    entry: Entry
    reader: TierReader
    task: asyncio.Task[bool]  # its result says whether the entry was published


class _Source(NamedTuple):
    """Where a missing key can be loaded from."""

    reader: TierReader
    header: Header


class Loader:
    """Runs the loads that all reads share, and falls back to another tier if one fails."""

    def __init__(
        self,
        index: Index,
        being_cleared: Mapping[bytes, Selection],
        spill: DiskSpill | None,
        pacer: Pacer,
        is_writing: Callable[[], bool],
    ) -> None:
        """`is_writing` says whether a lower tier is taking writes now, which will make room in RAM."""
        self.running: dict[bytes, RunningLoad] = {}
        self.batches: set[Lease] = set()  # those that their clients will release as soon as they have copied them
        self.index = index
        self.spill = spill
        self.pacer = pacer
        self._being_cleared = being_cleared
        self._is_writing = is_writing

    async def read(
        self, lease: Lease, keys: Sequence[bytes], readers: Sequence[TierReader], options: ReadOptions
    ) -> ReadResult:
        """Add a leading run of `keys` to the lease. Each missing key comes from the first reader that has it."""
        if options.batch_multiple:
            self.batches.add(lease)
        slots: list[Slot] = []
        progress_at = time.monotonic() - options.waited
        while True:
            attempt = _Attempt(self, lease, keys[len(slots) :], readers, options, progress_at)
            result = await attempt.run()
            progress_at = attempt.progress_at
            slots += result.slots
            if attempt.failed_reader not in readers or len(readers) == 1 or lease.is_released:
                return result._replace(slots=slots)
            if options.report and attempt.unreported:
                options.report(attempt.unreported)
            readers = [reader for reader in readers if reader is not attempt.failed_reader]  # another may have it too

    def expects_room(self, lease: Lease) -> bool:
        """Return whether work that is under way, other than that of `lease`, will soon let some entry be evicted."""
        is_copying = any(batch.entries for batch in self.batches if batch is not lease)
        return is_copying or bool(self.running) or self._is_writing()

    def is_being_cleared(self, header: Header) -> bool:
        """Return whether a running clear selects a record, which must then not be loaded."""
        return any(selection.matches(header.key, header) for selection in self._being_cleared.values())

    def start_load(self, source: _Source, purpose: Purpose) -> RunningLoad | None:
        """Allocate an entry and start to fill it, or return None if there is no room. A load ends the reader's turn."""
        reader, header = source

        def finish(_: object) -> None:
            self.index.release(self.running.pop(header.key).entry)
            reader.turns.release()

        entry = self.index.allocate(header, purpose)
        if entry is None:
            return None
        load = RunningLoad(entry, reader, asyncio.create_task(reader.load(entry)))
        self.running[header.key] = load
        load.task.add_done_callback(finish)
        return load


class _Attempt:
    """One pass over a read's keys. `_start_loads` runs ahead on a task of its own, and `run` collects what arrives."""

    def __init__(
        self,
        loader: Loader,
        lease: Lease,
        keys: Sequence[bytes],
        readers: Sequence[TierReader],
        options: ReadOptions,
        progress_at: float,
    ) -> None:
        self.progress_at = progress_at  # when a load last arrived. All waits since then count as one silence.
        self.failed_reader: TierReader | None = None  # whose failed load ended the run
        self.unreported: list[Slot] = []
        self._loader = loader
        self._index = loader.index
        self._lease = lease
        self._keys = keys
        self._readers = readers
        self._options = options
        self._result = ReadResult([])
        self._awaited: deque[tuple[Entry, RunningLoad | None]] = deque()  # in order; each has a lease of this attempt
        self._sources: dict[bytes, _Source | None] = {}
        self._queued_at: TierReader | None = None  # where it waits for a turn
        self._changed = asyncio.Event()
        self._reported_at = time.monotonic()
        self._room_wait = options.room_wait or RoomWait()
        spill_share = SPILL_SHARE_OF_WAIT * options.wait
        self._max_spill_wait = min(self._room_wait.seconds + MAX_WAIT_SECONDS, spill_share)  # in `_room_wait`

    async def run(self) -> ReadResult:
        """Return the run of entries up to the first that is lost, late or short of room."""
        self._index.expire_among(self._keys)
        starter = asyncio.create_task(self._start_loads())
        starter.add_done_callback(self._wake)
        poll_seconds = min(POLL_SECONDS, self._options.wait / REPORTS_PER_WAIT)
        try:
            while True:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(poll_seconds):
                        await self._changed.wait()
                self._changed.clear()
                if self._lease.is_released:
                    return ReadResult(self._result.slots)
                if not self._collect():
                    return ReadResult(self._result.slots, is_next_lost=True)
                if starter.done() and not self._awaited:
                    starter.result()
                    return self._result
                if self._is_tier_late():
                    return ReadResult(self._result.slots, is_next_late=True)
                self._report(poll_seconds)
        finally:
            starter.cancel()
            for entry, _ in self._awaited:
                self._index.release(entry)

    def _wake(self, _: object) -> None:
        self._changed.set()

    def _collect(self) -> bool:
        """Move the leading entries that have arrived to the lease. Return False if the next has failed."""
        while self._awaited:
            entry, load = self._awaited[0]
            if load and not load.task.done():
                break
            if load and not load.task.result():
                self.failed_reader = load.reader
                return False
            if load:
                self.progress_at = time.monotonic()
            self._awaited.popleft()
            slot = entry.slot()
            self._result.slots.append(slot)
            self.unreported.append(slot)
            if not self._options.is_prefetch:
                self._lease.add_entry(entry)
            self._index.release(entry)
        return True

    def _is_tier_late(self) -> bool:
        """Return whether the tier that it waits for has stalled, been silent for `wait`, or missed the deadline."""
        load = self._awaited[0][1] if self._awaited else None
        reader = load.reader if load else self._queued_at
        return reader is not None and reader.gives_up(self.progress_at, self._options.wait, self._options.deadline)

    def _report(self, every_seconds: float) -> None:
        """Pass on the slots that have arrived: at once if the client copies them meanwhile, or else now and then."""
        now = time.monotonic()
        is_awaited = self._options.batch_multiple and self.unreported
        if self._options.report and (is_awaited or now >= self._reported_at + every_seconds):
            self._options.report(self.unreported)
            self.unreported = []
            self._reported_at = now

    async def _start_loads(self) -> None:
        """Lease each key's entry, and start its load if need be, up to the first that cannot be had."""
        multiple = self._options.batch_multiple
        max_bytes = BATCH_SHARE * self._index.allocator.capacity
        leased_bytes = 0
        for position, key in enumerate(self._keys):
            if multiple and leased_bytes >= max_bytes and position % multiple == 0:
                await self._read_ahead(position)
                return
            await self._loader.pacer.pause(position)
            if not self._is_at_hand(key) and not await self._start_load(position):
                return
            entry = self._index.entries.get(key)
            load = None
            if entry is None:
                load = self._loader.running[key]
                load.task.add_done_callback(self._wake)
                entry = load.entry
            entry.lease_count += 1
            self._awaited.append((entry, load))
            leased_bytes += entry.header.kv_bytes

    async def _read_ahead(self, start: int) -> None:
        """Start the first loads of the next batch, or the tier would be idle while the client copies this one."""
        result = self._result
        num_keys = min(start, max((reader.turns.count for reader in self._readers), default=0))
        for position, key in enumerate(self._keys[start : start + num_keys], start):
            is_at_hand = self._is_at_hand(key) or await self._start_load(position)
            if not is_at_hand or self._lease.is_released:
                break
            self._lease.add_entry(self._index.entries.get(key) or self._loader.running[key].entry)
        self._result = result  # the next batch finds out for itself what is lost

    def _next_deadline(self) -> float:
        progress_at = max([self.progress_at, *(reader.progress_at for reader in self._readers)])
        return min(progress_at + self._options.wait, self._options.deadline)

    def _is_at_hand(self, key: bytes) -> bool:
        return key in self._index.entries or key in self._loader.running

    async def _start_load(self, position: int) -> bool:
        """Make a key's entry be in RAM, or on its way there. Return False if it cannot be."""
        key = self._keys[position]
        if key not in self._sources:
            await self._find_sources(position)
        source = self._sources[key]
        deadline = self._next_deadline()
        while not self._is_at_hand(key):
            if source is None or self._loader.is_being_cleared(source.header):
                self._result = self._result._replace(is_next_lost=True)
                return False
            if await self._try_load(source):
                break
            # With a chunk of its own, a read makes room by ending. A prefetch is not worth waiting for.
            has_chunk = position >= max(self._options.batch_multiple, 1)
            if has_chunk or self._options.is_prefetch or not self._loader.expects_room(self._lease):
                return False
            if time.monotonic() > deadline or self._room_wait.seconds > self._options.wait:
                self._result = self._result._replace(is_next_late=True)
                return False
            with self._room_wait.counting():
                await asyncio.sleep(ROOM_POLL_SECONDS)
        return True

    async def _try_load(self, source: _Source) -> bool:
        """Wait for the tenant's turn at the tier, and start a load. Return whether the key is at hand now."""
        reader, header = source
        self._queued_at = reader
        await reader.turns.acquire(header.tenant)
        self._queued_at = None
        load = None
        try:
            if spill := self._loader.spill:
                seconds_left = self._max_spill_wait - self._room_wait.seconds
                with self._room_wait.counting():
                    await spill.wait_for_room(
                        header.kv_bytes, min(time.monotonic() + seconds_left, self._next_deadline())
                    )
            if not (self._lease.is_released or self._is_at_hand(header.key) or self._loader.is_being_cleared(header)):
                load = self._loader.start_load(source, Purpose.PREFETCH if self._options.is_prefetch else Purpose.LOAD)
        finally:
            if load is None:
                reader.turns.release()
        return self._is_at_hand(header.key)

    async def _find_sources(self, position: int) -> None:
        """Find the first reader that has the key at `position`, and each of the next keys that RAM lacks."""
        unfound = [key for key in self._keys[position : position + DESCRIBE_KEYS] if not self._is_at_hand(key)]
        self._sources = dict.fromkeys(unfound)
        deadline = self._next_deadline()
        for reader in self._readers:
            for key, header in (await reader.describe(unfound, deadline)).items():
                self._sources[key] = _Source(reader, header)
            unfound = [key for key in unfound if self._sources[key] is None]
            if not unfound:
                break
