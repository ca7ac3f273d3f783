"""Finds the configuration that SGLang is using for a model, and the files that it came from.

SGLang pins no revision, so its configuration and its weights may be of different commits, and a local file may have
changed since it was read. A file therefore counts only if it parses to what the engine is using.
"""

import contextlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kvloom.checkpoint import Unidentified, find_folder
from kvloom.core.fingerprint import normalise_config

_HF_PARSER = "hf"
_FILE_BY_PARSER = {_HF_PARSER: "config.json", "mistral": "params.json"}


@dataclass(frozen=True)
class ConfigInUse:
    """A model's configuration, in the form that goes into its fingerprint."""

    values: dict[str, Any]  # of config.json
    folder: Path | None = None  # None if no file has the configuration, as for a GGUF model
    other_files: dict[str, Path] = field(default_factory=dict)  # that were read and are not in `values`


def find_config(
    server_args: Mapping[str, Any], model_name: str, revision: str | None, weights_folder: Path | None = None
) -> ConfigInUse:
    """Return the configuration with which SGLang runs the model."""
    from sglang.srt.configs.model_config import get_config
    from sglang.srt.utils.runai_utils import ObjectStorageModel, is_runai_obj_uri

    if is_runai_obj_uri(model_name):  # SGLang keeps a local copy of all but its weights
        model_name = ObjectStorageModel.get_path(model_name)
    options = {
        "trust_remote_code": server_args["trust_remote_code"],
        "model_override_args": json.loads(server_args["json_model_override_args"]),
    }
    # These are the engine's own arguments, so the function's cache answers with what the engine read.
    cached = get_config(
        model_name, revision=revision, model_config_parser=server_args["model_config_parser"], **options
    )
    values_in_use = normalise_config(cached.to_dict())

    get_config_uncached = get_config.__wrapped__
    for folder in _candidate_folders(model_name, revision, weights_folder):
        for parser, file_name in _FILE_BY_PARSER.items():
            if not (folder / file_name).exists():
                continue
            with contextlib.suppress(Exception):  # whatever the fault, this is not what the engine parsed
                config = _read_config(folder, parser)
                parsed = get_config_uncached(str(folder), model_config_parser=parser, **options)
                if normalise_config(parsed.to_dict()) == values_in_use:
                    return config
    return ConfigInUse({"in use": values_in_use})


def _candidate_folders(model_name: str, revision: str | None, weights_folder: Path | None) -> list[Path]:
    """Return the folders that the configuration may have come from. A download directory gets only the weights."""
    folders = [weights_folder] if weights_folder else []
    for file_name in _FILE_BY_PARSER.values():
        with contextlib.suppress(Unidentified):
            folders.append(find_folder(model_name, revision, marker=file_name).absolute())
    return list(dict.fromkeys(folders))


def _read_config(folder: Path, parser: str) -> ConfigInUse:
    """Return the folder's config.json, if it has one, with any other file that SGLang's parser reads."""
    hf_file = folder / _FILE_BY_PARSER[_HF_PARSER]
    values = json.loads(hf_file.read_bytes()) if hf_file.exists() else {}
    if parser == _HF_PARSER:
        return ConfigInUse(values, folder)
    file_name = _FILE_BY_PARSER[parser]
    return ConfigInUse(values, folder, other_files={file_name: folder / file_name})
