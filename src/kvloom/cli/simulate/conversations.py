"""Reads coding agents' conversations, in the format of kv-cache-tester, and lays them out in time.

A conversation is one JSON object. Each of its `requests` has `t`, the seconds since the conversation began; `in`, the
length of its prompt; and `hash_ids`, with an id for each block. An item with `requests` of its own is a subagent.
"""

import heapq
import reprlib
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Annotated, Any, NamedTuple

from msgspec import Meta

from kvloom.cli.simulate.json_lines import JsonObject, as_object, read_field, read_optional_field, read_optional_text
from kvloom.cli.simulate.trace import PrefixKeyTable, TokenCount, TraceRequest
from kvloom.core.keys import DEFAULT_CHUNK_SIZE
from kvloom.core.parsing import parse_choice
from kvloom.core.prompt import MAX_CHUNK_SIZE

DEFAULT_BLOCK_TOKENS = 64
DEFAULT_SESSIONS = 32  # conversations that run at once

BlockSize = Annotated[int, Meta(ge=1, le=MAX_CHUNK_SIZE)]
Seconds = Annotated[float, Meta(ge=0, le=1e12)]


class _Turn(NamedTuple):
    """One request, as its conversation gives it."""

    time: float
    num_tokens: int
    block_ids: list[int]  # of its whole blocks
    model: str | None
    agent: str  # "" for the main agent, and otherwise the subagent's place in the conversation, such as "/3"


class ConversationFormat:
    """Conversations whose ids are `local` share only their tools and system prompt, if those have the same lengths."""

    name = "conversations"

    def __init__(self, chunk_size: int | None) -> None:
        self.chunk_size = chunk_size or DEFAULT_CHUNK_SIZE
        self._key_table = PrefixKeyTable()
        self._num_conversations = 0

    def parse(self, fields: JsonObject) -> list[TraceRequest]:
        """Return a conversation's requests, with times that count from its own start."""
        block_size = read_optional_field(fields, "block_size", BlockSize) or DEFAULT_BLOCK_TOKENS
        if self.chunk_size % block_size:
            raise ValueError(f"its blocks have {block_size} tokens; give a --chunk-size that is a multiple of that")
        turns = sorted(_read_turns(fields, block_size), key=lambda turn: turn.time)
        self._num_conversations += 1
        if not turns:
            return []

        is_local = _has_local_ids(fields)
        scope = self._num_conversations if is_local else None
        shared_names = _name_shared_blocks(fields, turns[0], block_size) if is_local else {}
        blocks_per_chunk = self.chunk_size // block_size
        requests = []
        for turn in turns:
            names = [shared_names.get(block_id) or (scope, block_id) for block_id in turn.block_ids]
            ends = range(blocks_per_chunk, len(names) + 1, blocks_per_chunk)
            keys = self._key_table.keys_for((turn.model, *names[end - blocks_per_chunk : end]) for end in ends)
            session = f"{self._num_conversations}{turn.agent}"
            entry_tokens = [self.chunk_size] * len(keys)
            requests.append(TraceRequest(turn.num_tokens, keys, entry_tokens, session=session, time=turn.time))
        return requests


def run_side_by_side(conversations: Sequence[Sequence[TraceRequest]], num_sessions: int) -> list[TraceRequest]:
    """Put conversations on one clock. `num_sessions` of them start at once, and another whenever one has ended.

    Each one's requests are in the order of their times.
    """
    free_times = [0.0] * min(num_sessions, len(conversations))  # a heap
    requests: list[TraceRequest] = []
    for conversation in filter(None, conversations):
        shift = heapq.heappop(free_times) - (conversation[0].time or 0)
        times = [shift + (request.time or 0) for request in conversation]
        requests += (replace(request, time=time) for request, time in zip(conversation, times, strict=True))
        heapq.heappush(free_times, max(times))
    return requests


def _has_local_ids(fields: JsonObject) -> bool:
    scope = read_optional_text(fields, "hash_id_scope") or "local"
    try:
        return parse_choice(scope, "local", "global") == "local"
    except ValueError as error:
        raise ValueError(f"bad value {reprlib.repr(scope)} for 'hash_id_scope'; {error}") from None


def _name_shared_blocks(fields: JsonObject, first_turn: _Turn, block_size: int) -> dict[int, Hashable]:
    """Return names for the ids of the tools and the system prompt, which are equal wherever their lengths are."""
    tool_tokens = read_optional_field(fields, "tool_tokens", TokenCount) or 0
    system_tokens = read_optional_field(fields, "system_tokens", TokenCount) or 0
    names: dict[int, Hashable] = {}
    for position, block_id in enumerate(first_turn.block_ids[: (tool_tokens + system_tokens) // block_size]):
        is_in_tools = position < tool_tokens // block_size
        names[block_id] = ("tools", tool_tokens) if is_in_tools else ("system", tool_tokens, system_tokens)
    return names


def _read_turns(fields: JsonObject, block_size: int, agent: str = "", start: float = 0) -> Iterator[_Turn]:
    """Yield the requests of an agent that starts at the time `start`, with those of its subagents."""
    offset = None
    for number, value in enumerate(read_field(fields, "requests", list[Any]), start=1):
        try:
            item = as_object("a request", value)
            time = read_field(item, "t", Seconds)
            if offset is None:  # some traces time a subagent's requests from its own start
                offset = start if time < start else 0
            if item.get("requests") is not None:
                yield from _read_turns(item, block_size, f"{agent}/{number}", offset + time)
            else:
                yield _read_turn(item, block_size, agent, offset + time)
        except ValueError as error:
            raise ValueError(f"request {number}: {error}") from None


def _read_turn(fields: JsonObject, block_size: int, agent: str, time: float) -> _Turn:
    num_tokens = read_field(fields, "in", TokenCount)
    block_ids = read_field(fields, "hash_ids", list[int])
    num_whole_blocks = num_tokens // block_size
    if len(block_ids) > num_whole_blocks + 1:
        raise ValueError(
            f"{len(block_ids)} hash_ids are too many for {num_tokens} tokens in blocks of {block_size}; "
            "if the blocks have another size, give it in the conversation's 'block_size'"
        )
    return _Turn(time, num_tokens, block_ids[:num_whole_blocks], read_optional_text(fields, "model"), agent)
