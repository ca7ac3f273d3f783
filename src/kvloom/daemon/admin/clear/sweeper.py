"""Removes a clear's entries from the tiers of this daemon, and keeps account of what is left."""

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from kvloom.core import host, protocol
from kvloom.core.record import Header
from kvloom.daemon.admin import tier_ops
from kvloom.daemon.admin.pins import PinTable
from kvloom.daemon.admin.tier_ops import KEYS_PER_TURN, TIER_IS_BEHIND, TierOps
from kvloom.store.eviction import EntryInfo
from kvloom.store.reader import TierReader
from kvloom.store.selection import Selection
from kvloom.store.store import Store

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
    unrelated_keys: set[bytes] = field(default_factory=set)  # their chains show that they are other prompts'
    pinned_keys: set[bytes] = field(default_factory=set)  # selected, but kept by a pin
    # The model's fingerprint, by key, of each entry that cannot be shown to be in the prompt or out of it.
    undecidable: dict[bytes, str] = field(default_factory=dict)
    failed: dict[str, str] = field(default_factory=dict)  # what went wrong, by tier, daemon or disk

    def record_removal(self, tier: str, sizes: dict[bytes, int]) -> None:
        """Count entries as removed from a tier. `sizes` has the bytes of each, by its key."""
        self.cleared[tier].update(entries=len(sizes), bytes=sum(sizes.values()))
        if self.selection.prompt:
            self.known_keys.update(sizes)

    def leftovers(self) -> dict[str, str]:
        """Return why entries are left, by where they are. It is empty if the clear is complete."""
        leftovers = dict(self.failed)
        if self.pinned_keys:
            leftovers["pins"] = f"{len(self.pinned_keys):,} pinned entries are left; unpin them, or give --force"
        if self.undecidable:
            fingerprints = sorted({model[:SHOWN_FINGERPRINT_CHARACTERS] for model in self.undecidable.values()})
            models = ", ".join(fingerprints[:MAX_SHOWN_MODELS])
            leftovers["search"] = (
                f"{len(self.undecidable):,} entries of this tenant are left that may hold the prompt, of the models "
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
        await self._tier_ops.run_cpu_work(host.release_free_memory)  # a listing takes hundreds of bytes for each entry

    async def sweep_memory(self, sweep: ClearSweep) -> None:
        """Remove the entries from RAM, and undo their loads and writes that are under way."""
        keys = await self._select_in_memory(sweep, self._store.headers_in_memory())
        for start in range(0, len(keys), KEYS_PER_TURN):
            for key in keys[start : start + KEYS_PER_TURN]:
                self._store.clear_from_memory(key)
            await asyncio.sleep(0)

    async def sweep_disk(self, sweep: ClearSweep, *, at_startup: bool = False) -> None:
        """Clear the disk after a new scan. `at_startup`, wait only for the first scan, and for no write."""
        for disk in self._tier_ops.disks:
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
        late_tiers = await self._tier_ops.flush()
        for reader in readers:
            if reader.tier.name in late_tiers:
                sweep.failed[reader.tier.name] = TIER_IS_BEHIND
            await self._sweep_lower_tier(sweep, reader)
        if kind == protocol.MEMORY:
            headers = [entry.header for entry in self._store.index.entries.values()]
            keys = await self._select_in_memory(sweep, headers)
            await self._tier_ops.remove_from_memory(keys, "cleared")

    async def wait_for_cleared_writes(self, sweep: ClearSweep, reader: TierReader) -> None:
        """Wait until no write of a cleared entry is on its way to the tier, as it could land after the deletes."""
        writer = self._tier_ops.writer_of(reader)
        deadline = time.monotonic() + tier_ops.TIER_TIMEOUT_SECONDS
        while any(entry.is_cleared for entry in writer.in_flight.values()):
            if time.monotonic() > deadline:
                sweep.failed[reader.tier.name] = TIER_IS_BEHIND
                return
            await asyncio.sleep(WRITE_POLL_SECONDS)

    async def _select_in_memory(self, sweep: ClearSweep, headers: Sequence[Header]) -> list[bytes]:
        """Return the keys among `headers` that are to leave RAM, and count them as removed."""
        entries = await self._tier_ops.run_cpu_work(lambda: {header.key: header for header in headers})
        sizes = await self._tier_ops.run_cpu_work(self._select, sweep, protocol.MEMORY, entries, is_whole_tier=True)
        sweep.record_removal(protocol.MEMORY, sizes)
        return list(sizes)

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
        entries = await self._tier_ops.list_entries(reader, among)
        sizes = await self._tier_ops.run_cpu_work(self._select, sweep, name, entries, is_whole_tier=among is None)
        await self._tier_ops.delete_records(reader, list(sizes), "cleared")
        sweep.record_removal(name, sizes)
        await self._cancel_renewals(sizes)

    def _select(
        self, sweep: ClearSweep, tier: str, entries: Mapping[bytes, Header | EntryInfo], *, is_whole_tier: bool
    ) -> dict[bytes, int]:
        """Return the size of each entry to remove, by its key. Record in the sweep why each of the others stays."""
        sweep.selection = sweep.selection.with_descendants(entries.items())
        selection = sweep.selection
        if is_whole_tier:
            # Orphans count on this tier only. Another may have their whole chain, and show them to be another prompt's.
            selection = selection.with_orphans(entries, sweep.unrelated_keys)
        sizes = {}
        for key, entry in entries.items():
            if selection.matches(key, entry):
                sweep.undecidable.pop(key, None)
                if not sweep.force and self._pin_table.is_pinned(key, tier):
                    sweep.pinned_keys.add(key)
                else:
                    sizes[key] = entry.kv_bytes if isinstance(entry, Header) else entry.size
            elif selection.is_undecidable(entry):
                sweep.undecidable[key] = entry.model
            elif is_whole_tier and selection.prompt:
                sweep.unrelated_keys.add(key)
        return sizes

    async def _cancel_renewals(self, keys: Iterable[bytes]) -> None:
        """Cancel the pending writes of later expiries for these keys, which would put their records back."""
        for count, key in enumerate(keys, 1):
            self._store.renewer.cancel(key)
            if count % KEYS_PER_TURN == 0:
                await asyncio.sleep(0)

    async def _forget_prompts(self, sweep: ClearSweep) -> None:
        """Drop the prompts' signatures, and wait until the text matcher's tokens and the fleet's hints are gone.

        It does not wait for a directory that is failing. Its hints are withdrawn later, or expire.
        """
        await self._tier_ops.run_cpu_work(self._store.index.history.forget_prompts, sweep.selection.matches)
        if not await self._store.wait_for_watchers(time.monotonic() + tier_ops.TIER_TIMEOUT_SECONDS):
            sweep.failed["matcher"] = "it is behind, so it or the fleet's directory may still know the tokens"
