"""Finding the checkpoint that a model in memory came from, so that it can share KV with other engines.

A model records neither the commit nor the files that it was loaded from, and its path proves nothing. So a checkpoint
that may be its own is loaded again, and must give the same fingerprint. The machine remembers the result.
"""

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path

import torch
import transformers
from huggingface_hub import constants
from huggingface_hub.file_download import repo_folder_name
from safetensors import safe_open
from transformers import PreTrainedModel
from transformers.utils.hub import get_checkpoint_shard_files

from kvloom.checkpoint import (
    Checkpoint,
    CheckpointIdentity,
    Unidentified,
    code_files,
    find_folder,
    load_saved_digest,
    save_digest,
)
from kvloom.core import host
from kvloom.engines.identity import SHARED_MODEL_TYPES
from kvloom.engines.transformers.inspection.identity import ModelIdentifier

log = logging.getLogger("kvloom")

# transformers loads the first of these that a folder has.
_WEIGHT_FILE_NAMES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
MAX_CHECKPOINT_LOADS = 2
NUM_SAMPLED_MATRICES = 8


def known_checkpoint_fingerprints(model_fingerprint: str) -> list[str]:
    """Return the fingerprints of the checkpoints that were shown to give this model, the latest first."""
    saved = [load_saved_digest(f"{model_fingerprint}-{suffix}") for suffix in ("last", "former", "first")]
    return list(dict.fromkeys(digest.hex() for digest in saved if digest))


def find_checkpoint(model: PreTrainedModel, model_fingerprint: str, identifier: ModelIdentifier) -> None:
    """Look for the checkpoint that gives exactly this model, and save it for `known_checkpoint_fingerprints`."""
    if model.config.model_type not in SHARED_MODEL_TYPES or not model.name_or_path:
        return
    num_loads = 0
    for folder in _candidate_folders(model.name_or_path):
        try:
            weight_files = _weight_files(folder, getattr(model.config, "transformers_weights", None))
            if not weight_files or not _may_have_same_weights(model, weight_files[-1]):
                continue
            checkpoint = Checkpoint(folder, weight_files)
            remote_code = code_files(type(model), type(model.config))
            if checkpoint.identify(remote_code).fingerprint not in known_checkpoint_fingerprints(model_fingerprint):
                if num_loads == MAX_CHECKPOINT_LOADS or 2 * model.get_memory_footprint() > host.available_memory():
                    log.info("%s is not loaded again, so its KV is not shared with other engines", folder)
                    return
                num_loads += 1
                if identifier.identify(_load_like(model, folder)).fingerprint != model_fingerprint:
                    continue
            checkpoint_identity = checkpoint.identify(remote_code)  # it raises if a file changed since before the load
        except Exception as error:  # noqa: BLE001 (any file may be there, and the model has its own fingerprint)
            log.info("%s is not taken for the model's checkpoint: %s", folder, error)
            continue
        _save_checkpoint_fingerprints(model_fingerprint, checkpoint_identity)
        return


def _save_checkpoint_fingerprints(model_fingerprint: str, checkpoint: CheckpointIdentity) -> None:
    """Save a checkpoint as the model's latest, with its legacy fingerprint, and as its first if it has none yet."""
    save_digest(f"{model_fingerprint}-last", bytes.fromhex(checkpoint.fingerprint))
    if checkpoint.legacy_fingerprint:
        save_digest(f"{model_fingerprint}-former", bytes.fromhex(checkpoint.legacy_fingerprint))
    if not load_saved_digest(f"{model_fingerprint}-first"):
        save_digest(f"{model_fingerprint}-first", bytes.fromhex(checkpoint.fingerprint))


def _candidate_folders(name_or_path: str) -> Iterator[Path]:
    """Yield the folders that a model of this name may have been loaded from, the likeliest first."""
    roots = []
    with contextlib.suppress(Unidentified):
        roots.append(find_folder(name_or_path))
    if not Path(name_or_path).expanduser().is_dir():  # a commit may have been named, or the branch may have moved
        with contextlib.suppress(ValueError):
            repository = Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=name_or_path, repo_type="model"))
            roots += sorted(repository.glob("snapshots/*"))
    for root in dict.fromkeys(roots):
        for pattern in ("config.json", "*/config.json"):
            for config_file in root.glob(pattern):
                yield config_file.parent


def _weight_files(folder: Path, name_in_config: str | None) -> list[Path]:
    """Return the files that `from_pretrained(folder)` reads weights from."""
    names = [name_in_config] if name_in_config else _WEIGHT_FILE_NAMES
    for name in names:
        path = folder / name
        if not path.is_file():
            continue
        if not name.endswith(".index.json"):
            return [path]
        shards, _ = get_checkpoint_shard_files(str(folder), str(path))
        return list(map(Path, shards))
    return []


def _may_have_same_weights(model: PreTrainedModel, file: Path) -> bool:
    """Compare one row of a few of a file's matrices with the model's. That rules out most other checkpoints at once."""
    if file.suffix != ".safetensors":
        return True
    matrices = {name: weight for name, weight in model.named_parameters() if weight.ndim == 2}
    with safe_open(file, "pt") as stored:
        shared_names = sorted(matrices.keys() & set(stored.keys()))
        for name in shared_names[-NUM_SAMPLED_MATRICES:]:
            first_row = matrices[name][:1].cpu()
            if not torch.equal(stored.get_slice(name)[:1].to(first_row.dtype), first_row):
                return False
    return True


def _load_like(model: PreTrainedModel, folder: Path) -> PreTrainedModel:
    """Load a folder with the model's class, dtype and attention. It shows no progress bar, and uses up no seed."""
    with contextlib.ExitStack() as stack:
        if transformers.logging.is_progress_bar_enabled():
            transformers.logging.disable_progress_bar()
            stack.callback(transformers.logging.enable_progress_bar)
        stack.enter_context(torch.random.fork_rng([]))
        attention = model.config._attn_implementation
        return type(model).from_pretrained(str(folder), dtype=model.dtype, attn_implementation=attention)
