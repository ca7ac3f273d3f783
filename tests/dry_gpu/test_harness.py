"""The harness notices planted faults. These engines have no connector, so each hit is from vLLM's own prefix cache."""

import pytest
from vllm.config import VllmConfig

from dry_gpu.context import continuation, make_prompt
from dry_gpu.engine import image
from dry_gpu.models import CASES
from dry_gpu.repeat import send_twice


def layers_of(engine):
    return engine.worker.dry_runner.layers


def layers_named(engine, part):
    return {layer.name for layer in layers_of(engine) if part in layer.name}


def block_table(engine, completion, layer):
    return engine.core.scheduler.kv_cache_manager.get_block_ids(completion.req_id)[layer.group_id]


@pytest.mark.parametrize("name", ["llama3", "llama4", "gemma4-e4b-text", "deepseek-v4", "qwen3-next-mtp"])
def test_every_layer_notices_a_hit_on_spoilt_pages(serve, name):
    engine = serve(CASES[name], connector=False)
    prompt = make_prompt(1500)
    engine.generate(prompt)
    engine.generate(prompt)
    assert not engine.wrong_layers()
    engine.core.collective_rpc("spoil_pages")
    engine.generate(prompt)
    assert engine.wrong_layers() == {layer.name for layer in layers_of(engine)}


@pytest.mark.parametrize("name", ["llama3", "gpt-oss", "deepseek-v3.2", "nemotron-h"])
def test_one_wrong_byte_is_noticed_while_decoding(serve, name):
    engine = serve(CASES[name], connector=False, async_scheduling=False)
    completion = engine.add(make_prompt(1000), max_tokens=4)
    while len(completion.tokens) < 2:
        engine.step()
    layer = layers_of(engine)[0]
    block = block_table(engine, completion, layer)[999 // layer.spec.block_size]
    layer.pages.blocks[block, 0, -1, 0, 0] += 1
    engine.finish()
    assert engine.wrong_layers() == {layer.name}


@pytest.mark.parametrize(
    ("name", "opaque"),
    [("llama3-nvfp4", "attn"), ("deepseek-v3.2", "indexer"), ("deepseek-v3.2-fp8", "attn"), ("llama3-fp8", None)],
)
def test_a_copy_of_only_its_tokens_rows_spoils_an_opaque_page(serve, name, opaque):
    engine = serve(CASES[name], connector=False, async_scheduling=False)
    num_tokens = engine.core.scheduler.block_size // 2
    completion = engine.add(make_prompt(num_tokens), max_tokens=2)
    engine.step()
    for layer in layers_of(engine):
        layer.pages.blocks[block_table(engine, completion, layer)[0], :, :, num_tokens:] = 0
    engine.finish()
    assert engine.wrong_layers() == (layers_named(engine, opaque) if opaque else set())
    assert bool(engine.wrong_layers()) == bool(opaque)


def test_a_copy_of_only_the_convolution_state_spoils_a_recurrent_page(serve):
    engine = serve(CASES["qwen3-next"], connector=False, async_scheduling=False)
    completion = engine.add(make_prompt(100), max_tokens=2)
    engine.step()
    for layer in layers_of(engine):
        if "linear_attn" in layer.name:
            _, temporal = layer.spec.split_states(layer.pages.blocks[:, 0])
            temporal[block_table(engine, completion, layer)[0]] = 0
    engine.finish()
    assert engine.wrong_layers() == layers_named(engine, "linear_attn") != set()


def test_a_hit_that_ignores_the_next_token_has_wrong_draft_kv(serve, monkeypatch):
    monkeypatch.setattr(VllmConfig, "_resolve_num_hash_lookahead_tokens", lambda _: 0)
    engine = serve(CASES["deepseek-v3-mtp"], connector=False)
    shared = make_prompt(4 * engine.core.scheduler.block_size)
    for seed in (1, 2):
        engine.generate(shared + make_prompt(100, seed))
    assert engine.wrong_layers() == {layer.name for layer in layers_of(engine) if layer.is_draft} != set()


@pytest.mark.parametrize("name", ["deepseek-v3-mtp", "qwen3-next-mtp"])
def test_drafts_work_without_async_scheduling(serve, name):
    engine = serve(CASES[name], connector=False, async_scheduling=False)
    prompt = make_prompt(engine.core.scheduler.block_size - 20)
    completion = engine.generate(prompt, max_tokens=60)
    assert completion.tokens == continuation(prompt, 60)
    assert set(completion.tokens_per_step) == {1, 2, 3}
    assert not engine.wrong_layers()


def test_a_hit_within_a_block_is_copied_on_write(serve, monkeypatch):
    engine = serve(CASES["qwen3-next"], connector=False, prefix_match_unit=64)
    prompt = make_prompt(1000)
    for seed in range(3):
        completion = engine.generate(prompt + make_prompt(10 * seed, seed), max_tokens=5)
    assert engine.hits(completion)[0] % engine.core.scheduler.block_size
    assert not engine.wrong_layers()
    monkeypatch.setattr(engine.worker.dry_runner, "copy_block", lambda *_: None)
    engine.generate(prompt)
    assert engine.wrong_layers()


def test_a_replayed_window_is_rebuilt_and_the_cached_kv_under_it_is_left_alone(serve, monkeypatch):
    for module in ("attention", "compressor"):  # vLLM replays this model's windows only on ROCm
        monkeypatch.setattr(f"vllm.models.deepseek_v4.{module}.dsv4_swa_replay_enabled", lambda _: True)
    engine = serve(CASES["deepseek-v4"], connector=False)
    repeat = send_twice(engine, forget=False, num_tokens=1500)
    assert engine.core.scheduler.prefix_replay_tokens
    assert repeat.hit == repeat.own_hit > 0
    assert not repeat.wrong_layers
    engine.core.collective_rpc("spoil_pages")
    engine.generate(make_prompt(1500))
    groups = engine.worker.model_runner.kv_cache_config.prefix_cacheable_groups
    assert engine.wrong_layers() == {name for group in groups for name in group.layer_names}


def test_a_cache_that_is_not_extensible_is_checked_too(serve):
    engine = serve(CASES["gpt-oss"], connector=False, enable_extensible_kv_cache=False)
    assert not send_twice(engine, forget=False, num_tokens=1000).wrong_layers
    engine.core.collective_rpc("spoil_pages")
    engine.generate(make_prompt(1000))
    assert engine.wrong_layers()


def test_a_step_that_ends_within_a_bidirectional_image_has_wrong_kv(serve):
    engine = serve(CASES["gemma3"], connector=False, max_num_batched_tokens=1024)
    engine.generate(make_prompt(1500), mm_features=[image("cat", 900, 256)])
    assert not engine.wrong_layers()
    engine.config.scheduler_config.disable_chunked_mm_input = False
    engine.generate(make_prompt(1500, seed=1), mm_features=[image("dog", 900, 256)])
    assert engine.wrong_layers()
