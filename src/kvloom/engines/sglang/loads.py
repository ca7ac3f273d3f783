"""The weights that SGLang's loaders read in this process.

The plugin calls `Load.watch` before the load, so that each file is digested beside it, and any change is seen.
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

from kvloom.checkpoint import Checkpoint, Identity, Unidentified, file_digests, files_fingerprint, find_folder
from kvloom.engines.identity import StreamedWeights
from kvloom.engines.sglang.configs import Config, find_config
from kvloom.engines.wrapping import wrap

_ADAPTER_CONFIG = "adapter_config.json"


class Streamed:
    """Like a `Checkpoint`, for weights in an object store."""

    def __init__(self, config: Config | None) -> None:
        self.weights = StreamedWeights()
        self._values = config.values if config else {}
        self._files: dict[str, bytes] = {}
        if config and config.folder:
            self._files = file_digests([*config.files.values(), *config.folder.glob("*quant*_config.json")])

    def identify(self, code: Mapping[str, bytes] | None = None) -> Identity:
        if self.weights.unreadable:
            raise Unidentified(f"cannot digest the tensor {self.weights.unreadable}")
        return Identity(files_fingerprint(self.weights.digests | self._files | dict(code or {}), self._values))


@dataclass(frozen=True)
class Source:
    """The weights that a loader read under one model's or adapter's name."""

    name: str
    weights: Checkpoint | Streamed
    config: Config | None = None


class Load:
    """This process's load. Get it from `current_load`."""

    def __init__(self) -> None:
        from sglang.srt.runtime_context import get_context

        self.settings: dict[str, Any] = get_context().resolved_server_args_dict()
        self.started_ns = int(psutil.Process().create_time() * 1e9)
        self.sources: list[Source] = []
        self.opened: dict[Path, Checkpoint] = {}  # files in no source: other loaders', and what a model opens itself
        self._is_watched = False
        self._is_choosing_files = False
        self._doubt: Unidentified | None = None
        self._in_sources: set[Path] = set()
        self._adapter_configs: dict[str, dict[str, Any]] = {}
        self._streaming: Any = None  # the source that the streamer is about to read
        self._wraps = contextlib.ExitStack()

    @property
    def adapters(self) -> dict[str, str]:
        """The path of each adapter that is given at the start, by SGLang's id for it."""
        paths = {}
        for ref in self.settings["lora_paths"] or ():
            if isinstance(ref, dict):
                paths[ref["lora_id"]] = ref["lora_path"]
            else:
                paths[ref.lora_id] = ref.lora_path
        return paths

    def watch(self) -> None:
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
        with contextlib.ExitStack() as wraps:  # all of them or none
            for owner, name, hook in hooks:
                wraps.callback(wrap(owner, name, hook))
            self._wraps = wraps.pop_all()
        self._is_watched = True

    def end(self) -> None:
        """Stop watching. Raises `Unidentified` if something was read that cannot be identified."""
        from sglang.srt.model_loader import loader

        self._wraps.close()
        if not self._is_watched:  # SGLANG_PLUGINS omits kvloom, which leaves the default loader's own record
            for (name, revision), (folder, files) in loader._checkpoint_files.items():
                self._add_source(name, revision, folder, files)
            if not self.sources or any(one.config and not one.config.folder for one in self.sources):
                raise Unidentified("only kvloom's plugin can identify this model, and SGLANG_PLUGINS omits it")
        if self._doubt:
            raise self._doubt

    def _on_default_loader(self, iterate: Callable[..., Any], loader: Any, source: Any, **options: Any) -> Any:
        from sglang.srt.model_loader.loader import loaded_checkpoint_files

        weights = iterate(loader, source, **options)  # it has chosen the files, and has yet to read them
        folder, files = loaded_checkpoint_files(source.model_or_path, source.revision)
        self._add_source(source.model_or_path, source.revision, folder, files)
        return weights

    def _on_choosing_files(self, choose: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """The loader opens each file here only to see whether it needs it."""
        self._is_choosing_files = True
        try:
            return choose(*args, **kwargs)
        finally:
            self._is_choosing_files = False

    def _on_streamer(self, iterate: Callable[..., Any], loader: Any, source: Any) -> Any:
        self._streaming = source
        return iterate(loader, source)

    def _on_streamed_files(self, iterate: Callable[..., Any], files: list[str], *args: Any, **kwargs: Any) -> Any:
        weights = iterate(files, *args, **kwargs)
        if self._streaming is None:  # a connector of the load format "remote", which gives no identity
            return weights
        name, revision = self._streaming.model_or_path, self._streaming.revision
        if all(map(os.path.isfile, files)):
            self._add_source(name, revision, os.path.dirname(files[0]), files)
            return weights
        with self._noting_doubt():
            config = self._config_of(name, revision, None)
            streamed = Streamed(config)
            self.sources.append(Source(name, streamed, config))
            return streamed.weights.passing(weights)
        return weights

    def _on_gguf(self, prepare: Callable[..., str], loader: Any, name: str) -> str:
        path = prepare(loader, name)
        self._add_opened(path)
        return path

    def _on_presharded(self, load: Callable[..., Any], loader: Any, model: Any, device: Any, folder: str) -> Any:
        self._add_opened(os.path.join(folder, loader.CHECKSUM_FILENAME))  # it says which tensor goes where
        return load(loader, model, device, folder)

    def _on_adapter_config(self, read: Callable[[str], dict[str, Any]], path: str) -> dict[str, Any]:
        config = read(path)
        self._adapter_configs[path] = copy.deepcopy(config)
        return config

    def _on_open(self, open_file: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        file = args[0] if args else kwargs.get("filename", kwargs.get("f"))
        if isinstance(file, str | os.PathLike) and os.path.isfile(file) and not self._is_choosing_files:
            self._add_opened(file)
        return open_file(*args, **kwargs)

    def _add_opened(self, file: str | os.PathLike[str]) -> None:
        path = Path(file).absolute()
        if path not in self._in_sources and path not in self.opened:
            with self._noting_doubt():
                self.opened[path] = Checkpoint(path.parent, [path], config=None, launched_ns=_launched_ns())

    def _add_source(self, name: str, revision: str | None, folder: str, files: Iterable[str]) -> None:
        root = Path(folder).absolute()
        paths = [Path(file).absolute() for file in files]
        self._in_sources.update(paths)
        for path in paths:
            self.opened.pop(path, None)
        with self._noting_doubt():
            config = self._config_of(name, revision, root)
            values: dict[str, Any] | Path | None = config.values if config else None
            if name in self.adapters.values():
                values = self._adapter_configs.get(name) or _adapter_config_file(name, root)
            checkpoint = Checkpoint(
                root,
                paths,
                config=values,
                others=config.files if config else None,
                loaded_after_ns=None if self._is_watched else self.started_ns,
                launched_ns=_launched_ns(),
            )
            self.sources.append(Source(name, checkpoint, config))

    def _config_of(self, name: str, revision: str | None, folder: Path | None) -> Config | None:
        is_model = name in (self.settings["model_path"], self.settings["speculative_draft_model_path"])
        return find_config(self.settings, name, revision, folder) if is_model else None

    @contextlib.contextmanager
    def _noting_doubt(self) -> Iterator[None]:
        """No fault of ours may stop the load."""
        try:
            yield
        except Unidentified as doubt:
            self._doubt = doubt
        except Exception as error:  # noqa: BLE001 (the engine boundary)
            self._doubt = Unidentified(f"cannot tell what is being loaded: {error!r}")


@functools.cache
def current_load() -> Load:
    return Load()


def _adapter_config_file(name: str, weights: Path) -> Path:
    commit = weights.name  # of a hub's snapshot
    return find_folder(name, commit, marker=_ADAPTER_CONFIG).absolute() / _ADAPTER_CONFIG


def _launched_ns() -> int | None:
    """A time that the ranks of a node have in common: SGLang puts that of its launch into the run's id."""
    seconds = re.search(r"\d+\.\d+", os.environ["SGLANG_RUN_ID"])
    return int(float(seconds[0]) * 1e9) if seconds else None
