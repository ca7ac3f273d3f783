"""The store: RAM, the tiers below it, and the leases through which clients use them.

A client's lookup is `look_up`, its load is `read`, and its store is `reserve`. Each starts with `open_lease` and ends
with `release`, which also commits a store and queues its writes to the lower tiers.

Invariant: all that a client pins, leases or reserves belongs to a lease, and `release` undoes all of it.
Everything here runs on one event loop.
"""

import asyncio
import itertools
import math
import os
import time
from collections import Counter, OrderedDict
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, Protocol

import msgspec

from kvloom.core import protocol, shared_memory
from kvloom.core.protocol import DISK, MEMORY, PEER, REMOTE, Slot, allows
from kvloom.core.record import Header
from kvloom.store.allocator import spans
from kvloom.store.index import Entry, Index, Lease
from kvloom.store.loader import Loader, ReadOptions, ReadResult
from kvloom.store.matching.matcher import TextMatcher, unmatched_gaps
from kvloom.store.pacer import Pacer
from kvloom.store.pools import EnginePools
from kvloom.store.reader import TierReader, max_useful_wait
from kvloom.store.renewals import TtlRenewer
from kvloom.store.reserver import Reserver
from kvloom.store.selection import Selection
from kvloom.store.spill import MIN_MEMORY_SHARE, DiskSpill
from kvloom.store.tiers.tier import LocalTier, NoteStore, Tier
from kvloom.store.writer import FIRST_SCAN_TICKET, TierWriter, WriteJob

PARTIAL_ENTRY_SECONDS = 60.0  # how long a partial entry waits for its other ranks
MEASURE_ENTRIES = 16  # that are loaded to measure a slow tier again
REWRITE_ENTRIES = 16  # that are leased at once, to be written with a later expiry
BATCH_SECONDS = 60.0  # for one batch of either kind
POLL_SECONDS = 0.05  # while a renewal waits
CONTINUING_HIT_SHARE = 0.5  # a request that hits so much goes on with a conversation, and is likely to go on again
MAX_CONTINUING_KEYS = 4096
_COUNTERS = (
    "evictions",
    "expired_drafts",
    "expired_pins",
    "expired_entries",
    "unstored_entries",
    "corrupt_records",
    "loaded_bytes",
    "stored_bytes",
)
_TIER_COUNTERS = (
    "reads",
    "writes",
    "read_bytes",
    "written_bytes",
    "dropped_writes",
    "late_writes",
    "skipped_writes",
    "read_errors",
    "write_errors",
    "timeouts",
    "skips",
    "too_slow",
)


class Fleet(Protocol):
    """What the store needs of the other nodes, apart from their tier."""

    shares_text: bool  # whether text is matched across the fleet

    @property
    def notes(self) -> NoteStore:
        """The notes in the fleet's directory."""

    @property
    def last_error(self) -> str | None:
        """What is wrong with the directory, if anything."""

    def match(self, request: protocol.Match) -> list[protocol.MatchedSegment]:
        """Return the segments that other nodes have. It blocks."""

    def flush(self) -> Future[None]:
        """Return a future that is done once the directory shows what the store contains now."""

    def stats(self) -> dict[str, Any]:
        """Return the fleet's part of the statistics."""


class Store:
    """One daemon's cache: the arena and its index, with a reader and a writer for each lower tier."""

    def __init__(
        self, memory: int, disk: LocalTier | None, remote_tiers: Sequence[Tier], codec: str, eviction: str
    ) -> None:
        """`remote_tiers` includes any peers, in the order to ask them. `codec` is for entries that name none."""
        tiers = [disk, *remote_tiers] if disk else remote_tiers
        self.disk = disk
        self.fleet: Fleet | None = None
        self.default_ttl: float | None = None  # for a client that gives none
        self.being_cleared: dict[bytes, Selection] = {}  # by the id of each running clear; none of it is loaded
        self.counters = Counter(dict.fromkeys(_COUNTERS, 0))
        self.counters.update({f"{tier.name}_{name}": 0 for tier in tiers for name in _TIER_COUNTERS})
        self.arena_fd = shared_memory.create(memory)
        self._arena = shared_memory.SharedMemory(self.arena_fd)
        self.index = Index(memory, self.counters, eviction)
        self.pools = EnginePools(self.index, self.counters)
        self.index.can_reload = self._can_reload
        self.index.is_being_written = self._is_being_written
        self.pacer = Pacer()

        self.readers: list[TierReader] = []
        self.writers: list[TierWriter] = []
        for number, tier in enumerate(tiers):
            tier.set_history(self.index.history)
            own_disk = disk if tier is disk else None
            num_directories = own_disk.num_directories if own_disk else 0
            reader = TierReader(tier, self.index, self.views_of, self.counters, 1 << number, num_directories)
            self.readers.append(reader)
            if tier.kind != PEER:  # peers are only read
                writer = TierWriter(reader, own_disk, self.index, self.views_of, self.counters, codec, self.pacer)
                self.writers.append(writer)
        self._local_readers = [reader for reader in self.readers if reader.is_local]
        self._spill = None
        if disk and disk.capacity and memory >= MIN_MEMORY_SHARE * disk.capacity:
            self._spill = DiskSpill(
                self.index, self.pools, disk, self.writers[0], self._write_to_disk, self.counters, self.pacer
            )
        self._loader = Loader(self.index, self.being_cleared, self._spill, self.pacer, self._is_writing)
        self._matcher = TextMatcher(self.index, disk, self._local_readers, self.counters)
        self._reserver = Reserver(self.index, self.writers, self.pools, self._spill, self.pacer, self._matcher.start)
        self.renewer = TtlRenewer(self.index, self.readers, self._rewrite_records)
        for writer in self.writers:
            writer.scheduled_renewals = self.renewer
            writer.is_late_for_any_tier = self._is_write_late

        self._num_leases = 0
        self._continuing_keys: OrderedDict[bytes, None] = OrderedDict()  # the first new key of each such request
        self._tickets = itertools.count(FIRST_SCAN_TICKET + 1)
        self._measurements: set[asyncio.Task[None]] = set()

    # Leases

    def open_lease(self, chain: Sequence[bytes] = ()) -> Lease:
        """Open a lease that pins `chain`."""
        self.index.pin(chain)
        self._num_leases += 1
        return Lease(chain)

    def release(self, lease: Lease, *, commit: bool = False) -> None:
        """End a lease. With `commit`, its reserved parts have been written, and go on to the lower tiers."""
        if lease.is_released:
            raise ValueError("the lease has been released already")
        lease.is_released = True
        self._num_leases -= 1
        self._loader.batches.discard(lease)
        for entry in lease.entries:
            self.index.release(entry)
        for grant in lease.grants:
            if commit:
                self.counters["stored_bytes"] += grant.parts.bit_count() * grant.target.entry.header.part_bytes
            self.index.finish_write(grant, commit=commit)
        self.index.unpin(lease.pinned_chain)
        self.index.touch(lease.pinned_chain)
        self.pools.on_lease_ended()
        if commit:
            self._write_committed(lease)
        for writer in self.writers:
            writer.touch(lease.pinned_chain)

    def record_matches(self, keys: Sequence[bytes]) -> None:
        """Tell eviction that a blend has found these keys' text in a prompt."""
        self.index.record_matches(keys)
        if self.disk:
            self.disk.record_matches(keys)

    def record_request(self, chain: Sequence[bytes], num_hits: int) -> None:
        """Tell eviction and the writers of a request for `chain`, whose first `num_hits` keys were cached."""
        self.index.record_request(chain, num_hits, time.monotonic())
        if self.disk:
            self.disk.record_request(chain, num_hits)
        if not num_hits or num_hits < CONTINUING_HIT_SHARE * len(chain):
            return
        if num_hits < len(chain):
            self._continuing_keys[chain[num_hits]] = None
            if len(self._continuing_keys) > MAX_CONTINUING_KEYS:
                self._continuing_keys.popitem(last=False)
        for writer in self.writers:
            if writer.is_working and writer.late_writes.includes_any(chain):
                writer.submit(WriteJob(next(self._tickets), chain))

    # Lookup

    def find_in_memory(self, keys: Sequence[bytes]) -> list[str | None]:
        """Return `MEMORY` for each key that is in RAM, and None for the others."""
        self.index.expire_among(keys)
        entries = self.index.entries
        return [MEMORY if key in entries else None for key in keys]

    def find_local_tier(self, key: bytes) -> str | None:
        """Return the fastest tier of this machine that is known to contain `key`. Any thread may call this."""
        if key in self.index.entries:
            return MEMORY
        if self.disk and self.disk.is_indexed(key):
            return DISK
        return None

    async def look_up(self, request: protocol.Lookup) -> protocol.Found:
        """Return the fastest tier that contains each key. A tier that is slower than prefill is passed over."""
        keys = request.keys
        deadline = time.monotonic() + request.wait
        await self.pacer.pause(len(keys))
        if allows(request.tiers, MEMORY):
            found = protocol.Found(request.id, self.find_in_memory(keys))
        else:
            found = protocol.Found(request.id, [None] * len(keys))

        for reader in self.readers:
            missing = [position for position, tier in enumerate(found.tiers) if tier is None]
            if not missing or not allows(request.tiers, reader.tier.kind):
                continue
            tier_deadline = deadline
            if request.prefill_speed and not reader.is_local:
                tier_deadline = min(deadline, time.monotonic() + max_useful_wait(len(missing), request.prefill_speed))
            answers = await reader.contains([keys[position] for position in missing], tier_deadline)
            hits = list(itertools.compress(missing, answers))
            if request.prefill_speed and reader.speed.is_too_slow(len(hits), request.prefill_speed):
                found.too_slow = True
                self._pass_over(reader, [keys[position] for position in hits[:MEASURE_ENTRIES]])
                continue
            for position in hits:
                found.tiers[position] = reader.tier.kind
        return found

    async def describe(self, keys: Sequence[bytes], deadline: float) -> dict[bytes, Header]:
        """Return the headers of those keys that this machine contains."""
        self.index.expire_among(keys)
        entries = self.index.entries
        headers = {key: entries[key].header for key in keys if key in entries}
        for reader in self._local_readers:
            if missing := [key for key in keys if key not in headers]:
                headers |= await reader.describe(missing, deadline)
        return headers

    async def match(self, request: protocol.Match, *, local_only: bool = False) -> list[protocol.MatchedSegment]:
        """Find stored text anywhere in a prompt: first this machine's, and in the gaps left, the fleet's."""
        deadline = time.monotonic() + request.wait
        segments = await self._matcher.match(request, self.wait_for_first_scan)
        if local_only or not (self.fleet and self.fleet.shares_text):
            return segments
        gaps = unmatched_gaps(request.gaps, segments)
        if not gaps:
            return segments
        rest = msgspec.structs.replace(request, gaps=gaps, wait=max(deadline - time.monotonic(), 0))
        peers = next(reader for reader in self.readers if reader.tier.kind == PEER)
        (peer_segments,) = await peers.run_queries([partial(self.fleet.match, rest)], deadline)
        return sorted([*segments, *(peer_segments or ())], key=lambda segment: segment.start)

    def _pass_over(self, reader: TierReader, sample_keys: Sequence[bytes]) -> None:
        """Count a tier as too slow. Now and then, load some keys from it anyway, as it may have become faster."""

        async def measure() -> None:
            lease = self.open_lease()
            try:
                await self._loader.read(lease, sample_keys, [reader], ReadOptions(BATCH_SECONDS))
            finally:
                self.release(lease)

        self.counters[f"{reader.tier.name}_too_slow"] += 1
        if reader.speed.should_measure_again():
            task = asyncio.create_task(measure())
            self._measurements.add(task)
            task.add_done_callback(self._measurements.discard)

    # Load

    async def read(
        self, lease: Lease, keys: Sequence[bytes], deadline: float, *, local_only: bool = False
    ) -> ReadResult:
        """`read_with` for the daemon's own work. The time until `deadline` is how long a tier may be silent."""
        options = ReadOptions(wait=max(deadline - time.monotonic(), 0))
        return await self.read_with(options, lease, keys, local_only=local_only)

    async def read_with(
        self, options: ReadOptions, lease: Lease, keys: Sequence[bytes], *, local_only: bool = False
    ) -> ReadResult:
        """Add a leading run of `keys` to the lease, loading what is not in RAM. Return the run's slots."""
        await self.pacer.pause(len(keys))
        if lease.is_released:  # its client has left already
            return ReadResult([])
        if all(self.find_in_memory(keys)):
            entries = [self.index.entries[key] for key in keys]
            for entry in entries:
                lease.add_entry(entry)
            return ReadResult([entry.slot() for entry in entries])
        if local_only:
            readers = self._local_readers
        else:
            readers = sorted(self.readers, key=lambda reader: reader.speed.was_too_slow)
        return await self._loader.read(lease, keys, readers, options)

    def views_of(self, entry: Entry) -> list[memoryview]:
        """Return an entry's bytes in the arena, one view for each extent."""
        arena = self._arena.view
        return [arena[offset : offset + length] for offset, length in spans(entry.extents, entry.header.part_bytes)]

    # Store

    async def reserve(self, lease: Lease, request: protocol.Reserve) -> list[Slot]:
        """Return slots for as many leading writes as fit. An entry that is already there gets an empty grant."""
        keys = [write.header.key for write in request.writes]
        self.index.expire_among(keys)
        if default_expiry := self._default_expiry():
            for write in request.writes:
                if not write.header.expires:
                    write.header = msgspec.structs.replace(write.header, expires=default_expiry)
        slots = await self._reserver.reserve(lease, request)
        lease.keys_to_write = keys[: len(slots)]
        lease.tiers_to_write = request.tiers
        if not request.will_retry or (request.wait and not slots):
            self.counters["unstored_entries"] += len(keys) - len(slots)
        return slots

    def write_behind(
        self,
        chain: Sequence[bytes],
        keys: Sequence[bytes],
        tiers: Sequence[str] | None,
        *,
        is_renewal: bool = False,
        is_likely_read: bool = True,
    ) -> dict[TierWriter, int]:
        """Queue those of a chain's `keys` that are in RAM for the lower `tiers`. Return each writer's ticket."""
        entries = self.index.entries
        resident_keys = [key for key in keys if key in entries]
        writers = [writer for writer in self.writers if allows(tiers, writer.tier.kind)]
        if not resident_keys or not writers:
            return {}
        keys_by_writer = {writer: writer.mark_queued(resident_keys) for writer in writers}
        tickets = {writer: next(self._tickets) for writer in writers}
        for writer, ticket in tickets.items():
            job = WriteJob(ticket, chain, keys_by_writer[writer], is_renewal=is_renewal, is_likely_read=is_likely_read)
            writer.submit(job)
        return tickets

    def _write_committed(self, lease: Lease) -> None:
        """Queue a store's entries for the lower tiers. A full disk may get them only as RAM evicts them."""
        tiers = lease.tiers_to_write
        if self._spill and tiers is None and self._spill.defer(lease.keys_to_write):
            tiers = [REMOTE]
        self.write_behind(lease.pinned_chain, lease.keys_to_write, tiers, is_likely_read=self._is_likely_read(lease))

    def _write_to_disk(self, keys: Sequence[bytes]) -> None:
        self.write_behind(keys, keys, [DISK])

    def _is_likely_read(self, lease: Lease) -> bool:
        """Return whether a store names its tiers, goes on with a conversation, or is of a prompt larger than RAM."""
        if lease.tiers_to_write is not None or not self._continuing_keys.keys().isdisjoint(lease.pinned_chain):
            return True
        return any(grant.target.entry.protected_until for grant in lease.grants)

    def _can_reload(self, entry: Entry) -> bool:
        """Return whether a lower tier that an entry came from, or went to, can be expected to give it back."""
        is_on_disk = self.disk is not None and self.disk.is_indexed(entry.header.key)
        readers = [reader for reader in self.readers if entry.backed_by & reader.tier_bit]
        return any(is_on_disk if reader.is_local else not reader.is_down for reader in readers)

    def _is_being_written(self, entry: Entry) -> bool:
        return any(entry.pending_tiers & writer.tier_bit and writer.is_working for writer in self.writers)

    def _is_write_late(self, key: bytes) -> bool:
        return any(key in writer.late_writes for writer in self.writers)

    def _is_writing(self) -> bool:
        return any(writer.in_flight and writer.is_working for writer in self.writers)

    # Expiry

    def extend_expiry(self, chain: Sequence[bytes], expires: int, tiers: Sequence[str] | None = None) -> None:
        """Keep what is cached of `chain` until at least `expires`. 0 asks for the default."""
        self.pools.extend_expiry(chain, expires or self._default_expiry())
        if self._has_seen_expiry():
            self.index.expire_among(chain)
            self.renewer.extend(chain, expires or self._default_expiry(), tiers)

    def _has_seen_expiry(self) -> bool:
        """Return whether this machine has ever had an entry with a `ttl`. Until then, there is nothing to renew."""
        return self.index.ledger.has_seen_expiry or bool(self.disk and self.disk.has_seen_expiry)

    def _default_expiry(self) -> int:
        return math.ceil(time.time() + self.default_ttl) if self.default_ttl else 0

    async def _rewrite_records(self, expiries: dict[bytes, int], tiers: Sequence[str] | None) -> None:
        """Write entries to the lower `tiers` again, with later expiries. Those not in RAM are loaded for it."""
        chain = list(expiries)

        async def write_resident(keys: list[bytes]) -> None:
            while self.being_cleared:  # a clear may not know yet that these keys go on from its prompt
                await asyncio.sleep(POLL_SECONDS)
            deadline = time.monotonic() + BATCH_SECONDS
            for key in keys:
                if entry := self.index.entries.get(key):
                    self.index.extend_expiry(entry, expiries[key])
            for writer, ticket in self.write_behind(chain, keys, tiers, is_renewal=True).items():
                await writer.wait_for_ticket(ticket, deadline)

        absent = [key for key in chain if key not in self.index.entries]
        await write_resident(chain)
        for start in range(0, len(absent), REWRITE_ENTRIES):
            while self.index.is_frozen:
                await asyncio.sleep(POLL_SECONDS)
            leases = {key: self.open_lease() for key in absent[start : start + REWRITE_ENTRIES]}
            deadline = time.monotonic() + BATCH_SECONDS
            try:
                await asyncio.gather(*(self.read(lease, [key], deadline) for key, lease in leases.items()))
                await write_resident(list(leases))
            finally:
                for lease in leases.values():
                    self.release(lease)

    # Flush

    def start_flush(self) -> int:
        """Return a ticket for `wait_for_flush`, behind every write that is queued now and every renewal."""
        if self._has_seen_expiry():
            self.renewer.start_flush()
        if self._spill:
            self._spill.flush()
        return self.start_scan(needs_first_scan=False)

    def write_owed(self, pause_seconds: float = 0) -> None:
        """Queue every entry in RAM that a full disk lacks by design, and leave out no more for so long."""
        if self._spill:
            self._spill.pause(pause_seconds)

    def start_scan(self, *, needs_first_scan: bool = True) -> int:
        """Have the disk scanned and brought within its bounds. Return a ticket behind every queued write.

        Without `needs_first_scan`, the scan is left out while a large disk's first one is running.
        """
        ticket = next(self._tickets)
        for writer in self.writers:
            writer.submit(WriteJob(ticket, needs_first_scan=needs_first_scan))
        return ticket

    async def wait_for_flush(self, ticket: int, deadline: float) -> bool:
        """Wait for the writes before `ticket`, the renewals and the text matcher. Return False if that is late."""
        if not await self._wait_for_writers(ticket, deadline):
            return False
        if self._has_seen_expiry() and not await self.renewer.wait_until_idle(deadline):
            return False
        return await self.wait_for_watchers(deadline)

    async def wait_for_first_scan(self, deadline: float) -> bool:
        """Wait until the disk knows which records it contains. Return False if that is late."""
        return await self._wait_for_writers(FIRST_SCAN_TICKET, deadline)

    async def wait_for_watchers(self, deadline: float) -> bool:
        """Wait until the text matcher and the fleet's directory show what the store contains now."""
        if self._matcher.is_started and not await self._matcher.flush(deadline):
            return False
        if not self.fleet:
            return True
        announced = asyncio.wrap_future(self.fleet.flush())
        done, _ = await asyncio.wait([announced], timeout=max(deadline - time.monotonic(), 0))
        return bool(done)

    async def _wait_for_writers(self, ticket: int, deadline: float) -> bool:
        return all([await writer.wait_for_ticket(ticket, deadline) for writer in self.writers])

    @property
    def flush_progress(self) -> int:
        """A number that grows while a flush is getting on."""
        return self._matcher.progress + sum(writer.progress for writer in self.writers)

    @property
    def dropped_writes(self) -> int:
        """The writes that any lower tier has dropped or skipped so far."""
        names = [f"{writer.tier.name}_{kind}_writes" for writer in self.writers for kind in ("dropped", "skipped")]
        return sum(self.counters[name] for name in names)

    # Clear

    def headers_in_memory(self) -> list[Header]:
        """Return the header of all that is in RAM, even in part, or that a running copy or a late save may bring."""
        entries = list(self.index.entries.values())
        for partial_entries in self.index.partial_entries.values():
            entries += [partial_entry.entry for partial_entry in partial_entries]
        entries += [load.entry for load in self._loader.running.values()]
        for writer in self.writers:
            entries += writer.in_flight.values()
        return [entry.header for entry in entries] + self.pools.dropped_headers()

    def clear_from_memory(self, key: bytes) -> None:
        """Remove a key from RAM, and undo the load and the writes of it that are under way."""
        if load := self._loader.running.get(key):
            load.entry.is_cleared = True
        for writer in self.writers:
            if entry := writer.in_flight.get(key):
                entry.is_cleared = True
        self.renewer.cancel(key)
        self.pools.forget(key)
        self.index.remove(key, "cleared")

    # For the daemon

    def join_fleet(
        self, fleet: Fleet, on_change: Callable[[bytes], object], on_text: Callable[[Header], object]
    ) -> None:
        """Call `on_change` after a key arrives or leaves, and `on_text` for each matchable chunk, on any thread."""
        self.fleet = fleet
        self.index.watchers.append(on_change)
        if self.disk:
            self.disk.watch(lambda key, _: on_change(key))
        if fleet.shares_text:
            self._matcher.on_text = on_text
            self._matcher.start()

    def tick(self) -> None:
        """Do the periodic work. The daemon calls this several times a second."""
        if self._matcher.is_started:
            self._matcher.tick()
        if self._has_seen_expiry():
            self.renewer.tick()
            self.index.expire()
        self.index.expire_partial_entries(time.monotonic() - PARTIAL_ENTRY_SECONDS)

    def freeze(self) -> None:
        """Queue all that RAM owes to the disk, before a stop. Allocate nothing, so that none of it is evicted."""
        self.index.is_frozen = True
        self.write_owed(pause_seconds=math.inf)

    def thaw(self) -> None:
        """Allow allocation again, after `freeze`. The clients have left, so no load waits for them to make room."""
        self._loader.batches.clear()
        self.index.is_frozen = False

    def stats(self) -> dict[str, Any]:
        """Return the store's part of the daemon's statistics."""
        stats: dict[str, Any] = {
            "memory_bytes": self.index.allocator.used,
            "memory_capacity": self.index.allocator.capacity,
            "entries": len(self.index.entries),
            "leases": self._num_leases,
            "arena_warm": self._arena.prefault_done.is_set(),
            "disk_bytes": 0,
            "owed_entries": self._spill.num_owed if self._spill else 0,
            "tiers": [reader.tier.name for reader in self.readers],
        }
        errors = []
        for writer in self.writers:
            stats[f"{writer.tier.name}_bytes"] = writer.tier.used
            stats[f"{writer.tier.name}_capacity"] = writer.tier.capacity
            errors.append((writer.tier.name, writer.breaker.last_error))
        errors += [(reader.tier.name, reader.last_error) for reader in self.readers]
        errors.append(("matcher", self._matcher.last_error))
        if self.fleet:
            stats |= self.fleet.stats()
            errors.append(("fleet", self.fleet.last_error))
        stats["trouble"] = {name: error for name, error in errors if error}
        return stats | self._matcher.stats() | dict(self.counters)

    def close(self) -> None:
        """Stop all background work, close the tiers, and free the arena."""
        self.renewer.close()
        if self._spill:
            self._spill.close()
        for writer in self.writers:
            writer.close()
        for reader in self.readers:
            reader.close()
        self._matcher.close()
        os.close(self.arena_fd)
        del self._arena  # the store is part of reference cycles, and the memory should go now
