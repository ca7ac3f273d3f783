"""One real engine, with every kind of text request. Each test has tokens of its own."""

from importlib.metadata import version

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

import kvloom

from support import wait_until
from vllm_engine import COLD, connector, is_old, same, tokens

OLD = is_old()
needs_invalidate = pytest.mark.skipif(version("vllm") < "0.36", reason="this vLLM has no cpu.invalidate")


@pytest.fixture(scope="module")
def vllm(start_for_module, llama, tmp_path_factory):
    options = {"enable_lora": True, "enable_prompt_embeds": OLD, "max_num_batched_tokens": 384}
    return start_for_module(
        llama, connector(memory="128MiB", disk=tmp_path_factory.mktemp("kv"), always_load=True), **options
    )


def test_a_prompt_in_several_steps_hits_with_the_same_answer_and_vllm_counts_it(vllm):
    request = {"tokens": tokens(1100)}
    before = vllm.metric("vllm:external_prefix_cache_hits")
    cold, warm = (vllm.generate(request)[0] for _ in range(2))
    assert same(warm, cold) and (cold["cached"], warm["cached"]) == (0, 1024)
    assert warm["kvloom"] == warm["kvloom"] | {"exact_tokens": 1024, "tiers": {"memory": 1024}, "reason": None}
    assert vllm.metric("vllm:external_prefix_cache_hits") - before == 1024
    assert vllm.metric("vllm:kvloom_loaded_tokens", tier="memory") == 1024


def test_the_check_fails_if_a_load_copies_nothing(vllm):
    vllm.check(request := {"tokens": tokens(600, seed=1)})
    vllm.generate({"tokens": tokens(4000, seed=2), "params": COLD})
    vllm.run("from kvloom.client.copy.copier import Copier\ndriver.copy, Copier.run = Copier.run, lambda *_: None")
    try:
        with pytest.raises(AssertionError, match="differs"):
            vllm.check(request)
    finally:
        vllm.run("from kvloom.client.copy.copier import Copier\nCopier.run = driver.copy")


def test_a_whole_prompt_leaves_one_token_to_compute(vllm):
    assert [vllm.check({"tokens": tokens(512, seed=3)}) for _ in range(2)] == [[0], [511]]


def test_a_hit_extends_one_in_vllms_own_cache(vllm):
    (cold,) = vllm.generate(request := {"tokens": tokens(1100, seed=4)})
    vllm.generate({"tokens": tokens(400, seed=4), "params": COLD})
    (mixed,) = vllm.generate(request, forget=False)
    assert same(mixed, cold) and (mixed["cached"], mixed["kvloom"]["exact_tokens"]) == (1024, 1024 - 384)


def test_what_only_vllms_own_cache_held_is_saved_too(vllm):
    vllm.generate({"tokens": tokens(600, seed=5), "params": COLD})
    vllm.generate(request := {"tokens": tokens(800, seed=5)}, forget=False)
    assert vllm.check(request) == [768]


def test_a_chats_next_turn_reuses_the_generated_tokens(vllm):
    (first,) = vllm.generate({"tokens": tokens(500, seed=6), "sampling": {"max_tokens": 30}})
    assert vllm.check({"tokens": tokens(500, seed=6) + first["tokens"] + tokens(20)}) == [512]


def test_salts_and_tags_keep_tenants_apart(vllm):
    owners = [{}, {"cache_salt": "A"}, {"cache_salt": "B"}, {"params": {"kvloom.tag.team": "A"}}]
    owners += [{"params": {"kvloom.tag.team": "B"}}, {"params": {"kvloom.tag.user": "A"}}]
    for loaded in (0, 256):
        assert [vllm.check({"tokens": tokens(300, seed=7)} | owner) for owner in owners] == [[loaded]] * len(owners)


def test_a_request_can_skip_or_limit_its_load_and_its_save(vllm):
    def loaded(**params):
        return vllm.check({"tokens": tokens(1100, seed=8), "params": {f"kvloom.{k}": v for k, v in params.items()}})[0]

    runs = [loaded(skip_save=True), loaded(max_offload_tokens=600), loaded(), loaded(skip_load=True), loaded()]
    assert runs == [0, 0, 512, 0, 1024]


def test_max_load_tokens_counts_from_the_end_of_vllms_own_hit(vllm):
    vllm.generate(request := {"tokens": tokens(1100, seed=12)})
    limits = (0, 300, 5000)
    assert [vllm.check(request | {"params": {"max_load_tokens": most}})[0] for most in limits] == [0, 300, 1024]
    vllm.generate({"tokens": tokens(400, seed=12), "params": COLD})
    (mixed,) = vllm.generate(request | {"params": {"max_load_tokens": 256}}, forget=False)
    assert (mixed["cached"], mixed["kvloom"]["exact_tokens"]) == (384 + 256, 256)


def test_kv_load_tiers_chooses_among_the_tiers_below_ram(vllm):
    vllm.generate(request := {"tokens": tokens(600, seed=13)})

    def tiers(*matchers):
        (answer,) = vllm.generate(request | {"params": {"kv_load_tiers": matchers, "kvloom.skip_save": True}})
        return answer["kvloom"]["tiers"]

    vllm.settle()
    assert tiers() == {"memory": 512}
    admin_of(vllm).clear(tier="memory")
    assert tiers() == tiers({"medium": "CPU"}) == tiers({"medium": "STORAGE", "locality": "REMOTE"}) == {}
    assert tiers({"medium": "cpu"}, {"locality": "local"}) == {"disk": 512}


def test_a_request_that_vllm_computes_in_full_says_why(vllm):
    (answer,) = vllm.generate({"tokens": tokens(300, seed=14), "sampling": {"prompt_logprobs": 1}})
    assert answer["kvloom"]["reason"].startswith("skip_load")


@pytest.mark.parametrize(
    ("params", "cause"),
    [
        ({"kvloom.tags.a": "b"}, "kvloom.tag.NAME"),
        ({"kvloom.skip_save": []}, "true or false"),
        ({"max_load_tokens": -1}, "max_load_tokens"),
        ({"kv_load_tiers": "disk"}, "a list of objects"),
        ({"kv_load_tiers": [{"medium": "disk"}]}, "CPU or STORAGE"),
    ],
)
def test_a_mistaken_option_runs_uncached_and_the_reply_says_why(vllm, params, cause):
    vllm.generate(request := {"tokens": tokens(300, seed=9)})
    before = vllm.metric("vllm:kvloom_bypasses", reason="options")
    (answer,) = vllm.generate(request | {"params": params})
    assert vllm.metric("vllm:kvloom_bypasses", reason="options") == before + 1
    assert answer["cached"] == 0 and cause in answer["kvloom"]["reason"]


def test_prompt_logprobs_are_computed_in_full(vllm):
    vllm.generate(request := {"tokens": tokens(300, seed=10)})
    assert vllm.check(request | {"sampling": {"prompt_logprobs": 1}}) == [0]


@pytest.mark.skipif(not OLD, reason="the CPU build of this vLLM takes no prompt embeddings")
def test_prompt_embeddings_count_by_content(vllm):
    runs = [[(1, 256), (2, 300)], [(1, 256), (2, 300)], [(1, 256), (3, 300)], [(4, 256), (2, 300)]]
    assert [vllm.check({"embeds": embeds}) for embeds in runs] == [[0], [512], [256], [0]]


def test_adapters_count_by_content_even_when_one_is_reloaded_under_its_old_name(vllm, llama, tmp_path):
    def write(name, seed):
        torch.manual_seed(seed)
        config = peft.LoraConfig(target_modules=["k_proj", "v_proj"], init_lora_weights=False)
        peft.get_peft_model(AutoModelForCausalLM.from_pretrained(llama), config).save_pretrained(tmp_path / name)

    def request(name, number, length=600, **more):
        lora = {"lora_name": name, "lora_int_id": number, "lora_path": tmp_path / name, **more}
        return {"tokens": tokens(length, seed=11), "lora": lora}

    def twice(request):
        return [vllm.check(request)[0] for _ in range(2)]

    write("a", 1)
    write("b", 2)
    write("twin of b", 2)
    assert twice({"tokens": tokens(600, seed=11)}) == twice(request("a", 1)) == twice(request("b", 2)) == [0, 512]
    assert twice(request("twin of b", 3)) == [512, 512]
    vllm.generate(request("a", 1))
    write("a", 3)
    assert twice(request("a", 1)) == [0, 0]  # the engine still runs the old weights, which the files no longer name
    # vLLM's own cache now serves the old adapter's KV to the new one. None of that may be saved.
    (mixed,) = vllm.generate(request("a", 1, length=800, load_inplace=True), forget=False)
    assert mixed["cached"] and mixed["kvloom"]["reason"].startswith("stale_prefix")
    assert twice(request("a", 1)) == [0, 512]
    # The same, for an adapter whose files changed after it was loaded and before its first request.
    write("c", 4)
    vllm.run(f"from vllm.lora.request import LoRARequest\nllm.llm_engine.add_lora(LoRARequest('c', 4, '{tmp_path}/c'))")
    vllm.generate({"tokens": tokens(20)})
    write("c", 5)
    vllm.generate(request("c", 4))
    vllm.generate(request("c", 4, load_inplace=True), forget=False)
    assert twice(request("c", 4)) == [0, 512]


def admin_of(vllm):
    return kvloom.Admin(vllm.run("result = driver.scheduler.connector._client.address"))


def explained(vllm, request, **options):
    """What `explain` says of a request, once the daemon has heard of it."""
    admin = admin_of(vllm)
    count = admin.status()["traffic"]["requests"]
    vllm.generate(request, **options)
    wait_until(lambda: admin.status()["traffic"]["requests"] == count + 1)
    return admin.explain(request="last")


def test_each_request_is_explained_once_under_the_models_name(vllm, llama):
    ids = tokens(800, seed=70)
    requests = [{"tokens": ids}, {"tokens": ids}, {"tokens": [*ids[:300], *ids]}, {"tokens": ids, "cache_salt": "b"}]
    requests += [{"tokens": ids, "params": params} for params in (COLD, {"kvloom.skip_lod": True})]
    found = [explained(vllm, request) for request in requests]
    reasons = ["never_stored", "partial_chunk", "diverged", "other_salt", "skip_load", "options"]
    assert [one["reason"] for one in found] == reasons
    assert (found[1]["exact_tokens"], found[1]["model_name"]) == ({"memory": 768}, str(llama))
    assert admin_of(vllm).pin(ids, model=str(llama))["tokens"] == 768


def test_lmcaches_fields_isolate_and_expire(vllm):
    first, second = ({"tokens": tokens(600, seed=71), "params": {"lmcache.tag.user": user}} for user in "ab")
    assert [vllm.check(request) for request in (first, second, first)] == [[0], [0], [512]]
    vllm.generate(brief := {"tokens": tokens(600, seed=72), "params": {"lmcache.ttl": 1}})
    wait_until(lambda: admin_of(vllm).explain(brief["tokens"])["reason"] == "expired")
    assert vllm.check(brief) == [0]


@pytest.mark.parametrize(("seed", "params", "keeps"), [(171, {}, True), (172, {"kvloom.skip_save": True}, False)])
def test_a_request_that_only_hits_keeps_a_prefix_from_expiring_if_it_may_save(vllm, seed, params, keeps):
    ids = tokens(600, seed=seed)
    vllm.generate({"tokens": ids, "params": {"kvloom.ttl": "1h"}})
    assert explained(vllm, {"tokens": ids, "params": params})["exact_tokens"] == {"memory": 512}
    explained(vllm, {"tokens": tokens(20, seed=173)})  # reports come in order, so any claim has come too
    entries = admin_of(vllm).list(ids, limit=10)["entries"]
    assert [entry["expires"] is None for entry in entries if entry["tier"] == "memory"] == [keeps] * 2


def test_clearing_a_request_removes_its_answer_too(vllm):
    admin = admin_of(vllm)
    explained(vllm, {"tokens": tokens(500, seed=174), "cache_salt": "leaving", "sampling": {"max_tokens": 20}})
    wait_until(lambda: [group["entries"] for group in admin.list(salt="leaving")["groups"]] == [2, 2])
    assert not admin.clear(request="last")["failed"] and not admin.list(salt="leaving")["groups"]


def generate_with_hint(vllm, request, action, payload, **more):
    vllm.run(f"""
from vllm.v1.kv_hints import KvHintAction, KvHintsEnvelope
hints = KvHintsEnvelope("0.1", "message", [KvHintAction("1", "{action}", "1.0", {payload})])
llm.llm_engine.add_request("hinted", *driver._request({request})[:2], kv_hints=hints, **{more})
driver.settle()
""")


@pytest.mark.skipif(OLD, reason="vLLM 0.32 has no such hints")
def test_kv_hints_retain_a_request_and_release_it(vllm):
    admin = admin_of(vllm)
    for action, retained in (("cpu.retain", ["chat"]), ("cpu.release", [])):
        generate_with_hint(vllm, {"tokens": tokens(600, seed=73)}, action, {"lease_id": "chat"})
        wait_until(lambda retained=retained: admin.pins()["retained"] == retained)
        wait_until(lambda: admin.list(tokens(600, seed=73))["groups"])
        assert admin.list(tokens(600, seed=73))["groups"][0]["pinned_entries"] == 2 * len(retained)


@needs_invalidate
@pytest.mark.parametrize("salt", ["owner", "another"])
def test_cpu_invalidate_clears_a_sessions_kv_from_every_tier_for_its_own_tenant_alone(vllm, salt):
    admin = admin_of(vllm)
    request = {"tokens": tokens(600, seed=74 + len(salt)), "cache_salt": "owner"}
    generate_with_hint(vllm, request, "cpu.retain", {}, session_id=salt)
    wait_until(lambda: admin.pins()["retained"] == [salt])
    generate_with_hint(vllm, {"tokens": tokens(20), "cache_salt": salt}, "cpu.invalidate", {"lease_id": salt})
    wait_until(lambda: not admin.pins()["retained"])
    if salt == "owner":
        wait_until(lambda: not admin.list(request["tokens"], salt="owner")["groups"])
    assert vllm.check(request) == [0 if salt == "owner" else 512]


@needs_invalidate
def test_cpu_invalidate_of_a_request_keeps_nothing_of_it(vllm):
    request = {"tokens": tokens(600, seed=90)}
    generate_with_hint(vllm, request, "cpu.invalidate", {"scope": "request"})
    assert [vllm.check(request) for _ in range(2)] == [[0], [512]]
