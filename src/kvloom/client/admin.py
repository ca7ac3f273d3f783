"""`Admin`: an operator's commands from Python. It needs no torch, and maps none of the daemon's memory."""

import contextlib
import json
import os
import socket
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from kvloom.client.rpc import read_hello
from kvloom.config import configured_daemon_address
from kvloom.core import host, protocol, users
from kvloom.core.model import Model
from kvloom.core.prompt import Media, Prompt
from kvloom.daemon.server import is_listening

SHORT_TIMEOUT_SECONDS = 5.0  # for the daemon's greeting and its status, which wait for no tier

JsonObject = dict[str, Any]
PromptOrTokens = Prompt | Iterable[int] | None


class Admin:
    """Sends an operator's commands to a daemon, each on a connection of its own.

    Each method takes its command's fields, which docs/reference/operations.md lists, and returns the daemon's JSON.
    `model` may also be a `kvloom.Model`. Bad input raises ValueError. A daemon or a tier that fails raises OSError.
    """

    def __init__(self, address: str | os.PathLike[str] | None = None, timeout: float = 610.0) -> None:
        """Use the daemon at `address`, or the one that `find_daemon` finds. `timeout` is in seconds."""
        self.address = find_daemon() if address is None else os.fspath(address)
        self.timeout = timeout

    def status(self) -> JsonObject:
        """Return the daemon's health and statistics."""
        return self.call("status")

    def requests(self, limit: int = 20) -> JsonObject:
        """Return the latest requests that engines have reported."""
        return self.call("requests", limit=limit)

    def explain(self, prompt: PromptOrTokens = None, **fields: Any) -> JsonObject:
        """Return how much of a prompt or a request is cached, and the miss reason of the rest."""
        return self.call("explain", prompt, **fields)

    def list(self, prompt: PromptOrTokens = None, **fields: Any) -> JsonObject:
        """Return the totals of the chosen entries, and up to `limit` of the entries themselves."""
        return self.call("list", prompt, **fields)

    def clear(self, prompt: PromptOrTokens = None, **fields: Any) -> JsonObject:
        """Remove the chosen entries. The result's `failed` says where some are left."""
        return self.call("clear", prompt, **fields)

    def prefetch(self, prompt: PromptOrTokens = None, **fields: Any) -> JsonObject:
        """Bring a prompt's entries into RAM, as far as they fit."""
        return self.call("prefetch", prompt, **fields)

    def move(self, prompt: PromptOrTokens = None, *, to: str, **fields: Any) -> JsonObject:
        """Move a prompt's entries to another tier."""
        return self.call("move", prompt, to=to, **fields)

    def pin(self, prompt: PromptOrTokens = None, **fields: Any) -> JsonObject:
        """Keep what is cached of a prompt from being evicted."""
        return self.call("pin", prompt, **fields)

    def unpin(self, prompt: PromptOrTokens = None, **fields: Any) -> JsonObject:
        """End the pin called `name`, or each pin within a prompt."""
        return self.call("unpin", prompt, **fields)

    def pins(self) -> JsonObject:
        """Return the pins."""
        return self.call("pins")

    def quota(self, salt: str | None = None, **fields: Any) -> JsonObject:
        """Set or lift a tenant's quota."""
        return self.call("quota", salt=salt, **fields)

    def quotas(self) -> JsonObject:
        """Return the tenants' quotas."""
        return self.call("quotas")

    def call(self, command: str, prompt: PromptOrTokens = None, /, **fields: Any) -> JsonObject:
        """Run a command by its name. A field that is None counts as not given."""
        fields = _without_nones(fields)
        if prompt is not None:
            prompt_fields = _prompt_as_fields(prompt if isinstance(prompt, Prompt) else Prompt(prompt))
            if repeated := prompt_fields.keys() & fields.keys():
                raise ValueError(f"{min(repeated)!r} is given twice: in the prompt, and beside it")
            fields |= prompt_fields

        with self._connect() as (connection, hello):
            body = _encode_fields(fields, hello.chunk_size)
            connection.settimeout(SHORT_TIMEOUT_SECONDS if command == "status" else self.timeout)
            answer = protocol.Channel(connection, protocol.Answer).ask(protocol.Command(1, command, body))
        if not answer.error:
            return msgspec.json.decode(answer.body, type=JsonObject)
        if answer.bad_input:
            raise ValueError(answer.error)
        raise OSError(answer.error)

    @contextlib.contextmanager
    def _connect(self) -> Iterator[tuple[socket.socket, protocol.Hello]]:
        """Yield a new connection and the daemon's greeting. An error of the socket is raised with the address."""
        try:
            with users.connect_unix(self.address, SHORT_TIMEOUT_SECONDS) as connection:
                with read_hello(connection) as (hello, _):
                    pass  # the arena's descriptor is closed unused
                yield connection, hello
        except users.UntrustedPeer:
            raise
        except (msgspec.MsgspecError, RecursionError) as error:
            raise ConnectionError(f"an unreadable answer from the daemon at {self.address}: {error}") from None
        except OSError as error:
            raise ConnectionError(f"no answer from a daemon at {self.address}: {error.strerror or error}") from None


def find_daemon() -> str:
    """Return the address of the daemon that the settings name, or else of `kvloom server`, or else of the only one.

    It raises ConnectionError if this user has no daemon running, and ValueError if there are several to choose from.
    """
    if address := configured_daemon_address():
        return address

    directories = host.runtime_directories()
    for directory in directories:
        server_address = str(directory / "server.sock")
        if is_listening(server_address):
            return server_address

    addresses = []
    for directory in directories:
        for path in directory.glob("*.sock"):
            is_copy_process = path.name.startswith("copier-")
            if not is_copy_process and is_listening(str(path)):
                addresses.append(str(path))
    if len(addresses) > 1:
        raise ValueError(f"several daemons are running; give 'address' one of: {', '.join(sorted(addresses))}")
    if not addresses:
        searched = " or ".join(map(str, directories)) or "this user"
        raise ConnectionError(f"no daemon is running under {searched}; give its socket as 'address'")
    return addresses[0]


def _encode_fields(fields: JsonObject, chunk_size: int) -> bytes:
    """Return a command's fields as JSON, with a `Model` replaced by what the daemon needs of it."""
    model = fields.get("model")
    if isinstance(model, Model):
        fields = fields | {"model": model.fingerprint}
        if "tokens" in fields:  # the daemon needs the model spec to compute the prompt's keys
            fields["card"] = msgspec.to_builtins(protocol.ModelSpec.of(model, chunk_size, None))
    try:
        return json.dumps(fields).encode()
    except TypeError as error:
        raise ValueError(str(error)) from None


def _prompt_as_fields(prompt: Prompt) -> JsonObject:
    fields = {
        "tokens": prompt.tokens,
        "salt": prompt.salt,
        "adapter": prompt.adapter,
        "media": [_media_as_fields(item) for item in prompt.media] or None,
        "tags": dict(prompt.tags) or None,
    }
    return _without_nones(fields)


def _media_as_fields(item: Media) -> JsonObject:
    media_id = item.id.hex() if isinstance(item.id, bytes) else item.id
    return {"id": media_id, "hex": isinstance(item.id, bytes), "offset": item.offset, "length": item.length}


def _without_nones(fields: JsonObject) -> JsonObject:
    return {name: value for name, value in fields.items() if value is not None}
