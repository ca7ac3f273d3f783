"""`kvloom bench fleet`, `kvloom bench directory` and `kvloom bench codecs`."""

from pathlib import Path
from typing import Annotated

import typer

from kvloom.cli.measuring import run
from kvloom.cli.options import DEMO_MODEL, Json


def fleet(
    tokens: Annotated[int, typer.Option(min=256, help="Tokens of KV to move, at 128 KiB each.")] = 8192,
    repeats: Annotated[int, typer.Option(min=1, help="Runs of each; the best counts.")] = 7,
    as_json: Json = False,
) -> None:
    """Measure Redis and a peer beside raw TCP. It starts valkey-server or redis-server itself."""
    from kvloom.bench.fleet import measure

    run(lambda say: measure(tokens, repeats, say), as_json)


def directory(
    nodes: Annotated[int, typer.Option(min=1, max=500)] = 100,
    entries: Annotated[int, typer.Option(min=32, max=1 << 20, help="That each node holds.")] = 4096,
    as_json: Json = False,
) -> None:
    """Measure what simulated nodes cost the fleet's directory. It starts the server itself."""
    from kvloom.bench.directory import measure

    run(lambda say: measure(nodes, entries, say), as_json)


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

    run(lambda say: measure(model, paragraphs, prompts, say), as_json)
