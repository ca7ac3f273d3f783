"""How soon keys of each kind are requested again, learnt as requests come, and so what each is worth keeping.

Time counts requested keys, and is read in ticks. A key's age is the time since its last request, whether or not it
is in RAM: so what is learnt does not depend on what was evicted. The work of a tick is the same at any size.
"""

import numpy as np
from numpy.typing import NDArray

TICKS = 1024  # a key is watched for this many
TICKS_A_FILL = 16  # in the time that it takes to request as many keys as RAM holds
SHORTEST_TICK = 64
RANKING = 4  # ticks from one reckoning of worth to the next
HALF_LIFE = 512  # of evidence, in ticks
PRIOR = 4  # a kind's own evidence counts as much as all the others' once it has this many requests' worth of returns
_EDGES = np.array([0, *(2 ** (step / 2) for step in range(12, 64))])  # of the bands of age
_WIDTHS = np.diff(_EDGES)
_BANDS = len(_WIDTHS)

Floats = NDArray[np.float64]


class Reuse:
    def __init__(self, kinds: int) -> None:
        self.tick = 0
        self._now = self._requests = 0
        self._starts = np.zeros(TICKS)  # a tick's row is its number modulo TICKS
        self._waiting = np.zeros((TICKS, kinds))  # keys that were last requested in that tick
        self._band = [0] * TICKS  # that they are in
        self._returns, self._exposure = np.zeros((2, _BANDS, kinds))
        self._level = np.ones(kinds)  # each kind's rate of return, as a multiple of the common one
        self._worth = [[0.0] * _BANDS] * kinds

    def worth(self, kind: int, tick: int) -> float:
        """The hits that a key last requested in `tick` will bring for each unit of time in RAM."""
        return self._worth[kind][self._band[tick % TICKS]] if self.tick - tick < TICKS else 0.0

    def watch(self, kind: int, keys: int) -> None:
        self._waiting[self.tick % TICKS, kind] += keys

    def stop_watching(self, kind: int, tick: int, keys: int, returned: bool) -> None:
        if self.tick - tick < TICKS:
            self._waiting[tick % TICKS, kind] -= keys
            if returned:
                self._returns[self._band[tick % TICKS], kind] += keys

    def advance(self, keys: int, resident: int) -> None:
        """By one request."""
        self._now += keys
        self._requests += 1
        if (elapsed := self._now - self._starts[self.tick % TICKS]) >= max(SHORTEST_TICK, resident / TICKS_A_FILL):
            self._expose(elapsed)
            self.tick += 1
            self._starts[self.tick % TICKS], self._waiting[self.tick % TICKS] = self._now, 0
            bands = np.searchsorted(_EDGES, self._now - self._starts + elapsed / 2, "right") - 1
            self._band = np.minimum(bands, _BANDS - 1).tolist()
            if self.tick % RANKING == 0:
                self._worth = _best_rates(self._hazards().T).tolist()

    def _expose(self, elapsed: float) -> None:
        rows = np.arange(self.tick, max(self.tick - TICKS, -1), -1) % TICKS  # the youngest first
        bands = np.array(self._band)[rows]
        firsts = np.flatnonzero(np.diff(bands, prepend=-1))
        self._exposure[bands[firsts]] += elapsed * np.add.reduceat(self._waiting[rows], firsts)
        self._exposure *= 0.5 ** (1 / HALF_LIFE)
        self._returns *= 0.5 ** (1 / HALF_LIFE)

    def _hazards(self) -> Floats:
        """[band, kind]: returns a unit of time. With little evidence, a kind's level times the band's common rate."""
        returns, exposure, prior = self._returns, self._exposure, PRIOR * self._now / self._requests
        common = (returns.sum(1) / (exposure @ self._level + 1) + 1e-15)[:, None]
        expected = common * exposure
        self._level = (returns.sum(0) + prior) / (expected.sum(0) + prior)
        hazards: Floats = common * (returns + prior) / (expected + prior / self._level)
        return hazards


def _best_rates(hazards: Floats) -> Floats:
    """[kind, band]: hits over time held, from that band to whichever later one makes it highest (Gittins's index)."""
    decay = hazards * _WIDTHS
    left = np.exp(-np.minimum(decay, 3))  # some always stay, so that the later bands do not round to nothing
    hits = np.cumprod(left, 1) / left * -np.expm1(-decay)
    held = hits / hazards
    best, gain, cost = hazards.copy(), hits, held
    for more in range(1, _BANDS):
        gain, cost = gain[:, :-1] + hits[:, more:], cost[:, :-1] + held[:, more:]
        np.maximum(best[:, :-more], gain / cost, out=best[:, :-more])
    return best
