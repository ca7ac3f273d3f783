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

from kvloom.checkpoint import Identity  # noqa: E402
from kvloom.engines.sglang import backend  # noqa: E402
from kvloom.engines.sglang.identity import EngineIdentity  # noqa: E402
from kvloom.engines.sglang.scheduler import scheduler_watch  # noqa: E402

PAGE, KEYS = 4, list("abcde")


def host_pool(layout="page_first"):
    """Of random bytes."""
    k, v = map(tuple, torch.zeros(2, 3, 8 * PAGE, 2, 8))
    pointers = {f"{name}_data_ptrs": torch.zeros(3, dtype=torch.uint64) for name in "kv"}
    buffers = KVBuffers(k=k, v=v, layout=KVBufferLayout.NHD, **pointers)
    shape = {"page_size": PAGE, "head_num": 2, "head_dim": 8, "v_head_dim": 8}
    info = MHABufferInfo(buffers=buffers, dtype=torch.float32, device=k[0].device, **shape)
    options = {"device_capacity_tokens": 8 * PAGE, "start_layer": 0, "end_layer": 3}
    pool = MHATokenToKVPoolHost(info, 2, 0, PAGE, layout, **options)
    pool.kv_buffer.normal_()
    return pool


def slots(*pages):
    return (torch.tensor(pages)[:, None] * PAGE + torch.arange(PAGE)).flatten()


def content(pool, *pages):
    return torch.stack([pool.get_data_page(page * PAGE) for page in pages])


@pytest.fixture
def start(start_daemon, cleanup, monkeypatch):
    address, arguments = start_daemon().address, SimpleNamespace(hicache_storage_backend="dynamic")
    monkeypatch.setenv("SGLANG_RUN_ID", "test")
    known = EngineIdentity(Identity("0" * 64))
    cleanup.enter_context(
        mock.patch.multiple(backend, get_server_args=lambda: arguments, engine_identity=lambda: known)
    )

    monkeypatch.setattr(scheduler_watch(), "weights_changed", False)
    monkeypatch.setattr(scheduler_watch(), "notice", "")

    def start(pool, rank=0, mla=False, **others):
        config = HiCacheStorageConfig(rank, 2, 0, 1, 0, 1, mla, False, True, "name", extra_config={"address": address})
        cleanup.callback((storage := backend.KVLoomStorage(config)).close)
        storage.register_mem_pool_host(pool)
        for name, other in others.items():
            storage.register_mem_host_pool_v2(other, PoolName(name))
        return storage

    return start


@pytest.mark.parametrize("layout", ["layer_first", "page_first", "page_first_direct", "page_head"])
def test_pages_come_back_in_other_slots_and_nothing_else_is_written(start, layout):
    source, target = host_pool(layout), host_pool(layout)
    assert start(source).batch_set_v1(KEYS[:3], slots(5, 1, 2)) == [True] * 3
    before, storage = content(target, 1, 2, 3, 5, 6), start(target)
    assert storage.batch_exists(KEYS) == 3
    assert storage.batch_get_v1(KEYS[:4], slots(0, 7, 4, 3)) == [True, True, True, False]
    assert torch.equal(content(target, 0, 7, 4), content(source, 5, 1, 2))
    assert torch.equal(content(target, 1, 2, 3, 5, 6), before)


def test_another_layout_or_rank_misses_but_latent_pages_serve_every_rank(start):
    start(host_pool()).batch_set_v1(KEYS[:1], slots(0)), start(host_pool(), mla=True).batch_set_v1(KEYS[1:2], slots(0))
    readers = start(host_pool()), start(host_pool("page_head")), start(host_pool(), rank=1)
    assert [storage.batch_exists(KEYS) for storage in readers] == [1, 0, 0]
    assert start(host_pool(), rank=1, mla=True).batch_exists(KEYS[1:]) == 1


@pytest.mark.parametrize("anchor", [host_pool, lambda: LogicalHostPool(8 * PAGE, PAGE)], ids=["KV", "no bytes"])
def test_a_hybrid_hit_ends_only_where_every_pool_has_what_it_needs(start, anchor):
    storage = start(anchor(), swa=(window := host_pool()), indexer=host_pool())
    assert all(storage.batch_set_v1(KEYS, slots(0, 1, 2, 3, 4)))
    storage.batch_set_v2([PoolTransfer(PoolName.SWA, slots(0, 1, 2, 3), keys=list("abde"))])
    storage.batch_set_v2([PoolTransfer(PoolName.INDEXER, slots(0, 1, 2, 3), keys=list("abcd"))])
    last_two = PoolTransfer(PoolName.SWA, keys=["", ""], hit_policy=PoolHitPolicy.TRAILING_PAGES)
    needs = [last_two], [PoolTransfer(PoolName.INDEXER)], [last_two, PoolTransfer(PoolName.INDEXER)]
    ends = [storage.batch_exists_v2(KEYS, some).restorable_prefix_pages for some in needs]
    assert ends == [[1, 2, 5], [1, 2, 3, 4], [1, 2]]
    assert storage.batch_get_v2([PoolTransfer(PoolName.SWA, slots(6, 7), keys=list("de"))]) == {"swa": [True, True]}
    assert torch.equal(content(window, 6, 7), content(window, 2, 3))
    assert storage.batch_exists_v2(KEYS, [PoolTransfer(PoolName.KV)]).kv_hit_pages == 5


def test_a_fault_is_a_miss_and_clearing_forgets(start):
    storage = start(host_pool())
    assert storage.batch_set_v1(KEYS[:2], slots(0)) == [False, False] and storage.bypasses == {"layout": 1}
    assert storage.set("flat", torch.ones(8)) and storage.get("flat", torch.zeros(8)).all()
    assert storage.get("flat", torch.zeros(9)) is None
    storage.clear()
    assert not storage.exists("flat")


def test_a_switch_between_prefill_and_decode_deletes_nothing(start):
    storage = start(host_pool())
    assert storage.set("flat", torch.ones(8))
    scheduler = mock.Mock(disable_radix_cache=False)
    scheduler.tree_cache.clear_storage_backend.side_effect = storage.clear
    role_switch._release_prefix_cache_for_role_switch(scheduler)
    assert scheduler.tree_cache.clear_storage_backend.called and storage.exists("flat")
    storage.clear()
    assert not storage.exists("flat")


def request(**fields):
    with get_context().override_server_args():
        return Req("id", "", array("q", [1, 2]), SamplingParams(), **fields)


@pytest.mark.parametrize(
    ("method", "order", "changes"),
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
def test_nothing_is_cached_once_the_weights_may_have_changed(start, method, order, changes):
    class Reached(BaseException):
        """The call has come to where it would touch the model."""

    storage = start(host_pool())
    assert storage.batch_set_v1(KEYS[:1], slots(0)) == [True]
    updater = object.__new__(SchedulerWeightUpdaterManager)
    updater.scheduler = mock.Mock(**{"wait_for_launched_forward.side_effect": Reached})
    updater.is_fully_idle = mock.Mock(side_effect=Reached)
    updater.tp_worker = mock.Mock(**{"weight_update_runners.side_effect": Reached})
    updater.metrics_collector, updater._session = None, object()
    no_objection = mock.patch.object(SchedulerWeightUpdaterManager, "_weight_update_error", return_value=None)
    with no_objection, pytest.raises(Reached):
        getattr(updater, method)(SimpleNamespace(selector="all", **order))
    assert storage.batch_exists(KEYS) == (0 if changes else 1)
    assert storage.batch_get_v1(KEYS[:1], slots(1)) == storage.batch_set_v1(KEYS[1:2], slots(0)) == [not changes]
    assert ("model_changed" in str(request().customized_info)) == changes


def test_each_reply_says_if_the_model_has_no_lasting_identity(start):
    start(host_pool())
    assert request().customized_info is None
    with mock.patch.object(backend, "engine_identity", lambda: EngineIdentity(Identity("1" * 64), "it is noise")):
        start(host_pool())
    assert request().customized_info["kvloom"][0].startswith("no_identity: it is noise")


def test_an_extra_key_cannot_pass_for_an_adapter(start):
    start(host_pool())
    adapter = LoRARef.deterministic_id("name", "/path")
    assert request(extra_key=f"key{adapter}").extra_key != request(extra_key="key", lora_id=adapter).extra_key
    assert request(extra_key="key", lora_id=adapter).extra_key == f"key{adapter}"
    assert request(extra_key="key").extra_key == "key"
