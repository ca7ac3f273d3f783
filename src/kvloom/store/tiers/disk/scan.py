"""Scans one directory of a disk tier, to bring the index in line with its files. Reads and writes go on meanwhile."""

import contextlib
import itertools
import os
import threading
import time
from collections.abc import Iterator

from kvloom.core.record import Header
from kvloom.store.tiers.disk.calls import report_progress
from kvloom.store.tiers.disk.directory import DiskDirectory
from kvloom.store.tiers.disk.index import DiskIndex
from kvloom.store.tiers.folder import NUM_SHARDS

SCAN_THREADS = 4  # as each header is one small read, which mostly waits for the device
BATCH_KEYS = 64
PAUSE_FACTOR = 20  # times the last scan's duration, so that a shared directory is being scanned 5% of the time
MIN_SAMPLE_RECORDS = 1024  # from which the size of a whole directory is estimated


class DirectoryScanner:
    """The scans of one directory, one at a time. Each is `begin`, then `work` on any number of threads, then `end`."""

    def __init__(self, directory: DiskDirectory, index: DiskIndex) -> None:
        self._directory = directory
        self._index = index
        self._scanned_alone_at: int | None = None  # `daemons_changed_at`, if the last scan found no other daemon
        self._alone_at: int | None = None  # the same for the running scan
        self._num_forgets = 0
        self._forgets_at_begin = 0  # of the running scan
        self._forgets_at_end = 0  # that the last whole scan has made up for
        self._started_at = 0.0
        self._next_scan_at = 0.0
        self._keys: Iterator[bytes] = iter(())
        self._lock = threading.Lock()  # for the listing
        self._shard = NUM_SHARDS
        self._found_records = 0
        self._found_bytes = 0

    @property
    def unscanned_bytes(self) -> float:
        """An estimate of the bytes that the running scan has still to find. Keys are spread evenly over the shards."""
        if self._found_records < MIN_SAMPLE_RECORDS:
            return 0
        return self._found_bytes * max(NUM_SHARDS / (self._shard + 0.5) - 1, 0)

    @property
    def is_forgotten(self) -> bool:
        """Whether no whole scan has begun since the last `forget`."""
        return self._forgets_at_end != self._num_forgets

    def forget(self) -> None:
        """Take all the directory's records out of the index, until its next scan. One may be running."""
        self._num_forgets += 1
        self._index.start_scan(self._directory.number)
        for _ in self._index.remove_unseen(self._directory.number):
            pass

    def begin(self, *, force: bool) -> bool:
        """Start a scan and return True, if the index may lack records. Without `force`, only now and then."""
        directory = self._directory
        directory.check()
        self._started_at = time.monotonic()
        if not force and self._started_at < self._next_scan_at:
            return False
        if (self._scanned_alone_at is None or self.is_forgotten) and os.path.isdir(directory.path):
            with contextlib.suppress(OSError):  # or this daemon's first write would look like another's arrival
                directory.scratch.ensure_exists()
        is_shared = directory.scratch.remove_abandoned()
        daemons_changed_at = directory.scratch.daemons_changed_at()
        if not is_shared and daemons_changed_at == self._scanned_alone_at and not self.is_forgotten:
            return False
        self._forgets_at_begin = self._num_forgets
        self._scanned_alone_at = None
        self._alone_at = None if is_shared else daemons_changed_at
        self._index.start_scan(directory.number)
        self._found_records = 0
        self._found_bytes = 0
        self._keys = (key for key, _ in directory.folder.record_files())
        return True

    def work(self) -> bool:
        """Index the files that no other thread has taken, and return True."""
        while keys := self._take_keys():
            for key in keys:
                if not self._index.mark_seen(key, self._directory.number):
                    self._add(key)
                report_progress()
        self._directory.folder.check_mount()  # as a volume that has gone looks empty
        return True

    def end(self) -> None:
        """Drop the records whose files are gone. Call this only if all `work` has succeeded."""
        self._shard = NUM_SHARDS
        for key in self._index.remove_unseen(self._directory.number):
            self._index.history.record_removal(key, "evicted")  # by another daemon, or the user
            report_progress()
        self._scanned_alone_at = self._alone_at
        self._forgets_at_end = self._forgets_at_begin
        self._next_scan_at = self._started_at + PAUSE_FACTOR * (time.monotonic() - self._started_at)

    def _take_keys(self) -> list[bytes]:
        with self._lock:
            keys = list(itertools.islice(self._keys, BATCH_KEYS))
            if keys:
                self._shard = keys[-1][0]
            return keys

    def _add(self, key: bytes) -> None:
        inspected = self._directory.inspect(key)
        if inspected is None:
            return
        status = inspected.status
        # A bad record takes room all the same, and is left for a read to remove.
        header = inspected.header or Header(key, key, 0, 0, model="", tenant="", heads=1, layers=1, part_bytes=1)
        if self._index.add_found(header, status.st_size, self._directory.number, status.st_mtime_ns):
            self._found_records += 1
            self._found_bytes += status.st_size
        else:  # another directory has it too, as after a failure, or when two disks have become one
            self._directory.unlink(key)
