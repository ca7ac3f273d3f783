"""Notices when an engine's weights change after it has started. vLLM tells a connector of no such change.

In each worker, `WeightWatch` sees vLLM's own updates, and samples every tensor in each step that copies KV. In the
scheduler, `EngineWatch` sees when other code could have edited the model, and has the workers read all of it.

Invariant: what cannot be read counts as changed.
"""

import logging
import re
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from vllm.config import VllmConfig
from vllm.v1.request import Request

from kvloom.engines.bypass import Bypass
from kvloom.engines.identity import tensor_checksums
from kvloom.engines.vllm import patches
from kvloom.engines.vllm.identity.weights import loaded_models
from kvloom.engines.vllm.messages import StepMetadata
from kvloom.engines.vllm.weight_samples import WeightSamples, is_readable

log = logging.getLogger("kvloom")

# Buffers that vLLM's models write in each forward pass. Any other buffer counts as a weight.
SCRATCH_BUFFER_NAME = re.compile(
    r"(^|_)(buffer|counters?|counts|topk_indices|hidden_states|input_embeds|per_layer_inputs|mrope_positions"
    r"|draft_tokens|prefetched_lookup)$"
)


@dataclass(slots=True)
class _CacheAge:
    """How old the contents of one of vLLM's own caches are."""

    first_step: int | None = None  # the first that computed anything since the cache was last emptied
    is_stale: bool = False  # it may have results of earlier weights


class EngineWatch:
    """In the scheduler: decides when the workers must verify their weights, and knows when vLLM's caches are stale.

    vLLM's prefix cache and encoder cache keep serving what earlier weights computed, until they are reset.
    """

    def __init__(self, config: VllmConfig, is_between_batches: Callable[[], bool]) -> None:
        """`is_between_batches` returns whether the engine has no request, and its only worker is in this process."""
        self.num_unverified_ranks = 0  # that have been asked to verify their weights, and have not answered
        self._is_between_batches = is_between_batches
        self._must_verify = False
        self._has_slept = False
        self._is_reset_for_sleep = False
        self._prefix_cache = _CacheAge()
        self._encoder_cache = _CacheAge()
        self.sees_worker_calls = patches.listen_to_engine(self, config)

    def on_step(self, step: StepMetadata, num_ranks: int) -> None:
        """Ask the workers to verify their weights, if those may have changed and this step depends on them."""
        if not step.is_idle:
            for age in (self._prefix_cache, self._encoder_cache):
                if age.first_step is None:
                    age.first_step = step.number
        if (self._must_verify or self._has_slept) and (step.loads or not step.is_idle):
            step.verify_weights = True
            step.is_after_sleep = self._has_slept
            self._must_verify = False
            self._has_slept = False
            self.num_unverified_ranks += num_ranks

    def on_weights_changed(self, before_step: int) -> None:
        """Mark each of vLLM's caches as stale if an earlier step has filled it."""
        for age in (self._prefix_cache, self._encoder_cache):
            if age.first_step is not None and age.first_step < before_step:
                age.is_stale = True

    def on_prefix_cache_reset(self) -> None:
        """Record that vLLM's prefix cache is empty."""
        self._prefix_cache = _CacheAge()

    def reason_not_to_save(self, request: Request, num_hit_blocks: int) -> Bypass | None:
        """Return a reason if the request may have got results of earlier weights from vLLM's own caches."""
        has_stale_prefix = num_hit_blocks > 0 and self._prefix_cache.is_stale
        has_stale_media = request.mm_features and self._encoder_cache.is_stale
        if has_stale_prefix or has_stale_media:
            return Bypass("stale_prefix", "vLLM's own cache may hold results of earlier weights")
        return None

    def take_is_reset_for_sleep(self) -> bool:
        """Return whether vLLM resets the connector only to sleep. KV is then kept, if the weights prove unchanged."""
        is_for_sleep = self._is_reset_for_sleep
        self._is_reset_for_sleep = False
        return is_for_sleep

    # `patches.EngineListener` documents these.

    def on_sleep(self, *, will_reset_connector: bool) -> None:
        self._has_slept = True
        self._is_reset_for_sleep = will_reset_connector

    def on_worker_call(self, *, is_sleep: bool) -> None:
        self._must_verify = True
        if is_sleep:
            self._has_slept = True

    def on_in_process_request(self) -> None:
        # Between two batches, the program may have edited the model. It cannot reach the ranks in other processes.
        if self._is_between_batches():
            self._must_verify = True

    def on_encoder_cache_reset(self) -> None:
        self._encoder_cache = _CacheAge()


class WeightWatch:
    """In a worker: records each change of its weights, until the scheduler has made a new plan for it."""

    def __init__(
        self, config: VllmConfig, *, before_update: Callable[[], None], before_unmap: Callable[[], None]
    ) -> None:
        """The callbacks run before vLLM writes new weights, and before it gives up the bytes of its KV cache."""
        self.step_number = 0  # of the last step that began
        self.version = 0  # the number of changes so far
        self.worker: Any = None  # vLLM's, from the handshake on
        self.model: Any = None
        self._before_update = before_update
        self._before_unmap = before_unmap
        self._experts_move: bool = config.parallel_config.enable_eplb
        self._weights: LiveWeights | None = None
        self._samples = WeightSamples()
        self._snapshot: _WeightsSnapshot | None = None
        self._new_changes: deque[tuple[str, int]] = deque()  # a queue, as the thread that checks samples adds to it
        self._unplanned_changes: dict[str, int] = {}
        # Each of these is False if vLLM lacks a method that must be patched for it.
        self.sees_weights = patches.listen_to_handshake(self)
        self.sees_updates = True

    def on_handshake(self, worker: Any) -> None:
        """Start to watch the worker's models."""
        if self.worker is not None:
            return
        self.worker = worker
        self.sees_weights = False  # stays so if anything below raises
        models = loaded_models(worker)
        self.model = models[0]
        self._weights = LiveWeights(models, experts_move=self._experts_move)
        self._have_samples_changed()  # takes the first samples
        self._has_snapshot_changed(is_after_sleep=False)
        self.sees_updates = patches.call_before_weight_updates(worker, models, self._on_update)
        sees_unmaps = patches.call_before_kv_cache_unmaps(worker, self._before_unmap)
        self.sees_weights = sees_unmaps or not worker.model_config.enable_sleep_mode

    def check_samples(self, step_number: int) -> None:
        """Notice weights that were written to directly, by a sample of each tensor. It is cheap enough for any step."""
        if self._have_samples_changed():
            self._record_change(step_number)

    def verify_all(self, step_number: int, *, is_after_sleep: bool) -> None:
        """Notice any change, by reading all of the weights where they lie."""
        has_snapshot_changed = self._has_snapshot_changed(is_after_sleep=is_after_sleep)
        if self._have_samples_changed() or has_snapshot_changed:
            self._record_change(step_number)

    def unplanned_changes(self) -> dict[str, int]:
        """Return the id of each change that no plan accounts for, with the first step after it."""
        while self._new_changes:
            change_id, step_number = self._new_changes.popleft()
            self._unplanned_changes[change_id] = step_number
        return self._unplanned_changes

    def forget_changes(self, change_ids: Iterable[str]) -> None:
        """Forget the changes that a new plan accounts for."""
        for change_id in change_ids:
            self._unplanned_changes.pop(change_id, None)

    def _on_update(self) -> None:
        try:
            self._before_update()
        finally:
            self._record_change(self.step_number + 1)

    def _record_change(self, first_step_after: int) -> None:
        self._new_changes.append((uuid.uuid4().hex, first_step_after))
        self.version += 1  # second, so that whoever reads the version and then the changes misses none

    def _have_samples_changed(self) -> bool:
        if self._weights is None:
            return False
        try:
            return self._samples.have_changed(self._weights.readable_tensors())
        except Exception:  # the engine boundary
            log.exception("the weights could not be sampled, so they count as changed")
            return True

    def _has_snapshot_changed(self, *, is_after_sleep: bool) -> bool:
        if self._weights is None:  # the worker is not vLLM's, and has no weights to watch
            return is_after_sleep
        previous = self._snapshot
        self._snapshot = None
        try:
            snapshot = self._weights.take_snapshot()
            is_complete = self._weights.is_snapshot_complete(is_after_sleep=is_after_sleep)
        except Exception:  # the engine boundary
            log.exception("the weights could not be read, so they count as changed")
            return True
        self._snapshot = snapshot
        return snapshot != previous or not is_complete


class _WeightsSnapshot(NamedTuple):
    code: list[object]  # each module's class, forward function and hooks
    floats: list[str]  # attributes such as scales
    tensor_checksums: Sequence[object]


class LiveWeights:
    """The parts of loaded models that decide their KV, and can be changed while they serve."""

    def __init__(self, models: Sequence[torch.nn.Module], *, experts_move: bool) -> None:
        """With `experts_move`, as under expert load balancing, the experts are left out."""
        self._models = models
        self._experts_move = experts_move
        self._modules = self._find_modules()
        # Only what exists now is watched. What a model makes later, such as a cached copy of a weight, follows from it.
        self._buffer_names = [
            (module, name)
            for module in self._modules
            for name, buffer in module._buffers.items()
            if buffer is not None and not SCRATCH_BUFFER_NAME.search(name)
        ]
        self._float_names = [
            (module, name) for module in self._modules for name, value in vars(module).items() if type(value) is float
        ]

    def readable_tensors(self) -> list[torch.Tensor]:
        """Return the parameters and buffers whose bytes can be read."""
        buffers = [module._buffers.get(name) for module, name in self._buffer_names]
        tensors = self._parameters() + [buffer for buffer in buffers if buffer is not None]
        return [inner for tensor in tensors for inner in _unwrap(tensor) if is_readable(inner)]

    def take_snapshot(self) -> _WeightsSnapshot:
        """Return a value that differs after any change to what can be read."""
        self._modules = self._find_modules()
        return _WeightsSnapshot(
            code=[_code_of(module) for module in self._modules],
            floats=[repr(vars(module).get(name)) for module, name in self._float_names],
            tensor_checksums=tensor_checksums(self.readable_tensors()),
        )

    def is_snapshot_complete(self, *, is_after_sleep: bool) -> bool:
        """Return whether a snapshot covers all that could have been changed."""
        parameters = [inner for parameter in self._parameters() for inner in _unwrap(parameter)]
        if not parameters or self._experts_move:
            return False
        if not is_after_sleep:
            # Some kernels keep a weight in memory of their own, and leave an empty tensor. Only sleep can change that.
            parameters = [parameter for parameter in parameters if parameter.numel() and not parameter.is_meta]
        return all(map(is_readable, parameters))

    def _find_modules(self) -> list[torch.nn.Module]:
        named_modules = [item for model in self._models for item in model.named_modules()]
        return [module for name, module in named_modules if not (self._experts_move and "experts" in name)]

    def _parameters(self) -> list[torch.Tensor]:
        return [weight for module in self._modules for weight in module._parameters.values() if weight is not None]


def _unwrap(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """Yield a tensor, or the tensors that it wraps, such as a quantised weight's codes and scales."""
    flatten = getattr(type(tensor), "__tensor_flatten__", None)
    if flatten is None:
        yield tensor
        return
    for name in flatten(tensor)[0]:
        yield from _unwrap(getattr(tensor, name))


def _code_of(module: torch.nn.Module) -> object:
    hook_ids = list(module._forward_pre_hooks), list(module._forward_hooks)
    return type(module), type(module).forward, vars(module).get("forward"), hook_ids
