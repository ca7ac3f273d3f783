#!/usr/bin/env python3
"""Measure vLLM alone, with kvloom and, if it is installed, with LMCache. Run it with vLLM's own Python.

All servers are up at once and take turns, so that each meets the same noise. It prints JSON.
"""

import contextlib
import json
import math
import os
import socket
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from importlib.util import find_spec
from pathlib import Path

from kvloom.cli.bench.endpoint import EndpointWorkload, measure

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = 4100
HIT_TURNS = 20
HITS_A_TURN = 3
UNIQUE_TOKENS = 1030
UNIQUE_TURNS = 30
BIN = Path(sys.executable).parent
ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "LMCACHE_TRACK_USAGE": "false",
    "DO_NOT_TRACK": "1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_WAIT_POLICY": "PASSIVE",
    "VLLM_SERVER_DEV_MODE": "1",  # for /reset_prefix_cache
    "LMCACHE_MP_TRANSFER_MODE": "engine_driven",
}


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as spare:
        return spare.getsockname()[1]


def start(stack: contextlib.ExitStack, command: str, *more: str) -> int:
    """Start a server, and return its port once it listens."""
    program, *arguments = command.split()
    port = free_port()
    line = [BIN / program, *arguments, *more, "--host", "127.0.0.1", "--port", str(port)]
    server = stack.enter_context(subprocess.Popen(line, env=os.environ | ENVIRONMENT, stdout=sys.stderr))
    stack.callback(server.terminate)
    while server.poll() is None:
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                return port
        time.sleep(0.5)
    sys.exit(f"{program} did not start")


def start_engine(stack: contextlib.ExitStack, connector: dict[str, object] | None) -> str:
    """Return the URL of a new `vllm serve`."""
    serve = f"vllm serve {MODEL} --dtype float32 --enforce-eager --enable-prompt-tokens-details"
    serve += f" --kv-cache-memory-bytes {512 << 20} --gpu-memory-utilization 0.1"
    flags = ["--kv-transfer-config", json.dumps(connector | {"kv_role": "kv_both"})] if connector else []
    return f"http://127.0.0.1:{start(stack, serve, *flags)}"


def start_engines(stack: contextlib.ExitStack) -> dict[str, str]:
    connectors = {
        "vllm": None,
        "kvloom": {"kv_connector": "KVLoomConnector", "kv_connector_extra_config": {"memory": "1GiB"}},
        "layerwise": {
            "kv_connector": "KVLoomConnector",
            "kv_connector_extra_config": {"memory": "1GiB", "layerwise": True},
        },
    }
    if find_spec("lmcache"):
        flags = (
            f"--l1-size-gb 1 --eviction-policy LRU --supported-transfer-mode engine_driven --shm-name peer{os.getpid()}"
        )
        port = start(stack, f"lmcache server {flags} --http-host 127.0.0.1 --http-port {free_port()}")
        connectors["lmcache"] = {
            "kv_connector": "LMCacheMPConnector",
            "kv_connector_module_path": "lmcache.integration.vllm.lmcache_mp_connector",
            "kv_connector_extra_config": {"lmcache.mp.host": "tcp://127.0.0.1", "lmcache.mp.port": port},
        }
    return {name: start_engine(stack, connector) for name, connector in connectors.items()}


def paired(these: list[float], those: list[float]) -> list[float]:
    """Return the geometric mean of the turns' ratios, and two standard errors below and above it."""
    logs = [math.log(this / that) for this, that in zip(these, those, strict=True)]
    error = statistics.stdev(logs) / math.sqrt(len(logs))
    return [round(math.exp(statistics.mean(logs) + errors * error), 3) for errors in (0, -2, 2)]


def in_turn_order(names: list[str], turn: int) -> list[str]:
    """Reverse the order in every other turn, so that no engine is always first."""
    return names[::-1] if turn % 2 else names


def main() -> None:
    runs = defaultdict(lambda: defaultdict(list))
    with contextlib.ExitStack() as stack:
        urls = start_engines(stack)
        for turn in range(HIT_TURNS):
            for name in in_turn_order(list(urls), turn):
                # Alone, vLLM keeps its own prefix cache: that is the floor.
                load = EndpointWorkload(
                    "documents", TOKENS, 1, 1 + HITS_A_TURN, 1, 1, 0, reset_prefix_cache=name != "vllm"
                )
                result = measure(urls[name], MODEL, load, lambda _: None)
                if turn == 0:
                    runs[name]["cold_ms"].append(result["first_round"]["first_token_ms"])
                runs[name]["hit_ms"].append(result["later_rounds"]["first_token_ms"])
                runs[name]["hit_rate"].append(result["later_rounds"]["hit_rate"])
        for turn in range(UNIQUE_TURNS):
            for name in in_turn_order(["vllm", "kvloom"], turn):
                load = EndpointWorkload("unique", UNIQUE_TOKENS, 2, 1, 8, 2, 1 + turn, reset_prefix_cache=False)
                result = measure(urls[name], MODEL, load, lambda _: None)
                runs[name]["unique_prompt_tokens_per_s"].append(result["first_round"]["prompt_tokens_per_s"])
    medians = {name: {key: statistics.median(values) for key, values in run.items()} for name, run in runs.items()}
    pairs = [("kvloom", "vllm"), ("layerwise", "vllm")]
    if "lmcache" in runs:
        pairs += [("lmcache", "kvloom"), ("lmcache", "vllm")]
    ratios = {f"hit: {a} / {b}": paired(runs[a]["hit_ms"], runs[b]["hit_ms"]) for a, b in pairs}
    ratios["unique: kvloom / vllm"] = paired(*(runs[name]["unique_prompt_tokens_per_s"] for name in ("kvloom", "vllm")))
    print(json.dumps({"medians": medians, "ratios": ratios, "runs": runs}, indent=2))


if __name__ == "__main__":
    main()
