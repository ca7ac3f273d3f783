"""Finds room in RAM for a client's store.

A prompt that is larger than RAM streams through it: its earlier chunks make room once a lower tier has them.

Invariant: but for a moment (spill.py), a store waits only for the writes of its own prompt, and only while a tier takes
them. It evicts any other prompt's unwritten entries instead. So a slow or hung tier never stops caching in RAM.
"""

import asyncio
import time
from collections.abc import Callable, Sequence

import msgspec

from kvloom.core import protocol
from kvloom.core.protocol import MEMORY, Slot, allows
from kvloom.core.record import Header
from kvloom.store.index import Index, Lease
from kvloom.store.pacer import Pacer
from kvloom.store.pools import EnginePools
from kvloom.store.spill import MAX_WAIT_SECONDS, DiskSpill
from kvloom.store.writer import TierWriter

DECLINED = Slot(parts=0, part_bytes=0, extents=())  # for a write that is not wanted
POLL_SECONDS = 0.002  # while a store waits for writes
WAITING_BATCH_SHARE = 1 / 8  # of RAM; a store that has got this much goes off to copy it
MAX_UNWRITTEN_SHARE = 3 / 4  # of RAM, for a prompt that is larger than RAM; the rest is for other prompts' stores
PROTECT_SECONDS = 10.0  # after its last store, for which such a prompt's unwritten entries are the last to be evicted


class Reserver:
    """Turns the writes of a `Reserve` into slots."""

    def __init__(
        self,
        index: Index,
        writers: Sequence[TierWriter],
        pools: EnginePools,
        spill: DiskSpill | None,
        pacer: Pacer,
        on_token_ids: Callable[[], object],
    ) -> None:
        """`on_token_ids` is called for each write that has them."""
        self._index = index
        self._writers = writers
        self._pools = pools
        self._spill = spill
        self._pacer = pacer
        self._on_token_ids = on_token_ids

    async def reserve(self, lease: Lease, request: protocol.Reserve) -> list[Slot]:
        """Return slots for as many leading writes as fit. An entry that is already there gets an empty grant."""
        writers = [writer for writer in self._writers if allows(request.tiers, writer.tier.kind)]
        is_transient = not allows(request.tiers, MEMORY)
        if not request.writes or (is_transient and not writers):
            return []
        deadline = time.monotonic() + request.wait
        chain_bytes = len(request.keys) * request.writes[0].header.kv_bytes
        is_prompt = request.pool_role != protocol.POOL_EVICTS  # a late save has chunks of any prompts
        is_oversized = bool(writers) and is_prompt and chain_bytes > self._index.allocator.capacity
        spill_deadline = min(deadline, time.monotonic() + MAX_WAIT_SECONDS)
        if self._spill and is_oversized:
            self._spill.write_now(request.keys)
        room = self._room_for_unwritten(request.keys) if is_oversized else None
        slots: list[Slot] = []
        reserved_bytes = 0
        while len(slots) < len(request.writes):
            await self._pacer.pause(len(request.writes))
            write = request.writes[len(slots)]
            if self._spill and write.header.key not in self._index.entries:
                await self._spill.wait_for_room(write.header.kv_bytes, spill_deadline)
            if lease.is_released:  # its client has left
                break
            if request.pool_role and not self._pools.admit(write, request.pool_role, has_lower_tiers=bool(writers)):
                slots.append(DECLINED)
                continue
            can_wait = time.monotonic() < deadline and any(writer.is_working for writer in writers)
            slot = None
            if room is None or reserved_bytes <= room or not can_wait:
                slot = self._reserve_slot(lease, write, is_transient=is_transient)
            if slot:
                slots.append(slot)
                reserved_bytes += write.header.kv_bytes
            elif can_wait and self._is_worth_waiting(request.keys, write.header, reserved_bytes):
                await asyncio.sleep(POLL_SECONDS)
                if is_oversized:
                    room = self._room_for_unwritten(request.keys)
            else:
                break
        if is_oversized:
            self._protect(request.keys)
        return slots

    def _is_worth_waiting(self, chain: Sequence[bytes], header: Header, reserved_bytes: int) -> bool:
        """Return whether some of the chain's entries are about to make room, and the store has too little so far."""
        index = self._index
        is_at_quota = not index.ledger.fits_quota(header.tenant, header.kv_bytes)
        if is_at_quota or reserved_bytes >= WAITING_BATCH_SHARE * index.allocator.capacity:
            return False
        if any(entry.pending_tiers for entry in filter(None, map(index.entries.get, chain))):
            return True
        # Partial entries are written once the other ranks have caught up, unless they are this store's own.
        return not reserved_bytes and not index.partial_entries.keys().isdisjoint(chain)

    def _room_for_unwritten(self, chain: Sequence[bytes]) -> float:
        """Return how many more bytes of the chain may be in RAM alone. It is negative if too many are."""
        entries = filter(None, map(self._index.entries.get, chain))
        unwritten_bytes = sum(entry.header.kv_bytes for entry in entries if entry.is_unwritten)
        return MAX_UNWRITTEN_SHARE * self._index.allocator.capacity - unwritten_bytes

    def _protect(self, chain: Sequence[bytes]) -> None:
        """Keep other stores from evicting the chain's entries before their writes, which would leave a hole in it."""
        until = time.monotonic() + PROTECT_SECONDS
        for key in chain:
            if entry := self._index.entries.get(key):
                entry.protected_until = until
            for partial_entry in self._index.partial_entries.get(key, ()):
                partial_entry.entry.protected_until = until

    def _reserve_slot(self, lease: Lease, write: protocol.Write, *, is_transient: bool) -> Slot | None:
        """Return the slot for one write, or None if there is no room."""
        header = write.header
        if header.token_bytes:
            self._on_token_ids()
        entry = self._index.entries.get(header.key)
        if entry:
            if entry.header.without_optional_fields == header.without_optional_fields:
                entry.is_transient &= is_transient
                self._update_header(header)
                return entry.slot()
            self._index.remove(header.key)  # it was stored with values and this is without, or the reverse

        all_parts = (1 << header.num_parts) - 1
        grant = self._index.begin_write(header, int.from_bytes(write.parts, "little") & all_parts)
        if grant is None:
            return None
        lease.grants.append(grant)
        grant.target.entry.is_transient = is_transient
        return grant.target.entry.slot(granted=grant.parts.to_bytes(len(write.parts), "little"))

    def _update_header(self, header: Header) -> None:
        """Take over the token ids or the codec that a second store of an entry brings."""
        entry = self._index.entries[header.key]
        if header.token_bytes and not entry.header.token_bytes:  # it was stored without blend
            entry.header = msgspec.structs.replace(header, expires=entry.header.expires)
            entry.backed_by = 0  # its records lack the token ids
            self._index.notify_watchers(header.key)
        elif (entry.header.form, entry.header.codec) != (header.form, header.codec):
            entry.header = msgspec.structs.replace(entry.header, form=header.form, codec=header.codec)
