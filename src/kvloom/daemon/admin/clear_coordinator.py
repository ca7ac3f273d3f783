"""Carries out a clear on every tier of every daemon that shares a disk, a remote tier or a fleet with this one.

1. This daemon stops loading the entries, and removes them from its RAM and its disk.
2. It puts the clear in the log of each shared place. Every other daemon does the same, and reports.
3. Now nobody can write them back, so it deletes them from the remote tiers.
4. It marks the clear as finished. All look once more, report, and load again.

Invariant: whatever is not known to be gone is named in the sweep's `left`. What is stored after step 4 stays.
"""

import asyncio
import concurrent.futures
import contextlib
import logging
import os
import socket
from collections.abc import Awaitable, Coroutine
from typing import Any, TypeVar

from kvloom.core import threads
from kvloom.daemon.admin.clear_broadcast import ClearBroadcast
from kvloom.daemon.admin.clear_follower import PATIENCE, ClearFollower
from kvloom.daemon.admin.clear_log import ID_BYTES, ClearLog, ClearNotice, ClearStage
from kvloom.daemon.admin.pins import PinTable
from kvloom.daemon.admin.sweeper import ClearSweep, Sweeper
from kvloom.daemon.admin.tier_ops import TierOps
from kvloom.daemon.requests import RequestLog
from kvloom.store.store import Store
from kvloom.store.tiers.base import NoteStore

log = logging.getLogger("kvloom.changes")
T = TypeVar("T")

ABANDONED_SECONDS = 600.0  # after which a clear counts as finished, as its daemon may have been killed
FIRST_SCAN_SECONDS = 0.5  # a disk whose scan takes longer is not empty
LEAVE_SECONDS = 1.0
RETRY_SECONDS = 10.0  # after a disk has failed to apply a clear that it missed


class ClearCoordinator:
    def __init__(
        self, store: Store, tier_ops: TierOps, pin_table: PinTable, request_log: RequestLog, directory: str | None
    ) -> None:
        """`directory` is that of the disk tier."""
        self.sweeper = Sweeper(store, tier_ops, pin_table)
        self._store = store
        self._tier_ops = tier_ops
        self._request_log = request_log
        self._id = os.urandom(ID_BYTES)
        self._tasks: set[asyncio.Task[Any]] = set()
        self._own: set[bytes] = set()  # the clears that this daemon has begun and not finished
        self._applying: dict[tuple[bytes, ClearStage], asyncio.Task[str]] = {}

        places: dict[str, NoteStore] = {reader.tier.name: reader.tier for reader in tier_ops.readers_of(None)}
        if store.fleet:
            places["fleet"] = store.fleet.notes
        host = socket.gethostname()
        logs = {name: ClearLog(name, notes, self._id, f"{host} (pid {os.getpid()})") for name, notes in places.items()}
        self._disk = next((logs[reader.tier.name] for reader in self.sweeper.disks), None)
        self._followers = {name: ClearFollower(one, self._disk, self) for name, one in logs.items()}
        for one in logs.values():
            one.disk_name = f"{host}:{directory}"
        for reader in self.sweeper.disks:
            reader.ready.clear()
        for writer in store.writers:
            writer.before_write = self._followers[writer.tier.name].refresh
        self._keep(threads.critical_task(self._follow()))

    def start(self, sweep: ClearSweep, *, forget_stopped: bool) -> asyncio.Task[None]:
        """Start a clear. It goes on if its command runs out of time."""
        return self._spawn(self._clear(sweep, forget_stopped=forget_stopped))

    async def clear_own_tiers(self, sweep: ClearSweep) -> None:
        """Clear this daemon's tiers, and tell no other daemon."""
        clear = os.urandom(ID_BYTES)
        self._store.being_cleared[clear] = sweep.selection
        try:
            await self.sweeper.sweep_local_tiers(sweep)
            await asyncio.gather(*(self.sweeper.sweep_remote(sweep, reader) for reader in self.sweeper.remotes))
        finally:
            del self._store.being_cleared[clear]

    async def apply(self, clear: ClearNotice, stage: ClearStage) -> Awaitable[str]:
        """Start on another daemon's clear. It may come by several logs."""
        sweep = ClearSweep(clear.selection, clear.force)
        if (clear.id, stage) not in self._applying:
            self._store.being_cleared[clear.id] = clear.selection
            self._applying[clear.id, stage] = self._spawn(self._apply(clear, stage, sweep))
            asyncio.get_running_loop().call_later(ABANDONED_SECONDS, self._abandon, clear.id, stage)
        rest = self._applying[clear.id, stage]
        if not rest.done():  # before the caller lets another write go
            await self.sweeper.sweep_memory(ClearSweep(clear.selection, clear.force))
        return asyncio.shield(rest)

    async def apply_to_disk(self, clear: ClearNotice) -> str:
        log.warning("applying a clear that was made while this daemon was stopped")
        while True:
            sweep = ClearSweep(clear.selection, clear.force)
            await self.sweeper.sweep_disk(sweep, at_start=True)
            if not sweep.failed:
                break
            log.warning("the disk is not used until it has been cleared: %s", _in_one_line(sweep))
            self._store.start_scan()
            await asyncio.sleep(RETRY_SECONDS)
        await self._tier_ops.run_cpu_work(self._store.index.history.forget_prompts, sweep.selection.matches)
        return _in_one_line(sweep)

    def close(self) -> None:
        unfinished = set(self._own)
        for task in self._tasks:
            task.cancel()
        for follower in self._followers.values():
            follower.close()
        concurrent.futures.wait([one.log.leave(unfinished) for one in self._followers.values()], LEAVE_SECONDS)

    # Following other daemons

    async def _follow(self) -> None:
        """Follow every log, and open the disk once it cannot hold anything that was cleared."""
        disk_is_empty = self._spawn(self._disk_is_empty())
        if self._disk:  # first, as the other boards list the disk by the id of its own
            with contextlib.suppress(OSError):
                board = await asyncio.wait_for(self._disk.sync(), PATIENCE)
                for follower in self._followers.values():
                    follower.log.report.disk = board.id
        for follower in self._followers.values():
            self._keep(threads.critical_task(follower.follow(disk_is_empty)))
        if not await disk_is_empty:
            await self._caught_up()
        for reader in self.sweeper.disks:
            reader.ready.set()

    async def _caught_up(self) -> None:
        for follower in self._followers.values():
            await follower.has_caught_up.wait()

    async def _disk_is_empty(self) -> bool:
        if not await self._tier_ops.await_first_scan(FIRST_SCAN_SECONDS):
            return False
        return not any(disk.tier.used or self._tier_ops.writer_of(disk).last_scan_failed for disk in self.sweeper.disks)

    async def _apply(self, clear: ClearNotice, stage: ClearStage, sweep: ClearSweep) -> str:
        if stage == ClearStage.BEGUN:
            log.warning("another daemon that shares a tier or the fleet asked for a clear")
            await self._carry_out(sweep, done_by_others=clear.places, forget_stopped=clear.forget_stopped)
            for reader in self.sweeper.remotes:
                await self.sweeper.await_writes(sweep, reader)
        else:
            await self._tier_ops.await_first_scan()  # nobody may be left to hear that it was too slow
            await self.sweeper.sweep_local_tiers(sweep)
            self._store.being_cleared.pop(clear.id, None)
            self._request_log.forget_prompts(sweep.selection)
        return _in_one_line(sweep)

    def _abandon(self, clear: bytes, stage: ClearStage) -> None:
        self._applying.pop((clear, stage), None)
        self._store.being_cleared.pop(clear, None)
        for follower in self._followers.values():
            follower.log.finish_later(clear)

    # Leading a clear

    async def _clear(self, sweep: ClearSweep, *, forget_stopped: bool) -> None:
        await self._carry_out(sweep, done_by_others=frozenset(), forget_stopped=forget_stopped)
        if not sweep.leftovers():  # or the command could not be given again for the same request
            self._request_log.forget_prompts(sweep.selection)

    async def _carry_out(self, sweep: ClearSweep, *, done_by_others: frozenset[bytes], forget_stopped: bool) -> None:
        """Clear this machine, and each shared place whose board is not among `done_by_others`."""
        clear_id = os.urandom(ID_BYTES)
        self._store.being_cleared[clear_id] = sweep.selection
        self._own.add(clear_id)
        followers: list[ClearFollower] = []
        try:
            await self.sweeper.sweep_local_tiers(sweep)
            await self._caught_up()
            boards = {one: one.log.board.id if one.log.board else None for one in self._followers.values()}
            followers = [follower for follower, board in boards.items() if board not in done_by_others]
            places = done_by_others | set(filter(None, boards.values()))
            rolls = [ClearBroadcast(follower.log, self._id, places, sweep) for follower in followers]

            async def announce(stage: ClearStage) -> None:
                self._store.being_cleared[clear_id] = sweep.selection
                clear = ClearNotice(
                    id=clear_id,
                    selection=sweep.selection,
                    force=sweep.force,
                    forget_stopped=forget_stopped,
                    places=places,
                )
                for follower in followers:
                    follower.mark_applied(clear_id, stage)
                await asyncio.gather(*(roll.announce(clear, stage) for roll in rolls))

            await announce(ClearStage.BEGUN)
            names = {follower.log.name for follower in followers}
            for reader in self.sweeper.remotes:
                if reader.tier.name in names:
                    await self.sweeper.sweep_remote(sweep, reader)
            await self.sweeper.sweep_local_tiers(sweep)
            await announce(ClearStage.FINISHED)
            for roll in rolls:
                await roll.account_for_stopped(forget=forget_stopped)
            for follower in followers:
                await follower.save_position()
        finally:
            self._store.being_cleared.pop(clear_id, None)
            self._own.discard(clear_id)
            for follower in followers:
                follower.log.finish_later(clear_id)

    def _spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        return self._keep(asyncio.create_task(work))

    def _keep(self, task: asyncio.Task[T]) -> asyncio.Task[T]:
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task


def _in_one_line(sweep: ClearSweep) -> str:
    return "; ".join(f"{place}: {why}" for place, why in sweep.leftovers().items())
