"""How fast this machine moves bytes with no cache in the way: by memcpy, through files, and over TCP.

Each `time_*` method moves all of its bytes once, and returns the seconds that it took. A benchmark runs it in turn with
kvloom's own copy, so that both meet the same noise.
"""

import contextlib
import ctypes
import fcntl
import io
import math
import mmap
import os
import socket
import statistics
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np

from kvloom.cli.bench.harness import expect, timed

TCP_STREAM_COUNTS = (1, 2)
FILE_THREADS = 8  # each with one whole file in flight


def compare_with_limit(num_bytes: int, seconds: Sequence[float], limit_seconds: Sequence[float]) -> dict[str, float]:
    """Return the bandwidths of kvloom's best run and of the limit's best run, and their ratio.

    On a shared machine one lucky run moves that ratio, so the median ratio of the pairs of runs is returned too.
    """
    ratios = [limit / ours for limit, ours in zip(limit_seconds, seconds, strict=True)]
    return {
        "gb_per_s": num_bytes / min(seconds) / 1e9,
        "limit_gb_per_s": num_bytes / min(limit_seconds) / 1e9,
        "of_limit": min(limit_seconds) / min(seconds),
        "median_of_limit": statistics.median(ratios),
    }


class MemcpyLimit:
    """A copy from one buffer to another."""

    def __init__(self, num_bytes: int, num_threads: int) -> None:
        self._source = np.ones(num_bytes, np.uint8)
        self._target = np.ones_like(self._source)
        self._num_threads = num_threads

    def time_copy(self) -> float:
        """Copy with one large call on each thread, because only for those does the C library use streaming stores."""
        sources = np.array_split(self._source, self._num_threads)
        targets = np.array_split(self._target, self._num_threads)

        def copy_part(index: int) -> None:
            np.copyto(targets[index], sources[index])

        return _time_on_threads(copy_part, num_jobs=self._num_threads, num_threads=self._num_threads)


class FileLimit:
    """Direct reads and writes of whole files, with nothing checked. A file system without direct I/O uses its cache."""

    def __init__(self, *, num_files: int, file_bytes: int) -> None:
        file_bytes += -file_bytes % mmap.PAGESIZE
        memory = mmap.mmap(-1, num_files * file_bytes, mmap.MAP_PRIVATE)
        with contextlib.suppress(AttributeError, OSError):  # the arena has huge pages too
            memory.madvise(mmap.MADV_HUGEPAGE)
        self._buffers = np.frombuffer(memory, np.uint8).reshape(num_files, file_bytes)
        self._buffers[:] = 1

    def time_write(self, directory: Path) -> float:
        """Write new files in `directory`. They are removed afterwards."""
        paths = [directory / f"raw-{index}" for index in range(len(self._buffers))]

        def write_file(index: int) -> None:
            with _open_direct(paths[index], "wb") as file:
                expect("raw write", file.write(self._buffers[index].data), self._buffers[index].nbytes)

        seconds = _time_on_threads(write_file, num_jobs=len(paths), num_threads=FILE_THREADS)
        for path in paths:
            path.unlink()
        return seconds

    def time_read(self, paths: Sequence[Path]) -> float:
        """Read these files."""

        def read_file(index: int) -> None:
            with _open_direct(paths[index], "rb") as file:
                expect("raw read", file.readinto(self._buffers[index].data), paths[index].stat().st_size)

        return _time_on_threads(read_file, num_jobs=len(paths), num_threads=FILE_THREADS)


def bytes_in_page_cache(paths: Iterable[Path]) -> int:
    """Return how much of these files is in the page cache."""
    mincore = ctypes.CDLL(None, use_errno=True).mincore
    mincore.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_void_p)
    num_pages = 0
    for path in paths:
        mapped = np.memmap(path, np.uint8, mode="r")
        is_resident = np.zeros(math.ceil(mapped.size / mmap.PAGESIZE), np.uint8)
        if mincore(mapped.ctypes.data, mapped.size, is_resident.ctypes.data):
            raise OSError(ctypes.get_errno(), f"cannot tell how much of {path} is cached")
        num_pages += int(np.count_nonzero(is_resident & 1))
    return num_pages * mmap.PAGESIZE


class TcpLimit:
    """A transfer from one buffer to another, over TCP on loopback."""

    def __init__(self, num_bytes: int) -> None:
        self._source = np.ones(num_bytes, np.uint8)
        self._target = np.ones(num_bytes, np.uint8)

    def time_transfer(self) -> float:
        """Transfer the bytes with each number of streams. The fastest counts."""
        return min(self._time_streams(num_streams) for num_streams in TCP_STREAM_COUNTS)

    def _time_streams(self, num_streams: int) -> float:
        sources = np.array_split(self._source, num_streams)
        targets = np.array_split(self._target, num_streams)
        senders: list[socket.socket] = []
        receivers: list[socket.socket] = []
        with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(2 * num_streams) as pool:
            for _ in range(num_streams):
                senders.append(socket.create_connection(listener.getsockname()))
                receivers.append(listener.accept()[0])

            def transfer() -> None:
                jobs: list[Future[None]] = []
                for stream in range(num_streams):
                    jobs.append(pool.submit(senders[stream].sendall, sources[stream].data))
                    jobs.append(pool.submit(_receive_all, receivers[stream], targets[stream].data))
                for job in jobs:
                    job.result()

            seconds = timed(transfer)
        for connection in senders + receivers:
            connection.close()
        return seconds


def _open_direct(path: Path, mode: str) -> io.FileIO:
    file = io.FileIO(path, mode)
    with contextlib.suppress(AttributeError, OSError):
        fcntl.fcntl(file, fcntl.F_SETFL, os.O_DIRECT)
    return file


def _receive_all(connection: socket.socket, buffer: memoryview) -> None:
    while buffer:
        num_received = connection.recv_into(buffer)
        buffer = buffer[num_received:]


def _time_on_threads(run_job: Callable[[int], object], *, num_jobs: int, num_threads: int) -> float:
    with ThreadPoolExecutor(num_threads) as pool:
        return timed(lambda: list(pool.map(run_job, range(num_jobs))))
