"""`kvloom simulate`: its flags, and its output as a table."""

import dataclasses
import json
import re
from pathlib import Path
from typing import Annotated, NamedTuple

import typer
from rich.console import Console
from rich.table import Table

from kvloom.cli.options import JsonFlag, SessionsFlag
from kvloom.cli.output import Results, check_plot_path
from kvloom.config import EVICTION_POLICIES
from kvloom.core.keys import DEFAULT_CHUNK_SIZE
from kvloom.core.parsing import format_size, parse_choice, parse_size
from kvloom.core.prompt import MAX_CHUNK_SIZE
from kvloom.core.record import HEADER_BYTES

_TOKEN_COUNT = re.compile(r"(\d{1,15}|\d{1,3}(?:,\d{3}){1,4}) *tokens?|0")  # vLLM's log has the commas


class _Size(NamedTuple):
    """A flag's value, which is in tokens or in bytes."""

    flag: str
    tokens: int = 0
    bytes: int = 0

    def to_tokens(self, bytes_per_token: float | None) -> int:
        """Return the size in tokens, or raise ValueError if that cannot be worked out."""
        if not self.bytes:
            return self.tokens
        if not bytes_per_token:
            raise ValueError(f"{self.flag} in bytes needs --model or --bytes-per-token; or write it as 400000tokens")
        return int(self.bytes / bytes_per_token)


def _size_flag(help: str) -> object:
    return typer.Option(metavar="SIZE", help=help)


def simulate(
    traces: Annotated[
        list[Path], typer.Argument(help="Files or folders: a daemon's trace, a log of requests, or a public trace.")
    ],
    engine_pool: Annotated[str | None, _size_flag("The engine's own KV cache: 55GiB, or 450000tokens.")] = None,
    copies_pool: Annotated[
        bool, typer.Option("--copies-pool", help="kvloom keeps what the pool holds too, as it does with SGLang.")
    ] = False,
    memory: Annotated[str | None, _size_flag("Replay with this much RAM alone, with no sweep.")] = None,
    disk_size: Annotated[str | None, _size_flag("The size of a disk tier below the RAM.")] = None,
    capacity_tokens: Annotated[
        int | None, typer.Option(min=0, max=2**62, metavar="N", help="The same as --memory, in tokens.")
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
    sessions: SessionsFlag = None,
    plot: Annotated[Path | None, typer.Option(help="Plot the sweep into this .png, .svg or .pdf file.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Replay a trace of requests with no KV, to find what a cache of each size adds to the engine's own hits."""
    from kvloom.cli import tokenizing
    from kvloom.cli.simulate import formats, kv_size, sweep

    # All that can fail quickly comes before the long replay.
    policy = _parse_policy(policy)
    if model and bytes_per_token:
        raise ValueError("give --model or --bytes-per-token, not both")
    if memory is not None and capacity_tokens is not None:
        raise ValueError("give --memory or --capacity-tokens, not both")
    is_sweep = memory is None and capacity_tokens is None
    pool = _parse_size_flag("--engine-pool", engine_pool)
    ram = _parse_size_flag("--memory", memory)
    disk = _parse_size_flag("--disk-size", disk_size)
    if plot:
        check_plot_path(plot)
        if not is_sweep:
            raise ValueError("--plot draws a sweep; leave out --memory and --capacity-tokens")
        from kvloom.cli.simulate.plot import save_plot  # fails here if matplotlib is missing

    with Console(stderr=True).status("reading") as spinner:
        if model:
            bytes_per_token = kv_size.kv_bytes_per_token(model)
        loaded_tokenizer = tokenizing.load_tokenizer(tokenizer) if tokenizer else None
        loaded_trace = formats.read_trace(traces, loaded_tokenizer, chunk_size, sessions)
        bytes_per_token = bytes_per_token or loaded_trace.bytes_per_token
        if plot and not bytes_per_token:
            raise ValueError("--plot needs --model or --bytes-per-token, to give capacities in GiB")

        if engine_pool is not None:
            loaded_trace = dataclasses.replace(loaded_trace, engine_pool_tokens=pool.to_tokens(bytes_per_token))
        if copies_pool:
            if not loaded_trace.engine_pool_tokens:
                raise ValueError("--copies-pool needs the pool's size; give it with --engine-pool")
            loaded_trace = dataclasses.replace(loaded_trace, copies_pool=True)
        header_bytes_per_token = HEADER_BYTES / (loaded_trace.chunk_size or DEFAULT_CHUNK_SIZE)
        disk_tokens = disk.to_tokens(bytes_per_token and bytes_per_token + header_bytes_per_token)

        spinner.update("replaying")
        if is_sweep:
            report = sweep.sweep_capacities(loaded_trace, policy, bytes_per_token, disk_tokens, spinner.update)
        else:
            capacity = capacity_tokens or ram.to_tokens(bytes_per_token)
            report = sweep.measure_capacity(loaded_trace, capacity, policy, bytes_per_token, disk_tokens)
    report |= sweep.describe_run(loaded_trace, policy, bytes_per_token, disk_tokens)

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


def _parse_size_flag(flag: str, text: str | None) -> _Size:
    if text is None:
        return _Size(flag)
    if match := _TOKEN_COUNT.fullmatch(text.strip().lower()):
        return _Size(flag, tokens=int((match[1] or "0").replace(",", "")))
    if text.strip().isdecimal():
        raise ValueError(f"{flag} needs a unit; write {text.strip()}tokens, or a size such as 16GiB")
    try:
        return _Size(flag, bytes=parse_size(text))
    except ValueError as error:
        raise ValueError(f"bad value {text!r} for {flag}: {error}") from None


def _print_report(report: Results) -> None:
    is_sweep = "rows" in report
    rows = report["rows"] if is_sweep else [report]
    Console().print(_hit_rate_table(report, rows))
    if report["engine_pool_tokens"]:
        print(
            f"The engine's own pool of {report['engine_pool_tokens']:,} tokens hits {rows[0]['engine_hit_rate']:.1%}. "
            "The table shows what kvloom adds to that."
        )
        if report["copies_pool"]:
            print("kvloom keeps what the pool holds too, so their sizes do not add up.")
    else:
        print("This includes what the engine's own cache would hit. To see what kvloom adds, give --engine-pool.")
    if report["disk_tokens"]:
        print(f"Each row has a disk of {report['disk_tokens']:,} tokens below its RAM.")
    for note in filter(None, (report["order_note"], report["note"])):
        print(note)
    if is_sweep:
        _print_recommendations(report)


def _hit_rate_table(report: Results, rows: list[Results]) -> Table:
    # If the policy is LRU, the second item replaces the first.
    fields_by_heading = {
        "lru": "lru_hit_rate",
        report["policy"]: "hit_rate",
        "of that, from disk": "disk_hit_rate" if report["disk_tokens"] else "",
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
        print("No size adds a hit on this trace.")
        return
    if for_prefixes:
        print(f"Recommended for prefix reuse: {_format_capacity(for_prefixes)}.")
    if for_blend:
        print(f"Recommended for blend: {_format_capacity(for_blend)}.")
    print(f"That is {report['rule']}.")


def _format_capacity(row: Results) -> str:
    tokens = f"{row['capacity_tokens']:,} tokens"
    return f"{format_size(row['capacity_bytes'])}, {tokens}" if row["capacity_bytes"] else tokens
