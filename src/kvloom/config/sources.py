"""Merges the file, the environment and the arguments into one `Settings`.

Each source may use kvloom's own names, which are called *native* here, or LMCache's.

Invariant: no error quotes a value that may be a credential.
"""

import functools
import ipaddress
import logging
import os
import re
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from kvloom.config.files import read_settings_file
from kvloom.config.lmcache import sources as lmcache
from kvloom.config.lmcache import tables as lmcache_tables
from kvloom.config.lmcache.rules import LMCacheOption, Precedence
from kvloom.config.lmcache.tiers import check_protection
from kvloom.config.lmcache.translation import Translation
from kvloom.config.settings import SETTING_SPECS, Settings, normalize_name, redacted_settings
from kvloom.core import host, shared_memory
from kvloom.core.keys import DEFAULT_CHUNK_SIZE, LOSSY_CODECS
from kvloom.core.parsing import did_you_mean, shorten_error, split_endpoint
from kvloom.core.urls import REDACTED

log = logging.getLogger("kvloom")

MAX_DEFAULT_MEMORY_BYTES = 16 << 30  # bytes
_MAX_DEFAULT_THREADS = 8
_MIB = 1 << 20
_VARIABLE_PREFIX = "KVLOOM_"
_CONFIG_FILE_VARIABLE = "KVLOOM_CONFIG"
# Each endpoint on which a daemon listens, and the secret that it needs to listen beyond loopback.
_SECRET_OF_ENDPOINT = {"http": "http_key", "fleet_listen": "fleet_token"}
# Kubernetes sets these in every pod beside a Service whose name starts with "kvloom".
_KUBERNETES_VARIABLE = re.compile(r"KVLOOM_(\w+_)?(SERVICE_(HOST|PORT\w*)|PORT(_\d+_(TCP|UDP)\w*)?)")


class _GivenSetting(NamedTuple):
    """A setting's parsed value, and where the user gave it."""

    value: Any
    where: str  # for messages, such as "in the environment"
    is_argument: bool = False  # it came as a keyword or a flag
    written_name: str = ""  # as the user spelled it; empty if `where` includes it

    @property
    def origin(self) -> str:
        """The place and the name together, such as "from 'KVLOOM_BLEND' in the environment"."""
        return f"from {self.written_name!r} {self.where}" if self.written_name else self.where


_GivenSettings = dict[str, _GivenSetting]


class ResolvedSettings(NamedTuple):
    """The effective settings, and a note on each LMCache option that kvloom does not follow exactly."""

    settings: Settings
    notes: list[str]


def load_settings(
    arguments: Mapping[str, object],
    file: object = None,
    *,
    serving: bool = False,
    lmcache_flags: Sequence[LMCacheOption] = (),
    defaults: Mapping[str, object] | None = None,
) -> Settings:
    """Return the effective settings, or raise a ValueError that names the bad one and where it was given.

    Each note on an LMCache option is logged, once in a process.

    Args:
        arguments: Keywords or flags. A value of None counts as not given.
        file: The path of a settings file. It replaces the one in KVLOOM_CONFIG.
        serving: Whether the settings are for a daemon. If so, 'address' is the default for 'listen'.
        lmcache_flags: LMCache's flags from the command line.
        defaults: Parsed values that replace the built-in defaults.
    """
    settings, notes = resolve_settings(arguments, file, serving=serving, lmcache_flags=lmcache_flags, defaults=defaults)
    for note in notes:
        _log_once(note)
    return settings


def resolve_settings(
    arguments: Mapping[str, object],
    file: object = None,
    *,
    serving: bool = False,
    lmcache_flags: Sequence[LMCacheOption] = (),
    defaults: Mapping[str, object] | None = None,
) -> ResolvedSettings:
    """Return the same settings as `load_settings`, together with the notes, which it does not log."""
    given, translation = _read_all_sources(arguments, file, serving=serving, lmcache_flags=lmcache_flags)
    values: dict[str, Any] = dict(defaults or {})
    values |= {name: setting.value for name, setting in given.items()}

    if values.get("blend"):
        values["tail"] = True  # most passages are shorter than a chunk
    if serving and "address" in values:
        values.setdefault("listen", values.pop("address"))
    if "address" in values:
        _drop_inherited_secrets(values, given)
        _refuse_daemon_settings(values, given)
    else:
        values.setdefault("memory", _default_memory())
        values.setdefault("chunk_size", DEFAULT_CHUNK_SIZE)
    values.setdefault("threads", min(host.available_cores(), _MAX_DEFAULT_THREADS))

    _refuse_open_endpoints(values)
    check_protection(translation.options, values)
    return ResolvedSettings(Settings(**values), translation.notes)


def configured_daemon_address() -> str | None:
    """Return the daemon's socket that the variables or their files name, or None.

    It is for commands that start nothing, so it does not fail on a protective LMCache variable.
    """
    given, _ = _read_all_sources({}, None, serving=True, is_starting=False)
    socket = given.get("listen") or given.get("address")
    return str(socket.value) if socket else None


def warn_of_approximate_answers(
    settings: Settings, arguments: Mapping[str, object], file: object, daemon_address: str
) -> None:
    """Log a warning if blending or a lossy codec is on, unless the client's own arguments turned it on.

    `settings` are those in effect, which followed from `arguments`, `file` and the daemon's own settings.
    """
    given, _ = _read_all_sources(arguments, file, serving=False)
    warning = "answers may differ from the model's own: %s (%s); for exact answers, give %s"
    if settings.blend and "blend" not in given:
        origin = f"from 'blend_clients' of the daemon at {daemon_address}"
        log.warning(warning, "blending is on", origin, "blend=false")
    elif settings.blend and not given["blend"].is_argument:
        log.warning(warning, "blending is on", given["blend"].origin, "blend=false")
    if settings.codec in LOSSY_CODECS and not given["codec"].is_argument:
        log.warning(warning, f"the codec {settings.codec} is lossy", given["codec"].origin, "codec=none")


def has_credentials(arguments: Mapping[str, object]) -> bool:
    """Return whether any of these keywords contains a credential, under kvloom's names or LMCache's."""
    native, lmcache_options = lmcache.split_keywords(arguments)
    native.pop("config", None)  # the path of the file, which is no setting
    given = _parse_native(native.items(), where="")
    secrets = {name: setting.value for name, setting in given.items() if SETTING_SPECS[name]["secret"]}
    if REDACTED in str(redacted_settings(Settings(**secrets))):  # a URL without a login has nothing to hide
        return True
    return lmcache.has_credentials(lmcache_options)


def unset_settings_variables() -> None:
    """Remove all KVLOOM_ and LMCACHE_ variables, for a command that must run a cache apart from the user's."""
    for name in list(os.environ):
        if name.upper().startswith((_VARIABLE_PREFIX, lmcache_tables.VARIABLE_PREFIX)):
            del os.environ[name]


# Reading the sources


def _read_all_sources(
    arguments: Mapping[str, object],
    file: object,
    *,
    serving: bool,
    lmcache_flags: Sequence[LMCacheOption] = (),
    is_starting: bool = True,
) -> tuple[_GivenSettings, Translation]:
    """Return each setting that any source gives, and the finished translation of LMCache's options."""
    variables = _read_variables()
    file_in_variable = variables.pop(_CONFIG_FILE_VARIABLE, None)
    if file is None:
        file = file_in_variable
    native_arguments, connector_options = lmcache.split_keywords(arguments)

    # The native settings, in order of rising precedence.
    given: _GivenSettings = {}
    file_options: list[LMCacheOption] = []
    if file is not None:
        given, file_options = _read_file(file, is_inherited=False)
    given |= _parse_native(variables.items(), "in the environment", prefix=_VARIABLE_PREFIX)
    given |= _parse_native(native_arguments.items(), "in the arguments", is_argument=True)

    has_native_settings = bool(given)
    translation = Translation(serving=serving, has_native_settings=has_native_settings, is_starting=is_starting)

    lmcache_file = lmcache.config_file_path()
    if lmcache_file and file_options:
        translation.notes.append(f"LMCACHE_CONFIG_FILE is not read, as {file} has LMCache's keys")
    elif lmcache_file:
        try:
            native_in_lmcache_file, file_options = _read_file(lmcache_file, is_inherited=True)
            given = native_in_lmcache_file | given
        except ValueError as error:
            # The file may ask for TLS or for expiry, so nothing starts without it.
            if is_starting or not has_native_settings:
                raise ValueError(f"{error}; mend that file, or unset LMCACHE_CONFIG_FILE") from None

    translated = translation.run(
        [*file_options, *lmcache.options_from_environment(), *connector_options, *lmcache_flags],
        native=list(given),
        native_arguments=[name for name, setting in given.items() if setting.is_argument],
    )
    for result in translated:
        is_argument = result.source.precedence == Precedence.ARGUMENTS
        given[result.setting] = _GivenSetting(result.value, f"from {result.source}", is_argument=is_argument)
    return given, translation


def _read_variables() -> dict[str, str | None]:
    """Return the KVLOOM_ variables. An empty one has the value None."""
    variables = {}
    for name, value in os.environ.items():
        if not name.upper().startswith(_VARIABLE_PREFIX) or _KUBERNETES_VARIABLE.fullmatch(name):
            continue
        if not name.upper().endswith("SEPARATOR"):  # the spaces around a separator are a part of it
            value = value.strip()
        variables[name] = value or None
    return variables


def _read_file(file: object, *, is_inherited: bool) -> tuple[_GivenSettings, list[LMCacheOption]]:
    """Return a file's native settings and its LMCache options. `is_inherited` means LMCACHE_CONFIG_FILE named it."""
    pairs = read_settings_file(file)
    where = f"in {file}"
    names = [normalize_name(written_name) for written_name, _ in pairs]
    is_lmcache_file = is_inherited or any(lmcache.is_file_key(name) and name not in SETTING_SPECS for name in names)

    native_pairs = []
    options = []
    for name, (written_name, value) in zip(names, pairs, strict=True):
        # In an LMCache file, a name that both programs have is LMCache's, so that LMCache's variables override it.
        if is_lmcache_file and (lmcache.is_file_key(name) or name not in SETTING_SPECS):
            options.append(LMCacheOption(name, value, written_name, where, Precedence.FILE, is_inherited=is_inherited))
        else:
            native_pairs.append((written_name, value))
    return _parse_native(native_pairs, where, other_names=lmcache_tables.FILE_KEYS), options


def _parse_native(
    pairs: Iterable[tuple[str, object]],
    where: str,
    *,
    prefix: str = "",
    is_argument: bool = False,
    other_names: Iterable[str] = (),
) -> _GivenSettings:
    """Parse one source's native settings, whose names all start with `prefix`.

    `other_names` are also valid in that source, so the error for a typo may suggest one.
    """
    given: _GivenSettings = {}
    for written_name, value in pairs:
        name = normalize_name(written_name)[len(prefix) :]
        if name not in SETTING_SPECS:
            suggestion = _suggest_name(name, prefix, other_names)
            raise ValueError(f"unknown setting {written_name[:100]!r} {where}; {suggestion}")
        if name in given:
            raise ValueError(f"setting {name!r} is given twice {where}")
        try:
            if value is not None and value != []:
                parsed = SETTING_SPECS[name]["parse"](value)
                given[name] = _GivenSetting(parsed, where, is_argument=is_argument, written_name=written_name)
        except ValueError as error:
            may_be_credential = SETTING_SPECS[name]["secret"] or "@" in str(value)[:4096]
            subject = "bad value" if may_be_credential else f"bad value {reprlib.repr(value)}"
            raise ValueError(f"{subject} for {written_name!r} {where}: {shorten_error(error)}") from None
    return given


def _suggest_name(name: str, prefix: str, other_names: Iterable[str]) -> str:
    """Return advice on an unknown name. With a prefix, the advice spells names as variables."""
    suggestion = did_you_mean(name, SETTING_SPECS, other_names)
    if prefix:
        suggestion = re.sub(r"'(\w+)'", lambda quoted: repr(prefix + quoted[1].upper()), suggestion)
    if not lmcache.is_file_key(name):
        return suggestion
    lmcache_name = lmcache.as_variable(name) if prefix else lmcache.as_connector_key(name)
    return f"as LMCache's, write {lmcache_name!r}; or {suggestion}"


# Defaults and checks


def _default_memory() -> int:
    """Return a quarter of the free RAM, within the limits, in whole MiB."""
    size = min(host.available_memory() // 4, shared_memory.max_arena_bytes() // 2, MAX_DEFAULT_MEMORY_BYTES)
    return max(size // _MIB, 1) * _MIB


def _drop_inherited_secrets(values: dict[str, Any], given: _GivenSettings) -> None:
    """Remove a daemon's secrets from a client's values: an engine may start in the shell that started its daemon."""
    for name in _SECRET_OF_ENDPOINT.values():
        if name in values and not given[name].is_argument:
            del values[name]


def _refuse_daemon_settings(values: Mapping[str, Any], given: _GivenSettings) -> None:
    """Raise ValueError if a client of a running daemon has settings that only the daemon can have."""
    conflicts = [f"{name!r} ({given[name].where})" for name in values if SETTING_SPECS[name]["daemon"]]
    if conflicts:
        raise ValueError(
            f"'address' ({given['address'].where}) names a running daemon, which has its own settings: "
            f"give {' and '.join(conflicts)} to `kvloom server`, or leave 'address' out"
        )


def _refuse_open_endpoints(values: Mapping[str, Any]) -> None:
    """Raise ValueError if the daemon would listen beyond loopback without a secret."""
    for name, secret_name in _SECRET_OF_ENDPOINT.items():
        endpoint = values.get(name, "off")
        if endpoint == "off" or secret_name in values:
            continue
        ip, _ = split_endpoint(endpoint)
        if not ipaddress.ip_address(ip).is_loopback:
            raise ValueError(f"{name!r} is {endpoint}, beyond loopback, so it needs {secret_name!r}")


@functools.lru_cache(maxsize=1024)
def _log_once(note: str) -> None:
    log.warning("%s", note)
