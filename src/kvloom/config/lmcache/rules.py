"""What can become of one of LMCache's names: it is mapped, or noted, or refused."""

import enum
import fnmatch
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

MAPPED, PART, UNNEEDED, UNSUPPORTED, REFUSED = "mapped", "part", "not needed", "unsupported", "refused"


class Level(enum.IntEnum):
    FILE = 0
    VARIABLES = 1
    ARGUMENTS = 2


@dataclass(frozen=True, slots=True, repr=False)  # its value may be a credential
class Given:
    name: str  # as in the tables
    value: object
    written: str
    where: str
    level: Level
    ambient: bool = False  # it came through an LMCACHE_ variable, and may be meant for another program

    def __str__(self) -> str:
        return f"LMCache's {self.written[:100]!r} {self.where}"


class Noted(NamedTuple):
    """From a converter, for a value that it cannot follow to the letter. A value of None sets nothing."""

    value: object
    note: str


@dataclass(frozen=True, slots=True)
class Rule:
    verdict: str
    text: str = ""  # for the note or the error, and for the manual
    setting: str = ""
    convert: Callable[[object], object] = lambda value: value
    yields: bool = False  # to any other name for its setting, where two would otherwise contradict each other
    protects: bool = False  # it guards KV or the API, so whatever is wrong with it stops the start


def maps(
    setting: str, convert: Callable[[object], object] = lambda value: value, text: str = "", yields: bool = False
) -> Rule:
    return Rule(MAPPED, text, setting, convert, yields)


def part(setting: str, text: str = "") -> Rule:
    """It makes up a setting together with other names, in `combined`."""
    return Rule(PART, text, setting)


def unneeded(why: str) -> Rule:
    return Rule(UNNEEDED, why)


def unsupported(instead: str) -> Rule:
    """It does no harm to go on without it."""
    return Rule(UNSUPPORTED, instead)


def refused(instead: str) -> Rule:
    """An error, unless it is turned off."""
    return Rule(REFUSED, instead)


def protective(rule: Rule) -> Rule:
    """Mark a name that is about keys, TLS, expiry or what is stored. It takes effect, or is an error."""
    return replace(rule, protects=True)


def table(rows: Mapping[str, Rule], prefix: str = "") -> dict[str, Rule]:
    """A row has one or more names, with blanks between."""
    return {prefix + name: rule for names, rule in rows.items() for name in names.split()}


def find(name: str, rules: Mapping[str, Rule]) -> Rule | None:
    """A name in a table may end in a star."""
    patterns = (rule for known, rule in rules.items() if known.endswith("*") and fnmatch.fnmatchcase(name, known))
    return rules.get(name) or next(patterns, None)
