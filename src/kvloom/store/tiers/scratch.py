"""Each daemon writes to a disk tier through a scratch folder of its own, which it keeps locked.

A folder with no lock is what a killed daemon left; one with a lock means that the directory is shared, and needs
scanning now and then.
"""

import contextlib
import fcntl
import os

from kvloom.store.tiers.backend import FOLDER
from kvloom.store.tiers.folder import (
    TEMPORARY_NAME,
    TEMPORARY_PREFIX,
    Folder,
    entries,
    remove_unfinished,
    suppress_gone,
    temporary_name,
)

SCRATCH = f"{FOLDER}/tmp"


class Scratch:
    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._all = f"{folder.path}/{SCRATCH}"
        self._name = ""
        self._lock_fd: int | None = None

    def own(self) -> str:
        """Return this daemon's folder, relative to the tier's directory."""
        while self._lock_fd is None or not os.path.isdir(f"{self._all}/{self._name}"):  # the user may have deleted it
            self.close()
            self._name = temporary_name()
            path = self._folder.make(f"{SCRATCH}/{self._name}")
            with suppress_gone():  # another daemon swept it before it was locked
                self._lock_fd = os.open(path, os.O_RDONLY)
                fcntl.flock(self._lock_fd, fcntl.LOCK_EX)
        return f"{SCRATCH}/{self._name}"

    def changed_at(self) -> int:
        """Return when a daemon last came or went."""
        return os.stat(self._all).st_mtime_ns if os.path.isdir(self._all) else 0

    def sweep(self) -> bool:
        """Remove what killed daemons left. True if another daemon is alive."""
        shared = False
        for entry in entries(self._all):
            if entry.name == self._name or not TEMPORARY_NAME.fullmatch(entry.name):
                continue
            try:
                fd = os.open(entry, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            except OSError:  # it is gone, or no daemon's folder
                continue
            try:
                fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                self._remove(entry.name)
            except BlockingIOError:
                shared = True
            finally:
                os.close(fd)
        return shared

    def close(self) -> None:
        fd, self._lock_fd = self._lock_fd, None
        if fd is not None:
            self._remove(self._name)
            os.close(fd)

    def _remove(self, name: str) -> None:
        path = f"{self._all}/{name}"
        own = name.startswith(TEMPORARY_PREFIX)
        with contextlib.suppress(OSError):  # it has someone else's files too
            if remove_unfinished(entries(path), in_own_folder=own) or own:
                os.rmdir(path)
