"""The connector's half in a vLLM worker: it copies KV in the background.

Invariant: no block is written, by a forward pass or a load, while a save still reads it. vLLM frees blocks without
asking, so each step names those that it gives out, and waits for the saves that touch them.
"""

import atexit
import logging
from collections.abc import Callable, Iterable
from concurrent import futures
from dataclasses import dataclass
from typing import Any

import torch

from kvloom import host
from kvloom.cache import Cache
from kvloom.engines.vllm import layout
from kvloom.engines.vllm.messages import Move, Outcome, Report, Step
from kvloom.engines.vllm.plan import Plan, Rank, Share
from kvloom.engines.vllm.weights import Watch, loaded_checkpoint
from kvloom.kv.pages import Pages
from kvloom.workers import Workers

log = logging.getLogger("kvloom")

NULL_BLOCK = 0  # stands in a table for blocks that have left a sliding window
LOAD_THREADS = 4
IDLE_WAIT_SECONDS = 0.02  # with nothing to compute, a step waits for copies rather than compete with them


@dataclass(frozen=True, slots=True)
class _Part:
    share: Share
    cache: Cache
    pages: Pages

    def place(self, move: Move) -> tuple[int, list[int]]:
        """The first token of a move that this part has a block for, and the part's block table."""
        layer = self.share.layers[0]
        table, pieces = move.tables[layer.group], layer.block_size // self.pages.block_size
        gone = max((at + 1 for at, block in enumerate(table) if block == NULL_BLOCK), default=0)
        blocks = [block * pieces + piece for block in table for piece in range(pieces)]
        return min(max(move.start, gone * layer.block_size), move.end), blocks


class WorkerSide:
    def __init__(self, config: Any, kv_cache_config: Any, cache: Cache, rank: Rank) -> None:
        self._config, self._kv_cache_config, self._cache, self._rank = config, kv_cache_config, cache, rank
        self._checkpoint = loaded_checkpoint(config)
        self._watch = Watch()
        self._tensors: dict[str, torch.Tensor] = {}
        self._parts: list[_Part] = []
        self._step = Step()
        self._loaders, self._saver = Workers("vllm-load", LOAD_THREADS), Workers("vllm-save", 1)
        self._loads: dict[futures.Future[int], Move] = {}
        self._saves: dict[futures.Future[int], tuple[str, set[int]]] = {}
        self._outcome = Outcome()
        self._bad_blocks: set[int] = set()
        atexit.register(self.drain)

    def register(self, tensors: dict[str, torch.Tensor]) -> None:
        self.drain()
        self._tensors = tensors
        self._parts = self._make_parts(part.share for part in self._parts)

    def report(self) -> Report:
        layers = list(layout.describe(self._config, self._kv_cache_config, self._tensors))
        for layer in layers:  # so that what cannot be copied is refused now
            layout.as_pages([layer], self._tensors)
        return Report(host.node(), self._checkpoint, layers)

    def begin(self, step: Step) -> None:
        """Before anything of this step writes to a block."""
        futures.wait([save for save, (_, blocks) in self._saves.items() if not blocks.isdisjoint(step.given_out)])
        if step.plan:
            self._adopt(step.plan)
        if step.loads or step.saves:
            self._watch.look()
        self._step = step

    def start_loads(self) -> None:
        for move in self._step.loads:
            self._loads[self._start(self._loaders, _load, move)] = move

    def start_saves(self) -> None:
        for move in self._step.saves:
            blocks = {block for table in move.tables for block in table} - {NULL_BLOCK}
            self._saves[self._start(self._saver, _save, move)] = move.name, blocks
        if self._kv_cache_config.needs_kv_cache_zeroing:  # then vLLM wipes a reused block before `begin` is called
            futures.wait(self._saves)

    def finished_loads(self) -> tuple[set[str], set[str]]:
        """The requests whose loads have ended, and of those, the ones that must be computed from the start."""
        if self._step.idle:
            futures.wait(self._loads or self._saves, IDLE_WAIT_SECONDS, futures.FIRST_COMPLETED)
        finished, failed = set(), set()
        for load in [load for load in self._loads if load.done()]:
            move, reached = self._loads.pop(load), load.result()
            finished.add(move.name)
            if reached >= move.end:
                continue
            if len(move.tables) == 1 and self._parts and NULL_BLOCK not in move.tables[0]:  # vLLM can rewind in part
                size = self._parts[0].share.layers[0].block_size
                reached -= reached % size
                self._bad_blocks.update(move.tables[0][reached // size :])
            else:
                reached = 0
                failed.add(move.name)
            self._outcome.short_loads.append((move.name, reached))
        return finished, failed

    def take_bad_blocks(self) -> set[int]:
        blocks, self._bad_blocks = self._bad_blocks, set()
        return blocks

    def take_outcome(self) -> Outcome | None:
        outcome, self._outcome = self._outcome, Outcome()
        outcome.saves_done = [self._saves.pop(save)[0] for save in list(self._saves) if save.done()]
        outcome.weight_changes = list(self._watch.changes)
        outcome.adapter_loads, self._watch.adapter_loads = self._watch.adapter_loads, []
        return outcome if any(vars(outcome).values()) else None

    def drain(self) -> None:
        futures.wait([*self._loads, *self._saves])

    def close(self) -> None:
        self.drain()
        atexit.unregister(self.drain)
        self._loaders.shutdown()
        self._saver.shutdown()
        self._cache.close()

    def _adopt(self, plan: Plan) -> None:
        self._watch.changes -= plan.weight_changes
        self._parts = self._make_parts(plan.shares[self._rank])

    def _make_parts(self, shares: Iterable[Share]) -> list[_Part]:
        parts = []
        for share in shares:
            pages = layout.as_pages(share.layers, self._tensors, share.first_head, share.numbers)
            # A sliding group's load fills every block that it was given, as a later save reads them all.
            window_only = not any(layer.window for layer in share.layers)
            parts.append(_Part(share, self._cache.for_model(share.model, window_only=window_only), pages))
        return parts

    def _start(self, threads: Workers, copy: Callable[[list[_Part], Move], int], move: Move) -> futures.Future[int]:
        # An adapter that is not loaded yet will be read from the files that the scheduler has digested.
        adapter = self._watch.adapters.get(move.lora_id or 0, move.prompt.adapter)
        trusted = self._parts and not self._watch.changes and adapter == move.prompt.adapter
        return threads.submit(_guarded, copy, self._parts if trusted else None, move)


def _guarded(copy: Callable[[list[_Part], Move], int], parts: list[_Part] | None, move: Move) -> int:
    try:
        return move.start if parts is None else copy(parts, move)
    except Exception:  # the engine boundary
        log.exception("a fault in kvloom became a miss")
        return move.start


def _load(parts: list[_Part], move: Move) -> int:
    """The position up to which every layer has its KV."""
    reached = move.end
    for part in parts:
        start, blocks = part.place(move)
        loaded = part.cache.retrieve(move.prompt, part.pages, blocks, skip=start, limit=move.end)
        if (end := start + int(loaded.numpy().sum())) < move.end:
            reached = min(reached, end if len(parts) == 1 else move.start)  # a shorter hit has other windows
    return reached


def _save(parts: list[_Part], move: Move) -> int:
    for part in parts:
        if part.share.saves:
            start, blocks = part.place(move)
            part.cache.store(move.prompt, part.pages, blocks, skip=start)
    return move.end
