"""How peers know each other. No mode serves a stranger, and only traffic within one machine is ever in clear.

- With `fleet_token`, they speak TLS 1.3. All derive one key and certificate from the token, and accept no other.
- With `fleet_tls`, they speak TLS 1.3 with that authority's certificates, and then prove that they have any token.
- With neither, the kernel must show that the other end is this user, or root, on this machine.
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
    secret: bytes = field(default=b"", repr=False)  # that the greeting proves
    certificate: bytes = b""  # this node's, as DER
    as_server: ssl.SSLContext | None = None
    as_client: ssl.SSLContext | None = None

    @classmethod
    def from_settings(cls, token: str | None, folder: str | None) -> Self:
        """Build the trust that `fleet_token` and `fleet_tls` describe."""
        seed, secret = _stretch(token) if token else (b"", b"")
        if folder:
            return cls._from_folder(folder, secret)
        if token:
            return cls._from_seed(seed, secret)
        return cls()

    @classmethod
    def _from_folder(cls, folder: str, secret: bytes) -> Self:
        as_server, as_client = _new_contexts()
        try:
            for context in (as_server, as_client):
                context.load_cert_chain(f"{folder}/tls.crt", f"{folder}/tls.key", password="")
                context.load_verify_locations(f"{folder}/ca.crt")
            certificate = x509.load_pem_x509_certificate(Path(folder, "tls.crt").read_bytes())
        except (OSError, ValueError) as error:
            raise ValueError(f"'fleet_tls' needs tls.crt, tls.key and ca.crt, as PEM, in {folder}: {error}") from None
        return cls(secret, certificate.public_bytes(Encoding.DER), as_server, as_client)

    @classmethod
    def _from_seed(cls, seed: bytes, secret: bytes) -> Self:
        key = Ed25519PrivateKey.from_private_bytes(seed)
        certificate = _self_signed(key)
        certificate_pem = certificate.public_bytes(Encoding.PEM)
        key_pem = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
        as_server, as_client = _new_contexts()
        for context in (as_server, as_client):
            with _as_file(certificate_pem) as certificate_file, _as_file(key_pem) as key_file:
                context.load_cert_chain(certificate_file, key_file)
            context.load_verify_locations(cadata=certificate_pem.decode())
        return cls(secret, certificate.public_bytes(Encoding.DER), as_server, as_client)


@functools.lru_cache(maxsize=8)
def _stretch(token: str) -> tuple[bytes, bytes]:
    """Derive a private key's seed and the greeting's secret.

    Slowly, as whoever connects sees the public key, and could test guesses at the token against it.
    """
    derived = hashlib.scrypt(token.encode(), salt=b"kvloom fleet_token", n=1 << 15, r=8, p=1, maxmem=64 << 20, dklen=64)
    return derived[:32], derived[32:]


def _self_signed(key: Ed25519PrivateKey) -> x509.Certificate:
    """The same bytes on every node, as Ed25519 signs without chance. It is valid whatever a node's clock says."""
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "kvloom fleet")])
    return x509.CertificateBuilder(
        issuer_name=name,
        subject_name=name,
        public_key=key.public_key(),
        serial_number=1,
        not_valid_before=datetime(1970, 1, 1, tzinfo=UTC),
        not_valid_after=datetime(9999, 12, 31, tzinfo=UTC),
    ).sign(key, algorithm=None)


def _new_contexts() -> tuple[ssl.SSLContext, ssl.SSLContext]:
    """A server's and a client's. Each requires the other's certificate, and host names are not compared."""
    as_server = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    as_server.num_tickets = 0
    as_client = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    for context in (as_server, as_client):
        context.check_hostname = False
        context.verify_mode = ssl.CERT_REQUIRED
        context.minimum_version = ssl.TLSVersion.TLSv1_3
    return as_server, as_client


@contextlib.contextmanager
def _as_file(data: bytes) -> Iterator[str]:
    """A path from which `data` can be read once. `ssl` takes a key only from a file, and this one is on no disk."""
    reader, writer = os.pipe()
    try:
        with open(writer, "wb") as pipe:
            pipe.write(data)
        yield f"/proc/self/fd/{reader}"
    finally:
        os.close(reader)
