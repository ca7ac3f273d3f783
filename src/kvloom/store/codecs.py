"""Shrinks payloads for the lower tiers, by zstd or by quantisation. docs/reference/formats.md gives the bytes.

Invariant: only an entry whose own header names a lossy codec is encoded with loss, and a client names one only under
keys that name it too.
"""

import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from kvloom.core.keys import LOSSLESS_CODEC, LOSSY_CODECS
from kvloom.core.record import BadRecord, Header
from kvloom.store.breaker import heartbeat

BATCH_BYTES = 256 << 10  # of parts at once, so that the temporaries stay in the CPU's cache
GROUP_SIZE = 64  # values that share an offset and a step
INT8_KEY_GROUP_SIZE = 256  # with 64 here too, the offsets and steps would keep the ratio under 1.9
MAX_MAGNITUDE = 30_000  # of a value to quantise, as offsets and steps are float16
_DTYPE_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4}
_MAX_CODE_VALUE = {"int8": 255, "int4": 15, "fp8": 448.0}
_TOKEN_AXIS = 1
_DIM_AXIS = 2

Array = NDArray[Any]


class _CannotQuantise(Exception):
    """The payload is not floats of even dims, or its values are not finite or too large."""


@dataclass(frozen=True, slots=True)
class _PartLayout:
    """How one part's bytes are floats: K as [token, dim], and then any V in the same way."""

    dtype: str
    tokens: int
    dims: tuple[int, ...]  # of K, and of V if there is one

    @classmethod
    def from_header(cls, header: Header) -> Self | None:
        """Parse the header's `form`. Return None for bytes that are not known to be floats."""
        dtype, *sizes = header.form.split(":")
        if dtype not in _DTYPE_BYTES or len(sizes) not in (1, 2) or not all(size.isdecimal() for size in sizes):
            return None
        dims = tuple(map(int, sizes))
        if not all(dims) or header.tokens * sum(dims) * _DTYPE_BYTES[dtype] != header.part_bytes:
            return None
        return cls(dtype, header.tokens, dims)

    def groups(self, parts: Array, codec: str) -> Iterator[tuple[Array, int]]:
        """Yield views of floats [part, token, dim], each with the axis along which its values share a scale."""
        num_key_values = self.tokens * self.dims[0]
        keys = parts[:, :num_key_values].reshape(len(parts), self.tokens, -1)
        key_group_size = INT8_KEY_GROUP_SIZE if codec == "int8" else GROUP_SIZE
        for start in range(0, self.tokens, key_group_size):
            yield keys[:, start : start + key_group_size], _TOKEN_AXIS
        if len(self.dims) == 2:
            values = parts[:, num_key_values:].reshape(len(parts), self.tokens, -1)
            for start in range(0, self.dims[1], GROUP_SIZE):
                yield values[:, :, start : start + GROUP_SIZE], _DIM_AXIS


def encode(header: Header, payload: Sequence[memoryview], default_codec: str) -> tuple[Header, Sequence[memoryview]]:
    """Return the record's header and payload. What a codec cannot take, or would not shrink, is kept without loss."""
    codec = header.codec or default_codec
    data = None
    if codec in LOSSY_CODECS:
        try:
            data = _quantise(header, payload, codec)
        except _CannotQuantise:
            codec = LOSSLESS_CODEC
    if codec == LOSSLESS_CODEC:
        data = _compress(header, payload)
    if data is None or len(data) >= header.kv_bytes:
        return header.without_codec, payload
    return msgspec.structs.replace(header, codec=codec, encoded_bytes=len(data)), [memoryview(data)]


def decode(header: Header, data: memoryview, into: Sequence[memoryview]) -> None:
    """Fill `into` from an encoded payload. Raise BadRecord if it cannot be decoded."""
    try:
        if header.codec == LOSSLESS_CODEC:
            _decompress(header, data, into)
        else:
            _dequantise(header, data, into)
    except ValueError as error:
        raise BadRecord(f"it cannot be decoded ({error})") from None


def _part_batches(views: Sequence[memoryview], part_bytes: int) -> Iterator[Array]:
    """Yield the views' bytes as [part, byte], a few parts at a time. Each view has whole parts."""
    parts_per_batch = max(BATCH_BYTES // part_bytes, 1)
    for view in views:
        parts = np.frombuffer(view, np.uint8).reshape(-1, part_bytes)
        for start in range(0, len(parts), parts_per_batch):
            yield parts[start : start + parts_per_batch]
            heartbeat()


# Lossless: each number is rotated left by one bit, so that its exponent has a byte to itself. Then the numbers' first
# bytes, their second bytes and so on are compressed as separate planes.


def _number_bytes(header: Header) -> int:
    """Return the width of the payload's numbers. Unknown bytes are taken for 16-bit ones, if their count is even."""
    if layout := _PartLayout.from_header(header):
        return _DTYPE_BYTES[layout.dtype]
    return 1 if header.part_bytes % 2 else 2


def _compress(header: Header, payload: Sequence[memoryview]) -> bytes:
    import zstandard

    stream = zstandard.ZstdCompressor(level=1).compressobj()
    width = _number_bytes(header)
    output = []
    for batch in _part_batches(payload, header.part_bytes):
        for part in batch:
            numbers = part.view(f"<u{width}")
            rotated = (numbers << 1) | (numbers >> (8 * width - 1))
            for plane in rotated.view(np.uint8).reshape(-1, width).T:
                output.append(stream.compress(plane.tobytes()))
                # Each plane gets a block of its own, as zstd has one code table in a block.
                output.append(stream.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK))
    output.append(stream.flush())
    return b"".join(output)


def _decompress(header: Header, data: memoryview, into: Sequence[memoryview]) -> None:
    import zstandard

    stream = zstandard.ZstdDecompressor().stream_reader(io.BytesIO(data))
    width = _number_bytes(header)
    for batch in _part_batches(into, header.part_bytes):
        try:
            plane_bytes = stream.read(batch.size)
        except zstandard.ZstdError as error:
            raise ValueError(error) from None
        planes = np.frombuffer(plane_bytes, np.uint8).reshape(len(batch), width, header.part_bytes // width)
        for byte in range(width):
            batch[:, byte::width] = planes[:, byte]
        numbers = batch.view(f"<u{width}")
        numbers[:] = (numbers >> 1) | (numbers << (8 * width - 1))


# Lossy: a value is its group's offset, plus its code's value times its group's step. A part's row has the offsets, the
# steps and the codes of one group after another.


def _make_fp8_tables() -> tuple[Array, Array]:
    """Return two tables for E4M3: each code's value, and the code that is nearest to each bfloat16."""
    exponents, mantissas = np.divmod(np.arange(127), 8)
    normal = (8 + mantissas) * 2.0 ** (exponents - 10)
    subnormal = mantissas * 2.0**-9
    magnitudes = np.where(exponents, normal, subnormal).astype(np.float32)
    positive_bfloat16s = (np.arange(1 << 15, dtype=np.uint32) << 16).view(np.float32)
    midpoints = (magnitudes[1:] + magnitudes[:-1]) / 2
    nearest_codes = np.searchsorted(midpoints, positive_bfloat16s).astype(np.uint8)
    values = np.concatenate([magnitudes, [0], -magnitudes, [0]]).astype(np.float32)
    return values, np.concatenate([nearest_codes, nearest_codes | 128])


_FP8_VALUES, _FP8_CODES = _make_fp8_tables()


def _round_to_bfloat16_bits(floats: Array) -> Array:
    return (floats.view(np.uint32) + 0x8000) >> 16


def _quantise(header: Header, payload: Sequence[memoryview], codec: str) -> bytes:
    layout = _PartLayout.from_header(header)
    if layout is None or any(dim % 2 for dim in layout.dims):
        raise _CannotQuantise
    return b"".join(_quantise_batch(batch, layout, codec) for batch in _part_batches(payload, header.part_bytes))


def _quantise_batch(batch: Array, layout: _PartLayout, codec: str) -> bytes:
    if layout.dtype == "bfloat16":
        floats = (batch.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    else:
        floats = batch.view(layout.dtype).astype(np.float32, copy=False)
    max_code_value = _MAX_CODE_VALUE[codec]
    columns: list[Array] = []
    for group, axis in layout.groups(floats, codec):
        lowest = group.min(axis, keepdims=True)
        highest = group.max(axis, keepdims=True)
        if not max(-lowest.min(), highest.max()) < MAX_MAGNITUDE:  # a NaN fails this too
            raise _CannotQuantise
        offsets = ((lowest + highest) / 2 if codec == "fp8" else lowest).astype(np.float16)
        steps = (np.maximum(highest - offsets, offsets - lowest) / max_code_value).astype(np.float16)
        steps = np.nextafter(steps, np.float16(9e3))  # rounded up, so that no step is 0 and no code overflows
        scaled = (group - offsets.astype(np.float32)) / steps.astype(np.float32)
        if codec == "fp8":
            codes = _FP8_CODES.take(_round_to_bfloat16_bits(scaled))
        else:
            codes = np.rint(scaled, out=scaled).clip(0, max_code_value, out=scaled).astype(np.uint8)
        if codec == "int4":
            codes = codes[..., ::2] | (codes[..., 1::2] << 4)
        columns += (column.reshape(len(batch), -1).view(np.uint8) for column in (offsets, steps, codes))
    return bytes(np.concatenate(columns, axis=1).data)


def _dequantise(header: Header, data: memoryview, into: Sequence[memoryview]) -> None:
    layout = _PartLayout.from_header(header)
    if layout is None:
        raise ValueError("its form is unknown")
    source = io.BytesIO(data)
    row_bytes = len(data) // header.num_parts
    for batch in _part_batches(into, header.part_bytes):
        rows = np.frombuffer(source.read(len(batch) * row_bytes), np.uint8).reshape(len(batch), -1)
        _dequantise_batch(rows, batch, layout, header.codec)


def _dequantise_batch(rows: Array, batch: Array, layout: _PartLayout, codec: str) -> None:
    floats = np.empty((len(batch), layout.tokens * sum(layout.dims)), np.float32)
    group_start = 0  # in each row
    for group, axis in layout.groups(floats, codec):
        num_values = group[0].size
        scale_bytes = 2 * num_values // group.shape[axis]  # of the offsets, and again of the steps
        steps_start = group_start + scale_bytes
        codes_start = steps_start + scale_bytes
        group_end = codes_start + (num_values // 2 if codec == "int4" else num_values)
        scale_shape = list(group.shape)
        scale_shape[axis] = 1
        offsets = _read_float16s(rows[:, group_start:steps_start]).reshape(scale_shape)
        steps = _read_float16s(rows[:, steps_start:codes_start]).reshape(scale_shape)
        code_values = rows[:, codes_start:group_end]
        if codec == "int4":
            code_values = np.stack([code_values & 15, code_values >> 4], axis=2)
        elif codec == "fp8":
            code_values = _FP8_VALUES.take(code_values)
        np.multiply(code_values.reshape(group.shape), steps, out=group)
        group += offsets
        group_start = group_end
    if layout.dtype == "bfloat16":
        batch.view(np.uint16)[:] = _round_to_bfloat16_bits(floats)
    else:
        batch.view(layout.dtype)[:] = floats


def _read_float16s(data: Array) -> Array:
    return data.copy().view(np.float16).astype(np.float32)
