"""A lane: a stream with a staging buffer of its own. The stream keeps the buffer's uses in order."""

import torch

from kvloom.kv import streams


class Lane:
    def __init__(self, device: torch.device, size: int, priority: int) -> None:
        self._device = device
        self.stream = streams.RUNTIMES[device.type].Stream(device, priority)
        self._allocate(size)

    def grow(self, size: int) -> None:
        """Make the buffer hold at least `size` bytes. That may lose what it holds."""
        if self.size < size:
            self.stream.synchronize()
            self._allocate(size)

    def _allocate(self, size: int) -> None:
        with streams.on(self._device, self.stream):  # torch reuses freed memory in the order of the stream that got it
            self.buffer = torch.empty(size, dtype=torch.uint8, device=self._device)
        self.address: int = self.buffer.data_ptr()
        self.size: int = size
