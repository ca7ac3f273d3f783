"""`kvloom simulate`."""

import importlib
import json
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Table

from kvloom.cli.measuring import check_picture
from kvloom.cli.options import Json
from kvloom.config import EVICTIONS
from kvloom.core.parsing import format_size, parse_choice
from kvloom.core.prompt import MAX_CHUNK_SIZE


def simulate(
    trace: Annotated[Path, typer.Argument(help="JSON Lines: Mooncake, RAGPulse, token ids or OpenAI requests.")],
    capacity_tokens: Annotated[
        int | None, typer.Option(min=0, max=2**62, metavar="N", help="Replay at this size alone, with no sweep.")
    ] = None,
    policy: Annotated[str, typer.Option(help="adaptive or lru.")] = EVICTIONS[0],
    model: Annotated[str | None, typer.Option(help="A name on Hugging Face, or a folder: gives sizes in GiB.")] = None,
    bytes_per_token: Annotated[
        int | None, typer.Option(min=1, max=2**32, metavar="N", help="Of KV, instead of --model.")
    ] = None,
    tokenizer: Annotated[str | None, typer.Option(help="For requests with text: a name or a folder.")] = None,
    chunk_size: Annotated[
        int | None, typer.Option(min=1, max=MAX_CHUNK_SIZE, metavar="N", help="By default 256, and 512 for Mooncake.")
    ] = None,
    plot: Annotated[Path | None, typer.Option(help="Draw the sweep into this .png, .svg or .pdf file.")] = None,
    as_json: Json = False,
) -> None:
    """Replay a trace of requests with no KV, to find the hit rate at each size of cache."""
    from kvloom.cli import tokenizing
    from kvloom.cli.simulate import formats, geometry, sweep

    try:
        policy = parse_choice(policy, *EVICTIONS)
    except ValueError as error:
        raise ValueError(f"unknown policy {policy!r}; {error}") from None
    if model and bytes_per_token:
        raise ValueError("give --model or --bytes-per-token, not both")
    if plot:
        _check_plot(plot, capacity_tokens is None, bool(model or bytes_per_token))
    drawing = importlib.import_module("kvloom.cli.simulate.plot") if plot else None  # fails now, if it is to
    with Console(stderr=True).status("reading") as status:
        size = geometry.token_bytes(model) if model else bytes_per_token
        requests = formats.read_trace(trace, tokenizing.load(tokenizer) if tokenizer else None, chunk_size)
        status.update("replaying")
        if capacity_tokens is None:
            report = sweep.sweep(requests, policy, size, status.update)
        else:
            report = sweep.measure(requests, capacity_tokens, policy, size)
    report |= sweep.describe(requests, policy, size)
    if as_json:
        print(json.dumps(report))
    else:
        _show(report)
    if drawing:
        try:
            drawing.plot(report, trace.absolute().name, plot)
        except OSError as error:
            raise ValueError(f"cannot draw into {plot}: {error.strerror}") from None


def _check_plot(plot: Path, sweeps: bool, sized: bool) -> None:
    check_picture(plot)
    if not sweeps:
        raise ValueError("--plot draws a sweep; leave out --capacity-tokens")
    if not sized:
        raise ValueError("--plot needs --model or --bytes-per-token, to give capacities in GiB")


def _show(report: dict[str, Any]) -> None:
    rows = report.get("rows", [report])
    rates = {
        "lru_hit_rate": "lru",
        "hit_rate": report["policy"],
        "optimum_hit_rate": "optimum",
        "blend_hit_rate": "blend",
    }
    columns = {heading: rate for rate, heading in rates.items() if rows[0].get(rate) is not None}
    table = Table("Capacity", *columns, title=f"{report['requests']:,} requests, {report['tokens']:,} tokens")
    for column in table.columns:
        column.justify = "right"
    for row in rows:
        table.add_row(_capacity(row), *(f"{row[rate]:.1%}" for rate in columns.values()))
    Console().print(table)
    if report["note"]:
        print(report["note"])
    if "rows" in report:
        chosen = {"prefix reuse": report["recommended"], "blend": report["recommended_for_blend"]}
        advice = [f"Recommended for {use}: {_capacity(row)}." for use, row in chosen.items() if row]
        print("\n".join([*advice, f"That is {report['rule']}."]) if advice else "No size gets a hit on this trace.")


def _capacity(row: dict[str, Any]) -> str:
    tokens = f"{row['capacity_tokens']:,} tokens"
    return f"{format_size(row['capacity_bytes'])}, {tokens}" if row["capacity_bytes"] else tokens
