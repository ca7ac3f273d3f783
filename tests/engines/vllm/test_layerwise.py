"""A real engine that copies a layer at a time, or through the copier process."""

import pytest

from support import wait_until
from vllm_engine import COLD, connector, same, tokens


@pytest.fixture(scope="module")
def vllm(start_for_module, saved):
    options = {"max_num_batched_tokens": 384}
    return start_for_module(saved(num_hidden_layers=4), connector(memory="128MiB", layerwise=True), **options)


def test_prompts_hit_and_their_new_chunks_are_saved(vllm):
    for length, loaded in ((600, 0), (1100, 512), (1100, 1024)):
        assert vllm.check(*({"tokens": tokens(length, seed)} for seed in range(3))) == [loaded] * 3


def test_each_layer_waits_for_its_slow_load(vllm):
    vllm.check(request := {"tokens": tokens(600, seed=4)})
    vllm.generate({"tokens": tokens(4000, seed=5), "params": COLD})
    vllm.run(
        "import time\nfrom kvloom.client.copy.copier import Copier\ndriver.copy = copy = Copier._copy_on_cpu\n"
        "Copier._copy_on_cpu = lambda *args: time.sleep(0.1) or copy(*args)"
    )
    assert vllm.check(request) == [512]
    vllm.run("from kvloom.client.copy.copier import Copier\nCopier._copy_on_cpu = driver.copy")


def test_a_load_that_fails_under_a_forward_pass_is_recomputed_and_no_junk_is_saved(vllm):
    vllm.check({"tokens": tokens(600, seed=6)})
    vllm.generate({"tokens": tokens(4000, seed=7), "params": COLD})
    vllm.run(
        "import kvloom\ndriver.retrieve = whole = kvloom.Cache.retrieve_layers\n"
        "kvloom.Cache.retrieve_layers = lambda *args, skip, limit: whole(*args, skip=skip, limit=256)"
    )
    assert vllm.check(longer := {"tokens": tokens(1400, seed=6)}) == [256]
    vllm.run("import kvloom\nkvloom.Cache.retrieve_layers = driver.retrieve")
    assert vllm.check(longer) == [1280]


def test_a_failed_load_whose_request_is_aborted_leaves_no_junk_in_vllms_own_cache(vllm):
    (cold,) = vllm.generate(request := {"tokens": tokens(1100, seed=8)})
    vllm.generate({"tokens": tokens(4000, seed=9), "params": COLD})
    vllm.run(
        "import kvloom\nwhole, engine = kvloom.Cache.retrieve_layers, llm.llm_engine\n"
        "kvloom.Cache.retrieve_layers = lambda *args, skip, limit: whole(*args, skip=skip, limit=256)\n"
        f"llm.reset_prefix_cache()\nengine.add_request('a', *driver._request({request})[:2])\n"
        "(own,) = driver.scheduler.requests.values()\n"  # from 0.36 on, vLLM preempts it when its load fails
        "while not (driver.scheduler.running or own.num_preemptions): engine.step()\n"
        "engine.abort_request(['a'])\nkvloom.Cache.retrieve_layers = whole"
    )
    (after,) = vllm.generate(request | {"params": COLD}, forget=False)
    assert same(after, cold) and after["cached"] == 256


def test_transfer_server_is_refused_if_the_pages_cannot_be_shared(start_vllm, llama):
    fail = "from kvloom.client.copy_process import transfers\n"
    fail += "def share(_): raise RuntimeError('no room')\ntransfers.share_pages = share"
    with pytest.raises(RuntimeError, match="cannot share this KV cache"):
        start_vllm(llama, connector(memory="128MiB", transfer="server"), first=fail)


@pytest.mark.parametrize("layerwise", [False, True])
def test_a_copier_process_does_the_copies_and_its_death_changes_no_token(start_vllm, llama, layerwise):
    transfer = connector(memory="128MiB", transfer="server", layerwise=layerwise)
    vllm = start_vllm(llama, transfer, first="import support\nsupport.forbid_local_copies()")
    request = {"tokens": tokens(600)}
    assert [vllm.check(request) for _ in range(2)] == [[0], [512]]
    vllm.run("from kvloom.client.copy_process import process\nprocess.get_copy_process()[0]._process.kill()")
    assert vllm.check(request) == [0]
    wait_until(lambda: vllm.check(request) == [512], 120)
