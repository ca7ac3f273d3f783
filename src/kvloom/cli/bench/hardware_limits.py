"""How fast this machine moves bytes with no cache in the way: by memcpy, through files, and over TCP.

Each `time_*` method moves all of its bytes once, and returns the seconds that it took. A benchmark runs it in turn with
kvloom's own copy, so that both meet the same noise.
"""

import mmap
import socket
import statistics
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np

from kvloom.cli.bench.harness import timed

TCP_STREAM_COUNTS = (1, 2)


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
    """Plain writes and reads of files, through the page cache."""

    def __init__(self, directory: Path, *, num_files: int, file_bytes: int, num_threads: int) -> None:
        # mmap aligns the buffers to pages. On some CPUs the kernel's copy is several times slower otherwise.
        memory = mmap.mmap(-1, num_files * file_bytes)
        self._buffers = np.frombuffer(memory, np.uint8).reshape(num_files, file_bytes)
        self._buffers[:] = 1
        self._paths = [directory / f"raw-{index}" for index in range(num_files)]
        self._num_threads = num_threads

    def time_write(self) -> float:
        """Write new files, and leave them in the page cache."""
        return _time_on_threads(self._write_file, num_jobs=len(self._paths), num_threads=self._num_threads)

    def time_read(self) -> float:
        """Read the files that `time_write` left. They are removed afterwards."""
        seconds = _time_on_threads(self._read_file, num_jobs=len(self._paths), num_threads=self._num_threads)
        for path in self._paths:
            path.unlink()
        return seconds

    def _write_file(self, index: int) -> None:
        with self._paths[index].open("wb") as file:
            file.write(self._buffers[index].data)

    def _read_file(self, index: int) -> None:
        with self._paths[index].open("rb") as file:
            file.readinto(self._buffers[index].data)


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


def _receive_all(connection: socket.socket, buffer: memoryview) -> None:
    while buffer:
        num_received = connection.recv_into(buffer)
        buffer = buffer[num_received:]


def _time_on_threads(run_job: Callable[[int], object], *, num_jobs: int, num_threads: int) -> float:
    with ThreadPoolExecutor(num_threads) as pool:
        return timed(lambda: list(pool.map(run_job, range(num_jobs))))
