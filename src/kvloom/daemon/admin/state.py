"""The state file, which keeps pins and quotas across restarts.

Daemons that share a disk tier share the file, and so honour each other's pins. The structs are stored in it as JSON,
so their field names are part of the format.

Invariant: the file is replaced whole and under a lock, and never if it could not be read or is another program's.
"""

import asyncio
import contextlib
import fcntl
import logging
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Annotated, Literal, NamedTuple, Self

import msgspec

from kvloom.core.parsing import read_text_file, shorten_error
from kvloom.core.record import Key, Name, Position
from kvloom.core.threads import ThreadPool
from kvloom.store.tiers.folder import VERSION_FOLDER, Folder
from kvloom.store.tiers.tier import LocalTier

log = logging.getLogger("kvloom")

POLL_SECONDS = 1.0  # between checks for another daemon's changes
FILE_NAME = "state.json"
MAX_FILE_BYTES = 64 << 20
MAX_PINS = 10_000
MAX_QUOTAS = 10_000

PinTier = Literal["memory", "disk"]  # the tiers that have pins and quotas


class PinRecord(msgspec.Struct, frozen=True):
    """One pin: the keys that it keeps on a tier, and what `kvloom pins` shows about it."""

    keys: list[Key]
    entry_bytes: Position  # on average
    tier: PinTier = "memory"
    tokens: Position = 0
    model: Name = ""
    tenant: Name = ""
    expires: Annotated[float, msgspec.Meta(ge=0)] = 0  # in Unix time; 0 is never

    @property
    def is_expired(self) -> bool:
        """Whether the pin has a `ttl` that has passed."""
        return 0 < self.expires <= time.time()


class PinsAndQuotas(msgspec.Struct, frozen=True):
    """The contents of the state file."""

    version: Literal[1] = 1
    pins: dict[Name, PinRecord] = {}  # by name
    quotas: dict[PinTier, dict[Name, Position]] = {}  # bytes, by tier and tenant

    def unexpired_pins(self) -> dict[str, PinRecord]:
        """Return the pins that still apply, by name."""
        return {name: pin for name, pin in self.pins.items() if not pin.is_expired}


class _FileStamp(NamedTuple):
    """What changes whenever the file is replaced or edited."""

    inode: int
    mtime_ns: int


_STALE_STAMP = _FileStamp(0, 0)  # no file has it, so the next `read` loads the file, or writes it if there is none


class StateFile:
    """Reads and replaces the state file. Its methods block, and raise OSError."""

    def __init__(self, path: str | None, spare_path: str | None = None) -> None:
        """Without a `path`, the state is kept in memory. If another program has a file at it, `spare_path` is used."""
        self.path = path
        self._spare_path = spare_path
        self._disk_folder: Folder | None = None  # if the file is in the disk tier's directory
        self._state = PinsAndQuotas()
        self._last_stamp: _FileStamp | None = None  # of the file that `_state` was read from or written to

    @classmethod
    def from_settings(cls, state: str | None, disk: LocalTier | None) -> Self:
        """Return the file that the setting `state` names, or else the one in a directory of the disk tier."""
        if state or not disk:
            return cls(state)
        spare_name = os.path.join(VERSION_FOLDER, FILE_NAME)
        directory = disk.find_directory_with([FILE_NAME, spare_name])
        file = cls(os.path.join(directory, FILE_NAME), spare_path=os.path.join(directory, spare_name))
        file._disk_folder = Folder(directory, private=True)
        file._disk_folder.ensure_exists()
        return file

    def read(self) -> PinsAndQuotas:
        """Return the state, as the same object while the file is unchanged. A deleted file is written again."""
        if not self.path:
            return self._state
        self._switch_to_spare_if_needed()
        stamp = _stamp_of(self.path)
        if stamp == self._last_stamp:
            return self._state
        if stamp is None:
            return self.change(lambda state: state)
        self._load(self.path)
        return self._state

    def change(self, edit: Callable[[PinsAndQuotas], PinsAndQuotas]) -> PinsAndQuotas:
        """Apply `edit` to the latest state, write the result without its expired pins, and return it."""
        if not self.path:
            self._state = edit(self._state)
            return self._state
        self._switch_to_spare_if_needed()
        with self._locked(self.path):
            if self._was_changed_by_others(self.path):
                self._load(self.path)
            state = edit(self._state)
            state = msgspec.structs.replace(state, pins=state.unexpired_pins())
            data = msgspec.json.encode(state)
            if len(data) > MAX_FILE_BYTES:
                raise ValueError(f"the pins would take over {MAX_FILE_BYTES} bytes in {self.path}; unpin some")
            _write_atomically(self.path, data)
            self._last_stamp = _stamp_of(self.path)
            self._state = state
        return state

    def _was_changed_by_others(self, path: str) -> bool:
        """Return whether there is a file, and it is not the one that was last read or written."""
        return _stamp_of(path) not in (None, self._last_stamp)

    def _switch_to_spare_if_needed(self) -> None:
        """Use the spare path from now on, if it is in use already or another program's file is at the usual one."""
        if not self.path or not self._spare_path:
            return
        was_changed = self._was_changed_by_others(self.path)
        if os.path.exists(self._spare_path) or (was_changed and _is_foreign(self.path)):
            self.path = self._spare_path
            self._spare_path = None
            # The pins and quotas that are known so far must be written to the new path.
            self._last_stamp = None if self._state == PinsAndQuotas() else _STALE_STAMP

    def _load(self, path: str) -> None:
        stamp = _stamp_of(path)  # before the read, so that a change during it is noticed later
        if _is_foreign(path):
            raise OSError(f"{path} is not a file of kvloom's pins and quotas; give 'state' another path")
        try:
            self._state = msgspec.json.decode(read_text_file(path, MAX_FILE_BYTES), type=PinsAndQuotas)
        except (ValueError, msgspec.MsgspecError, RecursionError) as error:
            advice = "mend or remove it, or give 'state' another path"
            raise OSError(f"cannot read pins and quotas from {path} ({shorten_error(error)}); {advice}") from None
        self._last_stamp = stamp

    @contextlib.contextmanager
    def _locked(self, path: str) -> Iterator[None]:
        """Keep other daemons from changing the file."""
        if self._disk_folder:
            self._disk_folder.ensure_exists()  # or a volume that is not mounted would get a local folder in its place
        os.makedirs(os.path.dirname(path), mode=0o700, exist_ok=True)
        with open(f"{path}.lock", "ab", opener=lambda name, flags: os.open(name, flags, 0o600)) as lock_file:
            fcntl.flock(lock_file, fcntl.LOCK_EX)
            yield


class StateWatcher:
    """The event loop's access to the state file. It calls `on_change` whenever this daemon or another changes it."""

    def __init__(self, file: StateFile, on_change: Callable[[PinsAndQuotas], object]) -> None:
        self.last_error: str | None = None  # why the file cannot be read
        self._file = file
        self._on_change = on_change
        self._state: PinsAndQuotas | None = None
        self._thread = ThreadPool("state", 1).start()
        self._poll_task: asyncio.Task[None] | None = None

    def start(self) -> None:
        """Read the file and call `on_change` before this returns, and then poll the file."""
        with self._recording_errors():
            self._notify_if_changed(self._file.read())
        self._poll_task = asyncio.create_task(self._poll_forever())

    async def change(self, edit: Callable[[PinsAndQuotas], PinsAndQuotas]) -> None:
        """Edit the file's state, and call `on_change`. Raise ValueError if it would have too many pins or quotas."""

        def edit_within_limits(state: PinsAndQuotas) -> PinsAndQuotas:
            state = edit(state)
            num_quotas = sum(len(by_tenant) for by_tenant in state.quotas.values())
            if len(state.pins) > MAX_PINS or num_quotas > MAX_QUOTAS:
                raise ValueError(f"there can be {MAX_PINS} pins and {MAX_QUOTAS} quotas at most")
            return state

        state = await asyncio.wrap_future(self._thread.submit(self._file.change, edit_within_limits))
        self._notify_if_changed(state)

    def close(self) -> None:
        """Stop polling."""
        if self._poll_task:
            self._poll_task.cancel()
        self._thread.shutdown()

    def _notify_if_changed(self, state: PinsAndQuotas) -> None:
        if state is not self._state:
            self._state = state
            self._on_change(state)

    async def _poll_forever(self) -> None:
        while self._file.path:
            await asyncio.sleep(POLL_SECONDS)
            with self._recording_errors():
                state = await asyncio.wrap_future(self._thread.submit(self._file.read))
                self._notify_if_changed(state)

    @contextlib.contextmanager
    def _recording_errors(self) -> Iterator[None]:
        """Keep an OSError in `last_error` instead of raising it. Only the first of a series is logged."""
        try:
            yield
            self.last_error = None
        except OSError as error:
            if not self.last_error:
                log.warning("%s", error)
            self.last_error = str(error)


def _stamp_of(path: str) -> _FileStamp | None:
    """Return a file's stamp, or None if there is no such file."""
    try:
        status = os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    return _FileStamp(status.st_ino, status.st_mtime_ns)


def _is_foreign(path: str) -> bool:
    """Return whether a file is another program's. One that is not JSON may be kvloom's own, damaged."""
    try:
        fields = msgspec.json.decode(read_text_file(path, MAX_FILE_BYTES))
    except IsADirectoryError:
        return True
    except (ValueError, msgspec.MsgspecError, RecursionError):
        return False
    if not isinstance(fields, dict):
        return True
    if "pins" not in fields and "quotas" not in fields:
        return True
    return any(name not in PinsAndQuotas.__struct_fields__ for name in fields)


def _write_atomically(path: str, data: bytes) -> None:
    fd, temporary_path = tempfile.mkstemp(dir=os.path.dirname(path), prefix=".kvloom-state-")
    try:
        with open(fd, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(fd)
        os.replace(temporary_path, path)
    except OSError:
        os.unlink(temporary_path)
        raise
