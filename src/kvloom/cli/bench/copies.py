"""`kvloom bench`: the speed of loads and stores with RAM and disk, of a lookup, and of hashing a prompt's keys."""

import os
import shutil
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

from kvloom.cli.bench.fake_engine import KV_BYTES_PER_TOKEN, MODEL, FakeEngine, check_arguments, time_lookup
from kvloom.cli.bench.hardware_limits import FileLimit, MemcpyLimit, bytes_in_page_cache, compare_with_limit
from kvloom.cli.bench.harness import p99, random_tokens, served_cache, timed
from kvloom.cli.output import ReportProgress, Results
from kvloom.core import host
from kvloom.core.keys import DEFAULT_CHUNK_SIZE, chunk_keys
from kvloom.core.prompt import Prompt
from kvloom.core.record import HEADER_BYTES
from kvloom.store.tiers.folder import record_path

NUM_LOOKUPS = 400
HASHING_TOKENS = 32_768
HASHING_REPEATS = 50
# The hardware limit that each copy is compared with.
LIMIT_NAMES = {"ram_to_pages": "memcpy", "pages_to_ram": "memcpy", "disk_to_pages": "read", "pages_to_disk": "write"}


def measure(num_tokens: int, repeats: int, layout: str, directory: Path | None, progress: ReportProgress) -> Results:
    """Run the benchmark, with its disk tier in a new folder in `directory`."""
    check_arguments(num_tokens, layout)
    if directory and not directory.is_dir():
        raise ValueError(f"--dir {directory} is not a directory")
    hashing_seconds = _time_hashing()

    progress("filling the pages")
    engine = FakeEngine(num_tokens, layout)
    num_bytes = num_tokens * KV_BYTES_PER_TOKEN
    seconds: dict[str, list[float]] = defaultdict(list)
    cached_bytes: dict[str, list[int]] = defaultdict(list)
    with tempfile.TemporaryDirectory(dir=directory) as folder:
        disk = os.path.join(folder, "tier")
        # RAM has room for one prompt, so each store evicts the last.
        with served_cache(MODEL, num_bytes, "--disk", disk, "--disk-size", str(2 * num_bytes)) as cache:
            num_threads = cache.settings.threads or 1
            memcpy = MemcpyLimit(num_bytes, num_threads)
            record_bytes = HEADER_BYTES + DEFAULT_CHUNK_SIZE * KV_BYTES_PER_TOKEN
            files = FileLimit(num_files=num_tokens // DEFAULT_CHUNK_SIZE, file_bytes=record_bytes)
            # Not counted: this process's first touch of the arena takes page faults.
            engine.time_store(cache, random_tokens(num_tokens, seed=0), "memory")

            for run in range(1, repeats + 1):
                progress(f"copies, run {run} of {repeats}")
                tokens = random_tokens(num_tokens, seed=2 * run)
                writes = {
                    "write": partial(files.time_write, Path(folder)),
                    "pages_to_disk": partial(engine.time_store, cache, tokens, "disk"),
                }
                _time_pair(writes, seconds, is_reversed=run % 2 == 0)
                records = [Path(disk, record_path(key)) for key in chunk_keys(Prompt(tokens), MODEL)]
                cached_bytes["after_writes"].append(bytes_in_page_cache(records))
                reads = {
                    "read": partial(files.time_read, records),
                    "disk_to_pages": partial(engine.time_load, cache, tokens, "disk"),
                }
                _time_pair(reads, seconds, is_reversed=run % 2 == 0)
                cached_bytes["after_reads"].append(bytes_in_page_cache(records))
                cache.flush()
                # It is moved away first, as the daemon may write a note into it while it is being deleted.
                shutil.rmtree(shutil.move(disk, f"{disk}-old"))

                seconds["memcpy"].append(memcpy.time_copy())
                tokens = random_tokens(num_tokens, seed=2 * run + 1)
                seconds["pages_to_ram"].append(engine.time_store(cache, tokens, "memory"))
                seconds["ram_to_pages"].append(engine.time_load(cache, tokens, "memory"))

            progress("lookups")
            lookup_seconds = [time_lookup(cache, tokens) for _ in range(NUM_LOOKUPS)]

    setup = {
        "tokens": num_tokens,
        "layout": layout,
        "repeats": repeats,
        "threads": num_threads,
        "cores": host.available_cores(),
    }
    results: Results = {"setup": setup}
    for name, limit_name in LIMIT_NAMES.items():
        results[name] = compare_with_limit(num_bytes, seconds[name], seconds[limit_name])
    # As a share of the KV's bytes, in the worst run.
    results["page_cache"] = {name: max(runs) / num_bytes for name, runs in cached_bytes.items()}
    results["lookup"] = {"ms": 1e3 * statistics.median(lookup_seconds), "p99_ms": 1e3 * p99(lookup_seconds)}
    results["keys_32k"] = {"ms": 1e3 * hashing_seconds}
    return results


def _time_pair(pair: Mapping[str, Callable[[], float]], seconds: dict[str, list[float]], *, is_reversed: bool) -> None:
    """Time kvloom and its limit. They take turns to go first, as a device may be quicker at what it has just done."""
    for name in reversed(list(pair)) if is_reversed else pair:
        seconds[name].append(pair[name]())


def _time_hashing() -> float:
    """Return the best time, in seconds, from a long list of token ids to its keys."""
    tokens = random_tokens(HASHING_TOKENS, seed=0)
    return min(timed(lambda: chunk_keys(Prompt(tokens), MODEL)) for _ in range(HASHING_REPEATS))
