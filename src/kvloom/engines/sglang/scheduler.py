"""Hooks in SGLang's scheduler, for what a backend must learn or say and the storage interface has no call for.

They see weight updates and role switches, report a failed clear, and put the reason for misses into each reply.
"""

import functools
import re
from collections.abc import Callable
from typing import Any

from kvloom.core.protocol import MissReason
from kvloom.engines.bypass import Bypass
from kvloom.engines.wrapping import wrap_function

_ENDS_IN_ADAPTER_ID = re.compile(r"[0-9a-f]{12}5[0-9a-f]{3}[89ab][0-9a-f]{15}\Z")  # a version 5 UUID


def model_changed() -> Bypass:
    """Return the reason for every miss after a weight update."""
    return Bypass("model_changed", "the weights were updated, so nothing is cached until a restart")


class SchedulerHooks:
    """Wraps methods of this process's scheduler, and keeps what they show. Get it from `scheduler_hooks`."""

    def __init__(self) -> None:
        from sglang.srt.disaggregation import role_switch
        from sglang.srt.managers.req import Req
        from sglang.srt.managers.scheduler import Scheduler
        from sglang.srt.managers.scheduler_components.weight_updater import SchedulerWeightUpdaterManager

        self.weights_changed = False  # since the start; it is never reset
        self.is_switching_role = False  # between prefill and decode
        self.clear_failed = False  # the backend sets it during a clear
        self.miss_reason: MissReason | None = None  # one that holds for every request
        wrap_function(SchedulerWeightUpdaterManager, "_observe_weight_load", self._on_weight_update)
        wrap_function(SchedulerWeightUpdaterManager, "begin_weight_update", self._on_weight_update)
        wrap_function(SchedulerWeightUpdaterManager, "release_memory_occupation", self._on_release_memory)
        wrap_function(SchedulerWeightUpdaterManager, "check_weights", self._on_check_weights)
        wrap_function(Scheduler, "clear_hicache_storage_wrapped", self._on_clear)
        wrap_function(role_switch, "_release_prefix_cache_for_role_switch", self._on_role_switch)
        wrap_function(Req, "__init__", self._on_new_request)

    def _mark_weights_changed(self) -> None:
        self.weights_changed = True
        self.miss_reason = model_changed().miss_reason

    # Each hook is given SGLang's own function, and then its arguments.

    def _on_weight_update(self, original: Callable[..., Any], updater: Any, command: Any) -> Any:
        self._mark_weights_changed()
        return original(updater, command)

    def _on_release_memory(self, original: Callable[..., Any], updater: Any, command: Any) -> Any:
        # Released weights come back blank, to be filled by whatever means. No tags means all memory.
        if not command.tags or "weights" in command.tags:
            self._mark_weights_changed()
        return original(updater, command)

    def _on_check_weights(self, original: Callable[..., Any], updater: Any, command: Any) -> Any:
        if command.action == "reset_tensors":  # which fills them with noise
            self._mark_weights_changed()
        return original(updater, command)

    def _on_clear(self, original: Callable[..., Any], scheduler: Any, command: Any) -> Any:
        """Fail the reply if any rank's clear failed. SGLang alone would log that, and report success."""
        from sglang.srt.distributed.communication_op import control_request_all_gather_object

        self.clear_failed = False
        reply = original(scheduler, command)
        if any(control_request_all_gather_object(self.clear_failed)):
            reply.success = False
        return reply

    def _on_role_switch(self, original: Callable[[Any], None], scheduler: Any) -> None:
        self.is_switching_role = True
        try:
            original(scheduler)
        finally:
            self.is_switching_role = False

    def _on_new_request(self, original: Callable[..., None], request: Any, *args: Any, **kwargs: Any) -> None:
        original(request, *args, **kwargs)
        # SGLang appends a LoRA adapter's id to `extra_key`. The id of one that is given at the start can be worked
        # out, and a request for the base model that ended its own key so would share that adapter's pages.
        if request.lora_id is None and _ENDS_IN_ADAPTER_ID.search(request.extra_key or ""):
            request.extra_key += "|base model"
        if self.miss_reason:
            request.customized_info = {"kvloom": [str(self.miss_reason)]}  # it comes out in the reply's `meta_info`


@functools.cache
def scheduler_hooks() -> SchedulerHooks:
    """Return this process's one `SchedulerHooks`. The first call installs them."""
    return SchedulerHooks()
