"""Copies between an engine's pages and slots of the arena: on threads, or through a GPU's staging buffers.

Invariant: no copy is still running when `run` or `by_layer` ends, as its lease is about to end.
"""

import contextlib
import os
import threading
from collections.abc import Callable, Generator, Sequence
from concurrent import futures
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from kvloom.client import CacheFault
from kvloom.config import DEFAULT_STAGING
from kvloom.kv import kernels
from kvloom.kv.pages import Pages
from kvloom.kv.pinning import pinned
from kvloom.kv.staged import Staged
from kvloom.kv.streams import has_streams
from kvloom.kv.transfer import Transfer
from kvloom.kv.transfer import parts_of as parts_of
from kvloom.shared_memory import SharedMemory
from kvloom.workers import Workers, outlast

BYTES_PER_THREAD = 2 << 20  # less than this is copied sooner than a thread wakes
LAYERS_TOGETHER = 4  # in a GPU's load by layer. One head of one layer takes less time to move than to ask for.


class Copier:
    def __init__(self, threads: int, staging: int = DEFAULT_STAGING) -> None:
        self._helpers = Workers("copy", threads - 1)
        self._staging, self._lock = staging, threading.Lock()
        self._devices: dict[torch.device, Staged] = {}
        # An empty copy compiles the kernels now, so that no request waits for them.
        table = np.zeros((1, 1, 6), np.int64)
        kernels.copy(table[:0], table[0], table + 1, table[0, 0], 1, 1, False, np.zeros(1, np.int64))
        self.copy_runs(np.zeros((0, 3), np.int64))

    def prepare(self, pages: Pages, arena: SharedMemory) -> None:
        if has_streams(pages.device):
            self._staged(pages.device)
            list(pinned(arena, pages.device).runs(arena.address, arena.size))

    def run(self, transfer: Transfer, layer: int | None = None) -> None:
        """Copy all layers, or just one."""
        list(self._copy(transfer, [transfer.pages.layers if layer is None else [layer]]))

    def by_layer(self, transfer: Transfer) -> Generator[None, None, None]:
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
        self._share(kernels.copy_runs, (runs,), len(runs), int(runs[:, 2].sum()))

    def close(self) -> None:
        self._helpers.shutdown()
        self._devices = {}

    def _copy(self, transfer: Transfer, groups: list[list[int]]) -> Generator[Sequence[int], None, None]:
        _check_owner(transfer)
        if has_streams(device := transfer.pages.device):
            yield from self._staged(device).run(transfer, groups)
            return
        for group in groups:
            self._on_threads(transfer, group)
            yield group

    def _staged(self, device: torch.device) -> Staged:
        with self._lock:
            return self._devices.get(device) or self._devices.setdefault(device, Staged(device, self._staging))

    def _on_threads(self, transfer: Transfer, layers: list[int]) -> None:
        pages = transfer.pages
        for plan in transfer.kinds:
            if chosen := [at for at, layer in enumerate(plan.layers) if layer in layers]:
                parts = np.ascontiguousarray(plan.parts[:, chosen])
                views = _views(pages, [plan.layers[at] for at in chosen])
                tokens = int((plan.spans[:, 3] - plan.spans[:, 2]).sum())
                size = tokens * len(views) * pages.heads * pages.token_bytes
                item = pages.keys[0].element_size()
                arguments = (parts, plan.spans, views, transfer.blocks, pages.block_size, item, transfer.storing)
                self._share(kernels.copy, arguments, len(parts) * len(views), size)

    def _share(self, kernel: Callable[..., None], arguments: tuple[Any, ...], jobs: int, size: int) -> None:
        """Threads take jobs as they get to them, so one that starts late or runs slowly delays nobody."""
        arguments += (np.zeros(1, np.int64),)  # the count of jobs taken
        running: list[futures.Future[None]] = []
        try:
            for _ in range(min(self._helpers.count, jobs - 1, size // BYTES_PER_THREAD - 1)):
                running.append(self._helpers.submit(kernel, *arguments))
            kernel(*arguments)
        finally:
            outlast(lambda: futures.wait(running))
        for helper in running:
            helper.result()


def _check_owner(transfer: Transfer) -> None:
    if transfer.pid != os.getpid():
        raise CacheFault("forked", "the lease belongs to the parent process")


def _views(pages: Pages, layers: list[int]) -> NDArray[np.int64]:
    sides = [[side[pages.layers.index(layer)] for side in pages.sides] for layer in layers]
    views = np.array([[(v.data_ptr(), *v.stride(), v.shape[3]) for v in pair] for pair in sides], np.int64)
    views[:, :, 1:5] *= pages.keys[0].element_size()
    return views
