"""The disk tier: one record a file, at a path that follows from its key.

Invariant: a file gets its name only when it is whole, and is verified on every read. So the files are the only
truth. The accounting in memory serves bounds, expiry and listings alone, and a scan rebuilds it.
"""

import contextlib
import errno
import os
import threading
import time
import uuid
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence

from kvloom import record
from kvloom.record import HEADER_BYTES, BadRecord, Header
from kvloom.store.eviction import Lru
from kvloom.store.expiries import Expiries
from kvloom.store.past import Past
from kvloom.store.shares import Shares
from kvloom.store.tiers.backend import FOLDER, key_of, path_of
from kvloom.store.tiers.backend import SUFFIX as SUFFIX
from kvloom.store.tiers.base import PIECE_BYTES as PIECE_BYTES
from kvloom.store.tiers.base import Label, one_by_one, pieces
from kvloom.store.tiers.scratch import Scratch
from kvloom.wire import DISK

SCAN_PAUSE = 20  # times the last scan's duration, so that a shared directory's scans take 5% of a thread
_OF_ONE_FILE = (errno.EIO, errno.EACCES, errno.EISDIR, errno.EBADMSG)


class DiskTier:
    name = kind = DISK
    trouble = None

    def __init__(self, directory: str, capacity: int) -> None:
        self.capacity = capacity
        self.used = 0  # by records, and by those being written
        self._directory, self._root = directory, os.path.join(directory, FOLDER)
        self._scratch = Scratch(self._root)
        self._lock = threading.Lock()
        self.past = Past()
        self._labels: dict[bytes, Label] = {}
        self._order, self._shares, self._expiries = Lru(), Shares(), Expiries()
        self._scanned_at: int | None = None  # the scratch folders' last change, at the last scan made alone
        self._next_scan = 0.0
        self._watchers: list[Callable[[bytes, bool], object]] = []
        try:
            os.makedirs(directory, mode=0o700, exist_ok=True)
        except OSError as error:
            raise ValueError(f"cannot use {directory} for 'disk': {error.strerror}") from None
        if not os.access(directory, os.R_OK | os.W_OK | os.X_OK):
            raise ValueError(f"cannot use {directory} for 'disk': this user may not write there")

    def capacity_for(self, tenant: str) -> float:
        return min(self.capacity, self._shares.quota(tenant))

    def used_by_tenant(self) -> Mapping[str, int]:
        return dict(self._shares.used)

    def set_quotas(self, quotas: Mapping[str, int]) -> None:
        self._shares.quotas = quotas

    def check(self) -> None:
        os.stat(self._directory)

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
        with contextlib.suppress(FileNotFoundError):
            with self._open(key) as fd:
                header = _parse(fd, os.pread(fd, HEADER_BYTES, 0), key)
            if not header.expired:
                return header
            self.delete([key], "expired")
        return None

    def describe_all(self, keys: Sequence[bytes]) -> list[Header | BadRecord | None]:
        return one_by_one(self.describe, keys)

    def labels(self, keys: Iterable[bytes] | None) -> list[tuple[bytes, Label]]:
        labels = self._labels
        return [(key, label) for key in list(labels if keys is None else keys) if (label := labels.get(key))]

    def delete(self, keys: Sequence[bytes], why: str | None) -> None:
        for key in keys:
            with self._lock:
                self._delete(key, why)

    def expire(self) -> None:
        if self._expiries:
            with self._lock:
                for key in self._expiries.take_due():
                    self._delete(key, "expired")

    def read(self, header: Header, into: Sequence[memoryview]) -> bool:
        with contextlib.suppress(FileNotFoundError), self._open(header.key) as fd:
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
        size, path, tenant = header.record_bytes, self._path(header.key), header.tenant
        with self._lock:
            temporary = os.path.join(self._scratch.own(), uuid.uuid4().hex)
            if header.key in self._labels:
                self._delete(header.key, None)
            if size > self.capacity_for(tenant) or not (self._trim(tenant, size, keep) and self._make_room(size, keep)):
                return False
            self._charge(tenant, size)
        try:
            _write_file(temporary, header, payload)
            os.makedirs(os.path.dirname(path), mode=0o700, exist_ok=True)
            os.replace(temporary, path)
        except OSError:
            with self._lock:
                self._charge(tenant, -size)
            with contextlib.suppress(OSError):
                os.unlink(temporary)
            raise
        with self._lock:
            self._account(header, size)
            self._charge(tenant, -size)
        return True

    def touch(self, keys: Sequence[bytes]) -> None:
        now = time.time_ns()
        for age, key in enumerate(keys):  # the times carry the order over a restart
            with contextlib.suppress(FileNotFoundError):
                os.utime(self._path(key), ns=(now, now - age))
        with self._lock:
            self._order.touch(keys)
            for key in reversed(keys):
                if label := self._labels.get(key):
                    self._shares.touch(label.tenant, [key])

    def tidy(self, now: bool, keep: Container[bytes]) -> None:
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
        return f"{self._directory}/{path_of(key)}"

    def _is_expired(self, key: bytes) -> bool:
        return bool((label := self._labels.get(key)) and 0 < label.expires <= time.time())

    def _tell(self, key: bytes, held: bool) -> None:
        for tell in self._watchers:
            tell(key, held)

    def _status(self, key: bytes) -> os.stat_result | None:
        try:
            return os.stat(self._path(key))
        except FileNotFoundError:
            return None

    @contextlib.contextmanager
    def _open(self, key: bytes) -> Iterator[int]:
        """A record's descriptor. A record that proves bad is removed."""
        try:
            with open(self._path(key), "rb", buffering=0) as file:
                yield file.fileno()
        except (BadRecord, OSError) as error:
            if isinstance(error, OSError) and error.errno not in _OF_ONE_FILE:
                raise
            with self._lock:
                self._delete(key, "damaged")  # if this fails too, it is the disk that is at fault
            raise BadRecord(str(error)) from None

    def _scan(self) -> None:
        known, present = set(self._labels), set[bytes]()
        for shard in range(256):
            with contextlib.suppress(FileNotFoundError):
                names = os.listdir(f"{self._root}/{shard:02x}")
                present.update(filter(None, map(key_of, names)))
        new = sorted(filter(None, map(self._survey, present - known)), key=lambda found: (found[0], found[1].key))
        with self._lock:
            for key in known - present:
                self._forget(key, "evicted")  # by another daemon, or the user
            for _, header, size in new:
                if header.key not in self._labels:
                    self._account(header, size)

    def _survey(self, key: bytes) -> tuple[int, Header, int] | None:
        """A file's time, what it claims to be, and its size. A bad one is left for a read to count."""
        if (status := self._status(key)) is None:
            return None
        header = Header(key, key, 0, 0, "", "", 1, 1, 1)
        with contextlib.suppress(OSError, BadRecord):
            fd = os.open(self._path(key), os.O_RDONLY | os.O_NONBLOCK)
            try:
                header, _ = record.outline(os.pread(fd, HEADER_BYTES, 0), key)
            finally:
                os.close(fd)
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

    def _delete(self, key: bytes, why: str | None) -> None:
        with contextlib.suppress(FileNotFoundError):
            try:
                os.unlink(self._path(key))
            except IsADirectoryError:
                os.rmdir(self._path(key))
        self._forget(key, why)

    def _trim(self, tenant: str, size: int, keep: Container[bytes]) -> bool:
        while not self._shares.fits(tenant, size):
            if (victim := self._shares.victim(tenant, lambda key: key not in keep)) is None:
                return False
            self._delete(victim, "quota")
        return True

    def _make_room(self, size: int, keep: Container[bytes]) -> bool:
        while self.used + size > self.capacity:
            if (victim := self._order.victim(lambda key: key not in keep)) is None:
                return False
            self._delete(victim, "evicted")
        return True


def _parse(fd: int, raw: bytes, key: bytes) -> Header:
    size = os.fstat(fd).st_size
    return record.parse(raw, key, size, lambda count: os.pread(fd, count, size - count))


def _write_file(path: str, header: Header, payload: Sequence[memoryview]) -> None:
    # No fsync: a record that a power cut tears fails its checksum, and is a miss.
    with open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        checksum = record.checksum()
        file.seek(HEADER_BYTES)
        for piece in pieces(payload):
            file.write(piece)
            checksum.update(piece)
        file.write(header.text)
        file.seek(0)
        file.write(record.seal(header, checksum))
