"""Detects a tier's directory whose volume is not mounted.

Without these checks, kvloom would create the directory in the empty mount point. It would then fill the root volume,
with records that no other node sees.
"""

import re
from pathlib import Path

FSTAB = "/etc/fstab"
MOUNTS = "/proc/self/mounts"
ROOT = Path("/")
_USUAL_MOUNT_PARENTS = (Path("/mnt"), Path("/media"))
_NETWORK_FILE_SYSTEM = re.compile(r"nfs4?|cifs|smb3|ceph|lustre|gpfs|beegfs|wekafs|virtiofs|fuse\.(?!fuse-overlayfs).+")


class NotMounted(OSError):
    """A directory's volume is absent."""


def find_mount_point(path: Path, last_seen: Path | None) -> Path:
    """Return the mount point that `path` is on.

    Raise NotMounted if it should be on another: the one where it was `last_seen`, or one that fstab lists.
    """
    mounted = {ROOT, *_mounts_above(path, MOUNTS)}
    expected = set(_mounts_above(path, FSTAB))
    if last_seen:
        expected.add(last_seen)
    absent = expected - mounted
    if absent:
        raise NotMounted(f"{min(absent)} is not mounted")
    return max(mounted)  # the deepest, as all of them are ancestors of `path`


def check_new_directory(path: Path, mount_point: Path, *, seen_before: bool) -> None:
    """Raise NotMounted if `path`, which does not exist, is more likely an absent volume than a first use."""
    if mount_point != ROOT or seen_before:
        return
    nearest_existing = next(parent for parent in path.parents if parent.exists())
    # Containers get their volumes at a new name in the root, such as /cache.
    if nearest_existing == ROOT or any(path.is_relative_to(parent) for parent in _USUAL_MOUNT_PARENTS):
        raise NotMounted(f"{path} does not exist, and no volume is mounted there; mount one, or create the directory")


def check_new_shared_directory(path: Path, mount_point: Path, *, seen_before: bool) -> None:
    """Raise NotMounted if `path`, which does not exist, would be a local folder that other nodes do not see."""
    file_system = _mounts_above(path, MOUNTS).get(mount_point, "")
    if _NETWORK_FILE_SYSTEM.fullmatch(file_system):
        return
    if not path.parent.is_dir():
        raise NotMounted(f"{path.parent} does not exist; mount its volume, or create it")
    if seen_before and mount_point == ROOT:
        raise NotMounted(f"{path} has gone; mount its volume, or create it")
    check_new_directory(path, mount_point, seen_before=seen_before)


def _mounts_above(path: Path, table_file: str) -> dict[Path, str]:
    """Return the mount points that `path` is at or below, with their file systems, from a file in fstab's format."""
    try:
        lines = Path(table_file).read_text(errors="surrogateescape").splitlines()
    except (FileNotFoundError, PermissionError):
        return {}
    file_systems = {}
    for line in lines:
        fields = line.split()
        if len(fields) < 3 or fields[0].startswith("#"):
            continue
        mount_point = Path(_unescape(fields[1]))
        file_system = fields[2]
        if file_system != "swap" and path.is_relative_to(mount_point):
            file_systems[mount_point] = file_system
    return file_systems


def _unescape(field: str) -> str:
    """Undo the octal escapes by which fstab writes a space or a tab in a path."""
    return re.sub(r"\\([0-7]{3})", lambda escape: chr(int(escape[1], 8)), field)
