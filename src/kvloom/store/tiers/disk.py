"""The disk tier: one record a file, at a path that follows from its key.

Invariant: a file gets its name only when it is whole, and is verified on every read. So the files are the only
truth. The accounting in memory serves the size bound alone, and a scan rebuilds it.

Each daemon writes through a scratch folder of its own, which it keeps locked. A folder with no lock is what
a killed daemon left; one with a lock means that the directory is shared, and needs scanning now and then.
"""

import contextlib
import errno
import fcntl
import os
import shutil
import threading
import time
import uuid
from collections.abc import Callable, Container, Iterator, Sequence

from kvloom import record
from kvloom.record import HEADER_BYTES, BadRecord, Header
from kvloom.store.eviction import Lru
from kvloom.store.tiers.backend import FOLDER, key_of, path_of
from kvloom.store.tiers.base import pieces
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
        self._scratches = os.path.join(self._root, "tmp")
        self._lock = threading.Lock()
        self._sizes: dict[bytes, int] = {}
        self._order = Lru()
        self._scratch: tuple[str, int] | None = None  # its path, and the descriptor that locks it
        self._scanned_at: int | None = None  # the mtime of `_scratches` at the last scan made alone
        self._next_scan = 0.0
        self._watchers: list[Callable[[bytes, bool], object]] = []
        try:
            os.makedirs(directory, mode=0o700, exist_ok=True)
        except OSError as error:
            raise ValueError(f"cannot use {directory} for 'disk': {error.strerror}") from None
        if not os.access(directory, os.R_OK | os.W_OK | os.X_OK):
            raise ValueError(f"cannot use {directory} for 'disk': this user may not write there")

    def check(self) -> None:
        os.stat(self._directory)

    def contains(self, keys: Sequence[bytes]) -> list[bool]:
        return [self._status(key) is not None for key in keys]

    def holds(self, key: bytes) -> bool:
        return key in self._sizes

    def watch(self, tell: Callable[[bytes, bool], object]) -> None:
        # Without the lock, which a hung disk may hold. A key that is told twice does no harm.
        self._watchers.append(tell)
        for key in list(self._sizes):
            tell(key, True)

    def describe(self, keys: Sequence[bytes]) -> list[Header | BadRecord | None]:
        return list(map(self._describe, keys))

    def read(self, header: Header, into: Sequence[memoryview]) -> Header | None:
        with contextlib.suppress(FileNotFoundError), self._open(header.key) as fd:
            raw = os.read(fd, HEADER_BYTES)
            if _parse(fd, raw, header.key) != header:
                return None  # it was replaced since `describe`
            checksum = record.checksum()
            for piece in pieces(into):
                if os.readv(fd, [piece]) != len(piece):
                    raise BadRecord("it ends early")
                checksum.update(piece)
            record.verify(raw, checksum)
            with self._lock:  # it may be another daemon's, and not scanned yet
                self._account(header.key, header.record_bytes)
            return header
        return None

    def write(self, header: Header, payload: Sequence[memoryview], keep: Container[bytes]) -> bool:
        size, path = header.record_bytes, self._path(header.key)
        with self._lock:
            temporary = os.path.join(self._own_scratch(), uuid.uuid4().hex)
            if header.key in self._sizes:
                self._delete(header.key)
            if size > self.capacity or not self._make_room(size, keep):
                return False
            self.used += size
        try:
            _write_file(temporary, header, payload)
            os.makedirs(os.path.dirname(path), mode=0o700, exist_ok=True)
            os.replace(temporary, path)
        except OSError:
            with self._lock:
                self.used -= size
            with contextlib.suppress(OSError):
                os.unlink(temporary)
            raise
        with self._lock:
            self.used -= size
            self._account(header.key, size)
        return True

    def touch(self, keys: Sequence[bytes]) -> None:
        now = time.time_ns()
        for age, key in enumerate(keys):  # the times carry the order over a restart
            with contextlib.suppress(FileNotFoundError):
                os.utime(self._path(key), ns=(now, now - age))
        with self._lock:
            self._order.touch(keys)

    def tidy(self, now: bool, keep: Container[bytes]) -> None:
        started = time.monotonic()
        if not now and started < self._next_scan:
            return
        with self._lock:
            shared = self._sweep_scratches()
        changed = os.stat(self._scratches).st_mtime_ns if os.path.isdir(self._scratches) else 0
        if shared or changed != self._scanned_at:  # another daemon writes here, or came and went
            self._scan()
            self._scanned_at = None if shared else changed
            self._next_scan = started + SCAN_PAUSE * (time.monotonic() - started)
        with self._lock:
            self._make_room(0, keep)

    def close(self) -> None:
        if scratch := self._scratch:
            self._scratch = None
            shutil.rmtree(scratch[0], ignore_errors=True)
            os.close(scratch[1])

    def _path(self, key: bytes) -> str:
        return f"{self._directory}/{path_of(key)}"

    def _describe(self, key: bytes) -> Header | BadRecord | None:
        try:
            with self._open(key) as fd:
                return _parse(fd, os.pread(fd, HEADER_BYTES, 0), key)
        except FileNotFoundError:
            return None
        except BadRecord as error:
            return error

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
                self._delete(key)  # if this fails too, it is the disk that is at fault
            raise BadRecord(str(error)) from None

    def _scan(self) -> None:
        known, present = set(self._sizes), set[bytes]()
        for shard in range(256):
            with contextlib.suppress(FileNotFoundError):
                names = os.listdir(f"{self._root}/{shard:02x}")
                present.update(filter(None, map(key_of, names)))
        new = [(s.st_mtime_ns, key, s.st_size) for key in present - known if (s := self._status(key))]
        new.sort()
        with self._lock:
            for key in known - present:
                self._forget(key)
            for _, key, size in new:
                self._account(key, size)

    # The rest runs under the lock.

    def _account(self, key: bytes, size: int) -> None:
        self.used += size - (known := self._sizes.get(key, 0))
        self._sizes[key] = size
        self._order.add(key)
        if size != known:
            self._tell(key, True)

    def _forget(self, key: bytes) -> None:
        self.used -= self._sizes.pop(key, 0)
        self._order.discard(key)
        self._tell(key, False)

    def _delete(self, key: bytes) -> None:
        with contextlib.suppress(FileNotFoundError):
            try:
                os.unlink(self._path(key))
            except IsADirectoryError:
                os.rmdir(self._path(key))
        self._forget(key)

    def _make_room(self, size: int, keep: Container[bytes]) -> bool:
        while self.used + size > self.capacity:
            if (victim := self._order.victim(lambda key: key not in keep)) is None:
                return False
            self._delete(victim)
        return True

    def _own_scratch(self) -> str:
        while self._scratch is None or not os.path.isdir(self._scratch[0]):  # the user may have emptied it all
            self.close()
            path = os.path.join(self._scratches, uuid.uuid4().hex)
            os.makedirs(self._root, mode=0o700, exist_ok=True)
            os.makedirs(path, mode=0o700)
            with contextlib.suppress(FileNotFoundError):  # another daemon swept it before it was locked
                self._scratch = path, os.open(path, os.O_RDONLY | os.O_CLOEXEC)
                fcntl.flock(self._scratch[1], fcntl.LOCK_EX)
        return self._scratch[0]

    def _sweep_scratches(self) -> bool:
        """Remove what killed daemons left. True if another daemon is alive."""
        shared = False
        for name in os.listdir(self._scratches) if os.path.isdir(self._scratches) else ():
            path = os.path.join(self._scratches, name)
            if self._scratch and path == self._scratch[0]:
                continue
            with contextlib.suppress(FileNotFoundError):
                fd = os.open(path, os.O_RDONLY | os.O_CLOEXEC)
                try:
                    fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(path, ignore_errors=True)
                except BlockingIOError:
                    shared = True
                finally:
                    os.close(fd)
        return shared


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
