"""One request at a time through the daemon's own index: each is looked up, and then stored."""

from collections import Counter
from collections.abc import Iterable, Sequence

from kvloom.cli.simulate.trace import Request, Trace
from kvloom.core.record import Header
from kvloom.store.allocator import ALIGNMENT
from kvloom.store.index import Index

PARTS = 16  # of an entry. As in the daemon, they may lie apart, and a part's size follows its tokens.


class Memory:
    """An index with no arena behind it. Its capacity is in tokens."""

    def __init__(self, capacity: int, policy: str) -> None:
        self.index = Index(capacity * PARTS * ALIGNMENT, Counter(), policy)

    def leading(self, keys: Sequence[bytes]) -> int:
        """How many of the first keys are there."""
        entries = self.index.entries
        return next((at for at, key in enumerate(keys) if key not in entries), len(keys))

    def store(self, keys: Sequence[bytes], headers: Iterable[Header]) -> None:
        """As many of a chain's leading entries as fit."""
        index = self.index
        index.pin(keys)
        for header in headers:
            if header.key not in index.entries:
                if (entry := index.allocate(header)) is None:
                    break
                index.publish(entry)
                index.release(entry)
        index.unpin(keys)
        index.touch(keys)


def header(
    key: bytes, tokens: int, parent: bytes = b"", position: int = 0, scope: bytes = b"", text: bytes = b""
) -> Header:
    return Header(key, parent, position, tokens, "", "", PARTS, 1, tokens * ALIGNMENT, scope, text)


def serve(memory: Memory, request: Request) -> int:
    """The tokens that it hits."""
    hit = memory.leading(request.keys)
    memory.index.record_request(request.keys, hit)
    memory.store(request.keys, map(header, request.keys[hit:], request.sizes[hit:]))
    return sum(request.sizes[:hit])


def prefix_hit_rate(trace: Trace, capacity: int, policy: str) -> float:
    memory = Memory(capacity, policy)
    return sum(serve(memory, request) for request in trace.requests) / trace.tokens
