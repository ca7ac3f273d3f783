"""The protocol between two nodes: msgpack frames over TCP, or over TLS as `trust` describes.

    handshake   server: Challenge    client: Proof    server: Proof
    lookup      client: Describe     server: Heads
    load        client: Fetch        server: Sending, and the record's bytes    client: Received
    match       client: Match        server: Matched  (both are those of `core.protocol`)

A message's class name is its tag on the wire, and its fields go in order. Changing either needs a new `VERSION`.

Invariant: a peer names keys and gets bytes. No offset into an arena leaves its machine.
"""

import hmac
import os
import socket
import ssl
import time
from typing import Annotated, Any, TypeVar

import msgspec

from kvloom.core import protocol, users
from kvloom.core.record import Key
from kvloom.daemon.fleet.trust import PeerTrust

MessageT = TypeVar("MessageT", bound=msgspec.Struct)

VERSION = 2
SILENCE_SECONDS = 1.5  # after which a peer counts as gone: under the 2 s that would stall the tier for all peers
IDLE_SECONDS = 30.0  # after which a server hangs up
NONCE_BYTES = 16
_LENGTH_BYTES = 4  # at the start of a frame
_MAX_HANDSHAKE_FRAME_BYTES = 256
_MIN_BYTES_PER_SECOND = 1e6  # of a frame, so that a peer cannot keep a thread busy with a trickle

Nonce = Annotated[bytes, msgspec.Meta(min_length=NONCE_BYTES, max_length=NONCE_BYTES)]


class _PeerMessage(msgspec.Struct, array_like=True, tag=True):
    """The base of the messages between nodes."""


class Challenge(_PeerMessage):
    """The server's first message, which the client must answer with a `Proof`."""

    nonce: Nonce


class Proof(_PeerMessage):
    """The sender's nonce, and an HMAC of the handshake that shows it to have the fleet's token."""

    nonce: Nonce
    digest: bytes  # empty from a server that refuses


class Describe(_PeerMessage):
    """Ask which of `keys` the server contains. Answered by `Heads`."""

    keys: list[Key]


class Heads(_PeerMessage):
    """For each key, its record's header block and the record's size, or None if the server lacks it."""

    heads: list[tuple[bytes, int] | None]


class Fetch(_PeerMessage):
    """Ask for one record. Answered by `Sending`."""

    key: Key


class Sending(_PeerMessage):
    """A record of `size` bytes follows, without a frame. With 0, the server no longer contains it."""

    size: int


class Received(_PeerMessage):
    """The client has read the record, so the memory that it was sent from may change."""


PeerRequest = Describe | Fetch | protocol.Match


class HandshakeRefused(ConnectionError):
    """The other end is not the node that was meant, or is not of this fleet."""


class PeerChannel:
    """One end of a connection between two nodes. Its methods block, and raise OSError if it fails."""

    def __init__(self, connected: socket.socket) -> None:
        connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connected.settimeout(SILENCE_SECONDS)
        self.socket = connected  # a handshake with TLS replaces it

    # The handshake

    def handshake_as_client(self, trust: PeerTrust, server_id: bytes) -> None:
        """Check that the other end is the fleet's node `server_id`, and prove to it that this end is of the fleet."""
        server_certificate = b""
        try:
            if trust.client_context:
                tls_socket = trust.client_context.wrap_socket(self.socket)
                self.socket = tls_socket
                server_certificate = tls_socket.getpeercert(binary_form=True) or b""
            challenge = self.receive(Challenge, _MAX_HANDSHAKE_FRAME_BYTES)
        except ssl.SSLError as error:
            message = f"TLS failed ({error.reason}); it may have another 'fleet_token' or 'fleet_tls'"
            raise HandshakeRefused(message) from None
        if not trust.uses_tls:
            self._check_user()  # no sooner, as a connection has no owner until the server accepts it

        nonce = os.urandom(NONCE_BYTES)
        transcript = server_id + challenge.nonce + nonce + server_certificate
        self.send(Proof(nonce, _sign(trust, b"client", transcript)))
        server_proof = self.receive(Proof, _MAX_HANDSHAKE_FRAME_BYTES)
        if not hmac.compare_digest(server_proof.digest, _sign(trust, b"server", transcript)):
            raise HandshakeRefused("it has another 'fleet_token', or another node has its address now")

    def handshake_as_server(self, trust: PeerTrust, server_id: bytes) -> None:
        """Check that the other end is of the fleet and wants the node `server_id`, and prove to be that node."""
        if trust.server_context:
            self.socket = trust.server_context.wrap_socket(self.socket, server_side=True)
        else:
            self._check_user()

        nonce = os.urandom(NONCE_BYTES)
        self.send(Challenge(nonce))
        client_proof = self.receive(Proof, _MAX_HANDSHAKE_FRAME_BYTES)
        transcript = server_id + nonce + client_proof.nonce + trust.certificate
        if not hmac.compare_digest(client_proof.digest, _sign(trust, b"client", transcript)):
            self.send(Proof(nonce, digest=b""))
            raise HandshakeRefused("a peer has another token")
        self.send(Proof(nonce, _sign(trust, b"server", transcript)))

    def _check_user(self) -> None:
        """Raise unless the other end is a process of this user, or of root, on this machine."""
        try:
            users.check_tcp_peer(self.socket)
        except users.UntrustedPeer as error:
            raise HandshakeRefused(f"{error}; give both ends one 'fleet_token'") from None

    # Frames and bytes

    def send(self, message: msgspec.Struct) -> None:
        """Send one message. One that is too large for a frame raises `BadFrame`, and nothing is sent."""
        self.socket.sendall(protocol.frame(message))

    def receive(self, message_type: type[MessageT], max_bytes: int = protocol.MAX_FRAME_BYTES) -> MessageT:
        """Return the next message, which must be a `message_type`."""
        message: MessageT = self._receive(message_type, max_bytes)
        return message

    def receive_request(self) -> PeerRequest:
        """Return the client's next request."""
        request: PeerRequest = self._receive(PeerRequest, protocol.MAX_FRAME_BYTES)
        return request

    def readinto(self, buffer: memoryview, /) -> int:
        """Read at least one byte into `buffer`, and return how many were read."""
        count = self.socket.recv_into(buffer)
        if not count:
            raise ConnectionError("it closed the connection")
        return count

    def _receive(self, message_type: Any, max_bytes: int) -> Any:
        length = int.from_bytes(self._read_exactly(_LENGTH_BYTES), "little")
        if length > max_bytes:
            raise ConnectionError(f"a message of {length} bytes is over the limit of {max_bytes}")
        body = self._read_exactly(length)
        try:
            return msgspec.msgpack.decode(body, type=message_type)
        except (msgspec.MsgspecError, RecursionError) as error:
            raise ConnectionError(f"an unreadable message ({error})") from None

    def _read_exactly(self, num_bytes: int) -> bytearray:
        deadline = time.monotonic() + (self.socket.gettimeout() or 0) + num_bytes / _MIN_BYTES_PER_SECOND
        data = bytearray(num_bytes)
        unfilled = memoryview(data)
        while unfilled:
            count = self.readinto(unfilled)
            unfilled = unfilled[count:]
            if unfilled and time.monotonic() > deadline:
                raise TimeoutError("timed out")
        return data


def _sign(trust: PeerTrust, role: bytes, transcript: bytes) -> bytes:
    """Return the digest of the client's or the server's `Proof`.

    The transcript includes the server's certificate, so a relay that shows its own cannot pass the handshake on.
    """
    return hmac.digest(trust.secret, b"kvloom peer %d " % VERSION + role + transcript, "sha256")
