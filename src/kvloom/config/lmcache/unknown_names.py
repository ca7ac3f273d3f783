"""Decides what to do with a name that is in no table: a typo is an error, and most other names only get a note.

The test for a typo is strict, because older releases of LMCache, and users' deployments, have many names that share
words with the real ones.
"""

import difflib
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from kvloom.config.lmcache import sources, values
from kvloom.config.lmcache.rules import LMCacheOption, Precedence
from kvloom.config.lmcache.tables import (
    CONNECTOR_KEYS,
    EXTRA_CONFIG_KEYS,
    EXTRA_PREFIX,
    FILE_KEYS,
    SERVER_FLAGS,
    VARIABLE_PREFIX,
    VARIABLES,
)
from kvloom.config.settings import SETTING_SPECS

_MAX_COMPARED_CHARACTERS = 100
# Least similarity, by difflib's ratio, at which a message suggests a real name.
_SIMILARITY_FOR_NOTE = 0.8
_SIMILARITY_FOR_ERROR = 0.5

# The real names in each place, without their prefix, and whether each is protective.
_REAL_EXTRA_KEYS = {name.removeprefix(EXTRA_PREFIX): rule.is_protective for name, rule in EXTRA_CONFIG_KEYS.items()}
_REAL_FILE_KEYS = {name: rule.is_protective for name, rule in FILE_KEYS.items()}
_REAL_VARIABLES = _REAL_FILE_KEYS | {
    name.removeprefix(VARIABLE_PREFIX).lower(): rule.is_protective for name, rule in VARIABLES.items()
}
# A file may also have kvloom's settings. They count as protective, as a typo in one is not meant for another program.
_REAL_NAMES_IN_A_FILE = dict.fromkeys(SETTING_SPECS, True) | _REAL_FILE_KEYS

# Words that suggest protection. The short ones must start or end a word: "lossless" and "insecure" do not match.
_PROTECTIVE_WORD = re.compile(
    r"(?<![a-z])(ssl|secure|(ttl|auth)(?![a-z]))|ssl(?![a-z])|tls|crypt|passw|secret|expir|api_key|skip_save"
)


class Diagnosis(NamedTuple):
    """What to tell the user about an unknown name."""

    message: str  # a sentence without its subject, which is the option
    is_error: bool = True  # or else it is a note
    is_protective: bool = False  # the user seems to have meant a protective name


def diagnose(option: LMCacheOption) -> Diagnosis:
    """Return the error or the note for an option whose name is in no table."""
    name = option.name
    if name.startswith(EXTRA_PREFIX):
        return _diagnose_key(name.removeprefix(EXTRA_PREFIX), option.value, _REAL_EXTRA_KEYS)
    if option.precedence == Precedence.ARGUMENTS:
        return _diagnose_argument(option)
    if option.precedence == Precedence.VARIABLES:
        return _diagnose_variable(name)
    if name in _REAL_EXTRA_KEYS:
        return Diagnosis("is a key of extra_config; indent it under that", is_protective=_REAL_EXTRA_KEYS[name])
    return _diagnose_key(name, option.value, _REAL_NAMES_IN_A_FILE)


def _diagnose_key(name: str, value: object, real_names: Mapping[str, bool]) -> Diagnosis:
    """Diagnose a key of a file or of `extra_config`. `real_names` says whether each real key is protective."""
    if intended := _correct_typo(name, real_names):
        return Diagnosis(f"is unknown; did you mean {intended!r}?", is_protective=real_names[intended])
    if _asks_for_protection(name, value):
        message = "is unknown, and seems to ask for protection that it would not give; remove it"
        return Diagnosis(message, is_protective=True)
    return _unused_note(_find_nearest(name, real_names, _SIMILARITY_FOR_NOTE))


def _diagnose_variable(name: str) -> Diagnosis:
    if intended := _correct_typo(name, _REAL_VARIABLES):
        message = f"is unknown; did you mean {sources.as_variable(intended)!r}?"
        return Diagnosis(message, is_protective=_REAL_VARIABLES[intended])
    if _correct_typo(name, ["tls_enable"]):
        message = "is unknown; write tls_enable in LMCACHE_EXTRA_CONFIG, or rediss:// in the URL"
        return Diagnosis(message, is_protective=True)
    nearest = _find_nearest(name, _REAL_VARIABLES, _SIMILARITY_FOR_NOTE)
    return _unused_note(sources.as_variable(nearest) if nearest else None)


def _diagnose_argument(option: LMCacheOption) -> Diagnosis:
    """Diagnose a flag or a connector key. It is certainly meant for this program, so it is always an error."""
    if option.name.startswith("--"):
        real_names = list(SERVER_FLAGS)
    else:
        real_names = [*CONNECTOR_KEYS, *map(sources.as_connector_key, FILE_KEYS)]
    if nearest := _find_nearest(option.written_name.lower(), real_names, _SIMILARITY_FOR_ERROR):
        return Diagnosis(f"is unknown; did you mean {nearest!r}?")
    return Diagnosis("is unknown, and no name is near it")


def _unused_note(nearest_name: str | None) -> Diagnosis:
    hint = f"; the nearest name is {nearest_name!r}" if nearest_name else ""
    return Diagnosis(f"is unknown, and not used{hint}", is_error=False)


def _asks_for_protection(name: str, value: object) -> bool:
    """Return whether the key, or one that is nested in it, sounds protective and is turned on."""
    if values.is_unset(value) or values.is_off(value):
        return False
    if _PROTECTIVE_WORD.search(name):
        return True
    if isinstance(value, dict):
        return any(_asks_for_protection(str(key).lower(), item) for key, item in value.items())
    return False


def _find_nearest(name: str, real_names: Iterable[str], min_similarity: float) -> str | None:
    matches = difflib.get_close_matches(name[:_MAX_COMPARED_CHARACTERS], list(real_names), n=1, cutoff=min_similarity)
    return matches[0] if matches else None


def _correct_typo(name: str, real_names: Iterable[str]) -> str | None:
    """Return the real name of which `name` is a typo, or None."""
    words = _split_words(name[:_MAX_COMPARED_CHARACTERS])
    candidates = [real_name for real_name in real_names if _is_typo_of_name(words, _split_words(real_name))]
    return _find_nearest(name, candidates, min_similarity=0)


def _split_words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", name)


def _is_typo_of_name(words: list[str], real_words: list[str]) -> bool:
    """Return whether the words are the real ones reordered, with one edit in all, or with a small typo in each."""
    if sorted(words) == sorted(real_words):
        return True
    has_same_word_count = len(words) == len(real_words)
    real_letters = "".join(real_words)
    # A short name is one letter away from ordinary words: "enabled" is no typo of "enable_pd".
    max_edits = 1 if has_same_word_count or len(real_letters) > 8 else 0
    if _is_within_edits("".join(words), real_letters, max_edits):
        return True
    return has_same_word_count and all(map(_is_typo_of_word, words, real_words))


def _is_typo_of_word(word: str, real_word: str) -> bool:
    """Return whether `word` is the real word, its start, or the real word with one wrong letter (two if it is long)."""
    if len(word) >= 4 and real_word.startswith(word):
        return True
    if len(real_word) >= 7:
        return _is_within_edits(word, real_word, max_edits=2)
    if len(real_word) >= 3:
        return _is_within_edits(word, real_word, max_edits=1)
    return word == real_word


def _is_within_edits(left: str, right: str, max_edits: int) -> bool:
    """Return whether so many edits make two texts equal. An edit adds, drops or changes a letter, or swaps two."""
    while left and right and left[0] == right[0]:
        left = left[1:]
        right = right[1:]
    if left == right:
        return True
    if max_edits == 0:
        return False
    remainders = [(left[1:], right), (left, right[1:]), (left[1:], right[1:])]  # after a drop, an addition, a change
    if left[:2] == right[:2][::-1]:
        remainders.append((left[2:], right[2:]))  # after a swap
    return any(_is_within_edits(left_rest, right_rest, max_edits - 1) for left_rest, right_rest in remainders)
