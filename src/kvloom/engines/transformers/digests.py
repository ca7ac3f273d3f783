"""Digests of tensors in memory, cheap enough to take on every request.

Nothing but a tensor's bytes can tell that it changed: `tensor.data.mul_(2)` moves no version counter. So each
request reads the weights once with a fast checksum, as a decoding step does, and SHA-256 runs only on a change.
"""

from collections.abc import Mapping

import torch
import xxhash

from kvloom import host
from kvloom.engines.bypass import Bypass
from kvloom.identity import tensor_digest
from kvloom.workers import Workers

Checksum = tuple[torch.dtype, torch.Size, bytes]


class Digests:
    def __init__(self) -> None:
        self._workers = Workers("digest", min(host.cores(), 8))
        self._known: dict[Checksum, bytes] = {}

    def of(self, tensors: Mapping[str, torch.Tensor]) -> dict[str, bytes]:
        for name, tensor in tensors.items():
            if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.is_meta or tensor.is_quantized:
                raise Bypass("weights", f"{name} is quantised, sharded or offloaded, so its content is unknown")
        distinct = sorted({id(tensor): tensor for tensor in tensors.values()}.values(), key=lambda t: -t.nbytes)
        if all(tensor.is_cpu for tensor in distinct):
            results = list(self._workers.map(self._digest, distinct))
        else:  # on the caller's thread, whose stream orders the reads after its writes
            results = list(map(self._digest, distinct))
        if len(self._known) > 16 * len(distinct):  # room for several adapters, but not for a training run's history
            self._known = {}
        self._known.update(results)
        by_id = {id(tensor): digest for tensor, (_, digest) in zip(distinct, results, strict=True)}
        return {name: by_id[id(tensor)] for name, tensor in tensors.items()}

    def close(self) -> None:
        self._workers.shutdown()

    def _digest(self, tensor: torch.Tensor) -> tuple[Checksum, bytes]:
        checksum = _checksum(tensor)
        if known := self._known.get(checksum):
            return checksum, known
        full = digest(tensor)
        if _checksum(tensor) != checksum:
            raise Bypass("model_changed", "the weights are being changed")
        return checksum, full


def digest(tensor: torch.Tensor) -> bytes:
    return tensor_digest(str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape), _bytes(tensor))


def line_sums(tensor: torch.Tensor) -> torch.Tensor:
    """Stands for a tensor on a device, without a copy to the host: its bits, summed by row and by column."""
    if tensor.ndim < 2 or not tensor.numel() or tensor.shape[-1] * tensor.element_size() % 4:
        return tensor
    words = tensor.detach().contiguous().view(-1, tensor.shape[-1]).view(torch.int32)
    mixed = words ^ (words >> 15)  # or else the sign bits of a negated tensor would cancel
    return torch.cat([mixed.sum(axis, dtype=torch.int32) for axis in (0, 1)])


def _checksum(tensor: torch.Tensor) -> Checksum:
    checksum = xxhash.xxh3_128()
    checksum.update(_bytes(tensor if tensor.is_cpu else line_sums(tensor)))
    return tensor.dtype, tensor.shape, checksum.digest()


def _bytes(tensor: torch.Tensor) -> memoryview:
    flat = tensor.detach().cpu().contiguous().view(-1)
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy().data
