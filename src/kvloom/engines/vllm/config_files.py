"""What vLLM read to make a `ModelConfig`.

It does that in its first process, long before a worker loads the weights, and the files may have changed by then. So
they are read at the same time here, and what was found travels to the workers with the `ModelConfig`.
"""

import json
from collections.abc import Generator
from hashlib import sha256
from pathlib import Path
from typing import Any, TypedDict

from kvloom.checkpoint import Unidentified, code_files, find_folder

NO_PLUGIN = "kvloom's plugin did not see the model load; if VLLM_PLUGINS is set, add kvloom to it"
_ATTRIBUTE = "_kvloom_config_files"


class ConfigFiles(TypedDict):
    """A plain dict, as it also reaches workers that have no kvloom."""

    settings: dict[str, Any]  # of config.json
    digests: dict[str, bytes]  # of the other files and the remote code, by name


def around_model_config(arguments: dict[str, Any]) -> Generator[None, Any, None]:
    """The hook for `ModelConfig.__post_init__`."""
    model = arguments["self"]
    name = model.model  # vLLM may put another in its place, such as its copy of a bucket's files
    before = _read_or_doubt(model) if Path(name).is_dir() else None
    yield
    found = _read_or_doubt(model)
    if before is not None and model.model == name and found != before:
        found = f"the configuration in {model.model} changed while it was read"
    try:
        if not isinstance(found, str):
            found["digests"] |= code_files(type(model.hf_config), type(model.hf_text_config))
    except Unidentified as doubt:
        found = str(doubt)
    vars(model)[_ATTRIBUTE] = found


def config_files(model: Any) -> ConfigFiles:
    """Return what a `ModelConfig` was made from. Raises `Unidentified`."""
    found: ConfigFiles | str = vars(model).get(_ATTRIBUTE, NO_PLUGIN)
    if isinstance(found, str):
        raise Unidentified(found)
    return found


def config_folder(model: Any) -> Path:
    """Return the folder of a model's configuration, at the commit that vLLM pinned. Raises `Unidentified`."""
    from vllm import envs

    name = model.model
    if envs.VLLM_USE_MODELSCOPE and not Path(name).is_dir():
        from vllm.transformers_utils.utils import convert_model_repo_to_path

        name = convert_model_repo_to_path(name)
    revision = getattr(model.revision, "resolved", model.revision)
    try:
        return find_folder(name, revision)
    except Unidentified:
        return find_folder(name, revision, marker="params.json")


def _read_or_doubt(model: Any) -> ConfigFiles | str:
    try:
        return _read(model)
    except (Unidentified, OSError, ValueError) as error:
        return f"cannot read the configuration of {model.model}: {error}"


def _read(model: Any) -> ConfigFiles:
    from vllm.transformers_utils.repo_utils import is_mistral_model_repo

    try:
        folder = config_folder(model)
    except Unidentified:
        if not model.hf_config_path:  # with which the whole configuration is among the engine's differences
            raise
        return ConfigFiles(settings={}, digests={})
    if model.config_format not in ("auto", "hf", "mistral"):
        raise Unidentified(f"the format {model.config_format!r} may read any file")
    paths = list(folder.glob("*quant_config.json"))
    if (folder / "params.json").exists():
        may_choose = model.config_format == "auto"
        if model.config_format == "mistral" or (may_choose and is_mistral_model_repo(model.model, model.revision)):
            paths.append(folder / "params.json")
    config = folder / "config.json"
    return ConfigFiles(
        settings=json.loads(config.read_bytes()) if config.exists() else {},
        digests={path.name: sha256(path.read_bytes()).digest() for path in paths},
    )
