"""`kvloom doctor`: finds what keeps the cache from working on this machine, and says how to fix it.

It checks the running daemon. If there is none, or if it is given a daemon's settings, it checks a trial daemon that it
starts with those settings.

Invariant: a trial daemon disturbs no running one. It takes none of its sockets or ports, and evicts none of its files.
"""

import contextlib
import dataclasses
import importlib.util
import json
import logging
import os
import platform
import shutil
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib import metadata
from typing import Any, Literal, NamedTuple

import psutil
import typer
from rich.console import Console
from rich.table import Table

import kvloom
from kvloom.cli.options import ConfigFileFlag, JsonFlag, with_setting_flags
from kvloom.cli.views import describe_hits, describe_sizes, plain_text
from kvloom.client.admin import Admin, find_daemon
from kvloom.client.rpc import CacheFault, Connection
from kvloom.config import Settings, load_settings
from kvloom.config.settings import list_directories
from kvloom.core import host, protocol, shared_memory
from kvloom.core.parsing import format_size
from kvloom.daemon.admin import probe
from kvloom.daemon.admin.commands import UNSALTED
from kvloom.daemon.launch import EmbeddedDaemon
from kvloom.daemon.requests import MISS_REASON_MEANINGS
from kvloom.engines.versions import TESTED_VERSIONS, is_tested

SLOW_ROUND_TRIP_SECONDS = 1.0  # for one small record on any tier
MIN_REQUESTS_FOR_HIT_RATE = 20
_MAX_SHARE_OF_FREE_MEMORY = 0.8  # a larger 'memory' gets a warning
_MIN_HEADROOM_SHARE = 0.1  # of a running cache's size; less free memory gets a warning
_MAX_AVOIDABLE_MISS_SHARE = 0.2  # of the prompt tokens; a miss reason with more gets a warning
_MAX_GAIN_FROM_DOUBLING = 0.1  # of the prompt tokens; a cache that would gain more gets a warning
_UNAVOIDABLE_MISS_REASONS = ("never_stored", "diverged")
_TRIAL_MEMORY_BYTES = 1 << 20
_PROBE_BYTES = 64
_PROBE_CONNECTION_TIMEOUT_SECONDS = 5.0
_PROBE_READ_TIMEOUT_SECONDS = 1.0

_LEVEL_STYLES = {"ok": "green", "warning": "yellow", "error": "bold red"}
_MEMORY_FIX = "lower 'memory', or raise the limit"
_TIER_FIXES = {
    "disk": "free some space, and check the directory's permissions and its device",
    "peer": "check that the directory in 'fleet' is up, and its URL and password",
    "remote": "check that the store is up, its URL and credentials in 'remote', and that it takes writes",
    "state": "mend or remove the file",
}


@dataclass(frozen=True, slots=True)
class Finding:
    """The result of one check. `--json` prints these fields."""

    check: str
    level: Literal["ok", "warning", "error"]
    found: str
    fix: str | None = None


class _RoundTrip(NamedTuple):
    """The result of writing a small record to a tier and reading it back."""

    tier: str
    seconds: float
    error: str | None


@with_setting_flags("address", "memory", "disk", "disk_size", "remote", "fleet")
def doctor(config: ConfigFileFlag = None, as_json: JsonFlag = False, **flags: object) -> None:
    """Check versions, memory, the disk and each tier, and say what to fix. Exits with status 1 on any error."""
    findings = list(run_checks(flags, config))
    is_healthy = all(finding.level != "error" for finding in findings)
    if as_json:
        report = {"healthy": is_healthy, "findings": [dataclasses.asdict(finding) for finding in findings]}
        print(json.dumps(report, indent=2))
    else:
        _print_findings(findings)
    raise typer.Exit(0 if is_healthy else 1)


def _print_findings(findings: list[Finding]) -> None:
    grid = Table.grid(padding=(0, 2))
    for finding in findings:
        level = plain_text(finding.level, _LEVEL_STYLES[finding.level])
        grid.add_row(level, plain_text(finding.check), plain_text(finding.found))
        if finding.fix:
            grid.add_row("", "", plain_text(f"To fix: {finding.fix}", "bold"))
    Console().print(grid)


def run_checks(flags: Mapping[str, object], file: object = None) -> Iterator[Finding]:
    """Yield the findings on the installation, and then those on the running daemon or on a trial one."""
    yield _check_platform()
    yield from _check_engine_versions()
    yield _check_numba()
    yield from _check_vllm_plugins()
    try:
        settings = load_settings(flags, file, serving=True)
        address = _choose_running_daemon(settings, flags, file)
        if address:
            yield from _check_running_daemon(Admin(address))
        else:
            yield from _check_trial_daemon(settings)
    except ValueError as error:
        yield Finding("settings", "error", str(error), "change that setting")
    except (OSError, CacheFault) as error:
        yield Finding("daemon", "error", str(error), "start `kvloom server` there as this user, or correct 'address'")


def _choose_running_daemon(settings: Settings, flags: Mapping[str, object], file: object) -> str | None:
    """Return the socket of the daemon to check, or None if a trial daemon is to be checked."""
    if flags.get("address"):
        return settings.listen  # the settings were loaded as a daemon's, so this is 'address'
    if file is not None or any(flags.values()):
        return None
    try:
        return find_daemon()
    except ConnectionError:
        return None


# The installation


def _check_platform() -> Finding:
    found = f"kvloom {kvloom.__version__}, Python {platform.python_version()}, {platform.system()} {platform.release()}"
    if platform.system() != "Linux":
        return Finding("versions", "warning", found, "serve on Linux; other systems are for development")
    return Finding("versions", "ok", found)


def _check_engine_versions() -> Iterator[Finding]:
    for package, tested_versions in TESTED_VERSIONS.items():
        try:
            version = metadata.version(package)
        except metadata.PackageNotFoundError:
            continue
        if is_tested(package, version):
            yield Finding(package, "ok", version)
        else:
            yield Finding(package, "warning", f"{version} is untested", f"use {' or '.join(tested_versions)}")


def _check_numba() -> Finding:
    try:
        import numba
    except ImportError as error:  # numba refuses to load beside a numpy that is too new
        return Finding("numba", "error", str(error), "run `pip install --upgrade numba`")
    return Finding("numba", "ok", numba.__version__)


def _check_vllm_plugins() -> Iterator[Finding]:
    """Report a VLLM_PLUGINS that leaves kvloom out. Once it is set, even to nothing, vLLM loads only what it names."""
    allowed = os.environ.get("VLLM_PLUGINS")
    if allowed is not None and "kvloom" not in allowed.split(",") and importlib.util.find_spec("vllm"):
        found = f"VLLM_PLUGINS is {allowed!r}, so vLLM does not load kvloom"
        yield Finding("vllm plugins", "error", found, "add kvloom to that list, with a comma and no blank before it")


# A trial daemon


def _check_trial_daemon(settings: Settings) -> Iterator[Finding]:
    yield Finding("daemon", "ok", "no running daemon was checked; a trial daemon runs with these settings")
    yield _check_planned_memory(settings.memory or 0)
    with contextlib.ExitStack() as stack:
        trial_folders = {}  # by directory; in folders of its own, the trial daemon cannot evict the user's records
        for directory in settings.disk_directories:
            try:
                os.makedirs(directory, mode=0o700, exist_ok=True)
                trial_folder = tempfile.TemporaryDirectory(prefix="doctor-", dir=directory)
                trial_folders[directory] = stack.enter_context(trial_folder)
            except OSError as error:
                yield Finding("disk", "error", f"{directory}: {error.strerror}", _TIER_FIXES["disk"])
        if usable := list(trial_folders):
            yield _check_disk_space(usable, settings.disk_size, sum(map(_directory_size, usable)))
        if settings.trace:
            yield _check_trace_directory(settings.trace)
        trial_settings = dataclasses.replace(
            settings,
            memory=_TRIAL_MEMORY_BYTES,
            disk=next(iter(trial_folders.values()), None),
            # A running daemon may be using these.
            listen=None,
            http=None,
            state=None,
            trace=None,
            fleet_listen=None,
            fleet_advertise=None,
            fleet_name=None,
        )
        stack.enter_context(_without_audit_log())
        daemon = EmbeddedDaemon(trial_settings)
        stack.callback(daemon.stop, patient=False)
        yield from _check_tiers(Admin(daemon.address))


def _check_trace_directory(directory: str) -> Finding:
    try:
        os.makedirs(directory, mode=0o700, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError as error:
        return Finding("trace", "error", f"{directory}: {error.strerror}", _TIER_FIXES["disk"])
    return Finding("trace", "ok", f"requests can be recorded in {directory}")


@contextlib.contextmanager
def _without_audit_log() -> Iterator[None]:
    """Keep a daemon in this process from logging admin commands. A trial daemon gets only the doctor's own."""
    audit_log = logging.getLogger("kvloom.changes")
    was_disabled = audit_log.disabled
    audit_log.disabled = True
    try:
        yield
    finally:
        audit_log.disabled = was_disabled


def _check_planned_memory(wanted_bytes: int) -> Finding:
    free_bytes = min(host.available_memory(), shared_memory.max_arena_bytes())
    found = f"'memory' is {format_size(wanted_bytes)}, and this machine or container has {format_size(free_bytes)} left"
    if wanted_bytes > free_bytes:
        return Finding("memory", "error", found, _MEMORY_FIX)
    if wanted_bytes > _MAX_SHARE_OF_FREE_MEMORY * free_bytes:
        return Finding("memory", "warning", found, _MEMORY_FIX)
    return Finding("memory", "ok", found)


# A running daemon


def _check_running_daemon(admin: Admin) -> Iterator[Finding]:
    status = admin.status()
    yield _check_daemon_version(status["version"], admin.address)
    yield _check_memory_headroom(status["memory_capacity"])
    yield from _check_tiers(admin)

    status = admin.status()  # the round trip waited for the scan of the disk, so its size is known by now
    # They are not there if the daemon runs in another container.
    if directories := list(filter(os.path.isdir, list_directories(status["settings"]["disk"]))):
        yield _check_disk_space(directories, status["disk_capacity"], status["disk_bytes"])
    yield _check_sizes(status)
    traffic = status["traffic"]
    if traffic["requests"] >= MIN_REQUESTS_FOR_HIT_RATE:
        yield _check_hit_rate(traffic)
        yield _check_size_curve(traffic)
    if traffic["trace"]:
        yield _check_trace(traffic["trace"], status["settings"]["trace"])


def _check_daemon_version(version: str, address: str) -> Finding:
    found = f"version {version} on {address}"
    if version != kvloom.__version__:
        return Finding("daemon", "warning", found, f"restart it, to run {kvloom.__version__} as this command does")
    return Finding("daemon", "ok", found)


def _check_memory_headroom(cache_bytes: int) -> Finding:
    free_bytes = host.available_memory()
    found = (
        f"the cache has {format_size(cache_bytes)}, and this machine or container has {format_size(free_bytes)} left"
    )
    if free_bytes < _MIN_HEADROOM_SHARE * cache_bytes:
        return Finding("memory", "warning", found, _MEMORY_FIX)
    return Finding("memory", "ok", found)


def _check_sizes(status: Mapping[str, Any]) -> Finding:
    """Warn if RAM must keep copies of what the engine's pool has cached, and has no room for anything else."""
    found = describe_sizes(status)
    copied_bytes = status["traffic"]["engine_pool_bytes"] - status["traffic"]["adding_pool_bytes"]
    if copied_bytes >= status["memory_capacity"] + (status.get("disk_capacity") or 0):
        fix = f"raise 'memory' or 'disk_size' to well over {format_size(copied_bytes)}"
        return Finding("sizes", "warning", f"{found}; in this set-up, kvloom keeps what the pool has too", fix)
    return Finding("sizes", "ok", found)


def _check_size_curve(traffic: Mapping[str, Any]) -> Finding:
    """Warn if twice the RAM and disk would supply many more tokens."""
    num_prompt_tokens = max(traffic["prompt_tokens"], 1)
    shares = {point["scale"]: point["hit_tokens"] / num_prompt_tokens for point in traffic["size_curve"]}
    found = (
        f"RAM and disk supplied {shares[1]:.1%}; half their size would supply {shares[0.5]:.1%}, "
        f"twice {shares[2]:.1%}, and four times {shares[4]:.1%}"
    )
    if shares[2] - shares[1] > _MAX_GAIN_FROM_DOUBLING:
        return Finding("other sizes", "warning", found, "raise 'memory', or add or enlarge a 'disk'")
    return Finding("other sizes", "ok", found)


def _check_trace(trace: Mapping[str, Any], directory: str) -> Finding:
    found = f"{trace['requests']:,} requests were recorded in {directory}, and {trace['left_out']:,} left out"
    if trace["error"]:
        return Finding("trace", "warning", f"{found}: {trace['error']}", _TIER_FIXES["disk"])
    return Finding("trace", "ok", found)


def _check_hit_rate(traffic: Mapping[str, Any]) -> Finding:
    """Warn if many prompt tokens miss for a reason that the user can do something about."""
    missed: dict[str, int] = traffic["missed_tokens"]  # by reason
    num_prompt_tokens = max(traffic["prompt_tokens"], 1)
    found = describe_hits(traffic)

    avoidable_reasons = [reason for reason in missed if reason not in _UNAVOIDABLE_MISS_REASONS]
    if not avoidable_reasons:
        return Finding("hits", "ok", found)
    main_reason = max(avoidable_reasons, key=lambda reason: missed[reason])
    share = missed[main_reason] / num_prompt_tokens
    if share <= _MAX_AVOIDABLE_MISS_SHARE:
        return Finding("hits", "ok", found)
    fix = f"run `kvloom explain`: {MISS_REASON_MEANINGS.get(main_reason, 'requests bypass the cache')}"
    return Finding("hits", "warning", f"{found}; {share:.0%} missed as {main_reason}", fix)


# The tiers of either kind of daemon


def _check_tiers(admin: Admin) -> Iterator[Finding]:
    """Make a round trip through each tier, and report any other error that the daemon has."""
    round_trips = [_probe_arena(admin)]
    for result in admin.call("probe")["tiers"]:
        round_trips.append(_RoundTrip(result["tier"], result["seconds"], result["error"]))
    status = admin.status()
    yield from map(_check_round_trip, round_trips)

    failed_tiers = {round_trip.tier for round_trip in round_trips if round_trip.error}
    for name, last_error in status["trouble"].items():
        if name not in failed_tiers:
            yield Finding(name, "error", last_error, _TIER_FIXES.get(name, "see the daemon's log"))
    for node, reason in status.get("fleet", {}).get("unusable", {}).items():
        found = f"the node {node} cannot be used: {reason}"
        yield Finding("fleet", "warning", found, "give all nodes the same settings")


def _check_round_trip(round_trip: _RoundTrip) -> Finding:
    tier = round_trip.tier
    if round_trip.error:
        tier_kind = tier.rstrip("0123456789")  # a second remote tier is "remote2"
        return Finding(tier, "error", round_trip.error, _TIER_FIXES.get(tier_kind, "raise 'memory', or unpin"))
    found = f"a round trip took {1000 * round_trip.seconds:.1f} ms"
    if round_trip.seconds > SLOW_ROUND_TRIP_SECONDS:
        return Finding(tier, "warning", found, "check its load, and the network to it")
    return Finding(tier, "ok", found)


def _probe_arena(admin: Admin) -> _RoundTrip:
    """Store a small entry in RAM and load it again, through the shared arena as an engine does. Then remove it."""
    tenants = admin.quotas()["tenants"]
    is_unsalted_barred = any(usage["tenant"] == UNSALTED and usage["memory_quota"] == 0 for usage in tenants)
    tenant = probe.UNUSED_TENANT if is_unsalted_barred else ""
    header = probe.make_probe_header(_PROBE_BYTES, tenant)
    written = os.urandom(header.kv_bytes)
    read_back = b""

    connection = Connection(admin.address, _PROBE_CONNECTION_TIMEOUT_SECONDS)
    start_time = time.monotonic()
    try:
        with connection.lease() as (lease, arena):
            reserve = protocol.Reserve(lease, [header.key], [protocol.Write(header, b"\1")], [protocol.MEMORY])
            for slot in connection.call(reserve, protocol.Slots).slots:  # there is none if RAM has no room
                offset = slot.extents[0]
                arena.view[offset : offset + header.kv_bytes] = written
            connection.release(lease, commit=True)
        with connection.lease() as (lease, arena):
            read = protocol.Read(lease, [header.key], _PROBE_READ_TIMEOUT_SECONDS)
            for slot in connection.call(read, protocol.Slots).slots:
                offset = slot.extents[0]
                read_back = bytes(arena.view[offset : offset + header.kv_bytes])
    finally:
        connection.fail(CacheFault("closed"))
    seconds = time.monotonic() - start_time
    admin.clear(tier=protocol.MEMORY, keys=[header.key.hex()])

    if read_back != written:
        return _RoundTrip("arena", seconds, "nothing can be stored, as all of it is pinned, in use or barred by quotas")
    return _RoundTrip("arena", seconds, error=None)


def _check_disk_space(directories: Sequence[str], limit_bytes: int, used_bytes: int) -> Finding:
    for path in directories:
        if _file_system_type(path) in ("tmpfs", "ramfs"):
            fix = "give that RAM to 'memory', or use a real disk"
            return Finding("disk space", "warning", f"{path} is in RAM", fix)
    free_bytes_by_volume = {os.stat(path).st_dev: shutil.disk_usage(path).free for path in directories}
    free_bytes = sum(free_bytes_by_volume.values())
    found = (
        f"'disk_size' is {format_size(limit_bytes)}; "
        f"{format_size(used_bytes)} is in use in {' and '.join(directories)}, and {format_size(free_bytes)} is free"
    )
    usable_bytes = used_bytes + free_bytes
    if limit_bytes > usable_bytes:
        return Finding("disk space", "warning", found, f"lower 'disk_size' to under {format_size(usable_bytes)}")
    return Finding("disk space", "ok", found)


def _file_system_type(path: str) -> str | None:
    """Return the type of the innermost mount that contains the path. Of two at one point, the later hides the other."""
    real_path = os.path.realpath(path)
    mounts = [mount for mount in psutil.disk_partitions(all=True) if _is_inside(real_path, mount.mountpoint)]
    if not mounts:
        return None
    return max(reversed(mounts), key=lambda mount: len(mount.mountpoint)).fstype


def _is_inside(path: str, directory: str) -> bool:
    return os.path.commonpath([path, os.path.abspath(directory)]) == directory


def _directory_size(directory: str) -> int:
    """Return the bytes of all files under a directory."""
    total = 0
    for parent, _, names in os.walk(directory):
        for name in names:
            with contextlib.suppress(OSError):  # a running daemon may have just evicted it
                total += os.lstat(os.path.join(parent, name)).st_size
    return total
