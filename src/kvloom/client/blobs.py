"""`Blobs`: entries under names that an engine makes itself, for one that passes hashes and never tokens.

A blob is opaque bytes that lie in a few runs of this process's memory. As in `Cache`, a fault is a counted miss.
"""

import math
import time
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from hashlib import sha256
from itertools import takewhile

import numpy as np

from kvloom.client.admin import Admin
from kvloom.client.connection import Link
from kvloom.client.copy.copier import Copier
from kvloom.client.copy.plan import part_addresses
from kvloom.client.rpc import CacheFault, Connection
from kvloom.client.telemetry import parse_reason
from kvloom.config import Settings
from kvloom.core import protocol
from kvloom.core.keys import LOSSY, encode
from kvloom.core.record import BLOB_PREFIX, UNKNOWN_TENANT, Header
from kvloom.core.shared_memory import SharedMemory

Runs = Sequence[tuple[int, int]]  # addresses and sizes. The caller vouches for them.


class Blobs:
    """One model's blobs. Threads may share it.

    A `space` is the fingerprint of all that shapes some blobs and is not in their names, such as the model, the rank
    and the layout. A `former` space is where the same blobs were stored before: it is read, and never written.
    `model` labels the blobs of all spaces, so that an operator can list and clear them as one.
    """

    def __init__(self, settings: Settings, engine_id: str | None, model: str = "") -> None:
        if settings.codec in LOSSY:
            raise ValueError(f"this engine's KV is opaque bytes, so 'codec' can be lossless, but not {settings.codec}")
        self._label = BLOB_PREFIX + model
        self._codec = settings.codec or ""
        self._ttl = settings.ttl
        self._wait = protocol.LOWER_TIER_SHARE * settings.timeout
        self._link = Link(settings, engine_id)
        self._client = self._link.client
        self._copier = Copier(settings.threads or 1)

    @property
    def faults(self) -> Mapping[str, int]:
        return self._client.faults

    def count_for_daemon(self, **totals: Mapping[str, int]) -> None:
        self._link.reports.totals |= totals

    def exist(
        self, space: str, names: Sequence[str], tokens: int = 0, *, former: str | None = None, reason: str = ""
    ) -> list[bool]:
        """Return which blobs are cached.

        With the `tokens` that each stands for, it is reported as a request, and `reason` as the cause of a miss.
        """
        with self._client.guard():
            keys, tiers = self._find(self._client.connection(), space, former, names)
            if tokens:
                hits = Counter(filter(None, takewhile(bool, tiers)))
                request = protocol.RequestReport(
                    id=0,
                    name="",
                    tokens=len(names) * tokens,
                    exact={tier: count * tokens for tier, count in hits.items()},
                    keys=keys,
                    chunk_size=tokens,
                    model=self._label,
                    tenant=UNKNOWN_TENANT,
                    reason=parse_reason(reason),
                )
                self._link.reports.send(protocol.Use(0, keys, hits.total()))
                self._link.reports.send(request)
            return list(map(bool, tiers))
        return [False] * len(names)

    def read(self, space: str, names: Sequence[str], places: Sequence[Runs], *, former: str | None = None) -> int:
        """Copy leading blobs to their places, and return how many. No other place is written."""
        done = 0
        with self._client.guard():
            connection = self._client.connection()
            keys = self._find(connection, space, former, names)[0] if former else _keys(space, names)
            while done < len(keys):  # more than once, if they do not fit in RAM together
                with connection.lease() as (lease, arena):
                    slots = connection.call(protocol.Read(lease, keys[done:], self._wait), protocol.Slots).slots
                    if not slots:
                        raise CacheFault("short_load")
                    self._copy(arena, slots, places[done:], storing=False)
                    # The engine will not store what it has loaded, so this is its claim on those blobs.
                    self._link.reports.send(protocol.Claim(0, keys[done : done + len(slots)], self._expires()))
                done += len(slots)
        return done

    def write(
        self, space: str, names: Sequence[str], places: Sequence[Runs], tokens: int, *, tenant: str = UNKNOWN_TENANT
    ) -> int:
        """Store leading blobs, and return how many. Each stands for `tokens` tokens, and follows the one before it.

        `tenant` is the `tenant_digest` of their salt. Blobs of an unknown tenant go with any tenant that is cleared.
        """
        with self._client.guard():
            connection = self._client.connection()
            keys = _keys(space, names)
            parents = _keys(space, [""]) + keys
            expires = self._expires()
            writes = []
            for key, parent, runs in zip(keys, parents, places, strict=False):
                header = Header(
                    key=key,
                    parent=parent,
                    position=0,
                    tokens=tokens,
                    model=self._label,
                    tenant=tenant,
                    heads=1,
                    layers=1,
                    part_bytes=sum(size for _, size in runs),
                    codec=self._codec,
                    expires=expires,
                )
                writes.append(protocol.Write(header, b"\1"))
            with connection.lease() as (lease, arena):
                slots = connection.call(
                    protocol.Reserve(lease, keys, writes, None, expires=expires), protocol.Slots
                ).slots
                new = [at for at, slot in enumerate(slots) if any(slot.granted)]
                if new:
                    self._copy(arena, [slots[at] for at in new], [places[at] for at in new], storing=True)
                connection.release(lease, commit=True)
            return len(slots)
        return 0

    def clear(self, spaces: Iterable[str]) -> None:
        """Delete the model's blobs from every tier, or raise an `OSError` that says what is left.

        Those that the first release of kvloom stored are labelled with their space, so give the `spaces` too.
        """
        admin = Admin(self._client.address)
        failed: dict[str, str] = {}
        for label in (self._label, *spaces):
            failed |= admin.clear(model=label, force=True)["failed"]
        if failed:
            raise OSError("; ".join(f"KV is left on {tier}: {why}" for tier, why in failed.items()))

    def close(self) -> None:
        self._link.close()
        self._copier.close()

    def _expires(self) -> int:
        return math.ceil(time.time() + self._ttl) if self._ttl else 0

    def _find(
        self, connection: Connection, space: str, former: str | None, names: Sequence[str]
    ) -> tuple[list[bytes], list[str | None]]:
        """Return each blob's key, and the fastest tier that has it."""
        keys = _keys(space, names)
        tiers = self._look_up(connection, keys)
        missing = [at for at, tier in enumerate(tiers) if tier is None]
        if former and missing:
            former_keys = _keys(former, [names[at] for at in missing])
            for at, key, tier in zip(missing, former_keys, self._look_up(connection, former_keys), strict=True):
                if tier:
                    keys[at] = key
                    tiers[at] = tier
        return keys, tiers

    def _look_up(self, connection: Connection, keys: list[bytes]) -> list[str | None]:
        request = protocol.Lookup(next(connection.ids), keys, None, self._wait)
        try:
            return connection.call(request, protocol.Found).tiers
        finally:
            connection.send(protocol.Release(request.id))

    def _copy(self, arena: SharedMemory, slots: list[protocol.Slot], places: Sequence[Runs], storing: bool) -> None:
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
