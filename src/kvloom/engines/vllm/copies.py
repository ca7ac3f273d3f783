"""A move as calls of `Cache`: all layers at once, or one a step."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from kvloom.cache import Cache
from kvloom.engines.vllm.layout import groups_of
from kvloom.engines.vllm.messages import Move
from kvloom.engines.vllm.plan import Share
from kvloom.kv.moves import PendingStore
from kvloom.kv.pages import Pages

NULL_BLOCK = 0  # stands in a table for blocks that have left a sliding window


@dataclass(frozen=True, slots=True)
class Part:
    """A rank's share of a model, ready to copy."""

    share: Share
    cache: Cache
    pages: Pages

    def cache_for(self, move: Move) -> Cache:
        changes = {name: value for name, value in (("tail", move.tail), ("ttl", move.ttl)) if value}
        return self.cache.with_settings(**changes) if changes else self.cache

    def place(self, move: Move) -> tuple[int, Any]:
        """Return the first token of a move that this part has a block for, and the `blocks` of its copy."""
        layer = self.share.layers[0]
        tables = [move.tables[group] for group in groups_of(self.share.layers)]
        if layer.recurrent:  # the block that ends at a position holds the state there, if a step has just ended there
            held = move.has_state and all(table[move.end // layer.block_size - 1] != NULL_BLOCK for table in tables)
            return move.end - held * layer.block_size, tables if self.pages.groups else tables[0]
        (table,) = tables
        pieces = layer.block_size // self.pages.block_size
        blocks = [block * pieces + piece for block in table for piece in range(pieces)]
        gone = max((at + 1 for at, block in enumerate(table) if block == NULL_BLOCK), default=0)
        return min(max(move.start, gone * layer.block_size), move.end), blocks


def load(parts: list[Part], move: Move) -> int:
    """The position up to which every layer has its KV."""
    reached = move.end
    for part in parts:
        start, blocks = part.place(move)
        loaded = part.cache_for(move).retrieve(move.prompt, part.pages, blocks, skip=start, limit=move.end)
        if (end := start + int(loaded.numpy().sum())) < move.end or start == move.end:
            reached = min(reached, end if len(parts) == 1 and start == move.start else move.start)
    return reached


def save(parts: list[Part], move: Move) -> int:
    for part in parts:
        if part.share.saves:
            start, blocks = part.place(move)
            part.cache_for(move).store(
                move.prompt, part.pages, blocks, skip=start, approximate_from=move.approximate_from
            )
    return move.end


def queue_save(parts: list[Part], move: Move, pending: list[PendingStore]) -> int:
    """`save` from a GPU that only queues the copies. It adds them to `pending`, also if a later one raises."""
    for part in parts:
        if part.share.saves:
            start, blocks = part.place(move)
            store = part.cache_for(move).queue_store(
                move.prompt, part.pages, blocks, skip=start, approximate_from=move.approximate_from
            )
            pending.append(store)
    return move.end


def load_layers(part: Part, move: Move) -> Iterator[int]:
    start, blocks = part.place(move)
    for _, loaded in part.cache_for(move).retrieve_layers(move.prompt, part.pages, blocks, skip=start, limit=move.end):
        yield start + int(loaded.numpy().sum())


def save_layers(part: Part, move: Move) -> Iterator[int]:
    if part.share.saves:
        start, blocks = part.place(move)
        for _ in part.cache_for(move).store_layers(move.prompt, part.pages, blocks, skip=start):
            yield move.end
