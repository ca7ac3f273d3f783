"""Finds the tenant of the pages that SGLang is storing. A backend is given only their hashes.

SGLang's scheduler queues each store as an operation, which its backup thread then carries out. So the scheduler's
thread notes the tenant on the operation, and the backup thread takes it from there.

Invariant: a page is labelled with the tenant of its request's `cache_salt` or as unknown, and never as another's.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

from cachetools import LRUCache

from kvloom.core.keys import tenant_digest
from kvloom.core.record import UNKNOWN_TENANT
from kvloom.engines.wrapping import wrap_function

_DERIVED_SALT_PREFIX = "sglang-mm-"  # SGLang gives a request with media a salt of its own, made from the caller's
_MAX_DERIVED_SALTS = 1 << 16

_current_tenant = ContextVar("tenant", default=UNKNOWN_TENANT)
_tenants_by_derived_salt: LRUCache[str, str] = LRUCache(_MAX_DERIVED_SALTS)  # only the scheduler's thread uses it


def current_tenant() -> str:
    """Return the tenant of the store that this thread is queueing or carrying out."""
    return _current_tenant.get()


@functools.cache
def watch_tenants() -> None:
    """Install the hooks that carry each store's tenant to the backend. Later calls do nothing."""
    from sglang.srt.disaggregation.decode_kvcache_offload_manager import DecodeKVCacheOffloadManager
    from sglang.srt.managers.cache_controller import HiCacheController, StorageOperation
    from sglang.srt.managers.req import Req
    from sglang.srt.mem_cache.buffer_mode.pipeline import BufferModePipeline
    from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache

    wrap_function(Req, "bind_multimodal_cache_namespace", _on_salt_derived)
    # The three places that queue a store. Each makes a `StorageOperation`.
    wrap_function(UnifiedRadixCache, "write_backup_storage", _on_queue_tree_node)
    wrap_function(BufferModePipeline, "finish_backup_ack", _on_queue_buffer)
    wrap_function(DecodeKVCacheOffloadManager, "_trigger_backup", _on_queue_decoded_tokens)
    wrap_function(StorageOperation, "__init__", _on_new_operation)
    # On the backup thread, this calls the backend.
    wrap_function(HiCacheController, "_page_backup_or_log", _on_run_operation)


# Each hook is given SGLang's own function, and then its arguments.


def _on_salt_derived(original: Callable[..., None], request: Any, **options: Any) -> None:
    original(request, **options)
    if (request.cache_salt or "").startswith(_DERIVED_SALT_PREFIX):
        _tenants_by_derived_salt[request.cache_salt] = tenant_digest(request._user_cache_salt)


def _on_queue_tree_node(original: Callable[..., None], tree: Any, node_id: int) -> None:
    _, salt = tree.tree_core.prefetch_anchor_info(node_id)
    with _storing_for(_tenant_of_salt(salt)):
        original(tree, node_id)


def _on_queue_buffer(original: Callable[..., None], pipeline: Any, ack_id: int) -> None:
    salt = pipeline.ongoing_write_through[ack_id].intent.snapshot.key.cache_salt
    with _storing_for(_tenant_of_salt(salt)):
        original(pipeline, ack_id)


def _on_queue_decoded_tokens(
    original: Callable[..., Any], manager: Any, request: Any, *args: Any, **kwargs: Any
) -> Any:
    with _storing_for(tenant_digest(request._user_cache_salt)):
        return original(manager, request, *args, **kwargs)


def _on_new_operation(original: Callable[..., None], operation: Any, *args: Any, **kwargs: Any) -> None:
    original(operation, *args, **kwargs)
    operation.kvloom_tenant = current_tenant()


def _on_run_operation(original: Callable[..., None], controller: Any, operation: Any) -> None:
    with _storing_for(operation.kvloom_tenant):
        original(controller, operation)


def _tenant_of_salt(salt: str | None) -> str:
    """Return the tenant of a salt in SGLang's cache, which is the caller's or was derived from it."""
    if salt and salt.startswith(_DERIVED_SALT_PREFIX):
        return _tenants_by_derived_salt.get(salt, UNKNOWN_TENANT)
    return tenant_digest(salt)


@contextlib.contextmanager
def _storing_for(tenant: str) -> Iterator[None]:
    """Make `tenant` this thread's current tenant for a while."""
    token = _current_tenant.set(tenant)
    try:
        yield
    finally:
        _current_tenant.reset(token)
