"""`kvloom bench fleet`, `kvloom bench directory` and `kvloom bench codecs`."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Table

from kvloom.cli.options import DEMO_MODEL, Json
from kvloom.config import ignore_users_settings


def fleet(
    tokens: Annotated[int, typer.Option(min=256, help="Tokens of KV to move, at 128 KiB each.")] = 8192,
    repeats: Annotated[int, typer.Option(min=1, help="Runs of each; the best counts.")] = 7,
    as_json: Json = False,
) -> None:
    """Measure Redis and a peer beside raw TCP. It starts valkey-server or redis-server itself."""
    from kvloom.bench.fleet import measure

    _run(lambda say: measure(tokens, repeats, say), as_json)


def directory(
    nodes: Annotated[int, typer.Option(min=1, max=500)] = 100,
    entries: Annotated[int, typer.Option(min=32, max=1 << 20, help="That each node holds.")] = 4096,
    as_json: Json = False,
) -> None:
    """Measure what simulated nodes cost the fleet's directory. It starts the server itself."""
    from kvloom.bench.directory import measure

    _run(lambda say: measure(nodes, entries, say), as_json)


def codecs(
    data: Annotated[Path, typer.Argument(help="Passages, in SQuAD's JSON format.")],
    model: Annotated[str, typer.Option(help="A model's name on Hugging Face, or its folder.")] = DEMO_MODEL,
    prompts: Annotated[int, typer.Option(min=1, max=1000)] = 8,
    as_json: Json = False,
) -> None:
    """Measure each codec's size, speed and error on a model's KV."""
    from kvloom.bench import squad

    paragraphs = squad.read_paragraphs(data)
    from kvloom.bench.codecs import measure

    _run(lambda say: measure(model, paragraphs, prompts, say), as_json)


def _run(measure: Callable[[Callable[[str], object]], dict[str, Any]], as_json: bool) -> None:
    ignore_users_settings()
    with Console(stderr=True).status("starting") as status:
        results = measure(status.update)
    rows = {name: row if isinstance(row, dict) else {"": row} for name, row in results.items()}
    table = Table("", *(name.replace("_", " ") for name in next(iter(rows.values()))))
    for name, row in rows.items():
        table.add_row(name.replace("_", " "), *(f"{figure:.4g}" for figure in row.values()))
    if as_json:
        print(json.dumps(results, indent=2))
    else:
        Console().print(table)
