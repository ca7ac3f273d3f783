"""Reads the lines that a daemon records with the setting `trace`. daemon/trace_recorder.py writes them."""

from dataclasses import replace
from typing import Annotated

from msgspec import Meta

from kvloom.cli.simulate.json_lines import JsonObject, read_field
from kvloom.cli.simulate.trace import PrefixKeyTable, TokenCount, Trace, TraceRequest
from kvloom.core.prompt import MAX_CHUNK_SIZE
from kvloom.core.record import Position
from kvloom.daemon.trace_recorder import VERSION, VERSION_FIELD

ChunkSize = Annotated[int, Meta(ge=1, le=MAX_CHUNK_SIZE)]


class RecordedFormat:
    """Mooncake's fields, with the size of a chunk and of a token's KV, and of the engines' pools."""

    name = "recorded"
    marker_field = VERSION_FIELD
    timestamps_per_second = 1000

    def __init__(self, chunk_size: int | None) -> None:
        if chunk_size:
            raise ValueError("a daemon's trace gives the size of its chunks itself; leave out --chunk-size")
        # Of each of these, the last value that is known counts.
        self.chunk_size = 0
        self.bytes_per_token: int | None = None
        self._engine_pool_bytes = 0

        self._key_table = PrefixKeyTable()
        self._latest_by_last_key: dict[bytes, TraceRequest] = {}  # of the requests with no known answer
        self._num_lines_with_pool = 0
        self._num_lines_with_copied_pool = 0

    def parse(self, fields: JsonObject) -> TraceRequest:
        """Return the request in one line."""
        version = read_field(fields, VERSION_FIELD, int)
        if version != VERSION:
            raise ValueError(f"it is in version {version} of the format, and this kvloom reads version {VERSION}")
        num_tokens = read_field(fields, "input_length", TokenCount)
        chunk_size = read_field(fields, "block_size", ChunkSize)
        hash_ids = read_field(fields, "hash_ids", list[int])
        if len(hash_ids) * chunk_size > num_tokens:
            raise ValueError(f"{len(hash_ids)} blocks of {chunk_size} tokens exceed an input_length of {num_tokens}")

        if hash_ids:
            self.chunk_size = chunk_size
        self.bytes_per_token = _read_size(fields, "bytes_per_token") or self.bytes_per_token
        if pool_bytes := _read_size(fields, "engine_pool_bytes"):
            self._engine_pool_bytes = pool_bytes
            self._num_lines_with_pool += 1
            self._num_lines_with_copied_pool += _read_size(fields, "copied_pool_bytes") > pool_bytes / 2

        num_earlier_keys = len(self._key_table)
        keys = self._key_table.keys_for(hash_ids)
        num_known_keys = len(keys) - (len(self._key_table) - num_earlier_keys)
        request = TraceRequest(num_tokens, keys, [chunk_size] * len(keys))
        self._find_answer(request, num_known_keys, _read_size(fields, "hit_length") // chunk_size)
        if keys:
            self._latest_by_last_key[keys[-1]] = request
        return request

    def add_sizes(self, trace: Trace) -> Trace:
        """Return the trace of the requests that were parsed, with the sizes that their lines gave."""
        return replace(
            trace,
            bytes_per_token=self.bytes_per_token,
            engine_pool_tokens=self._engine_pool_bytes // self.bytes_per_token if self.bytes_per_token else 0,
            copies_pool=self._num_lines_with_copied_pool > self._num_lines_with_pool / 2,
        )

    def _find_answer(self, request: TraceRequest, num_known_keys: int, num_hits: int) -> None:
        """Take chunks that hit, although no prompt had them, for the answer to the prompt that they follow."""
        if not 0 < num_known_keys < num_hits:
            return
        if answered := self._latest_by_last_key.pop(request.keys[num_known_keys - 1], None):
            answered.answer_entries.update(dict.fromkeys(request.keys[num_known_keys:num_hits], self.chunk_size))


def _read_size(fields: JsonObject, name: str) -> int:
    """Return an optional size, or 0."""
    size: int = 0 if fields.get(name) is None else read_field(fields, name, Position)
    return size
