"""The default of the setting `memory` in vLLM: it follows the engine's own KV pool, within its share of the machine."""

from collections.abc import Mapping
from typing import Any

from vllm.platforms import current_platform

from kvloom.config import resolve_settings
from kvloom.core import host, shared_memory

POOL_MULTIPLE = 2
MIN_BYTES = 1 << 30  # however small the pool is, if the engine's share has room
_MIB = 1 << 20


def with_default_memory(extra_config: Mapping[str, Any], config: Any, kv_cache_config: Any) -> dict[str, Any]:
    """Return a `kv_connector_extra_config` with `memory` filled in, unless that or `address` is set anywhere.

    Without a `kv_cache_config`, it is the most that the default could be.
    """
    overrides = dict(extra_config)
    settings_file = overrides.pop("config", None)
    if resolve_settings(overrides, settings_file).settings.address:
        return dict(extra_config)
    size = _max_default_memory(config)
    if kv_cache_config is not None:
        size = min(size, max(POOL_MULTIPLE * _pool_bytes(config, kv_cache_config), MIN_BYTES))
    default = max(size // _MIB, 1) * _MIB
    is_default = resolve_settings(overrides, settings_file, defaults={"memory": default}).settings.memory == default
    return {**extra_config, "memory": default} if is_default else dict(extra_config)


def _max_default_memory(config: Any) -> int:
    """Return the most that the default can be in an engine with this `VllmConfig`, whatever its pool."""
    num_gpus = 0.0
    if not current_platform.is_cpu():
        num_gpus = _num_local_ranks(config) * (config.cache_config.gpu_memory_utilization or 1)
    return min(host.memory_share(num_gpus), shared_memory.max_arena_bytes() // 2)


def _num_local_ranks(config: Any) -> int:
    """Return how many workers share this node's daemon. Those of data-parallel engines do."""
    parallel = config.parallel_config
    return int(parallel.local_world_size * max(parallel.data_parallel_size_local, 1))


def _pool_bytes(config: Any, kv_cache_config: Any) -> int:
    """Return about how much KV fits in the pools of those workers. What ranks have alike counts once."""
    if getattr(kv_cache_config, "pipeline_stages", None):
        rank_bytes = kv_cache_config.num_blocks * kv_cache_config.max_stage_bytes_per_block
    else:  # the tensors overlay each other in one allocation, and each has its size
        rank_bytes = max(tensor.size for tensor in kv_cache_config.kv_cache_tensors)
    num_replicas = getattr(kv_cache_config, "kv_tp_replicas", 1)
    return int(rank_bytes * max(_num_local_ranks(config) // num_replicas, 1))
