"""What the scheduler's half reports about requests: in their replies, to the daemon, and in vLLM's own metrics.

Messages to the daemon are sent in order by one thread, so that the scheduler never waits for them.
"""

import logging
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1 import metrics

from kvloom.client.cache import Cache
from kvloom.client.cache_client import CacheClient
from kvloom.config.lmcache.request_options import lmcache_reply_fields
from kvloom.core.prompt import Prompt
from kvloom.core.protocol import MissReason
from kvloom.core.threads import ThreadPool
from kvloom.engines.bypass import Bypass, BypassCounter
from kvloom.engines.vllm.features.samples import SampleReplies
from kvloom.engines.vllm.lookup import PrefixFinder
from kvloom.engines.vllm.request import AWAIT_TOKENS_OPTION, LookupResult, RequestState

log = logging.getLogger("kvloom")

LOAD_SKIPPED = MissReason("skip_load", "the request, or the engine's role, rules a load out")
PROMETHEUS_COUNTERS = {  # by name: the label, and the help text
    "loaded_tokens": ("tier", "Prompt tokens that kvloom loaded."),
    "bypasses": ("reason", "Requests that kvloom did not cache in full."),
    "blended_tokens": ("kind", "Prompt tokens of blends: all that were reused, and those recomputed."),
    "not_blended": ("reason", "Requests that reused only their exact prefix, with blend on."),
    "faults": ("reason", "Faults of the cache that became misses."),
}


class _ReportedHit(NamedTuple):
    num_local_tokens: int  # from vLLM's own cache
    num_loaded_tokens: int


class _Prefill(NamedTuple):
    started: float
    num_tokens: int


class Reporter:
    """Reports each request once. A later load of it, after a preemption, is no new request."""

    def __init__(self, config: VllmConfig, client: CacheClient) -> None:
        self.no_identity_reason: MissReason | None = None  # set if KV is reused only within this run of the engine
        self._client = client
        self._model_name = str(config.model_config.served_model_name)
        self._lossy_codec = client.settings.codec if client.lossy else None
        self._finder: PrefixFinder | None = None
        self._reported: dict[RequestState, _ReportedHit] = {}
        self._prefills: dict[RequestState, _Prefill] = {}
        self._sample_replies = SampleReplies()
        self._thread = ThreadPool("vllm-reports", 1)

        self._bypasses = BypassCounter()
        self._loaded_tokens = Counter[str]()
        self._blended_tokens = Counter[str]()
        self._not_blended = Counter[str]()
        client.telemetry.leave_to_adapter(bypasses=self._bypasses, not_blended=self._not_blended)
        self.stats = StatsCollector(
            faults=client.faults,
            bypasses=self._bypasses,
            loaded_tokens=self._loaded_tokens,
            blended_tokens=self._blended_tokens,
            not_blended=self._not_blended,
        )

    def on_plan(self, finder: PrefixFinder | None) -> None:
        """Tell the daemon of the models of a new plan. None means that nothing will be cached."""
        self._finder = finder
        if finder is None:
            return
        legacy_caches = finder.legacy_caches if finder.plan.legacy_models else []
        for cache in legacy_caches + finder.caches:
            cache.introduce(self._model_name)

    def on_admitted(self, state: RequestState) -> None:
        """Pass on the hints that take effect when a request arrives."""
        for name in state.hints.invalidations:
            self._thread.submit(self._client.invalidate, name, state.request.cache_salt)
        for name in state.hints.releases:
            self._thread.submit(self._client.retain, name, keys=[], entry_bytes=0, seconds=0)

    def record_miss(self, state: RequestState, bypass: Bypass) -> None:
        """Count a reason why some of a request is not cached, and keep it for the reply."""
        self._bypasses.record(bypass)
        state.record_miss(bypass.miss_reason)

    def record_shortfall(self, state: RequestState, result: LookupResult, num_external_tokens: int) -> None:
        """Record why a request loads less than may be stored, if its lookup or vLLM's choice shows a reason."""
        if result.awaits_producer:
            self.record_miss(state, Bypass("hand_off", "the producer's KV did not arrive in time"))
        elif result.shortfall:
            self.record_miss(state, result.shortfall)
        elif state.num_local_computed_tokens + num_external_tokens < result.end:
            self.record_miss(state, Bypass("not_taken", "vLLM took less than the hit, or chose another source for it"))

    def on_served(self, state: RequestState, result: LookupResult, *, is_short_load: bool = False) -> None:
        """Report a request to the daemon, once it is known what it has loaded."""
        if state in self._reported or self._finder is None:
            return
        blended = {}
        if state.blend_plan and result.matches:
            blended = result.matches.blended_tokens_by_tier(state.blend_plan.segments)
        num_loaded_tokens = sum(state.loaded_tokens_by_tier.values()) + sum(blended.values())
        self._reported[state] = _ReportedHit(state.num_local_computed_tokens, num_loaded_tokens)
        if state.may_load and not num_loaded_tokens:  # the workers log a request that loads
            log.info("request: %d tokens, %d hit, 0 loaded", len(result.prompt), result.end)
        self._thread.submit(
            self._finder.caches[0].note_request,
            result.prompt,
            state.loaded_tokens_by_tier,
            blended=blended,
            skip=min(state.num_local_computed_tokens, len(result.prompt)),
            name=state.request.request_id,
            reason=None if is_short_load else _reason_for_daemon(state),  # the daemon knows why a load fell short
        )
        if state.may_save:  # the request saves nothing of its hit, yet needs it for as long as what it does save
            hit_end = min(max(result.end, state.num_local_computed_tokens), state.options.max_offload_tokens)
            self._thread.submit(_claim, self._finder.caches, result.prompt.head(hit_end), state.options.ttl)

    def on_prefill_scheduled(self, state: RequestState) -> None:
        """Start to time a request's prefill."""
        if state not in self._prefills:
            num_tokens = max(state.request.num_prompt_tokens - state.request.num_computed_tokens, 0)
            self._prefills[state] = _Prefill(time.monotonic(), num_tokens)

    def record_finished_prefills(self) -> None:
        """Time each prefill that has ended. Other requests' share of its steps counts, as it would in a recompute."""
        for state in [state for state in self._prefills if state.request.num_output_tokens]:
            prefill = self._prefills.pop(state)
            seconds = time.monotonic() - prefill.started
            self._thread.submit(self._client.telemetry.prefill.record, prefill.num_tokens, seconds)

    def on_finished(self, state: RequestState, num_saved_tokens: int) -> None:
        """Report a request that was never looked up, and pass on the hints that take effect when a request ends."""
        request = state.request
        self.record_finished_prefills()
        if state not in self._reported and not state.may_load:
            report_bypass = self._client.telemetry.report_bypass
            self._thread.submit(report_bypass, request.num_prompt_tokens, _reason_for_daemon(state), request.request_id)
        if state.hints.retains and state.prompt and self._finder:
            prompt = state.prompt.up_to(request)
            self._thread.submit(_retain, self._finder, state.hints.retains, prompt, num_saved_tokens)

    def make_reply(self, state: RequestState, num_handed_off_tokens: int) -> dict[str, Any]:
        """Count a finished request, forget it, and return the `kv_transfer_params` of its reply."""
        request = state.request
        self._prefills.pop(state, None)
        hit = self._reported.pop(state, _ReportedHit(state.num_local_computed_tokens, 0))
        reply: dict[str, Any] = {"kvloom": self._summarize(state)}
        if request.kv_transfer_params:
            reply |= lmcache_reply_fields(request.kv_transfer_params, hit.num_local_tokens, hit.num_loaded_tokens)
        if state.options.do_remote_decode:  # a proxy sends this reply's parameters on to the consumer
            reply[AWAIT_TOKENS_OPTION] = num_handed_off_tokens
        if "_" in request.request_id:  # as in the id of each sample of a request with `n` above 1
            return self._sample_replies.choose(request.request_id, reply)
        return reply

    def close(self) -> None:
        """Stop the thread, once it has sent what is queued."""
        self._thread.shutdown()

    def _summarize(self, state: RequestState) -> dict[str, Any]:
        """Return the reply's field `kvloom`, and add its counts to the totals."""
        num_blended = 0
        num_recomputed = 0
        self._loaded_tokens.update(state.loaded_tokens_by_tier)
        if state.blend_plan:
            num_blended = state.blend_plan.blended_tokens
            num_recomputed = state.blend_plan.recomputed_tokens
            self._blended_tokens.update(reused=num_blended, recomputed=num_recomputed)
        if state.why_not_blended:
            self._not_blended[state.why_not_blended.name] += 1

        summary: dict[str, Any] = {
            "prompt_tokens": state.request.num_prompt_tokens,
            "exact_tokens": sum(state.loaded_tokens_by_tier.values()),
            "blended_tokens": num_blended,
            "recomputed_tokens": num_recomputed,
        }
        if self._client.settings.blend:
            summary["not_blended"] = str(state.why_not_blended) if state.why_not_blended else None
        summary["tiers"] = state.loaded_tokens_by_tier
        reasons = [str(reason) for reason in (state.miss_reason, self.no_identity_reason) if reason]
        summary["reason"] = "; ".join(reasons) or None
        if self._lossy_codec:
            summary["codec"] = self._lossy_codec
        return summary


def _reason_for_daemon(state: RequestState) -> MissReason | None:
    if state.miss_reason or state.may_load:
        return state.miss_reason
    return LOAD_SKIPPED


def _claim(caches: Sequence[Cache], prompt: Prompt, ttl: float | None) -> None:
    """Keep a hit for the request's `ttl`. A legacy hit needs no claim, as the request saves it again."""
    for cache in caches:
        view = cache.with_settings(ttl=ttl) if ttl else cache
        view.claim(prompt)


def _retain(finder: PrefixFinder, seconds_by_name: Mapping[str, float], prompt: Prompt, num_saved_tokens: int) -> None:
    """Retain a prompt's entries under each name. Of its checkpoints, only the last is needed."""
    for stored, cache in zip(finder.models, finder.caches, strict=True):
        entries_per_chunk = len(stored.entry_bytes)
        if stored.is_checkpointed:
            keys = cache.entry_keys(prompt.head(num_saved_tokens))[-entries_per_chunk:]
        else:
            keys = cache.entry_keys(prompt)
        mean_entry_bytes = sum(stored.entry_bytes) // entries_per_chunk
        for name, seconds in seconds_by_name.items():
            cache.client.retain(name, keys, mean_entry_bytes, seconds)


# vLLM's /metrics and its periodic log line


class ConnectorStats(metrics.KVConnectorStats):  # type: ignore[misc]
    """What was counted since vLLM last asked, under names such as 'faults.timeout'."""

    data: dict[str, int]

    def reset(self) -> None:
        self.data = {}

    def aggregate(self, other: Self) -> Self:
        self.data = dict(Counter(self.data) + Counter(other.data))
        return self

    def reduce(self) -> dict[str, int]:
        return self.data

    def is_empty(self) -> bool:
        return not self.data


class StatsCollector:
    """Turns running totals into `ConnectorStats`."""

    def __init__(self, **totals: Mapping[str, int]) -> None:
        self._totals = totals
        self._collected = Counter[str]()

    def collect(self) -> ConnectorStats | None:
        """Return how much the totals have grown since the last call, or None if they have not."""
        current: Counter[str] = Counter()
        for name, counts in self._totals.items():
            for label, count in dict(counts).items():  # a copy, as other threads count too
                current[f"{name}.{label}"] = count
        growth = current - self._collected
        self._collected = current
        return ConnectorStats(dict(growth)) if growth else None


class ConnectorPromMetrics(metrics.KVConnectorPromMetrics):  # type: ignore[misc]
    """Adds `ConnectorStats` to the counters `vllm:kvloom_*`."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._counters = {
            name: self._counter_cls(f"vllm:kvloom_{name}", help_text, [*self._labelnames, label])
            for name, (label, help_text) in PROMETHEUS_COUNTERS.items()
        }

    def observe(self, transfer_stats_data: dict[str, int], engine_idx: int = 0) -> None:
        for key, count in transfer_stats_data.items():
            name, _, label = key.partition(".")
            self._counters[name].labels(*self.per_engine_labelvalues[engine_idx], label).inc(count)
