"""The connector for SGLang: a storage backend for HiCache. docs/reference/sglang.md has the flags.

SGLang gives a backend the hashes of pages, and never their tokens, so the pages are stored as `Blobs`. It also says
nothing of the model, the tenant or a weight update, so kvloom learns those by wrapping SGLang's own functions.

- model_load.py and model_config.py watch which weights and which configuration SGLang reads.
- identity.py makes the model's fingerprint of those.
- backend.py is `KVLoomStorage`, which HiCache calls to look up, load and store pages.
- scheduler.py sees weight updates, and puts a reason for misses into replies.
- tenants.py carries a request's tenant to the store of its pages.

SGLang imports this package as a plugin in every process, so the other modules are imported only on first use.
"""

import logging
from typing import Any

log = logging.getLogger("kvloom")


def register() -> None:
    """Have each scheduler that uses kvloom watch its model's load, which ends before the backend is made.

    This is the plugin's entry point.
    """
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    target = "sglang.srt.managers.scheduler.Scheduler.init_model_config"
    HookRegistry.register(target, _before_model_load, HookType.BEFORE)


def _before_model_load(scheduler: Any) -> None:
    """Start to watch the load. It never raises, as it runs in any version of SGLang that is installed with kvloom."""
    try:
        if _is_kvloom_the_backend():
            from kvloom.engines.sglang.model_load import current_model_load

            current_model_load().watch()
    except Exception as error:  # noqa: BLE001 (the engine boundary)
        log.warning("cannot watch SGLang's load: %r", error)


def _is_kvloom_the_backend() -> bool:
    from sglang.srt.runtime_context import get_context

    server_args = get_context().resolved_server_args_dict()
    if server_args["hicache_storage_backend"] != "dynamic":
        return False
    from sglang.srt.mem_cache.hybrid_cache.hybrid_cache_controller import HybridCacheController

    unparsed_config = server_args["hicache_storage_backend_extra_config"]
    extra_config, *_ = HybridCacheController.parse_storage_backend_extra_config(unparsed_config)
    return str(extra_config.get("module_path")).startswith(__name__)


def __getattr__(name: str) -> object:
    """Import `KVLoomStorage` when SGLang asks for it."""
    if name != "KVLoomStorage":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from kvloom.engines.sglang.backend import KVLoomStorage

    return KVLoomStorage
