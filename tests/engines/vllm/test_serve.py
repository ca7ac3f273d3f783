"""`vllm serve` through the OpenAI client."""

import json
import shutil
import subprocess
import urllib.request
from pydoc_data.topics import topics

import pytest

import kvloom

from services import free_port
from support import kvloom_command, records, wait_until
from tiny_media import tokenizer
from vllm_engine import connector, tokens
from vllm_serve import serve, start_command

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SKIP_SAVE = {"kvloom.skip_save": True}


def complete(client, seed, **headers):
    """The answer's tokens, and the count that kvloom loaded."""
    options = {"max_tokens": 8, "temperature": 0, "extra_body": {"return_token_ids": True}, "extra_headers": headers}
    reply = client.completions.create(model=client.models.list().data[0].id, prompt=tokens(600, seed), **options)
    return reply.choices[0].token_ids, reply.kv_transfer_params["kvloom"]["exact_tokens"]


@pytest.mark.hub
def test_a_long_prompt_hits_after_a_restart_with_the_same_tokens(tmp_path):
    def ask(client):
        chat = [{"role": "user", "content": f"{topics['objects']}\n\nWhat is a mutable object?"}]
        return client.chat.completions.create(model=MODEL, messages=chat, max_tokens=16, temperature=0)

    transfer = connector(disk=str(tmp_path), memory="512MiB")
    with serve(MODEL, transfer) as client:
        cold = ask(client)
    with serve(MODEL, transfer, start=start_command) as client:
        warm = ask(client)
        for route in ("sleep", "wake_up"):
            urllib.request.urlopen(str(client.base_url.join(f"/{route}")), b"").close()
        awake = ask(client)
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
    assert awake.kv_transfer_params["kvloom"]["tiers"] == {"memory": whole}
    assert warm.usage.prompt_tokens_details.cached_tokens == whole
    assert [round(run["later_rounds"]["hit_rate"] or 0, 1) for run in runs] == [0.9, 0.8, 0]


def test_counts_and_reasons_are_those_of_the_request_that_was_asked_about(llama, tmp_path, socket_path):
    shutil.copytree(llama, model := tmp_path / "model")
    words = tokenizer([])
    words.chat_template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    words.save_pretrained(model)
    admin = kvloom.Admin(socket_path)

    def ask(prompt, name, **options):
        urllib.request.urlopen(str(client.base_url.join("/reset_prefix_cache")), b"").close()
        headers = {"X-Request-Id": name}
        return client.completions.create(model=str(model), prompt=prompt, extra_headers=headers, **options)

    def explained(reply):
        wait_until(lambda: any(reply.id in one["request"] for one in admin.requests()["requests"]))
        first = admin.explain(request=reply.id)
        return [(sum(one["exact_tokens"].values()), one["reason"]) for one in (first, *first["other_prompts"])]

    with serve(model, connector(memory="64MiB", listen=socket_path)) as client:
        # An engine's first lookup and report are slow, so other samples of a tiny model could overtake them.
        explained(ask(tokens(300, 9), "first", max_tokens=1, extra_body={"kv_transfer_params": SKIP_SAVE}))
        cold = ask(tokens(600, 0), "job", n=3, max_tokens=2)
        wait_until(lambda: admin.status()["entries"] == 2)
        warm = ask(tokens(600, 0), "job-1", n=3, max_tokens=2)
        assert [one.kv_transfer_params["kvloom"]["exact_tokens"] for one in (cold, warm)] == [0, 512]
        assert (explained(cold), explained(warm)) == ([(0, "never_stored")], [(512, "partial_chunk")])

        batch = ask([tokens(600, 0), tokens(600, 1)], "batch", max_tokens=2)
        assert explained(batch) == [(512, "partial_chunk"), (0, "never_stored")]
        wait_until(lambda: admin.status()["entries"] == 4)
        admin.clear(request=batch.id)
        assert admin.status()["entries"] == 0

        response = client.responses.create(model=str(model), input="w5 w6 " * 150, max_output_tokens=2)
        assert explained(response) == [(0, "never_stored")]


def test_data_parallel_engines_serve_each_other_through_their_private_daemon(llama):
    flags = "--data-parallel-size=2", "--api-server-count=1", "--skip-tokenizer-init"
    with serve(llama, connector(memory="64MiB"), *flags) as client:
        for seed, ranks in enumerate(["01", "10"]):
            (answer, loaded), second = (complete(client, seed, **{"X-data-parallel-rank": rank}) for rank in ranks)
            assert not loaded and second == (answer, 512)


def test_ranks_on_two_nodes_start_a_daemon_each(llama, tmp_path):
    own_name_and_sockets = (
        'hostname other && mkdir -p /tmp/kvloom-0 && mount -t tmpfs -o mode=700 x /tmp/kvloom-0 && exec "$@"'
    )
    other_node = "unshare", "--map-root-user", "--uts", "--mount", "sh", "-c", own_name_and_sockets, "sh"
    if not shutil.which("unshare") or subprocess.run([*other_node, "true"]).returncode:
        pytest.skip("the second node needs Linux namespaces")
    here, there = (connector(memory="64MiB", disk=str(tmp_path / name)) for name in ("here", "there"))
    flags = ["--tensor-parallel-size=2", "--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    flags += ["--skip-tokenizer-init", "--no-enable-prefix-caching"]
    with (
        start_command(llama, there, *flags, "--node-rank=1", "--headless", within=other_node),
        serve(llama, here, *flags) as client,
    ):
        answer, loaded = complete(client, seed=0)
        assert not loaded and complete(client, seed=0) == (answer, 512)
        wait_until(lambda: len(records(tmp_path / "here")) == len(records(tmp_path / "there")) == 2)


@pytest.mark.hub
def test_through_the_chat_api_a_document_is_reused_after_another_question():
    def ask(client, question, **params):
        chat = [{"role": "user", "content": f"{question}\n\n{topics['objects'][:2500]}"}]
        reply = client.chat.completions.create(model=MODEL, messages=chat, max_tokens=1, extra_body=params)
        return reply.kv_transfer_params["kvloom"]

    with serve(MODEL, connector(blend=True, blend_separator=" # # ", memory="512MiB")) as client:
        first = ask(client, "What is a mutable object?")
        second = ask(client, "Say what an identity is, please.")
        other_tenant = ask(client, "Why?", cache_salt="B")
    assert first["blended_tokens"] == 0 == other_tenant["blended_tokens"]
    assert second["blended_tokens"] > 0.85 * second["prompt_tokens"]
    assert second["recomputed_tokens"] == round(0.15 * second["blended_tokens"])
