"""Smaller payloads for the lower tiers. docs/reference/formats.md gives the bytes.

Invariant: only an entry whose own header names a lossy codec is encoded with loss, and a client names one only under
keys that name it too.
"""

import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import msgspec
import numpy as np

from kvloom.core.keys import LOSSLESS, LOSSY
from kvloom.core.record import BadRecord, Header
from kvloom.store.breaker import alive

BATCH_BYTES = 256 << 10  # of parts at once, so that the temporaries stay in the CPU's cache
GROUP = 64  # values that share an offset and a step
INT8_KEY_GROUP = 256  # with 64 here too, the offsets and steps would keep it under 1.9 times
_WIDTHS = {"bfloat16": 2, "float16": 2, "float32": 4}
_FP8_MOST = 448.0


def _fp8_tables() -> tuple[Any, Any]:
    """E4M3: each code's value, and the code nearest to each bfloat16."""
    exponents, mantissas = np.divmod(np.arange(127), 8)
    sizes = np.where(exponents, (8 + mantissas) * 2.0 ** (exponents - 10), mantissas * 2.0**-9).astype(np.float32)
    numbers = (np.arange(1 << 15, dtype=np.uint32) << 16).view(np.float32)
    nearest = np.searchsorted((sizes[1:] + sizes[:-1]) / 2, numbers).astype(np.uint8)
    return np.concatenate([sizes, [0], -sizes, [0]]).astype(np.float32), np.concatenate([nearest, nearest | 128])


_FP8_VALUES, _FP8_CODES = _fp8_tables()


class _Unfit(Exception):
    """The values are not finite, or too large for a 16-bit offset."""


@dataclass(frozen=True, slots=True)
class _Form:
    dtype: str
    tokens: int
    dims: tuple[int, ...]  # of K, and of V if there is one

    @classmethod
    def of(cls, header: Header) -> Self | None:
        """None for bytes that are not known to be floats."""
        dtype, *sizes = header.form.split(":")
        if dtype not in _WIDTHS or len(sizes) not in (1, 2) or not all(size.isdecimal() for size in sizes):
            return None
        dims = tuple(map(int, sizes))
        fits = all(dims) and header.tokens * sum(dims) * _WIDTHS[dtype] == header.part_bytes
        return cls(dtype, header.tokens, dims) if fits else None

    def groups(self, parts: Any, codec: str) -> Iterator[tuple[Any, int]]:
        """Views of floats [part, token, dim], each with the axis along which its values share a scale."""
        keys, *values = np.split(parts, [self.tokens * self.dims[0]] * (len(self.dims) - 1), axis=1)
        step = INT8_KEY_GROUP if codec == "int8" else GROUP
        for start in range(0, self.tokens, step):
            yield keys.reshape(len(parts), self.tokens, -1)[:, start : start + step], 1
        for start in range(0, self.dims[-1] if values else 0, GROUP):
            yield values[0].reshape(len(parts), self.tokens, -1)[:, :, start : start + GROUP], 2


def encode(header: Header, payload: Sequence[memoryview], default: str) -> tuple[Header, Sequence[memoryview]]:
    """The record's header and payload. What a codec cannot take, or would not shrink, is kept without loss."""
    codec, form, data = header.codec or default, _Form.of(header), None
    if codec in LOSSY:
        try:
            if not form or any(dim % 2 for dim in form.dims):
                raise _Unfit
            data = b"".join(_quantised(batch, form, codec) for batch in _batches(payload, header.part_bytes))
        except _Unfit:
            codec = LOSSLESS
    if codec == LOSSLESS:
        data = _compressed(header, payload)
    if data is None or len(data) >= header.size:
        return msgspec.structs.replace(header, form="", codec="", stored=0), payload
    return msgspec.structs.replace(header, codec=codec, stored=len(data)), [memoryview(data)]


def decode(header: Header, data: memoryview, into: Sequence[memoryview]) -> None:
    source = io.BytesIO(data)
    try:
        if header.codec == LOSSLESS:
            _decompress(header, source, into)
        elif form := _Form.of(header):
            for batch in _batches(into, header.part_bytes):
                rows = source.read(len(batch) * (len(data) // header.parts))
                _restore(np.frombuffer(rows, np.uint8).reshape(len(batch), -1), batch, form, header.codec)
        else:
            raise ValueError("its form is unknown")
    except ValueError as error:
        raise BadRecord(f"it cannot be decoded ({error})") from None


def _batches(views: Sequence[memoryview], part_bytes: int) -> Iterator[Any]:
    """Bytes, [part, byte]. Each view holds whole parts."""
    step = max(BATCH_BYTES // part_bytes, 1)
    for view in views:
        parts = np.frombuffer(view, np.uint8).reshape(-1, part_bytes)
        for start in range(0, len(parts), step):
            yield parts[start : start + step]
            alive()


def _width(header: Header) -> int:
    return _WIDTHS[form.dtype] if (form := _Form.of(header)) else 2 - header.part_bytes % 2


def _compressed(header: Header, payload: Sequence[memoryview]) -> bytes:
    import zstandard

    stream, width, out = zstandard.ZstdCompressor(level=1).compressobj(), _width(header), list[bytes]()
    for part in (part for batch in _batches(payload, header.part_bytes) for part in batch):
        numbers = part.view(f"<u{width}")
        turned = (numbers << 1) | (numbers >> (8 * width - 1))  # so that the exponent has a byte to itself
        for plane in turned.view(np.uint8).reshape(-1, width).T:
            # A block to a plane, as zstd has one code table in a block.
            out += stream.compress(plane.tobytes()), stream.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK)
    return b"".join([*out, stream.flush()])


def _decompress(header: Header, source: io.BytesIO, into: Sequence[memoryview]) -> None:
    import zstandard

    stream, width = zstandard.ZstdDecompressor().stream_reader(source), _width(header)
    for batch in _batches(into, header.part_bytes):
        try:
            planes = np.frombuffer(stream.read(batch.size), np.uint8).reshape(
                len(batch), width, batch.shape[1] // width
            )
        except zstandard.ZstdError as error:
            raise ValueError(error) from None
        for at in range(width):
            batch[:, at::width] = planes[:, at]
        numbers = batch.view(f"<u{width}")
        numbers[:] = (numbers >> 1) | (numbers << (8 * width - 1))


def _bfloat16_bits(numbers: Any) -> Any:
    return (numbers.view(np.uint32) + 0x8000) >> 16


def _quantised(batch: Any, form: _Form, codec: str) -> bytes:
    if form.dtype == "bfloat16":
        floats = (batch.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    else:
        floats = batch.view(form.dtype).astype(np.float32, copy=False)
    columns, levels = list[Any](), {"int8": 255, "int4": 15, "fp8": _FP8_MOST}[codec]
    for group, axis in form.groups(floats, codec):
        least, most = group.min(axis, keepdims=True), group.max(axis, keepdims=True)
        if not max(-least.min(), most.max()) < 30_000:  # a NaN fails this too
            raise _Unfit
        offsets = ((least + most) / 2 if codec == "fp8" else least).astype(np.float16)
        steps = np.nextafter((np.maximum(most - offsets, offsets - least) / levels).astype(np.float16), np.float16(9e3))
        scaled = (group - offsets.astype(np.float32)) / steps.astype(np.float32)
        if codec == "fp8":
            codes = _FP8_CODES.take(_bfloat16_bits(scaled))
        else:
            codes = np.rint(scaled, out=scaled).clip(0, levels, out=scaled).astype(np.uint8)
        codes = codes[..., ::2] | (codes[..., 1::2] << 4) if codec == "int4" else codes
        columns += (column.reshape(len(batch), -1).view(np.uint8) for column in (offsets, steps, codes))
    return bytes(np.concatenate(columns, axis=1).data)


def _restore(rows: Any, batch: Any, form: _Form, codec: str) -> None:
    floats, at = np.empty((len(batch), form.tokens * sum(form.dims)), np.float32), 0
    for group, axis in form.groups(floats, codec):
        shape, count = [1 if n == axis else size for n, size in enumerate(group.shape)], group[0].size
        scales = 2 * count // group.shape[axis]
        ends = np.cumsum([at, scales, scales, count // 2 if codec == "int4" else count])
        _, offsets, steps, codes, _ = np.split(rows, ends, axis=1)
        offsets, steps = (x.copy().view(np.float16).astype(np.float32).reshape(shape) for x in (offsets, steps))
        if codec == "int4":
            codes = np.stack([codes & 15, codes >> 4], axis=2)
        np.multiply((_FP8_VALUES.take(codes) if codec == "fp8" else codes).reshape(group.shape), steps, out=group)
        group += offsets
        at = ends[-1]
    if form.dtype == "bfloat16":
        batch.view(np.uint16)[:] = _bfloat16_bits(floats)
    else:
        batch.view(form.dtype)[:] = floats
