"""One layer's KV cache on one rank: where a state's bytes lie, and what they must be.

A state is what vLLM's `[B, H, N, C]` view has for one N: a token's K and V, a compressed run of tokens, or a
recurrent state. Its bytes are a function of the layer, the head of the whole model, and the digest of the context.
"""

import math
import zlib

import numpy as np
import torch
from vllm.v1.kv_cache_interface import AttentionSpec, KVQuantMode, MambaSpec, MLAAttentionSpec

WORDS = {8: torch.int64, 4: torch.int32, 2: torch.int16, 1: torch.uint8}
SPREAD = np.uint64(0x9E3779B97F4A7C15)  # a product with it takes a digest to all bytes of a word


def is_opaque(spec):
    """Return whether only a whole page has a meaning, because kernels do not keep a token's bytes in its own row."""
    if not isinstance(spec, AttentionSpec) or spec.state_content_bytes is not None:
        return True
    if spec.kv_quant_mode == KVQuantMode.NONE:
        return spec.dtype == torch.uint8  # an indexer's page has all tokens' data, and then all their scales
    return spec.kv_quant_mode != KVQuantMode.FP8_PER_TENSOR


def name_heads(spec, total_num_kv_heads, tp_rank, tp_size):
    """Return a name for each H of a rank's page. Ranks of any TP size hold the same bytes under the same name."""
    slots = range(spec.num_heads)
    if isinstance(spec, MLAAttentionSpec) or (isinstance(spec, MambaSpec) and spec.tp_replicated):
        return [f"replicated {slot}" for slot in slots]
    if not isinstance(spec, AttentionSpec):
        return [f"shard {tp_rank} of {tp_size}, {slot}" for slot in slots]
    num_replicas = max(1, tp_size // total_num_kv_heads)  # as in `QKVParallelLinear`
    first_head = tp_rank // num_replicas * spec.num_kv_heads
    heads = range(first_head, first_head + spec.num_kv_heads)
    parts = range(spec.num_heads // spec.num_kv_heads)  # K and V may each have a slot
    if not parts:
        return [f"{heads}, {slot}" for slot in slots]
    if spec.kv_head_major_slots:
        return [f"head {head}, {part}" for head in heads for part in parts]
    return [f"head {head}, {part}" for part in parts for head in heads]


class Pages:
    """Reads and writes states by block and by their offset in it."""

    def __init__(self, name, spec, tensor, num_blocks, head_names):
        self.blocks = tensor.view(torch.uint8).unflatten(0, (num_blocks, -1))  # [block, kernel block, H, N, C]
        self._content_bytes = self.blocks.shape[-1]
        word_bytes = math.gcd(8, self._content_bytes, self.blocks.storage_offset(), *self.blocks.stride()[:-1])
        self._words = self.blocks.view(WORDS[word_bytes])
        if is_opaque(spec):
            self._words = _mix_tokens(self._words)
        self._noise = np.stack([_noise(f"{name}, {head}", self._content_bytes) for head in head_names])

    def write(self, blocks, offsets, digests):
        if len(digests):
            self._words[self._index(blocks, offsets)] = self._states(digests)

    def holds(self, blocks, offsets, digests):
        """Return whether every byte of these states is that of its digest."""
        return not len(digests) or torch.equal(self._words[self._index(blocks, offsets)], self._states(digests))

    def _index(self, blocks, offsets):
        kernel_blocks, rows = np.divmod(offsets, self._words.shape[3])
        return (
            torch.from_numpy(np.asarray(blocks)),
            torch.from_numpy(kernel_blocks),
            slice(None),
            torch.from_numpy(rows),
        )

    def _states(self, digests):
        words = np.asarray(digests, dtype=np.uint64)[:, None, None] * SPREAD ^ self._noise
        return torch.from_numpy(words.view(np.uint8))[..., : self._content_bytes].view(self._words.dtype)


def _noise(seed, num_bytes):
    return np.random.default_rng(zlib.crc32(seed.encode())).integers(0, 2**64, -(-num_bytes // 8), dtype=np.uint64)


def _mix_tokens(words):
    """Return a view of the same pages in which each state has words in every row of its kernel block."""
    _, _, heads, states, width = words.shape
    block_stride, kernel_block_stride, head_stride, state_stride, _ = words.stride()
    if heads > 1 and head_stride < state_stride:  # rows hold all heads
        inner_strides = (states * width, 1, states)
    else:
        inner_strides = (head_stride, 1, states)
    return words.as_strided(words.shape, (block_stride, kernel_block_stride, *inner_strides))
