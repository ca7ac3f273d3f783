"""A prompt's stored text at any position: one lookup that finds it, pins it and brings it into RAM."""

import contextlib
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from kvloom.client.lookup import Search
from kvloom.client.rpc import CacheFault
from kvloom.core import protocol
from kvloom.core.keys import Chain, approximate_model, entry_keys, root_key
from kvloom.core.protocol import Gap, MatchedSegment


@dataclass(frozen=True, slots=True)
class Span:
    """The positions from `start` up to `end` repeat stored text."""

    start: int
    end: int
    exact: bool = False  # it was stored after the same tokens, so its KV is what a prefill would give
    shift: int = 0  # how much later it stands now than where its KV was computed


class Matches:
    """The pieces are sorted and disjoint. They stay pinned until `release`, the end of a `with` block, or its own."""

    def __init__(self, tiers: Mapping[MatchedSegment, str] | None = None, search: Search | None = None) -> None:
        self._tiers, self._search = tiers or {}, search
        self.pieces = sorted(self._tiers, key=lambda piece: piece.start)

    @property
    def spans(self) -> list[Span]:
        return spans_of(self.pieces)

    def tiers(self, end: int) -> dict[str, int]:
        """Where the exact tokens before `end` were found."""
        counts = Counter[str]()
        for piece in self.pieces:
            counts[self._tiers[piece]] += piece.exact * max(min(piece.end, end) - piece.start, 0)
        return dict(+counts)

    def blended(self, pieces: Iterable[MatchedSegment]) -> dict[str, int]:
        """Where the other tokens of some of the pieces were found."""
        counts = Counter[str]()
        for piece in pieces:
            counts[self._tiers.get(piece, protocol.MEMORY)] += (not piece.exact) * (piece.end - piece.start)
        return dict(+counts)

    def prefetch(self) -> None:
        """Bring the pieces into RAM, and drop those that do not come."""
        if self._search and set(self._tiers.values()) - {protocol.MEMORY}:
            slots: Container[bytes] = ()
            with contextlib.suppress(CacheFault), self._search.connection.lease() as (lease, _):
                slots = read(self._search, lease, self.pieces, ahead=True)
            self.pieces = [piece for piece in self.pieces if piece.key in slots]

    def release(self) -> None:
        if self._search:
            self._search.unpin()

    __del__ = release

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()


def spans_of(pieces: Iterable[MatchedSegment]) -> list[Span]:
    """Pieces that followed each other where they were stored, too, make one span."""
    spans: list[Span] = []
    key = b""
    for piece in pieces:
        joins = (
            spans and (last := spans[-1]).end == piece.start and (last.exact, last.shift) == (piece.exact, piece.shift)
        )
        if joins and (piece.exact or piece.parent == key):
            spans[-1] = Span(last.start, piece.end, piece.exact, piece.shift)
        else:
            spans.append(Span(piece.start, piece.end, piece.exact, piece.shift))
        key = piece.key
    return spans


def find(search: Search, breaks: Sequence[range]) -> Matches:
    """`search` has pinned the prompt's whole chunks. Each source is asked only about what those before it left."""
    chain, span = search.chain, range(search.span.start, min(search.span.stop, len(search.chain.prompt)))
    own = dict(_own_pieces(search, span))
    media = [range(item.offset, item.end) for item in chain.prompt.media]
    gaps = _gaps(chain, span, [*(range(piece.start, piece.end) for piece in own), *breaks, *media])
    matched = _ask_matcher(search, gaps) if gaps else []
    keys = list(dict.fromkeys(piece.key for piece in matched))
    found = search.locate(entry_keys(keys, chain.model))  # the matcher is a little behind the store
    places = {key: _slowest(found[at * chain.width : (at + 1) * chain.width]) for at, key in enumerate(keys)}
    return Matches(own | {piece: tier for piece in matched if (tier := places[piece.key])}, search)


def read(
    search: Search, lease: int, pieces: Sequence[MatchedSegment], ahead: bool = False
) -> dict[bytes, list[protocol.Slot]]:
    """By chunk, its entries. They are held in RAM, from the first on, as far as they can be had."""
    keys, width = list(dict.fromkeys(piece.key for piece in pieces)), search.chain.width
    request = protocol.Read(lease, entry_keys(keys, search.chain.model), search.wait, ahead)
    slots = search.connection.call(request, protocol.Slots).slots
    return {key: slots[at * width : (at + 1) * width] for at, key in enumerate(keys[: len(slots) // width])}


def _own_pieces(search: Search, span: range) -> Iterator[tuple[MatchedSegment, str]]:
    """Every chunk of the chain that is there, also past one that is lost."""
    chain = search.chain
    for entry in range(span.start // chain.chunk_size * chain.width, len(chain.keys), chain.width):
        first, last = chain.span(entry)
        start, end = max(first, span.start), min(last, span.stop)
        if start < end and (tier := _slowest(search.found[entry : entry + chain.width])):
            parent = chain.parent(entry // chain.width)
            yield MatchedSegment(start, end, chain.keys[entry], parent, start - first, first, last - first, True), tier


def _gaps(chain: Chain, span: range, taken: list[range]) -> list[Gap]:
    gaps, start = [], span.start
    for part in sorted([*taken, range(span.stop, span.stop)], key=lambda part: part.start):
        if start < (end := min(part.start, span.stop)):
            chunk = start // chain.chunk_size
            only_text = all(item.offset >= start for item in chain.prompt.media)
            gaps.append(Gap(start, end, chunk * chain.chunk_size, chain.parent(chunk) if only_text else b""))
        start = max(start, part.stop)
    return gaps


def _ask_matcher(search: Search, gaps: list[Gap]) -> list[MatchedSegment]:
    """Exact KV comes before what was itself blended."""
    chain, connection = search.chain, search.connection
    scopes = [
        root_key(chain.prompt, model, chain.chunk_size) for model in (chain.model, approximate_model(chain.model))
    ]
    request = protocol.Match(next(connection.ids), scopes, bytes(chain.prompt.packed), gaps, search.wait)
    return connection.call(request, protocol.Matched).pieces


def _slowest(tiers: Sequence[str | None]) -> str | None:
    return max(filter(None, tiers), key=protocol.TIERS.index) if all(tiers) else None
