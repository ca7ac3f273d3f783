"""Takes kvloom's GPU memory before vLLM sizes its KV cache, which then takes all that is left.

vLLM makes a connector only afterwards, so the worker's `determine_available_memory` is wrapped here.
"""

import functools
import logging
from typing import Any

from kvloom.config import Settings, resolve
from kvloom.kv.gpu.staging import open_staging
from kvloom.kv.streams import has_streams
from kvloom.values import format_size

log = logging.getLogger("kvloom")

COPIER_CONTEXT_BYTES = 768 << 20  # what a process's CUDA context takes, with some room to spare


def settings_of(extra_config: dict[str, Any]) -> Settings:
    """The settings that a connector with this `kv_connector_extra_config` will have."""
    given = dict(extra_config)
    return resolve(given, given.pop("config", None)).settings


def leave_room(worker: Any) -> None:
    """Call it once the worker has its device, before it loads the weights. Refuses what could not be cached."""
    if not has_streams(worker.device):
        return
    config = worker.vllm_config
    settings = settings_of(config.kv_transfer_config.kv_connector_extra_config)
    model = config.model_config
    if settings.transfer == "server" and (model.enable_sleep_mode or getattr(model, "enable_cumem_allocator", False)):
        raise ValueError("transfer 'server' cannot share a KV cache of sleep mode's allocator; use transfer 'engine'")
    measure = worker.determine_available_memory

    @functools.wraps(measure)
    def measure_and_reserve() -> int:
        available: int = measure()
        reserved = 0
        if settings.transfer != "server":
            # An extensible KV cache is sized later, from what is free then. So the memory must really be taken.
            worker.kvloom_staging = open_staging(worker.device, settings.staging)
            reserved += settings.staging
        if settings.transfer != "engine" and not getattr(config.cache_config, "enable_extensible_kv_cache", False):
            reserved += settings.staging + COPIER_CONTEXT_BYTES
        if config.cache_config.kv_cache_memory_bytes:  # the user has sized the KV cache
            return available
        log.info("keeping %s of GPU memory out of vLLM's KV cache, for copies", format_size(reserved))
        return max(available - reserved, 0)

    worker.determine_available_memory = measure_and_reserve
