"""A Hugging Face cache on disk, as the hub's client leaves it. Nothing is asked of any hub."""

import hashlib
import os

import huggingface_hub.constants


class HubCache:
    def __init__(self, folder):
        self.folder = folder

    def make_default(self, monkeypatch):
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(self.folder))
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
        return self

    def download(self, name, checkpoint, pattern="*"):
        """Put some of a checkpoint's files into the cache, and move `main` to them. Returns the snapshot."""
        repository = self.folder / f"models--{name.replace('/', '--')}"
        commit = hashlib.sha1(b"".join(file.read_bytes() for file in sorted(checkpoint.iterdir()))).hexdigest()
        snapshot = repository / "snapshots" / commit
        for folder in (snapshot, repository / "blobs", repository / "refs"):
            folder.mkdir(parents=True, exist_ok=True)
        for file in checkpoint.glob(pattern):
            content = file.read_bytes()
            digest = hashlib.sha256(content) if file.suffix == ".safetensors" else hashlib.sha1(content)
            if not (blob := repository / "blobs" / digest.hexdigest()).exists():
                blob.write_bytes(content)
            (snapshot / file.name).symlink_to(os.path.relpath(blob, snapshot))
        (repository / "refs" / "main").write_text(commit)
        return snapshot
