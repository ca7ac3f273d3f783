"""Records: entries as the lower tiers store them. docs/reference/formats.md gives the bytes.

A record is a safetensors file of three sections:

    header block   4 KiB: the length of the JSON, then JSON with a `Header`'s fields and the checksums
    payload        the KV, raw or encoded by a codec
    token ids      only if blending may match the entry

Invariant: the checksum covers every other byte of a record, so no changed bit goes unseen. It covers the token ids
through a checksum of their own, by which they can be trusted without reading the KV.
"""

import time
from collections.abc import Callable, Sequence
from typing import Annotated, Any, NamedTuple, Self

import msgspec
import xxhash

from kvloom.core.keys import LOSSLESS_CODEC, LOSSY_CODECS
from kvloom.core.prompt import MAX_CHUNK_SIZE, TOKEN_ID_BYTES

VERSION = 1
HEADER_BYTES = 4096
MAX_KEY_BYTES = 64
MAX_NAME_CHARACTERS = 256
MAX_TOKEN_ID_BYTES = TOKEN_ID_BYTES * MAX_CHUNK_SIZE
_MAX_LINEAGE_BYTES = 64

# A blob is an entry that is keyed by an engine's own hashes, so no prompt finds it.
BLOB_PREFIX = "blob-"  # starts a blob's `model`
UNKNOWN_TENANT = "unknown"  # the `tenant` of a blob that may belong to anybody

# Types whose bounds msgspec checks when it decodes a message.
Count = Annotated[int, msgspec.Meta(ge=1, le=1024)]
Key = Annotated[bytes, msgspec.Meta(min_length=1, max_length=MAX_KEY_BYTES)]
Name = Annotated[str, msgspec.Meta(max_length=MAX_NAME_CHARACTERS)]
Position = Annotated[int, msgspec.Meta(ge=0, le=1 << 62)]

_LENGTH_BYTES = 8  # safetensors starts with the length of its JSON
_JSON_BYTES = HEADER_BYTES - _LENGTH_BYTES
_CODECS = ("raw", LOSSLESS_CODEC, *LOSSY_CODECS)
_PARSE_ERRORS = (
    msgspec.MsgspecError,
    ValueError,
    LookupError,
    TypeError,
    AttributeError,
    OverflowError,
    RecursionError,
)

# The checksum is inside the header block that it covers, so it is computed with zeros in its own place.
_ZERO_CHECKSUM = "0" * 16
_CHECKSUM_FIELD_START = b'"xxh3":"'
_ZERO_CHECKSUM_FIELD = _CHECKSUM_FIELD_START + _ZERO_CHECKSUM.encode() + b'"'


class Header(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """The metadata of an entry, in RAM, in messages and in its record.

    An entry's KV is `heads` x `layers` parts, head-major. A part is one head's K, then its V, at one layer.
    Messages carry the fields by position, so their order is fixed.
    """

    key: Key
    parent: Key  # the key of the previous chunk, or the root key
    position: Position  # of the entry's first token in its prompt
    tokens: Position  # how many the entry covers
    model: Name  # the model's fingerprint
    tenant: Name  # the digest of the salt, or ""
    heads: Count
    layers: Count
    part_bytes: Annotated[int, msgspec.Meta(ge=1, le=1 << 40)]

    # For blending: the root key under which the entry can be matched, and its packed token ids up to any media item.
    scope: Annotated[bytes, msgspec.Meta(max_length=MAX_KEY_BYTES)] = b""
    token_bytes: Annotated[bytes, msgspec.Meta(max_length=MAX_TOKEN_ID_BYTES)] = b""

    # For codecs.
    form: Name = ""  # the dtype, K's dim and any V's dim, such as "bfloat16:128:128"
    codec: Name = ""  # which one the lower tiers use; "" is the daemon's
    encoded_bytes: Position = 0  # the size of an encoded payload in bytes; 0 if the payload is raw

    expires: Position = 0  # in seconds of Unix time; 0 is never

    # For `explain`, on a prompt's first entry only. "Opening" is the record format's word for a `PromptSignature`.
    signature: Name = ""  # the plain signature, which a salted prompt's record omits
    salted_signature: Name = ""  # the signature that such a record has instead

    # For `clear`: a packed `Lineage`.
    lineage: Annotated[bytes, msgspec.Meta(max_length=_MAX_LINEAGE_BYTES)] = b""

    @property
    def num_parts(self) -> int:
        """The number of parts in the entry."""
        return self.heads * self.layers

    @property
    def kv_bytes(self) -> int:
        """The size of the entry's KV in bytes, before any codec."""
        return self.heads * self.layers * self.part_bytes

    @property
    def record_bytes(self) -> int:
        """The size of the whole record."""
        return HEADER_BYTES + (self.encoded_bytes or self.kv_bytes) + len(self.token_bytes)

    @property
    def is_expired(self) -> bool:
        """Whether the entry's TTL has run out."""
        return 0 < self.expires <= time.time()

    @property
    def without_codec(self) -> Self:
        """This header as it would be if the record had no codec."""
        return msgspec.structs.replace(self, form="", codec="", encoded_bytes=0)

    @property
    def without_optional_fields(self) -> Self:
        """This header with only its required fields, on which all writers of one key must agree."""
        return msgspec.structs.replace(
            self.without_codec, scope=b"", token_bytes=b"", expires=0, signature="", salted_signature="", lineage=b""
        )


class BadRecord(Exception):
    """The bytes are not a whole, unchanged record of the key that was asked for."""


def is_blob(model: str, tenant: str) -> bool:
    """Return whether an entry with this `model` and `tenant` is a blob, whose key no prompt can give."""
    return model.startswith(BLOB_PREFIX) or tenant == UNKNOWN_TENANT


def new_checksum() -> xxhash.xxh3_64:
    """Start a record's checksum. Feed it the payload, then use it once to build or to verify the header block."""
    return xxhash.xxh3_64()


# Writing.


def build_record(header: Header, payload: Sequence[memoryview]) -> list[memoryview]:
    """Return a whole record as buffers to write in order: the header block, the payload's, and the token ids."""
    payload_checksum = new_checksum()
    for buffer in payload:
        payload_checksum.update(buffer)
    return [memoryview(build_header_block(header, payload_checksum)), *payload, memoryview(header.token_bytes)]


def build_header_block(header: Header, payload_checksum: xxhash.xxh3_64) -> bytes:
    """Return a record's header block, given a checksum that has been fed the payload."""
    document = msgspec.json.encode({"__metadata__": _metadata(header), **_tensor_table(header)})
    block = _JSON_BYTES.to_bytes(_LENGTH_BYTES, "little") + document.ljust(_JSON_BYTES)
    payload_checksum.update(block)
    return block.replace(_ZERO_CHECKSUM_FIELD, _checksum_field(payload_checksum), 1)


def _metadata(header: Header) -> dict[str, str]:
    """Return the `__metadata__` of the safetensors file, whose values must all be strings."""
    metadata = {
        "xxh3": _ZERO_CHECKSUM,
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
    if header.expires:
        metadata["expires"] = str(header.expires)
    # A salted prompt's plain signature must not leave the daemon's RAM.
    if header.tenant and header.salted_signature:
        metadata["salted_opening"] = header.salted_signature
    if not header.tenant and header.signature:
        metadata["opening"] = header.signature
    if header.lineage:
        metadata["lineage"] = header.lineage.hex()
    if header.encoded_bytes:
        metadata["codec"] = header.codec
        metadata["form"] = header.form
        metadata["shape"] = f"{header.heads}:{header.layers}:{header.part_bytes}"
    if header.token_bytes:
        metadata["scope"] = header.scope.hex()
        metadata["text_xxh3"] = _token_id_checksum(header)
    return metadata


def _tensor_table(header: Header) -> dict[str, dict[str, object]]:
    """Return the safetensors description of the payload, and of the token ids if there are any."""
    payload_bytes = header.encoded_bytes or header.kv_bytes
    shape = [header.encoded_bytes] if header.encoded_bytes else [header.heads, header.layers, header.part_bytes]
    tensors: dict[str, dict[str, object]] = {"kv": {"dtype": "U8", "shape": shape, "data_offsets": [0, payload_bytes]}}
    if header.token_bytes:
        tensors["tokens"] = {
            "dtype": "U32",
            "shape": [len(header.token_bytes) // TOKEN_ID_BYTES],
            "data_offsets": [payload_bytes, payload_bytes + len(header.token_bytes)],
        }
    return tensors


# Reading. Every function raises `BadRecord`.


def parse(block: bytes, key: bytes, record_bytes: int, last_bytes: Callable[[int], bytes] = lambda _: b"") -> Header:
    """Parse a header block, check the record's size against it, and read and verify any token ids.

    `last_bytes(n)` must return the last `n` bytes of the record. Only the token ids, and the keys and position that
    their checksum covers, can be trusted before `verify` has passed.
    """
    header, token_section = _parse_block(block, key)
    check_size(record_bytes, header.record_bytes + token_section.size)
    if token_section.size:
        header = msgspec.structs.replace(header, scope=token_section.scope, token_bytes=last_bytes(token_section.size))
        if token_section.checksum != _token_id_checksum(header):
            raise BadRecord("the checksum of its tokens does not match")
    return header


def parse_header_block(block: bytes, key: bytes) -> tuple[Header, int]:
    """Parse a header block alone. Return the unverified header, without token ids, and their size in bytes."""
    header, token_section = _parse_block(block, key)
    return header, token_section.size


def check_size(actual_bytes: int, claimed_bytes: int) -> None:
    """Check that a record has the size that its header claims."""
    if actual_bytes != claimed_bytes:
        raise BadRecord(f"it has {actual_bytes} bytes instead of {claimed_bytes}")


def verify(block: bytes, payload_checksum: xxhash.xxh3_64) -> None:
    """Verify a record, given its header block and a checksum that has been fed the payload."""
    start = block.find(_CHECKSUM_FIELD_START)
    end = start + len(_ZERO_CHECKSUM_FIELD)
    payload_checksum.update(block[:start] + _ZERO_CHECKSUM_FIELD + block[end:])
    if block[start:end] != _checksum_field(payload_checksum):
        raise BadRecord("its checksum does not match")


class _TokenSection(NamedTuple):
    """What a header block claims about the token ids at the end of its record."""

    size: int  # in bytes
    scope: bytes
    checksum: object  # any JSON value, in a damaged record


_NO_TOKEN_SECTION = _TokenSection(size=0, scope=b"", checksum=None)


def _parse_block(block: bytes, key: bytes) -> tuple[Header, _TokenSection]:
    """Parse a header block, which may be any bytes at all."""
    try:
        document = msgspec.json.decode(block[_LENGTH_BYTES:HEADER_BYTES])
        metadata = document["__metadata__"]
        header = _parse_header(metadata, document["kv"]["shape"], key)
        if "tokens" not in document:
            if _is_unlabelled_blob(header):
                header = msgspec.structs.replace(header, tenant=UNKNOWN_TENANT)
            return header, _NO_TOKEN_SECTION
        claimed_bytes = TOKEN_ID_BYTES * int(document["tokens"]["shape"][0])
        return header, _TokenSection(
            size=max(0, min(claimed_bytes, MAX_TOKEN_ID_BYTES)),
            scope=bytes.fromhex(metadata["scope"])[:MAX_KEY_BYTES],
            checksum=metadata["text_xxh3"],
        )
    except _PARSE_ERRORS as error:
        raise BadRecord(f"its header is unreadable ({error})") from None


def _parse_header(metadata: dict[str, Any], payload_shape: list[Any], key: bytes) -> Header:
    """Build a header from a block's untrusted JSON. Unknown fields are ignored, as a later release may add some."""
    if metadata["version"] != str(VERSION) or metadata["key"] != key.hex() or metadata["codec"] not in _CODECS:
        raise BadRecord("it has another version, codec or key")

    is_encoded = metadata["codec"] != "raw"
    if is_encoded:
        heads, layers, part_bytes = map(int, metadata["shape"].split(":"))
        (payload_bytes,) = payload_shape
        codec_fields = [metadata["form"], metadata["codec"], payload_bytes]
    else:
        heads, layers, part_bytes = payload_shape
        codec_fields = ["", "", 0]

    # Unlike the constructor, `convert` checks each field's type and bounds. It takes the fields in their order.
    fields = [
        key,
        bytes.fromhex(metadata["parent"]),
        int(metadata["position"]),
        int(metadata["tokens"]),
        metadata["model"],
        metadata["tenant"],
        heads,
        layers,
        part_bytes,
        b"",  # the scope and the token ids, which are added once they have been verified
        b"",
        *codec_fields,
    ]
    header = msgspec.convert(fields, Header)
    if is_encoded and not 0 < header.encoded_bytes <= header.kv_bytes:
        raise BadRecord("its shape is impossible")

    return msgspec.structs.replace(
        header,
        expires=max(int(metadata.get("expires", 0)), 0),
        signature=str(metadata.get("opening", ""))[:MAX_NAME_CHARACTERS],
        salted_signature=str(metadata.get("salted_opening", ""))[:MAX_NAME_CHARACTERS],
        lineage=bytes.fromhex(metadata.get("lineage", ""))[:_MAX_LINEAGE_BYTES],
    )


def _is_unlabelled_blob(header: Header) -> bool:
    """Recognise a blob that was stored without a tenant: its empty `tenant` does not mean that it had no salt."""
    # Any other entry at position 0 has a signature, token ids, or a longer key.
    is_first = header.position == 0 and len(header.key) == 32
    has_unprefixed_fingerprint = len(header.model) == 64
    is_unlabelled = not (header.tenant or header.signature or header.lineage)
    return is_first and has_unprefixed_fingerprint and header.num_parts == 1 and is_unlabelled


def _checksum_field(record_checksum: xxhash.xxh3_64) -> bytes:
    """Return the checksum as it is written in the header block's JSON."""
    return _CHECKSUM_FIELD_START + record_checksum.hexdigest().encode() + b'"'


def _token_id_checksum(header: Header) -> str:
    """Return the checksum of the token ids, and of the fields that say which entry they belong to."""
    position = f"{header.position}:{header.tokens}:".encode()
    return xxhash.xxh3_64_hexdigest(header.key + header.parent + header.scope + position + header.token_bytes)
