"""vLLM's engine core, scheduler, executor and GPU workers on the faked device."""

import hashlib
import itertools
from dataclasses import dataclass, field

import torch
from safetensors.torch import save_file
from transformers import AutoConfig
from vllm import SamplingParams, envs
from vllm.config import KVTransferConfig
from vllm.distributed import destroy_distributed_environment, destroy_model_parallel, kv_transfer
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.multimodal.inputs import (
    MultiModalBatchedField,
    MultiModalFeatureSpec,
    MultiModalFieldElem,
    MultiModalKwargsItem,
    PlaceholderRange,
)
from vllm.transformers_utils.config import _CONFIG_REGISTRY
from vllm.usage.usage_lib import UsageContext
from vllm.v1.engine.core import EngineCore
from vllm.v1.executor.abstract import Executor
from vllm.v1.request import Request

from dry_gpu.fake_device import CudaIsMeta
from dry_gpu.worker import AVAILABLE_BYTES, DryWorker

__all__ = ["AVAILABLE_BYTES", "MODELS", "DryEngine", "DryWorker", "image"]

LLAMA = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "max_position_embeddings": 131_072}
# By the names of `gpu_check.pools.LAYOUTS`. What is not given is the default of the configuration's class.
MODELS = {
    "dense": LLAMA | {"num_hidden_layers": 32, "num_key_value_heads": 8},
    # On one rank, this model has the heads that a rank of Llama-3.1-70B has.
    "shard of 8": LLAMA
    | {"num_hidden_layers": 80, "num_attention_heads": 8, "num_key_value_heads": 1, "head_dim": 128},
    "MLA": {"model_type": "deepseek_v3", "architectures": ["DeepseekV3ForCausalLM"]},
    "hybrid": {"model_type": "qwen3_next", "architectures": ["Qwen3NextForCausalLM"]},
}
_request_ids = map(str, itertools.count())


@dataclass
class Completion:
    """What has become of a request so far."""

    req_id: str
    tokens: list[int] = field(default_factory=list)
    tokens_per_step: list[int] = field(default_factory=list)
    kv_transfer_params: dict | None = None

    @property
    def reply(self):
        """The connector's account of the request, or None without the connector."""
        return (self.kv_transfer_params or {}).get("kvloom")


def image(name, offset, length):
    """Return an image for `mm_features` as vLLM's processor would, with its name's bytes for pixels."""
    pixels = MultiModalFieldElem(torch.tensor(list(name.encode())), MultiModalBatchedField())
    identifier = hashlib.sha256(name.encode()).hexdigest()
    place = PlaceholderRange(offset=offset, length=length)
    data = MultiModalKwargsItem({"pixel_values": pixels})
    return MultiModalFeatureSpec(data, "image", identifier, place, mm_hash=identifier)


class DryEngine:
    """It has the defaults of `vllm serve`. `settings` are the connector's, and without them it has none."""

    def __init__(self, folder, model, settings=None, **flags):
        _save_model(folder, model)
        speculation = flags.get("speculative_config") or {}
        if isinstance(speculation.get("model"), dict):  # a drafter's configuration, in place of its name
            _save_model(folder / "drafter", speculation["model"])
            flags["speculative_config"] = speculation | {"model": str(folder / "drafter")}
        if settings is not None:
            flags["kv_transfer_config"] = KVTransferConfig(
                kv_connector="KVLoomConnector", kv_role="kv_both", kv_connector_extra_config=settings
            )
        flags = {"skip_tokenizer_init": True, "max_model_len": 4096, "max_num_seqs": 32} | flags
        arguments = AsyncEngineArgs(str(folder), worker_cls="dry_gpu.worker.DryWorker", **flags)
        self.config = arguments.create_engine_config(UsageContext.OPENAI_API_SERVER)
        with CudaIsMeta():
            self.core = EngineCore(self.config, Executor.get_class(self.config), False)
        self._unfinished = {}

    @property
    def worker(self):
        """The only worker. With several ranks they are in other processes, and only `collective_rpc` reaches them."""
        return self.core.model_executor.driver_worker.worker

    @property
    def tensors(self):
        return self.worker.model_runner.kv_caches_by_layer

    def add(self, tokens, max_tokens=1, kv_transfer_params=None, **fields):
        """Queue a request and return its `Completion`. `fields` are those of vLLM's `Request`."""
        request = self._make_request(tokens, max_tokens, kv_transfer_params, **fields)
        self.core.add_request(request)
        self._unfinished[request.request_id] = Completion(request.request_id)
        return self._unfinished[request.request_id]

    def step(self):
        """Run one step, and return the connector's reply for each request that has finished."""
        outputs, executed = self.core.step_fn()
        self.core.post_step(executed)
        replies = []
        for batch in (outputs or {}).values():
            for output in batch.outputs:
                completion = self._unfinished[output.request_id]
                completion.tokens += output.new_token_ids
                completion.tokens_per_step.append(len(output.new_token_ids))
                if output.finished:
                    completion.kv_transfer_params = output.kv_transfer_params
                    replies.append(self._unfinished.pop(output.request_id).reply)
        return replies

    def finish(self):
        """Step until the engine is idle, and return the connector's replies."""
        replies = []
        while self.core.scheduler.has_requests() or self.core.batch_queue:
            replies += self.step()
        return replies

    def generate(self, tokens, max_tokens=1, **options):
        """Run a request to its end, and return its `Completion`."""
        completion = self.add(tokens, max_tokens, **options)
        self.finish()
        return completion

    def settle(self):
        """Wait until all requests and all saves have ended."""
        self.finish()
        self.core.collective_rpc("finish_transfers")
        self.finish()

    def forget(self):
        """Empty vLLM's own prefix cache once all saves have ended, and spoil the blocks that have been used."""
        self.settle()
        assert self.core.reset_prefix_cache()
        self.core.collective_rpc("spoil_pages")

    def wrong_layers(self):
        """Return the layers that have read a wrong byte, on any rank and at any time."""
        return set().union(*self.core.collective_rpc("get_wrong_layers"))

    def hits(self, completion):
        """Return the tokens that the workers did not compute: when the request began, and after each preemption."""
        return self.core.collective_rpc("get_admissions", args=(completion.req_id,))[0]

    def own_hit(self, tokens, **fields):
        """Return the tokens that vLLM's own prefix cache would give a request now, less those that it would replay."""
        scheduler = self.core.scheduler
        _, num_tokens, _ = scheduler.kv_cache_manager.get_computed_blocks(self._make_request(tokens, **fields))
        return max(0, num_tokens - scheduler.prefix_replay_tokens)

    def close(self):
        """Stop the engine, so that another can start in this process."""
        if self.core is None:
            return
        self.core.scheduler.shutdown()
        self.core.model_executor.shutdown()
        end_process_state()
        self.core = None

    def _make_request(self, tokens, max_tokens=1, kv_transfer_params=None, **fields):
        extra_args = {"kv_transfer_params": kv_transfer_params} if kv_transfer_params else None
        sampling = SamplingParams(max_tokens=max_tokens, extra_args=extra_args)
        hasher = self.core.request_block_hasher
        return Request(next(_request_ids), list(tokens), sampling, None, block_hasher=hasher, **fields)


def _save_model(folder, model):
    """Write a checkpoint that has a configuration and no weights."""
    config = model | {"dtype": "bfloat16"}
    kind = config.pop("model_type")
    made = _CONFIG_REGISTRY[kind](**config) if kind in _CONFIG_REGISTRY else AutoConfig.for_model(kind, **config)
    made.save_pretrained(folder)
    save_file({"nothing": torch.zeros(1)}, folder / "model.safetensors")


def end_process_state():
    """Undo what a worker has set up in this process."""
    kv_transfer.ensure_kv_transfer_shutdown()
    envs.disable_envs_cache()
    destroy_model_parallel()
    destroy_distributed_environment()
