"""Lets the copy process map an engine's pages: by CUDA IPC on a GPU, and as shared memory on a CPU.

The calls are those that `torch.multiprocessing` makes, without its pickles.
"""

import os
from typing import Any

import msgspec
import torch

from kvloom.client.pages import Pages

# On a CPU, a path and a size. On a GPU, the arguments of torch's `_new_shared_cuda`, of which the first is the device.
StorageHandle = tuple[Any, ...]


class _SharedView(msgspec.Struct, array_like=True):
    """One layer's K or V, within one of the shared storages."""

    storage_index: int
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class SharedPages(msgspec.Struct):
    """All that another process needs to rebuild a `Pages` over the same memory."""

    storages: list[StorageHandle]
    on_gpu: bool
    dtype: str
    keys: list[_SharedView]
    values: list[_SharedView] | None
    first_head: int
    layers: list[int]
    groups: list[int] | None
    tokens_per_block: int | None


def can_share_in_place(pages: Pages) -> bool:
    """Return whether sharing the pages would move none of their memory. On a GPU, that is always so."""
    return all(view.is_shared() for views in pages.sides for view in views)


def share_pages(pages: Pages) -> SharedPages:
    """Return handles to the pages for another process.

    On a CPU, this moves their memory into /dev/shm unless it is there already. Every view of that memory follows.
    """
    storages = list(dict.fromkeys(view.untyped_storage() for views in pages.sides for view in views))

    def describe(view: torch.Tensor) -> _SharedView:
        storage_index = storages.index(view.untyped_storage())
        return _SharedView(storage_index, int(view.storage_offset()), tuple(view.shape), view.stride())

    keys = [describe(view) for view in pages.keys]
    values = None if pages.values is None else [describe(view) for view in pages.values]
    return SharedPages(
        storages=[_share_storage(storage) for storage in storages],
        on_gpu=pages.keys[0].is_cuda,
        dtype=str(pages.keys[0].dtype).removeprefix("torch."),
        keys=keys,
        values=values,
        first_head=pages.first_head,
        layers=pages.layers,
        groups=pages.groups,
        tokens_per_block=pages.tokens_per_block if pages.is_opaque else None,
    )


def open_shared_pages(shared: SharedPages) -> Pages:
    """Map the pages that another process has shared."""
    storages = _open_storages(shared)
    dtype = getattr(torch, shared.dtype)

    def rebuild(view: _SharedView) -> torch.Tensor:
        storage = storages[view.storage_index]
        tensor = torch.empty(0, dtype=dtype, device=storage.device)
        return tensor.set_(storage, view.offset, view.shape, view.strides)

    return Pages(
        keys=[rebuild(view) for view in shared.keys],
        values=None if shared.values is None else [rebuild(view) for view in shared.values],
        first_head=shared.first_head,
        layers=shared.layers,
        groups=shared.groups,
        tokens_per_block=shared.tokens_per_block,
    )


def _share_storage(storage: torch.UntypedStorage) -> StorageHandle:
    if storage.is_cuda:
        return tuple(storage._share_cuda_())
    fd, size = storage._share_fd_cpu_()
    return f"/proc/{os.getpid()}/fd/{fd}", size


def _open_storages(shared: SharedPages) -> list[Any]:
    """Return a `torch.UntypedStorage` for each handle. torch's annotations give these calls another type."""
    if shared.on_gpu:
        device_index = shared.storages[0][0]
        torch.cuda.set_device(device_index)
        return [torch.UntypedStorage._new_shared_cuda(*handle) for handle in shared.storages]
    return [torch.UntypedStorage.from_file(path, True, size) for path, size in shared.storages]
