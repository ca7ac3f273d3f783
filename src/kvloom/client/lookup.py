"""Lookups: which of a prompt's entries are cached, and on which tier; and the reads that bring them into RAM.

Nothing here touches an engine's pages.

What a lookup finds is pinned, so eviction leaves it alone. A pin can expire, and a record on a lower tier can turn out
to be damaged, so a load may still fall short of its lookup. leased.py has the results that cannot.
"""

import contextlib
import time
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from typing import Any, Self

from kvloom.client.rpc import Connection
from kvloom.core import protocol
from kvloom.core.keys import KeyChain
from kvloom.core.parsing import bounded_list, check_int, check_type, did_you_mean
from kvloom.core.prompt import Prompt

TierNames = Iterable[str] | None  # None is every tier
MAX_TIER_NAMES = 64
MAX_WAITED_SHARE = 0.9  # of a read's wait, so that one silent tier leaves the others a moment


class PinnedResult:
    """A result whose entries stay pinned until `release`, the end of a `with` block, or until it is dropped."""

    def __init__(self, *on_release: Callable[[], object]) -> None:
        self._on_release = iter(on_release)  # an iterator, so that each runs once

    def release(self) -> None:
        """Unpin the entries."""
        for callback in self._on_release:
            callback()

    def __del__(self) -> None:
        self.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()


class Hit(PinnedResult):
    """The longest cached prefix of a prompt."""

    def __init__(self, tokens: int, tiers: dict[str, int], *on_release: Callable[[], object]) -> None:
        super().__init__(*on_release)
        self.tokens = tokens  # the position at which the prefix ends
        self.tiers = tiers  # how many of its tokens are on each tier
        self.too_slow = False  # a tier had more, which the engine computes sooner than it loads
        self.fault: str | None = None  # the reason, if the lookup itself failed

    def __repr__(self) -> str:
        return f"Hit(tokens={self.tokens}, tiers={self.tiers})"


class ChainLookup:
    """A prompt's chain of entries, and the tier on which each was found. A `with` block pins them.

    `span` runs from the tokens that the engine already has to the most that it wants.
    """

    def __init__(
        self,
        connection: Connection,
        chain: KeyChain,
        span: range,
        *,
        allow_tail: bool = False,
        tiers: list[str] | None = None,
        started: float | None = None,
        prefill_speed: protocol.PrefillSpeed | None = None,
        spin: bool = True,
        is_urgent: bool = False,
    ) -> None:
        """Lower tiers get their share of the timeout from the monotonic time `started` on; by default, from now.

        That is to say what they have. Reads go on while they make progress, unless the lookup `is_urgent`.
        """
        self.connection = connection
        self.chain = chain
        self.span = span
        self.entry_tiers: list[str | None] = []  # None for an entry that is not cached
        self.too_slow = False
        self.is_late = False  # a read has waited for a tier in vain
        self._allow_tail = allow_tail
        self._tiers = tiers
        self._deadline = (time.monotonic() if started is None else started) + connection.tier_timeout
        self._prefill_speed = prefill_speed
        self._spin = spin
        self._is_urgent = is_urgent
        self._seconds_waited = 0.0  # for lookups, since the last read
        self._seconds_waited_for_room = 0.0  # by all its reads
        self._pin_ids: list[int] = []

    def pin(self, *, prefetch_while: Callable[[], bool] | None = None) -> None:
        """Ask the daemon where the entries are, and pin them. With `prefetch_while`, bring the hit into RAM too."""
        try:
            chain = self.chain
            num_chunks = -(-max(self.span.start, self.span.stop) // chain.chunk_size)
            found = self.locate(chain.keys[: num_chunks * chain.entries_per_chunk])
            self.entry_tiers = found + [None] * (len(chain.keys) - len(found))
            if self._allow_tail:
                self._add_tail()
            if prefetch_while:
                self.prefetch(self.chain.entries_needed(self.span.start, self.hit_end), prefetch_while)
        except BaseException:
            self.unpin()
            raise

    def unpin(self) -> None:
        """Release every pin. The tail's goes first, so that eviction sees the tail as older than its parents."""
        while self._pin_ids:
            self.connection.send(protocol.Release(self._pin_ids.pop()))

    def __enter__(self) -> Self:
        self.pin()
        return self

    def __exit__(self, *_: object) -> None:
        self.unpin()

    @property
    def hit_end(self) -> int:
        """The position at which the cached prefix ends."""
        return self.chain.longest_hit_end(self.entry_tiers, self.span.start, self.span.stop)

    @property
    def seconds_left(self) -> float:
        """How long the daemon may still wait for lower tiers."""
        return max(0.0, self._deadline - time.monotonic())

    def tokens_by_tier(self, end: int) -> dict[str, int]:
        """Count the tokens from the span's start to `end` by tier. A chunk counts for its slowest entry's tier."""
        chain = self.chain
        start = self.span.start
        if end <= start:
            return {}
        tiers = set(filter(None, self.entry_tiers))
        if len(tiers) == 1:
            return {tiers.pop(): end - start}
        counts = Counter[str]()
        for entry in range(
            start // chain.chunk_size * chain.entries_per_chunk, len(chain.keys), chain.entries_per_chunk
        ):
            chunk_start, chunk_end = chain.token_range(entry)
            if chunk_start >= end:
                break
            chunk_tiers = filter(None, self.entry_tiers[entry : entry + chain.entries_per_chunk])
            slowest = max(chunk_tiers, key=protocol.TIERS.index, default=protocol.MEMORY)
            counts[slowest] += min(chunk_end, end) - max(chunk_start, start)
        return dict(+counts)

    def locate(self, keys: list[bytes]) -> list[str | None]:
        """Return the fastest tier that has each key, and pin the keys along with the chain."""
        if not keys:
            return []
        pin_id = self.connection.next_id()
        self._pin_ids.append(pin_id)
        request = protocol.Lookup(pin_id, keys, self._tiers, self.seconds_left, self._prefill_speed)
        started = time.monotonic()
        found = self.connection.call(request, protocol.Found, spin=self._spin)
        self._seconds_waited += time.monotonic() - started
        self.too_slow |= found.too_slow
        return found.tiers

    def new_read(self, lease: int, keys: list[bytes], *, is_prefetch: bool, batch_multiple: int = 0) -> protocol.Read:
        """Return the request that reads `keys`. Its first silence goes on from the lookup's wait."""
        wait = self.seconds_left if self._is_urgent else self.connection.tier_timeout
        waited = 0 if self._is_urgent else min(self._seconds_waited, MAX_WAITED_SHARE * wait)
        self._seconds_waited = 0
        return protocol.Read(
            lease, keys, wait, is_prefetch, batch_multiple, self._is_urgent, waited, self._seconds_waited_for_room
        )

    def read(self, lease: int, entries: Sequence[int]) -> dict[int, protocol.Slot]:
        """Bring a leading run of `entries` into RAM under `lease`, and return their slots."""
        return {entry: slot for piece in self.read_in_pieces(lease, entries) for entry, slot in piece.items()}

    def read_in_pieces(
        self, lease: int, entries: Sequence[int], *, is_prefetch: bool = False, is_batch: bool = False
    ) -> Generator[dict[int, protocol.Slot], None, None]:
        """`read` that yields the slots as they arrive.

        With `is_batch`, the caller copies them meanwhile, and the run may end early to leave RAM to others.
        An entry that turns out to be lost is marked as not cached.
        """
        keys = [self.chain.keys[entry] for entry in entries]
        batch_multiple = self.chain.entries_per_chunk if is_batch else 0
        request = self.new_read(lease, keys, is_prefetch=is_prefetch, batch_multiple=batch_multiple)
        num_arrived = 0
        with contextlib.closing(self.connection.read_in_pieces(request, spin=self._spin)) as pieces:
            for piece in pieces:
                first = num_arrived
                num_arrived += len(piece.slots)
                self.is_late |= piece.late
                self._seconds_waited_for_room = max(self._seconds_waited_for_room, piece.waited_for_room)
                if piece.lost:
                    self.entry_tiers[entries[num_arrived]] = None
                yield dict(zip(entries[first:num_arrived], piece.slots, strict=True))

    def prefetch(self, entries: Sequence[int], is_wanted: Callable[[], bool] = lambda: True) -> None:
        """Bring these entries into RAM, as far as they fit beside what is pinned, or until they are not wanted."""
        if all(self.entry_tiers[entry] == protocol.MEMORY for entry in entries):
            return
        with (
            self.connection.lease() as (lease, _),
            contextlib.closing(self.read_in_pieces(lease, entries, is_prefetch=True)) as pieces,
        ):
            for _piece in pieces:
                if not is_wanted():
                    return

    def _add_tail(self) -> None:
        """Lengthen the hit by the longest short chunk that was stored where its whole chunks end."""
        chain = self.chain
        hit_end = self.hit_end
        chunk = hit_end // chain.chunk_size
        ends = [end for end in chain.possible_tail_ends(chunk) if min(end, self.span.stop) > hit_end]
        found = self.locate([key for end in ends for key in chain.tail_keys(chunk, end)])
        for index, end in enumerate(ends):
            tail_tiers = found[index * chain.entries_per_chunk : (index + 1) * chain.entries_per_chunk]
            if not all(tail_tiers):
                continue
            longer_chain = chain.with_tail(chunk, end)
            entry_tiers = self.entry_tiers[: chunk * chain.entries_per_chunk] + tail_tiers
            if longer_chain.longest_hit_end(entry_tiers, self.span.start, self.span.stop) > hit_end:
                self.chain = longer_chain
                self.entry_tiers = entry_tiers
                return


def fastest_tokens(by_tier: Mapping[str, int], num_tokens: int) -> dict[str, int]:
    """Cut a hit's counts by tier down to `num_tokens`, for a shorter load. The faster tiers count first."""
    counts = {}
    for tier in sorted(by_tier, key=protocol.TIERS.index):
        count = min(by_tier[tier], num_tokens)
        num_tokens -= count
        if count:
            counts[tier] = count
    return counts


def checked_span(prompt: Prompt, skip: int, limit: int | None) -> range:
    """Return the positions that a caller's `skip` and `limit` mean, or raise ValueError."""
    length = len(check_type("prompt", prompt, Prompt))
    start = check_int("skip", skip, 0, length)
    return range(start, length if limit is None else check_int("limit", limit))


def checked_tiers(tiers: TierNames) -> list[str] | None:
    """Return a caller's tier names as a list, or raise ValueError."""
    if tiers is None:
        return None
    is_collection = isinstance(tiers, Iterable) and not isinstance(tiers, str)
    names: list[Any] = bounded_list("tiers", tiers, MAX_TIER_NAMES) if is_collection else [tiers]
    for name in names:
        if name not in protocol.TIERS:
            raise ValueError(f"unknown tier {name!r}; {did_you_mean(str(name), protocol.TIERS)}")
    return names
