"""What happens in vLLM's engine core that it tells no connector. Two of its methods are wrapped to hear of it."""

import functools
import inspect
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any


class EngineEvents:
    """vLLM resets a connector on its way to sleep, in case the weights change before it wakes.

    The workers can find out whether they did, so that one reset need not cost the cache.
    """

    def __init__(self, encoder_emptied: Callable[[], None]) -> None:
        self.encoder_emptied = encoder_emptied
        self.slept = self.reset_is_due = False
        _listeners.add(self)
        _wrap_engine()

    def explain_reset(self) -> bool:
        due, self.reset_is_due = self.reset_is_due, False
        return due


_listeners: weakref.WeakSet[EngineEvents] = weakref.WeakSet()


def _expect_reset(due: bool) -> None:
    for listener in _listeners:
        listener.slept, listener.reset_is_due = True, due


@functools.cache
def _wrap_engine() -> None:
    from vllm.v1.engine.core import EngineCore

    sleep, empty_encoder = EngineCore.sleep, EngineCore.reset_encoder_cache

    @functools.wraps(sleep)
    def sleep_and_note(*args: Any, **kwargs: Any) -> Any:
        given, asleep = inspect.signature(sleep).bind(*args, **kwargs).arguments, None
        _expect_reset(given.get("level", 1) >= 1 and given.get("reset_connector", True))
        try:
            return (asleep := sleep(*args, **kwargs))
        finally:
            if isinstance(asleep, Future):  # it waits for running requests first
                asleep.add_done_callback(lambda _: _expect_reset(False))
            else:
                _expect_reset(False)

    @functools.wraps(empty_encoder)
    def empty_and_note(core: Any) -> None:
        empty_encoder(core)
        for listener in _listeners:
            listener.encoder_emptied()

    EngineCore.sleep, EngineCore.reset_encoder_cache = sleep_and_note, empty_and_note
