"""Reads trace files: token ids or text, Mooncake's format, RAGPulse's, and coding agents' conversations.

The fields of the first line show which format a trace has. docs/guides/sizing.md describes them.
"""

import contextlib
import json
import reprlib
import sys
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from msgspec import Meta

from kvloom.cli import tokenizing
from kvloom.cli.simulate.conversations import DEFAULT_SESSIONS, ConversationFormat, run_side_by_side
from kvloom.cli.simulate.json_lines import JsonObject, as_object, read_field, read_json_lines, read_optional_text
from kvloom.cli.simulate.recorded import RecordedFormat
from kvloom.cli.simulate.trace import PrefixKeyTable, TokenCount, Trace, TraceRequest
from kvloom.cli.tokenizing import Tokenizer
from kvloom.core.keys import DEFAULT_CHUNK_SIZE, chunk_keys, root_key
from kvloom.core.model import UNIDENTIFIED_MODEL
from kvloom.core.parsing import did_you_mean
from kvloom.core.prompt import MAX_TOKEN_ID, TOKEN_ID_BYTES, Prompt

TokenId = Annotated[int, Meta(ge=0, le=MAX_TOKEN_ID)]
SegmentId = Annotated[int, Meta(ge=0)]
Timestamp = Annotated[float, Meta(ge=-sys.float_info.max, le=sys.float_info.max)]  # any finite number

TOKEN_ID_FIELDS = ("tokens", "token_ids", "input_ids", "prompt_token_ids")
PROMPT_FIELDS = (*TOKEN_ID_FIELDS, "messages", "prompt", "input")
MOONCAKE_BLOCK_TOKENS = 512
RAGPULSE_TRACE_FILE = "0_trace.jsonl"
TRACE_SUFFIXES = (".json", ".jsonl", ".ndjson")  # of the files that are read from a folder
MAX_UNIX_SECONDS = 1e11  # a larger timestamp is in milliseconds, microseconds or nanoseconds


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


def read_trace(
    paths: Path | Sequence[Path],
    tokenizer: Tokenizer = None,
    chunk_size: int | None = None,
    num_sessions: int | None = None,
) -> Trace:
    """Read one trace from files and folders of one format. Requests with text need a tokenizer.

    The requests are sorted by time if all have one. `num_sessions` is how many sessions run at once.
    """
    paths = [paths] if isinstance(paths, Path) else paths
    files = {file.resolve(): file for path in paths for file in _list_trace_files(path)}  # each only once
    parser = _TraceParser(tokenizer, chunk_size)
    lines = [line for file in files.values() for line in parser.parse_file(file)]
    if not any(request.num_tokens for line in lines for request in line):
        raise ValueError(f"{', '.join(map(str, paths))} has no request with any tokens")

    assert parser.format is not None
    requests = [request for line in lines for request in line]
    if isinstance(parser.format, ConversationFormat):
        num_sessions = num_sessions or DEFAULT_SESSIONS
    elif num_sessions:
        lines = _group_by_session(requests)
    note: str | None
    if num_sessions:
        requests = run_side_by_side(lines, num_sessions)
        note = f"{min(num_sessions, len(lines)):,} of {len(lines):,} sessions run at once; --sessions sets that."
    else:
        note = _describe_missing_times(requests, len(files))

    trace = Trace(parser.format.name, _in_order_of_time(requests), parser.format.chunk_size, order_note=note)
    return parser.format.add_sizes(trace) if isinstance(parser.format, RecordedFormat) else trace


def _list_trace_files(path: Path) -> list[Path]:
    """Return the file itself, or a folder's trace files in the order of their names."""
    if not path.is_dir():
        return [path]
    if (ragpulse_file := _find_file(path, RAGPULSE_TRACE_FILE)).exists():
        return [ragpulse_file]
    visible_files = [file for file in sorted(path.glob("[!.]*")) if file.is_file()]
    files = [file for file in visible_files if file.suffix.lower() in TRACE_SUFFIXES]
    if not files:
        raise ValueError(f"the folder {path} has no file that ends in {', '.join(TRACE_SUFFIXES)}")
    return files


def _group_by_session(requests: list[TraceRequest]) -> list[list[TraceRequest]]:
    """Return each session's requests, in the order of time."""
    if any(request.session is None or request.time is None for request in requests):
        raise ValueError("--sessions is for agents' conversations, or requests that all have session_id and timestamp")
    sessions = defaultdict(list)
    for request in _in_order_of_time(requests):
        sessions[request.session].append(request)
    return list(sessions.values())


def _describe_missing_times(requests: list[TraceRequest], num_files: int) -> str | None:
    """Return a warning if the user may expect the requests to be merged by time, and they cannot be."""
    num_missing = sum(request.time is None for request in requests)
    if not num_missing or (num_missing == len(requests) and num_files == 1):
        return None
    return (
        f"With no timestamp on {num_missing:,} of {len(requests):,} requests, "
        "all are replayed in the order of their files and lines."
    )


def _in_order_of_time(requests: list[TraceRequest]) -> list[TraceRequest]:
    """Sort the requests, and count time from the first. If one has no time, keep their order and drop all times."""
    times = [request.time for request in requests if request.time is not None]
    if len(times) < len(requests):
        return [replace(request, time=None) for request in requests]
    start = min(times)
    pairs = sorted(zip(times, requests, strict=True), key=lambda pair: pair[0])
    return [replace(request, time=time - start) for time, request in pairs]


class _TokensFormat:
    """Token ids, an OpenAI request, or a log's `input` and `output`."""

    name = "tokens"
    timestamps_per_second = 1

    def __init__(self, tokenizer: Tokenizer, chunk_size: int | None) -> None:
        self.chunk_size = chunk_size or DEFAULT_CHUNK_SIZE
        self._tokenizer = tokenizer

    def parse(self, fields: JsonObject) -> TraceRequest:
        output = None
        if all(fields.get(name) is None for name in PROMPT_FIELDS if name != "input"):
            fields["messages" if _has_objects(fields["input"]) else "prompt"] = fields["input"]
            output = fields.get("output")
        token_ids = self._token_ids(fields)
        answer_ids = [] if output is None else self._answer_ids(output)

        # The model's name stands in for a LoRA adapter, so that it keeps requests apart in the same way.
        adapter = read_optional_text(fields, "model")
        with_answer = Prompt(token_ids + answer_ids, adapter=adapter, salt=read_optional_text(fields, "cache_salt"))
        keys = chunk_keys(with_answer, UNIDENTIFIED_MODEL, self.chunk_size)
        num_chunks = len(token_ids) // self.chunk_size
        prompt_bytes = len(token_ids) * TOKEN_ID_BYTES
        return TraceRequest(
            num_tokens=len(token_ids),
            keys=keys[:num_chunks],
            entry_tokens=[self.chunk_size] * num_chunks,
            packed_tokens=bytes(with_answer.token_bytes[:prompt_bytes]),
            root_key=root_key(with_answer, UNIDENTIFIED_MODEL, self.chunk_size),
            answer_entries=dict.fromkeys(keys[num_chunks:], self.chunk_size),
            packed_answer=bytes(with_answer.token_bytes[prompt_bytes:]),
        )

    def _answer_ids(self, output: Any) -> list[int]:
        """Return the token ids of a log's `output`. An object that is more than text counts as its JSON."""
        if isinstance(output, dict) and isinstance(output.get("content"), str):
            output = output["content"]
        elif isinstance(output, dict) or _has_objects(output):
            output = json.dumps(output, ensure_ascii=False)
        if not isinstance(output, str):
            answer_ids: list[int] = read_field({"output": output}, "output", list[TokenId])
            return answer_ids
        return self._token_ids({"prompt": output, "add_special_tokens": False}) if output else []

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
    timestamps_per_second = 1000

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
    timestamps_per_second = 1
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


_TraceFormat = _TokensFormat | _MooncakeFormat | _RagPulseFormat | ConversationFormat | RecordedFormat


class _TraceParser:
    """Parses the lines of a trace's files, which must all have the format of the first."""

    def __init__(self, tokenizer: Tokenizer, chunk_size: int | None) -> None:
        self.format: _TraceFormat | None = None
        self._tokenizer = tokenizer
        self._chunk_size = chunk_size

    def parse_file(self, path: Path) -> list[list[TraceRequest]]:
        """Return the requests of each line: one, or a whole conversation's. A list of objects counts as its lines."""

        def parse_value(value: Any) -> list[list[TraceRequest]]:
            if not (isinstance(value, list) and value and isinstance(value[0], dict)):
                return [self._parse_line(value, path.parent)]
            lines = []
            for number, item in enumerate(value, start=1):
                try:
                    lines.append(self._parse_line(item, path.parent))
                except ValueError as error:
                    raise ValueError(f"item {number}: {error}") from None
            return lines

        return [line for lines in read_json_lines(path, parse_value) for line in lines]

    def _parse_line(self, value: Any, folder: Path) -> list[TraceRequest]:
        outer_fields = {"tokens": value} if isinstance(value, list) else as_object("a request", value)
        fields = outer_fields
        if isinstance(fields.get("body"), dict):  # a line of one of OpenAI's batch files
            fields = as_object("'body'", fields["body"])

        format_name = _detect_format(fields)
        if self.format is None:
            self.format = self._make_format(format_name, folder)
        if format_name != self.format.name:
            raise ValueError(
                f"it is in the format {format_name!r}, but the lines before it are in {self.format.name!r}"
            )
        if isinstance(self.format, ConversationFormat):
            return self.format.parse(fields)

        time = _read_time(fields | outer_fields, self.format.timestamps_per_second)
        session = read_optional_text(fields | outer_fields, "session_id")
        return [replace(self.format.parse(fields), session=session, time=time)]

    def _make_format(self, name: str, folder: Path) -> _TraceFormat:
        if name == _RagPulseFormat.name:
            return _RagPulseFormat(folder, self._chunk_size)
        if name == _MooncakeFormat.name:
            return _MooncakeFormat(self._chunk_size)
        if name == ConversationFormat.name:
            return ConversationFormat(self._chunk_size)
        if name == RecordedFormat.name:
            return RecordedFormat(self._chunk_size)
        return _TokensFormat(self._tokenizer, self._chunk_size)


def _read_time(fields: JsonObject, timestamps_per_second: int) -> float | None:
    """Return `timestamp` in seconds. It may be a date in ISO 8601, or Unix time in any unit."""
    value = fields.get("timestamp")
    if value is None:
        return None
    if isinstance(value, str) and not value.strip().replace(".", "").isdecimal():
        with contextlib.suppress(ValueError):  # then it must be a number
            date = datetime.fromisoformat(value.strip())
            return date.replace(tzinfo=date.tzinfo or UTC).timestamp()
    try:
        timestamp: float = read_field(fields, "timestamp", Timestamp)
    except ValueError:
        raise ValueError(
            f"bad value {reprlib.repr(value)} for 'timestamp'; give a number, or a date such as 2026-01-31T12:00:00Z"
        ) from None
    seconds = timestamp / timestamps_per_second
    while abs(seconds) > MAX_UNIX_SECONDS:
        seconds /= 1000
    return seconds


def _detect_format(fields: JsonObject) -> str:
    if RecordedFormat.marker_field in fields:
        return RecordedFormat.name
    if fields.get("requests") is not None:
        return ConversationFormat.name
    if isinstance(fields.get("hash_ids"), dict):
        return _RagPulseFormat.name
    if fields.get("hash_ids") is not None:
        return _MooncakeFormat.name
    if any(fields.get(name) is not None for name in PROMPT_FIELDS):
        return _TokensFormat.name
    raise ValueError(f"a request needs one of the fields hash_ids, requests, {', '.join(PROMPT_FIELDS)}")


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


def _has_objects(value: Any) -> bool:
    return isinstance(value, list) and dict in map(type, value)


def _normalise_message(value: Any) -> JsonObject:
    message = as_object("a message", value)
    message["role"] = str(read_field(message, "role", Any)).strip().lower()
    return message


def _find_file(folder: Path, name: str) -> Path:
    """Return the path of the file that has this name in any letter case, or where it should have been."""
    for path in sorted(folder.glob("*")):
        if path.name.lower() == name:
            return path
    return folder / name
