"""A device's staging buffers, and the order of a copy against the engine's work.

DMA moves whole parts between the arena and a staging buffer, and a kernel moves them between there and the pages. Loads
and stores each have two lanes, so that one lane's DMA runs beside the other's kernel.

Invariant: a `QueuedCopy` is waited for before its lease ends.
"""

import logging
import threading
import weakref
from collections.abc import Generator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from kvloom.client.copy import streams
from kvloom.client.copy.gpu.driver import open_driver
from kvloom.client.copy.gpu.page_lock import page_lock
from kvloom.client.copy.gpu.torch_copy import TorchCopy
from kvloom.client.copy.gpu.triton_copy import TritonCopy
from kvloom.client.copy.plan import CopyPlan
from kvloom.client.copy.streams import Lane
from kvloom.core.threads import wait_uninterruptibly

log = logging.getLogger("kvloom")

LANES = 2  # in each direction

_stagings: weakref.WeakValueDictionary[tuple[Any, torch.device, int], "Staging"] = weakref.WeakValueDictionary()
_opening = threading.Lock()


def open_staging(device: torch.device, size: int) -> "Staging":
    """The process's staging of that size on a device. The first call takes the memory and compiles the kernels."""
    key = streams.RUNTIMES[device.type], device, size
    with _opening:
        staging = _stagings.get(key) or Staging(device, size)
        _stagings[key] = staging
        return staging


@dataclass(slots=True)
class QueuedCopy:
    """A copy that the GPU has been given. `event` is behind it."""

    event: Any = None
    keep: list[object] = field(default_factory=list)  # host memory that it reads

    def wait(self) -> None:
        wait_uninterruptibly(self.event.synchronize)


@dataclass(slots=True)
class _Direction:
    lanes: list[Lane]
    lock: threading.Lock = field(default_factory=threading.Lock)


class Staging:
    """Threads may share it."""

    def __init__(self, device: torch.device, size: int) -> None:
        self.device = device
        self._runtime = streams.RUNTIMES[device.type]
        lane_bytes = size // (2 * LANES)
        # A request waits for a load, so its kernels go before those of a forward pass.
        self._loads = _Direction([Lane(device, lane_bytes, priority=-1) for _ in range(LANES)])
        self._stores = _Direction([Lane(device, lane_bytes, priority=0) for _ in range(LANES)])
        self._copy = self._choose_copy()

    @property
    def uses_triton(self) -> bool:
        return isinstance(self._copy, TritonCopy)

    def queue(self, transfer: CopyPlan, layers: Sequence[int], after: Any) -> QueuedCopy:
        """Queue a copy of `layers` behind the event `after`. If that fails, nothing of it is left running."""
        direction = self._stores if transfer.storing else self._loads
        locked = page_lock(transfer.arena, self.device).locked
        if locked.end < locked.start + transfer.arena.size:
            # A copy of unlocked memory waits inside the driver, where it can hold up the engine's own calls.
            after.synchronize()
        queued = QueuedCopy()
        with direction.lock, self._runtime.device(self.device):
            try:
                for lane in direction.lanes:
                    lane.stream.wait_event(after)
                for plan in transfer.plans_for(layers):
                    arguments = direction.lanes, transfer.pages, transfer.blocks, plan, locked, queued.keep
                    self._copy.queue(*arguments, storing=transfer.storing)
                queued.event = self._join(direction.lanes)
            except BaseException:
                for lane in direction.lanes:
                    wait_uninterruptibly(lane.stream.synchronize)
                raise
        return queued

    def run(self, transfer: CopyPlan, groups: Sequence[Sequence[int]]) -> Generator[Sequence[int], None, None]:
        """Yield each group of layers once it is copied. A load is then already at the next."""
        ahead = 0 if transfer.storing else 1
        after = None
        queued: list[QueuedCopy] = []
        done = 0
        try:
            for group in groups:
                if transfer.storing or after is None:  # the caller computes a store's layers between the steps
                    after = streams.mark(self.device)
                for layers in groups[len(queued) : done + 1 + ahead]:
                    queued.append(self.queue(transfer, layers, after))
                queued[done].wait()
                done += 1
                yield group
        finally:
            if done < len(queued):
                queued[-1].wait()

    def _join(self, lanes: Sequence[Lane]) -> Any:
        """Return one event that is behind the work of all lanes."""
        event = None
        for lane in reversed(lanes):
            if event is not None:
                lane.stream.wait_event(event)
            event = self._runtime.Event(blocking=True)
            event.record(lane.stream)
        return event

    def _choose_copy(self) -> TritonCopy | TorchCopy:
        try:
            with self._runtime.device(self.device):
                self._loads.lanes[0].stream.synchronize()  # binds the device's context to this thread
                copy = TritonCopy(open_driver(self.device))
                copy.check(self.device)
                return copy
        except Exception as error:  # noqa: BLE001 (whatever Triton or the driver lacks, torch can still copy)
            log.warning("cannot use the Triton kernel (%r), so copies go through torch and take more CPU", error)
            return TorchCopy()
