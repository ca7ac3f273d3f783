"""Tools that every connector uses to identify what its engine runs, and so which KV it may reuse.

`kvloom.checkpoint` identifies files. This module covers the rest: settings of an engine that change its KV, tensors
in memory, weights that are streamed from no local file, and remote code.
"""

import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
import xxhash

from kvloom.checkpoint import code_files
from kvloom.core.fingerprint import compute_fingerprint, tensor_digest

# The model types whose KV is shared between engines. An engine is free to order K's dimensions as it likes, and for
# these types, tests show by logits that the engines agree.
SHARED_MODEL_TYPES = frozenset({"gpt2", "llama", "mistral", "qwen2", "qwen3"})

# The dtype, the shape, the layout and a hash. The layout is True on the CPU. On a device it is the strides, on which
# the hash depends. The repr of this tuple is hashed into the keys of multimodal prompts, so it must not change.
Checksum = tuple[torch.dtype, torch.Size, bool | tuple[int, ...], bytes]


# Fingerprints.


def derive_fingerprint(checkpoint: str, differences: Mapping[str, Any]) -> str:
    """Return the fingerprint of a checkpoint that an engine runs with settings which change its KV.

    With no such differences it is the checkpoint's own fingerprint, which all engines share.
    """
    if not differences:
        return checkpoint
    return compute_fingerprint({}, {"checkpoint": checkpoint, **differences})


def combine_rank_fingerprints(*fingerprints: str) -> str:
    """Return a model's fingerprint, given each rank's. Those differ for a sharded checkpoint, or if a branch moved."""
    if len(set(fingerprints)) == 1:
        return fingerprints[0]
    return derive_fingerprint("ranks", {"ranks": fingerprints})


# Tensors in memory.


def tensor_sha256(tensor: torch.Tensor) -> bytes:
    """Return the SHA-256 of a tensor's dtype, shape and content. It is the same on any device and in any layout."""
    return tensor_digest(str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape), _host_bytes(tensor))


def tensor_checksum(tensor: torch.Tensor) -> Checksum:
    """Return a tensor's checksum, which is many times faster to compute than its SHA-256.

    It shows an accidental change, but an attacker could make two tensors with the same checksum.
    """
    return tensor_checksums([tensor])[0]


def tensor_checksums(tensors: Sequence[torch.Tensor]) -> list[Checksum]:
    """Return each tensor's checksum. Of a tensor on a device, only its sums are copied to the host."""
    # Launch all of a device's work before waiting for any of it.
    summaries = [tensor if tensor.is_cpu else row_and_column_sums(tensor) for tensor in tensors]
    results: list[Checksum] = []
    for tensor, summary in zip(tensors, summaries, strict=True):
        layout = True if tensor.is_cpu else tensor.stride()
        results.append((tensor.dtype, tensor.shape, layout, xxhash.xxh3_128_digest(_host_bytes(summary))))
    return results


def row_and_column_sums(tensor: torch.Tensor) -> torch.Tensor:
    """Reduce a tensor, on its own device, to the sum of each row's bits and the sum of each column's values.

    A dense tensor is not copied. One that has no rows of whole, aligned 64-bit words is returned as it is.
    """
    if tensor.ndim < 2 or tensor.numel() == 0:
        return tensor
    dims_in_memory_order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    contiguous = tensor.detach().permute(dims_in_memory_order).contiguous()
    rows = contiguous.view(-1, contiguous.shape[-1])
    row_bytes = rows.shape[1] * rows.element_size()
    offset_bytes = int(rows.storage_offset()) * rows.element_size()
    if row_bytes % torch.int64.itemsize or offset_bytes % torch.int64.itemsize:
        return tensor

    words = rows.view(torch.int64)
    row_sums = words.sum(1)
    # In a sum of bits, two flipped signs can cancel. So the columns are summed as floats, where torch can do that.
    can_sum_floats = rows.is_floating_point() and rows.element_size() > 1
    column_sums = rows.sum(0, dtype=torch.float32) if can_sum_floats else words.sum(0)
    return torch.cat([row_sums.view(torch.uint8), column_sums.view(torch.uint8)])


def _host_bytes(tensor: torch.Tensor) -> memoryview:
    """Return a tensor's elements as bytes on the host, in row-major order."""
    flat = tensor.detach().cpu().contiguous().view(-1)
    # A tensor of one element is contiguous with any stride, but a view of another dtype needs a stride of 1.
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy().data


# Weights and code that are in no checkpoint folder.


class StreamedWeights:
    """Digests of weights that are in no local file, computed while an engine's loader streams them.

    Every rank hashes all that it is sent, so the hash is XXH3-128, which is faster than any loader. SHA-256 is not.
    """

    def __init__(self) -> None:
        self.digests: dict[str, bytes] = {}  # of the tensors so far, in the form that `files_fingerprint` takes
        self.unreadable_tensor: str | None = None  # the name of a tensor that could not be hashed

    def hash_while_streaming(self, weights: Iterable[tuple[str, torch.Tensor]]) -> Iterator[tuple[str, torch.Tensor]]:
        """Yield the same weights, and hash each on its way to the loader."""
        for name, tensor in weights:
            self.add(name, tensor)
            yield name, tensor

    def add(self, name: str, tensor: torch.Tensor) -> None:
        """Hash one tensor. A failure is recorded and not raised, so that it cannot break the engine's load."""
        try:
            hasher = xxhash.xxh3_128(f"{tensor.dtype} {tuple(tensor.shape)}".encode())
            hasher.update(_host_bytes(tensor))
        except Exception:  # noqa: BLE001 (the engine boundary)
            self.unreadable_tensor = name
            return
        # Of two tensors with one name, the loader keeps the later, so their order counts.
        label = f"tensor {name}"
        self.digests[label] = self.digests.get(label, b"") + hasher.digest()


def remote_code_digests() -> dict[str, bytes]:
    """Return the digests of all the code that `trust_remote_code` has imported into this process.

    This is for an engine that does not show its model to a connector.
    """
    classes: list[type] = []
    for name, module in list(sys.modules.items()):
        if name.startswith("transformers_modules."):
            classes += [value for value in vars(module).values() if isinstance(value, type)]
    return code_files(*classes)
