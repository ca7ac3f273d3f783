"""KV that cannot be lost, for an engine that cannot take back a promise or a forward pass."""

import contextlib
import itertools
from collections.abc import Generator, Sequence

from kvloom.client import matches
from kvloom.client.copy.copier import Copier
from kvloom.client.copy.plan import Transfer
from kvloom.client.lookup import Search
from kvloom.client.pages import Pages
from kvloom.client.transfer import misfits
from kvloom.core.protocol import MatchedSegment


class Held:
    """Its bytes are in RAM under a copy's lease until `release`. They stay mapped even if the daemon dies."""

    def __init__(self, start: int) -> None:
        self.start = self.end = start
        self.tiers: dict[str, int] = {}  # where it was found
        self._leases = contextlib.ExitStack()

    def take(self, search: Search, like: Pages, copier: Copier) -> None:
        lease, self._arena = self._leases.enter_context(search.connection.lease())
        copier.prepare(like.device)  # what can fail must do so before the promise
        with search:
            self._chain, self._copier = (chain := search.chain), copier
            slots = search.read(lease, chain.needed(self.start, search.hit))
        for entry in misfits(slots, chain, like):
            del slots[entry]
        self._slots = slots
        self.end = chain.reach([entry in self._slots for entry in range(len(chain.keys))], self.start, search.span.stop)
        self.tiers = search.tokens_by_tier(self.end) if self.end > self.start else {}

    def copy(self, pages: Pages, blocks: Sequence[int], tokens: range) -> None:
        """`tokens` lie between `start` and `end`. Unlike a load, it raises if it fails."""
        if not self.start <= tokens.start < tokens.stop <= self.end:
            raise ValueError(f"tokens {self.start} to {self.end} are held, not {tokens.start} to {tokens.stop}")
        pages.check_fits(self._chain.model)
        slots = {entry: self._slots[entry] for entry in self._chain.needed(tokens.start, tokens.stop)}
        if misfits(slots, self._chain, pages):
            raise ValueError("the pages differ from those that the hit was held for")
        table = pages.block_table(blocks, tokens.start, tokens.stop, writing=True)
        self._copier.run(Transfer(self._chain, slots, self._arena, pages, table, tokens, storing=False))

    def release(self) -> None:
        self.end = self.start
        self._leases.close()

    def __del__(self) -> None:
        self.release()


class HeldPieces:
    """Matched pieces that are in RAM under a copy's lease until `close`, so that loading them cannot fail."""

    def __init__(self) -> None:
        self.pieces: list[MatchedSegment] = []
        self._leases = contextlib.ExitStack()

    def take(self, search: Search, pieces: Sequence[MatchedSegment], like: Pages, copier: Copier) -> None:
        """As many of the first as can be had."""
        lease, self._arena = self._leases.enter_context(search.connection.lease())
        self._model, self._copier = search.chain.model, copier
        copier.prepare(like.device)
        self._slots = matches.read(search, lease, pieces)
        shapes = [self._model.kv_heads * len(kind.layers) for kind in self._model.kinds]

        def is_there(piece: MatchedSegment) -> bool:
            found = [(slot.parts, slot.part_bytes) for slot in self._slots.get(piece.key, ())]
            within = 0 <= piece.offset <= piece.tokens - (piece.end - piece.start)
            return within and found == [(parts, piece.tokens * like.token_bytes) for parts in shapes]

        self.pieces = list(itertools.takewhile(is_there, pieces))

    def copy_layers(self, pages: Pages, blocks: Sequence[int]) -> Generator[None, None, None]:
        """Each piece to its place in the prompt, as it was stored. It pauses after each layer."""
        table = pages.block_table(blocks, self.pieces[0].start, self.pieces[-1].end, writing=True)
        entries = [
            [(self._slots[p.key][kind], (p.start - p.offset, p.tokens, p.start, p.end)) for p in self.pieces]
            for kind in range(len(self._model.kinds))
        ]
        yield from self._copier.by_layer(Transfer.to_places(self._model, entries, self._arena, pages, table))
        yield

    def close(self) -> None:
        self.pieces = []
        self._leases.close()

    __del__ = close
