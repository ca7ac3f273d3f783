"""Announces a clear in one log, and waits until each daemon on its board has applied it."""

import asyncio
import time
from collections.abc import Iterable

from kvloom.daemon.admin import tier_ops
from kvloom.daemon.admin.clear_log import (
    KEEP_SECONDS,
    ClearBoard,
    ClearLog,
    ClearNotice,
    ClearStage,
    DaemonReport,
    ListedDisk,
)
from kvloom.daemon.admin.sweeper import ClearSweep

ANSWER_SECONDS = 10.0  # for a daemon to say that it has started on a clear
SILENT_ANSWER_SECONDS = 3.0  # and for one whose last report is gone or old, as its clock may only be wrong
WORK_SECONDS = 180.0  # for it to finish
POLL_SECONDS = 0.1


class ClearBroadcast:
    """Whatever goes wrong is noted in the sweep, and never raised."""

    def __init__(self, log: ClearLog, own: bytes, places: frozenset[bytes], sweep: ClearSweep) -> None:
        self._log = log
        self._sweep = sweep
        self._excused = {own}  # daemons that are not waited for
        self._stopped: set[bytes] = set()
        self._silent: dict[bytes, str] = {}  # the names of daemons that were killed, or are cut off or paused
        self._disks_seen_to = set(places)
        self._is_unreachable = False

    async def announce(self, clear: ClearNotice, stage: ClearStage) -> None:
        if self._is_unreachable:
            return
        try:
            await asyncio.wait_for(self._log.publish(clear, stage), tier_ops.PATIENCE)
            await asyncio.wait_for(self._wait_for_all(clear.id, stage), WORK_SECONDS + tier_ops.PATIENCE)
        except OSError as error:
            self._is_unreachable = True
            why = str(error) or "it hangs"
            self._sweep.failed[f"daemons of {self._log.name}"] = f"they may keep their copies: {why}"

    async def account_for_stopped(self, *, forget: bool) -> None:
        """Name each silent daemon, and each disk whose daemon has stopped. With `forget`, drop them from the board."""
        if self._is_unreachable or self._log.board is None:
            return
        disks = {one: disk for one, disk in self._log.board.disks.items() if one not in self._disks_seen_to}

        def remove_disks(board: ClearBoard) -> None:
            for one in disks:
                board.disks.pop(one, None)

        if forget:
            self._stopped.update(self._silent)
        else:
            self._name_stopped(disks.values())
        try:
            if self._stopped:
                await self._log.remove_daemons(self._stopped)
            if disks and forget:
                await self._log.sync(remove_disks)
        except OSError as error:
            self._sweep.failed[f"daemons of {self._log.name}"] = f"those that stopped are still listed: {error}"

    def _name_stopped(self, disks: Iterable[ListedDisk]) -> None:
        advice = "if it is gone for good, give --forget-stopped"
        for name in self._silent.values():
            why = "it has long been silent, and keeps its copies if it is only cut off or paused"
            self._sweep.failed[f"daemon {name}"] = f"{why}; {advice}"
        for disk in disks:
            why = "its daemon is stopped, so it keeps any entries until that starts again"
            self._sweep.failed[f"disk {disk.name}"] = f"{why}; {advice}"

    async def _wait_for_all(self, clear: bytes, stage: ClearStage) -> None:
        started = time.monotonic()
        answered: set[bytes] = set()
        while True:
            board = await self._log.sync()
            waited = time.monotonic() - started
            reports = await self._log.read_reports(board.daemons - answered - self._excused)
            for daemon, report in reports.items():
                if report and report.applied.get(clear, ClearStage.NONE) >= stage:
                    answered.add(daemon)
                    self._note_answer(report, clear)
                else:
                    self._give_up_if_late(daemon, report, clear, stage, waited)
            if board.daemons <= answered | self._excused:
                return
            await asyncio.sleep(POLL_SECONDS)

    def _note_answer(self, report: DaemonReport, clear: bytes) -> None:
        self._disks_seen_to.add(report.disk)
        if left := report.left.get(clear):
            self._sweep.failed[f"daemon {report.name}"] = left

    def _give_up_if_late(
        self, daemon: bytes, report: DaemonReport | None, clear: bytes, stage: ClearStage, waited: float
    ) -> None:
        if report is None:  # it has left, and another daemon wrote an older board; one that runs would report anew
            if waited > SILENT_ANSWER_SECONDS:
                self._excused.add(daemon)
                self._stopped.add(daemon)
            return
        has_started = report.started.get(clear, ClearStage.NONE) >= stage
        if report.has_exited:
            self._excused.add(daemon)
            self._stopped.add(daemon)
        elif report.is_silent and not has_started and waited > SILENT_ANSWER_SECONDS:
            self._excused.add(daemon)
            if report.age > KEEP_SECONDS:
                self._stopped.add(daemon)
            else:
                self._silent[daemon] = report.name
        elif waited > (WORK_SECONDS if has_started else ANSWER_SECONDS):
            self._excused.add(daemon)
            self._disks_seen_to.add(report.disk)  # the daemon is named instead
            what = "has not finished" if has_started else "does not answer"
            self._sweep.failed[f"daemon {report.name}"] = f"it {what}, and keeps its copies until it does"
