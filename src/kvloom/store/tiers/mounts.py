"""Tells a tier's directory from the place where its volume should have been mounted."""

import contextlib
import re
from pathlib import Path

FSTAB = "/etc/fstab"
MOUNTS = "/proc/self/mounts"
ROOT = Path("/")
_MOUNT_AREAS = (Path("/mnt"), Path("/media"))


class NotMounted(OSError):
    """A directory's volume is absent."""


def mount_of(path: Path, last_seen: Path | None) -> Path:
    """Return the mount point that `path` is on.

    Raises NotMounted if it should be on another: the one where it was `last_seen`, or one that fstab lists.
    """
    mounted = _points_above(path, MOUNTS) | {ROOT}
    expected = _points_above(path, FSTAB)
    if last_seen:
        expected.add(last_seen)
    if absent := expected - mounted:
        raise NotMounted(f"{min(absent)} is not mounted")
    return max(mounted)


def check_new_directory(path: Path, mount: Path, *, seen_before: bool) -> None:
    """Raise NotMounted if `path`, which does not exist, is more likely an absent volume than a first use."""
    if not path.parent.is_dir():
        raise NotMounted(f"{path.parent} does not exist; mount its volume, or create it")
    where_volumes_go = path.parent == ROOT or any(path.is_relative_to(area) for area in _MOUNT_AREAS)
    if where_volumes_go and mount == ROOT and not seen_before:
        raise NotMounted(f"{path} does not exist, and no volume is mounted there; mount one, or create the directory")


def _points_above(path: Path, table: str) -> set[Path]:
    """Return the mount points in a file of fstab's format that `path` is at or below."""
    lines = []
    with contextlib.suppress(FileNotFoundError, PermissionError):
        lines = Path(table).read_text(errors="surrogateescape").splitlines()
    rows = (line.split() for line in lines if not line.lstrip().startswith("#"))
    points = (Path(_unescape(row[1])) for row in rows if len(row) > 2 and row[2] != "swap")
    return {point for point in points if path.is_relative_to(point)}


def _unescape(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda found: chr(int(found[1], 8)), field)
