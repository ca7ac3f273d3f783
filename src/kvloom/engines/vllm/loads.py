"""Follows vLLM's loaders in a worker, to identify what each of them really loads.

| The loader | Is known by |
|---|---|
| reads local files, downloaded or not | the files that it chose, digested beside the load |
| streams tensors, as from an object store | those tensors |
| fills this rank's parameters by itself | those parameters, before any kernel repacks them |
"""

import functools
import os
from collections.abc import Generator, Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from kvloom.checkpoint import Checkpoint, Identity, Unidentified, code_files, combine, files_fingerprint
from kvloom.core.threads import ThreadPool
from kvloom.engines.identity import StreamedWeights, specialise
from kvloom.engines.vllm.config_files import config_files
from kvloom.engines.vllm.model_state import parameter_checksums
from kvloom.engines.vllm.patches import Arguments, wrap

_PACKAGE = "vllm.model_executor.model_loader"
_DEFAULT = f"{_PACKAGE}.default_loader.DefaultModelLoader"
_RUNAI = f"{_PACKAGE}.runai_streamer_loader.RunaiModelStreamerLoader"
_SHARDED = f"{_PACKAGE}.sharded_state_loader.ShardedStateLoader"
_TENSORIZER = f"{_PACKAGE}.tensorizer_loader.TensorizerLoader"
_READ_BY_MODELS = ("mask_embedding.pt", "audio_tokenizer/*.json", "audio_tokenizer/*model.*")  # past the loader
_NOT_OWN = ("vllm", "builtins", "abc", "typing")  # packages of a worker's classes

_finisher = ThreadPool("vllm-identity", 1)


class Load:
    """One model's weights, as one rank loads them."""

    def __init__(self, model_config: Any, launched_ns: int | None) -> None:
        self.model_config = model_config
        self.is_share = False  # it names only this rank's part of the weights
        self._launched_ns = launched_ns
        self._sources: list[Checkpoint] = []  # the model's own, and then any secondary weights
        self._streamed = StreamedWeights()
        self._doubt = "a fault in kvloom, which is in a worker's log"  # until the load has ended
        self._identity: Future[Identity] | None = None
        self._is_whole = True  # no file that the loader chose has been missed

    def identity(self) -> Identity:
        """Wait for the digests. Raises `Unidentified`."""
        if self._identity is None:
            raise Unidentified(self._doubt)
        return self._identity.result()

    def add_files(self, folder: Path, weights: list[Path]) -> None:
        was_whole, self._is_whole = self._is_whole, False  # should this fail
        try:
            is_first = not self._sources
            checkpoint = Checkpoint(
                folder,
                weights,
                config=config_files(self.model_config)["settings"] if is_first else None,
                others=self._other_files(folder) if is_first else {},
                launched_ns=self._launched_ns,
            )
        except Unidentified as doubt:
            self._doubt = str(doubt)
            return
        self._sources.append(checkpoint)
        self._is_whole = was_whole

    def follow_stream(self, weights: Any) -> Iterator[Any]:
        return self._streamed.passing(weights)

    def end(self, model: Any, fills_parameters: bool) -> None:
        """The loader has returned. The digests go on in the background, while vLLM warms up."""
        if not self._is_whole:
            return
        try:
            files = config_files(self.model_config)
            others = files["digests"] | code_files(*{type(module) for module in model.modules()})
            if fills_parameters and not self._streamed.digests:
                self.is_share = True
                for name, tensor in model.state_dict().items():
                    self._streamed.add(name, tensor)
            if self._streamed.unreadable:
                raise Unidentified(f"the tensor {self._streamed.unreadable} cannot be read")
            if not (self._sources or self._streamed.digests):
                raise Unidentified("the loader read no weights that kvloom could see")
        except Unidentified as doubt:
            self._doubt = str(doubt)
            return
        self._identity = _finisher.submit(self._identify, files["settings"], others)

    def _identify(self, settings: dict[str, Any], others: dict[str, bytes]) -> Identity:
        if self._streamed.digests:
            return Identity(files_fingerprint(self._streamed.digests | others, settings))
        own, *secondary = self._sources
        if not secondary:
            return own.identify(others)
        # The first release left secondary weights out, so its fingerprint does not count.
        parts = [Identity(own.identify(others).fingerprint), *(source.identify() for source in secondary)]
        return combine(lambda first, *rest: specialise(first, {"secondary": rest}), *parts)

    def _other_files(self, folder: Path) -> dict[str, Path]:
        found = {os.path.relpath(path, folder): path for pattern in _READ_BY_MODELS for path in folder.glob(pattern)}
        overrides = self.model_config.hf_overrides
        if isinstance(overrides, dict) and (path := overrides.get("quantization_config_file")):
            found["quantization_config_file"] = Path(path)
        return found


class Loads:
    """All that a worker has loaded for its start."""

    def __init__(self, config: Any, worker: Any) -> None:
        self.done: list[Load] = []
        self.running: Load | None = None
        # If the worker has code of its own, which may change the weights between their load and the first step.
        self.checksums_when_loaded: dict[str, object] = {}
        self.has_own_code = any(kind.__module__.partition(".")[0] not in _NOT_OWN for kind in type(worker).__mro__)
        started = config.instance_id.partition("_")[0]  # when the configuration was made
        self.launched_ns = int(started) if started.isdecimal() else None


_current: Loads | None = None  # engines in one process start one after another


def follow_loads(config: Any, worker: Any) -> None:
    """Call it before the worker loads any weights."""
    global _current
    _current = Loads(config, worker)
    _wrap_loaders()


def take_loads() -> Loads | None:
    """Return what has been followed, and follow no more. A later load is an update of the weights."""
    global _current
    loads, _current = _current, None
    return loads


@functools.cache
def _wrap_loaders() -> None:
    otherwise = "the KV of a model that it loads is reused only within this run of the engine"
    for loader in (_DEFAULT, _RUNAI, _SHARDED, _TENSORIZER):
        wrap(loader, "load_weights", _around_load, parameters=["model", "model_config"], otherwise=otherwise)
    for loader in (_DEFAULT, _RUNAI):
        wrap(loader, "_prepare_weights", _around_choice, otherwise=otherwise)
    for loader in (_DEFAULT, _RUNAI, _TENSORIZER):
        wrap(loader, "_get_weights_iterator", _around_iterator, otherwise=otherwise)
    otherwise = "changes that a worker class makes to the weights as it starts go unseen"
    wrap("vllm.v1.worker.gpu_worker.Worker", "load_model", _around_workers_load, otherwise=otherwise)


def _around_load(arguments: Arguments) -> Generator[None, Any, None]:
    loads, loader = _current, _name_of(arguments["self"])
    if loads is None or loader not in (_DEFAULT, _RUNAI, _SHARDED, _TENSORIZER):  # a subclass may change what it reads
        return
    load = Load(arguments["model_config"], loads.launched_ns)
    loads.done.append(load)
    loads.running = load
    try:
        yield
    finally:
        loads.running = None
    load.end(arguments["model"], fills_parameters=loader in (_SHARDED, _TENSORIZER))


def _around_choice(arguments: Arguments) -> Generator[None, Any, None]:
    """A loader has chosen its files, and downloaded them if need be. It opens them next."""
    chosen = yield
    if not (_current and _current.running) or _streams(arguments["self"], _current.running):
        return
    if isinstance(chosen, tuple):
        folder, files = chosen[:2]
    else:
        folder, files = os.path.commonpath([os.path.dirname(file) for file in chosen]), chosen
    _current.running.add_files(Path(folder), list(map(Path, files)))


def _around_iterator(arguments: Arguments) -> Generator[None, Any, Any]:
    weights = yield
    if _current and _current.running and _streams(arguments["self"], _current.running):
        return _current.running.follow_stream(weights)
    return None


def _around_workers_load(arguments: Arguments) -> Generator[None, Any, None]:
    yield
    if _current and _current.has_own_code:
        _current.checksums_when_loaded = parameter_checksums(arguments["self"].get_model())


def _streams(loader: Any, load: Load) -> bool:
    """Whether a loader's tensors come from anywhere but the files that it chose."""
    source = load.model_config.model_weights or load.model_config.model
    is_remote = _name_of(loader) == _RUNAI and "://" in source
    return is_remote or loader.load_config.load_format in ("npcache", "tensorizer")


def _name_of(loader: Any) -> str:
    return f"{type(loader).__module__}.{type(loader).__qualname__}"
