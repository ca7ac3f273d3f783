"""The storage calls on SGLang's own host pools, for the layouts and models that its CPU engine cannot run."""

from array import array
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from sglang_engine import without_a_gpu

without_a_gpu()

from sglang.srt.disaggregation import role_switch  # noqa: E402
from sglang.srt.lora.lora_registry import LoRARef  # noqa: E402
from sglang.srt.managers.req import Req  # noqa: E402
from sglang.srt.managers.scheduler_components.weight_updater import SchedulerWeightUpdaterManager  # noqa: E402
from sglang.srt.mem_cache.device_pool_info import KVBufferLayout, KVBuffers, MHABufferInfo  # noqa: E402
from sglang.srt.mem_cache.hicache_storage import HiCacheStorageConfig, PoolHitPolicy, PoolName, PoolTransfer  # noqa: E402
from sglang.srt.mem_cache.memory_pool_host import LogicalHostPool  # noqa: E402
from sglang.srt.mem_cache.pool_host.mha import MHATokenToKVPoolHost  # noqa: E402
from sglang.srt.runtime_context import get_context  # noqa: E402
from sglang.srt.sampling.sampling_params import SamplingParams  # noqa: E402

from kvloom.checkpoint import CheckpointIdentity  # noqa: E402
from kvloom.engines.sglang import backend  # noqa: E402
from kvloom.engines.sglang.identity import EngineIdentity  # noqa: E402
from kvloom.engines.sglang.scheduler import scheduler_hooks  # noqa: E402

PAGE_SIZE = 4
POOL_TOKENS = 8 * PAGE_SIZE
KEYS = list("abcde")


def host_pool(layout="page_first"):
    """Return a host pool of three layers, filled with random values."""
    keys, values = map(tuple, torch.zeros(2, 3, POOL_TOKENS, 2, 8))
    buffers = KVBuffers(
        k=keys,
        v=values,
        layout=KVBufferLayout.NHD,
        k_data_ptrs=torch.zeros(3, dtype=torch.uint64),
        v_data_ptrs=torch.zeros(3, dtype=torch.uint64),
    )
    shape = {"page_size": PAGE_SIZE, "head_num": 2, "head_dim": 8, "v_head_dim": 8}
    info = MHABufferInfo(buffers=buffers, dtype=torch.float32, device=keys[0].device, **shape)
    options = {"device_capacity_tokens": POOL_TOKENS, "start_layer": 0, "end_layer": 3}
    pool = MHATokenToKVPoolHost(info, 2, 0, PAGE_SIZE, layout, **options)
    pool.kv_buffer.normal_()
    return pool


def pool_without_bytes():
    return LogicalHostPool(POOL_TOKENS, PAGE_SIZE)


def indices(*pages):
    """Return the host indices of these pages' tokens."""
    return (torch.tensor(pages)[:, None] * PAGE_SIZE + torch.arange(PAGE_SIZE)).flatten()


def content(pool, *pages):
    return torch.stack([pool.get_data_page(page * PAGE_SIZE) for page in pages])


def new_request(**fields):
    with get_context().override_server_args():
        return Req("id", "", array("q", [1, 2]), SamplingParams(), **fields)


@pytest.fixture
def start(start_daemon, cleanup, monkeypatch):
    """A function that makes the backend of one of two ranks, with a KV pool and any others by name."""
    address = start_daemon().address
    monkeypatch.setenv("SGLANG_RUN_ID", "test")
    monkeypatch.setattr(backend, "get_server_args", lambda: SimpleNamespace(hicache_storage_backend="dynamic"))
    monkeypatch.setattr(backend, "engine_identity", lambda: EngineIdentity(CheckpointIdentity("0" * 64)))
    monkeypatch.setattr(scheduler_hooks(), "weights_changed", False)
    monkeypatch.setattr(scheduler_hooks(), "miss_reason", None)

    def start(kv_pool, rank=0, mla=False, **other_pools):
        config = HiCacheStorageConfig(rank, 2, 0, 1, 0, 1, mla, False, True, "name", extra_config={"address": address})
        storage = backend.KVLoomStorage(config)
        cleanup.callback(storage.close)
        storage.register_mem_pool_host(kv_pool)
        for name, pool in other_pools.items():
            storage.register_mem_host_pool_v2(pool, PoolName(name))
        return storage

    return start


@pytest.mark.parametrize("layout", ["layer_first", "page_first", "page_first_direct", "page_head"])
def test_pages_come_back_in_other_slots_and_nothing_else_is_written(start, layout):
    source = host_pool(layout)
    target = host_pool(layout)
    assert start(source).batch_set_v1(KEYS[:3], indices(5, 1, 2)) == [True] * 3
    before = content(target, 1, 2, 3, 5, 6)
    storage = start(target)
    assert storage.batch_exists(KEYS) == 3
    assert storage.batch_get_v1(KEYS[:4], indices(0, 7, 4, 3)) == [True, True, True, False]
    assert torch.equal(content(target, 0, 7, 4), content(source, 5, 1, 2))
    assert torch.equal(content(target, 1, 2, 3, 5, 6), before)


def test_another_layout_or_rank_misses_but_latent_pages_serve_every_rank(start):
    start(host_pool()).batch_set_v1(KEYS[:1], indices(0))
    start(host_pool(), mla=True).batch_set_v1(KEYS[1:2], indices(0))
    readers = [start(host_pool()), start(host_pool("page_head")), start(host_pool(), rank=1)]
    assert [storage.batch_exists(KEYS) for storage in readers] == [1, 0, 0]
    assert start(host_pool(), rank=1, mla=True).batch_exists(KEYS[1:]) == 1


@pytest.mark.parametrize("make_kv_pool", [host_pool, pool_without_bytes], ids=["KV", "no bytes"])
def test_a_hybrid_hit_ends_only_where_every_pool_has_what_it_needs(start, make_kv_pool):
    window_pool = host_pool()
    storage = start(make_kv_pool(), swa=window_pool, indexer=host_pool())
    assert all(storage.batch_set_v1(KEYS, indices(0, 1, 2, 3, 4)))
    storage.batch_set_v2([PoolTransfer(PoolName.SWA, indices(0, 1, 2, 3), keys=list("abde"))])
    storage.batch_set_v2([PoolTransfer(PoolName.INDEXER, indices(0, 1, 2, 3), keys=list("abcd"))])
    last_two = PoolTransfer(PoolName.SWA, keys=["", ""], hit_policy=PoolHitPolicy.TRAILING_PAGES)
    all_pages = PoolTransfer(PoolName.INDEXER)
    assert storage.batch_exists_v2(KEYS, [last_two]).restorable_prefix_pages == [1, 2, 5]
    assert storage.batch_exists_v2(KEYS, [all_pages]).restorable_prefix_pages == [1, 2, 3, 4]
    assert storage.batch_exists_v2(KEYS, [last_two, all_pages]).restorable_prefix_pages == [1, 2]
    assert storage.batch_get_v2([PoolTransfer(PoolName.SWA, indices(6, 7), keys=list("de"))]) == {"swa": [True, True]}
    assert torch.equal(content(window_pool, 6, 7), content(window_pool, 2, 3))
    assert storage.batch_exists_v2(KEYS, [PoolTransfer(PoolName.KV)]).kv_hit_pages == 5


def test_a_fault_is_a_miss_and_clearing_forgets(start):
    storage = start(host_pool())
    assert storage.batch_set_v1(KEYS[:2], indices(0)) == [False, False]
    assert storage.bypasses == {"layout": 1}
    assert storage.set("flat", torch.ones(8))
    assert storage.get("flat", torch.zeros(8)).all()
    assert storage.get("flat", torch.zeros(9)) is None
    storage.clear()
    assert not storage.exists("flat")


def test_a_switch_between_prefill_and_decode_deletes_nothing(start):
    storage = start(host_pool())
    assert storage.set("flat", torch.ones(8))
    scheduler = mock.Mock(disable_radix_cache=False)
    scheduler.tree_cache.clear_storage_backend.side_effect = storage.clear
    role_switch._release_prefix_cache_for_role_switch(scheduler)
    assert scheduler.tree_cache.clear_storage_backend.called
    assert storage.exists("flat")
    storage.clear()
    assert not storage.exists("flat")


@pytest.mark.parametrize(
    ("method", "command", "changes_weights"),
    [
        ("update_weights_from_disk", {}, True),
        ("update_weights_from_tensor", {}, True),
        ("update_weights_from_distributed", {}, True),
        ("update_weights_from_ipc", {}, True),
        ("release_memory_occupation", {"tags": None}, True),
        ("release_memory_occupation", {"tags": ["kv_cache"]}, False),
        ("check_weights", {"action": "reset_tensors"}, True),
        ("check_weights", {"action": "checksum"}, False),
    ],
)
def test_nothing_is_cached_once_the_weights_may_have_changed(start, method, command, changes_weights):
    class Reached(BaseException):
        """The call has come to where it would touch the model."""

    storage = start(host_pool())
    assert storage.batch_set_v1(KEYS[:1], indices(0)) == [True]
    updater = object.__new__(SchedulerWeightUpdaterManager)
    updater.scheduler = mock.Mock(**{"wait_for_launched_forward.side_effect": Reached})
    updater.is_fully_idle = mock.Mock(side_effect=Reached)
    updater.tp_worker = mock.Mock(**{"weight_update_runners.side_effect": Reached})
    updater.metrics_collector = None
    updater._session = object()
    no_objection = mock.patch.object(SchedulerWeightUpdaterManager, "_weight_update_error", return_value=None)
    with no_objection, pytest.raises(Reached):
        getattr(updater, method)(SimpleNamespace(selector="all", **command))
    assert storage.batch_exists(KEYS) == (0 if changes_weights else 1)
    assert storage.batch_get_v1(KEYS[:1], indices(1)) == [not changes_weights]
    assert storage.batch_set_v1(KEYS[1:2], indices(0)) == [not changes_weights]
    assert ("model_changed" in str(new_request().customized_info)) == changes_weights


def test_each_reply_says_if_the_model_has_no_lasting_identity(start):
    start(host_pool())
    assert new_request().customized_info is None
    with mock.patch.object(
        backend, "engine_identity", lambda: EngineIdentity(CheckpointIdentity("1" * 64), "it is noise")
    ):
        start(host_pool())
    assert new_request().customized_info["kvloom"][0].startswith("no_identity: it is noise")


def test_an_extra_key_cannot_pass_for_an_adapter(start):
    start(host_pool())
    adapter = LoRARef.deterministic_id("name", "/path")
    assert new_request(extra_key=f"key{adapter}").extra_key != new_request(extra_key="key", lora_id=adapter).extra_key
    assert new_request(extra_key="key", lora_id=adapter).extra_key == f"key{adapter}"
    assert new_request(extra_key="key").extra_key == "key"
