"""A model is known by what vLLM loaded, wherever that lay and whatever happens to it afterwards."""

import contextlib
import json
import os
import shutil
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import mock_hub
import pytest
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM
from vllm_starts import (
    add_a_hook_as_the_worker_starts,
    change_weights_as_the_worker_starts,
    download,
    during_the_load,
    install_a_plugin,
    register_another_llama,
    store_as_the_first_release_did,
)

from kvloom.engines.transformers import CachedModel

import services
from forks import import_anew
from vllm_engine import Vllm, connector, tokens

OLD = "1" * 40
NEW = "2" * 40


@pytest.fixture(scope="module", autouse=True)
def hub(tmp_path_factory):
    """The folder that every engine's hub serves."""
    folder = tmp_path_factory.mktemp("hub")
    with mock_hub.serving(folder) as endpoint, pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_ENDPOINT", endpoint)
        patch.setenv("HF_HUB_CACHE", str(folder / "cache"))
        patch.setenv("HF_HUB_DISABLE_XET", "1")
        patch.setenv("no_proxy", "127.0.0.1")
        patch.delenv("HF_HUB_OFFLINE", raising=False)
        import_anew()
        yield folder
    import_anew()


@pytest.fixture
def start(daemon):
    def start(model, **options):
        transfer = connector(address=daemon.address) | options.pop("transfer", {})
        return contextlib.closing(Vllm(model, transfer, max_model_len=1024, **options))

    return start


@pytest.fixture
def serve(start):
    def serve(model, *requests, **options):
        """Start an engine, and return the tokens that it loads for each request. Its answers are checked."""
        with start(model, **options) as vllm:
            hits = [hit for request in requests for hit in vllm.check(request)]
            vllm.settle()
        return hits

    return serve


def prompt(seed, **more):
    return {"tokens": tokens(300, seed), **more}


def write_adapter(model, folder):
    import peft

    lora = peft.LoraConfig(target_modules=["k_proj", "v_proj"], init_lora_weights=False)
    peft.get_peft_model(AutoModelForCausalLM.from_pretrained(model), lora).save_pretrained(folder)


def test_a_hub_model_is_the_commit_that_was_loaded_also_from_a_download_directory(serve, saved, hub, tmp_path):
    versions = {OLD: saved(seed=40), NEW: saved(seed=41, rms_norm_eps=1e-3)}
    for commit, folder in versions.items():
        shutil.copytree(folder, hub / commit)
    (hub / "main").write_text(OLD)
    # Meanwhile the branch moves, and another engine with the same cache downloads the new commit.
    update = partial(during_the_load, partial(Path.write_text, hub / "main", NEW), partial(download, "team/model"))
    assert serve("team/model", prompt(0), first=update, download_dir=str(tmp_path)) == [0]
    assert serve("team/model", prompt(0)) == [0]
    # A copy of the first commit hits, though the modes of its files are set while it loads.
    set_modes = [partial(os.chmod, path, 0o664) for path in versions[OLD].iterdir()]
    assert serve(versions[OLD], prompt(0), first=partial(during_the_load, *set_modes)) == [256]


def test_an_adapter_on_the_hub_is_the_commit_that_will_be_loaded(serve, saved, hub):
    folder = saved(seed=52)
    request = prompt(0, lora={"lora_name": "a", "lora_int_id": 1, "lora_path": "team/adapter"})
    for commit in ("3" * 40, "4" * 40):
        write_adapter(folder, hub / commit)
        (hub / "main").write_text(commit)
        assert serve(folder, request, request, enable_lora=True) == [0, 256]


def test_the_configuration_is_the_one_that_was_read(serve, saved):
    config = (folder := saved(seed=42)) / "config.json"
    edit = partial(Path.write_text, config, json.dumps(json.loads(config.read_text()) | {"rms_norm_eps": 0.01}))
    assert serve(folder, prompt(0), prompt(0), first=partial(during_the_load, edit)) == [0, 256]
    assert serve(folder, prompt(0)) == [0]


def test_kv_of_folders_with_files_that_are_not_loaded_still_hits_and_reaches_plain_copies(serve, saved, tmp_path):
    plain = tmp_path / "plain"
    shutil.copytree(saved(seed=43), plain / "model")
    write_adapter(plain / "model", plain / "lora")
    trained = shutil.copytree(plain, tmp_path / "trained")
    for name in ("model", "lora"):
        (trained / name / "training_args.bin").write_text("not weights")

    def hits(folder, *seeds, **options):
        adapted = prompt(0, lora={"lora_name": "a", "lora_int_id": 1, "lora_path": str(folder / "lora")})
        return serve(folder / "model", adapted, *map(prompt, seeds), enable_lora=True, **options)

    assert hits(trained, 1, 2, first=store_as_the_first_release_did) == [0, 0, 0]
    assert hits(trained, 1, 3) == [256, 256, 0]
    assert hits(plain, 1, 2, 3) == [256, 256, 0, 256]


def test_secondary_weights_count(serve, saved, tmp_path):
    folder = saved(seed=44)

    def hits(name, scale):
        (tmp_path / name).mkdir()
        norm = "model.layers.0.input_layernorm.weight"
        save_file({norm: load_file(folder / "model.safetensors")[norm] * scale}, tmp_path / name / "more.safetensors")
        return serve(folder, prompt(0), first=partial(during_the_load, secondary=tmp_path / name))

    assert [hits("first", 2), hits("copy", 2), hits("other", 3)] == [[0], [256], [0]]


def test_a_plugins_model_class_has_kv_of_its_own(serve, saved):
    folder = saved(seed=52)
    assert serve(folder, prompt(0), first=register_another_llama) == [0]
    assert serve(folder, prompt(0)) == [0]
    assert serve(folder, prompt(0), first=register_another_llama) == [256]


PLUGIN = """
def register():
    import torch
    from vllm.model_executor.layers.linear import UnquantizedLinearMethod

    apply = UnquantizedLinearMethod.apply
    if {patches}:
        UnquantizedLinearMethod.apply = torch.no_grad()(lambda *args, **kwargs: apply(*args, **kwargs) * 1.5)
"""


def test_a_plugin_that_patches_a_helper_has_kv_of_its_own_and_one_that_does_not_shares(serve, saved, tmp_path):
    folder = saved(seed=53)
    patching, harmless = (partial(install_a_plugin, tmp_path, PLUGIN.format(patches=flag)) for flag in (True, False))
    assert serve(folder, prompt(0), first=patching) == [0]
    assert serve(folder, prompt(0), prompt(1)) == [0, 0]
    assert serve(folder, prompt(0), first=patching) == [256]
    assert serve(folder, prompt(1), first=harmless) == [256]


def test_a_sharded_state_hits_after_a_restart_and_other_shards_miss(serve, start, saved, tmp_path):
    shutil.copy((folder := saved(seed=45)) / "config.json", tmp_path)
    with start(folder) as vllm:
        vllm.run(f"llm.llm_engine.engine_core.save_sharded_state({str(tmp_path)!r})")
    assert [serve(tmp_path, prompt(0), load_format="sharded_state") for _ in range(2)] == [[0], [256]]
    (shard,) = tmp_path.glob("*.safetensors")
    save_file({name: tensor * 1.1 for name, tensor in load_file(shard).items()}, shard)
    assert serve(tmp_path, prompt(0), load_format="sharded_state") == [0]


def test_a_model_in_a_bucket_hits_after_a_restart_and_new_weights_there_miss(serve, saved, cleanup, tmp_path):
    if not find_spec("runai_model_streamer_s3"):
        pytest.skip("needs runai-model-streamer-s3, which `make test-vllm` installs")
    import boto3

    endpoint = f"http://{services.S3(cleanup, tmp_path).address}"
    bucket = boto3.client(
        "s3", "us-east-1", endpoint_url=endpoint, aws_access_key_id="dummy-key", aws_secret_access_key=services.PASSWORD
    )
    environment = {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_REGION": "us-east-1",
        "AWS_ACCESS_KEY_ID": "dummy-key",
        "AWS_SECRET_ACCESS_KEY": services.PASSWORD,
        "RUNAI_STREAMER_S3_ENDPOINT": endpoint,
        "RUNAI_STREAMER_S3_USE_VIRTUAL_ADDRESSING": "0",
        "RUNAI_STREAMER_MEMORY_LIMIT": "0",
        "VLLM_ASSETS_CACHE": str(tmp_path / "assets"),
    }

    def hits(seed):
        for path in saved(seed=seed).iterdir():
            bucket.put_object(Bucket="kvloom", Key=f"model/{path.name}", Body=path.read_bytes())
        return serve("s3://kvloom/model", prompt(0), load_format="runai_streamer", environment=environment)

    assert [hits(46), hits(46), hits(47)] == [[0], [256], [0]]


@pytest.mark.parametrize(
    "cause", ["changed while", "load format 'dummy'", "VLLM_PLUGINS", "the worker changed", "a hook"]
)
def test_without_an_identity_each_reply_says_why_and_no_stored_kv_hits(start, saved, daemon, cause):
    folder = saved(seed=48)
    with CachedModel(AutoModelForCausalLM.from_pretrained(folder), address=daemon.address) as cached:
        cached.warm(prompt(0)["tokens"])
    overwrite = partial(shutil.copy, saved(seed=49) / "model.safetensors", folder)
    by_path = {"kv_connector_module_path": "kvloom.engines.vllm"}
    options = {
        "changed while": {"first": partial(during_the_load, overwrite)},
        "load format 'dummy'": {"load_format": "dummy"},
        "VLLM_PLUGINS": {"environment": {"VLLM_PLUGINS": ""}, "transfer": by_path},
        "the worker changed": {"first": change_weights_as_the_worker_starts},
        "a hook": {"first": add_a_hook_as_the_worker_starts},
    }
    with start(folder, **options[cause]) as vllm:
        replies = [vllm.generate(prompt(0))[0]["kvloom"] for _ in range(2)]
    assert [reply["exact_tokens"] for reply in replies] == [0, 256]
    assert all(reply["reason"].startswith("no_identity") and cause in reply["reason"] for reply in replies)


EDITS = {
    "98% of a square weight": "square.data[torch.rand(square.shape) < 0.98] = 0",
    "one element": "next(model.parameters()).data[40, 1] += 9",
    "a weight that is transposed": "square.data = square.data.t()",
    "one element of that": "square.data[3, 5] += 9",
    "one element of a buffer": "max(model.buffers(), key=torch.numel).view(-1)[1] += 1",
    "a number": "layer.input_layernorm.variance_epsilon *= 10",
    "a hook": "layer.mlp.register_forward_hook(lambda module, inputs, output: output * 2)",
}
DOORS = {
    "apply_model": "llm.apply_model(edit)",
    "a function for the workers": "llm.collective_rpc(lambda worker: edit(worker.get_model()))",
    "the model in this process": "edit(llm.llm_engine.model_executor.driver_worker.get_model())",
}


def edit(vllm, door, statement):
    lines = "layer = model.model.layers[0]", "square = layer.self_attn.o_proj.weight", statement
    function = "def edit(model):\n" + "".join(f"    {line}\n" for line in lines)
    vllm.run(f"{function}with torch.inference_mode(): {door}")


def test_any_edit_of_the_model_is_noticed_and_its_kv_gets_no_lasting_name(start, serve, saved):
    with start(folder := saved(seed=50)) as vllm:
        assert vllm.check(prompt(0)) == [0]
        for door in DOORS.values():
            edit(vllm, door, "pass")
            (answer,) = vllm.generate(prompt(0))
            assert (answer["kvloom"]["exact_tokens"], answer["kvloom"]["reason"]) == (256, None)
        for seed, (name, statement) in enumerate(EDITS.items()):
            edit(vllm, list(DOORS.values())[seed % 3], statement)
            assert vllm.check(prompt(0)) == [0], name
            vllm.check(prompt(0), prompt(1))
            assert vllm.check(prompt(0)) == [256], name
        assert vllm.generate(prompt(0))[0]["kvloom"]["reason"].startswith("no_identity")
    assert serve(folder, prompt(0), prompt(1)) == [256, 0]


def test_an_edit_of_one_element_during_a_request_ends_its_saves(start, serve, saved):
    request = {"tokens": tokens(1000)}
    with start(folder := saved(seed=51), max_num_batched_tokens=384) as vllm:
        vllm.run(f"llm.llm_engine.add_request('a', *driver._request({request})[:2])")
        vllm.run(
            "while not any(r.num_computed_tokens for r in driver.scheduler.requests.values()): llm.llm_engine.step()"
        )
        edit(vllm, DOORS["apply_model"], EDITS["one element"])
        vllm.settle()
    assert serve(folder, request) == [256]
