"""KV caches as vLLM lays them out on an H100, read by the connector's own code.

The GPU's machine need not have vLLM. `tests/dry_gpu` checks `LAYOUTS` against the tensors that vLLM really makes.
"""

import itertools
import math
from dataclasses import dataclass

import numpy as np
import torch

import kvloom
from kvloom.cli.bench.harness import expect, random_tokens
from kvloom.engines.vllm.startup.layout import MAX_ROW_BYTES, LayerLayout, as_pages, group_ids_of
from kvloom.engines.vllm.startup.plan import RankLayers, make_plan

_seeds = itertools.count()


@dataclass(frozen=True)
class Layout:
    """One rank's attention layers. With `state_bytes`, each shares its storage with three recurrent layers."""

    layers: int
    heads: int
    key_dim: int
    value_dim: int | None
    block_size: int = 64
    ranks: int = 1
    state_bytes: int = 0

    def build(self, tokens, device):
        """Return the layers and their tensors, with room for a prompt. Each attention layer has its own storage."""
        num_blocks = tokens // self.block_size + 4
        content_size = self.key_dim + (self.value_dim or 0)
        num_state_groups = 3 if self.state_bytes else 0
        layers = []
        tensors = {}
        for index in range(self.layers):
            shape = (num_blocks, self.block_size, self.heads, content_size)
            pool = torch.empty(shape, dtype=torch.bfloat16, device=device)
            for group_id in range(num_state_groups):
                name = f"layers.{index}.{group_id}"
                layers.append(self._recurrent_layer(name, group_id))
                tensors[name] = pool.view(torch.uint8).view(num_blocks, 1, 1, -1)[..., : self.state_bytes]
            name = f"layers.{index}.{num_state_groups}"
            layers.append(self._attention_layer(name, num_state_groups))
            tensors[name] = pool.transpose(1, 2)
        return layers, tensors

    def _attention_layer(self, name, group_id):
        return LayerLayout(
            name=name,
            group_id=group_id,
            block_size=self.block_size,
            window=None,
            heads=self.heads,
            key_dim=self.key_dim,
            value_dim=self.value_dim,
            dtype="bfloat16",
            layout="packed" if self.value_dim else "latent",
            kv_heads=self.heads,
        )

    def _recurrent_layer(self, name, group_id):
        row_bytes = math.gcd(self.state_bytes, MAX_ROW_BYTES)
        return LayerLayout(
            name=name,
            group_id=group_id,
            block_size=self.block_size,
            window=1,
            heads=1,
            key_dim=row_bytes,
            value_dim=None,
            dtype="uint8",
            layout="opaque",
            is_recurrent=True,
            rows=self.state_bytes // row_bytes,
        )


LAYOUTS = {
    "dense": Layout(layers=32, heads=8, key_dim=128, value_dim=128),  # Llama-3.1-8B
    "shard of 8": Layout(layers=80, heads=1, key_dim=128, value_dim=128, ranks=8),  # Llama-3.1-70B
    "MLA": Layout(layers=61, heads=1, key_dim=576, value_dim=None),  # DeepSeek-V3
    "hybrid": Layout(
        layers=12, heads=2, key_dim=256, value_dim=256, block_size=576, state_bytes=1_097_728
    ),  # Qwen3-Next
}
SMALL_LAYOUTS = {
    "dense": Layout(layers=2, heads=2, key_dim=8, value_dim=8),
    "shard of 8": Layout(layers=2, heads=1, key_dim=8, value_dim=8, ranks=8),
    "MLA": Layout(layers=2, heads=1, key_dim=24, value_dim=None),
    "hybrid": Layout(layers=1, heads=1, key_dim=8, value_dim=8, state_bytes=1950),
}


@dataclass(frozen=True)
class _Part:
    """Layers that one copy moves. Of recurrent ones, only the last block is copied."""

    cache: kvloom.Cache
    pages: kvloom.Pages
    tables: list[list[int]]
    skip: int

    @property
    def blocks(self):
        return self.tables if self.pages.groups else self.tables[0]

    def views(self):
        """Each view as bytes, with the blocks of it that are copied."""
        used = torch.tensor(self.tables, device=self.pages.device)[:, self.skip // self.pages.tokens_per_block :]
        groups = [self.pages.group_of(layer) for layer in self.pages.layers]
        pairs = (pair for side in self.pages.sides for pair in zip(side, groups, strict=True))
        return [(view.view(torch.uint8), used[group]) for view, group in pairs]


class Pool:
    """One rank's pages, with a prompt in shuffled blocks. The same pages stand for the other ranks."""

    def __init__(self, cache, layers, tensors, ranks, tokens):
        nodes = {(0, rank): RankLayers("node", layers) for rank in range(ranks)}
        heads = ranks * max(layer.heads for layer in layers)
        plan = make_plan(
            nodes, checkpoint=f"pool {next(_seeds)}", differences={}, total_kv_heads=heads, chunk_size=cache.chunk_size
        )
        self.tokens = tokens - tokens % plan.chunk_size
        self.size = 0  # bytes of one rank
        self._ranks = [[] for _ in range(ranks)]
        free = np.random.default_rng(0).permutation(len(tensors[layers[0].name])).tolist()
        for shares in zip(*plan.shares.values(), strict=True):
            layer = shares[0].layers[0]
            count = self.tokens // layer.block_size
            used = 1 if layer.is_recurrent else count
            tables = [[0] * (count - used) + [free.pop() for _ in range(used)] for _ in group_ids_of(shares[0].layers)]
            skip = self.tokens - used * layer.block_size
            for parts, share in zip(self._ranks, shares, strict=True):
                pages = as_pages(share.layers, tensors, share.first_head, share.layer_indices)
                own = cache.for_model(share.model, chunk_size=plan.chunk_size)
                parts.append(_Part(own, pages, tables, skip))
            self.size += (
                pages.rows_for_tokens(self.tokens - skip) * len(pages.layers) * pages.num_heads * pages.token_bytes
            )
        self._parts = self._ranks.pop()

    def prepare(self):
        for part in self._parts:
            part.cache.prepare(part.pages)

    def new_prompt(self):
        """Return a new prompt, of which every other rank has stored its share."""
        prompt = kvloom.Prompt(random_tokens(self.tokens, next(_seeds)))
        for parts in self._ranks:
            self._store(parts, prompt)
        return kvloom.Prompt(prompt.tokens)

    def store(self, prompt):
        self._store(self._parts, prompt)

    def load(self, prompt):
        for part in self._parts:
            mask = part.cache.retrieve(prompt, part.pages, part.blocks, skip=part.skip)
            expect("load", np.count_nonzero(mask.numpy()), self.tokens - part.skip)

    def randomise(self):
        for view, _ in self._views():
            view.random_(1, 256)

    def wipe(self):
        for view, _ in self._views():
            view.zero_()

    def read(self):
        return [view[blocks] for view, blocks in self._views()]

    def _views(self):
        return [pair for part in self._parts for pair in part.views()]

    @staticmethod
    def _store(parts, prompt):
        for part in parts:
            part.cache.store(prompt, part.pages, part.blocks, skip=part.skip)
