"""Paged KV caches in the layouts that engines use, for benchmarks and tests.

Each layout takes one layer's flat tensor, and returns its K and its V as views of the shape [block, token, head, dim].
"""

from collections.abc import Callable

import torch

from kvloom.client.pages import Pages
from kvloom.core.model import Model

LayerViews = tuple[torch.Tensor, torch.Tensor]  # K and V


def _token_major(flat: torch.Tensor, num_blocks: int, block_size: int, num_heads: int, head_dim: int) -> LayerViews:
    """View as [K or V, block, token, head, dim]."""
    kv = flat.view(2, num_blocks, block_size, num_heads, head_dim)
    return kv[0], kv[1]


def _head_major(flat: torch.Tensor, num_blocks: int, block_size: int, num_heads: int, head_dim: int) -> LayerViews:
    """View as [K or V, block, head, token, dim]."""
    kv = flat.view(2, num_blocks, num_heads, block_size, head_dim).transpose(2, 3)
    return kv[0], kv[1]


def _packed(flat: torch.Tensor, num_blocks: int, block_size: int, num_heads: int, head_dim: int) -> LayerViews:
    """View as [block, head, token, K or V, dim], as vLLM has it on a GPU."""
    kv = flat.view(num_blocks, num_heads, block_size, 2 * head_dim).transpose(1, 2)
    return kv[..., :head_dim], kv[..., head_dim:]


def _transposed(flat: torch.Tensor, num_blocks: int, block_size: int, num_heads: int, head_dim: int) -> LayerViews:
    """View each head of a block as K in [dim, token] and then V in [token, dim], as vLLM has it on a CPU."""
    kv = flat.view(num_blocks, num_heads, 2, block_size * head_dim)
    keys = kv[:, :, 0].view(num_blocks, num_heads, head_dim, block_size).permute(0, 3, 1, 2)
    values = kv[:, :, 1].view(num_blocks, num_heads, block_size, head_dim).transpose(1, 2)
    return keys, values


LAYOUTS: dict[str, Callable[[torch.Tensor, int, int, int, int], LayerViews]] = {
    "token-major": _token_major,
    "head-major": _head_major,
    "packed": _packed,
    "transposed": _transposed,
}


def make_pages(
    model: Model, layout: str, num_blocks: int, block_size: int, device: torch.device | str = "cpu"
) -> tuple[Pages, list[torch.Tensor]]:
    """Return zeroed pages, and the flat tensor of each layer. As in engines, all the layers are one allocation."""
    assert isinstance(model.dtype, torch.dtype)
    elements_per_layer = 2 * num_blocks * block_size * model.kv_heads * model.head_dim
    layer_tensors = list(torch.zeros(model.layers, elements_per_layer, dtype=model.dtype, device=device))
    views = [LAYOUTS[layout](flat, num_blocks, block_size, model.kv_heads, model.head_dim) for flat in layer_tensors]
    keys, values = zip(*views, strict=True)
    return Pages(keys, values), layer_tensors
