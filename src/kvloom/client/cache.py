"""`Cache`: look a prompt up, load its KV into an engine's pages, and store what the engine computed.

This is the engine boundary. Bad input raises ValueError before any byte moves. Whatever goes wrong after
that is a miss, with a counted reason.

Checks of what a caller gives `Cache`, and the mask that it gets back.
"""

import contextlib
import copy
import dataclasses
import math
import time
import weakref
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from concurrent.futures import Future, InvalidStateError
from functools import partial
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from kvloom.client import matches, transfer
from kvloom.client.connection import Link
from kvloom.client.copy.copier import Copier
from kvloom.client.copy.streams import has_streams
from kvloom.client.copy_process.remote import Remote
from kvloom.client.leased import Held, HeldPieces
from kvloom.client.lookup import Hit, Search
from kvloom.client.matches import Matches, Span
from kvloom.client.pages import Pages
from kvloom.client.rpc import CacheFault
from kvloom.client.telemetry import TOO_SLOW, Notes, PrefillRate, RequestLog
from kvloom.client.transfer import Job, PendingStore, Progress
from kvloom.config import FIELDS, load_settings, warn_of_approximate_answers
from kvloom.core import protocol
from kvloom.core.keys import LOSSY, Chain, approximate_model, lossy_model
from kvloom.core.model import MAX_LAYERS, UNIDENTIFIED, Model
from kvloom.core.parsing import bounded_list, did_you_mean, expect, text, whole_number
from kvloom.core.prompt import MAX_CHUNK_SIZE, Prompt
from kvloom.core.record import MAX_KEY_BYTES
from kvloom.core.threads import ThreadPool

T = TypeVar("T")
Tiers = Iterable[str] | None
MAX_TIER_NAMES = 64
MAX_KEYS = 2**21  # more would not fit in a message
MAX_PIECES = 2**20  # of a prompt, or breaks in it
Blocks = Sequence[int] | NDArray[np.integer[Any]] | torch.Tensor
ASYNC_LOOKUPS = 16  # that can wait on lower tiers at once
_PER_CALL = {"tail", "codec", "always_load", "ttl"}


class Loaded(NamedTuple):
    layer: int  # it is in the pages now
    mask: torch.Tensor


class Stored(NamedTuple):
    layer: int  # its pages may be reused now
    tokens: int  # 0 until the last layer


class _Holder:
    """Shared by the caches on one link, which closes when the last of them is dropped."""


class Cache:
    """One model's view of a daemon. Threads may share it, and a forked child may keep using it.

    With `address` it joins a running daemon. With `engine_id` it joins, or starts, that engine's private
    daemon. With neither it runs one on a thread. `config` names a settings file.
    """

    def __init__(
        self, model: Model, *, config: object = None, engine_id: str | None = None, **settings: object
    ) -> None:
        self.model = expect("model", model, Model)
        self.settings = load_settings(settings, config)
        self._link = Link(self.settings, engine_id)
        if self._link.client.blend and not self.settings.layerwise:  # which blending would turn off
            self.settings = load_settings(settings, config, defaults={"blend": True})
        if self.settings.blend or self.lossy:
            warn_of_approximate_answers(self.settings, settings, config, self._link.client.address)
        self._holder = _Holder()
        self._client = self._link.client
        self._remote = Remote(self._client, self.settings)
        self._close = weakref.finalize(self._holder, _leave, self._remote, self._link)
        self._copier = Copier(self.settings.threads or 1, self.settings.staging)
        self._log = RequestLog()
        self._lookups = ThreadPool("lookup", ASYNC_LOOKUPS)
        self._prefill = PrefillRate()
        self._window_only = self._approximate = False
        self._ignored_kinds = frozenset[int]()
        self.notes = Notes(self._link.reports, self._prefill, self.settings.blend)
        self.introduce()
        if self.settings.blend:
            from kvloom.store.matching.index import TextIndex

            TextIndex()  # compiles its kernels now, so that the daemon only has to load them

    @property
    def address(self) -> str:
        """The daemon's socket, for other caches to join."""
        return self._client.address

    @property
    def chunk_size(self) -> int:
        """The setting, or else the daemon's."""
        return self.settings.chunk_size or self._client.chunk_size

    @property
    def faults(self) -> Mapping[str, int]:
        """This client's, by reason. Unlike `stats`, it asks the daemon nothing."""
        return self._client.faults

    @property
    def memory_capacity(self) -> int:
        """The bytes of the daemon's RAM, or 0 while it is away. It asks the daemon nothing."""
        with contextlib.suppress(CacheFault):
            if arena := self._client.connection().arena:
                return arena.size
        return 0

    @property
    def lossy(self) -> bool:
        """Its KV may have been quantised. It shares none with a cache that has another codec."""
        return self.settings.codec in LOSSY

    def for_model(self, model: Model, *, window_only: bool = False, chunk_size: int | None = None) -> Self:
        """A cache for another model on the same connection. Closing either closes both.

        With `window_only`, a sliding layer is looked up and loaded only from the chunk in which the hit's last
        window starts, though the mask covers the whole hit. A later store must then skip what was left unwritten.
        """
        other = copy.copy(self)
        other.model, other._window_only = expect("model", model, Model), window_only
        other._ignored_kinds = frozenset()
        if chunk_size is not None:
            size = whole_number("chunk_size", chunk_size, 1, MAX_CHUNK_SIZE)
            other.settings = dataclasses.replace(self.settings, chunk_size=size)
        return other

    def for_layers(self, layers: Sequence[int]) -> Self:
        """The same cache, whose hits need only the entries that hold some of these layers."""
        other = copy.copy(self)
        layers = bounded_list("layers", layers, MAX_LAYERS)
        kinds = enumerate(self.model.kinds)
        other._ignored_kinds = frozenset(number for number, kind in kinds if set(kind.layers).isdisjoint(layers))
        return other

    def with_settings(self, **settings: object) -> Self:
        """The same cache with another `tail`, `codec`, `always_load` or `ttl`."""
        for name in settings.keys() - _PER_CALL:
            raise ValueError(f"{name!r} is fixed when a cache is opened; {did_you_mean(name, _PER_CALL)}")
        other, parsed = copy.copy(self), {name: FIELDS[name]["parse"](value) for name, value in settings.items()}
        other.settings = dataclasses.replace(self.settings, **parsed)
        return other

    def introduce(self, name: str = "") -> None:
        """Tell the daemon of this model, so that an operator can address its prompts, and of its name for people."""
        if self.model is not UNIDENTIFIED:
            self._link.reports.introduce(self._card, text("name", name))

    def note_request(
        self,
        prompt: Prompt,
        exact: Mapping[str, int],
        *,
        blended: Mapping[str, int] | None = None,
        skip: int = 0,
        name: str = "",
        reason: str = "",
    ) -> None:
        """For an adapter, once a request, before its store: the tokens that it reused after `skip`, by tier."""
        counts, held = (counts_of(exact), counts_of(blended or {})), span_of(prompt, skip, None).start
        with self._client.guard():
            self.notes.served(self._chain(prompt), held, *counts, name, reason)

    def claim(self, prompt: Prompt) -> None:
        """Keep what is cached of the prompt for this cache's `ttl`, as a store of it would. It moves no KV."""
        expect("prompt", prompt, Prompt)
        with self._client.guard():
            self.notes.claim(self._chain(prompt).keys, self.settings.ttl)

    def retain(self, name: str, prompt: Prompt, seconds: float) -> None:
        """Ask that the prompt stays in RAM for so long, at least. 0 ends all that was retained under `name`."""
        text("name", name), expect("prompt", prompt, Prompt), seconds_of(seconds)
        with self._client.guard():
            self.notes.retain(name, self._chain(prompt), seconds)

    def note_prefill(self, tokens: int, seconds: float) -> None:
        """The engine took so long to compute so many. Lookups then pass over a tier that would take longer."""
        self._prefill.note(whole_number("tokens", tokens), seconds_of(seconds))

    def lookup(self, prompt: Prompt, *, skip: int = 0, limit: int | None = None, tiers: Tiers = None) -> Hit:
        """The longest leading run up to `limit`, pinned. It moves no KV. The first `skip` tokens count as there."""
        return self._lookup(prompt, span_of(prompt, skip, limit), tiers_of(tiers), time.monotonic(), prefetch=False)

    def lookup_async(
        self, prompt: Prompt, *, skip: int = 0, limit: int | None = None, tiers: Tiers = None
    ) -> Future[Hit]:
        """`lookup` that returns at once, and also brings the run into RAM. Cancelling it frees its pins."""
        arguments = prompt, span_of(prompt, skip, limit), tiers_of(tiers), time.monotonic()
        future: Future[Hit] = Future()  # never marked as running, so that it can be cancelled until it is done

        def look() -> None:
            hit = Hit(0, {}) if future.cancelled() else self._lookup(*arguments, prefetch=True)
            try:
                future.set_result(hit)
            except InvalidStateError:
                hit.release()

        self._lookups.submit(look)
        return future

    def retrieve(
        self, prompt: Prompt, pages: Pages, blocks: Blocks, *, skip: int = 0, limit: int | None = None
    ) -> torch.Tensor:
        """Load the run from `skip` up to `limit`. True for each token loaded; no other token is written."""
        job, progress = self._load(prompt, pages, blocks, skip, limit, by_layer=False)
        list(self._steps(job, progress))
        return mask_of(prompt, job.span.start, progress.end)

    def retrieve_layers(
        self, prompt: Prompt, pages: Pages, blocks: Blocks, *, skip: int = 0, limit: int | None = None
    ) -> Generator[Loaded, None, None]:
        """`retrieve`, one layer a step. All of the run is held in RAM at once, so it ends where RAM does."""
        job, progress = self._load(prompt, pages, blocks, skip, limit, by_layer=True)
        return _each(self._steps(job, progress), lambda n: Loaded(n, mask_of(prompt, job.span.start, progress.end)))

    def store(
        self,
        prompt: Prompt,
        pages: Pages,
        blocks: Blocks,
        *,
        skip: int = 0,
        tiers: Tiers = None,
        approximate_from: int | None = None,
    ) -> int:
        """Copy the chunks that start at or after `skip` into RAM, as many as fit.

        Returns the leading run that is now in this machine's RAM or on its disk. It never waits for another tier.
        KV from `approximate_from` on is kept where only `match` finds it, and does not count in the result.
        """
        progress = Progress()
        for job in self._store_jobs(prompt, pages, blocks, skip, tiers, approximate_from):
            progress = Progress()
            list(self._steps(job, progress))
        return progress.end

    def queue_store(
        self, prompt: Prompt, pages: Pages, blocks: Blocks, *, skip: int = 0, approximate_from: int | None = None
    ) -> PendingStore:
        """`store` from a GPU that returns once the copy is queued. It always copies in this process."""
        jobs = self._store_jobs(prompt, pages, blocks, skip, None, approximate_from)
        if not has_streams(pages.device):
            raise ValueError(f"queue_store needs pages on a GPU, but these are on {pages.device}; use store")
        pending = PendingStore(self._client, partial(self.notes.took, "store", time.monotonic()))
        for job in jobs:
            pending.add(self._copier, job)
        return pending

    def store_layers(
        self, prompt: Prompt, pages: Pages, blocks: Blocks, *, skip: int = 0, tiers: Tiers = None
    ) -> Generator[Stored, None, None]:
        """`store`, one layer a step. The last step commits; a generator that is dropped before stores nothing."""
        job, progress = self._save(prompt, pages, blocks, skip, tiers, by_layer=True)
        return _each(self._steps(job, progress), lambda layer: Stored(layer, progress.end))

    def hold(self, prompt: Prompt, like: Pages, *, skip: int = 0, limit: int | None = None) -> Held:
        """`lookup` whose result cannot shrink: the run is in RAM, to be copied into pages `like` these."""
        span, held = span_of(prompt, skip, limit), Held(skip)
        expect("like", like, Pages).check_fits(self.model)
        with self._client.guard():
            search = Search(
                self._client.connection(), self._chain(prompt), span, self.settings.tail, None, time.monotonic()
            )
            held.take(search, like, self._copier)
        return held

    def match(self, prompt: Prompt) -> list[Span]:
        """Where the prompt repeats stored text, its exact prefix included. It pins nothing, and moves no KV."""
        with self.with_settings(always_load=True).find(prompt, prefetch=False) as found:
            return found.spans

    def find(
        self,
        prompt: Prompt,
        *,
        skip: int = 0,
        limit: int | None = None,
        breaks: Sequence[range] = (),
        prefetch: bool = True,
    ) -> Matches:
        """`match` for an engine: what it finds is pinned, and brought into RAM. Nothing is matched in `breaks`."""
        span = span_of(prompt, skip, limit)
        breaks = bounded_list("breaks", breaks, MAX_PIECES)
        if not self.settings.blend:
            raise ValueError("matching needs the setting 'blend', without which no tokens are stored")
        with self._client.guard(), contextlib.ExitStack() as on_failure:
            search = on_failure.enter_context(self._search(prompt, span, paced=True))
            started, found = time.monotonic(), matches.find(search, breaks)
            self.notes.took("match", started)
            if prefetch:
                found.prefetch()
            on_failure.pop_all()
            return found
        return Matches()

    def search(self, prompt: Prompt, span: range, tiers: Tiers, started: float) -> Search:
        """For an adapter that decides by itself what hits: the tier of each of the prompt's entries, pinned.

        Lower tiers get their share of the timeout from `started` on. Unlike `lookup`, it raises on a fault, which the
        caller passes to `count_fault`.
        """
        chain = self._chain(prompt)
        connection = self._client.connection()
        search = Search(connection, chain, span, self.settings.tail, tiers_of(tiers), started, self._pace(chain))
        search.pin()
        return search

    def count_fault(self, error: Exception) -> str:
        """Count an error that an adapter turns into a miss. Returns the reason that it counts under."""
        return self._client.count(error)

    def hold_pieces(self, prompt: Prompt, pieces: Sequence[protocol.MatchedSegment], like: Pages) -> HeldPieces:
        """`hold` for pieces that `find` gave, here or in another process."""
        pieces = bounded_list("pieces", pieces, MAX_PIECES)
        held = HeldPieces()
        expect("like", like, Pages).check_fits(self.model)
        with self._client.guard():
            held.take(self._search(prompt, range(0)), pieces, like, self._copier)
            self._client.faults.update(["short_load"] * (len(held.pieces) < len(pieces)))
        return held

    def entry_keys(self, prompt: Prompt) -> list[bytes]:
        """Of the prompt's whole chunks, each with one for each kind of layer."""
        return self._chain(expect("prompt", prompt, Prompt)).keys

    def holds(self, keys: Sequence[bytes]) -> list[bool] | None:
        """Which entries are in the daemon's RAM or on its disk, or None if it does not say. It is no use of them."""
        asked = keys_of(keys)
        with self._client.guard():
            connection = self._client.connection()
            return list(
                map(bool, connection.call(protocol.Contains(next(connection.ids), asked), protocol.Found).tiers)
            )
        return None

    def prepare(self, pages: Pages) -> None:
        """Do now what would slow down the first copies: prepare the device, or share the pages with the copier."""
        expect("pages", pages, Pages)
        with self._client.guard():
            if not self._remote.takes(pages, preparing=True):
                self.prepare_device(pages.device)

    def prepare_device(self, device: torch.device | str) -> None:
        """On a GPU, take the staging buffers, compile the kernels, and page-lock each arena in the background."""
        device = torch.device(device)
        with self._client.guard():
            self._copier.prepare(torch.empty(0, device=device).device)  # with its index, as a tensor's has
            self._client.follow_arenas(self._copier.lock_arena)

    def hand_over(self, prompt: Prompt) -> None:
        """Another process will load what was looked up here, and log the request."""
        self._log.hand_over(prompt)

    def flush(self) -> bool:
        """Wait for the writes to lower tiers. False if one was dropped since the last flush, or they stalled."""
        with self._client.guard():
            return self._link.flush().complete
        return False

    def stats(self) -> dict[str, Any]:
        """The daemon's figures, and this client's `faults` by reason. docs/reference/cache.md lists them."""
        stats = {"healthy": False, "memory_bytes": 0, "disk_bytes": 0, "leases": 0, "page_locked_bytes": 0}
        with contextlib.suppress(CacheFault):
            stats |= self._link.stats()
            arena = self._client.connection().arena
            if arena and (lock := self._copier.lock_arena(arena)):
                stats["page_locked_bytes"] = lock.locked_bytes
        return {**stats, "faults": dict(self._client.faults)}

    def close(self) -> None:
        """Flush, and leave the daemon. Later calls miss."""
        self._close()
        self._lookups.shutdown()
        self._copier.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def _card(self) -> protocol.ModelSpec:
        return protocol.ModelSpec.of(self.model, self.chunk_size, self.settings.codec)

    def _lookup(self, prompt: Prompt, span: range, tiers: list[str] | None, started: float, prefetch: bool) -> Hit:
        try:
            connection, chain = self._client.connection(), self._chain(prompt)
            search = Search(connection, chain, span, self.settings.tail, tiers, started, self._pace(chain))
            search.pin(prefetch)
            if (end := search.hit) == span.start:
                search.unpin()
            by_tier = search.tokens_by_tier(end) if end > span.start else {}
            hit = Hit(end, by_tier, search.unpin, self._log.looked_up(prompt, end, by_tier))
            hit.too_slow = search.too_slow
            self.notes.took("lookup", started)
            if self.notes.of_lookups:
                self.notes.served(chain, span.start, by_tier, {}, "", TOO_SLOW if search.too_slow else "")
            return hit
        except Exception as error:  # noqa: BLE001 (as in `Client.guard`, whose own cost would show in a lookup)
            fault = self._client.count(error)
        miss = Hit(span.start, {}, self._log.looked_up(prompt, span.start, {}))
        miss.fault = fault
        return miss

    def _search(self, prompt: Prompt, span: range, paced: bool = False) -> Search:
        chain = self._chain(prompt)
        pace = self._pace(chain) if paced else None
        return Search(self._client.connection(), chain, span, False, None, time.monotonic(), pace)

    def _pace(self, chain: Chain) -> protocol.PrefillSpeed | None:
        return None if self.settings.always_load else self._prefill.pace(chain)

    def _chain(self, prompt: Prompt) -> Chain:
        model = lossy_model(self.model, self.settings.codec) if self.lossy else self.model
        model = approximate_model(model) if self._approximate else model
        return Chain.of(prompt, model, self.chunk_size, self._window_only, self._ignored_kinds)

    def _with_own_tail(self, chain: Chain) -> Chain:
        chunks = chain.tokens // chain.chunk_size
        ends = chain.tail_ends(chunks)
        return chain.with_tail(chunks, ends[0]) if self.settings.tail and ends else chain

    def _load(
        self, prompt: Prompt, pages: Pages, blocks: Blocks, skip: int, limit: int | None, by_layer: bool
    ) -> tuple[Job, Progress]:
        span = span_of(prompt, skip, limit)
        expect("pages", pages, Pages).check_fits(self.model)
        chain = self._chain(prompt)
        table = pages.block_table(blocks, span.start, min(span.stop, self._with_own_tail(chain).tokens), writing=True)
        return Job(chain, pages, table, span, False, by_layer, self.settings.tail), Progress(span.start, span.start)

    def _save(
        self, prompt: Prompt, pages: Pages, blocks: Blocks, skip: int, tiers: Tiers, by_layer: bool
    ) -> tuple[Job, Progress]:
        span, names = span_of(prompt, skip, None), tiers_of(tiers)
        expect("pages", pages, Pages).check_fits(self.model)
        chain = self._with_own_tail(self._chain(prompt))
        table = pages.block_table(blocks, span.start, chain.tokens, writing=False)
        expires = math.ceil(time.time() + self.settings.ttl) if self.settings.ttl else 0
        how = names, self.settings.blend, self.settings.codec or "", None if self._approximate else self._card, expires
        return Job(chain, pages, table, span, True, by_layer, False, *how), Progress()

    def _store_jobs(
        self, prompt: Prompt, pages: Pages, blocks: Blocks, skip: int, tiers: Tiers, approximate_from: int | None
    ) -> list[Job]:
        """The store of any approximate KV, and then that of the exact KV."""
        whole, _ = self._save(prompt, pages, blocks, skip, tiers, by_layer=False)
        if approximate_from is None or (exact := whole_number("approximate_from", approximate_from)) >= len(prompt):
            return [whole]
        approximate = self.for_model(self.model)
        approximate._approximate = True
        rest = max(skip, exact - exact % self.chunk_size)
        tail, _ = approximate._save(prompt, pages, blocks, rest, whole.tiers, by_layer=False)
        head, _ = self._save(prompt.head(exact), pages, blocks, min(skip, exact), whole.tiers, by_layer=False)
        return [tail, head]

    def _steps(self, job: Job, progress: Progress) -> Generator[int, None, None]:
        """Every layer, once it is copied or is known not to be. The last comes when the leases have ended."""
        layers, nowhere = list(job.pages.layers), progress.end
        started = time.monotonic()
        try:
            remote = self._remote.takes(job.pages)
            steps = (
                self._remote.run(job, progress) if remote else transfer.run(self._client, self._copier, job, progress)
            )
            try:
                for _ in steps:
                    yield layers.pop(0)
            finally:
                with self._client.guard():  # or a fault here would undo the caller's `close`
                    steps.close()
        except Exception as error:  # noqa: BLE001 (as in `Client.guard`)
            self._client.count(error)
            progress.end = nowhere if job.by_layer else progress.end
        finally:
            if not job.by_layer and progress.end > nowhere:  # by layer, the time is the engine's
                self.notes.took("store" if job.storing else "load", started)
            if not job.storing:
                if self.notes.of_lookups and not self._log.awaits(job.chain.prompt):
                    self.notes.served(job.chain, nowhere, progress.tiers, {}, "", "")
                if progress.end < progress.hit:
                    self._client.faults["short_load"] += 1
                self._log.loaded(job.chain.prompt, progress.hit, progress.end - nowhere, progress.tiers)
        yield from layers


def _each(layers: Generator[int, None, None], result: Callable[[int], T]) -> Generator[T, None, None]:
    with contextlib.closing(layers):
        yield from map(result, layers)


def _leave(remote: Remote, link: Link) -> None:
    remote.close()
    link.close()


def span_of(prompt: Prompt, skip: int, limit: int | None) -> range:
    length = len(expect("prompt", prompt, Prompt))
    return range(whole_number("skip", skip, 0, length), length if limit is None else whole_number("limit", limit))


def tiers_of(tiers: Tiers) -> list[str] | None:
    if tiers is None:
        return None
    several = isinstance(tiers, Iterable) and not isinstance(tiers, str)
    names: list[Any] = bounded_list("tiers", tiers, MAX_TIER_NAMES) if several else [tiers]
    for name in names:
        if name not in protocol.TIERS:
            raise ValueError(f"unknown tier {name!r}; {did_you_mean(str(name), protocol.TIERS)}")
    return names


def counts_of(by_tier: Mapping[str, int]) -> dict[str, int]:
    return {tier: whole_number("a count of tokens", by_tier[tier]) for tier in tiers_of(by_tier) or ()}


def seconds_of(seconds: float) -> float:
    if not isinstance(seconds, int | float) or not 0 <= seconds < math.inf:
        raise ValueError(f"seconds must be a number from 0 up, not {seconds!r}")
    return seconds


def keys_of(keys: Iterable[bytes]) -> list[bytes]:
    asked = bounded_list("keys", keys, MAX_KEYS) if isinstance(keys, Iterable) else [keys]
    if not all(isinstance(key, bytes) and 0 < len(key) <= MAX_KEY_BYTES for key in asked):
        raise ValueError("keys must be a list of those that `entry_keys` gives")
    return asked


def mask_of(prompt: Prompt, start: int, end: int) -> torch.Tensor:
    mask = np.zeros(len(prompt), np.bool_)
    mask[start:end] = True
    return torch.from_numpy(mask)
