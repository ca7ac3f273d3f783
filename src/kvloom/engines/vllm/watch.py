"""Every change to a worker's weights or adapters after it has started. vLLM tells a connector of none."""

import logging
import uuid
from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar

from kvloom.checkpoint import Unidentified
from kvloom.engines.vllm import patches
from kvloom.engines.vllm.adapters import AdapterLoad
from kvloom.engines.vllm.model_state import ModelState, loaded_models
from kvloom.engines.vllm.weight_samples import WeightSamples

log = logging.getLogger("kvloom")

T = TypeVar("T")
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
        self.worker: Any = None
        self.model: Any = None
        self._drain = drain
        self._unmap = unmap
        self._experts_move = experts_move
        self._state: ModelState | None = None
        self._samples = WeightSamples()
        self._whole: object = None
        # Each of these is False if vLLM lacks a method that it needs.
        self.sees_weights, self.sees_adapters = patches.listen_to_worker(self)
        self.sees_updates = True

    def attach(self, worker: Any) -> None:
        if self.worker is not None:
            return
        self.worker = worker
        self.sees_weights = False  # should this fail
        models = loaded_models(worker)
        self.model = models[0]
        self._state = ModelState(models, self._experts_move)
        self._samples_changed()
        self._whole_changed(after_sleep=False)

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
        load = _unless_unidentified(lambda: AdapterLoad(lora, lora_config))

        def loaded() -> None:
            adapter = _unless_unidentified(load.fingerprint) if load else None
            self.adapters[lora.lora_int_id] = adapter
            self.adapter_loads.append((lora.lora_int_id, adapter))

        return loaded

    def look(self, step: int) -> None:
        """Notice weights that were written to directly, by a sample of each tensor. It is cheap enough for any step."""
        if self._samples_changed():
            self._changed(step)

    def verify(self, step: int, after_sleep: bool) -> None:
        """Notice any change, by reading all of the weights where they lie."""
        whole_changed = self._whole_changed(after_sleep)
        if self._samples_changed() or whole_changed:
            self._changed(step)

    def _updating(self) -> None:
        try:
            self._drain()
        finally:
            self._changed(self.step + 1)

    def _changed(self, step: int) -> None:
        self.changes.append((uuid.uuid4().hex, step))
        self.version += 1  # second, so that whoever reads this and then the changes misses none

    def _samples_changed(self) -> bool:
        try:
            return self._state is not None and self._samples.changed(self._state.tensors())
        except Exception:  # the engine boundary
            log.exception("the weights could not be sampled, so they count as changed")
            return True

    def _whole_changed(self, after_sleep: bool) -> bool:
        """What cannot be read counts as changed."""
        if self._state is None:  # the model is not vLLM's, and has no weights to watch
            return after_sleep
        before, self._whole = self._whole, None
        try:
            self._whole, is_whole = self._state.read(after_sleep)
        except Exception:  # the engine boundary
            log.exception("the weights could not be read, so they count as changed")
            return True
        return self._whole != before or not is_whole


def _unless_unidentified(identify: Callable[[], T]) -> T | None:
    try:
        return identify()
    except Unidentified:
        return None
    except Exception:  # the engine boundary
        log.exception("an adapter could not be identified, so its requests are not cached")
        return None
