"""`kvloom bench blend` and `kvloom bench matcher`."""

import importlib
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.table import Table

from kvloom.cli.measuring import check_picture, run
from kvloom.cli.options import DEMO_MODEL, Json
from kvloom.config import SELECTORS, ignore_users_settings, load_settings
from kvloom.values import parse_choice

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
    from kvloom.bench import squad

    ignore_users_settings()
    every = ["first:0", *(f"{selector}:{ratio}" for selector in SELECTORS for ratio in (0.05, 0.15))]
    settings = list(dict.fromkeys(map(_setting, setting or every)))
    engine, paragraphs = parse_choice(engine, "transformers", "vllm"), squad.read_paragraphs(data)
    if plot:
        check_picture(plot)
    drawing = importlib.import_module("kvloom.bench.blend_plot") if plot else None  # fails now, if it is to
    from kvloom.bench.blend import Workload, measure

    workload = Workload(prompts, passages, inside, seed)
    report = run(lambda say: measure(engine, model, paragraphs, workload, settings, say), as_json, _table)
    if drawing:
        drawing.plot(report, plot)


def matcher(chunks: Annotated[int, typer.Option(min=1)] = 1 << 20, as_json: Json = False) -> None:
    """Measure a query of 32,768 tokens against an index of many chunks."""
    from kvloom.bench.matcher import measure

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
