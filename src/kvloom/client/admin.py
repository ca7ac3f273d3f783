"""`Admin`: an operator's commands from Python. It needs no torch, and maps none of the daemon's memory."""

import contextlib
import json
import os
import socket
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from kvloom.client.rpc import read_hello
from kvloom.config import named_daemon
from kvloom.core import host, protocol, users
from kvloom.core.model import Model
from kvloom.core.prompt import Prompt
from kvloom.daemon.server import is_listening

GREETING_SECONDS = 5.0
Result = dict[str, Any]
Tokens = Prompt | Iterable[int] | None


class Admin:
    """Each method takes its command's fields, which docs/reference/operations.md lists, and returns the daemon's JSON.

    `model` may also be a `kvloom.Model`. Bad input raises ValueError, and a daemon or a tier that fails OSError.
    """

    def __init__(self, address: str | os.PathLike[str] | None = None, timeout: float = 610.0) -> None:
        self.address, self.timeout = find_daemon() if address is None else os.fspath(address), timeout

    def status(self) -> Result:
        return self.call("status")

    def requests(self, limit: int = 20) -> Result:
        return self.call("requests", limit=limit)

    def explain(self, prompt: Tokens = None, **fields: Any) -> Result:
        return self.call("explain", prompt, **fields)

    def list(self, prompt: Tokens = None, **fields: Any) -> Result:
        return self.call("list", prompt, **fields)

    def clear(self, prompt: Tokens = None, **fields: Any) -> Result:
        return self.call("clear", prompt, **fields)

    def prefetch(self, prompt: Tokens = None, **fields: Any) -> Result:
        return self.call("prefetch", prompt, **fields)

    def move(self, prompt: Tokens = None, *, to: str, **fields: Any) -> Result:
        return self.call("move", prompt, to=to, **fields)

    def pin(self, prompt: Tokens = None, **fields: Any) -> Result:
        return self.call("pin", prompt, **fields)

    def unpin(self, prompt: Tokens = None, **fields: Any) -> Result:
        return self.call("unpin", prompt, **fields)

    def pins(self) -> Result:
        return self.call("pins")

    def quota(self, salt: str | None = None, **fields: Any) -> Result:
        return self.call("quota", salt=salt, **fields)

    def quotas(self) -> Result:
        return self.call("quotas")

    def call(self, command: str, prompt: Tokens = None, /, **fields: Any) -> Result:
        """A field that is None counts as not given."""
        fields = {name: value for name, value in fields.items() if value is not None}
        if prompt is not None:
            own = _fields_of(prompt if isinstance(prompt, Prompt) else Prompt(prompt))
            for name in own.keys() & fields.keys():
                raise ValueError(f"{name!r} is given twice: in the prompt, and beside it")
            fields |= own
        with self._connect() as (connected, hello):
            if isinstance(model := fields.get("model"), Model):
                card = msgspec.to_builtins(protocol.ModelSpec.of(model, hello.chunk_size, None))
                fields |= {"model": model.fingerprint} | ({"card": card} if "tokens" in fields else {})
            try:
                body = json.dumps(fields).encode()
            except TypeError as error:
                raise ValueError(str(error)) from None
            connected.settimeout(GREETING_SECONDS if command == "status" else self.timeout)
            answer = protocol.Channel(connected, protocol.Answer).ask(protocol.Command(1, command, body))
        if answer.error:
            raise (ValueError if answer.bad_input else OSError)(answer.error)
        return msgspec.json.decode(answer.body, type=Result)

    @contextlib.contextmanager
    def _connect(self) -> Iterator[tuple[socket.socket, protocol.Hello]]:
        try:
            with users.connect_unix(self.address, GREETING_SECONDS) as connected:
                with read_hello(connected) as (hello, _):
                    pass  # the arena's descriptor is closed unused
                yield connected, hello
        except users.Untrusted:
            raise
        except (msgspec.MsgspecError, RecursionError) as error:
            raise ConnectionError(f"an unreadable answer from the daemon at {self.address}: {error}") from None
        except OSError as error:
            raise ConnectionError(f"no answer from a daemon at {self.address}: {error.strerror or error}") from None


def find_daemon() -> str:
    """The one that the settings name, or else `kvloom server`'s, or else this user's only one."""
    if named := named_daemon():
        return named
    folders = host.runtime_directories()
    for folder in folders:
        if is_listening(default := str(folder / "server.sock")):
            return default
    paths = (path for folder in folders for path in folder.glob("*.sock"))
    sockets = sorted(str(path) for path in paths if not path.name.startswith("copier-"))
    if len(live := [path for path in sockets if is_listening(path)]) > 1:
        raise ValueError(f"several daemons are running; give 'address' one of: {', '.join(live)}")
    if not live:
        where = " or ".join(map(str, folders)) or "this user"
        raise ConnectionError(f"no daemon is running under {where}; give its socket as 'address'")
    return live[0]


def _fields_of(prompt: Prompt) -> Result:
    media = [
        {"id": item.id.hex() if isinstance(item.id, bytes) else item.id, "hex": isinstance(item.id, bytes)}
        | {"offset": item.offset, "length": item.length}
        for item in prompt.media
    ]
    extras = {"salt": prompt.salt, "adapter": prompt.adapter, "media": media or None, "tags": dict(prompt.tags) or None}
    return {"tokens": prompt.tokens} | {name: value for name, value in extras.items() if value is not None}
