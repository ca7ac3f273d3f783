"""What a lower tier does. Its methods block, run on several threads, and raise OSError when the tier fails."""

import itertools
import sys
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol, Self, TypeVar

import msgspec

from kvloom.core.record import BadRecord, Header
from kvloom.store.miss_history import Past

T = TypeVar("T")
PIECE_BYTES = 2 << 20


class Label(NamedTuple):
    """What an operator asks about an entry."""

    model: str
    tenant: str
    tokens: int
    size: int
    expires: int
    position: int = 0
    parent: bytes = b""
    lineage: bytes = b""

    @classmethod
    def of(cls, header: Header, size: int) -> Self:
        return cls(
            model=sys.intern(header.model),
            tenant=sys.intern(header.tenant),
            tokens=header.tokens,
            size=size,
            expires=header.expires,
            position=header.position,
            parent=header.parent,
            lineage=header.lineage,
        )


class Tier(Protocol):
    name: str  # in statistics
    kind: str  # in hits: one of `wire.TIERS`
    past: Past  # the store's, to which it says what came and went

    if TYPE_CHECKING:  # or a subclass could not assign to them

        @property
        def capacity(self) -> int | None:
            """None where it is not known."""

        @property
        def used(self) -> int | None: ...

    @property
    def trouble(self) -> str | None:
        """Of work that the tier does on its own."""

    def capacity_for(self, tenant: str) -> float: ...

    def used_by_tenant(self) -> Mapping[str, int]:
        """It never blocks."""

    def set_quotas(self, quotas: Mapping[str, int]) -> None:
        """It never blocks. The next `tidy` applies them. Only this machine's tiers have any."""

    def check(self) -> None:
        """A round trip. Tiers that are not on this machine get one every few seconds."""

    def contains(self, keys: Sequence[bytes]) -> list[bool]: ...

    def holds(self, key: bytes) -> bool:
        """Whether this machine is known to have `key` here. Unlike the rest, this never blocks."""

    def watch(self, tell: Callable[[bytes, bool], object]) -> None:
        """Tell of each key that it `holds` now, and later, from any thread, of each that comes (True) or goes."""

    def describe_all(self, keys: Sequence[bytes]) -> list[Header | BadRecord | None]:
        """None where there is no record. A bad or expired one is removed."""

    def labels(self, keys: Iterable[bytes] | None) -> Iterable[tuple[bytes, Label]]:
        """Of those keys' records, or of all, which can take minutes."""

    def delete(self, keys: Sequence[bytes], why: str | None) -> None:
        """`why` is the reason for later misses."""

    def expire(self) -> None:
        """Remove the records that are past their time, whoever wrote them. It is called every second."""

    def read_note(self, name: str) -> bytes | None:
        """Return a note, or None. Notes are small files beside the records, which never expire and are not counted."""

    def write_note(self, name: str, data: bytes) -> None:
        """Store or replace a note, all or nothing. A name has up to 64 lower-case letters, digits and hyphens."""

    def delete_note(self, name: str) -> None:
        """A note that is not there is no error."""

    def read(self, header: Header, into: Sequence[memoryview]) -> Header | bool | None:
        """Fill `into` with the verified payload, and return True, or the whole header if `header` may be a part of it.

        False or None if the record is gone. A bad one is removed, and raises BadRecord.
        """

    def write(self, header: Header, payload: Sequence[memoryview], keep: Container[bytes]) -> bool:
        """Store or replace a record, all or nothing. False if only records in `keep` could make room.

        It keeps the later `expires` of the new record and the old one.
        """

    def touch(self, keys: Sequence[bytes]) -> None:
        """Mark records as used, the first key most recently."""

    def tidy(self, now: bool, keep: Container[bytes]) -> None:
        """Catch up with what other processes did, and get within capacity. Without `now`, only if it is cheap."""

    def close(self) -> None: ...


def with_longer_claim(header: Header, old: Header | BadRecord | None) -> Header:
    """Return `header` with the expiry of the record that it replaces, if that is later or never."""
    if header.expires and isinstance(old, Header) and not 0 < old.expires <= header.expires:
        return msgspec.structs.replace(header, expires=old.expires)
    return header


def one_by_one(describe: Callable[[bytes], Header | None], keys: Sequence[bytes]) -> list[Header | BadRecord | None]:
    """`describe_all` for a tier that gains nothing by a batch."""
    found: list[Header | BadRecord | None] = []
    for key in keys:
        try:
            found.append(describe(key))
        except BadRecord as error:
            found.append(error)
    return found


def pieces(views: Sequence[memoryview], size: int = PIECE_BYTES) -> Iterator[memoryview]:
    """Small enough to be read or written, and hashed, while they are in the CPU's cache."""
    for view in views:
        for start in range(0, len(view), size):
            yield view[start : start + size]


def batches(items: Iterable[T], size: int) -> Iterator[list[T]]:
    rest = iter(items)
    while batch := list(itertools.islice(rest, size)):
        yield batch
