"""`vllm serve` in a process of its own."""

import contextlib
import json
import os
import runpy
import subprocess
import sys

import openai

from forks import start_fork
from services import free_port, is_port_listening
from support import wait_until
from vllm_engine import ENVIRONMENT

MAIN_MODULE = "vllm.entrypoints.cli.main"
SMALL_CPU_ENGINE = [
    "--dtype=float32",
    "--enforce-eager",
    f"--kv-cache-memory-bytes={512 << 20}",
    "--gpu-memory-utilization=0.1",
]
SERVER_ENVIRONMENT = {
    "VLLM_SERVER_DEV_MODE": "1",
    "VLLM_CPU_SIM_MULTI_NUMA": "0",  # merely by being set, it lets data-parallel engines share a NUMA node
}
START_TIMEOUT_SECONDS = 300


@contextlib.contextmanager
def start_command(model, transfer, *flags, within=()):
    """Run the command as a user does, so that vLLM spawns its processes. Yield a function that says whether it runs."""
    command = [*within, sys.executable, "-m", MAIN_MODULE, *_arguments(model, transfer, flags)]
    with subprocess.Popen(command, env=_environment()) as server:
        try:
            yield lambda: server.poll() is None
        finally:
            server.terminate()


@contextlib.contextmanager
def start_forked(model, transfer, *flags):
    """Do as `start_command` does, but in a fork, in which vLLM forks its processes too. That is much quicker."""
    server = start_fork("vllm_preload", _environment(), _run_main, _arguments(model, transfer, flags))
    try:
        yield server.is_alive
    finally:
        server.terminate()
        server.join()


@contextlib.contextmanager
def serve(model, transfer, *flags, start=start_forked):
    """Yield an OpenAI client of a new server."""
    port = free_port()
    listen_flags = ["--host=127.0.0.1", f"--port={port}", "--enable-prompt-tokens-details"]
    with start(model, transfer, *listen_flags, *flags) as is_running:
        wait_until(lambda: is_port_listening(port) or not is_running(), START_TIMEOUT_SECONDS)
        assert is_running()
        yield openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)


def _arguments(model, transfer, flags):
    return ["serve", str(model), *flags, *SMALL_CPU_ENGINE, "--kv-transfer-config", json.dumps(transfer)]


def _environment():
    return os.environ | ENVIRONMENT | SERVER_ENVIRONMENT


def _run_main(arguments):
    sys.argv = ["vllm", *arguments]
    runpy.run_module(MAIN_MODULE, run_name="__main__")
