"""Follows vLLM's loaders in a worker, to identify what each of them really loads.

| If the loader | the weights are identified by |
|---|---|
| reads local files, downloaded or not | the files that it chose, digested while they load |
| streams tensors, as from an object store | those tensors |
| fills this rank's parameters by itself | those parameters, before any kernel repacks them |
"""

import contextlib
import os
from collections.abc import Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import torch

from kvloom.checkpoint import (
    Checkpoint,
    CheckpointIdentity,
    Unidentified,
    code_files,
    combine_identities,
    files_fingerprint,
)
from kvloom.core.threads import ThreadPool
from kvloom.engines.identity import StreamedWeights, derive_fingerprint, tensor_checksums
from kvloom.engines.vllm import patches
from kvloom.engines.vllm.identity.config_files import recorded_config_files
from kvloom.engines.vllm.startup.support import WORKER_FAULT
from kvloom.engines.vllm.weight_samples import is_readable

# Files that some models open by themselves, without the loader.
FILES_READ_BY_MODELS = ("mask_embedding.pt", "audio_tokenizer/*.json", "audio_tokenizer/*model.*")
STOCK_WORKER_PACKAGES = ("vllm", "builtins", "abc", "typing")  # those of the base classes of vLLM's own workers

_digest_thread = ThreadPool("vllm-identity", 1)


class WeightsLoad:
    """One model's weights, as one rank loads them."""

    def __init__(self, model_config: Any, launched_ns: int | None) -> None:
        self.model_config = model_config
        self.is_shard = False  # its identity names only this rank's part of the weights
        self.streamed = StreamedWeights()
        self._launched_ns = launched_ns
        self._checkpoints: list[Checkpoint] = []  # the model's own, and then any secondary weights
        self._has_missed_files = False
        self._identity: Future[CheckpointIdentity] | None = None
        self._why_unidentified = WORKER_FAULT  # until the load has ended

    def identity(self) -> CheckpointIdentity:
        """Wait for the digests, and return the weights' identity, or raise `Unidentified`."""
        if self._identity is None:
            raise Unidentified(self._why_unidentified)
        return self._identity.result()

    def add_files(self, folder: Path, weight_files: list[Path]) -> None:
        """Start to digest the files that the loader has chosen."""
        had_missed_files = self._has_missed_files
        self._has_missed_files = True  # stays so if anything below fails
        is_secondary = bool(self._checkpoints)
        try:
            checkpoint = Checkpoint(
                folder,
                weight_files,
                config=None if is_secondary else recorded_config_files(self.model_config)["settings"],
                others={} if is_secondary else self._other_files(folder),
                launched_ns=self._launched_ns,
            )
        except Unidentified as error:
            self._why_unidentified = str(error)
            return
        self._checkpoints.append(checkpoint)
        self._has_missed_files = had_missed_files

    def finish(self, model: torch.nn.Module, *, loader_fills_parameters: bool) -> None:
        """End the load, as the loader has returned. The digests go on in the background while vLLM warms up."""
        if self._has_missed_files:
            return
        try:
            config_files = recorded_config_files(self.model_config)
            other_digests = config_files["digests"] | code_files(*{type(module) for module in model.modules()})
            if loader_fills_parameters and not self.streamed.digests:
                self.is_shard = True
                for name, tensor in model.state_dict().items():
                    self.streamed.add(name, tensor)
            if self.streamed.unreadable_tensor:
                raise Unidentified(f"the tensor {self.streamed.unreadable_tensor} cannot be read")
            if not (self._checkpoints or self.streamed.digests):
                raise Unidentified("the loader read no weights that kvloom could see")
        except Unidentified as error:
            self._why_unidentified = str(error)
            return
        self._identity = _digest_thread.submit(self._identify, config_files["settings"], other_digests)

    def _identify(self, settings: dict[str, Any], other_digests: dict[str, bytes]) -> CheckpointIdentity:
        if self.streamed.digests:
            return CheckpointIdentity(files_fingerprint(self.streamed.digests | other_digests, settings))
        main, *secondary = self._checkpoints
        identity = main.identify(other_digests)
        if not secondary:
            return identity

        def with_secondary(main_fingerprint: str, *secondary_fingerprints: str) -> str:
            return derive_fingerprint(main_fingerprint, {"secondary": secondary_fingerprints})

        # The legacy fingerprint left secondary weights out, so it must not be used.
        without_legacy = CheckpointIdentity(identity.fingerprint)
        return combine_identities(with_secondary, without_legacy, *(checkpoint.identify() for checkpoint in secondary))

    def _other_files(self, folder: Path) -> dict[str, Path]:
        """Return, by name, the files that shape the model though they are neither weights nor its configuration."""
        paths = [path for pattern in FILES_READ_BY_MODELS for path in folder.glob(pattern)]
        files = {os.path.relpath(path, folder): path for path in paths}
        overrides = self.model_config.hf_overrides
        if isinstance(overrides, dict) and overrides.get("quantization_config_file"):
            files["quantization_config_file"] = Path(overrides["quantization_config_file"])
        return files


class StartupLoads:
    """All that a worker loads as it starts. `patches.LoaderListener` documents the methods that vLLM's calls reach."""

    def __init__(self, config: Any, worker: Any) -> None:
        self.loads: list[WeightsLoad] = []
        self._running: WeightsLoad | None = None
        # A worker class with code of its own may change the weights between their load and the first step.
        packages = {base.__module__.partition(".")[0] for base in type(worker).__mro__}
        self._is_custom_worker = not packages.issubset(STOCK_WORKER_PACKAGES)
        self._checksums_when_loaded: dict[str, object] = {}
        config_time = config.instance_id.partition("_")[0]
        self._launched_ns = int(config_time) if config_time.isdecimal() else None

    def has_worker_changed_weights(self, worker: Any) -> bool:
        """Return whether a custom worker has changed a parameter since vLLM loaded it."""
        if not self._checksums_when_loaded:
            return False
        current = _parameter_checksums(worker.get_model())
        return any(name in current and current[name] != loaded for name, loaded in self._checksums_when_loaded.items())

    @contextlib.contextmanager
    def loading(self, loader: Any, model: Any, model_config: Any) -> Iterator[None]:
        loader_name = _class_name(loader)
        if loader_name not in patches.KNOWN_LOADERS:  # a subclass may read something else
            yield
            return
        load = WeightsLoad(model_config, self._launched_ns)
        self.loads.append(load)
        self._running = load
        try:
            yield
        finally:
            self._running = None
        load.finish(model, loader_fills_parameters=loader_name in (patches.SHARDED_LOADER, patches.TENSORIZER_LOADER))

    def on_files_chosen(self, loader: Any, chosen: Any) -> None:
        if self._running is None or _is_streaming(loader, self._running.model_config):
            return
        if isinstance(chosen, tuple):
            folder, files = chosen[:2]
        else:
            files = chosen
            folder = os.path.commonpath([os.path.dirname(file) for file in files])
        self._running.add_files(Path(folder), [Path(file) for file in files])

    def wrap_weights_iterator(self, loader: Any, weights: Any) -> Any:
        if self._running and _is_streaming(loader, self._running.model_config):
            return self._running.streamed.hash_while_streaming(weights)
        return weights

    def on_model_loaded(self, worker: Any) -> None:
        if self._is_custom_worker:
            self._checksums_when_loaded = _parameter_checksums(worker.get_model())


_startup_loads: StartupLoads | None = None  # one is enough, as the engines in a process start one after another


def follow_startup_loads(config: Any, worker: Any) -> None:
    """Start to follow a worker's loaders. Call it before the worker loads any weights."""
    global _startup_loads
    _startup_loads = StartupLoads(config, worker)
    patches.listen_to_loaders(_current_startup_loads)


def take_startup_loads() -> StartupLoads | None:
    """Return what has been followed, and follow no more. A later load is an update of the weights."""
    global _startup_loads
    startup_loads = _startup_loads
    _startup_loads = None
    return startup_loads


def _current_startup_loads() -> StartupLoads | None:
    return _startup_loads


def _is_streaming(loader: Any, model_config: Any) -> bool:
    """Return whether a loader's tensors come from anywhere but the files that it chose."""
    source = model_config.model_weights or model_config.model
    is_remote = _class_name(loader) == patches.RUNAI_LOADER and "://" in source
    return is_remote or loader.load_config.load_format in ("npcache", "tensorizer")


def _class_name(loader: Any) -> str:
    return f"{type(loader).__module__}.{type(loader).__qualname__}"


def _parameter_checksums(model: torch.nn.Module) -> dict[str, object]:
    """Return a checksum of each parameter that can be read, by its name and device."""
    readable = {f"{name} {weight.device}": weight for name, weight in model.named_parameters() if is_readable(weight)}
    return dict(zip(readable, tensor_checksums(list(readable.values())), strict=True))
