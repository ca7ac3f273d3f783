"""Records in a directory that many nodes write at once. It needs an atomic rename, and no locks."""

import contextlib
import errno
import os
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import wait

from kvloom.core.record import HEADER_BYTES
from kvloom.core.threads import ThreadPool
from kvloom.core.urls import Url
from kvloom.store.breaker import heartbeat
from kvloom.store.tiers.backend import UNREADABLE_HEAD, Backend, Head, Listed, Stream
from kvloom.store.tiers.folder import (
    UNREADABLE_ERRNOS,
    VERSION_FOLDER,
    Folder,
    list_folder,
    record_path,
    remove_unfinished,
    suppress_gone,
)
from kvloom.store.tiers.markers import Markers

AT_ONCE = 32  # files of one lookup or deletion, as each costs a network file system a round trip
ABANDONED_SECONDS = 600  # a temporary file that is this old is a killed node's
INCOMING = f"{VERSION_FOLDER}/incoming"


class SharedDirectory(Backend):
    def __init__(self, url: Url) -> None:
        super().__init__(url)
        url.allow_only(["size", "ttl"])
        if url.place not in ("", "localhost") or not url.path.strip("/"):
            raise ValueError(f"write a shared directory as file:///PATH, with three slashes, not as {url}")
        self._folder = Folder(url.path, private=False)
        self._lookups = ThreadPool("shared", AT_ONCE).start()
        self._deletions = ThreadPool("shared-delete", AT_ONCE).start()
        self._next_clearing = 0.0

    def heads(self, keys: Sequence[bytes]) -> list[Head | None]:
        self._folder.ensure_exists()
        heads = []
        for head in self._lookups.map(self._head, keys):
            heads.append(head)
            heartbeat()
        return heads

    @contextlib.contextmanager
    def open(self, key: bytes) -> Iterator[Stream]:
        try:
            with open(self._path(key), "rb", buffering=0) as file:
                yield file
        except OSError as error:
            if error.errno == errno.ESTALE or error.errno in UNREADABLE_ERRNOS:
                raise FileNotFoundError from None
            raise

    def put(self, key: bytes, pieces: Sequence[memoryview]) -> None:
        with self._folder.write_atomically(record_path(key), INCOMING) as file:
            file.writelines(pieces)

    def delete(self, keys: Sequence[bytes]) -> None:
        self._folder.ensure_exists()
        deletions = [self._deletions.submit(self._delete, key) for key in keys]
        wait(deletions)
        for deletion in deletions:
            deletion.result()

    def listing(self) -> Iterator[Listed]:
        self._folder.ensure_exists()
        for key, entry in self._folder.record_files():
            with suppress_gone():
                status = entry.stat(follow_symlinks=False)
                yield Listed(status.st_mtime, key, status.st_size)

    def touch(self, keys: Sequence[bytes]) -> None:
        now = time.time_ns()
        for age, key in enumerate(keys):
            with contextlib.suppress(PermissionError), suppress_gone():
                try:
                    os.utime(self._path(key), ns=(now, now - 1000 * age), follow_symlinks=False)
                except PermissionError:  # only its owner may choose the time; its group may set it to now
                    os.utime(self._path(key), follow_symlinks=False)

    def check(self) -> None:
        self._folder.ensure_exists()
        if time.monotonic() > self._next_clearing:
            self._next_clearing = time.monotonic() + ABANDONED_SECONDS
            remove_unfinished(filter(_is_abandoned, list_folder(f"{self._folder.path}/{INCOMING}")))

    def expiry_markers(self) -> Markers:
        return self._folder.markers

    def free_bytes(self) -> float:
        return self._folder.free_bytes()

    def read_note(self, name: str) -> bytes | None:
        return self._folder.read_note(name)

    def write_note(self, name: str, data: bytes) -> None:
        self._folder.write_note(name, data, INCOMING)

    def delete_note(self, name: str) -> None:
        self._folder.delete_note(name)

    def close(self) -> None:
        self._lookups.shutdown()
        self._deletions.shutdown()

    def _path(self, key: bytes) -> str:
        return f"{self._folder.path}/{record_path(key)}"

    def _head(self, key: bytes) -> Head | None:
        for _ in range(2):  # a file whose handle is stale may have been replaced
            try:
                with open(self._path(key), "rb", buffering=0) as file:
                    return Head(file.read(HEADER_BYTES), os.fstat(file.fileno()).st_size)
            except FileNotFoundError:
                break
            except OSError as error:
                if error.errno in UNREADABLE_ERRNOS and os.path.lexists(self._path(key)):
                    return UNREADABLE_HEAD
                if error.errno != errno.ESTALE:
                    raise
        return None

    def _delete(self, key: bytes) -> None:
        with suppress_gone():
            os.unlink(self._path(key))


def _is_abandoned(entry: os.DirEntry[str]) -> bool:
    with contextlib.suppress(OSError):
        return entry.stat(follow_symlinks=False).st_mtime < time.time() - ABANDONED_SECONDS
    return False
