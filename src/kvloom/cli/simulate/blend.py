"""The replay with blend: a token hits if any entry in RAM has its text, at whatever position.

As in the daemon, a request stores its whole chain, so a passage takes room for each place that it was seen in.
The policy is told of no request, which makes it LRU: it cannot see the matches that an early eviction loses.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from hashlib import sha256

from kvloom.cli.simulate.replay import Memory, header
from kvloom.cli.simulate.trace import Request, Trace
from kvloom.core.keys import TAIL_STEP
from kvloom.core.protocol import Gap
from kvloom.core.record import Header


def blend_hit_rate(trace: Trace, capacity: int) -> float:
    memory = Memory(capacity, "lru")
    serve: Callable[[Request], int]
    serve = _Text(memory, trace.chunk_size).serve if trace.chunk_size else _Segments(memory).serve
    return sum(map(serve, trace.requests)) / trace.tokens


class _Segments:
    """For a trace that names what each entry holds."""

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self._content: dict[bytes, int] = {}
        self._holders: defaultdict[int, dict[bytes, None]] = defaultdict(dict)
        memory.index.watchers.append(self._follow)

    def serve(self, request: Request) -> int:
        hit = self._memory.leading(request.keys)
        rest = zip(request.contents[hit:], request.sizes[hit:], strict=True)
        found = [(next(iter(holders)), size) for content, size in rest if (holders := self._holders[content])]
        self._content.update(zip(request.keys, request.contents, strict=True))
        _load_and_store(self._memory, [key for key, _ in found], request.keys, map(header, request.keys, request.sizes))
        return sum(request.sizes[:hit]) + sum(size for _, size in found)

    def _follow(self, key: bytes) -> None:
        holders = self._holders[self._content[key]]
        if key in self._memory.index.entries:
            holders[key] = None
        else:
            del holders[key]


class _Text:
    """For a trace of tokens, with the daemon's matcher."""

    def __init__(self, memory: Memory, chunk_size: int) -> None:
        from kvloom.store.matching.index import TextIndex  # numba is slow to import

        self._memory, self._chunk_size, self._texts = memory, chunk_size, TextIndex()
        memory.index.watchers.append(self._follow)

    def serve(self, request: Request) -> int:
        size, text, root = self._chunk_size, request.text, request.root
        hit, keys, end = self._memory.leading(request.keys), list(request.keys), request.tokens
        start, parents = hit * size, [root, *keys]
        pieces = self._texts.match([root], text, [Gap(start, end, start, parents[hit])]) if start < end else []
        texts = [text[4 * size * n : 4 * size * (n + 1)] for n in range(len(keys))]
        if end % size >= TAIL_STEP:  # blend also stores the short last chunk
            texts.append(text[4 * size * len(keys) : 4 * (end - end % size % TAIL_STEP)])
            keys.append(sha256(parents[-1] + texts[-1]).digest())
        headers = map(
            header, keys, (len(t) // 4 for t in texts), parents, range(0, end, size), itertools.repeat(root), texts
        )
        _load_and_store(self._memory, [piece.key for piece in pieces], keys, headers)
        return start + sum(piece.end - piece.start for piece in pieces)

    def _follow(self, key: bytes) -> None:
        if entry := self._memory.index.entries.get(key):
            self._texts.add(entry.header)
        else:
            self._texts.remove(key)


def _load_and_store(memory: Memory, matched: Sequence[bytes], keys: Sequence[bytes], headers: Iterable[Header]) -> None:
    memory.index.touch(matched)
    memory.store(keys, headers)
