"""One directory of a disk tier: its records' files, its notes, and the room on its volume.

Invariant: a record is indexed after its file gets its name, and leaves the index before its file is removed. So in any
race the index may have a record too many, which is a miss, but never lacks one, which a clear would overlook.
"""

import contextlib
import itertools
import math
import os
import re
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from kvloom.core import record
from kvloom.core.host import ResourceUnavailable
from kvloom.core.record import HEADER_BYTES, BadRecord, Header
from kvloom.store.allocator import split_views
from kvloom.store.tiers.disk.calls import report_progress
from kvloom.store.tiers.disk.direct_io import DirectFile
from kvloom.store.tiers.disk.index import DiskIndex, IndexedRecord, Reservation
from kvloom.store.tiers.folder import (
    DEVICE_ERRNOS,
    GONE_ERRNOS,
    NOTES_FOLDER,
    UNREADABLE_ERRNOS,
    VERSION_FOLDER,
    Folder,
    ScratchFolder,
    is_record,
    list_folder,
    record_path,
    suppress_gone,
)
from kvloom.store.tiers.markers import Marker
from kvloom.store.tiers.mounts import NotMounted

MEASURE_SECONDS = 1.0  # that a file system gets to show the room of deleted files
_NOTE_NAME = re.compile(r"clears|directories|(clear|daemon|position)-[0-9a-f]{16}")


class InspectedFile(NamedTuple):
    """What the start of a record's file says."""

    header: Header | None  # unverified; None if it is damaged
    status: os.stat_result


class VolumeRoom:
    """The bytes that further writes may take on a directory's volume. Only `measure` blocks."""

    def __init__(self, folder: Folder) -> None:
        self.free_bytes = math.inf
        self._folder = folder
        self._measured_at = -math.inf
        self._started_bytes = 0  # of all writes so far
        self._ended_bytes = 0
        self._lock = threading.Lock()

    def measure(self) -> None:
        """Ask the volume for its room. A lower figure counts only now and then, as deletes are slow to show."""
        ended_bytes = self._ended_bytes  # first, as a write that ends meanwhile may not show yet
        free_bytes = self._folder.free_bytes()
        now = time.monotonic()
        with self._lock:
            free_bytes -= self._started_bytes - ended_bytes
            if now > self._measured_at + MEASURE_SECONDS:
                self.free_bytes = free_bytes
                self._measured_at = now
            else:
                self.free_bytes = max(self.free_bytes, free_bytes)

    def start_write(self, size: int) -> None:
        """Take room for a write, until `end_write`. From then on the volume shows it."""
        with self._lock:
            self._started_bytes += size
            self.free_bytes -= size

    def end_write(self, size: int) -> None:
        """Note that a write has ended, whether or not it worked."""
        with self._lock:
            self._ended_bytes += size

    def give_back(self, size: int) -> None:
        """Count the room of a record that is being removed."""
        with self._lock:
            self.free_bytes += size


class DiskDirectory:
    """The files of one directory, kept in step with the tier's index. The methods block, and raise OSError."""

    def __init__(self, path: str, number: int, index: DiskIndex) -> None:
        self.path = path
        self.number = number
        self.folder = Folder(path, private=True)
        self.scratch = ScratchFolder(self.folder)
        self.room = VolumeRoom(self.folder)
        self._index = index

    def open(self) -> os.stat_result:
        """Return the directory's status, and create it if need be.

        Raise `ResourceUnavailable` if its volume is absent or has failed, and ValueError if it can never be used.
        """
        refusal = f"cannot use {self.path} for 'disk'"
        try:
            status = self.folder.ensure_exists()
        except OSError as error:
            if isinstance(error, NotMounted) or error.errno in DEVICE_ERRNOS:
                raise ResourceUnavailable(f"{refusal}: {error.strerror or error}") from None
            raise ValueError(f"{refusal}: {error.strerror}") from None
        for path in (self.path, f"{self.path}/{VERSION_FOLDER}"):
            if os.path.isdir(path) and not os.access(path, os.R_OK | os.W_OK | os.X_OK):
                if os.statvfs(path).f_flag & os.ST_RDONLY:  # as Linux leaves a volume after an error
                    raise ReadOnlyVolume(f"{refusal}: its volume is read-only")
                raise ValueError(
                    f"{refusal}: this user may not write {path}; "
                    "to share a directory between users, give it as file:///PATH in 'remote'"
                )
        return status

    def check(self) -> None:
        """Raise OSError if the volume is absent, and measure its room."""
        self.folder.check_mount()
        self.room.measure()

    def path_of(self, key: bytes) -> str:
        """Return the path of a key's record."""
        return f"{self.path}/{record_path(key)}"

    # Reading

    def contains(self, key: bytes) -> bool:
        """Return whether a key has a file that has not expired."""
        report_progress()
        return self._has_file(key) and not self._has_expired(key)

    def describe(self, key: bytes) -> Header | None:
        """Return a record's header, or None if there is no record. A bad one is removed, and raises BadRecord."""
        with suppress_gone():
            with self._open_record(key) as (_, _, header):
                is_expired = header.is_expired
            if is_expired:
                self.delete([key], "expired")
                return None
            indexed = self._index.get(key)
            if indexed and indexed.info.expires != header.expires:  # another daemon has written it again
                self._index.add_found(header, header.record_bytes, self.number, indexed.used_at)
            return header
        return None

    def read(self, header: Header, into: Sequence[memoryview]) -> Header | None:
        """Fill `into` with the verified payload, and return the header. Return None if the record is gone."""
        with suppress_gone(), self._open_record(header.key) as (file, header_block, stored_header):
            if stored_header != header:
                return None  # it was replaced since `describe`
            checksum = record.new_checksum()
            for piece in file.read_into(into, HEADER_BYTES):
                checksum.update(piece)
                report_progress()
            record.verify(header_block, checksum)
            # It may be another daemon's, or not be scanned yet.
            self._index.add_found(header, header.record_bytes, self.number, time.time_ns())
            return header
        return None

    def inspect(self, key: bytes) -> InspectedFile | None:
        """Read a record's header, and leave even a bad one. Return None if the file is gone or another program's."""
        path = self.path_of(key)
        try:
            fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW)  # it waits for no pipe
            try:
                with DirectFile(fd) as file:
                    start = file.read_first_block()
                if not is_record(start, key):
                    return None
                header, _ = record.parse_header_block(start, key)
                return InspectedFile(header, os.fstat(fd))
            finally:
                os.close(fd)
        except (OSError, BadRecord) as error:
            if isinstance(error, OSError) and error.errno not in (*UNREADABLE_ERRNOS, *GONE_ERRNOS):
                raise
        with suppress_gone():
            return InspectedFile(None, os.stat(path))
        return None

    # Writing

    def write(self, reservation: Reservation, payload: Sequence[memoryview]) -> int:
        """Write a record, all or nothing, and index it. Return the directory that had its key, or else this one."""
        header = reservation.header
        scratch_folder = self.scratch.ensure_exists()
        if header.expires:
            self.folder.markers.add(Marker(header.expires, header.key))
        with (
            self.folder.write_atomically(record_path(header.key), scratch_folder) as opened,
            DirectFile(opened.fileno()) as file,
        ):
            _write_record(file, header, payload)
            # If the caller has given up, `payload` may have been reused, and the file must not get its name.
            report_progress()
        earlier_directory = self._index.add_written(reservation)
        return self.number if earlier_directory is None else earlier_directory

    def delete(self, keys: Sequence[bytes], reason: str | None) -> None:
        """Remove those of the records that are here. `reason` explains later misses."""
        for key in keys:
            indexed = self._index.remove(key, self.number)
            if indexed:
                self.room.give_back(indexed.info.size)
                self.remove_file(indexed, reason)
            else:
                self.unlink(key)
                self._record_removal(key, reason)
            report_progress()

    def remove_file(self, indexed: IndexedRecord, reason: str | None) -> None:
        """Remove the file of a record that has just left the index. If that fails, put the record back."""
        try:
            self.unlink(indexed.key)
        except OSError:
            self._index.put(indexed)
            raise
        self._record_removal(indexed.key, reason)
        if indexed.info.expires:
            with contextlib.suppress(OSError):  # a marker that stays is removed when it is due
                self.folder.markers.remove([Marker(indexed.info.expires, indexed.key)])

    def unlink(self, key: bytes) -> None:
        """Remove whatever is at a record's path, and leave the index as it is."""
        with suppress_gone():
            try:
                os.unlink(self.path_of(key))
            except IsADirectoryError:
                os.rmdir(self.path_of(key))

    def empty(self, should_stop: Callable[[], bool]) -> None:
        """Remove all records and then all notes, of a directory that is not in the index."""
        for key, _ in self.folder.record_files():
            if should_stop():
                raise OSError("the daemon is stopping")
            if self.inspect(key):
                self.unlink(key)
        for file in list_folder(f"{self.path}/{NOTES_FOLDER}"):
            if _NOTE_NAME.fullmatch(file.name) and file.is_file(follow_symlinks=False):
                self.folder.delete_note(file.name)

    # Notes

    def read_note(self, name: str) -> tuple[int, bytes] | None:
        """Return when a note was written, and the note, or None if there is none."""
        data = self.folder.read_note(name)
        return None if data is None else (self.changed_at(f"{NOTES_FOLDER}/{name}"), data)

    def write_note(self, name: str, data: bytes) -> None:
        """Store or replace a note, all or nothing."""
        self.folder.write_note(name, data, self.scratch.ensure_exists())

    def changed_at(self, relative_path: str) -> int:
        """Return when a file was last changed, in nanoseconds, or 0 if it is not there."""
        with suppress_gone(), contextlib.suppress(NotADirectoryError):
            return os.stat(f"{self.path}/{relative_path}").st_mtime_ns
        return 0

    # Upkeep

    def expire(self, deadline: float) -> None:
        """Remove the due records that the index has, and those that other daemons have marked."""
        self.check()
        failure = None
        now = time.time()
        due = (Marker(indexed.info.expires, indexed.key) for indexed in self._index.due(self.number))
        marked = itertools.takewhile(lambda marker: marker.expires <= now, self.folder.markers)
        for marker in itertools.chain(due, marked):
            try:
                self._remove_if_expired(marker.key)
                self.folder.markers.remove([marker])
            except OSError as error:
                failure = failure or error
            report_progress()
            if time.monotonic() > deadline:
                break
        if failure:
            raise OSError(f"cannot remove expired records: {failure}")

    def save_times(self) -> None:
        """Give each file that has been used the time of that, which carries the order of eviction over a restart."""
        # The latest go first, so that if this is cut short, a chunk is still no older than those that follow it.
        for indexed in self._index.take_unsaved_times(self.number):
            with suppress_gone():
                os.utime(self.path_of(indexed.key), ns=(indexed.used_at, indexed.used_at), follow_symlinks=False)
            report_progress()

    def _has_file(self, key: bytes) -> bool:
        with suppress_gone(), contextlib.suppress(NotADirectoryError):
            os.stat(self.path_of(key))
            return True
        return False

    @contextlib.contextmanager
    def _open_record(self, key: bytes) -> Iterator[tuple[DirectFile, bytes, Header]]:
        """Yield a record's file, header block and header. One that proves bad is removed, and raises BadRecord."""
        try:
            with open(self.path_of(key), "rb", buffering=0) as opened, DirectFile(opened.fileno()) as file:
                block = file.read_first_block()
                size = os.fstat(opened.fileno()).st_size
                yield file, block, record.parse(block, key, size, lambda count: file.read_bytes(size - count, count))
        except (BadRecord, OSError) as error:
            if isinstance(error, OSError) and error.errno not in UNREADABLE_ERRNOS:
                raise
            self.delete([key], "damaged")  # if this fails too, it is the disk that is at fault
            raise BadRecord(str(error)) from None

    def _has_expired(self, key: bytes) -> bool:
        if not self._index.has_seen_expiry:
            return False
        indexed = self._index.get(key)
        may_have_expired = indexed is None or 0 < indexed.info.expires <= time.time()
        return may_have_expired and self._remove_if_expired(key)

    def _remove_if_expired(self, key: bytes) -> bool:
        """Return whether a record is gone now. Its own header decides, as another daemon may have renewed it."""
        with contextlib.suppress(BadRecord):
            if self.describe(key):
                return False
        if self._index.locate(key) == self.number:  # another daemon has removed the file
            self.delete([key], "expired")
        return True

    def _record_removal(self, key: bytes, reason: str | None) -> None:
        if reason:
            self._index.history.record_removal(key, reason)


class ReadOnlyVolume(ValueError):
    """A directory's volume cannot be written, either by mistake or because its device has failed."""


def _write_record(file: DirectFile, header: Header, payload: Sequence[memoryview]) -> None:
    """Write the payload and the token ids, and then the header, which has their checksum."""
    # There is no fsync: a record that a power cut tears fails its checksum, and is a miss.
    checksum = record.new_checksum()

    def pieces() -> Iterator[memoryview]:
        for piece in split_views(payload):
            checksum.update(piece)
            yield piece
        yield memoryview(header.token_bytes)

    end = file.write_blocks(pieces(), HEADER_BYTES, report_progress)
    file.write_blocks([memoryview(record.build_header_block(header, checksum))], 0, report_progress)
    file.write_end(end, header.record_bytes - len(end))
