"""The command `probe`, which `kvloom doctor` sends: write, read and delete a real record on each lower tier."""

import os
import time
from collections import ChainMap
from collections.abc import Container
from functools import partial

from kvloom.core import protocol
from kvloom.core.record import BadRecord, Header
from kvloom.daemon.admin.commands import CommandResult
from kvloom.daemon.admin.tier_ops import TierOps
from kvloom.store.store import Store
from kvloom.store.tiers.tier import Tier

PROBE_MODEL = "kvloom doctor"
UNUSED_TENANT = "0" * 32  # the digest of a salt that nobody has
PROBE_TENANTS = ("", UNUSED_TENANT)  # either may have a quota of 0
PROBE_BYTES = 4096
PROBE_KEY_BYTES = 32
PROBE_TTL_SECONDS = 600  # for a record that could not be deleted


def make_probe_header(size: int, tenant: str) -> Header:
    """Return the header of a test record with `size` bytes of payload and a random key."""
    return Header(
        key=os.urandom(PROBE_KEY_BYTES),
        parent=os.urandom(PROBE_KEY_BYTES),
        position=0,
        tokens=0,
        model=PROBE_MODEL,
        tenant=tenant,
        heads=1,
        layers=1,
        part_bytes=size,
        expires=int(time.time()) + PROBE_TTL_SECONDS,
    )


async def probe_tiers(store: Store, tier_ops: TierOps) -> CommandResult:
    """Test each lower tier, and return its time and any error."""
    pinned_keys = ChainMap(store.index.lease_pins, store.index.pins, store.index.disk_pins)
    await tier_ops.flush()
    rows = []
    for reader in store.readers:
        tier = reader.tier
        started_at = time.monotonic()
        message = None
        try:
            if tier.kind == protocol.PEER:  # peers are only read
                await tier_ops.run_on_tier(reader, tier.check)
            else:
                await tier_ops.run_on_tier(reader, partial(_write_and_read_back, tier, pinned_keys))
        except (OSError, BadRecord) as error:
            message = str(error)
        rows.append({"tier": tier.name, "seconds": time.monotonic() - started_at, "error": message})
    return {"tiers": rows}


def _write_and_read_back(tier: Tier, pinned_keys: Container[bytes]) -> None:
    """Raise OSError unless the tier returns a record as it was written. No pinned key is evicted for it."""
    tenant = max(PROBE_TENANTS, key=tier.capacity_for)
    header = make_probe_header(PROBE_BYTES, tenant)
    sent = os.urandom(PROBE_BYTES)
    received = bytearray(PROBE_BYTES)
    if not tier.write(header, [memoryview(sent)], pinned_keys):
        raise OSError("its size, pins or quotas leave no room for a record")
    try:
        if not tier.read(header, [memoryview(received)]) or received != sent:
            raise OSError("a record that was just written is not there")
    finally:
        tier.delete([header.key], None)
