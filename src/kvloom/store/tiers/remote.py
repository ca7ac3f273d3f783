"""A tier on a `Backend`: it seals what is written, verifies what is read, and keeps the store within its bound.

Invariant: every error of the backend leaves here as an OSError, with no credential in it.
"""

import contextlib
import math
import time
from collections.abc import Container, Iterable, Iterator, Sequence

from kvloom.core import record
from kvloom.core.protocol import REMOTE
from kvloom.core.record import HEADER_BYTES, BadRecord, Header
from kvloom.store.allocator import split_views
from kvloom.store.breaker import heartbeat
from kvloom.store.eviction import EntryInfo
from kvloom.store.miss_history import MissHistory
from kvloom.store.tiers.backend import UNREADABLE_HEAD, Backend, Head, Stream, expiry_of, is_note_key
from kvloom.store.tiers.base import batches, with_later_expiry
from kvloom.store.tiers.markers import Marker
from kvloom.store.tiers.reaper import ExpiryReaper
from kvloom.store.tiers.size_limit import SizeLimiter

BATCH = 256  # records of a listing that are described at once
CLOCK_SKEW = 60.0  # seconds by which another node's clock may be ahead


class RemoteTier:
    """A `Tier` that is not on this machine: a remote store, or the peers."""

    def __init__(self, name: str, kind: str, backend: Backend) -> None:
        self.name = name
        self.kind = kind
        self._history = MissHistory()
        self._backend = backend
        self._markers = backend.expiry_markers()
        self._bound = SizeLimiter(name, backend, self._markers, self.translating_errors)
        self._reaper = ExpiryReaper(
            name,
            backend,
            self._markers,
            self.translating_errors,
            lambda key: self._history.record_removal(key, "expired"),
        )
        self.capacity = self._bound.size

    @property
    def used(self) -> int | None:
        return self._bound.used

    @property
    def last_error(self) -> str | None:
        return self._bound.last_error or self._reaper.last_error

    def capacity_for(self, tenant: str) -> float:
        return self.capacity or math.inf

    def set_history(self, history: MissHistory) -> None:
        self._history = history

    def check(self) -> None:
        with self.translating_errors():
            self._backend.check()

    def contains(self, keys: Sequence[bytes]) -> list[bool]:
        with self.translating_errors():
            heads = self._backend.heads(keys)
        return [head is not None and _can_hit(key, head) for key, head in zip(keys, heads, strict=True)]

    def describe_all(self, keys: Sequence[bytes]) -> list[Header | BadRecord | None]:
        with self.translating_errors():
            found = [head and _outline(key, head) for key, head in zip(keys, self._backend.heads(keys), strict=True)]
        self._remove([key for key, one in zip(keys, found, strict=True) if isinstance(one, BadRecord)], "damaged")
        self._remove([one.key for one in found if isinstance(one, Header) and one.expired], "expired")
        return [None if isinstance(one, Header) and one.expired else one for one in found]

    def list_entries(self, keys: Iterable[bytes] | None) -> Iterator[tuple[bytes, EntryInfo]]:
        with self.translating_errors():
            wanted = self._backend.keys() if keys is None else keys
            for batch in batches((key for key in wanted if not is_note_key(key)), BATCH):
                for key, head in zip(batch, self._backend.heads(batch), strict=True):
                    if head and isinstance(header := _outline(key, head), Header):
                        yield key, EntryInfo.from_header(header, head.size)
                    elif head and head.is_record(key):
                        yield key, EntryInfo("", "", 0, head.size, 0)

    def delete(self, keys: Sequence[bytes], reason: str | None) -> None:
        for start in range(0, len(keys), BATCH):
            with self.translating_errors():
                self._backend.delete(keys[start : start + BATCH])
        if reason:
            for key in keys:
                self._history.record_removal(key, reason)

    def expire(self) -> None:
        self._reaper.start()  # a store can be slow, so the work has a thread of its own

    def read_note(self, name: str) -> bytes | None:
        with self.translating_errors():
            return self._backend.read_note(name)

    def write_note(self, name: str, data: bytes) -> None:
        with self.translating_errors():
            self._backend.write_note(name, data)

    def delete_note(self, name: str) -> None:
        with self.translating_errors():
            self._backend.delete_note(name)

    def read(self, header: Header, into: Sequence[memoryview]) -> Header | None:
        raw = memoryview(bytearray(HEADER_BYTES))
        try:
            with (
                self.translating_errors(),
                contextlib.suppress(FileNotFoundError),
                self._backend.open(header.key) as stream,
            ):
                return _read_record(stream, bytes(_fill(stream, raw)), header, into)
        except BadRecord:
            if self.kind == REMOTE:
                with self.translating_errors():
                    (head,) = self._backend.heads([header.key])
                if not head or head.start != raw[: len(head.start)]:
                    return None  # another node replaced it during the read
            self._remove([header.key], "damaged")
            raise
        return None

    def write(self, header: Header, payload: Sequence[memoryview], keep: Container[bytes]) -> bool:
        if header.record_bytes > (self.capacity or math.inf):
            return False
        with self.translating_errors(), self._bound.writing(header.key, header.record_bytes):
            if header.expires:
                (head,) = self._backend.heads([header.key])
                header = with_later_expiry(header, head and _outline(header.key, head))
            self._mark(header)
            self._backend.put(header.key, record.sealed(header, payload))
            if header.expires < time.time() + CLOCK_SKEW:  # another node may have found the marker due, and no record
                self._mark(header)
        if header.expired:  # while it was written
            self.describe_all([header.key])
        return True

    def touch(self, keys: Sequence[bytes]) -> None:
        self._bound.touch(keys)
        with contextlib.suppress(OSError), self.translating_errors():  # `check` speaks for the tier's health
            self._backend.touch(keys)

    def close(self) -> None:
        self._bound.close()
        self._reaper.close()
        with contextlib.suppress(OSError), self.translating_errors():
            self._backend.close()

    @contextlib.contextmanager
    def translating_errors(self) -> Iterator[None]:
        try:
            yield
        except BadRecord:
            raise
        except BaseException as error:
            # Each library has errors of its own, and a panic of one in Rust is not even an Exception.
            if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
                raise
            cause = self._backend.url.scrub(str(error) or type(error).__name__).partition("\n")[0]
            raise OSError(f"{self._backend.url}: {cause[:400]}") from None

    def _remove(self, keys: list[bytes], why: str) -> None:
        with contextlib.suppress(OSError):  # this node may only be allowed to read
            self.delete(keys, why)

    def _mark(self, header: Header) -> None:
        if header.expires and self._markers:
            self._reaper.has_written = True
            self._markers.add(Marker(header.expires, header.key))


def _outline(key: bytes, head: Head) -> Header | BadRecord:
    try:
        header, text_bytes = record.outline(head.start, key)
        record.check_size(head.size, header.record_bytes + text_bytes)
    except BadRecord as error:
        return error
    return header


def _can_hit(key: bytes, head: Head) -> bool:
    return head is not UNREADABLE_HEAD and not 0 < expiry_of(head.start, key) <= time.time()


def _read_record(stream: Stream, raw: bytes, header: Header, into: Sequence[memoryview]) -> Header | None:
    found, text_bytes = record.outline(raw, header.key)
    if found != header:
        return None  # it was replaced since `describe`
    checksum = record.checksum()
    for piece in split_views(into, 512 << 10):
        checksum.update(_fill(stream, piece))
    text = bytes(_fill(stream, memoryview(bytearray(text_bytes))))
    record.verify(raw, checksum)
    return record.parse(raw, header.key, header.record_bytes + text_bytes, lambda _: text)


def _fill(stream: Stream, buffer: memoryview) -> memoryview:
    rest = buffer
    while rest:
        if not (count := stream.readinto(rest)):
            raise BadRecord("it ends early")
        rest = rest[count:]
        heartbeat()
    return buffer
