"""The directory of a disk tier or a shared tier: its volume, its permissions, and the small files beside its records.

Invariant: nothing is created where the directory's volume is absent, and only files that kvloom made are removed.
"""

import contextlib
import errno
import io
import math
import os
import re
import stat
import uuid
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from kvloom.core.record import HEADER_BYTES
from kvloom.store.tiers import mounts
from kvloom.store.tiers.backend import FOLDER, MARKERS, NOTES, is_record, key_of
from kvloom.store.tiers.markers import Marker, Markers

RESERVE_SHARE = 0.05  # of a volume is kept free,
RESERVE_BYTES = 1 << 30  # up to this much
GONE = (errno.ENOENT, errno.ESTALE)  # NFS gives the second for a file that another node has replaced or removed
UNREADABLE = (errno.EIO, errno.EACCES, errno.EISDIR, errno.EBADMSG, errno.ELOOP)  # faults of one file
FULL = (errno.ENOSPC, errno.EDQUOT)
TEMPORARY_PREFIX = "kvloom-"
TEMPORARY_NAME = re.compile(rf"({TEMPORARY_PREFIX})?[0-9a-f]{{32}}")  # earlier releases left some without the prefix


class Folder:
    """A `private` directory is its owner's alone. Another is also its group's, if the group may write it."""

    def __init__(self, path: str, *, private: bool) -> None:
        self.path = path
        self.markers = FolderMarkers(self)
        self._private = private
        self._mount: Path | None = None
        self._identity: tuple[int, int] | None = None

    def require(self) -> os.stat_result:
        """Return the directory's status, creating it at a first use. Raises OSError if its volume is absent."""
        if status := self._unchanged():
            return status
        path = Path(os.path.realpath(self.path))
        last_seen = self._mount  # read first: a directory that another thread creates meanwhile has not gone
        mount = mounts.mount_of(path, last_seen)
        if not os.path.lexists(self.path):
            check_new = mounts.check_new_directory if self._private else mounts.check_new_shared_directory
            check_new(path, mount, seen_before=last_seen is not None)
            self._make_with_parents(Path(self.path))
        status = os.stat(self.path)
        if not stat.S_ISDIR(status.st_mode):
            raise NotADirectoryError(errno.ENOTDIR, "Not a directory", self.path)
        self._mount = mount
        self._identity = status.st_dev, status.st_ino
        return status

    def check_mount(self) -> None:
        """Raise OSError if the volume is absent. It does not bring back a private directory that was deleted."""
        if self._private and not os.path.lexists(self.path):
            path = Path(os.path.realpath(self.path))
            mount = mounts.mount_of(path, self._mount)
            mounts.check_new_directory(path, mount, seen_before=self._mount is not None)
        else:
            self.require()

    def make(self, relative: str) -> str:
        """Create a folder below the directory, and those above it. Returns its path."""
        top = self.require()
        path = self.path
        for name in relative.split("/"):
            path = f"{path}/{name}"
            self._make_one(path, top)
        return path

    def create(self, relative: str) -> io.BufferedWriter:
        """Open a new file for writing, and create its folder if need be."""
        top = self.require()
        path = f"{self.path}/{relative}"
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        mode = 0o600 if self._private else 0o660
        try:
            fd = os.open(path, flags, mode)
        except OSError as error:
            if error.errno not in GONE:
                raise
            self.make(os.path.dirname(relative))
            fd = os.open(path, flags, mode)
        if self._is_for_group(top):
            with contextlib.suppress(OSError):  # some file systems have no modes
                os.fchmod(fd, mode)
        return open(fd, "wb")

    @contextlib.contextmanager
    def replacing(self, relative: str, scratch: str) -> Iterator[io.BufferedWriter]:
        """Yield a file in the folder `scratch`, which takes the place of `relative` once it is whole."""
        temporary = f"{scratch}/{temporary_name()}"
        source = f"{self.path}/{temporary}"
        target = f"{self.path}/{relative}"
        try:
            with self.create(temporary) as file:
                yield file
            if not os.path.isdir(os.path.dirname(target)):
                self.make(os.path.dirname(relative))
            os.replace(source, target)
        except OSError:
            with contextlib.suppress(OSError):
                os.unlink(source)
            raise

    def record_files(self) -> Iterator[tuple[bytes, os.DirEntry[str]]]:
        """Yield the plain files that have a record's path. Only a file's header shows that it is one."""
        for shard in range(256):
            # A stale folder is an error here, or its records would pass for gone.
            folder = f"{self.path}/{FOLDER}/{shard:02x}"
            with contextlib.suppress(FileNotFoundError, NotADirectoryError), os.scandir(folder) as found:
                for entry in found:
                    key = key_of(entry.name)
                    if key and key[0] == shard and entry.is_file(follow_symlinks=False):
                        yield key, entry

    def room(self) -> float:
        """Return the volume's free bytes, less those that are kept free. It can be negative."""
        with suppress_gone():
            volume = os.statvfs(self.path)
            if volume.f_blocks:  # some file systems do not say
                reserve = min(RESERVE_SHARE * volume.f_blocks * volume.f_frsize, RESERVE_BYTES)
                return volume.f_bavail * volume.f_frsize - reserve
        return math.inf

    def read_note(self, name: str) -> bytes | None:
        path = Path(self.path, NOTES, name)
        with suppress_gone():
            return path.read_bytes()
        self.check_mount()
        with suppress_gone():  # a stale handle is no proof that there is none
            return path.read_bytes()
        return None

    def write_note(self, name: str, data: bytes, scratch: str) -> None:
        with self.replacing(f"{NOTES}/{name}", scratch) as file:
            file.write(data)

    def delete_note(self, name: str) -> None:
        with suppress_gone():
            os.unlink(f"{self.path}/{NOTES}/{name}")

    def _unchanged(self) -> os.stat_result | None:
        """Return the directory's status if it is still the one that was checked."""
        with suppress_gone():
            status = os.stat(self.path)
            if (status.st_dev, status.st_ino) == self._identity:
                return status
        return None

    def _is_for_group(self, directory: os.stat_result) -> bool:
        open_to_all = directory.st_mode & stat.S_ISVTX and directory.st_mode & stat.S_IWOTH  # as /tmp is
        return not self._private and bool(directory.st_mode & stat.S_IWGRP) and not open_to_all

    def _make_with_parents(self, path: Path) -> None:
        if not os.path.lexists(path.parent):
            self._make_with_parents(path.parent)
        self._make_one(str(path), path.parent.stat())

    def _make_one(self, path: str, above: os.stat_result) -> None:
        with contextlib.suppress(FileExistsError):
            os.mkdir(path, 0o700 if self._private else 0o770)
            if self._is_for_group(above):
                _share(path, above.st_gid)


class FolderMarkers(Markers):
    """Empty files, in two levels of folders by time, so that finding the earliest lists three small folders."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder

    def add(self, marker: Marker) -> None:
        for attempts_left in reversed(range(3)):
            try:
                self._folder.create(_marker_path(marker)).close()
            except FileExistsError:
                pass
            except (FileNotFoundError, PermissionError):  # another daemon is removing its folder, or making it
                if attempts_left:
                    continue
                raise
            return

    def remove(self, markers: Sequence[Marker]) -> None:
        paths = [Path(self._folder.path, _marker_path(marker)) for marker in markers]
        for path in paths:
            with suppress_gone():
                path.unlink()
        for folder in {path.parent for path in paths}:
            with contextlib.suppress(OSError):  # it has others
                folder.rmdir()
                folder.parent.rmdir()

    def __iter__(self) -> Iterator[Marker]:
        for outer in _numbered(f"{self._folder.path}/{MARKERS}"):
            for inner in _numbered(outer):
                found = (Marker.parse(entry.name) for entry in entries(inner))
                yield from sorted(one for one in found if one and inner.endswith(os.path.dirname(_marker_path(one))))


@contextlib.contextmanager
def suppress_gone() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in GONE:
            raise


def entries(folder: str) -> list[os.DirEntry[str]]:
    """List a folder, which may not be there."""
    with suppress_gone(), contextlib.suppress(NotADirectoryError), os.scandir(folder) as found:
        return list(found)
    return []


def first_bytes(path: str) -> bytes:
    """Read where a record's header would be. It follows no link, and waits for no pipe."""
    fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
    try:
        return os.read(fd, HEADER_BYTES)
    finally:
        os.close(fd)


def temporary_name() -> str:
    return f"{TEMPORARY_PREFIX}{uuid.uuid4().hex}"


def remove_unfinished(files: Iterable[os.DirEntry[str]], *, in_own_folder: bool = False) -> bool:
    """Remove those of `files` that are writes which a killed daemon left. Returns whether there were any."""
    removed = False
    for entry in files:
        with contextlib.suppress(OSError):
            if entry.is_file(follow_symlinks=False) and _is_unfinished(entry, in_own_folder):
                os.unlink(entry)
                removed = True
    return removed


def _is_unfinished(entry: os.DirEntry[str], in_own_folder: bool) -> bool:
    name = TEMPORARY_NAME.fullmatch(entry.name)
    if name and name[1]:
        return True
    if not (name or in_own_folder):
        return False
    start = first_bytes(entry.path)
    return is_record(start) or (bool(start) and not any(start))  # the disk tier writes the header last


def _share(folder: str, group: int) -> None:
    """Give a new folder to `group`, and with it all that is made in it."""
    with contextlib.suppress(OSError):  # a volume that all may write is not of this user's group
        os.chown(folder, -1, group)
    with contextlib.suppress(OSError):  # some file systems have no modes
        os.chmod(folder, 0o2770)


def _marker_path(marker: Marker) -> str:
    name = marker.name
    return f"{MARKERS}/{name[:6]}/{name[6:9]}/{name}"


def _numbered(folder: str) -> list[str]:
    found = (entry for entry in entries(folder) if entry.name.isdecimal() and entry.is_dir(follow_symlinks=False))
    return sorted(entry.path for entry in found)
