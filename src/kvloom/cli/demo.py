"""`kvloom demo`: picks the text, shows progress, and prints the runs as a table or as JSON."""

from pathlib import Path
from pydoc_data.topics import topics
from typing import TYPE_CHECKING

import msgspec
from rich.console import Console
from rich.table import Table
from rich.text import Text

from kvloom.config import ignore_users_settings
from kvloom.values import read_text_file

if TYPE_CHECKING:
    from kvloom.bench.demo import Report

MAX_FILE_BYTES = 16 << 20
# The built-in text is the start of these chapters of the Python Language Reference, which Python ships for help().
TOPICS = ("objects", "execmodel", "try", "with")
TOKENS = 4000
QUESTIONS = ["What is a mutable object?", "What is an exception?"]
FILE_QUESTIONS = ["What is this text about?", "Which facts matter most?"]
_RUNS = {"cold": "cold, no cache", "memory": "from RAM", "disk": "from disk, new process"}


def run_demo(model: str, file: Path | None, questions: list[str], as_json: bool) -> bool:
    """True if all answers to each question are equal."""
    text = read_text(file) if file else "\n\n".join(topics[name] for name in TOPICS)
    questions = questions or (FILE_QUESTIONS if file else QUESTIONS)
    ignore_users_settings()
    progress = Console(stderr=True)
    with progress.status("working"):
        progress.print("importing torch and transformers")
        from kvloom.bench.demo import measure

        report = measure(model, text, None if file else TOKENS, questions, lambda step: progress.print(Text(step)))
    if as_json:
        print(msgspec.json.format(msgspec.json.encode(report)).decode())
    else:
        _show(report)
    return all(question.equal for question in report.questions)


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
