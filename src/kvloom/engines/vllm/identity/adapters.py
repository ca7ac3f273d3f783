"""The identity of a LoRA adapter: the files that vLLM reads of it, and the settings by which it applies them."""

import functools
import os
import time
from pathlib import Path
from typing import Any

from kvloom.checkpoint import Checkpoint, CheckpointIdentity, Unidentified, find_folder
from kvloom.core.file_digests import FILE_TIME_RESOLUTION_NS, FileVersion
from kvloom.engines.identity import derive_fingerprint

CONFIG_FILE = "adapter_config.json"
WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin", "adapter_model.pt")  # vLLM reads the first it finds
MAX_REMEMBERED_ADAPTERS = 4096


def identify_adapter(lora_request: Any, lora_config: Any) -> CheckpointIdentity:
    """Return the identity of a request's adapter, as a worker would load it now, or raise `Unidentified`."""
    settings = _adapter_settings(lora_request, lora_config)
    if lora_request.load_inplace:
        _download(lora_request.lora_path)
    else:
        _download_once(lora_request.lora_path, lora_request.lora_int_id)
    folder = _find_adapter_folder(lora_request)
    try:
        stats = [path.stat() for path in (folder / CONFIG_FILE, *_weight_files(folder))]
    except OSError as error:
        raise Unidentified(f"cannot read {folder}: {error}") from None
    changed_ns = max(stat.st_ctime_ns for stat in stats)
    if lora_request.load_inplace or time.time_ns() - changed_ns < FILE_TIME_RESOLUTION_NS:
        identity = _identify_files(folder)
    else:
        file_versions = tuple(FileVersion.from_stat(stat) for stat in stats)
        identity = _identify_files_once(folder, (lora_request.lora_int_id, file_versions, changed_ns))
    return identity.map(lambda fingerprint: derive_fingerprint(fingerprint, settings))


class AdapterLoad:
    """An adapter that a worker is about to load. Building it, and each method, may raise `Unidentified`."""

    def __init__(self, lora_request: Any, lora_config: Any) -> None:
        self._lora_request = lora_request
        self._settings = _adapter_settings(lora_request, lora_config)
        _download(lora_request.lora_path)
        self._folder = _find_adapter_folder(lora_request)
        self._weight_files = _weight_files(self._folder)
        self._checkpoint = Checkpoint(self._folder, self._weight_files, config=CONFIG_FILE)

    def fingerprint(self) -> str:
        """Return the fingerprint of what was loaded. Call it once the worker has loaded the adapter."""
        folder = _find_adapter_folder(self._lora_request)
        if folder != self._folder or _weight_files(folder) != self._weight_files:
            raise Unidentified("the adapter was updated while it was loading")
        return derive_fingerprint(self._checkpoint.identify().fingerprint, self._settings)


def _identify_files(folder: Path) -> CheckpointIdentity:
    return Checkpoint(folder, _weight_files(folder), config=CONFIG_FILE).identify()


@functools.lru_cache(MAX_REMEMBERED_ADAPTERS)
def _identify_files_once(folder: Path, cache_key: object) -> CheckpointIdentity:
    """Digest the files once for each `cache_key`. The worker that loads them catches an edit that changes no key."""
    return _identify_files(folder)


def _adapter_settings(lora_request: Any, lora_config: Any) -> dict[str, Any]:
    """Return what decides how vLLM applies an adapter. It is hashed into keys."""
    if getattr(lora_request, "tensorizer_config_dict", None) or hasattr(lora_request, "_lora_tensors"):
        raise Unidentified("the adapter is not read from its own files")
    return {
        "lora_dtype": getattr(lora_config, "lora_dtype", None),
        "enable_embedding_modules": getattr(lora_config, "enable_embedding_modules", None),
        "modules": sorted(lora_config.target_modules or ()) if lora_config else [],
        "3d": getattr(lora_request, "is_3d_lora_weight", False),
    }


def _download(path: str) -> None:
    """Fetch the latest revision of an adapter that is on the hub, as vLLM does when it loads one."""
    from vllm.lora.utils import get_adapter_absolute_path

    get_adapter_absolute_path(os.fspath(path))


@functools.lru_cache(MAX_REMEMBERED_ADAPTERS)
def _download_once(path: str, lora_id: int) -> None:
    """Download an adapter once for each id that it is used under."""
    _download(path)


def _find_adapter_folder(lora_request: Any) -> Path:
    return find_folder(os.fspath(lora_request.lora_path), marker=CONFIG_FILE)


def _weight_files(folder: Path) -> list[Path]:
    """Return the one file of weights that vLLM reads, or none if there is none."""
    return [folder / name for name in WEIGHT_FILES if (folder / name).is_file()][:1]
