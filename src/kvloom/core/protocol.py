"""What a client and a daemon say to each other: msgpack frames on a Unix socket. KV never travels here.

The daemon speaks first, with `Hello` and the arena's descriptor. Each request has an id that the client
picks. `Lookup`, `Read` and `Reserve` open a lease under that id, so a client can release a lease even if it
never saw the reply. `wait` is how long the daemon may spend on lower tiers before it answers with what it has.
"""

import functools
import socket
from collections.abc import Iterator
from typing import Annotated, Any, Self

import msgspec

from kvloom.core.keys import LOSSY, Chain, lossy_model, tenant_digest
from kvloom.core.lineage import PromptDigests, PromptSignature
from kvloom.core.model import Model
from kvloom.core.prompt import MAX_CHUNK_SIZE
from kvloom.core.record import Count, Header, Key, Name, Position

VERSION = 2
MAX_FRAME_BYTES = 64 << 20
LENGTH_BYTES = 4  # before each frame
MAX_SECONDS = 86_400  # of any duration in a message
MAX_NAME_LENGTH = 256
MAX_REASON_NAME = 64
MAX_REASON_DETAIL = 1024
LOWER_TIER_SHARE = 0.8  # of a client's timeout that lower tiers may take; the rest is for the daemon's answer
TOO_SLOW = "computing the KV is faster than loading it"  # what `Found.too_slow` means
MEMORY, DISK, PEER, REMOTE = TIERS = ("memory", "disk", "peer", "remote")  # as they are asked

Seconds = Annotated[float, msgspec.Meta(ge=0, le=MAX_SECONDS)]
Counts = Annotated[dict[Name, Position], msgspec.Meta(max_length=64)]


class Hello(msgspec.Struct):
    """Every version can read this message, to learn that it cannot read the rest."""

    version: int
    chunk_size: int = 0
    blend: bool = False  # the default for its clients' setting


class Message(msgspec.Struct, array_like=True, tag=True, gc=False):
    id: int


class PrefillSpeed(msgspec.Struct, array_like=True, gc=False):
    """The engine computes an entry of this model, with so many tokens, in so many seconds."""

    model: str
    tokens: int
    seconds: float


class ModelSpec(msgspec.Struct, frozen=True, gc=False):
    """A client's model, for a coordinator to work out its keys."""

    fingerprint: str
    layers: int
    kv_heads: int
    head_dim: int
    dtype: str
    value_dim: int | None
    windows: tuple[int | None, ...] | None
    chunk_size: Annotated[int, msgspec.Meta(ge=1, le=MAX_CHUNK_SIZE)]
    codec: str | None  # a lossy one

    @classmethod
    def of(cls, model: Model, chunk_size: int, codec: str | None) -> Self:
        windows = tuple(model.windows) if model.windows and any(model.windows) else None
        shape = model.layers, model.kv_heads, model.head_dim, model.dtype_name, model.value_dim, windows
        return cls(model.fingerprint, *shape, chunk_size, codec if codec in LOSSY else None)

    def __post_init__(self) -> None:
        self.model()  # a bad one is refused on arrival, as it would break every command that tries all models

    def model(self) -> Model:
        return _model_of(self)


@functools.lru_cache(maxsize=256)  # every store brings a card
def _model_of(card: ModelSpec) -> Model:
    model = Model(*msgspec.structs.astuple(card)[:7])
    return lossy_model(model, card.codec) if card.codec else model


class Lookup(Message):
    """Pin `keys`, a chain from its head, and say where each is. Answered by `Found`."""

    keys: list[Key]
    tiers: list[str] | None
    wait: Seconds
    pace: PrefillSpeed | None = None  # with it, a tier that is slower than the engine is passed over


class Contains(Message):
    """Which of `keys` are in this machine's RAM or on its disk. It is no use of them. Answered by `Found`."""

    keys: list[Key]


class Read(Message):
    """Bring `keys` into the arena and hold them for a copy. Answered by `Slots`."""

    keys: list[Key]
    wait: Seconds
    ahead: bool = False  # no copy follows yet


class Write(msgspec.Struct, array_like=True, gc=False):
    header: Header
    parts: bytes  # a little-endian bitmap of the parts that the writer has


class Reserve(Message):
    """Pin the chain `keys` and hold a slot for each write that fits. Answered by `Slots`."""

    keys: list[Key]
    writes: list[Write]
    tiers: list[str] | None
    card: ModelSpec | None = None
    expires: Position | None = None  # with it, this is also a `Claim` on `keys`


class Claim(Message):
    """Keep those of `keys` that are cached until at least `expires`, as a store of them would. Not answered."""

    keys: list[Key]
    expires: Position  # in seconds of Unix time; 0 is never


class Gap(msgspec.Struct, array_like=True, gc=False):
    """Positions to find matches for. `parent`, if given, is the key of the query's tokens before `base`."""

    start: Position
    end: Position
    base: Position = 0
    parent: bytes = b""


class Match(Message):
    """Find stored text of `scopes`, the best first, in the tokens `text`. Answered by `Matched`. It pins nothing."""

    scopes: Annotated[list[Key], msgspec.Meta(max_length=8)]
    text: bytes
    gaps: list[Gap]  # in order
    wait: Seconds


class Release(Message):
    """End the lease `id`. With `commit`, its reserved parts have been written. Not answered."""

    commit: bool = False


class Flush(Message):
    """Wait for the writes that were queued when `ticket` was issued; 0 asks for one. Answered by `Flushed`."""

    ticket: int
    wait: Seconds


class Status(Message):
    """Answered by `Stats`."""

    wait: Seconds


class Use(Message):
    """A request has asked for the chain `keys`, and its first `hits` entries were of use. Not answered.

    Eviction learns from it. It comes once a request, before that request's store.
    """

    keys: list[Key]
    hits: Position


class MissReason(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """Why a request, or a part of it, was not served from the cache."""

    name: Annotated[str, msgspec.Meta(max_length=MAX_REASON_NAME)]  # of its counter
    detail: Annotated[str, msgspec.Meta(max_length=MAX_REASON_DETAIL)] = ""

    @classmethod
    def of(cls, name: str, detail: str) -> Self:
        """Return a reason, cut to the lengths that a message may have."""
        return cls(name[:MAX_REASON_NAME], detail[:MAX_REASON_DETAIL])

    @classmethod
    def parse(cls, text: str) -> Self | None:
        """Read a caller's "name: detail". Return None for an empty text."""
        name, _, detail = text.partition(":")
        return cls.of(name, detail.strip()) if text else None

    def __str__(self) -> str:
        return f"{self.name}: {self.detail}"


TOO_SLOW_REASON = MissReason("too_slow", TOO_SLOW)


class RequestReport(Message):
    """What became of one request of an engine. It comes before that request's store. Not answered."""

    name: Name
    tokens: Position
    num_computed_tokens: Position = 0  # that the engine had in its own cache
    exact: Counts = {}  # tokens after those, by tier
    blended: Counts = {}
    keys: list[Key] = []  # of its whole chunks
    width: Count = 1  # entries in a chunk
    chunk_size: Annotated[int, msgspec.Meta(ge=1, le=MAX_CHUNK_SIZE)] = 1
    model: Name = ""
    tenant: Name = ""
    adapter: Name = ""
    opening: Name = ""
    salted_opening: Name = ""
    digests: bytes = b""  # its packed `PromptDigests`
    reason: MissReason | None = None  # why the rest missed, if the engine knows
    seconds: Seconds = 0  # that the engine would have taken to compute what it reused

    @classmethod
    def of(cls, chain: Chain, name: str = "") -> Self:
        """Build the report of a request for `chain`, with no hit yet."""
        signature, salted_signature = signatures_of(chain)
        return cls(
            id=0,
            name=name[:MAX_NAME_LENGTH],
            tokens=len(chain.prompt),
            keys=chain.keys,
            width=chain.width,
            chunk_size=chain.chunk_size,
            model=chain.model.fingerprint,
            tenant=tenant_digest(chain.prompt.salt),
            adapter=(chain.prompt.adapter or "")[:MAX_NAME_LENGTH],
            opening=signature,
            salted_opening=salted_signature,
            digests=PromptDigests(chain.prompt, chain.chunk_size).pack(),
        )


def signatures_of(chain: Chain) -> tuple[str, str]:
    """Return a prompt's signature as text, and the salted one that its record has instead, or "" without a salt."""
    signature = PromptSignature.of(chain.prompt, chain.model.dtype_name, chain.chunk_size)
    salt = chain.prompt.salt
    return str(signature), "" if salt is None else str(signature.salted(salt))


class ClientMetrics(Message):
    """A client's news since its last. Not answered."""

    counts: dict[Name, Counts]  # such as its faults, by reason
    timings: list[tuple[Name, Seconds]]
    models: list[tuple[ModelSpec, Name]]  # with a name for people


class Retain(Message):
    """Keep `keys` in RAM for at least `seconds`, if there is room; with 0, end that. Not answered."""

    name: Name
    keys: list[Key]
    entry_bytes: Position
    seconds: Seconds
    tenant: Name = ""
    invalidate: bool = False  # with 0 seconds: also clear this tenant's entries among those that were retained


class Command(Message):
    """An operator's, as in `commands`. Answered by `Answer`."""

    name: Name
    body: bytes  # JSON


class Answer(Message):
    body: bytes  # JSON
    error: str = ""
    bad_input: bool = False


class Found(Message):
    tiers: list[str | None]  # for each key, the fastest tier that has it
    too_slow: bool = False  # a tier that had more was passed over


class Slot(msgspec.Struct, array_like=True, gc=False):
    """Where an entry's parts lie, in order: `extents` alternates an arena offset and a count of parts."""

    parts: int
    part_bytes: int
    extents: tuple[int, ...]
    granted: bytes = b""  # for a write: the parts to fill, which leaves out those already committed


class Slots(Message):
    """Slots for a leading run of what was asked. `lost` says that the next key is gone, not just late."""

    slots: list[Slot]
    lost: bool = False


class MatchedSegment(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """The query from `start` to `end` is the chunk `key` from its token `offset` on."""

    start: int
    end: int
    key: bytes
    parent: bytes
    offset: int
    position: int  # of the chunk, where it was computed
    tokens: int  # in the chunk
    exact: bool = False  # all before it is the query's, too

    @property
    def shift(self) -> int:
        return self.start - self.offset - self.position


class Matched(Message):
    pieces: list[MatchedSegment]


class Flushed(Message):
    ticket: int
    done: bool
    complete: bool  # it is done, and no write was dropped since this client's last flush
    progress: int  # grows while writes are getting done


class Stats(Message):
    stats: dict[str, Any]


Notification = Claim | Use | RequestReport | ClientMetrics | Retain  # these get no reply
Request = Lookup | Contains | Read | Reserve | Match | Release | Flush | Status | Command | Notification
Reply = Found | Slots | Matched | Flushed | Stats | Answer
decode_request = msgspec.msgpack.Decoder(Request).decode
decode_reply = msgspec.msgpack.Decoder(Reply).decode


class BadFrame(ValueError):
    pass


def frame(message: msgspec.Struct) -> bytes:
    body = msgspec.msgpack.encode(message)
    return _checked(len(body)).to_bytes(4, "little") + body


def take_frames(buffer: bytearray) -> Iterator[bytearray]:
    """Remove and yield the whole frames at the front of `buffer`."""
    while len(buffer) >= 4 and len(buffer) >= (end := 4 + _checked(int.from_bytes(buffer[:4], "little"))):
        body = buffer[4:end]
        del buffer[:end]
        yield body


def _checked(length: int) -> int:
    if length > MAX_FRAME_BYTES:
        raise BadFrame(f"a message of {length} bytes is over the limit of {MAX_FRAME_BYTES}")
    return length


class Channel:
    """A blocking socket with one message under way at a time."""

    def __init__(self, connected: socket.socket, incoming: Any) -> None:
        self.socket, self._incoming, self._buffer = connected, incoming, bytearray()

    def send(self, message: msgspec.Struct) -> None:
        self.socket.sendall(frame(message))

    def receive(self) -> Any:
        while (body := next(take_frames(self._buffer), None)) is None:
            if not (data := self.socket.recv(1 << 18)):
                raise ConnectionError("it closed the connection")
            self._buffer += data
        return msgspec.msgpack.decode(body, type=self._incoming)

    def ask(self, message: msgspec.Struct) -> Any:
        self.send(message)
        return self.receive()
