"""Reads the head of vLLM's queue of free blocks: which held chunks its next allocations will evict."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field

from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.kv_cache_utils import KVCacheBlock

from kvloom.engines.vllm.held_chunks import HeldChunk, HeldChunks
from kvloom.engines.vllm.request import RequestState


@dataclass(slots=True)
class QueueHead:
    """The first blocks of the queue."""

    num_blocks: int = 0
    num_ready: int = 0  # of the leading blocks, that vLLM may take with no loss
    chunks: dict[HeldChunk, None] = field(default_factory=dict)  # whose last blocks are among them, in order
    block_ids: set[int] = field(default_factory=set)  # from the first of those on


def read_queue_head(pool: BlockPool, held: HeldChunks, num_blocks: int, waiting: RequestState | None) -> QueueHead:
    """Look at so many blocks. Those that the request `waiting` hits will leave the queue, and so do not count."""
    head = QueueHead()
    last_chunk_ids: set[int] = set()
    for block in _free_blocks(pool, waiting):
        if head.num_blocks >= num_blocks and block.block_id not in last_chunk_ids:  # no chunk is cut in two
            break
        head.num_blocks += 1
        if chunk := held.by_last_block.get(block.block_id):
            head.chunks[chunk] = None
            last_chunk_ids = {each.block_id for group_blocks in chunk.blocks for each in group_blocks}
        if head.chunks:
            head.block_ids.add(block.block_id)
        else:
            head.num_ready += 1
    return head


def _free_blocks(pool: BlockPool, waiting: RequestState | None) -> Iterator[KVCacheBlock]:
    """Yield the free blocks in the order in which vLLM takes them, less those of a request's own hit."""
    blocks: Iterator[KVCacheBlock] = pool.free_block_queue.iter_blocks_after(None)
    if waiting is None or not waiting.num_local_computed_tokens:
        return blocks
    hit_end = waiting.num_local_computed_tokens
    hashes = waiting.request.block_hashes

    def is_hit(block: KVCacheBlock) -> bool:
        end = block.block_hash_num_tokens
        return bool(end and end <= hit_end and block.block_hash.startswith(hashes[end // pool.hash_block_size - 1]))

    return itertools.filterfalse(is_hit, blocks)
