"""Which KV one engine may take from another.

A tensor's content in a few bytes.

Digests of weights that are in no local file, taken as an engine's loader streams them.

Every rank digests all that it is sent, so the hash is XXH3-128, which is faster than any loader. SHA-256 is not.

The remote code of an engine that does not show a connector its model.
"""

import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
import xxhash

from kvloom.checkpoint import code_files
from kvloom.core.fingerprint import fingerprint, tensor_digest

# Engines are free to order a key's dimensions as they like. For these, tests show by logits that they agree.
SHARED_MODEL_TYPES = frozenset({"gpt2", "llama", "mistral", "qwen2", "qwen3"})


def specialise(checkpoint: str, differences: Mapping[str, Any]) -> str:
    """The fingerprint of a checkpoint as one engine runs it. With no differences, all engines share it."""
    return fingerprint({}, {"checkpoint": checkpoint, **differences}) if differences else checkpoint


def of_ranks(*fingerprints: str) -> str:
    """The fingerprint of a model from each rank's. They differ for a sharded checkpoint, or if a branch has moved."""
    return fingerprints[0] if len(set(fingerprints)) == 1 else specialise("ranks", {"ranks": fingerprints})


Checksum = tuple[torch.dtype, torch.Size, object, bytes]  # on a device, the third is the strides, which the sums follow


def digest(tensor: torch.Tensor) -> bytes:
    return tensor_digest(str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape), _bytes(tensor))


def line_sums(tensor: torch.Tensor) -> torch.Tensor:
    """Stands for a tensor on a device: its bits summed by row, and its values by column. It copies no dense tensor."""
    if tensor.ndim < 2 or not tensor.numel():
        return tensor
    rows = (
        tensor.detach().permute(sorted(range(tensor.ndim), key=tensor.stride().__getitem__, reverse=True)).contiguous()
    )
    rows = rows.view(-1, rows.shape[-1])
    if (rows.shape[1] | int(rows.storage_offset())) * rows.element_size() % 8:
        return tensor
    words = rows.view(torch.int64)
    # In a sum of bits, two flipped signs can cancel.
    is_float = rows.is_floating_point() and rows.element_size() > 1
    columns = rows.sum(0, dtype=torch.float32) if is_float else words.sum(0)
    return torch.cat([words.sum(1).view(torch.uint8), columns.view(torch.uint8)])


def checksum(tensor: torch.Tensor) -> Checksum:
    """Many times faster than `digest`. It shows a change, but someone who tries can make two alike."""
    return checksums([tensor])[0]


def checksums(tensors: Sequence[torch.Tensor]) -> list[Checksum]:
    """A device is given all of its work before any is waited for."""
    summed = [(tensor, tensor if tensor.is_cpu else line_sums(tensor)) for tensor in tensors]
    return [(t.dtype, t.shape, t.is_cpu or t.stride(), xxhash.xxh3_128_digest(_bytes(sums))) for t, sums in summed]


def _bytes(tensor: torch.Tensor) -> memoryview:
    flat = tensor.detach().cpu().contiguous().view(-1)
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy().data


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


def imported_code() -> dict[str, bytes]:
    """Return the digests of all the code that `trust_remote_code` has imported into this process."""
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("transformers_modules.")]
    return code_files(*(value for module in modules for value in vars(module).values() if isinstance(value, type)))
