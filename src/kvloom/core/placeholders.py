"""For callers that carry only token ids: write a media item's identity over its placeholder tokens.

Prefer `Prompt(media=...)`, which keeps the whole identifier even where a chunk holds one token of the item.
"""

import struct
from collections.abc import Sequence
from hashlib import sha256
from typing import Any, Protocol, TypeVar

from kvloom.core.parsing import check_length, whole_number

TokenIds = TypeVar("TokenIds")
MAX_LENGTH = 2**24  # that of the longest prompt


class Position(Protocol):
    @property
    def offset(self) -> int: ...

    @property
    def length(self) -> int: ...


def mm_hash_to_token_values(identifier: object, length: int) -> list[int]:
    """`length` 31-bit values that depend on all of `identifier`. A shorter run is a prefix of a longer one."""
    length = whole_number("length", length, 0, MAX_LENGTH)
    seed = sha256(str(identifier).encode()).digest()
    stream = b"".join(sha256(seed + block.to_bytes(8, "big")).digest() for block in range(-(-length // 8)))
    return [word & 0x7FFF_FFFF for word in struct.unpack_from(f">{length}I", stream)]


def apply_mm_hashes_to_token_ids(
    token_ids: TokenIds, mm_hashes: Sequence[object], mm_positions: Sequence[Position]
) -> TokenIds:
    """Overwrite each item's span of a list, array or tensor in place, and return it."""
    ids: Any = token_ids
    check_length("media hashes", mm_hashes, MAX_LENGTH)
    check_length("media positions", mm_positions, MAX_LENGTH)
    if len(mm_hashes) != len(mm_positions):
        raise ValueError(f"there are {len(mm_hashes)} media hashes for {len(mm_positions)} positions")
    if getattr(ids, "ndim", 1) != 1:
        raise ValueError(f"token_ids must be one sequence of ids, not shape {tuple(ids.shape)}")
    if not hasattr(ids, "__setitem__"):
        raise ValueError(f"token_ids is changed in place, so it cannot be a {type(ids).__name__}")
    check_length("tokens in the prompt", ids, MAX_LENGTH)
    if not all(hasattr(at, "offset") and hasattr(at, "length") for at in mm_positions):
        raise ValueError("each position must have an offset and a length, as kvloom.Media does")
    if hasattr(ids, "dtype") and not str(ids.dtype).endswith(("int32", "int64")):
        raise ValueError(f"token_ids of type {ids.dtype} cannot hold 31-bit values; use int32 or int64")
    spans = [(whole_number("an offset", at.offset), whole_number("a length", at.length)) for at in mm_positions]
    for identifier, (offset, length) in zip(mm_hashes, spans, strict=True):
        if offset < len(ids):
            values = mm_hash_to_token_values(identifier, min(length, len(ids) - offset))
            ids[offset : offset + len(values)] = ids.new_tensor(values) if hasattr(ids, "new_tensor") else values
    return token_ids
