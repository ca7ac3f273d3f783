"""The fingerprint of a model or an adapter that is a folder of files. It is the same in every engine.

Each file is digested once. The result is remembered by the file's identity, which includes its change time: unlike
the modification time, nobody can set that back.
"""

import contextlib
import hashlib
import json
import os
import time
import uuid
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from kvloom import host
from kvloom.identity import fingerprint, normalise_config

_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".gguf")
_ABOUT_WEIGHTS = (".index.json", "quant_config.json", "quantize_config.json", "params.json", ".py")
_WHERE_FROM = ("base_model_name_or_path", "revision", "peft_version", "auto_mapping")  # in an adapter's settings
SETTLE_NS = 50_000_000  # file times are coarse, so a file this young may change again unseen


class Unidentified(Exception):
    """The files do not say what the weights are."""


def find_folder(
    name: str, revision: str | None = None, cache_dir: str | None = None, marker: str = "config.json"
) -> Path:
    """A local folder, or the snapshot of a Hugging Face repository that has been downloaded. It uses no network."""
    if (path := Path(name).expanduser()).is_dir():
        return path
    from huggingface_hub import try_to_load_from_cache

    with contextlib.suppress(ValueError):
        if isinstance(found := try_to_load_from_cache(name, marker, cache_dir, revision), str):
            return Path(found).parent
    raise Unidentified(f"{name} is not a folder on this machine")


def checkpoint_fingerprint(folder: Path, config: str = "config.json", loaded_after_ns: int | None = None) -> str:
    """With `loaded_after_ns`, a file that has changed since then may not be what was loaded, and is refused."""
    try:
        files = sorted(path for path in folder.iterdir() if path.name.endswith(_WEIGHTS + _ABOUT_WEIGHTS))
        if not any(path.name.endswith(_WEIGHTS) for path in files):
            raise Unidentified(f"{folder} has no weights")
        digests = file_digests(files)
        settings = json.loads((folder / config).read_bytes())
        if loaded_after_ns and (folder / config).resolve().parent.name != "blobs":  # a hub's snapshot never changes
            _check_older(loaded_after_ns, [*files, folder / config])
    except (OSError, ValueError) as error:
        raise Unidentified(f"cannot read {folder}: {error}") from None
    # PEFT writes its sets as lists, in an order that differs from run to run.
    settings = {k: sorted(v) if k == "target_modules" and isinstance(v, list) else v for k, v in settings.items()}
    return fingerprint(digests, {k: v for k, v in normalise_config(settings).items() if k not in _WHERE_FROM})


def file_digests(files: Iterable[Path]) -> dict[str, bytes]:
    files = list(files)
    with ThreadPoolExecutor(min(host.cores(), 8)) as pool:
        return dict(zip((path.name for path in files), pool.map(_file_digest, files), strict=True))


def recall(name: str) -> bytes | None:
    """A SHA-256 digest that `remember` was given, perhaps by another process."""
    with contextlib.suppress(OSError):
        if len(digest := (_notebook() / name).read_bytes()) == 32:
            return digest
    return None


def remember(name: str, digest: bytes) -> None:
    with contextlib.suppress(OSError):  # with a read-only home, every start digests the files again
        _notebook().mkdir(mode=0o700, parents=True, exist_ok=True)
        (temporary := _notebook() / uuid.uuid4().hex).write_bytes(digest)
        temporary.replace(_notebook() / name)


def _check_older(than_ns: int, files: list[Path]) -> None:
    links = [path for path in (*files, *files[0].absolute().parents) if path.is_symlink()]
    for path, status in [(file, file.stat()) for file in files] + [(link, link.lstat()) for link in links]:
        if status.st_ctime_ns > than_ns:
            raise Unidentified(f"{path} changed while the model was loading")


def _notebook() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "kvloom", "digests")


def _file_digest(path: Path) -> bytes:
    with path.open("rb") as file:
        before = os.fstat(file.fileno())
        if known := recall(name := _identity(before)):
            return known
        settled = time.time_ns() - before.st_ctime_ns > SETTLE_NS
        digest = hashlib.file_digest(file, "sha256").digest()
        if _identity(os.fstat(file.fileno())) != name:
            raise Unidentified(f"{path} is being written")
    if settled:
        remember(name, digest)
    return digest


def _identity(status: os.stat_result) -> str:
    return f"{status.st_dev}-{status.st_ino}-{status.st_size}-{status.st_mtime_ns}-{status.st_ctime_ns}"
