"""A trace of requests as the replay needs it, whatever the format of its file."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated

from msgspec import Meta

from kvloom.core.prompt import MAX_TOKENS

TokenCount = Annotated[int, Meta(ge=0, le=MAX_TOKENS)]


@dataclass(frozen=True, slots=True)
class TraceRequest:
    """One prompt, as a chain of entries. Two requests that share a key share all the keys before it too."""

    num_tokens: int  # of the whole prompt, including those that fill no entry
    keys: Sequence[bytes]
    entry_tokens: Sequence[int]  # the number of tokens in each entry

    # A blend can be simulated if the trace names each entry's text, with an id that does not depend on its position...
    content_ids: Sequence[int] = ()
    # ...or if it has the token ids.
    packed_tokens: bytes = b""
    root_key: bytes = b""  # the parent of the first key

    session: str | None = None  # the conversation that it is a turn of, if the trace says
    time: float | None = None  # in seconds since the trace's first request, if every request has one

    # The entries that generating the answer adds to the chain, with their tokens. Only a later prompt can hit them.
    answer_entries: dict[bytes, int] = field(default_factory=dict)
    packed_answer: bytes = b""

    def stored_entries(self) -> dict[bytes, int]:
        """Return the tokens of each entry of the prompt and of its answer, by key."""
        return dict(zip(self.keys, self.entry_tokens, strict=True)) | self.answer_entries


@dataclass(frozen=True)
class Trace:
    """Requests in the order of their arrival."""

    format: str
    requests: Sequence[TraceRequest]
    chunk_size: int = 0  # 0 if the entries differ in size
    bytes_per_token: int | None = None  # if the trace says
    engine_pool_tokens: int = 0  # the size of the engine's own KV cache, if the trace says
    copies_pool: bool = False  # kvloom keeps what that pool holds too, so their sizes do not add up
    order_note: str | None = None  # for the user, if the order of the requests rests on an assumption

    @cached_property
    def num_tokens(self) -> int:
        """Return the number of tokens in all the prompts."""
        return sum(request.num_tokens for request in self.requests)

    @cached_property
    def working_set_tokens(self) -> int:
        """Return the smallest capacity at which prefix caching evicts nothing."""
        tokens_by_key: dict[bytes, int] = {}
        for request in self.requests:
            tokens_by_key.update(request.stored_entries())
        return sum(tokens_by_key.values())

    @property
    def supports_blend(self) -> bool:
        """Return whether text can be recognised at another position."""
        return any(request.packed_tokens or request.content_ids for request in self.requests)


class PrefixKeyTable:
    """Gives a key to each distinct prefix of ids, for traces that have ids in place of tokens."""

    def __init__(self) -> None:
        self._keys: dict[tuple[bytes, Hashable], bytes] = {}  # by the parent's key and the last id

    def __len__(self) -> int:
        """Return the number of keys that it has given."""
        return len(self._keys)

    def keys_for(self, ids: Iterable[Hashable]) -> list[bytes]:
        """Return the key of each prefix of these ids."""
        keys = []
        key = b""
        for last_id in ids:
            unused_key = len(self._keys).to_bytes(8, "little")
            key = self._keys.setdefault((key, last_id), unused_key)
            keys.append(key)
        return keys
