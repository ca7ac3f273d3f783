"""Bad messages and bodies for a daemon that the test starts, with its memory capped. It must go on serving."""

import contextlib
import random
import socket
import ssl
import subprocess
import sys

import msgspec
import pytest

from kvloom.client.rpc import read_hello
from kvloom.core import protocol
from kvloom.core.keys import KeyChain
from kvloom.core.record import Header
from kvloom.core.urls import Url
from kvloom.daemon.admin import commands
from kvloom.daemon.fleet import peer_protocol
from kvloom.daemon.fleet.directory import FleetDirectory
from kvloom.daemon.fleet.trust import PeerTrust

import services
from fuzz.mutate import CASE_SECONDS, CASES, cap_memory, framed, misframed, mutants, mutate_bytes, mutate_frame
from support import CHUNK, ENTRY, MODEL, Api, Engine, prompt, wait_until

STORED_PROMPT = prompt(4 * CHUNK)
CHAIN = KeyChain.from_prompt(STORED_PROMPT, MODEL, CHUNK, False)
MODEL_SPEC = protocol.ModelSpec.of(MODEL, CHUNK, None)
MATCH = protocol.Match(
    1,
    [CHAIN.parent_key(0)],
    bytes(STORED_PROMPT.token_bytes),
    [protocol.Gap(0, 60, 0, CHAIN.parent_key(0)), protocol.Gap(64, 128)],
    1,
)
HEADER = Header(
    b"new",
    b"parent",
    0,
    64,
    "m",
    "",
    2,
    2,
    256,
    CHAIN.parent_key(0),
    bytes(STORED_PROMPT.token_bytes[:256]),
    "float16:1:1",
)
RESERVE = protocol.Reserve(
    1, [b"new"], [protocol.Write(msgspec.structs.replace(HEADER, codec="int4"), b"\xff")], None, MODEL_SPEC
)
REPORT = msgspec.structs.replace(protocol.RequestReport.of(CHAIN), exact={"disk": CHUNK})
# The messages with the most fields are repeated, so that they get more of the cases.
REQUESTS = [
    protocol.Lookup(1, CHAIN.keys, ["disk"], 1, protocol.PrefillSpeed("m", CHUNK, 0.1)),
    protocol.Contains(1, CHAIN.keys),
    protocol.Read(1, CHAIN.keys, 1),
    *[RESERVE] * 3,
    *[MATCH] * 3,
    protocol.Flush(1, 0, 0),
    *[REPORT] * 2,
    protocol.ClientMetrics(1, {"faults": {"timeout": 1}}, [("load", 0.1)], [(MODEL_SPEC, "name")]),
    protocol.Retain(1, "name", CHAIN.keys, 100, 1),
    protocol.Command(1, "list", b"{}"),
]
PROMPT_FIELDS = {"tokens": STORED_PROMPT.tokens, "model": "tests", "salt": None, "tags": {}}
PROMPT_FIELDS |= {"media": [{"id": "ab", "offset": 100, "length": 2, "hex": True}]}
HTTP_REQUESTS = [
    *(("POST", f"/{name}", PROMPT_FIELDS) for name in ("explain", "prefetch", "unpin")),
    ("POST", "/explain", {"tokens": [1] * 64, "card": msgspec.to_builtins(MODEL_SPEC) | {"windows": [None, 8, 8]}}),
    ("POST", "/list", {"tier": "disk", "tenant": "unsalted", "keys": [CHAIN.keys[0].hex()], "limit": 9}),
    ("POST", "/clear", {"request": "last", "tier": "memory", "force": True}),
    ("POST", "/move", PROMPT_FIELDS | {"to": "disk", "keep": True}),
    ("POST", "/pin", PROMPT_FIELDS | {"ttl": 1, "name": "a", "tier": "disk"}),
    ("POST", "/quota", {"salt": "a", "memory": "1MiB", "disk": 1 << 20}),
    ("POST", "/requests", {"limit": 1}),
    ("POST", "/cache/prefetches", {"token_ids": STORED_PROMPT.tokens, "model_name": "tests", "cache_salt": "a"}),
    ("PUT", "/quota/a", {"limit_gb": 1.5}),
]


def as_builtins(messages):
    """Return the messages as the lists and dicts that go on the wire."""
    return [msgspec.msgpack.decode(msgspec.msgpack.encode(message)) for message in messages]


def get_stats(api):
    _, stats = api.send("GET", "/status")
    return stats


def only_node_of(fleet):
    with contextlib.closing(FleetDirectory(Url.parse(fleet))) as directory:
        (node,) = directory.all_nodes()
    return node


@contextlib.contextmanager
def connect_to(daemon):
    """Yield a socket to the daemon that has read its `Hello`."""
    with socket.socket(socket.AF_UNIX) as connected:
        connected.settimeout(CASE_SECONDS)
        connected.connect(daemon.address)
        with read_hello(connected):
            yield connected


def send_and_read_to_end(connected, data):
    """Send `data`, and return all that comes back. The other end must hang up once this one has."""
    connected.settimeout(CASE_SECONDS)
    answer = b""
    try:
        connected.sendall(data)
        connected.shutdown(socket.SHUT_WR)
        while piece := connected.recv(1 << 16):
            answer += piece
    except OSError as error:
        assert not isinstance(error, TimeoutError)
    return answer


def fuzz_http(api, requests):
    """Send mutations of each method, path and body, and return the statuses. Each must be a success or a short 400."""
    statuses = set()
    for index, body in mutants([body for _, _, body in requests]):
        method, path, _ = requests[index]
        status, answer = api.send(method, path, body)
        is_clean_refusal = status == 400 and 0 < len(answer["error"]) < 2000
        assert status < 300 or is_clean_refusal, (status, path, body[:999])
        statuses.add(status)
    return statuses


@pytest.fixture
def serve(start_daemon, open_cache, tmp_path, capfd):
    """Starts a daemon and returns it with its `Api`. After the test, it must work and have logged no traceback."""
    api = Api()
    cache = None

    def serve(*flags):
        nonlocal cache
        daemon = start_daemon("--disk", tmp_path, "--http", api.endpoint, *flags)
        cache = open_cache(address=daemon.address, blend=True, timeout=60)
        Engine().store(cache, STORED_PROMPT)
        cache.flush()
        cache.match(STORED_PROMPT)  # this loads numba, which must come before the cap
        cap_memory(daemon.process.pid)
        return daemon, api

    yield serve
    if cache is None:  # the test was skipped for want of a service
        return
    log = capfd.readouterr().err
    assert "Traceback" not in log, log[log.find("Traceback") :][:3000]
    engine = Engine()
    new_prompt = prompt(4 * CHUNK, seed=1)
    assert engine.store(cache, new_prompt) == engine.load(cache, new_prompt) == 4 * CHUNK
    wait_until(lambda: cache.stats()["healthy"] and not cache.stats()["leases"])
    assert not cache.faults
    assert api.send("POST", "/explain", {"tokens": new_prompt.tokens})[0] == 200
    assert all(api.send("GET", path)[0] == 200 for path in ("/metrics", "/status", "/list", "/requests"))


def test_requests_on_the_socket(serve):
    daemon, _ = serve()
    # After each case: commit whatever it reserved, and clear that. The answer to the clear shows that it was taken.
    clear_id = 7
    commit = protocol.frame(protocol.Release(1, commit=True))
    clear = protocol.frame(protocol.Command(clear_id, "clear", b'{"model": "m"}'))
    outcomes = set()
    for _, body in mutants(as_builtins(REQUESTS), msgspec.msgpack.encode):
        with connect_to(daemon) as connected:
            connected.sendall(framed(body) + commit + clear)
            channel = protocol.Channel(connected, protocol.Reply)
            try:
                while channel.receive().id != clear_id:
                    pass
                outcomes.add("taken")
            except ConnectionError:
                outcomes.add("refused")
    assert outcomes == {"taken", "refused"}


def test_frames_of_a_wrong_length(serve):
    daemon, api = serve()
    for seed in range(CASES // 4):
        body = msgspec.msgpack.encode(REQUESTS[seed % len(REQUESTS)])
        with connect_to(daemon) as connected:
            assert send_and_read_to_end(connected, misframed(body, random.Random(seed))) == b""

    assert 0 < get_stats(api)["dropped_clients"] < CASES // 4  # for the rest, the daemon was waiting for more


def test_a_model_spec_without_layers_drops_its_client(serve, capfd):
    daemon, api = serve()
    spec = msgspec.to_builtins(MODEL_SPEC) | {"layers": 0}
    with connect_to(daemon) as connected:
        connected.sendall(protocol.frame(protocol.ClientMetrics(0, {}, [], [(spec, "name")])))
        wait_until(lambda: get_stats(api).get("dropped_clients"))
    log = capfd.readouterr().err
    assert "layers" in log
    assert "Traceback" not in log


def test_counts_that_add_up_to_more_than_64_bits(serve):
    daemon, api = serve()
    report = protocol.RequestReport(0, "", 2**62, reason=protocol.MissReason("odd"))
    with connect_to(daemon) as connected:
        connected.sendall(protocol.frame(report) * 5)
        wait_until(lambda: get_stats(api)["traffic"]["misses"].get("odd") == 5)


def test_http_bodies(serve):
    _, api = serve()
    assert fuzz_http(api, HTTP_REQUESTS) >= {200, 400}


@pytest.mark.parametrize("item", [b"[]", b"{}", b'""', b"1"])
def test_the_largest_body_of_the_smallest_values_is_refused(serve, item):
    _, api = serve()
    num_items = (16 << 20) // (len(item) + 1) - 9  # so that the body is just within the limit
    body = b'{"tokens": [%s1]}' % ((item + b",") * num_items)
    status, answer = api.send("POST", "/explain", body)
    assert status == 400
    assert "strings, lists and objects" in answer["error"] or str(commands.MAX_TOKENS) in answer["error"]


def make_tls_client_hello(trust):
    outgoing = ssl.MemoryBIO()
    with contextlib.suppress(ssl.SSLWantReadError):
        trust.client_context.wrap_bio(ssl.MemoryBIO(), outgoing).do_handshake()
    return outgoing.read()


@pytest.mark.parametrize("token", [None, services.TOKEN])
def test_a_peers_handshake_and_frame_lengths(token, serve, own_redis):
    fleet = own_redis.fresh_url()
    trust = PeerTrust.from_settings(token, None)
    token_flags = ["--fleet-token", token] if token else []
    _, api = serve("--fleet", fleet, *token_flags)
    node = only_node_of(fleet)
    fetch = protocol.frame(peer_protocol.Fetch(CHAIN.keys[0]))
    proof = protocol.frame(peer_protocol.Proof(bytes(16), bytes(32)))
    for seed in range(CASES // 4):
        rng = random.Random(seed)
        with socket.create_connection((node.host, node.port)) as connected:
            channel = peer_protocol.PeerChannel(connected)
            connected.settimeout(CASE_SECONDS)
            if seed % 3 == 0:  # a good handshake, and then a wrong length
                channel.handshake_as_client(trust, node.id)
                data = misframed(fetch[4:], rng)
            elif token and seed % 3 == 1:  # a bad start of TLS
                data = mutate_bytes(make_tls_client_hello(trust), rng) + fetch
            else:  # a bad proof
                if token:
                    channel.socket = trust.client_context.wrap_socket(connected)
                channel.receive(peer_protocol.Challenge)
                data = mutate_frame(proof, rng) + fetch
            with channel.socket:
                send_and_read_to_end(channel.socket, data)
    stats = get_stats(api)
    assert stats["fleet_served"] == 0
    assert stats["fleet_refused"] >= CASES // 8

    with socket.create_connection((node.host, node.port)) as connected:
        channel = peer_protocol.PeerChannel(connected)
        channel.handshake_as_client(trust, node.id)
        with channel.socket:
            assert len(send_and_read_to_end(channel.socket, fetch)) > ENTRY


def test_a_peers_messages_and_a_coordinators_bodies(serve, own_redis, cleanup):
    fleet = own_redis.fresh_url()
    serve("--fleet", fleet, "--fleet-blend")
    node = only_node_of(fleet)
    messages = [peer_protocol.Describe(CHAIN.keys), peer_protocol.Fetch(CHAIN.keys[0]), MATCH]
    outcomes = set()
    for _, body in mutants(as_builtins(messages), msgspec.msgpack.encode, CASES // 2):
        with socket.create_connection((node.host, node.port)) as connected:
            peer_protocol.PeerChannel(connected).handshake_as_client(PeerTrust(), node.id)
            connected.settimeout(CASE_SECONDS)
            connected.sendall(framed(body))
            outcomes.add("taken" if connected.recv(1) else "refused")
    assert outcomes == {"taken", "refused"}

    api = Api()
    command = [sys.executable, "-m", "kvloom", "coordinator", "--fleet", fleet, "--http", api.endpoint]
    coordinator = cleanup.enter_context(subprocess.Popen(command))
    cleanup.callback(coordinator.kill)
    _, port = api.endpoint.split(":")
    wait_until(lambda: services.is_port_listening(int(port)))
    wait_until(lambda: api.send("POST", "/directory/blend-lookup", PROMPT_FIELDS)[0] == 200)  # this loads numba
    cap_memory(coordinator.pid)
    queries = [PROMPT_FIELDS | {"stride": 2}, {"tokens_b64": "AQAAAA==", "cache_salt": "a"}]
    requests = [("POST", f"/directory/{route}", query) for route in ("lookup", "blend-lookup") for query in queries]
    assert fuzz_http(api, requests) == {200, 400}
