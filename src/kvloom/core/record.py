"""The record: one entry as the lower tiers keep it. It is a safetensors file with a 4 KiB header.

Invariant: the checksum covers every other byte of a record, so no changed bit goes unseen. It covers any tokens
through a checksum of their own, by which they can be trusted without reading the KV.
"""

import time
from collections.abc import Callable, Sequence
from typing import Annotated, Self

import msgspec
import xxhash

from kvloom.core.keys import LOSSLESS, LOSSY

VERSION = 1
HEADER_BYTES = 4096
MAX_TEXT_BYTES = 4 << 16
BLOB_PREFIX = "blob-"  # starts a blob's `model`. Blobs are keyed by an engine's own hashes, so no prompt finds them.
UNKNOWN_TENANT = "unknown"  # the `tenant` of a blob that may be anybody's

Count = Annotated[int, msgspec.Meta(ge=1, le=1024)]
MAX_KEY_BYTES = 64
Key = Annotated[bytes, msgspec.Meta(min_length=1, max_length=MAX_KEY_BYTES)]
Name = Annotated[str, msgspec.Meta(max_length=256)]
Position = Annotated[int, msgspec.Meta(ge=0, le=1 << 62)]

_UNSEALED = b'"xxh3":"0000000000000000"'
_CODECS = ("raw", LOSSLESS, *LOSSY)
_UNREADABLE = (msgspec.MsgspecError, ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError)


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
    # With blend: the root key under which the entry can be matched, and its token ids up to any media item.
    scope: Annotated[bytes, msgspec.Meta(max_length=64)] = b""
    text: Annotated[bytes, msgspec.Meta(max_length=MAX_TEXT_BYTES)] = b""
    form: Name = ""  # for a codec: the dtype, K's dim and any V's, as "bfloat16:128:128"
    codec: Name = ""  # for the lower tiers; by default, the daemon's
    stored: Position = 0  # of a record that is encoded: its payload's bytes
    expires: Position = 0  # in seconds of Unix time; 0 is never
    opening: Name = ""  # of a prompt's first entry: a `PromptSignature`. A salted prompt's record omits it.
    salted_opening: Name = ""  # what such a record has instead
    lineage: Annotated[bytes, msgspec.Meta(max_length=64)] = b""  # a packed `Lineage`, by which `clear` finds it

    @property
    def expired(self) -> bool:
        return 0 < self.expires <= time.time()

    @property
    def bare(self) -> Self:
        """What two entries of one key must have in common."""
        return msgspec.structs.replace(
            self.raw, scope=b"", text=b"", expires=0, opening="", salted_opening="", lineage=b""
        )

    @property
    def raw(self) -> Self:
        """That of a record without a codec."""
        return msgspec.structs.replace(self, form="", codec="", stored=0)

    @property
    def record_bytes(self) -> int:
        return HEADER_BYTES + (self.stored or self.size) + len(self.text)

    @property
    def parts(self) -> int:
        return self.heads * self.layers

    @property
    def size(self) -> int:
        return self.heads * self.layers * self.part_bytes


class BadRecord(Exception):
    """The bytes are not a whole, unchanged record of the key that was asked for."""


def is_blob(model: str, tenant: str) -> bool:
    """Whether the entry with this `model` and `tenant` is a blob, whose key cannot be worked out from a prompt."""
    return model.startswith(BLOB_PREFIX) or tenant == UNKNOWN_TENANT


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
    optional = "expires", "salted_opening" if header.tenant else "opening"
    metadata |= {name: str(value) for name in optional if (value := getattr(header, name))}
    if header.lineage:
        metadata["lineage"] = header.lineage.hex()
    shape, size = [header.heads, header.layers, header.part_bytes], header.stored or header.size
    if header.stored:
        metadata |= {"codec": header.codec, "form": header.form, "shape": ":".join(map(str, shape))}
    tensors = {"kv": {"dtype": "U8", "shape": [size] if header.stored else shape, "data_offsets": [0, size]}}
    if count := len(header.text):
        metadata |= {"scope": header.scope.hex(), "text_xxh3": _text_checksum(header)}
        tensors["tokens"] = {"dtype": "U32", "shape": [count // 4], "data_offsets": [size, size + count]}
    body = msgspec.json.encode({"__metadata__": metadata, **tensors})
    raw = (HEADER_BYTES - 8).to_bytes(8, "little") + body.ljust(HEADER_BYTES - 8)
    payload.update(raw)
    return raw.replace(_UNSEALED, b'"xxh3":"%s"' % payload.hexdigest().encode(), 1)


def sealed(header: Header, payload: Sequence[memoryview]) -> list[memoryview]:
    """A whole record, in pieces."""
    digest = checksum()
    for view in payload:
        digest.update(view)
    return [memoryview(seal(header, digest)), *payload, memoryview(header.text)]


def outline(raw: bytes, key: bytes) -> tuple[Header, int]:
    """What a record's first bytes claim, without its tokens; and how many bytes those have."""
    return _outline(raw, key)[:2]


def parse(raw: bytes, key: bytes, record_bytes: int, last_bytes: Callable[[int], bytes] = lambda _: b"") -> Header:
    """What a record claims to hold. Unless it has tokens, nothing in it is to be trusted until `verify` has passed."""
    header, count, scope, text_checksum = _outline(raw, key)
    check_size(record_bytes, header.record_bytes + count)
    if count:
        header = msgspec.structs.replace(header, scope=scope, text=last_bytes(count))
        if text_checksum != _text_checksum(header):
            raise BadRecord("the checksum of its tokens does not match")
    return header


def check_size(size: int, claimed: int) -> None:
    if size != claimed:
        raise BadRecord(f"it has {size} bytes instead of {claimed}")


def verify(raw: bytes, payload: xxhash.xxh3_64) -> None:
    start = raw.find(_UNSEALED[:8])
    end = start + len(_UNSEALED)
    payload.update(raw[:start] + _UNSEALED + raw[end:])
    if raw[start:end] != b'"xxh3":"%s"' % payload.hexdigest().encode():
        raise BadRecord("its checksum does not match")


def _outline(raw: bytes, key: bytes) -> tuple[Header, int, bytes, object]:
    try:
        document = msgspec.json.decode(raw[8:HEADER_BYTES])
        metadata, shape = document["__metadata__"], document["kv"]["shape"]
        if (metadata["version"], metadata["key"]) != (str(VERSION), key.hex()) or metadata["codec"] not in _CODECS:
            raise BadRecord("it has another version, codec or key")
        place = bytes.fromhex(metadata["parent"]), int(metadata["position"]), int(metadata["tokens"])
        if metadata["codec"] != "raw":
            shape = [*map(int, metadata["shape"].split(":")), b"", b"", metadata["form"], metadata["codec"], *shape]
        header = msgspec.convert([key, *place, metadata["model"], metadata["tenant"], *shape], Header)
        if len(shape) != (8 if header.stored else 3) or header.stored > header.size:
            raise BadRecord("its shape is impossible")
        header = msgspec.structs.replace(
            header,
            expires=max(int(metadata.get("expires", 0)), 0),
            opening=str(metadata.get("opening", ""))[:256],
            salted_opening=str(metadata.get("salted_opening", ""))[:256],
            lineage=bytes.fromhex(metadata.get("lineage", ""))[:64],
        )
        if "tokens" not in document:
            if _is_unlabelled_blob(header):
                header = msgspec.structs.replace(header, tenant=UNKNOWN_TENANT)
            return header, 0, b"", None
        count = max(0, min(4 * int(document["tokens"]["shape"][0]), MAX_TEXT_BYTES))
        return header, count, bytes.fromhex(metadata["scope"])[:64], metadata["text_xxh3"]
    except _UNREADABLE as error:
        raise BadRecord(f"its header is unreadable ({error})") from None


def _is_unlabelled_blob(header: Header) -> bool:
    """Recognise a blob from before blobs had tenants: its empty `tenant` does not mean that it had no salt."""
    # Any other entry at position 0 has an opening, tokens, or a longer key.
    is_first = header.position == 0 and len(header.key) == 32
    has_bare_fingerprint = len(header.model) == 64
    is_unlabelled = not (header.tenant or header.opening or header.lineage)
    return is_first and has_bare_fingerprint and header.parts == 1 and is_unlabelled


def _text_checksum(header: Header) -> str:
    place = f"{header.position}:{header.tokens}:".encode()
    return xxhash.xxh3_64_hexdigest(header.key + header.parent + header.scope + place + header.text)
