"""The identity of a LoRA adapter: the files that vLLM reads of it, and how it applies them."""

import functools
import os
import time
from pathlib import Path
from typing import Any

from kvloom.checkpoint import Checkpoint, Identity, Unidentified, find_folder
from kvloom.core.file_digests import SETTLE_NS, Version
from kvloom.engines.identity import specialise

_CONFIG = "adapter_config.json"
_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin", "adapter_model.pt")  # vLLM reads the first that exists
REMEMBERED = 4096  # adapters


class AdapterLoad:
    """Make it before a worker loads an adapter. Raises `Unidentified`."""

    def __init__(self, lora: Any, lora_config: Any) -> None:
        self._lora = lora
        self._applied = _applied(lora, lora_config)
        _download(lora.lora_path)
        self._folder = _folder(lora)
        self._weights = _weights(self._folder)
        self._files = Checkpoint(self._folder, self._weights, config=_CONFIG)

    def fingerprint(self) -> str:
        """Call it once the adapter is loaded."""
        if _folder(self._lora) != self._folder or _weights(self._folder) != self._weights:
            raise Unidentified("the adapter was updated while it was loading")
        return specialise(self._files.identify().fingerprint, self._applied)


def adapter_identity(lora: Any, lora_config: Any) -> Identity:
    """Return the identity of a request's adapter, as a worker would load it now. Raises `Unidentified`."""
    applied = _applied(lora, lora_config)
    if lora.load_inplace:
        _download(lora.lora_path)
    else:
        _download_once(lora.lora_path, lora.lora_int_id)
    folder = _folder(lora)
    try:
        statuses = [path.stat() for path in (folder / _CONFIG, *_weights(folder))]
    except OSError as error:
        raise Unidentified(f"cannot read {folder}: {error}") from None
    changed_ns = max(status.st_ctime_ns for status in statuses)
    if lora.load_inplace or time.time_ns() - changed_ns < SETTLE_NS:
        identity = _checkpoint(folder).identify()
    else:
        identity = _identify_once(folder, lora.lora_int_id, tuple(map(Version.of, statuses)), changed_ns)
    return identity.map(lambda files: specialise(files, applied))


@functools.lru_cache(REMEMBERED)
def _identify_once(folder: Path, *_state: object) -> Identity:
    """An edit that leaves no trace in the files' times is caught by the worker that loads them."""
    return _checkpoint(folder).identify()


def _applied(lora: Any, lora_config: Any) -> dict[str, Any]:
    if getattr(lora, "tensorizer_config_dict", None) or hasattr(lora, "_lora_tensors"):
        raise Unidentified("the adapter is not read from its own files")
    applied = {name: getattr(lora_config, name, None) for name in ("lora_dtype", "enable_embedding_modules")}
    return applied | {
        "modules": sorted(lora_config.target_modules or ()) if lora_config else [],
        "3d": getattr(lora, "is_3d_lora_weight", False),
    }


def _download(path: str) -> None:
    """Fetch the latest revision of an adapter that is on the hub, as vLLM does when it loads one."""
    from vllm.lora.utils import get_adapter_absolute_path

    get_adapter_absolute_path(os.fspath(path))


@functools.lru_cache(REMEMBERED)
def _download_once(path: str, _lora_id: int) -> None:
    _download(path)


def _folder(lora: Any) -> Path:
    return find_folder(os.fspath(lora.lora_path), marker=_CONFIG)


def _weights(folder: Path) -> list[Path]:
    return [folder / name for name in _WEIGHTS if (folder / name).is_file()][:1]


def _checkpoint(folder: Path) -> Checkpoint:
    return Checkpoint(folder, _weights(folder), config=_CONFIG)
