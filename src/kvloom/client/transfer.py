"""The two ways that KV moves: a load from the arena into an engine's pages, and a store out of them.

A load looks the prompt up, leases the slots of its hit, and copies. A store reserves slots, copies, and commits.
Both go in batches if the prompt is larger than RAM.

Invariant: a load settles how far it reaches before it copies, so it writes no token that it does not report.

No call here spins for its reply. Copies run beside the engine's own thread, which needs the CPU and the GIL.
"""

import contextlib
import itertools
import math
import time
import weakref
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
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

Writes = dict[int, protocol.Write]  # by entry, in order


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
    max_wait: float | None = None  # in all, for room that its own prompt's writes make; None is while they get on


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
        self.progress = 0  # grows with each batch
        self.stores_with_rest: set[QueuedStore] = set()
        self._link = link
        self._copier = copier

    def load(self, request: CopyRequest) -> LoadResult:
        """Copy the cached prefix into the pages. After a fault, the result covers what was copied before it."""
        end = request.span.start
        error_text = ""
        with self._lookup(request) as lookup:
            hit_end = lookup.hit_end
            try:
                with contextlib.closing(self._leased_batches(lookup, request, in_pieces=True)) as batches:
                    for plan, batch_end in batches:
                        self._copier.run(plan)
                        end = batch_end
            except Exception as error:  # noqa: BLE001 (the engine boundary)
                self._link.count_fault(error)
                error_text = repr(error)
        return LoadResult(end, hit_end, lookup.tokens_by_tier(end), error_text)

    def load_layers(self, request: CopyRequest) -> Generator[LoadResult, None, None]:
        """`load`, a layer at a time. All of it is leased at once, so it ends where RAM does."""
        with (
            self._lookup(request) as lookup,
            contextlib.closing(self._leased_batches(lookup, request, in_pieces=False)) as batches,
        ):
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
        self.store_writes(connection, request, options, _describe_writes(request, options))
        return _local_prefix(connection, request.chain)

    def store_writes(self, connection: Connection, request: CopyRequest, options: StoreOptions, writes: Writes) -> None:
        """Copy and commit as many writes as fit, again and again while the lower tiers make room for more."""
        deadline = math.inf if options.max_wait is None else time.monotonic() + options.max_wait
        while True:
            wait = min(max(deadline - time.monotonic(), 0), connection.tier_timeout)
            with _reserve_chunks(connection, request, options, writes, wait=wait, will_retry=wait > 0) as (plan, rest):
                self._copier.run(plan)
                self.progress += 1
            if not wait or len(rest) in (0, len(writes)):
                return
            writes = rest

    def store_layers(self, request: CopyRequest, options: StoreOptions) -> Generator[int, None, None]:
        """`store`, a layer at a time. It yields 0 until the last layer, which commits. It never waits for room."""
        connection = self._link.connection()
        with (
            _reserve_chunks(connection, request, options, _describe_writes(request, options)) as (plan, _),
            contextlib.closing(self._copier.run_by_layer(plan)) as layers,
        ):
            for _layer in layers:
                yield 0
        yield _local_prefix(connection, request.chain)

    def queue_store(self, request: CopyRequest, options: StoreOptions, *, keeps_pages: bool) -> "QueuedStore":
        """Reserve the slots that are free now, and queue their copy. With `keeps_pages`, the rest is stored later."""
        writes = _describe_writes(request, options)
        # Until an earlier store has its room, this one must take none, as it cannot commit and free that room first.
        first_writes = {} if keeps_pages and self.stores_with_rest else writes
        with contextlib.ExitStack() as reservation:
            reserving = _reserve_chunks(self._link.connection(), request, options, first_writes, will_retry=keeps_pages)
            plan, rest = reservation.enter_context(reserving)
            if not keeps_pages:
                rest = {}
            elif not first_writes:
                rest = writes
            store = QueuedStore(request, options, self._copier.queue(plan), reservation.pop_all(), rest)
        if rest:
            self.stores_with_rest.add(store)
        return store

    def _lookup(self, request: CopyRequest) -> ChainLookup:
        connection = self._link.connection()
        return ChainLookup(connection, request.chain, request.span, allow_tail=request.allow_tail, spin=False)

    def _leased_batches(
        self, lookup: ChainLookup, request: CopyRequest, *, in_pieces: bool
    ) -> Generator[tuple[CopyPlan, int], None, None]:
        """Yield the hit as copies that each take the pages further, with the position that each reaches.

        A copy's slots are leased until the next is asked for. A hit in RAM is one copy. `in_pieces`, what has arrived
        from a lower tier is copied while the daemon reads on.
        """
        chain = lookup.chain
        pages = request.pages
        start = request.span.start
        max_batch_tokens = request.span.stop
        while not lookup.is_late:
            goal = chain.longest_hit_end(lookup.entry_tiers, start, min(request.span.stop, start + max_batch_tokens))
            if goal <= start:
                return
            batch_start = start
            slots: dict[int, protocol.Slot] = {}
            with lookup.connection.lease() as (lease, arena):
                for arrived in self._read_fitting(lookup, lease, range(start, goal), pages, in_pieces=in_pieces):
                    slots |= arrived
                    end = chain.longest_hit_end([entry in slots for entry in range(len(chain.keys))], start, goal)
                    if end > start:
                        needed = {entry: slots[entry] for entry in chain.entries_needed(start, end)}
                        tokens = range(start, end)
                        plan = CopyPlan.for_chain(chain, needed, arena, pages, request.blocks, tokens, storing=False)
                        yield plan, end
                        start = end
            if start == batch_start and chain.longest_hit_end(lookup.entry_tiers, start, goal) == goal:
                # Nothing was lost, yet nothing arrived. A smaller batch may fit in the arena, with all its windows.
                max_batch_tokens = (goal - start) // 2 // chain.chunk_size * chain.chunk_size

    def _read_fitting(
        self, lookup: ChainLookup, lease: int, tokens: range, pages: Pages, *, in_pieces: bool
    ) -> Iterator[dict[int, protocol.Slot]]:
        """Read the entries that `tokens` need, and yield the slots that fit the pages: in pieces, or all at once."""
        chain = lookup.chain
        entries = chain.entries_needed(tokens.start, tokens.stop)
        # A sliding window is read only for the hit's end, so such a hit is of use only as a whole.
        is_batch = in_pieces and not (chain.window_only and any(kind.window for kind in chain.model.kinds))
        for slots in (
            lookup.read_in_pieces(lease, entries, is_batch=True) if is_batch else [lookup.read(lease, entries)]
        ):
            for entry in misshapen_entries(slots, chain, pages):
                self._link.faults["other_layout"] += 1  # stored with values and read without, or the reverse
                lookup.entry_tiers[entry] = None
                del slots[entry]
            if slots:
                self.progress += 1
                yield slots


@dataclass(frozen=True, eq=False, slots=True)
class QueuedStore:
    """One store from a GPU, whose copy is queued."""

    request: CopyRequest
    options: StoreOptions
    copy: QueuedCopy
    reservation: contextlib.ExitStack  # to leave it commits, unless with an exception
    rest: Writes  # that found no room, and are to be stored once the others are committed


class PendingStore:
    """Stores from a GPU whose copies are queued. Nothing is cached until `finish`, which must follow."""

    def __init__(self, link: DaemonLink, transfers: LocalTransfers, on_stored: Callable[[], object]) -> None:
        self.events: list[Any] = []  # CUDA events; once they have passed, the queued copies have read the pages
        self._link = link
        self._transfers = transfers
        self._stores: list[QueuedStore] = []
        self._finish = partial(_finish_stores, link, transfers, self._stores, on_stored)
        # If it is dropped unfinished, its slots must still not be freed while the copies run.
        weakref.finalize(self, self._finish, commit=False, max_wait=0).atexit = False

    def queue(self, request: CopyRequest, options: StoreOptions, *, keeps_pages: bool) -> None:
        """Reserve the slots of one store, and queue its copy."""
        with self._link.counting_faults():
            store = self._transfers.queue_store(request, options, keeps_pages=keeps_pages)
            self._stores.append(store)
            self.events.append(store.copy.event)

    def finish(self, commit: bool, *, max_wait: float | None = None) -> None:
        """Wait for the copies, and end their leases. Without `commit`, what they copied is dropped.

        If the pages were kept, it then stores what had found no room, and waits as `Cache.store` does.
        """
        self._finish(commit=commit, max_wait=checked_max_wait(max_wait))


class _NoCommit(Exception):
    """Ends a reservation without a commit."""


def _finish_stores(
    link: DaemonLink,
    transfers: LocalTransfers,
    stores: list[QueuedStore],
    on_stored: Callable[[], object],
    *,
    commit: bool,
    max_wait: float | None,
) -> None:
    while stores:
        store = stores.pop(0)
        try:
            with link.counting_faults(), contextlib.suppress(_NoCommit):
                with store.reservation:
                    store.copy.wait()
                    if not commit:
                        raise _NoCommit
                if store.rest:
                    options = replace(store.options, max_wait=max_wait)
                    transfers.store_writes(link.connection(), store.request, options, store.rest)
                on_stored()
        finally:
            transfers.stores_with_rest.discard(store)


def checked_max_wait(max_wait: float | None) -> float | None:
    """Return a caller's `max_wait`, or raise ValueError."""
    if max_wait is not None and not (isinstance(max_wait, int | float) and max_wait >= 0):
        raise ValueError(f"max_wait must be None or a number of seconds from 0 up, not {max_wait!r}")
    return max_wait if max_wait is None else float(max_wait)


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
def _reserve_chunks(
    connection: Connection,
    request: CopyRequest,
    options: StoreOptions,
    writes: Writes,
    *,
    wait: float = 0,
    will_retry: bool = False,
) -> Iterator[tuple[CopyPlan, Writes]]:
    """Yield the copy of the writes that fit into new slots, and the others. It commits unless the block raises."""
    chain = request.chain
    with connection.reserve(
        chain.keys,
        list(writes.values()),
        tiers=options.tiers,
        model_spec=options.model_spec,
        expires=None if options.pool_role == protocol.POOL_EVICTS else options.expires,  # a late save claims nothing
        pool_role=options.pool_role,
        wait=wait,
        will_retry=will_retry,
    ) as (all_slots, arena):
        slots = {entry: slot for entry, slot in zip(writes, all_slots, strict=False) if any(slot.granted)}
        if misshapen_entries(slots, chain, request.pages):
            raise CacheFault("protocol", "the daemon granted a slot of another size")
        tokens = range(chain.num_tokens)
        plan = CopyPlan.for_chain(chain, slots, arena, request.pages, request.blocks, tokens, storing=True)
        yield plan, dict(itertools.islice(writes.items(), len(all_slots), None))


def _describe_writes(request: CopyRequest, options: StoreOptions) -> Writes:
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
