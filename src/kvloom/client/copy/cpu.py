"""The CPU's copy kernels, compiled by numba. They check nothing: pages.py and plan.py have checked every address.

A copy is cut into jobs, each one layer of one entry, which threads take from a shared counter. A job runs in whichever
of two orders is faster for the pages' strides: `_copy_by_token` or `_copy_by_head`. Both go through the job's tokens in
slices that each lie within one block.

A row is one token's K or V for one head. All strides here are in bytes. simd.py says what streaming is.
"""

from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from kvloom.client.copy.simd import (
    LINE_BYTES,
    TILE_BYTES,
    fence,
    fetch_and_increment,
    memcpy,
    prefetch_line,
    stream_four_tiles,
    stream_line,
    stream_two_tiles,
    transpose_tile,
)
from kvloom.core.jit import compiled, inlined

T = TypeVar("T")
IntArray = NDArray[np.int64]
JobCounter = NDArray[np.int64]  # its one element is the number of jobs that threads have taken

INTERLEAVED_HEADS = 8  # copying several heads in turn keeps more reads in flight, and is about 15% faster than one
MAX_SLICE_TOKENS = 128  # so that a transposed head stays in the core's cache
MAX_TILE_ITEMSIZE = 8

# The columns of a view, as `Pages.view_table` gives them.
ADDRESS, BLOCK_STRIDE, TOKEN_STRIDE, HEAD_STRIDE, DIM_STRIDE, DIM, GROUP = range(7)


class LayerJob(NamedTuple):
    """The copy of one layer of one entry."""

    parts: IntArray  # [head]: each part's address, or 0 for one that a store must not write
    views: IntArray  # [side, 7]: the layer's K, and then any V
    blocks: IntArray  # the layer's block table
    block_size: int
    entry_start: int  # the entry's first position
    entry_tokens: int
    start: int  # the positions from `start` up to `stop` are copied
    stop: int
    itemsize: int
    storing: bool
    scratch: int  # the address of this thread's memory for one transposed slice


class BlockSlice(NamedTuple):
    """Consecutive tokens within one block."""

    position: int  # of the first token, in the prompt
    num_tokens: int
    block: int
    next_block: int  # in the block table; it is prefetched


class StridedMatrix(NamedTuple):
    """A matrix whose rows are each contiguous."""

    address: int
    row_stride: int


# The entry points. Each thread of a copy calls one with the same arguments.


def new_job_counter() -> JobCounter:
    """Return the counter through which the threads of one copy share its jobs."""
    return np.zeros(1, np.int64)


def copy_entries(
    job_counter: JobCounter,
    *,
    parts: IntArray,
    spans: IntArray,
    views: IntArray,
    blocks: IntArray,
    block_size: int,
    itemsize: int,
    storing: bool,
) -> None:
    """Copy between entries and pages until no job is left.

    `parts` and `spans` are those of a `KindPlan`, `views` comes from `Pages.view_table`, and `blocks` is
    [group, block].
    """
    scratch = np.empty(MAX_SLICE_TOKENS * itemsize * views[0, :, DIM].max(), np.uint8)
    counter_address = job_counter.ctypes.data
    _copy_entries(parts, spans, views, blocks, block_size, itemsize, storing, counter_address, scratch.ctypes.data)


def copy_runs(runs: IntArray, job_counter: JobCounter) -> None:
    """Copy ranges of bytes until none is left. Each row of `runs` is a job: a target, a source and a size."""
    _copy_runs(runs, job_counter.ctypes.data)


def compile_kernels() -> None:
    """Compile both entry points, by running each with no job."""
    copy_entries(
        new_job_counter(),
        parts=np.zeros((0, 1, 1), np.int64),
        spans=np.zeros((0, 4), np.int64),
        views=np.ones((1, 1, 7), np.int64),
        blocks=np.zeros((1, 1), np.int64),
        block_size=1,
        itemsize=1,
        storing=False,
    )
    copy_runs(np.zeros((0, 3), np.int64), new_job_counter())


@compiled
def _copy_entries(
    parts: IntArray,
    spans: IntArray,
    views: IntArray,
    blocks: IntArray,
    block_size: int,
    itemsize: int,
    storing: bool,
    counter_address: int,
    scratch: int,
) -> None:
    num_layers = len(views)
    job_number = fetch_and_increment(counter_address)
    while job_number < len(parts) * num_layers:
        entry = job_number // num_layers
        layer = job_number % num_layers
        entry_start, entry_tokens, start, stop = spans[entry]
        layer_views = views[layer]
        block_table = blocks[layer_views[0, GROUP]]
        job = LayerJob(
            parts=parts[entry, layer],
            views=layer_views,
            blocks=block_table,
            block_size=block_size,
            entry_start=entry_start,
            entry_tokens=entry_tokens,
            start=start,
            stop=stop,
            itemsize=itemsize,
            storing=storing,
            scratch=scratch,
        )
        if _is_faster_by_token(job):
            _copy_by_token(job)
        else:
            _copy_by_head(job)
        job_number = fetch_and_increment(counter_address)
    fence()


@compiled
def _copy_runs(runs: IntArray, counter_address: int) -> None:
    run = fetch_and_increment(counter_address)
    while run < len(runs):
        _stream_bytes(runs[run, 0], runs[run, 1], runs[run, 2], 0)
        run = fetch_and_increment(counter_address)
    fence()


# What the strides say about the layout


@inlined
def _is_faster_by_token(job: LayerJob) -> bool:
    """Return whether the pages keep a token's heads together, or a load can write whole lines of several heads."""
    is_faster = len(job.parts) > 1
    for view in job.views:
        is_token_major = _has_contiguous_rows(view, job.itemsize) and view[HEAD_STRIDE] < view[TOKEN_STRIDE]
        is_head_major = _has_aligned_rows(view, job.itemsize) and view[TOKEN_STRIDE] == view[DIM] * job.itemsize
        is_faster &= is_token_major or (is_head_major and not job.storing)
    return is_faster


@inlined
def _has_contiguous_rows(view: IntArray, itemsize: int) -> bool:
    return bool(view[DIM_STRIDE] == itemsize or view[DIM] == 1)


@inlined
def _has_aligned_rows(view: IntArray, itemsize: int) -> bool:
    """Return whether every row is contiguous, and is made of whole cache lines."""
    offset_bits = view[ADDRESS] | view[BLOCK_STRIDE] | view[TOKEN_STRIDE] | view[HEAD_STRIDE] | view[DIM] * itemsize
    return _has_contiguous_rows(view, itemsize) and not offset_bits & (LINE_BYTES - 1)


@compiled
def _is_packed(job: LayerJob) -> bool:
    """Return whether each token's V directly follows its K in the pages, and both are whole cache lines."""
    keys = job.views[0]
    values = job.views[-1]
    for column in (BLOCK_STRIDE, TOKEN_STRIDE, HEAD_STRIDE):
        if keys[column] != values[column]:
            return False
    values_follow_keys = values[ADDRESS] == keys[ADDRESS] + keys[DIM] * job.itemsize
    return values_follow_keys and _has_aligned_rows(keys, job.itemsize) and _has_aligned_rows(values, job.itemsize)


# Addresses


@inlined
def _slice_at(job: LayerJob, position: int) -> BlockSlice:
    """Return the longest slice that starts at `position`."""
    index = position // job.block_size
    num_tokens = min((index + 1) * job.block_size - position, job.stop - position, MAX_SLICE_TOKENS)
    return BlockSlice(position, num_tokens, job.blocks[index], job.blocks[min(index + 1, len(job.blocks) - 1)])


@inlined
def _offset_in_part(job: LayerJob, tokens: BlockSlice, side: int) -> int:
    """Return the offset in bytes of the slice's first row, within any part of the entry."""
    side_start = side * job.entry_tokens * job.views[0, DIM]
    return int(side_start + (tokens.position - job.entry_start) * job.views[side, DIM]) * job.itemsize


@inlined
def _address_in_pages(job: LayerJob, tokens: BlockSlice, side: int) -> int:
    """Return the address of the slice's first row, for the first head."""
    view = job.views[side]
    block_address = view[ADDRESS] + tokens.block * view[BLOCK_STRIDE]
    return int(block_address + tokens.position % job.block_size * view[TOKEN_STRIDE])


@inlined
def _target_and_source(job: LayerJob, in_entry: T, in_pages: T) -> tuple[T, T]:
    """Return the two as (target, source), by the direction of the copy."""
    return (in_entry, in_pages) if job.storing else (in_pages, in_entry)


# The order by token


@compiled
def _copy_by_token(job: LayerJob) -> None:
    """Copy each token for several heads before the next token. The pages' rows must be contiguous."""
    for side in range(len(job.views)):
        position = job.start
        while position < job.stop:
            tokens = _slice_at(job, position)
            _copy_all_heads(job, tokens, side)
            position += tokens.num_tokens


@compiled
def _copy_all_heads(job: LayerJob, tokens: BlockSlice, side: int) -> None:
    """Copy one slice of K or V, for all heads."""
    parts = job.parts
    view = job.views[side]
    part_offset = _offset_in_part(job, tokens, side)
    page_address = _address_in_pages(job, tokens, side)
    row_stride = view[TOKEN_STRIDE]
    head_stride = view[HEAD_STRIDE]
    row_bytes = view[DIM] * job.itemsize
    num_rows = tokens.num_tokens
    if row_stride == row_bytes and not num_rows % 2:
        # A head's rows are adjacent. Taking two as one is then the fastest.
        row_bytes *= 2
        row_stride *= 2
        num_rows //= 2
    is_aligned_load = not job.storing and _has_aligned_rows(view, job.itemsize)
    # The CPU's own prefetcher foresees the reads of an entry, but not the jump to the next block.
    prefetch_offset = (tokens.next_block - tokens.block) * view[BLOCK_STRIDE] if job.storing else 0

    for first_head in range(0, len(parts), INTERLEAVED_HEADS):
        end_head = min(first_head + INTERLEAVED_HEADS, len(parts))
        for row in range(num_rows):
            in_part = part_offset + row * row_bytes
            in_pages = page_address + row * row_stride
            if is_aligned_load:
                for head in range(first_head, end_head):
                    _stream_lines(in_pages + head * head_stride, parts[head] + in_part, row_bytes)
                continue
            for head in range(first_head, end_head):
                if parts[head]:
                    target, source = _target_and_source(job, parts[head] + in_part, in_pages + head * head_stride)
                    _stream_bytes(target, source, row_bytes, prefetch_offset)


# The order by head


@compiled
def _copy_by_head(job: LayerJob) -> None:
    """Copy one head's slice at a time, for any strides.

    It reads the source in order: a store takes all heads of a block, and a load takes all blocks of a head.
    """
    num_heads = len(job.parts)
    heads_per_pass = num_heads if job.storing else 1
    is_packed = _is_packed(job)
    for first_head in range(0, num_heads, heads_per_pass):
        position = job.start
        while position < job.stop:
            tokens = _slice_at(job, position)
            position += tokens.num_tokens
            for head in range(first_head, first_head + heads_per_pass):
                if not job.parts[head]:
                    continue
                if is_packed:
                    _copy_packed_head(job, tokens, head)
                    continue
                for side in range(len(job.views)):
                    _copy_head(job, tokens, head, side)


@inlined
def _offset_to_next_source(job: LayerJob, tokens: BlockSlice, head: int, side: int) -> int:
    """Return the bytes from this head's source to the source that `_copy_by_head` reads next."""
    view = job.views[side]
    if not job.storing:
        return int(tokens.num_tokens * view[DIM] * job.itemsize)
    if head + 1 < len(job.parts):
        return int(view[HEAD_STRIDE])
    return int((tokens.next_block - tokens.block) * view[BLOCK_STRIDE] - head * view[HEAD_STRIDE])


@inlined
def _copy_packed_head(job: LayerJob, tokens: BlockSlice, head: int) -> None:
    """Copy one slice of one head with K and V together, so that the page is read or written in its own order."""
    page_address = _address_in_pages(job, tokens, 0) + head * job.views[0, HEAD_STRIDE]
    keys = job.parts[head] + _offset_in_part(job, tokens, 0)
    values = job.parts[head] + _offset_in_part(job, tokens, 1)
    key_bytes = job.views[0, DIM] * job.itemsize
    value_bytes = job.views[1, DIM] * job.itemsize
    token_stride = job.views[0, TOKEN_STRIDE]
    prefetch_offset = _offset_to_next_source(job, tokens, head, 0)
    for token in range(tokens.num_tokens):
        in_pages = page_address + token * token_stride
        if job.storing:
            _stream_bytes(keys + token * key_bytes, in_pages, key_bytes, prefetch_offset)
            _stream_bytes(values + token * value_bytes, in_pages + key_bytes, value_bytes, prefetch_offset)
        else:
            _stream_lines(in_pages, keys + token * key_bytes, key_bytes)
            _stream_lines(in_pages + key_bytes, values + token * value_bytes, value_bytes)


@inlined
def _copy_head(job: LayerJob, tokens: BlockSlice, head: int, side: int) -> None:
    """Copy one slice of K or V for one head: by rows, by a transpose, or else element by element."""
    view = job.views[side]
    entry_address = job.parts[head] + _offset_in_part(job, tokens, side)
    page_address = _address_in_pages(job, tokens, side) + head * view[HEAD_STRIDE]
    prefetch_offset = _offset_to_next_source(job, tokens, head, side)
    itemsize = job.itemsize
    num_tokens = tokens.num_tokens
    token_stride = view[TOKEN_STRIDE]
    dim_stride = view[DIM_STRIDE]
    dim = view[DIM]
    row_bytes = dim * itemsize

    if _has_contiguous_rows(view, itemsize):
        # Rows that are adjacent in the pages make a single run.
        num_runs, run_bytes = (1, num_tokens * row_bytes) if token_stride == row_bytes else (num_tokens, row_bytes)
        for run in range(num_runs):
            target, source = _target_and_source(job, entry_address + run * row_bytes, page_address + run * token_stride)
            _stream_bytes(target, source, run_bytes, prefetch_offset)
    elif token_stride == itemsize and itemsize <= MAX_TILE_ITEMSIZE:
        # The page is [dim, token], and the entry is [token, dim].
        entry_matrix = StridedMatrix(entry_address, row_bytes)
        page_matrix = StridedMatrix(page_address, dim_stride)
        target_matrix, source_matrix = _target_and_source(job, entry_matrix, page_matrix)
        target_rows, source_rows = _target_and_source(job, num_tokens, dim)
        _transpose(target_matrix, source_matrix, source_rows, target_rows, itemsize, prefetch_offset, job.scratch)
    else:
        for token in range(num_tokens):
            for element in range(dim):
                in_pages = page_address + token * token_stride + element * dim_stride
                in_entry = entry_address + token * row_bytes + element * itemsize
                target, source = _target_and_source(job, in_entry, in_pages)
                memcpy(target, source, itemsize)


# Moving bytes


@compiled
def _stream_bytes(target: int, source: int, num_bytes: int, prefetch_offset: int) -> None:
    """Copy bytes of any alignment, and stream the whole cache lines among them.

    Unless `prefetch_offset` is 0, it also prefetches the bytes that lie so far after the source.
    """
    lines_start = min(-target & (LINE_BYTES - 1), num_bytes)
    lines_end = num_bytes - ((num_bytes - lines_start) & (LINE_BYTES - 1))
    if lines_start:
        memcpy(target, source, lines_start)
    for offset in range(lines_start, lines_end, LINE_BYTES):
        if prefetch_offset:
            prefetch_line(source + offset + prefetch_offset)
        stream_line(target + offset, source + offset)
    if lines_end < num_bytes:
        memcpy(target + lines_end, source + lines_end, num_bytes - lines_end)


@inlined
def _stream_lines(target: int, source: int, num_bytes: int) -> None:
    """Stream whole, aligned cache lines. With no branches, it is a tenth faster than `_stream_bytes` on short rows."""
    for line in range(num_bytes // LINE_BYTES):
        stream_line(target + line * LINE_BYTES, source + line * LINE_BYTES)


@compiled
def _transpose(
    target: StridedMatrix,
    source: StridedMatrix,
    rows: int,
    columns: int,
    itemsize: int,
    prefetch_offset: int,
    scratch: int,
) -> None:
    """Stream the transpose of a source of `rows` x `columns` elements.

    It also prefetches as many bytes as it copies, from `prefetch_offset` bytes after the source.
    """
    target_row_bytes = rows * itemsize
    is_contiguous = target.row_stride == target_row_bytes
    has_whole_lines = not (target_row_bytes | target.row_stride) % LINE_BYTES
    has_half_lines = is_contiguous and target_row_bytes == LINE_BYTES // 2

    if not (has_whole_lines or has_half_lines) or target.address % LINE_BYTES or columns * itemsize % TILE_BYTES:
        # Tiles would not fill the target's cache lines. So transpose into the scratch memory, and stream from there.
        _transpose_in_cache(StridedMatrix(scratch, target_row_bytes), source, rows, columns, itemsize)
        scratch_to_next_source = source.address + prefetch_offset - scratch
        num_runs, run_bytes = (1, columns * target_row_bytes) if is_contiguous else (columns, target_row_bytes)
        for run in range(num_runs):
            run_target = target.address + run * target.row_stride
            _stream_bytes(run_target, scratch + run * target_row_bytes, run_bytes, scratch_to_next_source)
        return

    tile_length = TILE_BYTES // itemsize
    rows_per_step = (4 if has_whole_lines else 2) * tile_length
    next_prefetch = source.address + prefetch_offset
    for column in range(0, columns, tile_length):
        for row in range(0, rows, rows_per_step):
            for _ in range(rows_per_step * TILE_BYTES // LINE_BYTES):
                prefetch_line(next_prefetch)
                next_prefetch += LINE_BYTES
            in_target = target.address + column * target.row_stride + row * itemsize
            in_source = source.address + row * source.row_stride + column * itemsize
            if has_whole_lines:
                stream_four_tiles(in_target, target.row_stride, in_source, source.row_stride, itemsize)
            else:
                stream_two_tiles(in_target, target.row_stride, in_source, source.row_stride, itemsize)


@compiled
def _transpose_in_cache(target: StridedMatrix, source: StridedMatrix, rows: int, columns: int, itemsize: int) -> None:
    """Transpose with ordinary stores, for any size and alignment."""
    tile_length = TILE_BYTES // itemsize
    tiled_rows = rows - rows % tile_length
    tiled_columns = columns - columns % tile_length
    for row in range(0, tiled_rows, tile_length):
        for column in range(0, tiled_columns, tile_length):
            in_target = target.address + column * target.row_stride + row * itemsize
            in_source = source.address + row * source.row_stride + column * itemsize
            transpose_tile(in_target, target.row_stride, in_source, source.row_stride, itemsize)

    # The elements that no whole tile covers.
    for row in range(rows):
        for column in range(tiled_columns if row < tiled_rows else 0, columns):
            in_target = target.address + column * target.row_stride + row * itemsize
            in_source = source.address + row * source.row_stride + column * itemsize
            memcpy(in_target, in_source, itemsize)
