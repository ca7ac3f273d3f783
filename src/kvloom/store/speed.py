"""How fast a tier has been loading of late, and so whether an engine would compute the same KV sooner."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from kvloom.wire import Pace

HALF_LIFE_SECONDS = 2.0  # of a measurement, once a newer one has come
PROBE_SECONDS = 5.0  # between the loads that measure a tier which is being passed over
MARGIN, MARGIN_SECONDS = 1.25, 0.25  # a close call goes to the load, which leaves the engine free for other work
MAX_MODELS = 64


def patience(entries: int, pace: Pace) -> float:
    """Seconds after which it no longer matters whether a tier has these."""
    return MARGIN * entries * pace.seconds + 2 * MARGIN_SECONDS


class Speed:
    """In tokens of entries, for each model, so that codecs and layouts need no arithmetic."""

    def __init__(self) -> None:
        self._totals: dict[str, tuple[float, float, float]] = {}  # tokens, seconds, and when those were added to
        self.passed_over = False  # at the last lookup that found something here
        self._loads = 0
        self._busy_since = self._probed = 0.0

    @contextmanager
    def busy(self) -> Iterator[None]:
        """Around each load. Loads that overlap share their time."""
        if not self._loads:
            self._busy_since = time.monotonic()
        self._loads += 1
        try:
            yield
        finally:
            self._loads -= 1

    def loaded(self, model: str, tokens: int) -> None:
        now = time.monotonic()
        old_tokens, old_seconds, then = self._totals.pop(model, (0, 0, now))
        weight = 0.5 ** ((now - then) / HALF_LIFE_SECONDS)
        self._totals[model] = weight * old_tokens + tokens, weight * old_seconds + now - self._busy_since, now
        self._busy_since = self._probed = now
        if len(self._totals) > MAX_MODELS:
            del self._totals[next(iter(self._totals))]

    def loses(self, entries: int, pace: Pace) -> bool:
        tokens, seconds, _ = self._totals.get(pace.model, (0, 0, 0))
        loading = entries * pace.tokens * seconds / tokens if tokens else 0
        if entries:
            self.passed_over = loading > MARGIN * entries * pace.seconds + MARGIN_SECONDS
        return bool(entries) and self.passed_over

    def take_probe(self) -> bool:
        """Whether it is time to measure again."""
        if due := not self._loads and time.monotonic() > self._probed + PROBE_SECONDS:
            self._probed = time.monotonic()
        return due
