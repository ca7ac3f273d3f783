"""Page-locks the arena in the background, so that a GPU reaches it by DMA. Until then, copies are only slower.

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

PIECE_BYTES = 64 << 20  # the process's other CUDA calls wait while one piece is locked
POLL_SECONDS = 0.005  # between looks at how far the arena has been faulted in
PAGE_TABLE_SHARE = 8 / 4096  # GPU memory that a locked byte takes: 8 bytes for each small page
MIN_FREE_BYTES = 256 << 20  # of the GPU's memory. With less, locking waits, as the engine needs it more.
ROOM_POLL_SECONDS = 1.0
_PORTABLE = 1  # locked for every GPU of the process

_locks: weakref.WeakKeyDictionary[SharedMemory, "PageLock"] = weakref.WeakKeyDictionary()
_starting = threading.Lock()
# Held during each CUDA call here, and for good at exit: a daemon thread that returns from one then aborts the process.
_calling = threading.Lock()
atexit.register(_calling.acquire, timeout=5)


class LockedRange(NamedTuple):
    """The arena starts at `start`, and is page-locked up to `end`. No DMA may span two of its pieces."""

    start: int
    end: int
    piece_bytes: int  # a power of two


def page_lock(arena: SharedMemory, device: torch.device) -> "PageLock":
    """Start to page-lock the arena, unless that has begun. It returns at once."""
    with _starting:
        if arena not in _locks:
            _locks[arena] = PageLock(arena, device)
        return _locks[arena]


class PageLock:
    """One thread locks the arena from its start on, and unlocks it when the arena is dropped.

    That thread runs no kernel. CUDA keeps a failed call's error for its thread, and raises it at the next kernel there.
    """

    def __init__(self, arena: SharedMemory, device: torch.device) -> None:
        self.locked_bytes = 0
        self._arena = weakref.ref(arena)
        self._view = arena.view  # keeps it mapped
        self._address = arena.address
        self._piece_bytes = PIECE_BYTES
        self._device = device
        self._runtime = RUNTIMES[device.type]
        self._dropped = threading.Event()
        weakref.finalize(arena, self._dropped.set).atexit = False
        threading.Thread(target=self._run, name="kvloom-page-lock", daemon=True).start()

    @property
    def locked(self) -> LockedRange:
        return LockedRange(self._address, self._address + self.locked_bytes, self._piece_bytes)

    def _run(self) -> None:
        with contextlib.suppress(Exception):  # a copy reports a missing driver
            open_driver(self._device).ignore_graph_captures()
        try:
            self._lock_all()
        except RuntimeError as error:
            done = format_size(self.locked_bytes)
            whole = format_size(len(self._view))
            log.warning("%s after page-locking %s of %s; copies of the rest will be slower", error, done, whole)
        self._dropped.wait()
        for offset in range(0, self.locked_bytes, self._piece_bytes):
            self._call("cudaHostUnregister", self._address + offset)

    def _lock_all(self) -> None:
        warned = False
        while self.locked_bytes < len(self._view) and not self._dropped.is_set():
            size = min(self._piece_bytes, len(self._view) - self.locked_bytes)
            if not self._is_faulted_in(self.locked_bytes + size):
                # Locking would fault it in on this NUMA node, as small pages.
                self._dropped.wait(POLL_SECONDS)
            elif not self._gpu_has_room():
                if not warned:
                    log.warning("the GPU has no memory left for page tables; copies will be slower until it has")
                warned = True
                self._dropped.wait(ROOM_POLL_SECONDS)
            elif error := self._call("cudaHostRegister", self._address + self.locked_bytes, size, _PORTABLE):
                raise RuntimeError(f"CUDA error {error}")
            else:
                self.locked_bytes += size

    def _gpu_has_room(self) -> bool:
        with _calling, self._runtime.device(self._device):
            return bool(self._runtime.mem_get_info(self._device)[0] >= MIN_FREE_BYTES)

    def _is_faulted_in(self, end: int) -> bool:
        arena = self._arena()
        return arena is not None and arena.faulted_bytes >= end

    def _call(self, name: str, *arguments: int) -> int:
        """Make a call of CUDA's runtime, and then leave the driver to the engine for as long as that took."""
        started = time.monotonic()
        with _calling, self._runtime.device(self._device):
            error = int(getattr(self._runtime.cudart(), name)(*arguments))
        time.sleep(time.monotonic() - started)
        return error
