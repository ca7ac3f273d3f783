"""Keeps the KV of a blend or a lossy load out of vLLM's prefix cache, where a request for exact KV could hit it.

vLLM caches every full block under its hash. So the request's hashes are replaced by random ones, which no other
request has.
"""

import os

from vllm.config import VllmConfig
from vllm.v1.request import Request

from kvloom.blend.plan import BlendPlan
from kvloom.engines.vllm.request import RequestState


def can_make_blocks_private(request: Request, config: VllmConfig) -> bool:
    """Return whether `make_blocks_private` would work. A prompt that is shorter than a block has no hash to replace."""
    return bool(request.block_hashes) or not config.cache_config.enable_prefix_caching


def make_blocks_private(state: RequestState, position: int, hash_block_size: int) -> None:
    """Give a request's blocks from `position` on random hashes. The hashes of later blocks chain from the last."""
    hashes = state.request.block_hashes
    first_index = max(min(position // hash_block_size, len(hashes) - 1), 0)
    for index in range(first_index, len(hashes)):
        hashes[index] = os.urandom(len(hashes[index]))
    state.record_private_blocks(first_index * hash_block_size)


def record_blend(state: RequestState, blend_plan: BlendPlan, hash_block_size: int) -> None:
    """Log a blend, and keep what it makes approximate out of every exact cache."""
    blend_plan.log_request()
    state.record_blend(blend_plan)
    if blend_plan.approximate_from is not None:
        make_blocks_private(state, blend_plan.approximate_from, hash_block_size)
