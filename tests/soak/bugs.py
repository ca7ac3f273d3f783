"""Bugs to plant in kvloom, which show that the soak test can fail."""

from typing import NamedTuple


class Bug(NamedTuple):
    """A bug, and how the soak test is to catch it."""

    code: str  # runs first in every daemon and client
    fault: str  # the kind that exposes the bug
    max_faults: int
    complaint: str  # how the expected one starts


_DEAF_TO_CLEARS = """
from kvloom.daemon.admin.clear.follower import ClearFollower
async def acknowledge_only(follower, clear, stage, at_startup):
    follower.mark_applied(clear, stage)
ClearFollower._start_clear = acknowledge_only
"""

_NO_CHECKSUM = """
from kvloom.core import record
record.verify = lambda *_: None
"""

_OFF_BY_ONE = """
from msgspec.structs import replace
from kvloom.store.matching.matcher import TextMatcher
true_match = TextMatcher.match
async def shifted_match(*arguments):
    segments = await true_match(*arguments)
    return [replace(segment, end=segment.end - 1, offset=segment.offset + 1) for segment in segments]
TextMatcher.match = shifted_match
"""

_KEPT_LEASES = """
from kvloom.daemon.session import Session
Session.connection_lost = lambda session, error: session._sessions.discard(session)
"""

_NO_DEADLINE = """
from kvloom.client.rpc import Connection
Connection.timeout = property(fget=lambda connection: 60, fset=lambda connection, seconds: None)
"""

BUGS = {
    "deaf_to_clears": Bug(_DEAF_TO_CLEARS, fault="kill_copier", max_faults=50, complaint="came back: cleared"),
    "no_checksum": Bug(_NO_CHECKSUM, fault="damage_disk", max_faults=200, complaint="wrong bytes"),
    "off_by_one": Bug(_OFF_BY_ONE, fault="pause_valkey", max_faults=50, complaint="wrong bytes: in matched text"),
    "kept_leases": Bug(_KEPT_LEASES, fault="kill_client_with_lease", max_faults=3, complaint="leaked lease"),
    "no_deadline": Bug(_NO_DEADLINE, fault="pause_daemon", max_faults=50, complaint="late call"),
}

# For the level test, which finds a leak that is too slow for the soak test.
KEPT_TENANTS = """
from kvloom.store.eviction import TierLedger
true_charge = TierLedger.charge
def charge_and_remember(ledger, tenant, size, every_tenant=set()):
    every_tenant.add(tenant)
    true_charge(ledger, tenant, size)
TierLedger.charge = charge_and_remember
"""
