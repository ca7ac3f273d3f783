"""Chunk keys: a SHA-256 chain over all that shapes a chunk's KV. docs/formats.md gives the bytes.

Invariant: two chunks share a key only if their model, adapter, salt and tags are equal, and so are all
tokens and media up to the chunk's end.
"""

import struct
from hashlib import sha256

import numpy as np
from numpy.typing import NDArray

from kvloom.model import Model
from kvloom.prompt import Media, Prompt
from kvloom.values import whole_number

SCHEMA = 1  # a change to any byte that is hashed here needs a new number
DEFAULT_CHUNK_SIZE = 256
MAX_CHUNK_SIZE = 65_536
TAIL_STEP = 16


def chunk_keys(prompt: Prompt, model: Model, chunk_size: int = DEFAULT_CHUNK_SIZE, tail: bool = False) -> list[bytes]:
    """The key of each whole chunk and, with `tail`, of the rest rounded down to 16 tokens."""
    chunk_size = whole_number("chunk_size", chunk_size, 1, MAX_CHUNK_SIZE)
    key = root = root_key(prompt, model, chunk_size)
    count, rest = divmod(len(prompt), chunk_size)
    extras = [_extras(chunk_size, [])] * count
    overlapping: dict[int, list[Media]] = {}
    for item in prompt.media:
        for chunk in range(item.offset // chunk_size, min(count, -(-item.end // chunk_size))):
            overlapping.setdefault(chunk, []).append(item)
    for chunk, items in overlapping.items():
        extras[chunk] = _extras(chunk_size, items)
    tokens = _pack(prompt.ids[: count * chunk_size].reshape(count, chunk_size))
    keys = [key := sha256(key + extra + packed).digest() for extra, packed in zip(extras, tokens, strict=True)]
    if tail and rest >= TAIL_STEP:
        keys.append(link(keys[-1] if keys else root, prompt, count * chunk_size, len(prompt) - rest % TAIL_STEP))
    return keys


def root_key(prompt: Prompt, model: Model, chunk_size: int) -> bytes:
    """The parent of a prompt's first chunk."""
    geometry = (model.layers, model.kv_heads, model.head_dim, model.value_dim)
    windows = [(kind.window, *kind.layers) for kind in model.kinds if kind.window]
    who = (model.fingerprint, model.dtype_name, geometry, windows, prompt.adapter, prompt.salt)
    return sha256(encode(("kvloom", SCHEMA, chunk_size, *who, list(prompt.tags.items())))).digest()


def link(parent: bytes, prompt: Prompt, start: int, end: int) -> bytes:
    """The key of tokens `start` to `end`, which follow the chunk `parent`."""
    media = [item for item in prompt.media if item.offset < end and item.end > start]
    return sha256(parent + _extras(end - start, media) + _pack(prompt.ids[None, start:end])[0]).digest()


def tenant_digest(salt: str | None) -> str:
    """Names a salt in records without revealing it."""
    return "" if salt is None else sha256(encode(("kvloom tenant", salt))).hexdigest()[:32]


def encode(value: object) -> bytes:
    """A type letter, then a number or a length, then any content: no two values give the same bytes."""
    match value:
        case None:
            return b"n"
        case int():
            return struct.pack("<cQ", b"i", value)
        case str():
            return b"s" + encode(value.encode("utf-8", "surrogatepass"))[1:]
        case bytes():
            return struct.pack("<cQ", b"b", len(value)) + value
        case list() | tuple():
            return struct.pack("<cQ", b"l", len(value)) + b"".join(map(encode, value))
    raise TypeError(f"a key cannot hold a {type(value).__name__}")


def _extras(count: int, media: list[Media]) -> bytes:
    return encode(count) + encode([(item.id, item.offset, item.length) for item in media])


def _pack(ids: NDArray[np.uint32]) -> list[bytes]:
    """For each row: the low 16 bits of every id, then a bitmap for each higher bit, less trailing zero bytes.

    Real ids have 16 to 18 bits, so this halves what SHA-256 reads, which is most of a key's cost.
    """
    if not ids.size:
        return []
    high_bits = range(16, int(ids.max()).bit_length())
    bitmaps = [np.packbits((ids & np.uint32(1 << bit)) != 0, axis=1) for bit in high_bits]
    rows = np.concatenate([ids.astype("<u2").view(np.uint8), *bitmaps], axis=1)
    packed: list[bytes] = rows.view(f"S{rows.shape[1]}").ravel().tolist()  # the "S" type drops trailing zeros
    return packed
