"""From the file, the variables and the arguments to one `Settings`."""

import functools
import ipaddress
import logging
import os
import re
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from kvloom.config.files import read_file
from kvloom.config.lmcache import sources as lmcache
from kvloom.config.lmcache.keys import KEYS
from kvloom.config.lmcache.rules import Given, Level
from kvloom.config.lmcache.safety import check_protection
from kvloom.config.lmcache.translation import Translation
from kvloom.config.settings import FIELDS, Settings, shown
from kvloom.core import host, shared_memory
from kvloom.core.keys import LOSSY
from kvloom.core.parsing import brief, did_you_mean, split_endpoint
from kvloom.core.urls import HIDDEN

log = logging.getLogger("kvloom")

MAX_DEFAULT_MEMORY = 16 << 30
PREFIX = "KVLOOM_"
SECRETS = ("fleet_token", "http_key")
# Kubernetes sets these in every pod beside a Service whose name starts with "kvloom".
_SERVICE_LINK = re.compile(r"KVLOOM_(\w+_)?(SERVICE_(HOST|PORT\w*)|PORT(_\d+_(TCP|UDP)\w*)?)")


class Found(NamedTuple):
    value: object
    where: str
    in_arguments: bool = False
    written: str = ""  # its name there, unless `where` has it

    @property
    def source(self) -> str:
        return f"from {self.written!r} {self.where}" if self.written else self.where


class Resolved(NamedTuple):
    settings: Settings
    notes: list[str]  # on LMCache's names


def load_settings(
    given: Mapping[str, object],
    file: object = None,
    serving: bool = False,
    *,
    flags: Sequence[Given] = (),
    defaults: Mapping[str, object] = {},
) -> Settings:
    """The effective settings. None means not given. With `serving`, `address` is the default for `listen`.

    `flags` are LMCache's. A process logs each note once.
    """
    settings, notes = resolve(given, file, serving, flags=flags, defaults=defaults)
    for note in notes:
        _log_once(note)
    return settings


def resolve(
    given: Mapping[str, object],
    file: object = None,
    serving: bool = False,
    *,
    flags: Sequence[Given] = (),
    defaults: Mapping[str, object] = {},
) -> Resolved:
    """As `load_settings`, but it returns the notes."""
    found, translation = _gather(given, file, serving, flags)
    values: dict[str, Any] = {**defaults, **{name: one.value for name, one in found.items()}}
    if values.get("blend"):
        values["tail"] = True  # most passages are shorter than a chunk
    if serving and "address" in values:
        values.setdefault("listen", values.pop("address"))
    if "address" in values:  # the shell that started the daemon still has its secrets
        values = {name: value for name, value in values.items() if name not in SECRETS or found[name].in_arguments}
    if "address" not in values:
        share = min(host.available_memory() // 4, shared_memory.largest_arena() // 2, MAX_DEFAULT_MEMORY)
        values = {"memory": max(share >> 20, 1) << 20, "chunk_size": 256, **values}
    elif clashes := [f"{name!r} ({found[name].where})" for name in values if FIELDS[name]["daemon"]]:
        raise ValueError(
            f"'address' ({found['address'].where}) names a running daemon, which has its own settings: "
            f"give {' and '.join(clashes)} to `kvloom server`, or leave 'address' out"
        )
    _check_exposure(values)
    check_protection(translation.given, values)
    return Resolved(Settings(**{"threads": min(host.cores(), 8), **values}), translation.notes)


def named_daemon() -> str | None:
    """Return the socket that the variables or their files name, for a command that starts nothing."""
    found, _ = _gather({}, None, serving=True, flags=(), starting=False)
    named = found.get("listen") or found.get("address")
    return str(named.value) if named else None


def warn_of_approximate_answers(settings: Settings, given: Mapping[str, object], file: object, daemon: str) -> None:
    """Log where a client's blending or lossy codec comes from, unless it is from the client's own arguments.

    `settings` are those in effect, which followed from `given`, `file` and the daemon at `daemon`.
    """
    found, _ = _gather(given, file, serving=False, flags=())
    warning = "answers may differ from the model's own: %s (%s); for exact answers, give %s"
    if settings.blend and "blend" not in found:
        log.warning(warning, "blending is on", f"from 'blend_clients' of the daemon at {daemon}", "blend=false")
    elif settings.blend and not found["blend"].in_arguments:
        log.warning(warning, "blending is on", found["blend"].source, "blend=false")
    if settings.codec in LOSSY and not found["codec"].in_arguments:
        log.warning(warning, f"the codec {settings.codec} is lossy", found["codec"].source, "codec=none")


def has_credentials(given: Mapping[str, object]) -> bool:
    ours, theirs = lmcache.split_keywords(given)
    found = _parse([pair for pair in ours if pair[0] != "config"], "")
    secrets: dict[str, Any] = {name: one.value for name, one in found.items() if FIELDS[name]["secret"]}
    return HIDDEN in str(shown(Settings(**secrets))) or lmcache.has_credentials(theirs)


def ignore_users_settings() -> None:
    """For commands that bring a cache of their own, and must not touch the user's."""
    for name in [name for name in os.environ if name.upper().startswith((PREFIX, lmcache.PREFIX))]:
        del os.environ[name]


def _gather(
    given: Mapping[str, object], file: object, serving: bool, flags: Sequence[Given], starting: bool = True
) -> tuple[dict[str, Found], Translation]:
    variables = {
        name: (value if name.upper().endswith("SEPARATOR") else value.strip()) or None
        for name, value in os.environ.items()
        if name.upper().startswith(PREFIX) and not _SERVICE_LINK.fullmatch(name)
    }
    named_file = variables.pop(f"{PREFIX}CONFIG", None)
    file = named_file if file is None else file
    found, in_file = ({}, []) if file is None else _load_file(file, ambient=False)
    found |= _parse(variables.items(), "in the environment", PREFIX)
    keywords, in_arguments = lmcache.split_keywords(given)
    found |= {name: one._replace(in_arguments=True) for name, one in _parse(keywords, "in the arguments").items()}

    # A program that has settings of ours may have LMCACHE_ variables for some other program's sake.
    lenient = bool(found)
    translation = Translation(FIELDS, serving, lenient, starting)
    if (their_file := lmcache.named_file()) and in_file:
        translation.notes.append(f"LMCACHE_CONFIG_FILE is not read, as {file} has LMCache's keys")
    elif their_file:
        try:
            beneath, in_file = _load_file(their_file, ambient=True)
            found = beneath | found
        except ValueError as error:
            if starting or not lenient:  # it may ask for TLS, or for expiry
                raise ValueError(f"{error}; mend that file, or unset LMCACHE_CONFIG_FILE") from None
    theirs = [*in_file, *lmcache.variables(), *in_arguments, *flags]
    mapped = translation.run(theirs, ours={name: one.in_arguments for name, one in found.items()})
    for name, (value, source) in mapped.items():
        found[name] = Found(value, f"from {source}", in_arguments=source.level == Level.ARGUMENTS)
    return found, translation


def _load_file(file: object, ambient: bool) -> tuple[dict[str, Found], list[Given]]:
    pairs, where = read_file(file), f"in {file}"
    # A name that both have is LMCache's in a file of LMCache's, so that its variables beat it.
    is_theirs = ambient or any(lmcache.is_key(name) and _name(name) not in FIELDS for name, _ in pairs)
    theirs = [pair for pair in pairs if is_theirs and (lmcache.is_key(pair[0]) or _name(pair[0]) not in FIELDS)]
    ours = _parse([pair for pair in pairs if pair not in theirs], where, others=KEYS)
    return ours, [Given(_name(name), value, name, where, Level.FILE, ambient) for name, value in theirs]


def _parse(
    pairs: Iterable[tuple[str, object]], where: str, prefix: str = "", others: Iterable[str] = ()
) -> dict[str, Found]:
    found: dict[str, Found] = {}
    for written, value in pairs:
        name = _name(written)[len(prefix) :]
        if name not in FIELDS:
            hint = did_you_mean(name, FIELDS, others)
            if prefix:
                hint = re.sub(r"'(\w+)'", lambda near: repr(prefix + near[1].upper()), hint)
            if lmcache.is_key(name):
                hint = f"as LMCache's, write {lmcache.spelled(name, variable=bool(prefix))!r}; or {hint}"
            raise ValueError(f"unknown setting {written[:100]!r} {where}; {hint}")
        if name in found:
            raise ValueError(f"setting {name!r} is given twice {where}")
        try:
            if value is not None and value != []:
                found[name] = Found(FIELDS[name]["parse"](value), where, written=written)
        except ValueError as error:
            quoted = "" if FIELDS[name]["secret"] or "@" in str(value)[:4096] else f" {reprlib.repr(value)}"
            raise ValueError(f"bad value{quoted} for {written!r} {where}: {brief(error)}") from None
    return found


def _name(written: str) -> str:
    return written.strip().lower().replace("-", "_")


def _check_exposure(values: Mapping[str, Any]) -> None:
    for name, key in (("http", "http_key"), ("fleet_listen", "fleet_token")):
        endpoint = values.get(name, "off")
        if (
            endpoint != "off"
            and key not in values
            and not ipaddress.ip_address(split_endpoint(endpoint)[0]).is_loopback
        ):
            raise ValueError(f"{name!r} is {values[name]}, beyond loopback, so it needs {key!r}")


@functools.lru_cache(maxsize=1024)
def _log_once(note: str) -> None:
    log.warning("%s", note)
