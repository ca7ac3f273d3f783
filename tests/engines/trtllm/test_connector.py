"""The connector under a model of TensorRT-LLM, made from its published source. The engine needs a GPU to be imported.

Ranks are threads. The model keeps what the engine's documentation promises: the order of calls, block ids as deltas,
a position that leaves out loaded tokens, a lookup that sees no `py_` field, and no way to report a failed load.
"""

import importlib
import itertools
import json
import shutil
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace as Namespace
from unittest import mock

import pytest
import torch

import kvloom
from kvloom.checkpoint import Identity, file_digests, files_fingerprint
from kvloom.client.admin import Admin

from hub_cache import HubCache
from support import MODEL, prompt, records, true_kv, wait_until

BLOCK, BLOCKS = 8, 40


class Mpi:
    def __init__(self):
        self.local, self.said, self.barrier = threading.local(), {}, None

    def rank(self):
        return self.local.rank

    def allgather(self, value):
        self.said[self.rank()] = value
        self.barrier.wait(30)
        heard = [self.said[rank] for rank in range(self.barrier.parties)]
        self.barrier.wait(30)
        return heard

    def each(self, ranks, work):
        def as_rank(rank):
            self.local.rank = rank
            return work(rank)

        self.barrier = threading.Barrier(ranks)
        with ThreadPoolExecutor(ranks) as pool:
            return list(pool.map(as_rank, range(ranks)))


class Base:
    def __init__(self, llm_args):
        self._llm_args, self._metadata = llm_args, None


class Manager:
    def __init__(self, scheduler):
        self.scheduler = scheduler

    def should_add_sequence(self, request):
        return True


MPI = Mpi()


@pytest.fixture(scope="module")
def connector():
    package = mock.MagicMock(__version__="1.3.0")
    interface = package._torch.pyexecutor.connectors
    interface.kv_cache_connector.KvCacheConnectorWorker = interface.kv_cache_connector.KvCacheConnectorScheduler = Base
    interface.kv_cache_connector.KvCacheConnectorManager = Manager
    utils = Namespace(
        mpi_rank=MPI.rank, mpi_allgather=MPI.allgather, mpi_broadcast=lambda x, root: MPI.allgather(x)[root]
    )
    names = {"": package, "._utils": utils, "._torch.pyexecutor.connectors": interface}
    sys.modules.update(added := {f"tensorrt_llm{name}": module for name, module in names.items()})
    yield importlib.import_module("kvloom.engines.trtllm")
    for name in added:
        del sys.modules[name]


def create_py_executor(connector, llm_args, checkpoint_dir):
    """The engine has loaded `checkpoint_dir` by now, and makes the connector on another thread."""
    with ThreadPoolExecutor(1) as executor:
        return executor.submit(connector.KVLoomWorker, llm_args).result()


class Engine:
    def __init__(self, connector, model, ranks=1, loaded=None, **changes):
        kv = Namespace(tokens_per_block=BLOCK, dtype="auto", max_attention_window=None)
        kv.enable_block_reuse = kv.enable_partial_reuse = True
        args = {
            "model": model,
            "revision": None,
            "load_format": "auto",
            "kv_cache_config": kv,
            "speculative_config": None,
        }
        args |= {"tensor_parallel_size": ranks, "pipeline_parallel_size": 1, "context_parallel_size": 1}
        args = Namespace(**args | {"enable_attention_dp": False} | changes)
        self.ranks, self.ids, self.after_lookup = ranks, itertools.count(), lambda: None
        self.pools = torch.zeros(ranks, BLOCKS, MODEL.layers, 2, MODEL.kv_heads // ranks * BLOCK * MODEL.head_dim)
        self.workers = [create_py_executor(connector, args, folder) for folder in loaded or [None] * ranks]
        self.scheduler = connector.KVLoomScheduler(args)
        MPI.each(ranks, lambda rank: self.workers[rank].register_kv_caches(self.pools[rank]))

    def run(self, length, chunk=1000, held=0, window=None, takes=1000, **fields):
        """Returns the tokens loaded. Before each step's forward pass, it checks the KV that the pass reads."""
        plain = dict.fromkeys(["lora_task_id", "lora_weights", "cache_salt", "multimodal_hashes", "position_ids"])
        tokens = [token % 200 for token in prompt(length).tokens]
        request = Namespace(**plain | fields, request_id=next(self.ids), is_dummy_request=False)
        request.get_tokens, request.return_context_logits = lambda _: tokens, False
        media = [
            kvloom.Media(str(name), *fields["multimodal_positions"], 8) for name in request.multimodal_hashes or ()
        ]
        true = true_kv(kvloom.Prompt(tokens, media, fields.get("adapter"), request.cache_salt))
        true = true.unflatten(3, (self.ranks, -1)).permute(2, 3, 0, 1, 4, 5)  # [token, rank, layer, K or V, head, dim]
        pages = self.pools.fill_(-1).unflatten(4, (-1, BLOCK, MODEL.head_dim)).permute(1, 5, 0, 2, 3, 4, 6)
        table, at = torch.randperm(BLOCKS - 1), torch.arange(length)
        where = table[at // BLOCK], at % BLOCK
        pages[where[0][:held], where[1][:held]] = true[:held]
        assert Manager(self.scheduler).should_add_sequence(request)
        request = Namespace(**{name: value for name, value in vars(request).items() if not name.startswith("py_")})
        loaded, _ = self.scheduler.get_num_new_matched_tokens(request, held)
        loaded = request.py_num_connector_matched_tokens = min(loaded, takes)
        self.after_lookup()
        start, given = held + loaded, 0
        gone = max(start - window, 0) // BLOCK if window else 0
        blocks = [-1] * gone + table.tolist()[gone:]
        while start < length:
            end = min(start + chunk, length)
            new, position = blocks[given : -(-end // BLOCK)], start if given else held
            data = Namespace(request_id=request.request_id, new_block_ids=new, computed_position=position)
            data.num_scheduled_tokens = end - start
            output = Namespace(new_requests=[] if given else [data], cached_requests=[data] if given else [])
            step = self.scheduler.build_connector_meta(output)
            for worker in self.workers:
                worker._metadata = type(step)(step.loads, step.saves)
            MPI.each(self.ranks, lambda rank: self.workers[rank].start_load_kv(None))
            read = slice(gone * BLOCK, start)
            assert torch.equal(pages[where[0][read], where[1][read]], true[read]), "wrong KV"
            pages[where[0][start:end], where[1][start:end]] = true[start:end]
            MPI.each(self.ranks, lambda rank: self.workers[rank].wait_for_save(None))
            start, given = end, given + len(new)
        assert (pages[BLOCKS - 1] == -1).all() and not self.scheduler.request_finished(request, blocks)
        return loaded


@pytest.fixture
def daemon(start_daemon, monkeypatch):
    monkeypatch.setenv("KVLOOM_ADDRESS", (daemon := start_daemon()).address)
    return daemon


@pytest.fixture
def start(connector, llama, daemon, cleanup):
    def start(model=llama, started=2**33, **options):  # by default, long after the files were made
        with mock.patch("psutil.Process.create_time", return_value=started):
            engine = Engine(connector, model, **options)
        for worker in engine.workers:
            cleanup.callback(worker.cache.close)
        return engine

    return start


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("chunk", [24, 1000])
def test_a_prompt_hits_in_a_new_engine_in_whole_blocks(start, ranks, chunk):
    assert start(ranks=ranks).run(100, chunk) == 0
    engine = start(ranks=ranks)
    assert [engine.run(length, chunk) for length in (100, 96, 200, 200)] == [96, 88, 96, 192]
    assert [engine.run(200, chunk, held) for held in (40, 43)] == [152, 0]
    wait_until(lambda: not engine.workers[0].cache.stats()["leases"])


def test_the_daemon_hears_of_requests_that_are_not_looked_up(start, daemon):
    engine = start()
    engine.run(100), engine.run(100, held=96), engine.run(100, held=43), engine.run(100, position_ids=[*range(100)])
    wait_until(lambda: len(Admin(daemon.address).requests()["requests"]) == 4)
    assert {"partial_block", "positions"} < {one["reason"] for one in Admin(daemon.address).requests()["requests"]}


def test_a_block_with_no_page_is_neither_written_nor_saved(start):
    engine = start()
    assert [engine.run(100), engine.run(200, window=20), engine.run(200)] == [0, 96, 192]


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_promise_is_kept_though_the_daemon_dies_after_the_lookup(start, daemon, ranks):
    (engine := start(ranks=ranks)).run(100)
    engine.after_lookup = daemon.stop
    assert [engine.run(100), engine.run(100)] == [96, 0]


def image(word, at=40):
    return {"multimodal_hashes": [[7] * 7 + [word]], "multimodal_positions": [at], "multimodal_lengths": [8]}


def lora(number, seed, sent=True):
    weights = torch.full((4,), float(seed)) if sent else None
    return {"lora_task_id": number, "lora_weights": weights, "lora_config": torch.zeros(3), "adapter": str(seed)}


def test_salts_images_adapters_and_weights_are_kept_apart(start, saved):
    engine, owners = start(), [{}, {"cache_salt": "A"}, {"cache_salt": "B"}, lora(1, 1), lora(2, 2), image(1), image(2)]
    assert [engine.run(100, **owner) for owner in owners] == [0, 0, 0, 0, 0, 32, 32]
    assert [engine.run(100, **owner) for owner in [*owners, lora(1, 1, sent=False)]] == [96] * 8
    restarted = start()
    assert [restarted.run(100, **owner) for owner in (lora(1, 3), lora(5, 1))] == [0, 96]
    assert start(saved(seed=1)).run(100) == 0


def test_a_hit_never_ends_within_an_image(start):
    engine = start()
    assert [engine.run(120, **image(1, at=90)) for _ in range(2)] == [0, 88]


def test_when_the_engine_takes_less_than_it_was_offered_only_what_it_computed_is_saved(start):
    engine = start()
    assert [engine.run(100), engine.run(161, 65, takes=0), engine.run(200)] == [0, 0, 160]


def test_without_identity_the_model_notices_wrong_kv(start):
    engine = start()
    with mock.patch("kvloom.engines.trtllm.identity.Media", lambda _, *place: kvloom.Media("x", *place)):
        engine.run(100, **image(1))
        with pytest.raises(AssertionError, match="wrong KV"):
            engine.run(100, **image(2))


def test_what_cannot_be_identified_bypasses_the_cache(start, saved):
    engine = start()
    engine.run(100), engine.run(100, **lora(1, 1))
    doubtful = [lora(1, 2), lora(1, 1, sent=False), lora(9, 1, sent=False), {"position_ids": [*range(100)]}]
    assert [engine.run(100, **fields) for fields in doubtful] == [0] * 4
    assert engine.scheduler.bypasses == {"adapter": 3, "positions": 1}
    takes_images = start(saved(vision_config={}))
    assert [takes_images.run(100, **fields) for fields in ({}, {}, image(1), image(1))] == [0, 0, 0, 96]


@pytest.mark.parametrize(
    ("change", "cause"), [({"pipeline_parallel_size": 2}, "pipeline"), ({"load_format": "dummy"}, "own")]
)
def test_an_engine_that_is_not_supported_is_refused(start, change, cause):
    with pytest.raises(ValueError, match=cause):
        start(**change)


@pytest.mark.parametrize("config", [{"sliding_window": 64}, {"is_encoder_decoder": True}])
def test_a_model_that_is_not_supported_is_refused(start, saved, config):
    with pytest.raises(ValueError, match="does not support"):
        start(saved(**config))


@pytest.fixture
def hub(tmp_path, monkeypatch):
    return HubCache(tmp_path / "hub").make_default(monkeypatch)


def reasons(daemon, count):
    wait_until(lambda: len(Admin(daemon.address).requests()["requests"]) == count)
    return {one["reason"] for one in Admin(daemon.address).requests()["requests"]}


def moment():
    """A time that is clearly between the changes of files before and after it."""
    time.sleep(0.06)
    now = time.time()
    time.sleep(0.06)
    return now


def test_processor_options_adapter_paths_and_context_logits_count_though_the_lookup_hides_them(start):
    def options(name):
        return image(1) | {"py_multimodal_data": {"mm_processor_kwargs_hash": name}}

    engine = start()
    assert [engine.run(100, **options(name)) for name in ("small", "large", "small", None)] == [0, 32, 96, 0]
    assert [engine.run(100, **lora(1, 1, sent=path == "a"), py_lora_path=path) for path in "aab"] == [0, 96, 0]
    assert [engine.run(100, py_return_context_logits=wants) for wants in (False, False, True)] == [32, 96, 0]
    assert not engine.scheduler.whole_requests


def test_the_identity_is_of_the_commit_that_was_loaded_though_the_branch_has_moved(start, llama, saved, hub, daemon):
    new = saved(seed=1)
    loaded, main = hub.download("team/model", llama), hub.download("team/model", new)
    assert start("team/model", loaded=[loaded]).run(100) == 0
    assert [start(new).run(100), start(llama).run(100), start("team/model", loaded=[main]).run(100)] == [0, 96, 96]
    assert "no_identity" not in reasons(daemon, 4)
    assert [start("team/model", revision=revision).run(100) for revision in (loaded.name, None)] == [96, 0]
    assert "no_identity" in reasons(daemon, 6)


def test_ranks_that_loaded_different_commits_share_kv_with_neither(start, llama, saved):
    other = saved(seed=1)
    engines = [start(ranks=2, loaded=folders) for folders in ([llama, other], [llama, llama], [other, other])]
    assert len({engine.workers[0].cache.model for engine in engines}) == 3
    assert all(engine.workers[0].cache.model == engine.workers[1].cache.model for engine in engines)


def test_only_the_files_that_the_engine_reads_count(start, llama, tmp_path):
    start().run(100)
    copy = shutil.copytree(llama, tmp_path / "copy")
    for name in ("training_args.bin", "convert.py", "consolidated.safetensors"):
        (copy / name).write_text("unread")
    assert start(copy).run(100) == 96
    (copy / "params.json").write_text("{}")
    assert start(copy, checkpoint_format="mistral").run(100) == 0
    (copy / "more.safetensors").write_text("read, though no index names it")
    assert start(copy).run(100) == 0


@pytest.mark.parametrize("stray", [False, True])
def test_what_the_first_release_stored_still_hits(start, llama, tmp_path, stray):
    copy = shutil.copytree(llama, tmp_path / "copy")
    if stray:
        (copy / "training_args.bin").write_text("unread")
    files = [*copy.glob("*.safetensors"), *copy.glob("*.bin")]
    first = Identity(files_fingerprint(file_digests(files), json.loads((copy / "config.json").read_bytes())))
    with mock.patch("kvloom.engines.trtllm.identity.identify_weights", return_value=first):
        start(copy, ranks=2).run(100)
    engine = start(copy, ranks=2)
    assert [engine.run(200), engine.run(200)] == [96, 192]


def test_a_chmod_during_the_start_loses_nothing_and_new_weights_get_no_lasting_name(start, saved, daemon):
    model, other = saved(seed=2), saved(seed=3)
    start(model, started=moment()).run(100)
    started = moment()
    for file in model.iterdir():
        file.chmod(0o664)
    assert start(model, started=started).run(100) == 96
    started = moment()
    shutil.copy2(other / "model.safetensors", model)  # in place, and with an old modification time
    engine = start(model, started=started)
    assert [engine.run(100), engine.run(100), start(other).run(100)] == [0, 96, 0]
    assert "no_identity" in reasons(daemon, 5)


def test_kv_leaves_every_tier_when_the_last_claim_on_it_ends(start, daemon, monkeypatch, tmp_path):
    daemon.stop()
    daemon.flags += ["--disk", str(tmp_path)]
    daemon.start()
    lasting = start()
    monkeypatch.setenv("KVLOOM_TTL", "4s")
    brief = start()
    assert [engine.run(100, cache_salt="shared") for engine in (brief, lasting)] == [0, 96]
    assert lasting.workers[0].cache.flush()
    kept = records(tmp_path)
    brief.run(100, cache_salt="brief")
    assert brief.workers[0].cache.flush() and len(records(tmp_path)) == 2 * len(kept)
    wait_until(lambda: records(tmp_path) == kept)
    assert [lasting.run(100, cache_salt=salt) for salt in ("brief", "shared")] == [0, 96]
