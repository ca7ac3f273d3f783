"""The GPU's kernels. They check nothing: their callers vouch for every address.

Every argument is a 64-bit integer, addresses included, so one compiled kernel serves all models and layouts.
"""

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from kvloom.client.copy.gpu.driver import Binary, KernelSpec, Target

WARPS = 4


@triton.jit  # type: ignore[untyped-decorator]
def move_parts(
    staging: tl.int64,
    spans: tl.int64,
    views: tl.int64,
    blocks: tl.int64,
    first_part: tl.int64,
    layers: tl.int64,
    heads: tl.int64,
    block_size: tl.int64,
    key_bytes: tl.int64,
    value_bytes: tl.int64,
    item_bytes: tl.int64,
    storing: tl.int64,
    ALIGNED: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    """Gather parts from the pages into the staging buffer, or scatter them back. A program moves TOKENS of one part.

    Parts are numbered by entry, head and layer. They lie in that order from `staging` on, each as K and then V.

    spans: [entry, 5], its first position, its tokens, the positions to copy from and to, and its offset in `staging`
    views: [layer, K or V, 7], the address, the strides in bytes of a block, a token, a head and an element, the
        elements of a row, and where in `blocks` its block table starts
    blocks: the block tables
    ALIGNED: every row (one token's K or V of one head) is contiguous, and starts and ends at a multiple of 16 bytes
    """
    part = first_part.to(tl.int32) + tl.program_id(0)
    entry = part // (heads * layers).to(tl.int32)
    in_entry = part % (heads * layers).to(tl.int32)
    head = in_entry // layers.to(tl.int32)
    layer = in_entry % layers.to(tl.int32)

    span = spans.to(tl.pointer_type(tl.int64)) + entry * 5
    length = tl.load(span + 1)
    token = tl.program_id(1) * TOKENS + tl.arange(0, TOKENS)[:, None]
    position = tl.load(span).to(tl.int32) + token
    wanted = (position >= tl.load(span + 2)) & (position < tl.load(span + 3))
    key_view = views.to(tl.pointer_type(tl.int64)) + layer * 2 * 7
    table = blocks.to(tl.pointer_type(tl.int64)) + tl.load(key_view + 6)
    block = tl.load(table + position // block_size.to(tl.int32), mask=wanted, other=0)
    in_block = position % block_size.to(tl.int32)
    staged_part = staging + tl.load(span + 4) + in_entry * length * (key_bytes + value_bytes)

    for side in tl.static_range(2):
        view = key_view + side * 7
        row_bytes = value_bytes if side else key_bytes
        paged_row = tl.load(view) + block * tl.load(view + 1) + in_block * tl.load(view + 2) + head * tl.load(view + 3)
        staged_row = staged_part + side * length * key_bytes + token * row_bytes
        element_stride = tl.load(view + 4)
        if ALIGNED:
            # The hints, and a count of columns that 4 visibly divides, let the compiler move 16 bytes at once.
            paged_words = tl.multiple_of(paged_row.to(tl.pointer_type(tl.int32)), [16, 16])
            staged_words = tl.multiple_of(staged_row.to(tl.pointer_type(tl.int32)), [16, 16])
            columns = row_bytes.to(tl.int32) // 16 * 4
        else:
            paged_words = paged_row.to(tl.pointer_type(tl.int8))
            staged_words = staged_row.to(tl.pointer_type(tl.int8))
            columns = row_bytes.to(tl.int32)
        step = 0
        while step * 32 < columns:
            column = step * 32 + tl.arange(0, 32)[None, :]
            mask = wanted & (column < columns)
            if ALIGNED:
                paged = paged_words + column
            else:
                item = item_bytes.to(tl.int32)
                paged = paged_words + column // item * element_stride + column % item
            if storing != 0:
                tl.store(staged_words + column, tl.load(paged, mask=mask), mask=mask)
            else:
                tl.store(paged, tl.load(staged_words + column, mask=mask), mask=mask)
            step += 1


@triton.jit  # type: ignore[untyped-decorator]
def compare_samples(
    addresses: tl.int64, samples: tl.int64, count: tl.int64, flag: tl.int64, BYTES: tl.constexpr
) -> None:
    """Read the byte at each of `count` addresses into `samples`. If one differs from what was there, set `flag`."""
    number = tl.program_id(0) * BYTES + tl.arange(0, BYTES)
    mask = number < count
    address = tl.load(addresses.to(tl.pointer_type(tl.int64)) + number, mask=mask, other=0)
    now = tl.load(address.to(tl.pointer_type(tl.int8)), mask=mask, other=0)
    sample = samples.to(tl.pointer_type(tl.int8)) + number
    changed = now != tl.load(sample, mask=mask, other=0)
    tl.store(sample, now, mask=changed)
    tl.store(flag.to(tl.pointer_type(tl.int32)) + number * 0, 1, mask=changed)


KERNELS = {"move_parts": move_parts, "compare_samples": compare_samples}


def compile_kernel(spec: KernelSpec, target: Target) -> Binary:
    """Compile a kernel for a GPU, which need not be present. Triton keeps the result on disk."""
    function = KERNELS[spec.name]
    signature = {name: "constexpr" if name in spec.constants else "i64" for name in function.arg_names}
    source = ASTSource(function, signature, dict(spec.constants))
    compiled = triton.compile(source, GPUTarget(*target), {"num_warps": WARPS, "enable_fp_fusion": False})
    metadata = compiled.metadata
    if getattr(metadata, "global_scratch_size", 0) or getattr(metadata, "profile_scratch_size", 0):
        raise RuntimeError(f"Triton {triton.__version__} wants scratch memory for {spec.name}")
    return Binary(compiled.kernel, metadata.name, WARPS * target.warp_size, metadata.shared)
