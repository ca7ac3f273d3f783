"""Validation and parsing of input: Python arguments, the values of settings, files and JSON bodies.

Bad input raises a ValueError that names the cause. The parser of a setting leaves the setting's name and value out of
its error, as only its caller knows the name, and whether the value is a secret.

Invariant: the parser of a setting accepts its own result, which may be passed to another process and parsed again.
"""

import difflib
import itertools
import operator
import os
import re
import reprlib
from collections.abc import Iterable, Sized
from decimal import Decimal
from typing import Any, TypeVar

import msgspec

T = TypeVar("T")

MAX_JSON_OBJECTS = 1 << 18  # strings, lists and objects in a body. An empty list is 3 bytes of JSON, and 60 of RAM.
_MAX_QUOTED_CHARACTERS = 100
_MAX_ERROR_CHARACTERS = 400

_MIN_SIZE_BYTES = 4096
_SIZE_PATTERN = re.compile(r"(?P<number>\d{1,20}(\.\d{0,20})?|\.\d{1,20})\s*(?P<unit>[a-z]*)")
_BYTES_PER_UNIT = (
    {"": 1, "b": 1}
    | {"kb": 10**3, "mb": 10**6, "gb": 10**9, "tb": 10**12}
    | {"kib": 2**10, "mib": 2**20, "gib": 2**30, "tib": 2**40}
    | {"ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}  # as Kubernetes writes them
)

_SECONDS_PER_DAY = 86_400
_DURATION_PATTERN = re.compile(
    r"\+?(?P<number>(\d{1,20}(\.\d{0,30})?|\.\d{1,30})(e[+-]?\d{1,3})?)\s*(?P<unit>ms|[smhd]?)"
)
_SECONDS_PER_UNIT: dict[str, Decimal | int] = {
    "": 1,
    "ms": Decimal("0.001"),
    "s": 1,
    "m": 60,
    "h": 3600,
    "d": _SECONDS_PER_DAY,
}


# Python arguments. `name` is what the error calls the argument.


def check_int(name: str, value: Any, minimum: int = 0, maximum: int = 2**63 - 1) -> int:
    """Check that `value` is an integer within the bounds, and return it as an int.

    The integers of numpy and torch pass. A bool does not.
    """
    try:
        number = None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        number = None
    if number is None:
        raise ValueError(f"{name} must be a whole number, not {reprlib.repr(value)}")
    if number < minimum:
        raise ValueError(f"{name} must be at least {minimum}, not {number}")
    if number > maximum:
        raise ValueError(f"{name} must be at most {maximum}, not {number}")
    return number


def check_str(name: str, value: object) -> str:
    """Check that `value` is a string, and return it."""
    if not isinstance(value, str):
        raise ValueError(f"{name} must be a string, not {type(value).__name__}")
    return value


def check_type(name: str, value: object, expected_type: type[T]) -> T:
    """Check that `value` is an instance of one of kvloom's public classes, and return it."""
    if not isinstance(value, expected_type):
        raise ValueError(f"{name} must be a kvloom.{expected_type.__name__}, not {type(value).__name__}")
    return value


def check_length(name: str, items: object, max_length: int) -> None:
    """Refuse a collection of more than `max_length` items. One that has no length passes.

    Call it before reading the items: a range or a broadcast array takes no memory until it is read.
    """
    try:
        is_too_long = isinstance(items, Sized) and len(items) > max_length
    except OverflowError:  # A range can be longer than `len` can say.
        is_too_long = True
    if is_too_long:
        raise ValueError(f"too many {name}; the limit is {max_length}")


def bounded_list(name: str, items: Iterable[T], max_length: int) -> list[T]:
    """Return `items` as a list, or refuse them if there are more than `max_length`. The iterable may be endless."""
    check_length(name, items, max_length)
    result = list(itertools.islice(items, max_length + 1))
    check_length(name, result, max_length)
    return result


# The values of settings, which come as text from a flag or a variable, or as any type from YAML, JSON or Python.


def parse_count(value: object, maximum: int) -> int:
    """Parse a whole number from 1 to `maximum`."""
    if isinstance(value, str | float):
        match = re.fullmatch(r"(?P<digits>[+-]?\d{1,20})(\.0)?", str(value).strip())
        if not match:
            raise ValueError("it must be a whole number")
        value = int(match["digits"])
    return check_int("it", value, 1, maximum)


def parse_size(value: object) -> int:
    """Parse a size in bytes, from a number or text such as "4GiB" or "1.5 gb". GB is 10^9 and GiB is 2^30."""
    match = _SIZE_PATTERN.fullmatch(_normalise(value))
    if match and match["unit"] in ("k", "m", "g", "t"):
        written = match["number"] + match["unit"].upper()
        raise ValueError(f"the unit is ambiguous; write {written}iB or {written}B")
    if not match or match["unit"] not in _BYTES_PER_UNIT:
        raise ValueError("write a positive size such as 4GiB, 500MB or a number of bytes")
    size = int(Decimal(match["number"]) * _BYTES_PER_UNIT[match["unit"]])
    if size < _MIN_SIZE_BYTES:
        raise ValueError("a size must be at least 4KiB, and a bare number means bytes; add a unit such as GiB")
    return check_int("a size", size)


def parse_timeout(value: object) -> float:
    """Parse how long something may wait, in seconds. It is more than zero, and at most a day."""
    return _parse_duration(value, min_seconds=1e-9, max_seconds=_SECONDS_PER_DAY)


def parse_ttl(value: object) -> float:
    """Parse how long something is kept, in seconds. It is at least a second."""
    return _parse_duration(value, min_seconds=1, max_seconds=365_000 * _SECONDS_PER_DAY)


def _parse_duration(value: object, min_seconds: float, max_seconds: float) -> float:
    """Parse a duration in seconds, from a number or text such as "1500ms", "90s", "30m", "1.1h" or "7d"."""
    match = _DURATION_PATTERN.fullmatch(_normalise(value))
    if not match:
        raise ValueError("write a number of seconds, or a time such as 500ms, 90s, 30m, 12h or 7d")
    seconds = float(Decimal(match["number"]) * _SECONDS_PER_UNIT[match["unit"]])
    if not min_seconds <= seconds <= max_seconds:
        raise ValueError(f"write a time from {_format_duration(min_seconds)} to {_format_duration(max_seconds)}")
    return seconds


def parse_fraction(value: object) -> float:
    """Parse a fraction from 0 to 1, which may be written as a percentage."""
    advice = "write a number from 0 to 1, such as 0.15 or 15%"
    match = re.fullmatch(r"(?P<number>[\d.e+-]{1,30})\s*(?P<percent>%?)", _normalise(value))
    if not match:
        raise ValueError(advice)
    try:
        fraction = float(match["number"])
    except ValueError:
        raise ValueError(advice) from None
    if match["percent"]:
        fraction /= 100
    if not 0 <= fraction <= 1:
        raise ValueError(advice)
    return fraction


def parse_bool(value: object) -> bool:
    """Parse a boolean: true or false, yes or no, on or off, 1 or 0."""
    word = _normalise(value)
    if word in ("true", "yes", "on", "1"):
        return True
    if word in ("false", "no", "off", "0"):
        return False
    raise ValueError("write true or false")


def parse_choice(value: object, *choices: str) -> str:
    """Return the one of `choices` that `value` names, in any case."""
    word = _normalise(value)
    if word not in choices:
        raise ValueError(did_you_mean(word, choices))
    return word


def split_endpoint(endpoint: str) -> tuple[str, int]:
    """Split a HOST:PORT that has been validated. An IPv6 host loses its brackets."""
    host, _, port = endpoint.rpartition(":")
    return host.strip("[]"), int(port)


def _normalise(value: object) -> str:
    return str(value).strip().lower()


# Files and JSON.


def read_text_file(path: str | os.PathLike[str], max_bytes: int) -> str:
    """Read a text file of at most `max_bytes`, in UTF-8 with or without a byte-order mark."""
    with open(path, "rb") as file:
        content = file.read(max_bytes + 1)
    if len(content) > max_bytes:
        raise ValueError(f"it is larger than {format_size(max_bytes)}")
    return content.decode("utf-8-sig")


def parse_json_body(body: bytes) -> dict[str, Any]:
    """Parse the body of an HTTP request or a command, which must be a JSON object. An empty body counts as `{}`."""
    # An estimate from the raw bytes, so that a hostile body is refused before it takes any memory.
    num_objects = body.count(b"[") + body.count(b"{") + body.count(b'"') // 2
    if num_objects > MAX_JSON_OBJECTS:
        raise ValueError(f"the body has over {MAX_JSON_OBJECTS} strings, lists and objects")
    try:
        return msgspec.json.decode(body.decode("utf-8-sig").strip() or "{}", type=dict[str, Any])
    except (ValueError, msgspec.MsgspecError, RecursionError) as error:
        raise ValueError(f"the body is not a JSON object: {error}") from None


def dict_without_duplicates(pairs: Iterable[tuple[str, T]]) -> dict[str, T]:
    """Return the pairs as a dict, or refuse them if a name is given twice."""
    values: dict[str, T] = {}
    for name, value in pairs:
        if name in values:
            raise ValueError(f"{name[:_MAX_QUOTED_CHARACTERS]!r} is given twice")
        values[name] = value
    return values


# Text for messages.


def did_you_mean(word: str, known: Iterable[str], others: Iterable[str] = ()) -> str:
    """Return a hint for a misspelt word: the closest of the `known` words, or else a list of them all.

    One of `others` is suggested only if it is very close, and is never listed.
    """
    word = word[:_MAX_QUOTED_CHARACTERS]
    choices = sorted(known)
    candidates = choices + difflib.get_close_matches(word, sorted(others), n=1, cutoff=0.8)
    closest = difflib.get_close_matches(word, candidates, n=1, cutoff=0.5)
    if closest:
        return f"did you mean {closest[0]!r}?"
    return f"choose from {', '.join(choices)}"


def shorten_error(error: BaseException) -> str:
    """Return an error's message, without its middle if it is long. A library's error may quote all of its input."""
    message = str(error)
    if len(message) <= _MAX_ERROR_CHARACTERS:
        return message
    half = _MAX_ERROR_CHARACTERS // 2
    return f"{message[:half]} … {message[-half:]}"


def format_size(size: int) -> str:
    """Format a number of bytes for people, such as "1.5 GiB"."""
    for unit in ("TiB", "GiB", "MiB", "KiB"):
        unit_bytes = _BYTES_PER_UNIT[unit.lower()]
        if size >= unit_bytes:
            return f"{round(size / unit_bytes, 2):g} {unit}"
    return f"{size} B"


def _format_duration(seconds: float) -> str:
    if seconds >= _SECONDS_PER_DAY:
        return f"{seconds / _SECONDS_PER_DAY:g}d"
    return f"{seconds:g}s"
