"""Keeps a disk tier within its size, its tenants' quotas and the room on its volumes, and chooses where a record goes.

Invariant: the lock is held to choose one victim or to reserve one write's room, and never during I/O.
"""

import math
import threading
import zlib
from collections.abc import Container, Mapping, Sequence
from functools import partial

from kvloom.core.record import Header
from kvloom.store.breaker import heartbeat
from kvloom.store.eviction import find_quota
from kvloom.store.tiers.disk.directory_set import DirectorySet, Member
from kvloom.store.tiers.disk.eviction import DiskEviction
from kvloom.store.tiers.disk.index import DiskIndex, IndexedRecord, Reservation

EVICT_SHARE_WHEN_FULL = 0.05  # of the records, after a write that found no room although the volume showed some


class DiskSpace:
    """The room of a disk tier. Any thread may use it."""

    def __init__(self, capacity: int, index: DiskIndex, directories: DirectorySet, eviction: DiskEviction) -> None:
        self.capacity = capacity
        self.quotas: Mapping[str, int] = {}  # in bytes, by tenant
        # Whether a directory's first scan is running, or the eviction after it. Meanwhile a write evicts no more than
        # it adds, as the oldest records may not have been found yet.
        self.is_opening = False
        self._index = index
        self._directories = directories
        self._eviction = eviction
        self._lock = threading.Lock()

    @property
    def volume_bytes(self) -> float:
        """The most that the records could take on the working directories' volumes. It never blocks."""
        free_bytes = [member.directory.room.free_bytes for member in self._directories.working]
        # One volume's shortage is no loss to the others.
        return self._index.used + (sum(free for free in free_bytes if free > 0) or max(free_bytes, default=0))

    def capacity_for(self, tenant: str) -> float:
        """Return the least of the tier's size, the tenant's quota, and what the volumes have room for."""
        return min(self.capacity, self._quota(tenant), max(self.volume_bytes, 0))

    def reserve(self, header: Header, keep: Container[bytes]) -> Reservation | None:
        """Choose a record's directory, evict until it fits, and take its room. Return None if it cannot fit."""
        size = header.record_bytes
        first_choice = self._choices(header.key)[0]
        self._directories.call(first_choice, first_choice.directory.room.measure)
        if size > self.capacity_for(header.tenant):
            return None
        self._eviction.update()  # which would take longer under the lock
        evicted_bytes = 0
        while True:
            with self._lock:
                choices = self._choices(header.key)
                member = next((choice for choice in choices if size <= choice.directory.room.free_bytes), None)
                fits_quota = self._index.used_by(header.tenant) + size <= self._quota(header.tenant)
                fits_tier = self._index.used + size <= self.capacity
                if self.is_opening:
                    fits_tier = evicted_bytes >= size or self._estimated_bytes() + size <= self.capacity
                if member and fits_quota and fits_tier:
                    member.directory.room.start_write(size)
                    return self._index.reserve(header, member.directory.number)

                reason = None
                victim = self._take(header.key)  # the record that it replaces goes before any other
                if victim is None and not fits_quota:
                    reason = "quota"
                    victim = self._take(self._eviction.victim(keep, tenant=header.tenant))
                elif victim is None:
                    reason = "evicted"
                    victim = self._take(self._eviction.victim(keep))
            if victim is None:
                return None
            evicted_bytes += victim.info.size
            self._remove_file(victim, reason)

    def release(self, reservation: Reservation) -> None:
        """End a reservation, whether or not its record was written."""
        self._index.end_reservation(reservation)
        self._directories.members[reservation.directory].directory.room.end_write(reservation.header.record_bytes)

    def make_room_after_refusal(self, member: Member, size: int, keep: Container[bytes]) -> bool:
        """Evict from a directory that had no room for a write after all. Return whether that made some."""
        # Another program was faster, or the limit is a file system's quota or its count of files.
        wanted_bytes = size + EVICT_SHARE_WHEN_FULL * self._index.used / len(self._directories.members)
        evicted_bytes = 0
        while evicted_bytes < wanted_bytes:
            victim = self._evict_one(keep, "evicted", directory=self._number_if_several(member))
            if victim is None:
                break
            evicted_bytes += victim.info.size
        return evicted_bytes > 0

    def enforce_quotas(self, keep: Container[bytes]) -> None:
        """Evict each tenant's records down to its quota."""
        for tenant in self._index.used_by_tenant() if self.quotas else ():
            while self._index.used_by(tenant) > self._quota(tenant) and self._evict_one(keep, "quota", tenant=tenant):
                pass

    def trim(self, keep: Container[bytes]) -> None:
        """Evict down to the tier's size, and to the room on each volume."""
        while self._index.used > self.capacity and self._evict_one(keep, "evicted"):
            pass
        for member in self._directories.working:
            number = self._number_if_several(member)
            while member.directory.room.free_bytes < 0 and self._evict_one(keep, "evicted", directory=number):
                pass

    def _choices(self, key: bytes) -> Sequence[Member]:
        """Return the working directories in the order that a key prefers. A prompt's keys are spread over all."""
        working = self._directories.require_working()
        if len(working) == 1:
            return working
        number = self._index.locate(key)
        if with_number := [member for member in working if member.directory.number == number]:
            return with_number
        # Daemons that list the directories in other orders must choose alike, or each would delete the other's copy.
        by_path = sorted(working, key=lambda member: member.directory.path)
        first = zlib.crc32(key) % len(by_path)
        return by_path[first:] + by_path[:first]

    def _estimated_bytes(self) -> float:
        return self._index.used + sum(member.scanner.unscanned_bytes for member in self._directories.working)

    def _quota(self, tenant: str) -> float:
        quota = find_quota(self.quotas, tenant)
        return math.inf if quota is None else quota

    def _number_if_several(self, member: Member) -> int | None:
        return member.directory.number if len(self._directories.members) > 1 else None

    def _evict_one(
        self, keep: Container[bytes], reason: str, tenant: str | None = None, directory: int | None = None
    ) -> IndexedRecord | None:
        with self._lock:
            victim = self._take(self._eviction.victim(keep, tenant, directory))
        if victim:
            self._remove_file(victim, reason)
        return victim

    def _take(self, key: bytes | None) -> IndexedRecord | None:
        """Take a record out of the index, and count its room as free."""
        victim = self._index.remove(key) if key else None
        if victim:
            self._directories.members[victim.directory].directory.room.give_back(victim.info.size)
        return victim

    def _remove_file(self, victim: IndexedRecord, reason: str | None) -> None:
        member = self._directories.members[victim.directory]
        self._directories.call(member, partial(member.directory.remove_file, victim, reason))
        heartbeat()
