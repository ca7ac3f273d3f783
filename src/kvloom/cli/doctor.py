"""`kvloom doctor`: what stands between this machine and a working cache, and how to mend it.

`kvloom doctor`.
"""

import contextlib
import dataclasses
import importlib.util
import json
import os
import platform
import shutil
import tempfile
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Annotated, Any, Literal

import psutil
import typer
from rich.console import Console
from rich.table import Table

import kvloom
from kvloom.cli.options import Json, with_settings
from kvloom.cli.views import plain
from kvloom.client.admin import Admin, find_daemon
from kvloom.client.rpc import CacheFault, Connection
from kvloom.config import Settings, load_settings
from kvloom.core import host, protocol, shared_memory
from kvloom.core.parsing import format_size
from kvloom.daemon.admin import probe
from kvloom.daemon.admin.commands import UNSALTED
from kvloom.daemon.launch import Embedded
from kvloom.daemon.requests import MEANINGS
from kvloom.engines.versions import TESTED, is_tested

SLOW_SECONDS = 1.0  # for a tier's round trip of one small record
LEAST_REQUESTS = 20  # before a hit rate says anything
_TIER_FIXES = {
    "disk": "free some space, and check the directory's permissions and its device",
    "peer": "check that the directory in 'fleet' is up, and its URL and password",
    "remote": "check that the store is up, its URL and credentials in 'remote', and that it takes writes",
    "state": "mend or remove the file",
}


@dataclass(frozen=True, slots=True)
class Finding:
    check: str
    level: Literal["ok", "warning", "error"]
    found: str
    fix: str | None = None


def examine(flags: Mapping[str, object], file: object = None) -> Iterator[Finding]:
    """The daemon that is running; or else, or if a daemon's settings are given, one that is started with them."""
    yield from _versions()
    yield from _vllm_plugins()
    try:
        settings = load_settings(flags, file, serving=True)
        planned = file is not None or any(value for name, value in flags.items() if name != "address")
        address = settings.listen if flags.get("address") else None
        with contextlib.suppress(ConnectionError):
            address = address or (None if planned else find_daemon())
        yield from _running(Admin(address)) if address else _planned(settings)
    except ValueError as error:
        yield Finding("settings", "error", str(error), "change that setting")
    except (OSError, CacheFault) as error:
        yield Finding("daemon", "error", str(error), "start `kvloom server` there as this user, or correct 'address'")


def _versions() -> Iterator[Finding]:
    about = f"kvloom {kvloom.__version__}, Python {platform.python_version()}, {platform.system()} {platform.release()}"
    yield (
        Finding("versions", "ok", about)
        if platform.system() == "Linux"
        else Finding("versions", "warning", about, "serve on Linux; other systems are for development")
    )
    for package, tested in TESTED.items():
        with contextlib.suppress(metadata.PackageNotFoundError):
            if is_tested(package, version := metadata.version(package)):
                yield Finding(package, "ok", version)
            else:
                yield Finding(package, "warning", f"{version} is untested", f"use {' or '.join(tested)}")
    try:
        import numba

        yield Finding("numba", "ok", numba.__version__)
    except ImportError as error:  # it refuses a numpy that is too new
        yield Finding("numba", "error", str(error), "run `pip install --upgrade numba`")


def _vllm_plugins() -> Iterator[Finding]:
    """Once VLLM_PLUGINS is set, even to nothing, vLLM loads only the plugins that it names."""
    allowed = os.environ.get("VLLM_PLUGINS")
    if allowed is not None and "kvloom" not in allowed.split(",") and importlib.util.find_spec("vllm"):
        found = f"VLLM_PLUGINS is {allowed!r}, so vLLM does not load kvloom"
        yield Finding("vllm plugins", "error", found, "add kvloom to that list, with a comma and no blank before it")


def _planned(settings: Settings) -> Iterator[Finding]:
    """It must not evict from the user's disk tier, so it tries a folder of its own in there."""
    yield Finding("daemon", "ok", "none was asked, so these settings are tried on one that is started for it")
    memory = settings.memory or 0
    room = min(host.available_memory(), shared_memory.largest_arena())
    found = f"'memory' is {format_size(memory)}, and this machine or container has {format_size(room)} left"
    if memory > 0.8 * room:
        yield Finding("memory", "error" if memory > room else "warning", found, "lower 'memory', or raise the limit")
    else:
        yield Finding("memory", "ok", found)
    with contextlib.ExitStack() as stack:
        disk = None
        if settings.disk:
            try:
                os.makedirs(settings.disk, mode=0o700, exist_ok=True)
                disk = stack.enter_context(tempfile.TemporaryDirectory(prefix="doctor-", dir=settings.disk))
                yield _disk_space(settings.disk, settings.disk_size, _bytes_under(settings.disk))
            except OSError as error:
                yield Finding("disk", "error", f"{settings.disk}: {error.strerror}", _TIER_FIXES["disk"])
        # These may be a running daemon's.
        own: dict[str, Any] = dict.fromkeys(
            ("listen", "http", "state", "fleet_listen", "fleet_advertise", "fleet_name")
        )
        daemon = Embedded(dataclasses.replace(settings, memory=1 << 20, disk=disk, **own))
        stack.callback(daemon.stop, drain=False)
        yield from _round_trips(Admin(daemon.address))


def _running(admin: Admin) -> Iterator[Finding]:
    status = admin.status()
    found = f"version {status['version']} on {admin.address}"
    if status["version"] == kvloom.__version__:
        yield Finding("daemon", "ok", found)
    else:
        yield Finding("daemon", "warning", found, f"restart it, to run {kvloom.__version__} as this command does")
    capacity, room = status["memory_capacity"], host.available_memory()
    found = f"the cache has {format_size(capacity)}, and this machine or container has {format_size(room)} left"
    if room < capacity / 10:
        yield Finding("memory", "warning", found, "lower 'memory', or raise the limit")
    else:
        yield Finding("memory", "ok", found)
    yield from _round_trips(admin)
    status = admin.status()  # the disk has been scanned by now
    if (disk := status["settings"]["disk"]) and os.path.isdir(disk):  # not so in another container
        yield _disk_space(disk, status["disk_capacity"], status["disk_bytes"])
    if status["traffic"]["requests"] >= LEAST_REQUESTS:
        yield _hits(status["traffic"])


def _round_trips(admin: Admin) -> Iterator[Finding]:
    rows, status = [_through_memory(admin), *admin.call("probe")["tiers"]], admin.status()
    for row in rows:
        tier, took = row["tier"], f"a round trip took {1000 * row['seconds']:.1f} ms"
        if error := row["error"]:
            yield Finding(tier, "error", error, _TIER_FIXES.get(tier.rstrip("0123456789"), "raise 'memory', or unpin"))
        elif row["seconds"] > SLOW_SECONDS:
            yield Finding(tier, "warning", took, "check its load, and the network to it")
        else:
            yield Finding(tier, "ok", took)
    for name in status["trouble"].keys() - {row["tier"] for row in rows if row["error"]}:
        yield Finding(name, "error", status["trouble"][name], _TIER_FIXES.get(name, "see the daemon's log"))
    for node, why in status.get("fleet", {}).get("unusable", {}).items():
        yield Finding("fleet", "warning", f"the node {node} cannot be used: {why}", "give all nodes the same settings")


def _through_memory(admin: Admin) -> dict[str, Any]:
    """As an engine does it: write into the arena, commit, and read back."""
    barred = any(one["tenant"] == UNSALTED and one["memory_quota"] == 0 for one in admin.quotas()["tenants"])
    header = probe.header_of(64, probe.TENANTS[barred])
    connection, started = Connection(admin.address, 5.0), time.monotonic()
    sent, received = os.urandom(header.size), b""
    try:
        with connection.lease() as (lease, arena):
            request = protocol.Reserve(lease, [header.key], [protocol.Write(header, b"\1")], [protocol.MEMORY])
            for slot in connection.call(request, protocol.Slots).slots:
                arena.view[slot.extents[0] : slot.extents[0] + header.size] = sent
            connection.release(lease, commit=True)
        with connection.lease() as (lease, arena):
            for slot in connection.call(protocol.Read(lease, [header.key], 1.0), protocol.Slots).slots:
                received = bytes(arena.view[slot.extents[0] : slot.extents[0] + header.size])
    finally:
        connection.fail(CacheFault("closed"))
    seconds = time.monotonic() - started
    admin.clear(tier=protocol.MEMORY, keys=[header.key.hex()])
    error = None if received == sent else "nothing can be stored, as all of it is pinned, in use or barred by quotas"
    return {"tier": "arena", "seconds": seconds, "error": error}


def _disk_space(path: str, bound: int, used: int) -> Finding:
    free = shutil.disk_usage(path).free
    found = f"'disk_size' is {format_size(bound)}; {path} holds {format_size(used)}, and has {format_size(free)} free"
    mounts = [one for one in psutil.disk_partitions(all=True) if _is_under(os.path.realpath(path), one.mountpoint)]
    if mounts and max(reversed(mounts), key=lambda one: len(one.mountpoint)).fstype in ("tmpfs", "ramfs"):
        return Finding("disk space", "warning", f"{path} is in RAM", "give that RAM to 'memory', or use a real disk")
    if bound > used + free:
        return Finding("disk space", "warning", found, f"lower 'disk_size' to under {format_size(used + free)}")
    return Finding("disk space", "ok", found)


def _hits(traffic: Mapping[str, Any]) -> Finding:
    missed, tokens = traffic["missed_tokens"], max(traffic["prompt_tokens"], 1)
    found = f"{1 - sum(missed.values()) / tokens:.0%} of the prompt tokens were reused"
    mendable = {reason: count for reason, count in missed.items() if reason not in ("never_stored", "diverged")}
    if mendable and mendable[reason := max(mendable, key=mendable.__getitem__)] > 0.2 * tokens:
        fix = f"run `kvloom explain`: {MEANINGS.get(reason, 'requests bypass the cache')}"
        return Finding("hits", "warning", f"{found}; {mendable[reason] / tokens:.0%} missed as {reason}", fix)
    return Finding("hits", "ok", found)


def _is_under(path: str, folder: str) -> bool:
    return os.path.commonpath([path, os.path.abspath(folder)]) == folder


def _bytes_under(folder: str) -> int:
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(OSError):
                total += os.lstat(os.path.join(parent, name)).st_size
    return total


_STYLES = {"ok": "green", "warning": "yellow", "error": "bold red"}


@with_settings("address", "memory", "disk", "disk_size", "remote", "fleet")
def doctor(
    config: Annotated[Path | None, typer.Option(help="A YAML or JSON file of settings.")] = None,
    as_json: Json = False,
    **flags: object,
) -> None:
    """Check versions, memory, the disk and each tier, and say what to fix. It ends with 1 after an error."""
    findings = list(examine(flags, config))
    healthy = all(one.level != "error" for one in findings)
    if as_json:
        print(json.dumps({"healthy": healthy, "findings": list(map(dataclasses.asdict, findings))}, indent=2))
    else:
        grid = Table.grid(padding=(0, 2))
        for one in findings:
            grid.add_row(plain(one.level, _STYLES[one.level]), plain(one.check), plain(one.found))
            if one.fix:
                grid.add_row("", "", plain(f"To fix: {one.fix}", "bold"))
        Console().print(grid)
    raise typer.Exit(0 if healthy else 1)
