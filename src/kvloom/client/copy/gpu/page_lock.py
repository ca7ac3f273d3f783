"""Page-locks the arena in the background, a piece at a time, so that a GPU can reach it by DMA.

Copies work before that is done, and are only slower.

Invariant: a piece is unlocked before it is unmapped. Otherwise the driver would take a later mapping at that address
for the old pages.
"""

import atexit
import contextlib
import logging
import threading
import time
import weakref
from typing import NamedTuple

import torch

from kvloom.client.copy.gpu.driver import open_driver
from kvloom.client.copy.streams import RUNTIMES
from kvloom.core.parsing import format_size
from kvloom.core.shared_memory import SharedMemory

log = logging.getLogger("kvloom")

PIECE_BYTES = 64 << 20  # the process's other CUDA calls wait while one piece is being page-locked
PAGE_TABLE_FRACTION = 8 / 4096  # the GPU memory that a page-locked byte takes: 8 bytes for each small page
MIN_FREE_GPU_BYTES = 256 << 20  # with less, page-locking waits, as the engine needs that memory more
PREFAULT_POLL_SECONDS = 0.005
FREE_MEMORY_POLL_SECONDS = 1.0
EXIT_WAIT_SECONDS = 5
_HOST_REGISTER_PORTABLE = 1  # CUDA's flag that page-locks for every GPU of the process

_page_locks: weakref.WeakKeyDictionary[SharedMemory, "PageLock"] = weakref.WeakKeyDictionary()
_page_locks_mutex = threading.Lock()

# Every CUDA call here is made under this mutex. It is taken for good at exit, because a daemon thread that returns from
# a CUDA call while the interpreter shuts down aborts the process.
_cuda_call_mutex = threading.Lock()
atexit.register(_cuda_call_mutex.acquire, timeout=EXIT_WAIT_SECONDS)


class LockedRange(NamedTuple):
    """The addresses of the arena that are page-locked. No DMA may span two of the arena's pieces."""

    start: int  # the arena's address
    end: int
    piece_bytes: int  # a power of two


def start_page_lock(arena: SharedMemory, device: torch.device) -> "PageLock":
    """Return the arena's `PageLock` without waiting for it. The first call for an arena starts it."""
    with _page_locks_mutex:
        if arena not in _page_locks:
            _page_locks[arena] = PageLock(arena, device)
        return _page_locks[arena]


class PageLock:
    """A thread that page-locks an arena from its start on, and unlocks it when the arena is dropped.

    That thread launches no kernel. CUDA keeps a failed call's error for its thread, and raises it at the next launch
    there.
    """

    def __init__(self, arena: SharedMemory, device: torch.device) -> None:
        self.locked_bytes = 0
        self._arena = weakref.ref(arena)
        self._mapping = arena.view  # the reference keeps the memory mapped until it has been unlocked
        self._address = arena.address
        self._piece_bytes = PIECE_BYTES
        self._device = device
        self._runtime = RUNTIMES[device.type]
        self._arena_dropped = threading.Event()
        weakref.finalize(arena, self._arena_dropped.set).atexit = False
        threading.Thread(target=self._run, name="kvloom-page-lock", daemon=True).start()

    @property
    def locked_range(self) -> LockedRange:
        """What has been page-locked so far."""
        return LockedRange(self._address, self._address + self.locked_bytes, self._piece_bytes)

    def _run(self) -> None:
        with contextlib.suppress(Exception):  # if the driver is missing, the first copy reports that
            open_driver(self._device).ignore_graph_captures()
        try:
            self._lock_pieces()
        except RuntimeError as error:
            locked = format_size(self.locked_bytes)
            total = format_size(len(self._mapping))
            log.warning("%s after page-locking %s of %s; copies of the rest will be slower", error, locked, total)

        self._arena_dropped.wait()
        for offset in range(0, self.locked_bytes, self._piece_bytes):
            self._call_cuda("cudaHostUnregister", self._address + offset)

    def _lock_pieces(self) -> None:
        """Page-lock one piece after the other, until all are done or the arena is dropped."""
        arena_bytes = len(self._mapping)
        has_warned = False
        while self.locked_bytes < arena_bytes and not self._arena_dropped.is_set():
            size = min(self._piece_bytes, arena_bytes - self.locked_bytes)
            if not self._is_prefaulted(self.locked_bytes + size):
                # Page-locking it now would fault it in on this thread's NUMA node, and as small pages.
                self._arena_dropped.wait(PREFAULT_POLL_SECONDS)
                continue
            if not self._gpu_has_free_memory():
                if not has_warned:
                    log.warning("the GPU has no memory left for page tables; copies will be slower until it has")
                    has_warned = True
                self._arena_dropped.wait(FREE_MEMORY_POLL_SECONDS)
                continue
            address = self._address + self.locked_bytes
            if error := self._call_cuda("cudaHostRegister", address, size, _HOST_REGISTER_PORTABLE):
                raise RuntimeError(f"CUDA error {error}")
            self.locked_bytes += size

    def _is_prefaulted(self, num_bytes: int) -> bool:
        """Return whether the first `num_bytes` of the arena have been faulted in."""
        arena = self._arena()
        return arena is not None and arena.prefaulted_bytes >= num_bytes

    def _gpu_has_free_memory(self) -> bool:
        with _cuda_call_mutex, self._runtime.device(self._device):
            free_bytes, _ = self._runtime.mem_get_info(self._device)
        return free_bytes >= MIN_FREE_GPU_BYTES

    def _call_cuda(self, name: str, *arguments: int) -> int:
        """Call a function of CUDA's runtime, and return its error code.

        It then sleeps for as long as the call took, which leaves the driver to the engine for half of the time.
        """
        started = time.monotonic()
        with _cuda_call_mutex, self._runtime.device(self._device):
            function = getattr(self._runtime.cudart(), name)
            error = int(function(*arguments))
        time.sleep(time.monotonic() - started)
        return error
