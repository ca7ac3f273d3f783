import json
import socket
import subprocess
import sys
import urllib.error
import urllib.request
from unittest import mock

import pytest

import kvloom
from kvloom.core import record
from kvloom.core.urls import Url
from kvloom.daemon.fleet import peer_protocol
from kvloom.daemon.fleet.directory import FleetDirectory, entry_set
from kvloom.daemon.fleet.trust import PeerTrust

import services
from services import TOKEN
from support import CHUNK, ENTRY, MODEL, Engine, hit, prompt, wait_until

FOUR = prompt(4 * CHUNK)
PASSAGES = [prompt(8 * CHUNK, seed, salt="a") for seed in (1, 2, 3)]


def filled(cache, *prompts):
    for one in prompts or [FOUR]:
        Engine().store(cache, one)
    assert cache.flush()
    return cache


def unusable(cache):
    return cache.stats()["fleet"]["unusable"]


def holders(fleet, of=FOUR):
    """How many nodes the directory names for each chunk."""
    found, _ = FleetDirectory(Url.parse(fleet)).find_holders(
        [entry_set(key) for key in kvloom.chunk_keys(of, MODEL, CHUNK)]
    )
    return list(map(len, found))


def mixed(salt="a"):
    return kvloom.Prompt([1, 2, 3, *(token for one in PASSAGES[::-1] for token in one.tokens), 4], salt=salt)


@pytest.mark.parametrize("kind", ["redis", "cluster", "sentinel"])
def test_a_prompt_is_put_together_from_several_peers(kind, service, open_cache, engine):
    fleet = service(kind).fresh_url()
    head, rest = filled(open_cache(fleet=fleet), prompt(2 * CHUNK)), open_cache(fleet=fleet)
    engine.store(rest, FOUR, skip=2 * CHUNK), rest.flush()
    assert engine.load(open_cache(fleet=fleet), FOUR) == 4 * CHUNK
    assert head.stats()["fleet_served"] == rest.stats()["fleet_served"] == 2
    wait_until(lambda: head.stats()["leases"] == 0)


def test_the_directory_follows_eviction_a_restart_and_a_nodes_leaving(fleet, open_cache, tmp_path):
    cache = filled(open_cache(fleet=fleet, memory=4 * ENTRY))
    assert holders(fleet) == [1] * 4
    filled(cache, prompt(2 * CHUNK, 1))
    assert holders(fleet) == [1, 1, 0, 0]
    cache.close()
    assert holders(fleet) == [0] * 4
    filled(open_cache(disk=tmp_path)).close()
    assert open_cache(fleet=fleet, disk=tmp_path).flush()
    wait_until(lambda: holders(fleet) == [1] * 4)


def test_a_stale_hint_is_a_miss_and_another_holder_is_tried(fleet, open_cache, engine, tmp_path):
    stale = open_cache(fleet=fleet, disk=tmp_path)
    engine.store(stale, long := prompt(8 * CHUNK), tiers=["disk"]), stale.flush()
    for path in tmp_path.rglob("*.safetensors"):
        path.unlink()
    assert holders(fleet) == [1] * 4 and hit(cache := open_cache(fleet=fleet), long) == 0
    filled(open_cache(fleet=fleet))
    assert engine.load(cache, long) == 4 * CHUNK


def test_a_killed_nodes_entries_expire(fleet, start_daemon, open_cache):
    daemon = start_daemon("--fleet", f"{fleet}&ttl=2s", "--fleet-name", "gone")
    filled(open_cache(address=daemon.address))
    assert hit(cache := open_cache(fleet=fleet), FOUR) == 4 * CHUNK
    daemon.stop()
    assert hit(cache, FOUR) == 0 and cache.stats()["healthy"]
    wait_until(lambda: holders(fleet) == [0] * 4 and not unusable(cache))


def test_a_cluster_that_loses_one_shard_is_refilled(service, open_cache):
    fleet, long = f"{service('cluster').fresh_url()}&ttl=1s", prompt(30 * CHUNK)
    filled(open_cache(fleet=fleet), long)
    for server in service("cluster").servers:
        server.call("FLUSHALL")
        wait_until(lambda: holders(fleet, long) == [1] * 30)


def test_a_byte_that_changes_on_its_way_is_a_counted_miss(fleet, open_cache, engine):
    filled(open_cache(fleet=fleet))
    cache, sealed = open_cache(fleet=fleet), record.sealed

    def damaged(header, payload):
        first, *rest = payload  # so the bytes that are sent are not those that were sealed
        return sealed(header, [memoryview(bytes([first[0] ^ 1])), first[1:], *rest])

    with mock.patch.object(record, "sealed", damaged):
        assert engine.load(cache, FOUR) == 0 < cache.stats()["corrupt_records"]
    assert engine.load(cache, FOUR) == 4 * CHUNK


def test_only_a_peer_with_the_token_and_a_certificate_of_the_fleet_is_served(fleet, open_cache, engine, tmp_path):
    ours, theirs = (services.write_certificates(tmp_path / name) for name in ("ours", "theirs"))
    (theirs / "ca.crt").write_bytes((ours / "ca.crt").read_bytes())  # so it is the server that must refuse
    right = {"fleet": fleet, "fleet_token": TOKEN, "fleet_tls": ours}
    server = filled(open_cache(**right, fleet_name="server"))
    wrongs = {"fleet_token": f"{TOKEN}2"}, {"fleet_token": None}, {"fleet_tls": theirs}, {"fleet_tls": None}
    for wrong, cause in zip(wrongs, ("fleet_token", "fleet_token", "", "fleet_tls"), strict=True):
        with open_cache(**right | wrong) as cache:
            assert engine.load(cache, FOUR) == 0 and cause in unusable(cache)["server"]
    assert server.stats()["fleet_served"] == 0 < server.stats()["fleet_refused"]
    assert engine.load(open_cache(**right), FOUR) == 4 * CHUNK


def test_a_client_that_skips_the_greeting_gets_nothing_and_harms_nobody(fleet, open_cache, engine):
    server = filled(open_cache(fleet=fleet, fleet_token=TOKEN))
    address, key = (
        ("127.0.0.1", int(server.stats()["fleet"]["address"].split(":")[1])),
        kvloom.chunk_keys(FOUR, MODEL, CHUNK)[0],
    )
    for first in (
        peer_protocol.Fetch(key),
        peer_protocol.Proof(bytes(16), bytes(32)),
        peer_protocol.Describe([key] * 1000),
    ):
        with socket.create_connection(address) as connected, pytest.raises(OSError):
            channel = peer_protocol.PeerChannel(PeerTrust.from_settings(TOKEN, None).as_client.wrap_socket(connected))
            channel.receive(peer_protocol.Challenge)
            channel.send(first), channel.send(peer_protocol.Fetch(key))
            assert channel.receive(peer_protocol.Proof).digest == b""
            channel.receive(peer_protocol.Sending)
    assert engine.load(open_cache(fleet=fleet, fleet_token=TOKEN), FOUR) == 4 * CHUNK


def test_listening_beyond_loopback_without_a_token_is_refused(open_cache):
    with pytest.raises(ValueError, match="beyond loopback, so it needs 'fleet_token'"):
        open_cache(fleet="redis://127.0.0.1:1", fleet_listen="0.0.0.0:0")


def test_a_node_with_another_chunk_size_or_schema_misses_and_status_says_why(fleet, open_cache):
    filled(open_cache(fleet=fleet, chunk_size=2 * CHUNK, fleet_name="coarse"))
    with mock.patch("kvloom.core.keys.SCHEMA", 2):
        newer = open_cache(fleet=fleet, fleet_name="newer")
    filled(newer)
    assert hit(cache := open_cache(fleet=fleet), FOUR) == 0
    why = {"coarse": "its chunk_size is 64, and not 32", "newer": "its schema is 2, and not 1"}
    wait_until(lambda: unusable(cache) == why)


def test_passages_match_across_the_fleet_for_their_tenant_and_only_if_both_ends_ask(fleet, open_cache, engine):
    blending = {"fleet": fleet, "blend": True, "fleet_blend": True, "chunk_size": 128, "timeout": 60}
    filled(open_cache(**blending), PASSAGES[0]), filled(open_cache(**blending), PASSAGES[1])
    cache = filled(open_cache(**blending), PASSAGES[2])
    spans = [(3, 259), (259, 515), (515, 771)]
    assert [(span.start, span.end) for span in cache.match(mixed())] == spans
    assert cache.match(mixed("b")) == cache.match(mixed(None)) == []
    assert open_cache(**blending | {"fleet_blend": False}).match(mixed()) == []
    assert len(open_cache(**blending, blend_probe_stride=4).match(mixed())) == 3
    assert len(open_cache(**blending, blend_probe_stride=1024).match(mixed())) == 1
    with cache.find(mixed()) as found:
        assert len(cache.hold_pieces(mixed(), found.pieces, engine.pages).pieces) == 6
    assert cache.stats()["peer_reads"] == 4


@pytest.fixture
def coordinator(cleanup):
    def start(fleet):
        flags = [f"--fleet={fleet}", f"--http=127.0.0.1:{(port := services.free_port())}", f"--http-key={TOKEN}"]
        process = cleanup.enter_context(subprocess.Popen([sys.executable, "-m", "kvloom", "coordinator", *flags]))
        cleanup.callback(process.terminate)
        wait_until(lambda: services.listens(port))

        def ask(path, body=None, **headers):
            data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
            headers = {"Authorization": f"Bearer {TOKEN}"} | headers
            request = urllib.request.Request(f"http://127.0.0.1:{port}{path}", data, headers)
            try:
                with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
                    return json.load(reply).get("instances")
            except urllib.error.HTTPError as error:
                return error.code, json.load(error)["error"]

        return ask

    return start


def test_any_coordinator_says_who_holds_how_much_of_a_prompt(fleet, open_cache, coordinator):
    blending = {"fleet": fleet, "blend": True, "fleet_blend": True, "timeout": 60}
    filled(open_cache(**blending, fleet_name="all"), FOUR, PASSAGES[0])
    filled(open_cache(fleet=fleet, fleet_name="half"), prompt(2 * CHUNK))
    for ask in (coordinator(fleet), coordinator(fleet)):

        def held(route, ask=ask, **question):
            return [(row["name"], row["tokens"]) for row in ask(f"/directory/{route}", question)]

        listed = [(one["name"], one["chunk_size"], one["models"][0]["fingerprint"]) for one in ask("/instances")]
        assert listed == [("all", CHUNK, "tests"), ("half", CHUNK, "tests")]
        assert held("lookup", tokens=prompt(9 * CHUNK).tokens) == [("all", 4 * CHUNK), ("half", 2 * CHUNK)]
        assert held("lookup", tokens=FOUR.tokens, salt="b") == held("lookup", tokens=FOUR.tokens, model="other") == []
    (found,) = ask("/directory/blend-lookup", {"tokens": mixed().tokens, "salt": "a"})
    assert found["name"] == "all" and found["tokens"] > 128 and found["spans"][0][0] >= 515
    assert held("blend-lookup", tokens=mixed().tokens) == []


def test_a_coordinator_refuses_bad_requests_and_says_when_its_directory_is_gone(own_redis, coordinator):
    ask, route = coordinator(own_redis.url), "/directory/lookup"
    assert ask(route, b'\xef\xbb\xbf{"tokens": [1]}\r\n') == []
    assert ask("/instances", Authorization="Bearer wrong")[0] == 401
    assert ask("/instances", Origin="http://page.example")[0] == 403
    bad = {b"{": "truncated", b'{"tokens": [-1]}': "position 0", b'{"tokens": [], "slat": ""}': "slat", b"[" * 9**5: ""}
    for body, cause in bad.items():
        assert (answer := ask(route, body))[0] == 400 and cause in answer[1]
    assert ask(route, bytes((16 << 20) + 1))[0] == 413
    own_redis.kill()
    assert ask("/health")[0] == 503 and "w0rd" not in ask("/instances")[1]
    own_redis.start()
    assert ask("/instances") == []
