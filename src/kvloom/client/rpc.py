"""The client's end of the daemon's socket: calls with deadlines, leases, and reconnection.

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
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterator
from typing import TypeVar

import msgspec

from kvloom.core import protocol, users
from kvloom.core.keys import DEFAULT_CHUNK_SIZE
from kvloom.core.prompt import MAX_CHUNK_SIZE, TOKEN_ID_BYTES
from kvloom.core.shared_memory import SharedMemory

log = logging.getLogger("kvloom")
ReplyT = TypeVar("ReplyT", bound=protocol.Message)

FIRST_RETRY_SECONDS = 0.02  # between attempts to connect; it doubles each time
MAX_RETRY_SECONDS = 0.5
POLL_SECONDS = 0.1  # between checks for a fault that left the socket open, as one during a long copy does
SPIN_SECONDS = 0.0003  # most replies come sooner than a sleeping core wakes
RECEIVE_BYTES = 1 << 16
MAX_HELLO_BYTES = 4096

_connection_numbers = itertools.count()


class CacheFault(Exception):
    """The cache cannot serve a call. `reason` names the counter; the caller turns the call into a miss."""

    def __init__(self, reason: str, detail: str = "") -> None:
        super().__init__(detail or reason)
        self.reason = reason


class VersionMismatch(ConnectionError):
    """The daemon is of a release with another protocol."""


class Connection:
    """One socket and its daemon's arena, shared by all threads. After a fault it takes no more calls."""

    def __init__(self, address: str, timeout: float) -> None:
        self.number = next(_connection_numbers)  # tells it from this process's other connections
        self.timeout = timeout
        self.fault: CacheFault | None = None
        self.next_id = itertools.count(1).__next__  # returns the id for a request
        self._replies: dict[int, deque[protocol.Message]] = {}  # for each request that awaits some
        self._received = bytearray()
        self._reader_changed = threading.Condition()
        self._has_reader = False
        self._readable = select.poll()
        self._open_leases: set[int] = set()
        self._sending = threading.RLock()  # a finaliser may release a pin in a thread that is about to send
        self._socket = users.connect_unix(address, timeout)
        _connections.add(self)
        try:
            self._readable.register(self._socket, select.POLLIN)
            with read_hello(self._socket) as (self.hello, arena_fd):
                self.arena: SharedMemory | None = SharedMemory(arena_fd)  # None after a fault
        except BaseException:
            self._socket.close()
            raise

    @property
    def tier_timeout(self) -> float:
        """How long the daemon may wait for lower tiers, and still answer within the timeout."""
        return protocol.LOWER_TIER_SHARE * self.timeout

    def call(self, request: protocol.Request, reply_type: type[ReplyT], *, spin: bool = True) -> ReplyT:
        """Send a request and return its reply. With `spin`, it polls for a moment before it sleeps.

        The caller reads the socket itself, which saves waking a thread. Callers that wait at once take turns.
        """
        self._replies[request.id] = deque()
        try:
            self.send(request)
            reply = self._next_reply(request.id, spin=spin)
        finally:
            del self._replies[request.id]
        if not isinstance(reply, reply_type) or not _is_within_request(reply, request):
            raise self._new_fault()
        return reply

    def read_in_pieces(self, request: protocol.Read, *, spin: bool) -> Generator[protocol.Slots, None, None]:
        """Send a `Read`, and yield all that has arrived since the last step. The timeout is for each piece."""
        arrived: deque[protocol.Message] = deque()
        self._replies[request.id] = arrived
        num_keys_left = len(request.keys)
        try:
            self.send(request)
            slots: list[protocol.Slot] = []
            while True:
                piece = self._next_reply(request.id, spin=spin)
                if not isinstance(piece, protocol.Slots) or len(piece.slots) + piece.lost > num_keys_left:
                    raise self._new_fault()
                num_keys_left -= len(piece.slots)
                slots += piece.slots
                if not (piece.more and arrived):
                    yield msgspec.structs.replace(piece, slots=slots)
                    slots = []
                if not piece.more:
                    return
        finally:
            del self._replies[request.id]

    def read(self, request: protocol.Read) -> list[protocol.Slot]:
        """Send a `Read`, and return all of its slots."""
        return [slot for piece in self.read_in_pieces(request, spin=True) for slot in piece.slots]

    def send(self, request: protocol.Request) -> None:
        """Send a request without waiting for a reply. After a fault, it does nothing."""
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
        """Yield the id for a `Read` or a `Reserve`, and the arena. The slots stay in place until the block ends."""
        lease = self.next_id()
        self._open_leases.add(lease)
        try:
            arena = self.arena
            if self.fault or arena is None:
                raise self._new_fault()
            yield lease, arena
        finally:
            if lease in self._open_leases:
                self.release(lease, commit=False)

    @contextlib.contextmanager
    def reserve(
        self,
        chain_keys: list[bytes],
        writes: list[protocol.Write],
        *,
        expires: int | None,
        tiers: list[str] | None = None,
        model_spec: protocol.ModelSpec | None = None,
        pool_role: protocol.PoolRole | None = None,
        wait: float = 0,
        will_retry: bool = False,
    ) -> Iterator[tuple[list[protocol.Slot], SharedMemory]]:
        """Yield slots for as many leading writes as fit, and the arena. They are committed unless the block raises."""
        with self.lease() as (lease, arena):
            request = protocol.Reserve(
                lease, chain_keys, writes, tiers, model_spec, expires, pool_role, wait, will_retry
            )
            yield self.call(request, protocol.Slots, spin=False).slots, arena
            self.release(lease, commit=True)

    def release(self, lease: int, *, commit: bool) -> None:
        """End a lease now. With `commit`, what was written to its slots is cached."""
        self.send(protocol.Release(lease, commit))
        self._open_leases.discard(lease)
        self._hang_up_if_done()

    def wait_for_fault(self, on_tick: Callable[[], object] = lambda: None) -> None:
        """Block until the connection fails, even if no call is there to notice. `on_tick` is called often meanwhile."""
        hang_up = select.poll()
        hang_up.register(self._socket, getattr(select, "POLLRDHUP", select.POLLHUP))
        while not self.fault:
            on_tick()
            if hang_up.poll(POLL_SECONDS * 1000):
                self.fail(CacheFault("disconnected", "lost the daemon: it closed the connection"))

    def fail(self, fault: CacheFault) -> None:
        """Take no more calls, and hang up once the last lease has ended."""
        self.fault = self.fault or fault
        self.arena = None
        self._hang_up_if_done()

    def abandon(self) -> None:
        """In a forked child, close this descriptor without hanging up, as the socket is the parent's."""
        self.fault = CacheFault("forked", "the connection belongs to the parent process")
        self.arena = None
        self._socket.close()

    def __del__(self) -> None:
        # Only here is it certain that no other thread is about to use the descriptor's number.
        if hasattr(self, "_socket"):  # it has none if it could not connect
            self._socket.close()

    def _next_reply(self, request_id: int, *, spin: bool) -> protocol.Message | None:
        """Wait for a request's next reply. Return None after a fault."""
        arrived = self._replies[request_id]
        now = time.monotonic()
        deadline = now + self.timeout
        spin_until = now + SPIN_SECONDS if spin else now
        try:
            while not arrived and not self.fault:
                seconds_left = deadline - time.monotonic()
                if seconds_left <= 0:
                    self.fail(CacheFault("timeout", f"the daemon gave no answer in {self.timeout:g} s"))
                elif self._become_reader(request_id, seconds_left):
                    self._receive(spin_until, seconds_left)
        except BaseException:  # an interrupt may have lost bytes, or a turn
            self.fail(CacheFault("disconnected", "a call was interrupted"))
            raise
        return arrived.popleft() if arrived else None

    def _become_reader(self, request_id: int, seconds: float) -> bool:
        """Return True if this thread is to read the socket. If another is, wait until that one has read something."""
        with self._reader_changed:
            if self._replies[request_id]:
                return False
            if self._has_reader:
                self._reader_changed.wait(min(seconds, POLL_SECONDS))
                return False
            self._has_reader = True
            return True

    def _receive(self, spin_until: float, seconds: float) -> None:
        """Read the socket once, file the replies that are whole, and stop being the reader."""
        try:
            if self._wait_until_readable(spin_until, seconds):
                data = self._socket.recv(RECEIVE_BYTES)
                if not data:
                    raise ConnectionError("it closed the connection")
                self._received += data
                for body in protocol.take_frames(self._received):
                    reply = protocol.decode_reply(body)
                    if (arrived := self._replies.get(reply.id)) is not None:
                        arrived.append(reply)
        except (OSError, ValueError, msgspec.MsgspecError, RecursionError) as error:
            self.fail(CacheFault("disconnected", f"lost the daemon: {error}"))
        finally:
            with self._reader_changed:
                self._has_reader = False
                self._reader_changed.notify_all()

    def _wait_until_readable(self, spin_until: float, seconds: float) -> bool:
        while time.monotonic() < spin_until:
            if self._readable.poll(0):
                return True
            os.sched_yield()
        return bool(self._readable.poll(min(seconds, POLL_SECONDS) * 1000))

    def _hang_up_if_done(self) -> None:
        if self.fault and not self._open_leases:
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)

    def _new_fault(self) -> CacheFault:
        """Return a fault to raise. It is a new one each time, since a traceback keeps its frames alive."""
        fault = self.fault or CacheFault("protocol", "the daemon's reply does not fit the request")
        return CacheFault(fault.reason, str(fault))


class DaemonLink:
    """Keeps a connection to the daemon at `address`, reconnecting on a thread, and counts the client's faults.

    `restart_daemon` runs before each attempt to reconnect.
    """

    def __init__(self, address: str, timeout: float, restart_daemon: Callable[[], object] | None = None) -> None:
        self.address = address
        self.timeout = timeout
        self.faults: Counter[str] = Counter()
        self.is_closed = False
        self.chunk_size = DEFAULT_CHUNK_SIZE  # the last daemon's
        self.blend_by_default: bool | None = None  # what the daemon said as this link began
        self.on_tick: Callable[[], object] = lambda: None  # called often on the link's thread, while it is connected
        self._on_arena: Callable[[SharedMemory], object] = lambda arena: None
        self._restart_daemon = restart_daemon
        self._rejection: protocol.MissReason | None = None  # why whoever listens at the address cannot be used
        self._start()

    @property
    def is_in_this_process(self) -> bool:
        """False in a forked child, until its first call."""
        return self._pid == os.getpid()

    def connection(self) -> Connection:
        """Return the connection. While the daemon is away it raises at once, so that no request waits for it."""
        if not self.is_in_this_process and not self.is_closed:
            self._start()
        connection = self._connection
        if connection is not None and not connection.fault:
            return connection
        if rejection := self._rejection:
            raise CacheFault(rejection.name, rejection.detail)
        raise CacheFault("unavailable", f"no daemon at {self.address}")

    def notify(self, message: protocol.Notification) -> None:
        """Send a message that gets no reply. It is dropped while the daemon is away."""
        with contextlib.suppress(CacheFault, ValueError):  # such as a name that is not Unicode
            self.connection().send(message)

    def flush(self) -> protocol.Flushed:
        """Wait for the daemon's queued writes, for as long as they keep getting done."""
        connection = self.connection()
        ticket = 0
        progress = -1
        while True:
            request = protocol.Flush(connection.next_id(), ticket, connection.tier_timeout)
            reply = connection.call(request, protocol.Flushed)
            if reply.done or reply.progress == progress:
                return reply
            ticket = reply.ticket
            progress = reply.progress

    def follow_arenas(self, on_arena: Callable[[SharedMemory], object]) -> None:
        """Call `on_arena` with the daemon's arena, now and after each reconnection."""
        self._on_arena = on_arena
        self._announce_arena()

    def count_fault(self, error: Exception) -> str:
        """Count an error that becomes a miss, and return the reason that it counts under."""
        if isinstance(error, CacheFault):
            reason = error.reason
        else:
            reason = "error"
            log.error("a fault in kvloom became a miss", exc_info=error)
        self.faults[reason] += 1
        return reason

    @contextlib.contextmanager
    def counting_faults(self) -> Iterator[None]:
        """Count and swallow whatever goes wrong in the block."""
        try:
            yield
        except Exception as error:  # noqa: BLE001 (the engine boundary)
            self.count_fault(error)

    def close(self) -> None:
        """Stop reconnecting, and hang up once the last lease has ended."""
        self.is_closed = True
        if self.is_in_this_process:
            self._stop.set()
            if connection := self._connection:
                connection.fail(CacheFault("closed", "the cache was closed"))

    def _start(self) -> None:
        self._stop = threading.Event()
        self._connection: Connection | None = None
        self._pid = os.getpid()
        try:
            self._connect()
        except (users.UntrustedPeer, VersionMismatch):
            pass  # it has been logged
        except OSError as error:
            log.warning("no daemon at %s (%s); every request misses until it is there", self.address, error)
        self.blend_by_default = bool(self.blend_by_default)
        threading.Thread(target=self._keep_connected, name="kvloom-client", daemon=True).start()

    def _connect(self) -> None:
        try:
            connection = Connection(self.address, self.timeout)
        except (users.UntrustedPeer, VersionMismatch) as error:
            rejection = protocol.MissReason(
                "version" if isinstance(error, VersionMismatch) else "untrusted", str(error)
            )
            if rejection != self._rejection:
                log.warning("every request misses: %s", error)
            self._rejection = rejection
            raise
        except OSError:
            self._rejection = None
            raise
        self._rejection = None
        if self.blend_by_default is None:
            self.blend_by_default = connection.hello.blend
        elif connection.hello.blend and not self.blend_by_default:
            log.warning("the daemon's 'blend_clients' does not reach a client that started before it")
        self.chunk_size = connection.hello.chunk_size
        self._connection = connection
        self._announce_arena()

    def _announce_arena(self) -> None:
        connection = self._connection
        arena = connection.arena if connection else None
        if arena:
            with self.counting_faults():
                self._on_arena(arena)

    def _keep_connected(self) -> None:
        pause = FIRST_RETRY_SECONDS
        while True:
            if self._connection:
                self._connection.wait_for_fault(lambda: self.on_tick())  # which is set after this thread starts
                if not self.is_closed:
                    log.warning("%s; every request misses until %s is back", self._connection.fault, self.address)
                self._connection = None
                pause = FIRST_RETRY_SECONDS
            if self._stop.wait(pause):
                return
            pause = min(2 * pause, MAX_RETRY_SECONDS)
            with contextlib.suppress(OSError, ValueError):
                if self._restart_daemon:
                    self._restart_daemon()
                self._connect()
                log.info("connected to %s", self.address)
            if self.is_closed:  # it was closed while this thread was connecting
                self.close()


def _is_within_request(reply: protocol.Message, request: protocol.Request) -> bool:
    """Return whether a reply stays within what was asked, as its counts and positions go on to steer copies."""
    match reply, request:
        case protocol.Found(tiers=tiers), protocol.Lookup(keys=keys) | protocol.Contains(keys=keys):
            return len(tiers) == len(keys) and {None, *protocol.TIERS}.issuperset(tiers)
        case protocol.Slots(slots=slots, lost=True), protocol.Read(keys=keys):
            return len(slots) < len(keys)
        case protocol.Slots(slots=slots), protocol.Read(keys=keys):
            return len(slots) <= len(keys)
        case protocol.Matched(segments=segments), protocol.Match(text=packed_tokens):
            return all(
                0 <= segment.start < segment.end <= len(packed_tokens) // TOKEN_ID_BYTES
                and 0 <= segment.offset <= segment.tokens - (segment.end - segment.start)
                and segment.position >= 0
                for segment in segments
            )
    return True


@contextlib.contextmanager
def read_hello(connected: socket.socket) -> Iterator[tuple[protocol.Hello, int]]:
    """Yield the daemon's greeting and its arena's descriptor, which is closed after the block."""
    data, fds, _, _ = socket.recv_fds(connected, MAX_HELLO_BYTES, 1)
    try:
        hello = _decode_hello(data)
        if hello.version != protocol.VERSION:
            raise VersionMismatch(
                f"the daemon speaks protocol {hello.version} and this client {protocol.VERSION}; "
                "restart the daemon, so that both run one kvloom release"
            )
        if not fds:
            raise ConnectionError("the daemon's greeting came without its arena")
        yield hello, fds[0]
    finally:
        for fd in fds:
            os.close(fd)


def _decode_hello(data: bytes) -> protocol.Hello:
    with contextlib.suppress(msgspec.MsgspecError, ValueError, RecursionError):
        hello = msgspec.msgpack.decode(data[protocol.LENGTH_BYTES :], type=protocol.Hello)
        if 0 <= hello.chunk_size <= MAX_CHUNK_SIZE:
            return hello
    raise ConnectionError("no greeting from a kvloom daemon")


_connections: weakref.WeakSet[Connection] = weakref.WeakSet()


def _abandon_connections() -> None:
    # An inherited descriptor would keep a dead parent's leases alive.
    for connection in list(_connections):
        connection.abandon()


os.register_at_fork(after_in_child=_abandon_connections)
