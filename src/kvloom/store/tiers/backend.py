"""`Backend`: all that a remote store must do. kvloom adds checksums, codecs, deadlines, a breaker and a bound.

A package adds one with an entry point in the group `kvloom.tiers`, named after its URL's scheme.
"""

import abc
import contextlib
import hashlib
import io
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

from kvloom.core import record
from kvloom.core.urls import Url
from kvloom.store.tiers.folder import is_record
from kvloom.store.tiers.markers import Marker, Markers, MemoryMarkers

NO_KEY = bytes(32)
_NOTE_KEY = b"note"


class Head(NamedTuple):
    start: bytes  # the record's first 4,096 bytes
    size: int  # of all of it

    def is_record(self, key: bytes) -> bool:
        """Whether kvloom wrote this, even if it has been damaged since."""
        return self is UNREADABLE_HEAD or is_record(self.start, key)


UNREADABLE_HEAD = Head(b"", 0)  # of a file that is there, but that cannot be read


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

    def expiry_markers(self) -> Markers | None:
        """Return the list of the records that expire, or None if the store removes them itself. It is called once."""
        return MemoryMarkers()

    def schedule_expiry(self, keys: Sequence[bytes], markers: Markers | None) -> None:
        """See to it that records which were written without a marker leave when their headers say."""
        for key, head in zip(keys, self.heads(keys), strict=True):
            if markers and head and (expires := expiry_of(head.start, key)):
                markers.add(Marker(expires, key))

    def free_bytes(self) -> float:
        """Return how much more the store's volume should be given. Negative if it is too full."""
        return math.inf

    def read_note(self, name: str) -> bytes | None:
        """Return a note, or None. Notes are small named values that daemons share; they must never expire."""
        (head,) = self.heads([key := _note_key(name)])
        if head is None:
            return None
        data = bytearray()
        buffer = memoryview(bytearray(head.size or 1))
        with contextlib.suppress(FileNotFoundError), self.open(key) as stream:
            while count := stream.readinto(buffer):
                data += buffer[:count]
            return bytes(data)
        return None

    def write_note(self, name: str, data: bytes) -> None:
        """Store or replace a note, all or nothing."""
        view = memoryview(data)
        self.put(_note_key(name), [view[: record.HEADER_BYTES], view[record.HEADER_BYTES :]])

    def delete_note(self, name: str) -> None:
        self.delete([_note_key(name)])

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


def expiry_of(start: bytes, key: bytes) -> int:
    """Return the `expires` in a record's first bytes; 0 if it has none, or is damaged."""
    if b'"expires"' in start:
        with contextlib.suppress(record.BadRecord):
            return record.outline(start, key)[0].expires
    return 0


def is_note_key(key: bytes) -> bool:
    return len(key) == len(_NOTE_KEY) + 32 and key.startswith(_NOTE_KEY)


def _note_key(name: str) -> bytes:
    return _NOTE_KEY + hashlib.sha256(name.encode()).digest()
