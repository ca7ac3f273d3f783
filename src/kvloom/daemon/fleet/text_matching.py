"""Finds a prompt's segments on other nodes, for blend.

An anchor is the digest of a short window of tokens. The windows are chosen by their content, so a passage has the same
anchors wherever it stands. The directory maps anchors to nodes, and those nodes then compare the tokens themselves.
"""

import math
import time
from collections import Counter
from collections.abc import Sequence

import msgspec
import xxhash

from kvloom.core import protocol
from kvloom.core.prompt import TOKEN_ID_BYTES
from kvloom.daemon.fleet.directory import anchor_set_name
from kvloom.daemon.fleet.peers import PeerBackend
from kvloom.store.breaker import heartbeat
from kvloom.store.matching.index import find_anchors
from kvloom.store.matching.matcher import unmatched_gaps

MAX_NODES_ASKED = 8  # about one prompt
MAX_ANCHORS = 8192  # of one text; for a longer one, the stride grows

Anchor = tuple[int, bytes]  # its position in tokens, and its digest


def compute_anchors(scope: bytes, token_bytes: bytes, stride: int = 1) -> list[Anchor]:
    """Return every `stride`-th anchor of a text. Each digest covers `scope`, so tenants do not even share a hint."""
    positions, hashes = find_anchors(token_bytes)
    stride = max(stride, math.ceil(len(positions) / MAX_ANCHORS))
    return [
        (position, xxhash.xxh3_64_digest(scope + window_hash.to_bytes(8, "little", signed=True)))
        for position, window_hash in zip(positions[::stride], hashes[::stride], strict=True)
    ]


def match_on_peers(peers: PeerBackend, request: protocol.Match, stride: int) -> list[protocol.MatchedSegment]:
    """Return the segments that other nodes have in the request's gaps. It blocks.

    The node with the most anchors in the gaps is asked first, and each later one about the gaps that are left.
    """
    deadline = time.monotonic() + request.wait
    anchors = _compute_anchors_in_gaps(request, stride)
    holders = peers.find_holders([anchor_set_name(digest) for _, digest in anchors])
    known_anchors = [
        (position, node_ids) for (position, _), node_ids in zip(anchors, holders.node_ids, strict=True) if node_ids
    ]

    gaps = request.gaps
    segments = []
    asked: set[bytes] = set()
    while len(asked) < MAX_NODES_ASKED:
        num_anchors_by_node = Counter(
            node_id
            for position, node_ids in known_anchors
            if _is_in_one_gap(gaps, position, position + 1)
            for node_id in node_ids - asked
        )
        seconds_left = deadline - time.monotonic()
        if not num_anchors_by_node or seconds_left <= 0:
            break
        node_id, _ = num_anchors_by_node.most_common(1)[0]
        asked.add(node_id)
        request_for_rest = msgspec.structs.replace(request, gaps=gaps, wait=seconds_left)
        reply = peers.ask(holders.nodes[node_id], request_for_rest, protocol.Matched)
        heartbeat()
        if reply:
            new_segments = _keep_valid_segments(reply.segments, gaps)
            segments += new_segments
            gaps = unmatched_gaps(gaps, new_segments)
    return segments


def _compute_anchors_in_gaps(request: protocol.Match, stride: int) -> list[Anchor]:
    """Return the anchors of each gap under each scope, with their positions in the whole prompt."""
    anchors = []
    for scope in request.scopes:
        for gap in request.gaps:
            token_bytes = request.text[TOKEN_ID_BYTES * gap.start : TOKEN_ID_BYTES * gap.end]
            anchors += [(gap.start + offset, digest) for offset, digest in compute_anchors(scope, token_bytes, stride)]
    return anchors


def _keep_valid_segments(
    segments: Sequence[protocol.MatchedSegment], gaps: Sequence[protocol.Gap]
) -> list[protocol.MatchedSegment]:
    """Drop those of a peer's segments that are empty, overlap an earlier one, or lie outside the gaps."""
    valid = []
    previous_end = 0
    for segment in segments:
        if previous_end <= segment.start < segment.end and _is_in_one_gap(gaps, segment.start, segment.end):
            valid.append(segment)
            previous_end = segment.end
    return valid


def _is_in_one_gap(gaps: Sequence[protocol.Gap], start: int, end: int) -> bool:
    return any(gap.start <= start and end <= gap.end for gap in gaps)
