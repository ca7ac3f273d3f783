"""Bugs to plant in every process of the soak, each with the fault that shows it and the complaint that it must draw."""

from typing import NamedTuple


class Bug(NamedTuple):
    code: str
    fault: str
    tries: int  # the most faults
    complaint: str


_OFF_BY_ONE = """
from msgspec.structs import replace
from kvloom.store.matching.matcher import Matcher
async def match(*arguments, match=Matcher.match):
    return [replace(piece, end=piece.end - 1, offset=piece.offset + 1) for piece in await match(*arguments)]
Matcher.match = match
"""

_DEAF_TO_CLEARS = """
from kvloom.daemon.admin.clear_follower import ClearFollower
async def acknowledge_only(follower, clear, stage, at_start):
    follower.mark_applied(clear, stage)
ClearFollower._start = acknowledge_only
"""

BUGS = {
    "deaf_to_clears": Bug(_DEAF_TO_CLEARS, "kill_copier", 50, "came back: cleared"),
    "no_checksum": Bug(
        "from kvloom.core import record; record.verify = lambda *_: None", "damage_disk", 200, "wrong bytes"
    ),
    "off_by_one": Bug(_OFF_BY_ONE, "pause_valkey", 50, "wrong bytes: in matched text"),
    "kept_leases": Bug(
        "from kvloom.daemon.session import Session as S; S.connection_lost = lambda s, _: s._sessions.discard(s)",
        "kill_holder",
        3,
        "leaked lease",
    ),
    "no_deadline": Bug(
        "from kvloom.client.rpc import Connection as C; C.timeout = property(lambda _: 60, lambda *_: None)",
        "pause_daemon",
        50,
        "late call",
    ),
}
