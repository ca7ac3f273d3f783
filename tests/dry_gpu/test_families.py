"""Every model set-up, with the backends, specs and groups that vLLM chooses for the GPU."""

from unittest import mock

import pytest

from dry_gpu.context import make_prompt
from dry_gpu.models import CASES
from dry_gpu.repeat import CHUNK_SIZE, PROMPT_TOKENS, least_hit, send_twice


@pytest.mark.parametrize("name", [name for name in CASES if name not in ("step5", "qwen3-dflash")])
def test_a_repeat_loads_the_right_bytes_and_about_as_much_as_vllms_own_cache(serve, pytestconfig, name):
    if reason := CASES[name].unsupported.get(pytestconfig.option.gpu):
        pytest.skip(reason)
    repeat = send_twice(serve(CASES[name]), forget=True)
    assert not repeat.wrong_layers
    assert repeat.own_hit > PROMPT_TOKENS // 2, "the connector has spoilt vLLM's own prefix cache"
    assert repeat.hit >= least_hit(repeat.own_hit, repeat.block_size), repeat.reason
    assert "no_identity" not in (repeat.reason or "")


def test_vllm_itself_refuses_the_connector_for_step_5(serve):
    with pytest.raises(ValueError, match="only transferred by MooncakeStoreConnector"):
        serve(CASES["step5"])


def test_a_repeat_with_a_dflash_drafter_recomputes_its_window_and_says_so(serve):
    repeat = send_twice(serve(CASES["qwen3-dflash"]), forget=True)
    assert not repeat.wrong_layers
    assert repeat.hit >= repeat.own_hit - 1024 - CHUNK_SIZE
    assert repeat.reason.startswith("no_state")


@pytest.mark.parametrize("retention_interval", [0, None])
def test_vllm_caches_no_block_of_a_dflash_drafter_that_a_load_did_not_fill(serve, retention_interval):
    engine = serve(CASES["qwen3-dflash"], prefix_cache_retention_interval=retention_interval)
    engine.generate(make_prompt(7000))
    engine.forget()
    assert engine.hits(engine.generate(make_prompt(7600))) == [6912]
    engine.generate(make_prompt(7000))
    assert not engine.wrong_layers()


def test_a_load_that_cannot_fill_every_block_fails(serve):
    engine = serve(CASES["qwen3-dflash"])
    engine.generate(make_prompt(7000))
    engine.forget()
    with mock.patch.object(engine.core.scheduler.connector._scheduler, "_free_unneeded_blocks", return_value=False):
        assert engine.generate(make_prompt(7600)).reply["reason"].startswith("short_load")
    assert not engine.wrong_layers()


def test_control_without_the_connector_nothing_outlasts_the_reset(serve):
    repeat = send_twice(serve(CASES["llama3"], connector=False), forget=True)
    assert repeat.own_hit > 0
    assert repeat.hit == 0
