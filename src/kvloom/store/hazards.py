"""The statistics of the adaptive policy: from the keys that have returned, to what a key is worth at each age.

A hazard is the rate at which keys of one class and age are requested again. Ages are on the clock of `ReuseModel`, in
bands that widen by a constant factor. These functions run once in a tick of that clock, or more rarely.
"""

import numpy as np
from numpy.typing import NDArray

_BAND_EDGES = np.array([0, *(2 ** (step / 2) for step in range(12, 64))])
_BAND_WIDTHS = np.diff(_BAND_EDGES)
BAND_STARTS: list[float] = _BAND_EDGES[:-1].tolist()
NUM_BANDS = len(_BAND_WIDTHS)
NEIGHBOUR_WEIGHT = 0.25

Floats = NDArray[np.float64]


def find_bands(ages: Floats) -> list[int]:
    """Return the band that each age is in."""
    bands: list[int] = (np.searchsorted(_BAND_EDGES[:-1], ages, "right") - 1).tolist()
    return bands


def add_exposure(exposure: Floats, num_keys: Floats, ages: Floats, elapsed: float) -> None:
    """Add to `exposure`, as [band, class], the time that keys have spent in each band during the last `elapsed`.

    `num_keys` is [row, class], and `ages` has each row's age now.
    """
    # As [edge, row]: for how much of that time the row's keys were younger than the edge.
    time_below = np.clip(_BAND_EDGES[:, None] - (ages - elapsed), 0, elapsed)
    time_in_band = np.diff(time_below, axis=0)
    bands, rows = np.nonzero(time_in_band)  # most rows are in one band, so a product of matrices would be slower
    if len(bands):
        waiting = time_in_band[bands, rows, None] * num_keys[rows]
        band_starts = np.flatnonzero(np.diff(bands, prepend=-1))
        exposure[bands[band_starts]] += np.add.reduceat(waiting, band_starts)


def estimate(returns: Floats, exposure: Floats, relative_rates: Floats, prior: float) -> tuple[Floats, Floats]:
    """Return the hazards as [band, class], and a better estimate of each class's rate relative to the common one.

    With far fewer than `prior` returns, a hazard is the class's relative rate times the band's common rate.
    """
    returns = _smooth(returns)
    exposure = _smooth(exposure / _BAND_WIDTHS[:, None]) * _BAND_WIDTHS[:, None]
    common_rates = (returns.sum(1) / (exposure @ relative_rates + 1) + 1e-15)[:, None]
    expected = common_rates * exposure
    relative_rates = (returns.sum(0) + prior) / (expected.sum(0) + prior)
    return common_rates * (returns + prior) / (expected + prior / relative_rates), relative_rates


def gittins_indices(hazards: Floats) -> Floats:
    """Return hits over time in RAM as [class, band], from that band to whichever later one makes it highest."""
    decay = hazards * _BAND_WIDTHS
    survival = np.exp(-np.minimum(decay, 3))  # some keys always stay, so that the later bands do not round to nothing
    hits = np.cumprod(survival, 1) / survival * -np.expm1(-decay)
    time_in_ram = hits / hazards
    best = hazards.copy()
    total_hits = hits
    total_time = time_in_ram
    for extra_bands in range(1, NUM_BANDS):
        total_hits = total_hits[:, :-1] + hits[:, extra_bands:]
        total_time = total_time[:, :-1] + time_in_ram[:, extra_bands:]
        np.maximum(best[:, :-extra_bands], total_hits / total_time, out=best[:, :-extra_bands])
    return best


def _smooth(by_band: Floats) -> Floats:
    """Return each band's evidence mixed with its two neighbours', as a few long prompts make it lumpy."""
    mixed = by_band * (1 - 2 * NEIGHBOUR_WEIGHT)
    mixed[1:] += by_band[:-1] * NEIGHBOUR_WEIGHT
    mixed[:-1] += by_band[1:] * NEIGHBOUR_WEIGHT
    return mixed
