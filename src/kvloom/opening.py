"""How a prompt opens, and whose it is. A first chunk's entry carries this, so that a miss can be told its cause.

It only ever explains. No hit depends on it, so short digests will do.

Invariant: a salted prompt's plain digests stay in the daemon's RAM. They are the same for every tenant, so whoever read
them could confirm a guess at the prompt. A record has the digests that are keyed with the salt.
"""

from hashlib import sha256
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

    def salted(self, salt: str) -> Self:
        """Return the opening with each digest keyed by `salt`."""

        def keyed(digest: str) -> str:
            return digest and sha256(encode(("kvloom opening", salt, digest))).hexdigest()[:16]

        return self._replace(
            start=keyed(self.start),
            first=keyed(self.first),
            second=keyed(self.second),
            adapter=keyed(self.adapter),
            tags=keyed(self.tags),
        )

    def __str__(self) -> str:
        return ":".join(self)
