"""An operator's work on the tiers. It has threads of its own, so a long listing neither trips nor delays a tier."""

import asyncio
import math
import time
from collections.abc import Callable, Sequence
from typing import ParamSpec, TypeVar

from kvloom.core import protocol
from kvloom.core.threads import ThreadPool
from kvloom.store.reader import TierReader
from kvloom.store.store import Store
from kvloom.store.writer import FIRST_SCAN_TICKET, TierWriter

P = ParamSpec("P")
T = TypeVar("T")
PATIENCE = 60.0  # seconds, for one batch of entries
BATCH = 16  # entries that are held in RAM at once


class TierOps:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._threads = ThreadPool("operator", 8).start()
        self._compute_threads = ThreadPool("operator-compute", 4).start()  # no tier can hold these up

    def readers_of(self, kind: str | None) -> list[TierReader]:
        """The lower tiers of that kind, or all. Peers are other daemons', and none of this one's business."""
        found = [one for one in self._store.readers if one.tier.kind != protocol.PEER and kind in (None, one.tier.kind)]
        if not found and kind not in (None, protocol.MEMORY):
            raise ValueError(f"this daemon has no {kind} tier")
        return found

    def writer_of(self, reader: TierReader) -> TierWriter:
        return next(writer for writer in self._store.writers if writer.tier is reader.tier)

    async def run_on_tier(self, reader: TierReader, call: Callable[[], T]) -> T:
        if reader.is_unavailable:
            raise OSError(reader.last_error or "it hangs")
        return await asyncio.wrap_future(self._threads.submit(call))

    async def run_cpu_work(self, call: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Do work that is too long for the event loop."""
        return await asyncio.wrap_future(self._compute_threads.submit(call, *args, **kwargs))

    async def locate(self, keys: Sequence[bytes], kind: str | None = None) -> dict[bytes, str]:
        """The fastest tier of each key that is there, or that is on tiers of that kind."""
        found = await self._store.look_up(protocol.Lookup(0, list(keys), [kind] if kind else None, PATIENCE))
        return {key: tier for key, tier in zip(keys, found.tiers, strict=True) if tier}

    async def flush(self) -> set[str]:
        """Queued writes land, and a shared directory is scanned. Returns the tiers that did not get so far."""
        ticket, deadline = self._store.start_scan(), time.monotonic() + PATIENCE
        await self._store.wait_for_flush(ticket, deadline)
        return {one.tier.name for one in self._store.writers if not await one.wait_for_ticket(ticket, deadline)}

    async def scan(self) -> bool:
        """Have the disk scanned again, behind its queued writes. False if that is late."""
        return await self._reach_on_disk(self._store.start_scan(), PATIENCE)

    async def await_first_scan(self, seconds: float = math.inf) -> bool:
        """Wait until the disk's records are known, which takes minutes on a large one. False if that is late."""
        return await self._reach_on_disk(FIRST_SCAN_TICKET, seconds)

    async def fetch(self, keys: Sequence[bytes]) -> None:
        """Into RAM, from the first on, as far as they fit together. It counts as a use."""
        lease = self._store.open_lease(keys)
        try:
            for start in range(0, len(keys), BATCH):
                batch = keys[start : start + BATCH]
                if len((await self._store.read(lease, batch, time.monotonic() + PATIENCE)).slots) < len(batch):
                    break
        finally:
            self._store.release(lease)

    async def copy(self, keys: Sequence[bytes], kind: str) -> set[bytes]:
        """To the tiers of that kind, through RAM. Returns the keys that are there afterwards."""
        if kind == protocol.MEMORY:
            await self.fetch(keys)
            return set(await self.locate(keys, kind))
        self.readers_of(kind)
        there = await self.locate(keys, kind)
        rest = [key for key in keys if key not in there]
        while rest:
            lease = self._store.open_lease()
            try:
                slots, _ = await self._store.read(lease, rest[:BATCH], time.monotonic() + PATIENCE)
                self._store.write_behind(keys, rest[: len(slots)], [kind])
                await self.flush()
            finally:
                self._store.release(lease)
            rest = rest[len(slots) :] if slots else []
        return set(await self.locate(keys, kind))

    async def remove(self, keys: Sequence[bytes], reader: TierReader | None, why: str | None) -> None:
        """From a lower tier, or with None from RAM."""
        if reader:
            await self.run_on_tier(reader, lambda: reader.tier.delete(keys, why))
            return
        for at, key in enumerate(keys):
            self._store.index.remove(key, why)
            if at % 1024 == 1023:
                await asyncio.sleep(0)

    def close(self) -> None:
        self._threads.shutdown()
        self._compute_threads.shutdown()

    async def _reach_on_disk(self, ticket: int, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        disks = [writer for writer in self._store.writers if writer.tier.kind == protocol.DISK]
        return all([await writer.wait_for_ticket(ticket, deadline) for writer in disks])
