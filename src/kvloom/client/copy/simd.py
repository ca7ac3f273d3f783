"""The few machine instructions that the kernels in cpu.py need and numba lacks, as numba intrinsics.

Each is written in LLVM's IR, which LLVM lowers to what the CPU has. So there is no compiled extension, and no code for
one instruction set. Addresses are plain integers. The intrinsics are at the end of the file, after the functions that
emit their IR.

To stream is to write with non-temporal stores, which bypass the caches. An ordinary store would first read the cache
line that it overwrites.
"""

import platform
from collections.abc import Callable, Iterable
from functools import partial

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing import Signature
from numba.extending import intrinsic

LINE_BYTES = 64  # of a cache line
TILE_BYTES = 16  # a tile is a square of elements whose rows have this many bytes
TILE_ITEMSIZES = (1, 2, 4, 8)  # the sizes of the elements that a tile can have

_I8 = ir.IntType(8)
_I32 = ir.IntType(32)
_I64 = ir.IntType(64)


def _pointer(builder: ir.IRBuilder, address: ir.Value, pointee: ir.Type = _I8) -> ir.Value:
    return builder.inttoptr(address, pointee.as_pointer())


def _shuffle(builder: ir.IRBuilder, first: ir.Value, second: ir.Value, indices: Iterable[int]) -> ir.Value:
    """Return a vector of the elements at `indices`, which count through `first` and then through `second`."""
    mask = list(indices)
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(_I32, len(mask)), mask))


def _emit_streaming_store(builder: ir.IRBuilder, value: ir.Value, pointer: ir.Value, alignment: int) -> None:
    store = builder.store(value, pointer, alignment)
    store.set_metadata("nontemporal", builder.module.add_metadata([_I32(1)]))


def _emit_stream_line(builder: ir.IRBuilder, target: ir.Value, source: ir.Value) -> None:
    line_type = ir.VectorType(_I64, LINE_BYTES // 8)
    line = builder.load(_pointer(builder, source, line_type), align=1)
    _emit_streaming_store(builder, line, _pointer(builder, target, line_type), LINE_BYTES)


def _emit_prefetch_line(builder: ir.IRBuilder, source: ir.Value) -> None:
    function_type = ir.FunctionType(ir.VoidType(), [_I8.as_pointer(), _I32, _I32, _I32])
    prefetch = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
    for_reading = _I32(0)
    into_outer_caches = _I32(1)
    as_data = _I32(1)
    builder.call(prefetch, [_pointer(builder, source), for_reading, into_outer_caches, as_data])


def _emit_increment(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
    return builder.atomic_rmw("add", _pointer(builder, address, _I64), _I64(1), "monotonic")


def _emit_memcpy(builder: ir.IRBuilder, target: ir.Value, source: ir.Value, num_bytes: ir.Value) -> None:
    cgutils.raw_memcpy(builder, _pointer(builder, target), _pointer(builder, source), num_bytes, 1)


def _emit_fence(builder: ir.IRBuilder) -> None:
    if platform.machine() == "x86_64":  # LLVM's general fence does not promise to cover streaming stores
        function_type = ir.FunctionType(ir.VoidType(), [])
        builder.call(cgutils.get_or_insert_function(builder.module, function_type, "llvm.x86.sse.sfence"), [])
    builder.fence("seq_cst")


def _emit_transpose(
    num_tiles: int,
    builder: ir.IRBuilder,
    target: ir.Value,
    target_stride: ir.Value,
    source: ir.Value,
    source_stride: ir.Value,
    itemsize: ir.Value,
) -> None:
    """Emit the transpose of tiles that lie one below the other, with a branch for each size of element."""

    def row_pointer(first_row: ir.Value, stride: ir.Value, row: int, row_type: ir.Type) -> ir.Value:
        return _pointer(builder, builder.add(first_row, builder.mul(stride, _I64(row))), row_type)

    for size in TILE_ITEMSIZES:
        with builder.if_then(builder.icmp_signed("==", itemsize, _I64(size))):
            tile_length = TILE_BYTES // size
            row_type = ir.VectorType(ir.IntType(8 * size), tile_length)
            source_rows = []
            for row in range(num_tiles * tile_length):
                source_rows.append(builder.load(row_pointer(source, source_stride, row, row_type), align=1))

            for row, vector in enumerate(_transpose_rows(builder, source_rows, tile_length)):
                pointer = row_pointer(target, target_stride, row, vector.type)
                if num_tiles == 1:
                    builder.store(vector, pointer, align=1)
                else:
                    _emit_streaming_store(builder, vector, pointer, num_tiles * TILE_BYTES)


def _transpose_rows(builder: ir.IRBuilder, rows: list[ir.Value], tile_length: int) -> list[ir.Value]:
    """Return the columns of `rows`, which are those of some tiles with `tile_length` elements a side."""
    width = len(rows)

    # Join the tiles side by side. A vector then has the same row of every tile, so the tiles share their shuffles.
    while len(rows) > tile_length:
        joined_rows = []
        for index, row in enumerate(rows):
            is_in_upper_tile = index // tile_length % 2 == 0
            if is_in_upper_tile:
                joined_rows.append(_shuffle(builder, row, rows[index + tile_length], range(2 * row.type.count)))
        rows = joined_rows

    # Interleaving the upper half of the rows with the lower half, log2(tile_length) times, transposes each tile.
    half = tile_length // 2
    low_indices = []
    for tile_start in range(0, width, tile_length):
        for element in range(tile_start, tile_start + half):
            low_indices += [element, width + element]
    high_indices = [index + half for index in low_indices]
    for _ in range(tile_length.bit_length() - 1):
        interleaved_rows = []
        for upper, lower in zip(rows[:half], rows[half:], strict=True):
            interleaved_rows.append(_shuffle(builder, upper, lower, low_indices))
            interleaved_rows.append(_shuffle(builder, upper, lower, high_indices))
        rows = interleaved_rows
    return rows


def _lowering(
    emit: Callable[..., ir.Value | None], num_arguments: int, result: types.Type = types.void
) -> tuple[Signature, Callable[..., ir.Value | None]]:
    """Return what numba wants of an intrinsic whose arguments are 64-bit integers: its signature and its generator."""

    def generate(_context: object, builder: ir.IRBuilder, _signature: Signature, arguments: list[ir.Value]) -> ir.Value:
        return emit(builder, *arguments)

    return result(*[types.int64] * num_arguments), generate


def _transposing_intrinsic(num_tiles: int) -> Callable[[int, int, int, int, int], None]:
    emit = partial(_emit_transpose, num_tiles)
    transpose: Callable[[int, int, int, int, int], None] = intrinsic(
        lambda _, target, target_stride, source, source_stride, itemsize: _lowering(emit, 5)
    )
    return transpose


# Each lambda's parameters, after numba's typing context, are those of its intrinsic.

# Stream one cache line to a `target` that is aligned to LINE_BYTES.
stream_line = intrinsic(lambda _, target, source: _lowering(_emit_stream_line, 2))

# Start to read a cache line. It is only a hint, so any address is safe.
prefetch_line = intrinsic(lambda _, source: _lowering(_emit_prefetch_line, 1))

# Add one to a counter that threads share, and return what it was before.
fetch_and_increment = intrinsic(lambda _, address: _lowering(_emit_increment, 1, result=types.int64))

# Copy bytes with ordinary stores.
memcpy = intrinsic(lambda _, target, source, num_bytes: _lowering(_emit_memcpy, 3))

# Make this thread's streaming stores visible to every other core.
fence = intrinsic(lambda _: _lowering(_emit_fence, 0))

# Write the columns of a source tile as the rows of a target tile.
transpose_tile = _transposing_intrinsic(1)

# The same, streaming, for a source that is two or four tiles high. Each target row must be aligned to its size.
stream_two_tiles = _transposing_intrinsic(2)
stream_four_tiles = _transposing_intrinsic(4)
