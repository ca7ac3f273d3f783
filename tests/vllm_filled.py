"""vLLM's real engine core, scheduler and KV manager, over workers that run no model.

A worker's pages have a GPU's layout. A step checks every byte that the model would read, and then fills in the new
tokens' KV with a known function of all that it depends on. Its layers are declared by hand, so it serves only for what
`dry_gpu` cannot run: older releases of vLLM, and ranks on several nodes.
"""

import copy
import zlib
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.v1 import kv_cache_interface as specs
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.executor.abstract import Executor
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput
from vllm.v1.worker.utils import allocate_kv_cache

from kvloom.checkpoint import CheckpointIdentity, checkpoint_fingerprint
from kvloom.engines.vllm.identity.weights import RankWeights

from vllm_engine import Checks, Driver, is_old

BLOCK = 32
HEADS = 2  # as in the tiny models' configuration


@dataclass
class Attention:
    backend: str = "FLASH_ATTN"
    scale: float = 1.0
    lookahead: int = 0
    spec: dict = field(default_factory=dict)

    def config(self, ranks):
        latent = "MLA" in self.backend
        shape = {"block_size": BLOCK, "num_kv_heads": 1 if latent else HEADS // ranks, "head_size": 8}
        plain = specs.FullAttentionSpec if is_old() else specs.AttentionSpec
        spec = (specs.MLAAttentionSpec if latent else plain)(**shape | {"dtype": torch.bfloat16} | self.spec)
        return spec if is_old() else managers.FullAttentionManager.layer_config(spec)

    def module(self):
        backend = SimpleNamespace(get_name=lambda: self.backend)
        return SimpleNamespace(get_attn_backend=lambda: backend, _k_scale_float=self.scale)

    def step(self, seed, rank, pool, table, states, start, end):
        """`pool` is [block, head, token, content], and may split the scheduler's blocks."""
        kernel_block_size = pool.shape[2]
        pool = pool.view(torch.uint8)
        heads = torch.arange(pool.shape[1]) + (0 if "MLA" in self.backend else rank * pool.shape[1])
        true = _bytes(states[self.lookahead :][:end].view(-1, 1) + heads * 77 + seed + int(self.scale * 8), pool)
        positions = torch.arange(end)
        first_kernel_blocks = torch.tensor(table)[positions // BLOCK] * (BLOCK // kernel_block_size)
        blocks = first_kernel_blocks + positions % BLOCK // kernel_block_size
        offsets = positions % kernel_block_size
        assert torch.equal(pool[blocks[:start], :, offsets[:start]], true[:start]), "the pages hold wrong KV"
        pool[blocks[start:], :, offsets[start:]] = true[start:]


class Recurrent:
    def config(self, ranks):
        page = BLOCK * HEADS // ranks * 8 * 2 * 2  # that of an attention layer
        shape = {"block_size": BLOCK, "shapes": ((page // 4 - 3,),), "dtypes": (torch.float32,)}
        if is_old():
            return specs.MambaSpec(**shape, page_size_padded=page, mamba_cache_mode="align")
        spec = specs.MambaSpec(**shape, page_size_padded=page)
        return managers.MambaManager.layer_config(spec, enable_prefix_caching=True)

    def module(self):
        return SimpleNamespace()

    def step(self, seed, rank, pool, table, states, start, end):
        """The state after a position is in the block of that position."""
        pool = pool.view(torch.uint8).flatten(1)
        before, after = _bytes(states[[start - 1, end - 1]] + seed + rank * 77, pool)
        assert not start or torch.equal(pool[table[(start - 1) // BLOCK]], before), "the pages hold wrong KV"
        pool[table[(end - 1) // BLOCK]] = after


def _bytes(numbers, pool):
    return ((numbers.unsqueeze(-1) % 65521 + 1) * torch.arange(1, pool.shape[-1] + 1) % 65519).to(torch.uint8)


class Worker:
    def __init__(self, config, layers, rank, node, kernel_block, identity):
        self.identity = identity
        self.config = config
        self.layers = layers
        self.rank = rank
        self.kernel_block = kernel_block
        self.on_its_node = mock.patch("kvloom.core.host.node_id", return_value=node) if node else mock.MagicMock()

    def get_kv_cache_layer_configs(self):
        ranks = self.config.parallel_config.tensor_parallel_size
        return {name: layer.config(ranks) for name, layer in self.layers.items()}

    get_kv_cache_spec = get_kv_cache_layer_configs

    def get_supported_kv_cache_layouts(self):
        return ["LBNHC"]

    def determine_available_memory(self):
        return 1 << 20

    def get_supported_tasks(self):
        return ("generate",)

    def initialize_from_config(self, configs):
        groups = configs[self.rank].kv_cache_groups
        self.group_of = {name: group_id for group_id, group in enumerate(groups) for name in group.layer_names}
        order = specs.KVCacheLayout.LBNHC
        sizes = [self.kernel_block] * len(groups)
        self.pools = allocate_kv_cache(configs[self.rank], torch.device("cpu"), order, sizes)
        with mock.patch("kvloom.engines.vllm.connector._own_rank", return_value=(0, self.rank)):
            self.connector = KVConnectorFactory.create_connector(
                self.config, KVConnectorRole.WORKER, configs[self.rank]
            )
        self.connector.register_kv_caches(self.pools)

    def get_kv_connector_handshake_metadata(self):
        # No loader runs here.
        draft = getattr(self.config.speculative_config, "draft_model_config", None)
        has_own_files = draft is not None and draft.model != self.config.model_config.model
        drafts = (CheckpointIdentity(checkpoint_fingerprint(Path(draft.model))),) if has_own_files else ()
        weights = RankWeights(self.identity, drafts)
        loaded = mock.patch("kvloom.engines.vllm.worker.identify_rank_weights", return_value=weights)
        with self.on_its_node, loaded:
            return {(0, self.rank): self.connector.get_handshake_metadata()}

    def step(self, scheduled, work):
        connector = self.connector
        connector.handle_preemptions(scheduled.kv_connector_metadata)
        for tables, states, start, end in work:
            for seed, (name, layer) in enumerate(self.layers.items()):
                layer.step(seed, self.rank, self.pools[name], tables[self.group_of[name]], states, start, end)
        connector.start_load_kv(None)
        connector.wait_for_save()
        results = connector.get_transfer_results(scheduled.finished_req_ids)
        return KVConnectorOutput(
            finished_recving=results.finished_recving,
            failed_recving=results.failed_recving,
            invalid_block_ids=connector.get_block_ids_with_load_errors(),
            kv_connector_worker_meta=connector.build_connector_worker_meta(),
        )


class FilledExecutor(Executor):
    engine = None

    def _init_executor(self):
        engine = self.engine
        context = self.vllm_config.compilation_config.static_forward_context
        context.update({name: layer.module() for name, layer in engine.layers.items()})
        if any(isinstance(layer, Recurrent) for layer in engine.layers.values()):
            self.cache_config.mamba_cache_mode = "align"
            self.cache_config.mamba_block_size = BLOCK
        self.workers = engine.workers = []
        for rank in range(self.parallel_config.tensor_parallel_size):
            config = copy.copy(self.vllm_config)
            address = engine.other_node if rank else None
            if address:
                config.kv_transfer_config = copy.copy(config.kv_transfer_config)
                config.kv_transfer_config.kv_connector_extra_config = {"address": address}
            self.workers.append(Worker(config, engine.layers, rank, address, engine.kernel_block, engine.identity))

    def collective_rpc(self, method, timeout=None, args=(), kwargs=None, non_block=False, **_):
        return [getattr(worker, method, lambda *_, **__: None)(*args, **kwargs or {}) for worker in self.workers]

    def compile_or_warm_up_model(self):
        return []

    def check_health(self):
        pass

    def execute_model(self, scheduled, non_block=False):
        scheduler = self.engine.scheduler
        work = []
        sampled = []
        for name, count in scheduled.num_scheduled_tokens.items():
            request = scheduler.requests[name]
            states = []  # for each position, a checksum of all tokens up to it
            state = 0
            for token in request.all_token_ids:
                state = zlib.crc32(bytes([token]), state)
                states.append(state)
            token = state % 200  # the one that is sampled
            end = request.num_computed_tokens
            states = torch.tensor([*states, zlib.crc32(bytes([token]), state)])
            work.append((scheduler.kv_cache_manager.get_block_ids(name), states, end - count, end))
            sampled.append([token] if end == request.num_tokens else [])
        names = list(scheduled.num_scheduled_tokens)
        index = {"req_id_to_index": {name: number for number, name in enumerate(names)}} if is_old() else {}
        outputs = []
        for worker in self.workers:
            output = worker.step(scheduled, work)
            outputs.append(ModelRunnerOutput(names, **index, sampled_token_ids=sampled, kv_connector_output=output))
        done = Future()
        done.set_result(self.kv_output_aggregator.aggregate(outputs))
        return done


class Filled(Driver, Checks):
    """With `other_node`, a daemon's address, every rank but the first is on another node."""

    executor = FilledExecutor

    def __init__(self, model, transfer, layers, kernel_block=BLOCK, other_node=None, identity=None, **options):
        self.identity = identity or CheckpointIdentity(checkpoint_fingerprint(Path(model)))
        self.layers = {f"model.layers.{number}.attn": layer for number, layer in enumerate(layers)}
        self.kernel_block = kernel_block
        self.other_node = other_node
        no_veto = mock.patch("vllm.config.VllmConfig._validate_model_runner", create=True)  # of drafts on a CPU
        with mock.patch.object(FilledExecutor, "engine", self), no_veto:
            options = {"block_size": BLOCK, "max_model_len": 2048, "max_num_batched_tokens": 384} | options
            self.start(str(model), transfer, distributed_executor_backend=self.executor, **options)
        self.llm.llm_engine.engine_core.engine_core.model_executor.engine = self

    def generate(self, *requests):
        """Every block is spoilt first, so that nothing is right by having been left there."""
        for worker in self.workers:
            worker.connector.unregister_kv_caches()
            for pool in worker.pools.values():
                pool.view(torch.uint8).fill_(1)
        return super().generate(*(r | {"sampling": {"logprobs": None} | r.get("sampling", {})} for r in requests))

    def close(self):
        for connector in (*(worker.connector for worker in self.workers), self.scheduler.connector):
            connector.shutdown()
