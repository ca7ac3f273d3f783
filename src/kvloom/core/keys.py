"""Chunk keys: a SHA-256 chain over all that shapes a chunk's KV. docs/reference/formats.md gives the bytes.

Invariant: two chunks share a key only if their model, adapter, salt and tags are equal, and so are all
tokens and media up to the chunk's end.

A prompt as a chain of entries, and the arithmetic of which entries a hit needs.

Entries are numbered chunk by chunk: entry `chunk * len(kinds) + kind`. Positions count tokens.
"""

import dataclasses
import functools
import struct
from collections.abc import Sequence
from dataclasses import dataclass, replace
from hashlib import sha256
from typing import Self

from kvloom.core.model import Model
from kvloom.core.parsing import expect, whole_number
from kvloom.core.prompt import MAX_CHUNK_SIZE, Media, Prompt

SCHEMA = 1  # a change to any byte that is hashed here needs a new number
DEFAULT_CHUNK_SIZE = 256
TAIL_STEP = 16
LOSSLESS, LOSSY = "lossless", ("int8", "fp8", "int4")  # codecs
# hashlib gives up the GIL for more than this. Beside a busy thread, getting it back takes 5 ms for every chunk.
_BYTES_WITH_GIL = 2047
_EMPTY = sha256()  # a copy is made sooner than a new one


def chunk_keys(prompt: Prompt, model: Model, chunk_size: int = DEFAULT_CHUNK_SIZE, tail: bool = False) -> list[bytes]:
    """The key of each whole chunk and, with `tail`, of the rest rounded down to 16 tokens."""
    chunk_size = whole_number("chunk_size", chunk_size, 1, MAX_CHUNK_SIZE)
    root = root_key(expect("prompt", prompt, Prompt), expect("model", model, Model), chunk_size)
    count, rest = divmod(len(prompt), chunk_size)
    keys = prompt.known_keys.get(root, [])[:count] if prompt.known_keys else []
    first = len(keys)
    key = keys[-1] if keys else root
    extras = [_extras(chunk_size, ())] * (count - first)
    overlapping: dict[int, list[Media]] = {}
    for item in prompt.media:
        for chunk in range(max(item.offset // chunk_size, first), min(count, -(-item.end // chunk_size))):
            overlapping.setdefault(chunk, []).append(item)
    for chunk, items in overlapping.items():
        extras[chunk - first] = _extras(chunk_size, tuple(items))
    tokens, step = prompt.packed, 4 * chunk_size
    for n, extra in enumerate(extras, first):
        key = _digest(key + extra + tokens[n * step : n * step + step])
        keys.append(key)
    if extras and prompt.known_keys is not None:
        prompt.known_keys[root] = keys[:]
    if tail and rest >= TAIL_STEP:
        keys.append(link(keys[-1] if keys else root, prompt, count * chunk_size, len(prompt) - rest % TAIL_STEP))
    return keys


def root_key(prompt: Prompt, model: Model, chunk_size: int) -> bytes:
    """The parent of a prompt's first chunk."""
    return _root_key(model, chunk_size, prompt.adapter, prompt.salt, tuple(prompt.tags.items()))


@functools.lru_cache(256)
def approximate_model(model: Model) -> Model:
    """Blended KV, and all that was computed after it, is stored as this model's. So no exact lookup can find it."""
    return dataclasses.replace(model, fingerprint=_derived("kvloom approximate", model.fingerprint))


@functools.lru_cache(256)
def lossy_model(model: Model, codec: str) -> Model:
    """All that a client with a lossy codec stores and loads is this model's. So no other client can find it."""
    return dataclasses.replace(model, fingerprint=_derived("kvloom lossy", codec, model.fingerprint))


def fingerprints_of(fingerprint: str) -> set[str]:
    """Every one under which a model's KV is stored: its own, and the lossy and the approximate ones."""
    exact = {fingerprint, *(_derived("kvloom lossy", codec, fingerprint) for codec in LOSSY)}
    return exact | {_derived("kvloom approximate", one) for one in exact}


def link(parent: bytes, prompt: Prompt, start: int, end: int) -> bytes:
    """The key of tokens `start` to `end`, which follow the chunk `parent`."""
    media = tuple(item for item in prompt.media if item.offset < end and item.end > start)
    return _digest(parent + _extras(end - start, media) + prompt.packed[4 * start : 4 * end])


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


def _digest(data: bytes) -> bytes:
    """Return the SHA-256 of `data`, without giving up the GIL."""
    digest = _EMPTY.copy()
    if len(data) <= _BYTES_WITH_GIL:
        digest.update(data)
    else:
        for start in range(0, len(data), _BYTES_WITH_GIL):
            digest.update(data[start : start + _BYTES_WITH_GIL])
    return digest.digest()


@functools.lru_cache(256)
def _root_key(model: Model, chunk_size: int, adapter: str | None, salt: str | None, tags: tuple[object, ...]) -> bytes:
    geometry = (model.layers, model.kv_heads, model.head_dim, model.value_dim)
    windows = [(kind.window, *kind.layers) for kind in model.kinds if kind.window]
    who = (model.fingerprint, model.dtype_name, geometry, windows, adapter, salt, tags)
    return sha256(encode(("kvloom", SCHEMA, chunk_size, *who))).digest()


@functools.lru_cache(256)
def _extras(count: int, media: tuple[Media, ...]) -> bytes:
    return encode(count) + encode([(_name(item), item.offset, item.length) for item in media])


def _derived(*parts: str) -> str:
    return sha256(encode(parts)).hexdigest()


def _name(item: Media) -> object:
    return [hex(item.id)] if isinstance(item.id, int) else item.id  # a digest may not fit in 8 bytes


@dataclass(frozen=True, slots=True)
class Chain:
    prompt: Prompt
    model: Model
    chunk_size: int
    keys: list[bytes]  # of the entries
    tokens: int  # that the chunks cover; only the last chunk can be short
    window_only: bool  # a sliding layer needs just its window, and not every chunk
    ignored_kinds: frozenset[int] = frozenset()  # whose entries a hit does not need, as other pages hold their layers

    @classmethod
    def of(
        cls,
        prompt: Prompt,
        model: Model,
        chunk_size: int,
        window_only: bool,
        ignored_kinds: frozenset[int] = frozenset(),
    ) -> Self:
        """The prompt's whole chunks."""
        chunks = chunk_keys(prompt, model, chunk_size)
        keys = entry_keys(chunks, model)
        return cls(prompt, model, chunk_size, keys, len(chunks) * chunk_size, window_only, ignored_kinds)

    @property
    def width(self) -> int:
        """Entries in a chunk."""
        return len(self.model.kinds)

    def span(self, entry: int) -> tuple[int, int]:
        start = entry // self.width * self.chunk_size
        return start, min(start + self.chunk_size, self.tokens)

    def parent(self, chunk: int) -> bytes:
        if chunk == 0:
            return root_key(self.prompt, self.model, self.chunk_size)
        return self.keys[(chunk - 1) * self.width]

    def tail_ends(self, chunk: int) -> range:
        """Where a short chunk in the place of `chunk` could end, longest first."""
        start = chunk * self.chunk_size
        longest = min(self.chunk_size - 1, len(self.prompt) - start) // TAIL_STEP * TAIL_STEP
        return range(start + longest, start, -TAIL_STEP)

    def tail_keys(self, chunk: int, end: int) -> list[bytes]:
        return entry_keys([link(self.parent(chunk), self.prompt, chunk * self.chunk_size, end)], self.model)

    def with_tail(self, chunk: int, end: int) -> Self:
        """The chain up to `chunk`, and then a short chunk that ends at `end`."""
        keys = self.keys[: chunk * self.width] + self.tail_keys(chunk, end)
        return replace(self, keys=keys, tokens=end)

    def needed(self, start: int, end: int) -> list[int]:
        """The entries that take an engine which holds `start` tokens to `end`, in order."""
        if end <= start:
            return []
        stop = -(-end // self.chunk_size) * self.width
        kinds = [kind for kind in range(self.width) if kind not in self.ignored_kinds]
        firsts = [self._first_chunk(kind, start, end) * self.width + kind for kind in kinds]
        return sorted(entry for first in firsts for entry in range(first, stop, self.width))

    def reach(self, present: Sequence[object], start: int, limit: int) -> int:
        """The furthest position up to `limit` for which every needed entry is present, or else `start`."""
        best, limit = start, min(limit, self.tokens)
        if all(present):
            return max(start, limit)
        last_gap = [-1] * self.width
        for chunk in range(start // self.chunk_size, -(-limit // self.chunk_size)):
            end, whole = min((chunk + 1) * self.chunk_size, limit), True
            for kind, layers in enumerate(self.model.kinds):
                if not present[chunk * len(last_gap) + kind] and kind not in self.ignored_kinds:
                    if layers.window is None or not self.window_only:
                        return best
                    last_gap[kind] = chunk
                if last_gap[kind] >= 0 and last_gap[kind] >= self._first_chunk(kind, start, end):
                    whole = False
            if whole and end > best:
                best = end
        return best

    def _first_chunk(self, kind: int, start: int, end: int) -> int:
        # One token more than the window's next query reads, for an engine that recomputes the last token.
        window = self.model.kinds[kind].window if self.window_only else None
        return (start if window is None else max(start, end - window)) // self.chunk_size


def entry_keys(chunks: list[bytes], model: Model) -> list[bytes]:
    """The first kind's entry has its chunk's key; each other kind adds its number as one byte."""
    if len(model.kinds) == 1:
        return chunks
    suffixes = [b"", *(bytes([kind]) for kind in range(1, len(model.kinds)))]
    return [key + suffix for key in chunks for suffix in suffixes]
