"""A tier's entries in columns, on which `list` and `clear` work.

A disk has a million entries. As objects in dicts and sets, they would keep the GIL for long each time that such a
container grew, was freed or met the garbage collector, and the event loop would stall. numpy works without the GIL.
"""

import struct
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from kvloom.core.lineage import DIGEST_BYTES, LINEAGE_BYTES
from kvloom.store.eviction import EntryInfo

KEYS_PER_BATCH = 256  # so few that the event loop can remove them in one turn
_LATEST_EXPIRY = 1 << 62  # a damaged record may claim any number

Digests = NDArray[np.uint64]
Mask = NDArray[np.bool_]  # with an item for each row of a listing
RowNumbers = NDArray[np.intp]

_ROW_FORMAT = struct.Struct(f"<{DIGEST_BYTES}s{DIGEST_BYTES}s{LINEAGE_BYTES}s?qQQQQIQB")
_ROW_TYPE = np.dtype(
    [
        ("key_digest", "<u8"),  # the key's first bytes, which all entries of one chunk share
        ("parent_digest", "<u8"),
        # The next four are the fields of the entry's `Lineage`. They mean nothing unless it has one.
        ("chunk_size", "<u4"),
        ("start_digest", "<u8"),
        ("digest_before", "<u8"),
        ("digest_after", "<u8"),
        ("has_lineage", "?"),
        ("key_hash", "<u8"),  # of the whole key, in this process
        ("position", "<u8"),
        ("tokens", "<u8"),
        ("size", "<u8"),
        ("expires", "<u8"),
        ("owner", "<u4"),  # an index into `Listing.owners`
        ("key_start", "<u8"),
        ("key_length", "u1"),
    ]
)


class Owner(NamedTuple):
    """Whose KV an entry is."""

    model: str
    tenant: str


class Listing:
    """Entries as the `rows` of an array, whose columns `_ROW_TYPE` names. It never changes."""

    def __init__(self, entries: Iterable[tuple[bytes, EntryInfo]]) -> None:
        """Read `entries`, which is work for a thread."""
        owner_numbers: dict[tuple[str, str], int] = {}
        packed_rows = bytearray()
        packed_keys = bytearray()
        for key, info in entries:
            packed_rows += _ROW_FORMAT.pack(
                key,
                info.parent,
                info.lineage,
                len(info.lineage) == LINEAGE_BYTES,
                hash(key),
                info.position,
                info.tokens,
                info.size,
                min(info.expires, _LATEST_EXPIRY),
                owner_numbers.setdefault((info.model, info.tenant), len(owner_numbers)),
                len(packed_keys),
                len(key),
            )
            packed_keys += key
        self.rows = np.frombuffer(packed_rows, _ROW_TYPE)
        self.owners = [Owner(*owner) for owner in owner_numbers]
        self._packed_keys = memoryview(packed_keys)

    def keys(self, row_numbers: RowNumbers) -> list[bytes]:
        """Return the keys of a few rows."""
        starts = self.rows["key_start"][row_numbers].tolist()
        lengths = self.rows["key_length"][row_numbers].tolist()
        return [bytes(self._packed_keys[start : start + length]) for start, length in zip(starts, lengths, strict=True)]

    def key_batches(self, row_numbers: RowNumbers) -> Iterator[list[bytes]]:
        """Yield the keys of any number of rows, `KEYS_PER_BATCH` at a time."""
        for start in range(0, len(row_numbers), KEYS_PER_BATCH):
            yield self.keys(row_numbers[start : start + KEYS_PER_BATCH])

    def where_key(self, test: Callable[[bytes], bool], among: Mask) -> Mask:
        """Return those rows of `among` whose key passes the test."""
        results = (test(key) for keys in self.key_batches(np.flatnonzero(among)) for key in keys)
        mask = among.copy()
        mask[among] = np.fromiter(results, np.bool_)
        return mask

    def where_model(self, test: Callable[[str], bool]) -> Mask:
        """Return the rows whose model passes the test."""
        by_owner = np.array([test(owner.model) for owner in self.owners], np.bool_)
        mask: Mask = by_owner[self.rows["owner"]]
        return mask

    def sum_by_owner(self, values: NDArray[np.generic], among: Mask) -> list[int]:
        """Return, for each of `owners`, the sum of a column's `values` in the rows of `among`."""
        sums = np.bincount(self.rows["owner"][among], values[among].astype(np.float64), len(self.owners))
        return [int(total) for total in sums]


class DigestSet:
    """A set of 8-byte digests, as a sorted array. It never changes."""

    def __init__(self, *digests: Digests) -> None:
        joined = np.concatenate([np.empty(0, np.uint64), *digests])
        joined.sort()
        is_first = np.ones(len(joined), np.bool_)
        is_first[1:] = joined[1:] != joined[:-1]
        self.digests: Digests = joined[is_first]

    @classmethod
    def of(cls, digests: Iterable[bytes]) -> Self:
        """Return the set of a few digests that are given as bytes."""
        return cls(np.frombuffer(b"".join(digest for digest in digests if len(digest) == DIGEST_BYTES), np.uint64))

    def __len__(self) -> int:
        return len(self.digests)

    def contains(self, digests: Digests) -> Mask:
        """Return whether each of `digests` is in the set."""
        if not len(self):
            return np.zeros(len(digests), np.bool_)
        mask: Mask = self.digests[np.searchsorted(self.digests[:-1], digests)] == digests
        return mask

    def union(self, digests: Digests) -> "DigestSet":
        """Return the set with `digests` added."""
        return DigestSet(self.digests, digests)

    def difference(self, other: "DigestSet") -> "DigestSet":
        """Return the set without the digests of `other`."""
        return DigestSet(self.digests[~other.contains(self.digests)])


def find_reachable(seeds: DigestSet, sources: Digests, targets: Digests) -> DigestSet:
    """Return the seeds, and all that they lead to at any depth, where `sources[n]` leads to `targets[n]`."""
    order = np.argsort(sources)
    sources = sources[order]
    targets = targets[order]
    is_followed = np.zeros(len(sources), np.bool_)
    frontier = seeds.digests
    while len(frontier):
        firsts = np.searchsorted(sources, frontier, "left")
        counts = np.searchsorted(sources, frontier, "right") - firsts
        # The links of each digest are a run of `sources`. This numbers the links of all those runs.
        links = np.arange(counts.sum()) + np.repeat(firsts - (np.cumsum(counts) - counts), counts)
        links = links[~is_followed[links]]
        is_followed[links] = True
        frontier = DigestSet(targets[links]).digests
    return seeds.union(targets[is_followed])
