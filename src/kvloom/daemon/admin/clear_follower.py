"""Applies the clears in one log that other daemons have made, and those that the disk missed while its daemon was down.

Invariant: a clear counts as applied, in the report and on the disk, only when its sweep has ended.
"""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Awaitable, Coroutine
from typing import Any, Protocol

from kvloom.core import threads
from kvloom.daemon.admin.clear_log import ClearBoard, ClearLog, ClearNotice, ClearStage, LogPosition
from kvloom.store.selection import Selection

log = logging.getLogger("kvloom")

POLL_SECONDS = 1.0
BUSY_POLL_SECONDS = 0.1  # while a clear is under way
BUSY_READS_PER_SECOND = 100  # of all daemons together, past which they do not poll faster
FRESH_SECONDS = 3.0  # after which the log has to be read again before anything is written to its place
PATIENCE = 2.0  # seconds that the disk, or a write, waits for a log that is slow
LOST_SECONDS = 120.0  # for which a clear's note is looked for, as a network file system may show it late


class Applier(Protocol):
    async def apply(self, clear: ClearNotice, stage: ClearStage) -> Awaitable[str]:
        """Clear RAM, and return the rest of the work. Its result says what is left."""

    async def apply_to_disk(self, clear: ClearNotice) -> str:
        """Clear a disk that has not been used yet. Returns what is left."""


def poll_seconds(board: ClearBoard | None) -> float:
    """Return the pause between one daemon's reads of a board."""
    if board is None or all(logged.stage != ClearStage.BEGUN for logged in board.clears.values()):
        return POLL_SECONDS
    return min(POLL_SECONDS, max(BUSY_POLL_SECONDS, len(board.daemons) / BUSY_READS_PER_SECOND))


class ClearFollower:
    def __init__(self, clear_log: ClearLog, disk: ClearLog | None, applier: Applier) -> None:
        """`disk` is the log of this daemon's disk, which also keeps its positions in the others."""
        self.log = clear_log
        self.has_caught_up = asyncio.Event()  # the disk has been through the clears that it missed, or the log is down
        self._disk = disk
        self._applier = applier
        self._report = clear_log.report
        self._number: int | None = None  # every clear up to this one has been started
        self._saved: tuple[bytes, LogPosition] | None = None
        self._missed: list[ClearNotice] = []  # what the disk must be through before it is used
        self._missing_since: dict[bytes, float] = {}
        self._read_at = -math.inf
        self._woken = asyncio.Event()
        self._polled = asyncio.Event()
        self._tasks: set[asyncio.Task[None]] = set()

    async def follow(self, disk_is_empty: Awaitable[bool]) -> None:
        with contextlib.suppress(OSError):  # and so is a timeout
            await self._open(disk_is_empty)
        self._spawn(self._apply_missed())
        while True:
            self._woken.clear()
            started = time.monotonic()
            with contextlib.suppress(OSError):  # the tier's own checks speak for its health
                await self._catch_up(await self.log.sync(), at_start=False)
                self._read_at = started
            self._polled.set()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._woken.wait(), poll_seconds(self.log.board))

    async def refresh(self) -> None:
        """Read the log, unless that was just done. A daemon that was paused or cut off may have missed a clear."""
        for _ in range(2):  # a read that is under way may be from before the pause
            if time.monotonic() - self._read_at < FRESH_SECONDS:
                return
            self._polled.clear()
            self._woken.set()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._polled.wait(), PATIENCE)

    def mark_started(self, clear: bytes, stage: ClearStage) -> None:
        self._report.started[clear] = max(stage, self._report.started.get(clear, stage))

    def mark_applied(self, clear: bytes, stage: ClearStage, left: str = "") -> None:
        self.mark_started(clear, stage)
        self._report.applied[clear] = max(stage, self._report.applied.get(clear, stage))
        if left:
            self._report.left[clear] = left
        self._woken.set()

    async def save_position(self) -> None:
        """Note on the disk which clears it has been through. If that fails, they are applied again at a restart."""
        board = self.log.board
        if self._disk is None or board is None or self._number is None or self._missed:
            return
        applied = {one: stage for one, stage in self._report.applied.items() if one in board.clears}
        open_ = [logged.number for one, logged in board.clears.items() if applied.get(one) != ClearStage.FINISHED]
        position = LogPosition(min([self._number, *(number - 1 for number in open_)]), applied)
        if (board.id, position) != self._saved:
            with contextlib.suppress(OSError):
                await asyncio.wait_for(self._disk.write_position(board.id, position), PATIENCE)
                self._saved = board.id, position

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()

    async def _open(self, disk_is_empty: Awaitable[bool]) -> None:
        """Find what the disk has missed, if the log can be read in time. Nothing has been loaded from it yet."""
        board = await asyncio.wait_for(self.log.sync(), PATIENCE)
        if await disk_is_empty:
            self._number = board.dropped
            for one, logged in board.clears.items():
                if logged.stage == ClearStage.FINISHED:
                    self.mark_applied(one, ClearStage.FINISHED)
        await self._catch_up(board, at_start=True)

    async def _apply_missed(self) -> None:
        """Clear the disk beside the polls, as it has to be scanned first."""
        for clear in self._missed:
            self.mark_applied(clear.id, ClearStage.FINISHED, await self._applier.apply_to_disk(clear))
        self._missed.clear()
        await self.save_position()
        self.has_caught_up.set()

    async def _catch_up(self, board: ClearBoard, *, at_start: bool) -> None:
        if self._disk and self._disk.board:
            self._report.disk = self._disk.board.id
        if self._number is None:
            self._number = await self._restore_position(board)
        if board.dropped > self._number:
            log.warning("%s no longer says what was cleared while this daemon was away, so all goes", self.log.name)
            await self._clear_everything(b"dropped %d" % board.dropped, at_start=at_start)
        for one, logged in list(board.clears.items()):
            if self._report.started.get(one, ClearStage.NONE) < logged.stage:
                await self._start(one, logged.stage, at_start=at_start)
        self._number = max([self._number, board.dropped, *(logged.number for logged in board.clears.values())])
        self._forget_dropped(board)
        await self.save_position()

    async def _restore_position(self, board: ClearBoard) -> int:
        """Take over what the disk has applied. One that never met this log gets every clear that is in it."""
        position = None
        if self._disk:
            with contextlib.suppress(OSError):
                position = await asyncio.wait_for(self._disk.read_position(board.id), PATIENCE)
        if position is None:
            return board.dropped
        for one, stage in position.applied.items():
            if stage == ClearStage.FINISHED:
                self.mark_applied(one, stage)
        return position.number

    async def _start(self, one: bytes, stage: ClearStage, *, at_start: bool) -> None:
        clear = await self.log.read_clear(one)
        if clear is None or clear.id != one:
            missing_for = time.monotonic() - self._missing_since.setdefault(one, time.monotonic())
            if missing_for < LOST_SECONDS and not at_start:
                return
            log.warning("%s has lost what a clear was to remove, so all goes", self.log.name)
            await self._clear_everything(one, at_start=at_start)
        elif at_start and stage == ClearStage.FINISHED:
            self.mark_started(one, stage)
            self._missed.append(clear)
        else:
            self.mark_started(one, stage)
            self._woken.set()
            rest = await self._applier.apply(clear, stage)
            self._spawn(self._finish(one, stage, rest))
        self._missing_since.pop(one, None)

    async def _clear_everything(self, name: bytes, *, at_start: bool) -> None:
        """Stand in for a clear that is not known. Any doubt is a miss."""
        clear = ClearNotice(id=name, selection=Selection(), force=True, places=frozenset())
        self.mark_started(name, ClearStage.FINISHED)
        if at_start:
            self._missed.append(clear)
        else:
            rest = await self._applier.apply(clear, ClearStage.FINISHED)
            self.mark_applied(name, ClearStage.FINISHED, await rest)

    async def _finish(self, one: bytes, stage: ClearStage, rest: Awaitable[str]) -> None:
        self.mark_applied(one, stage, await rest)
        await self.save_position()

    def _forget_dropped(self, board: ClearBoard) -> None:
        if len(self._report.started) > 2 * len(board.clears) + 64:
            for facts in (self._report.started, self._report.applied, self._report.left):
                for one in facts.keys() - board.clears.keys():
                    del facts[one]

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = threads.critical_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
