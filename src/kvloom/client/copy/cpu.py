"""The copy between pages and entries, compiled by numba. It checks nothing: `copier.py` vouches for it.

An entry's part is one head at one layer: K as [token, dim], then V. Pages have any strides. Strides here are
in bytes.
"""

from typing import Any, NamedTuple, TypeVar

import numpy as np

from kvloom.client.copy.simd import (
    LINE,
    TILE_BYTES,
    count_up,
    fence,
    move_bytes,
    prefetch_line,
    stream_four_tiles,
    stream_line,
    stream_two_tiles,
    transpose_tile,
)
from kvloom.core.jit import compiled, inlined

T = TypeVar("T")

STREAMS = 8  # heads copied in turn: several streams keep more reads in flight than one, by about 15%
RUN = 128  # the most tokens in one step, so that a transposed head stays in the core's cache
ADDRESS, BLOCK_STEP, TOKEN_STEP, HEAD_STEP, DIM_STEP, DIM, GROUP = range(7)  # the columns of a view


class Job(NamedTuple):
    """One layer of one entry."""

    parts: Any  # [head]
    views: Any  # [K or V, 7]
    blocks: Any
    block_size: int
    first: int  # the entry's first position
    length: int  # in tokens
    start: int  # the positions to copy from and to
    stop: int
    item: int  # the bytes of an element
    storing: bool
    scratch: int


class Step(NamedTuple):
    """Some tokens of one block."""

    position: int
    tokens: int
    block: int
    next_block: int


class Matrix(NamedTuple):
    address: int
    row_step: int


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


@inlined
def _stream_lines(target: int, source: int, count: int) -> None:
    """For whole, aligned lines. It is a tenth faster than `_stream` on short rows, for having no tests."""
    for line in range(count // LINE):
        stream_line(target + line * LINE, source + line * LINE)


@compiled
def _transpose(target: Matrix, source: Matrix, rows: int, columns: int, item: int, ahead: int, scratch: int) -> None:
    """The source has `rows` x `columns` elements. As many bytes, from `ahead` bytes after it, are fetched meanwhile."""
    size = rows * item  # of a target row
    contiguous = target.row_step == size
    whole_lines = not (size | target.row_step) % LINE
    half_lines = contiguous and size == LINE // 2
    if not (whole_lines or half_lines) or target.address % LINE or columns * item % TILE_BYTES:
        _transpose_in_cache(Matrix(scratch, size), source, rows, columns, item)
        to_next_source = source.address + ahead - scratch
        runs, run_size = (1, columns * size) if contiguous else (columns, size)
        for run in range(runs):
            _stream(target.address + run * target.row_step, scratch + run * size, run_size, to_next_source)
        return
    side = TILE_BYTES // item
    band = (4 if whole_lines else 2) * side
    to_fetch = source.address + ahead
    for column in range(0, columns, side):
        for row in range(0, rows, band):
            for _ in range(band * TILE_BYTES // LINE):
                prefetch_line(to_fetch)
                to_fetch += LINE
            into = target.address + column * target.row_step + row * item
            out_of = source.address + row * source.row_step + column * item
            if whole_lines:
                stream_four_tiles(into, target.row_step, out_of, source.row_step, item)
            else:
                stream_two_tiles(into, target.row_step, out_of, source.row_step, item)


@compiled
def _transpose_in_cache(target: Matrix, source: Matrix, rows: int, columns: int, item: int) -> None:
    """For any size and alignment. What whole tiles leave is copied one by one."""
    side = TILE_BYTES // item
    tiled_rows = rows - rows % side
    tiled_columns = columns - columns % side
    for row in range(0, tiled_rows, side):
        for column in range(0, tiled_columns, side):
            into = target.address + column * target.row_step + row * item
            out_of = source.address + row * source.row_step + column * item
            transpose_tile(into, target.row_step, out_of, source.row_step, item)
    for row in range(rows):
        for column in range(tiled_columns if row < tiled_rows else 0, columns):
            into = target.address + column * target.row_step + row * item
            move_bytes(into, source.address + row * source.row_step + column * item, item)


@inlined
def _has_rows(view: Any, item: int) -> bool:
    """Whether one token's elements of one head are contiguous."""
    return bool(view[DIM_STEP] == item or view[DIM] == 1)


@inlined
def _has_whole_lines(view: Any, item: int) -> bool:
    """Whether the view has rows, and each starts and ends at a line."""
    offsets = view[ADDRESS] | view[BLOCK_STEP] | view[TOKEN_STEP] | view[HEAD_STEP] | view[DIM] * item
    return _has_rows(view, item) and not offsets & (LINE - 1)


@compiled
def _is_packed(job: Job) -> bool:
    """Whether each token's V follows its K, in whole lines."""
    keys = job.views[0]
    values = job.views[-1]
    for axis in (BLOCK_STEP, TOKEN_STEP, HEAD_STEP):
        if keys[axis] != values[axis]:
            return False
    follows = values[ADDRESS] == keys[ADDRESS] + keys[DIM] * job.item
    return follows and _has_whole_lines(keys, job.item) and _has_whole_lines(values, job.item)


@inlined
def _step_at(job: Job, position: int) -> Step:
    index = position // job.block_size
    tokens = min((index + 1) * job.block_size - position, job.stop - position, RUN)
    return Step(position, tokens, job.blocks[index], job.blocks[min(index + 1, len(job.blocks) - 1)])


@inlined
def _offset_in_part(job: Job, step: Step, side: int) -> int:
    keys_before = side * job.length * job.views[0, DIM]
    return int(keys_before + (step.position - job.first) * job.views[side, DIM]) * job.item


@inlined
def _address_in_pages(job: Job, step: Step, side: int) -> int:
    """The address of the step's first token, at the first head."""
    view = job.views[side]
    return int(view[ADDRESS] + step.block * view[BLOCK_STEP] + step.position % job.block_size * view[TOKEN_STEP])


@compiled
def _copy_by_token(job: Job) -> None:
    """For pages that have rows. It takes several heads in turn."""
    for side in range(len(job.views)):
        position = job.start
        while position < job.stop:
            step = _step_at(job, position)
            _copy_rows(job, step, side)
            position += step.tokens


@compiled
def _copy_rows(job: Job, step: Step, side: int) -> None:
    """K or V of all heads, for one step."""
    parts = job.parts
    view = job.views[side]
    offset = _offset_in_part(job, step, side)
    page = _address_in_pages(job, step, side)
    token_step = view[TOKEN_STEP]
    head_step = view[HEAD_STEP]
    row = view[DIM] * job.item
    tokens = step.tokens
    if token_step == row and not tokens % 2:  # two tokens a turn is the fastest when a head's are contiguous
        row *= 2
        token_step *= 2
        tokens //= 2
    loads_whole_lines = not job.storing and _has_whole_lines(view, job.item)
    # The CPU foresees the reads of an entry, but not the jump to the next block.
    ahead = (step.next_block - step.block) * view[BLOCK_STEP] if job.storing else 0
    for first in range(0, len(parts), STREAMS):
        last = min(first + STREAMS, len(parts))
        for token in range(tokens):
            in_part = offset + token * row
            in_page = page + token * token_step
            if loads_whole_lines:
                for head in range(first, last):
                    _stream_lines(in_page + head * head_step, parts[head] + in_part, row)
                continue
            for head in range(first, last):
                if parts[head]:
                    target, source = _ends(job, parts[head] + in_part, in_page + head * head_step)
                    _stream(target, source, row, ahead)


@inlined
def _ends(job: Job, of_entry: T, of_page: T) -> tuple[T, T]:
    """Return the target's and the source's."""
    return (of_entry, of_page) if job.storing else (of_page, of_entry)


@compiled
def _copy_by_head(job: Job) -> None:
    """For any pages. It follows the source: a store takes all heads of a block, and a load all blocks of a head."""
    heads = len(job.parts)
    together = heads if job.storing else 1
    packed = _is_packed(job)
    for first in range(0, heads, together):
        position = job.start
        while position < job.stop:
            step = _step_at(job, position)
            position += step.tokens
            for head in range(first, first + together):
                if not job.parts[head]:
                    continue
                if packed:
                    _copy_packed_head(job, step, head)
                    continue
                for side in range(len(job.views)):
                    _copy_head(job, step, head, side)


@inlined
def _to_next_source(job: Job, step: Step, head: int, side: int) -> int:
    """The bytes from this head's source to the one that `_copy_by_head` reads next."""
    view = job.views[side]
    if not job.storing:
        return int(step.tokens * view[DIM] * job.item)
    if head + 1 < len(job.parts):
        return int(view[HEAD_STEP])
    return int((step.next_block - step.block) * view[BLOCK_STEP] - head * view[HEAD_STEP])


@inlined
def _copy_packed_head(job: Job, step: Step, head: int) -> None:
    """K and V together, so that the page is taken in its own order."""
    page = _address_in_pages(job, step, 0) + head * job.views[0, HEAD_STEP]
    keys = job.parts[head] + _offset_in_part(job, step, 0)
    values = job.parts[head] + _offset_in_part(job, step, 1)
    key_row = job.views[0, DIM] * job.item
    value_row = job.views[1, DIM] * job.item
    token_step = job.views[0, TOKEN_STEP]
    ahead = _to_next_source(job, step, head, 0)
    for token in range(step.tokens):
        in_page = page + token * token_step
        if job.storing:
            _stream(keys + token * key_row, in_page, key_row, ahead)
            _stream(values + token * value_row, in_page + key_row, value_row, ahead)
        else:
            _stream_lines(in_page, keys + token * key_row, key_row)
            _stream_lines(in_page + key_row, values + token * value_row, value_row)


@inlined
def _copy_head(job: Job, step: Step, head: int, side: int) -> None:
    """K or V of one head, for one step."""
    view = job.views[side]
    in_entry = job.parts[head] + _offset_in_part(job, step, side)
    page = _address_in_pages(job, step, side) + head * view[HEAD_STEP]
    ahead = _to_next_source(job, step, head, side)
    item = job.item
    tokens = step.tokens
    token_step = view[TOKEN_STEP]
    dim_step = view[DIM_STEP]
    dim = view[DIM]
    row = dim * item
    if _has_rows(view, item):
        runs, size = (1, tokens * row) if token_step == row else (tokens, row)
        for run in range(runs):
            target, source = _ends(job, in_entry + run * row, page + run * token_step)
            _stream(target, source, size, ahead)
    elif token_step == item and item <= 8:
        into, out_of = _ends(job, Matrix(in_entry, row), Matrix(page, dim_step))
        columns, rows = _ends(job, tokens, dim)
        _transpose(into, out_of, rows, columns, item, ahead, job.scratch)
    else:
        for token in range(tokens):
            for element in range(dim):
                in_page = page + token * token_step + element * dim_step
                target, source = _ends(job, in_entry + token * row + element * item, in_page)
                move_bytes(target, source, item)


@inlined
def _is_faster_by_token(job: Job) -> bool:
    """Whether the pages keep a token's heads together, or a load can write long, whole lines of several heads."""
    faster = len(job.parts) > 1
    for view in job.views:
        token_major = _has_rows(view, job.item) and view[HEAD_STEP] < view[TOKEN_STEP]
        head_major = _has_whole_lines(view, job.item) and view[TOKEN_STEP] == view[DIM] * job.item
        faster &= token_major or (head_major and not job.storing)
    return faster


def copy(
    parts: Any, spans: Any, views: Any, blocks: Any, block_size: int, item: int, storing: bool, taken: Any
) -> None:
    """Do jobs until none is left. A job is one layer of one entry, and `taken` counts them for all threads.

    parts: [entry, layer, head], each part's address, or 0 for one that a store is to leave alone
    spans: [entry, 4], the entry's first position and token count, and the positions to copy from and to
    views: [layer, K or V, 7], the address, the steps of a block, token, head and dim, the size of dim, and the group
    blocks: [group, block], the block tables
    """
    scratch = np.empty(RUN * item * views[0, :, DIM].max(), np.uint8)
    _copy(parts, spans, views, blocks, block_size, item, storing, taken.ctypes.data, scratch.ctypes.data)


@compiled
def _copy(
    parts: Any, spans: Any, views: Any, blocks: Any, block_size: int, item: int, storing: bool, taken: int, scratch: int
) -> None:
    layers = len(views)
    number = count_up(taken)
    while number < len(parts) * layers:
        entry = number // layers
        layer = number % layers
        first, length, start, stop = spans[entry]
        sides = views[layer]
        table = blocks[sides[0, GROUP]]
        job = Job(parts[entry, layer], sides, table, block_size, first, length, start, stop, item, storing, scratch)
        if _is_faster_by_token(job):
            _copy_by_token(job)
        else:
            _copy_by_head(job)
        number = count_up(taken)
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
