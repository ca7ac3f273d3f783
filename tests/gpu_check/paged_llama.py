"""A Llama of random weights that keeps its KV in vLLM's layout, and runs its short passes as CUDA graphs.

It stands for an engine where vLLM is not installed. It has no scheduler, and a sequence's blocks are adjacent.
"""

from typing import NamedTuple

import torch
from torch.nn import functional
from torch.nn.attention.bias import causal_lower_right

import kvloom

BLOCK_SIZE = 64
ROPE_THETA = 5e5


class LayerWeights(NamedTuple):
    qkv_proj: torch.Tensor
    o_proj: torch.Tensor
    gate_up_proj: torch.Tensor
    down_proj: torch.Tensor


def capture(work, device):
    """Return a function that repeats `work`: on a GPU, as a CUDA graph."""
    if device.type != "cuda":
        return work
    work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        work()
    return graph.replay


def rms_norm(hidden):
    return functional.rms_norm(hidden, [hidden.shape[-1]])


class PagedLlama:
    """`config` has the sizes, under their names in transformers. Its KV cache has room for `num_tokens`."""

    def __init__(self, config, num_tokens, device):
        def random_weight(rows, columns):
            return torch.randn(rows, columns, dtype=torch.bfloat16, device=device) * columns**-0.5

        torch.manual_seed(0)
        hidden_size = config["hidden_size"]
        intermediate_size = config["intermediate_size"]
        self.num_heads = config["num_attention_heads"]
        self.num_kv_heads = config["num_key_value_heads"]
        self.head_dim = config["head_dim"]

        self.embedding = random_weight(config["vocab_size"], hidden_size)
        self.layers = [
            LayerWeights(
                qkv_proj=random_weight((self.num_heads + 2 * self.num_kv_heads) * self.head_dim, hidden_size),
                o_proj=random_weight(hidden_size, hidden_size),
                gate_up_proj=random_weight(2 * intermediate_size, hidden_size),
                down_proj=random_weight(hidden_size, intermediate_size),
            )
            for _ in range(config["num_hidden_layers"])
        ]

        num_blocks = -(-num_tokens // BLOCK_SIZE)
        pool_shape = (num_blocks, BLOCK_SIZE, self.num_kv_heads, 2 * self.head_dim)  # each token's K, and then its V
        self.pools = [torch.randn(pool_shape, dtype=torch.bfloat16, device=device) for _ in self.layers]
        self.pages = kvloom.Pages(
            keys=[pool[..., : self.head_dim] for pool in self.pools],
            values=[pool[..., self.head_dim :] for pool in self.pools],
        )
        self.model = kvloom.Model("paged llama", len(self.layers), self.num_kv_heads, self.head_dim, torch.bfloat16)

        # Scaling by the cosines is no real RoPE, but like an engine's it takes one fused pass over Q and K.
        frequencies = ROPE_THETA ** -torch.linspace(0, 1, self.head_dim, device=device)
        angles = torch.arange(num_tokens, device=device)[:, None] * frequencies
        self._cosines = angles.cos().bfloat16()[:, None]

    def embed(self, ids):
        return self.embedding[ids]

    def run_layer(self, layer, hidden, start):
        """Update `hidden`, [sequence, token, channel], in place. The sequences have equal shares of the pool."""
        weights = self.layers[layer]
        num_sequences, num_tokens, _ = hidden.shape
        end = start + num_tokens

        qkv = functional.linear(rms_norm(hidden), weights.qkv_proj).unflatten(-1, (-1, self.head_dim))
        qkv[:, :, : -self.num_kv_heads] *= self._cosines[start:end]
        queries, new_keys, new_values = qkv.split([self.num_heads, self.num_kv_heads, self.num_kv_heads], 2)

        kv_cache = self.pools[layer].view(num_sequences, -1, self.num_kv_heads, 2 * self.head_dim)
        keys, values = kv_cache[:, :end].chunk(2, -1)
        keys[:, start:] = new_keys
        values[:, start:] = new_values

        mask = causal_lower_right(num_tokens, end) if num_tokens > 1 else None
        attended = functional.scaled_dot_product_attention(
            queries.transpose(1, 2), keys.transpose(1, 2), values.transpose(1, 2), mask, enable_gqa=True
        )
        hidden += functional.linear(attended.transpose(1, 2).flatten(2), weights.o_proj)

        gate, up = functional.linear(rms_norm(hidden), weights.gate_up_proj).chunk(2, -1)
        hidden += functional.linear(functional.silu(gate) * up, weights.down_proj)

    def logits(self, hidden):
        """Return the logits of each sequence's last token."""
        return functional.linear(rms_norm(hidden[:, -1]), self.embedding)

    def forward(self, ids, start=0):
        hidden = self.embed(ids)
        for layer in range(len(self.layers)):
            self.run_layer(layer, hidden, start)
        return self.logits(hidden)
