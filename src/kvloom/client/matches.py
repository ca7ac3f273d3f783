"""The lookup of a blend: where a prompt repeats stored text, at any position."""

import contextlib
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from kvloom.client.lookup import ChainLookup, PinnedResult
from kvloom.client.rpc import CacheFault
from kvloom.core import protocol
from kvloom.core.keys import KeyChain, approximate_model, entry_keys, root_key
from kvloom.core.protocol import Gap, MatchedSegment


@dataclass(frozen=True, slots=True)
class Span:
    """The positions from `start` up to `end` repeat stored text."""

    start: int
    end: int
    exact: bool = False  # it was stored after the same tokens, so its KV is what a prefill would give
    shift: int = 0  # how much later it stands now than where its KV was computed


class Matches(PinnedResult):
    """The segments of a prompt that are cached. `pieces` has them, sorted and disjoint."""

    def __init__(self, tiers: Mapping[MatchedSegment, str] | None = None, lookup: ChainLookup | None = None) -> None:
        on_release = [lookup.unpin] if lookup else []
        super().__init__(*on_release)
        self._tiers = tiers or {}
        self._lookup = lookup
        self.pieces = sorted(self._tiers, key=lambda segment: segment.start)

    @property
    def spans(self) -> list[Span]:
        """The segments, with neighbours joined."""
        return join_segments(self.pieces)

    def exact_tokens_by_tier(self, end: int) -> dict[str, int]:
        """Count the exact tokens before `end` by the tier on which they were found."""
        counts = Counter[str]()
        for segment in self.pieces:
            if segment.exact and segment.start < end:
                counts[self._tiers[segment]] += min(segment.end, end) - segment.start
        return dict(+counts)

    def blended_tokens_by_tier(self, segments: Iterable[MatchedSegment]) -> dict[str, int]:
        """Count the tokens of those `segments` that are not exact, by the tier on which they were found."""
        counts = Counter[str]()
        for segment in segments:
            if not segment.exact:
                counts[self._tiers.get(segment, protocol.MEMORY)] += segment.end - segment.start
        return dict(+counts)

    def prefetch(self) -> None:
        """Bring the segments into RAM, and drop those that do not arrive."""
        if self._lookup is None or all(tier == protocol.MEMORY for tier in self._tiers.values()):
            return
        arrived: Container[bytes] = ()
        with contextlib.suppress(CacheFault), self._lookup.connection.lease() as (lease, _):
            arrived = read_segments(self._lookup, lease, self.pieces, is_prefetch=True)
        self.pieces = [segment for segment in self.pieces if segment.key in arrived]


def find_matches(lookup: ChainLookup, breaks: Sequence[range]) -> Matches:
    """Return the prompt's own cached chunks, and what the daemon's text index finds between them.

    `lookup` has pinned the prompt's whole chunks. Nothing is matched in `breaks`, or in media.
    """
    chain = lookup.chain
    span = range(lookup.span.start, min(lookup.span.stop, len(chain.prompt)))
    tiers = dict(_own_segments(lookup, span))
    excluded = [range(segment.start, segment.end) for segment in tiers]
    excluded += breaks
    excluded += [range(item.offset, item.end) for item in chain.prompt.media]
    gaps = _find_gaps(chain, span, excluded)
    matched = _match_text(lookup, gaps) if gaps else []

    # The text index lags a little behind the store, so each match is looked up again, which also pins it.
    chunk_keys = list(dict.fromkeys(segment.key for segment in matched))
    keys = entry_keys(chunk_keys, chain.model)
    entry_tiers = lookup.locate(keys)
    if keys:
        lookup.connection.send(protocol.Use(0, keys, hits=len(keys), are_matches=True))
    chunk_tiers = {}
    for index, key in enumerate(chunk_keys):
        chunk_tiers[key] = _chunk_tier(
            entry_tiers[index * chain.entries_per_chunk : (index + 1) * chain.entries_per_chunk]
        )
    for segment in matched:
        if tier := chunk_tiers[segment.key]:
            tiers[segment] = tier
    return Matches(tiers, lookup)


def read_segments(
    lookup: ChainLookup, lease: int, segments: Sequence[MatchedSegment], *, is_prefetch: bool = False
) -> dict[bytes, list[protocol.Slot]]:
    """Bring the chunks of a leading run of `segments` into RAM under `lease`. Return their slots by chunk key."""
    chunk_keys = list(dict.fromkeys(segment.key for segment in segments))
    keys = entry_keys(chunk_keys, lookup.chain.model)
    slots = lookup.connection.read(lookup.new_read(lease, keys, is_prefetch=is_prefetch))
    width = lookup.chain.entries_per_chunk
    whole_chunks = chunk_keys[: len(slots) // width]
    return {key: slots[index * width : (index + 1) * width] for index, key in enumerate(whole_chunks)}


def join_segments(segments: Iterable[MatchedSegment]) -> list[Span]:
    """Return one span for each run of segments that also followed each other where they were stored."""
    spans: list[Span] = []
    previous: MatchedSegment | None = None
    for segment in segments:
        if previous is not None and _continues(previous, segment):
            spans[-1] = replace(spans[-1], end=segment.end)
        else:
            spans.append(Span(segment.start, segment.end, segment.exact, segment.shift))
        previous = segment
    return spans


def _continues(previous: MatchedSegment, segment: MatchedSegment) -> bool:
    is_adjacent = previous.end == segment.start and previous.shift == segment.shift
    return is_adjacent and previous.exact == segment.exact and (segment.exact or segment.parent == previous.key)


def _own_segments(lookup: ChainLookup, span: range) -> Iterator[tuple[MatchedSegment, str]]:
    """Yield each cached chunk of the prompt's own chain with its tier, also past a chunk that is lost."""
    chain = lookup.chain
    for entry in range(
        span.start // chain.chunk_size * chain.entries_per_chunk, len(chain.keys), chain.entries_per_chunk
    ):
        chunk_start, chunk_end = chain.token_range(entry)
        start = max(chunk_start, span.start)
        end = min(chunk_end, span.stop)
        tier = _chunk_tier(lookup.entry_tiers[entry : entry + chain.entries_per_chunk])
        if start < end and tier:
            segment = MatchedSegment(
                start=start,
                end=end,
                key=chain.keys[entry],
                parent=chain.parent_key(entry // chain.entries_per_chunk),
                offset=start - chunk_start,
                position=chunk_start,
                tokens=chunk_end - chunk_start,
                exact=True,
            )
            yield segment, tier


def _find_gaps(chain: KeyChain, span: range, excluded: list[range]) -> list[Gap]:
    """Return the parts of `span` that lie in none of the `excluded` ranges."""
    gaps = []
    start = span.start
    for part in sorted([*excluded, range(span.stop, span.stop)], key=lambda part: part.start):
        end = min(part.start, span.stop)
        if start < end:
            chunk = start // chain.chunk_size
            follows_only_text = all(item.offset >= start for item in chain.prompt.media)
            parent = chain.parent_key(chunk) if follows_only_text else b""
            gaps.append(Gap(start, end, base=chunk * chain.chunk_size, parent=parent))
        start = max(start, part.stop)
    return gaps


def _match_text(lookup: ChainLookup, gaps: list[Gap]) -> list[MatchedSegment]:
    """Ask the daemon's text index about the gaps. It prefers exact KV to KV that was itself blended."""
    chain = lookup.chain
    models = (chain.model, approximate_model(chain.model))
    scopes = [root_key(chain.prompt, model, chain.chunk_size) for model in models]
    connection = lookup.connection
    request = protocol.Match(connection.next_id(), scopes, bytes(chain.prompt.token_bytes), gaps, lookup.seconds_left)
    return connection.call(request, protocol.Matched).segments


def _chunk_tier(entry_tiers: Sequence[str | None]) -> str | None:
    """Return the slowest tier among a chunk's entries, or None if one of them is not cached."""
    if not all(entry_tiers):
        return None
    return max(filter(None, entry_tiers), key=protocol.TIERS.index)
