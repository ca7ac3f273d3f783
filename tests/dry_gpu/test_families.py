"""Every model set-up, with the backends, specs and groups that vLLM chooses for the GPU."""

import pytest

from dry_gpu.models import CASES
from dry_gpu.repeat import PROMPT_TOKENS, least_hit, send_twice


@pytest.mark.parametrize("name", CASES)
def test_a_repeat_loads_the_right_bytes_and_about_as_much_as_vllms_own_cache(serve, pytestconfig, name):
    if reason := CASES[name].unsupported.get(pytestconfig.option.gpu):
        pytest.skip(reason)
    repeat = send_twice(serve(CASES[name]), forget=True)
    assert not repeat.wrong_layers
    assert repeat.own_hit > PROMPT_TOKENS // 2, "the connector has spoilt vLLM's own prefix cache"
    assert repeat.hit >= least_hit(repeat.own_hit, repeat.block_size), repeat.reason


def test_control_without_the_connector_nothing_outlasts_the_reset(serve):
    repeat = send_twice(serve(CASES["llama3"], connector=False), forget=True)
    assert repeat.own_hit > 0
    assert repeat.hit == 0
