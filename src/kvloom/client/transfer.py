"""The two ways that KV moves: a load into an engine's pages, and a save out of them.

Invariant: a load settles how far it reaches before it copies, so it writes no token that it does not report.

No call here spins for its reply. Copies run beside the engine's own thread, which needs the CPU and the GIL.
"""

import contextlib
import time
import weakref
from collections import Counter
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvloom.client.copy.copier import Copier
from kvloom.client.copy.gpu.staging import QueuedCopy
from kvloom.client.copy.plan import Transfer, parts_of
from kvloom.client.lookup import Search
from kvloom.client.pages import Pages
from kvloom.client.rpc import CacheFault, Client, Connection
from kvloom.core import protocol
from kvloom.core.keys import Chain, tenant_digest
from kvloom.core.lineage import PromptDigests, PromptSignature
from kvloom.core.record import Header


@dataclass(frozen=True, slots=True)
class Job:
    """Its arguments have been checked."""

    chain: Chain
    pages: Pages
    blocks: NDArray[np.int64]
    span: range
    storing: bool
    by_layer: bool
    tail: bool = False  # a load may end with a short chunk
    tiers: list[str] | None = None  # where a store goes
    text: bool = False  # a store includes the tokens, so that they can be matched
    codec: str = ""  # of a store, for the lower tiers
    card: protocol.ModelSpec | None = None
    expires: int = 0


@dataclass(slots=True)
class Progress:
    end: int = 0  # the position that a load has reached, or the run that is cached after a store
    hit: int = 0  # what a load found
    tiers: dict[str, int] = field(default_factory=dict)


def run(client: Client, copier: Copier, job: Job, progress: Progress) -> Generator[None, None, None]:
    """By layer, it pauses after each but the last. A load then holds all of its run in RAM at once."""
    connection, chain = client.connection(), job.chain

    def copy(transfer: Transfer) -> Generator[None, None, None]:
        if job.by_layer:
            yield from copier.by_layer(transfer)
        else:
            copier.run(transfer)

    if job.storing:
        with _save(connection, job) as transfer:
            yield from copy(transfer)
        # A lookup would ask the remote tiers for what another rank has yet to store, and wait for their answer.
        here = connection.call(protocol.Contains(next(connection.ids), chain.keys), protocol.Found, spin=False)
        progress.end = chain.reach(here.tiers, 0, chain.tokens)
        return
    with Search(connection, chain, job.span, job.tail, None, time.monotonic(), spin=False) as search:
        progress.hit = search.hit
        with contextlib.closing(loads(search, job.pages, job.blocks, client.faults)) as transfers:
            for transfer, end in transfers:
                progress.tiers = search.tokens_by_tier(end)
                if job.by_layer:
                    progress.end = end
                yield from copy(transfer)
                progress.end = end
                if job.by_layer:
                    break


def loads(
    search: Search, pages: Pages, blocks: NDArray[np.int64], faults: Counter[str]
) -> Generator[tuple[Transfer, int], None, None]:
    """Transfers that each take the pages further, with the position that they reach.

    A transfer's slots are held until the next is asked for. A hit in RAM needs one; a hit larger than the
    arena needs several.
    """
    chain, start, limit = search.chain, search.span.start, search.span.stop
    stride = limit
    while (goal := chain.reach(search.found, start, min(limit, start + stride))) > start:
        with search.connection.lease() as (lease, arena):
            slots = search.read(lease, chain.needed(start, goal))
            for entry in misfits(slots, chain, pages):
                faults["other_layout"] += 1  # stored with values and read without, or the reverse
                search.found[entry] = None
                del slots[entry]
            end = chain.reach([entry in slots for entry in range(len(chain.keys))], start, goal)
            if end > start:
                slots = {entry: slots[entry] for entry in chain.needed(start, end)}
                yield Transfer(chain, slots, arena, pages, blocks, range(start, end), storing=False), end
        if end == start and chain.reach(search.found, start, goal) == goal:
            # Nothing was lost, yet nothing arrived. A shorter step may fit in the arena, windows and all.
            stride = (goal - start) // 2 // chain.chunk_size * chain.chunk_size
        if end < goal and not search.wait:
            return
        start = end


class PendingStore:
    """Stores from a GPU whose copies are queued. Nothing is cached until `finish`, which must follow."""

    def __init__(self, client: Client, on_stored: Callable[[], object]) -> None:
        self.events: list[Any] = []  # once these have passed, the pages may be written to
        self._client = client
        self._on_stored = on_stored
        self._stores: list[tuple[contextlib.ExitStack, QueuedCopy]] = []
        # If it is dropped unfinished, its slots must still not be freed under the copies.
        weakref.finalize(self, _finish, client, self._stores, on_stored, commit=False).atexit = False

    def add(self, copier: Copier, job: Job) -> None:
        with self._client.guard(), contextlib.ExitStack() as lease:
            queued = copier.queue(lease.enter_context(_save(self._client.connection(), job)))
            self._stores.append((lease.pop_all(), queued))
            self.events.append(queued.event)

    def finish(self, commit: bool) -> None:
        """Wait for the copies, and end their leases. Without `commit`, what they copied is dropped."""
        _finish(self._client, self._stores, self._on_stored, commit=commit)


def _finish(
    client: Client,
    stores: list[tuple[contextlib.ExitStack, QueuedCopy]],
    on_stored: Callable[[], object],
    *,
    commit: bool,
) -> None:
    while stores:
        lease, queued = stores.pop(0)
        with client.guard(), contextlib.suppress(_Dropped), lease:
            queued.wait()
            if not commit:
                raise _Dropped
            on_stored()


class _Dropped(Exception):
    """Ends a `_save` without a commit."""


@contextlib.contextmanager
def _save(connection: Connection, job: Job) -> Iterator[Transfer]:
    """A transfer into slots for the chunks that start in the span. They are committed if the block ends well."""
    chain, pages, skip = job.chain, job.pages, job.span.start
    # KV after a media item depends on it, and must not be matched into another prompt.
    text_end = min([chain.tokens, *(item.offset for item in chain.prompt.media)]) if job.text else 0
    model, tenant = chain.model, tenant_digest(chain.prompt.salt)
    bitmaps = [
        parts_of(pages, kind).to_bytes(-(-model.kv_heads * len(kind.layers) // 8), "little") for kind in model.kinds
    ]
    held_kinds = [kind for kind, bitmap in enumerate(bitmaps) if any(bitmap)]
    form = ":".join([model.dtype_name, *(str(views[0].shape[3]) for views in pages.sides)])
    digests = PromptDigests(chain.prompt, chain.chunk_size)
    signature = PromptSignature.of(chain.prompt, model.dtype_name, chain.chunk_size)
    salt = chain.prompt.salt
    writes: dict[int, protocol.Write] = {}
    for chunk in range(-(-skip // chain.chunk_size), len(chain.keys) // chain.width):
        start = chunk * chain.chunk_size
        tokens = min(chain.chunk_size, chain.tokens - start)
        lineage = digests.lineage(chunk, tokens).pack()
        for kind in held_kinds:
            entry = chunk * len(bitmaps) + kind
            text = b""
            if kind == 0 and start < text_end:
                text = bytes(chain.prompt.packed[4 * start : 4 * min(start + tokens, text_end)])
            header = Header(
                key=chain.keys[entry],
                parent=chain.parent(chunk),
                position=start,
                tokens=tokens,
                model=model.fingerprint,
                tenant=tenant,
                heads=model.kv_heads,
                layers=len(model.kinds[kind].layers),
                part_bytes=pages.rows(tokens) * pages.token_bytes,
                scope=text and chain.parent(0),
                text=text,
                form=form,
                codec=job.codec,
                expires=job.expires,
                opening=str(signature) if job.card and not entry else "",
                salted_opening=str(signature.salted(salt)) if salt is not None and job.card and not entry else "",
                lineage=lineage,
            )
            writes[entry] = protocol.Write(header, bitmaps[kind])
    with connection.lease() as (lease, arena):
        request = protocol.Reserve(lease, chain.keys, list(writes.values()), job.tiers, job.card, job.expires)
        reply = connection.call(request, protocol.Slots, spin=False)
        slots = {entry: slot for entry, slot in zip(writes, reply.slots, strict=False) if any(slot.granted)}
        if misfits(slots, chain, pages):
            raise CacheFault("protocol", "the daemon granted a slot of another size")
        yield Transfer(chain, slots, arena, pages, job.blocks, range(chain.tokens), storing=True)
        connection.release(lease, commit=True)


def misfits(slots: dict[int, protocol.Slot], chain: Chain, pages: Pages) -> list[int]:
    """Return the entries whose slots do not have the shape that these pages need."""
    parts = [chain.model.kv_heads * len(kind.layers) for kind in chain.model.kinds]
    width = chain.width
    whole_chunks, tail_tokens = divmod(chain.tokens, chain.chunk_size)
    wrong = []
    for entry, slot in slots.items():
        tokens = chain.chunk_size if entry // width < whole_chunks else tail_tokens
        if slot.parts != parts[entry % width] or slot.part_bytes != pages.rows(tokens) * pages.token_bytes:
            wrong.append(entry)
    return wrong
