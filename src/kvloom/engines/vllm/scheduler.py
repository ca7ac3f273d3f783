"""The connector's half in vLLM's scheduler. It decides what is loaded and saved, and moves no KV.

Invariant: a request's KV is saved only if all of it was computed by the weights and the adapter that its keys name.
That includes what vLLM's own prefix cache supplied, which knows an adapter only by its name and the model not at all.
"""

import contextlib
import itertools
import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from vllm.config import VllmConfig
from vllm.v1.core.kv_cache_manager import KVCacheBlocks, KVCacheManager
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.request import Request

from kvloom.client.cache_client import CacheClient
from kvloom.core import host
from kvloom.engines.bypass import Bypass
from kvloom.engines.vllm import patches
from kvloom.engines.vllm.features import approximate
from kvloom.engines.vllm.features.blend_lookup import BlendFinder
from kvloom.engines.vllm.features.kv_events import KVEventPublisher
from kvloom.engines.vllm.features.layerwise import LAYERWISE_IS_OFF, LayerwiseLoads
from kvloom.engines.vllm.features.lora import AdapterVersions
from kvloom.engines.vllm.features.multi_connector import OtherConnectors
from kvloom.engines.vllm.late_saves import LateSaver
from kvloom.engines.vllm.lookup import HitRule, LookupRunner, PrefixFinder
from kvloom.engines.vllm.messages import NO_PROMPT_ID, StepBuilder, StepMetadata, WorkerHandshake, WorkerOutput
from kvloom.engines.vllm.pool import PoolKeeper
from kvloom.engines.vllm.reporting import Reporter
from kvloom.engines.vllm.request import LookupResult, Phase, RequestState
from kvloom.engines.vllm.saves import BlockReferences, PlannedSave, SavePlanner, SavesInFlight
from kvloom.engines.vllm.startup.engine_planner import EnginePlanner
from kvloom.engines.vllm.startup.plan import Rank, StoragePlan
from kvloom.engines.vllm.startup.support import FAULT
from kvloom.engines.vllm.weight_watch import EngineWatch

log = logging.getLogger("kvloom")


class ConnectorScheduler:
    """Takes each request through its phases, and tells the workers what to copy in each step."""

    def __init__(
        self,
        config: VllmConfig,
        kv_cache_config: KVCacheConfig,
        client: CacheClient,
        *,
        layerwise: bool,
        in_multi_connector: bool,
    ) -> None:
        self._config = config
        self._client = client
        self._is_lossy = client.lossy
        self._states: dict[str, RequestState] = {}  # by request id
        self._prompt_ids = itertools.count()
        self._newly_allocated: dict[RequestState, int] = {}  # in this step, with the tokens that kvloom loads for each
        self._why_not_caching: str | None = "vLLM did not pass on its workers' handshake"

        # From the handshake on
        self._num_ranks = 0
        self._sees_adapter_loads = True
        self._plan: StoragePlan | None = None
        self._finder: PrefixFinder | None = None
        self._save_planner: SavePlanner | None = None

        # Optional features
        self.layerwise_loads = LayerwiseLoads() if layerwise else None
        self.event_publisher: KVEventPublisher | None = None
        self._blend_finder = BlendFinder(config, client.settings) if client.settings.blend else None
        self._other_connectors: OtherConnectors | None = None
        self._in_multi_connector = in_multi_connector
        self._adapters = AdapterVersions(config)

        self.reporter = Reporter(config, client)
        self._engine_planner = EnginePlanner(config, kv_cache_config, client)
        self._lookups = LookupRunner(config, client, self._blend_finder)
        self._builder = StepBuilder()
        self._engine_watch = EngineWatch(config, is_between_batches=lambda: self._num_ranks == 1 and not self._states)

    # A request, in the order in which vLLM calls

    def get_num_new_matched_tokens(self, request: Request, num_computed_tokens: int) -> int | None:
        """Return how many tokens can be loaded after those in vLLM's own cache, or None while the lookup runs."""
        state = self._states.get(request.request_id) or self._admit(request)
        state.on_local_hit(num_computed_tokens)
        with self._bypass_on_error(state):
            self.pool.on_local_hit(state)
            result = None
            hit_end = num_computed_tokens
            if self._other_connectors:
                self._other_connectors.on_local_hit(state)
            if state.phase is Phase.RUNNING:  # it was preempted, or its load failed
                self._release_blocks(state)
                state.reset_phase()
            if self._finder and (state.may_load or state.may_save):
                result = self._lookups.poll(state, self._finder, self.saves_in_flight)
                if result is None:
                    return None
                hit_end = max(result.end, num_computed_tokens)
            if self.pool.wants_late_saves and self.late_saves.must_wait(state, hit_end - num_computed_tokens, result):
                return None
            if result and self._save_planner and state.may_save:
                self._save_planner.request_checkpoint(state, hit_end, shared_prefix_end=result.attention_end)
            return hit_end - num_computed_tokens
        return 0

    def update_state_after_alloc(self, request: Request, blocks: KVCacheBlocks, num_external_tokens: int) -> None:
        """Start the load of so many tokens into a request's newly allocated blocks."""
        state = self._states.get(request.request_id)
        if state is None or state.phase in (Phase.LOADING, Phase.RUNNING):  # vLLM calls again after a load
            return
        self._newly_allocated[state] = num_external_tokens
        self.pool.on_allocated(state)
        if self._save_planner:
            self._save_planner.on_allocated(state)
        result = state.end_lookup()
        if result is None:
            return
        self.reporter.record_shortfall(state, result, num_external_tokens)
        if num_external_tokens:
            self._start_load(state, result, blocks, num_external_tokens)
        else:
            self.reporter.on_served(state, result)

    def fail_load(self, request: Request, blocks: KVCacheBlocks, num_external_tokens: int) -> None:
        """Have the workers report a load as failed, after a fault in starting it. vLLM is waiting for that load."""
        state = self._states.get(request.request_id)
        if num_external_tokens:
            start = state.num_local_computed_tokens if state else 0
            span = range(start, start + num_external_tokens)
            spec = self._builder.add_failing_load(request.request_id, span, blocks.get_block_ids())
            if self.layerwise_loads:
                self.layerwise_loads.add(spec)
        if state:
            self._bypass(state, Bypass("error", FAULT))

    def hit_tokens_by_tier(self, request: Request, num_external_tokens: int) -> dict[str, int]:
        """Count the tokens of a request's load by tier. Blended tokens count as from RAM."""
        state = self._states.get(request.request_id)
        if not (state and state.load):
            return {}
        exact = Counter(state.load.exact_tokens_by_tier(num_external_tokens))
        return exact + Counter(memory=num_external_tokens - exact.total())

    def request_finished(self, request: Request) -> dict[str, Any]:
        """Plan a request's last save, forget the request, and return the `kv_transfer_params` of its reply."""
        state = self._states.pop(request.request_id, None) or RequestState(request, NO_PROMPT_ID)
        self._newly_allocated.pop(state, None)
        self.pool.on_finished(state)
        planner = self._save_planner
        with self._bypass_on_error(state):
            if self._other_connectors:
                self._other_connectors.on_finished(state)
            if planner and state.phase is Phase.RUNNING and self._can_save_now(state):
                self._add_saves(planner.saves_at_finish(state), is_after_finish=True)
                if planner.lacks_prompt_checkpoint(state):
                    detail = "vLLM kept no state at the prompt's last whole chunk to save"
                    self.reporter.record_miss(state, Bypass("no_state", detail))
            self.reporter.on_finished(state, planner.num_saved_tokens(state) if planner else 0)
        num_handed_off_tokens = planner.num_handed_off_tokens(state) if planner and state.may_save else 0
        if planner:
            planner.forget(state)
        state.reset_phase()
        self._builder.finish_prompt(state.prompt_id)
        return self.reporter.make_reply(state, num_handed_off_tokens)

    # A step

    def plan_step(self, output: SchedulerOutput) -> None:
        """Add to the step's message the saves that are due after its forward pass."""
        step = self._builder.step
        step.is_idle = not output.total_num_scheduled_tokens
        self._engine_watch.on_step(step, self._num_ranks)
        if step.is_after_sleep:
            self.pool.forget_all()
        newly_allocated = self._newly_allocated
        self._newly_allocated = {}
        for state, num_external_tokens in newly_allocated.items():  # in order: one may hit what an earlier one loads
            with self._bypass_on_error(state):
                self._check_reused_kv(state, state.request.num_computed_tokens - num_external_tokens)
        for request_id in output.preempted_req_ids or ():
            if request_id in self._states:
                self._release_blocks(self._states[request_id])
        for new_request in output.scheduled_new_reqs:
            if new_request.req_id in self._states:
                self.reporter.on_prefill_scheduled(self._states[new_request.req_id])
        self.reporter.record_finished_prefills()
        if self._save_planner is None:
            return
        boundary_states = output.kv_connector_block_state.boundary_state_offloads
        for state, num_tokens in self._save_planner.due_requests(output.num_scheduled_tokens):
            with self._bypass_on_error(state):
                if self._can_save_now(state):
                    offered = boundary_states.get(state.request.request_id, ())
                    self._add_saves(self._save_planner.saves_after_step(state, num_tokens, offered))
        with self._client.link.counting_faults():  # which cost only hits
            self.pool.plan_step(output)
            if self.pool.wants_late_saves or self.late_saves.waiting:
                self.late_saves.plan_step(output.num_scheduled_tokens)

    def take_step(self) -> StepMetadata:
        """Return the step's message for the workers."""
        self._lookups.end_step()
        return self._builder.take_step()

    def on_worker_output(self, output: WorkerOutput, finished_recving: Iterable[str]) -> None:
        """Take in which loads and saves have ended, and what has changed in the workers."""
        self.saves_in_flight.is_stalled = bool(output.stalled_saves)
        for save_id in output.verified_saves:
            self.saves_in_flight.on_rank_verified(save_id)
        for save_id in output.finished_saves:
            if save_id in self.late_saves.running:
                self.late_saves.on_rank_done(save_id, self._num_ranks)
            else:
                self.saves_in_flight.on_rank_done(save_id, self._num_ranks)
        self._engine_watch.num_unverified_ranks -= len(output.verified_steps)
        for request_id, load_end in output.short_loads:
            self._on_short_load(request_id, load_end)
        for request_id in (*finished_recving, *output.finished_layerwise_loads):
            self._on_load_finished(request_id)
        if output.adapter_loads:
            self._on_adapters_loaded(output.adapter_loads)
        weight_changes = dict(output.weight_changes)
        if self._plan and not self._plan.weight_changes.issuperset(weight_changes):
            self._on_weights_changed(weight_changes)

    # The engine's life

    def bind_kv_cache_manager(self, kv_cache_manager: KVCacheManager) -> None:
        """Set up what needs vLLM's block pool."""
        self._kv_cache_manager = kv_cache_manager
        self._hash_block_size: int = kv_cache_manager.block_pool.hash_block_size
        self._references = BlockReferences(kv_cache_manager.block_pool)
        self.saves_in_flight = SavesInFlight(self._references, self._hash_block_size)
        self.pool = PoolKeeper(self._config, self._client, kv_cache_manager, self._builder)
        self.late_saves = LateSaver(
            self._config, self._client, self.pool, self._references, self.saves_in_flight, self._builder
        )
        patches.listen_to_prefix_cache_reset(
            kv_cache_manager, during=self._references.suspended, on_reset=self._on_prefix_cache_reset
        )
        if self._in_multi_connector:
            self._other_connectors = OtherConnectors(kv_cache_manager)
        wants_events = getattr(self._config.kv_events_config, "enable_kv_cache_events", False)
        if wants_events and not self._config.num_prefill_lookahead_tokens:
            self.event_publisher = KVEventPublisher(self._client, self._hash_block_size, self.pool.has_chunk)

    def on_handshake(self, handshakes: dict[Rank, WorkerHandshake]) -> None:
        """Make the first plan from what the workers say of themselves."""
        if self._num_ranks:  # the workers send it again when they wake from sleep
            return
        self._num_ranks = len(handshakes)
        for handshake in handshakes.values():
            if handshake.why_not_cached:
                self.stop_caching(handshake.why_not_cached)
                return
        self._sees_adapter_loads = all(handshake.sees_adapter_loads for handshake in handshakes.values())
        self._engine_planner.on_handshake(handshakes, sees_worker_calls=self._engine_watch.sees_worker_calls)
        plan = self._replan(weight_changes=frozenset())
        if self._blend_finder:
            self._blend_finder.on_handshake(list(handshakes.values()), plan)

    def reset_cache(self) -> None:
        """Let nothing that is stored hit any more. vLLM asks for this when it has new weights, and before it sleeps."""
        if not self._engine_watch.take_is_reset_for_sleep():
            self._on_weights_changed({})

    def stop_caching(self, reason: str) -> None:
        """Load and save nothing more in this run of the engine."""
        log.warning("nothing will be cached: %s", reason)
        self._why_not_caching = reason
        self.pool.on_plan(None)
        for state in self._states.values():
            self._bypass(state, Bypass("disabled", reason))

    def close(self) -> None:
        """Unpin every hit, stop the threads, and leave the daemon."""
        for state in self._states.values():
            state.reset_phase()
        self._states.clear()
        self._lookups.close()
        self.pool.close()
        self.reporter.close()
        if self.event_publisher:
            self.event_publisher.close()
        self._client.close()

    def _replan(self, weight_changes: frozenset[str]) -> StoragePlan:
        """Make a plan for the weights as they are identified now, and send it with the next step."""
        self._why_not_caching = FAULT  # stays so if anything below raises
        self._finder = None
        self.reporter.no_identity_reason = self._engine_planner.no_identity_reason
        manager = self._kv_cache_manager
        group_managers = manager.coordinator.single_type_managers
        plan = self._engine_planner.make_plan(group_managers[0].scheduler_block_size, weight_changes)
        if self.layerwise_loads and not plan.is_simple:  # the workers do the same when they get the plan
            self.layerwise_loads = None
            log.warning(LAYERWISE_IS_OFF)
        self._plan = plan
        self._builder.step.plan = plan
        if self._save_planner is None:  # later plans differ only in their fingerprints
            self._save_planner = SavePlanner(self._config, self._client.settings, plan, manager, self._references)
        if models := plan.models.get(host.node_id()):
            hit_rule = HitRule(self._config, plan, models, group_managers)
            self._finder = PrefixFinder(plan, models, self._client, hit_rule, self._lookups.pin_budget)
            self._why_not_caching = None
        else:
            self.stop_caching("no worker runs on the scheduler's node")
        self.reporter.on_plan(self._finder)
        self.pool.on_plan(self._finder)
        return plan

    def _on_weights_changed(self, first_step_by_change: Mapping[str, int]) -> None:
        """Let nothing that was stored before hit, and save no more of the requests that have begun."""
        if self._why_not_caching or self._save_planner is None:
            return
        step = self._builder.step
        self._engine_watch.on_weights_changed(before_step=max(first_step_by_change.values(), default=step.number))
        while step.saves:  # these are of finished requests
            self.saves_in_flight.remove(step.saves.pop().save_id)
        for state in self._states.values():
            self._save_planner.mark_unsaved(state)
            state.cancel_lookup()
            if state.request.num_computed_tokens:
                self._stop_saving(state, Bypass("model_changed", "the weights changed during the request"))
        self._engine_planner.use_temporary_identity("the weights have changed or may have")
        self._replan(frozenset(first_step_by_change))
        if self.event_publisher:
            self.event_publisher.withdraw_all()

    def _on_prefix_cache_reset(self) -> None:
        self._engine_watch.on_prefix_cache_reset()
        self.pool.forget_all()
        if self._other_connectors:
            self._other_connectors.on_prefix_cache_reset()
        if self.event_publisher:  # vLLM sends `AllBlocksCleared`, at which routers forget every medium
            self.event_publisher.withdraw_all()

    def _on_adapters_loaded(self, adapter_loads: list[tuple[int, str | None]]) -> None:
        self._adapters.on_loaded(adapter_loads)
        for state in self._states.values():
            if state.prompt and state.may_save and state.lora_id is not None:
                if mismatch := self._adapters.find_mismatch(state, adapter_loads):
                    self._stop_saving(state, mismatch)
                else:
                    self._check_local_prefix(state, state.num_local_computed_tokens)

    # Loads

    def _admit(self, request: Request) -> RequestState:
        """Return the state of a new request, with what it may load and save."""
        state = RequestState(request, next(self._prompt_ids))
        self._states[request.request_id] = state
        with self._bypass_on_error(state):
            if request.lora_request:
                self._adapters.on_requested(request.lora_request)
            state.read_hints()
            self.reporter.on_admitted(state)
            state.read_options()
            self.pool.on_admitted(state)
            if self._why_not_caching:
                raise Bypass("disabled", self._why_not_caching)
            if request.lora_request and not self._sees_adapter_loads:
                raise Bypass("adapter", "this vLLM's adapters cannot be watched")
            if self._other_connectors and (request.kv_transfer_params or {}).get("do_remote_prefill"):
                raise Bypass("other_connector", "another connector fetches this request's KV from its prefill")
            role = self._config.kv_transfer_config
            state.apply_kv_role(is_producer=role.is_kv_producer, is_consumer=role.is_kv_consumer)
            if state.may_load and (reason := self._reason_not_to_load(state)):
                state.forbid_loading()
                self.reporter.record_miss(state, reason)
        return state

    def _reason_not_to_load(self, state: RequestState) -> Bypass | None:
        request = state.request
        if getattr(request, "skip_reading_external_kv", False) or getattr(request, "skip_reading_prefix_cache", False):
            return Bypass("skip_load", "vLLM computes all of this request's prompt, as for prompt_logprobs")
        if self._is_lossy and (state.options.exact or not approximate.can_make_blocks_private(request, self._config)):
            return Bypass("skip_load", "the codec is lossy, and this request's KV must be exact")
        return None

    def _start_load(self, state: RequestState, result: LookupResult, blocks: KVCacheBlocks, num_tokens: int) -> None:
        assert self._plan and self._finder and self._save_planner
        end = state.num_local_computed_tokens + num_tokens
        if end == result.end and self._free_unneeded_blocks(state.request, result):
            blocks = self._kv_cache_manager.get_blocks(state.request.request_id)
        spec = self._builder.add_load(state, result, end, blocks.get_block_ids(), self._plan)
        if self.layerwise_loads:
            self.layerwise_loads.add(spec)
        state.begin_load(result, num_tokens)
        if self._is_lossy:
            approximate.make_blocks_private(state, spec.start, self._hash_block_size)
        # A hit is saved again if the cache may lack its start, if it has legacy keys, or if the consumer of a hand-off
        # needs all of it on the shared tiers.
        must_save_hit = spec.start > 0 or spec.is_legacy or state.options.do_remote_decode
        if spec.blend_plan:
            approximate.record_blend(state, spec.blend_plan, self._hash_block_size)
        elif not must_save_hit:
            self._save_planner.mark_saved(state, spec.end)
        if self.event_publisher and not spec.is_legacy:
            self.event_publisher.announce(self._finder.caches[0], state, result.prompt, range(spec.end))

    def _free_unneeded_blocks(self, request: Request, result: LookupResult) -> bool:
        """Free the blocks that vLLM allocated for a load, though the hit does not need them. Return whether any were.

        vLLM does so for a drafter that reads only the window before the prompt's end.
        """
        has_freed = False
        for group_id, first_needed_token in result.first_needed_token.items():
            manager = self._kv_cache_manager.coordinator.single_type_managers[group_id]
            if first_needed_token > max(manager.get_num_skipped_tokens(result.end), result.start):
                window = request.num_tokens - manager.get_num_skipped_tokens(request.num_tokens)
                manager.remove_skipped_blocks(request.request_id, first_needed_token + window)
                has_freed = True
        return has_freed

    def _on_short_load(self, request_id: str, load_end: int) -> None:
        state = self._states.get(request_id)
        if state and state.load and self._save_planner:
            state.record_short_load(load_end)
            self._save_planner.mark_unsaved(state)
            self.reporter.record_miss(state, Bypass("short_load", "a part of the hit was lost, and recomputed"))
            self.reporter.on_served(state, state.load, is_short_load=True)
        if self.layerwise_loads and self._plan:
            self.layerwise_loads.evict_unloaded(request_id, load_end, self._plan, self._kv_cache_manager, self._states)

    def _on_load_finished(self, request_id: str) -> None:
        if self.layerwise_loads:
            self.layerwise_loads.confirm(request_id)
        state = self._states.get(request_id)
        if state and state.load:
            self.reporter.on_served(state, state.load)
            if state.may_load and not state.load.is_legacy:  # a short load has ended `may_load`
                self.pool.on_loaded(state)
            state.end_load()

    # Saves

    def _check_reused_kv(self, state: RequestState, num_reused_tokens: int) -> None:
        """Stop saving a newly scheduled request unless the KV that it got from elsewhere than kvloom is known."""
        if self._other_connectors and self._other_connectors.detect_load(state, num_reused_tokens):
            if state.may_save:
                self._stop_saving(state, Bypass("other_connector", "another connector loaded a part of its KV"))
        elif state.may_save:
            self._check_local_prefix(state, max(num_reused_tokens, state.num_local_computed_tokens))

    def _check_local_prefix(self, state: RequestState, num_tokens: int) -> None:
        """Stop saving a request if vLLM's own caches may have given it something that its keys do not name."""
        request = state.request
        num_hit_blocks = -(-num_tokens // self._hash_block_size)
        reason = self._engine_watch.reason_not_to_save(request, num_hit_blocks)
        if reason is None and self._other_connectors:
            reason = self._other_connectors.reason_not_to_save(request, num_hit_blocks)
        if reason is None and request.lora_request:
            reason = self._adapters.reason_not_to_save(state, num_hit_blocks)
        if reason:
            self._stop_saving(state, reason)

    def _can_save_now(self, state: RequestState) -> bool:
        if not state.may_save:
            return False
        # A lone worker verifies its weights before it saves. With several, a change on one spoils the KV of all.
        if self._engine_watch.num_unverified_ranks and self._num_ranks > 1:
            return False
        if self.layerwise_loads and self.layerwise_loads.may_depend_on_unconfirmed(state):
            return False
        if self.saves_in_flight.is_stalled:
            self._release_blocks(state)
            if state.recorded_miss is None:
                detail = "earlier saves have not ended, so a part may not have been saved"
                self.reporter.record_miss(state, Bypass("stalled", detail))
            return False
        return True

    def _add_saves(self, saves: Iterable[PlannedSave], *, is_after_finish: bool = False) -> None:
        for save in saves:
            state = save.state
            save_id = self.saves_in_flight.add(save)
            try:
                assert state.prompt
                prompt = state.prompt.up_to(state.request, save.end)
                if self.event_publisher and self._finder:
                    self.event_publisher.announce(self._finder.caches[0], state, prompt, range(save.start, save.end))
                self._builder.add_save(
                    state,
                    prompt,
                    save_id=save_id,
                    start=save.start,
                    blocks=save.block_runs(),
                    is_after_finish=is_after_finish,
                    is_kept_in_pool=self.pool.add_save(save, prompt),
                )
            except Exception:
                self.saves_in_flight.remove(save_id)
                raise

    def _release_blocks(self, state: RequestState) -> None:
        if self._save_planner:
            self._save_planner.release_blocks(state)

    # Giving up on a request

    @contextlib.contextmanager
    def _bypass_on_error(self, state: RequestState) -> Iterator[None]:
        """Let a request run uncached if anything in the `with` block goes wrong."""
        try:
            yield
        except Bypass as bypass:
            self._bypass(state, bypass)
        except Exception as error:  # noqa: BLE001 (the engine boundary)
            self._client.count_fault(error)
            self._bypass(state, Bypass("error", repr(error)))

    def _bypass(self, state: RequestState, reason: Bypass) -> None:
        state.forbid_loading()
        self._stop_saving(state, reason)

    def _stop_saving(self, state: RequestState, reason: Bypass) -> None:
        state.forbid_saving()
        self.reporter.record_miss(state, reason)
        if self._save_planner:
            self._save_planner.stop(state)
