"""Each daemon writes to a disk tier through a scratch folder of its own, which it keeps locked.

A folder with no lock is what a killed daemon left; one with a lock means that the directory is shared, and needs
scanning now and then.
"""

import contextlib
import fcntl
import os
import shutil
import uuid


class Scratch:
    def __init__(self, root: str) -> None:
        self._root, self._folders = root, os.path.join(root, "tmp")
        self._own: tuple[str, int] | None = None  # its path, and the descriptor that locks it

    def own(self) -> str:
        while self._own is None or not os.path.isdir(self._own[0]):  # the user may have emptied it all
            self.close()
            path = os.path.join(self._folders, uuid.uuid4().hex)
            os.makedirs(self._root, mode=0o700, exist_ok=True)
            os.makedirs(path, mode=0o700)
            with contextlib.suppress(FileNotFoundError):  # another daemon swept it before it was locked
                self._own = path, os.open(path, os.O_RDONLY | os.O_CLOEXEC)
                fcntl.flock(self._own[1], fcntl.LOCK_EX)
        return self._own[0]

    def changed_at(self) -> int:
        """When a daemon last came or went."""
        return os.stat(self._folders).st_mtime_ns if os.path.isdir(self._folders) else 0

    def sweep(self) -> bool:
        """Remove what killed daemons left. True if another daemon is alive."""
        shared = False
        for name in os.listdir(self._folders) if os.path.isdir(self._folders) else ():
            path = os.path.join(self._folders, name)
            if self._own and path == self._own[0]:
                continue
            with contextlib.suppress(FileNotFoundError):
                fd = os.open(path, os.O_RDONLY | os.O_CLOEXEC)
                try:
                    fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(path, ignore_errors=True)
                except BlockingIOError:
                    shared = True
                finally:
                    os.close(fd)
        return shared

    def close(self) -> None:
        if own := self._own:
            self._own = None
            shutil.rmtree(own[0], ignore_errors=True)
            os.close(own[1])
