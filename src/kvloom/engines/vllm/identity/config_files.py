"""Records the files from which vLLM makes a `ModelConfig`.

vLLM reads them in its first process, long before a worker loads the weights, and they may have changed by then. So
kvloom reads them at the same time, and the record travels to the workers as an attribute of the `ModelConfig`.
"""

import contextlib
import json
from collections.abc import Iterator
from hashlib import sha256
from pathlib import Path
from typing import Any, TypedDict

from kvloom.checkpoint import Unidentified, code_files, find_folder

NO_PLUGIN = "kvloom's plugin did not see the model load; if VLLM_PLUGINS is set, add kvloom to it"
RECORD_ATTRIBUTE = "_kvloom_config_files"  # a `ConfigFiles`, or a string that says why there is none


class ConfigFiles(TypedDict):
    """The record. It is a plain dict, as it also reaches workers that do not have kvloom."""

    settings: dict[str, Any]  # the contents of config.json
    digests: dict[str, bytes]  # of the other files and the remote code, by name


@contextlib.contextmanager
def recording_config_files(model_config: Any) -> Iterator[None]:
    """Record the files of a `ModelConfig` that is built in the `with` block."""
    name = model_config.model  # vLLM may replace it, as by the folder of its copy of a bucket's files
    record_before = _try_to_read(model_config) if Path(name).is_dir() else None
    yield
    record = _try_to_read(model_config)
    if record_before is not None and model_config.model == name and record != record_before:
        record = f"the configuration in {name} changed while it was read"
    if not isinstance(record, str):
        try:
            record["digests"] |= code_files(type(model_config.hf_config), type(model_config.hf_text_config))
        except Unidentified as error:
            record = str(error)
    vars(model_config)[RECORD_ATTRIBUTE] = record


def recorded_config_files(model_config: Any) -> ConfigFiles:
    """Return what a `ModelConfig` was made from, or raise `Unidentified`."""
    record: ConfigFiles | str = vars(model_config).get(RECORD_ATTRIBUTE, NO_PLUGIN)
    if isinstance(record, str):
        raise Unidentified(record)
    return record


def find_config_folder(model_config: Any) -> Path:
    """Return the folder of a model's configuration, at the commit that vLLM resolved, or raise `Unidentified`."""
    from vllm import envs

    name = model_config.model
    if envs.VLLM_USE_MODELSCOPE and not Path(name).is_dir():
        from vllm.transformers_utils.utils import convert_model_repo_to_path

        name = convert_model_repo_to_path(name)
    revision = getattr(model_config.revision, "resolved", model_config.revision)
    try:
        return find_folder(name, revision)
    except Unidentified:
        return find_folder(name, revision, marker="params.json")  # Mistral's format


def _try_to_read(model_config: Any) -> ConfigFiles | str:
    """Return the record, or why the files cannot be read."""
    try:
        return _read(model_config)
    except (Unidentified, OSError, ValueError) as error:
        return f"cannot read the configuration of {model_config.model}: {error}"


def _read(model_config: Any) -> ConfigFiles:
    try:
        folder = find_config_folder(model_config)
    except Unidentified:
        if model_config.hf_config_path:  # the whole configuration is then among the engine's `kv_differences`
            return ConfigFiles(settings={}, digests={})
        raise
    if model_config.config_format not in ("auto", "hf", "mistral"):
        raise Unidentified(f"the format {model_config.config_format!r} may read any file")
    paths = list(folder.glob("*quant_config.json"))
    if (folder / "params.json").exists() and _uses_mistral_format(model_config):
        paths.append(folder / "params.json")
    config_path = folder / "config.json"
    return ConfigFiles(
        settings=json.loads(config_path.read_bytes()) if config_path.exists() else {},
        digests={path.name: sha256(path.read_bytes()).digest() for path in paths},
    )


def _uses_mistral_format(model_config: Any) -> bool:
    from vllm.transformers_utils.repo_utils import is_mistral_model_repo

    if model_config.config_format == "auto":
        return bool(is_mistral_model_repo(model_config.model, model_config.revision))
    return bool(model_config.config_format == "mistral")
