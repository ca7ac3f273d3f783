"""How a prompt opens, and whose it is. A first chunk's entry carries this, so that a miss can be told its cause.

It only ever explains. No hit depends on it, so short digests will do.
"""

from typing import NamedTuple, Self

import xxhash

from kvloom.keys import encode
from kvloom.prompt import Prompt

START_TOKENS = 16


class Opening(NamedTuple):
    start: str  # digests of the first few tokens,
    first: str  # of the first chunk's,
    second: str  # and of the second chunk's, if there is one
    adapter: str
    tags: str
    chunk_size: str
    dtype: str

    @classmethod
    def of(cls, prompt: Prompt, dtype: str, chunk_size: int) -> Self:
        tokens, step, digest = prompt.packed, 4 * chunk_size, xxhash.xxh3_64_hexdigest
        second = digest(tokens[step : 2 * step]) if len(tokens) >= 2 * step else ""
        whose = (digest(encode(one)) if one else "" for one in (prompt.adapter, tuple(prompt.tags.items())))
        start, first = digest(tokens[: 4 * START_TOKENS]), digest(tokens[:step])
        return cls(start, first, second, *whose, str(chunk_size), dtype[:32])  # type: ignore[call-arg]

    @classmethod
    def parse(cls, text: str) -> Self | None:
        parts = text.split(":", len(cls._fields) - 1)
        return cls(*parts) if len(parts) == len(cls._fields) else None

    def __str__(self) -> str:
        return ":".join(self)
