"""Which rank holds which part of which model. This is the one module that knows about parallelism.

No rank is in a key: on one node, the ranks fill in the heads and layers of the same entries. When ranks span nodes,
each node's daemon keeps that node's share as a model of its own.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from kvloom.engines.sharing import specialise
from kvloom.engines.vllm.layout import Layer
from kvloom.model import Model

Rank = tuple[int, int]  # pipeline, tensor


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
class Plan:
    shares: dict[Rank, list[Share]]
    models: dict[str, list[Model]]  # by node: one for each shape of layer, as a draft model's may differ
    weight_changes: frozenset[str]  # that the fingerprints have taken in
    chunk_size: int

    @property
    def layers(self) -> list[Layer]:
        return [layer for shares in self.shares.values() for share in shares for layer in share.layers]

    @property
    def is_simple(self) -> bool:
        """One block table, with every token's KV in it. Only then can vLLM rewind a request to where a load failed."""
        one_share = all(len(shares) == 1 for shares in self.shares.values())
        return one_share and not any(layer.group or layer.window for layer in self.layers)


def make_plan(
    ranks: Mapping[Rank, tuple[str, list[Layer]]],
    checkpoint: str,
    differences: Mapping[str, Any],
    total_heads: int,
    weight_changes: frozenset[str],
    chunk_size: int,
) -> Plan:
    """`ranks` gives each one's node and layers. `differences` set this engine's KV apart from the checkpoint's."""
    tensor_size = 1 + max(tensor for _, tensor in ranks)
    held: dict[tuple[Any, ...], list[tuple[Rank, Layer]]] = defaultdict(list)
    for rank, (node, layers) in sorted(ranks.items()):
        for layer in sorted(layers, key=lambda layer: layer.order):
            form = layer.layout if layer.value_dim is None else ""
            held[node, layer.heads, layer.key_dim, layer.value_dim, layer.dtype, form].append((rank, layer))
    # A hit can end only where there is recurrent state, so then chunks must end there too.
    chunk_size = next((x.block_size for _, layers in ranks.values() for x in layers if x.recurrent), chunk_size)
    plan = Plan({rank: [] for rank in ranks}, {node: [] for node, _ in ranks.values()}, weight_changes, chunk_size)
    for (node, *_), members in held.items():
        layers = sorted({layer.name: layer for _, layer in members}.values(), key=lambda layer: layer.order)
        first, numbers = layers[0], {layer.name: number for number, layer in enumerate(layers)}
        copies = _copies(first, tensor_size, total_heads)
        slices = sorted({rank[1] // (copies or 1) for rank, _ in members})  # of the heads
        if len({(layer.name, rank[1] // (copies or 1)) for rank, layer in members}) != len(layers) * len(slices):
            raise ValueError("kvloom needs the ranks of a node to hold the same heads of every layer that they hold")
        own = dict(differences)
        if len(held) > 1 or not copies:
            own["share"] = [list(numbers), slices, tensor_size]
        if first.value_dim is None:
            own["layout"] = [first.layout, *sorted({layer.block_size for layer in layers if layer.opaque})]
        if any(layer.scales != (1, 1) for layer in layers):
            own["scales"] = [layer.scales for layer in layers]
        shape = len(layers), first.heads * len(slices), first.key_dim, first.dtype, first.value_dim
        model = Model(specialise(checkpoint, own), *shape, [layer.window for layer in layers])
        plan.models[node].append(model)
        groups: dict[tuple[Rank, int | None], list[Layer]] = defaultdict(list)
        for rank, layer in members:
            groups[rank, None if layer.recurrent else layer.group].append(layer)
        savers: dict[tuple[int, int], Rank] = {}
        for (rank, _), group in groups.items():
            at = slices.index(rank[1] // (copies or 1))
            saves = savers.setdefault((rank[0], at), rank) == rank
            plan.shares[rank].append(Share(model, group, [numbers[x.name] for x in group], at * first.heads, saves))
    return plan


def _copies(layer: Layer, tensor_size: int, total_heads: int) -> int | None:
    """How many ranks in a row hold the same heads, or None if the model's configuration does not explain them."""
    if layer.recurrent:
        return None
    if layer.layout == "latent":
        return tensor_size
    if layer.heads * tensor_size == total_heads:
        return 1
    return tensor_size // total_heads if total_heads and layer.heads == 1 and tensor_size % total_heads == 0 else None
