"""A trace as the replay needs it, whatever its file looked like."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property


@dataclass(frozen=True, slots=True)
class Request:
    """Equal keys have equal keys before them."""

    tokens: int  # of the whole prompt, also those that fill no entry
    keys: Sequence[bytes]
    sizes: Sequence[int]  # each entry's tokens
    contents: Sequence[int] = ()  # what each entry holds, wherever it stands, if the trace names that
    text: bytes = b""  # the token ids, if the trace has them
    root: bytes = b""  # with text: the first key's parent


@dataclass(frozen=True)
class Trace:
    format: str
    requests: Sequence[Request]
    chunk_size: int = 0  # 0 where entries differ in size

    @cached_property
    def tokens(self) -> int:
        return sum(request.tokens for request in self.requests)

    @cached_property
    def footprint(self) -> int:
        """The capacity in tokens from which prefix reuse evicts nothing."""
        return sum({key: size for r in self.requests for key, size in zip(r.keys, r.sizes, strict=True)}.values())

    @property
    def shows_blend(self) -> bool:
        return any(request.text or request.contents for request in self.requests)


class Chains:
    """Gives each sequence of ids a chain of keys."""

    def __init__(self) -> None:
        self._keys: dict[tuple[bytes, Hashable], bytes] = {}

    def __call__(self, ids: Iterable[Hashable]) -> list[bytes]:
        known, key = self._keys, b""
        return [key := known.setdefault((key, one), len(known).to_bytes(8, "little")) for one in ids]
