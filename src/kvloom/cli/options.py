"""Gives a command one flag for each setting, so that a setting has one name and one parser everywhere."""

import inspect
from collections.abc import Callable, Iterable
from typing import Annotated, Any

import typer

from kvloom.config import FIELDS
from kvloom.config.lmcache import sources
from kvloom.config.lmcache.flags import SWITCHES
from kvloom.config.lmcache.rules import Given
from kvloom.core.parsing import parse_switch

DEMO_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Command = Callable[..., None]
_SWITCHES = [name for name, field in FIELDS.items() if field["parse"] is parse_switch]


def with_settings(*names: str, lmcache: Iterable[str] = ()) -> Callable[[Command], Command]:
    """The command takes them as `**flags`. A flag that is not given is None.

    `lmcache` names flags of LMCache's, which `--help` leaves out.
    """

    def decorate(command: Any) -> Command:
        own = [p for p in inspect.signature(command).parameters.values() if p.kind is not p.VAR_KEYWORD]
        flags = [_flag(name) for name in names]
        flags += [_hidden(name) for name in lmcache if name.partition("--")[2].replace("-", "_") not in names]
        command.__signature__ = inspect.Signature(own + flags)
        command.__annotations__ |= {flag.name: flag.annotation for flag in flags}
        return command  # type: ignore[no-any-return]

    return decorate


def take_lmcache(flags: dict[str, Any], names: Iterable[str]) -> list[Given]:
    """Removes LMCache's from a command's `flags`."""
    values = {name: flags.pop(_parameter(name), None) for name in names}
    return [sources.flag(name, value) for name, value in values.items() if value not in (None, [])]


def _hidden(name: str) -> inspect.Parameter:
    flag, is_switch = name.split()[-1], name in SWITCHES
    option = typer.Option(f"{flag}/--no-{flag[2:]}" if is_switch else flag, hidden=True)
    annotation = Annotated[(bool if is_switch else list[str]) | None, option]  # type: ignore[valid-type]
    return inspect.Parameter(_parameter(name), inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def _parameter(name: str) -> str:
    return f"lmcache_{name.partition('--')[2].replace('-', '_')}"


def _flag(name: str) -> inspect.Parameter:
    option = typer.Option(help=FIELDS[name]["about"], rich_help_panel="Settings", show_default=False)
    kind = bool if name in _SWITCHES else list[str] if name == "remote" else str
    annotation = Annotated[kind | None, option]  # type: ignore[valid-type]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
