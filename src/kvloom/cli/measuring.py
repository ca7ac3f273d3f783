"""What the commands that measure share: a spinner while they run, and a table, JSON or a plot at the end."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table

from kvloom.config import ignore_users_settings

Results = dict[str, Any]


def table_of_rows(results: Results) -> Table:
    """Each result is a figure, or a row of them."""
    rows = {name: row if isinstance(row, dict) else {"": row} for name, row in results.items()}
    table = Table("", *(name.replace("_", " ") for name in next(iter(rows.values()))))
    for name, row in rows.items():
        table.add_row(name.replace("_", " "), *(f"{figure:.4g}" for figure in row.values()))
    return table


def run(
    measure: Callable[[Callable[[str], object]], Results],
    as_json: bool,
    table: Callable[[Results], Table] = table_of_rows,
) -> Results:
    """`measure` gets a function with which to say what it is doing."""
    ignore_users_settings()
    with Console(stderr=True).status("starting") as status:
        results = measure(status.update)
    if as_json:
        print(json.dumps(results, indent=2))
    else:
        Console().print(table(results))
    return results


def check_picture(path: Path) -> None:
    if path.suffix.lower() not in (".png", ".svg", ".pdf") or not path.absolute().parent.is_dir():
        raise ValueError(f"cannot draw into {path}: name a .png, .svg or .pdf file in a folder that exists")
