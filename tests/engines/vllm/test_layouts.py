"""What a CPU build cannot run: a GPU's layouts, and ranks on several nodes. vLLM's own specs describe CPU tensors."""

import itertools
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from vllm.v1 import kv_cache_interface as interface

from kvloom.engines.vllm.startup import layout
from kvloom.engines.vllm.startup.plan import RankLayers, make_plan

from support import CHUNK, prompt
from vllm_engine import is_old

LAYERS = 4
HEADS = 4
DIM = 8
BLOCK = 8
BLOCKS = 8  # three axes of one size
TOKENS = BLOCK * BLOCKS
TRUE = torch.randn(LAYERS, TOKENS, HEADS, 2 * DIM, generator=torch.Generator().manual_seed(0))
ORDERS = list(interface.KVCacheLayout)


def describe(tensors, backend="FLASH_ATTN", **more):
    heads = next(iter(tensors.values())).shape[1]
    shape = {"block_size": BLOCK, "num_kv_heads": heads, "head_size": DIM, "dtype": torch.float32, **more}
    if is_old():
        group = interface.KVCacheGroupSpec(list(tensors), interface.FullAttentionSpec(**shape))
    else:
        from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager

        layer = FullAttentionManager.layer_config(interface.AttentionSpec(**shape))
        group = interface.KVCacheGroup.from_layers(dict.fromkeys(tensors, layer))
    module = SimpleNamespace(get_attn_backend=lambda: SimpleNamespace(get_name=lambda: backend))
    context = SimpleNamespace(static_forward_context=dict.fromkeys(tensors, module))
    config = SimpleNamespace(
        compilation_config=context,
        cache_config=SimpleNamespace(enable_prefix_caching=True),
        parallel_config=SimpleNamespace(decode_context_parallel_size=1),
    )
    return layout.describe_layers(config, SimpleNamespace(kv_cache_groups=[group]), tensors)


class Engine:
    """Each rank has a pool in the stride order `order`, filled with its share of TRUE or else with zeros."""

    def __init__(self, order=ORDERS[0], pipeline=1, tensor=1, node=lambda rank: "here", filled=False, **declared):
        self.tensors = {}
        self.wanted = {}
        ranks = {}
        for rank in itertools.product(range(pipeline), range(tensor)):
            first = rank[1] * HEADS // tensor
            heads = max(HEADS // tensor, 1)
            layers = range(LAYERS)[rank[0] * LAYERS // pipeline :][: LAYERS // pipeline]
            true = TRUE[list(layers), :, first : first + heads].unflatten(1, (BLOCKS, BLOCK)).transpose(2, 3)
            physical = true.permute(order.value).contiguous() * filled
            pool = physical.permute(torch.tensor(order.value).argsort().tolist())
            self.tensors[rank] = {f"model.layers.{3 * n + 2}.attn": view for n, view in zip(layers, pool, strict=True)}
            self.wanted[rank] = pool, true
            ranks[rank] = RankLayers(node(rank), describe(self.tensors[rank], **declared))
        self.nodes = {rank: held.node for rank, held in ranks.items()}
        self.plan = make_plan(ranks, checkpoint="x", differences={}, total_kv_heads=HEADS, chunk_size=CHUNK)

    def each(self, caches):
        for rank, shares in self.plan.shares.items():
            for share in shares:
                pages = layout.as_pages(share.layers, self.tensors[rank], share.first_head, share.layer_indices)
                yield share, caches[self.nodes[rank]].for_model(share.model), pages

    def store(self, **caches):
        for share, cache, pages in self.each(caches):
            if share.is_saver:
                cache.store(prompt(TOKENS), pages, range(BLOCKS))

    def loads_right(self, **caches):
        masks = [cache.retrieve(prompt(TOKENS), pages, range(BLOCKS)) for _, cache, pages in self.each(caches)]
        return all(mask.all() for mask in masks) and all(torch.equal(*pair) for pair in self.wanted.values())


@pytest.mark.parametrize(("stored_as", "loaded_as"), list(itertools.product(ORDERS, repeat=2)))
def test_what_one_of_the_six_stride_orders_stores_each_other_loads(cache, stored_as, loaded_as):
    assert len(ORDERS) == 6 and TOKENS > CHUNK and not Engine(loaded_as).loads_right(here=cache)
    Engine(stored_as, filled=True).store(here=cache)
    assert Engine(loaded_as).loads_right(here=cache)


SPLITS = [(1, 1), (1, 2), (2, 1), (2, 2), (1, 8)]  # with 8 ranks, each head is held twice


@pytest.mark.parametrize(("storing", "loading"), list(itertools.product(SPLITS, repeat=2)))
def test_what_one_split_into_ranks_stores_each_other_loads(cache, storing, loading):
    Engine(ORDERS[1], *storing, filled=True).store(here=cache)
    assert Engine(ORDERS[0], *loading).loads_right(here=cache)
    assert cache.stats()["memory_bytes"] == TRUE.nbytes


@pytest.mark.parametrize("axis", [0, 1])
def test_each_node_keeps_its_own_share_and_no_other_nodes(open_cache, axis):
    a = open_cache()
    b = open_cache()
    split = {"pipeline": 2, "tensor": 2, "node": lambda rank: "ab"[rank[axis]]}
    Engine(**split, filled=True).store(a=a, b=b)
    assert Engine(**split).loads_right(a=a, b=b)
    assert a.stats()["memory_bytes"] == b.stats()["memory_bytes"] == TRUE.nbytes / 2
    swapped = Engine(**split)
    assert not swapped.loads_right(a=b, b=a) and not any(pool.any() for pool, _ in swapped.wanted.values())


UNKNOWN = {"backend": "NEW_ATTN"}


@pytest.mark.parametrize("order", ORDERS)
def test_an_unknown_layout_hits_only_where_all_is_declared_alike(cache, order):
    Engine(order, filled=True, **UNKNOWN).store(here=cache)
    assert Engine(order, **UNKNOWN).loads_right(here=cache)
    quantised = UNKNOWN | {"kv_quant_mode": interface.KVQuantMode.INT8_PER_TOKEN_HEAD}
    others = [Engine(order), Engine(order, backend="NEWER_ATTN"), Engine(order, **quantised)]
    others.append(Engine(order, tensor=2, **UNKNOWN))
    with mock.patch("vllm.__version__", "0.99.0"):
        others.append(Engine(order, **UNKNOWN))
    for other in others:
        assert not other.loads_right(here=cache)
        assert not any(pool.any() for pool, _ in other.wanted.values())


def test_an_unknown_layout_misses_in_pages_whose_bytes_lie_in_another_order(cache):
    Engine(interface.KVCacheLayout.LBNHC, filled=True, **UNKNOWN).store(here=cache)
    other = Engine(interface.KVCacheLayout.LBHNC, **UNKNOWN)
    assert not other.loads_right(here=cache)
    assert not any(pool.any() for pool, _ in other.wanted.values())


def test_a_part_of_an_opaque_page_is_never_copied(cache):
    Engine(filled=True, **UNKNOWN).store(here=cache)
    engine = Engine(**UNKNOWN)
    ((_, own, pages),) = engine.each({"here": cache})
    assert not own.retrieve(prompt(TOKENS), pages, range(BLOCKS), limit=BLOCK + 1).any()
    assert not any(pool.any() for pool, _ in engine.wanted.values())
    assert own.retrieve(prompt(TOKENS), pages, range(BLOCKS), limit=BLOCK).sum() == BLOCK
