"""What the machine can do with no cache in the way. Each method moves all the bytes once, and returns seconds."""

import mmap
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from kvloom.cli.bench.harness import timed


class Limits:
    def __init__(self, files: int, file_bytes: int, threads: int, directory: Path) -> None:
        self._source = np.ones((files, file_bytes), np.uint8)
        self._target = np.ones_like(self._source)
        # Aligned to pages, as on some CPUs the kernel's copy is several times slower otherwise.
        self._files = np.frombuffer(mmap.mmap(-1, files * file_bytes), np.uint8).reshape(files, file_bytes)
        self._files[:] = 1
        self._threads = threads
        self._paths = [directory / f"raw-{number}" for number in range(files)]

    def memcpy(self) -> float:
        # One large call a thread, as that is where the C library turns to streaming stores.
        sources, targets = (np.array_split(a.reshape(-1), self._threads) for a in (self._source, self._target))
        return self._on_threads(lambda n: np.copyto(targets[n], sources[n]), self._threads)

    def write(self) -> float:
        """New files, left in the page cache."""

        def write_one(number: int) -> None:
            with self._paths[number].open("wb") as file:
                file.write(self._files[number].data)

        return self._on_threads(write_one, len(self._paths))

    def read(self) -> float:
        """What `write` left, which is then removed."""

        def read_one(number: int) -> None:
            with self._paths[number].open("rb") as file:
                file.readinto(self._files[number].data)

        seconds = self._on_threads(read_one, len(self._paths))
        for path in self._paths:
            path.unlink()
        return seconds

    def _on_threads(self, work: Callable[[int], object], jobs: int) -> float:
        with ThreadPoolExecutor(self._threads) as pool:
            return timed(lambda: list(pool.map(work, range(jobs))))
