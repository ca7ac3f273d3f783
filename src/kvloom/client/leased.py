"""Results that cannot shrink, for engines that cannot recover from a failed load.

Their bytes are in RAM under a lease, which never expires. They stay mapped even if the daemon dies.
"""

import contextlib
import itertools
from collections.abc import Generator, Sequence

from kvloom.client.copy.copier import Copier
from kvloom.client.copy.plan import CopyPlan
from kvloom.client.lookup import ChainLookup
from kvloom.client.matches import read_segments
from kvloom.client.pages import Pages
from kvloom.client.transfer import misshapen_entries
from kvloom.core.protocol import MatchedSegment


class LeasedResult:
    """A result whose slots stay in place until `release`, or until it is dropped. It is empty until it is acquired."""

    def __init__(self, copier: Copier) -> None:
        self._copier = copier
        self._leases = contextlib.ExitStack()

    def release(self) -> None:
        """End the lease."""
        self._leases.close()

    def __del__(self) -> None:
        self.release()

    def _open_lease(self, lookup: ChainLookup, like: Pages) -> int:
        lease, self._arena = self._leases.enter_context(lookup.connection.lease())
        self._copier.prepare(like.device)  # whatever can fail must do so before the engine is promised anything
        return lease


class LeasedPrefix(LeasedResult):
    """A prompt's cached prefix, from `start` to `end`."""

    def __init__(self, copier: Copier, start: int) -> None:
        super().__init__(copier)
        self.start = start
        self.end = start
        self.tiers: dict[str, int] = {}  # the tokens that were found on each

    def acquire(self, lookup: ChainLookup, like: Pages) -> None:
        """Run the lookup, and lease as much of its hit as fits in RAM and in pages `like` these."""
        lease = self._open_lease(lookup, like)
        with lookup:
            chain = lookup.chain
            slots = lookup.read(lease, chain.entries_needed(self.start, lookup.hit_end))
        for entry in misshapen_entries(slots, chain, like):
            del slots[entry]
        self._chain = chain
        self._slots = slots
        self.end = chain.longest_hit_end(
            [entry in slots for entry in range(len(chain.keys))], self.start, lookup.span.stop
        )
        self.tiers = lookup.tokens_by_tier(self.end)

    def copy(self, pages: Pages, blocks: Sequence[int], tokens: range) -> None:
        """Load `tokens`, which lie between `start` and `end`. Unlike `Cache.retrieve`, it raises if it fails."""
        if not self.start <= tokens.start < tokens.stop <= self.end:
            raise ValueError(f"tokens {self.start} to {self.end} are held, not {tokens.start} to {tokens.stop}")
        pages.check_fits(self._chain.model)
        slots = {entry: self._slots[entry] for entry in self._chain.entries_needed(tokens.start, tokens.stop)}
        if misshapen_entries(slots, self._chain, pages):
            raise ValueError("the pages differ from those that the hit was held for")
        table = pages.checked_block_table(blocks, tokens.start, tokens.stop, writing=True)
        self._copier.run(CopyPlan.for_chain(self._chain, slots, self._arena, pages, table, tokens, storing=False))

    def release(self) -> None:
        """End the lease."""
        self.end = self.start
        super().release()


class LeasedSegments(LeasedResult):
    """The matched segments of a blend."""

    def __init__(self, copier: Copier) -> None:
        super().__init__(copier)
        self.pieces: list[MatchedSegment] = []

    def acquire(self, lookup: ChainLookup, segments: Sequence[MatchedSegment], like: Pages) -> None:
        """Lease as many leading segments as can be had in RAM and fit pages `like` these."""
        lease = self._open_lease(lookup, like)
        self._model = lookup.chain.model
        self._slots = read_segments(lookup, lease, segments)
        parts_by_kind = [self._model.kv_heads * len(kind.layers) for kind in self._model.kinds]

        def is_loadable(segment: MatchedSegment) -> bool:
            shapes = [(slot.parts, slot.part_bytes) for slot in self._slots.get(segment.key, ())]
            wanted_shapes = [(parts, segment.tokens * like.token_bytes) for parts in parts_by_kind]
            is_within_chunk = 0 <= segment.offset <= segment.tokens - (segment.end - segment.start)
            return is_within_chunk and shapes == wanted_shapes

        self.pieces = list(itertools.takewhile(is_loadable, segments))

    def copy_layers(self, pages: Pages, blocks: Sequence[int]) -> Generator[None, None, None]:
        """Load each segment to its place in the prompt, unrotated. It yields after each layer."""
        table = pages.checked_block_table(blocks, self.pieces[0].start, self.pieces[-1].end, writing=True)
        entries_by_kind = []
        for kind in range(len(self._model.kinds)):
            entries = []
            for segment in self.pieces:
                place = (segment.start - segment.offset, segment.tokens, segment.start, segment.end)
                entries.append((self._slots[segment.key][kind], place))
            entries_by_kind.append(entries)
        plan = CopyPlan(self._model, entries_by_kind, self._arena, pages, table, storing=False)
        yield from self._copier.run_by_layer(plan)
        yield

    def release(self) -> None:
        """End the lease."""
        self.pieces = []
        super().release()

    def close(self) -> None:
        """`release`, for `contextlib.closing`."""
        self.release()
