"""Real SGLang with kvloom as its HiCache storage. Each `run` is a new engine."""

import shutil

import pytest

from sglang_engine import run
from tiny_media import START, save_qwen2_vl
from vllm_engine import same, tokens

FORGET = "assert engine.flush_cache().success"  # empties SGLang's own device and host caches
TEXT = {"input_ids": tokens(720)}


def loaded(answers):
    return [answer["loaded"] for answer in answers]


def test_a_new_process_hits_with_the_same_tokens_and_misses_for_another_salt_or_other_weights(saved, tmp_path):
    def start(*steps):
        return run(model, {"memory": "64MiB", "disk": str(tmp_path / "kv")}, *steps, skip_tokenizer_init=True)

    model, other = saved(seed=1), saved(seed=2)
    cold = start(TEXT, TEXT | {"cache_salt": "A"})
    update = f"assert engine.update_weights_from_disk({str(other)!r})[0]"
    warm = start(
        TEXT, TEXT | {"cache_salt": "B"}, TEXT | {"cache_salt": "A"}, update, TEXT, new := {"input_ids": tokens(720, 1)}
    )
    assert (loaded(cold), loaded(warm)) == ([0, 0], [704, 0, 704, 0, 0])
    assert all(same(answer, cold[0]) for answer in warm[:3]) and not same(warm[3], cold[0])
    assert loaded(start(new)) == [0]  # the updated engine saved nothing under the old weights' name
    shutil.copytree(other, model, dirs_exist_ok=True)
    (replaced,) = start(TEXT)
    assert not replaced["loaded"] and same(replaced, warm[3])


def test_without_the_fingerprint_other_weights_get_wrong_kv(saved, daemon, monkeypatch):
    monkeypatch.setenv(
        "SGLANG_TEST_PATCH", "import kvloom.engines.sglang.backend as b; b.model_fingerprint = lambda: 'x'"
    )
    settings, model = {"address": daemon.address}, saved(seed=4)
    run(saved(seed=3), settings, TEXT, skip_tokenizer_init=True)
    wrong, right = run(model, settings, TEXT, TEXT | {"cache_salt": "cold"}, skip_tokenizer_init=True)
    assert wrong["loaded"] == 704 and not same(wrong, right)


def test_an_image_hits_only_itself_until_the_weights_are_opened_for_writing(daemon, tmp_path):
    def with_image(seed):
        words = [f"w{token % START}" for token in tokens(690)]
        return {
            "prompt": " ".join([*words[:20], "<|vision_start|><|image_pad|><|vision_end|>", *words[20:]]),
            "image": seed,
        }

    model, settings = save_qwen2_vl(tmp_path), {"address": daemon.address}
    (cold,) = run(model, settings, with_image(1))
    session = "engine.begin_weight_update(), engine.end_weight_update()"  # for weights that are written by RDMA
    other, warm, updated = run(model, settings, with_image(2), with_image(1), session, FORGET, with_image(1))
    assert loaded([cold, other, warm, updated]) == [0, 0, 704, 0] and same(warm, cold) and not same(other, cold)


LATENT = {"kv_lora_rank": 32, "q_lora_rank": 32, "qk_rope_head_dim": 64, "qk_nope_head_dim": 64, "v_head_dim": 64}
LATENT["rope_parameters"] = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 2.0}  # the only kind on a CPU
LATENT["rope_parameters"]["original_max_position_embeddings"] = 2048


@pytest.mark.parametrize(("kind", "config"), [("llama", {}), ("deepseek_v3", LATENT)])
def test_two_ranks_hit_and_a_killed_daemon_changes_no_token(saved, start_daemon, kind, config):
    daemon = start_daemon("--memory", "64MiB")
    kill = f"os.kill({daemon.process.pid}, 9)"
    steps = TEXT, FORGET, TEXT, FORGET, kill, TEXT
    answers = run(saved(kind, **config), {"address": daemon.address}, *steps, skip_tokenizer_init=True, tp_size=2)
    assert loaded(answers) == [0, 704, 0] and all(same(answer, answers[0]) for answer in answers)
