"""The fingerprint of a model or an adapter, from the files that its loader reads. It is the same in every engine.

    checkpoint = Checkpoint(folder, weight_files(folder))  # starts to digest them
    ...                                                     # the engine loads the same files
    identity = checkpoint.identify()                        # raises `Unidentified` if one has changed meanwhile

Invariant: a fingerprint is given only if each file had the same content from before it was loaded until afterwards.
"""

import contextlib
import inspect
import json
import os
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import Any

from kvloom.core import host
from kvloom.core.file_digests import Digest, Version, digest_file, first_release_digest, hub_blob, memo_folder
from kvloom.core.fingerprint import fingerprint, normalise_config
from kvloom.core.threads import ThreadPool

_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".gguf")
_TRAINING_STATE = ("training_args", "optimizer", "scheduler", "scaler", "rng_state")
_QUANTISATION = ("quant_config.json", "quantize_config.json")
_WHERE_FROM = ("base_model_name_or_path", "revision", "peft_version", "auto_mapping")  # in an adapter's settings
_IN_FORMER_FINGERPRINT = (*_WEIGHTS, *_QUANTISATION, ".index.json", "params.json", ".py")
_SMALL_BYTES = 1 << 20  # such a file is digested before the load, and not beside it
_UNLOADED_BYTES = 1 << 30  # with twice the loaded bytes, the most that is read only for a former fingerprint

_threads = ThreadPool("digest", min(host.cores(), 8))


class Unidentified(Exception):
    """The files do not say what the weights are."""


@dataclass(frozen=True)
class Identity:
    """KV is stored under `fingerprint`. It is also looked up under `former`, if there is one.

    The first release of kvloom digested all weights and code in a folder, loaded or not. `former` is that fingerprint,
    where it differs and did cover all that is loaded.
    """

    fingerprint: str
    former: str | None = None

    @property
    def names(self) -> list[str]:
        """The fingerprints to look up, in order."""
        return [self.fingerprint, self.former] if self.former else [self.fingerprint]

    def map(self, derive: Callable[[str], str]) -> "Identity":
        return Identity(*map(derive, self.names))


def combine(derive: Callable[..., str], *parts: Identity) -> Identity:
    """The identity of something that is made of several checkpoints, whose fingerprints `derive` is called with."""
    current = derive(*(part.fingerprint for part in parts))
    former = derive(*(part.names[-1] for part in parts))
    return Identity(current, None if former == current else former)


class Checkpoint:
    """The files of one load, which are digested in the background from now on. Raises `Unidentified`.

    `weights` are the files that the loader reads, in `folder` or below it. Their index, `config` and the folder's
    quantisation settings count too. `others` are more files that it reads, by any name that is the same on each node.
    `config` is a JSON file, or what the engine has already read from one, or None for weights that have none.

    Make it before the loader opens the files. If that is too late, give the time at which the load began as
    `loaded_after_ns`. A file whose mode or owner was set since then passes only if this node has digested it before.
    Ranks that give one `launched_ns` also share their digests of files in RAM, which are not kept over a restart.
    """

    def __init__(
        self,
        folder: Path,
        weights: Iterable[Path],
        *,
        config: str | Path | Mapping[str, Any] | None = "config.json",
        others: Mapping[str, Path] | None = None,
        loaded_after_ns: int | None = None,
        launched_ns: int | None = None,
    ) -> None:
        self._folder = folder
        with _reading(folder):
            paths = {os.path.relpath(path, folder): path for path in weights}
            if not paths:
                raise Unidentified(f"{folder} has no weights")
            paths |= {path.name: path for path in _settings_files(folder, paths)}
            paths |= others or {}
            self._files = {name: _File(path, loaded_after_ns, launched_ns) for name, path in paths.items()}
            self._checked = list(self._files.values())
            self.settings: dict[str, Any]
            if isinstance(config, str | Path):
                self._checked.append(_File(folder / config, loaded_after_ns, launched_ns))
                self.settings = json.loads((folder / config).read_bytes())
            else:
                self.settings = dict(config or {})
        self._unloaded = None if config is None else self._digest_unloaded()

    def identify(self, code: Mapping[str, bytes] | None = None) -> Identity:
        """Wait for the digests, once the load has ended. `code` has more digests, as from `code_files`."""
        with _reading(self._folder):
            ended_ns = time.time_ns()
            for file in self._checked:
                file.sha256()
            for check in [_threads.submit(file.check, ended_ns) for file in self._checked]:
                check.result()
        digests = {name: file.sha256() for name, file in self._files.items()} | dict(code or {})
        current = files_fingerprint(digests, self.settings)
        former = self._former_fingerprint(digests)
        return Identity(current, None if former == current else former)

    def _digest_unloaded(self) -> dict[str, Future[str | None]] | None:
        """Start on the other files that a former fingerprint covers. None if that said nothing of this load."""
        try:
            listed = {path.name: path for path in self._folder.iterdir() if path.name.endswith(_IN_FORMER_FINGERPRINT)}
            unloaded = {name: path for name, path in listed.items() if name not in self._files}
            unloaded_bytes = sum(path.stat().st_size for path in unloaded.values() if not hub_blob(path))
        except OSError:
            return None
        if not self._files.keys() <= listed.keys():
            return None
        # Both formats had one fingerprint, though they may differ. What was stored under it came from the usual one.
        if _has_safetensors(listed) and not _has_safetensors(self._files):
            return None
        is_affordable = unloaded_bytes <= 2 * sum(file.size for file in self._files.values()) + _UNLOADED_BYTES
        return {name: _threads.submit(_digest_unloaded, path, is_affordable) for name, path in unloaded.items()}

    def _former_fingerprint(self, loaded: Mapping[str, bytes]) -> str | None:
        if self._unloaded is None:
            return None
        digests = {name: file.sha256() for name, file in self._files.items()}
        for name, pending in self._unloaded.items():
            if (digest := pending.result()) is None:
                return None
            digests[name] = bytes.fromhex(digest)
        return files_fingerprint(digests, self.settings) if loaded.items() <= digests.items() else None


class _File:
    """One file of a load, as it was when the load began."""

    def __init__(self, path: Path, loaded_after_ns: int | None, launched_ns: int | None) -> None:
        self._path = path
        self._loaded_after_ns = loaded_after_ns
        self._status = path.stat()
        self.size = self._status.st_size
        blob = hub_blob(path)
        self._blob_sha256 = blob if blob and len(blob) == 64 else None
        self._is_in_doubt = False  # whether it was only its mode or owner that changed between the load and now
        if loaded_after_ns and not blob:
            if _was_replaced(path, loaded_after_ns) or self._status.st_mtime_ns > loaded_after_ns:
                raise self._changed()
            self._is_in_doubt = self._status.st_ctime_ns > loaded_after_ns
        self._digest: Future[Digest] = Future()
        if self._blob_sha256:
            return
        if self.size <= _SMALL_BYTES:
            self._digest.set_result(digest_file(path, time.time_ns()))
        else:
            self._digest = _threads.submit(digest_file, path, launched_ns or time.time_ns())

    def sha256(self) -> bytes:
        return bytes.fromhex(self._blob_sha256 or self._digest.result().sha256)

    def check(self, ended_ns: int) -> None:
        """Raise `Unidentified` unless the file is as it was. If its times leave a doubt, it is read again."""
        first = None if self._blob_sha256 else self._digest.result()
        status = self._path.stat()
        if Version.of(status) != Version.of(self._status):
            raise self._changed()
        if first and self._is_in_doubt and first.unchanged_since_ns > (self._loaded_after_ns or 0):
            raise self._changed()
        is_untouched = status.st_ctime_ns == self._status.st_ctime_ns and (first is None or first.shows_writes)
        if not is_untouched and digest_file(self._path, ended_ns).sha256 != self.sha256().hex():
            raise self._changed()

    def _changed(self) -> Unidentified:
        return Unidentified(f"{self._path} changed while the model was loading")


def find_folder(
    name: str, revision: str | None = None, cache_dir: str | None = None, marker: str = "config.json"
) -> Path:
    """A local folder, or the snapshot of a Hugging Face repository that has been downloaded. It uses no network.

    A branch may have moved since a load, so give the commit that was loaded as `revision`.
    """
    if (path := Path(name).expanduser()).is_dir():
        return path
    from huggingface_hub import try_to_load_from_cache

    for cache in dict.fromkeys((cache_dir, None)):  # engines download only the weights to a directory of their own
        with contextlib.suppress(ValueError):
            if isinstance(found := try_to_load_from_cache(name, marker, cache, revision), str):
                return Path(found).parent
    raise Unidentified(f"{name} is not a folder on this machine")


def weight_files(folder: Path) -> list[Path]:
    """The files that vLLM's and SGLang's default loaders choose. Prefer to ask the loader itself."""
    with _reading(folder):
        if (index := folder / "model.safetensors.index.json").exists():
            return [folder / name for name in sorted(_shards(index))]
        for suffix in _WEIGHTS:
            if files := [path for path in folder.glob(f"*{suffix}") if not path.name.startswith(_TRAINING_STATE)]:
                return sorted(files)
    return []


def code_files(*classes: type) -> dict[str, bytes]:
    """The digests of the remote code that defines these classes, from whichever repository or subfolder it came.

    They are of the copies that transformers imported, and of all that those import in turn.
    """
    remote = [kind for one in classes for kind in one.__mro__ if kind.__module__.startswith("transformers_modules.")]
    if not remote:
        return {}
    from transformers.dynamic_module_utils import get_relative_import_files

    found: dict[str, set[bytes]] = {}
    try:
        for module in {inspect.getfile(kind) for kind in remote}:
            for path in map(Path, (module, *get_relative_import_files(module))):
                found.setdefault(path.name, set()).add(sha256(path.read_bytes()).digest())
    except (OSError, TypeError) as error:
        raise Unidentified(f"cannot read the model's code: {error}") from None
    return {name: b"".join(sorted(digests)) for name, digests in found.items()}


def checkpoint_fingerprint(folder: Path, config: str = "config.json", loaded_after_ns: int | None = None) -> str:
    """The fingerprint of a folder, for an engine that does not say which files it reads."""
    with _reading(folder):
        has_code = "auto_map" in json.loads((folder / config).read_bytes())
        code = {os.path.relpath(path, folder): path for path in folder.rglob("*.py")} if has_code else {}
    checkpoint = Checkpoint(folder, weight_files(folder), config=config, others=code, loaded_after_ns=loaded_after_ns)
    return checkpoint.identify().fingerprint


def files_fingerprint(digests: Mapping[str, bytes], settings: Mapping[str, Any]) -> str:
    """The fingerprint of files, given by their names and SHA-256, and of the configuration that goes with them."""
    # PEFT writes its sets as lists, in an order that differs from run to run.
    settings = {k: sorted(v) if k == "target_modules" and isinstance(v, list) else v for k, v in settings.items()}
    return fingerprint(digests, {k: v for k, v in normalise_config(settings).items() if k not in _WHERE_FROM})


def file_digests(files: Iterable[Path]) -> dict[str, bytes]:
    """The SHA-256 of each file as it is now, by its name."""
    pending = {path.name: _threads.submit(digest_file, path, time.time_ns()) for path in files}
    return {name: bytes.fromhex(digest.result().sha256) for name, digest in pending.items()}


def recall(name: str) -> bytes | None:
    """A SHA-256 digest that `remember` was given, perhaps by another process."""
    with contextlib.suppress(OSError):
        if len(digest := (memo_folder() / name).read_bytes()) == 32:
            return digest
    return None


def remember(name: str, digest: bytes) -> None:
    with contextlib.suppress(OSError):  # the home may be read-only
        memo_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        (temporary := memo_folder() / uuid.uuid4().hex).write_bytes(digest)
        temporary.replace(memo_folder() / name)


@contextlib.contextmanager
def _reading(folder: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        raise Unidentified(f"cannot read {folder}: {error}") from None


def _settings_files(folder: Path, weights: Mapping[str, Path]) -> Iterator[Path]:
    for path in folder.iterdir():
        is_their_index = path.name.endswith(".index.json") and not _shards(path).isdisjoint(weights)
        if is_their_index or path.name.endswith(_QUANTISATION):
            yield path


def _has_safetensors(names: Iterable[str]) -> bool:
    return any(name.endswith(".safetensors") for name in names)


def _shards(index: Path) -> set[str]:
    """The files that an index names. A file that only has the name of an index names none."""
    try:
        return set(map(os.path.normpath, json.loads(index.read_bytes())["weight_map"].values()))
    except (ValueError, LookupError, TypeError, AttributeError):
        return set()


def _digest_unloaded(path: Path, is_affordable: bool) -> str | None:
    with contextlib.suppress(OSError):
        if (blob := hub_blob(path)) and len(blob) == 64:
            return blob
        if is_affordable or path.stat().st_size <= _SMALL_BYTES:
            return digest_file(path, time.time_ns()).sha256
        return first_release_digest(path)
    return None


def _was_replaced(path: Path, since_ns: int) -> bool:
    """Whether a link was made, or a file or folder renamed, anywhere on the way to a file.

    A rename sets the change time of what it moves, and the modification time of the folder that it moves it to.
    """
    absolute = path.absolute()
    real = path.resolve()
    for step in {absolute, *absolute.parents, real, *real.parents}:
        status = step.lstat()
        if step.is_symlink() and status.st_mtime_ns > since_ns:
            return True
        only_gained_files = step.is_dir() and not step.is_symlink() and status.st_ctime_ns == status.st_mtime_ns
        if status.st_ctime_ns > since_ns and step.parent.stat().st_mtime_ns > since_ns and not only_gained_files:
            return True
    return False
