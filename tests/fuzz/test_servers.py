"""Bad messages and bodies for a daemon that the test starts, with its memory capped. It must go on serving."""

import contextlib
import functools
import random
import socket
import ssl
import subprocess
import sys
from collections import Counter

import msgspec
import pytest

from kvloom.client.rpc import read_hello
from kvloom.core import protocol
from kvloom.core.keys import Chain
from kvloom.core.record import Header
from kvloom.core.urls import Url
from kvloom.daemon.admin import commands
from kvloom.daemon.fleet import peer_protocol
from kvloom.daemon.fleet.directory import FleetDirectory

import services
from fuzz.mutate import CASES, SECONDS, cap_memory, framed, misframed, mutants, scrambled, spoilt_frame
from support import CHUNK, ENTRY, MODEL, Api, Engine, prompt, wait_until

KEPT = prompt(4 * CHUNK)
CHAIN, CARD = Chain.of(KEPT, MODEL, CHUNK, False), protocol.ModelSpec.of(MODEL, CHUNK, None)
MATCH = protocol.Match(
    1, [CHAIN.parent(0)], bytes(KEPT.packed), [protocol.Gap(0, 60, 0, CHAIN.parent(0)), protocol.Gap(64, 128)], 1
)
HEADER = Header(b"new", b"parent", 0, 64, "m", "", 2, 2, 256, CHAIN.parent(0), bytes(KEPT.packed[:256]), "float16:1:1")
REQUESTS = [
    protocol.Lookup(1, CHAIN.keys, ["disk"], 1, protocol.PrefillSpeed("m", CHUNK, 0.1)),
    protocol.Contains(1, CHAIN.keys),
    protocol.Read(1, CHAIN.keys, 1),
    *[
        protocol.Reserve(
            1, [b"new"], [protocol.Write(msgspec.structs.replace(HEADER, codec="int4"), b"\xff")], None, CARD
        )
    ]
    * 3,
    *[MATCH] * 3,
    protocol.Flush(1, 0, 0),
    *[msgspec.structs.replace(protocol.RequestReport.of(CHAIN), exact={"disk": CHUNK})] * 2,
    protocol.ClientMetrics(1, {"faults": {"timeout": 1}}, [("load", 0.1)], [(CARD, "name")]),
    protocol.Retain(1, "name", CHAIN.keys, 100, 1),
    protocol.Command(1, "list", b"{}"),
]
QUESTION = {"tokens": KEPT.tokens, "model": "tests", "salt": None, "tags": {}}
QUESTION |= {"media": [{"id": "ab", "offset": 100, "length": 2, "hex": True}]}
BODIES = [
    *(("POST", f"/{name}", QUESTION) for name in ("explain", "prefetch", "unpin")),
    ("POST", "/explain", {"tokens": [1] * 64, "card": msgspec.to_builtins(CARD) | {"windows": [None, 8, 8]}}),
    ("POST", "/list", {"tier": "disk", "tenant": "unsalted", "keys": [CHAIN.keys[0].hex()], "limit": 9}),
    ("POST", "/clear", {"request": "last", "tier": "memory", "force": True}),
    ("POST", "/move", QUESTION | {"to": "disk", "keep": True}),
    ("POST", "/pin", QUESTION | {"ttl": 1, "name": "a", "tier": "disk"}),
    ("POST", "/quota", {"salt": "a", "memory": "1MiB", "disk": 1 << 20}),
    ("POST", "/requests", {"limit": 1}),
    ("POST", "/cache/prefetches", {"token_ids": KEPT.tokens, "model_name": "tests", "cache_salt": "a"}),
    ("PUT", "/quota/a", {"limit_gb": 1.5}),
]


def plain(messages):
    return [msgspec.msgpack.decode(msgspec.msgpack.encode(message)) for message in messages]


@pytest.fixture
def serve(start_daemon, open_cache, tmp_path, capfd):
    """It starts a daemon, and at the end checks that it works as before and has logged no traceback."""
    started = []

    def serve(*flags):
        daemon = start_daemon("--disk", tmp_path, "--http", (api := Api()).endpoint, *flags)
        cache = open_cache(address=daemon.address, blend=True, timeout=60)
        Engine().store(cache, KEPT), cache.flush(), cache.match(KEPT)
        cap_memory(daemon.process.pid)
        started.append((cache, api))
        return daemon, api

    yield serve
    cache, api = started[0]
    log = capfd.readouterr().err
    assert "Traceback" not in log, log[log.find("Traceback") :][:3000]
    assert (engine := Engine()).store(cache, new := prompt(4 * CHUNK, seed=1)) == engine.load(cache, new) == 4 * CHUNK
    wait_until(lambda: cache.stats()["healthy"] and not cache.stats()["leases"])
    assert not cache.faults and api.send("POST", "/explain", {"tokens": new.tokens})[0] == 200
    assert all(api.send("GET", path)[0] == 200 for path in ("/metrics", "/status", "/list", "/requests"))


def test_the_socket(serve):
    daemon, outcomes = serve()[0], Counter()
    after = protocol.frame(protocol.Release(1, commit=True)) + protocol.frame(
        protocol.Command(7, "clear", b'{"model": "m"}')
    )
    for _, body in mutants(plain(REQUESTS), msgspec.msgpack.encode):
        with socket.socket(socket.AF_UNIX) as connected:
            connected.settimeout(SECONDS)
            connected.connect(daemon.address)
            with read_hello(connected):
                connected.sendall(framed(body) + after)
            channel = protocol.Channel(connected, protocol.Reply)
            try:
                while channel.receive().id != 7:
                    pass
                outcomes["taken"] += 1
            except ConnectionError:
                outcomes["refused"] += 1
    assert outcomes.keys() == {"taken", "refused"}


def answer_to(connected, data):
    """All that comes back for `data`. The other end must hang up once this one has."""
    connected.settimeout(SECONDS)
    answer = b""
    try:
        connected.sendall(data)
        connected.shutdown(socket.SHUT_WR)
        while piece := connected.recv(1 << 16):
            answer += piece
    except OSError as error:
        assert not isinstance(error, TimeoutError)
    return answer


def test_frames_of_a_wrong_length(serve):
    daemon, api = serve()
    for seed in range(CASES // 4):
        body = msgspec.msgpack.encode(REQUESTS[seed % len(REQUESTS)])
        with socket.socket(socket.AF_UNIX) as connected:
            connected.connect(daemon.address)
            with read_hello(connected):
                assert answer_to(connected, misframed(body, random.Random(seed))) == b""

    assert 0 < api.send("GET", "/status")[1]["dropped_clients"] < CASES // 4  # the rest were waiting for more


def test_a_model_that_cannot_be(serve):
    with socket.socket(socket.AF_UNIX) as connected:
        connected.connect((started := serve())[0].address)
        with read_hello(connected):
            card = msgspec.to_builtins(CARD) | {"layers": 0}
            connected.sendall(framed(msgspec.msgpack.encode(["Tally", 0, {}, [], [[card, "name"]]])))
        wait_until(lambda: started[1].send("GET", "/status")[1].get("dropped_clients"))


def test_counts_that_add_up_to_more_than_64_bits(serve):
    with socket.socket(socket.AF_UNIX) as connected:
        connected.connect((started := serve())[0].address)
        with read_hello(connected):
            connected.sendall(
                protocol.frame(protocol.RequestReport(0, "", 2**62, reason=protocol.MissReason("odd"))) * 5
            )
        wait_until(lambda: started[1].send("GET", "/status")[1]["traffic"]["misses"].get("odd") == 5)


def statuses(api, requests):
    seen = Counter()
    for number, body in mutants([body for _, _, body in requests]):
        status, answer = api.send(*requests[number][:2], body)
        assert status < 300 or (status == 400 and 0 < len(answer["error"]) < 2000), (
            status,
            requests[number][1],
            body[:999],
        )
        seen[status] += 1
    return seen


def test_http_bodies(serve):
    assert statuses(serve()[1], BODIES).keys() >= {200, 400}


@pytest.mark.parametrize("item", [b"[]", b"{}", b'""', b"1"])
def test_the_largest_body_of_the_smallest_values_is_refused(serve, item):
    body = b'{"tokens": [%s1]}' % ((item + b",") * ((16 << 20) // (len(item) + 1) - 9))
    status, answer = serve()[1].send("POST", "/explain", body)
    assert status == 400 and (
        "strings, lists and objects" in answer["error"] or str(commands.MAX_TOKENS) in answer["error"]
    )


def client_hello(trust):
    outgoing = ssl.MemoryBIO()
    with contextlib.suppress(ssl.SSLWantReadError):
        trust.as_client.wrap_bio(ssl.MemoryBIO(), outgoing).do_handshake()
    return outgoing.read()


@pytest.mark.parametrize("token", [None, services.TOKEN])
def test_a_peers_greeting_and_frame_lengths(token, serve, cleanup, tmp_path):
    fleet, trust = services.Valkey(cleanup, tmp_path).fresh_url(), peer_protocol.PeerTrust.from_settings(token, None)
    _, api = serve("--fleet", fleet, *(["--fleet-token", token] if token else []))
    with contextlib.closing(FleetDirectory(Url.parse(fleet))) as directory:
        (node,) = directory.all_nodes()
    fetch, proof = (
        protocol.frame(peer_protocol.Fetch(CHAIN.keys[0])),
        protocol.frame(peer_protocol.Proof(bytes(16), bytes(32))),
    )
    for seed in range(CASES // 4):
        dice = random.Random(seed)
        with socket.create_connection((node.host, node.port)) as connected:
            channel = peer_protocol.PeerChannel(connected)
            connected.settimeout(SECONDS)
            if seed % 3 == 0:
                channel.greet_server(trust, node.id)
                data = misframed(fetch[4:], dice)
            elif token and seed % 3 == 1:
                data = scrambled(client_hello(trust), dice) + fetch
            else:
                channel.socket = trust.as_client.wrap_socket(connected) if token else connected
                channel.receive(peer_protocol.Challenge)
                data = spoilt_frame(proof, dice) + fetch
            with channel.socket:
                answer_to(channel.socket, data)
    stats = api.send("GET", "/status")[1]
    assert stats["fleet_served"] == 0 and stats["fleet_refused"] >= CASES // 8
    with socket.create_connection((node.host, node.port)) as connected:
        (channel := peer_protocol.PeerChannel(connected)).greet_server(trust, node.id)
        with channel.socket:
            assert len(answer_to(channel.socket, fetch)) > ENTRY


def test_a_peers_messages_and_a_coordinators_bodies(serve, cleanup, tmp_path):
    fleet = services.Valkey(cleanup, tmp_path).fresh_url()
    serve("--fleet", fleet, "--fleet-blend")
    with contextlib.closing(FleetDirectory(Url.parse(fleet))) as directory:
        (node,) = directory.all_nodes()
    messages, answered = [peer_protocol.Describe(CHAIN.keys), peer_protocol.Fetch(CHAIN.keys[0]), MATCH], Counter()
    for _, body in mutants(plain(messages), msgspec.msgpack.encode, CASES // 2):
        with socket.create_connection((node.host, node.port)) as connected:
            peer_protocol.PeerChannel(connected).greet_server(peer_protocol.PeerTrust(), node.id)
            connected.settimeout(SECONDS)
            connected.sendall(framed(body))
            answered[bool(connected.recv(1))] += 1
    assert answered.keys() == {True, False}

    command = [sys.executable, "-m", "kvloom", "coordinator", "--fleet", fleet, "--http", (api := Api()).endpoint]
    cleanup.callback((coordinator := cleanup.enter_context(subprocess.Popen(command))).kill)
    wait_until(functools.partial(services.listens, int(api.endpoint.partition(":")[2])))
    wait_until(lambda: api.send("POST", "/directory/blend-lookup", QUESTION)[0] == 200)
    cap_memory(coordinator.pid)
    questions = [QUESTION | {"stride": 2}, {"tokens_b64": "AQAAAA==", "cache_salt": "a"}]
    routes = [("POST", f"/directory/{route}", one) for route in ("lookup", "blend-lookup") for one in questions]
    assert statuses(api, routes).keys() == {200, 400}
