"""`kvloom bench`: runs a benchmark, and prints it as a table or as JSON."""

import json
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table

from kvloom.bench import endpoint
from kvloom.config import ignore_users_settings

_ROWS = {
    "ram_to_pages": "RAM to pages",
    "pages_to_ram": "Pages to RAM",
    "disk_to_pages": "Disk (warm) to pages, verified",
    "pages_to_disk": "Pages to disk",
    "lookup": "Lookup, keys included",
    "keys_32k": "Keys for 32k tokens",
}


def run_bench(tokens: int, repeats: int, layout: str, directory: Path | None, as_json: bool) -> None:
    from kvloom.bench import core  # it needs torch, which a run against an endpoint does not

    ignore_users_settings()
    with Console(stderr=True).status("starting") as status:
        results = core.measure(tokens, repeats, layout, directory, status.update)
    table = Table("Work", "kvloom", "Limit", "Ratio", "Median ratio", title=f"{tokens} tokens, {layout}")
    for name, title in _ROWS.items():
        row = results[name]
        if "ms" in row:
            table.add_row(title, f"{row['ms']:.2f} ms")
        else:
            limit = f"{row['limit_gb_per_s']:.1f} GB/s ({core.LIMIT_OF[name]})"
            ratios = f"{row['of_limit']:.2f}", f"{row['median_of_limit']:.2f}"
            table.add_row(title, f"{row['gb_per_s']:.1f} GB/s", limit, *ratios)
    _show(results, table, as_json)


def run_transfers(tokens: int, repeats: int, layout: str, as_json: bool) -> None:
    from kvloom.bench import core, transfers

    ignore_users_settings()
    core.check_size(tokens, layout)
    with Console(stderr=True).status("starting") as status:
        results = transfers.measure(core.MODEL, tokens, repeats, layout, status.update)
    table = Table("Transfer", "Load, GB/s", "Store, GB/s", "Store of one chunk, ms", "Python slowed by stores")
    for mode, row in results.items():
        figures = row["load"]["gb_per_s"], row["store"]["gb_per_s"], row["store_one_chunk_ms"]
        table.add_row(mode, *(f"{figure:.1f}" for figure in figures), f"{row['interpreter_slowdown']:.0%}")
    _show(results, table, as_json)


def run_scaling(as_json: bool) -> None:
    from kvloom.bench import scaling

    ignore_users_settings()
    with Console(stderr=True).status("starting") as status:
        results = scaling.measure(status.update)
    table = Table("Size", "Store, ms", "Lookup, ms", "Retrieve, ms", "Daemon's own memory, MiB")
    for unit, sizes in results.items():
        for size, row in sizes.items():
            table.add_row(f"{size:,} {unit}", *(f"{figure:.1f}" for figure in row.values()))
    _show(results, table, as_json)


def run_endpoint(url: str, model: str | None, workload: endpoint.Workload, as_json: bool) -> None:
    with Console(stderr=True).status("starting") as status:
        results = endpoint.measure(url, model, workload, status.update)
    table = Table("", "Requests", "First token, ms", "p99, ms", "Prompt tokens/s", "Output tokens/s", "Hit rate")
    for name in ("first_round", "later_rounds"):
        if row := results.get(name):
            *figures, hit_rate = row.values()
            hits = "not reported" if hit_rate is None else f"{hit_rate:.1%}"
            table.add_row(name.replace("_", " "), *(f"{round(figure, 1):g}" for figure in figures), hits)
    _show(results, table, as_json)


def _show(results: dict[str, Any], table: Table, as_json: bool) -> None:
    if as_json:
        print(json.dumps(results, indent=2))
    else:
        Console().print(table)
