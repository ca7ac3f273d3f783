"""What SGLang's page hashes leave out. They cover tokens, media, salt and an adapter's id, and nothing of the model."""

import functools
import logging
import os
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import psutil

from kvloom.checkpoint import Unidentified, checkpoint_fingerprint, file_digests, find_folder
from kvloom.engines.sharing import specialise

log = logging.getLogger("kvloom")

_FROM_FILES = ("auto", "safetensors", "pt", "mistral", "fastsafetensors", "runai_streamer")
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


def engine_id() -> str:
    """The same in each rank of a node, and new at each launch."""
    return os.environ["SGLANG_RUN_ID"]


def model_fingerprint() -> str:
    from sglang.srt.runtime_context import get_context, get_model

    settings = get_context().resolved_server_args_dict()
    try:
        model = {name: value for name, value in get_model()._fields.items() if not name.startswith(_NOT_ABOUT_KV)}
        return _from_files(settings, model | {name: settings.get(name) for name in _ALSO})
    except (Unidentified, OSError) as doubt:
        log.warning("%s, so KV is reused only within this run of the engine", doubt)
        return specialise(engine_id(), {"engine": "sglang"})


def _from_files(settings: dict[str, Any], differences: dict[str, Any]) -> str:
    elsewhere = any(map(settings.get, _OTHER_SOURCES)) or settings.get("weight_cache_mode") == "client"
    if settings["load_format"] not in _FROM_FILES or elsewhere:
        raise Unidentified("the model is not just its own files")
    started = int(psutil.Process().create_time() * 1e9)

    def of(path: str, revision: str | None = None, marker: str = "config.json") -> str:
        return checkpoint_fingerprint(find_folder(path, revision, settings["download_dir"], marker), marker, started)

    folder = find_folder(settings["model_path"], settings["revision"], settings["download_dir"])
    others = [*folder.glob("*processor_config.json"), *map(Path, filter(None, [settings["quantization_param_path"]]))]
    draft = settings["speculative_draft_model_path"]
    # An adapter that is given at the start has an id made of its name and path. One that is loaded later has a new one.
    paths = sorted(ref["lora_path"] if isinstance(ref, dict) else ref.lora_path for ref in settings["lora_paths"] or ())
    differences |= {
        "engine": ["sglang", version("sglang")],
        "files": sorted(file_digests(others).items()),
        "draft": draft and of(draft, settings["speculative_draft_model_revision"]),
        "adapters": [of(path, marker="adapter_config.json") for path in paths],
    }
    return specialise(of(settings["model_path"], settings["revision"]), differences)


class Updates:
    """SGLang tells a backend of no weight update, so the methods that one begins with are wrapped."""

    seen = False

    @classmethod
    @functools.cache
    def watch(cls) -> None:
        from sglang.srt.managers.scheduler_components.weight_updater import SchedulerWeightUpdaterManager as Manager

        # Released weights come back blank, to be filled by whatever means.
        for name in ("_observe_weight_load", "begin_weight_update", "release_memory_occupation"):
            setattr(Manager, name, cls._noting(getattr(Manager, name)))

    @classmethod
    def _noting(cls, method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def note_and_call(manager: Any, order: Any) -> Any:
            cls.seen |= "weights" in (getattr(order, "tags", None) or ["weights"])
            return method(manager, order)

        return note_and_call
