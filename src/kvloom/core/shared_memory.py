"""The memory behind the arena, which the daemon creates and every client maps."""

import contextlib
import ctypes
import fcntl
import mmap
import os
import shutil
import sys
import tempfile
import threading
import weakref

import numpy as np

from kvloom.core import host
from kvloom.core.parsing import format_size

HUGE_PAGE = 2 << 20
_FOLDER = "/dev/shm" if sys.platform == "linux" else tempfile.gettempdir()  # for an arena that is no memfd
_MFD_CLOEXEC = 1
_MFD_ALLOW_SEALING = 2
_F_ADD_SEALS = 1033
_F_SEAL_SHRINK = 2
_MAP_FIXED = 0x10
_MADV_DONTDUMP = 16
_MADV_POPULATE_WRITE = 23  # Linux 5.14
_MADV_COLLAPSE = 25  # Linux 6.1

# Python's own mmap cannot choose an address, and its madvise holds the GIL.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long)
_libc.mmap.restype = ctypes.c_void_p


def create(size: int) -> int:
    """Return a descriptor of `size` bytes of RAM with no name, so that a crash leaves nothing behind."""
    if (fd := _memfd()) is not None:
        os.ftruncate(fd, size)
        fcntl.fcntl(fd, _F_ADD_SEALS, _F_SEAL_SHRINK)  # a shrunken file would crash every client
        return fd
    try:
        with tempfile.TemporaryFile(dir=_FOLDER) as file:
            file.truncate(size)
            if sys.platform == "linux":  # or a full /dev/shm would crash whoever first touches a page
                os.posix_fallocate(file.fileno(), 0, size)
            return os.dup(file.fileno())
    except OSError as error:
        raise ValueError(
            f"this system refuses memfd_create, so 'memory' ({format_size(size)}) must fit in {_FOLDER}, which has "
            f"{format_size(_room_in_folder())} left ({error.strerror}); enlarge that, or lower 'memory'"
        ) from None


def largest_arena() -> int:
    """Return the most bytes that `create` can give, if there is the RAM."""
    if (fd := _memfd()) is None:
        return _room_in_folder()
    os.close(fd)
    return sys.maxsize


def _memfd() -> int | None:
    """Return an empty memfd, or None if there is none. Some builds of Python lack the call, so libc's is used."""
    if not hasattr(_libc, "memfd_create"):
        return None
    fd: int = _libc.memfd_create(b"kvloom-arena", _MFD_CLOEXEC | _MFD_ALLOW_SEALING)
    return fd if fd >= 0 else None


def _room_in_folder() -> int:
    return shutil.disk_usage(_FOLDER).free if os.path.isdir(_FOLDER) else 0


def bytes_at(address: int, size: int) -> memoryview:
    """A view of memory that the caller keeps mapped."""
    return memoryview((ctypes.c_char * size).from_address(address))


class SharedMemory:
    """A mapping, pre-faulted in the background. It is unmapped with its last reference, never under a copy."""

    def __init__(self, fd: int) -> None:
        self.size = os.fstat(fd).st_size
        # Huge pages need an aligned address, so the file is mapped over part of a larger range.
        room = memoryview(mmap.mmap(-1, self.size + HUGE_PAGE, mmap.MAP_PRIVATE))
        start = -np.frombuffer(room, np.uint8).ctypes.data % HUGE_PAGE
        self.view = room[start : start + self.size]
        self.address: int = np.frombuffer(self.view, np.uint8).ctypes.data
        access = mmap.PROT_READ | mmap.PROT_WRITE
        if _libc.mmap(self.address, self.size, access, mmap.MAP_SHARED | _MAP_FIXED, fd, 0) != self.address:
            raise OSError(ctypes.get_errno(), "cannot map the arena")
        _libc.madvise(self.address, self.size, _MADV_DONTDUMP)  # it holds every tenant's KV
        self.warm = threading.Event()
        nodes = host.numa_nodes()
        self._faulted = [0] * len(nodes)  # for each node, the offset up to which it has done its share
        for number, cpus in enumerate(nodes):
            arguments = weakref.ref(self), number, len(nodes), cpus, self.size
            threading.Thread(target=_prefault, args=arguments, name="kvloom-prefault", daemon=True).start()

    @property
    def faulted_bytes(self) -> int:
        """The length of the leading part that pre-faulting is done with."""
        return min(self._faulted)

    def _note_faulted(self, node: int, offset: int) -> None:
        self._faulted[node] = offset
        if self.faulted_bytes == self.size:
            self.warm.set()


def _prefault(reference: "weakref.ref[SharedMemory]", node: int, nodes: int, cpus: set[int], size: int) -> None:
    """Fault in one NUMA node's share of the arena: the nodes take its huge pages in turn.

    Linux puts a page on the node whose CPU touches it first. Unlike `mbind`, that needs no privilege in a container.
    """
    if nodes > 1:
        with contextlib.suppress(OSError):
            os.sched_setaffinity(0, cpus)  # this thread's alone
    for start in range(node * HUGE_PAGE, size if sys.platform == "linux" else 0, nodes * HUGE_PAGE):
        if (memory := reference()) is None:
            return
        memory._note_faulted(node, start)
        if not _fault_in(memory.address + start, min(HUGE_PAGE, size - start)):
            break
    if (memory := reference()) is not None:
        memory._note_faulted(node, size)


def _fault_in(address: int, length: int) -> bool:
    """Back the range with a huge page, or else with small ones. Returns False if the kernel cannot pre-fault.

    A first touch copies several times slower than a later one, and small pages slower than huge ones.
    """
    if _libc.madvise(address, 1, _MADV_POPULATE_WRITE):  # a collapse needs one page to start from
        return False
    _libc.madvise(address, length, _MADV_COLLAPSE)
    _libc.madvise(address, length, _MADV_POPULATE_WRITE)
    return True
