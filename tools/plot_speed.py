#!/usr/bin/env python3
"""Draw docs/speed.png from the README's table of speeds."""

import re
from pathlib import Path

from matplotlib.figure import Figure

ROOT = Path(__file__).parents[1]

rows = re.findall(r"(?m)^\| (.+) \| ([\d.]+) (ms|GB/s) \| ([\d.]+) \3 \|$", (ROOT / "README.md").read_text())
times = {work: (float(ours) / float(theirs)) ** (-1 if unit == "ms" else 1) for work, ours, unit, theirs in rows}
figure = Figure(figsize=(7.5, 2.9), layout="constrained")
axes = figure.subplots()
axes.bar_label(axes.barh(list(times), list(times.values()), height=0.6), fmt="%.1f", padding=3)
axes.axvline(1, color="0.2", linewidth=1)
axes.set(xlabel="Times as fast as LMCache (the line), on two CPU cores", xlim=(0, 1.1 * max(times.values())))
axes.invert_yaxis()
axes.spines[["top", "right"]].set_visible(False)
figure.savefig(ROOT / "docs/speed.png", dpi=110)
