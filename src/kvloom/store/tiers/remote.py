"""Makes a `Tier` of a `Backend`: it checksums what is written, and verifies what is read.

Two helpers remove records on threads of their own: `SizeLimiter` those that are too many, and `ExpiryReaper` those
that have expired.

Invariant: every error of the backend leaves here as an OSError, with no credential in it.
"""

import contextlib
import math
import time
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager

from kvloom.core import record
from kvloom.core.protocol import REMOTE
from kvloom.core.record import HEADER_BYTES, BadRecord, Header
from kvloom.store.allocator import split_views
from kvloom.store.breaker import heartbeat
from kvloom.store.eviction import EntryInfo
from kvloom.store.miss_history import MissHistory
from kvloom.store.tiers.backend import UNREADABLE_HEAD, Backend, Head, Stream, expiry_of, is_note_key
from kvloom.store.tiers.markers import Marker
from kvloom.store.tiers.reaper import ExpiryReaper
from kvloom.store.tiers.size_limit import SizeLimiter
from kvloom.store.tiers.tier import as_os_errors, batches, with_later_expiry

BATCH_KEYS = 256  # in one call of the backend, when listing or deleting
READ_PIECE_BYTES = 512 << 10  # small enough to be hashed while it is still in the CPU's cache
CLOCK_SKEW_SECONDS = 60.0  # by which another node's clock may be ahead


class RemoteTier:
    """A `Tier` that is not on this machine: a remote store, or the peers."""

    def __init__(self, name: str, kind: str, backend: Backend) -> None:
        self.name = name
        self.kind = kind
        self._history = MissHistory()
        self._backend = backend
        self._markers = backend.expiry_markers()
        self._limiter = SizeLimiter(name, backend, self._markers)
        self._reaper = ExpiryReaper(name, backend, self._markers, on_expired=self._record_expiry)
        self.capacity = self._limiter.capacity

    @property
    def used(self) -> int | None:
        """The records' bytes, if the URL has a `size` or a `ttl` and the store has been listed."""
        return self._limiter.used

    @property
    def last_error(self) -> str | None:
        """Why surplus or expired records cannot be removed, if so."""
        return self._limiter.last_error or self._reaper.last_error

    def capacity_for(self, tenant: str) -> float:
        """Return the tier's size, as quotas do not apply to remote tiers."""
        return self.capacity or math.inf

    def set_history(self, history: MissHistory) -> None:
        """Report the records that this daemon removes to `history`."""
        self._history = history

    def translating_errors(self) -> AbstractContextManager[None]:
        """Return a context in which any error of the backend becomes an OSError without credentials."""
        return as_os_errors(self._backend.url)

    # Reading

    def check(self) -> None:
        """Make one round trip, and raise OSError if the store is down."""
        with self.translating_errors():
            self._backend.check()

    def contains(self, keys: Sequence[bytes]) -> list[bool]:
        """Return whether there is a readable, unexpired record of each key."""
        with self.translating_errors():
            heads = self._backend.heads(keys)
        return [head is not None and _is_servable(key, head) for key, head in zip(keys, heads, strict=True)]

    def describe_all(self, keys: Sequence[bytes]) -> list[Header | BadRecord | None]:
        """Return each record's header, without its token ids. A bad or expired record is removed."""
        with self.translating_errors():
            headers = self._fetch_headers(keys)
        damaged = []
        expired = []
        for position, header in enumerate(headers):
            if isinstance(header, BadRecord):
                damaged.append(keys[position])
            elif header is not None and header.is_expired:
                expired.append(header.key)
                headers[position] = None
        self._try_delete(damaged, "damaged")
        self._try_delete(expired, "expired")
        return headers

    def list_entries(self, keys: Iterable[bytes] | None) -> Iterator[tuple[bytes, EntryInfo]]:
        """Yield a summary of the records of these keys, or with None of all. Other programs' files are left out."""
        with self.translating_errors():
            if keys is None:
                keys = self._backend.keys()
            record_keys = (key for key in keys if not is_note_key(key))
            for batch in batches(record_keys, BATCH_KEYS):
                for key, head in zip(batch, self._backend.heads(batch), strict=True):
                    if head is None:
                        continue
                    header = _parse_head(key, head)
                    if isinstance(header, Header):
                        yield key, EntryInfo.from_header(header, head.size)
                    elif head.is_record(key):  # it is damaged, and a clear must still find it
                        yield key, EntryInfo(model="", tenant="", tokens=0, size=head.size, expires=0)

    def read(self, header: Header, into: Sequence[memoryview]) -> Header | None:
        """Fill `into` with the verified payload, and return the whole header. Return None if the record is gone."""
        raw_header = memoryview(bytearray(HEADER_BYTES))
        try:
            with (
                self.translating_errors(),
                contextlib.suppress(FileNotFoundError),
                self._backend.open(header.key) as stream,
            ):
                _read_exactly(stream, raw_header)
                return _read_record(stream, bytes(raw_header), header, into)
        except BadRecord:
            if self.kind == REMOTE and self._was_replaced(header.key, raw_header):
                return None
            self._try_delete([header.key], "damaged")
            raise
        return None

    # Writing

    def write(self, header: Header, payload: Sequence[memoryview], keep: Container[bytes]) -> bool:
        """Store or replace a record. Return False if it is larger than the tier. `keep` is only for local tiers."""
        if header.record_bytes > (self.capacity or math.inf):
            return False
        with self.translating_errors(), self._limiter.writing(header.key, header.record_bytes):
            if header.expires:
                (replaced,) = self._fetch_headers([header.key])
                header = with_later_expiry(header, replaced)
            self._add_marker(header)
            self._backend.put(header.key, record.build_record(header, payload))
            if header.expires < time.time() + CLOCK_SKEW_SECONDS:
                # Another node may have found the marker due before the record was there, and removed the marker.
                self._add_marker(header)
        if header.is_expired:  # during the write
            self.describe_all([header.key])  # removes the record, unless another node has renewed it
        return True

    def touch(self, keys: Sequence[bytes]) -> None:
        """Mark records as used, the first key most recently."""
        self._limiter.touch(keys)
        with contextlib.suppress(OSError), self.translating_errors():  # `check` reports a store that is down
            self._backend.touch(keys)

    def delete(self, keys: Sequence[bytes], reason: str | None) -> None:
        """Remove records. `reason` explains later misses."""
        for batch in batches(keys, BATCH_KEYS):
            with self.translating_errors():
                self._backend.delete(batch)
        if reason:
            for key in keys:
                self._history.record_removal(key, reason)

    # Notes

    def read_note(self, name: str) -> bytes | None:
        """Return a note, or None if there is none."""
        with self.translating_errors():
            return self._backend.read_note(name)

    def write_note(self, name: str, data: bytes) -> None:
        """Store or replace a note, all or nothing."""
        with self.translating_errors():
            self._backend.write_note(name, data)

    def delete_note(self, name: str) -> None:
        """Remove a note, if it is there."""
        with self.translating_errors():
            self._backend.delete_note(name)

    # Upkeep

    def expire(self) -> None:
        """Start removing expired records, unless that is under way. It has its own threads, as a store can be slow."""
        self._reaper.start()

    def close(self) -> None:
        """Stop the background threads, and close the backend."""
        self._limiter.close()
        self._reaper.close()
        with contextlib.suppress(OSError), self.translating_errors():
            self._backend.close()

    def _fetch_headers(self, keys: Sequence[bytes]) -> list[Header | BadRecord | None]:
        """Return each record's header, or what is wrong with it, or None where there is no record."""
        heads = self._backend.heads(keys)
        return [None if head is None else _parse_head(key, head) for key, head in zip(keys, heads, strict=True)]

    def _was_replaced(self, key: bytes, raw_header: memoryview) -> bool:
        """Return whether another node replaced or removed a record during its read, which then looks damaged."""
        with self.translating_errors():
            (head,) = self._backend.heads([key])
        return head is None or head.start != raw_header[: len(head.start)]

    def _try_delete(self, keys: Sequence[bytes], reason: str) -> None:
        if keys:
            with contextlib.suppress(OSError):  # this node may be allowed only to read
                self.delete(keys, reason)

    def _add_marker(self, header: Header) -> None:
        """List a record among those that expire, if it does."""
        if header.expires and self._markers is not None:
            self._reaper.has_written_marker = True
            self._markers.add(Marker(header.expires, header.key))

    def _record_expiry(self, key: bytes) -> None:
        self._history.record_removal(key, "expired")


def _parse_head(key: bytes, head: Head) -> Header | BadRecord:
    """Return a record's unverified header, or what is wrong with that or with the record's size."""
    try:
        header, token_id_bytes = record.parse_header_block(head.start, key)
        record.check_size(head.size, header.record_bytes + token_id_bytes)
    except BadRecord as error:
        return error
    return header


def _is_servable(key: bytes, head: Head) -> bool:
    """Return whether a lookup may count a record as a hit."""
    if head is UNREADABLE_HEAD:
        return False
    expires = expiry_of(head.start, key)
    return not expires or expires > time.time()


def _read_record(stream: Stream, raw_header: bytes, header: Header, into: Sequence[memoryview]) -> Header | None:
    """Read and verify what follows a record's header. Return None if the record is not the one that `header` is of."""
    stored_header, token_id_bytes = record.parse_header_block(raw_header, header.key)
    if stored_header != header:
        return None  # it was replaced since `describe_all`
    checksum = record.new_checksum()
    for piece in split_views(into, READ_PIECE_BYTES):
        _read_exactly(stream, piece)
        checksum.update(piece)
    token_ids = bytearray(token_id_bytes)
    _read_exactly(stream, memoryview(token_ids))
    record.verify(raw_header, checksum)
    return record.parse(raw_header, header.key, header.record_bytes + token_id_bytes, lambda _: bytes(token_ids))


def _read_exactly(stream: Stream, buffer: memoryview) -> None:
    """Fill `buffer` from the stream, or raise BadRecord."""
    while buffer:
        count = stream.readinto(buffer)
        if not count:
            raise BadRecord("it ends early")
        buffer = buffer[count:]
        heartbeat()
