"""The client's end of the socket: calls with deadlines, leases, and reconnection.

Invariant: a connection stays open while a copy runs under one of its leases. Closing it would tell the
daemon that the slots are free, and the copy would then read or overwrite another entry.
"""

import contextlib
import itertools
import logging
import os
import queue
import select
import socket
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from typing import TypeVar

import msgspec

from kvloom import wire
from kvloom.host import SharedMemory

log = logging.getLogger("kvloom")
ReplyT = TypeVar("ReplyT", bound=wire.Message)
RETRY_SECONDS = (0.02, 0.5)  # the first pause between attempts to connect, and the longest


class CacheFault(Exception):
    """The cache cannot serve a call. `reason` names the counter; the caller turns the call into a miss."""

    def __init__(self, reason: str, detail: str = "") -> None:
        super().__init__(detail or reason)
        self.reason = reason


class Connection:
    """One socket and its daemon's arena, shared by all threads. After a fault it takes no more calls."""

    def __init__(self, address: str, timeout: float) -> None:
        self.timeout = timeout
        self.fault: CacheFault | None = None
        self.ids = itertools.count(1)
        self._waiting: dict[int, queue.SimpleQueue[wire.Message | None]] = {}
        self._copies: set[int] = set()
        self._sending = threading.RLock()  # a finalizer may release a pin in a thread that is about to send
        self._socket = socket.socket(socket.AF_UNIX)
        _connections.add(self)
        try:
            self._socket.settimeout(timeout)
            self._socket.connect(address)
            self._arena: SharedMemory | None = self._greet()
        except BaseException:
            self._socket.close()
            raise

    def call(self, request: wire.Request, answer: type[ReplyT]) -> ReplyT:
        mailbox = self._waiting[request.id] = queue.SimpleQueue()
        try:
            self.send(request)
            reply = None if self.fault else mailbox.get(timeout=self.timeout)
        except queue.Empty:
            self.fail(CacheFault("timeout", f"the daemon gave no answer in {self.timeout:g} s"))
            reply = None
        finally:
            del self._waiting[request.id]
        if not isinstance(reply, answer):
            raise self._refusal()
        return reply

    def send(self, request: wire.Request) -> None:
        data = wire.frame(request)
        if self.fault:
            return
        try:
            with self._sending:
                if not self.fault:
                    self._socket.sendall(data)
        except OSError as error:
            self.fail(CacheFault("disconnected", f"cannot write to the daemon ({error})"))
        except BaseException:  # an interrupt may have left half a frame behind
            self.fail(CacheFault("disconnected", "a call was interrupted"))
            raise

    @contextlib.contextmanager
    def lease(self) -> Iterator[tuple[int, SharedMemory]]:
        """An id for a `Read` or `Reserve`, and the arena. The slots stay in place until the block ends."""
        lease = next(self.ids)
        self._copies.add(lease)
        try:
            arena = self._arena
            if self.fault or arena is None:
                raise self._refusal()
            yield lease, arena
        finally:
            self.send(wire.Release(lease))
            self._copies.discard(lease)
            self._hang_up_if_idle()

    def receive(self) -> None:
        """Hand replies to their callers until the connection fails."""
        buffer, poll = bytearray(), select.poll()
        try:
            poll.register(self._socket, select.POLLIN)
            while not self.fault:
                if not poll.poll(200):  # a fault during a long copy leaves the socket open, and silent
                    continue
                if not (data := self._socket.recv(1 << 16)):
                    raise ConnectionError("it closed the connection")
                buffer += data
                for reply in map(wire.decode_reply, wire.take_frames(buffer)):
                    if mailbox := self._waiting.get(reply.id):
                        mailbox.put(reply)
        except (OSError, ValueError, msgspec.MsgspecError) as error:
            self.fail(CacheFault("disconnected", f"lost the daemon: {error}"))

    def fail(self, fault: CacheFault) -> None:
        self.fault = self.fault or fault
        self._arena = None
        for mailbox in list(self._waiting.values()):
            mailbox.put(None)
        self._hang_up_if_idle()

    def abandon(self) -> None:
        """In a forked child. The socket is the parent's: close this descriptor, but do not hang up."""
        self.fault = CacheFault("forked", "the connection belongs to the parent process")
        self._arena = None
        self._socket.close()

    def __del__(self) -> None:
        # Only here is it certain that no other thread is about to use the descriptor's number.
        self._socket.close()

    def _greet(self) -> SharedMemory:
        data, fds, _, _ = socket.recv_fds(self._socket, 4096, 1)
        try:
            hello = msgspec.msgpack.decode(data[4:], type=wire.Hello)
            if hello.version != wire.VERSION or not fds:
                raise ConnectionError(
                    f"it speaks protocol {hello.version} and this client {wire.VERSION}; run one kvloom release"
                )
            self.chunk_size = hello.chunk_size
            return SharedMemory(fds[0])
        except msgspec.MsgspecError:
            raise ConnectionError("no greeting from a kvloom daemon") from None
        finally:
            for fd in fds:
                os.close(fd)

    def _hang_up_if_idle(self) -> None:
        if self.fault and not self._copies:
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)

    def _refusal(self) -> CacheFault:
        fault = self.fault or CacheFault("protocol", "the daemon's reply does not fit the request")
        return CacheFault(fault.reason, str(fault))  # a new one, since a traceback keeps its frames alive


class Client:
    """Keeps a connection to the daemon at `address`. `revive` runs before each attempt to reconnect."""

    def __init__(self, address: str, timeout: float, revive: Callable[[], object] | None = None) -> None:
        self.address = address
        self.timeout = timeout
        self.faults: Counter[str] = Counter()
        self._revive = revive
        self._closed = False
        self._start()

    @property
    def started_here(self) -> bool:
        """False in a forked child, until its first call."""
        return self._pid == os.getpid()

    def connection(self) -> Connection:
        """Raises at once while the daemon is away, so that no request waits for a reconnection."""
        if not self.started_here and not self._closed:
            self._start()
        if (connection := self._connection) is None or connection.fault:
            raise CacheFault("unavailable", f"no daemon at {self.address}")
        return connection

    def close(self) -> None:
        self._closed = True
        if self.started_here:
            self._stop.set()
            if connection := self._connection:
                connection.fail(CacheFault("closed", "the cache was closed"))

    def _start(self) -> None:
        self._stop = threading.Event()
        self._connection: Connection | None = None
        self._pid = os.getpid()
        try:
            self._connection = Connection(self.address, self.timeout)
        except OSError as error:
            log.warning("no daemon at %s (%s); every request misses until it is there", self.address, error)
        threading.Thread(target=self._keep_connected, name="kvloom-client", daemon=True).start()

    def _keep_connected(self) -> None:
        pause = RETRY_SECONDS[0]
        while True:
            if self._connection:
                self._connection.receive()
                if not self._closed:
                    log.warning("%s; every request misses until %s is back", self._connection.fault, self.address)
                self._connection, pause = None, RETRY_SECONDS[0]
            if self._stop.wait(pause):
                return
            pause = min(2 * pause, RETRY_SECONDS[1])
            with contextlib.suppress(OSError, ValueError):
                if self._revive:
                    self._revive()
                self._connection = Connection(self.address, self.timeout)
                log.info("connected to %s", self.address)
            if self._closed:  # it was closed while this thread was connecting
                self.close()


_connections: weakref.WeakSet[Connection] = weakref.WeakSet()


def _abandon_connections() -> None:
    # An inherited descriptor would keep a dead parent's leases alive.
    for connection in list(_connections):
        connection.abandon()


os.register_at_fork(after_in_child=_abandon_connections)
