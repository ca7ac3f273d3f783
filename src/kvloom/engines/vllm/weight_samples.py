"""Notices weights that were written to directly, by a few elements of each tensor.

On a GPU, one kernel compares the samples where they lie, and only its verdict reaches the host.
"""

import functools
import logging
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from kvloom.client.copy import streams
from kvloom.client.copy.gpu.driver import CallList, KernelSpec, open_driver
from kvloom.client.copy.streams import Lane

log = logging.getLogger("kvloom")

SAMPLES_PER_TENSOR = 64
ADDRESS_BYTES = 8
MAX_REMEMBERED_SHAPES = 4096
COMPARE = KernelSpec("compare_samples", {"BYTES": 256})


def is_readable(weight: torch.Tensor) -> bool:
    """Return whether a tensor has a weight's bytes. Some kernels leave an empty tensor or a wrapper in their place."""
    is_wrapper = type(weight).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return bool(weight.numel()) and not (is_wrapper or weight.is_meta or weight.is_quantized or weight.is_mkldnn)


class WeightSamples:
    """The latest samples of a model's weights."""

    def __init__(self) -> None:
        self._gpu_samples: dict[torch.device, _GpuSamples | None] = {}  # None where the kernel cannot run
        self._devices: list[torch.device] | None = None
        self._host_samples: list[bytes] = []  # for each device without the kernel

    def have_changed(self, weights: list[torch.Tensor]) -> bool:
        """Take new samples after the current stream's work, and return whether they differ from the last.

        The weights must be readable, and may have any strides.
        """
        by_device = defaultdict(list)
        for weight in weights:
            by_device[weight.device].append(weight)
        has_gpu_changed = False
        host_samples = []
        for device, device_weights in by_device.items():
            if gpu_samples := self._gpu_samples_for(device):
                has_gpu_changed |= gpu_samples.have_changed(device_weights)
            else:
                host_samples.append(_read_samples(device_weights))
        has_changed = has_gpu_changed or host_samples != self._host_samples or list(by_device) != self._devices
        self._devices = list(by_device)
        self._host_samples = host_samples
        return has_changed

    def _gpu_samples_for(self, device: torch.device) -> "_GpuSamples | None":
        if device not in self._gpu_samples:
            self._gpu_samples[device] = None
            try:
                if streams.has_streams(device):
                    self._gpu_samples[device] = _GpuSamples(device)
            except Exception as error:  # noqa: BLE001 (torch can still read the samples)
                log.warning("cannot use the Triton kernel (%r), so the weights' samples are copied to the host", error)
        return self._gpu_samples[device]


class _GpuSamples:
    """The samples on one GPU. The lane's buffer has the address of each sampled byte, and then those bytes' values."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._driver = open_driver(device)
        self._lane = Lane(device, 0, priority=-1)
        with streams.use_stream(device, self._lane.stream):
            self._lane.stream.synchronize()  # binds the device's context to this thread
            self._kernel = self._driver.load(COMPARE)
        self._changed_flag = torch.zeros(1, dtype=torch.int32, device="cpu", pin_memory=device.type == "cuda").numpy()
        self._layouts: Sequence[object] = []  # where and how each weight lay when the addresses were uploaded
        self._num_bytes = 0

    def have_changed(self, weights: list[torch.Tensor]) -> bool:
        weights = [weight.data for weight in weights]  # keeps their memory, even if a parameter gets other data now
        layouts = [(weight.data_ptr(), weight.dtype, weight.shape, weight.stride()) for weight in weights]
        num_bytes_before = self._num_bytes
        stream = self._lane.stream
        calls = CallList(self._driver)
        if layouts != self._layouts:
            addresses = np.concatenate([_sampled_addresses(weight) for weight in weights])
            self._lane.ensure_size((ADDRESS_BYTES + 1) * len(addresses))
            calls.upload(stream.cuda_stream, self._lane.address, addresses)
            self._num_bytes = len(addresses)
        address_table = self._lane.address
        last_values = address_table + ADDRESS_BYTES * self._num_bytes
        grid = (-(-self._num_bytes // COMPARE.constants["BYTES"]), 1)
        arguments = (address_table, last_values, self._num_bytes, self._changed_flag.ctypes.data)
        calls.launch(stream.cuda_stream, self._kernel, grid, arguments)

        self._changed_flag[0] = 0
        self._layouts = []  # until the addresses are known to be on the device
        engine_event = streams.record_event(self._device)
        with streams.use_stream(self._device, stream):
            stream.wait_event(engine_event)
            try:
                calls.run()
            finally:
                streams.wait_for_current_stream(self._device)
        self._layouts = layouts
        return bool(self._changed_flag[0]) or self._num_bytes != num_bytes_before


@functools.lru_cache(MAX_REMEMBERED_SHAPES)
def _sample_offsets(shape: torch.Size, strides: tuple[int, ...]) -> NDArray[np.int64]:
    """Return where a tensor's samples lie in its memory, in elements.

    They are drawn at random, as evenly spaced ones fall into a few rows or columns of some shapes.
    """
    num_elements = shape.numel()
    elements = np.random.default_rng(0).choice(num_elements, min(num_elements, SAMPLES_PER_TENSOR), replace=False)
    indices = np.unravel_index(elements, shape or (1,))
    return np.array(strides or (1,), np.int64) @ np.stack(indices)


def _sampled_addresses(weight: torch.Tensor) -> NDArray[np.int64]:
    """Return the address of each byte of a tensor's samples."""
    element_bytes = weight.element_size()
    first_bytes = weight.data_ptr() + _sample_offsets(weight.shape, weight.stride()) * element_bytes
    addresses: NDArray[np.int64] = first_bytes[:, None] + np.arange(element_bytes)
    return addresses.ravel()


@functools.lru_cache(MAX_REMEMBERED_SHAPES)
def _sample_offsets_on(device: torch.device, shape: torch.Size, strides: tuple[int, ...]) -> tuple[torch.Tensor, int]:
    """Return `_sample_offsets` on a device, and the number of elements of memory that they lie within."""
    offsets = _sample_offsets(shape, strides)
    return torch.from_numpy(offsets).to(device), int(offsets.max()) + 1


@torch.no_grad()
def _read_samples(weights: list[torch.Tensor]) -> bytes:
    """Return the samples of some weights on one device."""
    samples = []
    for weight in weights:
        offsets, num_elements = _sample_offsets_on(weight.device, weight.shape, weight.stride())
        memory = weight.detach().as_strided((num_elements,), (1,)).view(torch.uint8).view(num_elements, -1)
        samples.append(memory.index_select(0, offsets).view(-1))
    return torch.cat(samples).cpu().numpy().tobytes()
