"""The two ways that KV moves: a load from the arena into an engine's pages, and a store out of them.

A load looks the prompt up, leases the slots of its hit, and copies. A store reserves slots, copies, and commits.

Invariant: a load settles how far it reaches before it copies, so it writes no token that it does not report.

No call here spins for its reply. Copies run beside the engine's own thread, which needs the CPU and the GIL.
"""

import contextlib
import math
import time
import weakref
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from kvloom.client.copy.copier import Copier
from kvloom.client.copy.gpu.staging import QueuedCopy
from kvloom.client.copy.plan import CopyPlan, bitmap_of_parts
from kvloom.client.lookup import ChainLookup
from kvloom.client.pages import Pages
from kvloom.client.rpc import CacheFault, Connection, DaemonLink
from kvloom.core import protocol
from kvloom.core.keys import KeyChain, tenant_digest
from kvloom.core.lineage import PromptDigests
from kvloom.core.prompt import TOKEN_ID_BYTES
from kvloom.core.record import Header


@dataclass(frozen=True, slots=True)
class CopyRequest:
    """Which tokens of a prompt to load or store, and where they lie in the engine. It has been checked."""

    chain: KeyChain
    pages: Pages
    blocks: NDArray[np.int64]
    span: range
    allow_tail: bool = False  # a load may end with a short chunk


@dataclass(frozen=True, slots=True)
class StoreOptions:
    """How the daemon is to keep what is stored."""

    tiers: list[str] | None = None  # None is every tier
    with_tokens: bool = False  # store the token ids too, so that blending can match them
    codec: str = ""  # for the lower tiers
    model_spec: protocol.ModelSpec | None = None  # None for approximate KV, which no operator addresses
    expires: int = 0  # in seconds of Unix time; 0 is never
    pool_role: protocol.PoolRole | None = None


@dataclass(frozen=True, slots=True)
class LoadResult:
    """How far a load got."""

    end: int  # the position up to which the pages have their KV
    hit_end: int  # the position at which its lookup's hit ended
    tiers: dict[str, int] = field(default_factory=dict)  # the tokens that it loaded from each
    error: str = ""  # what cut it short; it has been counted


class Transfers(Protocol):
    """Runs loads and stores: `LocalTransfers` in this process, or `CopyProcessTransfers` in the copy process.

    The layer-by-layer forms yield their result after each layer. The last comes when the leases have ended.
    """

    def load(self, request: CopyRequest) -> LoadResult: ...

    def load_layers(self, request: CopyRequest) -> Generator[LoadResult, None, None]: ...

    def store(self, request: CopyRequest, options: StoreOptions) -> int: ...

    def store_layers(self, request: CopyRequest, options: StoreOptions) -> Generator[int, None, None]: ...


class LocalTransfers:
    """Loads and stores that this process copies itself."""

    def __init__(self, link: DaemonLink, copier: Copier) -> None:
        self._link = link
        self._copier = copier

    def load(self, request: CopyRequest) -> LoadResult:
        """Copy the cached prefix into the pages. After a fault, the result covers what was copied before it."""
        end = request.span.start
        error_text = ""
        with self._lookup(request) as lookup:
            hit_end = lookup.hit_end
            try:
                with contextlib.closing(self._leased_batches(lookup, request)) as batches:
                    for plan, batch_end in batches:
                        self._copier.run(plan)
                        end = batch_end
            except Exception as error:  # noqa: BLE001 (the engine boundary)
                self._link.count_fault(error)
                error_text = repr(error)
        return LoadResult(end, hit_end, lookup.tokens_by_tier(end), error_text)

    def load_layers(self, request: CopyRequest) -> Generator[LoadResult, None, None]:
        """`load`, a layer at a time. All of it is leased at once, so it ends where RAM does."""
        with self._lookup(request) as lookup, contextlib.closing(self._leased_batches(lookup, request)) as batches:
            hit_end = lookup.hit_end
            plan, end = next(batches, (None, request.span.start))
            result = LoadResult(end, hit_end, lookup.tokens_by_tier(end))
            if plan is not None:
                with contextlib.closing(self._copier.run_by_layer(plan)) as layers:
                    for _ in layers:
                        yield result
        yield result

    def store(self, request: CopyRequest, options: StoreOptions) -> int:
        """Copy the chunks that start in the span into RAM. Return the prefix that this machine now has, in tokens."""
        connection = self._link.connection()
        with _reserve_chunks(connection, request, options) as plan:
            self._copier.run(plan)
        return _local_prefix(connection, request.chain)

    def store_layers(self, request: CopyRequest, options: StoreOptions) -> Generator[int, None, None]:
        """`store`, a layer at a time. It yields 0 until the last layer, which commits."""
        connection = self._link.connection()
        with (
            _reserve_chunks(connection, request, options) as plan,
            contextlib.closing(self._copier.run_by_layer(plan)) as layers,
        ):
            for _ in layers:
                yield 0
        yield _local_prefix(connection, request.chain)

    def _lookup(self, request: CopyRequest) -> ChainLookup:
        connection = self._link.connection()
        return ChainLookup(connection, request.chain, request.span, allow_tail=request.allow_tail, spin=False)

    def _leased_batches(self, lookup: ChainLookup, request: CopyRequest) -> Generator[tuple[CopyPlan, int], None, None]:
        """Yield the hit as copies that each take the pages further, with the position that each reaches.

        A copy's slots are leased until the next is asked for. A hit is one copy, unless it is larger than the arena.
        """
        chain = lookup.chain
        pages = request.pages
        start = request.span.start
        max_batch_tokens = request.span.stop
        while True:
            goal = chain.longest_hit_end(lookup.entry_tiers, start, min(request.span.stop, start + max_batch_tokens))
            if goal <= start:
                return
            with lookup.connection.lease() as (lease, arena):
                slots = lookup.read(lease, chain.entries_needed(start, goal))
                for entry in misshapen_entries(slots, chain, pages):
                    self._link.faults["other_layout"] += 1  # stored with values and read without, or the reverse
                    lookup.entry_tiers[entry] = None
                    del slots[entry]
                end = chain.longest_hit_end([entry in slots for entry in range(len(chain.keys))], start, goal)
                if end > start:
                    slots = {entry: slots[entry] for entry in chain.entries_needed(start, end)}
                    tokens = range(start, end)
                    yield CopyPlan.for_chain(chain, slots, arena, pages, request.blocks, tokens, storing=False), end
            if end == start and chain.longest_hit_end(lookup.entry_tiers, start, goal) == goal:
                # Nothing was lost, yet nothing arrived. A smaller batch may fit in the arena, with all its windows.
                max_batch_tokens = (goal - start) // 2 // chain.chunk_size * chain.chunk_size
            if end < goal and not lookup.seconds_left:
                return
            start = end


class PendingStore:
    """Stores from a GPU whose copies are queued. Nothing is cached until `finish`, which must follow."""

    def __init__(self, link: DaemonLink, on_stored: Callable[[], object]) -> None:
        self.events: list[Any] = []  # CUDA events; once they have passed, the pages may be written to
        self._link = link
        self._on_stored = on_stored
        self._stores: list[tuple[contextlib.ExitStack, QueuedCopy]] = []
        # If it is dropped unfinished, its slots must still not be freed while the copies run.
        weakref.finalize(self, _finish_stores, link, self._stores, on_stored, commit=False).atexit = False

    def queue(self, copier: Copier, request: CopyRequest, options: StoreOptions) -> None:
        """Reserve the slots of one store, and queue its copy."""
        with self._link.counting_faults(), contextlib.ExitStack() as reservation:
            plan = reservation.enter_context(_reserve_chunks(self._link.connection(), request, options))
            queued_copy = copier.queue(plan)
            self._stores.append((reservation.pop_all(), queued_copy))
            self.events.append(queued_copy.event)

    def finish(self, commit: bool) -> None:
        """Wait for the copies, and end their leases. Without `commit`, what they copied is dropped."""
        _finish_stores(self._link, self._stores, self._on_stored, commit=commit)


class _NoCommit(Exception):
    """Ends a reservation without a commit."""


def _finish_stores(
    link: DaemonLink,
    stores: list[tuple[contextlib.ExitStack, QueuedCopy]],
    on_stored: Callable[[], object],
    *,
    commit: bool,
) -> None:
    while stores:
        reservation, queued_copy = stores.pop(0)
        with link.counting_faults(), contextlib.suppress(_NoCommit), reservation:
            queued_copy.wait()
            if not commit:
                raise _NoCommit
            on_stored()


def expiry_after(ttl: float | None) -> int:
    """Return the Unix time at which a `ttl` that starts now ends, or 0 for no `ttl`."""
    return math.ceil(time.time() + ttl) if ttl else 0


def misshapen_entries(slots: dict[int, protocol.Slot], chain: KeyChain, pages: Pages) -> list[int]:
    """Return the entries whose slots do not have the shape that these pages need."""
    parts_by_kind = [chain.model.kv_heads * len(kind.layers) for kind in chain.model.kinds]
    num_kinds = len(parts_by_kind)
    whole_chunks, tail_tokens = divmod(chain.num_tokens, chain.chunk_size)
    misshapen = []
    for entry, slot in slots.items():
        tokens = chain.chunk_size if entry // num_kinds < whole_chunks else tail_tokens
        if (
            slot.parts != parts_by_kind[entry % num_kinds]
            or slot.part_bytes != pages.rows_for_tokens(tokens) * pages.token_bytes
        ):
            misshapen.append(entry)
    return misshapen


@contextlib.contextmanager
def _reserve_chunks(connection: Connection, request: CopyRequest, options: StoreOptions) -> Iterator[CopyPlan]:
    """Yield the copy into new slots of the chunks that start in the span. They are committed unless it raises."""
    chain = request.chain
    writes = _describe_writes(request, options)
    with connection.reserve(
        chain.keys,
        list(writes.values()),
        tiers=options.tiers,
        model_spec=options.model_spec,
        expires=None if options.pool_role == protocol.POOL_EVICTS else options.expires,  # a late save claims nothing
        pool_role=options.pool_role,
    ) as (all_slots, arena):
        slots = {entry: slot for entry, slot in zip(writes, all_slots, strict=False) if any(slot.granted)}
        if misshapen_entries(slots, chain, request.pages):
            raise CacheFault("protocol", "the daemon granted a slot of another size")
        yield CopyPlan.for_chain(
            chain, slots, arena, request.pages, request.blocks, range(chain.num_tokens), storing=True
        )


def _describe_writes(request: CopyRequest, options: StoreOptions) -> dict[int, protocol.Write]:
    """Return, for each entry that a store writes, its header and the parts of it that these pages have."""
    chain = request.chain
    pages = request.pages
    model = chain.model
    prompt = chain.prompt
    part_bitmaps = {}
    for kind, layer_kind in enumerate(model.kinds):
        if parts := bitmap_of_parts(pages, layer_kind):
            part_bitmaps[kind] = parts.to_bytes(-(-model.kv_heads * len(layer_kind.layers) // 8), "little")
    # KV after a media item depends on it, and must not be matched into another prompt.
    text_end = min([chain.num_tokens, *(item.offset for item in prompt.media)]) if options.with_tokens else 0
    tenant = tenant_digest(prompt.salt)
    form = ":".join([model.dtype_name, *(str(views[0].shape[3]) for views in pages.sides)])
    digests = PromptDigests(prompt, chain.chunk_size)
    first_chunk = -(-request.span.start // chain.chunk_size)
    signature = salted_signature = ""
    if options.model_spec and first_chunk == 0:
        signature, salted_signature = protocol.signatures_of(chain)

    writes = {}
    for chunk in range(first_chunk, len(chain.keys) // len(model.kinds)):
        start = chunk * chain.chunk_size
        tokens = min(chain.chunk_size, chain.num_tokens - start)
        lineage = digests.lineage(chunk, tokens).pack()
        for kind, part_bitmap in part_bitmaps.items():
            entry = chunk * len(model.kinds) + kind
            text = b""
            if kind == 0 and start < text_end:
                end = min(start + tokens, text_end)
                text = bytes(prompt.token_bytes[TOKEN_ID_BYTES * start : TOKEN_ID_BYTES * end])
            header = Header(
                key=chain.keys[entry],
                parent=chain.parent_key(chunk),
                position=start,
                tokens=tokens,
                model=model.fingerprint,
                tenant=tenant,
                heads=model.kv_heads,
                layers=len(model.kinds[kind].layers),
                part_bytes=pages.rows_for_tokens(tokens) * pages.token_bytes,
                scope=chain.parent_key(0) if text else b"",
                token_bytes=text,
                form=form,
                codec=options.codec,
                expires=options.expires,
                signature=signature if entry == 0 else "",
                salted_signature=salted_signature if entry == 0 else "",
                lineage=lineage,
            )
            writes[entry] = protocol.Write(header, part_bitmap)
    return writes


def _local_prefix(connection: Connection, chain: KeyChain) -> int:
    """Return the tokens of the prefix that is in this machine's RAM or on its disk."""
    # A lookup would ask the remote tiers for what another rank has yet to store, and wait for their answer.
    found = connection.call(protocol.Contains(connection.next_id(), chain.keys), protocol.Found, spin=False)
    return chain.longest_hit_end(found.tiers, 0, chain.num_tokens)
