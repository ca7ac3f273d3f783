"""Two real engines on separate daemons."""

import subprocess
import sys
import tempfile
from pathlib import Path

import openai
import pytest

import services
from support import Daemon, wait_until
from vllm_engine import COLD, connector, same, tokens
from vllm_serve import serve

EVENTS = """
import vllm.distributed.kv_events as events
events.seen = []
events.NullEventPublisher.publish = lambda self, batch: events.seen.extend(batch.events)
"""
SEEN = """
from vllm.distributed import kv_events
result = [(type(one).__name__, one.medium, one.block_hashes, getattr(one, "token_ids", None))
          for one in kv_events.seen if hasattr(one, "medium")]
"""


@pytest.fixture(scope="module")
def folder(module_cleanup):
    return Path(module_cleanup.enter_context(tempfile.TemporaryDirectory()))


@pytest.fixture(scope="module")
def cluster(module_cleanup, folder):
    return services.Cluster(module_cleanup, folder)


@pytest.fixture(scope="module")
def nodes(module_cleanup, start_for_module, folder, llama):
    """Two engines. Calling this starts their daemons again, empty, with other flags."""
    daemons = [Daemon(folder / name, "--chunk-size", 256) for name in "ab"]
    for daemon in daemons:
        module_cleanup.callback(daemon.stop)
    events = {"enable_kv_cache_events": True, "publisher": "null"}
    transfers = [connector(address=daemon.address, blend=True, timeout=30, always_load=True) for daemon in daemons]
    engines = [start_for_module(llama, transfer, first=EVENTS, kv_events_config=events) for transfer in transfers]

    def restart(*flags):
        for daemon, engine in zip(daemons, engines, strict=True):
            daemon.stop()
            daemon.flags = ["--chunk-size", "256", "--memory", "64MiB", *flags]
            daemon.start()
            wait_until(lambda engine=engine: engine.generate({"tokens": tokens(32, 999)})[0]["cached"])
        return engines

    return restart


def flush(engine):
    """Its saves first."""
    engine.settle()
    engine.run("driver.scheduler.connector._client.flush()")


@pytest.mark.parametrize("way", ["peer", "cluster", "s3"])
def test_the_second_engine_hits_what_the_first_computed(way, nodes, cluster, cleanup, tmp_path):
    url = (services.S3(cleanup, tmp_path) if way == "s3" else cluster).fresh_url()
    first, second = nodes("--fleet" if way == "peer" else "--remote", url)
    (computed,) = first.generate(request := {"tokens": tokens(1000)})
    flush(first)
    assert second.check(request | {"cache_salt": "another"}) == [0]
    (loaded,) = second.generate(request)
    assert same(loaded, computed) and computed["cached"] == 0
    assert loaded["kvloom"]["tiers"] == {"peer" if way == "peer" else "remote": 992}


def test_it_blends_a_passage_that_only_the_first_has_seen(nodes, cluster):
    first, second = nodes("--fleet", cluster.fresh_url(), "--fleet-blend")
    first.generate({"tokens": (passage := tokens(512, 1))})
    flush(first)
    mixed = {"tokens": [*tokens(30, 2), *passage, *tokens(20, 3)]}
    assert second.generate(mixed | {"cache_salt": "another"})[0]["kvloom"]["blended_tokens"] == 0
    (whole,) = second.generate(mixed | {"params": {"kvloom.blend_ratio": 1, "kvloom.skip_save": True}})
    assert same(whole, second.generate(mixed | {"params": COLD})[0])
    assert whole["kvloom"]["blended_tokens"] == second.generate(mixed)[0]["kvloom"]["blended_tokens"] == 512


def test_kv_events_name_what_the_daemon_holds_by_vllms_own_hashes(nodes):
    engine, _ = nodes()
    engine.generate({"tokens": (prompt := tokens(600, 4))})

    def seen(kind, medium):
        engine.generate({"tokens": [10]}, forget=False)  # offline, nothing else makes it step
        return [event[2:] for event in engine.run(SEEN) if event[:2] == [kind, medium]]

    def ours():
        return [hashes for hashes, ids in seen("BlockStored", "CPU") if ids in (prompt[:256], prompt[256:512])]

    def removed():
        return [hashes for hashes, _ in seen("BlockRemoved", "CPU") if hashes in ours()]

    wait_until(lambda: len(ours()) == 2)
    stored = (event[2:] for event in engine.run(SEEN) if event[0] == "BlockStored")
    own = next(hashes for hashes, ids in stored if ids == prompt[:512])
    assert [name for hashes in ours() for name in hashes] == own and not removed()
    engine.generate({"tokens": prompt})  # after a reset of vLLM's own cache, at which routers forget everything
    wait_until(lambda: len(ours()) == 4)
    assert len(removed()) == 2
    nodes()
    wait_until(lambda: len(removed()) == 4)


def test_lossy_kv_stays_out_of_vllms_own_cache_and_of_exact_requests(start_vllm, llama, tmp_path):
    vllm = start_vllm(llama, connector(codec="int4", remote=f"file://{tmp_path}", memory="3MiB", always_load=True))
    (cold,) = vllm.generate(request := {"tokens": tokens(600)})
    exact = request | {"params": {"kvloom.exact": True, "kvloom.skip_save": True}}

    def lossy():
        flush(vllm)
        vllm.generate({"tokens": tokens(1600, 1)})
        flush(vllm)  # which takes all of the RAM
        (answer,) = vllm.generate(request)
        assert answer["kvloom"]["tiers"] == {"remote": 512} and answer["kvloom"]["codec"] == "int4"
        assert not same(answer, cold)

    lossy()
    assert same(vllm.generate(exact, forget=False)[0], cold)
    vllm.run("from kvloom.engines.vllm.features import approximate\napproximate.make_blocks_private = lambda *_: None")
    lossy()
    assert not same(vllm.generate(exact, forget=False)[0], cold)


def test_a_hit_on_a_tier_slower_than_prefill_is_recomputed_and_the_reply_says_so(nodes, tmp_path, start_vllm, llama):
    first, _ = nodes("--remote", url := f"file://{tmp_path}")
    requests = [{"tokens": tokens(300, seed)} for seed in (5, 6)]
    wanted = first.generate(*requests)
    flush(first)
    slow = "from kvloom.store.tiers.shared_directory import SharedDirectory as D\nimport time\n"
    slow += "D.open = lambda *args, plain=D.open: time.sleep(1.6) or plain(*args)\n"
    slow += "from kvloom.client import cache_client\n"  # one daemon on a thread, which the patch reaches
    slow += "def embedded(settings, daemons=[], start=cache_client.EmbeddedDaemon):\n"
    slow += " daemons[:] = daemons or [start(settings)]\n return daemons[0]\n"
    slow += "cache_client.EmbeddedDaemon = embedded\n"
    slow += "cache_client._link_to_daemon = lambda s, _, link=cache_client._link_to_daemon: link(s, None)"
    vllm = start_vllm(llama, connector(remote=url, timeout=30, memory="64MiB"), first=slow)
    for seed in range(10, 14):
        vllm.generate({"tokens": tokens(1000, seed)})
    got = [vllm.generate(request)[0] for request in requests]
    assert all(map(same, got, wanted)) and [answer["cached"] for answer in got] == [256, 0]
    assert (
        got[1]["kvloom"]["reason"].startswith("too_slow")
        and vllm.metric("vllm:kvloom_bypasses", reason="too_slow") == 1
    )


def test_a_producer_prefills_and_a_consumer_decodes_through_the_example_proxy(llama, cluster, cleanup):
    fleet = cluster.fresh_url()
    port = services.free_port()
    producer, consumer = (
        cleanup.enter_context(serve(llama, connector(role, fleet=fleet, memory="64MiB"), "--skip-tokenizer-init"))
        for role in ("kv_producer", "kv_consumer")
    )
    urls = (str(client.base_url).removesuffix("/v1/") for client in (producer, consumer))
    command = [sys.executable, Path(__file__).parents[3] / "examples/hand_off_proxy.py", f"--port={port}"]
    proxy = cleanup.enter_context(subprocess.Popen([*command, "--prefill", next(urls), "--decode", next(urls)]))
    cleanup.callback(proxy.terminate)
    wait_until(lambda: services.is_port_listening(port))

    def ask(client, length, params=None, **options):
        extra = {"return_token_ids": True, "ignore_eos": True, "kv_transfer_params": params}
        prompt = tokens(length, length)
        return client.completions.create(
            model=str(llama), prompt=prompt, max_tokens=8, temperature=0, extra_body=extra, **options
        )

    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)
    for length, loaded in ((1000, 992), (512, 511), (100, 96), (9, 0)):
        reply = ask(client, length)
        cold = ask(producer, length, COLD)
        assert reply.choices[0].token_ids == cold.choices[0].token_ids
        counts = reply.kv_transfer_params["kvloom"]
        assert (counts["exact_tokens"], counts["reason"]) == (loaded, None)
    assert sum(len(part.choices[0].token_ids) for part in ask(client, 300, stream=True)) == 8
    lost = ask(consumer, 400, {"kvloom.await_tokens": 400})
    assert lost.kv_transfer_params["kvloom"]["reason"].startswith("hand_off") and len(lost.choices[0].token_ids) == 8
