"""Tensor parallelism and decode context parallelism, with vLLM's multiprocess executor and a worker for each rank."""

import pytest
import torch
from vllm.distributed import get_tp_group

import kvloom

from dry_gpu.context import make_prompt
from dry_gpu.models import CASES
from dry_gpu.repeat import least_hit, send_twice
from support import MODEL

NUM_TOKENS = 3000
SETUPS = {
    "8 heads": CASES["qwen3-moe"].with_config(num_hidden_layers=2, num_key_value_heads=8),
    "2 heads": CASES["qwen3-moe"].with_config(num_hidden_layers=2, num_key_value_heads=2),
    "sliding window": CASES["gpt-oss"],
    "NVFP4": CASES["llama3-nvfp4"],
    "MLA": CASES["deepseek-v3"],
    "MLA and indexer": CASES["deepseek-v3.2"],
    "compressed MLA": CASES["deepseek-v4"],
    "heads and indexer": CASES["minimax-m3"],
    "hybrid": CASES["qwen3-next"],
    "hybrid with MTP": CASES["qwen3-next-mtp"],
}


@pytest.fixture
def serve_ranks(serve):
    def serve_ranks(name, tp, dcp=1, connector=True, **flags):
        sizes = {"tensor_parallel_size": tp, "decode_context_parallel_size": dcp}
        return serve(SETUPS[name], connector, distributed_executor_backend="mp", **sizes, **flags)

    return serve_ranks


def stored_bytes(daemon):
    with kvloom.Cache(MODEL, address=daemon.address) as cache:
        return cache.stats()["memory_bytes"]


def assert_repeat_hits(engine):
    repeat = send_twice(engine, forget=True, num_tokens=NUM_TOKENS)
    assert not repeat.wrong_layers
    assert repeat.own_hit > 0
    assert repeat.hit >= least_hit(repeat.own_hit, repeat.block_size), repeat.reason


def take_pages_of_first_rank(worker):
    """Plant the fault of a cache that takes every rank's KV for a copy of the first's."""
    for tensor in worker.model_runner.kv_caches_by_layer.values():
        pages = tensor[:64].view(torch.uint8)
        firsts = pages.contiguous()
        torch.distributed.broadcast(firsts, src=0, group=get_tp_group().cpu_group)
        pages.copy_(firsts)


@pytest.mark.parametrize(
    ("name", "tp", "dcp", "replicas"),
    [("8 heads", 2, 1, 1), ("2 heads", 8, 1, 4), ("MLA and indexer", 2, 1, 2), ("MLA", 2, 2, 1), ("hybrid", 4, 1, 1)],
)
def test_control_only_a_replica_can_use_the_first_ranks_pages(serve_ranks, name, tp, dcp, replicas):
    engine = serve_ranks(name, tp, dcp, connector=False)
    repeat = send_twice(engine, forget=False, num_tokens=1000)
    assert repeat.hit == repeat.own_hit > 0
    assert not repeat.wrong_layers
    engine.core.collective_rpc(take_pages_of_first_rank)
    engine.generate(make_prompt(1000))
    is_wrong = [bool(layers) for layers in engine.core.collective_rpc("get_wrong_layers")]
    assert is_wrong == [rank >= replicas for rank in range(tp)]


@pytest.mark.parametrize(
    ("name", "tp"), [("sliding window", 8), ("NVFP4", 2), ("hybrid with MTP", 2), ("hybrid with MTP", 8)]
)
def test_a_repeat_hits_on_every_rank(serve_ranks, name, tp):
    assert_repeat_hits(serve_ranks(name, tp))


@pytest.mark.parametrize(
    ("name", "tp"),
    [
        ("2 heads", 8),
        ("MLA", 2),
        ("MLA and indexer", 8),
        ("compressed MLA", 2),
        ("heads and indexer", 8),
        ("hybrid", 8),
    ],
)
def test_kv_that_ranks_replicate_is_stored_once(serve_ranks, daemon, name, tp):
    engine = serve_ranks(name, tp)
    assert_repeat_hits(engine)
    engine.settle()
    engine.close()
    of_all_ranks = stored_bytes(daemon)
    engine = serve_ranks(name, 1)
    engine.generate(make_prompt(NUM_TOKENS, seed=1))
    engine.settle()
    of_one_rank = stored_bytes(daemon) - of_all_ranks
    # A hybrid's block size depends on the TP size, and with it the last boundary within the prompt.
    assert of_all_ranks == pytest.approx(of_one_rank, rel=0.25 if name == "hybrid" else 0.02)


@pytest.mark.parametrize(("name", "tp"), [("8 heads", 1), ("8 heads", 8), ("2 heads", 8), ("sliding window", 1)])
def test_plain_kv_that_two_ranks_stored_loads_at_other_sizes(serve_ranks, name, tp):
    prompt = make_prompt(NUM_TOKENS)
    engine = serve_ranks(name, 2)
    engine.generate(prompt)
    own_hit = engine.own_hit(prompt)
    engine.settle()
    engine.close()
    engine = serve_ranks(name, tp)
    completion = engine.generate(prompt)
    assert engine.hits(completion)[0] >= least_hit(own_hit, engine.core.scheduler.block_size), completion.reply
    assert not engine.wrong_layers()


@pytest.mark.parametrize(
    ("name", "tp", "dcp"), [("MLA", 2, 2), ("MLA and indexer", 2, 2), ("2 heads", 8, 2), ("hybrid", 4, 2)]
)
def test_a_repeat_hits_with_decode_context_parallelism(serve_ranks, name, tp, dcp):
    assert_repeat_hits(serve_ranks(name, tp, dcp))


@pytest.mark.parametrize(
    ("name", "first", "second"),
    [
        ("hybrid", {"tp": 2}, {"tp": 1}),
        ("NVFP4", {"tp": 2}, {"tp": 1}),
        ("MLA", {"tp": 2, "dcp": 2}, {"tp": 2}),
        ("MLA", {"tp": 2, "dcp": 2}, {"tp": 2, "dcp": 2, "cp_kv_cache_interleave_size": 16}),
    ],
    ids=["states", "packed KV", "DCP size", "DCP interleave"],
)
def test_shards_that_were_cut_another_way_are_never_loaded_wrongly(serve_ranks, daemon, name, first, second):
    for sizes in (first, second):
        engine = serve_ranks(name, **sizes)
        engine.generate(make_prompt(NUM_TOKENS))
        engine.settle()
        assert not engine.wrong_layers()
        engine.close()
        assert stored_bytes(daemon) > 0
