"""Picks LMCache's names out of keywords, the environment and a command line."""

import os
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping

from kvloom.config.lmcache.flags import REPEATED, SWITCHES
from kvloom.config.lmcache.keys import CONNECTOR_KEYS, KEYS, VARIABLES
from kvloom.config.lmcache.rules import Given, Level, find

PREFIX, KEYWORD_PREFIX = "LMCACHE_", "lmcache."
_FILE = f"{PREFIX}CONFIG_FILE"
# Kubernetes sets these in every pod beside a Service whose name starts with "lmcache". It also sets NAME_PORT,
# which only its value tells from LMCACHE_MP_PORT.
_SERVICE_LINK = re.compile(r"LMCACHE_(\w+_)?(SERVICE_(HOST|PORT\w*)=|PORT_\d+_(TCP|UDP|SCTP)\w*=|PORT=[a-z]+://)")
_CREDENTIAL = re.compile(r"://\S*@|password|secret|account_key|token\b|connection_string", re.IGNORECASE)


def is_key(written: str) -> bool:
    return find(written.strip().lower().replace("-", "_"), KEYS) is not None


def spelled(key: str, variable: bool) -> str:
    """A file's key, as a variable or as a keyword."""
    return PREFIX + key.upper() if variable else KEYWORD_PREFIX + key


def named_file() -> str | None:
    return os.environ.get(_FILE, "").strip() or None


def variables() -> Iterator[Given]:
    for written, value in os.environ.items():
        if (
            (name := written.upper()).startswith(PREFIX)
            and name != _FILE
            and not _SERVICE_LINK.match(f"{name}={value}")
        ):
            name = name if find(name, VARIABLES) else name.removeprefix(PREFIX).lower()
            yield Given(name, value, written, "in the environment", Level.VARIABLES, ambient=True)


def split_keywords(keywords: Mapping[str, object]) -> tuple[list[tuple[str, object]], list[Given]]:
    """Ours, and LMCache's."""
    ours, theirs = [], []
    for written, value in keywords.items():
        if (name := written.strip().lower()).startswith(KEYWORD_PREFIX) or name in CONNECTOR_KEYS:
            whole = name in CONNECTOR_KEYS or name.startswith(f"{KEYWORD_PREFIX}mp.")
            name = name if whole else name.removeprefix(KEYWORD_PREFIX)
            theirs.append(Given(name, value, written, "in the arguments", Level.ARGUMENTS))
        else:
            ours.append((written, value))
    return ours, theirs


def flag(name: str, values: bool | list[str], where: str = "on the command line") -> Given:
    """`values` has one for each time that the flag was given."""
    written = name.split()[-1]
    value = values[-1] if isinstance(values, list) and written not in REPEATED else values
    return Given(name, value, written, where, Level.ARGUMENTS)


def server_flags(line: object, where: str) -> list[Given]:
    """Of `lmcache server`, from one text."""
    found: dict[str, bool | list[str]] = {}
    words = iter(map(str, line) if isinstance(line, list) else shlex.split(str(line)))
    for word in words:
        name, has_value, value = word.partition("=")
        if not name.startswith("--"):
            raise ValueError("write flags, each with at most one value")
        if (switch := name.replace("--no-", "--", 1)) in SWITCHES:
            found[switch] = switch == name
        elif isinstance(values := found.setdefault(name, []), list):
            values.append(value if has_value else next(words, ""))
    return [flag(name, values, where) for name, values in found.items()]


def has_credentials(given: Iterable[Given]) -> bool:
    return any(_CREDENTIAL.search(f"{one.name} {one.value}") for one in given)
