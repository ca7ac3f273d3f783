"""The connector's half in vLLM's scheduler: it decides what is loaded and saved, and moves no KV.

Invariant: a request's KV is saved only if all of it, what vLLM's own prefix cache supplied included, was computed by
the weights and the adapter that its keys name.
"""

import contextlib
import itertools
import logging
import sys
import uuid
from collections import Counter
from collections.abc import Generator, Iterable, Iterator, Mapping
from typing import Any

from kvloom.checkpoint import Identity, Unidentified
from kvloom.client.cache_client import CacheClient
from kvloom.config.lmcache.requests import reply_fields
from kvloom.core import host
from kvloom.core.prompt import Prompt
from kvloom.engines.bypass import Bypass, Bypasses
from kvloom.engines.vllm import patches
from kvloom.engines.vllm.block_refs import BlockRefs
from kvloom.engines.vllm.kv_events import KvEvents
from kvloom.engines.vllm.lookups import GRACE_SECONDS, Lookups
from kvloom.engines.vllm.matching import Matching, disown, note_blend
from kvloom.engines.vllm.messages import LoadSpec, Outcome, Report, Step
from kvloom.engines.vllm.plan import Plan, Rank, RankLayers, make_plan
from kvloom.engines.vllm.prefix_lookup import LookupResult, PrefixLookup
from kvloom.engines.vllm.reporter import Reporter
from kvloom.engines.vllm.request import AWAIT, read_hints, read_options
from kvloom.engines.vllm.request_state import Phase, RequestState
from kvloom.engines.vllm.samples import SampleReplies
from kvloom.engines.vllm.saves import Save, SavePlanner, SavesInFlight
from kvloom.engines.vllm.stale import StalePrefixTracker
from kvloom.engines.vllm.step_builder import StepBuilder
from kvloom.engines.vllm.support import FAULT, LOSSY_NEEDS_PLAIN_KV, Refusal
from kvloom.engines.vllm.weights import differences, engine_identity, total_heads

log = logging.getLogger("kvloom")

LAYERWISE_IS_OFF = (
    "'layerwise' is off: it needs --no-async-scheduling, layers that all have full attention in one shape, "
    "and no pipeline, drafts, blend or lossy codec"
)


class SchedulerSide:
    def __init__(
        self, config: Any, kv_cache_config: Any, client: CacheClient, layerwise: bool, has_siblings: bool
    ) -> None:
        """With `has_siblings`, it is one of the connectors of a `MultiConnector`."""
        self.layerwise = layerwise
        self.bypasses = Bypasses()
        self.loaded_tokens = Counter[str]()  # of finished requests, by tier
        self.matching = Matching(config, client.settings)
        self.kv_events: KvEvents | None = None
        self._config = config
        self._client = client
        self._has_siblings = has_siblings
        self._takes_whole_blocks = len(kv_cache_config.kv_cache_groups) > 1 or kv_cache_config.needs_kv_cache_zeroing
        self._differences = differences(config)
        self._lookups = Lookups(config, client, self.matching)
        self._reporter = Reporter(config, client, bypasses=self.bypasses, not_blended=self.matching.refusals)
        self._stale = StalePrefixTracker(config)
        self._states: dict[str, RequestState] = {}
        self._prompt_ids = itertools.count()
        self._builder = StepBuilder()
        self._sample_replies = SampleReplies()
        self._just_allocated: dict[RequestState, int] = {}  # in this step, with the tokens that kvloom loads
        self._unconfirmed: dict[str, LoadSpec] = {}  # loads that a forward pass is running on

        self._reports: dict[Rank, Report] = {}
        self._plan: Plan | None = None
        self._prefixes: PrefixLookup | None = None
        self._planner: SavePlanner | None = None
        self._not_caching: str | None = "vLLM did not pass on its workers' handshake"
        self._no_identity: str | None = None  # why KV is reused only within this run
        self._must_verify = False  # something has run that could change the weights
        self._slept = False
        self._reset_is_for_sleep = False
        self._unverified = 0  # answers still to come on the weights. One rank's change spoils the others' KV too.
        self._sees_edits = patches.listen_to_engine(self, config)

    # The engine's life

    def bind(self, manager: Any) -> None:
        self._manager = manager
        self._hash_block_size: int = manager.block_pool.hash_block_size
        first_group = manager.coordinator.single_type_managers[0]
        self._hits_inside_blocks = first_group.cache_hit_alignment_tokens < first_group.scheduler_block_size
        self._refs = BlockRefs(manager.block_pool)
        self.saves = SavesInFlight(self._refs, self._hash_block_size)
        otherwise = "after a change of the weights, requests that hit vLLM's own cache are not saved"
        patches.wrap(manager, "reset_prefix_cache", self._around_prefix_cache_reset, otherwise=otherwise)
        publishes = getattr(self._config.kv_events_config, "enable_kv_cache_events", False)
        if publishes and not self._config.num_prefill_lookahead_tokens:
            self.kv_events = KvEvents(self._client, self._hash_block_size)

    def on_handshake(self, reports: dict[Rank, Report]) -> None:
        if self._reports:  # the workers report again when they wake from sleep
            return
        self._reports = reports
        if reason := next(filter(None, (report.not_cached for report in reports.values())), None):
            self.stop_caching(reason)
            return
        try:
            if not self._sees_edits:
                raise Unidentified("calls to this vLLM's workers cannot be watched")
            identity = engine_identity(self._config, {rank: report.weights for rank, report in reports.items()})
        except Unidentified as doubt:
            identity = self._name_for_this_run(str(doubt))
        plan = self._replan(identity, frozenset())
        self.matching.on_handshake(reports.values(), whole_blocks=plan.alignment > 1)

    def on_sleep(self, resets_connector: bool) -> None:
        """vLLM resets a connector before it sleeps. The workers check the weights instead, so that KV can be kept."""
        self._slept = True
        self._reset_is_for_sleep = resets_connector

    def on_worker_call(self, is_for_sleep: bool) -> None:
        self._must_verify = True
        self._slept |= is_for_sleep

    def on_request_in_process(self) -> None:
        """Between two batches, such a program may have edited the model. It cannot reach other processes' ranks."""
        self._must_verify |= len(self._reports) == 1 and not self._states

    def on_encoder_cache_reset(self) -> None:
        self._stale.on_encoder_cache_reset()

    def on_reset(self) -> None:
        is_for_sleep, self._reset_is_for_sleep = self._reset_is_for_sleep, False
        if not is_for_sleep:
            self._on_weights_changed({})

    def stop_caching(self, reason: str) -> None:
        """Load and save nothing more in this run of the engine."""
        log.warning("nothing will be cached: %s", reason)
        self._not_caching = reason
        for state in self._states.values():
            self._bypass(state, Bypass("disabled", reason))

    def close(self) -> None:
        self._states.clear()
        self._lookups.close()
        self._reporter.close()
        if self.kv_events:
            self.kv_events.close()
        self._client.close()

    # A request's life

    def num_matched_tokens(self, request: Any, num_local_tokens: int) -> int | None:
        """Return the tokens that can be loaded past those in vLLM's own cache, or None while that is not known."""
        state = self._states.get(request.request_id) or self._admit(request)
        state.num_local_tokens = num_local_tokens
        with self._as_miss(state):
            if self._has_siblings and self._hits_inside_blocks:  # to tell it from what another connector loads
                state.num_local_tail_tokens = self._manager.get_computed_blocks(request)[1] - num_local_tokens
            if state.phase is Phase.RUNNING:  # it was preempted, or its load failed
                self._release_blocks(state)
                state.enter(Phase.WAITING)
            if self._prefixes and (state.may_load or state.may_save):
                result = self._lookups.poll(state, self._prefixes, self.saves)
                if result is None:
                    return None
                if self._planner and state.may_save:
                    self._planner.ask_for_checkpoint(state, max(result.end, num_local_tokens), result.attention_end)
                return max(result.end - num_local_tokens, 0)
        return 0

    def on_allocated(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        """vLLM has given a request blocks, of which kvloom is to fill so many tokens. It calls again after a load."""
        state = self._states.get(request.request_id)
        if state is None or state.phase in (Phase.LOADING, Phase.RUNNING):
            return
        self._just_allocated[state] = num_external_tokens
        state.saves.prefill_end = request.num_tokens
        state.saves.due_at = 0 if state.may_save else sys.maxsize
        lookup = state.lookup
        state.enter(Phase.RUNNING)
        if lookup is None or lookup.cancelled() or not lookup.done() or state.identified is None:
            if state.identified is None:  # vLLM does not wait for a request that must not read the cache
                state.may_save = False
            return
        result = lookup.result()[1]
        state.report.not_blended = result.not_blended
        if result.short_of_hand_off:
            self._note(state, Bypass("hand_off", "the producer's KV did not arrive in time"))
        elif result.shortfall:
            self._note(state, result.shortfall)
        elif state.num_local_tokens + num_external_tokens < result.end:
            self._note(state, Bypass("not_taken", "vLLM took less than the hit, or chose another source for it"))
        if num_external_tokens:
            self._start_load(state, result, blocks, num_external_tokens)
        else:
            self._reporter.on_served(state, result)

    def fail_load(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        """After a fault in `on_allocated`: have the workers report the load as failed, as vLLM waits for it."""
        state = self._states.get(request.request_id)
        if num_external_tokens:
            start = state.num_local_tokens if state else 0
            span = range(start, start + num_external_tokens)
            self._note_load(self._builder.add_failing_load(request.request_id, span, blocks.get_block_ids()))
        if state:
            self._bypass(state, Bypass("error", FAULT))

    def hit_tiers(self, request: Any, tokens: int) -> dict[str, int]:
        state = self._states.get(request.request_id)
        if not (state and state.load):
            return {}
        exact = Counter(state.load.tiers(tokens))
        return exact + Counter(memory=tokens - exact.total())  # the rest is blended

    def on_finished(self, request: Any) -> dict[str, Any]:
        """Return the reply's `kv_transfer_params`. A producer's are ready to be sent on to its consumer."""
        state = self._states.pop(request.request_id, None) or RequestState(request, prompt_id=-1)
        self._just_allocated.pop(state, None)
        self._stale.on_finished(request)
        with self._as_miss(state):
            if self._planner and state.phase is Phase.RUNNING and self._can_save_now(state):
                self._add_saves(self._planner.at_finish(state), after_finish=True)
                if self._planner.lacks_a_checkpoint(state):
                    self._note(state, Bypass("no_state", "vLLM kept no state at the prompt's last whole chunk to save"))
            retained = self._lookups.settled_prompt(state) if state.hints.retains and state.identified else None
            self._reporter.on_finished(state, retained)
        self._release_blocks(state)
        state.enter(Phase.WAITING)
        self._builder.end_prompt(state)
        self.loaded_tokens.update(state.report.tiers)
        return self._sample_replies.choose(request.request_id, self._reply(state))

    # A step

    def plan_step(self, output: Any) -> None:
        """Add the saves that are due after a step's forward pass to its message."""
        step = self._builder.step
        step.idle = not output.total_num_scheduled_tokens
        if not step.idle:
            self._stale.on_computed(step.number)
        if (self._must_verify or self._slept) and (step.loads or not step.idle):
            step.verify = True
            step.after_sleep = self._slept
            self._must_verify = self._slept = False
            self._unverified += len(self._reports)
        just_allocated, self._just_allocated = self._just_allocated, {}
        for allocated, num_loaded in just_allocated.items():  # in order, as one may hit what an earlier one loads
            with self._as_miss(allocated):
                self._check_origin(allocated, num_loaded)
        for request_id in output.preempted_req_ids or ():
            if state := self._states.get(request_id):
                self._release_blocks(state)
        for new in output.scheduled_new_reqs:
            if state := self._states.get(new.req_id):
                self._reporter.on_prefill(state)
        self._reporter.time_prefills()
        if self._planner is None:
            return
        offers = output.kv_connector_block_state.boundary_state_offloads
        states = self._states
        for request_id, count in output.num_scheduled_tokens.items():  # the one loop over all running requests
            state = states.get(request_id)
            if state and state.saves.due_at <= state.request.num_computed_tokens + count:
                with self._as_miss(state):
                    if self._can_save_now(state):
                        self._add_saves(self._planner.after_step(state, count, offers.get(request_id, ())))

    def take_step(self) -> Step:
        self._lookups.grace = GRACE_SECONDS
        return self._builder.take()

    def on_worker_output(self, outcome: Outcome | None, received: Iterable[str]) -> None:
        self.saves.stalled = bool(outcome and outcome.saves_stalled)
        if outcome:
            for number in outcome.saves_done:
                self.saves.on_rank_done(number, len(self._reports))
            self._unverified -= len(outcome.verified)
            for request_id, reached in outcome.short_loads:
                self._on_short_load(request_id, reached)
        for request_id in (*received, *(outcome.layered_loads_done if outcome else ())):
            self._unconfirmed.pop(request_id, None)
            if (state := self._states.get(request_id)) and state.load:
                self._reporter.on_served(state, state.load)
                state.enter(Phase.RUNNING)
        if outcome and outcome.adapter_loads:
            self._on_adapters_loaded(outcome.adapter_loads)
        changes = dict(outcome.weight_changes) if outcome else {}
        if self._plan and not self._plan.weight_changes.issuperset(changes):
            self._on_weights_changed(changes)

    def _name_for_this_run(self, doubt: str) -> Identity:
        self._no_identity = f"no_identity: {doubt}, so KV is reused only within this run of the engine"
        log.warning("%s", self._no_identity)
        return Identity(uuid.uuid4().hex)

    def _replan(self, identity: Identity, changes: frozenset[str]) -> Plan:
        self._not_caching = FAULT  # should this fail
        self._prefixes = None
        managers = self._manager.coordinator.single_type_managers
        plan = make_plan(
            {rank: RankLayers(one.node, one.layers, one.token_shard) for rank, one in self._reports.items()},
            checkpoint=identity.fingerprint,
            former_checkpoint=identity.former,
            differences=self._differences,
            total_heads=total_heads(self._config),
            chunk_size=self._plan.chunk_size if self._plan else self._client.chunk_size,
            alignment=managers[0].scheduler_block_size if self._takes_whole_blocks else 1,
            weight_changes=changes,
        )
        if self._client.lossy and any(layer.opaque and not layer.recurrent for layer in plan.layers):
            raise Refusal(LOSSY_NEEDS_PLAIN_KV)
        if self.layerwise and not plan.is_simple:  # the workers do the same when they get the plan
            self.layerwise = False
            log.warning(LAYERWISE_IS_OFF)
        self._plan = self._builder.step.plan = plan
        self._planner = SavePlanner(plan, self._manager, self._refs, self._client.settings, self._config)
        models = plan.models.get(host.node())
        if models:
            scheduling, model = self._config.scheduler_config, self._config.model_config
            whole_media = scheduling.disable_chunked_mm_input or model.is_mm_prefix_lm
            self._prefixes = PrefixLookup(plan, models, self._client, managers, self._lookups.budget, whole_media)
            self._not_caching = None
        else:
            self.stop_caching("no worker runs on the scheduler's node")
        self._reporter.on_plan(self._prefixes)
        return plan

    def _on_weights_changed(self, changes: Mapping[str, int]) -> None:
        """From now on, nothing that was stored before can hit. `changes` has the step that first saw each one."""
        if self._not_caching:
            return
        self._stale.on_weights_changed(max(changes.values(), default=self._builder.step.number))
        while self._builder.step.saves:  # of finished requests
            self.saves.remove(self._builder.step.saves.pop().number)
        for state in self._states.values():
            state.saves.saved = 0
            if state.phase is Phase.LOOKING_UP:
                state.enter(Phase.WAITING)
            if state.request.num_computed_tokens:
                self._stop_saving(state, Bypass("model_changed", "the weights changed during the request"))
        self._replan(self._name_for_this_run("the weights have changed or may have"), frozenset(changes))
        if self.kv_events:
            self.kv_events.withdraw_all()

    def _around_prefix_cache_reset(self, _: patches.Arguments) -> Generator[None, bool, None]:
        with self._refs.lifted():
            was_reset = yield
        if was_reset:
            self._stale.on_prefix_cache_reset()
            if self.kv_events:  # vLLM now sends `AllBlocksCleared`, at which routers forget every medium
                self.kv_events.withdraw_all()

    def _on_adapters_loaded(self, loads: list[tuple[int, str | None]]) -> None:
        for lora_id, adapter in loads:
            self._stale.on_adapter_loaded(lora_id, adapter)
        for state in self._states.values():
            if state.identified and state.may_save and state.lora_id is not None:
                if any(lora_id == state.lora_id and adapter != state.adapter for lora_id, adapter in loads):
                    self._stop_saving(state, Bypass("adapter", "the loaded adapter is not the one in its files"))
                else:
                    self._check_local_prefix(state, state.num_local_tokens)

    def _admit(self, request: Any) -> RequestState:
        state = self._states[request.request_id] = RequestState(request, next(self._prompt_ids))
        with self._as_miss(state):
            if request.lora_request:
                self._stale.on_adapter_used(request.lora_request)
            state.hints = read_hints(request)
            self._reporter.on_admitted(state)
            options = state.options = read_options(request.kv_transfer_params)
            if self._not_caching:
                raise Bypass("disabled", self._not_caching)
            if request.lora_request and not all(report.sees_adapters for report in self._reports.values()):
                raise Bypass("adapter", "this vLLM's adapters cannot be watched")
            if self._has_siblings and (request.kv_transfer_params or {}).get("do_remote_prefill"):
                raise Bypass("other_connector", "another connector fetches this request's KV from its prefill")
            role = self._config.kv_transfer_config
            state.may_save = role.is_kv_producer and not (options.skip_save or state.hints.invalidate_request)
            # A producer loads too, in a hand-off: the chat's earlier turns are no less worth skipping there.
            state.may_load = (role.is_kv_consumer or options.hands_off) and not options.skip_load
            if state.may_load and (reason := self._reason_not_to_load(state)):
                state.may_load = False
                self._note(state, reason)
        return state

    def _reply(self, state: RequestState) -> dict[str, Any]:
        request = state.request
        report = state.report
        counts = {"prompt_tokens": request.num_prompt_tokens, "exact_tokens": sum(report.tiers.values())}
        counts |= self.matching.count(report.recipe, report.not_blended)
        reasons = filter(None, (state.reason, self._no_identity))
        counts |= {"tiers": report.tiers, "reason": "; ".join(reasons) or None}
        if self._client.lossy:
            counts["codec"] = self._client.settings.codec
        reply: dict[str, Any] = {"kvloom": counts}
        reply |= reply_fields(request.kv_transfer_params or {}, *report.told or (state.num_local_tokens, 0))
        if state.options.hands_off:
            reply[AWAIT] = self._planner.tokens_handed_off(state) if self._planner and state.may_save else 0
        return reply

    def _reason_not_to_load(self, state: RequestState) -> Bypass | None:
        request = state.request
        if any(getattr(request, f"skip_reading_{what}", False) for what in ("external_kv", "prefix_cache")):
            return Bypass("skip_load", "vLLM computes all of this request's prompt, as for prompt_logprobs")
        if self._client.lossy and (state.options.exact or self.matching.cannot_disown(request)):
            return Bypass("skip_load", "the codec is lossy, and this request's KV must be exact")
        return None

    def _start_load(self, state: RequestState, result: LookupResult, blocks: Any, num_tokens: int) -> None:
        assert self._plan
        end = state.num_local_tokens + num_tokens
        if end == result.end and self._free_unneeded_blocks(state.request, result):
            blocks = self._manager.get_blocks(state.request.request_id)
        spec = self._builder.add_load(state, result, end, blocks.get_block_ids(), self._plan)
        self._note_load(spec)
        state.begin_load(result)
        if self._client.lossy:
            disown(state, spec.start, self._hash_block_size)
        if spec.recipe:
            note_blend(state, spec.recipe, self._hash_block_size)
        elif not (spec.start or spec.former or state.options.hands_off):
            # A consumer needs it all on the shared tiers, and a former fingerprint's KV is saved under today's.
            state.saves.saved = max(state.saves.saved, spec.end)
        if not state.request.num_preemptions:
            state.report.tiers = result.tiers(num_tokens)
        if not spec.former:
            self._publish(state, result.prompt, 0, spec.end)

    def _free_unneeded_blocks(self, request: Any, result: LookupResult) -> bool:
        """Free blocks that vLLM gave a load, though their manager says that the hit does not need them.

        It does so for a drafter that reads only the window before the prompt's end. Returns whether there were any.
        """
        freed = False
        for number, first_needed in result.first_needed.items():
            manager = self._manager.coordinator.single_type_managers[number]
            if first_needed > max(manager.get_num_skipped_tokens(result.end), result.start):
                window = request.num_tokens - manager.get_num_skipped_tokens(request.num_tokens)
                manager.remove_skipped_blocks(request.request_id, first_needed + window)
                freed = True
        return freed

    def _note_load(self, spec: LoadSpec) -> None:
        if self.layerwise:
            self._unconfirmed[spec.request_id] = spec

    def _on_short_load(self, request_id: str, reached: int) -> None:
        if (state := self._states.get(request_id)) and state.load:
            report = state.report
            state.may_load = False  # a second hit could fail again, for ever
            state.saves.saved = 0
            if report.recipe is state.load.recipe:
                report.recipe = None
            report.tiers = state.load.tiers(min(sum(report.tiers.values()), max(reached - state.num_local_tokens, 0)))
            self._note(state, Bypass("short_load", "a part of the hit was lost, and recomputed"))
            self._reporter.on_served(state, state.load, short=True)
        if (spec := self._unconfirmed.get(request_id)) and self._plan:
            # vLLM has cached its blocks as if they were whole, and other requests may have computed on them.
            first = reached // self._plan.groups[0].block_size
            run = spec.blocks[0]
            missing = set(run.ids[max(first - run.first, 0) :])
            tables = [self._manager.get_block_ids(other)[0] for other in self._states]
            self._manager.evict_blocks(missing.union(*(ids[first:] for ids in tables if not missing.isdisjoint(ids))))

    def _can_save_now(self, state: RequestState) -> bool:
        # A lone worker checks its weights before it saves. Several must each have answered first.
        if not state.may_save or (self._unverified and len(self._reports) > 1):
            return False
        if self._unconfirmed and (state.phase is Phase.LOADING or state.num_local_tokens):
            return False  # it computes on KV that may yet prove not to have been loaded
        if self.saves.stalled:
            self._release_blocks(state)
            if not state.report.reason:
                self._note(state, Bypass("stalled", "earlier saves have not ended, so a part may not have been saved"))
        return not self.saves.stalled

    def _add_saves(self, saves: Iterable[Save], after_finish: bool = False) -> None:
        for save in saves:
            number = self.saves.add(save)
            try:
                prompt = self._lookups.settled_prompt(save.state, save.end)
                self._publish(save.state, prompt, save.start, save.end)
                self._builder.add_save(number, save, prompt, after_finish)
            except Exception:
                self.saves.remove(number)
                raise

    def _check_origin(self, state: RequestState, num_loaded: int) -> None:
        """Stop saving a newly scheduled request unless all the KV that it starts from is known."""
        request = state.request
        num_reused = request.num_computed_tokens - num_loaded
        if self._has_siblings and num_reused > state.num_local_tokens + state.num_local_tail_tokens:
            self._stale.on_foreign_load(request, state.num_local_tokens // self._hash_block_size)
            if state.may_save:
                self._stop_saving(state, Bypass("other_connector", "another connector loaded a part of its KV"))
        elif state.may_save:
            self._check_local_prefix(state, max(num_reused, state.num_local_tokens))

    def _check_local_prefix(self, state: RequestState, num_tokens: int) -> None:
        num_blocks = -(-num_tokens // self._hash_block_size)
        if reason := self._stale.reason_not_to_save(state.request, state.adapter, num_blocks):
            self._stop_saving(state, reason)

    def _publish(self, state: RequestState, prompt: Prompt, start: int, end: int) -> None:
        if self.kv_events and self._prefixes:
            end = end if state.disowned_from is None else min(end, state.disowned_from)
            self.kv_events.offer(self._prefixes.caches[0], state.request, prompt, start, end)

    @contextlib.contextmanager
    def _as_miss(self, state: RequestState) -> Iterator[None]:
        """Let a request run uncached if anything in the block goes wrong."""
        try:
            yield
        except Bypass as bypass:
            self._bypass(state, bypass)
        except Exception as error:  # noqa: BLE001 (the engine boundary)
            self._client.count_fault(error)
            self._bypass(state, Bypass("error", repr(error)))

    def _note(self, state: RequestState, reason: Bypass) -> None:
        state.report.reason = self.bypasses.count(reason)

    def _bypass(self, state: RequestState, reason: Bypass) -> None:
        state.may_load = False
        if state.phase is Phase.LOOKING_UP:
            state.enter(Phase.WAITING)
        self._stop_saving(state, reason)

    def _stop_saving(self, state: RequestState, reason: Bypass) -> None:
        state.may_save = False
        state.saves.due_at = sys.maxsize
        self._note(state, reason)
        self._release_blocks(state)

    def _release_blocks(self, state: RequestState) -> None:
        if self._planner:
            self._planner.release(state)
