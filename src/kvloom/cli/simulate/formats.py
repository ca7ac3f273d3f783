"""Reads trace files: token ids or OpenAI requests, Mooncake's format, and RAGPulse's.

The fields of a file's first line show which format it has. docs/guides/sizing.md describes them.
"""

import reprlib
import sys
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from msgspec import Meta

from kvloom.cli import tokenizing
from kvloom.cli.simulate.json_lines import JsonObject, as_object, read_field, read_json_lines
from kvloom.cli.simulate.trace import PrefixKeyTable, Trace, TraceRequest
from kvloom.cli.tokenizing import Tokenizer
from kvloom.core.keys import DEFAULT_CHUNK_SIZE, chunk_keys, root_key
from kvloom.core.model import UNIDENTIFIED_MODEL
from kvloom.core.parsing import did_you_mean
from kvloom.core.prompt import MAX_TOKEN_ID, MAX_TOKENS, Prompt

TokenId = Annotated[int, Meta(ge=0, le=MAX_TOKEN_ID)]
TokenCount = Annotated[int, Meta(ge=0, le=MAX_TOKENS)]
SegmentId = Annotated[int, Meta(ge=0)]
Timestamp = Annotated[float, Meta(ge=-sys.float_info.max, le=sys.float_info.max)]  # any finite number

TOKEN_ID_FIELDS = ("tokens", "token_ids", "input_ids", "prompt_token_ids")
PROMPT_FIELDS = (*TOKEN_ID_FIELDS, "messages", "prompt")
MOONCAKE_BLOCK_TOKENS = 512
RAGPULSE_TRACE_FILE = "0_trace.jsonl"


class _LengthFile(NamedTuple):
    """A file of RAGPulse's, which gives the length of each segment that has one role."""

    name: str
    id_field: str


# By role, in the order in which the roles stand in a prompt.
_RAGPULSE_LENGTH_FILES = {
    "sys_prompt": _LengthFile("1_sys_prompt.jsonl", "sys_prompt_id"),
    "passages_ids": _LengthFile("2_passages.jsonl", "passage_id"),
    "history": _LengthFile("3_history.jsonl", "history_id"),
    "web_search": _LengthFile("5_web_search.jsonl", "web_search_id"),
    "user_input": _LengthFile("4_user_input.jsonl", "user_input_id"),
}


def read_trace(path: Path, tokenizer: Tokenizer = None, chunk_size: int | None = None) -> Trace:
    """Read a trace from a file, or from RAGPulse's folder. Requests with text need a tokenizer."""
    if path.is_dir():
        path = _find_file(path, RAGPULSE_TRACE_FILE)
    parser = _TraceParser(path.parent, tokenizer, chunk_size)
    lines = read_json_lines(path, parser.parse_line)
    if not any(line.request.num_tokens for line in lines):
        raise ValueError(f"{path} has no request with any tokens")
    if all(line.timestamp is not None for line in lines):
        lines.sort(key=lambda line: line.timestamp or 0)
    assert parser.format is not None
    return Trace(parser.format.name, [line.request for line in lines], parser.format.chunk_size)


class _TokensFormat:
    """Token ids, or an OpenAI request. Such a trace is replayed in the order of its lines."""

    name = "tokens"
    has_timestamps = False

    def __init__(self, tokenizer: Tokenizer, chunk_size: int | None) -> None:
        self.chunk_size = chunk_size or DEFAULT_CHUNK_SIZE
        self._tokenizer = tokenizer

    def parse(self, fields: JsonObject) -> TraceRequest:
        # The model's name stands in for a LoRA adapter, so that it keeps requests apart in the same way.
        adapter = _optional_text(fields, "model")
        prompt = Prompt(self._token_ids(fields), adapter=adapter, salt=_optional_text(fields, "cache_salt"))
        keys = chunk_keys(prompt, UNIDENTIFIED_MODEL, self.chunk_size)
        return TraceRequest(
            num_tokens=len(prompt),
            keys=keys,
            entry_tokens=[self.chunk_size] * len(keys),
            packed_tokens=bytes(prompt.token_bytes),
            root_key=root_key(prompt, UNIDENTIFIED_MODEL, self.chunk_size),
        )

    def _token_ids(self, fields: JsonObject) -> list[int]:
        if name := _find_token_id_field(fields):
            token_ids: list[int] = read_field(fields, name, list[TokenId])
            return token_ids
        if self._tokenizer is None:
            raise ValueError("a request with text needs a tokenizer; give the model's with --tokenizer")
        if isinstance(fields.get("messages"), list):
            fields["messages"] = [_normalise_message(message) for message in fields["messages"]]
        return tokenizing.tokenize_request(fields, self._tokenizer)


class _MooncakeFormat:
    """`input_length`, and `hash_ids` with an id for each block. An id stands for the whole prefix up to its block."""

    name = "mooncake"
    has_timestamps = True

    def __init__(self, chunk_size: int | None) -> None:
        self.chunk_size = chunk_size or MOONCAKE_BLOCK_TOKENS
        self._key_table = PrefixKeyTable()

    def parse(self, fields: JsonObject) -> TraceRequest:
        num_tokens = read_field(fields, "input_length", TokenCount)
        hash_ids = read_field(fields, "hash_ids", list[int])
        num_full_blocks = num_tokens // self.chunk_size
        if len(hash_ids) not in (num_full_blocks, num_full_blocks + 1):
            raise ValueError(
                f"{len(hash_ids)} hash_ids do not fit an input_length of {num_tokens} in blocks of {self.chunk_size} "
                "tokens; if the trace's blocks have another size, give it with --chunk-size"
            )
        keys = self._key_table.keys_for(hash_ids[:num_full_blocks])
        return TraceRequest(num_tokens, keys, entry_tokens=[self.chunk_size] * num_full_blocks)


class _RagPulseFormat:
    """`hash_ids` with the ids of a prompt's segments, by role. Each segment is one entry, however short it is."""

    name = "ragpulse"
    has_timestamps = True
    chunk_size = 0

    def __init__(self, folder: Path, chunk_size: int | None) -> None:
        if chunk_size:
            raise ValueError("a RAGPulse trace has segments of its own sizes; leave out --chunk-size")
        self._folder = folder
        self._key_table = PrefixKeyTable()
        self._lengths: dict[str, dict[int, int]] = {}  # by role, and then by segment id
        self._content_ids: dict[tuple[str, int], int] = {}  # by role and segment id

    def parse(self, fields: JsonObject) -> TraceRequest:
        ids_by_role = as_object("hash_ids", fields["hash_ids"])
        if unknown_roles := ids_by_role.keys() - _RAGPULSE_LENGTH_FILES.keys():
            role = min(unknown_roles)
            suggestion = did_you_mean(role, _RAGPULSE_LENGTH_FILES)
            raise ValueError(f"unknown role {reprlib.repr(role)} in hash_ids; {suggestion}")

        content_ids = []
        entry_tokens = []
        for role in _RAGPULSE_LENGTH_FILES:
            if ids_by_role.get(role) is None:
                continue
            for segment_id in read_field(ids_by_role, role, list[SegmentId]):
                length = self._segment_length(role, segment_id)
                if length:
                    content_ids.append(self._content_ids.setdefault((role, segment_id), len(self._content_ids)))
                    entry_tokens.append(length)
        keys = self._key_table.keys_for(content_ids)
        return TraceRequest(sum(entry_tokens), keys, entry_tokens, content_ids=content_ids)

    def _segment_length(self, role: str, segment_id: int) -> int:
        """Return a segment's length in tokens. A role's file is read when its first segment is needed."""
        length_file = _RAGPULSE_LENGTH_FILES[role]
        if role not in self._lengths:
            self._lengths[role] = self._read_lengths(length_file)
        if segment_id not in self._lengths[role]:
            raise ValueError(f"{length_file.name} gives no length for the id {reprlib.repr(segment_id)}")
        return self._lengths[role][segment_id]

    def _read_lengths(self, length_file: _LengthFile) -> dict[int, int]:
        lengths: dict[int, int] = {}

        def add_segment(value: Any) -> None:
            fields = as_object("a segment", value)
            segment_id = read_field(fields, length_file.id_field, SegmentId)
            length = read_field(fields, "token_length", TokenCount)
            if lengths.setdefault(segment_id, length) != length:
                raise ValueError(f"the id {reprlib.repr(segment_id)} had the length {lengths[segment_id]} before")

        read_json_lines(_find_file(self._folder, length_file.name), add_segment)
        return lengths


_TraceFormat = _TokensFormat | _MooncakeFormat | _RagPulseFormat


class _TraceLine(NamedTuple):
    timestamp: float | None
    request: TraceRequest


class _TraceParser:
    """Parses the lines of one file, which must all have the format of the first."""

    def __init__(self, folder: Path, tokenizer: Tokenizer, chunk_size: int | None) -> None:
        self.format: _TraceFormat | None = None
        self._folder = folder
        self._tokenizer = tokenizer
        self._chunk_size = chunk_size

    def parse_line(self, value: Any) -> _TraceLine:
        fields = {"tokens": value} if isinstance(value, list) else as_object("a request", value)
        if isinstance(fields.get("body"), dict):  # a line of one of OpenAI's batch files
            fields = as_object("'body'", fields["body"])

        format_name = _detect_format(fields)
        if self.format is None:
            self.format = self._make_format(format_name)
        if format_name != self.format.name:
            raise ValueError(
                f"it is in the format {format_name!r}, but the lines before it are in {self.format.name!r}"
            )

        timestamp = None
        if self.format.has_timestamps and fields.get("timestamp") is not None:
            timestamp = read_field(fields, "timestamp", Timestamp)
        return _TraceLine(timestamp, self.format.parse(fields))

    def _make_format(self, name: str) -> _TraceFormat:
        if name == _RagPulseFormat.name:
            return _RagPulseFormat(self._folder, self._chunk_size)
        if name == _MooncakeFormat.name:
            return _MooncakeFormat(self._chunk_size)
        return _TokensFormat(self._tokenizer, self._chunk_size)


def _detect_format(fields: JsonObject) -> str:
    if isinstance(fields.get("hash_ids"), dict):
        return _RagPulseFormat.name
    if fields.get("hash_ids") is not None:
        return _MooncakeFormat.name
    if any(fields.get(name) is not None for name in PROMPT_FIELDS):
        return _TokensFormat.name
    raise ValueError(f"a request needs one of the fields hash_ids, {', '.join(PROMPT_FIELDS)}")


def _find_token_id_field(fields: JsonObject) -> str | None:
    """Return the name of the field that has the request's token ids, or None if the request must be tokenised."""
    for name in TOKEN_ID_FIELDS:
        if fields.get(name) is not None:
            return name
    # A list of one item may be a batch with one text.
    prompt = fields.get("prompt")
    if fields.get("messages") is None and isinstance(prompt, list) and len(prompt) > 1 and str(prompt[0]).isdecimal():
        return "prompt"
    return None


def _normalise_message(value: Any) -> JsonObject:
    message = as_object("a message", value)
    message["role"] = str(read_field(message, "role", Any)).strip().lower()
    return message


def _optional_text(fields: JsonObject, name: str) -> str | None:
    value = fields.get(name)
    return None if value is None else str(value)


def _find_file(folder: Path, name: str) -> Path:
    """Return the path of the file that has this name in any letter case, or where it should have been."""
    for path in sorted(folder.glob("*")):
        if path.name.lower() == name:
            return path
    return folder / name
