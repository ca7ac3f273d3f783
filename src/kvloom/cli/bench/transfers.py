"""`kvloom bench --transfers`: copies by the engine's own process against copies by the copy process, on the CPU.

For each mode of the setting `transfer`, it measures the bandwidth, and how much stores slow the engine's Python down.
"""

import contextlib
import itertools
import statistics
import threading
import time
from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import torch

from kvloom.cli.bench.fake_engine import BLOCK_SIZE, MODEL, check_arguments
from kvloom.cli.bench.harness import expect, random_tokens, served_cache, timed
from kvloom.cli.bench.layouts import make_pages
from kvloom.cli.output import ReportProgress, Results
from kvloom.client.cache import Cache
from kvloom.core.keys import DEFAULT_CHUNK_SIZE
from kvloom.core.prompt import Prompt

TRANSFER_MODES = ("engine", "server")
PYTHON_LOOP_ITERATIONS = 5_000_000


class _RandomPages:
    """Pages of random KV, which are stored as a new prompt each time."""

    def __init__(self, num_tokens: int, layout: str) -> None:
        self.num_tokens = num_tokens
        self._pages, layer_tensors = make_pages(MODEL, layout, num_tokens // BLOCK_SIZE, BLOCK_SIZE)
        self.num_bytes = sum(tensor.nbytes for tensor in layer_tensors)
        self._layers = [tensor.view(torch.int32).random_() for tensor in layer_tensors]
        self._blocks = np.random.default_rng(0).permutation(self._pages.num_blocks)
        self._seeds = itertools.count()

    @contextlib.contextmanager
    def open_cache(self, mode: str) -> Iterator[Cache]:
        """Start a daemon, and yield a cache that is ready to copy these pages in this transfer mode."""
        with served_cache(MODEL, 2 * self.num_bytes, transfer=mode) as cache:
            cache.prepare(self._pages)
            yield cache

    def new_prompt(self, num_tokens: int) -> Prompt:
        """Return a prompt that has not been stored."""
        return Prompt(random_tokens(num_tokens, next(self._seeds)))

    def time_store(self, cache: Cache, prompt: Prompt) -> float:
        """Store all of the prompt, and return the seconds."""
        started = time.perf_counter()
        num_stored = cache.store(prompt, self._pages, self._blocks)
        seconds = time.perf_counter() - started
        expect("store", num_stored, len(prompt))
        return seconds

    def time_load(self, cache: Cache, prompt: Prompt) -> float:
        """Wipe the pages, load the prompt and verify it. Return the seconds of the load alone."""
        expected = [layer.clone() for layer in self._layers]
        for layer in self._layers:
            layer.zero_()
        seconds = timed(cache.retrieve, prompt, self._pages, self._blocks)
        expect("load", all(map(torch.equal, self._layers, expected)), True)
        return seconds


def measure(num_tokens: int, repeats: int, layout: str, progress: ReportProgress) -> Results:
    """Run the benchmark in each transfer mode."""
    check_arguments(num_tokens, layout)
    pages = _RandomPages(num_tokens, layout)
    results = {}
    for mode in TRANSFER_MODES:
        progress(f"transfer: {mode}")
        results[mode] = _measure_copies(pages, mode, repeats)
        results[mode]["interpreter_slowdown"] = _measure_slowdown(pages, mode, repeats)
    return results


def _measure_copies(pages: _RandomPages, mode: str, repeats: int) -> Results:
    """Compare the best store and the best load with the best `Tensor.copy_` of as many bytes."""
    engine_buffer = torch.ones(pages.num_bytes, dtype=torch.uint8)
    host_buffer = torch.ones(pages.num_bytes, dtype=torch.uint8)
    seconds: dict[str, list[float]] = defaultdict(list)
    with pages.open_cache(mode) as cache:
        for _ in range(1 + repeats):
            seconds["store_limit"].append(timed(host_buffer.copy_, engine_buffer))
            prompt = pages.new_prompt(pages.num_tokens)
            seconds["store"].append(pages.time_store(cache, prompt))
            seconds["load"].append(pages.time_load(cache, prompt))
            seconds["load_limit"].append(timed(engine_buffer.copy_, host_buffer))
        chunk_seconds = [pages.time_store(cache, pages.new_prompt(DEFAULT_CHUNK_SIZE)) for _ in range(10 * repeats)]

    best = {name: min(runs[1:]) for name, runs in seconds.items()}  # the first run is a warm-up
    return {
        "store": {"gb_per_s": pages.num_bytes / best["store"] / 1e9, "of_limit": best["store_limit"] / best["store"]},
        "load": {"gb_per_s": pages.num_bytes / best["load"] / 1e9, "of_limit": best["load_limit"] / best["load"]},
        "store_one_chunk_ms": 1e3 * statistics.median(chunk_seconds),
    }


def _measure_slowdown(pages: _RandomPages, mode: str, repeats: int) -> float:
    """Return the fraction by which a Python loop slows down while another thread stores without a pause.

    It is the median over pairs of runs, one without the stores and one with them.
    """
    ratios = []
    with pages.open_cache(mode) as cache:

        def store_until(stop: threading.Event) -> None:
            while not stop.is_set():
                pages.time_store(cache, pages.new_prompt(pages.num_tokens))

        _run_python_loop()  # a warm-up
        for _ in range(repeats):
            seconds_alone = timed(_run_python_loop)
            stop = threading.Event()
            store_thread = threading.Thread(target=store_until, args=(stop,))
            store_thread.start()
            try:
                ratios.append(timed(_run_python_loop) / seconds_alone)
            finally:
                expect("check that the stores still run", store_thread.is_alive(), True)
                stop.set()
                store_thread.join()
    return statistics.median(ratios) - 1


def _run_python_loop() -> None:
    """Stand in for an engine's own thread, which needs the GIL."""
    for _ in range(PYTHON_LOOP_ITERATIONS):
        time.monotonic()
