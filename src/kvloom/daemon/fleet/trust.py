"""How peers authenticate each other, by the settings `fleet_token` and `fleet_tls`.

- With `fleet_token`, they speak TLS 1.3. All derive one key and certificate from the token, and accept no other.
- With `fleet_tls`, they speak TLS 1.3 with that authority's certificates. If a token is set too, they prove to have it.
- With neither, the kernel must show that the other end is this user, or root, on this machine.

Invariant: no mode serves a stranger, and only traffic within one machine is ever unencrypted.
"""

import contextlib
import functools
import hashlib
import os
import ssl
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Self

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat


@dataclass(frozen=True, slots=True)
class PeerTrust:
    """A node's credentials. The defaults are those of a node with neither setting."""

    secret: bytes = field(default=b"", repr=False)  # derived from the token; the key of the handshake's HMAC
    certificate: bytes = b""  # this node's, as DER
    server_context: ssl.SSLContext | None = None
    client_context: ssl.SSLContext | None = None

    @property
    def uses_tls(self) -> bool:
        """Whether the traffic with peers is encrypted."""
        return self.server_context is not None

    @classmethod
    def from_settings(cls, token: str | None, tls_folder: str | None) -> Self:
        """Build the credentials that `fleet_token` and `fleet_tls` describe."""
        key_seed = b""
        secret = b""
        if token:
            key_seed, secret = _derive_from_token(token)
        if tls_folder:
            return cls._from_folder(tls_folder, secret)
        if token:
            return cls._from_key_seed(key_seed, secret)
        return cls()

    @classmethod
    def _from_folder(cls, folder: str, secret: bytes) -> Self:
        """Use the key, the certificate and the authority in a folder."""
        server_context, client_context = _new_contexts()
        try:
            for context in (server_context, client_context):
                # Without a password, OpenSSL would ask on the terminal for that of an encrypted key.
                context.load_cert_chain(f"{folder}/tls.crt", f"{folder}/tls.key", password="")
                context.load_verify_locations(f"{folder}/ca.crt")
            certificate = x509.load_pem_x509_certificate(Path(folder, "tls.crt").read_bytes())
        except (OSError, ValueError) as error:
            raise ValueError(f"'fleet_tls' needs tls.crt, tls.key and ca.crt, as PEM, in {folder}: {error}") from None
        return cls(secret, certificate.public_bytes(Encoding.DER), server_context, client_context)

    @classmethod
    def _from_key_seed(cls, key_seed: bytes, secret: bytes) -> Self:
        """Use the key that the token yields, and trust only its self-signed certificate."""
        key = Ed25519PrivateKey.from_private_bytes(key_seed)
        certificate = _make_self_signed_certificate(key)
        certificate_pem = certificate.public_bytes(Encoding.PEM)
        key_pem = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
        server_context, client_context = _new_contexts()
        for context in (server_context, client_context):
            with _as_pipe(certificate_pem) as certificate_path, _as_pipe(key_pem) as key_path:
                context.load_cert_chain(certificate_path, key_path)
            context.load_verify_locations(cadata=certificate_pem.decode())
        return cls(secret, certificate.public_bytes(Encoding.DER), server_context, client_context)


@functools.lru_cache(maxsize=8)
def _derive_from_token(token: str) -> tuple[bytes, bytes]:
    """Return the seed of the private key, and the handshake's secret.

    This is slow on purpose: whoever connects sees the public key, and could test guesses at the token against it.
    """
    derived = hashlib.scrypt(token.encode(), salt=b"kvloom fleet_token", n=1 << 15, r=8, p=1, maxmem=64 << 20, dklen=64)
    return derived[:32], derived[32:]


def _make_self_signed_certificate(key: Ed25519PrivateKey) -> x509.Certificate:
    """Return a certificate that is valid whatever a node's clock says.

    Every node makes the same bytes from the same key, as Ed25519 signatures are deterministic.
    """
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "kvloom fleet")])
    builder = x509.CertificateBuilder(
        issuer_name=name,
        subject_name=name,
        public_key=key.public_key(),
        serial_number=1,
        not_valid_before=datetime(1970, 1, 1, tzinfo=UTC),
        not_valid_after=datetime(9999, 12, 31, tzinfo=UTC),
    )
    return builder.sign(key, algorithm=None)


def _new_contexts() -> tuple[ssl.SSLContext, ssl.SSLContext]:
    """Return a server's and a client's TLS context. Each requires the other's certificate, for any host name."""
    server_context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    server_context.num_tickets = 0  # no session is ever resumed
    client_context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    for context in (server_context, client_context):
        context.check_hostname = False
        context.verify_mode = ssl.CERT_REQUIRED
        context.minimum_version = ssl.TLSVersion.TLSv1_3
    return server_context, client_context


@contextlib.contextmanager
def _as_pipe(data: bytes) -> Iterator[str]:
    """Yield a path from which `data` can be read once. `ssl` takes a key only from a path, and a pipe is on no disk."""
    read_fd, write_fd = os.pipe()
    try:
        with open(write_fd, "wb") as pipe:
            pipe.write(data)
        yield f"/proc/self/fd/{read_fd}"
    finally:
        os.close(read_fd)
