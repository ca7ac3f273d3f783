"""Makes the sizes of RAM and the disk add up once both are full, by not keeping on the disk what RAM has.

A new entry is then not written at once, and the disk makes room first by dropping the records of entries in RAM. Such
an entry is *owed* to the disk. It is written as RAM evicts it, which happens a little ahead of need. Nor does the disk
keep what RAM has dropped because an engine's pool has it.

Invariant: this ends for a while as soon as it costs entries, as when the disk cannot keep up. All that is owed is then
written, as it is at a clean stop. Nothing is owed to a disk that another daemon shares, as that one could not load it.
"""

import asyncio
import itertools
import math
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

from kvloom.core import threads
from kvloom.store.eviction import KeyFilter
from kvloom.store.index import Entry, Index, Purpose
from kvloom.store.pacer import Pacer
from kvloom.store.pools import EnginePools
from kvloom.store.tiers.tier import LocalTier, batches
from kvloom.store.writer import TierWriter

MIN_MEMORY_SHARE = 1 / 8  # of the disk's size. With less RAM, the gain is not worth what a crash would lose.
MEMORY_FULL = 7 / 8
DISK_FULL = 31 / 32
DISK_HAS_ROOM = 3 / 4  # as after a clear
FREE_SHARE = 1 / 16  # of RAM, which is evicted ahead of need
MAX_WAIT_SECONDS = 1.0  # in all, that one store or one batch of a load waits for more than that
POLL_SECONDS = 0.002
JOB_KEYS = 256
MAX_SEARCHED_KEYS = 1024  # for records to drop
MAX_POOL_RECORDS = 1 << 16  # that are remembered as ones to drop
MAX_LOSSES = 8  # owed entries that may be evicted unwritten, before this ends for a while
LOSSES_PER_WRITE = 1 / 16  # that are forgiven
PAUSE_SECONDS = 600.0


class DiskSpill:
    """Keeps track of the entries that RAM owes to the disk, and writes them as they are evicted."""

    def __init__(
        self,
        index: Index,
        pools: EnginePools,
        disk: LocalTier,
        writer: TierWriter,
        write_behind: Callable[[list[bytes]], object],
        counters: Counter[str],
        pacer: Pacer,
    ) -> None:
        """`write_behind` queues entries for the disk."""
        self._index = index
        self._pools = pools
        self._disk = disk
        self._disk_capacity = disk.capacity or math.inf
        self._writer = writer
        self._write_behind = write_behind
        self._counters = counters
        self._pacer = pacer
        self._owed: dict[bytes, bool] = {}  # with whether a flush has yet to write it
        self._droppable: dict[bytes, None] = {}  # the other entries in RAM, the latest last
        self._pool_records: deque[tuple[bytes, int]] = deque(maxlen=MAX_POOL_RECORDS)  # keys and sizes, likewise
        self._flushed: list[bytes] = []  # not droppable before the next store, or a flush would undo itself
        self._leaving_bytes = 0  # of the entries that have been evicted, and are being written
        self._wanted_bytes = 0
        self._lacks_victim = False  # the last search found no victim that can go now
        self._num_losses = 0.0
        self._paused_until = 0.0
        self._has_work = asyncio.Event()
        self._first_victim = index.first_victim
        index.first_victim = self._take_first_victim
        index.watchers.append(self._on_entry_changed)
        writer.make_room = self._drop_records
        self._task = threads.critical_task(self._run_forever())

    @property
    def num_owed(self) -> int:
        """The entries in RAM that the disk lacks by design."""
        return len(self._owed)

    def defer(self, keys: Sequence[bytes]) -> bool:
        """Owe a store's entries to the disk, and return True, if RAM and the disk are both full."""
        self._droppable |= dict.fromkeys(key for key in self._flushed if key in self._index.entries)
        self._flushed = []
        entries = [entry for entry in map(self._index.entries.get, keys) if entry and not self._is_written(entry)]
        if not self._missing_bytes(sum(entry.header.record_bytes for entry in entries)):
            return False
        if not all(map(self._may_owe, entries)):
            return False
        for entry in entries:
            self._owed[entry.header.key] = True
            self._droppable.pop(entry.header.key, None)
        self._has_work.set()
        return True

    def write_now(self, keys: Iterable[bytes]) -> None:
        """Queue those of `keys` that are owed."""
        for job_keys in batches([key for key in keys if key in self._owed], JOB_KEYS):
            for key in job_keys:
                self._owed.pop(key, None)
            self._flushed += job_keys
            self._write_behind(job_keys)

    def flush(self) -> None:
        """Queue the entries that have never been written."""
        self.write_now([key for key, is_new in self._owed.items() if is_new])

    def pause(self, seconds: float) -> None:
        """Queue all that is owed, and owe nothing more for so long."""
        self._paused_until = max(self._paused_until, time.monotonic() + seconds)
        self.write_now(list(self._owed))

    async def wait_for_room(self, size: int, deadline: float) -> None:
        """Wait until `size` bytes can be allocated without evicting an entry that is owed, or until `deadline`."""
        while (self._owed or self._leaving_bytes) and self._free_bytes() < size:
            if not self._writer.is_working or time.monotonic() >= deadline:
                break
            self._wanted_bytes = max(self._wanted_bytes, size)
            self._has_work.set()
            await asyncio.sleep(POLL_SECONDS)
        if self._owed:
            self._has_work.set()  # to make up for what is about to be allocated

    def close(self) -> None:
        """Stop evicting."""
        self._task.cancel()

    # Evicting ahead of need

    async def _run_forever(self) -> None:
        while True:
            await self._has_work.wait()
            self._has_work.clear()
            # The room that has been made for running jobs is not to spare.
            has_room = self._writer.is_idle and (self._disk.used or 0) < DISK_HAS_ROOM * self._disk_capacity
            if has_room or self._disk.is_shared:
                self.pause(0)
            self._lacks_victim = False
            while self._needs_room() and self._writer.is_working and not self._lacks_victim:
                await self._pacer.pause()
                some_owed = self._index.entries.get(next(iter(self._owed), b""))
                await self._drop_records(some_owed.header.record_bytes if some_owed else 0)
                await self._writer.write_evicted(self._evict_one, self._on_written)
            self._wanted_bytes = 0

    def _free_bytes(self) -> int:
        return self._index.allocator.capacity - self._index.allocator.used

    def _needs_room(self) -> bool:
        goal = max(FREE_SHARE * self._index.allocator.capacity, self._wanted_bytes)
        return bool(self._owed) and self._free_bytes() + self._leaving_bytes < goal

    def _evict_one(self) -> Entry | None:
        """Evict the next victim, if RAM still needs room. Return it with a lease if it has to be written."""
        if not self._needs_room():
            return None
        key = self._index.choose_victim(Purpose.PREFETCH)
        if key is None:
            self._lacks_victim = True
            if self._wanted_bytes > self._free_bytes() + self._leaving_bytes:
                self.pause(0)  # a pin can give way only once the disk has its entry
            return None
        entry = self._index.entries.get(key)
        if entry and entry.is_unwritten:  # its write is queued, as after a flush
            self._lacks_victim = True
            return None
        is_owed = self._owed.pop(key, None) is not None
        if entry is None or not is_owed or self._is_written(entry):
            self._index.evict(key)
            return None
        entry.lease_count += 1
        self._leaving_bytes += entry.header.kv_bytes
        self._index.evict(key)
        return entry

    def _on_written(self, entry: Entry) -> None:
        self._leaving_bytes -= entry.header.kv_bytes
        self._num_losses = max(self._num_losses - LOSSES_PER_WRITE, 0)
        self._index.release(entry)

    def _take_first_victim(self, is_evictable: KeyFilter) -> bytes | None:
        """Let the disk go without an entry that an engine's pool has, as the engine will store it again."""
        key = self._first_victim(is_evictable)
        if key is None:
            return None
        entry = self._index.entries[key]
        if self._owed.pop(key, None) is None and self._is_written(entry) and self._may_owe(entry):
            self._pool_records.append((key, entry.header.record_bytes))
        return key

    def _on_entry_changed(self, key: bytes) -> None:
        if key in self._index.entries:
            if key not in self._owed:
                self._droppable[key] = None
            return
        self._droppable.pop(key, None)
        if self._owed.pop(key, None) is not None and self._index.history.removal_reason(key) == "evicted":
            self._counters["disk_dropped_writes"] += 1
            self._num_losses += 1
            if self._num_losses > MAX_LOSSES:
                self._num_losses = 0
                asyncio.get_running_loop().call_soon(self.pause, PAUSE_SECONDS)  # not in the middle of an eviction

    # Making room on the disk

    def _missing_bytes(self, size: int) -> float:
        """Return how much room the disk lacks for `size` more bytes, or 0 unless RAM is full too."""
        allocator = self._index.allocator
        is_memory_full = self._owed or allocator.used >= MEMORY_FULL * allocator.capacity
        if not is_memory_full or self._disk.is_shared or time.monotonic() < self._paused_until:
            return 0
        return max((self._disk.used or 0) + size - DISK_FULL * self._disk_capacity, 0)

    def _is_written(self, entry: Entry) -> bool:
        """Return whether the disk has an entry, or it is queued for the disk."""
        bit = self._writer.tier_bit
        return bool(entry.pending_tiers & bit or (entry.backed_by & bit and self._disk.is_indexed(entry.header.key)))

    def _may_owe(self, entry: Entry) -> bool:
        """Return False for an entry that must be on the disk, or that RAM may have to evict at any time."""
        header = entry.header
        is_needed_there = header.key in self._index.disk_pins or entry.protected_until
        return not is_needed_there and self._index.ledger.quota(header.tenant) == math.inf

    async def _drop_records(self, size: int) -> None:
        """Make room on the disk for `size` bytes, as far as the records of entries in a pool or in RAM can give it."""
        missing_bytes = self._missing_bytes(size)
        if not missing_bytes:
            return
        keys = []
        for key, record_bytes in itertools.chain(self._take_pool_records(), self._take_memory_records()):
            keys.append(key)
            missing_bytes -= record_bytes
            if missing_bytes <= 0:
                break
        if keys:
            await self._writer.breaker.run(partial(self._disk.delete, keys, None))
            self._has_work.set()

    def _take_pool_records(self) -> Iterator[tuple[bytes, int]]:
        """Yield the key and the size of each record whose entry an engine will store again."""
        index = self._index
        for _ in range(min(len(self._pool_records), MAX_SEARCHED_KEYS)):
            key, record_bytes = self._pool_records.pop()
            is_pinned = key in index.lease_pins or key in index.pins or key in index.disk_pins
            if not is_pinned and self._pools.will_save_late(key) and self._disk.is_indexed(key):
                yield key, record_bytes

    def _take_memory_records(self) -> Iterator[tuple[bytes, int]]:
        """Yield the key and the size of each record whose entry is in RAM, and is owed from then on."""
        index = self._index
        for key in list(itertools.islice(reversed(self._droppable), MAX_SEARCHED_KEYS)):
            entry = index.entries[key]
            # If the prompts in use do not fit in RAM, their entries need their records, to give way to each other.
            pinned_bytes = len(index.lease_pins) * entry.header.kv_bytes
            must_give_way = key in index.lease_pins and pinned_bytes > (1 - FREE_SHARE) * index.allocator.capacity
            if entry.pending_tiers or must_give_way:  # perhaps next time
                continue
            del self._droppable[key]
            if self._is_written(entry) and key not in index.pins and self._may_owe(entry):
                entry.backed_by &= ~self._writer.tier_bit
                self._owed[key] = False
                yield key, entry.header.record_bytes
