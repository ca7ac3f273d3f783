"""Finding a prompt's entries, and the pin that keeps them."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Self

from kvloom.client.rpc import Connection
from kvloom.core import protocol
from kvloom.core.keys import Chain


class Hit:
    """What a lookup found. Its entries stay pinned until `release`, the end of a `with` block, or its own end."""

    def __init__(self, tokens: int, tiers: dict[str, int], *on_release: Callable[[], object]) -> None:
        self.tokens = tokens  # the longest leading run, on any tier
        self.tiers = tiers  # of those, how many are on each tier
        self.too_slow = False  # a tier had more, which the engine computes sooner
        self.fault: str | None = None  # the reason, if the lookup itself failed
        self._on_release = iter(on_release)

    def tiers_of(self, tokens: int) -> dict[str, int]:
        """Where `tokens` of the hit are. If that is not all of it, the faster tiers count first."""
        counts = {}
        for tier in sorted(self.tiers, key=protocol.TIERS.index):
            counts[tier] = min(self.tiers[tier], tokens)
            tokens -= counts[tier]
        return {tier: count for tier, count in counts.items() if count}

    def release(self) -> None:
        for step in self._on_release:
            step()

    def __del__(self) -> None:
        self.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def __repr__(self) -> str:
        return f"Hit(tokens={self.tokens}, tiers={self.tiers})"


class Search:
    """One request's chain, and the tier on which each entry was found. A `with` block pins them.

    `span` runs from the tokens that the engine holds to the most that it wants.
    """

    def __init__(
        self,
        connection: Connection,
        chain: Chain,
        span: range,
        tail: bool,
        tiers: list[str] | None,
        started: float,
        pace: protocol.PrefillSpeed | None = None,
        *,
        spin: bool = True,
    ) -> None:
        self._spin = spin
        self.too_slow, self._pace = False, pace
        self.connection = connection
        self.chain = chain
        self.span = span
        self.found: list[str | None] = []
        self._tail = tail
        self._tiers = tiers
        self._deadline = started + protocol.LOWER_TIER_SHARE * connection.timeout
        self._pins: list[int] = []

    def pin(self, prefetch: bool = False) -> None:
        try:
            chain = self.chain
            wanted = -(-max(self.span.start, self.span.stop) // chain.chunk_size) * chain.width
            self.found = self.locate(chain.keys[:wanted]) + [None] * (len(chain.keys) - wanted)
            if self._tail:
                self._add_tail()
            if prefetch:
                self.prefetch(self.chain.needed(self.span.start, self.hit))
        except BaseException:
            self.unpin()
            raise

    def unpin(self) -> None:
        while self._pins:  # the tail's first, so that it is the older
            self.connection.send(protocol.Release(self._pins.pop()))

    def __enter__(self) -> Self:
        self.pin()
        return self

    def __exit__(self, *_: object) -> None:
        self.unpin()

    @property
    def hit(self) -> int:
        return self.chain.reach(self.found, self.span.start, self.span.stop)

    @property
    def wait(self) -> float:
        """Seconds that the daemon may still spend on lower tiers."""
        return max(0.0, self._deadline - time.monotonic())

    def tokens_by_tier(self, end: int) -> dict[str, int]:
        """A chunk counts for the slowest tier that has one of its entries."""
        chain, start = self.chain, self.span.start
        if len(places := set(filter(None, self.found))) == 1:
            return {places.pop(): end - start}
        tiers = Counter[str]()
        for entry in range(start // chain.chunk_size * chain.width, len(chain.keys), chain.width):
            first, last = chain.span(entry)
            slowest = max(filter(None, self.found[entry : entry + chain.width]), key=protocol.TIERS.index, default="")
            tiers[slowest or protocol.MEMORY] += min(last, end) - max(first, start) if first < end else 0
        return dict(+tiers)

    def read(self, lease: int, entries: Sequence[int], ahead: bool = False) -> dict[int, protocol.Slot]:
        """Hold as many of `entries` in RAM as can be had, from the first on, and forget one that is lost."""
        request = protocol.Read(lease, [self.chain.keys[entry] for entry in entries], self.wait, ahead)
        reply = self.connection.call(request, protocol.Slots, spin=self._spin)
        if reply.lost:
            self.found[entries[len(reply.slots)]] = None
        return dict(zip(entries, reply.slots, strict=False))

    def prefetch(self, needed: Sequence[int]) -> None:
        """Bring these entries into RAM, as far as they fit. The pins keep them there."""
        if any(self.found[entry] != protocol.MEMORY for entry in needed):
            with self.connection.lease() as (lease, _):
                self.read(lease, needed, ahead=True)

    def _add_tail(self) -> None:
        """Lengthen the run by the longest short chunk that was stored where its whole chunks end."""
        chain, hit = self.chain, self.hit
        chunk = hit // chain.chunk_size
        ends = [end for end in chain.tail_ends(chunk) if min(end, self.span.stop) > hit]
        found = self.locate([key for end in ends for key in chain.tail_keys(chunk, end)])
        for at, end in enumerate(ends):
            if all(tail := found[at * chain.width : (at + 1) * chain.width]):
                longer, places = chain.with_tail(chunk, end), self.found[: chunk * chain.width] + tail
                if longer.reach(places, self.span.start, self.span.stop) > hit:
                    self.chain, self.found = longer, places
                    return

    def locate(self, keys: list[bytes]) -> list[str | None]:
        """The tier of each key. They are pinned with the rest."""
        if not keys:
            return []
        self._pins.append(pin := next(self.connection.ids))
        request = protocol.Lookup(pin, keys, self._tiers, self.wait, self._pace)
        found = self.connection.call(request, protocol.Found, spin=self._spin)
        self.too_slow |= found.too_slow
        return found.tiers
