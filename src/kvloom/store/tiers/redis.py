"""Records in Redis or Valkey. Each is one hash, so it is written and evicted whole, and read in pieces.

Every key has an expiry, which use renews, but never past the `expires` of its record. So the server removes expired
records by itself, and any `maxmemory-policy` that evicts can bound the tier.
"""

import contextlib
import io
import math
import re
import time
from collections.abc import Iterator, Sequence
from typing import Any

from kvloom.core.parsing import parse_lifetime
from kvloom.core.urls import Url
from kvloom.store.allocator import split_views
from kvloom.store.tiers import valkey
from kvloom.store.tiers.backend import Backend, Head, Stream, expiry_of
from kvloom.store.tiers.folder import VERSION_FOLDER
from kvloom.store.tiers.markers import Markers

DEFAULT_TTL = 86_400
PIECE_BYTES = (1 << 20) - 64  # just under one of jemalloc's sizes, or the server would waste a fifth
SLACK_MS = 1000  # by which a key's expiry may differ from its record's without being set again
AHEAD = 2  # pieces that are asked for before they are read; the server keeps no more for a slow reader


class RedisBackend(Backend):
    def __init__(self, url: Url) -> None:
        super().__init__(url)
        if "size" in url.options:
            raise ValueError(f"{url} takes no 'size'; set the server's maxmemory, with the policy volatile-lru")
        url.allow_only(["ttl", *valkey.OPTIONS])
        self._server = valkey.Valkey(url)
        self._ttl_ms = round(1000 * (url.option("ttl", parse_lifetime) or DEFAULT_TTL))

    def heads(self, keys: Sequence[bytes]) -> list[Head | None]:
        replies = self._server.batch(lambda batch: [batch.hmget(self._name(key), "0", "size") for key in keys])
        return [Head(start or b"", int(size) if size.isdigit() else 0) if size else None for start, size in replies]

    @contextlib.contextmanager
    def open(self, key: bytes) -> Iterator[Stream]:
        with self._server.client() as client:
            name = self._name(key)
            count = sum(field.isdigit() for field in client.hkeys(name))
            if not count:
                raise FileNotFoundError
            node = client.get_redis_connection(client.get_node_from_key(name)) if valkey.is_cluster(client) else client
            connection, stream = node.connection_pool.get_connection(), None
            try:
                with connection._sock.makefile("rb") as replies:
                    yield (stream := _Pieces(connection, replies, name, count))
            finally:
                if not (stream and stream.done):
                    connection.disconnect()
                node.connection_pool.release(connection)

    def put(self, key: bytes, pieces: Sequence[memoryview]) -> None:
        fields = {str(number): piece for number, piece in enumerate(split_views(pieces, PIECE_BYTES))}
        expires = expiry_of(bytes(pieces[0]), key)

        def replace(batch: Any) -> None:
            batch.unlink(name := self._name(key))
            batch.hset(name, mapping={"size": sum(map(len, pieces)), "expires": expires, **fields})
            batch.pexpire(name, self._lifetime_ms(expires))

        self._server.batch(replace, atomic=True)

    def delete(self, keys: Sequence[bytes]) -> None:
        self._server.batch(lambda batch: [batch.unlink(self._name(key)) for key in keys])

    def keys(self) -> Iterator[bytes]:
        start, seen = self._name(b""), set[bytes]()  # a scan may give a name twice
        with self._server.client() as client:
            pattern = re.sub(r"([][*?\\])", r"\\\1", start) + "*"
            for name in client.scan_iter(match=pattern, count=1000, _type="hash"):
                if name not in seen and re.fullmatch(rb"([0-9a-f]{2})+", digits := name[len(start.encode()) :]):
                    seen.add(name)
                    yield bytes.fromhex(digits.decode())

    def touch(self, keys: Sequence[bytes]) -> None:
        oldest_first = keys[::-1]
        found = self._lifetimes(oldest_first)
        # One that is about to expire is left alone: another node may be rewriting it for longer just now.
        self._set_lifetimes({key: due for key, left, due in found if due == self._ttl_ms or abs(due - left) > SLACK_MS})

    def expiry_markers(self) -> None:
        return None

    def schedule_expiry(self, keys: Sequence[bytes], markers: Markers | None) -> None:
        found = self._lifetimes(keys)
        self._set_lifetimes({key: due for key, left, due in found if due < min(left - SLACK_MS, self._ttl_ms)})

    def read_note(self, name: str) -> bytes | None:
        (data,) = self._server.batch(lambda batch: batch.get(self._note_name(name)))
        return None if data is None else bytes(data)

    def write_note(self, name: str, data: bytes) -> None:
        self._server.batch(lambda batch: batch.set(self._note_name(name), data))

    def delete_note(self, name: str) -> None:
        self._server.batch(lambda batch: batch.unlink(self._note_name(name)))

    def check(self) -> None:
        self._server.ping()

    def close(self) -> None:
        self._server.close()

    def _name(self, key: bytes) -> str:
        return f"{self._server.prefix}:{VERSION_FOLDER}:{key.hex()}"

    def _note_name(self, name: str) -> str:
        return f"{self._server.prefix}:notes:{name}"

    def _lifetime_ms(self, expires: int) -> int:
        """Return how long a record may stay from now on. With 0 or less, the server removes it at once."""
        return min(self._ttl_ms, math.ceil(1000 * (expires - time.time()))) if expires else self._ttl_ms

    def _lifetimes(self, keys: Sequence[bytes]) -> list[tuple[bytes, int, int]]:
        """Return each record's key, the milliseconds that it has left, and those that it may have."""

        def ask(batch: Any) -> None:
            for key in keys:
                batch.pttl(self._name(key))
                batch.hget(self._name(key), "expires")

        replies = self._server.batch(ask)
        left = {key: ms for key, ms in zip(keys, replies[::2], strict=True) if ms >= 0}
        expiries = {key: int(field) for key, field in zip(keys, replies[1::2], strict=True) if (field or b"").isdigit()}
        if older := [key for key in left if key not in expiries]:  # earlier releases wrote it only in the header
            starts = self._server.batch(lambda batch: [batch.hget(self._name(key), "0") for key in older])
            expiries |= {key: expiry_of(start or b"", key) for key, start in zip(older, starts, strict=True)}
        return [(key, ms, self._lifetime_ms(expiries[key])) for key, ms in left.items()]

    def _set_lifetimes(self, lifetimes: dict[bytes, int]) -> None:
        self._server.batch(lambda batch: [batch.pexpire(self._name(key), ms) for key, ms in lifetimes.items()])


class _Pieces:
    """Takes the replies off the socket itself, straight into the arena. The library would copy each three times."""

    def __init__(self, connection: Any, replies: io.BufferedReader, name: str, count: int) -> None:
        self._connection, self._replies, self._name, self._count = connection, replies, name, count
        self._asked = self._begun = self._left = 0

    @property
    def done(self) -> bool:
        return self._begun == self._count and not self._left

    def readinto(self, buffer: memoryview, /) -> int:
        if self.done:
            return 0
        self._left = self._left or self._begin()
        count = min(len(buffer), self._left)
        if self._replies.readinto(buffer[:count]) != count:
            raise ConnectionError("the server closed the connection")
        self._left -= count
        if not self._left:
            self._replies.read(2)
        return count

    def _begin(self) -> int:
        if numbers := range(self._asked, min(self._begun + AHEAD, self._count)):
            commands = self._connection.pack_commands([("HGET", self._name, number) for number in numbers])
            self._connection.send_packed_command(commands, check_health=False)
            self._asked = numbers.stop
        line = self._replies.readline(256)
        if line.startswith((b"$-1", b"-MOVED", b"-ASK")):
            raise FileNotFoundError
        if not re.fullmatch(rb"\$[1-9]\d*\r\n", line):
            raise ConnectionError(f"the server answered {line!r}")
        self._begun += 1
        return int(line[1:])
