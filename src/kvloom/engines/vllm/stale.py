"""What vLLM's own caches may hold that a request's keys do not name.

Those know an adapter by its name and the model not at all, so they keep serving KV and image embeddings after either
has changed. They also keep KV that another connector loaded, whose origin kvloom cannot check. Whatever is computed on
top of any of that must not be saved.
"""

from collections import defaultdict
from typing import Any

from kvloom.engines.bypass import Bypass

MAX_FOREIGN_PREFIXES = 1 << 18  # past this, any prefix may be foreign


class _Age:
    """Of one of vLLM's caches."""

    def __init__(self) -> None:
        self.first_step: int | None = None  # that computed anything since it was last emptied
        self.is_stale = False


class StalePrefixTracker:
    def __init__(self, config: Any) -> None:
        self._adapts_tower = getattr(config.lora_config, "enable_tower_connector_lora", False)
        self._prefixes = _Age()
        self._embeddings = _Age()
        self._loaded: dict[int, str | None] = {}  # by id, the adapter that the workers have now
        self._versions: dict[int, set[str | None]] = defaultdict(set)  # and all that they ever had
        self._ids: dict[str, set[int]] = defaultdict(set)  # by name
        self._foreign_hashes: set[bytes] = set()  # of the first block of each load by another connector
        self._foreign_loads: list[tuple[Any, int]] = []  # a request and such a block, which is not yet whole
        self._all_foreign = False

    def on_prefix_cache_reset(self) -> None:
        self._prefixes = _Age()
        self._foreign_hashes = set()
        self._all_foreign = False

    def on_encoder_cache_reset(self) -> None:
        self._embeddings = _Age()

    def on_computed(self, step: int) -> None:
        for age in (self._prefixes, self._embeddings):
            if age.first_step is None:
                age.first_step = step

    def on_weights_changed(self, before_step: int) -> None:
        for age in (self._prefixes, self._embeddings):
            age.is_stale |= age.first_step is not None and age.first_step < before_step

    def on_adapter_loaded(self, lora_id: int, adapter: str | None) -> None:
        self._loaded[lora_id] = adapter
        self._versions[lora_id].add(adapter)

    def on_adapter_used(self, lora: Any) -> None:
        self._ids[lora.lora_name].add(lora.lora_int_id)

    def on_foreign_load(self, request: Any, first_block: int) -> None:
        """Another connector loads a request's KV from this block on. Later blocks' hashes all chain from its hash."""
        self._foreign_loads.append((request, first_block))
        self._note_foreign_hashes()

    def on_finished(self, request: Any) -> None:
        if self._foreign_loads:
            self._note_foreign_hashes()
            self._foreign_loads = [load for load in self._foreign_loads if load[0] is not request]

    def reason_not_to_save(self, request: Any, adapter: str | None, num_hit_blocks: int) -> Bypass | None:
        """Return why a request whose keys name `adapter` must save nothing, given its hit in vLLM's own cache."""
        has_prefix = num_hit_blocks > 0
        self._note_foreign_hashes()
        if (has_prefix and self._prefixes.is_stale) or (request.mm_features and self._embeddings.is_stale):
            return Bypass("stale_prefix", "vLLM's own cache may hold results of earlier weights")
        foreign = self._foreign_hashes and not self._foreign_hashes.isdisjoint(request.block_hashes[:num_hit_blocks])
        if foreign or (has_prefix and self._all_foreign):
            return Bypass("other_connector", "vLLM's own cache may hold KV that another connector loaded")
        if not (lora := request.lora_request):
            return None
        if not lora.load_inplace and self._loaded.get(lora.lora_int_id, adapter) != adapter:
            return Bypass("adapter", "the loaded adapter is not the one in its files")
        others = {version for lora_id in self._ids[lora.lora_name] for version in self._versions[lora_id]} - {adapter}
        if others and (has_prefix or (self._adapts_tower and request.mm_features)):
            return Bypass("stale_prefix", "vLLM's own cache may hold results of an earlier adapter of this name")
        return None

    def _note_foreign_hashes(self) -> None:
        unhashed = []
        for request, block in self._foreign_loads:
            if block >= len(request.block_hashes):
                unhashed.append((request, block))
            elif len(self._foreign_hashes) < MAX_FOREIGN_PREFIXES:
                self._foreign_hashes.add(request.block_hashes[block])
            else:
                self._all_foreign = True
        self._foreign_loads = unhashed
