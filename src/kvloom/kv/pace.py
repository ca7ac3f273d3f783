"""How fast the engine has been prefilling of late. The daemon weighs each tier's speed against it."""

from kvloom.chain import Chain
from kvloom.wire import Pace

LEAST_TOKENS = 64  # a shorter prefill shows mostly the cost of a step
KEPT = 0.8  # of the earlier measurements' weight, at each new one


class PrefillRate:
    def __init__(self) -> None:
        self._totals = 0.0, 0.0

    def note(self, tokens: int, seconds: float) -> None:
        if tokens >= LEAST_TOKENS:
            self._totals = KEPT * self._totals[0] + tokens, KEPT * self._totals[1] + seconds

    def seconds(self, tokens: int) -> float:
        """0 while nothing has been measured."""
        return tokens * self._totals[1] / self._totals[0] if self._totals[0] else 0

    def pace(self, chain: Chain) -> Pace | None:
        tokens, seconds = self._totals
        size = chain.chunk_size
        return Pace(chain.model.fingerprint, size, seconds / tokens * size / chain.width) if tokens else None
