"""Selects the entries that a `list` or a `clear` means.

A `Selection` filters by tenant, model, key or prompt. A prompt's entries cannot simply be looked up by key: each model
has other keys, and the entries of the *answer* follow from tokens that the caller does not know. So a `PromptTrace`
recognises entries by their headers' `Lineage`, which has digests of tokens alone, and grows along their parent links.

Daemons store these structs in the log of clears, so their field names are part of the format.

Invariant: a selection names keys and tokens only by short digests, as daemons pass it on through shared tiers. Nobody
can fetch KV by one, or confirm a guess at a prompt without its salt.
"""

import bisect
from collections.abc import Iterable, Sequence
from typing import Protocol, Self

import msgspec
import numpy as np

from kvloom.core.keys import TAIL_STEP
from kvloom.core.lineage import DIGEST_BYTES, Lineage
from kvloom.core.protocol import RequestReport
from kvloom.core.record import UNKNOWN_TENANT
from kvloom.store.eviction import EntryInfo
from kvloom.store.listing import DigestSet, Listing, Mask, find_reachable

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


class PromptTrace(msgspec.Struct, frozen=True, kw_only=True):
    """Identifies a prompt's entries: its chunks, the tails after them, and all that follows its last whole chunk.

    A *tail* is an entry that is shorter than a chunk. `chunks`, `tips` and `descendants` each have two kinds of digest:
    those of tokens, as in a `Lineage`, and the first bytes of keys, for the entries that were stored without one.
    """

    tokens: int  # the prompt's length; the shortest's, if the trace stands for several
    chunks: frozenset[bytes]  # the digests of the prompt up to the end of each of its chunks
    starts: frozenset[bytes]  # the digests that its first chunk follows
    tips: frozenset[bytes]  # an entry that follows any of these digests continues the prompt
    chunk_sizes: frozenset[int]  # the chunk sizes for which the digests of tokens were computed
    keyed_models: frozenset[str]  # the models for which the keys were computed
    possible_models: frozenset[str] | None  # the models that may have stored the prompt; None is any
    descendants: bytes = b""  # further tips, of the entries that were found to continue it: a `DigestSet`'s array

    def __post_init__(self) -> None:
        if len(self.descendants) % DIGEST_BYTES:
            raise ValueError("'descendants' ends within a digest")

    def matches(self, key: bytes, entry: SelectableEntry) -> bool:
        """Return whether an entry is a part of the prompt, or continues it."""
        parent = _key_digest(entry.parent)
        if _key_digest(key) in self.chunks or self._is_tip(parent):
            return True
        lineage = Lineage.unpack(entry.lineage)
        if lineage is None:
            is_tail = entry.tokens not in self.chunk_sizes
            return is_tail and parent in self.chunks
        if lineage.digest_after in self.chunks or self._is_tip(lineage.digest_before):
            return True
        is_tail = entry.tokens < lineage.chunk_size
        return is_tail and (lineage.digest_before in self.chunks or lineage.digest_before in self.starts)

    def matching_rows(self, listing: Listing) -> Mask:
        """Return what `matches` does, for all entries of a listing."""
        rows = listing.rows
        chunks = DigestSet.of(self.chunks)
        tips = self._all_tips()
        by_key = chunks.contains(rows["key_digest"]) | tips.contains(rows["parent_digest"])

        is_tail = ~np.isin(rows["tokens"], list(self.chunk_sizes))
        without_lineage = is_tail & chunks.contains(rows["parent_digest"])

        with_lineage = chunks.contains(rows["digest_after"]) | tips.contains(rows["digest_before"])
        is_tail = rows["tokens"] < rows["chunk_size"]
        with_lineage |= is_tail & DigestSet.of(self.chunks | self.starts).contains(rows["digest_before"])
        return by_key | np.where(rows["has_lineage"], with_lineage, without_lineage)

    def undecidable_rows(self, listing: Listing) -> Mask:
        """Return the entries that may belong to the prompt even if they do not match."""
        rows = listing.rows
        is_possible: Mask = rows["tokens"] > 0  # a damaged record has none
        if self.possible_models is not None:
            is_possible &= listing.where_model(self.possible_models.__contains__)
        without_lineage = ~listing.where_model(self.keyed_models.__contains__)  # only its key can identify it
        is_shorter_than_any_entry = self.tokens < np.minimum(TAIL_STEP, rows["chunk_size"])
        with_lineage = is_shorter_than_any_entry | ~np.isin(rows["chunk_size"], list(self.chunk_sizes))
        return is_possible & np.where(rows["has_lineage"], with_lineage, without_lineage)

    def with_descendants(self, listings: Sequence[Listing]) -> Self:
        """Return a trace that also matches those of the listings' entries which continue the prompt, at any depth."""
        return self._with_tips_that_follow(self._all_tips(), listings)

    def with_orphans(self, listing: Listing, unrelated: DigestSet) -> Self:
        """Return a trace that also matches the orphans among one tier's entries, and all that follows them.

        An orphan starts like the prompt and lies past its end, but its previous chunk is missing. So it may be a part
        of the answer, unless another tier has shown its key's digest or that chunk's to be `unrelated`.
        """
        rows = listing.rows
        has_lineage = rows["has_lineage"]
        present = DigestSet(rows["key_digest"], rows["digest_after"][has_lineage], DigestSet.of(self.chunks).digests)
        is_orphan = (rows["position"] > self.tokens) & ~present.contains(rows["parent_digest"])
        is_orphan &= ~unrelated.contains(rows["key_digest"]) & ~unrelated.contains(rows["parent_digest"])
        starts_alike = DigestSet.of(self.starts).contains(rows["start_digest"])
        with_lineage = starts_alike & ~present.contains(rows["digest_before"])
        without_lineage = listing.where_model(self.keyed_models.__contains__)  # nothing shows how its prompt starts
        is_orphan &= np.where(has_lineage, with_lineage, without_lineage)

        missing_parents = rows["parent_digest"][is_orphan]
        tips = self._all_tips()
        if tips.contains(missing_parents).all():
            return self
        return self._with_tips_that_follow(tips.union(missing_parents), [listing])

    def _with_tips_that_follow(self, tips: DigestSet, listings: Sequence[Listing]) -> Self:
        """Return a trace that has `tips`, and the digests of each entry that follows them at any depth."""
        if not listings:
            return self
        sources = []
        targets = []
        for listing in listings:
            rows = listing.rows
            has_lineage = rows["has_lineage"]
            key_digests = rows["key_digest"][has_lineage]
            # An entry is reached by its parent's key or by the tokens before it, and leads on by both of its own.
            sources += [rows["parent_digest"], rows["digest_before"][has_lineage], key_digests]
            targets += [rows["key_digest"], key_digests, rows["digest_after"][has_lineage]]
        reached = find_reachable(tips, np.concatenate(sources), np.concatenate(targets))
        descendants = reached.difference(DigestSet.of(self.tips))
        return msgspec.structs.replace(self, descendants=descendants.digests.tobytes())

    def _all_tips(self) -> DigestSet:
        return DigestSet.of(self.tips).union(np.frombuffer(self.descendants, np.uint64))

    def _is_tip(self, digest: bytes) -> bool:
        """Return whether a digest is among `tips` or `descendants`."""
        # Not with numpy, which would give up the GIL for each key of a load.
        descendants = memoryview(self.descendants).cast("Q")
        wanted = int.from_bytes(digest, "little")
        position = bisect.bisect_left(descendants, wanted)
        return digest in self.tips or wanted in descendants[position : position + 1]


class Selection(msgspec.Struct, frozen=True, kw_only=True):
    """The entries that fit every field that is not None."""

    tenants: frozenset[str] | None = None
    models: frozenset[str] | None = None
    keys: frozenset[bytes] | None = None  # each as `short_key` gives it
    prompt: PromptTrace | None = None

    def matches(self, key: bytes, entry: SelectableEntry) -> bool:
        """Return whether an entry is selected."""
        return self._is_candidate(key, entry) and (self.prompt is None or self.prompt.matches(key, entry))

    def list_candidates(self, entries: Iterable[tuple[bytes, EntryInfo]]) -> Listing:
        """Return the entries that fit every field but the prompt. The methods that take a listing need such a one."""
        return Listing((key, info) for key, info in entries if self._is_candidate(key, info))

    def matching_rows(self, listing: Listing) -> Mask:
        """Return the selected entries."""
        if self.prompt is None:
            return np.ones(len(listing.rows), np.bool_)
        return self.prompt.matching_rows(listing)

    def with_descendants(self, listings: Sequence[Listing]) -> Self:
        """Return a selection that also matches those of the listings' entries which continue its prompt."""
        if self.prompt is None:
            return self
        return msgspec.structs.replace(self, prompt=self.prompt.with_descendants(listings))

    def with_orphans(self, listing: Listing, unrelated: DigestSet) -> Self:
        """Return a selection that also matches the orphans among one tier's entries, as `PromptTrace` has them."""
        if self.prompt is None:
            return self
        return msgspec.structs.replace(self, prompt=self.prompt.with_orphans(listing, unrelated))

    def covers_request(self, request: RequestReport) -> bool:
        """Return whether the whole of a request's prompt is selected."""
        if self.keys is not None or not self._in_scope(request):
            return False
        return self.prompt is None or any(tip in request.digests for tip in self.prompt.tips)

    def with_unknown_tenant(self) -> Self:
        """Return a selection that also matches the blobs whose tenant is not known, as they may be anybody's."""
        if self.tenants is None:
            return self
        return msgspec.structs.replace(self, tenants=self.tenants | {UNKNOWN_TENANT})

    def _is_candidate(self, key: bytes, entry: SelectableEntry) -> bool:
        """Return whether the entry fits every field but the prompt."""
        return self._in_scope(entry) and (self.keys is None or short_key(key) in self.keys)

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
