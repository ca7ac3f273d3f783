"""What the scheduler tells the daemon about requests. It goes by a thread, in order, so the scheduler never waits."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

from kvloom.cache import Cache
from kvloom.engines.vllm.lookups import Found
from kvloom.engines.vllm.state import State
from kvloom.prompt import Prompt
from kvloom.workers import Workers

_SKIPPED = "skip_load: the request, or the engine's role, rules a load out"


class Notes:
    def __init__(self, config: Any, cache: Cache, **totals: Mapping[str, int]) -> None:
        cache.notes.leave_to_adapter(**totals)
        self._cache, self._name = cache, str(config.model_config.served_model_name)
        self._caches: Sequence[Cache] = ()
        self._thread = Workers("vllm-notes", 1)

    def introduce(self, caches: Sequence[Cache]) -> None:
        self._caches = caches
        for cache in caches:
            cache.introduce(self._name)

    def admitted(self, state: State) -> None:
        for name in _hints(state.request)[0]:
            self._thread.submit(self._cache.retain, name, Prompt([]), 0)

    def served(self, state: State, found: Found, short: bool = False) -> None:
        """Once it is known what a request has loaded. A later load, after a preemption, is no new request."""
        if state.noted or not self._caches:
            return
        recipe = state.recipe if found.matches else None
        blended = found.matches.blended(recipe.pieces) if recipe and found.matches else {}
        state.noted = state.held, sum(state.tiers.values()) + sum(blended.values())
        reason = "" if short else _reason(state)  # the daemon knows why a load fell short
        about = {"blended": blended, "skip": state.held, "name": state.request.request_id, "reason": reason}
        self._thread.submit(self._caches[0].note_request, found.prompt, state.tiers, **about)

    def finished(self, state: State) -> None:
        request = state.request
        if not state.noted and not state.may_load:
            self._thread.submit(
                self._cache.notes.bypassed, request.num_prompt_tokens, _reason(state), request.request_id
            )
        for name, seconds in _hints(request)[1].items():
            if state.who:
                prompt = state.who.prompt(request.all_token_ids[:])
                for cache in self._caches:
                    self._thread.submit(cache.retain, name, prompt, seconds)

    def close(self) -> None:
        self._thread.shutdown()


def _reason(state: State) -> str:
    return state.reason or (state.who and state.who.reason) or ("" if state.may_load else _SKIPPED)


def _hints(request: Any) -> tuple[list[str], dict[str, float]]:
    """The leases of `kv_hints` to end now, and those to grant at the request's end, with their seconds."""
    if envelope := getattr(request, "kv_hints", None):
        with contextlib.suppress(ImportError):  # before vLLM had these actions
            from vllm.v1.kv_offload.cpu.hints import parse_cpu_actions

            return parse_cpu_actions(envelope)  # type: ignore[no-any-return]
    return [], {}
