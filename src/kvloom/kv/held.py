"""A hit that cannot be lost, for an engine that cannot take back a promise."""

import contextlib
from collections.abc import Sequence

from kvloom.kv.copier import Copier
from kvloom.kv.lookup import Search
from kvloom.kv.moves import fits
from kvloom.kv.pages import Pages
from kvloom.kv.transfer import Transfer


class Held:
    """Its bytes are in RAM under a copy's lease until `release`. They stay mapped even if the daemon dies."""

    def __init__(self, start: int) -> None:
        self.start = self.end = start
        self._leases = contextlib.ExitStack()

    def take(self, search: Search, like: Pages, copier: Copier) -> None:
        lease, self._arena = self._leases.enter_context(search.connection.lease())
        copier.prepare(like, self._arena)  # what can fail must do so before the promise
        with search:
            self._chain, self._copier = (chain := search.chain), copier
            slots = search.read(lease, chain.needed(self.start, search.hit))
        self._slots = {entry: slot for entry, slot in slots.items() if fits(slot, chain, entry, like)}
        self.end = chain.reach([entry in self._slots for entry in range(len(chain.keys))], self.start, search.span.stop)

    def copy(self, pages: Pages, blocks: Sequence[int], tokens: range) -> None:
        """`tokens` lie between `start` and `end`. Unlike a load, it raises if it fails."""
        if not self.start <= tokens.start < tokens.stop <= self.end:
            raise ValueError(f"tokens {self.start} to {self.end} are held, not {tokens.start} to {tokens.stop}")
        pages.check_fits(self._chain.model)
        slots = {entry: self._slots[entry] for entry in self._chain.needed(tokens.start, tokens.stop)}
        if not all(fits(slot, self._chain, entry, pages) for entry, slot in slots.items()):
            raise ValueError("the pages differ from those that the hit was held for")
        table = pages.block_table(blocks, tokens.start, tokens.stop, writing=True)
        self._copier.run(Transfer(self._chain, slots, self._arena, pages, table, tokens, storing=False))

    def release(self) -> None:
        self.end = self.start
        self._leases.close()

    def __del__(self) -> None:
        self.release()
