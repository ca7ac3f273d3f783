"""A real engine with a pool of 20 blocks and vLLM's default failure policy, on a daemon that is made to fail."""

import shutil
import signal
import threading
import time

import pytest

import kvloom
from kvloom.client.rpc import MAX_RETRY_SECONDS
from kvloom.core import record

from support import MODEL, records, wait_until
from vllm_engine import COLD, connector, same, tokens

BLOCK_BYTES = 128 * 2 * 2 * 64 * 2 * 4


# vLLM turns async scheduling off on a CPU.
ASYNC = """
from vllm.platforms.cpu import CpuPlatform
check = CpuPlatform.check_and_update_config
CpuPlatform.check_and_update_config = staticmethod(
    lambda config: check(config) or setattr(config.scheduler_config, "async_scheduling", True)
)
"""


@pytest.fixture(scope="module", params=[False, True], ids=["one step at a time", "async scheduling"])
def vllm(request, start_for_module, llama, daemon):
    daemon.stop()
    shutil.rmtree(f"{daemon.folder}/v1", ignore_errors=True)
    daemon.start()
    options = {"kv_cache_memory_bytes": 20 * BLOCK_BYTES, "max_model_len": 2048}
    vllm = start_for_module(llama, connector(address=daemon.address, timeout=1), first=ASYNC * request.param, **options)
    assert vllm.run("result = driver.scheduler.vllm_config.max_concurrent_batches") == 1 + request.param
    yield vllm
    vllm.close()


@pytest.fixture
def observer(daemon):
    with kvloom.Cache(MODEL, address=daemon.address) as cache:
        yield cache


def reconnected(vllm):
    wait_until(lambda: vllm.check({"tokens": tokens(300, seed=99)}) == [256])


def test_a_damaged_record_shortens_the_hit_and_is_repaired(vllm, daemon, observer):
    vllm.check(request := {"tokens": tokens(1100)})
    observer.flush()
    (third,) = (
        path for path in records(daemon.folder) if b'"position":"512"' in path.read_bytes()[: record.HEADER_BYTES]
    )
    third.write_bytes(third.read_bytes()[:-4] + b"flaw")
    daemon.stop()
    daemon.start()
    reconnected(vllm)
    assert vllm.generate(request | {"params": {"kvloom.skip_save": True}})[0]["kvloom"]["tiers"] == {"disk": 512}
    assert [vllm.check(request) for _ in range(2)] == [[512], [1024]]


@pytest.mark.parametrize("reached", [0, 512])
def test_a_load_that_fails_after_its_lookup_is_recomputed_from_there_and_no_junk_is_saved(vllm, reached):
    vllm.check({"tokens": tokens(1100, seed=1)})
    vllm.run(
        "import kvloom\ndriver.retrieve = whole = kvloom.Cache.retrieve\n"
        f"kvloom.Cache.retrieve = lambda *args, skip, limit: whole(*args, skip=skip, limit={reached})"
    )
    longer = {"tokens": tokens(1100, seed=1) + tokens(300, seed=reached)}
    vllm.generate({"tokens": tokens(2000, seed=2), "params": COLD})  # leaves other KV in the blocks
    assert vllm.check(longer) == [reached]
    vllm.run("import kvloom\nkvloom.Cache.retrieve = driver.retrieve")
    assert vllm.check(longer) == [1280]


def test_a_slow_save_gets_its_own_bytes_though_its_blocks_are_given_away(vllm):
    def stored_right(seed):
        vllm.settle()
        first, second = ({"tokens": tokens(2000, seed + n), "sampling": {"max_tokens": 1}} for n in range(2))
        vllm.generate(first)
        vllm.generate(second | {"params": COLD})
        time.sleep(1)
        return same(*(vllm.generate(first | {"params": params})[0] for params in ({}, COLD)))

    vllm.run(
        "import time, kvloom\ndriver.store = store = kvloom.Cache.store\n"
        "kvloom.Cache.store = lambda *args, **more: time.sleep(0.7) or store(*args, **more)"
    )
    assert stored_right(10)
    refs = "driver.scheduler.connector._scheduler._references"
    vllm.run(f"from unittest import mock\ndriver.pool, {refs}._block_pool = {refs}._block_pool, mock.Mock()")
    unguarded = stored_right(20)
    vllm.run(f"import kvloom\ndriver.settle()\nkvloom.Cache.store, {refs}._block_pool = driver.store, driver.pool")
    assert not unguarded


def test_preempted_requests_resume_from_the_cache_with_the_same_tokens(vllm):
    requests = [{"tokens": tokens(505, seed), "sampling": {"max_tokens": 150}} for seed in range(30, 34)]
    hits = vllm.metric("vllm:num_preemptions")
    got = vllm.generate(*requests)
    assert vllm.metric("vllm:num_preemptions") > hits
    assert all(map(same, got, vllm.generate(*(request | {"params": COLD} for request in requests))))
    chats = [{"tokens": r["tokens"] + answer["tokens"]} for r, answer in zip(requests, got, strict=True)]
    assert vllm.check(*chats) == [512] * 4


def test_loads_that_together_fill_the_pool_all_finish(vllm):
    requests = [{"tokens": tokens(1025, seed), "sampling": {"max_tokens": 140}} for seed in range(40, 46)]
    vllm.generate(*requests)
    assert vllm.check(*requests) == [1024] * 6


def test_a_thousand_aborted_requests_leave_no_lease_and_no_block(vllm, observer):
    vllm.generate(request := {"tokens": tokens(520, seed=50), "sampling": {"max_tokens": 50}})
    vllm.abort_at_every_stage(*[request] * 1000)
    wait_until(lambda: not observer.stats()["leases"])
    assert observer.stats()["expired_pins"] == 0 and vllm.check(request) == [512]


def test_a_paused_daemon_delays_no_request_past_its_timeout(vllm, daemon):
    (cold,) = vllm.generate(request := {"tokens": tokens(600, seed=60)})
    daemon.process.send_signal(signal.SIGSTOP)
    try:
        answers = [vllm.generate(request)[0] for _ in range(3)]
    finally:
        daemon.process.send_signal(signal.SIGCONT)
    assert all(same(answer, cold) and not answer["cached"] for answer in answers)
    assert vllm.metric("vllm:kvloom_faults", reason="timeout")
    assert all(answer["kvloom"]["reason"].startswith("fault: ") for answer in answers)
    reconnected(vllm)


def test_killing_the_daemon_under_traffic_fails_no_request_and_changes_no_token(vllm, daemon):
    requests = [{"tokens": tokens(600 + 100 * seed, 70 + seed)} for seed in range(8)]
    wanted = vllm.generate(*(request | {"params": COLD} for request in requests))
    loaded = 0

    def kill_again_and_again():
        for turn in range(6):
            time.sleep(0.7 + 0.13 * turn)
            daemon.stop()
            daemon.start()

    (killer := threading.Thread(target=kill_again_and_again)).start()
    try:
        while killer.is_alive():
            got = vllm.generate(*requests)
            assert all(map(same, got, wanted))
            loaded += sum(answer["cached"] for answer in got)
    finally:
        killer.join()
    assert loaded
    reconnected(vllm)


def test_caching_resumes_unaided_when_the_daemon_is_back_after_a_long_absence(vllm, daemon, observer, request):
    if "async" in request.node.name:
        pytest.skip("once is enough")
    daemon.stop()
    assert vllm.check({"tokens": tokens(300, seed=99)}) == [0] and not observer.stats()["healthy"]
    time.sleep(8 * MAX_RETRY_SECONDS)  # the pause between attempts to connect has reached its limit by then
    daemon.start()
    reconnected(vllm)
    wait_until(lambda: observer.stats()["healthy"])
