"""Records in Redis or Valkey. Each is one hash, so it is written and evicted whole, and read in pieces.

Every record has an expiry, which use renews. So any `maxmemory-policy` that evicts can bound the tier.
"""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from kvloom.store import valkey
from kvloom.store.tiers.backend import FOLDER, Backend, Chunks, Head, Stream
from kvloom.store.tiers.base import pieces as split
from kvloom.urls import Url
from kvloom.values import parse_lifetime

DEFAULT_TTL = 86_400
PIECE_BYTES = (512 << 10) - 64  # just under one of jemalloc's sizes, or the server would waste a fifth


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
        def chunks(client: Any) -> Iterator[bytes]:
            for number in itertools.count():
                if (chunk := client.hget(self._name(key), str(number))) is None:
                    if client.exists(self._name(key)):
                        return
                    raise FileNotFoundError
                yield chunk

        with self._server.client() as client:
            yield Chunks(chunks(client))

    def put(self, key: bytes, pieces: Sequence[memoryview]) -> None:
        fields = {str(number): piece for number, piece in enumerate(split(pieces, PIECE_BYTES))}

        def replace(batch: Any) -> None:
            batch.unlink(name := self._name(key))
            batch.hset(name, mapping={"size": sum(map(len, pieces)), **fields})
            batch.pexpire(name, self._ttl_ms)

        self._server.batch(replace, atomic=True)

    def delete(self, keys: Sequence[bytes]) -> None:
        self._server.batch(lambda batch: [batch.unlink(self._name(key)) for key in keys])

    def touch(self, keys: Sequence[bytes]) -> None:
        self._server.batch(lambda batch: [batch.pexpire(self._name(key), self._ttl_ms) for key in reversed(keys)])

    def check(self) -> None:
        self._server.ping()

    def close(self) -> None:
        self._server.close()

    def _name(self, key: bytes) -> str:
        return f"{self._server.prefix}:{FOLDER}:{key.hex()}"
