"""Cache keys: a SHA-256 chain over everything that affects a chunk's KV. docs/reference/formats.md gives the bytes.

    root key = SHA-256(model, chunk size, LoRA adapter, salt, tags)
    chunk key = SHA-256(the previous key, the chunk's length, its media items, its tokens)

A chunk has one entry for each kind of layer: one for most models, and two if sliding-window and full attention are
mixed. A prompt may end with a tail, which is a chunk shorter than the chunk size.

Invariant: two chunks share a key only if their model, adapter, salt and tags are equal, and so are all
tokens and media up to the chunk's end.
"""

import functools
import struct
from collections.abc import Sequence
from dataclasses import dataclass, replace
from hashlib import sha256
from typing import Self

from kvloom.core.model import Model
from kvloom.core.parsing import check_int, check_type
from kvloom.core.prompt import MAX_CHUNK_SIZE, TOKEN_ID_BYTES, Media, Prompt

SCHEMA = 1  # A change to any byte that is hashed here needs a new number.
DEFAULT_CHUNK_SIZE = 256  # tokens
TAIL_STEP = 16  # A tail's length is a multiple of this many tokens.
LOSSLESS_CODEC = "lossless"  # the codec that restores KV bit for bit
LOSSY_CODECS = ("int8", "fp8", "int4")  # the codecs that quantise KV

# hashlib releases the GIL for a longer input. Beside a busy thread, getting it back takes 5 ms for every chunk.
_MAX_BYTES_HASHED_WITH_GIL = 2047
_EMPTY_SHA256 = sha256()  # Copying this is faster than constructing a new one.


def chunk_keys(prompt: Prompt, model: Model, chunk_size: int = DEFAULT_CHUNK_SIZE, tail: bool = False) -> list[bytes]:
    """Return the key of each whole chunk. With `tail`, add a key for the rest, rounded down to 16 tokens."""
    chunk_size = check_int("chunk_size", chunk_size, 1, MAX_CHUNK_SIZE)
    check_type("prompt", prompt, Prompt)
    check_type("model", model, Model)

    root = root_key(prompt, model, chunk_size)
    keys = _whole_chunk_keys(prompt, root, chunk_size)

    tail_start = len(keys) * chunk_size
    tail_length = (len(prompt) - tail_start) // TAIL_STEP * TAIL_STEP
    if tail and tail_length:
        parent = keys[-1] if keys else root
        keys.append(_tail_key(parent, prompt, tail_start, tail_start + tail_length))
    return keys


def shorter_tail_end(num_tokens: int, chunk_size: int, step: int = TAIL_STEP) -> int | None:
    """Return where a prompt's second tail ends: one `step` before its first. Return None if a whole chunk ends there.

    A chat template may rewrite a prompt's last few tokens in the next turn, as a reasoning model's drops its empty
    thinking block. The first tail, or the last whole chunk, then cannot hit.
    """
    end = num_tokens - num_tokens % step - step
    return end if end > 0 and end % chunk_size else None


def root_key(prompt: Prompt, model: Model, chunk_size: int) -> bytes:
    """Return the key that a prompt's first chunk has as its parent. It does not depend on the tokens."""
    return _root_key(model, chunk_size, prompt.adapter, prompt.salt, tuple(prompt.tags.items()))


def entry_keys(chunks: list[bytes], model: Model) -> list[bytes]:
    """Return the keys of all entries of the chunks that have these keys.

    The entry of the first kind of layer has its chunk's key. Each other kind appends its index as one byte.
    """
    if len(model.kinds) == 1:
        return chunks
    suffixes = [b"", *(bytes([kind]) for kind in range(1, len(model.kinds)))]
    return [key + suffix for key in chunks for suffix in suffixes]


@dataclass(frozen=True, slots=True)
class KeyChain:
    """The keys of a prompt's entries, and the arithmetic of which entries a hit needs.

    An `entry` is an index into `keys`, which go chunk by chunk: `chunk * len(model.kinds) + kind`.
    `start`, `end` and `limit` are token positions.
    """

    prompt: Prompt
    model: Model
    chunk_size: int
    keys: list[bytes]  # one for each entry
    num_tokens: int  # how many the chunks cover; only the last chunk can be short
    window_only: bool  # whether a hit needs just the window of a sliding-window layer, and not every chunk
    ignored_kinds: frozenset[int] = frozenset()  # kinds that a hit does not need, as their layers are in other pages

    @classmethod
    def from_prompt(
        cls,
        prompt: Prompt,
        model: Model,
        chunk_size: int,
        window_only: bool,
        ignored_kinds: frozenset[int] = frozenset(),
    ) -> Self:
        """Build the chain of a prompt's whole chunks, without a tail."""
        chunks = chunk_keys(prompt, model, chunk_size)
        return cls(
            prompt=prompt,
            model=model,
            chunk_size=chunk_size,
            keys=entry_keys(chunks, model),
            num_tokens=len(chunks) * chunk_size,
            window_only=window_only,
            ignored_kinds=ignored_kinds,
        )

    @property
    def entries_per_chunk(self) -> int:
        """The number of entries in each chunk."""
        return len(self.model.kinds)

    def token_range(self, entry: int) -> tuple[int, int]:
        """Return the start and the end of the tokens that an entry covers."""
        start = entry // self.entries_per_chunk * self.chunk_size
        return start, min(start + self.chunk_size, self.num_tokens)

    def parent_key(self, chunk: int) -> bytes:
        """Return the key of the chunk before `chunk`, or the root key for the first."""
        if chunk == 0:
            return root_key(self.prompt, self.model, self.chunk_size)
        return self.keys[(chunk - 1) * self.entries_per_chunk]

    def possible_tail_ends(self, chunk: int) -> range:
        """Return every position at which a tail in the place of `chunk` could end, furthest first."""
        start = chunk * self.chunk_size
        max_length = min(self.chunk_size - 1, len(self.prompt) - start)
        return range(start + max_length // TAIL_STEP * TAIL_STEP, start, -TAIL_STEP)

    def tail_keys(self, chunk: int, end: int) -> list[bytes]:
        """Return the entry keys of a tail that takes the place of `chunk` and ends at `end`."""
        key = _tail_key(self.parent_key(chunk), self.prompt, chunk * self.chunk_size, end)
        return entry_keys([key], self.model)

    def with_tail(self, chunk: int, end: int) -> Self:
        """Return a chain of the chunks before `chunk`, followed by a tail that ends at `end`."""
        keys = self.keys[: chunk * self.entries_per_chunk] + self.tail_keys(chunk, end)
        return replace(self, keys=keys, num_tokens=end)

    def entries_needed(self, start: int, end: int) -> list[int]:
        """Return, in order, the entries that an engine with `start` computed tokens must load to reach `end`."""
        if end <= start:
            return []
        num_kinds = self.entries_per_chunk
        num_chunks = -(-end // self.chunk_size)
        entries: list[int] = []
        for kind in range(num_kinds):
            if kind not in self.ignored_kinds:
                first_entry = self._first_needed_chunk(kind, start, end) * num_kinds + kind
                entries.extend(range(first_entry, num_chunks * num_kinds, num_kinds))
        return sorted(entries)

    def longest_hit_end(self, present: Sequence[object], start: int, limit: int) -> int:
        """Return the end of the longest hit from `start`, up to `limit`. It is `start` if there is no hit.

        `present[entry]` is true if that entry is available. A missing entry of full attention ends the hit. A missing
        entry of a sliding window rules out only the ends whose window includes it, so a later end may still be a hit.
        """
        limit = min(limit, self.num_tokens)
        if all(present):
            return max(start, limit)

        num_kinds = self.entries_per_chunk
        hit_end = start
        last_missing_chunks: list[int | None] = [None] * num_kinds  # by kind
        for chunk in range(start // self.chunk_size, -(-limit // self.chunk_size)):
            end = min((chunk + 1) * self.chunk_size, limit)
            can_end_here = True
            for kind, layers in enumerate(self.model.kinds):
                if not present[chunk * num_kinds + kind] and kind not in self.ignored_kinds:
                    if layers.window is None or not self.window_only:
                        return hit_end
                    last_missing_chunks[kind] = chunk
                last_missing = last_missing_chunks[kind]
                if last_missing is not None and last_missing >= self._first_needed_chunk(kind, start, end):
                    can_end_here = False
            if can_end_here and end > hit_end:
                hit_end = end
        return hit_end

    def _first_needed_chunk(self, kind: int, start: int, end: int) -> int:
        """Return the first chunk whose entry of this kind is needed by a hit from `start` to `end`."""
        window = self.model.kinds[kind].window
        if window is None or not self.window_only:
            return start // self.chunk_size
        # This is one token more than the next query's window, for an engine that recomputes the last token.
        return max(start, end - window) // self.chunk_size


@functools.lru_cache(256)
def approximate_model(model: Model) -> Model:
    """Return the model under which blended KV, and all KV computed after it, is stored.

    It has a fingerprint of its own, so a lookup of exact KV cannot find such entries.
    """
    return replace(model, fingerprint=_approximate_fingerprint(model.fingerprint))


@functools.lru_cache(256)
def lossy_model(model: Model, codec: str) -> Model:
    """Return the model under which a client with a lossy codec stores and loads all KV.

    It has a fingerprint of its own, so a client with another codec cannot find such entries.
    """
    return replace(model, fingerprint=_lossy_fingerprint(model.fingerprint, codec))


def fingerprint_variants(fingerprint: str) -> set[str]:
    """Return every fingerprint under which a model's KV may be stored: its own, the lossy and the approximate ones."""
    unblended = {fingerprint, *(_lossy_fingerprint(fingerprint, codec) for codec in LOSSY_CODECS)}
    return unblended | set(map(_approximate_fingerprint, unblended))


def _approximate_fingerprint(fingerprint: str) -> str:
    return sha256(encode_for_hash(("kvloom approximate", fingerprint))).hexdigest()


def _lossy_fingerprint(fingerprint: str, codec: str) -> str:
    return sha256(encode_for_hash(("kvloom lossy", codec, fingerprint))).hexdigest()


def tenant_digest(salt: str | None) -> str:
    """Return the id of a salt's tenant, which records can carry without revealing the salt. No salt gives ""."""
    if salt is None:
        return ""
    return sha256(encode_for_hash(("kvloom tenant", salt))).hexdigest()[:32]


def encode_for_hash(value: object) -> bytes:
    """Serialise a value for hashing, so that no two values give the same bytes.

    The bytes are a letter for the type, then a number or a length, then any content.
    """
    match value:
        case None:
            return b"n"
        case int():
            return struct.pack("<cQ", b"i", value)
        case str():
            utf8 = value.encode("utf-8", "surrogatepass")
            return struct.pack("<cQ", b"s", len(utf8)) + utf8
        case bytes():
            return struct.pack("<cQ", b"b", len(value)) + value
        case list() | tuple():
            return struct.pack("<cQ", b"l", len(value)) + b"".join(map(encode_for_hash, value))
    raise TypeError(f"a key cannot hold a {type(value).__name__}")


@functools.lru_cache(256)
def _root_key(model: Model, chunk_size: int, adapter: str | None, salt: str | None, tags: tuple[object, ...]) -> bytes:
    geometry = (model.layers, model.kv_heads, model.head_dim, model.value_dim)
    windows = [(kind.window, *kind.layers) for kind in model.kinds if kind.window]
    fields = ("kvloom", SCHEMA, chunk_size, model.fingerprint, model.dtype_name, geometry, windows, adapter, salt, tags)
    return sha256(encode_for_hash(fields)).digest()


def _whole_chunk_keys(prompt: Prompt, root: bytes, chunk_size: int) -> list[bytes]:
    """Return the keys of the whole chunks, in a new list. Any that are in the prompt's memo are not hashed again."""
    num_chunks = len(prompt) // chunk_size
    memo = prompt.hash_memo
    keys = memo.get(root, [])[:num_chunks] if memo else []
    new_chunks = range(len(keys), num_chunks)
    if not new_chunks:
        return keys

    key = keys[-1] if keys else root
    tokens = prompt.token_bytes
    chunk_bytes = TOKEN_ID_BYTES * chunk_size
    for chunk, preamble in enumerate(_chunk_preambles(prompt, new_chunks, chunk_size), new_chunks.start):
        offset = chunk * chunk_bytes
        key = _digest(key + preamble + tokens[offset : offset + chunk_bytes])
        keys.append(key)
    if memo is not None:
        memo[root] = keys.copy()
    return keys


def _tail_key(parent: bytes, prompt: Prompt, start: int, end: int) -> bytes:
    """Return the key of the tokens from `start` to `end`, which follow the chunk that has the key `parent`."""
    media = tuple(item for item in prompt.media if item.offset < end and item.end > start)
    tokens = prompt.token_bytes[TOKEN_ID_BYTES * start : TOKEN_ID_BYTES * end]
    return _digest(parent + _preamble(end - start, media) + tokens)


def _chunk_preambles(prompt: Prompt, chunks: range, chunk_size: int) -> list[bytes]:
    """Return the preamble of each of these whole chunks."""
    media_by_chunk: dict[int, list[Media]] = {}
    for item in prompt.media:
        first_chunk = max(item.offset // chunk_size, chunks.start)
        end_chunk = min(-(-item.end // chunk_size), chunks.stop)
        for chunk in range(first_chunk, end_chunk):
            media_by_chunk.setdefault(chunk, []).append(item)

    preambles = [_preamble(chunk_size, ())] * len(chunks)
    for chunk, media in media_by_chunk.items():
        preambles[chunk - chunks.start] = _preamble(chunk_size, tuple(media))
    return preambles


@functools.lru_cache(256)
def _preamble(num_tokens: int, media: tuple[Media, ...]) -> bytes:
    """Return what is hashed before a chunk's tokens: their number, and the media items that overlap them."""
    return encode_for_hash(num_tokens) + encode_for_hash(
        [(_encodable_id(item), item.offset, item.length) for item in media]
    )


def _encodable_id(item: Media) -> object:
    # An integer id may be a digest that does not fit in 8 bytes. The list keeps it distinct from a string id.
    return [hex(item.id)] if isinstance(item.id, int) else item.id


def _digest(data: bytes) -> bytes:
    """Return the SHA-256 of `data`, without releasing the GIL."""
    hasher = _EMPTY_SHA256.copy()
    if len(data) <= _MAX_BYTES_HASHED_WITH_GIL:
        hasher.update(data)
    else:
        for start in range(0, len(data), _MAX_BYTES_HASHED_WITH_GIL):
            hasher.update(data[start : start + _MAX_BYTES_HASHED_WITH_GIL])
    return hasher.digest()
