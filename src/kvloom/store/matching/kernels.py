"""The text index's algorithm, compiled by numba. `index.py` owns the arrays, and vouches for their sizes.

Every 16-token *window* has a hash, and the smallest of each 32 in a row is an *anchor* (winnowing). So two texts that
share 47 tokens share an anchor, wherever those tokens lie. A search looks up the query's anchors, and extends each
candidate backwards and forwards, across a chunk's parent and children.

One chained hash table finds a chunk in four ways, each by a *node* of its own: by its key, by its parent and first
token, by its whole text, and by any of its anchors. Chunks with the same text in one scope are *twins*. They share one
copy of the tokens, and only one of them has anchors.

Invariant: hashes only propose. Every match is made by comparing tokens.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvloom.core.jit import compiled
from kvloom.store.matching import MIN_MATCH_TOKENS, RUN_WINDOWS, WINDOW_TOKENS

SURE_MATCH_TOKENS = WINDOW_TOKENS + RUN_WINDOWS - 1  # a match of this many tokens within one chunk is always found

# One lookup in the table tries so many chunks, and walks past so many nodes, so that any query takes linear time.
MAX_CANDIDATES = 16
MAX_BUCKET_STEPS = 64

# The columns of `Tables.chunks`. Each of the first three is a digest.
DIGEST_WORDS = 4
KEY = 0
PARENT = 4
SCOPE = 8
POSITION = 12  # of the chunk in the prompt that it was computed for
NUM_TOKENS = 13  # in the chunk
TEXT_START = 14  # in `Tables.text`
TEXT_LENGTH = 15  # it is less than NUM_TOKENS if a media item follows
ID_NODES = 16  # the first in the list of its three nodes that are no anchors
ANCHOR_NODES = 17  # the first in the list of its anchors, which is the latest
CHUNK_COLUMNS = 18

# The columns of `Tables.nodes`. Node 0 ends every list, and may be written to.
TAG = 0  # 31 bits of the hash that the node is found by
NEXT = 1  # in its bucket
PREVIOUS = 2
OWNER = 3  # the chunk, or -1 for a free node
OFFSET = 4  # of an anchor's window in its chunk, or one of the three values below
SIBLING = 5  # the next in its chunk's list, or in the list of free nodes
NODE_COLUMNS = 6

BY_KEY = -1
BY_TEXT = -2
BY_PARENT = -3

# The items of `Tables.node_counts`.
FIRST_FREE = 0
FIRST_UNUSED = 1  # this node and all after it have never been used
NUM_IN_USE = 2

# The columns of a search's result. The query's tokens from start to end equal the chunk's from the offset on.
SEGMENT_START = 0
SEGMENT_END = 1
SEGMENT_CHUNK = 2
SEGMENT_OFFSET = 3
SEGMENT_COLUMNS = 4

_HASH_BASE = 0x2545F4914F6CDD1D

Tokens = NDArray[np.uint32]
Row = NDArray[np.int64]  # with the columns of `Tables.chunks`
Hashes = NDArray[np.int64]  # by the first token of each window
Flags = NDArray[np.bool_]  # likewise
Segments = NDArray[np.int64]  # [segment, column]


class Tables(NamedTuple):
    """All the arrays of one index."""

    buckets: NDArray[np.int32]  # the first node of each; their number is a power of two
    nodes: NDArray[np.int32]  # [node, column]
    chunks: NDArray[np.int64]  # [chunk, column]
    text: Tokens
    node_counts: NDArray[np.int64]


# Hashes and comparisons. Integers wrap around at 64 bits.


@compiled
def _mix(value: int) -> int:
    value = (value ^ ((value >> 32) & 0xFFFFFFFF)) * 0x5851F42D4C957F2D
    return (value ^ ((value >> 29) & 0x7FFFFFFFF)) * _HASH_BASE


@compiled
def _make_tag(first: int, second: int) -> int:
    return (_mix(_mix(first) + second) >> 33) & 0x7FFFFFFF


@compiled
def _is_same_digest(row: Row, column: int, other_row: Row, other_column: int) -> bool:
    differing_bits = 0
    for word in range(DIGEST_WORDS):
        differing_bits |= row[column + word] ^ other_row[other_column + word]
    return differing_bits == 0


@compiled
def _count_equal(left: Tokens, left_start: int, right: Tokens, right_start: int, limit: int, step: int) -> int:
    """Return how many tokens in a row are equal, up to `limit`. `step` is 1 to go forwards, and -1 to go backwards."""
    count = 0
    while count < limit and left[left_start + count * step] == right[right_start + count * step]:
        count += 1
    return count


@compiled
def winnow(tokens: Tokens, start: int, end: int, hashes: Hashes, is_anchor: Flags) -> None:
    """Fill in the hash of each window between `start` and `end`, and whether it is an anchor."""
    rolling_hash = 0
    oldest_weight = 1  # of the token that leaves the window
    for _ in range(WINDOW_TOKENS):
        oldest_weight *= _HASH_BASE
    smallest = -1  # the window with the smallest hash among the last RUN_WINDOWS
    for position in range(start, end):
        leaving = oldest_weight * tokens[position - WINDOW_TOKENS] if position - WINDOW_TOKENS >= start else 0
        rolling_hash = rolling_hash * _HASH_BASE + tokens[position] - leaving
        window = position - WINDOW_TOKENS + 1
        if window < start:
            continue
        hashes[window] = _mix(rolling_hash)
        is_anchor[window] = False
        if smallest < 0 or hashes[window] < hashes[smallest]:
            smallest = window
        elif smallest <= window - RUN_WINDOWS:  # it has left the run
            smallest = window
            for earlier in range(window - 1, window - RUN_WINDOWS, -1):
                if hashes[earlier] < hashes[smallest]:
                    smallest = earlier
        if window - start >= RUN_WINDOWS - 1 or position == end - 1:  # a text shorter than one run gets an anchor too
            is_anchor[smallest] = True


# The hash table


@compiled
def _push_to_bucket(tables: Tables, node: int) -> None:
    bucket = tables.nodes[node, TAG] & (len(tables.buckets) - 1)
    tables.nodes[node, NEXT] = tables.buckets[bucket]
    tables.nodes[node, PREVIOUS] = 0
    tables.nodes[tables.buckets[bucket], PREVIOUS] = node
    tables.buckets[bucket] = node


@compiled
def _add_node(tables: Tables, chunk: int, list_column: int, tag: int, offset: int) -> None:
    """Make a chunk findable by `tag`, with a new node at the head of the chunk's list in `list_column`."""
    node = tables.node_counts[FIRST_FREE]
    if node:
        tables.node_counts[FIRST_FREE] = tables.nodes[node, SIBLING]
    else:
        node = tables.node_counts[FIRST_UNUSED]
        tables.node_counts[FIRST_UNUSED] += 1
    tables.node_counts[NUM_IN_USE] += 1
    tables.nodes[node, TAG] = tag
    tables.nodes[node, OWNER] = chunk
    tables.nodes[node, OFFSET] = offset
    tables.nodes[node, SIBLING] = tables.chunks[chunk, list_column]
    tables.chunks[chunk, list_column] = node
    _push_to_bucket(tables, node)


@compiled
def _free_nodes(tables: Tables, chunk: int, list_column: int) -> None:
    """Move every node of one of a chunk's lists from its bucket to the free list."""
    while tables.chunks[chunk, list_column]:
        node = tables.chunks[chunk, list_column]
        previous_node = tables.nodes[node, PREVIOUS]
        next_node = tables.nodes[node, NEXT]
        if previous_node:
            tables.nodes[previous_node, NEXT] = next_node
        else:
            tables.buckets[tables.nodes[node, TAG] & (len(tables.buckets) - 1)] = next_node
        tables.nodes[next_node, PREVIOUS] = previous_node

        tables.nodes[node, OWNER] = -1
        tables.chunks[chunk, list_column] = tables.nodes[node, SIBLING]
        tables.nodes[node, SIBLING] = tables.node_counts[FIRST_FREE]
        tables.node_counts[FIRST_FREE] = node
        tables.node_counts[NUM_IN_USE] -= 1


@compiled
def rehash(tables: Tables) -> None:
    """Put every node that is in use into the buckets, which must be empty."""
    for node in range(1, tables.node_counts[FIRST_UNUSED]):
        if tables.nodes[node, OWNER] >= 0:
            _push_to_bucket(tables, node)


@compiled
def find_chunk(tables: Tables, row: Row, column: int) -> int:
    """Return the chunk whose key is the digest at `column` of `row`, or -1."""
    tag = _make_tag(row[column], BY_KEY)
    node = tables.buckets[tag & (len(tables.buckets) - 1)]
    while node:
        chunk = int(tables.nodes[node, OWNER])
        if tables.nodes[node, TAG] == tag and _is_same_digest(tables.chunks[chunk], KEY, row, column):
            return chunk
        node = tables.nodes[node, NEXT]
    return -1


# Adding and removing chunks. `hashes` and `is_anchor` are scratch space.


@compiled
def _make_text_tag(tables: Tables, row: Row) -> int:
    """Return the tag of a chunk's scope and whole text."""
    text_hash = row[SCOPE]
    for position in range(row[TEXT_START], row[TEXT_START] + row[TEXT_LENGTH]):
        text_hash = text_hash * _HASH_BASE + tables.text[position] + 1
    return _make_tag(text_hash, BY_TEXT)


@compiled
def _find_twin(tables: Tables, row: Row, text_tag: int) -> int:
    """Return a chunk in the table with the same scope and text as `row`, or -1."""
    length = row[TEXT_LENGTH]
    node = tables.buckets[text_tag & (len(tables.buckets) - 1)]
    while node:
        other = tables.chunks[tables.nodes[node, OWNER]]
        if (
            tables.nodes[node, TAG] == text_tag
            and other[TEXT_LENGTH] == length
            and _is_same_digest(other, SCOPE, row, SCOPE)
            and _count_equal(tables.text, other[TEXT_START], tables.text, row[TEXT_START], length, 1) == length
        ):
            return int(tables.nodes[node, OWNER])
        node = tables.nodes[node, NEXT]
    return -1


@compiled
def _is_crowded(tables: Tables, node: int) -> bool:
    """Return whether so many nodes share this one's tag that a search might not try them all."""
    tag = tables.nodes[node, TAG]
    num_same = 0
    for _ in range(MAX_CANDIDATES):
        if tables.nodes[node, TAG] == tag:
            num_same += 1
        node = tables.nodes[node, NEXT]
        if not node:
            break
    return num_same > MAX_CANDIDATES // 2


@compiled
def _add_anchors(tables: Tables, chunk: int, hashes: Hashes, is_anchor: Flags) -> None:
    """Add nodes for a chunk's anchors, and for its first and last windows."""
    row = tables.chunks[chunk]
    num_windows = row[TEXT_LENGTH] - WINDOW_TOKENS + 1
    previous_anchor = -1
    is_crowded = False
    winnow(tables.text[row[TEXT_START] :], 0, row[TEXT_LENGTH], hashes, is_anchor)
    for window in range(num_windows):
        if not (is_anchor[window] or window == 0 or window == num_windows - 1):
            continue
        is_repeat = previous_anchor >= 0 and hashes[previous_anchor] == hashes[window]
        latest = row[ANCHOR_NODES]
        if is_repeat and tables.nodes[tables.nodes[latest, SIBLING], TAG] == tables.nodes[latest, TAG]:
            tables.nodes[latest, OFFSET] = window  # of a run of equal anchors, only the two at its ends are kept
        else:
            _add_node(tables, chunk, ANCHOR_NODES, _make_tag(row[SCOPE], hashes[window]), window)
            is_crowded |= _is_crowded(tables, row[ANCHOR_NODES])
        previous_anchor = window

    if not is_crowded:
        return
    # Text such as log lines has the same anchors throughout. Some of its other windows tell the lines apart.
    for window in range(WINDOW_TOKENS, num_windows - 1, WINDOW_TOKENS):
        if not is_anchor[window]:
            _add_node(tables, chunk, ANCHOR_NODES, _make_tag(row[SCOPE], hashes[window]), window)


@compiled
def add_chunk(tables: Tables, chunk: int, hashes: Hashes, is_anchor: Flags) -> bool:
    """Index a chunk whose row and text are filled in. Return False if it uses a twin's text, so its own is free."""
    row = tables.chunks[chunk]
    text_tag = _make_text_tag(tables, row)
    twin = _find_twin(tables, row, text_tag)
    row[ID_NODES] = 0
    row[ANCHOR_NODES] = 0
    _add_node(tables, chunk, ID_NODES, _make_tag(row[KEY], BY_KEY), BY_KEY)
    _add_node(tables, chunk, ID_NODES, _make_tag(row[PARENT], tables.text[row[TEXT_START]]), BY_PARENT)
    _add_node(tables, chunk, ID_NODES, text_tag, BY_TEXT)  # last, as `remove_chunk` reads the head of the list
    if twin >= 0:
        row[TEXT_START] = tables.chunks[twin, TEXT_START]
        return False
    _add_anchors(tables, chunk, hashes, is_anchor)
    return True


@compiled
def remove_chunk(tables: Tables, chunk: int, hashes: Hashes, is_anchor: Flags) -> bool:
    """Remove a chunk's nodes. Return True if its text is free; otherwise a twin has it, and takes over any anchors."""
    row = tables.chunks[chunk]
    text_tag = tables.nodes[row[ID_NODES], TAG]
    had_anchors = row[ANCHOR_NODES] != 0
    _free_nodes(tables, chunk, ID_NODES)
    _free_nodes(tables, chunk, ANCHOR_NODES)
    twin = _find_twin(tables, row, text_tag)
    if twin >= 0 and had_anchors:
        _add_anchors(tables, twin, hashes, is_anchor)
    return twin < 0


# Searching. A `position` is in the query, and an `offset` is in a chunk.


@compiled
def _find_best_child(tables: Tables, row: Row, column: int, query: Tokens, position: int, end: int) -> int:
    """Return the child of the digest at `column` of `row` that equals most of the query from `position`, or -1.

    Of children that are equally good, the longest wins.
    """
    tag = _make_tag(row[column], query[position])
    best_child = -1
    best_count = 0
    steps = 0
    node = tables.buckets[tag & (len(tables.buckets) - 1)]
    while node and steps < MAX_BUCKET_STEPS:
        child = tables.chunks[tables.nodes[node, OWNER]]
        if tables.nodes[node, TAG] == tag and _is_same_digest(child, PARENT, row, column):
            limit = min(child[TEXT_LENGTH], end - position)
            count = _count_equal(tables.text, child[TEXT_START], query, position, limit, 1)
            is_tie = count == best_count and best_child >= 0
            if count > best_count or (is_tie and child[TEXT_LENGTH] > tables.chunks[best_child, TEXT_LENGTH]):
                best_child = tables.nodes[node, OWNER]
                best_count = count
        node = tables.nodes[node, NEXT]
        steps += 1
    return best_child


@compiled
def _extend_backwards(
    tables: Tables, chunk: int, offset: int, query: Tokens, position: int, min_position: int
) -> tuple[int, int, int]:
    """Follow a match backwards, through the chunk's ancestors. Return the chunk, offset and position of its start."""
    while True:
        row = tables.chunks[chunk]
        limit = min(offset, position - min_position)
        count = _count_equal(tables.text, row[TEXT_START] + offset - 1, query, position - 1, limit, -1)
        offset -= count
        position -= count
        may_go_on = offset == 0 and position > min_position and row[POSITION] != 0
        parent = find_chunk(tables, row, PARENT) if may_go_on else -1
        if parent < 0:
            return chunk, offset, position
        parent_length = tables.chunks[parent, TEXT_LENGTH]
        if tables.text[tables.chunks[parent, TEXT_START] + parent_length - 1] != query[position - 1]:
            return chunk, offset, position
        chunk = parent
        offset = parent_length


@compiled
def _extend_forwards(
    tables: Tables,
    chunk: int,
    offset: int,
    query: Tokens,
    position: int,
    end: int,
    record_from: int,
    segments: Segments,
    num_segments: int,
) -> tuple[int, int]:
    """Follow a match forwards, through the chunk's descendants. Return where it ends, and the new `num_segments`.

    What lies at or after the position `record_from` is appended to `segments`, one row for each chunk.
    """
    while chunk >= 0:
        row = tables.chunks[chunk]
        limit = min(row[TEXT_LENGTH] - offset, end - position)
        count = _count_equal(tables.text, row[TEXT_START] + offset, query, position, limit, 1)
        segment_start = max(position, record_from)
        if segment_start < position + count:
            segments[num_segments, SEGMENT_START] = segment_start
            segments[num_segments, SEGMENT_END] = position + count
            segments[num_segments, SEGMENT_CHUNK] = chunk
            segments[num_segments, SEGMENT_OFFSET] = offset + segment_start - position
            num_segments += 1
        position += count
        if offset + count < row[TEXT_LENGTH] or position == end:
            break
        chunk = _find_best_child(tables, row, KEY, query, position, end)
        offset = 0
    return position, num_segments


@compiled
def search(
    tables: Tables,
    query_row: Row,
    query: Tokens,
    base: int,
    start: int,
    end: int,
    hashes: Hashes,
    is_anchor: Flags,
    segments: Segments,
) -> int:
    """Fill `segments` with disjoint matches between `start` and `end`, in order, and return how many there are.

    `query_row` has the scope to search. Its PARENT is the key of the query's tokens before `base`, if that is known.
    """
    matched_until = start
    num_segments = 0

    # First follow the chunks that go on from the query's own prefix, which need no anchor.
    first_chunk = _find_best_child(tables, query_row, PARENT, query, base, end)
    if first_chunk >= 0:
        match_end, num_found = _extend_forwards(tables, first_chunk, 0, query, base, end, start, segments, 0)
        if num_found and match_end >= WINDOW_TOKENS:
            matched_until = match_end
            num_segments = num_found

    # Then look up the query's anchors. Where an anchor has several candidates, the right one may not be among those
    # that are tried. The search then rewinds, and looks up every window around it, up to `exhaustive_until`.
    winnow(query, start, end, hashes, is_anchor)
    next_window = start
    exhaustive_until = start
    rewound_at = -1
    while next_window <= end - WINDOW_TOKENS:
        window = next_window
        next_window += 1
        if window + WINDOW_TOKENS <= matched_until or not (is_anchor[window] or window < exhaustive_until):
            continue

        # Find the candidate whose match adds the most tokens.
        best_gain = 0
        best_start = (0, 0, 0)  # the chunk, offset and position where its match starts
        best_anchor = (0, 0)  # its own chunk and offset
        num_candidates = 0
        steps = 0
        tag = _make_tag(query_row[SCOPE], hashes[window])
        node = tables.buckets[tag & (len(tables.buckets) - 1)]
        while node and num_candidates < MAX_CANDIDATES and steps < MAX_BUCKET_STEPS:
            chunk = int(tables.nodes[node, OWNER])
            offset = int(tables.nodes[node, OFFSET])
            is_same_anchor = tables.nodes[node, TAG] == tag and offset >= 0
            if is_same_anchor and _is_same_digest(tables.chunks[chunk], SCOPE, query_row, SCOPE):
                num_candidates += 1
                # With `end` as `record_from`, this only measures.
                match_end, _ = _extend_forwards(tables, chunk, offset, query, window, end, end, segments, num_segments)
                if match_end > max(matched_until, window):
                    min_position = max(min(window, matched_until - MIN_MATCH_TOKENS), base)
                    match_start = _extend_backwards(tables, chunk, offset, query, window, min_position)
                    _, _, start_position = match_start
                    gain = match_end - max(start_position, matched_until)
                    if match_end - start_position >= MIN_MATCH_TOKENS and gain > best_gain:
                        best_gain = gain
                        best_start = match_start
                        best_anchor = (chunk, offset)
            node = tables.nodes[node, NEXT]
            steps += 1

        is_ambiguous = num_candidates > 1
        if is_ambiguous and window >= exhaustive_until and window > rewound_at:  # at most once for any window
            next_window = max(window - SURE_MATCH_TOKENS, matched_until - WINDOW_TOKENS + 1, start)
            exhaustive_until = window + SURE_MATCH_TOKENS
            rewound_at = window
            continue
        if not best_gain:
            continue

        # Record the best match, from its start.
        chunk, offset, position = best_start
        match_end, num_segments = _extend_forwards(
            tables, chunk, offset, query, position, end, matched_until, segments, num_segments
        )
        matched_until = max(matched_until, match_end)
        if matched_until < window + WINDOW_TOKENS:
            # Among many children of one chunk, that walk took another than the anchor's. Go on in the anchor's own.
            chunk, offset = best_anchor
            min_position = window - min(offset, window - base)
            chunk, offset, position = _extend_backwards(tables, chunk, offset, query, window, min_position)
            match_end, num_segments = _extend_forwards(
                tables, chunk, offset, query, position, end, matched_until, segments, num_segments
            )
            matched_until = max(matched_until, match_end)

        if is_ambiguous and window < exhaustive_until:
            exhaustive_until = matched_until + SURE_MATCH_TOKENS
        else:
            exhaustive_until = min(exhaustive_until, window)
    return num_segments
