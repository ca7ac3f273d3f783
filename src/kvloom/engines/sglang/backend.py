"""`KVLoomStorage`: HiCache's storage calls, answered with `Blobs`.

A blob is one page of one host pool, under SGLang's hash of the page. It is copied straight between the pool and the
arena. A plain model has one pool. A hybrid model has more, such as for sliding windows or Mamba's state.
"""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from concurrent import futures
from importlib.metadata import version
from typing import Any

import numpy as np
import torch
from sglang.srt.mem_cache.hicache_storage import (
    HiCacheStorage,
    HiCacheStorageConfig,
    PoolHitPolicy,
    PoolName,
    PoolTransfer,
    PoolTransferResult,
    l3_page_span,
)
from sglang.srt.runtime_context import get_server_args

from kvloom.checkpoint import CheckpointIdentity
from kvloom.client.blobs import Blobs, MemoryRuns
from kvloom.config import Settings, load_settings
from kvloom.core.threads import ThreadPool
from kvloom.engines.bypass import Bypass, BypassCounter, as_bypass, no_identity
from kvloom.engines.identity import derive_fingerprint
from kvloom.engines.sglang.identity import engine_id, engine_identity
from kvloom.engines.sglang.scheduler import model_changed, scheduler_hooks
from kvloom.engines.sglang.tenants import current_tenant, watch_tenants
from kvloom.engines.versions import TESTED_VERSIONS

log = logging.getLogger("kvloom")

(TESTED_VERSION,) = TESTED_VERSIONS["sglang"]
CLEAR_TIMEOUT_SECONDS = 60.0  # for which a clear may block SGLang's scheduler

_SGLANG_OPTIONS = ("backend_name", "module_path", "class_name", "interface_v1")  # the rest of the extra config is ours
_KV_POOL = "kv"
_FLAT_POOL = "flat"  # no real pool, but the name under which the calls with flat tensors store
_EMPTY_PAGE = torch.zeros(64, dtype=torch.uint8)  # is stored for a page that has no bytes, so that a lookup finds it


class KVLoomStorage(HiCacheStorage):  # type: ignore[misc]
    """One rank's storage backend."""

    rank_keyed_mha_drafts = True  # tells SGLang that each rank's draft pages are kept apart

    def __init__(self, config: HiCacheStorageConfig, _options: object = None) -> None:
        if get_server_args().hicache_storage_backend != "dynamic":
            raise ValueError("kvloom must be SGLang's backend from the start, or it cannot know of weight updates")
        if version("sglang") != TESTED_VERSION:
            log.warning("SGLang %s is untested; kvloom is tested with %s", version("sglang"), TESTED_VERSION)
        settings = _read_settings(config.extra_config)
        config.extra_config["interface_v1"] = 1  # SGLang reads it next, and then makes the zero-copy calls
        watch_tenants()
        engine = engine_identity()
        self._scheduler = scheduler_hooks()
        if engine.error:
            self._scheduler.miss_reason = no_identity(engine.error).miss_reason
        self.bypasses = BypassCounter()
        self._config = config
        self._identity = engine.identity
        self._clear_thread = ThreadPool("clear", 1)
        self._pools: dict[str, Any] = {}  # SGLang's host pools, by name
        self._blobs = Blobs(settings, engine_id(), self._identity.fingerprint)
        self._blobs.client.telemetry.add_counters(bypasses=self.bypasses)

    # The calls for the KV pool

    def register_mem_pool_host(self, mem_pool_host: Any) -> None:
        """Take note of the host pool that has the KV."""
        self.register_mem_host_pool_v2(mem_pool_host, _KV_POOL)
        if mem_pool_host.page_size == 1:
            log.warning("with pages of one token, each is an entry of its own, which is slow; give --page-size 64")

    def batch_exists(self, keys: list[str], extra_info: object = None) -> int:
        """Return how many leading pages are cached."""
        is_cached = self._lookup(_KV_POOL, keys)
        return len(keys) if all(is_cached) else is_cached.index(False)

    def batch_get_v1(self, keys: list[str], host_indices: torch.Tensor, extra_info: object = None) -> list[bool]:
        """Load pages into the KV pool, and return which were loaded."""
        return self._load_pages(_KV_POOL, keys, host_indices)

    def batch_set_v1(self, keys: list[str], host_indices: torch.Tensor, extra_info: object = None) -> list[bool]:
        """Store pages of the KV pool, and return which were stored."""
        return self._store_pages(_KV_POOL, keys, host_indices)

    # The calls for a hybrid model's pools

    def register_mem_host_pool_v2(self, host_pool: Any, host_pool_name: str) -> None:
        """Take note of a host pool."""
        self._pools[str(host_pool_name)] = host_pool

    def batch_exists_v2(
        self, keys: list[str], pool_transfers: list[PoolTransfer] | None = None, extra_info: object = None
    ) -> PoolTransferResult:
        """Return after which pages a hit can end: where every pool has all pages so far, or the last few it needs."""
        num_kv_pages = self.batch_exists(keys)
        hit_ends = set(range(1, num_kv_pages + 1))
        longest_by_pool = {PoolName.KV: num_kv_pages}
        for transfer in pool_transfers or ():
            if transfer.hit_policy == PoolHitPolicy.BLOCK_GROUPS:
                continue  # another form of the same pages, which the engine can do without
            num_needed = num_kv_pages
            if transfer.hit_policy == PoolHitPolicy.TRAILING_PAGES:
                num_needed = max(len(transfer.keys or ()), 1)
            pool_hit_ends = _possible_hit_ends(self._lookup(transfer.name, keys[:num_kv_pages]), num_needed)
            longest_by_pool[transfer.name] = max(pool_hit_ends, default=0)
            hit_ends &= pool_hit_ends
        pools_with_hits = {name: num_pages for name, num_pages in longest_by_pool.items() if num_pages}
        return PoolTransferResult(max(hit_ends, default=0), pools_with_hits, sorted(hit_ends))

    def batch_get_v2(self, transfers: list[PoolTransfer], extra_info: object = None) -> dict[str, list[bool]]:
        """Load pages into several pools, and return for each pool which were loaded."""
        return {
            transfer.name: self._load_pages(transfer.name, transfer.keys or [], transfer.host_indices)
            for transfer in transfers
        }

    def batch_set_v2(self, transfers: list[PoolTransfer], extra_info: object = None) -> dict[str, list[bool]]:
        """Store pages of several pools, and return for each pool which were stored."""
        return {
            transfer.name: self._store_pages(transfer.name, transfer.keys or [], transfer.host_indices)
            for transfer in transfers
        }

    # The calls with flat tensors. The interface demands them, but the engine does not make them to this backend.

    def exists(self, key: str) -> bool:
        """Return whether a flat page is cached."""
        return self._lookup(_FLAT_POOL, [key])[0]

    def get(self, key: str, target_location: torch.Tensor, target_sizes: object = None) -> torch.Tensor | None:
        """Load a flat page into `target_location` and return that, or None for a miss."""
        if self._scheduler.weights_changed:
            return None
        num_loaded = self._load_blobs(_FLAT_POOL, [key], [_tensor_memory(target_location)])
        return target_location if num_loaded else None

    def set(self, key: str, value: torch.Tensor, *_: object) -> bool:
        """Store a flat page, and return whether it was stored."""
        if self._scheduler.weights_changed:
            return False
        value = value.contiguous()
        return self._store_blobs(_FLAT_POOL, [key], [_tensor_memory(value)], page_tokens=1) > 0

    def batch_get(self, keys: list[str], target_locations: list[torch.Tensor], *_: object) -> list[torch.Tensor | None]:
        """Load several flat pages, as `get` does."""
        return list(map(self.get, keys, target_locations))

    def batch_set(self, keys: list[str], values: list[torch.Tensor], *_: object) -> bool:
        """Store several flat pages, and return whether all were stored."""
        return all(map(self.set, keys, values))

    # Clearing and closing

    def clear(self) -> None:
        """Delete this model's pages, of all ranks and tenants, from every tier. Raise if any may be left."""
        if self._scheduler.is_switching_role:
            return  # SGLang clears then too, but the pages are still right, and other engines share them
        spaces = [space for pool_name in self._pools for space in self._pool_identity(pool_name).names]
        clearing = self._clear_thread.submit(self._blobs.clear, spaces)
        finished, _ = futures.wait([clearing], CLEAR_TIMEOUT_SECONDS)
        if not finished or clearing.exception():
            self._scheduler.clear_failed = True
        if not finished:
            raise TimeoutError(
                f"kvloom is still clearing after {CLEAR_TIMEOUT_SECONDS:g} s; `kvloom list` shows what is left"
            )
        clearing.result()

    def close(self) -> None:
        """Flush, and leave the daemon."""
        self._clear_thread.shutdown()
        self._blobs.close()

    # From pages to blobs

    def _lookup(self, pool_name: str, keys: list[str]) -> list[bool]:
        """Return which of a pool's pages are cached."""
        is_known_pool = pool_name == _FLAT_POOL or str(pool_name) in self._pools
        if not keys or not is_known_pool or self._scheduler.weights_changed:
            return [False] * len(keys)
        # Every rank asks, for every pool, but only one of those lookups may be reported as the request.
        is_reported = pool_name == _KV_POOL and not self._config.tp_rank and not self._config.pp_rank
        page_tokens = l3_page_span(self._pools[_KV_POOL]) if is_reported else 0
        identity = self._pool_identity(pool_name)
        return self._blobs.lookup(
            identity.fingerprint,
            keys,
            page_tokens,
            former=identity.legacy_fingerprint,
            reason=self._scheduler.miss_reason,
        )

    def _load_pages(self, pool_name: str, keys: list[str], host_indices: torch.Tensor) -> list[bool]:
        num_loaded = 0
        with self._counting_bypasses():
            self._check_weights_unchanged()
            if keys:
                pool = self._pools[str(pool_name)]
                num_loaded = self._load_blobs(pool_name, keys, _page_memory(pool, host_indices, len(keys)))
        return [page < num_loaded for page in range(len(keys))]

    def _store_pages(self, pool_name: str, keys: list[str], host_indices: torch.Tensor) -> list[bool]:
        num_stored = 0
        with self._counting_bypasses():
            self._check_weights_unchanged()
            if keys:
                pool = self._pools[str(pool_name)]
                memory = _page_memory(pool, host_indices, len(keys))
                num_stored = self._store_blobs(pool_name, keys, memory, page_tokens=l3_page_span(pool))
        return [page < num_stored for page in range(len(keys))]

    def _load_blobs(self, pool_name: str, keys: list[str], memory: Sequence[MemoryRuns]) -> int:
        identity = self._pool_identity(pool_name)
        return self._blobs.load(identity.fingerprint, keys, memory, former=identity.legacy_fingerprint)

    def _store_blobs(self, pool_name: str, keys: list[str], memory: Sequence[MemoryRuns], *, page_tokens: int) -> int:
        identity = self._pool_identity(pool_name)
        return self._blobs.store(identity.fingerprint, keys, memory, page_tokens, tenant=current_tenant())

    def _pool_identity(self, pool_name: str) -> CheckpointIdentity:
        """Return the identity of a pool's pages on this rank. Its fingerprints are the spaces of their blobs."""
        config = self._config
        pool = self._pools[_KV_POOL if pool_name == _FLAT_POOL else str(pool_name)]
        pool_type = type(pool).__name__
        # Where all ranks have the same pages, as with MLA, SGLang has one rank write for all. The rank is left out.
        is_mha_draft = str(pool_name).startswith("draft") and "MHA" in pool_type
        differs_by_rank = not config.is_rank_replicated or pool_name == PoolName.MAMBA or is_mha_draft
        tensor_parallel = [config.tp_rank, config.tp_size] if differs_by_rank else None
        ranks = [tensor_parallel, config.pp_rank, config.pp_size, config.attn_cp_rank, config.attn_cp_size]
        layout = [getattr(pool, name, None) for name in ("layout", "dtype", "storage_format_tag", "start_layer")]
        pages = [str(pool_name), pool_type, l3_page_span(pool), *layout]
        return self._identity.map(lambda fingerprint: derive_fingerprint(fingerprint, {"ranks": ranks, "pages": pages}))

    def _check_weights_unchanged(self) -> None:
        # Stores stop too: SGLang's own caches may still have pages of the old weights, and would pass them on.
        if self._scheduler.weights_changed:
            raise model_changed()

    @contextlib.contextmanager
    def _counting_bypasses(self) -> Iterator[None]:
        """Count any error as a bypass, and keep it from the engine."""
        try:
            yield
        except Exception as error:  # noqa: BLE001 (the engine boundary)
            self.bypasses.record(as_bypass(error))


def _read_settings(extra_config: dict[str, Any]) -> Settings:
    """Return kvloom's settings, with the overrides in `--hicache-storage-backend-extra-config`."""
    overrides = {name: value for name, value in extra_config.items() if name not in _SGLANG_OPTIONS}
    config_file = overrides.pop("config", None)
    return load_settings(overrides, config_file)


def _possible_hit_ends(is_cached: list[bool], num_needed: int) -> set[int]:
    """Return each number of pages whose last `num_needed` are cached, or all of which are."""
    ends = set()
    run_length = 0
    for end, is_page_cached in enumerate(is_cached, start=1):
        run_length = run_length + 1 if is_page_cached else 0
        if run_length >= min(num_needed, end):
            ends.add(end)
    return ends


def _page_memory(pool: Any, host_indices: torch.Tensor, num_pages: int) -> Sequence[MemoryRuns]:
    """Return where each page's bytes lie. The pool itself is asked, so no layout is guessed."""
    if len(host_indices) != num_pages * l3_page_span(pool) or int(host_indices.min()) < 0:
        raise Bypass("layout", f"{len(host_indices)} indices do not give {num_pages} pages")
    if type(pool).__name__ == "LogicalHostPool":  # it only numbers pages whose bytes are in other pools
        return [_tensor_memory(_EMPTY_PAGE)] * num_pages
    addresses, sizes = pool.get_page_buffer_meta(host_indices)  # with scales beside the KV, each is a list of lists
    runs = list(zip(np.ravel(addresses).tolist(), np.ravel(sizes).tolist(), strict=True))
    runs_per_page, remainder = divmod(len(runs), num_pages)
    if remainder or not runs_per_page:
        raise Bypass("layout", f"{type(pool).__name__} does not say where its pages lie")
    return [runs[first : first + runs_per_page] for first in range(0, len(runs), runs_per_page)]


def _tensor_memory(tensor: torch.Tensor) -> MemoryRuns:
    """Return where a flat tensor's bytes lie."""
    if not (tensor.is_cpu and tensor.is_contiguous()):
        raise ValueError("a flat page must be a contiguous tensor on the CPU")
    return [(tensor.data_ptr(), tensor.nbytes)]
