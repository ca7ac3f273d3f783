"""Runs a worker's loads and saves in the background, as calls of `Cache`.

Invariant: nothing is loaded or committed until the step's check has found the weights unchanged.
"""

import time
from collections.abc import Callable, Iterator
from concurrent import futures
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from kvloom.client.cache import Cache
from kvloom.client.cache_client import CacheClient
from kvloom.client.copy.streams import GpuEvent, wrap_for_other_thread
from kvloom.client.pages import Pages
from kvloom.client.transfer import PendingStore
from kvloom.core.prompt import Prompt
from kvloom.core.threads import ThreadPool
from kvloom.engines.vllm.messages import CopySpec, LateChunks, LoadSpec, SaveSpec
from kvloom.engines.vllm.request import with_adapter
from kvloom.engines.vllm.startup import layout
from kvloom.engines.vllm.startup.plan import Rank, RankShare, StoragePlan

T = TypeVar("T")
Spec = TypeVar("Spec", bound=CopySpec)

LOAD_THREADS = 4
SAVE_WAIT_SECONDS = 4.0  # from its step on, that a prompt larger than RAM waits for a lower tier to make room


class Placement(NamedTuple):
    """Where a copy lies in some pages."""

    start: int  # the first token that has a block there
    block_table: NDArray[np.int64]


@dataclass(frozen=True, slots=True)
class RankPages:
    """The pages of one of a rank's shares, with the cache that they are copied to and from."""

    share: RankShare
    pages: Pages
    cache: Cache
    legacy_cache: Cache  # for loads of what is stored under the model's legacy fingerprint
    group_ids: list[int]
    block_size: int  # the tokens that one of the scheduler's blocks stands for
    is_checkpointed: bool  # the few blocks before a chunk's end stand for the whole chunk

    def cache_for(self, spec: CopySpec) -> Cache:
        """Return the view of the cache that has a copy's fingerprint and settings."""
        cache = self.legacy_cache if isinstance(spec, LoadSpec) and spec.is_legacy else self.cache
        changes: dict[str, object] = {}
        if spec.allow_tail:
            changes["tail"] = True
        if isinstance(spec, SaveSpec) and spec.ttl:
            changes["ttl"] = spec.ttl
        if isinstance(spec, SaveSpec) and spec.is_kept_in_pool:
            cache = cache.kept_in_pool()
        return cache.with_settings(**changes) if changes else cache

    def takes_part_in(self, spec: SaveSpec) -> bool:
        """Return whether a save copies anything from these pages."""
        return self.share.is_saver and bool(spec.blocks[self.group_ids[0]].block_ids)

    def place(self, spec: CopySpec) -> Placement:
        """Turn the scheduler's blocks of a copy into a block table of these pages."""
        runs = [spec.blocks[group_id] for group_id in self.group_ids]
        num_blocks = len(runs[0].block_ids)
        if self.is_checkpointed:
            first_index = spec.end // self.block_size - num_blocks
            start = first_index * self.block_size
            if spec.end - start > self.cache.chunk_size:
                raise ValueError(f"{num_blocks} blocks do not fit in a checkpoint")
        else:
            first_index = runs[0].first_index
            start = min(max(first_index * self.block_size, spec.start), spec.end)
        return Placement(start, self.block_table(first_index, [run.block_ids for run in runs]))

    def block_table(self, first_index: int, block_ids: list[list[int]]) -> NDArray[np.int64]:
        """Return a block table of these pages that has the scheduler's blocks of each group from `first_index` on."""
        split = self.block_size // self.pages.tokens_per_block  # the kernel's blocks in one of the scheduler's
        tables = np.zeros((len(block_ids), (first_index + len(block_ids[0])) * split), np.int64)
        for table, of_group in zip(tables, block_ids, strict=True):
            table[first_index * split :] = [block_id * split + index for block_id in of_group for index in range(split)]
        return tables if self.pages.groups else tables[0]


def make_rank_pages(
    plan: StoragePlan, rank: Rank, client: CacheClient, kv_caches: dict[str, torch.Tensor]
) -> list[RankPages]:
    """Return the pages of each of a rank's shares."""

    def make(share: RankShare) -> RankPages:
        group_ids = layout.group_ids_of(share.layers)
        group = plan.groups[group_ids[0]]
        block_size = plan.chunk_size // group.checkpoint_blocks if group.checkpoint_blocks else group.block_size
        cache = Cache.of_client(client, share.model, chunk_size=plan.chunk_size)
        legacy_cache = cache.for_model(plan.legacy_models.get(share.model, share.model))
        return RankPages(
            share=share,
            pages=layout.as_pages(share.layers, kv_caches, share.first_head, share.layer_indices, block_size),
            cache=cache.for_layers(share.layer_indices),
            legacy_cache=legacy_cache.for_layers(share.layer_indices),
            group_ids=group_ids,
            block_size=block_size,
            is_checkpointed=bool(group.checkpoint_blocks),
        )

    return [make(share) for share in plan.shares[rank]]


@dataclass(frozen=True, slots=True)
class CopyTask(Generic[Spec]):
    """A load or a save, with all that a thread needs to run it."""

    spec: Spec
    prompt: Prompt
    rank_pages: list[RankPages]
    are_weights_unchanged: Callable[[], bool] | None  # None if the copy is already known to be invalid
    created_at: float = field(default_factory=time.monotonic)

    def seconds_to_wait(self) -> float:
        """Return how long a save may still wait for room. Its time in the queue counts, so that waits do not add up."""
        return max(self.created_at + SAVE_WAIT_SECONDS - time.monotonic(), 0)

    def is_valid(self) -> bool:
        """Return whether the copy's keys name this worker's weights and adapter. It waits for the step's check."""
        return self.are_weights_unchanged is not None and self.are_weights_unchanged()


class FinishedLoad(NamedTuple):
    """A load that has ended, and the position up to which every layer has its KV."""

    spec: LoadSpec
    end: int

    @property
    def is_short(self) -> bool:
        """Whether some of the hit was not loaded."""
        return self.end < self.spec.end


class CopyThreads:
    """A worker's background threads. A copy's future gives the position that it reached: its start, after a fault."""

    def __init__(self, client: CacheClient, *, layerwise: bool) -> None:
        self.gpu: torch.device | None = None  # that has the KV cache; jobs are ordered against the engine's stream
        self.loaders = ThreadPool("vllm-load", 1 if layerwise else LOAD_THREADS)  # layers must be loaded in order
        self.saver = ThreadPool("vllm-save", 1)
        self._committer = ThreadPool("vllm-commit", 1)
        self._weight_checker = ThreadPool("vllm-weights", 1)
        self._client = client

    def start_weight_check(self, check: Callable[[], None]) -> futures.Future[None]:
        """Run a check of the weights. It needs a thread, as reading a GPU's memory waits for its stream."""
        return self._submit(self._weight_checker, check)

    def start_load(self, task: CopyTask[LoadSpec], after: GpuEvent | None) -> futures.Future[int]:
        """Start a load. On a GPU, it waits only for the CUDA event `after`, if there is one."""
        return self.start_copy(self.loaders, lambda: load(task), task.spec, after)

    def start_save(self, task: CopyTask[SaveSpec]) -> futures.Future[int]:
        """Start a save. On a GPU the copy is queued at once, and committed only if the task then proves valid."""
        can_queue = self.gpu is not None and self._client.settings.transfer == "engine"
        if not can_queue or task.are_weights_unchanged is None:
            return self.start_copy(self.saver, lambda: save(task), task.spec)
        pending_stores: list[PendingStore] = []
        queued = self.start_copy(self.saver, lambda: _queue_save(task, pending_stores), task.spec)

        def commit() -> int:
            futures.wait([queued])
            is_valid = False
            try:
                is_valid = task.is_valid()
            finally:
                for store in pending_stores:
                    store.finish(commit=is_valid, max_wait=task.seconds_to_wait())
            return task.spec.end

        return self._committer.submit(self._run_counting_faults, commit, task.spec)

    def start_late_save(
        self, chunks: list[LateChunks], rank_pages: list[RankPages], are_weights_unchanged: Callable[[], bool]
    ) -> futures.Future[int]:
        """Start a late save."""

        def run() -> int:
            with self._client.link.counting_faults():
                if are_weights_unchanged():
                    save_late(chunks, rank_pages)
            return 0

        return self._submit(self.saver, run)

    def start_copy(
        self, threads: ThreadPool, copy: Callable[[], int], spec: CopySpec, after: GpuEvent | None = None
    ) -> futures.Future[int]:
        """Run a copy, or one layer of it, on `loaders` or on `saver`."""
        return self._submit(threads, lambda: self._run_counting_faults(copy, spec), after)

    def close(self) -> None:
        """Stop the threads."""
        for threads in (self.loaders, self.saver, self._committer, self._weight_checker):
            threads.shutdown()

    def _submit(self, threads: ThreadPool, job: Callable[[], T], after: GpuEvent | None = None) -> futures.Future[T]:
        """On a GPU, the job runs after the event `after`, or else after all that the engine has queued so far."""
        if self.gpu is not None:
            job = wrap_for_other_thread(self.gpu, job, after)
        return threads.submit(job)

    def _run_counting_faults(self, copy: Callable[[], int], spec: CopySpec) -> int:
        try:
            return copy()
        except Exception as error:  # noqa: BLE001 (the engine boundary)
            self._client.count_fault(error)
            return spec.start


def load(task: CopyTask[LoadSpec]) -> int:
    """Load a hit into the pages. Return the position up to which every layer has its KV."""
    spec = task.spec
    if not task.is_valid():
        return spec.start
    prompt = prompt_as_stored(task)
    for target in task.rank_pages:
        start, block_table = target.place(spec)
        if start == spec.end:  # nothing is needed, as for chunked local attention at the start of its chunk
            continue
        mask = target.cache_for(spec).retrieve(prompt, target.pages, block_table, skip=start, limit=spec.end)
        end = start + int(np.count_nonzero(mask.numpy()))
        if end < spec.end:
            is_prefix_usable = len(task.rank_pages) == 1 and start == spec.start
            return end if is_prefix_usable else spec.start
    return spec.end


def save(task: CopyTask[SaveSpec]) -> int:
    """Store this rank's part of a save."""
    spec = task.spec
    if not task.is_valid():
        return spec.start
    for source, (start, block_table) in _placements_to_save(task):
        source.cache_for(spec).store(
            task.prompt,
            source.pages,
            block_table,
            skip=start,
            approximate_from=spec.approximate_from,
            max_wait=task.seconds_to_wait(),
        )
    return spec.end


def save_late(chunks: list[LateChunks], rank_pages: list[RankPages]) -> None:
    """Store this rank's part of a late save."""
    for fingerprint, chunk_keys, block_ids in chunks:
        for source in rank_pages:
            share = source.share
            if share.is_saver and share.model.fingerprint == fingerprint and source.group_ids[0] in block_ids:
                block_table = source.block_table(0, [block_ids[group_id] for group_id in source.group_ids])
                source.cache.store_late(chunk_keys, source.pages, block_table)


def prompt_as_stored(task: CopyTask[LoadSpec]) -> Prompt:
    """Return a load's prompt with the adapter's fingerprint that its KV is stored under."""
    return with_adapter(task.prompt, task.spec.legacy_adapter) if task.spec.is_legacy else task.prompt


def _queue_save(task: CopyTask[SaveSpec], pending_stores: list[PendingStore]) -> int:
    """Queue a save's copies on a GPU. Each is added to `pending_stores`, even if a later one raises."""
    spec = task.spec
    for source, (start, block_table) in _placements_to_save(task):
        store = source.cache_for(spec).queue_store(
            task.prompt, source.pages, block_table, skip=start, approximate_from=spec.approximate_from, keeps_pages=True
        )
        pending_stores.append(store)
    return spec.end


def _placements_to_save(task: CopyTask[SaveSpec]) -> Iterator[tuple[RankPages, Placement]]:
    for source in task.rank_pages:
        if source.takes_part_in(task.spec):
            yield source, source.place(task.spec)
