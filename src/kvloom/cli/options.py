"""Flags that several commands share, and the flags that are generated from the settings.

Typer reads a command's flags from its function's signature. The decorators here add parameters to that signature, and
the function receives them in its `**flags`. So a setting has the same name, help and parser in every command.
"""

import inspect
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Annotated, Any

import typer

from kvloom.config import SETTING_SPECS
from kvloom.config.lmcache import sources as lmcache
from kvloom.config.lmcache.rules import LMCacheOption
from kvloom.config.lmcache.tables import BOOLEAN_FLAGS
from kvloom.config.settings import LIST_SETTINGS
from kvloom.core.parsing import parse_bool

DEMO_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON.")]
SessionsFlag = Annotated[
    int | None,
    typer.Option(min=1, metavar="N", help="Run so many sessions at once. By default as logged, or 32 conversations."),
]
ConfigFileFlag = Annotated[Path | None, typer.Option(help="A YAML or JSON file of settings.")]
ChatModelFlag = Annotated[str, typer.Option(help="A chat model's name on Hugging Face, or its folder.")]
CommandFunction = Callable[..., None]


def add_parameters(command: CommandFunction, parameters: list[inspect.Parameter]) -> CommandFunction:
    """Show Typer these keyword-only parameters in place of the command's `**flags`, and return the command."""
    declared = inspect.signature(command).parameters.values()
    named = [parameter for parameter in declared if parameter.kind is not parameter.VAR_KEYWORD]
    command.__signature__ = inspect.Signature(named + parameters)  # type: ignore[attr-defined]
    command.__annotations__ |= {parameter.name: parameter.annotation for parameter in parameters}
    return command


def with_setting_flags(
    *settings: str, lmcache_flags: Iterable[str] = ()
) -> Callable[[CommandFunction], CommandFunction]:
    """Return a decorator that gives a command a flag for each of these settings. One that is not given is None.

    The command also takes `lmcache_flags`, which `--help` leaves out. It must call `pop_lmcache_flags` for them.
    """
    parameters = [_setting_parameter(name) for name in settings]
    for flag in lmcache_flags:
        if _as_identifier(flag) not in settings:  # both programs have --chunk-size
            parameters.append(_lmcache_parameter(flag))
    return lambda command: add_parameters(command, parameters)


def pop_lmcache_flags(flags: dict[str, Any], lmcache_flags: Collection[str]) -> list[LMCacheOption]:
    """Remove LMCache's flags from a command's `**flags`, and return those that the user gave."""
    options = []
    for flag in lmcache_flags:
        value = flags.pop(_lmcache_parameter_name(flag), None)
        if value not in (None, []):
            options.append(lmcache.option_from_flag(flag, value))
    return options


def _setting_parameter(name: str) -> inspect.Parameter:
    spec = SETTING_SPECS[name]
    option = typer.Option(help=spec["help"], rich_help_panel="Settings", show_default=False)
    if spec["parse"] is parse_bool:
        return _optional_parameter(name, bool, option)
    if name in LIST_SETTINGS:
        return _optional_parameter(name, list[str], option)
    return _optional_parameter(name, str, option)  # the setting's own parser reads the text


def _lmcache_parameter(table_name: str) -> inspect.Parameter:
    name = _lmcache_parameter_name(table_name)
    flag = lmcache.as_flag(table_name)
    if table_name in BOOLEAN_FLAGS:
        return _optional_parameter(name, bool, typer.Option(f"{flag}/--no-{flag.removeprefix('--')}", hidden=True))
    return _optional_parameter(name, list[str], typer.Option(flag, hidden=True))


def _optional_parameter(name: str, value_type: Any, option: object) -> inspect.Parameter:
    annotation = Annotated[value_type | None, option]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def _lmcache_parameter_name(table_name: str) -> str:
    return f"lmcache_{_as_identifier(table_name)}"


def _as_identifier(table_name: str) -> str:
    """Return an LMCache flag as a Python name: "--chunk-size" becomes "chunk_size"."""
    return lmcache.as_flag(table_name).removeprefix("--").replace("-", "_")
