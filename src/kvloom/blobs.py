"""`Blobs`: entries under names that an engine makes itself, for one that passes hashes and never tokens.

A blob is opaque bytes that lie in a few runs of this process's memory. As in `Cache`, a fault is a counted miss.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from hashlib import sha256
from itertools import takewhile

import numpy as np

from kvloom import wire
from kvloom.client import CacheFault
from kvloom.config import Settings
from kvloom.keys import LOSSY, encode, tenant_digest
from kvloom.kv.copier import Copier
from kvloom.kv.lookup import PATIENCE
from kvloom.kv.transfer import part_addresses
from kvloom.link import Link
from kvloom.record import Header
from kvloom.shared_memory import SharedMemory

Runs = Sequence[tuple[int, int]]  # addresses and sizes. The caller vouches for them.


class Blobs:
    """`space` is the fingerprint of all that shapes the blobs and is not in their names. Threads may share it."""

    def __init__(self, settings: Settings, engine_id: str | None) -> None:
        if settings.codec in LOSSY:
            raise ValueError(f"this engine's KV is opaque bytes, so 'codec' can be lossless, but not {settings.codec}")
        self._codec = settings.codec or ""
        self._link = Link(settings, engine_id)
        self._client, self._wait = self._link.client, PATIENCE * settings.timeout
        self._copier = Copier(settings.threads or 1)

    @property
    def faults(self) -> Mapping[str, int]:
        return self._client.faults

    def count_for_daemon(self, **totals: Mapping[str, int]) -> None:
        self._link.reports.totals |= totals

    def exist(self, space: str, names: Sequence[str], tokens: int = 0) -> list[bool]:
        """With the `tokens` that each stands for, it counts as a request."""
        with self._client.guard():
            connection = self._client.connection()
            request = wire.Lookup(next(connection.ids), _keys(space, names), None, self._wait)
            try:
                tiers = connection.call(request, wire.Found).tiers
                if tokens:
                    exact = {tier: n * tokens for tier, n in Counter(filter(None, takewhile(bool, tiers))).items()}
                    about = request.keys, 1, tokens, space
                    self._link.reports.send(wire.Served(0, "", len(names) * tokens, 0, exact, {}, *about))
                return list(map(bool, tiers))
            finally:
                connection.send(wire.Release(request.id))
        return [False] * len(names)

    def read(self, space: str, names: Sequence[str], places: Sequence[Runs]) -> int:
        """How many of the first were read. No other place is written."""
        keys, done = _keys(space, names), 0
        with self._client.guard():
            connection = self._client.connection()
            while done < len(keys):  # more than once, if they do not fit in RAM together
                with connection.lease() as (lease, arena):
                    slots = connection.call(wire.Read(lease, keys[done:], self._wait), wire.Slots).slots
                    if not slots:
                        raise CacheFault("short_load")
                    self._copy(arena, slots, places[done:], storing=False)
                done += len(slots)
        return done

    def write(self, space: str, names: Sequence[str], places: Sequence[Runs], tokens: int) -> int:
        """How many of the first are now held. Each stands for `tokens` tokens, and follows the one before it."""
        with self._client.guard():
            keys, connection, tenant = _keys(space, names), self._client.connection(), tenant_digest(None)
            headers = (
                Header(key, parent, 0, tokens, space, tenant, 1, 1, sum(size for _, size in runs), codec=self._codec)
                for key, parent, runs in zip(keys, [*_keys(space, [""]), *keys], places, strict=False)
            )
            with connection.lease() as (lease, arena):
                request = wire.Reserve(lease, keys, [wire.Write(header, b"\1") for header in headers], None)
                slots = connection.call(request, wire.Slots).slots
                new = [at for at, slot in enumerate(slots) if any(slot.granted)]
                if new:
                    self._copy(arena, [slots[at] for at in new], [places[at] for at in new], storing=True)
                connection.release(lease, commit=True)
            return len(slots)
        return 0

    def close(self) -> None:
        self._link.close()
        self._copier.close()

    def _copy(self, arena: SharedMemory, slots: list[wire.Slot], places: Sequence[Runs], storing: bool) -> None:
        moves = []
        for slot, runs in zip(slots, places, strict=False):
            if (slot.parts, slot.part_bytes) != (1, sum(size for _, size in runs)):
                raise CacheFault("other_layout")
        addresses = part_addresses(slots, arena, storing, wanted=np.zeros(1, np.int64))
        for at, runs in zip(addresses.ravel().tolist(), places, strict=False):
            for address, size in runs:
                moves.append((at, address, size) if storing else (address, at, size))
                at += size
        self._copier.copy_runs(np.array(moves, np.int64))


def _keys(space: str, names: Sequence[str]) -> list[bytes]:
    root = encode(("kvloom blob", 1, space))
    return [sha256(root + encode(name)).digest() for name in names]
