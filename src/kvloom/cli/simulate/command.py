"""`kvloom simulate`: its flags, and its output as a table."""

import json
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Table

from kvloom.cli.options import JsonFlag
from kvloom.cli.output import Results, check_plot_path
from kvloom.config import EVICTION_POLICIES
from kvloom.core.parsing import format_size, parse_choice
from kvloom.core.prompt import MAX_CHUNK_SIZE


def simulate(
    traces: Annotated[
        list[Path], typer.Argument(help="Files or folders: requests, token ids, Mooncake, RAGPulse or coding agents.")
    ],
    capacity_tokens: Annotated[
        int | None, typer.Option(min=0, max=2**62, metavar="N", help="Replay at this size alone, with no sweep.")
    ] = None,
    policy: Annotated[str, typer.Option(help="adaptive or lru.")] = EVICTION_POLICIES[0],
    model: Annotated[str | None, typer.Option(help="A name on Hugging Face, or a folder: gives sizes in GiB.")] = None,
    bytes_per_token: Annotated[
        int | None, typer.Option(min=1, max=2**32, metavar="N", help="Bytes of KV for each token, instead of --model.")
    ] = None,
    tokenizer: Annotated[str | None, typer.Option(help="For requests with text: a name or a folder.")] = None,
    chunk_size: Annotated[
        int | None, typer.Option(min=1, max=MAX_CHUNK_SIZE, metavar="N", help="By default 256, and 512 for Mooncake.")
    ] = None,
    sessions: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Coding agents' conversations at once. By default 32.")
    ] = None,
    plot: Annotated[Path | None, typer.Option(help="Plot the sweep into this .png, .svg or .pdf file.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Replay a trace of requests with no KV, to find the hit rate at each size of cache."""
    from kvloom.cli import tokenizing
    from kvloom.cli.simulate import formats, kv_size, sweep

    # All that can fail quickly comes before the long replay.
    policy = _parse_policy(policy)
    if model and bytes_per_token:
        raise ValueError("give --model or --bytes-per-token, not both")
    if plot:
        check_plot_path(plot)
        if capacity_tokens is not None:
            raise ValueError("--plot draws a sweep; leave out --capacity-tokens")
        if not model and not bytes_per_token:
            raise ValueError("--plot needs --model or --bytes-per-token, to give capacities in GiB")
        from kvloom.cli.simulate.plot import save_plot  # fails here if matplotlib is missing

    with Console(stderr=True).status("reading") as spinner:
        if model:
            bytes_per_token = kv_size.kv_bytes_per_token(model)
        loaded_tokenizer = tokenizing.load_tokenizer(tokenizer) if tokenizer else None
        loaded_trace = formats.read_trace(traces, loaded_tokenizer, chunk_size, sessions)
        spinner.update("replaying")
        if capacity_tokens is None:
            report = sweep.sweep_capacities(loaded_trace, policy, bytes_per_token, spinner.update)
        else:
            report = sweep.measure_capacity(loaded_trace, capacity_tokens, policy, bytes_per_token)
    report |= sweep.describe_run(loaded_trace, policy, bytes_per_token)

    if as_json:
        print(json.dumps(report))
    else:
        _print_report(report)
    if plot:
        save_plot(report, traces[0].absolute().name, plot)


def _parse_policy(policy: str) -> str:
    try:
        return parse_choice(policy, *EVICTION_POLICIES)
    except ValueError as error:
        raise ValueError(f"unknown policy {policy!r}; {error}") from None


def _print_report(report: Results) -> None:
    is_sweep = "rows" in report
    Console().print(_hit_rate_table(report, report["rows"] if is_sweep else [report]))
    if report["note"]:
        print(report["note"])
    if is_sweep:
        _print_recommendations(report)


def _hit_rate_table(report: Results, rows: list[Results]) -> Table:
    # If the policy is LRU, the second item replaces the first.
    fields_by_heading = {
        "lru": "lru_hit_rate",
        report["policy"]: "hit_rate",
        "optimum": "optimum_hit_rate",
        "blend": "blend_hit_rate",
    }
    columns = {heading: field for heading, field in fields_by_heading.items() if rows[0].get(field) is not None}
    table = Table("Capacity", *columns, title=f"{report['requests']:,} requests, {report['tokens']:,} tokens")
    for column in table.columns:
        column.justify = "right"
    for row in rows:
        table.add_row(_format_capacity(row), *(f"{row[field]:.1%}" for field in columns.values()))
    return table


def _print_recommendations(report: Results) -> None:
    for_prefixes = report["recommended"]
    for_blend = report["recommended_for_blend"]
    if not for_prefixes and not for_blend:
        print("No size gets a hit on this trace.")
        return
    if for_prefixes:
        print(f"Recommended for prefix reuse: {_format_capacity(for_prefixes)}.")
    if for_blend:
        print(f"Recommended for blend: {_format_capacity(for_blend)}.")
    print(f"That is {report['rule']}.")


def _format_capacity(row: Results) -> str:
    tokens = f"{row['capacity_tokens']:,} tokens"
    return f"{format_size(row['capacity_bytes'])}, {tokens}" if row["capacity_bytes"] else tokens
