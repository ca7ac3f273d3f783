"""Which entries a `list` or a `clear` means.

Invariant: a selection names keys and tokens only by short digests, as daemons pass it on through shared tiers. Nobody
can fetch KV by one, or confirm a guess at a prompt without its salt.
"""

from collections import defaultdict
from collections.abc import Container, Iterable, Mapping
from typing import Protocol, Self

import msgspec

from kvloom.core.keys import TAIL_STEP
from kvloom.core.lineage import DIGEST_BYTES, Lineage, split_digests
from kvloom.core.protocol import RequestReport
from kvloom.core.record import UNKNOWN_TENANT


class Described(Protocol):
    """What a selection reads of an entry's `Header` or `Label`."""

    @property
    def model(self) -> str: ...

    @property
    def tenant(self) -> str: ...

    @property
    def tokens(self) -> int: ...

    @property
    def parent(self) -> bytes: ...

    @property
    def lineage(self) -> bytes: ...


class Placed(Described, Protocol):
    @property
    def position(self) -> int: ...


class PromptTrace(msgspec.Struct, frozen=True, kw_only=True):
    """What holds a prompt: its chunks, the tails that hang from them, and all that follows its last whole chunk.

    Each set has digests of tokens, and the starts of keys for the entries that were stored without a lineage.
    """

    tokens: int  # of the shortest, if it stands for several prompts
    chunks: frozenset[bytes]
    starts: frozenset[bytes]  # what its first chunk follows
    tips: frozenset[bytes]  # whatever follows one of these goes on from the prompt
    chunk_sizes: frozenset[int]  # for which the digests were worked out
    keyed_models: frozenset[str]  # for which the keys were
    possible_models: frozenset[str] | None  # that may have stored it; None is any

    def matches(self, key: bytes, entry: Described) -> bool:
        parent = _digest(entry.parent)
        if _digest(key) in self.chunks or parent in self.tips:
            return True
        if (lineage := Lineage.unpack(entry.lineage)) is None:
            return parent in self.chunks and entry.tokens not in self.chunk_sizes
        if lineage.through in self.chunks or lineage.follows in self.tips:
            return True
        is_tail = entry.tokens < lineage.chunk_size
        return is_tail and (lineage.follows in self.chunks or lineage.follows in self.starts)

    def cannot_judge(self, entry: Described) -> bool:
        """Whether the entry may hold the prompt although it does not match."""
        if not entry.tokens or (self.possible_models is not None and entry.model not in self.possible_models):
            return False
        if lineage := Lineage.unpack(entry.lineage):
            return lineage.chunk_size not in self.chunk_sizes or self.tokens < min(TAIL_STEP, lineage.chunk_size)
        return entry.model not in self.keyed_models

    def with_descendants(self, entries: Iterable[tuple[bytes, Described]]) -> Self:
        """Return the trace with those of `entries` added that go on from the prompt, however far."""
        children = defaultdict[bytes, bytearray](bytearray)  # a million lists would set off the garbage collector
        for key, entry in entries:
            lineage = Lineage.unpack(entry.lineage)
            names = _digest(key) + (lineage.through if lineage else b"")
            children[_digest(entry.parent)] += names
            if lineage:
                children[lineage.follows] += names
        tips = set(self.tips)
        unvisited = list(tips)
        while unvisited:
            found = set(split_digests(bytes(children.pop(unvisited.pop(), b"")))) - tips
            tips |= found
            unvisited += found
        return msgspec.structs.replace(self, tips=frozenset(tips))

    def with_orphans(self, entries: Mapping[bytes, Placed], unrelated: Container[bytes]) -> Self:
        """Return a trace that also matches the orphans among one tier's `entries`, and all that follows them.

        An orphan starts like the prompt and lies past its end, but its previous chunk is missing. So it may be a part
        of the answer, unless another tier has shown its key or that chunk's to be `unrelated`.
        """
        present = key_digests(entries) | self.chunks
        present.update(lineage.through for entry in entries.values() if (lineage := Lineage.unpack(entry.lineage)))
        missing: set[bytes] = set()
        for key, entry in entries.items():
            parent = _digest(entry.parent)
            if entry.position <= self.tokens or parent in present or key in unrelated or entry.parent in unrelated:
                continue
            if lineage := Lineage.unpack(entry.lineage):
                if lineage.start in self.starts and lineage.follows not in present:
                    missing.add(parent)
            elif entry.model in self.keyed_models:
                missing.add(parent)
        if missing <= self.tips:
            return self
        return msgspec.structs.replace(self, tips=self.tips | missing).with_descendants(entries.items())


class Selection(msgspec.Struct, frozen=True, kw_only=True):
    """The entries that fit every field that is not None."""

    tenants: frozenset[str] | None = None
    models: frozenset[str] | None = None
    keys: frozenset[bytes] | None = None  # each as `short_key` gives it
    prompt: PromptTrace | None = None

    def matches(self, key: bytes, entry: Described) -> bool:
        if not self._in_scope(entry):
            return False
        if self.keys is not None and short_key(key) not in self.keys:
            return False
        return self.prompt is None or self.prompt.matches(key, entry)

    def cannot_judge(self, entry: Described) -> bool:
        return self.prompt is not None and self._in_scope(entry) and self.prompt.cannot_judge(entry)

    def with_descendants(self, entries: Iterable[tuple[bytes, Described]]) -> Self:
        if self.prompt is None:
            return self
        in_scope = ((key, entry) for key, entry in entries if self._in_scope(entry))
        return msgspec.structs.replace(self, prompt=self.prompt.with_descendants(in_scope))

    def with_orphans(self, entries: Mapping[bytes, Placed], unrelated: Container[bytes]) -> Self:
        if self.prompt is None:
            return self
        in_scope = {key: entry for key, entry in entries.items() if self._in_scope(entry)}
        return msgspec.structs.replace(self, prompt=self.prompt.with_orphans(in_scope, unrelated))

    def covers_request(self, request: RequestReport) -> bool:
        """Whether the whole of a request's prompt is selected."""
        if self.keys is not None or not self._in_scope(request):
            return False
        return self.prompt is None or not self.prompt.tips.isdisjoint(split_digests(request.digests))

    def with_unknown_tenant(self) -> Self:
        """Return the selection with the blobs added that may be any tenant's."""
        return self if self.tenants is None else msgspec.structs.replace(self, tenants=self.tenants | {UNKNOWN_TENANT})

    def _in_scope(self, entry: Described | RequestReport) -> bool:
        is_tenants = self.tenants is None or entry.tenant in self.tenants
        return is_tenants and (self.models is None or entry.model in self.models)


def short_key(key: bytes) -> bytes:
    """Return a key's start, and the byte of its kind of layer if it has one."""
    return key[:12] + key[32:]


def key_digests(keys: Iterable[bytes]) -> set[bytes]:
    """Return the keys as a `PromptTrace` has them."""
    return set(map(_digest, keys))


def _digest(key: bytes) -> bytes:
    return key[:DIGEST_BYTES].ljust(DIGEST_BYTES, b"\0")
