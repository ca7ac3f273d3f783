"""The few machine operations that the copy kernels need and numba lacks. Addresses are plain integers.

LLVM lowers each one to what the CPU has, so there is no compiled extension and no code for one instruction set.
"""

import platform
from collections.abc import Callable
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


def _stream_line(builder: Any, target: Any, source: Any) -> None:
    line = ir.VectorType(_I64, LINE // 8)
    store = builder.store(builder.load(_pointer(builder, source, line), align=1), _pointer(builder, target, line), LINE)
    store.set_metadata("nontemporal", builder.module.add_metadata([_I32(1)]))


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


def _transpose_tile(builder: Any, target: Any, target_row: Any, source: Any, source_row: Any, item: Any) -> None:
    def row_at(base: Any, step: Any, n: int, row: Any) -> Any:
        return _pointer(builder, builder.add(base, builder.mul(step, _I64(n))), row)

    for size in (1, 2, 4, 8):
        with builder.if_then(builder.icmp_signed("==", item, _I64(size))):
            side = TILE_BYTES // size
            row = ir.VectorType(ir.IntType(8 * size), side)
            rows = [builder.load(row_at(source, source_row, n, row), align=1) for n in range(side)]
            half = side // 2
            zips = [[start + n // 2 + n % 2 * side for n in range(side)] for start in (0, half)]
            masks = [ir.Constant(ir.VectorType(_I32, side), lanes) for lanes in zips]
            for _ in range(side.bit_length() - 1):  # zipping the two halves log2(side) times is a transpose
                rows = [builder.shuffle_vector(rows[n], rows[n + half], mask) for n in range(half) for mask in masks]
            for n, value in enumerate(rows):
                builder.store(value, row_at(target, target_row, n, row), align=1)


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
transpose_tile = intrinsic(lambda _, target, target_row, source, source_row, item: _operation(_transpose_tile, 5))
