"""`kvloom bench --scaling`: how latency and the daemon's own memory grow at ten times the tokens, or the entries."""

import statistics
import tempfile
from collections import defaultdict

import psutil
import torch

from kvloom.cli.bench.harness import expect, random_tokens, served_cache, timed
from kvloom.cli.bench.layouts import make_pages
from kvloom.cli.output import ReportProgress, Results
from kvloom.core.keys import DEFAULT_CHUNK_SIZE
from kvloom.core.model import Model
from kvloom.core.prompt import Prompt

# The entries are tiny, so that the figures show the cost of each entry and not that of its bytes.
MODEL = Model("scaling", layers=2, kv_heads=1, head_dim=2, dtype=torch.float16)
ENTRY_BYTES = 4096
PROMPT_LENGTHS = (32_768, 327_680)
ENTRY_COUNTS = (20_000, 200_000)
NUM_TIMED_REQUESTS = 20


def measure(progress: ReportProgress) -> Results:
    """Measure ten prompts of each length, and then as many prompts of 100 chunks as give each number of entries."""
    by_tokens = {}
    for num_tokens in PROMPT_LENGTHS:
        progress(f"a prompt of {num_tokens} tokens")
        by_tokens[num_tokens] = _measure_full_daemon(num_prompts=10, num_chunks=num_tokens // DEFAULT_CHUNK_SIZE)
    by_entries = {}
    for num_entries in ENTRY_COUNTS:
        progress(f"{num_entries} entries, in RAM and on disk")
        by_entries[num_entries] = _measure_full_daemon(num_prompts=num_entries // 100, num_chunks=100)
    return {"tokens": by_tokens, "entries": by_entries}


def _measure_full_daemon(*, num_prompts: int, num_chunks: int) -> dict[str, float]:
    """Fill a daemon with prompts of `num_chunks` each, and then time requests whose stores must evict."""
    pages, _ = make_pages(MODEL, "token-major", num_chunks, DEFAULT_CHUNK_SIZE)
    blocks = list(range(num_chunks))
    num_entries = num_prompts * num_chunks
    num_requests = num_prompts + NUM_TIMED_REQUESTS
    seconds: dict[str, list[float]] = defaultdict(list)
    with tempfile.TemporaryDirectory() as disk, served_cache(MODEL, num_entries * ENTRY_BYTES, "--disk", disk) as cache:
        for seed in range(num_requests):
            prompt = Prompt(random_tokens(num_chunks * DEFAULT_CHUNK_SIZE, seed))
            seconds["store"].append(timed(cache.store, prompt, pages, blocks))
            cache.flush()
            seconds["lookup"].append(timed(cache.lookup, prompt))
            seconds["retrieve"].append(timed(cache.retrieve, prompt, pages, blocks))
        stats = cache.stats()
        expect("fill", (stats["entries"], stats["disk_writes"]), (num_entries, num_requests * num_chunks))
        bytes_outside_arena = psutil.Process(stats["pid"]).memory_info().rss - stats["memory_capacity"]

    results = {f"{call}_ms": 1e3 * statistics.median(runs[-NUM_TIMED_REQUESTS:]) for call, runs in seconds.items()}
    results["daemon_mib"] = bytes_outside_arena / 2**20
    return results
