"""Reads and writes files past the page cache, so that KV is not kept twice in RAM.

Direct I/O needs the address, the offset and the length all to be multiples of a block. Bytes that are so aligned move
straight between the device and the arena. The others pass through a small buffer of the thread's own.
"""

import contextlib
import errno
import fcntl
import mmap
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Self

import numpy as np

from kvloom.core.record import BadRecord
from kvloom.store.allocator import PAGE_BYTES

BUFFER_BYTES = 1 << 20
PIECE_BYTES = 8 << 20  # of one read or write; smaller ones leave the device idle more often
_O_DIRECT: int = getattr(os, "O_DIRECT", 0)  # only Linux has it
_thread = threading.local()


class DirectFile:
    """Direct I/O on an open file. Where that is refused, it uses the page cache, and has that emptied afterwards."""

    def __init__(self, fd: int) -> None:
        self._fd = fd
        self._position = 0
        self._is_direct = False
        with contextlib.suppress(OSError):
            fcntl.fcntl(fd, fcntl.F_SETFL, _O_DIRECT)
            self._is_direct = bool(_O_DIRECT)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if not self._is_direct and hasattr(os, "posix_fadvise"):
            with contextlib.suppress(OSError):  # pages that are still to be written stay
                os.posix_fadvise(self._fd, 0, 0, os.POSIX_FADV_DONTNEED)

    def read_first_block(self) -> bytes:
        """Return the first `PAGE_BYTES`, or all of a shorter file."""
        block = _buffer()[:PAGE_BYTES]
        return bytes(block[: self._transfer(os.readv, block, 0)])

    def read_bytes(self, offset: int, count: int) -> bytes:
        """Return `count` bytes from any offset."""
        return b"".join(self.read_into([memoryview(bytearray(count))], offset))

    def read_into(self, views: Sequence[memoryview], offset: int) -> Iterator[memoryview]:
        """Fill `views` from any offset, and yield each piece once it is filled. Raise BadRecord at the file's end."""
        for view in views:
            while view:
                skipped = offset % PAGE_BYTES
                if piece := (None if skipped else _aligned_piece(view)):
                    self._read_at_least(piece, offset, len(piece))
                else:
                    piece = view[: BUFFER_BYTES - skipped]
                    end = skipped + len(piece)
                    self._read_at_least(_buffer()[: end + -end % PAGE_BYTES], offset - skipped, end)
                    _copy(piece, _buffer()[skipped:end])
                yield piece
                offset += len(piece)
                view = view[len(piece) :]

    def write_blocks(self, views: Iterable[memoryview], offset: int, on_progress: Callable[[], object]) -> bytes:
        """Write `views` from an aligned offset. Return the bytes after the last whole block, which it leaves out."""
        buffer = _buffer()
        num_buffered = 0
        for view in views:
            while view:
                if piece := (None if num_buffered else _aligned_piece(view)):
                    offset = self._write_all(piece, offset)
                else:
                    piece = view[: BUFFER_BYTES - num_buffered]
                    _copy(buffer[num_buffered : num_buffered + len(piece)], piece)
                    num_buffered += len(piece)
                    if num_buffered == BUFFER_BYTES:
                        offset = self._write_all(buffer, offset)
                        num_buffered = 0
                view = view[len(piece) :]
                on_progress()
        whole_blocks = num_buffered - num_buffered % PAGE_BYTES
        self._write_all(buffer[:whole_blocks], offset)
        return bytes(buffer[whole_blocks:num_buffered])

    def write_end(self, data: bytes, offset: int) -> None:
        """Write the file's last, partial block. That takes the page cache, so it must be the last write."""
        if data:
            self._use_page_cache()
            self._write_all(memoryview(data), offset)

    def _read_at_least(self, into: memoryview, offset: int, needed: int) -> None:
        count = 0
        while count < needed:
            received = self._transfer(os.readv, into[count:], offset + count)
            if not received:
                raise BadRecord("it ends early")
            count += received

    def _write_all(self, data: memoryview, offset: int) -> int:
        """Write all of `data`, and return the offset after it."""
        while data:
            count = self._transfer(os.writev, data, offset)
            data = data[count:]
            offset += count
        return offset

    def _transfer(self, call: Callable[[int, list[memoryview]], int], view: memoryview, offset: int) -> int:
        """Make one read or write, and return its count of bytes."""
        if offset != self._position:
            os.lseek(self._fd, offset, os.SEEK_SET)
        try:
            count = call(self._fd, [view])
        except OSError as error:
            if error.errno != errno.EINVAL or not self._is_direct:
                raise
            self._use_page_cache()  # the file system has larger blocks, or only pretends to have direct I/O
            count = call(self._fd, [view])
        self._position = offset + count
        return count

    def _use_page_cache(self) -> None:
        if self._is_direct:
            fcntl.fcntl(self._fd, fcntl.F_SETFL, 0)
            self._is_direct = False


def _aligned_piece(view: memoryview) -> memoryview | None:
    """Return the whole blocks at the start of a view, up to `PIECE_BYTES`, or None if direct I/O cannot reach any."""
    if len(view) < PAGE_BYTES or np.frombuffer(view, np.uint8).ctypes.data % PAGE_BYTES:
        return None
    return view[: min(len(view) - len(view) % PAGE_BYTES, PIECE_BYTES)]


def _buffer() -> memoryview:
    """Return this thread's aligned buffer."""
    buffer: memoryview | None = getattr(_thread, "buffer", None)
    if buffer is None:
        buffer = memoryview(mmap.mmap(-1, BUFFER_BYTES, mmap.MAP_PRIVATE))
        _thread.buffer = buffer
    return buffer


def _copy(target: memoryview, source: memoryview) -> None:
    """Copy bytes without holding the GIL."""
    np.copyto(np.frombuffer(target, np.uint8), np.frombuffer(source, np.uint8))
