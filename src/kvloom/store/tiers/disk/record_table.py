"""What a disk knows of each record, in about 135 bytes and with no Python object for it.

A record is a *row*. The numbers by which records are searched are in columns, so that numpy can pass over a million in
milliseconds. The rest is packed in blocks. Keys are found through a chained hash table that is never rebuilt.

Invariant: a key keeps its row until it is removed. Row 0 is never used, and stands for none.
"""

import struct
from array import array
from hashlib import sha256
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvloom.core.lineage import LINEAGE_BYTES
from kvloom.store.eviction import EntryInfo

NUM_BUCKETS = 1 << 19
BLOCK_ROWS = 1024

# A row has room for the usual records. The few others also get an object each.
_KEY_BYTES = 33
_MAX_NUMBER = (1 << 32) - 1
_LONG_KEY = b"\xff"  # in the place of the length, before a digest of the key
# The key and the parent, the lineage, each after its length; then the model, tokens, size and position.
_DETAILS = struct.Struct(f"<{_KEY_BYTES + 1}s{_KEY_BYTES + 1}p{LINEAGE_BYTES + 1}pIIII")
_NO_DETAILS = bytes(_DETAILS.size)


class Columns(NamedTuple):
    """A copy of the columns of some adjacent rows. Those of a row that is not in use are all 0."""

    used_at: NDArray[Any]
    expires: NDArray[Any]
    tenant: NDArray[Any]
    directory: NDArray[Any]
    scan: NDArray[Any]
    is_time_unsaved: NDArray[Any]


class RecordTable:
    """Rows by key. It is not thread-safe."""

    def __init__(self) -> None:
        self.num_records = 0
        self.names = Names()
        self.used_at = array("q", [0])  # in nanoseconds of Unix time; above 0 for every record
        self.directory = array("B", [0])  # the number of the directory that has the file
        self.scan = array("B", [0])  # the last scan of that directory to have seen it
        self.is_time_unsaved = array("B", [0])  # whether `used_at` is later than the file's time
        self._expires = array("I", [0])
        self._tenant = array("I", [0])
        self._next = array("I", [0])  # in its bucket, or among the free rows
        self._blocks = [bytearray(BLOCK_ROWS * _DETAILS.size)]
        self._buckets = array("I", [0]) * NUM_BUCKETS
        self._first_free = 0
        self._unusual: dict[int, tuple[bytes, EntryInfo]] = {}

    @property
    def num_rows(self) -> int:
        """The number of rows, including those that are not in use."""
        return len(self._next)

    def find(self, key: bytes) -> int:
        """Return a key's row, or 0."""
        packed = _pack_key(key)
        row = self._buckets[hash(key) % NUM_BUCKETS]
        while row and not self._blocks[row // BLOCK_ROWS].startswith(packed, row % BLOCK_ROWS * _DETAILS.size):
            row = self._next[row]
        return row

    def read(self, row: int) -> tuple[bytes, EntryInfo]:
        """Return the key and the summary in a row that is in use."""
        if row in self._unusual:
            return self._unusual[row]
        packed_key, parent, lineage, model, tokens, size, position = _DETAILS.unpack_from(*self._place(row))
        names = self.names.by_number
        tenant = names[self._tenant[row]]
        info = EntryInfo(names[model], tenant, tokens, size, self._expires[row], position, parent, lineage)
        return packed_key[1 : 1 + packed_key[0]], info

    def insert(self, key: bytes, info: EntryInfo) -> int:
        """Add a key that has no row, and return its row. The caller must set its `used_at`."""
        row = self._take_free_row()
        bucket = hash(key) % NUM_BUCKETS
        self._next[row] = self._buckets[bucket]
        self._buckets[bucket] = row
        self._write(row, key, info)
        self.num_records += 1
        return row

    def replace(self, row: int, key: bytes, info: EntryInfo) -> None:
        """Give a key another summary."""
        self._erase(row)
        self._write(row, key, info)

    def remove(self, row: int, key: bytes) -> None:
        """Free a key's row."""
        bucket = hash(key) % NUM_BUCKETS
        previous = self._buckets[bucket]
        if previous == row:
            self._buckets[bucket] = self._next[row]
        else:
            while self._next[previous] != row:
                previous = self._next[previous]
            self._next[previous] = self._next[row]
        self._erase(row)
        for column in self._columns():
            column[row] = 0
        self._next[row] = self._first_free
        self._first_free = row
        self.num_records -= 1

    def copy_columns(self, start: int, stop: int) -> Columns:
        """Return the columns of a range of rows."""
        return Columns(*(np.frombuffer(column[start:stop], column.typecode) for column in self._columns()))

    def _columns(self) -> tuple["array[int]", ...]:
        return self.used_at, self._expires, self._tenant, self.directory, self.scan, self.is_time_unsaved

    def _place(self, row: int) -> tuple[bytearray, int]:
        return self._blocks[row // BLOCK_ROWS], row % BLOCK_ROWS * _DETAILS.size

    def _take_free_row(self) -> int:
        if row := self._first_free:
            self._first_free = self._next[row]
            return row
        row = self.num_rows
        if row % BLOCK_ROWS == 0:
            self._blocks.append(bytearray(BLOCK_ROWS * _DETAILS.size))
        for column in (*self._columns(), self._next):
            column.append(0)
        return row

    def _write(self, row: int, key: bytes, info: EntryInfo) -> None:
        self._tenant[row] = self.names.acquire(info.tenant)
        self._expires[row] = min(info.expires, _MAX_NUMBER)
        model = self.names.acquire(info.model)
        numbers = (info.tokens, info.size, info.position)
        is_long = max(len(key), len(info.parent)) > _KEY_BYTES or len(info.lineage) > LINEAGE_BYTES
        if is_long or max(info.expires, *numbers) > _MAX_NUMBER:
            self._unusual[row] = (key, info)
            numbers = (0, 0, 0)
        _DETAILS.pack_into(*self._place(row), _pack_key(key), info.parent, info.lineage, model, *numbers)

    def _erase(self, row: int) -> None:
        _, info = self.read(row)
        self.names.release(info.model)
        self.names.release(info.tenant)
        self._unusual.pop(row, None)
        block, offset = self._place(row)
        block[offset : offset + _DETAILS.size] = _NO_DETAILS


class Names:
    """A number above 0 for each model and tenant. A name is forgotten with the last record that has it."""

    def __init__(self) -> None:
        self.by_number = [""]
        self.numbers: dict[str, int] = {}
        self._use_counts = array("I", [0])
        self._free_numbers = array("I")

    def acquire(self, name: str) -> int:
        """Count one more use of a name, and return its number."""
        number = self.numbers.get(name)
        if number is None:
            if not self._free_numbers:
                self._free_numbers.append(len(self.by_number))
                self.by_number.append("")
                self._use_counts.append(0)
            number = self._free_numbers.pop()
            self.by_number[number] = name
            self.numbers[name] = number
        self._use_counts[number] += 1
        return number

    def release(self, name: str) -> None:
        """Undo one `acquire`."""
        number = self.numbers[name]
        self._use_counts[number] -= 1
        if not self._use_counts[number]:
            del self.numbers[name]
            self.by_number[number] = ""
            self._free_numbers.append(number)


def _pack_key(key: bytes) -> bytes:
    if len(key) > _KEY_BYTES:
        return _LONG_KEY + sha256(key).digest()
    return len(key).to_bytes() + key
