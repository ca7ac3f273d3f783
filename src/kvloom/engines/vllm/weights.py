"""The fingerprints of what an engine has loaded: its checkpoint, the settings that change its KV, and adapters."""

import logging
import re
from typing import Any

from kvloom.checkpoint import Unidentified, checkpoint_fingerprint, find_folder
from kvloom.engines.sharing import SHARED_MODEL_TYPES, specialise
from kvloom.engines.vllm.support import has_older_key_names

log = logging.getLogger("kvloom")

_FROM_FILES = ("auto", "hf", "safetensors", "fastsafetensors", "runai_streamer", "pt", "mistral")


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
    from vllm.platforms import current_platform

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
        "fp8": cache.cache_dtype.startswith("fp8") and current_platform.is_fp8_fnuz() and "fnuz",  # as on an MI300
        "state": model.is_hybrid and [cache.mamba_cache_dtype, cache.mamba_ssm_cache_dtype],
        "no_window": model.disable_sliding_window,
        "rope_length": ("dynamic" in rope or "longrope" in rope) and model.max_model_len,
        "runner": model.runner_type != "generate" and model.runner_type,
        "fast_prefill": getattr(cache, "kv_sharing_fast_prefill", False),
    }
    return {name: value for name, value in found.items() if value}


def total_heads(config: Any) -> int:
    """The KV heads of a layer, over all ranks. 0 if ranks may hold copies and layers may differ in it."""
    total = config.model_config.get_total_num_kv_heads()
    draft = getattr(config.speculative_config, "draft_model_config", None)
    counts = {
        str(value)
        for model in filter(None, (config.model_config, draft))
        for name, value in model.hf_text_config.to_dict().items()
        if value and re.search("(key_value|kv)_head", name)
    }
    uneven = counts - {str(total)} or (draft and (draft.get_total_num_kv_heads() != total or has_older_key_names()))
    return 0 if uneven and config.parallel_config.tensor_parallel_size > total else int(total)


def adapter_fingerprint(lora: Any, lora_config: Any) -> str:
    if getattr(lora, "tensorizer_config_dict", None) or hasattr(lora, "_lora_tensors"):
        raise Unidentified("the adapter is not read from its own files")
    folder = find_folder(lora.lora_path, marker="adapter_config.json")
    applied = {name: getattr(lora_config, name, None) for name in ("lora_dtype", "enable_embedding_modules")}
    applied |= {
        "modules": sorted(lora_config.target_modules or ()) if lora_config else [],
        "3d": getattr(lora, "is_3d_lora_weight", False),
    }
    return specialise(checkpoint_fingerprint(folder, "adapter_config.json"), applied)
