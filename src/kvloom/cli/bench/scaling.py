"""How time and the daemon's own memory grow with ten times the tokens, and ten times the entries."""

import statistics
import tempfile
from collections.abc import Callable
from typing import Any

import psutil
import torch

from kvloom.cli.bench.harness import expect, random_tokens, served_cache, timed
from kvloom.cli.bench.layouts import make_pages
from kvloom.core.keys import DEFAULT_CHUNK_SIZE
from kvloom.core.model import Model
from kvloom.core.prompt import Prompt

# Small entries, so that the cost of each one shows, and not that of its bytes.
MODEL = Model("scaling", layers=2, kv_heads=1, head_dim=2, dtype=torch.float16)
ENTRY_BYTES = 4096
TOKENS = (32_768, 327_680)
ENTRIES = (20_000, 200_000)
CHUNKS_A_PROMPT = 100


def measure(say: Callable[[str], object]) -> dict[str, Any]:
    results: dict[str, Any] = {"tokens": {}, "entries": {}}
    for tokens in TOKENS:
        say(f"a prompt of {tokens} tokens")
        results["tokens"][tokens] = _one_size(tokens // DEFAULT_CHUNK_SIZE, 10)
    for entries in ENTRIES:
        say(f"{entries} entries, in RAM and on disk")
        results["entries"][entries] = _one_size(CHUNKS_A_PROMPT, entries // CHUNKS_A_PROMPT)
    return results


def _one_size(chunks: int, prompts: int) -> dict[str, float]:
    """Fill a daemon with `prompts`, and then time requests whose stores must evict."""
    pages, _ = make_pages(MODEL, "token-major", chunks, DEFAULT_CHUNK_SIZE)
    blocks, entries, tokens = list(range(chunks)), chunks * prompts, chunks * DEFAULT_CHUNK_SIZE
    runs: dict[str, list[float]] = {"store_ms": [], "lookup_ms": [], "retrieve_ms": []}
    with tempfile.TemporaryDirectory() as disk, served_cache(MODEL, entries * ENTRY_BYTES, "--disk", disk) as cache:
        for number in range(prompts + 20):
            prompt = Prompt(random_tokens(tokens, number))
            runs["store_ms"].append(timed(cache.store, prompt, pages, blocks))
            cache.flush()
            runs["lookup_ms"].append(timed(cache.lookup, prompt))
            runs["retrieve_ms"].append(timed(cache.retrieve, prompt, pages, blocks))
        stats = cache.stats()
        expect("fill", (stats["entries"], stats["disk_writes"]), (entries, entries + 20 * chunks))
        own = psutil.Process(stats["pid"]).memory_info().rss - stats["memory_capacity"]
    return {name: 1e3 * statistics.median(all_runs[-20:]) for name, all_runs in runs.items()} | {
        "daemon_mib": own / 2**20
    }
