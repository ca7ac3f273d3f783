"""What a lower tier does. Its methods block, run on several threads, and raise OSError when the tier fails."""

from collections.abc import Callable, Container, Sequence
from typing import Protocol

from kvloom.record import Header


class Tier(Protocol):
    name: str
    capacity: int
    used: int

    def contains(self, keys: Sequence[bytes]) -> list[bool]: ...

    def holds(self, key: bytes) -> bool:
        """Whether the tier is known to have `key`. Unlike the rest, this never blocks."""

    def watch(self, tell: Callable[[bytes, bool], object]) -> None:
        """Tell of each key that it `holds` now, and later, from any thread, of each that comes (True) or goes."""

    def describe(self, key: bytes) -> Header | None:
        """None if there is no such record. A bad one is removed, and raises BadRecord."""

    def read(self, header: Header, into: Sequence[memoryview]) -> bool:
        """Fill `into` with the verified payload. False if the record is gone; BadRecord as for `describe`."""

    def write(self, header: Header, payload: Sequence[memoryview], keep: Container[bytes]) -> bool:
        """Store or replace a record, all or nothing. False if only records in `keep` could make room."""

    def touch(self, keys: Sequence[bytes]) -> None:
        """Mark records as used, the first key most recently."""

    def tidy(self, now: bool, keep: Container[bytes]) -> None:
        """Catch up with what other processes did, and get within capacity. Without `now`, only if it is cheap."""

    def close(self) -> None: ...
