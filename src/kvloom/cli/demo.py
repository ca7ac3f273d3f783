"""`kvloom demo`: chooses the text and the questions, and prints the results. The model runs in `kvloom.cli.bench`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import msgspec
import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from kvloom.cli.options import DEMO_MODEL, ChatModelFlag, JsonFlag
from kvloom.config import unset_settings_variables
from kvloom.core.parsing import read_text_file

if TYPE_CHECKING:
    from kvloom.cli.bench.blend_demo import BlendDemoRun
    from kvloom.cli.bench.prefix_demo import PrefixDemoReport

MAX_FILE_BYTES = 16 << 20
# The built-in text is the start of these chapters of the Python Language Reference, which Python ships for help().
BUILT_IN_TOPICS = ("objects", "execmodel", "try", "with")
BUILT_IN_MAX_TOKENS = 4000
BUILT_IN_QUESTIONS = ["What is a mutable object?", "What is an exception?"]
QUESTIONS_FOR_ANY_FILE = ["What is this text about?", "Which facts matter most?"]
_RUN_LABELS = {"cold": "cold, no cache", "memory": "from RAM", "disk": "from disk, new process"}


def demo(
    file: Annotated[Path | None, typer.Argument(help="A text to ask about, instead of the built-in one.")] = None,
    question: Annotated[list[str] | None, typer.Option(help="A question about the text; may be repeated.")] = None,
    model: ChatModelFlag = DEMO_MODEL,
    as_json: JsonFlag = False,
    blend: Annotated[bool, typer.Option("--blend", help="Shuffle the text's passages, and blend their KV.")] = False,
) -> None:
    """Compare TTFT on a long text: cold, with the KV cache in RAM, and from disk in a new process.

    Exits with status 1 if a cached run's answer differs from the cold one. With --blend, answers may differ.
    """
    if file:
        text = read_text(file)
        questions = question or QUESTIONS_FOR_ANY_FILE
        max_tokens = None
    else:
        text = _built_in_text()
        questions = question or BUILT_IN_QUESTIONS
        max_tokens = BUILT_IN_MAX_TOKENS
    unset_settings_variables()

    if blend:
        runs = _run_blend_demo(model, text, questions)
        if as_json:
            _print_json(runs)
        else:
            _print_blend_tables(runs)
        return

    report = _run_prefix_demo(model, text, max_tokens, questions)
    if as_json:
        _print_json(report)
    else:
        _print_prefix_tables(report)
    if not all(result.equal for result in report.questions):
        raise typer.Exit(1)


def read_text(file: Path) -> str:
    """Return the text of a user's file, with Unix line ends and no trailing spaces."""
    try:
        text = read_text_file(file, MAX_FILE_BYTES)
        if "\0" in text or not text.strip():
            raise ValueError("it holds no plain text")
    except UnicodeDecodeError as error:
        raise ValueError(f"cannot read {file}: byte {error.start} is not text; save it as UTF-8") from None
    except OSError as error:
        raise ValueError(f"cannot read {file}: {error.strerror}") from None
    except ValueError as error:
        raise ValueError(f"cannot read {file}: {error}") from None
    return "\n".join(line.rstrip() for line in text.splitlines()).strip()


def _built_in_text() -> str:
    from pydoc_data.topics import topics  # large, and no other command needs it

    return "\n\n".join(topics[name] for name in BUILT_IN_TOPICS)


def _run_prefix_demo(model: str, text: str, max_tokens: int | None, questions: list[str]) -> "PrefixDemoReport":
    progress = Console(stderr=True)
    with progress.status("working"):
        progress.print("importing torch and transformers")
        from kvloom.cli.bench.prefix_demo import measure

        return measure(model, text, max_tokens, questions, lambda step: progress.print(Text(step)))


def _run_blend_demo(model: str, text: str, questions: list[str]) -> list["BlendDemoRun"]:
    progress = Console(stderr=True)
    with progress.status("working"):
        progress.print("importing torch and transformers")
        from kvloom.cli.bench.blend_demo import measure

        return measure(model, text, questions, lambda step: progress.print(Text(step)))


def _print_json(results: object) -> None:
    print(msgspec.json.format(msgspec.json.encode(results)).decode())


def _print_prefix_tables(report: "PrefixDemoReport") -> None:
    """Print each question with its answer, and a table of its runs."""
    console = Console()
    for result in report.questions:
        console.print(Text.assemble("\n", (result.question, "bold"), "\n", _on_one_line(result.answer)))
        table = Table("Run", "TTFT", "Speedup", "Tokens reused", "Answer")
        for name, run in result.runs.items():
            speedup = f"{result.speedups[name]:.1f}x" if name in result.speedups else ""
            reused = f"{sum(run.reused.values()):,} of {result.prompt_tokens:,}"
            if name == "cold":
                comparison = ""
            elif run.tokens == result.runs["cold"].tokens:
                comparison = "equal"
            else:
                comparison = "DIFFERENT"
            table.add_row(_RUN_LABELS[name], f"{run.first_token_ms:,.0f} ms", speedup, reused, comparison)
        console.print(table)


def _print_blend_tables(runs: list["BlendDemoRun"]) -> None:
    """Print a table for each question. `runs` has its cold run and then its blended one."""
    console = Console()
    for cold, blended in zip(runs[::2], runs[1::2], strict=True):
        table = Table("Run", "TTFT", "Tokens reused", "Answer", title=Text(cold.question), show_lines=True)
        table.add_row("cold", f"{cold.first_token_ms:,.0f} ms", "", Text(_on_one_line(cold.answer)))
        ttft = f"{blended.first_token_ms:,.0f} ms, {cold.first_token_ms / blended.first_token_ms:.1f}x faster"
        reused = f"{blended.blended_tokens:,} of {blended.prompt_tokens:,}; {blended.recomputed_tokens:,} recomputed"
        table.add_row("blended", ttft, reused, Text(_on_one_line(blended.answer)))
        console.print(table)


def _on_one_line(text: str) -> str:
    return " ".join(text.split())
