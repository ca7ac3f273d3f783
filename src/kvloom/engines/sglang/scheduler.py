"""What a backend has to learn from SGLang's scheduler, or tell it, beyond the storage interface."""

import functools
import re
from collections.abc import Callable
from typing import Any

from kvloom.engines.wrapping import wrap

_ENDS_IN_ADAPTER_ID = re.compile(r"[0-9a-f]{12}5[0-9a-f]{3}[89ab][0-9a-f]{15}\Z")  # a version 5 UUID
MODEL_CHANGED = "the weights were updated, so nothing is cached until a restart"


class SchedulerWatch:
    """Wraps methods of this process's scheduler. Get it from `scheduler_watch`."""

    def __init__(self) -> None:
        from sglang.srt.disaggregation import role_switch
        from sglang.srt.managers.req import Req
        from sglang.srt.managers.scheduler import Scheduler
        from sglang.srt.managers.scheduler_components.weight_updater import SchedulerWeightUpdaterManager as Updater

        self.weights_changed = False
        self.clear_failed = False
        self.is_switching_role = False
        self.notice = ""  # for each reply, as "NAME: detail"
        wrap(Updater, "_observe_weight_load", self._on_update)
        wrap(Updater, "begin_weight_update", self._on_update)
        wrap(Updater, "release_memory_occupation", self._on_release)
        wrap(Updater, "check_weights", self._on_check)
        wrap(Scheduler, "clear_hicache_storage_wrapped", self._on_clear)
        wrap(role_switch, "_release_prefix_cache_for_role_switch", self._on_role_switch)
        wrap(Req, "__init__", self._on_request)

    def _note_update(self) -> None:
        self.weights_changed = True
        self.notice = f"model_changed: {MODEL_CHANGED}"

    def _on_update(self, update: Callable[..., Any], updater: Any, order: Any) -> Any:
        self._note_update()
        return update(updater, order)

    def _on_release(self, release: Callable[..., Any], updater: Any, order: Any) -> Any:
        # Released weights come back blank, to be filled by whatever means.
        if not order.tags or "weights" in order.tags:
            self._note_update()
        return release(updater, order)

    def _on_check(self, check: Callable[..., Any], updater: Any, order: Any) -> Any:
        if order.action == "reset_tensors":  # which fills them with noise
            self._note_update()
        return check(updater, order)

    def _on_clear(self, clear: Callable[..., Any], scheduler: Any, order: Any) -> Any:
        """SGLang logs a backend's failure to clear, and then reports success."""
        from sglang.srt.distributed.communication_op import control_request_all_gather_object

        self.clear_failed = False
        reply = clear(scheduler, order)
        if any(control_request_all_gather_object(self.clear_failed)):
            reply.success = False
        return reply

    def _on_role_switch(self, release: Callable[[Any], None], scheduler: Any) -> None:
        self.is_switching_role = True
        try:
            release(scheduler)
        finally:
            self.is_switching_role = False

    def _on_request(self, initialise: Callable[..., None], request: Any, *args: Any, **kwargs: Any) -> None:
        initialise(request, *args, **kwargs)
        # SGLang appends an adapter's id to `extra_key`. The id of one that is given at the start can be worked out,
        # and a request for the base model that ended its own key so would share that adapter's pages.
        if request.lora_id is None and _ENDS_IN_ADAPTER_ID.search(request.extra_key or ""):
            request.extra_key += "|base model"
        if self.notice:
            request.customized_info = {"kvloom": [self.notice]}


@functools.cache
def scheduler_watch() -> SchedulerWatch:
    return SchedulerWatch()
