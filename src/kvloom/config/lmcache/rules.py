"""The types of the translation: an LMCache option, the rule for its name, and the result of applying that rule."""

import contextlib
import enum
import fnmatch
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from kvloom.core.parsing import shorten_error


class Precedence(enum.IntEnum):
    """Where an option was given. A higher one overrides a lower one."""

    FILE = 0
    VARIABLES = 1
    ARGUMENTS = 2  # a connector key or a flag


@dataclass(frozen=True, slots=True, repr=False)  # no repr, because the value may be a credential
class LMCacheOption:
    """One of LMCache's names with its value, and where the user gave it."""

    name: str  # as the tables spell it
    value: object
    written_name: str  # as the user spelled it
    where: str  # for messages, such as "in the environment"
    precedence: Precedence
    # True for an LMCACHE_ variable, and for a key of the file that LMCACHE_CONFIG_FILE names. A process inherits
    # those, so they may be meant for another program.
    is_inherited: bool = False

    def __str__(self) -> str:
        return f"LMCache's {self.written_name[:100]!r} {self.where}"


class WithNote(NamedTuple):
    """What a converter returns when kvloom cannot follow a value exactly."""

    value: object  # None leaves the setting alone
    note: str  # a sentence for the log, without its subject, which is the option


class Translated(NamedTuple):
    """What an option turned into: a value for a setting, a note for the log, or both."""

    source: LMCacheOption
    setting: str = ""
    value: object = None
    note: str = ""

    @classmethod
    def from_converted(cls, source: LMCacheOption, setting: str, converted: object) -> "Translated":
        """Wrap a converter's result, which is a plain value or a `WithNote`."""
        if isinstance(converted, WithNote):
            return cls(source, setting, converted.value, converted.note)
        return cls(source, setting, converted)


class BadOptionValue(ValueError):
    """An error whose message already names the option that caused it."""


@contextlib.contextmanager
def errors_naming(option: LMCacheOption, quoted_value: str = "") -> Iterator[None]:
    """Put the option's name into any ValueError that the block raises, unless it names an option already."""
    try:
        yield
    except BadOptionValue:
        raise
    except ValueError as error:
        subject = f"bad value {quoted_value}" if quoted_value else "bad value"
        raise BadOptionValue(f"{subject} for {option}: {shorten_error(error)}") from None


class Support(enum.StrEnum):
    """How far kvloom supports a name. Notes and the manual show the values."""

    MAPPED = "mapped"
    PART = "part"  # of a setting that several names make up
    NOT_NEEDED = "not needed"
    UNSUPPORTED = "unsupported"
    REFUSED = "refused"


Converter = Callable[[object], object]


def _unchanged(value: object) -> object:
    return value


@dataclass(frozen=True, slots=True)
class Rule:
    """What kvloom does with one of LMCache's names. Build one with the functions below."""

    support: Support
    text: str = ""  # for the note or the error, and for the manual
    setting: str = ""
    convert: Converter = _unchanged
    is_fallback: bool = False  # another name for the same setting overrides this one, and does not contradict it
    is_protective: bool = False  # see `protective`


def maps_to(setting: str, convert: Converter = _unchanged, text: str = "", *, is_fallback: bool = False) -> Rule:
    """Return the rule for a name that sets one setting by itself."""
    return Rule(Support.MAPPED, text, setting, convert, is_fallback=is_fallback)


def checked_by(check: Callable[[object], WithNote], text: str) -> Rule:
    """Return the rule for a name that sets nothing, and whose value decides between a note and an error."""
    return Rule(Support.MAPPED, text, convert=check)


def part_of(setting: str, text: str = "") -> Rule:
    """Return the rule for a name that makes up a setting together with others. `composite` joins them."""
    return Rule(Support.PART, text, setting)


def container(text: str) -> Rule:
    """Return the rule for a name whose value leads to more options, such as a file's path."""
    return Rule(Support.PART, text)


def not_needed(reason: str) -> Rule:
    """Return the rule for a name whose purpose kvloom meets without it. The user gets a note."""
    return Rule(Support.NOT_NEEDED, reason)


def unsupported(alternative: str) -> Rule:
    """Return the rule for a feature that kvloom lacks, and can safely go on without. The user gets a note."""
    return Rule(Support.UNSUPPORTED, alternative)


def refused(alternative: str) -> Rule:
    """Return the rule for a feature that kvloom lacks, and must not go on without. It is an error unless it is off."""
    return Rule(Support.REFUSED, alternative)


def protective(rule: Rule) -> Rule:
    """Mark a name that is about credentials, TLS, expiry or what gets stored.

    Such a name takes effect or stops the start. A problem with it is never reduced to a note.
    """
    return replace(rule, is_protective=True)


def build_table(rows: Mapping[str, Rule], prefix: str = "") -> dict[str, Rule]:
    """Return a rule for each name. The key of a row lists one or more names, separated by spaces."""
    return {prefix + name: rule for names, rule in rows.items() for name in names.split()}


def find_rule(name: str, table: Mapping[str, Rule]) -> Rule | None:
    """Return the rule for a name, or None. A name in the table that ends in `*` matches any ending."""
    if name in table:
        return table[name]
    for pattern, rule in table.items():
        if pattern.endswith("*") and fnmatch.fnmatchcase(name, pattern):
            return rule
    return None
