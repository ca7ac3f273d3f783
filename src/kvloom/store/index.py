"""The index of the entries in RAM. It does no I/O, and one thread owns it.

A pin keeps a key from being evicted. A lease keeps an entry's bytes from being reused, even after its key has left.
The pins of lookups and stores are bounded: they give way if a lower tier has the entry, and RAM is short of room.

Invariants:
- An entry's space is reused only when no lease is left on it.
- An entry is visible only when all of its parts are committed, and is never written after that.
- A part has one writer at a time. A second writer gets a partial entry of its own, and the first to be whole wins.
"""

import enum
import itertools
import time
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import msgspec

from kvloom.core.containers import intern_name
from kvloom.core.protocol import Slot
from kvloom.core.record import Header
from kvloom.store.allocator import Allocator, Extents
from kvloom.store.eviction import KeyFilter, TierLedger, expires_later, make_policy
from kvloom.store.miss_history import MissHistory

MAX_PINNED_SHARE = 3 / 4  # of the entries; beyond it, pinned ones that a lower tier has are the first to be evicted
# An eviction policy passes over the keys that are in use one by one. These bound that search.
REFUSALS_PER_EVICTION = 8
MAX_REFUSALS = 4096
EXPIRY_BATCH = 256  # entries in one tick


class Purpose(enum.Enum):
    """What room is wanted for, which decides what may be evicted."""

    PREFETCH = enum.auto()  # nothing that is pinned
    STORE = enum.auto()  # also what leases have pinned, if a lower tier has it
    LOAD = enum.auto()  # also what operators have pinned, if a lower tier has it


class _LongSearch(Exception):
    """Ends an eviction policy's search for a victim."""


class Entry(msgspec.Struct, eq=False, gc=False):
    """One chunk's KV for one kind of layer, in RAM."""

    header: Header
    extents: Extents
    lease_count: int = 0  # copies that are reading or writing its bytes
    backed_by: int = 0  # a bit for each lower tier that these very bytes came from, or went to
    pending_tiers: int = 0  # a bit for each lower tier that they are still to go to
    is_transient: bool = False  # it is in RAM only on its way to a lower tier
    is_cleared: bool = False  # a read or a write of it that is under way must leave nothing behind
    protected_until: float = 0.0  # until this monotonic time, it is the last to be evicted while it is unwritten

    @property
    def is_unwritten(self) -> bool:
        """Whether it is queued for a lower tier, and none has it yet."""
        return bool(self.pending_tiers) and not self.backed_by

    def slot(self, granted: bytes = b"") -> Slot:
        """Return where a client finds the entry in the arena. `granted` is a bitmap of the parts that it may write."""
        return Slot(self.header.num_parts, self.header.part_bytes, self.extents, granted)


class PartialEntry(msgspec.Struct, eq=False):
    """An entry that is being written, perhaps by several ranks. It keeps one lease on the entry."""

    entry: Entry
    committed_parts: int = 0  # a bitmap
    granted_parts: int = 0  # a bitmap of the parts that some client is writing now
    changed_at: float = 0.0


class WriteGrant(NamedTuple):
    """One client's right to write some parts of an entry."""

    target: PartialEntry
    parts: int  # a bitmap


@dataclass(eq=False, slots=True)
class Lease:
    """All that one lookup, load or store has pinned, leased or reserved. A lookup's has only pins, and expires."""

    pinned_chain: Sequence[bytes] = ()
    entries: list[Entry] = field(default_factory=list)  # leased for reading
    grants: list[WriteGrant] = field(default_factory=list)
    keys_to_write: Sequence[bytes] = ()  # to the lower tiers, after a commit
    tiers_to_write: Sequence[str] | None = None  # None is all of them
    is_released: bool = False

    def add_entry(self, entry: Entry) -> None:
        """Keep an entry's bytes in place until this lease is released."""
        entry.lease_count += 1
        self.entries.append(entry)


class Index:
    """Maps keys to entries, and evicts entries to make room for new ones."""

    def __init__(self, capacity: int, counters: Counter[str], eviction: str = "lru") -> None:
        self.allocator = Allocator(capacity)
        self.history = MissHistory()
        self.ledger = TierLedger(make_policy(eviction), self.history)
        self.entries: dict[bytes, Entry] = {}
        self.partial_entries: dict[bytes, list[PartialEntry]] = {}
        self.lease_pins: dict[bytes, int] = {}  # counts by key; these keys stay on some tier
        self.pins: dict[bytes, int] = {}  # those of operators and of `retain`; these keys stay in RAM
        self.disk_pins: dict[bytes, int] = {}  # these keys stay on disk, and may leave RAM
        self.is_frozen = False  # while it is set, nothing is allocated
        self.watchers: list[Callable[[bytes], object]] = []  # called with a key after it has arrived or left
        # Names an entry to evict before any other, if there is one. It is then evicted at once.
        self.first_victim: Callable[[KeyFilter], bytes | None] = lambda is_evictable: None
        self.can_reload: Callable[[Entry], bool] = lambda entry: False  # whether a lower tier still has it
        self.is_being_written: Callable[[Entry], bool] = lambda entry: False  # whether a working tier is to get it
        self._counters = counters
        # With these two, no eviction has to search through all of RAM.
        self._unpinned: OrderedDict[bytes, None] = OrderedDict()  # the keys in RAM that no lease has pinned
        self._pinned_and_backed: dict[bytes, None] = {}  # the latest last
        self._refusals_left = MAX_REFUSALS

    # Pins and uses

    def pin(self, chain: Sequence[bytes]) -> None:
        """Keep a chain's keys from being evicted, including those that arrive later."""
        pins = self.lease_pins
        for key in chain:
            if key in pins:
                pins[key] += 1
                continue
            pins[key] = 1
            self._unpinned.pop(key, None)
            entry = self.entries.get(key)
            if entry and entry.backed_by:
                self._pinned_and_backed[key] = None

    def unpin(self, chain: Sequence[bytes]) -> None:
        """Undo one `pin` of the chain."""
        pins = self.lease_pins
        for key in reversed(chain):
            if pins[key] > 1:
                pins[key] -= 1
                continue
            del pins[key]
            self._pinned_and_backed.pop(key, None)
            if key in self.entries or key in self.partial_entries:
                self._unpinned[key] = None

    def mark_backed(self, entry: Entry, tier_bit: int) -> None:
        """Note that a lower tier has an entry's bytes."""
        entry.backed_by |= tier_bit
        key = entry.header.key
        if key in self.lease_pins and self.entries.get(key) is entry:
            self._pinned_and_backed[key] = None

    def touch(self, chain: Sequence[bytes]) -> None:
        """Mark a chain as used."""
        first_entry = next(filter(None, map(self.entries.get, chain)), None)
        self.ledger.touch(chain, first_entry.header.tenant if first_entry else None)

    def record_request(self, chain: Sequence[bytes], num_hits: int, now: float | None = None) -> None:
        """Tell the eviction policy of a request for `chain`, whose first `num_hits` keys were cached."""
        self.ledger.policy.record_request(chain, num_hits, now)

    def record_matches(self, keys: Sequence[bytes]) -> None:
        """Tell the eviction policy that a blend has found these keys' text in a prompt."""
        self.ledger.policy.record_matches(keys)

    # The life of an entry: allocate, publish, release, remove

    def allocate(self, header: Header, purpose: Purpose = Purpose.STORE) -> Entry | None:
        """Return an invisible entry with one lease on it, or None if eviction cannot make room."""
        if self.is_frozen:
            return None
        if not self.enforce_quota(header.tenant, header.kv_bytes, purpose):
            self.history.record_removal(header.key, "quota")
            return None
        extents = self._allocate_space(header, purpose)
        if extents is None:
            self.history.record_removal(header.key, "no_room")
            return None
        self.ledger.charge(header.tenant, header.kv_bytes)
        if header.expires:
            self.ledger.has_seen_expiry = True  # already now, as a partial entry's expiry can be extended too
        header = msgspec.structs.replace(  # so that millions of entries share a few strings
            header,
            model=intern_name(header.model),
            tenant=intern_name(header.tenant),
            form=intern_name(header.form),
            codec=intern_name(header.codec),
        )
        return Entry(header, extents, lease_count=1)

    def publish(self, entry: Entry) -> None:
        """Make a whole entry visible, unless its key already is."""
        key = entry.header.key
        if key in self.entries:
            return
        self.entries[key] = entry
        self.ledger.add(entry.header)
        if key not in self.lease_pins:
            self._unpinned[key] = None
        elif entry.backed_by:
            self._pinned_and_backed[key] = None
        self.notify_watchers(key)
        for partial_entry in self.partial_entries.pop(key, ()):
            self.release(partial_entry.entry)

    def release(self, entry: Entry) -> None:
        """End one lease on an entry. The last lease on an invisible entry frees its space."""
        entry.lease_count -= 1
        if not entry.lease_count and self.entries.get(entry.header.key) is not entry:
            self._free(entry)

    def remove(self, key: bytes, reason: str | None = None) -> None:
        """Remove a key's entry and partial entries. `reason` explains later misses."""
        entry = self.entries.pop(key, None)
        self.ledger.remove(key, entry.header.tenant if entry else None, reason)
        self._unpinned.pop(key, None)
        self._pinned_and_backed.pop(key, None)
        for partial_entry in self.partial_entries.pop(key, ()):
            self.release(partial_entry.entry)
        if entry and not entry.lease_count:
            self._free(entry)
        self.notify_watchers(key)

    def notify_watchers(self, key: bytes) -> None:
        """Tell the text matcher and the fleet that a key has arrived, left or changed."""
        for watcher in self.watchers:
            watcher(key)

    # Writes by clients

    def begin_write(self, header: Header, parts: int) -> WriteGrant | None:
        """Grant those of `parts` that are not committed yet, or return None if there is no room.

        `finish_write` must follow.
        """
        target = self._partial_entry_for(header, parts)
        if target is None:
            return None
        granted = parts & ~target.committed_parts
        target.granted_parts |= granted
        target.entry.lease_count += 1
        return WriteGrant(target, granted)

    def finish_write(self, grant: WriteGrant, *, commit: bool) -> None:
        """End a grant, and publish its entry if that is whole now."""
        target, parts = grant
        header = target.entry.header
        target.granted_parts &= ~parts
        target.changed_at = time.monotonic()
        if commit:
            target.committed_parts |= parts
        if target in self.partial_entries.get(header.key, ()):  # otherwise it was removed, or another one won
            if target.committed_parts.bit_count() == header.num_parts:
                self.publish(target.entry)
            elif not target.committed_parts and not target.granted_parts:
                self._drop_partial_entry(target)
        self.release(target.entry)

    # Quotas and expiry

    def enforce_quota(self, tenant: str, size: int = 0, purpose: Purpose = Purpose.STORE) -> bool:
        """Evict a tenant's entries until `size` more bytes fit in its quota. Return False if they cannot."""
        if size > self.ledger.quota(tenant):
            return False
        while not self.ledger.fits_quota(tenant, size):
            if not self.evict(self.choose_victim(purpose, tenant), "quota"):
                return False
        return True

    def extend_expiry(self, entry: Entry, expires: int) -> None:
        """Keep an entry, whole or partial, until at least `expires`."""
        if not expires_later(expires, entry.header.expires):
            return
        entry.header = msgspec.structs.replace(entry.header, expires=expires)
        if self.entries.get(entry.header.key) is entry:
            self.ledger.expiries.set(entry.header.key, expires)

    def expire(self) -> None:
        """Remove a batch of the entries that have expired. Not even a pin keeps one."""
        for key in self.ledger.expiries.pop_due(EXPIRY_BATCH):
            self._remove_expired(key)

    def expire_among(self, keys: Iterable[bytes]) -> None:
        """Remove those of `keys` that have expired. A request starts with this, as `expire` may be far behind."""
        if not self.ledger.expiries.may_have_due:
            return
        for key in keys:
            entry = self.entries.get(key)
            if entry and entry.header.is_expired:
                self._remove_expired(key)

    def expire_partial_entries(self, changed_before: float) -> None:
        """Drop the partial entries whose other ranks never came, or did not come within the `ttl`."""
        partial_entries = [each for of_one_key in self.partial_entries.values() for each in of_one_key]
        for partial_entry in partial_entries:
            entry = partial_entry.entry
            is_being_written = entry.lease_count > 1
            if not is_being_written and (partial_entry.changed_at < changed_before or entry.header.is_expired):
                self._drop_partial_entry(partial_entry)
                self.history.record_removal(entry.header.key, "incomplete")
                self._counters["expired_drafts"] += 1

    # Eviction

    def is_evictable(self, key: bytes) -> bool:
        """Return whether a key is in RAM, and nothing pins, leases or protects it."""
        return key in self._unpinned and self._is_dispensable(key)

    def _allocate_space(self, header: Header, purpose: Purpose) -> Extents | None:
        """Evict until the entry fits, in few extents if that is cheap."""
        if header.kv_bytes > self.allocator.capacity:
            return None
        allocator = self.allocator
        while True:
            has_room = allocator.used + header.kv_bytes <= allocator.capacity
            would_fragment = has_room and allocator.would_fragment(header.num_parts, header.part_bytes)
            if would_fragment and self.evict(self.choose_victim(Purpose.PREFETCH)):
                continue
            extents = allocator.allocate(header.num_parts, header.part_bytes)
            if extents is not None:
                return extents
            if not self.evict(self.choose_victim(purpose)):
                return None

    def evict(self, victim: bytes | None, reason: str = "evicted") -> bool:
        """Evict what `choose_victim` has just returned. Return False if that was None."""
        if victim is None:
            return False
        self.remove(victim, reason)
        self._counters["evictions"] += 1
        return True

    def choose_victim(self, purpose: Purpose, tenant: str | None = None) -> bytes | None:
        """Return the key to evict next, among all or among one tenant's, or None if there is none.

        That a pinned entry can go, if a lower tier has it, is how a prompt larger than RAM streams through RAM.
        """
        victim = None
        if tenant is None:
            victim = self.first_victim(self.is_evictable)
        is_store_at_quota = tenant is not None and purpose is Purpose.STORE
        if victim or is_store_at_quota or purpose is Purpose.PREFETCH:
            return victim or self._unpinned_victim(self._is_dispensable, tenant)
        if tenant is None and len(self._unpinned) < (1 - MAX_PINNED_SHARE) * len(self.entries):
            victim = self._pinned_victim(tenant, may_be_queued=False)
        return (
            victim
            or self._unpinned_victim(self._is_dispensable, tenant)
            or self._pinned_victim(tenant, may_be_queued=False)
            or self._pinned_victim(tenant, may_be_queued=True)
            or self._unpinned_victim(partial(self._is_last_resort, purpose), tenant)
        )

    def _unpinned_victim(self, may_go: KeyFilter, tenant: str | None = None) -> bytes | None:
        """Return the policy's choice among the keys that no lease has pinned, or their oldest if that takes long."""
        unpinned = self._unpinned
        if not unpinned:
            return None

        def is_evictable(key: bytes) -> bool:
            if key in unpinned and may_go(key):
                return True
            if not self._refusals_left:
                raise _LongSearch
            self._refusals_left -= 1
            return False

        self._refusals_left = min(self._refusals_left + REFUSALS_PER_EVICTION, MAX_REFUSALS)
        try:
            if tenant is None:
                return self.ledger.policy.victim(is_evictable)
            return self.ledger.tenant_victim(tenant, is_evictable)
        except _LongSearch:
            pass
        for _ in range(len(unpinned)):
            key = next(iter(unpinned))
            if may_go(key) and self._is_of(tenant, key):
                return key
            unpinned.move_to_end(key)
        return None

    def _pinned_victim(self, tenant: str | None, *, may_be_queued: bool) -> bytes | None:
        """Return the key that a lease pinned last, of those that a lower tier has. So a long prompt keeps its head."""
        victim = None
        gone_from_tiers = []
        for key in itertools.islice(reversed(self._pinned_and_backed), MAX_REFUSALS):
            entry = self.entries[key]
            is_in_use = entry.lease_count or key in self.pins or (entry.pending_tiers and not may_be_queued)
            if is_in_use or not self._is_of(tenant, key):
                continue
            if self.can_reload(entry):
                victim = key
                break
            gone_from_tiers.append(key)
        for key in gone_from_tiers:
            del self._pinned_and_backed[key]
        return victim

    def _is_dispensable(self, key: bytes) -> bool:
        """Return whether a key is idle, has no operator's pin, and is not protected."""
        entry = self.entries.get(key)
        is_protected = entry and entry.protected_until and entry.is_unwritten
        if entry and is_protected and time.monotonic() < entry.protected_until and self.is_being_written(entry):
            return False
        return key not in self.pins and self._is_idle(key)

    def _is_last_resort(self, purpose: Purpose, key: bytes) -> bool:
        """Return whether a key can go although it is protected or, for a load, although an operator has pinned it."""
        if key not in self.pins:
            return self._is_idle(key)
        entry = self.entries.get(key)
        return purpose is Purpose.LOAD and entry is not None and not entry.lease_count and self.can_reload(entry)

    def _is_of(self, tenant: str | None, key: bytes) -> bool:
        return tenant is None or (key in self.entries and self.entries[key].header.tenant == tenant)

    def _is_idle(self, key: bytes) -> bool:
        """Return whether no copy is reading or writing a key's bytes."""
        if entry := self.entries.get(key):
            return not entry.lease_count
        return all(partial_entry.entry.lease_count == 1 for partial_entry in self.partial_entries[key])

    def _free(self, entry: Entry) -> None:
        self.allocator.free(entry.extents, entry.header.part_bytes)
        self.ledger.charge(entry.header.tenant, -entry.header.kv_bytes)

    def _remove_expired(self, key: bytes) -> None:
        self.remove(key, "expired")
        self._counters["expired_entries"] += 1

    def _partial_entry_for(self, header: Header, parts: int) -> PartialEntry | None:
        """Return a partial entry of this shape in which nobody is writing `parts`, allocating one if need be."""
        for partial_entry in self.partial_entries.get(header.key, ()):
            if (
                partial_entry.entry.header.without_optional_fields == header.without_optional_fields
                and not partial_entry.granted_parts & parts
            ):
                return partial_entry
        entry = self.allocate(header)
        if entry is None:
            return None
        partial_entry = PartialEntry(entry)
        self.partial_entries.setdefault(header.key, []).append(partial_entry)
        self.ledger.policy.add(header.key)  # it takes room, so it must be evictable
        if header.key not in self.lease_pins:
            self._unpinned[header.key] = None
        return partial_entry

    def _drop_partial_entry(self, partial_entry: PartialEntry) -> None:
        key = partial_entry.entry.header.key
        if self.partial_entries[key] == [partial_entry]:
            self.remove(key)
        else:
            self.partial_entries[key].remove(partial_entry)
            self.release(partial_entry.entry)
