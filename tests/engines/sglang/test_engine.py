"""Real SGLang with kvloom as its HiCache storage. Each `run` is a new engine."""

import json
import shutil
import threading

import pytest
import safetensors.torch
import torch

from kvloom.client.admin import Admin
from kvloom.core.keys import tenant_digest

from sglang_engine import run
from stored import sglang_pages as stored
from support import wait_until
from tiny_media import START, save_qwen2_vl
from vllm_engine import same, tokens

FLUSH_SGLANG = "assert engine.flush_cache().success"  # empties SGLang's own device and host caches
TEXT = {"input_ids": tokens(720)}
TWO_PAGES = [token % 100 for token in tokens(130)]  # within the stored model's vocabulary


def loaded(answers):
    """Return the tokens that each request loaded from kvloom."""
    return [answer["loaded"] for answer in answers]


def tenants(daemon):
    return {group["tenant"] for group in Admin(daemon.address).list()["groups"]}


def test_a_new_process_hits_with_the_same_tokens_and_misses_for_another_salt_or_other_weights(saved, tmp_path):
    def start(*steps, spawn=False):
        settings = {"memory": "64MiB", "disk": str(tmp_path / "kv")}
        return run(model, settings, *steps, spawn=spawn, skip_tokenizer_init=True)

    model = saved(seed=1)
    other = saved(seed=2)
    cold = start(TEXT, TEXT | {"cache_salt": "A"})
    update = f"assert engine.update_weights_from_disk({str(other)!r})[0]"
    new_text = {"input_ids": tokens(720, 1)}
    warm = start(TEXT, TEXT | {"cache_salt": "B"}, TEXT | {"cache_salt": "A"}, update, TEXT, new_text, spawn=True)
    assert loaded(cold) == [0, 0]
    assert loaded(warm) == [704, 0, 704, 0, 0]
    assert all(same(answer, cold[0]) for answer in warm[:3])
    assert not same(warm[3], cold[0])
    reasons = [answer["miss_reason"].partition(":")[0] for answer in warm]
    assert reasons == ["", "", "", "model_changed", "model_changed"]
    assert loaded(start(new_text)) == [0]  # the updated engine stored nothing under the old weights' fingerprint

    shutil.copytree(other, model, dirs_exist_ok=True)
    (replaced,) = start(TEXT)
    assert not replaced["loaded"]
    assert same(replaced, warm[3])


def test_without_the_fingerprint_other_weights_get_wrong_kv(saved, daemon, monkeypatch):
    patch = "from kvloom.engines.sglang import identity\n"
    patch += "identity._identify_load = lambda load: identity.CheckpointIdentity('0' * 64)"
    monkeypatch.setenv("SGLANG_TEST_PATCH", patch)
    settings = {"address": daemon.address}
    model = saved(seed=4)
    run(saved(seed=3), settings, TEXT, skip_tokenizer_init=True)
    wrong, right = run(model, settings, TEXT, TEXT | {"cache_salt": "cold"}, skip_tokenizer_init=True)
    assert wrong["loaded"] == 704
    assert not same(wrong, right)


def test_an_image_hits_only_itself_until_the_weights_are_opened_for_writing(daemon, tmp_path):
    def with_image(seed):
        words = [f"w{token % START}" for token in tokens(690)]
        return {
            "prompt": " ".join([*words[:20], "<|vision_start|><|image_pad|><|vision_end|>", *words[20:]]),
            "image": seed,
            "cache_salt": "with images",
        }

    model = save_qwen2_vl(tmp_path)
    settings = {"address": daemon.address}
    before = tenants(daemon)
    (cold,) = run(model, settings, with_image(1))
    assert tenants(daemon) - before == {tenant_digest("with images")}  # and not the salt that SGLang derives
    update = "engine.begin_weight_update(); engine.end_weight_update()"  # for weights that are written by RDMA
    other, warm, updated = run(model, settings, with_image(2), with_image(1), update, FLUSH_SGLANG, with_image(1))
    assert loaded([cold, other, warm, updated]) == [0, 0, 704, 0]
    assert same(warm, cold)
    assert not same(other, cold)


def test_clearing_deletes_a_tenants_pages_and_those_that_may_be_anybodys(start_daemon, tmp_path):
    disk = stored.copy_cache(tmp_path / "kv")
    daemon = start_daemon("--memory", "64MiB", "--disk", disk)
    requests = [{"input_ids": TWO_PAGES, "cache_salt": salt} for salt in ("tenant A", "tenant B", None)]
    imports = "from support import kvloom_command, records; from kvloom.client.admin import Admin"
    clear_a = f"assert not kvloom_command('clear', '--salt', 'tenant A', '--address', {daemon.address!r}).returncode"
    clear_all = "engine.loop.run_until_complete(engine.tokenizer_manager.clear_hicache_storage()).success"
    steps = [imports, stored.REQUEST, *requests, FLUSH_SGLANG]
    steps += [clear_a, f"assert len(records({disk!r})) == 4", stored.REQUEST, *requests, FLUSH_SGLANG]
    steps += [f"assert {clear_all}", f"assert not records({disk!r})"]
    steps += [f"assert not Admin({daemon.address!r}).list()['groups']", requests[1]]
    steps += [f"os.kill({daemon.process.pid}, 9)", f"assert not {clear_all}"]
    model = stored.write_plain(tmp_path / "model")
    answers = run(model, stored.SETTINGS | {"address": daemon.address}, *steps, **stored.OPTIONS)
    assert loaded(answers[:4]) == [128, 0, 0, 0]  # the first release's pages hit
    assert loaded(answers[4:]) == [0, 0, 128, 128, 0]
    assert same(answers[0], answers[4])


def test_a_stray_file_and_a_chmod_lose_no_pages_and_new_ones_get_the_ttl(start_daemon, tmp_path, cleanup):
    daemon = start_daemon("--memory", "64MiB", "--disk", stored.copy_cache(tmp_path / "kv"))
    model = stored.write_with_a_stray_file(tmp_path / "model")
    stop = threading.Event()

    def set_modes():
        while not stop.wait(0.1):
            for file in model.iterdir():
                file.chmod(0o664)

    thread = threading.Thread(target=set_modes)
    thread.start()
    cleanup.callback(thread.join)
    cleanup.callback(stop.set)
    open_admin = f"from kvloom.client.admin import Admin; admin = Admin({daemon.address!r})"
    answers = run(
        model,
        stored.SETTINGS | {"address": daemon.address, "ttl": 8},
        stored.REQUEST,
        {"input_ids": TWO_PAGES, "cache_salt": "brief"},
        open_admin,
        "assert admin.list(salt='brief')['groups']",
        hicache_host_memory_mode="buffer_only",  # which has its own way to the backend
        **stored.OPTIONS,
    )
    assert loaded(answers) == [128, 0]
    assert not answers[0]["miss_reason"]
    wait_until(lambda: tenants(daemon) == {"unknown"})  # those were stored with no ttl


def write_adapter(folder, seed):
    torch.manual_seed(seed)
    shapes = {"A": (4, 128), "B": (128, 4)}
    names = [f"base_model.model.model.layers.{layer}.self_attn.{part}_proj" for layer in (0, 1) for part in "qkv"]
    weights = {f"{name}.lora_{half}.weight": torch.randn(shape) / 8 for name in names for half, shape in shapes.items()}
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 4, "target_modules": ["q_proj", "k_proj", "v_proj"]}
    folder.mkdir()
    safetensors.torch.save_file(weights, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return str(folder)


def test_an_adapter_that_is_reloaded_under_its_old_name_misses(llama, daemon, tmp_path, monkeypatch):
    monkeypatch.setenv("SGLANG_TEST_PATCH", "without_pinned_memory()")
    path = write_adapter(tmp_path / "adapter", seed=1)
    other = write_adapter(tmp_path / "other", seed=2)
    request = TEXT | {"lora_path": "name"}
    replace = f"import shutil; shutil.copytree({other!r}, {path!r}, dirs_exist_ok=True)"
    reload = f"assert engine.unload_lora_adapter('name').success and engine.load_lora_adapter('name', {path!r}).success"
    options = {"lora_paths": [f"name={path}"], "lora_backend": "torch_native", "skip_tokenizer_init": True}
    steps = [request, FLUSH_SGLANG, request, TEXT, replace, reload, FLUSH_SGLANG, request]
    answers = run(llama, {"address": daemon.address}, *steps, **options)
    cold, warm, base, reloaded = answers
    assert loaded(answers) == [0, 704, 0, 0]
    assert not cold["miss_reason"]
    assert same(warm, cold)
    assert not same(base, cold)
    assert not same(reloaded, cold)


MLA_CONFIG = {
    "kv_lora_rank": 32,
    "q_lora_rank": 32,
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 64,
    "v_head_dim": 64,
    "rope_parameters": {
        "rope_type": "yarn",  # the only kind on a CPU
        "rope_theta": 1e4,
        "factor": 2.0,
        "original_max_position_embeddings": 2048,
    },
}


@pytest.mark.parametrize(("kind", "config"), [("llama", {}), ("deepseek_v3", MLA_CONFIG)])
def test_two_ranks_hit_and_a_killed_daemon_changes_no_token(saved, start_daemon, kind, config):
    daemon = start_daemon("--memory", "64MiB")
    kill = f"os.kill({daemon.process.pid}, 9)"
    steps = [TEXT, FLUSH_SGLANG, TEXT, FLUSH_SGLANG, kill, TEXT]
    answers = run(saved(kind, **config), {"address": daemon.address}, *steps, skip_tokenizer_init=True, tp_size=2)
    assert loaded(answers) == [0, 704, 0]
    assert all(same(answer, answers[0]) for answer in answers)
