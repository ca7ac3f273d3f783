"""Which of vLLM's blocks a step may write to, and which a failed load has spoilt."""

from collections.abc import Iterable
from typing import Any

from kvloom.engines.vllm.messages import Move, Tables
from kvloom.engines.vllm.plan import Plan


class Blocks:
    def __init__(self, plan: Plan | None = None) -> None:
        self._sizes = {layer.group: layer.block_size for layer in plan.layers} if plan else {}

    def starting_at(self, position: int, tables: Tables) -> set[int]:
        """Those before `position` hold KV that is only read."""
        firsts = [position // self._sizes.get(group, position + 1) for group in range(len(tables))]
        return {block for first, table in zip(firsts, tables, strict=True) for block in table[first:]}

    def given_out(self, scheduler_output: Any) -> set[int]:
        blocks: set[int] = set()
        for new in scheduler_output.scheduled_new_reqs:
            blocks |= self.starting_at(new.num_computed_tokens, new.block_ids)
        for tables in filter(None, scheduler_output.scheduled_cached_reqs.new_block_ids):
            blocks.update(*tables)
        return blocks

    def spoilt(self, load: Move, reached: int, others: Iterable[Tables]) -> set[int]:
        """The blocks that were not loaded, and all that other requests have computed on them."""
        missing = self.starting_at(reached, load.tables)
        return missing.union(*(self.starting_at(reached, them) for them in others if not missing.isdisjoint(them[0])))
