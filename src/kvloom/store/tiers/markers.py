"""Expiry markers: a tier's list of its records that expire, by which any daemon finds the due ones cheaply.

Invariant: a marker is added before its record is written, and is only a hint. The record's header decides.
"""

import abc
import re
import threading
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

from kvloom.store.eviction import ExpiryQueue

LAST_SECOND = 10**10 - 1  # in the year 2286; names have ten digits, so that they sort by time
_MARKER_NAME = re.compile(r"([0-9]{10})-((?:[0-9a-f]{2})+)")


class Marker(NamedTuple):
    """A hint that the record of `key` expires at this Unix time."""

    expires: int
    key: bytes

    @classmethod
    def parse(cls, name: str) -> Self | None:
        """Return the marker that has this file name, or None if the name is no marker's."""
        match = _MARKER_NAME.fullmatch(name)
        if match is None:
            return None
        return cls(int(match[1]), bytes.fromhex(match[2]))

    @property
    def name(self) -> str:
        """The name of the marker's file or object."""
        return f"{min(self.expires, LAST_SECOND):010}-{self.key.hex()}"


class Markers(abc.ABC):
    """The markers of one tier. The methods block."""

    @abc.abstractmethod
    def add(self, marker: Marker) -> None:
        """Add a marker, which may be there already."""

    @abc.abstractmethod
    def remove(self, markers: Sequence[Marker]) -> None:
        """Remove markers, which may be gone already."""

    @abc.abstractmethod
    def __iter__(self) -> Iterator[Marker]:
        """Yield the earliest first, and read no further than the caller does."""


class MemoryMarkers(Markers):
    """Markers for a backend that keeps none. They end with the process, and each key has only its latest."""

    def __init__(self) -> None:
        self._waiting = ExpiryQueue()
        self._due: set[Marker] = set()
        self._lock = threading.Lock()

    def add(self, marker: Marker) -> None:
        """Add a marker, in place of any earlier one of its key."""
        with self._lock:
            self._waiting.set(marker.key, marker.expires)

    def remove(self, markers: Sequence[Marker]) -> None:
        """Remove markers that iteration has yielded."""
        with self._lock:
            self._due.difference_update(markers)

    def __iter__(self) -> Iterator[Marker]:
        """Yield only the markers that are due."""
        with self._lock:
            self._due.update(Marker(0, key) for key in self._waiting.pop_due(len(self._waiting)))
            return iter(list(self._due))
