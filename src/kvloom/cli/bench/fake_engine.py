"""A stand-in for an engine: a paged KV cache of Llama-3.1-8B's shape, with random KV and no model.

Every load goes into wiped and reshuffled blocks, and is checked against a digest of what was stored.
"""

import time

import numpy as np
import torch
import xxhash

from kvloom.cli.bench.harness import expect, timed
from kvloom.cli.bench.layouts import LAYOUTS, make_pages
from kvloom.client.cache import Cache
from kvloom.core import host
from kvloom.core.keys import DEFAULT_CHUNK_SIZE
from kvloom.core.model import Model
from kvloom.core.parsing import did_you_mean, format_size
from kvloom.core.prompt import Prompt

MODEL = Model("benchmark", layers=32, kv_heads=8, head_dim=128, dtype=torch.bfloat16)
KV_BYTES_PER_TOKEN = 128 << 10  # of MODEL
BLOCK_SIZE = 16
DEFAULT_LAYOUT = "token-major"
PAUSE_AFTER_LOOKUP_SECONDS = 0.003  # so that the client and the daemon go idle, as they do between real requests


class FakeEngine:
    """Pages for one prompt of `num_tokens`. It stores the same KV whatever the prompt's token ids are."""

    def __init__(self, num_tokens: int, layout: str = DEFAULT_LAYOUT) -> None:
        self._rng = np.random.default_rng(0)
        self.pages, self._layer_tensors = make_pages(MODEL, layout, num_tokens // BLOCK_SIZE, BLOCK_SIZE)
        for tensor in self._layer_tensors:
            random_words = self._rng.integers(0, 2**63, tensor.nbytes // 8)
            tensor.view(torch.int64).copy_(torch.from_numpy(random_words))
        self.blocks = self._shuffled_blocks()
        self._expected_digest = self._digest_kv()

    def time_store(self, cache: Cache, tokens: list[int], tier: str) -> float:
        """Store the prompt, and return the seconds until this tier has it."""
        started = time.perf_counter()
        num_stored = cache.store(Prompt(tokens), self.pages, self.blocks, tiers=[tier])
        is_written = tier == "memory" or cache.flush()
        seconds = time.perf_counter() - started
        expect("store", (num_stored, is_written), (len(tokens), True))
        return seconds

    def time_load(self, cache: Cache, tokens: list[int], tier: str) -> float:
        """Wipe the pages, load the prompt and verify it. Return the seconds of the load alone."""
        self.wipe()
        seconds = timed(self.load, cache, tokens, tier)
        self.verify()
        return seconds

    def wipe(self) -> None:
        """Zero the pages, and give the prompt a new block table."""
        for tensor in self._layer_tensors:
            # With numpy, because torch's own threads would keep spinning during the load.
            tensor.view(torch.uint8).numpy().fill(0)
        self.blocks = self._shuffled_blocks()

    def load(self, cache: Cache, tokens: list[int], tier: str) -> None:
        """Look the prompt up and load it. All of it must come from this tier."""
        prompt = Prompt(tokens)
        with cache.lookup(prompt) as hit:
            cache.retrieve(prompt, self.pages, self.blocks)
        expect("lookup", hit.tiers, {tier: len(tokens)})

    def verify(self) -> None:
        """Raise RuntimeError unless the pages have the KV that they started with."""
        expect("load", self._digest_kv(), self._expected_digest)

    def _shuffled_blocks(self) -> list[int]:
        blocks: list[int] = self._rng.permutation(self.pages.num_blocks).tolist()
        return blocks

    def _digest_kv(self) -> str:
        """Hash the KV in the order of the prompt's tokens, so that the block table makes no difference."""
        digest = xxhash.xxh3_64()
        for layers in self.pages.sides:
            for layer in layers:
                in_token_order = layer.view(torch.int16).numpy()[self.blocks]
                digest.update(np.ascontiguousarray(in_token_order).data)
        return digest.hexdigest()


def time_lookup(cache: Cache, tokens: list[int]) -> float:
    """Return the seconds of a lookup that hits in full, including the hashing of its keys."""
    started = time.perf_counter()
    with cache.lookup(Prompt(tokens)) as hit:
        seconds = time.perf_counter() - started
    expect("lookup", hit.tokens, len(tokens))
    time.sleep(PAUSE_AFTER_LOOKUP_SECONDS)
    return seconds


def check_arguments(num_tokens: int, layout: str = DEFAULT_LAYOUT, *, num_copies: int = 7) -> None:
    """Raise ValueError unless a benchmark can run that keeps `num_copies` of the prompt's KV in RAM."""
    if layout not in LAYOUTS:
        raise ValueError(f"unknown layout {layout!r}; {did_you_mean(layout, LAYOUTS)}")
    if num_tokens % DEFAULT_CHUNK_SIZE:
        raise ValueError(f"--tokens must be a multiple of {DEFAULT_CHUNK_SIZE}, not {num_tokens}")
    needed = num_copies * num_tokens * KV_BYTES_PER_TOKEN
    available = host.available_memory()
    if needed > available:
        raise ValueError(f"{num_tokens} tokens need {format_size(needed)} of RAM; {format_size(available)} is left")
