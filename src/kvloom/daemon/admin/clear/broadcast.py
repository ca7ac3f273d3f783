"""The leader's side of one log: publish a clear, and wait until each daemon on the board has applied it.

Invariant: a failure is never raised. It is recorded in the sweep, so that the clear goes on in the other places.
"""

import asyncio
import time
from collections.abc import Iterable

from kvloom.daemon.admin import tier_ops
from kvloom.daemon.admin.clear.log import (
    RETENTION_SECONDS,
    ClearBoard,
    ClearLog,
    ClearNotice,
    ClearStage,
    DaemonReport,
    ListedDisk,
)
from kvloom.daemon.admin.clear.sweeper import ClearSweep

START_SECONDS = 10.0  # for a daemon to report that it has started on a clear
SILENT_START_SECONDS = 3.0  # the same for a daemon whose report is gone or old, as perhaps only its clock is wrong
FINISH_SECONDS = 180.0  # for a daemon that has started to finish
POLL_SECONDS = 0.1


class ClearBroadcast:
    """Announces the stages of one clear in one log, and keeps track of the daemons that do not answer."""

    def __init__(self, log: ClearLog, leader_id: bytes, covered_places: frozenset[bytes], sweep: ClearSweep) -> None:
        self._log = log
        self._sweep = sweep
        self._not_waited_for = {leader_id}  # the ids of daemons, as in the next two
        self._stopped: set[bytes] = set()  # these are to be taken off the board
        self._silent_names: dict[bytes, str] = {}  # of daemons that were killed, or are cut off or paused
        self._accounted_disks = set(covered_places)  # by board id: each is cleared, or its daemon is named as failed
        self._is_log_unreachable = False
        self._answered: set[bytes] = set()  # the ids of the daemons that have applied some stage
        self.latecomers: list[str] = []  # the names of those that had not applied BEGUN when the tiers were swept

    async def announce(self, notice: ClearNotice, stage: ClearStage) -> None:
        """Publish one stage of the clear, and wait until every daemon has applied it or is late."""
        if self._is_log_unreachable:
            return
        timeout = tier_ops.TIER_TIMEOUT_SECONDS
        try:
            await asyncio.wait_for(self._log.publish(notice, stage), timeout)
            await asyncio.wait_for(self._wait_for_daemons(notice.id, stage), FINISH_SECONDS + timeout)
        except OSError as error:  # this includes a timeout, which has no message
            self._is_log_unreachable = True
            reason = str(error) or "it hangs"
            self._sweep.failed[f"daemons of {self._log.name}"] = f"they may keep their copies: {reason}"

    async def account_for_stopped(self, *, forget: bool) -> None:
        """Name each silent daemon, and each disk whose daemon has stopped. With `forget`, take them off the board.

        Daemons that are known to have stopped leave the board in either case.
        """
        if self._is_log_unreachable or self._log.board is None:
            return
        stopped_disks = {
            disk_id: disk for disk_id, disk in self._log.board.disks.items() if disk_id not in self._accounted_disks
        }

        def remove_disks(board: ClearBoard) -> None:
            for disk_id in stopped_disks:
                board.disks.pop(disk_id, None)

        if forget:
            self._stopped.update(self._silent_names)
        else:
            self._name_silent_and_stopped(stopped_disks.values())
        try:
            if self._stopped:
                await self._log.remove_daemons(self._stopped)
            if stopped_disks and forget:
                await self._log.sync(remove_disks)
        except OSError as error:
            self._sweep.failed[f"daemons of {self._log.name}"] = f"those that stopped are still listed: {error}"

    def _name_silent_and_stopped(self, stopped_disks: Iterable[ListedDisk]) -> None:
        advice = "if it is gone for good, give --forget-stopped"
        for name in self._silent_names.values():
            reason = "it has long been silent, and keeps its copies if it is only cut off or paused"
            self._sweep.failed[f"daemon {name}"] = f"{reason}; {advice}"
        for disk in stopped_disks:
            reason = "its daemon is stopped, so it keeps any entries until that starts again"
            self._sweep.failed[f"disk {disk.name}"] = f"{reason}; {advice}"

    async def _wait_for_daemons(self, clear_id: bytes, stage: ClearStage) -> None:
        """Poll the reports until each daemon on the board has applied `stage`, or is no longer waited for."""
        started_at = time.monotonic()
        done: set[bytes] = set()
        while True:
            board = await self._log.sync()
            waited_seconds = time.monotonic() - started_at
            reports = await self._log.read_reports(board.daemons - done - self._not_waited_for)
            for daemon_id, report in reports.items():
                if report is None:
                    self._give_up_if_gone(daemon_id, waited_seconds)
                elif report.has_applied(clear_id, stage):
                    done.add(daemon_id)
                    self._record_answer(daemon_id, report, clear_id, stage)
                else:
                    has_started = report.has_started(clear_id, stage)
                    self._give_up_if_late(daemon_id, report, waited_seconds, has_started=has_started)
            is_board_whole = stage == ClearStage.FINISHED or not self._log.may_lack_daemons
            if is_board_whole and board.daemons <= done | self._not_waited_for:
                return
            await asyncio.sleep(POLL_SECONDS)

    def _record_answer(self, daemon_id: bytes, report: DaemonReport, clear_id: bytes, stage: ClearStage) -> None:
        if stage == ClearStage.FINISHED and daemon_id not in self._answered:
            self.latecomers.append(report.name)
        self._answered.add(daemon_id)
        self._accounted_disks.add(report.disk)
        if leftovers := report.left.get(clear_id):
            self._sweep.failed[f"daemon {report.name}"] = leftovers

    def _give_up_if_gone(self, daemon_id: bytes, waited_seconds: float) -> None:
        """Stop waiting for a daemon that is on the board but has no report, as a running one would write it again.

        Such a daemon has left, and another daemon then wrote an older board that still lists it.
        """
        if waited_seconds > SILENT_START_SECONDS:
            self._not_waited_for.add(daemon_id)
            self._stopped.add(daemon_id)

    def _give_up_if_late(
        self, daemon_id: bytes, report: DaemonReport, waited_seconds: float, *, has_started: bool
    ) -> None:
        """Stop waiting for a daemon that has exited, has long been silent, or has used up its time."""
        time_limit = FINISH_SECONDS if has_started else START_SECONDS
        if report.has_exited:
            self._not_waited_for.add(daemon_id)
            self._stopped.add(daemon_id)
        elif report.is_silent and not has_started and waited_seconds > SILENT_START_SECONDS:
            self._not_waited_for.add(daemon_id)
            if report.age_seconds > RETENTION_SECONDS:
                self._stopped.add(daemon_id)
            else:
                self._silent_names[daemon_id] = report.name
        elif waited_seconds > time_limit:
            self._not_waited_for.add(daemon_id)
            self._accounted_disks.add(report.disk)  # the daemon is named instead of its disk
            problem = "has not finished" if has_started else "does not answer"
            self._sweep.failed[f"daemon {report.name}"] = f"it {problem}, and keeps its copies until it does"
