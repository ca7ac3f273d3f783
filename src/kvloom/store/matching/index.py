"""The index of every stored chunk's token ids, which finds where a query repeats them. One thread owns it.

This file allocates the arrays, and converts to and from messages. `kernels.py` has the algorithm and the columns.

Invariant: a matched segment's tokens equal the query's, and its chunk is of a scope that was asked for.
"""

from array import array
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from kvloom.core.prompt import MAX_CHUNK_SIZE, TOKEN_ID_BYTES
from kvloom.core.protocol import Gap, MatchedSegment
from kvloom.core.record import Header
from kvloom.store.matching import MIN_MATCH_TOKENS, kernels
from kvloom.store.matching.kernels import Row, Segments, Tables, Tokens

Scalar = TypeVar("Scalar", bound=np.generic)

_DIGEST_BYTES = 32
_ROW_BYTES = 8 * kernels.CHUNK_COLUMNS
_INITIAL_BUCKETS = 1024
_ID_NODES_PER_CHUNK = 3
_TEXT_BLOCK_TOKENS = 16  # text is allocated in multiples of this, so that what one chunk frees fits another


class TextIndex:
    """The token ids of a set of chunks, searchable at any offset."""

    def __init__(self) -> None:
        self._tables = _empty_tables()
        self._window_hashes = np.empty(MAX_CHUNK_SIZE, np.int64)  # scratch space for one chunk
        self._is_anchor = np.empty(MAX_CHUNK_SIZE, np.bool_)
        self._num_rows_touched = 0  # in `Tables.chunks`, whether in use or free
        self._num_tokens_touched = 0  # in `Tables.text`, likewise
        # These two are arrays, as the garbage collector would walk lists.
        self._free_rows = array("q")
        self._free_text_starts: defaultdict[int, array[int]] = defaultdict(lambda: array("q"))  # by the block's size
        self._compile_kernels()

    def __len__(self) -> int:
        """Return the number of chunks."""
        return self._num_rows_touched - len(self._free_rows)

    @property
    def nbytes(self) -> int:
        """The bytes of the arrays that have been touched. The rest of each array takes no memory."""
        tables = self._tables
        node_bytes = tables.nodes[: tables.node_counts[kernels.FIRST_UNUSED]].nbytes
        row_bytes = _ROW_BYTES * self._num_rows_touched
        text_bytes = TOKEN_ID_BYTES * self._num_tokens_touched
        return tables.buckets.nbytes + node_bytes + row_bytes + text_bytes

    def add(self, header: Header) -> None:
        """Index a chunk, unless it is there already, has no token ids, or has the longer key of a special layer."""
        tokens = _unpack_tokens(header.token_bytes)
        if not len(tokens) or len(header.key) != _DIGEST_BYTES:
            return
        row = _make_row(header.key, header.parent, header.scope)
        if kernels.find_chunk(self._tables, row, kernels.KEY) >= 0:
            return

        block_size = _text_block_size(len(tokens))
        self._grow_for(block_size)
        chunk = self._allocate_row()
        text_start = self._allocate_text(block_size)
        row[kernels.POSITION] = header.position
        row[kernels.NUM_TOKENS] = header.tokens
        row[kernels.TEXT_START] = text_start
        row[kernels.TEXT_LENGTH] = len(tokens)
        self._tables.chunks[chunk] = row
        self._tables.text[text_start : text_start + len(tokens)] = tokens
        uses_own_text = kernels.add_chunk(self._tables, chunk, self._window_hashes, self._is_anchor)
        if not uses_own_text:
            self._free_text(text_start, len(tokens))

    def remove(self, key: bytes) -> None:
        """Remove a chunk, if it is indexed."""
        if len(key) != _DIGEST_BYTES:
            return
        chunk = kernels.find_chunk(self._tables, _make_row(key), kernels.KEY)
        if chunk < 0:
            return
        text_start = self._tables.chunks.item(chunk, kernels.TEXT_START)
        text_length = self._tables.chunks.item(chunk, kernels.TEXT_LENGTH)
        self._grow_for(text_length)  # a twin may need nodes, to take over the anchors
        is_text_free = kernels.remove_chunk(self._tables, chunk, self._window_hashes, self._is_anchor)
        if is_text_free:
            self._free_text(text_start, text_length)
        self._free_rows.append(chunk)

    def match(self, scopes: Sequence[bytes], text: bytes, gaps: Sequence[Gap]) -> list[MatchedSegment]:
        """Return disjoint segments within `gaps`, in order. Each scope is searched in what those before it left."""
        query = _unpack_tokens(text)
        window_hashes = np.empty(len(query), np.int64)
        is_anchor = np.empty(len(query), np.bool_)
        result_rows = np.empty((len(query), kernels.SEGMENT_COLUMNS), np.int64)
        all_segments: list[MatchedSegment] = []
        for scope in scopes:
            scope_row = _make_row(scope=scope)
            remaining_gaps: list[Gap] = []
            end = 0
            for gap in gaps:
                # A client sent the gaps, and the kernel checks no bounds. So keep them in order, and inside the query.
                start = max(gap.start, end)
                end = max(min(gap.end, len(query)), end)
                if start >= end:
                    continue
                if gap.parent:
                    base = max(min(gap.base, start), start - MAX_CHUNK_SIZE)
                    query_row = _make_row(parent=gap.parent, scope=scope)
                else:
                    base = start
                    query_row = scope_row
                count = kernels.search(
                    self._tables, query_row, query, base, start, end, window_hashes, is_anchor, result_rows
                )
                segments = self._to_messages(result_rows[:count])
                if gap.parent:
                    self._mark_exact(segments, result_rows[:count, kernels.SEGMENT_CHUNK], query, base, gap.parent)
                all_segments += segments
                remaining_gaps += _gaps_between(segments, start, end)
            gaps = remaining_gaps
        return sorted(all_segments, key=lambda segment: segment.start)

    def _to_messages(self, results: Segments) -> list[MatchedSegment]:
        """Convert a search's result, a column at a time, as a long prompt has hundreds of segments."""
        rows = self._tables.chunks[results[:, kernels.SEGMENT_CHUNK]]
        columns = (  # in the order of `MatchedSegment`'s fields
            results[:, kernels.SEGMENT_START].tolist(),
            results[:, kernels.SEGMENT_END].tolist(),
            _digests_in(rows, kernels.KEY),
            _digests_in(rows, kernels.PARENT),
            results[:, kernels.SEGMENT_OFFSET].tolist(),
            rows[:, kernels.POSITION].tolist(),
            rows[:, kernels.NUM_TOKENS].tolist(),
        )
        return list(map(MatchedSegment, *columns))

    def _mark_exact(
        self, segments: list[MatchedSegment], chunks: NDArray[np.int64], query: Tokens, base: int, parent: bytes
    ) -> None:
        """Mark the leading segments that were stored after the very tokens that precede them in the query.

        `parent` is the key of the query's tokens before `base`.
        """
        for number, segment in enumerate(segments):
            if segment.parent != parent or segment.position != base or segment.shift != 0:
                return
            text_start = self._tables.chunks[chunks[number], kernels.TEXT_START]
            tokens_before = self._tables.text[text_start : text_start + segment.offset]
            if not np.array_equal(tokens_before, query[base : segment.start]):
                return
            segments[number] = msgspec.structs.replace(segment, exact=True)
            ends_its_chunk = segment.end == base + segment.tokens
            is_next_its_child = number + 1 < len(segments) and segments[number + 1].parent == segment.key
            if ends_its_chunk and is_next_its_child:
                base = segment.end
                parent = segment.key

    def _allocate_row(self) -> int:
        if self._free_rows:
            return self._free_rows.pop()
        self._num_rows_touched += 1
        return self._num_rows_touched - 1

    def _allocate_text(self, block_size: int) -> int:
        """Return the start of a free block in `Tables.text`."""
        free_starts = self._free_text_starts[block_size]
        if free_starts:
            return free_starts.pop()
        start = self._num_tokens_touched
        self._num_tokens_touched += block_size
        return start

    def _free_text(self, start: int, length: int) -> None:
        self._tables.text[start : start + length] = 0  # a prompt that was cleared or has expired must not linger in RAM
        self._free_text_starts[_text_block_size(length)].append(start)

    def _grow_for(self, num_tokens: int) -> None:
        """Make sure that the arrays have room for one more chunk, even if each of its tokens starts an anchor."""
        old = self._tables
        num_nodes = old.node_counts[kernels.FIRST_UNUSED] + num_tokens + _ID_NODES_PER_CHUNK
        self._tables = Tables(
            buckets=old.buckets,
            nodes=_with_room(old.nodes, num_nodes),
            chunks=_with_room(old.chunks, self._num_rows_touched + 1),
            text=_with_room(old.text, self._num_tokens_touched + num_tokens),
            node_counts=old.node_counts,
        )
        if old.node_counts[kernels.NUM_IN_USE] > len(old.buckets):
            self._tables = self._tables._replace(buckets=np.zeros(2 * len(old.buckets), np.int32))
            kernels.rehash(self._tables)

    def _compile_kernels(self) -> None:
        """Call each kernel once, so that no request waits for numba."""
        key = bytes(_DIGEST_BYTES)
        text = bytes(TOKEN_ID_BYTES)
        header = Header(
            key,
            parent=b"",
            position=0,
            tokens=1,
            model="",
            tenant="",
            heads=1,
            layers=1,
            part_bytes=1,
            token_bytes=text,
        )
        self.add(header)
        self.match([b""], text, [Gap(0, 1)])
        self.remove(key)
        kernels.rehash(self._tables)
        find_anchors(text)


def find_anchors(text: bytes) -> tuple[list[int], list[int]]:
    """Return the positions and the hashes of the anchors in packed token ids.

    Nodes compare these, so a change needs a new version of the peers' protocol.
    """
    tokens = _unpack_tokens(text)
    hashes = np.empty(len(tokens), np.int64)
    is_anchor = np.zeros(len(tokens), np.bool_)
    kernels.winnow(tokens, 0, len(tokens), hashes, is_anchor)
    return np.flatnonzero(is_anchor).tolist(), hashes[is_anchor].tolist()


def _empty_tables() -> Tables:
    nodes = np.zeros((1, kernels.NODE_COLUMNS), np.int32)
    nodes[0, kernels.TAG] = -1  # node 0 ends every list, and must equal no tag
    node_counts = np.zeros(3, np.int64)
    node_counts[kernels.FIRST_UNUSED] = 1
    return Tables(
        buckets=np.zeros(_INITIAL_BUCKETS, np.int32),
        nodes=nodes,
        chunks=np.zeros((1, kernels.CHUNK_COLUMNS), np.int64),
        text=np.zeros(1, np.uint32),
        node_counts=node_counts,
    )


def _unpack_tokens(text: bytes) -> Tokens:
    return np.frombuffer(text, "<u4", len(text) // TOKEN_ID_BYTES)


def _make_row(key: bytes = b"", parent: bytes = b"", scope: bytes = b"") -> Row:
    """Return a writable row with these digests, and zeros in its other columns."""
    digests = b"".join(digest[:_DIGEST_BYTES].ljust(_DIGEST_BYTES, b"\0") for digest in (key, parent, scope))
    return np.frombuffer(bytearray(digests.ljust(_ROW_BYTES, b"\0")), np.int64)


def _digests_in(rows: NDArray[np.int64], column: int) -> list[bytes]:
    """Return the digest that starts at `column` of each row."""
    words = rows[:, column : column + kernels.DIGEST_WORDS].copy()
    digests: list[bytes] = words.view(f"V{_DIGEST_BYTES}").ravel().tolist()
    return digests


def _text_block_size(num_tokens: int) -> int:
    return num_tokens + -num_tokens % _TEXT_BLOCK_TOKENS


def _with_room(table: NDArray[Scalar], num_rows: int) -> NDArray[Scalar]:
    """Return the table if it has `num_rows`, or else a copy with twice as many."""
    if num_rows <= len(table):
        return table
    grown = np.empty((2 * num_rows, *table.shape[1:]), table.dtype)
    grown[: len(table)] = table
    return grown


def _gaps_between(segments: Sequence[MatchedSegment], start: int, end: int) -> Iterator[Gap]:
    """Yield what sorted segments leave between `start` and `end`, where that is long enough for a match."""
    for segment in segments:
        if segment.start - start >= MIN_MATCH_TOKENS:
            yield Gap(start, segment.start)
        start = segment.end
    if end - start >= MIN_MATCH_TOKENS:
        yield Gap(start, end)
