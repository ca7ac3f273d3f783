#!/usr/bin/env python3
"""Draw docs/speed.png from the README's table of speeds."""

import re
from pathlib import Path

from matplotlib.figure import Figure

ROOT = Path(__file__).parents[1]

# A row of the table: the work, kvloom's figure, its unit, and LMCache's figure in the same unit.
SPEED_ROW = re.compile(r"^\| (.+) \| ([\d.]+) (ms|GB/s) \| ([\d.]+) \3 \|$", re.MULTILINE)


def read_speedups() -> dict[str, float]:
    """Return how many times as fast as LMCache kvloom is, for each row of the table."""
    speedups = {}
    for work, kvloom, unit, lmcache in SPEED_ROW.findall((ROOT / "README.md").read_text()):
        if unit == "ms":  # a shorter time is better
            speedups[work] = float(lmcache) / float(kvloom)
        else:
            speedups[work] = float(kvloom) / float(lmcache)
    return speedups


def main() -> None:
    speedups = read_speedups()
    figure = Figure(figsize=(7.5, 2.9), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(list(speedups), list(speedups.values()), height=0.6)
    axes.bar_label(bars, fmt="%.1f", padding=3)
    axes.axvline(1, color="0.2", linewidth=1)
    axes.set(xlabel="Times as fast as LMCache (the line), on two CPU cores", xlim=(0, 1.1 * max(speedups.values())))
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(ROOT / "docs/speed.png", dpi=110)


if __name__ == "__main__":
    main()
