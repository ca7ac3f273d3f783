"""The messages between a client and its daemon: msgpack frames on a Unix socket. KV never travels here.

The daemon speaks first, with `Hello` and the arena's descriptor. After that:

    a lookup:  Lookup -> Found, and later Release
    a load:    a lookup, then Read -> Slots, which come in pieces; the client's copies, and Release
    a store:   Reserve -> Slots, the client's copy, and Release with `commit`

Each request has an id that the client picks. `Lookup`, `Read` and `Reserve` open a pin or a lease under that id, so a
client can release it even if it never saw the reply. `wait` is how long the daemon may spend on lower tiers before it
answers with what it has; for a `Read`, that is how long they may be silent. Any change to a message needs a new
`VERSION`.
"""

import functools
import socket
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal, Self

import msgspec

from kvloom.core.keys import LOSSY_CODECS, KeyChain, lossy_model, tenant_digest
from kvloom.core.lineage import PromptDigests, PromptSignature
from kvloom.core.model import Model
from kvloom.core.prompt import MAX_CHUNK_SIZE
from kvloom.core.record import MAX_NAME_CHARACTERS, Count, Header, Key, Name, Position

VERSION = 3
MAX_FRAME_BYTES = 64 << 20
LENGTH_BYTES = 4  # before each frame
MAX_SECONDS = 86_400  # of any duration in a message
MAX_REASON_NAME = 64
MAX_REASON_DETAIL = 1024
LOWER_TIER_SHARE = 0.8  # of a client's timeout that lower tiers may take; the rest is for the daemon's answer
TOO_SLOW = "computing the KV is faster than loading it"  # what `Found.too_slow` means
RECEIVE_BYTES = 1 << 18

MEMORY = "memory"
DISK = "disk"
PEER = "peer"
REMOTE = "remote"
TIERS = (MEMORY, DISK, PEER, REMOTE)  # in the order in which a lookup asks them

# What the engine's own pool does with the KV of a store. store/pools.py says what follows from that.
PoolRole = Literal["keeps", "evicts"]
POOL_KEEPS: PoolRole = "keeps"
POOL_EVICTS: PoolRole = "evicts"

Seconds = Annotated[float, msgspec.Meta(ge=0, le=MAX_SECONDS)]
Counts = Annotated[dict[Name, Position], msgspec.Meta(max_length=64)]


def allows(tiers: Sequence[str] | None, kind: str) -> bool:
    """Return whether a request that names `tiers` may use this kind of tier. None allows all."""
    return tiers is None or kind in tiers


class Hello(msgspec.Struct):
    """The daemon's greeting. Every version can read it, if only to learn that it cannot read the rest."""

    version: int
    chunk_size: int = 0
    blend: bool = False  # the default for its clients' setting


class Message(msgspec.Struct, array_like=True, tag=True, gc=False):
    """A request, or the reply with the same `id`."""

    id: int


class PrefillSpeed(msgspec.Struct, array_like=True, gc=False):
    """How many `seconds` the engine takes to compute one entry of `model` with `tokens` tokens."""

    model: str
    tokens: int
    seconds: float


class ModelSpec(msgspec.Struct, frozen=True, gc=False):
    """A client's model and chunk size, from which the daemon or a coordinator can compute a prompt's keys."""

    fingerprint: str
    layers: int
    kv_heads: int
    head_dim: int
    dtype: str
    value_dim: int | None
    windows: tuple[int | None, ...] | None
    chunk_size: Annotated[int, msgspec.Meta(ge=1, le=MAX_CHUNK_SIZE)]
    codec: str | None  # only a lossy codec, as no other changes the keys

    @classmethod
    def of(cls, model: Model, chunk_size: int, codec: str | None) -> Self:
        """Return the spec of a cache with these settings."""
        windows = tuple(model.windows) if model.windows and any(model.windows) else None
        return cls(
            fingerprint=model.fingerprint,
            layers=model.layers,
            kv_heads=model.kv_heads,
            head_dim=model.head_dim,
            dtype=model.dtype_name,
            value_dim=model.value_dim,
            windows=windows,
            chunk_size=chunk_size,
            codec=codec if codec in LOSSY_CODECS else None,
        )

    def __post_init__(self) -> None:
        self.model()  # a bad one is refused on arrival, as it would break every command that tries all models

    def model(self) -> Model:
        """Return the model under whose fingerprint the KV is stored."""
        return _model_of(self)


@functools.lru_cache(maxsize=256)  # every store brings a spec
def _model_of(spec: ModelSpec) -> Model:
    model = Model(spec.fingerprint, spec.layers, spec.kv_heads, spec.head_dim, spec.dtype, spec.value_dim, spec.windows)
    return lossy_model(model, spec.codec) if spec.codec else model


class Lookup(Message):
    """Pin `keys`, a chain from its head, and say where each is. Answered by `Found`."""

    keys: list[Key]
    tiers: list[str] | None
    wait: Seconds
    prefill_speed: PrefillSpeed | None = None  # with it, a tier that is slower than the engine is passed over


class Contains(Message):
    """Say which of `keys` are in this machine's RAM or on its disk. Answered by `Found`.

    It pins nothing, and does not update the eviction order.
    """

    keys: list[Key]


class Read(Message):
    """Bring `keys` into the arena and lease them for a copy. Answered by `Slots`, perhaps several.

    Its `Release` also stops the reading.
    """

    keys: list[Key]
    wait: Seconds
    is_prefetch: bool = False  # no copy follows yet, so nothing is leased
    # If not 0, the client copies the slots as they come, and then asks for the rest. The run may end after any
    # multiple of so many keys, so that one load does not lease all of RAM.
    batch_multiple: Position = 0
    is_urgent: bool = False  # an engine's step waits for it, so `wait` bounds all of it
    waited: Seconds = 0  # of `wait`, which its lookup has used up already
    waited_for_room: Seconds = 0  # by the same load's earlier reads. `wait` bounds the sum, as that is no progress.


class Write(msgspec.Struct, array_like=True, gc=False):
    """One entry of a `Reserve`."""

    header: Header
    parts: bytes  # a little-endian bitmap of the parts that the writer has


class Reserve(Message):
    """Pin the chain `keys` and lease a slot for each write that fits. Answered by `Slots`."""

    keys: list[Key]
    writes: list[Write]
    tiers: list[str] | None
    model_spec: ModelSpec | None = None
    expires: Position | None = None  # with it, this is also a `Claim` on `keys`
    pool_role: PoolRole | None = None  # with it, the daemon may decline a write
    wait: Seconds = 0  # for a lower tier to take the chain's earlier entries, if they have filled RAM
    will_retry: bool = False  # the client asks again for what does not fit, unless it has waited and got nothing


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
    """Ask for the daemon's statistics. Answered by `Stats`."""

    wait: Seconds


class Use(Message):
    """A request has asked for the chain `keys`, and its first `hits` entries were reused. Not answered.

    Eviction learns from it. It comes once a request, before that request's store.
    """

    keys: list[Key]
    hits: Position
    are_matches: bool = False  # instead, `keys` are entries whose text a blend has found at other positions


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
    keys: Sequence[Key] = ()  # of its whole chunks
    entries_per_chunk: Count = 1  # entries in a chunk
    chunk_size: Annotated[int, msgspec.Meta(ge=1, le=MAX_CHUNK_SIZE)] = 1
    model: Name = ""
    tenant: Name = ""
    adapter: Name = ""
    signature: Name = ""
    salted_signature: Name = ""
    digests: bytes = b""  # its packed `PromptDigests`
    reason: MissReason | None = None  # why the rest missed, if the engine knows
    seconds_saved: Seconds = 0  # that the engine would have taken to compute what it reused

    @classmethod
    def of(cls, chain: KeyChain, name: str = "") -> Self:
        """Build the report of a request for `chain`, with no hit yet."""
        signature, salted_signature = signatures_of(chain)
        return cls(
            id=0,
            name=name[:MAX_NAME_CHARACTERS],
            tokens=len(chain.prompt),
            keys=chain.keys,
            entries_per_chunk=chain.entries_per_chunk,
            chunk_size=chain.chunk_size,
            model=chain.model.fingerprint,
            tenant=tenant_digest(chain.prompt.salt),
            adapter=(chain.prompt.adapter or "")[:MAX_NAME_CHARACTERS],
            signature=signature,
            salted_signature=salted_signature,
            digests=PromptDigests(chain.prompt, chain.chunk_size).pack(),
        )


def signatures_of(chain: KeyChain) -> tuple[str, str]:
    """Return a prompt's signature as text, and the salted one that its record has instead, or "" without a salt."""
    signature = PromptSignature.from_prompt(chain.prompt, chain.model.dtype_name, chain.chunk_size)
    salt = chain.prompt.salt
    return str(signature), "" if salt is None else str(signature.salted(salt))


class ClientMetrics(Message):
    """What a client has counted and timed since it last sent this. Not answered."""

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


class PoolUpdate(Message):
    """What has changed in the engine's own KV pool, in the order of the fields. Answered by `PoolStatus`."""

    model: Name
    size: Position  # the RAM that its tokens would take, in bytes
    serves_others: bool  # other clients load what this engine stores, as after a hand-off
    is_empty: bool  # it has nothing of what it had cached before
    released: list[Key]
    cached: list[Key]  # the engine will store these again before its pool evicts them


class PoolStatus(Message):
    """Whether RAM drops entries that the pool has cached, or soon will."""

    wants_late_saves: bool


class Command(Message):
    """An operator's command, as daemon/admin/commands.py defines it. Answered by `Answer`."""

    name: Name
    body: bytes  # JSON


class Answer(Message):
    """The result of a `Command`, or its `error`."""

    body: bytes  # JSON
    error: str = ""
    bad_input: bool = False


class Found(Message):
    """Where the keys of a `Lookup` or a `Contains` are."""

    tiers: list[str | None]  # for each key, the fastest tier that has it
    too_slow: bool = False  # a tier that had more was passed over


class Slot(msgspec.Struct, array_like=True, gc=False):
    """Where an entry's parts lie, in order: `extents` alternates an arena offset and a count of parts."""

    parts: int
    part_bytes: int
    extents: tuple[int, ...]
    granted: bytes = b""  # for a write: the parts to fill, which leaves out those already committed


class Slots(Message):
    """Slots for a leading run of what was asked, or the next piece of that run."""

    slots: list[Slot]
    lost: bool = False  # the next key is gone
    late: bool = False  # the next key has been waited for in vain
    more: bool = False  # another piece follows; an empty piece shows that a slow read is getting on
    waited_for_room: Seconds = 0  # in the last piece: the `Read`'s own figure, with what this run has added


class MatchedSegment(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A prompt's tokens from `start` to `end` equal those of the stored chunk `key` from its token `offset` on."""

    start: int
    end: int
    key: bytes
    parent: bytes
    offset: int
    position: int  # of the chunk, where it was computed
    tokens: int  # in the chunk
    exact: bool = False  # it was stored after the same tokens, too

    @property
    def shift(self) -> int:
        """How much later the tokens stand in the prompt than where their KV was computed."""
        return self.start - self.offset - self.position


class Matched(Message):
    """The segments that a `Match` found, in order."""

    segments: list[MatchedSegment]


class Flushed(Message):
    """How far a `Flush` has got."""

    ticket: int
    done: bool
    complete: bool  # it is done, and no write was dropped since this client's last flush
    progress: int  # grows while writes are getting done


class Stats(Message):
    """The daemon's statistics."""

    stats: dict[str, Any]


Notification = Claim | Use | RequestReport | ClientMetrics | Retain  # these get no reply
Request = Lookup | Contains | Read | Reserve | Match | Release | Flush | Status | PoolUpdate | Command | Notification
Reply = Found | Slots | Matched | Flushed | Stats | PoolStatus | Answer
decode_request = msgspec.msgpack.Decoder(Request).decode
decode_reply = msgspec.msgpack.Decoder(Reply).decode


class BadFrame(ValueError):
    """A frame that breaks the protocol."""


def frame(message: msgspec.Struct) -> bytes:
    """Encode a message, with its length before it."""
    body = msgspec.msgpack.encode(message)
    return _checked_length(len(body)).to_bytes(LENGTH_BYTES, "little") + body


def take_frames(buffer: bytearray) -> Iterator[bytearray]:
    """Remove and yield the whole frames at the front of `buffer`."""
    while len(buffer) >= LENGTH_BYTES:
        end = LENGTH_BYTES + _checked_length(int.from_bytes(buffer[:LENGTH_BYTES], "little"))
        if len(buffer) < end:
            return
        body = buffer[LENGTH_BYTES:end]
        del buffer[:end]
        yield body


def _checked_length(length: int) -> int:
    if length > MAX_FRAME_BYTES:
        raise BadFrame(f"a message of {length} bytes is over the limit of {MAX_FRAME_BYTES}")
    return length


class Channel:
    """A blocking socket with one message under way at a time."""

    def __init__(self, connected: socket.socket, incoming: Any) -> None:
        """`incoming` is the type, or the union of types, that the other end may send."""
        self.socket = connected
        self._incoming = incoming
        self._buffer = bytearray()

    def send(self, message: msgspec.Struct) -> None:
        """Send a message."""
        self.socket.sendall(frame(message))

    def receive(self) -> Any:
        """Wait for the next message."""
        while (body := next(take_frames(self._buffer), None)) is None:
            data = self.socket.recv(RECEIVE_BYTES)
            if not data:
                raise ConnectionError("it closed the connection")
            self._buffer += data
        return msgspec.msgpack.decode(body, type=self._incoming)

    def ask(self, message: msgspec.Struct) -> Any:
        """Send a message, and wait for its reply."""
        self.send(message)
        return self.receive()
