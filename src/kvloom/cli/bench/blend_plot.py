"""The blend benchmark's results as a picture: quality against speed, with a line for each selector."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure


def plot(report: dict[str, Any], path: Path) -> None:
    figure = Figure(figsize=(7, 4.5), layout="constrained")
    axes, rows = figure.subplots(), [row for row in report["results"] if row["ratio"] is not None]
    for selector in dict.fromkeys(row["selector"] for row in rows):
        own = sorted((row for row in rows if row["selector"] == selector), key=lambda row: row["ratio"])
        (x, x_bars), (y, y_bars) = (_with_bars([row[name] for row in own]) for name in ("sooner", "kl"))
        label = selector if any(row["ratio"] for row in own) else "rotation alone"
        axes.errorbar(x, y, y_bars, x_bars, marker="o", capsize=2, elinewidth=0.7, label=label)
        for row, *point in zip(own, x, y, strict=True):
            axes.annotate(f"{row['ratio']:.0%}", (point[0], point[1]), xytext=(5, 5), textcoords="offset points")
    axes.set(xlabel="First token, times sooner than a full prefill", ylabel="KL from a full prefill", yscale="log")
    title = f"{report['model']} on {report['engine']}: {report['prompts']} prompts, 95% intervals"
    axes.set_title(title, parse_math=False, fontsize="medium")
    axes.legend()
    figure.savefig(path, dpi=110)


def _with_bars(figures: list[dict[str, float]]) -> tuple[list[float], list[list[float]]]:
    values = [figure["value"] for figure in figures]
    return values, [[abs(figure[end] - figure["value"]) for figure in figures] for end in ("low", "high")]
