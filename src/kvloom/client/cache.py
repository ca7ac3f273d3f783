"""`Cache`: look a prompt up, load its KV into an engine's pages, and store what the engine computed.

This is the engine boundary. Bad input raises ValueError before any byte moves. Whatever goes wrong after that is a
miss, with a counted reason. Each method checks its arguments, and leaves the work to lookup.py, transfer.py,
matches.py or leased.py. docs/reference/cache.md is the manual.
"""

import contextlib
import copy
import dataclasses
import math
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, InvalidStateError
from functools import partial
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from kvloom.client.cache_client import CacheClient
from kvloom.client.copy.streams import has_streams
from kvloom.client.leased import LeasedPrefix, LeasedSegments
from kvloom.client.lookup import ChainLookup, Hit, TierNames, checked_span, checked_tiers
from kvloom.client.matches import Matches, Span, find_matches
from kvloom.client.pages import Pages
from kvloom.client.transfer import (
    CopyRequest,
    LoadResult,
    PendingStore,
    StoreOptions,
    Transfers,
    checked_max_wait,
    expiry_after,
)
from kvloom.config import SETTING_SPECS, Settings
from kvloom.core import protocol
from kvloom.core.keys import LOSSY_CODECS, KeyChain, approximate_model, entry_keys, lossy_model
from kvloom.core.model import MAX_LAYERS, Model
from kvloom.core.parsing import bounded_list, check_int, check_str, check_type, did_you_mean
from kvloom.core.prompt import MAX_CHUNK_SIZE, Prompt
from kvloom.core.protocol import MissReason
from kvloom.core.record import MAX_KEY_BYTES

T = TypeVar("T")
Blocks = Sequence[int] | NDArray[np.integer[Any]] | torch.Tensor

PER_REQUEST_SETTINGS = {"tail", "codec", "always_load", "ttl"}
MAX_KEYS = 2**21  # more would not fit in a message
MAX_SEGMENTS = 2**20  # of a prompt, or breaks in it


class LoadedLayer(NamedTuple):
    """A step of `retrieve_layers`."""

    layer: int  # it is in the pages now
    mask: torch.Tensor


class StoredLayer(NamedTuple):
    """A step of `store_layers`."""

    layer: int  # its pages may be reused now
    tokens: int  # 0 until the last layer


class Cache:
    """One model's view of a `CacheClient`. Threads may share it, and a forked child may keep using it."""

    def __init__(
        self, model: Model, *, config: object = None, engine_id: str | None = None, **settings: object
    ) -> None:
        """Open a client of its own. `config` names a settings file, and `CacheClient` says which daemon it uses."""
        check_type("model", model, Model)
        self._attach(CacheClient.open(config=config, engine_id=engine_id, **settings), model)
        self.introduce()

    # Views. All share one client, so closing any of them closes all.

    @classmethod
    def of_client(
        cls,
        client: CacheClient,
        model: Model,
        *,
        settings: Settings | None = None,
        window_only: bool = False,
        chunk_size: int | None = None,
    ) -> Self:
        """Return a model's view of a client that was opened before the model was known.

        `settings` replace the client's, and come from `override_settings`. The other options are as in `for_model`.
        """
        cache = cls.__new__(cls)
        cache._attach(client, model)
        cache.settings = settings or client.settings
        return cache.for_model(model, window_only=window_only, chunk_size=chunk_size)

    def for_model(self, model: Model, *, window_only: bool = False, chunk_size: int | None = None) -> Self:
        """Return a view for another model.

        With `window_only`, a sliding layer is looked up and loaded only from the chunk in which the hit's last
        window starts, though the mask covers the whole hit. A later store must then skip what was left unwritten.
        """
        view = copy.copy(self)
        view.model = check_type("model", model, Model)
        view._window_only = window_only
        view._ignored_kinds = frozenset()
        if chunk_size is not None:
            chunk_size = check_int("chunk_size", chunk_size, 1, MAX_CHUNK_SIZE)
            view.settings = dataclasses.replace(self.settings, chunk_size=chunk_size)
        return view

    def for_layers(self, layers: Sequence[int]) -> Self:
        """Return a view whose hits need only the entries that have some of these layers."""
        wanted = set(bounded_list("layers", layers, MAX_LAYERS))
        view = copy.copy(self)
        kinds = enumerate(self.model.kinds)
        view._ignored_kinds = frozenset(index for index, kind in kinds if wanted.isdisjoint(kind.layers))
        return view

    def with_settings(self, **settings: object) -> Self:
        """Return a view with another `tail`, `codec`, `always_load` or `ttl`."""
        view = copy.copy(self)
        view.settings = override_settings(self.settings, **settings)
        return view

    def kept_in_pool(self) -> Self:
        """Return a view whose stores full RAM may decline, as the engine has promised a late save."""
        view = copy.copy(self)
        view._pool_role = protocol.POOL_KEEPS
        return view

    # Lookups

    def lookup(self, prompt: Prompt, *, skip: int = 0, limit: int | None = None, tiers: TierNames = None) -> Hit:
        """Find and pin the longest cached prefix up to `limit`. The first `skip` tokens count as cached."""
        span = checked_span(prompt, skip, limit)
        return self._lookup(prompt, span, checked_tiers(tiers), time.monotonic(), prefetch_while=None)

    def lookup_async(
        self, prompt: Prompt, *, skip: int = 0, limit: int | None = None, tiers: TierNames = None
    ) -> Future[Hit]:
        """Run `lookup` on a thread, and bring the hit into RAM too. Cancelling the future stops that, and unpins it."""
        span = checked_span(prompt, skip, limit)
        tier_names = checked_tiers(tiers)
        started = time.monotonic()
        future: Future[Hit] = Future()  # never marked as running, so that it can be cancelled until it is done

        def is_wanted() -> bool:
            return not future.cancelled()

        def run() -> None:
            hit = self._lookup(prompt, span, tier_names, started, is_wanted) if is_wanted() else Hit(0, {})
            try:
                future.set_result(hit)
            except InvalidStateError:
                hit.release()

        self.client.lookup_threads.submit(run)
        return future

    def lookup_chain(self, prompt: Prompt, span: range, tiers: TierNames, started: float) -> ChainLookup:
        """Find and pin each of the prompt's entries, for a connector that decides by itself what hits.

        Unlike `lookup`, it raises on a fault, which the caller passes to `CacheClient.count_fault`.
        """
        lookup = self._new_lookup(prompt, span, checked_tiers(tiers), started, allow_tail=self.settings.tail)
        lookup.pin()
        return lookup

    def hold(self, prompt: Prompt, like: Pages, *, skip: int = 0, limit: int | None = None) -> LeasedPrefix:
        """Find the longest cached prefix and lease it in RAM, so that its load into pages `like` these cannot fail."""
        span = checked_span(prompt, skip, limit)
        check_type("like", like, Pages).check_fits(self.model)
        prefix = LeasedPrefix(self.client.copier, skip)
        with self._link.counting_faults():
            lookup = ChainLookup(
                self._link.connection(), self._chain(prompt), span, allow_tail=self.settings.tail, is_urgent=True
            )
            prefix.acquire(lookup, like)
        return prefix

    # Loads and stores

    def retrieve(
        self, prompt: Prompt, pages: Pages, blocks: Blocks, *, skip: int = 0, limit: int | None = None
    ) -> torch.Tensor:
        """Load the cached prefix from `skip` up to `limit`. Return a mask of the tokens loaded; no other is written."""
        request = self._load_request(prompt, pages, blocks, skip, limit)
        started = time.monotonic()
        result = LoadResult(end=skip, hit_end=0)
        with self._link.counting_faults():
            result = self._transfers_for(pages).load(request)
        if result.end > skip:
            self.notes.record_timing("load", started)
        self._report_load(request, result)
        return _mask(prompt, skip, result.end)

    def retrieve_layers(
        self, prompt: Prompt, pages: Pages, blocks: Blocks, *, skip: int = 0, limit: int | None = None
    ) -> Generator[LoadedLayer, None, None]:
        """`retrieve`, one layer a step. All of the hit is in RAM at once, so it ends where RAM does."""
        request = self._load_request(prompt, pages, blocks, skip, limit)
        return self._load_layers(request)

    def store(
        self,
        prompt: Prompt,
        pages: Pages,
        blocks: Blocks,
        *,
        skip: int = 0,
        tiers: TierNames = None,
        approximate_from: int | None = None,
        max_wait: float | None = None,
    ) -> int:
        """Copy the chunks that start at or after `skip` into RAM, as many as fit.

        Return the tokens of the prefix that is now in this machine's RAM or on its disk. Only if the prompt itself
        fills RAM does it wait for a lower tier to make room: while that gets on, and for at most `max_wait` seconds.
        KV from `approximate_from` on is kept where only `match` finds it, and does not count in the result.
        """
        max_wait = checked_max_wait(max_wait)
        num_cached = 0
        for request, options in self._store_requests(prompt, pages, blocks, skip, tiers, approximate_from):
            started = time.monotonic()
            num_cached = 0
            with self._link.counting_faults():
                num_cached = self._transfers_for(pages).store(request, dataclasses.replace(options, max_wait=max_wait))
            if num_cached:
                self.notes.record_timing("store", started)
        return num_cached

    def store_layers(
        self, prompt: Prompt, pages: Pages, blocks: Blocks, *, skip: int = 0, tiers: TierNames = None
    ) -> Generator[StoredLayer, None, None]:
        """`store`, one layer a step. The last step commits; a generator that is dropped before it stores nothing."""
        request, options = self._store_request(prompt, pages, blocks, skip, tiers)
        return self._store_layers(request, options)

    def queue_store(
        self,
        prompt: Prompt,
        pages: Pages,
        blocks: Blocks,
        *,
        skip: int = 0,
        approximate_from: int | None = None,
        keeps_pages: bool = False,
    ) -> PendingStore:
        """`store` from a GPU that returns once the copy is queued. It always copies in this process, and never waits.

        With `keeps_pages`, the caller leaves the pages alone until `finish`, which can then store what finds no room.
        """
        requests = self._store_requests(prompt, pages, blocks, skip, None, approximate_from)
        if not has_streams(pages.device):
            raise ValueError(f"queue_store needs pages on a GPU, but these are on {pages.device}; use store")
        on_stored = partial(self.notes.record_timing, "store", time.monotonic())
        pending = PendingStore(self._link, self.client.local_transfers, on_stored)
        for request, options in requests:
            pending.queue(request, options, keeps_pages=keeps_pages)
        return pending

    def store_late(self, chunk_keys: list[bytes], pages: Pages, blocks: Blocks) -> None:
        """Store chunks of any prompts again, if RAM dropped them for the engine's pool. `blocks` has them in a row."""
        num_tokens = len(chunk_keys) * self.chunk_size
        blank = Prompt(np.zeros(num_tokens, np.uint32))  # the daemon has kept all that it needs to know of the prompts
        chain = KeyChain(blank, self.model, self.chunk_size, entry_keys(chunk_keys, self.model), num_tokens, False)
        table = pages.checked_block_table(blocks, 0, num_tokens, writing=False)
        request = CopyRequest(chain, pages, table, range(num_tokens))
        with self._link.counting_faults():
            self._transfers_for(pages).store(request, StoreOptions(pool_role=protocol.POOL_EVICTS, max_wait=0))

    # Matching, for blends

    def match(self, prompt: Prompt) -> list[Span]:
        """Return where the prompt repeats stored text, its exact prefix included. It pins nothing, and moves no KV."""
        with self.with_settings(always_load=True).find(prompt, prefetch=False) as matches:
            return matches.spans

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
        span = checked_span(prompt, skip, limit)
        breaks = bounded_list("breaks", breaks, MAX_SEGMENTS)
        if not self.settings.blend:
            raise ValueError("matching needs the setting 'blend', without which no tokens are stored")
        with self._link.counting_faults(), contextlib.ExitStack() as unpin_on_failure:
            lookup = self._new_lookup(prompt, span, None, time.monotonic(), allow_tail=False)
            unpin_on_failure.enter_context(lookup)
            started = time.monotonic()
            matches = find_matches(lookup, breaks)
            self.notes.record_timing("match", started)
            if prefetch:
                matches.prefetch()
            unpin_on_failure.pop_all()
            return matches
        return Matches()

    def hold_pieces(self, prompt: Prompt, pieces: Sequence[protocol.MatchedSegment], like: Pages) -> LeasedSegments:
        """`hold` for the segments that `find` gave, here or in another process."""
        pieces = bounded_list("pieces", pieces, MAX_SEGMENTS)
        check_type("like", like, Pages).check_fits(self.model)
        leased = LeasedSegments(self.client.copier)
        with self._link.counting_faults():
            lookup = ChainLookup(self._link.connection(), self._chain(prompt), range(0), is_urgent=True)
            leased.acquire(lookup, pieces, like)
            if len(leased.pieces) < len(pieces):
                self._link.faults["short_load"] += 1
        return leased

    # What the daemon keeps

    def entry_keys(self, prompt: Prompt) -> list[bytes]:
        """Return the keys of the prompt's whole chunks, with one for each kind of layer."""
        return self._chain(check_type("prompt", prompt, Prompt)).keys

    def holds(self, keys: Sequence[bytes]) -> list[bool] | None:
        """Return which entries are in the daemon's RAM or on its disk, or None after a fault."""
        key_list = bounded_list("keys", keys, MAX_KEYS) if isinstance(keys, Iterable) else [keys]
        if not all(isinstance(key, bytes) and 0 < len(key) <= MAX_KEY_BYTES for key in key_list):
            raise ValueError("keys must be a list of those that `entry_keys` gives")
        return self.client.contains(key_list)

    def claim(self, prompt: Prompt) -> None:
        """Keep what is cached of the prompt for this cache's `ttl`, as a store of it would. It moves no KV."""
        check_type("prompt", prompt, Prompt)
        with self._link.counting_faults():
            self._link.notify(protocol.Claim(0, self._chain(prompt).keys, expiry_after(self.settings.ttl)))

    def retain(self, name: str, prompt: Prompt, seconds: float) -> None:
        """Ask that the prompt stays in RAM for at least so long. 0 ends all that was retained under `name`."""
        check_str("name", name)
        check_type("prompt", prompt, Prompt)
        _check_seconds(seconds)
        with self._link.counting_faults():
            chain = self._chain(prompt)
            self.client.retain(name, chain.keys, _mean_entry_bytes(chain), seconds)

    # Reports

    def introduce(self, name: str = "") -> None:
        """Tell the daemon of this model, so that an operator can address its prompts, and of its name for people."""
        self.notes.add_model(self._model_spec(), check_str("name", name))

    def note_request(
        self,
        prompt: Prompt,
        exact: Mapping[str, int],
        *,
        blended: Mapping[str, int] | None = None,
        skip: int = 0,
        name: str = "",
        reason: MissReason | str | None = None,
    ) -> None:
        """Report a request with the tokens that it reused after `skip`, by tier. Call it once, before its store."""
        exact = _checked_counts(exact)
        blended = _checked_counts(blended or {})
        num_computed_tokens = checked_span(prompt, skip, None).start
        with self._link.counting_faults():
            chain = self._chain(prompt)
            miss_reason = MissReason.parse(reason) if isinstance(reason, str) else reason
            self._record_use(chain, num_computed_tokens + sum(exact.values()))
            self.notes.report_request(chain, num_computed_tokens, exact, blended=blended, name=name, reason=miss_reason)

    def note_prefill(self, tokens: int, seconds: float) -> None:
        """Report how long the engine took to compute `tokens`. Lookups then pass over a tier that would take longer."""
        _check_seconds(seconds)
        self.notes.prefill.record(check_int("tokens", tokens), seconds)

    def hand_over(self, prompt: Prompt) -> None:
        """Say that another process will load what was looked up here, and log the request."""
        self.notes.cancel_log(prompt)

    # The client's, whatever the model

    @property
    def address(self) -> str:
        """The daemon's socket, for other caches to join."""
        return self._link.address

    @property
    def chunk_size(self) -> int:
        """The tokens in a chunk: the setting, or else the daemon's."""
        return self.settings.chunk_size or self._link.chunk_size

    @property
    def faults(self) -> Mapping[str, int]:
        """The client's faults by reason. Unlike `stats`, it sends no message."""
        return self._link.faults

    @property
    def lossy(self) -> bool:
        """Whether the codec quantises KV. Such a cache shares none with one that has another codec."""
        return self.settings.codec in LOSSY_CODECS

    def prepare(self, pages: Pages) -> None:
        """Do now what would slow down the first copies."""
        self.client.prepare(check_type("pages", pages, Pages))

    def prepare_device(self, device: torch.device | str) -> None:
        """On a GPU, take the staging buffers, compile the kernels, and page-lock each arena in the background."""
        self.client.prepare_device(device)

    def flush(self) -> bool:
        """Wait for the writes to lower tiers. Return False if they stall, or one was dropped since the last flush."""
        return self.client.flush()

    def stats(self) -> dict[str, Any]:
        """Return the daemon's statistics, with the client's `faults`."""
        return self.client.stats()

    def close(self) -> None:
        """Flush, and leave the daemon. Later calls miss."""
        self.client.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _attach(self, client: CacheClient, model: Model) -> None:
        self.client = client
        self.model = model
        self.settings = client.settings
        self.notes = client.telemetry
        self._link = client.link
        self._window_only = False
        self._pool_role: protocol.PoolRole | None = None
        self._ignored_kinds = frozenset[int]()

    def _model_spec(self) -> protocol.ModelSpec:
        return protocol.ModelSpec.of(self.model, self.chunk_size, self.settings.codec)

    def _chain(self, prompt: Prompt, *, is_approximate: bool = False) -> KeyChain:
        """Return the prompt's whole chunks. Lossy and approximate KV have keys of their own."""
        model = lossy_model(self.model, self.settings.codec) if self.lossy else self.model
        if is_approximate:
            model = approximate_model(model)
        return KeyChain.from_prompt(prompt, model, self.chunk_size, self._window_only, self._ignored_kinds)

    def _with_longest_tail(self, chain: KeyChain) -> KeyChain:
        if not self.settings.tail:
            return chain
        num_chunks = chain.num_tokens // chain.chunk_size
        ends = chain.possible_tail_ends(num_chunks)
        return chain.with_tail(num_chunks, ends[0]) if ends else chain

    def _new_lookup(
        self, prompt: Prompt, span: range, tiers: list[str] | None, started: float, *, allow_tail: bool
    ) -> ChainLookup:
        """Return a lookup that passes over any tier that is slower than the engine, unless `always_load` is set."""
        connection = self._link.connection()
        chain = self._chain(prompt)
        speed = None if self.settings.always_load else self.notes.prefill.speed_for(chain)
        return ChainLookup(
            connection, chain, span, allow_tail=allow_tail, tiers=tiers, started=started, prefill_speed=speed
        )

    def _lookup(
        self,
        prompt: Prompt,
        span: range,
        tiers: list[str] | None,
        started: float,
        prefetch_while: Callable[[], bool] | None,
    ) -> Hit:
        telemetry = self.notes
        telemetry.defer_log(prompt)
        try:  # not `counting_faults`, whose own cost would show in a lookup
            lookup = self._new_lookup(prompt, span, tiers, started, allow_tail=self.settings.tail)
            whole_chunks = lookup.chain
            lookup.pin(prefetch_while=prefetch_while)
            end = lookup.hit_end
            if end == span.start:
                lookup.unpin()
            by_tier = lookup.tokens_by_tier(end)
            hit = Hit(end, by_tier, lookup.unpin, partial(telemetry.log_unless_loaded, prompt, end, by_tier))
            hit.too_slow = lookup.too_slow
            telemetry.record_timing("lookup", started)
            if telemetry.lookups_are_requests:
                self._record_use(whole_chunks, end)
                reason = protocol.TOO_SLOW_REASON if lookup.too_slow else None
                telemetry.report_request(whole_chunks, span.start, by_tier, reason=reason)
        except Exception as error:  # noqa: BLE001 (the engine boundary)
            hit = Hit(span.start, {}, partial(telemetry.log_unless_loaded, prompt, span.start, {}))
            hit.fault = self._link.count_fault(error)
        return hit

    def _record_use(self, chain: KeyChain, reused_end: int) -> None:
        """Tell eviction of a request that reused the chain's tokens up to `reused_end`."""
        num_chunks = -(-reused_end // chain.chunk_size)
        self._link.notify(protocol.Use(0, chain.keys, hits=num_chunks * chain.entries_per_chunk))

    def _report_load(self, request: CopyRequest, result: LoadResult) -> None:
        prompt = request.chain.prompt
        start = request.span.start
        if self.notes.lookups_are_requests and not self.notes.is_log_deferred(prompt):  # no lookup has reported it
            self._record_use(request.chain, result.end)
            self.notes.report_request(request.chain, start, result.tiers)
        if result.end < result.hit_end:
            self._link.faults["short_load"] += 1
        self.notes.log_request(prompt, max(result.hit_end, start), result.end - start, result.tiers)

    def _load_request(self, prompt: Prompt, pages: Pages, blocks: Blocks, skip: int, limit: int | None) -> CopyRequest:
        span = checked_span(prompt, skip, limit)
        check_type("pages", pages, Pages).check_fits(self.model)
        chain = self._chain(prompt)
        end = min(span.stop, self._with_longest_tail(chain).num_tokens)
        table = pages.checked_block_table(blocks, span.start, end, writing=True)
        return CopyRequest(chain, pages, table, span, allow_tail=self.settings.tail)

    def _store_request(
        self, prompt: Prompt, pages: Pages, blocks: Blocks, skip: int, tiers: TierNames, *, is_approximate: bool = False
    ) -> tuple[CopyRequest, StoreOptions]:
        span = checked_span(prompt, skip, None)
        options = StoreOptions(
            tiers=checked_tiers(tiers),
            with_tokens=self.settings.blend,
            codec=self.settings.codec or "",
            model_spec=None if is_approximate else self._model_spec(),
            expires=expiry_after(self.settings.ttl),
            pool_role=self._pool_role,
        )
        check_type("pages", pages, Pages).check_fits(self.model)
        chain = self._with_longest_tail(self._chain(prompt, is_approximate=is_approximate))
        table = pages.checked_block_table(blocks, span.start, chain.num_tokens, writing=False)
        return CopyRequest(chain, pages, table, span), options

    def _store_requests(
        self, prompt: Prompt, pages: Pages, blocks: Blocks, skip: int, tiers: TierNames, approximate_from: int | None
    ) -> list[tuple[CopyRequest, StoreOptions]]:
        """Return the store of any approximate KV, and then that of the exact KV."""
        tiers = checked_tiers(tiers)
        whole = self._store_request(prompt, pages, blocks, skip, tiers)
        exact_end = len(prompt) if approximate_from is None else check_int("approximate_from", approximate_from)
        if exact_end >= len(prompt):
            return [whole]
        approximate_start = max(skip, exact_end - exact_end % self.chunk_size)
        return [
            self._store_request(prompt, pages, blocks, approximate_start, tiers, is_approximate=True),
            self._store_request(prompt.head(exact_end), pages, blocks, min(skip, exact_end), tiers),
        ]

    def _transfers_for(self, pages: Pages) -> Transfers:
        """Return who copies these pages: the copy process, or this one."""
        client = self.client
        if client.may_use_copy_process and client.copy_process.accepts(pages):
            return client.copy_process
        return client.local_transfers

    # In both of these, every layer gets its step, whether it was copied or not. The last comes once the copy has ended.

    def _load_layers(self, request: CopyRequest) -> Generator[LoadedLayer, None, None]:
        prompt = request.chain.prompt
        start = request.span.start
        layers = deque(request.pages.layers)
        result = LoadResult(end=start, hit_end=0)
        try:
            with self._closing(self._transfers_for(request.pages).load_layers(request)) as results:
                for result in results:
                    if len(layers) > 1:
                        yield LoadedLayer(layers.popleft(), _mask(prompt, start, result.end))
        except Exception as error:  # noqa: BLE001 (the engine boundary)
            self._link.count_fault(error)
            result = LoadResult(end=start, hit_end=result.hit_end)
        finally:
            self._report_load(request, result)
        for layer in layers:
            yield LoadedLayer(layer, _mask(prompt, start, result.end))

    def _store_layers(self, request: CopyRequest, options: StoreOptions) -> Generator[StoredLayer, None, None]:
        layers = deque(request.pages.layers)
        num_cached = 0
        try:
            with self._closing(self._transfers_for(request.pages).store_layers(request, options)) as results:
                for num_cached in results:
                    if len(layers) > 1:
                        yield StoredLayer(layers.popleft(), num_cached)
        except Exception as error:  # noqa: BLE001 (the engine boundary)
            self._link.count_fault(error)
        for layer in layers:
            yield StoredLayer(layer, num_cached)

    @contextlib.contextmanager
    def _closing(self, results: Generator[T, None, None]) -> Iterator[Generator[T, None, None]]:
        """`contextlib.closing` that counts a fault while closing. Raised, it would undo the caller's own `close`."""
        try:
            yield results
        finally:
            with self._link.counting_faults():
                results.close()


def override_settings(settings: Settings, **changes: object) -> Settings:
    """Return `settings` with one request's `changes`, or raise ValueError."""
    if fixed := sorted(changes.keys() - PER_REQUEST_SETTINGS):
        name = fixed[0]
        raise ValueError(f"{name!r} is fixed when a cache is opened; {did_you_mean(name, PER_REQUEST_SETTINGS)}")
    parsed = {name: SETTING_SPECS[name]["parse"](value) for name, value in changes.items()}
    return dataclasses.replace(settings, **parsed)


def _mask(prompt: Prompt, start: int, end: int) -> torch.Tensor:
    mask = np.zeros(len(prompt), np.bool_)
    mask[start:end] = True
    return torch.from_numpy(mask)


def _mean_entry_bytes(chain: KeyChain) -> int:
    model = chain.model
    elements = model.layers * model.kv_heads * (model.head_dim + (model.value_dim or 0)) * chain.chunk_size
    element_bytes: int = getattr(torch, model.dtype_name, torch.uint8).itemsize
    return elements * element_bytes // chain.entries_per_chunk


def _checked_counts(by_tier: Mapping[str, int]) -> dict[str, int]:
    return {tier: check_int("a count of tokens", by_tier[tier]) for tier in checked_tiers(by_tier) or ()}


def _check_seconds(seconds: float) -> None:
    if not isinstance(seconds, int | float) or not 0 <= seconds < math.inf:
        raise ValueError(f"seconds must be a number from 0 up, not {seconds!r}")
