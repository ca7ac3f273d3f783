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

from kvloom.engines.sglang import _before_model_load, identity, model_load  # noqa: E402

NAME = "team/model"
FILE_TIME_STEP_SECONDS = 0.06  # file times are coarse
WITH_KVLOOM = {"hicache_storage_backend": "dynamic", "hicache_storage_backend_extra_config": json.dumps(BACKEND)}


def do_nothing():
    pass


def read_weights(name, load_format="auto", download_dir=None):
    reader = loader.DefaultModelLoader(LoadConfig(load_format=load_format, download_dir=download_dir))
    assert dict(reader._get_weights_iterator(reader.Source(name, revision=None)))


def start(model, *, plugin=True, after_config=do_nothing, read=None, after_weights=do_nothing, ranks=1, **settings):
    """Load a model as an engine's start does, and return its identity. `read` replaces the default loader."""
    get_config.cache_clear()
    loader._checkpoint_files.clear()
    model_load.current_model_load.cache_clear()
    world = SimpleNamespace(world_size=ranks, cpu_group=None)
    time.sleep(FILE_TIME_STEP_SECONDS)
    with (
        get_context().override_server_args(model_path=str(model), **WITH_KVLOOM, **settings) as server_args,
        mock.patch("psutil.Process.create_time", return_value=time.time()),
        mock.patch.dict("os.environ", SGLANG_RUN_ID=f"sglang-run-{time.time()}-0"),
        mock.patch.object(type(get_parallel()), "world_group", world, create=True),
    ):
        time.sleep(FILE_TIME_STEP_SECONDS)
        if plugin:
            _before_model_load(scheduler=None)
        ModelConfig.from_server_args(server_args)
        after_config()
        if read:
            read()
        else:
            read_weights(str(model), settings.get("load_format", "auto"), settings.get("download_dir"))
        for adapter in settings.get("lora_paths", ()):
            lora_config.LoRAConfig(adapter.lora_path)
            read_weights(adapter.lora_path)
        after_weights()
        return identity.engine_identity.__wrapped__()


def fingerprint_of(model, **options):
    """Return the fingerprint that `start` gives, which must outlast the run."""
    engine = start(model, **options)
    assert not engine.error
    return engine.identity.fingerprint


@pytest.fixture
def hub(tmp_path, monkeypatch):
    return HubCache(tmp_path / "hub").make_default(monkeypatch)


@pytest.fixture
def llama_copy(llama, tmp_path):
    return shutil.copytree(llama, tmp_path / "copy")


@pytest.mark.parametrize("plugin", [True, False])
def test_a_branch_that_moves_after_the_weights_were_chosen_changes_nothing(hub, llama, saved, plugin):
    new = saved(seed=1)
    hub.download(NAME, llama)
    during = fingerprint_of(NAME, plugin=plugin, after_weights=lambda: hub.download(NAME, new))
    assert during == fingerprint_of(llama) != fingerprint_of(new) == fingerprint_of(NAME, plugin=plugin)


def test_one_commits_configuration_with_anothers_weights_is_a_model_of_its_own(hub, llama, saved):
    new = saved(seed=1, rms_norm_eps=0.1)
    hub.download(NAME, llama)
    mixed = fingerprint_of(NAME, after_config=lambda: hub.download(NAME, new))
    assert mixed not in (fingerprint_of(llama), fingerprint_of(new))


def test_weights_in_a_download_directory_are_those_of_any_other_copy(hub, llama, saved, tmp_path):
    hub.download(NAME, llama, "*.json")
    downloads = HubCache(tmp_path / "downloads")
    downloads.download(NAME, llama, "*.safetensors")
    assert fingerprint_of(NAME, download_dir=str(downloads.folder)) == fingerprint_of(llama)
    other = saved(seed=1)
    downloads.download(NAME, other, "*.safetensors")
    assert fingerprint_of(NAME, download_dir=str(downloads.folder)) == fingerprint_of(other) != fingerprint_of(llama)


def test_a_file_counts_only_if_it_is_read(llama, llama_copy):
    for name in ("training_args.bin", "convert.py"):
        (llama_copy / name).write_text("unread")
    (llama_copy / "head").mkdir()
    head = llama_copy / "head" / "model.safetensors"
    safetensors.torch.save_file({"weight": torch.ones(4)}, head)
    assert start(llama).identity.legacy_fingerprint is None
    assert fingerprint_of(llama_copy) == fingerprint_of(llama)

    def read_head():  # as some models' own code does
        safetensors.torch.load_file(head)

    with_head = fingerprint_of(llama_copy, after_weights=read_head)
    safetensors.torch.save_file({"weight": torch.zeros(4)}, head)
    with_other_head = fingerprint_of(llama_copy, after_weights=read_head)
    assert len({with_head, with_other_head, fingerprint_of(llama_copy)}) == 3


def test_a_chmod_during_the_load_loses_nothing(llama, llama_copy):
    def set_modes():
        for file in llama_copy.iterdir():
            file.chmod(0o664)

    assert fingerprint_of(llama_copy, after_config=set_modes, after_weights=set_modes) == fingerprint_of(llama)


@pytest.mark.parametrize("plugin", [True, False])
def test_weights_that_change_during_the_load_get_no_lasting_identity(llama, llama_copy, saved, plugin):
    other = saved(seed=1)
    engine = start(
        llama_copy, plugin=plugin, after_weights=lambda: shutil.copy2(other / "model.safetensors", llama_copy)
    )
    assert "changed" in engine.error
    assert engine.identity.names[-1] not in (fingerprint_of(llama), fingerprint_of(other))


def test_a_sharded_checkpoint_is_known_by_the_files_that_its_loader_opens(llama_copy):
    def read():
        model = torch.nn.Linear(2, 1, bias=False)
        with mock.patch.object(loader, "_checkpoint_shard_rank", return_value=0):
            reader = loader.ShardedStateLoader(LoadConfig(load_format="sharded_state"))
            reader._load_sharded_state_files(model, mock.MagicMock(), str(llama_copy), {})

    def with_shards(*values):
        for rank, value in enumerate(values):
            weights = {"weight": torch.full((1, 2), value)}
            safetensors.torch.save_file(weights, llama_copy / f"model-rank-{rank}-part-0.safetensors")
        return fingerprint_of(llama_copy, load_format="sharded_state", read=read)

    assert with_shards(1.0, 1.0) == with_shards(1.0, 2.0) != with_shards(2.0, 2.0)
    assert "plugin" in start(llama_copy, load_format="sharded_state", read=read, plugin=False).error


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

        return fingerprint_of(url, load_format="runai_streamer", read=read)

    monkeypatch.setenv("SGLANG_CACHE_DIR", str(tmp_path))
    assert streamed("s3://a/model", llama) == streamed("s3://b/model", llama) != streamed("s3://c/model", saved(seed=1))


def test_a_connector_that_streams_without_the_streamers_loader_still_loads(llama, monkeypatch):
    tensors = safetensors.torch.load_file(llama / "model.safetensors")
    monkeypatch.setattr(weight_utils, "runai_safetensors_weights_iterator", lambda _: iter(tensors.items()))

    def read():
        bucket = SimpleNamespace(glob=lambda allow_pattern: ["s3://a/model/model.safetensors"])
        assert dict(S3Connector.weight_iterator(bucket)).keys() == tensors.keys()

    assert "own files" in start(llama, load_format="remote", read=read).error


def test_weights_of_no_file_get_an_identity_for_one_run(llama):
    first, second = (start(llama, load_format="dummy", read=do_nothing) for _ in range(2))
    assert "own files" in first.error
    assert first.identity != second.identity


def test_an_adapters_id_stands_for_one_set_of_weights(llama, tmp_path):
    def with_adapters(**values):
        adapters = []
        for name, value in values.items():
            folder = tmp_path / name
            folder.mkdir(exist_ok=True)
            config = {"r": 1, "lora_alpha": 1, "target_modules": ["k_proj"], "peft_type": "LORA"}
            (folder / "adapter_config.json").write_text(json.dumps(config))
            safetensors.torch.save_file({"weight": torch.full((2,), value)}, folder / "adapter_model.safetensors")
            adapters.append(LoRARef(LoRARef.deterministic_id(name, str(folder)), name, str(folder)))
        return fingerprint_of(llama, lora_paths=adapters)

    assert with_adapters(a=1.0) == with_adapters(a=1.0) != with_adapters(a=2.0)
    assert with_adapters(a=1.0, b=2.0) == with_adapters(a=1.0, b=2.0) != with_adapters(b=1.0, c=2.0)


def test_the_plugin_stops_no_engine_whose_loaders_it_does_not_know(llama, monkeypatch, caplog):
    watched = fingerprint_of(llama)
    monkeypatch.delattr(loader, "GGUFModelLoader")
    assert fingerprint_of(llama) == watched
    assert "cannot watch" in caplog.text


def test_a_rank_has_a_lasting_identity_only_if_all_have_and_it_covers_their_weights(llama, saved):
    def start_beside(other):
        """Start as rank 0 of two, where rank 1 has the identity `other`."""

        def all_gather(rows, own, group):
            rows[0].copy_(own)
            rows[1].copy_(torch.tensor([bool(other.error), *bytes.fromhex(2 * other.identity.fingerprint)]))

        with mock.patch("torch.distributed.all_gather", all_gather):
            return start(llama, ranks=2)

    alone = start(llama)
    other = start(saved(seed=1))
    assert start_beside(alone) == alone
    assert start_beside(other).identity not in (alone.identity, other.identity)
    assert "rank 1" in start_beside(start(llama, load_format="dummy", read=do_nothing)).error
