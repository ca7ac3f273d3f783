"""The JSON body of an HTTP request or a command."""

from typing import Any

import msgspec

MAX_MARKS = 1 << 18  # an empty list takes three bytes to write, and sixty to keep


def read_object(body: bytes) -> dict[str, Any]:
    if body.count(b"[") + body.count(b"{") + body.count(b'"') // 2 > MAX_MARKS:
        raise ValueError(f"the body has over {MAX_MARKS} strings, lists and objects")
    try:
        return msgspec.json.decode(body.decode("utf-8-sig").strip() or "{}", type=dict[str, Any])
    except (ValueError, msgspec.MsgspecError, RecursionError) as error:
        raise ValueError(f"the body is not a JSON object: {error}") from None
