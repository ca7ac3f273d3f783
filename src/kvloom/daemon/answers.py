"""Encodes a command's result in pieces. A long list has tens of MiB, and one copy of that would stall the loop."""

import msgspec

from kvloom.core import protocol

PIECE_BYTES = 1 << 18
_BIN_32 = b"\xc6"  # in msgpack, before the length of a byte string

Piece = bytes | memoryview


def encode_result(result: object) -> list[Piece]:
    """Return a result's JSON. A long field that is encoded already, as `msgspec.Raw`, is not copied."""
    if not isinstance(result, dict) or not any(map(_is_long, result.values())):
        return [msgspec.json.encode(result)]
    pieces: list[Piece] = []
    for name, value in result.items():
        pieces.append((b"," if pieces else b"{") + msgspec.json.encode(name) + b":")
        encoded = memoryview(value if isinstance(value, msgspec.Raw) else msgspec.json.encode(value))
        pieces += [encoded[start : start + PIECE_BYTES] for start in range(0, len(encoded), PIECE_BYTES)]
    return [*pieces, b"}"]


def frame_answer(request_id: int, result: object) -> list[Piece]:
    """Return the frame of a result's `Answer`. Raise `BadFrame` if it is too long."""
    body = encode_result(result)
    if len(body) == 1:
        return [protocol.frame(protocol.Answer(request_id, bytes(body[0])))]
    body_bytes = sum(map(len, body))
    # The message is encoded with only the start of its body, and the rest is put in after that.
    body_start = _BIN_32 + body_bytes.to_bytes(4, "big")
    message = msgspec.msgpack.encode(protocol.Answer(request_id, msgspec.Raw(body_start)))
    before, _, after = message.rpartition(body_start)
    if len(message) + body_bytes > protocol.MAX_FRAME_BYTES:
        raise protocol.BadFrame(f"an answer of {body_bytes} bytes is over the limit of {protocol.MAX_FRAME_BYTES}")
    length = (len(message) + body_bytes).to_bytes(protocol.LENGTH_BYTES, "little")
    return [length + before + body_start, *body, after]


def _is_long(value: object) -> bool:
    return isinstance(value, msgspec.Raw) and len(value) > PIECE_BYTES
