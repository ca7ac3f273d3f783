"""The connector's half in a vLLM worker: it copies KV in the background.

Invariant: every load and every save that a step names is reported once, whatever goes wrong. The scheduler keeps a
save's blocks out of vLLM's pool until then, so no step waits for a save.
"""

import atexit
import functools
import time
from collections.abc import Callable, Iterator
from concurrent import futures
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from kvloom.blend.plan import NotBlended
from kvloom.checkpoint import Unidentified
from kvloom.client.cache_client import CacheClient
from kvloom.client.copy.streams import carry, has_streams, mark
from kvloom.client.transfer import PendingStore
from kvloom.core import host
from kvloom.core.prompt import GrowingPrompt, Prompt
from kvloom.core.threads import ThreadPool
from kvloom.engines.vllm import copies, gpu_memory, layout
from kvloom.engines.vllm.blending import Blends, make_blender
from kvloom.engines.vllm.copies import Part
from kvloom.engines.vllm.layerwise import Layerwise, Spec, Submit
from kvloom.engines.vllm.loads import take_loads
from kvloom.engines.vllm.messages import CopySpec, LoadSpec, NewTokens, Outcome, Report, SaveSpec, Step
from kvloom.engines.vllm.plan import Plan, Rank
from kvloom.engines.vllm.support import Refusal
from kvloom.engines.vllm.watch import Watch
from kvloom.engines.vllm.weights import RankWeights, loaded_checkpoint

T = TypeVar("T")
LOAD_THREADS = 4
IDLE_WAIT_SECONDS = 0.02  # with nothing to compute, a step waits for copies rather than compete with them
STALL_SECONDS = 10.0  # a save that takes longer stops new ones, whose blocks would fill vLLM's pool


@dataclass(eq=False, slots=True)
class _Save:
    number: int
    done: futures.Future[int]
    started: float


class WorkerSide:
    def __init__(self, config: Any, kv_cache_config: Any, client: CacheClient, rank: Rank, layerwise: bool) -> None:
        client.telemetry.leave_to_adapter()
        self.layerwise: Layerwise | None = None  # during a step
        self._config = config
        self._kv_cache_config = kv_cache_config
        self._client = client
        self._rank = rank
        self._by_layer = layerwise
        self._weight_loads = take_loads()
        self._watch = Watch(self.drain, self.unregister, config.parallel_config.enable_eplb)
        self._weight_changes: dict[str, int] = {}
        self._tensors: dict[str, torch.Tensor] = {}
        self._device = torch.device("cpu")
        self._plan: Plan | None = None
        self._parts: list[Part] = []
        self._prompts: dict[int, GrowingPrompt] = {}

        self._loaders = ThreadPool("vllm-load", 1 if layerwise else LOAD_THREADS)  # layers must come in order
        self._saver = ThreadPool("vllm-save", 1)
        self._committer = ThreadPool("vllm-commit", 1)
        self._weight_checker = ThreadPool("vllm-weights", 1)
        self._weight_checks: list[futures.Future[None]] = []  # the last, if any

        self._step = Step()
        self._step_began = False  # without a fault
        self._unregistered = False  # since the last step
        self._before_forward: Any = None  # an event
        self._may_idle = False  # once in a step that computes nothing, and never when vLLM polls
        self._unstarted_loads: list[LoadSpec] = []
        self._unstarted_saves: list[SaveSpec] = []
        self._loads: dict[futures.Future[int], LoadSpec] = {}
        self._ended_loads: list[tuple[LoadSpec, int]] = []  # with the position that each reached
        self._saves: list[_Save] = []
        self._blends: Blends | None = None
        self._blending_tested = False
        self._outcome = Outcome()
        self._invalid_blocks: set[int] = set()
        atexit.register(self.drain)

    def register(self, tensors: dict[str, torch.Tensor]) -> None:
        self._parts = []
        self.unregister()
        self._tensors = tensors
        self._device = next((tensor.device for tensor in tensors.values()), self._device)
        self._make_parts()

    def unregister(self) -> None:
        """vLLM is about to give up the KV cache's bytes."""
        self._unregistered = True
        self.drain()

    def report(self, token_shard: int) -> Report:
        if not self._watch.sees_weights:
            return Report(not_cached="this vLLM's weights cannot be watched for changes")
        layers = list(layout.describe(self._config, self._kv_cache_config, self._tensors))
        gpu_memory.release_room_for_page_tables()
        for layer in layers:  # before any copy, as sharing may move a CPU's pages
            self._client.prepare(layout.as_pages([layer], self._tensors))
        if self._client.settings.transfer == "server" and self._client.faults.get("unshared"):
            raise Refusal("transfer 'server' cannot share this KV client, as logged above; use transfer 'engine'")
        return Report(
            node=host.node(),
            weights=self._weights,
            layers=layers,
            token_shard=token_shard,
            device=self._device.type,
            sees_adapters=self._watch.sees_adapters,
            not_blended=self._test_blending(layers),
        )

    @functools.cached_property
    def _weights(self) -> RankWeights | str:
        """What this worker loaded at its start, or why that is not known."""
        if not self._watch.sees_updates:
            return "this vLLM's weight updates cannot be watched"
        try:
            return loaded_checkpoint(self._config, self._weight_loads, self._watch.worker)
        except Unidentified as doubt:
            return str(doubt)

    def begin(self, step: Step) -> None:
        """Take in a step's message, before its forward pass. After a fault here, all of its copies fail."""
        self._step_began = False
        previous, self._step = self._step, step
        self._unstarted_loads += step.loads
        for spec in step.saves:
            if spec.after_finish and self._unregistered:
                self._outcome.saves_done.append(spec.number)
            else:
                self._unstarted_saves.append(spec)
        self._unregistered = False
        self._may_idle = step.idle
        self._watch.step = step.number
        if step.plan:
            self._plan = step.plan
            self._by_layer = self._by_layer and step.plan.is_simple
            self._parts = []
            for name in step.plan.weight_changes:
                self._weight_changes.pop(name, None)
        if step.verify:
            self._outcome.verified.append(step.number)
            futures.wait(self._weight_checks)
            self._watch.verify(step.number, step.after_sleep)
        if not self._parts:
            self._make_parts()
        for prompt_id in previous.ended_prompts:
            self._prompts.pop(prompt_id, None)
        for tokens in step.tokens:
            self._add_tokens(tokens)
        if step.loads or step.saves:  # on a thread, as reading a GPU's memory waits for its stream
            check = functools.partial(self._watch.look, step.number)
            self._weight_checks = [self._submit(self._weight_checker, check)]
        # vLLM starts loads after it has queued the forward pass. They need not wait for that, unless it wipes blocks.
        runs_beside = step.loads and has_streams(self._device) and not self._kv_cache_config.needs_kv_cache_zeroing
        self._before_forward = mark(self._device) if runs_beside else None
        self._step_began = True
        if self._by_layer and (step.loads or step.saves):
            self.layerwise = self._start_layerwise()

    def start_loads(self) -> None:
        while self._unstarted_loads and not self._by_layer:
            spec = self._unstarted_loads.pop(0)
            try:
                self._start_load(spec)
            except Exception as error:  # noqa: BLE001 (the engine boundary)
                self._client.count_fault(error)
                self._ended_loads.append((spec, spec.start))
        if self._blends:
            self._ended_loads += self._blends.advance(IDLE_WAIT_SECONDS * self._step.idle)

    def start_saves(self) -> None:
        if self._by_layer:
            self._end_layerwise()
        while self._unstarted_saves:
            spec = self._unstarted_saves.pop(0)
            try:
                self._saves.append(_Save(spec.number, self._start_save(spec), time.monotonic()))
            except Exception as error:  # noqa: BLE001 (the engine boundary)
                self._client.count_fault(error)
                self._outcome.saves_done.append(spec.number)

    def finished_loads(self, ended_requests: set[str]) -> tuple[set[str], set[str]]:
        """Return the requests whose loads have ended, and of those, the ones that must be computed from the start."""
        may_idle, self._may_idle = self._may_idle, False
        if self._blends:
            self._blends.abort(ended_requests)
        elif may_idle and not self._ended_loads:
            copying = list(self._loads) or [save.done for save in self._saves]
            futures.wait(copying, IDLE_WAIT_SECONDS, futures.FIRST_COMPLETED)
        for load in [load for load in self._loads if load.done()]:
            spec = self._loads.pop(load)
            self._ended_loads.append((spec, spec.start if load.exception() else load.result()))
        ended, self._ended_loads = self._ended_loads, []
        failed = {spec.request_id for spec, reached in ended if reached < spec.end and self._note_short(spec, reached)}
        return {spec.request_id for spec, _ in ended}, failed

    def take_invalid_blocks(self) -> set[int]:
        blocks, self._invalid_blocks = self._invalid_blocks, set()
        return blocks

    def take_outcome(self) -> Outcome | None:
        outcome = self._outcome
        running = []
        for save in self._saves:
            if save.done.done():
                outcome.saves_done.append(save.number)
            else:
                running.append(save)
        self._saves = running
        if running and time.monotonic() - running[0].started > STALL_SECONDS:
            outcome.saves_stalled = [running[0].number]
        outcome.weight_changes = list(self._unplanned_weight_changes().items())
        outcome.adapter_loads, self._watch.adapter_loads = self._watch.adapter_loads, []
        self._outcome = Outcome()
        return outcome if any(vars(outcome).values()) else None

    def drain(self) -> None:
        futures.wait([*self._loads, *(save.done for save in self._saves)])
        futures.wait(self._weight_checks)
        if self._blends:
            self._blends.settle()

    def close(self) -> None:
        self.drain()
        if self._blends is not None:
            self._blends.close()
        atexit.unregister(self.drain)
        for threads in (self._loaders, self._saver, self._committer, self._weight_checker):
            threads.shutdown()
        self._client.close()

    def _test_blending(self, layers: list[layout.Layer]) -> str | None:
        """Return why this worker cannot blend. The report after a sleep is not read, and the weights may be blank."""
        settings = self._client.settings
        if not settings.blend:  # the scheduler starts later, and may find a daemon with 'blend_clients'
            return "engine: a worker started before the daemon; set 'blend'"
        if self._blending_tested:
            return None
        self._blending_tested = True
        budget = min(settings.blend_step, self._config.scheduler_config.max_num_batched_tokens)
        try:
            self._blends = Blends(make_blender(self._config, self._watch.model, layers, self._device), budget)
        except NotBlended as why:
            return str(why)
        return None

    def _make_parts(self) -> None:
        if self._plan:
            self._parts = copies.make_parts(self._plan, self._plan.shares[self._rank], self._client, self._tensors)

    def _add_tokens(self, tokens: NewTokens) -> None:
        if tokens.extras is not None:
            self._prompts[tokens.prompt_id] = GrowingPrompt(tokens.extras)
        prompt = self._prompts.get(tokens.prompt_id)
        if prompt is not None and len(prompt) == tokens.offset:  # or else a fault has lost some, and its copies fail
            prompt.append(tokens.packed)

    def _unplanned_weight_changes(self) -> dict[str, int]:
        while self._watch.changes:
            name, step = self._watch.changes.popleft()
            self._weight_changes[name] = step
        return self._weight_changes

    def _prompt_of(self, spec: CopySpec) -> tuple[Prompt, Callable[[], bool]]:
        """Return a copy's prompt, and a function that says whether its keys name this worker's weights and adapter.

        That function waits for this step's check of the weights.
        """
        growing = self._prompts.get(spec.prompt_id)
        if not (self._step_began and self._parts and growing is not None and len(growing) >= spec.prompt_length):
            return Prompt([]), _never
        prompt = growing.head(spec.prompt_length)
        version = self._watch.version
        # An adapter that is not loaded yet will be read from the files that the scheduler has digested.
        adapter = self._watch.adapters.get(spec.lora_id or 0, prompt.adapter)
        if self._unplanned_weight_changes() or adapter != prompt.adapter:
            return prompt, _never
        (check,) = self._weight_checks
        return prompt, lambda: check.result() is None and self._watch.version == version

    def _start_load(self, spec: LoadSpec) -> None:
        if spec.recipe and self._blends is not None:
            (part,) = self._parts
            prompt, trusted = self._prompt_of(spec)
            held = self._loaders.submit(part.cache.hold_pieces, prompt, spec.recipe.pieces, part.pages)
            self._blends.start(spec, prompt, part, held, trusted)
        else:
            self._loads[self._start(self._loaders, copies.load, spec, self._before_forward)] = spec

    def _start_save(self, spec: SaveSpec) -> futures.Future[int]:
        """On a GPU the copy is queued at once, and kept only if the check of the weights then passes."""
        prompt, trusted = self._prompt_of(spec)
        if trusted is _never or not (has_streams(self._device) and self._client.settings.transfer == "engine"):
            return self._start(self._saver, copies.save, spec)
        pending: list[PendingStore] = []
        queue = functools.partial(copies.queue_save, self._parts, spec, prompt, pending)
        queued = self._submit(self._saver, lambda: self._run(queue, spec))

        def commit() -> int:
            futures.wait([queued])
            sound = False
            try:
                sound = trusted()
            finally:
                for store in pending:
                    store.finish(commit=sound)
            return spec.end

        return self._committer.submit(self._run, commit, spec)

    def _start(
        self, threads: ThreadPool, copy: Callable[[list[Part], Spec, Prompt], int], spec: Spec, after: Any = None
    ) -> futures.Future[int]:
        parts = self._parts
        prompt, trusted = self._prompt_of(spec)

        def copy_if_trusted() -> int:
            return copy(parts, spec, prompt) if trusted() else spec.start

        return self._submit(threads, lambda: self._run(copy_if_trusted, spec), after)

    def _submit(self, threads: ThreadPool, job: Callable[[], T], after: Any = None) -> futures.Future[T]:
        """On a GPU, the job comes after the event `after`, or else after all that the engine has queued so far."""
        return threads.submit(carry(self._device, job, after))

    def _run(self, job: Callable[[], int], spec: CopySpec) -> int:
        """Return the position that a copy reached. After a fault, that is its start."""
        try:
            return job()
        except Exception as error:  # noqa: BLE001 (the engine boundary)
            self._client.count_fault(error)
            return spec.start

    def _start_layerwise(self) -> Layerwise:
        (part,) = self._parts

        def steps(copy: Callable[[Part, Spec, Prompt], Iterator[int]], spec: Spec) -> tuple[Spec, Iterator[int]]:
            prompt, trusted = self._prompt_of(spec)

            def if_trusted() -> Iterator[int]:
                if trusted():
                    yield from copy(part, spec, prompt)

            return spec, if_trusted()

        def submit(threads: ThreadPool) -> Submit:
            return lambda job, spec: self._submit(threads, lambda: self._run(job, spec))

        loads = [steps(copies.load_layers, spec) for spec in self._unstarted_loads]
        # On a GPU, a whole save has longer runs for its DMA, and does not hold up the engine either.
        saves = [] if has_streams(self._device) else [steps(copies.save_layers, spec) for spec in self._unstarted_saves]
        names = [layer.name for layer in part.share.layers]
        return Layerwise(names, loads, saves, submit(self._loaders), submit(self._saver))

    def _end_layerwise(self) -> None:
        layerwise, self.layerwise = self.layerwise, None
        loads = [(spec, spec.start) for spec in self._unstarted_loads]
        self._unstarted_loads = []
        saves: dict[futures.Future[int], SaveSpec] = {}
        try:
            if layerwise:
                loads, saves = layerwise.end()
        except Exception as error:  # noqa: BLE001 (the engine boundary)
            self._client.count_fault(error)
        if saves:
            self._saves += [_Save(spec.number, save, time.monotonic()) for save, spec in saves.items()]
            self._unstarted_saves = []
        for spec, reached in loads:
            self._outcome.layered_loads_done.append(spec.request_id)
            if reached < spec.end:
                self._note_short(spec, reached)

    def _note_short(self, spec: LoadSpec, reached: int) -> bool:
        """Tell vLLM of a load that fell short. Returns True if it must compute the request from its start."""
        one_table = len(self._kv_cache_config.kv_cache_groups) == 1 and 0 in spec.blocks
        if not (one_table and self._plan and self._plan.is_simple):  # only then can vLLM rewind a request in part
            self._outcome.short_loads.append((spec.request_id, 0))
            return True
        block_size = self._plan.groups[0].block_size
        first, ids = spec.blocks[0]
        self._invalid_blocks.update(ids[reached // block_size - first :])
        self._outcome.short_loads.append((spec.request_id, reached - reached % block_size))
        return False


def _never() -> bool:
    return False
