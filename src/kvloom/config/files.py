"""Reads a YAML or JSON file of settings.

Invariant: no error quotes a line of the file, as any line may contain a credential.
"""

import json
from typing import Any, cast

import yaml

from kvloom.config.settings import LIST_SETTINGS, SETTING_SPECS, normalize_name, parse_path
from kvloom.core.parsing import dict_without_duplicates, format_size

MAX_FILE_BYTES = 64 << 10
MAX_DEPTH = 8  # of the lists and mappings in a value, which only some of LMCache's keys have
_NOT_A_MAPPING = "expected one list of `name: value` lines, or one JSON object with no comments"

Pairs = list[tuple[str, object]]


def read_settings_file(file: object) -> Pairs:
    """Return the file's names and values, in order. A name that a YAML file repeats is there twice."""
    try:
        with open(parse_path(file), "rb") as stream:
            content = stream.read(MAX_FILE_BYTES + 1)
        if len(content) > MAX_FILE_BYTES:
            raise ValueError(f"it is larger than {format_size(MAX_FILE_BYTES)}")
        return _parse(content)
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise ValueError(f"cannot read settings from {file}: {_describe(error)}") from None


def _parse(content: bytes) -> Pairs:
    """Parse JSON or YAML. Both libraries detect UTF-16 and a byte-order mark."""
    try:  # JSON goes first, because it may be indented with tabs, which YAML refuses
        document = json.loads(content, object_pairs_hook=dict_without_duplicates)
    except (json.JSONDecodeError, RecursionError):
        document = None
    if isinstance(document, dict):
        return list(document.items())

    documents = [pairs for pairs in yaml.load_all(content, _SettingsLoader) if pairs]  # a last `---` adds an empty one
    if len(documents) > 1:
        raise ValueError(_NOT_A_MAPPING)
    return documents[0] if documents else []


def _describe(error: Exception) -> str:
    if isinstance(error, OSError):
        return str(error.strerror)
    if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:  # its `str` would quote the line
        hint = "; indent with blanks, not tabs" if "'\\t'" in str(error.problem) else ""
        return f"line {error.problem_mark.line + 1}: {error.problem}{hint}"
    return str(error)


class _SettingsLoader(yaml.BaseLoader):
    """Loads a document as pairs, within the limits of a settings file.

    A BaseLoader expands no tag and leaves every scalar as text, so a value reads the same as in a variable.
    """

    _depth = 0

    def peek(self, index: int = 0) -> str:
        """Show the scanner a no-break space, as pasted from a web page, as the blank that it looks like."""
        character: str = super().peek(index)
        return " " if character == "\xa0" else character

    def scan_to_next_token(self) -> None:
        """Also skip tabs that do not indent. YAML allows those, but PyYAML by itself refuses them."""
        super().scan_to_next_token()
        while self.peek() == "\t" and self._skip_blanks_unless_they_indent():
            super().scan_to_next_token()

    def _skip_blanks_unless_they_indent(self) -> bool:
        """Move past the tabs and blanks that come next, and return whether it did."""
        length = 0
        while self.peek(length) in " \t":
            length += 1
        ends_line = self.peek(length) in "\0\r\n#"
        may_indent = self.allow_simple_key and not self.flow_level
        if may_indent and not ends_line:
            return False
        self.forward(length)
        return True

    def compose_node(self, parent: Any, index: Any) -> yaml.Node:
        """Refuse aliases and deep nesting, with which a small file could exhaust memory or the stack."""
        event = self.peek_event()  # type: ignore[no-untyped-call]
        if isinstance(event, yaml.AliasEvent):
            raise _error_at(event, "this is an alias; write the value itself")
        if isinstance(event, yaml.CollectionStartEvent) and self._depth > MAX_DEPTH:
            raise _error_at(event, f"a value may nest only {MAX_DEPTH} deep")
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node

    def construct_document(self, node: yaml.Node) -> Pairs:
        if node.value == "":
            return []
        if not isinstance(node, yaml.MappingNode):
            raise _error_at(node, _NOT_A_MAPPING)
        pairs = self._construct_named_values(node)
        for name_node, value_node in node.value:
            _check_shape(name_node.value, value_node)
        return pairs

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, object]:
        return dict_without_duplicates(self._construct_named_values(node))

    def construct_sequence(self, node: yaml.SequenceNode, deep: bool = False) -> list[object]:
        return [item for item in super().construct_sequence(node, deep) if item is not None]

    def construct_scalar(self, node: Any) -> Any:
        if node.style:  # quoted, or a block of text
            return node.value
        text = node.value.strip()  # YAML keeps Unicode's other blanks
        return None if text.lower() in ("", "~", "null") else text

    def _construct_named_values(self, node: yaml.MappingNode) -> Pairs:
        pairs = []
        for name_node, value_node in node.value:
            if not isinstance(name_node, yaml.ScalarNode):
                raise _error_at(name_node, _NOT_A_MAPPING)
            pairs.append((name_node.value, self.construct_object(value_node)))
        return pairs


def _check_shape(name: str, value: yaml.Node) -> None:
    """Refuse a list or a mapping as the value of one of kvloom's settings, except for a flat list where one is due."""
    setting = normalize_name(name)
    if setting not in SETTING_SPECS:
        return
    items = value.value if setting in LIST_SETTINGS and isinstance(value, yaml.SequenceNode) else [value]
    for item in items:
        if not isinstance(item, yaml.ScalarNode):
            raise _error_at(item, f"{name!r} takes one plain value")


def _error_at(place: yaml.Node | yaml.Event, problem: str) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=cast(yaml.Mark, place.start_mark))
