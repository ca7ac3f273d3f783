"""The log of clears in one place that daemons share: a disk tier, a remote tier, or a fleet's directory.

A place can only read, replace and delete small named values, its *notes*. So the log is made of these notes:

- `clears`, the `ClearBoard`, lists the clears, the daemons and their disks. Each daemon reads it every second.
- `clear-ID`, a `ClearNotice`, says what one clear removes.
- `daemon-ID`, a `DaemonReport`, says which clears one daemon has applied. Only that daemon writes it.
- `position-ID`, a `LogPosition`, is only on a disk. It says how far that disk has followed the board with this id.

The structs are stored, so their field names, or their order if they are `array_like`, are part of the format.

Invariant: whoever reads the board writes back the clears that it knows and the board lacks. So the board needs no
lock, and survives two writers at once or a server that loses it. Clears are ordered by number and never by time, as
clocks differ. A board that was lost comes back without the daemons that its writer had not seen, until they next poll.
"""

import asyncio
import enum
import os
import socket
import time
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Annotated, TypeVar

import msgspec
import psutil

from kvloom.core.threads import ThreadPool
from kvloom.store.selection import Selection
from kvloom.store.tiers.tier import NoteStore

T = TypeVar("T")

BOARD_NOTE = "clears"
ID_BYTES = 8  # of a clear, a daemon and a board
MAX_CLEARS = 512  # on a board
RETENTION_SECONDS = 30 * 86_400  # how long a clear, a silent daemon and a stopped daemon's disk stay on the board
DISK_RENEW_SECONDS = 86_400  # between a running daemon's updates of its disk's `seen_at`
REPORT_SECONDS = 30.0  # between the writes of a report that has not changed
SILENT_SECONDS = 120.0  # a daemon without a report for this long may have been killed
WRITE_RETRY_SECONDS = 5.0
REJOIN_SECONDS = 3.0  # for every running daemon to put itself on a board that was lost or out of reach
REPORT_THREADS = 8

Id = Annotated[bytes, msgspec.Meta(min_length=ID_BYTES, max_length=ID_BYTES)]
ClearNumber = Annotated[int, msgspec.Meta(ge=0, le=1 << 62)]
UnixTime = Annotated[float, msgspec.Meta(ge=0)]


class ClearStage(enum.IntEnum):
    """How far a clear has got."""

    NONE = 0
    BEGUN = 1  # daemons drop their copies, and load no others, while the shared tiers are swept
    FINISHED = 2  # daemons sweep once more, and then load again


class ClearNotice(msgspec.Struct, frozen=True, kw_only=True):
    """What one clear removes."""

    id: bytes
    selection: Selection
    force: bool  # whether pinned entries go too
    forget_stopped: bool = False
    places: frozenset[bytes]  # the board ids of the places that a leader covers; a follower leads in its other places


class LoggedClear(msgspec.Struct, frozen=True, array_like=True):
    """A clear's line on the board."""

    number: ClearNumber
    logged_at: UnixTime
    stage: ClearStage


class ListedDisk(msgspec.Struct, frozen=True, array_like=True):
    """A disk's line on the board. It outlasts the disk's daemon, so that a clear can name the disk as not cleared."""

    name: str  # its host and directory
    seen_at: UnixTime


class ClearBoard(msgspec.Struct, kw_only=True):
    """The clears of one place, the daemons that use the place, and their disks."""

    id: Id  # identifies the place, however each daemon spells its URL
    dropped: ClearNumber = 0  # the highest number of a clear that is no longer kept
    clears: dict[Id, LoggedClear] = {}
    daemons: set[Id] = set()
    disks: dict[Id, ListedDisk] = {}  # by the id of each disk's own board
    generation: bytes = b""  # it changes each time that the place has lost the board

    @property
    def last_number(self) -> int:
        """The highest number that a clear has had here."""
        return max([self.dropped, *(logged.number for logged in self.clears.values())])

    def set_finished(self, clear_id: bytes) -> None:
        """Move a clear to its last stage, if it is on the board."""
        if logged := self.clears.get(clear_id):
            self.clears[clear_id] = msgspec.structs.replace(logged, stage=ClearStage.FINISHED)


class DaemonReport(msgspec.Struct, kw_only=True):
    """One daemon's progress with the clears of one log."""

    name: str  # for messages
    machine: str  # see `_machine_id`
    pid: int
    disk: bytes = b""  # the id of its disk's board
    seen: float = 0.0  # when the report was written, in Unix time
    started: dict[bytes, ClearStage] = {}  # by the clear's id, as are the next two
    applied: dict[bytes, ClearStage] = {}
    left: dict[bytes, str] = {}  # what the daemon could not remove

    def has_started(self, clear_id: bytes, stage: ClearStage) -> bool:
        """Return whether the daemon has started on this stage of a clear, or on a later one."""
        return self.started.get(clear_id, ClearStage.NONE) >= stage

    def has_applied(self, clear_id: bytes, stage: ClearStage) -> bool:
        """Return whether the daemon has completed this stage of a clear, or a later one."""
        return self.applied.get(clear_id, ClearStage.NONE) >= stage

    @property
    def age_seconds(self) -> float:
        """The time since the report was written, if the two machines' clocks agree."""
        return time.time() - self.seen

    @property
    def is_silent(self) -> bool:
        """Whether the daemon has not reported for long, and is on a machine whose processes cannot be seen."""
        return self.machine != _machine_id() and self.age_seconds > SILENT_SECONDS

    @property
    def has_exited(self) -> bool:
        """Whether the daemon ran on this machine, and its process is gone."""
        if self.machine != _machine_id():
            return False
        try:
            process = psutil.Process(self.pid)
            is_pid_reused = self.age_seconds > SILENT_SECONDS and process.create_time() > self.seen
            return is_pid_reused or process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True
        except (psutil.Error, ValueError, OverflowError):
            return False


class LogPosition(msgspec.Struct):
    """How far a disk has followed one log. It is kept on that disk."""

    number: ClearNumber  # every clear up to this one has been applied
    applied: dict[bytes, ClearStage]  # by the id of each clear that was on the board


class ClearLog:
    """One daemon's access to one place's log. Its I/O runs on a thread of its own, and raises OSError."""

    def __init__(self, name: str, notes: NoteStore, daemon_id: bytes, daemon_name: str, disk_name: str) -> None:
        self.name = name  # of the place
        self.board: ClearBoard | None = None  # as of the last `sync`
        self.report = DaemonReport(name=daemon_name, machine=_machine_id(), pid=os.getpid())  # `sync` writes it
        self._notes = notes
        self._daemon_id = daemon_id
        self._disk_name = disk_name
        self._thread = ThreadPool(f"{name}-clears", 1).start()
        self._report_threads = ThreadPool(f"{name}-reports", REPORT_THREADS).start()
        self._sync_lock = asyncio.Lock()
        self._written_report = b""  # encoded, without its time
        self._next_report_at = 0.0
        self._next_write_at = 0.0  # after a write has failed
        self._has_listed_disk = False
        self._has_read_failed = False
        self._all_rejoined_at = 0.0

    # The board

    @property
    def board_id(self) -> bytes | None:
        """The id of the place, or None if its board has never been read."""
        return self.board.id if self.board else None

    @property
    def may_lack_daemons(self) -> bool:
        """Whether the board was lost or out of reach so lately that a running daemon may not be on it yet."""
        return time.monotonic() < self._all_rejoined_at

    async def sync(self, edit: Callable[[ClearBoard], object] | None = None) -> ClearBoard:
        """Read the board, apply any `edit`, and write this daemon's report and the board if they have changed.

        A failed write raises only if there is an `edit`, so that a daemon which may only read still follows the log.
        """
        async with self._sync_lock:
            try:
                stored = await self._read(BOARD_NOTE, ClearBoard)
            except OSError:
                self._has_read_failed = True
                raise
            board = self._merge(stored)
            was_lost = self.board is not None and self.board.generation != board.generation
            if was_lost or self._has_read_failed:
                self._all_rejoined_at = time.monotonic() + REJOIN_SECONDS
            self._has_read_failed = False
            self.board = board
            if edit:
                edit(board)
            if was_lost or stored is None or self._daemon_id not in stored.daemons:
                self._next_report_at = 0.0  # this daemon's report may be gone too
            if not edit and time.monotonic() < self._next_write_at:
                return board
            try:
                await self._write_report_if_due()
                if board != stored:
                    await self._write(BOARD_NOTE, board)
            except OSError:
                self._next_write_at = time.monotonic() + WRITE_RETRY_SECONDS
                if edit:
                    raise
            return board

    def _merge(self, stored: ClearBoard | None) -> ClearBoard:
        """Return the stored board with all the clears that this daemon knows, and with this daemon and its disk."""
        known = self.board or stored or ClearBoard(id=os.urandom(ID_BYTES))
        generation = stored.generation if stored else os.urandom(ID_BYTES)
        stored = stored or known
        board = ClearBoard(
            id=min(stored.id, known.id),  # so that daemons which each made a new board agree on one id
            dropped=max(stored.dropped, known.dropped),
            daemons=stored.daemons | {self._daemon_id},
            disks=dict(stored.disks),
            generation=generation,
        )
        for clear_id, logged in [*known.clears.items(), *stored.clears.items()]:
            if logged.number <= board.dropped:
                continue
            merged = board.clears.get(clear_id)
            if merged is None or logged.stage >= merged.stage:
                board.clears[clear_id] = logged
        if self.report.disk and self.report.disk != board.id:  # a disk is not listed on its own board
            self._list_disk(board)
        return board

    def _list_disk(self, board: ClearBoard) -> None:
        """Put this daemon's disk on the board, or renew it there."""
        if not self._has_listed_disk:
            # A directory that was emptied has a new id, so the same name may be listed under the old one.
            board.disks = {disk_id: disk for disk_id, disk in board.disks.items() if disk.name != self._disk_name}
            self._has_listed_disk = True
        listed = board.disks.get(self.report.disk)
        if listed is None or time.time() - listed.seen_at > DISK_RENEW_SECONDS:
            board.disks[self.report.disk] = ListedDisk(self._disk_name, time.time())

    # Clears

    async def publish(self, notice: ClearNotice, stage: ClearStage) -> None:
        """Put a clear on the board, or move it to a later stage."""
        dropped_ids: list[bytes] = []

        def add_clear(board: ClearBoard) -> None:
            if logged := board.clears.get(notice.id):
                board.clears[notice.id] = msgspec.structs.replace(logged, stage=stage)
            else:
                board.clears[notice.id] = LoggedClear(board.last_number + 1, time.time(), stage)
            dropped_ids.extend(_drop_oldest(board))

        await self._write(_notice_note(notice.id), notice)  # first, as followers read it once the board has the clear
        await self.sync(add_clear)
        for clear_id in dropped_ids:
            await self._run_on_thread(self._notes.delete_note, _notice_note(clear_id))

    def finish_at_next_sync(self, clear_id: bytes) -> None:
        """Have the next `sync` that succeeds publish that a clear is finished."""
        if self.board:
            self.board.set_finished(clear_id)

    async def read_notice(self, clear_id: bytes) -> ClearNotice | None:
        """Return what a clear removes, or None if its note is missing or damaged."""
        return await self._read(_notice_note(clear_id), ClearNotice)

    # Daemons

    async def read_reports(self, daemon_ids: set[bytes]) -> dict[bytes, DaemonReport | None]:
        """Return each daemon's report, or None. Several are read at once, as a bucket may have a thousand daemons."""

        def read_report(daemon_id: bytes) -> tuple[bytes, DaemonReport | None]:
            return daemon_id, _decode(self._notes.read_note(_report_note(daemon_id)), DaemonReport)

        return await self._run_on_thread(lambda: dict(self._report_threads.map(read_report, daemon_ids)))

    async def remove_daemons(self, daemon_ids: set[bytes]) -> None:
        """Take stopped daemons off the board. One that is running after all puts itself back."""
        await self.sync(lambda board: board.daemons.difference_update(daemon_ids))
        for daemon_id in daemon_ids:
            await self._run_on_thread(self._notes.delete_note, _report_note(daemon_id))

    def leave(self, unfinished_clear_ids: set[bytes]) -> Future[None]:
        """Take this daemon off the board, end the clears that it was leading, and close the log. Its disk stays."""

        def remove_own_notes() -> None:
            board = _decode(self._notes.read_note(BOARD_NOTE), ClearBoard)
            if board:
                board.daemons.discard(self._daemon_id)
                for clear_id in unfinished_clear_ids:
                    board.set_finished(clear_id)
                self._notes.write_note(BOARD_NOTE, msgspec.msgpack.encode(board))
            self._notes.delete_note(_report_note(self._daemon_id))

        departure = self._thread.submit(remove_own_notes)
        self._thread.shutdown()
        self._report_threads.shutdown()
        return departure

    async def _write_report_if_due(self) -> None:
        """Write this daemon's report if it has changed, or to show that the daemon is still running."""
        encoded = msgspec.msgpack.encode(msgspec.structs.replace(self.report, seen=0.0))
        if encoded != self._written_report or time.monotonic() > self._next_report_at:
            self.report.seen = time.time()
            await self._write(_report_note(self._daemon_id), self.report)
            self._written_report = encoded
            self._next_report_at = time.monotonic() + REPORT_SECONDS

    # Positions, which only a disk's log has

    async def read_position(self, board_id: bytes) -> LogPosition | None:
        """Return how far this disk has followed the log with that board, if it ever has."""
        return await self._read(_position_note(board_id), LogPosition)

    async def write_position(self, board_id: bytes, position: LogPosition) -> None:
        """Store how far this disk has followed the log with that board."""
        await self._write(_position_note(board_id), position)

    # Notes

    async def _read(self, name: str, note_type: type[T]) -> T | None:
        data = await self._run_on_thread(self._notes.read_note, name)
        return _decode(data, note_type)

    async def _write(self, name: str, note: msgspec.Struct) -> None:
        await self._run_on_thread(self._notes.write_note, name, msgspec.msgpack.encode(note))

    async def _run_on_thread(self, call: Callable[..., T], *arguments: object) -> T:
        return await asyncio.wrap_future(self._thread.submit(call, *arguments))


def _drop_oldest(board: ClearBoard) -> list[bytes]:
    """Drop the disks and clears that are too old, and the clears beyond `MAX_CLEARS`. Return those clears' ids."""
    cutoff = time.time() - RETENTION_SECONDS
    board.disks = {disk_id: disk for disk_id, disk in board.disks.items() if disk.seen_at > cutoff}

    oldest_first = sorted(board.clears.values(), key=lambda logged: logged.number)
    num_kept = len(oldest_first)
    for logged in oldest_first[:-1]:  # the newest always stays
        is_expired = logged.logged_at < cutoff and logged.stage == ClearStage.FINISHED
        if not is_expired and num_kept <= MAX_CLEARS:
            break
        board.dropped = logged.number
        num_kept -= 1
    dropped_ids = [clear_id for clear_id, logged in board.clears.items() if logged.number <= board.dropped]
    for clear_id in dropped_ids:
        del board.clears[clear_id]
    return dropped_ids


def _decode(data: bytes | None, note_type: type[T]) -> T | None:
    """Return a note's struct, or None if the note is missing. A damaged note counts as missing."""
    if data is None:
        return None
    try:
        return msgspec.msgpack.decode(data, type=note_type)
    except (msgspec.MsgspecError, RecursionError, TypeError, UnicodeError):
        return None


def _notice_note(clear_id: bytes) -> str:
    return f"clear-{clear_id.hex()}"


def _report_note(daemon_id: bytes) -> str:
    return f"daemon-{daemon_id.hex()}"


def _position_note(board_id: bytes) -> str:
    return f"position-{board_id.hex()}"


def _machine_id() -> str:
    """Return a name that is equal for processes that can see each other's pids."""
    try:
        boot_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        pid_namespace = os.stat("/proc/self/ns/pid").st_ino
    except OSError:
        return socket.gethostname()
    return f"{boot_id}:{pid_namespace}"
