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
from kvloom.daemon.admin.tier_ops import TierOps
from kvloom.store.eviction import EntryInfo
from kvloom.store.reader import TierReader
from kvloom.store.selection import Selection
from kvloom.store.store import Store

BATCH = 1024  # entries that leave RAM before the event loop gets a turn
POLL_SECONDS = 0.02
BEHIND = "it is behind with its writes or its scan, so some entries were not seen"


@dataclass
class ClearSweep:
    """One clear, as one daemon carries it out."""

    selection: Selection  # a prompt's grows with the descendants that are found
    force: bool
    keys: set[bytes] = field(default_factory=set)  # whole ones that it is known to mean
    cleared: defaultdict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))  # by tier
    unrelated: set[bytes] = field(default_factory=set)  # keys whose chains show that they are other prompts'
    pinned: set[bytes] = field(default_factory=set)
    undecidable: dict[bytes, str] = field(default_factory=dict)  # the model of each entry that may hold the prompt
    failed: dict[str, str] = field(default_factory=dict)

    def leftovers(self) -> dict[str, str]:
        """Return what is left and why, by its place."""
        left = dict(self.failed)
        if self.pinned:
            left["pins"] = f"{len(self.pinned):,} pinned entries are left; unpin them, or give --force"
        if self.undecidable:
            models = ", ".join(sorted({model[:17] for model in self.undecidable.values()})[:8])
            left["search"] = (
                f"{len(self.undecidable):,} entries of this tenant are left that may hold the prompt, of the models "
                f"{models}. Entries of an earlier release or another chunk size are found only by tokens, once their "
                "engine has joined; SGLang's pages, and a prompt of under 16 tokens, never are. Clear the tenant with "
                "--salt, or name the prompt's model with --model"
            )
        return left

    def count(self, tier: str, sizes: dict[bytes, int]) -> None:
        self.cleared[tier].update(entries=len(sizes), bytes=sum(sizes.values()))
        if self.selection.prompt:
            self.keys.update(sizes)


class Sweeper:
    def __init__(self, store: Store, tier_ops: TierOps, pin_table: PinTable) -> None:
        self._store = store
        self._tier_ops = tier_ops
        self._pin_table = pin_table
        self.disks = [reader for reader in tier_ops.readers_of(None) if reader.is_local]
        self.remotes = [reader for reader in tier_ops.readers_of(None) if not reader.is_local]

    async def sweep_local_tiers(self, sweep: ClearSweep) -> None:
        """Clear RAM, the disk and all that the daemon keeps about them. No remote tier can hold this up."""
        await self.sweep_memory(sweep)  # first, so that no queued write is left to wait for
        await self.sweep_disk(sweep)
        if self.disks:
            await self.sweep_memory(sweep)  # the disk may have shown more descendants
        await self._forget(sweep)
        await self._tier_ops.run_cpu_work(host.release_free_memory)  # a listing takes hundreds of bytes for each entry

    async def sweep_memory(self, sweep: ClearSweep) -> None:
        """Remove the entries from RAM, and undo their loads and writes that are under way."""
        keys = await self._choose_in_memory(sweep, self._store.headers_in_memory())
        for start in range(0, len(keys), BATCH):
            for key in keys[start : start + BATCH]:
                self._store.clear_from_memory(key)
            await asyncio.sleep(0)

    async def sweep_disk(self, sweep: ClearSweep, *, at_start: bool = False) -> None:
        """Clear the disk after a scan. `at_start`, it waits for the first scan and for no write."""
        for reader in self.disks:
            is_scanned = await (self._tier_ops.await_first_scan() if at_start else self._tier_ops.scan())
            if not is_scanned:
                sweep.failed[reader.tier.name] = BEHIND
            await self._sweep_tier(sweep, reader)

    async def sweep_remote(self, sweep: ClearSweep, reader: TierReader) -> None:
        await self.await_writes(sweep, reader)
        await self._sweep_tier(sweep, reader)

    async def sweep_only(self, sweep: ClearSweep, kind: str) -> None:
        """Clear the tiers of one kind. Queued writes land first, as other tiers are to keep their copies."""
        readers = self._tier_ops.readers_of(kind)
        behind = await self._tier_ops.flush()
        for reader in readers:
            if reader.tier.name in behind:
                sweep.failed[reader.tier.name] = BEHIND
            await self._sweep_tier(sweep, reader)
        if kind == protocol.MEMORY:
            headers = [entry.header for entry in self._store.index.entries.values()]
            await self._tier_ops.remove(await self._choose_in_memory(sweep, headers), None, "cleared")

    async def await_writes(self, sweep: ClearSweep, reader: TierReader) -> None:
        """Wait until no cleared entry is on its way to the tier."""
        writer = self._tier_ops.writer_of(reader)
        deadline = time.monotonic() + tier_ops.PATIENCE
        while any(entry.is_cleared for entry in writer.in_flight.values()):
            if time.monotonic() > deadline:
                sweep.failed[reader.tier.name] = BEHIND
                return
            await asyncio.sleep(POLL_SECONDS)

    async def _choose_in_memory(self, sweep: ClearSweep, headers: Sequence[Header]) -> list[bytes]:
        entries = await self._tier_ops.run_cpu_work(lambda: {header.key: header for header in headers})
        sizes = await self._tier_ops.run_cpu_work(self._choose, sweep, protocol.MEMORY, entries, is_whole_tier=True)
        sweep.count(protocol.MEMORY, sizes)
        return list(sizes)

    async def _sweep_tier(self, sweep: ClearSweep, reader: TierReader) -> None:
        """Delete the keys that are known, which is quick, and then what a listing finds."""
        tier = reader.tier
        writer = self._tier_ops.writer_of(reader)
        if writer.last_scan_failed:
            sweep.failed[tier.name] = f"its scan failed, so some entries were not seen: {writer.breaker.last_error}"
        known = list(sweep.keys)
        try:
            if known:
                await self._delete(sweep, reader, known)
            if not known or sweep.selection.keys is None:
                await self._delete(sweep, reader, None)
        except OSError as error:
            sweep.failed[tier.name] = f"entries may be left on it: {error}"

    async def _delete(self, sweep: ClearSweep, reader: TierReader, keys: list[bytes] | None) -> None:
        """Delete what the clear selects among these keys, or with None on the whole tier."""
        name = reader.tier.name
        labels = await self._tier_ops.run_on_tier(reader, lambda: dict(reader.tier.list_entries(keys)))
        sizes = await self._tier_ops.run_cpu_work(self._choose, sweep, name, labels, is_whole_tier=keys is None)
        await self._tier_ops.remove(list(sizes), reader, "cleared")
        sweep.count(name, sizes)
        await self._cancel_renewals(sizes)

    def _choose(
        self, sweep: ClearSweep, tier: str, entries: Mapping[bytes, Header | EntryInfo], *, is_whole_tier: bool
    ) -> dict[bytes, int]:
        """Return the size of each entry to remove. The sweep notes those that stay though they should or might go."""
        sweep.selection = sweep.selection.with_descendants(entries.items())
        selection = sweep.selection
        if is_whole_tier:
            # Orphans count on this tier only. Another may have their whole chain, and show them to be another prompt's.
            selection = selection.with_orphans(entries, sweep.unrelated)
        sizes = {}
        for key, entry in entries.items():
            if selection.matches(key, entry):
                sweep.undecidable.pop(key, None)
                if not sweep.force and self._pin_table.is_pinned(key, tier):
                    sweep.pinned.add(key)
                else:
                    sizes[key] = entry.size
            elif selection.is_undecidable(entry):
                sweep.undecidable[key] = entry.model
            elif is_whole_tier and selection.prompt:
                sweep.unrelated.add(key)
        return sizes

    async def _cancel_renewals(self, keys: Iterable[bytes]) -> None:
        for count, key in enumerate(keys, 1):
            self._store.renewer.cancel(key)
            if count % BATCH == 0:
                await asyncio.sleep(0)

    async def _forget(self, sweep: ClearSweep) -> None:
        """Drop the prompts' openings, the matcher's tokens and the fleet's hints."""
        await self._tier_ops.run_cpu_work(self._store.index.history.forget_prompts, sweep.selection.matches)
        if not await self._store.wait_for_watchers(time.monotonic() + tier_ops.PATIENCE):
            sweep.failed["matcher"] = "it is behind, so it or the fleet's directory may still know the tokens"
