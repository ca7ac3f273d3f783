"""Answers vLLM's question of how much of a waiting request can be loaded.

`LookupRunner` runs each lookup on a thread, so the scheduler never waits for a daemon, a disk or a digest. There,
`PrefixFinder` asks the daemon which entries it has, `HitRule` says how much of that is a hit, and `PinBudget` says
whether the hit may be pinned yet.

Invariant: a lookup's thread never reads or changes a `RequestState`.
"""

import contextlib
import functools
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent import futures
from dataclasses import dataclass, replace
from typing import NamedTuple

from vllm.config import VllmConfig
from vllm.v1.core.single_type_kv_cache_manager import SingleTypeKVCacheManager

from kvloom.blend.plan import NotBlended
from kvloom.client.cache import Cache
from kvloom.client.cache_client import CacheClient
from kvloom.client.lookup import ChainLookup, Hit
from kvloom.core import protocol
from kvloom.core.prompt import Prompt, align_hit_end
from kvloom.core.threads import ThreadPool
from kvloom.engines.bypass import Bypass
from kvloom.engines.vllm.features.blend_lookup import BlendFinder
from kvloom.engines.vllm.identity.media import MediaIdentifier
from kvloom.engines.vllm.request import (
    LookupResult,
    PendingLookup,
    Phase,
    RequestOptions,
    RequestPrompt,
    RequestState,
    identify_prompt,
    with_adapter,
)
from kvloom.engines.vllm.saves import SavesInFlight
from kvloom.engines.vllm.startup.plan import StoragePlan, StoredModel, frees_early_blocks

LOOKUP_THREADS = 16
# The longest that a step waits for the lookups that it starts. Most are done by then; one that is not costs a step.
STEP_WAIT_SECONDS = 0.002
PRODUCER_POLL_SECONDS = 0.01  # between lookups of what the producer of a hand-off is still saving
MAX_PINNED_FRACTION = 0.5  # of the daemon's RAM. Beyond it, a hit is not pinned until earlier ones have been loaded.


class LookupRunner:
    """Starts each waiting request's lookup on a thread, and starts it again if its result is out of date."""

    def __init__(self, config: VllmConfig, client: CacheClient, blend_finder: BlendFinder | None) -> None:
        self.pin_budget = PinBudget(client)
        self._timeout = client.settings.timeout
        self._blend_finder = blend_finder
        self._lookahead: int = config.num_prefill_lookahead_tokens
        self._lora_config = config.lora_config
        self._media_identifier = MediaIdentifier(config)
        self._threads = ThreadPool("vllm-lookup", LOOKUP_THREADS)
        self._seconds_waited = 0.0  # in this step

    def poll(self, state: RequestState, finder: "PrefixFinder", saves: SavesInFlight) -> LookupResult | None:
        """Return a request's result, or None while there is none. Raise `Bypass` if the request cannot be cached."""
        if state.phase is not Phase.LOOKING_UP:
            if saves and self._should_wait_for_save(state, finder.plan, saves):
                return None
            self._wait_briefly(self._start(state, finder, budget_share=None))  # a later step does not wait again
        result = state.poll_lookup()
        if result is None:
            return None
        if result.entries_over_budget is not None:
            if self.pin_budget.has_room:
                self._start(state, finder, self.pin_budget.reserve(result.entries_over_budget, force=True))
            return None
        if _is_outdated(result, state) or (result.awaits_producer and not self._is_overdue(state)):
            self._start(state, finder, result.budget_share)
            return None
        return result

    def end_step(self) -> None:
        """Give the next step its own time to wait for lookups."""
        self._seconds_waited = 0.0

    def close(self) -> None:
        """Stop the threads."""
        self._threads.shutdown()

    def _wait_briefly(self, lookup: PendingLookup) -> None:
        if self._seconds_waited < STEP_WAIT_SECONDS:
            started = time.monotonic()
            futures.wait([lookup], STEP_WAIT_SECONDS - self._seconds_waited)
            self._seconds_waited += time.monotonic() - started

    def _is_overdue(self, state: RequestState) -> bool:
        return time.monotonic() > state.arrival_time + self._timeout

    def _should_wait_for_save(self, state: RequestState, plan: StoragePlan, saves: SavesInFlight) -> bool:
        """Return whether a running save has KV for the request. Waiting for it beats computing the same KV."""
        if not state.may_load or self._is_overdue(state):
            return False
        if self._blend_finder and self._blend_finder.would_match_a_save(state, saves):
            return True
        return saves.would_lengthen_hit(state, min_tokens=None if plan.has_checkpoints else plan.chunk_size)

    def _start(self, state: RequestState, finder: "PrefixFinder", budget_share: object | None) -> PendingLookup:
        """Start a lookup. It keeps `budget_share` while it runs, and may then pin its hit whatever the budget."""
        request = state.request
        options = state.options
        known_prompt = state.prompt
        known_tokens = known_prompt.up_to(request) if known_prompt else None
        token_ids = [] if known_prompt else request.all_token_ids[self._lookahead :]
        num_request_tokens = request.num_tokens
        span = self._wanted_span(state)
        blend_finder = self._blend_finder if self._blend_finder and self._blend_finder.may_blend(state) else None

        def look_up() -> tuple[RequestPrompt, LookupResult]:
            prompt = known_prompt or identify_prompt(
                request,
                token_ids,
                options.tags,
                lookahead=self._lookahead,
                lora_config=self._lora_config,
                media_identifier=self._media_identifier,
            )
            query = PrefixQuery(
                prompt=prompt.tokens.head(len(token_ids)) if known_tokens is None else known_tokens,
                span=range(span.start, min(span.stop, prompt.max_cacheable_tokens)),
                options=options,
                num_request_tokens=num_request_tokens,
                ignores_budget=budget_share is not None,
                is_wanted=lambda: not request.is_finished(),
            )
            why_not_blended = None
            if blend_finder:
                reserve = functools.partial(self.pin_budget.reserve, force=query.ignores_budget)
                try:
                    if blend := blend_finder.find(
                        finder.caches[0], request, query.prompt, span.start, options, reserve
                    ):
                        return prompt, blend
                except NotBlended as error:
                    why_not_blended = error.miss_reason
            result = finder.find(query, prompt.legacy_adapter)
            result.why_not_blended = why_not_blended
            promised_end = min(options.await_tokens, span.stop - span.stop % finder.plan.alignment)
            if result.end < promised_end and result.entries_over_budget is None:
                result.awaits_producer = True
                time.sleep(PRODUCER_POLL_SECONDS)
            return prompt, result

        lookup = self._threads.submit(look_up)
        state.begin_lookup(lookup)
        return lookup

    def _wanted_span(self, state: RequestState) -> range:
        """Return the positions that the request could load. vLLM must compute its last token, for the logits."""
        start = state.num_local_computed_tokens
        stop = state.request.num_tokens - max(self._lookahead, 1) if state.may_load else start
        if state.options.max_load_tokens is not None:
            stop = min(stop, start + state.options.max_load_tokens)
        return range(start, stop)


def _is_outdated(result: LookupResult, state: RequestState) -> bool:
    """Return whether vLLM's own cache has lost blocks since the lookup or, for a blend, gained any."""
    if result.blend_plan:
        return result.start != state.num_local_computed_tokens
    return result.start > state.num_local_computed_tokens


class PrefixQuery(NamedTuple):
    """What a lookup asks for."""

    prompt: Prompt
    span: range  # from the tokens that vLLM has to the most that it could load
    options: RequestOptions
    num_request_tokens: int
    ignores_budget: bool  # room for its hit has been reserved already
    is_wanted: Callable[[], bool]  # false once the request has been aborted


class PrefixHit(NamedTuple):
    """The prefix that every KV cache group can resume from."""

    end: int
    first_needed_token: dict[int, int]  # by KV cache group
    attention_end: int  # how far the KV of the full attention layers is stored


class PrefixFinder:
    """Finds a prompt's longest stored prefix under one plan. It assumes that other nodes have what this one has."""

    def __init__(
        self,
        plan: StoragePlan,
        models: Sequence[StoredModel],
        client: CacheClient,
        hit_rule: "HitRule",
        pin_budget: "PinBudget",
    ) -> None:
        self.plan = plan
        self.models = models
        self.caches = [
            Cache.of_client(client, stored.model, window_only=True, chunk_size=plan.chunk_size) for stored in models
        ]
        self.legacy_caches = [
            cache.for_model(plan.legacy_models.get(cache.model, cache.model), window_only=True) for cache in self.caches
        ]
        self._client = client
        self._hit_rule = hit_rule
        self._pin_budget = pin_budget

    def find(self, query: PrefixQuery, legacy_adapter: str | None) -> LookupResult:
        """Return the longest hit, pinned, under the current fingerprints or else the legacy ones.

        It is prefetched into RAM as far as there is room. A worker's load reads the rest.
        """
        started = time.monotonic()
        result = self._find_in(self.caches, query, started, must_pass=0)
        has_legacy_keys = self.plan.legacy_models or legacy_adapter != query.prompt.adapter
        could_be_longer = result.end < query.span.stop - query.span.stop % self.plan.chunk_size
        if not has_legacy_keys or not could_be_longer or result.entries_over_budget is not None:
            return result
        legacy_query = query._replace(prompt=with_adapter(query.prompt, legacy_adapter))
        legacy_result = self._find_in(self.legacy_caches, legacy_query, started, must_pass=result.end)
        if legacy_result.end > result.end or legacy_result.entries_over_budget is not None:
            return replace(legacy_result, prompt=query.prompt, is_legacy=True)
        return result

    def _find_in(self, caches: Sequence[Cache], query: PrefixQuery, started: float, *, must_pass: int) -> LookupResult:
        """`find` under one fingerprint of each model. A hit is taken only if it ends after `must_pass`."""
        prompt = query.prompt
        span = query.span
        result = LookupResult(prompt, span.start, span.start)
        if span.stop - span.stop % self.plan.alignment <= span.start:
            return result
        try:
            with contextlib.ExitStack() as pins:
                lookups = []
                for stored, cache in zip(self.models, caches, strict=True):
                    view = _with_lookup_settings(cache, stored, query.options)
                    lookup = view.lookup_chain(prompt, span, query.options.load_tiers, started)
                    pins.callback(lookup.unpin)
                    lookups.append(lookup)
                hit = self._hit_rule.longest_hit(lookups, query)
                result.attention_end = hit.attention_end
                result.shortfall = _explain_shortfall(lookups, hit)
                if hit.end > max(span.start, must_pass) and self._take_hit(hit, lookups, query, result):
                    result.hit = Hit(hit.end, lookups[0].tokens_by_tier(hit.end), pins.pop_all().close)
        except Exception as error:  # noqa: BLE001 (the engine boundary)
            fault = Bypass("fault", f"the lookup failed ({self._client.count_fault(error)})")
            return LookupResult(prompt, span.start, span.start, shortfall=fault)
        self._client.telemetry.record_timing("lookup", started)
        return result

    def _take_hit(self, hit: PrefixHit, lookups: list[ChainLookup], query: PrefixQuery, result: LookupResult) -> bool:
        """Bring the hit into RAM and put it in `result`. Return False if the budget has no room for it."""
        needed_entries = []
        pinned_bytes: dict[bytes, int] = {}
        for stored, lookup in zip(self.models, lookups, strict=True):
            chain = lookup.chain
            needed = _entries_to_load(stored, lookup, hit)
            needed_entries.append(needed)
            in_memory = [entry for entry, tier in enumerate(lookup.entry_tiers) if tier == protocol.MEMORY]
            pinned_bytes |= {
                chain.keys[entry]: stored.entry_bytes[entry % chain.entries_per_chunk] for entry in in_memory + needed
            }
        result.budget_share = self._pin_budget.reserve(pinned_bytes, force=query.ignores_budget)
        if result.budget_share is None:
            result.entries_over_budget = pinned_bytes
            return False
        for lookup, needed in zip(lookups, needed_entries, strict=True):
            lookup.prefetch(needed, query.is_wanted)
        result.end = hit.end
        result.first_needed_token = hit.first_needed_token
        return True


def _with_lookup_settings(cache: Cache, stored: StoredModel, options: RequestOptions) -> Cache:
    changes = {}
    if options.is_hand_off:
        changes["tail"] = True
    # One checkpoint saves computing the whole prefix, so its load is not weighed against one chunk's prefill.
    if options.await_tokens or stored.is_checkpointed:
        changes["always_load"] = True
    return cache.with_settings(**changes) if changes else cache


def _entries_to_load(stored: StoredModel, lookup: ChainLookup, hit: PrefixHit) -> list[int]:
    """Return the entries of one model that a hit loads, in order."""
    chain = lookup.chain
    num_entries = -(-hit.end // chain.chunk_size) * chain.entries_per_chunk
    entries: list[int] = []
    for kind, group_ids in enumerate(stored.group_ids):
        first_token = max(min(hit.first_needed_token[group_id] for group_id in group_ids), lookup.span.start)
        if first_token < hit.end:
            entries += range(
                first_token // chain.chunk_size * chain.entries_per_chunk + kind, num_entries, chain.entries_per_chunk
            )
    return sorted(entries)


def _explain_shortfall(lookups: list[ChainLookup], hit: PrefixHit) -> Bypass | None:
    """Return why the hit may be shorter than what is stored."""
    if any(lookup.too_slow for lookup in lookups):
        return Bypass("too_slow", protocol.TOO_SLOW)
    if hit.attention_end > hit.end:
        detail = f"attention KV is stored up to token {hit.attention_end}, but no recurrent state or window there"
        return Bypass("no_state", detail)
    return None


@dataclass(frozen=True, slots=True)
class _AlikeGroups:
    """KV cache groups that one manager can answer for, as they have one policy and their layers share entries."""

    manager: SingleTypeKVCacheManager
    group_ids: list[int]
    entries: tuple[tuple[int, int], ...]  # the model's index and the kind, for each of a chunk's entries with their KV
    needs_every_token: bool


class _StoredBlockPool:
    """Stands in for vLLM's `BlockPool`, and answers from a lookup. A block's hash is its index."""

    null_block = None

    def __init__(self, block_size: int, chunk_size: int, is_chunk_stored: list[bool], span: range) -> None:
        self.hash_block_size = block_size
        self._chunk_size = chunk_size
        self._is_chunk_stored = is_chunk_stored
        self._span = span  # from the tokens that vLLM has to the end of the last chunk

    def get_cached_block(self, block_index: int, group_ids: list[int]) -> tuple[bool] | None:
        start = block_index * self.hash_block_size
        end = start + self.hash_block_size
        return (True,) if self.stored_end(start, end) == end else None

    def stored_end(self, start: int, end: int) -> int:
        """Return how far, up to `end`, all tokens from `start` on are stored or in vLLM's own cache."""
        position = max(start, self._span.start)
        while position < min(end, self._span.stop) and self._is_chunk_stored[position // self._chunk_size]:
            position = min(position - position % self._chunk_size + self._chunk_size, self._span.stop)
        return min(position, end)


class HitRule:
    """Lets each KV cache group's own manager decide what hits, over a stand-in for vLLM's block pool.

    So full attention needs every chunk, a sliding window the last few, a recurrent layer one state, and a kind of
    layer that kvloom has never seen whatever its manager says.
    """

    def __init__(
        self,
        config: VllmConfig,
        plan: StoragePlan,
        models: Sequence[StoredModel],
        managers: Sequence[SingleTypeKVCacheManager],
    ) -> None:
        self._plan = plan
        self._keeps_media_whole = (
            config.scheduler_config.disable_chunked_mm_input or config.model_config.is_mm_prefix_lm
        )
        # With one group, vLLM takes a hit of any length. Its manager is still asked about whole blocks.
        self._block_size = plan.alignment if plan.alignment > 1 else managers[0].block_size
        alike: dict[tuple[object, ...], _AlikeGroups] = {}
        for group_id, group in plan.groups.items():
            entries = tuple(
                (model_index, kind)
                for model_index, stored in enumerate(models)
                for kind, group_ids in enumerate(stored.group_ids)
                if group_id in group_ids
            )
            manager = managers[group_id]
            policy = getattr(manager, "manager_config", None) or manager.kv_cache_spec
            needs_every_token = not (group.window and frees_early_blocks(manager))
            groups = alike.setdefault((policy, entries), _AlikeGroups(manager, [], entries, needs_every_token))
            groups.group_ids.append(group_id)
        self._groups = sorted(alike.values(), key=lambda groups: not groups.needs_every_token)

    def longest_hit(self, lookups: Sequence[ChainLookup], query: PrefixQuery) -> PrefixHit:
        """Return the longest hit that every group has. `lookups` has one for each model."""
        span = query.span
        pools = [(groups, self._make_pool(groups, lookups, span.start)) for groups in self._groups]
        attention_ends = [pool.stored_end(span.start, span.stop) for groups, pool in pools if groups.needs_every_token]
        end = self._align(query.prompt, min(attention_ends, default=span.stop))
        attention_end = end if attention_ends else span.start
        while end > span.start:  # shorten the hit until no group shortens it further
            first_needed_token: dict[int, int] = {}
            for groups, pool in pools:
                needed = range(end)
                if not groups.needs_every_token:
                    needed = self._ask_manager(groups.manager, pool, end, query.num_request_tokens)
                if needed.stop < end:
                    end = self._align(query.prompt, needed.stop)
                    break
                first_needed_token |= dict.fromkeys(groups.group_ids, needed.start)
            else:
                return PrefixHit(end, first_needed_token, attention_end)
        return PrefixHit(span.start, {}, attention_end)

    def _align(self, prompt: Prompt, end: int) -> int:
        return align_hit_end(prompt, end, self._plan.alignment, self._keeps_media_whole)

    def _make_pool(self, groups: _AlikeGroups, lookups: Sequence[ChainLookup], start: int) -> _StoredBlockPool:
        if groups.entries:
            tiers = [
                lookups[index].entry_tiers[kind :: lookups[index].chain.entries_per_chunk]
                for index, kind in groups.entries
            ]
            is_chunk_stored = list(map(all, zip(*tiers, strict=False)))
            stop = min(lookups[index].chain.num_tokens for index, _ in groups.entries)
        else:  # this node has no layer of these groups, so they count as stored as far as the first model could be
            is_chunk_stored = [True] * len(lookups[0].entry_tiers)
            stop = lookups[0].chain.num_tokens
        return _StoredBlockPool(self._block_size, self._plan.chunk_size, is_chunk_stored, range(start, stop))

    def _ask_manager(
        self, manager: SingleTypeKVCacheManager, pool: _StoredBlockPool, max_end: int, num_request_tokens: int
    ) -> range:
        """Return the tokens that a group needs for its longest hit up to `max_end`. The hit ends where they do."""
        block_size = self._block_size
        arguments = {
            "block_hashes": range(max_end // block_size),
            "max_length": max_end,
            "kv_cache_group_ids": [0],
            "block_pool": pool,
            "alignment_tokens": block_size,
        }
        if config := getattr(manager, "manager_config", None):
            # vLLM also gives a load the blocks that it retains before a window, so those must be stored too.
            if num_retained := getattr(config.params, "extra_retained_tokens", 0):
                window = config.params.sliding_window + num_retained
                config = config.replace_params(sliding_window=window, extra_retained_tokens=0)
            arguments |= {"block_size": block_size, "manager_config": config, "num_request_tokens": num_request_tokens}
        else:  # vLLM 0.32
            spec = manager.kv_cache_spec.copy_with_new_block_size(block_size)
            arguments |= {"kv_cache_spec": spec, "drop_eagle_block": False}
        (blocks,), end = manager.find_longest_cache_hit(**arguments)
        first_token = blocks.index(True) * block_size if True in blocks else end
        if self._plan.alignment == 1:
            end = pool.stored_end(end, max_end)
        return range(first_token, end)


class _BudgetShare:
    """A share of a `PinBudget`, which ends when this is dropped."""


class PinBudget:
    """Bounds the RAM that waiting requests pin. An entry that several of them need counts once. Threads share it."""

    def __init__(self, client: CacheClient) -> None:
        self._client = client
        self._used_bytes = 0
        self._num_users: dict[bytes, int] = {}  # by key
        self._ended_shares: deque[Mapping[bytes, int]] = deque()  # a queue, as a finalizer must not take the lock
        self._lock = threading.Lock()

    @property
    def has_room(self) -> bool:
        """Whether another hit may be pinned."""
        with self._lock:
            self._subtract_ended_shares()
            return not self._is_used_up()

    def reserve(self, entry_bytes: Mapping[bytes, int], *, force: bool = False) -> object | None:
        """Return a share for these entries, or None if the budget is used up. The last share may overshoot it."""
        with self._lock:
            self._subtract_ended_shares()
            added_bytes = sum(size for key, size in entry_bytes.items() if key not in self._num_users)
            if added_bytes and self._is_used_up() and not force:
                return None
            self._used_bytes += added_bytes
            for key in entry_bytes:
                self._num_users[key] = self._num_users.get(key, 0) + 1
        share = _BudgetShare()
        weakref.finalize(share, self._ended_shares.append, entry_bytes).atexit = False
        return share

    def _is_used_up(self) -> bool:
        if not self._used_bytes:
            return False
        capacity = self._client.memory_capacity  # 0 while the daemon is away
        return capacity > 0 and self._used_bytes >= capacity * MAX_PINNED_FRACTION

    def _subtract_ended_shares(self) -> None:
        while self._ended_shares:
            for key, size in self._ended_shares.popleft().items():
                self._num_users[key] -= 1
                if not self._num_users[key]:
                    del self._num_users[key]
                    self._used_bytes -= size
