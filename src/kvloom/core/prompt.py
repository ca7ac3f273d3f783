"""Prompts: token ids, with the multimodal items, LoRA adapter, salt and tags that also go into their keys.

Invariant: a `Prompt` is valid and never changes, so any thread may use it without a check or a lock.
"""

import array
import itertools
import operator
import reprlib
import struct
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, Self

from kvloom.core.parsing import bounded_list, check_int, check_length, check_str

TOKEN_ID_BYTES = 4  # A packed token id is a little-endian uint32.
MAX_TOKEN_ID = 2**32 - 1
MAX_TOKENS = 2**24
MAX_CHUNK_SIZE = 65_536  # tokens
MAX_MEDIA = 2**18  # items in a prompt
MAX_MEDIA_POSITIONS = 4 * MAX_TOKENS  # Items may overlap, and each is hashed into every chunk that it covers.
MAX_TAGS = 1024

_TOKENS_PER_BATCH = 1 << 18
_NO_TAGS: Mapping[str, str] = MappingProxyType({})


@dataclass(frozen=True, slots=True)
class Media:
    """An image, clip or other multimodal item that fills `length` positions from `offset`.

    `id` must identify its content, as a hash does.
    """

    id: str | bytes | int
    offset: int
    length: int

    def __post_init__(self) -> None:
        if not isinstance(self.id, str | bytes | int) or self.id in ("", b""):
            raise ValueError(
                f"a media id must be a number, or a non-empty string or bytes, not {reprlib.repr(self.id)}"
            )
        object.__setattr__(self, "offset", check_int("a media offset", self.offset, 0, MAX_TOKENS))
        object.__setattr__(self, "length", check_int("a media length", self.length, 1, MAX_TOKENS))

    @property
    def end(self) -> int:
        """The position after the item's last token."""
        return self.offset + self.length


@dataclass(frozen=True, eq=False, init=False, repr=False)
class Prompt:
    """Token ids, and everything else about a request that decides which KV it may reuse.

    A prompt copies its arguments, and raises ValueError for a bad one. A media item may extend past the last token,
    as in a chunked prefill.
    """

    token_bytes: memoryview  # the token ids, each as 4 little-endian bytes
    media: tuple[Media, ...]  # sorted by position
    adapter: str | None  # identifies the LoRA adapter
    salt: str | None  # separates tenants
    tags: Mapping[str, str]  # sorted by name
    # Each hash chain that was computed so far, by its root. Only the prefixes of a `GrowingPrompt` have one.
    hash_memo: dict[bytes, list[bytes]] | None

    def __init__(
        self,
        tokens: Iterable[int],
        media: Iterable[Media] | None = None,
        adapter: str | None = None,
        salt: str | None = None,
        tags: Mapping[str, str] | None = None,
    ) -> None:
        vars(self).update(  # `vars` is the way into a frozen dataclass.
            token_bytes=_pack_tokens(tokens),
            media=_sorted_media(media),
            adapter=None if adapter is None else check_str("adapter", adapter),
            salt=None if salt is None else check_str("salt", salt),
            tags=_sorted_tags(tags),
            hash_memo=None,
        )

    @property
    def tokens(self) -> list[int]:
        """The token ids, as a new list."""
        return list(struct.unpack(f"<{len(self)}I", self.token_bytes))

    def head(self, count: int) -> Self:
        """Return the prompt cut to its first `count` tokens, without copying them."""
        return self._replace(token_bytes=self.token_bytes[: TOKEN_ID_BYTES * count])

    def _replace(self, **fields: object) -> Self:
        """Return a copy with these fields changed. Nothing is validated."""
        copy = object.__new__(type(self))
        vars(copy).update(vars(self), **fields)
        return copy

    def __len__(self) -> int:
        return len(self.token_bytes) // TOKEN_ID_BYTES

    def __reduce__(self) -> tuple[object, ...]:
        # `copy` and `pickle` cannot handle a memoryview.
        return type(self), (self.tokens, self.media, self.adapter, self.salt, dict(self.tags))

    def __repr__(self) -> str:
        # No token or salt may reach a log.
        return f"Prompt({len(self)} tokens, {len(self.media)} media)"


class GrowingPrompt:
    """A running request's prompt, to which tokens are only ever appended.

    Its prefixes share one token buffer and one memo of chunk keys, so each step of a long request costs time in
    proportion to its new tokens. One thread appends, and any thread may use a prefix.
    """

    def __init__(self, start: Prompt) -> None:
        self._template = start._replace(
            token_bytes=memoryview(b""), hash_memo={}
        )  # every field of a prefix but its tokens
        self._buffer = memoryview(b"")
        self._used_bytes = 0
        self.append(start.token_bytes)

    def __len__(self) -> int:
        return self._used_bytes // TOKEN_ID_BYTES

    def append(self, packed: bytes | memoryview) -> None:
        """Append token ids that are packed as a `Prompt` packs them."""
        if not packed:
            return
        end = self._used_bytes + len(packed)
        if end > len(self._buffer):
            larger = memoryview(bytearray(end + end // 4))  # Earlier prefixes keep the old buffer.
            larger[: self._used_bytes] = self._buffer[: self._used_bytes]
            self._buffer = larger
        self._buffer[self._used_bytes : end] = packed
        self._used_bytes = end

    def head(self, count: int) -> Prompt:
        """Return the first `count` tokens as a prompt, without copying them."""
        if not 0 <= count <= len(self):
            raise ValueError(f"cannot take {count} of {len(self)} tokens")
        return self._template._replace(token_bytes=self._buffer[: TOKEN_ID_BYTES * count].toreadonly())


def align_hit_end(prompt: Prompt, position: int, step: int, whole_media: bool) -> int:
    """Round the end of a hit down to a multiple of `step`.

    With `whole_media`, the result is also outside every media item, as some models must compute an item in one piece.
    """
    position -= position % step
    if not whole_media:
        return position
    for item in reversed(prompt.media):
        if item.offset < position < item.end:
            position = item.offset - item.offset % step
    return position


def _pack_tokens(tokens: Iterable[int]) -> memoryview:
    """Validate token ids, and return a read-only copy of them as little-endian bytes."""
    packed = array.array("I")
    for batch in _token_batches(tokens):
        try:
            packed.fromlist(batch)  # This is several times faster than numpy or torch.
        except (TypeError, OverflowError):
            # Find the bad id, for an error that names its position.
            for position, token in enumerate(batch, len(packed)):
                check_int(f"the token id at position {position}", token, 0, MAX_TOKEN_ID)
            raise
        check_length("tokens in the prompt", packed, MAX_TOKENS)
    if sys.byteorder == "big":
        packed.byteswap()
    return memoryview(packed).cast("B").toreadonly()


def _token_batches(tokens: Any) -> Iterator[list[int]]:
    """Yield the token ids of a list, an array, a tensor or any other iterable, as lists.

    A list takes 40 bytes for each token, so those that have to be built are kept short.
    """
    if getattr(tokens, "ndim", 1) != 1:
        raise ValueError(f"tokens must be one sequence of ids, not shape {tuple(tokens.shape)}")
    is_iterable = isinstance(tokens, Iterable)
    if isinstance(tokens, str | bytes) or not is_iterable:
        raise ValueError(f"tokens must be a sequence of token ids, not {type(tokens).__name__}")
    check_length("tokens in the prompt", tokens, MAX_TOKENS)

    if isinstance(tokens, list):
        yield tokens
    elif hasattr(tokens, "tolist"):
        for start in range(0, len(tokens), _TOKENS_PER_BATCH):
            yield tokens[start : start + _TOKENS_PER_BATCH].tolist()
    else:
        remaining = iter(tokens)
        while batch := list(itertools.islice(remaining, _TOKENS_PER_BATCH)):
            yield batch


def _sorted_media(media: Iterable[Media] | None) -> tuple[Media, ...]:
    """Validate the `media` argument, and return its items in the order of their positions."""
    if media is None:
        return ()
    items = bounded_list("media items", media, MAX_MEDIA) if isinstance(media, Iterable) else None
    if items is None or not all(isinstance(item, Media) for item in items):
        raise ValueError("media must be a list of kvloom.Media(id, offset, length)")
    total_length = sum(item.length for item in items)
    if total_length > MAX_MEDIA_POSITIONS:
        raise ValueError(f"the media's lengths add up to {total_length}; the limit is {MAX_MEDIA_POSITIONS}")
    return tuple(sorted(items, key=operator.attrgetter("offset", "length")))


def _sorted_tags(tags: Mapping[str, str] | None) -> Mapping[str, str]:
    """Validate the `tags` argument, and return a read-only copy in the order of their names."""
    if tags is None:
        return _NO_TAGS
    if not isinstance(tags, Mapping):
        raise ValueError(f"tags must map strings to strings, not be a {type(tags).__name__}")
    check_length("tags", tags, MAX_TAGS)
    pairs = [(check_str("a tag's name", name), check_str(f"tag {name!r}", value)) for name, value in tags.items()]
    return MappingProxyType(dict(sorted(pairs)))
