"""`kvloom bench`: the speed of loads and stores with RAM and disk, of a lookup, and of hashing a prompt's keys."""

import os
import shutil
import statistics
import tempfile
from collections import defaultdict
from pathlib import Path

from kvloom.cli.bench.fake_engine import KV_BYTES_PER_TOKEN, MODEL, FakeEngine, check_arguments, time_lookup
from kvloom.cli.bench.hardware_limits import FileLimit, MemcpyLimit, compare_with_limit
from kvloom.cli.bench.harness import p99, random_tokens, served_cache, timed
from kvloom.cli.output import ReportProgress, Results
from kvloom.core import host
from kvloom.core.keys import DEFAULT_CHUNK_SIZE, chunk_keys
from kvloom.core.prompt import Prompt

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
    with tempfile.TemporaryDirectory(dir=directory) as folder:
        disk = os.path.join(folder, "tier")
        # RAM has room for one prompt, so each store evicts the last.
        with served_cache(MODEL, num_bytes, "--disk", disk, "--disk-size", str(2 * num_bytes)) as cache:
            num_threads = cache.settings.threads or 1
            memcpy = MemcpyLimit(num_bytes, num_threads)
            files = FileLimit(
                Path(folder),
                num_files=num_tokens // DEFAULT_CHUNK_SIZE,
                file_bytes=DEFAULT_CHUNK_SIZE * KV_BYTES_PER_TOKEN,
                num_threads=num_threads,
            )
            # Not counted: this process's first touch of the arena takes page faults.
            engine.time_store(cache, random_tokens(num_tokens, seed=0), "memory")

            for run in range(1, repeats + 1):
                progress(f"copies, run {run} of {repeats}")
                seconds["write"].append(files.time_write())
                seconds["read"].append(files.time_read())
                tokens = random_tokens(num_tokens, seed=2 * run)
                seconds["pages_to_disk"].append(engine.time_store(cache, tokens, "disk"))
                seconds["disk_to_pages"].append(engine.time_load(cache, tokens, "disk"))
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
    results["lookup"] = {"ms": 1e3 * statistics.median(lookup_seconds), "p99_ms": 1e3 * p99(lookup_seconds)}
    results["keys_32k"] = {"ms": 1e3 * hashing_seconds}
    return results


def _time_hashing() -> float:
    """Return the best time, in seconds, from a long list of token ids to its keys."""
    tokens = random_tokens(HASHING_TOKENS, seed=0)
    return min(timed(lambda: chunk_keys(Prompt(tokens), MODEL)) for _ in range(HASHING_REPEATS))
