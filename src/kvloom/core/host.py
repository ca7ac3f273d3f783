"""What this machine or container offers the process: cores, NUMA nodes, memory, and a directory for sockets.

The limits of cgroup v1 and v2 count. A `root` argument is the folder under which /proc and /sys are read.
"""

import contextlib
import ctypes
import math
import os
import stat
from collections.abc import Iterator
from pathlib import Path

import psutil

MAX_SOCKET_PATH_BYTES = 103  # bytes: the shortest sun_path among Unix systems, less its NUL
_MAX_SOCKET_NAME_BYTES = 29  # of the sockets that kvloom makes in the runtime directory
MEMORY_SHARE_OF_ALL_ENGINES = 0.4  # of the available memory, for the engines on all of a machine's GPUs together
MEMORY_SHARE_WITHOUT_GPU = 1 / 8  # for each engine
_M_ARENA_MAX = -8  # glibc's option for the most heaps
_GPU_VENDORS = ("0x10de", "0x1002")  # NVIDIA's and AMD's PCI ids
_GPU_CLASSES = ("0x03", "0x12")  # the starts of PCI classes: display controllers and accelerators


class ResourceUnavailable(ValueError):
    """The settings cannot be met now, but may be in a moment: a port is in use, or memory is short.

    A command exits with status 1 for it, so that a supervisor starts it again, and with 2 for any other ValueError.
    """


# CPUs.


def available_cores(root: Path = Path("/")) -> int:
    """Return how many threads can run at once: the CPUs that this process may use, or its cgroup's quota if less."""
    num_cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for cgroup in _cgroups(root, "cpu"):
        v2_quota = _read_numbers(cgroup / "cpu.max")
        v1_quota = _read_numbers(cgroup / "cpu.cfs_quota_us") + _read_numbers(cgroup / "cpu.cfs_period_us")
        match v2_quota or v1_quota:
            case [quota, period] if quota and period:
                num_cpus = min(num_cpus, math.ceil(quota / period))
    return num_cpus


def numa_nodes(root: Path = Path("/")) -> list[set[int]]:
    """Return the CPUs that this process may use on each NUMA node that has any. Without NUMA, return one empty set."""
    nodes = []
    for folder in sorted(root.glob("sys/devices/system/node/node[0-9]*")):
        cpus = {int(link.name.removeprefix("cpu")) for link in folder.glob("cpu[0-9]*")}
        allowed_cpus = cpus & os.sched_getaffinity(0)
        if allowed_cpus:
            nodes.append(allowed_cpus)
    return nodes or [set()]


# Memory.


def available_memory(root: Path = Path("/")) -> int:
    """Return the bytes that this process can still take: the least that the machine and each cgroup have left."""
    available = psutil.virtual_memory().available
    for cgroup in _cgroups(root, "memory"):
        left = _cgroup_memory_left(cgroup)
        if left is not None:
            available = min(available, left)
    return available


def memory_share(num_gpus: float, root: Path = Path("/")) -> int:
    """Return the bytes that an engine on so many GPUs may take, such that the engines on the other GPUs can too.

    Engines that start together all see the same free memory, and in containers they cannot see each other. So each
    takes its GPUs' share of the machine, and of its container.
    """
    num_visible = len(list(root.glob("dev/nvidia[0-9]*"))) or len(list(root.glob("dev/dri/renderD*")))
    num_installed = sum(map(_is_gpu, root.glob("sys/bus/pci/devices/*"))) or num_visible
    if not num_gpus or not num_installed:
        return int(MEMORY_SHARE_WITHOUT_GPU * available_memory(root))
    of_machine = psutil.virtual_memory().available * min(num_gpus / num_installed, 1)
    of_container = available_memory(root) * min(num_gpus / (num_visible or num_installed), 1)
    return int(MEMORY_SHARE_OF_ALL_ENGINES * min(of_machine, of_container))


def _is_gpu(pci_device: Path) -> bool:
    is_of_gpu_vendor = _read_or_empty(pci_device / "vendor").startswith(_GPU_VENDORS)
    return is_of_gpu_vendor and _read_or_empty(pci_device / "class").startswith(_GPU_CLASSES)


def use_one_heap() -> None:
    """Have new threads share glibc's main heap, as `release_free_memory` cannot shrink any other from its end."""
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    if mallopt is not None:
        mallopt(_M_ARENA_MAX, 1)


def release_free_memory() -> None:
    """Give freed heap memory back to the system."""
    malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
    if malloc_trim is not None:
        malloc_trim(0)


def keep_memory_out_of_core_dumps() -> None:
    """Have Linux dump none of this process's memory. The heaps of the daemon and the copy process contain KV."""
    with contextlib.suppress(OSError):  # This is another system, or a sandbox.
        Path("/proc/self/coredump_filter").write_text("0")


def _cgroup_memory_left(cgroup: Path) -> int | None:
    """Return the bytes that a cgroup can still take, or None if it has no limit."""
    stats = _read_memory_stats(cgroup)
    limits = [
        *_read_numbers(cgroup / "memory.max"),
        # Past this one, the kernel throttles a cgroup until it has shrunk, and the arena cannot shrink.
        *_read_numbers(cgroup / "memory.high"),
        *_read_numbers(cgroup / "memory.limit_in_bytes"),
    ]
    if "hierarchical_memory_limit" in stats:  # In v1, this is the limit of parents that a container cannot see.
        limits.append(stats["hierarchical_memory_limit"])
    usage = _read_numbers(cgroup / "memory.current") or _read_numbers(cgroup / "memory.usage_in_bytes")
    if not limits or not usage:
        return None
    unreclaimable_bytes = max(0, usage[0] - _reclaimable_bytes(stats))
    return max(0, min(limits) - unreclaimable_bytes)


def _read_memory_stats(cgroup: Path) -> dict[str, int]:
    rows = (line.split() for line in _read_or_empty(cgroup / "memory.stat").splitlines())
    return {name: int(value) for name, value in rows}


def _reclaimable_bytes(stats: dict[str, int]) -> int:
    """Return the bytes that the kernel can free at once: clean page cache, active or not, and caches of file names.

    Shared memory and tmpfs count as "file" or "cache" in `memory.stat`, but are on neither of the two lists read here.
    """

    def total(*names: str) -> int:
        # In v1, only the figure that starts with "total_" includes the child cgroups.
        return sum(stats.get(f"total_{name}", stats.get(name, 0)) for name in names)

    page_cache = total("active_file", "inactive_file")
    unwritten = total("file_dirty", "file_writeback", "dirty", "writeback")
    return max(0, page_cache - unwritten) + total("slab_reclaimable")


# The directory for sockets.


def runtime_directory() -> Path:
    """Make and return a directory for sockets that only this user can enter: the first candidate that is writable."""
    candidates = _candidate_directories()
    for path in candidates:
        try:
            path.mkdir(mode=0o700, exist_ok=True)
        except OSError:
            continue
        if path.lstat().st_uid != os.getuid():  # Another user made it first, which must not stop an engine.
            continue
        if not _is_private_directory(path):
            raise ValueError(f"{path} must be a directory that only this user can enter; remove it")
        if os.access(path, os.W_OK):
            return path
    tried = ", ".join(str(path.parent) for path in candidates)
    raise ValueError(f"cannot make a socket under {tried}; set TMPDIR to a writable directory with a short path")


def runtime_directories() -> list[Path]:
    """Return each directory in which a daemon of this user may have put its socket. None is created."""
    return [path for path in _candidate_directories() if _is_private_directory(path)]


def node_id() -> str:
    """Return an id that is equal for processes that can reach each other's daemons."""
    try:
        shared_path = runtime_directory()
    except ValueError:
        # A client with an `address` needs no such directory, and the same mounts lead to the same socket.
        shared_path = Path("/proc/self/ns/mnt")
    return f"{os.uname().nodename}:{shared_path.stat().st_ino}"


def _candidate_directories() -> list[Path]:
    """Return the possible runtime directories whose sockets' paths would be short enough, in order of preference."""
    # /tmp comes first, so that processes agree on the directory whatever their variables.
    parents = ["/tmp", os.environ.get("TMPDIR", ""), os.environ.get("XDG_RUNTIME_DIR", ""), "/dev/shm"]
    paths = dict.fromkeys(Path(parent, f"kvloom-{os.getuid()}") for parent in parents if os.path.isabs(parent))
    max_directory_bytes = MAX_SOCKET_PATH_BYTES - len("/") - _MAX_SOCKET_NAME_BYTES
    return [path for path in paths if len(bytes(path)) <= max_directory_bytes]


def _is_private_directory(path: Path) -> bool:
    """Return whether `path` is a directory, and no link to one, that only this user can access."""
    try:
        status = path.lstat()
    except OSError:
        return False
    is_open_to_others = status.st_mode & (stat.S_IRWXG | stat.S_IRWXO)
    return stat.S_ISDIR(status.st_mode) and status.st_uid == os.getuid() and not is_open_to_others


# Reading cgroups.


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """Yield the folder of this process's cgroup and of each of its ancestors. Some of them may not exist."""
    for line in _read_or_empty(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:  # v2 has one hierarchy for all controllers.
            mount = root / "sys/fs/cgroup"
        elif controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / controller
        else:
            continue
        own_cgroup = Path(path.lstrip("/"))
        for cgroup in (own_cgroup, *own_cgroup.parents):
            yield mount / cgroup


def _read_numbers(file: Path) -> list[int]:
    """Return the numbers in a cgroup's file. "max" and -1, which mean no limit, are left out."""
    return [int(word) for word in _read_or_empty(file).split() if word.isdecimal()]


def _read_or_empty(file: Path) -> str:
    try:
        return file.read_text()
    except OSError:
        return ""
