"""What differs between remote tiers: bounds, failover, and what their errors say."""

import http.server
import json
import logging
import os
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import kvloom
from kvloom.core import record
from kvloom.core.threads import ThreadPool
from kvloom.store.tiers import remote
from kvloom.store.tiers.folder import temporary_name

import services
from services import PASSWORD, QUOTED_PASSWORD, backend_of
from support import CHUNK, RECORD, Engine, hit, kvloom_command, prompt, record_of, records, wait_until

FOUR_CHUNKS = prompt(4 * CHUNK)


def fill(cache, request=FOUR_CHUNKS):
    """Store a prompt on the remote tiers alone, and return whether every write succeeded."""
    Engine().store(cache, request, tiers=["remote"])
    return cache.flush()


def record_keys(server):
    return server.call("KEYS", "*:v1:*")


def test_several_tiers_all_get_each_record_and_the_rest_serve_when_one_dies(own_redis, tmp_path, open_cache, engine):
    urls = [own_redis.url, f"file://{tmp_path}/shared"]
    writer = open_cache(remote=urls)
    assert fill(writer)
    assert [writer.stats()[name] for name in ("remote_writes", "remote2_writes", "entries")] == [4, 4, 0]
    cache = open_cache(remote=",".join(urls))
    assert engine.load(cache, FOUR_CHUNKS) == 4 * CHUNK
    assert (cache.stats()["remote_reads"], cache.stats()["remote2_reads"]) == (4, 0)
    own_redis.kill()
    assert engine.load(writer, FOUR_CHUNKS) == 4 * CHUNK
    assert writer.stats()["remote2_reads"] == 4


def test_health_follows_a_server_that_dies_and_returns_with_no_traffic(own_redis, open_cache, engine):
    cache = open_cache(remote=own_redis.url)
    assert fill(cache)
    own_redis.kill()
    wait_until(lambda: "remote" in cache.stats()["trouble"])
    assert engine.store(cache, FOUR_CHUNKS) == 4 * CHUNK
    assert not cache.flush()
    assert hit(cache, prompt(CHUNK, 1)) == 0
    assert cache.stats()["remote_skips"] > 0
    own_redis.start()
    wait_until(lambda: cache.stats()["healthy"])
    other = prompt(CHUNK, 2)
    assert fill(cache, other)
    assert engine.load(cache, other) == CHUNK


def test_a_sentinels_failover_is_followed(cleanup, tmp_path, open_cache, engine):
    group = services.Sentinel(cleanup, tmp_path, down_after_ms=500)
    cache = open_cache(remote=group.url)
    assert fill(cache)
    wait_until(lambda: len(record_keys(group.servers[1])) == 4 and group.sentinel.call("SENTINEL", "REPLICAS", "main"))
    group.servers[0].kill()
    wait_until(lambda: engine.load(cache, FOUR_CHUNKS) == 4 * CHUNK, 60)
    wait_until(lambda: fill(cache, prompt(CHUNK, 1)))


def test_a_cluster_spreads_the_records_and_one_paused_node_shows_in_health(service, open_cache, engine):
    cluster = service("cluster")
    before = [len(record_keys(server)) for server in cluster.servers]
    cache = open_cache(remote=cluster.fresh_url())
    long = prompt(30 * CHUNK)
    assert fill(cache, long)
    assert all(len(record_keys(server)) > size for server, size in zip(cluster.servers, before, strict=True))
    cluster.servers[2].pause()
    try:
        wait_until(lambda: not cache.stats()["healthy"])
        assert engine.load(cache, long) == 0
    finally:
        cluster.servers[2].resume()
    wait_until(lambda: engine.load(cache, long) == 30 * CHUNK)


def test_a_write_follows_a_slot_that_has_moved(cleanup, tmp_path):
    cluster = services.Cluster(cleanup, tmp_path)
    key = b"key"
    backend = backend_of(cluster.url)
    backend.put(key, [memoryview(b"old")])
    source, target, _ = sorted(cluster.servers, key=lambda server: -server.call("DBSIZE"))
    slot = source.call("CLUSTER", "KEYSLOT", source.call("RANDOMKEY"))
    backend.delete([key])
    target.call("CLUSTER", "SETSLOT", slot, "IMPORTING", source.call("CLUSTER", "MYID"))
    for server in (target, source):
        server.call("CLUSTER", "SETSLOT", slot, "NODE", target.call("CLUSTER", "MYID"))
    backend.put(key, [memoryview(b"new")])
    assert backend.heads([key]) == [(b"new", 3)]
    assert target.call("DBSIZE") == 1


def test_a_record_too_large_for_one_put_goes_in_parts(service, monkeypatch):
    monkeypatch.setattr("kvloom.store.tiers.object_store.MAX_PUT_BYTES", 1 << 20)
    backend = backend_of(service("s3").fresh_url())
    data = os.urandom(6 << 20)
    backend.put(b"key", [memoryview(data)])
    with backend.open(b"key") as stream:
        assert stream.read() == data


def test_a_bucket_that_hides_missing_keys_reports_an_error_that_names_the_permission(cleanup, open_cache):
    class Denying(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(403)
            self.end_headers()
            self.wfile.write(b"<Error><Code>AccessDenied</Code></Error>")

    server = cleanup.enter_context(http.server.HTTPServer(("127.0.0.1", 0), Denying))
    ThreadPool("s3", 1).submit(server.serve_forever)
    cleanup.callback(server.shutdown)
    cache = open_cache(remote=f"s3://key:dummy@bucket?endpoint=http://127.0.0.1:{server.server_port}&region=us-east-1")
    wait_until(lambda: "s3:ListBucket" in cache.stats()["trouble"].get("remote", ""))


def test_redis_keeps_whole_records_within_its_memory_and_each_has_an_expiry(own_redis, open_cache, engine):
    cache = open_cache(remote=f"{own_redis.url}ttl=2h")
    assert fill(cache)
    assert [7100 < own_redis.call("TTL", key) <= 7200 for key in record_keys(own_redis)] == [True] * 4
    own_redis.call("CONFIG", "SET", "maxmemory", own_redis.call("INFO")["used_memory"] + 40 * RECORD)
    assert not all(fill(cache, prompt(8 * CHUNK, seed)) for seed in range(1, 20))
    assert "memory" in cache.stats()["trouble"]["remote"]
    assert engine.load(cache, FOUR_CHUNKS) == 4 * CHUNK
    own_redis.call("CONFIG", "SET", "maxmemory-policy", "volatile-lru")
    for seed in range(20, 30):
        wait_until(lambda seed=seed: fill(cache, prompt(8 * CHUNK, seed)))
    assert own_redis.call("DBSIZE") < 50
    assert sum(engine.load(cache, prompt(8 * CHUNK, seed)) for seed in range(30))
    assert cache.stats()["corrupt_records"] == 0


@pytest.mark.parametrize("kind", ["s3", "directory"])
def test_a_size_drops_the_oldest_records_and_a_ttl_the_old(kind, service, tmp_path, open_cache):
    url = service("s3").fresh_url() if kind == "s3" else f"file://{tmp_path}?"
    cache = open_cache(remote=f"{url}&size={6 * RECORD}")
    assert fill(cache)
    if kind == "s3":  # it gives times in whole seconds
        written_at = max(listed.used_at for listed in backend_of(url).listing())
        wait_until(lambda: time.time() > written_at + 1)
    newer = prompt(4 * CHUNK, 1)
    assert fill(cache, newer)
    wait_until(lambda: len(list(backend_of(url).listing())) == 6 and cache.stats()["remote_bytes"] == 6 * RECORD)
    assert hit(cache, newer) == 4 * CHUNK
    assert hit(cache, FOUR_CHUNKS) < 4 * CHUNK
    cache.close()
    open_cache(remote=f"{url}&ttl=1s")
    wait_until(lambda: not list(backend_of(url).listing()))


def test_daemons_that_write_one_directory_at_once_leave_only_whole_records(tmp_path, start_daemon, open_cache):
    incoming = tmp_path / "v1/incoming"
    incoming.mkdir(parents=True)
    of_a_killed_node = incoming / temporary_name()
    of_a_killed_node.touch()
    os.utime(of_a_killed_node, (0, 0))
    url = f"file://{tmp_path}"
    first = start_daemon("--remote", url)
    daemons = [first, *(start_daemon("--remote", url, address=f"{first.address}{n}") for n in range(2))]

    def work(daemon):
        cache = open_cache(address=daemon.address)
        engine = Engine()
        requests = [prompt(8 * CHUNK, seed) for seed in range(10)]
        loaded = [fill(cache, request) and engine.load(cache, request) for request in requests]
        return loaded, cache.stats()["corrupt_records"]

    with ThreadPoolExecutor() as pool:
        assert list(pool.map(work, daemons)) == [([8 * CHUNK] * 10, 0)] * 3
    assert len(records(tmp_path)) == 80
    assert not list(incoming.iterdir())


def test_a_lookup_is_one_round_trip_to_redis_however_long_the_prompt(own_redis, open_cache, cleanup):
    listener = cleanup.enter_context(socket.create_server(("127.0.0.1", 0)))
    sent_to_redis = []

    def forward(source, target, is_request):
        with source:
            while data := source.recv(1 << 20):
                if is_request:
                    sent_to_redis.append(data)
                else:
                    time.sleep(0.05)  # so that requests which wait for a reply arrive apart
                target.sendall(data)

    def serve():
        while True:
            client = listener.accept()[0]
            server = socket.create_connection(("127.0.0.1", own_redis.port))
            pool.submit(forward, client, server, True)
            pool.submit(forward, server, client, False)

    pool = ThreadPool("proxy", 16)
    pool.submit(serve)
    long = prompt(30 * CHUNK)
    assert fill(open_cache(remote=own_redis.url), long)
    cache = open_cache(remote=own_redis.url.replace(str(own_redis.port), str(listener.getsockname()[1])))
    assert hit(cache, long) == 30 * CHUNK
    assert [data.count(b"HMGET") for data in sent_to_redis if b"HMGET" in data] == [30]


def test_no_credential_reaches_a_log_a_status_or_the_printed_settings(service, open_cache, caplog, monkeypatch):
    monkeypatch.setenv("AWS_SESSION_TOKEN", f"{PASSWORD}-session")
    redis, s3 = (service(kind).fresh_url().replace(QUOTED_PASSWORD, f"{QUOTED_PASSWORD}x") for kind in ("redis", "s3"))
    closed = f"redis://user:{QUOTED_PASSWORD}@127.0.0.1:{services.free_port()}"
    settings = {"remote": f"{redis} {s3} {closed}", "fleet": closed, "fleet_token": services.TOKEN}
    caplog.set_level(logging.INFO)
    cache = open_cache(**settings)
    assert not fill(cache)
    wait_until(lambda: set(cache.stats()["trouble"]) == {"remote", "remote2", "remote3", "peer", "fleet"})
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    runs = [kvloom_command("config", *flags), kvloom_command("config", f"--remote=redis://:{PASSWORD}@127.0.0.1")]
    output = json.dumps(cache.stats()) + caplog.text + repr(cache.settings)
    output += "".join(run.stdout + run.stderr for run in runs)
    assert "password" in cache.stats()["trouble"]["remote"]
    assert "percent-encode" in output
    assert "w0rd" in str(settings)
    assert "w0rd" not in output
    assert services.TOKEN not in output
    assert "dummy-key" not in output


def test_tls_refuses_a_server_of_another_authority(service, tmp_path, open_cache):
    other_authority = services.write_certificates(tmp_path / "tls")
    cache = open_cache(remote=f"{service('tls').url}&ssl_ca_certs={other_authority}/ca.crt")
    wait_until(lambda: "CERTIFICATE_VERIFY_FAILED" in cache.stats()["trouble"].get("remote", ""))


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("reddis://127.0.0.1", "did you mean 'redis"),
        ("127.0.0.1:6379", "write a URL"),
        ("redis://127.0.0.1:port", "HOST:PORT"),
        ("redis://127.0.0.1/first", "DATABASE"),
        ("redis://127.0.0.1?tll=1h", "did you mean 'ttl'"),
        ("redis://127.0.0.1?ttl=soon", "bad option 'ttl'"),
        ("redis://127.0.0.1?size=1GiB", "maxmemory"),
        ("redis+sentinel://127.0.0.1", "MASTER"),
        ("rediss://127.0.0.1?ssl_ca_certs=/missing.crt", "cannot read /missing.crt"),
        ("file://relative/path", "three slashes"),
        ("s3://", "name a bucket"),
        ("s3://key:dummy@bucket?endpoint=http://127.0.0.1:1&regoin=x", "regoin"),
        (" ".join(f"file:///{n}" for n in range(9)), "at most 8"),
    ],
)
def test_a_bad_url_is_refused_with_its_cause(url, cause, open_cache):
    with pytest.raises(ValueError, match=cause):
        open_cache(remote=url)


def test_a_record_that_fails_on_one_tier_is_loaded_from_the_next(tmp_path, open_cache, engine):
    cache = open_cache(remote=[f"file://{tmp_path}/{name}" for name in "ab"])
    assert fill(cache)
    path = record_of(tmp_path / "a", FOUR_CHUNKS, 1)
    path.write_bytes(path.read_bytes()[:-1] + b"?")
    assert engine.load(cache, FOUR_CHUNKS) == 4 * CHUNK
    assert [cache.stats()[name] for name in ("corrupt_records", "remote_reads", "remote2_reads")] == [1, 3, 1]


def test_a_record_that_is_replaced_during_its_read_is_not_taken_for_damaged(own_redis, open_cache, engine, monkeypatch):
    cache = open_cache(remote=own_redis.url)
    request = prompt(CHUNK)
    assert fill(cache, request)
    backend = backend_of(own_redis.url)
    read_record = remote._read_record

    def replace_and_read(stream, raw, header, into):
        backend.put(header.key, record.build_record(header, [memoryview(bytes(header.kv_bytes))]))
        return read_record(stream, raw, header, into)

    monkeypatch.setattr(remote, "_read_record", replace_and_read)
    monkeypatch.setattr("kvloom.store.tiers.redis.READ_AHEAD_PIECES", 1)
    assert (engine.load(cache, request), cache.stats()["corrupt_records"], hit(cache, request)) == (0, 0, CHUNK)


def test_a_user_who_may_only_read_loads_and_stays_healthy(own_redis, open_cache, engine):
    assert fill(open_cache(remote=own_redis.url))
    own_redis.call("ACL", "SETUSER", "reader", "on", ">secret", "~*", "+@read", "+ping")
    cache = open_cache(remote=f"redis://reader:secret@127.0.0.1:{own_redis.port}")
    assert engine.load(cache, FOUR_CHUNKS) == 4 * CHUNK
    assert cache.flush()
    assert cache.stats()["healthy"]


def test_a_lookup_stops_waiting_for_a_tier_once_computing_would_be_done(tmp_path, open_cache, monkeypatch):
    cache = open_cache(remote=f"file://{tmp_path}")
    assert fill(cache)
    contains = remote.RemoteTier.contains

    def answer_slowly(*args):
        time.sleep(0.5)
        return contains(*args)

    monkeypatch.setattr(remote.RemoteTier, "contains", answer_slowly)
    monkeypatch.setattr("kvloom.store.reader.MARGIN_SECONDS", 0.01)
    assert hit(cache, FOUR_CHUNKS) == 4 * CHUNK
    cache.note_prefill(1000, 0.1)
    assert (hit(cache, FOUR_CHUNKS), cache.stats()["remote_timeouts"]) == (0, 1)


def test_a_store_by_one_of_two_ranks_asks_no_remote_tier_for_its_result(tmp_path, open_cache, engine, monkeypatch):
    cache = open_cache(remote=f"file://{tmp_path}")
    asked = []
    contains = remote.RemoteTier.contains

    def record_query(*args):
        asked.append(args)
        return contains(*args)

    monkeypatch.setattr(remote.RemoteTier, "contains", record_query)
    engine.compute(FOUR_CHUNKS)
    halves = [
        kvloom.Pages(*([view[:, :, first : first + 2] for view in side] for side in engine.pages.sides), first)
        for first in (0, 2)
    ]
    assert cache.store(FOUR_CHUNKS, halves[0], engine.blocks) == 0
    assert not asked
    assert hit(cache, FOUR_CHUNKS) == 0
    assert asked  # a lookup does ask, so the count above could have shown it
    assert cache.store(FOUR_CHUNKS, halves[1], engine.blocks) == 4 * CHUNK
