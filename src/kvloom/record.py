"""The record: one entry as the lower tiers keep it. It is a safetensors file with a 4 KiB header.

Invariant: the checksum covers every other byte of a record, so no changed bit goes unseen.
"""

from typing import Annotated

import msgspec
import xxhash

VERSION = 1
HEADER_BYTES = 4096

Count = Annotated[int, msgspec.Meta(ge=1, le=1024)]
Key = Annotated[bytes, msgspec.Meta(min_length=1, max_length=64)]
Name = Annotated[str, msgspec.Meta(max_length=256)]
Position = Annotated[int, msgspec.Meta(ge=0)]

_UNSEALED = b'"xxh3":"0000000000000000"'


class Header(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """An entry is `heads` x `layers` parts, head-major. A part is one head's K, then V, at one layer."""

    key: Key
    parent: Key
    position: Position
    tokens: Position
    model: Name
    tenant: Name
    heads: Count
    layers: Count
    part_bytes: Annotated[int, msgspec.Meta(ge=1, le=1 << 40)]

    @property
    def parts(self) -> int:
        return self.heads * self.layers

    @property
    def size(self) -> int:
        return self.heads * self.layers * self.part_bytes


class BadRecord(Exception):
    """The bytes are not a whole, unchanged record of the key that was asked for."""


def checksum() -> xxhash.xxh3_64:
    """Feed it the payload, then hand it to `seal` or `verify`."""
    return xxhash.xxh3_64()


def seal(header: Header, payload: xxhash.xxh3_64) -> bytes:
    """The 4 KiB that stand before the payload."""
    metadata = {
        "xxh3": "0" * 16,
        "version": str(VERSION),
        "key": header.key.hex(),
        "parent": header.parent.hex(),
        "position": str(header.position),
        "tokens": str(header.tokens),
        "model": header.model,
        "tenant": header.tenant,
        "heads": f"0:{header.heads}",
        "layers": f"0:{header.layers}",
        "codec": "raw",
    }
    shape = [header.heads, header.layers, header.part_bytes]
    tensor = {"dtype": "U8", "shape": shape, "data_offsets": [0, header.size]}
    body = msgspec.json.encode({"__metadata__": metadata, "kv": tensor})
    raw = (HEADER_BYTES - 8).to_bytes(8, "little") + body.ljust(HEADER_BYTES - 8)
    payload.update(raw)
    return raw.replace(_UNSEALED, b'"xxh3":"%s"' % payload.hexdigest().encode(), 1)


def parse(raw: bytes, key: bytes, record_bytes: int) -> Header:
    """What a record claims to hold. Nothing in it is to be trusted until `verify` has passed."""
    try:
        document = msgspec.json.decode(raw[8:HEADER_BYTES])
        metadata = document["__metadata__"]
        if (metadata["version"], metadata["codec"], metadata["key"]) != (str(VERSION), "raw", key.hex()):
            raise BadRecord("it has another version, codec or key")
        place = bytes.fromhex(metadata["parent"]), int(metadata["position"]), int(metadata["tokens"])
        fields = [key, *place, metadata["model"], metadata["tenant"], *document["kv"]["shape"]]
        header = msgspec.convert(fields, Header)
    except (msgspec.MsgspecError, ValueError, LookupError, TypeError, RecursionError) as error:
        raise BadRecord(f"its header is unreadable ({error})") from None
    if record_bytes != HEADER_BYTES + header.size:
        raise BadRecord(f"it has {record_bytes} bytes instead of {HEADER_BYTES + header.size}")
    return header


def verify(raw: bytes, payload: xxhash.xxh3_64) -> None:
    start = raw.find(_UNSEALED[:8])
    end = start + len(_UNSEALED)
    payload.update(raw[:start] + _UNSEALED + raw[end:])
    if raw[start:end] != b'"xxh3":"%s"' % payload.hexdigest().encode():
        raise BadRecord("its checksum does not match")
