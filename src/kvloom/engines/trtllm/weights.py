"""The files that TensorRT-LLM has loaded. It imports a connector only afterwards, so only their times tell."""

import sys
import traceback
from pathlib import Path
from typing import Any

import psutil

from kvloom.checkpoint import Checkpoint, Identity, Unidentified, find_folder
from kvloom.engines.identity import imported_code


def checkpoint_format(args: Any) -> str:
    return _name_of(getattr(args, "checkpoint_format", None) or "hf")


def reads_own_files(args: Any) -> bool:
    """Whether the engine's usual loader reads the weights, from the model's folder."""
    is_known_format = checkpoint_format(args) == "hf" or checkpoint_format(args).startswith("mistral")
    return is_known_format and _name_of(args.load_format) == "auto" and not getattr(args, "checkpoint_loader", None)


def model_folder(args: Any) -> Path:
    """The folder that the engine loaded, or else the one that the model's name leads to now."""
    return _folder_in_use(args) or find_folder(str(args.model), args.revision)


def identify_weights(args: Any, folder: Path) -> Identity:
    """Raises `Unidentified` unless the folder's files are known to be as they were loaded."""
    is_certain = _folder_in_use(args) or Path(args.model).expanduser().is_dir() or folder.name == args.revision
    if not is_certain and len(list(folder.parent.iterdir())) > 1:
        raise Unidentified(f"any downloaded revision of {args.model} may be the one that was loaded; give a commit")
    is_mistral = checkpoint_format(args) != "hf"
    checkpoint = Checkpoint(
        folder,
        _weight_files(folder, consolidated=is_mistral),
        others={"params.json": folder / "params.json"} if is_mistral else None,
        loaded_after_ns=int(psutil.Process().create_time() * 1e9),
    )
    identity = checkpoint.identify(imported_code())
    # The former fingerprint did not say which format was loaded, and the two order a key's dimensions differently.
    return Identity(identity.fingerprint) if is_mistral else identity


def _weight_files(folder: Path, consolidated: bool) -> list[Path]:
    """The engine's choice. It reads every file of the first kind that there is, whatever an index says."""
    safetensors = sorted(folder.glob("*.safetensors"))
    preferred = [path for path in safetensors if ("consolidated" in path.name) == consolidated]
    return preferred or safetensors or sorted(folder.glob("*.bin")) or sorted(folder.glob("*.pth"))


def _folder_in_use(args: Any) -> Path | None:
    """The engine's arguments have only the model's name, but the call that is making the connector has its folder."""
    for innermost in sys._current_frames().values():
        for frame, _ in traceback.walk_stack(innermost):
            if "checkpoint_dir" in frame.f_code.co_varnames and frame.f_locals.get("llm_args") is args:
                folder = frame.f_locals.get("checkpoint_dir")
                return Path(folder) if folder else None
    return None


def _name_of(option: Any) -> str:
    return str(getattr(option, "name", option)).lower()
