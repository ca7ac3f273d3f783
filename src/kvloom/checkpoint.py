"""The fingerprint of a model or a LoRA adapter, from the files that its loader reads. It is the same in every engine.

    checkpoint = Checkpoint(folder, weight_files(folder))  # starts to hash the files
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
from kvloom.core.file_digests import (
    FileDigest,
    FileVersion,
    digest_file,
    first_release_digest,
    hub_blob_name,
    memo_folder,
)
from kvloom.core.fingerprint import compute_fingerprint, normalise_config
from kvloom.core.threads import ThreadPool

_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".gguf")  # in the order that loaders prefer them
_TRAINING_STATE_PREFIXES = ("training_args", "optimizer", "scheduler", "scaler", "rng_state")
_QUANTISATION_CONFIGS = ("quant_config.json", "quantize_config.json")
_INDEX_SUFFIX = ".index.json"
# These fields of an adapter's configuration say where it came from, and not what it computes.
_ADAPTER_ORIGIN_FIELDS = ("base_model_name_or_path", "revision", "peft_version", "auto_mapping")

_SHA256_BYTES = 32
_SMALL_FILE_BYTES = 1 << 20  # Such a file is hashed before the load, and not during it.
_MAX_HASH_THREADS = 8

# A legacy fingerprint covers every file in the folder whose name ends like this.
_LEGACY_SUFFIXES = (*_WEIGHT_SUFFIXES, *_QUANTISATION_CONFIGS, _INDEX_SUFFIX, "params.json", ".py")
# The most that is read only for a legacy fingerprint is this, plus twice the bytes that are loaded.
_LEGACY_READ_ALLOWANCE_BYTES = 1 << 30

_hash_threads = ThreadPool("digest", min(host.available_cores(), _MAX_HASH_THREADS))


class Unidentified(Exception):
    """The weights cannot be identified: their files are missing, are unreadable, or changed during the load."""


@dataclass(frozen=True)
class CheckpointIdentity:
    """A checkpoint's fingerprints. KV is stored under `fingerprint`, and looked up under each of `names`.

    The first release of kvloom hashed all weights and code in a folder, loaded or not, and tiers may have KV under
    that legacy fingerprint. It is given where it differs from `fingerprint`, and did cover all that is loaded.
    """

    fingerprint: str
    legacy_fingerprint: str | None = None  # the legacy fingerprint

    @property
    def names(self) -> list[str]:
        """The fingerprints to look up, in order."""
        return [self.fingerprint, self.legacy_fingerprint] if self.legacy_fingerprint else [self.fingerprint]

    def map(self, derive: Callable[[str], str]) -> "CheckpointIdentity":
        """Return the identity with `derive` applied to each of its fingerprints."""
        return CheckpointIdentity(
            derive(self.fingerprint), derive(self.legacy_fingerprint) if self.legacy_fingerprint else None
        )


def combine_identities(derive: Callable[..., str], *parts: CheckpointIdentity) -> CheckpointIdentity:
    """Return the identity of a model made of several checkpoints. `derive` is called with a fingerprint of each."""
    current = derive(*(part.fingerprint for part in parts))
    legacy = derive(*(part.legacy_fingerprint or part.fingerprint for part in parts))
    return CheckpointIdentity(current, None if legacy == current else legacy)


class Checkpoint:
    """The files of one load, which are hashed in the background from now on.

    Make it before the loader opens the files, and call `identify` when the load has ended. Both raise `Unidentified`.

    Args:
        folder: The checkpoint's folder. The weights' index and any quantisation settings in it count too.
        weights: The files that the loader reads, in `folder` or below it.
        config: A JSON file, or what the engine has already read from one, or None for weights that have none.
        others: More files that the loader reads, by any name that is the same on each node.
        loaded_after_ns: When the load began, if that was before now. A file whose mode or owner was set since then
            passes only if this node has hashed it before.
        launched_ns: When the engine was launched. Ranks that give the same time also share their digests of files in
            RAM, which are not kept over a restart.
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
        self.settings: dict[str, Any]  # the content of `config`
        with _unidentified_on_error(folder):
            paths = {os.path.relpath(path, folder): path for path in weights}
            if not paths:
                raise Unidentified(f"{folder} has no weights")
            paths |= _index_and_quantisation_files(folder, weight_names=paths.keys())
            paths |= others or {}
            self._files = {name: _LoadedFile(path, loaded_after_ns, launched_ns) for name, path in paths.items()}

            # The configuration must not change either, but it is its normalised content that is fingerprinted.
            self._watched_files = list(self._files.values())
            if isinstance(config, str | Path):
                self._watched_files.append(_LoadedFile(folder / config, loaded_after_ns, launched_ns))
                self.settings = json.loads((folder / config).read_bytes())
            else:
                self.settings = dict(config or {})
        self._unloaded_digests = None if config is None else self._start_hashing_unloaded_files()

    def identify(self, code: Mapping[str, bytes] | None = None) -> CheckpointIdentity:
        """Wait for the digests, check that no file has changed, and return the identity.

        `code` has more digests to cover, such as those from `code_files`.
        """
        with _unidentified_on_error(self._folder):
            self._check_unchanged()
        digests = self._loaded_digests() | dict(code or {})
        current = files_fingerprint(digests, self.settings)
        legacy = self._legacy_fingerprint(must_cover=digests)
        return CheckpointIdentity(current, None if legacy == current else legacy)

    def _check_unchanged(self) -> None:
        load_ended_ns = time.time_ns()
        # Wait for the digests here, so that no check waits for one on a thread of the same pool.
        for file in self._watched_files:
            file.sha256()
        checks = [_hash_threads.submit(file.check_unchanged, load_ended_ns) for file in self._watched_files]
        for check in checks:
            check.result()

    def _loaded_digests(self) -> dict[str, bytes]:
        return {name: file.sha256() for name, file in self._files.items()}

    def _start_hashing_unloaded_files(self) -> dict[str, Future[str | None]] | None:
        """Start to hash the files that only the legacy fingerprint covers. Return None if it cannot be used."""
        try:
            covered = {path.name: path for path in self._folder.iterdir() if path.name.endswith(_LEGACY_SUFFIXES)}
            unloaded = {name: path for name, path in covered.items() if name not in self._files}
            unloaded_bytes = sum(path.stat().st_size for path in unloaded.values() if not hub_blob_name(path))
        except OSError:
            return None
        if not self._files.keys() <= covered.keys():
            return None
        # A folder's two formats had one legacy fingerprint, though they may differ. Its KV came from the safetensors.
        if _has_safetensors(covered) and not _has_safetensors(self._files):
            return None

        loaded_bytes = sum(file.size for file in self._files.values())
        may_read_large_files = unloaded_bytes <= 2 * loaded_bytes + _LEGACY_READ_ALLOWANCE_BYTES
        return {
            name: _hash_threads.submit(_digest_unloaded_file, path, may_read_large_files)
            for name, path in unloaded.items()
        }

    def _legacy_fingerprint(self, must_cover: Mapping[str, bytes]) -> str | None:
        """Return the legacy fingerprint, or None if it is unknown or leaves out one of the digests `must_cover`."""
        if self._unloaded_digests is None:
            return None
        digests = self._loaded_digests()
        for name, pending in self._unloaded_digests.items():
            digest = pending.result()
            if digest is None:
                return None
            digests[name] = bytes.fromhex(digest)
        if not must_cover.items() <= digests.items():
            return None
        return files_fingerprint(digests, self.settings)


class _LoadedFile:
    """One file of a load: its status and its digest from when the load began."""

    def __init__(self, path: Path, loaded_after_ns: int | None, launched_ns: int | None) -> None:
        self._path = path
        self._initial_status = path.stat()
        self.size = self._initial_status.st_size
        blob = hub_blob_name(path)
        self._blob_sha256 = _sha256_in_blob_name(blob)

        # A new change time with an old modification time is a new mode or owner, or else a write whose date was set
        # back. Only a digest from before the load can tell which.
        self._needs_digest_from_before_ns: int | None = None
        if loaded_after_ns and not blob:
            if _was_replaced(path, loaded_after_ns) or self._initial_status.st_mtime_ns > loaded_after_ns:
                raise self._changed_error()
            if self._initial_status.st_ctime_ns > loaded_after_ns:
                self._needs_digest_from_before_ns = loaded_after_ns

        self._digest: Future[FileDigest] = Future()  # is not used for a blob whose name is its digest
        if self._blob_sha256:
            return
        if self.size <= _SMALL_FILE_BYTES:
            self._digest.set_result(digest_file(path, time.time_ns()))
        else:
            self._digest = _hash_threads.submit(digest_file, path, launched_ns or time.time_ns())

    def sha256(self) -> bytes:
        """Wait for the file's SHA-256, and return it."""
        return bytes.fromhex(self._blob_sha256 or self._digest.result().sha256)

    def check_unchanged(self, load_ended_ns: int) -> None:
        """Raise `Unidentified` unless the file is as it was. If its times cannot prove that, it is hashed again."""
        digest = None if self._blob_sha256 else self._digest.result()
        status = self._path.stat()
        if FileVersion.from_stat(status) != FileVersion.from_stat(self._initial_status):
            raise self._changed_error()
        deadline_ns = self._needs_digest_from_before_ns
        if digest and deadline_ns and digest.unchanged_since_ns > deadline_ns:
            raise self._changed_error()

        times_show_writes = digest is None or digest.shows_writes
        if times_show_writes and status.st_ctime_ns == self._initial_status.st_ctime_ns:
            return
        if digest_file(self._path, load_ended_ns).sha256 != self.sha256().hex():
            raise self._changed_error()

    def _changed_error(self) -> Unidentified:
        return Unidentified(f"{self._path} changed while the model was loading")


# Finding a checkpoint's files.


def find_folder(
    name: str, revision: str | None = None, cache_dir: str | None = None, marker: str = "config.json"
) -> Path:
    """Return the local folder `name`, or the downloaded snapshot of that Hugging Face repository. It uses no network.

    A branch may have moved since a load, so give the commit that was loaded as `revision`. `marker` is a file that the
    snapshot must have.
    """
    path = Path(name).expanduser()
    if path.is_dir():
        return path
    from huggingface_hub import try_to_load_from_cache

    # Engines download only the weights to a directory of their own, so the default cache is tried too.
    for cache in dict.fromkeys((cache_dir, None)):
        with contextlib.suppress(ValueError):  # `name` is not a valid repository id.
            marker_path = try_to_load_from_cache(name, marker, cache, revision)
            if isinstance(marker_path, str):
                return Path(marker_path).parent
    raise Unidentified(f"{name} is not a folder on this machine")


def weight_files(folder: Path) -> list[Path]:
    """Return the files that vLLM's and SGLang's default loaders choose. Prefer to ask the loader itself."""
    with _unidentified_on_error(folder):
        index = folder / "model.safetensors.index.json"
        if index.exists():
            return [folder / name for name in sorted(_shards_in_index(index))]
        for suffix in _WEIGHT_SUFFIXES:
            files = [path for path in folder.glob(f"*{suffix}") if not path.name.startswith(_TRAINING_STATE_PREFIXES)]
            if files:
                return sorted(files)
    return []


def _index_and_quantisation_files(folder: Path, weight_names: Iterable[str]) -> dict[str, Path]:
    """Return, by name, the files in `folder` that tell a loader how to read these weights."""
    files = {}
    for path in folder.iterdir():
        is_their_index = path.name.endswith(_INDEX_SUFFIX) and not _shards_in_index(path).isdisjoint(weight_names)
        if is_their_index or path.name.endswith(_QUANTISATION_CONFIGS):
            files[path.name] = path
    return files


def _shards_in_index(index: Path) -> set[str]:
    """Return the names of the files that an index lists. A file that only has the name of an index lists none."""
    try:
        weight_map = json.loads(index.read_bytes())["weight_map"]
        return {os.path.normpath(shard) for shard in weight_map.values()}
    except (ValueError, LookupError, TypeError, AttributeError):
        return set()


def _has_safetensors(names: Iterable[str]) -> bool:
    return any(name.endswith(".safetensors") for name in names)


# Fingerprints and digests.


def checkpoint_fingerprint(folder: Path, config: str = "config.json", loaded_after_ns: int | None = None) -> str:
    """Return the fingerprint of a folder, for an engine that does not say which files it reads."""
    code = {}
    with _unidentified_on_error(folder):
        has_remote_code = "auto_map" in json.loads((folder / config).read_bytes())
        if has_remote_code:
            code = {os.path.relpath(path, folder): path for path in folder.rglob("*.py")}
    checkpoint = Checkpoint(folder, weight_files(folder), config=config, others=code, loaded_after_ns=loaded_after_ns)
    return checkpoint.identify().fingerprint


def files_fingerprint(digests: Mapping[str, bytes], settings: Mapping[str, Any]) -> str:
    """Return the fingerprint of files, given by name and SHA-256, and of the configuration that goes with them."""
    config = {name: value for name, value in normalise_config(settings).items() if name not in _ADAPTER_ORIGIN_FIELDS}
    # PEFT writes this set as a list, in an order that differs from run to run.
    if isinstance(config.get("target_modules"), list):
        config["target_modules"] = sorted(config["target_modules"])
    return compute_fingerprint(digests, config)


def file_digests(files: Iterable[Path]) -> dict[str, bytes]:
    """Return the SHA-256 of each file as it is now, by the file's name."""
    pending = {path.name: _hash_threads.submit(digest_file, path, time.time_ns()) for path in files}
    return {name: bytes.fromhex(future.result().sha256) for name, future in pending.items()}


def code_files(*classes: type) -> dict[str, bytes]:
    """Return, by file name, the digests of the remote code that defines these classes and their bases.

    The files are the copies that transformers imported, from whichever repository or subfolder they came, and all that
    those import in turn.
    """
    remote_classes = [
        base for cls in classes for base in cls.__mro__ if base.__module__.startswith("transformers_modules.")
    ]
    if not remote_classes:
        return {}
    from transformers.dynamic_module_utils import get_relative_import_files

    digests_by_name: dict[str, set[bytes]] = {}  # Two repositories may each have a file of one name.
    try:
        for module_file in {inspect.getfile(cls) for cls in remote_classes}:
            for path in map(Path, (module_file, *get_relative_import_files(module_file))):
                digests_by_name.setdefault(path.name, set()).add(sha256(path.read_bytes()).digest())
    except (OSError, TypeError) as error:
        raise Unidentified(f"cannot read the model's code: {error}") from None
    return {name: b"".join(sorted(digests)) for name, digests in digests_by_name.items()}


def save_digest(name: str, digest: bytes) -> None:
    """Save a SHA-256 digest under `name`, for any later process of this user. With a read-only home, do nothing."""
    folder = memo_folder()
    with contextlib.suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        temporary = folder / uuid.uuid4().hex
        temporary.write_bytes(digest)
        temporary.replace(folder / name)


def load_saved_digest(name: str) -> bytes | None:
    """Return the SHA-256 digest that was saved under `name`, or None if there is none."""
    try:
        digest = (memo_folder() / name).read_bytes()
    except OSError:
        return None
    return digest if len(digest) == _SHA256_BYTES else None


def _digest_unloaded_file(path: Path, may_read_large_files: bool) -> str | None:
    """Return the SHA-256 of a file that only the legacy fingerprint covers, or None if it cannot be had cheaply."""
    try:
        if blob_sha256 := _sha256_in_blob_name(hub_blob_name(path)):
            return blob_sha256
        if may_read_large_files or path.stat().st_size <= _SMALL_FILE_BYTES:
            return digest_file(path, time.time_ns()).sha256
        return first_release_digest(path)
    except OSError:
        return None


def _sha256_in_blob_name(blob: str | None) -> str | None:
    """Return a Hugging Face blob's name if that is its SHA-256, and not a git hash."""
    return blob if blob and len(blob) == 2 * _SHA256_BYTES else None


def _was_replaced(path: Path, since_ns: int) -> bool:
    """Return whether a link was made, or a file or folder renamed, anywhere on the way to a file.

    A rename sets the change time of what it moves, and the modification time of the folder that it moves it to.
    """
    absolute = path.absolute()
    resolved = path.resolve()
    for component in {absolute, *absolute.parents, resolved, *resolved.parents}:
        status = component.lstat()
        is_link = component.is_symlink()
        if is_link and status.st_mtime_ns > since_ns:
            return True
        may_have_moved = status.st_ctime_ns > since_ns and component.parent.stat().st_mtime_ns > since_ns
        # Adding a file to a folder sets both of the folder's times. Renaming the folder sets only its change time.
        only_gained_files = component.is_dir() and not is_link and status.st_ctime_ns == status.st_mtime_ns
        if may_have_moved and not only_gained_files:
            return True
    return False


@contextlib.contextmanager
def _unidentified_on_error(folder: Path) -> Iterator[None]:
    """Turn a failure to read or parse a folder's files into `Unidentified`."""
    try:
        yield
    except (OSError, ValueError) as error:
        raise Unidentified(f"cannot read {folder}: {error}") from None
