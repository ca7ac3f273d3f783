"""The SHA-256 of a file, computed once on a node however many ranks and restarts ask for it.

Each digest is saved in a memo under ~/.cache/kvloom/digests. A process locks the memo while it hashes the file, so
the other ranks wait for its result.

Invariant: a digest is reused without reading the file only if any write since would have changed the file's change
time (ctime), which nobody can set back.
"""

import contextlib
import fcntl
import hashlib
import io
import json
import os
import re
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import BinaryIO, Self

import psutil

# File times are coarse, so a file that changed this recently may change again and keep the same times.
FILE_TIME_RESOLUTION_NS = 50_000_000
_WHOLE_SECOND_SETTLE_NS = 2_000_000_000  # the same, on a file system whose times are whole seconds

# In these, a write through a memory map updates no time.
_RAM_FILE_SYSTEMS = ("tmpfs", "ramfs", "hugetlbfs", "devtmpfs", "rootfs")
# In these, the times are whatever the image's builder chose.
_IMAGE_FILE_SYSTEMS = ("squashfs", "erofs", "iso9660", "fuse.squashfuse")

# How long to wait for another process that is hashing the same file: a base, and the time to hash it slowly.
_LOCK_BASE_SECONDS = 10
_SLOWEST_BYTES_PER_SECOND = 10e6
_LOCK_POLL_SECONDS = 0.01

_BLOB_NAME = re.compile("[0-9a-f]{40}|[0-9a-f]{64}")


@dataclass(frozen=True)
class FileVersion:
    """What changes in a file's status when it is written or replaced, but not with its mode, owner or links."""

    device: int
    inode: int
    size: int
    modified_ns: int

    @classmethod
    def from_stat(cls, status: os.stat_result) -> Self:
        """Return the version of the file that has this status."""
        return cls(device=status.st_dev, inode=status.st_ino, size=status.st_size, modified_ns=status.st_mtime_ns)


@dataclass(frozen=True)
class FileDigest:
    """A file's SHA-256, with the times that say whether it is still valid. A memo is these fields as JSON."""

    sha256: str
    size: int
    modified_ns: int
    changed_ns: int  # the file's change time before it was read
    read_at_ns: int
    unchanged_since_ns: int  # when the file was first found to have this digest and modification time
    shows_writes: bool  # whether any later write is certain to update the change time


def memo_folder() -> Path:
    """Return the folder of this user's saved digests. It may not exist."""
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "kvloom", "digests")


def digest_file(path: Path, not_before_ns: int) -> FileDigest:
    """Return a file's digest: from its memo, from the process that is hashing it, or by hashing it.

    Where the file's times prove nothing, an earlier digest is used only if its reading began after `not_before_ns`.
    Raises `OSError` if the file is written meanwhile.
    """
    with path.open("rb") as file:
        version = FileVersion.from_stat(os.fstat(file.fileno()))
        with _locked_memo(version) as memo:
            status = os.fstat(file.fileno())  # The file may have changed during the wait for the lock.
            previous = _read_memo(memo, version) if memo else None
            if previous and _is_still_valid(previous, status, not_before_ns):
                return previous

            digest = _hash_file(file, path, previous)
            if FileVersion.from_stat(os.fstat(file.fileno())) != version:
                raise OSError(f"{path} is being written")
            if memo:
                _write_memo(memo, digest)
            return digest


def first_release_digest(path: Path) -> str | None:
    """Return the SHA-256 that the first release of kvloom saved for a file, if it did. The file is not read."""
    status = path.stat()
    name = f"{status.st_dev}-{status.st_ino}-{status.st_size}-{status.st_mtime_ns}-{status.st_ctime_ns}"
    try:
        return (memo_folder() / name).read_bytes().hex()
    except OSError:
        return None


def hub_blob_name(path: Path) -> str | None:
    """Return the name of the blob that a file of a Hugging Face snapshot links to.

    A large file's blob is named by its SHA-256, and a small one's by its git hash of 40 digits. The result is None for
    any other file, and for a blob that may have changed since its download.
    """
    if not path.is_symlink():
        return None
    link = path.parent.resolve() / path.name
    blob = Path(os.path.normpath(link.parent / link.readlink()))
    if blob.parent.name != "blobs" or not _BLOB_NAME.fullmatch(blob.name):
        return None
    snapshots = blob.parent.parent / "snapshots"
    if not link.is_relative_to(snapshots) or _file_system_type(blob) in _RAM_FILE_SYSTEMS:
        return None

    # The hub links a blob once it is whole, so an unedited blob is older than its links. Every snapshot's link counts,
    # as a later revision may have linked a blob that had been edited by then.
    path_in_snapshot = Path(*link.relative_to(snapshots).parts[1:])
    candidates = [snapshot / path_in_snapshot for snapshot in snapshots.iterdir()]
    link_statuses = [other.lstat() for other in candidates if other.is_symlink() and other.readlink().name == blob.name]
    blob_status = blob.stat()
    for link_status in link_statuses:
        if blob_status.st_mtime_ns > link_status.st_mtime_ns or blob_status.st_ctime_ns > link_status.st_ctime_ns:
            return None
    return blob.name


def _is_still_valid(digest: FileDigest, status: os.stat_result, not_before_ns: int) -> bool:
    is_recent = digest.read_at_ns >= not_before_ns
    is_provably_unchanged = digest.shows_writes and digest.changed_ns == status.st_ctime_ns
    return is_recent or is_provably_unchanged


def _hash_file(file: io.BufferedReader, path: Path, previous: FileDigest | None) -> FileDigest:
    """Read and hash a whole file. `previous` is its last digest with the same size and modification time."""
    # A write through a memory map updates the times only when it finds the page clean, so clean every page.
    with contextlib.suppress(OSError):  # A read-only file system may refuse.
        os.fdatasync(file.fileno())
    status = os.fstat(file.fileno())
    now_ns = time.time_ns()

    has_whole_second_times = status.st_ctime_ns % 10**9 == 0
    settle_ns = _WHOLE_SECOND_SETTLE_NS if has_whole_second_times else FILE_TIME_RESOLUTION_NS
    has_settled = now_ns - status.st_ctime_ns > settle_ns
    shows_writes = has_settled and _file_system_type(path) not in _RAM_FILE_SYSTEMS + _IMAGE_FILE_SYSTEMS

    sha256 = hashlib.file_digest(file, "sha256").hexdigest()
    return FileDigest(
        sha256=sha256,
        size=status.st_size,
        modified_ns=status.st_mtime_ns,
        changed_ns=status.st_ctime_ns,
        read_at_ns=now_ns,
        unchanged_since_ns=previous.unchanged_since_ns if previous and previous.sha256 == sha256 else now_ns,
        shows_writes=shows_writes,
    )


def _file_system_type(path: Path) -> str:
    """Return the type of the file system that a file is on, or "" if that is unknown."""
    # Of two mounts at one place, the later hides the earlier, as it does in this dict.
    types = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    real_path = path.resolve()
    for mount_point in (real_path, *real_path.parents):
        if mount_point in types:
            return str(types[mount_point])
    return ""


def _read_memo(memo: BinaryIO, version: FileVersion) -> FileDigest | None:
    """Return the digest in a memo, if it is of this version of the file."""
    try:
        memo.seek(0)
        digest = FileDigest(**json.loads(memo.read()))
    except (OSError, ValueError, TypeError):  # The memo is new, or its writer was killed.
        return None
    if digest.size != version.size or digest.modified_ns != version.modified_ns:
        return None
    if digest.read_at_ns > time.time_ns():  # The clock has been set back.
        return None
    return digest


def _write_memo(memo: BinaryIO, digest: FileDigest) -> None:
    with contextlib.suppress(OSError):
        memo.truncate(0)
        memo.write(json.dumps(asdict(digest)).encode())


@contextlib.contextmanager
def _locked_memo(version: FileVersion) -> Iterator[BinaryIO | None]:
    """Open and lock a file's memo. Yield None if that fails: with a read-only home, every process hashes the file."""
    # This runs in an engine, so it avoids `filelock`, which hooks every fork and every audited call of its process.
    with contextlib.ExitStack() as stack:
        memo: BinaryIO | None
        try:
            folder = memo_folder()
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            memo = stack.enter_context((folder / f"{version.device}-{version.inode}").open("a+b", buffering=0))
            _lock(memo, timeout=_LOCK_BASE_SECONDS + version.size / _SLOWEST_BYTES_PER_SECOND)
            stack.callback(fcntl.flock, memo, fcntl.LOCK_UN)  # Closing it is not enough if the process has forked.
        except OSError:
            memo = None
        yield memo


def _lock(memo: BinaryIO, timeout: float) -> None:
    """Lock a memo exclusively, or raise BlockingIOError after `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while True:
        try:
            fcntl.flock(memo, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return
        except BlockingIOError:
            if time.monotonic() > deadline:
                raise
            time.sleep(_LOCK_POLL_SECONDS)
