"""Takes kvloom's GPU memory before vLLM sizes its KV cache, which then takes all that is left.

vLLM makes a connector only afterwards, so the worker's `determine_available_memory` is wrapped.
"""

import contextlib
import logging
import os
from collections.abc import Generator
from typing import Any

from kvloom.client.copy.gpu.page_lock import PAGE_TABLE_SHARE
from kvloom.client.copy.gpu.staging import open_staging
from kvloom.client.copy.streams import RUNTIMES, Lane, has_streams
from kvloom.client.rpc import read_hello
from kvloom.config import Settings
from kvloom.config.sources import MAX_DEFAULT_MEMORY
from kvloom.core.parsing import format_size
from kvloom.core.users import connect_unix
from kvloom.engines.vllm import patches
from kvloom.engines.vllm.support import Refusal

log = logging.getLogger("kvloom")

COPIER_CONTEXT_BYTES = 768 << 20  # what a process's CUDA context takes, with some room to spare

_page_table_rooms: list[Lane] = []  # on a stream of its own, torch can give such a buffer back whole


def leave_room(worker: Any, settings: Settings) -> None:
    """Call it once the worker has its device, before it loads the weights. Refuses what could not be cached."""
    if not has_streams(worker.device):
        return
    config = worker.vllm_config
    model = config.model_config
    if settings.transfer == "server" and (model.enable_sleep_mode or getattr(model, "enable_cumem_allocator", False)):
        raise Refusal("transfer 'server' cannot share a KV cache of sleep mode's allocator; use transfer 'engine'")

    def reserve(_: patches.Arguments) -> Generator[None, int, int]:
        sized_by_user = config.cache_config.kv_cache_memory_bytes  # read first, as measuring may fill it in
        available = yield
        reserved = _reserve(worker, settings)
        if sized_by_user:
            return available
        log.info("keeping %s of GPU memory out of vLLM's KV cache, for copies", format_size(reserved))
        return max(available - reserved, 0)

    otherwise = "kvloom takes its GPU memory late, and may not get it"
    patches.wrap(worker, "determine_available_memory", reserve, otherwise=otherwise)


def release_room_for_page_tables() -> None:
    """Give the driver the memory that was kept for it. Call it once the KV cache has its size."""
    while _page_table_rooms:
        device = _page_table_rooms.pop().buffer.device
        RUNTIMES[device.type].empty_cache()


def _reserve(worker: Any, settings: Settings) -> int:
    """Return the bytes that copies will need on the worker's GPU, and take those that this process will use.

    An extensible KV cache is sized later, from what is free then. So it is not enough to report less.
    """
    page_tables = int(_arena_bytes(settings) * PAGE_TABLE_SHARE)
    reserved = 0
    if settings.transfer != "server":
        staging = worker.kvloom_staging = open_staging(worker.device, settings.staging)
        _page_table_rooms.append(Lane(staging.device, page_tables, priority=0))
        reserved += settings.staging + page_tables
    extensible = getattr(worker.vllm_config.cache_config, "enable_extensible_kv_cache", False)
    if settings.transfer != "engine" and not extensible:
        reserved += settings.staging + page_tables + COPIER_CONTEXT_BYTES
    return reserved


def _arena_bytes(settings: Settings) -> int:
    """The size of the daemon's arena. For a daemon that is not running, it goes by the settings."""
    if settings.address:
        with (
            contextlib.suppress(OSError),
            connect_unix(settings.address, settings.timeout) as connection,
            read_hello(connection) as (_, arena),
        ):
            return os.fstat(arena).st_size
    return settings.memory or MAX_DEFAULT_MEMORY
