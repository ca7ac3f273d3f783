"""One step's copies, a layer at a time, beside its forward pass: a layer loads while those before it compute."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future
from functools import partial
from typing import TypeVar

from kvloom.engines.vllm.messages import CopySpec, LoadSpec, SaveSpec

Spec = TypeVar("Spec", bound=CopySpec)
Submit = Callable[[Callable[[], int], CopySpec], Future[int]]  # runs jobs in order; a fault gives the copy's start


class Layerwise:
    """Each load and each save comes with an iterator that copies one layer for each of its items."""

    def __init__(
        self,
        layers: list[str],
        loads: list[tuple[LoadSpec, Iterator[int]]],
        saves: list[tuple[SaveSpec, Iterator[int]]],
        submit_load: Submit,
        submit_save: Submit,
    ) -> None:
        self._save_next_layer = partial(_advance, saves, submit_save)
        self._unsaved = list(layers)
        self._loading = {layer: _advance(loads, submit_load) for layer in layers}
        self._loads = self._loading[layers[-1]]

    def before(self, layer: str) -> None:
        for step in self._loading.pop(layer, ()):
            step.result()

    def after(self, layer: str) -> None:
        if self._unsaved[:1] == [layer] and len(self._unsaved) > 1:
            self._unsaved.pop(0)
            self._save_next_layer()

    def end(self) -> tuple[list[tuple[LoadSpec, int]], dict[Future[int], SaveSpec]]:
        """Return the position that each load reached, and the saves. A layer that did not wait voids the loads."""
        reached = [(spec, load.result()) for load, spec in self._loads.items()]
        saves = [self._save_next_layer() for _ in self._unsaved][-1]
        return [(spec, spec.start if self._loading else end) for spec, end in reached], saves


def _advance(copies: list[tuple[Spec, Iterator[int]]], submit: Submit) -> dict[Future[int], Spec]:
    return {submit(partial(next, steps, spec.start), spec): spec for spec, steps in copies}
