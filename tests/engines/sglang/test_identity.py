"""A model's identity, from SGLang's own loaders. They run in this process, and nothing takes their tensors."""

import json
import shutil
import time
from types import SimpleNamespace
from unittest import mock

import pytest
import safetensors.torch
import torch

from hub_cache import HubCache
from sglang_engine import BACKEND, without_a_gpu

without_a_gpu()

from sglang.srt.configs.load_config import LoadConfig  # noqa: E402
from sglang.srt.configs.model_config import ModelConfig, get_config  # noqa: E402
from sglang.srt.connector.s3 import S3Connector  # noqa: E402
from sglang.srt.lora import lora_config  # noqa: E402
from sglang.srt.lora.lora_registry import LoRARef  # noqa: E402
from sglang.srt.model_loader import loader, weight_utils  # noqa: E402
from sglang.srt.runtime_context import get_context, get_parallel  # noqa: E402
from sglang.srt.utils.runai_utils import ObjectStorageModel  # noqa: E402

from kvloom.engines.sglang import _before_load, identity, loads  # noqa: E402

NAME = "team/model"
WITH_KVLOOM = {"hicache_storage_backend": "dynamic", "hicache_storage_backend_extra_config": json.dumps(BACKEND)}


def nothing():
    pass


def read_weights(name, load_format="auto", download_dir=None):
    reader = loader.DefaultModelLoader(LoadConfig(load_format=load_format, download_dir=download_dir))
    assert dict(reader._get_weights_iterator(reader.Source(name, revision=None)))


def start(model, *, plugin=True, between=nothing, read=None, after=nothing, ranks=1, **settings):
    """Return the engine's identity. `between` runs after its configuration is read, and `after` after its weights."""
    get_config.cache_clear()
    loader._checkpoint_files.clear()
    loads.current_load.cache_clear()
    time.sleep(0.06)  # file times are coarse
    with (
        get_context().override_server_args(model_path=str(model), **WITH_KVLOOM, **settings) as arguments,
        mock.patch("psutil.Process.create_time", return_value=time.time()),
        mock.patch.dict("os.environ", SGLANG_RUN_ID=f"sglang-run-{time.time()}-0"),
        mock.patch.object(
            type(get_parallel()), "world_group", SimpleNamespace(world_size=ranks, cpu_group=None), create=True
        ),
    ):
        time.sleep(0.06)
        if plugin:
            _before_load(scheduler=None)
        ModelConfig.from_server_args(arguments)
        between()
        if read:
            read()
        else:
            read_weights(str(model), settings.get("load_format", "auto"), settings.get("download_dir"))
        for adapter in settings.get("lora_paths", ()):
            lora_config.LoRAConfig(adapter.lora_path)
            read_weights(adapter.lora_path)
        after()
        return identity.engine_identity.__wrapped__()


def lasting(model, **options):
    engine = start(model, **options)
    assert not engine.doubt
    return engine.identity.fingerprint


@pytest.fixture
def hub(tmp_path, monkeypatch):
    return HubCache(tmp_path / "hub").make_default(monkeypatch)


@pytest.fixture
def copy(llama, tmp_path):
    return shutil.copytree(llama, tmp_path / "copy")


@pytest.mark.parametrize("plugin", [True, False])
def test_a_branch_that_moves_after_the_weights_were_chosen_changes_nothing(hub, llama, saved, plugin):
    new = saved(seed=1)
    hub.download(NAME, llama)
    during = lasting(NAME, plugin=plugin, after=lambda: hub.download(NAME, new))
    assert during == lasting(llama) != lasting(new) == lasting(NAME, plugin=plugin)


def test_one_commits_configuration_with_anothers_weights_is_a_model_of_its_own(hub, llama, saved):
    new = saved(seed=1, rms_norm_eps=0.1)
    hub.download(NAME, llama)
    mixed = lasting(NAME, between=lambda: hub.download(NAME, new))
    assert mixed not in (lasting(llama), lasting(new))


def test_weights_in_a_download_directory_are_those_of_any_other_copy(hub, llama, saved, tmp_path):
    hub.download(NAME, llama, "*.json")
    downloads = HubCache(tmp_path / "downloads")
    downloads.download(NAME, llama, "*.safetensors")
    assert lasting(NAME, download_dir=str(downloads.folder)) == lasting(llama)
    downloads.download(NAME, other := saved(seed=1), "*.safetensors")
    assert lasting(NAME, download_dir=str(downloads.folder)) == lasting(other) != lasting(llama)


def test_a_file_counts_only_if_it_is_read(llama, copy):
    for name in ("training_args.bin", "convert.py"):
        (copy / name).write_text("unread")
    (copy / "head").mkdir()
    safetensors.torch.save_file({"weight": torch.ones(4)}, head := copy / "head" / "model.safetensors")
    assert start(llama).identity.former is None
    assert lasting(copy) == lasting(llama)
    with_head = lasting(copy, after=lambda: safetensors.torch.load_file(head))  # as some models' own code does
    safetensors.torch.save_file({"weight": torch.zeros(4)}, head)
    assert len({with_head, lasting(copy, after=lambda: safetensors.torch.load_file(head)), lasting(copy)}) == 3


def test_a_chmod_during_the_load_loses_nothing(llama, copy):
    def set_modes():
        for file in copy.iterdir():
            file.chmod(0o664)

    assert lasting(copy, between=set_modes, after=set_modes) == lasting(llama)


@pytest.mark.parametrize("plugin", [True, False])
def test_weights_that_change_during_the_load_get_no_lasting_name(llama, copy, saved, plugin):
    other = saved(seed=1)
    engine = start(copy, plugin=plugin, after=lambda: shutil.copy2(other / "model.safetensors", copy))
    assert "changed" in engine.doubt
    assert engine.identity.names[-1] not in (lasting(llama), lasting(other))


def test_a_sharded_checkpoint_is_known_by_the_files_that_its_loader_opens(copy):
    def read():
        model = torch.nn.Linear(2, 1, bias=False)
        with mock.patch.object(loader, "_checkpoint_shard_rank", return_value=0):
            reader = loader.ShardedStateLoader(LoadConfig(load_format="sharded_state"))
            reader._load_sharded_state_files(model, mock.MagicMock(), str(copy), {})

    def with_shards(*values):
        for rank, value in enumerate(values):
            weights = {"weight": torch.full((1, 2), value)}
            safetensors.torch.save_file(weights, copy / f"model-rank-{rank}-part-0.safetensors")
        return lasting(copy, load_format="sharded_state", read=read)

    assert with_shards(1.0, 1.0) == with_shards(1.0, 2.0) != with_shards(2.0, 2.0)
    assert "plugin" in start(copy, load_format="sharded_state", read=read, plugin=False).doubt


def test_a_model_in_an_object_store_is_known_by_the_tensors_that_arrive(llama, saved, tmp_path, monkeypatch):
    def streamed(url, checkpoint):
        """Only the library that fetches the objects is replaced."""
        shutil.copytree(checkpoint, ObjectStorageModel.get_path(url), ignore=shutil.ignore_patterns("*.safetensors"))
        tensors = safetensors.torch.load_file(checkpoint / "model.safetensors")
        monkeypatch.setattr(weight_utils, "runai_safetensors_weights_iterator", lambda *_, **__: iter(tensors.items()))
        monkeypatch.setattr("sglang.srt.utils.runai_utils.list_safetensors", lambda path: [f"{path}/model.safetensors"])

        def read():
            reader = loader.RunaiModelStreamerLoader(LoadConfig(load_format="runai_streamer"))
            reader.target_device_str = "cpu"
            assert dict(reader._get_weights_iterator(reader.Source(url, revision=None))).keys() == tensors.keys()

        return lasting(url, load_format="runai_streamer", read=read)

    monkeypatch.setenv("SGLANG_CACHE_DIR", str(tmp_path))
    assert streamed("s3://a/model", llama) == streamed("s3://b/model", llama) != streamed("s3://c/model", saved(seed=1))


def test_a_connector_that_streams_without_the_streamers_loader_still_loads(llama, monkeypatch):
    tensors = safetensors.torch.load_file(llama / "model.safetensors")
    monkeypatch.setattr(weight_utils, "runai_safetensors_weights_iterator", lambda _: iter(tensors.items()))

    def read():
        bucket = SimpleNamespace(glob=lambda allow_pattern: ["s3://a/model/model.safetensors"])
        assert dict(S3Connector.weight_iterator(bucket)).keys() == tensors.keys()

    assert "own files" in start(llama, load_format="remote", read=read).doubt


def test_weights_of_no_file_get_a_name_for_one_run(llama):
    first, second = (start(llama, load_format="dummy", read=nothing) for _ in range(2))
    assert "own files" in first.doubt and first.identity != second.identity


def test_an_adapters_id_stands_for_one_set_of_weights(llama, tmp_path):
    def with_adapters(**values):
        adapters = []
        for name, value in values.items():
            (folder := tmp_path / name).mkdir(exist_ok=True)
            config = {"r": 1, "lora_alpha": 1, "target_modules": ["k_proj"], "peft_type": "LORA"}
            (folder / "adapter_config.json").write_text(json.dumps(config))
            safetensors.torch.save_file({"weight": torch.full((2,), value)}, folder / "adapter_model.safetensors")
            adapters.append(LoRARef(LoRARef.deterministic_id(name, str(folder)), name, str(folder)))
        return lasting(llama, lora_paths=adapters)

    assert with_adapters(a=1.0) == with_adapters(a=1.0) != with_adapters(a=2.0)
    assert with_adapters(a=1.0, b=2.0) == with_adapters(a=1.0, b=2.0) != with_adapters(b=1.0, c=2.0)


def test_the_plugin_stops_no_engine_whose_loaders_it_does_not_know(llama, monkeypatch, caplog):
    watched = lasting(llama)
    monkeypatch.delattr(loader, "GGUFModelLoader")
    assert lasting(llama) == watched and "cannot watch" in caplog.text


def test_a_rank_has_a_lasting_name_only_if_all_have_and_it_covers_their_weights(llama, saved):
    def beside(other):
        def all_gather(rows, own, group):
            rows[0].copy_(own)
            rows[1].copy_(torch.tensor([bool(other.doubt), *bytes.fromhex(2 * other.identity.fingerprint)]))

        with mock.patch("torch.distributed.all_gather", all_gather):
            return start(llama, ranks=2)

    alone, other = start(llama), start(saved(seed=1))
    assert beside(alone) == alone
    assert beside(other).identity not in (alone.identity, other.identity)
    assert "rank 1" in beside(start(llama, load_format="dummy", read=nothing)).doubt
