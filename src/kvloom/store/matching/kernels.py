"""The text index's loops, compiled by numba. `index.py` owns the arrays, and vouches for their sizes.

Every 16-token window has a hash, and the smallest of each 32 in a row is an anchor (winnowing). So two texts that share
47 tokens share an anchor, wherever those lie. Hashes only propose: every match is made by comparing tokens.

One chained hash table finds a chunk by an anchor, by its key, by its whole text, and by its parent and first token.
"""

from typing import Any, NamedTuple

from kvloom.core.jit import compiled
from kvloom.store.matching import RUN, SHORTEST, WINDOW

SURE = WINDOW + RUN - 1  # a match of this many tokens within one chunk is always found
CANDIDATES, STEPS = 16, 64  # the most that one look tries and walks past, so that any query takes linear time

# A chunk's columns. A digest takes four. AT and LENGTH place its text; a twin shares that, and has no ANCHORS.
KEY, PARENT, SCOPE = 0, 4, 8
POSITION, TOKENS, AT, LENGTH, NAMES, ANCHORS, CHUNK_COLUMNS = range(12, 19)
# A node's. NEXT and PREVIOUS are in its bucket, and SIBLING is in its chunk's list or the free one. Node 0 is none.
TAG, NEXT, PREVIOUS, OWNER, OFFSET, SIBLING, NODE_COLUMNS = range(7)
FREE, TOP, USED = range(3)  # in `counts`: the first free node, the first that was never used, and how many are in use
BY_KEY, BY_TEXT, BY_PARENT = -1, -2, -3  # in OFFSET, for a node that is no anchor
_BASE = 0x2545F4914F6CDD1D


class Tables(NamedTuple):
    heads: Any  # int32, of each bucket; there are 2^n
    nodes: Any  # int32 [node, column]
    chunks: Any  # int64 [chunk, column]
    text: Any  # uint32
    counts: Any


@compiled
def _mix(value: int) -> int:
    value = (value ^ ((value >> 32) & 0xFFFFFFFF)) * 0x5851F42D4C957F2D
    return (value ^ ((value >> 29) & 0x7FFFFFFFF)) * _BASE


@compiled
def _tag(first: int, second: int) -> int:
    return _mix(_mix(first) + second) >> 33 & 0x7FFFFFFF


@compiled
def _same_digest(row: Any, column: int, other: Any, other_column: int) -> bool:
    differs = 0
    for word in range(4):
        differs |= row[column + word] ^ other[other_column + word]
    return differs == 0


@compiled
def _common(a: Any, at: int, b: Any, b_at: int, most: int, step: int) -> int:
    count = 0
    while count < most and a[at + count * step] == b[b_at + count * step]:
        count += 1
    return count


@compiled
def _winnow(tokens: Any, start: int, end: int, hashes: Any, marks: Any) -> None:
    """For each window from `start` that ends by `end`: its hash, and whether it is an anchor."""
    rolling, top, least = 0, 1, -1
    for _ in range(WINDOW):
        top *= _BASE
    for at in range(start, end):
        rolling = rolling * _BASE + tokens[at] - (top * tokens[at - WINDOW] if at - WINDOW >= start else 0)
        window = at - WINDOW + 1
        if window < start:
            continue
        hashes[window], marks[window] = _mix(rolling), False
        if least < 0 or hashes[window] < hashes[least]:
            least = window
        elif least <= window - RUN:
            least = window
            for other in range(window - 1, window - RUN, -1):
                if hashes[other] < hashes[least]:
                    least = other
        if window - start >= RUN - 1 or at == end - 1:
            marks[least] = True


@compiled
def _enter(t: Tables, node: int) -> None:
    bucket = t.nodes[node, TAG] & (len(t.heads) - 1)
    t.nodes[node, NEXT], t.nodes[node, PREVIOUS] = t.heads[bucket], 0
    t.nodes[t.heads[bucket], PREVIOUS], t.heads[bucket] = node, node


@compiled
def _link(t: Tables, chunk: int, column: int, tag: int, offset: int) -> None:
    node = t.counts[FREE]
    if node:
        t.counts[FREE] = t.nodes[node, SIBLING]
    else:
        node = t.counts[TOP]
        t.counts[TOP] += 1
    t.counts[USED] += 1
    t.nodes[node, TAG], t.nodes[node, OWNER], t.nodes[node, OFFSET] = tag, chunk, offset
    t.nodes[node, SIBLING], t.chunks[chunk, column] = t.chunks[chunk, column], node
    _enter(t, node)


@compiled
def _unlink_all(t: Tables, chunk: int, column: int) -> None:
    while t.chunks[chunk, column]:
        node = t.chunks[chunk, column]
        before, after = t.nodes[node, PREVIOUS], t.nodes[node, NEXT]
        if before:
            t.nodes[before, NEXT] = after
        else:
            t.heads[t.nodes[node, TAG] & (len(t.heads) - 1)] = after
        t.nodes[after, PREVIOUS], t.nodes[node, OWNER] = before, -1
        t.chunks[chunk, column], t.nodes[node, SIBLING], t.counts[FREE] = t.nodes[node, SIBLING], t.counts[FREE], node
        t.counts[USED] -= 1


@compiled
def rehash(t: Tables) -> None:
    """Into empty buckets."""
    for node in range(1, t.counts[TOP]):
        if t.nodes[node, OWNER] >= 0:
            _enter(t, node)


@compiled
def find(t: Tables, row: Any, column: int) -> int:
    """The chunk whose key is the digest at `column` of `row`, or -1."""
    tag = _tag(row[column], BY_KEY)
    node = t.heads[tag & (len(t.heads) - 1)]
    while node:
        if t.nodes[node, TAG] == tag and _same_digest(t.chunks[t.nodes[node, OWNER]], KEY, row, column):
            return int(t.nodes[node, OWNER])
        node = t.nodes[node, NEXT]
    return -1


@compiled
def _text_tag(t: Tables, row: Any) -> int:
    value = row[SCOPE]
    for at in range(row[AT], row[AT] + row[LENGTH]):
        value = value * _BASE + t.text[at] + 1
    return _tag(value, BY_TEXT)


@compiled
def _twin(t: Tables, row: Any, tag: int) -> int:
    node = t.heads[tag & (len(t.heads) - 1)]
    while node:
        other, length = t.chunks[t.nodes[node, OWNER]], row[LENGTH]
        alike = t.nodes[node, TAG] == tag and other[LENGTH] == length and _same_digest(other, SCOPE, row, SCOPE)
        if alike and _common(t.text, other[AT], t.text, row[AT], length, 1) == length:
            return int(t.nodes[node, OWNER])
        node = t.nodes[node, NEXT]
    return -1


@compiled
def _is_crowded(t: Tables, node: int) -> bool:
    tag, alike = t.nodes[node, TAG], 0
    for _ in range(CANDIDATES):
        alike += t.nodes[node, TAG] == tag
        node = t.nodes[node, NEXT]
        if not node:
            break
    return alike > CANDIDATES // 2


@compiled
def _anchor(t: Tables, chunk: int, hashes: Any, marks: Any) -> None:
    """The first and last windows count too. Of a run of equal anchors, only the two at its ends are kept."""
    row = t.chunks[chunk]
    windows, previous, crowded = row[LENGTH] - WINDOW + 1, -1, False
    _winnow(t.text[row[AT] :], 0, row[LENGTH], hashes, marks)
    for window in range(windows):
        if marks[window] or window == 0 or window == windows - 1:
            repeats = previous >= 0 and hashes[previous] == hashes[window]
            latest = row[ANCHORS]
            if repeats and t.nodes[t.nodes[latest, SIBLING], TAG] == t.nodes[latest, TAG]:
                t.nodes[latest, OFFSET] = window
            else:
                _link(t, chunk, ANCHORS, _tag(row[SCOPE], hashes[window]), window)
                crowded |= _is_crowded(t, row[ANCHORS])
            previous = window
    # Text such as log lines has the same anchors throughout. Some of its other windows tell the lines apart.
    for window in range(WINDOW, windows - 1 if crowded else 0, WINDOW):
        if not marks[window]:
            _link(t, chunk, ANCHORS, _tag(row[SCOPE], hashes[window]), window)


@compiled
def add(t: Tables, chunk: int, hashes: Any, marks: Any) -> bool:
    """Its row and its text are filled in. False if it now shares a twin's text, so that its own is free."""
    row = t.chunks[chunk]
    tag = _text_tag(t, row)
    twin = _twin(t, row, tag)
    row[NAMES] = row[ANCHORS] = 0
    _link(t, chunk, NAMES, _tag(row[KEY], BY_KEY), BY_KEY)
    _link(t, chunk, NAMES, _tag(row[PARENT], t.text[row[AT]]), BY_PARENT)
    _link(t, chunk, NAMES, tag, BY_TEXT)
    if twin >= 0:
        row[AT] = t.chunks[twin, AT]
    else:
        _anchor(t, chunk, hashes, marks)
    return twin < 0


@compiled
def remove(t: Tables, chunk: int, hashes: Any, marks: Any) -> bool:
    """True if its text is now free. Otherwise a twin has it, and takes over any anchors."""
    row = t.chunks[chunk]
    tag, anchored = t.nodes[row[NAMES], TAG], row[ANCHORS] != 0
    _unlink_all(t, chunk, NAMES)
    _unlink_all(t, chunk, ANCHORS)
    twin = _twin(t, row, tag)
    if twin >= 0 and anchored:
        _anchor(t, twin, hashes, marks)
    return twin < 0


@compiled
def _child(t: Tables, row: Any, column: int, query: Any, at: int, end: int) -> int:
    """Of the chunks that follow the digest at `column` of `row`, the one that agrees longest with the query, or -1."""
    tag, best, most, steps = _tag(row[column], query[at]), -1, 0, 0
    node = t.heads[tag & (len(t.heads) - 1)]
    while node and steps < STEPS:
        other = t.chunks[t.nodes[node, OWNER]]
        if t.nodes[node, TAG] == tag and _same_digest(other, PARENT, row, column):
            count = _common(t.text, other[AT], query, at, min(other[LENGTH], end - at), 1)
            if count > most or (count == most and best >= 0 and other[LENGTH] > t.chunks[best, LENGTH]):
                best, most = t.nodes[node, OWNER], count
        node, steps = t.nodes[node, NEXT], steps + 1
    return best


@compiled
def _back(t: Tables, chunk: int, offset: int, query: Any, at: int, floor: int) -> tuple[int, int, int]:
    """Where a match that has `offset` of `chunk` at `at` begins: a chunk, an offset and a position."""
    while True:
        row = t.chunks[chunk]
        count = _common(t.text, row[AT] + offset - 1, query, at - 1, min(offset, at - floor), -1)
        offset, at = offset - count, at - count
        parent = find(t, row, PARENT) if offset == 0 and at > floor and row[POSITION] else -1
        if parent < 0 or t.text[t.chunks[parent, AT] + t.chunks[parent, LENGTH] - 1] != query[at - 1]:
            return chunk, offset, at
        chunk, offset = parent, t.chunks[parent, LENGTH]


@compiled
def _forward(t: Tables, chunk: int, offset: int, query: Any, at: int, end: int, floor: int, out: Any, n: int) -> Any:
    """Where the match ends, and the new count of `out`. Its pieces from `floor` on are noted there."""
    while chunk >= 0:
        row = t.chunks[chunk]
        count = _common(t.text, row[AT] + offset, query, at, min(row[LENGTH] - offset, end - at), 1)
        start = max(at, floor)
        if start < at + count:
            out[n, 0], out[n, 1], out[n, 2], out[n, 3] = start, at + count, chunk, offset + start - at
            n += 1
        at += count
        if offset + count < row[LENGTH] or at == end:
            break
        chunk, offset = _child(t, row, KEY, query, at, end), 0
    return at, n


@compiled
def search(
    t: Tables, about: Any, query: Any, base: int, start: int, end: int, hashes: Any, marks: Any, out: Any
) -> int:
    """Fills rows of `out` with disjoint pieces (from, to, chunk, offset) between `start` and `end`.

    `about` is a row with the scope and, as PARENT, any key of the query up to `base`. Returns the count of pieces.
    """
    covered, n = start, 0
    first = _child(t, about, PARENT, query, base, end)
    if first >= 0:
        reach, count = _forward(t, first, 0, query, base, end, start, out, 0)
        if count and reach >= WINDOW:
            covered, n = reach, count
    _winnow(query, start, end, hashes, marks)
    # Where anchors are ambiguous, the right candidate may not be among those tried. Every window is then looked up.
    window, thorough_until, turned = start, start, -1
    while window <= end - WINDOW:
        at, window = window, window + 1
        if at + WINDOW <= covered or not (marks[at] or at < thorough_until):
            continue
        tag, tried, steps = _tag(about[SCOPE], hashes[at]), 0, 0
        node, best, gain, anchor = t.heads[tag & (len(t.heads) - 1)], (0, 0, 0), 0, (0, 0)
        while node and tried < CANDIDATES and steps < STEPS:
            chunk, offset = int(t.nodes[node, OWNER]), int(t.nodes[node, OFFSET])
            if t.nodes[node, TAG] == tag and offset >= 0 and _same_digest(t.chunks[chunk], SCOPE, about, SCOPE):
                tried += 1
                reach, _ = _forward(t, chunk, offset, query, at, end, end, out, n)
                if reach > max(covered, at):
                    head = _back(t, chunk, offset, query, at, max(min(at, covered - SHORTEST), base))
                    if reach - head[2] >= SHORTEST and reach - max(head[2], covered) > gain:
                        best, gain, anchor = head, reach - max(head[2], covered), (chunk, offset)
            node, steps = t.nodes[node, NEXT], steps + 1
        if tried > 1 and at >= thorough_until and at > turned:  # it turns back at most once at any window
            window, thorough_until, turned = max(at - SURE, covered - WINDOW + 1, start), at + SURE, at
        elif gain:
            reach, n = _forward(t, best[0], best[1], query, best[2], end, covered, out, n)
            covered = max(covered, reach)
            if covered < at + WINDOW:  # among many children of one chunk, that walk has missed the anchor's
                best = _back(t, anchor[0], anchor[1], query, at, at - min(anchor[1], at - base))
                reach, n = _forward(t, best[0], best[1], query, best[2], end, covered, out, n)
                covered = max(covered, reach)
            thorough_until = covered + SURE if at < thorough_until and tried > 1 else min(thorough_until, at)
    return n


@compiled
def winnow(tokens: Any, hashes: Any, marks: Any) -> None:
    _winnow(tokens, 0, len(tokens), hashes, marks)
