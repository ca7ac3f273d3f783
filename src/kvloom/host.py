"""What this machine offers: cores, memory within a container's limit, and shared memory."""

import contextlib
import ctypes
import fcntl
import mmap
import os
import stat
import sys
import tempfile
import threading
import weakref
from pathlib import Path

import numpy as np
import psutil

_CGROUP_FILES = {  # by controller: the folder, then the limit, the use, and the use that the kernel can reclaim
    "": ("", "memory.max", "memory.current", "inactive_file"),
    "memory": ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}
_MADV_POPULATE_WRITE = 23  # Linux 5.14
_PREFAULT_STEP = 4 << 20  # small, since each call keeps other threads from mapping memory


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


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


def create_shared_memory(size: int) -> int:
    """A descriptor of `size` bytes with no name, so a crash leaves nothing behind."""
    if hasattr(os, "memfd_create"):
        fd = os.memfd_create("kvloom-arena", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
        os.ftruncate(fd, size)
        fcntl.fcntl(fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)  # a shrunken file would crash every client
        return fd
    with tempfile.TemporaryFile() as file:
        file.truncate(size)
        return os.dup(file.fileno())


class SharedMemory:
    """A mapping, pre-faulted in the background. It is unmapped with its last reference, never under a copy."""

    def __init__(self, fd: int) -> None:
        self.view = memoryview(mmap.mmap(fd, 0))
        self.size = len(self.view)
        self.address: int = np.frombuffer(self.view, np.uint8).ctypes.data
        self.warm = threading.Event()
        arguments = (weakref.ref(self), self.size, self.warm)
        threading.Thread(target=_prefault, args=arguments, name="kvloom-prefault", daemon=True).start()


def _prefault(reference: "weakref.ref[SharedMemory]", size: int, warm: threading.Event) -> None:
    # A first touch copies several times slower than a later one. mmap.madvise would hold the GIL.
    madvise = ctypes.CDLL(None).madvise
    madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    for start in range(0, size if sys.platform == "linux" else 0, _PREFAULT_STEP):
        memory = reference()
        length = min(_PREFAULT_STEP, size - start)
        if memory is None or madvise(memory.address + start, length, _MADV_POPULATE_WRITE):
            break
    warm.set()
