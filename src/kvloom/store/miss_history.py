"""What the store has held, and why it left, for explaining misses. It is bounded, and any thread may add to it."""

import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from kvloom.core.lineage import PromptSignature
from kvloom.core.record import Header

K = TypeVar("K")
V = TypeVar("V")
MOST = 1 << 17  # of each kind of fact
MOST_ALIKE = 8  # prompts that are kept for one digest of an opening


class Opened(NamedTuple):
    opening: PromptSignature
    model: str
    tenant: str
    key: bytes = b""  # of its first entry. A clear finds it by this and the rest.
    parent: bytes = b""
    tokens: int = 0
    lineage: bytes = b""


class Past:
    def __init__(self) -> None:
        self.fates: OrderedDict[bytes, str] = OrderedDict()
        self.next_tokens: OrderedDict[bytes, int] = OrderedDict()  # by key: of the longest chunk that followed it
        self._opened: OrderedDict[str, tuple[Opened, ...]] = OrderedDict()
        self._lock = threading.RLock()

    def came(self, header: Header) -> None:
        with self._lock:
            self.fates.pop(header.key, None)
            _put(self.next_tokens, header.parent, max(header.tokens, self.next_tokens.get(header.parent, 0)))
            if opening := PromptSignature.parse(header.opening or header.salted_opening):
                new = Opened(
                    opening, header.model, header.tenant, header.key, header.parent, header.tokens, header.lineage
                )
                for digest in filter(None, {opening.start, opening.first, opening.second}):
                    others = (one for one in self._opened.get(digest, ()) if one != new)
                    _put(self._opened, digest, (new, *others)[:MOST_ALIKE])

    def went(self, key: bytes, why: str) -> None:
        """`why` is a reason for a miss."""
        with self._lock:
            _put(self.fates, key, why)
            if why == "cleared":
                self.next_tokens.pop(key, None)

    def forget(self, is_cleared: Callable[[bytes, Opened], bool]) -> None:
        """Drop the openings of cleared prompts, also of those that had left every tier before."""
        with self._lock:
            digests = list(self._opened)
        for digest in digests:
            if cleared := [one for one in self.alike(digest) if is_cleared(one.key, one)]:
                with self._lock:
                    if rest := tuple(one for one in self.alike(digest) if one not in cleared):
                        self._opened[digest] = rest
                    else:
                        self._opened.pop(digest, None)

    def alike(self, digest: str) -> tuple[Opened, ...]:
        """The latest first."""
        return self._opened.get(digest, ())


def _put(facts: OrderedDict[K, V], key: K, value: V) -> None:
    facts[key] = value
    facts.move_to_end(key)
    if len(facts) > MOST:
        facts.popitem(last=False)
