"""`kvloom bench`, `kvloom bench clients` and `kvloom bench eviction`.

`kvloom bench blend` and `kvloom bench matcher`.

`kvloom bench fleet`, `kvloom bench directory` and `kvloom bench codecs`.
"""

import importlib
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.table import Table

from kvloom.cli.measuring import Results, check_picture, run
from kvloom.cli.options import DEMO_MODEL, Json
from kvloom.config import SELECTORS, ignore_users_settings, load_settings
from kvloom.core.parsing import parse_choice

if TYPE_CHECKING:
    from kvloom.cli.bench.endpoint import Workload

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
    from kvloom.cli.bench.clients import measure

    run(lambda say: measure(clients, tokens, held, repeats, say), as_json)


def eviction(entries: Annotated[int, typer.Option(min=10_000)] = 1_000_000, as_json: Json = False) -> None:
    """Measure what each eviction policy costs an entry, in a full index and in one of a hundredth of its size."""
    from kvloom.cli.bench.eviction import measure

    run(lambda say: measure(entries, say), as_json)


def run_bench(tokens: int, repeats: int, layout: str, directory: Path | None, as_json: bool) -> None:
    from kvloom.cli.bench import core  # it needs torch, which a run against an endpoint does not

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
    from kvloom.cli.bench import core, transfers

    core.check_size(tokens, layout)
    run(lambda say: transfers.measure(core.MODEL, tokens, repeats, layout, say), as_json, _transfers_table)


def run_scaling(as_json: bool) -> None:
    from kvloom.cli.bench import scaling

    run(scaling.measure, as_json, _scaling_table)


def run_endpoint(url: str, model: str | None, workload: "Workload", as_json: bool) -> None:
    from kvloom.cli.bench import endpoint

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


_COLUMNS = {"kl": ("KL", ".4f"), "top1": ("Top-1", ".3f"), "f1": ("F1", ".2f"), "sooner": ("Times sooner", ".1f")}


def blend(
    data: Annotated[Path, typer.Argument(help="Passages and questions, in SQuAD's JSON format.")],
    engine: Annotated[str, typer.Option(help="transformers or vllm.")] = "transformers",
    model: Annotated[str, typer.Option(help="A chat model's name on Hugging Face, or its folder.")] = DEMO_MODEL,
    prompts: Annotated[int, typer.Option(min=1, max=10_000)] = 32,
    passages: Annotated[int, typer.Option(min=1, help="In a prompt; every other prompt has one more.")] = 5,
    setting: Annotated[
        list[str] | None, typer.Option(help="SELECTOR:RATIO; may be repeated. By default, each selector at 5% and 15%.")
    ] = None,
    inside: Annotated[bool, typer.Option(help="First see the passages within another prompt, not alone.")] = False,
    seed: int = 0,
    plot: Annotated[Path | None, typer.Option(help="Draw the results into this .png, .svg or .pdf file.")] = None,
    as_json: Json = False,
) -> None:
    """Measure the quality and the speed of blending, on prompts of shuffled passages."""
    from kvloom.cli.bench import squad

    ignore_users_settings()
    every = ["first:0", *(f"{selector}:{ratio}" for selector in SELECTORS for ratio in (0.05, 0.15))]
    settings = list(dict.fromkeys(map(_setting, setting or every)))
    engine, paragraphs = parse_choice(engine, "transformers", "vllm"), squad.read_paragraphs(data)
    if plot:
        check_picture(plot)
    drawing = importlib.import_module("kvloom.cli.bench.blend_plot") if plot else None  # fails now, if it is to
    from kvloom.cli.bench.blend import Workload, measure

    workload = Workload(prompts, passages, inside, seed)
    report = run(lambda say: measure(engine, model, paragraphs, workload, settings, say), as_json, _table)
    if drawing:
        drawing.plot(report, plot)


def matcher(chunks: Annotated[int, typer.Option(min=1)] = 1 << 20, as_json: Json = False) -> None:
    """Measure a query of 32,768 tokens against an index of many chunks."""
    from kvloom.cli.bench.matcher import measure

    run(lambda say: measure(chunks, say), as_json)


def _setting(text: str) -> tuple[str, float]:
    selector, _, ratio = text.partition(":")
    settings = load_settings({"blend_selector": selector, "blend_ratio": ratio or None})
    return settings.blend_selector, settings.blend_ratio


def _table(report: dict[str, Any]) -> Table:
    title = f"{report['prompts']} prompts of about {report['prompt_tokens']:.0f} tokens, with 95% intervals"
    table = Table("Selector", "Ratio", *(heading for heading, _ in _COLUMNS.values()), "First token", title=title)
    for row in report["results"]:
        cells = [
            "{:{form}}\n{:{form}} to {:{form}}".format(
                *(row[name][part] for part in ("value", "low", "high")), form=form
            )
            for name, (_, form) in _COLUMNS.items()
        ]
        label = "rotation alone" if row["ratio"] == 0 else row["selector"]
        table.add_row(
            label, f"{row['ratio']:.0%}" if row["ratio"] else "", *cells, f"{row['first_token_ms']['value']:,.0f} ms"
        )
    return table


def fleet(
    tokens: Annotated[int, typer.Option(min=256, help="Tokens of KV to move, at 128 KiB each.")] = 8192,
    repeats: Annotated[int, typer.Option(min=1, help="Runs of each; the best counts.")] = 7,
    as_json: Json = False,
) -> None:
    """Measure Redis and a peer beside raw TCP. It starts valkey-server or redis-server itself."""
    from kvloom.cli.bench.fleet import measure

    run(lambda say: measure(tokens, repeats, say), as_json)


def directory(
    nodes: Annotated[int, typer.Option(min=1, max=500)] = 100,
    entries: Annotated[int, typer.Option(min=32, max=1 << 20, help="That each node holds.")] = 4096,
    as_json: Json = False,
) -> None:
    """Measure what simulated nodes cost the fleet's directory. It starts the server itself."""
    from kvloom.cli.bench.directory import measure

    run(lambda say: measure(nodes, entries, say), as_json)


def codecs(
    data: Annotated[Path, typer.Argument(help="Passages, in SQuAD's JSON format.")],
    model: Annotated[str, typer.Option(help="A model's name on Hugging Face, or its folder.")] = DEMO_MODEL,
    prompts: Annotated[int, typer.Option(min=1, max=1000)] = 8,
    as_json: Json = False,
) -> None:
    """Measure each codec's size, speed and error on a model's KV."""
    from kvloom.cli.bench import squad

    paragraphs = squad.read_paragraphs(data)
    from kvloom.cli.bench.codecs import measure

    run(lambda say: measure(model, paragraphs, prompts, say), as_json)
