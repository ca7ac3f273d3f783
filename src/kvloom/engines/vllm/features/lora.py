"""Checks that the LoRA adapter which computes a request's KV is the one that its keys name.

The keys name the adapter's files as they were at the lookup. But a worker keeps an adapter that it has loaded, whatever
becomes of its files, and vLLM's own caches know an adapter only by its name.
"""

import contextlib
import logging
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import TypeVar

from vllm.config import LoRAConfig, VllmConfig
from vllm.lora.request import LoRARequest

from kvloom.checkpoint import Unidentified
from kvloom.engines.bypass import Bypass
from kvloom.engines.vllm import patches
from kvloom.engines.vllm.identity.adapters import AdapterLoad
from kvloom.engines.vllm.request import RequestState

log = logging.getLogger("kvloom")

T = TypeVar("T")
AdapterLoads = list[tuple[int, str | None]]  # a LoRA id, and the fingerprint that was loaded, or None if it is unknown

NOT_AS_IN_FILES = "the loaded adapter is not the one in its files"


class LoadedAdapters:
    """In a worker: the fingerprint of each adapter that it has really loaded."""

    def __init__(self) -> None:
        self.unreported_loads: AdapterLoads = []
        self._fingerprints: dict[int, str | None] = {}  # by LoRA id, of the latest load
        self.sees_loads = patches.listen_to_adapter_loads(self)

    @contextlib.contextmanager
    def loading_adapter(self, lora_request: LoRARequest, lora_config: LoRAConfig) -> Iterator[None]:
        """Record the adapter that the `with` block loads. If its files change meanwhile, it has no fingerprint."""
        load = _none_if_unidentified(lambda: AdapterLoad(lora_request, lora_config))
        yield
        fingerprint = _none_if_unidentified(load.fingerprint) if load else None
        self._fingerprints[lora_request.lora_int_id] = fingerprint
        self.unreported_loads.append((lora_request.lora_int_id, fingerprint))

    def differs(self, lora_id: int, fingerprint: str | None) -> bool:
        """Return whether the worker has another adapter under this id.

        One that it has yet to load will be read from the files that the scheduler has digested.
        """
        return lora_id in self._fingerprints and self._fingerprints[lora_id] != fingerprint

    def take_unreported_loads(self) -> AdapterLoads:
        """Return the loads that the scheduler has yet to be told of."""
        loads = self.unreported_loads
        self.unreported_loads = []
        return loads


class AdapterVersions:
    """In the scheduler: every adapter that the workers have had, under each id and name."""

    def __init__(self, config: VllmConfig) -> None:
        self._adapts_media_encoder = getattr(config.lora_config, "enable_tower_connector_lora", False)
        self._current: dict[int, str | None] = {}  # by LoRA id
        self._all_versions: dict[int, set[str | None]] = defaultdict(set)  # by LoRA id
        self._ids_by_name: dict[str, set[int]] = defaultdict(set)

    def on_requested(self, lora_request: LoRARequest) -> None:
        """Record the name and id under which a request uses an adapter."""
        self._ids_by_name[lora_request.lora_name].add(lora_request.lora_int_id)

    def on_loaded(self, loads: AdapterLoads) -> None:
        """Record what the workers have loaded."""
        for lora_id, fingerprint in loads:
            self._current[lora_id] = fingerprint
            self._all_versions[lora_id].add(fingerprint)

    def find_mismatch(self, state: RequestState, loads: AdapterLoads) -> Bypass | None:
        """Return a reason not to save a request, if a worker has just loaded another adapter under its id."""
        assert state.prompt
        if any(lora_id == state.lora_id and fingerprint != state.prompt.adapter for lora_id, fingerprint in loads):
            return Bypass("adapter", NOT_AS_IN_FILES)
        return None

    def reason_not_to_save(self, state: RequestState, num_hit_blocks: int) -> Bypass | None:
        """Return a reason if some of the request's KV may come from another adapter than its keys name."""
        assert state.prompt
        lora_request = state.request.lora_request
        adapter = state.prompt.adapter
        if not lora_request.load_inplace and self._current.get(lora_request.lora_int_id, adapter) != adapter:
            return Bypass("adapter", NOT_AS_IN_FILES)
        lora_ids = self._ids_by_name[lora_request.lora_name]
        has_other_versions = any(self._all_versions[lora_id] - {adapter} for lora_id in lora_ids)
        uses_vllm_caches = num_hit_blocks > 0 or (self._adapts_media_encoder and state.request.mm_features)
        if has_other_versions and uses_vllm_caches:
            return Bypass("stale_prefix", "vLLM's own cache may hold results of an earlier adapter of this name")
        return None


def _none_if_unidentified(identify: Callable[[], T]) -> T | None:
    try:
        return identify()
    except Unidentified:
        return None
    except Exception:  # the engine boundary
        log.exception("an adapter could not be identified, so its requests are not cached")
        return None
