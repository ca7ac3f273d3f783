"""Digests of weights that are in no local file, taken as an engine's loader streams them.

Every rank digests all that it is sent, so the hash is XXH3-128, which is faster than any loader. SHA-256 is not.
"""

from collections.abc import Iterable, Iterator

import torch
import xxhash


class StreamedWeights:
    """`digests` has what has passed so far, by name, in the form that `files_fingerprint` takes."""

    def __init__(self) -> None:
        self.digests: dict[str, bytes] = {}
        self.unreadable: str | None = None  # the name of a tensor that could not be digested

    def passing(self, weights: Iterable[tuple[str, torch.Tensor]]) -> Iterator[tuple[str, torch.Tensor]]:
        """Yield the same weights, and digest each on the way. No error of its own reaches the loader."""
        for name, tensor in weights:
            self.add(name, tensor)
            yield name, tensor

    def add(self, name: str, tensor: torch.Tensor) -> None:
        try:
            digest = xxhash.xxh3_128(f"{tensor.dtype} {tuple(tensor.shape)}".encode())
            flat = tensor.detach().cpu().contiguous().view(-1)
            digest.update(flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy().data)
        except Exception:  # noqa: BLE001 (the engine boundary)
            self.unreadable = name
            return
        # Of two tensors with one name, the loader keeps the later, so their order counts.
        self.digests[f"tensor {name}"] = self.digests.get(f"tensor {name}", b"") + digest.digest()
