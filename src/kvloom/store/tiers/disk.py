"""The disk tier: one record a file, at a path that follows from its key.

Invariant: a file gets its name only when it is whole, and is verified on every read. So the files are the only
truth. The index in memory serves bounds, expiry and listings alone, and a scan rebuilds it.
"""

import contextlib
import io
import itertools
import math
import os
import threading
import time
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from kvloom.core import record
from kvloom.core.host import ResourceUnavailable
from kvloom.core.protocol import DISK
from kvloom.core.record import HEADER_BYTES, BadRecord, Header
from kvloom.store.allocator import split_views
from kvloom.store.breaker import heartbeat
from kvloom.store.eviction import EntryInfo, LruPolicy, TierLedger
from kvloom.store.miss_history import MissHistory
from kvloom.store.tiers.folder import (
    FULL_ERRNOS,
    UNREADABLE_ERRNOS,
    VERSION_FOLDER,
    Folder,
    ScratchFolder,
    is_record,
    read_first_bytes,
    record_path,
    suppress_gone,
)
from kvloom.store.tiers.markers import Marker
from kvloom.store.tiers.mounts import NotMounted
from kvloom.store.tiers.tier import with_later_expiry

SCAN_PAUSE_FACTOR = 20  # times the last scan's duration, so that a shared directory's scans take 5% of a thread
EXPIRE_SECONDS = 0.5  # of each second may go to removing expired records, as writes wait meanwhile
MEASURE_SECONDS = 1.0  # that a file system gets to show the room of deleted files
EVICT_SHARE_WHEN_FULL = 0.05  # of the records, after a write that found no room although the volume showed some


class _ScannedRecord(NamedTuple):
    used_at_ns: int
    header: Header
    size: int


class DiskTier:
    """A `LocalTier` in a directory, which several daemons of one user may share."""

    name = DISK
    kind = DISK

    def __init__(self, directories: str | Sequence[str], capacity: int, eviction: str = "lru") -> None:
        """Raise ValueError if the directory cannot be used, and `ResourceUnavailable` if its volume is not mounted."""
        (directory,) = [directories] if isinstance(directories, str) else directories
        self.num_directories = 1
        self.has_absent_directories = False
        self.capacity = capacity
        self.used = 0  # bytes of the records, and of those being written
        self._folder = Folder(directory, private=True)
        self._scratch = ScratchFolder(self._folder)
        self._lock = threading.Lock()
        self._records: dict[bytes, EntryInfo] = {}
        self._ledger = TierLedger(LruPolicy(), MissHistory())
        self._watchers: list[Callable[[bytes, bool], object]] = []
        self._scanned_alone_at: int | None = None  # `daemons_changed_at`, if the last scan found no other daemon
        self._next_scan_at = 0.0
        self._bytes_in_flight = 0
        self._free_bytes = math.inf  # on the volume, for further writes
        self._free_bytes_measured_at = -math.inf
        self._expiry_error: str | None = None
        self._check_directory(directory)

    # What the index knows. None of this blocks.

    @property
    def last_error(self) -> str | None:
        """Why the tier has no room at all, or cannot remove expired records."""
        if self.used + self._free_bytes <= 0:
            return f"the volume of {self._folder.path} is full of other files"
        return self._expiry_error

    @property
    def has_seen_expiry(self) -> bool:
        """Whether the index has ever had a record with a `ttl`."""
        return self._ledger.has_seen_expiry

    def set_history(self, history: MissHistory) -> None:
        """Report the records that arrive and leave to `history`."""
        self._ledger.history = history

    def set_quotas(self, quotas: Mapping[str, int]) -> None:
        """Set the tenants' quotas, in bytes."""
        self._ledger.quotas = quotas

    def used_by_tenant(self) -> Mapping[str, int]:
        """Return the bytes that each tenant's records take."""
        return dict(self._ledger.used_by_tenant)

    def capacity_for(self, tenant: str) -> float:
        """Return the least of the tier's size, the tenant's quota, and what the volume has room for."""
        return min(self.capacity, self._ledger.quota(tenant), max(self.used + self._free_bytes, 0))

    def is_indexed(self, key: bytes) -> bool:
        """Return whether the index has `key`."""
        return key in self._records

    def list_entries(self, keys: Iterable[bytes] | None) -> Iterator[tuple[bytes, EntryInfo]]:
        """Yield what the index has of these keys, or with None of all."""
        for key in list(self._records if keys is None else keys):
            if info := self._records.get(key):
                yield key, info

    def watch(self, on_change: Callable[[bytes, bool], object]) -> None:
        """Call `on_change` for each indexed key, and later for each that arrives or leaves."""
        # This takes no lock, as a hung disk may have it. A key that is reported twice does no harm.
        self._watchers.append(on_change)
        for key in list(self._records):
            on_change(key, True)

    def record_request(self, chain: Sequence[bytes], num_hits: int) -> None:
        """Do nothing, as LRU needs only `touch`."""

    def start_clear(self) -> str | None:
        """Return None, as a clear of one directory fails if that is absent."""
        return None

    def find_directory_with(self, relative_paths: Sequence[str]) -> str:
        """Return the only directory."""
        return self._folder.path

    # Reading

    def check(self) -> None:
        """Raise OSError if the directory is unusable."""
        self._folder.ensure_exists()

    def contains(self, keys: Sequence[bytes]) -> list[bool]:
        """Return whether each key has a file, and is not known to have expired."""
        return [self._stat(key) is not None and not self._has_expired(key) for key in keys]

    def describe(self, key: bytes) -> Header | None:
        """Return a record's header, or None if there is no record. A bad one is removed, and raises BadRecord."""
        with suppress_gone():
            with self._open_record(key) as fd:
                header = _parse_header(fd, os.pread(fd, HEADER_BYTES, 0), key)
            if not header.is_expired:
                self._update_expiry(header)
                return header
            self.delete([key], "expired")
        return None

    def describe_all(self, keys: Sequence[bytes]) -> list[Header | BadRecord | None]:
        """Return what `describe` returns or raises for each key."""
        results: list[Header | BadRecord | None] = []
        for key in keys:
            try:
                results.append(self.describe(key))
            except BadRecord as error:
                results.append(error)
        return results

    def read(self, header: Header, into: Sequence[memoryview]) -> Header | None:
        """Fill `into` with the verified payload, and return the header. Return None if the record is gone."""
        with suppress_gone(), self._open_record(header.key) as fd:
            raw_header = os.read(fd, HEADER_BYTES)
            if _parse_header(fd, raw_header, header.key) != header:
                return None  # it was replaced since `describe`
            checksum = record.new_checksum()
            for piece in split_views(into):
                if os.readv(fd, [piece]) != len(piece):
                    raise BadRecord("it ends early")
                checksum.update(piece)
            record.verify(raw_header, checksum)
            with self._lock:  # it may be another daemon's, and not scanned yet
                self._add_to_index(header, header.record_bytes)
            return header
        return None

    # Writing

    def write(self, header: Header, payload: Sequence[memoryview], keep: Container[bytes]) -> bool:
        """Store or replace a record, evicting others if need be. Return False if there is no room."""
        if header.expires:
            with contextlib.suppress(OSError, BadRecord):
                replaced, _ = record.parse_header_block(read_first_bytes(self._path(header.key)), header.key)
                header = with_later_expiry(header, replaced)
        try:
            return self._try_write(header, payload, keep)
        except OSError as error:
            if error.errno not in FULL_ERRNOS:
                raise
            # Another program was faster, or the limit is a file system's quota or its count of files.
            with self._lock:
                self._free_bytes = min(self._free_bytes, -EVICT_SHARE_WHEN_FULL * self.used)
                self._free_bytes_measured_at = -math.inf
                if not self._make_room(header.record_bytes, keep):
                    raise
        return self._try_write(header, payload, keep)

    def touch(self, keys: Sequence[bytes]) -> None:
        """Mark records as used, the first key most recently."""
        now = time.time_ns()
        for age, key in enumerate(keys):  # the files' times carry the order over a restart
            with suppress_gone():
                os.utime(self._path(key), ns=(now, now - age), follow_symlinks=False)
        with self._lock:
            for key in reversed(keys):
                if info := self._records.get(key):
                    self._ledger.touch([key], info.tenant)

    def delete(self, keys: Sequence[bytes], reason: str | None) -> None:
        """Remove records. `reason` explains later misses."""
        self._folder.check_mount()
        for key in keys:
            with self._lock:
                self._delete_record(key, reason)

    # Notes

    def read_note(self, name: str) -> bytes | None:
        """Return a note, or None if there is none."""
        return self._folder.read_note(name)

    def write_note(self, name: str, data: bytes) -> None:
        """Store or replace a note, all or nothing."""
        with self._lock:
            scratch_folder = self._scratch.ensure_exists()
        self._folder.write_note(name, data, scratch_folder)

    def delete_note(self, name: str) -> None:
        """Remove a note, if it is there."""
        self._folder.delete_note(name)

    # Upkeep

    def expire(self) -> None:
        """Remove expired records, for at most `EXPIRE_SECONDS`. A failure shows in `last_error`."""
        try:
            self._folder.check_mount()
            with self._lock:
                self._measure_free_bytes()
            self._remove_due(time.monotonic() + EXPIRE_SECONDS)
        except OSError as error:
            self._expiry_error = str(error)
        else:
            self._expiry_error = None

    def tidy(self, force_scan: bool, keep: Container[bytes]) -> None:
        """Index what other daemons wrote, and evict down to the bounds. Without `force_scan`, only now and then."""
        self._folder.check_mount()
        with self._lock:
            self._measure_free_bytes()
        started = time.monotonic()
        if not force_scan and started < self._next_scan_at:
            return
        with self._lock:
            is_shared = self._scratch.remove_abandoned()
        daemons_changed_at = self._scratch.daemons_changed_at()
        if is_shared or daemons_changed_at != self._scanned_alone_at:  # another daemon writes here, or came and went
            self._scan()
            self._scanned_alone_at = None if is_shared else daemons_changed_at
            self._next_scan_at = started + SCAN_PAUSE_FACTOR * (time.monotonic() - started)
        with self._lock:
            if force_scan and self._ledger.quotas:
                for tenant in list(self._ledger.used_by_tenant):
                    self._enforce_quota(tenant, 0, keep)
            self._make_room(0, keep)

    def close(self) -> None:
        """Remove this daemon's scratch folder."""
        self._scratch.close()

    def _check_directory(self, directory: str) -> None:
        try:
            self._folder.ensure_exists()
        except NotMounted as error:
            raise ResourceUnavailable(f"cannot use {directory} for 'disk': {error}") from None
        except OSError as error:
            raise ValueError(f"cannot use {directory} for 'disk': {error.strerror}") from None
        for path in (directory, f"{directory}/{VERSION_FOLDER}"):
            if os.path.isdir(path) and not os.access(path, os.R_OK | os.W_OK | os.X_OK):
                raise ValueError(
                    f"cannot use {directory} for 'disk': this user may not write {path}; "
                    "to share a directory between users, give it as file:///PATH in 'remote'"
                )

    def _path(self, key: bytes) -> str:
        return f"{self._folder.path}/{record_path(key)}"

    def _stat(self, key: bytes) -> os.stat_result | None:
        with suppress_gone(), contextlib.suppress(NotADirectoryError):
            return os.stat(self._path(key))
        return None

    @contextlib.contextmanager
    def _open_record(self, key: bytes) -> Iterator[int]:
        """Yield a record's file descriptor. A record that proves bad or unreadable is removed, and raises BadRecord."""
        try:
            with open(self._path(key), "rb", buffering=0) as file:
                yield file.fileno()
        except (BadRecord, OSError) as error:
            if isinstance(error, OSError) and error.errno not in UNREADABLE_ERRNOS:
                raise
            with self._lock:
                self._delete_record(key, "damaged")  # if this fails too, it is the disk that is at fault
            raise BadRecord(str(error)) from None

    def _try_write(self, header: Header, payload: Sequence[memoryview], keep: Container[bytes]) -> bool:
        """Reserve room under the lock, write the file without it, and then index the record."""
        size = header.record_bytes
        with self._lock:
            scratch_folder = self._scratch.ensure_exists()
            if not self._reserve_room(header, keep):
                return False
        try:
            if header.expires:
                self._folder.markers.add(Marker(header.expires, header.key))
            with self._folder.write_atomically(record_path(header.key), scratch_folder) as file:
                _write_record(file, header, payload)
        except BaseException:
            with self._lock:
                self._end_reservation(header.tenant, size)
            raise
        with self._lock:
            self._add_to_index(header, size)
            self._end_reservation(header.tenant, size)
        return True

    def _remove_due(self, deadline: float) -> None:
        """Remove the due records that the index has, and those that other daemons have marked."""
        failures: dict[bytes, OSError] = {}
        now = time.time()
        marked = itertools.takewhile(lambda marker: marker.expires <= now, self._folder.markers)
        for marker in itertools.chain(self._pop_due_from_index(), marked):
            try:
                self._remove_if_expired(marker.key)
                self._folder.markers.remove([marker])
            except OSError as error:
                failures[marker.key] = error
            heartbeat()
            if time.monotonic() > deadline:
                break
        if failures:
            with self._lock:
                for key, info in self.list_entries(failures):  # so that they are tried again
                    self._ledger.expiries.set(key, info.expires)
            raise OSError(f"cannot remove expired records: {next(iter(failures.values()))}")

    def _pop_due_from_index(self) -> Iterator[Marker]:
        """Yield the due records one at a time, so that those which the caller does not get to stay queued."""
        while True:
            with self._lock:
                due = list(self.list_entries(self._ledger.expiries.pop_due(limit=1)))
            if not due:
                return
            ((key, info),) = due
            yield Marker(info.expires, key)

    def _has_expired(self, key: bytes) -> bool:
        info = self._records.get(key)
        return info is not None and 0 < info.expires <= time.time() and self._remove_if_expired(key)

    def _remove_if_expired(self, key: bytes) -> bool:
        """Return whether a record is gone now. Its own header decides, as another daemon may have renewed it."""
        with contextlib.suppress(BadRecord):
            if self.describe(key):
                return False
        with self._lock:
            if key in self._records:
                self._remove_from_index(key, "expired")
        return True

    def _update_expiry(self, header: Header) -> None:
        """Index a record anew if another daemon has rewritten it with another expiry."""
        info = self._records.get(header.key)
        if info and info.expires != header.expires:
            with self._lock:
                if header.key in self._records:
                    self._add_to_index(header, header.record_bytes)

    def _scan(self) -> None:
        """Bring the index in line with the files."""
        indexed = set(self._records)
        present = {key for key, _ in self._folder.record_files()}
        new_records = list(filter(None, map(self._scan_file, present - indexed)))
        new_records.sort(key=lambda scanned: (scanned.used_at_ns, scanned.header.key))
        with self._lock:
            for key in indexed - present:
                self._remove_from_index(key, "evicted")  # by another daemon, or the user
            for scanned in new_records:
                if scanned.header.key not in self._records:
                    self._add_to_index(scanned.header, scanned.size)

    def _scan_file(self, key: bytes) -> _ScannedRecord | None:
        """Describe a record, or return None for another program's file. A bad record is left for a read to remove."""
        status = self._stat(key)
        if status is None:
            return None
        try:
            start = read_first_bytes(self._path(key))
            if not is_record(start, key):
                return None
            header, _ = record.parse_header_block(start, key)
        except (OSError, BadRecord):  # it takes room all the same
            header = Header(key, parent=key, position=0, tokens=0, model="", tenant="", heads=1, layers=1, part_bytes=1)
        return _ScannedRecord(status.st_mtime_ns, header, status.st_size)

    # The remaining methods run under the lock.

    def _reserve_room(self, header: Header, keep: Container[bytes]) -> bool:
        """Evict until a record fits, and count its bytes as used. Return False if it cannot fit."""
        size = header.record_bytes
        tenant = header.tenant
        self._measure_free_bytes()
        if size > self.capacity_for(tenant):
            return False
        if header.key in self._records and not (self._fits(size) and self._ledger.fits_quota(tenant, size)):
            self._delete_record(header.key, None)  # the record that it replaces goes before any other
        if not (self._enforce_quota(tenant, size, keep) and self._make_room(size, keep)):
            return False
        self._charge(tenant, size)
        self._bytes_in_flight += size
        self._free_bytes -= size
        return True

    def _end_reservation(self, tenant: str, size: int) -> None:
        self._charge(tenant, -size)
        self._bytes_in_flight -= size

    def _add_to_index(self, header: Header, size: int) -> None:
        info = EntryInfo.from_header(header, size)
        old_info = self._records.get(header.key)
        if old_info == info:
            return
        if old_info:
            self._remove_from_index(header.key, None)
        self._records[header.key] = info
        self._charge(info.tenant, size)
        self._ledger.add(header)
        for on_change in self._watchers:
            on_change(header.key, True)

    def _remove_from_index(self, key: bytes, reason: str | None) -> None:
        info = self._records.pop(key, None)
        self._ledger.remove(key, info.tenant if info else None, reason)
        if info:
            self._charge(info.tenant, -info.size)
        for on_change in self._watchers:
            on_change(key, False)

    def _charge(self, tenant: str, size: int) -> None:
        self.used += size
        self._ledger.charge(tenant, size)

    def _measure_free_bytes(self) -> None:
        """Ask the volume for its room. A lower figure counts only now and then, as deletes are slow to show."""
        free_bytes = self._folder.free_bytes() - self._bytes_in_flight
        now = time.monotonic()
        if now > self._free_bytes_measured_at + MEASURE_SECONDS:
            self._free_bytes = free_bytes
            self._free_bytes_measured_at = now
        else:
            self._free_bytes = max(self._free_bytes, free_bytes)

    def _fits(self, size: int) -> bool:
        return self.used + size <= self.capacity and size <= self._free_bytes

    def _delete_record(self, key: bytes, reason: str | None) -> None:
        with suppress_gone():
            try:
                os.unlink(self._path(key))
            except IsADirectoryError:
                os.rmdir(self._path(key))
        if info := self._records.get(key):
            self._free_bytes += info.size
            if info.expires:
                with contextlib.suppress(OSError):  # a marker that stays is removed when it is due
                    self._folder.markers.remove([Marker(info.expires, key)])
        self._remove_from_index(key, reason)

    def _enforce_quota(self, tenant: str, size: int, keep: Container[bytes]) -> bool:
        """Evict a tenant's records until `size` more bytes fit in its quota. Return False if they cannot."""
        while not self._ledger.fits_quota(tenant, size):
            victim = self._ledger.tenant_victim(tenant, lambda key: key not in keep)
            if victim is None:
                return False
            self._delete_record(victim, "quota")
        return True

    def _make_room(self, size: int, keep: Container[bytes]) -> bool:
        """Evict records until `size` more bytes fit in the tier and on its volume. Return False if they cannot."""
        while not self._fits(size):
            victim = self._ledger.policy.victim(lambda key: key not in keep)
            if victim is None:
                return False
            self._delete_record(victim, "evicted")
        return True


def _parse_header(fd: int, raw_header: bytes, key: bytes) -> Header:
    """Return an open record's header, with the token ids from the end of its file."""
    size = os.fstat(fd).st_size
    return record.parse(raw_header, key, size, lambda count: os.pread(fd, count, size - count))


def _write_record(file: io.BufferedWriter, header: Header, payload: Sequence[memoryview]) -> None:
    """Write the payload and the token ids, and then the header, which has their checksum."""
    # There is no fsync: a record that a power cut tears fails its checksum, and is a miss.
    checksum = record.new_checksum()
    file.seek(HEADER_BYTES)
    for piece in split_views(payload):
        file.write(piece)
        checksum.update(piece)
    file.write(header.token_bytes)
    file.seek(0)
    file.write(record.build_header_block(header, checksum))
