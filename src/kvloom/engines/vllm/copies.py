"""A load or a save as calls of `Cache`: all layers at once, or one a step."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from kvloom.client.cache import Cache
from kvloom.client.cache_client import CacheClient
from kvloom.client.pages import Pages
from kvloom.client.transfer import PendingStore
from kvloom.core.prompt import Prompt
from kvloom.engines.vllm import layout
from kvloom.engines.vllm.messages import CopySpec, LoadSpec, SaveSpec
from kvloom.engines.vllm.plan import Plan, Share
from kvloom.engines.vllm.request import with_adapter


@dataclass(frozen=True, slots=True)
class Part:
    """A rank's share of a model, ready to copy."""

    share: Share
    cache: Cache
    former_cache: Cache  # for loads of what was stored under the model's former fingerprint
    pages: Pages
    groups: list[int]
    block_size: int  # the tokens that one of the scheduler's blocks stands for
    is_checkpoint: bool  # its few blocks before a chunk's end stand for the whole chunk

    def cache_for(self, spec: CopySpec) -> Cache:
        changes: dict[str, object] = {"tail": True} if spec.tail else {}
        if isinstance(spec, SaveSpec) and spec.ttl:
            changes["ttl"] = spec.ttl
        cache = self.former_cache if isinstance(spec, LoadSpec) and spec.former else self.cache
        return cache.with_settings(**changes) if changes else cache

    def place(self, spec: CopySpec) -> tuple[int, Any]:
        """Return the first token that this part has a block for, and the `blocks` of its copy."""
        runs = [spec.blocks[group] for group in self.groups]
        count = len(runs[0].ids)
        first = spec.end // self.block_size - count if self.is_checkpoint else runs[0].first
        start = first * self.block_size
        if self.is_checkpoint and spec.end - start > self.cache.chunk_size:
            raise ValueError(f"{count} blocks do not fit in a checkpoint")
        pieces = self.block_size // self.pages.tokens_per_block
        tables = np.zeros((len(runs), (first + count) * pieces), np.int64)
        for table, run in zip(tables, runs, strict=True):
            table[first * pieces :] = [block * pieces + piece for block in run.ids for piece in range(pieces)]
        if not self.is_checkpoint:
            start = min(max(start, spec.start), spec.end)
        return start, tables if self.pages.groups else tables[0]


def make_parts(plan: Plan, shares: list[Share], client: CacheClient, tensors: dict[str, torch.Tensor]) -> list[Part]:
    parts = []
    for share in shares:
        groups = layout.groups_of(share.layers)
        group = plan.groups[groups[0]]
        block_size = plan.chunk_size // group.checkpoint_blocks if group.checkpoint_blocks else group.block_size
        pages = layout.as_pages(share.layers, tensors, share.first_head, share.numbers, block_size)
        own_cache, former_cache = (
            Cache.of_client(client, model, chunk_size=plan.chunk_size).for_layers(share.numbers)
            for model in (share.model, plan.former.get(share.model, share.model))
        )
        is_checkpoint = bool(group.checkpoint_blocks)
        parts.append(Part(share, own_cache, former_cache, pages, groups, block_size, is_checkpoint))
    return parts


def load(parts: list[Part], spec: LoadSpec, prompt: Prompt) -> int:
    """Return the position up to which every layer has its KV."""
    prompt = _as_stored(prompt, spec)
    for part in parts:
        start, blocks = part.place(spec)
        if start == spec.end:  # as for chunked local attention at the start of a chunk
            continue
        mask = part.cache_for(spec).retrieve(prompt, part.pages, blocks, skip=start, limit=spec.end)
        reached = start + int(np.count_nonzero(mask.numpy()))
        if reached < spec.end:
            return reached if len(parts) == 1 and start == spec.start else spec.start
    return spec.end


def save(parts: list[Part], spec: SaveSpec, prompt: Prompt) -> int:
    for part, start, blocks in _to_save(parts, spec):
        part.cache_for(spec).store(prompt, part.pages, blocks, skip=start, approximate_from=spec.approximate_from)
    return spec.end


def queue_save(parts: list[Part], spec: SaveSpec, prompt: Prompt, pending: list[PendingStore]) -> int:
    """`save` from a GPU that only queues the copies. It adds them to `pending`, also if a later one raises."""
    for part, start, blocks in _to_save(parts, spec):
        cache = part.cache_for(spec)
        store = cache.queue_store(prompt, part.pages, blocks, skip=start, approximate_from=spec.approximate_from)
        pending.append(store)
    return spec.end


def load_layers(part: Part, spec: LoadSpec, prompt: Prompt) -> Iterator[int]:
    prompt = _as_stored(prompt, spec)
    start, blocks = part.place(spec)
    for _, mask in part.cache_for(spec).retrieve_layers(prompt, part.pages, blocks, skip=start, limit=spec.end):
        yield start + int(np.count_nonzero(mask.numpy()))


def save_layers(part: Part, spec: SaveSpec, prompt: Prompt) -> Iterator[int]:
    for _, start, blocks in _to_save([part], spec):
        for _ in part.cache_for(spec).store_layers(prompt, part.pages, blocks, skip=start):
            yield spec.end


def _as_stored(prompt: Prompt, spec: LoadSpec) -> Prompt:
    return with_adapter(prompt, spec.former_adapter) if spec.former else prompt


def _to_save(parts: list[Part], spec: SaveSpec) -> Iterator[tuple[Part, int, Any]]:
    """Yield each part that this rank saves something of, with its place."""
    for part in parts:
        if part.share.saves and spec.blocks[part.groups[0]].ids:
            yield part, *part.place(spec)
