"""Serves this node's RAM and disk to its peers, with a thread for each connection.

Invariant: an entry is under a lease for as long as its bytes are being sent. Nothing is fetched on a peer's behalf.
"""

import _thread
import asyncio
import contextlib
import os
import socket
import threading
import time
import weakref
from collections.abc import Coroutine
from concurrent import futures
from typing import Any, BinaryIO, TypeVar

from kvloom.core import protocol, record, threads
from kvloom.core.record import Header
from kvloom.daemon.fleet import peer_protocol
from kvloom.daemon.fleet.peer_protocol import WAIT_SECONDS, PeerChannel
from kvloom.daemon.fleet.trust import PeerTrust
from kvloom.store.allocator import spans, split_views
from kvloom.store.index import Entry, Lease
from kvloom.store.store import Store

T = TypeVar("T")
_ENDINGS = (
    OSError,
    RuntimeError,
    AttributeError,
    protocol.BadFrame,
    futures.CancelledError,
)  # it left, or the daemon stops
MAX_CONNECTIONS = 512
SEND_SECONDS = 10.0  # for which a peer that reads nothing may hold an entry


class PeerServer:
    def __init__(self, listener: socket.socket, node: bytes, trust: PeerTrust, store: Store) -> None:
        self._listener, self._node, self._trust, self._store = listener, node, trust, store
        self._loop = asyncio.get_running_loop()
        self._lock, self._closed = threading.Lock(), False
        self._channels: weakref.WeakSet[PeerChannel] = weakref.WeakSet()  # one whose thread never began just goes
        self._accepting = threads.critical_task(self._accept())

    def close(self) -> None:
        with self._lock:
            self._closed, channels = True, list(self._channels)
        self._accepting.cancel()
        self._loop.remove_reader(self._listener)
        self._listener.close()
        for channel in channels:
            with contextlib.suppress(OSError):
                socket.socket.shutdown(channel.socket, socket.SHUT_RDWR)  # TLS's own would go on in clear

    async def _accept(self) -> None:
        self._listener.setblocking(False)
        while True:
            try:
                connected, _ = await self._loop.sock_accept(self._listener)
                if len(self._channels) >= MAX_CONNECTIONS:
                    self._store.counters["fleet_refused"] += 1
                    connected.close()
                    continue
                self._channels.add(channel := PeerChannel(connected))
                # `Thread.start` would wait for the thread, and for ever if that finds no memory.
                _thread.start_new_thread(self._serve, (channel,))
                del channel, connected
            except (OSError, RuntimeError):  # out of descriptors or threads
                await asyncio.sleep(0.1)

    def _serve(self, channel: PeerChannel) -> None:
        greeted = False
        try:
            channel.greet_client(self._trust, self._node)
            greeted = True
            while True:
                channel.socket.settimeout(peer_protocol.IDLE_SECONDS)
                request = channel.receive(peer_protocol.Request)
                channel.socket.settimeout(SEND_SECONDS)
                self._answer(channel, request)
        except _ENDINGS:
            self._store.counters["fleet_refused"] += not greeted
        finally:
            with self._lock:
                self._channels.discard(channel)
            channel.socket.close()

    def _answer(self, channel: PeerChannel, request: peer_protocol.Request) -> None:
        match request:
            case peer_protocol.Describe():
                headers = self._on_loop(self._store.describe(request.keys, time.monotonic() + WAIT_SECONDS))
                channel.send(
                    peer_protocol.Heads([_head(headers[key]) if key in headers else None for key in request.keys])
                )
            case protocol.Match():
                request.wait = min(request.wait, WAIT_SECONDS)
                channel.send(protocol.Matched(request.id, self._on_loop(self._store.match(request, local_only=True))))
            case peer_protocol.Fetch():
                lease, entry = self._on_loop(self._hold(request.key))
                try:
                    self._send(channel, entry) if entry else channel.send(peer_protocol.Sending(0))
                finally:
                    self._loop.call_soon_threadsafe(self._store.release, lease)

    def _send(self, channel: PeerChannel, entry: Entry) -> None:
        head, *payload, text = record.sealed(header := entry.header.raw, self._store.views_of(entry))
        channel.send(peer_protocol.Sending(header.record_bytes))
        self._store.counters["fleet_served"] += 1
        channel.socket.sendall(head)
        if self._trust.as_server:
            for piece in split_views(payload):
                channel.socket.sendall(piece)
        else:  # the kernel sends from the arena's own pages
            with self._open_arena() as arena:
                for offset, length in spans(entry.extents, header.part_bytes):
                    channel.socket.sendfile(arena, offset, length)
        channel.socket.sendall(text)
        channel.receive(peer_protocol.Received)

    def _open_arena(self) -> BinaryIO:
        with self._lock:  # or the store could close its descriptor, and another file get the number
            if self._closed:
                raise ConnectionError("the daemon is stopping")
            return os.fdopen(os.dup(self._store.arena_fd), "rb", buffering=0)

    async def _hold(self, key: bytes) -> tuple[Lease, Entry | None]:
        lease = self._store.open_lease()
        slots, _ = await self._store.read(lease, [key], time.monotonic() + WAIT_SECONDS, local_only=True)
        return lease, lease.entries[0] if slots else None

    def _on_loop(self, work: Coroutine[Any, Any, T]) -> T:
        try:
            future = asyncio.run_coroutine_threadsafe(work, self._loop)
        except RuntimeError:
            work.close()
            raise
        return future.result()


def _head(header: Header) -> tuple[bytes, int]:
    """Its checksum is not the record's, which takes a pass over the payload."""
    return record.seal(header.raw, record.checksum()).rstrip(), header.raw.record_bytes
