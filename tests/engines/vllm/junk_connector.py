"""A connector to run beside kvloom, and what tests of the two do inside the engine.

vLLM imports this in the engine's process, as `engines.vllm.junk_connector`.
"""

import threading
from dataclasses import dataclass, field
from unittest import mock

import torch
from vllm.distributed.kv_transfer.kv_connector.v1 import base

import kvloom
from kvloom.engines.vllm.connector import KVLoomConnector

STEPS_FOR_A_LOAD = 30  # many times what it takes when there are blocks for it


@dataclass
class Loads(base.KVConnectorMetadata):
    blocks: list[int] = field(default_factory=list)
    async_requests: set[str] = field(default_factory=set)


class JunkConnector(base.KVConnectorBase_V1):
    """Loads junk as the first `junk_tokens` of a request that has that parameter. It is async without `junk_sync`.

    Like an RDMA write, it waits for nothing and tells no other connector.
    """

    written_blocks: set[int] = set()  # noqa: RUF012 (the tests read it)

    def __init__(self, vllm_config, role, kv_cache_config):
        super().__init__(vllm_config, role, kv_cache_config)
        self._block_size = vllm_config.cache_config.block_size
        self._num_local_tokens = {}
        self._num_loaded_tokens = {}
        self._loads = Loads()
        self._received = set()

    # In the scheduler

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        params = request.kv_transfer_params or {}
        self._num_local_tokens[request.request_id] = num_computed_tokens
        num_tokens = max(params.get("junk_tokens", 0) - num_computed_tokens, 0)
        return num_tokens, num_tokens > 0 and not params.get("junk_sync")

    def update_state_after_alloc(self, request, blocks, num_external_tokens):
        if not num_external_tokens:
            return
        start = self._num_local_tokens[request.request_id]
        end = start + num_external_tokens
        (table,) = blocks.get_block_ids()
        self._loads.blocks += table[start // self._block_size : -(-end // self._block_size)]
        self._num_loaded_tokens[request.request_id] = num_external_tokens
        if not request.kv_transfer_params.get("junk_sync"):
            self._loads.async_requests.add(request.request_id)

    def build_connector_meta(self, scheduler_output):
        loads = self._loads
        self._loads = Loads()
        return loads

    def request_finished(self, request, block_ids):
        return False, {"junk_loaded": self._num_loaded_tokens.pop(request.request_id, 0)}

    # In the worker

    def register_kv_caches(self, kv_caches):
        self._tensors = list(kv_caches.values())
        assert all(len(tensor) == self._kv_cache_config.num_blocks for tensor in self._tensors)

    def handle_preemptions(self, kv_connector_metadata):
        """Write the junk. This is the first that a worker hears of a step."""
        for block in kv_connector_metadata.blocks:
            for tensor in self._tensors:
                tensor[block].normal_(generator=torch.Generator().manual_seed(block))
        self.written_blocks.update(kv_connector_metadata.blocks)
        self._received |= kv_connector_metadata.async_requests

    def get_finished(self, finished_req_ids):
        received = self._received
        self._received = set()
        return None, received

    def start_load_kv(self, forward_context, **kwargs):
        pass

    def wait_for_layer_load(self, layer_name):
        pass

    def save_kv_layer(self, layer_name, kv_layer, attn_metadata, **kwargs):
        pass

    def wait_for_save(self):
        pass


class Probe:
    """Adds its public methods to a `Driver`, so that a test can call them on its `Vllm`."""

    def __init__(self, driver):
        self._driver = driver
        self._engine = driver.llm.llm_engine
        children = driver.scheduler.connector.sub_connectors
        (ours,) = (child for child in children if isinstance(child, KVLoomConnector))
        self._names = {"scheduler": driver.scheduler, "side": ours._scheduler, "kvloom": kvloom, "mock": mock}
        for method in (self.patch, self.undo_patches, self.reply_params, self.load_junk_during_a_save):
            setattr(driver, method.__name__, method)

    def patch(self, owner, name, value):
        """Set an attribute until `undo_patches`.

        `owner` and `value` are expressions, in which `side` is the `ConnectorScheduler`.
        """
        mock.patch.object(eval(owner, self._names), name, eval(value, self._names)).start()

    def undo_patches(self):
        self._driver.settle()
        mock.patch.stopall()

    def reply_params(self, request, forget=True):
        """Return all of the reply's `kv_transfer_params`."""
        assert not forget or self._driver.llm.reset_prefix_cache()
        prompt, sampling, _ = self._driver._request(request)
        (output,) = self._driver.llm.generate(prompt, sampling, use_tqdm=False)
        return output.kv_transfer_params

    def load_junk_during_a_save(self, saved_request, junk_request):
        """Hold up the save of one request, which finishes, while the other is given time to load.

        Returns the blocks that the save reads, and those that got junk during it and after it.
        """
        may_store = threading.Event()
        read_blocks = set()
        store = kvloom.Cache.store

        def held_up_store(cache, prompt, pages, blocks, **options):
            read_blocks.update(torch.as_tensor(blocks).flatten().tolist())
            may_store.wait()
            return store(cache, prompt, pages, blocks, **options)

        self._driver.settle()
        JunkConnector.written_blocks.clear()
        with mock.patch.object(kvloom.Cache, "store", held_up_store):
            try:
                self._driver.generate(saved_request)
                self._engine.add_request("junk", *self._driver._request(junk_request)[:2])
                for _ in range(STEPS_FOR_A_LOAD):
                    self._engine.step()
                during = set(JunkConnector.written_blocks)
            finally:
                may_store.set()
            self._driver.settle()
        after = JunkConnector.written_blocks - during
        return {"read": sorted(read_blocks), "junk_during": sorted(during), "junk_after": sorted(after)}
