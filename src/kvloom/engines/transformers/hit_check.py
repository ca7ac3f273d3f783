"""Checking a hit against the model itself: its last tokens are computed again, and must get the KV that was loaded.

No fingerprint covers all that a process may do to a model. The cached KV is the record of what its writer computed,
whichever engine, release or node that was, so nothing else has to be stored or kept in step with it.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence

import torch

from kvloom.core.model import Model
from kvloom.engines.transformers.batch import Batch, BatchHit
from kvloom.engines.transformers.buffers import KVBuffers
from kvloom.engines.transformers.forward_pass import prefill, rounding_tolerance
from kvloom.engines.transformers.inspection.hooks import hidden_from_hooks

MAX_CHECKED_TOKENS = 8
LOSSY_TOLERANCE = 0.5  # the relative error that a lossy codec can explain


def is_hit_reproduced(batch: Batch, hit: BatchHit, buffers: KVBuffers) -> bool:
    """Return whether the model computes the loaded KV for the end of each row's exact hit. `buffers` do not change."""
    # Rows whose hits end at one column share a forward pass.
    rows_by_end_column = defaultdict[int, list[int]](list)
    for row, row_hit in enumerate(hit.rows):
        if row_hit.exact_end:
            rows_by_end_column[batch.request.pads[row] + row_hit.exact_end].append(row)

    kv_shape = batch.traits.kv_shape
    with hidden_from_hooks(batch.model):
        for end, rows in rows_by_end_column.items():
            # One token costs least. If it differs, as when rounding sends it to another expert, more tokens decide.
            if _are_columns_reproduced(batch, hit, buffers, rows, end - 1, end):
                continue
            num_tokens = min(_checkable_tokens(kv_shape, hit.rows[row].exact_end, hit.cache.chunk_size) for row in rows)
            if num_tokens == 1 or not _are_columns_reproduced(batch, hit, buffers, rows, end - num_tokens, end):
                return False
    return True


def _checkable_tokens(kv_shape: Model, hit_end: int, chunk_size: int) -> int:
    """Return how many of a hit's last tokens can be computed from the KV that is loaded with it."""
    num_tokens = min(MAX_CHECKED_TOKENS, hit_end)
    for kind in kv_shape.kinds:
        if kind.window and hit_end - kind.window >= chunk_size:
            # A sliding layer is loaded from the chunk in which its last window starts.
            window_start = hit_end - kind.window
            num_tokens = min(num_tokens, 1 + window_start % chunk_size)
    return num_tokens


def _are_columns_reproduced(
    batch: Batch, hit: BatchHit, buffers: KVBuffers, rows: Collection[int], start: int, end: int
) -> bool:
    """Compute these rows again from column `start` to `end`. In each row and layer, the median token must agree."""
    request = batch.request
    # An image cannot be computed in part. So the pass starts after it, or leaves the row out if nothing follows it.
    is_text = request.images.flag_trailing_text(start, end)
    is_checked = torch.tensor([row in rows for row in range(len(request.pads))]) & is_text[:, -1]
    if not is_checked.any():
        return True
    start = end - int(is_text[is_checked].all(dim=0).sum())

    # The pass takes a slice of the rows, as that is a view. The unchecked rows in it get token 0, which is no image.
    row_slice = slice(min(rows), max(rows) + 1)
    token_ids = request.token_ids[:, start:end].cpu().masked_fill(~is_checked[:, None], 0)
    attention_mask = (torch.arange(end) >= torch.tensor(request.pads)[:, None]).long()
    positions = request.images.position_ids(start, end)
    if positions is not None:
        positions = positions[..., row_slice, :]
    row_buffers = buffers.rows(row_slice)

    # The pass overwrites the loaded KV, which is put back afterwards: a hit is used as it was stored.
    in_buffers = [side[:, :, start:end] for pair in row_buffers.layers for side in pair]  # K, V, K, V, ...
    loaded = [view.clone() for view in in_buffers]
    kv_cache = row_buffers.as_cache(start)
    prefill(batch.model, token_ids[row_slice], attention_mask[row_slice], kv_cache, positions=positions)
    key_errors = _relative_errors(loaded[0::2], in_buffers[0::2])
    value_errors = _relative_errors(loaded[1::2], in_buffers[1::2])
    errors = torch.cat([key_errors, value_errors]).cpu()
    for view, loaded_kv in zip(in_buffers, loaded, strict=True):
        view.copy_(loaded_kv)

    tolerance = LOSSY_TOLERANCE if hit.cache.lossy else rounding_tolerance(buffers.dtype)
    median_errors = errors[:, is_checked[row_slice]].median(dim=2).values
    return bool((median_errors <= tolerance).all())


def _relative_errors(loaded_layers: Sequence[torch.Tensor], computed_layers: Sequence[torch.Tensor]) -> torch.Tensor:
    """Return the relative error as [layer, row, token]. Each layer is [row, head, token, dim]."""
    device = loaded_layers[0].device
    loaded = torch.stack([layer.to(device) for layer in loaded_layers]).float()
    computed = torch.stack([layer.to(device) for layer in computed_layers]).float()
    difference = torch.linalg.vector_norm(loaded - computed, dim=(2, 4))
    magnitude = torch.linalg.vector_norm(computed, dim=(2, 4))
    errors: torch.Tensor = difference / magnitude.clamp(min=torch.finfo(torch.float32).tiny)
    return errors
