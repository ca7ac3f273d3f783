"""`vllm serve` with a real model, through the OpenAI client."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
from pydoc_data.topics import topics

import openai
import pytest

from support import kvloom_command, wait_until
from vllm_engine import ENVIRONMENT, connector, tokens

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@contextlib.contextmanager
def serve(transfer, *flags, model=MODEL):
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model, "--host", "127.0.0.1", *flags]
    command += ["--port", str(port), "--dtype", "float32", "--enforce-eager", "--enable-prompt-tokens-details"]
    command += ["--kv-cache-memory-bytes", str(512 << 20), "--gpu-memory-utilization", "0.1"]
    environment = os.environ | ENVIRONMENT | {"VLLM_SERVER_DEV_MODE": "1"}
    server = subprocess.Popen([*command, "--kv-transfer-config", json.dumps(transfer)], env=environment)

    def up():
        assert server.poll() is None
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    try:
        wait_until(up, 240)
        yield openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)
    finally:
        server.send_signal(signal.SIGTERM)
        server.wait()


@pytest.mark.hub
def test_a_long_prompt_hits_after_a_restart_with_the_same_tokens(tmp_path):
    def ask(client):
        chat = [{"role": "user", "content": f"{topics['objects']}\n\nWhat is a mutable object?"}]
        return client.chat.completions.create(model=MODEL, messages=chat, max_tokens=16, temperature=0)

    transfer = connector(disk=str(tmp_path), memory="512MiB")
    with serve(transfer) as client:
        cold = ask(client)
    with serve(transfer) as client:
        warm = ask(client)
        flags = ["--tokens=300", "--sessions=2", "--rounds=2", "--output-tokens=2", "--reset-prefix-cache", "--json"]
        runs = [
            json.loads(
                kvloom_command("bench", "--url", client.base_url, "--workload", kind, "--seed", seed, *flags).stdout
            )
            for seed, kind in enumerate(["documents", "chat", "unique"])
        ]
    whole = (cold.usage.prompt_tokens - 1) // 256 * 256
    assert warm.choices[0].message.content == cold.choices[0].message.content
    assert warm.kv_transfer_params["kvloom"]["tiers"] == {"disk": whole} and whole >= 768
    assert warm.usage.prompt_tokens_details.cached_tokens == whole
    assert [round(run["later_rounds"]["hit_rate"] or 0, 1) for run in runs] == [0.9, 0.8, 0]


def test_data_parallel_engines_serve_each_other_through_their_private_daemon(llama):
    with serve(
        connector(memory="64MiB"),
        "--data-parallel-size=2",
        "--api-server-count=1",
        "--skip-tokenizer-init",
        model=llama,
    ) as client:

        def ask(rank, seed):
            body, headers = {"return_token_ids": True}, {"X-data-parallel-rank": str(rank)}
            options = {"max_tokens": 8, "temperature": 0, "extra_body": body, "extra_headers": headers}
            reply = client.completions.create(model=str(llama), prompt=tokens(600, seed), **options)
            return reply.choices[0].token_ids, reply.kv_transfer_params["kvloom"]["exact_tokens"]

        for rank in range(2):
            answer, loaded = ask(rank, seed=rank)
            assert not loaded and ask(1 - rank, seed=rank) == (answer, 512)
