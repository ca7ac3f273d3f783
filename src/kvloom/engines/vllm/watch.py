"""Every change to a worker's weights or adapters after it has started.

vLLM tells a connector of none, so a few of its methods are wrapped here. Only a process that runs the connector is
affected, and the methods do what they did before.
"""

import functools
import inspect
import uuid
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Any

import torch
import xxhash

from kvloom.checkpoint import Unidentified
from kvloom.engines.vllm.weights import adapter_fingerprint

_UPDATES = ("reload_weights", "reset_weights", "update_weights", "finish_weight_update", "sleep", "discard")
_UNMAPPING = ("sleep", "discard")
SAMPLES = 16  # elements of each tensor
ROW_BYTES = 4096  # that share a sum


class Watch:
    """In a worker. `changes` names each change to the weights that no plan has taken in yet."""

    def __init__(self, before_unmapping: Callable[[], None]) -> None:
        self.changes: set[str] = set()
        self.adapters: dict[int, str | None] = {}  # by id, the fingerprint that was last loaded
        self.adapter_loads: list[tuple[int, str | None]] = []
        self.in_doubt = False  # something has run that may change the weights
        self._before_unmapping = before_unmapping
        self._models: list[Any] = []
        self._weights: list[dict[str, torch.Tensor | None]] = []  # each module's; walking them all takes milliseconds
        self._sample = self._sums = b""
        _watches.add(self)
        _wrap_worker()

    def attach(self, worker: Any) -> None:
        if self._models:
            return
        self._models = [model for model in (worker.get_model(), worker.get_draft_model()) if model is not None]
        self._weights = [part._parameters for model in self._models for part in model.modules() if part._parameters]
        self._sample, self._sums = self._take_sample(), self._take_sums()
        for name in _UPDATES:
            _tell_before(worker, name, self._doubt)
        for name in _UNMAPPING:
            _tell_before(worker, name, self._before_unmapping)
        for model in self._models:
            if hasattr(model, "load_weights"):  # what the worker extensions of RL frameworks call
                _tell_before(model, "load_weights", self._doubt)

    def look(self) -> None:
        """A sample of each tensor shows weights that were written to directly. A doubt is settled by all of them."""
        sample = self._take_sample()
        if self.in_doubt or sample != self._sample:
            sums = self._take_sums()
            if (sample, sums) != (self._sample, self._sums):
                self.changes.add(uuid.uuid4().hex)
            self._sample, self._sums, self.in_doubt = sample, sums, False

    def _doubt(self) -> None:
        self.in_doubt = True

    def _take_sample(self) -> bytes:
        samples = defaultdict(list)
        with torch.no_grad():
            for weight in (weight for weights in self._weights for weight in weights.values()):
                if weight is not None and (size := weight.numel()) and weight.is_contiguous():
                    step = size // SAMPLES | 1
                    samples[weight.device, weight.dtype].append(weight.as_strided((size // step,), (step,)))
            return _digest(map(torch.cat, samples.values()))

    def _take_sums(self) -> bytes:
        """Summed where the weights are, which is many times faster than fetching them from a GPU."""
        tensors = (tensor for model in self._models for tensor in model.state_dict().values())
        return _digest(part for tensor in tensors if isinstance(tensor, torch.Tensor) for part in _row_sums(tensor))


class Sleep:
    """In the scheduler. vLLM resets a connector on its way to sleep, in case the weights change before it wakes.

    The workers find out whether they did, so that one reset need not cost the cache.
    """

    def __init__(self) -> None:
        self.reset_is_due = False
        _sleeps.add(self)
        _wrap_engine()

    def explains_reset(self) -> bool:
        due, self.reset_is_due = self.reset_is_due, False
        return due


_watches: weakref.WeakSet[Watch] = weakref.WeakSet()
_sleeps: weakref.WeakSet[Sleep] = weakref.WeakSet()


def _row_sums(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    data = tensor.contiguous().view(-1).view(torch.uint8)
    data = data.clone() if data.storage_offset() % 8 else data
    whole = len(data) - len(data) % ROW_BYTES
    return data[:whole].view(torch.int64).view(-1, ROW_BYTES // 8).sum(1), data[whole:]


def _digest(tensors: Iterable[torch.Tensor]) -> bytes:
    digest = xxhash.xxh3_128()
    for tensor in tensors:
        digest.update(tensor.view(torch.uint8).cpu().numpy().data)
    return digest.digest()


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
        before = _adapter_or_none(lora)
        adapter = load_adapter(manager, lora)
        loaded = before if _adapter_or_none(lora) == before else None
        for watch in _watches:
            watch.adapters[lora.lora_int_id] = loaded
            watch.adapter_loads.append((lora.lora_int_id, loaded))
        return adapter

    Worker.get_kv_connector_handshake_metadata, WorkerLoRAManager._load_adapter = attach_and_shake, load_and_note


@functools.cache
def _wrap_engine() -> None:
    from vllm.v1.engine.core import EngineCore

    sleep = EngineCore.sleep

    def expect_reset(due: bool) -> None:
        for one in _sleeps:
            one.reset_is_due = due

    @functools.wraps(sleep)
    def sleep_and_note(*args: Any, **kwargs: Any) -> Any:
        given, asleep = inspect.signature(sleep).bind(*args, **kwargs).arguments, None
        expect_reset(given.get("level", 1) >= 1 and given.get("reset_connector", True))
        try:
            return (asleep := sleep(*args, **kwargs))
        finally:
            if isinstance(asleep, Future):  # it waits for running requests first
                asleep.add_done_callback(lambda _: expect_reset(False))
            else:
                expect_reset(False)

    EngineCore.sleep = sleep_and_note


def _tell_before(owner: Any, name: str, notice: Callable[[], None]) -> None:
    method = getattr(owner, name)

    @functools.wraps(method)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        notice()
        return method(*args, **kwargs)

    setattr(owner, name, wrapped)


def _adapter_or_none(lora: Any) -> str | None:
    try:
        return adapter_fingerprint(lora)
    except Unidentified:
        return None
