"""Turns the workers' handshakes into the engine's `StoragePlan`: at the start, and after each change of the weights."""

import logging
import uuid

from vllm.config import VllmConfig
from vllm.v1.kv_cache_interface import KVCacheConfig

from kvloom.checkpoint import CheckpointIdentity, Unidentified
from kvloom.client.cache_client import CacheClient
from kvloom.core.protocol import MissReason
from kvloom.engines.bypass import no_identity
from kvloom.engines.vllm.identity.weights import identify_engine_weights, kv_differences, total_kv_heads
from kvloom.engines.vllm.messages import WorkerHandshake
from kvloom.engines.vllm.startup.plan import Rank, RankLayers, StoragePlan, make_plan
from kvloom.engines.vllm.startup.support import LOSSY_NEEDS_PLAIN_KV, Refusal

log = logging.getLogger("kvloom")


class EnginePlanner:
    """Keeps the ranks' layers, and the identity of the weights that they have now."""

    def __init__(self, config: VllmConfig, kv_cache_config: KVCacheConfig, client: CacheClient) -> None:
        self.no_identity_reason: MissReason | None = None  # set if KV is reused only within this run of the engine
        self._config = config
        self._client = client
        self._differences = kv_differences(config)
        self._hits_are_whole_blocks = len(kv_cache_config.kv_cache_groups) > 1 or kv_cache_config.needs_kv_cache_zeroing
        self._ranks: dict[Rank, RankLayers] = {}
        self._identity: CheckpointIdentity | None = None
        self._chunk_size: int | None = None  # that of the first plan, even if the daemon's changes later

    def on_handshake(self, handshakes: dict[Rank, WorkerHandshake], *, sees_worker_calls: bool) -> None:
        """Identify the weights that the workers have loaded."""
        self._ranks = {
            rank: RankLayers(handshake.node, handshake.layers, handshake.dcp_rank)
            for rank, handshake in handshakes.items()
        }
        if not sees_worker_calls:
            self.use_temporary_identity("calls to this vLLM's workers cannot be watched")
            return
        weights = {rank: handshake.weights for rank, handshake in handshakes.items()}
        try:
            self._identity = identify_engine_weights(self._config, weights)
        except Unidentified as error:
            self.use_temporary_identity(str(error))

    def use_temporary_identity(self, why: str) -> None:
        """Give the weights a random fingerprint, so that no KV is shared with other engines or earlier weights."""
        self.no_identity_reason = no_identity(why).miss_reason
        log.warning("%s", self.no_identity_reason)
        self._identity = CheckpointIdentity(uuid.uuid4().hex)

    def make_plan(self, scheduler_block_size: int, weight_changes: frozenset[str]) -> StoragePlan:
        """Return the plan for the current identity, or raise `Refusal`."""
        assert self._identity
        plan = make_plan(
            self._ranks,
            checkpoint=self._identity.fingerprint,
            legacy_checkpoint=self._identity.legacy_fingerprint,
            differences=self._differences,
            total_kv_heads=total_kv_heads(self._config),
            chunk_size=self._chunk_size or self._client.chunk_size,
            alignment=scheduler_block_size if self._hits_are_whole_blocks else 1,
            weight_changes=weight_changes,
        )
        layers = [layer for rank in self._ranks.values() for layer in rank.layers]
        if self._client.lossy and any(layer.is_opaque and not layer.is_recurrent for layer in layers):
            raise Refusal(LOSSY_NEEDS_PLAIN_KV)
        self._chunk_size = plan.chunk_size
        return plan
