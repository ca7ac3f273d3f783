"""The fingerprints of what an engine has loaded: its checkpoints, and the settings that change its KV."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from kvloom.checkpoint import Identity, Unidentified, combine
from kvloom.engines.identity import SHARED_MODEL_TYPES, specialise
from kvloom.engines.vllm.config_files import NO_PLUGIN
from kvloom.engines.vllm.loads import Loads
from kvloom.engines.vllm.model_state import loaded_models, parameter_checksums
from kvloom.engines.vllm.own_code import own_code_digests
from kvloom.engines.vllm.support import has_older_key_names


@dataclass(frozen=True, slots=True)
class RankWeights:
    """What one worker has loaded. Of a pipeline, only the last stage has the drafts."""

    model: Identity
    drafts: tuple[Identity, ...] = ()
    is_share: bool = False  # they name only this rank's part of the weights
    own_code: tuple[str, ...] = ()  # the digests of any code in its modules that is not vLLM's


def loaded_checkpoint(config: Any, loads: Loads | None, worker: Any) -> RankWeights:
    """Return what a worker has loaded, once the digests are ready. Raises `Unidentified`."""
    if loads is None:
        raise Unidentified(NO_PLUGIN)
    own = [load for load in loads.done if load.model_config is config.model_config]
    drafts = [load for load in loads.done if load not in own[:1]]
    if not own or (worker.get_draft_model() is not None and not drafts):
        raise Unidentified(f"kvloom cannot see what the load format {config.load_config.load_format!r} loads")
    is_share = any(load.is_share for load in loads.done)
    if is_share and config.model_config.is_moe and config.parallel_config.data_parallel_size > 1:
        raise Unidentified("the experts of other data-parallel ranks are in files that this engine does not read")
    if loads.checksums_when_loaded:
        now = parameter_checksums(worker.get_model())
        if any(now.get(name, checksum) != checksum for name, checksum in loads.checksums_when_loaded.items()):
            raise Unidentified("the worker changed the weights after it had loaded them")
    own_code = tuple(sorted({digest for model in loaded_models(worker) for digest in own_code_digests(model)}))
    return RankWeights(own[0].identity(), tuple(load.identity() for load in drafts), is_share, own_code)


def engine_identity(config: Any, ranks: Mapping[Any, RankWeights | str]) -> Identity:
    """Return the identity of all ranks' weights. A string says why a rank has none. Raises `Unidentified`."""
    loaded = []
    for _, weights in sorted(ranks.items()):
        if isinstance(weights, str):
            raise Unidentified(weights)
        loaded.append(weights)
    is_share = any(weights.is_share for weights in loaded)
    model = _agreed([weights.model for weights in loaded], is_share)
    if own_code := sorted({digest for weights in loaded for digest in weights.own_code}):
        model = Identity(specialise(model.fingerprint, {"code": own_code}))
    drafted = [weights.drafts for weights in loaded if weights.drafts]
    drafts = [_agreed(list(same), is_share) for same in zip(*drafted, strict=True)]
    draft_config = getattr(config.speculative_config, "draft_model_config", None)
    has_draft_config = draft_config is not None and draft_config is not config.model_config
    if draft_config is not None and draft_config.model != config.model_config.model and not drafts:
        raise Unidentified("kvloom did not see the draft model's weights load")
    if not has_draft_config and all(draft.fingerprint == model.fingerprint for draft in drafts):
        return model
    method = getattr(config.speculative_config, "method", None)
    return combine(lambda own, *others: specialise(own, {"draft": [*others, method]}), model, *(drafts or [model]))


def _agreed(identities: list[Identity], is_share: bool) -> Identity:
    """Return the identity of one model from what each rank says of it."""
    fingerprints = [identity.fingerprint for identity in identities]
    if is_share:
        return Identity(specialise(fingerprints[0], {"ranks": fingerprints}))
    if len(set(fingerprints)) > 1:
        raise Unidentified("the ranks have loaded different checkpoints")
    return identities[0] if len(set(identities)) == 1 else Identity(fingerprints[0])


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
        "classes": getattr(model, "model_class_overrides", None),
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
