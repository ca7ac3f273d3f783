"""Runs kvloom beside other connectors, in vLLM's `MultiConnector`.

Invariant: nothing is saved that was computed on top of KV that another connector loaded, as kvloom cannot check where
that came from. vLLM keeps such KV in its prefix cache, so this also goes for later requests that hit it there.
"""

import inspect
from typing import Any

from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.request import Request

from kvloom.engines.bypass import Bypass
from kvloom.engines.vllm.request import RequestState

MAX_FOREIGN_PREFIXES = 1 << 18  # beyond this many, any prefix counts as another connector's


def find_multi_connector() -> Any:
    """Return the outermost `MultiConnector` that is building the caller, or None.

    Only the call stack shows it: each child gets a copy of the configuration, which looks like an only connector's.
    """
    outermost = None
    for call in inspect.stack(0):
        caller = call.frame.f_locals.get("self") if call.function == "__init__" else None
        if any(base.__name__ == "MultiConnector" for base in type(caller).__mro__):
            outermost = caller
    return outermost


class OtherConnectors:
    """Remembers which prefixes in vLLM's own cache other connectors have loaded."""

    def __init__(self, kv_cache_manager: KVCacheManager) -> None:
        self._kv_cache_manager = kv_cache_manager
        self._hash_block_size: int = kv_cache_manager.block_pool.hash_block_size
        first_group = kv_cache_manager.coordinator.single_type_managers[0]
        self._vllm_hits_inside_blocks = first_group.cache_hit_alignment_tokens < first_group.scheduler_block_size
        self._whole_local_hits: dict[RequestState, int] = {}  # with the part of a block that no connector is told of
        self._foreign_hashes: set[bytes] = set()  # of each load's first block, from which all later hashes chain
        self._unhashed_loads: list[tuple[Request, int]] = []  # a request, and a first block that is not full yet
        self._has_too_many = False

    def on_local_hit(self, state: RequestState) -> None:
        """Measure the request's hit in vLLM's own cache, to tell it from what another connector loads."""
        if self._vllm_hits_inside_blocks:
            self._whole_local_hits[state] = self._kv_cache_manager.get_computed_blocks(state.request)[1]

    def detect_load(self, state: RequestState, num_reused_tokens: int) -> bool:
        """Return whether another connector supplies some of the tokens that vLLM does not compute, and record it."""
        if num_reused_tokens <= self._whole_local_hits.get(state, state.num_local_computed_tokens):
            return False
        self._record_load(state.request, state.num_local_computed_tokens // self._hash_block_size)
        return True

    def reason_not_to_save(self, request: Request, num_hit_blocks: int) -> Bypass | None:
        """Return a reason if the request's hit in vLLM's own cache may have KV that another connector loaded."""
        self._collect_hashes()
        hits_foreign = self._foreign_hashes and not self._foreign_hashes.isdisjoint(
            request.block_hashes[:num_hit_blocks]
        )
        if hits_foreign or (self._has_too_many and num_hit_blocks > 0):
            return Bypass("other_connector", "vLLM's own cache may hold KV that another connector loaded")
        return None

    def on_finished(self, state: RequestState) -> None:
        """Forget a request, but for the hash of what was loaded for it."""
        self._whole_local_hits.pop(state, None)
        self._collect_hashes()
        self._unhashed_loads = [
            (request, index) for request, index in self._unhashed_loads if request is not state.request
        ]

    def on_prefix_cache_reset(self) -> None:
        """Forget all prefixes, as vLLM has emptied its cache."""
        self._foreign_hashes = set()
        self._has_too_many = False

    def _record_load(self, request: Request, first_block_index: int) -> None:
        self._unhashed_loads.append((request, first_block_index))
        self._collect_hashes()

    def _collect_hashes(self) -> None:
        """Take the hash of each load's first block, if vLLM has computed it by now."""
        still_unhashed = []
        for request, index in self._unhashed_loads:
            if index >= len(request.block_hashes):
                still_unhashed.append((request, index))
            elif len(self._foreign_hashes) < MAX_FOREIGN_PREFIXES:
                self._foreign_hashes.add(request.block_hashes[index])
            else:
                self._has_too_many = True
        self._unhashed_loads = still_unhashed
