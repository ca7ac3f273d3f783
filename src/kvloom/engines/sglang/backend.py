"""`KVLoomStorage`: HiCache's storage calls as `Blobs`. A blob is one page of one host pool, copied where it lies."""

import itertools
import logging
from collections.abc import Sequence
from concurrent.futures import wait
from importlib.metadata import version
from typing import Any

import numpy as np
import torch
from sglang.srt.mem_cache import hicache_storage as hicache
from sglang.srt.runtime_context import get_server_args

from kvloom.checkpoint import Identity
from kvloom.client.blobs import Blobs, MemoryRuns
from kvloom.config import load_settings
from kvloom.core.protocol import MissReason
from kvloom.core.threads import ThreadPool
from kvloom.engines.bypass import Bypass, Bypasses
from kvloom.engines.identity import specialise
from kvloom.engines.sglang.identity import engine_id, engine_identity
from kvloom.engines.sglang.scheduler import MODEL_CHANGED, scheduler_watch
from kvloom.engines.sglang.tenants import current_tenant, watch_tenants
from kvloom.engines.versions import TESTED

log = logging.getLogger("kvloom")

(TESTED_VERSION,) = TESTED["sglang"]
CLEAR_SECONDS = 60.0  # for which a clear may hold up SGLang's scheduler
_THEIRS = ("backend_name", "module_path", "class_name", "interface_v1")  # in the extra config
_KV, _FLAT = "kv", "flat"
_MARK = torch.zeros(64, dtype=torch.uint8)  # what is kept of a page that has no bytes


class KVLoomStorage(hicache.HiCacheStorage):  # type: ignore[misc]
    rank_keyed_mha_drafts = True

    def __init__(self, config: Any, _options: object = None) -> None:
        if get_server_args().hicache_storage_backend != "dynamic":
            raise ValueError("kvloom must be SGLang's backend from the start, or it cannot know of weight updates")
        if version("sglang") != TESTED_VERSION:
            log.warning("SGLang %s is untested; kvloom is tested with %s", version("sglang"), TESTED_VERSION)
        given = {name: value for name, value in config.extra_config.items() if name not in _THEIRS}
        settings = load_settings(given, given.pop("config", None))
        config.extra_config["interface_v1"] = 1  # SGLang reads it next, and then makes the zero-copy calls
        watch_tenants()
        engine = engine_identity()
        self._scheduler = scheduler_watch()
        if engine.doubt:
            self._scheduler.notice = f"no_identity: {engine.doubt}, so KV is reused only within this run of the engine"
        self.bypasses = Bypasses()
        self._config = config
        self._identity = engine.identity
        self._clearing = ThreadPool("clear", 1)
        self._pools: dict[str, Any] = {}
        self._blobs = Blobs(settings, engine_id(), self._identity.fingerprint)
        self._blobs.client.telemetry.add_counters(bypasses=self.bypasses)

    def register_mem_pool_host(self, mem_pool_host: Any) -> None:
        self.register_mem_host_pool_v2(mem_pool_host, _KV)
        if mem_pool_host.page_size == 1:
            log.warning("with pages of one token, each is an entry of its own, which is slow; give --page-size 64")

    def register_mem_host_pool_v2(self, host_pool: Any, host_pool_name: str) -> None:
        self._pools[str(host_pool_name)] = host_pool

    def batch_exists(self, keys: list[str], extra_info: object = None) -> int:
        return [*self._exist(_KV, keys), False].index(False)

    def batch_get_v1(self, keys: list[str], host_indices: torch.Tensor, extra_info: object = None) -> list[bool]:
        return self._move(_KV, keys, host_indices, storing=False)

    def batch_set_v1(self, keys: list[str], host_indices: torch.Tensor, extra_info: object = None) -> list[bool]:
        return self._move(_KV, keys, host_indices, storing=True)

    def batch_exists_v2(
        self, keys: list[str], pool_transfers: list[Any] | None = None, extra_info: object = None
    ) -> Any:
        """A hit can end only where every pool has what it needs: all pages so far, or the last few."""
        pages = self.batch_exists(keys)
        ends, by_pool = set(range(1, pages + 1)), {hicache.PoolName.KV: pages}
        for transfer in pool_transfers or ():
            if transfer.hit_policy == hicache.PoolHitPolicy.BLOCK_GROUPS:
                continue  # another form of the same pages, which the engine can do without
            trailing = transfer.hit_policy == hicache.PoolHitPolicy.TRAILING_PAGES
            needs = max(len(transfer.keys or ()), 1) if trailing else pages
            runs = itertools.accumulate(self._exist(transfer.name, keys[:pages]), lambda run, there: (run + 1) * there)
            own = {end for end, run in enumerate(runs, 1) if run >= min(needs, end)}
            by_pool[transfer.name], ends = max(own, default=0), ends & own
        return hicache.PoolTransferResult(max(ends, default=0), {k: n for k, n in by_pool.items() if n}, sorted(ends))

    def batch_get_v2(self, transfers: list[Any], extra_info: object = None) -> dict[str, list[bool]]:
        return {one.name: self._move(one.name, one.keys or [], one.host_indices, storing=False) for one in transfers}

    def batch_set_v2(self, transfers: list[Any], extra_info: object = None) -> dict[str, list[bool]]:
        return {one.name: self._move(one.name, one.keys or [], one.host_indices, storing=True) for one in transfers}

    def clear(self) -> None:
        """Delete this model's pages, of all ranks and tenants, from every tier. Raises if any may be left."""
        if self._scheduler.is_switching_role:
            return  # SGLang clears then too, but the pages are still right, and other engines share them
        spaces = [space for pool in self._pools for space in self._spaces(pool).names]
        clearing = self._clearing.submit(self._blobs.clear, spaces)
        finished, _ = wait([clearing], CLEAR_SECONDS)
        if not finished or clearing.exception():
            self._scheduler.clear_failed = True
        if not finished:
            raise TimeoutError(f"kvloom is still clearing after {CLEAR_SECONDS:g} s; `kvloom list` shows what is left")
        clearing.result()

    def close(self) -> None:
        self._clearing.shutdown()
        self._blobs.close()

    # The calls with flat tensors, which the interface demands and the engine does not make here.

    def exists(self, key: str) -> bool:
        return self._exist(_FLAT, [key])[0]

    def get(self, key: str, target_location: torch.Tensor, target_sizes: object = None) -> torch.Tensor | None:
        if self._scheduler.weights_changed:
            return None
        return target_location if self._read(_FLAT, [key], [_flat(target_location)]) else None

    def set(self, key: str, value: torch.Tensor, *_: object) -> bool:
        value = value.contiguous()
        return not self._scheduler.weights_changed and bool(self._write(_FLAT, [key], [_flat(value)], tokens=1))

    def batch_get(self, keys: list[str], target_locations: list[torch.Tensor], *_: object) -> list[torch.Tensor | None]:
        return list(map(self.get, keys, target_locations))

    def batch_set(self, keys: list[str], values: list[torch.Tensor], *_: object) -> bool:
        return all(map(self.set, keys, values))

    def _spaces(self, name: str) -> Identity:
        """Name a pool's pages on this rank. Where SGLang has one rank write for all, the rank is left out."""
        config, pool = self._config, self._pools[_KV if name == _FLAT else str(name)]
        own = name == hicache.PoolName.MAMBA or (str(name).startswith("draft") and "MHA" in type(pool).__name__)
        heads = [config.tp_rank, config.tp_size] if own or not config.is_rank_replicated else None
        ranks = [heads, config.pp_rank, config.pp_size, config.attn_cp_rank, config.attn_cp_size]
        form = [getattr(pool, what, None) for what in ("layout", "dtype", "storage_format_tag", "start_layer")]
        pages = [str(name), type(pool).__name__, hicache.l3_page_span(pool), *form]
        return self._identity.map(lambda model: specialise(model, {"ranks": ranks, "pages": pages}))

    def _exist(self, name: str, keys: list[str]) -> list[bool]:
        if not keys or self._scheduler.weights_changed or (name != _FLAT and str(name) not in self._pools):
            return [False] * len(keys)
        counts = name == _KV and not (self._config.tp_rank or self._config.pp_rank)  # every rank asks
        tokens = hicache.l3_page_span(self._pools[_KV]) if counts else 0
        spaces = self._spaces(name)
        return self._blobs.lookup(
            spaces.fingerprint, keys, tokens, former=spaces.former, reason=MissReason.parse(self._scheduler.notice)
        )

    def _read(self, name: str, keys: list[str], places: Sequence[MemoryRuns]) -> int:
        spaces = self._spaces(name)
        return self._blobs.load(spaces.fingerprint, keys, places, former=spaces.former)

    def _write(self, name: str, keys: list[str], places: Sequence[MemoryRuns], tokens: int) -> int:
        return self._blobs.store(self._spaces(name).fingerprint, keys, places, tokens, tenant=current_tenant())

    def _move(self, name: str, keys: list[str], indices: torch.Tensor, storing: bool) -> list[bool]:
        done = 0
        try:
            # SGLang's own caches may still hold pages of the old weights, and would pass them on.
            if self._scheduler.weights_changed:
                raise Bypass("model_changed", MODEL_CHANGED)
            if keys:
                pool = self._pools[str(name)]
                places = _places(pool, indices, len(keys))
                if storing:
                    done = self._write(name, keys, places, hicache.l3_page_span(pool))
                else:
                    done = self._read(name, keys, places)
        except Exception as error:  # noqa: BLE001 (the engine boundary)
            self.bypasses.count(error if isinstance(error, Bypass) else Bypass("error", repr(error)))
        return [at < done for at in range(len(keys))]


def _places(pool: Any, indices: torch.Tensor, pages: int) -> Sequence[MemoryRuns]:
    """The pool itself says where each page's bytes lie, so no layout is guessed."""
    if len(indices) != pages * hicache.l3_page_span(pool) or int(indices.min()) < 0:
        raise Bypass("layout", f"{len(indices)} indices do not give {pages} pages")
    if type(pool).__name__ == "LogicalHostPool":  # it only numbers pages whose bytes are in other pools
        return [_flat(_MARK)] * pages
    # With scales beside the KV, each is a list of lists.
    runs = list(zip(*(np.ravel(numbers).tolist() for numbers in pool.get_page_buffer_meta(indices)), strict=True))
    each, odd = divmod(len(runs), pages)
    if odd or not each:
        raise Bypass("layout", f"{type(pool).__name__} does not say where its pages lie")
    return [runs[at : at + each] for at in range(0, len(runs), each)]


def _flat(tensor: torch.Tensor) -> MemoryRuns:
    if not (tensor.is_cpu and tensor.is_contiguous()):
        raise ValueError("a flat page must be a contiguous tensor on the CPU")
    return [(tensor.data_ptr(), tensor.nbytes)]
