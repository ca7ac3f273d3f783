"""Removes a clear's entries from the tiers of this daemon, and keeps account of what is left."""

import asyncio
import contextlib
import itertools
import time
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from kvloom.core import host, protocol
from kvloom.core.record import Header
from kvloom.daemon.admin import tier_ops
from kvloom.daemon.admin.pins import PinTable
from kvloom.daemon.admin.tier_ops import TIER_IS_BEHIND, TierOps, call_in_turns
from kvloom.store.eviction import EntryInfo
from kvloom.store.listing import DigestSet, Listing, Mask, RowNumbers
from kvloom.store.reader import TierReader
from kvloom.store.selection import Selection
from kvloom.store.store import Store

MAX_KNOWN_KEYS = 1 << 14  # that a clear gathers from what it removes; each tier's listing finds any others
MAX_TRACED_RECORDS = 1 << 16  # on the disk, that a sweep of RAM looks at to tell other prompts from the answer
WRITE_POLL_SECONDS = 0.02
MAX_SHOWN_MODELS = 8
SHOWN_FINGERPRINT_CHARACTERS = 17


@dataclass
class ClearSweep:
    """The progress of one clear on one daemon: what it selects, what it has removed, and what is left."""

    selection: Selection  # for a prompt, it grows with the descendants that each tier shows
    force: bool  # whether pinned entries go too
    known_keys: set[bytes] = field(default_factory=set)  # whole keys, which a tier can delete without a listing
    cleared: defaultdict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))  # totals by tier
    unrelated: DigestSet = field(default_factory=DigestSet)  # of keys whose chains show that they are other prompts'
    pinned: DigestSet = field(default_factory=DigestSet)  # the hashes of the selected keys that a pin keeps
    # By the model's fingerprint, the hashes of the keys that cannot be shown to be in the prompt or out of it.
    undecidable: dict[str, DigestSet] = field(default_factory=dict)
    failed: dict[str, str] = field(default_factory=dict)  # what went wrong, by tier, daemon or disk

    def record_removal(self, tier: str, listing: Listing, removed: RowNumbers) -> None:
        """Count some of a listing's entries as removed from a tier."""
        self.cleared[tier].update(entries=len(removed), bytes=int(listing.rows["size"][removed].sum()))
        if self.selection.prompt and len(self.known_keys) < MAX_KNOWN_KEYS:
            self.known_keys.update(listing.keys(removed[:MAX_KNOWN_KEYS]))

    def record_undecidable(self, listing: Listing, *, undecidable: Mask, selected: Mask) -> None:
        """Note a listing's undecidable entries, and forget those that earlier listings had and this one decides."""
        key_hashes = listing.rows["key_hash"]
        decided = DigestSet(key_hashes[selected])
        by_model = {model: hashes.difference(decided) for model, hashes in self.undecidable.items()}
        for model in {owner.model for owner in listing.owners}:
            of_model = undecidable & listing.where_model(model.__eq__)
            by_model[model] = by_model.get(model, DigestSet()).union(key_hashes[of_model])
        self.undecidable = {model: hashes for model, hashes in by_model.items() if hashes}

    def leftovers(self) -> dict[str, str]:
        """Return why entries are left, by where they are. It is empty if the clear is complete."""
        leftovers = dict(self.failed)
        if self.pinned:
            leftovers["pins"] = f"{len(self.pinned):,} pinned entries are left; unpin them, or give --force"
        if self.undecidable:
            fingerprints = sorted({model[:SHOWN_FINGERPRINT_CHARACTERS] for model in self.undecidable})
            num_entries = sum(map(len, self.undecidable.values()))
            models = ", ".join(fingerprints[:MAX_SHOWN_MODELS])
            leftovers["search"] = (
                f"{num_entries:,} entries of this tenant are left that may contain the prompt, of the models "
                f"{models}. Entries of an earlier release or another chunk size are found only by tokens, once their "
                "engine has joined; SGLang's pages, and a prompt of under 16 tokens, never are. Clear the tenant with "
                "--salt, or name the prompt's model with --model"
            )
        return leftovers

    def describe_leftovers(self) -> str:
        """Return `leftovers` as one line, for a log or a daemon's report."""
        return "; ".join(f"{where}: {reason}" for where, reason in self.leftovers().items())


class TierSweeper:
    """Finds and removes a clear's entries, one tier at a time. It tells no other daemon."""

    def __init__(self, store: Store, ops: TierOps, pin_table: PinTable) -> None:
        self._store = store
        self._tier_ops = ops
        self._pin_table = pin_table

    async def sweep_local_tiers(self, sweep: ClearSweep) -> None:
        """Clear RAM, the disk, and all that the daemon remembers of their entries. No remote tier can delay this."""
        await self.sweep_memory(sweep)  # first, so that no queued write is left to wait for
        await self.sweep_disk(sweep)
        if self._tier_ops.disks:
            await self.sweep_memory(sweep)  # the disk may have shown more descendants
        await self._forget_prompts(sweep)
        await self._tier_ops.run_cpu_work(host.release_free_memory)  # a listing takes over 100 bytes for each entry

    async def sweep_memory(self, sweep: ClearSweep) -> None:
        """Remove the entries from RAM, and undo their loads and writes that are under way."""
        headers = self._store.headers_in_memory()
        listing = await self._tier_ops.list_headers(headers, sweep.selection)
        await self._tier_ops.run_cpu_work(self._trace_orphans, sweep, headers, listing)
        removed = await self._select_in_memory(sweep, listing)
        await call_in_turns(self._store.clear_from_memory, listing.key_batches(removed))

    async def sweep_disk(self, sweep: ClearSweep, *, at_startup: bool = False) -> None:
        """Clear the disk after a new scan. `at_startup`, wait only for the first scan, and for no write."""
        for disk in self._tier_ops.disks:
            async with self._watching_directories(sweep, at_startup=at_startup):
                if at_startup:
                    is_scanned = await self._tier_ops.wait_for_first_scan()
                else:
                    is_scanned = await self._tier_ops.rescan_disk()
                if not is_scanned:
                    sweep.failed[disk.tier.name] = TIER_IS_BEHIND
                await self._sweep_lower_tier(sweep, disk)

    async def sweep_remote(self, sweep: ClearSweep, remote: TierReader) -> None:
        """Clear a remote tier, once this daemon has no cleared entry on its way there."""
        await self.wait_for_cleared_writes(sweep, remote)
        await self._sweep_lower_tier(sweep, remote)

    async def sweep_tiers_of_kind(self, sweep: ClearSweep, kind: str) -> None:
        """Clear the tiers of one kind. Queued writes land first, as the other tiers are to keep their copies."""
        readers = self._tier_ops.readers_of(kind)
        is_disk = kind == protocol.DISK
        await self._forbid_late_saves(sweep)
        async with self._watching_directories(sweep, at_startup=False) if is_disk else contextlib.nullcontext():
            self._store.write_owed()
            late_tiers = await self._tier_ops.flush()
            for reader in readers:
                if reader.tier.name in late_tiers:
                    sweep.failed[reader.tier.name] = TIER_IS_BEHIND
                elif await self._selects_failed_write(sweep, reader):
                    sweep.failed[reader.tier.name] = "writes to it have failed, and may still land after this clear"
                await self._sweep_lower_tier(sweep, reader)
        if kind == protocol.MEMORY:
            listing = await self._tier_ops.list_headers(self._tier_ops.visible_headers(), sweep.selection)
            removed = await self._select_in_memory(sweep, listing)
            await self._tier_ops.remove_from_memory(listing.key_batches(removed), "cleared")
        await self._forbid_late_saves(sweep)  # of what RAM has dropped in the meantime

    async def wait_for_cleared_writes(self, sweep: ClearSweep, reader: TierReader) -> None:
        """Wait until no write of a cleared entry is on its way to the tier, as it could land after the deletes."""
        writer = self._tier_ops.writer_of(reader)
        deadline = time.monotonic() + tier_ops.TIER_TIMEOUT_SECONDS
        while any(entry.is_cleared for entry in writer.in_flight.values()):
            if time.monotonic() > deadline:
                sweep.failed[reader.tier.name] = TIER_IS_BEHIND
                return
            await asyncio.sleep(WRITE_POLL_SECONDS)

    async def _forbid_late_saves(self, sweep: ClearSweep) -> None:
        """Let no engine's pool bring back the selected entries that RAM has dropped, as they would reach every tier."""
        pools = self._store.pools
        if dropped := pools.dropped_headers():
            key_batches = await self._find_selected(sweep, [*dropped, *self._tier_ops.visible_headers()])
            await call_in_turns(pools.forget, key_batches)

    async def _selects_failed_write(self, sweep: ClearSweep, reader: TierReader) -> bool:
        """Return whether the clear selects an entry in RAM whose write to the tier will be tried again."""
        failed_keys = set(self._tier_ops.writer_of(reader).late_writes.failed)
        if not failed_keys:
            return False
        key_batches = await self._find_selected(sweep, self._tier_ops.visible_headers())
        return not await self._tier_ops.run_cpu_work(failed_keys.isdisjoint, itertools.chain.from_iterable(key_batches))

    async def _find_selected(self, sweep: ClearSweep, headers: Sequence[Header]) -> Iterable[list[bytes]]:
        """Return batches of the keys that the clear selects among `headers`, pinned or not. It counts none of them."""
        listing = await self._tier_ops.list_headers(headers, sweep.selection)
        uncounted = ClearSweep(sweep.selection, force=True)
        rows = await self._tier_ops.run_cpu_work(self._select, uncounted, protocol.MEMORY, listing, is_whole_tier=True)
        return listing.key_batches(rows)

    @contextlib.asynccontextmanager
    async def _watching_directories(self, sweep: ClearSweep, *, at_startup: bool) -> AsyncIterator[None]:
        """Surround a sweep of the disk, whose listing lacks any directory that fails before or during it."""
        assert self._store.disk
        with self._store.disk.clearing():
            await self._mark_failed_directories(sweep, at_startup=at_startup)
            yield
            await self._mark_failed_directories(sweep, at_startup=at_startup)

    async def _mark_failed_directories(self, sweep: ClearSweep, *, at_startup: bool) -> None:
        """Have each failed directory of the disk emptied when it comes back, and name it in the sweep."""
        assert self._store.disk
        (reader,) = self._tier_ops.disks
        try:
            missed = await self._tier_ops.run_on_tier(reader, self._store.disk.start_clear)
        except OSError as error:
            sweep.failed[reader.tier.name] = f"entries may be left on it: {error}"
            return
        if missed and not at_startup:  # at startup, one failed directory would keep the others closed
            sweep.failed[reader.tier.name] = missed

    def _trace_orphans(self, sweep: ClearSweep, headers: Sequence[Header], listing: Listing) -> None:
        """Note as unrelated those of RAM's orphans whose earlier chunks are on the disk, and are another prompt's.

        It waits for no scan. A chunk that the disk's index lacks leaves an orphan, which is removed.
        """
        disk = self._store.disk
        selection = sweep.selection.with_descendants([listing])
        if disk is None or selection.prompt is None:
            return
        is_orphan = selection.with_orphans(listing, sweep.unrelated).matching_rows(listing)
        is_orphan &= ~selection.matching_rows(listing)
        if not is_orphan.any():
            return
        in_memory = {header.key: header for header in headers}
        orphans = itertools.chain.from_iterable(listing.key_batches(np.flatnonzero(is_orphan)))
        wanted = {in_memory[key].parent for key in orphans}
        on_disk: dict[bytes, EntryInfo] = {}
        while wanted and len(on_disk) < MAX_TRACED_RECORDS:
            found = dict(disk.list_entries(key for key in wanted if key not in in_memory and key not in on_disk))
            on_disk |= found
            wanted = {info.parent for info in found.values() if info.position > selection.prompt.tokens}

        entries = ((key, EntryInfo.from_header(header, header.kv_bytes)) for key, header in in_memory.items())
        joint_listing = selection.list_candidates(itertools.chain(entries, on_disk.items()))
        uncounted = ClearSweep(selection, force=True, unrelated=sweep.unrelated)
        self._select(uncounted, protocol.MEMORY, joint_listing, is_whole_tier=True)
        sweep.unrelated = uncounted.unrelated

    async def _select_in_memory(self, sweep: ClearSweep, listing: Listing) -> RowNumbers:
        """Return the entries that are to leave RAM, and count them as removed."""
        removed = await self._tier_ops.run_cpu_work(self._select, sweep, protocol.MEMORY, listing, is_whole_tier=True)
        await self._tier_ops.run_cpu_work(sweep.record_removal, protocol.MEMORY, listing, removed)
        return removed

    async def _sweep_lower_tier(self, sweep: ClearSweep, reader: TierReader) -> None:
        """Delete the keys that are known, which is quick, and then what a listing of the tier finds."""
        name = reader.tier.name
        writer = self._tier_ops.writer_of(reader)
        if writer.last_scan_failed:
            sweep.failed[name] = f"its scan failed, so some entries were not seen: {writer.breaker.last_error}"
        known_keys = list(sweep.known_keys)
        try:
            if known_keys:
                await self._delete_selected(sweep, reader, among=known_keys)
                if sweep.selection.keys is not None:  # the clear names its keys, so a listing would find no others
                    return
            await self._delete_selected(sweep, reader, among=None)
        except OSError as error:
            sweep.failed[name] = f"entries may be left on it: {error}"

    async def _delete_selected(self, sweep: ClearSweep, reader: TierReader, *, among: list[bytes] | None) -> None:
        """Delete the records that the clear selects among some keys, or with None on the whole tier."""
        name = reader.tier.name
        listing = await self._tier_ops.list_tier(reader, sweep.selection, among)
        removed = await self._tier_ops.run_cpu_work(self._select, sweep, name, listing, is_whole_tier=among is None)
        await self._tier_ops.delete_records(reader, listing.key_batches(removed), "cleared")
        await self._tier_ops.run_cpu_work(sweep.record_removal, name, listing, removed)
        # A pending write of a later expiry would put its record back.
        await call_in_turns(self._store.renewer.cancel, listing.key_batches(removed))

    def _select(self, sweep: ClearSweep, tier: str, listing: Listing, *, is_whole_tier: bool) -> RowNumbers:
        """Return the entries to remove. Record in the sweep why each of the others stays."""
        sweep.selection = sweep.selection.with_descendants([listing])
        selection = sweep.selection
        if is_whole_tier:
            # Orphans count on this tier only. Another may have their whole chain, and show them to be another prompt's.
            selection = selection.with_orphans(listing, sweep.unrelated)
        selected = selection.matching_rows(listing)
        if selection.prompt:
            undecidable = selection.prompt.undecidable_rows(listing) & ~selected
            sweep.record_undecidable(listing, undecidable=undecidable, selected=selected)
            if is_whole_tier:
                sweep.unrelated = sweep.unrelated.union(listing.rows["key_digest"][~selected & ~undecidable])
        if not sweep.force:
            pinned = self._pin_table.pinned_rows(listing, tier, among=selected)
            sweep.pinned = sweep.pinned.union(listing.rows["key_hash"][pinned])
            selected &= ~pinned
        return np.flatnonzero(selected)

    async def _forget_prompts(self, sweep: ClearSweep) -> None:
        """Drop the prompts' signatures, and wait until the text matcher's tokens and the fleet's hints are gone.

        It does not wait for a directory that is failing. Its hints are withdrawn later, or expire.
        """
        await self._tier_ops.run_cpu_work(self._store.index.history.forget_prompts, sweep.selection.matches)
        if not await self._store.wait_for_watchers(time.monotonic() + tier_ops.TIER_TIMEOUT_SECONDS):
            sweep.failed["matcher"] = "it is behind, so it or the fleet's directory may still know the tokens"
