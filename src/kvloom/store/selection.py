"""Selects the entries that a `list` or a `clear` means.

A `Selection` filters by tenant, model, key or prompt. A prompt's entries cannot simply be looked up by key: each model
has other keys, and the entries of the *answer* follow from tokens that the caller does not know. So a `PromptTrace`
recognises entries by their headers' `Lineage`, which has digests of tokens alone, and grows along their parent links.

Daemons store these structs in the log of clears, so their field names are part of the format.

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

SHORT_KEY_BYTES = 12
CHAIN_HASH_BYTES = 32  # at the start of every key


class SelectableEntry(Protocol):
    """The fields of a `Header` or an `EntryInfo` that a selection reads."""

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


class PositionedEntry(SelectableEntry, Protocol):
    """An entry that also says at which token of its prompt it starts."""

    @property
    def position(self) -> int: ...


class PromptTrace(msgspec.Struct, frozen=True, kw_only=True):
    """Identifies a prompt's entries: its chunks, the tails after them, and all that follows its last whole chunk.

    A *tail* is an entry that is shorter than a chunk. `chunks`, `starts` and `tips` each have two kinds of digest:
    those of tokens, as in a `Lineage`, and the first bytes of keys, for the entries that were stored without one.
    """

    tokens: int  # the prompt's length; the shortest's, if the trace stands for several
    chunks: frozenset[bytes]  # the digests of the prompt up to the end of each of its chunks
    starts: frozenset[bytes]  # the digests that its first chunk follows
    tips: frozenset[bytes]  # an entry that follows any of these digests continues the prompt
    chunk_sizes: frozenset[int]  # the chunk sizes for which the digests of tokens were computed
    keyed_models: frozenset[str]  # the models for which the keys were computed
    possible_models: frozenset[str] | None  # the models that may have stored the prompt; None is any

    def matches(self, key: bytes, entry: SelectableEntry) -> bool:
        """Return whether an entry is a part of the prompt, or continues it."""
        parent = _key_digest(entry.parent)
        if _key_digest(key) in self.chunks or parent in self.tips:
            return True
        lineage = Lineage.unpack(entry.lineage)
        if lineage is None:
            is_tail = entry.tokens not in self.chunk_sizes
            return is_tail and parent in self.chunks
        if lineage.digest_after in self.chunks or lineage.digest_before in self.tips:
            return True
        is_tail = entry.tokens < lineage.chunk_size
        return is_tail and (lineage.digest_before in self.chunks or lineage.digest_before in self.starts)

    def is_undecidable(self, entry: SelectableEntry) -> bool:
        """Return whether an entry that does not match may still belong to the prompt."""
        if not entry.tokens:  # such as a damaged record
            return False
        if self.possible_models is not None and entry.model not in self.possible_models:
            return False
        lineage = Lineage.unpack(entry.lineage)
        if lineage is None:  # only its key can identify it
            return entry.model not in self.keyed_models
        is_shorter_than_any_entry = self.tokens < min(TAIL_STEP, lineage.chunk_size)
        return is_shorter_than_any_entry or lineage.chunk_size not in self.chunk_sizes

    def with_descendants(self, entries: Iterable[tuple[bytes, SelectableEntry]]) -> Self:
        """Return a trace that also matches those `entries` which continue the prompt, at any depth."""
        # Each parent's children are packed digests, as a million lists would set off the garbage collector.
        children = defaultdict[bytes, bytearray](bytearray)
        for key, entry in entries:
            lineage = Lineage.unpack(entry.lineage)
            digests = _key_digest(key)
            if lineage:
                digests += lineage.digest_after
                children[lineage.digest_before] += digests
            children[_key_digest(entry.parent)] += digests

        tips = set(self.tips)
        unvisited = list(tips)
        while unvisited:
            packed_children = bytes(children.pop(unvisited.pop(), b""))
            new_tips = set(split_digests(packed_children)) - tips
            tips |= new_tips
            unvisited += new_tips
        return msgspec.structs.replace(self, tips=frozenset(tips))

    def with_orphans(self, entries: Mapping[bytes, PositionedEntry], unrelated: Container[bytes]) -> Self:
        """Return a trace that also matches the orphans among one tier's `entries`, and all that follows them.

        An orphan starts like the prompt and lies past its end, but its previous chunk is missing. So it may be a part
        of the answer, unless another tier has shown its key or that chunk's to be `unrelated`.
        """
        present = key_digests(entries) | self.chunks
        for entry in entries.values():
            if lineage := Lineage.unpack(entry.lineage):
                present.add(lineage.digest_after)

        missing_parents: set[bytes] = set()
        for key, entry in entries.items():
            parent = _key_digest(entry.parent)
            if entry.position <= self.tokens or parent in present:
                continue
            if key in unrelated or entry.parent in unrelated:
                continue
            lineage = Lineage.unpack(entry.lineage)
            if lineage:
                is_orphan = lineage.start_digest in self.starts and lineage.digest_before not in present
            else:  # nothing shows how its prompt starts
                is_orphan = entry.model in self.keyed_models
            if is_orphan:
                missing_parents.add(parent)
        if missing_parents <= self.tips:
            return self
        return msgspec.structs.replace(self, tips=self.tips | missing_parents).with_descendants(entries.items())


class Selection(msgspec.Struct, frozen=True, kw_only=True):
    """The entries that fit every field that is not None."""

    tenants: frozenset[str] | None = None
    models: frozenset[str] | None = None
    keys: frozenset[bytes] | None = None  # each as `short_key` gives it
    prompt: PromptTrace | None = None

    def matches(self, key: bytes, entry: SelectableEntry) -> bool:
        """Return whether an entry is selected."""
        if not self._in_scope(entry):
            return False
        if self.keys is not None and short_key(key) not in self.keys:
            return False
        return self.prompt is None or self.prompt.matches(key, entry)

    def is_undecidable(self, entry: SelectableEntry) -> bool:
        """Return whether an entry that does not match may still belong to the selected prompt."""
        return self.prompt is not None and self._in_scope(entry) and self.prompt.is_undecidable(entry)

    def with_descendants(self, entries: Iterable[tuple[bytes, SelectableEntry]]) -> Self:
        """Return a selection that also matches those `entries` which continue its prompt."""
        if self.prompt is None:
            return self
        in_scope = ((key, entry) for key, entry in entries if self._in_scope(entry))
        return msgspec.structs.replace(self, prompt=self.prompt.with_descendants(in_scope))

    def with_orphans(self, entries: Mapping[bytes, PositionedEntry], unrelated: Container[bytes]) -> Self:
        """Return a selection that also matches the orphans among one tier's `entries`, as `PromptTrace` has them."""
        if self.prompt is None:
            return self
        in_scope = {key: entry for key, entry in entries.items() if self._in_scope(entry)}
        return msgspec.structs.replace(self, prompt=self.prompt.with_orphans(in_scope, unrelated))

    def covers_request(self, request: RequestReport) -> bool:
        """Return whether the whole of a request's prompt is selected."""
        if self.keys is not None or not self._in_scope(request):
            return False
        if self.prompt is None:
            return True
        return not self.prompt.tips.isdisjoint(split_digests(request.digests))

    def with_unknown_tenant(self) -> Self:
        """Return a selection that also matches the blobs whose tenant is not known, as they may be anybody's."""
        if self.tenants is None:
            return self
        return msgspec.structs.replace(self, tenants=self.tenants | {UNKNOWN_TENANT})

    def _in_scope(self, entry: SelectableEntry | RequestReport) -> bool:
        """Return whether the entry's tenant and model are selected."""
        if self.tenants is not None and entry.tenant not in self.tenants:
            return False
        return self.models is None or entry.model in self.models


def short_key(key: bytes) -> bytes:
    """Return a key's start, and the byte of its kind of layer if it has one."""
    return key[:SHORT_KEY_BYTES] + key[CHAIN_HASH_BYTES:]


def key_digests(keys: Iterable[bytes]) -> set[bytes]:
    """Return the digests by which a `PromptTrace` names these keys."""
    return set(map(_key_digest, keys))


def _key_digest(key: bytes) -> bytes:
    return key[:DIGEST_BYTES].ljust(DIGEST_BYTES, b"\0")
