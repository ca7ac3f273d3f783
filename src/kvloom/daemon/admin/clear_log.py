"""The log of clears in one place that daemons share: a disk tier, a remote tier, or a fleet's directory.

It is made of notes, as a place offers nothing but to read and replace them:

- `clears`, the `ClearBoard`, lists the clears, the daemons and their disks. Each daemon reads it every second.
- `clear-ID` says what one clear removes.
- `daemon-ID` is one daemon's `DaemonReport` of the clears that it has applied. Only that daemon writes it.

Invariant: whoever reads the board writes back what it knows and the board lacks. So it needs no lock, and survives
two writers at once or a server that loses it. Clears are ordered by number and never by time, as clocks differ.
"""

import asyncio
import contextlib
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
from kvloom.store.tiers.base import NoteStore

T = TypeVar("T")
BOARD = "clears"
ID_BYTES = 8
MAX_CLEARS = 512
KEEP_SECONDS = 30 * 86_400  # a clear, a silent daemon and a stopped daemon's disk stay on the board
DISK_RENEW_SECONDS = 86_400
REPORT_SECONDS = 30.0  # between the reports of a daemon that has no news
SILENT_SECONDS = 120.0  # without a report, after which a daemon may have been killed
WRITE_RETRY_SECONDS = 5.0
REPORT_THREADS = 8

Id = Annotated[bytes, msgspec.Meta(min_length=ID_BYTES, max_length=ID_BYTES)]
Number = Annotated[int, msgspec.Meta(ge=0, le=1 << 62)]
Time = Annotated[float, msgspec.Meta(ge=0)]


class ClearStage(enum.IntEnum):
    NONE = 0
    BEGUN = 1  # daemons drop their copies, and load no others, while the shared tiers are swept
    FINISHED = 2  # they look once more, and then load again


class ClearNotice(msgspec.Struct, frozen=True, kw_only=True):
    id: bytes
    selection: Selection
    force: bool
    forget_stopped: bool = False
    places: frozenset[bytes]  # the ids of the boards whose places are seen to; a daemon passes it on to its others


class LoggedClear(msgspec.Struct, frozen=True, array_like=True):
    number: Number
    at: Time
    stage: ClearStage


class ListedDisk(msgspec.Struct, frozen=True, array_like=True):
    name: str
    seen: Time


class ClearBoard(msgspec.Struct, kw_only=True):
    id: Id  # names the place, however each daemon spells its URL
    dropped: Number = 0  # the highest number of a clear that is no longer kept
    clears: dict[Id, LoggedClear] = {}
    daemons: set[Id] = set()
    disks: dict[Id, ListedDisk] = {}  # by the id of each one's own board


class DaemonReport(msgspec.Struct, kw_only=True):
    name: str
    machine: str
    pid: int
    disk: bytes = b""
    seen: float = 0.0
    started: dict[bytes, ClearStage] = {}
    applied: dict[bytes, ClearStage] = {}
    left: dict[bytes, str] = {}  # what a clear could not remove

    @property
    def age(self) -> float:
        return time.time() - self.seen

    @property
    def is_silent(self) -> bool:
        """Whether it has not reported for long, from a machine whose processes cannot be seen."""
        return self.machine != _machine() and self.age > SILENT_SECONDS

    @property
    def has_exited(self) -> bool:
        """Whether it ran on this machine, and its process is gone."""
        if self.machine != _machine():
            return False
        try:
            process = psutil.Process(self.pid)
            is_another_process = self.age > SILENT_SECONDS and process.create_time() > self.seen
            return is_another_process or process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True
        except (psutil.Error, ValueError, OverflowError):
            return False


class LogPosition(msgspec.Struct):
    """How far a disk has followed one log. It is kept on that disk."""

    number: Number  # every clear up to this one has been applied
    applied: dict[bytes, ClearStage]


class ClearLog:
    """One daemon's view of the log. Its I/O has a thread of its own, and raises OSError."""

    def __init__(self, name: str, notes: NoteStore, daemon: bytes, daemon_name: str) -> None:
        self.name = name
        self.board: ClearBoard | None = None  # as it was last read
        self.report = DaemonReport(name=daemon_name, machine=_machine(), pid=os.getpid())
        self.disk_name = ""
        self._notes = notes
        self._daemon = daemon
        self._thread = ThreadPool(f"{name}-clears", 1).start()
        self._report_readers = ThreadPool(f"{name}-reports", REPORT_THREADS).start()
        self._turn = asyncio.Lock()
        self._reported = b""
        self._next_report = 0.0
        self._next_write = 0.0
        self._has_listed_disk = False

    async def sync(self, edit: Callable[[ClearBoard], object] | None = None) -> ClearBoard:
        """Read the board, and write it if it lacks something. Only an `edit` that cannot be written is an error."""
        async with self._turn:
            stored = await self._read(BOARD, ClearBoard)
            self.board = board = self._merge(stored)
            if edit:
                edit(board)
            if stored is None or self._daemon not in stored.daemons:
                self._next_report = 0.0  # its report may have gone too
            if not edit and time.monotonic() < self._next_write:
                return board
            try:
                await self._write_report()
                if board != stored:
                    await self._write(BOARD, board)
            except OSError:  # a daemon that may only read still follows the log
                self._next_write = time.monotonic() + WRITE_RETRY_SECONDS
                if edit:
                    raise
            return board

    async def publish(self, clear: ClearNotice, stage: ClearStage) -> None:
        """Put a clear on the board, or move it to a later stage."""
        dropped: list[bytes] = []

        def add(board: ClearBoard) -> None:
            number = max([board.dropped, *(logged.number for logged in board.clears.values())]) + 1
            logged = board.clears.get(clear.id) or LoggedClear(number, time.time(), stage)
            board.clears[clear.id] = msgspec.structs.replace(logged, stage=stage)
            dropped.extend(_trim(board))

        await self._write(_clear_note(clear.id), clear)
        await self.sync(add)
        for one in dropped:
            await self._call(self._notes.delete_note, _clear_note(one))

    def finish_later(self, clear: bytes) -> None:
        """Have the next `sync` that succeeds say that a clear is over."""
        if self.board and (logged := self.board.clears.get(clear)):
            self.board.clears[clear] = msgspec.structs.replace(logged, stage=ClearStage.FINISHED)

    async def read_clear(self, clear: bytes) -> ClearNotice | None:
        return await self._read(_clear_note(clear), ClearNotice)

    async def read_reports(self, daemons: set[bytes]) -> dict[bytes, DaemonReport | None]:
        """Read several at once, as a bucket may have a thousand daemons."""

        def read(daemon: bytes) -> tuple[bytes, DaemonReport | None]:
            return daemon, _decode(self._notes.read_note(_report_note(daemon)), DaemonReport)

        return await self._call(lambda: dict(self._report_readers.map(read, daemons)))

    async def remove_daemons(self, daemons: set[bytes]) -> None:
        """Take stopped daemons off the board. One that runs after all puts itself back."""
        await self.sync(lambda board: board.daemons.difference_update(daemons))
        for daemon in daemons:
            await self._call(self._notes.delete_note, _report_note(daemon))

    async def read_position(self, board: bytes) -> LogPosition | None:
        return await self._read(f"position-{board.hex()}", LogPosition)

    async def write_position(self, board: bytes, position: LogPosition) -> None:
        await self._write(f"position-{board.hex()}", position)

    def leave(self, unfinished: set[bytes]) -> Future[None]:
        """Take this daemon off the board, and end the clears that it had not finished. Its disk stays."""

        def leave() -> None:
            if board := _decode(self._notes.read_note(BOARD), ClearBoard):
                board.daemons.discard(self._daemon)
                for clear in unfinished & board.clears.keys():
                    board.clears[clear] = msgspec.structs.replace(board.clears[clear], stage=ClearStage.FINISHED)
                self._notes.write_note(BOARD, msgspec.msgpack.encode(board))
            self._notes.delete_note(_report_note(self._daemon))

        left = self._thread.submit(leave)
        self._thread.shutdown()
        self._report_readers.shutdown()
        return left

    def _merge(self, stored: ClearBoard | None) -> ClearBoard:
        """Return the stored board with all the clears that this daemon knows, and with this daemon and its disk."""
        known = self.board or stored or ClearBoard(id=os.urandom(ID_BYTES))
        stored = stored or known
        board = ClearBoard(
            id=min(stored.id, known.id),
            dropped=max(stored.dropped, known.dropped),
            daemons=stored.daemons | {self._daemon},
            disks=dict(stored.disks),
        )
        for clear, logged in [*known.clears.items(), *stored.clears.items()]:
            earlier = board.clears.get(clear)
            if logged.number > board.dropped and (earlier is None or logged.stage >= earlier.stage):
                board.clears[clear] = logged
        if self.report.disk and self.report.disk != board.id:
            self._list_disk(board)
        return board

    def _list_disk(self, board: ClearBoard) -> None:
        if not self._has_listed_disk:  # a directory that was emptied has a new id
            board.disks = {one: disk for one, disk in board.disks.items() if disk.name != self.disk_name}
            self._has_listed_disk = True
        disk = board.disks.get(self.report.disk)
        if disk is None or time.time() - disk.seen > DISK_RENEW_SECONDS:
            board.disks[self.report.disk] = ListedDisk(self.disk_name, time.time())

    async def _write_report(self) -> None:
        news = msgspec.msgpack.encode(msgspec.structs.replace(self.report, seen=0.0))
        if news != self._reported or time.monotonic() > self._next_report:
            self.report.seen = time.time()
            await self._write(_report_note(self._daemon), self.report)
            self._reported = news
            self._next_report = time.monotonic() + REPORT_SECONDS

    async def _read(self, name: str, kind: type[T]) -> T | None:
        return _decode(await self._call(self._notes.read_note, name), kind)

    async def _write(self, name: str, note: msgspec.Struct) -> None:
        await self._call(self._notes.write_note, name, msgspec.msgpack.encode(note))

    async def _call(self, call: Callable[..., T], *arguments: object) -> T:
        return await asyncio.wrap_future(self._thread.submit(call, *arguments))


def _trim(board: ClearBoard) -> list[bytes]:
    """Drop the oldest clears and disks from the board. Returns those clears."""
    too_old = time.time() - KEEP_SECONDS
    board.disks = {one: disk for one, disk in board.disks.items() if disk.seen > too_old}
    oldest_first = sorted(board.clears.values(), key=lambda logged: logged.number)
    for count, logged in enumerate(oldest_first[:-1]):
        is_spent = logged.at < too_old and logged.stage == ClearStage.FINISHED
        if not is_spent and len(oldest_first) - count <= MAX_CLEARS:
            break
        board.dropped = logged.number
    dropped = [clear for clear, logged in board.clears.items() if logged.number <= board.dropped]
    for clear in dropped:
        del board.clears[clear]
    return dropped


def _decode(data: bytes | None, kind: type[T]) -> T | None:
    """A damaged note counts as lost."""
    with contextlib.suppress(msgspec.MsgspecError, RecursionError, TypeError, UnicodeError):
        return None if data is None else msgspec.msgpack.decode(data, type=kind)
    return None


def _clear_note(clear: bytes) -> str:
    return f"clear-{clear.hex()}"


def _report_note(daemon: bytes) -> str:
    return f"daemon-{daemon.hex()}"


def _machine() -> str:
    """Return a name that is equal for processes that can see each other's ids."""
    with contextlib.suppress(OSError):
        return f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()}:{os.stat('/proc/self/ns/pid').st_ino}"
    return socket.gethostname()
