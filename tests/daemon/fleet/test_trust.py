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

FOUR_CHUNKS = prompt(4 * CHUNK)
KEYS = kvloom.chunk_keys(FOUR_CHUNKS, MODEL, CHUNK)


def start_server(open_cache, **settings):
    """Start a node named "server" that contains FOUR_CHUNKS, and return its cache."""
    cache = open_cache(**settings, fleet_name="server")
    Engine().store(cache, FOUR_CHUNKS)
    assert cache.flush()
    return cache


def only_node_of(fleet):
    with contextlib.closing(FleetDirectory(Url.parse(fleet))) as directory:
        (node,) = directory.all_nodes()
    return node


@pytest.fixture
def server_port():
    return services.free_port()


@pytest.fixture
def start_server_behind(open_cache, fleet, server_port):
    """Starts a server that listens on `server_port`, but tells the other nodes to connect to another port."""

    def start(advertised_port, **settings):
        addresses = {"fleet_listen": f"127.0.0.1:{server_port}", "fleet_advertise": f"127.0.0.1:{advertised_port}"}
        return start_server(open_cache, fleet=fleet, **addresses, **settings)

    return start


@pytest.mark.parametrize("mode", ["token", "certificates", "neither"])
def test_a_recording_of_the_traffic_has_no_kv_key_or_token(
    mode, start_server_behind, server_port, cleanup, fleet, open_cache, engine, tmp_path
):
    settings = {}
    if mode == "token":
        settings["fleet_token"] = TOKEN
    if mode == "certificates":
        settings["fleet_tls"] = services.write_certificates(tmp_path / "tls")
    relay = Relay(cleanup, server_port)
    start_server_behind(relay.port, **settings)
    assert engine.load(open_cache(fleet=fleet, **settings), FOUR_CHUNKS) == 4 * CHUNK

    recording = b"".join(relay.recording)
    some_kv = true_kv(FOUR_CHUNKS)[0, 0, 0, 0].numpy().tobytes()
    is_unencrypted = mode == "neither"  # which only one user's processes on one machine can be
    assert len(recording) > 4 * ENTRY
    assert TOKEN.encode() not in recording
    assert (some_kv in recording) == is_unencrypted
    assert (KEYS[0] in recording) == is_unencrypted


@pytest.mark.parametrize("token", [TOKEN, None])
def test_with_tls_a_changed_byte_ends_the_connection_before_any_checksum(
    token, start_server_behind, server_port, cleanup, fleet, open_cache, engine
):
    """Whoever can change a record can mend its checksum too, so that is no defence."""

    def flip_a_bit_of_large_pieces(data):
        if len(data) <= 8192:
            return data
        return data[:5000] + bytes([data[5000] ^ 1]) + data[5001:]

    relay = Relay(cleanup, server_port, flip_a_bit_of_large_pieces)
    start_server_behind(relay.port, fleet_token=token)
    cache = open_cache(fleet=fleet, fleet_token=token)
    assert engine.load(cache, FOUR_CHUNKS) == 0
    stats = cache.stats()
    uses_tls = token is not None
    assert (stats["peer_failures"] > 0) == uses_tls
    assert (stats["corrupt_records"] > 0) == (not uses_tls)


def test_a_node_with_another_token_or_none_is_not_served(fleet, open_cache, engine):
    server = start_server(open_cache, fleet=fleet, fleet_token=TOKEN)
    node = only_node_of(fleet)
    for token in (f"{TOKEN}2", None):
        with open_cache(fleet=fleet, fleet_token=token) as cache:
            assert engine.load(cache, FOUR_CHUNKS) == 0
            assert "fleet_token" in cache.stats()["fleet"]["unusable"]["server"]

    right = PeerTrust.from_settings(TOKEN, None)
    wrong = PeerTrust.from_settings(f"{TOKEN}2", None)
    wrong.client_context.load_verify_locations(cadata=right.certificate)  # so it is the server that must refuse
    with socket.create_connection((node.host, node.port)) as connected, pytest.raises(OSError):
        peer_protocol.PeerChannel(wrong.client_context.wrap_socket(connected)).receive(peer_protocol.Challenge)
    assert server.stats()["fleet_served"] == 0
    assert engine.load(open_cache(fleet=fleet, fleet_token=TOKEN), FOUR_CHUNKS) == 4 * CHUNK


def test_a_certificate_without_the_token_cannot_relay_a_handshake(
    start_server_behind, server_port, cleanup, fleet, open_cache, engine, tmp_path
):
    ours, theirs = (services.write_certificates(tmp_path / name) for name in ("ours", "theirs"))
    authorities = (ours / "ca.crt").read_bytes() + (theirs / "ca.crt").read_bytes()
    for folder in (ours, theirs):
        (folder / "ca.crt").write_bytes(authorities)
    settings = {"fleet_token": TOKEN, "fleet_tls": ours}
    relay = Relay(cleanup, server_port, tls=PeerTrust.from_settings(None, str(theirs)))
    start_server_behind(relay.port, **settings)
    assert engine.load(open_cache(fleet=fleet, **settings), FOUR_CHUNKS) == 0
    recording = b"".join(relay.recording)
    assert b"Proof" in recording
    assert KEYS[0] not in recording
    relay.tls = PeerTrust.from_settings(None, str(ours))  # with the server's own key, it is the server
    assert engine.load(open_cache(fleet=fleet, **settings), FOUR_CHUNKS) == 4 * CHUNK


# Prints the size of the record that a node offers, or 0 if it refuses.
FETCH = """
import socket, sys
from kvloom.daemon.fleet import peer_protocol
port, node_id, key = sys.argv[1:]
channel = peer_protocol.PeerChannel(socket.create_connection(("127.0.0.1", int(port))))
try:
    channel.handshake_as_client(peer_protocol.PeerTrust(), bytes.fromhex(node_id))
    channel.send(peer_protocol.Fetch(bytes.fromhex(key)))
    print(channel.receive(peer_protocol.Sending).size)
except OSError:
    print(0)
"""


def test_without_a_token_another_user_cannot_fetch_a_key_that_it_knows(fleet, open_cache):
    server = start_server(open_cache, fleet=fleet)
    node = only_node_of(fleet)
    arguments = [node.port, node.id.hex(), KEYS[0].hex()]
    assert int(output_of(python_as(STRANGER, FETCH, *arguments))) == 0
    assert server.stats()["fleet_served"] == 0
    assert server.stats()["fleet_refused"] == 1
    assert int(output_of(python_as(0, FETCH, *arguments))) > ENTRY


# Prints its port, poses as a node, and prints how many bytes its first client sends.
FAKE_SERVER = """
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
def test_without_a_token_nothing_is_sent_to_another_users_port(
    uid, start_server_behind, cleanup, fleet, open_cache, engine
):
    fake_server = cleanup.enter_context(
        subprocess.Popen(python_as(uid, FAKE_SERVER), stdout=subprocess.PIPE, text=True)
    )
    cleanup.callback(fake_server.kill)
    start_server_behind(int(fake_server.stdout.readline()))
    assert engine.load(open_cache(fleet=fleet), FOUR_CHUNKS) == 0
    received_bytes = int(fake_server.stdout.readline())
    assert (received_bytes > 0) == (uid == 0)
