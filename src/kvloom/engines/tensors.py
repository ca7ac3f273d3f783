"""A tensor's content in a few bytes."""

import torch
import xxhash

from kvloom.identity import tensor_digest

Checksum = tuple[torch.dtype, torch.Size, bytes]


def digest(tensor: torch.Tensor) -> bytes:
    return tensor_digest(str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape), _bytes(tensor))


def line_sums(tensor: torch.Tensor) -> torch.Tensor:
    """Stands for a tensor on a device, without a copy to the host: its bits, summed by row and by column."""
    if tensor.ndim < 2 or not tensor.numel() or tensor.shape[-1] * tensor.element_size() % 4:
        return tensor
    words = tensor.detach().contiguous().view(-1, tensor.shape[-1]).view(torch.int32)
    mixed = words ^ (words >> 15)  # or else the sign bits of a negated tensor would cancel
    return torch.cat([mixed.sum(axis, dtype=torch.int32) for axis in (0, 1)])


def checksum(tensor: torch.Tensor) -> Checksum:
    """Many times faster than `digest`. It shows a change, but someone who tries can make two alike."""
    return tensor.dtype, tensor.shape, xxhash.xxh3_128_digest(_bytes(tensor if tensor.is_cpu else line_sums(tensor)))


def _bytes(tensor: torch.Tensor) -> memoryview:
    flat = tensor.detach().cpu().contiguous().view(-1)
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy().data
