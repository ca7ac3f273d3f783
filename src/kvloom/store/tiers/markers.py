"""Expiry markers: a store's list of its records that expire, by which any daemon finds the due ones cheaply.

Invariant: a marker is added before its record is written, and is only a hint. The record's header decides.
"""

import abc
import itertools
import re
import threading
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

from kvloom.store.expiries import Expiries

LAST_SECOND = 10**10 - 1  # in the year 2286; names have ten digits, so that they sort by time
_NAME = re.compile(r"([0-9]{10})-((?:[0-9a-f]{2})+)")


class Marker(NamedTuple):
    expires: int
    key: bytes

    @classmethod
    def parse(cls, name: str) -> Self | None:
        found = _NAME.fullmatch(name)
        return cls(int(found[1]), bytes.fromhex(found[2])) if found else None

    @property
    def name(self) -> str:
        return f"{min(self.expires, LAST_SECOND):010}-{self.key.hex()}"


class Markers(abc.ABC):
    """The markers of one store. The methods block."""

    @abc.abstractmethod
    def add(self, marker: Marker) -> None:
        """Add a marker, which may be there already."""

    @abc.abstractmethod
    def remove(self, markers: Sequence[Marker]) -> None:
        """Remove markers, which may be gone already."""

    @abc.abstractmethod
    def __iter__(self) -> Iterator[Marker]:
        """Yield the earliest first, and read no further than the caller does."""

    def due(self) -> Iterator[Marker]:
        now = time.time()
        return itertools.takewhile(lambda marker: marker.expires <= now, self)


class MemoryMarkers(Markers):
    """For a store that keeps none. They end with the process, and each key has only its latest."""

    def __init__(self) -> None:
        self._waiting = Expiries()
        self._due: set[Marker] = set()
        self._lock = threading.Lock()

    def add(self, marker: Marker) -> None:
        with self._lock:
            self._waiting.set(marker.key, marker.expires)

    def remove(self, markers: Sequence[Marker]) -> None:
        with self._lock:
            self._due.difference_update(markers)

    def __iter__(self) -> Iterator[Marker]:
        """Yield only those that are due."""
        with self._lock:
            self._due.update(Marker(0, key) for key in self._waiting.take_due(len(self._waiting)))
            return iter(list(self._due))
