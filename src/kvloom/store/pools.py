"""What the engines' own KV pools have cached, so that full RAM does not keep a second copy of it.

An engine says which entries its pool has. When RAM needs room, it drops those first, and keeps only their headers.
The engine stores them again as its pool is about to evict them: a late save. So the two sizes add up.

Invariants:
- A late save writes only an entry that was dropped here, under the header that it had. So it brings back nothing that
  has been cleared or has expired.
- All that is known of a pool ends with its engine's connection.
- Nothing is dropped early that another client is likely to ask for.
"""

from collections import Counter, OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec

from kvloom.core import protocol
from kvloom.core.record import Header
from kvloom.store.eviction import KeyFilter, expires_later
from kvloom.store.index import Index

MAX_CACHED_KEYS = 1 << 20  # of one pool
NEARLY_FULL = 7 / 8  # of RAM. From here on engines save late, so that they have begun when the first entry is dropped.
MAX_WANTED_SHARE = 1 / 16  # of a pool's new entries. If other clients ask for more of them, RAM keeps its copies.
PRESUMED_WANTED_KEYS = 64  # that another engine of the same model is taken to ask for, until it has shown otherwise
EVIDENCE_KEYS = 8192  # after so many new entries, what has been counted is halved


class _DroppedEntry(NamedTuple):
    header: Header
    backed_by: int


@dataclass(eq=False, slots=True)
class _Pool:
    """One engine's pool."""

    model: str = ""
    size: int = 0
    serves_others: bool = False  # by its engine's own word
    is_overflowing: bool = False  # it has evicted entries since it was last emptied
    cached: set[bytes] = field(default_factory=set)
    droppable: OrderedDict[bytes, None] = field(default_factory=OrderedDict)  # cached and in RAM, oldest first
    dropped: dict[bytes, _DroppedEntry] = field(default_factory=dict)
    leaving: set[bytes] = field(default_factory=set)  # cached, but a late save has begun
    num_new_keys: int = 0
    num_wanted_keys: int = 0  # that other clients asked for while it had them

    @property
    def is_shared(self) -> bool:
        """Whether other clients need RAM's copies of what it has."""
        return self.serves_others or self.num_wanted_keys > MAX_WANTED_SHARE * self.num_new_keys

    def release(self, key: bytes) -> None:
        self.cached.discard(key)
        self.leaving.discard(key)
        self.droppable.pop(key, None)
        self.dropped.pop(key, None)


class EnginePools:
    """The pools of the connected engines. A `client` is any value that stands for one connection."""

    def __init__(self, index: Index, counters: Counter[str]) -> None:
        self._index = index
        self._counters = counters
        self._pools: dict[Hashable, _Pool] = {}
        self._are_all_in_use = False  # the last search found nothing to drop, and no lease has ended since
        counters.update(pool_drops=0, late_saves=0)
        index.watchers.append(self._on_entry_changed)
        index.first_victim = self._drop_one

    @property
    def total_bytes(self) -> int:
        """The size of all pools, as the RAM that their tokens would take. It is 0 if no engine has told it."""
        return sum(pool.size for pool in self._pools.values())

    @property
    def adding_bytes(self) -> int:
        """The part of `total_bytes` that adds to RAM's size, as RAM need not keep copies of it."""
        return sum(pool.size for pool in self._pools.values() if not pool.is_shared)

    # What clients say

    def update(self, client: Hashable, update: protocol.PoolUpdate) -> protocol.PoolStatus:
        """Take in what has changed in an engine's pool."""
        pool = self._pools.get(client)
        if pool is None or update.is_empty:
            pool = self._add_pool(client, update.model)
        pool.size = update.size
        pool.serves_others = update.serves_others
        released = [key for key in update.released if key in pool.cached]
        for key in released:
            pool.release(key)
        if not pool.is_shared:  # their time in RAM starts now
            self._index.touch(released)
        self._add_keys(pool, update.cached)
        self._are_all_in_use = False

        allocator = self._index.allocator
        is_full = allocator.used > NEARLY_FULL * allocator.capacity and not pool.is_shared
        return protocol.PoolStatus(update.id, wants_late_saves=is_full or bool(pool.dropped))

    def record_request(self, client: Hashable, report: protocol.RequestReport) -> None:
        """Count the entries that a request wanted and that another engine's pool has cached."""
        first_wanted = report.num_computed_tokens // report.chunk_size * report.entries_per_chunk
        for owner, pool in self._pools.items():
            if owner != client and pool.cached:
                pool.num_wanted_keys += len(pool.cached.intersection(report.keys[first_wanted:]))

    def leave(self, client: Hashable) -> None:
        """Forget a client's pool, if it has one. Its entries in RAM are like any others from now on."""
        self._pools.pop(client, None)

    # What the store asks

    def admit(self, write: protocol.Write, role: protocol.PoolRole, *, has_lower_tiers: bool) -> bool:
        """Return whether a write from an engine's pool is to be stored. A late save gets its entry's header back."""
        key = write.header.key
        owners = [pool for pool in self._pools.values() if key in pool.cached]
        if role == protocol.POOL_EVICTS:
            return self._admit_late_save(write, owners)
        if not owners or not self._may_drop(key) or key in self._index.entries or key in self._index.partial_entries:
            return True
        if key in self._index.pins or key in self._index.disk_pins:  # by an operator, whose pin lacks this entry
            return True

        dropped = self._find_dropped(key)
        if dropped is None:
            # A lower tier gets its copy only by way of RAM. And until a pool overflows, it has no claim to all of RAM.
            if has_lower_tiers or not any(pool.is_overflowing for pool in owners) or self._has_room(write.header):
                return True
            dropped = _DroppedEntry(write.header, backed_by=0)
            self._counters["pool_drops"] += 1
        elif expires_later(write.header.expires, dropped.header.expires):
            dropped = dropped._replace(header=msgspec.structs.replace(dropped.header, expires=write.header.expires))
        for pool in owners:
            pool.dropped[key] = dropped
        return False

    def extend_expiry(self, chain: Sequence[bytes], expires: int) -> None:
        """Let late saves bring back a chain's dropped entries until at least `expires`."""
        for pool in self._pools.values():
            for key in pool.dropped.keys() & chain:
                header, backed_by = pool.dropped[key]
                if expires_later(expires, header.expires) and not header.is_expired:
                    pool.dropped[key] = _DroppedEntry(msgspec.structs.replace(header, expires=expires), backed_by)

    def on_lease_ended(self) -> None:
        """Note that entries which were in use may be dropped now."""
        self._are_all_in_use = False

    def dropped_headers(self) -> list[Header]:
        """Return the header of each entry that a late save may bring back."""
        return [dropped.header for pool in self._pools.values() for dropped in pool.dropped.values()]

    def will_save_late(self, key: bytes) -> bool:
        """Return whether an entry that RAM has dropped is to come back in a late save that has not begun."""
        is_awaited = any(key in pool.dropped and key not in pool.leaving for pool in self._pools.values())
        return is_awaited and self._may_drop(key)

    def forget(self, key: bytes) -> None:
        """Let no late save bring an entry back."""
        for pool in self._pools.values():
            pool.dropped.pop(key, None)

    def _add_pool(self, client: Hashable, model: str) -> _Pool:
        """Give a client an empty pool, in place of any that it has."""
        old = self._pools.pop(client, None)
        pool = _Pool(model)
        if old and old.model == model:
            pool.num_new_keys = old.num_new_keys
            pool.num_wanted_keys = old.num_wanted_keys
        elif siblings := [other for other in self._pools.values() if other.model == model]:
            for each in (pool, *siblings):
                each.num_new_keys = 0
                each.num_wanted_keys = PRESUMED_WANTED_KEYS
        self._pools[client] = pool
        return pool

    def _add_keys(self, pool: _Pool, chains: list[bytes]) -> None:
        num_cached_before = len(pool.cached)
        for key in reversed(chains[: MAX_CACHED_KEYS - num_cached_before]):  # so that a tail is dropped before its head
            pool.cached.add(key)
            pool.leaving.discard(key)
            if key in self._index.entries:
                pool.droppable[key] = None
                pool.droppable.move_to_end(key)
        pool.num_new_keys += len(pool.cached) - num_cached_before
        if pool.num_new_keys > EVIDENCE_KEYS:
            pool.num_new_keys //= 2
            pool.num_wanted_keys //= 2

    def _admit_late_save(self, write: protocol.Write, owners: list[_Pool]) -> bool:
        key = write.header.key
        for pool in owners:
            pool.is_overflowing = True
            pool.leaving.add(key)
            pool.droppable.pop(key, None)
        dropped = self._find_dropped(key)
        if dropped is None or dropped.header.is_expired or _shape(dropped.header) != _shape(write.header):
            return False
        write.header = dropped.header
        return True

    def _on_entry_changed(self, key: bytes) -> None:
        entry = self._index.entries.get(key)
        for pool in self._pools.values():
            if entry is None:
                pool.droppable.pop(key, None)
            elif key in pool.leaving:
                if dropped := pool.dropped.pop(key, None):
                    entry.backed_by |= dropped.backed_by  # so that its records are not written again
                    self._counters["late_saves"] += 1
            elif key in pool.cached:
                pool.dropped.pop(key, None)
                pool.droppable[key] = None

    def _find_dropped(self, key: bytes) -> _DroppedEntry | None:
        return next((pool.dropped[key] for pool in self._pools.values() if key in pool.dropped), None)

    def _may_drop(self, key: bytes) -> bool:
        return not any(pool.is_shared for pool in self._pools.values() if key in pool.cached)

    def _has_room(self, header: Header) -> bool:
        """Return whether an entry can be stored without evicting one that only RAM has."""
        allocator = self._index.allocator
        if allocator.used + header.kv_bytes <= allocator.capacity:
            return True
        return self._find_victim(self._index.is_evictable) is not None

    def _find_victim(self, is_evictable: KeyFilter) -> bytes | None:
        """Return an entry that a pool has cached, and that nothing in RAM is waiting for."""
        if self._are_all_in_use:
            return None
        for pool in self._pools.values():
            if pool.is_shared:
                continue
            for _ in range(len(pool.droppable)):
                key = next(iter(pool.droppable))
                if is_evictable(key) and not self._index.entries[key].pending_tiers and self._may_drop(key):
                    return key
                pool.droppable.move_to_end(key)
        self._are_all_in_use = True
        return None

    def _drop_one(self, is_evictable: KeyFilter) -> bytes | None:
        """Return an entry that the index is to evict now, and keep its header for the late save."""
        key = self._find_victim(is_evictable)
        if key is not None:
            entry = self._index.entries[key]
            for pool in self._pools.values():
                if key in pool.cached:
                    pool.dropped[key] = _DroppedEntry(entry.header, entry.backed_by)
            self._counters["pool_drops"] += 1
        return key


def _shape(header: Header) -> tuple[object, ...]:
    return header.model, header.tokens, header.heads, header.layers, header.part_bytes, header.form
