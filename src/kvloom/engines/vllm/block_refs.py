"""References to vLLM's blocks, which keep it from giving them to another request while a save needs them.

Invariant: each held run has one owner, a request or a save. So none outlives both, whatever goes wrong in between.
"""

import contextlib
from collections.abc import Hashable, Iterator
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
        self._by_owner: dict[Hashable, list[HeldRun]] = {}

    def hold(self, owner: Hashable, first: int, blocks: list[Any]) -> HeldRun:
        run = HeldRun(first, blocks)
        self._pool.touch(blocks)
        self._by_owner.setdefault(owner, []).append(run)
        return run

    def pass_on(self, owner: Hashable, run: HeldRun, new_owner: Hashable) -> None:
        self._by_owner[owner].remove(run)
        self._by_owner.setdefault(new_owner, []).append(run)

    def release(self, owner: Hashable, run: HeldRun) -> None:
        self._by_owner[owner].remove(run)
        self._free(run)

    def release_all(self, owner: Hashable) -> None:
        for run in self._by_owner.pop(owner, ()):
            self._free(run)

    @contextlib.contextmanager
    def lifted(self) -> Iterator[None]:
        """Drop every reference for the while. vLLM resets its prefix cache only if no block is in use."""
        runs = [run for owned in self._by_owner.values() for run in owned]
        for run in runs:
            self._free(run)
        try:
            yield
        finally:
            for run in runs:
                self._pool.touch(run.blocks)

    def _free(self, run: HeldRun) -> None:
        self._pool.free_blocks(run.blocks[::-1])  # as vLLM does, so that a prefix outlives what follows it
