"""The keys under which an earlier kvloom stored each kind of KV for vLLM 0.32.0 and 0.35.0. They must never change."""

import contextlib
import os
from hashlib import sha256
from importlib.metadata import version
from unittest import mock

import pytest
import torch
from vllm.v1.kv_cache_interface import KVQuantMode

import kvloom
from kvloom.checkpoint import CheckpointIdentity

from vllm_engine import connector, tokens
from vllm_filled import Attention, Filled, Recurrent

FP8 = {"dtype": torch.uint8, "kv_quant_mode": KVQuantMode.FP8_PER_TENSOR}
KINDS = {
    "packed": [Attention()] * 2,
    "two shapes": [Attention(), Attention(spec={"head_size": 4})],
    "FP8": [Attention(scale=0.5, spec=FP8)] * 2,
    "latent": [Attention("FLASHMLA", spec={"head_size": 24})] * 2,
    "opaque latent": [Attention("FLASHMLA", spec={"dtype": torch.uint8, "state_content_bytes": 20})],
    "recurrent": [Recurrent(), Recurrent(), Attention()],
}
# By the kind and the ranks: how many entries 99aaf25 stored, and a digest of their keys and sizes.
STORED = {
    ("packed", 1): (3, "4375a1e1c431a16d"),
    ("packed", 2): (3, "4375a1e1c431a16d"),
    ("two shapes", 1): (6, "12f7693d46b7315a"),
    ("two shapes", 2): (6, "ecc2e5b8aa30c91d"),
    ("FP8", 1): (3, "eac462502f3d5dac"),
    ("FP8", 2): (3, "eac462502f3d5dac"),
    ("latent", 1): (3, "fbc094dffe9cca20"),
    ("latent", 2): (3, "fbc094dffe9cca20"),
    ("opaque latent", 1): (3, "5b236535b24ec3f9"),
    ("opaque latent", 2): (3, "88aec04204232cf8"),
    ("recurrent", 1): (26, "b7ea7b448686fe29"),
    ("recurrent", 2): (26, "247eba2c8ef81891"),
}


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("kind", KINDS)
def test_kv_is_stored_under_the_keys_that_it_was_released_with(cleanup, llama, start_daemon, kind, ranks):
    if kind in ("opaque latent", "recurrent") and version("vllm") >= "0.36":
        pytest.skip("opaque KV belongs to the release of vLLM that wrote it")
    daemon = start_daemon("--memory", "32MiB", "--chunk-size", 256)
    cleanup.enter_context(mock.patch.dict(os.environ, VLLM_ENABLE_V1_MULTIPROCESSING="0"))
    options = {
        "tensor_parallel_size": ranks,
        "disable_hybrid_kv_cache_manager": False,
        "identity": CheckpointIdentity("checkpoint"),
    }
    with contextlib.closing(Filled(llama, connector(address=daemon.address), KINDS[kind], **options)) as vllm:
        vllm.generate({"tokens": tokens(780), "sampling": {"max_tokens": 1}})
    entries = kvloom.Admin(daemon.address).list(limit=1000)["entries"]
    digest = sha256(repr(sorted((entry["key"], entry["bytes"]) for entry in entries)).encode()).hexdigest()[:16]
    assert (len(entries), digest) == STORED[kind, ranks]
