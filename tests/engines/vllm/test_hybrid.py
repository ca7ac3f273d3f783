"""A real engine with full and sliding layers, in several KV cache groups."""

import pytest

import kvloom

from support import MODEL, records, wait_until
from vllm_engine import COLD, connector, same, tokens


@pytest.fixture(scope="module")
def vllm(start_for_module, saved, daemon):
    types = ["sliding_attention", "sliding_attention", "full_attention"] * 2
    folder = saved("gemma3_text", num_hidden_layers=6, layer_types=types, sliding_window=300)
    options = {"max_num_batched_tokens": 384, "disable_hybrid_kv_cache_manager": False}
    vllm = start_for_module(folder, connector(address=daemon.address), **options)
    assert vllm.run("result = len(driver.scheduler.kv_cache_config.kv_cache_groups)") == 3
    return vllm


def test_when_one_groups_chunk_is_lost_the_hit_shrinks_to_where_every_group_is_whole(vllm, daemon):
    vllm.check(request := {"tokens": tokens(1400)})
    with kvloom.Cache(MODEL, address=daemon.address) as observer:
        assert observer.flush()
    # The model's first kind of layer is the sliding one, so its entries have their chunk's own key.
    (lost,) = (p for p in records(daemon.folder) if len(p.stem) == 64 and b'"position":"768"' in p.read_bytes()[:4096])
    lost.unlink()
    daemon.stop()
    daemon.start()
    wait_until(lambda: vllm.check({"tokens": tokens(300, seed=9)}) == [256])
    assert [vllm.check(request) for _ in range(2)] == [[768], [1280]]


def test_cold_engine_only_cache_only_and_mixed_hits_agree(vllm):
    (cold,) = vllm.generate(request := {"tokens": tokens(1400, seed=1)})
    (engine_only,) = vllm.generate(request, forget=False)
    (cache_only,) = vllm.generate(request)
    vllm.generate({"tokens": tokens(700, seed=1), "params": COLD})
    (mixed,) = vllm.generate(request, forget=False)
    answers = engine_only, cache_only, mixed
    assert all(same(answer, cold) and answer["cached"] == 1280 for answer in answers)
    assert [answer["kvloom"]["exact_tokens"] for answer in answers] == [0, 1280, 640]
    assert [vllm.check({"tokens": tokens(length, seed=1)}) for length in (300, 800, 1024)] == [[256], [768], [896]]


def test_the_default_memory_counts_the_pool_once_though_three_groups_overlay_it(vllm):
    estimate, pool_bytes = vllm.run(
        "from kvloom.engines.vllm.startup import memory\n"
        "estimate = memory._pool_bytes(driver.scheduler.vllm_config, driver.scheduler.kv_cache_config)\n"
        "result = estimate, driver.scheduler.connector._scheduler.pool.pool_bytes"
    )
    assert estimate == pool_bytes > 0


def test_a_failed_load_is_recomputed_whole(vllm):
    vllm.check(request := {"tokens": tokens(1400, seed=2)})
    vllm.run(
        "import kvloom\ndriver.retrieve = whole = kvloom.Cache.retrieve\n"
        "kvloom.Cache.retrieve = lambda *args, skip, limit: whole(*args, skip=skip, limit=1024)"
    )
    assert vllm.check(request) == [0]
    vllm.run("import kvloom\nkvloom.Cache.retrieve = driver.retrieve")
    assert vllm.check(request) == [1280]


def test_recurrent_state_is_restored_with_the_attention_layers_kv(start_vllm, saved):
    sizes = {"conv_dim": 128, "block_dim": 128, "block_ff_dim": 48, "block_auto_adjust_ff_dim": False}
    folder = saved("lfm2", num_hidden_layers=4, layer_types=["conv", "full_attention"] * 2, **sizes)
    options = {"enable_prefix_caching": True, "disable_hybrid_kv_cache_manager": False, "max_num_batched_tokens": 384}
    vllm = start_vllm(folder, connector(memory="128MiB"), **options)

    def loaded(length):
        """This build has no kernel to decode such a model, so only the first token's logits are compared."""
        return vllm.check({"tokens": tokens(length), "sampling": {"max_tokens": 1}})[0]

    # State is cached where a step ended: at 384 and 768, and at the prompt's last whole block.
    assert list(map(loaded, (1030, 1030, 775, 700))) == [0, 1024, 768, 384]
    vllm.run(
        """
import dataclasses
from kvloom.engines.vllm import copies

def load_without_states(task, load=copies.load):
    attention = [pages for pages in task.rank_pages if not pages.share.layers[0].is_recurrent]
    return load(dataclasses.replace(task, rank_pages=attention))

copies.load = load_without_states
"""
    )
    vllm.generate({"tokens": tokens(4000, seed=1), "params": COLD, "sampling": {"max_tokens": 1}})
    with pytest.raises(AssertionError, match="differs"):
        loaded(1030)
