"""vLLM's GPU worker with its own model runner, less all that computes or measures."""

import contextlib
import functools

import torch
from vllm.distributed import kv_transfer
from vllm.v1.outputs import AsyncModelRunnerOutput, DraftTokenIds, ModelRunnerOutput
from vllm.v1.worker import gpu_worker
from vllm.v1.worker.worker_base import CompilationTimes

from dry_gpu.runner import DryRunner

AVAILABLE_BYTES = 6 << 30


class PendingOutput(AsyncModelRunnerOutput):
    """As vLLM's `AsyncOutput`, it takes the results of finished transfers when it is read."""

    def __init__(self, output, take_transfer_results):
        self._output = output
        self._take_transfer_results = take_transfer_results

    def get_output(self):
        if self._take_transfer_results:
            self._take_transfer_results(self._output)
        return self._output

    def get_kv_connector_output(self):
        return self._output.kv_connector_output


class DryWorker(gpu_worker.Worker):
    """Calls the connector's hooks in the order of vLLM's model runner, around a `DryRunner`."""

    @functools.cached_property
    def dry_runner(self):
        return DryRunner(self.model_runner)

    @property
    def wrong_layers(self):
        return self.dry_runner.wrong_layers

    def init_device(self):
        self.device = torch.device("cuda:0")
        self.device_config.device = torch.device("meta")
        gpu_worker.init_worker_distributed_environment(
            self.vllm_config, self.rank, self.distributed_init_method, self.local_rank, "gloo"
        )
        self._init_workspace_and_model_runner()
        self.device = torch.device("cpu")  # where the pages are, and so where a connector's staging must be

    def _scoped_allocator_max_split(self, **_):
        return contextlib.nullcontext()

    def _maybe_get_memory_pool_context(self, tag):
        return contextlib.nullcontext()

    def extensible_kv_cache_unsupported_reason(self):
        return None

    def determine_available_memory(self):
        return AVAILABLE_BYTES

    def compile_or_warm_up_model(self):
        for model in filter(None, [self.get_model(), self.get_draft_model()]):
            for module in model.modules():  # the connector reads the weights, to see whether they change
                module._parameters = {name: torch.nn.Parameter(torch.zeros(1)) for name in module._parameters}
        return CompilationTimes(0, 0)

    def execute_model(self, scheduled):
        connector = self.model_runner.kv_connector
        connector.handle_preemptions(scheduled)
        self.dry_runner.update_requests(scheduled)
        if not scheduled.total_num_scheduled_tokens:
            return connector.no_forward(scheduled)
        connector.pre_forward(scheduled)
        self.dry_runner.forward(scheduled)
        connector.finish_forward()
        self._finished_req_ids = scheduled.finished_req_ids
        return None

    def sample_tokens(self, grammar):
        connector = self.model_runner.kv_connector
        sampled = self.dry_runner.sample()
        output = ModelRunnerOutput(list(sampled), list(sampled.values()))
        pending = PendingOutput(output, connector.transfer_results_taker())
        has_drafter = self.model_runner.speculator is not None
        output.kv_connector_output = connector.post_forward(self._finished_req_ids, defer_finalize=has_drafter)
        self._drafts = self.dry_runner.postprocess()
        if has_drafter:
            connector.finalize_step()
        return pending

    def take_draft_token_ids(self):
        return DraftTokenIds(list(self._drafts), list(self._drafts.values()))

    def shutdown(self):
        kv_transfer.ensure_kv_transfer_shutdown()

    # The engine calls the rest on every rank.

    def get_wrong_layers(self):
        return self.wrong_layers

    def get_admissions(self, req_id):
        return self.dry_runner.admissions[req_id]

    def get_backends(self):
        return sorted({layer.module.get_attn_backend().get_name() for layer in self.dry_runner.layers})

    def get_kinds(self):
        return sorted({layer.kind for layer in self.dry_runner.layers})

    def finish_transfers(self):
        """Wait for the connector's saves and loads, by the hooks that vLLM calls around sleep."""
        if kv_transfer.has_kv_transfer_group():
            kv_transfer.get_kv_transfer_group().unregister_kv_caches()
            kv_transfer.get_kv_transfer_group().restore_kv_caches()

    def spoil_pages(self):
        self.dry_runner.spoil()
