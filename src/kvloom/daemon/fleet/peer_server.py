"""Serves this node's RAM and disk to its peers.

Each connection has a thread, which hands every call of the store to the daemon's event loop.

Invariant: an entry is under a lease for as long as its bytes are being sent. Nothing is fetched from another node or
a remote tier on a peer's behalf.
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
from kvloom.daemon.fleet.peer_protocol import PeerChannel
from kvloom.daemon.fleet.trust import PeerTrust
from kvloom.store.allocator import spans, split_views
from kvloom.store.index import Entry, Lease
from kvloom.store.store import Store

T = TypeVar("T")

MAX_CONNECTIONS = 512
STORE_WAIT_SECONDS = 1.0  # the longest that a peer's request waits for the disk or the text matcher
SEND_SECONDS = 10.0  # for which a peer that reads nothing may keep an entry leased
ACCEPT_RETRY_SECONDS = 0.1  # after running out of file descriptors or threads
_PEER_FAILED = (OSError, protocol.BadFrame)
_DAEMON_STOPPED = (
    RuntimeError,  # its event loop is closed
    AttributeError,  # its store has dropped the arena
    futures.CancelledError,
)


class PeerServer:
    """Accepts peers on `listener` until it is closed. Build it and close it on the daemon's event loop."""

    def __init__(self, listener: socket.socket, node_id: bytes, trust: PeerTrust, store: Store) -> None:
        self._listener = listener
        self._node_id = node_id
        self._trust = trust
        self._store = store
        self._loop = asyncio.get_running_loop()
        self._lock = threading.Lock()
        self._is_closed = False
        # Weak, so that a channel whose thread never began is dropped too.
        self._channels: weakref.WeakSet[PeerChannel] = weakref.WeakSet()
        self._accept_task = threads.critical_task(self._accept_forever())

    def close(self) -> None:
        """Stop accepting peers, and end every connection."""
        with self._lock:
            self._is_closed = True
            channels = list(self._channels)
        self._accept_task.cancel()
        self._loop.remove_reader(self._listener)
        self._listener.close()
        for channel in channels:
            with contextlib.suppress(OSError):
                # After `SSLSocket.shutdown`, a thread that is still sending would go on without encryption.
                socket.socket.shutdown(channel.socket, socket.SHUT_RDWR)

    # On the event loop

    async def _accept_forever(self) -> None:
        self._listener.setblocking(False)
        while True:
            try:
                await self._accept_peer()
            except (OSError, RuntimeError):
                await asyncio.sleep(ACCEPT_RETRY_SECONDS)

    async def _accept_peer(self) -> None:
        connected, _ = await self._loop.sock_accept(self._listener)
        if len(self._channels) >= MAX_CONNECTIONS:
            self._store.counters["fleet_refused"] += 1
            connected.close()
            return
        channel = PeerChannel(connected)
        self._channels.add(channel)
        # `Thread.start` would wait for the thread to begin, and so block the loop for ever if that finds no memory.
        _thread.start_new_thread(self._serve_peer, (channel,))

    async def _lease_entry(self, key: bytes) -> tuple[Lease, Entry | None]:
        """Return a new lease, and the entry that is under it if this node contains `key`."""
        lease = self._store.open_lease()
        result = await self._store.read(lease, [key], time.monotonic() + STORE_WAIT_SECONDS, local_only=True)
        entry = lease.entries[0] if result.slots else None
        return lease, entry

    # On a connection's thread

    def _serve_peer(self, channel: PeerChannel) -> None:
        """Answer one peer's requests until the connection ends."""
        is_authenticated = False
        try:
            channel.handshake_as_server(self._trust, self._node_id)
            is_authenticated = True
            while True:
                self._answer_next_request(channel)
        except (*_PEER_FAILED, *_DAEMON_STOPPED):
            if not is_authenticated:
                self._store.counters["fleet_refused"] += 1
        finally:
            with self._lock:
                self._channels.discard(channel)
            channel.socket.close()

    def _answer_next_request(self, channel: PeerChannel) -> None:
        channel.socket.settimeout(peer_protocol.IDLE_SECONDS)
        request = channel.receive_request()
        channel.socket.settimeout(SEND_SECONDS)
        match request:
            case peer_protocol.Describe():
                self._send_heads(channel, request.keys)
            case peer_protocol.Fetch():
                self._send_if_contained(channel, request.key)
            case protocol.Match():
                request.wait = min(request.wait, STORE_WAIT_SECONDS)
                segments = self._run_on_loop(self._store.match(request, local_only=True))
                channel.send(protocol.Matched(request.id, segments))

    def _send_heads(self, channel: PeerChannel, keys: list[bytes]) -> None:
        headers = self._run_on_loop(self._store.describe(keys, time.monotonic() + STORE_WAIT_SECONDS))
        heads = [_make_head(headers[key]) if key in headers else None for key in keys]
        channel.send(peer_protocol.Heads(heads))

    def _send_if_contained(self, channel: PeerChannel, key: bytes) -> None:
        lease, entry = self._run_on_loop(self._lease_entry(key))
        try:
            if entry:
                self._send_record(channel, entry)
            else:
                channel.send(peer_protocol.Sending(size=0))
        finally:
            self._loop.call_soon_threadsafe(self._store.release, lease)

    def _send_record(self, channel: PeerChannel, entry: Entry) -> None:
        """Send a leased entry as a record without a codec, and wait until the peer has read it."""
        header = entry.header.without_codec
        header_block, *payload, token_bytes = record.build_record(header, self._store.views_of(entry))
        channel.send(peer_protocol.Sending(size=header.record_bytes))
        self._store.counters["fleet_served"] += 1
        channel.socket.sendall(header_block)
        if self._trust.uses_tls:
            for view in split_views(payload):
                channel.socket.sendall(view)
        else:
            with self._open_arena() as arena:
                for offset, length in spans(entry.extents, header.part_bytes):
                    channel.socket.sendfile(arena, offset, length)
        channel.socket.sendall(token_bytes)
        # After `sendfile` has returned, the kernel may still be sending from the arena's own memory.
        channel.receive(peer_protocol.Received)

    def _open_arena(self) -> BinaryIO:
        """Return the arena as a file with a descriptor of its own."""
        with self._lock:  # or the store could close its descriptor, and another file get the number
            if self._is_closed:
                raise ConnectionError("the daemon is stopping")
            return os.fdopen(os.dup(self._store.arena_fd), "rb", buffering=0)

    def _run_on_loop(self, work: Coroutine[Any, Any, T]) -> T:
        """Run `work` on the daemon's event loop, and wait for its result."""
        try:
            future = asyncio.run_coroutine_threadsafe(work, self._loop)
        except RuntimeError:  # the loop is closed
            work.close()
            raise
        return future.result()


def _make_head(header: Header) -> tuple[bytes, int]:
    """Return a record's header block, without its padding, and the record's size.

    The block's checksum is not the record's, as that would take a pass over the payload.
    """
    header_block = record.build_header_block(header.without_codec, record.new_checksum())
    return header_block.rstrip(), header.without_codec.record_bytes
