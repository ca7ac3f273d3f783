"""A prompt: its tokens, and everything else that shapes their KV.

Where a hit may end.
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

from kvloom.core.parsing import bounded_list, check_length, text, whole_number

MAX_TOKEN_ID = 2**32 - 1
MAX_TOKENS = 2**24
MAX_CHUNK_SIZE = 65_536
MAX_MEDIA = 2**18
MAX_MEDIA_POSITIONS = 4 * MAX_TOKENS  # items may overlap, and each is hashed into every chunk that it covers
MAX_TAGS = 1024
_PIECE = 1 << 18
_NO_TAGS: Mapping[str, str] = MappingProxyType({})


@dataclass(frozen=True, slots=True)
class Media:
    """An image, clip or other item that fills `length` positions from `offset`. `id` names its content."""

    id: str | bytes | int
    offset: int
    length: int

    def __post_init__(self) -> None:
        if not isinstance(self.id, str | bytes | int) or self.id in ("", b""):
            raise ValueError(
                f"a media id must be a number, or a non-empty string or bytes, not {reprlib.repr(self.id)}"
            )
        object.__setattr__(self, "offset", whole_number("a media offset", self.offset, 0, MAX_TOKENS))
        object.__setattr__(self, "length", whole_number("a media length", self.length, 1, MAX_TOKENS))

    @property
    def end(self) -> int:
        return self.offset + self.length


@dataclass(frozen=True, eq=False, init=False, repr=False)
class Prompt:
    """Immutable: it copies its arguments. A media item may reach past the last token, as in a partial prefill."""

    packed: memoryview  # each token id as 4 little-endian bytes
    media: tuple[Media, ...]
    adapter: str | None
    salt: str | None
    tags: Mapping[str, str]
    known_keys: dict[bytes, list[bytes]] | None  # chunk keys by their root, shared with a `GrowingPrompt`

    def __init__(
        self,
        tokens: Iterable[int],
        media: Iterable[Media] | None = None,
        adapter: str | None = None,
        salt: str | None = None,
        tags: Mapping[str, str] | None = None,
    ) -> None:
        vars(self).update(
            packed=_pack(tokens),
            media=_sorted_media(media),
            adapter=None if adapter is None else text("adapter", adapter),
            salt=None if salt is None else text("salt", salt),
            tags=_tags(tags),
            known_keys=None,
        )

    @property
    def tokens(self) -> list[int]:
        return list(struct.unpack(f"<{len(self)}I", self.packed))

    def head(self, count: int) -> Self:
        """Its first tokens, and the same in all else."""
        return self._with(packed=self.packed[: 4 * count])

    def _with(self, **fields: object) -> Self:
        other = object.__new__(type(self))
        vars(other).update(vars(self), **fields)
        return other

    def __len__(self) -> int:
        return len(self.packed) // 4

    def __reduce__(self) -> tuple[object, ...]:  # for `copy`, which cannot handle views
        return type(self), (self.tokens, self.media, self.adapter, self.salt, dict(self.tags))

    def __repr__(self) -> str:
        return f"Prompt({len(self)} tokens, {len(self.media)} media)"  # no text or salt in logs


class GrowingPrompt:
    """A prompt to which tokens are only ever appended. Its heads share their tokens and their chunk keys.

    So a long request costs time in proportion to its new tokens. One thread appends, and any may use a head.
    """

    def __init__(self, start: Prompt) -> None:
        self._empty = start._with(packed=memoryview(b""), known_keys={})
        self._buffer = memoryview(b"")
        self._size = 0
        self.append(start.packed)

    def __len__(self) -> int:
        return self._size // 4

    def append(self, packed: bytes | memoryview) -> None:
        """Add tokens that are packed as in `Prompt.packed`."""
        size = self._size + len(packed)
        if size > len(self._buffer):
            larger = memoryview(bytearray(size + size // 4))  # earlier heads keep the old one
            larger[: self._size] = self._buffer[: self._size]
            self._buffer = larger
        if packed:
            self._buffer[self._size : size] = packed
        self._size = size

    def head(self, count: int) -> Prompt:
        """Return its first `count` tokens as a prompt, without copying them."""
        if not 0 <= count <= len(self):
            raise ValueError(f"cannot take {count} of {len(self)} tokens")
        return self._empty._with(packed=self._buffer[: 4 * count].toreadonly())


def _pack(tokens: Any) -> memoryview:
    packed = array.array("I")
    for piece in _pieces(tokens):
        try:
            packed.fromlist(piece)  # several times faster than numpy or torch
        except (TypeError, OverflowError):
            for position, token in enumerate(piece, len(packed)):
                whole_number(f"the token id at position {position}", token, 0, MAX_TOKEN_ID)
            raise
        check_length("tokens in the prompt", packed, MAX_TOKENS)
    if sys.byteorder == "big":
        packed.byteswap()
    return memoryview(packed).cast("B").toreadonly()


def _pieces(tokens: Any) -> Iterator[list[Any]]:
    """Yield the tokens as lists. They are short if they have to be built, as a list takes 40 bytes a token."""
    if getattr(tokens, "ndim", 1) != 1:
        raise ValueError(f"tokens must be one sequence of ids, not shape {tuple(tokens.shape)}")
    if isinstance(tokens, str | bytes) or not isinstance(tokens, Iterable):
        raise ValueError(f"tokens must be a sequence of token ids, not {type(tokens).__name__}")
    check_length("tokens in the prompt", tokens, MAX_TOKENS)
    if isinstance(tokens, list):
        yield tokens
    elif hasattr(tokens, "tolist"):
        ids: Any = tokens
        for start in range(0, len(ids), _PIECE):
            yield ids[start : start + _PIECE].tolist()
    else:
        rest = iter(tokens)
        while piece := list(itertools.islice(rest, _PIECE)):
            yield piece


def _sorted_media(media: Iterable[Media] | None) -> tuple[Media, ...]:
    if media is None:
        return ()
    items = bounded_list("media items", media, MAX_MEDIA) if isinstance(media, Iterable) else None
    if items is None or not all(isinstance(item, Media) for item in items):
        raise ValueError("media must be a list of kvloom.Media(id, offset, length)")
    if (covered := sum(item.length for item in items)) > MAX_MEDIA_POSITIONS:
        raise ValueError(f"the media's lengths add up to {covered}; the limit is {MAX_MEDIA_POSITIONS}")
    return tuple(sorted(items, key=operator.attrgetter("offset", "length")))


def _tags(tags: Mapping[str, str] | None) -> Mapping[str, str]:
    if tags is None:
        return _NO_TAGS
    if not isinstance(tags, Mapping):
        raise ValueError(f"tags must map strings to strings, not be a {type(tags).__name__}")
    check_length("tags", tags, MAX_TAGS)
    pairs = [(text("a tag's name", name), text(f"tag {name!r}", value)) for name, value in tags.items()]
    return MappingProxyType(dict(sorted(pairs)))


def last_stop(prompt: Prompt, position: int, step: int, whole_media: bool) -> int:
    """The last multiple of `step` up to `position`. Some models must compute each media item in one piece."""
    position -= position % step
    for item in reversed(prompt.media if whole_media else ()):
        if item.offset < position < item.end:
            position = item.offset - item.offset % step
    return position
