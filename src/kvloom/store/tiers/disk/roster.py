"""The roster: a note in each of a disk's several directories, which says which of them have missed a clear.

A directory may be absent during a clear because it has failed, or because it was left out of `disk`. Its records must
not come back with it. It cannot be told, so the directories that were there remember it by its id.

The struct is stored, so its field names are part of the format.
"""

import uuid
from collections.abc import Iterable, Mapping

import msgspec

from kvloom.store.tiers.disk.directory import DiskDirectory

ROSTER_NOTE = "directories"


class Roster(msgspec.Struct, frozen=True):
    """One directory's knowledge of those that it has been used with."""

    id: str  # its own; it gets a new one when it is emptied
    members: dict[str, str] = {}  # the path of each that has seen every clear, by its id
    missed: frozenset[str] = frozenset()  # the ids and the paths of those that have not


class MergedRosters:
    """All that the working directories know."""

    def __init__(self, members: dict[str, str], missed: set[str], working: Mapping[str, str]) -> None:
        self._members = members
        self._missed = missed
        self._working = working

    def mark_missed(self, absent: Mapping[str, str]) -> None:
        """Note a clear, which `absent` and all other members but the working ones have missed."""
        for member_id, path in {**self._members, **absent}.items():
            if member_id not in self._working:
                self._missed |= {member_id, path}
        self._members = dict(self._working)

    def roster_of(self, member_id: str) -> Roster:
        """Return the roster that a working directory should have."""
        missed = self._missed.difference(self._working.keys(), self._working.values())
        return Roster(member_id, self._members, frozenset(missed))


def new_id() -> str:
    """Return an id for a directory that has none."""
    return uuid.uuid4().hex


def read(directory: DiskDirectory) -> Roster | None:
    """Return a directory's roster, or None if it has none. A damaged one counts as none."""
    data = directory.folder.read_note(ROSTER_NOTE)
    try:
        return msgspec.json.decode(data, type=Roster) if data else None
    except (ValueError, msgspec.MsgspecError, RecursionError):
        return None


def write(directory: DiskDirectory, roster: Roster) -> None:
    """Replace a directory's roster."""
    directory.write_note(ROSTER_NOTE, msgspec.json.encode(roster, order="deterministic"))


def merge(rosters: Iterable[Roster | None], working: Mapping[str, str]) -> MergedRosters:
    """Combine the rosters of the `working` directories, whose paths are given by their ids."""
    members: dict[str, str] = {}
    missed: set[str] = set()
    for roster in filter(None, rosters):
        members |= roster.members
        missed |= roster.missed
    members = {member_id: path for member_id, path in members.items() if member_id not in missed}
    return MergedRosters(members | dict(working), missed, working)


def has_missed_clear(path: str, own: Roster | None, rosters: Iterable[Roster | None]) -> bool:
    """Return whether any roster says that a directory has missed a clear. One with no id is known by its path."""
    name = own.id if own else path
    return any(name in roster.missed for roster in filter(None, rosters))
