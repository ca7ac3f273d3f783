"""`DiskTier`: takes each of the store's calls to the right directories, and runs the scans and the upkeep."""

import contextlib
import threading
import time
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from kvloom.core.protocol import DISK
from kvloom.core.record import BadRecord, Header
from kvloom.store.breaker import heartbeat
from kvloom.store.eviction import EntryInfo
from kvloom.store.miss_history import MissHistory
from kvloom.store.tiers.disk.calls import Call
from kvloom.store.tiers.disk.directory import DiskDirectory
from kvloom.store.tiers.disk.directory_set import POLL_SECONDS, DirectorySet, Member
from kvloom.store.tiers.disk.eviction import DiskEviction
from kvloom.store.tiers.disk.index import DiskIndex, Reservation
from kvloom.store.tiers.disk.scan import SCAN_THREADS
from kvloom.store.tiers.disk.space import DiskSpace
from kvloom.store.tiers.folder import FULL_ERRNOS
from kvloom.store.tiers.tier import with_later_expiry

EXPIRE_SECONDS = 0.5  # of each second may go to removing expired records
SAVE_SECONDS = 30.0  # between the rounds in which used records' files get their new times
RETRIES_WHEN_FULL = 2  # of a write, as others may take the room that it has made
POSITION_NOTE_PREFIX = "position-"  # of the notes that say which clears a directory has applied


class DiskTier:
    """A `LocalTier` in one or more directories, which several daemons of one user may share."""

    name = DISK
    kind = DISK

    def __init__(self, directories: str | Sequence[str], capacity: int, eviction: str = "lru") -> None:
        """`capacity` is for all directories together.

        Raise ValueError if a directory can never be used, and `ResourceUnavailable` if none has its volume.
        """
        paths = [directories] if isinstance(directories, str) else directories
        self.capacity = capacity
        self.num_directories = len(paths)
        self.is_shared = False  # with another daemon, as of the last `expire`
        self._index = DiskIndex()
        self._eviction = DiskEviction(self._index, eviction)
        self._scan_lock = threading.Lock()
        self._last_keep: Container[bytes] | None = None  # None until the first `tidy`
        self._expiry_error: str | None = None
        self._next_save_at = time.monotonic() + SAVE_SECONDS
        self._saves: list[Call[Any]] = []
        self._directories = DirectorySet(paths, self._index, self._scan_after_return)
        self._space = DiskSpace(capacity, self._index, self._directories, self._eviction)

    # What the index knows. None of this blocks.

    @property
    def used(self) -> int:
        """The bytes of the records, and of those being written."""
        return self._index.used

    @property
    def last_error(self) -> str | None:
        """Which directories are absent, or why the tier has no room at all, or cannot remove expired records."""
        if absence := self._directories.absence:
            return absence
        if self._space.volume_bytes <= 0:
            paths = ", ".join(member.directory.path for member in self._directories.members)
            return f"the volume of {paths} is full of other files"
        return self._expiry_error

    @property
    def has_absent_directories(self) -> bool:
        """Whether some directory has failed, and is not back yet."""
        return len(self._directories.working) < self.num_directories

    @property
    def has_seen_expiry(self) -> bool:
        """Whether the index has ever had a record with a `ttl`."""
        return self._index.has_seen_expiry

    def set_history(self, history: MissHistory) -> None:
        """Report the records that arrive and leave to `history`."""
        self._index.history = history

    def set_quotas(self, quotas: Mapping[str, int]) -> None:
        """Set the tenants' quotas, in bytes."""
        self._space.quotas = quotas

    def used_by_tenant(self) -> Mapping[str, int]:
        """Return the bytes that each tenant's records take."""
        return self._index.used_by_tenant()

    def capacity_for(self, tenant: str) -> float:
        """Return the least of the tier's size, the tenant's quota, and what the volumes have room for."""
        return self._space.capacity_for(tenant)

    def is_indexed(self, key: bytes) -> bool:
        """Return whether the index has `key`."""
        return self._index.locate(key) is not None

    def list_entries(self, keys: Iterable[bytes] | None) -> Iterator[tuple[bytes, EntryInfo]]:
        """Yield what the index has of these keys, or with None of all."""
        if keys is None:
            return self._index.entries()
        return ((indexed.key, indexed.info) for indexed in map(self._index.get, keys) if indexed)

    def watch(self, on_change: Callable[[bytes, bool], object]) -> None:
        """Call `on_change` for each indexed key, and later for each that arrives or leaves."""
        self._index.watch(on_change)

    def record_matches(self, keys: Sequence[bytes]) -> None:
        """Have the eviction policy learn from a blend's matches."""
        self._eviction.record_matches(keys)

    def record_request(self, chain: Sequence[bytes], num_hits: int) -> None:
        """Have the eviction policy learn from one request."""
        self._eviction.record_request(chain, num_hits)

    # Reading

    def check(self) -> None:
        """Raise OSError if no directory is usable."""
        self._directories.call_each(lambda directory: directory.folder.ensure_exists())

    def contains(self, keys: Sequence[bytes]) -> list[bool]:
        """Return whether each key has a file that has not expired."""

        def find_keys(directory: DiskDirectory) -> list[bytes]:
            return [key for key in self._possibly_in(directory, keys) if directory.contains(key)]

        found = {key for keys_there in self._directories.call_each(find_keys) for key in keys_there or ()}
        return [key in found for key in keys]

    def describe(self, key: bytes) -> Header | None:
        """Return a record's header, or None if there is no record. A bad one is removed, and raises BadRecord."""
        for member in self._members_that_may_have(key):
            if header := self._directories.call(member, partial(member.directory.describe, key)):
                return header
        return None

    def describe_all(self, keys: Sequence[bytes]) -> list[Header | BadRecord | None]:
        """Return what `describe` returns or raises for each key."""
        results: list[Header | BadRecord | None] = []
        for key in keys:
            try:
                results.append(self.describe(key))
            except BadRecord as error:
                results.append(error)
            heartbeat()
        return results

    def read(self, header: Header, into: Sequence[memoryview]) -> Header | None:
        """Fill `into` with the verified payload, and return the header. Return None if the record is gone."""
        for member in self._members_that_may_have(header.key):
            if self._directories.call(member, partial(member.directory.read, header, into), is_read=True):
                self._eviction.add(header.key)
                return header
        return None

    # Writing

    def write(self, header: Header, payload: Sequence[memoryview], keep: Container[bytes]) -> bool:
        """Store or replace a record, evicting others if need be. Return False if there is no room."""
        for other in self._members_that_may_have(header.key) if header.expires else ():
            if replaced := self._directories.call(other, partial(other.directory.inspect, header.key)):
                header = with_later_expiry(header, replaced.header)
        # A directory that fails is absent at the next attempt, and one that was full has room.
        for attempts_left in reversed(range(self.num_directories + RETRIES_WHEN_FULL)):
            reservation = self._space.reserve(header, keep)
            if reservation is None:
                return False
            member = self._directories.members[reservation.directory]
            try:
                if self._write_reserved(member, reservation, payload):
                    return True
            except OSError as error:
                is_full = error.errno in FULL_ERRNOS and attempts_left > 0
                if not (is_full and self._space.make_room_after_refusal(member, header.record_bytes, keep)):
                    raise
        return False

    def touch(self, keys: Sequence[bytes]) -> None:
        """Mark records as used, the first key most recently. Their files get those times later."""
        self._eviction.touch(keys)

    def clearing(self) -> contextlib.AbstractContextManager[None]:
        """Return a context in which a directory that fails is emptied before it is used again."""
        return self._directories.clearing()

    def start_clear(self) -> str | None:
        """Have the directories that a clear cannot reach emptied before their next use, and return which they are.

        One that has come back is scanned first, or the clear would not see its records.
        """
        missed = self._directories.note_clear()
        if any(member.scanner.is_forgotten for member in self._directories.working):
            self._scan_after_return()
        return missed

    def delete(self, keys: Sequence[bytes], reason: str | None) -> None:
        """Remove records. `reason` explains later misses."""

        def delete_in(directory: DiskDirectory) -> None:
            directory.folder.check_mount()
            # A clear does not trust the index: a directory that has just come back may have a second copy.
            directory.delete(keys if reason == "cleared" else self._possibly_in(directory, keys), reason)

        if reason == "cleared":  # first, as the fleet asks why a key has left as soon as the index drops it
            for key in keys:
                self._index.history.record_removal(key, reason)
        self._directories.call_each(delete_in)
        if reason == "cleared" and self.has_absent_directories:  # one may have failed since `start_clear`
            self._directories.note_clear()

    # Notes. Each directory has them all, so that any of them can be opened without the others.

    def read_note(self, name: str) -> bytes | None:
        """Return a note, or None if there is none.

        Where the directories differ, the latest counts. But the tier has applied only the clears that all of them have.
        """
        copies = sorted(filter(None, self._directories.call_each(lambda directory: directory.read_note(name))))
        if not copies:
            return None
        _, data = copies[0] if name.startswith(POSITION_NOTE_PREFIX) else copies[-1]
        return data

    def write_note(self, name: str, data: bytes) -> None:
        """Store or replace a note, all or nothing. A directory that is full may go without it."""

        def write_in(directory: DiskDirectory) -> OSError | bool:
            try:
                directory.write_note(name, data)
            except OSError as error:
                if error.errno not in FULL_ERRNOS:
                    raise
                return error
            return True

        results = self._directories.call_each(write_in)
        if True not in results:
            raise next((result for result in results if isinstance(result, OSError)), OSError(self.last_error))

    def delete_note(self, name: str) -> None:
        """Remove a note, if it is there."""
        self._directories.call_each(lambda directory: directory.folder.delete_note(name))

    def find_directory_with(self, relative_paths: Sequence[str]) -> str:
        """Return the working directory that has the latest file at one of these paths, or else the first."""

        def changed_at(member: Member) -> int:
            times = (self._directories.call(member, partial(member.directory.changed_at, p)) for p in relative_paths)
            return max(filter(None, times), default=0)

        opened = [member for member in self._directories.members if member.device_and_inode]
        return max(self._directories.working or opened, key=changed_at).directory.path

    # Upkeep

    def expire(self) -> None:
        """Remove expired records for at most `EXPIRE_SECONDS`, and save times of use. `last_error` shows a failure."""
        deadline = time.monotonic() + EXPIRE_SECONDS
        try:
            self._directories.call_each(lambda directory: directory.expire(deadline))
            self.is_shared = any(self._directories.call_each(lambda directory: directory.scratch.remove_abandoned()))
        except OSError as error:
            self._expiry_error = str(error)
        else:
            self._expiry_error = None
        self._eviction.update()
        if time.monotonic() > self._next_save_at and all(save.ended.done() for save in self._saves):
            self._next_save_at = time.monotonic() + SAVE_SECONDS
            self._saves = [member.threads.start(member.directory.save_times) for member in self._directories.working]

    def tidy(self, force_scan: bool, keep: Container[bytes]) -> None:
        """Index what other daemons wrote, and evict down to the bounds. Without `force_scan`, only now and then."""
        is_first = self._last_keep is None
        self._last_keep = keep
        self._tidy(keep, force_scan=force_scan, is_opening=is_first)

    def close(self) -> None:
        """Save the records' times of use, and remove this daemon's scratch folders."""
        self._directories.close()

    def _members_that_may_have(self, key: bytes) -> list[Member]:
        """Return the working directory that the index names, or else all: the record may not have been scanned."""
        working = self._directories.require_working()
        number = self._index.locate(key) if self.num_directories > 1 else None
        return [member for member in working if number in (None, member.directory.number)]

    def _possibly_in(self, directory: DiskDirectory, keys: Sequence[bytes]) -> Sequence[bytes]:
        if self.num_directories == 1:
            return keys
        return [key for key in keys if self._index.locate(key) in (None, directory.number)]

    def _write_reserved(self, member: Member, reservation: Reservation, payload: Sequence[memoryview]) -> bool:
        """Write a record into the room that it has reserved. Return False if the directory has become absent."""
        try:
            earlier_number = self._directories.call(member, partial(member.directory.write, reservation, payload))
        finally:
            self._space.release(reservation)
        if earlier_number is None:
            return False
        key = reservation.header.key
        self._eviction.add(key)
        earlier = self._directories.members[earlier_number]
        if earlier is not member:  # a scan found that copy during the write
            self._directories.call(earlier, partial(earlier.directory.unlink, key))
        return True

    def _scan_after_return(self) -> None:
        if self._last_keep is not None:  # or else the first `tidy` is still to come
            self._tidy(self._last_keep, force_scan=True, is_opening=True)

    def _tidy(self, keep: Container[bytes], *, force_scan: bool, is_opening: bool) -> None:
        while not self._scan_lock.acquire(timeout=POLL_SECONDS if force_scan else 0):
            if not force_scan:
                return
            heartbeat()
        self._space.is_opening = is_opening
        try:
            if self._scan(force=force_scan):
                self._eviction.catch_up()
            if force_scan:
                self._space.enforce_quotas(keep)
            self._space.trim(keep)
        finally:
            self._space.is_opening = False
            self._scan_lock.release()

    def _scan(self, *, force: bool) -> bool:
        """Scan the directories that may have changed, all at once. Return whether there were any."""
        directories = self._directories
        working = directories.require_working()
        members = [member for member in working if directories.call(member, partial(member.scanner.begin, force=force))]
        calls = [(member, member.threads.start(member.scanner.work)) for member in members * SCAN_THREADS]
        results = directories.wait_for_all(calls)
        failed = {member for (member, _), result in zip(calls, results, strict=True) if not result}
        for member in members:
            if member not in failed:
                member.scanner.end()
        return bool(members)
