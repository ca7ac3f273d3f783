"""The backend for a directory that many nodes write at once, as on NFS. It needs an atomic rename, and no locks."""

import contextlib
import errno
import os
import time
from collections.abc import Iterator, Sequence
from concurrent import futures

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

INCOMING_FOLDER = f"{VERSION_FOLDER}/incoming"  # where all nodes write files, before they rename them
ABANDONED_SECONDS = 600  # a file that stays there for this long is a killed node's
MAX_PARALLEL_FILES = 32  # of lookups, and again of deletes, as each file costs a network file system a round trip
HEAD_ATTEMPTS = 2
TOUCH_STEP_NS = 1000  # between the times that one `touch` gives its records, to keep their order


class SharedDirectory(Backend):
    """Records in a shared directory, one file each."""

    def __init__(self, url: Url) -> None:
        super().__init__(url)
        url.allow_only(["size", "ttl"])
        if url.place not in ("", "localhost") or not url.path.strip("/"):
            raise ValueError(f"write a shared directory as file:///PATH, with three slashes, not as {url}")
        self._folder = Folder(url.path, private=False)
        self._lookup_threads = ThreadPool("shared", MAX_PARALLEL_FILES).start()
        self._delete_threads = ThreadPool("shared-delete", MAX_PARALLEL_FILES).start()
        self._next_cleanup_at = 0.0

    def heads(self, keys: Sequence[bytes]) -> list[Head | None]:
        """Return each record's head, reading many files at once."""
        self._folder.ensure_exists()
        heads = []
        for head in self._lookup_threads.map(self._read_head, keys):
            heads.append(head)
            heartbeat()
        return heads

    @contextlib.contextmanager
    def open(self, key: bytes) -> Iterator[Stream]:
        """Yield a record's file. A fault of this one file is a miss, and no failure of the tier."""
        try:
            with open(self._path(key), "rb", buffering=0) as file:
                yield file
        except OSError as error:
            if error.errno == errno.ESTALE or error.errno in UNREADABLE_ERRNOS:
                raise FileNotFoundError from None
            raise

    def put(self, key: bytes, pieces: Sequence[memoryview]) -> None:
        """Write a record under a temporary name, and then rename it."""
        with self._folder.write_atomically(record_path(key), INCOMING_FOLDER) as file:
            file.writelines(pieces)

    def delete(self, keys: Sequence[bytes]) -> None:
        """Remove records, many at once. The first error is raised once all have been tried."""
        self._folder.ensure_exists()
        deletes = [self._delete_threads.submit(self._delete_file, key) for key in keys]
        futures.wait(deletes)
        for delete in deletes:
            delete.result()

    def listing(self) -> Iterator[Listed]:
        """Yield the files that have a record's path. A file's modification time is that of its last use."""
        self._folder.ensure_exists()
        for key, file in self._folder.record_files():
            with suppress_gone():
                status = file.stat(follow_symlinks=False)
                yield Listed(used_at=status.st_mtime, key=key, size=status.st_size)

    def touch(self, keys: Sequence[bytes]) -> None:
        """Set the records' modification times, the first key's to the latest."""
        now = time.time_ns()
        for age, key in enumerate(keys):
            path = self._path(key)
            with contextlib.suppress(PermissionError), suppress_gone():
                try:
                    os.utime(path, ns=(now, now - age * TOUCH_STEP_NS), follow_symlinks=False)
                except PermissionError:  # only a file's owner may choose the time; its group may set it to now
                    os.utime(path, follow_symlinks=False)

    def check(self) -> None:
        """Raise OSError if the volume is absent. Now and then, also remove the files that killed nodes left."""
        self._folder.ensure_exists()
        if time.monotonic() > self._next_cleanup_at:
            self._next_cleanup_at = time.monotonic() + ABANDONED_SECONDS
            incoming_files = list_folder(f"{self._folder.path}/{INCOMING_FOLDER}")
            remove_unfinished(filter(_is_abandoned, incoming_files))

    def expiry_markers(self) -> Markers:
        """Return the markers in the directory, which all nodes share."""
        return self._folder.markers

    def free_bytes(self) -> float:
        """Return the volume's free bytes, less those that are kept free."""
        return self._folder.free_bytes()

    def read_note(self, name: str) -> bytes | None:
        """Return a note, or None if there is none."""
        return self._folder.read_note(name)

    def write_note(self, name: str, data: bytes) -> None:
        """Store or replace a note, all or nothing."""
        self._folder.write_note(name, data, INCOMING_FOLDER)

    def delete_note(self, name: str) -> None:
        """Remove a note, if it is there."""
        self._folder.delete_note(name)

    def close(self) -> None:
        """Let the threads end."""
        self._lookup_threads.shutdown()
        self._delete_threads.shutdown()

    def _path(self, key: bytes) -> str:
        return f"{self._folder.path}/{record_path(key)}"

    def _read_head(self, key: bytes) -> Head | None:
        path = self._path(key)
        for _ in range(HEAD_ATTEMPTS):
            try:
                with open(path, "rb", buffering=0) as file:
                    return Head(file.read(HEADER_BYTES), os.fstat(file.fileno()).st_size)
            except FileNotFoundError:
                return None
            except OSError as error:
                if error.errno == errno.ESTALE:  # another node may have replaced the file
                    continue
                if error.errno in UNREADABLE_ERRNOS and os.path.lexists(path):
                    return UNREADABLE_HEAD
                raise
        return None

    def _delete_file(self, key: bytes) -> None:
        with suppress_gone():
            os.unlink(self._path(key))


def _is_abandoned(file: os.DirEntry[str]) -> bool:
    try:
        return file.stat(follow_symlinks=False).st_mtime < time.time() - ABANDONED_SECONDS
    except OSError:
        return False
