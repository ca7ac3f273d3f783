"""A real round trip on each tier, for `kvloom doctor`."""

import os
import time
from functools import partial
from typing import Any

from kvloom.core import protocol
from kvloom.core.record import BadRecord, Header
from kvloom.daemon.admin.tier_ops import TierOps
from kvloom.store.store import Store
from kvloom.store.tiers.base import Tier

MODEL = "kvloom doctor"
TENANTS = "", "0" * 32  # no salt, or one that nobody has, as either may have a quota of 0
PROBE_BYTES = 4096
LIFETIME = 600  # seconds, of a record that could not be deleted


def header_of(size: int, tenant: str) -> Header:
    return Header(os.urandom(32), os.urandom(32), 0, 0, MODEL, tenant, 1, 1, size, expires=int(time.time()) + LIFETIME)


async def probe(store: Store, tier_ops: TierOps) -> dict[str, Any]:
    rows, keep = [], {**store.index.pins, **store.index.disk_pins}
    await tier_ops.flush()
    for reader in store.readers:
        tier, started, error = reader.tier, time.monotonic(), None
        try:
            await tier_ops.run_on_tier(
                reader, tier.check if tier.kind == protocol.PEER else partial(_round_trip, tier, keep)
            )
        except (OSError, BadRecord) as fault:
            error = str(fault)
        rows.append({"tier": tier.name, "seconds": time.monotonic() - started, "error": error})
    return {"tiers": rows}


def _round_trip(tier: Tier, keep: dict[bytes, int]) -> None:
    header = header_of(PROBE_BYTES, max(TENANTS, key=tier.capacity_for))
    sent, received = os.urandom(PROBE_BYTES), bytearray(PROBE_BYTES)
    if not tier.write(header, [memoryview(sent)], keep):
        raise OSError("its size, pins or quotas leave no room for a record")
    try:
        if not tier.read(header, [memoryview(received)]) or received != sent:
            raise OSError("a record that was just written is not there")
    finally:
        tier.delete([header.key], None)
