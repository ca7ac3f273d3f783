"""The disk tier: one record a file, at a path that follows from its key.

Invariant: a file gets its name only when it is whole, and is verified on every read. So the files are the only
truth. The accounting in memory serves bounds, expiry and listings alone, and a scan rebuilds it.
"""

import contextlib
import io
import itertools
import math
import os
import threading
import time
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence

from kvloom.core import record
from kvloom.core.host import Unavailable
from kvloom.core.protocol import DISK
from kvloom.core.record import HEADER_BYTES, BadRecord, Header
from kvloom.store.breaker import alive
from kvloom.store.eviction import Lru
from kvloom.store.expiries import Expiries
from kvloom.store.miss_history import Past
from kvloom.store.shares import Shares
from kvloom.store.tiers.backend import FOLDER, is_record, path_of
from kvloom.store.tiers.backend import SUFFIX as SUFFIX
from kvloom.store.tiers.base import PIECE_BYTES as PIECE_BYTES
from kvloom.store.tiers.base import Label, one_by_one, pieces, with_longer_claim
from kvloom.store.tiers.folder import FULL, UNREADABLE, Folder, first_bytes, suppress_gone
from kvloom.store.tiers.markers import Marker
from kvloom.store.tiers.mounts import NotMounted
from kvloom.store.tiers.scratch import Scratch

SCAN_PAUSE = 20  # times the last scan's duration, so that a shared directory's scans take 5% of a thread
EXPIRE_SECONDS = 0.5  # of each second may go to removing expired records, as writes wait meanwhile
MEASURE_SECONDS = 1.0  # that a file system gets to show the room of deleted files
EVICT_WHEN_FULL = 0.05  # of the records, after a write that found no room although the volume showed some


class DiskTier:
    name = kind = DISK

    def __init__(self, directory: str, capacity: int) -> None:
        self.capacity = capacity
        self.used = 0  # by records, and by those being written
        self.past = Past()
        self._folder = Folder(directory, private=True)
        self._scratch = Scratch(self._folder)
        self._lock = threading.Lock()
        self._labels: dict[bytes, Label] = {}
        self._order = Lru()
        self._shares = Shares()
        self._expiries = Expiries()
        self._scanned_at: int | None = None  # the scratch folders' last change, at the last scan made alone
        self._next_scan = 0.0
        self._writing = 0  # bytes of the writes that are running
        self._room = math.inf  # on the volume, for further writes
        self._measured_at = -math.inf
        self._error: str | None = None
        self._watchers: list[Callable[[bytes, bool], object]] = []
        try:
            self._folder.require()
        except NotMounted as error:
            raise Unavailable(f"cannot use {directory} for 'disk': {error}") from None
        except OSError as error:
            raise ValueError(f"cannot use {directory} for 'disk': {error.strerror}") from None
        for path in filter(os.path.isdir, (directory, f"{directory}/{FOLDER}")):
            if not os.access(path, os.R_OK | os.W_OK | os.X_OK):
                raise ValueError(
                    f"cannot use {directory} for 'disk': this user may not write {path}; "
                    "to share a directory between users, give it as file:///PATH in 'remote'"
                )

    @property
    def trouble(self) -> str | None:
        if self.used + self._room <= 0:
            return f"the volume of {self._folder.path} is full of other files"
        return self._error

    def capacity_for(self, tenant: str) -> float:
        return min(self.capacity, self._shares.quota(tenant), max(self.used + self._room, 0))

    def used_by_tenant(self) -> Mapping[str, int]:
        return dict(self._shares.used)

    def set_quotas(self, quotas: Mapping[str, int]) -> None:
        self._shares.quotas = quotas

    def check(self) -> None:
        self._folder.require()

    def contains(self, keys: Sequence[bytes]) -> list[bool]:
        return [self._status(key) is not None and not self._is_expired(key) for key in keys]

    def holds(self, key: bytes) -> bool:
        return key in self._labels

    def watch(self, tell: Callable[[bytes, bool], object]) -> None:
        # Without the lock, which a hung disk may hold. A key that is told twice does no harm.
        self._watchers.append(tell)
        for key in list(self._labels):
            tell(key, True)

    def describe(self, key: bytes) -> Header | None:
        """None if there is no such record. A bad one is removed, and raises BadRecord."""
        with suppress_gone():
            with self._open(key) as fd:
                header = _parse(fd, os.pread(fd, HEADER_BYTES, 0), key)
            if not header.expired:
                self._follow_rewrite(header)
                return header
            self.delete([key], "expired")
        return None

    def describe_all(self, keys: Sequence[bytes]) -> list[Header | BadRecord | None]:
        return one_by_one(self.describe, keys)

    def labels(self, keys: Iterable[bytes] | None) -> Iterator[tuple[bytes, Label]]:
        labels = self._labels
        return ((key, label) for key in list(labels if keys is None else keys) if (label := labels.get(key)))

    def delete(self, keys: Sequence[bytes], why: str | None) -> None:
        self._folder.check_mount()
        for key in keys:
            with self._lock:
                self._delete(key, why)

    def expire(self) -> None:
        try:
            self._folder.check_mount()
            with self._lock:
                self._measure_room()
            self._expire_due(time.monotonic() + EXPIRE_SECONDS)
        except OSError as error:
            self._error = str(error)
        else:
            self._error = None

    def read_note(self, name: str) -> bytes | None:
        return self._folder.read_note(name)

    def write_note(self, name: str, data: bytes) -> None:
        with self._lock:
            scratch = self._scratch.own()
        self._folder.write_note(name, data, scratch)

    def delete_note(self, name: str) -> None:
        self._folder.delete_note(name)

    def read(self, header: Header, into: Sequence[memoryview]) -> bool:
        with suppress_gone(), self._open(header.key) as fd:
            raw = os.read(fd, HEADER_BYTES)
            if _parse(fd, raw, header.key) != header:
                return False  # it was replaced since `describe`
            checksum = record.checksum()
            for piece in pieces(into):
                if os.readv(fd, [piece]) != len(piece):
                    raise BadRecord("it ends early")
                checksum.update(piece)
            record.verify(raw, checksum)
            with self._lock:  # it may be another daemon's, and not scanned yet
                self._account(header, header.record_bytes)
            return True
        return False

    def write(self, header: Header, payload: Sequence[memoryview], keep: Container[bytes]) -> bool:
        if header.expires:
            with contextlib.suppress(OSError, BadRecord):
                old, _ = record.outline(first_bytes(self._path(header.key)), header.key)
                header = with_longer_claim(header, old)
        try:
            return self._write(header, payload, keep)
        except OSError as error:
            if error.errno not in FULL:
                raise
            # Another program was faster, or the limit is a quota or the count of files.
            with self._lock:
                self._room = min(self._room, -EVICT_WHEN_FULL * self.used)
                self._measured_at = -math.inf
                if not self._make_room(header.record_bytes, keep):
                    raise
        return self._write(header, payload, keep)

    def touch(self, keys: Sequence[bytes]) -> None:
        now = time.time_ns()
        for age, key in enumerate(keys):  # the times carry the order over a restart
            with suppress_gone():
                os.utime(self._path(key), ns=(now, now - age), follow_symlinks=False)
        with self._lock:
            self._order.touch(keys)
            for key in reversed(keys):
                if label := self._labels.get(key):
                    self._shares.touch(label.tenant, [key])

    def tidy(self, now: bool, keep: Container[bytes]) -> None:
        self._folder.check_mount()
        with self._lock:
            self._measure_room()
        started = time.monotonic()
        if not now and started < self._next_scan:
            return
        with self._lock:
            shared = self._scratch.sweep()
        changed = self._scratch.changed_at()
        if shared or changed != self._scanned_at:  # another daemon writes here, or came and went
            self._scan()
            self._scanned_at = None if shared else changed
            self._next_scan = started + SCAN_PAUSE * (time.monotonic() - started)
        with self._lock:
            for tenant in list(self._shares.used) if now and self._shares.quotas else ():
                self._trim(tenant, 0, keep)
            self._make_room(0, keep)

    def close(self) -> None:
        self._scratch.close()

    def _path(self, key: bytes) -> str:
        return f"{self._folder.path}/{path_of(key)}"

    def _write(self, header: Header, payload: Sequence[memoryview], keep: Container[bytes]) -> bool:
        size = header.record_bytes
        tenant = header.tenant
        with self._lock:
            scratch = self._scratch.own()
            self._measure_room()
            if size > self.capacity_for(tenant):
                return False
            if header.key in self._labels and not (self._fits(size) and self._shares.fits(tenant, size)):
                self._delete(header.key, None)
            if not (self._trim(tenant, size, keep) and self._make_room(size, keep)):
                return False
            self._charge(tenant, size)
            self._writing += size
            self._room -= size
        written = False
        try:
            if header.expires:
                self._folder.markers.add(Marker(header.expires, header.key))
            with self._folder.replacing(path_of(header.key), scratch) as file:
                _write_record(file, header, payload)
            written = True
        finally:
            with self._lock:
                if written:
                    self._account(header, size)
                self._charge(tenant, -size)
                self._writing -= size
        return True

    def _expire_due(self, deadline: float) -> None:
        """Remove the due records that it has counted, and those that other daemons have marked."""
        failed: dict[bytes, OSError] = {}
        for marker in itertools.chain(self._counted_due(), self._folder.markers.due()):
            try:
                self._is_gone(marker.key)
                self._folder.markers.remove([marker])
            except OSError as error:
                failed[marker.key] = error
            alive()
            if time.monotonic() > deadline:
                break
        with self._lock:
            for key, label in self.labels(failed):
                self._expiries.set(key, label.expires)
        if failed:
            raise OSError(f"cannot remove expired records: {next(iter(failed.values()))}")

    def _counted_due(self) -> Iterator[Marker]:
        while True:
            with self._lock:
                due = list(self.labels(self._expiries.take_due(1)))
            if not due:
                return
            yield from (Marker(label.expires, key) for key, label in due)

    def _is_expired(self, key: bytes) -> bool:
        label = self._labels.get(key)
        return bool(label and 0 < label.expires <= time.time() and self._is_gone(key))

    def _is_gone(self, key: bytes) -> bool:
        """Remove a record if its own header has expired, as another daemon may have rewritten it for longer."""
        with contextlib.suppress(BadRecord):
            if self.describe(key):
                return False
        with self._lock:
            if key in self._labels:
                self._forget(key, "expired")
        return True

    def _follow_rewrite(self, header: Header) -> None:
        label = self._labels.get(header.key)
        if label and label.expires != header.expires:
            with self._lock:
                if header.key in self._labels:
                    self._account(header, header.record_bytes)

    def _tell(self, key: bytes, held: bool) -> None:
        for tell in self._watchers:
            tell(key, held)

    def _status(self, key: bytes) -> os.stat_result | None:
        with suppress_gone(), contextlib.suppress(NotADirectoryError):
            return os.stat(self._path(key))
        return None

    @contextlib.contextmanager
    def _open(self, key: bytes) -> Iterator[int]:
        """A record's descriptor. A record that proves bad is removed."""
        try:
            with open(self._path(key), "rb", buffering=0) as file:
                yield file.fileno()
        except (BadRecord, OSError) as error:
            if isinstance(error, OSError) and error.errno not in UNREADABLE:
                raise
            with self._lock:
                self._delete(key, "damaged")  # if this fails too, it is the disk that is at fault
            raise BadRecord(str(error)) from None

    def _scan(self) -> None:
        known = set(self._labels)
        present = {key for key, _ in self._folder.record_files()}
        new = sorted(filter(None, map(self._survey, present - known)), key=lambda found: (found[0], found[1].key))
        with self._lock:
            for key in known - present:
                self._forget(key, "evicted")  # by another daemon, or the user
            for _, header, size in new:
                if header.key not in self._labels:
                    self._account(header, size)

    def _survey(self, key: bytes) -> tuple[int, Header, int] | None:
        """Return a record's time, header and size, or None for another's file. A bad one is left for a read."""
        if (status := self._status(key)) is None:
            return None
        header = Header(key, key, 0, 0, "", "", 1, 1, 1)
        with contextlib.suppress(OSError, BadRecord):
            start = first_bytes(self._path(key))
            if not is_record(start, key):
                return None
            header, _ = record.outline(start, key)
        return status.st_mtime_ns, header, status.st_size

    # The rest runs under the lock.

    def _account(self, header: Header, size: int) -> None:
        key, label = header.key, Label.of(header, size)
        if (known := self._labels.get(key)) == label:
            return
        if known:
            self._forget(key, None)
        self._labels[key] = label
        self._charge(label.tenant, size)
        self._order.add(key)
        self._shares.add(label.tenant, key)
        self._expiries.set(key, label.expires)
        self.past.came(header)
        self._tell(key, True)

    def _forget(self, key: bytes, why: str | None) -> None:
        if label := self._labels.pop(key, None):
            self._shares.discard(label.tenant, key)
            self._charge(label.tenant, -label.size)
        self._order.discard(key)
        self._expiries.set(key, 0)
        if why:
            self.past.went(key, why)
        self._tell(key, False)

    def _charge(self, tenant: str, size: int) -> None:
        self.used += size
        self._shares.charge(tenant, size)

    def _measure_room(self) -> None:
        room = self._folder.room() - self._writing
        now = time.monotonic()
        if now > self._measured_at + MEASURE_SECONDS:
            self._room = room
            self._measured_at = now
        else:
            self._room = max(self._room, room)

    def _fits(self, size: int) -> bool:
        return self.used + size <= self.capacity and size <= self._room

    def _delete(self, key: bytes, why: str | None) -> None:
        with suppress_gone():
            try:
                os.unlink(self._path(key))
            except IsADirectoryError:
                os.rmdir(self._path(key))
        if label := self._labels.get(key):
            self._room += label.size
            if label.expires:
                with contextlib.suppress(OSError):  # it goes when it is due
                    self._folder.markers.remove([Marker(label.expires, key)])
        self._forget(key, why)

    def _trim(self, tenant: str, size: int, keep: Container[bytes]) -> bool:
        while not self._shares.fits(tenant, size):
            if (victim := self._shares.victim(tenant, lambda key: key not in keep)) is None:
                return False
            self._delete(victim, "quota")
        return True

    def _make_room(self, size: int, keep: Container[bytes]) -> bool:
        while not self._fits(size):
            if (victim := self._order.victim(lambda key: key not in keep)) is None:
                return False
            self._delete(victim, "evicted")
        return True


def _parse(fd: int, raw: bytes, key: bytes) -> Header:
    size = os.fstat(fd).st_size
    return record.parse(raw, key, size, lambda count: os.pread(fd, count, size - count))


def _write_record(file: io.BufferedWriter, header: Header, payload: Sequence[memoryview]) -> None:
    # No fsync: a record that a power cut tears fails its checksum, and is a miss.
    checksum = record.checksum()
    file.seek(HEADER_BYTES)
    for piece in pieces(payload):
        file.write(piece)
        checksum.update(piece)
    file.write(header.text)
    file.seek(0)
    file.write(record.seal(header, checksum))
