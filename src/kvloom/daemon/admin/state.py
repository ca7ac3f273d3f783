"""The file that keeps pins and quotas. Daemons that share a disk tier share it, and so honour each other's pins.

Invariant: it is replaced whole, under a lock, and never if it could not be read or is another program's.
"""

import asyncio
import contextlib
import fcntl
import logging
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Annotated, Literal, Self

import msgspec

from kvloom.core.parsing import brief, read_text_file
from kvloom.core.record import Key, Name, Position
from kvloom.core.threads import ThreadPool
from kvloom.store.tiers.folder import VERSION_FOLDER, Folder

log = logging.getLogger("kvloom")

POLL_SECONDS = 1.0  # between looks at the file
NAME = "state.json"
MAX_BYTES = 64 << 20
PinTier = Literal["memory", "disk"]


class PinRecord(msgspec.Struct, frozen=True):
    keys: list[Key]
    entry_bytes: Position  # on average
    tier: PinTier = "memory"
    tokens: Position = 0
    model: Name = ""
    tenant: Name = ""
    expires: Annotated[float, msgspec.Meta(ge=0)] = 0  # in Unix time; 0 is never

    @property
    def expired(self) -> bool:
        return 0 < self.expires <= time.time()


class State(msgspec.Struct, frozen=True):
    version: Literal[1] = 1
    pins: dict[Name, PinRecord] = {}
    quotas: dict[PinTier, dict[Name, Position]] = {}  # by tier and tenant


class StateFile:
    """Its methods block, and raise OSError. Without a path, it keeps the state in memory.

    `spare` is used instead of `path` once another program has a file there.
    """

    def __init__(self, path: str | None, spare: str | None = None) -> None:
        self.path = path
        self._spare = spare
        self._disk: Folder | None = None  # if the file is in the disk tier's directory
        self._state = State()
        self._seen: tuple[int, int] | None = None

    @classmethod
    def from_settings(cls, state: str | None, disk: str | None) -> Self:
        """Return the file that the settings `state` and `disk` ask for."""
        if state or not disk:
            return cls(state)
        file = cls(os.path.join(disk, NAME), spare=os.path.join(disk, VERSION_FOLDER, NAME))
        file._disk = Folder(disk, private=True)
        file._disk.ensure_exists()
        return file

    def read(self) -> State:
        """The same object while nothing has changed. A file that was deleted is written again."""
        self._make_way()
        if self.path and (stamp := self._stamp()) != self._seen:
            if stamp is None:
                return self.change(lambda state: state)
            self._load(self.path)
        return self._state

    def change(self, edit: Callable[[State], State]) -> State:
        if not self.path:
            self._state = edit(self._state)
            return self._state
        self._make_way()
        with self._locked(os.path.dirname(self.path)):
            if self._stamp() not in (None, self._seen):
                self._load(self.path)
            state = edit(self._state)
            state = msgspec.structs.replace(state, pins={n: pin for n, pin in state.pins.items() if not pin.expired})
            if len(data := msgspec.json.encode(state)) > MAX_BYTES:
                raise ValueError(f"the pins would take over {MAX_BYTES} bytes in {self.path}; unpin some")
            _replace(self.path, data)
            self._state, self._seen = state, self._stamp()
        return state

    def _make_way(self) -> None:
        """Move to the spare path for good, if it is in use or another program's file is at the usual one."""
        if not (self.path and self._spare):
            return
        changed = self._stamp() not in (None, self._seen)
        if os.path.exists(self._spare) or (changed and _is_foreign(self.path)):
            self.path = self._spare
            self._spare = None
            self._seen = None if self._state == State() else (0, 0)  # what is known so far is written there

    def _load(self, path: str) -> None:
        stamp = self._stamp()
        if _is_foreign(path):
            raise OSError(f"{path} is not a file of kvloom's pins and quotas; give 'state' another path")
        try:
            self._state, self._seen = msgspec.json.decode(read_text_file(path, MAX_BYTES), type=State), stamp
        except (ValueError, msgspec.MsgspecError, RecursionError) as error:
            advice = "mend or remove it, or give 'state' another path"
            raise OSError(f"cannot read pins and quotas from {path} ({brief(error)}); {advice}") from None

    def _stamp(self) -> tuple[int, int] | None:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            return (status := os.stat(self.path or "")).st_ino, status.st_mtime_ns
        return None

    @contextlib.contextmanager
    def _locked(self, folder: str) -> Iterator[None]:
        if self._disk:
            self._disk.ensure_exists()  # or an absent volume would get a local folder in its place
        os.makedirs(folder, mode=0o700, exist_ok=True)
        with open(f"{self.path}.lock", "ab", opener=lambda name, flags: os.open(name, flags, 0o600)) as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield


class StateWatcher:
    """Gives the event loop the state in a file: at once, and again whenever this daemon or another changes it."""

    def __init__(self, file: StateFile, on_change: Callable[[State], object]) -> None:
        self.last_error: str | None = None  # why the file cannot be read
        self._file = file
        self._on_change = on_change
        self._state: State | None = None
        self._thread = ThreadPool("state", 1).start()
        with self._recording_errors():
            self._update(file.read())
        self._task = asyncio.create_task(self._poll_forever())

    async def change(self, edit: Callable[[State], State]) -> None:
        """Edit the file's state, and apply the result."""
        self._update(await asyncio.wrap_future(self._thread.submit(self._file.change, edit)))

    def close(self) -> None:
        """Stop watching."""
        self._task.cancel()
        self._thread.shutdown()

    def _update(self, state: State) -> None:
        if state is not self._state:
            self._state = state
            self._on_change(state)

    async def _poll_forever(self) -> None:
        while self._file.path:
            await asyncio.sleep(POLL_SECONDS)
            with self._recording_errors():
                self._update(await asyncio.wrap_future(self._thread.submit(self._file.read)))

    @contextlib.contextmanager
    def _recording_errors(self) -> Iterator[None]:
        try:
            yield
            self.last_error = None
        except OSError as error:
            if not self.last_error:
                log.warning("%s", error)
            self.last_error = str(error)


def _is_foreign(path: str) -> bool:
    """Return whether a file is another program's. One that is not JSON may be kvloom's, damaged."""
    try:
        fields = msgspec.json.decode(read_text_file(path, MAX_BYTES))
    except IsADirectoryError:
        return True
    except (ValueError, msgspec.MsgspecError, RecursionError):
        return False
    if not isinstance(fields, dict):
        return True
    return not (fields.keys() & {"pins", "quotas"}) or bool(fields.keys() - set(State.__struct_fields__))


def _replace(path: str, data: bytes) -> None:
    fd, temporary = tempfile.mkstemp(dir=os.path.dirname(path), prefix=".kvloom-state-")
    try:
        with open(fd, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(fd)
        os.replace(temporary, path)
    except OSError:
        os.unlink(temporary)
        raise
