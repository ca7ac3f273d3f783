"""A daemon's last work: it writes what the lower tiers lack, and renews the records whose expiry has been extended.

Nothing is left to try a write again later, so the drain does that itself.
"""

import asyncio
import math
import time

from kvloom.core import threads
from kvloom.store.store import Store
from kvloom.store.writer import TierWriter


async def drain(store: Store, max_seconds: float, max_silent_seconds: float) -> bool:
    """Write all that is due, for as long as the limits allow. Return whether every write was done.

    The store must be frozen, and the leases of clients that may still be copying must stay open.
    """
    deadline = time.monotonic() + max_seconds
    lost_before = _count_lost_writes(store)
    work = threads.critical_task(_write_everything(store))
    progress = None
    while not work.done() and store.flush_progress != progress and time.monotonic() < deadline:
        progress = store.flush_progress
        await asyncio.wait([work], timeout=min(max_silent_seconds, deadline - time.monotonic()))
    work.cancel()
    return _count_lost_writes(store) == lost_before and not _has_writes_left(store)


async def _write_everything(store: Store) -> None:
    ticket = store.start_flush()
    await asyncio.gather(*(_finish_writes(writer, ticket) for writer in store.writers))
    store.thaw()  # only now, as a renewal that loads its record could evict an unwritten entry
    await store.renewer.wait_until_idle(math.inf)
    await asyncio.gather(*(writer.retry_late_writes() for writer in store.writers))
    await store.wait_for_watchers(math.inf)


async def _finish_writes(writer: TierWriter, ticket: int) -> None:
    await writer.wait_for_ticket(ticket, math.inf)
    await writer.retry_late_writes()


def _count_lost_writes(store: Store) -> int:
    return sum(writer.num_lost_writes for writer in store.writers)


def _has_writes_left(store: Store) -> bool:
    if any(writer.late_writes or writer.in_flight for writer in store.writers):
        return True
    return store.renewer.has_renewals or any(entry.pending_tiers for entry in store.index.entries.values())
