"""`Backend`: all that a remote store must do. kvloom adds checksums, codecs, deadlines, a breaker and a bound.

A package adds one with an entry point in the group `kvloom.tiers`, named after its URL's scheme.
"""

import abc
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

from kvloom import record
from kvloom.urls import Url

SUFFIX = ".safetensors"
FOLDER = f"v{record.VERSION}"
NO_KEY = bytes(32)
_RECORD_NAME = re.compile(rf"((?:[0-9a-f]{{2}})+){re.escape(SUFFIX)}")


class Head(NamedTuple):
    start: bytes  # the record's first 4,096 bytes
    size: int  # of all of it


class Listed(NamedTuple):
    used_at: float  # as `time.time`
    key: bytes
    size: int


class Stream(Protocol):
    def readinto(self, buffer: memoryview, /) -> int | None: ...


class Backend(abc.ABC):
    """Opaque records by key. The methods block, run on several threads at once, and may raise anything.

    None may wait on a silent store for longer than `url.timeout`, and each must work again once the store does.
    """

    def __init__(self, url: Url) -> None:
        """It checks the URL, with ValueError, and does not connect yet."""
        self.url = url

    @abc.abstractmethod
    def heads(self, keys: Sequence[bytes]) -> list[Head | None]:
        """In one round trip."""

    @abc.abstractmethod
    def open(self, key: bytes) -> AbstractContextManager[Stream]:
        """Here or in a read, FileNotFoundError says that the record is gone."""

    @abc.abstractmethod
    def put(self, key: bytes, pieces: Sequence[memoryview]) -> None:
        """Store or replace, all or nothing. The first piece is the head. No piece may be kept after the call."""

    @abc.abstractmethod
    def delete(self, keys: Sequence[bytes]) -> None:
        """A key that is not there is no error."""

    def listing(self) -> Iterable[Listed] | None:
        """Every record, for the URL's `size` and `ttl`. None if the store keeps its own bound."""
        return None

    def keys(self) -> Iterable[bytes]:
        """Of every record, for `kvloom list` and `kvloom clear`."""
        if (listing := self.listing()) is None:
            raise OSError("it cannot list its records")
        return (one.key for one in listing)

    def touch(self, keys: Sequence[bytes]) -> None:  # noqa: B027
        """Mark records as used, the first key most recently."""

    def check(self) -> None:
        self.heads([NO_KEY])

    def close(self) -> None:  # noqa: B027
        """Calls may still be running."""


class Chunks(io.RawIOBase):
    """A `Stream` for a library that hands out buffers."""

    def __init__(self, chunks: Iterable[Any]) -> None:
        self._chunks: Iterator[Any] = iter(chunks)
        self._rest = memoryview(b"")

    def readinto(self, buffer: Any, /) -> int:
        self._rest = self._rest or memoryview(next(filter(len, self._chunks), b""))
        count = min(len(buffer), len(self._rest))
        buffer[:count], self._rest = self._rest[:count], self._rest[count:]
        return count


def path_of(key: bytes) -> str:
    """In a directory or a bucket."""
    name = key.hex()
    return f"{FOLDER}/{name[:2]}/{name}{SUFFIX}"


def key_of(name: str) -> bytes | None:
    """From a record's file name."""
    return bytes.fromhex(found[1]) if (found := _RECORD_NAME.fullmatch(name)) else None
