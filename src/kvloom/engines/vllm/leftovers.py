"""What earlier weights and adapters may have left in vLLM's own caches.

Those know an adapter by its name and the model not at all, so they keep serving KV and image embeddings after either
has changed. Whatever is computed on top of that must not be saved.
"""

import functools
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from kvloom.engines.bypass import Bypass


class _Age:
    """Of one of vLLM's caches."""

    def __init__(self) -> None:
        self.first_step: int | None = None  # that computed anything since it was last emptied
        self.is_stale = False

    def emptied(self) -> None:
        self.first_step, self.is_stale = None, False


class Leftovers:
    def __init__(self, config: Any) -> None:
        self._tower = getattr(config.lora_config, "enable_tower_connector_lora", False)
        self._prefixes, self.embeddings = _Age(), _Age()
        self._loaded: dict[int, str | None] = {}  # by id, the adapter that the workers have now
        self._versions: dict[int, set[str | None]] = defaultdict(set)  # and all that they ever had
        self._ids: dict[str, set[int]] = defaultdict(set)  # by name

    def follow(self, manager: Any, on_emptied: Callable[[], None] = lambda: None) -> None:
        """vLLM does not tell a connector when it has emptied its prefix cache."""
        empty = manager.reset_prefix_cache

        @functools.wraps(empty)
        def empty_and_note() -> Any:
            if emptied := empty():
                self._prefixes.emptied()
                on_emptied()
            return emptied

        manager.reset_prefix_cache = empty_and_note

    def computed(self, step: int) -> None:
        for age in (self._prefixes, self.embeddings):
            age.first_step = step if age.first_step is None else age.first_step

    def weights_changed(self, before_step: int) -> None:
        for age in (self._prefixes, self.embeddings):
            age.is_stale |= age.first_step is not None and age.first_step < before_step

    def adapter_loaded(self, lora_id: int, adapter: str | None) -> None:
        self._loaded[lora_id] = adapter
        self._versions[lora_id].add(adapter)

    def adapter_used(self, lora: Any) -> None:
        self._ids[lora.lora_name].add(lora.lora_int_id)

    def doubt(self, request: Any, adapter: str | None, has_prefix: bool) -> Bypass | None:
        """Why a request whose keys name `adapter` must save nothing. `has_prefix`: it hit vLLM's own cache."""
        if (has_prefix and self._prefixes.is_stale) or (request.mm_features and self.embeddings.is_stale):
            return Bypass("stale_prefix", "vLLM's own cache may hold results of earlier weights")
        if not (lora := request.lora_request):
            return None
        if not lora.load_inplace and self._loaded.get(lora.lora_int_id, adapter) != adapter:
            return Bypass("adapter", "the loaded adapter is not the one in its files")
        others = {version for lora_id in self._ids[lora.lora_name] for version in self._versions[lora_id]} - {adapter}
        if others and (has_prefix or (self._tower and request.mm_features)):
            return Bypass("stale_prefix", "vLLM's own cache may hold results of an earlier adapter of this name")
        return None
