"""The worker, which every rank runs: it opens the cache, and copies KV as the scheduler's metadata says.

Invariants: a load that the scheduler promised is complete before the forward pass. A store ends within its step, as
the engine reuses blocks unannounced.
"""

import contextlib
import logging
import uuid
from dataclasses import dataclass, field
from typing import Any, ClassVar

import tensorrt_llm
import torch
from tensorrt_llm._torch.pyexecutor.connectors import kv_cache_connector
from tensorrt_llm._utils import mpi_allgather, mpi_broadcast, mpi_rank

from kvloom.checkpoint import CheckpointIdentity, combine_identities
from kvloom.client.cache import Cache
from kvloom.client.cache_client import CacheClient
from kvloom.client.copy import streams
from kvloom.client.leased import LeasedPrefix
from kvloom.client.pages import Pages
from kvloom.core.model import Model
from kvloom.core.prompt import Prompt
from kvloom.core.protocol import MissReason
from kvloom.engines.bypass import no_identity
from kvloom.engines.identity import combine_rank_fingerprints
from kvloom.engines.trtllm.identity import find_model, identify_model
from kvloom.engines.trtllm.prompts import PromptReader
from kvloom.engines.trtllm.support import check_engine, check_model

log = logging.getLogger("kvloom")

LEADER_RANK = 0  # it runs the scheduler too, in the same process


@dataclass(frozen=True, slots=True)
class BlockLoad:
    """Tells every rank to load some whole blocks of a request."""

    request_id: int
    prompt: Prompt
    blocks: list[int]  # the request's block table
    tokens: range
    cache_index: int  # which of the worker's `caches` has them


@dataclass(frozen=True, slots=True)
class BlockStore:
    """Tells every rank to store a prompt's chunks from the position `start` on."""

    prompt: Prompt  # only the tokens that have KV after this step
    blocks: list[int]
    start: int


@dataclass(slots=True)
class StepCopies:
    """The connector's metadata for one step, which the engine takes from the scheduler to every worker."""

    loads: list[BlockLoad] = field(default_factory=list)
    stores: list[BlockStore] = field(default_factory=list)


class KVLoomWorker(kv_cache_connector.KvCacheConnectorWorker):  # type: ignore[misc]
    """One rank's half of the connector."""

    # The worker in the scheduler's process, once it has its KV pool. The engine gives a scheduler no way to it.
    leader: ClassVar["KVLoomWorker | None"] = None

    # These are set by `register_kv_caches`.
    caches: list[Cache]  # one for each fingerprint that the model's KV may be stored under
    cache: Cache  # the first of them, and the only one that is stored to
    pages: Pages
    _pool: torch.Tensor  # [block, layer, K or V, token, head, dim], with one head

    def __init__(self, llm_args: Any) -> None:
        super().__init__(llm_args)
        check_engine(llm_args)
        kv_config = llm_args.kv_cache_config
        if kv_config.enable_partial_reuse:  # there is still time, as the engine builds its cache manager later
            kv_config.enable_partial_reuse = False
            log.info("turned enable_partial_reuse off, as a hit must start where a block does")
        model = find_model(llm_args)
        check_model(model.text_config)
        self._text_config = model.text_config
        self._rank_identity = identify_model(llm_args, model.path, tensorrt_llm.__version__)

        # The scheduler uses these, on the leader.
        self.block_size: int = kv_config.tokens_per_block
        self.prompt_reader = PromptReader(model)
        self.miss_reason: MissReason | None = None  # of every miss, if KV is reused only within this run
        self.leased_hits: dict[int, LeasedPrefix] = {}  # by request id, from a lookup until its load

    # The start

    def register_kv_caches(self, kv_cache_tensor: torch.Tensor) -> None:
        """Open the cache for the engine's KV pool. All ranks call this together."""
        identity = self._agree_on_identity()
        self._pool = self._view_pool(kv_cache_tensor)
        self.pages = _as_pages(self._pool, first_head=mpi_rank())
        self.caches = self._open_caches(identity)
        self.cache = self.caches[0]
        self.cache.notes.leave_to_adapter()  # the scheduler reports each request itself
        for cache in reversed(self.caches):
            cache.introduce(str(self._llm_args.model))
        self.cache.prepare(self.pages)
        if mpi_rank() == LEADER_RANK:
            KVLoomWorker.leader = self

    def _agree_on_identity(self) -> CheckpointIdentity:
        """Return one identity for all ranks, as each rank's KV depends on the weights of all."""
        ranks = mpi_allgather(self._rank_identity)
        if error := max(rank.error for rank in ranks):
            bypass = no_identity(error)
            log.warning("%s: %s", bypass.reason, bypass)
            self.miss_reason = bypass.miss_reason
        return combine_identities(combine_rank_fingerprints, *(rank.identity for rank in ranks))

    def _view_pool(self, kv_cache_tensor: torch.Tensor) -> torch.Tensor:
        """Return the engine's [block, layer, K or V, content] with the content as [token, head, dim].

        The true order of the content is not known. That does no harm, as only whole blocks move, and as all of a
        rank's heads count as one. Raise ValueError for any other layout.
        """
        shape = tuple(kv_cache_tensor.shape)
        if len(shape) != 4 or shape[2] > 2 or shape[3] % self.block_size:
            raise ValueError(f"kvloom does not know how to copy KV of shape {shape}")
        _, _, num_sides, content_size = shape
        is_mla = num_sides == 1
        latent_dim = (self._text_config.get("kv_lora_rank") or 0) + (self._text_config.get("qk_rope_head_dim") or 0)
        if is_mla and content_size != self.block_size * latent_dim:
            raise ValueError("the engine's MLA blocks are not of tokens_per_block tokens; set that to 64")
        return torch.unflatten(kv_cache_tensor, 3, (self.block_size, 1, -1))

    def _open_caches(self, identity: CheckpointIdentity) -> list[Cache]:
        """Return a view for each of the identity's fingerprints, all of one client."""
        # With one `engine_id`, the ranks of a node share a private daemon, unless the settings name another.
        client = CacheClient.open(engine_id=mpi_broadcast(uuid.uuid4().hex, root=LEADER_RANK))
        if client.lossy:
            client.close()
            raise ValueError("a lossy 'codec' must tell tokens from channels, which this engine's blocks do not show")
        chunk_size = mpi_broadcast(client.chunk_size, root=LEADER_RANK)  # another node's daemon may have another
        if chunk_size % self.block_size:
            raise ValueError(f"'chunk_size' must be a multiple of the block size, {self.block_size}")
        caches = []
        for fingerprint in identity.names:
            model = Model(
                fingerprint,
                layers=self._pool.shape[1],
                kv_heads=self._llm_args.tensor_parallel_size,  # one a rank
                head_dim=self._pool.shape[-1],
                dtype=self._pool.dtype,
            )
            caches.append(Cache.of_client(client, model, chunk_size=chunk_size))
        return caches

    # Each step. One with no new output from the scheduler keeps the last one's metadata, so the lists are emptied.

    def start_load_kv(self, stream: Any) -> None:
        """Run the step's loads to their end. All ranks call this together."""
        step = self._metadata or StepCopies()
        loads = step.loads
        step.loads = []
        with self._on_stream(stream):
            for load in loads:
                leased_hit = self.leased_hits.pop(load.request_id, None)  # only the leader has one
                is_complete = self._load(load, leased_hit)
                if not all(mpi_allgather(is_complete)):
                    self._load_from_leader(load, leased_hit)

    def wait_for_layer_load(self, layer_idx: int, stream: Any) -> None:
        """Do nothing, as loads end before the forward pass begins."""

    def save_kv_layer(self, layer_idx: int, stream: Any) -> None:
        """Do nothing, as stores begin when the forward pass has ended."""

    def wait_for_save(self, stream: Any) -> None:
        """Run the step's stores to their end."""
        step = self._metadata or StepCopies()
        stores = step.stores
        step.stores = []
        with self._on_stream(stream):
            for store in stores:
                self.cache.store(store.prompt, self.pages, store.blocks, skip=store.start, max_wait=0)

    def get_finished(self, finished: list[int], started_loading: list[int]) -> tuple[list[int], list[int]]:
        """Return the requests whose stores and whose loads have ended in the background, of which there are none."""
        return [], []

    def _load(self, load: BlockLoad, leased_hit: LeasedPrefix | None) -> bool:
        """Load this rank's part of the blocks, and return whether all of it arrived."""
        if leased_hit:
            leased_hit.copy(self.pages, load.blocks, load.tokens)
            return True
        cache = self.caches[load.cache_index]
        mask = cache.retrieve(load.prompt, self.pages, load.blocks, skip=load.tokens.start, limit=load.tokens.stop)
        return int(mask.sum()) == len(load.tokens)

    def _load_from_leader(self, load: BlockLoad, leased_hit: LeasedPrefix | None) -> None:
        """Send the leader's leased bytes to all ranks, a block at a time, through the engine's own transport."""
        _, num_layers, num_sides, _, _, head_dim = self._pool.shape
        num_ranks = self.cache.model.kv_heads
        shape = (1, num_layers, num_sides, self.block_size, num_ranks, head_dim)  # a pool of one block, with all heads
        for start in load.tokens[:: self.block_size]:
            buffer = torch.empty(shape, dtype=self._pool.dtype)
            if leased_hit:
                block_table = [0] * len(load.blocks)  # every block of the request is the buffer's one
                leased_hit.copy(_as_pages(buffer, first_head=0), block_table, range(start, start + self.block_size))
            buffer = mpi_broadcast(buffer.view(torch.uint8), root=LEADER_RANK).view(buffer.dtype)
            block = load.blocks[start // self.block_size]
            self._pool[block, ..., 0, :].copy_(buffer[0, ..., mpi_rank(), :])

    def _on_stream(self, stream: Any) -> contextlib.AbstractContextManager[None]:
        """Return a context in which copies are ordered with the engine's work on `stream`."""
        device = self.pages.device
        return streams.use_stream(device, stream) if streams.has_streams(device) else contextlib.nullcontext()


def _as_pages(pool: torch.Tensor, *, first_head: int) -> Pages:
    """Return a pool of [block, layer, K or V, token, head, dim] as `Pages`. MLA's pool has no values."""
    keys = pool[:, :, 0].unbind(1)
    values = pool[:, :, 1].unbind(1) if pool.shape[2] == 2 else None
    return Pages(keys, values, first_head)
