"""A prompt as a chain of entries, and the arithmetic of which entries a hit needs.

Entries are numbered chunk by chunk: entry `chunk * len(kinds) + kind`. Positions count tokens.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from kvloom import wire
from kvloom.keys import TAIL_STEP, chunk_keys, link, root_key, tenant_digest
from kvloom.lineage import PromptDigests
from kvloom.model import Model
from kvloom.opening import Opening
from kvloom.prompt import Prompt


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

    @property
    def opening(self) -> Opening:
        return Opening.of(self.prompt, self.model.dtype_name, self.chunk_size)

    @property
    def salted_opening(self) -> str:
        """The opening as a salted prompt's record has it. Empty without a salt."""
        salt = self.prompt.salt
        return "" if salt is None else str(self.opening.salted(salt))

    def served(self, name: str = "") -> wire.Served:
        """A report of a request for it, with no hit yet."""
        return wire.Served(
            id=0,
            name=name[:256],
            tokens=len(self.prompt),
            keys=self.keys,
            width=self.width,
            chunk_size=self.chunk_size,
            model=self.model.fingerprint,
            tenant=tenant_digest(self.prompt.salt),
            adapter=(self.prompt.adapter or "")[:256],
            opening=str(self.opening),
            salted_opening=self.salted_opening,
            digests=PromptDigests(self.prompt, self.chunk_size).pack(),
        )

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
