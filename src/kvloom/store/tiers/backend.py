"""`Backend`: the base class of a remote store, which keeps opaque bytes by key.

kvloom does the rest: checksums, codecs, deadlines, the circuit breaker, expiry and the limit on size.
docs/extending.md has a whole example, and says how to register one.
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
from kvloom.core.record import HEADER_BYTES
from kvloom.core.urls import Url
from kvloom.store.tiers.folder import is_record
from kvloom.store.tiers.markers import Marker, Markers, MemoryMarkers

NO_KEY = bytes(32)  # a key that no record has
_NOTE_KEY_PREFIX = b"note"
_NOTE_KEY_BYTES = len(_NOTE_KEY_PREFIX) + hashlib.sha256().digest_size


class Head(NamedTuple):
    """The start of a record, which has its header, and the record's size. It answers a lookup without moving KV."""

    start: bytes  # the first 4,096 bytes, or all if there are fewer
    size: int  # of the whole record, in bytes

    def is_record(self, key: bytes) -> bool:
        """Return whether kvloom wrote these bytes, even if they have been damaged since."""
        return self is UNREADABLE_HEAD or is_record(self.start, key)


UNREADABLE_HEAD = Head(b"", 0)  # for `heads` to return when one record exists but cannot be read


class Listed(NamedTuple):
    """One record in a backend's `listing`."""

    used_at: float  # the Unix time of its last use, or of its writing if the store knows no more
    key: bytes
    size: int  # in bytes


class Stream(Protocol):
    """A record that is being read. A binary file or an `io.BytesIO` is one, and `Chunks` makes one of an iterator."""

    def readinto(self, buffer: memoryview, /) -> int | None:
        """Copy the next bytes to the start of `buffer`, and return how many. Return 0 only at the record's end."""


class Backend(abc.ABC):
    """A remote store of records. A subclass must implement `heads`, `open`, `put` and `delete`.

    A key is up to 64 arbitrary bytes. A record is one chunk's KV behind a header, and is often tens of MiB.

    Every method blocks, and may be called on several threads at once. It may raise any exception: kvloom counts a
    miss or a dropped write, shows the message without the URL's credentials, and skips the tier until it works again.
    No method may wait on a silent store for longer than `url.timeout` seconds, and each must work again once the store
    does. A lookup or a read that takes over 2 s counts as hung, unless its stream keeps delivering bytes.

    The other methods are optional:

        listing or keys        for `kvloom list` and `kvloom clear`; `listing` also enables the URL's `size` and `ttl`
        touch                  for a store that evicts by itself, or whose `listing` has the time of last use
        the three for notes    for a store that evicts by itself
        close                  for a backend with connections or threads
    """

    def __init__(self, url: Url) -> None:
        """Check the URL, and raise ValueError if it is bad. Do not connect yet, as the store may be down.

        For `shelf://user:secret@host:1234/kv?colour=red`, `url.place` is "host:1234", `url.path` is "/kv" and
        `url.options` is {"colour": "red"}. There are also `url.username`, `url.password` and `url.hosts(default_port)`.
        `url.allow_only(names)` refuses any other option, so name "size" and "ttl" there if the backend has `listing`.
        """
        self.url = url

    @abc.abstractmethod
    def heads(self, keys: Sequence[bytes]) -> list[Head | None]:
        """Return a `Head` for each key, in order, or None where there is no record.

        A request waits for this, with a key for each chunk of its prompt. So make one round trip for all of them.
        """

    @abc.abstractmethod
    def open(self, key: bytes) -> AbstractContextManager[Stream]:
        """Return a context manager whose stream reads a record from its first byte. kvloom may stop before the end.

        If there is no such record, raise FileNotFoundError, either here or from the stream. That is a plain miss.
        """

    @abc.abstractmethod
    def put(self, key: bytes, pieces: Sequence[memoryview]) -> None:
        """Store or replace the record `b"".join(pieces)`, all or nothing.

        The first piece is what `Head.start` must return, and a later one may be empty. The pieces are views of memory
        that is reused after the call, so do not keep them.
        """

    @abc.abstractmethod
    def delete(self, keys: Sequence[bytes]) -> None:
        """Remove the records of these keys. A key that has none is no error."""

    def listing(self) -> Iterable[Listed] | None:
        """Return every record, in any order, or None if the store limits its own size or cannot list.

        kvloom deletes the least recently used ones, to keep the store within the URL's options `size` and `ttl`.
        """
        return None

    def keys(self) -> Iterable[bytes]:
        """Return every record's key, for `kvloom list` and `kvloom clear`. By default they come from `listing`."""
        listing = self.listing()
        if listing is None:
            raise OSError("it cannot list its records")
        return (listed.key for listed in listing)

    def touch(self, keys: Sequence[bytes]) -> None:  # noqa: B027
        """Mark records as used, the first key most recently. Some keys may have none. By default it does nothing."""

    def check(self) -> None:
        """Make one cheap round trip, and raise if the store is down. It is called every few seconds."""
        self.heads([NO_KEY])

    def expiry_markers(self) -> Markers | None:
        """Return where to list the records that have a `ttl`, or None if the store removes them itself.

        It is called once. By default the list is in RAM, so an expired record is removed by the daemon that wrote it,
        or by the next to start if there is `keys`. With markers in the store itself, any daemon removes it.
        """
        return MemoryMarkers()

    def schedule_expiry(self, keys: Sequence[bytes], markers: Markers | None) -> None:
        """Arrange for existing records, which may have no marker, to be removed when their headers say.

        It is called after the daemon's start. Only a backend whose `expiry_markers` returns None needs to override it.
        """
        for key, head in zip(keys, self.heads(keys), strict=True):
            expires = expiry_of(head.start, key) if head else 0
            if expires and markers is not None:
                markers.add(Marker(expires, key))

    def free_bytes(self) -> float:
        """Return how many more bytes may be written to the store's volume, or a negative number if it is too full."""
        return math.inf

    def read_note(self, name: str) -> bytes | None:
        """Return a note, or None if there is none.

        Notes are small named values that daemons share, such as the log of clears. They must never be evicted. By
        default they are kept like records, with `put`, under keys of their own.
        """
        key = _note_key(name)
        (head,) = self.heads([key])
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
        """Store or replace a note, all or nothing. A name has up to 64 lower-case letters, digits and hyphens."""
        view = memoryview(data)
        self.put(_note_key(name), [view[:HEADER_BYTES], view[HEADER_BYTES:]])

    def delete_note(self, name: str) -> None:
        """Remove a note, if it is there."""
        self.delete([_note_key(name)])

    def close(self) -> None:  # noqa: B027
        """Free the backend's connections and threads. Other calls may still be running."""


class Chunks(io.RawIOBase):
    """A `Stream` over an iterable of bytes-like objects, for a library that returns a download in parts."""

    def __init__(self, chunks: Iterable[Any]) -> None:
        self._parts: Iterator[Any] = filter(len, chunks)  # an empty part would pass for the end
        self._unread = memoryview(b"")

    def readinto(self, buffer: Any, /) -> int:
        """Copy the next bytes to the start of `buffer`, and return how many."""
        if not self._unread:
            self._unread = memoryview(next(self._parts, b""))
        count = min(len(buffer), len(self._unread))
        buffer[:count] = self._unread[:count]
        self._unread = self._unread[count:]
        return count


def expiry_of(start: bytes, key: bytes) -> int:
    """Return the Unix time at which a record expires, from its first bytes. 0 means never, or that it is damaged."""
    if b'"expires"' not in start:  # most records have no expiry, and this spares parsing them
        return 0
    try:
        header, _ = record.parse_header_block(start, key)
    except record.BadRecord:
        return 0
    return header.expires


def is_note_key(key: bytes) -> bool:
    """Return whether a key is one under which `Backend` keeps a note by default."""
    return len(key) == _NOTE_KEY_BYTES and key.startswith(_NOTE_KEY_PREFIX)


def _note_key(name: str) -> bytes:
    return _NOTE_KEY_PREFIX + hashlib.sha256(name.encode()).digest()
