"""The connector's half in a vLLM worker: it copies KV in the background.

Invariant: no block is written, by a forward pass or a load, while a save still reads it. vLLM frees blocks without
asking, so each step names those that it gives out, and waits for the saves that touch them. On a GPU the host waits
only until such a save is queued, and the compute stream waits for its copy. (Until the arena is page-locked, queueing a
save takes as long as its copy.)
"""

import atexit
import functools
import logging
from collections.abc import Callable, Iterator
from concurrent import futures
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch

from kvloom import host
from kvloom.blend.recipe import NotBlended
from kvloom.cache import Cache
from kvloom.engines.vllm import copies, gpu_memory, layout
from kvloom.engines.vllm.blending import Blends, make_blender
from kvloom.engines.vllm.copies import Part
from kvloom.engines.vllm.layerwise import Layerwise, Submit
from kvloom.engines.vllm.messages import Move, Outcome, Report, Step
from kvloom.engines.vllm.plan import Plan, Rank
from kvloom.engines.vllm.watch import Watch
from kvloom.engines.vllm.weights import loaded_checkpoint
from kvloom.kv.moves import PendingStore
from kvloom.kv.streams import carry, has_streams, mark, run_after
from kvloom.workers import Workers

log = logging.getLogger("kvloom")

T = TypeVar("T")
LOAD_THREADS = 4
IDLE_WAIT_SECONDS = 0.02  # with nothing to compute, a step waits for copies rather than compete with them


@dataclass(eq=False, slots=True)
class _Save:
    name: str
    blocks: set[int]  # that it reads
    issued: futures.Future[int]  # its copies have ended, or are queued in `pending`
    done: futures.Future[int]
    pending: list[PendingStore] = field(default_factory=list)


class WorkerSide:
    def __init__(self, config: Any, kv_cache_config: Any, cache: Cache, rank: Rank, layerwise: bool) -> None:
        cache.notes.leave_to_adapter()
        self._by_layer = layerwise
        self._changes: dict[str, int] = {}
        self._config, self._kv_cache_config, self._cache, self._rank = config, kv_cache_config, cache, rank
        self._checkpoint = loaded_checkpoint(config)
        self._watch = Watch(self.drain, config.parallel_config.enable_eplb)
        self._tensors: dict[str, torch.Tensor] = {}
        self._device = torch.device("cpu")
        self._plan: Plan | None = None
        self._parts: list[Part] = []
        self.layerwise: Layerwise | None = None  # during a step
        self._step = Step()
        self._loaders = Workers("vllm-load", 1 if layerwise else LOAD_THREADS)  # layers must come in order
        self._saver = Workers("vllm-save", 1)
        self._committer = Workers("vllm-commit", 1)
        self._looker, self._looks = Workers("vllm-weights", 1), list[futures.Future[None]]()  # the last, if any
        self._loads: dict[futures.Future[int], Move] = {}
        self._saves: list[_Save] = []
        self._before_forward: Any = None  # an event
        self._may_idle = False  # once in a step that computes nothing, and never when vLLM polls
        self._blends: Blends | None = None
        self._tested = False
        self._blended: list[tuple[Move, bool]] = []  # those that have ended, and whether each is whole
        self._outcome = Outcome()
        self._bad_blocks: set[int] = set()
        atexit.register(self.drain)

    def register(self, tensors: dict[str, torch.Tensor]) -> None:
        self.drain()
        self._tensors = tensors
        self._device = next((tensor.device for tensor in tensors.values()), self._device)
        self._parts = self._make_parts()

    def report(self) -> Report:
        layers = list(layout.describe(self._config, self._kv_cache_config, self._tensors))
        pages = [layout.as_pages([layer], self._tensors) for layer in layers]  # what cannot be copied is refused now
        gpu_memory.release_room_for_page_tables()
        for one in pages:  # before any copy, as sharing may move a CPU's pages
            self._cache.prepare(one)
        if self._cache.settings.transfer == "server" and self._cache.faults.get("unshared"):
            raise ValueError("transfer 'server' cannot share this KV cache, as logged above; use transfer 'engine'")
        return Report(host.node(), self._checkpoint, layers, self._test_blending(layers), self._device.type)

    def begin(self, step: Step) -> None:
        """Before anything of this step writes to a block."""
        self._run_after([save for save in self._saves if not save.blocks.isdisjoint(step.given_out)])
        self._may_idle = step.idle
        # vLLM starts loads after it has queued the forward pass. They need not wait for that, unless it wipes blocks.
        runs_beside = step.loads and has_streams(self._device) and not self._kv_cache_config.needs_kv_cache_zeroing
        self._before_forward = mark(self._device) if runs_beside else None
        self._step, self._watch.step = step, step.number
        if step.plan:
            self._changes = {name: at for name, at in self._changes.items() if name not in step.plan.weight_changes}
            self._plan = step.plan
            self._parts = self._make_parts()
        if step.loads or step.saves or step.verify:  # on a thread, as reading a GPU's memory waits for its stream
            self._looks = [self._submit(self._looker, functools.partial(self._watch.look, step.number, step.verify))]
        if step.verify:
            futures.wait(self._looks)
            self._outcome.verified.append(step.number)
        if self._by_layer and (step.loads or step.saves):
            self.layerwise = self._start_layerwise()

    def start_loads(self) -> None:
        for move in () if self._by_layer else self._step.loads:
            if move.recipe and self._blends is not None:
                (part,) = self._parts
                held = self._loaders.submit(part.cache.hold_pieces, move.prompt, move.recipe.pieces, part.pages)
                self._blends.start(move, part, held, self._trust(move))
            else:
                self._loads[self._start(self._loaders, copies.load, move, self._before_forward)] = move
        if self._blends:
            self._blended += self._blends.advance(IDLE_WAIT_SECONDS * self._step.idle)

    def start_saves(self) -> None:
        saves: dict[futures.Future[int], Move] = {}
        if layerwise := self.layerwise:
            self.layerwise = None
            loads, saves = layerwise.end()
            for move, reached in loads:
                self._outcome.layered_loads_done.append(move.name)
                if reached < move.end:
                    self._note_short(move, reached)
        if saves:
            self._saves += [_Save(move.name, _blocks_of(move), save, save) for save, move in saves.items()]
        else:
            self._saves += map(self._start_save, self._step.saves)
        if self._kv_cache_config.needs_kv_cache_zeroing:  # then vLLM wipes a reused block before `begin` is called
            self._run_after(self._saves)

    def finished_loads(self, ended_requests: set[str] | None = None) -> tuple[set[str], set[str]]:
        """The requests whose loads have ended, and of those, the ones that must be computed from the start."""
        if self._blends:
            self._blends.abort(ended_requests or set())
        elif self._may_idle and not self._blended:
            copying = list(self._loads) or [save.done for save in self._saves]
            futures.wait(copying, IDLE_WAIT_SECONDS, futures.FIRST_COMPLETED)
        self._may_idle = False
        finished, failed = set(), set()
        ended = [(self._loads.pop(load), load.result()) for load in list(self._loads) if load.done()]
        ended += [(move, move.end if whole else move.start) for move, whole in self._blended]
        self._blended = []
        for move, reached in ended:
            finished.add(move.name)
            if reached < move.end and self._note_short(move, reached):
                failed.add(move.name)
        return finished, failed

    def take_bad_blocks(self) -> set[int]:
        blocks, self._bad_blocks = self._bad_blocks, set()
        return blocks

    def take_outcome(self) -> Outcome | None:
        outcome, self._outcome = self._outcome, Outcome()
        done = [save for save in self._saves if save.done.done()]
        self._saves = [save for save in self._saves if save not in done]
        outcome.saves_done = [save.name for save in done]
        outcome.weight_changes = list(self._weight_changes().items())
        outcome.adapter_loads, self._watch.adapter_loads = self._watch.adapter_loads, []
        return outcome if any(vars(outcome).values()) else None

    def drain(self) -> None:
        futures.wait([*self._loads, *(save.done for save in self._saves)])
        futures.wait(self._looks)
        if self._blends:
            self._blends.settle()

    def close(self) -> None:
        self.drain()
        if self._blends is not None:
            self._blends.close()
        atexit.unregister(self.drain)
        self._loaders.shutdown()
        self._saver.shutdown()
        self._committer.shutdown()
        self._looker.shutdown()
        self._cache.close()

    def _test_blending(self, layers: list[layout.Layer]) -> str | None:
        """Why this worker cannot blend. The report after a sleep is not read, and the weights may be blank then."""
        settings = self._cache.settings
        if not settings.blend or self._tested:
            return None
        self._tested, budget = True, min(settings.blend_step, self._config.scheduler_config.max_num_batched_tokens)
        try:
            self._blends = Blends(make_blender(self._config, self._watch.model, layers, self._device), budget)
        except NotBlended as why:
            return str(why)
        return None

    def _make_parts(self) -> list[Part]:
        parts = []
        for share in self._plan.shares[self._rank] if self._plan else ():
            pages = layout.as_pages(share.layers, self._tensors, share.first_head, share.numbers)
            # A sliding group's load fills every block that it was given, as a later save reads them all.
            window_only = not any(layer.window for layer in share.layers)
            chunk_size = self._plan.chunk_size if self._plan else None
            cache = self._cache.for_model(share.model, window_only=window_only, chunk_size=chunk_size)
            parts.append(Part(share, cache, pages))
        return parts

    def _weight_changes(self) -> dict[str, int]:
        """Those that no plan has taken in yet."""
        while self._watch.changes:
            self._changes.update([self._watch.changes.popleft()])
        return self._changes

    def _matches_keys(self, move: Move) -> bool:
        """Whether this worker's weights and adapter are those that the move's keys name, as far as is known now."""
        # An adapter that is not loaded yet will be read from the files that the scheduler has digested.
        adapter = self._watch.adapters.get(move.lora_id or 0, move.prompt.adapter)
        return bool(self._parts) and not self._weight_changes() and adapter == move.prompt.adapter

    def _trust(self, move: Move) -> Callable[[], bool]:
        """Return a function that answers as `_matches_keys`, after this step's look at the weights has ended."""
        version, (look,) = self._watch.version, self._looks
        so_far = self._matches_keys(move)
        return lambda: so_far and look.result() is None and self._watch.version == version

    def _start_save(self, move: Move) -> _Save:
        if not (has_streams(self._device) and self._cache.settings.transfer == "engine" and self._matches_keys(move)):
            done = self._start(self._saver, copies.save, move)
            return _Save(move.name, _blocks_of(move), done, done)
        pending: list[PendingStore] = []
        queue = functools.partial(copies.queue_save, self._parts, move, pending)
        issued = self._submit(self._saver, lambda: _guarded(queue, move))
        trusted = self._trust(move)

        def commit() -> int:
            futures.wait([issued])
            sound = False
            try:
                sound = trusted()  # asked only now, as the look at the weights waits for the GPU
            finally:
                for store in pending:
                    store.finish(commit=sound)
            return move.end

        return _Save(move.name, _blocks_of(move), issued, self._committer.submit(commit), pending)

    def _run_after(self, saves: list[_Save]) -> None:
        """Make all that the engine does from now on come after these saves' reads."""
        futures.wait([save.issued for save in saves])
        run_after(self._device, [event for save in saves for store in save.pending for event in store.events])

    def _submit(self, threads: Workers, job: Callable[[], T], after: Any = None) -> futures.Future[T]:
        """On a GPU, the job comes after the event `after`, or else after all that the engine has queued so far."""
        return threads.submit(carry(self._device, job, after))

    def _start(
        self, threads: Workers, copy: Callable[[list[Part], Move], int], move: Move, after: Any = None
    ) -> futures.Future[int]:
        parts, trusted = self._parts, self._trust(move)

        def copy_if_trusted() -> int:
            return copy(parts, move) if trusted() else move.start

        return self._submit(threads, lambda: _guarded(copy_if_trusted, move), after)

    def _start_layerwise(self) -> Layerwise:
        (part,) = self._parts

        def steps(
            copy: Callable[[Part, Move], Iterator[int]], move: Move, trusted: Callable[[], bool]
        ) -> Iterator[int]:
            if trusted():
                yield from copy(part, move)

        def submit(threads: Workers) -> Submit:
            return lambda job, move: self._submit(threads, lambda: _guarded(job, move))

        loads = [(move, steps(copies.load_layers, move, self._trust(move))) for move in self._step.loads]
        # On a GPU, a whole save has longer runs for its DMA, and does not hold up the engine either.
        by_layer = () if has_streams(self._device) else self._step.saves
        saves = [(move, steps(copies.save_layers, move, self._trust(move))) for move in by_layer]
        names = [layer.name for layer in part.share.layers]
        return Layerwise(names, loads, saves, submit(self._loaders), submit(self._saver))

    def _note_short(self, move: Move, reached: int) -> bool:
        """True if vLLM cannot rewind in part, and must compute the request from its start."""
        whole = not (self._plan and self._plan.is_simple)
        if not whole:
            size = self._parts[0].share.layers[0].block_size
            reached -= reached % size
            self._bad_blocks.update(move.tables[0][reached // size :])
        self._outcome.short_loads.append((move.name, 0 if whole else reached))
        return whole


def _blocks_of(move: Move) -> set[int]:
    return {block for table in move.tables for block in table} - {copies.NULL_BLOCK}


def _guarded(job: Callable[[], int], move: Move) -> int:
    try:
        return job()
    except Exception:  # the engine boundary
        log.exception("a fault in kvloom became a miss")
        return move.start
