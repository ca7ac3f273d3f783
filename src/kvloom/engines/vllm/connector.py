"""`KVLoomConnector`: vLLM's interface, translated to the scheduler's half and the worker's.

Invariant: no error leaves a hook, but for a `Refusal` at the engine's start. It is counted, and the hook answers as for
a miss.
"""

import functools
import logging
import re
from collections.abc import Callable
from typing import Any, TypeVar, cast

from vllm.distributed import parallel_state
from vllm.distributed.kv_transfer.kv_connector.v1 import base

from kvloom.client.cache_client import CacheClient
from kvloom.config import has_credentials
from kvloom.engines.versions import TESTED, is_tested
from kvloom.engines.vllm import metrics, patches
from kvloom.engines.vllm.messages import Outcome, Report, Step
from kvloom.engines.vllm.plan import Rank
from kvloom.engines.vllm.scheduler import LAYERWISE_IS_OFF, SchedulerSide
from kvloom.engines.vllm.support import FAULT, Refusal, check_engine, settings_of, vllm_version
from kvloom.engines.vllm.worker import WorkerSide

log = logging.getLogger("kvloom")

Hook = TypeVar("Hook", bound=Callable[..., Any])
_SOURCES = {"memory": "host", "disk": "disk", "peer": "p2p", "remote": "external_unspecified"}


def _guarded(fallback: Callable[[], object]) -> Callable[[Hook], Hook]:
    """Make a hook return `fallback()` after an error, and in a connector that could not start."""

    def decorate(hook: Hook) -> Hook:
        @functools.wraps(hook)
        def guarded(self: "KVLoomConnector", *args: Any, **kwargs: Any) -> Any:
            if self._started:
                try:
                    return hook(self, *args, **kwargs)
                except Refusal:
                    raise
                except Exception as error:  # noqa: BLE001 (the engine boundary)
                    self._client.count_fault(error)
            return fallback()

        return cast(Hook, guarded)

    return decorate


def _nothing() -> None:
    return None


class KVLoomConnector(base.KVConnectorBase_V1, base.SupportsHMA):  # type: ignore[misc]
    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        _log_as_vllm_does()
        self._started = False
        try:
            self._start(vllm_config, role, kv_cache_config)
            self._started = True
        except (ValueError, OSError):  # a refusal, or a setting that cannot be used
            raise
        except Exception:  # the engine boundary
            log.exception("kvloom could not start, so nothing will be cached")

    def _start(self, config: Any, role: Any, kv_cache_config: Any) -> None:
        if not is_tested("vllm", vllm_version()):
            log.warning("vLLM %s is untested; kvloom is tested with %s", vllm_version(), ", ".join(TESTED["vllm"]))
        transfer = config.kv_transfer_config
        check_engine(config, settings_of(transfer.kv_connector_extra_config))
        # Data-parallel engines on one node share a daemon, so that each serves what the others computed.
        engine_id = re.sub(r"(_dp\d+)+$", "", transfer.engine_id)
        client = self._client = CacheClient.open(engine_id=engine_id, **transfer.kv_connector_extra_config)
        outer = patches.find_outer_connector()
        # With steps in flight or drafts, vLLM cannot take back a forward pass whose load failed.
        plain_steps = config.max_concurrent_batches == 1 and config.speculative_config is None
        plain_kv = len(kv_cache_config.kv_cache_groups) == 1 and not (client.settings.blend or client.lossy)
        layerwise = client.settings.layerwise and plain_steps and plain_kv
        self._side: SchedulerSide | WorkerSide
        if role == base.KVConnectorRole.WORKER:
            self._side = self._worker = WorkerSide(config, kv_cache_config, client, _rank(), layerwise)
            self._tally = metrics.Tally(faults=client.faults)
            return
        side = SchedulerSide(config, kv_cache_config, client, layerwise, has_siblings=outer is not None)
        self._side = self._scheduler = side
        self._tally = metrics.Tally(
            faults=client.faults,
            bypasses=side.bypasses,
            loaded_tokens=side.loaded_tokens,
            blended_tokens=side.matching.tokens,
            not_blended=side.matching.refusals,
        )
        if client.settings.layerwise and not layerwise:
            log.warning(LAYERWISE_IS_OFF)
        # The scheduler reads this from its own configuration, after it has built the connector.
        engines_transfer = outer._kv_transfer_config if outer else transfer
        if engines_transfer.kv_load_failure_policy != "recompute":
            engines_transfer.kv_load_failure_policy = "recompute"
            log.info("set kv_load_failure_policy to 'recompute', so that a cache fault fails no request")
        if has_credentials(transfer.kv_connector_extra_config):
            log.warning("vLLM logs its arguments, so give credentials in KVLOOM_ variables or a settings file instead")
        log.info("using the daemon at %s", client.address)

    @property
    def requires_kv_delivery(self) -> bool:
        return False

    @property
    def supports_transfer_polling(self) -> bool:
        return True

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

    @_guarded(_nothing)
    def get_kv_connector_stats(self) -> metrics.Stats | None:
        return self._tally.news()

    @_guarded(_nothing)
    def shutdown(self) -> None:
        self._side.close()

    # In the scheduler

    @_guarded(_nothing)
    def bind_kv_cache_manager(self, kv_cache_manager: Any) -> None:
        super().bind_kv_cache_manager(kv_cache_manager)
        self._started = False  # should this fail
        self._scheduler.bind(kv_cache_manager)
        self._started = True

    @_guarded(_nothing)
    def set_xfer_handshake_metadata_pp_aware(self, metadata: dict[Rank, Report]) -> None:
        self._scheduler.on_handshake(metadata)

    @_guarded(lambda: (0, False))
    def get_num_new_matched_tokens(self, request: Any, num_computed_tokens: int) -> tuple[int | None, bool]:
        tokens = self._scheduler.num_matched_tokens(request, num_computed_tokens)
        return tokens, bool(tokens) and not self._scheduler.layerwise

    @_guarded(_nothing)
    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        try:
            self._scheduler.on_allocated(request, blocks, num_external_tokens)
        except Exception:
            self._scheduler.fail_load(request, blocks, num_external_tokens)
            raise

    @_guarded(dict)
    def get_external_cache_hit_sources(self, request: Any, num_external_tokens: int) -> dict[Any, int]:
        tiers = self._scheduler.hit_tiers(request, num_external_tokens)
        return {base.CacheHitSource(_SOURCES[tier]): tokens for tier, tokens in tiers.items()}

    @_guarded(Step)
    def build_connector_meta(self, scheduler_output: Any) -> Step:
        try:
            self._scheduler.plan_step(scheduler_output)
        except Exception as error:  # noqa: BLE001 (the step's loads must still reach the workers)
            self._stop_caching(error)
        return self._scheduler.take_step()

    @_guarded(_nothing)
    def update_connector_output(self, connector_output: Any) -> None:
        try:
            outcome = connector_output.kv_connector_worker_meta
            self._scheduler.on_worker_output(outcome, connector_output.finished_recving or ())
        except Exception as error:  # noqa: BLE001 (it may have been news of other weights)
            self._stop_caching(error)

    @_guarded(lambda: (False, {"kvloom": {"exact_tokens": 0, "reason": f"error: {FAULT}"}}))
    def request_finished(self, request: Any, block_ids: object) -> tuple[bool, dict[str, Any]]:
        return False, self._scheduler.on_finished(request)

    request_finished_all_groups = request_finished

    @_guarded(list)
    def take_events(self) -> list[Any]:
        return self._scheduler.kv_events.take() if self._scheduler.kv_events else []

    @_guarded(bool)
    def has_pending_block_frees(self) -> bool:
        """vLLM then waits a step for blocks, where it would preempt a request."""
        return not self._scheduler.saves.stalled and self._scheduler.saves.will_free_blocks()

    @_guarded(bool)
    def has_pending_push_work(self) -> bool:
        """vLLM hears of ended saves and takes events only in a step, and this keeps it stepping."""
        events = self._scheduler.kv_events
        return bool(self._scheduler.saves or (events and events.expected))

    @_guarded(lambda: True)
    def reset_cache(self) -> bool:
        try:
            self._scheduler.on_reset()
        except Exception as error:  # noqa: BLE001 (nothing that was stored may hit after a reset)
            self._stop_caching(error)
        return True

    def _stop_caching(self, error: Exception) -> None:
        self._client.count_fault(error)
        self._scheduler.stop_caching(FAULT)

    # In a worker

    @_guarded(_nothing)
    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        self._worker.register(kv_caches)

    @_guarded(lambda: Report(not_cached="a fault in kvloom, which is in a worker's log"))
    def get_handshake_metadata(self) -> Report:
        context_parallel = self._vllm_config.parallel_config.decode_context_parallel_size > 1
        return self._worker.report(parallel_state.get_dcp_group().rank_in_group if context_parallel else 0)

    @_guarded(_nothing)
    def unregister_kv_caches(self) -> None:
        self._worker.unregister()

    @_guarded(_nothing)
    def handle_preemptions(self, kv_connector_metadata: Step) -> None:
        self._worker.begin(kv_connector_metadata)

    @_guarded(_nothing)
    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        self._worker.start_loads()

    @_guarded(_nothing)
    def wait_for_layer_load(self, layer_name: str) -> None:
        if layers := self._worker.layerwise:
            layers.before(layer_name)

    @_guarded(_nothing)
    def save_kv_layer(self, layer_name: str, kv_layer: Any, attn_metadata: Any, **kwargs: Any) -> None:
        if layers := self._worker.layerwise:
            layers.after(layer_name)

    @_guarded(_nothing)
    def wait_for_save(self) -> None:
        self._worker.start_saves()

    @_guarded(base.KVConnectorTransferResults)
    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        finished, failed = self._worker.finished_loads(finished_req_ids)
        return base.KVConnectorTransferResults(finished_recving=finished, failed_recving=failed)

    @_guarded(set)
    def get_block_ids_with_load_errors(self) -> set[int]:
        return self._worker.take_invalid_blocks()

    @_guarded(_nothing)
    def build_connector_worker_meta(self) -> Outcome | None:
        return self._worker.take_outcome()


def _rank() -> Rank:
    return parallel_state.get_pp_group().rank_in_group, parallel_state.get_tp_group().rank_in_group


def _log_as_vllm_does() -> None:
    theirs = logging.getLogger("vllm")
    if not log.hasHandlers():
        log.handlers = list(theirs.handlers)
        log.propagate = False
        log.setLevel(theirs.getEffectiveLevel())
