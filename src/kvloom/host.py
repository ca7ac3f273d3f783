"""What this machine offers: cores, NUMA nodes, memory within a container's limit, and a place for sockets."""

import contextlib
import os
import stat
from pathlib import Path

import psutil

_CGROUP_FILES = {  # by controller: the folder, then the limit, the use, and the use that the kernel can reclaim
    "": ("", "memory.max", "memory.current", "inactive_file"),
    "memory": ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def numa_nodes(root: Path = Path("/")) -> list[set[int]]:
    """The CPUs that this process may use, for each NUMA node that has any. Without NUMA, there is one empty set."""
    nodes = []
    for folder in sorted(root.glob("sys/devices/system/node/node[0-9]*")):
        cpus = {int(link.name.removeprefix("cpu")) for link in folder.glob("cpu[0-9]*")}
        if allowed := cpus & os.sched_getaffinity(0):
            nodes.append(allowed)
    return nodes or [set()]


def node() -> str:
    """Equal for processes that can reach each other's daemons."""
    return f"{os.uname().nodename}:{runtime_directory().stat().st_ino}"


def available_memory(root: Path = Path("/")) -> int:
    """Bytes that this process can still take: the least that the machine and each enclosing cgroup have left."""
    room = [psutil.virtual_memory().available]
    groups = root / "proc/self/cgroup"
    for line in groups.read_text().splitlines() if groups.exists() else ():
        _, controller, path = line.split(":", 2)
        if controller not in _CGROUP_FILES:
            continue
        mount, limit, used, reclaimable = _CGROUP_FILES[controller]
        own = Path(path.lstrip("/"))
        for group in (root / "sys/fs/cgroup" / mount / level for level in (own, *own.parents)):
            with contextlib.suppress(OSError, ValueError):  # not mounted here, or the limit is "max"
                left = int((group / limit).read_text()) - int((group / used).read_text())
                figures = dict(row.split() for row in (group / "memory.stat").read_text().splitlines())
                room.append(max(0, left + int(figures.get(reclaimable, 0))))
    return min(room)


def runtime_directory() -> Path:
    """A short path for sockets that only this user can enter."""
    path = Path(f"/tmp/kvloom-{os.getuid()}")
    path.mkdir(mode=0o700, exist_ok=True)
    status = path.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid() or status.st_mode & 0o077:
        raise ValueError(f"{path} must be a directory that only this user can enter; remove it")
    return path
