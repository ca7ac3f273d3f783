"""The fingerprint of what an engine has loaded: its checkpoints, and the settings that change its KV."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from kvloom.checkpoint import CheckpointIdentity, Unidentified, combine_identities
from kvloom.engines.identity import SHARED_MODEL_TYPES, derive_fingerprint
from kvloom.engines.vllm.identity.config_files import NO_PLUGIN
from kvloom.engines.vllm.identity.loaders import StartupLoads
from kvloom.engines.vllm.identity.own_code import own_code_digests
from kvloom.engines.vllm.startup.support import uses_legacy_layout_names


@dataclass(frozen=True, slots=True)
class RankWeights:
    """What one worker has loaded. In a pipeline, only the last stage has the draft models."""

    model: CheckpointIdentity
    drafts: tuple[CheckpointIdentity, ...] = ()
    is_shard: bool = False  # the identities name only this rank's part of the weights
    own_code: tuple[str, ...] = ()  # the digests of any code in its modules that is not vLLM's


def loaded_models(worker: Any) -> list[torch.nn.Module]:
    """Return a worker's model, and then its draft model if it has one."""
    return [model for model in (worker.get_model(), worker.get_draft_model()) if model is not None]


def identify_rank_weights(config: Any, startup_loads: StartupLoads | None, worker: Any) -> RankWeights:
    """Return what a worker has loaded, once the digests are ready, or raise `Unidentified`."""
    if startup_loads is None:
        raise Unidentified(NO_PLUGIN)
    loads = startup_loads.loads
    model_load = next((load for load in loads if load.model_config is config.model_config), None)
    draft_loads = [load for load in loads if load is not model_load]
    if model_load is None or (worker.get_draft_model() is not None and not draft_loads):
        raise Unidentified(f"kvloom cannot see what the load format {config.load_config.load_format!r} loads")
    is_shard = any(load.is_shard for load in loads)
    if is_shard and config.model_config.is_moe and config.parallel_config.data_parallel_size > 1:
        raise Unidentified("the experts of other data-parallel ranks are in files that this engine does not read")
    if startup_loads.has_worker_changed_weights(worker):
        raise Unidentified("the worker changed the weights after it had loaded them")
    own_code = {digest for model in loaded_models(worker) for digest in own_code_digests(model)}
    return RankWeights(
        model=model_load.identity(),
        drafts=tuple(load.identity() for load in draft_loads),
        is_shard=is_shard,
        own_code=tuple(sorted(own_code)),
    )


def identify_engine_weights(config: Any, weights_by_rank: Mapping[Any, RankWeights | str]) -> CheckpointIdentity:
    """Return the identity of all ranks' weights, or raise `Unidentified`. A string says why a rank has none."""
    ranks = []
    for _, weights in sorted(weights_by_rank.items()):
        if isinstance(weights, str):
            raise Unidentified(weights)
        ranks.append(weights)
    are_shards = any(rank.is_shard for rank in ranks)
    model = _merge_ranks([rank.model for rank in ranks], are_shards=are_shards)
    if own_code := sorted({digest for rank in ranks for digest in rank.own_code}):
        model = CheckpointIdentity(derive_fingerprint(model.fingerprint, {"code": own_code}))

    drafts_by_rank = [rank.drafts for rank in ranks if rank.drafts]
    drafts = [_merge_ranks(list(draft), are_shards=are_shards) for draft in zip(*drafts_by_rank, strict=True)]
    draft_config = getattr(config.speculative_config, "draft_model_config", None)
    if draft_config is not None and draft_config.model != config.model_config.model and not drafts:
        raise Unidentified("kvloom did not see the draft model's weights load")
    has_draft_config = draft_config is not None and draft_config is not config.model_config
    if not has_draft_config and all(draft.fingerprint == model.fingerprint for draft in drafts):
        return model
    method = getattr(config.speculative_config, "method", None)

    def with_drafts(model_fingerprint: str, *draft_fingerprints: str) -> str:
        return derive_fingerprint(model_fingerprint, {"draft": [*draft_fingerprints, method]})

    return combine_identities(with_drafts, model, *(drafts or [model]))


def kv_differences(config: Any) -> dict[str, Any]:
    """Return the settings that make this engine's KV differ from the checkpoint's elsewhere. They are hashed."""
    from vllm.platforms import current_platform

    model = config.model_config
    cache = config.cache_config
    differences: dict[str, Any] = {}
    if model.hf_text_config.model_type not in SHARED_MODEL_TYPES:
        differences["engine"] = ["vllm", model.architecture]
    if model.hf_overrides or model.hf_config_path:
        differences["config"] = {**model.hf_config.to_dict(), "_name_or_path": ""}
    if class_overrides := getattr(model, "model_class_overrides", None):
        differences["classes"] = class_overrides
    if "mistral" in (model.config_format, config.load_config.load_format):
        differences["formats"] = True
    if model.quantization:
        differences["quantisation"] = [model.quantization, str(getattr(model, "quantization_config", ""))]
    if cache.cache_dtype != "auto":
        differences["dtypes"] = [cache.cache_dtype, str(model.dtype)]
    if cache.cache_dtype.startswith("fp8") and current_platform.is_fp8_fnuz():  # as on an MI300
        differences["fp8"] = "fnuz"
    if model.is_hybrid:
        differences["state"] = [cache.mamba_cache_dtype, cache.mamba_ssm_cache_dtype]
    if model.disable_sliding_window:
        differences["no_window"] = model.disable_sliding_window
    rope = str(getattr(model.hf_text_config, "rope_parameters", ""))
    if "dynamic" in rope or "longrope" in rope:
        differences["rope_length"] = model.max_model_len
    if model.runner_type != "generate":
        differences["runner"] = model.runner_type
    if fast_prefill := getattr(cache, "kv_sharing_fast_prefill", False):
        differences["fast_prefill"] = fast_prefill
    return differences


def total_kv_heads(config: Any) -> int:
    """Return a layer's KV heads over all ranks, or 0 if ranks may have copies and layers may differ in their count."""
    total: int = config.model_config.get_total_num_kv_heads()
    if config.parallel_config.tensor_parallel_size <= total:
        return total
    model_configs = [config.model_config]
    if draft_config := getattr(config.speculative_config, "draft_model_config", None):
        if draft_config.get_total_num_kv_heads() != total or uses_legacy_layout_names():
            return 0
        model_configs.append(draft_config)
    for model_config in model_configs:
        for name, value in model_config.hf_text_config.to_dict().items():
            if value and re.search("(key_value|kv)_head", name) and str(value) != str(total):
                return 0
    return total


def _merge_ranks(identities: list[CheckpointIdentity], *, are_shards: bool) -> CheckpointIdentity:
    """Return the identity of one model from what each rank says of it."""
    fingerprints = [identity.fingerprint for identity in identities]
    if are_shards:
        return CheckpointIdentity(derive_fingerprint(fingerprints[0], {"ranks": fingerprints}))
    if len(set(fingerprints)) > 1:
        raise Unidentified("the ranks have loaded different checkpoints")
    if len(set(identities)) > 1:  # they disagree on the legacy fingerprint
        return CheckpointIdentity(fingerprints[0])
    return identities[0]
