"""The output of the benchmarks: a spinner while one runs, and then its results as JSON or as a table."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table

from kvloom.config import unset_settings_variables

Results = dict[str, Any]  # as `--json` prints them
ReportProgress = Callable[[str], object]  # takes a few words on the step that starts

_COPY_ROW_LABELS = {
    "ram_to_pages": "RAM to pages",
    "pages_to_ram": "Pages to RAM",
    "disk_to_pages": "Disk (cold) to pages, verified",
    "pages_to_disk": "Pages to disk",
    "lookup": "Lookup, keys included",
    "keys_32k": "Keys for 32k tokens",
}


def run_and_print(
    measure: Callable[[ReportProgress], Results], make_table: Callable[[Results], Table], *, as_json: bool
) -> Results:
    """Run a benchmark apart from the user's own cache, print its results, and return them."""
    unset_settings_variables()
    with Console(stderr=True).status("starting") as spinner:
        results = measure(spinner.update)
    if as_json:
        print(json.dumps(results, indent=2))
    else:
        Console().print(make_table(results))
    return results


def check_plot_path(path: Path) -> None:
    """Raise ValueError if a plot cannot be saved at this path, so that a long run does not end in that error."""
    if path.suffix.lower() not in (".png", ".svg", ".pdf") or not path.absolute().parent.is_dir():
        raise ValueError(f"cannot draw into {path}: name a .png, .svg or .pdf file in a folder that exists")


def generic_table(results: Results) -> Table:
    """Return a table with a row for each result, which is a number or a dict of numbers."""
    rows = {name: result if isinstance(result, dict) else {"": result} for name, result in results.items()}
    first_row = next(iter(rows.values()))
    table = Table("", *map(_as_label, first_row))
    for name, row in rows.items():
        table.add_row(_as_label(name), *(f"{number:.4g}" for number in row.values()))
    return table


def copies_table(results: Results, *, title: str, limit_names: Mapping[str, str]) -> Table:
    """Return the table of `kvloom bench`. `limit_names` says what each copy is compared with, such as memcpy."""
    table = Table("Work", "kvloom", "Limit", "Ratio", "Median ratio", title=title)
    for name, label in _COPY_ROW_LABELS.items():
        row = results[name]
        if "ms" in row:
            table.add_row(label, f"{row['ms']:.2f} ms")
            continue
        table.add_row(
            label,
            f"{row['gb_per_s']:.1f} GB/s",
            f"{row['limit_gb_per_s']:.1f} GB/s ({limit_names[name]})",
            f"{row['of_limit']:.2f}",
            f"{row['median_of_limit']:.2f}",
        )
    for name, share in results.get("page_cache", {}).items():
        table.add_row(f"Page cache {_as_label(name)}", f"{share:.3f} of the KV")
    return table


def transfers_table(results: Results) -> Table:
    """Return the table of `kvloom bench --transfers`."""
    table = Table("Transfer", "Load, GB/s", "Store, GB/s", "Store of one chunk, ms", "Python slowed by stores")
    for mode, row in results.items():
        table.add_row(
            mode,
            f"{row['load']['gb_per_s']:.1f}",
            f"{row['store']['gb_per_s']:.1f}",
            f"{row['store_one_chunk_ms']:.1f}",
            f"{row['interpreter_slowdown']:.0%}",
        )
    return table


def scaling_table(results: Results) -> Table:
    """Return the table of `kvloom bench --scaling`."""
    table = Table("Size", "Store, ms", "Lookup, ms", "Retrieve, ms", "Daemon's own memory, MiB")
    fields = ("store_ms", "lookup_ms", "retrieve_ms", "daemon_mib")
    for unit, rows_by_size in results.items():
        for size, row in rows_by_size.items():
            table.add_row(f"{size:,} {unit}", *(f"{row[field]:.1f}" for field in fields))
    return table


def endpoint_table(results: Results) -> Table:
    """Return the table of `kvloom bench --url`."""
    table = Table("", "Requests", "Median TTFT, ms", "p99 TTFT, ms", "Prompt tokens/s", "Output tokens/s", "Hit rate")
    fields = ("requests", "first_token_ms", "first_token_p99_ms", "prompt_tokens_per_s", "output_tokens_per_s")
    for name in ("first_round", "later_rounds"):
        row = results.get(name)
        if not row:
            continue
        hit_rate = "not reported" if row["hit_rate"] is None else f"{row['hit_rate']:.1%}"
        table.add_row(_as_label(name), *(f"{round(row[field], 1):g}" for field in fields), hit_rate)
    return table


def blend_table(report: Results) -> Table:
    """Return the table of `kvloom bench blend`."""
    title = f"{report['prompts']} prompts of about {report['prompt_tokens']:.0f} tokens, with 95% intervals"
    table = Table("Selector", "Ratio", "KL", "Top-1", "F1", "TTFT speedup", "TTFT", title=title)
    for row in report["results"]:
        ratio = row["ratio"]  # None for the full prefill
        table.add_row(
            "rotation alone" if ratio == 0 else row["selector"],
            f"{ratio:.0%}" if ratio else "",
            _format_estimate(row["kl"], decimals=4),
            _format_estimate(row["top1"], decimals=3),
            _format_estimate(row["f1"], decimals=2),
            _format_estimate(row["sooner"], decimals=1),
            f"{row['first_token_ms']['value']:,.0f} ms",
        )
    return table


def _format_estimate(estimate: Mapping[str, float], *, decimals: int) -> str:
    """Return a value, with its confidence interval on a second line."""
    return f"{estimate['value']:.{decimals}f}\n{estimate['low']:.{decimals}f} to {estimate['high']:.{decimals}f}"


def _as_label(field: str) -> str:
    return field.replace("_", " ")
