"""Multimodal prompts for callers that carry only token ids: write each item's hash over its placeholder tokens.

Prefer `Prompt(media=...)`, which keeps the whole identifier even where a chunk has just one token of the item.
"""

import struct
from collections.abc import Sequence
from hashlib import sha256
from typing import Any, Protocol, TypeVar

from kvloom.core.parsing import check_int, check_length
from kvloom.core.prompt import MAX_TOKENS

TokenIds = TypeVar("TokenIds")

_VALUES_PER_DIGEST = 8  # 32-bit words in a SHA-256
_INT32_MAX = 0x7FFF_FFFF


class PlaceholderRange(Protocol):
    """Where a multimodal item's tokens are. vLLM's class of this name fits, and so does `kvloom.Media`."""

    @property
    def offset(self) -> int: ...

    @property
    def length(self) -> int: ...


def mm_hash_to_token_values(identifier: object, length: int) -> list[int]:
    """Return `length` 31-bit values that depend on all of `identifier`. A shorter run is a prefix of a longer one."""
    length = check_int("length", length, 0, MAX_TOKENS)
    seed = sha256(str(identifier).encode()).digest()
    num_digests = -(-length // _VALUES_PER_DIGEST)
    stream = b"".join(sha256(seed + counter.to_bytes(8, "big")).digest() for counter in range(num_digests))
    return [word & _INT32_MAX for word in struct.unpack_from(f">{length}I", stream)]


def apply_mm_hashes_to_token_ids(
    token_ids: TokenIds, mm_hashes: Sequence[object], mm_positions: Sequence[PlaceholderRange]
) -> TokenIds:
    """Overwrite each item's placeholders in a list, array or tensor in place, and return it.

    An item is cut off at the end of the tokens. If an argument is bad, nothing is written.
    """
    check_length("media hashes", mm_hashes, MAX_TOKENS)
    check_length("media positions", mm_positions, MAX_TOKENS)
    if len(mm_hashes) != len(mm_positions):
        raise ValueError(f"there are {len(mm_hashes)} media hashes for {len(mm_positions)} positions")
    ids: Any = token_ids
    _check_token_ids(ids)
    spans = [_offset_and_length(position) for position in mm_positions]

    for identifier, (offset, length) in zip(mm_hashes, spans, strict=True):
        if offset >= len(ids):
            continue
        values = mm_hash_to_token_values(identifier, min(length, len(ids) - offset))
        is_tensor = hasattr(ids, "new_tensor")
        ids[offset : offset + len(values)] = ids.new_tensor(values) if is_tensor else values
    return token_ids


def _check_token_ids(ids: Any) -> None:
    """Check that `ids` is one sequence into which 31-bit values can be written."""
    if getattr(ids, "ndim", 1) != 1:
        raise ValueError(f"token_ids must be one sequence of ids, not shape {tuple(ids.shape)}")
    if not hasattr(ids, "__setitem__"):
        raise ValueError(f"token_ids is changed in place, so it cannot be a {type(ids).__name__}")
    check_length("tokens in the prompt", ids, MAX_TOKENS)
    if hasattr(ids, "dtype") and not str(ids.dtype).endswith(("int32", "int64")):
        raise ValueError(f"token_ids of type {ids.dtype} cannot hold 31-bit values; use int32 or int64")


def _offset_and_length(position: PlaceholderRange) -> tuple[int, int]:
    if not (hasattr(position, "offset") and hasattr(position, "length")):
        raise ValueError("each position must have an offset and a length, as kvloom.Media does")
    return check_int("an offset", position.offset), check_int("a length", position.length)
