"""The text of every registered chunk, and where a query repeats it. One thread owns it.

Invariant: a piece's tokens equal the query's, and its chunk is of the scope that was asked for.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
import numpy as np

from kvloom.core.prompt import MAX_CHUNK_SIZE
from kvloom.core.protocol import Gap, MatchedSegment
from kvloom.core.record import Header
from kvloom.store.matching import SHORTEST
from kvloom.store.matching import kernels as k

_DIGEST = 32
_GRAIN = 16  # text is allotted in multiples of this many tokens, so that what one chunk frees fits another


class TextIndex:
    def __init__(self) -> None:
        nodes, chunks = np.zeros((1, k.NODE_COLUMNS), np.int32), np.zeros((1, k.CHUNK_COLUMNS), np.int64)
        nodes[0, k.TAG] = -1
        self._t = k.Tables(np.zeros(1024, np.int32), nodes, chunks, np.zeros(1, np.uint32), np.array([0, 1, 0]))
        self._scratch = np.empty(MAX_CHUNK_SIZE, np.int64), np.empty(MAX_CHUNK_SIZE, np.bool_)
        self._rows = self._tokens = 0  # that were ever used
        self._free_rows: list[int] = []
        self._free_text: defaultdict[int, list[int]] = defaultdict(list)  # by size
        # This compiles the kernels, so that no request waits for them.
        self.add(Header(bytes(_DIGEST), b"", 0, 1, "", "", 1, 1, 1, bytes(_DIGEST), bytes(4)))
        self.match([b""], bytes(4), [Gap(0, 1)])
        self.remove(bytes(_DIGEST))
        k.rehash(self._t)
        find_anchors(bytes(4))

    def __len__(self) -> int:
        return self._rows - len(self._free_rows)

    @property
    def nbytes(self) -> int:
        """What has been touched. The rest of each array takes no memory."""
        t = self._t
        return int(
            t.heads.nbytes + t.nodes[: t.counts[k.TOP]].nbytes + t.chunks[: self._rows].nbytes + 4 * self._tokens
        )

    def add(self, header: Header) -> None:
        tokens = np.frombuffer(header.text, "<u4", len(header.text) // 4)
        about = _row(header.key, header.parent, header.scope)
        if not len(tokens) or len(header.key) != _DIGEST or k.find(self._t, about, k.KEY) >= 0:
            return
        free = self._free_text[size := _size(len(tokens))]
        self._make_room(size)
        if not free:
            free.append(self._tokens)
            self._tokens += size
        if not self._free_rows:
            self._free_rows.append(self._rows)
            self._rows += 1
        chunk, at = self._free_rows.pop(), free[-1]
        about[k.POSITION : k.LENGTH + 1] = header.position, header.tokens, at, len(tokens)
        self._t.chunks[chunk], self._t.text[at : at + len(tokens)] = about, tokens
        if k.add(self._t, chunk, *self._scratch):
            free.pop()
        else:  # it shares a twin's text
            self._t.text[at : at + len(tokens)] = 0

    def remove(self, key: bytes) -> None:
        if len(key) == _DIGEST and (chunk := k.find(self._t, _row(key), k.KEY)) >= 0:
            at, length = self._t.chunks[chunk, k.AT : k.LENGTH + 1].tolist()
            self._make_room(length)  # a twin may take over
            if k.remove(self._t, chunk, *self._scratch):
                self._t.text[at : at + length] = 0  # what was cleared or has expired must not linger
                self._free_text[_size(length)].append(at)
            self._free_rows.append(chunk)

    def match(self, scopes: Sequence[bytes], text: bytes, gaps: Sequence[Gap]) -> list[MatchedSegment]:
        """Disjoint pieces within `gaps`. Each scope gets what those before it left."""
        query = np.frombuffer(text, "<u4", len(text) // 4)
        scratch = np.empty(len(query), np.int64), np.empty(len(query), np.bool_), np.empty((len(query), 4), np.int64)
        found: list[MatchedSegment] = []
        for scope in scopes:
            left: list[Gap] = []
            about, end = _row(scope=scope), 0
            for gap in gaps:
                start, end = max(gap.start, end), max(min(gap.end, len(query)), end)
                base = max(min(gap.base, start), start - MAX_CHUNK_SIZE) if gap.parent else start
                row = _row(parent=gap.parent, scope=scope) if gap.parent else about
                places = scratch[2][: k.search(self._t, row, query, base, start, end, *scratch) if start < end else 0]
                pieces = self._pieces(places)
                if gap.parent:
                    self._mark_exact(pieces, places[:, 2], query, base, gap.parent)
                found += pieces
                left += _between(pieces, start, end)
            gaps = left
        return sorted(found, key=lambda piece: piece.start)

    def _pieces(self, places: Any) -> list[MatchedSegment]:
        rows = self._t.chunks[places[:, 2]]
        keys, parents = (rows[:, at : at + 4].copy().view("V32").ravel().tolist() for at in (k.KEY, k.PARENT))
        starts, ends, _, offsets = places.T.tolist()
        positions, sizes = rows[:, k.POSITION : k.TOKENS + 1].T.tolist()
        return list(map(MatchedSegment, starts, ends, keys, parents, offsets, positions, sizes))

    def _mark_exact(self, pieces: list[MatchedSegment], chunks: Any, query: Any, base: int, parent: bytes) -> None:
        """Those whose chunk goes on from `parent`, the key of the query up to `base`, just as the query does."""
        for number, piece in enumerate(pieces):
            at = self._t.chunks[chunks[number], k.AT]
            in_place = (piece.parent, piece.position, piece.shift) == (parent, base, 0)
            if not (in_place and np.array_equal(self._t.text[at : at + piece.offset], query[base : piece.start])):
                return
            pieces[number] = msgspec.structs.replace(piece, exact=True)
            if piece.end == base + piece.tokens and any(
                later.parent == piece.key for later in pieces[number + 1 : number + 2]
            ):
                base, parent = piece.end, piece.key

    def _make_room(self, tokens: int) -> None:
        t = self._t
        nodes, chunks = _grown(t.nodes, t.counts[k.TOP] + tokens + 3), _grown(t.chunks, self._rows + 1)
        self._t = t = k.Tables(t.heads, nodes, chunks, _grown(t.text, self._tokens + tokens), t.counts)
        if t.counts[k.USED] > len(t.heads):
            self._t = t._replace(heads=np.zeros(2 * len(t.heads), np.int32))
            k.rehash(self._t)


def find_anchors(text: bytes) -> tuple[list[int], list[int]]:
    """Their positions and hashes. Nodes compare these, so a change needs a new version of the peers' protocol."""
    tokens = np.frombuffer(text, "<u4", len(text) // 4)
    hashes, marks = np.empty(len(tokens), np.int64), np.zeros(len(tokens), np.bool_)
    k.winnow(tokens, hashes, marks)
    return np.flatnonzero(marks).tolist(), hashes[marks].tolist()


def _row(key: bytes = b"", parent: bytes = b"", scope: bytes = b"") -> Any:
    digests = b"".join(digest[:_DIGEST].ljust(_DIGEST, b"\0") for digest in (key, parent, scope))
    return np.frombuffer(bytearray(digests.ljust(8 * k.CHUNK_COLUMNS, b"\0")), np.int64)


def _size(tokens: int) -> int:
    return -(-tokens // _GRAIN) * _GRAIN


def _grown(array: Any, rows: int) -> Any:
    if rows <= len(array):
        return array
    grown = np.empty((2 * rows, *array.shape[1:]), array.dtype)
    grown[: len(array)] = array
    return grown


def _between(pieces: list[MatchedSegment], start: int, end: int) -> Iterator[Gap]:
    """What the pieces leave that is long enough to match."""
    for until, after in (*((piece.start, piece.end) for piece in pieces), (end, end)):
        if until - start >= SHORTEST:
            yield Gap(start, until)
        start = after
