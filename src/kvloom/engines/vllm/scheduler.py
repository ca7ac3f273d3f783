"""The connector's half in vLLM's scheduler: it decides what is loaded and saved, and moves no KV.

Invariant: a request's KV is saved only if all of it, what vLLM's own prefix cache supplied included, was computed by
the weights and the adapter that its keys name.
"""

import itertools
import logging
import math
import time
import uuid
from collections import Counter, defaultdict
from concurrent import futures
from dataclasses import dataclass, field
from typing import Any

from kvloom import host
from kvloom.cache import Cache
from kvloom.engines.bypass import Bypass, Bypasses
from kvloom.engines.vllm import request as requests
from kvloom.engines.vllm.lookups import Found, look_up
from kvloom.engines.vllm.messages import Move, Outcome, Report, Step, Tables
from kvloom.engines.vllm.plan import Plan, Rank, make_plan
from kvloom.engines.vllm.weights import differences
from kvloom.keys import TAIL_STEP
from kvloom.workers import Workers

log = logging.getLogger("kvloom")

# The most that a step waits for lookups in all. Most are done by then, and a request that is put off loses a step.
GRACE_SECONDS = 0.002
LOOKUP_THREADS = 16


@dataclass(eq=False, slots=True)
class _State:
    request: Any
    options: requests.Options = field(default_factory=requests.Options)
    who: requests.Who | None = None
    lookup: futures.Future[Found] | None = None
    held: int = 0  # by vLLM, when it last asked
    may_load: bool = True
    may_save: bool = True
    loading: Found | None = None
    tiers: dict[str, int] = field(default_factory=dict)
    saved: int = 0
    reason: str | None = None


class SchedulerSide:
    def __init__(self, config: Any, kv_cache_config: Any, cache: Cache) -> None:
        self.bypasses = Bypasses()
        self.layerwise = cache.settings.layerwise
        self._config, self._cache = config, cache
        self._chunk_size = cache.chunk_size
        self._in_blocks = len(kv_cache_config.kv_cache_groups) > 1 or kv_cache_config.needs_kv_cache_zeroing
        self._whole_media = config.scheduler_config.disable_chunked_mm_input or config.model_config.is_mm_prefix_lm
        self._media_context = requests.media_context(config)
        self._threads = Workers("vllm-lookup", LOOKUP_THREADS)
        self._states: dict[str, _State] = {}
        self._reports: dict[Rank, Report] = {}
        self._plan: Plan | None = None
        self._caches: list[Cache] = []
        self._step = Step()
        self._grace = GRACE_SECONDS
        self._unit = 1  # loads and saves end at multiples of this
        self._names = map(str, itertools.count())
        self._saving: dict[str, Move] = {}
        self._saves_done = Counter[str]()
        self._stale_prefixes = False  # vLLM's own cache may hold KV of earlier weights
        self._adapters: dict[tuple[str, str], set[str | None]] = defaultdict(set)  # by what vLLM's cache knows of one

    def meet(self, reports: dict[Rank, Report]) -> None:
        if not self._reports:  # the workers report again when they wake from sleep
            self._reports = reports
            checkpoints = {report.checkpoint for report in reports.values()}
            self._replan(checkpoints.pop() if len(checkpoints) == 1 else None, frozenset())

    def reset(self, changes: frozenset[str] = frozenset()) -> None:
        """From now on, nothing that was stored before can hit."""
        if self._plan:
            self._replan(None, self._plan.weight_changes | changes)
        self._stale_prefixes = bool(changes)
        for state in self._states.values():
            state.lookup, state.saved = None, 0
            if state.request.num_computed_tokens:
                self._stop_saving(state, Bypass("model_changed", "the weights changed during the request"))

    def match(self, request: Any, held: int) -> int | None:
        """Tokens that can be loaded past those that vLLM holds, or None while that is not known."""
        state = self._states.get(request.request_id) or self._admit(request)
        state.held = held
        if not (state.may_load or state.may_save):
            return 0
        if state.lookup is None:
            tokens = request.all_token_ids[:]
            if state.may_load and any(self._is_saving_for(save, tokens, held) for save in self._saving.values()):
                return None
            state.lookup = self._threads.submit(self._look_up, state, self._caches, tokens, held)
        started = time.monotonic()
        done = futures.wait([state.lookup], max(self._grace, 0)).done
        self._grace -= time.monotonic() - started
        if not done:
            return None
        if error := state.lookup.exception():
            state.may_load, state.lookup = False, None
            self._stop_saving(state, error if isinstance(error, Bypass) else Bypass("error", repr(error)))
            return 0
        if (found := state.lookup.result()).start > held:  # vLLM has lost blocks since
            state.lookup = None
            return None
        return max(0, found.end - held)

    def allocated(self, request: Any, tables: Tables, external: int) -> None:
        state = self._states.get(request.request_id)
        if state is None or state.lookup is None or not state.lookup.done():
            return
        found, state.lookup = state.lookup.result(), None
        if lora := request.lora_request:
            self._adapters[lora.lora_name, lora.lora_path].add(found.prompt.adapter)
        if request.num_computed_tokens == 0 and state.held and self._has_stale_prefixes(request):
            self._stop_saving(state, Bypass("stale_prefix", "vLLM's own cache may hold stale KV"))
        if external:
            self._cache.hand_over(found.prompt)
            state.loading, end = found, state.held + external
            self._step.loads.append(Move(request.request_id, found.prompt, state.held, end, tables, _lora_id(request)))
            self._step.given_out.update(*tables)
            if not request.num_preemptions:
                state.tiers = found.tiers(external)
            if not state.held:
                state.saved = max(state.saved, end)

    def tiers(self, request: Any, tokens: int) -> dict[str, int]:
        state = self._states.get(request.request_id)
        return state.loading.tiers(tokens) if state and state.loading else {}

    def next_step(self, output: Any) -> Step:
        step, self._step, self._grace = self._step, Step(), GRACE_SECONDS
        step.idle = not output.total_num_scheduled_tokens
        new_tables = [new.block_ids for new in output.scheduled_new_reqs] + output.scheduled_cached_reqs.new_block_ids
        step.given_out.update(*(table for tables in new_tables if tables for table in tables))
        unconfirmed = self.layerwise and any(state.loading for state in self._states.values())
        for name, count in output.num_scheduled_tokens.items():
            state = self._states.get(name)
            if state is None or (self.layerwise and (state.loading or (state.held and unconfirmed))):
                continue  # it computes on KV that may yet prove not to have been loaded
            if state.may_save and (end := self._next_save(state, count)) and state.who:
                request, tables = state.request, output.kv_connector_block_state.get_block_ids(name)
                start = state.saved - state.saved % self._chunk_size
                prompt, state.saved = state.who.prompt(request.all_token_ids[:end]), end
                has_state = end == request.num_computed_tokens + count
                save = Move(next(self._names), prompt, start, end, tables, _lora_id(request), has_state)
                step.saves.append(save)
                self._saving[save.name] = save
        return step

    def hear(self, outcome: Outcome | None, received: set[str]) -> None:
        outcome = outcome or Outcome()
        self._saves_done.update(outcome.saves_done)
        for name in {name for name in outcome.saves_done if self._saves_done[name] == len(self._reports)}:
            del self._saves_done[name], self._saving[name]
        for name, reached in outcome.short_loads:
            if (state := self._states.get(name)) and state.loading:
                state.may_load, state.saved = False, 0  # a second hit could fail again, for ever
                state.tiers = state.loading.tiers(min(sum(state.tiers.values()), max(0, reached - state.held)))
                state.reason = self.bypasses.count(Bypass("short_load", "a part of the hit was lost, and recomputed"))
        if outcome.short_loads and self.layerwise:  # a forward pass ran on the gap, and vLLM has cached the result
            self._stale_prefixes = True
            for state in [state for state in self._states.values() if state.held]:
                self._stop_saving(state, Bypass("stale_prefix", "a load failed under a forward pass"))
        for name in {*received, *outcome.layered_loads_done} & self._states.keys():
            self._states[name].loading = None
        for lora_id, adapter in outcome.adapter_loads:
            for state in self._states.values():
                if (lora := state.request.lora_request) and lora.lora_int_id == lora_id:
                    self._adapters[lora.lora_name, lora.lora_path].add(adapter)
                    if state.who and state.who.extras.adapter != adapter:
                        self._stop_saving(state, Bypass("adapter", "the loaded adapter is not the one in its files"))
        if self._plan and (changes := frozenset(outcome.weight_changes) - self._plan.weight_changes):
            log.warning("the weights changed, so KV is now reused only within this run of the engine")
            self.reset(changes)

    def finish(self, request: Any) -> dict[str, Any]:
        """What the reply says."""
        state = self._states.pop(request.request_id, None) or _State(request)
        if state.lookup:
            state.lookup.cancel()
        counts = {"prompt_tokens": request.num_prompt_tokens, "exact_tokens": sum(state.tiers.values())}
        reason = state.reason or (state.who.reason if state.who else None)
        return counts | {"blended_tokens": 0, "recomputed_tokens": 0, "tiers": state.tiers, "reason": reason}

    def close(self) -> None:
        self._states.clear()
        self._threads.shutdown()
        self._cache.close()

    def _replan(self, checkpoint: str | None, changes: frozenset[str]) -> None:
        ranks = {rank: (report.node, report.layers) for rank, report in self._reports.items()}
        heads = self._config.model_config.get_total_num_kv_heads()
        plan = make_plan(ranks, checkpoint or uuid.uuid4().hex, differences(self._config), heads, changes)
        self._plan = self._step.plan = plan
        self._chunk_size = plan.chunk_size or self._cache.chunk_size
        # Other nodes are taken to hold what this one does. Where one does not, the load is short.
        models = plan.models.get(host.node(), ())
        self._caches = [self._cache.for_model(model, window_only=True, chunk_size=plan.chunk_size) for model in models]
        if not self._caches:
            log.warning("no worker runs on the scheduler's node, so nothing will be loaded")
        self._unit = math.lcm(*(layer.block_size for layer in plan.layers if self._in_blocks or layer.opaque))
        if any(layer.opaque and self._chunk_size % layer.block_size for layer in plan.layers):
            raise ValueError(f"with this KV layout, 'chunk_size' must be a multiple of the block size, {self._unit}")
        if self.layerwise and not plan.is_simple:
            raise ValueError("'layerwise' needs a model whose layers all have full attention, in one shape")

    def _admit(self, request: Any) -> _State:
        state = self._states[request.request_id] = _State(request)
        role = self._config.kv_transfer_config
        try:
            state.options = requests.read_options(request.kv_transfer_params)
        except Bypass as bypass:
            state.may_load = False
            self._stop_saving(state, bypass)
            return state
        skips_reading = any(getattr(request, f"skip_reading_{what}", False) for what in ("external_kv", "prefix_cache"))
        state.may_load = role.is_kv_consumer and not state.options.skip_load and not skips_reading
        state.may_save = role.is_kv_producer and not state.options.skip_save
        return state

    def _look_up(self, state: _State, caches: list[Cache], tokens: list[int], held: int) -> Found:
        who = state.who = state.who or requests.identify(state.request, state.options, self._media_context)
        span = range(held, len(tokens) - 1)  # the last token is always computed, for its logits
        return look_up(caches if state.may_load else [], who, tokens, span, self._unit, self._whole_media)

    def _is_saving_for(self, save: Move, tokens: list[int], held: int) -> bool:
        """Whether a save that is under way would lengthen the hit. Waiting for it beats computing the same KV."""
        probe = min(max(save.start, held) + self._chunk_size, save.end)
        return held < probe < len(tokens) and save.prompt.tokens[:probe] == tokens[:probe]

    def _next_save(self, state: _State, scheduled: int) -> int | None:
        """Where a save after this step would end, if it would add anything."""
        request, settings = state.request, self._cache.settings
        most = request.num_tokens if settings.save_generated else request.num_prompt_tokens  # drafts may be rejected
        most = min(most, state.options.max_offload_tokens, state.who.known_tokens if state.who else 0)
        end = min(request.num_computed_tokens + scheduled, most)
        ends_prompt = request.num_computed_tokens < request.num_prompt_tokens <= end
        end -= end % math.lcm(self._unit, TAIL_STEP) if settings.tail and ends_prompt else end % self._chunk_size
        return end if end > state.saved + 1 else None  # a hit of the whole prompt is one token short

    def _has_stale_prefixes(self, request: Any) -> bool:
        lora = request.lora_request
        return self._stale_prefixes or bool(lora and len(self._adapters[lora.lora_name, lora.lora_path]) > 1)

    def _stop_saving(self, state: _State, why: Bypass) -> None:
        state.may_save, state.reason = False, self.bypasses.count(why)


def _lora_id(request: Any) -> int | None:
    return request.lora_request.lora_int_id if request.lora_request else None
