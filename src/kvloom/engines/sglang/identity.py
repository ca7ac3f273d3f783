"""The model's fingerprint, which covers what SGLang's page hashes leave out.

Those cover the tokens, media, salt and a LoRA adapter's id, and nothing of the model. If the model cannot be
identified, its fingerprint is random, and KV is reused only within this run of the engine.

The names and values that are hashed here are part of the stored format: a change to them loses all stored KV.
"""

import functools
import logging
import os
import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from kvloom.checkpoint import CheckpointIdentity, Unidentified, combine_identities, file_digests, files_fingerprint
from kvloom.core.file_digests import hub_blob_name
from kvloom.engines.bypass import no_identity
from kvloom.engines.identity import combine_rank_fingerprints, derive_fingerprint, remote_code_digests
from kvloom.engines.sglang.model_config import ConfigInUse, find_config
from kvloom.engines.sglang.model_load import ModelLoad, current_model_load

log = logging.getLogger("kvloom")

_FINGERPRINT_BYTES = 32

# The load formats in which `ModelLoad` sees all that is read.
_FORMATS_THAT_LIST_FILES = (
    "auto",
    "safetensors",
    "pt",
    "mistral",
    "fastsafetensors",
    "instanttensor",
    "layered",
    "runai_streamer",
)
_FORMATS_THAT_ONLY_OPEN_FILES = ("sharded_state", "presharded", "gguf", "bitsandbytes")

# With any of these server arguments, the model is more than its files.
_ARGS_WITH_OTHER_SOURCES = (
    "custom_weight_loader",
    "decrypted_config_file",
    "modelopt_checkpoint_restore_path",
    "forward_hooks",
    "kt_weight_path",
)

# Every argument in SGLang's group "model" is hashed but those that start so. One that is new to us thus makes a miss.
_MODEL_ARG_PREFIXES_TO_IGNORE = (
    "model_path",
    "revision",
    "download_dir",
    "trust_remote_code",
    "quantization_param_path",
    "weight_loader_",
    "weight_cache_",
    "engine_info_",
    "remote_instance_",
)
_OTHER_ARGS_THAT_CHANGE_KV = (
    "attention_backend",
    "prefill_attention_backend",
    "mamba_ssm_dtype",
    "mm_process_config",
    "speculative_algorithm",
    "speculative_draft_model_quantization",
    "lora_target_modules",
    "speculative_draft_kv_cache_dtype",
    "speculative_enable_w4a4_mxfp4_megamoe",
    "enable_w4a4_mxfp4_megamoe",
    "enable_decoder_swa_bounded_replay",
    "enable_encoder_swa_bounded_replay",
    "prefill_kv_cache_dequant_dtype",
    "enable_deepseek_v4_fp4_indexer",
    "enable_fp4_indexer",
    "enable_dsa_fp4_indexer",
    "enable_quant_communications",
    "dllm_algorithm",
    "enable_precise_embedding_interpolation",
)


@dataclass(frozen=True)
class EngineIdentity:
    """The identity of the model, as one rank or the whole engine runs it."""

    identity: CheckpointIdentity
    error: str = ""  # why the model could not be identified, in which case `identity` lasts only for this run


def engine_id() -> str:
    """Return an id that is the same in each rank of a node, and new at each launch."""
    return os.environ["SGLANG_RUN_ID"]


@functools.cache
def engine_identity() -> EngineIdentity:
    """Identify the model that was loaded. Every rank must call it, as each one's KV depends on all their weights."""
    this_rank = _identify_this_rank()
    ranks = _gather_from_ranks(this_rank)
    identity = combine_identities(combine_rank_fingerprints, *(rank.identity for rank in ranks))
    if error := this_rank.error or max(rank.error for rank in ranks):
        log.warning("%s", no_identity(error))
        return EngineIdentity(CheckpointIdentity(identity.fingerprint), error)
    return EngineIdentity(identity)


def _identify_this_rank() -> EngineIdentity:
    try:
        return EngineIdentity(_identify_load(current_model_load()))
    except Exception as error:  # noqa: BLE001 (the engine boundary)
        error_text = str(error) if isinstance(error, Unidentified) else repr(error)
        return EngineIdentity(CheckpointIdentity(secrets.token_hex(_FINGERPRINT_BYTES)), error_text)


def _identify_load(load: ModelLoad) -> CheckpointIdentity:
    """Return the identity of all that this rank has loaded, and of its settings. Raise `Unidentified`."""
    load.finish()
    _check_reads_only_files(load.server_args)
    code = remote_code_digests()
    identities_by_name: dict[str, list[CheckpointIdentity]] = {}
    for weights in load.named_weights:
        identity = weights.checkpoint.identify(code if weights.config else None)
        identities_by_name.setdefault(weights.name, []).append(identity)
    all_identities = [identity for identities in identities_by_name.values() for identity in identities]
    all_identities += [checkpoint.identify() for checkpoint in load.opened_files.values()]

    model, config = _identify_main_model(load, identities_by_name, code)
    drafts = identities_by_name.get(load.server_args["speculative_draft_model_path"], [])[-1:]  # one at most
    adapter_paths = load.adapter_paths
    adapter_ids = sorted(adapter_paths, key=lambda adapter_id: adapter_paths[adapter_id])
    adapters = [identities_by_name[adapter_paths[adapter_id]][0] for adapter_id in adapter_ids]
    with_roles = [model, *drafts, *adapters]

    settings = _settings_that_change_kv(load, config)
    # A page's hash has its adapter's id, which is made of a name and a path. An adapter that is loaded later has a
    # random one. With several, another launch may have the same adapters under each other's ids.
    if len(adapter_ids) > 1:
        settings["adapter ids"] = adapter_ids
    if without_roles := _fingerprints(all_identities) - _fingerprints(with_roles):
        settings["more weights"] = sorted(without_roles)

    def derive(model_fingerprint: str, *other_fingerprints: str) -> str:
        draft_fingerprint = other_fingerprints[0] if drafts else None
        adapter_fingerprints = other_fingerprints[len(drafts) :]
        return derive_fingerprint(
            model_fingerprint, settings | {"draft": draft_fingerprint, "adapters": adapter_fingerprints}
        )

    return combine_identities(derive, *with_roles)


def _check_reads_only_files(server_args: Mapping[str, Any]) -> None:
    """Raise `Unidentified` if the engine may have weights that `ModelLoad` did not see."""
    has_other_source = any(server_args.get(name) for name in _ARGS_WITH_OTHER_SOURCES)
    is_weight_cache_client = server_args.get("weight_cache_mode") == "client"
    load_formats = {server_args["load_format"], server_args["speculative_draft_load_format"] or "auto"}
    are_formats_known = load_formats.issubset(_FORMATS_THAT_LIST_FILES + _FORMATS_THAT_ONLY_OPEN_FILES)
    if has_other_source or is_weight_cache_client or not are_formats_known:
        raise Unidentified("the model is not just its own files")


def _identify_main_model(
    load: ModelLoad, identities_by_name: Mapping[str, list[CheckpointIdentity]], code: dict[str, bytes]
) -> tuple[CheckpointIdentity, ConfigInUse]:
    """Return the identity and the configuration of the model that `--model-path` names."""
    server_args = load.server_args
    name = server_args["model_path"]
    if name in identities_by_name:
        config = next(weights.config for weights in load.named_weights if weights.name == name and weights.config)
        return identities_by_name[name][0], config
    if server_args["load_format"] in _FORMATS_THAT_ONLY_OPEN_FILES and load.opened_files:
        # The weights are among the opened files, which the caller hashes as "more weights".
        config = find_config(server_args, name, server_args["revision"])
        return CheckpointIdentity(
            files_fingerprint(file_digests(config.other_files.values()) | code, config.values)
        ), config
    raise Unidentified(f"none of SGLang's loaders was seen to read {name}")


def _settings_that_change_kv(load: ModelLoad, config: ConfigInUse) -> dict[str, Any]:
    from sglang.srt.runtime_context import get_model

    model_args = get_model()._fields
    settings = {name: value for name, value in model_args.items() if not name.startswith(_MODEL_ARG_PREFIXES_TO_IGNORE)}
    settings |= {name: load.server_args.get(name) for name in _OTHER_ARGS_THAT_CHANGE_KV}
    settings["engine"] = ["sglang", version("sglang")]
    settings["files"] = sorted(_digest_settings_files(load, config).items())
    return settings


def _digest_settings_files(load: ModelLoad, config: ConfigInUse) -> dict[str, bytes]:
    """Return the digests of the media processors' settings, and of any scales for quantised KV."""
    files = list(config.folder.glob("*processor_config.json")) if config.folder else []
    if scales_file := load.server_args["quantization_param_path"]:
        files.append(Path(scales_file))
    digests = file_digests(files)
    for file in files:
        if file.stat().st_mtime_ns > load.started_ns and not hub_blob_name(file):
            raise Unidentified(f"{file} changed while the model was loading")
    return digests


def _fingerprints(identities: list[CheckpointIdentity]) -> set[str]:
    return {identity.fingerprint for identity in identities}


def _gather_from_ranks(this_rank: EngineIdentity) -> list[EngineIdentity]:
    """Return each rank's identity, in the order of the ranks."""
    from sglang.srt.runtime_context import get_parallel

    world = get_parallel().world_group
    if world.world_size == 1:
        return [this_rank]
    if current_model_load().server_args.get("ep_join_mode"):  # a rank that joins late starts alone
        return [this_rank]
    row = _pack_identity(this_rank)
    rows = [torch.empty_like(row) for _ in range(world.world_size)]
    torch.distributed.all_gather(rows, row, group=world.cpu_group)
    return [_unpack_identity(row, rank) for rank, row in enumerate(rows)]


def _pack_identity(rank_identity: EngineIdentity) -> torch.Tensor:
    """Return a byte that says whether the rank has an error, and then its first and its last fingerprint."""
    fingerprints = rank_identity.identity.names
    has_error = bool(rank_identity.error)
    return torch.tensor([has_error, *bytes.fromhex(fingerprints[0] + fingerprints[-1])], dtype=torch.uint8)


def _unpack_identity(row: torch.Tensor, rank: int) -> EngineIdentity:
    has_error, *fingerprint_bytes = row.tolist()
    first = bytes(fingerprint_bytes[:_FINGERPRINT_BYTES]).hex()
    last = bytes(fingerprint_bytes[_FINGERPRINT_BYTES:]).hex()
    error = f"rank {rank} cannot identify its weights" if has_error else ""
    return EngineIdentity(CheckpointIdentity(first, last), error)
