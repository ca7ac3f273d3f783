"""Leads this daemon's clears, and does its part in those of other daemons.

The step numbers in this file are those of the package's docstring.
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
from kvloom.daemon.admin.clear.broadcast import ClearBroadcast
from kvloom.daemon.admin.clear.follower import LOG_TIMEOUT_SECONDS, ClearFollower
from kvloom.daemon.admin.clear.log import ID_BYTES, ClearLog, ClearNotice, ClearStage
from kvloom.daemon.admin.clear.sweeper import ClearSweep, TierSweeper
from kvloom.daemon.admin.pins import PinTable
from kvloom.daemon.admin.tier_ops import TierOps
from kvloom.daemon.requests import RequestLog
from kvloom.store.store import Store
from kvloom.store.tiers.tier import NoteStore

log = logging.getLogger("kvloom.changes")
T = TypeVar("T")

ABANDONED_SECONDS = 600.0  # after this, another daemon's clear counts as finished, as its leader may have been killed
EMPTY_SCAN_SECONDS = 0.5  # a disk whose first scan takes longer is not empty
LEAVE_SECONDS = 1.0  # how long a stopping daemon waits to be taken off the boards
MAX_ROUNDS = 3  # of one clear's steps, while daemons keep joining in the middle of them
RETRY_SECONDS = 10.0  # after a disk has failed to apply a clear that it missed


class ClearCoordinator:
    """Owns a daemon's logs of clears and their followers, and runs the steps of each clear."""

    def __init__(
        self, store: Store, tier_ops: TierOps, pin_table: PinTable, request_log: RequestLog, disk_directories: str
    ) -> None:
        self._store = store
        self._tier_ops = tier_ops
        self._request_log = request_log
        self._sweeper = TierSweeper(store, tier_ops, pin_table)
        self._daemon_id = os.urandom(ID_BYTES)
        self._tasks: set[asyncio.Task[Any]] = set()
        self._leading: set[bytes] = set()  # the ids of the clears that this daemon has begun and not finished
        self._applying: dict[tuple[bytes, ClearStage], asyncio.Task[str]] = {}  # other daemons' clears, by id and stage

        logs = self._open_logs(disk_directories)
        self._disk_log = next((logs[disk.tier.name] for disk in tier_ops.disks), None)
        self._followers = {place: ClearFollower(clear_log, self._disk_log, self) for place, clear_log in logs.items()}
        for disk in tier_ops.disks:
            disk.ready.clear()  # until the disk has applied the clears that it missed
        for writer in store.writers:
            writer.before_write = self._followers[writer.tier.name].refresh
        self._track(threads.critical_task(self._start_following()))

    def close(self) -> None:
        """Stop all work, and take this daemon off every board."""
        unfinished = set(self._leading)
        for task in self._tasks:
            task.cancel()
        for follower in self._followers.values():
            follower.close()
        departures = [follower.log.leave(unfinished) for follower in self._followers.values()]
        concurrent.futures.wait(departures, LEAVE_SECONDS)

    # Clears that were asked of this daemon

    def start_clear(self, sweep: ClearSweep, *, forget_stopped: bool) -> asyncio.Task[None]:
        """Start a clear of every tier and daemon. It is a task, so that it goes on if its command runs out of time."""
        return self._start_task(self._clear_everywhere(sweep, forget_stopped=forget_stopped))

    async def clear_own_tiers(self, sweep: ClearSweep) -> None:
        """Clear every tier of this daemon, and tell no other daemon."""
        clear_id = os.urandom(ID_BYTES)
        self._store.being_cleared[clear_id] = sweep.selection
        try:
            await self._sweeper.sweep_local_tiers(sweep)
            await asyncio.gather(*(self._sweeper.sweep_remote(sweep, remote) for remote in self._tier_ops.remotes))
        finally:
            del self._store.being_cleared[clear_id]

    async def clear_tiers_of_kind(self, sweep: ClearSweep, kind: str) -> None:
        """Clear only this daemon's memory, disk or remote tiers, and tell no other daemon."""
        await self._sweeper.sweep_tiers_of_kind(sweep, kind)

    async def _clear_everywhere(self, sweep: ClearSweep, *, forget_stopped: bool) -> None:
        await self._lead(sweep, covered_places=frozenset(), forget_stopped=forget_stopped)
        # If anything is left, the request keeps its keys, so that `clear --request` can be given again.
        if not sweep.leftovers():
            self._request_log.forget_prompts(sweep.selection)

    async def _lead(self, sweep: ClearSweep, *, covered_places: frozenset[bytes], forget_stopped: bool) -> None:
        """Run a clear's steps on this machine, and on each of its places that another leader has not covered.

        `covered_places` are the ids of the boards of the places to skip.
        """
        for _ in range(MAX_ROUNDS):
            latecomers = await self._run_steps(sweep, covered_places=covered_places, forget_stopped=forget_stopped)
            if not latecomers or sweep.failed:
                break
        for name in latecomers:
            sweep.failed.setdefault(f"daemon {name}", "it joined during the clear, and may have written entries back")

    async def _run_steps(
        self, sweep: ClearSweep, *, covered_places: frozenset[bytes], forget_stopped: bool
    ) -> list[str]:
        """Run the steps once. Return the names of the daemons that step 2 has missed and step 4 has found."""
        clear_id = os.urandom(ID_BYTES)
        self._store.being_cleared[clear_id] = sweep.selection
        self._leading.add(clear_id)
        followers: list[ClearFollower] = []  # this daemon's own, one for each place where it leads the clear
        try:
            # Step 1
            await self._sweeper.sweep_local_tiers(sweep)

            await self._wait_until_caught_up()
            followers = [each for each in self._followers.values() if each.log.board_id not in covered_places]
            places = covered_places | {each.log.board_id for each in self._followers.values() if each.log.board_id}
            broadcasts = [ClearBroadcast(follower.log, self._daemon_id, places, sweep) for follower in followers]

            async def announce(stage: ClearStage) -> None:
                # The selection has grown by the descendants that the sweeps so far have found.
                self._store.being_cleared[clear_id] = sweep.selection
                notice = ClearNotice(
                    id=clear_id,
                    selection=sweep.selection,
                    force=sweep.force,
                    forget_stopped=forget_stopped,
                    places=places,
                )
                for follower in followers:  # or this daemon would follow its own clear
                    follower.mark_applied(clear_id, stage)
                await asyncio.gather(*(broadcast.announce(notice, stage) for broadcast in broadcasts))

            # Step 2
            await announce(ClearStage.BEGUN)

            # Step 3
            place_names = {follower.log.name for follower in followers}
            for remote in self._tier_ops.remotes:
                if remote.tier.name in place_names:
                    await self._sweeper.sweep_remote(sweep, remote)
            await self._sweeper.sweep_local_tiers(sweep)

            # Step 4
            await announce(ClearStage.FINISHED)

            # Step 5
            for broadcast in broadcasts:
                await broadcast.account_for_stopped(forget=forget_stopped)
            for follower in followers:
                await follower.save_position()
            return [name for broadcast in broadcasts for name in broadcast.latecomers]
        finally:
            self._store.being_cleared.pop(clear_id, None)
            self._leading.discard(clear_id)
            for follower in followers:
                follower.log.finish_at_next_sync(clear_id)

    # Other daemons' clears. The followers call the two public methods.

    async def start_applying(self, notice: ClearNotice, stage: ClearStage) -> Awaitable[str]:
        """Clear RAM for one stage of another daemon's clear, and return the rest of the work.

        The result of that work says what is left. A clear may arrive through several logs, and is applied once.
        """
        if (notice.id, stage) not in self._applying:
            self._store.being_cleared[notice.id] = notice.selection
            self._applying[notice.id, stage] = self._start_task(self._apply(notice, stage))
            asyncio.get_running_loop().call_later(ABANDONED_SECONDS, self._abandon, notice.id, stage)
        task = self._applying[notice.id, stage]
        if not task.done():
            # The caller may let a waiting write go as soon as this returns, so RAM must be clean by then.
            await self._sweeper.sweep_memory(ClearSweep(notice.selection, notice.force))
        return asyncio.shield(task)

    async def apply_missed(self, notice: ClearNotice) -> str:
        """Apply a clear to the disk before its first use, retrying until that works. Return what is left."""
        log.warning("applying a clear that was made while this daemon was stopped")
        while True:
            sweep = ClearSweep(notice.selection, notice.force)
            await self._sweeper.sweep_disk(sweep, at_startup=True)
            if not sweep.failed:
                break
            log.warning("the disk is not used until it has been cleared: %s", sweep.describe_leftovers())
            self._store.start_scan()
            await asyncio.sleep(RETRY_SECONDS)
        await self._tier_ops.run_cpu_work(self._store.index.history.forget_prompts, sweep.selection.matches)
        return sweep.describe_leftovers()

    async def _apply(self, notice: ClearNotice, stage: ClearStage) -> str:
        """Do a follower's part of step 2 or step 4, and return what is left."""
        sweep = ClearSweep(notice.selection, notice.force)
        if stage == ClearStage.BEGUN:
            log.warning("another daemon that shares a tier or the fleet asked for a clear")
            await self._lead(sweep, covered_places=notice.places, forget_stopped=notice.forget_stopped)
            for remote in self._tier_ops.remotes:
                await self._sweeper.wait_for_cleared_writes(sweep, remote)
        else:
            # There is no time limit, as the leader may be gone, and nobody would learn that the scan was too slow.
            await self._tier_ops.wait_for_first_scan()
            await self._sweeper.sweep_local_tiers(sweep)
            self._store.being_cleared.pop(notice.id, None)
            self._request_log.forget_prompts(sweep.selection)
        return sweep.describe_leftovers()

    def _abandon(self, clear_id: bytes, stage: ClearStage) -> None:
        """Forget another daemon's clear, and mark it as finished in case its leader never did."""
        self._applying.pop((clear_id, stage), None)
        self._store.being_cleared.pop(clear_id, None)
        for follower in self._followers.values():
            follower.log.finish_at_next_sync(clear_id)

    # Startup

    def _open_logs(self, disk_directories: str) -> dict[str, ClearLog]:
        """Return the log of each of this daemon's places, by the place's name."""
        places: dict[str, NoteStore] = {reader.tier.name: reader.tier for reader in self._tier_ops.readers_of(None)}
        if self._store.fleet:
            places["fleet"] = self._store.fleet.notes
        host = socket.gethostname()
        daemon_name = f"{host} (pid {os.getpid()})"
        disk_name = f"{host}:{disk_directories}"
        return {name: ClearLog(name, notes, self._daemon_id, daemon_name, disk_name) for name, notes in places.items()}

    async def _start_following(self) -> None:
        """Follow every log, and open the disk for reading once it cannot contain anything that was cleared."""
        is_disk_empty = self._start_task(self._is_disk_empty())
        if self._disk_log:  # first, as the other boards list the disk by the id of its own board
            with contextlib.suppress(OSError):
                disk_board = await asyncio.wait_for(self._disk_log.sync(), LOG_TIMEOUT_SECONDS)
                for follower in self._followers.values():
                    follower.log.report.disk = disk_board.id
        for follower in self._followers.values():
            self._track(threads.critical_task(follower.follow(is_disk_empty)))
        if not await is_disk_empty:
            await self._wait_until_caught_up()
        for disk in self._tier_ops.disks:
            disk.ready.set()

    async def _wait_until_caught_up(self) -> None:
        """Wait until the disk has applied the clears that it missed, in every log that can be read."""
        for follower in self._followers.values():
            await follower.has_caught_up.wait()

    async def _is_disk_empty(self) -> bool:
        """Return whether the disk is known to have no record, or there is no disk."""
        if not await self._tier_ops.wait_for_first_scan(EMPTY_SCAN_SECONDS):
            return False
        if self._store.disk and self._store.disk.has_absent_directories:
            return False
        for disk in self._tier_ops.disks:
            if disk.tier.used or self._tier_ops.writer_of(disk).last_scan_failed:
                return False
        return True

    # Tasks

    def _start_task(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        return self._track(asyncio.create_task(work))

    def _track(self, task: asyncio.Task[T]) -> asyncio.Task[T]:
        """Keep a reference to a task until it ends, so that `close` can cancel it."""
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task
