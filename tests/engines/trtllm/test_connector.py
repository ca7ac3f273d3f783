"""The connector under a mock of TensorRT-LLM, made from its published source. The engine needs a GPU to be imported.

Ranks are threads. The mock keeps what the engine's documentation promises: the order of calls, block ids as deltas,
a position that leaves out loaded tokens, a lookup that sees no `py_` field, and no way to report a failed load.
"""

import copy
import importlib
import itertools
import json
import shutil
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import kvloom
from kvloom.checkpoint import CheckpointIdentity, file_digests, files_fingerprint
from kvloom.client.admin import Admin

from hub_cache import HubCache
from support import MODEL, prompt, records, true_kv, wait_until

BLOCK_SIZE = 8
NUM_BLOCKS = 40
SPARE_BLOCK = NUM_BLOCKS - 1  # is in no block table, so nothing may write to it
NO_PAGE = -1  # in a block table
UNWRITTEN = -1  # in the pool
IMAGE_TOKENS = 8
LONG_AFTER_THE_FILES = 2**33  # as the Unix time at which the engine's process started


class MockMpi:
    """The engine's collectives, among threads."""

    def __init__(self):
        self._thread = threading.local()
        self._values = {}
        self._barrier = None

    def rank(self):
        return self._thread.rank

    def allgather(self, value):
        self._values[self.rank()] = value
        self._barrier.wait(30)
        values = [self._values[rank] for rank in range(self._barrier.parties)]
        self._barrier.wait(30)
        return values

    def broadcast(self, value, root):
        return self.allgather(value)[root]

    def run_on_ranks(self, num_ranks, work):
        def run_rank(rank):
            self._thread.rank = rank
            return work(rank)

        self._barrier = threading.Barrier(num_ranks)
        with ThreadPoolExecutor(num_ranks) as pool:
            return list(pool.map(run_rank, range(num_ranks)))


class MockConnectorBase:
    def __init__(self, llm_args):
        self._llm_args = llm_args
        self._metadata = None


class MockConnectorManager:
    def __init__(self, scheduler):
        self.scheduler = scheduler

    def should_add_sequence(self, request):
        return True


MPI = MockMpi()


@pytest.fixture(scope="module")
def connector():
    """kvloom's package, imported beside a mock of the engine's."""
    package = mock.MagicMock(__version__="1.3.0")
    connectors = package._torch.pyexecutor.connectors
    connectors.kv_cache_connector.KvCacheConnectorWorker = MockConnectorBase
    connectors.kv_cache_connector.KvCacheConnectorScheduler = MockConnectorBase
    connectors.kv_cache_connector.KvCacheConnectorManager = MockConnectorManager
    utils = SimpleNamespace(mpi_rank=MPI.rank, mpi_allgather=MPI.allgather, mpi_broadcast=MPI.broadcast)
    modules = {
        "tensorrt_llm": package,
        "tensorrt_llm._utils": utils,
        "tensorrt_llm._torch.pyexecutor.connectors": connectors,
    }
    sys.modules.update(modules)
    yield importlib.import_module("kvloom.engines.trtllm")
    for name in modules:
        del sys.modules[name]


def create_py_executor(connector, llm_args, checkpoint_dir):
    """The engine has loaded `checkpoint_dir` by now, and makes the connector on another thread."""
    with ThreadPoolExecutor(1) as executor:
        return executor.submit(connector.KVLoomWorker, llm_args).result()


def make_llm_args(model, num_ranks, overrides):
    kv_cache_config = SimpleNamespace(
        tokens_per_block=BLOCK_SIZE,
        dtype="auto",
        max_attention_window=None,
        enable_block_reuse=True,
        enable_partial_reuse=True,
    )
    defaults = {
        "model": model,
        "revision": None,
        "load_format": "auto",
        "kv_cache_config": kv_cache_config,
        "speculative_config": None,
        "tensor_parallel_size": num_ranks,
        "pipeline_parallel_size": 1,
        "context_parallel_size": 1,
        "enable_attention_dp": False,
    }
    return SimpleNamespace(**defaults | overrides)


def make_request(request_id, tokens, fields):
    unset = dict.fromkeys(["lora_task_id", "lora_weights", "cache_salt", "multimodal_hashes", "position_ids"])
    return SimpleNamespace(
        **unset | fields,
        request_id=request_id,
        is_dummy_request=False,
        return_context_logits=False,
        get_tokens=lambda beam: tokens,
    )


def as_seen_from_cpp(request):
    return SimpleNamespace(**{name: value for name, value in vars(request).items() if not name.startswith("py_")})


class MockEngine:
    """`loaded` has the folder that each rank has loaded, if the connector can see it."""

    def __init__(self, connector, model, ranks=1, loaded=None, **overrides):
        llm_args = make_llm_args(model, ranks, overrides)
        self.after_lookup = lambda: None
        self._num_ranks = ranks
        self._request_ids = itertools.count()
        block_content = MODEL.kv_heads // ranks * BLOCK_SIZE * MODEL.head_dim
        self._pools = torch.zeros(ranks, NUM_BLOCKS, MODEL.layers, 2, block_content)
        # The same memory, as [block, token, rank, layer, K or V, head, dim].
        self._pages = self._pools.unflatten(4, (-1, BLOCK_SIZE, MODEL.head_dim)).permute(1, 5, 0, 2, 3, 4, 6)
        self.workers = [create_py_executor(connector, llm_args, folder) for folder in loaded or [None] * ranks]
        self.scheduler = connector.KVLoomScheduler(llm_args)
        MPI.run_on_ranks(ranks, lambda rank: self.workers[rank].register_kv_caches(self._pools[rank]))

    def run(self, length, step_tokens=1000, computed=0, window=None, max_taken=1000, **fields):
        """Prefill a request, and return the tokens loaded. Before each forward pass, check the KV that it reads.

        The engine has the first `computed` tokens itself, and takes at most `max_taken` of those it is offered. With a
        `window`, the blocks before it have no page. `fields` are the request's.
        """
        tokens = [token % 200 for token in prompt(length).tokens]
        request = make_request(next(self._request_ids), tokens, fields)
        expected_kv = self._expected_kv(request, tokens)
        block_table = torch.randperm(SPARE_BLOCK)

        def page_index(start, end):
            positions = torch.arange(start, end)
            return block_table[positions // BLOCK_SIZE], positions % BLOCK_SIZE

        self._pools.fill_(UNWRITTEN)
        self._pages[page_index(0, computed)] = expected_kv[:computed]

        assert MockConnectorManager(self.scheduler).should_add_sequence(request)
        request = as_seen_from_cpp(request)
        num_offered, _ = self.scheduler.get_num_new_matched_tokens(request, computed)
        num_loaded = min(num_offered, max_taken)
        request.py_num_connector_matched_tokens = num_loaded
        self.after_lookup()

        first_start = computed + num_loaded
        num_pageless = max(first_start - window, 0) // BLOCK_SIZE if window else 0
        paged_start = num_pageless * BLOCK_SIZE
        blocks = [NO_PAGE] * num_pageless + block_table.tolist()[num_pageless:]
        num_blocks_sent = 0
        for start in range(first_start, length, step_tokens):
            end = min(start + step_tokens, length)
            is_first_step = start == first_start
            scheduled = SimpleNamespace(
                request_id=request.request_id,
                new_block_ids=blocks[num_blocks_sent : -(-end // BLOCK_SIZE)],
                computed_position=computed if is_first_step else start,
                num_scheduled_tokens=end - start,
            )
            num_blocks_sent += len(scheduled.new_block_ids)
            self._schedule(scheduled, is_new=is_first_step)
            MPI.run_on_ranks(self._num_ranks, lambda rank: self.workers[rank].start_load_kv(None))
            assert torch.equal(self._pages[page_index(paged_start, start)], expected_kv[paged_start:start]), "wrong KV"
            self._pages[page_index(start, end)] = expected_kv[start:end]  # the forward pass
            MPI.run_on_ranks(self._num_ranks, lambda rank: self.workers[rank].wait_for_save(None))

        assert (self._pages[SPARE_BLOCK] == UNWRITTEN).all()
        assert not self.scheduler.request_finished(request, blocks)
        return num_loaded

    def _expected_kv(self, request, tokens):
        """Return the request's true KV, as [token, rank, layer, K or V, head, dim]."""
        media = [
            kvloom.Media(str(image_hash), *request.multimodal_positions, IMAGE_TOKENS)
            for image_hash in request.multimodal_hashes or ()
        ]
        kv = true_kv(kvloom.Prompt(tokens, media, getattr(request, "adapter", None), request.cache_salt))
        return kv.unflatten(3, (self._num_ranks, -1)).permute(2, 3, 0, 1, 4, 5)

    def _schedule(self, scheduled, *, is_new):
        """Give each worker its own copy of the step's metadata."""
        if is_new:
            output = SimpleNamespace(new_requests=[scheduled], cached_requests=[])
        else:
            output = SimpleNamespace(new_requests=[], cached_requests=[scheduled])
        metadata = self.scheduler.build_connector_meta(output)
        for worker in self.workers:
            worker._metadata = copy.copy(metadata)


@pytest.fixture
def daemon(start_daemon, monkeypatch):
    daemon = start_daemon()
    monkeypatch.setenv("KVLOOM_ADDRESS", daemon.address)
    return daemon


@pytest.fixture(autouse=True)
def no_remote_code(monkeypatch):
    """Hide the remote code that other tests have imported, as the connector takes all of it for the model's."""
    for name in [name for name in sys.modules if name.startswith("transformers_modules.")]:
        monkeypatch.delitem(sys.modules, name)


@pytest.fixture
def start(connector, llama, daemon, cleanup):
    """A function that starts a `MockEngine`."""

    def start(model=llama, started=LONG_AFTER_THE_FILES, **options):
        with mock.patch("psutil.Process.create_time", return_value=started):
            engine = MockEngine(connector, model, **options)
        for worker in engine.workers:
            cleanup.callback(worker.cache.close)
        return engine

    return start


@pytest.fixture
def hub(tmp_path, monkeypatch):
    return HubCache(tmp_path / "hub").make_default(monkeypatch)


def image(number, position=40):
    """Return the fields of a request with one image."""
    return {
        "multimodal_hashes": [[7] * 7 + [number]],
        "multimodal_positions": [position],
        "multimodal_lengths": [IMAGE_TOKENS],
    }


def lora(task_id, seed, with_tensors=True):
    """Return the fields of a request with a LoRA adapter. Only the mock reads `adapter`, which decides the true KV."""
    weights = torch.full((4,), float(seed)) if with_tensors else None
    return {"lora_task_id": task_id, "lora_weights": weights, "lora_config": torch.zeros(3), "adapter": str(seed)}


def miss_reasons(daemon, num_requests):
    """Wait until the daemon knows of so many requests, and return their reasons."""
    admin = Admin(daemon.address)
    wait_until(lambda: len(admin.requests()["requests"]) == num_requests)
    return {request["reason"] for request in admin.requests()["requests"]}


def time_between_file_changes():
    """Return a time that is clearly after the changes of files so far, and before any later one."""
    time.sleep(0.06)
    now = time.time()
    time.sleep(0.06)
    return now


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("step_tokens", [24, 1000])
def test_a_prompt_hits_in_a_new_engine_in_whole_blocks(start, ranks, step_tokens):
    assert start(ranks=ranks).run(100, step_tokens) == 0
    engine = start(ranks=ranks)
    assert [engine.run(length, step_tokens) for length in (100, 96, 200, 200)] == [96, 88, 96, 192]
    assert [engine.run(200, step_tokens, computed) for computed in (40, 43)] == [152, 0]
    wait_until(lambda: not engine.workers[0].cache.stats()["leases"])


def test_requests_that_are_not_looked_up_are_reported_too(start, daemon):
    engine = start()
    engine.run(100)
    engine.run(100, computed=96)
    engine.run(100, computed=43)
    engine.run(100, position_ids=list(range(100)))
    assert {"partial_block", "positions"} < miss_reasons(daemon, 4)


def test_a_block_with_no_page_is_neither_written_nor_stored(start):
    engine = start()
    assert [engine.run(100), engine.run(200, window=20), engine.run(200)] == [0, 96, 192]


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_promise_is_kept_though_the_daemon_dies_after_the_lookup(start, daemon, ranks):
    engine = start(ranks=ranks)
    engine.run(100)
    engine.after_lookup = daemon.stop
    assert [engine.run(100), engine.run(100)] == [96, 0]


def test_salts_images_adapters_and_weights_are_kept_apart(start, saved):
    engine = start()
    requests = [{}, {"cache_salt": "A"}, {"cache_salt": "B"}, lora(1, 1), lora(2, 2), image(1), image(2)]
    assert [engine.run(100, **fields) for fields in requests] == [0, 0, 0, 0, 0, 32, 32]
    assert [engine.run(100, **fields) for fields in [*requests, lora(1, 1, with_tensors=False)]] == [96] * 8
    restarted = start()
    assert [restarted.run(100, **fields) for fields in (lora(1, 3), lora(5, 1))] == [0, 96]
    assert start(saved(seed=1)).run(100) == 0


def test_a_hit_never_ends_within_an_image(start):
    engine = start()
    assert [engine.run(120, **image(1, position=90)) for _ in range(2)] == [0, 88]


def test_when_the_engine_takes_less_than_it_was_offered_only_what_it_computed_is_stored(start):
    engine = start()
    assert [engine.run(100), engine.run(161, step_tokens=65, max_taken=0), engine.run(200)] == [0, 0, 160]


def test_the_mock_notices_wrong_kv_if_images_are_not_told_apart(start):
    def same_image(_, offset, length):
        return kvloom.Media("x", offset, length)

    engine = start()
    with mock.patch("kvloom.engines.trtllm.prompts.Media", same_image):
        engine.run(100, **image(1))
        with pytest.raises(AssertionError, match="wrong KV"):
            engine.run(100, **image(2))


def test_what_cannot_be_identified_bypasses_the_cache(start, saved):
    engine = start()
    engine.run(100)
    engine.run(100, **lora(1, 1))
    unidentified = [
        lora(1, 2),
        lora(1, 1, with_tensors=False),
        lora(9, 1, with_tensors=False),
        {"position_ids": list(range(100))},
    ]
    assert [engine.run(100, **fields) for fields in unidentified] == [0] * 4
    assert engine.scheduler.bypasses == {"adapter": 3, "positions": 1}
    takes_images = start(saved(vision_config={}))
    assert [takes_images.run(100, **fields) for fields in ({}, {}, image(1), image(1))] == [0, 0, 0, 96]


@pytest.mark.parametrize(
    ("override", "message"), [({"pipeline_parallel_size": 2}, "pipeline"), ({"load_format": "dummy"}, "own")]
)
def test_an_engine_that_is_not_supported_is_refused(start, override, message):
    with pytest.raises(ValueError, match=message):
        start(**override)


@pytest.mark.parametrize("config", [{"sliding_window": 64}, {"is_encoder_decoder": True}])
def test_a_model_that_is_not_supported_is_refused(start, saved, config):
    with pytest.raises(ValueError, match="does not support"):
        start(saved(**config))


def test_processor_options_adapter_paths_and_context_logits_count_though_the_lookup_hides_them(start):
    def with_options(options_hash):
        return image(1) | {"py_multimodal_data": {"mm_processor_kwargs_hash": options_hash}}

    def with_adapter_path(path):
        return lora(1, 1, with_tensors=path == "a") | {"py_lora_path": path}

    engine = start()
    assert [engine.run(100, **with_options(name)) for name in ("small", "large", "small", None)] == [0, 32, 96, 0]
    assert [engine.run(100, **with_adapter_path(path)) for path in ("a", "a", "b")] == [0, 96, 0]
    assert [engine.run(100, py_return_context_logits=wants) for wants in (False, False, True)] == [32, 96, 0]
    assert not engine.scheduler.python_requests


def test_the_identity_is_of_the_commit_that_was_loaded_though_the_branch_has_moved(start, llama, saved, hub, daemon):
    new_model = saved(seed=1)
    old_commit = hub.download("team/model", llama)
    new_commit = hub.download("team/model", new_model)
    assert start("team/model", loaded=[old_commit]).run(100) == 0
    assert start(new_model).run(100) == 0
    assert start(llama).run(100) == 96
    assert start("team/model", loaded=[new_commit]).run(100) == 96
    assert "no_identity" not in miss_reasons(daemon, 4)
    assert [start("team/model", revision=revision).run(100) for revision in (old_commit.name, None)] == [96, 0]
    assert "no_identity" in miss_reasons(daemon, 6)


def test_ranks_that_loaded_different_commits_share_kv_with_neither(start, llama, saved):
    other = saved(seed=1)
    engines = [start(ranks=2, loaded=folders) for folders in ([llama, other], [llama, llama], [other, other])]
    assert len({engine.workers[0].cache.model for engine in engines}) == 3
    assert all(engine.workers[0].cache.model == engine.workers[1].cache.model for engine in engines)


def test_only_the_files_that_the_engine_reads_count(start, llama, tmp_path):
    start().run(100)
    model = shutil.copytree(llama, tmp_path / "copy")
    for name in ("training_args.bin", "convert.py", "consolidated.safetensors"):
        (model / name).write_text("unread")
    assert start(model).run(100) == 96
    (model / "params.json").write_text("{}")
    assert start(model, checkpoint_format="mistral").run(100) == 0
    (model / "more.safetensors").write_text("read, though no index names it")
    assert start(model).run(100) == 0


@pytest.mark.parametrize("has_stray_file", [False, True])
def test_what_the_first_release_stored_still_hits(start, llama, tmp_path, has_stray_file):
    model = shutil.copytree(llama, tmp_path / "copy")
    if has_stray_file:
        (model / "training_args.bin").write_text("unread")
    files = [*model.glob("*.safetensors"), *model.glob("*.bin")]
    config = json.loads((model / "config.json").read_bytes())
    first_release = CheckpointIdentity(files_fingerprint(file_digests(files), config))
    with mock.patch("kvloom.engines.trtllm.identity.identify_weights", return_value=first_release):
        start(model, ranks=2).run(100)
    engine = start(model, ranks=2)
    assert [engine.run(200), engine.run(200)] == [96, 192]


def test_a_chmod_during_the_start_loses_nothing_and_new_weights_get_no_lasting_identity(start, saved, daemon):
    model = saved(seed=2)
    other = saved(seed=3)
    start(model, started=time_between_file_changes()).run(100)

    started = time_between_file_changes()
    for file in model.iterdir():
        file.chmod(0o664)
    assert start(model, started=started).run(100) == 96

    started = time_between_file_changes()
    shutil.copy2(other / "model.safetensors", model)  # in place, and with an old modification time
    engine = start(model, started=started)
    assert [engine.run(100), engine.run(100), start(other).run(100)] == [0, 96, 0]
    assert "no_identity" in miss_reasons(daemon, 5)


def test_kv_leaves_every_tier_when_the_last_claim_on_it_ends(start, daemon, monkeypatch, tmp_path):
    daemon.stop()
    daemon.flags += ["--disk", str(tmp_path)]
    daemon.start()
    without_ttl = start()
    monkeypatch.setenv("KVLOOM_TTL", "4s")
    with_ttl = start()
    assert [engine.run(100, cache_salt="shared") for engine in (with_ttl, without_ttl)] == [0, 96]
    assert without_ttl.workers[0].cache.flush()
    shared_records = records(tmp_path)

    with_ttl.run(100, cache_salt="brief")
    assert with_ttl.workers[0].cache.flush()
    assert len(records(tmp_path)) == 2 * len(shared_records)
    wait_until(lambda: records(tmp_path) == shared_records)
    assert [without_ttl.run(100, cache_salt=salt) for salt in ("brief", "shared")] == [0, 96]
