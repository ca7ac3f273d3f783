"""The model's fingerprint: the files that the engine has loaded, its version, and the settings that change KV.

TensorRT-LLM imports a connector only after it has loaded the weights. So only the files' times can show that they are
still what was loaded. If they do not, the fingerprint is random, and KV is reused only within this run.
"""

import json
import secrets
import sys
import traceback
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from kvloom.checkpoint import Checkpoint, CheckpointIdentity, Unidentified, file_digests, find_folder
from kvloom.engines.identity import derive_fingerprint, remote_code_digests

# Of the engine's arguments. Their names and values are hashed, so a change here loses all stored KV.
_ARGS_THAT_CHANGE_KV = (
    "dtype",
    "attn_backend",
    "model_kwargs",
    "quant_config",
    "lora_config",
    "tensor_parallel_size",
    "video_pruning_rate",
    "multimodal_config",
)


class ModelFolder(NamedTuple):
    """Where the model's files are, and what its config.json says."""

    path: Path
    config: dict[str, Any]
    text_config: dict[str, Any]  # the language model's part of it, with the engine's overrides


class RankIdentity(NamedTuple):
    """The model's identity, as far as one rank knows it."""

    identity: CheckpointIdentity
    error: str = ""  # why the weights could not be identified, in which case `identity` is random


def find_model(llm_args: Any) -> ModelFolder:
    """Return the folder that the engine loaded, or else the one that the model's name leads to now."""
    try:
        path = _loaded_folder(llm_args) or find_folder(str(llm_args.model), llm_args.revision)
        config = json.loads((path / "config.json").read_bytes())
    except (Unidentified, OSError) as error:
        raise ValueError(f"kvloom needs the model's own config.json: {error}") from None
    overrides = getattr(llm_args, "model_kwargs", None) or {}
    return ModelFolder(path, config, text_config=config | (config.get("text_config") or {}) | overrides)


def identify_model(llm_args: Any, folder: Path, engine_version: str) -> RankIdentity:
    """Return the identity of the model as this rank runs it."""
    error_text = ""
    try:
        weights = identify_weights(llm_args, folder)
    except Unidentified as error:
        error_text = str(error)
        weights = CheckpointIdentity(secrets.token_hex(32))
    settings = {name: getattr(llm_args, name, None) for name in _ARGS_THAT_CHANGE_KV}
    settings["tokens_per_block"] = llm_args.kv_cache_config.tokens_per_block
    settings["kv"] = llm_args.kv_cache_config.dtype
    settings["files"] = file_digests(folder.glob("*processor_config.json"))
    settings["engine"] = ["trtllm", engine_version]
    return RankIdentity(weights.map(lambda fingerprint: derive_fingerprint(fingerprint, settings)), error_text)


def identify_weights(llm_args: Any, folder: Path) -> CheckpointIdentity:
    """Return the identity of the folder's weights. Raise `Unidentified` unless they are as they were loaded."""
    is_folder_certain = (
        _loaded_folder(llm_args) is not None
        or Path(llm_args.model).expanduser().is_dir()  # a local model
        or folder.name == llm_args.revision  # a commit, and not a branch
    )
    if not is_folder_certain and len(list(folder.parent.iterdir())) > 1:  # the parent has the hub's snapshots
        raise Unidentified(f"any downloaded revision of {llm_args.model} may be the one that was loaded; give a commit")
    is_mistral = _checkpoint_format(llm_args) != "hf"
    checkpoint = Checkpoint(
        folder,
        _weight_files(folder, consolidated=is_mistral),
        others={"params.json": folder / "params.json"} if is_mistral else None,
        loaded_after_ns=int(psutil.Process().create_time() * 1e9),
    )
    identity = checkpoint.identify(remote_code_digests())
    if is_mistral:
        # The first release's fingerprint did not say which format was loaded, and the two formats order a key's
        # dimensions differently. So what was stored under it must not be read.
        return CheckpointIdentity(identity.fingerprint)
    return identity


def reads_own_files(llm_args: Any) -> bool:
    """Return whether the engine's usual loader reads the weights, from the model's folder."""
    checkpoint_format = _checkpoint_format(llm_args)
    is_known_format = checkpoint_format == "hf" or checkpoint_format.startswith("mistral")
    has_custom_loader = bool(getattr(llm_args, "checkpoint_loader", None))
    return is_known_format and _option_name(llm_args.load_format) == "auto" and not has_custom_loader


def _weight_files(folder: Path, *, consolidated: bool) -> list[Path]:
    """Return the files that the engine reads: all of the first kind that there is, whatever an index says."""
    safetensors = sorted(folder.glob("*.safetensors"))
    preferred = [path for path in safetensors if ("consolidated" in path.name) == consolidated]
    return preferred or safetensors or sorted(folder.glob("*.bin")) or sorted(folder.glob("*.pth"))


def _loaded_folder(llm_args: Any) -> Path | None:
    """Return the folder that the engine loaded, if it can be found.

    The engine's arguments have only the model's name. But the function that is making the connector, on another
    thread, has the folder in its variable `checkpoint_dir`.
    """
    for innermost_frame in sys._current_frames().values():
        for frame, _ in traceback.walk_stack(innermost_frame):
            if "checkpoint_dir" in frame.f_code.co_varnames and frame.f_locals.get("llm_args") is llm_args:
                folder = frame.f_locals.get("checkpoint_dir")
                return Path(folder) if folder else None
    return None


def _checkpoint_format(llm_args: Any) -> str:
    return _option_name(getattr(llm_args, "checkpoint_format", None) or "hf")


def _option_name(option: object) -> str:
    """Return an option in lower case, whether it is a string or a member of an enum."""
    return str(getattr(option, "name", option)).lower()
