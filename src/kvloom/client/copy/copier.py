"""`Copier` runs a `CopyPlan`: on threads for pages on a CPU, and through staging buffers for pages on a GPU.

Invariant: no copy is still running when `run` or `run_by_layer` ends, because its lease is about to end.
"""

import contextlib
import os
from collections.abc import Callable, Generator
from concurrent import futures
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray

from kvloom.client.copy import cpu, streams
from kvloom.client.copy.gpu.page_lock import PageLock, start_page_lock
from kvloom.client.copy.gpu.staging import QueuedCopy, Staging, open_staging
from kvloom.client.copy.plan import CopyPlan, compile_part_addresses
from kvloom.client.rpc import CacheFault
from kvloom.config import DEFAULT_STAGING_BYTES
from kvloom.core.shared_memory import SharedMemory
from kvloom.core.threads import ThreadPool, wait_uninterruptibly

MIN_BYTES_PER_THREAD = 2 << 20  # less than this is copied sooner than a thread wakes


class Copier:
    """The copy threads and the staging buffers of one client. Threads may share it."""

    def __init__(self, threads: int, staging_bytes: int = DEFAULT_STAGING_BYTES) -> None:
        """Compile the CPU's kernels now, so that no request waits for that. `threads` includes the caller's own."""
        self._helper_threads = ThreadPool("copy", threads - 1)
        self._staging_bytes = staging_bytes
        self._stagings: dict[torch.device, Staging] = {}
        compile_part_addresses()
        cpu.compile_kernels()

    def prepare(self, device: torch.device) -> None:
        """On a GPU, take the staging buffers and compile the kernels."""
        self._staging_for(device)

    def page_lock_arena(self, arena: SharedMemory) -> PageLock | None:
        """Start to page-lock the arena in the background. Return None if this copier has not used a GPU."""
        devices = list(self._stagings)  # a snapshot, as another thread may add one
        return start_page_lock(arena, devices[0]) if devices else None

    def run(self, plan: CopyPlan) -> None:
        """Copy all layers."""
        _check_not_forked(plan)
        staging = self._staging_for(plan.pages.device)
        if staging is None:
            self._copy_on_cpu(plan, plan.pages.layers)
        else:
            staging.run(plan, plan.pages.layers)

    def run_by_layer(self, plan: CopyPlan) -> Generator[None, None, None]:
        """Copy the layers in order, and yield after each but the last."""
        _check_not_forked(plan)
        last_layer = plan.pages.layers[-1]
        with contextlib.closing(self._copy_each_layer(plan)) as copied_layers:
            for layer in copied_layers:
                if layer != last_layer:
                    yield
                    _check_not_forked(plan)

    def queue(self, plan: CopyPlan) -> QueuedCopy:
        """Queue a GPU's copy behind the current stream. The caller must wait for it before the lease ends."""
        _check_not_forked(plan)
        device = plan.pages.device
        staging = self._staging_for(device)
        assert staging is not None
        return staging.queue(plan, plan.pages.layers, streams.record_event(device))

    def copy_runs(self, runs: NDArray[np.int64]) -> None:
        """Copy ranges of this process's memory. Each row of `runs` is a target address, a source address and a size."""
        self._run_kernel(partial(cpu.copy_runs, runs), num_jobs=len(runs), num_bytes=int(runs[:, 2].sum()))

    def close(self) -> None:
        """End the threads, and let go of the staging buffers."""
        self._helper_threads.shutdown()
        self._stagings = {}

    def _staging_for(self, device: torch.device) -> Staging | None:
        """Return a GPU's staging buffers, which the first call takes, or None for a CPU."""
        if device.type not in streams.RUNTIMES:
            return None
        staging = self._stagings.get(device)
        if staging is None:
            staging = open_staging(device, self._staging_bytes)
            self._stagings[device] = staging
        return staging

    def _copy_each_layer(self, plan: CopyPlan) -> Generator[int, None, None]:
        """Yield each layer once it has been copied."""
        staging = self._staging_for(plan.pages.device)
        if staging is None:
            for layer in plan.pages.layers:
                self._copy_on_cpu(plan, [layer])
                yield layer
        elif plan.storing:
            yield from staging.store_by_layer(plan)
        else:
            yield from staging.load_by_layer(plan)

    def _copy_on_cpu(self, plan: CopyPlan, layers: list[int]) -> None:
        """Copy `layers` of pages that are on the CPU."""
        pages = plan.pages
        for kind in plan.kinds_for(layers):
            kernel = partial(
                cpu.copy_entries,
                parts=kind.parts,
                spans=kind.spans,
                views=pages.view_table(kind.layers),
                blocks=plan.blocks,
                block_size=pages.block_size,
                itemsize=pages.keys[0].element_size(),
                storing=plan.storing,
            )
            num_bytes = kind.num_tokens * len(kind.layers) * pages.num_heads * pages.token_bytes
            self._run_kernel(kernel, num_jobs=len(kind.parts) * len(kind.layers), num_bytes=num_bytes)

    def _run_kernel(self, kernel: Callable[[cpu.JobCounter], None], *, num_jobs: int, num_bytes: int) -> None:
        """Run a kernel on this thread, and on as many helper threads as its work is worth.

        Each thread takes the next job when it is free, so a thread that starts late or runs slowly delays no other.
        """
        job_counter = cpu.new_job_counter()
        num_helpers = min(self._helper_threads.num_threads, num_jobs - 1, num_bytes // MIN_BYTES_PER_THREAD - 1)
        helpers: list[futures.Future[None]] = []
        try:
            for _ in range(num_helpers):
                helpers.append(self._helper_threads.submit(kernel, job_counter))
            kernel(job_counter)
        finally:
            wait_uninterruptibly(lambda: futures.wait(helpers))
        for helper in helpers:
            helper.result()


def _check_not_forked(plan: CopyPlan) -> None:
    if plan.pid != os.getpid():
        raise CacheFault("forked", "the lease belongs to the parent process")
