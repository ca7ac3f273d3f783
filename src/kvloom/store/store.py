"""The store: RAM, the tiers below it, and the leases through which clients use them.

Invariant: all that a client pins, holds or claims belongs to a lease, and `release` undoes all of it.
Everything here runs on one event loop.
"""

import asyncio
import itertools
import math
import os
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

import msgspec

from kvloom.core import protocol, shared_memory
from kvloom.core.protocol import MEMORY, Slot, Write
from kvloom.core.record import Header
from kvloom.store.allocator import spans
from kvloom.store.claims import Claims
from kvloom.store.index import Draft, Entry, Index
from kvloom.store.matching.matcher import Matcher, gaps_left
from kvloom.store.reader import Reader, patience
from kvloom.store.selection import Selection
from kvloom.store.tiers.base import Tier
from kvloom.store.writer import Job, Writer

DRAFT_SECONDS = 60.0  # how long a partly written entry waits for its other ranks
_COUNTERS = (
    *("evictions", "expired_drafts", "expired_pins", "expired_entries", "unstored_entries", "corrupt_records"),
    *("loaded_bytes", "stored_bytes"),
)
_TIER_COUNTERS = (
    *("reads", "writes", "read_bytes", "written_bytes", "dropped_writes"),
    *("read_errors", "write_errors", "timeouts", "skips", "too_slow"),
)
MAX_CARDS = 64
PROBE_ENTRIES = 16  # that are loaded to measure a slow tier again
REWRITE_ENTRIES = 16  # that are held in RAM at once, to be written with a later expiry
REWRITE_SECONDS = 60.0  # for one such batch
CLEAR_POLL_SECONDS = 0.05


class Notes(Protocol):
    """Small named files in a place that daemons share. The methods block, and raise OSError."""

    def read_note(self, name: str) -> bytes | None: ...

    def write_note(self, name: str, data: bytes) -> None: ...

    def delete_note(self, name: str) -> None: ...


class Fleet(Protocol):
    matches: bool

    def match(self, request: protocol.Match) -> list[protocol.MatchedSegment]:
        """It blocks."""

    def settle(self) -> Future[None]: ...

    def models_changed(self) -> None: ...

    @property
    def notes(self) -> Notes: ...

    def stats(self) -> dict[str, Any]: ...

    @property
    def trouble(self) -> str | None: ...


@dataclass(eq=False, slots=True)
class Lease:
    chain: Sequence[bytes] = ()  # pinned
    held: list[Entry] = field(default_factory=list)
    claims: list[tuple[Draft, int]] = field(default_factory=list)
    writes: Sequence[bytes] = ()
    tiers: Sequence[str] | None = None  # where the writes go; None is everywhere


class Store:
    def __init__(self, memory: int, tiers: Sequence[Tier], codec: str = "", eviction: str = "lru") -> None:
        self.cards: dict[protocol.ModelSpec, None] = {}  # of the models that were stored last
        self.fleet: Fleet | None = None
        self.default_ttl: float | None = None  # for a client that gives none
        self._probes: set[asyncio.Task[None]] = set()
        self.fd = shared_memory.create(memory)
        self.counters = Counter(dict.fromkeys(_COUNTERS, 0))
        self.counters.update({f"{tier.name}_{name}": 0 for tier in tiers for name in _TIER_COUNTERS})
        self._arena = shared_memory.SharedMemory(self.fd)
        self.index = Index(memory, self.counters, eviction)
        self._leases: set[Lease] = set()
        self._loads: dict[bytes, tuple[Entry, Reader, asyncio.Task[bool]]] = {}
        self._tickets = itertools.count(1)
        for tier in tiers:
            tier.past = self.index.past
        shared = self.index, self.views, self.counters
        self.readers = [Reader(tier, *shared, 1 << number) for number, tier in enumerate(tiers)]
        self.writers = [Writer(one, *shared, codec) for one in self.readers if one.tier.kind != protocol.PEER]
        self._local = [reader for reader in self.readers if reader.local]
        self._matcher = Matcher(self.index, self._local, self.counters)
        self.claims = Claims(self.index, self.readers, self._rewrite)
        self.being_cleared: dict[bytes, Selection] = {}  # by the id of each clear. None of it is loaded.
        for writer in self.writers:
            writer.renewed_later = self.claims

    def join(self, fleet: Fleet, tell: Callable[[bytes], object], tell_text: Callable[[Header], object]) -> None:
        """From any thread, `tell` gets each key after it came or went, and `tell_text` each chunk that can match."""
        self.fleet = fleet
        self.index.watchers.append(tell)
        for reader in self._local:
            reader.tier.watch(lambda key, _: tell(key))
        if fleet.matches:
            self._matcher.on_text = tell_text
            self._matcher.start()

    def holds(self, key: bytes) -> str | None:
        """Where this machine has it. Any thread may ask."""
        if key in self.index.entries:
            return MEMORY
        return next((reader.tier.kind for reader in self._local if reader.tier.holds(key)), None)

    def note_model(self, card: protocol.ModelSpec) -> None:
        new = card not in self.cards
        self.cards = dict.fromkeys([*(one for one in self.cards if one != card), card][-MAX_CARDS:])
        if new and self.fleet:
            self.fleet.models_changed()

    def lease(self, chain: Sequence[bytes] = ()) -> Lease:
        self.index.pin(chain)
        self._leases.add(lease := Lease(chain))
        return lease

    def release(self, lease: Lease, commit: bool = False) -> None:
        self._leases.remove(lease)
        for entry in lease.held:
            self.index.release(entry)
        for draft, granted in lease.claims:
            self.counters["stored_bytes"] += commit * granted.bit_count() * draft.entry.header.part_bytes
            self.index.settle(draft, granted, commit)
        self.index.unpin(lease.chain)
        self.index.touch(lease.chain)
        if commit:
            self.write_behind(lease.chain, lease.writes, lease.tiers)
        for writer in self.writers:
            writer.touch(lease.chain)

    def write_behind(
        self, chain: Sequence[bytes], keys: Sequence[bytes], tiers: Sequence[str] | None, *, renews: bool = False
    ) -> dict[Writer, int]:
        """Queue those of a chain's `keys` that are in RAM for the lower `tiers`. Returns each writer's ticket."""
        writes = [key for key in keys if key in self.index.entries]
        chosen = [one for one in self.writers if writes and (tiers is None or one.tier.kind in tiers)]
        due = sum(writer.bit for writer in chosen)
        for key in writes if due else ():
            self.index.entries[key].due |= due
        tickets = {writer: next(self._tickets) for writer in chosen}
        for writer, ticket in tickets.items():
            writer.put(Job(ticket, chain, writes, renews))
        return tickets

    def in_memory(self, keys: Sequence[bytes]) -> list[str | None]:
        self.index.expire_among(keys)
        entries = self.index.entries
        return [MEMORY if key in entries else None for key in keys]

    async def look_up(self, request: protocol.Lookup) -> protocol.Found:
        """It asks each lower tier once, and passes over one that is slower than the request's pace."""
        keys, tiers, deadline = request.keys, request.tiers, time.monotonic() + request.wait
        found = protocol.Found(
            request.id, self.in_memory(keys) if tiers is None or MEMORY in tiers else [None] * len(keys)
        )
        for reader in self.readers:
            missing = [at for at, tier in enumerate(found.tiers) if tier is None]
            place = reader.tier.kind
            if not missing or (tiers is not None and place not in tiers):
                continue
            worth = patience(len(missing), request.pace) if request.pace and not reader.local else request.wait
            answers = await reader.contains([keys[at] for at in missing], min(deadline, time.monotonic() + worth))
            there = list(itertools.compress(missing, answers))
            if request.pace and reader.speed.loses(len(there), request.pace):
                self.counters[f"{reader.tier.name}_too_slow"] += 1
                found.too_slow = True
                if reader.speed.take_probe():
                    probe = asyncio.create_task(self._measure(reader, [keys[at] for at in there[:PROBE_ENTRIES]]))
                    self._probes.add(probe)
                    probe.add_done_callback(self._probes.discard)
                continue
            for at in there:
                found.tiers[at] = place
        return found

    async def describe(self, keys: Sequence[bytes], deadline: float) -> dict[bytes, Header]:
        """The entries that this machine has."""
        self.index.expire_among(keys)
        headers = {key: entry.header for key in keys if (entry := self.index.entries.get(key))}
        for reader in self._local:
            if rest := [key for key in keys if key not in headers]:
                headers |= await reader.describe(rest, deadline)
        return headers

    async def read(
        self, lease: Lease, keys: Sequence[bytes], deadline: float, local: bool = False
    ) -> tuple[list[Slot], bool]:
        """Hold a leading run of `keys` in RAM. Also says whether the key after that run is lost."""
        readers = self._local if local else sorted(self.readers, key=lambda reader: reader.speed.passed_over)
        while True:
            slots, lost, failed = await self._read(lease, keys, deadline, readers)
            if failed not in readers or len(readers) == 1 or lease not in self._leases:
                return slots, lost
            readers = [reader for reader in readers if reader is not failed]  # another tier may have it too
            while lease.held:
                self.index.release(lease.held.pop())

    async def _read(
        self, lease: Lease, keys: Sequence[bytes], deadline: float, readers: Sequence[Reader]
    ) -> tuple[list[Slot], bool, Reader | None]:
        """As `read`, and the reader that failed to give the lost key."""
        self.index.expire_among(keys)
        absent = {key: None for key in keys if key not in self.index.entries and key not in self._loads}
        sources: dict[bytes, tuple[Reader, Header]] = {}
        for reader in readers:
            if unknown := [key for key in absent if key not in sources]:
                sources |= {key: (reader, h) for key, h in (await reader.describe(unknown, deadline)).items()}
        if lease not in self._leases:  # its client left in the meantime
            return [], False, None
        for selection in self.being_cleared.values():
            sources = {key: source for key, source in sources.items() if not selection.matches(key, source[1])}
        loads: dict[int, tuple[Reader, asyncio.Task[bool]]] = {}
        for key in keys:
            if (entry := self.index.entries.get(key)) is None:
                if key not in self._loads and not (key in sources and self._start_load(*sources[key])):
                    break
                entry, reader, task = self._loads[key]  # concurrent reads of a key share one load
                loads[len(lease.held)] = reader, task
            entry.holds += 1
            lease.held.append(entry)
        for reader in self.readers:
            await reader.wait([task for owner, task in loads.values() if owner is reader], deadline)
        slots = [_slot(entry) for entry in lease.held]
        for at, (reader, task) in loads.items():
            if not task.done() or not task.result():
                return slots[:at], task.done(), reader if task.done() else None
        lost = any(key in absent and key not in sources for key in keys[len(slots) : len(slots) + 1])
        return slots, lost, None

    def reserve(self, lease: Lease, writes: Sequence[Write], tiers: Sequence[str] | None) -> list[Slot]:
        """Slots for as many leading writes as fit now. An entry that is already there gets an empty grant."""
        lease.tiers, lease.writes = tiers, [write.header.key for write in writes]
        transient = tiers is not None and MEMORY not in tiers
        if transient and not any(writer.tier.kind in (tiers or ()) for writer in self.writers):
            self.counters["unstored_entries"] += len(writes)
            return []
        self.index.expire_among(lease.writes)
        slots = []
        default_expiry = self._default_expiry()
        for write in writes:
            if default_expiry and not write.header.expires:
                write.header = msgspec.structs.replace(write.header, expires=default_expiry)
            if write.header.text:
                self._matcher.start()
            if (entry := self.index.entries.get(write.header.key)) and entry.header.bare != write.header.bare:
                self.index.remove(write.header.key)  # it was stored with values and this is without, or the reverse
            elif entry:
                entry.transient &= transient
                if write.header.text and not entry.header.text:  # it was stored without blend
                    entry.header, entry.backed = msgspec.structs.replace(write.header, expires=entry.header.expires), 0
                    self.index.on_change(write.header.key)
                elif (entry.header.form, entry.header.codec) != (write.header.form, write.header.codec):
                    entry.header = msgspec.structs.replace(
                        entry.header, form=write.header.form, codec=write.header.codec
                    )
                slots.append(_slot(entry))
                continue
            parts = int.from_bytes(write.parts, "little") & ((1 << write.header.parts) - 1)
            if (claim := self.index.claim(write.header, parts)) is None:
                self.counters["unstored_entries"] += len(writes) - len(slots)
                break
            lease.claims.append(claim)
            draft, granted = claim
            draft.entry.transient = transient
            slots.append(_slot(draft.entry, granted.to_bytes(len(write.parts), "little")))
        return slots

    def claim(self, chain: Sequence[bytes], expires: int, tiers: Sequence[str] | None = None) -> None:
        """Keep what is cached of `chain` until at least `expires`. 0 asks for the default."""
        self.index.expire_among(chain)
        self.claims.add(chain, expires or self._default_expiry(), tiers)

    async def match(self, request: protocol.Match, local: bool = False) -> list[protocol.MatchedSegment]:
        """This machine's text, and then the fleet's."""
        deadline = time.monotonic() + request.wait
        pieces = await self._matcher.match(request, lambda deadline: self.flushed(0, deadline))
        if self.fleet and self.fleet.matches and not local and (gaps := gaps_left(request.gaps, pieces)):
            rest = msgspec.structs.replace(request, gaps=gaps, wait=max(deadline - time.monotonic(), 0))
            peers = next(reader for reader in self.readers if reader.tier.kind == protocol.PEER)
            (theirs,) = await peers.ask([partial(self.fleet.match, rest)], deadline)
            pieces = sorted([*pieces, *(theirs or ())], key=lambda piece: piece.start)
        return pieces

    def headers_in_memory(self) -> list[Header]:
        """Return the header of all that has bytes in RAM: entries, drafts, and what is being loaded or written."""
        entries = list(self.index.entries.values())
        entries += [draft.entry for drafts in self.index.drafts.values() for draft in drafts]
        entries += [entry for entry, _, _ in self._loads.values()]
        entries += [entry for writer in self.writers for entry in writer.writing.values()]
        return [entry.header for entry in entries]

    def clear_from_memory(self, key: bytes) -> None:
        """Remove an entry and its drafts, and undo the load and the writes of it that are under way."""
        if load := self._loads.get(key):
            load[0].cleared = True
        for writer in self.writers:
            if entry := writer.writing.get(key):
                entry.cleared = True
        self.claims.forget(key)
        self.index.remove(key, "cleared")

    def start_flush(self) -> int:
        """Return a ticket for `flushed`, behind every write that is queued now. Waiting claims are written too."""
        self.claims.hurry()
        return self.start_tidying()

    def start_tidying(self) -> int:
        """Have each tier scanned and brought within its bounds, behind the queued writes. Returns the ticket."""
        ticket = next(self._tickets)
        for writer in self.writers:
            writer.put(Job(ticket))
        return ticket

    async def flushed(self, ticket: int, deadline: float) -> bool:
        """Ticket 0 stands for the scan at start."""
        written = all([await writer.reach(ticket, deadline) for writer in self.writers])
        if not (written and ticket):
            return written
        return await self.claims.settle(deadline) and await self.settle_matches(deadline)

    async def settle_matches(self, deadline: float) -> bool:
        """Wait until the matcher and the fleet's directory show what the store holds now."""
        if (settled := await self._matcher.settle(deadline)) and self.fleet:
            told = asyncio.wrap_future(self.fleet.settle())
            return bool((await asyncio.wait([told], timeout=max(deadline - time.monotonic(), 0)))[0])
        return settled

    @property
    def progress(self) -> int:
        return self._matcher.progress + sum(writer.progress for writer in self.writers)

    @property
    def dropped_writes(self) -> int:
        return sum(self.counters[f"{writer.tier.name}_dropped_writes"] for writer in self.writers)

    def keep_house(self) -> None:
        self._matcher.tick()
        self.claims.tick()
        self.index.expire()
        self.index.expire_drafts(time.monotonic() - DRAFT_SECONDS)

    def freeze(self) -> None:
        """Allocate nothing from now on, so that leases can end without their clients' word."""
        self.index.frozen = True

    def stats(self) -> dict[str, Any]:
        stats: dict[str, Any] = {
            "memory_bytes": self.index.space.used,
            "memory_capacity": self.index.space.capacity,
            "entries": len(self.index.entries),
            "leases": len(self._leases),
            "arena_warm": self._arena.warm.is_set(),
            "disk_bytes": 0,
            "tiers": [reader.tier.name for reader in self.readers],
        }
        for writer in self.writers:
            stats |= {
                f"{writer.tier.name}_bytes": writer.tier.used,
                f"{writer.tier.name}_capacity": writer.tier.capacity,
            }
        troubles = [(writer.tier.name, writer.guard.trouble) for writer in self.writers]
        troubles += [(reader.tier.name, reader.trouble) for reader in self.readers]
        troubles.append(("matcher", self._matcher.trouble))
        if self.fleet:
            stats |= self.fleet.stats()
            troubles.append(("fleet", self.fleet.trouble))
        stats["trouble"] = {name: trouble for name, trouble in troubles if trouble}
        return stats | self._matcher.stats() | dict(self.counters)

    def close(self) -> None:
        self.claims.close()
        for writer in self.writers:
            writer.close()
        for reader in self.readers:
            reader.close()
        self._matcher.close()
        os.close(self.fd)
        del self._arena  # the store is part of reference cycles, and the memory should go now

    def _default_expiry(self) -> int:
        return math.ceil(time.time() + self.default_ttl) if self.default_ttl else 0

    def _came_from(self, reader: Reader, key: bytes) -> bool:
        return bool((entry := self.index.entries.get(key)) and entry.backed & reader.bit)

    async def _rewrite(self, expiries: dict[bytes, int], tiers: Sequence[str] | None) -> None:
        """Write entries to the lower `tiers` again, with later expiries. Those not in RAM are loaded for it."""
        chain = list(expiries)

        async def write(keys: list[bytes]) -> None:
            while self.being_cleared:  # a clear may not know yet that these are a part of an answer
                await asyncio.sleep(CLEAR_POLL_SECONDS)
            deadline = time.monotonic() + REWRITE_SECONDS
            for key in keys:
                if entry := self.index.entries.get(key):
                    self.index.extend(entry, expiries[key])
            for writer, ticket in self.write_behind(chain, keys, tiers, renews=True).items():
                await writer.reach(ticket, deadline)

        absent = [key for key in chain if key not in self.index.entries]
        await write(chain)
        for start in range(0, len(absent), REWRITE_ENTRIES):
            leases = {key: self.lease() for key in absent[start : start + REWRITE_ENTRIES]}
            deadline = time.monotonic() + REWRITE_SECONDS
            try:
                await asyncio.gather(*(self.read(lease, [key], deadline) for key, lease in leases.items()))
                await write(list(leases))
            finally:
                for lease in leases.values():
                    self.release(lease)

    async def _measure(self, reader: Reader, keys: Sequence[bytes]) -> None:
        try:
            await self._read(lease := self.lease(), keys, time.monotonic() + DRAFT_SECONDS, [reader])
        finally:
            self.release(lease)

    def _start_load(self, reader: Reader, header: Header) -> bool:
        if (
            entry := self.index.allocate(
                header, reader.tier.holds if reader.local else lambda key: self._came_from(reader, key)
            )
        ) is None:
            return False
        task = asyncio.create_task(reader.load(entry))
        self._loads[header.key] = entry, reader, task
        task.add_done_callback(lambda _: self.index.release(self._loads.pop(header.key)[0]))
        return True

    def views(self, entry: Entry) -> list[memoryview]:
        view = self._arena.view
        return [view[offset : offset + length] for offset, length in spans(entry.extents, entry.header.part_bytes)]


def _slot(entry: Entry, granted: bytes = b"") -> Slot:
    return Slot(entry.header.parts, entry.header.part_bytes, entry.extents, granted)
