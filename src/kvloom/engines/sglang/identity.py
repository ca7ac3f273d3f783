"""What SGLang's page hashes leave out. They cover tokens, media, salt and an adapter's id, and nothing of the model."""

import functools
import logging
import os
import secrets
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import torch

from kvloom.checkpoint import Identity, Unidentified, combine, file_digests, files_fingerprint
from kvloom.core.file_digests import hub_blob
from kvloom.engines.identity import imported_code, of_ranks, specialise
from kvloom.engines.sglang.configs import Config, find_config
from kvloom.engines.sglang.loads import Load, current_load

log = logging.getLogger("kvloom")

# The load formats in which `Load` sees all that is read. The loaders of the second kind list no files, but open them.
_LISTED = ("auto", "safetensors", "pt", "mistral", "fastsafetensors", "instanttensor", "layered", "runai_streamer")
_OPENED = ("sharded_state", "presharded", "gguf", "bitsandbytes")
_OTHER_SOURCES = (
    *("custom_weight_loader", "decrypted_config_file", "modelopt_checkpoint_restore_path"),
    *("forward_hooks", "kt_weight_path"),
)
# Every model setting counts but these, so that one which is new to us makes a miss.
_NOT_ABOUT_KV = (
    *("model_path", "revision", "download_dir", "trust_remote_code", "quantization_param_path"),
    *("weight_loader_", "weight_cache_", "engine_info_", "remote_instance_"),
)
_ALSO = (
    *("attention_backend", "prefill_attention_backend", "mamba_ssm_dtype", "mm_process_config"),
    *("speculative_algorithm", "speculative_draft_model_quantization", "lora_target_modules"),
    *("speculative_draft_kv_cache_dtype", "speculative_enable_w4a4_mxfp4_megamoe", "enable_w4a4_mxfp4_megamoe"),
    *("enable_decoder_swa_bounded_replay", "enable_encoder_swa_bounded_replay", "prefill_kv_cache_dequant_dtype"),
    *("enable_deepseek_v4_fp4_indexer", "enable_fp4_indexer", "enable_dsa_fp4_indexer", "enable_quant_communications"),
    *("dllm_algorithm", "enable_precise_embedding_interpolation"),
)


@dataclass(frozen=True)
class EngineIdentity:
    identity: Identity
    doubt: str = ""  # why the identity lasts only for this run, if it does


def engine_id() -> str:
    """The same in each rank of a node, and new at each launch."""
    return os.environ["SGLANG_RUN_ID"]


@functools.cache
def engine_identity() -> EngineIdentity:
    """Identify the model that was loaded. Every rank must call it, as each one's KV depends on all their weights."""
    try:
        own = EngineIdentity(_identify(current_load()))
    except Exception as error:  # noqa: BLE001 (the engine boundary)
        doubt = str(error) if isinstance(error, Unidentified) else repr(error)
        own = EngineIdentity(Identity(secrets.token_hex(32)), doubt)
    ranks = _gather(own)
    identity = combine(of_ranks, *(rank.identity for rank in ranks))
    if doubt := own.doubt or max(rank.doubt for rank in ranks):
        log.warning("%s, so KV is reused only within this run of the engine", doubt)
        return EngineIdentity(Identity(identity.fingerprint), doubt)
    return EngineIdentity(identity)


def _identify(load: Load) -> Identity:
    from sglang.srt.runtime_context import get_model

    load.end()
    settings = load.settings
    elsewhere = any(map(settings.get, _OTHER_SOURCES)) or settings.get("weight_cache_mode") == "client"
    formats = {settings["load_format"], settings["speculative_draft_load_format"] or "auto"}
    if elsewhere or not formats.issubset(_LISTED + _OPENED):
        raise Unidentified("the model is not just its own files")
    code = imported_code()
    loaded: dict[str, list[Identity]] = {}
    for source in load.sources:
        loaded.setdefault(source.name, []).append(source.weights.identify(code if source.config else None))
    opened = [checkpoint.identify() for checkpoint in load.opened.values()]

    name = settings["model_path"]
    if name in loaded:
        config = next(source.config for source in load.sources if source.name == name and source.config)
        model = loaded[name][0]
    elif settings["load_format"] in _OPENED and opened:
        config = find_config(settings, name, settings["revision"])
        model = Identity(files_fingerprint(file_digests(config.files.values()) | code, config.values))
    else:
        raise Unidentified(f"none of SGLang's loaders was seen to read {name}")
    drafts = loaded.get(settings["speculative_draft_model_path"], [])[-1:]
    ids = sorted(load.adapters, key=load.adapters.__getitem__)
    adapters = [loaded[load.adapters[one]][0] for one in ids]

    differences = {field: value for field, value in get_model()._fields.items() if not field.startswith(_NOT_ABOUT_KV)}
    differences |= {field: settings.get(field) for field in _ALSO}
    differences["engine"] = ["sglang", version("sglang")]
    differences["files"] = sorted(_other_files(load, config).items())
    # A page's hash has its adapter's id, which is made of a name and a path. An adapter that is loaded later has a
    # random one. With several, another launch may have the same adapters under each other's ids.
    if len(ids) > 1:
        differences["adapter ids"] = ids
    every = {one.fingerprint for one in opened} | {one.fingerprint for some in loaded.values() for one in some}
    if more := every - {one.fingerprint for one in (model, *drafts, *adapters)}:
        differences["more weights"] = sorted(more)

    def derive(checkpoint: str, *others: str) -> str:
        roles = {"draft": others[0] if drafts else None, "adapters": others[len(drafts) :]}
        return specialise(checkpoint, differences | roles)

    return combine(derive, model, *drafts, *adapters)


def _other_files(load: Load, config: Config) -> dict[str, bytes]:
    """The digests of the media processors' settings, and of any scales for KV."""
    files = [*config.folder.glob("*processor_config.json")] if config.folder else []
    if scales := load.settings["quantization_param_path"]:
        files.append(Path(scales))
    digests = file_digests(files)
    for file in files:
        if file.stat().st_mtime_ns > load.started_ns and not hub_blob(file):
            raise Unidentified(f"{file} changed while the model was loading")
    return digests


def _gather(own: EngineIdentity) -> list[EngineIdentity]:
    """Return each rank's identity, in order."""
    from sglang.srt.runtime_context import get_parallel

    world = get_parallel().world_group
    if world.world_size == 1 or current_load().settings.get("ep_join_mode"):  # a rank that joins late starts alone
        return [own]
    names = own.identity.names
    row = torch.tensor([bool(own.doubt), *bytes.fromhex(names[0] + names[-1])], dtype=torch.uint8)
    rows = [torch.empty_like(row) for _ in range(world.world_size)]
    torch.distributed.all_gather(rows, row, group=world.cpu_group)
    ranks = []
    for rank, data in enumerate(bytes(one.tolist()) for one in rows):
        doubt = f"rank {rank} cannot identify its weights" if data[0] else ""
        ranks.append(EngineIdentity(Identity(data[1:33].hex(), data[33:].hex()), doubt))
    return ranks
