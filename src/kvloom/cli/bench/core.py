"""The core's speed, at Llama-3.1-8B's geometry, through a daemon in another process.

Each copy runs in turn with its limit, so that both meet the same noise. Every load goes into wiped, reshuffled
blocks, and is checked against a digest of what was stored.
"""

import os
import shutil
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash

from kvloom.cli.bench.harness import expect, random_tokens, served_cache, timed
from kvloom.cli.bench.layouts import LAYOUTS, make_pages
from kvloom.cli.bench.limits import Limits
from kvloom.client.cache import Cache
from kvloom.core import host
from kvloom.core.keys import DEFAULT_CHUNK_SIZE, chunk_keys
from kvloom.core.model import Model
from kvloom.core.parsing import did_you_mean, format_size
from kvloom.core.prompt import Prompt

MODEL = Model("benchmark", layers=32, kv_heads=8, head_dim=128, dtype=torch.bfloat16)
TOKEN_BYTES = 32 * 8 * 128 * 2 * 2
BLOCK_SIZE = 16
LOOKUPS = 400
KEY_TOKENS = 32_768
LIMIT_OF = {"ram_to_pages": "memcpy", "pages_to_ram": "memcpy", "disk_to_pages": "read", "pages_to_disk": "write"}


class Engine:
    """A pool of random KV."""

    def __init__(self, tokens: int, layout: str) -> None:
        self._random = np.random.default_rng(0)
        self.pages, self._pools = make_pages(MODEL, layout, tokens // BLOCK_SIZE, BLOCK_SIZE)
        for pool in self._pools:
            pool.view(torch.int64).copy_(torch.from_numpy(self._random.integers(0, 2**63, pool.nbytes // 8)))
        self.blocks = self._random.permutation(self.pages.block_count).tolist()
        self._digest = self._read()

    def store(self, cache: Cache, tokens: list[int], tiers: list[str]) -> float:
        start = time.perf_counter()
        stored = cache.store(Prompt(tokens), self.pages, self.blocks, tiers=tiers)
        flushed = tiers == ["memory"] or cache.flush()
        seconds = time.perf_counter() - start
        expect("store", (stored, flushed), (len(tokens), True))
        return seconds

    def load(self, cache: Cache, tokens: list[int], tier: str) -> float:
        self.wipe()
        seconds = timed(self.retrieve, cache, tokens, tier)
        self.check()
        return seconds

    def wipe(self) -> None:
        for pool in self._pools:
            pool.view(torch.uint8).numpy().fill(0)  # torch's own threads would spin on into the load
        self.blocks = self._random.permutation(self.pages.block_count).tolist()

    def retrieve(self, cache: Cache, tokens: list[int], tier: str) -> None:
        with cache.lookup(prompt := Prompt(tokens)) as hit:
            cache.retrieve(prompt, self.pages, self.blocks)
        expect("lookup", hit.tiers, {tier: len(tokens)})

    def check(self) -> None:
        expect("load", self._read(), self._digest)

    def _read(self) -> str:
        digest = xxhash.xxh3_64()
        for view in (view for side in self.pages.sides for view in side):
            digest.update(np.ascontiguousarray(view.view(torch.int16).numpy()[self.blocks]).data)
        return digest.hexdigest()


def check_size(tokens: int, layout: str, copies: int = 7) -> None:
    size = copies * tokens * TOKEN_BYTES
    if layout not in LAYOUTS:
        raise ValueError(f"unknown layout {layout!r}; {did_you_mean(layout, LAYOUTS)}")
    if tokens % DEFAULT_CHUNK_SIZE:
        raise ValueError(f"--tokens must be a multiple of {DEFAULT_CHUNK_SIZE}, not {tokens}")
    if size > (room := host.available_memory()):
        raise ValueError(f"{tokens} tokens need {format_size(size)} of RAM; {format_size(room)} is left")


def measure(
    tokens: int, repeats: int, layout: str, directory: Path | None, say: Callable[[str], object]
) -> dict[str, Any]:
    size = tokens * TOKEN_BYTES
    check_size(tokens, layout)
    if directory and not directory.is_dir():
        raise ValueError(f"--dir {directory} is not a directory")
    long_prompt = random_tokens(KEY_TOKENS, 0)
    keys = [timed(lambda: chunk_keys(Prompt(long_prompt), MODEL)) for _ in range(50)]
    say("filling the pages")
    engine, seconds = Engine(tokens, layout), defaultdict[str, list[float]](list)
    with tempfile.TemporaryDirectory(dir=directory) as folder:
        disk = os.path.join(folder, "tier")
        with served_cache(MODEL, size, "--disk", disk, "--disk-size", str(2 * size)) as cache:
            threads = cache.settings.threads or 1
            limits = Limits(tokens // DEFAULT_CHUNK_SIZE, DEFAULT_CHUNK_SIZE * TOKEN_BYTES, threads, Path(folder))
            engine.store(cache, random_tokens(tokens, 0), ["memory"])  # this process's first touch of the arena
            for run in range(1, repeats + 1):
                say(f"copies, run {run} of {repeats}")
                seconds["write"].append(limits.write())
                seconds["read"].append(limits.read())
                seconds["pages_to_disk"].append(engine.store(cache, ids := random_tokens(tokens, 2 * run), ["disk"]))
                seconds["disk_to_pages"].append(engine.load(cache, ids, "disk"))
                cache.flush()
                shutil.rmtree(disk)
                seconds["memcpy"].append(limits.memcpy())
                ids = random_tokens(tokens, 2 * run + 1)
                seconds["pages_to_ram"].append(engine.store(cache, ids, ["memory"]))
                seconds["ram_to_pages"].append(engine.load(cache, ids, "memory"))
            say("lookups")
            lookups = [time_lookup(cache, ids) for _ in range(LOOKUPS)]
    setup = {"tokens": tokens, "layout": layout, "repeats": repeats, "threads": threads, "cores": host.cores()}
    return {
        "setup": setup,
        **{name: against_limit(size, seconds[name], seconds[limit]) for name, limit in LIMIT_OF.items()},
        "lookup": {"ms": 1e3 * statistics.median(lookups), "p99_ms": 1e3 * sorted(lookups)[LOOKUPS * 99 // 100]},
        "keys_32k": {"ms": 1e3 * min(keys)},
    }


def against_limit(size: int, ours: list[float], limit: list[float]) -> dict[str, float]:
    """Best against best. On a shared machine one lucky run moves that, so the median of the pairs stands beside it."""
    return {
        "gb_per_s": size / min(ours) / 1e9,
        "limit_gb_per_s": size / min(limit) / 1e9,
        "of_limit": min(limit) / min(ours),
        "median_of_limit": statistics.median(fastest / took for fastest, took in zip(limit, ours, strict=True)),
    }


def time_lookup(cache: Cache, tokens: list[int]) -> float:
    start = time.perf_counter()
    with cache.lookup(Prompt(tokens)) as hit:
        seconds = time.perf_counter() - start
    expect("lookup", hit.tokens, len(tokens))
    time.sleep(0.003)  # as between real requests, both processes go idle
    return seconds
