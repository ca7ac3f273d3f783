"""The follower's side of one log: poll it, apply other daemons' clears, and apply those that the disk has missed.

If the log no longer says what a clear was to remove, the follower removes everything: a miss is better than a leak.

Invariant: a clear counts as applied, in the daemon's report and on its disk, only when its sweep has ended.
"""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Awaitable, Coroutine
from typing import Any, Protocol

from kvloom.core import threads
from kvloom.daemon.admin.clear.log import ClearBoard, ClearLog, ClearNotice, ClearStage, LogPosition
from kvloom.store.selection import Selection

log = logging.getLogger("kvloom")

POLL_SECONDS = 1.0
BUSY_POLL_SECONDS = 0.1  # while a clear is under way
BUSY_READS_PER_SECOND = 100  # of all daemons together; they do not speed up beyond this
FRESH_SECONDS = 3.0  # after this, the log must be read again before anything is written to its place
LOG_TIMEOUT_SECONDS = 2.0  # how long the disk's opening, or a write, waits for a slow log
LOST_NOTICE_SECONDS = 120.0  # how long a clear's notice is looked for, as a network file system may show it late
SPARE_REPORTED_CLEARS = 64  # that a report may name beyond twice the board's, before it is pruned


class ClearApplier(Protocol):
    """What a follower needs of the `ClearCoordinator`."""

    async def start_applying(self, notice: ClearNotice, stage: ClearStage) -> Awaitable[str]:
        """Clear RAM, and return the rest of the work. The result of that work says what is left."""

    async def apply_missed(self, notice: ClearNotice) -> str:
        """Clear a disk that has not been used yet, and return what is left."""


def poll_seconds(board: ClearBoard | None) -> float:
    """Return the pause between one daemon's reads of a board."""
    if board is None or all(logged.stage != ClearStage.BEGUN for logged in board.clears.values()):
        return POLL_SECONDS
    busy_seconds = max(BUSY_POLL_SECONDS, len(board.daemons) / BUSY_READS_PER_SECOND)
    return min(POLL_SECONDS, busy_seconds)


class ClearFollower:
    """Keeps this daemon up to date with the clears in one log."""

    def __init__(self, clear_log: ClearLog, disk_log: ClearLog | None, applier: ClearApplier) -> None:
        """`disk_log` is the log of this daemon's disk, which also stores the disk's positions in the other logs."""
        self.log = clear_log
        self.has_caught_up = asyncio.Event()  # the disk has applied the clears that it missed, or the log is down
        self._disk_log = disk_log
        self._applier = applier
        self._report = clear_log.report
        self._started_through: int | None = None  # every clear up to this number has been started
        self._saved_position: tuple[bytes, LogPosition] | None = None  # with the id of its board
        self._missed: list[ClearNotice] = []  # the disk must apply these before it is used
        self._notice_missing_since: dict[bytes, float] = {}  # by the clear's id
        self._last_poll_at = -math.inf  # when the last successful poll began
        self._poll_requested = asyncio.Event()
        self._poll_ended = asyncio.Event()
        self._tasks: set[asyncio.Task[None]] = set()

    async def follow(self, is_disk_empty: Awaitable[bool]) -> None:
        """Find the clears that the disk has missed, and then poll the log until cancelled."""
        with contextlib.suppress(OSError):  # this includes a timeout
            await self._find_missed(is_disk_empty)
        self._start_task(self._apply_missed())
        while True:
            self._poll_requested.clear()
            started_at = time.monotonic()
            with contextlib.suppress(OSError):  # the tier's own checks report its health
                board = await self.log.sync()
                await self._catch_up(board, at_startup=False)
                self._last_poll_at = started_at
            self._poll_ended.set()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._poll_requested.wait(), poll_seconds(self.log.board))

    async def refresh(self) -> None:
        """Poll the log now, unless that was just done.

        The place's writer calls this before each write, as a daemon that was paused or cut off may have missed a clear.
        """
        for _ in range(2):  # a poll that is under way may be from before the pause
            if time.monotonic() - self._last_poll_at < FRESH_SECONDS:
                return
            self._poll_ended.clear()
            self._poll_requested.set()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._poll_ended.wait(), LOG_TIMEOUT_SECONDS)

    def mark_applied(self, clear_id: bytes, stage: ClearStage, leftovers: str = "") -> None:
        """Put in this daemon's report that it has applied a stage of a clear, and have the report written soon."""
        self._mark_started(clear_id, stage)
        self._report.applied[clear_id] = max(stage, self._report.applied.get(clear_id, stage))
        if leftovers:
            self._report.left[clear_id] = leftovers
        self._poll_requested.set()

    async def save_position(self) -> None:
        """Store on the disk which clears it has applied. If that fails, they are applied again after a restart."""
        board = self.log.board
        if self._disk_log is None or board is None or self._started_through is None or self._missed:
            return
        applied = {clear_id: stage for clear_id, stage in self._report.applied.items() if clear_id in board.clears}
        applied_through = self._started_through
        for clear_id, logged in board.clears.items():
            if applied.get(clear_id) != ClearStage.FINISHED:
                applied_through = min(applied_through, logged.number - 1)
        position = LogPosition(applied_through, applied)
        if (board.id, position) == self._saved_position:
            return
        with contextlib.suppress(OSError):
            await asyncio.wait_for(self._disk_log.write_position(board.id, position), LOG_TIMEOUT_SECONDS)
            self._saved_position = (board.id, position)

    def close(self) -> None:
        """Stop waiting for the clears that are being applied."""
        for task in self._tasks:
            task.cancel()

    # Startup

    async def _find_missed(self, is_disk_empty: Awaitable[bool]) -> None:
        """Find the clears that the disk has missed, if the log can be read in time. Nothing has been loaded yet."""
        board = await asyncio.wait_for(self.log.sync(), LOG_TIMEOUT_SECONDS)
        if await is_disk_empty:  # so the finished clears have nothing to remove
            self._started_through = board.dropped
            for clear_id, logged in board.clears.items():
                if logged.stage == ClearStage.FINISHED:
                    self.mark_applied(clear_id, ClearStage.FINISHED)
        await self._catch_up(board, at_startup=True)

    async def _apply_missed(self) -> None:
        """Apply the missed clears to the disk. This runs beside the polls, as the disk has to be scanned first."""
        for notice in self._missed:
            leftovers = await self._applier.apply_missed(notice)
            self.mark_applied(notice.id, ClearStage.FINISHED, leftovers)
        self._missed.clear()
        await self.save_position()
        self.has_caught_up.set()

    async def _restore_position(self, board: ClearBoard) -> int:
        """Report the clears that the disk has applied already, and return the number up to which it has applied all.

        A disk that has no position in this log gets every clear that is still on the board.
        """
        position = None
        if self._disk_log:
            with contextlib.suppress(OSError):
                position = await asyncio.wait_for(self._disk_log.read_position(board.id), LOG_TIMEOUT_SECONDS)
        if position is None:
            return board.dropped
        for clear_id, stage in position.applied.items():
            if stage == ClearStage.FINISHED:
                self.mark_applied(clear_id, stage)
        return position.number

    # Each poll

    async def _catch_up(self, board: ClearBoard, *, at_startup: bool) -> None:
        """Start on each clear of the board that is new, or has reached a new stage."""
        if self._disk_log and self._disk_log.board:
            self._report.disk = self._disk_log.board.id
        if self._started_through is None:
            self._started_through = await self._restore_position(board)
        if board.dropped > self._started_through:
            log.warning("%s no longer says what was cleared while this daemon was away, so all goes", self.log.name)
            await self._clear_everything(b"dropped %d" % board.dropped, at_startup=at_startup)
        for clear_id, logged in list(board.clears.items()):
            if not self._report.has_started(clear_id, logged.stage):
                await self._start_clear(clear_id, logged.stage, at_startup=at_startup)
        self._started_through = max(self._started_through, board.last_number)
        self._prune_report(board)
        await self.save_position()

    async def _start_clear(self, clear_id: bytes, stage: ClearStage, *, at_startup: bool) -> None:
        """Read what a clear removes, and start to apply it. A notice that is missing is tried again at each poll."""
        notice = await self.log.read_notice(clear_id)
        if notice is None or notice.id != clear_id:
            now = time.monotonic()
            missing_since = self._notice_missing_since.setdefault(clear_id, now)
            if now - missing_since < LOST_NOTICE_SECONDS and not at_startup:
                return
            log.warning("%s has lost what a clear was to remove, so all goes", self.log.name)
            await self._clear_everything(clear_id, at_startup=at_startup)
        elif at_startup and stage == ClearStage.FINISHED:
            self._mark_started(clear_id, stage)
            self._missed.append(notice)
        else:
            self._mark_started(clear_id, stage)
            self._poll_requested.set()  # the next poll writes the report, which tells the leader to wait longer
            remaining_work = await self._applier.start_applying(notice, stage)
            self._start_task(self._report_when_done(clear_id, stage, remaining_work))
        self._notice_missing_since.pop(clear_id, None)

    async def _clear_everything(self, clear_id: bytes, *, at_startup: bool) -> None:
        """Remove every entry of this machine, in place of a clear whose selection is not known."""
        notice = ClearNotice(id=clear_id, selection=Selection(), force=True, places=frozenset())
        self._mark_started(clear_id, ClearStage.FINISHED)
        if at_startup:
            self._missed.append(notice)
            return
        remaining_work = await self._applier.start_applying(notice, ClearStage.FINISHED)
        leftovers = await remaining_work
        self.mark_applied(clear_id, ClearStage.FINISHED, leftovers)

    async def _report_when_done(self, clear_id: bytes, stage: ClearStage, work: Awaitable[str]) -> None:
        leftovers = await work
        self.mark_applied(clear_id, stage, leftovers)
        await self.save_position()

    def _mark_started(self, clear_id: bytes, stage: ClearStage) -> None:
        self._report.started[clear_id] = max(stage, self._report.started.get(clear_id, stage))

    def _prune_report(self, board: ClearBoard) -> None:
        """Remove the clears that have left the board from this daemon's report, once there are many."""
        report = self._report
        if len(report.started) <= 2 * len(board.clears) + SPARE_REPORTED_CLEARS:
            return
        for by_clear in (report.started, report.applied, report.left):
            for clear_id in by_clear.keys() - board.clears.keys():
                del by_clear[clear_id]

    def _start_task(self, work: Coroutine[Any, Any, None]) -> None:
        task = threads.critical_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
