"""The configuration that SGLang is using for a model, and the files that it came from.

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

_FILES = {"hf": "config.json", "mistral": "params.json"}  # by SGLang's parser


@dataclass(frozen=True)
class Config:
    values: dict[str, Any]
    folder: Path | None = None  # None if no file has it, as for a GGUF model
    files: dict[str, Path] = field(default_factory=dict)  # that were read and are not in `values`


def find_config(settings: Mapping[str, Any], name: str, revision: str | None, weights: Path | None = None) -> Config:
    """Return the configuration of the model `name`, whose weights came from the folder `weights`."""
    from sglang.srt.configs.model_config import get_config
    from sglang.srt.utils.runai_utils import ObjectStorageModel, is_runai_obj_uri

    if is_runai_obj_uri(name):  # SGLang keeps a local copy of all but its weights
        name = ObjectStorageModel.get_path(name)
    options = {
        "trust_remote_code": settings["trust_remote_code"],
        "model_override_args": json.loads(settings["json_model_override_args"]),
    }
    # These are the engine's own arguments, so its cache answers with what it read.
    loaded = get_config(name, revision=revision, model_config_parser=settings["model_config_parser"], **options)
    in_use = normalise_config(loaded.to_dict())
    for folder in _folders(name, revision, weights):
        for parser, file in _FILES.items():
            if not (folder / file).exists():
                continue
            with contextlib.suppress(Exception):  # whatever the fault, this is not what the engine parsed
                usual = folder / _FILES["hf"]
                values = json.loads(usual.read_bytes()) if usual.exists() else {}
                parsed = get_config.__wrapped__(str(folder), model_config_parser=parser, **options)
                if normalise_config(parsed.to_dict()) == in_use:
                    return Config(values, folder, {} if parser == "hf" else {file: folder / file})
    return Config({"in use": in_use})


def _folders(name: str, revision: str | None, weights: Path | None) -> list[Path]:
    """Where a configuration may have come from. A download directory gets only the weights."""
    folders = [weights] if weights else []
    for file in _FILES.values():
        with contextlib.suppress(Unidentified):
            folders.append(find_folder(name, revision, marker=file).absolute())
    return list(dict.fromkeys(folders))
