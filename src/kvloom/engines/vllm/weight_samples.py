"""Notices weights that were written to directly, by a few elements of each tensor.

On a GPU, one kernel compares the samples where they lie. Nothing reaches the host unless one has changed.
"""

import functools
import logging
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch

from kvloom.client.copy import streams
from kvloom.client.copy.gpu.driver import CallList, KernelSpec, open_driver
from kvloom.client.copy.streams import Lane
from kvloom.engines.identity import checksums

log = logging.getLogger("kvloom")

SAMPLES = 64  # elements of each tensor
COMPARE = KernelSpec("compare_samples", {"BYTES": 256})


class WeightSamples:
    def __init__(self) -> None:
        self._gpus: dict[torch.device, _GpuSamples | None] = {}  # None where the kernel cannot run
        self._checksums: object = None

    def changed(self, weights: list[torch.Tensor]) -> bool:
        """Take new samples behind the current stream's work, and return whether they differ from the last.

        The weights must be plain tensors, with any strides.
        """
        by_device = defaultdict(list)
        for weight in weights:
            by_device[weight.device].append(weight)
        changed = False
        others = []
        for device, on_device in by_device.items():
            if gpu := self._gpu(device):
                changed |= gpu.changed(on_device)
            else:
                others += on_device
        before = self._checksums
        self._checksums = list(by_device), _read_samples(others)
        return changed or self._checksums != before

    def _gpu(self, device: torch.device) -> "_GpuSamples | None":
        if device not in self._gpus:
            self._gpus[device] = None
            try:
                self._gpus[device] = _GpuSamples(device) if streams.has_streams(device) else None
            except Exception as error:  # noqa: BLE001 (torch can still read the samples)
                log.warning("cannot use the Triton kernel (%r), so the weights' samples are copied to the host", error)
        return self._gpus[device]


class _GpuSamples:
    """The lane's buffer holds the address of each sampled byte, and then those bytes as they last were."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._driver = open_driver(device)
        self._lane = Lane(device, 0, priority=-1)
        with streams.on(device, self._lane.stream):
            self._lane.stream.synchronize()  # binds the device's context to this thread
            self._kernel = self._driver.load(COMPARE)
        self._flag = torch.zeros(1, dtype=torch.int32, device="cpu", pin_memory=device.type == "cuda").numpy()
        self._places: Sequence[object] = []  # each weight's address and form
        self._count = 0

    def changed(self, weights: list[torch.Tensor]) -> bool:
        weights = [weight.data for weight in weights]  # keeps their memory, even if a parameter gets other data now
        places = [(weight.data_ptr(), weight.dtype, weight.shape, weight.stride()) for weight in weights]
        count_before = self._count
        stream = self._lane.stream
        calls = CallList(self._driver)
        if places != self._places:
            addresses = np.concatenate([_sampled_addresses(weight) for weight in weights])
            self._lane.grow(9 * len(addresses))
            calls.upload(stream.cuda_stream, self._lane.address, addresses)
            self._count = len(addresses)
        table = self._lane.address
        grid = -(-self._count // COMPARE.constants["BYTES"]), 1
        arguments = table, table + 8 * self._count, self._count, self._flag.ctypes.data
        calls.launch(stream.cuda_stream, self._kernel, grid, arguments)
        self._flag[0] = 0
        self._places = []  # until the table is known to be on the device
        after = streams.mark(self._device)
        with streams.on(self._device, stream):
            stream.wait_event(after)
            try:
                calls.run()
            finally:
                streams.settle(self._device)
        self._places = places
        return bool(self._flag[0]) or self._count != count_before


@functools.lru_cache(4096)
def _offsets(shape: torch.Size, strides: tuple[int, ...]) -> np.ndarray:
    """Return where a tensor's samples lie in its memory, in elements.

    They are drawn at random, as evenly spaced ones fall into a few rows or columns of some shapes.
    """
    count = shape.numel()
    elements = np.random.default_rng(0).choice(count, min(count, SAMPLES), replace=False)
    indices = np.unravel_index(elements, shape or (1,))
    return np.array(strides or (1,), np.int64) @ np.stack(indices)


def _sampled_addresses(weight: torch.Tensor) -> np.ndarray:
    size = weight.element_size()
    addresses: np.ndarray = (
        weight.data_ptr() + _offsets(weight.shape, weight.stride())[:, None] * size + np.arange(size)
    )
    return addresses.ravel()


@functools.lru_cache(4096)
def _offsets_on(device: torch.device, shape: torch.Size, strides: tuple[int, ...]) -> tuple[torch.Tensor, int]:
    """Return `_offsets` on a device, and the elements of memory that they lie within."""
    offsets = _offsets(shape, strides)
    return torch.from_numpy(offsets).to(device), int(offsets.max()) + 1


@torch.no_grad()
def _read_samples(weights: list[torch.Tensor]) -> object:
    samples = defaultdict(list)
    for weight in weights:
        offsets, extent = _offsets_on(weight.device, weight.shape, weight.stride())
        memory = weight.detach().as_strided((extent,), (1,)).view(torch.uint8).view(extent, -1)
        samples[weight.device].append(memory.index_select(0, offsets).view(-1))
    return checksums([torch.cat(on_device) for on_device in samples.values()])
