"""The directories of a disk tier: which of them work, and how a call reaches one.

A directory that fails or hangs becomes *absent*. Its records leave the index, the others go on, and a thread tries to
bring it back. The last working directory never becomes absent: its faults are the tier's, for the circuit breaker.

Invariant: a directory that was absent during a clear is emptied before it is used again. `roster.py` keeps that true
over restarts.
"""

import concurrent.futures
import contextlib
import errno
import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

from kvloom.core.host import ResourceUnavailable
from kvloom.core.threads import ThreadPool
from kvloom.store import breaker
from kvloom.store.tiers.disk import roster
from kvloom.store.tiers.disk.calls import Call, DirectoryThreads
from kvloom.store.tiers.disk.directory import DiskDirectory, ReadOnlyVolume
from kvloom.store.tiers.disk.index import DiskIndex
from kvloom.store.tiers.disk.scan import SCAN_THREADS, DirectoryScanner
from kvloom.store.tiers.folder import FULL_ERRNOS
from kvloom.store.tiers.tier import AbandonedRead

log = logging.getLogger("kvloom")
T = TypeVar("T")

POLL_SECONDS = 0.1  # between checks, while a call waits, that its directory does not hang
SILENT_POLLS = 3  # that must all find it hanging: after a pause of the whole process, any call looks so at first
RETRY_SECONDS = 1.0  # between attempts to bring a directory back
CLOSE_SECONDS = 2.0  # for saving the records' times of use
# These say nothing against a directory: its volume is full, or the process is short of memory or of descriptors.
PASSING_ERRNOS = {*FULL_ERRNOS, errno.ENOMEM, errno.EMFILE, errno.ENFILE}
MISSED_CLEAR = "it has missed a clear, and is being emptied"
THREADS_PER_DIRECTORY = 24  # more than the reads and writes that the store has in flight for each


class Member:
    """A directory, with its threads and its health."""

    def __init__(self, path: str, number: int, index: DiskIndex, num_threads: int) -> None:
        self.directory = DiskDirectory(path, number, index)
        self.scanner = DirectoryScanner(self.directory, index)
        self.threads = DirectoryThreads(num_threads)
        self.error: str | None = None  # why it is absent
        self.has_missed_clear = False
        self.id = ""  # in the roster
        self.device_and_inode: tuple[int, int] | None = None


class DirectorySet:
    """One or more directories. Unless a method says otherwise, it blocks, and raises OSError if the tier fails."""

    def __init__(self, paths: Sequence[str], index: DiskIndex, on_return: Callable[[], object]) -> None:
        """Raise ValueError if a directory can never be used, or none can now. `on_return` is called on a thread."""
        self._is_single = len(paths) == 1
        num_threads = SCAN_THREADS + 1 if self._is_single else THREADS_PER_DIRECTORY
        self.members = [Member(path, number, index, num_threads) for number, path in enumerate(paths)]
        self.working = list(self.members)  # it is replaced, and never changed
        self._on_return = on_return
        self._lock = threading.Lock()  # for `working`, and for what an absent directory has missed
        self._num_running_clears = 0
        self._roster_lock = threading.Lock()
        self._known_rosters: list[roster.Roster | None] = []  # as they were last read
        self._closed = threading.Event()
        self._recovery_threads = ThreadPool("disk-recovery", len(paths))
        if self._is_single:
            self.members[0].directory.open()
            return
        self._recovery_threads.start()  # now, as no thread can start once memory is short
        try:
            self._open_several()
        except BaseException:
            self.close()
            raise

    @property
    def absence(self) -> str | None:
        """Which directories are absent, and why. It never blocks."""
        errors = [f"{member.directory.path} is not in use: {member.error}" for member in self.members if member.error]
        return "; ".join(errors) or None

    # Calls

    def require_working(self) -> list[Member]:
        """Return the working directories, of which there is at least one. It never blocks."""
        if working := self.working:
            return working
        raise OSError(self.absence)

    def call(self, member: Member, function: Callable[[], T], *, is_read: bool = False) -> T | None:
        """Make a call on a directory. Return None if that is absent, or becomes so.

        `is_read` says that the call writes into the caller's memory. If it is given up, that raises AbandonedRead.
        """
        if self._is_single:
            return function()
        if member.error:
            return None
        call = member.threads.start(function)
        result = self.wait(member, call)
        if is_read and not call.ended.done():
            raise AbandonedRead(call.ended)
        return result

    def call_each(self, function: Callable[[DiskDirectory], T]) -> list[T | None]:
        """Make a call on all working directories at once, and return their results."""
        if self._is_single:
            return [function(self.members[0].directory)]
        members = self.require_working()
        return self.wait_for_all([(each, each.threads.start(partial(function, each.directory))) for each in members])

    def wait(self, member: Member, call: Call[T]) -> T | None:
        """Return the result of a call that has been started, or None if its directory becomes absent."""
        silent_polls = 0
        while not call.has_ended(POLL_SECONDS):
            silent_polls = silent_polls + 1 if member.threads.silent_seconds > breaker.STALL_SECONDS else 0
            if not silent_polls:
                breaker.heartbeat()
            elif silent_polls >= SILENT_POLLS:
                self._make_absent(member, f"a call has taken over {breaker.STALL_SECONDS:g} s")
            if member.error:
                call.is_abandoned = True
                return None
        breaker.heartbeat()
        try:
            return call.future.result()
        except OSError as error:
            if error.errno in PASSING_ERRNOS or not self._make_absent(member, str(error)):
                raise
        return None

    def wait_for_all(self, calls: Sequence[tuple[Member, Call[T]]]) -> list[T | None]:
        """Wait for each call. If some raise OSError, raise the first error once all have ended."""
        results = []
        errors = []
        for member, call in calls:
            try:
                results.append(self.wait(member, call))
            except OSError as error:
                errors.append(error)
        if errors:
            raise errors[0]
        return results

    # Clears

    @contextlib.contextmanager
    def clearing(self) -> Iterator[None]:
        """Count a directory that fails within the block as having missed a clear, however soon it is back."""
        with self._lock:
            self._num_running_clears += 1
        try:
            yield
        finally:
            with self._lock:
                self._num_running_clears -= 1

    def note_clear(self) -> str | None:
        """Have every directory that a clear cannot reach emptied before its next use. Return the absent ones."""
        while True:
            with self._lock:
                working = self.working
                for member in self.members:
                    member.has_missed_clear |= member not in working
                absence = self.absence
            self._update_rosters(is_clearing=True)
            if working is self.working:
                return absence and f"{absence}; it is emptied when it comes back"

    def _update_rosters(self, *, is_clearing: bool = False) -> None:
        """Have each working directory's roster say all that any of them knows."""
        with self._roster_lock:
            rosters = {member: self._read_roster(member) for member in self.require_working()}
            if self._is_single and not any(rosters.values()):  # it has never been one of several
                return
            self._known_rosters = list(rosters.values())
            for member, own in list(rosters.items()):
                member.id = own.id if own else member.id or roster.new_id()
                # The directory that remembers the clear may have been mounted only now.
                if own and roster.has_missed_clear(member.directory.path, own, self._known_rosters):
                    member.has_missed_clear = True
                    if self._make_absent(member, MISSED_CLEAR):
                        del rosters[member]
            merged = roster.merge(self._known_rosters, {member.id: member.directory.path for member in rosters})
            if is_clearing:
                absent = [member for member in self.members if member not in rosters]
                merged.mark_missed({member.id or member.directory.path: member.directory.path for member in absent})
            for member, own in rosters.items():
                if own != (updated := merged.roster_of(member.id)):
                    self._write_roster(member, updated)

    def _read_roster(self, member: Member) -> roster.Roster | None:
        return self.call(member, partial(roster.read, member.directory))

    def _write_roster(self, member: Member, updated: roster.Roster) -> None:
        self.call(member, partial(_write_roster_unless_full, member.directory, updated))

    # Starting, failing and coming back

    def _open_several(self) -> None:
        """Open all directories at once. Those that are unavailable, or have missed a clear, start as absent."""
        calls = {member: member.threads.start(partial(self._open, member)) for member in self.members}
        concurrent.futures.wait([call.ended for call in calls.values()], breaker.STALL_SECONDS)
        rosters = {}
        errors = {}
        for member, call in calls.items():
            try:
                rosters[member] = call.future.result(timeout=0)
            except (ResourceUnavailable, ReadOnlyVolume, OSError) as error:  # a timeout is an OSError too
                errors[member] = str(error) or f"{member.directory.path} hangs"
        if not rosters:
            raise ResourceUnavailable("; ".join(errors.values()))
        self._known_rosters = list(rosters.values())
        for member, own in rosters.items():
            if roster.has_missed_clear(member.directory.path, own, rosters.values()):
                member.has_missed_clear = True
                errors[member] = MISSED_CLEAR
        self.working = [member for member in self.members if member not in errors]
        for member, reason in errors.items():
            member.error = reason
        with contextlib.suppress(OSError):  # a clear writes them again
            self._update_rosters()
        for member in errors:
            self._start_bringing_back(member)

    def _open(self, member: Member) -> roster.Roster | None:
        """Open a directory, and return its roster. Raise ValueError if it is another's under a second name."""
        status = member.directory.open()
        with self._lock:
            member.device_and_inode = (status.st_dev, status.st_ino)
            for other in self.members:
                if other is not member and not other.error and other.device_and_inode == member.device_and_inode:
                    paths = f"{other.directory.path} and {member.directory.path}"
                    raise ValueError(f"{paths} are the same directory; give 'disk' only one of them")
        return roster.read(member.directory)

    def _make_absent(self, member: Member, reason: str) -> bool:
        """Stop using a directory, unless it is the last one. Return whether it is absent."""
        with self._lock:
            if member.error:
                return True
            if self.working == [member] or self._closed.is_set():
                return False
            member.error = reason
            member.has_missed_clear |= self._num_running_clears > 0
            self.working = [other for other in self.working if other is not member]
        member.threads.abandon_all()
        self._start_bringing_back(member)
        return True

    def _start_bringing_back(self, member: Member) -> None:
        log.warning("the disk goes on without %s: %s", member.directory.path, member.error)
        self._recovery_threads.submit(self._bring_back, member)

    def _bring_back(self, member: Member) -> None:
        with contextlib.suppress(MemoryError):  # each attempt does it again
            member.scanner.forget()
        pause = 0.0 if member.has_missed_clear else RETRY_SECONDS
        while not self._closed.wait(pause):
            pause = RETRY_SECONDS
            try:
                if member.threads.is_idle and self._try_to_bring_back(member):
                    break
            except (OSError, ValueError, MemoryError) as error:
                member.error = str(error) or repr(error)
        else:
            return
        log.info("%s is in use again", member.directory.path)
        with contextlib.suppress(OSError):  # the next clear, and the next scan, try again
            self._update_rosters()
        with contextlib.suppress(OSError):
            self._on_return()

    def _try_to_bring_back(self, member: Member) -> bool:
        """Check an absent directory, empty it if it has missed a clear, and use it again. This may hang."""
        directory = member.directory
        member.scanner.forget()  # a call that was given up may have indexed more
        own = self._open(member)
        # The others' rosters are not read again here, as the last working directory may be dead or hang.
        if member.has_missed_clear or roster.has_missed_clear(directory.path, own, self._known_rosters):
            member.has_missed_clear = True
            member.error = MISSED_CLEAR
            directory.empty(should_stop=self._closed.is_set)
            directory.folder.check_mount()  # as a volume that has gone again looks empty
            own = roster.Roster(id=roster.new_id(), missed=own.missed if own else frozenset())
            member.has_missed_clear = False  # it has nothing that a clear in the meantime could have missed
        own = own or roster.Roster(id=roster.new_id())
        member.id = own.id
        _write_roster_unless_full(directory, own)  # which also shows that it can be written
        directory.check()
        with self._lock:
            if member.has_missed_clear or self._closed.is_set():
                return False
            member.error = None
            self.working = [other for other in self.members if not other.error]
        return True

    def close(self) -> None:
        """Save the records' times of use, remove the scratch folders, and stop the threads. It waits only a while."""
        self._closed.set()
        calls: list[Call[Any]] = []
        for member in self.members:
            member.threads.abandon_all()
            calls.append(member.threads.start(member.directory.scratch.close))
            if not member.error:
                calls.append(member.threads.start(member.directory.save_times))
        concurrent.futures.wait([call.ended for call in calls], CLOSE_SECONDS)
        for member in self.members:
            member.threads.abandon_all()
            member.threads.close()
        self._recovery_threads.shutdown()


def _write_roster_unless_full(directory: DiskDirectory, updated: roster.Roster) -> None:
    try:
        roster.write(directory, updated)
    except OSError as error:
        if error.errno not in FULL_ERRNOS:  # a full directory can still be read, and the others keep the roster
            raise
