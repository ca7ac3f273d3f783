"""Records in Redis or Valkey. Each is one hash, so it is written and evicted whole, and read in pieces.

Every record has an expiry, which use renews. So any `maxmemory-policy` that evicts can bound the tier.
"""

import contextlib
import io
import re
from collections.abc import Iterator, Sequence
from typing import Any

from kvloom.store import valkey
from kvloom.store.tiers.backend import FOLDER, Backend, Head, Stream
from kvloom.store.tiers.base import pieces as split
from kvloom.urls import Url
from kvloom.values import parse_lifetime

DEFAULT_TTL = 86_400
PIECE_BYTES = (1 << 20) - 64  # just under one of jemalloc's sizes, or the server would waste a fifth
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
            if (count := client.hlen(name := self._name(key)) - 1) < 0:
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
        fields = {str(number): piece for number, piece in enumerate(split(pieces, PIECE_BYTES))}

        def replace(batch: Any) -> None:
            batch.unlink(name := self._name(key))
            batch.hset(name, mapping={"size": sum(map(len, pieces)), **fields})
            batch.pexpire(name, self._ttl_ms)

        self._server.batch(replace, atomic=True)

    def delete(self, keys: Sequence[bytes]) -> None:
        self._server.batch(lambda batch: [batch.unlink(self._name(key)) for key in keys])

    def keys(self) -> Iterator[bytes]:
        start, seen = self._name(b""), set[bytes]()  # a scan may give a name twice
        with self._server.client() as client:
            for name in client.scan_iter(match=re.sub(r"([][*?\\])", r"\\\1", start) + "*", count=1000):
                if name not in seen and re.fullmatch(rb"([0-9a-f]{2})+", digits := name[len(start.encode()) :]):
                    seen.add(name)
                    yield bytes.fromhex(digits.decode())

    def touch(self, keys: Sequence[bytes]) -> None:
        self._server.batch(lambda batch: [batch.pexpire(self._name(key), self._ttl_ms) for key in reversed(keys)])

    def check(self) -> None:
        self._server.ping()

    def close(self) -> None:
        self._server.close()

    def _name(self, key: bytes) -> str:
        return f"{self._server.prefix}:{FOLDER}:{key.hex()}"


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
