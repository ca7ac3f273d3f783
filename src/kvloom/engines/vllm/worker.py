"""The connector's half in a vLLM worker. It starts the copies that each step names, and reports how they ended.

Invariant: every load and every save that a step names is reported once, whatever goes wrong. The scheduler keeps a
save's blocks out of vLLM's pool until then, so no step waits for a save.
"""

import atexit
import contextlib
import functools
import time
from collections.abc import Callable
from concurrent import futures
from typing import NamedTuple

import torch
from vllm.config import VllmConfig
from vllm.v1.kv_cache_interface import KVCacheConfig

from kvloom.blend.plan import NotBlended
from kvloom.checkpoint import Unidentified
from kvloom.client.cache_client import CacheClient
from kvloom.client.copy.streams import GpuEvent, has_streams, record_event
from kvloom.core import host
from kvloom.core.prompt import GrowingPrompt, Prompt
from kvloom.core.protocol import MissReason
from kvloom.engines.vllm.copies import CopyTask, CopyThreads, FinishedLoad, RankPages, Spec, make_rank_pages
from kvloom.engines.vllm.features.blend_worker import BlendRunner, make_blender, tokens_per_step
from kvloom.engines.vllm.features.layerwise import LayerwiseStep
from kvloom.engines.vllm.features.lora import LoadedAdapters
from kvloom.engines.vllm.identity.loaders import take_startup_loads
from kvloom.engines.vllm.identity.weights import RankWeights, identify_rank_weights
from kvloom.engines.vllm.messages import (
    LateSaveSpec,
    LoadSpec,
    NewTokens,
    SaveSpec,
    StepMetadata,
    WorkerHandshake,
    WorkerOutput,
)
from kvloom.engines.vllm.startup import gpu_memory, layout
from kvloom.engines.vllm.startup.plan import Rank, StoragePlan
from kvloom.engines.vllm.startup.support import Refusal
from kvloom.engines.vllm.weight_watch import WeightWatch

IDLE_WAIT_SECONDS = 0.02  # a step with nothing to compute waits for copies, rather than compete with them
STALL_SECONDS = 10.0  # a save that takes longer stops new ones, whose blocks would fill vLLM's pool


class _RunningSave(NamedTuple):
    save_id: int
    future: futures.Future[int]
    started: float
    task: CopyTask[SaveSpec] | None  # None for a late save


class ConnectorWorker:
    """One rank's loads and saves. In a step, vLLM calls the methods from `begin_step` to `take_output` in order."""

    def __init__(
        self, config: VllmConfig, kv_cache_config: KVCacheConfig, client: CacheClient, rank: Rank, *, layerwise: bool
    ) -> None:
        client.telemetry.leave_to_adapter()
        self._config = config
        self._kv_cache_config = kv_cache_config
        self._client = client
        self._rank = rank
        self._kv_caches: dict[str, torch.Tensor] = {}
        self._device = torch.device("cpu")
        self._is_gpu = False
        self._was_unregistered = False  # since the last step
        self._pages_lost_after = -1  # the last step after which the KV cache lost its bytes
        self._plan: StoragePlan | None = None
        self._rank_pages: list[RankPages] = []
        self._prompts: dict[int, GrowingPrompt] = {}  # by prompt id
        self._threads = CopyThreads(client, layerwise=layerwise)

        self._startup_loads = take_startup_loads()
        self._weight_watch = WeightWatch(config, before_update=self.drain, before_unmap=self._on_pages_lost)
        self._weight_check: futures.Future[None] | None = None  # the latest

        # Optional features
        self.layerwise_step: LayerwiseStep | None = None  # during a forward pass
        self._is_layerwise = layerwise
        self._blends: BlendRunner | None = None
        self._has_tested_blending = False
        self._adapters = LoadedAdapters()

        # The current step
        self._step = StepMetadata()
        self._step_began_cleanly = False
        self._before_forward_event: GpuEvent | None = None
        self._may_wait = False  # once in an idle step, and never when vLLM polls between steps

        # Copies, by how far they have got
        self._unstarted_loads: list[LoadSpec] = []
        self._unstarted_saves: list[SaveSpec] = []
        self._unstarted_late_saves: list[LateSaveSpec] = []
        self._running_loads: dict[futures.Future[int], LoadSpec] = {}
        self._running_saves: list[_RunningSave] = []
        self._finished_loads: list[FinishedLoad] = []
        self._invalid_blocks: set[int] = set()
        self._output = WorkerOutput()
        atexit.register(self.drain)

    # A step

    def begin_step(self, step: StepMetadata) -> None:
        """Take in a step's message, before its forward pass. After a fault here, all of the step's copies fail."""
        self._step_began_cleanly = False
        previous_step = self._step
        self._step = step
        self._unstarted_loads += step.loads
        self._unstarted_late_saves += step.late_saves
        for spec in step.saves:
            if spec.is_after_finish and self._was_unregistered:  # its blocks have lost their bytes
                self._output.finished_saves.append(spec.save_id)
            else:
                self._unstarted_saves.append(spec)
        self._was_unregistered = False
        self._may_wait = step.is_idle
        self._weight_watch.step_number = step.number

        if step.plan:
            self._plan = step.plan
            self._is_layerwise = self._is_layerwise and step.plan.is_simple
            self._rank_pages = []
            self._weight_watch.forget_changes(step.plan.weight_changes)
        if step.verify_weights:
            self._output.verified_steps.append(step.number)
            self._wait_for_weight_check()
            self._weight_watch.verify_all(step.number, is_after_sleep=step.is_after_sleep)
        if not self._rank_pages:
            self._make_rank_pages()
        for prompt_id in previous_step.finished_prompt_ids:
            self._prompts.pop(prompt_id, None)
        for new_tokens in step.new_tokens:
            self._add_tokens(new_tokens)

        has_copies = step.loads or step.saves
        if has_copies or step.late_saves:
            check = functools.partial(self._weight_watch.check_samples, step.number)
            self._weight_check = self._threads.start_weight_check(check)
        # vLLM starts loads after it has queued the forward pass. They need not wait for that, unless it zeroes blocks.
        loads_overlap_forward = step.loads and self._is_gpu and not self._kv_cache_config.needs_kv_cache_zeroing
        self._before_forward_event = record_event(self._device) if loads_overlap_forward else None
        self._step_began_cleanly = True
        self._start_late_saves()  # before the forward pass, which they need not wait for
        if self._is_layerwise and has_copies:
            self._begin_layerwise_step()

    def start_loads(self) -> None:
        """Start the step's loads in the background, and advance any blends."""
        while self._unstarted_loads and not self._is_layerwise:
            spec = self._unstarted_loads.pop(0)
            try:
                self._start_load(spec)
            except Exception as error:  # noqa: BLE001 (the engine boundary)
                self._client.count_fault(error)
                self._finished_loads.append(FinishedLoad(spec, end=spec.start))
        if self._blends and self._blends.is_busy:
            self._finished_loads += self._blends.advance(IDLE_WAIT_SECONDS if self._step.is_idle else 0)

    def start_saves(self) -> None:
        """Start the step's saves in the background, once its forward pass has been queued."""
        if self._is_layerwise:
            self._end_layerwise_step()
        self._start_late_saves()  # after a fault in `begin_step`, so that they are reported
        while self._unstarted_saves:
            spec = self._unstarted_saves.pop(0)
            try:
                task = self._make_task(spec)
                future = self._threads.start_save(task)
                self._running_saves.append(_RunningSave(spec.save_id, future, time.monotonic(), task))
            except Exception as error:  # noqa: BLE001 (the engine boundary)
                self._client.count_fault(error)
                self._output.finished_saves.append(spec.save_id)

    def take_finished_loads(self, finished_req_ids: set[str]) -> tuple[set[str], set[str]]:
        """Return the requests whose loads have ended, and those of them that must be computed from their start."""
        may_wait = self._may_wait
        self._may_wait = False
        if self._blends and self._blends.is_busy:
            self._blends.abort(finished_req_ids)
        elif may_wait and not self._finished_loads:
            running = list(self._running_loads) or [save.future for save in self._running_saves]
            futures.wait(running, IDLE_WAIT_SECONDS, futures.FIRST_COMPLETED)
        for future in [future for future in self._running_loads if future.done()]:
            spec = self._running_loads.pop(future)
            self._finished_loads.append(FinishedLoad(spec, end=spec.start if future.exception() else future.result()))

        loads = self._finished_loads
        self._finished_loads = []
        failed = set()
        for load in loads:
            if load.is_short:
                self._report_short_load(load)
                if not self._can_keep_part_of(load.spec):
                    failed.add(load.spec.request_id)
        return {load.spec.request_id for load in loads}, failed

    def take_invalid_blocks(self) -> set[int]:
        """Return the ids of the blocks that short loads have left unfilled."""
        invalid_blocks = self._invalid_blocks
        self._invalid_blocks = set()
        return invalid_blocks

    def take_output(self) -> WorkerOutput | None:
        """Return what the scheduler has yet to be told, or None if that is nothing."""
        output = self._output
        still_running = []
        for save in self._running_saves:
            if save.future.done():
                output.finished_saves.append(save.save_id)
                with contextlib.suppress(Exception):  # the save has counted a check that failed
                    if save.task and save.task.is_valid():
                        output.verified_saves.append(save.save_id)
            else:
                still_running.append(save)
        self._running_saves = still_running
        if still_running and time.monotonic() - still_running[0].started > STALL_SECONDS:
            output.stalled_saves = [still_running[0].save_id]
        output.weight_changes = list(self._weight_watch.unplanned_changes().items())
        if self._adapters.unreported_loads:
            output.adapter_loads = self._adapters.take_unreported_loads()
        self._output = WorkerOutput()
        return output if any(vars(output).values()) else None

    # The worker's life

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        """Copy to and from these tensors from now on."""
        self._rank_pages = []
        self._on_pages_lost()
        self._kv_caches = kv_caches
        self._device = next((tensor.device for tensor in kv_caches.values()), self._device)
        self._is_gpu = has_streams(self._device)
        self._threads.gpu = self._device if self._is_gpu else None
        self._make_rank_pages()

    def unregister_kv_caches(self) -> None:
        """Wait for all copies, as vLLM is about to give up the bytes of its KV cache."""
        self._was_unregistered = True
        self.drain()

    def make_handshake(self, dcp_rank: int) -> WorkerHandshake:
        """Describe this worker to the scheduler, and prepare its pages for copies."""
        if not self._weight_watch.sees_weights:
            return WorkerHandshake(why_not_cached="this vLLM's weights cannot be watched for changes")
        layers = layout.describe_layers(self._config, self._kv_cache_config, self._kv_caches)
        gpu_memory.release_page_table_memory()
        for layer in layers:  # before any copy, as sharing a CPU's pages with the copy process may move them
            self._client.prepare(layout.as_pages([layer], self._kv_caches))
        if self._client.settings.transfer == "server" and self._client.faults.get("unshared"):
            raise Refusal("transfer 'server' cannot share this KV cache, as logged above; use transfer 'engine'")
        return WorkerHandshake(
            node=host.node_id(),
            weights=self._startup_weights,
            layers=layers,
            dcp_rank=dcp_rank,
            device_type=self._device.type,
            sees_adapter_loads=self._adapters.sees_loads,
            why_not_blended=self._set_up_blending(layers),
        )

    def drain(self) -> None:
        """Wait for all that reads the weights or the KV cache in the background. Blends fail."""
        futures.wait([*self._running_loads, *(save.future for save in self._running_saves)])
        self._wait_for_weight_check()
        if self._blends:
            self._blends.fail_all()

    def close(self) -> None:
        """Wait for the copies, stop the threads, and leave the daemon."""
        self.drain()
        if self._blends:
            self._blends.close()
        atexit.unregister(self.drain)
        self._threads.close()
        self._client.close()

    @functools.cached_property
    def _startup_weights(self) -> RankWeights | str:
        """What this worker loaded at its start, or why that is not known."""
        if not self._weight_watch.sees_updates:
            return "this vLLM's weight updates cannot be watched"
        try:
            return identify_rank_weights(self._config, self._startup_loads, self._weight_watch.worker)
        except Unidentified as error:
            return str(error)

    def _set_up_blending(self, layers: list[layout.LayerLayout]) -> MissReason | None:
        """Test the model for blending. Return why this worker cannot blend, or None if it can."""
        settings = self._client.settings
        if not settings.blend:  # the scheduler starts later, and may find a daemon with 'blend_clients'
            return MissReason("engine", "a worker started before the daemon; set 'blend'")
        if self._has_tested_blending:  # the handshake after a sleep is not read, and the weights may be blank
            return None
        self._has_tested_blending = True
        try:
            blender = make_blender(self._config, self._weight_watch.model, layers, self._device)
        except NotBlended as error:
            return error.miss_reason
        self._blends = BlendRunner(blender, tokens_per_step(self._config, settings.blend_step, self._device))
        return None

    def _on_pages_lost(self) -> None:
        if self._plan:
            self._pages_lost_after = self._step.number
        self.unregister_kv_caches()

    def _make_rank_pages(self) -> None:
        if self._plan:
            self._rank_pages = make_rank_pages(self._plan, self._rank, self._client, self._kv_caches)

    # Copies

    def _add_tokens(self, new_tokens: NewTokens) -> None:
        if new_tokens.empty_prompt is not None:
            self._prompts[new_tokens.prompt_id] = GrowingPrompt(new_tokens.empty_prompt)
        prompt = self._prompts.get(new_tokens.prompt_id)
        # If a fault has lost some of a prompt's tokens, it stays short, and its later copies fail.
        if prompt is not None and len(prompt) == new_tokens.offset:
            prompt.append(new_tokens.token_bytes)

    def _wait_for_weight_check(self) -> None:
        if self._weight_check:
            futures.wait([self._weight_check])

    def _make_task(self, spec: Spec) -> CopyTask[Spec]:
        """Return a copy that goes ahead only if its keys name this worker's weights and adapter."""
        tokens = self._prompts.get(spec.prompt_id)
        if tokens is None or len(tokens) < spec.prompt_length:
            return CopyTask(spec, Prompt([]), self._rank_pages, are_weights_unchanged=None)
        prompt = tokens.head(spec.prompt_length)
        has_other_adapter = spec.lora_id is not None and self._adapters.differs(spec.lora_id, prompt.adapter)
        return CopyTask(spec, prompt, self._rank_pages, None if has_other_adapter else self._watch_weights())

    def _watch_weights(self) -> Callable[[], bool] | None:
        """Return a check that the plan still names this worker's weights, or None if the step's copies must fail."""
        weights_version = self._weight_watch.version  # read before the changes, so that none is missed
        if not self._step_began_cleanly or not self._rank_pages or self._weight_watch.unplanned_changes():
            return None
        weight_check = self._weight_check
        assert weight_check

        def are_weights_unchanged() -> bool:
            weight_check.result()
            return self._weight_watch.version == weights_version

        return are_weights_unchanged

    def _start_late_saves(self) -> None:
        while self._unstarted_late_saves:
            spec = self._unstarted_late_saves.pop(0)
            future = None
            with self._client.link.counting_faults():
                are_weights_unchanged = self._watch_weights()
                if are_weights_unchanged and spec.cached_since > self._pages_lost_after:
                    future = self._threads.start_late_save(spec.chunks, self._rank_pages, are_weights_unchanged)
            if future:
                self._running_saves.append(_RunningSave(spec.save_id, future, time.monotonic(), task=None))
            else:
                self._output.finished_saves.append(spec.save_id)

    def _start_load(self, spec: LoadSpec) -> None:
        task = self._make_task(spec)
        if spec.blend_plan and self._blends:
            self._blends.start(task, spec.blend_plan, self._threads.loaders)
        else:
            self._running_loads[self._threads.start_load(task, after=self._before_forward_event)] = spec

    def _can_keep_part_of(self, spec: LoadSpec) -> bool:
        """Return whether vLLM can keep the start of a short load, and compute only the rest."""
        has_one_block_table = len(self._kv_cache_config.kv_cache_groups) == 1 and 0 in spec.blocks
        return has_one_block_table and self._plan is not None and self._plan.is_simple

    def _report_short_load(self, load: FinishedLoad) -> None:
        num_kept_tokens = 0
        if self._plan and self._can_keep_part_of(load.spec):
            block_size = self._plan.groups[0].block_size
            num_whole_blocks = load.end // block_size
            run = load.spec.blocks[0]
            self._invalid_blocks.update(run.block_ids[num_whole_blocks - run.first_index :])
            num_kept_tokens = num_whole_blocks * block_size
        self._output.short_loads.append((load.spec.request_id, num_kept_tokens))

    def _begin_layerwise_step(self) -> None:
        (rank_pages,) = self._rank_pages
        loads = [self._make_task(spec) for spec in self._unstarted_loads]
        # On a GPU, a whole save has longer runs for its DMA, and does not delay the engine either.
        saves = [] if self._is_gpu else [self._make_task(spec) for spec in self._unstarted_saves]
        self.layerwise_step = LayerwiseStep(rank_pages, loads, saves, self._threads)

    def _end_layerwise_step(self) -> None:
        layerwise_step = self.layerwise_step
        self.layerwise_step = None
        loads = [FinishedLoad(spec, end=spec.start) for spec in self._unstarted_loads]  # unless they prove to have run
        self._unstarted_loads = []
        saves: dict[int, futures.Future[int]] = {}
        try:
            if layerwise_step:
                loads, saves = layerwise_step.finish()
        except Exception as error:  # noqa: BLE001 (the engine boundary)
            self._client.count_fault(error)
        if saves:
            for spec in self._unstarted_saves:
                running = _RunningSave(spec.save_id, saves[spec.save_id], time.monotonic(), self._make_task(spec))
                self._running_saves.append(running)
            self._unstarted_saves = []
        for load in loads:
            self._output.finished_layerwise_loads.append(load.spec.request_id)
            if load.is_short:
                self._report_short_load(load)
