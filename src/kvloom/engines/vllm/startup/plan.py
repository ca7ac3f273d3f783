"""Which rank stores which part of which model. This is the one module that knows about parallelism.

Layers of one shape make one `Model`. No rank is in a key: on one node, the ranks fill in the heads and layers of the
same entries. When ranks span nodes, each node's daemon keeps that node's share as a model of its own.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from kvloom.core.model import Model
from kvloom.engines.identity import derive_fingerprint
from kvloom.engines.vllm.startup.layout import LayerLayout
from kvloom.engines.vllm.startup.support import Unsupported

Rank = tuple[int, int]  # its pipeline-parallel rank, and its tensor-parallel rank

FAR_POSITION = 1 << 30  # beyond any window


@dataclass(frozen=True, slots=True)
class RankLayers:
    """The layers that one rank has."""

    node: str
    layers: list[LayerLayout]
    dcp_rank: int = 0  # its rank under decode context parallelism


@dataclass(frozen=True, slots=True)
class CacheGroup:
    """One of vLLM's KV cache groups, as it is cached."""

    block_size: int
    window: int | None
    is_recurrent: bool
    # A checkpoint is the last few blocks before a chunk's end: a recurrent state, or a short window of opaque pages.
    # It is large beside the attention KV of a chunk, so it is saved at few positions, and hits end only there.
    checkpoint_blocks: int | None


@dataclass(frozen=True, slots=True)
class RankShare:
    """Layers of one rank that one copy moves, and their place in `model`.

    They follow one block table, unless they are recurrent: a state is small, so all groups' states move together.
    """

    model: Model
    layers: list[LayerLayout]
    layer_indices: list[int]
    first_head: int
    is_saver: bool  # of the ranks that have the same heads, only one saves them


@dataclass(frozen=True, slots=True)
class StoredModel:
    """A model as a node's daemon stores it. The lists have an item for each kind of its entries."""

    model: Model
    group_ids: list[frozenset[int]]  # the KV cache groups whose layers the entry has
    entry_bytes: list[int]
    is_checkpointed: bool


@dataclass(frozen=True, slots=True)
class StoragePlan:
    """How an engine's KV is stored. The scheduler makes it, and sends it to the workers."""

    shares: dict[Rank, list[RankShare]]
    models: dict[str, list[StoredModel]]  # by node; one with full attention comes first, if there is one
    legacy_models: dict[Model, Model]  # each model under its legacy fingerprint, if it has one
    groups: dict[int, CacheGroup]
    chunk_size: int
    alignment: int  # loads and saves end at multiples of this
    weight_changes: frozenset[str]  # the ids of the changes that the fingerprints account for
    has_checkpoints: bool
    is_simple: bool  # one copy moves all of a rank's layers, and they attend to every earlier token


class _RankLayer(NamedTuple):
    rank: Rank
    layer: LayerLayout
    dcp_rank: int


class _LayerShard(NamedTuple):
    """Which part of a layer a rank has. Ranks with equal shards have equal bytes."""

    heads: int
    tokens: int


class _Sharding(NamedTuple):
    """How the layers of one model are split over a node's ranks."""

    layers: list[LayerLayout]  # each once, in the model's order
    shard_by_rank: dict[Rank, _LayerShard]
    shards: list[_LayerShard]  # each once, in the order of their heads in the model
    are_replicas_known: bool


def frees_early_blocks(manager: Any) -> bool:
    """Return whether a KV cache group's manager frees a request's early blocks as its window slides."""
    return bool(manager.get_num_skipped_tokens(FAR_POSITION))


def make_plan(
    ranks: Mapping[Rank, RankLayers],
    *,
    checkpoint: str,
    differences: Mapping[str, Any],
    total_kv_heads: int,
    chunk_size: int,
    alignment: int = 1,
    weight_changes: frozenset[str] = frozenset(),
    legacy_checkpoint: str | None = None,
) -> StoragePlan:
    """Return the plan for an engine with these ranks, or raise `Unsupported`.

    `checkpoint` is the fingerprint of its weights, and `differences` are what sets its KV apart from the checkpoint's
    elsewhere. vLLM takes hits in multiples of `alignment`.
    """
    layers = [layer for rank in ranks.values() for layer in rank.layers]
    if not layers:
        raise Unsupported("a model without a KV cache")
    alignment = math.lcm(alignment, *(layer.block_size for layer in layers if layer.is_opaque))
    if any(layer.is_recurrent for layer in layers):
        chunk_size = alignment  # vLLM keeps recurrent states only there
    elif any(layer.is_opaque for layer in layers):
        chunk_size = -(-chunk_size // alignment) * alignment
    groups = {
        group_id: _make_group([layer for layer in layers if layer.group_id == group_id], chunk_size)
        for group_id in sorted({layer.group_id for layer in layers})
    }
    has_checkpoints = any(group.checkpoint_blocks for group in groups.values())

    shares: dict[Rank, list[RankShare]] = {rank: [] for rank in ranks}
    models: dict[str, list[StoredModel]] = {rank.node: [] for rank in ranks.values()}
    legacy_models = {}
    tp_size = 1 + max(tp_rank for _, tp_rank in ranks)
    by_shape = _sort_by_node_and_shape(ranks, groups)
    for (node, _), members in by_shape.items():
        sharding = _find_sharding(members, tp_size, total_kv_heads)
        model_differences = {**differences, **_layout_differences(sharding, tp_size, is_only_model=len(by_shape) == 1)}
        model = _make_model(sharding, derive_fingerprint(checkpoint, model_differences))
        if legacy_checkpoint:
            legacy_models[model] = replace(model, fingerprint=derive_fingerprint(legacy_checkpoint, model_differences))
        models[node].append(_describe_entries(model, sharding.layers, groups, chunk_size))
        for rank, share in _make_shares(model, members, sharding):
            shares[rank].append(share)
    for node_models in models.values():
        node_models.sort(key=lambda stored: None not in (stored.model.windows or ()))

    has_one_share_per_rank = all(len(rank_shares) == 1 for rank_shares in shares.values())
    return StoragePlan(
        shares=shares,
        models=models,
        legacy_models=legacy_models,
        groups=groups,
        chunk_size=chunk_size,
        alignment=chunk_size if has_checkpoints else alignment,
        weight_changes=weight_changes,
        has_checkpoints=has_checkpoints,
        is_simple=has_one_share_per_rank and not any(layer.group_id or layer.window for layer in layers),
    )


def _make_group(layers: list[LayerLayout], chunk_size: int) -> CacheGroup:
    block_size = layers[0].block_size
    windows = [layer.window for layer in layers if layer.window is not None]
    window = max(windows) if len(windows) == len(layers) else None
    checkpoint_blocks = None
    if window and window < chunk_size and all(layer.rows for layer in layers):
        # A checkpoint has the fewest blocks that cover the window and divide a chunk evenly.
        chunk_blocks = chunk_size // block_size
        window_blocks = -(-window // block_size)
        checkpoint_blocks = next(count for count in range(window_blocks, chunk_blocks + 1) if chunk_blocks % count == 0)
    return CacheGroup(block_size, window, layers[0].is_recurrent, checkpoint_blocks)


def _sort_by_node_and_shape(
    ranks: Mapping[Rank, RankLayers], groups: Mapping[int, CacheGroup]
) -> dict[tuple[str, object], list[_RankLayer]]:
    """Return the layers that make each model."""
    by_shape: dict[tuple[str, object], list[_RankLayer]] = defaultdict(list)
    for rank, rank_layers in sorted(ranks.items()):
        for layer in sorted(rank_layers.layers, key=lambda layer: layer.sort_key):
            layout = layer.layout if layer.value_dim is None else ""  # plain K and V are stored alike from any layout
            checkpoint_blocks = groups[layer.group_id].checkpoint_blocks
            shape = (layer.heads, layer.key_dim, layer.value_dim, layer.dtype, layout, checkpoint_blocks)
            by_shape[rank_layers.node, shape].append(_RankLayer(rank, layer, rank_layers.dcp_rank))
    return by_shape


def _find_sharding(members: Sequence[_RankLayer], tp_size: int, total_kv_heads: int) -> _Sharding:
    layers_by_name = {member.layer.name: member.layer for member in members}
    layers = sorted(layers_by_name.values(), key=lambda layer: layer.sort_key)
    replica_counts = {_count_replicas(layer, tp_size, total_kv_heads) for layer in layers}
    num_replicas = replica_counts.pop() if len(replica_counts) == 1 else None
    shard_by_rank = {}
    for member in members:
        _, tp_rank = member.rank
        token_shard = member.dcp_rank if layers[0].shards_tokens else 0
        shard_by_rank[member.rank] = _LayerShard(heads=tp_rank // (num_replicas or 1), tokens=token_shard)
    shards = sorted(set(shard_by_rank.values()))
    if len({(member.layer.name, shard_by_rank[member.rank]) for member in members}) != len(layers) * len(shards):
        raise Unsupported("ranks of one node that hold other heads of some layers than of the rest")
    return _Sharding(layers, shard_by_rank, shards, are_replicas_known=bool(num_replicas))


def _count_replicas(layer: LayerLayout, tp_size: int, total_kv_heads: int) -> int | None:
    """Return how many ranks in a row have the same heads of a layer, or None if that is not known."""
    if layer.max_tp_shards:
        return max(tp_size // layer.max_tp_shards, 1)
    if layer.kv_heads and layer.kv_heads * tp_size == total_kv_heads:
        return 1
    if layer.kv_heads == 1 and total_kv_heads and tp_size % total_kv_heads == 0:
        return tp_size // total_kv_heads
    return None


def _layout_differences(sharding: _Sharding, tp_size: int, *, is_only_model: bool) -> dict[str, Any]:
    """Return what sets these layers' entries apart from plain K and V of the whole model. It is hashed into keys."""
    layers = sharding.layers
    first = layers[0]
    differences: dict[str, Any] = {}
    layer_names = [layer.name for layer in layers]
    if first.shards_tokens:
        differences["share"] = [layer_names, [tuple(shard) for shard in sharding.shards], tp_size]
    elif not is_only_model or not sharding.are_replicas_known:
        differences["share"] = [layer_names, [shard.heads for shard in sharding.shards], tp_size]
    if first.value_dim is None:
        differences["layout"] = [first.layout, *sorted({layer.block_size for layer in layers if layer.is_opaque})]
    if any(layer.scales != (1, 1) for layer in layers):
        differences["scales"] = [layer.scales for layer in layers]
    return differences


def _make_model(sharding: _Sharding, fingerprint: str) -> Model:
    first = sharding.layers[0]
    return Model(
        fingerprint=fingerprint,
        layers=len(sharding.layers),
        kv_heads=first.heads * len(sharding.shards),
        head_dim=first.key_dim,
        dtype=first.dtype,
        value_dim=first.value_dim,
        windows=[layer.window for layer in sharding.layers],
    )


def _describe_entries(
    model: Model, layers: list[LayerLayout], groups: Mapping[int, CacheGroup], chunk_size: int
) -> StoredModel:
    first = layers[0]
    checkpoint_blocks = groups[first.group_id].checkpoint_blocks  # the same for all of a model's layers
    rows_per_chunk = chunk_size
    if first.rows:
        num_blocks = checkpoint_blocks or chunk_size // first.block_size
        rows_per_chunk = num_blocks * first.kernel_blocks_per_block * first.rows
    row_bytes = (first.key_dim + (first.value_dim or 0)) * getattr(torch, first.dtype).itemsize
    layer_bytes = rows_per_chunk * row_bytes * model.kv_heads
    return StoredModel(
        model=model,
        group_ids=[frozenset(layers[index].group_id for index in kind.layers) for kind in model.kinds],
        entry_bytes=[layer_bytes * len(kind.layers) for kind in model.kinds],
        is_checkpointed=bool(checkpoint_blocks),
    )


def _make_shares(model: Model, members: Sequence[_RankLayer], sharding: _Sharding) -> list[tuple[Rank, RankShare]]:
    index_by_name = {layer.name: index for index, layer in enumerate(sharding.layers)}
    copied_together: dict[tuple[Rank, int | None], list[LayerLayout]] = defaultdict(list)
    for rank, layer, _ in members:
        copied_together[rank, None if layer.is_recurrent else layer.group_id].append(layer)
    savers: dict[tuple[int, int], Rank] = {}  # the first rank of each pipeline stage and shard
    shares = []
    for (rank, _), layers in copied_together.items():
        pp_rank, _ = rank
        shard_index = sharding.shards.index(sharding.shard_by_rank[rank])
        saver = savers.setdefault((pp_rank, shard_index), rank)
        share = RankShare(
            model=model,
            layers=layers,
            layer_indices=[index_by_name[layer.name] for layer in layers],
            first_head=shard_index * sharding.layers[0].heads,
            is_saver=saver == rank,
        )
        shares.append((rank, share))
    return shares
