"""Every change to a worker's weights or adapters after it has started. vLLM tells a connector of none."""

import logging
import uuid
from collections import deque
from collections.abc import Callable
from typing import Any

import torch

from kvloom.checkpoint import Unidentified
from kvloom.engines.tensors import checksums
from kvloom.engines.vllm import patches
from kvloom.engines.vllm.weight_samples import WeightSamples, is_plain
from kvloom.engines.vllm.weights import adapter_fingerprint

log = logging.getLogger("kvloom")

_UPDATES = ("reload_weights", "reset_weights", "update_weights", "finish_weight_update")
_UNMAPPING = ("sleep", "discard")


class Watch:
    """`drain` waits for all that reads weights or KV in the background. `unmap` also gives up the KV cache's bytes."""

    def __init__(self, drain: Callable[[], None], unmap: Callable[[], None], experts_move: bool) -> None:
        self.step = 0  # the last that began
        self.version = 0  # counts changes to the weights
        self.changes: deque[tuple[str, int]] = deque()  # a name for each, and the first step after it
        self.adapters: dict[int, str | None] = {}  # by id, the fingerprint that was last loaded
        self.adapter_loads: list[tuple[int, str | None]] = []
        self.model: Any = None
        self._drain = drain
        self._unmap = unmap
        self._experts_move = experts_move
        self._attached = False
        self._modules: list[torch.nn.Module] | None = None
        self._samples = WeightSamples()
        self._whole: object = None
        # Each of these is False if vLLM lacks a method that it needs.
        self.sees_weights, self.sees_adapters = patches.listen_to_worker(self)
        self.sees_updates = True

    def attach(self, worker: Any) -> None:
        if self._attached:
            return
        self._attached = True
        self.sees_weights = False  # should this fail
        models = [model for model in (worker.get_model(), worker.get_draft_model()) if model is not None]
        self.model = models[0]
        self._modules = [
            module
            for model in models
            for name, module in model.named_modules()
            if module._parameters and not (self._experts_move and "experts" in name)
        ]
        self._samples_changed()
        self._whole = _or_unknown(self._read_whole)

        updates = [(worker, name) for name in _UPDATES]
        # The worker extensions of RL frameworks call this.
        updates += [(model, "load_weights") for model in models if hasattr(model, "load_weights")]
        otherwise = "KV is reused only within this run of the engine"
        for owner, name in updates:
            self.sees_updates &= patches.call_before(owner, name, self._updating, otherwise=otherwise)
        otherwise = "nothing is cached in an engine that can sleep"
        sees_sleep = [patches.call_before(worker, name, self._unmap, otherwise=otherwise) for name in _UNMAPPING]
        self.sees_weights = all(sees_sleep) or not worker.model_config.enable_sleep_mode

    def loading_adapter(self, lora: Any, lora_config: Any) -> Callable[[], None]:
        """Return what to call once the adapter is loaded. If its files change meanwhile, it has no fingerprint."""
        before = _adapter_or_none(lora, lora_config)

        def loaded() -> None:
            adapter = before if _adapter_or_none(lora, lora_config) == before else None
            self.adapters[lora.lora_int_id] = adapter
            self.adapter_loads.append((lora.lora_int_id, adapter))

        return loaded

    def look(self, step: int, thorough: bool) -> None:
        """Notice weights that were written to directly: by a sample of each tensor, or by all of it."""
        whole_before = self._whole
        if thorough:
            self._whole = _or_unknown(self._read_whole)
        if self._samples_changed() or self._whole != whole_before:
            self._changed(step)

    def _updating(self) -> None:
        try:
            self._drain()
        finally:
            self._changed(self.step + 1)

    def _changed(self, step: int) -> None:
        self.changes.append((uuid.uuid4().hex, step))
        self.version += 1  # second, so that whoever reads this and then the changes misses none

    def _weights(self) -> list[torch.Tensor]:
        return [
            weight for module in self._modules or () for weight in module._parameters.values() if weight is not None
        ]

    def _samples_changed(self) -> bool:
        return self._modules is not None and bool(_or_unknown(lambda: self._samples.changed(self._weights())))

    def _read_whole(self) -> object:
        """If a part cannot be read, it equals nothing."""
        weights = self._weights()
        readable = weights and not self._experts_move and all(map(is_plain, weights))
        return checksums(weights) if readable else object()


def _or_unknown(read: Callable[[], object]) -> object:
    try:
        return read()
    except Exception:  # the engine boundary
        log.exception("the weights could not be read, so they count as changed")
        return object()


def _adapter_or_none(lora: Any, lora_config: Any) -> str | None:
    try:
        return adapter_fingerprint(lora, lora_config)
    except Unidentified:
        return None
    except Exception:  # the engine boundary
        log.exception("an adapter could not be identified, so its requests are not cached")
        return None
