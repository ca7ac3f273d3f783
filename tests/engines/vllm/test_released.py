"""A program that is built from the connector's parts, as they were released."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest.mock import MagicMock, patch

import torch
from vllm.lora.request import LoRARequest
from vllm.lora.worker_manager import WorkerLoRAManager
from vllm.v1.worker.gpu_worker import Worker

from kvloom.engines.vllm.layerwise import Layerwise
from kvloom.engines.vllm.messages import Move, Outcome
from kvloom.engines.vllm.request import Options, Who, identify, media_context
from kvloom.engines.vllm.weights import Watch, adapter_fingerprint

from support import prompt


def test_fields_keep_their_places():
    assert Options({}, False, False, 512) == Options(max_offload_tokens=512)
    assert Outcome([], [], [], [], [(1, "a")]).adapter_loads == [(1, "a")]
    assert list(Who(prompt(0), 9, None).prompt([1, 2]).tokens) == [1, 2]


def test_a_request_is_identified_without_the_engines_config(tmp_path):
    (tmp_path / "adapter_config.json").write_text("{}")
    (weights := tmp_path / "adapter_model.safetensors").write_bytes(b"one")
    lora = SimpleNamespace(lora_path=str(tmp_path))
    request = SimpleNamespace(resumable=False, lora_request=lora, prompt_embeds=None, mm_features=[], cache_salt="a")
    context = media_context(SimpleNamespace(model_config=SimpleNamespace(multimodal_config=None)))
    extras = identify(request, Options(), context).extras
    assert (extras.salt, extras.adapter) == ("a", adapter_fingerprint(lora))
    weights.write_bytes(b"another")
    assert adapter_fingerprint(lora) != extras.adapter


def test_a_watch_sees_weights_change():
    (watch := Watch()).attach(model := torch.nn.Linear(8, 8))
    watch.look()
    assert not watch.changes
    model.weight.data += 1
    watch.look(), watch.changed()
    assert len(watch.changes) == 2
    watch.changes -= {min(watch.changes)}
    assert len(watch.changes) == 1


def test_a_watch_sees_updates_and_adapters_through_the_engines_classes(tmp_path):
    (tmp_path / "adapter_config.json").write_text("{}")
    (tmp_path / "adapter_model.safetensors").write_bytes(b"one")
    lora, model = LoRARequest("one", 1, str(tmp_path)), torch.nn.Linear(8, 8)
    (watch := Watch()).attach(model)
    watch.adapter_loads = []
    worker = MagicMock(get_model=lambda: model, get_draft_model=lambda: None)
    Worker.get_kv_connector_handshake_metadata(worker)
    assert not watch.changes
    worker.reload_weights()
    assert len(watch.changes) == 1
    manager = MagicMock(lora_config=SimpleNamespace(lora_dtype=torch.bfloat16, target_modules=None))
    with patch("vllm.lora.worker_manager.PEFTHelper"), patch("vllm.lora.worker_manager.get_adapter_absolute_path"):
        WorkerLoRAManager._load_adapter(manager, lora)
    assert watch.adapter_loads == [(1, adapter_fingerprint(lora))]


def test_layers_load_and_save_through_one_submit():
    move = Move("a", prompt(8), 0, 8, ([1],), None)
    with ThreadPoolExecutor(1) as thread:
        copies = Layerwise(
            ["x", "y"], [(move, iter([0, 8]))], [(move, iter([0, 8]))], lambda job, _: thread.submit(job)
        )
        for layer in "xy":
            copies.before(layer), copies.after(layer)
        loads, (save,) = copies.end()
    assert (loads, save.result()) == ([(move, 8)], 8)
