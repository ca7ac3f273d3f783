"""The setting `layerwise`: a step's copies run beside its forward pass, a layer at a time.

A layer loads while those before it compute. So vLLM computes on a load before it is known to be whole, and the
scheduler must undo that if it is not.
"""

import functools
from collections.abc import Iterable, Iterator
from concurrent.futures import Future

import numpy as np
from vllm.config import VllmConfig
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.kv_cache_interface import KVCacheConfig

from kvloom.client.cache_client import CacheClient
from kvloom.core.threads import ThreadPool
from kvloom.engines.vllm.copies import CopyTask, CopyThreads, FinishedLoad, RankPages, prompt_as_stored
from kvloom.engines.vllm.messages import CopySpec, LoadSpec, SaveSpec
from kvloom.engines.vllm.request import Phase, RequestState
from kvloom.engines.vllm.startup.plan import StoragePlan

LAYERWISE_IS_OFF = (
    "'layerwise' is off: it needs --no-async-scheduling, layers that all have full attention in one shape, "
    "and no pipeline, drafts, blend or lossy codec"
)


def engine_allows_layerwise(config: VllmConfig, kv_cache_config: KVCacheConfig, client: CacheClient) -> bool:
    """Return whether the configuration allows it. The plan must also turn out to be simple."""
    # With steps in flight or drafts, vLLM cannot take back a forward pass whose load failed.
    if config.max_concurrent_batches != 1 or config.speculative_config is not None:
        return False
    return len(kv_cache_config.kv_cache_groups) == 1 and not (client.settings.blend or client.lossy)


class LayerwiseLoads:
    """In the scheduler: the loads that a forward pass is running on, until the workers confirm them."""

    def __init__(self) -> None:
        self._unconfirmed: dict[str, LoadSpec] = {}  # by request id

    def add(self, spec: LoadSpec) -> None:
        """Record a load of the next step."""
        self._unconfirmed[spec.request_id] = spec

    def confirm(self, request_id: str) -> None:
        """Forget a load that the workers have reported."""
        self._unconfirmed.pop(request_id, None)

    def may_depend_on_unconfirmed(self, state: RequestState) -> bool:
        """Return whether the request computes on KV that may yet prove not to have been loaded."""
        return bool(self._unconfirmed) and (state.phase is Phase.LOADING or state.num_local_computed_tokens > 0)

    def evict_unloaded(
        self,
        request_id: str,
        load_end: int,
        plan: StoragePlan,
        kv_cache_manager: KVCacheManager,
        all_request_ids: Iterable[str],
    ) -> None:
        """Evict what a short load left unfilled from vLLM's prefix cache, with all that requests computed on it."""
        spec = self._unconfirmed.get(request_id)
        if spec is None:
            return
        first_invalid_index = load_end // plan.groups[0].block_size
        run = spec.blocks[0]
        invalid_blocks = set(run.block_ids[max(first_invalid_index - run.first_index, 0) :])
        to_evict = set(invalid_blocks)
        for other_id in all_request_ids:
            block_ids = kv_cache_manager.get_block_ids(other_id)[0]
            if not invalid_blocks.isdisjoint(block_ids):
                to_evict.update(block_ids[first_invalid_index:])
        kv_cache_manager.evict_blocks(to_evict)


class LayerwiseStep:
    """In a worker: the copies of one step. Each is an iterator, which a thread advances by one layer a job."""

    def __init__(
        self,
        rank_pages: RankPages,
        loads: list[CopyTask[LoadSpec]],
        saves: list[CopyTask[SaveSpec]],
        threads: CopyThreads,
    ) -> None:
        layer_names = [layer.name for layer in rank_pages.share.layers]
        self._threads = threads
        self._saves = [(task.spec, _save_layers(rank_pages, task)) for task in saves]
        self._unsaved_layers = list(layer_names)

        self._load_specs = [task.spec for task in loads]
        load_iterators = [(task.spec, _load_layers(rank_pages, task)) for task in loads]
        self._unawaited_loads = {name: self._queue_next_layer(load_iterators, threads.loaders) for name in layer_names}
        self._last_layer_loads = self._unawaited_loads[layer_names[-1]]

    def wait_for_layer_load(self, layer_name: str) -> None:
        """Wait until a layer has been loaded for every request."""
        for future in self._unawaited_loads.pop(layer_name, ()):
            future.result()

    def save_layer(self, layer_name: str) -> None:
        """Start to save a layer that has been computed. The last one commits, so it is left to `finish`."""
        if len(self._unsaved_layers) > 1 and self._unsaved_layers[0] == layer_name:
            self._unsaved_layers.pop(0)
            self._queue_next_layer(self._saves, self._threads.saver)

    def finish(self) -> tuple[list[FinishedLoad], dict[int, Future[int]]]:
        """Wait for the loads, and queue the rest of the saves. Return the loads, and the saves' futures by save id."""
        loads = []
        for spec, future in zip(self._load_specs, self._last_layer_loads, strict=True):
            end = future.result()
            if self._unawaited_loads:  # some layer was computed without waiting for its KV
                end = spec.start
            loads.append(FinishedLoad(spec, end))
        save_futures = []
        for _ in self._unsaved_layers:
            save_futures = self._queue_next_layer(self._saves, self._threads.saver)
        return loads, {spec.save_id: future for (spec, _), future in zip(self._saves, save_futures, strict=True)}

    def _queue_next_layer(
        self, copies: Iterable[tuple[CopySpec, Iterator[int]]], pool: ThreadPool
    ) -> list[Future[int]]:
        return [
            self._threads.start_copy(pool, functools.partial(next, layers, spec.start), spec) for spec, layers in copies
        ]


def _load_layers(target: RankPages, task: CopyTask[LoadSpec]) -> Iterator[int]:
    """Load one layer a step, and yield the position that it reached."""
    if not task.is_valid():
        return
    spec = task.spec
    start, block_table = target.place(spec)
    cache = target.cache_for(spec)
    for layer in cache.retrieve_layers(prompt_as_stored(task), target.pages, block_table, skip=start, limit=spec.end):
        yield start + int(np.count_nonzero(layer.mask.numpy()))


def _save_layers(source: RankPages, task: CopyTask[SaveSpec]) -> Iterator[int]:
    """Save one layer a step."""
    if not task.is_valid() or not source.takes_part_in(task.spec):
        return
    start, block_table = source.place(task.spec)
    for _ in source.cache_for(task.spec).store_layers(task.prompt, source.pages, block_table, skip=start):
        yield task.spec.end
