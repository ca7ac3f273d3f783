"""Collects LMCache's options from the environment, from keyword arguments and from a command line."""

import os
import re
import shlex
from collections.abc import Iterable, Mapping

from kvloom.config.lmcache.rules import LMCacheOption, Precedence, find_rule
from kvloom.config.lmcache.tables import (
    BOOLEAN_FLAGS,
    CONNECTOR_KEYS,
    CONNECTOR_PREFIX,
    FILE_KEYS,
    MP_PREFIX,
    REPEATABLE_FLAGS,
    VARIABLE_PREFIX,
    VARIABLES,
)

CONFIG_FILE_VARIABLE = "LMCACHE_CONFIG_FILE"
# Matches NAME=VALUE for the variables that Kubernetes sets in every pod beside a Service whose name starts with
# "lmcache". One of them is LMCACHE_MP_PORT, which only its value, a URL, tells from LMCache's own variable.
_KUBERNETES_VARIABLE = re.compile(
    r"LMCACHE_(\w+_)?(SERVICE_(HOST|PORT\w*)=|PORT_\d+_(TCP|UDP|SCTP)\w*=|PORT=[a-z]+://)"
)
_CREDENTIAL = re.compile(r"://\S*@|password|secret|account_key|token\b|connection_string", re.IGNORECASE)


def is_file_key(name: str) -> bool:
    """Return whether LMCache's config file has this key. `name` is in lowercase, with underscores."""
    return find_rule(name, FILE_KEYS) is not None


def as_variable(file_key: str) -> str:
    """Return the environment variable that stands for a key of the config file."""
    return VARIABLE_PREFIX + file_key.upper()


def as_connector_key(file_key: str) -> str:
    """Return the connector key that stands for a key of the config file."""
    return CONNECTOR_PREFIX + file_key


def config_file_path() -> str | None:
    """Return the path in LMCACHE_CONFIG_FILE, or None."""
    return os.environ.get(CONFIG_FILE_VARIABLE, "").strip() or None


def options_from_environment() -> list[LMCacheOption]:
    """Return an option for each LMCACHE_ variable, except for the config file's and for those of Kubernetes."""
    options = []
    for written_name, value in os.environ.items():
        name = written_name.upper()
        if not name.startswith(VARIABLE_PREFIX) or name == CONFIG_FILE_VARIABLE:
            continue
        if _KUBERNETES_VARIABLE.match(f"{name}={value}"):
            continue
        if not find_rule(name, VARIABLES):
            name = name.removeprefix(VARIABLE_PREFIX).lower()  # it stands for a key of the file
        options.append(
            LMCacheOption(name, value, written_name, "in the environment", Precedence.VARIABLES, is_inherited=True)
        )
    return options


def split_keywords(keywords: Mapping[str, object]) -> tuple[dict[str, object], list[LMCacheOption]]:
    """Split keyword arguments into kvloom's own, and options for LMCache's connector keys."""
    native = {}
    options = []
    for written_name, value in keywords.items():
        name = written_name.strip().lower()
        if name in CONNECTOR_KEYS or name.startswith(MP_PREFIX):
            table_name = name
        elif name.startswith(CONNECTOR_PREFIX):
            table_name = name.removeprefix(CONNECTOR_PREFIX)  # it stands for a key of the file
        else:
            native[written_name] = value
            continue
        options.append(LMCacheOption(table_name, value, written_name, "in the arguments", Precedence.ARGUMENTS))
    return native, options


def as_flag(table_name: str) -> str:
    """Return a flag as it is typed, without the prefix that the coordinator's flags have in the tables."""
    return table_name.split()[-1]


def option_from_flag(name: str, values: bool | list[str], where: str = "on the command line") -> LMCacheOption:
    """Return the option for a flag. `values` is a boolean flag's state, or has an item for each use of the flag."""
    flag = as_flag(name)
    value: object = values
    if isinstance(values, list) and flag not in REPEATABLE_FLAGS:
        value = values[-1]
    return LMCacheOption(name, value, flag, where, Precedence.ARGUMENTS)


def parse_server_args(command_line: object, where: str) -> list[LMCacheOption]:
    """Return the options in the arguments of `lmcache server`, which are one text or a list of words."""
    if isinstance(command_line, list):
        words = iter([str(word) for word in command_line])
    else:
        words = iter(shlex.split(str(command_line)))

    flags: dict[str, bool | list[str]] = {}
    for word in words:
        flag, equals_sign, value = word.partition("=")
        if not flag.startswith("--"):
            raise ValueError("write flags, each with at most one value")
        positive_flag = flag.replace("--no-", "--", 1)
        if positive_flag in BOOLEAN_FLAGS:
            flags[positive_flag] = flag == positive_flag
            continue
        values = flags.setdefault(flag, [])
        assert isinstance(values, list), "only a boolean flag has a bool"
        values.append(value if equals_sign else next(words, ""))
    return [option_from_flag(flag, values, where) for flag, values in flags.items()]


def has_credentials(options: Iterable[LMCacheOption]) -> bool:
    """Return whether the name or the value of any option looks like a credential."""
    return any(_CREDENTIAL.search(f"{option.name} {option.value}") for option in options)
