"""Compares the daemon's size curve and `kvloom simulate` with real runs at half, once, twice and four times a size.

    .venv/bin/python tools/check_sizing.py TRACE... --memory 2048 [--disk 4096]
    .venv-vllm-0.36.0/bin/python tools/check_sizing.py TRACE... --chunk-size 2048 --memory 128 --pool 256

Sizes count chunks of the trace. Each of its chunks becomes 32 tokens with very little KV, so that real sizes fit on a
small machine. Every run has a `kvloom server` of its own. Its client is the `Cache` API, or with `--pool`, vLLM with a
tiny model. The curve and the trace for `simulate` both come from the run at the given size.

It exits with status 1 if an estimate is more than 3 points from its real run.
"""

import argparse
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from hashlib import shake_128
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.table import Table

from kvloom import Cache, Model, Prompt
from kvloom.cli.bench.harness import served_cache, wait_for
from kvloom.cli.bench.layouts import make_pages
from kvloom.cli.simulate.formats import read_trace
from kvloom.core.record import HEADER_BYTES
from kvloom.store.sizing import SCALES

MAX_ERROR = 0.03
CHUNK_TOKENS = 32
HEAD_DIM = 64
CHUNK_BYTES = CHUNK_TOKENS * 2 * HEAD_DIM * 4  # K and V of one head at one layer, in float32
MODEL = Model("sizing", layers=1, kv_heads=1, head_dim=HEAD_DIM, dtype=torch.float32)
VLLM_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_LOGGING_LEVEL": "WARNING",
}

Chains = list[list[bytes]]  # the keys of each request in the trace


def main() -> None:
    """Make the four runs, and print each estimate beside the real share of tokens that kvloom supplied."""
    arguments = parse_arguments()
    trace = read_trace(arguments.traces, None, arguments.chunk_size, arguments.sessions)
    chains = [list(request.keys) for request in trace.requests[: arguments.requests]]
    table = Table(
        "Size", "Engine", "Real run", "Live curve", "simulate", "Dropped writes", title=f"{len(chains):,} requests"
    )
    errors = []
    with tempfile.TemporaryDirectory() as folder:
        # vLLM can start only once in a process.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as processes:
            runs = {scale: processes.submit(run, chains, arguments, scale, folder).result() for scale in SCALES}
        for point in runs[1]["size_curve"]:
            scale = point["scale"]
            num_tokens = runs[scale]["prompt_tokens"]
            engine = runs[scale]["engine_tokens"] / num_tokens
            real = sum(runs[scale]["exact_tokens"].values()) / num_tokens
            estimates = (point["hit_tokens"] / num_tokens, simulate(arguments, scale, folder))
            errors += [abs(estimate - real) for estimate in estimates]
            shares = (f"{share:.1%}" for share in (engine, real, *estimates))
            table.add_row(f"{scale:g}x", *shares, str(runs[scale]["dropped_writes"]))
    Console().print(table)
    print(f"The largest error is {100 * max(errors):.1f} points.")
    sys.exit(max(errors) > MAX_ERROR)


def parse_arguments() -> argparse.Namespace:
    """Return the command line's arguments."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("traces", nargs="+", type=Path, help="as for `kvloom simulate`")
    parser.add_argument("--memory", type=int, required=True, help="chunks in RAM")
    parser.add_argument("--disk", type=int, default=0, help="chunks on disk")
    parser.add_argument("--pool", type=int, default=0, help="chunks in vLLM's own pool")
    parser.add_argument("--prefill-ms", type=float, default=0, help="that the API's client takes to compute a chunk")
    parser.add_argument("--eviction", default="adaptive")
    parser.add_argument("--requests", type=int, help="replay only so many")
    parser.add_argument("--chunk-size", type=int, help="as for `kvloom simulate`")
    parser.add_argument("--sessions", type=int, help="as for `kvloom simulate`")
    return parser.parse_args()


def sizes_in_bytes(arguments: argparse.Namespace, scale: float) -> tuple[int, int]:
    """Return the sizes of the RAM and of the disk."""
    return int(scale * arguments.memory) * CHUNK_BYTES, int(scale * arguments.disk) * (CHUNK_BYTES + HEADER_BYTES)


def run(chains: Chains, arguments: argparse.Namespace, scale: float, folder: str) -> dict[str, Any]:
    """Serve the requests with a real daemon of this multiple of the size. Return its statistics of the traffic."""
    memory, disk_size = sizes_in_bytes(arguments, scale)
    flags = ["--chunk-size", str(CHUNK_TOKENS), "--eviction", arguments.eviction, "--state", f"{folder}/state-{scale}"]
    if disk_size:
        flags += ["--disk", f"{folder}/disk-{scale}", "--disk-size", str(disk_size)]
    if scale == 1:
        flags += ["--trace", f"{folder}/trace"]
    with served_cache(MODEL, memory, *flags, always_load=True) as cache:
        if arguments.pool:
            serve_with_vllm(chains, cache, arguments.pool, folder)
        else:
            serve_with_api(chains, cache, arguments.prefill_ms)
        wait_for(lambda: cache.stats()["traffic"]["requests"] == len(chains))
        stats = cache.stats()
    return {**stats["traffic"], "dropped_writes": stats.get("disk_dropped_writes", 0)}


def make_prompts(chains: Chains) -> Iterator[list[int]]:
    """Yield token ids that share prefixes as the chains do. Each prompt has one more token, for the logits."""
    for chain in chains:
        yield [*b"".join(shake_128(key).digest(CHUNK_TOKENS) for key in chain), 0]


def serve_with_api(chains: Chains, cache: Cache, prefill_ms: float) -> None:
    """Load each prompt's hit and store the rest, as an engine with no prefix cache of its own would."""
    blocks = list(range(max(map(len, chains)) + 1))
    pages, _ = make_pages(MODEL, "token-major", len(blocks), CHUNK_TOKENS)
    for tokens in make_prompts(chains):
        prompt = Prompt(tokens)
        num_loaded = int(cache.retrieve(prompt, pages, blocks).sum())
        time.sleep((len(tokens) - num_loaded) // CHUNK_TOKENS * prefill_ms / 1000)
        cache.store(prompt, pages, blocks, skip=num_loaded)


def serve_with_vllm(chains: Chains, cache: Cache, pool_chunks: int, folder: str) -> None:
    """Generate a token for each prompt, with a random model whose KV has the shape of `MODEL`'s."""
    os.environ.update(VLLM_ENVIRONMENT)
    from transformers import AutoConfig, AutoModelForCausalLM
    from vllm import LLM, SamplingParams

    config = AutoConfig.for_model(
        "llama",
        vocab_size=256,
        hidden_size=HEAD_DIM,
        intermediate_size=HEAD_DIM,
        num_hidden_layers=1,
        num_attention_heads=1,
        num_key_value_heads=1,
        head_dim=HEAD_DIM,
        max_position_embeddings=(max(map(len, chains)) + 1) * CHUNK_TOKENS,
    )
    AutoModelForCausalLM.from_config(config).save_pretrained(f"{folder}/model")
    settings = {"address": cache.address, "always_load": True}
    llm = LLM(
        f"{folder}/model",
        dtype="float32",
        enforce_eager=True,
        skip_tokenizer_init=True,
        gpu_memory_utilization=0.1,
        block_size=CHUNK_TOKENS,
        kv_cache_memory_bytes=pool_chunks * CHUNK_BYTES,
        kv_transfer_config={
            "kv_connector": "KVLoomConnector",
            "kv_role": "kv_both",
            "kv_connector_extra_config": settings,
        },
    )
    for tokens in make_prompts(chains):
        llm.generate({"prompt_token_ids": tokens}, SamplingParams(max_tokens=1, detokenize=False), use_tqdm=False)
    wait_for(lambda: cache.stats()["traffic"]["requests"] == len(chains))  # while the engine can still report


def simulate(arguments: argparse.Namespace, scale: float, folder: str) -> float:
    """Return what `kvloom simulate` expects kvloom to supply. The recorded trace gives it the size of the pool."""
    memory, disk_size = sizes_in_bytes(arguments, scale)
    command = [sys.executable, "-m", "kvloom", "simulate", f"{folder}/trace", "--json", "--policy", arguments.eviction]
    command += ["--memory", f"{memory}B", "--disk-size", f"{disk_size}B" if disk_size else "0"]
    hit_rate: float = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)["hit_rate"]
    return hit_rate


if __name__ == "__main__":
    main()
