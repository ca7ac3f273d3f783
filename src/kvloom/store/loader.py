"""Brings the entries that a read finds missing from the lower tiers into RAM.

Invariant: a key has at most one load under way, which all reads of that key share.
"""

import asyncio
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from kvloom.core.protocol import Slot
from kvloom.core.record import Header
from kvloom.store.index import Entry, Index, Lease
from kvloom.store.reader import TierReader
from kvloom.store.selection import Selection
from kvloom.store.tiers.tier import LocalTier


class ReadResult(NamedTuple):
    """The leading run of a read's keys that is in RAM."""

    slots: list[Slot]
    is_next_lost: bool  # the key after the run is gone, and not just late or short of room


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
    """Chooses a tier for each missing key, runs the loads, and falls back to another tier if one fails."""

    def __init__(
        self,
        index: Index,
        readers: Sequence[TierReader],
        disk: LocalTier | None,
        being_cleared: Mapping[bytes, Selection],
    ) -> None:
        self.running: dict[bytes, RunningLoad] = {}
        self._index = index
        self._readers = readers
        self._disk = disk
        self._being_cleared = being_cleared

    async def read(
        self, lease: Lease, keys: Sequence[bytes], deadline: float, readers: Sequence[TierReader]
    ) -> ReadResult:
        """Add a leading run of `keys` to the lease. Each missing key comes from the first reader that has it."""
        while True:
            result, failed_reader = await self._try_read(lease, keys, deadline, readers)
            if failed_reader not in readers or len(readers) == 1 or lease.is_released:
                return result
            readers = [reader for reader in readers if reader is not failed_reader]  # another tier may have it too
            while lease.entries:
                self._index.release(lease.entries.pop())

    async def _try_read(
        self, lease: Lease, keys: Sequence[bytes], deadline: float, readers: Sequence[TierReader]
    ) -> tuple[ReadResult, TierReader | None]:
        """Make one attempt at `read`. Also return the reader whose failed load ended the run, if any."""
        self._index.expire_among(keys)
        missing = {key: None for key in keys if key not in self._index.entries and key not in self.running}
        sources = await self._find_sources(list(missing), deadline, readers)
        if lease.is_released:  # its client left in the meantime
            return ReadResult([], is_next_lost=False), None

        loads = self._lease_leading_run(lease, keys, sources)
        for reader in self._readers:
            await reader.wait_for_tasks([load.task for load in loads.values() if load.reader is reader], deadline)

        slots = [entry.slot() for entry in lease.entries]
        for position, load in loads.items():
            if not load.task.done():
                return ReadResult(slots[:position], is_next_lost=False), None
            if not load.task.result():
                return ReadResult(slots[:position], is_next_lost=True), load.reader
        next_key = keys[len(slots)] if len(slots) < len(keys) else None
        return ReadResult(slots, is_next_lost=next_key in missing and next_key not in sources), None

    async def _find_sources(
        self, keys: Sequence[bytes], deadline: float, readers: Sequence[TierReader]
    ) -> dict[bytes, _Source]:
        """Return the first reader that has each key. Entries that a running clear selects have no source."""
        sources: dict[bytes, _Source] = {}
        for reader in readers:
            unfound = [key for key in keys if key not in sources]
            if not unfound:
                break
            for key, header in (await reader.describe(unfound, deadline)).items():
                sources[key] = _Source(reader, header)
        for selection in self._being_cleared.values():
            sources = {key: source for key, source in sources.items() if not selection.matches(key, source.header)}
        return sources

    def _lease_leading_run(
        self, lease: Lease, keys: Sequence[bytes], sources: Mapping[bytes, _Source]
    ) -> dict[int, RunningLoad]:
        """Lease each key's entry, up to the first that cannot be had. Return the loads by position in the lease."""
        loads: dict[int, RunningLoad] = {}
        for key in keys:
            entry = self._index.entries.get(key)
            if entry is None:
                load = self.running.get(key)
                if load is None and key in sources:
                    load = self._start_load(sources[key])
                if load is None:
                    break
                loads[len(lease.entries)] = load
                entry = load.entry
            lease.add_entry(entry)
        return loads

    def _start_load(self, source: _Source) -> RunningLoad | None:
        """Allocate an entry and start to fill it. Return None if there is no room."""
        reader, header = source

        def is_reloadable(key: bytes) -> bool:
            if self._disk and reader.is_local:
                return self._disk.is_indexed(key)
            resident = self._index.entries.get(key)
            return bool(resident and resident.backed_by & reader.tier_bit)

        def finish(_: object) -> None:
            self._index.release(self.running.pop(header.key).entry)

        entry = self._index.allocate(header, is_reloadable)
        if entry is None:
            return None
        load = RunningLoad(entry, reader, asyncio.create_task(reader.load(entry)))
        self.running[header.key] = load
        load.task.add_done_callback(finish)
        return load
