"""An engine's KV pool, as strided views. The layout is declared by the strides, never guessed from a shape."""

import itertools
import reprlib
from collections import Counter
from collections.abc import Iterable, Sequence, Sized
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from kvloom.core.model import MAX_LAYERS, Model
from kvloom.core.parsing import bounded_list, check_length, whole_number
from kvloom.core.prompt import MAX_TOKENS

AXES = "[block, token, head, dim]"
MAX_BLOCK_IDS = MAX_TOKENS


class Pages:
    """One view a layer, each [block, token, head, dim] with any strides. `values` is None for MLA.

    A rank that has a share of the model gives the numbers of its first head and its first layer. If its layers are
    not in a row, it lists their numbers instead. If its layers follow several block tables, `groups` gives the number
    of each one's table, and a copy takes the list of tables as its `blocks`.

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
        self.keys = _views("keys", keys)
        self.values = None if values is None else _views("values", values)
        self.first_head = whole_number("first_head", first_head)
        self.first_layer = whole_number("first_layer", first_layer)
        numbers = range(self.first_layer, self.first_layer + len(self.keys)) if layers is None else layers
        numbers = bounded_list("layers", numbers, MAX_LAYERS)
        self.layers = [whole_number("a layer's number", number) for number in numbers]
        if not len(set(self.layers)) == len(self.layers) == len(self.keys):
            raise ValueError(f"layers must give each of the {len(self.keys)} views a number of its own")
        self.groups = None if groups is None else _group_numbers(groups)
        if self.groups is not None and len(self.groups) != len(self.keys):
            raise ValueError(f"groups must have one number for each of the {len(self.keys)} layers")
        self.block_count, self.block_size, self.heads, _ = self.keys[0].shape
        self.opaque = tokens_per_block is not None
        self.tokens_per_block = (
            self.block_size if tokens_per_block is None else whole_number("tokens_per_block", tokens_per_block, 1)
        )
        self.device = self.keys[0].device
        # Of one head at one layer: K and V together.
        self.token_bytes = sum(views[0].shape[3] * views[0].element_size() for views in self.sides)
        if self.values is None:
            return
        if len(self.values) != len(self.keys):
            raise ValueError(f"the pages have {len(self.keys)} layers of keys but {len(self.values)} of values")
        key, value = self.keys[0], self.values[0]
        if key.shape[:3] != value.shape[:3] or (key.dtype, key.device) != (value.dtype, value.device):
            raise ValueError(f"the keys are {_describe(key)} but the values are {_describe(value)}")

    @property
    def sides(self) -> tuple[tuple[torch.Tensor, ...], ...]:
        return (self.keys,) if self.values is None else (self.keys, self.values)

    def rows(self, tokens: int) -> int:
        """Return how many rows of the views' second axis hold so many tokens."""
        if not self.opaque:
            return tokens
        blocks, rest = divmod(tokens, self.tokens_per_block)
        if rest:
            raise ValueError(f"token {tokens} is inside an opaque block of {self.tokens_per_block} tokens")
        return blocks * self.block_size

    def addresses(self, layers: Sequence[int]) -> NDArray[np.int64]:
        """[layer, K or V, 7]: each view's address, its four strides in bytes, its dim, and its group."""
        chosen = [self._index_of[layer] for layer in layers]
        table: NDArray[np.int64] = self._geometry[chosen]
        for side, views in enumerate(self.sides):  # not kept, as sharing a CPU's pages moves them
            table[:, side, 0] = [views[index].data_ptr() for index in chosen]
        return table

    def group_of(self, layer: int) -> int:
        return self.groups[self._index_of[layer]] if self.groups else 0

    @cached_property
    def _index_of(self) -> dict[int, int]:
        return {layer: index for index, layer in enumerate(self.layers)}

    @cached_property
    def _geometry(self) -> NDArray[np.int64]:
        rows = [
            [(0, *view.stride(), view.shape[3], self.group_of(layer)) for view in views]
            for layer, *views in zip(self.layers, *self.sides, strict=True)
        ]
        table = np.array(rows, np.int64)
        table[:, :, 1:5] *= self.keys[0].element_size()
        return table

    def check_fits(self, model: Model) -> None:
        if (dtype := str(self.keys[0].dtype).removeprefix("torch.")) != model.dtype_name:
            raise ValueError(f"the pages' dtype is {dtype}, but the model's is {model.dtype_name}")
        for views, dim in zip(self.sides, (model.head_dim, model.value_dim), strict=False):
            if views[0].shape[3] != dim:
                raise ValueError(
                    f"the model's head_dim is {dim}, but the pages have shape {tuple(views[0].shape)}, read as {AXES}"
                )
        if self.first_head + self.heads > model.kv_heads:
            raise ValueError(
                f"the pages have {self.heads} heads from head {self.first_head} on, but the model's kv_heads "
                f"is {model.kv_heads}; each view must be {AXES}"
            )
        if max(self.layers) >= model.layers:
            raise ValueError(
                f"the pages have {len(self.keys)} layers up to layer {max(self.layers)}, but the model has "
                f"{model.layers} layers"
            )

    def block_table(self, blocks: Any, start: int, end: int, writing: bool) -> NDArray[np.int64]:
        """Return `blocks` as a new array of [group, block], checked for a copy of the tokens from `start` to `end`."""
        first = start // self.tokens_per_block
        needed = -(-end // self.tokens_per_block)
        if self.groups is None:
            tables = self._checked_table(blocks, first, needed, end)[None]
        elif isinstance(blocks, Sized) and isinstance(blocks, Iterable) and len(blocks) == max(self.groups) + 1:
            tables = np.array([self._checked_table(table, first, needed, end) for table in blocks])
        else:
            raise ValueError(f"blocks must have a table for each of the {max(self.groups) + 1} groups")
        if writing:
            self._check_writes(tables[:, first:] if start < end else tables[:, :0])
        return tables

    def _check_writes(self, tables: NDArray[np.int64]) -> None:
        """Refuse a load that would write twice to one place. Groups may share memory, but then no block."""
        for table in [tables.ravel()] if self._groups_share_memory else tables:
            if len(set(table.tolist())) < len(table):
                ((block, _),) = Counter(table.tolist()).most_common(1)
                raise ValueError(f"block id {block} is given twice; one block would get two KVs")

    @cached_property
    def _groups_share_memory(self) -> bool:
        """Raises if two views of one group do."""
        groups = self.groups or itertools.repeat(0)
        places = {(view.data_ptr(), group) for side in self.sides for view, group in zip(side, groups, strict=False)}
        if len(places) < len(self.sides) * len(self.keys):
            raise ValueError("two of the pages' views are the same memory, so a load would write one over the other")
        return len({address for address, _ in places}) < len(places)

    def _checked_table(self, blocks: Any, first: int, needed: int, end: int) -> NDArray[np.int64]:
        """The ids before `first` are not used, so they are not checked."""
        table = _as_array(blocks)
        if table is None or table.ndim != 1 or (table.size and table.dtype.kind not in "iu"):
            raise ValueError(f"blocks must be one sequence of whole block ids, not {reprlib.repr(blocks)}")
        ids = table[first:].tolist()
        if ids and not 0 <= min(ids) <= max(ids) < self.block_count:
            bad = first + np.flatnonzero((table[first:] < 0) | (table[first:] >= self.block_count))
            raise ValueError(
                f"block id {table[bad[0]]} (blocks[{bad[0]}]) is out of range: "
                f"the pages have blocks 0 to {self.block_count - 1}"
            )
        if len(table) < needed:
            size = self.tokens_per_block
            raise ValueError(f"{end} tokens need {needed} blocks of {size}, but {len(table)} were given")
        return table[:needed].astype(np.int64)


def _as_array(blocks: Any) -> NDArray[Any] | None:
    """Return `blocks` as an array, or None if they are nested, as those could expand past any limit."""
    if getattr(blocks, "ndim", 1) != 1:
        return None
    check_length("block ids", blocks, MAX_BLOCK_IDS)
    if isinstance(blocks, torch.Tensor):
        return np.asarray(blocks.tolist())
    first = blocks[0] if isinstance(blocks, Sequence) and blocks else None
    if isinstance(first, Sized) and getattr(first, "ndim", 1) > 0:
        return None
    try:
        return np.asarray(blocks)
    except ValueError:  # a later item is nested
        return None


def _group_numbers(groups: Iterable[int]) -> list[int]:
    listed = bounded_list("groups", groups, MAX_LAYERS)
    return [whole_number("a layer's group", group, 0, MAX_LAYERS - 1) for group in listed]


def _views(name: str, given: Iterable[torch.Tensor]) -> tuple[torch.Tensor, ...]:
    views = tuple(bounded_list(f"layers of {name}", given, MAX_LAYERS)) if isinstance(given, Iterable) else ()
    if not views:
        raise ValueError(f"{name} must hold one tensor for each layer")
    for layer, view in enumerate(views):
        if not isinstance(view, torch.Tensor) or view.ndim != 4 or not view.numel():
            raise ValueError(f"{name}[{layer}] must be a non-empty tensor of {AXES}, not {_describe(view)}")
        if view.device.type not in ("cpu", "cuda") or view.layout != torch.strided or view.is_neg() or view.is_conj():
            raise ValueError(
                f"{name}[{layer}] must be a plain tensor on the CPU or a CUDA device; it is on {view.device}"
            )
        if (view.shape, view.dtype, view.device) != (views[0].shape, views[0].dtype, views[0].device):
            raise ValueError(f"{name}[{layer}] is {_describe(view)} but {name}[0] is {_describe(views[0])}")
        if _overlaps(view.shape, view.stride()):
            raise ValueError(f"{name}[{layer}] overlaps itself: its strides are {view.stride()}")
    return views


def _overlaps(shape: Sequence[int], strides: Sequence[int]) -> bool:
    reach = 1
    for stride, size in sorted(zip(strides, shape, strict=True)):
        if size > 1 and stride < reach:
            return True
        reach += stride * (size - 1)
    return False


def _describe(view: object) -> str:
    if not isinstance(view, torch.Tensor):
        return type(view).__name__
    return f"{view.dtype} of shape {tuple(view.shape)} on {view.device}"
