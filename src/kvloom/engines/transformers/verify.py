"""Checking a hit against the model itself: its last tokens are computed again, and must get the KV that was loaded.

No fingerprint covers all that a process may do to a model. The cached KV is the record of what its writer computed,
whichever engine, release or node that was, so nothing else has to be stored or kept in step with it.
"""

from collections.abc import Sequence
from typing import Any

import torch

from kvloom.core.model import Model
from kvloom.engines.transformers.buffers import Buffers
from kvloom.engines.transformers.probe import TOLERANCE, prefill

TOKENS = 8
LOSSY_TOLERANCE = 0.5


def tokens_to_check(shape: Model, loaded: int, chunk_size: int) -> int:
    """Return how many of a hit's last tokens can be computed from the KV that comes with it."""
    # A sliding layer is loaded from the chunk in which its last window starts.
    starts = [loaded - kind.window for kind in shape.kinds if kind.window and loaded - kind.window >= chunk_size]
    return min(TOKENS, loaded, *(1 + start % chunk_size for start in starts))


def is_reproduced(
    model: Any,
    buffers: Buffers,
    ids: torch.Tensor,
    mask: torch.Tensor,
    counted: torch.Tensor,
    *,
    positions: torch.Tensor | None = None,
    is_lossy: bool = False,
) -> bool:
    """Whether the model computes, for `ids`, the KV that `buffers` hold. They are left as they were.

    `ids` are the last columns that `mask` covers. Only the rows that `counted` flags are compared.
    """
    end = mask.shape[1]
    start = end - ids.shape[1]
    places = [side[:, :, start:end] for pair in buffers.pairs for side in pair]
    loaded = [place.clone() for place in places]
    prefill(model, ids, mask, buffers.as_cache(start), positions=positions)
    errors = torch.cat([_errors(loaded[side::2], places[side::2]) for side in (0, 1)]).cpu()
    for place, bits in zip(places, loaded, strict=True):
        place.copy_(bits)
    tolerance = LOSSY_TOLERANCE if is_lossy else TOLERANCE[min(places[0].element_size(), 4)]
    return bool((errors[:, counted].median(dim=2).values <= tolerance).all())


def _errors(loaded: Sequence[torch.Tensor], computed: Sequence[torch.Tensor]) -> torch.Tensor:
    """Return the relative error by layer, row and token."""
    device = loaded[0].device
    old, new = (torch.stack([layer.to(device) for layer in layers]).float() for layers in (loaded, computed))
    difference, size = (torch.linalg.vector_norm(one, dim=(2, 4)) for one in (old - new, new))
    errors: torch.Tensor = difference / size.clamp(min=torch.finfo(torch.float32).tiny)
    return errors
