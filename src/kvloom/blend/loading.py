"""Brings matched KV into the pages and rotates it, a layer ahead of the blend's first pass."""

import functools
from collections.abc import Sequence
from concurrent import futures
from typing import Self

import torch

from kvloom.blend.passes import PagedKV, where
from kvloom.blend.plan import BlendPlan
from kvloom.blend.rope import Rotations
from kvloom.client.copy import streams
from kvloom.client.leased import LeasedSegments
from kvloom.core.threads import ThreadPool, wait_uninterruptibly

ROTATED = 8192  # tokens at once


class Loading:
    """A failure is raised at the end of the `with` block, so that ranks stay in step."""

    def __init__(
        self,
        recipe: BlendPlan,
        held: LeasedSegments,
        kv: PagedKV,
        blocks: Sequence[int],
        gaps: torch.Tensor,
        rotations: Rotations,
        thread: ThreadPool,
    ) -> None:
        spans = [span for span in recipe.moved if span.shift]
        self._shifts, which = torch.tensor([span.shift for span in spans]), torch.full((recipe.end,), -1)
        for number, span in enumerate(spans):
            which[span.start : span.end] = number
        batches = where(which >= 0).split(ROTATED) if spans else ()
        self._batches = [(kv.places(at.to(kv.device)), which[at].to(kv.device)) for at in batches]
        self._kv, self._rotations, self._gaps = kv, rotations, kv.places(gaps.to(kv.device))
        # On a CPU, torch on a second thread starts a second OpenMP team, which slows the small passes by a third.
        on_thread = streams.has_streams(kv.device) or recipe.end > ROTATED
        self._left = set() if on_thread else set(range(kv.layers))  # for the computing thread to rotate
        self._copies = held.copy_layers(kv.pages, blocks)
        jobs = (functools.partial(self._load, layer, on_thread) for layer in range(kv.layers))
        self._loads = [thread.submit(streams.carry(kv.device, job)) for job in jobs]
        self.loaded = self._loads[-1]

    def ready(self, layer: int) -> None:
        """Returns when the layer's reused KV is in place."""
        self._loads[layer].exception()
        if layer in self._left:
            self._left.remove(layer)
            self._rotate(layer)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        try:
            for layer, load in enumerate(() if error else self._loads):
                load.result()
                self.ready(layer)
        finally:
            wait_uninterruptibly(lambda: futures.wait([one for one in reversed(self._loads) if not one.cancel()]))
            self._copies.close()

    @torch.inference_mode()
    def _load(self, layer: int, rotate: bool) -> None:
        next(self._copies)
        if rotate:
            self._rotate(layer)
            streams.settle(self._kv.device)

    @torch.inference_mode()
    def _rotate(self, layer: int) -> None:
        for side, rotation in zip(self._kv.sides(layer), self._rotations[layer], strict=True):
            side[self._gaps] = 0  # they may be masked, but a NaN would get through a weight of 0
            if rotation and self._batches:
                tables = rotation.tables(self._shifts).to(self._kv.device)
                for places, numbers in self._batches:
                    side[places] = rotation.apply(side[places], tables[:, numbers])
