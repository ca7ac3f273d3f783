"""The chart of `kvloom bench blend --plot`. It is a module of its own because matplotlib is optional."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from kvloom.cli.output import Results


def save_plot(report: Results, path: Path) -> None:
    """Plot KL divergence against TTFT speedup, with a line for each selector."""
    figure = Figure(figsize=(7, 4.5), layout="constrained")
    axes = figure.subplots()
    rows_by_selector: dict[str, list[Results]] = {}
    for row in report["results"]:
        if row["ratio"] is not None:  # it is None for the full prefill
            rows_by_selector.setdefault(row["selector"], []).append(row)
    for selector, rows in rows_by_selector.items():
        _draw_selector(axes, selector, sorted(rows, key=lambda row: row["ratio"]))

    axes.set(xlabel="First token, times sooner than a full prefill", ylabel="KL from a full prefill", yscale="log")
    title = f"{report['model']} on {report['engine']}: {report['prompts']} prompts, 95% intervals"
    axes.set_title(title, parse_math=False, fontsize="medium")
    axes.legend()
    figure.savefig(path, dpi=110)


def _draw_selector(axes: Axes, selector: str, rows: list[Results]) -> None:
    speedups = [row["sooner"]["value"] for row in rows]
    divergences = [row["kl"]["value"] for row in rows]
    axes.errorbar(
        speedups,
        divergences,
        xerr=_error_bars(rows, "sooner"),
        yerr=_error_bars(rows, "kl"),
        marker="o",
        capsize=2,
        elinewidth=0.7,
        label=selector if any(row["ratio"] for row in rows) else "rotation alone",
    )
    for row, speedup, divergence in zip(rows, speedups, divergences, strict=True):
        axes.annotate(f"{row['ratio']:.0%}", (speedup, divergence), xytext=(5, 5), textcoords="offset points")


def _error_bars(rows: list[Results], metric: str) -> list[list[float]]:
    """Return the lengths of the bars below the values, and of those above them."""
    estimates = [row[metric] for row in rows]
    below = [abs(estimate["value"] - estimate["low"]) for estimate in estimates]
    above = [abs(estimate["high"] - estimate["value"]) for estimate in estimates]
    return [below, above]
