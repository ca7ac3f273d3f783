"""JSON Lines as people and their tools save them. Each fault is a ValueError that names the file and the line."""

import re
import reprlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from kvloom.core.parsing import format_size, read_text_file, whole_number

T = TypeVar("T")

MAX_FILE_BYTES = 1 << 29
MAX_LINE = 1 << 24  # characters
MAX_DEPTH = 64  # of lists and objects
_LINE = re.compile(r"([^\r\n]*)(?:\r\n?|\n|\Z)")
_WHOLE = re.compile(r"\s*([+-]?\d{1,20})(?:\.0*)?\s*")


def read_lines(path: Path, parse: Callable[[Any], T]) -> list[T]:
    """What `parse` makes of the value on each line that is not blank."""
    results = []
    for number, match in enumerate(_LINE.finditer(_read(path)), start=1):
        try:
            if line := match[1].lstrip("\ufeff").strip():  # files that were joined have a mark each
                results.append(parse(_decode(line)))
        except ValueError as error:
            raise ValueError(f"{path}, line {number}: {error}") from None
    return results


def fields(name: str, value: Any) -> dict[str, Any]:
    """An object, with its own names in lower case."""
    if not isinstance(value, dict):
        raise ValueError(f"{name} must be an object, not {reprlib.repr(value)}")
    lowered: dict[str, Any] = {}
    for key, item in value.items():
        if (key := key.strip().lower()) in lowered:
            raise ValueError(f"{name} has {reprlib.repr(key)} twice, in different letter case")
        lowered[key] = item
    return lowered


def needed(record: dict[str, Any], name: str) -> Any:
    if record.get(name) is None:
        raise ValueError(f"{name!r} is missing")
    return record[name]


def integer(name: str, value: Any, least: int = 0, most: int = 2**64 - 1) -> int:
    """It may be quoted, or end in `.0`."""
    if isinstance(value, str) and (match := _WHOLE.fullmatch(value)):
        value = int(match[1])
    elif isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        value = int(value)
    return whole_number(name, value, least, most)


def integers(name: str, values: Any, least: int = 0, most: int = 2**64 - 1) -> list[int]:
    if not isinstance(values, list):
        raise ValueError(f"{name} must be a list of whole numbers, not {reprlib.repr(values)}")
    if set(map(type, values)) == {int} and least <= min(values) and max(values) <= most:
        return values
    return [integer(f"item {at} of {name}", value, least, most) for at, value in enumerate(values, start=1)]


def _read(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise ValueError(f"it is larger than {format_size(MAX_FILE_BYTES)}; replay a part of it")
        return read_text_file(path, MAX_FILE_BYTES)
    except UnicodeDecodeError as error:
        number = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path}, line {number}: it is not UTF-8 text") from None
    except (OSError, ValueError) as error:
        raise ValueError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None


def _decode(line: str) -> Any:
    if len(line) > MAX_LINE:
        raise ValueError(f"it is longer than {MAX_LINE:,} characters")
    try:
        value = msgspec.json.decode(line)
        too_deep = line.count("[") + line.count("{") > MAX_DEPTH and _too_deep(value)
    except RecursionError:
        too_deep = True
    except msgspec.DecodeError as error:
        raise ValueError(f"it is not one JSON value ({error}); write each request on a line of its own") from None
    if too_deep:
        raise ValueError(f"it is nested more than {MAX_DEPTH} deep")
    return value


def _too_deep(value: Any) -> bool:
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(MAX_DEPTH):
        items = (item for outer in level for item in (outer.values() if isinstance(outer, dict) else outer))
        level = [item for item in items if isinstance(item, dict | list)]
    return bool(level)
