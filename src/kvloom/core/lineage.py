"""Digests that identify a prompt's tokens without its model. No hit depends on them, so short digests will do.

A key differs with the model, the codec and blending, so keys alone cannot answer two questions:

- Which entries were computed from this prompt? Every entry carries a `Lineage`, which `clear` goes by.
- Why did this prompt miss? A prompt's first entry carries a `PromptSignature`, which `explain` compares.

Invariant: the plain signature of a salted prompt stays in the daemon's RAM. It is the same for every tenant, so whoever
read it could confirm a guess at the prompt. A record has only the signature that is keyed with the salt.
"""

import functools
import struct
from hashlib import sha256
from typing import NamedTuple, Self

import xxhash

from kvloom.core.keys import TAIL_STEP, encode_for_hash
from kvloom.core.prompt import TOKEN_ID_BYTES, Prompt

DIGEST_BYTES = 8  # of a lineage's digest, which is the first half of a hash state
_STATE_BYTES = 16
_LINEAGE_FORMAT = struct.Struct(f"<I{DIGEST_BYTES}s{DIGEST_BYTES}s{DIGEST_BYTES}s")
LINEAGE_BYTES = _LINEAGE_FORMAT.size
_SIGNATURE_START_TOKENS = 16
_MAX_DTYPE_CHARACTERS = 32


class Lineage(NamedTuple):
    """Which tokens an entry covers and which it follows, whatever model, codec or blend computed it."""

    chunk_size: int
    start_digest: bytes  # the digest of the first few tokens of the prompt
    digest_before: bytes  # the digest of all tokens before the entry, or `start_digest` for a prompt's first
    digest_after: bytes  # the digest of all tokens up to the entry's end

    def pack(self) -> bytes:
        """Return the bytes that a header carries."""
        return _LINEAGE_FORMAT.pack(*self)

    @classmethod
    def unpack(cls, packed: bytes) -> Self | None:
        """Return the lineage in a header's bytes, or None for an entry that was stored without one."""
        if len(packed) != LINEAGE_BYTES:
            return None
        return cls(*_LINEAGE_FORMAT.unpack(packed))


def chunk_size_in(packed: bytes) -> int:
    """Return the chunk size in a packed `Lineage`, or 0 if there is none. It is quicker than `Lineage.unpack`."""
    return _LINEAGE_FORMAT.unpack(packed)[0] if len(packed) == LINEAGE_BYTES else 0


class PromptDigests:
    """A hash chain over one prompt's chunks, which gives each entry's lineage. It covers the adapter, salt and tags."""

    def __init__(self, prompt: Prompt, chunk_size: int) -> None:
        self._tokens = prompt.token_bytes
        self._chunk_size = chunk_size
        self._states = _hash_states(prompt, chunk_size)
        self._start_bytes = TOKEN_ID_BYTES * min(TAIL_STEP, chunk_size)  # the tokens of the shortest entry
        start_state = xxhash.xxh3_128_digest(b"start" + self._states[0] + self._tokens[: self._start_bytes])
        self._start_digest = start_state[:DIGEST_BYTES]

    def lineage(self, chunk: int, tokens: int) -> Lineage:
        """Return the lineage of an entry that covers the first `tokens` tokens of a chunk."""
        offset = TOKEN_ID_BYTES * chunk * self._chunk_size
        state_before = self._states[chunk]
        state_after = xxhash.xxh3_128_digest(state_before + self._tokens[offset : offset + TOKEN_ID_BYTES * tokens])
        digest_before = state_before[:DIGEST_BYTES] if chunk else self._start_digest
        return Lineage(self._chunk_size, self._start_digest, digest_before, state_after[:DIGEST_BYTES])

    def pack(self) -> bytes:
        """Return the digest of what precedes each whole chunk, and of what precedes the rest, joined together.

        The result is empty if the prompt is too short to have an entry.
        """
        if len(self._tokens) < self._start_bytes:
            return b""
        return self._start_digest + b"".join([state[:DIGEST_BYTES] for state in self._states[1:]])


def split_digests(packed: bytes) -> list[bytes]:
    """Return the digests that `PromptDigests.pack` joined."""
    return [packed[offset : offset + DIGEST_BYTES] for offset in range(0, len(packed), DIGEST_BYTES)]


def _hash_states(prompt: Prompt, chunk_size: int) -> list[bytes]:
    """Return the hash chain's state before each whole chunk, and after the last."""
    root = _root_state(chunk_size, prompt.adapter, prompt.salt, tuple(prompt.tags.items()))
    num_chunks = len(prompt) // chunk_size
    memo = prompt.hash_memo
    known_states = memo.get(root) if memo else None
    states = known_states[: num_chunks + 1] if known_states else [root]
    num_hashed = len(states) - 1
    if num_hashed == num_chunks:
        return states

    state = states[-1]
    tokens = prompt.token_bytes
    chunk_bytes = TOKEN_ID_BYTES * chunk_size
    for offset in range(num_hashed * chunk_bytes, num_chunks * chunk_bytes, chunk_bytes):
        state = xxhash.xxh3_128_digest(state + tokens[offset : offset + chunk_bytes])
        states.append(state)
    if memo is not None:
        memo[root] = states
    return states


@functools.lru_cache(256)
def _root_state(chunk_size: int, adapter: str | None, salt: str | None, tags: tuple[object, ...]) -> bytes:
    return sha256(encode_for_hash(("kvloom lineage", chunk_size, adapter, salt, tags))).digest()[:_STATE_BYTES]


class PromptSignature(NamedTuple):
    """How a prompt begins, and what else went into its keys, as separate fields.

    The field in which a missed prompt differs from a stored one gives the miss reason. Records keep `str(signature)`,
    so the order of the fields is fixed.
    """

    first_tokens: str  # the digest of the first few tokens
    first_chunk: str  # the digest of the first chunk's tokens
    second_chunk: str  # the digest of the second chunk's tokens, or "" unless that chunk is whole
    adapter: str  # the digest of the LoRA adapter's id, or ""
    tags: str  # the digest of the tags, or ""
    chunk_size: str
    dtype: str

    @classmethod
    def from_prompt(cls, prompt: Prompt, dtype: str, chunk_size: int) -> Self:
        """Compute a prompt's plain signature, which does not depend on its salt."""
        digest = xxhash.xxh3_64_hexdigest
        tokens = prompt.token_bytes
        chunk_bytes = TOKEN_ID_BYTES * chunk_size
        has_second_chunk = len(tokens) >= 2 * chunk_bytes
        return cls(
            first_tokens=digest(tokens[: TOKEN_ID_BYTES * _SIGNATURE_START_TOKENS]),
            first_chunk=digest(tokens[:chunk_bytes]),
            second_chunk=digest(tokens[chunk_bytes : 2 * chunk_bytes]) if has_second_chunk else "",
            adapter=digest(encode_for_hash(prompt.adapter)) if prompt.adapter else "",
            tags=digest(encode_for_hash(tuple(prompt.tags.items()))) if prompt.tags else "",
            chunk_size=str(chunk_size),
            dtype=dtype[:_MAX_DTYPE_CHARACTERS],
        )

    @classmethod
    def parse(cls, text: str) -> Self | None:
        """Return the signature that `str` turned into `text`, or None if `text` is not one."""
        fields = text.split(":", len(cls._fields) - 1)
        return cls(*fields) if len(fields) == len(cls._fields) else None

    def salted(self, salt: str) -> Self:
        """Return the signature with each digest keyed by `salt`."""

        def add_salt(digest: str) -> str:
            if not digest:
                return ""
            return sha256(encode_for_hash(("kvloom opening", salt, digest))).hexdigest()[:16]

        return self._replace(
            first_tokens=add_salt(self.first_tokens),
            first_chunk=add_salt(self.first_chunk),
            second_chunk=add_salt(self.second_chunk),
            adapter=add_salt(self.adapter),
            tags=add_salt(self.tags),
        )

    def __str__(self) -> str:
        return ":".join(self)
