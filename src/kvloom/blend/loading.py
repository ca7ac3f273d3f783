"""Loads the matched KV into the pages, and rotates it to its new positions.

A thread does so layer by layer, while the blend's first forward pass computes the layers that have arrived. This is
CacheBlend's pipelining of the load with the recompute.
"""

import functools
from collections.abc import Sequence
from concurrent import futures
from typing import NamedTuple, Self

import torch

from kvloom.blend.gpu.attention import BlendKernels, TokenRows
from kvloom.blend.passes import PagedKV, PageIndex, true_positions
from kvloom.blend.plan import BlendPlan
from kvloom.blend.rope import Rotation, Rotations
from kvloom.client.copy import streams
from kvloom.client.leased import LeasedSegments
from kvloom.core.threads import ThreadPool, wait_uninterruptibly

ROTATION_BATCH_TOKENS = 8192  # so many are rotated at once


class _ShiftedTokens(NamedTuple):
    """The tokens whose KV was stored at another position."""

    positions: torch.Tensor  # [token], ascending
    shifts: torch.Tensor  # [token]

    @classmethod
    def of_plan(cls, plan: BlendPlan) -> Self:
        shifts = torch.zeros(plan.end, dtype=torch.int64)
        for span in plan.blended_spans:
            shifts[span.start : span.end] = span.shift
        positions = true_positions(shifts)
        return cls(positions, shifts[positions])


class _RotationBatch(NamedTuple):
    """Tokens that are rotated together."""

    page_index: PageIndex
    shift_numbers: torch.Tensor  # [token]: which of the distinct shifts it has


class _TorchRotator:
    """Prepares loaded KV for passes that attend under a mask."""

    def __init__(self, shifted: _ShiftedTokens, kv: PagedKV, new_positions: torch.Tensor) -> None:
        self._shifts, shift_numbers = shifted.shifts.unique(return_inverse=True)
        self._batches: list[_RotationBatch] = []
        for start in range(0, len(shifted.positions), ROTATION_BATCH_TOKENS):
            tokens = slice(start, start + ROTATION_BATCH_TOKENS)
            page_index = kv.page_index(shifted.positions[tokens].to(kv.device))
            self._batches.append(_RotationBatch(page_index, shift_numbers[tokens].to(kv.device)))
        self._new_tokens = kv.page_index(new_positions.to(kv.device))

    def rotate(self, side: torch.Tensor, rotation: Rotation | None) -> None:
        """Rotate the shifted tokens of a layer's K or V, and zero the new tokens."""
        side[self._new_tokens] = 0  # a pass may mask them, but a NaN would get through a weight of 0
        if rotation is None or not self._batches:
            return
        cos_sin = rotation.cos_sin(self._shifts).to(side.device)
        for page_index, shift_numbers in self._batches:
            side[page_index] = rotation.apply(side[page_index], cos_sin[:, shift_numbers])


class _KernelRotator:
    """Prepares loaded KV for passes that read it in place. Those never read a token that has no KV."""

    def __init__(self, kernels: BlendKernels, shifted: _ShiftedTokens, kv: PagedKV) -> None:
        self._kernels = kernels
        self._shifts = shifted.shifts.to(kv.device)
        self._rows = TokenRows(*kv.page_index(shifted.positions.to(kv.device)))

    def rotate(self, side: torch.Tensor, rotation: Rotation | None) -> None:
        """Rotate the shifted tokens of a layer's K or V."""
        if rotation is not None and len(self._rows):
            self._kernels.rotate(side, self._rows, self._shifts, *rotation.kernel_tables(side.device))


class LayerLoader:
    """The load of one blend. It starts when it is made, and has ended when its `with` block has.

    A failed load is raised only at the end of that block, so that all ranks run the same forward passes.
    """

    def __init__(
        self,
        plan: BlendPlan,
        segments: LeasedSegments,
        kv: PagedKV,
        blocks: Sequence[int],
        *,
        new_positions: torch.Tensor,
        rotations: Rotations,
        thread: ThreadPool,
    ) -> None:
        shifted = _ShiftedTokens.of_plan(plan)
        self._kv = kv
        self._rotations = rotations
        self._rotator: _KernelRotator | _TorchRotator
        if kv.kernels:
            self._rotator = _KernelRotator(kv.kernels, shifted, kv)
        else:
            self._rotator = _TorchRotator(shifted, kv, new_positions)

        # On a CPU, torch on a second thread starts a second OpenMP team, which slows the small passes by a third. So
        # there a short prompt is rotated by the thread that computes.
        self._rotates_while_loading = streams.has_streams(kv.device) or plan.end > ROTATION_BATCH_TOKENS
        self._layers_left_to_rotate = set() if self._rotates_while_loading else set(range(kv.num_layers))

        self._layer_copies = segments.copy_layers(kv.pages, blocks)
        self._layer_loads: list[futures.Future[None]] = []
        for layer in range(kv.num_layers):
            job = streams.wrap_for_other_thread(kv.device, functools.partial(self._load_layer, layer))
            self._layer_loads.append(thread.submit(job))
        self.all_loaded = self._layer_loads[-1]

    def wait_for_layer(self, layer: int) -> None:
        """Return when the layer's reused KV is in place and rotated, or its load has failed."""
        self._layer_loads[layer].exception()  # waits as `result` does, but raises no failure
        if layer in self._layers_left_to_rotate:
            self._layers_left_to_rotate.remove(layer)
            self._rotate_layer(layer)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        try:
            if error_type is None:
                for layer, load in enumerate(self._layer_loads):
                    load.result()
                    self.wait_for_layer(layer)
        finally:
            wait_uninterruptibly(self._stop_loads)
            self._layer_copies.close()

    def _stop_loads(self) -> None:
        """Cancel the loads that have not begun, last first, and wait for the one that has."""
        begun = [load for load in reversed(self._layer_loads) if not load.cancel()]
        futures.wait(begun)

    @torch.inference_mode()
    def _load_layer(self, layer: int) -> None:
        next(self._layer_copies)
        if self._rotates_while_loading:
            self._rotate_layer(layer)
            streams.wait_for_current_stream(self._kv.device)

    @torch.inference_mode()
    def _rotate_layer(self, layer: int) -> None:
        """Rotate the layer's shifted tokens to their new positions."""
        for side, rotation in zip(self._kv.keys_and_values(layer), self._rotations[layer], strict=True):
            self._rotator.rotate(side, rotation)
