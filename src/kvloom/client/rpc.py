"""The client's end of the socket: calls with deadlines, leases, and reconnection.

Invariant: a connection stays open while a copy runs under one of its leases. Closing it would tell the
daemon that the slots are free, and the copy would then read or overwrite another entry.
"""

import contextlib
import itertools
import logging
import os
import select
import socket
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from typing import TypeVar

import msgspec

from kvloom.core import protocol, users
from kvloom.core.keys import DEFAULT_CHUNK_SIZE
from kvloom.core.prompt import MAX_CHUNK_SIZE
from kvloom.core.shared_memory import SharedMemory

log = logging.getLogger("kvloom")
ReplyT = TypeVar("ReplyT", bound=protocol.Message)
RETRY_SECONDS = (0.02, 0.5)  # the first pause between attempts to connect, and the longest
POLL_SECONDS = 0.1  # between checks for a fault that left the socket open, as one during a long copy does
SPIN_SECONDS = 0.0003  # most replies come sooner than a sleeping core wakes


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
        self._replies: dict[int, protocol.Message] = {}
        self._buffer = bytearray()
        self._turns = threading.Condition()
        self._reading = False
        self._readable = select.poll()
        self._copies: set[int] = set()
        self._sending = threading.RLock()  # a finalizer may release a pin in a thread that is about to send
        self._socket = users.connect_unix(address, timeout)
        _connections.add(self)
        try:
            self._readable.register(self._socket, select.POLLIN)
            self._arena: SharedMemory | None = self._greet()
        except BaseException:
            self._socket.close()
            raise

    def call(self, request: protocol.Request, answer: type[ReplyT], *, spin: bool = True) -> ReplyT:
        """Send a request and return its reply. With `spin`, it polls for a moment before it sleeps.

        A caller reads the socket itself, which saves waking a thread. Callers that wait at once take turns.
        """
        self.send(request)
        now = time.monotonic()
        deadline, spin_until = now + self.timeout, now + SPIN_SECONDS * spin
        try:
            while request.id not in self._replies and not self.fault:
                if (left := deadline - time.monotonic()) <= 0:
                    self.fail(CacheFault("timeout", f"the daemon gave no answer in {self.timeout:g} s"))
                elif self._take_turn(request.id, left):
                    self._receive(spin_until, left)
        except BaseException:  # an interrupt may have lost bytes, or a turn
            self.fail(CacheFault("disconnected", "a call was interrupted"))
            raise
        reply = self._replies.pop(request.id, None)
        if not isinstance(reply, answer) or not _fits(reply, request):
            raise self._refusal()
        return reply

    def send(self, request: protocol.Request) -> None:
        data = protocol.frame(request)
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
            if lease in self._copies:
                self.release(lease, commit=False)

    def release(self, lease: int, *, commit: bool) -> None:
        """End a lease now. With `commit`, what was written to its slots is cached."""
        self.send(protocol.Release(lease, commit))
        self._copies.discard(lease)
        self._hang_up_if_idle()

    @property
    def arena(self) -> SharedMemory | None:
        """None after a fault. A copy takes it from `lease`."""
        return self._arena

    def watch(self, meanwhile: Callable[[], object] = lambda: None) -> None:
        """Return when the connection has failed, also if no call is there to notice."""
        poll = select.poll()
        poll.register(self._socket, getattr(select, "POLLRDHUP", select.POLLHUP))
        while not self.fault:
            meanwhile()
            if poll.poll(POLL_SECONDS * 1000):
                self.fail(CacheFault("disconnected", "lost the daemon: it closed the connection"))

    def fail(self, fault: CacheFault) -> None:
        self.fault = self.fault or fault
        self._arena = None
        self._hang_up_if_idle()

    def abandon(self) -> None:
        """In a forked child. The socket is the parent's: close this descriptor, but do not hang up."""
        self.fault = CacheFault("forked", "the connection belongs to the parent process")
        self._arena = None
        self._socket.close()

    def __del__(self) -> None:
        # Only here is it certain that no other thread is about to use the descriptor's number.
        if hasattr(self, "_socket"):  # not if it could not connect
            self._socket.close()

    def _take_turn(self, waiting_for: int, seconds: float) -> bool:
        """Become the reader, or wait until the reader has read something."""
        with self._turns:
            if waiting_for in self._replies:
                return False
            if self._reading:
                self._turns.wait(min(seconds, POLL_SECONDS))
                return False
            self._reading = True
            return True

    def _receive(self, spin_until: float, seconds: float) -> None:
        try:
            ready = False
            while time.monotonic() < spin_until and not (ready := bool(self._readable.poll(0))):
                os.sched_yield()
            if ready or self._readable.poll(min(seconds, POLL_SECONDS) * 1000):
                if not (data := self._socket.recv(1 << 16)):
                    raise ConnectionError("it closed the connection")
                self._buffer += data
                for reply in map(protocol.decode_reply, protocol.take_frames(self._buffer)):
                    self._replies[reply.id] = reply
        except (OSError, ValueError, msgspec.MsgspecError, RecursionError) as error:
            self.fail(CacheFault("disconnected", f"lost the daemon: {error}"))
        finally:
            with self._turns:
                self._reading = False
                self._turns.notify_all()

    def _greet(self) -> SharedMemory:
        with read_hello(self._socket) as (hello, arena):
            self.chunk_size = hello.chunk_size
            self.blend = hello.blend
            return SharedMemory(arena)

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
        self.chunk_size = DEFAULT_CHUNK_SIZE  # the last daemon's
        self.blend: bool | None = None  # whether the daemon asked for it as this client began
        self.on_tick: Callable[[], object] = lambda: None  # often, on its thread, while it is connected
        self._on_arena: Callable[[SharedMemory], object] = lambda arena: None
        self._revive = revive
        self._untrusted: str | None = None  # why the last attempt refused whoever listens at the address
        self._closed = False
        self._start()

    @property
    def closed(self) -> bool:
        return self._closed

    @property
    def started_here(self) -> bool:
        """False in a forked child, until its first call."""
        return self._pid == os.getpid()

    def connection(self) -> Connection:
        """Raises at once while the daemon is away, so that no request waits for a reconnection."""
        if not self.started_here and not self._closed:
            self._start()
        if (connection := self._connection) is None or connection.fault:
            if why := self._untrusted:
                raise CacheFault("untrusted", why)
            raise CacheFault("unavailable", f"no daemon at {self.address}")
        return connection

    def follow_arenas(self, on_arena: Callable[[SharedMemory], object]) -> None:
        """Call `on_arena` with the daemon's arena, now and after each reconnection."""
        self._on_arena = on_arena
        self._announce_arena()

    def count(self, error: Exception) -> str:
        """At the engine boundary, where it becomes a miss. Returns the reason that it counts under."""
        if isinstance(error, CacheFault):
            reason = error.reason
        else:
            reason = "error"
            log.error("a fault in kvloom became a miss", exc_info=error)
        self.faults[reason] += 1
        return reason

    @contextlib.contextmanager
    def guard(self) -> Iterator[None]:
        """Counts and swallows whatever goes wrong in the block."""
        try:
            yield
        except Exception as error:  # noqa: BLE001 (the engine boundary)
            self.count(error)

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
            self._connect()
        except users.Untrusted:
            pass  # it has been logged
        except OSError as error:
            log.warning("no daemon at %s (%s); every request misses until it is there", self.address, error)
        self.blend = bool(self.blend)
        threading.Thread(target=self._keep_connected, name="kvloom-client", daemon=True).start()

    def _connect(self) -> None:
        try:
            connection = Connection(self.address, self.timeout)
        except users.Untrusted as error:
            if self._untrusted != str(error):
                log.warning("every request misses: %s", error)
            self._untrusted = str(error)
            raise
        except OSError:
            self._untrusted = None
            raise
        self._untrusted = None
        if self.blend is None:
            self.blend = connection.blend
        elif connection.blend and not self.blend:
            log.warning("the daemon's 'blend_clients' does not reach a client that started before it")
        self.chunk_size, self._connection = connection.chunk_size, connection
        self._announce_arena()

    def _announce_arena(self) -> None:
        if (connection := self._connection) and (arena := connection.arena):
            with self.guard():
                self._on_arena(arena)

    def _keep_connected(self) -> None:
        pause = RETRY_SECONDS[0]
        while True:
            if self._connection:
                self._connection.watch(lambda: self.on_tick())
                if not self._closed:
                    log.warning("%s; every request misses until %s is back", self._connection.fault, self.address)
                self._connection, pause = None, RETRY_SECONDS[0]
            if self._stop.wait(pause):
                return
            pause = min(2 * pause, RETRY_SECONDS[1])
            with contextlib.suppress(OSError, ValueError):
                if self._revive:
                    self._revive()
                self._connect()
                log.info("connected to %s", self.address)
            if self._closed:  # it was closed while this thread was connecting
                self.close()


def _fits(reply: protocol.Message, request: protocol.Request) -> bool:
    """Whether a reply stays within what was asked, as its counts and positions go on to steer copies."""
    match reply, request:
        case protocol.Found(tiers=tiers), protocol.Lookup(keys=keys) | protocol.Contains(keys=keys):
            return len(tiers) == len(keys) and {None, *protocol.TIERS}.issuperset(tiers)
        case protocol.Slots(slots=slots, lost=lost), protocol.Read(keys=keys):
            return len(slots) + lost <= len(keys)
        case protocol.Matched(pieces=pieces), protocol.Match(text=text):
            return all(
                0 <= piece.start < piece.end <= len(text) // 4
                and 0 <= piece.offset <= piece.tokens - (piece.end - piece.start)
                and piece.position >= 0
                for piece in pieces
            )
    return True


@contextlib.contextmanager
def read_hello(connected: socket.socket) -> Iterator[tuple[protocol.Hello, int]]:
    """The daemon's greeting, and its arena's descriptor, which is closed after the block."""
    data, fds, _, _ = socket.recv_fds(connected, 4096, 1)
    try:
        hello = _decode_hello(data)
        if hello.version != protocol.VERSION or not fds:
            raise ConnectionError(
                f"it speaks protocol {hello.version} and this client {protocol.VERSION}; run one kvloom release"
            )
        yield hello, fds[0]
    finally:
        for fd in fds:
            os.close(fd)


def _decode_hello(data: bytes) -> protocol.Hello:
    with contextlib.suppress(msgspec.MsgspecError, ValueError, RecursionError):
        hello = msgspec.msgpack.decode(data[4:], type=protocol.Hello)
        if 0 <= hello.chunk_size <= MAX_CHUNK_SIZE:
            return hello
    raise ConnectionError("no greeting from a kvloom daemon")


_connections: weakref.WeakSet[Connection] = weakref.WeakSet()


def _abandon_connections() -> None:
    # An inherited descriptor would keep a dead parent's leases alive.
    for connection in list(_connections):
        connection.abandon()


os.register_at_fork(after_in_child=_abandon_connections)
