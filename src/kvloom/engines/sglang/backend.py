"""`KVLoomStorage`: HiCache's storage calls as `Blobs`. A blob is one page of one host pool, copied where it lies."""

import itertools
import logging
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

import numpy as np
import torch
from sglang.srt.mem_cache import hicache_storage as hicache
from sglang.srt.runtime_context import get_server_args

from kvloom.blobs import Blobs, Runs
from kvloom.config import load_settings
from kvloom.engines.bypass import Bypass, Bypasses
from kvloom.engines.sglang.identity import Updates, engine_id, model_fingerprint
from kvloom.engines.sharing import specialise
from kvloom.tested import TESTED

log = logging.getLogger("kvloom")

(TESTED_VERSION,) = TESTED["sglang"]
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
        Updates.watch()
        self.bypasses = Bypasses()
        self._config, self._model = config, model_fingerprint()
        self._pools: dict[str, Any] = {}
        self._blobs = Blobs(settings, engine_id())
        self._blobs.count_for_daemon(bypasses=self.bypasses)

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
        """Nothing that was stored before hits any more in this run. The daemon evicts it in time."""
        self._model = specialise(self._model, {"cleared in": engine_id()})

    def close(self) -> None:
        self._blobs.close()

    # The calls with flat tensors, which the interface demands and the engine does not make here.

    def exists(self, key: str) -> bool:
        return self._exist(_FLAT, [key])[0]

    def get(self, key: str, target_location: torch.Tensor, target_sizes: object = None) -> torch.Tensor | None:
        read = not Updates.seen and self._blobs.read(self._space(_FLAT), [key], [_flat(target_location)])
        return target_location if read else None

    def set(self, key: str, value: torch.Tensor, *_: object) -> bool:
        runs = _flat(value := value.contiguous())
        return not Updates.seen and bool(self._blobs.write(self._space(_FLAT), [key], [runs], 1))

    def batch_get(self, keys: list[str], target_locations: list[torch.Tensor], *_: object) -> list[torch.Tensor | None]:
        return list(map(self.get, keys, target_locations))

    def batch_set(self, keys: list[str], values: list[torch.Tensor], *_: object) -> bool:
        return all(map(self.set, keys, values))

    def _space(self, name: str) -> str:
        """Of a pool's pages on this rank. Where SGLang has one rank write for all, the rank is not in it."""
        config, pool = self._config, self._pools[_KV if name == _FLAT else str(name)]
        own = name == hicache.PoolName.MAMBA or (str(name).startswith("draft") and "MHA" in type(pool).__name__)
        heads = [config.tp_rank, config.tp_size] if own or not config.is_rank_replicated else None
        ranks = [heads, config.pp_rank, config.pp_size, config.attn_cp_rank, config.attn_cp_size]
        form = [getattr(pool, what, None) for what in ("layout", "dtype", "storage_format_tag", "start_layer")]
        pages = [str(name), type(pool).__name__, hicache.l3_page_span(pool), *form]
        return specialise(self._model, {"ranks": ranks, "pages": pages})

    def _exist(self, name: str, keys: list[str]) -> list[bool]:
        if not keys or Updates.seen or (name != _FLAT and str(name) not in self._pools):
            return [False] * len(keys)
        counts = name == _KV and not (self._config.tp_rank or self._config.pp_rank)  # every rank asks
        return self._blobs.exist(self._space(name), keys, hicache.l3_page_span(self._pools[_KV]) if counts else 0)

    def _move(self, name: str, keys: list[str], indices: torch.Tensor, storing: bool) -> list[bool]:
        done = 0
        try:
            if Updates.seen:  # SGLang's own caches may still hold pages of the old weights, and would pass them on
                raise Bypass("model_changed", "the weights were updated, so nothing is cached until a restart")
            if keys:
                space, pool = self._space(name), self._pools[str(name)]
                places, tokens = _places(pool, indices, len(keys)), hicache.l3_page_span(pool)
                done = (
                    self._blobs.write(space, keys, places, tokens) if storing else self._blobs.read(space, keys, places)
                )
        except Exception as error:  # noqa: BLE001 (the engine boundary)
            self.bypasses.count(error if isinstance(error, Bypass) else Bypass("error", repr(error)))
        return [at < done for at in range(len(keys))]


def _places(pool: Any, indices: torch.Tensor, pages: int) -> Sequence[Runs]:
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


def _flat(tensor: torch.Tensor) -> Runs:
    if not (tensor.is_cpu and tensor.is_contiguous()):
        raise ValueError("a flat page must be a contiguous tensor on the CPU")
    return [(tensor.data_ptr(), tensor.nbytes)]
