"""`KVLoomConnector`: vLLM's connector interface, passed on to the scheduler's half or to the worker's.

Invariant: no error leaves a hook, except a `Refusal` while the engine starts. The error is counted as a fault, and the
hook answers as it would for a miss.
"""

import functools
import logging
import re
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from vllm.config import KVTransferConfig, VllmConfig
from vllm.distributed import parallel_state
from vllm.distributed.kv_transfer.kv_connector.v1 import base
from vllm.v1.core.kv_cache_manager import KVCacheBlocks, KVCacheManager
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request

from kvloom.client.cache_client import CacheClient
from kvloom.config import has_credentials
from kvloom.core.protocol import MissReason
from kvloom.engines.versions import TESTED_VERSIONS, is_tested
from kvloom.engines.vllm.features.layerwise import LAYERWISE_IS_OFF, engine_allows_layerwise
from kvloom.engines.vllm.features.multi_connector import find_multi_connector
from kvloom.engines.vllm.messages import StepMetadata, WorkerHandshake, WorkerOutput
from kvloom.engines.vllm.reporting import ConnectorPromMetrics, ConnectorStats, StatsCollector
from kvloom.engines.vllm.scheduler import ConnectorScheduler
from kvloom.engines.vllm.startup.memory import with_default_memory
from kvloom.engines.vllm.startup.plan import Rank
from kvloom.engines.vllm.startup.support import (
    FAULT,
    WORKER_FAULT,
    Refusal,
    check_engine,
    connector_settings,
    vllm_version,
)
from kvloom.engines.vllm.worker import ConnectorWorker

log = logging.getLogger("kvloom")

Hook = TypeVar("Hook", bound=Callable[..., Any])

HIT_SOURCE_BY_TIER = {"memory": "host", "disk": "disk", "peer": "p2p", "remote": "external_unspecified"}


def _never_raises(fallback: Callable[[], object] = lambda: None) -> Callable[[Hook], Hook]:
    """Make a hook return `fallback()` after an error, and in a connector that could not start."""

    def decorate(hook: Hook) -> Hook:
        @functools.wraps(hook)
        def guarded(self: "KVLoomConnector", *args: Any, **kwargs: Any) -> Any:
            if not self._is_started:
                return fallback()
            try:
                return hook(self, *args, **kwargs)
            except Refusal:
                raise
            except Exception as error:  # noqa: BLE001 (the engine boundary)
                self._client.count_fault(error)
                return fallback()

        return cast(Hook, guarded)

    return decorate


def _reply_after_fault() -> tuple[bool, dict[str, Any]]:
    return False, {"kvloom": {"exact_tokens": 0, "reason": str(MissReason("error", FAULT))}}


class KVLoomConnector(base.KVConnectorBase_V1, base.SupportsHMA):  # type: ignore[misc]
    """vLLM builds one of these in its scheduler, and one in each worker. The base class documents the hooks."""

    def __init__(self, vllm_config: VllmConfig, role: base.KVConnectorRole, kv_cache_config: KVCacheConfig) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        _use_vllm_log_handlers()
        self._is_started = False
        self._is_worker = role == base.KVConnectorRole.WORKER
        try:
            self._start(vllm_config, kv_cache_config)
            self._is_started = True
        except (ValueError, OSError):  # a refusal, or a setting that cannot be used
            raise
        except Exception:  # the engine boundary
            log.exception("kvloom could not start, so nothing will be cached")

    def _start(self, config: VllmConfig, kv_cache_config: KVCacheConfig) -> None:
        if not is_tested("vllm", vllm_version()):
            log.warning(
                "vLLM %s is untested; kvloom is tested with %s", vllm_version(), ", ".join(TESTED_VERSIONS["vllm"])
            )
        extra_config = config.kv_transfer_config.kv_connector_extra_config
        check_engine(config, connector_settings(extra_config))
        # Data-parallel engines on one node share a daemon, so that each serves what the others computed.
        engine_id = re.sub(r"(_dp\d+)+$", "", config.kv_transfer_config.engine_id)
        self._client = CacheClient.open(
            engine_id=engine_id, **with_default_memory(extra_config, config, kv_cache_config)
        )
        layerwise = self._client.settings.layerwise and engine_allows_layerwise(config, kv_cache_config, self._client)
        if self._is_worker:
            self._worker = ConnectorWorker(config, kv_cache_config, self._client, _own_rank(), layerwise=layerwise)
            self._stats = StatsCollector(faults=self._client.faults)
        else:
            self._start_scheduler(config, kv_cache_config, layerwise=layerwise)

    def _start_scheduler(self, config: VllmConfig, kv_cache_config: KVCacheConfig, *, layerwise: bool) -> None:
        client = self._client
        multi_connector = find_multi_connector()
        self._scheduler = ConnectorScheduler(
            config, kv_cache_config, client, layerwise=layerwise, in_multi_connector=multi_connector is not None
        )
        self._stats = self._scheduler.reporter.stats
        if client.settings.layerwise and not layerwise:
            log.warning(LAYERWISE_IS_OFF)
        # vLLM's scheduler reads this policy from its own configuration, after it has built the connector.
        transfer_config = multi_connector._kv_transfer_config if multi_connector else config.kv_transfer_config
        if transfer_config.kv_load_failure_policy != "recompute":
            transfer_config.kv_load_failure_policy = "recompute"
            log.info("set kv_load_failure_policy to 'recompute', so that a cache fault fails no request")
        if has_credentials(config.kv_transfer_config.kv_connector_extra_config):
            log.warning("vLLM logs its arguments, so give credentials in KVLOOM_ variables or a settings file instead")
        log.info("using the daemon at %s", client.address)

    # In the scheduler and in the workers

    @property
    def requires_kv_delivery(self) -> bool:
        return False

    @property
    def supports_transfer_polling(self) -> bool:
        return True

    @classmethod
    def requires_piecewise_for_cudagraph(cls, extra_config: dict[str, Any]) -> bool:
        return connector_settings(extra_config).layerwise

    @classmethod
    def kv_cache_access(cls, kv_transfer_config: KVTransferConfig) -> Any:
        # The copy process maps the KV cache by CUDA IPC, which cannot export vLLM's extensible cache.
        if connector_settings(kv_transfer_config.kv_connector_extra_config).transfer == "server":
            return base.KVCacheAccess.LEGACY_IPC
        return base.KVCacheAccess.IN_PROCESS

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, int] | None = None) -> ConnectorStats:
        return ConnectorStats(data or {})

    @classmethod
    def build_prom_metrics(cls, *args: Any) -> ConnectorPromMetrics:
        return ConnectorPromMetrics(*args)

    @_never_raises()
    def get_kv_connector_stats(self) -> ConnectorStats | None:
        return self._stats.collect()

    @_never_raises()
    def shutdown(self) -> None:
        if self._is_worker:
            self._worker.close()
        else:
            self._scheduler.close()

    # In the scheduler

    @_never_raises()
    def bind_kv_cache_manager(self, kv_cache_manager: KVCacheManager) -> None:
        super().bind_kv_cache_manager(kv_cache_manager)
        self._is_started = False  # stays so if the next line raises
        self._scheduler.bind_kv_cache_manager(kv_cache_manager)
        self._is_started = True

    @_never_raises()
    def set_xfer_handshake_metadata_pp_aware(self, metadata: dict[Rank, WorkerHandshake]) -> None:
        self._scheduler.on_handshake(metadata)

    @_never_raises()
    def on_new_request(self, request: Request) -> None:
        self._scheduler.pool.on_new_request(request)

    @_never_raises(fallback=lambda: (0, False))
    def get_num_new_matched_tokens(self, request: Request, num_computed_tokens: int) -> tuple[int | None, bool]:
        num_tokens = self._scheduler.get_num_new_matched_tokens(request, num_computed_tokens)
        loads_asynchronously = bool(num_tokens) and self._scheduler.layerwise_loads is None
        return num_tokens, loads_asynchronously

    @_never_raises()
    def update_state_after_alloc(self, request: Request, blocks: KVCacheBlocks, num_external_tokens: int) -> None:
        try:
            self._scheduler.update_state_after_alloc(request, blocks, num_external_tokens)
        except Exception:
            self._scheduler.fail_load(request, blocks, num_external_tokens)
            raise

    @_never_raises(fallback=dict)
    def get_external_cache_hit_sources(self, request: Request, num_external_tokens: int) -> dict[Any, int]:
        by_tier = self._scheduler.hit_tokens_by_tier(request, num_external_tokens)
        return {base.CacheHitSource(HIT_SOURCE_BY_TIER[tier]): num_tokens for tier, num_tokens in by_tier.items()}

    @_never_raises(fallback=StepMetadata)
    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> StepMetadata:
        try:
            self._scheduler.plan_step(scheduler_output)
        except Exception as error:  # noqa: BLE001 (the step's loads must still reach the workers)
            self._stop_caching(error)
        return self._scheduler.take_step()

    @_never_raises()
    def update_connector_output(self, connector_output: KVConnectorOutput) -> None:
        try:
            worker_output = connector_output.kv_connector_worker_meta or WorkerOutput()
            self._scheduler.on_worker_output(worker_output, connector_output.finished_recving or ())
        except Exception as error:  # noqa: BLE001 (the output may have reported a change of the weights)
            self._stop_caching(error)

    @_never_raises(fallback=_reply_after_fault)
    def request_finished(self, request: Request, block_ids: object) -> tuple[bool, dict[str, Any]]:
        # False lets vLLM free the request's blocks at once: a save has references of its own.
        return False, self._scheduler.request_finished(request)

    request_finished_all_groups = request_finished

    @_never_raises(fallback=list)
    def take_events(self) -> list[Any]:
        publisher = self._scheduler.event_publisher
        return publisher.take_events() if publisher else []

    @_never_raises(fallback=lambda: False)
    def has_pending_block_frees(self) -> bool:
        # If so, vLLM waits a step for blocks, where it would otherwise preempt a request.
        saves = self._scheduler.saves_in_flight
        return not saves.is_stalled and bool(self._scheduler.late_saves.running or saves.will_free_blocks())

    @_never_raises(fallback=lambda: False)
    def has_pending_push_work(self) -> bool:
        # vLLM learns of finished saves and takes events only in a step. True keeps an idle engine stepping.
        scheduler = self._scheduler
        publisher = scheduler.event_publisher
        is_saving = scheduler.saves_in_flight or scheduler.late_saves.running
        return bool(is_saving or (publisher and publisher.expects_events))

    @_never_raises(fallback=lambda: True)
    def reset_cache(self) -> bool:
        try:
            self._scheduler.reset_cache()
        except Exception as error:  # noqa: BLE001 (nothing that was stored may hit after a reset)
            self._stop_caching(error)
        return True

    def _stop_caching(self, error: Exception) -> None:
        self._client.count_fault(error)
        self._scheduler.stop_caching(FAULT)

    # In a worker

    @_never_raises()
    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        self._worker.register_kv_caches(kv_caches)

    @_never_raises(fallback=lambda: WorkerHandshake(why_not_cached=WORKER_FAULT))
    def get_handshake_metadata(self) -> WorkerHandshake:
        dcp_rank = 0
        if self._vllm_config.parallel_config.decode_context_parallel_size > 1:
            dcp_rank = parallel_state.get_dcp_group().rank_in_group
        return self._worker.make_handshake(dcp_rank)

    @_never_raises()
    def unregister_kv_caches(self) -> None:
        self._worker.unregister_kv_caches()

    @_never_raises()
    def handle_preemptions(self, kv_connector_metadata: StepMetadata) -> None:
        # This is the first hook that vLLM calls in each step.
        self._worker.begin_step(kv_connector_metadata)

    @_never_raises()
    def start_load_kv(self, forward_context: object, **kwargs: Any) -> None:
        self._worker.start_loads()

    @_never_raises()
    def wait_for_layer_load(self, layer_name: str) -> None:
        if self._worker.layerwise_step:
            self._worker.layerwise_step.wait_for_layer_load(layer_name)

    @_never_raises()
    def save_kv_layer(self, layer_name: str, kv_layer: object, attn_metadata: object, **kwargs: Any) -> None:
        if self._worker.layerwise_step:
            self._worker.layerwise_step.save_layer(layer_name)

    @_never_raises()
    def wait_for_save(self) -> None:
        self._worker.start_saves()

    @_never_raises(fallback=base.KVConnectorTransferResults)
    def get_transfer_results(self, finished_req_ids: set[str]) -> base.KVConnectorTransferResults:
        finished, failed = self._worker.take_finished_loads(finished_req_ids)
        return base.KVConnectorTransferResults(finished_recving=finished, failed_recving=failed)

    @_never_raises(fallback=set)
    def get_block_ids_with_load_errors(self) -> set[int]:
        return self._worker.take_invalid_blocks()

    @_never_raises()
    def build_connector_worker_meta(self) -> WorkerOutput | None:
        return self._worker.take_output()


def _own_rank() -> Rank:
    return parallel_state.get_pp_group().rank_in_group, parallel_state.get_tp_group().rank_in_group


def _use_vllm_log_handlers() -> None:
    """Send kvloom's log to where vLLM's goes, unless the program has set up logging itself."""
    if log.hasHandlers():
        return
    vllm_log = logging.getLogger("vllm")
    log.handlers = list(vllm_log.handlers)
    log.propagate = False
    log.setLevel(vllm_log.getEffectiveLevel())
