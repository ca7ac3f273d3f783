"""kvloom inside vLLM's `MultiConnector`: beside a connector that loads junk, and beside `NixlConnector`."""

import itertools
from importlib.util import find_spec

import pytest

from services import free_port, skip_or_fail
from vllm_engine import COLD, connector, is_old, same, tokens

BLOCK_BYTES = 128 * 2 * 2 * 64 * 2 * 4
JUNK = {
    "kv_connector": "JunkConnector",
    "kv_connector_module_path": "engines.vllm.junk_connector",
    "kv_role": "kv_both",
}
ADD_PROBE = "from engines.vllm.junk_connector import Probe\nProbe(driver)"
# NixlConnector pins a CPU engine to the last core, which the two engines would then share.
UNPINNED = "from vllm.platforms.cpu import CpuPlatform\nCpuPlatform.discover_numa_topology = list"
SEEDS = itertools.count()

pytestmark = pytest.mark.skipif(is_old(), reason="kvloom refuses this vLLM's MultiConnector")


def multi_connector(*children):
    extra_config = {"connectors": children}
    return {"kv_connector": "MultiConnector", "kv_role": "kv_both", "kv_connector_extra_config": extra_config}


def new_prompt(length):
    """Return a prompt that no test has used."""
    return tokens(length, seed=next(SEEDS))


@pytest.fixture(scope="module", params=["kvloom first", "kvloom second"])
def shared_vllm(request, start_for_module, llama, daemon):
    """It has a pool of 20 blocks of 128 tokens, and vLLM's default failure policy."""
    children = [connector(address=daemon.address), JUNK]
    if request.param == "kvloom second":
        children.reverse()
    vllm = start_for_module(
        llama, multi_connector(*children), kv_cache_memory_bytes=20 * BLOCK_BYTES, max_model_len=2048
    )
    vllm.run(ADD_PROBE)
    yield vllm
    vllm.close()


@pytest.fixture
def vllm(shared_vllm):
    yield shared_vllm
    shared_vllm.undo_patches()


def store(vllm, prompt):
    vllm.generate({"tokens": prompt})
    vllm.settle()


def replay(vllm, prompt):
    """Return the tokens that kvloom loads once all saves have ended, and whether the answer is then the cold one."""
    vllm.settle()
    (got,) = vllm.generate({"tokens": prompt, "params": {"kvloom.skip_save": True}})
    (cold,) = vllm.generate({"tokens": prompt, "params": COLD})
    return got["kvloom"]["exact_tokens"], same(got, cold)


def test_a_repeat_hits_with_the_cold_answer_though_junk_has_filled_the_pool(vllm):
    prompt = new_prompt(1100)
    assert replay(vllm, prompt) == (0, True)
    store(vllm, prompt)
    for _ in range(2):
        assert vllm.reply_params({"tokens": new_prompt(2000), "params": {"junk_tokens": 1920}})["junk_loaded"] == 1920
    assert replay(vllm, prompt) == (1024, True)


def load_junk_during_a_save(vllm, prompt):
    """The prompt and the junk each need 16 blocks, so they cannot both have their own."""
    junk = {"tokens": new_prompt(2000), "params": COLD | {"junk_tokens": 1920}}
    blocks = vllm.load_junk_during_a_save({"tokens": prompt}, junk)
    return {name: set(ids) for name, ids in blocks.items()}


def test_another_connectors_load_waits_for_the_blocks_that_a_save_is_reading(vllm):
    prompt = new_prompt(2000)
    blocks = load_junk_during_a_save(vllm, prompt)
    assert not blocks["junk_during"]
    assert blocks["junk_after"] & blocks["read"]
    assert replay(vllm, prompt) == (1792, True)


def test_without_block_references_another_connector_overwrites_what_a_save_is_reading(vllm):
    vllm.patch("side._references", "_block_pool", "mock.Mock()")
    prompt = new_prompt(2000)
    blocks = load_junk_during_a_save(vllm, prompt)
    assert blocks["junk_during"] & blocks["read"]
    assert replay(vllm, prompt) == (1792, False)


def generate_with_a_failing_load(vllm):
    """Return the answer of a request whose load stops after 512 of 1,024 tokens, and its cold answer."""
    prompt = new_prompt(1100)
    store(vllm, prompt)
    short = "lambda *args, skip, limit, whole=kvloom.Cache.retrieve: whole(*args, skip=skip, limit=512)"
    vllm.patch("kvloom.Cache", "retrieve", short)
    (got,) = vllm.generate({"tokens": prompt})
    (cold,) = vllm.generate({"tokens": prompt, "params": COLD})
    return got, cold


def test_a_failed_load_is_recomputed_under_vllms_default_policy(vllm):
    got, cold = generate_with_a_failing_load(vllm)
    assert same(got, cold)
    assert got["kvloom"]["exact_tokens"] == 512
    assert got["kvloom"]["reason"].startswith("short_load")


def test_without_the_recompute_policy_a_failed_load_fails_its_request(vllm):
    vllm.patch("scheduler", "recompute_kv_load_failures", "False")
    got, cold = generate_with_a_failing_load(vllm)
    assert cold["tokens"]
    assert not got["tokens"]


@pytest.mark.parametrize("sync", [False, True], ids=["async", "sync"])
def test_kv_that_another_connector_loaded_is_not_saved(vllm, sync):
    prompt = new_prompt(1100)
    reply = vllm.reply_params({"tokens": prompt, "params": {"junk_tokens": 512, "junk_sync": sync}})
    assert reply["junk_loaded"] == 512
    assert reply["kvloom"]["reason"].startswith("other_connector")
    assert replay(vllm, prompt) == (0, True)


def test_without_the_check_of_its_origin_another_connectors_kv_is_saved(vllm):
    vllm.patch("side", "_other_connectors", "None")
    prompt = new_prompt(1100)
    vllm.generate({"tokens": prompt, "params": {"junk_tokens": 512}})
    assert replay(vllm, prompt) == (1024, False)


def hit_junk_in_vllms_own_cache(vllm):
    """Return a prompt that starts with 512 tokens that were loaded as junk for another, and its answer."""
    prefix = new_prompt(512)
    vllm.generate({"tokens": prefix + new_prompt(50), "params": {"junk_tokens": 512}})
    prompt = prefix + new_prompt(600)
    (answer,) = vllm.generate({"tokens": prompt}, forget=False)
    assert answer["cached"] == 512
    return prompt, answer


def test_a_request_that_hits_another_connectors_kv_in_vllms_own_cache_is_not_saved(vllm):
    prompt, answer = hit_junk_in_vllms_own_cache(vllm)
    assert answer["kvloom"]["reason"].startswith("other_connector")
    assert replay(vllm, prompt) == (0, True)


def test_without_a_record_of_other_connectors_loads_a_request_that_hits_one_is_saved(vllm):
    vllm.patch("side._other_connectors", "_record_load", "mock.Mock()")
    prompt, _ = hit_junk_in_vllms_own_cache(vllm)
    assert replay(vllm, prompt) == (1024, False)


def test_a_request_that_hits_another_connectors_sync_load_in_the_same_step_is_not_saved(vllm):
    vllm.patch("kvloom.engines.vllm.lookup", "STEP_WAIT_SECONDS", "60")  # so that no lookup costs its request a step
    prefix = new_prompt(512)
    prompt = prefix + new_prompt(600)
    junk = {"tokens": prefix + new_prompt(50), "params": {"junk_tokens": 512, "junk_sync": True}}
    _, answer = vllm.generate(junk, {"tokens": prompt})
    assert answer["cached"] == 512
    assert replay(vllm, prompt) == (0, True)
    assert answer["kvloom"]["reason"].startswith("other_connector")


def test_a_request_that_shares_only_what_precedes_another_connectors_kv_is_saved(vllm):
    prefix = new_prompt(256)
    vllm.generate({"tokens": prefix + new_prompt(50), "params": COLD})
    junk = {"tokens": prefix + new_prompt(300), "params": {"junk_tokens": 512}}
    assert vllm.reply_params(junk, forget=False)["junk_loaded"] == 256
    prompt = prefix + new_prompt(300)
    (answer,) = vllm.generate({"tokens": prompt}, forget=False)
    assert answer["cached"] == 256
    assert replay(vllm, prompt) == (512, True)


def test_a_foreign_load_of_less_than_a_block_spoils_only_the_block_that_it_comes_to_fill(vllm):
    short = new_prompt(100)
    (first,) = vllm.generate({"tokens": short, "params": {"junk_tokens": 99}, "sampling": {"max_tokens": 40}})
    prefix = new_prompt(256)
    prompts = [short + first["tokens"] + new_prompt(300), prefix + new_prompt(50), prefix + new_prompt(300)]
    on_junk, _, unrelated = (vllm.generate({"tokens": prompt}, forget=False)[0] for prompt in prompts)
    assert (on_junk["cached"], unrelated["cached"]) == (128, 256)
    assert [replay(vllm, prompt) for prompt in prompts[::2]] == [(0, True), (512, True)]


def test_an_unrelated_request_is_saved_beside_another_connectors_load(vllm):
    prompt = new_prompt(600)
    junk, _ = vllm.generate({"tokens": new_prompt(600), "params": {"junk_tokens": 512}}, {"tokens": prompt})
    assert junk["cached"] == 512
    assert replay(vllm, prompt) == (512, True)


def test_kvloom_leaves_a_remote_prefill_to_the_other_connector_though_it_has_the_prompt(vllm):
    prompt = new_prompt(1100)
    store(vllm, prompt)
    before = vllm.metric("vllm:kvloom_bypasses", reason="other_connector")
    reply = vllm.reply_params({"tokens": prompt, "params": {"do_remote_prefill": True, "junk_tokens": 512}})
    assert vllm.metric("vllm:kvloom_bypasses", reason="other_connector") == before + 1
    assert reply["junk_loaded"] == 512
    assert reply["kvloom"]["exact_tokens"] == 0
    assert reply["kvloom"]["reason"].startswith("other_connector")
    assert replay(vllm, prompt) == (1024, True)


def test_without_a_remote_prefill_the_first_connector_with_a_hit_loads(vllm, request):
    prompt = new_prompt(1100)
    store(vllm, prompt)
    reply = vllm.reply_params({"tokens": prompt, "params": {"junk_tokens": 512}})
    loaded = reply["kvloom"]["exact_tokens"], reply["junk_loaded"]
    assert loaded == ((1024, 0) if "kvloom first" in request.node.name else (0, 512))
    assert replay(vllm, prompt) == (1024, True)


def test_a_reply_has_the_keys_of_both_connectors(vllm):
    assert vllm.reply_params({"tokens": new_prompt(300)}).keys() == {"kvloom", "junk_loaded"}


def test_kvlooms_counters_are_among_vllms_metrics(vllm):
    prompt = new_prompt(600)
    store(vllm, prompt)
    loaded = vllm.metric("vllm:kvloom_loaded_tokens")
    bypasses = vllm.metric("vllm:kvloom_bypasses", reason="other_connector")
    vllm.generate({"tokens": prompt})
    vllm.generate({"tokens": new_prompt(600), "params": {"junk_tokens": 512}})
    assert vllm.metric("vllm:kvloom_loaded_tokens") == loaded + 512
    assert vllm.metric("vllm:kvloom_bypasses", reason="other_connector") == bypasses + 1
    assert vllm.metric("vllm:kvloom_faults") == 0


@pytest.fixture(scope="module")
def start_with_nixl(start_for_module, llama, daemon):
    if not find_spec("nixl"):
        skip_or_fail("needs NIXL, which `make test-vllm` installs")

    def start_with_nixl(role):
        nixl = {"kv_connector": "NixlConnector", "kv_role": role, "kv_buffer_device": "cpu"}
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("UCX_TLS", "tcp,self")
            patch.setenv("UCX_NET_DEVICES", "lo")
            # With none of these, NIXL exports nothing. It keeps its timings, without which vLLM fails a transfer.
            for name in ("NIXL_TELEMETRY_ENABLE", "NIXL_TELEMETRY_EXPORTER", "NIXL_TELEMETRY_DIR"):
                patch.delenv(name, raising=False)
            patch.setenv("VLLM_NIXL_SIDE_CHANNEL_HOST", "127.0.0.1")
            patch.setenv("VLLM_NIXL_SIDE_CHANNEL_PORT", str(free_port()))
            vllm = start_for_module(llama, multi_connector(nixl, connector(address=daemon.address)), first=UNPINNED)
        vllm.run(ADD_PROBE)
        return vllm

    return start_with_nixl


@pytest.fixture(scope="module")
def prefiller(start_with_nixl):
    return start_with_nixl("kv_producer")


@pytest.fixture(scope="module")
def decoder(start_with_nixl):
    return start_with_nixl("kv_consumer")


def hand_over(prefiller, decoder, prefilled, decoded):
    """Do as vLLM's proxy does, with both engines' own caches empty. Returns the prefill's parameters and the answer."""
    prefill = {"tokens": prefilled, "params": {"do_remote_decode": True}, "sampling": {"max_tokens": 1}}
    params = prefiller.reply_params(prefill)
    (answer,) = decoder.generate({"tokens": decoded, "params": params})
    prefiller.settle()  # it keeps the request's blocks until it hears that they have been read
    return params, answer


def test_nixl_hands_over_what_the_prefill_engine_computed_and_then_what_it_loaded_from_kvloom(prefiller, decoder):
    prompt = new_prompt(1100)
    (cold,) = decoder.generate({"tokens": prompt, "params": COLD})
    for num_loaded in (0, 1088):
        params, answer = hand_over(prefiller, decoder, prefilled=prompt, decoded=prompt)
        assert params["remote_block_ids"]
        assert params["kvloom"]["exact_tokens"] == num_loaded
        assert same(answer, cold)
        assert answer["kvloom"]["exact_tokens"] == 0
        assert answer["kvloom"]["reason"].startswith("other_connector")
    # A failed transfer would have been recomputed, to the same answer.
    assert decoder.metric("vllm:prompt_tokens_by_source", source="external_kv_transfer") >= 2 * 1099
    assert decoder.metric("vllm:nixl_num_failed_transfers") == 0
    assert prefiller.metric("vllm:kvloom_loaded_tokens") == 1088
    assert prefiller.metric("vllm:kvloom_faults") == 0
    assert decoder.metric("vllm:kvloom_faults") == 0


def test_the_wrong_kv_from_nixl_changes_the_answer_and_is_not_saved(prefiller, decoder):
    prompt = new_prompt(1100)
    (cold,) = decoder.generate({"tokens": prompt, "params": COLD})
    _, answer = hand_over(prefiller, decoder, prefilled=new_prompt(1100), decoded=prompt)
    assert not same(answer, cold)
    assert replay(decoder, prompt) == (0, True)
