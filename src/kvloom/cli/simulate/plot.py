"""The chart of `kvloom simulate --plot`. It is a module of its own because matplotlib is optional."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from kvloom.cli.output import Results

GIB = 1 << 30


def save_plot(report: Results, trace_name: str, path: Path) -> None:
    """Plot a sweep's hit rates against capacity."""
    figure = Figure(figsize=(7.5, 4.5), layout="constrained")
    axes = figure.subplots()
    sizes_gib = [row["capacity_bytes"] / GIB for row in report["rows"]]
    _draw_hit_rates(axes, report, sizes_gib)
    _circle_recommendations(axes, report)

    _, top = axes.get_ylim()
    y_label = "Prompt tokens that kvloom adds" if report["engine_pool_tokens"] else "Prompt tokens that hit"
    axes.set(xscale="log", ylabel=y_label, ylim=(0, 1.08 * top))
    axes.set_xlabel(f"Capacity in GiB, at {report['bytes_per_token'] / 1024:.4g} KiB a token")
    axes.set_xticks(sizes_gib, [f"{size:,.0f}" if size >= 100 else f"{size:.3g}" for size in sizes_gib])
    axes.minorticks_off()
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(alpha=0.3)
    title = f"{trace_name}: {report['requests']:,} requests"
    if report["note"]:
        title += ", in a format that cannot show blend"
    axes.set_title(title, parse_math=False, fontsize="medium", wrap=True)
    axes.legend()
    try:
        figure.savefig(path, dpi=110)
    except OSError as error:
        raise ValueError(f"cannot draw into {path}: {error.strerror}") from None


def _draw_hit_rates(axes: Axes, report: Results, sizes_gib: list[float]) -> None:
    def draw(rate_field: str, style: str, *, color: str, label: str) -> None:
        axes.plot(sizes_gib, [row[rate_field] for row in report["rows"]], style, color=color, label=label)

    if report["rows"][0]["blend_hit_rate"] is not None:
        draw("blend_hit_rate", "s-", color="C2", label="blend")
    draw("optimum_hit_rate", "--", color="0.4", label="prefix reuse, clairvoyant optimum")
    draw("hit_rate", "o-", color="C0", label=f"prefix reuse, {report['policy']}")
    if report["policy"] != "lru":
        draw("lru_hit_rate", ".:", color="C1", label="prefix reuse, lru")


def _circle_recommendations(axes: Axes, report: Results) -> None:
    sizes_gib = []
    hit_rates = []
    for row_field, rate_field in (("recommended", "hit_rate"), ("recommended_for_blend", "blend_hit_rate")):
        if row := report[row_field]:
            sizes_gib.append(row["capacity_bytes"] / GIB)
            hit_rates.append(row[rate_field])
    if sizes_gib:
        axes.plot(sizes_gib, hit_rates, "o", ms=14, mfc="none", color="C3", label="recommended size")
