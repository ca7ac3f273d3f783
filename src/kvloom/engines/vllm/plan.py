"""Which rank holds which part of which model. This is the one module that knows about parallelism.

Layers of one shape make one `Model`. No rank is in a key: on one node, the ranks fill in the heads and layers of the
same entries. When ranks span nodes, each node's daemon keeps that node's share as a model of its own.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from kvloom.checkpoint import Identity
from kvloom.core.model import Model
from kvloom.engines.identity import specialise
from kvloom.engines.vllm.layout import Layer
from kvloom.engines.vllm.support import Unsupported

Rank = tuple[int, int]  # pipeline, tensor


@dataclass(frozen=True, slots=True)
class RankLayers:
    node: str
    layers: list[Layer]
    token_shard: int = 0  # its rank under decode context parallelism


@dataclass(frozen=True, slots=True)
class Group:
    """One of vLLM's KV cache groups, as it is cached."""

    block_size: int
    window: int | None
    recurrent: bool
    # A checkpoint is the last few blocks before a chunk's end: a recurrent state, or a short window of opaque pages.
    # They are large beside the attention KV of a chunk, so they are saved at few positions, and hits end only there.
    checkpoint_blocks: int | None


@dataclass(frozen=True, slots=True)
class Share:
    """Layers of one rank that one copy moves, and their place in `model`.

    They follow one block table, unless they are recurrent: a state is small, so all groups' states move together.
    """

    model: Model
    layers: list[Layer]
    numbers: list[int]
    first_head: int
    saves: bool  # of the ranks that hold the same heads, only one does


@dataclass(frozen=True, slots=True)
class StoredModel:
    """A model, with the KV cache groups and the bytes of each kind of its entries."""

    model: Model
    groups: list[frozenset[int]]
    entry_bytes: list[int]


@dataclass(frozen=True, slots=True)
class Plan:
    shares: dict[Rank, list[Share]]
    models: dict[str, list[StoredModel]]  # by node; one with full attention comes first, if there is one
    groups: dict[int, Group]
    chunk_size: int
    alignment: int  # loads and saves end at multiples of this
    weight_changes: frozenset[str]  # that the fingerprints have taken in
    former: dict[Model, Model]  # each model as KV may have been stored for it before, if that differs

    @property
    def layers(self) -> list[Layer]:
        return [layer for shares in self.shares.values() for share in shares for layer in share.layers]

    @property
    def has_checkpoints(self) -> bool:
        return any(group.checkpoint_blocks for group in self.groups.values())

    @property
    def is_simple(self) -> bool:
        """Whether one copy moves all of a rank's layers, and they read every earlier token."""
        one_share = all(len(shares) == 1 for shares in self.shares.values())
        return one_share and not any(layer.group or layer.window for layer in self.layers)


class _Member(NamedTuple):
    rank: Rank
    layer: Layer
    token_shard: int


def make_plan(
    ranks: Mapping[Rank, RankLayers],
    *,
    checkpoint: str,
    differences: Mapping[str, Any],
    total_heads: int,
    chunk_size: int,
    alignment: int = 1,
    weight_changes: frozenset[str] = frozenset(),
    former_checkpoint: str | None = None,
) -> Plan:
    """`differences` set this engine's KV apart from the checkpoint's. vLLM takes hits in multiples of `alignment`."""
    layers = [layer for held in ranks.values() for layer in held.layers]
    if not layers:
        raise Unsupported("a model without a KV cache")
    alignment = math.lcm(alignment, *(layer.block_size for layer in layers if layer.opaque))
    if any(layer.recurrent for layer in layers):
        chunk_size = alignment  # which is where vLLM keeps states
    elif any(layer.opaque for layer in layers):
        chunk_size = -(-chunk_size // alignment) * alignment
    groups = {
        number: _group([layer for layer in layers if layer.group == number], chunk_size)
        for number in sorted({layer.group for layer in layers})
    }
    if any(group.checkpoint_blocks for group in groups.values()):
        alignment = chunk_size
    shares: dict[Rank, list[Share]] = {rank: [] for rank in ranks}
    plan = Plan(shares, {held.node: [] for held in ranks.values()}, groups, chunk_size, alignment, weight_changes, {})

    by_shape: dict[tuple[Any, ...], list[_Member]] = defaultdict(list)
    for rank, held in sorted(ranks.items()):
        for layer in sorted(held.layers, key=lambda layer: layer.order):
            form = layer.layout if layer.value_dim is None else ""
            shape = layer.heads, layer.key_dim, layer.value_dim, layer.dtype, form
            by_shape[held.node, *shape, groups[layer.group].checkpoint_blocks].append(
                _Member(rank, layer, held.token_shard)
            )
    identity = Identity(checkpoint, former_checkpoint)
    for (node, *_), members in by_shape.items():
        _add_model(plan, node, members, identity, differences, total_heads, is_whole=len(by_shape) == 1)
    for models in plan.models.values():
        models.sort(key=lambda stored: None not in (stored.model.windows or ()))
    return plan


def _group(layers: list[Layer], chunk_size: int) -> Group:
    first = layers[0]
    window = None if any(layer.window is None for layer in layers) else max(layer.window or 0 for layer in layers)
    checkpoint_blocks = None
    if window and window < chunk_size and all(layer.rows for layer in layers):
        blocks = chunk_size // first.block_size
        needed = -(-window // first.block_size)
        checkpoint_blocks = next(count for count in range(needed, blocks + 1) if blocks % count == 0)
    return Group(first.block_size, window, first.recurrent, checkpoint_blocks)


def _add_model(
    plan: Plan,
    node: str,
    members: Sequence[_Member],
    identity: Identity,
    differences: Mapping[str, Any],
    total_heads: int,
    is_whole: bool,
) -> None:
    """Add the model that a node's layers of one shape make, and each rank's shares of it."""
    layers = sorted({member.layer.name: member.layer for member in members}.values(), key=lambda layer: layer.order)
    first = layers[0]
    numbers = {layer.name: number for number, layer in enumerate(layers)}
    tensor_size = 1 + max(tensor for _, tensor in plan.shares)
    all_replicas = {_replicas(layer, tensor_size, total_heads) for layer in layers}
    replicas = all_replicas.pop() if len(all_replicas) == 1 else None
    # Ranks with equal shards hold equal bytes. A rank's place among them gives its heads in the model.
    shard_of = {
        member.rank: (member.rank[1] // (replicas or 1), member.token_shard if first.shards_tokens else 0)
        for member in members
    }
    shards = sorted(set(shard_of.values()))
    if len({(member.layer.name, shard_of[member.rank]) for member in members}) != len(layers) * len(shards):
        raise Unsupported("ranks of one node that hold other heads of some layers than of the rest")

    own = dict(differences)
    if not is_whole or not replicas or first.shards_tokens:
        own["share"] = [list(numbers), shards if first.shards_tokens else [heads for heads, _ in shards], tensor_size]
    if first.value_dim is None:
        own["layout"] = [first.layout, *sorted({layer.block_size for layer in layers if layer.opaque})]
    if any(layer.scales != (1, 1) for layer in layers):
        own["scales"] = [layer.scales for layer in layers]
    model = Model(
        fingerprint=specialise(identity.fingerprint, own),
        layers=len(layers),
        kv_heads=first.heads * len(shards),
        head_dim=first.key_dim,
        dtype=first.dtype,
        value_dim=first.value_dim,
        windows=[layer.window for layer in layers],
    )
    if identity.former:
        plan.former[model] = replace(model, fingerprint=specialise(identity.former, own))
    part_bytes = _part_bytes(first, plan)
    groups = [frozenset(layers[number].group for number in kind.layers) for kind in model.kinds]
    entry_bytes = [part_bytes * model.kv_heads * len(kind.layers) for kind in model.kinds]
    plan.models[node].append(StoredModel(model, groups, entry_bytes))

    copied_together: dict[tuple[Rank, int | None], list[Layer]] = defaultdict(list)
    for rank, layer, _ in members:
        copied_together[rank, None if layer.recurrent else layer.group].append(layer)
    savers: dict[tuple[int, int], Rank] = {}
    for (rank, _), held in copied_together.items():
        place = shards.index(shard_of[rank])
        saves = savers.setdefault((rank[0], place), rank) == rank
        held_numbers = [numbers[layer.name] for layer in held]
        plan.shares[rank].append(Share(model, held, held_numbers, first_head=place * first.heads, saves=saves))


def _replicas(layer: Layer, tensor_size: int, total_heads: int) -> int | None:
    """Return how many ranks in a row hold the same heads, or None if that is not known."""
    if layer.max_tp_shards:
        return max(tensor_size // layer.max_tp_shards, 1)
    if layer.kv_heads and layer.kv_heads * tensor_size == total_heads:
        return 1
    if layer.kv_heads == 1 and total_heads and tensor_size % total_heads == 0:
        return tensor_size // total_heads
    return None


def _part_bytes(layer: Layer, plan: Plan) -> int:
    """Return the bytes of one head of one layer in a chunk's entry."""
    rows = plan.chunk_size
    if layer.rows:
        blocks = plan.groups[layer.group].checkpoint_blocks or plan.chunk_size // layer.block_size
        rows = blocks * layer.blocks_per_page * layer.rows
    item_bytes: int = getattr(torch, layer.dtype).itemsize
    return rows * (layer.key_dim + (layer.value_dim or 0)) * item_bytes
