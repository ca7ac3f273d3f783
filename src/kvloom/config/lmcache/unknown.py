"""Judges a name that is in no table: a slip is an error, and any other name gets a note.

Older releases of LMCache, and deployments, have many names that share words with today's. Those are no typos.
"""

import difflib
import re
from collections.abc import Iterable
from typing import NamedTuple

from kvloom.config.lmcache import convert, sources
from kvloom.config.lmcache.flags import SERVER_FLAGS
from kvloom.config.lmcache.keys import CONNECTOR_KEYS, EXTRA, EXTRA_KEYS, KEYS, VARIABLES
from kvloom.config.lmcache.rules import Given, Level

_LONGEST = 100  # characters of a name that are compared
_EXTRAS = {name.removeprefix(EXTRA): rule for name, rule in EXTRA_KEYS.items()}
_VARIABLES = KEYS | {name.removeprefix(sources.PREFIX).lower(): rule for name, rule in VARIABLES.items()}
_PROTECTION = re.compile(
    r"(?<![a-z])(ssl|secure|(ttl|auth)(?![a-z]))|ssl(?![a-z])|tls|crypt|passw|secret|expir|api_key|skip_save"
)


class Verdict(NamedTuple):
    text: str  # it follows the name
    is_error: bool = True
    protects: bool = False  # the name that was meant does


def judge(one: Given, settings: Iterable[str]) -> Verdict:
    """Return what becomes of an unknown name. `settings` are kvloom's own, which a file may also have."""
    if one.name.startswith(EXTRA):
        real = {name: rule.protects for name, rule in _EXTRAS.items()}
        return _judge_key(one.name.removeprefix(EXTRA), one.value, real)
    if one.level == Level.ARGUMENTS:
        return _judge_argument(one)
    if one.level == Level.VARIABLES:
        return _judge_variable(one.name)
    if one.name in _EXTRAS:
        return Verdict("is a key of extra_config; indent it under that", protects=_EXTRAS[one.name].protects)
    # A slip in a name of ours cannot be meant for another program.
    real = dict.fromkeys(settings, True) | {name: rule.protects for name, rule in KEYS.items()}
    return _judge_key(one.name, one.value, real)


def _judge_key(name: str, value: object, real: dict[str, bool]) -> Verdict:
    """`real` says of each real name whether it is protective."""
    if meant := _meant_by(name, real):
        return Verdict(f"is unknown; did you mean {meant!r}?", protects=real[meant])
    if _asks_for_protection(name, value):
        return Verdict("is unknown, and seems to ask for protection that it would not give; remove it", protects=True)
    return _unused(_nearest(name, real, cutoff=0.8))


def _asks_for_protection(name: str, value: object) -> bool:
    """Return whether the key, or one that is nested in it, sounds protective and is turned on."""
    if convert.is_unset(value) or convert.is_off(value):
        return False
    nested = value.items() if isinstance(value, dict) else ()
    return bool(_PROTECTION.search(name)) or any(_asks_for_protection(str(key).lower(), item) for key, item in nested)


def _judge_variable(name: str) -> Verdict:
    if meant := _meant_by(name, _VARIABLES):
        hint = f"did you mean {sources.spelled(meant, variable=True)!r}?"
        return Verdict(f"is unknown; {hint}", protects=_VARIABLES[meant].protects)
    if _meant_by(name, ["tls_enable"]):
        return Verdict("is unknown; write tls_enable in LMCACHE_EXTRA_CONFIG, or rediss:// in the URL", protects=True)
    near = _nearest(name, _VARIABLES, cutoff=0.8)
    return _unused(near and sources.spelled(near, variable=True))


def _judge_argument(one: Given) -> Verdict:
    """A flag or a connector's key is meant for this program, so it is always an error."""
    keywords = [*CONNECTOR_KEYS, *(sources.spelled(key, variable=False) for key in KEYS)]
    near = _nearest(one.written.lower(), SERVER_FLAGS if one.name.startswith("--") else keywords, cutoff=0.5)
    return Verdict(f"is unknown; did you mean {near!r}?" if near else "is unknown, and no name is near it")


def _unused(nearest: str | None) -> Verdict:
    hint = f"; the nearest name is {nearest!r}" if nearest else ""
    return Verdict(f"is unknown, and not used{hint}", is_error=False)


def _nearest(name: str, real: Iterable[str], cutoff: float) -> str | None:
    return next(iter(difflib.get_close_matches(name[:_LONGEST], list(real), n=1, cutoff=cutoff)), None)


def _meant_by(name: str, real_names: Iterable[str]) -> str | None:
    """Return the real name of which `name` is a typo, or None."""
    words = _words(name[:_LONGEST])
    return _nearest(name, [real for real in real_names if _is_typo(words, _words(real))], cutoff=0)


def _is_typo(words: list[str], real: list[str]) -> bool:
    letters = "".join(real)
    # A short name is one letter away from other words: "enabled" is no slip for "enable_pd".
    edits = 1 if len(words) == len(real) or len(letters) > 8 else 0
    if sorted(words) == sorted(real) or _within("".join(words), letters, edits):
        return True
    return len(words) == len(real) and all(map(_is_slip, words, real))


def _is_slip(word: str, real: str) -> bool:
    """Return whether `word` is `real`, cut short or with a wrong letter; or two, if it is long."""
    if len(word) >= 4 and real.startswith(word):
        return True
    return _within(word, real, edits=2 if len(real) >= 7 else 1 if len(real) >= 3 else 0)


def _within(one: str, other: str, edits: int) -> bool:
    """Return whether so many edits make the two equal. An edit adds, drops or changes a letter, or swaps two."""
    while one and other and one[0] == other[0]:
        one, other = one[1:], other[1:]
    if one == other or not edits:
        return one == other
    rests = [(one[1:], other), (one, other[1:]), (one[1:], other[1:])]
    if one[:2] == other[:2][::-1]:
        rests.append((one[2:], other[2:]))
    return any(_within(*rest, edits - 1) for rest in rests)


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", name)
