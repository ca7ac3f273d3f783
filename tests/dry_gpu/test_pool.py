"""vLLM's own pool and the daemon's RAM add up, and a late save never stores wrong KV."""

import contextlib
import itertools
import random
import threading
import time
from unittest import mock

import pytest
from vllm.config import KVEventsConfig

import kvloom
from kvloom.engines.vllm import late_saves
from kvloom.engines.vllm import pool as pool_module
from kvloom.engines.vllm.features import kv_events
from kvloom.engines.vllm.pool import CachedChunk

from dry_gpu.conftest import NO_PREFAULT
from dry_gpu.context import make_prompt
from dry_gpu.models import CASES
from support import wait_until

TINY = CASES["qwen3-moe"].with_config(num_hidden_layers=1, num_key_value_heads=1).with_flags("", block_size=16)
WINDOW = CASES["gpt-oss"].with_config(num_hidden_layers=2).with_flags("", block_size=16)
HYBRID = CASES["qwen3-next"].with_config(num_hidden_layers=4)
LENGTH = 1025  # of a prompt: four chunks, and the token that vLLM must compute
POOL_BLOCKS = 4 * 65 + 8  # four prompts
TWO_RANKS = {"distributed_executor_backend": "mp", "tensor_parallel_size": 2}
NO_SAVE = {"kvloom.skip_save": True}


class Pressed:
    """An engine whose daemon has about as much RAM as its pool has."""

    def __init__(self, engine, daemon):
        self.engine = engine
        self.daemon = daemon
        self.admin = kvloom.Admin(daemon.address)
        self.scheduler = engine.core.scheduler.connector._scheduler
        self.length = LENGTH

    @property
    def worker(self):
        return self.engine.worker.model_runner.kv_connector.kv_connector._worker

    def send(self, *seeds, **options):
        """Run one prompt after the other. Return the tokens of each that were not computed."""
        prompts = [make_prompt(self.length, seed) for seed in seeds]
        return [self.engine.hits(self.engine.generate(prompt, **options))[0] for prompt in prompts]


@pytest.fixture
def press(start, start_daemon, socket_path, monkeypatch):
    monkeypatch.setattr(late_saves, "MAX_WAIT_SECONDS", 10)
    # What is declined depends on whether the pool's news or a save reaches the daemon first.
    monkeypatch.setattr(pool_module.ThreadPool, "submit", _run_pool_updates_at_once(pool_module.ThreadPool.submit))

    def press(case=TINY, blocks=POOL_BLOCKS, ram_share=1.0, **flags):
        flags = {"max_model_len": 2048, "num_gpu_blocks_override": blocks} | case.flags | flags
        engine = start(case.config, {"address": socket_path}, **flags)
        memory = int(ram_share * engine.core.scheduler.connector._scheduler.pool.pool_bytes)
        pressed = Pressed(engine, start_daemon("--memory", memory, "--chunk-size", 256, first=NO_PREFAULT))
        num_clients = engine.config.parallel_config.world_size + 2  # with the scheduler, and this
        wait_until(lambda: pressed.admin.status()["clients"] >= num_clients)
        return pressed

    return press


def _run_pool_updates_at_once(submit):
    def submit_and_wait(threads, job, *args, **more):
        future = submit(threads, job, *args, **more)
        if getattr(job, "__name__", "") == "_send":
            future.result()
        return future

    return submit_and_wait


@pytest.mark.parametrize(
    ("case", "blocks", "length", "num_prompts"),
    [
        pytest.param(TINY, POOL_BLOCKS, LENGTH, 6, id="dense"),
        pytest.param(WINDOW, 1000, 1793, 11, id="window"),
        pytest.param(HYBRID, 60, 1160, 15, id="hybrid"),
    ],
)
def test_prompts_that_fit_only_in_both_all_hit(press, case, blocks, length, num_prompts):
    pressed = press(case, blocks)
    pressed.length = length
    seeds = range(num_prompts)
    pressed.send(*seeds)
    assert min(pressed.send(*seeds, *seeds)) >= length - 17
    assert pressed.admin.status()["late_saves"] > 0

    with mock.patch.object(pressed.scheduler.pool, "_why_sizes_do_not_add_up", return_value="of the control"):
        pressed.engine.forget()
        seeds = range(100, 100 + num_prompts)
        pressed.send(*seeds)
        assert min(pressed.send(*seeds)) < length - 17
    assert not pressed.engine.wrong_layers()


def test_requests_that_come_together_hit_and_leave_no_block_in_use(press):
    pressed = press(blocks=2 * POOL_BLOCKS, max_num_batched_tokens=512)
    engine = pressed.engine
    for _ in range(3):
        hits = []
        for first in range(0, 12, 3):
            batch = [engine.add(make_prompt(LENGTH, seed), max_tokens=8) for seed in range(first, first + 3)]
            engine.finish()
            hits += [engine.hits(completion)[0] for completion in batch]
    assert min(hits) == LENGTH - 1
    assert not engine.wrong_layers()
    assert engine.core.scheduler.kv_cache_manager.block_pool.get_num_free_blocks() == 2 * POOL_BLOCKS - 1


@pytest.mark.parametrize(
    ("case", "blocks", "flags"),
    [
        pytest.param(TINY.with_config(num_key_value_heads=2), 400, TWO_RANKS, id="two ranks"),
        pytest.param(CASES["qwen3-next-mtp"], 70, {"ram_share": 0.4}, id="hybrid with MTP"),
    ],
)
def test_chats_that_overflow_both_read_no_wrong_byte(press, case, blocks, flags):
    pressed = press(case, blocks, max_num_batched_tokens=1200, **flags)
    engine = pressed.engine
    draw = random.Random(0)
    chats = [make_prompt(300) + make_prompt(900, seed) for seed in range(1, 13)]
    num_loaded = 0
    for _ in range(12):
        turns = {index: engine.add(chats[index], max_tokens=5) for index in draw.sample(range(len(chats)), 4)}
        num_loaded += sum(reply["exact_tokens"] for reply in engine.finish())
        for index, completion in turns.items():
            chats[index] += completion.tokens + make_prompt(60, index)
    assert num_loaded and pressed.admin.status()["late_saves"]
    assert not engine.wrong_layers() and not pressed.scheduler._client.faults
    assert engine.core.scheduler.kv_cache_manager.block_pool.get_num_free_blocks() == blocks - 1


def test_no_step_waits_for_a_late_save_and_a_request_only_for_a_while(press, monkeypatch):
    pressed = press()
    engine = pressed.engine
    pressed.send(*range(6))
    decoding = engine.add(make_prompt(20, seed=50), max_tokens=40)
    while not decoding.tokens:
        engine.step()
    may_store = threading.Event()
    monkeypatch.setattr(kvloom.Cache, "store_late", lambda *_: may_store.wait())
    try:
        waiting = engine.add(make_prompt(LENGTH, seed=51), kv_transfer_params=NO_SAVE)
        while decoding.reply is None:
            engine.step()
        assert not waiting.tokens
        pressed.scheduler.pool.demand.admissions[waiting.req_id].deadline = 0.0
        while waiting.reply is None:
            engine.step()
        assert engine.core.reset_prefix_cache()  # which the late save's references must not prevent
    finally:
        may_store.set()
    engine.finish()
    assert engine.core.scheduler.kv_cache_manager.block_pool.get_num_free_blocks() == POOL_BLOCKS - 1


@contextlib.contextmanager
def blocked_late_saves(after=0):
    """Let so many late saves run, and no more until the block ends."""
    may_store = threading.Event()
    store_late = kvloom.Cache.store_late
    calls = itertools.count()

    def store_when_allowed(*args):
        if next(calls) >= after:
            may_store.wait()
        store_late(*args)

    with mock.patch.object(kvloom.Cache, "store_late", store_when_allowed):
        try:
            yield
        finally:
            may_store.set()


def test_requests_that_all_need_a_block_at_once_go_on_during_a_late_save(press):
    pressed = press(max_num_batched_tokens=256)
    engine = pressed.engine
    pressed.send(*range(6))
    decoding = [engine.add(make_prompt(4, seed), max_tokens=30) for seed in range(50, 82)]
    while not all(completion.tokens for completion in decoding):
        engine.step()
    before = [len(completion.tokens) for completion in decoding]
    # The margin covers all free blocks, as it does in a busy engine.
    with blocked_late_saves(), mock.patch.multiple(late_saves, MARGIN_OF_RAM=1, MARGIN_OF_POOL=1):
        for _ in range(20):
            engine.step()
        assert pressed.scheduler.late_saves.running
        assert [len(completion.tokens) - 20 for completion in decoding] == before
    engine.finish()


def test_a_long_late_save_gives_its_blocks_back_piece_by_piece(press):
    pressed = press(max_num_batched_tokens=256, max_model_len=4096)
    engine = pressed.engine
    pool = engine.core.scheduler.kv_cache_manager.block_pool
    engine.generate(long_prompt := make_prompt(14 * 256 + 1, seed=50))
    engine.forget()
    pressed.send(*range(4))
    running = pressed.scheduler.late_saves.running
    with blocked_late_saves(after=6):
        engine.add(long_prompt)
        while sum(len(save.chunks) for save in running.values()) < 7:
            engine.step()
        wait_until(lambda: engine.step() or pool.get_num_free_blocks() >= 8 * 16)
        assert running
    engine.finish()
    assert not engine.wrong_layers()


def test_a_request_that_was_long_in_the_queue_evicts_no_unsaved_chunk(press, monkeypatch):
    pressed = press(ram_share=3.0)
    engine = pressed.engine
    pressed.send(*range(14))
    for seed in range(8):
        engine.add(make_prompt(LENGTH, seed), max_tokens=30)
    while len(engine.core.scheduler.running) < 4:
        engine.step()
    monkeypatch.setattr(late_saves, "time", mock.Mock(monotonic=lambda: time.monotonic() + 60))
    cached = pressed.scheduler.pool.cached
    release = cached.release
    were_intact = []
    monkeypatch.setattr(cached, "release", lambda chunk: were_intact.append(chunk.is_intact) or release(chunk))
    engine.finish()
    assert were_intact and all(were_intact)


def test_a_daemon_that_restarts_during_a_late_save_gets_no_wrong_kv_and_adds_up_again(press, start_daemon):
    pressed = press()
    engine = pressed.engine
    pressed.send(*range(6))
    memory = pressed.scheduler._client.memory_capacity
    with blocked_late_saves():
        engine.add(make_prompt(LENGTH, seed=0))
        while not pressed.scheduler.late_saves.running:
            engine.step()
        pressed.daemon.stop()
        admin = kvloom.Admin(start_daemon("--memory", memory, "--chunk-size", 256, first=NO_PREFAULT).address)
    engine.finish()
    wait_until(lambda: pressed.send(0) and admin.status()["clients"] >= 3)
    seeds = range(100, 106)
    pressed.send(*range(6), *seeds)
    assert min(pressed.send(*seeds)) == LENGTH - 1
    assert admin.status()["late_saves"] and not engine.wrong_layers()
    assert engine.core.scheduler.kv_cache_manager.block_pool.get_num_free_blocks() == POOL_BLOCKS - 1


@pytest.mark.parametrize(("case", "blocks"), [(TINY, 200), (WINDOW, 260)], ids=["dense", "window"])
def test_preemptions_aborts_and_resets_beside_late_saves_read_no_wrong_byte(press, case, blocks):
    pressed = press(case, blocks, max_num_batched_tokens=512, scheduler_reserve_full_isl=False)
    engine = pressed.engine
    scheduler = engine.core.scheduler
    draw = random.Random(0)
    requests = []
    for turn in range(10):
        batch = [engine.add(make_prompt(780, seed), max_tokens=24) for seed in draw.sample(range(9), 5)]
        requests += [scheduler.requests[completion.req_id] for completion in batch]
        for _ in range(draw.randrange(8)):
            engine.step()
        if turn % 3 == 1:
            engine.core.abort_requests([draw.choice(batch).req_id])
        if turn == 6:
            engine.core.reset_prefix_cache()
        engine.finish()
    assert any(request.num_preemptions for request in requests) and pressed.admin.status()["late_saves"]
    assert not engine.wrong_layers() and not pressed.scheduler._client.faults
    assert scheduler.kv_cache_manager.block_pool.get_num_free_blocks() == blocks - 1
    demand = pressed.scheduler.pool.demand
    assert not (demand.admissions or demand.running or demand.prefills)


def test_a_prompt_whose_first_block_vllm_has_evicted_is_saved_and_hits(press):
    pressed = press()
    pool = pressed.scheduler.pool
    manager = pressed.engine.core.scheduler.kv_cache_manager
    hits = []
    for seed, is_control in ((0, False), (100, True)):
        pressed.engine.forget()
        pressed.send(*range(seed + 1, seed + 9), seed, seed + 9)  # RAM has none of the last but one
        blocks, _, _ = manager.get_computed_blocks(pressed.engine._make_request(make_prompt(LENGTH, seed)))
        first_chunk = pool.cached.by_last_block[blocks.blocks[0][15].block_id]
        pressed.scheduler.late_saves._start_late_save([first_chunk], set())
        pressed.engine.finish()
        manager.evict_blocks({blocks.blocks[0][0].block_id})
        if is_control:
            mock.patch.object(pressed.scheduler.late_saves, "_waits_for_rescue", return_value=False).start()
        hits += pressed.send(seed)
    assert hits == [LENGTH - 1, 256]
    assert not pressed.engine.wrong_layers()


def reuse_blocks_unseen(pressed):
    pool = pressed.scheduler.pool
    blind = {"must_wait": lambda *_: False, "_start_late_save": lambda *_: None}
    with mock.patch.multiple(pressed.scheduler.late_saves, **blind), mock.patch.object(pool.cached, "release"):
        pressed.send(*range(20, 24), kv_transfer_params=NO_SAVE)
    return mock.patch.object(CachedChunk, "is_intact", True)


def discard_pages(pressed):
    pressed.worker._weight_watch._before_unmap()
    pressed.engine.core.collective_rpc("spoil_pages")
    return mock.patch.object(pressed.worker, "_pages_lost_after", -1)


@pytest.mark.parametrize("spoil", [reuse_blocks_unseen, discard_pages])
def test_a_late_save_copies_no_block_that_has_lost_its_kv(press, spoil):
    pressed = press()
    for first_seed, is_control in ((0, False), (100, True)):
        pressed.engine.forget()
        seeds = range(first_seed, first_seed + 6)
        pressed.send(*seeds)
        without_the_guard = spoil(pressed)
        if is_control:
            without_the_guard.start()
        pressed.send(*range(first_seed + 30, first_seed + 35), kv_transfer_params=NO_SAVE)
        pressed.send(*reversed(seeds))
        assert bool(pressed.engine.wrong_layers()) == is_control


def test_only_what_every_rank_has_vouched_for_is_cached(press):
    pressed = press()
    cached = pressed.scheduler.pool.cached.by_last_block
    pressed.send(0, kv_transfer_params=NO_SAVE)
    with mock.patch("kvloom.engines.vllm.copies.CopyTask.is_valid", return_value=False):
        pressed.send(1)
    assert not cached
    pressed.send(2)
    assert [chunk.is_verified for chunk in cached.values()] == [True] * 4
    pressed.scheduler.reset_cache()  # as after new weights
    assert not pressed.scheduler.pool.cached.by_last_block


def test_a_hand_off_under_pressure_leaves_its_kv_in_ram(press):
    pressed = press()
    pressed.send(*range(8))
    cache = pressed.scheduler._finder.caches[0]

    def tokens_in_ram(seed):
        with cache.lookup(kvloom.Prompt(make_prompt(LENGTH, seed))) as hit:
            return hit.tokens

    pressed.send(20, 21)
    assert tokens_in_ram(20) == 0
    pressed.send(30, kv_transfer_params={"do_remote_decode": True})
    pressed.send(31)
    assert tokens_in_ram(30) == LENGTH - 1


def test_a_late_save_is_published_to_routers(press, monkeypatch):
    monkeypatch.setattr(kv_events, "LOAD_SECONDS", 0)
    monkeypatch.setattr(kv_events, "POLL_SECONDS", 0.01)
    pressed = press(kv_events_config=KVEventsConfig(enable_kv_cache_events=True, publisher="null"))
    publisher = pressed.scheduler.event_publisher
    monkeypatch.setattr(kv_events.KVEventPublisher, "expects_events", False)
    monkeypatch.setattr(publisher, "take_events", list)
    first_chunk = make_prompt(256, seed=1)

    def count(kind):
        stored = [event for event in list(publisher._events) if getattr(event, "token_ids", None) == first_chunk]
        events = [event for event in list(publisher._events) if stored and event.block_hashes == stored[0].block_hashes]
        return sum(type(event).__name__ == kind for event in events)

    pressed.send(0, 1, 2, 3)
    wait_until(lambda: count("BlockStored") == 1)
    pressed.send(4)
    wait_until(lambda: count("BlockRemoved") == 1)
    pressed.send(5)
    wait_until(lambda: count("BlockStored") == 2)


def test_a_prompt_larger_than_ram_hits_whole_from_the_disk(start, tmp_path):
    settings = {"memory": 8 * 256 * 512, "disk": str(tmp_path / "kv"), "always_load": True}
    engine = start(TINY.config, settings, max_model_len=8192, num_gpu_blocks_override=256)
    engine.generate(prompt := make_prompt(24 * 256 + 1))
    engine.forget()
    assert engine.generate(prompt).reply["exact_tokens"] == 24 * 256
    assert not engine.wrong_layers()


def test_the_default_memory_follows_the_pool_within_a_share_of_the_machine(start, monkeypatch):
    from kvloom.engines.vllm.startup import memory

    monkeypatch.setattr(memory, "MIN_BYTES", 0)
    engine = start(TINY.config, {}, block_size=16, max_model_len=2048, num_gpu_blocks_override=1024)
    client = engine.core.scheduler.connector._client
    assert client.memory_capacity == 2 * 1024 * 16 * 512
    engine.generate(make_prompt(10))
    assert engine.core.scheduler.connector._scheduler.pool.pool_bytes == 1024 * 16 * 512

    kv_cache_config = engine.core.scheduler.kv_cache_config
    monkeypatch.setattr(memory.host, "memory_share", lambda num_gpus: 3 << 20)
    assert memory.with_default_memory({}, engine.config, kv_cache_config) == {"memory": 3 << 20}
    assert memory.with_default_memory({"address": "/s"}, engine.config, kv_cache_config) == {"address": "/s"}
    monkeypatch.setenv("KVLOOM_MEMORY", "5MiB")
    assert memory.with_default_memory({}, engine.config, kv_cache_config) == {}
