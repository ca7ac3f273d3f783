"""Loading KV from other nodes, and asking a coordinator where it is, with a real directory."""

import contextlib
import socket
import subprocess
import sys
from unittest import mock

import pytest

import kvloom
from kvloom.core import record
from kvloom.core.urls import Url
from kvloom.daemon.fleet import peer_protocol
from kvloom.daemon.fleet.directory import FleetDirectory, entry_set_name
from kvloom.daemon.fleet.trust import PeerTrust

import services
from services import TOKEN
from support import CHUNK, ENTRY, MODEL, Api, Engine, hit, prompt, wait_until

FOUR_CHUNKS = prompt(4 * CHUNK)
PASSAGES = [prompt(8 * CHUNK, seed, salt="a") for seed in (1, 2, 3)]


def fill(cache, *prompts):
    """Store the prompts, or else FOUR_CHUNKS, and wait until the directory shows them. Return the cache."""
    for stored_prompt in prompts or [FOUR_CHUNKS]:
        Engine().store(cache, stored_prompt)
    assert cache.flush()
    return cache


def unusable_nodes(cache):
    return cache.stats()["fleet"]["unusable"]


def count_holders(fleet, stored_prompt=FOUR_CHUNKS):
    """Return how many nodes the directory names for each chunk."""
    set_names = [entry_set_name(key) for key in kvloom.chunk_keys(stored_prompt, MODEL, CHUNK)]
    with contextlib.closing(FleetDirectory(Url.parse(fleet))) as directory:
        return [len(node_ids) for node_ids in directory.find_holders(set_names).node_ids]


def rag_prompt(salt="a"):
    """Return a prompt with all of PASSAGES, in reverse order and after three other tokens."""
    passage_tokens = [token for passage in reversed(PASSAGES) for token in passage.tokens]
    return kvloom.Prompt([1, 2, 3, *passage_tokens, 4], salt=salt)


@pytest.mark.parametrize("kind", ["redis", "cluster", "sentinel"])
def test_a_prompt_is_put_together_from_several_peers(kind, service, open_cache, engine):
    fleet = service(kind).fresh_url()
    head = fill(open_cache(fleet=fleet), prompt(2 * CHUNK))
    rest = open_cache(fleet=fleet)
    engine.store(rest, FOUR_CHUNKS, skip=2 * CHUNK)
    rest.flush()
    assert engine.load(open_cache(fleet=fleet), FOUR_CHUNKS) == 4 * CHUNK
    assert head.stats()["fleet_served"] == rest.stats()["fleet_served"] == 2
    wait_until(lambda: head.stats()["leases"] == 0)


def test_the_directory_follows_eviction_a_restart_and_a_nodes_leaving(fleet, open_cache, tmp_path):
    cache = fill(open_cache(fleet=fleet, memory=4 * ENTRY))
    assert count_holders(fleet) == [1] * 4
    fill(cache, prompt(2 * CHUNK, 1))
    assert count_holders(fleet) == [1, 1, 0, 0]
    cache.close()
    assert count_holders(fleet) == [0] * 4
    fill(open_cache(disk=tmp_path)).close()
    assert open_cache(fleet=fleet, disk=tmp_path).flush()
    wait_until(lambda: count_holders(fleet) == [1] * 4)


def test_a_stale_hint_is_a_miss_and_another_holder_is_tried(fleet, open_cache, engine, tmp_path):
    stale = open_cache(fleet=fleet, disk=tmp_path)
    long_prompt = prompt(8 * CHUNK)
    engine.store(stale, long_prompt, tiers=["disk"])
    stale.flush()
    for path in tmp_path.rglob("*.safetensors"):
        path.unlink()
    assert count_holders(fleet) == [1] * 4
    cache = open_cache(fleet=fleet)
    assert hit(cache, long_prompt) == 0
    fill(open_cache(fleet=fleet))
    assert engine.load(cache, long_prompt) == 4 * CHUNK


def test_a_killed_nodes_entries_expire(fleet, start_daemon, open_cache):
    daemon = start_daemon("--fleet", f"{fleet}&ttl=2s", "--fleet-name", "gone")
    fill(open_cache(address=daemon.address))
    cache = open_cache(fleet=fleet)
    assert hit(cache, FOUR_CHUNKS) == 4 * CHUNK
    daemon.stop()
    assert hit(cache, FOUR_CHUNKS) == 0
    assert cache.stats()["healthy"]
    wait_until(lambda: count_holders(fleet) == [0] * 4 and not unusable_nodes(cache))


def test_a_cluster_that_loses_one_shard_is_refilled(service, open_cache):
    fleet = f"{service('cluster').fresh_url()}&ttl=1s"
    long_prompt = prompt(30 * CHUNK)
    fill(open_cache(fleet=fleet), long_prompt)
    for server in service("cluster").servers:
        server.call("FLUSHALL")
        wait_until(lambda: count_holders(fleet, long_prompt) == [1] * 30)


def test_a_byte_that_changes_on_its_way_is_a_counted_miss(fleet, open_cache, engine):
    fill(open_cache(fleet=fleet))
    cache = open_cache(fleet=fleet)
    build = record.build_record

    def build_with_other_checksum(header, payload):
        """Take the checksum of a payload with one bit flipped. The server then sends the true one from its arena."""
        first, *rest = payload
        return build(header, [memoryview(bytes([first[0] ^ 1])), first[1:], *rest])

    with mock.patch.object(record, "build_record", build_with_other_checksum):
        assert engine.load(cache, FOUR_CHUNKS) == 0
        assert cache.stats()["corrupt_records"] > 0
    assert engine.load(cache, FOUR_CHUNKS) == 4 * CHUNK


def test_only_a_peer_with_the_token_and_a_certificate_of_the_fleet_is_served(fleet, open_cache, engine, tmp_path):
    ours, theirs = (services.write_certificates(tmp_path / name) for name in ("ours", "theirs"))
    (theirs / "ca.crt").write_bytes((ours / "ca.crt").read_bytes())  # so it is the server that must refuse
    right = {"fleet": fleet, "fleet_token": TOKEN, "fleet_tls": ours}
    server = fill(open_cache(**right, fleet_name="server"))
    for wrong, expected_in_reason in [
        ({"fleet_token": f"{TOKEN}2"}, "fleet_token"),
        ({"fleet_token": None}, "fleet_token"),
        ({"fleet_tls": theirs}, ""),
        ({"fleet_tls": None}, "fleet_tls"),
    ]:
        with open_cache(**right | wrong) as cache:
            assert engine.load(cache, FOUR_CHUNKS) == 0
            assert expected_in_reason in unusable_nodes(cache)["server"]
    assert server.stats()["fleet_served"] == 0
    assert server.stats()["fleet_refused"] > 0
    assert engine.load(open_cache(**right), FOUR_CHUNKS) == 4 * CHUNK


def test_a_client_that_skips_the_handshake_gets_nothing_and_harms_nobody(fleet, open_cache, engine):
    server = fill(open_cache(fleet=fleet, fleet_token=TOKEN))
    host, port = server.stats()["fleet"]["address"].split(":")
    key = kvloom.chunk_keys(FOUR_CHUNKS, MODEL, CHUNK)[0]
    tls = PeerTrust.from_settings(TOKEN, None).client_context
    for instead_of_proof in (
        peer_protocol.Fetch(key),
        peer_protocol.Proof(bytes(16), bytes(32)),
        peer_protocol.Describe([key] * 1000),
    ):
        with socket.create_connection((host, int(port))) as connected, pytest.raises(OSError):
            channel = peer_protocol.PeerChannel(tls.wrap_socket(connected))
            channel.receive(peer_protocol.Challenge)
            channel.send(instead_of_proof)
            channel.send(peer_protocol.Fetch(key))
            assert channel.receive(peer_protocol.Proof).digest == b""
            channel.receive(peer_protocol.Sending)
    assert engine.load(open_cache(fleet=fleet, fleet_token=TOKEN), FOUR_CHUNKS) == 4 * CHUNK


def test_listening_beyond_loopback_without_a_token_is_refused(open_cache):
    with pytest.raises(ValueError, match="beyond loopback, so it needs 'fleet_token'"):
        open_cache(fleet="redis://127.0.0.1:1", fleet_listen="0.0.0.0:0")


def test_a_node_with_another_chunk_size_or_schema_misses_and_status_says_why(fleet, open_cache):
    fill(open_cache(fleet=fleet, chunk_size=2 * CHUNK, fleet_name="coarse"))
    with mock.patch("kvloom.core.keys.SCHEMA", 2):
        newer = open_cache(fleet=fleet, fleet_name="newer")
    fill(newer)
    cache = open_cache(fleet=fleet)
    assert hit(cache, FOUR_CHUNKS) == 0
    reasons = {"coarse": "its chunk_size is 64, and not 32", "newer": "its schema is 2, and not 1"}
    wait_until(lambda: unusable_nodes(cache) == reasons)


def test_passages_match_across_the_fleet_for_their_tenant_and_only_if_both_ends_ask(fleet, open_cache, engine):
    blending = {"fleet": fleet, "blend": True, "fleet_blend": True, "chunk_size": 128, "timeout": 60}
    fill(open_cache(**blending), PASSAGES[0])
    fill(open_cache(**blending), PASSAGES[1])
    cache = fill(open_cache(**blending), PASSAGES[2])
    spans = [(3, 259), (259, 515), (515, 771)]
    assert [(span.start, span.end) for span in cache.match(rag_prompt())] == spans
    assert cache.match(rag_prompt("b")) == cache.match(rag_prompt(None)) == []
    assert open_cache(**blending | {"fleet_blend": False}).match(rag_prompt()) == []
    assert len(open_cache(**blending, blend_probe_stride=4).match(rag_prompt())) == 3
    assert len(open_cache(**blending, blend_probe_stride=1024).match(rag_prompt())) == 1
    with cache.find(rag_prompt()) as found:
        assert len(cache.hold_pieces(rag_prompt(), found.pieces, engine.pages).pieces) == 6
    assert cache.stats()["peer_reads"] == 4


class CoordinatorProcess:
    """A running `kvloom coordinator`, whose `http_key` is TOKEN."""

    def __init__(self, stack, fleet):
        self._api = Api()
        flags = [f"--fleet={fleet}", f"--http={self._api.endpoint}", f"--http-key={TOKEN}"]
        process = stack.enter_context(subprocess.Popen([sys.executable, "-m", "kvloom", "coordinator", *flags]))
        stack.callback(process.terminate)
        _, port = self._api.endpoint.split(":")
        wait_until(lambda: services.is_port_listening(int(port)))

    def send(self, path, body=None, **headers):
        """Return the status and the JSON of the reply to a GET, or to a POST of `body`."""
        method = "GET" if body is None else "POST"
        return self._api.send(method, path, body, {"Authorization": f"Bearer {TOKEN}"} | headers)

    def instances(self, path, body=None):
        """Return the instances in the reply to a request that must succeed."""
        status, reply = self.send(path, body)
        assert status == 200, reply
        return reply["instances"]

    def tokens_by_node(self, route, **query):
        return [(node["name"], node["tokens"]) for node in self.instances(f"/directory/{route}", query)]


def test_any_coordinator_says_which_nodes_have_how_much_of_a_prompt(fleet, open_cache, cleanup):
    blending = {"fleet": fleet, "blend": True, "fleet_blend": True, "timeout": 60}
    fill(open_cache(**blending, fleet_name="all"), FOUR_CHUNKS, PASSAGES[0])
    fill(open_cache(fleet=fleet, fleet_name="half"), prompt(2 * CHUNK))
    for _ in range(2):
        coordinator = CoordinatorProcess(cleanup, fleet)
        nodes = coordinator.instances("/instances")
        listed = [(node["name"], node["chunk_size"], node["models"][0]["fingerprint"]) for node in nodes]
        assert listed == [("all", CHUNK, "tests"), ("half", CHUNK, "tests")]
        hits = coordinator.tokens_by_node("lookup", tokens=prompt(9 * CHUNK).tokens)
        assert hits == [("all", 4 * CHUNK), ("half", 2 * CHUNK)]
        assert coordinator.tokens_by_node("lookup", tokens=FOUR_CHUNKS.tokens, salt="b") == []
        assert coordinator.tokens_by_node("lookup", tokens=FOUR_CHUNKS.tokens, model="other") == []

    (found,) = coordinator.instances("/directory/blend-lookup", {"tokens": rag_prompt().tokens, "salt": "a"})
    assert found["name"] == "all"
    assert found["tokens"] > 128
    assert found["spans"][0][0] >= 515  # where PASSAGES[0] starts
    assert coordinator.tokens_by_node("blend-lookup", tokens=rag_prompt().tokens) == []


def test_a_coordinator_refuses_bad_requests_and_says_when_its_directory_is_gone(own_redis, cleanup):
    coordinator = CoordinatorProcess(cleanup, own_redis.url)
    lookup = "/directory/lookup"
    assert coordinator.instances(lookup, b'\xef\xbb\xbf{"tokens": [1]}\r\n') == []
    assert coordinator.send("/instances", Authorization="Bearer wrong")[0] == 401
    assert coordinator.send("/instances", Origin="http://page.example")[0] == 403
    for bad_body, expected_in_error in [
        (b"{", "truncated"),
        (b'{"tokens": [-1]}', "position 0"),
        (b'{"tokens": [], "slat": ""}', "slat"),
        (b"[" * 9**5, ""),
    ]:
        status, reply = coordinator.send(lookup, bad_body)
        assert status == 400
        assert expected_in_error in reply["error"]
    assert coordinator.send(lookup, bytes((16 << 20) + 1))[0] == 413

    own_redis.kill()
    assert coordinator.send("/health")[0] == 503
    _, reply = coordinator.send("/instances")
    assert "w0rd" not in reply["error"]  # a part of the password
    own_redis.start()
    assert coordinator.instances("/instances") == []
