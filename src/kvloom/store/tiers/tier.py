"""What the store asks of a lower tier: `Tier` for every tier, and `LocalTier` for this machine's disk.

Unless a method says otherwise, it blocks, runs on several threads at once, and raises OSError when the tier fails.
To add a remote store, subclass `backend.Backend` instead, which is far smaller.
"""

import contextlib
import itertools
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, Protocol, TypeVar

import msgspec

from kvloom.core.record import BadRecord, Header
from kvloom.core.urls import Url
from kvloom.store.eviction import EntryInfo, expires_later
from kvloom.store.miss_history import MissHistory

T = TypeVar("T")

MAX_ERROR_CHARACTERS = 400


class AbandonedRead(Exception):
    """A read has hung, and its tier goes on without it. It may write into its buffers until `ended` is done."""

    def __init__(self, ended: Future[Any]) -> None:
        super().__init__("a read hangs")
        self.ended = ended


class NoteStore(Protocol):
    """A place that daemons share, for notes: small named files, which never expire and are not counted."""

    def read_note(self, name: str) -> bytes | None:
        """Return a note, or None if there is none."""

    def write_note(self, name: str, data: bytes) -> None:
        """Store or replace a note, all or nothing. A name has up to 64 lower-case letters, digits and hyphens."""

    def delete_note(self, name: str) -> None:
        """Remove a note, if it is there."""


class Tier(NoteStore, Protocol):
    """Records by key, below RAM."""

    name: str  # in statistics
    kind: str  # in hits: one of `protocol.TIERS`

    @property
    def capacity(self) -> int | None:
        """The bound in bytes, or None if it is not known."""

    @property
    def used(self) -> int | None:
        """The bytes in use, or None if they are not known."""

    @property
    def last_error(self) -> str | None:
        """What is wrong with the work that the tier does on its own, if anything."""

    def set_history(self, history: MissHistory) -> None:
        """Report the records that arrive and leave to `history`. It never blocks."""

    def capacity_for(self, tenant: str) -> float:
        """Return the most bytes that one tenant's records can take. It never blocks."""

    def check(self) -> None:
        """Make one round trip. Tiers that are not on this machine get one every few seconds."""

    def contains(self, keys: Sequence[bytes]) -> list[bool]:
        """Return whether there is an unexpired record of each key."""

    def describe_all(self, keys: Sequence[bytes]) -> list[Header | BadRecord | None]:
        """Return each record's header, or None where there is no record. A bad or expired record is removed."""

    def list_entries(self, keys: Iterable[bytes] | None) -> Iterable[tuple[bytes, EntryInfo]]:
        """Yield a summary of the records of these keys, or with None of all records, which can take minutes."""

    def read(self, header: Header, into: Sequence[memoryview]) -> Header | None:
        """Fill `into` with the verified payload, and return the record's header with its token ids.

        Return None if the record is gone or was replaced. A bad record is removed, and raises BadRecord.
        After AbandonedRead, the caller must not reuse `into` until that read has ended.
        """

    def write(self, header: Header, payload: Sequence[memoryview], keep: Container[bytes]) -> bool:
        """Store or replace a record, all or nothing. Return False if only evicting keys in `keep` could make room.

        The record gets the later `expires` of its own and that of the record which it replaces.
        """

    def touch(self, keys: Sequence[bytes]) -> None:
        """Mark records as used, the first key most recently."""

    def delete(self, keys: Sequence[bytes], reason: str | None) -> None:
        """Remove records. `reason` explains later misses."""

    def expire(self) -> None:
        """Remove the records that have expired, whoever wrote them. It is called every second."""

    def close(self) -> None:
        """Free the tier's threads and connections."""


class LocalTier(Tier, Protocol):
    """A tier on this machine, which also keeps an index of its records in memory.

    Of these methods, only `tidy`, `start_clear` and `find_directory_with` block.
    """

    @property
    def num_directories(self) -> int:
        """How many directories it uses in parallel."""

    @property
    def has_absent_directories(self) -> bool:
        """Whether it works without some of its directories, whose records the index may lack."""

    @property
    def is_shared(self) -> bool:
        """Whether another daemon was using the tier a moment ago."""

    @property
    def has_seen_expiry(self) -> bool:
        """Whether the index has ever had a record with a `ttl`."""

    def is_indexed(self, key: bytes) -> bool:
        """Return whether the tier is known to contain `key`. Another daemon's records are known after a scan."""

    def watch(self, on_change: Callable[[bytes, bool], object]) -> None:
        """Call `on_change` for each indexed key, and later on any thread for each that arrives (True) or leaves."""

    def used_by_tenant(self) -> Mapping[str, int]:
        """Return the bytes that each tenant's records take."""

    def set_quotas(self, quotas: Mapping[str, int]) -> None:
        """Set the tenants' quotas, in bytes. The next `tidy` with `force_scan` applies them."""

    def record_matches(self, keys: Sequence[bytes]) -> None:
        """Tell the eviction policy of a blend's matches, as `EvictionPolicy.record_matches` does."""

    def record_request(self, chain: Sequence[bytes], num_hits: int) -> None:
        """Tell the eviction policy of a request, as `EvictionPolicy.record_request` does."""

    def clearing(self) -> contextlib.AbstractContextManager[None]:
        """Return a context in which a directory that fails is emptied before it is used again."""

    def start_clear(self) -> str | None:
        """Prepare for a clear. If it will miss some directories, return which, and what becomes of them."""

    def find_directory_with(self, relative_paths: Sequence[str]) -> str:
        """Return the working directory that has the latest file at one of these paths, or else the first."""

    def tidy(self, force_scan: bool, keep: Container[bytes]) -> None:
        """Catch up with other processes, and get within capacity. Without `force_scan`, only if that is cheap."""


def with_later_expiry(header: Header, replaced: Header | BadRecord | None) -> Header:
    """Return `header` with the expiry of the record that it replaces, if that is later or never."""
    if isinstance(replaced, Header) and expires_later(replaced.expires, header.expires):
        return msgspec.structs.replace(header, expires=replaced.expires)
    return header


def batches(items: Iterable[T], size: int) -> Iterator[list[T]]:
    """Yield `items` in lists of at most `size`."""
    remaining = iter(items)
    while batch := list(itertools.islice(remaining, size)):
        yield batch


@contextlib.contextmanager
def as_os_errors(url: Url) -> Iterator[None]:
    """Turn whatever a backend's library raises into an OSError of one line, without the URL's credentials."""
    try:
        yield
    except BadRecord:
        raise
    except BaseException as error:
        if not (isinstance(error, Exception) or is_rust_panic(error)):
            raise
        first_line = url.scrub(str(error) or type(error).__name__).partition("\n")[0]
        raise OSError(f"{url}: {first_line[:MAX_ERROR_CHARACTERS]}") from None


def is_rust_panic(error: BaseException) -> bool:
    """Return whether a library that is written in Rust has panicked. Its error is not even an `Exception`."""
    return type(error).__name__ == "PanicException"
