"""The copy between pages and entries, compiled by numba. It checks nothing: `copier.py` vouches for it.

An entry's part is one head at one layer: K as [token, dim], then V. Pages have any strides. Strides here are
in bytes.
"""

from typing import Any

import numpy as np

from kvloom.compiled import compiled
from kvloom.kv.simd import LINE, TILE_BYTES, count_up, fence, move_bytes, prefetch_line, stream_line, transpose_tile

STREAMS = 8  # heads copied in turn: several streams keep more reads in flight than one, by about 15%
RUN = 128  # the most tokens in one step, so that a transposed head stays in the core's cache


@compiled
def _stream(target: int, source: int, count: int, ahead: int) -> None:
    """Unless `ahead` is 0, the source that far on is fetched meanwhile."""
    start = min(-target & (LINE - 1), count)
    end = count - ((count - start) & (LINE - 1))
    if start:
        move_bytes(target, source, start)
    for at in range(start, end, LINE):
        if ahead:
            prefetch_line(source + at + ahead)
        stream_line(target + at, source + at)
    if end < count:
        move_bytes(target + end, source + end, count - end)


@compiled
def _transpose(target: int, target_row: int, source: int, source_row: int, rows: int, columns: int, item: int) -> None:
    """The source has `rows` x `columns` elements. What whole tiles leave is copied one by one."""
    side = TILE_BYTES // item
    tiled_rows, tiled_columns = rows - rows % side, columns - columns % side
    for band in range(tiled_rows // side):
        row = band * side
        for tile in range(tiled_columns // side):
            column = tile * side
            into, out_of = target + column * target_row + row * item, source + row * source_row + column * item
            transpose_tile(into, target_row, out_of, source_row, item)
    if tiled_rows == rows and tiled_columns == columns:
        return
    for row in range(rows):
        for column in range(tiled_columns if row < tiled_rows else 0, columns):
            move_bytes(target + column * target_row + row * item, source + row * source_row + column * item, item)


@compiled
def _copy_rows(
    parts: Any, offset: int, page: int, view: Any, tokens: int, item: int, storing: bool, ahead: int
) -> None:
    """For pages whose dim is contiguous."""
    token_step, head_step, row = view[2], view[3], view[5] * item
    if token_step == row and (row % LINE or len(parts) == 1):
        row, tokens = row * tokens, 1
    elif token_step == row and not tokens % 2:  # two tokens a turn is the fastest when a head's lie in a row
        row, token_step, tokens = 2 * row, 2 * row, tokens // 2
    whole_lines = not storing and not (page | token_step | head_step | row) & (LINE - 1)
    streams = 1 if storing and head_step > token_step else STREAMS  # a store reads the page in its own order
    for first in range(0, len(parts), streams):
        last = min(first + streams, len(parts))
        for token in range(tokens):
            at, in_page = offset + token * row, page + token * token_step
            if whole_lines:  # the usual load, a tenth faster for having no tests in its loop
                for head in range(first, last):
                    target, source = in_page + head * head_step, parts[head] + at
                    for line in range(row // LINE):
                        stream_line(target + line * LINE, source + line * LINE)
                continue
            for head in range(first, last):
                if parts[head]:
                    here, there = parts[head] + at, in_page + head * head_step
                    _stream(here if storing else there, there if storing else here, row, ahead)


@compiled
def _copy_head(
    in_entry: int, page: int, view: Any, tokens: int, item: int, storing: bool, scratch: int, ahead: int
) -> None:
    """For pages whose dim is not contiguous. While one run is written out, the head's next is fetched."""
    token_step, dim_step, dim = view[2], view[4], view[5]
    row, column = dim * item, tokens * item
    if token_step != item or item > 8:
        for token in range(tokens):
            for element in range(dim):
                here, there = in_entry + token * row + element * item, page + token * token_step + element * dim_step
                move_bytes(here if storing else there, there if storing else here, item)
    elif storing:
        _transpose(scratch, row, page, dim_step, dim, tokens, item)
        _stream(in_entry, scratch, tokens * row, page + ahead - scratch)
    else:
        _transpose(scratch, column, in_entry, row, tokens, dim, item)
        if dim_step == column:
            _stream(page, scratch, dim * column, in_entry + tokens * row - scratch)
        else:
            for element in range(dim):
                _stream(page + element * dim_step, scratch + element * column, column, 0)


@compiled
def _copy_side(
    heads: Any,
    offset: int,
    view: Any,
    blocks: Any,
    size: int,
    at: int,
    end: int,
    item: int,
    storing: bool,
    scratch: int,
) -> None:
    """K or V of the tokens from `at` to `end`, in blocks of `size`."""
    while at < end:
        block, within = at // size, at % size
        tokens = min(size - within, end - at, RUN)
        page = view[0] + blocks[block] * view[1] + within * view[2]
        # The CPU foresees the reads of an entry, but not the jump to the next block.
        ahead = (blocks[min(block + 1, len(blocks) - 1)] - blocks[block]) * view[1] if storing else 0
        if view[4] == item or view[5] == 1:
            _copy_rows(heads, offset, page, view, tokens, item, storing, ahead)
        else:
            for head in range(len(heads)):
                if heads[head]:
                    _copy_head(heads[head] + offset, page + head * view[3], view, tokens, item, storing, scratch, ahead)
        at, offset = at + tokens, offset + tokens * view[5] * item


def copy(
    parts: Any, spans: Any, views: Any, blocks: Any, block_size: int, item: int, storing: bool, taken: Any
) -> None:
    """Do jobs until none is left. A job is one layer of one entry, and `taken` counts them for all threads.

    parts: [entry, layer, head], each part's address, or 0 for one that a store is to leave alone
    spans: [entry, 4], the entry's first position and token count, and the positions to copy from and to
    views: [layer, K or V, 7], the address, the steps of a block, token, head and dim, the size of dim, and the group
    blocks: [group, block], the block tables
    """
    scratch = np.empty(RUN * item * views[0, :, 5].max(), np.uint8)
    _copy(parts, spans, views, blocks, block_size, item, storing, taken.ctypes.data, scratch.ctypes.data)


@compiled
def _copy(
    parts: Any, spans: Any, views: Any, blocks: Any, block_size: int, item: int, storing: bool, taken: int, scratch: int
) -> None:
    layers = views.shape[0]
    job = count_up(taken)
    while job < len(parts) * layers:
        entry, layer = job // layers, job % layers
        first, count, start, stop = spans[entry, 0], spans[entry, 1], spans[entry, 2], spans[entry, 3]
        # Where a token's K and V lie side by side, a store takes both from a block before it goes on.
        packed = storing and 0 < views[layer, -1, 0] - views[layer, 0, 0] < views[layer, 0, 2]
        heads, turn = parts[entry, layer], block_size if packed else count
        for begin in range(start, stop, turn):
            end, side_offset = min(begin + turn, stop), 0
            for side in range(views.shape[1]):
                view = views[layer, side]
                row = view[5] * item
                offset = side_offset + (begin - first) * row
                _copy_side(heads, offset, view, blocks[view[6]], block_size, begin, end, item, storing, scratch)
                side_offset += count * row
        job = count_up(taken)
    fence()


def copy_runs(runs: Any, taken: Any) -> None:
    """runs: [run, 3], a target, a source and a size. Each is a job, as in `copy`."""
    _copy_runs(runs, taken.ctypes.data)


@compiled
def _copy_runs(runs: Any, taken: int) -> None:
    job = count_up(taken)
    while job < len(runs):
        _stream(runs[job, 0], runs[job, 1], runs[job, 2], 0)
        job = count_up(taken)
    fence()
