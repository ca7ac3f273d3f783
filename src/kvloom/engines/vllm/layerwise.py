"""One step's copies, a layer at a time, beside its forward pass: a layer loads while those before it compute."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future
from functools import partial

from kvloom.engines.vllm.messages import Move

Submit = Callable[[Callable[[], int], Move], Future[int]]  # runs jobs in order; a fault gives the move's start
Steps = list[tuple[Move, Iterator[int]]]


class Layerwise:
    def __init__(
        self, layers: list[str], loads: Steps, saves: Steps, submit: Submit, submit_saves: Submit | None = None
    ) -> None:
        self._save_layer, self._unsaved = partial(_advance, saves, submit_saves or submit), list(layers)
        self._loading = {layer: _advance(loads, submit) for layer in layers}
        self._loads = self._loading[layers[-1]]

    def before(self, layer: str) -> None:
        for step in self._loading.pop(layer, ()):
            step.result()

    def after(self, layer: str) -> None:
        if self._unsaved[:1] == [layer] and len(self._unsaved) > 1:
            self._unsaved.pop(0)
            self._save_layer()

    def end(self) -> tuple[list[tuple[Move, int]], dict[Future[int], Move]]:
        """The position that each load reached, and the saves. A layer that ran without waiting voids the loads."""
        reached = [(move, load.result()) for load, move in self._loads.items()]
        saves = [self._save_layer() for _ in self._unsaved][-1]
        return [(move, move.start if self._loading else end) for move, end in reached], saves


def _advance(copies: Steps, submit: Submit) -> dict[Future[int], Move]:
    return {submit(partial(next, steps, move.start), move): move for move, steps in copies}
