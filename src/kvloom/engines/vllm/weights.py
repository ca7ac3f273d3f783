"""What a worker is really running: the checkpoint that it loaded, and every later change to weights or adapters.

vLLM tells a connector none of this, so a few of its methods are wrapped here. Only a process that runs the
connector is affected, and the methods do what they did before.
"""

import functools
import logging
import uuid
import weakref
from collections.abc import Callable
from typing import Any

import torch
import xxhash

from kvloom.checkpoint import Unidentified, checkpoint_fingerprint, find_folder
from kvloom.engines.sharing import SHARED_MODEL_TYPES, specialise

log = logging.getLogger("kvloom")

_FROM_FILES = ("auto", "hf", "safetensors", "fastsafetensors", "runai_streamer", "pt", "mistral")
_UPDATES = ("reload_weights", "reset_weights", "update_weights", "finish_weight_update")
SAMPLES = 64  # elements of each tensor


def loaded_checkpoint(config: Any) -> str | None:
    """None if the files do not tell. KV is then kept for this run of the engine alone."""
    started = int(config.instance_id) if config.instance_id.isdecimal() else None  # when the config was made, in ns

    def of(model: Any) -> str:
        folder = find_folder(model.model, model.revision, config.load_config.download_dir)
        return checkpoint_fingerprint(folder, loaded_after_ns=started)

    try:
        if config.load_config.load_format not in _FROM_FILES or config.model_config.model_weights:
            raise Unidentified(f"load_format {config.load_config.load_format!r} does not read the model's own files")
        draft = getattr(config.speculative_config, "draft_model_config", None)
        has_draft = draft is not None and draft is not config.model_config
        return specialise(
            of(config.model_config), {"draft": [of(draft), config.speculative_config.method]} if has_draft else {}
        )
    except Unidentified as doubt:
        log.warning("%s, so KV is reused only within this run of the engine", doubt)
        return None


def differences(config: Any) -> dict[str, Any]:
    """The settings that make this engine's KV other than what the checkpoint gives anywhere."""
    model, cache = config.model_config, config.cache_config
    text = model.hf_text_config
    rope = str(getattr(text, "rope_parameters", ""))
    found = {
        "engine": text.model_type not in SHARED_MODEL_TYPES and ["vllm", model.architecture],
        "config": bool(model.hf_overrides or model.hf_config_path)
        and {**model.hf_config.to_dict(), "_name_or_path": ""},
        "formats": "mistral" in (model.config_format, config.load_config.load_format),
        "quantisation": model.quantization and [model.quantization, str(getattr(model, "quantization_config", ""))],
        "dtypes": cache.cache_dtype != "auto" and [cache.cache_dtype, str(model.dtype)],
        "state": model.is_hybrid and [cache.mamba_cache_dtype, cache.mamba_ssm_cache_dtype],
        "no_window": model.disable_sliding_window,
        "rope_length": ("dynamic" in rope or "longrope" in rope) and model.max_model_len,
        "runner": model.runner_type != "generate" and model.runner_type,
        "fast_prefill": getattr(cache, "kv_sharing_fast_prefill", False),
    }
    return {name: value for name, value in found.items() if value}


def adapter_fingerprint(lora: Any) -> str:
    if getattr(lora, "tensorizer_config_dict", None):
        raise Unidentified("the adapter is not read from its own files")
    folder = find_folder(lora.lora_path, marker="adapter_config.json")
    is_3d = getattr(lora, "is_3d_lora_weight", False)
    return specialise(checkpoint_fingerprint(folder, "adapter_config.json"), {"3d": True} if is_3d else {})


class Watch:
    """`changes` names each change to the weights that no plan has taken in yet."""

    def __init__(self) -> None:
        self.changes: set[str] = set()
        self.adapters: dict[int, str | None] = {}  # by id, the fingerprint that was last loaded
        self.adapter_loads: list[tuple[int, str | None]] = []
        self._model: torch.nn.Module | None = None
        self._sample = b""
        _watches.add(self)
        _wrap_vllm()

    def attach(self, model: Any) -> None:
        if self._model is None:
            self._model = model
            self._sample = self._take_sample()
            if hasattr(model, "load_weights"):  # what the worker extensions of RL frameworks call
                model.load_weights = _before(model.load_weights, _weights_changed)

    def changed(self) -> None:
        self.changes.add(uuid.uuid4().hex)

    def look(self) -> None:
        """Notice weights that were written to directly, by a sample of each tensor."""
        if (sample := self._take_sample()) != self._sample:
            self._sample = sample
            self.changed()

    def _take_sample(self) -> bytes:
        weights = [weight.detach() for weight in self._model.parameters()] if self._model else []
        samples = [w.view(-1)[:: w.numel() // SAMPLES | 1] for w in weights if w.numel() > 1 and w.is_contiguous()]
        flat = [sample.contiguous().view(torch.uint8).cpu() for sample in samples]
        return xxhash.xxh3_128_digest(torch.cat(flat).numpy().data) if flat else b""


_watches: weakref.WeakSet[Watch] = weakref.WeakSet()


@functools.cache
def _wrap_vllm() -> None:
    from vllm.lora.worker_manager import WorkerLoRAManager
    from vllm.v1.worker.gpu_worker import Worker  # the CPU's worker is one too

    for name in _UPDATES:
        setattr(Worker, name, _before(getattr(Worker, name), _weights_changed))
    Worker.get_kv_connector_handshake_metadata = _before(Worker.get_kv_connector_handshake_metadata, _attach)
    load_adapter = WorkerLoRAManager._load_adapter

    @functools.wraps(load_adapter)
    def load_and_note(manager: Any, lora: Any) -> Any:
        before = _adapter_or_none(lora)
        adapter = load_adapter(manager, lora)
        loaded = before if _adapter_or_none(lora) == before else None
        for watch in _watches:
            watch.adapters[lora.lora_int_id] = loaded
            watch.adapter_loads.append((lora.lora_int_id, loaded))
        return adapter

    WorkerLoRAManager._load_adapter = load_and_note


def _before(method: Callable[..., Any], notice: Callable[..., None]) -> Callable[..., Any]:
    @functools.wraps(method)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        notice(*args[:1])
        return method(*args, **kwargs)

    return wrapped


def _weights_changed(*_: object) -> None:
    for watch in _watches:
        watch.changed()


def _attach(worker: Any) -> None:
    for watch in _watches:
        watch.attach(worker.get_model())


def _adapter_or_none(lora: Any) -> str | None:
    try:
        return adapter_fingerprint(lora)
    except Unidentified:
        return None
