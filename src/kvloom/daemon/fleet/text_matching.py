"""Matching text across the fleet. The directory maps anchors to nodes, and the nodes compare the tokens."""

import time
from collections import Counter
from collections.abc import Sequence

import msgspec
import xxhash

from kvloom.core import protocol
from kvloom.daemon.fleet.directory import anchor_set
from kvloom.daemon.fleet.peers import PeerBackend
from kvloom.store.breaker import heartbeat
from kvloom.store.matching.index import find_anchors
from kvloom.store.matching.matcher import gaps_left

MOST_NODES = 8  # that one prompt is shown to
MOST_PROBES = 8192  # for a longer prompt, the stride grows


def anchors(scope: bytes, text: bytes, stride: int = 1) -> list[tuple[int, bytes]]:
    """Positions and digests. The scope is in each, so tenants do not even share a hint."""
    places, hashes = find_anchors(text)
    stride = max(stride, -(-len(places) // MOST_PROBES))
    pairs = zip(places[::stride], hashes[::stride], strict=True)
    return [(place, xxhash.xxh3_64_digest(scope + one.to_bytes(8, "little", signed=True))) for place, one in pairs]


def match(peers: PeerBackend, request: protocol.Match, stride: int) -> list[protocol.MatchedSegment]:
    """Each node is asked about what those before it left, and first the one with the most anchors there."""
    deadline, gaps, pieces = time.monotonic() + request.wait, request.gaps, list[protocol.MatchedSegment]()
    probes = [
        (gap.start + place, digest)
        for scope in request.scopes
        for gap in gaps
        for place, digest in anchors(scope, request.text[4 * gap.start : 4 * gap.end], stride)
    ]
    holders, nodes = peers.find_holders([anchor_set(digest) for _, digest in probes])
    hits = [(place, ids) for (place, _), ids in zip(probes, holders, strict=True) if ids]
    for _ in range(MOST_NODES):
        votes = Counter(name for place, ids in hits if _within(gaps, place, place + 1) for name in ids)
        if not votes or (wait := deadline - time.monotonic()) <= 0:
            break
        ((best, _),) = votes.most_common(1)
        answer = peers.ask(nodes[best], msgspec.structs.replace(request, gaps=gaps, wait=wait), protocol.Matched)
        heartbeat()
        found, end = list[protocol.MatchedSegment](), 0
        for piece in answer.pieces if answer else ():
            if end <= piece.start < piece.end and _within(gaps, piece.start, piece.end):
                found.append(piece)
                end = piece.end
        pieces += found
        gaps, hits = gaps_left(gaps, found), [(place, ids - {best}) for place, ids in hits]
    return pieces


def _within(gaps: Sequence[protocol.Gap], start: int, end: int) -> bool:
    return any(gap.start <= start and end <= gap.end for gap in gaps)
