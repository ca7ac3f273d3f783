"""`vllm serve` in a process of its own."""

import contextlib
import json
import os
import subprocess
import sys

import openai

from services import free_port, is_port_listening
from support import wait_until
from vllm_engine import ENVIRONMENT


@contextlib.contextmanager
def start(model, transfer, *flags, within=()):
    command = [
        *within,
        sys.executable,
        "-m",
        "vllm.entrypoints.cli.main",
        "serve",
        str(model),
        *flags,
        "--dtype=float32",
    ]
    command += ["--enforce-eager", f"--kv-cache-memory-bytes={512 << 20}", "--gpu-memory-utilization=0.1"]
    # Merely by being set, the second lets data-parallel engines share a NUMA node.
    environment = os.environ | ENVIRONMENT | {"VLLM_SERVER_DEV_MODE": "1", "VLLM_CPU_SIM_MULTI_NUMA": "0"}
    with subprocess.Popen([*command, "--kv-transfer-config", json.dumps(transfer)], env=environment) as server:
        try:
            yield server
        finally:
            server.terminate()


@contextlib.contextmanager
def serve(model, transfer, *flags):
    listen = "--host=127.0.0.1", f"--port={(port := free_port())}", "--enable-prompt-tokens-details"
    with start(model, transfer, *listen, *flags) as server:

        def up():
            assert server.poll() is None
            return is_port_listening(port)

        wait_until(up, 300)
        yield openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)
