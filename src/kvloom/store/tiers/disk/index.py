"""The index of a disk tier: which records it has, where they are, whose they are and when each was last used.

Invariant: the lock is never held during I/O, or for more than a small batch of records. So the event loop may call
this, and no search stops it, however many records there are.
"""

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvloom.core.record import Header
from kvloom.store.eviction import EntryInfo
from kvloom.store.miss_history import MissHistory
from kvloom.store.tiers.disk.record_table import Columns, RecordTable

BATCH_ROWS = 128  # that are decoded under the lock at once
SEARCH_ROWS = 1 << 16  # whose columns are searched at once
NUM_SCAN_MARKS = 256

Condition = Callable[[Columns], NDArray[Any]]


class IndexedRecord(NamedTuple):
    """All that the index has of one record."""

    key: bytes
    info: EntryInfo
    directory: int
    used_at: int  # in nanoseconds of Unix time


@dataclass(eq=False)
class Reservation:
    """The room of a record that is being written."""

    header: Header
    directory: int
    has_ended: bool = False


class DiskIndex:
    """The records of all of a disk tier's directories. A key is in one directory. Any thread may use this."""

    def __init__(self) -> None:
        self.has_seen_expiry = False
        self.history = MissHistory()
        self._used = 0
        self._used_by_tenant: dict[str, int] = {}
        self._table = RecordTable()
        self._watchers: list[Callable[[bytes, bool], object]] = []
        self._scan_marks: Counter[int] = Counter()  # of each directory's latest scan
        self._latest_time = 0
        self._lock = threading.RLock()  # a watcher may ask about the key that it is told of

    def __len__(self) -> int:
        return self._table.num_records

    @property
    def used(self) -> int:
        """The bytes of the records, and of those being written."""
        with self._lock:
            return self._used

    # One record

    def locate(self, key: bytes) -> int | None:
        """Return the number of a record's directory, or None if the index lacks the key."""
        with self._lock:
            row = self._table.find(key)
            return self._table.directory[row] if row else None

    def get(self, key: bytes) -> IndexedRecord | None:
        """Return what the index has of a key."""
        with self._lock:
            row = self._table.find(key)
            return self._read(row) if row else None

    def reserve(self, header: Header, directory: int) -> Reservation:
        """Count the bytes of a record that is about to be written as used."""
        with self._lock:
            self._charge(header.tenant, header.record_bytes)
        return Reservation(header, directory)

    def end_reservation(self, reservation: Reservation) -> None:
        """Give a reservation's bytes back, unless that has been done."""
        with self._lock:
            if not reservation.has_ended:
                reservation.has_ended = True
                self._charge(reservation.header.tenant, -reservation.header.record_bytes)

    def add_written(self, reservation: Reservation) -> int | None:
        """Put a record in the place of its reservation. Return the directory where the key was before, if any."""
        header = reservation.header
        directory = reservation.directory
        with self._lock:
            self.end_reservation(reservation)
            replaced = self.get(header.key)
            used_at = replaced.used_at if replaced else self.now()
            info = EntryInfo.from_header(header, header.record_bytes)
            if replaced != (header.key, info, directory, used_at):
                self.put(IndexedRecord(header.key, info, directory, used_at))
        self.history.record_insert(header)
        return replaced.directory if replaced else None

    def add_found(self, header: Header, size: int, directory: int, used_at: int) -> bool:
        """Add or update a record that a scan or a read has found. Return False if its key is in another directory."""
        info = EntryInfo.from_header(header, size)
        with self._lock:
            known = self.get(header.key)
            if known and (known.directory != directory or known.info == info):
                return known.directory == directory
            used_at = known.used_at if known else max(min(used_at, self.now()), 1)
            self.put(IndexedRecord(header.key, info, directory, used_at))
        self.history.record_insert(header)
        return True

    def put(self, record: IndexedRecord) -> None:
        """Add a record, in place of any other of its key."""
        key, info, directory, used_at = record
        with self._lock:
            table = self._table
            if row := table.find(key):
                _, replaced = table.read(row)
                self._charge(replaced.tenant, -replaced.size)
                table.replace(row, key, info)
                self._notify(key, has_arrived=False)
            else:
                row = table.insert(key, info)
            table.used_at[row] = used_at
            table.directory[row] = directory
            table.scan[row] = self._scan_marks[directory]
            self._charge(info.tenant, info.size)
            self.has_seen_expiry |= bool(info.expires)
            self._notify(key, has_arrived=True)

    def remove(self, key: bytes, directory: int | None = None) -> IndexedRecord | None:
        """Remove a record and return it, unless it is in another directory than the given one."""
        with self._lock:
            row = self._table.find(key)
            if not row or directory not in (None, self._table.directory[row]):
                return None
            record = self._read(row)
            self._table.remove(row, key)
            self._charge(record.info.tenant, -record.info.size)
            self._notify(key, has_arrived=False)
        return record

    # Tenants and watchers

    def used_by(self, tenant: str) -> int:
        """Return the bytes that one tenant takes."""
        with self._lock:
            return self._used_by_tenant.get(tenant, 0)

    def used_by_tenant(self) -> dict[str, int]:
        """Return the bytes that each tenant takes."""
        with self._lock:
            return self._used_by_tenant.copy()

    def watch(self, on_change: Callable[[bytes, bool], object]) -> None:
        """Call `on_change` for each key, and later for each that arrives or leaves. A key may be reported twice."""
        self._watchers.append(on_change)
        for key, _ in self.entries():
            on_change(key, True)

    # Times of use

    def now(self) -> int:
        """Return the time, later than any that it has returned before."""
        with self._lock:
            self._latest_time = max(time.time_ns(), self._latest_time + 1)
            return self._latest_time

    def touch(self, keys: Sequence[bytes]) -> None:
        """Mark records as used, the first key most recently."""
        table = self._table
        for key in reversed(keys):
            with self._lock:
                if row := table.find(key):
                    table.used_at[row] = self.now()
                    table.is_time_unsaved[row] = True

    def take_unsaved_times(self, directory: int) -> Iterator[IndexedRecord]:
        """Yield the records that were used since they were last yielded, the latest first."""
        rows = self._rows_by_age(lambda columns: (columns.is_time_unsaved > 0) & (columns.directory == directory))
        for row in map(int, rows[::-1]):
            with self._lock:
                record = self._read(row) if self._table.is_time_unsaved[row] else None
                self._table.is_time_unsaved[row] = False
            if record:
                yield record

    # Scans

    def start_scan(self, directory: int) -> None:
        """Take all records of a directory to be unseen, until they are seen or added."""
        with self._lock:
            self._scan_marks[directory] = (self._scan_marks[directory] + 1) % NUM_SCAN_MARKS

    def mark_seen(self, key: bytes, directory: int) -> bool:
        """Note that a scan has seen a record's file. Return False if the index lacks that record."""
        with self._lock:
            row = self._table.find(key)
            if not row or self._table.directory[row] != directory:
                return False
            self._table.scan[row] = self._scan_marks[directory]
            return True

    def remove_unseen(self, directory: int) -> Iterator[bytes]:
        """Remove the records that the directory's scan has not seen, and yield their keys."""
        mark = self._scan_marks[directory]
        for rows, _ in self._search(lambda columns: (columns.directory == directory) & (columns.scan != mark)):
            for record in self._read_all(rows.tolist()):
                with self._lock:  # it may have been written since the search
                    is_unseen = self._table.scan[self._table.find(record.key)] != mark
                    removed = is_unseen and self.remove(record.key, directory)
                if removed:
                    yield record.key

    # Searches. Each yields all records that fit it throughout, and may yield some that have just ceased to.

    def entries(self) -> Iterator[tuple[bytes, EntryInfo]]:
        """Yield every record's key and summary."""
        table = self._table
        for start in range(0, table.num_rows, BATCH_ROWS):
            with self._lock:
                rows = range(start, min(start + BATCH_ROWS, table.num_rows))
                batch = [table.read(row) for row in rows if table.used_at[row]]
            yield from batch

    def due(self, directory: int) -> Iterator[IndexedRecord]:
        """Yield the records of a directory that have expired."""
        now = int(time.time())

        def is_due(columns: Columns) -> NDArray[Any]:
            found: NDArray[Any] = (columns.expires > 0) & (columns.expires <= now) & (columns.directory == directory)
            return found

        if self.has_seen_expiry:
            for rows, _ in self._search(is_due):
                yield from self._read_all(rows.tolist())

    def oldest(self, count: int, tenant: str | None = None, directory: int | None = None) -> Iterator[IndexedRecord]:
        """Yield the `count` least recently used records, oldest first: of one tenant or directory, if that is given."""
        tenant_number = self._table.names.numbers.get(tenant or "", 0)

        def fits(columns: Columns) -> NDArray[Any]:
            found = columns.used_at > 0
            if tenant is not None:
                found &= columns.tenant == tenant_number
            if directory is not None:
                found &= columns.directory == directory
            return found

        for record in self._read_all(self._rows_by_age(fits, count).tolist()):
            if tenant in (None, record.info.tenant) and directory in (None, record.directory):
                yield record

    def _search(self, condition: Condition) -> Iterator[tuple[NDArray[Any], NDArray[Any]]]:
        """Yield the rows that fit a condition, with their times of use, a range at a time."""
        for start in range(0, self._table.num_rows, SEARCH_ROWS):
            with self._lock:
                columns = self._table.copy_columns(start, start + SEARCH_ROWS)
            found = np.flatnonzero(condition(columns) & (columns.used_at > 0))
            yield start + found, columns.used_at[found]

    def _rows_by_age(self, condition: Condition, limit: int | None = None) -> NDArray[Any]:
        """Return the rows that fit a condition, oldest first."""
        all_rows = []
        all_times = []
        for rows, times in self._search(condition):
            kept = np.argpartition(times, limit)[:limit] if limit and limit < len(rows) else slice(None)
            all_rows.append(rows[kept])
            all_times.append(times[kept])
        return np.concatenate(all_rows)[np.argsort(np.concatenate(all_times))[:limit]]

    def _read_all(self, rows: Iterable[int]) -> Iterator[IndexedRecord]:
        for row in rows:
            with self._lock:
                record = self._read(row) if self._table.used_at[row] else None
            if record:
                yield record

    def _read(self, row: int) -> IndexedRecord:
        table = self._table
        return IndexedRecord(*table.read(row), table.directory[row], table.used_at[row])

    def _charge(self, tenant: str, size: int) -> None:
        self._used += size
        if used := self._used_by_tenant.get(tenant, 0) + size:
            self._used_by_tenant[tenant] = used
        else:
            self._used_by_tenant.pop(tenant, None)

    def _notify(self, key: bytes, *, has_arrived: bool) -> None:
        for on_change in self._watchers:
            on_change(key, has_arrived)
