"""A request's KV as one block of memory, which kvloom fills and reads as pages and the model uses as its cache.

transformers' own cache layers copy all of their KV at every step, and sliding ones drop what has left the window.
The layers here append in place and keep everything, so a hit is never copied again and all new KV can be stored.
"""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from kvloom.client.copy.streams import has_streams
from kvloom.client.pages import Pages
from kvloom.core.model import Model

LayerKV = tuple[torch.Tensor, torch.Tensor]  # K and V, each [row, head, column, dim]

ROW_BLOCKS = [0]  # the block table for the pages of one row, which is a single block
_ALIGNMENT_BYTES = 64
_MALLOC_THRESHOLD_BYTES = 31 << 20


@dataclass(frozen=True, slots=True)
class KVBuffers:
    """The KV of a batch. Rows are padded on the left, so a row's token `n` is in column `pad + n`."""

    layers: list[LayerKV]
    windows: Sequence[int | None]  # of each layer; None for full attention

    @classmethod
    def empty(cls, model: Model, pads: Sequence[int], num_columns: int, devices: Sequence[torch.device] = ()) -> Self:
        """Allocate a row for each of `pads`, on the layers' device if kvloom can copy to it, or else on the CPU."""
        _raise_malloc_threshold()
        device = _transfer_device(devices)
        shape = model.layers, len(pads), model.kv_heads, num_columns
        keys = _allocate((*shape, model.head_dim), model.dtype, device)
        values = _allocate((*shape, model.value_dim or 0), model.dtype, device)
        for row, pad in enumerate(pads):
            # Padding is masked, but a NaN would get through a weight of 0.
            keys[:, row, :, :pad] = 0
            values[:, row, :, :pad] = 0
        return cls(list(zip(keys, values, strict=True)), model.windows or ())

    @classmethod
    def of_cache(cls, kv_cache: DynamicCache) -> tuple[Self, int]:
        """Return the buffers that a cache from `as_cache` has now, and the number of columns that are written."""
        layers = _layers_of(kv_cache)
        buffers = cls([layer.buffers for layer in layers], [layer.window for layer in layers])
        return buffers, num_written_columns(kv_cache)

    @property
    def dtype(self) -> torch.dtype:
        """The type of the elements."""
        first_keys, _ = self.layers[0]
        return first_keys.dtype

    @property
    def devices(self) -> list[torch.device]:
        """The device of each layer."""
        return [keys.device for keys, _ in self.layers]

    def to(self, devices: Sequence[torch.device]) -> Self:
        """Return buffers with each layer on its own device. A layer that is there already is not copied."""
        pairs = [(k.to(device), v.to(device)) for (k, v), device in zip(self.layers, devices, strict=True)]
        return type(self)(pairs, self.windows)

    def repeat_rows(self, times: int) -> Self:
        """Return buffers with each row repeated, as `generate` repeats a prompt for its beams or samples."""
        if times == 1:
            return self
        pairs = [(k.repeat_interleave(times, dim=0), v.repeat_interleave(times, dim=0)) for k, v in self.layers]
        return type(self)(pairs, self.windows)

    def row(self, row: int, pad: int) -> Self:
        """Return a view of one row, without its padding."""
        return type(self)([(k[row, None, :, pad:], v[row, None, :, pad:]) for k, v in self.layers], self.windows)

    def rows(self, rows: slice) -> Self:
        """Return a view of some rows, with their padding."""
        return type(self)([(k[rows], v[rows]) for k, v in self.layers], self.windows)

    def pages(self) -> Pages:
        """Return pages in which each row is one block: views, or for layers on several devices, copies on the CPU."""
        device = _transfer_device(self.devices)
        keys = [k.to(device).transpose(1, 2) for k, _ in self.layers]
        values = [v.to(device).transpose(1, 2) for _, v in self.layers]
        return Pages(keys, values)

    def as_cache(self, num_written: int) -> DynamicCache:
        """Return a cache for the model, which has the first `num_written` columns and appends to these buffers."""
        kv_cache = DynamicCache()
        kv_cache.layer_class_to_replicate = None
        kv_cache.layers = []
        for pair, window in zip(self.layers, self.windows, strict=True):
            layer = _InPlaceSlidingLayer(window) if window else _InPlaceLayer()
            layer.attach(pair, num_written)
            kv_cache.layers.append(layer)
        return kv_cache


def num_written_columns(kv_cache: DynamicCache) -> int:
    """Return the columns that every layer of a cache from `as_cache` has in its buffers."""
    return min(layer.num_written for layer in _layers_of(kv_cache))


def measure_prefill(kv_cache: DynamicCache) -> tuple[int, float]:
    """Return the tokens and the seconds of the first forward pass over a cache. Call it just after `generate`.

    A pass lasts until the next one starts. That is so on a GPU too, as `generate` waits for each pass's token.
    """
    passes = _layers_of(kv_cache)[0].first_passes
    if not passes:
        return 0, 0.0
    ended = passes[1].started if len(passes) > 1 else time.monotonic()
    return passes[0].num_tokens, ended - passes[0].started


class _PassStart(NamedTuple):
    """When a forward pass reached a layer, and with how many tokens."""

    started: float
    num_tokens: int


class _InPlaceLayer(DynamicLayer):
    """A cache layer whose keys and values are views of buffers, to which it appends.

    Once anything else replaces its keys, as a beam search does, it acts as a plain layer and `num_written` stays put.
    """

    def __init__(self) -> None:
        DynamicLayer.__init__(self)
        self.window: int | None = None

    def attach(self, buffers: LayerKV, num_written: int) -> None:
        """Start on buffers that have `num_written` columns of KV."""
        self.buffers = buffers
        self.num_written = num_written
        self.first_passes: list[_PassStart] = []  # two are enough to time the prefill
        self.lazy_initialization(*buffers)
        self._update_views()

    def update(self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any) -> LayerKV:
        """Append a pass's KV, and return all the KV that the pass attends to."""
        num_new_columns = key_states.shape[2]
        if len(self.first_passes) < 2:
            self.first_passes.append(_PassStart(time.monotonic(), key_states.shape[0] * num_new_columns))
        if self.keys is not self._key_view or getattr(self, "record_past", False):
            return super().update(key_states, value_states, *args, **kwargs)

        first_visible = self._first_visible_column()
        start = self.num_written
        end = start + num_new_columns
        keys, values = self.buffers
        if end > keys.shape[2]:
            keys = _grow(keys, end)
            values = _grow(values, end)
            self.buffers = keys, values
        keys[:, :, start:end] = key_states
        values[:, :, start:end] = value_states
        self.num_written = end
        self._update_views()
        return keys[:, :, first_visible:end], values[:, :, first_visible:end]

    def _first_visible_column(self) -> int:
        """Return the first column that the next token attends to."""
        return max(0, self.num_written - self.window + 1) if self.window else 0

    def _update_views(self) -> None:
        """Set the attributes that transformers reads to what its own layer would have."""
        keys, values = self.buffers
        visible = slice(self._first_visible_column(), self.num_written)
        self.keys = keys[:, :, visible]
        self.values = values[:, :, visible]
        self._key_view = self.keys
        if self.window:
            self.cumulative_length = self.num_written


class _InPlaceSlidingLayer(_InPlaceLayer, DynamicSlidingWindowLayer):
    """An `_InPlaceLayer` that shows the model only its window."""

    def __init__(self, window: int) -> None:
        DynamicSlidingWindowLayer.__init__(self, sliding_window=window)
        self.window = window


def _layers_of(kv_cache: Any) -> list[_InPlaceLayer]:
    layers: list[_InPlaceLayer] = kv_cache.layers
    return layers


def _transfer_device(devices: Sequence[torch.device]) -> torch.device:
    """Return the device on which kvloom copies the KV of layers that are on `devices`."""
    if len(set(devices)) == 1 and has_streams(devices[0]):
        return devices[0]
    return torch.device("cpu")


def _raise_malloc_threshold() -> None:
    """Allocate and free one large block, so that glibc reuses the memory of a forward pass's temporaries.

    glibc keeps freed blocks for reuse only up to the largest that it has seen freed, and at most 32 MiB. In a process
    that never ran a long prefill, every layer's temporaries would be new memory, at twice the time.
    """
    np.empty(_MALLOC_THRESHOLD_BYTES, np.uint8)


def _allocate(shape: tuple[int, ...], dtype: Any, device: torch.device) -> torch.Tensor:
    if has_streams(device):
        return torch.empty(shape, dtype=dtype, device=device)
    # numpy asks for huge pages and torch does not, and first touches are most of what a load into new memory costs.
    num_bytes = math.prod(shape) * dtype.itemsize
    memory = np.empty(num_bytes + _ALIGNMENT_BYTES, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT_BYTES
    return torch.from_numpy(memory[start : start + num_bytes]).view(dtype).view(shape)


def _grow(buffer: torch.Tensor, num_columns: int) -> torch.Tensor:
    """Return a copy of a buffer with room for `num_columns`, and for a quarter more."""
    num_rows, num_heads, old_columns, dim = buffer.shape
    grown = buffer.new_empty(num_rows, num_heads, num_columns + num_columns // 4, dim)
    grown[:, :, :old_columns] = buffer
    return grown
