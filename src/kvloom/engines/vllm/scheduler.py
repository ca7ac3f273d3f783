"""The connector's half in vLLM's scheduler: it decides what is loaded and saved, and moves no KV.

Invariant: a request's KV is saved only if all of it, what vLLM's own prefix cache supplied included, was computed by
the weights and the adapter that its keys name.
"""

import logging
import math
import time
import uuid
from collections import Counter
from collections.abc import Mapping
from concurrent import futures
from typing import Any

from kvloom import host
from kvloom.blend.recipe import NotBlended, Recipe
from kvloom.cache import Cache
from kvloom.compat.requests import reply_fields
from kvloom.engines.bypass import Bypass, Bypasses
from kvloom.engines.vllm import request as requests
from kvloom.engines.vllm.blocks import Blocks
from kvloom.engines.vllm.events import EngineEvents
from kvloom.engines.vllm.kv_events import KvEvents
from kvloom.engines.vllm.leftovers import Leftovers
from kvloom.engines.vllm.lookups import Found, look_up
from kvloom.engines.vllm.matching import Matching, disown
from kvloom.engines.vllm.media import Names, media_context
from kvloom.engines.vllm.messages import Move, Outcome, Report, Step, Tables
from kvloom.engines.vllm.notes import Notes
from kvloom.engines.vllm.plan import Plan, Rank, make_plan
from kvloom.engines.vllm.saves import Saves
from kvloom.engines.vllm.state import State
from kvloom.engines.vllm.weights import differences, total_heads
from kvloom.prompt import Prompt
from kvloom.workers import Workers

log = logging.getLogger("kvloom")

# The most that a step waits for lookups in all. Most are done by then, and a request that is put off loses a step.
GRACE_SECONDS = 0.002
LOOKUP_THREADS = 16
HAND_OFF_SECONDS = 0.01  # between looks for what a producer is still saving


class SchedulerSide:
    def __init__(self, config: Any, kv_cache_config: Any, cache: Cache, layerwise: bool) -> None:
        self.bypasses = Bypasses()
        self.loaded = Counter[str]()  # tokens of finished requests, by tier
        self.layerwise = layerwise
        self.blending = Matching(config, cache.settings)
        self._config, self._cache = config, cache
        self._notes = Notes(config, cache, bypasses=self.bypasses, not_blended=self.blending.refusals)
        self._chunk_size = cache.chunk_size
        self._in_blocks = len(kv_cache_config.kv_cache_groups) > 1 or kv_cache_config.needs_kv_cache_zeroing
        self._whole_media = config.scheduler_config.disable_chunked_mm_input or config.model_config.is_mm_prefix_lm
        self._media_names = Names(media_context(config))
        self._lookahead: int = config.num_prefill_lookahead_tokens
        self._differences = differences(config)
        self._threads = Workers("vllm-lookup", LOOKUP_THREADS)
        self._states: dict[str, State] = {}
        self._reports: dict[Rank, Report] = {}
        self._plan: Plan | None = None
        self._caches: list[Cache] = []
        self._step = Step()
        self._grace = GRACE_SECONDS
        self._unit = 1  # loads and saves end at multiples of this
        self._saves, self._blocks = Saves(), Blocks()
        self._leftovers = Leftovers(config)
        self.events = EngineEvents(self._leftovers.embeddings.emptied)
        self._unverified = 0  # answers still to come on the weights. One rank's change spoils the others' KV too.
        self._manager: Any = None
        self.kv_events: KvEvents | None = None
        self._unconfirmed: dict[str, Move] = {}  # loads that a forward pass is running on

    def bind(self, manager: Any) -> None:
        self._manager = manager
        # vLLM then sends `AllBlocksCleared`, at which routers forget every medium. So all must be published anew.
        self._leftovers.follow(manager, self._withdraw)
        if getattr(self._config.kv_events_config, "enable_kv_cache_events", False) and not self._lookahead:
            self.kv_events = KvEvents(self._cache, manager.block_pool.hash_block_size)

    def meet(self, reports: dict[Rank, Report]) -> None:
        if not self._reports:  # the workers report again when they wake from sleep
            self._reports = reports
            checkpoints = {report.checkpoint for report in reports.values()}
            self._replan(checkpoints.pop() if len(checkpoints) == 1 else None, frozenset())
            self.blending.meet(reports.values(), whole_blocks=self._unit > 1)

    def reset(self, changes: Mapping[str, int]) -> None:
        """From now on, nothing that was stored before can hit. `changes` has the step that first saw each one."""
        log.warning("the weights have changed or may have, so KV is now reused only within this run of the engine")
        self._leftovers.weights_changed(max(changes.values(), default=self._step.number))
        self._replan(None, frozenset(changes))
        self._withdraw()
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
            if state.may_load and self._saves and self._waits_for_a_save(state):
                return None
            state.text = None
            state.lookup = self._threads.submit(self._look_up, state, self._caches, request.all_token_ids[:], held)
        started = time.monotonic()
        done = futures.wait([state.lookup], max(self._grace, 0)).done
        self._grace -= time.monotonic() - started
        if not done:
            return None
        if error := state.lookup.exception():
            state.may_load, state.lookup = False, None
            self._stop_saving(state, error if isinstance(error, Bypass) else Bypass("error", repr(error)))
            return 0
        found = state.lookup.result()
        if found.start > held or (found.recipe and found.start != held):  # vLLM has lost or gained blocks since
            state.lookup = None
            return None
        if found.short_of_hand_off and time.monotonic() < state.arrived + self._cache.settings.timeout:
            state.lookup = None
            return None
        return max(0, found.end - held)

    def allocated(self, request: Any, tables: Tables, external: int) -> None:
        state = self._states.get(request.request_id)
        if state is None or state.lookup is None:
            return
        lookup, state.lookup = state.lookup, None
        if not lookup.done() or state.who is None:  # vLLM did not wait for the answer
            state.may_save = False
            return
        found = lookup.result()
        self._check_origin(state)
        state.not_blended = found.not_blended
        if found.short_of_hand_off:
            state.reason = self.bypasses.count(Bypass("hand_off", "the producer's KV did not arrive in time"))
        elif found.shortfall:
            state.reason = self.bypasses.count(found.shortfall)
        if external:
            self._cache.hand_over(found.prompt)
            state.loading, end = found, state.held + external
            recipe = found.recipe if end == found.end else None  # a blend that vLLM has cut fails, as a short load
            place = request.request_id, found.prompt, state.held, end, tables
            move = Move(*place, state.lora_id, recipe=recipe, tail=state.options.in_hand_off)
            if self._cache.lossy:
                self._disown(state, state.held)
            self._step.loads.append(move)
            self._step.given_out |= self._blocks.starting_at(state.held, tables)
            if self.layerwise:
                self._unconfirmed[move.name] = move
            if not request.num_preemptions:
                state.tiers = found.tiers(external)
            if recipe:
                self._note_blend(state, recipe)
            elif not (state.held or state.options.hands_off):  # a consumer needs it all on the shared tiers
                state.saved = max(state.saved, end)
            self._publish(state, found.prompt, end)
        else:
            self._notes.served(state, found)

    def tiers(self, request: Any, tokens: int) -> dict[str, int]:
        state = self._states.get(request.request_id)
        if not (state and state.loading):
            return {}
        exact = Counter(state.loading.tiers(tokens))
        return exact + Counter(memory=tokens - exact.total())  # the rest is blended

    def next_step(self, output: Any) -> Step:
        step, self._step, self._grace = self._step, Step(self._step.number + 1), GRACE_SECONDS
        step.idle = not output.total_num_scheduled_tokens
        if not step.idle:
            self._leftovers.computed(step.number)
        step.given_out |= self._blocks.given_out(output)
        if self.events.slept and (step.loads or not step.idle):
            step.verify, self.events.slept = True, False
            self._unverified += len(self._reports)
        for scheduled in filter(None, map(self._states.get, output.num_scheduled_tokens)):
            scheduled.time_prefill(self._cache)
        for name, count in () if self._unverified else output.num_scheduled_tokens.items():
            state = self._states.get(name)
            if state is None or (self._unconfirmed and (state.loading or state.held)):
                continue  # it computes on KV that may yet prove not to have been loaded
            end = state.may_save and state.next_save(count, self._cache.settings, self._chunk_size, self._unit)
            if end and state.who:
                request, tables = state.request, output.kv_connector_block_state.get_block_ids(name)
                start = state.saved - state.saved % self._chunk_size
                prompt, state.saved = state.who.prompt(request.all_token_ids[: end + self._lookahead]), end
                has_state = end == request.num_computed_tokens + count
                place = next(self._saves.names), prompt, start, end, tables
                tail, ttl = state.options.hands_off, state.options.ttl
                save = Move(
                    *place, state.lora_id, has_state, approximate_from=state.approximate_from, tail=tail, ttl=ttl
                )
                step.saves.append(save)
                self._saves.started(save)
                self._publish(state, prompt, end)
        return step

    def hear(self, outcome: Outcome | None, received: set[str]) -> None:
        outcome = outcome or Outcome()
        self._saves.done(outcome.saves_done, len(self._reports))
        self._unverified -= len(outcome.verified)
        for name, reached in outcome.short_loads:
            if (state := self._states.get(name)) and state.loading:
                state.may_load, state.saved = False, 0  # a second hit could fail again, for ever
                state.recipe = None if state.recipe is state.loading.recipe else state.recipe
                state.tiers = state.loading.tiers(min(sum(state.tiers.values()), max(0, reached - state.held)))
                state.reason = self.bypasses.count(Bypass("short_load", "a part of the hit was lost, and recomputed"))
                self._notes.served(state, state.loading, short=True)
            if move := self._unconfirmed.get(name):  # vLLM has cached its blocks as if they were whole
                others = [self._manager.get_block_ids(other) for other in self._states if other != name]
                self._manager.evict_blocks(self._blocks.spoilt(move, reached, others))
        for name in {*received, *outcome.layered_loads_done}:
            self._unconfirmed.pop(name, None)
            if (state := self._states.get(name)) and state.loading:
                self._notes.served(state, state.loading)
                state.loading = None
        for lora_id, adapter in outcome.adapter_loads:
            self._leftovers.adapter_loaded(lora_id, adapter)
            for state in self._states.values():
                if state.who and state.lora_id == lora_id and state.who.extras.adapter != adapter:
                    self._stop_saving(state, Bypass("adapter", "the loaded adapter is not the one in its files"))
        for state in self._states.values() if outcome.adapter_loads else ():
            self._check_origin(state)
        if self._plan and not self._plan.weight_changes.issuperset(changes := dict(outcome.weight_changes)):
            self.reset(changes)

    def finish(self, request: Any) -> dict[str, Any]:
        """The reply's `kv_transfer_params`. A producer's are ready to be sent on to its consumer."""
        state = self._states.pop(request.request_id, None) or State(request)
        if state.lookup:
            state.lookup.cancel()
        state.time_prefill(self._cache)
        self._notes.finished(state)
        self.loaded.update(state.tiers)
        counts = {"prompt_tokens": request.num_prompt_tokens, "exact_tokens": sum(state.tiers.values())}
        reason = state.reason or (state.who.reason if state.who else None)
        counts |= self.blending.count(state.recipe, state.not_blended) | {"tiers": state.tiers, "reason": reason}
        counts |= {"codec": self._cache.settings.codec} if self._cache.lossy else {}
        reply = {"kvloom": counts} | reply_fields(request.kv_transfer_params or {}, *state.noted or (state.held, 0))
        return reply | ({requests.AWAIT: state.handed_off(self._unit)} if state.options.hands_off else {})

    def close(self) -> None:
        self._states.clear()
        self._threads.shutdown()
        self._notes.close()
        if self.kv_events:
            self.kv_events.close()
        self._cache.close()

    def _replan(self, checkpoint: str | None, changes: frozenset[str]) -> None:
        ranks = {rank: (report.node, report.layers) for rank, report in self._reports.items()}
        heads = total_heads(self._config)
        plan = make_plan(ranks, checkpoint or uuid.uuid4().hex, self._differences, heads, changes, self._chunk_size)
        self._plan = self._step.plan = plan
        self._chunk_size = plan.chunk_size
        self._blocks = Blocks(plan)
        # Other nodes are taken to hold what this one does. Where one does not, the load is short.
        models = plan.models.get(host.node(), ())
        self._caches = [self._cache.for_model(model, window_only=True, chunk_size=plan.chunk_size) for model in models]
        self._notes.introduce(self._caches)
        if not self._caches:
            log.warning("no worker runs on the scheduler's node, so nothing will be loaded")
        self._unit = math.lcm(*(layer.block_size for layer in plan.layers if self._in_blocks or layer.opaque))
        if any(layer.opaque and self._chunk_size % layer.block_size for layer in plan.layers):
            raise ValueError(f"with this KV layout, 'chunk_size' must be a multiple of the block size, {self._unit}")
        if self._cache.lossy and any(layer.opaque and not layer.recurrent for layer in plan.layers):
            raise ValueError("a lossy 'codec' must tell tokens from channels, which this KV layout does not show")
        if self.layerwise and not plan.is_simple:
            raise ValueError("'layerwise' needs a model whose layers all have full attention, in one shape")

    def _admit(self, request: Any) -> State:
        state = self._states[request.request_id] = State(request)
        self._notes.admitted(state)
        if request.lora_request:
            self._leftovers.adapter_used(request.lora_request)
        role = self._config.kv_transfer_config
        try:
            state.options = requests.read_options(request.kv_transfer_params)
        except Bypass as bypass:
            state.may_load = False
            self._stop_saving(state, bypass)
            return state
        skips_reading = any(getattr(request, f"skip_reading_{what}", False) for what in ("external_kv", "prefix_cache"))
        # A producer loads too, in a hand-off: the chat's earlier turns are no less worth skipping there.
        loads = role.is_kv_consumer or state.options.hands_off
        state.may_load = loads and not state.options.skip_load and not skips_reading
        if self._cache.lossy and (state.options.exact or self.blending.cannot_disown(request)):
            state.may_load = False
        state.may_save = role.is_kv_producer and not state.options.skip_save
        return state

    def _look_up(self, state: State, caches: list[Cache], tokens: list[int], held: int) -> Found:
        state.who = state.who or requests.identify(state.request, state.options, self._media_names, self._config)
        span = range(held, len(tokens) - max(self._lookahead, 1))  # the last token is computed, for its logits
        not_blended = None
        try:
            for cache in caches[: self._may_blend(state)]:
                if found := self.blending.look_up(cache, state.request, state.who.prompt(tokens), held, state.options):
                    return found
        except NotBlended as why:
            not_blended = str(why)
        if state.options.in_hand_off:
            always = self._cache.settings.always_load or state.options.await_tokens > 0
            caches = [cache.with_settings(tail=True, always_load=always) for cache in caches]
        found = look_up(caches if state.may_load else [], state.who, tokens, span, self._unit, self._whole_media)
        found.not_blended, awaited = not_blended, min(state.options.await_tokens, span.stop - span.stop % self._unit)
        if state.may_load and found.end < awaited:
            found.short_of_hand_off = True
            time.sleep(HAND_OFF_SECONDS)
        return found

    def _may_blend(self, state: State) -> bool:
        return self._cache.settings.blend and state.may_load and not (state.options.exact or state.options.in_hand_off)

    def _note_blend(self, state: State, recipe: Recipe) -> None:
        recipe.report()
        state.recipe = state.recipe or recipe
        if (position := recipe.approximate_from) is not None:
            self._disown(state, position)
            state.approximate_from = (
                position if state.approximate_from is None else min(position, state.approximate_from)
            )

    def _disown(self, state: State, position: int) -> None:
        first = disown(state.request, position, self._manager.block_pool.hash_block_size)
        state.disowned_from = first if state.disowned_from is None else min(first, state.disowned_from)

    def _publish(self, state: State, prompt: Prompt, end: int) -> None:
        if self.kv_events and self._caches:
            end = end if state.disowned_from is None else min(end, state.disowned_from)
            self.kv_events.offer(self._caches[0], state.request, prompt, end)

    def _withdraw(self) -> None:
        if self.kv_events:
            self.kv_events.withdraw_all()

    def _waits_for_a_save(self, state: State) -> bool:
        request, tags = state.request, state.options.tags
        if time.monotonic() > state.arrived + self._cache.settings.timeout:
            return False
        state.text = state.text or Prompt(request.all_token_ids[self._lookahead :], salt=request.cache_salt, tags=tags)
        if self._may_blend(state) and not self.blending.never and self._saves.would_match(state.text, state.held):
            return True
        return self._saves.would_lengthen(request, state.text, state.lora_id, state.held, self._chunk_size)

    def _check_origin(self, state: State) -> None:
        adapter = state.who.extras.adapter if state.who else None
        if state.who and state.may_save and (doubt := self._leftovers.doubt(state.request, adapter, state.held > 0)):
            self._stop_saving(state, doubt)

    def _stop_saving(self, state: State, why: Bypass) -> None:
        state.may_save, state.reason = False, self.bypasses.count(why)
