"""What is in RAM. It does no I/O, and one thread owns it.

Invariants:
- An entry's space is reused only when nobody holds the entry.
- An entry is visible only when all of its parts are committed, and is never written after that.
- A part has one writer at a time. A second writer gets a draft of its own, and the first whole draft wins.
"""

import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import partial

import msgspec

from kvloom.core.record import Header
from kvloom.store.allocator import Allocator, Extents
from kvloom.store.eviction import make_policy
from kvloom.store.expiries import Expiries, outlasts
from kvloom.store.miss_history import Past
from kvloom.store.shares import Shares

Chooser = Callable[[Callable[[bytes], bool]], bytes | None]


class Entry(msgspec.Struct, eq=False, gc=False):
    header: Header
    extents: Extents
    holds: int = 0  # copies that are reading or writing its bytes
    backed: int = 0  # a bit for each lower tier that these very bytes came from, or went to
    transient: bool = False  # it is in RAM only on its way to a lower tier
    due: int = 0  # a bit for each lower tier that they are still to go to
    cleared: bool = False  # a read or a write of it that is under way must leave nothing behind


class Draft(msgspec.Struct, eq=False):
    """An entry that is being written, perhaps by several ranks. It keeps one hold on the entry."""

    entry: Entry
    written: int = 0  # bitmaps of parts
    claimed: int = 0
    changed: float = 0.0


class Index:
    def __init__(self, capacity: int, counters: Counter[str], eviction: str = "lru") -> None:
        self.space = Allocator(capacity)
        self.entries: dict[bytes, Entry] = {}
        self.drafts: dict[bytes, list[Draft]] = {}
        self.pins: dict[bytes, int] = {}  # a pinned key stays on some tier
        self.kept: dict[bytes, int] = {}  # these stay on disk, and may leave RAM
        self.shares, self.past = Shares(), Past()
        self.frozen = False
        self.has_met_expiry = False
        self.watchers: list[Callable[[bytes], object]] = []  # told of a key after it came or went
        self._order = make_policy(eviction)
        self._expiries = Expiries()
        self._counters = counters

    def on_change(self, key: bytes) -> None:
        for tell in self.watchers:
            tell(key)

    def pin(self, chain: Sequence[bytes]) -> None:
        pins = self.pins
        for key in chain:
            pins[key] = pins.get(key, 0) + 1

    def unpin(self, chain: Sequence[bytes]) -> None:
        pins = self.pins
        for key in chain:
            if pins[key] == 1:
                del pins[key]
            else:
                pins[key] -= 1

    def touch(self, chain: Sequence[bytes]) -> None:
        self._order.touch(chain)
        if entry := next(filter(None, map(self.entries.get, chain)), None):
            self.shares.touch(entry.header.tenant, chain)

    def requested(self, chain: Sequence[bytes], hit: int) -> None:
        self._order.requested(chain, hit)

    def allocate(self, header: Header, reloadable: Callable[[bytes], bool] | None = None) -> Entry | None:
        """An invisible entry with one hold, or None if eviction cannot make room.

        As a last resort a load pushes out pinned entries that are `reloadable` from a lower tier. That is how a
        hit larger than the arena streams through it.
        """
        if self.frozen:
            return None
        if not self.trim(header.tenant, header.size, reloadable):
            self.past.went(header.key, "quota")
            return None
        while header.size <= self.space.capacity and self.space.would_fragment(header.parts, header.part_bytes):
            if not self._evict(self._order.victim, None, "evicted"):
                break
        while (extents := self.space.allocate(header.parts, header.part_bytes)) is None:
            if header.size > self.space.capacity or not self._evict(self._order.victim, reloadable, "evicted"):
                self.past.went(header.key, "no_room")
                return None
        self.shares.charge(header.tenant, header.size)
        names = {name: sys.intern(getattr(header, name)) for name in ("model", "tenant", "form", "codec")}
        return Entry(msgspec.structs.replace(header, **names), extents, holds=1)

    def trim(self, tenant: str, size: int = 0, reloadable: Callable[[bytes], bool] | None = None) -> bool:
        """Make room for `size` within the tenant's quota, as far as that can be done."""
        if size > self.shares.quota(tenant):
            return False
        while not self.shares.fits(tenant, size):
            if not self._evict(partial(self.shares.victim, tenant), reloadable, "quota"):
                return False
        return True

    def release(self, entry: Entry) -> None:
        """End one hold."""
        entry.holds -= 1
        if not entry.holds and self.entries.get(entry.header.key) is not entry:
            self._free(entry)

    def publish(self, entry: Entry) -> None:
        """Make a whole entry visible, unless its key already is."""
        key = entry.header.key
        if key not in self.entries:
            self.entries[key] = entry
            self._order.add(key)
            self.shares.add(entry.header.tenant, key)
            self._expiries.set(key, entry.header.expires)
            self.has_met_expiry |= bool(entry.header.expires)
            self.past.came(entry.header)
            self.on_change(key)
            for draft in self.drafts.pop(key, ()):
                self.release(draft.entry)

    def extend(self, entry: Entry, expires: int) -> None:
        """Keep an entry, whole or not, until at least `expires`."""
        if outlasts(expires, entry.header.expires):
            entry.header = msgspec.structs.replace(entry.header, expires=expires)
            if self.entries.get(entry.header.key) is entry:
                self._expiries.set(entry.header.key, expires)

    def remove(self, key: bytes, why: str | None = None) -> None:
        self._order.discard(key)
        self._expiries.set(key, 0)
        if why:
            self.past.went(key, why)
        for draft in self.drafts.pop(key, ()):
            self.release(draft.entry)
        if entry := self.entries.pop(key, None):
            self.shares.discard(entry.header.tenant, key)
            if not entry.holds:
                self._free(entry)
        self.on_change(key)

    def claim(self, header: Header, parts: int) -> tuple[Draft, int] | None:
        """A draft to write into, and which of `parts` it lacks. `settle` must follow."""
        for draft in self.drafts.get(header.key, ()):
            if draft.entry.header.bare == header.bare and not draft.claimed & parts:
                break
        else:
            if (entry := self.allocate(header)) is None:
                return None
            draft = Draft(entry)
            self.drafts.setdefault(header.key, []).append(draft)
            self._order.add(header.key)
        granted = parts & ~draft.written
        draft.claimed |= granted
        draft.entry.holds += 1
        return draft, granted

    def settle(self, draft: Draft, granted: int, commit: bool) -> None:
        draft.claimed &= ~granted
        draft.changed = time.monotonic()
        if commit:
            draft.written |= granted
        if draft in self.drafts.get(draft.entry.header.key, ()):
            if draft.written.bit_count() == draft.entry.header.parts:
                self.publish(draft.entry)
            elif not draft.written and not draft.claimed:
                self._drop(draft)
        self.release(draft.entry)

    def expire(self) -> None:
        """Remove a batch of the entries that have expired. Not even a pin keeps one."""
        for key in self._expiries.take_due():
            self._remove_expired(key)

    def expire_among(self, keys: Iterable[bytes]) -> None:
        """Remove those of `keys` that have expired. A request starts with this, as `expire` may be far behind."""
        if not self._expiries.any_due:
            return
        for key in keys:
            entry = self.entries.get(key)
            if entry and entry.header.expired:
                self._remove_expired(key)

    def expire_drafts(self, before: float) -> None:
        """Drop drafts whose other ranks never came, or did not come within the `ttl`."""
        for draft in [draft for drafts in self.drafts.values() for draft in drafts]:
            if draft.entry.holds == 1 and (draft.changed < before or draft.entry.header.expired):
                self._drop(draft)
                self.past.went(draft.entry.header.key, "incomplete")
                self._counters["expired_drafts"] += 1

    def _remove_expired(self, key: bytes) -> None:
        self.remove(key, "expired")
        self._counters["expired_entries"] += 1

    def _evict(self, choose: Chooser, reloadable: Callable[[bytes], bool] | None, why: str) -> bool:
        victim = choose(lambda key: key not in self.pins and self._idle(key))
        if victim is None and reloadable:
            victim = choose(lambda key: reloadable(key) and self._idle(key))
        if victim is not None:
            self.remove(victim, why)
            self._counters["evictions"] += 1
        return victim is not None

    def _free(self, entry: Entry) -> None:
        self.space.free(entry.extents, entry.header.part_bytes)
        self.shares.charge(entry.header.tenant, -entry.header.size)

    def _drop(self, draft: Draft) -> None:
        key = draft.entry.header.key
        if self.drafts[key] == [draft]:
            self.remove(key)
        else:
            self.drafts[key].remove(draft)
            self.release(draft.entry)

    def _idle(self, key: bytes) -> bool:
        if entry := self.entries.get(key):
            return not entry.holds
        return all(draft.entry.holds == 1 for draft in self.drafts[key])
