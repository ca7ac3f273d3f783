"""The Triton kernels of a blend. They check nothing: attention.py has checked every tensor.

The kernels know no blocks. They are given a list of keys, as each key's offset in a layer's K and in its V. A token
attends to a range of that list, from its item of `starts` up to its item of `ends`.

Offsets and strides count vectors of VECTOR elements, which are 16 bytes, so the compiler can see that they are aligned.
No kernel is specialised on an integer argument, so a prompt of another length never makes a request wait for Triton.
"""

import inspect
from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl


def _kernel(function: Callable[..., None]) -> Any:
    """Make a kernel that is compiled once for all values of its integer arguments."""
    parameters = inspect.signature(function).parameters.values()
    integers = [parameter.name for parameter in parameters if parameter.annotation in (tl.int32, tl.int64)]
    return triton.jit(function, do_not_specialize=integers)


@_kernel
def attend(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    key_offsets: tl.tensor,
    value_offsets: tl.tensor,
    starts: tl.tensor,
    ends: tl.tensor,
    outputs: tl.tensor,
    log_sums: tl.tensor,
    scale: float,
    num_tokens: tl.int32,
    group_size: tl.int32,
    query_token_stride: tl.int64,
    query_head_stride: tl.int64,
    key_head_stride: tl.int64,
    value_head_stride: tl.int64,
    first_split: tl.int32,
    keys_per_split: tl.int32,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    VECTOR: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """Compute attention with an online softmax, for one KV head, ROWS rows and one split of the keys in each program.

    A row is one token's query for one of the `group_size` heads that share the KV head. `scale` is for powers of 2.

    outputs: [split, token, head, dim]
    log_sums: [split, token, head], the base-2 logarithm of the softmax's denominator
    """
    kv_head = tl.program_id(1)
    tile = tl.num_programs(0) - 1 - tl.program_id(0)  # the last tokens see the most keys, so they start first
    row = tile * ROWS + tl.arange(0, ROWS)
    is_row = row < num_tokens * group_size
    token = tl.minimum(row // group_size, num_tokens - 1)
    head = kv_head * group_size + row % group_size
    dim = tl.arange(0, PADDED_DIM)[None, :]
    query_offset = (token * query_token_stride + head * query_head_stride) * VECTOR
    query = tl.load(queries + query_offset[:, None] + dim, mask=dim < KEY_DIM, other=0.0)

    start = tl.load(starts + token)
    end = tl.load(ends + token)
    split_start = tl.program_id(2) * keys_per_split
    first_key = tl.maximum(tl.min(start), split_start)
    end_key = tl.minimum(tl.max(end), split_start + keys_per_split)
    # The leading tiles of keys that all rows see need no mask.
    num_common_keys = tl.maximum(tl.minimum(tl.min(end), end_key) - first_key, 0)
    first_masked_key = first_key + tl.where(tl.max(start) <= first_key, num_common_keys // KEYS * KEYS, 0)

    largest = tl.full([ROWS], -1e30, tl.float32)  # finite, so that a row which sees no key gets no NaN
    total = tl.zeros([ROWS], tl.float32)
    output = tl.zeros([ROWS, PADDED_DIM], tl.float32)
    for is_masked in tl.static_range(2):
        loop_start = first_masked_key if is_masked else first_key
        loop_end = end_key if is_masked else first_masked_key
        for tile_start in range(loop_start, loop_end, KEYS):
            index = tile_start + tl.arange(0, KEYS)
            # Past the end, the last key is read again, and then masked.
            read_index = tl.minimum(index, end_key - 1) if is_masked else index
            key_offset = (tl.load(key_offsets + read_index) + kv_head * key_head_stride) * VECTOR
            key = tl.load(keys + key_offset[:, None] + dim, mask=dim < KEY_DIM, other=0.0)
            scores = tl.dot(query, tl.trans(key), input_precision="ieee") * scale
            if is_masked:
                is_seen = (index[None, :] >= start[:, None]) & (index[None, :] < tl.minimum(end, end_key)[:, None])
                scores = tl.where(is_seen, scores, float("-inf"))

            new_largest = tl.maximum(largest, tl.max(scores, 1))
            weights = tl.exp2(scores - new_largest[:, None])
            correction = tl.exp2(largest - new_largest)
            largest = new_largest
            total = total * correction + tl.sum(weights, 1)
            value_offset = (tl.load(value_offsets + read_index) + kv_head * value_head_stride) * VECTOR
            value = tl.load(values + value_offset[:, None] + dim, mask=dim < VALUE_DIM, other=0.0)
            output = tl.dot(weights.to(value.dtype), value, output * correction[:, None], input_precision="ieee")

    total = tl.maximum(total, 1e-30)
    split = (first_split + tl.program_id(2)).to(tl.int64)
    output_row = (split * num_tokens + token) * tl.num_programs(1) * group_size + head
    is_stored = is_row[:, None] & (dim < VALUE_DIM)
    tl.store(outputs + output_row[:, None] * VALUE_DIM + dim, output / total[:, None], mask=is_stored)
    tl.store(log_sums + output_row, largest + tl.log2(total), mask=is_row)


@_kernel
def merge_splits(
    outputs: tl.tensor, log_sums: tl.tensor, num_splits: tl.int32, VALUE_DIM: tl.constexpr, PADDED_DIM: tl.constexpr
) -> None:
    """Merge all splits of `attend` into split 0, for one head of one token in each program."""
    row = tl.program_id(0).to(tl.int64)
    dim = tl.arange(0, PADDED_DIM)
    largest = tl.load(log_sums + row)
    total = tl.full([], 0, tl.float32)
    output = tl.zeros([PADDED_DIM], tl.float32)
    for split in range(num_splits):
        split_row = row + split * tl.num_programs(0)
        log_sum = tl.load(log_sums + split_row)
        split_output = tl.load(outputs + split_row * VALUE_DIM + dim, mask=dim < VALUE_DIM, other=0.0)
        new_largest = tl.maximum(largest, log_sum)
        correction = tl.exp2(largest - new_largest)
        weight = tl.exp2(log_sum - new_largest)
        largest = new_largest
        total = total * correction + weight
        output = output * correction + split_output.to(tl.float32) * weight

    tl.debug_barrier()  # every thread has read split 0 before any overwrites it
    tl.store(outputs + row * VALUE_DIM + dim, output / total, mask=dim < VALUE_DIM)
    tl.store(log_sums + row, largest + tl.log2(total))


@_kernel
def add_squared_weights(
    queries: tl.tensor,
    keys: tl.tensor,
    key_offsets: tl.tensor,
    starts: tl.tensor,
    ends: tl.tensor,
    log_sums: tl.tensor,
    sums: tl.tensor,
    scale: float,
    first_token: tl.int32,
    num_tokens: tl.int32,
    num_keys: tl.int32,
    group_size: tl.int32,
    query_token_stride: tl.int64,
    query_head_stride: tl.int64,
    key_head_stride: tl.int64,
    KEY_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    VECTOR: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """Add to `sums`, which is [KV head, key], the squared attention weights of the tokens from `first_token` on.

    A program has KEYS keys of one KV head. `log_sums` is what `attend` gave for the same tokens.
    """
    kv_head = tl.program_id(1)
    index = tl.program_id(0) * KEYS + tl.arange(0, KEYS)
    dim = tl.arange(0, PADDED_DIM)[None, :]
    key_offset = (tl.load(key_offsets + tl.minimum(index, num_keys - 1)) + kv_head * key_head_stride) * VECTOR
    key = tl.load(keys + key_offset[:, None] + dim, mask=dim < KEY_DIM, other=0.0)

    squares = tl.zeros([KEYS], tl.float32)
    for first_row in range(first_token * group_size, num_tokens * group_size, ROWS):
        row = first_row + tl.arange(0, ROWS)
        token = tl.minimum(row // group_size, num_tokens - 1)
        head = kv_head * group_size + row % group_size
        query_offset = (token * query_token_stride + head * query_head_stride) * VECTOR
        query = tl.load(queries + query_offset[:, None] + dim, mask=dim < KEY_DIM, other=0.0)
        log_sum = tl.load(log_sums + token * tl.num_programs(1) * group_size + head)
        start = tl.load(starts + token)
        end = tl.where(row < num_tokens * group_size, tl.load(ends + token), 0)

        scores = tl.dot(key, tl.trans(query), input_precision="ieee") * scale  # [key, row]
        is_seen = (index[:, None] >= start[None, :]) & (index[:, None] < end[None, :])
        squares += tl.sum(tl.exp2(tl.where(is_seen, 2 * (scores - log_sum[None, :]), float("-inf"))), 1)

    own_sums = sums + kv_head * num_keys + index
    tl.store(own_sums, tl.load(own_sums, mask=index < num_keys) + squares, mask=index < num_keys)


@_kernel
def rotate(
    side: tl.tensor,
    offsets: tl.tensor,
    shifts: tl.tensor,
    partners: tl.tensor,
    turns: tl.tensor,
    num_tokens: tl.int32,
    num_heads: tl.int32,
    head_stride: tl.int64,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    VECTOR: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    """Rotate a layer's K or V in place, as `rope.Rotation.apply` does. A program has all heads of TOKENS tokens.

    shifts: [token], the positions by which each moves
    partners: [dim], the other dimension of each pair
    turns: [dim], in float64, the share of a full turn that a shift of 1 makes
    """
    token = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None]
    dim = tl.arange(0, PADDED_DIM)[None, :]
    is_token = token < num_tokens
    is_element = is_token & (dim < DIM)
    offset = tl.load(offsets + token, mask=is_token, other=0)
    partner = tl.load(partners + dim, mask=dim < DIM, other=0)

    # The whole turns are dropped before the angle is rounded to float32.
    shift = tl.load(shifts + token, mask=is_token, other=0).to(tl.float64)
    turn = shift * tl.load(turns + dim, mask=dim < DIM, other=0)
    angle = (turn - tl.floor(turn + 0.5)).to(tl.float32) * 6.283185307179586
    cos = tl.cos(angle)
    sin = tl.sin(angle)

    for head in range(num_heads):
        vector = side + (offset + head * head_stride) * VECTOR
        own = tl.load(vector + dim, mask=is_element).to(tl.float32)
        other = tl.load(vector + partner, mask=is_element).to(tl.float32)
        rotated = own * cos + other * sin
        tl.debug_barrier()  # every thread has read its partners before any overwrites them
        tl.store(vector + dim, rotated, mask=is_element)
