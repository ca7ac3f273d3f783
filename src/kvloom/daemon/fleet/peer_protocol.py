"""What peers say to each other: msgpack frames over TCP, and after `Sending`, one record.

Each end first checks the other, as `trust` describes. A peer names keys and gets bytes: no offset into an arena leaves
its machine.
"""

import hmac
import os
import socket
import ssl
import time
from typing import Annotated, Any

import msgspec

from kvloom.core import protocol, users
from kvloom.core.record import Key
from kvloom.daemon.fleet.trust import PeerTrust

VERSION = 2
SILENCE_SECONDS = 1.5  # after which a peer counts as gone: under the 2 s that would stall the tier for all peers
WAIT_SECONDS = 1.0  # that a peer spends on its own disk or matcher
IDLE_SECONDS = 30.0  # after which a server hangs up
_GREETING_BYTES = 256

Nonce = Annotated[bytes, msgspec.Meta(min_length=16, max_length=16)]


class _Message(msgspec.Struct, array_like=True, tag=True):
    pass


class Challenge(_Message):
    nonce: Nonce


class Proof(_Message):
    nonce: Nonce
    digest: bytes  # empty from a server that refuses


class Describe(_Message):
    keys: list[Key]


class Heads(_Message):
    heads: list[tuple[bytes, int] | None]


class Fetch(_Message):
    key: Key


class Sending(_Message):
    size: int  # 0 if it is gone


class Received(_Message):
    """The record has been read, so the pages that it was sent from may change."""


Request = Describe | Fetch | protocol.Match


class Refused(ConnectionError):
    """The other end is not the node that was meant, or has another token."""


class PeerChannel:
    """Every failure is an OSError."""

    def __init__(self, connected: socket.socket) -> None:
        connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connected.settimeout(SILENCE_SECONDS)
        self.socket = connected

    def greet_server(self, trust: PeerTrust, node: bytes) -> None:
        """Check that the other end is the fleet's node `node`, and prove to it that this one is of the fleet."""
        certificate = b""
        try:
            if trust.as_client:
                self.socket = encrypted = trust.as_client.wrap_socket(self.socket)
                certificate = encrypted.getpeercert(binary_form=True) or b""
            theirs = self.receive(Challenge, _GREETING_BYTES).nonce
        except ssl.SSLError as error:
            raise Refused(f"TLS failed ({error.reason}); it may have another 'fleet_token' or 'fleet_tls'") from None
        if not trust.as_client:
            self._check_user()  # only now, as a connection has no owner until the server accepts it
        ours = os.urandom(16)
        transcript = node + theirs + ours + certificate
        self.send(Proof(ours, _digest(trust, b"client", transcript)))
        proof = self.receive(Proof, _GREETING_BYTES)
        if not hmac.compare_digest(proof.digest, _digest(trust, b"server", transcript)):
            raise Refused("it has another 'fleet_token', or another node has its address now")

    def greet_client(self, trust: PeerTrust, node: bytes) -> None:
        """Check that the other end is of the fleet and wants `node`, and prove to it that this is that node."""
        if trust.as_server:
            self.socket = trust.as_server.wrap_socket(self.socket, server_side=True)
        else:
            self._check_user()
        ours = os.urandom(16)
        self.send(Challenge(ours))
        proof = self.receive(Proof, _GREETING_BYTES)
        transcript = node + ours + proof.nonce + trust.certificate
        if not hmac.compare_digest(proof.digest, _digest(trust, b"client", transcript)):
            self.send(Proof(ours, b""))
            raise Refused("a peer has another token")
        self.send(Proof(ours, _digest(trust, b"server", transcript)))

    def send(self, message: msgspec.Struct) -> None:
        self.socket.sendall(protocol.frame(message))

    def receive(self, kind: Any, most: int = protocol.MAX_FRAME_BYTES) -> Any:
        if (length := int.from_bytes(self._exactly(4), "little")) > most:
            raise ConnectionError(f"a message of {length} bytes is over the limit of {most}")
        try:
            return msgspec.msgpack.decode(self._exactly(length), type=kind)
        except (msgspec.MsgspecError, RecursionError) as error:
            raise ConnectionError(f"an unreadable message ({error})") from None

    def readinto(self, buffer: memoryview, /) -> int:
        if not (count := self.socket.recv_into(buffer)):
            raise ConnectionError("it closed the connection")
        return count

    def _check_user(self) -> None:
        try:
            users.check_tcp_peer(self.socket)
        except users.Untrusted as error:
            raise Refused(f"{error}; give both ends one 'fleet_token'") from None

    def _exactly(self, count: int) -> bytearray:
        deadline = time.monotonic() + (self.socket.gettimeout() or 0) + count / 1e6  # against a trickle
        rest = memoryview(data := bytearray(count))
        while rest := rest[self.readinto(rest) :] if rest else rest:
            if time.monotonic() > deadline:
                raise TimeoutError("timed out")
        return data


def _digest(trust: PeerTrust, role: bytes, transcript: bytes) -> bytes:
    """The transcript has the server's certificate, so a relay that shows its own cannot pass the greeting on."""
    return hmac.digest(trust.secret, b"kvloom peer %d " % VERSION + role + transcript, "sha256")
