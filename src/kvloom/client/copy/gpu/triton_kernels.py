"""The GPU's kernels, and their compilation. They check nothing: their callers have checked every address.

Every argument is a 64-bit integer, addresses included, so one compiled kernel serves all models and layouts. This is
the only module that imports Triton.
"""

from collections.abc import Mapping
from typing import NamedTuple

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

NUM_WARPS = 4


@triton.jit  # type: ignore[untyped-decorator]
def move_parts(
    staging: tl.int64,
    spans: tl.int64,
    views: tl.int64,
    blocks: tl.int64,
    first_part: tl.int64,
    num_layers: tl.int64,
    num_heads: tl.int64,
    block_size: tl.int64,
    key_bytes: tl.int64,
    value_bytes: tl.int64,
    itemsize: tl.int64,
    storing: tl.int64,
    ALIGNED: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    """Gather parts from the pages into the staging buffer, or scatter them back. A program moves TOKENS of one part.

    Parts are numbered by entry, head and layer. They lie in that order from the address `staging` on, each as K and
    then V. A row is one token's K or V for one head, and has `key_bytes` or `value_bytes`.

    spans: the address of a table of [entry, 5]
        0: the entry's first position    1: its tokens    2, 3: the start and the stop of the positions to copy
        4: its offset from `staging`
    views: the address of a table of [layer, K or V, 7]
        0: the view's address    1 to 4: its strides in bytes for a block, a token, a head and an element
        5: the elements of a row    6: the index in `blocks` at which its block table starts
    blocks: the address of the block tables
    ALIGNED: every row is contiguous, and starts and ends at a multiple of 16 bytes
    """
    part = first_part.to(tl.int32) + tl.program_id(0)
    entry = part // (num_heads * num_layers).to(tl.int32)
    part_in_entry = part % (num_heads * num_layers).to(tl.int32)
    head = part_in_entry // num_layers.to(tl.int32)
    layer = part_in_entry % num_layers.to(tl.int32)

    # Find this program's tokens in the prompt, and then in the blocks.
    span = spans.to(tl.pointer_type(tl.int64)) + entry * 5
    entry_tokens = tl.load(span + 1)
    token = tl.program_id(1) * TOKENS + tl.arange(0, TOKENS)[:, None]
    position = tl.load(span).to(tl.int32) + token
    is_copied = (position >= tl.load(span + 2)) & (position < tl.load(span + 3))
    key_view = views.to(tl.pointer_type(tl.int64)) + layer * 2 * 7
    block_table = blocks.to(tl.pointer_type(tl.int64)) + tl.load(key_view + 6)
    block = tl.load(block_table + position // block_size.to(tl.int32), mask=is_copied, other=0)
    in_block = position % block_size.to(tl.int32)
    staged_part = staging + tl.load(span + 4) + part_in_entry * entry_tokens * (key_bytes + value_bytes)

    for side in tl.static_range(2):
        view = key_view + side * 7
        row_bytes = value_bytes if side else key_bytes
        paged_row = tl.load(view) + block * tl.load(view + 1) + in_block * tl.load(view + 2) + head * tl.load(view + 3)
        staged_row = staged_part + side * entry_tokens * key_bytes + token * row_bytes
        element_stride = tl.load(view + 4)
        # A row is moved as words: of 4 bytes if it is aligned, and otherwise of 1.
        if ALIGNED:
            # The hints, and a count of words that 4 visibly divides, let the compiler move 16 bytes at once.
            paged_words = tl.multiple_of(paged_row.to(tl.pointer_type(tl.int32)), [16, 16])
            staged_words = tl.multiple_of(staged_row.to(tl.pointer_type(tl.int32)), [16, 16])
            row_words = row_bytes.to(tl.int32) // 16 * 4
        else:
            paged_words = paged_row.to(tl.pointer_type(tl.int8))
            staged_words = staged_row.to(tl.pointer_type(tl.int8))
            row_words = row_bytes.to(tl.int32)

        step = 0  # each step moves 32 words of every row
        while step * 32 < row_words:
            word = step * 32 + tl.arange(0, 32)[None, :]
            mask = is_copied & (word < row_words)
            if ALIGNED:
                in_pages = paged_words + word
            else:
                element_bytes = itemsize.to(tl.int32)
                in_pages = paged_words + word // element_bytes * element_stride + word % element_bytes
            if storing != 0:
                tl.store(staged_words + word, tl.load(in_pages, mask=mask), mask=mask)
            else:
                tl.store(in_pages, tl.load(staged_words + word, mask=mask), mask=mask)
            step += 1


@triton.jit  # type: ignore[untyped-decorator]
def compare_samples(
    addresses: tl.int64, samples: tl.int64, count: tl.int64, flag: tl.int64, BYTES: tl.constexpr
) -> None:
    """Read the byte at each of `count` addresses into `samples`. If one differs from what was there, set `flag`.

    A program compares BYTES of them. The vLLM connector uses it to notice weights that were changed in place.
    """
    index = tl.program_id(0) * BYTES + tl.arange(0, BYTES)
    mask = index < count
    address = tl.load(addresses.to(tl.pointer_type(tl.int64)) + index, mask=mask, other=0)
    current = tl.load(address.to(tl.pointer_type(tl.int8)), mask=mask, other=0)
    sample = samples.to(tl.pointer_type(tl.int8)) + index
    has_changed = current != tl.load(sample, mask=mask, other=0)
    tl.store(sample, current, mask=has_changed)
    # `index * 0` gives the flag's pointer the shape of the mask.
    tl.store(flag.to(tl.pointer_type(tl.int32)) + index * 0, 1, mask=has_changed)


KERNELS = {"move_parts": move_parts, "compare_samples": compare_samples}


class KernelBinary(NamedTuple):
    """A compiled kernel, as the driver loads and launches it."""

    image: bytes
    symbol: str
    threads_per_block: int
    shared_memory_bytes: int


def compile_kernel(
    name: str, constants: Mapping[str, int], backend: str, architecture: int | str, warp_size: int
) -> KernelBinary:
    """Compile one of KERNELS for a type of GPU, which need not be present. Triton keeps the result on disk."""
    function = KERNELS[name]
    signature = {argument: "constexpr" if argument in constants else "i64" for argument in function.arg_names}
    source = ASTSource(function, signature, dict(constants))
    target = GPUTarget(backend, architecture, warp_size)
    compiled = triton.compile(source, target, {"num_warps": NUM_WARPS, "enable_fp_fusion": False})
    metadata = compiled.metadata
    if getattr(metadata, "global_scratch_size", 0) or getattr(metadata, "profile_scratch_size", 0):
        raise RuntimeError(f"Triton {triton.__version__} wants scratch memory for {name}")
    return KernelBinary(
        image=compiled.kernel,
        symbol=metadata.name,
        threads_per_block=NUM_WARPS * warp_size,
        shared_memory_bytes=metadata.shared,
    )
