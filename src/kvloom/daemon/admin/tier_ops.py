"""The slow work of admin commands on the tiers: listing, copying, deleting, and waiting for scans.

It has threads of its own, so that a long listing neither delays a tier's reads nor opens its circuit breaker.
"""

import asyncio
import math
import time
from collections.abc import Callable, Iterable, Sequence
from typing import ParamSpec, TypeVar

from kvloom.core import protocol
from kvloom.core.record import Header
from kvloom.core.threads import ThreadPool
from kvloom.store.eviction import EntryInfo
from kvloom.store.listing import Listing
from kvloom.store.reader import TierReader
from kvloom.store.selection import Selection
from kvloom.store.store import Store
from kvloom.store.writer import FIRST_SCAN_TICKET, TierWriter

P = ParamSpec("P")
T = TypeVar("T")

TIER_TIMEOUT_SECONDS = 60.0  # for one wait on a tier, such as a batch of entries or a flush
BATCH_ENTRIES = 16  # that are read at once, and that a copy leases at once
TIER_THREADS = 8
CPU_THREADS = 4
TIER_IS_BEHIND = "it is behind with its writes or its scan, so some entries were not seen"


class TierOps:
    """Operations on this daemon's tiers. A tier's `kind` is "memory", "disk" or "remote"."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._tier_threads = ThreadPool("admin-tiers", TIER_THREADS).start()
        self._cpu_threads = ThreadPool("admin-cpu", CPU_THREADS).start()  # a tier that hangs cannot block these
        self.disks = [reader for reader in self.readers_of(None) if reader.is_local]  # one at most
        self.remotes = [reader for reader in self.readers_of(None) if not reader.is_local]

    def close(self) -> None:
        """Stop the threads."""
        self._tier_threads.shutdown()
        self._cpu_threads.shutdown()

    # Tiers and threads

    def readers_of(self, kind: str | None) -> list[TierReader]:
        """Return the readers of the lower tiers of one kind, or with None of all.

        It raises ValueError for a kind that has no tier, except for "memory", which has no reader. Peers are left out,
        as their entries are other daemons'.
        """
        readers = [reader for reader in self._store.readers if reader.tier.kind != protocol.PEER]
        if kind is None:
            return readers
        readers = [reader for reader in readers if reader.tier.kind == kind]
        if not readers and kind != protocol.MEMORY:
            raise ValueError(f"this daemon has no {kind} tier")
        return readers

    def writer_of(self, reader: TierReader) -> TierWriter:
        """Return the writer of a reader's tier."""
        return next(writer for writer in self._store.writers if writer.tier is reader.tier)

    async def run_on_tier(self, reader: TierReader, call: Callable[[], T]) -> T:
        """Run a blocking call of a tier on a thread. Raise OSError at once if the tier is down."""
        if reader.is_unavailable:
            raise OSError(reader.last_error or "it hangs")
        return await asyncio.wrap_future(self._tier_threads.submit(call))

    async def run_cpu_work(self, call: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Run a computation that is too long for the event loop on a thread."""
        return await asyncio.wrap_future(self._cpu_threads.submit(call, *args, **kwargs))

    # Finding entries

    async def locate(self, keys: Sequence[bytes], kind: str | None = None) -> dict[bytes, str]:
        """Return the fastest kind of tier for each key that is cached. With `kind`, look only at those tiers."""
        kinds = [kind] if kind else None
        found = await self._store.look_up(protocol.Lookup(0, list(keys), tiers=kinds, wait=TIER_TIMEOUT_SECONDS))
        return {key: tier for key, tier in zip(keys, found.tiers, strict=True) if tier}

    async def list_tier(self, reader: TierReader, selection: Selection, keys: Iterable[bytes] | None) -> Listing:
        """Return a selection's candidates among a lower tier's records of these keys, or with None among all."""
        return await self.run_on_tier(reader, lambda: selection.list_candidates(reader.tier.list_entries(keys)))

    async def list_headers(self, headers: Sequence[Header], selection: Selection) -> Listing:
        """Return a selection's candidates among entries in RAM. A key that has several headers counts once."""

        def make_listing() -> Listing:
            by_key = {header.key: header for header in headers}
            entries = ((key, EntryInfo.from_header(header, header.kv_bytes)) for key, header in by_key.items())
            return selection.list_candidates(entries)

        return await self.run_cpu_work(make_listing)

    def visible_headers(self) -> list[Header]:
        """Return the header of each whole entry in RAM."""
        return [entry.header for entry in self._store.index.entries.values()]

    # Waiting for writes and scans

    async def flush(self) -> set[str]:
        """Wait for the queued writes and a new scan of the disk. Return the names of the tiers that are late."""
        ticket = self._store.start_scan()
        deadline = time.monotonic() + TIER_TIMEOUT_SECONDS
        await self._store.wait_for_flush(ticket, deadline)
        late_tiers = set()
        for writer in self._store.writers:
            if not await writer.wait_for_ticket(ticket, deadline):
                late_tiers.add(writer.tier.name)
        return late_tiers

    async def rescan_disk(self) -> bool:
        """Have the disk scanned again, after its queued writes. Return False if that is late."""
        return await self._wait_for_disk(self._store.start_scan(), TIER_TIMEOUT_SECONDS)

    async def wait_for_first_scan(self, seconds: float = math.inf) -> bool:
        """Wait until the disk's records are known, which takes minutes on a large one. Return False if that is late."""
        return await self._wait_for_disk(FIRST_SCAN_TICKET, seconds)

    async def _wait_for_disk(self, ticket: int, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        writers = [writer for writer in self._store.writers if writer.tier.kind == protocol.DISK]
        return all([await writer.wait_for_ticket(ticket, deadline) for writer in writers])

    # Copying and removing entries

    async def load_into_memory(self, keys: Sequence[bytes]) -> None:
        """Load as many leading keys as fit in RAM together. This updates the eviction order."""
        lease = self._store.open_lease(keys)
        try:
            for start in range(0, len(keys), BATCH_ENTRIES):
                batch = keys[start : start + BATCH_ENTRIES]
                result = await self._store.read(lease, batch, time.monotonic() + TIER_TIMEOUT_SECONDS)
                if len(result.slots) < len(batch):
                    break
        finally:
            self._store.release(lease)

    async def copy_to(self, keys: Sequence[bytes], kind: str) -> set[bytes]:
        """Copy entries to the tiers of one kind, through RAM. Return the keys that are there afterwards."""
        if kind == protocol.MEMORY:
            await self.load_into_memory(keys)
        else:
            await self._copy_to_lower_tiers(keys, kind)
        return set(await self.locate(keys, kind))

    async def _copy_to_lower_tiers(self, keys: Sequence[bytes], kind: str) -> None:
        self.readers_of(kind)  # raises if the daemon has no such tier
        already_there = await self.locate(keys, kind)
        remaining = [key for key in keys if key not in already_there]
        while remaining:
            lease = self._store.open_lease()
            try:
                deadline = time.monotonic() + TIER_TIMEOUT_SECONDS
                result = await self._store.read(lease, remaining[:BATCH_ENTRIES], deadline)
                num_loaded = len(result.slots)
                self._store.write_behind(keys, remaining[:num_loaded], [kind])
                await self.flush()
            finally:
                self._store.release(lease)
            if not num_loaded:
                return
            remaining = remaining[num_loaded:]

    async def delete_records(self, reader: TierReader, key_batches: Iterable[list[bytes]], reason: str) -> None:
        """Delete records from a lower tier. `reason` explains later misses."""

        def delete() -> None:
            for keys in key_batches:
                reader.tier.delete(keys, reason)

        await self.run_on_tier(reader, delete)

    async def remove_from_memory(self, key_batches: Iterable[list[bytes]], reason: str) -> None:
        """Remove entries from RAM. `reason` explains later misses."""
        await call_in_turns(lambda key: self._store.index.remove(key, reason), key_batches)


async def call_in_turns(call: Callable[[bytes], object], key_batches: Iterable[list[bytes]]) -> None:
    """Call a function for each key on the event loop, which gets a turn after each batch."""
    for keys in key_batches:
        for key in keys:
            call(key)
        await asyncio.sleep(0)
