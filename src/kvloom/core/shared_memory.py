"""The shared memory of the arena: the daemon creates it, and every client maps it from its file descriptor."""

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

HUGE_PAGE_BYTES = 2 << 20
_FALLBACK_FOLDER = "/dev/shm" if sys.platform == "linux" else tempfile.gettempdir()  # where a memfd is refused

# From Linux's headers.
_MFD_CLOEXEC = 1
_MFD_ALLOW_SEALING = 2
_F_ADD_SEALS = 1033
_F_SEAL_SHRINK = 2
_MAP_FIXED = 0x10
_MADV_DONTDUMP = 16
_MADV_POPULATE_WRITE = 23  # Linux 5.14
_MADV_COLLAPSE = 25  # Linux 6.1

# Python's own mmap cannot choose an address, and its madvise does not release the GIL.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long)
_libc.mmap.restype = ctypes.c_void_p


def create(size: int) -> int:
    """Return a file descriptor of `size` bytes of RAM. The memory has no name, so a crash leaves nothing behind."""
    fd = _create_memfd()
    if fd is None:
        return _create_in_fallback_folder(size)
    os.ftruncate(fd, size)
    fcntl.fcntl(fd, _F_ADD_SEALS, _F_SEAL_SHRINK)  # A file that shrank would crash every client.
    return fd


def max_arena_bytes() -> int:
    """Return the most bytes of shared memory that can be created, provided that there is enough RAM."""
    fd = _create_memfd()
    if fd is None:
        return _fallback_free_bytes()
    os.close(fd)
    return sys.maxsize


def _create_memfd() -> int | None:
    """Return an empty memfd, or None if the system gives none. Some builds of Python lack the call, so use libc's."""
    if not hasattr(_libc, "memfd_create"):
        return None
    fd: int = _libc.memfd_create(b"kvloom-arena", _MFD_CLOEXEC | _MFD_ALLOW_SEALING)
    return fd if fd >= 0 else None


def _create_in_fallback_folder(size: int) -> int:
    try:
        with tempfile.TemporaryFile(dir=_FALLBACK_FOLDER) as file:
            file.truncate(size)
            if sys.platform == "linux":
                # Reserve the space, or a full /dev/shm would crash whichever process first touches a page.
                os.posix_fallocate(file.fileno(), 0, size)
            return os.dup(file.fileno())
    except OSError as error:
        raise ValueError(
            f"this system refuses memfd_create, so 'memory' ({format_size(size)}) must fit in {_FALLBACK_FOLDER}, "
            f"which has {format_size(_fallback_free_bytes())} left ({error.strerror}); enlarge that, or lower 'memory'"
        ) from None


def _fallback_free_bytes() -> int:
    return shutil.disk_usage(_FALLBACK_FOLDER).free if os.path.isdir(_FALLBACK_FOLDER) else 0


def bytes_at(address: int, size: int) -> memoryview:
    """Return a view of the memory at an address. The caller must keep that memory mapped."""
    return memoryview((ctypes.c_char * size).from_address(address))


class SharedMemory:
    """This process's mapping of the arena, which background threads pre-fault.

    There is no `close`. The memory is unmapped when the last view of it is dropped, and so never during a copy.
    """

    def __init__(self, fd: int) -> None:
        self.size = os.fstat(fd).st_size
        self.view = _map_aligned(fd, self.size)
        self.address = _address_of(self.view)
        _libc.madvise(self.address, self.size, _MADV_DONTDUMP)  # It contains every tenant's KV.
        self.prefault_done = threading.Event()  # is set when pre-faulting has ended

        nodes = host.numa_nodes()
        self._prefault_offsets = [0] * len(nodes)  # for each NUMA node, how far it has pre-faulted its share
        for node, cpus in enumerate(nodes):
            threading.Thread(
                target=_prefault_share,
                args=(weakref.ref(self), self.size, node, len(nodes), cpus),
                name="kvloom-prefault",
                daemon=True,
            ).start()

    @property
    def prefaulted_bytes(self) -> int:
        """The length of the leading part of the arena that pre-faulting is done with."""
        return min(self._prefault_offsets)

    def _record_prefault_progress(self, node: int, offset: int) -> None:
        self._prefault_offsets[node] = offset
        if self.prefaulted_bytes == self.size:
            self.prefault_done.set()


def _map_aligned(fd: int, size: int) -> memoryview:
    """Map a file at an address that is aligned for huge pages. It stays mapped for as long as a view of it exists."""
    # Reserve a larger range, which Python will unmap, and map the file over the aligned part of that.
    reservation = memoryview(mmap.mmap(-1, size + HUGE_PAGE_BYTES, mmap.MAP_PRIVATE))
    padding = -_address_of(reservation) % HUGE_PAGE_BYTES
    view = reservation[padding : padding + size]
    address = _address_of(view)
    if _libc.mmap(address, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | _MAP_FIXED, fd, 0) != address:
        raise OSError(ctypes.get_errno(), "cannot map the arena")
    return view


def _address_of(view: memoryview) -> int:
    return np.frombuffer(view, np.uint8).ctypes.data


def _prefault_share(arena_ref: weakref.ref[SharedMemory], size: int, node: int, num_nodes: int, cpus: set[int]) -> None:
    """Fault in one NUMA node's share of the arena: the nodes take its huge pages in turn.

    Linux puts a page on the node whose CPU touches it first. Unlike `mbind`, that needs no privilege in a container.
    The reference is weak, so that the thread ends if the arena is dropped.
    """
    if num_nodes > 1:
        with contextlib.suppress(OSError):
            os.sched_setaffinity(0, cpus)  # for this thread alone
    if sys.platform == "linux":
        for offset in range(node * HUGE_PAGE_BYTES, size, num_nodes * HUGE_PAGE_BYTES):
            arena = arena_ref()
            if arena is None:
                return
            arena._record_prefault_progress(node, offset)
            if not _fault_in(arena.address + offset, min(HUGE_PAGE_BYTES, size - offset)):
                break
            del arena  # Otherwise this thread's own reference would keep the arena alive until the last page.
    arena = arena_ref()
    if arena is not None:
        arena._record_prefault_progress(node, size)


def _fault_in(address: int, length: int) -> bool:
    """Back a range with a huge page, or else with small ones. Return False if the kernel cannot pre-fault.

    A copy that is the first to touch a page is several times slower than a later one, and small pages are slower than
    huge ones.
    """
    if _libc.madvise(address, 1, _MADV_POPULATE_WRITE) != 0:  # A collapse needs one page to start from.
        return False
    _libc.madvise(address, length, _MADV_COLLAPSE)
    _libc.madvise(address, length, _MADV_POPULATE_WRITE)
    return True
