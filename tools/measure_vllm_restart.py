#!/usr/bin/env python3
"""Measure a hit on a long document in a restarted `vllm serve`, beside vLLM's own prefix hit.

Run it with vLLM's own Python. It prints JSON, and exits with status 1 if a hit's text differs from the cold run's or
the target is missed.
"""

import argparse
import contextlib
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path
from typing import Any

from compare_vllm import BIN, MODEL, paired, start_engine

TARGET = 1.15
TURNS = 60


def post(url: str, body: dict[str, Any]) -> bytes:
    request = urllib.request.Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
    with urllib.request.urlopen(request) as reply:
        return reply.read()


def complete(url: str, prompt: list[int], max_tokens: int = 1) -> tuple[float, dict[str, Any]]:
    """Return a completion's milliseconds, and the reply."""
    body = {"model": MODEL, "prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": True}
    started = time.perf_counter()
    reply = post(f"{url}/v1/completions", body)
    return (time.perf_counter() - started) * 1e3, json.loads(reply)


def hit(url: str, prompt: list[int], max_tokens: int = 1) -> tuple[float, dict[str, Any]]:
    """`complete`, with vLLM's own prefix cache emptied first."""
    post(f"{url}/reset_prefix_cache", {})
    return complete(url, prompt, max_tokens)


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tokens", type=int, default=4100, help="the document's length")
    document = random.Random(0).choices(range(300, 40_000), k=parser.parse_args().tokens)
    with contextlib.ExitStack() as stack:
        address = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "socket"
        command = [BIN / "kvloom", "server", "--listen", address, "--memory", "1GiB", "--http", "off"]
        daemon = stack.enter_context(subprocess.Popen([*command, "--state", address.with_name("state")]))
        stack.callback(daemon.terminate)
        connector = {"kv_connector": "KVLoomConnector", "kv_connector_extra_config": {"address": str(address)}}
        with contextlib.ExitStack() as first_run:
            complete(start_engine(first_run, connector), document)
        alone = start_engine(stack, None)
        restarted = start_engine(stack, connector)
        cold_ms, cold = complete(alone, document, max_tokens=16)
        complete(restarted, document[::-1][:300])  # an engine's first request is slow, whatever it is
        first_hit_ms, _ = hit(restarted, document)
        _, loaded = hit(restarted, document, max_tokens=16)
        own_hit_ms = []
        kvloom_hit_ms = []
        for _ in range(TURNS):
            own_hit_ms.append(complete(alone, document)[0])
            kvloom_hit_ms.append(hit(restarted, document)[0])
    ratio = paired(kvloom_hit_ms, own_hit_ms)
    same_text = loaded["choices"][0]["text"] == cold["choices"][0]["text"]
    figures = {
        "cold_ms": round(cold_ms),
        "own_hit_ms": round(statistics.median(own_hit_ms), 1),
        "kvloom_hit_ms": round(statistics.median(kvloom_hit_ms), 1),
        "first_hit_ms": round(first_hit_ms, 1),
        "ratio": ratio,
        "reply": loaded["kv_transfer_params"]["kvloom"],
        "same_text": same_text,
    }
    print(json.dumps(figures, indent=2))
    return same_text and ratio[0] <= TARGET


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
