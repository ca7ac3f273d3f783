"""Tells a tier's directory from the place where its volume should have been mounted."""

import contextlib
import re
from pathlib import Path

FSTAB = "/etc/fstab"
MOUNTS = "/proc/self/mounts"
ROOT = Path("/")
_MOUNT_AREAS = (Path("/mnt"), Path("/media"))
_NETWORK_TYPES = re.compile(r"nfs4?|cifs|smb3|ceph|lustre|gpfs|beegfs|wekafs|virtiofs|fuse\.(?!fuse-overlayfs).+")


class NotMounted(OSError):
    """A directory's volume is absent."""


def mount_of(path: Path, last_seen: Path | None) -> Path:
    """Return the mount point that `path` is on.

    Raises NotMounted if it should be on another: the one where it was `last_seen`, or one that fstab lists.
    """
    mounted = _types_above(path, MOUNTS).keys() | {ROOT}
    expected = set(_types_above(path, FSTAB))
    if last_seen:
        expected.add(last_seen)
    if absent := expected - mounted:
        raise NotMounted(f"{min(absent)} is not mounted")
    return max(mounted)


def check_new_directory(path: Path, mount: Path, *, seen_before: bool) -> None:
    """Raise NotMounted if `path`, which does not exist, is more likely an absent volume than a first use."""
    nearest = next(parent for parent in path.parents if parent.exists())
    where_volumes_go = nearest == ROOT or any(path.is_relative_to(area) for area in _MOUNT_AREAS)
    if where_volumes_go and mount == ROOT and not seen_before:
        raise NotMounted(f"{path} does not exist, and no volume is mounted there; mount one, or create the directory")


def check_new_shared_directory(path: Path, mount: Path, *, seen_before: bool) -> None:
    """Raise NotMounted if `path`, which does not exist, would be a local folder that other nodes do not see."""
    if _NETWORK_TYPES.fullmatch(_types_above(path, MOUNTS).get(mount, "")):
        return
    if not path.parent.is_dir():
        raise NotMounted(f"{path.parent} does not exist; mount its volume, or create it")
    if seen_before and mount == ROOT:
        raise NotMounted(f"{path} has gone; mount its volume, or create it")
    check_new_directory(path, mount, seen_before=seen_before)


def _types_above(path: Path, table: str) -> dict[Path, str]:
    """Return the mount points in a file of fstab's format that `path` is at or below, each with its type."""
    lines = []
    with contextlib.suppress(FileNotFoundError, PermissionError):
        lines = Path(table).read_text(errors="surrogateescape").splitlines()
    rows = (line.split() for line in lines if not line.lstrip().startswith("#"))
    types = {Path(_unescape(row[1])): row[2] for row in rows if len(row) > 2 and row[2] != "swap"}
    return {point: kind for point, kind in types.items() if path.is_relative_to(point)}


def _unescape(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda found: chr(int(found[1], 8)), field)
