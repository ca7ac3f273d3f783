"""KV pools in the layouts that engines use."""

from collections.abc import Callable

import torch

from kvloom.client.pages import Pages
from kvloom.core.model import Model

Views = tuple[torch.Tensor, torch.Tensor]


def _token_major(pool: torch.Tensor, b: int, t: int, h: int, d: int) -> Views:
    both = pool.view(2, b, t, h, d)
    return both[0], both[1]


def _head_major(pool: torch.Tensor, b: int, t: int, h: int, d: int) -> Views:
    both = pool.view(2, b, h, t, d).transpose(2, 3)
    return both[0], both[1]


def _packed(pool: torch.Tensor, b: int, t: int, h: int, d: int) -> Views:
    """K and V of a token side by side, as vLLM has them on a GPU."""
    both = pool.view(b, h, t, 2 * d).transpose(1, 2)
    return both[..., :d], both[..., d:]


def _transposed(pool: torch.Tensor, b: int, t: int, h: int, d: int) -> Views:
    """K as [dim, token] and then V, as vLLM has them on a CPU."""
    both = pool.view(b, h, 2, t * d)
    return both[:, :, 0].view(b, h, d, t).permute(0, 3, 1, 2), both[:, :, 1].view(b, h, t, d).transpose(1, 2)


LAYOUTS: dict[str, Callable[[torch.Tensor, int, int, int, int], Views]] = {
    "token-major": _token_major,
    "head-major": _head_major,
    "packed": _packed,
    "transposed": _transposed,
}


def make_pages(
    model: Model, layout: str, blocks: int, block_size: int, device: torch.device | str = "cpu"
) -> tuple[Pages, list[torch.Tensor]]:
    """Zeroed pages, and the flat tensor behind each layer. As in engines, all layers are one allocation."""
    assert isinstance(model.dtype, torch.dtype)
    shape = blocks, block_size, model.kv_heads, model.head_dim
    size = 2 * blocks * block_size * model.kv_heads * model.head_dim
    pools = list(torch.zeros(model.layers, size, dtype=model.dtype, device=device))
    keys, values = zip(*(LAYOUTS[layout](pool, *shape) for pool in pools), strict=True)
    return Pages(keys, values), pools
