"""Every change to a worker's weights or adapters after it has started.

vLLM tells a connector of none, so a few of its methods are wrapped here. Only a process that runs the connector is
affected, and the methods do what they did before.
"""

import functools
import logging
import uuid
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

import torch

from kvloom.checkpoint import Unidentified
from kvloom.engines.tensors import checksums
from kvloom.engines.vllm.weight_samples import WeightSamples, is_plain
from kvloom.engines.vllm.weights import adapter_fingerprint

log = logging.getLogger("kvloom")

_UPDATES = ("reload_weights", "reset_weights", "update_weights", "finish_weight_update")
_UNMAPPING = ("sleep", "discard")


class Watch:
    """`drain` waits for all that reads weights or KV in the background.

    Unless `as_applied`, an adapter's fingerprint leaves out the engine's LoRA settings.
    """

    def __init__(self, drain: Callable[[], None], experts_move: bool, as_applied: bool = True) -> None:
        self.as_applied = as_applied
        self.step = 0  # the last that began
        self.version = 0  # counts changes to the weights
        self.changes: deque[tuple[str, int]] = deque()  # a name for each, and the first step after it
        self.adapters: dict[int, str | None] = {}  # by id, the fingerprint that was last loaded
        self.adapter_loads: list[tuple[int, str | None]] = []
        self._drain, self._experts_move = drain, experts_move
        self.model: Any = None
        self._attached = False
        self._modules: list[torch.nn.Module] | None = None
        self._samples = WeightSamples()
        self._whole: object = None
        _watches.add(self)
        _wrap_worker()

    def attach(self, worker: Any) -> None:
        if self._attached:
            return
        self._attached = True
        self.observe([model for model in (worker.get_model(), worker.get_draft_model()) if model is not None])
        for name in _UPDATES:
            _tell_before(worker, name, self._updating)
        for name in _UNMAPPING:
            _tell_before(worker, name, self._drain)

    def observe(self, models: list[Any]) -> None:
        """The first is the main one. Only the first call counts."""
        if self._modules is not None:
            return
        self.model = models[0]
        modules = [pair for model in models for pair in model.named_modules()]
        self._modules = [m for name, m in modules if m._parameters and not (self._experts_move and "experts" in name)]
        self._samples_changed()
        self._whole = _or_unknown(self._read_whole)
        for model in models:
            if hasattr(model, "load_weights"):  # what the worker extensions of RL frameworks call
                _tell_before(model, "load_weights", self._updating)

    def look(self, step: int, thorough: bool) -> None:
        """Notice weights that were written to directly: by a sample of each tensor, or by all of it."""
        whole_before = self._whole
        if thorough:
            self._whole = _or_unknown(self._read_whole)
        if self._samples_changed() or self._whole != whole_before:
            self._changed(step)

    def _updating(self) -> None:
        self._drain()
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


_watches: weakref.WeakSet[Watch] = weakref.WeakSet()


def _or_unknown(read: Callable[[], object]) -> object:
    try:
        return read()
    except Exception:  # the engine boundary
        log.exception("the weights could not be read, so they count as changed")
        return object()


@functools.cache
def _wrap_worker() -> None:
    from vllm.lora.worker_manager import WorkerLoRAManager
    from vllm.v1.worker.gpu_worker import Worker  # the CPU's worker is one too

    handshake, load_adapter = Worker.get_kv_connector_handshake_metadata, WorkerLoRAManager._load_adapter

    @functools.wraps(handshake)
    def attach_and_shake(worker: Any) -> Any:
        for watch in _watches:
            watch.attach(worker)
        return handshake(worker)

    @functools.wraps(load_adapter)
    def load_and_note(manager: Any, lora: Any) -> Any:
        configs = {watch: manager.lora_config if watch.as_applied else None for watch in _watches}
        before = {watch: _adapter_or_none(lora, config) for watch, config in configs.items()}
        adapter = load_adapter(manager, lora)
        for watch, config in configs.items():
            loaded = before[watch] if _adapter_or_none(lora, config) == before[watch] else None
            watch.adapters[lora.lora_int_id] = loaded
            watch.adapter_loads.append((lora.lora_int_id, loaded))
        return adapter

    Worker.get_kv_connector_handshake_metadata, WorkerLoRAManager._load_adapter = attach_and_shake, load_and_note


def _tell_before(owner: Any, name: str, notice: Callable[[], None]) -> None:
    method = getattr(owner, name)

    @functools.wraps(method)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        notice()
        return method(*args, **kwargs)

    setattr(owner, name, wrapped)


def _adapter_or_none(lora: Any, lora_config: Any) -> str | None:
    try:
        return adapter_fingerprint(lora, lora_config)
    except Unidentified:
        return None
