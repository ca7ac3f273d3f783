"""One daemon's membership of a fleet: the tier that loads from peers, the server for them, and the announcer."""

import contextlib
import ipaddress
import logging
import os
import socket
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import msgspec

import kvloom
from kvloom.config import Settings
from kvloom.core import keys, protocol
from kvloom.core.host import ResourceUnavailable
from kvloom.core.parsing import split_endpoint
from kvloom.core.record import Header
from kvloom.core.urls import Url
from kvloom.daemon.fleet import peer_protocol
from kvloom.daemon.fleet.announcer import Announcer
from kvloom.daemon.fleet.directory import NODE_ID_BYTES, FleetDirectory, FleetNode, NodeFormat
from kvloom.daemon.fleet.peer_server import MAX_CONNECTIONS, PeerServer
from kvloom.daemon.fleet.peers import PeerBackend
from kvloom.daemon.fleet.trust import PeerTrust
from kvloom.daemon.requests import ModelRegistry
from kvloom.store.store import Store
from kvloom.store.tiers.remote import RemoteTier

log = logging.getLogger("kvloom")

DEFAULT_LISTEN = "127.0.0.1:0"  # any free port, for the daemons of one machine
_COUNTERS = ("fleet_announced", "fleet_refills", "fleet_errors", "fleet_served", "fleet_refused")


class FleetMember:
    """The store's `Fleet`. Build the member first, then the store with the member's `tier`, and then call `join`."""

    def __init__(self, settings: Settings, models: ModelRegistry) -> None:
        self._settings = settings
        self._models = models
        self._cleanup = contextlib.ExitStack()
        self._directory = FleetDirectory(Url.parse(settings.fleet or ""))
        self._trust = PeerTrust.from_settings(settings.fleet_token, settings.fleet_tls)
        self._listener = self._cleanup.enter_context(_listen(settings.fleet_listen or DEFAULT_LISTEN))
        self._node = self._make_node()
        self._peers = PeerBackend(self._directory, self._node, self._trust)
        self.tier = RemoteTier(protocol.PEER, protocol.PEER, self._peers)
        self.shares_text = settings.fleet_blend
        self.notes = self._directory

    def join(self, store: Store) -> None:
        """Start to serve the store to peers, and to announce what it contains."""
        store.counters.update(dict.fromkeys(_COUNTERS, 0))
        self._announcer = Announcer(
            self._directory, self._describe_node, store.find_local_tier, store.counters, store.index.history
        )
        server = PeerServer(self._listener, self._node.id, self._trust, store)
        self._cleanup.callback(server.close)
        store.join_fleet(self, on_change=self._announcer.announce, on_text=self._announce_anchors)
        self._models.on_new_model = self._announcer.heartbeat_soon
        self._announcer.start()
        self._cleanup.callback(self._announcer.close)
        log.info("serving peers on %s:%d, with the directory %s", self._node.host, self._node.port, self._directory.url)

    def match(self, request: protocol.Match) -> list[protocol.MatchedSegment]:
        """Return the segments of a prompt that other nodes have. It blocks."""
        from kvloom.daemon.fleet.text_matching import match_on_peers  # numba is slow to import

        with self.tier.translating_errors():
            return match_on_peers(self._peers, request, self._settings.blend_probe_stride)

    def flush(self) -> Future[None]:
        """Return a future that is done once the directory shows what the store contains now, or is failing."""
        return self._announcer.flush()

    @property
    def last_error(self) -> str | None:
        """What is wrong with the directory, if anything."""
        return self._announcer.last_error

    def stats(self) -> dict[str, Any]:
        """Return the fleet's part of the daemon's statistics."""
        incompatible = {}
        for node in self._announcer.node_per_format:
            if mismatch := self._node.kind.describe_mismatch(node.kind):
                incompatible[node.name] = mismatch
        return {
            "fleet": {
                "name": self._node.name,
                "address": f"{self._node.host}:{self._node.port}",
                "unusable": incompatible | self._peers.unusable_reasons,
            },
            "peer_failures": self._peers.num_failures,
        }

    def close(self) -> None:
        """Leave the fleet, and stop serving peers. The store closes `tier`."""
        self._cleanup.close()

    def _make_node(self) -> FleetNode:
        """Return the part of this node's description that never changes."""
        settings = self._settings
        host, port = self._advertised_address()
        chunk_size = settings.chunk_size or keys.DEFAULT_CHUNK_SIZE
        return FleetNode(
            id=os.urandom(NODE_ID_BYTES),
            name=settings.fleet_name or f"{host}:{port}",
            host=host,
            port=port,
            machine=_loopback_id(),
            kind=NodeFormat(protocol=peer_protocol.VERSION, schema=keys.SCHEMA, chunk_size=chunk_size),
            version=kvloom.__version__,
            tls=self._trust.uses_tls,
            blend=settings.fleet_blend,
        )

    def _advertised_address(self) -> tuple[str, int]:
        """Return the host and port that peers should connect to."""
        host, port = self._listener.getsockname()[:2]
        if self._settings.fleet_advertise:
            advertised_host, advertised_port = split_endpoint(self._settings.fleet_advertise)
            return advertised_host, advertised_port or port
        if ipaddress.ip_address(host).is_unspecified:  # it listens on every interface
            return _own_address_towards(self._directory.server.hosts[0], self._listener.family), port
        return host, port

    def _describe_node(self) -> FleetNode:
        return msgspec.structs.replace(self._node, models=self._models.specs)

    def _announce_anchors(self, header: Header) -> None:
        from kvloom.daemon.fleet.text_matching import compute_anchors  # numba is slow to import

        digests = {digest for _, digest in compute_anchors(header.scope, header.token_bytes)}
        self._announcer.announce(header.key, anchors=b"".join(digests))


def _listen(endpoint: str) -> socket.socket:
    host, port = split_endpoint(endpoint)
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=MAX_CONNECTIONS)
    except OSError as error:
        raise ResourceUnavailable(f"cannot serve peers on {endpoint} ({error.strerror}); set 'fleet_listen'") from None


def _own_address_towards(destination: tuple[str, int], family: socket.AddressFamily) -> str:
    """Return the address of the interface that leads to `destination`. Failing that, or for loopback, the host name."""
    with contextlib.suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(destination)  # for UDP, this only picks a route, and sends no packet
        address: str = probe.getsockname()[0]
        if not ipaddress.ip_address(address).is_loopback:
            return address
    return socket.gethostname()


def _loopback_id() -> str:
    """Return a string that is equal for the processes that share a loopback interface."""
    try:
        boot_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        network_namespace = os.stat("/proc/self/ns/net").st_ino
    except OSError:
        return socket.gethostname()
    return f"{boot_id}:{network_namespace}"
