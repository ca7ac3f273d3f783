"""A daemon's part in the fleet: its tier of peers, its own server for them, and its announcements."""

import contextlib
import ipaddress
import logging
import os
import socket
from concurrent.futures import Future
from typing import Any

import msgspec

import kvloom
from kvloom.config import Settings
from kvloom.core import keys, protocol
from kvloom.core.host import Unavailable
from kvloom.core.parsing import split_endpoint
from kvloom.core.record import Header
from kvloom.core.urls import Url
from kvloom.daemon.fleet import peer_protocol
from kvloom.daemon.fleet.announcer import Announcer
from kvloom.daemon.fleet.directory import ID_BYTES, FleetDirectory, FleetNode, NodeFormat
from kvloom.daemon.fleet.peer_server import PeerServer
from kvloom.daemon.fleet.peers import PeerBackend
from kvloom.daemon.fleet.trust import PeerTrust
from kvloom.daemon.requests import ModelRegistry
from kvloom.store.store import Store
from kvloom.store.tiers.remote import RemoteTier

log = logging.getLogger("kvloom")

DEFAULT_LISTEN = "127.0.0.1:0"
_COUNTERS = ("fleet_announced", "fleet_refills", "fleet_errors", "fleet_served", "fleet_refused")


class FleetMember:
    """The store is built with its `tier`, and then given to `join`."""

    def __init__(self, settings: Settings, models: ModelRegistry) -> None:
        self._models = models
        self._settings, self._stack = settings, contextlib.ExitStack()
        self._directory = FleetDirectory(Url.parse(settings.fleet or ""))
        self._trust = PeerTrust.from_settings(settings.fleet_token, settings.fleet_tls)
        self._listener = self._stack.enter_context(_listen(settings.fleet_listen or DEFAULT_LISTEN))
        host, port = self._listener.getsockname()[:2]
        if settings.fleet_advertise:
            host, given = split_endpoint(settings.fleet_advertise)
            port = given or port
        elif ipaddress.ip_address(host).is_unspecified:
            host = _own_address(*self._directory.server.hosts[0], self._listener.family)
        kind = NodeFormat(peer_protocol.VERSION, keys.SCHEMA, settings.chunk_size or keys.DEFAULT_CHUNK_SIZE)
        name, about = settings.fleet_name or f"{host}:{port}", (bool(self._trust.as_server), settings.fleet_blend)
        self._node = FleetNode(os.urandom(ID_BYTES), name, host, port, _machine(), kind, kvloom.__version__, *about)
        self._peers = PeerBackend(self._directory, self._node, self._trust)
        self.tier = RemoteTier(protocol.PEER, protocol.PEER, self._peers)
        self.shares_text = settings.fleet_blend
        self.notes = self._directory

    def join(self, store: Store) -> None:
        store.counters.update(dict.fromkeys(_COUNTERS, 0))
        self._announcer = Announcer(
            self._directory, self._describe, store.find_local_tier, store.counters, store.index.history
        )
        self._stack.callback(PeerServer(self._listener, self._node.id, self._trust, store).close)
        store.join_fleet(self, self._announcer.announce, self._note_text)
        self._models.on_new_model = self._announcer.heartbeat_soon
        self._announcer.start()
        self._stack.callback(self._announcer.close)
        log.info("serving peers on %s:%d, with the directory %s", self._node.host, self._node.port, self._directory.url)

    def match(self, request: protocol.Match) -> list[protocol.MatchedSegment]:
        from kvloom.daemon.fleet import text_matching  # numba is slow to import

        with self.tier.translating_errors():
            return text_matching.match(self._peers, request, self._settings.blend_probe_stride)

    def flush(self) -> Future[None]:
        return self._announcer.flush()

    @property
    def last_error(self) -> str | None:
        return self._announcer.last_error

    def stats(self) -> dict[str, Any]:
        misfits = {node.name: why for node in self._announcer.kinds if (why := self._node.kind.difference(node.kind))}
        own = {"name": self._node.name, "address": f"{self._node.host}:{self._node.port}"}
        return {"fleet": own | {"unusable": misfits | self._peers.unusable}, "peer_failures": self._peers.failures}

    def close(self) -> None:
        self._stack.close()

    def _describe(self) -> FleetNode:
        entries = len(self._announcer) if hasattr(self, "_announcer") else 0
        return msgspec.structs.replace(self._node, entries=entries, models=self._models.specs)

    def _note_text(self, header: Header) -> None:
        from kvloom.daemon.fleet import text_matching

        self._announcer.announce(
            header.key, b"".join({digest for _, digest in text_matching.anchors(header.scope, header.text)})
        )


def _listen(endpoint: str) -> socket.socket:
    host, port = split_endpoint(endpoint)
    try:
        return socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=512
        )
    except OSError as error:
        raise Unavailable(f"cannot serve peers on {endpoint} ({error.strerror}); set 'fleet_listen'") from None


def _own_address(host: str, port: int, family: socket.AddressFamily) -> str:
    """That of the interface which leads to `host`. No packet is sent."""
    with contextlib.suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect((host, port))
        if not ipaddress.ip_address(own := probe.getsockname()[0]).is_loopback:
            return str(own)
    return socket.gethostname()


def _machine() -> str:
    """Equal for processes that share a loopback interface."""
    with contextlib.suppress(OSError), open("/proc/sys/kernel/random/boot_id") as boot:
        return f"{boot.read().strip()}:{os.stat('/proc/self/ns/net').st_ino}"
    return socket.gethostname()
