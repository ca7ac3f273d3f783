"""Who is served as a peer, and what the network between two peers can see and do."""

import contextlib
import socket
import subprocess

import pytest

import kvloom
from kvloom.core.urls import Url
from kvloom.daemon.fleet import peer_protocol
from kvloom.daemon.fleet.directory import FleetDirectory
from kvloom.daemon.fleet.trust import PeerTrust

import services
from other_users import STRANGER, output_of, python_as
from relay import Relay
from services import TOKEN
from support import CHUNK, ENTRY, MODEL, Engine, prompt, true_kv

FOUR = prompt(4 * CHUNK)
KEYS = kvloom.chunk_keys(FOUR, MODEL, CHUNK)


def serving(open_cache, **settings):
    cache = open_cache(**settings, fleet_name="server")
    Engine().store(cache, FOUR)
    assert cache.flush()
    return cache


def node_of(fleet):
    with contextlib.closing(FleetDirectory(Url.parse(fleet))) as directory:
        (node,) = directory.all_nodes()
    return node


@pytest.fixture
def behind(open_cache, fleet):
    """Starts a node that others are told to reach at `port`, and returns it. It listens at its own `port`."""
    port = services.free_port()

    def start(advertised, **settings):
        addresses = {"fleet_listen": f"127.0.0.1:{port}", "fleet_advertise": f"127.0.0.1:{advertised}"}
        return serving(open_cache, fleet=fleet, **addresses, **settings)

    start.port = port
    return start


@pytest.mark.parametrize("mode", ["token", "certificates", "neither"])
def test_a_recording_of_the_traffic_has_no_kv_key_or_token(mode, behind, cleanup, fleet, open_cache, engine, tmp_path):
    settings = {"fleet_token": TOKEN} if mode == "token" else {}
    if mode == "certificates":
        settings["fleet_tls"] = services.write_certificates(tmp_path / "tls")
    relay = Relay(cleanup, behind.port)
    behind(relay.port, **settings)
    assert engine.load(open_cache(fleet=fleet, **settings), FOUR) == 4 * CHUNK
    recording = b"".join(relay.recording)
    one_heads_key = true_kv(FOUR)[0, 0, 0, 0].numpy().tobytes()
    in_clear = mode == "neither"  # which only one user's processes on one machine can be
    assert len(recording) > 4 * ENTRY and TOKEN.encode() not in recording
    assert (one_heads_key in recording, KEYS[0] in recording) == (in_clear, in_clear)


@pytest.mark.parametrize("token", [TOKEN, None])
def test_a_changed_byte_ends_the_connection_before_any_checksum(token, behind, cleanup, fleet, open_cache, engine):
    """Whoever can change a record can mend its checksum too, so that is no defence."""

    def change(data):
        return data[:5000] + bytes([data[5000] ^ 1]) + data[5001:] if len(data) > 8192 else data

    behind(Relay(cleanup, behind.port, change).port, fleet_token=token)
    assert engine.load(cache := open_cache(fleet=fleet, fleet_token=token), FOUR) == 0
    stats = cache.stats()
    assert (stats["peer_failures"] > 0, stats["corrupt_records"] > 0) == (bool(token), not token)


def test_a_node_with_another_token_or_none_is_not_served(fleet, open_cache, engine):
    server = serving(open_cache, fleet=fleet, fleet_token=TOKEN)
    node = node_of(fleet)
    for token in (f"{TOKEN}2", None):
        with open_cache(fleet=fleet, fleet_token=token) as cache:
            assert engine.load(cache, FOUR) == 0 and "fleet_token" in cache.stats()["fleet"]["unusable"]["server"]

    right, wrong = PeerTrust.from_settings(TOKEN, None), PeerTrust.from_settings(f"{TOKEN}2", None)
    wrong.as_client.load_verify_locations(cadata=right.certificate)  # so it is the server that must refuse
    with socket.create_connection((node.host, node.port)) as connected, pytest.raises(OSError):
        peer_protocol.PeerChannel(wrong.as_client.wrap_socket(connected)).receive(peer_protocol.Challenge)
    assert server.stats()["fleet_served"] == 0
    assert engine.load(open_cache(fleet=fleet, fleet_token=TOKEN), FOUR) == 4 * CHUNK


def test_a_certificate_without_the_token_cannot_relay_a_greeting(behind, cleanup, fleet, open_cache, engine, tmp_path):
    ours, theirs = (services.write_certificates(tmp_path / name) for name in ("ours", "theirs"))
    authorities = (ours / "ca.crt").read_bytes() + (theirs / "ca.crt").read_bytes()
    for folder in (ours, theirs):
        (folder / "ca.crt").write_bytes(authorities)
    settings = {"fleet_token": TOKEN, "fleet_tls": ours}
    relay = Relay(cleanup, behind.port, tls=PeerTrust.from_settings(None, str(theirs)))
    behind(relay.port, **settings)
    assert engine.load(open_cache(fleet=fleet, **settings), FOUR) == 0
    assert b"Proof" in b"".join(relay.recording) and KEYS[0] not in b"".join(relay.recording)
    relay.tls = PeerTrust.from_settings(None, str(ours))  # with the server's own key, it is the server
    assert engine.load(open_cache(fleet=fleet, **settings), FOUR) == 4 * CHUNK


FETCH = """
import socket, sys
from kvloom.daemon.fleet import peer_protocol
channel = peer_protocol.PeerChannel(socket.create_connection(("127.0.0.1", int(sys.argv[1]))))
try:
    channel.greet_server(peer_protocol.PeerTrust(), bytes.fromhex(sys.argv[2]))
    channel.send(peer_protocol.Fetch(bytes.fromhex(sys.argv[3])))
    print(channel.receive(peer_protocol.Sending).size)
except OSError:
    print(0)
"""


def test_without_a_token_another_user_cannot_fetch_a_key_that_it_knows(fleet, open_cache):
    server = serving(open_cache, fleet=fleet)
    arguments = (node := node_of(fleet)).port, node.id.hex(), KEYS[0].hex()
    assert int(output_of(python_as(STRANGER, FETCH, *arguments))) == 0 == server.stats()["fleet_served"]
    assert server.stats()["fleet_refused"] == 1
    assert int(output_of(python_as(0, FETCH, *arguments))) > ENTRY


POSER = """
import socket, sys
from kvloom.daemon.fleet import peer_protocol
with socket.create_server(("127.0.0.1", 0)) as listener:
    print(listener.getsockname()[1])
    connected = listener.accept()[0]
    peer_protocol.PeerChannel(connected).send(peer_protocol.Challenge(bytes(16)))
    connected.settimeout(60)
    print(len(connected.recv(4096)))
"""


@pytest.mark.parametrize("uid", [STRANGER, 0])
def test_without_a_token_nothing_is_sent_to_another_users_port(uid, behind, cleanup, fleet, open_cache, engine):
    poser = cleanup.enter_context(subprocess.Popen(python_as(uid, POSER), stdout=subprocess.PIPE, text=True))
    cleanup.callback(poser.kill)
    behind(int(poser.stdout.readline()))
    assert engine.load(open_cache(fleet=fleet), FOUR) == 0
    assert bool(int(poser.stdout.readline())) == (uid == 0)
