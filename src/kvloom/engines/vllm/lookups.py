"""Answers vLLM's question of how much of a waiting request can be loaded, without making the scheduler wait."""

import time
from concurrent import futures
from typing import Any

from kvloom.blend.plan import NotBlended
from kvloom.client.cache_client import CacheClient
from kvloom.core.prompt import GrowingPrompt, Prompt
from kvloom.core.threads import ThreadPool
from kvloom.engines.vllm.matching import Matching
from kvloom.engines.vllm.media import Names, media_context
from kvloom.engines.vllm.prefix_lookup import LookupResult, PinBudget, PrefixLookup, Reservation
from kvloom.engines.vllm.request import Options, identify
from kvloom.engines.vllm.request_state import Identified, Phase, RequestState
from kvloom.engines.vllm.saves import SavesInFlight

# The most that a step waits for the lookups that it starts. Most are done by then, and one that is not costs a step.
GRACE_SECONDS = 0.002
LOOKUP_THREADS = 16
HAND_OFF_SECONDS = 0.01  # between looks for what a producer is still saving


class Lookups:
    """Starts each waiting request's lookup on a thread, and starts it again if its result is out of date."""

    def __init__(self, config: Any, client: CacheClient, matching: Matching) -> None:
        self.budget = PinBudget(client)
        self.grace = GRACE_SECONDS  # what is left of it in this step
        self._config = config
        self._settings = client.settings
        self._matching = matching
        self._lookahead: int = config.num_prefill_lookahead_tokens
        self._media_names = Names(media_context(config))
        self._threads = ThreadPool("vllm-lookup", LOOKUP_THREADS)

    def poll(self, state: RequestState, prefixes: PrefixLookup, saves: SavesInFlight) -> LookupResult | None:
        """Return a request's result, or None while there is none. Raises `Bypass` if the request cannot be cached."""
        if state.phase is not Phase.LOOKING_UP:
            if saves and self._waits_for_a_save(state, prefixes, saves):
                return None
            lookup = self._start(state, prefixes, None)
            if self.grace > 0:  # only now: a later step does not wait for this lookup again
                started = time.monotonic()
                futures.wait([lookup], self.grace)
                self.grace -= time.monotonic() - started
        assert state.lookup
        if not state.lookup.done():
            return None
        state.identified, result = state.lookup.result()
        if result.awaits_room_for is not None:
            if self.budget.has_room:
                self._start(state, prefixes, self.budget.reserve(result.awaits_room_for, force=True))
            return None
        local = state.num_local_tokens
        is_outdated = result.start > local or (result.recipe and result.start != local)  # vLLM lost or gained blocks
        if is_outdated or (result.short_of_hand_off and not self._is_overdue(state)):
            self._start(state, prefixes, result.reservation)
            return None
        return result

    def settled_prompt(self, state: RequestState, length: int | None = None) -> Prompt:
        """Return an identified request's prompt for `length` positions, or for all that its tokens settle."""
        assert state.identified
        tokens = state.identified.tokens
        length = max(state.request.num_tokens - self._lookahead, 0) if length is None else length
        if length > len(tokens):
            new = state.request.all_token_ids[len(tokens) + self._lookahead : length + self._lookahead]
            tokens.append(Prompt(new).packed)
        return tokens.head(length)

    def close(self) -> None:
        self._threads.shutdown()

    def _is_overdue(self, state: RequestState) -> bool:
        return time.monotonic() > state.arrived + self._settings.timeout

    def _may_blend(self, state: RequestState) -> bool:
        options = state.options
        is_limited = options.max_load_tokens is not None or options.load_tiers is not None
        return self._settings.blend and state.may_load and not (options.exact or options.in_hand_off or is_limited)

    def _waits_for_a_save(self, state: RequestState, prefixes: PrefixLookup, saves: SavesInFlight) -> bool:
        if not state.may_load or self._is_overdue(state):
            return False
        if self._may_blend(state) and not self._matching.never and saves.would_match(state):
            return True
        return saves.would_lengthen_hit(state, None if prefixes.plan.has_checkpoints else prefixes.plan.chunk_size)

    def _start(
        self, state: RequestState, prefixes: PrefixLookup, reservation: Reservation | None
    ) -> futures.Future[tuple[Identified, LookupResult]]:
        """Start a lookup, which has `reservation`'s room until it has its own. Its thread never reads `state`."""
        request = state.request
        options = state.options
        known = state.identified
        prompt = self.settled_prompt(state) if known else None
        tokens = [] if known else request.all_token_ids[self._lookahead :]
        num_tokens = request.num_tokens
        start = state.num_local_tokens
        stop = num_tokens - max(self._lookahead, 1) if state.may_load else start  # the last token gives the logits
        if options.max_load_tokens is not None:
            stop = min(stop, start + options.max_load_tokens)
        may_blend = self._may_blend(state)

        def look_up() -> tuple[Identified, LookupResult]:
            identified = known or self._identify(request, options, tokens)
            whole = identified.tokens.head(len(tokens)) if prompt is None else prompt
            has_room = reservation is not None
            not_blended = None
            try:
                if may_blend and (blend := self._find_blend(prefixes, request, whole, start, options, has_room)):
                    return identified, blend
            except NotBlended as why:
                not_blended = str(why)
            span = range(start, min(stop, identified.identity.known_tokens))
            result = prefixes.find(whole, span, options, num_tokens, has_room, identified.identity.former_adapter)
            result.not_blended = not_blended
            awaited = min(options.await_tokens, stop - stop % prefixes.plan.alignment)
            if result.end < awaited and result.awaits_room_for is None:
                result.short_of_hand_off = True
                time.sleep(HAND_OFF_SECONDS)
            return identified, result

        lookup = self._threads.submit(look_up)
        state.begin_lookup(lookup)
        return lookup

    def _identify(self, request: Any, options: Options, tokens: list[int]) -> Identified:
        identity = identify(request, options, self._media_names, self._config)
        growing = GrowingPrompt(identity.extras)
        growing.append(Prompt(tokens).packed)
        return Identified(identity, growing)

    def _find_blend(
        self, prefixes: PrefixLookup, request: Any, prompt: Prompt, start: int, options: Options, has_room: bool
    ) -> LookupResult | None:
        """Return a blend, or one that awaits room, or None if no more than an exact prefix is stored."""
        cache = prefixes.caches[0]
        matches = self._matching.find(cache, request, prompt, start)
        entries = {piece.key: prefixes.models[0].entry_bytes[0] for piece in matches.pieces}
        reservation = self.budget.reserve(entries, force=has_room)
        if reservation is None:
            return LookupResult(prompt, start, start, awaits_room_for=entries)
        recipe = self._matching.prepare(matches, request, range(start, len(prompt)), cache.model.layers, options)
        if recipe is None:
            return None
        return LookupResult(prompt, start, recipe.end, matches=matches, recipe=recipe, reservation=reservation)
