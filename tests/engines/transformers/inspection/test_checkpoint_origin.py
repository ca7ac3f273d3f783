"""A model is also known by a checkpoint's fingerprint, but only by that of the files which give exactly this model."""

import dataclasses
import json
import mmap
import shutil
import sys
import tempfile
from hashlib import sha256
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM
from transformers.activations import ACT2FN
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

import kvloom
from kvloom.checkpoint import checkpoint_fingerprint, files_fingerprint
from kvloom.engines.transformers import cached_model

from tiny import check, ids, tiny

pytestmark = pytest.mark.usefixtures("unchecked_hits")
PROMPT = ids(70)


@pytest.fixture
def wrap_on_new_node(wrap, tmp_path, monkeypatch, tmp_path_factory):
    """Return a function that wraps a model as on a machine that knows no checkpoint yet. All share one disk."""

    def wrap_on_new_node(model):
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("home")))
        return wrap(model, disk=tmp_path / "kv")

    return wrap_on_new_node


@pytest.fixture
def stored_under(wrap_on_new_node):
    """Return a function that returns the fingerprint under which a model stores its KV."""

    def stored_under(model):
        with wrap_on_new_node(model) as cached:
            cached.warm(PROMPT)
            return kvloom.Admin(cached.client.address).requests()["requests"][0]["model"]

    return stored_under


@pytest.fixture
def folder(tmp_path):
    tiny().save_pretrained(tmp_path / "model")
    return tmp_path / "model"


@pytest.mark.parametrize("stray", ["training_args.bin", "convert.py", "pytorch_model.bin", "model.fp16.safetensors"])
def test_a_file_that_is_not_loaded_does_not_count(wrap_on_new_node, folder, tmp_path, stray):
    with wrap_on_new_node(AutoModelForCausalLM.from_pretrained(folder)) as first:
        first.warm(PROMPT)
    copy = shutil.copytree(folder, tmp_path / "copy")
    (copy / stray).write_text("not weights")
    assert check(wrap_on_new_node(AutoModelForCausalLM.from_pretrained(copy)), PROMPT) == 64


def test_what_the_first_release_stored_for_a_folder_with_a_stray_file_is_still_read(
    wrap_on_new_node, folder, monkeypatch
):
    (folder / "training_args.bin").write_text("not weights")
    digests = {
        name: sha256((folder / name).read_bytes()).digest() for name in ("model.safetensors", "training_args.bin")
    }
    legacy = files_fingerprint(digests, json.loads((folder / "config.json").read_text()))
    with monkeypatch.context() as patch:
        patch.setattr(cached_model, "known_checkpoint_fingerprints", lambda _: [legacy])
        with wrap_on_new_node(AutoModelForCausalLM.from_pretrained(folder)) as first:
            first.warm(PROMPT)
    assert check(wrap_on_new_node(AutoModelForCausalLM.from_pretrained(folder)), PROMPT) == 64


def test_shards_and_a_subfolder_are_known_by_their_own_files(stored_under, folder):
    tiny(seed=1).save_pretrained(folder / "other", max_shard_size="40KB")
    assert stored_under(AutoModelForCausalLM.from_pretrained(folder)) == checkpoint_fingerprint(folder)
    in_subfolder = AutoModelForCausalLM.from_pretrained(folder, subfolder="other")
    assert stored_under(in_subfolder) == checkpoint_fingerprint(folder / "other")


def test_a_variant_is_not_taken_for_the_usual_files_and_hits_on_another_node(wrap_on_new_node, stored_under, folder):
    tiny(seed=1).save_pretrained(folder, variant="tuned")
    usual = stored_under(AutoModelForCausalLM.from_pretrained(folder))
    assert stored_under(AutoModelForCausalLM.from_pretrained(folder, variant="tuned")) != usual
    assert check(wrap_on_new_node(AutoModelForCausalLM.from_pretrained(folder, variant="tuned")), PROMPT) == 64


def test_a_hub_model_is_known_by_the_commit_that_it_loaded_after_the_branch_has_moved(
    stored_under, tmp_path, monkeypatch
):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    repository = tmp_path / "hub/models--team--model"
    old = "1" * 40
    new = "2" * 40
    for seed, commit in enumerate((old, new)):
        tiny(seed=seed).save_pretrained(repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(old)
    model = AutoModelForCausalLM.from_pretrained("team/model", cache_dir=tmp_path / "hub", local_files_only=True)
    (repository / "refs/main").write_text(new)
    assert stored_under(model) == checkpoint_fingerprint(repository / "snapshots" / old)


def test_a_checkpoint_that_was_edited_in_a_weight_after_the_load_is_not_the_models(stored_under, folder):
    model = AutoModelForCausalLM.from_pretrained(folder).double().float()  # which no longer maps the file
    edited = tiny()
    edited.model.layers[0].self_attn.k_proj.weight.data[3, 5] += 1
    edited.save_pretrained(folder)
    assert stored_under(model) != checkpoint_fingerprint(folder)


def test_a_patch_that_acts_while_a_model_is_built_does_not_give_it_the_checkpoints_name(
    wrap_on_new_node, stored_under, folder, monkeypatch
):
    compute = LlamaRotaryEmbedding.compute_default_rope_parameters

    def stretched(*args, **kwargs):
        frequencies, factor = compute(*args, **kwargs)
        return torch.div(frequencies, 4), factor

    with monkeypatch.context() as patch:
        patch.setattr(LlamaRotaryEmbedding, "compute_default_rope_parameters", staticmethod(stretched))
        assert stored_under(AutoModelForCausalLM.from_pretrained(folder)) != checkpoint_fingerprint(folder)
    assert check(wrap_on_new_node(AutoModelForCausalLM.from_pretrained(folder)), PROMPT) == 0


def test_a_checkpoint_in_ram_that_is_edited_through_a_memory_map_misses(wrap, cleanup, tmp_path):
    def reused():
        with wrap(AutoModelForCausalLM.from_pretrained(folder), disk=tmp_path) as cached:
            return check(cached, PROMPT)

    folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm")))
    model = tiny(seed=30, intermediate_size=2048)
    model.save_pretrained(folder)
    weight = model.model.layers[0].self_attn.k_proj.weight.detach().numpy().tobytes()
    with (folder / "model.safetensors").open("r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:
        start = mapped.find(weight)
        mapped[start : start + len(weight)] = weight  # only the first write to a page sets the file's times
        assert [reused(), reused()] == [0, 64]
        mapped[start : start + len(weight)] = bytes(len(weight))
        assert reused() == 0


REMOTE_CODE = """
from transformers import LlamaForCausalLM

SHIFT = 0


class Shifted(LlamaForCausalLM):
    def forward(self, input_ids=None, attention_mask=None, **inputs):
        return super().forward(input_ids + SHIFT, attention_mask, **inputs)
"""


def test_remote_code_reads_what_the_first_release_stored_and_stores_under_its_code_and_state(
    wrap_on_new_node, folder, tmp_path, monkeypatch
):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    (folder / "shifted.py").write_text(REMOTE_CODE)
    config = json.loads((folder / "config.json").read_text())
    config["auto_map"] = {"AutoModelForCausalLM": "shifted.Shifted"}
    (folder / "config.json").write_text(json.dumps(config))
    model = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)
    with wrap_on_new_node(model) as first, monkeypatch.context() as patch:
        views = first._cache_views(first._checker.check(model), first.client.settings)
        assert views.legacy[-1].model.fingerprint == checkpoint_fingerprint(folder)
        first_release_views = dataclasses.replace(views, current=views.legacy[-1:], legacy=[])
        patch.setattr(first, "_cache_views", lambda *_: first_release_views)
        first.warm(PROMPT)
    cached = wrap_on_new_node(model)
    assert (check(cached, PROMPT), check(cached, ids(70, seed=1))) == (64, 0)
    monkeypatch.setattr(sys.modules[type(model).__module__], "SHIFT", 1)
    assert (check(cached, PROMPT), check(cached, ids(70, seed=1))) == (0, 0)


SWAPPED_ENTRIES = {
    "activation": (ACT2FN, "silu", torch.nn.GELU),
    "rope": (ROPE_INIT_FUNCTIONS, "yarn", ROPE_INIT_FUNCTIONS["linear"]),
}


@pytest.mark.parametrize(("table", "name", "entry"), SWAPPED_ENTRIES.values(), ids=SWAPPED_ENTRIES)
def test_a_model_built_from_a_swapped_entry_is_not_its_checkpoint(stored_under, tmp_path, table, name, entry):
    folder = tmp_path / "model"
    tiny(rope_parameters={"rope_type": "yarn", "factor": 4.0, "rope_theta": 10000.0}).save_pretrained(folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(table, name, entry)
        assert stored_under(AutoModelForCausalLM.from_pretrained(folder)) != checkpoint_fingerprint(folder)
    assert stored_under(AutoModelForCausalLM.from_pretrained(folder)) == checkpoint_fingerprint(folder)
