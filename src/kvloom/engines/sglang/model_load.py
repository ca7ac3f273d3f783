"""Watches which weights SGLang's loaders read in this process.

The plugin calls `ModelLoad.watch` before the model is loaded. So each file is digested beside the load, and any change
to it is seen.

Invariant: no fault here stops the load. It only costs the model its lasting identity.
"""

import contextlib
import copy
import functools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import safetensors.torch
import torch

from kvloom.checkpoint import Checkpoint, CheckpointIdentity, Unidentified, file_digests, files_fingerprint, find_folder
from kvloom.engines.identity import StreamedWeights
from kvloom.engines.sglang.model_config import ConfigInUse, find_config
from kvloom.engines.wrapping import wrap_function

_ADAPTER_CONFIG = "adapter_config.json"


class ObjectStoreCheckpoint:
    """Weights that are streamed from an object store, and digested as they arrive. It stands in for a checkpoint."""

    def __init__(self, config: ConfigInUse | None) -> None:
        self.weights = StreamedWeights()
        self._config_values = config.values if config else {}
        self._file_digests: dict[str, bytes] = {}
        if config and config.folder:
            quantisation_files = config.folder.glob("*quant*_config.json")
            self._file_digests = file_digests([*config.other_files.values(), *quantisation_files])

    def identify(self, code: Mapping[str, bytes] | None = None) -> CheckpointIdentity:
        """Return the identity of what has arrived. `code` has the digests of any remote code."""
        if self.weights.unreadable_tensor:
            raise Unidentified(f"cannot digest the tensor {self.weights.unreadable_tensor}")
        digests = self.weights.digests | self._file_digests | dict(code or {})
        return CheckpointIdentity(files_fingerprint(digests, self._config_values))


@dataclass(frozen=True)
class NamedWeights:
    """The weights that a loader read under the name of one model, draft model or LoRA adapter."""

    name: str
    checkpoint: Checkpoint | ObjectStoreCheckpoint
    config: ConfigInUse | None  # only a model or a draft model has one


class ModelLoad:
    """What this process has read to load its model. Get it from `current_model_load`."""

    def __init__(self) -> None:
        from sglang.srt.runtime_context import get_context

        self.server_args: dict[str, Any] = get_context().resolved_server_args_dict()
        self.started_ns = int(psutil.Process().create_time() * 1e9)
        self.named_weights: list[NamedWeights] = []
        # Files that are in none of those: what other loaders read, and what a model's own code opens.
        self.opened_files: dict[Path, Checkpoint] = {}
        self._named_files: set[Path] = set()
        self._adapter_configs: dict[str, dict[str, Any]] = {}  # as SGLang read them, by the adapter's path
        self._streamer_source: Any = None  # what the Run:ai streamer is about to read
        self._is_watched = False
        self._is_choosing_files = False
        self._last_error: Unidentified | None = None
        self._unwrap = contextlib.ExitStack()

    @property
    def adapter_paths(self) -> dict[str, str]:
        """The path of each LoRA adapter that is given at the start, by SGLang's id for it."""
        paths = {}
        for lora_ref in self.server_args["lora_paths"] or ():
            if isinstance(lora_ref, dict):
                paths[lora_ref["lora_id"]] = lora_ref["lora_path"]
            else:
                paths[lora_ref.lora_id] = lora_ref.lora_path
        return paths

    def watch(self) -> None:
        """Wrap every function through which SGLang reads weights. If one is missing, raise and wrap none."""
        from sglang.srt.lora import lora_config
        from sglang.srt.model_loader import loader, weight_utils

        hooks: list[tuple[object, str, Callable[..., Any]]] = [
            (loader.DefaultModelLoader, "_get_weights_iterator", self._on_default_loader),
            (loader.DefaultModelLoader, "_select_safetensors_files", self._on_choosing_files),
            (loader.RunaiModelStreamerLoader, "_get_weights_iterator", self._on_streamer),
            (weight_utils, "runai_safetensors_weights_iterator", self._on_streamed_files),
            (loader.GGUFModelLoader, "_prepare_weights", self._on_gguf),
            (loader.PreshardedModelLoader, "_load_from_presharded", self._on_presharded),
            (lora_config, "load_adapter_config", self._on_adapter_config),
            (safetensors, "safe_open", self._on_open),
            (safetensors.torch, "safe_open", self._on_open),
            (torch, "load", self._on_open),
        ]
        with contextlib.ExitStack() as unwrap:
            for owner, name, hook in hooks:
                unwrap.callback(wrap_function(owner, name, hook))
            self._unwrap = unwrap.pop_all()
        self._is_watched = True

    def finish(self) -> None:
        """Stop watching. Raise `Unidentified` if something was read that cannot be identified."""
        self._unwrap.close()
        if not self._is_watched:  # as when SGLANG_PLUGINS omits kvloom
            self._add_default_loaders_record()
        if self._last_error:
            raise self._last_error

    # The hooks. Each is given SGLang's own function, and then its arguments.

    def _on_default_loader(self, original: Callable[..., Any], loader: Any, source: Any, **options: Any) -> Any:
        from sglang.srt.model_loader.loader import loaded_checkpoint_files

        weights = original(loader, source, **options)  # it has chosen the files, and has yet to read them
        folder, files = loaded_checkpoint_files(source.model_or_path, source.revision)
        self._add_named_files(source.model_or_path, source.revision, folder, files)
        return weights

    def _on_choosing_files(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Ignore the files that the loader opens only to see whether it needs them."""
        self._is_choosing_files = True
        try:
            return original(*args, **kwargs)
        finally:
            self._is_choosing_files = False

    def _on_streamer(self, original: Callable[..., Any], loader: Any, source: Any) -> Any:
        self._streamer_source = source
        return original(loader, source)

    def _on_streamed_files(self, original: Callable[..., Any], files: list[str], *args: Any, **kwargs: Any) -> Any:
        weights = original(files, *args, **kwargs)
        source = self._streamer_source
        if source is None:  # the caller is the load format "remote", which gives no identity
            return weights
        if all(map(os.path.isfile, files)):
            self._add_named_files(source.model_or_path, source.revision, os.path.dirname(files[0]), files)
            return weights
        with self._recording_errors():
            config = self._find_config(source.model_or_path, source.revision, weights_folder=None)
            checkpoint = ObjectStoreCheckpoint(config)
            self.named_weights.append(NamedWeights(source.model_or_path, checkpoint, config))
            return checkpoint.weights.hash_while_streaming(weights)
        return weights

    def _on_gguf(self, original: Callable[..., str], loader: Any, name: str) -> str:
        path = original(loader, name)
        self._add_opened_file(path)
        return path

    def _on_presharded(self, original: Callable[..., Any], loader: Any, model: Any, device: Any, folder: str) -> Any:
        self._add_opened_file(os.path.join(folder, loader.CHECKSUM_FILENAME))  # it says which tensor goes where
        return original(loader, model, device, folder)

    def _on_adapter_config(self, original: Callable[[str], dict[str, Any]], path: str) -> dict[str, Any]:
        config = original(path)
        self._adapter_configs[path] = copy.deepcopy(config)
        return config

    def _on_open(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        file = args[0] if args else kwargs.get("filename", kwargs.get("f"))  # safetensors' keyword, or torch's
        if isinstance(file, str | os.PathLike) and os.path.isfile(file) and not self._is_choosing_files:
            self._add_opened_file(file)
        return original(*args, **kwargs)

    # Recording what is read

    def _add_default_loaders_record(self) -> None:
        """Add the files that SGLang's default loader has noted itself, which is all that an unwatched load leaves."""
        from sglang.srt.model_loader import loader

        for (name, revision), (folder, files) in loader._checkpoint_files.items():
            self._add_named_files(name, revision, folder, files)
        lacks_config_file = any(weights.config and not weights.config.folder for weights in self.named_weights)
        if not self.named_weights or lacks_config_file:
            raise Unidentified("only kvloom's plugin can identify this model, and SGLANG_PLUGINS omits it")

    def _add_opened_file(self, file: str | os.PathLike[str]) -> None:
        """Start to digest a file, unless that is being done already."""
        path = Path(file).absolute()
        if path not in self._named_files and path not in self.opened_files:
            with self._recording_errors():
                self.opened_files[path] = Checkpoint(path.parent, [path], config=None, launched_ns=_launch_time_ns())

    def _add_named_files(self, name: str, revision: str | None, folder: str, files: Iterable[str]) -> None:
        """Start to digest the files that a loader has chosen for a model, a draft model or an adapter."""
        weights_folder = Path(folder).absolute()
        paths = [Path(file).absolute() for file in files]
        self._named_files.update(paths)
        for path in paths:
            self.opened_files.pop(path, None)
        with self._recording_errors():
            config = self._find_config(name, revision, weights_folder)
            values_or_file: dict[str, Any] | Path | None = config.values if config else None
            if name in self.adapter_paths.values():
                values_or_file = self._adapter_configs.get(name) or _adapter_config_file(name, weights_folder)
            checkpoint = Checkpoint(
                weights_folder,
                paths,
                config=values_or_file,
                others=config.other_files if config else None,
                loaded_after_ns=None if self._is_watched else self.started_ns,
                launched_ns=_launch_time_ns(),
            )
            self.named_weights.append(NamedWeights(name, checkpoint, config))

    def _find_config(self, name: str, revision: str | None, weights_folder: Path | None) -> ConfigInUse | None:
        """Return the configuration of the model or of the draft model, or None if `name` is neither."""
        if name not in (self.server_args["model_path"], self.server_args["speculative_draft_model_path"]):
            return None
        return find_config(self.server_args, name, revision, weights_folder)

    @contextlib.contextmanager
    def _recording_errors(self) -> Iterator[None]:
        """Keep any error for `finish` to raise, so that the load goes on."""
        try:
            yield
        except Unidentified as error:
            self._last_error = error
        except Exception as error:  # noqa: BLE001 (the engine boundary)
            self._last_error = Unidentified(f"cannot tell what is being loaded: {error!r}")


@functools.cache
def current_model_load() -> ModelLoad:
    """Return this process's one `ModelLoad`."""
    return ModelLoad()


def _adapter_config_file(name: str, weights_folder: Path) -> Path:
    commit = weights_folder.name  # if the folder is a hub's snapshot
    return find_folder(name, commit, marker=_ADAPTER_CONFIG).absolute() / _ADAPTER_CONFIG


def _launch_time_ns() -> int | None:
    """Return a time that the ranks of a node have in common: that of SGLang's launch, which is in the run's id."""
    seconds = re.search(r"\d+\.\d+", os.environ["SGLANG_RUN_ID"])
    return int(float(seconds[0]) * 1e9) if seconds else None
