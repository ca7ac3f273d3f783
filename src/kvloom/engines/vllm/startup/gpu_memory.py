"""Takes kvloom's GPU memory before vLLM sizes its KV cache, which then takes all that is left.

vLLM builds a connector only after that, so this runs from a patch of the worker's `determine_available_memory`.
"""

import contextlib
import logging
import os
from typing import Any

from kvloom.client.copy.gpu.page_lock import PAGE_TABLE_FRACTION
from kvloom.client.copy.gpu.staging import open_staging
from kvloom.client.copy.streams import RUNTIMES, Lane, has_streams
from kvloom.client.rpc import read_hello
from kvloom.config import Settings
from kvloom.config.sources import MAX_DEFAULT_MEMORY_BYTES
from kvloom.core.parsing import format_size
from kvloom.core.users import connect_unix
from kvloom.engines.vllm import patches
from kvloom.engines.vllm.startup.support import Refusal

log = logging.getLogger("kvloom")

COPIER_CONTEXT_BYTES = 768 << 20  # what the copy process's CUDA context takes, with some room to spare

# Memory that is kept for the driver's page tables of the page-locked arena. Each buffer is on a stream of its own, so
# that torch can give it back whole.
_page_table_placeholders: list[Lane] = []


def reserve_gpu_memory(worker: Any, settings: Settings) -> None:
    """Keep the memory that copies need out of a worker's KV cache, or raise `Refusal`.

    Call it once the worker has its device, and before it loads the weights.
    """
    if not has_streams(worker.device):
        return
    model = worker.vllm_config.model_config
    if settings.transfer == "server" and (model.enable_sleep_mode or getattr(model, "enable_cumem_allocator", False)):
        raise Refusal("transfer 'server' cannot share a KV cache of sleep mode's allocator; use transfer 'engine'")

    def subtract_reserved(available_bytes: int, is_sized_by_user: bool) -> int:
        reserved_bytes = _allocate(worker, settings)
        if is_sized_by_user:
            return available_bytes
        log.info("keeping %s of GPU memory out of vLLM's KV cache, for copies", format_size(reserved_bytes))
        return max(available_bytes - reserved_bytes, 0)

    patches.adjust_available_memory(worker, subtract_reserved)


def release_page_table_memory() -> None:
    """Give the driver the memory that was kept for its page tables. Call it once the KV cache has its size."""
    while _page_table_placeholders:
        device = _page_table_placeholders.pop().buffer.device
        RUNTIMES[device.type].empty_cache()


def _allocate(worker: Any, settings: Settings) -> int:
    """Allocate the GPU memory that this process will copy with. Return the bytes that copies need in all.

    An extensible KV cache is sized later, from what is free then. So it is not enough to report less memory.
    """
    page_table_bytes = int(_arena_bytes(settings) * PAGE_TABLE_FRACTION)
    reserved_bytes = 0
    may_copy_here = settings.transfer != "server"
    if may_copy_here:
        staging = open_staging(worker.device, settings.staging)
        worker.kvloom_staging = staging  # keeps the buffers until the connector opens them too
        _page_table_placeholders.append(Lane(staging.device, page_table_bytes, priority=0))
        reserved_bytes += settings.staging + page_table_bytes
    is_extensible = getattr(worker.vllm_config.cache_config, "enable_extensible_kv_cache", False)
    may_use_copy_process = settings.transfer != "engine" and not is_extensible
    if may_use_copy_process:
        reserved_bytes += settings.staging + page_table_bytes + COPIER_CONTEXT_BYTES
    return reserved_bytes


def _arena_bytes(settings: Settings) -> int:
    """Return the size of the daemon's arena. For a daemon that is not running, go by the settings."""
    if settings.address:
        with (
            contextlib.suppress(OSError),
            connect_unix(settings.address, settings.timeout) as connection,
            read_hello(connection) as (_, arena_fd),
        ):
            return os.fstat(arena_fd).st_size
    return settings.memory or MAX_DEFAULT_MEMORY_BYTES
