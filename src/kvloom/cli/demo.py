"""`kvloom demo`: picks the text, shows progress, and prints the runs as a table or as JSON."""

from pathlib import Path
from pydoc_data.topics import topics
from typing import TYPE_CHECKING

import msgspec
from rich.console import Console
from rich.table import Table
from rich.text import Text

from kvloom.config import ignore_users_settings
from kvloom.core.parsing import read_text_file

if TYPE_CHECKING:
    from kvloom.cli.bench.blend_demo import Run
    from kvloom.cli.bench.demo import Report

MAX_FILE_BYTES = 16 << 20
# The built-in text is the start of these chapters of the Python Language Reference, which Python ships for help().
TOPICS = ("objects", "execmodel", "try", "with")
TOKENS = 4000
QUESTIONS = ["What is a mutable object?", "What is an exception?"]
FILE_QUESTIONS = ["What is this text about?", "Which facts matter most?"]
_RUNS = {"cold": "cold, no cache", "memory": "from RAM", "disk": "from disk, new process"}


def run_demo(model: str, file: Path | None, questions: list[str], as_json: bool, blend: bool = False) -> bool:
    """True if all answers to each question are equal. Blended ones need not be."""
    text = read_text(file) if file else "\n\n".join(topics[name] for name in TOPICS)
    questions = questions or (FILE_QUESTIONS if file else QUESTIONS)
    ignore_users_settings()
    progress = Console(stderr=True)
    with progress.status("working"):
        progress.print("importing torch and transformers")
        from kvloom.cli.bench import blend_demo, demo

        def say(step: str) -> None:
            progress.print(Text(step))

        most = None if file else TOKENS
        report = (
            blend_demo.measure(model, text, questions, say)
            if blend
            else demo.measure(model, text, most, questions, say)
        )
    if as_json:
        print(msgspec.json.format(msgspec.json.encode(report)).decode())
    elif isinstance(report, list):
        _show_blends(report)
    else:
        _show(report)
    return isinstance(report, list) or all(question.equal for question in report.questions)


def read_text(file: Path) -> str:
    try:
        text = read_text_file(file, MAX_FILE_BYTES)
        if "\0" in text or not text.strip():
            raise ValueError("it holds no plain text")
    except UnicodeDecodeError as error:
        raise ValueError(f"cannot read {file}: byte {error.start} is not text; save it as UTF-8") from None
    except (OSError, ValueError) as error:
        raise ValueError(f"cannot read {file}: {getattr(error, 'strerror', error)}") from None
    return "\n".join(line.rstrip() for line in text.splitlines()).strip()


def _show(report: "Report") -> None:
    console = Console()
    for row in report.questions:
        console.print(Text.assemble("\n", (row.question, "bold"), "\n", " ".join(row.answer.split())))
        table = Table("Run", "First token", "Sooner", "Tokens reused", "Answer")
        for name, run in row.runs.items():
            sooner = f"{row.speedups[name]:.1f}x" if name in row.speedups else ""
            verdict = "" if name == "cold" else "equal" if run.tokens == row.runs["cold"].tokens else "DIFFERENT"
            reused = f"{sum(run.reused.values()):,} of {row.prompt_tokens:,}"
            table.add_row(_RUNS[name], f"{run.first_token_ms:,.0f} ms", sooner, reused, verdict)
        console.print(table)


def _show_blends(runs: list["Run"]) -> None:
    console = Console()
    for cold, blended in zip(runs[::2], runs[1::2], strict=True):
        table = Table("Run", "First token", "Tokens reused", "Answer", title=Text(cold.question), show_lines=True)
        table.add_row("cold", f"{cold.first_token_ms:,.0f} ms", "", Text(" ".join(cold.answer.split())))
        time = f"{blended.first_token_ms:,.0f} ms, {cold.first_token_ms / blended.first_token_ms:.1f}x sooner"
        reused = f"{blended.blended_tokens:,} of {blended.prompt_tokens:,}; {blended.recomputed_tokens:,} recomputed"
        table.add_row("blended", time, reused, Text(" ".join(blended.answer.split())))
        console.print(table)
