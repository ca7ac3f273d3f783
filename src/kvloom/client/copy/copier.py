"""Copies between an engine's pages and slots of the arena: on threads, or through a GPU's staging buffers.

Invariant: no copy is still running when `run` or `by_layer` ends, as its lease is about to end.
"""

import contextlib
import os
from collections.abc import Callable, Generator, Sequence
from concurrent import futures
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from kvloom.client.copy import cpu, streams
from kvloom.client.copy.gpu.page_lock import PageLock, page_lock
from kvloom.client.copy.gpu.staging import QueuedCopy, Staging, open_staging
from kvloom.client.copy.plan import CopyPlan, compile_addressing
from kvloom.client.copy.streams import has_streams
from kvloom.client.rpc import CacheFault
from kvloom.config import DEFAULT_STAGING
from kvloom.core.shared_memory import SharedMemory
from kvloom.core.threads import ThreadPool, wait_uninterruptibly

BYTES_PER_THREAD = 2 << 20  # less than this is copied sooner than a thread wakes
LAYERS_TOGETHER = 4  # in a GPU's load by layer, as short runs move slower than the bus could


class Copier:
    def __init__(self, threads: int, staging: int = DEFAULT_STAGING) -> None:
        self._helpers = ThreadPool("copy", threads - 1)
        self._staging_bytes = staging
        self._stagings: dict[torch.device, Staging] = {}
        compile_addressing()
        # An empty copy compiles the kernels now, so that no request waits for them.
        table = np.zeros((1, 1, 7), np.int64)
        cpu.copy(table[:0], table[0], table + 1, table[0], 1, 1, False, np.zeros(1, np.int64))
        self.copy_runs(np.zeros((0, 3), np.int64))

    def prepare(self, device: torch.device) -> None:
        """On a GPU, take the staging buffers and compile the kernels."""
        if has_streams(device):
            self._staging(device)

    def lock_arena(self, arena: SharedMemory) -> PageLock | None:
        """Start to page-lock the arena in the background, if this copier serves a GPU."""
        device = next(iter(list(self._stagings)), None)
        return None if device is None else page_lock(arena, device)

    def queue(self, transfer: CopyPlan) -> QueuedCopy:
        """Queue a GPU's copy behind the current stream. The caller waits for it before the lease ends."""
        _check_owner(transfer)
        device = transfer.pages.device
        return self._staging(device).queue(transfer, transfer.pages.layers, streams.mark(device))

    def run(self, transfer: CopyPlan) -> None:
        """Copy all layers."""
        list(self._copy(transfer, [transfer.pages.layers]))

    def by_layer(self, transfer: CopyPlan) -> Generator[None, None, None]:
        """Pauses after each layer but the last."""
        layers = transfer.pages.layers
        step = LAYERS_TOGETHER if has_streams(transfer.pages.device) and not transfer.storing else 1
        with contextlib.closing(
            self._copy(transfer, [layers[n : n + step] for n in range(0, len(layers), step)])
        ) as done:
            for group in done:
                for _ in set(group) - {layers[-1]}:
                    yield
                    _check_owner(transfer)

    def copy_runs(self, runs: NDArray[np.int64]) -> None:
        """Each row is a target, a source and a size, in this process's memory."""
        self._share(cpu.copy_runs, (runs,), len(runs), int(runs[:, 2].sum()))

    def close(self) -> None:
        self._helpers.shutdown()
        self._stagings = {}

    def _copy(self, transfer: CopyPlan, groups: list[list[int]]) -> Generator[Sequence[int], None, None]:
        _check_owner(transfer)
        if has_streams(device := transfer.pages.device):
            yield from self._staging(device).run(transfer, groups)
            return
        for group in groups:
            self._on_threads(transfer, group)
            yield group

    def _staging(self, device: torch.device) -> Staging:
        staging = self._stagings.get(device) or open_staging(device, self._staging_bytes)
        self._stagings[device] = staging
        return staging

    def _on_threads(self, transfer: CopyPlan, layers: list[int]) -> None:
        pages = transfer.pages
        for plan in transfer.plans_for(layers):
            views = pages.addresses(plan.layers)
            tokens = int((plan.spans[:, 3] - plan.spans[:, 2]).sum())
            size = tokens * len(views) * pages.heads * pages.token_bytes
            item = pages.keys[0].element_size()
            arguments = (plan.parts, plan.spans, views, transfer.blocks, pages.block_size, item, transfer.storing)
            self._share(cpu.copy, arguments, len(plan.parts) * len(views), size)

    def _share(self, kernel: Callable[..., None], arguments: tuple[Any, ...], jobs: int, size: int) -> None:
        """Threads take jobs as they get to them, so one that starts late or runs slowly delays nobody."""
        arguments += (np.zeros(1, np.int64),)  # the count of jobs taken
        running: list[futures.Future[None]] = []
        try:
            for _ in range(min(self._helpers.count, jobs - 1, size // BYTES_PER_THREAD - 1)):
                running.append(self._helpers.submit(kernel, *arguments))
            kernel(*arguments)
        finally:
            wait_uninterruptibly(lambda: futures.wait(running))
        for helper in running:
            helper.result()


def _check_owner(transfer: CopyPlan) -> None:
    if transfer.pid != os.getpid():
        raise CacheFault("forked", "the lease belongs to the parent process")
