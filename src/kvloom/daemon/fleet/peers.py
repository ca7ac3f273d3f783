"""The other nodes, as one read-only `Backend`.

A lookup is `heads`: the directory names the likely holders of each key, and one of them confirms it. A load is `open`,
which fetches the record from the node that last confirmed its key.

Invariant: a peer that fails is a miss, and no fault of the tier. It is not asked again until a check in the background
has reached it.
"""

import contextlib
import dataclasses
import ipaddress
import random
import socket
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import msgspec
from cachetools import FIFOCache

from kvloom.core.threads import ThreadPool
from kvloom.daemon.fleet import peer_protocol
from kvloom.daemon.fleet.directory import FleetDirectory, FleetNode, Holders, entry_set_name
from kvloom.daemon.fleet.peer_protocol import MessageT, PeerChannel
from kvloom.daemon.fleet.trust import PeerTrust
from kvloom.store.breaker import heartbeat
from kvloom.store.tiers.backend import Backend, Head, Stream

MAX_HOLDERS_PER_KEY = 8  # the most holders of one key that are considered
LOOKUP_ROUNDS = 2  # a key that its first holder does not confirm is tried on another
NUM_LOOKUP_THREADS = 16
NUM_RETRY_THREADS = 4
MAX_CONFIRMED_KEYS = 1 << 16
MAX_IDLE_SECONDS = peer_protocol.IDLE_SECONDS / 3  # of a connection; well before its server would hang up


class _UnusablePeer(NamedTuple):
    name: str
    reason: str


class PeerBackend(Backend):
    """Looks records up on other nodes, and reads them from there."""

    def __init__(self, directory: FleetDirectory, own_node: FleetNode, trust: PeerTrust) -> None:
        # The tier goes by the directory's address, but takes none of its credentials or options.
        super().__init__(dataclasses.replace(directory.url, path="", username="", password="", options={}))
        self.num_failures = 0
        self._directory = directory
        self._own_node = own_node
        self._trust = trust
        self._lookup_threads = ThreadPool("peers", NUM_LOOKUP_THREADS).start()
        self._retry_threads = ThreadPool("peers-check", NUM_RETRY_THREADS).start()
        self._idle_channels = _IdleChannels()
        self._confirmed_by: FIFOCache[bytes, FleetNode] = FIFOCache(MAX_CONFIRMED_KEYS)  # the last node, by key
        self._confirmed_by_lock = threading.Lock()
        # By node id. Several threads change these two without a lock, so each is copied before it is iterated over.
        self._unusable: dict[bytes, _UnusablePeer] = {}
        self._being_retried: set[bytes] = set()

    @property
    def unusable_reasons(self) -> dict[str, str]:
        """Why each node that is not being asked cannot be used, by its name."""
        return {peer.name: peer.reason for peer in list(self._unusable.values())}

    # Lookup

    def heads(self, keys: Sequence[bytes]) -> list[Head | None]:
        """Return the head of each key's record, or None where no peer confirms the key."""
        untried_holders, nodes = self.find_holders([entry_set_name(key) for key in keys])
        heads: list[Head | None] = [None] * len(keys)
        for _ in range(LOOKUP_ROUNDS):
            positions_by_node = self._assign_to_holders(untried_holders)
            replies = {}
            for node_id, positions in positions_by_node.items():
                request = peer_protocol.Describe([keys[position] for position in positions])
                replies[node_id] = self._lookup_threads.submit(self.ask, nodes[node_id], request, peer_protocol.Heads)

            for node_id, positions in positions_by_node.items():
                reply = replies[node_id].result()
                heartbeat()
                if reply is None:
                    continue
                for position, head in zip(positions, reply.heads, strict=False):
                    if head:
                        heads[position] = Head(*head)
                        untried_holders[position].clear()
                        with self._confirmed_by_lock:
                            self._confirmed_by[keys[position]] = nodes[node_id]
        return heads

    def find_holders(self, set_names: Sequence[bytes]) -> Holders:
        """Return a sample of the nodes in each of the directory's sets, without this node and the unusable ones."""
        holders = self._directory.find_holders(set_names, sample_size=MAX_HOLDERS_PER_KEY)
        heartbeat()
        for node in holders.nodes.values():
            if node.id != self._own_node.id and (reason := self._find_incompatibility(node)):
                self._unusable[node.id] = _UnusablePeer(node.name, reason)
        excluded = {self._own_node.id, *list(self._unusable)}
        return Holders([node_ids - excluded for node_ids in holders.node_ids], holders.nodes)

    def _assign_to_holders(self, untried_holders: list[set[bytes]]) -> dict[bytes, list[int]]:
        """Choose one holder of each key, and take it out of that key's set. Return the keys' positions by node id."""
        # Each key goes to its holder with the most keys, so that few nodes are asked. Random ties spread the load.
        num_keys = Counter(node_id for node_ids in untried_holders for node_id in node_ids)
        scores = {node_id: count + random.random() for node_id, count in num_keys.items()}
        positions_by_node = defaultdict[bytes, list[int]](list)
        for position, node_ids in enumerate(untried_holders):
            usable = node_ids - self._unusable.keys()
            if usable:
                chosen = max(usable, key=scores.__getitem__)
                node_ids.remove(chosen)
                positions_by_node[chosen].append(position)
        return positions_by_node

    def _find_incompatibility(self, node: FleetNode) -> str | None:
        """Return why a node's description rules it out, or None if it does not."""
        own_node = self._own_node
        if _is_loopback_address(node.host) and node.machine != own_node.machine:
            return "it listens on the loopback of another machine; set its 'fleet_listen'"
        if node.tls != own_node.tls:
            return "only one of the two has 'fleet_token' or 'fleet_tls'"
        # Chunk sizes need no comparing here: they are in the keys, and a client may choose its own.
        their_format = msgspec.structs.replace(node.kind, chunk_size=own_node.kind.chunk_size)
        return own_node.kind.describe_mismatch(their_format)

    # Load

    @contextlib.contextmanager
    def open(self, key: bytes) -> Iterator[Stream]:
        """Stream a record from the node that last confirmed it. Any failure of that node is a FileNotFoundError."""
        with self._confirmed_by_lock:
            node = self._confirmed_by.get(key)
        if node is None or node.id in self._unusable:
            raise FileNotFoundError
        try:
            with self._connect(node) as channel:
                channel.send(peer_protocol.Fetch(key))
                size = channel.receive(peer_protocol.Sending).size
                if size:
                    stream = _RecordStream(channel, size)
                    yield stream
                    if stream.unread_bytes:  # they would be taken for the next reply
                        channel.socket.close()
                    else:
                        channel.send(peer_protocol.Received())
        except OSError:
            raise FileNotFoundError from None
        if not size:  # raised out here, as a record that is gone is no failure of the node
            raise FileNotFoundError

    # The rest of `Backend`

    def put(self, key: bytes, pieces: Sequence[memoryview]) -> None:
        """Refuse to write."""
        raise PermissionError("peers are only read")

    def delete(self, keys: Sequence[bytes]) -> None:
        """Do nothing. A peer verifies its own disk, so a bad record was damaged on its way here."""

    def check(self) -> None:
        """Ping the directory. Also close old connections, forget dead nodes, and retry those that failed."""
        self._idle_channels.close_older_than(MAX_IDLE_SECONDS)
        self._directory.ping()
        unusable_ids = set(self._unusable)
        live_nodes = self._directory.live_nodes(unusable_ids)
        for node_id in unusable_ids - self._being_retried:
            node = live_nodes.get(node_id)
            if node is None:
                self._unusable.pop(node_id, None)
            elif not self._find_incompatibility(node):
                self._being_retried.add(node_id)
                self._retry_threads.submit(self._retry, node)

    def _retry(self, node: FleetNode) -> None:
        """Make a node usable again if it answers an empty lookup."""
        if self.ask(node, peer_protocol.Describe([]), peer_protocol.Heads):
            self._unusable.pop(node.id, None)
        self._being_retried.discard(node.id)

    def close(self) -> None:
        """Close the idle connections, and let the threads end."""
        self._idle_channels.close_all()
        self._lookup_threads.shutdown()
        self._retry_threads.shutdown()

    # Connections

    def ask(self, node: FleetNode, request: msgspec.Struct, reply_type: type[MessageT]) -> MessageT | None:
        """Send a request to a node and return its reply, or None if the node fails."""
        try:
            with self._connect(node) as channel:
                channel.send(request)
                return channel.receive(reply_type)
        except OSError:
            return None

    @contextlib.contextmanager
    def _connect(self, node: FleetNode) -> Iterator[PeerChannel]:
        """Lend an idle or a new channel to a node. Any error closes it, and an OSError makes the node unusable."""
        channel = None
        try:
            channel = self._idle_channels.take(node.id)
            if channel is None:
                connected = socket.create_connection((node.host, node.port), timeout=peer_protocol.SILENCE_SECONDS)
                channel = PeerChannel(connected)
                channel.handshake_as_client(self._trust, node.id)
            yield channel
        except BaseException as error:
            if channel:
                channel.socket.close()
            if isinstance(error, OSError):
                self.num_failures += 1
                self._unusable[node.id] = _UnusablePeer(node.name, str(error) or type(error).__name__)
            raise
        if channel.socket.fileno() >= 0:  # the borrower has not closed it
            self._idle_channels.put(node.id, channel)


class _IdleChannels:
    """The open connections that no thread is using. Any thread may call it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        # By node id: each channel with the time since which it has been idle, oldest first.
        self._by_node: defaultdict[bytes, list[tuple[PeerChannel, float]]] = defaultdict(list)

    def put(self, node_id: bytes, channel: PeerChannel) -> None:
        """Keep a channel for the next request to its node."""
        with self._lock:
            self._by_node[node_id].append((channel, time.monotonic()))

    def take(self, node_id: bytes) -> PeerChannel | None:
        """Remove and return a node's most recently used channel, unless it has been idle for too long."""
        with self._lock:
            if not self._by_node.get(node_id):
                return None
            channel, idle_since = self._by_node[node_id].pop()
        if time.monotonic() - idle_since > MAX_IDLE_SECONDS:
            channel.socket.close()
            return None
        return channel

    def close_older_than(self, seconds: float) -> None:
        """Close the channels that have been idle for at least `seconds`."""
        with self._lock:
            cutoff = time.monotonic() - seconds
            for node_id, channels in list(self._by_node.items()):
                while channels and channels[0][1] <= cutoff:
                    channel, _ = channels.pop(0)
                    channel.socket.close()
                if not channels:
                    del self._by_node[node_id]

    def close_all(self) -> None:
        """Close every idle channel."""
        self.close_older_than(0)


class _RecordStream:
    """The next `size` bytes of a channel, as a `Stream`."""

    def __init__(self, channel: PeerChannel, size: int) -> None:
        self.unread_bytes = size
        self._channel = channel

    def readinto(self, buffer: memoryview, /) -> int:
        """Read some of the record into `buffer`. Return the number of bytes, which is 0 at the record's end."""
        if self.unread_bytes <= 0:
            return 0
        count = self._channel.readinto(buffer[: self.unread_bytes])
        self.unread_bytes -= count
        return count


def _is_loopback_address(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:  # it is a name
        return False
