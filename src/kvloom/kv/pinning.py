"""The arena as memory that a GPU can reach by DMA.

Invariant: a piece is unpinned before it is unmapped. Otherwise the driver would take a later mapping at that address
for the old pages.
"""

import logging
import weakref
from collections.abc import Iterator

import torch

from kvloom.kv.streams import RUNTIMES
from kvloom.shared_memory import SharedMemory
from kvloom.values import format_size
from kvloom.workers import Workers

log = logging.getLogger("kvloom")

PIECE = 256 << 20  # other CUDA calls wait while one is pinned
_PORTABLE = 1  # pinned for every GPU of the process

# CUDA keeps a failed call's error for its thread, and raises it at that thread's next kernel. This one runs none.
_thread = Workers("pin", 1)
_arenas: weakref.WeakKeyDictionary[SharedMemory, "Pinned"] = weakref.WeakKeyDictionary()


def pinned(arena: SharedMemory, device: torch.device) -> "Pinned":
    return _arenas.get(arena) or _arenas.setdefault(arena, Pinned(arena, device))


class Pinned:
    """Each piece is pinned when it is first used."""

    def __init__(self, arena: SharedMemory, device: torch.device) -> None:
        self._bytes = torch.frombuffer(arena.view, dtype=torch.uint8)  # keeps it mapped
        self._device, self._runtime = device, RUNTIMES[device.type]
        self._pieces: set[int] = set()
        self._refused = False
        weakref.finalize(arena, _thread.submit, self._unpin).atexit = False

    def runs(self, address: int, size: int) -> Iterator[torch.Tensor]:
        """The bytes at `address`, cut where pieces meet: one DMA cannot span two."""
        start = address - self._bytes.data_ptr()
        end = start + size
        for piece in range(start - start % PIECE, end, PIECE):
            if piece not in self._pieces and not self._refused:
                _thread.submit(self._pin, piece).result()
            yield self._bytes[max(start, piece) : min(end, piece + PIECE)]

    def _pin(self, piece: int) -> None:
        if piece in self._pieces or self._refused:
            return
        memory = self._bytes[piece : piece + PIECE]
        with self._runtime.device(self._device):
            error = int(self._runtime.cudart().cudaHostRegister(memory.data_ptr(), len(memory), _PORTABLE))
        if not error:
            self._pieces.add(piece)
            return
        self._refused = True
        done, whole = format_size(len(self._pieces) * PIECE), format_size(len(self._bytes))
        log.warning("CUDA error %d after pinning %s of %s; copies of the rest will be slower", error, done, whole)

    def _unpin(self) -> None:
        with self._runtime.device(self._device):
            for piece in self._pieces:
                self._runtime.cudart().cudaHostUnregister(self._bytes.data_ptr() + piece)
