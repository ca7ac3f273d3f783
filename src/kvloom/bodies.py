"""The JSON body of an HTTP request or a command."""

from typing import Any

import msgspec


def read_object(body: bytes) -> dict[str, Any]:
    try:
        return msgspec.json.decode(body.decode("utf-8-sig").strip() or "{}", type=dict[str, Any])
    except (ValueError, msgspec.MsgspecError, RecursionError) as error:
        raise ValueError(f"the body is not a JSON object: {error}") from None
