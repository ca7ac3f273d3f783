"""A request's lookup. It runs on a thread, so that the scheduler never waits for a daemon, a disk or a digest."""

import contextlib
import threading
import time
import weakref
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from kvloom.blend.plan import BlendPlan
from kvloom.client.cache import Cache
from kvloom.client.cache_client import CacheClient
from kvloom.client.lookup import ChainLookup, Hit, fastest_tokens
from kvloom.client.matches import Matches
from kvloom.core import protocol
from kvloom.core.prompt import Prompt
from kvloom.engines.bypass import Bypass
from kvloom.engines.vllm.hit_rule import HitRule, PrefixHit
from kvloom.engines.vllm.plan import Plan, StoredModel
from kvloom.engines.vllm.request import Options, with_adapter

PINNED_SHARE = 0.5  # of the daemon's RAM, past which a hit is not pinned until earlier ones have been loaded


class Reservation:
    """A share of a `PinBudget`, until it is dropped."""


class PinBudget:
    """Bounds the RAM that waiting requests pin. An entry that several of them need counts once. Threads share it."""

    def __init__(self, client: CacheClient) -> None:
        self._client = client
        self._used = 0
        self._users: dict[bytes, int] = {}
        self._dropped: deque[Mapping[bytes, int]] = deque()  # a finaliser must not take the lock
        self._lock = threading.Lock()

    @property
    def has_room(self) -> bool:
        with self._lock:
            self._settle()
            return not self._is_used_up()

    def reserve(self, entries: Mapping[bytes, int], *, force: bool = False) -> Reservation | None:
        """Count these entries, given with their bytes, unless the budget is used up. The last may overshoot it."""
        with self._lock:
            self._settle()
            added = sum(size for key, size in entries.items() if key not in self._users)
            if added and self._is_used_up() and not force:
                return None
            self._used += added
            for key in entries:
                self._users[key] = self._users.get(key, 0) + 1
        reservation = Reservation()
        weakref.finalize(reservation, self._dropped.append, entries).atexit = False
        return reservation

    def _is_used_up(self) -> bool:
        return 0 < self._client.memory_capacity * PINNED_SHARE <= self._used

    def _settle(self) -> None:
        while self._dropped:
            for key, size in self._dropped.popleft().items():
                self._users[key] -= 1
                if not self._users[key]:
                    del self._users[key]
                    self._used -= size


@dataclass(slots=True)
class LookupResult:
    """What can be loaded from `start` to `end`. Its pins end when it is dropped."""

    prompt: Prompt
    start: int
    end: int
    hit: Hit | None = None
    first_needed: dict[int, int] = field(default_factory=dict)  # by group: the first token to load
    attention_end: int = 0  # as far as the full attention layers' KV is stored
    matches: Matches | None = None
    recipe: BlendPlan | None = None  # with matches, what to make of them
    not_blended: str | None = None
    shortfall: Bypass | None = None  # why it is less than what may be stored
    short_of_hand_off: bool = False
    reservation: Reservation | None = None
    awaits_room_for: Mapping[bytes, int] | None = None  # entries that hit, but could not be pinned yet
    is_former: bool = False  # the hit was stored under the former fingerprints of the model and the adapter
    former_adapter: str | None = None

    def tiers(self, tokens: int) -> dict[str, int]:
        """Return where the exact ones among its first `tokens` are."""
        if self.matches:
            return self.matches.exact_tokens_by_tier(self.start + tokens)
        return fastest_tokens(self.hit.tiers, tokens) if self.hit else {}


class PrefixLookup:
    """Finds a prompt's longest stored prefix, for one plan. Other nodes are taken to hold what this one does."""

    def __init__(
        self,
        plan: Plan,
        models: Sequence[StoredModel],
        client: CacheClient,
        managers: Sequence[Any],
        budget: PinBudget,
        whole_media: bool,
    ) -> None:
        self.plan = plan
        self.models = models
        self.caches = [
            Cache.of_client(client, one.model, window_only=True, chunk_size=plan.chunk_size) for one in models
        ]
        self.former_caches = [
            cache.for_model(plan.former.get(cache.model, cache.model), window_only=True) for cache in self.caches
        ]
        self._rule = HitRule(plan, models, managers, whole_media)
        self._budget = budget

    def is_checkpoint(self, stored: StoredModel) -> bool:
        return any(self.plan.groups[group].checkpoint_blocks for group in stored.groups[0])

    def find(
        self,
        prompt: Prompt,
        span: range,
        options: Options,
        num_tokens: int,
        has_room: bool,
        former_adapter: str | None,
    ) -> LookupResult:
        """Return the longest hit in `span`, pinned and in RAM. With `has_room`, it is pinned whatever the budget."""
        started = time.monotonic()
        result = self._find(self.caches, prompt, span, options, num_tokens, has_room, started)
        if not self.plan.former and former_adapter == prompt.adapter:
            return result
        could_be_longer = result.end < span.stop - span.stop % self.plan.chunk_size
        if could_be_longer and result.awaits_room_for is None:
            former_prompt = with_adapter(prompt, former_adapter)
            former = self._find(
                self.former_caches, former_prompt, span, options, num_tokens, has_room, started, result.end
            )
            if former.end > result.end or former.awaits_room_for is not None:
                return replace(former, prompt=prompt, is_former=True, former_adapter=former_adapter)
        return result

    def _find(
        self,
        caches: Sequence[Cache],
        prompt: Prompt,
        span: range,
        options: Options,
        num_tokens: int,
        has_room: bool,
        started: float,
        to_beat: int = 0,
    ) -> LookupResult:
        """`find` under one fingerprint of each model. A hit that ends no later than `to_beat` is not taken."""
        result = LookupResult(prompt, span.start, span.start)
        if span.stop - span.stop % self.plan.alignment <= span.start:
            return result
        try:
            with contextlib.ExitStack() as pins:
                searches = []
                for stored, cache in zip(self.models, caches, strict=True):
                    searches.append(
                        self._cache_for(stored, cache, options).lookup_chain(prompt, span, options.load_tiers, started)
                    )
                    pins.callback(searches[-1].unpin)
                hit = self._rule.longest_hit(searches, prompt, span, num_tokens)
                result.attention_end = hit.attention_end
                result.shortfall = _shortfall(searches, hit)
                if hit.end > max(span.start, to_beat) and self._take(result, searches, hit, has_room):
                    tiers = searches[0].tokens_by_tier(hit.end)
                    result.hit = Hit(hit.end, tiers, pins.pop_all().close)
        except Exception as error:  # noqa: BLE001 (the engine boundary)
            fault = Bypass("fault", f"the lookup failed ({self.caches[0].client.count_fault(error)})")
            return LookupResult(prompt, span.start, span.start, shortfall=fault)
        self.caches[0].notes.record_timing("lookup", started)
        return result

    def _cache_for(self, stored: StoredModel, cache: Cache, options: Options) -> Cache:
        changes = {"tail": True} if options.in_hand_off else {}
        # One checkpoint spares the whole prefix, so its speed is not to be weighed against one chunk's prefill.
        if options.await_tokens or self.is_checkpoint(stored):
            changes["always_load"] = True
        return cache.with_settings(**changes) if changes else cache

    def _take(self, result: LookupResult, searches: list[ChainLookup], hit: PrefixHit, has_room: bool) -> bool:
        """Make `result` this hit and bring it into RAM, unless the budget has no room for it."""
        needed = [self._needed(stored, search, hit) for stored, search in zip(self.models, searches, strict=True)]
        pinned: dict[bytes, int] = {}
        for stored, search, entries in zip(self.models, searches, needed, strict=True):
            chain = search.chain
            in_memory = (entry for entry, tier in enumerate(search.entry_tiers) if tier == protocol.MEMORY)
            pinned |= {chain.keys[entry]: stored.entry_bytes[entry % chain.width] for entry in (*in_memory, *entries)}
        result.reservation = self._budget.reserve(pinned, force=has_room)
        if result.reservation is None:
            result.awaits_room_for = pinned
            return False
        for search, entries in zip(searches, needed, strict=True):
            search.prefetch(entries)
        result.end = hit.end
        result.first_needed = hit.first_needed
        return True

    def _needed(self, stored: StoredModel, search: ChainLookup, hit: PrefixHit) -> list[int]:
        """Return the entries of one model that a hit loads, in order."""
        chain = search.chain
        stop = -(-hit.end // chain.chunk_size) * chain.width
        entries: list[int] = []
        for kind, groups in enumerate(stored.groups):
            first = max(min(hit.first_needed[group] for group in groups), search.span.start)
            if first < hit.end:
                entries += range(first // chain.chunk_size * chain.width + kind, stop, chain.width)
        return sorted(entries)


def _shortfall(searches: list[ChainLookup], hit: PrefixHit) -> Bypass | None:
    if any(search.too_slow for search in searches):
        return Bypass("too_slow", protocol.TOO_SLOW)
    if hit.attention_end > hit.end:
        detail = f"attention KV is stored up to token {hit.attention_end}, but no recurrent state or window there"
        return Bypass("no_state", detail)
    return None
