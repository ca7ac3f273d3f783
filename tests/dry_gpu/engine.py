"""vLLM's engine core, scheduler, GPU worker and model runner on the faked device."""

import contextlib
import itertools
import zlib

import torch
from safetensors.torch import save_file
from transformers import AutoConfig
from vllm import SamplingParams
from vllm.config import KVTransferConfig
from vllm.distributed import cleanup_dist_env_and_memory, kv_transfer
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.transformers_utils.config import _CONFIG_REGISTRY
from vllm.usage.usage_lib import UsageContext
from vllm.v1.engine.core import EngineCore
from vllm.v1.executor.abstract import Executor
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.worker import gpu_worker
from vllm.v1.worker.worker_base import CompilationTimes

from dry_gpu.fake_device import CudaIsMeta

AVAILABLE_BYTES = 6 << 30
LLAMA = {"model_type": "llama", "architectures": ["LlamaForCausalLM"]}
# By the names of `gpu_check.pools.LAYOUTS`. What is not given is the default of the configuration's class.
MODELS = {
    "dense": LLAMA | {"num_hidden_layers": 32, "num_key_value_heads": 8},
    # There is one rank here, so this model has the heads that a rank of Llama-3.1-70B has.
    "shard of 8": LLAMA
    | {"num_hidden_layers": 80, "num_attention_heads": 8, "num_key_value_heads": 1, "head_dim": 128},
    "MLA": {"model_type": "deepseek_v3", "architectures": ["DeepseekV3ForCausalLM"]},
    "hybrid": {"model_type": "qwen3_next", "architectures": ["Qwen3NextForCausalLM"]},
}
_request_ids = map(str, itertools.count())


class DryWorker(gpu_worker.Worker):
    """In place of a forward pass, it checks the KV that a request has so far, and writes that of its new tokens."""

    def init_device(self):
        self.device = torch.device("cuda:0")
        self.device_config.device = torch.device("meta")
        gpu_worker.init_worker_distributed_environment(self.vllm_config, 0, self.distributed_init_method, 0, "gloo")
        self._init_workspace_and_model_runner()
        self.wrong_layers = set()

    def _scoped_allocator_max_split(self, **_):
        return contextlib.nullcontext()

    def _maybe_get_memory_pool_context(self, tag):
        return contextlib.nullcontext()

    def extensible_kv_cache_unsupported_reason(self):
        return None

    def determine_available_memory(self):
        return AVAILABLE_BYTES

    def compile_or_warm_up_model(self):
        for module in self.get_model().modules():  # the connector reads the weights, to see whether they change
            module._parameters = {name: torch.nn.Parameter(torch.zeros(1)) for name in module._parameters}
        return CompilationTimes(0, 0)

    def execute_model(self, scheduled):
        connector = self.model_runner.kv_connector
        connector.handle_preemptions(scheduled)
        if not scheduled.num_scheduled_tokens:
            return connector.no_forward(scheduled)
        connector.pre_forward(scheduled)
        sampled = [self._compute(name, count) for name, count in scheduled.num_scheduled_tokens.items()]
        connector.finish_forward()
        self._output = ModelRunnerOutput(list(scheduled.num_scheduled_tokens), sampled)
        self._output.kv_connector_output = connector.post_forward(scheduled.finished_req_ids)
        if take_polled_results := connector.transfer_results_taker():
            take_polled_results(self._output)
        return None

    def sample_tokens(self, grammar):
        return self._output

    def _compute(self, name, count):
        """For models with one group of attention layers. A token's KV depends on its layer and all tokens so far."""
        request = self.scheduler.requests[name]
        end = request.num_computed_tokens
        start = end - count
        (table,) = self.scheduler.kv_cache_manager.get_block_ids(name)
        tokens = request.prompt_token_ids[:end]
        digests = torch.tensor(list(itertools.accumulate(tokens, lambda crc, token: zlib.crc32(b"%d" % token, crc))))
        for number, (layer, pool) in enumerate(self.model_runner.kv_caches_by_layer.items()):
            pool = pool.view(torch.int16)
            _, heads, block_size, content = pool.shape
            true = (digests.view(-1, 1, 1) + number + torch.arange(heads * content).view(heads, content)).short()
            positions = torch.arange(end)
            blocks = torch.tensor(table)[positions // block_size]
            if not torch.equal(pool[blocks[:start], :, positions[:start] % block_size], true[:start]):
                self.wrong_layers.add(layer)
            pool[blocks[start:], :, positions[start:] % block_size] = true[start:]
        return [7] if end == request.num_prompt_tokens else []


class DryEngine:
    """It has the defaults of `vllm serve`. `settings` are the connector's, and without them it has none."""

    def __init__(self, folder, model, settings=None, **flags):
        config = model | {"dtype": "bfloat16", "max_position_embeddings": 131_072}
        kind = config.pop("model_type")
        made = _CONFIG_REGISTRY[kind](**config) if kind in _CONFIG_REGISTRY else AutoConfig.for_model(kind, **config)
        made.save_pretrained(folder)
        save_file({"nothing": torch.zeros(1)}, folder / "model.safetensors")
        if settings is not None:
            flags["kv_transfer_config"] = KVTransferConfig(
                kv_connector="KVLoomConnector", kv_role="kv_both", kv_connector_extra_config=settings
            )
        flags = {"skip_tokenizer_init": True, "max_model_len": 4096, "max_num_seqs": 32} | flags
        arguments = AsyncEngineArgs(str(folder), worker_cls=f"{__name__}.DryWorker", **flags)
        self.config = arguments.create_engine_config(UsageContext.OPENAI_API_SERVER)
        with CudaIsMeta():
            self.core = EngineCore(self.config, Executor.get_class(self.config), False)
        self.worker = self.core.model_executor.driver_worker.worker
        self.worker.scheduler = self.core.scheduler
        self.tensors = self.worker.model_runner.kv_caches_by_layer

    def add(self, tokens):
        sampling = SamplingParams(max_tokens=1)
        self.core.add_request(
            Request(next(_request_ids), tokens, sampling, None, block_hasher=self.core.request_block_hasher)
        )

    def step(self):
        """Return the connector's reply for each request that has finished."""
        outputs, executed = self.core.step_fn()
        self.core.post_step(executed)
        ended = [output for batch in (outputs or {}).values() for output in batch.outputs if output.finished]
        return [output.kv_transfer_params["kvloom"] for output in ended]

    def finish(self):
        replies = []
        while self.core.scheduler.has_requests() or self.core.batch_queue:
            replies += self.step()
        return replies

    def forget(self):
        """Empty vLLM's own prefix cache once all saves have ended, and spoil the blocks that have been used."""
        assert self.core.reset_prefix_cache()
        kv_transfer.get_kv_transfer_group().unregister_kv_caches()
        for pool in self.tensors.values():
            pool[:256].zero_()


def end_process_state():
    """Let another engine start in this process."""
    kv_transfer.ensure_kv_transfer_shutdown()
    cleanup_dist_env_and_memory()
