"""A sweep as a picture: hit rate against capacity."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

GIB = 1 << 30


def plot(report: dict[str, Any], title: str, path: Path) -> None:
    figure = Figure(figsize=(7.5, 4.5), layout="constrained")
    axes, rows = figure.subplots(), report["rows"]
    sizes = [row["capacity_bytes"] / GIB for row in rows]
    lines = [
        ("blend_hit_rate", "blend", "C2", "s-"),
        ("optimum_hit_rate", "prefix reuse, clairvoyant optimum", "0.4", "--"),
        ("hit_rate", f"prefix reuse, {report['policy']}", "C0", "o-"),
        *([("lru_hit_rate", "prefix reuse, lru", "C1", ".:")] if report["policy"] != "lru" else []),
    ]
    for rate, label, colour, style in lines:
        if rows[0][rate] is not None:
            axes.plot(sizes, [row[rate] for row in rows], style, color=colour, label=label)
    chosen = [(report["recommended"], "hit_rate"), (report["recommended_for_blend"], "blend_hit_rate")]
    if points := [(row["capacity_bytes"] / GIB, row[rate]) for row, rate in chosen if row]:
        axes.plot(*zip(*points, strict=True), "o", ms=14, mfc="none", color="C3", label="recommended size")
    axes.set(xscale="log", ylabel="Prompt tokens that hit", ylim=(0, 1.08 * axes.get_ylim()[1]))
    axes.set_xlabel(f"Capacity in GiB, at {report['bytes_per_token'] / 1024:.4g} KiB a token")
    axes.set_xticks(sizes, [f"{size:,.0f}" if size >= 100 else f"{size:.3g}" for size in sizes])
    axes.minorticks_off()
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(alpha=0.3)
    about = f"{title}: {report['requests']:,} requests" + (
        ", in a format that cannot show blend" * bool(report["note"])
    )
    axes.set_title(about, parse_math=False, fontsize="medium", wrap=True)
    axes.legend()
    figure.savefig(path, dpi=110)
