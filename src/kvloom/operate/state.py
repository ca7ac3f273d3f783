"""The file that keeps pins and quotas. Daemons that share a disk tier share it, and so honour each other's pins.

Invariant: it is replaced whole, under a lock, and never if it could not be read.
"""

import contextlib
import fcntl
import os
import time
from collections.abc import Callable, Iterator
from typing import Annotated, Literal

import msgspec

from kvloom.record import Key, Name, Position
from kvloom.values import brief, read_text_file

MAX_BYTES = 64 << 20
Place = Literal["memory", "disk"]


class Pinned(msgspec.Struct, frozen=True):
    keys: list[Key]
    entry_bytes: Position  # on average
    tier: Place = "memory"
    tokens: Position = 0
    model: Name = ""
    tenant: Name = ""
    expires: Annotated[float, msgspec.Meta(ge=0)] = 0  # in Unix time; 0 is never

    @property
    def expired(self) -> bool:
        return 0 < self.expires <= time.time()


class State(msgspec.Struct, frozen=True):
    version: Literal[1] = 1
    pins: dict[Name, Pinned] = {}
    quotas: dict[Place, dict[Name, Position]] = {}  # by tier and tenant


class StateFile:
    """Its methods block, and raise OSError. Without a path, it keeps the state in memory."""

    def __init__(self, path: str | None) -> None:
        self.path, self._state = path, State()
        self._seen: tuple[int, int] | None = None

    def read(self) -> State:
        """The same object while nothing has changed. A file that was deleted is written again."""
        if self.path and (stamp := self._stamp()) != self._seen:
            if stamp is None:
                return self.change(lambda state: state)
            self._load(self.path)
        return self._state

    def change(self, edit: Callable[[State], State]) -> State:
        if not self.path:
            self._state = edit(self._state)
            return self._state
        with self._locked(os.path.dirname(self.path)):
            if self._stamp() not in (None, self._seen):
                self._load(self.path)
            state = edit(self._state)
            state = msgspec.structs.replace(state, pins={n: pin for n, pin in state.pins.items() if not pin.expired})
            if len(data := msgspec.json.encode(state)) > MAX_BYTES:
                raise ValueError(f"the pins would take over {MAX_BYTES} bytes in {self.path}; unpin some")
            with open(f"{self.path}.new", "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            os.replace(file.name, self.path)
            self._state, self._seen = state, self._stamp()
        return state

    def _load(self, path: str) -> None:
        stamp = self._stamp()
        try:
            self._state, self._seen = msgspec.json.decode(read_text_file(path, MAX_BYTES), type=State), stamp
        except (ValueError, msgspec.MsgspecError, RecursionError) as error:
            raise OSError(f"cannot read pins and quotas from {path} ({brief(error)}); mend or remove it") from None

    def _stamp(self) -> tuple[int, int] | None:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            return (status := os.stat(self.path or "")).st_ino, status.st_mtime_ns
        return None

    @contextlib.contextmanager
    def _locked(self, folder: str) -> Iterator[None]:
        os.makedirs(folder, mode=0o700, exist_ok=True)
        with open(f"{self.path}.lock", "ab", opener=lambda name, flags: os.open(name, flags, 0o600)) as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield
