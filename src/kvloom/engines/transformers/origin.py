"""The checkpoint that a model in memory came from, so that it can share KV with other engines.

A model records neither the commit nor the files that it was loaded from, and its path proves nothing. So once, a
checkpoint that may be its own is loaded again, and must give the same fingerprint.
"""

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import constants
from huggingface_hub.file_download import repo_folder_name
from safetensors import safe_open
from transformers.utils.hub import get_checkpoint_shard_files

from kvloom.checkpoint import Checkpoint, Unidentified, code_files, find_folder, recall, remember
from kvloom.core import host
from kvloom.engines.identity import SHARED_MODEL_TYPES
from kvloom.engines.transformers.fingerprint import Identifier

log = logging.getLogger("kvloom")

# transformers loads the first of these that a folder has.
_ENTRY_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
MAX_LOADS = 2


def checkpoint_names(fingerprint: str) -> list[str]:
    """Return the fingerprints of the checkpoints that were shown to give this model, the latest first."""
    found = (recall(f"{fingerprint}-{which}") for which in ("last", "former", "first"))
    return list(dict.fromkeys(name.hex() for name in found if name))


def trace_origin(model: Any, fingerprint: str, identifier: Identifier) -> None:
    """Look for the model's checkpoint, and note it for `checkpoint_names`."""
    if model.config.model_type not in SHARED_MODEL_TYPES or not model.name_or_path:
        return
    loads = 0
    for folder in _folders(model.name_or_path):
        try:
            weights = _weight_files(folder, getattr(model.config, "transformers_weights", None))
            if not weights or not _may_hold(model, weights[-1]):
                continue
            checkpoint = Checkpoint(folder, weights)
            code = code_files(type(model), type(model.config))
            if checkpoint.identify(code).fingerprint not in checkpoint_names(fingerprint):
                if loads == MAX_LOADS or 2 * model.get_memory_footprint() > host.available_memory():
                    log.info("%s is not loaded again, so its KV is not shared with other engines", folder)
                    return
                loads += 1
                if identifier.identify(_load_like(model, folder)).fingerprint != fingerprint:
                    continue
            identity = checkpoint.identify(code)  # which raises if a file has changed since before the load
        except Exception as error:  # noqa: BLE001 (any file may be there, and the model has its own fingerprint)
            log.info("%s is not taken for the model's checkpoint: %s", folder, error)
            continue
        remember(f"{fingerprint}-last", bytes.fromhex(identity.fingerprint))
        if identity.former:
            remember(f"{fingerprint}-former", bytes.fromhex(identity.former))
        if not recall(f"{fingerprint}-first"):
            remember(f"{fingerprint}-first", bytes.fromhex(identity.fingerprint))
        return


def _folders(name: str) -> Iterator[Path]:
    """Yield the folders that a model of this name may have been loaded from, the likeliest first."""
    roots = []
    with contextlib.suppress(Unidentified):
        roots.append(find_folder(name))
    if not Path(name).expanduser().is_dir():  # a commit may have been pinned, or the branch may have moved
        with contextlib.suppress(ValueError):
            repository = Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=name, repo_type="model"))
            roots += sorted(repository.glob("snapshots/*"))
    for root in dict.fromkeys(roots):
        yield from (config.parent for pattern in ("config.json", "*/config.json") for config in root.glob(pattern))


def _weight_files(folder: Path, named_in_config: str | None) -> list[Path]:
    """Return the files that `from_pretrained(folder)` reads weights from."""
    for name in [named_in_config] if named_in_config else _ENTRY_FILES:
        if not (path := folder / name).is_file():
            continue
        if not name.endswith(".index.json"):
            return [path]
        shards, _ = get_checkpoint_shard_files(str(folder), str(path))
        return list(map(Path, shards))
    return []


def _may_hold(model: Any, file: Path) -> bool:
    """Compare a few rows of a file's matrices with the model's. That rules most other checkpoints out at once."""
    if file.suffix != ".safetensors":
        return True
    weights = {name: weight for name, weight in model.named_parameters() if weight.ndim == 2}
    with safe_open(file, "pt") as stored:
        for name in sorted(weights.keys() & set(stored.keys()))[-8:]:
            row = weights[name][:1].cpu()
            if not torch.equal(stored.get_slice(name)[:1].to(row.dtype), row):
                return False
    return True


def _load_like(model: Any, folder: Path) -> Any:
    with contextlib.ExitStack() as stack:
        if transformers.logging.is_progress_bar_enabled():
            transformers.logging.disable_progress_bar()
            stack.callback(transformers.logging.enable_progress_bar)
        stack.enter_context(torch.random.fork_rng([]))
        attention = model.config._attn_implementation
        return type(model).from_pretrained(str(folder), dtype=model.dtype, attn_implementation=attention)
