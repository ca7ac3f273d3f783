"""`Cache`: look a prompt up, load its KV into an engine's pages, and store what the engine computed.

This is the engine boundary. Bad input raises ValueError before any byte moves. Whatever goes wrong after
that is a miss, with a counted reason.
"""

import contextlib
import copy
import dataclasses
import itertools
import logging
import time
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, InvalidStateError
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray

from kvloom import wire
from kvloom.chain import Chain
from kvloom.client import CacheFault
from kvloom.config import load_settings
from kvloom.kv import moves
from kvloom.kv.copier import Copier, Transfer
from kvloom.kv.lookup import Hit, Search
from kvloom.kv.pages import Pages
from kvloom.kv.report import RequestLog
from kvloom.link import Link
from kvloom.model import Model
from kvloom.prompt import Prompt
from kvloom.values import did_you_mean, expect, whole_number
from kvloom.workers import Workers

log = logging.getLogger("kvloom")

Blocks = Sequence[int] | NDArray[np.integer[Any]] | torch.Tensor
Tiers = Iterable[str] | None
ASYNC_LOOKUPS = 16  # that can wait on lower tiers at once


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
        self._holder = _Holder()
        self._close = weakref.finalize(self._holder, self._link.close)
        self._client = self._link.client
        self._copier = Copier(self.settings.threads or 1)
        self._log = RequestLog()
        self._lookups = Workers("lookup", ASYNC_LOOKUPS)
        self._window_only = False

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

    def for_model(self, model: Model, *, window_only: bool = False, chunk_size: int | None = None) -> Self:
        """A cache for another model on the same connection. Closing either closes both.

        With `window_only`, a sliding layer is looked up and loaded only from the chunk in which the hit's last
        window starts, though the mask covers the whole hit. A later store must then skip what was left unwritten.
        """
        other = copy.copy(self)
        other.model, other._window_only = expect("model", model, Model), window_only
        if chunk_size is not None:
            other.settings = dataclasses.replace(self.settings, chunk_size=whole_number("chunk_size", chunk_size, 1))
        return other

    def lookup(self, prompt: Prompt, *, skip: int = 0, limit: int | None = None, tiers: Tiers = None) -> Hit:
        """The longest leading run up to `limit`, pinned. It moves no KV. The first `skip` tokens count as there."""
        return self._lookup(prompt, _span(prompt, skip, limit), _tiers(tiers), time.monotonic(), prefetch=False)

    def lookup_async(
        self, prompt: Prompt, *, skip: int = 0, limit: int | None = None, tiers: Tiers = None
    ) -> Future[Hit]:
        """`lookup` that returns at once, and also brings the run into RAM. Cancelling it frees its pins."""
        arguments = prompt, _span(prompt, skip, limit), _tiers(tiers), time.monotonic()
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
        span = _span(prompt, skip, limit)
        loads, reached = self._plan_loads(prompt, pages, blocks, span), span.start
        with self._guard(), contextlib.closing(loads):
            for transfer, end in loads:
                self._copier.run(transfer)
                reached = end
        return _mask(prompt, span.start, reached)

    def retrieve_layers(
        self, prompt: Prompt, pages: Pages, blocks: Blocks, *, skip: int = 0, limit: int | None = None
    ) -> Generator[Loaded, None, None]:
        """`retrieve`, one layer a step. All of the run is held in RAM at once, so it ends where RAM does."""
        span = _span(prompt, skip, limit)
        loads = self._plan_loads(prompt, pages, blocks, span)

        def steps() -> Generator[Loaded, None, None]:
            layers, mask = list(pages.layers), _mask(prompt, 0, 0)
            with self._guard(), contextlib.closing(loads):
                for transfer, end in itertools.islice(loads, 1):
                    whole = _mask(prompt, span.start, end)
                    while len(layers) > 1:
                        self._copier.run(transfer, layers[0])
                        yield Loaded(layers.pop(0), whole)
                    self._copier.run(transfer, layers[0])
                    mask = whole
            yield from (Loaded(layer, mask) for layer in layers)  # the last, once the leases have ended

        return steps()

    def store(self, prompt: Prompt, pages: Pages, blocks: Blocks, *, skip: int = 0, tiers: Tiers = None) -> int:
        """Copy the chunks that start at or after `skip` into RAM, as many as fit. Returns the run now cached."""
        chain, saving = self._plan_save(prompt, pages, blocks, skip, tiers)
        with self._guard():
            with saving() as transfer:
                self._copier.run(transfer)
            return self._cached(chain)
        return 0

    def store_layers(
        self, prompt: Prompt, pages: Pages, blocks: Blocks, *, skip: int = 0, tiers: Tiers = None
    ) -> Generator[Stored, None, None]:
        """`store`, one layer a step. The last step commits; a generator that is dropped before stores nothing."""
        chain, saving = self._plan_save(prompt, pages, blocks, skip, tiers)

        def steps() -> Generator[Stored, None, None]:
            layers, tokens = list(pages.layers), 0
            with self._guard():
                with saving() as transfer:
                    while len(layers) > 1:
                        self._copier.run(transfer, layers[0])
                        yield Stored(layers.pop(0), 0)
                    self._copier.run(transfer, layers[0])
                tokens = self._cached(chain)
            yield from (Stored(layer, tokens) for layer in layers)

        return steps()

    def hand_over(self, prompt: Prompt) -> None:
        """Another process will load what was looked up here, and log the request."""
        self._log.hand_over(prompt)

    def flush(self) -> bool:
        """Wait for the writes to lower tiers. False if one was dropped since the last flush, or they stalled."""
        with self._guard():
            return self._link.flush().complete
        return False

    def stats(self) -> dict[str, Any]:
        """The daemon's figures, and this client's `faults` by reason. docs/cache.md lists them."""
        stats = {"healthy": False, "memory_bytes": 0, "disk_bytes": 0, "leases": 0}
        with contextlib.suppress(CacheFault):
            stats |= self._link.stats()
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

    @contextlib.contextmanager
    def _guard(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # noqa: BLE001 (the engine boundary)
            self._count(error)

    def _count(self, error: Exception) -> None:
        if isinstance(error, CacheFault):
            self._client.faults[error.reason] += 1
        else:
            self._client.faults["error"] += 1
            log.error("a fault in kvloom became a miss", exc_info=error)

    def _lookup(self, prompt: Prompt, span: range, tiers: list[str] | None, started: float, prefetch: bool) -> Hit:
        try:
            search = self._search(self._chain(prompt), span, tiers, started)
            search.pin(prefetch)
            if (end := search.hit) > span.start:
                by_tier = search.tokens_by_tier(end)
                return Hit(end, by_tier, search.unpin, self._log.looked_up(prompt, end, by_tier))
            search.unpin()
        except Exception as error:  # noqa: BLE001 (as in `_guard`, whose own cost would show in a lookup)
            self._count(error)
        return Hit(span.start, {}, self._log.looked_up(prompt, span.start, {}))

    def _search(self, chain: Chain, span: range, tiers: list[str] | None, started: float) -> Search:
        return Search(self._client.connection(), chain, span, self.settings.tail, tiers, started)

    def _chain(self, prompt: Prompt) -> Chain:
        return Chain.of(prompt, self.model, self.chunk_size, self._window_only)

    def _with_own_tail(self, chain: Chain) -> Chain:
        chunks = chain.tokens // chain.chunk_size
        ends = chain.tail_ends(chunks)
        return chain.with_tail(chunks, ends[0]) if self.settings.tail and ends else chain

    def _plan_loads(
        self, prompt: Prompt, pages: Pages, blocks: Blocks, span: range
    ) -> Generator[tuple[Transfer, int], None, None]:
        """Checks the arguments now. The daemon is first asked at the first step."""
        expect("pages", pages, Pages).check_fits(self.model)
        chain = self._chain(prompt)
        table = pages.block_table(blocks, span.start, min(span.stop, self._with_own_tail(chain).tokens), writing=True)

        def loads() -> Generator[tuple[Transfer, int], None, None]:
            hit, end, by_tier = span.start, span.start, {}
            try:
                with self._search(chain, span, None, time.monotonic()) as search:
                    hit = search.hit
                    with contextlib.closing(moves.loads(search, pages, table, self._client.faults)) as steps:
                        for transfer, end in steps:
                            by_tier = search.tokens_by_tier(end)
                            yield transfer, end
            finally:
                if end < hit:
                    self._client.faults["short_load"] += 1
                self._log.loaded(prompt, hit, end - span.start, by_tier)

        return loads()

    def _plan_save(
        self, prompt: Prompt, pages: Pages, blocks: Blocks, skip: int, tiers: Tiers
    ) -> tuple[Chain, Callable[[], contextlib.AbstractContextManager[Transfer]]]:
        """Checks the arguments now, and returns how to open the save."""
        span, names = _span(prompt, skip, None), _tiers(tiers)
        expect("pages", pages, Pages).check_fits(self.model)
        chain = self._with_own_tail(self._chain(prompt))
        table = pages.block_table(blocks, span.start, chain.tokens, writing=False)
        return chain, lambda: moves.save(self._client.connection(), chain, pages, table, span.start, names)

    def _cached(self, chain: Chain) -> int:
        with Search(self._client.connection(), chain, range(chain.tokens), False, None, time.monotonic()) as search:
            return search.hit


def _span(prompt: Prompt, skip: int, limit: int | None) -> range:
    length = len(expect("prompt", prompt, Prompt))
    return range(whole_number("skip", skip, 0, length), length if limit is None else whole_number("limit", limit))


def _tiers(tiers: Tiers) -> list[str] | None:
    if tiers is None:
        return None
    names = list(tiers) if isinstance(tiers, Iterable) and not isinstance(tiers, str) else [tiers]
    for name in names:
        if name not in wire.TIERS:
            raise ValueError(f"unknown tier {name!r}; {did_you_mean(str(name), wire.TIERS)}")
    return names


def _mask(prompt: Prompt, start: int, end: int) -> torch.Tensor:
    mask = np.zeros(len(prompt), np.bool_)
    mask[start:end] = True
    return torch.from_numpy(mask)
