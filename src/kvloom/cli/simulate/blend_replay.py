"""The hit rate of blending on a trace: a token hits if any cached entry has its text, at whatever position.

As in the daemon, a request stores its whole chain, so a passage takes room once for each place where it was seen.
"""

from collections import defaultdict
from hashlib import sha256

from kvloom.cli.simulate.replay import SimulatedCache, count_engine_hits, make_header
from kvloom.cli.simulate.trace import Trace, TraceRequest
from kvloom.core.keys import TAIL_STEP
from kvloom.core.prompt import TOKEN_ID_BYTES
from kvloom.core.protocol import Gap
from kvloom.core.record import Header


def blend_hit_rate(trace: Trace, capacity: int, policy: str) -> float:
    """Return the share of the trace's tokens that hit, as a prefix or at another position, after the engine's own hits.

    With blending, kvloom also keeps what the engine's pool has cached, so the two sizes do not add up.
    """
    cache = SimulatedCache(capacity, policy)
    replay = _ReplayByTokens(cache, trace.chunk_size) if trace.chunk_size else _ReplayByContentIds(cache)
    return sum(map(replay.serve, trace.requests, count_engine_hits(trace))) / trace.num_tokens


def _report_use(cache: SimulatedCache, request: TraceRequest, num_hits: int, matched_keys: list[bytes]) -> None:
    """Tell the eviction policy what a blending client tells it."""
    cache.index.record_matches(matched_keys)
    cache.index.record_request(request.keys, num_hits, request.time)
    cache.index.touch(matched_keys)


class _ReplayByContentIds:
    """Matches whole entries, for a trace that names the text of each one."""

    def __init__(self, cache: SimulatedCache) -> None:
        self._cache = cache
        self._content_ids: dict[bytes, int] = {}  # by key
        self._cached_keys: dict[int, dict[bytes, None]] = defaultdict(dict)  # an ordered set for each content id
        cache.index.watchers.append(self._on_entry_added_or_removed)

    def serve(self, request: TraceRequest, num_engine_entries: int) -> int:
        """Match and store the request. Return the tokens that hit after the entries that the engine has."""
        num_prefix_entries = num_engine_entries + self._cache.lookup(request.keys[num_engine_entries:])
        num_hit_tokens = sum(request.entry_tokens[num_engine_entries:num_prefix_entries])
        matched_keys = []
        for entry in range(num_prefix_entries, len(request.keys)):
            if candidates := self._cached_keys[request.content_ids[entry]]:
                matched_keys.append(next(iter(candidates)))
                num_hit_tokens += request.entry_tokens[entry]

        self._content_ids.update(zip(request.keys, request.content_ids, strict=True))
        _report_use(self._cache, request, num_prefix_entries, matched_keys)
        self._cache.store(request.keys, map(make_header, request.keys, request.entry_tokens))
        return num_hit_tokens

    def _on_entry_added_or_removed(self, key: bytes) -> None:
        keys_with_same_content = self._cached_keys[self._content_ids[key]]
        if key in self._cache.index.entries:
            keys_with_same_content[key] = None
        else:
            del keys_with_same_content[key]


class _ReplayByTokens:
    """Matches with the daemon's own text index, for a trace that has token ids."""

    def __init__(self, cache: SimulatedCache, chunk_size: int) -> None:
        from kvloom.store.matching.index import TextIndex  # numba is slow to import

        self._cache = cache
        self._chunk_size = chunk_size
        self._text_index = TextIndex()
        cache.index.watchers.append(self._on_entry_added_or_removed)

    def serve(self, request: TraceRequest, num_engine_entries: int) -> int:
        """Match and store the request. Return the tokens that hit after the entries that the engine has."""
        num_prefix_entries = num_engine_entries + self._cache.lookup(request.keys[num_engine_entries:])
        prefix_end = num_prefix_entries * self._chunk_size
        segments = []
        if prefix_end < request.num_tokens:
            parent = request.keys[num_prefix_entries - 1] if num_prefix_entries else request.root_key
            gap = Gap(prefix_end, request.num_tokens, prefix_end, parent)
            segments = self._text_index.match([request.root_key], request.packed_tokens, [gap])

        headers = self._headers_to_store(request)
        _report_use(self._cache, request, num_prefix_entries, [segment.key for segment in segments])
        self._cache.store([header.key for header in headers], headers)
        num_prefix_tokens = prefix_end - num_engine_entries * self._chunk_size
        return num_prefix_tokens + sum(segment.end - segment.start for segment in segments)

    def _headers_to_store(self, request: TraceRequest) -> list[Header]:
        """Return a header for each chunk of the prompt and its answer. Blending stores the short last chunk too."""
        keys = [*request.keys, *request.answer_entries]
        packed_tokens = request.packed_tokens + request.packed_answer
        num_tokens = len(packed_tokens) // TOKEN_ID_BYTES
        stored_end = num_tokens - num_tokens % self._chunk_size % TAIL_STEP
        headers = []
        parent = request.root_key
        for chunk, start in enumerate(range(0, stored_end, self._chunk_size)):
            end = min(start + self._chunk_size, stored_end)
            packed = packed_tokens[start * TOKEN_ID_BYTES : end * TOKEN_ID_BYTES]
            key = keys[chunk] if chunk < len(keys) else sha256(parent + packed).digest()
            headers.append(
                make_header(
                    key, end - start, parent=parent, position=start, scope=request.root_key, packed_tokens=packed
                )
            )
            parent = key
        return headers

    def _on_entry_added_or_removed(self, key: bytes) -> None:
        if entry := self._cache.index.entries.get(key):
            self._text_index.add(entry.header)
        else:
            self._text_index.remove(key)
