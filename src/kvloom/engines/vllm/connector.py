"""`KVLoomConnector`: vLLM's interface, translated to the scheduler's half and the worker's."""

import dataclasses
import logging
import re
from typing import Any

import vllm
from vllm.distributed import parallel_state
from vllm.distributed.kv_transfer.kv_connector.v1 import base

from kvloom.cache import Cache
from kvloom.config import has_credentials
from kvloom.engines.vllm import metrics
from kvloom.engines.vllm.gpu_memory import settings_of
from kvloom.engines.vllm.messages import Outcome, Report, Step
from kvloom.engines.vllm.plan import Rank
from kvloom.engines.vllm.scheduler import SchedulerSide
from kvloom.engines.vllm.support import check_engine
from kvloom.engines.vllm.worker import WorkerSide
from kvloom.model import UNIDENTIFIED
from kvloom.tested import TESTED, is_tested

log = logging.getLogger("kvloom")

TESTED_VERSIONS = TESTED["vllm"]
_SOURCES = {"memory": "host", "disk": "disk", "peer": "p2p", "remote": "external_unspecified"}


class KVLoomConnector(base.KVConnectorBase_V1, base.SupportsHMA):  # type: ignore[misc]
    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        _log_as_vllm_does()
        check_engine(vllm_config)
        transfer = vllm_config.kv_transfer_config
        # Data-parallel engines on one node share a daemon, so that each serves what the others computed.
        engine_id = re.sub(r"(_dp\d+)+$", "", transfer.engine_id)
        cache = Cache(UNIDENTIFIED, engine_id=engine_id, **transfer.kv_connector_extra_config)
        # With steps in flight or drafts, vLLM cannot take back a forward pass whose load failed.
        plain_steps = vllm_config.max_concurrent_batches == 1 and vllm_config.speculative_config is None
        layerwise = cache.settings.layerwise and plain_steps and not (cache.settings.blend or cache.lossy)
        self._side: SchedulerSide | WorkerSide
        if role == base.KVConnectorRole.WORKER:
            self._side = self._worker = WorkerSide(vllm_config, kv_cache_config, cache, _rank(), layerwise)
            self._tally = metrics.Tally(faults=cache.faults)
            self._blends = cache.settings.blend
            return
        self._side = self._scheduler = SchedulerSide(vllm_config, kv_cache_config, cache, layerwise)
        totals = {"bypasses": self._side.bypasses, "loaded_tokens": self._side.loaded}
        totals |= {"blended_tokens": self._side.blending.tokens, "not_blended": self._side.blending.refusals}
        self._tally = metrics.Tally(faults=cache.faults, **totals)
        if cache.settings.layerwise and not layerwise:
            log.warning(
                "'layerwise' is off: it needs --no-async-scheduling, and no pipeline, drafts, blend or lossy codec"
            )
        if not is_tested("vllm", vllm.__version__):
            log.warning(
                "vLLM %s is untested; kvloom is tested with %s", vllm.__version__, " and ".join(TESTED_VERSIONS)
            )
        if transfer.kv_load_failure_policy != "recompute":  # the scheduler reads it after it has built the connector
            transfer.kv_load_failure_policy = "recompute"
            log.info("set kv_load_failure_policy to 'recompute', so that a cache fault fails no request")
        if has_credentials(transfer.kv_connector_extra_config):
            log.warning("vLLM logs its arguments, so give credentials in KVLOOM_ variables or a settings file instead")
        log.info("using the daemon at %s", cache.address)

    @property
    def requires_kv_delivery(self) -> bool:
        return False

    @property
    def supports_transfer_polling(self) -> bool:
        return True

    @classmethod
    def supports_lookahead_block_hashes(cls, kv_transfer_config: Any) -> bool:
        return False

    @classmethod
    def requires_piecewise_for_cudagraph(cls, extra_config: dict[str, Any]) -> bool:
        return settings_of(extra_config).layerwise

    @classmethod
    def kv_cache_access(cls, kv_transfer_config: Any) -> Any:
        """The copier process maps the KV cache by CUDA IPC, which cannot export vLLM's extensible one."""
        if settings_of(kv_transfer_config.kv_connector_extra_config).transfer == "server":
            return base.KVCacheAccess.LEGACY_IPC
        return base.KVCacheAccess.IN_PROCESS

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, int] | None = None) -> metrics.Stats:
        return metrics.Stats(data or {})

    @classmethod
    def build_prom_metrics(cls, *args: Any) -> metrics.Prometheus:
        return metrics.Prometheus(*args)

    def get_kv_connector_stats(self) -> metrics.Stats | None:
        return self._tally.news()

    def shutdown(self) -> None:
        self._side.close()

    # In the scheduler

    def bind_kv_cache_manager(self, kv_cache_manager: Any) -> None:
        super().bind_kv_cache_manager(kv_cache_manager)
        self._scheduler.bind(kv_cache_manager)

    def set_xfer_handshake_metadata_pp_aware(self, metadata: dict[Rank, Report]) -> None:
        self._scheduler.meet(metadata)

    def get_num_new_matched_tokens(self, request: Any, num_computed_tokens: int) -> tuple[int | None, bool]:
        tokens = self._scheduler.match(request, num_computed_tokens)
        return tokens, bool(tokens) and not self._scheduler.layerwise

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        self._scheduler.allocated(request, blocks.get_block_ids(), num_external_tokens)

    def get_external_cache_hit_sources(self, request: Any, num_external_tokens: int) -> dict[Any, int]:
        tiers = self._scheduler.tiers(request, num_external_tokens)
        return {base.CacheHitSource(_SOURCES[tier]): tokens for tier, tokens in tiers.items()}

    def build_connector_meta(self, scheduler_output: Any) -> Step:
        return self._scheduler.next_step(scheduler_output)

    def update_connector_output(self, connector_output: Any) -> None:
        self._scheduler.hear(connector_output.kv_connector_worker_meta, set(connector_output.finished_recving or ()))

    def request_finished(self, request: Any, block_ids: object) -> tuple[bool, dict[str, Any]]:
        return False, self._scheduler.finish(request)

    request_finished_all_groups = request_finished

    def take_events(self) -> list[Any]:
        return self._scheduler.kv_events.take() if self._scheduler.kv_events else []

    def has_pending_push_work(self) -> bool:
        """vLLM takes events only in a step, and this keeps it stepping."""
        return bool(self._scheduler.kv_events and self._scheduler.kv_events.expected)

    def reset_cache(self) -> bool:
        if not self._scheduler.events.explain_reset():
            self._scheduler.reset({})
        return True

    # In a worker

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        self._worker.register(kv_caches)

    def get_handshake_metadata(self) -> Report:
        report = self._worker.report()
        if self._blends:
            return report
        # The scheduler starts later, and may find a daemon with 'blend_clients' that was not there for this worker.
        return dataclasses.replace(report, not_blended="engine: a worker started before the daemon; set 'blend'")

    def unregister_kv_caches(self) -> None:
        self._worker.drain()

    def handle_preemptions(self, kv_connector_metadata: Step) -> None:
        self._worker.begin(kv_connector_metadata)

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        self._worker.start_loads()

    def wait_for_layer_load(self, layer_name: str) -> None:
        if layers := self._worker.layerwise:
            layers.before(layer_name)

    def save_kv_layer(self, layer_name: str, kv_layer: Any, attn_metadata: Any, **kwargs: Any) -> None:
        if layers := self._worker.layerwise:
            layers.after(layer_name)

    def wait_for_save(self) -> None:
        self._worker.start_saves()

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        finished, failed = self._worker.finished_loads(finished_req_ids)
        return base.KVConnectorTransferResults(finished_recving=finished, failed_recving=failed)

    def get_block_ids_with_load_errors(self) -> set[int]:
        return self._worker.take_bad_blocks()

    def build_connector_worker_meta(self) -> Outcome | None:
        return self._worker.take_outcome()


def _rank() -> Rank:
    return parallel_state.get_pp_group().rank_in_group, parallel_state.get_tp_group().rank_in_group


def _log_as_vllm_does() -> None:
    theirs = logging.getLogger("vllm")
    if not log.hasHandlers():
        log.handlers, log.propagate = list(theirs.handlers), False
        log.setLevel(theirs.getEffectiveLevel())
