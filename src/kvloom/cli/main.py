"""The commands. Each imports what it needs when it runs, so `kvloom server` never loads torch."""

import sys
from pathlib import Path
from typing import Annotated

import typer

import kvloom
from kvloom.cli import admin, doctor
from kvloom.cli.bench import commands
from kvloom.cli.bench.commands import clients, eviction, run_bench, run_endpoint, run_scaling, run_transfers
from kvloom.cli.options import DEMO_MODEL, Json
from kvloom.cli.serve import config, coordinator, server
from kvloom.cli.simulate import command
from kvloom.core.host import Unavailable

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for _command in (server, coordinator, config):
    app.command()(_command)
for _command in (admin.status, admin.explain, doctor.doctor):
    app.command(rich_help_panel="Look at a daemon")(_command)
app.command("list", rich_help_panel="Look at a daemon")(admin.list_)
for _command in (
    admin.clear,
    admin.prefetch,
    admin.move,
    admin.pin,
    admin.unpin,
    admin.pins,
    admin.quota,
):
    app.command(rich_help_panel="Steer a daemon")(_command)
app.command()(command.simulate)
bench_app = typer.Typer()
app.add_typer(bench_app, name="bench")
for _command in (clients, eviction, commands.blend, commands.matcher):
    bench_app.command()(_command)
for _command in (commands.fleet, commands.directory, commands.codecs):
    bench_app.command()(_command)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"kvloom {kvloom.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", help="Print the version.", callback=_print_version)] = False,
) -> None:
    """Keep the KV that an LLM engine computed, and skip the prefill of text that was seen before."""


@app.command()
def demo(
    file: Annotated[Path | None, typer.Argument(help="A text to ask about, instead of the built-in one.")] = None,
    question: Annotated[list[str] | None, typer.Option(help="A question; may be repeated.")] = None,
    model: Annotated[str, typer.Option(help="A chat model's name on Hugging Face, or its folder.")] = DEMO_MODEL,
    as_json: Json = False,
    blend: Annotated[bool, typer.Option("--blend", help="Shuffle the text's passages, and blend their KV.")] = False,
) -> None:
    """Answer questions on a long text: cold, from RAM, and from disk in a new process."""
    from kvloom.cli.demo import run_demo

    raise typer.Exit(0 if run_demo(model, file, question or [], as_json, blend) else 1)


def _endpoint(about: str, least: int | None = None) -> object:
    return typer.Option(help=about, min=least, rich_help_panel="Against an endpoint")


@bench_app.callback(invoke_without_command=True)
def bench(
    tokens: Annotated[int, typer.Option(min=256, help="Tokens of KV to move, at 128 KiB each, or of a prompt.")] = 8192,
    repeats: Annotated[int, typer.Option(min=1, help="Runs of each copy; the best counts.")] = 15,
    layout: Annotated[str, typer.Option(help="token-major, head-major, packed or transposed.")] = "token-major",
    directory: Annotated[Path | None, typer.Option("--dir", help="Where the disk tier goes.")] = None,
    scaling: Annotated[bool, typer.Option(help="Measure growth at ten times the size instead.")] = False,
    url: Annotated[str | None, _endpoint("Measure this OpenAI-compatible endpoint instead.")] = None,
    model: Annotated[str | None, _endpoint("Its model; the first that it lists by default.")] = None,
    workload: Annotated[str, _endpoint("documents (asked again), chat (growing) or unique.")] = "documents",
    sessions: Annotated[int, _endpoint("Documents or chats.", least=1)] = 4,
    rounds: Annotated[int, _endpoint("Requests in each.", least=1)] = 3,
    output_tokens: Annotated[int, _endpoint("Most tokens in an answer.", least=1)] = 16,
    concurrency: Annotated[int, _endpoint("Requests at a time.", least=1)] = 1,
    seed: Annotated[int, _endpoint("Of the prompts. Change it for a cold start.")] = 0,
    reset_prefix_cache: Annotated[bool, _endpoint("Empty vLLM's own cache before each round.")] = False,
    as_json: Json = False,
    transfers: Annotated[bool, typer.Option(help="Compare the engine's and the copier's transfer instead.")] = False,
    context: typer.Context = None,  # type: ignore[assignment]
) -> None:
    """Measure copies, lookups and keys beside this machine's limits, or an engine through its API."""
    if context and context.invoked_subcommand:
        return
    from kvloom.cli.bench.endpoint import Workload

    if url is not None:
        load = Workload(workload, tokens, sessions, rounds, output_tokens, concurrency, seed, reset_prefix_cache)
        run_endpoint(url, model, load, as_json)
    elif transfers:
        run_transfers(tokens, repeats, layout, as_json)
    elif scaling:
        run_scaling(as_json)
    else:
        run_bench(tokens, repeats, layout, directory, as_json)


def main() -> None:
    try:
        app(prog_name="kvloom")
    except ValueError as error:
        print(f"kvloom: {error}", file=sys.stderr)
        sys.exit(1 if isinstance(error, Unavailable) else 2)
    except BrokenPipeError:
        sys.exit(1)
    except OSError as error:
        print(f"kvloom: {error}", file=sys.stderr)
        sys.exit(1)
    except ModuleNotFoundError as error:
        if error.name not in ("torch", "transformers", "matplotlib"):
            raise
        packages = "matplotlib" if error.name == "matplotlib" else "torch transformers"
        print(f"kvloom: this command needs {error.name}; run `pip install {packages}`", file=sys.stderr)
        sys.exit(2)
