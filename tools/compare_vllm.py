#!/usr/bin/env python3
"""Measure vLLM alone, with kvloom and, if it is installed, with LMCache. Run it with vLLM's own Python. It prints JSON.

With no argument, it times single hits. All servers are up at once and take turns, so that each meets the same noise.
With traces, it replays them against one server after another, each with the same pool and the same RAM for its cache.
It is made for a CPU, where vLLM's own offloading does not run.
"""

import argparse
import contextlib
import json
import math
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from importlib.util import find_spec
from pathlib import Path

from kvloom.cli.bench import trace_replay
from kvloom.cli.bench.endpoint import EndpointWorkload, measure
from kvloom.cli.simulate.formats import read_trace
from kvloom.cli.simulate.kv_size import kv_bytes_per_token

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = 4100
HIT_TURNS = 20
HITS_A_TURN = 3
UNIQUE_TOKENS = 1030
UNIQUE_TURNS = 30
ANSWER_ROOM_TOKENS = 128  # in the context, beyond the longest prompt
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

Connector = dict[str, object]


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


def start_engine(
    stack: contextlib.ExitStack, connector: Connector | None, *flags: str, model: str = MODEL, pool: int = 512 << 20
) -> str:
    """Return the URL of a new `vllm serve`, with `pool` bytes of its own for KV."""
    serve = "vllm serve --dtype float32 --enforce-eager --enable-prompt-tokens-details"
    serve += f" --kv-cache-memory-bytes {pool} --gpu-memory-utilization 0.1"
    if connector:
        flags += ("--kv-transfer-config", json.dumps(connector | {"kv_role": "kv_both"}))
    return f"http://127.0.0.1:{start(stack, serve, model, *flags)}"


def kvloom_connector(memory: int, **settings: object) -> Connector:
    return {"kv_connector": "KVLoomConnector", "kv_connector_extra_config": {"memory": f"{memory}B", **settings}}


def start_lmcache(stack: contextlib.ExitStack, memory: int) -> Connector:
    """Start LMCache's server, and return the connector for it."""
    flags = f"--l1-size-gb {memory / 2**30} --eviction-policy LRU --supported-transfer-mode engine_driven"
    flags += f" --shm-name peer{os.getpid()} --http-host 127.0.0.1 --http-port {free_port()}"
    port = start(stack, f"lmcache server {flags}")
    return {
        "kv_connector": "LMCacheMPConnector",
        "kv_connector_module_path": "lmcache.integration.vllm.lmcache_mp_connector",
        "kv_connector_extra_config": {"lmcache.mp.host": "tcp://127.0.0.1", "lmcache.mp.port": port},
    }


def start_engines(stack: contextlib.ExitStack) -> dict[str, str]:
    memory = 1 << 30
    connectors = {
        "vllm": None,
        "kvloom": kvloom_connector(memory),
        "layerwise": kvloom_connector(memory, layerwise=True),
    }
    if find_spec("lmcache"):
        connectors["lmcache"] = start_lmcache(stack, memory)
    return {name: start_engine(stack, connector) for name, connector in connectors.items()}


def paired(these: list[float], those: list[float]) -> list[float]:
    """Return the geometric mean of the turns' ratios, and two standard errors below and above it."""
    logs = [math.log(this / that) for this, that in zip(these, those, strict=True)]
    error = statistics.stdev(logs) / math.sqrt(len(logs))
    return [round(math.exp(statistics.mean(logs) + errors * error), 3) for errors in (0, -2, 2)]


def in_turn_order(names: list[str], turn: int) -> list[str]:
    """Reverse the order in every other turn, so that no engine is always first."""
    return names[::-1] if turn % 2 else names


def compare_hits() -> dict[str, object]:
    """Time a hit on each engine, and throughput when nothing hits."""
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
    return {"medians": medians, "ratios": ratios, "runs": runs}


def save_first_layers(folder: str, num_layers: int) -> None:
    """Save the model with only its first layers. That shrinks its prefill and its KV alike, so a replay can be long."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    AutoModelForCausalLM.from_pretrained(MODEL, num_hidden_layers=num_layers).save_pretrained(folder)
    AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)


def compare_on_traces(arguments: argparse.Namespace) -> dict[str, object]:
    """Replay the same requests against each engine, from a cold start."""
    trace = read_trace(arguments.traces, num_sessions=arguments.sessions)
    options = trace_replay.ReplayOptions(arguments.tokens, arguments.requests)
    results = {}
    with tempfile.TemporaryDirectory() as model:
        save_first_layers(model, arguments.layers)
        bytes_per_token = 2 * kv_bytes_per_token(model)  # in float32
        pool = arguments.pool_tokens * bytes_per_token
        memory = arguments.cache_tokens * bytes_per_token
        for name in arguments.engines:
            with contextlib.ExitStack() as stack:
                connector = None
                if name == "kvloom":
                    connector = kvloom_connector(memory)
                elif name == "lmcache":
                    connector = start_lmcache(stack, memory)
                context_flag = f"--max-model-len={arguments.tokens + ANSWER_ROOM_TOKENS}"
                url = start_engine(stack, connector, context_flag, model=model, pool=pool)
                results[name] = trace_replay.measure(url, None, trace, options, lambda _: None) | {"model": MODEL}
            print(name, results[name], file=sys.stderr)
    return {"layers": arguments.layers, "pool_bytes": pool, "cache_bytes": memory, "results": results}


def main() -> None:
    engines = ["vllm", "kvloom", "lmcache"] if find_spec("lmcache") else ["vllm", "kvloom"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("traces", nargs="*", type=Path, help="files or folders that `kvloom simulate` reads")
    parser.add_argument("--engines", nargs="+", choices=engines, default=engines, help="to replay the traces against")
    parser.add_argument("--requests", type=int, default=200, help="replay the first so many")
    parser.add_argument("--sessions", type=int, help="agents' conversations that run at once")
    parser.add_argument("--tokens", type=int, default=4096, help="of the longest prompt, once shortened")
    parser.add_argument("--layers", type=int, default=3, help="of the model's 30")
    parser.add_argument("--pool-tokens", type=int, default=12_288, help="that vLLM's own pool has room for")
    parser.add_argument("--cache-tokens", type=int, default=12_288, help="that each cache's RAM has room for")
    arguments = parser.parse_args()
    print(json.dumps(compare_on_traces(arguments) if arguments.traces else compare_hits(), indent=2))


if __name__ == "__main__":
    main()
