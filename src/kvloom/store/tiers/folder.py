"""The directory of a disk tier or a shared tier: its layout, its volume and its permissions.

    v1/ab/abcd….safetensors   a record, at a path that follows from its key
    v1/notes/                 small files that daemons share
    v1/expires/               expiry markers
    v1/tmp/                   a scratch folder for each daemon of a disk tier

A bucket uses the same paths.

Invariant: nothing is created where the directory's volume is absent, and only files that kvloom made are removed.
"""

import contextlib
import errno
import fcntl
import io
import math
import os
import re
import stat
import threading
import uuid
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from kvloom.core import record
from kvloom.core.record import HEADER_BYTES
from kvloom.store.tiers import mounts
from kvloom.store.tiers.markers import Marker, Markers

VERSION_FOLDER = f"v{record.VERSION}"
NOTES_FOLDER = f"{VERSION_FOLDER}/notes"
MARKERS_FOLDER = f"{VERSION_FOLDER}/expires"
SCRATCH_FOLDER = f"{VERSION_FOLDER}/tmp"
RECORD_SUFFIX = ".safetensors"
TEMPORARY_PREFIX = "kvloom-"
NUM_SHARDS = 256  # folders of records, by their keys' first byte

# This share of a volume is kept free, up to so many bytes.
RESERVE_SHARE = 0.05
MAX_RESERVE_BYTES = 1 << 30
MARKER_ATTEMPTS = 3

GONE_ERRNOS = (errno.ENOENT, errno.ESTALE)  # NFS gives the second for a file that another node has replaced or removed
UNREADABLE_ERRNOS = (errno.EIO, errno.EACCES, errno.EISDIR, errno.EBADMSG, errno.ELOOP)  # faults of one file
DEVICE_ERRNOS = (errno.EIO, errno.ENODEV, errno.ENXIO, errno.ENOTCONN, errno.ESTALE)  # faults of a whole volume
FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT)

_PLAIN_KEY_BYTES = 32
_RECORD_START = (HEADER_BYTES - 8).to_bytes(8, "little")  # a safetensors file starts with its header's length
_RECORD_NAME = re.compile(rf"((?:[0-9a-f]{{2}})+){re.escape(RECORD_SUFFIX)}")
_TEMPORARY_NAME = re.compile(rf"({TEMPORARY_PREFIX})?[0-9a-f]{{32}}")  # earlier releases left some without the prefix


def record_path(key: bytes) -> str:
    """Return the path of a key's record, relative to the directory or bucket."""
    name = key.hex()
    return f"{VERSION_FOLDER}/{name[:2]}/{name}{RECORD_SUFFIX}"


def parse_record_name(file_name: str) -> bytes | None:
    """Return the key in a record's file name, or None if the name is no record's."""
    match = _RECORD_NAME.fullmatch(file_name)
    return bytes.fromhex(match[1]) if match else None


def is_record(start: bytes, key: bytes | None = None) -> bool:
    """Return whether a file's first bytes are those of a record. Any one sign will do, as it may be damaged."""
    if key and b'"key":"%s"' % key.hex().encode() in start:
        return True
    if key and len(key) == _PLAIN_KEY_BYTES and not any(start[: len(_RECORD_START)]):  # a power cut lost its header
        return True
    return start.startswith(_RECORD_START) and b'"xxh3":"' in start


class Folder:
    """A tier's directory. A `private` one is its owner's alone; another is also its group's, if that may write it."""

    def __init__(self, path: str, *, private: bool) -> None:
        self.path = path
        self.markers = FolderMarkers(self)
        self._is_private = private
        self._mount_point: Path | None = None
        self._device_and_inode: tuple[int, int] | None = None  # when the mount was last checked

    def ensure_exists(self) -> os.stat_result:
        """Return the directory's status, creating it at a first use. Raise OSError if its volume is absent."""
        with suppress_gone():
            status = os.stat(self.path)
            if (status.st_dev, status.st_ino) == self._device_and_inode:
                return status
        path = Path(os.path.realpath(self.path))
        last_seen = self._mount_point  # read first: a directory that another thread creates meanwhile has not gone
        mount_point = mounts.find_mount_point(path, last_seen)
        if not os.path.lexists(self.path):
            check_new = mounts.check_new_directory if self._is_private else mounts.check_new_shared_directory
            check_new(path, mount_point, seen_before=last_seen is not None)
            self._mkdir_with_parents(Path(self.path))
        status = os.stat(self.path)
        if not stat.S_ISDIR(status.st_mode):
            raise NotADirectoryError(errno.ENOTDIR, "Not a directory", self.path)
        self._mount_point = mount_point
        self._device_and_inode = (status.st_dev, status.st_ino)
        return status

    def check_mount(self) -> None:
        """Raise OSError if the volume is absent. It does not bring back a private directory that was deleted."""
        if self._is_private and not os.path.lexists(self.path):
            path = Path(os.path.realpath(self.path))
            mount_point = mounts.find_mount_point(path, self._mount_point)
            mounts.check_new_directory(path, mount_point, seen_before=self._mount_point is not None)
        else:
            self.ensure_exists()

    def make_folder(self, relative_path: str) -> str:
        """Create a folder below the directory, with any missing parents, and return its path."""
        directory_status = self.ensure_exists()
        path = self.path
        for name in relative_path.split("/"):
            path = f"{path}/{name}"
            self._mkdir(path, directory_status)
        return path

    def create_file(self, relative_path: str) -> io.BufferedWriter:
        """Open a new file for writing, and create its folder if need be."""
        directory_status = self.ensure_exists()
        path = f"{self.path}/{relative_path}"
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        mode = 0o600 if self._is_private else 0o660
        try:
            fd = os.open(path, flags, mode)
        except OSError as error:
            if error.errno not in GONE_ERRNOS:
                raise
            self.make_folder(os.path.dirname(relative_path))
            fd = os.open(path, flags, mode)
        if self._is_for_group(directory_status):
            with contextlib.suppress(OSError):  # some file systems have no modes
                os.fchmod(fd, mode)
        return open(fd, "wb")

    @contextlib.contextmanager
    def write_atomically(self, relative_path: str, scratch_folder: str) -> Iterator[io.BufferedWriter]:
        """Yield a new file in `scratch_folder`, which takes the place of `relative_path` once it is whole."""
        temporary = f"{scratch_folder}/{temporary_name()}"
        source = f"{self.path}/{temporary}"
        target = f"{self.path}/{relative_path}"
        try:
            with self.create_file(temporary) as file:
                yield file
            if not os.path.isdir(os.path.dirname(target)):
                self.make_folder(os.path.dirname(relative_path))
            os.replace(source, target)
        except OSError:
            with contextlib.suppress(OSError):
                os.unlink(source)
            raise

    def record_files(self) -> Iterator[tuple[bytes, os.DirEntry[str]]]:
        """Yield the plain files that have a record's path. Only a file's header shows that it is one."""
        for shard in range(NUM_SHARDS):
            shard_path = f"{self.path}/{VERSION_FOLDER}/{shard:02x}"
            # A stale NFS handle is an error here, or the shard's records would pass for gone.
            with contextlib.suppress(FileNotFoundError, NotADirectoryError), os.scandir(shard_path) as files:
                for file in files:
                    key = parse_record_name(file.name)
                    if key and key[0] == shard and file.is_file(follow_symlinks=False):
                        yield key, file

    def free_bytes(self) -> float:
        """Return the volume's free bytes, less those that are kept free. It can be negative."""
        with suppress_gone():
            volume = os.statvfs(self.path)
            if volume.f_blocks:  # some file systems do not say
                reserve = min(RESERVE_SHARE * volume.f_blocks * volume.f_frsize, MAX_RESERVE_BYTES)
                return volume.f_bavail * volume.f_frsize - reserve
        return math.inf

    def read_note(self, name: str) -> bytes | None:
        """Return a note, or None if there is none."""
        path = Path(self.path, NOTES_FOLDER, name)
        with suppress_gone():
            return path.read_bytes()
        self.check_mount()
        with suppress_gone():  # again, as a stale handle is no proof that there is none
            return path.read_bytes()
        return None

    def write_note(self, name: str, data: bytes, scratch_folder: str) -> None:
        """Store or replace a note, all or nothing."""
        with self.write_atomically(f"{NOTES_FOLDER}/{name}", scratch_folder) as file:
            file.write(data)

    def delete_note(self, name: str) -> None:
        """Remove a note, if it is there."""
        with suppress_gone():
            os.unlink(f"{self.path}/{NOTES_FOLDER}/{name}")

    def _is_for_group(self, directory_status: os.stat_result) -> bool:
        """Return whether what is created in this directory should be shared with its group."""
        mode = directory_status.st_mode
        is_open_to_all = mode & stat.S_ISVTX and mode & stat.S_IWOTH  # as /tmp is
        return not self._is_private and bool(mode & stat.S_IWGRP) and not is_open_to_all

    def _mkdir_with_parents(self, path: Path) -> None:
        if not os.path.lexists(path.parent):
            self._mkdir_with_parents(path.parent)
        self._mkdir(str(path), path.parent.stat())

    def _mkdir(self, path: str, ancestor_status: os.stat_result) -> None:
        """Create one folder. It goes to its ancestor's group if that is shared, and so does all that is made in it."""
        try:
            os.mkdir(path, 0o700 if self._is_private else 0o770)
        except FileExistsError:
            return
        if self._is_for_group(ancestor_status):
            with contextlib.suppress(OSError):  # a volume that all may write is not of this user's group
                os.chown(path, -1, ancestor_status.st_gid)
            with contextlib.suppress(OSError):  # some file systems have no modes
                os.chmod(path, 0o2770)


class ScratchFolder:
    """The folder in which one daemon writes a disk tier's files before they get their names. It is kept locked.

    Another daemon's folder with no lock is what a killed daemon left. One with a lock means that the directory is
    shared, and needs scanning now and then.
    """

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._parent = f"{folder.path}/{SCRATCH_FOLDER}"
        self._name = ""
        self._lock_fd: int | None = None
        self._thread_lock = threading.RLock()

    def ensure_exists(self) -> str:
        """Return this daemon's folder, relative to the tier's directory. The user may have deleted the last one."""
        with self._thread_lock:
            while self._lock_fd is None or not os.path.isdir(f"{self._parent}/{self._name}"):
                self.close()
                self._name = temporary_name()
                path = self._folder.make_folder(f"{SCRATCH_FOLDER}/{self._name}")
                with suppress_gone():  # another daemon removed it before it was locked
                    self._lock_fd = os.open(path, os.O_RDONLY)
                    fcntl.flock(self._lock_fd, fcntl.LOCK_EX)
            return f"{SCRATCH_FOLDER}/{self._name}"

    def daemons_changed_at(self) -> int:
        """Return when a daemon last came or went, in nanoseconds."""
        return os.stat(self._parent).st_mtime_ns if os.path.isdir(self._parent) else 0

    def remove_abandoned(self) -> bool:
        """Remove the folders that killed daemons left. Return whether another daemon is alive."""
        has_live_daemon = False
        with self._thread_lock:
            others = [folder for folder in list_folder(self._parent) if folder.name != self._name]
        for other in others:
            if not _TEMPORARY_NAME.fullmatch(other.name):
                continue
            try:
                fd = os.open(other, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            except OSError:  # it is gone, or no daemon's folder
                continue
            try:
                fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                self._remove(other.name)
            except BlockingIOError:
                has_live_daemon = True
            finally:
                os.close(fd)
        return has_live_daemon

    def close(self) -> None:
        """Remove and unlock this daemon's folder."""
        with self._thread_lock:
            fd = self._lock_fd
            self._lock_fd = None
            if fd is not None:
                self._remove(self._name)
                os.close(fd)

    def _remove(self, name: str) -> None:
        path = f"{self._parent}/{name}"
        is_kvlooms = name.startswith(TEMPORARY_PREFIX)
        with contextlib.suppress(OSError):  # it has someone else's files too
            removed_any = remove_unfinished(list_folder(path), in_kvloom_folder=is_kvlooms)
            if removed_any or is_kvlooms:
                os.rmdir(path)


class FolderMarkers(Markers):
    """Markers as empty files, in two levels of folders by time, so that finding the earliest lists three small ones."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder

    def add(self, marker: Marker) -> None:
        """Create a marker's file, unless it exists."""
        for attempts_left in reversed(range(MARKER_ATTEMPTS)):
            try:
                self._folder.create_file(_marker_path(marker)).close()
                return
            except FileExistsError:
                return
            except (FileNotFoundError, PermissionError):  # another daemon is removing its folder, or making it
                if not attempts_left:
                    raise

    def remove(self, markers: Sequence[Marker]) -> None:
        """Remove the markers' files, and the folders that this leaves empty."""
        paths = [f"{self._folder.path}/{_marker_path(marker)}" for marker in markers]
        for path in paths:
            with suppress_gone():
                os.unlink(path)
        for parent in set(map(os.path.dirname, paths)):
            with contextlib.suppress(OSError):  # it is not empty
                os.rmdir(parent)
                os.rmdir(os.path.dirname(parent))

    def __iter__(self) -> Iterator[Marker]:
        """Yield the markers, the earliest second first. A file in the wrong folder is no marker."""
        for outer in _numbered_subfolders(f"{self._folder.path}/{MARKERS_FOLDER}"):
            for inner in _numbered_subfolders(outer):
                for marker in filter(None, map(Marker.parse, _names_by_second(inner))):
                    if inner.endswith(os.path.dirname(_marker_path(marker))):
                        yield marker


@contextlib.contextmanager
def suppress_gone() -> Iterator[None]:
    """Suppress the errors which say that a file does not exist."""
    try:
        yield
    except OSError as error:
        if error.errno not in GONE_ERRNOS:
            raise


def list_folder(path: str) -> list[os.DirEntry[str]]:
    """Return what is in a folder, or nothing if it is not there."""
    with suppress_gone(), contextlib.suppress(NotADirectoryError), os.scandir(path) as files:
        return list(files)
    return []


def read_first_bytes(path: str) -> bytes:
    """Read where a record's header would be. It follows no link, and waits for no pipe."""
    fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
    try:
        return os.read(fd, HEADER_BYTES)
    finally:
        os.close(fd)


def temporary_name() -> str:
    """Return a new name for a temporary file or a scratch folder."""
    return f"{TEMPORARY_PREFIX}{uuid.uuid4().hex}"


def remove_unfinished(files: Iterable[os.DirEntry[str]], *, in_kvloom_folder: bool = False) -> bool:
    """Remove those of `files` that are writes which a killed daemon left. Return whether there were any."""
    removed_any = False
    for file in files:
        with contextlib.suppress(OSError):
            if file.is_file(follow_symlinks=False) and _is_unfinished(file, in_kvloom_folder):
                os.unlink(file)
                removed_any = True
    return removed_any


def _is_unfinished(file: os.DirEntry[str], in_kvloom_folder: bool) -> bool:
    has_temporary_name = _TEMPORARY_NAME.fullmatch(file.name) is not None
    if has_temporary_name and file.name.startswith(TEMPORARY_PREFIX):
        return True
    if not (has_temporary_name or in_kvloom_folder):
        return False
    start = read_first_bytes(file.path)
    has_blank_header = bool(start) and not any(start)  # the disk tier writes the header last
    return has_blank_header or is_record(start)


def _marker_path(marker: Marker) -> str:
    name = marker.name
    return f"{MARKERS_FOLDER}/{name[:6]}/{name[6:9]}/{name}"


def _names_by_second(path: str) -> Iterator[str]:
    """Yield the names in a folder of markers, in the order of their times. One sort of all would keep the GIL."""
    names_by_second: defaultdict[str, dict[str, None]] = defaultdict(dict)  # the garbage collector would walk lists
    with suppress_gone(), contextlib.suppress(NotADirectoryError), os.scandir(path) as files:
        for file in files:
            second, _, _ = file.name.partition("-")
            names_by_second[second][file.name] = None
    for second in sorted(names_by_second):
        yield from names_by_second.pop(second)


def _numbered_subfolders(path: str) -> list[str]:
    numbered = (child for child in list_folder(path) if child.name.isdecimal())
    return sorted(child.path for child in numbered if child.is_dir(follow_symlinks=False))
