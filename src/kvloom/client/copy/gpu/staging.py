"""A GPU's staging buffers, and the order of a copy against the engine's work.

DMA moves whole parts between the arena and a staging buffer, and a kernel moves them between that buffer and the pages.
Each buffer has a stream of its own, and the pair is a `Lane`. Loads and stores each have two lanes, so that one lane's
DMA runs beside the other's kernel.

Invariant: a `QueuedCopy` is waited for before its lease ends.
"""

import logging
import threading
import weakref
from collections.abc import Generator, Sequence
from dataclasses import dataclass

import torch

from kvloom.client.copy import streams
from kvloom.client.copy.gpu.driver import open_driver
from kvloom.client.copy.gpu.page_lock import start_page_lock
from kvloom.client.copy.gpu.torch_copy import TorchCopy
from kvloom.client.copy.gpu.triton_copy import TritonCopy
from kvloom.client.copy.plan import CopyPlan
from kvloom.client.copy.streams import GpuEvent, GpuRuntime, Lane
from kvloom.core.threads import wait_uninterruptibly

log = logging.getLogger("kvloom")

LANES_PER_DIRECTION = 2
LOAD_PRIORITY = -1  # a request waits for a load, so its kernels go before those of a forward pass
STORE_PRIORITY = 0
LAYERS_PER_GROUP = 4  # of a load by layer; the runs of a single layer are too short to fill the bus

_stagings: weakref.WeakValueDictionary[tuple[GpuRuntime, torch.device, int], "Staging"] = weakref.WeakValueDictionary()
_stagings_mutex = threading.Lock()


def open_staging(device: torch.device, size: int) -> "Staging":
    """Return this process's `Staging` of `size` bytes on a device. The first call takes the memory, and compiles."""
    key = (streams.RUNTIMES[device.type], device, size)
    with _stagings_mutex:
        staging = _stagings.get(key)
        if staging is None:
            staging = Staging(device, size)
            _stagings[key] = staging
        return staging


@dataclass(frozen=True, slots=True)
class QueuedCopy:
    """A copy that has been queued on the GPU, and may still be running."""

    event: GpuEvent  # it is behind all of the copy
    keep_alive: list[object]  # the host memory that the copy reads

    def wait(self) -> None:
        """Block until the copy has ended. Ctrl-C waits for that too."""
        wait_uninterruptibly(self.event.synchronize)


class _LaneSet:
    """The lanes of one direction. One thread at a time may queue work on them."""

    def __init__(self, device: torch.device, lane_bytes: int, priority: int) -> None:
        self.lanes = [Lane(device, lane_bytes, priority) for _ in range(LANES_PER_DIRECTION)]
        self.mutex = threading.Lock()


class Staging:
    """One GPU's staging buffers, and the copies that pass through them. Threads may share it."""

    def __init__(self, device: torch.device, size: int) -> None:
        self.device = device
        self._runtime = streams.RUNTIMES[device.type]
        lane_bytes = size // (2 * LANES_PER_DIRECTION)
        self._load_lanes = _LaneSet(device, lane_bytes, LOAD_PRIORITY)
        self._store_lanes = _LaneSet(device, lane_bytes, STORE_PRIORITY)
        self._backend = self._choose_backend()

    @property
    def uses_triton(self) -> bool:
        """False if copies have fallen back to torch."""
        return isinstance(self._backend, TritonCopy)

    def run(self, plan: CopyPlan, layers: Sequence[int]) -> None:
        """Copy `layers` after all that is queued on the current stream, and wait for the copy to end."""
        queued = self.queue(plan, layers, streams.record_event(self.device))
        try:
            queued.wait()
        except BaseException:
            queued.wait()  # an interrupt may have come before the first wait began
            raise

    def store_by_layer(self, plan: CopyPlan) -> Generator[int, None, None]:
        """Yield each layer once it is stored. None is queued ahead, as the engine computes it between the steps."""
        for layer in plan.pages.layers:
            self.run(plan, [layer])
            yield layer

    def load_by_layer(self, plan: CopyPlan) -> Generator[int, None, None]:
        """Yield each layer once it is loaded. Layers move in groups, and the next group is always queued ahead."""
        layers = plan.pages.layers
        groups = [layers[start : start + LAYERS_PER_GROUP] for start in range(0, len(layers), LAYERS_PER_GROUP)]
        # One event serves all groups, so that none waits for the forward pass that runs between the steps.
        after = streams.record_event(self.device)
        queued: list[QueuedCopy] = []
        num_ended = 0
        try:
            for index, group in enumerate(groups):
                while len(queued) <= index + 1 and len(queued) < len(groups):
                    queued.append(self.queue(plan, groups[len(queued)], after))
                queued[index].wait()
                num_ended += 1
                yield from group
        finally:
            if num_ended < len(queued):
                queued[-1].wait()  # it is behind all the earlier ones

    def queue(self, plan: CopyPlan, layers: Sequence[int], after: GpuEvent) -> QueuedCopy:
        """Queue the copy of `layers` behind the event `after`. If that fails, none of the copy is left running."""
        lane_set = self._store_lanes if plan.storing else self._load_lanes
        lanes = lane_set.lanes
        locked = start_page_lock(plan.arena, self.device).locked_range
        if locked.end < locked.start + plan.arena.size:
            # A copy of memory that is not page-locked waits inside the driver, where it can block the engine's calls.
            after.synchronize()

        keep_alive: list[object] = []
        with lane_set.mutex, self._runtime.device(self.device):
            try:
                for lane in lanes:
                    lane.stream.wait_event(after)
                for kind in plan.kinds_for(layers):
                    self._backend.queue(lanes, plan.pages, plan.blocks, kind, locked, keep_alive, storing=plan.storing)
                queued = QueuedCopy(self._record_event_behind(lanes), keep_alive)
            except BaseException:
                for lane in lanes:
                    wait_uninterruptibly(lane.stream.synchronize)
                raise
        return queued

    def _record_event_behind(self, lanes: Sequence[Lane]) -> GpuEvent:
        """Return one event that is behind the work of all lanes."""
        event = self._record_event(lanes[-1])
        for lane in reversed(lanes[:-1]):
            lane.stream.wait_event(event)
            event = self._record_event(lane)
        return event

    def _record_event(self, lane: Lane) -> GpuEvent:
        event = self._runtime.Event(blocking=True)
        event.record(lane.stream)
        return event

    def _choose_backend(self) -> TritonCopy | TorchCopy:
        """Return the Triton backend if it compiles and passes its self-test, or else torch's."""
        try:
            with self._runtime.device(self.device):
                self._load_lanes.lanes[0].stream.synchronize()  # binds the device's context to this thread
                backend = TritonCopy(open_driver(self.device))
                backend.run_self_test(self.device)
                return backend
        except Exception as error:  # noqa: BLE001 (whatever Triton or the driver lacks, torch can still copy)
            log.warning("cannot use the Triton kernel (%r), so copies go through torch and take more CPU", error)
            return TorchCopy()
