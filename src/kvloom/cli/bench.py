"""`kvloom bench`, `kvloom bench clients` and `kvloom bench eviction`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.table import Table

from kvloom.cli.measuring import Results, run
from kvloom.cli.options import Json

if TYPE_CHECKING:
    from kvloom.bench.endpoint import Workload

_ROWS = {
    "ram_to_pages": "RAM to pages",
    "pages_to_ram": "Pages to RAM",
    "disk_to_pages": "Disk (warm) to pages, verified",
    "pages_to_disk": "Pages to disk",
    "lookup": "Lookup, keys included",
    "keys_32k": "Keys for 32k tokens",
}


def clients(
    clients: Annotated[int, typer.Option(min=1, max=64, help="Processes that work at once.")] = 8,
    tokens: Annotated[int, typer.Option(min=256, help="In each one's prompts, at 128 KiB a token.")] = 4096,
    held: Annotated[int, typer.Option(min=1, help="Prompts of each that fill the daemon.")] = 1,
    repeats: Annotated[int, typer.Option(min=1)] = 7,
    as_json: Json = False,
) -> None:
    """Measure many clients on one daemon, or a large daemon, beside memcpy."""
    from kvloom.bench.clients import measure

    run(lambda say: measure(clients, tokens, held, repeats, say), as_json)


def eviction(entries: Annotated[int, typer.Option(min=10_000)] = 1_000_000, as_json: Json = False) -> None:
    """Measure what each eviction policy costs an entry, in a full index and in one of a hundredth of its size."""
    from kvloom.bench.eviction import measure

    run(lambda say: measure(entries, say), as_json)


def run_bench(tokens: int, repeats: int, layout: str, directory: Path | None, as_json: bool) -> None:
    from kvloom.bench import core  # it needs torch, which a run against an endpoint does not

    def table_of(results: Results) -> Table:
        table = Table("Work", "kvloom", "Limit", "Ratio", "Median ratio", title=f"{tokens} tokens, {layout}")
        for name, title in _ROWS.items():
            row = results[name]
            if "ms" in row:
                table.add_row(title, f"{row['ms']:.2f} ms")
            else:
                limit = f"{row['limit_gb_per_s']:.1f} GB/s ({core.LIMIT_OF[name]})"
                ratios = f"{row['of_limit']:.2f}", f"{row['median_of_limit']:.2f}"
                table.add_row(title, f"{row['gb_per_s']:.1f} GB/s", limit, *ratios)
        return table

    run(lambda say: core.measure(tokens, repeats, layout, directory, say), as_json, table_of)


def run_transfers(tokens: int, repeats: int, layout: str, as_json: bool) -> None:
    from kvloom.bench import core, transfers

    core.check_size(tokens, layout)
    run(lambda say: transfers.measure(core.MODEL, tokens, repeats, layout, say), as_json, _transfers_table)


def run_scaling(as_json: bool) -> None:
    from kvloom.bench import scaling

    run(scaling.measure, as_json, _scaling_table)


def run_endpoint(url: str, model: str | None, workload: "Workload", as_json: bool) -> None:
    from kvloom.bench import endpoint

    run(lambda say: endpoint.measure(url, model, workload, say), as_json, _endpoint_table)


def _transfers_table(results: Results) -> Table:
    table = Table("Transfer", "Load, GB/s", "Store, GB/s", "Store of one chunk, ms", "Python slowed by stores")
    for mode, row in results.items():
        figures = row["load"]["gb_per_s"], row["store"]["gb_per_s"], row["store_one_chunk_ms"]
        table.add_row(mode, *(f"{figure:.1f}" for figure in figures), f"{row['interpreter_slowdown']:.0%}")
    return table


def _scaling_table(results: Results) -> Table:
    table = Table("Size", "Store, ms", "Lookup, ms", "Retrieve, ms", "Daemon's own memory, MiB")
    for unit, sizes in results.items():
        for size, row in sizes.items():
            table.add_row(f"{size:,} {unit}", *(f"{figure:.1f}" for figure in row.values()))
    return table


def _endpoint_table(results: Results) -> Table:
    table = Table("", "Requests", "First token, ms", "p99, ms", "Prompt tokens/s", "Output tokens/s", "Hit rate")
    for name in ("first_round", "later_rounds"):
        if row := results.get(name):
            *figures, hit_rate = row.values()
            hits = "not reported" if hit_rate is None else f"{hit_rate:.1%}"
            table.add_row(name.replace("_", " "), *(f"{round(figure, 1):g}" for figure in figures), hits)
    return table
