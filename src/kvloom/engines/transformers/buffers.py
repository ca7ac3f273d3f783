"""A request's KV as one block of memory, which kvloom fills and reads as pages and the model uses as its cache.

transformers' own layers copy all of their KV at every step, and sliding ones forget what has left the window.
These append in place and keep everything, so a hit is never copied again and all new KV can be stored.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from kvloom.client.copy.streams import has_streams
from kvloom.client.pages import Pages
from kvloom.core.model import Model

Pair = tuple[torch.Tensor, torch.Tensor]  # K and V of a layer, each [row, head, column, dim]


class _Layer(DynamicLayer):
    """Once anything else replaces its keys, as a beam search does, it is a plain layer and `written` stays put."""

    def __init__(self) -> None:
        DynamicLayer.__init__(self)
        self.window: int | None = None

    def attach(self, buffers: Pair, written: int) -> Self:
        self.buffers, self.written = buffers, written
        self.steps: list[tuple[float, int]] = []  # of the first two forward passes: when each came, and its tokens
        self.lazy_initialization(*buffers)
        self._publish()
        return self

    def update(self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any) -> Pair:
        if len(self.steps) < 2:
            self.steps.append((time.monotonic(), key_states.shape[0] * key_states.shape[2]))
        if self.keys is not self._published or getattr(self, "record_past", False):
            return super().update(key_states, value_states, *args, **kwargs)
        first, start, end = self._first_visible(), self.written, self.written + key_states.shape[2]
        if end > self.buffers[0].shape[2]:
            self.buffers = _grown(self.buffers[0], end), _grown(self.buffers[1], end)
        keys, values = self.buffers
        keys[:, :, start:end], values[:, :, start:end] = key_states, value_states
        self.written = end
        self._publish()
        return keys[:, :, first:end], values[:, :, first:end]

    def _first_visible(self) -> int:
        return max(0, self.written - self.window + 1) if self.window else 0

    def _publish(self) -> None:
        self.keys, self.values = (side[:, :, self._first_visible() : self.written] for side in self.buffers)
        self._published = self.keys
        if self.window:
            self.cumulative_length = self.written


class _SlidingLayer(_Layer, DynamicSlidingWindowLayer):
    def __init__(self, window: int) -> None:
        DynamicSlidingWindowLayer.__init__(self, sliding_window=window)
        self.window = window


@dataclass(frozen=True, slots=True)
class Buffers:
    """Rows are padded on the left, so a row's token `n` is in column `pad + n`."""

    pairs: list[Pair]
    windows: Sequence[int | None]

    @classmethod
    def empty(cls, model: Model, pads: Sequence[int], columns: int, devices: Sequence[torch.device] = ()) -> Self:
        """On the layers' device if they have one that kvloom can copy to, and otherwise on the CPU."""
        # glibc keeps freed blocks for reuse only up to the largest that it has seen freed, and at most 32 MiB. In a
        # process that never ran a long prefill, every layer's temporaries would be new memory, at twice the time.
        np.empty(31 << 20, np.uint8)
        shape = model.layers, len(pads), model.kv_heads, columns
        sides = [
            _allocate((*shape, dim or 0), model.dtype, _home(devices)) for dim in (model.head_dim, model.value_dim)
        ]
        for side in sides:
            for row, pad in enumerate(pads):
                side[:, row, :, :pad] = 0  # masked, but a NaN would get through a weight of 0
        return cls(list(zip(*sides, strict=True)), model.windows or ())

    @classmethod
    def behind(cls, cache: Any) -> tuple[Self, int]:
        """What a cache from `as_cache` holds now, and how many columns of that are valid."""
        pairs, windows = [layer.buffers for layer in cache.layers], [layer.window for layer in cache.layers]
        return cls(pairs, windows), min(layer.written for layer in cache.layers)

    def to(self, devices: Sequence[torch.device]) -> Self:
        pairs = [(k.to(device), v.to(device)) for (k, v), device in zip(self.pairs, devices, strict=True)]
        return type(self)(pairs, self.windows)

    def repeat(self, times: int) -> Self:
        if times == 1:
            return self
        pairs = [(k.repeat_interleave(times, 0), v.repeat_interleave(times, 0)) for k, v in self.pairs]
        return type(self)(pairs, self.windows)

    def row(self, row: int, pad: int) -> Self:
        """A view of one row, without its padding."""
        return type(self)([(k[row, None, :, pad:], v[row, None, :, pad:]) for k, v in self.pairs], self.windows)

    def rows(self, rows: slice) -> Self:
        """A view of some rows, with their padding."""
        return type(self)([(k[rows], v[rows]) for k, v in self.pairs], self.windows)

    def pages(self) -> Pages:
        """A row is one block. These are views, or for layers on several devices, copies on the CPU."""
        home = _home([keys.device for keys, _ in self.pairs])
        keys, values = ([pair[side].to(home).transpose(1, 2) for pair in self.pairs] for side in (0, 1))
        return Pages(keys, values)

    def as_cache(self, written: int) -> DynamicCache:
        cache = DynamicCache()
        cache.layer_class_to_replicate = None
        cache.layers = [
            (_SlidingLayer(window) if window else _Layer()).attach(pair, written)
            for pair, window in zip(self.pairs, self.windows, strict=True)
        ]
        return cache


def first_pass(cache: Any) -> tuple[int, float]:
    """Its tokens and seconds, just after `generate`. That waits for each pass's token, so this holds on a GPU too."""
    steps = [*cache.layers[0].steps, (now := time.monotonic(), 0), (now, 0)]
    return steps[0][1], steps[1][0] - steps[0][0]


def _home(devices: Sequence[torch.device]) -> torch.device:
    return devices[0] if len(set(devices)) == 1 and has_streams(devices[0]) else torch.device("cpu")


def _allocate(shape: tuple[int, ...], dtype: Any, device: torch.device) -> torch.Tensor:
    if has_streams(device):
        return torch.empty(shape, dtype=dtype, device=device)
    # numpy asks for huge pages and torch does not, and first touches are most of what a load into new memory costs.
    size = int(np.prod(shape)) * dtype.itemsize
    raw = np.empty(size + 64, np.uint8)
    start = -raw.ctypes.data % 64
    return torch.from_numpy(raw[start : start + size]).view(dtype).view(shape)


def _grown(buffer: torch.Tensor, columns: int) -> torch.Tensor:
    rows, heads, held, dim = buffer.shape
    grown = buffer.new_empty(rows, heads, columns + columns // 4, dim)
    grown[:, :, :held] = buffer
    return grown
