"""`Pages`: an engine's paged KV cache as strided views, and the checks of what a caller says about it.

The strides declare the layout, so it is never guessed from a shape. The copy kernels check nothing, and rely on the
checks here for every address in the engine's memory.
"""

import reprlib
from collections import Counter
from collections.abc import Iterable, Sequence, Sized
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from kvloom.core.model import MAX_LAYERS, Model
from kvloom.core.parsing import bounded_list, check_int, check_length
from kvloom.core.prompt import MAX_TOKENS

AXES = "[block, token, head, dim]"
MAX_BLOCK_IDS = MAX_TOKENS

LayerViews = tuple[torch.Tensor, ...]  # the keys or the values, with one view for each layer


class Pages:
    """An engine's KV cache: one view a layer, each [block, token, head, dim] with any strides.

    `values` is None for MLA.

    A rank that has a share of the model gives the numbers of its first head and its first layer. If its layers are
    not consecutive, it lists their numbers in `layers` instead. If its layers follow several block tables, as in
    vLLM's KV cache groups, `groups` gives the number of each layer's table, and a copy takes the list of tables as its
    `blocks`.

    With `tokens_per_block`, a block is opaque: it stands for so many tokens, however many rows its view has, and only
    whole blocks are copied.
    """

    def __init__(
        self,
        keys: Iterable[torch.Tensor],
        values: Iterable[torch.Tensor] | None = None,
        first_head: int = 0,
        first_layer: int = 0,
        layers: Sequence[int] | None = None,
        groups: Sequence[int] | None = None,
        tokens_per_block: int | None = None,
    ) -> None:
        self.keys = _checked_views("keys", keys)
        self.values = None if values is None else _checked_views("values", values)
        self.first_head = check_int("first_head", first_head)
        self.first_layer = check_int("first_layer", first_layer)

        num_layers = len(self.keys)
        if layers is None:
            layers = range(self.first_layer, self.first_layer + num_layers)
        self.layers = _checked_layers(layers, num_layers)
        self.groups = None if groups is None else _checked_groups(groups, num_layers)

        self.num_blocks, self.block_size, self.num_heads, _ = self.keys[0].shape
        self.is_opaque = tokens_per_block is not None
        self.tokens_per_block = self.block_size
        if tokens_per_block is not None:
            self.tokens_per_block = check_int("tokens_per_block", tokens_per_block, 1)
        self.device = self.keys[0].device
        # The bytes of one token for one head of one layer, K and V together.
        self.token_bytes = sum(views[0].shape[3] * views[0].element_size() for views in self.sides)
        if self.values is not None:
            _check_values_match_keys(self.keys, self.values)

    @property
    def sides(self) -> tuple[LayerViews, ...]:
        """The views of K, and then those of V if there are any. A side is one of the two."""
        return (self.keys,) if self.values is None else (self.keys, self.values)

    def rows_for_tokens(self, tokens: int) -> int:
        """Return how many rows of the views' token axis stand for `tokens`. They differ only in opaque blocks."""
        if not self.is_opaque:
            return tokens
        num_blocks, remainder = divmod(tokens, self.tokens_per_block)
        if remainder:
            raise ValueError(f"token {tokens} is inside an opaque block of {self.tokens_per_block} tokens")
        return num_blocks * self.block_size

    def group_of(self, layer: int) -> int:
        """Return the number of the block table that a layer follows."""
        return self.groups[self._view_index[layer]] if self.groups else 0

    def view_table(self, layers: Sequence[int]) -> NDArray[np.int64]:
        """Return the views of `layers` as the copy kernels take them: an array of [layer, side, 7].

        The columns are the view's address, its strides in bytes for a block, a token, a head and an element, the size
        of its last axis, and its group.
        """
        indices = [self._view_index[layer] for layer in layers]
        table: NDArray[np.int64] = self._view_table_without_addresses[indices]
        # The addresses are read each time, because sharing CPU pages with the copy process moves them.
        for side, views in enumerate(self.sides):
            table[:, side, 0] = [views[index].data_ptr() for index in indices]
        return table

    def check_fits(self, model: Model) -> None:
        """Raise ValueError unless these pages can contain the model's KV, or a rank's share of it."""
        dtype = str(self.keys[0].dtype).removeprefix("torch.")
        if dtype != model.dtype_name:
            raise ValueError(f"the pages' dtype is {dtype}, but the model's is {model.dtype_name}")
        for views, dim in zip(self.sides, (model.head_dim, model.value_dim), strict=False):
            if views[0].shape[3] != dim:
                raise ValueError(
                    f"the model's head_dim is {dim}, but the pages have shape {tuple(views[0].shape)}, read as {AXES}"
                )
        if self.first_head + self.num_heads > model.kv_heads:
            raise ValueError(
                f"the pages have {self.num_heads} heads from head {self.first_head} on, but the model's kv_heads "
                f"is {model.kv_heads}; each view must be {AXES}"
            )
        if max(self.layers) >= model.layers:
            raise ValueError(
                f"the pages have {len(self.keys)} layers up to layer {max(self.layers)}, but the model has "
                f"{model.layers} layers"
            )

    def checked_block_table(self, blocks: object, start: int, end: int, *, writing: bool) -> NDArray[np.int64]:
        """Return a caller's `blocks` as a new array of [group, block], or raise ValueError.

        They are checked for a copy of the tokens from `start` to `end`, which is a load if it is `writing`.
        """
        first_block = start // self.tokens_per_block
        if self.groups is None:
            tables = self._checked_block_ids(blocks, first_block, end)[np.newaxis]
        else:
            num_groups = max(self.groups) + 1
            if not (isinstance(blocks, Sized) and isinstance(blocks, Iterable) and len(blocks) == num_groups):
                raise ValueError(f"blocks must have a table for each of the {num_groups} groups")
            tables = np.array([self._checked_block_ids(table, first_block, end) for table in blocks])
        if writing:
            written = tables[:, first_block:] if start < end else tables[:, :0]
            self._check_no_double_write(written)
        return tables

    def _checked_block_ids(self, blocks: object, first_block: int, num_tokens: int) -> NDArray[np.int64]:
        """Return one group's ids for `num_tokens`. Those before `first_block` are not used, so they are not checked."""
        table = _as_flat_array(blocks)
        if table is None or table.ndim != 1 or (table.size and table.dtype.kind not in "iu"):
            raise ValueError(f"blocks must be one sequence of whole block ids, not {reprlib.repr(blocks)}")
        used_ids = table[first_block:].tolist()
        if used_ids and not 0 <= min(used_ids) <= max(used_ids) < self.num_blocks:
            is_out_of_range = (table[first_block:] < 0) | (table[first_block:] >= self.num_blocks)
            index = first_block + np.flatnonzero(is_out_of_range)[0]
            raise ValueError(
                f"block id {table[index]} (blocks[{index}]) is out of range: "
                f"the pages have blocks 0 to {self.num_blocks - 1}"
            )
        num_blocks = -(-num_tokens // self.tokens_per_block)
        if len(table) < num_blocks:
            raise ValueError(
                f"{num_tokens} tokens need {num_blocks} blocks of {self.tokens_per_block}, but {len(table)} were given"
            )
        return table[:num_blocks].astype(np.int64)

    def _check_no_double_write(self, tables: NDArray[np.int64]) -> None:
        """Refuse a load that would write twice to one place. Groups that share memory must share no block id."""
        if self._groups_share_memory:
            tables = tables.reshape(1, tables.size)
        for block_ids in tables.tolist():
            if len(set(block_ids)) < len(block_ids):
                repeated_id, _ = Counter(block_ids).most_common(1)[0]
                raise ValueError(f"block id {repeated_id} is given twice; one block would get two KVs")

    @cached_property
    def _groups_share_memory(self) -> bool:
        """Whether views of different groups are the same memory. It raises ValueError if two of one group are."""
        places = set()
        for views in self.sides:
            for layer, view in zip(self.layers, views, strict=True):
                places.add((view.data_ptr(), self.group_of(layer)))
        if len(places) < len(self.sides) * len(self.layers):
            raise ValueError("two of the pages' views are the same memory, so a load would write one over the other")
        addresses = {address for address, _ in places}
        return len(addresses) < len(places)

    @cached_property
    def _view_index(self) -> dict[int, int]:
        """Each layer's index in `keys` and `values`."""
        return {layer: index for index, layer in enumerate(self.layers)}

    @cached_property
    def _view_table_without_addresses(self) -> NDArray[np.int64]:
        rows = []
        for layer, *views in zip(self.layers, *self.sides, strict=True):
            rows.append([(0, *view.stride(), view.shape[3], self.group_of(layer)) for view in views])
        table = np.array(rows, np.int64)
        table[:, :, 1:5] *= self.keys[0].element_size()  # torch's strides count elements
        return table


def _checked_views(name: str, tensors: Iterable[torch.Tensor]) -> LayerViews:
    """Return the views of one side, or raise ValueError."""
    views: LayerViews = ()
    if isinstance(tensors, Iterable):
        views = tuple(bounded_list(f"layers of {name}", tensors, MAX_LAYERS))
    if not views:
        raise ValueError(f"{name} must have one tensor for each layer")
    first = views[0]
    for index, view in enumerate(views):
        if not isinstance(view, torch.Tensor) or view.ndim != 4 or not view.numel():
            raise ValueError(f"{name}[{index}] must be a non-empty tensor of {AXES}, not {_describe(view)}")
        if view.device.type not in ("cpu", "cuda") or view.layout != torch.strided or view.is_neg() or view.is_conj():
            raise ValueError(
                f"{name}[{index}] must be a plain tensor on the CPU or a CUDA device; it is on {view.device}"
            )
        if (view.shape, view.dtype, view.device) != (first.shape, first.dtype, first.device):
            raise ValueError(f"{name}[{index}] is {_describe(view)} but {name}[0] is {_describe(first)}")
        if _overlaps_itself(view):
            raise ValueError(f"{name}[{index}] overlaps itself: its strides are {view.stride()}")
    return views


def _check_values_match_keys(keys: LayerViews, values: LayerViews) -> None:
    """Raise ValueError unless the values differ from the keys in nothing but their last axis and their strides."""
    if len(values) != len(keys):
        raise ValueError(f"the pages have {len(keys)} layers of keys but {len(values)} of values")
    key = keys[0]
    value = values[0]
    if (key.shape[:3], key.dtype, key.device) != (value.shape[:3], value.dtype, value.device):
        raise ValueError(f"the keys are {_describe(key)} but the values are {_describe(value)}")


def _checked_layers(layers: Iterable[int], num_views: int) -> list[int]:
    numbers = [check_int("a layer's number", layer) for layer in bounded_list("layers", layers, MAX_LAYERS)]
    if len(numbers) != num_views or len(set(numbers)) != num_views:
        raise ValueError(f"layers must give each of the {num_views} views a number of its own")
    return numbers


def _checked_groups(groups: Iterable[int], num_layers: int) -> list[int]:
    group_list = bounded_list("groups", groups, MAX_LAYERS)
    numbers = [check_int("a layer's group", group, 0, MAX_LAYERS - 1) for group in group_list]
    if len(numbers) != num_layers:
        raise ValueError(f"groups must have one number for each of the {num_layers} layers")
    return numbers


def _as_flat_array(blocks: object) -> NDArray[Any] | None:
    """Return `blocks` as an array, or None if they are nested, as nested ones could expand past any limit."""
    if getattr(blocks, "ndim", 1) != 1:
        return None
    check_length("block ids", blocks, MAX_BLOCK_IDS)
    if isinstance(blocks, torch.Tensor):
        return np.asarray(blocks.tolist())
    first_item = blocks[0] if isinstance(blocks, Sequence) and blocks else None
    if isinstance(first_item, Sized) and getattr(first_item, "ndim", 1) > 0:
        return None
    try:
        return np.asarray(blocks)
    except ValueError:  # a later item is nested
        return None


def _overlaps_itself(view: torch.Tensor) -> bool:
    """Return whether one of the view's axes steps into the memory that the axes of smaller strides cover."""
    covered_elements = 1
    for stride, size in sorted(zip(view.stride(), view.shape, strict=True)):
        if size > 1 and stride < covered_elements:
            return True
        covered_elements += stride * (size - 1)
    return False


def _describe(view: object) -> str:
    if not isinstance(view, torch.Tensor):
        return type(view).__name__
    return f"{view.dtype} of shape {tuple(view.shape)} on {view.device}"
