"""`kvloom bench` and its subcommands: their flags, and the benchmark that each one runs.

A command imports its benchmark only when it runs, because most benchmarks need torch.
"""

import functools
from pathlib import Path
from typing import Annotated

import typer

from kvloom.cli import output
from kvloom.cli.options import DEMO_MODEL, ChatModelFlag, JsonFlag, SessionsFlag
from kvloom.cli.output import generic_table, run_and_print
from kvloom.config import BLEND_SELECTORS, load_settings, unset_settings_variables
from kvloom.core.parsing import parse_choice
from kvloom.core.prompt import MAX_CHUNK_SIZE

_DEFAULT_BLEND_SETTINGS = [
    "first:0",  # only rotates K to its new positions, and recomputes nothing
    *(f"{selector}:{ratio}" for selector in BLEND_SELECTORS for ratio in (0.05, 0.15)),
]

bench_app = typer.Typer()


def _endpoint_flag(help: str, min: int | None = None) -> object:
    return typer.Option(help=help, min=min, rich_help_panel="With --url")


@bench_app.callback(invoke_without_command=True)
def bench(
    context: typer.Context,
    tokens: Annotated[
        int, typer.Option(min=256, help="Tokens of KV to copy, at 128 KiB each. With --url, tokens in a prompt.")
    ] = 8192,
    repeats: Annotated[int, typer.Option(min=1, help="Runs of each copy; the best counts.")] = 15,
    layout: Annotated[
        str, typer.Option(help="Layout of the paged KV cache: token-major, head-major, packed or transposed.")
    ] = "token-major",
    directory: Annotated[Path | None, typer.Option("--dir", help="Directory for the disk tier.")] = None,
    scaling: Annotated[bool, typer.Option(help="Instead, measure how costs grow at ten times the size.")] = False,
    transfers: Annotated[bool, typer.Option(help="Instead, compare the 'transfer' modes engine and server.")] = False,
    url: Annotated[str | None, _endpoint_flag("Instead, measure TTFT at this OpenAI-compatible endpoint.")] = None,
    model: Annotated[str | None, _endpoint_flag("The served model name. By default, the first that it lists.")] = None,
    workload: Annotated[str, _endpoint_flag("documents (asked about again), chat (growing) or unique.")] = "documents",
    sessions: Annotated[int, _endpoint_flag("Number of documents or chats.", min=1)] = 4,
    rounds: Annotated[int, _endpoint_flag("Requests in each session.", min=1)] = 3,
    output_tokens: Annotated[int, _endpoint_flag("The most tokens in an answer.", min=1)] = 16,
    concurrency: Annotated[int, _endpoint_flag("Requests in flight at once.", min=1)] = 1,
    seed: Annotated[int, _endpoint_flag("Seed of the prompts. Change it to start with a cold cache.")] = 0,
    reset_prefix_cache: Annotated[bool, _endpoint_flag("Reset vLLM's own prefix cache before each round.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Measure KV copies, lookups and hashing against this machine's limits, or an engine's TTFT through its API."""
    if context.invoked_subcommand:
        return
    if url is not None:
        from kvloom.cli.bench import endpoint

        load = endpoint.EndpointWorkload(
            workload, tokens, sessions, rounds, output_tokens, concurrency, seed, reset_prefix_cache
        )
        run_and_print(functools.partial(endpoint.measure, url, model, load), output.endpoint_table, as_json=as_json)
    elif transfers:
        _bench_transfers(tokens, repeats, layout, as_json=as_json)
    elif scaling:
        _bench_scaling(as_json=as_json)
    else:
        _bench_copies(tokens, repeats, layout, directory, as_json=as_json)


def _bench_copies(tokens: int, repeats: int, layout: str, directory: Path | None, *, as_json: bool) -> None:
    from kvloom.cli.bench import copies

    measure = functools.partial(copies.measure, tokens, repeats, layout, directory)
    title = f"{tokens} tokens, {layout}"
    make_table = functools.partial(output.copies_table, title=title, limit_names=copies.LIMIT_NAMES)
    run_and_print(measure, make_table, as_json=as_json)


def _bench_transfers(tokens: int, repeats: int, layout: str, *, as_json: bool) -> None:
    from kvloom.cli.bench import transfers

    measure = functools.partial(transfers.measure, tokens, repeats, layout)
    run_and_print(measure, output.transfers_table, as_json=as_json)


def _bench_scaling(*, as_json: bool) -> None:
    from kvloom.cli.bench.scaling import measure

    run_and_print(measure, output.scaling_table, as_json=as_json)


@bench_app.command("trace")
def bench_trace(
    traces: Annotated[list[Path], typer.Argument(help="Files or folders, in any format of 'kvloom simulate'.")],
    url: Annotated[str, typer.Option(help="An OpenAI-compatible endpoint.")],
    model: Annotated[str | None, typer.Option(help="The served model name. By default, the first listed.")] = None,
    tokens: Annotated[int, typer.Option(min=256, help="Shorten all prompts alike, until none is longer.")] = 8000,
    requests: Annotated[int | None, typer.Option(min=1, metavar="N", help="Send only the first so many.")] = None,
    sessions: SessionsFlag = None,
    output_tokens: Annotated[int, typer.Option(min=1, help="The most tokens in an answer.")] = 1,
    concurrency: Annotated[int, typer.Option(min=1, max=4096, help="Requests in flight at once.")] = 1,
    speedup: Annotated[
        float | None, typer.Option(min=0.001, help="Keep the trace's pauses, so many times shorter. By default, none.")
    ] = None,
    seed: Annotated[int, typer.Option(help="Seed of the prompts. Change it to start with a cold cache.")] = 0,
    tokenizer: Annotated[str | None, typer.Option(help="For a trace with text: a name or a folder.")] = None,
    chunk_size: Annotated[
        int | None, typer.Option(min=1, max=MAX_CHUNK_SIZE, metavar="N", help="As for 'kvloom simulate'.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Replay a trace against an engine, with random words for its prompts, and measure tokens computed and TTFT."""
    from kvloom.cli import tokenizing
    from kvloom.cli.bench import trace_replay
    from kvloom.cli.simulate.formats import read_trace

    trace = read_trace(traces, tokenizing.load_tokenizer(tokenizer) if tokenizer else None, chunk_size, sessions)
    options = trace_replay.ReplayOptions(tokens, requests, output_tokens, concurrency, speedup, seed)
    measure = functools.partial(trace_replay.measure, url, model, trace, options)
    run_and_print(measure, trace_replay.make_table, as_json=as_json)


@bench_app.command("clients")
def bench_clients(
    clients: Annotated[int, typer.Option(min=1, max=64, help="Client processes that work at once.")] = 8,
    tokens: Annotated[int, typer.Option(min=256, help="Tokens in a prompt, at 128 KiB each.")] = 4096,
    cached_prompts: Annotated[int, typer.Option("--held", min=1, help="Prompts that each client keeps cached.")] = 1,
    repeats: Annotated[int, typer.Option(min=1, help="Runs of each measurement.")] = 7,
    as_json: JsonFlag = False,
) -> None:
    """Measure many clients on one daemon, or one large daemon, against memcpy."""
    from kvloom.cli.bench.clients import measure

    run_and_print(functools.partial(measure, clients, tokens, cached_prompts, repeats), generic_table, as_json=as_json)


@bench_app.command("eviction")
def bench_eviction(
    entries: Annotated[int, typer.Option(min=10_000, help="Entries in the full index.")] = 1_000_000,
    as_json: JsonFlag = False,
) -> None:
    """Measure each eviction policy's cost per entry, in a full index and in one a hundredth of its size."""
    from kvloom.cli.bench.eviction import measure

    run_and_print(functools.partial(measure, entries), generic_table, as_json=as_json)


@bench_app.command("stalls")
def bench_stalls(
    entries: Annotated[int, typer.Option(min=4096, help="Entries in RAM.")] = 60_000,
    records: Annotated[int, typer.Option(min=16_384, help="Records on disk, at 8 KiB each.")] = 1_000_000,
    directory: Annotated[Path | None, typer.Option("--dir", help="Keep the records here, for later runs.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Measure a large daemon's start, and the longest stall of its event loop under each command and burst."""
    from kvloom.cli.bench.stalls import run

    run_and_print(functools.partial(run.measure, entries, records, directory), run.make_table, as_json=as_json)


@bench_app.command("blend")
def bench_blend(
    data: Annotated[Path, typer.Argument(help="Passages and questions, in SQuAD's JSON format.")],
    engine: Annotated[str, typer.Option(help="transformers or vllm.")] = "transformers",
    model: ChatModelFlag = DEMO_MODEL,
    prompts: Annotated[int, typer.Option(min=1, max=10_000, help="Number of prompts.")] = 32,
    passages: Annotated[int, typer.Option(min=1, help="Passages in a prompt; every other prompt has one more.")] = 5,
    setting: Annotated[
        list[str] | None, typer.Option(help="SELECTOR:RATIO; may be repeated. By default, each selector at 5% and 15%.")
    ] = None,
    inside: Annotated[bool, typer.Option(help="Cache the passages as parts of another prompt, not alone.")] = False,
    seed: Annotated[int, typer.Option(help="Seed of the prompts.")] = 0,
    plot: Annotated[Path | None, typer.Option(help="Plot the results into this .png, .svg or .pdf file.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Measure the answer quality and TTFT of blending, on RAG prompts of shuffled passages."""
    from kvloom.cli.bench import squad

    # All that can fail quickly comes before the slow import and the long run.
    unset_settings_variables()
    parsed_settings = [_parse_blend_setting(text) for text in setting or _DEFAULT_BLEND_SETTINGS]
    unique_settings = list(dict.fromkeys(parsed_settings))
    engine = parse_choice(engine, "transformers", "vllm")
    paragraphs = squad.read_paragraphs(data)
    if plot:
        output.check_plot_path(plot)
        from kvloom.cli.bench import blend_plot  # fails here if matplotlib is missing

    from kvloom.cli.bench import blend

    workload = blend.BlendWorkload(num_prompts=prompts, num_passages=passages, inside_other_prompt=inside, seed=seed)
    measure = functools.partial(blend.measure, engine, model, paragraphs, workload, unique_settings)
    report = run_and_print(measure, output.blend_table, as_json=as_json)
    if plot:
        blend_plot.save_plot(report, plot)


def _parse_blend_setting(text: str) -> tuple[str, float]:
    """Return the selector and the ratio in "SELECTOR:RATIO". The ratio may be left out, for its default."""
    selector, _, ratio = text.partition(":")
    settings = load_settings({"blend_selector": selector, "blend_ratio": ratio or None})
    return settings.blend_selector, settings.blend_ratio


@bench_app.command("matcher")
def bench_matcher(
    chunks: Annotated[int, typer.Option(min=1, help="Chunks in the index.")] = 1 << 20, as_json: JsonFlag = False
) -> None:
    """Measure a search for cached text in a prompt of 32,768 tokens, against an index of many chunks."""
    from kvloom.cli.bench.matcher import measure

    run_and_print(functools.partial(measure, chunks), generic_table, as_json=as_json)


@bench_app.command("fleet")
def bench_fleet(
    tokens: Annotated[int, typer.Option(min=256, help="Tokens of KV to transfer, at 128 KiB each.")] = 8192,
    repeats: Annotated[int, typer.Option(min=1, help="Runs of each transfer; the best counts.")] = 7,
    as_json: JsonFlag = False,
) -> None:
    """Measure KV transfer with Redis and with a peer, against raw TCP. Starts its own valkey-server or redis-server."""
    from kvloom.cli.bench.fleet import measure_transfers

    run_and_print(functools.partial(measure_transfers, tokens, repeats), generic_table, as_json=as_json)


@bench_app.command("directory")
def bench_directory(
    nodes: Annotated[int, typer.Option(min=1, max=500, help="Number of simulated nodes.")] = 100,
    entries: Annotated[int, typer.Option(min=32, max=1 << 20, help="Entries on each node.")] = 4096,
    as_json: JsonFlag = False,
) -> None:
    """Measure the load of simulated nodes on the fleet's directory. Starts its own valkey-server or redis-server."""
    from kvloom.cli.bench.fleet import measure_directory

    run_and_print(functools.partial(measure_directory, nodes, entries), generic_table, as_json=as_json)


@bench_app.command("codecs")
def bench_codecs(
    data: Annotated[Path, typer.Argument(help="Passages, in SQuAD's JSON format.")],
    model: Annotated[str, typer.Option(help="A model's name on Hugging Face, or its folder.")] = DEMO_MODEL,
    prompts: Annotated[int, typer.Option(min=1, max=1000, help="Number of prompts.")] = 8,
    as_json: JsonFlag = False,
) -> None:
    """Measure each codec's compression ratio, speed and error on a model's KV cache."""
    from kvloom.cli.bench import squad

    paragraphs = squad.read_paragraphs(data)  # a bad file fails before the slow import
    from kvloom.cli.bench.codecs import measure

    run_and_print(functools.partial(measure, model, paragraphs, prompts), generic_table, as_json=as_json)
