"""The SHA-256 of a file, computed once on a node however many ranks and restarts ask for it.

Invariant: a digest is reused without reading the file only if any write since would have changed the file's change
time, which nobody can set back.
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

SETTLE_NS = 50_000_000  # file times are coarse, so a file this young may change again unseen
_SETTLE_WHOLE_SECONDS_NS = 2_000_000_000
# In RAM, a write through a memory map updates no time. In an image, the times are whatever its builder chose.
_IN_RAM = ("tmpfs", "ramfs", "hugetlbfs", "devtmpfs", "rootfs")
_IMAGES = ("squashfs", "erofs", "iso9660", "fuse.squashfuse")
_SLOWEST_BYTES_PER_SECOND = 10e6  # another process that digests a file more slowly than this is not waited for


@dataclass(frozen=True)
class Version:
    """What changes when a file is written or replaced, and does not with its mode, owner or links."""

    device: int
    inode: int
    size: int
    modified_ns: int

    @classmethod
    def of(cls, status: os.stat_result) -> Self:
        return cls(status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns)


@dataclass(frozen=True)
class Digest:
    sha256: str
    size: int
    modified_ns: int
    changed_ns: int  # the file's change time before it was read
    read_at_ns: int
    unchanged_since_ns: int  # when it was first found to have this digest and modification time
    shows_writes: bool  # any later write changes the change time


def memo_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "kvloom", "digests")


def digest_file(path: Path, not_before_ns: int) -> Digest:
    """Digest a file, or wait for the process that is doing so. Raises `OSError` if it is written meanwhile.

    Where the file's times prove nothing, an earlier digest is used only if its reading began after `not_before_ns`.
    """
    with path.open("rb") as file:
        version = Version.of(os.fstat(file.fileno()))
        with _locked_memo(version) as memo:
            status = os.fstat(file.fileno())
            known = _read_memo(memo, version)
            if known and _still_holds(known, status, not_before_ns):
                return known
            digest = _read_file(file, path, known)
            if Version.of(os.fstat(file.fileno())) != version:
                raise OSError(f"{path} is being written")
            if memo:
                with contextlib.suppress(OSError):
                    memo.truncate(0)
                    memo.write(json.dumps(asdict(digest)).encode())
            return digest


def first_release_digest(path: Path) -> str | None:
    """The digest that the first release of kvloom noted for a file, which is not read."""
    status = path.stat()
    name = f"{status.st_dev}-{status.st_ino}-{status.st_size}-{status.st_mtime_ns}-{status.st_ctime_ns}"
    with contextlib.suppress(OSError):
        return (memo_folder() / name).read_bytes().hex()
    return None


def hub_blob(path: Path) -> str | None:
    """The name of the blob behind a file of a Hugging Face snapshot, unless the blob changed after its download.

    A large file's blob is named by its SHA-256, and a small one's by its 40 digits of git.
    """
    if not path.is_symlink():
        return None
    link = path.parent.resolve() / path.name
    blob = Path(os.path.normpath(link.parent / link.readlink()))
    snapshots = blob.parent.parent / "snapshots"
    if blob.parent.name != "blobs" or not re.fullmatch("[0-9a-f]{40}|[0-9a-f]{64}", blob.name):
        return None
    if not link.is_relative_to(snapshots) or _file_system(blob) in _IN_RAM:
        return None
    # The hub links a blob once it is whole. A later revision may have linked one that had been edited by then.
    name = Path(*link.relative_to(snapshots).parts[1:])
    links = [snapshot / name for snapshot in snapshots.iterdir()]
    linked = [one.lstat() for one in links if one.is_symlink() and one.readlink().name == blob.name]
    status = blob.stat()
    is_untouched = all(
        status.st_mtime_ns <= one.st_mtime_ns and status.st_ctime_ns <= one.st_ctime_ns for one in linked
    )
    return blob.name if is_untouched else None


def _still_holds(known: Digest, status: os.stat_result, not_before_ns: int) -> bool:
    return known.read_at_ns >= not_before_ns or (known.shows_writes and known.changed_ns == status.st_ctime_ns)


def _read_file(file: io.BufferedReader, path: Path, known: Digest | None) -> Digest:
    # A write through a memory map updates the times only when it finds the page clean.
    with contextlib.suppress(OSError):  # a read-only file system may refuse
        os.fdatasync(file.fileno())
    status = os.fstat(file.fileno())
    now = time.time_ns()
    settle_ns = SETTLE_NS if status.st_ctime_ns % 10**9 else _SETTLE_WHOLE_SECONDS_NS
    shows_writes = now - status.st_ctime_ns > settle_ns and _file_system(path) not in _IN_RAM + _IMAGES
    sha256 = hashlib.file_digest(file, "sha256").hexdigest()
    return Digest(
        sha256=sha256,
        size=status.st_size,
        modified_ns=status.st_mtime_ns,
        changed_ns=status.st_ctime_ns,
        read_at_ns=now,
        unchanged_since_ns=known.unchanged_since_ns if known and known.sha256 == sha256 else now,
        shows_writes=shows_writes,
    )


def _file_system(path: Path) -> str:
    """The type of the file system that holds a file. Of two mounts at one place, the later hides the earlier."""
    real = path.resolve()
    mounts = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    return next((str(mounts[place]) for place in (real, *real.parents) if place in mounts), "")


def _read_memo(memo: BinaryIO | None, version: Version) -> Digest | None:
    if memo is None:
        return None
    try:
        memo.seek(0)
        known = Digest(**json.loads(memo.read()))
    except (OSError, ValueError, TypeError):  # it is new, or its writer was killed
        return None
    is_of_this_version = (known.size, known.modified_ns) == (version.size, version.modified_ns)
    return known if is_of_this_version and known.read_at_ns <= time.time_ns() else None


@contextlib.contextmanager
def _locked_memo(version: Version) -> Iterator[BinaryIO | None]:
    """Yield a file's memo, or None if it cannot be had: with a read-only home, every process digests the file."""
    with contextlib.ExitStack() as stack:
        memo: BinaryIO | None
        try:
            memo_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
            memo = stack.enter_context((memo_folder() / f"{version.device}-{version.inode}").open("a+b", buffering=0))
            _lock(memo, seconds=10 + version.size / _SLOWEST_BYTES_PER_SECOND)
            stack.callback(fcntl.flock, memo, fcntl.LOCK_UN)  # closing it is not enough, if the process has forked
        except OSError:
            memo = None
        yield memo


def _lock(memo: BinaryIO, seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while True:
        try:
            return fcntl.flock(memo, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.01)
