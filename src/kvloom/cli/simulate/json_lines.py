"""Reads a JSON Lines or JSON file in UTF-8. Whatever is wrong is a ValueError that names the file and the line.

It accepts what export tools write: byte-order marks, blank lines, field names in any case, and quoted numbers.
"""

import io
import re
import reprlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from kvloom.core.parsing import format_size

T = TypeVar("T")
JsonObject = dict[str, Any]

MAX_FILE_BYTES = 1 << 29
MAX_LINE_CHARACTERS = 1 << 27
MAX_DEPTH = 64  # of nested lists and objects

# A file whose first line is one opening bracket has one value, indented over many lines.
_OPEN_FIRST_LINE = re.compile(rb"(?:\xef\xbb\xbf)?\s*[\[{][ \t]*\r?\n")


def read_json_lines(path: Path, parse: Callable[[Any], T]) -> list[T]:
    """Return what `parse` makes of the JSON value on each line that is not blank, or of the file's one value."""
    content = _read_file(path)
    is_one_value = _OPEN_FIRST_LINE.match(content)
    results = []
    for number, raw_line in enumerate([content] if is_one_value else io.BytesIO(content), start=1):
        place = path if is_one_value else f"{path}, line {number}"
        try:
            # Each line is decoded alone, because files that were concatenated have a byte-order mark each.
            line = raw_line.decode("utf-8-sig").strip()
            if line:
                results.append(parse(_decode_json(line)))
        except UnicodeDecodeError:
            raise ValueError(f"{place}: it is not UTF-8 text") from None
        except ValueError as error:
            raise ValueError(f"{place}: {error}") from None
    return results


def as_object(description: str, value: Any) -> JsonObject:
    """Check that the value is a JSON object, and return it with its field names in lower case."""
    if not isinstance(value, dict):
        raise ValueError(f"{description} must be an object, not {reprlib.repr(value)}")
    fields: JsonObject = {}
    for given_name, field_value in value.items():
        name = given_name.strip().lower()
        if name in fields:
            raise ValueError(f"{description} has {reprlib.repr(name)} twice, in different letter case")
        fields[name] = field_value
    return fields


def read_field(fields: JsonObject, name: str, field_type: Any) -> Any:
    """Return a required field as this msgspec type. A number may be quoted, and an integer may end in `.0`."""
    value = fields.get(name)
    if value is None:
        raise ValueError(f"{name!r} is missing")
    try:
        return msgspec.convert(value, field_type, strict=False)
    except msgspec.ValidationError as error:
        raise ValueError(f"bad value {reprlib.repr(value)} for {name!r}: {error}") from None


def read_optional_field(fields: JsonObject, name: str, field_type: Any) -> Any:
    """Return a field as `read_field` does, or None if it is missing."""
    return None if fields.get(name) is None else read_field(fields, name, field_type)


def read_optional_text(fields: JsonObject, name: str) -> str | None:
    """Return a name or an id as text, or None if it is missing."""
    value = fields.get(name)
    return None if value is None else str(value)


def _read_file(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    if len(content) > MAX_FILE_BYTES:
        raise ValueError(f"cannot read {path}: it is larger than {format_size(MAX_FILE_BYTES)}; replay a part of it")
    return content


def _decode_json(line: str) -> Any:
    if len(line) > MAX_LINE_CHARACTERS:
        raise ValueError(f"it is longer than {MAX_LINE_CHARACTERS:,} characters")
    too_deep = ValueError(f"it is nested more than {MAX_DEPTH} deep")
    try:
        value = msgspec.json.decode(line)
    except RecursionError:
        raise too_deep from None
    except msgspec.DecodeError as error:
        raise ValueError(f"it is not one JSON value ({error}); write each request on a line of its own") from None
    # Counting the brackets first spares most lines a walk over all their token ids.
    if line.count("[") + line.count("{") > MAX_DEPTH and _is_deeper_than(MAX_DEPTH, value):
        raise too_deep
    return value


def _is_deeper_than(depth: int, value: Any) -> bool:
    if not isinstance(value, dict | list):
        return False
    if depth == 0:
        return True
    children = value.values() if isinstance(value, dict) else value
    if {dict, list}.isdisjoint(map(type, children)):  # which is quick for a long list of ids
        return False
    return any(_is_deeper_than(depth - 1, child) for child in children)
