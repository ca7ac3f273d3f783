"""The few machine operations that the copy kernels need and numba lacks. Addresses are plain integers.

LLVM lowers each one to what the CPU has, so there is no compiled extension and no code for one instruction set.
"""

import platform
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

LINE = 64
TILE_BYTES = 16  # a tile is a square of elements whose rows have this many bytes

_I8, _I32, _I64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)


def _operation(emit: Callable[..., None], arguments: int) -> tuple[Any, Callable[..., None]]:
    return types.void(*[types.int64] * arguments), lambda _context, builder, _types, args: emit(builder, *args)


def _pointer(builder: Any, address: Any, kind: Any = _I8) -> Any:
    return builder.inttoptr(address, kind.as_pointer())


def _store_past_caches(builder: Any, value: Any, pointer: Any, alignment: int) -> None:
    store = builder.store(value, pointer, alignment)
    store.set_metadata("nontemporal", builder.module.add_metadata([_I32(1)]))


def _stream_line(builder: Any, target: Any, source: Any) -> None:
    line = ir.VectorType(_I64, LINE // 8)
    value = builder.load(_pointer(builder, source, line), align=1)
    _store_past_caches(builder, value, _pointer(builder, target, line), LINE)


def _prefetch_line(builder: Any, source: Any) -> None:
    kind = ir.FunctionType(ir.VoidType(), [_I8.as_pointer(), _I32, _I32, _I32])
    prefetch = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    builder.call(prefetch, [_pointer(builder, source), _I32(0), _I32(1), _I32(1)])  # to read, outer caches, data


def _count_up(_context: Any, builder: Any, _types: Any, arguments: Any) -> Any:
    return builder.atomic_rmw("add", _pointer(builder, arguments[0], _I64), _I64(1), "monotonic")


def _move_bytes(builder: Any, target: Any, source: Any, count: Any) -> None:
    cgutils.raw_memcpy(builder, _pointer(builder, target), _pointer(builder, source), count, 1)


def _fence(builder: Any) -> None:
    if platform.machine() == "x86_64":  # LLVM's general fence does not promise to cover streaming stores
        kind = ir.FunctionType(ir.VoidType(), [])
        builder.call(cgutils.get_or_insert_function(builder.module, kind, "llvm.x86.sse.sfence"), [])
    builder.fence("seq_cst")


def _transpose_tiles(
    tiles: int, builder: Any, target: Any, target_row: Any, source: Any, source_row: Any, item: Any
) -> None:
    """Transpose tiles that lie one below the other. A vector holds the same row of each, so they share the shuffles."""

    def row_at(base: Any, step: Any, n: int, row: Any) -> Any:
        return _pointer(builder, builder.add(base, builder.mul(step, _I64(n))), row)

    def shuffle(first: Any, second: Any, lanes: Sequence[int]) -> Any:
        return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(_I32, len(lanes)), list(lanes)))

    for size in (1, 2, 4, 8):
        with builder.if_then(builder.icmp_signed("==", item, _I64(size))):
            side = TILE_BYTES // size
            width = tiles * side
            tile_row = ir.VectorType(ir.IntType(8 * size), side)
            rows = [builder.load(row_at(source, source_row, n, tile_row), align=1) for n in range(width)]
            while len(rows) > side:
                upper = [n for n in range(len(rows)) if n // side % 2 == 0]
                rows = [shuffle(rows[n], rows[n + side], range(2 * rows[n].type.count)) for n in upper]
            half = side // 2
            low = [tile * side + n // 2 + n % 2 * width for tile in range(tiles) for n in range(side)]
            high = [lane + half for lane in low]
            for _ in range(side.bit_length() - 1):  # zipping the two halves log2(side) times is a transpose
                rows = [shuffle(rows[n], rows[n + half], lanes) for n in range(half) for lanes in (low, high)]
            for n, value in enumerate(rows):
                pointer = row_at(target, target_row, n, value.type)
                if tiles == 1:
                    builder.store(value, pointer, align=1)
                else:
                    _store_past_caches(builder, value, pointer, tiles * TILE_BYTES)


def _transposing(tiles: int) -> Any:
    return intrinsic(
        lambda _, target, target_row, source, source_row, item: _operation(partial(_transpose_tiles, tiles), 5)
    )


# Copy one line to a `target` aligned to LINE, past the caches. An ordinary store would first read that line.
stream_line = intrinsic(lambda _, target, source: _operation(_stream_line, 2))
# Start to read a line. It is only a hint, so any address is safe.
prefetch_line = intrinsic(lambda _, source: _operation(_prefetch_line, 1))
# Add one to a counter that threads share, and return what it was.
count_up = intrinsic(lambda _, address: (types.int64(types.int64), _count_up))
move_bytes = intrinsic(lambda _, target, source, count: _operation(_move_bytes, 3))
# Make this thread's streaming stores visible to every other core.
fence = intrinsic(lambda _: _operation(_fence, 0))
# Write the columns of a source tile as the rows of a target tile. `item` is an element's size.
transpose_tile = _transposing(1)
# The same for a source that is two or four tiles high, past the caches. Target rows are aligned to their size.
stream_two_tiles = _transposing(2)
stream_four_tiles = _transposing(4)
