"""What peers say to each other: msgpack frames over TCP, and after `Sending`, one record.

Each end first proves that it has the fleet's token, which itself never travels. A peer names keys and gets bytes: no
offset into an arena leaves its machine.
"""

import hmac
import os
import socket
import ssl
import time
from dataclasses import dataclass, field
from typing import Annotated, Any, Self

import msgspec

from kvloom import wire
from kvloom.record import Key

VERSION = 1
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


Request = Describe | Fetch | wire.Match


class Refused(ConnectionError):
    """The other end is not the node that was meant, or has another token."""


@dataclass(frozen=True, slots=True)
class Trust:
    token: bytes = field(repr=False)
    as_server: ssl.SSLContext | None = None
    as_client: ssl.SSLContext | None = None

    @classmethod
    def of(cls, token: str | None, folder: str | None) -> Self:
        """With TLS, each end shows a certificate of the fleet's authority. Host names are not compared."""
        contexts = [ssl.SSLContext(side) for side in (ssl.PROTOCOL_TLS_SERVER, ssl.PROTOCOL_TLS_CLIENT) if folder]
        try:
            for context in contexts:
                context.check_hostname, context.verify_mode = False, ssl.CERT_REQUIRED
                context.minimum_version = ssl.TLSVersion.TLSv1_3
                context.load_cert_chain(f"{folder}/tls.crt", f"{folder}/tls.key", password="")
                context.load_verify_locations(f"{folder}/ca.crt")
        except OSError as error:
            raise ValueError(f"'fleet_tls' needs tls.crt, tls.key and ca.crt, as PEM, in {folder}: {error}") from None
        return cls((token or "").encode(), *contexts)

    def digest(self, role: bytes, node: bytes, servers: bytes, clients: bytes) -> bytes:
        return hmac.digest(self.token, b"kvloom peer %d " % VERSION + role + node + servers + clients, "sha256")


class Channel:
    """Every failure is an OSError."""

    def __init__(self, connected: socket.socket) -> None:
        connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connected.settimeout(SILENCE_SECONDS)
        self.socket = connected

    def greet_server(self, trust: Trust, node: bytes) -> None:
        if trust.as_client:
            self.socket = trust.as_client.wrap_socket(self.socket)
        theirs, ours = self.receive(Challenge, _GREETING_BYTES).nonce, os.urandom(16)
        self.send(Proof(ours, trust.digest(b"client", node, theirs, ours)))
        if not hmac.compare_digest(
            self.receive(Proof, _GREETING_BYTES).digest, trust.digest(b"server", node, theirs, ours)
        ):
            raise Refused("it has another 'fleet_token', or another node has its address now")

    def greet_client(self, trust: Trust, node: bytes) -> None:
        if trust.as_server:
            self.socket = trust.as_server.wrap_socket(self.socket, server_side=True)
        self.send(Challenge(ours := os.urandom(16)))
        proof = self.receive(Proof, _GREETING_BYTES)
        known = hmac.compare_digest(proof.digest, trust.digest(b"client", node, ours, proof.nonce))
        self.send(Proof(ours, trust.digest(b"server", node, ours, proof.nonce) if known else b""))
        if not known:
            raise Refused("a peer has another token")

    def send(self, message: msgspec.Struct) -> None:
        self.socket.sendall(wire.frame(message))

    def receive(self, kind: Any, most: int = wire.MAX_FRAME_BYTES) -> Any:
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

    def _exactly(self, count: int) -> bytearray:
        deadline = time.monotonic() + (self.socket.gettimeout() or 0) + count / 1e6  # against a trickle
        rest = memoryview(data := bytearray(count))
        while rest := rest[self.readinto(rest) :] if rest else rest:
            if time.monotonic() > deadline:
                raise TimeoutError("timed out")
        return data
