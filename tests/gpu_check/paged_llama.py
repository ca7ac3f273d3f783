"""A Llama of random weights that keeps its KV in vLLM's layout, and runs its short passes as CUDA graphs.

It stands for an engine where vLLM is not installed. It has no scheduler, and a sequence's blocks are adjacent.
"""

import torch
from torch.nn import functional
from torch.nn.attention.bias import causal_lower_right

import kvloom

BLOCK_SIZE = 64


def capture(work, device):
    """Return a function that repeats `work`: on a GPU, as a CUDA graph."""
    if device.type != "cuda":
        return work
    work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        work()
    return graph.replay


class PagedLlama:
    def __init__(self, shape, tokens, device):
        def weight(rows, columns):
            return torch.randn(rows, columns, dtype=torch.bfloat16, device=device) * columns**-0.5

        torch.manual_seed(0)
        hidden, inner = shape["hidden_size"], shape["intermediate_size"]
        self.heads, self.kv_heads = shape["num_attention_heads"], shape["num_key_value_heads"]
        self.dim = shape["head_dim"]
        self.embedding = weight(shape["vocab_size"], hidden)
        sizes = [((self.heads + 2 * self.kv_heads) * self.dim, hidden), (hidden, hidden)]
        sizes += [(2 * inner, hidden), (hidden, inner)]
        self.layers = [[weight(*size) for size in sizes] for _ in range(shape["num_hidden_layers"])]
        pool_shape = -(-tokens // BLOCK_SIZE), BLOCK_SIZE, self.kv_heads, 2 * self.dim
        self.pools = [torch.randn(pool_shape, dtype=torch.bfloat16, device=device) for _ in self.layers]
        self.pages = kvloom.Pages(*zip(*(pool.chunk(2, -1) for pool in self.pools), strict=True))
        self.model = kvloom.Model("paged llama", len(self.layers), self.kv_heads, self.dim, torch.bfloat16)
        angles = torch.arange(tokens, device=device)[:, None] * 5e5 ** -torch.linspace(0, 1, self.dim, device=device)
        self._scales = angles.cos().bfloat16()[:, None]  # one fused pass over Q and K, as an engine's RoPE takes

    def embed(self, ids):
        return self.embedding[ids]

    def run_layer(self, number, hidden, start):
        """Update `hidden`, [sequence, token, channel], in place. The sequences share the pool equally."""
        to_heads, from_heads, up, down = self.layers[number]
        sequences, tokens, channels = hidden.shape
        end = start + tokens
        heads = functional.linear(functional.rms_norm(hidden, [channels]), to_heads).unflatten(-1, (-1, self.dim))
        heads[:, :, : -self.kv_heads] *= self._scales[start:end]
        queries, new_keys, new_values = heads.split([self.heads, self.kv_heads, self.kv_heads], 2)
        keys, values = self.pools[number].view(sequences, -1, self.kv_heads, 2 * self.dim)[:, :end].chunk(2, -1)
        keys[:, start:] = new_keys
        values[:, start:] = new_values
        sides = [side.transpose(1, 2) for side in (queries, keys, values)]
        mask = causal_lower_right(tokens, end) if tokens > 1 else None
        attended = functional.scaled_dot_product_attention(*sides, mask, enable_gqa=True)
        hidden += functional.linear(attended.transpose(1, 2).flatten(2), from_heads)
        gate, value = functional.linear(functional.rms_norm(hidden, [channels]), up).chunk(2, -1)
        hidden += functional.linear(functional.silu(gate) * value, down)

    def logits(self, hidden):
        return functional.linear(functional.rms_norm(hidden[:, -1], [hidden.shape[2]]), self.embedding)

    def forward(self, ids, start=0):
        hidden = self.embed(ids)
        for number in range(len(self.layers)):
            self.run_layer(number, hidden, start)
        return self.logits(hidden)
