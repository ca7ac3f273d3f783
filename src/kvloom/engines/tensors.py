"""A tensor's content in a few bytes."""

from collections.abc import Sequence

import torch
import xxhash

from kvloom.identity import tensor_digest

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
