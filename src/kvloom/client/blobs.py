"""`Blobs`: entries under names that an engine makes itself, for an engine that passes hashes and never tokens.

A blob is opaque bytes that lie in a few runs of this process's memory. As in `Cache`, a fault is a counted miss.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from hashlib import sha256
from itertools import takewhile

import numpy as np

from kvloom.client.admin import Admin
from kvloom.client.cache_client import CacheClient
from kvloom.client.copy.plan import part_addresses
from kvloom.client.rpc import CacheFault, Connection
from kvloom.client.transfer import expiry_after
from kvloom.config import Settings
from kvloom.core import protocol
from kvloom.core.keys import LOSSY_CODECS, encode_for_hash
from kvloom.core.record import BLOB_PREFIX, UNKNOWN_TENANT, Header
from kvloom.core.shared_memory import SharedMemory

MemoryRuns = Sequence[tuple[int, int]]  # the addresses and sizes of one blob; the caller vouches for them
_ONLY_PART = b"\1"  # the bitmap of a blob's parts


class Blobs:
    """One model's blobs. Threads may share it.

    A `space` is the fingerprint of all that shapes some blobs and is not in their names, such as the model, the rank
    and the layout. A `former` space is where an earlier release stored the same blobs: it is read, and never written.
    `model` labels the blobs of all spaces, so that an operator can list and clear them as one.
    """

    def __init__(self, settings: Settings, engine_id: str | None, model: str = "") -> None:
        if settings.codec in LOSSY_CODECS:
            raise ValueError(f"this engine's KV is opaque bytes, so 'codec' can be lossless, but not {settings.codec}")
        self.client = CacheClient(settings, engine_id)
        self._link = self.client.link
        self._settings = settings
        self._label = BLOB_PREFIX + model

    def lookup(
        self,
        space: str,
        names: Sequence[str],
        tokens: int = 0,
        *,
        former: str | None = None,
        reason: protocol.MissReason | None = None,
    ) -> list[bool]:
        """Return which blobs are cached.

        Given the `tokens` that each stands for, it is reported as a request, with `reason` as the cause of any miss.
        """
        with self._link.counting_faults():
            keys, tiers = _locate(self._link.connection(), space, former, names)
            if tokens:
                self._report_request(keys, tiers, tokens, reason)
            return [tier is not None for tier in tiers]
        return [False] * len(names)

    def load(self, space: str, names: Sequence[str], places: Sequence[MemoryRuns], *, former: str | None = None) -> int:
        """Copy a leading run of blobs to their places, and return its length. No other place is written."""
        num_loaded = 0
        with self._link.counting_faults():
            connection = self._link.connection()
            keys = _locate(connection, space, former, names)[0] if former else _blob_keys(space, names)
            while num_loaded < len(keys):  # more than once, if they do not fit in RAM together
                with connection.lease() as (lease, arena):
                    request = protocol.Read(lease, keys[num_loaded:], connection.tier_timeout)
                    slots = connection.read(request)
                    if not slots:
                        raise CacheFault("short_load")
                    self._copy(arena, slots, places[num_loaded:], storing=False)
                    # The engine will not store what it has loaded, so this keeps those blobs for its `ttl`.
                    loaded_keys = keys[num_loaded : num_loaded + len(slots)]
                    self._link.notify(protocol.Claim(0, loaded_keys, expiry_after(self._settings.ttl)))
                num_loaded += len(slots)
        return num_loaded

    def store(
        self,
        space: str,
        names: Sequence[str],
        places: Sequence[MemoryRuns],
        tokens: int,
        *,
        tenant: str = UNKNOWN_TENANT,
    ) -> int:
        """Store a leading run of blobs, and return its length. Each stands for `tokens`, and follows the one before.

        `tenant` is the `tenant_digest` of their salt. Blobs of an unknown tenant go with any tenant that is cleared.
        """
        with self._link.counting_faults():
            connection = self._link.connection()
            keys = _blob_keys(space, names)
            parents = _blob_keys(space, [""]) + keys
            expires = expiry_after(self._settings.ttl)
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
                    codec=self._settings.codec or "",
                    expires=expires,
                )
                writes.append(protocol.Write(header, _ONLY_PART))
            with connection.reserve(keys, writes, expires=expires) as (slots, arena):
                new = [index for index, slot in enumerate(slots) if any(slot.granted)]
                if new:
                    self._copy(arena, [slots[index] for index in new], [places[index] for index in new], storing=True)
            return len(slots)
        return 0

    def clear(self, spaces: Iterable[str]) -> None:
        """Delete the model's blobs from every tier, or raise an OSError that says what is left.

        Those that the first release of kvloom stored are labelled with their space, so give the `spaces` too.
        """
        admin = Admin(self.client.address)
        failed: dict[str, str] = {}
        for label in (self._label, *spaces):
            failed |= admin.clear(model=label, force=True)["failed"]
        if failed:
            raise OSError("; ".join(f"KV is left on {tier}: {why}" for tier, why in failed.items()))

    def close(self) -> None:
        """Flush, and leave the daemon."""
        self.client.close()

    def _report_request(
        self, keys: list[bytes], tiers: list[str | None], tokens: int, reason: protocol.MissReason | None
    ) -> None:
        hits = Counter(filter(None, takewhile(bool, tiers)))
        self._link.notify(protocol.Use(0, keys, hits=hits.total()))
        report = protocol.RequestReport(
            id=0,
            name="",
            tokens=len(keys) * tokens,
            exact={tier: count * tokens for tier, count in hits.items()},
            keys=keys,
            chunk_size=tokens,
            model=self._label,
            tenant=UNKNOWN_TENANT,
            reason=reason,
        )
        self._link.notify(report)

    def _copy(
        self, arena: SharedMemory, slots: list[protocol.Slot], places: Sequence[MemoryRuns], *, storing: bool
    ) -> None:
        for slot, runs in zip(slots, places, strict=False):
            if slot.parts != 1 or slot.part_bytes != sum(size for _, size in runs):
                raise CacheFault("other_layout")
        slot_addresses = part_addresses(slots, arena, storing, wanted=np.zeros(1, np.int64))
        copies = []  # a target, a source and a size each
        for arena_address, runs in zip(slot_addresses.ravel().tolist(), places, strict=False):
            for address, size in runs:
                copies.append((arena_address, address, size) if storing else (address, arena_address, size))
                arena_address += size
        self.client.copier.copy_runs(np.array(copies, np.int64))


def _locate(
    connection: Connection, space: str, former: str | None, names: Sequence[str]
) -> tuple[list[bytes], list[str | None]]:
    """Return each blob's key, in `space` or else in `former`, and the fastest tier that has it."""
    keys = _blob_keys(space, names)
    tiers = _find_tiers(connection, keys)
    missing = [index for index, tier in enumerate(tiers) if tier is None]
    if former and missing:
        former_keys = _blob_keys(former, [names[index] for index in missing])
        for index, key, tier in zip(missing, former_keys, _find_tiers(connection, former_keys), strict=True):
            if tier:
                keys[index] = key
                tiers[index] = tier
    return keys, tiers


def _find_tiers(connection: Connection, keys: list[bytes]) -> list[str | None]:
    """Return the fastest tier that has each key, and leave none pinned."""
    request = protocol.Lookup(connection.next_id(), keys, tiers=None, wait=connection.tier_timeout)
    try:
        return connection.call(request, protocol.Found).tiers
    finally:
        connection.send(protocol.Release(request.id))


def _blob_keys(space: str, names: Sequence[str]) -> list[bytes]:
    root = encode_for_hash(("kvloom blob", 1, space))
    return [sha256(root + encode_for_hash(name)).digest() for name in names]
