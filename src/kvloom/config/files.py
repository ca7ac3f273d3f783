"""A YAML or JSON file of settings, as pairs of a name and a value."""

import json
import re
from collections.abc import Iterator

import yaml

from kvloom.config.settings import FIELDS, parse_path
from kvloom.core.parsing import read_text_file, unique_names

MAX_FILE_BYTES = 64 << 10
MAX_DEPTH = 8
_NOT_PAIRS = "expected one list of `name: value` lines, or one JSON object with no comments"


def read_file(file: object) -> list[tuple[str, object]]:
    try:
        content = read_text_file(parse_path(file), MAX_FILE_BYTES)
        try:  # JSON first, as YAML refuses its tabs
            found = json.loads(content, object_pairs_hook=unique_names)
        except (json.JSONDecodeError, RecursionError):
            found = None
        return list(found.items() if isinstance(found, dict) else _yaml_pairs(content))
    except (OSError, ValueError, yaml.YAMLError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:  # its own text quotes the line
            reason = f"line {error.problem_mark.line + 1}: {error.problem}"
            reason += "; indent with blanks, not tabs" if "'\\t'" in str(error.problem) else ""
        raise ValueError(f"cannot read settings from {file}: {reason}") from None


def _yaml_pairs(content: str) -> Iterator[tuple[str, object]]:
    """Values stay text, so a file reads as variables do, and no tag or alias is ever expanded."""
    content = re.sub(r"(?m)[ \t\xa0]+(?=\r?$)|(?<=:)[\t\xa0]+", " ", content)  # YAML refuses these blanks
    events, read = yaml.parse(content, yaml.BaseLoader), False
    for event in events:
        if isinstance(event, yaml.MappingStartEvent) and not read:
            yield from _pairs(events, None, 0)
            read = True
        elif isinstance(event, yaml.NodeEvent) and getattr(event, "value", None) != "":
            raise _at(event, _NOT_PAIRS)


def _pairs(events: Iterator[yaml.Event], within: str | None, depth: int) -> Iterator[tuple[str, object]]:
    for key in _until_end(events):
        if not isinstance(key, yaml.ScalarEvent):
            raise _at(key, _NOT_PAIRS)
        yield key.value, _value(next(events), events, within or key.value, depth)


def _value(event: yaml.Event, events: Iterator[yaml.Event], name: str, depth: int) -> object:
    if isinstance(event, yaml.ScalarEvent):
        return None if not event.style and event.value.lower() in ("", "~", "null") else event.value
    nests = name.lower().replace("-", "_") not in FIELDS and depth < MAX_DEPTH  # as some of LMCache's keys do
    if isinstance(event, yaml.SequenceStartEvent) and (nests or (name.lower() == "remote" and not depth)):
        items = (_value(item, events, name, depth + 1) for item in _until_end(events))
        return [item for item in items if item is not None]
    if isinstance(event, yaml.MappingStartEvent) and nests:
        return unique_names(_pairs(events, name, depth + 1))
    if isinstance(event, yaml.AliasEvent):
        raise _at(event, f"{name!r} has an alias; write the value itself")
    raise _at(event, f"{name!r} takes one plain value")


def _until_end(events: Iterator[yaml.Event]) -> Iterator[yaml.Event]:
    while not isinstance(event := next(events), yaml.CollectionEndEvent):
        yield event


def _at(event: yaml.Event, why: str) -> ValueError:
    return ValueError(f"line {event.start_mark.line + 1 if event.start_mark else 1}: {why}")
