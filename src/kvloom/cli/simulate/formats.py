"""Trace files: Mooncake's, RAGPulse's, token ids and OpenAI requests. A file's first line shows which it is."""

import math
import reprlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from kvloom.cli import tokenizing
from kvloom.cli.simulate.lines import fields, integer, integers, needed, read_lines
from kvloom.cli.simulate.trace import Chains, Request, Trace
from kvloom.core.keys import DEFAULT_CHUNK_SIZE, chunk_keys, root_key
from kvloom.core.model import UNIDENTIFIED
from kvloom.core.parsing import did_you_mean
from kvloom.core.prompt import MAX_TOKEN_ID, MAX_TOKENS, Prompt

MOONCAKE_BLOCK = 512
RAGPULSE_TRACE = "0_trace.jsonl"
_ROLES = {  # in a prompt's order: the file that gives its segments' lengths, and their ids' name there
    "sys_prompt": ("1_sys_prompt.jsonl", "sys_prompt_id"),
    "passages_ids": ("2_passages.jsonl", "passage_id"),
    "history": ("3_history.jsonl", "history_id"),
    "web_search": ("5_web_search.jsonl", "web_search_id"),
    "user_input": ("4_user_input.jsonl", "user_input_id"),
}
_TOKEN_FIELDS = ("tokens", "token_ids", "input_ids", "prompt_token_ids")

Record = dict[str, Any]


def read_trace(path: Path, tokenizer: Any = None, chunk_size: int | None = None) -> Trace:
    """`path` may be RAGPulse's folder."""
    path = _file_in(path, RAGPULSE_TRACE) if path.is_dir() else path
    reader = _Reader(path.parent, tokenizer, chunk_size)
    timed = read_lines(path, reader.parse)
    if all(time is not None for time, _ in timed):
        timed.sort(key=lambda pair: pair[0] or 0)
    trace = Trace(reader.format, [request for _, request in timed], reader.chunk_size)
    if not trace.tokens:
        raise ValueError(f"{path} has no request with any tokens")
    return trace


class _Reader:
    def __init__(self, folder: Path, tokenizer: Any, chunk_size: int | None) -> None:
        self.format, self.chunk_size = "", chunk_size or 0
        self._folder, self._tokenizer = folder, tokenizer
        self._chains = Chains()
        self._lengths: dict[str, dict[int, int]] = {}  # by role, then id
        self._contents: dict[tuple[str, int], int] = {}

    def parse(self, value: Any) -> tuple[float | None, Request]:
        """And its time, in a format that has one."""
        record = {"tokens": value} if isinstance(value, list) else fields("a request", value)
        if isinstance(record.get("body"), dict):  # a line of OpenAI's batch files
            record = fields("'body'", record["body"])
        name, parse = self._recognise(record)
        if self.format not in ("", name):
            raise ValueError(f"it is in the format {name!r}, but the lines before it are in {self.format!r}")
        self.format = name
        return None if name == "tokens" else _time(record.get("timestamp")), parse(record)

    def _recognise(self, record: Record) -> tuple[str, Callable[[Record], Request]]:
        if (ids := record.get("hash_ids")) is not None:
            return ("ragpulse", self._ragpulse) if isinstance(ids, dict) else ("mooncake", self._mooncake)
        names = [*_TOKEN_FIELDS, "messages", "prompt"]
        if any(record.get(name) is not None for name in names):
            return "tokens", self._tokens
        raise ValueError(f"a request needs one of the fields hash_ids, {', '.join(names)}")

    def _mooncake(self, record: Record) -> Request:
        size = self.chunk_size = self.chunk_size or MOONCAKE_BLOCK
        tokens = integer("input_length", needed(record, "input_length"), 0, MAX_TOKENS)
        ids, whole = integers("hash_ids", record["hash_ids"], -(2**63)), tokens // size
        if len(ids) not in (whole, whole + 1):
            raise ValueError(
                f"{len(ids)} hash_ids do not fit an input_length of {tokens} in blocks of {size} tokens; "
                "if the trace's blocks have another size, give it with --chunk-size"
            )
        return Request(tokens, self._chains(ids[:whole]), [size] * whole)

    def _ragpulse(self, record: Record) -> Request:
        if self.chunk_size:
            raise ValueError("a RAGPulse trace has segments of its own sizes; leave out --chunk-size")
        by_role, contents, sizes = fields("hash_ids", record["hash_ids"]), [], []
        if unknown := sorted(by_role.keys() - _ROLES):
            raise ValueError(f"unknown role {reprlib.repr(unknown[0])} in hash_ids; {did_you_mean(unknown[0], _ROLES)}")
        for role, (file, _) in _ROLES.items():
            for one in [] if by_role.get(role) is None else integers(role, by_role[role]):
                if (size := self._lengths_of(role).get(one)) is None:
                    raise ValueError(f"{file} gives no length for the id {one}")
                if size:
                    contents.append(self._contents.setdefault((role, one), len(self._contents)))
                    sizes.append(size)
        return Request(sum(sizes), self._chains(contents), sizes, contents)

    def _lengths_of(self, role: str) -> dict[int, int]:
        if role not in self._lengths:
            lengths = self._lengths[role] = {}
            file, name = _ROLES[role]

            def note(value: Any) -> None:
                record = fields("a segment", value)
                one = integer(name, needed(record, name))
                length = integer("token_length", needed(record, "token_length"), 0, MAX_TOKENS)
                if lengths.setdefault(one, length) != length:
                    raise ValueError(f"the id {one} had the length {lengths[one]} before")

            read_lines(_file_in(self._folder, file), note)
        return self._lengths[role]

    def _tokens(self, record: Record) -> Request:
        size = self.chunk_size = self.chunk_size or DEFAULT_CHUNK_SIZE
        salt, model = (None if record.get(name) is None else str(record[name]) for name in ("cache_salt", "model"))
        prompt = Prompt(self._token_ids(record), adapter=model, salt=salt)
        keys = chunk_keys(prompt, UNIDENTIFIED, size)
        root = root_key(prompt, UNIDENTIFIED, size)
        return Request(len(prompt), keys, [size] * len(keys), text=bytes(prompt.packed), root=root)

    def _token_ids(self, record: Record) -> list[int]:
        if name := next((name for name in _TOKEN_FIELDS if record.get(name) is not None), None):
            return integers(name, record[name], 0, MAX_TOKEN_ID)
        prompt, messages = record.get("prompt"), record.get("messages")
        if messages is None and isinstance(prompt, list) and len(prompt) > 1 and str(prompt[0]).isdecimal():
            return integers("prompt", prompt, 0, MAX_TOKEN_ID)
        if self._tokenizer is None:
            raise ValueError("a request with text needs a tokenizer; give the model's with --tokenizer")
        if isinstance(messages, list):
            record["messages"] = messages = [fields("a message", message) for message in messages]
            for message in messages:
                message["role"] = str(needed(message, "role")).strip().lower()
        return tokenizing.request_tokens(record, self._tokenizer)


def _time(value: Any) -> float | None:
    if value is None:
        return None
    try:
        time = float(str(value))
    except ValueError:
        time = math.nan
    if not math.isfinite(time):
        raise ValueError(f"timestamp must be a number, not {reprlib.repr(value)}")
    return time


def _file_in(folder: Path, name: str) -> Path:
    """In any letter case."""
    return next((path for path in sorted(folder.glob("*")) if path.name.lower() == name), folder / name)
