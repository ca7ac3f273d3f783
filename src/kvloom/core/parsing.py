"""Plain values as callers and people give them. Each check raises a ValueError that names the cause.

The JSON body of an HTTP request or a command.
"""

import codecs
import difflib
import itertools
import math
import operator
import os
import re
import reprlib
from collections.abc import Iterable, Sized
from decimal import Decimal
from typing import Any, TypeVar

import msgspec

T = TypeVar("T")

_UNITS = {"": 1, "b": 1}
for _power, _letter in enumerate("kmgt", start=1):
    _UNITS |= {f"{_letter}b": 1000**_power, f"{_letter}ib": 1024**_power, f"{_letter}i": 1024**_power}
_DAY = 86_400
_SECONDS: dict[str, Decimal | int] = {"ms": Decimal("0.001"), "": 1, "s": 1, "m": 60, "h": 3600, "d": _DAY}
_DURATION = re.compile(r"\+?(?P<number>(\d{1,20}(\.\d{0,30})?|\.\d{1,30})(e[+-]?\d{1,3})?)\s*(?P<unit>ms|[smhd]?)")
_TRUTH = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)


def whole_number(name: str, value: Any, least: int = 0, most: int = 2**63 - 1) -> int:
    try:
        number = None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        number = None
    if number is None:
        raise ValueError(f"{name} must be a whole number, not {reprlib.repr(value)}")
    if not least <= number <= most:
        bound = f"at least {least}" if number < least else f"at most {most}"
        raise ValueError(f"{name} must be {bound}, not {number}")
    return number


def check_length(name: str, items: object, most: int) -> None:
    """Refuse a collection of more than `most` items. A range or a broadcast array takes no memory until it is read."""
    try:
        too_long = isinstance(items, Sized) and len(items) > most
    except OverflowError:  # a range can be longer than `len` can say
        too_long = True
    if too_long:
        raise ValueError(f"too many {name}; the limit is {most}")


def bounded_list(name: str, items: Iterable[T], most: int) -> list[T]:
    """Return `items` as a list, or refuse them if there are more than `most`. They may be endless."""
    check_length(name, items, most)
    listed = list(itertools.islice(items, most + 1))
    check_length(name, listed, most)
    return listed


def text(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise ValueError(f"{name} must be a string, not {type(value).__name__}")
    return value


def expect(name: str, value: object, kind: type[T]) -> T:
    if not isinstance(value, kind):
        raise ValueError(f"{name} must be a kvloom.{kind.__name__}, not {type(value).__name__}")
    return value


def did_you_mean(word: str, known: Iterable[str], others: Iterable[str] = ()) -> str:
    """One of `others` is named only if it is very near."""
    names = sorted(known)
    near = difflib.get_close_matches(word[:100], sorted(others), n=1, cutoff=0.8)
    close = difflib.get_close_matches(word[:100], names + near, n=1, cutoff=0.5)
    return f"did you mean {close[0]!r}?" if close else f"choose from {', '.join(names)}"


def brief(error: BaseException) -> str:
    """For a library's error, which may quote all of its input."""
    return words if len(words := str(error)) <= 400 else f"{words[:200]} … {words[-200:]}"


def unique_names(pairs: Iterable[tuple[str, T]]) -> dict[str, T]:
    found: dict[str, T] = {}
    for name, value in pairs:
        if name in found:
            raise ValueError(f"{name[:100]!r} is given twice")
        found[name] = value
    return found


def parse_count(value: object, most: int) -> int:
    if isinstance(value, str | float):
        if not (whole := re.fullmatch(r"([+-]?\d{1,20})(\.0)?", str(value).strip())):
            raise ValueError("it must be a whole number")  # the caller knows whether it may be quoted
        value = int(whole[1])
    return whole_number("it", value, 1, most)


def parse_size(value: object) -> int:
    """Bytes, from a number or text such as "4GiB" or "1.5 gb". GB is 10^9 and GiB is 2^30."""
    match = re.fullmatch(r"(\d{1,20}(?:\.\d{0,20})?|\.\d{1,20})\s*([a-z]*)", str(value).strip().lower())
    if match and len(match[2]) == 1 and f"{match[2]}b" in _UNITS:
        number, letter = match[1], match[2].upper()
        raise ValueError(f"the unit is ambiguous; write {number}{letter}iB or {number}{letter}B")
    if not match or match[2] not in _UNITS:
        raise ValueError("write a positive size such as 4GiB, 500MB or a number of bytes")
    size = int(Decimal(match[1]) * _UNITS[match[2]])
    if size < 4096:
        raise ValueError("a size must be at least 4KiB, and a bare number means bytes; add a unit such as GiB")
    return whole_number("a size", size)


def parse_duration(value: object, least: float, most: float) -> float:
    """Return the seconds of a number, or of a text such as "1500ms", "90s", "30m", "1.1h" or "7d".

    Like every setting's parser, it accepts its own result, which may be passed on and parsed again.
    """
    match = _DURATION.fullmatch(str(value).strip().lower())
    if not match:
        raise ValueError("write a number of seconds, or a time such as 500ms, 90s, 30m, 12h or 7d")
    seconds = float(Decimal(match["number"]) * _SECONDS[match["unit"]])
    if not least <= seconds <= most:
        raise ValueError(f"write a time from {_format_duration(least)} to {_format_duration(most)}")
    return seconds


def parse_seconds(value: object) -> float:
    """Parse how long something may wait."""
    return parse_duration(value, least=1e-9, most=_DAY)


def parse_lifetime(value: object) -> float:
    """Parse how long something is kept."""
    return parse_duration(value, least=1, most=365_000 * _DAY)


def _format_duration(seconds: float) -> str:
    return f"{seconds / _DAY:g}d" if seconds >= _DAY else f"{seconds:g}s"


def split_endpoint(endpoint: str) -> tuple[str, int]:
    """Of a HOST:PORT that has been checked."""
    name, _, port = endpoint.rpartition(":")
    return name.strip("[]"), int(port)


def parse_share(value: object) -> float:
    match = re.fullmatch(r"([\d.e+-]{1,30})\s*(%?)", str(value).strip().lower())
    try:
        share = float(match[1]) / (100 if match[2] else 1) if match else math.nan
    except ValueError:
        share = math.nan
    if not 0 <= share <= 1:
        raise ValueError("write a number from 0 to 1, such as 0.15 or 15%")
    return share


def parse_switch(value: object) -> bool:
    truth = _TRUTH.get(str(value).strip().lower())
    if truth is None:
        raise ValueError("write true or false")
    return truth


def parse_choice(value: object, *choices: str) -> str:
    word = str(value).strip().lower()
    if word not in choices:
        raise ValueError(did_you_mean(word, choices))
    return word


def read_text_file(path: str | os.PathLike[str], most_bytes: int) -> str:
    """UTF-8 with or without a byte-order mark, or UTF-16 with one."""
    with open(path, "rb") as source:
        raw = source.read(most_bytes + 1)
    if len(raw) > most_bytes:
        raise ValueError(f"it is larger than {format_size(most_bytes)}")
    return raw.decode("utf-16" if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")


def format_size(size: int) -> str:
    for unit in ("TiB", "GiB", "MiB", "KiB"):
        if size >= (scale := _UNITS[unit.lower()]):
            return f"{round(size / scale, 2):g} {unit}"
    return f"{size} B"


MAX_MARKS = 1 << 18  # an empty list takes three bytes to write, and sixty to keep


def read_object(body: bytes) -> dict[str, Any]:
    if body.count(b"[") + body.count(b"{") + body.count(b'"') // 2 > MAX_MARKS:
        raise ValueError(f"the body has over {MAX_MARKS} strings, lists and objects")
    try:
        return msgspec.json.decode(body.decode("utf-8-sig").strip() or "{}", type=dict[str, Any])
    except (ValueError, msgspec.MsgspecError, RecursionError) as error:
        raise ValueError(f"the body is not a JSON object: {error}") from None
