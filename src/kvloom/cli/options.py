"""Gives a command one flag for each setting, so that a setting has one name and one parser everywhere."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer

from kvloom.config import FIELDS
from kvloom.values import parse_switch

DEMO_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Command = Callable[..., None]
_SWITCHES = [name for name, field in FIELDS.items() if field["parse"] is parse_switch]


def with_settings(*names: str) -> Callable[[Command], Command]:
    """The command takes them as `**flags`. A flag that is not given is None."""

    def decorate(command: Any) -> Command:
        own = [p for p in inspect.signature(command).parameters.values() if p.kind is not p.VAR_KEYWORD]
        flags = [_flag(name) for name in names]
        command.__signature__ = inspect.Signature(own + flags)
        command.__annotations__ |= {flag.name: flag.annotation for flag in flags}
        return command  # type: ignore[no-any-return]

    return decorate


def _flag(name: str) -> inspect.Parameter:
    option = typer.Option(help=FIELDS[name]["about"], rich_help_panel="Settings", show_default=False)
    kind = bool if name in _SWITCHES else list[str] if name == "remote" else str
    annotation = Annotated[kind | None, option]  # type: ignore[valid-type]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
