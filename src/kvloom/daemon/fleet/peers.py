"""The other nodes, as one read-only `Backend`: the directory says whom to ask, and they confirm.

A peer that fails is a miss, and no fault of the tier. It is left alone until a check in the background reaches it.
"""

import contextlib
import ipaddress
import random
import socket
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
from cachetools import FIFOCache

from kvloom.core.threads import ThreadPool
from kvloom.daemon.fleet import peer_protocol
from kvloom.daemon.fleet.directory import FleetDirectory, FleetNode, entry_set
from kvloom.daemon.fleet.peer_protocol import PeerChannel
from kvloom.daemon.fleet.trust import PeerTrust
from kvloom.store.breaker import heartbeat
from kvloom.store.tiers.backend import Backend, Head, Stream

CANDIDATES = 8  # holders of a key that are considered
WAVES = 2  # of questions, the second for what the first left unconfirmed
THREADS = 16
MAX_SOURCES = 1 << 16
KEEP_SECONDS = peer_protocol.IDLE_SECONDS / 3  # an idle connection


class PeerBackend(Backend):
    def __init__(self, directory: FleetDirectory, own: FleetNode, trust: PeerTrust) -> None:
        self.url = type(directory.url)(directory.url.scheme, directory.url.place, "", "", "", {})
        self.failures = 0
        self._directory, self._own, self._trust = directory, own, trust
        self._threads, self._checker = ThreadPool("peers", THREADS).start(), ThreadPool("peers-check", 4).start()
        self._lock = threading.Lock()
        self._idle: defaultdict[bytes, list[tuple[float, PeerChannel]]] = defaultdict(list)
        self._sources: FIFOCache[bytes, FleetNode] = FIFOCache(MAX_SOURCES)  # who last confirmed each key
        self._unusable: dict[bytes, tuple[FleetNode, str]] = {}
        self._checking: set[bytes] = set()

    @property
    def unusable(self) -> dict[str, str]:
        """By name, with the reason."""
        return {node.name: why for node, why in list(self._unusable.values())}

    def find_holders(self, sets: Sequence[bytes]) -> tuple[list[set[bytes]], dict[bytes, FleetNode]]:
        """As the directory's, less this node and those that it cannot use."""
        found, nodes = self._directory.find_holders(sets, CANDIDATES)
        heartbeat()
        for node in nodes.values():
            if node.id != self._own.id and (why := self._misfit(node)):
                self._unusable[node.id] = node, why
        useless = {self._own.id, *list(self._unusable)}
        return [ids - useless for ids in found], nodes

    def heads(self, keys: Sequence[bytes]) -> list[Head | None]:
        holders, nodes = self.find_holders([entry_set(key) for key in keys])
        heads: list[Head | None] = [None] * len(keys)
        for _ in range(WAVES):
            # Few nodes are asked, as each key goes to the holder that has the most. Ties spread the load.
            rank = {name: count + random.random() for name, count in Counter(n for ids in holders for n in ids).items()}
            shares = defaultdict[bytes, list[int]](list)
            for at, ids in enumerate(holders):
                if usable := ids - self._unusable.keys():
                    ids.remove(best := max(usable, key=rank.__getitem__))
                    shares[best].append(at)
            questions = [
                (nodes[name], peer_protocol.Describe([keys[at] for at in ats])) for name, ats in shares.items()
            ]
            answers = self._threads.map(
                lambda question: self.ask(question[0], question[1], peer_protocol.Heads), questions
            )
            for (name, ats), answer in zip(shares.items(), answers, strict=True):
                heartbeat()
                for at, head in zip(ats, answer.heads if answer else (), strict=False):
                    if head:
                        heads[at], holders[at] = Head(*head), set()
                        self._remember(keys[at], nodes[name])
        return heads

    @contextlib.contextmanager
    def open(self, key: bytes) -> Iterator[Stream]:
        with self._lock:
            node = self._sources.get(key)
        if node is None or node.id in self._unusable:
            raise FileNotFoundError
        try:
            with self._channel(node) as channel:
                channel.send(peer_protocol.Fetch(key))
                if size := channel.receive(peer_protocol.Sending).size:
                    yield (stream := _Record(channel, size))
                    if stream.left:
                        channel.socket.close()
                    else:
                        channel.send(peer_protocol.Received())
        except OSError:
            raise FileNotFoundError from None
        if not size:
            raise FileNotFoundError

    def ask(self, node: FleetNode, request: msgspec.Struct, answer: Any) -> Any:
        """None if the node fails."""
        with contextlib.suppress(OSError), self._channel(node) as channel:
            channel.send(request)
            return channel.receive(answer)
        return None

    def put(self, key: bytes, pieces: Sequence[memoryview]) -> None:
        raise PermissionError("peers are only read")

    def delete(self, keys: Sequence[bytes]) -> None:
        """A peer verifies its own disk, so a bad record was damaged on its way."""

    def check(self) -> None:
        self._hang_up(time.monotonic() - KEEP_SECONDS)
        self._directory.ping()
        there = self._directory.nodes(suspects := list(self._unusable))
        for name in set(suspects) - self._checking:
            if name not in there:
                self._unusable.pop(name, None)
            elif not self._misfit(there[name]):
                self._checking.add(name)
                self._checker.submit(self._try_again, there[name])

    def close(self) -> None:
        self._hang_up(time.monotonic())
        self._threads.shutdown()
        self._checker.shutdown()

    def _misfit(self, node: FleetNode) -> str | None:
        with contextlib.suppress(ValueError):  # a name
            if ipaddress.ip_address(node.host).is_loopback and node.machine != self._own.machine:
                return "it listens on the loopback of another machine; set its 'fleet_listen'"
        if node.tls != self._own.tls:
            return "only one of the two has 'fleet_token' or 'fleet_tls'"
        # Chunk sizes need no comparing here: they are in the keys, and a client may choose its own.
        return self._own.kind.difference(msgspec.structs.replace(node.kind, chunk_size=self._own.kind.chunk_size))

    def _try_again(self, node: FleetNode) -> None:
        if self.ask(node, peer_protocol.Describe([]), peer_protocol.Heads):
            self._unusable.pop(node.id, None)
        self._checking.discard(node.id)

    def _remember(self, key: bytes, node: FleetNode) -> None:
        with self._lock:
            self._sources[key] = node

    @contextlib.contextmanager
    def _channel(self, node: FleetNode) -> Iterator[PeerChannel]:
        with self._lock:
            since, channel = idle.pop() if (idle := self._idle.get(node.id)) else (0.0, None)
        try:
            if channel and since < time.monotonic() - KEEP_SECONDS:
                channel.socket.close()
                channel = None
            if channel is None:
                channel = PeerChannel(socket.create_connection((node.host, node.port), peer_protocol.SILENCE_SECONDS))
                channel.greet_server(self._trust, node.id)
            yield channel
        except BaseException as error:
            if channel:
                channel.socket.close()
            if isinstance(error, OSError):
                self.failures += 1
                self._unusable[node.id] = node, str(error) or type(error).__name__
            raise
        with self._lock:
            if channel.socket.fileno() >= 0:
                self._idle[node.id].append((time.monotonic(), channel))

    def _hang_up(self, before: float) -> None:
        with self._lock:
            for name, idle in list(self._idle.items()):
                while idle and idle[0][0] <= before:
                    idle.pop(0)[1].socket.close()
                if not idle:
                    del self._idle[name]


class _Record:
    """The next `left` bytes of a channel."""

    def __init__(self, channel: PeerChannel, size: int) -> None:
        self._channel, self.left = channel, size

    def readinto(self, buffer: memoryview, /) -> int:
        count = self._channel.readinto(buffer[: self.left]) if self.left > 0 else 0
        self.left -= count
        return count
