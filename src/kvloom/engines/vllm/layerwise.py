"""One step's copies, a layer at a time, beside its forward pass: a layer loads while those before it compute."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial

from kvloom.engines.vllm.messages import Move

Submit = Callable[[Callable[[], int], Move], Future[int]]  # runs jobs in order; a fault gives the move's start


@dataclass(frozen=True, slots=True)
class Copies:
    steps: list[tuple[Move, Iterator[int]]]
    submit: Submit

    def advance(self) -> dict[Future[int], Move]:
        return {self.submit(partial(next, steps, move.start), move): move for move, steps in self.steps}


class Layerwise:
    def __init__(self, layers: list[str], loads: Copies, saves: Copies) -> None:
        self._saves, self._unsaved = saves, list(layers)
        self._loading = {layer: loads.advance() for layer in layers}
        self._loads = self._loading[layers[-1]]

    def before(self, layer: str) -> None:
        for step in self._loading.pop(layer, ()):
            step.result()

    def after(self, layer: str) -> None:
        if self._unsaved[:1] == [layer] and len(self._unsaved) > 1:
            self._unsaved.pop(0)
            self._saves.advance()

    def end(self) -> tuple[list[tuple[Move, int]], dict[Future[int], Move]]:
        """The position that each load reached, and the saves. A layer that ran without waiting voids the loads."""
        reached = [(move, load.result()) for load, move in self._loads.items()]
        saves = [self._saves.advance() for _ in self._unsaved][-1]
        return [(move, move.start if self._loading else end) for move, end in reached], saves
