"""SGLang: a HiCache storage backend. docs/sglang.md has the flags.

SGLang imports this package as a plugin in every process, so the backend itself loads on first use.
"""

import importlib
from typing import Any

NAME = "KVLoomStorage"


def register() -> None:
    """Have a scheduler that uses kvloom watch its own load, which ends before the backend is made."""
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    HookRegistry.register("sglang.srt.managers.scheduler.Scheduler.init_model_config", _before_load, HookType.BEFORE)


def _before_load(scheduler: Any) -> None:
    from sglang.srt.mem_cache.hybrid_cache.hybrid_cache_controller import HybridCacheController
    from sglang.srt.runtime_context import get_context

    settings = get_context().resolved_server_args_dict()
    if settings["hicache_storage_backend"] != "dynamic":
        return
    extra_config, *_ = HybridCacheController.parse_storage_backend_extra_config(
        settings["hicache_storage_backend_extra_config"]
    )
    if extra_config.get("module_path", "").startswith(__name__):
        from kvloom.engines.sglang.loads import current_load

        current_load().watch()


def __getattr__(name: str) -> object:
    if name != NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.backend"), NAME)
