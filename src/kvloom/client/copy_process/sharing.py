"""Pages as another process can map them: by CUDA IPC, or as shared memory.

The calls are those that `torch.multiprocessing` makes, without its pickles.
"""

import os
from typing import Any

import msgspec
import torch

from kvloom.client.pages import Pages


class _View(msgspec.Struct, array_like=True):
    storage: int
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class SharedPages(msgspec.Struct):
    storages: list[tuple[Any, ...]]  # a path and a size, or what names a CUDA allocation
    on_gpu: bool
    dtype: str
    sides: list[list[_View]]
    first_head: int
    layers: list[int]
    groups: list[int] | None
    tokens_per_block: int | None


def can_share_in_place(pages: Pages) -> bool:
    return all(view.is_shared() for side in pages.sides for view in side)  # a GPU's tensors always are


def share(pages: Pages) -> SharedPages:
    """On a CPU, this moves the pages' memory into /dev/shm unless it is there. Every view of it follows."""
    storages = list({view.untyped_storage(): None for side in pages.sides for view in side})
    sides = [
        [_View(storages.index(v.untyped_storage()), int(v.storage_offset()), tuple(v.shape), v.stride()) for v in side]
        for side in pages.sides
    ]
    dtype = str(pages.keys[0].dtype).removeprefix("torch.")
    return SharedPages(
        storages=list(map(_handle, storages)),
        on_gpu=pages.keys[0].is_cuda,
        dtype=dtype,
        sides=sides,
        first_head=pages.first_head,
        layers=pages.layers,
        groups=pages.groups,
        tokens_per_block=pages.tokens_per_block if pages.opaque else None,
    )


def open_shared(shared: SharedPages) -> Pages:
    storages: list[Any]
    if shared.on_gpu:
        torch.cuda.set_device(shared.storages[0][0])
        storages = [torch.UntypedStorage._new_shared_cuda(*handle) for handle in shared.storages]
    else:
        storages = [torch.UntypedStorage.from_file(path, True, size) for path, size in shared.storages]

    def tensor(view: _View) -> torch.Tensor:
        empty = torch.empty(0, dtype=getattr(torch, shared.dtype), device=storages[view.storage].device)
        return empty.set_(storages[view.storage], view.offset, view.shape, view.strides)

    keys, *values = (list(map(tensor, side)) for side in shared.sides)
    return Pages(
        keys,
        values[0] if values else None,
        shared.first_head,
        layers=shared.layers,
        groups=shared.groups,
        tokens_per_block=shared.tokens_per_block,
    )


def _handle(storage: torch.UntypedStorage) -> tuple[Any, ...]:
    if storage.is_cuda:
        return tuple(storage._share_cuda_())
    fd, size = storage._share_fd_cpu_()
    return f"/proc/{os.getpid()}/fd/{fd}", size
