"""An entry's lineage: which tokens it holds and which it follows, whatever model, codec or blend computed it.

A key differs with each of those, so a prompt's keys cannot find all that holds the prompt. `clear` goes by lineage.
No hit depends on it, so short digests will do. Each is half of a chain's state, which starts from the salt.

How a prompt opens, and whose it is. A first chunk's entry carries this, so that a miss can be told its cause.

It only ever explains. No hit depends on it, so short digests will do.

Invariant: a salted prompt's plain digests stay in the daemon's RAM. They are the same for every tenant, so whoever read
them could confirm a guess at the prompt. A record has the digests that are keyed with the salt.
"""

import functools
import struct
from hashlib import sha256
from typing import NamedTuple, Self

import xxhash

from kvloom.core.keys import TAIL_STEP, encode
from kvloom.core.prompt import Prompt

DIGEST_BYTES = 8
_PACKED = struct.Struct("<I" + 3 * f"{DIGEST_BYTES}s")


class Lineage(NamedTuple):
    chunk_size: int
    start: bytes  # the digest of the few tokens that the prompt starts with
    follows: bytes  # the digest of the tokens before the entry; for a prompt's first, `start`
    through: bytes  # the digest of the tokens up to the entry's end

    def pack(self) -> bytes:
        return _PACKED.pack(*self)

    @classmethod
    def unpack(cls, packed: bytes) -> Self | None:
        """Return None for an entry that was stored without a lineage."""
        return cls(*_PACKED.unpack(packed)) if len(packed) == _PACKED.size else None


class PromptDigests:
    """The digests of one prompt's tokens, in chunks of one size."""

    def __init__(self, prompt: Prompt, chunk_size: int) -> None:
        self._tokens = prompt.packed
        self._chunk_size = chunk_size
        self._states = _chain(prompt, chunk_size)
        first_tokens = self._tokens[: 4 * min(TAIL_STEP, chunk_size)]
        self._start = xxhash.xxh3_128_digest(b"start" + self._states[0] + first_tokens)[:DIGEST_BYTES]

    def lineage(self, chunk: int, tokens: int) -> Lineage:
        """Return the lineage of an entry that holds the first `tokens` tokens of a chunk."""
        start = 4 * chunk * self._chunk_size
        through = xxhash.xxh3_128_digest(self._states[chunk] + self._tokens[start : start + 4 * tokens])
        follows = self._states[chunk] if chunk else self._start
        return Lineage(self._chunk_size, self._start, follows[:DIGEST_BYTES], through[:DIGEST_BYTES])

    def pack(self) -> bytes:
        """Return what each chunk `follows`, up to the one that is not whole. Empty if the prompt is too short."""
        if len(self._tokens) < 4 * min(TAIL_STEP, self._chunk_size):
            return b""
        return b"".join([state[:DIGEST_BYTES] for state in (self._start, *self._states[1:])])


def split_digests(packed: bytes) -> list[bytes]:
    """Undo `PromptDigests.pack`."""
    return [packed[at : at + DIGEST_BYTES] for at in range(0, len(packed), DIGEST_BYTES)]


def _chain(prompt: Prompt, chunk_size: int) -> list[bytes]:
    """Return the chain's state before each whole chunk, and after the last."""
    root = _root(chunk_size, prompt.adapter, prompt.salt, tuple(prompt.tags.items()))
    count = len(prompt) // chunk_size
    known = prompt.known_keys.get(root) if prompt.known_keys else None
    states = known[: count + 1] if known else [root]
    if len(states) > count:
        return states
    state = states[-1]
    tokens = prompt.packed
    step = 4 * chunk_size
    for start in range((len(states) - 1) * step, count * step, step):
        state = xxhash.xxh3_128_digest(state + tokens[start : start + step])
        states.append(state)
    if prompt.known_keys is not None:
        prompt.known_keys[root] = states
    return states


@functools.lru_cache(256)
def _root(chunk_size: int, adapter: str | None, salt: str | None, tags: tuple[object, ...]) -> bytes:
    return sha256(encode(("kvloom lineage", chunk_size, adapter, salt, tags))).digest()[:16]


START_TOKENS = 16


class PromptSignature(NamedTuple):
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
