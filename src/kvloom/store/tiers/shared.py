"""Records in a directory that many nodes write at once. It needs an atomic rename, and no locks."""

import contextlib
import os
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager

from kvloom.record import HEADER_BYTES
from kvloom.store.guard import alive
from kvloom.store.tiers.backend import FOLDER, Backend, Head, Listed, Stream, key_of, path_of
from kvloom.urls import Url
from kvloom.workers import Workers

AT_ONCE = 32  # files of one lookup, as each costs a network file system a round trip
ABANDONED_SECONDS = 600  # a temporary file that is this old is a killed node's


class SharedDirectory(Backend):
    def __init__(self, url: Url) -> None:
        super().__init__(url)
        url.allow_only(["size", "ttl"])
        if url.place not in ("", "localhost") or not url.path.strip("/"):
            raise ValueError(f"write a shared directory as file:///PATH, with three slashes, not as {url}")
        self._root, self._incoming = url.path, os.path.join(url.path, FOLDER, "incoming")
        self._threads = Workers("shared", AT_ONCE)
        self._next_clearing = 0.0

    def heads(self, keys: Sequence[bytes]) -> list[Head | None]:
        heads = []
        for head in self._threads.map(self._head, keys):
            heads.append(head)
            alive()
        return heads

    def open(self, key: bytes) -> AbstractContextManager[Stream]:
        return open(self._path(key), "rb", buffering=0)

    def put(self, key: bytes, pieces: Sequence[memoryview]) -> None:
        temporary, path = os.path.join(self._incoming, uuid.uuid4().hex), self._path(key)
        self._make(self._incoming, os.path.dirname(path))
        try:
            with open(temporary, "xb", opener=lambda name, flags: os.open(name, flags, 0o660)) as file:
                file.writelines(pieces)
            os.replace(temporary, path)
        except OSError:
            with contextlib.suppress(OSError):
                os.unlink(temporary)
            raise

    def delete(self, keys: Sequence[bytes]) -> None:
        for key in keys:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(self._path(key))

    def listing(self) -> Iterator[Listed]:
        for shard in range(256):
            for entry, status in _files(f"{self._root}/{FOLDER}/{shard:02x}"):
                if key := key_of(entry.name):
                    yield Listed(status.st_mtime, key, status.st_size)

    def touch(self, keys: Sequence[bytes]) -> None:
        now = time.time_ns()
        for age, key in enumerate(keys):
            with contextlib.suppress(FileNotFoundError, PermissionError):  # only its owner may set a file's time
                os.utime(self._path(key), ns=(now, now - 1000 * age))

    def check(self) -> None:
        if not os.path.isdir(self._incoming):
            self._make(self._incoming)
        if time.monotonic() > self._next_clearing:
            self._next_clearing = time.monotonic() + ABANDONED_SECONDS
            for entry, status in _files(self._incoming):
                with contextlib.suppress(OSError):
                    if status.st_mtime < time.time() - ABANDONED_SECONDS:
                        os.unlink(entry)

    def close(self) -> None:
        self._threads.shutdown()

    def _path(self, key: bytes) -> str:
        return f"{self._root}/{path_of(key)}"

    def _make(self, *folders: str) -> None:
        for folder in (self._root, f"{self._root}/{FOLDER}", *folders):
            os.makedirs(folder, mode=0o770, exist_ok=True)

    def _head(self, key: bytes) -> Head | None:
        with contextlib.suppress(FileNotFoundError), open(self._path(key), "rb", buffering=0) as file:
            return Head(file.read(HEADER_BYTES), os.fstat(file.fileno()).st_size)
        return None


def _files(folder: str) -> Iterator[tuple[os.DirEntry[str], os.stat_result]]:
    with contextlib.suppress(FileNotFoundError), os.scandir(folder) as entries:
        for entry in entries:
            with contextlib.suppress(FileNotFoundError):
                yield entry, entry.stat()
