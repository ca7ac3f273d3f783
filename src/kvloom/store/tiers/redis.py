"""The backend for Redis and Valkey. A record is one hash, so it is written and evicted whole, and read in pieces.

    PREFIX:v1:KEY      a hash with the fields `size` and `expires`, and the pieces `0` (the header), `1`, `2` and so on
    PREFIX:notes:NAME  a string, which never expires

Invariant: every record's key has a Redis TTL, which use renews, but never past the record's own `expires`. So the
server removes expired records by itself, and any `maxmemory-policy` that evicts can limit the tier's size.
"""

import contextlib
import io
import math
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from redis import Connection

from kvloom.core.parsing import parse_ttl
from kvloom.core.urls import Url
from kvloom.store.allocator import split_views
from kvloom.store.tiers.backend import Backend, Head, Stream, expiry_of
from kvloom.store.tiers.folder import VERSION_FOLDER
from kvloom.store.tiers.markers import Markers
from kvloom.store.tiers.redis_connection import CONNECTION_OPTIONS, Pipeline, RedisConnection

DEFAULT_TTL_SECONDS = 86_400
TTL_SLACK_MS = 1000  # by which a key's TTL may differ from its record's expiry without being set again
PIECE_BYTES = (1 << 20) - 64  # just under one of jemalloc's size classes, or the server would waste a fifth
READ_AHEAD_PIECES = 2  # that are requested before they are read; the server buffers no more for a slow reader
SCAN_PAGE_KEYS = 1000
MAX_REPLY_LINE_BYTES = 256

_HEADER_FIELD = "0"
_HEX_KEY = re.compile(rb"([0-9a-f]{2})+")
_GLOB_CHARACTER = re.compile(r"([][*?\\])")

# In RESP, a value is "$", its length, a line end, its bytes and another line end.
_LINE_END = b"\r\n"
_VALUE_START = re.compile(rb"\$[1-9]\d*\r\n")
_GONE_REPLIES = (b"$-1", b"-MOVED", b"-ASK")  # there is no such field, or its hash has gone to another node


class _KeyTtl(NamedTuple):
    """The Redis TTL that a record's key has, and the one that it may have."""

    key: bytes
    current_ms: int
    allowed_ms: int


class RedisBackend(Backend):
    """Records in Redis or Valkey."""

    def __init__(self, url: Url) -> None:
        super().__init__(url)
        if "size" in url.options:
            raise ValueError(f"{url} takes no 'size'; set the server's maxmemory, with the policy volatile-lru")
        url.allow_only(["ttl", *CONNECTION_OPTIONS])
        self._server = RedisConnection(url)
        self._full_ttl_ms = round(1000 * (url.option("ttl", parse_ttl) or DEFAULT_TTL_SECONDS))

    def heads(self, keys: Sequence[bytes]) -> list[Head | None]:
        """Return each record's head, in one pipeline."""

        def add_commands(pipeline: Pipeline) -> None:
            for key in keys:
                pipeline.hmget(self._hash_name(key), _HEADER_FIELD, "size")

        heads: list[Head | None] = []
        for start, size in self._server.batch(add_commands):
            if size:
                heads.append(Head(start or b"", int(size) if size.isdigit() else 0))
            else:
                heads.append(None)
        return heads

    @contextlib.contextmanager
    def open(self, key: bytes) -> Iterator[Stream]:
        """Yield a stream of a record's pieces, on a connection of its own."""
        hash_name = self._hash_name(key)
        num_pieces = sum(field.isdigit() for field in self._server.field_names(hash_name))
        if not num_pieces:
            raise FileNotFoundError
        with self._server.borrow_connection(hash_name) as connection:
            stream = None
            try:
                assert connection._sock is not None  # the pool has connected it
                with connection._sock.makefile("rb") as replies:
                    stream = _PieceStream(connection, replies, hash_name, num_pieces)
                    yield stream
            finally:
                if stream is None or not stream.is_finished:
                    connection.disconnect()  # or its next user would get the replies that are still to come

    def put(self, key: bytes, pieces: Sequence[memoryview]) -> None:
        """Replace a record's hash and set its TTL, in one transaction."""
        hash_name = self._hash_name(key)
        expires = expiry_of(bytes(pieces[0]), key)
        fields: dict[str, int | memoryview] = {"size": sum(map(len, pieces)), "expires": expires}
        for number, piece in enumerate(split_views(pieces, PIECE_BYTES)):
            fields[str(number)] = piece

        def add_commands(pipeline: Pipeline) -> None:
            pipeline.unlink(hash_name)
            pipeline.hset(hash_name, mapping=fields)
            pipeline.pexpire(hash_name, self._allowed_ttl_ms(expires))

        self._server.batch(add_commands, atomic=True)

    def delete(self, keys: Sequence[bytes]) -> None:
        """Remove records."""

        def add_commands(pipeline: Pipeline) -> None:
            for key in keys:
                pipeline.unlink(self._hash_name(key))

        self._server.batch(add_commands)

    def keys(self) -> Iterator[bytes]:
        """Yield the key of each hash that has a record's name, once."""
        prefix = self._hash_name(b"")
        pattern = _GLOB_CHARACTER.sub(r"\\\1", prefix) + "*"
        seen: set[bytes] = set()
        for hash_name in self._server.scan_hashes(pattern, page_keys=SCAN_PAGE_KEYS):
            hex_key = hash_name[len(prefix.encode()) :]
            if hex_key not in seen and _HEX_KEY.fullmatch(hex_key):
                seen.add(hex_key)
                yield bytes.fromhex(hex_key.decode())

    def touch(self, keys: Sequence[bytes]) -> None:
        """Renew the keys' TTLs, as far as their records allow."""
        oldest_first = keys[::-1]
        new_ttls_ms = {}
        for ttl in self._fetch_ttls(oldest_first):
            # A key that ends with its record is left alone: another node may be rewriting it for longer just now.
            if ttl.allowed_ms == self._full_ttl_ms or abs(ttl.allowed_ms - ttl.current_ms) > TTL_SLACK_MS:
                new_ttls_ms[ttl.key] = ttl.allowed_ms
        self._set_ttls(new_ttls_ms)

    def expiry_markers(self) -> None:
        """Return None, as the server removes expired records."""

    def schedule_expiry(self, keys: Sequence[bytes], markers: Markers | None) -> None:
        """Shorten the TTL of each key that would outlive its record's expiry."""
        new_ttls_ms = {}
        for ttl in self._fetch_ttls(keys):
            if ttl.allowed_ms < min(ttl.current_ms - TTL_SLACK_MS, self._full_ttl_ms):
                new_ttls_ms[ttl.key] = ttl.allowed_ms
        self._set_ttls(new_ttls_ms)

    def read_note(self, name: str) -> bytes | None:
        """Return a note, or None if there is none."""
        (data,) = self._server.batch(lambda pipeline: pipeline.get(self._note_name(name)))
        return None if data is None else bytes(data)

    def write_note(self, name: str, data: bytes) -> None:
        """Store or replace a note. It has no TTL, so `volatile-lru` never evicts it."""
        self._server.batch(lambda pipeline: pipeline.set(self._note_name(name), data))

    def delete_note(self, name: str) -> None:
        """Remove a note, if it is there."""
        self._server.batch(lambda pipeline: pipeline.unlink(self._note_name(name)))

    def check(self) -> None:
        """Ping the server, or every primary of a cluster."""
        self._server.ping()

    def close(self) -> None:
        """Close the connections."""
        self._server.close()

    def _hash_name(self, key: bytes) -> str:
        return f"{self._server.prefix}:{VERSION_FOLDER}:{key.hex()}"

    def _note_name(self, name: str) -> str:
        return f"{self._server.prefix}:notes:{name}"

    def _allowed_ttl_ms(self, expires: int) -> int:
        """Return how long a record may stay from now on. With 0 or less, the server removes it at once."""
        if not expires:
            return self._full_ttl_ms
        return min(self._full_ttl_ms, math.ceil(1000 * (expires - time.time())))

    def _fetch_ttls(self, keys: Sequence[bytes]) -> list[_KeyTtl]:
        """Return the TTLs of those keys that have one. A hash without a TTL is not kvloom's."""

        def add_commands(pipeline: Pipeline) -> None:
            for key in keys:
                pipeline.pttl(self._hash_name(key))
                pipeline.hget(self._hash_name(key), "expires")

        replies = self._server.batch(add_commands)
        current_ms = {}
        expiries = {}
        for key, ttl_ms, expires_field in zip(keys, replies[::2], replies[1::2], strict=True):
            if ttl_ms >= 0:
                current_ms[key] = ttl_ms
            if expires_field and expires_field.isdigit():
                expiries[key] = int(expires_field)
        without_field = [key for key in current_ms if key not in expiries]
        if without_field:  # earlier releases wrote the expiry only in the header
            expiries |= self._fetch_header_expiries(without_field)
        return [_KeyTtl(key, ttl_ms, self._allowed_ttl_ms(expiries[key])) for key, ttl_ms in current_ms.items()]

    def _fetch_header_expiries(self, keys: Sequence[bytes]) -> dict[bytes, int]:
        def add_commands(pipeline: Pipeline) -> None:
            for key in keys:
                pipeline.hget(self._hash_name(key), _HEADER_FIELD)

        raw_headers = self._server.batch(add_commands)
        return {key: expiry_of(raw_header or b"", key) for key, raw_header in zip(keys, raw_headers, strict=True)}

    def _set_ttls(self, ttls_ms: Mapping[bytes, int]) -> None:
        def add_commands(pipeline: Pipeline) -> None:
            for key, ttl_ms in ttls_ms.items():
                pipeline.pexpire(self._hash_name(key), ttl_ms)

        self._server.batch(add_commands)


class _PieceStream:
    """A `Stream` that reads the RESP replies with a record's pieces from the socket, straight into the arena.

    redis-py would copy each piece three times. For records of 32 MiB, read by two threads from Valkey on loopback, this
    is 1.4 times as fast as redis-py with hiredis. For records of 2 MiB, there is little difference.
    """

    def __init__(self, connection: Connection, replies: io.BufferedReader, hash_name: str, num_pieces: int) -> None:
        self._connection = connection
        self._replies = replies
        self._hash_name = hash_name
        self._num_pieces = num_pieces
        self._num_requested = 0
        self._num_started = 0
        self._bytes_left_in_piece = 0

    @property
    def is_finished(self) -> bool:
        """Whether every reply has been read to its end."""
        return self._num_started == self._num_pieces and not self._bytes_left_in_piece

    def readinto(self, buffer: memoryview, /) -> int:
        """Copy the next bytes of one piece to the start of `buffer`, and return how many."""
        if self.is_finished:
            return 0
        if not self._bytes_left_in_piece:
            self._start_next_piece()
        count = min(len(buffer), self._bytes_left_in_piece)
        if self._replies.readinto(buffer[:count]) != count:
            raise ConnectionError("the server closed the connection")
        self._bytes_left_in_piece -= count
        if not self._bytes_left_in_piece:
            self._replies.read(len(_LINE_END))
        return count

    def _start_next_piece(self) -> None:
        """Read the line that gives the next piece's length."""
        self._request_ahead()
        line = self._replies.readline(MAX_REPLY_LINE_BYTES)
        if line.startswith(_GONE_REPLIES):
            raise FileNotFoundError
        if not _VALUE_START.fullmatch(line):
            raise ConnectionError(f"the server answered {line!r}")
        self._bytes_left_in_piece = int(line[1:])
        self._num_started += 1

    def _request_ahead(self) -> None:
        end = min(self._num_started + READ_AHEAD_PIECES, self._num_pieces)
        commands = [("HGET", self._hash_name, number) for number in range(self._num_requested, end)]
        if commands:
            # A health check would be a PING in the middle of these replies.
            self._connection.send_packed_command(self._connection.pack_commands(commands), check_health=False)
            self._num_requested = end
