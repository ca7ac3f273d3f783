"""The entry point of `kvloom`: it registers the commands, and turns their errors into exit statuses.

Invariant: importing a command's module does not import torch, so `kvloom server` never loads it. A command imports
what is heavy when it runs.
"""

import sys
from typing import Annotated, NoReturn

import typer

import kvloom
from kvloom.cli import admin, demo, doctor, serve
from kvloom.cli.bench.commands import bench_app
from kvloom.cli.simulate.command import simulate
from kvloom.core.host import ResourceUnavailable

# deploy/kvloom.service relies on the difference: systemd restarts a daemon after the first status only.
EXIT_FAILURE = 1  # trying again may work
EXIT_BAD_INPUT = 2  # the user must change something first

# The optional modules, and the packages to install when one is missing.
_PACKAGES_TO_INSTALL = {"torch": "torch transformers", "transformers": "torch transformers", "matplotlib": "matplotlib"}
_INSPECT_PANEL = "Inspect a daemon"
_MANAGE_PANEL = "Manage a daemon's KV cache"

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

app.command("server")(serve.server)
app.command("coordinator")(serve.coordinator)
app.command("config")(serve.print_config)
app.command("simulate")(simulate)
app.command("demo")(demo.demo)
app.add_typer(bench_app, name="bench")

app.command("status", rich_help_panel=_INSPECT_PANEL)(admin.status)
app.command("explain", rich_help_panel=_INSPECT_PANEL)(admin.explain)
app.command("doctor", rich_help_panel=_INSPECT_PANEL)(doctor.doctor)
app.command("list", rich_help_panel=_INSPECT_PANEL)(admin.list_contents)

app.command("clear", rich_help_panel=_MANAGE_PANEL)(admin.clear)
app.command("prefetch", rich_help_panel=_MANAGE_PANEL)(admin.prefetch)
app.command("move", rich_help_panel=_MANAGE_PANEL)(admin.move)
app.command("pin", rich_help_panel=_MANAGE_PANEL)(admin.pin)
app.command("unpin", rich_help_panel=_MANAGE_PANEL)(admin.unpin)
app.command("pins", rich_help_panel=_MANAGE_PANEL)(admin.list_pins)
app.command("quota", rich_help_panel=_MANAGE_PANEL)(admin.quota)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"kvloom {kvloom.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", help="Print the version.", callback=_print_version)] = False,
) -> None:
    """A KV cache layer for LLM serving: persistent, shared prefix caching that skips prefill and cuts TTFT."""


def main() -> None:
    """Run the command line. An expected error prints one message, with no traceback."""
    try:
        app(prog_name="kvloom")
    except ResourceUnavailable as error:  # the settings are valid, but a port or the memory is taken just now
        _exit_with(error, EXIT_FAILURE)
    except ValueError as error:
        _exit_with(error, EXIT_BAD_INPUT)
    except BrokenPipeError:  # as in `kvloom list | head`
        sys.exit(EXIT_FAILURE)
    except OSError as error:
        _exit_with(error, EXIT_FAILURE)
    except ModuleNotFoundError as error:
        if error.name not in _PACKAGES_TO_INSTALL:
            raise
        packages = _PACKAGES_TO_INSTALL[error.name]
        _exit_with(f"this command needs {error.name}; run `pip install {packages}`", EXIT_BAD_INPUT)


def _exit_with(message: object, status: int) -> NoReturn:
    print(f"kvloom: {message}", file=sys.stderr)
    sys.exit(status)
