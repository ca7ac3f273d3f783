"""What the scheduler tells the daemon about requests. It goes by a thread, in order, so the scheduler never waits."""

import logging
import time
from collections.abc import Mapping, Sequence
from typing import Any

from kvloom.client.cache import Cache
from kvloom.client.cache_client import CacheClient
from kvloom.core.prompt import Prompt
from kvloom.core.protocol import MissReason
from kvloom.core.threads import ThreadPool
from kvloom.engines.vllm.prefix_lookup import LookupResult, PrefixLookup
from kvloom.engines.vllm.request_state import RequestState

log = logging.getLogger("kvloom")

_SKIPPED = "skip_load: the request, or the engine's role, rules a load out"


class Reporter:
    def __init__(self, config: Any, client: CacheClient, **totals: Mapping[str, int]) -> None:
        client.telemetry.leave_to_adapter(**totals)
        self._client = client
        self._model_name = str(config.model_config.served_model_name)
        self._lookup: PrefixLookup | None = None
        self._prefills: dict[RequestState, tuple[float, int]] = {}  # when each began, and its tokens
        self._thread = ThreadPool("vllm-reports", 1)

    def on_plan(self, lookup: PrefixLookup | None) -> None:
        self._lookup = lookup
        if lookup is None:
            return
        for cache in (*lookup.former_caches, *lookup.caches) if lookup.plan.former else lookup.caches:
            cache.introduce(self._model_name)

    def on_admitted(self, state: RequestState) -> None:
        for name in state.hints.invalidations:
            self._thread.submit(self._client.invalidate, name, state.request.cache_salt)
        for name in state.hints.releases:
            self._thread.submit(self._client.retain, name, [], 0, 0)

    def on_served(self, state: RequestState, result: LookupResult, short: bool = False) -> None:
        """Call it once it is known what a request has loaded. A later load, after a preemption, is no new request."""
        report = state.report
        if report.told or not self._lookup:
            return
        blended = (
            result.matches.blended_tokens_by_tier(report.recipe.pieces) if report.recipe and result.matches else {}
        )
        report.told = state.num_local_tokens, sum(report.tiers.values()) + sum(blended.values())
        if state.may_load and not report.told[1]:  # the workers log a load
            log.info("request: %d tokens, %d hit, 0 loaded", len(result.prompt), result.end)
        self._thread.submit(
            self._lookup.caches[0].note_request,
            result.prompt,
            report.tiers,
            blended=blended,
            skip=min(state.num_local_tokens, len(result.prompt)),
            name=state.request.request_id,
            reason="" if short else _reason(state),  # the daemon knows why a load fell short
        )
        if state.may_save:  # it stores nothing of its hit, yet relies on it for as long as on what it stores
            length = min(max(result.end, state.num_local_tokens), state.options.max_offload_tokens)
            self._thread.submit(_claim, self._lookup.caches, result.prompt.head(length), state.options.ttl)

    def on_prefill(self, state: RequestState) -> None:
        """A step computes some of a request's prompt."""
        if state not in self._prefills:
            request = state.request
            self._prefills[state] = time.monotonic(), max(request.num_prompt_tokens - request.num_computed_tokens, 0)

    def time_prefills(self) -> None:
        """Note the prefills that have ended. Others' share of their steps counts, as it would in a recompute."""
        for state in [state for state in self._prefills if state.request.num_output_tokens]:
            started, tokens = self._prefills.pop(state)
            self._thread.submit(self._client.telemetry.prefill.record, tokens, time.monotonic() - started)

    def on_finished(self, state: RequestState, prompt: Prompt | None) -> None:
        """`prompt` is needed only if the request's hints retain it."""
        self.time_prefills()
        self._prefills.pop(state, None)
        request = state.request
        if not state.report.told and not state.may_load:
            tokens = request.num_prompt_tokens
            self._thread.submit(
                self._client.telemetry.report_bypass, tokens, MissReason.parse(_reason(state)), request.request_id
            )
        if prompt is not None and self._lookup:
            self._thread.submit(_retain, self._lookup, state.hints.retains, prompt, state.saves.saved)

    def close(self) -> None:
        self._thread.shutdown()


def _reason(state: RequestState) -> str:
    return state.reason or ("" if state.may_load else _SKIPPED)


def _claim(caches: Sequence[Cache], prompt: Prompt, ttl: float | None) -> None:
    """A hit under a former fingerprint needs no claim, as the request saves it again under today's."""
    for cache in caches:
        (cache.with_settings(ttl=ttl) if ttl else cache).claim(prompt)


def _retain(lookup: PrefixLookup, leases: Mapping[str, float], prompt: Prompt, saved: int) -> None:
    """Retain a prompt's entries under each lease. Of its checkpoints, only the last is needed."""
    for stored, cache in zip(lookup.models, lookup.caches, strict=True):
        if lookup.is_checkpoint(stored):
            keys = cache.entry_keys(prompt.head(saved))[-len(stored.groups) :]
        else:
            keys = cache.entry_keys(prompt)
        for name, seconds in leases.items():
            cache.client.retain(name, keys, sum(stored.entry_bytes) // len(stored.entry_bytes), seconds)
