"""`kvloom doctor`."""

import dataclasses
import json
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Table

from kvloom.cli.options import Json, with_settings
from kvloom.cli.views import plain

_STYLES = {"ok": "green", "warning": "yellow", "error": "bold red"}


@with_settings("address", "memory", "disk", "disk_size", "remote", "fleet")
def doctor(
    config: Annotated[Path | None, typer.Option(help="A YAML or JSON file of settings.")] = None,
    as_json: Json = False,
    **flags: object,
) -> None:
    """Check versions, memory, the disk and each tier, and say what to fix. It ends with 1 after an error."""
    from kvloom.doctor import examine

    findings = list(examine(flags, config))
    healthy = all(one.level != "error" for one in findings)
    if as_json:
        print(json.dumps({"healthy": healthy, "findings": list(map(dataclasses.asdict, findings))}, indent=2))
    else:
        grid = Table.grid(padding=(0, 2))
        for one in findings:
            grid.add_row(plain(one.level, _STYLES[one.level]), plain(one.check), plain(one.found))
            if one.fix:
                grid.add_row("", "", plain(f"To fix: {one.fix}", "bold"))
        Console().print(grid)
    raise typer.Exit(0 if healthy else 1)
