"""Models that the CPU build cannot run, on vLLM's real scheduler and KV manager with filled pages."""

import contextlib
import os
from unittest import mock

import pytest
import torch
from vllm.config import PoolerConfig
from vllm.v1.kv_cache_interface import KVQuantMode

import kvloom
from kvloom.client.copy.copier import Copier
from kvloom.engines.vllm.identity.weights import RankWeights

from support import MODEL, wait_until
from vllm_engine import connector, tokens
from vllm_filled import Attention, Filled, Recurrent

FP8 = {"dtype": torch.uint8, "kv_quant_mode": KVQuantMode.FP8_PER_TENSOR}
LATENT = Attention("FLASHMLA", spec={"head_size": 24})
FAMILIES = {
    "latent": ([LATENT] * 2, {}),
    "latent, packed with its scales": (
        [Attention("FLASHMLA", spec={"dtype": torch.uint8, "state_content_bytes": 20})],
        {},
    ),
    "FP8": ([Attention(scale=0.5, spec=FP8)] * 2, {}),
    "kernel blocks smaller than the scheduler's": ([Attention()] * 2, {"kernel_block": 16}),
    "values narrower than keys": ([Attention(spec={"head_size_v": 4})] * 2, {}),
    "recurrent": ([Recurrent(), Recurrent(), Attention()], {"disable_hybrid_kv_cache_manager": False}),
}


@pytest.fixture
def start(cleanup, llama, start_daemon):
    daemon = start_daemon("--memory", "32MiB", "--chunk-size", 256)
    cleanup.enter_context(mock.patch.dict(os.environ, VLLM_ENABLE_V1_MULTIPROCESSING="0"))  # vLLM sets others too

    def start(layers, transfer=lambda address: connector(address=address), **options):
        return cleanup.enter_context(contextlib.closing(Filled(llama, transfer(daemon.address), layers, **options)))

    return start


def ask(length, seed=0, new=4):
    return {"tokens": tokens(length, seed), "sampling": {"max_tokens": new}}


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_new_engine_gets_every_byte_back(start, family, ranks):
    layers, options = FAMILIES[family]
    first, second = (start(layers, **options, tensor_parallel_size=ranks) for _ in range(2))
    assert first.check(ask(780), ask(260, seed=1)) == [0, 0]
    assert second.check(ask(780), ask(260, seed=1)) + second.check(ask(1100)) == [768, 256, 768]
    with mock.patch.object(Copier, "run"), pytest.raises(AssertionError, match="wrong KV"):
        second.check(ask(780))


def test_recurrent_state_is_saved_while_decoding(start):
    vllm = start(FAMILIES["recurrent"][0], disable_hybrid_kv_cache_manager=False)
    (first,) = vllm.generate(ask(100, new=70))
    assert vllm.check({"tokens": tokens(100) + first["tokens"]}) == [160]


def test_latent_kv_is_stored_once_for_all_ranks(start, socket_path):
    start([LATENT] * 2, tensor_parallel_size=2).check(ask(300))
    with kvloom.Cache(MODEL, address=socket_path) as observer:
        assert observer.stats()["memory_bytes"] == 2 * 256 * 24 * 2
    assert start([LATENT] * 2).check(ask(300)) == [256]


def test_kv_of_another_type_or_scale_misses(start):
    kinds = [(Attention(scale=0.5, spec=FP8), "fp8_e4m3"), (Attention(scale=2, spec=FP8), "fp8_e4m3")]
    kinds += [(Attention(scale=2, spec=FP8), "fp8_e5m2"), (Attention(), "auto")]
    engines = [start([layer], kv_cache_dtype=dtype) for layer, dtype in kinds]
    for loaded in (0, 256):
        assert [engine.check(ask(300)) for engine in engines] == [[loaded]] * len(kinds)


def test_a_draft_model_counts_and_so_does_the_token_after_a_chunk_that_it_reads(start, saved):
    def with_draft(folder):
        eagle = {"method": "eagle", "model": str(folder), "num_speculative_tokens": 1}
        return start([Attention(), Attention(lookahead=1)], speculative_config=eagle)

    vllm = with_draft(draft := saved(seed=1))
    forked = {"tokens": tokens(512) + tokens(300, seed=1)}
    assert vllm.check(ask(800)) == [0]
    assert [with_draft(folder).check(ask(800)) for folder in (draft, saved(seed=2))] == [[768], [0]]
    with mock.patch("vllm_filled.RankWeights", lambda model, _: RankWeights(model)):
        unseen = with_draft(draft)
    assert "draft model's weights" in unseen.generate(ask(800))[0]["kvloom"]["reason"]
    assert [vllm.check(forked) for _ in range(2)] == [[256], [768]]
    side = vllm.scheduler.connector._scheduler
    side._lookups._lookahead = 0
    side._save_planner._lookahead = 0
    with pytest.raises(AssertionError, match="wrong KV"):
        vllm.check(ask(800))
        vllm.check(forked)


def test_each_node_has_its_own_daemon_and_one_that_lost_its_share_costs_only_a_recompute(
    start, start_daemon, socket_path
):
    other = start_daemon("--chunk-size", 256, address=f"{socket_path}2")
    vllm = start([Attention()] * 2, tensor_parallel_size=2, other_node=other.address)
    assert [vllm.check(ask(600)) for _ in range(2)] == [[0], [512]]
    for address in (socket_path, other.address):
        with kvloom.Cache(MODEL, address=address) as observer:
            assert observer.stats()["memory_bytes"] == 2 * 512 * 8 * 2 * 2
    other.stop()
    other.start()
    assert vllm.generate(ask(600))[0]["kvloom"]["reason"].startswith("short_load")
    wait_until(lambda: vllm.check(ask(600)) == [512])


def test_an_untested_version_gets_a_warning(start):
    with mock.patch("vllm.__version__", "0.99.0"), mock.patch("kvloom.engines.vllm.connector.log") as log:
        start([Attention()])
    assert "0.99.0" in log.warning.call_args.args


def test_a_tail_is_loaded_to_the_token(start):
    vllm = start([Attention()], transfer=lambda address: connector(address=address, tail=True))
    assert [vllm.check(ask(310)) for _ in range(2)] == [[0], [304]]


def test_a_rewritten_last_turn_hits_to_within_a_tails_step(start):
    vllm = start([Attention()], transfer=lambda address: connector(address=address, tail=True))
    for seed, length in enumerate([254, 300, 302, 304]):
        history = tokens(length, seed + 70)
        vllm.check({"tokens": [*history, 3, 4, 5, 4]})
        assert vllm.check({"tokens": history + tokens(60, seed=99)}) == [length - length % 16]


def test_an_engine_that_a_hit_could_harm_is_refused(start):
    with pytest.raises(ValueError, match="pooling"):
        start(
            [Attention()],
            runner="pooling",
            pooler_config=PoolerConfig(seq_pooling_type="MEAN"),
            max_num_batched_tokens=2048,
        )


@pytest.mark.parametrize("family", ["latent", "recurrent", "kernel blocks smaller than the scheduler's"])
def test_on_a_gpus_path_copies_are_ordered_against_the_engines_stream(start, runtime, family):
    layers, options = FAMILIES[family]
    vllm = start(layers, **options)
    with runtime.stream(runtime.Stream()):
        assert [vllm.check(ask(770, new=1)) for _ in range(2)] == [[0], [768]]
        with (
            mock.patch("kvloom.engines.vllm.copies.wrap_for_other_thread", lambda _, job, after: job),
            pytest.raises(AssertionError, match="wrong"),
        ):
            for seed in (1, 1, 2, 2, 3, 3):
                vllm.check(ask(768, seed, new=1))
                vllm.check(ask(800, seed, new=1))
