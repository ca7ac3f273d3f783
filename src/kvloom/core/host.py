"""What this machine or container offers: cores, NUMA nodes, memory, and a place for sockets.

Errors that several layers raise.
"""

import contextlib
import ctypes
import math
import os
import stat
from collections.abc import Iterator
from pathlib import Path

import psutil

MAX_SOCKET_PATH = 103  # the shortest sun_path among Unix systems, less its NUL
_LONGEST_SOCKET_NAME = 29  # of those that kvloom makes in the runtime directory


def cores(root: Path = Path("/")) -> int:
    """Return how many threads can run at once: the CPUs that this process may use, or its cgroup's quota if less."""
    counts = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    for group in _cgroups(root, "cpu"):
        version_1 = _numbers(group / "cpu.cfs_quota_us") + _numbers(group / "cpu.cfs_period_us")
        match _numbers(group / "cpu.max") or version_1:
            case [quota, period] if quota and period:
                counts.append(math.ceil(quota / period))
    return min(counts)


def numa_nodes(root: Path = Path("/")) -> list[set[int]]:
    """The CPUs that this process may use, for each NUMA node that has any. Without NUMA, there is one empty set."""
    nodes = []
    for folder in sorted(root.glob("sys/devices/system/node/node[0-9]*")):
        cpus = {int(link.name.removeprefix("cpu")) for link in folder.glob("cpu[0-9]*")}
        if allowed := cpus & os.sched_getaffinity(0):
            nodes.append(allowed)
    return nodes or [set()]


def node() -> str:
    """Return a name that is equal for processes that can reach each other's daemons."""
    try:
        place = runtime_directory()
    except ValueError:  # a client with an `address` needs none, and the same mounts lead to the same socket
        place = Path("/proc/self/ns/mnt")
    return f"{os.uname().nodename}:{place.stat().st_ino}"


def available_memory(root: Path = Path("/")) -> int:
    """Return the bytes that this process can still take: the least that the machine and each cgroup have left."""
    room = [psutil.virtual_memory().available]
    for group in _cgroups(root, "memory"):
        figures = _memory_figures(group)
        # Past `memory.high`, the kernel throttles a group until it has shrunk, and the arena cannot shrink.
        limits = [n for name in ("max", "high", "limit_in_bytes") for n in _numbers(group / f"memory.{name}")]
        if "hierarchical_memory_limit" in figures:  # in cgroup v1, of parents that a container cannot see
            limits.append(figures["hierarchical_memory_limit"])
        used = _numbers(group / "memory.current") or _numbers(group / "memory.usage_in_bytes")
        if limits and used:
            room.append(max(0, min(limits) - max(0, used[0] - _reclaimable(figures))))
    return min(room)


def runtime_directory() -> Path:
    """Make and return a directory for sockets that only this user can enter: the first candidate that is writable."""
    for path in _candidate_directories():
        try:
            path.mkdir(mode=0o700, exist_ok=True)
        except OSError:
            continue
        if path.lstat().st_uid != os.getuid():  # another user made it first, which must not stop an engine
            continue
        if not _is_private(path):
            raise ValueError(f"{path} must be a directory that only this user can enter; remove it")
        if os.access(path, os.W_OK):
            return path
    tried = ", ".join(str(path.parent) for path in _candidate_directories())
    raise ValueError(f"cannot make a socket under {tried}; set TMPDIR to a writable directory with a short path")


def runtime_directories() -> list[Path]:
    """Return each directory in which a daemon of this user may have put its socket. It makes none."""
    return [path for path in _candidate_directories() if _is_private(path)]


def release_free_memory() -> None:
    """Give freed heap memory back to the system. glibc would keep each thread's for that thread."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def keep_memory_out_of_core_dumps() -> None:
    """Have Linux dump none of this process's memory. For the daemon and the copier, whose heaps hold KV too."""
    with contextlib.suppress(OSError):  # another system, or a sandbox
        Path("/proc/self/coredump_filter").write_text("0")


def _candidate_directories() -> list[Path]:
    """/tmp comes first, so that processes agree on the directory whatever their variables."""
    parents = "/tmp", os.environ.get("TMPDIR", ""), os.environ.get("XDG_RUNTIME_DIR", ""), "/dev/shm"
    paths = dict.fromkeys(Path(parent, f"kvloom-{os.getuid()}") for parent in parents if os.path.isabs(parent))
    return [path for path in paths if len(bytes(path)) + 1 + _LONGEST_SOCKET_NAME <= MAX_SOCKET_PATH]


def _is_private(path: Path) -> bool:
    try:
        status = path.lstat()
    except OSError:
        return False
    return stat.S_ISDIR(status.st_mode) and status.st_uid == os.getuid() and not status.st_mode & 0o077


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """Yield the folder of this process's cgroup and of each one around it, in version 1 or 2. Some may be missing."""
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        mount = root / "sys/fs/cgroup" / (controller if controllers else "")
        own = Path(path.lstrip("/"))
        yield from (mount / level for level in (own, *own.parents))


def _memory_figures(group: Path) -> dict[str, int]:
    rows = (line.split() for line in _text(group / "memory.stat").splitlines())
    return {name: int(value) for name, value in rows}


def _reclaimable(figures: dict[str, int]) -> int:
    """Return the bytes that the kernel can free at once: clean page cache, active or not, and caches of file names.

    Shared memory and tmpfs count as "file" or "cache" in `memory.stat`, but are on neither of the two lists read here.
    """

    def total(*names: str) -> int:
        return sum(figures.get(f"total_{name}", figures.get(name, 0)) for name in names)

    unwritten = total("file_dirty", "file_writeback", "dirty", "writeback")
    return max(0, total("active_file", "inactive_file") - unwritten) + total("slab_reclaimable")


def _numbers(file: Path) -> list[int]:
    """Return the numbers in a cgroup's file. "max" and -1, which mean no limit, are left out."""
    return [int(word) for word in _text(file).split() if word.isdecimal()]


def _text(file: Path) -> str:
    try:
        return file.read_text()
    except OSError:
        return ""


class Unavailable(ValueError):
    """The settings cannot be met now, but may be in a moment: a port is in use, or memory is short.

    A command exits with status 1 for it, so that a supervisor starts it again, and with 2 for any other ValueError.
    """
