"""References to vLLM's blocks, which keep it from giving them to another request while a save needs them."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, eq=False, slots=True)
class HeldRun:
    """Blocks that follow each other in a request's block table, from the index `first` on."""

    first: int
    blocks: list[Any]

    @property
    def stop(self) -> int:
        return self.first + len(self.blocks)


class BlockRefs:
    def __init__(self, block_pool: Any) -> None:
        self._pool = block_pool
        self._held: set[HeldRun] = set()

    def hold(self, first: int, blocks: list[Any]) -> HeldRun:
        run = HeldRun(first, blocks)
        self._pool.touch(blocks)
        self._held.add(run)
        return run

    def release(self, run: HeldRun) -> None:
        """To do it again changes nothing."""
        if run in self._held:
            self._held.remove(run)
            self._pool.free_blocks(run.blocks[::-1])  # as vLLM does, so that a prefix outlives what follows it

    @contextlib.contextmanager
    def lifted(self) -> Iterator[None]:
        """Drop every reference for the while. vLLM resets its prefix cache only if no block is in use."""
        for run in self._held:
            self._pool.free_blocks(run.blocks)
        try:
            yield
        finally:
            for run in self._held:
                self._pool.touch(run.blocks)
