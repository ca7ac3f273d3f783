"""SGLang: a HiCache storage backend. docs/reference/sglang.md has the flags.

SGLang imports this package as a plugin in every process, so the backend itself loads on first use.
"""

import importlib
import logging
from typing import Any

log = logging.getLogger("kvloom")

NAME = "KVLoomStorage"


def register() -> None:
    """Have a scheduler that uses kvloom watch its own load, which ends before the backend is made."""
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    HookRegistry.register("sglang.srt.managers.scheduler.Scheduler.init_model_config", _before_load, HookType.BEFORE)


def _before_load(scheduler: Any) -> None:
    """This runs in every SGLang beside which kvloom is installed, of whatever version, so it never raises."""
    try:
        if _is_the_backend():
            from kvloom.engines.sglang.loads import current_load

            current_load().watch()
    except Exception as error:  # noqa: BLE001 (the engine boundary)
        log.warning("cannot watch SGLang's load: %r", error)


def _is_the_backend() -> bool:
    from sglang.srt.runtime_context import get_context

    settings = get_context().resolved_server_args_dict()
    if settings["hicache_storage_backend"] != "dynamic":
        return False
    from sglang.srt.mem_cache.hybrid_cache.hybrid_cache_controller import HybridCacheController

    given = settings["hicache_storage_backend_extra_config"]
    extra_config, *_ = HybridCacheController.parse_storage_backend_extra_config(given)
    return str(extra_config.get("module_path")).startswith(__name__)


def __getattr__(name: str) -> object:
    if name != NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.backend"), NAME)
