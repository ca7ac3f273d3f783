"""The tenant of the pages that SGLang is storing. A backend is given only their hashes.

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
from kvloom.engines.wrapping import wrap

_DERIVED = "sglang-mm-"  # SGLang gives a request with media a salt of its own, made from the caller's

_tenant = ContextVar("tenant", default=UNKNOWN_TENANT)
_derived_salts: LRUCache[str, str] = LRUCache(1 << 16)  # each one's tenant. Only the scheduler's thread uses it.


def current_tenant() -> str:
    """The tenant of the store that this thread is carrying out."""
    return _tenant.get()


@functools.cache
def watch_tenants() -> None:
    from sglang.srt.disaggregation.decode_kvcache_offload_manager import DecodeKVCacheOffloadManager
    from sglang.srt.managers.cache_controller import HiCacheController, StorageOperation
    from sglang.srt.managers.req import Req
    from sglang.srt.mem_cache.buffer_mode.pipeline import BufferModePipeline
    from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache

    wrap(Req, "bind_multimodal_cache_namespace", _note_derived_salt)
    wrap(UnifiedRadixCache, "write_backup_storage", _queue_node)
    wrap(BufferModePipeline, "finish_backup_ack", _queue_buffer)
    wrap(DecodeKVCacheOffloadManager, "_trigger_backup", _queue_answer)
    wrap(StorageOperation, "__init__", _label_operation)
    wrap(HiCacheController, "_page_backup_or_log", _carry_out)


def _note_derived_salt(bind: Callable[..., None], request: Any, **options: Any) -> None:
    bind(request, **options)
    if (request.cache_salt or "").startswith(_DERIVED):
        _derived_salts[request.cache_salt] = tenant_digest(request._user_cache_salt)


def _tenant_of(salt: str | None) -> str:
    if salt and salt.startswith(_DERIVED):
        return _derived_salts.get(salt, UNKNOWN_TENANT)
    return tenant_digest(salt)


def _queue_node(queue: Callable[..., None], tree: Any, node_id: int) -> None:
    _, salt = tree.tree_core.prefetch_anchor_info(node_id)
    with _storing_for(_tenant_of(salt)):
        queue(tree, node_id)


def _queue_buffer(queue: Callable[..., None], pipeline: Any, ack_id: int) -> None:
    salt = pipeline.ongoing_write_through[ack_id].intent.snapshot.key.cache_salt
    with _storing_for(_tenant_of(salt)):
        queue(pipeline, ack_id)


def _queue_answer(queue: Callable[..., Any], manager: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
    with _storing_for(tenant_digest(request._user_cache_salt)):
        return queue(manager, request, *args, **kwargs)


def _label_operation(initialise: Callable[..., None], operation: Any, *args: Any, **kwargs: Any) -> None:
    initialise(operation, *args, **kwargs)
    operation.kvloom_tenant = current_tenant()


def _carry_out(store: Callable[..., None], controller: Any, operation: Any) -> None:
    with _storing_for(operation.kvloom_tenant):
        store(controller, operation)


@contextlib.contextmanager
def _storing_for(tenant: str) -> Iterator[None]:
    token = _tenant.set(tenant)
    try:
        yield
    finally:
        _tenant.reset(token)
