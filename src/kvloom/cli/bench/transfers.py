"""Engine-driven and server-driven transfer on any device, beside a plain copy. Every load is checked."""

import contextlib
import itertools
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from kvloom.cli.bench.harness import expect, random_tokens, served_cache, timed
from kvloom.cli.bench.layouts import make_pages
from kvloom.client.cache import Cache
from kvloom.client.copy.streams import settle
from kvloom.core.keys import DEFAULT_CHUNK_SIZE
from kvloom.core.model import Model
from kvloom.core.prompt import Prompt

MODES = ("engine", "server")
BLOCK_SIZE = 16
_seeds = itertools.count()


class Pool:
    """Pages of random KV."""

    def __init__(self, model: Model, tokens: int, layout: str, device: torch.device) -> None:
        self.model, self.tokens, self.device = model, tokens, device
        self.pages, pools = make_pages(model, layout, tokens // BLOCK_SIZE, BLOCK_SIZE, device)
        self._words = [pool.view(torch.int32).random_() for pool in pools]
        self._blocks = np.random.default_rng(0).permutation(self.pages.block_count)
        self.size = sum(pool.nbytes for pool in pools)

    @contextlib.contextmanager
    def cache(self, mode: str) -> Iterator[Cache]:
        with served_cache(self.model, 2 * self.size, transfer=mode) as cache:
            cache.prepare(self.pages)
            yield cache

    def store(self, cache: Cache, tokens: int) -> tuple[Prompt, float]:
        prompt = Prompt(random_tokens(tokens, next(_seeds)))
        return prompt, timed(lambda: expect("store", cache.store(prompt, self.pages, self._blocks), tokens))

    def load(self, cache: Cache, prompt: Prompt) -> float:
        true = [words.clone() for words in self._words]
        for words in self._words:
            words.zero_()
        settle(self.device)
        seconds = timed(cache.retrieve, prompt, self.pages, self._blocks)
        expect("load", all(map(torch.equal, self._words, true)), True)
        return seconds


def copies(pool: Pool, mode: str, repeats: int) -> dict[str, Any]:
    """Best against best. The limit is one copy of as many bytes, to or from pinned memory on a GPU."""
    there = torch.ones(pool.size, dtype=torch.uint8, device=pool.device)
    here = torch.ones(pool.size, dtype=torch.uint8, pin_memory=there.is_cuda)

    def plain(target: torch.Tensor, source: torch.Tensor) -> float:
        settle(pool.device)
        return timed(target.copy_, source)

    with pool.cache(mode) as cache:
        runs = []
        for _ in range(1 + repeats):
            out, (prompt, store) = plain(here, there), pool.store(cache, pool.tokens)
            runs.append((store, out, pool.load(cache, prompt), plain(there, here)))
        chunk = statistics.median(pool.store(cache, DEFAULT_CHUNK_SIZE)[1] for _ in range(10 * repeats))
    store, out, load, back = map(min, zip(*runs[1:], strict=True))
    return {
        "store": {"gb_per_s": pool.size / store / 1e9, "of_limit": out / store},
        "load": {"gb_per_s": pool.size / load / 1e9, "of_limit": back / load},
        "store_one_chunk_ms": 1e3 * chunk,
    }


def slowdown(pool: Pool, mode: str, work: Callable[[], object], turns: int) -> float:
    """How much longer `work` takes while another thread stores without a pause: the median of paired turns."""
    ratios = []
    with pool.cache(mode) as cache:

        def store_until(stop: threading.Event) -> None:
            while not stop.is_set():
                pool.store(cache, pool.tokens)

        work()
        for _ in range(turns):
            alone, stop = timed(work), threading.Event()
            (saver := threading.Thread(target=store_until, args=(stop,))).start()
            try:
                ratios.append(timed(work) / alone)
            finally:
                expect("stores' going on", saver.is_alive(), True)
                stop.set()
                saver.join()
    return statistics.median(ratios) - 1


def measure(model: Model, tokens: int, repeats: int, layout: str, say: Callable[[str], object]) -> dict[str, Any]:
    """On the CPU. A loop of plain Python stands for an engine's own thread."""

    def interpret() -> None:
        for _ in range(5_000_000):
            time.monotonic()

    pool, results = Pool(model, tokens, layout, torch.device("cpu")), {}
    for mode in MODES:
        say(f"transfer: {mode}")
        results[mode] = copies(pool, mode, repeats) | {"interpreter_slowdown": slowdown(pool, mode, interpret, repeats)}
    return results
