"""What is in RAM. It does no I/O, and one thread owns it.

Invariants:
- An entry's space is reused only when nobody holds the entry.
- An entry is visible only when all of its parts are committed, and is never written after that.
- A part has one writer at a time. A second writer gets a draft of its own, and the first whole draft wins.
"""

import sys
import time
from collections import Counter
from collections.abc import Callable, Sequence

import msgspec

from kvloom.record import Header
from kvloom.store.arena import Allocator, Extents
from kvloom.store.eviction import make_policy


class Entry(msgspec.Struct, eq=False, gc=False):
    header: Header
    extents: Extents
    holds: int = 0  # copies that are reading or writing its bytes
    backed: int = 0  # a bit for each lower tier that these very bytes came from, or went to
    due: int = 0  # and for each that they are still to go to
    transient: bool = False  # it is in RAM only on its way to a lower tier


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
        self.frozen = False
        self.watchers: list[Callable[[bytes], object]] = []  # told of a key after it came or went
        self._order = make_policy(eviction)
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

    def requested(self, chain: Sequence[bytes], hit: int) -> None:
        self._order.requested(chain, hit)

    def allocate(self, header: Header, reloadable: Callable[[bytes], bool] | None = None) -> Entry | None:
        """An invisible entry with one hold, or None if eviction cannot make room.

        As a last resort a load pushes out pinned entries that are `reloadable` from a lower tier. That is how a
        hit larger than the arena streams through it.
        """
        if self.frozen or header.size > self.space.capacity:
            return None
        while (extents := self.space.allocate(header.parts, header.part_bytes)) is None:
            victim = self._order.victim(lambda key: key not in self.pins and self._idle(key))
            if victim is None and reloadable:
                victim = self._order.victim(lambda key: reloadable(key) and self._idle(key))
            if victim is None:
                return None
            self.remove(victim)
            self._counters["evictions"] += 1
        names = {name: sys.intern(getattr(header, name)) for name in ("model", "tenant", "form", "codec")}
        return Entry(msgspec.structs.replace(header, **names), extents, holds=1)

    def release(self, entry: Entry) -> None:
        """End one hold."""
        entry.holds -= 1
        if not entry.holds and self.entries.get(entry.header.key) is not entry:
            self.space.free(entry.extents, entry.header.part_bytes)

    def publish(self, entry: Entry) -> None:
        """Make a whole entry visible, unless its key already is."""
        key = entry.header.key
        if key not in self.entries:
            self.entries[key] = entry
            self._order.add(key)
            self.on_change(key)
            for draft in self.drafts.pop(key, ()):
                self.release(draft.entry)

    def remove(self, key: bytes) -> None:
        self._order.discard(key)
        for draft in self.drafts.pop(key, ()):
            self.release(draft.entry)
        if (entry := self.entries.pop(key, None)) and not entry.holds:
            self.space.free(entry.extents, entry.header.part_bytes)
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

    def expire_drafts(self, before: float) -> None:
        """Drop drafts whose other ranks never came."""
        for draft in [draft for drafts in self.drafts.values() for draft in drafts]:
            if draft.entry.holds == 1 and draft.changed < before:
                self._drop(draft)
                self._counters["expired_drafts"] += 1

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
